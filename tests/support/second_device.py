"""A second device on a machine that has none. It computes on the CPU, but like a GPU refuses to mix with it.

Like Apple's GPU it has no float64, even in a copy to the host, and finds no eigenvalues.

It also counts what would cost time on a GPU, in `COUNTS`:

- `reads` are the times that Python must wait for the device: for a value, or for a shape that depends on values.
- `copies` are those from the host to the device.
- `calls` are all operators on the device, with views.

Registering a device lasts for the whole process, so only `make test-devices` and `benchmarks.counts` import this.
"""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("elsewhere")
torch.accelerator.empty_cache = lambda: None  # it has no allocator
DEVICE, aten = torch.device("elsewhere:0"), torch.ops.aten
_INDEXING = aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
COUNTS = Counter()


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        with torch.inference_mode(False):
            tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, **layout, device=DEVICE)
        tensor.held = values
        return tensor

    def __repr__(self):
        return f"Elsewhere({self.held})"

    def tolist(self):
        COUNTS["reads"] += 1
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})


def _mapped(function, value):
    """An operator's arguments or results with each tensor replaced. torch's `tree_map` takes several times as long."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, (tuple, list)):
        return type(value)([_mapped(function, each) for each in value])
    if isinstance(value, dict):
        return {name: _mapped(function, each) for name, each in value.items()}
    return value


def _tensors(value):
    found = []
    _mapped(found.append, value)
    return found


def _count(function, args, kwargs, tensors):
    away = [isinstance(x, Elsewhere) for x in tensors]
    arrives = kwargs["device"].type == DEVICE.type if kwargs.get("device") is not None else any(away)
    if not (arrives or any(away)):
        return
    COUNTS["calls"] += 1
    if function is aten._to_copy.default:
        COUNTS.update(reads=not arrives, copies=not away[0])
    elif function is aten.copy_.default:
        COUNTS.update(reads=not away[0], copies=not away[1])
    elif function in _INDEXING:
        indices = [index for index in args[1] if index is not None]
        COUNTS["reads"] += any(isinstance(index, Elsewhere) and index.dtype == torch.bool for index in indices)
        COUNTS["copies"] += sum(not isinstance(index, Elsewhere) for index in indices)
    else:
        COUNTS["reads"] += bool(_WAITING & set(function.tags))


def _run(function, args, kwargs):
    tensors = _tensors((args, kwargs))
    _count(function, args, kwargs, tensors)
    checked = _tensors((args[0], args[2:])) if function in _INDEXING else tensors  # a GPU takes indices from the CPU
    away = any(isinstance(x, Elsewhere) for x in tensors)
    home = [x for x in checked if not isinstance(x, Elsewhere) and x.ndim]
    if away and home and function not in (aten.copy_.default, aten._has_compatible_shallow_copy_type.default):
        raise RuntimeError(f"Expected all tensors to be on the same device in {function}")
    if kwargs.get("device") is not None:
        away = kwargs["device"].type == DEVICE.type
        kwargs = {**kwargs, "device": torch.device("cpu")} if away else kwargs
    given = {id(getattr(x, "held", x)): x for x in tensors}
    plain, options = _mapped(lambda x: x.held if isinstance(x, Elsewhere) else x, (args, kwargs))

    def placed(x):
        return given[id(x)] if id(x) in given else Elsewhere(x)

    result = function(*plain, **options)
    if away:
        result = _mapped(placed, result)
    outputs = _tensors(result)
    involved = any(isinstance(x, Elsewhere) for x in (*given.values(), *outputs))
    if involved and (function is aten._linalg_eigh.default or any(x.dtype == torch.float64 for x in outputs)):
        raise TypeError(f"This device has no float64 and no eigenvalues, as in {function}")
    return result


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})


# torch.tensor and indexing by lists go past the mode.
@torch.library.impl("aten::empty_strided", "privateuseone")
def _empty(size, stride, dtype=None, **_):
    return Elsewhere(torch.empty_strided(size, stride, dtype=dtype, device="cpu"))


@torch.library.impl("aten::_copy_from", "privateuseone")
def _copy(source, target, non_blocking=False):
    COUNTS.update(reads=not isinstance(target, Elsewhere), copies=not isinstance(source, Elsewhere))
    getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target
