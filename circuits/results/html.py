"""A self-contained HTML report."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path

import pandas as pd
from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

from circuits import files
from circuits.results.base import Result, number
from circuits.tasks import Task

_NESTED = ("settings", "versions")
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 1100px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.45em } h2 { font-size: 1.15em; margin-top: 1.8em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2em 1em .2em 0; border-bottom: 1px solid #e3e3e3; text-align: left; white-space: pre-wrap }
.table { overflow-x: auto } .note { color: #555 }
"""


@dataclass(frozen=True)
class Section:
    """A part of a report that is no single result."""

    title: str
    table: pd.DataFrame
    notes: Sequence[str] = ()
    figures: Sequence[Figure] = ()
    widget: str = ""


def report(path: files.PathLike, *parts: Result | Section, task: Task | None = None, overwrite: bool = False) -> Path:
    """Write one page with the results' tables and figures, and the first pairs of `task`. It needs no network."""
    results = [part for part in parts if isinstance(part, Result)]
    if not results or not all(isinstance(part, Result | Section) for part in parts):
        raise TypeError("Give the path and then one or more results, as in circuits.report('report.html', scores).")
    body = list(map(_section, parts))
    if task is not None:
        examples = task[:5].to_frame().map(lambda cell: text if len(text := repr(cell)) < 160 else f"{text[:157]}...")
        body += ["<h2>The first pairs</h2>", _table(examples)]
    about = {**results[0].provenance(), **results[0].settings, **results[0].versions}
    rows = [(name.replace("_", " "), str(value)) for name, value in about.items() if name not in _NESTED]
    body += ["<h2>How this was made</h2>", _table(pd.DataFrame(rows, columns=["setting", "value"]))]
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">'
        f"<title>{escape(results[0].title)}</title><style>{_STYLE}</style><script>{get_plotlyjs()}</script>"
    )
    page = f'<!DOCTYPE html>\n<html lang="en"><head>{head}</head><body>{"".join(body)}</body></html>\n'
    return files.write(path, page, overwrite)


def _section(part: Result | Section) -> str:
    if isinstance(part, Result):
        part = Section(part.title, part.summary(), part.notes(), part.figures(), part.widget())
    options = {
        "full_html": False,
        "include_plotlyjs": False,
        "config": {"displaylogo": False, "toImageButtonOptions": {"format": "svg"}},
    }
    figures = "".join(figure.to_html(**options) for figure in part.figures)
    notes = f'<p class="note">{escape(" ".join(part.notes))}</p>'
    return f"<h1>{escape(part.title)}</h1>{part.widget}{_table(part.table)}{notes}{figures}"


def _table(frame: pd.DataFrame) -> str:
    table = frame.to_html(index=False, border=0, float_format=number, justify="left", na_rep="")
    return f'<div class="table">{table}</div>' if len(frame.columns) else ""
