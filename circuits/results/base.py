"""What all results have: a record of how they were made, and a file that they are saved in."""

import textwrap
from dataclasses import dataclass, fields
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, get_args

from torch import Tensor

from circuits.files import PathLike
from circuits.results import migrations, storage
from circuits.results.report.pages import Viewable

RESULTS_FILE, REPORT_FILE = "results.json", "report.html"

# The kinds of result that are defined outside `circuits.results`, and the module to import before one is opened.
_OWNERS = {
    "Classification": "circuits.studies.reserve",
    "Continual": "circuits.studies.continual",
    "Degradation": "circuits.studies.reserve",
    "Family": "circuits.studies.core",
    "Generalisation": "circuits.studies.core",
    "Interaction": "circuits.studies.core",
    "Mitigation": "circuits.studies.bias",
    "Resilience": "circuits.studies.reserve",
    "Subspace": "circuits.methods.find.aligning",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result(Viewable):
    """The fields record how the result was made. `settings` has the method's own arguments."""

    kinds: ClassVar[dict[str, type["Result"]]] = {}

    method: str
    model: str
    task: str
    task_hash: str
    pairs: int
    metric: str
    source: str
    direction: str
    engine: str
    seed: int
    versions: dict[str, str]
    settings: dict[str, Any]
    seconds: float = 0.0  # of the call that returned the result, so not of any that it resumed from

    def __post_init__(self) -> None:
        """Check that the fields agree on the size of each axis in their annotations. In a damaged file they may not."""
        sizes: dict[str, int] = {}
        for field in fields(self):
            value, axes = getattr(self, field.name), _axes(field.type)
            if value is None or not axes:
                continue
            shape = value.shape if isinstance(value, Tensor) else [len(value)]
            for axis, size in zip(axes, shape, strict=True):
                name, size = axis.removeprefix("1+"), size - axis.startswith("1+")
                if sizes.setdefault(name, int(name) if name.isdecimal() else size) != size:
                    raise ValueError(f"the field {field.name} has {size} entries along {name}, not {sizes[name]}")

    def __init_subclass__(cls) -> None:
        Result.kinds[cls.__name__] = cls

    @property
    def title(self) -> str:
        if self.pairs:
            return f"{self.method}: {self.metric} of {self.subject} on {self.task} ({self.pairs:,} pairs)"
        return f"{self.method}: {self.subject}".removesuffix(": ")

    @property
    def subject(self) -> str:
        """The model, and any hooks that it ran under."""
        hooks = self.settings.get("hooks")
        if not hooks or not isinstance(hooks, list | tuple):  # an evaluation may have saved only their number
            return self.model
        return f"{self.model} under {textwrap.shorten(' and '.join(hooks), 100, placeholder=' ...')}"

    def provenance(self) -> dict[str, Any]:
        """The fields that say how the result was made."""
        return {field.name: getattr(self, field.name) for field in fields(Result)}

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write a `.json` or `.safetensors` file, which `circuits.read` opens."""
        return storage.save(path, type(self).__name__, self._values(), overwrite)

    def to_json(self) -> str:
        """What `save` writes to a `.json` file."""
        return storage.as_json(type(self).__name__, self._values())

    def _values(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return values | {"settings": shareable(self.settings)}


def shareable(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings without the prompts that a report shows, and without the tokens that label a figure's positions.

    Whoever shares a file of scores does not expect it to hold their text. A position that is labelled by its slot,
    as in `{subject}`, keeps that label.
    """
    kept = {name: value for name, value in settings.items() if name not in ("prompts", "position_labels")}
    slots = {at: label for at, label in settings.get("position_labels", {}).items() if label.startswith("{")}
    return {**kept, "position_labels": slots} if slots else kept


def _axes(annotation: Any) -> list[str]:
    """The axes of `Float[Tensor, "pair name"]`, which may be optional, or of `Annotated[tuple[str, ...], "name"]`."""
    for part in annotation, *get_args(annotation):
        if isinstance(axes := getattr(part, "dim_str", part), str):
            return axes.split()
    return []


def unmeasured(method: str, model: str, **settings: object) -> dict[str, Any]:
    """The fields of a result that no run of ours produced."""
    blank = dict.fromkeys(("task", "task_hash", "metric", "source", "direction", "engine"), "")
    return {**blank, "method": method, "model": model, "pairs": 0, "seed": 0, "versions": {}, "settings": settings}


def read(path: PathLike) -> Any:
    """Open a saved result, or the one in a folder that the command line wrote."""
    path = Path(path).expanduser()
    path = path / RESULTS_FILE if path.is_dir() else path
    kind, values = storage.load(path)
    if kind == "Changes":
        raise ValueError(f"{path} holds changed weights. Open it with circuits.apply_changes(model, path).")
    try:
        kind, values = migrations.result(kind, values)
        if kind in _OWNERS:
            import_module(_OWNERS[kind])
        values = {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
        return Result.kinds[kind](**values)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise storage.damaged(path, error) from error
