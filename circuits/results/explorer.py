"""Circuits of several sizes, with what the explorer shows of each."""

from dataclasses import dataclass
from html import escape
from typing import Annotated, Any

import pandas as pd
from jaxtyping import Bool, Float
from plotly.graph_objects import Figure
from torch import Tensor

from circuits.results.base import Result
from circuits.results.circuit import Circuit
from circuits.views import explorer
from interventions.errors import check_choice


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Explorer(Result):
    """`kept[size]` marks a circuit's members among `names`. `scores` are their scores and the ends of the intervals.

    `measures` are each circuit's faithfulness, its interval and KL. `attention` is that of `heads` on `tokens`.
    """

    names: Annotated[tuple[str, ...], "name"]
    scores: Float[Tensor, "name 3"]
    kept: Bool[Tensor, "size name"]
    measures: Float[Tensor, "size 4"]
    tokens: tuple[str, ...]
    heads: Annotated[tuple[str, ...], "head"]
    attention: Float[Tensor, "head query key"]
    orientation: int
    over: tuple[str, ...]
    graph: dict[str, Any]

    @property
    def title(self) -> str:
        return f"Circuits of {self.model} on {self.task} ({self.pairs:,} pairs)"

    @property
    def sizes(self) -> list[int]:
        return self.kept.sum(1).tolist()

    def circuit(self, size: int | None = None) -> Circuit:
        """The circuit of one of `sizes`. By default it is the smallest that is 80% faithful, or else the best."""
        if size is not None:
            check_choice("size", str(size), map(str, self.sizes))
        kept = self.kept[self._start if size is None else self.sizes.index(int(size))]
        names = tuple(name for name, inside in zip(self.names, kept.tolist(), strict=True) if inside)
        scope: dict[str, Any] = {"orientation": self.orientation, "over": self.over, "graph": self.graph}
        return Circuit(names, scores=self.scores[kept, 0], **scope, **self.provenance())

    @property
    def _start(self) -> int:
        return int(self.measures[:, 0].clamp(max=0.8).argmax())

    def to_frame(self) -> pd.DataFrame:
        frame = pd.DataFrame(self.measures.numpy(), columns=["faithfulness", "low", "high", "kl"])
        frame.insert(0, "size", self.sizes)
        return frame

    def notes(self) -> list[str]:
        return [f"Faithfulness is (circuit - empty) / (full - empty) of {self.metric}, with a 95% bootstrap interval."]

    def plot(self, size: int | None = None) -> Figure:
        return self.circuit(size).plot()

    def figures(self) -> list[Figure]:
        return []

    def widget(self) -> str:
        circuits = [self.circuit(size) for size in self.sizes]
        sizes = [
            explorer.stop(circuit.to_networkx(), circuit.scores, self.orientation, measures)
            for circuit, measures in zip(circuits, self.measures, strict=True)
        ]
        return explorer.page(
            sizes,
            self._start,
            "edges" if circuits[0].of_edges else "sites",
            self.settings["score"],
            dict(zip(self.names, self.scores, strict=True)),
            self.tokens,
            dict(zip(self.heads, self.attention, strict=True)),
        )

    def _repr_html_(self) -> str:
        return f"<p><b>{escape(self.title)}</b></p>{self.widget()}"
