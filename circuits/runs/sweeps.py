"""Average a method's scores over the pairs of a run: any scores, exact patches, or first-order estimates."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuits.results import Scores
from circuits.results.statistics import PairMeans
from circuits.runs.batch import PairBatch
from circuits.runs.batching import Batches, batches_of, cut, gradient_batches, in_order
from circuits.runs.features import ActiveSweep
from circuits.runs.map_reduce import Advance, map_reduce
from circuits.runs.provenance import provenance, resume
from circuits.runs.run import Run
from circuits.tasks.encoding import Pair
from circuits.tasks.texts import digest
from interventions.batching import batched
from interventions.devices import upload
from interventions.layers import widen
from interventions.positions import PositionSet
from interventions.spaces import Features, Group, Scored, Space


class Estimates(NamedTuple):
    """First-order effects, and the metric in each run at which a gradient was taken."""

    effects: Float[Tensor, "n member"]
    readouts: Float[Tensor, "run pair"]


# An estimator gets a batch, and rows of weights that each sum some of its packed tokens. It estimates each such sum.
Estimator = Callable[[PairBatch, Float[Tensor, "n token"]], Estimates]
Values = Iterable[tuple[list[int] | slice, Float[Tensor, "name pair"]]]


class Chunk(NamedTuple):
    """Some of a result's scores, which are saved together once they are known for a batch.

    Attributes:
        names: Where these scores are in the result.
        measure: Yields indices into `names`, with the values there for each pair of a batch.
        costs: The relative time that each score takes.
        finish: Makes float64 scores on the CPU of all that `measure` yielded. This lets it leave them on the device.
    """

    names: Sequence[int]
    measure: Callable[[PairBatch], Values]
    costs: Sequence[int] | int = 1
    finish: Callable[[PairBatch, Tensor], Tensor] = lambda batch, values: values


def score_members(
    run: Run,
    space: Space,
    method: str,
    score: Callable[[PairBatch], Float[Tensor, "member pair"]],
    *,
    gradients: bool = False,
    importance: bool = False,
    **settings: object,
) -> Scores:
    """Make a method of a function that scores every member of `space` on one batch, at that batch's positions.

    Args:
        gradients: Whether `score` takes any, for which the batches must be smaller.
        importance: Whether the scores only rank the members. Otherwise they have the sign of `circuits.patch`.
        settings: The method's own arguments. The result records them, and a checkpoint refuses others.
    """
    run = resume(run, method, gradients=gradients, corrected=lambda: False, over=space.over, **settings)
    batches = gradient_batches(run, space) if gradients else batches_of(run, space.points, space.token_bytes)

    def measure(where: PositionSet, batch: PairBatch) -> Values:
        batch = batch.at(where)
        yield slice(None), batch.checked(score(batch))

    count = len(run.position_sets)
    chunks = [
        Chunk(range(column, len(space) * count, count), partial(measure, where))
        for column, where in enumerate(run.position_sets)
    ]
    return scores_of(run, space, mean_over_pairs(batches, chunks, method, method), method, settings, importance)


def scores_of(
    run: Run, space: Space, means: PairMeans, method: str, settings: dict[str, Any], importance: bool = False
) -> Scores:
    """The result of a method that has a mean for each member of `space` at each of the run's position sets."""
    fields = {**Scores.scope(space), **means.fields(), **provenance(run, method, **settings)}
    orientation = 1 if importance else run.orientation
    return Scores(score_names(run, space.names), orientation=orientation, importance=importance, **fields)


def score_names(run: Run, members: Iterable[str]) -> tuple[str, ...]:
    if [where.label for where in run.position_sets] == [None]:
        return tuple(members)
    return tuple(where.name(member) for member in members for where in run.position_sets)


