"""Checkpoints, from which a long method resumes to the same result, and the key by which saved work is known."""

import hashlib
import json
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from circuits import files, processes
from circuits.results import migrations, storage
from circuits.results.checksums import lazy_identity
from circuits.tasks.texts import digest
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


class RunKey:
    """Tells whether saved work is this run's. Checkpoints, a study's stages and a family of subnetworks all ask it.

    Args:
        model: Its weights count, unless it is only a name.
        settings: All else that must be the same, as JSON can hold it.
        fingerprint: Computes a few numbers that show what no name or hash can, such as the hooks on a model.
        weights: The `Run.weights` of the call, if there is one.
    """

    def __init__(
        self,
        model: Model,
        settings: Any,
        fingerprint: Callable[[], Fingerprint] | None = None,
        weights: Callable[[], dict[str, str]] | None = None,
    ) -> None:
        self.model, self.settings, self._fingerprint = model, settings, fingerprint and cache(fingerprint)
        self.weights = (weights or lazy_identity(model))()

    @property
    def identity(self) -> dict[str, Any]:
        """What a checkpoint keeps, so that a refusal can name the setting that differs."""
        return {name: _short(value) for name, value in (self.settings | self.weights).items()}

    @property
    def hash(self) -> str:
        """What a result keeps instead, since results are shared and the settings may hold a user's texts."""
        return digest(self.weights, self.settings)

    @property
    def numbers(self) -> Numbers | None:
        """What both keep of the fingerprint."""
        return self._fingerprint().numbers if self._fingerprint else None

    def difference(self, saved: Mapping[str, Any] | str, numbers: Numbers | None) -> str | None:
        """How the run that saved this `identity` or `hash` differs, and the start of a remedy. None if it does not."""
        if not isinstance(saved, str):
            ours = self.identity
            for name in sorted({*saved, *ours}):
                if saved.get(name) != ours.get(name):
                    return f"its {name} is {saved.get(name)!r}, not {ours.get(name)!r}. Repeat that run's arguments"
        elif saved != self.hash:
            return "it had another model, data or settings. Repeat that run's arguments"
        if self._fingerprint and (change := self._fingerprint().change_from(numbers)):
            return (
                f"{change}. That happens when the model carries other hooks, or when the metric refers to other "
                "values. Restore those of that run"
            )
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
        ours = RunKey(run.model, run.identity(key), fingerprint, run.weights)
        self.identity = ours.identity
        processes.agree({**self.identity, "checkpoint": path is None})
        if (file := self.path) is not None:
            self.state = processes.once(lambda: self._opened(file, run, ours))

    def _opened(self, path: Path, run: "Run", key: RunKey) -> dict[str, Any]:
        """Read the state to go on from, and raise if it is that of another run."""
        storage.check_suffix(path)
        if not files.check_writable(path, overwrite=True).exists():
            self._numbers = key.numbers
            return {}
        kind, state = storage.load(path, "If it was a checkpoint, delete it to start again.")
        if kind != "Checkpoint":
            raise ValueError(f"{path} holds a {kind}, not a checkpoint. Give another path.")
        identity = migrations.checkpoint_identity(state.pop("identity", {}), self.identity, run.model)
        numbers = state.pop("fingerprint", None)
        if difference := key.difference(identity, numbers):
            raise ValueError(f"{path} is the checkpoint of another run: {difference}, or give another path.")
        if state and numbers is None and key.numbers is not None:
            migrations.check_without_fingerprint(path, self.identity, state, run)
        self._numbers = numbers or key.numbers
        return migrations.checkpoint_state(state, identity)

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
