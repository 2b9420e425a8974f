"""How good circuits are: faithfulness against size, and ROC against a reference."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.results import plots, statistics, words
from circuits.results.base import Result
from circuits.results.plots import BLUE, GREY, RED, captioned, error_bars, log_axis, styled

MIB_SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
_FAITHFUL = 0.8
_STYLES = {"absolute": BLUE, "needed": RED, "circuit": BLUE, "random": GREY}
_LEGEND = {"absolute": "by absolute score", "needed": "needed first", "circuit": "the circuit", "random": "random"}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Faithfulness(Result):
    """Circuits of several sizes. Faithfulness is (circuit - empty) / (full - empty) of the metric's means.

    Each point has its `ranking`, the `share` of all members that was asked for, and the `size` left after pruning.
    `values` and `kl` have a row for each pair, and a column for each point, then the empty and the full circuit.
    """

    ranking: Annotated[tuple[str, ...], "point"]
    share: Float[Tensor, " point"]
    size: Int[Tensor, " point"]
    on_grid: Bool[Tensor, " point"]  # the points that count towards the areas
    values: Float[Tensor, "pair column"]
    kl: Float[Tensor, "pair column"]

    @cached_property
    def _resampled(self) -> Float[np.ndarray, "sample point"]:
        return statistics.faithfulness(self.values, self.seed, self.settings)

    def _area(self, ranking: str, distance: bool) -> Float[np.ndarray, " sample"]:
        chosen = (np.array(self.ranking) == ranking) & self.on_grid.numpy()
        heights, x = self._resampled[:, chosen], self.share.numpy()[chosen]
        if tuple(x) != MIB_SHARES:  # an area over any other range is on another scale
            return np.full(len(heights), np.nan)
        heights = abs(1 - heights) if distance else heights
        return (heights[:, 1:] + heights[:, :-1]) @ np.diff(x) / 2

    def areas(self) -> pd.DataFrame:
        """CPR and CMD with their 95% intervals, and the ranking that each uses. Off MIB's ten sizes they are NaN."""
        rows = [("cpr", "needed", False), ("cmd", "absolute", True), ("cpr", "random", False), ("cmd", "random", True)]
        found = [(name, ranking, self._area(ranking, distance)) for name, ranking, distance in rows]
        table = [(name, ranking, area[0], *statistics.percentiles(area[1:])) for name, ranking, area in found]
        return pd.DataFrame(table, columns=["area", "ranking", "value", "low", "high"])

    @property
    def cpr(self) -> float:
        """MIB's area under the curve, with needed members first. Higher is better, and it can pass 1."""
        return float(self._area("needed", False)[0])

    @property
    def cmd(self) -> float:
        """MIB's area between the curve and 1, with members by absolute score. Lower is better."""
        return float(self._area("absolute", True)[0])

    def size_for(self, faithfulness: float, ranking: str = "absolute") -> int | None:
        """The smallest circuit measured that is at least this faithful, or None."""
        frame = self.to_frame()
        reached = frame[frame["ranking"].isin([ranking, "circuit"]) & (frame["faithfulness"] >= faithfulness)]
        return int(reached["size"].min()) if len(reached) else None

    def to_frame(self) -> pd.DataFrame:
        low, high = statistics.percentiles(self._resampled[1:])
        columns: dict[str, Any] = {"ranking": self.ranking, "share": self.share.numpy(), "size": self.size.numpy()}
        columns |= {"faithfulness": self._resampled[0], "low": low, "high": high}
        columns |= {"value": self.values[:, :-2].mean(0).numpy(), "kl": self.kl[:, :-2].mean(0).numpy()}
        return pd.DataFrame(columns).sort_values(["ranking", "share"], ignore_index=True)

    def summary(self, rows: int = 10) -> pd.DataFrame:
        frame = self.to_frame()
        return frame if "circuit" in self.ranking else frame[frame["ranking"] == "absolute"]

    @property
    def _best(self) -> pd.Series:
        """The given circuit, or else the smallest that is faithful, or else the most faithful."""
        frame = self.summary()
        rows = frame[frame["ranking"] == "circuit"] if "circuit" in self.ranking else frame
        return rows.iloc[int(rows["faithfulness"].clip(upper=_FAITHFUL).argmax())]

    def finding(self) -> str:
        best = self._best
        share = words.with_interval(best["faithfulness"], best["low"], best["high"], ".0%")
        return f"A circuit of {best['size']:,} members recovers {share} of the model's {self.metric}."

    def columns_explained(self) -> dict[str, str]:
        return {
            "ranking": "How the members were chosen: by their absolute score, as the given circuit, or at random.",
            "share": "The share of all members that was asked for.",
            "value": f"The circuit's mean {self.metric}.",
        }

    def notes(self) -> list[str]:
        empty, full = self.values[:, -2:].mean(0).tolist()
        notes = [f"The metric is {full:.4g} in the full model and {empty:.4g} with everything ablated."]
        if (positions := self.settings.get("positions", "all")) != "all" or self.source != "corrupt":
            notes.append(f"All else is ablated with source={self.source!r} and positions={positions!r}.")
        if self._best["faithfulness"] < _FAITHFUL:
            notes.append(advice(self.settings))
        if not np.isnan(self.cpr):
            notes.append(
                f"CPR {self.cpr:.3f} is the circuit performance ratio: the area under the curve with needed members "
                f"first, where higher is better. CMD {self.cmd:.3f} is the circuit-model distance: the area between "
                "the curve by absolute score and 1, where lower is better."
            )
        elif "circuit" not in self.ranking:
            notes.append("The areas CPR and CMD are defined only on MIB's ten sizes. Leave sizes= out to get them.")
        if self.settings.get("selection") == "top":
            notes.append(
                "As in the MIB benchmark, edges on no path to the logits are dropped after the top is taken. So size "
                "is what remains, and can be less than was asked for."
            )
        if (target := self.settings.get("target")) is not None:
            size = self.size_for(target)
            notes.append(
                f"Faithfulness {target:g} " + ("is not reached." if size is None else f"takes {size:,} members.")
            )
        return notes

    def plot(self, y: str = "faithfulness") -> go.Figure:
        """Faithfulness, or with `y="kl"` the divergence from the full model, against size."""
        frame = self.to_frame()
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
        styled(figure, self.title, "size of the circuit", axis).update_xaxes(log_axis(frame["size"]))
        caption = (
            "The dotted line is the whole model, and grey is a random circuit of the same size. 'By absolute score' "
            "takes the strongest members of either sign, and 'needed first' those that help the behaviour most."
        )
        return captioned(figure, caption)

    def figures(self) -> list[go.Figure]:
        return [self.plot(), self.plot("kl").update_layout(title_text="Divergence from the full model")]


