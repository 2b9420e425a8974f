"""A space is the list of things that a method gates: some sites, or some edges.

Methods see only a vector of gates and the operations below, so each is written once for nodes and for edges.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interventions.adapter import Model, shape_of
from interventions.batching import batched
from interventions.devices import selection, upload
from interventions.edges.probing import roles_of
from interventions.engines import kernels
from interventions.engines.base import Engine
from interventions.gates import CachedBatch, GateLayout, Gates, Readout
from interventions.graph import Graph, is_edge
from interventions.sites import FAMILIES, Kind, Point, Shape, Site, listed, select

Group = Sequence[int]  # indices into a space


class Space(ABC):
    """`points` are where sources are needed. `over` names the space again, for `space_of`."""

    names: Sequence[str]
    points: list[Point]
    over: tuple[str, ...]

    def __init__(self, shape: Shape) -> None:
        self.shape, self.graph = shape, Graph.of(shape)

    def __len__(self) -> int:
        return len(self.names)

    @property
    def token_bytes(self) -> int:
        """About how much memory a run needs for each token, beyond the engine's own."""
        return 0

    @property
    def written(self) -> list[Point]:
        """The points at which the members are written, in forward order."""
        return self.points

    @property
    def taps(self) -> set[Point]:
        """Where attribution takes gradients."""
        return set(self.points)

    def find(self, names: object) -> list[int]:
        """The indices of named members, in any spelling."""
        index = {name: position for position, name in enumerate(self.names)}
        spelled = self._spelled(names)
        if outside := [name for name in spelled if name not in index]:
            raise ValueError(f"{outside[0]} is not among over={self.over[:5]}. Leave it out, or widen over.")
        return [index[name] for name in spelled]

    @abstractmethod
    def _spelled(self, names: object) -> list[str]: ...

    @abstractmethod
    def start(self, group: Group) -> Point:
        """The first point that opening these gates changes."""

    @abstractmethod
    def run(
        self,
        engine: Engine,
        batch: CachedBatch,
        readout: Readout,
        gates: Float[Tensor, "*row member"],
        support: Bool[np.ndarray, " member"] | None = None,
    ) -> Float[Tensor, "1 ..."]:
        """The readout under these gates. It is differentiable in those below 1, or else in those of `support`."""

    @abstractmethod
    def sweep(
        self, engine: Engine, batch: CachedBatch, readout: Readout, groups: Sequence[Group]
    ) -> Iterator[tuple[list[int], Float[Tensor, "variant ..."]]]:
        """Open each group on its own. Yields indices into `groups` with their readouts."""

    def toggle(
        self,
        engine: Engine,
        batch: CachedBatch,
        readout: Readout,
        gates: Float[Tensor, " member"],
        members: Sequence[int],
    ) -> Iterator[tuple[list[int], Float[Tensor, "variant ..."]]]:
        """Flip each of some binary gates on its own. Yields indices into `members` with their readouts."""
        for index, member in enumerate(members):
            flipped = gates.clone()
            flipped[member] = 1 - gates[member]
            yield [index], self.run(engine, batch, readout, flipped)

    @abstractmethod
    def scorer(self, engine: Engine, batch: CachedBatch) -> kernels.Scorer:
        """The kernel that turns gradients into first-order effects."""


class Nodes(Space):
    def __init__(self, shape: Shape, sites: Sequence[Site], over: tuple[str, ...]) -> None:
        super().__init__(shape)
        self.sites, self.over, self.names = sites, over, tuple(map(str, sites))
        self.members: dict[Point, tuple[list[int], list[int]]] = {}  # the members at each point, and their units
        for member, site in enumerate(sites):
            members, units = self.members.setdefault(site.point, ([], []))
            members.append(member)
            units.append(site.unit)
        self.points = sorted(self.members)

    @cached_property
    def _layout(self) -> GateLayout:
        return GateLayout(self.sites, self.shape)

    def _spelled(self, names: object) -> list[str]:
        return list(map(str, select(names, self.shape)))

    def start(self, group: Group) -> Point:
        return min(self.sites[member].point for member in group)

    def run(
        self, engine: Engine, batch: CachedBatch, readout: Readout, gates: Tensor, support: np.ndarray | None = None
    ) -> Float[Tensor, "1 ..."]:
        gates = upload(torch.atleast_2d(gates), engine.device)
        every = gates.new_zeros(len(gates), self._layout.width)
        every[:, selection(self._layout.columns, engine.device)] = gates
        return engine.run(batch, Gates(self._layout.by_point(every[None]), self.points[:1]), readout)

    def sweep(
        self, engine: Engine, batch: CachedBatch, readout: Readout, groups: Sequence[Group]
    ) -> Iterator[tuple[list[int], Tensor]]:
        order = sorted(range(len(groups)), key=lambda index: self.start(groups[index]))
        for chunk in batched(order, engine.variants_at_once(batch)):
            opened = [[self.sites[member] for member in groups[index]] for index in chunk]
            yield chunk, engine.run(batch, Gates.opening(opened, self.shape, engine.device), readout)

    def scorer(self, engine: Engine, batch: CachedBatch) -> kernels.Scorer:
        return kernels.NodeScorer(batch, self.members, len(self))


