"""The edges of the graph as a space: each at all tokens, or at each span of the prompts."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interventions.core.errors import UnsupportedModel
from interventions.core.gates import CachedBatch, Readout
from interventions.core.graph import Intact
from interventions.core.paths import Paths
from interventions.core.sites import Kind, Point, Shape
from interventions.core.spans import SpanGraph, span_of_tokens
from interventions.engines import kernels
from interventions.engines.base import Engine
from interventions.engines.edges.dense import DenseWiring
from interventions.engines.edges.scores import EdgeScorer, SpanScorer
from interventions.engines.edges.wiring import FusedWiring, wiring_of
from interventions.spaces.base import Group, Space, circuits_at_once, flipped
from interventions.tensors.devices import upload
from interventions.tensors.memory import batched


class Edges(Space):
    """Some or all of the graph's edges. Any others are always kept."""

    def __init__(self, shape: Shape, edges: Int[np.ndarray, " member"], over: tuple[str, ...]) -> None:
        super().__init__(shape)
        self.edges, self.over = edges, over
        self.names = tuple(map(self.graph.names.__getitem__, edges.tolist()))
        self.points = list(self.graph.writers_at)
        self.readers, self.writers = self.graph.ends[:, edges]
        self.token_bytes = 4 * shape.d_model * (2 * len(self.graph.writers) + 8 * shape.n_heads)

    @property
    def taps(self) -> set[Point]:
        return {*self.graph.readers_at, *self.graph.writers_at, *self.shape.points(Kind.RESIDUAL)}

    def _spelled(self, names: object) -> list[str]:
        return [self.graph.names[edge] for edge in self.graph.find(names)]

    def start(self, group: Group) -> Point:
        return self.graph.readers[self.readers[list(group)].min()].point

    def keep(self, gates: Float[Tensor, " member"]) -> Float[Tensor, "reader writer"]:
        """The weight that each edge keeps under these gates."""
        exists = upload(self.graph.exists, gates.device).to(gates.dtype)
        return exists.index_put(tuple(upload(self.graph.ends[:, self.edges], gates.device)), 1 - gates)

    def run(
        self, engine: Engine, batch: CachedBatch, readout: Readout, gates: Tensor, support: np.ndarray | None = None
    ) -> Float[Tensor, "1 ..."]:
        mask = None if support is None else self.graph.exists & ~self.graph.mask(self.edges[~support])
        return wiring_of(engine, batch, readout).run(self.keep(gates), mask)

    def run_each(self, engine: Engine, batch: CachedBatch, readout: Readout, gates: Tensor) -> Tensor:
        keep = torch.stack([self.keep(row) for row in gates])
        return wiring_of(engine, batch, readout).run_each(keep, circuits_at_once(engine, batch, self))

    def paths(self, intact: Intact) -> Paths | None:
        return Paths.of(self.graph, intact) if self.over == ("edges",) else None

    def toggle(
        self, engine: Engine, batch: CachedBatch, readout: Readout, gates: Tensor, groups: Sequence[Group]
    ) -> Iterator[tuple[list[int], Tensor]]:
        """Single edges into the same reader are tried together."""
        wiring, keep = wiring_of(engine, batch, readout), self.keep(gates)
        firsts, is_single = [group[0] for group in groups], np.array([len(group) == 1 for group in groups], bool)
        readers, writers = self.readers[firsts], self.writers[firsts]
        for reader in np.unique(readers[is_single]).tolist():
            own = np.flatnonzero(is_single & (readers == reader)).tolist()
            for chunk in batched(own, engine.variants_at_once(batch)):
                tried = writers[chunk].tolist()
                rows = (keep[reader, tried] - torch.eye(len(chunk), device=keep.device)).abs()
                yield chunk, wiring.probe(keep, reader, tried)(rows)
        for index in np.flatnonzero(~is_single).tolist():
            ((_, variants),) = flipped(gates, [groups[index]], 1)
            yield [index], self.run(engine, batch, readout, variants[0])

    def scorer(self, engine: Engine, batch: CachedBatch) -> kernels.Scorer:
        engine.check_edges(batch.rows, differentiated=True)
        return EdgeScorer(batch, engine.stream, engine.scratch, self.edges)


