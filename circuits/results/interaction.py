"""Whether ablations add up."""

from dataclasses import dataclass

import pandas as pd
from plotly.graph_objects import Figure

from circuits.results import plots
from circuits.results.estimates import Means


@dataclass(frozen=True, eq=False, repr=False)
class Interaction(Means):
    """The excess of a set is its drop less the sum of its members' drops, so above 0 is super-additive.

    Names are like `"margin: whole core"`. `settings["sets"]` has the members of every set that was tried.
    """

    @property
    def title(self) -> str:
        size = len(self.settings["sets"]["whole core"][0])
        return f"Interaction of {size} members of {self.model} on {self.task} ({self.pairs:,} pairs)"

    def __getitem__(self, name: str) -> float:
        return float(self.to_frame().set_index("name")["score"][name])

    def summary(self, rows: int = 10) -> pd.DataFrame:
        return self.to_frame().drop(columns="count")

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
        return plots.bars(frame, f"Excess drop in {measure}", "together, less the sum of each alone")

    def figures(self) -> list[Figure]:
        return [self.plot("accuracy"), self.plot()]
