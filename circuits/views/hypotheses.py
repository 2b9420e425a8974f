"""Figures of the tests on a circuit."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float

from circuits.views.plots import BLUE, GREY, RED, label, styled

Distances = Float[np.ndarray, " n"]
_MEANINGS = {
    "sufficiency": "keeping it alone<br>(less is better)",
    "necessity": "removing it<br>(more is better)",
    "minimality": "removing one member<br>(more is better)",
}


def against_chance(
    rows: Mapping[str, tuple[Distances, Distances]], members: Sequence[str], title: str, metric: str
) -> go.Figure:
    """For each test, the circuit's distances above the random ones. A distance of 0 is drawn left of all others."""
    every = np.concatenate([values for both in rows.values() for values in both])
    floor, figure = every[every > 0].min(initial=1) / 10, go.Figure()
    for y, (name, both) in enumerate(rows.items()):
        for values, side, colour, shift in zip(
            both, ("the circuit", "random"), (BLUE, GREY), (-0.17, 0.17), strict=True
        ):
            single = len(values) == 1
            figure.add_scatter(
                x=values.clip(floor),
                y=y + shift + np.random.default_rng(0).uniform(-0.1, 0.1, len(values)) * (not single),
                mode="markers",
                marker={"color": colour, "size": 13 if single else 6, "opacity": 1 if single else 0.5},
                name=side,
                legendgroup=side,
                showlegend=not y,
                hovertext=list(map(label, members)) if name == "minimality" and colour == BLUE else None,
            )
    styled(figure, title, f"mean squared change in {metric}", "", 170 + 90 * len(rows))
    ticks = [f"<b>{name}</b><br>{_MEANINGS[name]}" for name in rows]
    figure.update_yaxes(tickvals=list(range(len(rows))), ticktext=ticks, range=[len(rows) - 0.5, -0.5], zeroline=False)
    return figure.update_xaxes(type="log", exponentformat="power")


def p_values(frame: pd.DataFrame, alpha: float, title: str) -> go.Figure:
    colours = np.where(frame["passed"], BLUE, RED)
    bars = go.Bar(x=frame["p"], y=frame["name"], orientation="h", marker_color=colours)
    figure = styled(go.Figure(bars), title, "p", "", 260).add_vline(alpha, line={"dash": "dot", "color": GREY})
    return figure.update_xaxes(range=[0, 1])
