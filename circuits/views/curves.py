"""Figures of how good circuits are, and of how training went."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float
from plotly.subplots import make_subplots
from torch import Tensor

from circuits.views.plots import BLUE, GREY, RED, captioned, error_bars, label, log_axis, styled

_STYLES = {"absolute": BLUE, "needed": RED, "circuit": BLUE, "random": GREY}
_LEGEND = {"absolute": "by absolute score", "needed": "needed first", "circuit": "the circuit", "random": "random"}


def faithfulness(frame: pd.DataFrame, y: str, title: str) -> go.Figure:
    """The column `y` against the circuit's size, with a line for each ranking."""
    figure = go.Figure()
    for ranking, part in frame.query("size > 0").groupby("ranking"):
        errors = error_bars(part[y], part["low"], part["high"], thickness=1)
        figure.add_scatter(
            x=part["size"],
            y=part[y],
            error_y=errors if y == "faithfulness" else None,
            mode="lines+markers",
            line_color=_STYLES[ranking],
            name=_LEGEND[ranking],
        )
    figure.add_hline(y=int(y == "faithfulness"), line={"color": GREY, "dash": "dot", "width": 1})
    axis = "KL from the full model" if y == "kl" else y
    styled(figure, title, "size of the circuit", axis).update_xaxes(log_axis(frame["size"]))
    caption = (
        "The dotted line is the whole model, and grey is a random circuit of the same size. 'By absolute score' takes "
        "the strongest members of either sign, and 'needed first' those that help the behaviour most."
    )
    return captioned(figure, caption)


def roc(rates: dict[str, tuple[np.ndarray, np.ndarray]], title: str, shape: str = "linear") -> go.Figure:
    """A line through each named pair of false and true positive rates, beside the diagonal of chance."""
    lines = [go.Scatter(x=fpr, y=tpr, mode="lines", name=name, line_shape=shape) for name, (fpr, tpr) in rates.items()]
    figure = go.Figure(lines).add_shape(
        type="line", x0=0, y0=0, x1=1, y1=1, line={"color": GREY, "dash": "dot", "width": 1}
    )
    styled(figure, title, "false positive rate", "true positive rate")
    return captioned(figure, "The dotted diagonal is chance. A curve is better the nearer it comes to the top left.")


def comparison(
    frame: pd.DataFrame,
    overlap: Float[Tensor, "method method"],
    correlation: Float[Tensor, "method method"],
    title: str,
) -> go.Figure:
    """Bars for each method's measures, over two tables of how far the methods agree."""
    names = list(map(label, frame["method"]))
    titles = ["KL from the full model", "faithfulness", "seconds to find", "overlap"]
    titles.append("" if correlation.isnan().all() else "rank correlation")  # circuits have no ranks
    thirds, halves = [{"colspan": 2}, None] * 3, [{"colspan": 3}, None, None] * 2
    gaps = {"horizontal_spacing": 0.1, "vertical_spacing": 0.17}
    figure = make_subplots(2, 6, specs=[thirds, halves], subplot_titles=titles, **gaps)
    measures = [("kl", "kl_low", "kl_high"), ("faithfulness", "low", "high"), ("seconds",) * 3]
    for column, (value, low, high) in zip((1, 3, 5), measures, strict=True):
        errors = error_bars(frame[value], frame[low], frame[high], visible=low != value)
        marker = {"color": GREY if value == "seconds" else BLUE, "opacity": 0.8}
        bars = go.Bar(x=frame[value], y=names, orientation="h", error_x=errors, marker=marker, name=value)
        figure.add_trace(bars, row=1, col=column)
    for column, matrix in (1, overlap), (4, correlation):
        text = [["" if np.isnan(value) else f"{value:.2f}" for value in row] for row in matrix.tolist()]
        colours = {"colorscale": "RdBu", "zmin": -1, "zmax": 1, "showscale": False, "xgap": 1, "ygap": 1}
        cells = go.Heatmap(z=matrix.numpy(), x=names, y=names, text=text, texttemplate="%{text}", name="", **colours)
        figure.add_trace(cells, row=2, col=column)
    styled(figure, title, "", "", 360 + 70 * len(names)).update_layout(showlegend=False, margin_t=90)
    figure.update_yaxes(type="category", autorange="reversed", showgrid=False).update_annotations(font_size=14)
    return captioned(figure, "Black lines are 95% intervals. In the tables, darker blue is closer agreement.")


def gate_training(history: pd.DataFrame) -> go.Figure:
    """The loss, with any validation loss, over the expected size of the mask."""
    figure = make_subplots(rows=2, shared_xaxes=True, vertical_spacing=0.06)
    smooth = history["loss"].rolling(max(1, len(history) // 25), min_periods=1, center=True).mean()
    figure.add_scatter(
        x=history["step"], y=history["loss"], name="batch", line={"color": BLUE, "width": 1}, opacity=0.3
    )
    figure.add_scatter(x=history["step"], y=smooth, name="smoothed", line_color=BLUE)
    if "validation" in history:
        checks = history.dropna(subset="validation")
        figure.add_scatter(x=checks["step"], y=checks["validation"], name="validation, binary mask", line_color=RED)
    figure.add_scatter(x=history["step"], y=history["size"], showlegend=False, line_color=GREY, row=2, col=1)
    styled(figure, "Training", "", "loss", 520).update_xaxes(title_text="step", row=2)
    figure.update_yaxes(title_text="expected size", row=2)
    return captioned(figure, "The expected size is how many gates are open on average. It falls to the size asked for.")


def finetuning(frame: pd.DataFrame, title: str) -> go.Figure:
    """The loss of each step, and any of validation."""
    figure = go.Figure(go.Scatter(x=frame["step"], y=frame["loss"], name="batch", line={"color": BLUE, "width": 1}))
    if "validation" in frame:
        checks = frame.dropna()
        figure.add_scatter(x=checks["step"], y=checks["validation"], name="validation", line_color=RED)
    return styled(figure, title, "step", "loss")


def interference(parts: pd.DataFrame, title: str) -> go.Figure:
    """A line through the model's parts for each two tasks."""
    figure = go.Figure()
    for (first, second), frame in parts.groupby(["first", "second"], sort=False):
        figure.add_scatter(x=frame["part"], y=frame["cosine"], name=label(f"{first} and {second}"))
    return styled(figure, title, "", "cosine of the gradients")
