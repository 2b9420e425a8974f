"""A report: one HTML page that explains itself, needs no network and sends nothing anywhere.

This module gathers what the page says. `report.html` lays it out, and `report.js` draws its figures.
"""

import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure, Layout
from plotly.io.json import to_json_plotly
from plotly.offline import get_plotlyjs

from circuits import files
from circuits.results import words
from circuits.results.base import Result
from circuits.results.pages import Section, render
from circuits.tasks import Task

_UNLISTED = ("labels", "costs", "claims", "prompts", "position_labels", "noised_positions", "prompt_of_pair", "about")
_GAP = 115  # pixels between two panels, for the axis of one and the title of the next
_TITLE, _LINE = 42, 18  # the characters in a line of the title, and its pixels


def report(path: files.PathLike, *parts: Result | Section, task: Task | None = None, overwrite: bool = False) -> Path:
    """Write one page with the results' tables and figures. It needs no network.

    Each result says what was run and on which prompts. With `task`, the page ends with that task's first pairs. A
    `circuits.results.Section` adds a table of your own.
    """
    results = [part for part in parts if isinstance(part, Result)]
    if not results or not all(isinstance(part, Result | Section) for part in parts):
        raise TypeError("Give the path and then one or more results, as in circuits.report('report.html', scores).")
    shown: list[Any] = []
    page = render(
        "report.html",
        title=_heading(results[0]),
        parts=[part if isinstance(part, Section) else _contents(part, shown) for part in parts],
        pairs=None if task is None else _quoted(task[:5].to_frame()),
        plotly=get_plotlyjs(),
        as_json=_as_json,
        caption=_caption,
    )
    return files.write(path, page, overwrite)


def _heading(result: Result) -> str:
    """The result's title, after the behaviour if its task names one."""
    if not (task := result.provenance()["settings"].get("about")):
        return result.title
    behaviour = task["behaviour"]
    return f"{behaviour[:1].upper()}{behaviour[1:]}. {result.title}"


def _contents(result: Result, shown: list[Any]) -> dict[str, Any]:
    """What the page says of a result. A task's description or prompts that were `shown` are left out or folded away."""
    about = result.provenance()
    tested, prompts = words.what_is_tested(about), about["settings"].get("prompts")
    contents = {
        "sections": result.sections(),
        "finding": result.finding(),
        "tested": [] if tested in shown else tested,
        "run": words.what_was_run(about),
        "prompts": _quoted(pd.DataFrame(prompts)) if prompts else None,
        "prompts_are_new": prompts not in shown,
        "settings": pd.DataFrame(_setting_rows(about), columns=["setting", "value"]),
    }
    shown += [tested, prompts]
    return contents


def _setting_rows(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """A row for each setting. A group of them, such as those of the scores behind a circuit, gets its name in front."""
    for key, value in values.items():
        name = prefix + str(key).replace("_", " ")
        if key in _UNLISTED or value == "":
            continue
        if key == "parts" and isinstance(value, list):  # the circuits that one was combined from
            value = dict(enumerate(value, 1))
        if isinstance(value, Mapping):
            yield from _setting_rows(value, prefix if key in ("settings", "versions") else f"{name}: ")
        elif isinstance(value, list | tuple):
            yield name, "; ".join(map(str, value)) or "none"
        else:
            yield name, str(value)


def _quoted(prompts: pd.DataFrame) -> pd.DataFrame:
    """Quotation marks show a text's spaces."""
    return prompts.map(lambda cell: text if len(text := repr(cell)) < 250 else f"{text[:247]}...")


def _as_json(figure: Figure) -> str:
    """Plotly's JSON escapes `<`, so no text can end the script that holds it."""
    return to_json_plotly({**figure.to_dict(), "stacked": _stacked(figure)})


def _caption(figure: Figure) -> str:
    return figure.layout.meta.get("caption", "") if isinstance(figure.layout.meta, dict) else ""


def _stacked(figure: Figure) -> Layout | None:
    """The layout for a narrow window, with one panel above another. It is None if none stand side by side."""
    used = {trace.xaxis or "x" for trace in figure.data}  # the last row of a grid may not be full
    axes = [(x, figure.layout[x.anchor.replace("y", "yaxis")]) for x in figure.select_xaxes() if x.domain and x.anchor]
    panels = [(x, y) for x, y in axes if y.anchor in used]
    if len({x.domain for x, _ in panels}) < 2:
        return None

    layout = Layout(figure.layout)
    inner = layout.height - layout.margin.t - layout.margin.b
    heights = [np.ptp(y.domain) * inner for _, y in panels]
    total = sum(heights) + _GAP * (len(panels) - 1)
    if layout.legend.y is not None and layout.legend.y < 0:  # it keeps its distance under the last panel
        layout.legend.y *= inner / total

    lines = textwrap.wrap(layout.title.text or "", _TITLE, break_long_words=False)
    layout.title.text = "<br>".join(lines)
    layout.margin.t += 2 * _LINE * len(lines[1:])  # a title starts in the middle of the margin
    layout.height = total + layout.margin.t + layout.margin.b

    top = 1.0
    for (x, y), height in zip(panels, heights, strict=True):
        layout[x.plotly_name].domain = 0, 1
        layout[y.plotly_name].update(domain=(max(0, top - height / total), top), showticklabels=True)
        for old, new in zip(figure.layout.annotations, layout.annotations, strict=True):
            if old.xref == "paper" and np.allclose([old.x, old.y], [np.mean(x.domain), y.domain[1]]):  # its title
                new.update(x=0.5, y=top)
        top -= (height + _GAP) / total
    return layout
