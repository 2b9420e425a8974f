"""A circuit as an interactive graph: layers from the bottom up, heads in a row, and MLPs on a line of their own."""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
import plotly.graph_objects as go
from plotly.colors import sample_colorscale

from circuits.results import routes
from circuits.results.effects import HELPS, Signs
from circuits.results.plots import BLUE, GREY, RED, captioned, colour_of, label, styled

_DASHES = {"q": "dot", "k": "dash", "v": "dashdot", "g": "longdash", "in": "solid"}
_INPUTS = {"q": "query", "k": "key", "v": "value", "g": "gate", "in": "MLP, logits or whole layer"}
_FILLS = {"head": "#ffffff", "mlp": "#fdf0cf", "mixer": "#dcefe4", "embedding": "#ebe3f3"}
_IN_ROWS = ("head", "mixer")
_STRENGTHS = [(0.8, 0.32), (1.3, 0.46), (2.2, 0.64), (3.6, 0.8), (5.5, 0.9)]  # width and opacity


class Look(NamedTuple):
    width: float
    opacity: float
    colour: str


def looks(scores: Iterable[float], orientation: int, rounding: float) -> Callable[[float], Look]:
    """Return a function that gives a score's width, opacity and colour, relative to the largest of these."""
    largest = max((abs(score) for score in scores if np.isfinite(score)), default=0) or 1

    def look(score: float) -> Look:
        if np.isnan(score):
            return Look(*_STRENGTHS[1], GREY)
        strength = min(int(len(_STRENGTHS) * (abs(score) / largest) ** 0.5), len(_STRENGTHS) - 1)
        return Look(*_STRENGTHS[strength], colour_of(score, orientation, rounding))

    return look


def draw(
    graph: nx.MultiDiGraph,
    orientation: int,
    title: str,
    spans: Sequence[str] = (),
    rounding: float = 0,
    signs: Signs = HELPS,
) -> go.Figure:
    """Colour is an edge's sign, width its strength, and the dashes say which input it feeds.

    With `spans`, each node has one, and those that have nodes are the columns.
    """
    rows, place, columns = layout_by_span(graph, spans) if spans else (*layout(graph), {})
    figure = edges_drawn(graph, place, orientation, rounding, signs)
    for node, (x, y) in place.items():
        fill = _FILLS.get(graph.nodes[node]["kind"], "#e4e4e4")
        box = {"bgcolor": fill, "bordercolor": GREY, "borderpad": 2, "font": {"size": 11}, "showarrow": False}
        text = node.partition("@")[0].removeprefix("a").replace(".h", ".") if spans else node
        figure.add_annotation(x=x, y=y, text=text, hovertext=_described(graph, node), **box)

    styled(figure, title, "", "", max(360, 150 + 40 * len(rows)))
    figure.update_xaxes(visible=False, range=[-0.12, 1.06])
    if spans:
        ticks = {"tickvals": list(map(np.mean, columns.values())), "ticktext": list(map(label, columns))}
        figure.update_xaxes(visible=True, range=[0, 1], side="top", showgrid=False, zeroline=False, **ticks)
        figure.update_layout(margin_t=100)
        for left, right in list(columns.values())[::2]:
            figure.add_vrect(left, right, fillcolor="#f4f4f4", line_width=0, layer="below")
    return with_rows(figure, rows, signs)


def draw_features(graph: nx.MultiDiGraph, orientation: int, title: str, rounding: float, signs: Signs) -> go.Figure:
    """A row for each site, from the bottom up, in the graph's order. A node's shade is its own score."""
    sites, place = layout_by_site(graph)
    figure = edges_drawn(graph, place, orientation, rounding, signs, inputs=False)
    largest = max(abs(score) for _, score in graph.nodes(data="score", default=0)) or 1
    for node, data in graph.nodes(data=True):
        score, hover = data.get("score", 0), _described(graph, node)
        shade = np.sign(score * orientation) * (abs(score) / largest) ** 0.5 * (abs(score) > rounding)
        (fill,) = sample_colorscale("RdBu", [0.5 + 0.25 * shade])
        words = textwrap.wrap(data["label"], 16, max_lines=2, placeholder="…")
        if "score" in data:
            hover = hover.replace("</b>", f"</b>  {score:.3g}" + f"<br>{label(data['label'])}" * bool(words), 1)
        box = {"bgcolor": fill, "bordercolor": GREY, "borderpad": 2, "font": {"size": 11}, "showarrow": False}
        text = "<br>".join([node.rpartition(".")[2], *map(label, words)])
        figure.add_annotation(x=place[node][0], y=place[node][1], text=text, hovertext=hover, **box)
    tall = any(words for _, words in graph.nodes(data="label"))
    styled(figure, title, "", "site", max(360, 150 + (72 if tall else 52) * len(sites)))
    return with_rows(figure.update_xaxes(visible=False, range=[0.04, 1.06]), sites, signs)


