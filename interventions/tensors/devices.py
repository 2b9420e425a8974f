"""Move values to a device without making it wait, and keep its arithmetic exact and free of other threads' settings.

A GPU works through a queue. Python waits for that queue to empty whenever it reads a value, and also whenever it
indexes a tensor with a list or calls `torch.tensor(..., device=)`. The loops therefore keep what decides their shapes
in NumPy, and send it over with the functions here.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

_turn = threading.RLock()


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """An array, a list or a CPU tensor, on the device."""
    if not isinstance(values, Tensor):
        values = torch.from_numpy(np.array(values))
        values = values.long() if values.dtype == torch.int32 else values  # NumPy 1 has those on Windows
    return values.to(device, dtype, non_blocking=device.type == "cuda")  # on MPS the copy could outlive its source


def selection(indices: Sequence[int], device: torch.device) -> slice | Int[Tensor, " index"]:
    """What picks these entries from an axis. For neighbours that is a slice, so the result is a view and no copy."""
    if not len(indices):
        return slice(0)
    span = range(indices[0], indices[0] + len(indices))
    return slice(span.start, span.stop) if list(indices) == list(span) else upload(indices, device)


def picked(x: Tensor, axis: int, indices: Sequence[int]) -> Tensor:
    """These entries of an axis. If they are all of them, no operator is called."""
    if list(indices) == list(range(x.shape[axis])):
        return x
    chosen = selection(indices, x.device)
    return x.index_select(axis, chosen) if isinstance(chosen, Tensor) else x[(slice(None),) * axis + (chosen,)]


@contextmanager
def own_turn() -> Iterator[None]:
    """Wait until no other thread is in a call, and then compute in the type that the model was loaded in.

    A call puts hooks on the model for a while, and changes torch's settings and random state, which all models share.
    So there is one lock for the whole process. To work on several models at once, use several processes.
    """
    with _turn, ExitStack() as stack:
        for device in "cpu", "cuda", "mps", "xpu":
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield


@contextmanager
def full_precision() -> Iterator[None]:
    """Compute float32 products in float32, even if the user allows TF32 or bfloat16 for them, or autocasts.

    The probes that find a model's structure need this, since they tell a wrong sum from a right one by its error.
    """
    with own_turn(), ExitStack() as stack:
        backends: tuple[Any, Any] = torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None)
        settable = [backend for backend in backends if hasattr(backend, "fp32_precision")]  # since torch 2.9
        for backend in settable:
            stack.callback(_restore, backend, backend.fp32_precision)
        with suppress(RuntimeError):  # there is no overall setting if each backend has been given its own
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for backend in settable:
            backend.fp32_precision = "ieee"
        yield


def _restore(backend: Any, precision: str) -> None:
    """A backend that took its precision from `torch.backends.fp32_precision` must go on following that."""
    backend.fp32_precision = "none"
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision
