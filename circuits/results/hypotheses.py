"""The outcome of statistical tests on a circuit."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import pandas as pd
from jaxtyping import Bool, Float
from plotly.graph_objects import Figure
from torch import Tensor

from circuits.results.base import Result
from circuits.views import hypotheses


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

    def plot(self) -> Figure:
        """The circuit's distances beside those of the random references, or without any, each test's p."""
        rows = {
            name: (self.member_distances if name == "minimality" else own[None], chance[~chance.isnan()])
            for name, own, chance in zip(self.names, self.distances, self.chance, strict=True)
            if not chance.isnan().all()
        }
        if not rows:
            return hypotheses.p_values(self.to_frame(), self.settings["alpha"], self.title)
        arrays = {name: (own.numpy(), chance.numpy()) for name, (own, chance) in rows.items()}
        return hypotheses.against_chance(arrays, self.members, self.title, self.metric)
