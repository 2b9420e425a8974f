"""The figure of what a model predicts on a task."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from circuits.views.plots import BLUE, GREY, RED, SERIES, label, log_axis, panels

_TOKENS = 10  # the most bars
_OUTCOMES = {"the answer is the top choice": BLUE, "it only beats the wrong answer": SERIES[2], "the pair fails": RED}


def overview(frame: pd.DataFrame, title: str) -> go.Figure:
    """A point for each pair, beside a count of the top tokens. `frame` has a row for each pair."""
    has_margins = frame["margin"].notna().all()
    measure = "margin" if has_margins else "probability"
    names = ["The answer after the clean prompt", "The top token after the clean prompt"]
    if f"corrupt_{measure}" in frame:
        names.insert(1, "Clean against corrupt")
    figure, places = panels(names, title)
    outcomes = np.select([~frame["passes"], frame["rank"] > 1], [2, 1], 0)
    for number, (name, colour) in enumerate(_OUTCOMES.items()):
        pairs = frame[outcomes == number]
        style = {"name": name, "legendgroup": name, "marker_color": colour}
        across = "margin" if has_margins else "rank"
        figure.add_trace(_points(pairs, across, "probability").update(**style), **places[0])
        if len(names) == 3:
            figure.add_trace(
                _points(pairs, measure, f"corrupt_{measure}").update(**style, showlegend=False), **places[1]
            )
        counts = pairs["top"].value_counts().reindex(frame["top"].value_counts().index[:_TOKENS], fill_value=0)
        bars = go.Bar(x=counts, y=list(map(label, counts.index)), orientation="h", showlegend=False, **style)
        figure.add_trace(bars, **places[-1])

    zero = {"zerolinecolor": GREY, "zerolinewidth": 1, "rangemode": "tozero"}
    first = {"title_text": "margin", **zero} if has_margins else {"title_text": "rank", **log_axis(frame["rank"])}
    figure.update_xaxes(**first, **places[0])
    lowest = np.log10(frame["probability"].clip(1e-30, 0.1).min())
    powers = {"range": [1.05 * lowest, -0.05 * lowest], "dtick": np.ceil(-lowest / 8), "exponentformat": "power"}
    figure.update_yaxes(title_text="probability", type="log", **powers, **places[0])
    if len(names) == 3:
        figure.update_xaxes(title_text=f"clean {measure}", **zero, **places[1])
        figure.update_yaxes(title_text=f"corrupt {measure}", title_standoff=2, **zero, **places[1])
    figure.update_xaxes(title_text="pairs", **places[-1])
    figure.update_yaxes(type="category", autorange="reversed", side="right", **places[-1])
    return figure.update_layout(barmode="stack", legend={"orientation": "h", "y": -0.22})


def _points(pairs: pd.DataFrame, x: str, y: str) -> go.Scatter:
    """A point names its pair by number. Its text would put every prompt into a page that shows only a few."""
    texts = [f"pair {row.pair}, whose answer has rank {row.rank:,}" for row in pairs.itertuples()]
    hover = f"%{{text}}<br>{x} %{{x:.3g}}, {y} %{{y:.3g}}<extra></extra>"
    return go.Scatter(x=pairs[x], y=pairs[y], mode="markers", marker_opacity=0.7, text=texts, hovertemplate=hover)
