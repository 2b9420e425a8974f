"""Checksums that tell a model from a fine-tuned one of the same name."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from circuits.tasks.texts import digest
from interventions.model import unused_parameters
from interventions.tensors.products import hash_of

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_shared = ContextVar[dict[int, Callable[[], dict[str, str]]]]("identities")


def weights_identity(model: nn.Module, unused_too: bool = False) -> dict[str, str]:
    """`checksum` covers the bits of every value in memory, and `weights` is the summed size of a few of them.

    An encoder's unused head may be drawn anew at each load, so by default it is left out.
    """
    unused = set() if unused_too else set(map(id, unused_parameters(model)))
    weights = [weight.detach() for weight in model.parameters() if not weight.is_meta and id(weight) not in unused]
    sample = sum(weight[(slice(8),) * weight.ndim].cpu().double().abs().sum() for weight in weights)
    sums = [total for weight in weights for total in _sums_of_bits(weight)]
    return {"weights": f"{float(sample):.12g}", "checksum": digest(sums)}


def lazy_identity(model: nn.Module | str) -> Callable[[], dict[str, str]]:
    """Gives `weights_identity`, which it computes only the first time. A model that is only a name has none.

    Keep it no longer than one call. An edit through `.data` leaves no trace but in the weights themselves.
    """
    identity = cache(lambda: {} if isinstance(model, str) else weights_identity(model))
    return _shared.get({}).setdefault(id(model), identity)


@contextmanager
def hashing_once() -> Iterator[None]:
    """For a method that calls other methods and changes no weight. They all share one `lazy_identity`."""
    token = _shared.set({})
    try:
        yield
    finally:
        _shared.reset(token)


def _sums_of_bits(weight: Tensor) -> list[int]:
    """On a CPU a hash is several times faster than these sums, so it looks them up after the first call."""
    parts = torch.atleast_1d(weight).view(_INTEGERS[weight.itemsize]).split(4096)
    if weight.device.type != "cpu" or type(weight) is not Tensor or not weight.is_contiguous():
        return [int(part.sum()) for part in parts]
    known = _sums_known(hash_of(weight), weight.shape, weight.itemsize)
    if not known:
        known += [int(part.numpy().sum(dtype=np.int64)) for part in parts]  # torch would first copy them into int64
    return known


@lru_cache(maxsize=4096)
def _sums_known(*weight: object) -> list[int]:
    return []