class SpanEdges(Space):
    """The edges at each span of the prompts, and the attention edges between spans."""

    def __init__(self, shape: Shape, over: tuple[str, ...]) -> None:
        super().__init__(shape)
        self.over, self.spans = over, SpanGraph.of(self.graph, over)
        self.names, self.points = self.spans.names, list(self.graph.writers_at)
        # A backward pass holds each layer's own copy of the earlier writers' outputs.
        self.token_bytes = 4 * shape.d_model * (shape.n_layers + 2) * len(self.graph.writers)

    @property
    def taps(self) -> set[Point]:
        return {*self.graph.readers_at, *self.graph.writers_at, *self.shape.points(Kind.RESIDUAL)}

    def find(self, names: object) -> list[int]:
        return self.spans.find(names).tolist()

    def paths(self, intact: Intact) -> Paths:
        return self.spans.paths

    def run(
        self, engine: Engine, batch: CachedBatch, readout: Readout, gates: Tensor, support: np.ndarray | None = None
    ) -> Float[Tensor, "1 ..."]:
        return self._run(self._wiring(engine, batch, readout), gates[None], support)

    def run_each(self, engine: Engine, batch: CachedBatch, readout: Readout, gates: Tensor) -> Tensor:
        wiring = self._wiring(engine, batch, readout)
        return torch.cat([self._run(wiring, some) for some in gates.split(circuits_at_once(engine, batch, self))])

    def _run(
        self, wiring: DenseWiring, gates: Float[Tensor, "variant member"], support: np.ndarray | None = None
    ) -> Float[Tensor, "variant ..."]:
        graph, count, ordinary = self.graph, len(self.spans.spans), self.spans.ordinary
        support = (gates != 1).any(0).cpu().numpy() if support is None else support
        by_span = np.stack([graph.mask(edges) for edges in support[:ordinary].reshape(-1, count).T])
        kept = 1 - upload(gates, wiring.engine.device)
        keep = kept.new_zeros(len(kept), count, graph.exists.size)
        places = upload(np.flatnonzero(graph.exists), wiring.engine.device)
        keep = keep.index_copy(2, places, kept[:, :ordinary].unflatten(1, (-1, count)).mT)
        attention = kept[:, ordinary:].unflatten(1, self.spans.attention_axes)
        return wiring.run(keep.unflatten(2, graph.exists.shape), by_span, attention)

    def _wiring(self, engine: Engine, batch: CachedBatch, readout: Readout) -> DenseWiring:
        wiring, rows = wiring_of(engine, batch, readout), batch.rows
        if not isinstance(wiring, FusedWiring) or wiring.nodes.hooked:
            raise UnsupportedModel(
                "Position-aware edges need the fused engine, and a model that carries no hooks of yours. Use ordinary "
                "edges at some positions=. circuits.support(model) says which engine a model gets."
            )
        if not batch.all_gated:
            raise ValueError("Position-aware edges already say where they act. Leave positions= out.")
        spans = np.full(rows.filled.shape, len(self.spans.spans) - 1)
        for row, last, slots in zip(spans, rows.last, batch.slots, strict=True):
            row[: last + 1] = span_of_tokens(self.spans.spans, last + 1, slots)
        return DenseWiring(wiring.nodes, readout, spans)

    def toggle(
        self, engine: Engine, batch: CachedBatch, readout: Readout, gates: Tensor, groups: Sequence[Group]
    ) -> Iterator[tuple[list[int], Tensor]]:
        wiring = self._wiring(engine, batch, readout)
        for chunk, variants in flipped(gates, groups, circuits_at_once(engine, batch, self)):
            yield chunk, self._run(wiring, variants)

    def scorer(self, engine: Engine, batch: CachedBatch) -> kernels.Scorer:
        return SpanScorer(self._wiring(engine, batch, Readout(None, lambda logits: logits)), self.spans)
