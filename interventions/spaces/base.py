"""A space is the list of things that a method gates: some sites, edges or features.

Methods see only a vector of gates and the operations below, so each is written once for nodes and for edges.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interventions.core.gates import CachedBatch, Gates, Readout
from interventions.core.graph import Graph, Intact
from interventions.core.paths import Paths
from interventions.core.sites import Point, Shape, listed
from interventions.engines import kernels
from interventions.engines.base import Engine
from interventions.tensors.memory import batched

Group = Sequence[int]  # indices into a space
_AT_ONCE = 16  # groups in a sweep, each of which takes a gate for every member
_CPU_BYTES = 2**26  # circuits that take more together are no faster than one by one


class Space(ABC):
    """Some members, each with a gate.

    Attributes:
        points: Where sources are needed.
        over: Names the space again, for `space_of`.
        token_bytes: About how much memory a run needs for each token, beyond the engine's own.
        member_bytes: The same for one pair's score of one member, until it is added to the means.
        labels: The user's words for some of `names`.
        hashes: What a checkpoint must hold besides the members' names, to know them again.
    """

    names: Sequence[str]
    points: list[Point]
    over: tuple[str, ...]
    token_bytes = 0
    member_bytes = 32
    labels: Mapping[str, str] = MappingProxyType({})
    hashes: tuple[str, ...] = ()

    def __init__(self, shape: Shape) -> None:
        self.shape, self.graph = shape, Graph.of(shape)

    def __len__(self) -> int:
        return len(self.names)

    @property
    def written(self) -> list[Point]:
        """Where the members' activations are."""
        return self.points

    @property
    def taps(self) -> set[Point]:
        """Where attribution takes gradients."""
        return set(self.written)

    @cached_property
    def lookup(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.names)}

    def find(self, names: object) -> list[int]:
        """The indices of named members, in any spelling."""
        index, spelled = self.lookup, self._spelled(names)
        if outside := [name for name in spelled if name not in index]:
            raise ValueError(f"{outside[0]} is not among over={self.over[:5]}. Leave it out, or widen over.")
        return [index[name] for name in spelled]

    def _spelled(self, names: object) -> list[str]:
        return list(map(str, listed(names)))

    def start(self, group: Group) -> Point:
        """The first point that opening these gates changes."""
        return self.points[0]

    @abstractmethod
    def run(
        self,
        engine: Engine,
        batch: CachedBatch,
        readout: Readout,
        gates: Float[Tensor, "... member"],
        support: Bool[np.ndarray, " member"] | None = None,
    ) -> Float[Tensor, "variant ..."]:
        """The readout under these gates. It is differentiable in those below 1, or else in those of `support`.

        Sites and features also take gates of shape `[row, member]` or `[variant, row, member]`. Edges do not.
        """

    def run_each(
        self, engine: Engine, batch: CachedBatch, readout: Readout, gates: Float[Tensor, "variant member"]
    ) -> Float[Tensor, "variant ..."]:
        """The readout under each row of binary gates on the CPU. As many as fit are run at once."""
        chunks = gates[:, None].split(engine.variants_at_once(batch))
        return torch.cat([self.run(engine, batch, readout, chunk) for chunk in chunks])

    def sweep(
        self, engine: Engine, batch: CachedBatch, readout: Readout, groups: Sequence[Group]
    ) -> Iterator[tuple[list[int], Float[Tensor, "variant ..."]]]:
        """Open each group on its own. Yields indices into `groups` with their readouts."""
        return self.toggle(engine, batch, readout, torch.zeros(len(self), device="cpu"), groups)

    def toggle(
        self,
        engine: Engine,
        batch: CachedBatch,
        readout: Readout,
        gates: Float[Tensor, " member"],
        groups: Sequence[Group],
    ) -> Iterator[tuple[list[int], Float[Tensor, "variant ..."]]]:
        """The same from any binary `gates`, of which each group's are flipped."""
        for chunk, variants in flipped(gates, groups, _AT_ONCE):
            yield chunk, self.run_each(engine, batch, readout, variants)

    def paths(self, intact: Intact) -> Paths | None:
        """The members as the edges of a graph, if they are a whole one."""
        return None

    def towards_source(self, batch: CachedBatch, gates: Gates) -> Gates:
        """The gates that move all members at one point towards their source, as far as `gates` would move the point."""
        return gates

    @abstractmethod
    def scorer(self, engine: Engine, batch: CachedBatch) -> kernels.Scorer:
        """What turns gradients into the first-order effects of the members."""


def flipped(
    gates: Float[Tensor, " member"], groups: Sequence[Group], at_once: int
) -> Iterator[tuple[list[int], Float[Tensor, "variant member"]]]:
    """Some indices into `groups` at a time, and for each the gates with that group's flipped."""
    for chunk in batched(range(len(groups)), at_once):
        variants = gates.repeat(len(chunk), 1)
        for row, index in zip(variants, chunk, strict=True):
            row[list(groups[index])] = 1 - gates[list(groups[index])]
        yield chunk, variants


def circuits_at_once(engine: Engine, batch: CachedBatch, space: Space) -> int:
    """Each holds every writer's output for all tokens, twice."""
    graph, tokens = space.graph, len(batch.packed)
    size = engine.dtype.itemsize * 3 * (tokens * len(graph.writers) * graph.d_model + len(space))
    return max(1, engine.budget.scaled(_CPU_BYTES if engine.device.type == "cpu" else engine.budget.bytes) // size)
