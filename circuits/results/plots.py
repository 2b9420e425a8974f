"""Figures of scores, in one look. Blue helps the behaviour and red works against it, as `orientation` says."""

from collections.abc import Sequence
from html import escape

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from numpy.typing import ArrayLike
from plotly.subplots import make_subplots

from interventions.sites import Kind, Site, read_site

BLUE, RED, GREY = "#2166ac", "#b2182b", "#555555"
# Mostly Okabe and Ito's. Any two are at least 11 apart in CAM02-UCS under each of the three dichromacies.
SERIES = (BLUE, RED, "#e69f00", "#009e73", "#56b4e9", "#000000", "#cc79a7", "#f0e442", "#bbbbbb", "#332288")
_HOVER = "%{customdata[0]}<br>%{customdata[1]:.4g} [%{customdata[2]:.4g}, %{customdata[3]:.4g}]<extra></extra>"
_MOST_ROWS = 48
_COLUMNS = (Kind.HEAD, Kind.NEURON, Kind.Q, Kind.K, Kind.V, Kind.MLP, Kind.RESIDUAL)  # from left to right


def label(text: object) -> str:
    """Users' text as plotly must get it, since it reads some HTML."""
    return escape(str(text), quote=False)


def styled(figure: go.Figure, title: str, x: str, y: str, height: int = 440) -> go.Figure:
    return figure.update_yaxes(ticklabelstandoff=4).update_layout(
        template="plotly_white",
        colorway=SERIES,
        title={"text": label(title), "font": {"size": 15}},
        xaxis_title=label(x),
        yaxis_title=label(y),
        height=height,
        margin={"l": 70, "r": 30, "t": 60, "b": 60},
        font={"size": 13},
    )


