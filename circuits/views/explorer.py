"""The circuit explorer: an interactive page that needs no network and no running kernel. `explorer.html` draws it."""

import json
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
from jaxtyping import Float
from torch import Tensor

from circuits.views import graphs, plots


def page(
    stops: list[dict[str, Any]],
    start: int,
    unit: str,
    score: str,
    scores: Mapping[str, Float[Tensor, " 3"]],
    tokens: Sequence[str],
    attention: Mapping[str, Float[Tensor, "query key"]],
) -> str:
    """The explorer in a frame, with its slider at `stops[start]`. `scores` have the ends of their intervals."""
    data = {"sizes": stops, "start": start, "unit": unit, "score": score, "blue": plots.BLUE}
    data["scores"] = {name: _rounded(values) for name, values in scores.items()}
    data["tokens"] = [repr(token)[1:-1] for token in tokens]
    data["attention"] = {head: pattern.double().round(decimals=2).tolist() for head, pattern in attention.items()}
    script = json.dumps(data, allow_nan=False).replace("<", "\\u003c")  # so that no token ends the script
    html = Path(__file__).with_suffix(".html").read_text(encoding="utf-8").replace(">DATA<", f">{script}<")
    style = "width: 100%; height: clamp(560px, 100vh - 100px, 780px); border: 1px solid #ddd; background: #fff"
    return f'<iframe title="Circuit explorer" sandbox="allow-scripts" style="{style}" srcdoc="{escape(html)}"></iframe>'


def stop(
    graph: nx.MultiDiGraph, scores: Float[Tensor, " member"], orientation: int, measures: Float[Tensor, " 4"]
) -> dict[str, Any]:
    """One circuit as the page draws it, with the strongest edges last. `measures` are as in `Explorer`."""
    rows, place = graphs.layout(graph)
    look = graphs.looks(scores.numpy(), orientation)
    nodes = [
        {"name": node, "place": place[node].round(3).tolist(), "colour": plots.GREY, "width": 1}
        | (look(score)._asdict() if score is not None else {})
        for node, score in graph.nodes(data="score")
    ]
    edges = [
        {"name": data["name"], "source": source, "target": target, "key": key, **look(data["score"])._asdict()}
        | {"points": graphs.controls(place[source], place[target], key).round(3).tolist()}
        for source, target, key, data in sorted(graph.edges(keys=True, data=True), key=lambda e: abs(e[3]["score"]))
    ]
    *faithfulness, kl = _rounded(measures)
    return {"size": len(scores), "faithfulness": faithfulness, "kl": kl, "rows": rows, "nodes": nodes, "edges": edges}


def _rounded(values: Float[Tensor, " n"]) -> list[float | None]:
    return [float(f"{value:.3g}") if np.isfinite(value) else None for value in values.tolist()]
