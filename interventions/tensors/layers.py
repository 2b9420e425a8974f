"""A transformer as plain tensors, which are views of the model's own weights."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function_unary, wrap_torch_function

from interventions.tensors.products import Matrix

_ROWS = 512  # so many rows of a projection stay in a CPU's cache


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
        if not like.is_cpu:  # a GPU's allocator reuses memory by itself
            return like.new_empty(shape)
        size, known = math.prod(shape), self._buffers.get(name)
        if known is None or len(known) < size or known.dtype != like.dtype:
            self._buffers[name] = like.new_empty(size)
        return self._buffers[name][:size].view(shape)

    def clear(self) -> None:
        self._buffers.clear()


@dataclass(frozen=True)
class Half:
    """The half-precision type in which some products may be done.

    It is wrapped because a widened model turns any bare `torch.bfloat16` argument into float32.
    """

    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Linear:
    """`x @ weight + bias`, in the type of `x` and on the device of the weight. Every product with a weight goes here.

    A weight that the model stores head by head keeps that layout. One that is `reused` is worth a packed copy.
    """

    weight: Float[Tensor, "*head d_in d_out"]
    bias: Float[Tensor, " all_out"] | None = None
    reused: bool = False

    @property
    def matrix(self) -> Float[Tensor, "d_in all_out"]:
        return rearrange(self.weight, "head d_in d_out -> d_in (head d_out)") if self.weight.ndim == 3 else self.weight

    @cached_property
    def _kept(self) -> Matrix:
        return Matrix(self.weight, self.reused)

    def _product(self) -> Matrix:
        return self._kept if self.weight.ndim == 2 else Matrix(self.matrix)

    # These methods are single operations to any `TorchFunctionMode`, which then leaves the types within them alone.
    @wrap_torch_function(lambda self, x, *args, **kwargs: (x,))
    def __call__(
        self, x: Float[Tensor, "... d_in"], out: Tensor | None = None, half: Half | None = None
    ) -> Float[Tensor, "... all_out"]:
        """`out` is spare memory for the result. With `half`, the backward pass multiplies in that type."""
        rows = x.to(self.weight.device).reshape(x.shape[:-1].numel(), x.shape[-1])
        if self.weight.ndim == 3 and out is None and len(rows) < x.shape[-1]:
            # Laying the heads' outputs side by side then copies less than doing so with their weights.
            by_head = torch.bmm(rows.expand(len(self.weight), -1, -1), self.weight.to(x.dtype))
            joined = by_head.transpose(0, 1).flatten(1).unflatten(0, x.shape[:-1])
            return joined if self.bias is None else joined + self.bias
        y = self._product()(rows, self.bias, out, half.dtype if half else None)
        return y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[-1])

    @wrap_torch_function(lambda self, x, *args, **kwargs: (x,))
    def near(
        self, x: Float[Tensor, "n token d_in"], known: tuple[Tensor, Tensor], half: Half, out: Tensor | None = None
    ) -> Float[Tensor, "n token all_out"]:
        """The output for `x`, from the `known` input and output of the same tokens in another run.

        Only the difference is multiplied, in half precision. So rounding is a share of the change, and not of `x`.
        """
        (before, after), product = known, self._product()

        def moved(some: Tensor) -> Tensor:
            change = (some.to(before.device) - before).to(half.dtype)
            return product(change.flatten(0, 1), None).unflatten(0, some.shape[:2])

        if x.requires_grad or not after.is_cpu or type(x) is not Tensor:
            return after + moved(x)
        # A few variants at a time stay in the cache. Adding tensors of two types would be several times slower.
        out = after.new_empty(len(x), *after.shape) if out is None else out.view(len(x), *after.shape)
        size = max(1, _ROWS // x.shape[1])
        for some, into in zip(x.split(size), out.split(size), strict=True):
            into.copy_(moved(some)).add_(after)
        return out

    def pull_back(self, gradient: Float[Tensor, "... all_out"]) -> Float[Tensor, "... d_in"]:
        """`gradient @ weight.T`: the gradient at the input, from that at the output."""
        return Linear(self.matrix.T)(gradient)


@dataclass(frozen=True)
class Norm:
    """LayerNorm if it `centres`, otherwise RMSNorm."""

    centres: bool
    eps: float
    weight: Float[Tensor, " d_model"] | None
    bias: Float[Tensor, " d_model"] | None

    def __call__(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        # The wider type is used. Half precision would round Gemma's gain of 1 + w.
        wide = x if self.weight is None else x.to(torch.promote_types(x.dtype, self.weight.dtype))
        weight, bias = (None if each is None else each.to(wide) for each in (self.weight, self.bias))
        if self.centres:
            return F.layer_norm(wide, x.shape[-1:], weight, bias, self.eps).to(x.dtype)
        return F.rms_norm(wide, x.shape[-1:], weight, self.eps).to(x.dtype)

    def pull_back(
        self, gradients: Float[Tensor, "n token d_model"], stream: Float[Tensor, "token d_model"], frozen: bool = False
    ) -> None:
        """Turn many gradients at the norm's output into those at its input, in place.

        With x the normalised stream and s its scale, the Jacobian is the gain times (I - x x^T / d) / s. LayerNorm also
        takes out the mean, which is one more direction to remove. If the scale is `frozen`, x is not removed.
        """
        stream, width = widen(stream), stream.shape[-1]
        if self.centres:
            x, _, inverse_scale = torch.native_layer_norm(stream, [width], None, None, self.eps)
        else:
            inverse_scale = (stream.square().mean(-1, keepdim=True) + self.eps).rsqrt()
            x = stream * inverse_scale
        gain = inverse_scale.expand_as(stream) if self.weight is None else inverse_scale * self.weight.to(stream.device)
        # The gradients are large, so they are read once for both directions, and written as seldom as can be.
        parts = torch.bmm(torch.stack([gain * x, gain], 1), gradients.permute(1, 2, 0)).div_(-width)
        along_x, mean = parts.permute(2, 0, 1).split(1, -1)
        if self.centres:
            torch.addcmul(mean, gradients, gain, out=gradients)
        else:
            gradients *= gain
        if not frozen:
            gradients.addcmul_(along_x, x)


class _NoNorm(Norm):
    def __call__(self, x: Tensor) -> Tensor:
        return x

    def pull_back(self, gradients: Tensor, stream: Tensor, frozen: bool = False) -> None:
        pass


NO_NORM = _NoNorm(False, 0.0, None, None)


def gelu(x: Tensor) -> Tensor:
    """The exact GELU of BERT and Pythia, by torch's own kernel, which is about as fast as oneDNN's.

    On a CPU, torch gives contiguous inputs to oneDNN. That caches a kernel for each new shape, and each of those pins a
    freed block of the heap, so memory would grow with the number of batches.
    """
    if not x.is_cpu or not x.is_contiguous() or x.numel() % 2 or not x.numel():
        return F.gelu(x)
    return F.gelu(x.view(2, -1).T).T.view(x.shape)


class _OwnGelu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_exact_gelu = func is F.gelu and kwargs in (None, {}, {"approximate": "none"})
        return gelu(*args) if is_exact_gelu else func(*args, **(kwargs or {}))


def with_flat_memory(device: torch.device) -> AbstractContextManager[object]:
    """Make a model's own code use our `gelu`, in this thread. Its backward pass then does so too."""
    return _OwnGelu() if device.type == "cpu" else nullcontext()


# GPT-2's GELU is x * sigmoid(_SCALE * (x + _CUBIC * x^3)), which avoids torch's tanh. That is slow on a CPU.
_SCALE, _CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715
_PIECE = 2**17  # so many numbers stay in a CPU's cache


def gelu_tanh(x: Tensor) -> Tensor:
    if has_torch_function_unary(x):  # so that changed backward rules see one activation
        return handle_torch_function(gelu_tanh, (x,), x)
    traced = type(x) is not Tensor  # the compiler makes a kernel of its own
    if not x.is_cpu or x.element_size() < 4 or traced:
        return F.gelu(x, approximate="tanh")
    return _GeluTanh.apply(x) if x.requires_grad else _sigmoid(x).mul_(x)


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
