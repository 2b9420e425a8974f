"""A study's folder. Each stage's result is kept there, so that repeating an interrupted command resumes it."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from circuits import files, processes
from circuits.results import Result, Section, migrations, read
from circuits.results.base import REPORT_FILE, RESULTS_FILE
from circuits.results.report import report
from circuits.runs import fingerprints
from circuits.runs.checkpoints import RunKey
from interventions.model import Model, load_trainable, probe_tokens, without_path

R = TypeVar("R", bound=Result)


class Stages:
    """Refuses at once a folder that cannot be written, or that holds a finished study."""

    def __init__(self, out: files.PathLike, overwrite: bool = False) -> None:
        self.out, self.overwrite = Path(out).expanduser(), overwrite
        processes.once(lambda: [files.check_writable(self.out / n, overwrite) for n in (RESULTS_FILE, REPORT_FILE)])

    def path(self, name: str, suffix: str = ".json") -> Path:
        return self.out / "stages" / (re.sub(r"[^\w.-]+", "_", name) + suffix)

    def short_names(self, models: Iterable[str]) -> dict[str, str]:
        """What the files call each model. Folders lose their path, and are numbered if they then clash."""
        names: dict[str, str] = {}
        for model in dict.fromkeys(models):
            name, copies = without_path(model), 1
            while name in names.values():
                copies += 1
                name = f"{without_path(model)} ({copies})"
            names[model] = name
        processes.once(lambda: migrations.rename_stages(self.path, names))
        return names

    def hash(self, name: str, model: Model, inputs: object) -> str:
        """The hash of a model's weights and these inputs, for a checkpoint at `path(f"{name}.{hash}", ...)`."""
        return processes.once(lambda: migrations.stage_checkpoint(self.path(name, ""), RunKey(model, inputs), ""))

    def run(self, name: str, model: Model | files.PathLike, inputs: object, make: Callable[..., R]) -> R:
        """Return the saved result of the same model and `inputs`, or else run `make(checkpoint=...)` and save that.

        For a stage that loads an encoder of its own to train, `model` is that encoder's name or folder.
        """
        found, record, checkpoint = processes.once(lambda: self._opened(name, model, inputs))
        if found is not None:
            return found
        result = make(checkpoint=checkpoint)
        processes.once(lambda: _with(result, **record).save(self.path(name), overwrite=True))
        processes.once(lambda: files.remove(checkpoint))
        return _with(result, stage=record["stage"])

    def _opened(
        self, name: str, model: Model | files.PathLike, inputs: object
    ) -> tuple[Any, dict[str, Any], Path | None]:
        """This run's result if there is one, the settings by which a result is known, and else its checkpoint."""
        source = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
        if source:
            key = RunKey(load_trainable(source, "cpu")[0], inputs)
        else:
            probe = tuple(probe_tokens(model)[0].tolist())
            key = RunKey(model, inputs, partial(fingerprints.of_texts, model, [probe]))
        record = {"stage": key.hash, "fingerprint": key.numbers}
        if (found := self._kept(self.path(name), key, source)) is not None:
            return found, record, None
        begun = migrations.stage_checkpoint(self.path(name, ""), key, source)
        return None, record, self.path(f"{name}.{begun}", ".safetensors")

    def _kept(self, path: Path, key: RunKey, source: str) -> Result | None:
        if not path.exists():
            return None
        try:
            found = read(path)
        except ValueError:
            problem = "is cut short or damaged. To redo that stage alone, delete it"
        else:
            saved, numbers = found.settings.get("stage", ""), found.settings.pop("fingerprint", None)
            difference = key.difference(migrations.run_hash(saved, key, source), numbers)
            if difference is None:
                if saved != key.hash:  # so that the file is known by today's hash from now on
                    _with(found, stage=key.hash, fingerprint=numbers).save(path, overwrite=True)
                return found
            problem = f"is from another run: {difference}, choose another folder"
        if not self.overwrite:
            raise FileExistsError(f"{path} {problem}, or pass overwrite=True (--overwrite).")
        return None

    def finish(self, result: Result, *more: Result | Section, opening: Sequence[Section] = ()) -> None:
        """Write the result, and a report of the `opening`, the result and all that is `more`."""

        def write() -> None:
            with files.undone_on_failure(self.out / REPORT_FILE):
                report(self.out / REPORT_FILE, *opening, result, *more, overwrite=True)
                result.save(self.out / RESULTS_FILE, overwrite=True)

        processes.once(write)

    def remove(self, *patterns: str) -> None:
        """Delete the folder's files that match any of these patterns."""
        processes.once(lambda: files.remove(*(path for pattern in patterns for path in self.out.glob(pattern))))


def _with(result: R, **settings: object) -> R:
    return replace(result, settings={**result.settings, **settings})
