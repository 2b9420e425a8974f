"""What `describe` measures of a head, an MLP, a neuron or a feature: a class for each part of its page.

A part raises `UnsupportedModel` when it is made, if the model cannot give it. It measures some numbers on every pair,
and then makes tables of them. `describing.py` runs the passes.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.methods.explain.lenses import last_stream
from circuits.methods.score.paths import direct_path
from circuits.results import statistics
from circuits.results.statistics import PairMeans
from circuits.runs import PairBatch, PairRun
from circuits.runs.sizing import in_order
from circuits.tasks.encoding import Pair, rows_of
from circuits.tasks.tokenizing import token_labels
from interventions.core.errors import UnsupportedModel
from interventions.core.rows import padded
from interventions.core.sites import Kind, Point, Site
from interventions.model import Runner, hook_name, watching_hook
from interventions.model.anatomy.outline import bos_id
from interventions.model.stream import Chain, writers_of
from interventions.spaces import Space
from interventions.spaces.features.attached import Attached
from interventions.tensors.devices import upload
from interventions.tensors.layers import widen

ByPair = Float[Tensor, "name pair"]

_CHANGED = "changed tokens"
_CONTEXTS = 20  # that are kept
_BEFORE, _AFTER = 12, 4  # the tokens of a context around its strongest one


@dataclass(eq=False)
class Subject:
    """The one member of a space that a page is about.

    Attributes:
        unit: Its number among the heads, neurons or features at its `point`.
        attached: Its dictionary in the model, if it is a feature.
        parts: Those that the model can give, by name. `missing` has the reasons for the others.
    """

    space: Space
    point: Point
    unit: int
    attached: Attached | None = None
    parts: dict[str, Any] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.space.names[0]

    @property
    def kind(self) -> str:
        return "feature" if self.attached else self.point.kind.name.lower()

    @property
    def site(self) -> Site:
        return Site(self.point, self.unit)

    def activations(self, batch: PairBatch) -> Float[Tensor, "row pos"]:
        """Those of a feature, in the unpatched run."""
        assert self.attached is not None
        x = self.attached.read(batch.base.padded(self.attached.input).flatten(2))
        return self.attached.dictionary.encode(x, upload([self.unit], x.device))[..., 0]


class Table(NamedTuple):
    """One table of a `Description`, whose fields say what the columns are."""

    part: str
    names: Sequence[str]
    values: Float[Tensor, "name 3"]
    ranks: Float[Tensor, "name 3"] | None = None


class Part(Protocol):
    """Measures `size` numbers on each pair, from the activations at `points`.

    Its last numbers are token ids, for the columns of the table of pairs that `labels` names.
    """

    size: int
    labels: Sequence[str]
    points: Collection[Point]

    def measure(self, batch: PairBatch) -> ByPair: ...

    def tables(self, values: ByPair) -> list[Table]: ...


class Effect:
    """The total effect of patching the subject. A site also has its direct effect, with all later sites frozen."""

    labels: Sequence[str] = ()

    def __init__(self, run: PairRun, subject: Subject) -> None:
        self.run, self.spaces = run, [subject.space]
        self.points: Collection[Point] = subject.space.points
        if subject.kind != "feature":
            direct, self.points = direct_path(run.engine.shape, subject.site)
            self.spaces.append(direct)
        self.size = len(self.spaces)

    def measure(self, batch: PairBatch) -> ByPair:
        batch = batch.at(self.run.where)
        sweeps = [space.sweep(self.run.engine, batch, batch.readout, [(0,)]) for space in self.spaces]
        return batch.effects(torch.cat([values for sweep in sweeps for _, values in sweep]))

    def tables(self, values: ByPair) -> list[Table]:
        if len(values) == 2:
            values = torch.cat([values, values[:1] - values[1:]])
        return [Table("effect", ("total", "direct", "indirect")[: len(values)], _averaged(values, self.run))]


class AttentionReader:
    """Reads the attention of some layers in one pass, which all their heads then share. It stops after the last."""

    def __init__(self, run: PairRun, layers: Iterable[int]) -> None:
        self.run, self.layers = run, sorted(set(layers))
        self._pairs, self._seen = list[int](), dict[int, Tensor]()

    @torch.no_grad()
    def read(self, pairs: Sequence[Pair]) -> dict[int, Float[Tensor, "pair head key"]]:
        """Each layer's attention from the token at which the subject is read."""
        if self._pairs == (indices := [pair.index for pair in pairs]):
            return self._seen
        shape, device = self.run.engine.shape, next(self.run.model.parameters()).device
        rows, seen = rows_of([pair.clean for pair in pairs], device), {}
        queries = _queries(self.run, pairs).tolist()

        def keep(layer: int, pattern: Float[Tensor, "pair head query key"]) -> None:
            row, query = upload([range(len(pairs)), queries], pattern.device)
            seen[layer] = widen(pattern[row, :, query, : len(rows.positions)]).to(device)

        after = shape.points(Kind.RESIDUAL)[self.layers[-1] + 1]
        watching = [watching_hook(layer, partial(keep, layer)) for layer in self.layers]
        Runner(self.run.model)(rows.tokens, rows.real, watching, until=hook_name(after, shape))
        self._pairs, self._seen = indices, seen
        return seen


