"""Share work between the processes that `torchrun` or `accelerate launch` starts.

Every process makes the same calls, takes its share of the pairs, and gets the whole result. Only small sums travel,
over gloo, so the models may be on any device. With one process, all of this does nothing.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist

__all__ = ["Stopped", "alone", "count", "is_first", "once", "spread"]

T = TypeVar("T")
R = TypeVar("R")

_PATIENCE = timedelta(days=14)  # one process may wait for another's whole run; a dead one closes its sockets at once
# torchrun's names, and those of the MPIs through which accelerate starts processes on CPUs.
_LAUNCHERS = ("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE")
_alone = ContextVar("alone", default=False)


class Stopped(RuntimeError):
    """Another process of the job has ended."""


@contextmanager
def alone() -> Iterator[None]:
    """Within this, calls do all their work in this process. Use it where processes do different things."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def count() -> int:
    """How many processes share the work."""
    return 1 if _alone.get() else _job()[1]


def is_first() -> bool:
    """Whether this is the job's first process, which is the one that should print and save."""
    return _job()[0] == 0


def rank() -> int:
    """This process's place among those that share the work."""
    return 0 if _alone.get() else _job()[0]


def _job() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    for place, size in _LAUNCHERS:
        if {place, size, "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            return int(os.environ[place]), int(os.environ[size])
    return 0, 1


def _group() -> Any:
    if not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
        dist.init_process_group(backend, rank=_job()[0], world_size=_job()[1])
    return _gloo(dist.group.WORLD)


@cache
def _gloo(world: object) -> Any:
    return dist.new_group(backend="gloo", timeout=_PATIENCE)


def share(items: Sequence[T], together: bool = False) -> Sequence[T]:
    """This process's items: one in every few, or `together`, a stretch of neighbours. There may be none."""
    if together:
        return items[-(-len(items) * rank() // count()) : -(-len(items) * (rank() + 1) // count())]
    return items[rank() :: count()]


def gathered(work: Callable[[], T]) -> list[T]:
    """What `work` gives in each process, where it runs alone. If it raises in any, it raises in all."""
    if count() == 1:
        return [work()]
    group, outcomes = _group(), list[Any]([None] * count())
    own: tuple[T | None, Exception | None]
    try:
        with alone():
            own = work(), None
    except Exception as error:
        own = None, error
    try:
        dist.all_gather_object(outcomes, own, group)
    except RuntimeError as error:
        raise own[1] or Stopped(
            "Another process of this job has stopped. A call that has a checkpoint resumes when it is repeated."
        ) from error
    for _, failure in own, *outcomes:
        if failure is not None:
            raise failure
    return [value for value, _ in outcomes]


def once(work: Callable[[], T]) -> T:
    """Run `work` in the first process, and give its result to all, as in `once(lambda: scores.save(path))`."""
    own = [work] if rank() == 0 else []
    return gathered(lambda: [each() for each in own])[0][0]


def spread(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`work` on each of some independent items, in order. Each is done by one process alone."""
    own = share(listed := list(items))
    parts = gathered(lambda: [work(item) for item in own])
    return [parts[index % len(parts)][index // len(parts)] for index in range(len(listed))]


def total(terms: Iterable[Any]) -> Any:
    """The sum of every process's terms, which is the same in all of them to the last bit."""
    return sum(gathered(lambda: sum(terms)))


def rounds(parts: Iterable[T]) -> Iterator[Sequence[T]]:
    """The next of every process's `parts`, for as long as any has more."""
    return zip(parts, strict=True) if count() == 1 else _exchanged(iter(parts))


def _exchanged(own: Iterator[T]) -> Iterator[list[T]]:
    while found := [part for some in gathered(lambda: list(islice(own, 1))) for part in some]:
        yield found


def agree(identity: Mapping[str, object]) -> None:
    """Raise unless every process is about to do the same."""
    first, *others = gathered(lambda: identity)
    for key in sorted({key for other in others for key in {*first, *other} if first.get(key) != other.get(key)})[:1]:
        raise ValueError(
            f"The processes share the work of each call, but were given different ones: their {key} differs. Give all "
            "the same model, task and settings, or make the call within `with circuits.processes.alone():`."
        )
