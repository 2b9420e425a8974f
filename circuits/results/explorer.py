"""Circuits of several sizes, as an interactive page that needs no network and no running kernel."""

import json
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from plotly.graph_objects import Figure
from torch import Tensor

from circuits.results import drawing, plots
from circuits.results.base import Result
from circuits.results.circuit import Circuit
from interventions.errors import check_choice


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Explorer(Result):
    """`kept[size]` marks a circuit's members among `names`. `scores` are their scores and the ends of the intervals.

    `measures` are each circuit's faithfulness, its interval and KL. `attention` is that of `heads` on `tokens`.
    """

    names: tuple[str, ...]
    scores: Float[Tensor, "name 3"]
    kept: Bool[Tensor, "size name"]
    measures: Float[Tensor, "size 4"]
    tokens: tuple[str, ...]
    heads: tuple[str, ...]
    attention: Float[Tensor, "head query key"]
    orientation: int
    over: tuple[str, ...]
    graph: dict[str, Any]

    def __post_init__(self) -> None:
        if self.kept.shape != (len(self.measures), len(self.names)) or len(self.attention) != len(self.heads):
            raise ValueError("there is not one mask for each size, and one pattern for each head")

    @property
    def title(self) -> str:
        return f"Circuits of {self.model} on {self.task} ({self.pairs:,} pairs)"

    @property
    def sizes(self) -> list[int]:
        return self.kept.sum(1).tolist()

    def circuit(self, size: int | None = None) -> Circuit:
        """That of one of `sizes`. By default the smallest that is 80% faithful, or else the most faithful."""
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
        page = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
        page = page.replace(">DATA<", f">{json.dumps(self._data(), allow_nan=False).replace('<', _LESS)}<")
        style = "width: 100%; height: clamp(560px, 100vh - 100px, 780px); border: 1px solid #ddd; background: #fff"
        frame = f'title="Circuit explorer" sandbox="allow-scripts" style="{style}"'
        return f'<iframe {frame} srcdoc="{escape(page)}"></iframe>'

    def _repr_html_(self) -> str:
        return f"<p><b>{escape(self.title)}</b></p>{self.widget()}"

    def _data(self) -> dict[str, Any]:
        circuits = [self.circuit(size) for size in self.sizes]
        sizes = [
            {"size": len(circuit), "faithfulness": row[:3], "kl": row[3], **_drawn(circuit)}
            for circuit, row in zip(circuits, _rounded(self.measures), strict=True)
        ]
        return {
            "sizes": sizes,
            "start": self._start,
            "unit": "edges" if circuits[0].of_edges else "sites",
            "score": self.settings["score"],
            "scores": dict(zip(self.names, _rounded(self.scores), strict=True)),
            "tokens": [repr(token)[1:-1] for token in self.tokens],
            "attention": dict(zip(self.heads, self.attention.double().round(decimals=2).tolist(), strict=True)),
            "blue": plots.BLUE,
        }


_LESS = "\\u003c"  # so that no token ends the script that holds it


def _rounded(values: Float[Tensor, "row column"]) -> list[list[float | None]]:
    return [[float(f"{value:.3g}") if np.isfinite(value) else None for value in row] for row in values.tolist()]


def _drawn(circuit: Circuit) -> dict[str, Any]:
    """The rows, nodes and edges as the page draws them, with the strongest edges last."""
    graph = circuit.to_networkx()
    rows, place = drawing.layout(graph)
    look = drawing.looks(circuit.scores.numpy(), circuit.orientation)
    nodes = [
        {"name": node, "place": place[node].round(3).tolist(), "colour": plots.GREY, "width": 1}
        | (look(score)._asdict() if score is not None else {})
        for node, score in graph.nodes(data="score")
    ]
    edges = [
        {"name": data["name"], "source": source, "target": target, "key": key, **look(data["score"])._asdict()}
        | {"points": drawing.controls(place[source], place[target], key).round(3).tolist()}
        for source, target, key, data in sorted(graph.edges(keys=True, data=True), key=lambda e: abs(e[3]["score"]))
    ]
    return {"rows": rows, "nodes": nodes, "edges": edges}
