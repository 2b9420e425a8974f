"""Figures of scores, in one look. Blue helps the behaviour and red works against it, as `orientation` says."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from numpy.typing import ArrayLike
from plotly.subplots import make_subplots

from circuits.results.effects import HELPS, Signs

BLUE, RED, GREY = "#2166ac", "#b2182b", "#555555"
# Mostly Okabe and Ito's. Any two are at least 11 apart in CAM02-UCS under each of the three dichromacies.
SERIES = (BLUE, RED, "#e69f00", "#009e73", "#56b4e9", "#000000", "#cc79a7", "#f0e442", "#bbbbbb", "#332288")
_MOST_ROWS = 48
# The kinds of site in a heat map from left to right, and the labels of their columns.
_COLUMNS = {"head": "{}", "neuron": "{}", "q": "q{}", "k": "k{}", "v": "v{}", "pattern": "pattern {}"}
_COLUMNS |= {"mask": "mask {}"}
_COLUMNS |= {"gate": "g{}", "mixer": "mixer", "mlp": "MLP", "embedding": "embedding", "residual": "residual"}


def colour_of(score: float, orientation: int, rounding: float = 0) -> str:
    """A score that is NaN, or no larger than `rounding`, has no sign to show."""
    if not abs(score) > rounding:
        return GREY
    return BLUE if score * orientation > 0 else RED


def label(text: object) -> str:
    """Users' text as plotly must get it, since it reads some HTML."""
    return escape(str(text), quote=False)


def cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def with_label(name: str, words: str, most: int = 36) -> str:
    """A member's name, and the beginning of the user's label for it if it has one."""
    return f"{name}: {cut(words, most)}" if words else name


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
        modebar={"remove": ["sendChartToCloud"]},  # that button would upload the figure
    )


def captioned(figure: go.Figure, caption: str) -> go.Figure:
    """A report shows the caption under the figure."""
    return figure.update_layout(meta={"caption": caption})


