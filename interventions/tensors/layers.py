"""A transformer as plain tensors, which are views of the model's own weights."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from interventions.tensors.memory import without_onednn


def widen(x: Tensor) -> Tensor:
    """Half precision as float32, for sums. Wider types are unchanged."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def capped(x: Tensor, cap: float | None) -> Tensor:
    """Gemma's soft limit on attention scores and logits."""
    return cap * (x / cap).tanh() if cap else x


def distance(ours: Tensor, theirs: Tensor) -> float:
    """The size of the difference between two activations, as a share of the second."""
    if ours.numel() != theirs.numel():
        return math.inf
    ours, theirs = widen(ours).flatten(), widen(theirs).flatten().to(ours.device)
    return float((ours - theirs).norm() / theirs.norm().clamp_min(1e-30))


def rounding(dtype: torch.dtype) -> float:
    """The largest `distance` that the rounding of a few steps explains."""
    return max(1e-4, 4 * epsilon(dtype))


def epsilon(dtype: torch.dtype) -> float:
    """The relative size of one rounding. An 8-bit layer's steps are 1/127 of a token's largest value, so are coarse."""
    return 0.03 if dtype == torch.int8 else torch.finfo(dtype).eps


def precision_of(module: torch.nn.Module, dtype: torch.dtype) -> torch.dtype:
    """The type whose rounding a module has on inputs of `dtype`. 8-bit layers round their inputs to 8 bits too."""
    return torch.int8 if any(weight.dtype == torch.int8 for weight in module.parameters()) else dtype


def matches(ours: Tensor, theirs: Tensor) -> bool:
    return distance(ours, theirs) <= rounding(theirs.dtype)


def multiples(before: Tensor, after: Tensor, parts: Sequence[Tensor], known: Iterable[object]) -> list[float] | None:
    """The numbers with which `parts` add up to the change from `before` to `after`, if there are any.

    Each is 1 or one of the `known` constants. A least-squares fit would be too coarse in half precision.
    """
    constants = [1.0, *sorted({value for value in known if isinstance(value, float) and value != 1})]

    def missed(numbers: Sequence[float]) -> float:
        added = (number * widen(part).reshape(before.shape).to(before.device) for number, part in zip(numbers, parts))  # noqa: B905
        return distance(widen(before) + sum(added), after)

    best = min(itertools.product(constants, repeat=len(parts)), key=missed)
    return list(best) if missed(best) <= rounding(after.dtype) else None


class Scratch:
    """Buffers for large temporaries, which are slow to allocate because their pages must be mapped afresh."""

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}

    def __call__(self, name: str, like: Tensor, *shape: int) -> Tensor:
        """An uninitialised tensor that is valid until the next call with this name."""
        size = math.prod(shape)
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers[name] = like.new_empty(size)
        return self._buffers[name][:size].view(shape)

    def holds(self, x: Tensor) -> bool:
        return any(x.data_ptr() == buffer.data_ptr() for buffer in self._buffers.values())

    def clear(self) -> None:
        self._buffers.clear()


@dataclass(frozen=True)
class Linear:
    """`x @ weight + bias`. A weight that the model stores head by head keeps that layout."""

    weight: Float[Tensor, "*head d_in d_out"]
    bias: Float[Tensor, " all_out"] | None

    @property
    def matrix(self) -> Float[Tensor, "d_in all_out"]:
        return rearrange(self.weight, "head d_in d_out -> d_in (head d_out)") if self.weight.ndim == 3 else self.weight

    def __call__(self, x: Float[Tensor, "... d_in"], out: Tensor | None = None) -> Float[Tensor, "... all_out"]:
        if self.weight.ndim == 3 and out is None and x.shape[:-1].numel() < x.shape[-1]:
            # Laying the heads' outputs side by side then copies less than doing so with their weights.
            by_head = torch.bmm(x.reshape(1, -1, x.shape[-1]).expand(len(self.weight), -1, -1), self.weight)
            joined = by_head.transpose(0, 1).flatten(1).unflatten(0, x.shape[:-1])
            return joined if self.bias is None else joined + self.bias
        weight = self.matrix
        if out is None:
            return F.linear(x, weight.T, self.bias)
        torch.mm(x.flatten(0, -2), weight, out=out.flatten(0, -2))
        return out if self.bias is None else out.add_(self.bias)


