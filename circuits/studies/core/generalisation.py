"""How a family's subnetworks do on several sets, and whether ablations of its core add up."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float
from plotly.graph_objects import Figure
from scipy.stats import binomtest
from torch import Tensor

from circuits.results import Result, plots, words
from circuits.results.estimates import Means
from circuits.studies.claims import Estimate
from interventions.core.errors import check_choice
from interventions.core.sites import listed


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Generalisation(Result):
    """The first row of `accuracy` is the full model's. `majority` is the share of each set's commonest answer."""

    sets: Annotated[tuple[str, ...], "set"]
    sizes: tuple[int, ...]
    majority: tuple[float, ...]
    sparsities: tuple[float, ...]
    achieved: tuple[float, ...]
    seeds: Annotated[tuple[int, ...], "run"]
    accuracy: Float[Tensor, "1+run set"]

    @property
    def title(self) -> str:
        return f"Accuracy of {len(self.seeds)} subnetworks of {self.subject}"

    def to_frame(self) -> pd.DataFrame:
        """A row for each subnetwork and set, with Wilson's 95% interval. The full model has sparsity 0."""
        runs = [(0.0, 0.0, None), *zip(self.sparsities, self.achieved, self.seeds, strict=True)]
        rows = [
            (*run, name, value, *binomtest(round(value * size), size).proportion_ci(method="wilson"))
            for run, values in zip(runs, self.accuracy.tolist(), strict=True)
            for name, size, value in zip(self.sets, self.sizes, values, strict=True)
        ]
        columns = ["sparsity", "achieved", "seed", "set", "accuracy", "low", "high"]
        return pd.DataFrame(rows, columns=columns).astype({"seed": "Int64"})

    def spread(self) -> pd.DataFrame:
        """The mean, lowest and highest accuracy over the seeds, and its standard deviation."""
        groups = self.to_frame().groupby(["sparsity", "set"], sort=False)["accuracy"]
        return groups.agg(["mean", "min", "max", "std"]).reset_index()

    def summary(self, rows: int = 10) -> pd.DataFrame:
        frame = self.spread()
        frame["text"] = [
            f"{row.mean:.3f}" + f" ({row.min:.2f} to {row.max:.2f})" * bool(np.isfinite(row.std))
            for row in frame.itertuples()
        ]
        table = frame.pivot(index="set", columns="sparsity", values="text").loc[list(self.sets)]
        table = table.rename(columns=lambda share: f"{share:.0%} removed" if share else "full").rename_axis(
            columns=None
        )
        return table.assign(items=self.sizes).reset_index()

    def finding(self) -> str:
        losses = self.accuracy[0] - self.accuracy[1:].mean(0)
        if losses.max() < 0.005:
            return "On average, the subnetworks lose no accuracy."
        if len(self.sets) == 1:
            return f"The subnetworks lose {losses.max():.2f} of accuracy on {self.sets[0]}."
        return f"The subnetworks lose most on {self.sets[int(losses.argmax())]}: {losses.max():.2f} of accuracy."

    def columns_explained(self) -> dict[str, str]:
        removed = {f"{share:.0%} removed": "The accuracy of subnetworks of that sparsity." for share in self.sparsities}
        return {"set": "The test texts.", "full": "The whole model's accuracy.", "items": "How many texts.", **removed}

    def notes(self) -> list[str]:
        return ["Mean accuracy over the seeds, with its range."]

    def _columns(self, sets: str | Iterable[str] | None) -> list[int]:
        for name in (names := list(self.sets) if sets is None else listed(sets)):
            check_choice("set", name, self.sets)
        return [self.sets.index(str(name)) for name in names]

    @property
    def resolution(self) -> float:
        """Half the mean gap between the sizes that were tried, in points. No effective size is known more exactly."""
        return 50 * max(self.achieved) / len(set(self.achieved))

    def effective_sizes(self, sets: str | Iterable[str] | None = None, tolerance: float = 0.03) -> pd.Series:
        """Each seed's own effective size."""
        full, *others = self.accuracy[:, self._columns(sets)].mean(1).tolist()
        passed = np.array(others) > full - tolerance + 1e-12
        return 100 * (1 - pd.Series(self.achieved * passed).groupby(np.array(self.seeds)).max())

    def effective_size(self, sets: str | Iterable[str] | None = None, tolerance: float = 0.03) -> dict[str, Any]:
        """The smallest percentage of members whose mean accuracy on `sets` is within `tolerance` of the full model's.

        It is found for each seed from the achieved sparsities, is 100 if none passes, and is averaged over the seeds.
        `low` and `high` bound a 95% interval over the seeds, which is widened by the grid's `resolution`. `flag` says
        that the size is only an upper bound, or why it would mean nothing, in which case it is NaN.
        """
        columns = self._columns(sets)
        sizes = self.effective_sizes([self.sets[column] for column in columns], tolerance)
        full = float(self.accuracy[0, columns].mean())
        smallest = 100 * (1 - pd.Series(self.achieved).groupby(np.array(self.seeds)).max())
        guess = float(np.mean([self.majority[column] for column in columns]))
        flag = ""
        if full < tolerance:
            flag = "means nothing: the full model scores under the tolerance, so every subnetwork passes"
        elif all(self.majority[column] < 1 for column in columns) and full < guess + tolerance:
            flag = "means nothing: the full model is no better than always giving the commonest answer"
        elif (sizes == smallest).any():
            flag = "an upper bound: the sparsest subnetwork that was tried passes"
        if flag.startswith("means nothing"):
            sizes *= np.nan
        size, low, high = np.clip(Estimate.over_runs(sizes, self.resolution), 0, 100).tolist()
        return {
            "size": size,
            "low": low,
            "high": high,
            "min": float(sizes.min()),
            "max": float(sizes.max()),
            "full": full,
            "flag": flag,
        }

    def plot(self) -> go.Figure:
        """Accuracy against sparsity: a point for each subnetwork, and a line through their means."""
        figure, cells = plots.panels(self.sets, self.title, shared=True)
        marker, seeds = {"color": plots.BLUE, "opacity": 0.6, "size": 8}, ["full", *(f"seed {s}" for s in self.seeds)]
        for at, (_, part) in zip(cells, self.to_frame().groupby("set", sort=False), strict=True):
            x, y, means = part["achieved"], part["accuracy"], part.groupby("achieved")["accuracy"].mean()
            figure.add_scatter(x=means.index, y=means, mode="lines", line_color=plots.GREY, name="mean", **at)
            figure.add_scatter(x=x, y=y, mode="markers", marker=marker, text=seeds, name="", **at)
        figure.update_xaxes(title_text="sparsity", tickformat=".0%").update_layout(showlegend=False)
        return figure.update_yaxes(range=[-0.04, 1.04]).update_yaxes(title="accuracy", col=1)


