"""A position-aware circuit. `interventions.core.spans` says how its edges are named."""

from dataclasses import dataclass
from functools import cached_property

import networkx as nx
import numpy as np
import pandas as pd
from jaxtyping import Int
from plotly.graph_objects import Figure

from circuits.results import graphs
from circuits.results.circuit import Circuit, unscored
from circuits.results.members import Edge, Member
from interventions.core.graph import is_edge
from interventions.core.sites import QKV, Kind, Site, read_site
from interventions.core.spans import SpanGraph, spelled


@dataclass(frozen=True, eq=False, repr=False)
class SpanCircuit(Circuit):
    """A circuit whose edges each hold at one span of the prompts, or for attention edges, between two.

    Its `nodes` are named as in `a9.h9@last`, and its `heads` without a span.
    """

    def _indices(self) -> Int[np.ndarray, " name"]:
        return self._spans.find(self.names)

    @cached_property
    def _spans(self) -> SpanGraph:
        return SpanGraph.of(self._graph, self.over)

    @property
    def spans(self) -> tuple[str, ...]:
        """The names of all spans, whether or not the circuit has edges there."""
        return self._spans.spans

    @property
    def of_edges(self) -> bool:
        return True

    @property
    def heads(self) -> list[str]:
        return list(dict.fromkeys(name.partition("@")[0] for name in super().heads))

    def __contains__(self, name: object) -> bool:
        """A name without a span is in the circuit if it is at any span."""
        wanted, names = spelled(str(name)), self.names if is_edge(name) else self.nodes
        return any(wanted in (own, own.partition("@")[0]) for own in names)

    def without_positions(self) -> Circuit:
        """The ordinary circuit that has each of these edges at all positions, and all attention edges."""
        names = (
            name.partition("@")[0] for name, member in zip(self, self.members, strict=True) if not _attends(member)
        )
        return unscored(dict.fromkeys(names), ("edges",), self.graph, self.provenance())

    def to_frame(self) -> pd.DataFrame:
        frame = pd.DataFrame({"name": pd.Series(self.names, dtype=str), "score": self.scores.numpy()})
        return self._with_members(self._annotated(frame)).assign(attention=list(map(_attends, self.members)))

    def to_networkx(self) -> nx.MultiDiGraph:
        """Nodes have a `layer`, a `kind` and a `span`. Edges have a `name`, a `score` and the flag `attention`.

        An attention edge runs from a head at the keys' span to the same head at the queries' span. An edge into a
        shared key or value goes to the first head of the group that the circuit has.
        """
        graph, spans = self._graph, self.spans
        found = nx.MultiDiGraph(model=self.model, task=self.task, method=self.method)
        heads = {member.site for member in self.members if _attends(member)}
        places: dict[str, tuple[int, int]] = {}

        def node(site: Site | None, span: str) -> str:
            if site and Kind.Q <= site.point.kind <= Kind.MLP_IN and site.point.kind is not Kind.HEAD:
                served = [graph.writers[w] for w in graph.serves[graph.readers.index(site)].nonzero()[0]]
                site = next((each for each in served if each in heads), served[0])
            index = len(graph.writers) if site is None else graph.writers.index(site)
            name = f"{[*graph.writer_names, 'logits'][index]}@{span}"
            places[name] = index, spans.index(span)
            return name

        links = []
        for name, member, score in zip(self, self.members, self.scores.tolist(), strict=True):
            (edge,), (first, _, second) = member.parts, str(member.position).partition(">")
            assert isinstance(edge, Edge) and isinstance(edge.writer, Site)
            fed = edge.writer if second else member.site
            key = fed.point.kind.name.lower() if fed and fed.point.kind in QKV else "in"
            ends = node(member.site if second else edge.writer, first), node(member.site, second or first)
            links.append((*ends, key, {"name": name, "score": score, "attention": bool(second)}))
        for name, (index, span) in sorted(places.items(), key=lambda item: item[1]):
            site = read_site(name.partition("@")[0]) if 0 < index < len(graph.writers) else None
            kind = site.point.kind.name.lower() if site else name.partition("@")[0]
            layer = site.point.layer if site else graph.n_layers if index else -1
            found.add_node(name, layer=layer, kind=kind, span=spans[span])
        found.add_edges_from(links)
        return found

    def notes(self) -> list[str]:
        attention = sum(map(_attends, self.members))
        meaning = (
            f"{attention:,} are attention edges. One that ends in @a>b is for the attention from span b to span a."
        )
        return [*super().notes(), meaning]

    def plot(self) -> Figure:
        """The graph, with the spans across and the layers up."""
        return graphs.draw(
            self.to_networkx(), self.orientation, f"{self.title}: {len(self):,} edges", self.spans, self.rounding
        )


def _attends(member: Member) -> bool:
    return ">" in str(member.position)
