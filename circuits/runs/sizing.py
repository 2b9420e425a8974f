"""Cut a run's pairs into batches that fit in memory, and keep those that will be needed again."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from circuits import processes
from circuits.runs.batch import PairBatch, prepare, prepare_without_cache, static_shape
from circuits.tasks.answers import forced_for
from circuits.tasks.encoding import Pair, rows_of
from interventions.core import sources
from interventions.core.sites import Kind, Point, Site, patterns_among
from interventions.engines.fused.compiled import with_static_shapes
from interventions.spaces import Space
from interventions.tensors import memory
from interventions.tensors.memory import batched

if TYPE_CHECKING:
    from circuits.runs.pairs import PairRun

T = TypeVar("T")
Bytes = Callable[[Pair], int]

_CPU_PAIRS = 64  # a larger batch is no faster on a CPU


class Batches:
    """The batches of a run, which can be gone through many times. As many as fit in `room` bytes are prepared once."""

    def __init__(self, run: "PairRun", cost: Bytes, make: Callable[[Sequence[Pair]], PairBatch], room: float) -> None:
        self.run, self.cost, self._make, self._room = run, cost, make, room
        self._kept: dict[tuple[int, ...], PairBatch] = {}
        self._halvings = run.engine.budget.halvings

    def of(self, pairs: Sequence[Pair]) -> PairBatch:
        if self.run.engine.budget.halvings > self._halvings:  # memory has run out, so nothing more is kept
            self._kept, self._room = {}, 0
        key = tuple(pair.index for pair in pairs)
        if key in self._kept:
            return self._kept[key]
        batch = self._make(pairs)
        cached = [*batch.base.values.values(), *batch.base.restart.values()]
        cached += [*batch.base.by_row.values(), *batch.source.by_row.values()]
        if batch.span is not None:  # its source is then a copy of its own
            cached += batch.source.values.values()
        # The logits are held for both prompts, and KL adds the clean ones' probabilities and their logarithms.
        size = sum(values.nbytes for values in cached) + 4 * batch.context.unpatched.nbytes
        size += int(batch.rows.filled.sum()) * self.run.engine.noted_bytes
        if size <= self._room:
            self._kept[key] = batch
            self._room -= size
        return batch

    def map(self, work: Callable[[PairBatch], T], pairs: Sequence[Pair] | None = None) -> Iterator[T]:
        """Apply `work` to this process's share of the run's pairs, or of one batch of `pairs`."""
        own = processes.share(in_order(self.run.pairs) if pairs is None else pairs)
        groups = cut(self.run, self.cost, own) if pairs is None else [own]
        return self.run.engine.budget.each(groups, lambda some: [work(self.of(some))])

    def total(self, work: Callable[[PairBatch], Tensor], pairs: Sequence[Pair] | None = None) -> Tensor:
        """The sum of `map` over all processes. One alone leaves it on the device; several add it up on the CPU."""
        terms = self.map(work, pairs)
        return processes.total(terms if processes.count() == 1 else (term.cpu().double() for term in terms))


def batches_for(
    run: "PairRun",
    space: Space,
    points: Collection[Point],
    token_bytes: int,
    gradients: bool,
    one_pass: bool,
    reuse: bool,
) -> Batches:
    """What `PairRun.batches` gives."""
    points = {*space.points, *points}
    if gradients:
        pair_bytes = space.member_bytes * len(space) * len(run.position_sets)
        cost = bytes_of_a_pair(run, points, token_bytes + space.token_bytes // 2, pair_bytes, backward=True)
    else:
        cost = bytes_of_a_pair(run, points, token_bytes + space.token_bytes)
    take_means(run, points)
    make = partial(prepare, run, points=points, taps=space.taps if one_pass else ())
    return Batches(run, cost, make, run.engine.budget.bytes * reuse)


def training_batches(run: "PairRun", recomputes_all: bool, static: bool) -> Batches:
    """Batches for the steps of training, of which many are kept for further epochs.

    `recomputes_all` promises that sites are gated at every position, from the first layer on. Under an ablation no
    activation of the plain run is then of use, so only its logits are kept, for all batches and seeds.
    With `static`, all batches of as many rows have the same shapes.
    """
    space = run.space
    if static and (patterns := patterns_among(space.points)):
        raise ValueError(f"compile=True cannot gate attention patterns such as {Site(patterns[0])}. Leave compile out.")
    cost = bytes_of_a_pair(run, space.points, space.token_bytes // 2, backward=True)
    take_means(run, space.points)
    uncached = recomputes_all and run.source.name != "corrupt" and run.reads_next_token
    shape = static_shape(run) if static else None

    def make(pairs: Sequence[Pair]) -> PairBatch:
        batch = (prepare_without_cache if uncached else prepare)(run, pairs, points=space.points).at(run.where)
        return batch if shape is None else with_static_shapes(batch, *shape)

    return Batches(run, cost, make, 0 if uncached else run.engine.budget.to_keep)


def in_order(pairs: Iterable[Pair]) -> list[Pair]:
    """Sort pairs by length and then by their tokens, so that the order of the task does not change the batches."""
    return sorted(
        pairs, key=lambda p: (len(p.clean.tokens), p.clean.tokens, p.corrupt.seed, p.answers, p.wrong_answers)
    )


def cut(run: "PairRun", cost: Bytes, pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    """Group pairs by the user's `batch_size`, or else by the memory budget."""
    if run.options["batch_size"] is not None:
        return batched(pairs, run.options["batch_size"])
    size = _CPU_PAIRS if run.engine.device.type == "cpu" else None
    return batched(pairs, size, cost=lambda pair, _: cost(pair), max_cost=run.engine.budget.bytes)