@dataclass(frozen=True, eq=False, repr=False)
class Interaction(Means):
    """The excess of a set is its drop less the sum of its members' drops, so above 0 is super-additive.

    Names are like `"margin: whole core"`. `settings["sets"]` has the members of every set that was tried.
    """

    @property
    def title(self) -> str:
        size = len(self.settings["sets"]["whole core"][0])
        return f"Interaction of {size} members of {self.subject} on {self.task} ({self.pairs:,} pairs)"

    def __getitem__(self, name: str) -> float:
        return float(self.to_frame().set_index("name")["score"][name])

    def summary(self, rows: int = 10) -> pd.DataFrame:
        return self.to_frame().drop(columns="count")

    def finding(self) -> str:
        rows = self.to_frame().set_index("name")[["score", "low", "high"]]
        drop = rows.loc["accuracy: drop of the whole core", "score"]
        if drop < 0:
            return f"Ablating the whole core raises accuracy by {-drop:.3g}, so read the margin instead."
        excess = words.with_interval(*rows.loc["accuracy: whole core"])
        return f"Ablating the whole core costs {drop:.3g} of accuracy. Its excess over its members' costs is {excess}."

    def notes(self) -> list[str]:
        return [
            "A score is the drop from ablating a set, less the sum of its members' own drops: above 0 is "
            "super-additive. Accuracy cannot fall below 0, and the logit margin can. Intervals are 95% paired "
            "bootstraps over the task's pairs, for the sets that were drawn."
        ]

    def plot(self, measure: str = "margin") -> Figure:
        frame = self.to_frame()
        frame = frame[frame["name"].str.fullmatch(f"{measure}: (?!drop|full).*")]
        frame = frame.assign(name=frame["name"].str.removeprefix(f"{measure}: "))
        figure = plots.bars(frame, f"Excess drop in {measure}", "together, less the sum of each alone")
        return plots.captioned(figure, "Blue is more than the sum, and red less. A black line is a 95% interval.")

    def figures(self) -> list[Figure]:
        return [self.plot("accuracy"), self.plot()]