@torch.no_grad()
def mean_over_pairs(
    batches: Batches, chunks: Sequence[Chunk], key: object, label: str, keep_pairs: bool = False
) -> PairMeans:
    """Measure every chunk on every pair.

    Args:
        key: Tells these means from any others in the run's checkpoint.
        keep_pairs: Keep each pair's own values, however many they are.
    """
    run = batches.run
    pairs, checkpoint = in_order(run.pairs), run.checkpoint
    means = PairMeans(sum(len(chunk.names) for chunk in chunks), len(pairs), keep_pairs)
    done = torch.zeros(len(chunks), len(pairs), dtype=torch.bool, device="cpu")
    prefix = checkpoint.path and digest(key, [pair.index for pair in pairs])  # the task's hash ignores the order
    parts = {"done": done, "sums": means.sums, "pairs": means.per_pair}
    state = {f"{prefix} {name}": tensor for name, tensor in parts.items() if tensor is not None}
    for name in state.keys() & checkpoint.state.keys():
        state[name].copy_(checkpoint.state[name])
    costs = [np.broadcast_to(chunk.costs, len(chunk.names)) for chunk in chunks]
    left = np.array([cost.sum() for cost in costs]) @ ~done.numpy()

    def work(some: Sequence[Pair], advance: Advance) -> Iterator[tuple[int, list[int], PairMeans]]:
        batch, indices = batches.of(some), np.array([pair.index for pair in some])
        for number, chunk in enumerate(chunks):
            new: Bool[np.ndarray, " pair"] = ~done.numpy()[number, indices]
            if new.any():
                order, found = [], []
                for names, part in chunk.measure(batch):
                    order.append(np.arange(len(chunk.names))[names])
                    found.append(part)
                    advance(int(new.sum() * costs[number][names].sum()))
                values = means.sums.new_empty(len(chunk.names), len(some))
                values[np.concatenate(order)] = chunk.finish(batch, torch.cat(found))
                yield number, indices[new].tolist(), PairMeans.of(values[:, new], keep_pairs)

    def add(part: tuple[int, list[int], PairMeans]) -> None:
        number, indices, found = part
        means.add(chunks[number].names, indices, found)
        done[number, indices] = True

    map_reduce(
        [pair for pair in pairs if not done.numpy()[:, pair.index].all()],
        work,
        add,
        lambda: {name: tensor.clone() for name, tensor in state.items()},
        batches=partial(cut, run, batches.cost),
        cost=lambda pair: left[pair.index],
        budget=run.engine.budget,
        checkpoint=checkpoint,
        label=run.label(label),
    )
    return means


def in_chunks(space: Space, groups: Sequence[Group]) -> Iterator[list[int]]:
    """Indices into `groups`, in forward order, a few hundred at a time."""
    order = sorted(range(len(groups)), key=lambda index: space.start(groups[index]))
    return batched(order, max(256, len(groups) // 64))


def sweep(
    batches: Batches,
    space: Space,
    groups: Sequence[Group],
    sets: Sequence[PositionSet],
    label: str,
    from_clean: bool = False,
) -> PairMeans:
    """The exact effect of patching each group of members, at each set of positions."""
    engine = batches.run.engine
    active = ActiveSweep(engine, space) if isinstance(space, Features) else None

    def patched(where: PositionSet, some: Sequence[Group], batch: PairBatch) -> Values:
        if active is not None:
            return active(batch.at(where), some)
        return space.sweep(engine, batch.at(where), batch.readout, some)

    def effects(where: PositionSet, batch: PairBatch, values: Tensor) -> Tensor:
        return batch.at(where).effects(values, batch.value(batch.context.clean) if from_clean else None)

    chunks = []
    for indices in in_chunks(space, groups):
        some = [groups[index] for index in indices]
        costs = [engine.cost(space.start(group)) for group in some]
        for column, where in enumerate(sets):
            names = [index * len(sets) + column for index in indices]
            chunks.append(Chunk(names, partial(patched, where, some), costs, partial(effects, where)))
    key = [list(group) for group in groups], [where.label for where in sets]
    return mean_over_pairs(batches, chunks, key, label)


def estimate(
    batches: Batches, space: Scored, estimator: Estimator, label: str, report: Callable[[Tensor], Tensor]
) -> PairMeans:
    """The estimated effect of each member at each position set. `report` makes a score of a change in the metric."""
    engine, sets = batches.run.engine, batches.run.position_sets

    def estimates(batch: PairBatch) -> Values:
        together, apart = batch.at(*sets), [batch.at(where) for where in sets]
        packed, pairs = together.packed, len(batch.pairs)
        of_pair = torch.arange(pairs, device=engine.device)[:, None] == upload(batch.owner, engine.device)[packed.row]
        acting = upload([each.effective() for each in apart], engine.device)[:, packed.row, packed.pos]
        effects, readouts = estimator(together, widen((of_pair & acting[:, None]).flatten(0, 1).to(engine.dtype)))
        found = torch.cat([batch.unpatched[None], readouts, report(effects).T.reshape(-1, pairs)]).cpu().double()
        batch.finite(found[: 1 + len(readouts)])  # a metric that is not a number can still have a finite gradient
        scores = found[1 + len(readouts) :].unflatten(0, (-1, len(sets)))
        yield slice(None), torch.stack([each.checked(scores[:, n]) for n, each in enumerate(apart)], 1).flatten(0, 1)

    return mean_over_pairs(batches, [Chunk(range(len(space) * len(sets)), estimates)], "estimates", label)
