"""A batch of pairs, with the plain runs that every intervention on it starts from."""

from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits import metrics
from circuits.tasks.answers import Answers
from circuits.tasks.encoding import Encoded, Pair, rows_of
from interventions.core import sources
from interventions.core.gates import Activations, CachedBatch, Readout
from interventions.core.masks import KNOCKOUT
from interventions.core.positions import PositionSet, position_set
from interventions.core.rows import Rows, Tokens, common_prefix, filled_out, padded
from interventions.core.sites import Kind, Point, patterns_among
from interventions.engines.fused.engine import FusedEngine
from interventions.model import has_user_hooks
from interventions.model.anatomy.outline import earliest_keys
from interventions.tensors.devices import upload

if TYPE_CHECKING:
    from circuits.runs.pairs import PairRun

SOURCES = ("corrupt", *sources.ABLATIONS)


@dataclass(frozen=True)
class Source:
    """One of `SOURCES`, or a knockout such as `"without:subject"`.

    Means are over the clean prompts of `reference`, and `means` keeps those that are known.
    """

    name: str
    reference: Sequence[Pair] = ()
    means: dict[Point, Tensor] = field(default_factory=dict)
    plain_logits: dict[Tokens, Tensor] = field(default_factory=dict)  # kept by `prepare_without_cache`

    @property
    def is_mean(self) -> bool:
        return self.name in ("mean", "position_mean")

    @property
    def keys(self) -> str | None:
        """The positions that a knockout hides."""
        return self.name.removeprefix(KNOCKOUT) if self.name.startswith(KNOCKOUT) else None

    def hidden(self, prompt: Encoded) -> list[int]:
        """Where those are in a prompt."""
        return position_set(self.keys, len(prompt.tokens), prompt.slots).within(len(prompt.tokens), prompt.slots)

    @cached_property
    def width(self) -> int:
        """How many positions have a mean of their own."""
        return max(len(pair.clean.tokens) for pair in self.reference) if self.name == "position_mean" else 0

    @property
    def is_its_own_mean(self) -> bool:
        """Whether the means equal the very activations that they would replace, so that any effect is rounding."""
        prompts = {pair.clean.tokens for pair in self.reference}
        if not self.is_mean or len(prompts) > 1:
            return False
        return self.name == "position_mean" or len(prompts.pop()) == 1


