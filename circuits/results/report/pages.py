"""What every result can show of itself: text, a notebook's cell, the sections of a report, and tables."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure

from circuits import files
from circuits.files import PathLike
from circuits.results import effects
from circuits.results.report import latex
from circuits.tasks.spreadsheets import write_table


class Viewable(ABC):
    """Something that shows itself: as text, in a notebook, in a report or in a spreadsheet. Every result is one."""

    @property
    @abstractmethod
    def title(self) -> str: ...

    @abstractmethod
    def provenance(self) -> dict[str, Any]:
        """The fields that say how it was made."""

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

    def sections(self) -> list["Section"]:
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


@dataclass(frozen=True)
class Section:
    """A part of a report, or of a result that has several tables.

    Attributes:
        html: If given, it shows the table.
        columns: The meanings of the table's own columns. None says that the notes explain them all.
    """

    title: str
    table: pd.DataFrame
    notes: Sequence[str] = ()
    figures: Sequence[Figure] = ()
    widget: str = ""
    html: str = ""
    columns: Mapping[str, str] | None = field(default_factory=dict)

    def text(self) -> str:
        tables = [self.table.to_string(index=False, float_format=number)] if len(self.table.columns) else []
        return "\n".join([self.title, *tables, *self.notes])

    def cell(self) -> str:
        """The title, table and notes as a notebook shows them."""
        table = self.table.to_html(index=False, float_format=number, border=0) if len(self.table.columns) else ""
        table, notes = self.html or table, escape(" ".join(self.notes))
        body = f"{table}<p><small>{notes}</small></p>" if table else f"<p>{notes}</p>"
        # Without these classes a notebook would typeset what stands between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(self.title)}</b></p>{body}</div>'


def number(value: float) -> str:
    return f"{value:#.4g}".removesuffix(".") if value else "0"