class Attention:
    """A head's attention to each slot, and to the tokens in no slot. Also the token that it attends to most."""

    labels: Sequence[str] = ("attends",)
    points: Collection[Point] = ()

    def __init__(self, run: PairRun, subject: Subject, reader: AttentionReader) -> None:
        self.run, self.head, self.reader, self.slots = run, subject.site, reader, _slot_names(run)
        self.names = [*self.slots, "first token", "own token", "other tokens"]
        self.size = len(self.names) + 1
        reader.read(in_order(run.pairs)[:1])  # this raises if the model shows no patterns

    def measure(self, batch: PairBatch) -> ByPair:
        prompts, at = [pair.clean for pair in batch.pairs], _queries(self.run, batch.pairs)
        attention = self.reader.read(batch.pairs)[self.head.point.layer][:, self.head.unit]
        groups = upload(self._groups(batch.pairs, at), attention.device)
        tokens = padded([prompt.tokens for prompt in prompts], attention.device)
        most = tokens.gather(1, attention.argmax(1, keepdim=True))
        return batch.checked(torch.cat([(attention * groups).sum(-1), most.T.to(attention)]))

    def _groups(self, pairs: Sequence[Pair], queries: Int[np.ndarray, " pair"]) -> Bool[np.ndarray, "group pair key"]:
        """The keys of each of `names`. A token that is in a slot is in none of the last three groups."""
        groups = np.zeros((len(self.names), len(pairs), max(len(pair.clean.tokens) for pair in pairs)), dtype=bool)
        for row, (pair, query) in enumerate(zip(pairs, queries, strict=True)):
            for group, name in enumerate(self.slots):
                groups[group, row, _positions_of(pair, name)] = True
            for group, keys in enumerate([[0], [query], list(range(len(pair.clean.tokens)))], len(self.slots)):
                groups[group, row, keys] = ~groups[:, row, keys].any(0)
        return groups

    def tables(self, values: ByPair) -> list[Table]:
        return [Table("attention", self.names, _averaged(values[:-1], self.run))]


class Activation:
    """The feature's largest activation in each slot, and at the last token, of the clean prompts."""

    labels: Sequence[str] = ()

    def __init__(self, run: PairRun, subject: Subject) -> None:
        self.run, self.subject, self.slots = run, subject, _slot_names(run)
        self.names = [*self.slots, "last token", "any token"]
        self.size = len(self.names)
        self.points: Collection[Point] = subject.space.points

    def measure(self, batch: PairBatch) -> ByPair:
        first_rows = upload(np.unique(batch.owner, return_index=True)[1], self.run.engine.device)
        activations = self.subject.activations(batch)[first_rows]
        chosen = np.zeros((self.size, *activations.shape), dtype=bool)
        for row, pair in enumerate(batch.pairs):
            length = len(pair.clean.tokens)
            groups = [*(_positions_of(pair, slot) for slot in self.slots), [length - 1], list(range(length))]
            for group, positions in enumerate(groups):
                chosen[group, row, positions] = True
        return batch.checked((activations * upload(chosen, activations.device)).amax(-1))

    def tables(self, values: ByPair) -> list[Table]:
        return [Table("activation", self.names, _averaged(values, self.run))]