class Edges(Space):
    """Some or all of the graph's edges. Any others are always kept."""

    def __init__(self, shape: Shape, edges: Int[np.ndarray, " member"], over: tuple[str, ...]) -> None:
        super().__init__(shape)
        self.edges, self.over = edges, over
        self.names = tuple(map(self.graph.names.__getitem__, edges.tolist()))
        self.points = list(self.graph.writers_at)
        self.readers, self.writers = self.graph.ends[:, edges]

    @property
    def token_bytes(self) -> int:
        return 4 * self.shape.d_model * (2 * len(self.graph.writers) + 8 * self.shape.n_heads)

    @property
    def taps(self) -> set[Point]:
        return {*self.graph.readers_at, *self.shape.points(Kind.RESIDUAL)}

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
        return engine.wiring(batch, readout).run(self.keep(gates), mask)

    def sweep(
        self, engine: Engine, batch: CachedBatch, readout: Readout, groups: Sequence[Group]
    ) -> Iterator[tuple[list[int], Tensor]]:
        closed = torch.zeros(len(self), device="cpu")
        singles = [index for index, group in enumerate(groups) if len(group) == 1]
        for chunk, values in self.toggle(engine, batch, readout, closed, [groups[index][0] for index in singles]):
            yield [singles[index] for index in chunk], values
        for index, group in enumerate(groups):
            if len(group) > 1:
                opened = closed.index_fill(0, torch.tensor(group, device="cpu"), 1)
                yield [index], self.run(engine, batch, readout, opened)

    def toggle(
        self, engine: Engine, batch: CachedBatch, readout: Readout, gates: Tensor, members: Sequence[int]
    ) -> Iterator[tuple[list[int], Tensor]]:
        wiring, keep = engine.wiring(batch, readout), self.keep(gates)
        readers, writers = self.readers[list(members)], self.writers[list(members)]
        for reader in np.unique(readers).tolist():
            for chunk in batched((readers == reader).nonzero()[0].tolist(), engine.variants_at_once(batch)):
                tried = writers[chunk].tolist()
                rows = (keep[reader, tried] - torch.eye(len(chunk), device=keep.device)).abs()
                yield chunk, wiring.probe(keep, reader, tried)(rows)

    def scorer(self, engine: Engine, batch: CachedBatch) -> kernels.Scorer:
        engine.check_edges(batch.rows, differentiated=True)
        return kernels.EdgeScorer(batch, engine.structure, engine.scratch, self.edges)


def space_of(model: Model, over: object) -> Space:
    """The space that a method's `over=` means: families, sites, `"edges"`, or some edges."""
    shape, items = shape_of(model), listed(over)
    names = [part.strip() if isinstance(part, str) else part for item in items for part in parts(item)]
    if not names:
        raise ValueError(f"over is empty. Give {', '.join(FAMILIES)}, edges, or some sites.")
    whole = all(isinstance(name, str) and name in (*FAMILIES, "edges") for name in names)
    space: Space
    if any(map(is_edge, names)):
        if not all(map(is_edge, names)):
            raise ValueError("over mixes edges with other sites. Score them in two calls.")
        roles_of(model)  # raises if the model has no edges
        space = Edges(shape, Graph.of(shape).find(names), ())
    else:
        space = Nodes(shape, select(names, shape), ())
    space.over = tuple(map(str, names)) if whole else tuple(space.names)
    return space


def parts(name: object) -> list[object]:
    """The members of a name such as `a9.h7+a10.h9`."""
    return list(name.split("+")) if isinstance(name, str) else [name]