def with_rows(figure: go.Figure, rows: list[str], signs: Signs) -> go.Figure:
    figure.update_yaxes(
        tickvals=list(range(len(rows))),
        ticktext=rows,
        range=[-0.6, len(rows) - 0.4],
        showgrid=False,
        zeroline=False,
    )
    figure.update_layout(legend={"orientation": "h", "y": -0.01, "yanchor": "top"}, hovermode="closest")
    return captioned(figure, f"Information flows upwards. {signs.sentence} A thicker edge has a larger score.")


def edges_drawn(
    graph: nx.MultiDiGraph,
    place: dict[str, np.ndarray],
    orientation: int,
    rounding: float,
    signs: Signs,
    inputs: bool = True,
) -> go.Figure:
    """A figure of the edges alone. Its legend explains their colours, and perhaps the dashes of their `inputs`."""
    edges = list(graph.edges(keys=True, data=True))
    look = looks([data["score"] for *_, data in edges], orientation, rounding)
    lines: dict[tuple[float, float, str, str], list[np.ndarray]] = defaultdict(list)
    courses, middles, texts = routes.courses(graph, place), [], []
    for source, target, key, data in edges:
        score, curve = data["score"], routes.line(courses[source, target, key])
        lines[*look(score), key] += [curve, np.full((1, 2), np.nan)]
        middles.append(curve[len(curve) // 2])
        texts.append(_edge_text(data, "<br>", digits=4))

    figure = go.Figure()
    for (width, opacity, colour, key), parts in sorted(lines.items()):
        x, y = np.concatenate(parts).T
        style = {"color": colour, "width": width, "dash": _DASHES[key]}
        figure.add_scatter(
            x=x, y=y, mode="lines", line=style, opacity=opacity, legendgroup=key, showlegend=False, hoverinfo="skip"
        )

    def legend(name: str, line: dict[str, Any], group: str | None = None) -> None:
        figure.add_scatter(x=[None], y=[None], mode="lines", line=line, name=name, legendgroup=group)

    for key, name in _INPUTS.items():
        if inputs and any(key == drawn for *_, drawn in lines):
            legend(name, {"color": GREY, "dash": _DASHES[key]}, key)
    for colour, name in (BLUE, signs.blue), (RED, signs.red):
        if any(colour == drawn for *_, drawn, _ in lines):
            legend(name, {"color": colour, "width": 4})
    if edges:  # invisible points in the middle of the edges carry their hover texts
        x, y = np.stack(middles).T
        marker = {"size": 8, "opacity": 0, "color": GREY}
        figure.add_scatter(x=x, y=y, mode="markers", marker=marker, hovertext=texts, hoverinfo="text", showlegend=False)
    return figure


def layout(graph: nx.MultiDiGraph) -> tuple[list[str], dict[str, np.ndarray]]:
    """The labels of the rows, and each node's place. The graph has its nodes in forward order.

    Each head sits near the heads that it is linked with, which keeps strong edges short and crossings few.
    """
    kinds = dict(graph.nodes(data="kind"))
    labelled: dict[str, list[str]] = defaultdict(list)
    for node, layer in graph.nodes(data="layer"):
        labelled[f"layer {layer}" if kinds[node] in _IN_ROWS else " " * len(labelled)].append(node)
    rows = list(labelled.values())
    x = {node: 0.0 if kinds[node] in routes.AT_THE_SIDE else 0.5 for row in rows for node in row}
    heads = [row for row in rows if kinds[row[0]] in _IN_ROWS]
    widest = max(map(len, heads), default=1)
    links = nx.Graph(graph.subgraph(node for row in heads for node in row))
    for _ in range(8):
        for index, row in enumerate(heads):
            row.sort(key=lambda node: np.mean([x[node], *(x[other] for other in links[node])]))
            gap = min(0.84 / len(row), 1.7 / widest)
            stagger = 0.2 * gap * (index % 3 - 1)  # so that edges between rows do not run through a node
            x.update({node: 0.58 + stagger + gap * (i - (len(row) - 1) / 2) for i, node in enumerate(row)})
    return list(labelled), {node: np.array([x[node], y]) for y, row in enumerate(rows) for node in row}


def layout_by_site(graph: nx.MultiDiGraph) -> tuple[list[str], dict[str, np.ndarray]]:
    """The labels of the rows, which are the nodes' sites, and each node's place."""
    sites: dict[str, list[str]] = defaultdict(list)
    for node, site in graph.nodes(data="site"):
        sites[site].append(node)
    links, x = nx.Graph(graph), dict.fromkeys(graph, 0.5)
    widest = max(map(len, sites.values()))
    for _ in range(8):  # each node moves towards those that it is linked with
        for index, row in enumerate(sites.values()):
            row.sort(key=lambda node: np.mean([x[node], *(x[other] for other in links[node])]))
            gap = min(0.9 / len(row), 1.6 / widest)
            x.update(
                {node: 0.55 + gap * (i - (len(row) - 1) / 2 + 0.2 * (index % 3 - 1)) for i, node in enumerate(row)}
            )
    place = {node: np.array([x[node], y]) for y, row in enumerate(sites.values()) for node in row}
    return list(sites), place


def layout_by_span(
    graph: nx.MultiDiGraph, spans: Sequence[str]
) -> tuple[list[str], dict[str, np.ndarray], dict[str, tuple[float, float]]]:
    """The labels of the rows, each node's place, and the left and right ends of each span that has nodes.

    A span is as wide as its fullest layer and an MLP. That MLP stands on the left, and a little above the heads.
    """
    rows, place = {}, {}
    cells: dict[tuple[int, str], list[str]] = defaultdict(list)  # the nodes other than MLPs
    slots: dict[str, int] = defaultdict(int)
    for node, data in graph.nodes(data=True):
        layer, span, kind = data["layer"], data["span"], data["kind"]
        rows[layer] = f"layer {layer}" if kind in _FILLS else " "
        cells[layer, span] += [node] * (kind != "mlp")
        slots[span] = max(slots[span], 1 + len(cells[layer, span]))
    widths = {span: max(2, slots[span]) for span in spans if span in slots}
    ends = np.cumsum([0, *widths.values()]) / max(1, sum(widths.values()))
    columns, layers = dict(zip(widths, pairwise(ends), strict=True)), sorted(rows)
    for node, data in graph.nodes(data=True):
        (left, right), beside = columns[data["span"]], cells[data["layer"], data["span"]]
        slot, y = (right - left) / slots[data["span"]], layers.index(data["layer"])
        if node in beside:
            place[node] = np.array([left + slot + (right - left - slot) * (beside.index(node) + 0.5) / len(beside), y])
        else:
            place[node] = np.array([left + slot / 2, y + 0.3])
    return [rows[layer] for layer in layers], place, columns


def _described(graph: nx.MultiDiGraph, node: str, most: int = 8) -> str:
    parts = [f"<b>{node}</b>"]
    for side, edges in ("in", graph.in_edges(node, data=True)), ("out", graph.out_edges(node, data=True)):
        ranked = sorted((data for *_, data in edges), key=lambda data: -np.nan_to_num(abs(data["score"])))
        parts += [f"<b>{len(ranked)} {side}</b>"] * bool(ranked)
        parts += [_edge_text(data, "  ", digits=3) for data in ranked[:most]]
    return "<br>".join(parts)


def _edge_text(data: dict[str, Any], gap: str, digits: int) -> str:
    """An edge's name and score. One into a shared key or value is shown whole, with the heads that it serves."""
    score = data.get("whole_score", data["score"])
    text = label(data["name"]) + ("" if np.isnan(score) else f"{gap}{score:.{digits}g}")
    return f"{text}{gap}(serves {data['serves']})" if "serves" in data else text
