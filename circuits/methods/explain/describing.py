"""One page on a head, an MLP, a neuron or a feature, with the measures by which Wang et al. 2022 named heads.

| Part       | Measure                                                                    | Passes           |
|------------|----------------------------------------------------------------------------|------------------|
| effect     | `patch` of the subject, and for a site `path_patch` straight to the logits | 4                |
| attention  | A head's attention from one token, summed over each slot                   | 1                |
| activation | A feature's largest activation in each slot                                | 0                |
| tokens     | What it adds to each logit, as in `logit_attribution`, less the mean       | 1                |
| edges      | Attribution of the edges into it and out of it, as in `neighbours.py`      | 4                |
| contexts   | A feature's strongest token in each text                                   | 1 over the texts |

The paper is arXiv 2211.00593. Effects and edges have the sign of `circuits.patch`. A promoted token has a logit above
0. If the model cannot give a part, the page says why. Where several members are described at once, they share the plain
runs, and all heads one pass for their attention. Without edges, what remains is two partial passes for each.
"""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, Unpack

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.methods.explain.description_parts import (
    Activation,
    Attention,
    AttentionReader,
    ByPair,
    Contexts,
    Effect,
    Part,
    Subject,
    Table,
    Tokens,
    with_intervals,
)
from circuits.methods.explain.neighbours import Neighbours, edge_scores
from circuits.results import Description
from circuits.results.statistics import PairMeans
from circuits.runs import Chunk, Options, PairBatch, PairRun, start, takes_options
from circuits.runs.batch import Source
from circuits.runs.features import ReconstructionWarning, prepare_features
from circuits.runs.pairs import Measure
from circuits.tasks import Task
from circuits.tasks.encoding import Encoded, Pair, encode
from circuits.tasks.texts import checked_texts, digest, windows
from circuits.tasks.tokenizing import Tokenizer, token_labels
from interventions.core.errors import UnsupportedModel
from interventions.core.sites import ERROR, NODES, Kind, SiteLike, read_site, site as site_of
from interventions.model import Model, shape_of
from interventions.model.anatomy.outline import bos_id
from interventions.spaces import Features, Nodes
from interventions.spaces.features.selecting import is_feature

PARTS = {
    "head": ("effect", "attention", "tokens", "edges"),
    **dict.fromkeys(("mlp", "mixer", "embedding", "neuron"), ("effect", "tokens", "edges")),
    "feature": ("effect", "activation", "tokens", "contexts"),
}

_TOKENS = 20  # that are kept of the most promoted, and of the most suppressed
_EXAMPLES = 5  # of the pairs where the subject matters most, and of those where it matters least
_WINDOW = 128  # longer texts are read in stretches of this many tokens


@takes_options(without=["direction"])
def describe(
    model: Model, task: Task, site: SiteLike, *, texts: Iterable[str] | None = None, **options: Unpack[Options]
) -> Description:
    """What one head, MLP or neuron does on a task: its effect, its attention, the tokens it writes, and its edges.

    The page of a feature has its effect, its strongest contexts, the tokens that it promotes, and its Neuronpedia link.

    Args:
        site: A name such as `"a9.h9"`, `"m3"` or `"m3.n120"`, or a feature such as `features[123]`.
        texts: Where to look for a feature's strongest contexts. By default they are the task's clean prompts.
        options: `positions` says where the site is patched. Its attention and its tokens are read at the last of those
            positions in the clean prompt, so by default where the model answers.
    """
    if texts is not None and not is_feature(site):
        raise ValueError("texts= is where a feature's contexts are found. Leave it out for a head, an MLP or a neuron.")
    subject = _subject(model, site)
    run = start("describe", model, task, options, subject.space if subject.attached else None, at_once=True)
    if run.metric.site is not None:
        raise ValueError("describe shows what a part does to the logits. For a metric inside the model, use patch.")
    _add_parts(run, [subject])
    if subject.attached:
        passages, first_pass = _passages(run, texts), "effect"
        run.resume({"site": subject.space.over, "texts": digest([pair.clean.tokens for pair in passages])})
        run.settings["own_texts"] = texts is None  # for the page alone, since the checkpoint has their hash
    else:
        passages, first_pass = [], "effect and attention"
        run.resume({"site": subject.name}, gradients="edges" in subject.parts)
    return _measure(run, [subject], passages, subject.name, first_pass)[0]


def describe_nodes(run: PairRun, names: Sequence[str], label: str) -> dict[str, Description]:
    """The pages of a circuit's heads, MLPs and features, without their edges.

    `label` names its progress bars. With the `names`, it tells this call from others that share the run's checkpoint.
    """
    names = sorted(names, key=is_feature)
    run = replace(run, part=digest(names))
    subjects = [_subject(run.model, name) for name in names]
    for subject in subjects:
        if isinstance(subject.space, Features):
            with warnings.catch_warnings(action="ignore", category=ReconstructionWarning):  # the circuit's run gave it
                prepare_features(run, subject.space)
    _add_parts(run, subjects, without=["edges"])
    run.settings["own_texts"] = True
    return dict(zip(names, _measure(run, subjects, _passages(run, None), label, "effects"), strict=True))


