"""Results that are means over pairs, with intervals."""

from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Annotated, Any

import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from circuits.results import effects, plots, statistics
from circuits.results.base import Result
from circuits.results.circuit import Circuit, Found, unscored
from circuits.results.members import HasMembers
from circuits.results.words import meaning_of_names, with_interval
from interventions.spaces.features.selecting import bound


@dataclass(frozen=True, eq=False, repr=False)
class Means(Result):
    """A mean for each name. `per_pair` is in the task's order, and is None where it would be large.

    The method that makes it may say what it shows in `words`: a `"title"`, a `"finding"`, a list of `"notes"`, and
    under `"columns"`, the meanings of the columns `name` and `score`.
    """

    names: Annotated[tuple[str, ...], "name"]
    _: KW_ONLY
    count: Float[Tensor, " name"]
    total: Float[Tensor, " name"]
    squares: Float[Tensor, " name"]
    per_pair: Float[Tensor, "pair name"] | None
    words: dict[str, Any] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return self.words.get("title") or super().title

    @cached_property
    def values(self) -> Float[Tensor, " name"]:
        return self.total / self.count

    @cached_property
    def intervals(self) -> Float[Tensor, "2 name"]:
        """The low and high ends of each 95% interval. They are NaN for a single pair."""
        return statistics.intervals([self.count, self.total, self.squares], self.per_pair, self.seed, self.settings)

    def to_frame(self) -> pd.DataFrame:
        """The columns are `name`, `score`, `low`, `high` and `count`.

        NIE has heavy tails, so it has its mean `log_ratio` too. Sites and edges also have `kind`, `layer`, `head` and
        `position`, and where they apply, `neuron`, `writer`, `reader`, `writer_layer`, `writer_head` and `member`.
        """
        return self._with_members(self._table()) if isinstance(self, HasMembers) else self._table()

    def summary(self, rows: int = 10) -> pd.DataFrame:
        return self._shown(self._table())

    def _shown(self, table: pd.DataFrame) -> pd.DataFrame:
        """A single pair has no intervals, and nothing to count."""
        is_single = self.pairs == 1 or (not self.pairs and bool(self.words))
        return table.drop(columns=["low", "high", "count"], errors="ignore") if is_single else table

    def _table(self) -> pd.DataFrame:
        low, high = self.intervals.numpy()
        frame = pd.DataFrame({"name": self.names, "score": self.values.numpy(), "low": low, "high": high})
        if self.metric == "nie" and self.method != "attribute" and self.per_pair is not None:
            frame["log_ratio"] = self.per_pair.log1p().nanmean(0).numpy()
        return frame.assign(count=self.count.long().numpy())

    def columns_explained(self) -> dict[str, str]:
        return {"name": "What was measured.", "score": "The mean over the pairs."}

    def notes(self) -> list[str]:
        if self.pairs == 1:
            return [f"Engine: {self.engine}."]
        kind = "Student's t" if self.per_pair is None else "bootstrap"
        over = (
            "prompts"
            if "prompt_of_pair" in self.settings
            else "draws of noise"
            if "noise" in self.settings
            else "pairs"
        )
        return [f"low and high bound a 95% {kind} interval over {over}. Engine: {self.engine}."]


@dataclass(frozen=True, eq=False, repr=False)
class Estimate(Means):
    """A mean over pairs with its 95% interval, or a few that have names. `mean`, `low` and `high` are of the first.

    Its `words` may also have `"figures"`. There, each title has the names that one figure draws, with a label for each.
    """

    @property
    def mean(self) -> float:
        return float(self.values[0])

    @property
    def low(self) -> float:
        return float(self.intervals[0, 0])

    @property
    def high(self) -> float:
        return float(self.intervals[1, 0])

    def __float__(self) -> float:
        return self.mean

    def __getitem__(self, name: str) -> float:
        if name not in self.names:
            raise KeyError(f"No estimate of {name!r}. There are {', '.join(self.names)}.")
        return float(self.values[self.names.index(name)])

    def summary(self, rows: int = 10) -> pd.DataFrame:
        return self._shown(self._table() if len(self.names) == 1 else self._table().drop(columns="count"))

    def finding(self) -> str:
        if "finding" in self.words:
            return self.words["finding"]
        value = with_interval(self.mean, self.low, self.high)
        if self.method == "total_effect":
            doubt = effects.doubt(self.mean, self.low, self.high, self.provenance())
            return f"Corrupting the prompts changes {self.metric} by {value}. {doubt}".strip()
        if self.method == "evaluate":
            where = "With the circuit alone" if self.source else "In the whole model"
            return f"{where}{', under the hooks' * ('reference_hooks' in self.settings)}, {self.metric} is {value}."
        return f"The mean for {self.names[0]} is {value}."

    def columns_explained(self) -> dict[str, str]:
        return super().columns_explained() | self.words.get("columns", {})

    def notes(self) -> list[str]:
        return [*self.words.get("notes", ()), *super().notes()]

    def figures(self) -> list[Figure]:
        if len(self.names) == 1:
            return [self.plot()]
        figures, table = [], self._table()
        for title, labels in self.words.get("figures", {self.title: {name: name for name in self.names}}).items():
            rows = table.assign(name=table["name"].map(labels)).dropna(subset="name")
            figures.append(plots.captioned(plots.bars(rows, title, self.metric), "A black line is a 95% interval."))
        return figures

    def plot(self) -> Figure:
        """The spread over pairs, with the mean and its interval. Several means get a bar each."""
        if len(self.names) > 1:
            return self.figures()[0]
        values = [] if self.per_pair is None else self.per_pair[:, 0].tolist()
        return plots.spread(values, self.mean, self.low, self.high, self.title, self.metric)


@dataclass(frozen=True, eq=False, repr=False)
class Selection(Means, Found):
    """Sites in the order chosen. Each score is the joint effect of that site and all before it."""

    _: KW_ONLY
    over: tuple[str, ...] = ()
    graph: dict[str, Any] | None = None

    @property
    def sites(self) -> list[str]:
        return list(bound(self.names, self.over))

    def as_circuit(self) -> Circuit:
        """The sites were scored together, so the circuit has no scores."""
        if self.graph is None or not self.over:
            raise ValueError("This file does not say what the sites were chosen from. Use Circuit.of(model, it.sites).")
        return unscored(self.names, self.over, self.graph, self.provenance())

    def _table(self) -> pd.DataFrame:
        return self._annotated(super()._table())

    def finding(self) -> str:
        score, (low, high) = float(self.values[-1]), self.intervals[:, -1].tolist()
        value, doubt = with_interval(score, low, high), effects.doubt(score, low, high, self.provenance())
        return f"Patching {', '.join(self.names)} together changes {self.metric} by {value}. {doubt}".strip()

    def columns_explained(self) -> dict[str, str]:
        return {"name": meaning_of_names(self.names), "score": f"The change in {self.metric}."}

    def notes(self) -> list[str]:
        meaning = "Each score is the joint effect of that site and all above it."
        return [meaning, *super().notes(), *self._served_notes()]

    def plot(self) -> Figure:
        return plots.steps(self.to_frame(), self.title, f"joint change in {self.metric}")
