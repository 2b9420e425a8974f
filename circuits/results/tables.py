"""A result that is a table of a few measures, with its own words and a figure of lines."""

import json
import math
from dataclasses import dataclass
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from circuits.results import plots
from circuits.results.base import Result


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Table(Result):
    """Some measures for each row. A measure's 95% interval is in the columns that end in `_low` and `_high`.

    Attributes:
        columns: The values of each column, with None for those that are missing.
        words: Its `"title"`, `"finding"` and `"notes"`, the meanings of its `"columns"`, and those that are `"hidden"`
            from the summary.
        drawn: The figure has a line through the column `"x"` and each of the columns `"y"`, or with `"by"`, one for
            each value of that column. The points may be `"labelled"` by a column. It also has the titles of its
            `"axes"`, a `"caption"`, and perhaps a `"legend"` with a name for each of `"y"`.
    """

    columns: dict[str, list[Any]]
    words: dict[str, Any]
    drawn: dict[str, Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(set(map(len, self.columns.values()))) != 1:
            raise ValueError("its columns differ in length")

    @staticmethod
    def columns_of(frame: pd.DataFrame) -> dict[str, list[Any]]:
        """A frame as the field `columns`."""
        plain = json.loads(json.dumps(frame.to_dict("list")))
        return {name: [None if value != value else value for value in values] for name, values in plain.items()}

    @property
    def title(self) -> str:
        return str(self.words["title"])

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame({name: [math.nan if x is None else x for x in row] for name, row in self.columns.items()})

    def summary(self, rows: int = 10) -> pd.DataFrame:
        return self.to_frame().drop(columns=self.words.get("hidden", []))

    def finding(self) -> str:
        return str(self.words["finding"])

    def notes(self) -> list[str]:
        return list(self.words["notes"])

    def columns_explained(self) -> dict[str, str]:
        return dict(self.words["columns"])

    def plot(self) -> go.Figure:
        frame, figure = self.to_frame(), go.Figure()
        x, by, labelled = (self.drawn.get(name) for name in ("x", "by", "labelled"))
        if labelled:
            frame["label"] = frame[labelled].map("{:g}".format).where(_apart(frame[[x, self.drawn["y"][0]]]), "")
        for group, rows in frame.groupby(by, sort=False) if by else [("", frame)]:
            for y, name in zip(self.drawn["y"], self.drawn.get("legend", self.drawn["y"]), strict=True):
                figure.add_scatter(
                    x=rows[x],
                    y=rows[y],
                    name=plots.label(group or name),
                    error_x=_errors(rows, x),
                    error_y=_errors(rows, y),
                    text=rows["label"] if labelled else None,
                    hovertext=[f"{labelled} {value:g}" for value in rows[labelled]] if labelled else None,
                    textposition="top right",
                    mode="lines+markers" + "+text" * bool(labelled),
                )
        plots.styled(figure, self.title, *self.drawn["axes"])
        return plots.captioned(figure, self.drawn["caption"])


def _apart(points: pd.DataFrame) -> list[bool]:
    """Which points have room for a label, since no other lies just to their right."""
    x, y = (points / (points.max() - points.min()).replace(0, 1)).to_numpy().T
    right, above = x - x[:, None], y - y[:, None]
    return list(~((right > 0) & (right < 0.05) & (abs(above) < 0.05)).any(1))


def _errors(rows: pd.DataFrame, column: Any) -> dict[str, object] | None:
    if f"{column}_low" not in rows:
        return None
    return plots.error_bars(rows[column], rows[f"{column}_low"], rows[f"{column}_high"], thickness=0.7, width=2)


def with_ends(name: str, estimate: Any) -> dict[str, float]:
    """The three columns of a mean and the ends of its interval."""
    return dict(zip((name, f"{name}_low", f"{name}_high"), map(float, estimate), strict=True))
