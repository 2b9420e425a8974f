"""Checkpoints, from which a long method resumes to the same result."""

import hashlib
import json
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import torch
from torch import nn

from circuits import processes
from circuits.io import files
from circuits.results import storage
from circuits.tasks.texts import digest
from interventions.adapter import unused_parameters

Numbers = dict[str, list[float]]  # by what they measure

GRADIENTS = "the model's gradients"  # they round about four times as much as other numbers
_OPTIONAL = {"checksum", "metric_source"}  # a checkpoint without these is known by the rest
_EARLIER = "earlier"  # the entries of an identity for which earlier versions had other values


@dataclass(frozen=True)
class Fingerprint:
    """A run's first numbers, by which a later run tells whether it still computes the same thing.

    `customised` says whether the user's own code, a hook or a metric, took part in computing them.
    """

    numbers: Numbers
    tolerance: float
    customised: bool

    def change_from(self, earlier: Numbers | None) -> str | None:
        """What differs from the numbers of an earlier run by more than rounding, in words, or None."""
        for name, values in (earlier or {}).items():
            before, now = np.array(values), np.array(self.numbers.get(name, values))
            allowed = self.tolerance * (4 if name == GRADIENTS else 1) * np.linalg.norm(before)
            if before.shape != now.shape or np.linalg.norm(now - before) > allowed:
                return f"on the same prompts, {name} have changed"
        return None


class Checkpoint:
    """The state of one run, kept in a `.safetensors` or `.json` file. Without a path it keeps nothing.

    Where processes share the run, all hold the same state, and the first reads and writes the file.
    """

    def __init__(
        self,
        path: files.PathLike | None = None,
        identity: Callable[[], dict[str, Any]] | None = None,
        every: float = 15,
        *,
        fingerprint: Callable[[], Fingerprint] | None = None,
        corrected: Callable[[], bool] = lambda: False,
    ) -> None:
        """The file is written `every` so many seconds.

        Args:
            identity: Gives the arguments and hashes that must be the same in a run that resumes.
            fingerprint: Computes a first batch, which must also be the same in such a run, up to rounding.
            corrected: Says whether the versions that kept no fingerprint got this run wrong. Their work is then redone.
        """
        self.path, self.every = None if path is None else Path(path).expanduser(), every
        self.state: dict[str, Any] = {}
        self._saved_at, self._unsaved, self._writes = time.monotonic(), False, processes.rank() == 0
        self._numbers: Numbers | None = None  # only the process that writes has them
        if identity is None or (self.path is None and processes.count() == 1):
            return
        self._accepted = [{key: _short(value) for key, value in each.items()} for each in accepted(identity())]
        self.identity = self._accepted[0]
        processes.agree({**self.identity, "checkpoint": self.path is None})
        self.state = processes.once(lambda: self._opened(fingerprint, corrected))

    def _opened(self, fingerprint: Callable[[], Fingerprint] | None, corrected: Callable[[], bool]) -> dict[str, Any]:
        """Read the state to go on from, and raise if it is that of another run."""
        if self.path is None:
            return {}
        state = self._read(self.path)
        earlier = state.pop("fingerprint", None)
        if fingerprint is None:
            return state
        now = fingerprint()
        if change := now.change_from(earlier):
            raise ValueError(
                f"{self.path} is the checkpoint of another run: {change}. That happens when the model carries other "
                "hooks, or when the metric refers to other values. Restore those of that run, or give another path."
            )
        self._numbers = earlier or now.numbers
        if state and earlier is None and corrected():
            warnings.warn(
                f"{self.path} is from an earlier version, which computed this run wrongly. Starting it again.",
                stacklevel=2,
            )
            return {}
        if state and earlier is None and now.customised:
            warnings.warn(
                f"{self.path} is from an earlier version, so it cannot show whether your hooks or your metric have "
                "changed since. Resuming it. If they have changed, delete it and start again.",
                stacklevel=2,
            )
        return state

    def _read(self, path: Path) -> dict[str, Any]:
        storage.check_suffix(path)
        if not files.check_writable(path, overwrite=True).exists():
            return {}
        kind, state = storage.load(path, "If it was a checkpoint, delete it to start again.")
        if kind != "Checkpoint":
            raise ValueError(f"{path} holds a {kind}, not a checkpoint. Give another path.")
        theirs = state.pop("identity", {})
        if _same_name(theirs.get("model", ""), str(self.identity.get("model", "?"))):
            theirs["model"] = self.identity["model"]
        for key in sorted({*theirs, *(self.identity.keys() - _OPTIONAL)}):
            if theirs.get(key) not in [each.get(key) for each in self._accepted]:
                raise ValueError(
                    f"{path} is the checkpoint of another run: its {key} is {theirs.get(key)!r}, not "
                    f"{self.identity.get(key)!r}. Repeat that run's arguments, or give another path."
                )
        return state

    def update(self, **state: Any) -> None:
        """Note a consistent state, whose tensors must not change afterwards. It is written every so often."""
        self.state, self._unsaved = {**self.state, **state}, True
        if self.due():
            self._save()

    def due(self) -> bool:
        return self.path is not None and time.monotonic() - self._saved_at > self.every

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Write the latest state on the way out: also after an error, Ctrl-C, or a scheduler's SIGTERM."""
        handles = self.path is not None and threading.current_thread() is threading.main_thread()
        if handles := handles and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._terminated)
        try:
            yield
        finally:
            try:
                self._save()
            finally:
                if handles:
                    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _terminated(self, *_: object) -> None:
        raise KeyboardInterrupt("SIGTERM")

    def _save(self) -> None:
        if self.path is not None and self._unsaved and self._writes:
            values = {"identity": self.identity, "fingerprint": self._numbers, **self.state}
            try:
                storage.save(self.path, "Checkpoint", values, overwrite=True)
            except KeyboardInterrupt:  # a launcher sends SIGTERM just when another process's error has led here
                storage.save(self.path, "Checkpoint", values, overwrite=True)
                raise
        self._saved_at, self._unsaved = time.monotonic(), False


