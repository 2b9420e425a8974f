"""A paper's claims, beside what a study measured. Every study's report opens with this table."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import pandas as pd
import plotly.graph_objects as go
from numpy.typing import ArrayLike
from plotly.subplots import make_subplots

from circuits.results import Result, Section, plots, statistics
from circuits.runs import Stages

R = TypeVar("R", bound=Result)

HOLDS, FAILS, UNCLEAR = "holds", "doesn't hold", "can't tell at this scale"
SMALLER, HOLDS_SMALLER = "smaller than the paper's", "holds, but is smaller than the paper's"
_TITLE = 110  # characters of a claim in the figure
_SCALES = {
    "smoke": "That preset only shows that everything runs, so these figures and verdicts mean nothing.",
    "paper": "That is the paper's own scale.",
    "custom": "Its scale was set by whoever ran it.",
}


class Interval(NamedTuple):
    """A figure and its 95% interval, whose ends are NaN if there is none."""

    value: float
    low: float
    high: float

    @classmethod
    def over_runs(cls, values: ArrayLike, noise: float = 0.0) -> "Interval":
        """The mean of several runs, with Student's interval, widened by the `noise` that they share."""
        return cls(*statistics.over_runs(values, noise))

    def less(self, other: "Interval") -> "Interval":
        """The difference from an independent estimate."""
        value = self.value - other.value
        below = math.hypot(self.value - self.low, other.high - other.value)
        above = math.hypot(self.high - self.value, other.value - other.low)
        return Interval(value, value - below, value + above)

    def times(self, factor: float) -> "Interval":
        """The same in other units. A negative factor swaps the ends."""
        low, high = (self.low, self.high) if factor > 0 else (self.high, self.low)
        return Interval(factor * self.value, factor * low, factor * high)

    def text(self, form: str) -> str:
        if math.isnan(self.value):
            return "not measurable in this run"
        value, low, high = (format(number or 0.0, form) for number in self)  # a negated zero would show as -0.0
        return f"{value} (no interval)" if math.isnan(self.low) else f"{value} ({low} to {high})"


class Claim(NamedTuple):
    """One row of the table, as text. `effects` has our interval, the paper's figure and the level, if all are known."""

    claim: str
    paper: str
    ours: str
    verdict: str
    effects: list[float] | None = None

    def undecided(self, reason: str) -> "Claim":
        """The same row without a verdict, because the figure does not test the claim."""
        return self._replace(ours=f"{self.ours}, but {reason}", verdict=UNCLEAR, effects=None)


def above(claim: str, paper: float | str | None, ours: Interval, form: str = "+.1f", level: float = 0) -> Claim:
    """The claim that a figure is above `level`. It holds, or doesn't, only if the whole interval is on one side.

    If `paper` is a number, it is the same figure in the paper, and ours is smaller if the whole interval is below it.
    """
    figure = math.nan if isinstance(paper, str | None) else paper
    smaller = ours.high < figure
    if ours.high < level:
        verdict = FAILS
    elif ours.low > level:
        verdict = HOLDS_SMALLER if smaller else HOLDS
    else:
        verdict = SMALLER if smaller else UNCLEAR
    published = paper if isinstance(paper, str) else "" if paper is None else f"{paper:{form}}"
    effects = [float(number) for number in (*ours, figure, level)]
    return Claim(claim, published, ours.text(form), verdict, effects if all(map(math.isfinite, effects)) else None)


def finish(
    stages: Stages,
    result: R,
    *more: Result | Section,
    paper: str,
    preset: str,
    claims: Iterable[Claim],
    notes: Sequence[str],
) -> R:
    """Write a study's result and its report, which opens with the paper, the preset, and the `claims` and `notes`.

    `paper` is its authors and year, and then after a comma its title.
    """
    rows = [list(claim) for claim in claims]
    result = replace(result, settings={**result.settings, "paper": paper, "preset": preset, "claims": rows})
    scale = _SCALES.get(preset, "That is a smaller scale than the paper's, and a verdict holds only for this scale.")
    about = [f"This page repeats the experiment of {paper}, with the {preset} preset.", scale]
    heading = Section(f"After {paper.partition(',')[0]}, with the {preset} preset", pd.DataFrame(), about)
    stages.finish(result, *more, opening=[heading, section(rows, notes)] if rows else [heading])
    return result


def section(rows: Sequence[Sequence[Any]], notes: Sequence[str] = ()) -> Section:
    """The table of these claims, and a figure of those that the paper gives a number for."""
    claims = [Claim(*row) for row in rows]
    rule = (
        "A claim holds, or doesn't, only where our whole 95% interval is on one side. An effect is smaller than the "
        "paper's where the whole interval is below its figure. Each row is judged alone."
    )
    drawn = {claim.claim: claim.effects for claim in claims if claim.effects}
    table = pd.DataFrame(claims, columns=Claim._fields).drop(columns="effects")
    return Section("The paper's claims", table, [rule, *notes], [_plot(drawn)] if drawn else [])


def _plot(effects: Mapping[str, Sequence[float]]) -> go.Figure:
    """The claims differ in their units, so each has an axis of its own."""
    titles = [plots.label(plots.cut(claim, _TITLE)) for claim in effects]
    figure = make_subplots(len(titles), subplot_titles=titles, vertical_spacing=0.7 / len(titles))
    for row, (value, low, high, paper, level) in enumerate(effects.values(), 1):
        shared = {"y": [0], "mode": "markers", "hoverinfo": "x+name", "showlegend": row == 1, "row": row, "col": 1}
        ours, theirs = {"color": plots.BLUE, "size": 10}, {"color": plots.RED, "size": 11, "symbol": "diamond"}
        bars = plots.error_bars(value, low, high)
        figure.add_scatter(x=[value], error_x=bars, marker=ours, name="ours", legendgroup="ours", **shared)
        figure.add_scatter(x=[paper], marker=theirs, name="the paper's", legendgroup="paper", **shared)
        figure.add_vline(level, row, 1, line={"color": plots.GREY, "dash": "dot", "width": 1.5})
        first, last = min(low, paper, level), max(high, paper, level)
        figure.update_xaxes(range=[first - 0.05 * (last - first), last + 0.05 * (last - first)], row=row)
    plots.styled(figure, "Our effects beside the paper's", "", "", 90 + 85 * len(titles))
    figure.update_layout(margin={"l": 30, "t": 80, "b": 40}).update_yaxes(visible=False)
    figure.update_annotations(x=0, xanchor="left", font_size=13)
    return plots.captioned(figure, "A bar is our 95% interval. To the right of the dotted line, the claim is true.")