def panels(
    names: Sequence[str], title: str, shared: bool = False, gap: float = 0.08
) -> tuple[go.Figure, list[dict[str, int]]]:
    """A figure with a panel for each name, three to a row, and the row and column of each.

    They share a y axis, or else have `gap` of the figure's width between them for their own.
    """
    across, rows = min(3, len(names)), -(-len(names) // 3)
    gaps = {"vertical_spacing": 0.3 / rows, "horizontal_spacing": 0.03 if shared else gap}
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


def hover(frame: pd.DataFrame) -> str:
    """How a mark shows its `details`."""
    interval = " [%{customdata[2]:.4g}, %{customdata[3]:.4g}]" * bool(frame["low"].notna().any())
    return "%{customdata[0]}<br>%{customdata[1]:.4g}" + interval + "<extra></extra>"


def details(frame: pd.DataFrame) -> np.ndarray:
    """The name, score and interval of each row."""
    names = frame["name"]
    if "serves" in frame:
        names = names.where(frame["serves"] == "", names + " (serves " + frame["serves"] + ")")
    if "label" in frame:
        names = names.where(frame["label"] == "", names + ": " + frame["label"])
    return frame.assign(name=names.map(label))[["name", "score", "low", "high"]].to_numpy(object)


def error_bars(value: Any, low: Any, high: Any, **style: object) -> dict[str, object]:
    """Plotly's settings for the intervals of one value or of a column."""
    return {"array": np.atleast_1d(high - value), "arrayminus": np.atleast_1d(value - low), **style}


def _errors(frame: pd.DataFrame) -> dict[str, object]:
    return error_bars(frame["score"], frame["low"], frame["high"], color="#222222", thickness=1.2)


def heat_map(
    frame: pd.DataFrame,
    title: str,
    metric: str,
    orientation: int = 1,
    tokens: Mapping[str, str] | None = None,
    rounding: float = 0,
    signs: Signs = HELPS,
) -> go.Figure | None:
    """Scores as a grid of sites by positions, or of layers by heads or neurons. Other scores give None.

    `tokens` says what stands at each position. A score within `rounding` is shaded as 0.
    """
    kinds = set(frame.get("kind", ()))
    if "member" in frame:
        x, y, columns, rows = "position", "site", frame["position"].astype(str), frame["member"]
        if tokens:
            columns = columns.map(lambda position: f"{position} {tokens.get(position, '')}".strip())
        if "label" in frame:
            rows = pd.Series(map(with_label, rows, frame["label"]), frame.index)
        strength = frame["score"].abs().groupby(rows, sort=False).max()
        row_order = list(strength.index[strength.rank(ascending=False, method="first") <= _MOST_ROWS])
        if len(row_order) < len(strength):
            y = f"site (the {_MOST_ROWS} strongest of {len(strength):,})"
        column_order = list(dict.fromkeys(columns))
    elif kinds in ({"pattern"}, {"mask"}) or (kinds <= _COLUMNS.keys() and len(kinds & {"head", "neuron"}) == 1):
        x, y = "neuron" if "neuron" in kinds else "head", "layer"
        units = frame["head"].fillna(frame.get("neuron", 0)).fillna(0)
        sites = list(zip(frame["kind"], units, strict=True))
        ordered = sorted(set(sites), key=lambda site: (list(_COLUMNS).index(site[0]), site[1]))
        formats = dict.fromkeys(kinds, "{}") if len(kinds) == 1 else _COLUMNS
        labels = {(kind, unit): formats[kind].format(unit) for kind, unit in ordered}
        columns, column_order = [labels[site] for site in sites], list(labels.values())
        rows = frame["layer"].astype(str)
        row_order = sorted(set(rows), key=int)
    else:
        return None

    cells = np.full((len(row_order), len(column_order), 4), None, dtype=object)
    row, column = pd.Index(row_order).get_indexer(rows), pd.Index(column_order).get_indexer(columns)
    cells[row[row >= 0], column[row >= 0]] = details(frame)[row >= 0]
    scores = cells[..., 1].astype(float)
    heat = go.Heatmap(
        z=np.where(abs(scores) <= rounding, 0, scores),
        x=list(map(label, column_order)),
        y=list(map(label, row_order)),
        customdata=cells,
        hovertemplate=hover(frame),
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
    caption = f"{signs.sentence} A darker cell has a larger score."
    if tokens:
        figure.update_xaxes(tickangle=-50, automargin=True).update_layout(height=figure.layout.height + 50)
        caption += " A position shows its token, its {slot}, or where the prompts differ, the commonest token and …"
    return captioned(figure.update_yaxes(type="category", autorange="reversed", showgrid=False), caption)


def shaded(heads: pd.DataFrame, column: str, title: str, unit: str) -> go.Figure:
    """A heat map of a measure of heads that has no sign."""
    frame = heads.rename(columns={column: "score", f"{column}_low": "low", f"{column}_high": "high"})
    figure = heat_map(frame.assign(kind="head"), title, unit)
    assert figure is not None
    figure.update_traces(colorscale="Blues", zmid=None, zmin=0, zmax=frame["score"].max())
    return captioned(figure, "Each cell is a head, and a darker one has a larger value.")


def bars(
    frame: pd.DataFrame, title: str, metric: str, orientation: int = 1, rounding: float = 0, signs: Signs = HELPS
) -> go.Figure:
    """One bar for each row, with its interval. One within `rounding` is grey."""
    names = [name if len(name) <= 40 else f"{name[:30]}... ({row + 1})" for row, name in enumerate(frame["name"])]
    names = [
        label(with_label(name, words)) for name, words in zip(names, frame.get("label", [""] * len(frame)), strict=True)
    ]
    colours = [colour_of(score, orientation, rounding) for score in frame["score"]]
    trace = go.Bar(
        x=frame["score"],
        y=names,
        orientation="h",
        marker={"color": colours, "opacity": 0.8},
        error_x=_errors(frame),
        customdata=details(frame),
        hovertemplate=hover(frame),
    )
    figure = styled(go.Figure(trace), title, metric, "", max(240, 130 + 21 * len(frame)))
    lines = " A black line is a 95% interval." * bool(frame["low"].notna().any())
    grey = " Grey is within rounding." * (GREY in colours)
    return captioned(figure.update_yaxes(type="category", autorange="reversed"), signs.sentence + grey + lines)


def steps(frame: pd.DataFrame, title: str, metric: str) -> go.Figure:
    """A line through the rows in order, with their intervals."""
    trace = go.Scatter(
        x=frame["name"].map(label),
        y=frame["score"],
        mode="lines+markers",
        line_color=BLUE,
        error_y=_errors(frame),
        customdata=details(frame),
        hovertemplate=hover(frame),
    )
    figure = styled(go.Figure(trace), title, "site added", metric).update_xaxes(type="category")
    return captioned(figure, "Each point is for that site and all to its left, with a 95% interval.")


def spread(values: Sequence[float], mean: float, low: float, high: float, title: str, metric: str) -> go.Figure:
    """A histogram, with the mean and its interval marked."""
    figure = styled(go.Figure(go.Histogram(x=values, marker_color=BLUE, opacity=0.7)), title, metric, "pairs")
    if np.isfinite(low):
        figure.add_vrect(x0=low, x1=high, fillcolor=GREY, opacity=0.25, line_width=0)
    figure.add_vline(x=mean, line_color=GREY, annotation_text=f"mean {mean:.4g}")
    return captioned(figure, "The bars count the examples with each value. The grey band is the mean's 95% interval.")


def band(
    x: Sequence[object], y: pd.Series, low: pd.Series, high: pd.Series, *, name: str, series: int, legend: bool = True
) -> list[go.Scatter]:
    """A line in the colour of its `series`, over a band for its interval. Once the colours repeat, lines are broken."""
    colour, shared = SERIES[series % len(SERIES)], {"legendgroup": str(series), "name": label(name)}
    around = {"x": [*x, *list(x)[::-1]], "y": [*high, *list(low)[::-1]], "fill": "toself", "fillcolor": colour}
    line = {"color": colour, "dash": ("solid", "dash", "dot")[series // len(SERIES) % 3]}
    return [
        go.Scatter(**around, mode="none", opacity=0.18, hoverinfo="skip", showlegend=False, **shared),
        go.Scatter(x=x, y=y, mode="lines+markers", line=line, marker_size=5, showlegend=legend, **shared),
    ]


def roc(rates: dict[str, tuple[np.ndarray, np.ndarray]], title: str, shape: str = "linear") -> go.Figure:
    """A line through each named pair of false and true positive rates, beside the diagonal of chance."""
    lines = [go.Scatter(x=fpr, y=tpr, mode="lines", name=name, line_shape=shape) for name, (fpr, tpr) in rates.items()]
    figure = go.Figure(lines).add_shape(
        type="line", x0=0, y0=0, x1=1, y1=1, line={"color": GREY, "dash": "dot", "width": 1}
    )
    styled(figure, title, "false positive rate", "true positive rate")
    return captioned(figure, "The dotted diagonal is chance. A curve is better the nearer it comes to the top left.")


def losses(frame: pd.DataFrame, title: str) -> go.Figure:
    """The loss of each step, and any of validation."""
    figure = go.Figure(go.Scatter(x=frame["step"], y=frame["loss"], name="batch", line={"color": BLUE, "width": 1}))
    if "validation" in frame:
        checks = frame.dropna()
        figure.add_scatter(x=checks["step"], y=checks["validation"], name="validation", line_color=RED)
    return styled(figure, title, "step", "loss")
