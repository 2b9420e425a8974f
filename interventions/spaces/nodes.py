"""Sites as a space: heads, MLPs, neurons and the like."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from interventions.core.gates import CachedBatch, GateLayout, Gates, Readout
from interventions.core.sites import Point, Shape, Site, select
from interventions.engines import kernels
from interventions.engines.base import Engine
from interventions.spaces.base import Group, InPlace
from interventions.tensors.devices import selection, upload
from interventions.tensors.memory import batched


class Nodes(InPlace):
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

    def _run(
        self, engine: Engine, batch: CachedBatch, readout: Readout, gates: Float[Tensor, "variant row member"]
    ) -> Float[Tensor, "variant ..."]:
        return engine.run(batch, Gates(self.by_point(gates, engine.device), self.points[:1] * len(gates)), readout)

    def by_point(
        self, gates: Float[Tensor, "variant row member"], device: torch.device
    ) -> dict[Point, Float[Tensor, "variant row unit"]]:
        """The members' gates among those of all units at their points."""
        if not self.sites:
            return {}
        gates = upload(gates, device)
        every = gates.new_zeros(*gates.shape[:2], self._layout.width)
        every[..., selection(self._layout.columns, device)] = gates
        return self._layout.by_point(every)

    def sweep(
        self, engine: Engine, batch: CachedBatch, readout: Readout, groups: Sequence[Group]
    ) -> Iterator[tuple[list[int], Tensor]]:
        order = sorted(range(len(groups)), key=lambda index: self.start(groups[index]))
        for chunk in batched(order, engine.variants_at_once(batch)):
            opened = [[self.sites[member] for member in groups[index]] for index in chunk]
            yield chunk, engine.run(batch, Gates.opening(opened, self.shape, engine.device), readout)

    def scorer(self, engine: Engine, batch: CachedBatch) -> kernels.Scorer:
        return kernels.NodeScorer(batch, self.members, len(self))
