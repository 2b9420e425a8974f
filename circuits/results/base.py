"""What all results have: where they came from, a table, a figure, and a file."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from html import escape
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
from plotly.graph_objects import Figure

from circuits.files import PathLike
from circuits.results import storage
from circuits.spreadsheets import write_table

RESULTS_FILE, REPORT_FILE = "results.json", "report.html"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result(ABC):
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

    def __init_subclass__(cls) -> None:
        Result.kinds[cls.__name__] = cls

    @abstractmethod
    def to_frame(self) -> pd.DataFrame:
        """The whole result as a table."""

    @abstractmethod
    def plot(self) -> Figure:
        """The result as a plotly figure."""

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

    @property
    def title(self) -> str:
        if not self.pairs:
            return f"{self.method}: {self.model}".removesuffix(": ")
        return f"{self.method}: {self.metric} of {self.model} on {self.task} ({self.pairs:,} pairs)"

    def provenance(self) -> dict[str, Any]:
        """The fields that say how the result was made."""
        return {field.name: getattr(self, field.name) for field in fields(Result)}

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write a `.json` or `.safetensors` file, which `circuits.read` opens."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return storage.save(path, type(self).__name__, values, overwrite)

    def to_table(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write `to_frame()` as `.csv`, `.tsv` or `.xlsx`, in which no text runs as a formula."""
        return write_table(self.to_frame(), path, overwrite)

    def text(self, rows: int = 10) -> str:
        """The title, summary and notes as plain text."""
        table = self.summary(rows).to_string(index=False, float_format=number)
        return "\n".join([self.title, table, *self.notes()])

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        table = self.summary().to_html(index=False, float_format=number, border=0)
        notes = f"<p><small>{escape(' '.join(self.notes()))}</small></p>"
        # Without these classes a notebook would typeset what stands between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(self.title)}</b></p>{table}{notes}</div>'


def unmeasured(method: str, model: str, **settings: object) -> dict[str, Any]:
    """The fields of a result that no run of ours produced."""
    blank = dict.fromkeys(("task", "task_hash", "metric", "source", "direction", "engine"), "")
    return {**blank, "method": method, "model": model, "pairs": 0, "seed": 0, "versions": {}, "settings": settings}


def number(value: float) -> str:
    return f"{value:#.4g}".removesuffix(".") if value else "0"


def read(path: PathLike) -> Any:
    """Open a saved result, or the one in a folder that the command line wrote."""
    path = Path(path).expanduser()
    path = path / RESULTS_FILE if path.is_dir() else path
    kind, values = storage.load(path)
    if kind == "Changes":
        raise ValueError(f"{path} holds changed weights. Open it with circuits.apply_changes(model, path).")
    values = {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
    try:
        return Result.kinds[kind](**values)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise storage.damaged(path, error) from error
