"""Checkpoints, from which a long method resumes to the same result."""

import hashlib
import json
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from circuits import files, processes
from circuits.results import migrations, storage
from circuits.results.checksums import weights_identity
from interventions.model import Model

if TYPE_CHECKING:
    from circuits.runs.run import Run

Numbers = dict[str, list[float]]  # by what they measure

GRADIENTS = "the model's gradients"  # they round about four times as much as other numbers


@dataclass(frozen=True)
class Fingerprint:
    """A run's first numbers, by which a later run tells whether it still computes the same thing."""

    numbers: Numbers
    tolerance: float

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
        run: "Run | None" = None,
        key: Mapping[str, Any] | None = None,
        fingerprint: Callable[[], Fingerprint] | None = None,
        every: float = 15,
    ) -> None:
        """`Run.resume` explains the arguments."""
        path = None if run is None else run.options["checkpoint"]
        self.path, self.every = None if path is None else Path(path).expanduser(), every
        self.state: dict[str, Any] = {}
        self._saved_at, self._unsaved, self._writes = time.monotonic(), False, processes.rank() == 0
        self._numbers: Numbers | None = None  # only the process that writes has them
        if run is None or (path is None and processes.count() == 1):
            return
        weights = {} if isinstance(run.model, str) else weights_identity(run.model)
        self.identity = {name: _short(value) for name, value in (run.identity(key) | weights).items()}
        processes.agree({**self.identity, "checkpoint": path is None})
        if (file := self.path) is not None:
            self.state = processes.once(lambda: self._opened(file, run, fingerprint))

    def _opened(self, path: Path, run: "Run", fingerprint: Callable[[], Fingerprint] | None) -> dict[str, Any]:
        """Read the state to go on from, and raise if it is that of another run."""
        state = self._read(path, run.model)
        earlier = state.pop("fingerprint", None)
        if fingerprint is None:
            return state
        if state and earlier is None:
            migrations.check_without_fingerprint(path, self.identity, state, run)
        now = fingerprint()
        if change := now.change_from(earlier):
            raise ValueError(
                f"{path} is the checkpoint of another run: {change}. That happens when the model carries other "
                "hooks, or when the metric refers to other values. Restore those of that run, or give another path."
            )
        self._numbers = earlier or now.numbers
        return state

    def _read(self, path: Path, model: Model) -> dict[str, Any]:
        storage.check_suffix(path)
        if not files.check_writable(path, overwrite=True).exists():
            return {}
        kind, state = storage.load(path, "If it was a checkpoint, delete it to start again.")
        if kind != "Checkpoint":
            raise ValueError(f"{path} holds a {kind}, not a checkpoint. Give another path.")
        theirs = migrations.checkpoint_identity(state.pop("identity", {}), self.identity, model)
        for key in sorted({*theirs, *self.identity}):
            if theirs.get(key) != self.identity.get(key):
                raise ValueError(
                    f"{path} is the checkpoint of another run: its {key} is {theirs.get(key)!r}, not "
                    f"{self.identity.get(key)!r}. Repeat that run's arguments, or give another path."
                )
        return migrations.checkpoint_state(state)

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