@dataclass(frozen=True, kw_only=True)
class PairBatch(CachedBatch):
    """Some pairs, ready for an engine. A pair takes several rows if its answers need several teacher-forced runs."""

    pairs: Sequence[Pair]
    prompts: Sequence[Encoded]  # the prompt of each row
    owner: Int[np.ndarray, " row"]  # the pair that each row belongs to
    metric: metrics.Metric
    context: metrics.Batch  # what the metric knows besides the logits
    unpatched: Float[Tensor, " pair"]  # the metric's value without any intervention
    corrupt_logits: Float[Tensor, "read n"] | None
    other: "_OtherRun | None" = None  # the run that the source is taken from, unless that is an ablation

    @property
    def readout(self) -> Readout:
        """Asks an engine for the metric's value on each pair."""
        ids = self.context.scoring.ids
        return Readout(ids, lambda logits: self.metric.value(logits, self.context), self.owner, self.unpatched)

    @property
    def slots(self) -> Sequence[Mapping[str, range]]:
        return [prompt.slots for prompt in self.prompts]

    @torch.no_grad()
    def value(self, logits: Float[Tensor, "read n"], side: str | None = None) -> Float[Tensor, " pair"]:
        """The metric of some logits. Say if they are of another `side` than the prompts that are run."""
        return self.metric.value(logits[None], replace(self.context, side=side) if side else self.context)[0]

    def at(self, *sets: PositionSet) -> Self:
        """The batch in which gates act at these positions alone. A slot's first token gets the source's first."""
        masks = [each.mask(self.rows, self.slots) for each in sets]
        batch, ends = self.only(np.any(masks, 0)), [end for each in sets for end in each.ends]
        if self.other is None or not ends:
            return batch
        aligned = self.other.aligned(ends)
        for each, mask in zip(sets, masks, strict=True):
            for row in (mask & (self.other.aligned(each.ends) != aligned)).nonzero()[0]:
                raise ValueError(
                    f"pair {self.pairs[self.owner[row]].index}: {each.label} shares a token with another of the "
                    "positions, but takes it from another token of the source. Score them in separate calls."
                )
        if np.array_equal(aligned, self.other.aligned()):
            return batch
        source, differs = self.other.source(ends)
        return replace(batch, source=source, differs=differs)

    def pairs_with(self, mask: Bool[np.ndarray, "row pos"]) -> Bool[np.ndarray, " pair"]:
        """Which pairs have a token in `mask`."""
        return np.bincount(self.owner[mask.any(1)], minlength=len(self.pairs)) > 0

    def effects(
        self, values: Float[Tensor, "variant pair"], baseline: Float[Tensor, " pair"] | None = None
    ) -> Float[Tensor, "variant pair"]:
        """The change in the metric from `baseline`, which is by default the unpatched run. This waits for the device.

        It is exactly 0 for a pair whose source equals its run at the batch's positions.
        """
        known = torch.stack([self.unpatched, self.unpatched if baseline is None else baseline])
        unpatched, start, values = torch.cat([known, values]).cpu().double().split([1, 1, len(values)])
        values = torch.where(torch.from_numpy(self.pairs_with(self.effective())), values, unpatched)
        return self.checked(self.metric.change(values - start))

    def checked(self, values: Float[Tensor, "... pair"]) -> Float[Tensor, "... pair"]:
        """Finite values in float64 on the CPU, with NaN for a pair that has none of the batch's positions."""
        absent = torch.from_numpy(~self.pairs_with(self.where))
        return self.finite(values.cpu().double()).masked_fill(absent, torch.nan)

    def finite(self, values: Float[Tensor, "... pair"]) -> Float[Tensor, "... pair"]:
        """Return the values, or raise an error that names a pair whose value is not a number."""
        for *_, index in (~values.isfinite()).nonzero()[:1].tolist():
            raise FloatingPointError(
                f"pair {self.pairs[index].index}: {self.metric.name} is not finite. If the model is in half "
                "precision, load it in float32; otherwise check the metric and the weights."
            )
        return values


@dataclass(frozen=True)
class _OtherRun:
    """The recorded run of a batch's source prompts. For each row: the prompt that is run, its source, forced tokens."""

    run: "PairRun"
    cache: Activations
    prompts: Sequence[Encoded]
    others: Sequence[Encoded]
    forced: Sequence[Tokens]

    def aligned(self, ends: Sequence[str] = ()) -> Int[np.ndarray, "row pos"]:
        return _aligned(self.run, self.prompts, self.others, self.forced, ends)[0]

    def source(self, ends: Sequence[str] = ()) -> tuple[Activations, Int[np.ndarray, " row"]]:
        """Its activations at the tokens of the run, and the first position of each row that can differ."""
        aligned, differs = _aligned(self.run, self.prompts, self.others, self.forced, ends)
        source = self.cache.reindexed(self.cache.index.gather(1, upload(aligned, self.run.engine.device)))
        if not source.has_patterns:
            return source, differs
        # A pattern's queries are aligned now. Each key goes to the token that it would be patched from, the other way.
        keys = list(map(_alignment, self.others, self.prompts, self.forced))
        unmoved = np.array([common_prefix(row, range(len(row))) for row in keys])
        width = source.values[patterns_among(source.values)[0]].shape[-1]
        moved = source.with_patterns(partial(_moved, self.run, padded(keys, self.run.engine.device, width)))
        return moved, np.minimum(differs, unmoved)


