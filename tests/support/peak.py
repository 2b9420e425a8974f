"""Measures the memory of a call, whatever the allocator keeps."""

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made within it hold at once."""

    def __init__(self):
        super().__init__()
        self.live, self.bytes = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        storages = [x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        if large := {StorageWeakRef(storage): storage.nbytes() for storage in storages if storage.nbytes() > 1000}:
            self.live = {ref: size for ref, size in self.live.items() if not ref.expired()} | large
            self.bytes = max(self.bytes, sum(self.live.values()))
        return result