def take_means(run: "PairRun", points: Collection[Point]) -> None:
    """Add the means at these points to the run's source, if it is a mean and does not have them yet."""
    engine, source = run.engine, run.source
    sources.check_ablation(source.name, points)
    new = sorted(point for point in points if point not in source.means)
    if not source.is_mean or not new:
        return

    def sums(pairs: Sequence[Pair]) -> list[Float[Tensor, "mean 1+number"]]:
        rows = rows_of([pair.clean for pair in pairs], engine.device)
        cache, _ = engine.record(rows, new, torch.zeros_like(rows.tokens[:, :1]))
        positions, parts = sources.mean_index(rows, source.width), []
        for point in new:
            values = cache.padded(point)
            if point.kind is Kind.PATTERN:
                values = sources.keyed_by_mean(values, positions, source.width)
            parts.append(sources.summed_by_position(values[rows.real], positions[rows.real], source.width))
        return [torch.cat([parts[0][:, :1], *(part[:, 1:] for part in parts)], 1).cpu()]

    token_bytes = engine.token_bytes(new) + source.width * engine.key_bytes(new, False) * bool(patterns_among(new))
    own = processes.share(in_order(source.reference))
    total = processes.total(engine.budget.each(cut(run, lambda p: len(p.clean.tokens) * token_bytes, own), sums))
    means = sources.averaged(total).to(engine.device, engine.dtype)
    sizes = [engine.numbers([point], keys=source.width) for point in new]
    for point, mean in zip(new, means.split(sizes, 1), strict=True):
        source.means[point] = mean.unflatten(1, engine.shape.axes(point))


def bytes_of_a_pair(
    run: "PairRun", points: Collection[Point], token_bytes: int, pair_bytes: int = 0, backward: bool = False
) -> Bytes:
    """A function that estimates the memory of a pair. If the largest pair alone would not fit, this raises."""
    engine, shape, reads = run.engine, run.engine.shape, run.metric.reads
    token_bytes += (2 if run.source.name == "corrupt" else 1) * engine.token_bytes(points)
    if backward:
        token_bytes += shape.n_layers * (8 * shape.d_model + 2 * shape.d_mlp) * engine.dtype.itemsize
    key_bytes = engine.key_bytes(points, backward)

    def cost(pair: Pair) -> int:
        length = max(len(pair.clean.tokens), len(pair.corrupt.tokens))
        forced = [tokens for tokens in forced_for(pair, reads) if tokens]
        forced_reads = sum(len(tokens) + 1 for tokens in forced)
        tokens = length * max(len(forced), 1) + forced_reads
        logits = max(reads not in ("answers", "site"), forced_reads) * shape.d_vocab
        return tokens * (token_bytes + length * key_bytes) + 8 * logits + pair_bytes

    largest = max(run.pairs, key=cost)
    what = f"Pair {largest.index}, of {len(largest.clean.tokens):,} tokens,"
    memory.require(cost(largest), engine.device, what, "Shorten it, or choose fewer sites or positions.")
    return cost
