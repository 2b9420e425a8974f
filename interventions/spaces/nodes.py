"""Sites as a space: heads, MLPs, neurons and the like."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interventions.core.gates import CachedBatch, GateLayout, Gates, Readout, Rewrite, mix, mix_within
from interventions.core.rows import PackedTokens
from interventions.core.sites import Point, Shape, Site, by_point, select
from interventions.engines import kernels
from interventions.engines.base import Engine
from interventions.spaces.base import Group, Space
from interventions.tensors.devices import selection, upload
from interventions.tensors.memory import batched


class Nodes(Space):
    def __init__(self, shape: Shape, sites: Sequence[Site], over: tuple[str, ...]) -> None:
        super().__init__(shape)
        self.sites, self.over, self.names = sites, over, tuple(map(str, sites))
        self.members = by_point(sites)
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
    ) -> Float[Tensor, "variant ..."]:
        gates = by_variant_and_row(gates)
        return engine.run(batch, Gates(self.at_points(gates, engine.device), self.points[:1] * len(gates)), readout)

    def run_within(
        self, engine: Engine, batch: CachedBatch, readout: Readout, bases: Float[Tensor, "member width k"]
    ) -> Float[Tensor, "1 ..."]:
        """The readout when only a subspace of each site is set to its source. It is differentiable in the bases."""

        def rewrite(point: Point, live: Tensor, first: int, tokens: PackedTokens) -> Tensor:
            source, gated = batch.source.at(point, tokens), batch.gated[tokens.row, tokens.pos, None, None]
            live = live.unflatten(-1, source.shape[1:])
            of_unit = {unit: bases[member] for member, unit in zip(*self.members[point], strict=True)}
            return mix_within(live, source.where(gated, live), of_unit).flatten(2)

        rewrites: dict[Point, Rewrite] = {point: partial(rewrite, point) for point in self.points}
        return engine.run(batch, Gates({}, self.points[:1], rewrites=rewrites), readout)

    def at_points(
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
            gates = Gates.opening(opened, self.shape, engine.device)
            yield chunk, engine.run(batch, gates.then(self.after_gates(batch)), readout)

    def after_gates(self, batch: CachedBatch) -> dict[Point, Rewrite]:
        """What else is changed in each run of a sweep."""
        return {}

    def scorer(self, engine: Engine, batch: CachedBatch) -> kernels.Scorer:
        return kernels.NodeScorer(batch, self.members, len(self))


class Holding(Nodes):
    """Sites whose sweep keeps some `held` sites at their unpatched values, at the positions that are patched."""

    def __init__(self, nodes: Nodes, held: Sequence[Site]) -> None:
        super().__init__(nodes.shape, nodes.sites, ())
        self.held = by_point(held)
        self.points = sorted({*self.points, *self.held})

    def after_gates(self, batch: CachedBatch) -> dict[Point, Rewrite]:
        def hold(point: Point, live: Tensor, first: int, tokens: PackedTokens) -> Tensor:
            unpatched = batch.base.at(point, tokens)
            gate = unpatched.new_zeros(unpatched.shape[:2])
            gate[:, selection(self.held[point][1], gate.device)] = batch.gated[tokens.row, tokens.pos, None].to(gate)
            return mix(live.unflatten(-1, unpatched.shape[1:]), unpatched, gate).flatten(2)

        return {point: partial(hold, point) for point in self.held}


def by_variant_and_row(gates: Float[Tensor, "... member"]) -> Float[Tensor, "variant row member"]:
    """Gates that lack one of those axes are for a single variant, and the same in all rows."""
    return gates if gates.ndim == 3 else torch.atleast_2d(gates)[None]