def advice(settings: dict[str, Any]) -> str:
    """What to try if the check that has these settings finds a low faithfulness."""
    found = settings.get("found_with", {})
    if found.get("method") == "discover":
        return "Faithfulness is low. Give discover a larger size, or more pairs."
    discover = "circuits.discover(model, task, size=...), which judges the members together"
    if found.get("settings", {}).get("ranking") in ("needed first", "importance"):
        return f"Faithfulness is low. Try a larger size, or {discover}."
    return (
        "Faithfulness is low. A ranking by absolute score lets in members that work against the behaviour, and "
        f"scores.circuit(size, needed=True) puts those last. You can also try a larger size, or {discover}."
    )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Roc(Result):
    """How circuits of growing size recover the members of a reference circuit."""

    size: Int[Tensor, " point"]
    fpr: Float[Tensor, " point"]
    tpr: Float[Tensor, " point"]

    @property
    def auc(self) -> float:
        """The ACDC paper's area: under the steps through the best points, with (0, 0) and (1, 1) added."""
        fpr, tpr = self._frontier()
        return float((1 - fpr[1:]) @ np.diff(tpr))

    def _frontier(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.lexsort([self.tpr.numpy(), self.fpr.numpy()])
        fpr, tpr = (np.concatenate([[0], rate.numpy()[order], [1]]) for rate in (self.fpr, self.tpr))
        return fpr, np.maximum.accumulate(tpr)

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame({"size": self.size.numpy(), "fpr": self.fpr.numpy(), "tpr": self.tpr.numpy()})

    def summary(self, rows: int = 10) -> pd.DataFrame:
        return self.to_frame().iloc[np.unique(np.linspace(0, len(self.size) - 1, rows).astype(int))]

    def notes(self) -> list[str]:
        return [f"The reference circuit has {self.settings['reference_size']:,} members."]

    def finding(self) -> str:
        return f"The circuits match the reference with an AUC {self.auc:.3f}, where 0.5 is chance and 1 is perfect."

    def columns_explained(self) -> dict[str, str]:
        return {
            "fpr": "The false positive rate: the share of members outside the reference that the circuit has.",
            "tpr": "The true positive rate: the share of the reference that the circuit has.",
        }

    def plot(self) -> go.Figure:
        fpr, tpr = self._frontier()
        return plots.roc({"": (fpr, tpr)}, f"{self.title}: AUC {self.auc:.3f}", shape="hv")