def _subject(model: Model, name: SiteLike) -> Subject:
    if is_feature(name):
        space = Features(model, [name])
        (attached,) = space.parts
        if len(space) > 1 or attached.units[0] == ERROR:
            raise ValueError("describe takes one feature, such as features[123]. An error has no direction of its own.")
        return Subject(space, attached.point, int(attached.units[0]), attached)
    shape, found = shape_of(model), read_site(name)
    if found is None or found.point.kind not in (*NODES, Kind.NEURON):
        raise ValueError(
            f"describe takes one head, MLP or neuron, such as 'a0.h1', 'm0' or 'm0.n5', not {name!r:.80}. For the best "
            "site of some scores, give scores.top(1)[0]. For the residual stream, use logit_lens."
        )
    site = site_of(found, shape)
    return Subject(Nodes(shape, [site], ()), site.point, site.unit)


def _add_parts(run: PairRun, subjects: Sequence[Subject], without: Collection[str] = ()) -> None:
    """Give each subject the parts of its kind, or the reason why the model cannot give one."""
    reader = AttentionReader(run, [subject.point.layer for subject in subjects if subject.kind == "head"])
    makers: dict[str, Callable[[PairRun, Subject], object]] = {
        "effect": Effect,
        "attention": partial(Attention, reader=reader),
        "activation": Activation,
        "tokens": Tokens,
        "edges": lambda run, subject: Neighbours(run, subject.site),
        "contexts": Contexts,
    }
    for subject in subjects:
        for name in PARTS[subject.kind]:
            try:
                if name not in without:
                    subject.parts[name] = makers[name](run, subject)
            except UnsupportedModel as error:
                subject.missing[name] = str(error)


def _measure(
    run: PairRun, subjects: Sequence[Subject], passages: Sequence[Pair], label: str, first_pass: str
) -> list[Description]:
    """Each pass serves all subjects. Its label names its progress bar, and its sums in a checkpoint."""

    def parts_called(*names: str) -> list[Any]:
        return [part for subject in subjects for name, part in subject.parts.items() if name in names]

    by_pair = _by_pair(run, parts_called("effect", "attention", "activation", "tokens"), f"{label}: {first_pass}")
    tables = _extreme_tokens(run, parts_called("tokens"), f"{label}: tokens")
    tables |= {edges: _edge_tables(run, edges, f"{label}: edges") for edges in parts_called("edges")}
    contexts = _contexts(run, parts_called("contexts"), passages, f"{label}: contexts")
    return [_description(run, subject, by_pair, tables, contexts) for subject in subjects]


def _chunks(measures: Iterable[Measure], sizes: Sequence[int]) -> list[Chunk]:
    """Each measure gives so many numbers, which follow those of the one before."""
    ends = accumulate(sizes)
    return [Chunk(range(end - size, end), measure) for measure, size, end in zip(measures, sizes, ends, strict=True)]


def _by_pair(run: PairRun, parts: Sequence[Part], label: str) -> dict[Part, ByPair]:
    """Each part's numbers, from the same plain runs."""
    # The model's own attention holds every head's pattern, which the fused engine's estimate of memory leaves out.
    patterns = 12 * run.engine.shape.n_heads * max(len(pair.clean.tokens) for pair in run.pairs)
    batches = run.batches({point for part in parts for point in part.points}, token_bytes=patterns)
    sizes = [part.size for part in parts]
    means = run.mean(_chunks((part.measure for part in parts), sizes), batches, key=label, label=label, keep_pairs=True)
    return dict(zip(parts, means.values.split(sizes), strict=True))


