"""What all results have: a record of how they were made, a file, and ways to show themselves."""

import textwrap
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, get_args

import pandas as pd
from plotly.graph_objects import Figure
from torch import Tensor

from circuits import files
from circuits.files import PathLike
from circuits.results import effects, latex, migrations, storage
from circuits.results.pages import Section
from circuits.tasks.spreadsheets import write_table

RESULTS_FILE, REPORT_FILE = "results.json", "report.html"

# The kinds of result that are defined outside `circuits.results`, and the module to import before one is opened.
_OWNERS = {
    "Classification": "circuits.studies.reserve",
    "Continual": "circuits.continual",
    "Degradation": "circuits.studies.reserve",
    "Mitigation": "circuits.studies.bias",
    "Subspace": "circuits.methods.find.aligning",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result(ABC):
    """A result shows itself as text, in a notebook, in a report or in a spreadsheet, and can be saved.

    The fields record how it was made, and `settings` has the method's own arguments. A subclass adds its numbers as
    fields, and writes `to_frame` and `plot`.
    """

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
            value, axes = getattr(self, field.name), axes_of(field.type)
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
            pairs = "1 pair" if self.pairs == 1 else f"{self.pairs:,} pairs"
            return f"{self.method}: {self.metric} of {self.subject} on {self.task} ({pairs})"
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

    @abstractmethod
    def to_frame(self) -> pd.DataFrame:
        """The whole result as a table."""

    @abstractmethod
    def plot(self) -> Figure:
        """The result as a plotly figure."""

    @property
    def rounding(self) -> float:
        """The largest score that rounding alone explains. No page says that such a score helps or harms."""
        return effects.rounding(self.provenance())

    def summary(self, rows: int = 10) -> pd.DataFrame:
        """The part of the table that is shown in a notebook or terminal."""
        return self.to_frame()

    def figures(self) -> list[Figure]:
        """The figures of a report."""
        return [self.plot()]

    def widget(self) -> str:
        """Any interactive part, as HTML."""
        return ""

    def notes(self) -> list[str]:
        """How to read the table."""
        return []

    def finding(self) -> str:
        """What the top result means, in a plain sentence."""
        return ""

    def columns_explained(self) -> dict[str, str]:
        """The meaning of the summary's columns, beyond those that mean the same in every result."""
        return {}

    def sections(self) -> list[Section]:
        """The parts of its page in a report. The first has the title."""
        parts = self.summary(), self.notes(), self.figures(), self.widget()
        return [Section(self.title, *parts, columns=self.columns_explained())]

    def to_table(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write every row of `to_frame()` as `.csv`, `.tsv`, `.xlsx` or `.tex`. No text runs as a formula."""
        frame = self.to_frame()
        if Path(path).suffix.lower() != ".tex":
            return write_table(frame, path, overwrite)
        narrow = self.summary(len(frame))  # its fewer columns fit on a page, but it may group the rows
        return files.write(path, latex.table(narrow if len(narrow) == len(frame) else frame), overwrite)

    def to_latex(self, rows: int = 10, *, digits: int = 3) -> str:
        """The summary as a LaTeX table for a paper, with so many significant `digits`. It needs `booktabs`."""
        return latex.table(self.summary(rows), digits)

    def text(self, rows: int = 10) -> str:
        """The title, summary and notes as plain text."""
        return Section(self.title, self.summary(rows), self._sentences()).text()

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return Section(self.title, self.summary(), self._sentences()).cell()

    def _sentences(self) -> list[str]:
        return [sentence for sentence in (self.finding(), *self.notes()) if sentence]


def shareable(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings without the prompts that a report shows, and without the tokens that label a figure's positions.

    Whoever shares a file of scores does not expect it to hold their text. A position that is labelled by its slot,
    as in `{subject}`, keeps that label.
    """
    kept = {name: value for name, value in settings.items() if name not in ("prompts", "position_labels")}
    slots = {at: label for at, label in settings.get("position_labels", {}).items() if label.startswith("{")}
    return {**kept, "position_labels": slots} if slots else kept


def axes_of(annotation: Any) -> list[str]:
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
    if kind == "Dictionary":
        raise ValueError(f"{path} holds a dictionary. Open it with circuits.Dictionary.load(path).")
    try:
        kind, values = migrations.result(kind, values)
        if kind in _OWNERS:
            import_module(_OWNERS[kind])
        values = {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
        return Result.kinds[kind](**values)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise storage.damaged(path, error) from error
