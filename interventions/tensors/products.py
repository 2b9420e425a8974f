"""Multiply by a weight with the fastest back end that this machine has.

A GPU has one, which torch calls. On a CPU, torch calls MKL or the system's library, and that can be far from the best:
on some AMD processors oneDNN is twice as fast, above all if the weight is first packed into its own layout. So the
first large product times the candidates on a stand-in. `CIRCUITS_PRODUCTS` names one instead.

The product has the type of the input. So a weight in half precision can be multiplied in float32, and the reverse.
Packed and converted copies are kept within the memory budget. Each is labelled with a hash of the weight's bytes, so
that no edit goes unnoticed, not even one through `.data`.
"""

import os
import time
from collections.abc import Callable, Hashable
from functools import cache, cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
import xxhash
from jaxtyping import Float
from torch import Tensor

from interventions.tensors.memory import Budget

Inputs = Float[Tensor, "row d_in"]
Outputs = Float[Tensor, "row d_out"]
Weight = Float[Tensor, "d_in d_out"]
Bias = Float[Tensor, " d_out"] | None

_SMALL = 2**17  # a weight with fewer numbers is left to torch
_LARGE = 2**25  # one with more, such as an unembedding, is never copied whole
_FEW = 128  # with up to so many rows, reading the weight takes much of the time, and another back end may lead
# The stand-in stays in the cache, unlike a model's weights. That flatters torch, and a packed weight least.
_HANDICAPS = {"torch": 1.08, "onednn": 1.0, "packed": 0.97}

# oneDNN caches a kernel for each shape, and each of those pins a freed block of the heap. To keep memory flat, it gets
# at most `_PIECE` rows at a time, filled out to a multiple of `_STEP`. A few round numbers of rows need no cutting.
_PIECE, _STEP = 512, 16
_ROUND = range(_PIECE, 4 * _PIECE + 1, 2 * _STEP)


def _by_torch(x: Inputs, weight: Weight, bias: Bias, out: Outputs | None) -> Outputs:
    return torch.mm(x, weight, out=out) if bias is None else torch.addmm(bias, x, weight, out=out)


def _by_onednn(x: Inputs, weight: Weight, bias: Bias, out: Outputs | None) -> Outputs:
    """`weight` may be packed."""
    weight = weight if weight.is_mkldnn else weight.T
    if not (weight.is_mkldnn or weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()  # on a slice of a joint projection, oneDNN would take a thousand times as long

    def product(rows: Inputs) -> Outputs:
        filled = F.pad(rows, (0, 0, 0, -len(rows) % _STEP)) if len(rows) % _STEP else rows
        return torch.ops.mkldnn._linear_pointwise(filled, weight, bias, "none", [], "")[: len(rows)]

    if len(x) <= _PIECE or len(x) in _ROUND:
        return product(x)
    out = x.new_empty(len(x), len(weight)) if out is None else out
    for rows, into in zip(x.split(_PIECE), out.split(_PIECE), strict=True):
        into.copy_(product(rows))
    return out


def _packed(weight: Weight) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.T.contiguous(), _PIECE)


BACK_ENDS: dict[str, Callable[[Inputs, Weight, Bias, Outputs | None], Outputs]] = {
    "torch": _by_torch,
    "onednn": _by_onednn,
    "packed": _by_onednn,
}


def back_ends(dtype: torch.dtype) -> list[str]:
    """Those that can multiply this type on this CPU."""
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    if has_onednn and dtype == torch.bfloat16:
        has_onednn = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return list(BACK_ENDS) if has_onednn and dtype in (torch.float32, torch.bfloat16) else ["torch"]


