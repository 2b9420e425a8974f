"""The edges between features."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

import networkx as nx
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from circuits.results import diagrams
from circuits.results.circuit import Circuit
from circuits.results.scores import Scores
from circuits.results.statistics import without_interval
from interventions.core.errors import check_count
from interventions.core.sites import ERROR, place_name, read_feature


@dataclass(frozen=True, eq=False, repr=False)
class FeatureGraph(Scores):
    """A score for each edge among some features, named like `r2.f7->r3.f40` and `r6.f1->logits`.

    `node_scores` are those that `attribute` gives the `nodes`, through all paths.
    """

    _: KW_ONLY
    nodes: Annotated[tuple[str, ...], "node"]
    node_scores: Float[Tensor, " node"]

    def circuit(self, size: int, *, selection: str = "connected", needed: bool = False) -> Circuit:
        """The circuit of the best `size` features. Edges between features are only estimated, and never ablated."""
        return self.of_nodes().circuit(size, selection=selection, needed=needed)

    def of_nodes(self) -> Scores:
        """The features' own scores."""
        scope: dict[str, Any] = {"orientation": self.orientation, "over": self.over, "graph": self.graph}
        return Scores(self.nodes, **without_interval(self.node_scores), **scope, **self.provenance())

    def _annotated(self, frame: pd.DataFrame) -> pd.DataFrame:
        if not self.labels:
            return frame
        writers, readers = ([self.labels.get(name.split("->")[end], "") for name in self.names] for end in (0, 1))
        return frame.assign(writer_label=writers, reader_label=readers)

    def to_networkx(self, edges: int | None = None) -> nx.MultiDiGraph:
        """All features and the logits, with the strongest `edges`, by default all that are not 0.

        Nodes have a `site`, a `kind`, a `score` and a `label`. Edges have a `name` and a `score`.
        """
        if edges is not None:
            check_count("edges", edges)
        found = nx.MultiDiGraph(model=self.model, task=self.task, method=self.method)
        for name, score in zip(self.nodes, self.node_scores.tolist(), strict=True):
            feature = read_feature(name)
            assert feature is not None
            kind = "error" if feature.unit == ERROR else "feature"
            found.add_node(
                name, site=place_name(feature.point), kind=kind, score=score, label=self.labels.get(name, "")
            )
        found.add_node("logits", site="logits", kind="logits", label="")
        for index in self.order()[:edges].tolist():
            if score := float(self.values[index]):
                found.add_edge(*self.names[index].split("->"), "in", name=self.names[index], score=score)
        return found

    def notes(self) -> list[str]:
        meaning = (
            f"These are the edges among {len(self.nodes):,} features and errors. A score estimates the change in "
            f"{self.metric} when one feature's effect on another is patched, along paths through no other dictionary. "
            "In the graph, a box is darker as its own score is larger, and an edge is wider."
        )
        return [meaning, *super().notes()]

    def plot(self, edges: int = 80) -> Figure:
        """The features by site, from the bottom up, with the strongest `edges`."""
        return diagrams.draw_features(self.to_networkx(edges), self.orientation, self.title, self.rounding, self.signs)

    def figures(self) -> list[Figure]:
        return [
            self.plot().update_layout(title_text="The strongest edges"),
            self._bars("Their scores, with 95% intervals"),
        ]