def panels(names: Sequence[str], title: str, shared: bool = False) -> tuple[go.Figure, list[dict[str, int]]]:
    """A figure with a panel for each name, three to a row, and the row and column of each. They may share a y axis."""
    across, rows = min(3, len(names)), -(-len(names) // 3)
    gaps = {"vertical_spacing": 0.3 / rows, "horizontal_spacing": 0.03 if shared else 0.08}
    figure = make_subplots(rows, across, shared_yaxes=shared, subplot_titles=list(map(label, names)), **gaps)
    styled(figure, title, "", "", 140 + 290 * rows).update_layout(margin_t=90)
    figure.update_xaxes(title_standoff=4).update_annotations(font_size=14)
    return figure, [{"row": place // 3 + 1, "col": place % 3 + 1} for place in range(len(names))]


def colour_bar(title: str) -> dict[str, object]:
    return {"title": {"text": label(title), "side": "right"}, "thickness": 14}


def log_axis(values: ArrayLike) -> dict[str, object]:
    """Settings of an axis with its ticks written out: at 1, 2 and 5, or over a wide range at the powers of ten."""
    powers = np.log10([value for value in np.ravel(values) if 0 < value < np.inf] or [1])
    if np.ptp(powers) > 4:
        return {"type": "log", "exponentformat": "power"}
    ticks = np.outer(10 ** np.arange(np.floor(powers.min()), powers.max() + 1), [1, 2, 5]).ravel()
    return {"type": "log", "tickvals": ticks, "tickformat": ",~r"}


def _details(frame: pd.DataFrame) -> np.ndarray:
    names = frame["name"]
    if "serves" in frame:
        names = names.where(frame["serves"] == "", names + " (serves " + frame["serves"] + ")")
    return frame.assign(name=names.map(label))[["name", "score", "low", "high"]].to_numpy(object)


def _errors(frame: pd.DataFrame) -> dict[str, object]:
    above, below = frame["high"] - frame["score"], frame["score"] - frame["low"]
    return {"array": above, "arrayminus": below, "color": "#222222", "thickness": 1.2}


def _column(site: Site) -> str:
    """A label that no other site of the same layer has."""
    kind = site.point.kind
    if kind in (Kind.Q, Kind.K, Kind.V):
        return f"{kind.name.lower()}{site.unit}"
    return {Kind.MLP: "MLP", Kind.RESIDUAL: "residual"}.get(kind, str(site.unit))


def heat_map(frame: pd.DataFrame, title: str, metric: str, orientation: int = 1) -> go.Figure | None:
    """Scores on their natural grid, or None if they have none."""
    parts = frame["name"].str.partition("@")
    names, places = parts[0], parts[2]
    sites = [site for site in map(read_site, names) if site is not None]
    if (places != "").all():
        x, y, columns, rows = "position", "site", places, names
        strength = frame["score"].abs().groupby(names, sort=False).max()
        row_order = list(strength.index[strength.rank(ascending=False, method="first") <= _MOST_ROWS])
        if len(row_order) < len(strength):
            y = f"site (the {_MOST_ROWS} strongest of {len(strength):,})"
        column_order = list(dict.fromkeys(places))
    elif len(sites) == len(frame) and any(site.point.kind in (Kind.HEAD, Kind.NEURON) for site in sites):
        kinds = {site.point.kind for site in sites}
        if {Kind.HEAD, Kind.NEURON} <= kinds:
            return None
        x, y = "neuron" if Kind.NEURON in kinds else "head", "layer"
        columns = list(map(_column, sites))
        rows = [str(site.point.layer) for site in sites]
        ordered = sorted(sites, key=lambda site: (_COLUMNS.index(site.point.kind), site.unit))
        column_order = list(dict.fromkeys(map(_column, ordered)))
        row_order = sorted(set(rows), key=int)
    else:
        return None

    cells = np.full((len(row_order), len(column_order), 4), None, dtype=object)
    row, column = pd.Index(row_order).get_indexer(rows), pd.Index(column_order).get_indexer(columns)
    cells[row[row >= 0], column[row >= 0]] = _details(frame)[row >= 0]
    heat = go.Heatmap(
        z=cells[..., 1].astype(float),
        x=list(map(label, column_order)),
        y=list(map(label, row_order)),
        customdata=cells,
        hovertemplate=_HOVER,
        hoverongaps=False,
        colorscale="RdBu",
        reversescale=orientation < 0,
        zmid=0,
        xgap=int(len(column_order) <= 64),
        ygap=1,
        colorbar=colour_bar(metric),
    )
    figure = styled(go.Figure(heat), title, x, y, max(440, 130 + 17 * len(row_order)))
    figure.update_xaxes(type="category", showgrid=False, nticks=25 if x == "neuron" else None)
    return figure.update_yaxes(type="category", autorange="reversed", showgrid=False)


def shaded(frame: pd.DataFrame, title: str, metric: str) -> go.Figure:
    """A heat map of a measure of heads that has no sign."""
    figure = heat_map(frame, title, metric)
    assert figure is not None
    return figure.update_traces(colorscale="Blues", zmid=None, zmin=0, zmax=frame["score"].max())


def bars(frame: pd.DataFrame, title: str, metric: str, orientation: int = 1) -> go.Figure:
    """One bar for each row, with its interval."""
    names = [
        label(name if len(name) <= 40 else f"{name[:30]}... ({row + 1})") for row, name in enumerate(frame["name"])
    ]
    trace = go.Bar(
        x=frame["score"],
        y=names,
        orientation="h",
        marker={"color": np.where(frame["score"] * orientation > 0, BLUE, RED), "opacity": 0.8},
        error_x=_errors(frame),
        customdata=_details(frame),
        hovertemplate=_HOVER,
    )
    figure = styled(go.Figure(trace), title, metric, "", max(240, 130 + 21 * len(frame)))
    return figure.update_yaxes(type="category", autorange="reversed")


def steps(frame: pd.DataFrame, title: str, metric: str) -> go.Figure:
    """A line through the rows in order, with their intervals."""
    trace = go.Scatter(
        x=frame["name"].map(label),
        y=frame["score"],
        mode="lines+markers",
        line_color=BLUE,
        error_y=_errors(frame),
        customdata=_details(frame),
        hovertemplate=_HOVER,
    )
    return styled(go.Figure(trace), title, "site added", metric).update_xaxes(type="category")


def spread(values: Sequence[float], mean: float, low: float, high: float, title: str, metric: str) -> go.Figure:
    """A histogram, with the mean and its interval marked."""
    figure = styled(go.Figure(go.Histogram(x=values, marker_color=BLUE, opacity=0.7)), title, metric, "pairs")
    if np.isfinite(low):
        figure.add_vrect(x0=low, x1=high, fillcolor=GREY, opacity=0.25, line_width=0)
    return figure.add_vline(x=mean, line_color=GREY, annotation_text=f"mean {mean:.4g}")


def band(
    x: Sequence[object], y: pd.Series, low: pd.Series, high: pd.Series, *, name: str, series: int, legend: bool = True
) -> list[go.Scatter]:
    """A line in the colour of its `series`, over a band for its interval."""
    colour, shared = SERIES[series % len(SERIES)], {"legendgroup": str(series), "name": label(name)}
    around = {"x": [*x, *list(x)[::-1]], "y": [*high, *list(low)[::-1]], "fill": "toself", "fillcolor": colour}
    return [
        go.Scatter(**around, mode="none", opacity=0.18, hoverinfo="skip", showlegend=False, **shared),
        go.Scatter(x=x, y=y, mode="lines+markers", line_color=colour, marker_size=5, showlegend=legend, **shared),
    ]