@cache
def _seconds(dtype: torch.dtype, few: bool, by_output: bool, names: tuple[str, ...], threads: int) -> dict[str, float]:
    """Each back end's best time on a stand-in. They take turns, since the machine's speed may drift.

    A weight is `by_output` if each output's numbers lie together, as in `nn.Linear`.
    """
    x = torch.ones(32 if few else _PIECE, 768, dtype=dtype, device="cpu")
    weight = x.new_ones(1536, 768).T if by_output else x.new_ones(768, 1536)
    weights = {name: _packed(weight) if name == "packed" else weight for name in names}
    out, best = x.new_empty(len(x), 1536), dict.fromkeys(names, float("inf"))
    for _ in range(8 if few else 3):
        for name in names:
            start = time.perf_counter()
            BACK_ENDS[name](x, weights[name], None, out)
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def _fastest(dtype: torch.dtype, rows: int, by_output: bool, may_pack: bool) -> str:
    names = back_ends(dtype)
    if named := os.environ.get("CIRCUITS_PRODUCTS"):
        if named not in BACK_ENDS:
            raise ValueError(f"CIRCUITS_PRODUCTS is {named!r}. Set it to one of {', '.join(BACK_ENDS)}, or unset it.")
        best = "onednn" if named == "packed" and not may_pack else named
        return best if best in names else "torch"
    if len(names) == 1:
        return names[0]
    seconds = _seconds(dtype, rows <= _FEW, by_output, tuple(names), torch.get_num_threads())
    return min(
        (name for name in names if may_pack or name != "packed"), key=lambda name: seconds[name] * _HANDICAPS[name]
    )


@cache
def gains_from(half: torch.dtype, device: torch.device) -> bool:
    """Whether a device multiplies this type faster than float32. A CPU without instructions for it is far slower."""
    if device.type == "cuda" and half == torch.bfloat16:
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type != "cpu":
        return True
    if not torch.backends.mkldnn.is_available():
        return False
    checks = torch.ops.mkldnn
    if not (checks._is_mkldnn_bf16_supported() if half == torch.bfloat16 else checks._is_mkldnn_fp16_supported()):
        return False
    threads = torch.get_num_threads()
    narrow, wide = (_seconds(each, False, True, tuple(back_ends(each)), threads) for each in (half, torch.float32))
    return 1.5 * min(narrow.values()) < min(wide.values())


def hash_of(x: Tensor) -> int:
    """Of the bytes of a tensor on the CPU. It takes no longer than reading them."""
    return xxhash.xxh3_64_intdigest(x.detach().contiguous().view(-1).view(torch.uint8).numpy().data)


class _Copy(NamedTuple):
    label: object  # of the weight that it was made from
    tensor: Tensor


# The copies last as long as the memory of their weights, and are found by their place in it and their form.
_copies: WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, _Copy]] = WeakKeyDictionary()


def drop_copies() -> None:
    _copies.clear()


def copied_bytes() -> int:
    tensors = [copy.tensor for found in _copies.values() for copy in found.values()]
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors)


