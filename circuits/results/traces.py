"""The figures of causal tracing and of knockout, which have the layers across."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from circuits.results import plots
from circuits.results.effects import Signs

_LAYERS = {"residual": "stream entering layer", "mlp": "MLP of layer", "attention": "attention of layer"}


def is_trace(frame: pd.DataFrame, settings: Mapping[str, Any]) -> bool:
    """Whether there is one score for each layer and position, from noise, a window or whole layers of attention."""
    kinds = set(frame.get("kind", ()))
    if len(kinds) != 1 or not kinds <= _LAYERS.keys():
        return False
    return kinds == {"attention"} or "noise" in settings or "window" in settings


def figure(
    frame: pd.DataFrame,
    title: str,
    metric: str,
    orientation: int,
    settings: Mapping[str, Any],
    rounding: float,
    signs: Signs,
) -> go.Figure:
    """Tokens by layers, or for a single position, a line through the layers."""
    frame, layers = frame.sort_values("layer", kind="stable"), _LAYERS[frame["kind"].iloc[0]]
    if (window := settings.get("window", 1)) > 1:
        layers += f" (the centre of a window of {window})"
    if "member" not in frame:
        line = plots.band(list(frame["layer"]), frame["score"], frame["low"], frame["high"], name=metric, series=0)
        drawn = plots.styled(go.Figure(line), title, layers, metric).update_layout(showlegend=False)
        drawn.update_yaxes(rangemode="tozero", zerolinecolor=plots.GREY, zerolinewidth=1)
        band = " The band is a 95% interval." * bool(frame["low"].notna().any())
        return plots.captioned(drawn.update_xaxes(**_ticks(frame)), f"Each point is one layer's score.{band}")

    tokens, noised = settings.get("position_labels", {}), settings.get("noised_positions", ())
    positions = list(dict.fromkeys(frame["position"].astype(str)))
    rows = [f"{at} {tokens.get(at, '')}".strip() + "*" * (at in noised) for at in positions]
    cells = plots.details(frame).reshape(-1, len(positions), 4).transpose(1, 0, 2)
    scores = cells[..., 1].astype(float)
    heat = go.Heatmap(
        z=np.where(abs(scores) <= rounding, 0, scores),
        x=frame["layer"].unique().astype(int),
        y=list(map(plots.label, rows)),
        customdata=cells,
        hovertemplate=plots.hover(frame),
        colorscale="RdBu",
        reversescale=orientation < 0,
        zmid=0,
        xgap=1,
        ygap=1,
        colorbar=plots.colour_bar(metric),
    )
    drawn = plots.styled(go.Figure(heat), title, layers, "", max(320, 130 + 26 * len(rows)))
    drawn.update_xaxes(showgrid=False, zeroline=False, **_ticks(frame))
    drawn.update_yaxes(type="category", autorange="reversed", showgrid=False, automargin=True, dtick=1)
    stars = " A star marks the tokens that have noise." * bool(noised)
    return plots.captioned(drawn, f"{signs.sentence} A darker cell has a larger score.{stars}")


def _ticks(frame: pd.DataFrame) -> dict[str, int]:
    return {"tick0": 0, "dtick": 1 if frame["layer"].max() <= 16 else 4}
