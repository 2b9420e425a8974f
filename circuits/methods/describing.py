"""One page on a head, an MLP or a neuron, with the measures by which Wang et al. 2022 (arXiv 2211.00593) named heads.

| Part      | Measure                                                                   | Passes |
|-----------|---------------------------------------------------------------------------|--------|
| effect    | `patch` of the site, and `path_patch` straight to the logits              | 4      |
| attention | Its attention from one token, summed over each slot                       | 1      |
| tokens    | What it adds to each logit, as in `logit_attribution`, less the mean      | 1      |
| edges     | Attribution of the edges into it and out of it, as in `neighbours.py`     | 4      |

Effects and edges have the sign of `circuits.patch`. A promoted token has a logit above 0. Each part has a class of its
own, which raises `UnsupportedModel` if the model cannot give it. The page then says why that part is missing.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeVar, Unpack

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.methods.attention import attention_from
from circuits.methods.lenses import last_stream
from circuits.methods.neighbours import Neighbours, edge_scores, is_flat
from circuits.methods.paths import direct_path
from circuits.results import statistics
from circuits.results.description import Description
from circuits.results.statistics import PairMeans
from circuits.runs.batch import PairBatch
from circuits.runs.batching import batches_of, in_order
from circuits.runs.options import Options, takes_options
from circuits.runs.provenance import provenance, resume
from circuits.runs.run import Run, Source, start
from circuits.runs.sweeps import Chunk, Values, mean_over_pairs
from circuits.tasks import Task
from circuits.tasks.encoding import Pair, rows_of
from circuits.tasks.tokenizing import token_labels
from interventions.adapter import Model, Runner, has_user_hooks, shape_of
from interventions.devices import upload
from interventions.edges.writing import writers_of
from interventions.errors import UnsupportedModel
from interventions.rows import padded
from interventions.sites import Kind, Point, Site, SiteLike, read_site, site as site_of
from interventions.spaces import Nodes

T = TypeVar("T")
ByPair = Float[Tensor, "name pair"]

_TOKENS = 20  # that are kept of the most promoted, and of the most suppressed
_EXAMPLES = 5  # of the pairs where the site matters most, and of those where it matters least
_CHANGED = "changed tokens"


@takes_options(without=["direction"])
def describe(model: Model, task: Task, site: SiteLike, **options: Unpack[Options]) -> Description:
    """What one head, MLP or neuron does on a task: its effect, its attention, the tokens it writes, and its edges.

    Args:
        site: A name such as `"a9.h9"`, `"m3"` or `"m3.n120"`.
        options: `positions` says where the site is patched. Its attention and its tokens are read at the last of those
            positions in the clean prompt, so by default where the model answers.
    """
    subject, missing = _subject(model, site), dict[str, str]()
    run = start(model, task, options, at_once=True)

    def attempt(part: str, make: Callable[[Run, Site], T]) -> T | None:
        try:
            return make(run, subject)
        except UnsupportedModel as error:
            missing[part] = str(error)
            return None

    effect = _Effect(run, subject, attempt("direct", _direct))
    attention = attempt("attention", _Attention) if subject.point.kind is Kind.HEAD else None
    tokens, edges = attempt("tokens", _Tokens), attempt("edges", _edges)
    halfway = edges is not None and is_flat(run, edges)
    run = resume(run, "describe", gradients=edges is not None, site=str(subject))

    parts: list[_Part] = [part for part in (effect, attention, tokens) if part is not None]
    measured = _measure(run, parts, f"{subject}: effect and attention")
    rows = [rows for part, values in zip(parts, measured, strict=True) for rows in part.rows(values)]
    if tokens is not None:
        rows += tokens.extremes(run, f"{subject}: tokens")
    if edges is not None:
        means = _with_intervals(edge_scores(run, edges, halfway, f"{subject}: edges"), run.seed)
        for name, some in ("inputs", slice(edges.incoming)), ("outputs", slice(edges.incoming, None)):
            rows.append(_Rows(name, edges.names[some], means[some]))

    settings = {
        "halfway": halfway,
        "shared_keys": subject.point.kind is Kind.HEAD and run.engine.shape.n_kv_heads < run.engine.shape.n_heads,
        "soft_cap": tokens and tokens.unembedding.cap,
        "hooks": has_user_hooks(model),
    }
    return Description(
        site=str(subject),
        parts=tuple(each.part for each in rows for _ in each.names),
        names=tuple(name for each in rows for name in each.names),
        values=torch.cat([each.values for each in rows]),
        ranks=torch.cat([each.values * torch.nan if each.ranks is None else each.ranks for each in rows]),
        per_pair=measured[0].T.contiguous(),
        examples=_examples(run, parts, measured),
        missing=missing,
        orientation=run.orientation,
        **provenance(run, "describe", **settings),
    )


def _subject(model: Model, name: SiteLike) -> Site:
    shape, found = shape_of(model), read_site(name)
    if found is None or found.point.kind not in (Kind.HEAD, Kind.MLP, Kind.NEURON):
        raise ValueError(
            f"describe takes one head, MLP or neuron, such as 'a0.h1', 'm0' or 'm0.n5', not {name!r:.80}. For the best "
            "site of some scores, give scores.top(1)[0]. For the residual stream, use logit_lens."
        )
    return site_of(found, shape)


class _Rows(NamedTuple):
    """Some rows of a `Description`, whose fields say what the columns are."""

    part: str
    names: Sequence[str]
    values: Float[Tensor, "name 3"]
    ranks: Float[Tensor, "name 3"] | None = None


class _Part(Protocol):
    """Measures `size` numbers on each pair. Its last numbers are token ids, for the columns that `labels` names."""

    size: int
    labels: Sequence[str]
    points: Collection[Point]

    def measure(self, batch: PairBatch) -> Values: ...

    def finish(self, batch: PairBatch, values: Tensor) -> ByPair: ...

    def rows(self, values: ByPair) -> list[_Rows]: ...


def _measure(run: Run, parts: Sequence[_Part], label: str) -> Sequence[ByPair]:
    """Each part's numbers, from the same plain runs."""
    chunks, done = [], 0
    for part in parts:
        chunks.append(Chunk(range(done, done + part.size), part.measure, finish=part.finish))
        done += part.size
    # The model's own attention holds every head's pattern, which the fused engine's estimate of memory leaves out.
    patterns = 12 * run.engine.shape.n_heads * max(len(pair.clean.tokens) for pair in run.pairs)
    batches = batches_of(run, {point for part in parts for point in part.points}, patterns)
    means = mean_over_pairs(batches, chunks, "description", label, keep_pairs=True)
    return means.values.split([part.size for part in parts])


