"""An attribution graph as a plotly figure, with tokens across and layers up."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

import networkx as nx
import numpy as np
from plotly.colors import sample_colorscale
from plotly.graph_objects import Figure

from circuits.results import diagrams, plots
from circuits.results.effects import Signs
from circuits.results.graphs.flow import LOGIT, TOKEN, UNIT, NodeMask
from circuits.results.graphs.views import caption, edges_between, view
from circuits.tasks.tokenizing import visible

if TYPE_CHECKING:
    from circuits.results.graphs.graph import AttributionGraph

SIGNS = Signs("raises its target", "lowers its target", "A blue edge raises its target, and a red one lowers it.")
_ABREAST = 3  # the most nodes side by side, at one layer and position
_CHARACTERS = 150  # that fit across a figure of 900 pixels


def figure(graph: "AttributionGraph", kept: NodeMask, groups: Mapping[str, list[int]]) -> Figure:
    shown = view(graph, kept, edges_between(graph, kept), groups.values(), errors=0)
    named = {node: (graph.names[node], [node]) for node in shown.nodes}
    named |= {members[0]: (name, members) for name, members in groups.items()}
    texts = {node: _text(graph, members) for node, (_, members) in named.items()}
    rows, places = _layout(graph, texts)

    network = nx.MultiDiGraph()
    network.add_nodes_from(map(str, shown.nodes), kind="unit")
    for edge in shown.edges[shown.edges["drawn"]].itertuples():
        name = f"{named[edge.source][0]} → {named[edge.target][0]}: weight {edge.weight:.3g}, and signed influence"
        network.add_edge(
            str(edge.source), str(edge.target), "in", name=name, score=np.sign(edge.weight) * edge.influence
        )
    drawn = diagrams.edges_drawn(network, {str(node): at for node, at in places.items()}, 1, 0, SIGNS, inputs=False)

    units = [node for node in shown.nodes if graph.kind[node] == UNIT]
    effects = {} if graph.effect is None else {node: float(graph.effect[named[node][1]].sum()) for node in units}
    largest = max(map(abs, effects.values()), default=0) or 1
    for node, (x, y) in places.items():
        name, members = named[node]
        hover = [f"<b>{plots.label(name)}</b>", f"influence {float(graph.flow.through_nodes[members].sum()):.3g}"]
        fill = "#ffffff" if node in units else "#e4e4e4"
        if node in effects:
            (fill,) = sample_colorscale(
                "RdBu", [0.5 + 0.25 * np.sign(effects[node]) * (abs(effects[node]) / largest) ** 0.5]
            )
            hover.append(f"effect {effects[node]:.3g}")
        box = {"bgcolor": fill, "bordercolor": plots.GREY, "borderpad": 2, "font": {"size": 11}, "showarrow": False}
        drawn.add_annotation(x=x, y=y, text=plots.label(texts[node]), hovertext="<br>".join(hover), **box)

    plots.styled(drawn, plots.cut(graph.title, 110), "", "", max(360, 150 + 32 * len(rows)))
    diagrams.with_rows(drawn.update_xaxes(visible=False, range=[-0.02, 1.02]), rows, SIGNS)
    boxes = f"A box shows a token that it promotes, and is blue if it raises the logit of {graph.targets[0]!r}."
    return plots.captioned(drawn, f"{SIGNS.sentence} A thicker edge has more influence. {boxes}")


def _text(graph: "AttributionGraph", members: list[int]) -> str:
    words = plots.cut(visible(caption(graph, members)).strip(), 11) or "␣"
    return words if len(members) == 1 else f"{words} ({len(members)})"


def _layout(graph: "AttributionGraph", texts: dict[int, str]) -> tuple[list[str], dict[int, np.ndarray]]:
    """The labels of the rows, and each node's place. Where boxes would overlap, a layer takes several rows."""
    kind, layer, position = graph.kind.tolist(), graph.layer.tolist(), graph.position.tolist()
    room = {node: len(text) + 3 for node, text in texts.items()}
    cells: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))  # by position, and then by layer
    for node in sorted(texts, key=lambda node: (position[node], -graph.influence[node])):
        if kind[node] != LOGIT:
            cells[position[node]][layer[node]].append(node)

    # Widths are in characters. A column has room for a few boxes, and a cell's boxes take its slots in turn.
    x: dict[int, float] = {}
    left = 0.0
    for column in cells.values():
        width = max(sum(room[node] for node in cell[:_ABREAST]) for cell in column.values())
        for cell in column.values():
            slots = min(len(cell), _ABREAST)
            x |= {node: left + width * (index % slots + 0.5) / slots for index, node in enumerate(cell)}
        left += width
    x = {node: at / left for node, at in x.items()}
    logits = [node for node in texts if kind[node] == LOGIT]
    x |= {node: 0.93 - 0.9 * rank / max(len(logits), 9) for rank, node in enumerate(logits)}

    rows: list[str] = []
    places = {}
    for level in sorted({layer[node] for node in x}):
        ends: list[float] = []  # where the last box of each of this layer's rows ends
        for node in sorted((node for node in x if layer[node] == level), key=x.__getitem__):
            half = room[node] / _CHARACTERS / 2
            line = next((line for line, end in enumerate(ends) if end <= x[node] - half), len(ends))
            ends[line : line + 1] = [x[node] + half]
            places[node] = np.array([x[node], len(rows) + line + (kind[node] == LOGIT)])
        names = {TOKEN: ["tokens"], LOGIT: [" ", "logits"]}.get(kind[node], [f"layer {level}"])
        rows += names + [" "] * (len(ends) - 1)
    return rows, places
