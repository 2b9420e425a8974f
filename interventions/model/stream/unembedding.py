"""How the last residual stream, and each part of it, reaches the logits."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interventions.model.parts import Ending
from interventions.model.stream.writers import Vectors, bias_along, through_held
from interventions.tensors.layers import Linear, Norm, widen
from interventions.tensors.widening import HALVES, widened


@dataclass(frozen=True)
class Unembedding:
    """The way from the last residual stream to the logits. `ids` are the tokens to unembed, or None for all.

    Attributes:
        scale: A constant factor on the logits, as Granite and Cohere have.
        cap: The soft cap on the logits, if there is one.
        norm: The final norm. It is None if more than a norm comes before the unembedding, as in BERT.
    """

    ending: Ending
    scale: float
    cap: float | None
    norm: Norm | None

    def logits(self, stream: Vectors, ids: Int[Tensor, "token n"] | None = None) -> Float[Tensor, "token n"]:
        """The logits that the model gives if this stream leaves its last block."""
        if self.cap is None:
            return self.uncapped(stream, ids)
        return self.ending.finish(self._raw(stream, ids)).to(stream.device)

    def uncapped(self, stream: Vectors, ids: Int[Tensor, "token n"] | None = None) -> Float[Tensor, "token n"]:
        logits = self._raw(stream, ids)
        return logits if self.scale == 1 else logits * self.scale

    def _raw(self, stream: Vectors, ids: Int[Tensor, "token n"] | None) -> Float[Tensor, "token n"]:
        linear = self.ending.unembedding
        with widened(linear.weight.dtype in HALVES and stream.dtype not in HALVES):
            x = self.ending.final(stream.to(linear.weight.device))
        if ids is None:
            return widen(linear(x)).to(stream.device)
        ids = ids.to(x.device)
        logits = torch.linalg.vecdot(widen(x)[:, None], widen(linear.weight.T[ids]))
        return (logits if linear.bias is None else logits + linear.bias[ids]).to(stream.device)

    def of_part(self, part: Vectors, stream: Vectors) -> Float[Tensor, "token vocab"]:
        """What one part of the last stream adds to every logit, before any cap."""
        assert self.norm is not None
        weight = self.ending.unembedding.weight
        return Linear(weight)(through_held(self.norm, part, stream)).to(part) * self.scale

    def direction(
        self, weights: Float[Tensor, "token n"], stream: Vectors, ids: Int[Tensor, "token n"] | None
    ) -> tuple[Vectors, Float[Tensor, " token"]]:
        """A weighted sum of the uncapped logits is `direction . stream + constant`. This gives those two."""
        assert self.norm is not None
        linear, device = self.ending.unembedding, stream.device
        weights = weights.to(linear.weight.device) * self.scale
        if ids is None:
            outer = linear.pull_back(weights)
        else:
            ids = ids.to(weights.device)
            outer = torch.einsum("tn,tnd->td", weights, widen(linear.weight.T[ids]))
        constant = bias_along(self.norm.bias, outer)
        if linear.bias is not None:
            constant = constant + (weights * (linear.bias if ids is None else linear.bias[ids])).sum(-1)
        direction = outer.to(device)
        self.norm.pull_back(direction[None], stream, frozen=True)
        return direction, constant.to(device)
