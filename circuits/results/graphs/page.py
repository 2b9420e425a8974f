"""What `graph.js` reads: a graph pruned to several sizes, with and without supernodes, and a panel for each node."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from circuits.results import plots
from circuits.results.explorer import rounded
from circuits.results.graphs.drawing import SIGNS
from circuits.results.graphs.flow import EDGE_SHARE, ERROR, LOGIT, UNIT
from circuits.results.graphs.views import View, caption, edge_table, edges_between, view
from circuits.tasks.tokenizing import visible

if TYPE_CHECKING:
    from circuits.results.graphs.graph import AttributionGraph

_SIZES = 5, 10, 15, 20, 30, 40, 60, 80, 120, 160, 240, 320, 500  # the stops of the slider
_START = 30
_LISTED, _LISTED_LOGITS = 10, 3  # of a node's inputs and of its outputs, and the logits among them
_KINDS = "unit", "error", "token", "logit"


def data(graph: "AttributionGraph") -> dict[str, Any]:
    count, tables = int((graph.kind == UNIT).sum()), _Tables(graph)
    sizes = sorted({max(1, min(size, count)) for size in _SIZES})
    stops, drawn = [], set()
    for size in sizes:
        nodes, edges = graph.flow.pruned(graph.flow.influence_of_rank(size), EDGE_SHARE)
        pruned = graph.restricted(nodes, edges)
        groups = graph.members_of(pruned.supernodes())
        among = edges_between(graph, nodes)
        plain, grouped = (view(graph, nodes, among, each, errors=size // 2) for each in ((), groups.values()))
        drawn.update(plain.nodes)
        stops.append(
            {
                "size": size,
                "units": int((pruned.kind == UNIT).sum()),
                "errors": int((pruned.kind == ERROR).sum()),
                "edges": len(pruned.weight),
                "scores": rounded([pruned.replacement, pruned.completeness]),
                "plain": tables.picture(plain, {}),
                "grouped": tables.picture(grouped, groups),
            }
        )
    tables.list_neighbours(sorted(drawn))

    by_position = np.zeros(len(graph.tokens))
    is_token = (graph.layer < 0).numpy()
    by_position[graph.position.numpy()[is_token]] = graph.influence.numpy()[is_token]
    return {
        "stops": stops,
        "start": sum(size <= _START for size in sizes) - 1,
        "nodes": tables.nodes,
        "edges": tables.edges,
        "tokens": list(map(visible, graph.tokens)),
        "tokenInfluence": rounded(by_position.tolist()),
        "listed": _LISTED,
        "basis": graph.basis,
        "target": repr(graph.targets[0]),
        "whole": {"units": count, "scores": rounded([graph.replacement, graph.completeness])},
        "blue": plots.BLUE,
        "red": plots.RED,
        "colours": f"{SIGNS.sentence} Thicker has more influence.",
    }


class _Tables:
    """The page's nodes and edges. Each is written once, and is then referred to by its place in these lists."""

    def __init__(self, graph: "AttributionGraph") -> None:
        self.graph = graph
        self.nodes: list[dict[str, Any]] = []
        self.edges: list[list[Any]] = []
        self._node_places: dict[tuple[int, ...], int] = {}
        self._edge_places: dict[tuple[int, int], int] = {}
        self._heads: dict[tuple[int, int], list[str]] = defaultdict(list)
        for edge, head, weight in graph.carriers():
            self._heads[int(graph.source_node[edge]), int(graph.target_node[edge])].append(f"{head} {weight:+.3g}")

    def node(self, members: list[int], name: str = "") -> int:
        """The place of a node, or of a supernode, which needs a name."""
        if tuple(members) not in self._node_places:
            record = self._record(members, name)
            self._node_places[tuple(members)] = len(self.nodes)
            self.nodes.append(record)
        return self._node_places[tuple(members)]

    def _record(self, members: list[int], name: str) -> dict[str, Any]:
        graph, first = self.graph, members[0]
        record: dict[str, Any] = {
            "name": name or graph.names[first],
            "kind": _KINDS[graph.kind[first]],
            "layer": int(graph.layer[first]),
            "position": int(graph.position[first]),
            "caption": visible(caption(graph, members)),
        }
        numbers = {"influence": graph.flow.through_nodes, "effect": graph.effect}
        if len(members) > 1:
            record["members"] = [self.node([member]) for member in members]
        else:
            numbers["activation"] = graph.activation
        for key, values in numbers.items():
            record[key] = None if values is None else rounded([float(values.numpy()[members].sum())])[0]
        return record

    def _listed(self, edges: pd.DataFrame, groups: dict[int, int]) -> list[int]:
        """The places of these edges. `groups` has the place of each supernode, by its first member."""
        places = []
        for source, target, weight, influence in edges[["source", "target", "weight", "influence"]].to_numpy():
            ends = int(source), int(target)
            start, end = (groups[node] if node in groups else self.node([node]) for node in ends)
            if (start, end) not in self._edge_places:
                heads = [] if groups.keys() & ends else self._heads.get(ends, [])
                self._edge_places[start, end] = len(self.edges)
                self.edges.append([start, end, *rounded([weight, influence]), *heads])
            places.append(self._edge_places[start, end])
        return places

    def picture(self, shown: View, groups: dict[str, list[int]]) -> dict[str, list[int]]:
        """The nodes and edges that are drawn, and the further edges that the supernodes' panels list."""
        places = {members[0]: self.node(members, name) for name, members in groups.items()}
        nodes = [places[node] if node in places else self.node([node]) for node in shown.nodes]
        edges = shown.edges
        listed = [edges[edges[end].isin(places)].groupby(end).head(_LISTED) for end in ("source", "target")]
        return {
            "nodes": nodes,
            "edges": self._listed(edges[edges["drawn"]], places),
            "listed": self._listed(pd.concat(listed).drop_duplicates(), places),
        }

    def list_neighbours(self, nodes: list[int]) -> None:
        """Give these nodes their panels: their tokens, and their most influential edges in the whole graph."""
        graph = self.graph
        for node in nodes:
            lost = graph.omitted[node] / graph.flow.received[node]
            tokens = {"promoted": graph.tokens_of(node), "suppressed": graph.tokens_of(node, suppressed=True)}
            panel: dict[str, Any] = {key: list(map(visible, words)) for key, words in tokens.items()}
            panel |= {"label": graph.label_of(node), "omitted": round(float(lost), 2), "inputs": [], "outputs": []}
            self.nodes[self.node([node])] |= panel
        for key, end, column in ("inputs", "target", graph.target_node), ("outputs", "source", graph.source_node):
            edges = edge_table(graph, np.flatnonzero(np.isin(column.numpy(), nodes)))
            edges = edges.sort_values("influence", ascending=False, kind="stable")
            to_logits = edges[graph.kind.numpy()[edges["target"]] == LOGIT]
            if key == "outputs":  # the logits would otherwise fill the list
                edges = edges.drop(to_logits.index[to_logits.groupby(end).cumcount() >= _LISTED_LOGITS])
            edges = edges.groupby(end).head(_LISTED)
            for node, place in zip(edges[end].tolist(), self._listed(edges, {}), strict=True):
                self.nodes[self.node([node])][key].append(place)