class Tokens:
    """What a site, or one unit of a feature, adds to the logits: of each pair's answers and slots, and of any token."""

    def __init__(self, run: PairRun, subject: Subject) -> None:
        self.run, self.subject = run, subject
        self.writers, self.unembedding = writers_of(run.model, neurons=subject.kind == "neuron")
        if run.engine.shape.labels:
            raise UnsupportedModel(
                "A classifier writes no tokens. For what a site adds to a label, use logit_attribution."
            )
        self.chain = Chain(self.writers)
        self.points: Collection[Point] = {subject.point, run.engine.shape.final, *self.chain.points()}
        self.labels: Sequence[str] = () if subject.attached else ("promotes", "suppresses")
        answers = {"answer": run.task.answers, "wrong answer": run.task.wrong_answers}
        self.names = [*(name for name in answers if answers[name]), *_slot_names(run)]
        self.size = 3 * len(self.names) + 2

    def written(self, values: Float[Tensor, "pair unit width"]) -> Float[Tensor, "pair d_model"]:
        """What the subject adds to the stream, given the activations at its point."""
        point, unit, attached = self.subject.point, self.subject.unit, self.subject.attached
        if attached is None:
            return self.writers[point].share(values, unit)
        direction = attached.dictionary.direction(unit).to(torch.float32).to(self.run.engine.device)
        direction = direction.to(torch.promote_types(values.dtype, torch.float32)).expand(len(values), -1)
        return self.writers[point].added(direction, values) if point.kind is Kind.HEAD else direction

    def logits(self, batch: PairBatch) -> Float[Tensor, "pair vocab"]:
        """Adding the same to all logits changes nothing, so these are centred."""
        first_rows = np.unique(batch.owner, return_index=True)[1]
        row, pos = upload([first_rows, _queries(self.run, batch.pairs)], self.run.engine.device)

        def at(point: Point) -> Float[Tensor, "pair unit width"]:
            return batch.base.values[point][batch.base.index[row, pos]]

        part = self.chain.onward(self.written(at(self.subject.point)), self.subject.point, at)
        logits = self.unembedding.of_part(part, at(self.run.engine.shape.final)[:, 0])
        return logits - logits.mean(-1, keepdim=True)

    def measure(self, batch: PairBatch) -> ByPair:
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
        values = batch.checked(torch.stack([*found, logits.argmax(1).to(logits), logits.argmin(1).to(logits)]))
        for row, name in enumerate(self.names):  # a pair may have no changed tokens
            values[3 * row : 3 * row + 3, [not self._tokens(pair, name) for pair in batch.pairs]] = torch.nan
        return values

    @staticmethod
    def _tokens(pair: Pair, name: str) -> list[int]:
        answers = {"answer": pair.answers, "wrong answer": pair.wrong_answers}
        if name in answers:
            return sorted({answer[0] for answer in answers[name]})
        return sorted({pair.clean.tokens[pos] for pos in _positions_of(pair, name)})

    def tables(self, values: ByPair) -> list[Table]:
        if not self.names:
            return []
        logits, from_top, from_bottom = values[:-2].unflatten(0, (-1, 3)).unbind(1)
        counts = logits.isfinite().sum(1)
        ranks = [from_top.nanquantile(0.5, 1), (from_top == 1).sum(1) / counts, (from_bottom == 1).sum(1) / counts]
        return [Table("writes", self.names, _averaged(logits, self.run), torch.stack(ranks, 1))]


