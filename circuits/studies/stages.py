"""A study's folder. Each stage's result is kept there, so that repeating an interrupted command resumes it."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from circuits import files, processes, read, report
from circuits.results import Result
from circuits.results.base import REPORT_FILE, RESULTS_FILE
from circuits.results.migrations import weights_identities
from circuits.results.pages import Section
from circuits.runs.checkpoints import Fingerprint
from circuits.runs.fingerprints import of_texts
from circuits.studies.claims import Claim, heading, section
from circuits.tasks.texts import digest
from interventions.core.errors import check_choice
from interventions.core.sites import listed
from interventions.model import Model, probe_tokens, without_path

P = TypeVar("P")
R = TypeVar("R", bound=Result)


class Stages:
    """Refuses at once a folder that cannot be written, or that holds a finished study."""

    def __init__(self, out: files.PathLike, overwrite: bool) -> None:
        self.out, self.overwrite = Path(out).expanduser(), overwrite
        processes.once(lambda: [files.check_writable(self.out / n, overwrite) for n in (RESULTS_FILE, REPORT_FILE)])

    def path(self, name: str, suffix: str = ".json") -> Path:
        return self.out / "stages" / (re.sub(r"[^\w.-]+", "_", name) + suffix)

    def begun(self, name: str, keys: Sequence[str]) -> str:
        """The key under which `name` has a checkpoint, or else the first. The others are those of earlier versions."""
        patterns = {key: self.path(f"{name}.{key}", "*") for key in keys}
        return next((key for key, path in patterns.items() if any(path.parent.glob(path.name))), keys[0])

    def run(self, name: str, model: Model | None, inputs: object, make: Callable[..., R]) -> R:
        """Return the saved result of the same model and `inputs`, or else run `make(checkpoint=...)` and save that."""
        keys = [digest(None, inputs)] if model is None else keys_of(model, inputs)
        path, key = self.path(name), self.begun(name, keys)
        fingerprint = processes.once(lambda: _fingerprint(model))
        if (found := processes.once(lambda: self._kept(path, keys, fingerprint))) is not None:
            return found
        checkpoint = self.path(f"{name}.{key}", ".safetensors")
        result = make(checkpoint=checkpoint)
        result = replace(result, settings={**result.settings, "stage": key})
        stored = replace(result, settings={**result.settings, "fingerprint": fingerprint and fingerprint.numbers})
        processes.once(lambda: stored.save(path, overwrite=True))
        processes.once(lambda: files.remove(checkpoint))
        return result

    def _kept(self, path: Path, keys: Sequence[str], fingerprint: Fingerprint | None) -> Any:
        if not path.exists():
            return None
        try:
            found = read(path)
            earlier = found.settings.pop("fingerprint", None)
            changed = fingerprint and fingerprint.change_from(earlier)
            if found.settings.get("stage") in keys and not changed:
                return found
            cause = (
                "is from a run with another model, data or settings. Repeat that run's arguments and hooks, choose "
                "another folder"
            )
        except ValueError:
            cause = "is cut short or damaged. To redo that stage alone, delete it"
        if not self.overwrite:
            raise FileExistsError(f"{path} {cause}, or pass overwrite=True (--overwrite).")
        return None

    def finish(
        self, result: R, *more: Result | Section, paper: str, preset: str, claims: Iterable[Claim], notes: Sequence[str]
    ) -> R:
        """Write the result and its report, which opens with the paper, the preset, and the `claims` and `notes`."""
        rows = [list(claim) for claim in claims]
        result = replace(result, settings={**result.settings, "paper": paper, "preset": preset, "claims": rows})
        opening = [heading(paper, preset), *([section(rows, notes)] if rows else [])]

        def write() -> None:
            with files.undone_on_failure(self.out / REPORT_FILE):
                report(self.out / REPORT_FILE, *opening, result, *more, overwrite=True)
                result.save(self.out / RESULTS_FILE, overwrite=True)

        processes.once(write)
        return result


def keys_of(model: Model, *inputs: object) -> list[str]:
    """The hash of a model's weights and these inputs, and after it any that earlier versions made of them."""
    return [digest(identity, *inputs) for identity in weights_identities(model)]


def _fingerprint(model: Model | None) -> Fingerprint | None:
    """Tells a model under hooks from the same one without them."""
    return None if model is None else of_texts(model, [tuple(probe_tokens(model)[0].tolist())])


def short_names(models: Iterable[str]) -> dict[str, str]:
    """What each model is called in the study's files. Folders lose their path, and are numbered if they then clash."""
    names: dict[str, str] = {}
    for model in dict.fromkeys(models):
        name, copies = without_path(model), 1
        while name in names.values():
            copies += 1
            name = f"{without_path(model)} ({copies})"
        names[model] = name
    return names


def checked_choices(what: str, given: Iterable[str], valid: Iterable[str]) -> list[str]:
    for name in (names := listed(given)):
        check_choice(what, name, valid)
    return list(dict.fromkeys(map(str, names)))


def chosen_preset(preset: str | P, presets: Mapping[str, P]) -> tuple[str, P]:
    """The name and the settings of a named preset, or of the user's own."""
    if not isinstance(preset, str):
        return "custom", preset
    check_choice("preset", preset, presets)
    return preset, presets[preset]


def at_most(texts: Any, most: int | None, seed: int) -> Any:
    """A random sample of a task or of labelled texts, or all of it in its own order."""
    return texts if most is None or most >= len(texts) else texts.sample(most, seed)
