"""Checkpoints, from which a long method resumes to the same result."""

import hashlib
import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from circuits import files
from circuits.experiments.experiment import Experiment
from circuits.results import storage
from circuits.tasks.texts import digest


class Checkpoint:
    """The state of one run, kept in a `.safetensors` or `.json` file. Without a path it keeps nothing."""

    def __init__(self, path: files.PathLike | None, identity: Callable[[], dict[str, Any]], every: float = 15) -> None:
        """`identity` gives what must be the same in a run that resumes. The file is written `every` so many seconds."""
        self.path, self.every = None if path is None else Path(path).expanduser(), every
        self.state: dict[str, Any] = {}
        self._saved_at, self._unsaved = time.monotonic(), False
        if self.path is None:
            return
        storage.check_suffix(self.path)
        files.check_writable(self.path, overwrite=True)
        self.identity = {key: _short(value) for key, value in identity().items()}
        if self.path.exists():
            self._resume(self.path)

    @classmethod
    def of(cls, path: files.PathLike | None, experiment: Experiment, method: str, **settings: object) -> "Checkpoint":
        return cls(path, lambda: cls.identity_of(experiment, method, **settings))

    @staticmethod
    def identity_of(experiment: Experiment, method: str, **settings: object) -> dict[str, Any]:
        about = experiment.provenance(method, **settings)
        found = {**about.pop("settings"), **about, **weights_identity(experiment.model)}
        return {key: found[key] for key in sorted(found.keys() - {"versions", "task", "seconds"})}

    def _resume(self, path: Path) -> None:
        kind, state = storage.load(path)
        if kind != "Checkpoint":
            raise ValueError(f"{path} holds a {kind}, not a checkpoint. Give another path.")
        theirs = state.pop("identity")
        for key in sorted({*theirs, *(self.identity.keys() - {"checksum"})}):
            if theirs.get(key) != self.identity.get(key):
                raise ValueError(
                    f"{path} is the checkpoint of another run: its {key} is {theirs.get(key)!r}, not "
                    f"{self.identity.get(key)!r}. Repeat that run's arguments, or give another path."
                )
        self.state = state

    def update(self, **state: Any) -> None:
        """Note a consistent state, whose tensors must not change afterwards. It is written every so often."""
        self.state, self._unsaved = {**self.state, **state}, True
        if self.due():
            self._save()

    def due(self) -> bool:
        return self.path is not None and time.monotonic() - self._saved_at > self.every

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Write the latest state on the way out, also after an error or Ctrl-C."""
        try:
            yield
        finally:
            self._save()

    def _save(self) -> None:
        if self.path is not None and self._unsaved:
            storage.save(self.path, "Checkpoint", {"identity": self.identity, **self.state}, overwrite=True)
        self._saved_at, self._unsaved = time.monotonic(), False


def _short(value: object) -> object:
    """The value as JSON keeps it, or its hash if it is long."""
    text = json.dumps(value)
    return json.loads(text) if len(text) < 200 else hashlib.sha256(text.encode()).hexdigest()[:16]


def weights_identity(model: nn.Module) -> dict[str, str]:
    """Tells a model from a fine-tuned one of the same name.

    `checksum` covers the bits of every value, so it sees a single tuned head. `weights` is from a few values of each
    parameter, and is all that a checkpoint without a checksum is known by.
    """
    parameters = [parameter.detach() for parameter in model.parameters()]
    samples = (p[(slice(8),) * p.ndim].cpu().double().abs().sum() for p in parameters)
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    sums = [int(part.sum()) for p in parameters for part in torch.atleast_1d(p).view(integers[p.itemsize]).split(4096)]
    return {"weights": f"{float(sum(samples)):.12g}", "checksum": digest(sums)}
