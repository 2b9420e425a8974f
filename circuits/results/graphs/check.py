"""How well an attribution graph predicted what ablating its top nodes does to the real model."""

from dataclasses import dataclass
from typing import Annotated

import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float
from torch import Tensor

from circuits.results import plots
from circuits.results.base import Result


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GraphCheck(Result):
    """For each ablated node, the `predicted` and the `real` change in the graph's first logit, which is `target`.

    Attributes:
        downstream: For each, the correlation between the predicted and the real changes in the graph's later nodes.
    """

    names: Annotated[tuple[str, ...], "node"]
    target: str
    predicted: Float[Tensor, " node"]
    real: Float[Tensor, " node"]
    downstream: Float[Tensor, " node"]

    @property
    def correlation(self) -> float:
        """Pearson's, between the predicted and the real changes in the logit. It is NaN for fewer than two nodes."""
        return float(self.to_frame()[["predicted", "real"]].corr().iloc[0, 1])

    @property
    def same_sign(self) -> float:
        """The share of the nodes whose ablation moves the logit the way that the graph predicts."""
        return float((self.predicted.sign() == self.real.sign()).double().mean())

    def to_frame(self) -> pd.DataFrame:
        numbers = {name: getattr(self, name).numpy() for name in ("predicted", "real", "downstream")}
        return pd.DataFrame({"name": self.names, **numbers})

    def summary(self, rows: int = 10) -> pd.DataFrame:
        return self.to_frame().head(rows)

    @property
    def title(self) -> str:
        return f"The attribution graph of {self.subject} against {len(self.names)} real ablations"

    def finding(self) -> str:
        sentence = f"The graph predicts which way the logit of {self.target!r} moves for {self.same_sign:.0%} of them."
        if pd.notna(self.correlation):
            sentence += f" The predicted and the real changes have a correlation of {self.correlation:.2f}."
        return sentence

    def notes(self) -> list[str]:
        notes = ["Each node was set to zero by itself. Attention patterns, norms and all later MLPs responded."]
        if not self.downstream.isnan().all():
            median = float(self.downstream.nanmedian())
            notes.append(f"For the changes in the graph's later nodes, the median correlation is {median:.2f}.")
        return notes

    def columns_explained(self) -> dict[str, str]:
        return {
            "name": "The node that was set to zero. The most influential comes first.",
            "predicted": f"The change in the logit of {self.target!r}, summed over all paths of the graph.",
            "real": "The change in the real model. Both are of the logit minus the mean logit.",
            "downstream": "The correlation of the predicted and the real changes in the graph's later nodes.",
        }

    def plot(self) -> go.Figure:
        frame = self.to_frame()
        ends = [min(frame["predicted"].min(), frame["real"].min()), max(frame["predicted"].max(), frame["real"].max())]
        equal = go.Scatter(x=ends, y=ends, mode="lines", line={"color": plots.GREY, "dash": "dot"}, hoverinfo="skip")
        nodes = go.Scatter(x=frame["predicted"], y=frame["real"], mode="markers", marker_color=plots.BLUE)
        nodes.update(text=frame["name"], hovertemplate="%{text}<br>predicted %{x:.3g}, real %{y:.3g}<extra></extra>")
        figure = go.Figure([equal, nodes], {"showlegend": False})
        axes = f"predicted change in the logit of {self.target!r}", "real change"
        return plots.captioned(plots.styled(figure, self.title, *axes), "On the dotted line, the graph is exact.")