def _extreme_tokens(run: PairRun, parts: Sequence[Tokens], label: str) -> dict[object, list[Table]]:
    """Each part's tokens of highest and lowest mean. They get a pass of their own, which keeps nothing for a pair."""
    if not parts:
        return {}
    size = parts[0].unembedding.ending.unembedding.weight.shape[1]
    token_bytes = 40 * size // min(len(pair.clean.tokens) for pair in run.pairs)  # for the sums in float64
    points = {point for part in parts for point in part.points}
    run = replace(run, source=Source("zero"))
    batches = run.batches(points, token_bytes=token_bytes)

    def logits(part: Tokens, batch: PairBatch) -> ByPair:
        return batch.checked(part.logits(batch).T)

    chunks = _chunks((partial(logits, part) for part in parts), [size] * len(parts))
    measured = run.mean(chunks, batches, key=label, label=label)
    found: dict[object, list[Table]] = {part: [] for part in parts}
    count = min(_TOKENS, size // 2)
    for index, (part, means) in enumerate(zip(parts, measured.means.split(size), strict=True)):
        order = means.argsort(descending=True, stable=True)
        for end, ids in ("promotes", order[:count]), ("suppresses", order.flip(0)[:count]):
            chosen = PairMeans(count, len(run.pairs))  # only these get an interval
            chosen.put(range(count), measured, (index * size + ids).tolist())
            words = token_labels(run.model.tokenizer, ids.tolist())
            found[part].append(Table(end, words, with_intervals(chosen, run)))
    return found


def _edge_tables(run: PairRun, edges: Neighbours, label: str) -> list[Table]:
    means = with_intervals(edge_scores(run, edges, label), run)
    into, out = slice(edges.incoming), slice(edges.incoming, None)
    return [Table("inputs", edges.names[into], means[into]), Table("outputs", edges.names[out], means[out])]


def _passages(run: PairRun, texts: Iterable[str] | None) -> list[Pair]:
    """The texts in stretches, or else the clean prompts. Each is a pair whose `index` is its place in this list."""
    if texts is None:
        found = [pair.clean for pair in run.pairs]
    elif not shape_of(run.model).causal:
        found = [pair.clean for pair in encode(run.model, Task(checked_texts(texts)))]  # type: ignore[arg-type]
    else:
        given = checked_texts(texts)
        if not all(isinstance(text, str) for text in given):
            raise ValueError("A causal model takes single texts, not pairs. Join each pair into one text.")
        bos, window = run.task.bos and bos_id(run.model.tokenizer) is not None, min(_WINDOW, run.engine.shape.n_ctx)
        whole = [tokens for tokens, _ in Tokenizer(run.model).prompts(given, bos, False)]  # type: ignore[arg-type]
        found = [Encoded(part.tokens, {}) for tokens in whole for part in windows(tokens, bos, window, window)]
    distinct = {prompt.tokens: prompt for prompt in found}.values()
    return [Pair(index, prompt, prompt, (), ()) for index, prompt in enumerate(distinct)]


def _contexts(
    run: PairRun, parts: Sequence[Contexts], passages: Sequence[Pair], label: str
) -> dict[Contexts, dict[str, Any]]:
    if not parts:
        return {}
    # Texts have no answers, so their metric is a stand-in.
    metric = replace(run.metric, name="the activation", value=lambda logits, _: logits[..., 0], reads="next_token")
    run = replace(run, pairs=passages, source=Source("zero"), metric=metric)
    points = {point for part in parts for point in part.subject.space.points}
    widest = max(len(part.subject.attached.dictionary) for part in parts if part.subject.attached)
    chunks = _chunks((part.measure for part in parts), [Contexts.size] * len(parts))
    means = run.mean(chunks, run.batches(points, token_bytes=12 * widest), key=label, label=label, keep_pairs=True)
    measured = means.values.split(Contexts.size)
    return {part: part.fields(passages, values) for part, values in zip(parts, measured, strict=True)}


def _description(
    run: PairRun,
    subject: Subject,
    by_pair: Mapping[Part, ByPair],
    more_tables: Mapping[object, list[Table]],
    contexts: Mapping[Contexts, dict[str, Any]],
) -> Description:
    """One subject's page, from what the passes found for all."""
    parts, shape = subject.parts, run.engine.shape
    measured = {part: by_pair[part] for part in parts.values() if part in by_pair}
    tables = [table for part, values in measured.items() for table in part.tables(values)]
    tables += [table for part in parts.values() for table in more_tables.get(part, ())]
    effects = measured[parts["effect"]]

    settings, fields = {"soft_cap": parts["tokens"].unembedding.cap if "tokens" in parts else None}, {}
    if subject.attached:
        fields = contexts[parts["contexts"]]
        fields["label"] = subject.space.labels.get(subject.name, "")
        fields["link"] = subject.attached.dictionary.link(subject.unit) or ""
    else:
        settings["halfway"] = "edges" in parts and parts["edges"].halfway
        settings["shared_keys"] = subject.kind == "head" and shape.n_kv_heads < shape.n_heads
    return Description(
        site=subject.name,
        parts=tuple(table.part for table in tables for _ in table.names),
        names=tuple(name for table in tables for name in table.names),
        values=torch.cat([table.values for table in tables]),
        ranks=torch.cat([table.values * torch.nan if table.ranks is None else table.ranks for table in tables]),
        per_pair=effects.T.contiguous(),
        examples=_examples(run, effects[0], measured),
        missing=subject.missing,
        orientation=run.orientation,
        **fields,
        **run.provenance(**settings),
    )


def _examples(
    run: PairRun, total: Float[Tensor, " pair"], measured: Mapping[Part, ByPair]
) -> tuple[dict[str, Any], ...]:
    """The pairs of the largest and the smallest absolute total effect, in that order, with their texts and tokens."""
    order = total.abs().argsort(descending=True, stable=True).tolist()
    chosen = order[:_EXAMPLES] + order[_EXAMPLES:][-_EXAMPLES:]
    texts = {"clean": run.task.clean, "corrupt": run.task.corrupt, "answer": run.task.answers}
    columns: dict[str, list[Any]] = {"pair": chosen}
    columns |= {name: [str(column[index]) for index in chosen] for name, column in texts.items() if column}
    for part, values in measured.items():
        for name, ids in zip(part.labels, values[len(values) - len(part.labels) :], strict=True):
            columns[name] = token_labels(run.model.tokenizer, ids[chosen].long().tolist())
    return tuple(dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
