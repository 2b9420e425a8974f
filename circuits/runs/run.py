"""One call of a method: the checkpoint that it resumes from, its loop over batches, and the record of its result.

The items of a run may be anything, such as texts or prompts to continue. `PairRun` adds what the pairs of a task need.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any, TypeVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from tqdm import std
from tqdm.auto import tqdm

from circuits import processes
from circuits.results.base import unmeasured
from circuits.results.checksums import lazy_identity
from circuits.runs.checkpoints import Checkpoint, Fingerprint
from circuits.runs.options import DEFAULTS, Options
from interventions.core.errors import check_count
from interventions.hooks import described
from interventions.model import Hook, Model, bars_are_watched, name_of, revision_of, without_path
from interventions.tensors.memory import Budget

Item = TypeVar("Item")
Part = TypeVar("Part")

EXAMPLES = 3  # the prompts that a result keeps in memory for its report
_PACKAGES = "lens-circuits", "transformer-lens", "transformers", "torch"
_LOG_EVERY = 60  # seconds


@dataclass(eq=False, repr=False)
class Run:
    """What every method needs around its algorithm.

    Attributes:
        method: The name that the result records.
        model: Or only its name, for a method that loads a model of its own to train.
        options: As the user gave them. The defaults are added.
        hooks: Those that the call was given, besides any that the model carries.
        settings: The method's own arguments, which its result records.
        bar: The progress of the loop that is running.
        weights: Gives the checksum of the model's weights. The copies of a run share it, so a call hashes them once.
    """

    method: str
    model: Model
    options: Options
    hooks: Sequence[Hook] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    began: float = field(default_factory=time.perf_counter)
    bar: tqdm = field(default_factory=lambda: std.tqdm(disable=True))
    opened: Checkpoint | None = None
    weights: Callable[[], dict[str, str]] = dict  # `__post_init__` replaces this default

    def __post_init__(self) -> None:
        self.options = DEFAULTS | self.options
        if self.weights is dict:
            self.weights = lazy_identity(self.model)
        self.hooks = self.hooks if isinstance(self.hooks, list) else list(self.hooks)  # a mask's list knows its heads
        if self.options["batch_size"] is not None:
            check_count("batch_size", self.options["batch_size"])
        if not hasattr(self.options["seed"], "__index__") or self.options["seed"] < 0:
            raise ValueError(f"seed must be a whole number of at least 0, not {self.options['seed']!r}.")

    @property
    def seed(self) -> int:
        return int(self.options["seed"])

    def resume(
        self,
        key: Mapping[str, Any] | None = None,
        /,
        *,
        fingerprint: Callable[[], Fingerprint] | None = None,
        every: float = 15,
        **settings: Any,
    ) -> None:
        """Open the user's `checkpoint=`, so that the work in it is skipped. That of another run is refused.

        Args:
            key: What else must be the same in a run that resumes, but is not for the result to record.
            fingerprint: Computes a few numbers that must be the same too. They show a change to the model's hooks.
            every: The seconds between two saves.
            settings: The method's own arguments. The result records them, and they must be the same in such a run.
        """
        self.settings = self.settings | settings
        self.opened = Checkpoint(self, key, fingerprint, every)

    @property
    def checkpoint(self) -> Checkpoint:
        """The run's checkpoint. A method without settings of its own need not call `resume` for it."""
        if self.opened is None:
            self.resume()
        assert self.opened is not None
        return self.opened

    def identity(self, key: Mapping[str, Any] | None) -> dict[str, Any]:
        """What must be the same in a run that resumes this one, besides the model's weights."""
        return {**self.settings, **(key or {})}

    def parts(
        self,
        batches: Iterable[Sequence[Item]],
        work: Callable[[Sequence[Item]], Iterable[Part]],
        state: dict[str, Any],
        budget: Budget,
        bar: tqdm,
    ) -> Iterator[Part]:
        """What `work` yields for this process's batches, and what it yields in all the other processes.

        The caller adds each part to `state`, in place, and the checkpoint keeps copies of that. So a part is the most
        work that an interruption can lose. If memory runs out, a batch is tried again in halves.
        """
        checkpoint, consistent = self.checkpoint, False
        with bar as self.bar, checkpoint.saving():
            try:
                for finished in processes.rounds(budget.each(batches, work)):
                    consistent = False
                    yield from finished
                    consistent = True
                    if checkpoint.due():
                        checkpoint.update(**_copied(state))
            finally:
                if consistent and checkpoint.path is not None:
                    checkpoint.update(**_copied(state))

    def table(
        self,
        name: str,
        size: tuple[int, int],
        batches: Callable[[Sequence[int]], Iterable[Sequence[int]]],
        measure: Callable[[Sequence[int]], Float[Tensor, "item column"]],
        budget: Budget,
    ) -> Float[Tensor, "item column"]:
        """A table on the CPU with a row for each item. `batches` cuts up the numbers of those that are left to do.

        `name` labels the progress bar, and tells the table from others in the checkpoint.
        """
        state = self.restored(**{name: torch.full(size, torch.nan, dtype=torch.float32, device="cpu")})
        own = processes.share(state[name][:, 0].isnan().nonzero()[:, 0].tolist())

        def work(items: Sequence[int]) -> Iterator[tuple[list[int], Tensor]]:
            yield list(items), measure(items).cpu().float()
            self.bar.update(len(items))

        for items, rows in self.parts(batches(own), work, state, budget, self.progress(name, len(own))):
            state[name][items] = rows
        return state[name]

    def restored(self, **blank: Any) -> dict[str, Any]:
        """A state for `parts`: each entry as the checkpoint has it, or else as it is given here."""
        kept = {name: value for name, value in self.checkpoint.state.items() if name in blank}
        return blank | _copied(kept)

    def label(self, text: str) -> str | None:
        """The label of a progress bar, or None if the user wants no bar."""
        return text if self.options["progress"] else None

    def progress(self, label: str, total: float, done: float = 0) -> tqdm:
        return progress_bar(self.label(label), total, done)

    def provenance(self, fields: Mapping[str, Any] | None = None, /, **settings: Any) -> dict[str, Any]:
        """The fields that every result has, with these values for some `fields`, and these further `settings`."""
        settings = self.settings | settings
        if isinstance(self.model, str):
            name = without_path(self.model)
        else:
            name = name_of(self.model)
            state = {"hooks": described(self.model, self.hooks), "revision": revision_of(self.model)}
            settings |= {key: value for key, value in state.items() if value}
            settings["weights_hash"] = self.weights()["checksum"]
        return unmeasured(self.method, name, **plain(settings)) | {
            "seed": self.seed,
            "versions": {package: _version(package) for package in _PACKAGES},
            "seconds": round(time.perf_counter() - self.began, 3),
            **(fields or {}),
        }


