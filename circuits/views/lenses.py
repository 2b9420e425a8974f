"""The figure of the logit lens."""

from collections.abc import Sequence

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from circuits.views import plots
from circuits.views.texts import cut

PAIRS = 6  # whose top tokens are shown
_WORD = 10  # the most characters in a cell
_TITLES = {"logit_diff": "logit difference", "probability": "probability of the answer", "rank": "its median rank"}


def by_layer(frame: pd.DataFrame, pairs: Sequence[pd.DataFrame], title: str) -> go.Figure:
    """A panel for each measure of the answer, above a grid of top tokens that has a column for each of `pairs`."""
    measures = [name for name in _TITLES if name in frame]
    across, grid_height = max(len(measures), 1), 60 + 19 * len(frame)
    heights = [270] * bool(measures) + [grid_height]
    figure = make_subplots(
        len(heights),
        across,
        specs=[[{}] * across] * bool(measures) + [[{"colspan": across}] + [None] * (across - 1)],
        subplot_titles=[*(_TITLES[name] for name in measures), "top token"],
        row_heights=heights,
        vertical_spacing=100 / sum(heights) if measures else 0,
        horizontal_spacing=0.08,
    )
    for column, name in enumerate(measures, 1):
        low, high = (frame.get(name + end, frame[name]) for end in ("_low", "_high"))
        traces = plots.band(list(frame["name"]), frame[name], low, high, name=name, series=0, legend=False)
        figure.add_traces(traces, 1, column).update_xaxes(nticks=8, row=1, col=column)
    if "rank" in measures:
        figure.update_yaxes(**plots.log_axis(frame["rank"]), autorange="reversed", row=1, col=across)

    tokens = list(zip(*(pair["top"].map(repr) for pair in pairs), strict=True))
    grid = go.Heatmap(
        z=list(zip(*(pair["top_probability"] for pair in pairs), strict=True)),
        x=[f"pair {index}" for index in range(len(pairs))],
        y=frame["name"],
        text=[[plots.label(cut(token, _WORD)) for token in row] for row in tokens],
        customdata=[list(map(plots.label, row)) for row in tokens],
        texttemplate="%{text}",
        textfont_size=11,
        hovertemplate="%{x}, %{y}: %{customdata}, with probability %{z:.3f}<extra></extra>",
        colorscale="Blues",
        zmin=0,
        zmax=1,
        xgap=1,
        ygap=1,
        colorbar={**plots.colour_bar("its probability"), "len": 200, "lenmode": "pixels", "y": 0, "yanchor": "bottom"},
    )
    figure.add_trace(grid, len(heights), 1)
    figure.update_yaxes(type="category", autorange="reversed", showgrid=False, dtick=1, row=len(heights), col=1)
    plots.styled(figure, title, "", "", 170 + sum(heights)).update_layout(margin_t=90)
    return figure.update_annotations(font_size=14)