def beside(path: files.PathLike | None, name: str) -> Path | None:
    """The path of a checkpoint for one part of a run."""
    return None if path is None else Path(path).with_stem(Path(path).stem + name)


def _short(value: object) -> object:
    """The value as JSON keeps it, or its hash if it is long."""
    text = json.dumps(value)
    return json.loads(text) if len(text) < 200 else hashlib.sha256(text.encode()).hexdigest()[:16]


def _same_name(one: str, other: str) -> bool:
    """A file may name a model by its whole path."""
    return PureWindowsPath(one).name == PureWindowsPath(other).name


def accepted(identity: dict[str, Any]) -> list[dict[str, Any]]:
    """The identity to save, and after it any other by which earlier versions knew the same run."""
    now = {key: value for key, value in identity.items() if key != _EARLIER}
    return [now, {**now, **identity[_EARLIER]}] if _EARLIER in identity else [now]


def weights_identity(model: nn.Module) -> dict[str, Any]:
    """Tells a model from a fine-tuned one of the same name.

    `checksum` covers the bits of every value that is in memory, so it sees a single tuned head. `weights` is from a
    few values of each parameter, and is all that a checkpoint without a checksum is known by.
    Both leave out an encoder's unused head, which may be random. Earlier versions counted it, so see `accepted`.
    """
    totals = {id(parameter): _totals(parameter.detach()) for parameter in model.parameters() if not parameter.is_meta}
    unused = {id(parameter) for parameter in unused_parameters(model)}
    found = _summary([each for key, each in totals.items() if key not in unused])
    return {**found, _EARLIER: _summary(list(totals.values()))} if unused else found


def _totals(weight: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
    """The summed size of its first few values, and sums over the bits of all."""
    sample = weight[(slice(8),) * weight.ndim].cpu().double().abs().sum()
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    parts = torch.atleast_1d(weight).view(integers[weight.itemsize]).split(4096)
    if weight.device.type == "cpu" and type(weight) is torch.Tensor:  # torch would first copy them into int64
        return sample, [int(part.numpy().sum(dtype=np.int64)) for part in parts]
    return sample, [int(part.sum()) for part in parts]


def _summary(totals: list[tuple[torch.Tensor, list[int]]]) -> dict[str, str]:
    samples, sums = [sample for sample, _ in totals], [part for _, parts in totals for part in parts]
    return {"weights": f"{float(sum(samples)):.12g}", "checksum": digest(sums)}