def checked_hooks(hooks: object) -> list[Hook]:
    listed: list[Any] = [] if hooks is None else list(hooks) if isinstance(hooks, Iterable) else [hooks]
    for hook in listed:
        if not (isinstance(hook, tuple | list) and len(hook) == 2 and callable(hook[1])):
            raise TypeError(
                f"hooks must be a list of (name, function) pairs, but it holds {hook!r:.80}. Join lists with +, as in "
                "hooks.steer(...) + hooks.record(...)."
            )
        if not isinstance(hook[0], str):
            raise TypeError("Give each hook by its name. For a filter of names, make the call within model.hooks(...).")
    return listed


def plain(values: Mapping[str, object]) -> dict[str, Any]:
    """NumPy's numbers become Python's, which JSON can hold."""
    return {name: value.item() if isinstance(value, np.generic) else value for name, value in values.items()}


def _copied(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.clone() if isinstance(value, Tensor) else copy(value) for name, value in state.items()}


@cache
def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def progress_bar(label: str | None, total: float, done: float = 0) -> tqdm:
    """A bar with the time left, or none without a label. It appears only once the work has taken a second.

    Where the output goes to a file, a line is written every minute instead.
    """
    options = {"desc": label, "total": total, "initial": done, "leave": False, "smoothing": 0.05}
    options["disable"] = label is None or not processes.is_first()
    times = "{elapsed} done, {remaining} left{postfix}"
    if bars_are_watched():
        return tqdm(bar_format="{desc}: {percentage:3.0f}%|{bar}| " + times, delay=1, mininterval=0.5, **options)
    layout = "{desc}: {percentage:.0f}%, " + times
    return _Lines(bar_format=layout, delay=_LOG_EVERY, mininterval=_LOG_EVERY, miniters=0, **options)


class _Lines(std.tqdm):
    """Progress for a log, where a line cannot be drawn over."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None:  # a message is given only to wipe the bar
            print(self, file=self.fp, flush=True)
        return False