def prepare(
    run: "PairRun", pairs: Sequence[Pair], points: Collection[Point], taps: Collection[Point] = ()
) -> PairBatch:
    """Run these pairs plainly, and cache their own and their source's activations at `points`.

    With `taps`, the batch serves only for the gradient of its unpatched run at those points. The fused engine then
    makes that run once, for the activations and for the gradient.
    """
    engine = run.engine
    answers = Answers(pairs, run.metric.reads, run.task.reduce, engine.device)
    prompts, others, forced = _by_row(run, answers)
    rows, ids = rows_of(prompts, engine.device, forced), answers.ids
    taping = engine if taps and isinstance(engine, FusedEngine) and engine.can_tape else None

    if run.source.name != "corrupt":
        source, differs = _ablation(run, prompts, rows, points), np.zeros_like(rows.last)
        other, other_logits = None, None
        base, logits = (source, None) if taping else engine.record(rows, points, ids)
    elif taping:
        cache, other_logits = engine.record(rows_of(others, engine.device, forced), points, ids)
        other = _OtherRun(run, cache, prompts, others, forced)
        source, differs = other.source()
        base = source
    else:  # both prompts of each pair go in one run, which computes a shared prefix only once
        both = rows_of(prompts + others, engine.device, forced * 2)
        cache, logits = engine.record(both, points, None if ids is None else ids.repeat(2, 1))
        logits, other_logits = logits.chunk(2)
        ours, theirs = cache.index.chunk(2)
        base = cache.reindexed(ours[:, : len(rows.positions)])
        other = _OtherRun(run, cache.reindexed(theirs), prompts, others, forced)
        source, differs = other.source()
    if patterns_among(points) and not taping:  # a run that also had the source prompts may be wider than these rows
        base = base.with_patterns(lambda point, pattern: pattern[..., : len(rows.positions)])
    cached = CachedBatch(rows, base, source, differs, rows.filled)
    if taping:
        cached = taping.taped(cached, points, taps, ids)
        assert cached.tape is not None
        logits = cached.tape.logits[0].detach()
    assert logits is not None
    batch = _pair_batch(run, cached, answers, logits, other_logits)
    return replace(batch, other=other) if any(each.ends for each in run.position_sets) else batch


def prepare_without_cache(run: "PairRun", pairs: Sequence[Pair], points: Collection[Point]) -> PairBatch:
    """A batch for ablations that recompute every token. Of the plain run they need only the logits, which are kept."""
    engine, prompts = run.engine, [pair.clean for pair in pairs]
    found = {}
    if new := [prompt for prompt in prompts if prompt.tokens not in run.source.plain_logits]:
        _, logits = engine.record(rows_of(new, engine.device), (), None)
        found = {prompt.tokens: row for prompt, row in zip(new, logits, strict=True)}
        if len(run.source.plain_logits) * logits[0].nbytes < engine.budget.to_keep:
            run.source.plain_logits.update(found)
    logits = torch.stack([ChainMap(found, run.source.plain_logits)[prompt.tokens] for prompt in prompts])
    rows = rows_of(prompts, engine.device)
    source = _ablation(run, prompts, rows, points)
    cached = CachedBatch(rows, engine.begin(rows), source, np.zeros_like(rows.last), rows.filled)
    return _pair_batch(run, cached, Answers(pairs, run.metric.reads, run.task.reduce, engine.device), logits, None)


def static_shape(run: "PairRun") -> tuple[int, int]:
    """The most tokens in a row of any batch, and the most of them that an intervention at `run.where` recomputes."""
    cpu = torch.device("cpu")
    prompts, others, forced = _by_row(run, Answers(run.pairs, run.metric.reads, run.task.reduce, cpu))
    rows, nothing = rows_of(prompts, cpu, forced), Activations({}, torch.empty(0, device=cpu))
    differs = np.zeros_like(rows.last)
    if run.source.name == "corrupt":
        _, differs = _aligned(run, prompts, others, forced, run.where.ends)
    where = run.where.mask(rows, [prompt.slots for prompt in prompts])
    return len(rows.positions), int((rows.lengths - CachedBatch(rows, nothing, nothing, differs, where).start).max())


def _by_row(run: "PairRun", answers: Answers) -> tuple[tuple[Encoded, ...], tuple[Encoded, ...], tuple[Tokens, ...]]:
    """For each row of a batch: the prompt that is run, its source prompt, and its teacher-forced tokens."""
    owners, forced = zip(*answers.rows, strict=True)
    prompts, others = zip(*(run.sides(answers.pairs[owner]) for owner in owners), strict=True)
    return prompts, others, forced


