"""The circuit explorer: an interactive page that needs no network and no running kernel.

This module lays the circuits out. `explorer.html`, `explorer.css` and `explorer.js` draw them.
"""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np

from circuits.views import graphs, plots, routes

_FRAME = "display: block; box-sizing: border-box; width: 100%; border: 1px solid #ddd; background: #fff"
_HEIGHT = "height: clamp(480px, 100vh - {}px, 900px)"


def page(data: Mapping[str, Any], margin: int) -> str:
    """The explorer in a frame that leaves `margin` pixels of the window's height to what is around it."""
    html, style, script = (Path(__file__).with_suffix(end).read_text("utf-8") for end in (".html", ".css", ".js"))
    content = json.dumps({**data, "blue": plots.BLUE}, allow_nan=False).replace(
        "<", "\\u003c"
    )  # no token ends a script
    html = html.replace(">STYLE<", f">{style}<").replace(">SCRIPT<", f">{script}<").replace(">DATA<", f">{content}<")
    return (
        f'<iframe title="Circuit explorer" sandbox="allow-scripts allow-downloads" '
        f'style="{_FRAME}; {_HEIGHT.format(margin)}" srcdoc="{escape(html)}"></iframe>'
    )


def drawing(graph: nx.MultiDiGraph, orientation: int, rounding: float, spans: Sequence[str] = ()) -> dict[str, Any]:
    """One circuit as the page draws it, with the strongest edges last."""
    columns: dict[str, tuple[float, float]] = {}
    if spans:
        rows, place, columns = graphs.layout_by_span(graph, spans)
    else:
        rows, place = graphs.layout_by_site(graph) if nx.get_node_attributes(graph, "site") else graphs.layout(graph)
    look = graphs.looks(nx.get_node_attributes(graph, "score").values(), orientation, rounding)
    nodes = []
    for name, data in graph.nodes(data=True):
        border = look(data["score"])._asdict() if "score" in data else {"colour": plots.GREY, "width": 1}
        nodes.append({"name": name, "kind": data["kind"], "place": place[name].round(3).tolist(), **border})

    look = graphs.looks(nx.get_edge_attributes(graph, "score").values(), orientation, rounding)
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
