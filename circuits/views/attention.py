"""Figures of attention and its sinks."""

from collections.abc import Mapping

import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float
from plotly.subplots import make_subplots
from torch import Tensor

from circuits.views import plots

TITLES = {
    "degree": "degree of the first sink",
    "top_degree": "top-{top} degree",
    "deviation": "attention deviation",
    "cst": "share of sinks that are common",
    "bound": "lower bound of the eigenvalue",
    "eigenvalue": "largest eigenvalue",
    "similarity": "similarity of tokens",
}


def sinks_by_layer(frames: Mapping[str, pd.DataFrame], tops: str, title: str) -> go.Figure:
    """A panel for each measure, with a line for each table. `tops` says how many keys the top degree has."""
    measures = [measure for measure in TITLES if any(measure in frame for frame in frames.values())]
    measures = [measure for measure in measures if measure != "bound" or "eigenvalue" not in measures]
    figure, cells = plots.panels([TITLES[measure].format(top=tops) for measure in measures], title)
    for series, (name, frame) in enumerate(frames.items()):
        for at, measure in zip(cells, measures, strict=True):
            if measure in frame:
                values = (frame[measure + end] for end in ("", "_low", "_high"))
                traces = plots.band(frame["layer"], *values, name=name, series=series, legend=at is cells[0])
                figure.add_traces(traces, at["row"], at["col"])
    figure.update_xaxes(title_text="layer", row=cells[-1]["row"]).update_yaxes(rangemode="tozero")
    return figure.update_layout(legend={"orientation": "h", "y": -0.12}, showlegend=len(frames) > 1)


def attention_map(
    pattern: Float[Tensor, "query key"], degrees: Float[Tensor, " key"], sinks: list[int], words: list[str], title: str
) -> go.Figure:
    places, words = list(range(len(words))), [plots.label(repr(word)[1:-1]) for word in words]
    figure = make_subplots(2, 1, shared_xaxes=True, row_heights=[0.18, 0.82], vertical_spacing=0.02)
    colours = [plots.RED if place in sinks else plots.GREY for place in places]
    marks = ["sink" * (place in sinks) for place in places]
    bars = {"text": marks, "textposition": "outside", "cliponaxis": False, "constraintext": "none"}
    figure.add_bar(x=places, y=degrees.numpy(), marker_color=colours, hovertext=words, name="degree", **bars)
    hover = [[f"{query} → {key}" for key in words] for query in words]
    look = {"colorscale": "Blues", "zmin": 0, "colorbar": plots.colour_bar("attention")}
    figure.add_heatmap(
        z=pattern.numpy(), text=hover, hovertemplate="%{text}: %{z:.3f}<extra></extra>", **look, row=2, col=1
    )
    for place in sinks:
        figure.add_vrect(place - 0.5, place + 0.5, line={"color": plots.RED, "width": 1.5}, row=2, col=1)
    plots.styled(figure, title, "", "degree", min(1100, 330 + 16 * len(words))).update_layout(showlegend=False)
    figure.update_xaxes(tickvals=places, ticktext=words, title="key", tickangle=-60, row=2)
    return figure.update_yaxes(tickvals=places, ticktext=words, title="query", autorange="reversed", row=2)
