"""The outcome of statistical tests on a circuit."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Bool, Float
from torch import Tensor

from circuits.results.base import Result
from circuits.results.plots import BLUE, GREY, RED, label, styled

Distances = Float[np.ndarray, " n"]
_MEANINGS = {
    "sufficiency": "keeping it alone<br>(less is better)",
    "necessity": "removing it<br>(more is better)",
    "minimality": "removing one member<br>(more is better)",
}


@dataclass(frozen=True, eq=False, repr=False)
class Hypotheses(Result):
    """For each test: its `statistic`, its `p`, whether the circuit `passed`, and that verdict as a sentence.

    A distance is the mean squared difference in the metric. `distances` has the circuit's own, and `chance` those of
    the random references, if the test has any. For `minimality`, each of `members` has a distance and a p.
    """

    names: Annotated[tuple[str, ...], "test"]
    _: KW_ONLY
    statistic: Float[Tensor, " test"]
    p: Float[Tensor, " test"]
    passed: Bool[Tensor, " test"]
    verdicts: Annotated[tuple[str, ...], "test"]
    distances: Float[Tensor, " test"]
    chance: Float[Tensor, "test reference"]
    members: Annotated[tuple[str, ...], "member"]
    member_distances: Float[Tensor, " member"]
    member_p: Float[Tensor, " member"]

    def __getitem__(self, name: str) -> pd.Series:
        """One test's row."""
        if name not in self.names:
            raise KeyError(f"No test {name!r}. There are {', '.join(self.names)}.")
        return self.to_frame().iloc[self.names.index(name)]

    @property
    def superfluous(self) -> list[str]:
        """The members that `minimality` rejects, the least needed first."""
        order = self.member_distances.argsort(stable=True).tolist()
        return [self.members[index] for index in order if self.member_p[index] < self.settings["alpha"]]

    def to_frame(self) -> pd.DataFrame:
        """The columns are `name`, `statistic`, `p`, `passed` and `verdict`."""
        numbers = {name: getattr(self, name).numpy() for name in ("statistic", "p", "passed")}
        return pd.DataFrame({"name": self.names, **numbers, "verdict": self.verdicts})

    def summary(self, rows: int = 10) -> pd.DataFrame:
        return self.to_frame().drop(columns="verdict")

    def finding(self) -> str:
        failed = [name for name, passed in zip(self.names, self.passed.tolist(), strict=True) if not passed]
        found = f"The circuit passes {len(self.names) - len(failed)} of {len(self.names)} tests."
        return found + f" It fails {', '.join(failed)}." * bool(failed)

    def columns_explained(self) -> dict[str, str]:
        return {
            "name": "The test, which is explained below.",
            "statistic": "For independence, a measure of dependence (HSIC). For the others, a share of comparisons.",
            "p": "The chance of so extreme a statistic under the test's null hypothesis.",
            "passed": "Whether the outcome speaks for the circuit.",
        }

    def notes(self) -> list[str]:
        alpha = self.settings["alpha"]
        return [
            *(f"{name.capitalize()}: {verdict}" for name, verdict in zip(self.names, self.verdicts, strict=True)),
            f"Sufficiency and necessity pass at p < {alpha:g}. The others fail there, so few pairs favour them.",
        ]

    def plot(self) -> go.Figure:
        """The circuit's distances beside those of the random references, or without any, each test's p."""
        rows = {
            name: (self.member_distances if name == "minimality" else own[None], chance[~chance.isnan()])
            for name, own, chance in zip(self.names, self.distances, self.chance, strict=True)
            if not chance.isnan().all()
        }
        if not rows:
            return p_values(self.to_frame(), self.settings["alpha"], self.title)
        arrays = {name: (own.numpy(), chance.numpy()) for name, (own, chance) in rows.items()}
        return against_chance(arrays, self.members, self.title, self.metric)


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
