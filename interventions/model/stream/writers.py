"""What each head, MLP and neuron adds to the residual stream.

- A writer's output is what it adds to the stream. A mixture of experts is one MLP, and a hybrid's mixer one node.
- A head writes its `z` through its rows of the output projection, times any constant of the block.
- If the block normalises attention's output before adding it, as Gemma 2 and OLMo 2 do, a head writes its share: its
  result through the norm's gain, over the divisor of all heads' sum in the same run. The heads share the bias equally.

A norm is linear once its divisor is held at its value in the run. The parts of a sum then pass through it one by one,
and still add up to its output, so no weight needs folding.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from interventions.tensors.devices import picked
from interventions.tensors.layers import NO_NORM, Linear, Norm, widen

Vectors = Float[Tensor, "token d_model"]
Values = Float[Tensor, "token unit width"]


class Gain(Norm):
    """A constant `weight` on the whole stream. It stands where a post-norm model has a norm."""

    def __call__(self, x: Tensor) -> Tensor:
        return x if self.weight is None else x * self.weight.to(x.device)

    def pull_back(self, gradients: Tensor, stream: Tensor, frozen: bool = False) -> None:
        if self.weight is not None:
            gradients *= self.weight.to(gradients.device)


@dataclass(frozen=True)
class Writer:
    """The heads or the neurons of one layer, which together add `scale * norm(projection(values))` to the stream.

    The embedding and an MLP's output are already what they add, so they have no projection. In a post-norm model,
    the whole stream `then` goes through a norm, and in a few others through a `Gain`.
    """

    projection: Callable[[], Linear] | None = None
    norm: Norm = NO_NORM
    scale: float = 1.0
    then: Norm = NO_NORM

    def total(self, values: Values) -> Vectors:
        """What all the units add together."""
        if self.projection is None:
            return values.squeeze(-2)
        total = self.norm(_projected(self.projection(), values)).to(values)
        return total if self.scale == 1 else total * self.scale

    def moved(
        self,
        start: Float[Tensor, "*token n width"],
        shift: Float[Tensor, "*token n width"],
        heads: Sequence[int] | None = None,
        out: Float[Tensor, "n token d_model"] | None = None,
    ) -> Float[Tensor, "n *token d_model"]:
        """How much each unit's output changes when its activation goes from `start` to `start + shift`.

        `heads` says which are given, if not all are. Only heads under a norm need `start`, and they must all be given.
        """
        if self.projection is None:
            by_unit = shift.movedim(-2, 0)
            return by_unit if out is None else out.copy_(by_unit)
        linear, norm, scale = self.projection(), self.norm, self.scale
        matrices = linear.weight.unflatten(0, (-1, shift.shape[-1]))
        matrices = (matrices if heads is None else picked(matrices, 0, heads)).to(shift)
        if norm is NO_NORM:
            return _by_head(shift if scale == 1 else shift * scale, matrices, out)

        start, end = start.to(shift), start.to(shift) + shift
        before, after = (scale / _divisor(norm, _projected(linear, z)).to(shift) for z in (start, end))
        results = _by_head(end * after[..., None] - start * before[..., None], matrices, out)
        if linear.bias is not None:
            results += (after - before) * linear.bias.to(shift) / len(matrices)
        if norm.centres:
            results -= results.mean(-1, keepdim=True)
        return results if norm.weight is None else results.mul_(norm.weight.to(shift))

    def share(self, values: Values, unit: int) -> Vectors:
        """What one unit adds, without any bias."""
        if self.projection is None:
            return widen(values[:, 0])
        linear, own = self.projection(), widen(values[:, unit])
        rows = linear.weight.unflatten(0, values.shape[1:])[unit]
        return through_held(self.norm, own @ rows.to(own), self._whole(linear, values)) * self.scale

    def added(self, change: Float[Tensor, "token d_in"], values: Values) -> Vectors:
        """What a change to all the units together adds, with any norm held as it is on `values`."""
        assert self.projection is not None
        linear = self.projection()
        return (
            through_held(self.norm, Linear(linear.weight)(change).to(change), self._whole(linear, values)) * self.scale
        )

    def along(self, values: Values, direction: Vectors) -> tuple[Float[Tensor, "token unit"], Float[Tensor, " token"]]:
        """How much each unit writes along a direction, and how much the biases do."""
        if self.projection is None:
            return torch.linalg.vecdot(widen(values), direction[:, None]), torch.zeros_like(direction[:, 0])
        by_unit, biases = self.pulled(values, direction)
        return torch.linalg.vecdot(widen(values), by_unit), biases

    def pulled(self, values: Values, direction: Vectors) -> tuple[Values, Float[Tensor, " token"]]:
        """A direction of the stream as the units see it, with any norm held. Also what the biases write along it."""
        assert self.projection is not None
        linear, direction = self.projection(), direction * self.scale
        inner = direction.clone()
        self.norm.pull_back(inner[None], self._whole(linear, values), frozen=True)
        biases = bias_along(linear.bias, inner) + bias_along(self.norm.bias, direction)
        return linear.pull_back(inner).to(inner).view_as(values), biases

    def _whole(self, linear: Linear, values: Values) -> Vectors:
        """The norm's input, which sets its divisor. Without a norm it is never read, so it is not computed."""
        return values[:, 0] if self.norm is NO_NORM else _projected(linear, values).to(values)


def through_held(norm: Norm, part: Vectors, whole: Vectors) -> Vectors:
    """One part of a norm's input, through the norm without its bias, and with the divisor that it has on `whole`."""
    if norm is NO_NORM or isinstance(norm, Gain):
        return norm(part)
    if norm.centres:
        part = part - part.mean(-1, keepdim=True)
    part = part / _divisor(norm, whole)
    return part if norm.weight is None else part * norm.weight.to(part)


def bias_along(bias: Float[Tensor, " d_model"] | None, direction: Vectors) -> Float[Tensor, " token"]:
    return torch.zeros_like(direction[:, 0]) if bias is None else direction @ bias.to(direction)


def _projected(linear: Linear, values: Float[Tensor, "*token unit width"]) -> Float[Tensor, "*token d_model"]:
    return linear(values.flatten(-2))


def _by_head(
    z: Float[Tensor, "*token head d_head"], matrices: Float[Tensor, "head d_head d_model"], out: Tensor | None
) -> Float[Tensor, "head *token d_model"]:
    by_head = z.movedim(-2, 0)
    return torch.bmm(by_head.flatten(1, -2), matrices, out=out).unflatten(1, by_head.shape[1:-1])


def _divisor(norm: Norm, x: Float[Tensor, "*token d_model"]) -> Float[Tensor, "*token 1"]:
    x = widen(x)
    if norm.centres:
        x = x - x.mean(-1, keepdim=True)
    return (x.square().mean(-1, keepdim=True) + norm.eps).sqrt()
