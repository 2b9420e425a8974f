"""The contractions of attribution patching: effect = (source - activation) . gradient, token by token.

Tokens are then summed with a matrix `weights[n, token]`, whose rows stand for pairs and positions.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from itertools import groupby

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interventions.core.gates import CachedBatch, Gates, Readout
from interventions.core.sites import Kind, Point
from interventions.edges.structure import Structure
from interventions.engines.base import Engine, ForwardPass
from interventions.tensors.devices import selection, upload
from interventions.tensors.layers import Scratch, widen

Gradients = Mapping[Point, Float[Tensor, "token unit width"]]

# On a CPU, edges are scored for so many tokens at a time. All writers' outputs for them then take little memory, which
# matters because fresh memory is slow to map.
_CPU_TOKENS = 128
# Neighbouring layers are contracted together until they have this many readers. With fewer, reading the writers'
# outputs from memory takes longer than the arithmetic.
_READERS = 60


class Kernel(ABC):
    """The first-order effects of some members on one batch. It is `reused` if it will be asked more than once."""

    def __init__(self, batch: CachedBatch) -> None:
        self.batch, self.reused = batch, False

    @abstractmethod
    def estimate(
        self,
        engine: Engine,
        gates: Gates | None,
        readout: Readout,
        weights: Float[Tensor, "n token"],
        points: Collection[Point],
    ) -> tuple[Float[Tensor, "n member"], Float[Tensor, "1 batch"]]:
        """The effects of what is written at `points`, by the gradient under `gates`. Also the readout of that run."""


class Scorer(Kernel):
    """A kernel that needs a single backward pass."""

    def estimate(
        self, engine: Engine, gates: Gates | None, readout: Readout, weights: Tensor, points: Collection[Point]
    ) -> tuple[Tensor, Tensor]:
        forward = engine.linearise(self.batch, gates, readout, self.taps(points))
        return self(forward, forward.gradients(), weights, points), forward.readout.detach()

    def shift(self, point: Point) -> Float[Tensor, "token unit width"]:
        batch = self.batch
        return widen(batch.source.at(point, batch.packed)) - widen(batch.base.at(point, batch.packed))

    @abstractmethod
    def taps(self, points: Collection[Point]) -> set[Point]:
        """Where gradients are needed to score what is written at `points`."""

    @abstractmethod
    def __call__(
        self, forward: ForwardPass, gradients: Gradients, weights: Float[Tensor, "n token"], points: Collection[Point]
    ) -> Float[Tensor, "n member"]:
        """The effects of the members that are written at `points`, and 0 for the others."""


class NodeScorer(Scorer):
    def __init__(self, batch: CachedBatch, members: Mapping[Point, tuple[list[int], list[int]]], count: int) -> None:
        super().__init__(batch)
        self.members, self.count = members, count

    def taps(self, points: Collection[Point]) -> set[Point]:
        return set(points)

    def __call__(
        self, forward: ForwardPass, gradients: Gradients, weights: Tensor, points: Collection[Point]
    ) -> Tensor:
        scores = weights.new_zeros(len(weights), self.count)
        for point in points:
            members, units = (selection(each, weights.device) for each in self.members[point])
            effects = torch.linalg.vecdot(self.shift(point), widen(gradients[point]))
            scores[:, members] = weights @ effects[:, units].to(weights)
        return scores


class EdgeScorer(Scorer):
    """One contraction for every few layers, `token writer d, token reader d -> token writer reader`."""

    def __init__(
        self, batch: CachedBatch, structure: Structure, scratch: Scratch, edges: Int[np.ndarray, " member"]
    ) -> None:
        super().__init__(batch)
        self.structure, self.graph, self.scratch, self.edges = structure, structure.graph, scratch, edges

    def _readers(self, points: Collection[Point]) -> list[Point]:
        """The reader points of every layer that reads one of `points`."""
        first = min(points)
        return [point for point in self.graph.readers_at if point.layer >= first.layer + (first.kind is Kind.MLP)]

    def taps(self, points: Collection[Point]) -> set[Point]:
        readers = self._readers(points)
        return {*readers, *(Point(point.layer, Kind.RESIDUAL) for point in readers)}

    def __call__(
        self, forward: ForwardPass, gradients: Gradients, weights: Tensor, points: Collection[Point]
    ) -> Tensor:
        graph = self.graph
        written = [point for point in graph.writers_at if min(points) <= point <= max(points)]
        low, high = graph.writers_at[written[0]].start, graph.writers_at[written[-1]].stop
        readers = self._readers(points)
        together = -(-_READERS * graph.n_layers // len(graph.readers))
        groups = [list(found) for _, found in groupby(readers, key=lambda point: point.layer // together)]
        rows = [range(graph.readers_at[found[0]].start, graph.readers_at[found[-1]].stop) for found in groups]
        streams = {layer: forward.value(Point(layer, Kind.RESIDUAL))[:, 0] for layer in {p.layer for p in readers}}
        blocks = [weights.new_zeros(len(weights), min(high, graph.depth[each[-1]]) - low, len(each)) for each in rows]
        count = len(self.batch.packed)
        pieces = -(-count // _CPU_TOKENS) if weights.device.type == "cpu" else 1
        for piece in range(pieces):
            tokens = slice(piece * count // pieces, (piece + 1) * count // pieces)
            shifts = self._shifts(written, tokens)
            for group, block in zip(groups, blocks, strict=True):
                pulled = self._pulled(group, gradients, streams, tokens, forward.frozen_norms)
                effects = torch.einsum("wtd,rtd->twr", shifts[: block.shape[1]], pulled)
                block.flatten(1).addmm_(weights[:, tokens], effects.flatten(1).to(weights))

        # Find each edge among the blocks' entries. Those that were not scored take a last entry, which is zero.
        entries = torch.cat([*(block.flatten(1) for block in blocks), weights.new_zeros(len(weights), 1)], 1)
        places, first = np.full(graph.exists.shape, entries.shape[1] - 1), 0
        for each, block in zip(rows, blocks, strict=True):
            writers, count = block.shape[1], block.shape[1:].numel()
            places[each, low : low + writers] = first + np.arange(count).reshape(writers, len(each)).T
            first += count
        return entries.index_select(1, upload(places[graph.exists][self.edges], entries.device))

    def _shifts(self, points: list[Point], tokens: slice) -> Float[Tensor, "writer token d_model"]:
        """For the writers at these points, their outputs in the source less those in the unpatched run."""
        batch, writers = self.batch, self.graph.writers_at
        row, pos = batch.packed.row[tokens], batch.packed.pos[tokens]
        low, high = writers[points[0]].start, writers[points[-1]].stop
        shifts = self.scratch("shifts", widen(self.structure.like), high - low, len(row), self.graph.d_model)
        for point in points:
            base, source = (widen(cache.values[point][cache.index[row, pos]]) for cache in (batch.base, batch.source))
            out = shifts[writers[point].start - low : writers[point].stop - low]
            self.structure.moved(point, base, source - base, out=out)
        return shifts

    def _pulled(
        self,
        points: list[Point],
        gradients: Gradients,
        streams: dict[int, Float[Tensor, "token d_model"]],
        tokens: slice,
        frozen_norms: bool,
    ) -> Float[Tensor, "reader token d_model"]:
        """For the readers at these points, the gradient at each one's own copy of its layer's stream."""
        readers = self.graph.readers_at
        low, high = readers[points[0]].start, readers[points[-1]].stop
        pulled = self.scratch(
            "readers", widen(self.structure.like), high - low, tokens.stop - tokens.start, self.graph.d_model
        )
        for point in points:
            out = pulled[readers[point].start - low : readers[point].stop - low]
            if point.kind in (Kind.Q, Kind.K, Kind.V):
                projection = self.structure.projection(point)
                projection.pull_back(gradients[point][tokens], out)
                projection.norm.pull_back(out, streams[point.layer][tokens], frozen_norms)
            else:
                out.copy_(gradients[point][tokens].transpose(0, 1))
        return pulled
