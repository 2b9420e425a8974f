"""A circuit's members as a networkx graph. Each function fills the graph that it is given.

An edge of the model ends at a reader, such as a head's query. An edge of these graphs ends at the node that reads it.
"""

from collections.abc import Sequence

import networkx as nx

from circuits.results.members import Edge, Member
from interventions.core.graph import Graph
from interventions.core.sites import PROJECTIONS, Kind, Site

Scored = Sequence[tuple[Member, str, float]]  # each member with its name and its score


def add_sites(found: nx.MultiDiGraph, sites: Scored) -> None:
    for member, name, score in sorted(sites):
        found.add_node(name, layer=member.layer, score=score, kind=member.kind)


def add_edges(found: nx.MultiDiGraph, graph: Graph, edges: Scored) -> None:
    """An edge into a shared key or value goes to each head of the group that has an output, or else the first."""
    indices = graph.find([name for _, name, _ in edges])
    names, writing = [*graph.writer_names, "logits"], graph.mask(indices).any(0)
    links = []
    for (_, name, score), (reader, writer) in zip(edges, graph.ends[:, indices].T, strict=True):
        served = graph.serves[reader].nonzero()[0]
        targets = served[writing[served]].tolist() or served[:1].tolist() or [len(names) - 1]
        data = {"name": name, "score": score / len(targets)}
        if len(served) > 1:
            data |= {"whole_score": score, "serves": graph.served([graph.readers[reader]])}
        links += [(writer, target, _key(graph.readers[reader]), data) for target in targets]
    for node in sorted({node for link in links for node in link[:2]}):
        found.add_node(names[node], **_place(graph, node))
    found.add_edges_from((names[writer], names[target], key, data) for writer, target, key, data in links)


def add_edges_by_span(found: nx.MultiDiGraph, graph: Graph, spans: Sequence[str], edges: Scored) -> None:
    """An attention edge runs from a head at the keys' span to the same head at the queries' span.

    An edge into a shared key or value goes to the first head of the group that the circuit has.
    """
    heads = {member.site for member, _, _ in edges if member.attends}
    places: dict[str, tuple[int, int]] = {}

    def node(site: Site | None, span: str) -> str:
        if site and site.point.kind in (*PROJECTIONS, Kind.ATTENTION_IN):
            served = [graph.writers[w] for w in graph.serves[graph.readers.index(site)].nonzero()[0]]
            site = next((each for each in served if each in heads), served[0])
        index = len(graph.writers) if site is None else graph.writers.index(site)
        name = f"{[*graph.writer_names, 'logits'][index]}@{span}"
        places[name] = index, spans.index(span)
        return name

    links = []
    for member, name, score in edges:
        (edge,), (first, _, second) = member.parts, str(member.position).partition(">")
        assert isinstance(edge, Edge) and isinstance(edge.writer, Site)
        if member.attends:
            link = node(member.site, first), node(member.site, second), _key(edge.writer)
        else:
            link = node(edge.writer, first), node(member.site, first), _key(member.site)
        links.append((*link, {"name": name, "score": score, "attention": member.attends}))
    for name, (index, span) in sorted(places.items(), key=lambda item: item[1]):
        found.add_node(name, **_place(graph, index), span=spans[span])
    found.add_edges_from(links)


def _key(reader: Site | None) -> str:
    """Which input of a node an edge feeds."""
    return reader.point.kind.name[0].lower() if reader and reader.point.kind in PROJECTIONS else "in"


def _place(graph: Graph, node: int) -> dict[str, object]:
    """The layer and the kind of a node. The nodes are the graph's writers, and then the logits."""
    if node == 0:
        return {"layer": -1, "kind": "input"}
    if node == len(graph.writers):
        return {"layer": graph.n_layers, "kind": "logits"}
    point = graph.writers[node].point
    return {"layer": point.layer, "kind": point.kind.name.lower()}