@dataclass(frozen=True)
class Norm:
    """LayerNorm if it `centres`, otherwise RMSNorm."""

    centres: bool
    eps: float
    weight: Float[Tensor, " d_model"] | None
    bias: Float[Tensor, " d_model"] | None

    def __call__(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        if self.centres:
            return F.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps)
        if self.weight is not None and self.weight.dtype != x.dtype:  # Gemma's 1 + w, which half precision would round
            return self(x.to(self.weight.dtype)).to(x.dtype)
        return F.rms_norm(x, x.shape[-1:], self.weight, self.eps)

    def pull_back(
        self, gradients: Float[Tensor, "n token d_model"], stream: Float[Tensor, "token d_model"], frozen: bool = False
    ) -> None:
        """Turn many gradients at the norm's output into those at its input, in place.

        With x the normalised stream and s its scale, the Jacobian is the gain times (I - x x^T / d) / s. LayerNorm also
        takes out the mean, which is one more direction to remove. If the scale is `frozen`, x is not removed.
        """
        stream = widen(stream)
        if self.centres:
            stream = stream - stream.mean(-1, keepdim=True)
        inverse_scale = (stream.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        x = stream * inverse_scale
        gradients *= inverse_scale if self.weight is None else inverse_scale * self.weight.to(x.device)
        directions = ([] if frozen else [x]) + ([torch.ones_like(x)] if self.centres else [])
        if directions:
            removed, by_token = torch.stack(directions, 1), gradients.transpose(0, 1)
            by_token.baddbmm_(by_token @ removed.mT, removed, alpha=-1 / x.shape[-1])


class _NoNorm(Norm):
    def __call__(self, x: Tensor) -> Tensor:
        return x

    def pull_back(self, gradients: Tensor, stream: Tensor, frozen: bool = False) -> None:
        pass


NO_NORM = _NoNorm(False, 0.0, None, None)


def gelu(x: Tensor) -> Tensor:
    with without_onednn(x):
        return F.gelu(x)


# GPT-2's GELU is x * sigmoid(_SCALE * (x + _CUBIC * x^3)), which avoids torch's tanh. That is slow on a CPU.
_SCALE, _CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715
_PIECE = 2**17  # so many numbers stay in a CPU's cache


def gelu_tanh(x: Tensor) -> Tensor:
    if has_torch_function_unary(x):  # so that changed backward rules see one activation
        return handle_torch_function(gelu_tanh, (x,), x)
    traced = type(x) is not Tensor  # the compiler makes a kernel of its own
    if x.requires_grad and x.device.type == "cpu" and x.element_size() >= 4 and not traced:
        return _GeluTanh.apply(x)
    return F.gelu(x, approximate="tanh")


def _sigmoid(x: Tensor) -> Tensor:
    return torch.addcmul(x.new_full((), _SCALE), x, x, value=_SCALE * _CUBIC).mul_(x).sigmoid_()


class _GeluTanh(torch.autograd.Function):
    """GPT-2's GELU. It finds its slopes in the forward pass, while the inputs are in a CPU's cache."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        values, slopes = (torch.empty_like(x, memory_format=torch.contiguous_format) for _ in range(2))
        for piece, value, slope in zip(*(each.reshape(-1).split(_PIECE) for each in (x, values, slopes)), strict=True):
            s = _sigmoid(piece)
            torch.mul(piece, s, out=value)
            inner = torch.addcmul(x.new_full((), _SCALE), piece, piece, value=3 * _SCALE * _CUBIC).mul_(value)
            torch.lerp(inner, x.new_ones(()), s, out=slope)  # s + (1 - s) * inner
        ctx.save_for_backward(slopes)
        return values

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient * ctx.saved_tensors[0]


def in_place(activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply an activation in pieces that stay in a CPU's cache."""
    if x.device.type != "cpu" or x.element_size() < 4:
        return activation(x)
    for piece in x.view(-1).split(_PIECE):
        if activation is gelu_tanh:
            piece.mul_(_sigmoid(piece))
        else:
            piece.copy_(activation(piece))
    return x
