"""The circuit explorer: an interactive page that needs no network and no running kernel.

This module holds circuits of several sizes and lays them out. `explorer.js` draws them.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import networkx as nx
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from plotly.graph_objects import Figure
from torch import Tensor

from circuits.results import diagrams, effects, plots, routes, words
from circuits.results.base import Result
from circuits.results.circuit import Circuit
from circuits.results.curves import advice
from circuits.results.pages import render
from interventions.core.errors import check_choice
from interventions.core.sites import place_name, read_feature
from interventions.core.spans import spans_in

_FAITHFUL = 0.8


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Explorer(Result):
    """`kept[size]` marks a circuit's members among `names`. `scores` are their scores and the ends of the intervals.

    `measures` are each circuit's faithfulness, its interval and KL. `attention` is that of `heads` on `tokens`.
    `panels` has what `describe` found of each node, and `links` the scores of the edges between features.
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
    panels: dict[str, Any] | None = None
    links: dict[str, list[float | None]] | None = None

    @property
    def title(self) -> str:
        return f"Circuits of {self.subject} on {self.task} ({self.pairs:,} pairs)"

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
        return Circuit(names, scores=self.scores[kept, 0], **scope, **self._scored(names))

    def _scored(self, names: Collection[str] = ()) -> dict[str, Any]:
        """How the scores of these members were made. The explorer's own fields say how their circuits were tested."""
        about = self.settings.get("found_with")
        if about is None:  # this file records only the method
            return self.provenance() | {"method": self.settings["scored_by"], "task": "", "task_hash": "", "pairs": 0}
        settings = {name: value for name, value in about["settings"].items() if name != "cut"}  # of the largest size
        if "about" in self.settings:
            settings["about"] = self.settings["about"]
        if labels := {name: self.settings["labels"][name] for name in names if name in self.settings["labels"]}:
            settings["labels"] = labels
        return about | {"settings": settings}

    @property
    def _start(self) -> int:
        return int(self.measures[:, 0].clamp(max=_FAITHFUL).argmax())

    def to_frame(self) -> pd.DataFrame:
        frame = pd.DataFrame(self.measures.numpy(), columns=["faithfulness", "low", "high", "kl"])
        frame.insert(0, "size", self.sizes)
        return frame

    def finding(self) -> str:
        value, low, high, _ = self.measures[self._start].tolist()
        share = words.with_interval(value, low, high, ".0%")
        return f"A circuit of {self.sizes[self._start]:,} {self._unit} recovers {share} of the model's {self.metric}."

    def notes(self) -> list[str]:
        meaning = f"Faithfulness is (circuit - empty) / (full - empty) of {self.metric}, with a 95% bootstrap interval."
        notes = [meaning, effects.origin(self._scored()), words.meaning_of_names(self.names)]
        if self.measures[:, 0].max() < _FAITHFUL:
            notes.append(advice(self.settings))
        return notes

    def plot(self, size: int | None = None) -> Figure:
        return self.circuit(size).plot()

    def figures(self) -> list[Figure]:
        return []

    @property
    def _unit(self) -> str:
        if any(map(read_feature, self.names)):
            return "features"
        return "edges" if "->" in self.names[0] else "sites"

    def widget(self) -> str:
        return render("frame.html", page="explorer", data=self._data(), title="", margin=60)

    def _repr_html_(self) -> str:
        """A notebook's own bars take more of the window than a report's title."""
        return render("frame.html", page="explorer", data=self._data(), title=self.title, margin=160)

    def _data(self) -> dict[str, Any]:
        """What `explorer.js` reads."""
        stops = []
        for size, measures in zip(self.sizes, self.measures.tolist(), strict=True):
            circuit, (*faithfulness, kl) = self.circuit(size), rounded(measures)
            drawn = drawing(self._graph_of(circuit), self.orientation, circuit.rounding, spans_in(self.over))
            stops.append({"size": size, "faithfulness": faithfulness, "kl": kl, "file": circuit.to_json(), **drawn})
        scores = dict(zip(self.names, map(rounded, self.scores.tolist()), strict=True))
        tested = f"Faithfulness is measured on {self.pairs:,} pairs of {self.task}."
        return {
            "sizes": stops,
            "start": self._start,
            "blue": plots.BLUE,
            "unit": self._unit,
            "score": self.settings.get("score") or self.circuit().score_name,
            "colours": f"{self.circuit().signs.sentence} Thicker is stronger.",
            "origin": f"{effects.origin(self._scored())} {tested}",
            "scores": scores | (self.links or {}),
            "labels": self.settings.get("labels", {}),
            "panels": self.panels or {},
            "tokens": [repr(token)[1:-1] for token in self.tokens if self.heads],
            "attention": dict(zip(self.heads, self.attention.double().round(decimals=2).tolist(), strict=True)),
        }

    def _graph_of(self, circuit: Circuit) -> nx.MultiDiGraph:
        """Features stand in a row for each dictionary, with any edges between them."""
        graph = circuit.to_networkx()
        if self._unit != "features":
            return graph
        for name, data in graph.nodes(data=True):
            feature = read_feature(name)
            data["site"] = place_name(feature.point) if feature else f"layer {data['layer']}"
        if self.links:
            graph.add_node("logits", site="logits", kind="logits")
        for name, (score, *_) in (self.links or {}).items():
            if all(end in graph for end in name.split("->")):
                graph.add_edge(*name.split("->"), "in", name=name, score=score)
        return graph


def drawing(graph: nx.MultiDiGraph, orientation: int, rounding: float, spans: Sequence[str] = ()) -> dict[str, Any]:
    """One circuit as the page draws it, with the strongest edges last."""
    columns: dict[str, tuple[float, float]] = {}
    if spans:
        rows, place, columns = diagrams.layout_by_span(graph, spans)
    else:
        rows, place = (
            diagrams.layout_by_site(graph) if nx.get_node_attributes(graph, "site") else diagrams.layout(graph)
        )
    look = diagrams.looks(nx.get_node_attributes(graph, "score").values(), orientation, rounding)
    nodes = []
    for name, data in graph.nodes(data=True):
        border = look(data["score"])._asdict() if "score" in data else {"colour": plots.GREY, "width": 1}
        nodes.append({"name": name, "kind": data["kind"], "place": place[name].round(3).tolist(), **border})

    look = diagrams.looks(nx.get_edge_attributes(graph, "score").values(), orientation, rounding)
    courses, edges = routes.courses(graph, place), []
    links = sorted(graph.edges(keys=True, data=True), key=lambda link: abs(np.nan_to_num(link[3]["score"])))
    for source, target, key, data in links:
        attention = data.get("attention", False)
        points = courses[source, target, key].round(3).tolist()
        ends = {"source": source, "target": target, "kind": "attention" if attention else key}
        edges.append({"name": data["name"], **ends, "points": points, **look(data["score"])._asdict()})
    return {"rows": rows, "columns": [[span, *ends] for span, ends in columns.items()], "nodes": nodes, "edges": edges}


def rounded(values: Iterable[float]) -> list[float | None]:
    """JSON has no NaN."""
    return [float(f"{value:.3g}") if math.isfinite(value) else None for value in values]