def _with_intervals(means: PairMeans, seed: int) -> Float[Tensor, "name 3"]:
    ends = statistics.student(*means.sums) if means.per_pair is None else statistics.bootstrap(means.per_pair, seed)
    return torch.cat([means.means[None], ends]).T


def _averaged(values: ByPair, seed: int) -> Float[Tensor, "name 3"]:
    return _with_intervals(PairMeans.of(values, keep_pairs=True), seed)


class _Effect:
    """The total effect of patching the site, and the direct effect if there is a `direct` path."""

    labels: Sequence[str] = ()

    def __init__(self, run: Run, site: Site, direct: tuple[Nodes, set[Point]] | None) -> None:
        self.run, self.spaces = run, {"total": Nodes(run.engine.shape, [site], ())}
        self.points: Collection[Point] = [site.point]
        if direct is not None:
            self.spaces["direct"], self.points = direct
        self.size = len(self.spaces)

    def measure(self, batch: PairBatch) -> Values:
        batch = batch.at(self.run.where)
        for row, space in enumerate(self.spaces.values()):
            for _, values in space.sweep(self.run.engine, batch, batch.readout, [(0,)]):
                yield [row], values

    def finish(self, batch: PairBatch, values: Tensor) -> ByPair:
        return batch.at(self.run.where).effects(values)

    def rows(self, values: ByPair) -> list[_Rows]:
        if "direct" in self.spaces:
            values = torch.cat([values, values[:1] - values[1:]])
        return [_Rows("effect", ("total", "direct", "indirect")[: len(values)], _averaged(values, self.run.seed))]


def _direct(run: Run, site: Site) -> tuple[Nodes, set[Point]]:
    if run.engine.shape.hybrid:
        raise UnsupportedModel(
            "This model has layers that mix tokens without attention, which cannot be frozen, so the direct effect is "
            "not measured. logit_attribution gives what the site adds to the logit difference."
        )
    return direct_path(run.engine.shape, site)


