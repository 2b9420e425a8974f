"""Patch a small batch at several sets of positions in one run, each in its own copy of the rows.

One prompt has so few tokens that a product with a weight spends much of its time reading the weight. The copies fill
those products out. They share the batch's recorded activations, so they take next to no memory.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.runs.batch import PairBatch
from circuits.runs.pairs import PairRun
from interventions.core.gates import Activations, CachedBatch, Readout
from interventions.core.positions import PositionSet
from interventions.core.sites import Kind, Point
from interventions.core.slots import KnownSlots
from interventions.engines.fused.engine import FusedEngine
from interventions.spaces import Group, Nodes

_TOKENS = 256  # in all the copies of the rows. With more, attention loses to padding what the products gain.
_INPUT = Point(0, Kind.RESIDUAL)


class Stacker:
    """The metric when each of some `groups` is patched. It is asked for one of the `sets` after another."""

    def __init__(self, run: PairRun, groups: Sequence[Group], sets: Sequence[PositionSet]) -> None:
        self.run, self.groups, self.sets = run, groups, sets
        self._pairs: list[int] = []  # those of the latest batch
        self._ready: dict[int, Float[Tensor, "group pair"]] = {}

    def __call__(self, batch: PairBatch, column: int) -> Float[Tensor, "group pair"]:
        if batch.context.pairs != self._pairs or column not in self._ready:
            # The stacks are fixed, so that a run that resumes rounds alike. The last positions need a full one most.
            size = self._copies(batch)
            stop = column + 1 + (len(self.sets) - 1 - column) % size
            columns = range(max(stop - size, 0), stop)
            self._pairs, self._ready = batch.context.pairs, self._patched(batch, columns)
        return self._ready.pop(column)

    def _copies(self, batch: PairBatch) -> int:
        engine = self.run.engine
        if not isinstance(engine, FusedEngine) or engine.carried.points or not isinstance(self.run.space, Nodes):
            return 1
        if batch.source.has_patterns:  # each copy would need its own
            return 1
        return max(1, engine.budget.scaled(_TOKENS) // batch.rows.tokens.numel())

    def _patched(self, batch: PairBatch, columns: range) -> dict[int, Float[Tensor, "group pair"]]:
        """A patch changes nothing before the first corrupt token, and at the input nothing but the corrupt tokens."""
        found = {column: batch.unpatched.repeat(len(self.groups), 1) for column in columns}
        narrowed = {column: batch.at(self.sets[column]) for column in columns}
        changing = [column for column in columns if narrowed[column].effective().any()]
        parts = [(list(range(len(self.groups))), changing)]
        if self._starts_with_the_input():
            corrupt = [column for column in changing if _has_other_inputs(narrowed[column])]
            if corrupt != changing:
                parts = [([0], corrupt), (list(range(1, len(self.groups))), changing)]
        for groups, some in parts:
            if groups and some:
                together, readout = _stacked([narrowed[column] for column in some])
                values = self.run.patched(together, [self.groups[group] for group in groups], readout)
                for column, own in zip(some, values.chunk(len(some), 1), strict=True):
                    found[column][groups[0] : groups[-1] + 1] = own
        return found

    def _starts_with_the_input(self) -> bool:
        """Whether the first group is the input alone. On a GPU it is not worth waiting to learn where that differs."""
        space = self.run.space
        if type(space) is not Nodes or self.run.engine.device.type != "cpu":
            return False
        return all(space.sites[member].point == _INPUT for member in self.groups[0])


def _has_other_inputs(batch: PairBatch) -> bool:
    return not torch.equal(*(cache.padded(_INPUT)[batch.gated] for cache in (batch.base, batch.source)))


def _stacked(copies: Sequence[PairBatch]) -> tuple[CachedBatch, Readout]:
    """One batch of these copies, and a readout that has each copy's pairs in turn."""
    first, count = copies[0], len(copies)
    rows, readout = first.rows, first.readout
    if count == 1:
        return first, readout

    def joined(caches: Sequence[Activations]) -> Activations:
        return caches[0].reindexed(torch.cat([cache.index for cache in caches]))

    def score(logits: Float[Tensor, "variant copy*read n"]) -> Float[Tensor, "variant copy*pair"]:
        return readout.score(logits.reshape(len(logits) * count, -1, logits.shape[-1])).reshape(len(logits), -1)

    repeated = replace(
        rows,
        tokens=rows.tokens.repeat(count, 1),
        sequences=list(rows.sequences) * count,
        last=np.tile(rows.last, count),
        read=None if rows.read is None else np.tile(rows.read, count),
        noise=list(rows.noise) * count,
        slots=rows.slots and KnownSlots(list(rows.slots.rows) * count),
    )
    base, source = joined([each.base for each in copies]), joined([each.source for each in copies])
    differs, where = np.concatenate([each.differs for each in copies]), np.concatenate([each.where for each in copies])
    ids = None if readout.ids is None else readout.ids.repeat(count, 1)
    return CachedBatch(repeated, base, source, differs, where), Readout(ids, score)
