"""Run a model whose weights are in half precision as if they were in float32.

Half precision rounds each activation by up to 0.4% of its size, which is more than most heads' effects. The weights
themselves are exact numbers, though. So each is widened just for the operation that uses it, and the model takes no
more memory than before. This is done to torch's functions, so it needs to know nothing of the model.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from interventions.tensors.layers import Linear

HALVES = torch.bfloat16, torch.float16

# These read a part of a tensor, or only ask about it. Widening a whole weight for them would be a waste.
_LOOKING = {
    *("__get__", "__set__", "size", "dim", "numel", "stride", "data_ptr", "element_size", "__len__", "__hash__"),
    *("is_floating_point", "is_contiguous", "is_inference", "untyped_storage", "register_hook"),
    *("__getitem__", "embedding", "index_select", "select", "narrow", "split", "chunk", "unbind"),
    *("t", "transpose", "permute", "view", "unflatten", "squeeze", "unsqueeze", "expand", "detach"),
}


def is_floating(module: nn.Module) -> bool:
    """Whether none of a module's weights is quantised, and none is loaded only as it runs."""
    return all(
        type(weight) in (nn.Parameter, Tensor)
        and weight.is_floating_point()
        and weight.itemsize > 1
        and not weight.is_meta
        for weight in module.parameters()
    )


def can_widen(model: nn.Module) -> bool:
    return next(model.parameters()).dtype in HALVES and is_floating(model)


def widened(wanted: bool = True) -> AbstractContextManager[object]:
    """Within this, torch computes in float32 wherever it is given half precision, or is asked for it."""
    return _Widening() if wanted else nullcontext()


class Widened:
    """Stands in for an object, whose methods and properties then run `widened`."""

    def __init__(self, inner: object) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        with widened():
            found = getattr(self._inner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            with widened():
                return found(*args, **kwargs)

        return call if isinstance(found, MethodType) else found


class _Widening(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name in _LOOKING:
            found = func(*args, **kwargs)
            is_copy = name in ("__getitem__", "embedding", "index_select") and found._base is None
            return _wide(found) if is_copy else found
        if name == "linear" and not kwargs and args[1].ndim == 2:
            return Linear(args[1].T, *args[2:])(_wide(args[0]))
        if name == "addmm" and not kwargs and args[0].ndim == 1:  # as GPT-2's projections are written
            return Linear(args[2], args[0])(_wide(args[1]))
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if writes and args and isinstance(args[0], Tensor) and args[0].dtype in HALVES:
            return func(*args, **kwargs)  # a widened copy would take the edit, which would then be lost
        return func(*_wide(args), **{key: value if key == "out" else _wide(value) for key, value in kwargs.items()})


def _wide(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in HALVES else value
    if type(value) in (tuple, list):
        return type(value)(map(_wide, value))
    return torch.float32 if isinstance(value, torch.dtype) and value in HALVES else value