class Contexts:
    """A feature's strongest token in each passage, with those around it. It runs on passages in place of the pairs.

    A BOS is left out, since it is the same in every text.
    """

    size = 3 + _BEFORE + 1 + _AFTER

    def __init__(self, run: PairRun, subject: Subject) -> None:
        self.subject, self.tokenizer = subject, run.model.tokenizer
        self.bos = None if self.tokenizer is None else bos_id(self.tokenizer)

    def measure(self, batch: PairBatch) -> ByPair:
        """The strongest position, the numbers of active tokens and of all, and the activations around that position."""
        counted = batch.rows.real.clone()
        counted[:, 0] &= batch.rows.tokens[:, 0] != (-1 if self.bos is None else self.bos)
        activations = self.subject.activations(batch) * counted
        peaks = activations.argmax(1, keepdim=True)
        around = F.pad(activations, (_BEFORE, _AFTER)).gather(1, peaks + torch.arange(_BEFORE + 1 + _AFTER).to(peaks))
        counts = torch.stack([peaks[:, 0], activations.count_nonzero(1), counted.sum(1)])
        return batch.checked(torch.cat([counts.to(around), around.T]))

    def fields(self, passages: Sequence[Pair], values: ByPair) -> dict[str, Any]:
        """The `contexts` of the best passages, and the `density`: the share of tokens where the feature is active."""
        (peaks, active, counted), around = values[:3], values[3:].T
        contexts = []
        for index in around[:, _BEFORE].argsort(descending=True, stable=True)[:_CONTEXTS].tolist():
            tokens, peak = passages[index].clean.tokens, int(peaks[index])
            shown = range(max(int(tokens[0] == self.bos), peak - _BEFORE), min(len(tokens), peak + 1 + _AFTER))
            if around[index, _BEFORE] > 0:
                activations = [float(around[index, _BEFORE + pos - peak]) for pos in shown]
                words = token_labels(self.tokenizer, [tokens[pos] for pos in shown])
                contexts.append({"tokens": words, "activations": activations, "peak": peak - shown.start})
        return {"contexts": tuple(contexts), "density": float(active.sum() / counted.sum().clamp(min=1))}


def with_intervals(means: PairMeans, run: PairRun) -> Float[Tensor, "name 3"]:
    ends = statistics.intervals(means.sums, means.per_pair, run.seed, run.noise)
    return torch.cat([means.means[None], ends]).T


def _averaged(values: ByPair, run: PairRun) -> Float[Tensor, "name 3"]:
    return with_intervals(PairMeans.of(values, keep_pairs=True), run)


def _slot_names(run: PairRun) -> list[str]:
    """The slots that all pairs have. A task without any gets one of the tokens that its corruption changes."""
    prompts = [pair.clean for pair in run.pairs]
    shared = [name for name in prompts[0].slots if name != "last" and all(name in each.slots for each in prompts)]
    if not shared and any(_positions_of(pair, _CHANGED) for pair in run.pairs):
        return [_CHANGED]
    return [f"slot {name}" for name in shared]


def _positions_of(pair: Pair, name: str) -> list[int]:
    """Where one of `_slot_names` is in the clean prompt."""
    if name != _CHANGED:
        return list(pair.clean.slots[name.removeprefix("slot ")])
    if pair.corrupt.noise:
        return list(pair.corrupt.noise.positions)
    sources = [pair.corrupt.tokens[pos] for pos in pair.clean.aligned_to(pair.corrupt)]
    return [pos for pos, token in enumerate(pair.clean.tokens) if token != sources[pos]]


def _queries(run: PairRun, pairs: Sequence[Pair]) -> Int[np.ndarray, " pair"]:
    """The token of each clean prompt at which the site is read: the last of those that are patched."""
    prompts = [pair.clean for pair in pairs]
    rows = rows_of(prompts, torch.device("cpu"))
    if run.where.everywhere:
        return rows.last if rows.read is None else rows.read
    return np.where(run.where.mask(rows, [prompt.slots for prompt in prompts]), rows.positions, 0).max(1)
