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
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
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


def _count(function, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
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
    _count(function, args, kwargs)
    checked = (args[0], args[2:]) if function in _INDEXING else (args, kwargs)  # a GPU takes indices from the CPU
    away = any(isinstance(leaf, Elsewhere) for leaf in tree_leaves((args, kwargs)))
    home = [x for x in tree_leaves(checked) if isinstance(x, torch.Tensor) and not isinstance(x, Elsewhere) and x.ndim]
    if away and home and function not in (aten.copy_.default, aten._has_compatible_shallow_copy_type.default):
        raise RuntimeError(f"Expected all tensors to be on the same device in {function}")
    if kwargs.get("device") is not None:
        away = kwargs["device"].type == DEVICE.type
        kwargs = {**kwargs, "device": torch.device("cpu")} if away else kwargs
    given = {id(getattr(x, "held", x)): x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
    plain, options = tree_map_only(Elsewhere, lambda x: x.held, (args, kwargs))

    def placed(x):
        return given.get(id(x), Elsewhere(x)) if away and isinstance(x, torch.Tensor) else x

    result = tree_map(placed, function(*plain, **options))
    outputs = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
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