class _Attention:
    """A head's attention to each slot, and to the tokens in no slot. Also the token that it attends to most."""

    labels: Sequence[str] = ("attends",)
    points: Collection[Point] = ()
    finish = staticmethod(PairBatch.checked)

    def __init__(self, run: Run, head: Site) -> None:
        self.run, self.head, self.runner, self.slots = run, head, Runner(run.model), _slot_names(run)
        self.names = [*self.slots, "first token", "own token", "other tokens"]
        self.size = len(self.names) + 1
        shortest = in_order(run.pairs)[0].clean
        attention_from(self.runner, head, [shortest], [0])  # this raises if the model shows no patterns

    def measure(self, batch: PairBatch) -> Values:
        prompts, queries = [pair.clean for pair in batch.pairs], _queries(self.run, batch.pairs)
        attention = attention_from(self.runner, self.head, prompts, queries.tolist())
        groups = upload(self._groups(batch.pairs, queries), attention.device)
        tokens = padded([prompt.tokens for prompt in prompts], attention.device)
        most = tokens.gather(1, attention.argmax(1, keepdim=True))
        yield slice(None), torch.cat([(attention * groups).sum(-1), most.T.to(attention)])

    def _groups(self, pairs: Sequence[Pair], queries: Int[np.ndarray, " pair"]) -> Bool[np.ndarray, "group pair key"]:
        """The keys of each of `names`. A token that is in a slot is in none of the last three groups."""
        groups = np.zeros((len(self.names), len(pairs), max(len(pair.clean.tokens) for pair in pairs)), dtype=bool)
        for row, (pair, query) in enumerate(zip(pairs, queries, strict=True)):
            for group, name in enumerate(self.slots):
                groups[group, row, _positions(pair, name)] = True
            for group, keys in enumerate([[0], [query], list(range(len(pair.clean.tokens)))], len(self.slots)):
                groups[group, row, keys] = ~groups[:, row, keys].any(0)
        return groups

    def rows(self, values: ByPair) -> list[_Rows]:
        return [_Rows("attention", self.names, _averaged(values[:-1], self.run.seed))]


