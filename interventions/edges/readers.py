"""What the readers of the residual stream compute from it, and the same run backwards."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from interventions.layers import NO_NORM, Linear, Norm, widen


@dataclass(frozen=True)
class Projection:
    """A norm and then a linear map for each head: the queries, keys or values of one layer."""

    norm: Norm
    linear: Linear
    d_head: int

    @cached_property
    def matrices(self) -> Float[Tensor, "head d_model d_head"]:
        weight = self.linear.weight
        return weight if weight.ndim == 3 else weight.unflatten(1, (-1, self.d_head)).transpose(0, 1)

    def __call__(
        self, inputs: Float[Tensor, "n *token d_model"], heads: Sequence[int]
    ) -> Float[Tensor, "n *token d_head"]:
        """Each of `heads` applied to an input of its own."""
        out = self.norm(inputs.to(self.matrices.device)).flatten(1, -2) @ self.matrices[list(heads)]
        if self.linear.bias is not None:
            out = out + self.linear.bias.view(-1, 1, self.d_head)[list(heads)]
        return out.unflatten(1, inputs.shape[1:-1])

    def pull_back(
        self, gradient: Float[Tensor, "token head d_head"], stream: Float[Tensor, "token d_model"], out: Tensor
    ) -> Float[Tensor, "head token d_model"]:
        """The gradient at each head's own copy of the stream, from that at its output, in closed form.

        With x the normalised stream and s its scale, the norm's Jacobian is (I - x x^T / d) / s, after
        centring for LayerNorm. The centring and the norm's weight are folded into the head's matrix.
        """
        norm, matrices, stream = self.norm, widen(self.matrices).to(out.device), widen(stream)
        if norm is NO_NORM:
            return torch.bmm(widen(gradient).transpose(0, 1), matrices.transpose(1, 2), out=out)
        if norm.weight is not None:
            matrices = matrices * norm.weight[:, None].to(out.device)
        if norm.centres:
            matrices, stream = matrices - matrices.mean(1, keepdim=True), stream - stream.mean(-1, keepdim=True)
        inverse_scale = (stream.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
        x = stream * inverse_scale
        torch.bmm(widen(gradient).transpose(0, 1) * inverse_scale, matrices.transpose(1, 2), out=out)
        along = torch.bmm(out.transpose(0, 1), x[..., None]).transpose(0, 1)
        return out.addcmul_(along, x, value=-1 / x.shape[-1])
