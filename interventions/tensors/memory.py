"""Cut work into batches that fit in memory, and go on in smaller ones when they turn out not to."""

import math
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size

T = TypeVar("T")

_GIB = 2**30
_GROUPS = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")
_LAST_RESORTS = 10  # halvings that are tried on a single item, since they shrink the chunks within it too
# Only CUDA's caching allocator has an exception of its own. The others raise a RuntimeError that says one of these.
_EXHAUSTED = re.compile(
    "out of memory"  # the CUDA and HIP runtimes, and Apple's MPS
    "|invalid buffer size"  # MPS, for one tensor that is too large
    "|_ALLOC_FAILED"  # cuBLAS, cuDNN and their kin
    "|can't allocate memory|cannot allocate memory"  # the CPU on Linux and macOS
    "|not enough memory"  # the CPU on Windows
    "|bad.alloc",  # C++ itself
    re.IGNORECASE,
)


class TooLarge(MemoryError):
    """The work does not fit in memory, however it is cut up."""


def batched(
    items: Iterable[T],
    size: float | None = None,
    *,
    cost: Callable[[T, T | None], float] = lambda item, previous: 0,
    max_cost: float = math.inf,
    length: Callable[[T], int] = lambda item: 0,
    max_tokens: float = math.inf,
) -> Iterator[list[T]]:
    """Put neighbouring items into one batch until it would pass a limit. An item that is too large goes alone.

    Args:
        size: The most items in a batch.
        cost: What an item adds to its batch, given the item before it there. A batch costs at most `max_cost`.
        length: An item's number of tokens. Padded to its longest item, a batch has at most `max_tokens`.
    """
    batch: list[T] = []
    spent, longest = 0.0, 0
    for item in items:
        spent += cost(item, batch[-1] if batch else None)
        longest = max(longest, length(item))
        if batch and (len(batch) == size or spent > max_cost or (len(batch) + 1) * longest > max_tokens):
            yield batch
            batch, spent, longest = [], cost(item, None), length(item)
        batch.append(item)
    if batch:
        yield batch


def free(device: torch.device) -> int:
    """The bytes that this process can still allocate on a device."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return max(min([psutil.virtual_memory().available, *_room_in_groups()]), 1)


def _room_in_groups() -> Iterator[int]:
    """What is left of each limit that Linux's control groups put on this process, as in a container or a Slurm job.

    A limit may be on any group above ours, and counts all processes in that group. The kernel can drop cached files.
    """
    for line in _GROUPS.read_text().splitlines() if _GROUPS.is_file() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers:  # version 2
            root, limit, usage, prefix = _MOUNT, "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            root, limit, usage, prefix = _MOUNT / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in own, *own.parents:
            with suppress(OSError, ValueError):  # a container shows only its own part, and "max" is no limit
                room = int((root / folder / limit).read_text()) - int((root / folder / usage).read_text())
                counts = dict(row.split() for row in (root / folder / "memory.stat").read_text().splitlines())
                yield room + sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))


def require(needed: float, device: torch.device, what: str, remedy: str) -> None:
    """Refuse work before it starts."""
    if needed > (room := free(device)):
        raise TooLarge(f"{what} needs about {shown(needed)}, but {device} has {shown(room)} free. {remedy}")


def shown(size: float) -> str:
    return f"{size / _GIB:,.1f} GiB" if size >= _GIB else f"{size / 2**20:.3g} MiB"


class Budget:
    """The bytes that one batch may keep: a quarter of what is free, and on a CPU at most 1 GiB.

    `CIRCUITS_MEMORY` sets it, in GiB. Each time that memory runs out, it halves, and so do all further batches.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.halvings = device, 0
        self.releases: list[Callable[[], None]] = []  # they drop what is kept only for speed
        self._bytes = _given() or min(free(device) // 4, _GIB if device.type == "cpu" else math.inf)

    @property
    def bytes(self) -> int:
        return self.scaled(int(self._bytes))

    @property
    def to_keep(self) -> int:
        """The bytes for what training keeps between its steps. A CPU's batches are small by choice, so it has more."""
        return self.bytes * (4 if self.device.type == "cpu" else 1)

    def scaled(self, size: int) -> int:
        return max(1, -(-size >> self.halvings))

    def each(self, batches: Iterable[Sequence[Any]], work: Callable[[Any], Iterable[T]]) -> Iterator[T]:
        """What `work` yields for each batch. Where memory runs out, it starts on that piece again, in halves."""
        for batch in batches:
            start = 0
            while start < len(batch):
                piece = batch[start : start + self.scaled(len(batch))]
                try:
                    yield from work(piece)
                    start += len(piece)
                    continue
                except (MemoryError, RuntimeError) as error:
                    self._check(error, len(batch))
                self._halve()  # only now, since the error's frames held the tensors

    def retried(self, work: Callable[[], T]) -> T:
        """For work that sizes its own chunks by `scaled`."""
        (result,) = self.each([[None]], lambda _: [work()])
        return result

    def _check(self, error: Exception, items: int) -> None:
        if not ran_out(error) or isinstance(error, TooLarge):
            raise error
        if self.halvings >= math.log2(items) + _LAST_RESORTS:
            raise TooLarge(
                f"A single prompt does not fit on {self.device}, which has {shown(free(self.device))} free ({error}). "
                "Shorten the prompts, choose fewer sites, or load the model in bfloat16 or with device_map='auto'."
            ) from error

    def _halve(self) -> None:
        if not self.halvings:
            warnings.warn(f"{self.device} ran out of memory. Going on in smaller batches.", stacklevel=2)
        self.halvings += 1
        for release in self.releases:
            release()
        clear_device_cache(garbage_collection=True)


def ran_out(error: Exception) -> bool:
    """Whether an error says that an allocation failed."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return bool(_EXHAUSTED.search(str(error))) or should_reduce_batch_size(error)


def _given() -> int | None:
    if not (given := os.environ.get("CIRCUITS_MEMORY")):
        return None
    with suppress(ValueError):
        if 0 < float(given) < math.inf:
            return math.ceil(float(given) * _GIB)
    raise ValueError(f"CIRCUITS_MEMORY is {given!r}. Set it to the GiB that a batch may take, such as 4, or unset it.")