class _Tokens:
    """What the site adds to the logits: of each pair's own answers and slots, and of the whole vocabulary."""

    labels: Sequence[str] = ("promotes", "suppresses")

    def __init__(self, run: Run, site: Site) -> None:
        writers, self.unembedding = writers_of(run.model, neurons=site.point.kind is Kind.NEURON)
        self.run, self.site, self.writer = run, site, writers[site.point]
        self.points: Collection[Point] = [site.point, run.engine.shape.final]
        answers = {"answer": run.task.answers, "wrong answer": run.task.wrong_answers}
        self.names = [*(name for name in answers if answers[name]), *_slot_names(run)]
        self.size = 3 * len(self.names) + 2

    def logits(self, batch: PairBatch) -> Float[Tensor, "pair vocab"]:
        """Adding the same to all logits changes nothing, so these are centred."""
        first_rows = np.unique(batch.owner, return_index=True)[1]
        row, pos = upload([first_rows, _queries(self.run, batch.pairs)], self.run.engine.device)
        values, stream = (batch.base.values[point][batch.base.index[row, pos]] for point in self.points)
        logits = self.unembedding.of_part(self.writer.share(values, self.site.unit), stream[:, 0])
        return logits - logits.mean(-1, keepdim=True)

    def measure(self, batch: PairBatch) -> Values:
        """For each name: the mean logit of its tokens, their best rank from the top, and their best from the bottom."""
        last_stream(self.run, self.unembedding, batch)
        logits, found = self.logits(batch), []
        for name in self.names:
            tokens = [self._tokens(pair, name) for pair in batch.pairs]
            counts = upload(list(map(len, tokens)), logits.device)[:, None]
            chosen = logits.gather(1, padded([each or [0] for each in tokens], logits.device))
            real = torch.arange(chosen.shape[1], device=logits.device) < counts
            found.append((chosen * real).sum(1) / counts[:, 0].clamp(min=1))
            found.append(1 + (logits > chosen.amax(1, keepdim=True)).sum(1).to(logits))
            found.append(1 + (logits < chosen.amin(1, keepdim=True)).sum(1).to(logits))
        yield slice(None), torch.stack([*found, logits.argmax(1).to(logits), logits.argmin(1).to(logits)])

    def finish(self, batch: PairBatch, values: Tensor) -> ByPair:
        values = batch.checked(values)
        for row, name in enumerate(self.names):  # a pair may have no changed tokens
            values[3 * row : 3 * row + 3, [not self._tokens(pair, name) for pair in batch.pairs]] = torch.nan
        return values

    @staticmethod
    def _tokens(pair: Pair, name: str) -> list[int]:
        answers = {"answer": pair.answers, "wrong answer": pair.wrong_answers}
        if name in answers:
            return sorted({answer[0] for answer in answers[name]})
        return sorted({pair.clean.tokens[pos] for pos in _positions(pair, name)})

    def rows(self, values: ByPair) -> list[_Rows]:
        if not self.names:
            return []
        logits, from_top, from_bottom = values[:-2].unflatten(0, (-1, 3)).unbind(1)
        counts = logits.isfinite().sum(1)
        ranks = [from_top.nanquantile(0.5, 1), (from_top == 1).sum(1) / counts, (from_bottom == 1).sum(1) / counts]
        return [_Rows("writes", self.names, _averaged(logits, self.run.seed), torch.stack(ranks, 1))]

    def extremes(self, run: Run, label: str) -> list[_Rows]:
        """The tokens of highest and lowest mean. They get a pass of their own, which keeps nothing for each pair."""
        size = self.unembedding.ending.unembedding.weight.shape[1]
        token_bytes = 40 * size // min(len(pair.clean.tokens) for pair in run.pairs)  # for the sums in float64
        batches = batches_of(replace(run, source=Source("zero")), self.points, token_bytes)
        chunk = Chunk(range(size), lambda batch: [(slice(None), self.logits(batch).T)], finish=PairBatch.checked)
        means = _with_intervals(mean_over_pairs(batches, [chunk], "vocabulary", label), run.seed)
        order, count = means[:, 0].argsort(descending=True, stable=True), min(_TOKENS, size // 2)
        ends = {"promotes": order[:count], "suppresses": order.flip(0)[:count]}
        return [_Rows(part, token_labels(run.model.tokenizer, ids.tolist()), means[ids]) for part, ids in ends.items()]


def _edges(run: Run, site: Site) -> Neighbours:
    space = Neighbours(run, site)
    for prompt in {len(pair.clean.tokens): pair.clean for pair in run.pairs}.values():
        run.engine.check_edges(rows_of([prompt], run.engine.device), differentiated=True)  # under the user's hooks
    return space


def _slot_names(run: Run) -> list[str]:
    """The slots that all pairs have. A task without any gets one of the tokens that its corruption changes."""
    prompts = [pair.clean for pair in run.pairs]
    shared = [name for name in prompts[0].slots if name != "last" and all(name in each.slots for each in prompts)]
    if not shared and any(_positions(pair, _CHANGED) for pair in run.pairs):
        return [_CHANGED]
    return [f"slot {name}" for name in shared]


def _positions(pair: Pair, name: str) -> list[int]:
    """Where one of `_slot_names` is in the clean prompt."""
    if name != _CHANGED:
        return list(pair.clean.slots[name.removeprefix("slot ")])
    sources = [pair.corrupt.tokens[pos] for pos in pair.clean.aligned_to(pair.corrupt)]
    return [pos for pos, token in enumerate(pair.clean.tokens) if token != sources[pos]]


def _queries(run: Run, pairs: Sequence[Pair]) -> Int[np.ndarray, " pair"]:
    """The token of each clean prompt at which the site is read: the last of those that are patched."""
    prompts = [pair.clean for pair in pairs]
    rows = rows_of(prompts, torch.device("cpu"))
    if run.where.everywhere:
        return rows.last if rows.read is None else rows.read
    return np.where(run.where.mask(rows, [prompt.slots for prompt in prompts]), rows.positions, 0).max(1)


def _examples(run: Run, parts: Sequence[_Part], measured: Sequence[ByPair]) -> tuple[dict[str, Any], ...]:
    """The pairs of the largest and the smallest absolute total effect, in that order, with their texts and tokens."""
    order = measured[0][0].abs().argsort(descending=True, stable=True).tolist()
    chosen = order[:_EXAMPLES] + order[_EXAMPLES:][-_EXAMPLES:]
    texts = {"clean": run.task.clean, "corrupt": run.task.corrupt, "answer": run.task.answers}
    columns: dict[str, list[Any]] = {"pair": chosen}
    columns |= {name: [str(column[index]) for index in chosen] for name, column in texts.items() if column}
    for part, values in zip(parts, measured, strict=True):
        for name, ids in zip(part.labels, values[len(values) - len(part.labels) :], strict=True):
            columns[name] = token_labels(run.model.tokenizer, ids[chosen].long().tolist())
    return tuple(dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
