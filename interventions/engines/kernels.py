"""The contractions of attribution patching: effect = (source - activation) . gradient, token by token.

Tokens are then summed with a matrix `weights[n, token]`, whose rows stand for pairs and positions.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping

import torch
from jaxtyping import Float
from torch import Tensor

from interventions.core.gates import CachedBatch, Gates, Readout
from interventions.core.sites import Point
from interventions.engines.base import Engine, ForwardPass
from interventions.tensors.devices import selection
from interventions.tensors.layers import widen

Gradients = Mapping[Point, Float[Tensor, "token unit width"]]


class Scorer(ABC):
    """The first-order effects of some members on one batch. It is `reused` if it will be asked more than once."""

    def __init__(self, batch: CachedBatch) -> None:
        self.batch, self.reused = batch, False

    def estimate(
        self,
        engine: Engine,
        gates: Gates | None,
        readout: Readout,
        weights: Float[Tensor, "n token"],
        points: Collection[Point],
    ) -> tuple[Float[Tensor, "n member"], Float[Tensor, "1 batch"]]:
        """The effects of what is written at `points`, by the gradient under `gates`. Also the readout of that run."""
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
