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
from circuits.results.graphs.views import caption, view
from circuits.tasks.tokenizing import visible

if TYPE_CHECKING:
    from circuits.results.graphs.graph import AttributionGraph

SIGNS = Signs("raises its target", "lowers its target", "A blue edge raises its target, and a red one lowers it.")
_ABREAST = 3  # the most nodes side by side, at one layer and position


def figure(graph: "AttributionGraph", kept: NodeMask, groups: Mapping[str, list[int]]) -> Figure:
    shown = view(graph, kept, groups.values(), errors=0)
    named = {node: (graph.names[node], [node]) for node in shown.nodes}
    named |= {members[0]: (name, members) for name, members in groups.items()}
    rows, places = _layout(graph, shown.nodes)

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
        text = plots.cut(visible(caption(graph, members)).strip(), 11) + f" ({len(members)})" * (len(members) > 1)
        hover = [f"<b>{plots.label(name)}</b>", f"influence {float(graph.flow.through_nodes[members].sum()):.3g}"]
        fill = "#ffffff" if node in units else "#e4e4e4"
        if node in effects:
            (fill,) = sample_colorscale(
                "RdBu", [0.5 + 0.25 * np.sign(effects[node]) * (abs(effects[node]) / largest) ** 0.5]
            )
            hover.append(f"effect {effects[node]:.3g}")
        box = {"bgcolor": fill, "bordercolor": plots.GREY, "borderpad": 2, "font": {"size": 11}, "showarrow": False}
        drawn.add_annotation(x=x, y=y, text=plots.label(text) or " ", hovertext="<br>".join(hover), **box)

    plots.styled(drawn, plots.cut(graph.title, 110), "", "", max(360, 150 + 32 * len(rows)))
    diagrams.with_rows(drawn.update_xaxes(visible=False, range=[-0.02, 1.02]), rows, SIGNS)
    boxes = f"A box shows a token that it promotes, and is blue if it raises the logit of {graph.targets[0]!r}."
    return plots.captioned(drawn, f"{SIGNS.sentence} A thicker edge has more influence. {boxes}")


def _layout(graph: "AttributionGraph", nodes: list[int]) -> tuple[list[str], dict[int, np.ndarray]]:
    """The labels of the rows, and each node's place. A crowded layer takes several rows."""
    kind, layer, position = graph.kind.tolist(), graph.layer.tolist(), graph.position.tolist()
    logits = [node for node in nodes if kind[node] == LOGIT]
    cells: dict[tuple[int, int], list[int]] = defaultdict(list)
    widths: dict[int, int] = defaultdict(int)
    for node in sorted(set(nodes) - set(logits), key=lambda node: (position[node], -graph.influence[node])):
        cell = cells[layer[node], position[node]]
        cell.append(node)
        widths[position[node]] = max(widths[position[node]], min(len(cell), _ABREAST))
    total = max(1, sum(widths.values()))
    middles = dict(zip(widths, np.cumsum([*widths.values()]) - np.array([*widths.values()]) / 2, strict=True))

    rows, places = [], {}
    for level in sorted({level for level, _ in cells}):
        here = {at: cell for (other, at), cell in cells.items() if other == level}
        for at, cell in here.items():
            for index, node in enumerate(cell):
                line, slot = divmod(index, _ABREAST)
                beside = min(_ABREAST, len(cell) - line * _ABREAST)
                places[node] = np.array([(middles[at] + slot - (beside - 1) / 2) / total, len(rows) + line])
        first = next(iter(here.values()))[0]
        rows.append("tokens" if kind[first] == TOKEN else f"layer {level}")
        rows += [" "] * ((max(map(len, here.values())) - 1) // _ABREAST)
    places |= {
        node: np.array([0.95 - 0.1 * min(1, 10 / len(logits)) * rank, len(rows)]) for rank, node in enumerate(logits)
    }
    return [*rows, "logits"], places
