"""Run a batch with a weight on each edge. `wiring_of` chooses how: by hooks, which define the result, or fused."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from interventions.core.gates import CachedBatch, Readout
from interventions.core.graph import Graph, Mask
from interventions.core.sites import Kind, Point
from interventions.engines.base import Engine
from interventions.engines.edges.dense import DenseWiring
from interventions.engines.edges.nodes import GraphNodes
from interventions.engines.edges.rewiring import Rewiring
from interventions.engines.edges.sparse import Probe, SparseWiring
from interventions.engines.fused.engine import FusedEngine
from interventions.engines.hooks import HooksEngine
from interventions.engines.inner import ToSite, reading_at
from interventions.model.running.hook_points import Activation
from interventions.tensors.devices import upload

# With under this share of the edges, a CPU is faster if each reader gathers only its own writers.
_SPARSE = 0.1


def wiring_of(engine: Engine, batch: CachedBatch, readout: Readout) -> "Wiring":
    """The batch as a graph of edges. Its sources must cover every writer."""
    if isinstance(engine, ToSite):  # a fused circuit skips the nodes that do not reach the logits
        engine = reading_at(engine, engine.site, engine.where, fused=False)
    elif isinstance(engine, FusedEngine):
        # Hooks on the stream or on a head's inputs act between a writer and its reader, where only whole runs go.
        if all(point.kind >= Kind.HEAD or point == Point(0, Kind.RESIDUAL) for point in engine.carried.points):
            return FusedWiring(engine, batch, readout)
        engine = HooksEngine(engine.model, engine.precision)
    engine.check_edges(batch.rows, differentiated=False)
    return HooksWiring(engine, batch, readout)


class Wiring(ABC):
    """Runs a batch with a weight on each edge: 1 keeps it, and 0 gives the reader that writer's source.

    Weights that need no gradient are best given on the CPU, since they decide what is computed.
    """

    def __init__(self, engine: Engine, batch: CachedBatch, readout: Readout) -> None:
        self.engine, self.batch, self.readout, self.graph = engine, batch, readout, Graph.of(engine.shape)

    @abstractmethod
    def run(self, keep: Float[Tensor, "reader writer"], support: Mask | None = None) -> Float[Tensor, "1 ..."]:
        """The readout. It is differentiable in the weights in `support`, by default those that are not 0."""

    def run_each(self, keep: Float[Tensor, "variant reader writer"], at_once: int) -> Float[Tensor, "variant ..."]:
        """The readouts of several circuits, of which memory holds `at_once`."""
        return torch.cat([self.run(each) for each in keep])

    def probe(self, keep: Float[Tensor, "reader writer"], reader: int, writers: Sequence[int]) -> Probe:
        """A function that gives the readout for other weights on the edges from `writers` to `reader`."""
        keep = keep.clone()

        def tried(row: Float[Tensor, " writer"]) -> Tensor:
            keep[reader, list(writers)] = row.to(keep)
            return self.run(keep)

        return lambda rows: torch.cat([tried(row) for row in rows])


class HooksWiring(Wiring):
    engine: HooksEngine

    def run(self, keep: Float[Tensor, "reader writer"], support: Mask | None = None) -> Float[Tensor, "1 ..."]:
        engine, batch = self.engine, self.batch

        def shift(point: Point, live: Activation) -> Activation:
            return (batch.source.padded(point).to(live) - live) * batch.gated.to(live)[..., None, None]

        opened = self.graph.exists & (keep.requires_grad or (keep != 1).cpu().numpy())
        gates = (1 - upload(keep, engine.device)) * upload(opened, engine.device)
        rewiring = Rewiring(engine.model, engine.stream, opened, lambda: gates, shift)
        hooks = [*engine.hooks_for(batch.rows, []), *rewiring.watching()]
        logits = engine.logits(batch.rows, self.readout.ids, hooks, rewiring.changing())
        return self.readout.score(logits[None])


class FusedWiring(Wiring):
    """The sparse wiring skips the most work, and the dense one calls the fewest operators."""

    def __init__(self, engine: FusedEngine, batch: CachedBatch, readout: Readout) -> None:
        super().__init__(engine, batch, readout)
        self.nodes = GraphNodes(engine, batch)
        self.sparse, self.dense = SparseWiring(self.nodes, readout), DenseWiring(self.nodes, readout)

    def run(self, keep: Float[Tensor, "reader writer"], support: Mask | None = None) -> Float[Tensor, "1 ..."]:
        support = (keep != 0).cpu().numpy() if support is None else support
        few = self.batch.all_gated and support.sum() < _SPARSE * self.graph.exists.sum()
        few &= not self.nodes.stream.chain.norms  # only the dense one spares a backward pass the memory of the chain
        if not keep.requires_grad or (few and self.engine.device.type == "cpu"):
            return self.sparse.run(keep, support)
        return self.dense.run(keep[None, None], support[None])

    def run_each(self, keep: Float[Tensor, "variant reader writer"], at_once: int) -> Float[Tensor, "variant ..."]:
        # On a CPU, one circuit on many tokens is better off alone, since it then skips all the nodes that it lacks.
        if at_once == 1 or self.nodes.hooked or not self.batch.all_gated:
            return super().run_each(keep, at_once)
        return torch.cat([self.dense.run(some, some.numpy().any(0)) for some in keep[:, None].split(at_once)])

    def probe(self, keep: Float[Tensor, "reader writer"], reader: int, writers: Sequence[int]) -> Probe:
        return self.sparse.probe(keep, reader, writers)
