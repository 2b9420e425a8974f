"""What a picture shows of a graph. All the edges between 30 nodes would be hundreds, so only the best are drawn."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from circuits.results.graphs.flow import ERROR, LOGIT, TOKEN, UNIT, NodeMask

if TYPE_CHECKING:
    from circuits.results.graphs.graph import AttributionGraph

_STRONGEST = 15  # edges, which are drawn in any case
_SHORT_PROMPT = 24  # tokens. A longer prompt shows only those that have a node or an edge


class View(NamedTuple):
    """A supernode goes by the index of its first member. Influences are those in the whole graph.

    Attributes:
        nodes: The indices of the nodes to draw.
        edges: All that join those nodes, with `source`, `target`, `weight`, `influence` and whether each is `drawn`.
    """

    nodes: list[int]
    edges: pd.DataFrame


def view(
    graph: "AttributionGraph", kept: NodeMask, edges: pd.DataFrame, groups: Iterable[list[int]], errors: int
) -> View:
    """Each node is drawn with its most influential input and output.

    Those mostly come from a token and lead to a logit. So the best edges between neurons or features are drawn too.

    Args:
        edges: Those between the `kept` nodes.
        groups: The members of each supernode.
        errors: How many error nodes to draw.
    """
    kind, leader = graph.kind.numpy(), np.arange(len(graph))
    for members in groups:
        leader[members] = members[0]
    edges = edges.assign(source=leader[edges["source"]], target=leader[edges["target"]])
    edges = edges[edges["source"] != edges["target"]].groupby(["source", "target"], as_index=False).sum()
    edges = edges.sort_values("influence", ascending=False, kind="stable")

    # A page can hide the errors, so the other nodes are connected without them.
    from_error = kind[edges["source"]] == ERROR
    plain, of_errors = edges[~from_error], edges[from_error].drop_duplicates("source")[:errors]
    units = np.unique(leader[kept.numpy() & (kind == UNIT)])
    best_input = ~plain["target"].duplicated()
    from_unit = kind[plain["source"]] == UNIT
    best_output = ~plain["source"].duplicated() & from_unit
    inner = from_unit & (kind[plain["target"]] == UNIT)
    strongest = (np.arange(len(plain)) < _STRONGEST) | (inner & (inner.cumsum() <= len(units)))
    edges["drawn"] = edges.index.isin([*plain.index[best_input | best_output | strongest], *of_errors.index])

    position, shown = graph.position.numpy(), kind == LOGIT
    shown[units] = shown[edges["source"][edges["drawn"]]] = True
    shown |= (kind == TOKEN) & (np.isin(position, position[shown]) | (len(graph.tokens) <= _SHORT_PROMPT))
    return View(np.flatnonzero(shown).tolist(), edges[shown[edges["source"]]])


def edges_between(graph: "AttributionGraph", nodes: NodeMask) -> pd.DataFrame:
    return edge_table(graph, np.flatnonzero(graph.flow.between(nodes).numpy()))


def edge_table(graph: "AttributionGraph", indices: np.ndarray) -> pd.DataFrame:
    columns = {"source": graph.source_node, "target": graph.target_node, "weight": graph.weight}
    columns["influence"] = graph.flow.through_edges
    return pd.DataFrame({name: column.numpy()[indices] for name, column in columns.items()}, index=indices)


def caption(graph: "AttributionGraph", members: list[int]) -> str:
    """A few characters for the box of a node or a supernode: its token, its label, or the token that it promotes."""
    node = members[0]
    kind = int(graph.kind[node])
    if kind == TOKEN:
        return graph.tokens[int(graph.position[node])]
    if kind == LOGIT:
        return graph.targets[int((graph.kind[:node] == LOGIT).sum())]
    number = graph.names[node].partition(".")[2].partition("@")[0]
    return graph.label_of(node) or graph.promoted_by(members) or number