@torch.no_grad()
def _pair_batch(
    run: "PairRun", cached: CachedBatch, answers: Answers, logits: Tensor, other: Tensor | None
) -> PairBatch:
    """`logits` are those of the prompts that are run, and `other` those of their source prompts."""
    clean, corrupt = (other, logits) if run.denoises and other is not None else (logits, other)
    indices = [pair.index for pair in answers.pairs]
    context = metrics.Batch(indices, answers, logits, clean, "corrupt" if run.denoises else "clean")
    return PairBatch(
        **{each.name: getattr(cached, each.name) for each in fields(cached)},
        pairs=answers.pairs,
        prompts=_by_row(run, answers)[0],
        owner=np.array([owner for owner, _ in answers.rows]),
        metric=run.metric,
        context=context,
        unpatched=run.metric.value(logits[None], context)[0],
        corrupt_logits=corrupt,
    )


def _knockout(run: "PairRun", prompts: Sequence[Encoded], rows: Rows, points: Collection[Point]) -> Activations:
    """Masks that hide the source's keys from every query. Other points are read but never gated, and get zeros."""
    seen = np.ones(rows.filled.shape)
    for row, prompt in zip(seen, prompts, strict=True):
        row[run.source.hidden(prompt)] = 0
    shape, mask = run.engine.shape, upload(seen, run.engine.device, run.engine.dtype)[:, None, None]
    masks = {p: mask.expand(*seen.shape, shape.axes(p)[0], -1) for p in points if p.kind is Kind.MASK}
    return replace(sources.zeros(shape, rows, set(points) - masks.keys(), mask.dtype), by_row=masks)


def _ablation(run: "PairRun", prompts: Sequence[Encoded], rows: Rows, points: Collection[Point]) -> Activations:
    if run.source.keys is not None:
        return _knockout(run, prompts, rows, points)
    if run.source.name == "zero":
        return sources.zeros(run.engine.shape, rows, points, run.engine.dtype)
    wanted = {point: mean for point, mean in run.source.means.items() if point in points}
    means = Activations(wanted, sources.mean_index(rows, run.source.width))
    if not means.has_patterns:
        return means
    # Each forced token of an answer is the last token so far, and so takes the last tokens' mean pattern.
    of_patterns = means.reindexed(means.index.clamp(max=run.source.width - 1))
    keys = sources.keys_of_mean(upload(rows.lengths, run.engine.device), run.source.width)
    return of_patterns.with_patterns(partial(_moved, run, keys)).reindexed(means.index)


def _moved(
    run: "PairRun", keys: Int[Tensor, "row old_key"], point: Point, pattern: Float[Tensor, "row pos head old_key"]
) -> Float[Tensor, "row pos head pos"]:
    """A pattern with its attention moved to `keys`, or to the query itself where it could not see those."""
    queries = torch.arange(pattern.shape[1], device=keys.device)[None]
    earliest = earliest_keys(run.model, point.layer, queries)
    visible = sources.within_sight(keys[:, None], queries, earliest, run.engine.shape.causal)
    return sources.rekeyed(pattern, visible, pattern.shape[1])


def _alignment(prompt: Encoded, other: Encoded, forced: Tokens, ends: Sequence[str] = ()) -> list[int]:
    """For each token of a prompt and then each forced one, its position in the other prompt's row."""
    return prompt.aligned_to(other, ends) + [len(other.tokens) + n for n in range(len(forced))]


def _aligned(
    run: "PairRun", prompts: Sequence[Encoded], others: Sequence[Encoded], forced: Sequence[Tokens], ends: Sequence[str]
) -> tuple[Int[np.ndarray, "row pos"], Int[np.ndarray, " row"]]:
    """For each token, the position in its source that patches it. For each row, the first position that can differ."""
    shape = run.engine.shape
    # A rotary embedding may depend on a prompt's length. A hook of the user's may count from its end, or from a slot's.
    hooked = has_user_hooks(run.model)
    aligned, differs = [], []
    for prompt, other, more in zip(prompts, others, forced, strict=True):
        aligned.append(_alignment(prompt, other, more, ends))
        shared = common_prefix(prompt.tokens + more, other.tokens + more)
        shared = min(shared, common_prefix(aligned[-1], range(shared)))
        if noise := prompt.noise or other.noise:
            shared = min(shared, noise.positions[0] * shape.causal)
        if (shape.by_length or hooked) and len(prompt.tokens) != len(other.tokens):
            shared = 0
        if (hooked and prompt.slots != other.slots) or (not shape.causal and prompt.tokens != other.tokens):
            shared = 0
        differs.append(shared)
    return filled_out(aligned), np.array(differs)
