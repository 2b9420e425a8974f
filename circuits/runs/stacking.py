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
from interventions.engines.fused.engine import FusedEngine
from interventions.spaces import Group, Nodes

_TOKENS = 512  # in all the copies of the rows


class Stacker:
    """The metric when each of some `groups` is patched. It is asked for one of the `sets` after another."""

    def __init__(self, run: PairRun, groups: Sequence[Group], sets: Sequence[PositionSet]) -> None:
        self.run, self.groups, self.sets = run, groups, sets
        self._pairs: list[int] = []  # those of the latest batch
        self._ready: dict[int, Float[Tensor, "group pair"]] = {}

    def __call__(self, batch: PairBatch, column: int) -> Float[Tensor, "group pair"]:
        if batch.context.pairs != self._pairs or column not in self._ready:
            size = self._copies(batch)
            first = column - column % size  # so that a run that resumes stacks the same sets, and rounds alike
            columns = range(len(self.sets))[first : first + size]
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
        found = dict.fromkeys(columns, batch.unpatched.expand(len(self.groups), -1))
        narrowed = {column: batch.at(self.sets[column]) for column in columns}
        # A patch before the first corrupt token changes nothing.
        changing = {column: each for column, each in narrowed.items() if each.effective().any()}
        if not changing:
            return found
        together, readout = _stacked(list(changing.values()))
        values = self.run.patched(together, self.groups, readout).chunk(len(changing), 1)
        return found | dict(zip(changing, values, strict=True))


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
    )
    base, source = joined([each.base for each in copies]), joined([each.source for each in copies])
    differs, where = np.concatenate([each.differs for each in copies]), np.concatenate([each.where for each in copies])
    ids = None if readout.ids is None else readout.ids.repeat(count, 1)
    return CachedBatch(repeated, base, source, differs, where), Readout(ids, score)