class Matrix:
    """A weight that rows are multiplied by. One that is `reused` may be copied. It serves for one call of a method."""

    def __init__(self, weight: Weight, reused: bool = False) -> None:
        self.weight, self.reused = weight, reused
        # Some features of a dictionary make a weight of any width, whose shapes oneDNN must not see either.
        self._has_choice = weight.numel() >= _SMALL and (reused or not any(size % 64 for size in weight.shape))
        self._may_copy = reused and type(weight) is Tensor and _SMALL <= weight.numel() <= _LARGE
        self._labels: dict[int, object] = {}  # by torch's count of edits

    @cached_property
    def transposed(self) -> "Matrix":
        other = Matrix(self.weight.T, self.reused)
        other._labels = self._labels
        return other

    def __call__(
        self, x: Inputs, bias: Bias, out: Outputs | None = None, backward: torch.dtype | None = None
    ) -> Outputs:
        """`x @ weight + bias`, in the type of `x`. The result may be put in `out`, if that is faster than new memory.

        The product of the backward pass may have another type, `backward`.
        """
        weight = self.weight
        bias = None if bias is None else bias.to(x.dtype)
        trains = torch.is_grad_enabled() and (weight.requires_grad or (bias is not None and bias.requires_grad))
        plain = x.dtype == weight.dtype and backward is None and not self._is_tuned(x)
        if trains or plain:
            return _by_torch(x, weight.to(x.dtype), bias, out)
        if torch.is_grad_enabled() and x.requires_grad:
            return _Product.apply(x, self, bias, backward)
        if x.dtype != weight.dtype and weight.numel() > _LARGE:
            return self._in_pieces(x, bias, out)
        if not self._is_tuned(x):
            return _by_torch(x, self._as(x.dtype), bias, out)
        by_output = weight.stride(0) == 1
        name = _fastest(x.dtype, len(x), by_output, self._may_copy)
        if name == "packed":
            if (packed := self._copy(x.dtype, packed=True)) is not None:
                return _by_onednn(x, packed, bias, out)
            name = _fastest(x.dtype, len(x), by_output, False)
        return BACK_ENDS[name](x, self._as(x.dtype), bias, out)

    def _is_tuned(self, x: Inputs) -> bool:
        """Whether we choose a back end. The compiler, whose tensors have a class of their own, chooses by itself."""
        return self._has_choice and x.is_cpu and type(x) is Tensor and len(x) > 1

    def _in_pieces(self, x: Inputs, bias: Bias, out: Outputs | None) -> Outputs:
        out = x.new_empty(len(x), self.weight.shape[1]) if out is None else out
        size = max(1, (_LARGE // 8 if x.is_cpu else _LARGE) // len(self.weight))
        for start in range(0, out.shape[1], size):
            columns = slice(start, start + size)
            out[:, columns] = Matrix(self.weight[:, columns])(x, None if bias is None else bias[columns])
        return out

    def _as(self, dtype: torch.dtype) -> Weight:
        """A GPU converts a weight in a small share of the time of its product, so only a CPU keeps the result."""
        kept = self._copy(dtype, packed=False) if dtype != self.weight.dtype and self.weight.is_cpu else None
        return self.weight.to(dtype) if kept is None else kept

    def _copy(self, dtype: torch.dtype, packed: bool) -> Tensor | None:
        """The weight in this form, or None if it is not to be kept."""
        if not self._may_copy:
            return None
        weight = self.weight
        found = _copies.setdefault(weight.untyped_storage(), {})
        key = weight.storage_offset(), weight.shape, weight.stride(), weight.dtype, dtype, packed
        if key in found and found[key].label == self._label():
            return found[key].tensor
        found.pop(key, None)
        if copied_bytes() + weight.numel() * dtype.itemsize > Budget(weight.device).bytes:
            self._may_copy = False
            return None
        with torch.inference_mode(False):
            converted = weight.detach().to(dtype)
            found[key] = _Copy(self._label(), _packed(converted) if packed else converted)
        return found[key].tensor

    def _label(self) -> object:
        """The hash of the weight's bytes. It is taken once, and again after any edit that torch has counted."""
        weight = self.weight
        version = 0 if weight.is_inference() else weight._version
        if version not in self._labels:
            self._labels[version] = hash_of(weight.T if weight.stride(0) == 1 else weight)
        return self._labels[version]


class _Product(torch.autograd.Function):
    """A product whose gradient is one more product. Autograd's own would keep a converted weight until then."""

    @staticmethod
    def forward(ctx: Any, x: Inputs, matrix: Matrix, bias: Bias, backward: torch.dtype | None) -> Outputs:
        ctx.matrix, ctx.dtype = matrix, backward or x.dtype
        return matrix(x, bias).detach()  # autograd would refuse later edits to a view

    @staticmethod
    def backward(ctx: Any, gradient: Outputs) -> tuple[Inputs, None, None, None]:
        if torch._C._functorch.is_legacy_batchedtensor(gradient):  # `is_grads_batched` works only with torch's own
            return gradient @ ctx.matrix.weight.T.to(gradient.dtype), None, None, None
        return ctx.matrix.transposed(gradient.to(ctx.dtype), None).to(gradient.dtype), None, None, None
