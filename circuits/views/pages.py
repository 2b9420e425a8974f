"""Show results: as text, in a notebook, as an HTML report that needs no network, or as an image file."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

from circuits.io import files
from circuits.io.files import PathLike
from circuits.io.spreadsheets import write_table
from circuits.tasks import Task
from interventions.errors import check_choice

_UNLISTED = ("settings", "versions", "labels", "costs", "claims")
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 1100px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.45em } h2 { font-size: 1.15em; margin-top: 1.8em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2em 1em .2em 0; border-bottom: 1px solid #e3e3e3; text-align: left; white-space: pre-wrap }
.table { overflow-x: auto } .note { color: #555 }
"""
IMAGE_SUFFIXES = ".png", ".svg", ".pdf"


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

    def sections(self) -> list["Section"]:
        """The parts of its page in a report. The first has the title."""
        return [Section(self.title, self.summary(), self.notes(), self.figures(), self.widget())]

    def to_table(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write `to_frame()` as `.csv`, `.tsv` or `.xlsx`, in which no text runs as a formula."""
        return write_table(self.to_frame(), path, overwrite)

    def text(self, rows: int = 10) -> str:
        """The title, summary and notes as plain text."""
        return Section(self.title, self.summary(rows), self.notes()).text()

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return Section(self.title, self.summary(), self.notes()).cell()


@dataclass(frozen=True)
class Section:
    """A part of a report, or of a result that has several tables. Where `html` is given, it shows the table."""

    title: str
    table: pd.DataFrame
    notes: Sequence[str] = ()
    figures: Sequence[Figure] = ()
    widget: str = ""
    html: str = ""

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


def report(path: files.PathLike, *parts: Viewable | Section, task: Task | None = None, overwrite: bool = False) -> Path:
    """Write one page with the results' tables and figures, and the first pairs of `task`. It needs no network."""
    results = [part for part in parts if isinstance(part, Viewable)]
    if not results or not all(isinstance(part, Viewable | Section) for part in parts):
        raise TypeError("Give the path and then one or more results, as in circuits.report('report.html', scores).")
    body = []
    for part in parts:
        first, *others = part.sections() if isinstance(part, Viewable) else [part]
        body += [_section(first, "h1"), *(_section(other, "h2") for other in others)]
    if task is not None:
        examples = task[:5].to_frame().map(lambda cell: text if len(text := repr(cell)) < 160 else f"{text[:157]}...")
        body += ["<h2>The first pairs</h2>", _table(examples)]
    about = results[0].provenance()
    about |= about["settings"] | about["versions"]
    rows = [(name.replace("_", " "), str(value)) for name, value in about.items() if name not in _UNLISTED]
    body += ["<h2>How this was made</h2>", _table(pd.DataFrame(rows, columns=["setting", "value"]))]
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">'
        f"<title>{escape(results[0].title)}</title><style>{_STYLE}</style><script>{get_plotlyjs()}</script>"
    )
    page = f'<!DOCTYPE html>\n<html lang="en"><head>{head}</head><body>{"".join(body)}</body></html>\n'
    return files.write(path, page, overwrite)


def _section(part: Section, heading: str) -> str:
    options = {
        "full_html": False,
        "include_plotlyjs": False,
        "config": {"displaylogo": False, "toImageButtonOptions": {"format": "svg"}},
    }
    figures = "".join(figure.to_html(**options) for figure in part.figures)
    notes = f'<p class="note">{escape(" ".join(part.notes))}</p>'
    return f"<{heading}>{escape(part.title)}</{heading}>{part.widget}{part.html or _table(part.table)}{notes}{figures}"


def _table(frame: pd.DataFrame) -> str:
    table = frame.to_html(index=False, border=0, float_format=number, justify="left", na_rep="")
    return f'<div class="table">{table}</div>' if len(frame.columns) else ""


def number(value: float) -> str:
    return f"{value:#.4g}".removesuffix(".") if value else "0"


def save_figure(
    figure: Viewable | Figure, path: files.PathLike, *, width: int = 1000, scale: float = 2, overwrite: bool = False
) -> Path:
    """Write a figure, or a result's `.plot()`, as `.png`, `.svg` or `.pdf`. It needs the `images` extra, and Chrome.

    `width` is in points, and a PNG has `scale` pixels to each.
    """
    check_choice("file type", suffix := Path(path).suffix.lower(), IMAGE_SUFFIXES)
    files.check_writable(path, overwrite)
    figure = figure.plot() if isinstance(figure, Viewable) else figure
    try:
        import kaleido
        from kaleido.errors import ChromeNotFoundError
    except ImportError as error:
        raise ValueError("Image files need kaleido. Install the extra, with pip install '.[images]'.") from error
    options = {"format": suffix[1:], "width": width, "height": figure.layout.height or 450}
    try:  # MathJax would come from the network, and would read a prompt between dollar signs as a formula
        content = kaleido.calc_fig_sync(
            figure, opts={**options, "scale": scale if suffix == ".png" else 1}, kopts={"mathjax": False}
        )
    except ChromeNotFoundError as error:
        raise ValueError("Image files need Chrome or Chromium. Install one, or run plotly_get_chrome.") from error
    return files.write(path, content, overwrite)
