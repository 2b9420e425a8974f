"""An attribution graph in the JSON format of Neuronpedia's viewer, which is version 1.0.0 of its `graph-schema.json`.

Nodes get the identifiers that circuit-tracer gives them, but for errors. There, an error has the same identifier
as a feature of layer 0 can have. The viewer knows no neurons, so they go as features.
"""

import math
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from circuits.results.graphs.flow import ERROR, LOGIT, TOKEN

if TYPE_CHECKING:
    from circuits.results.graphs.graph import AttributionGraph

MOST_BYTES = 100 * 2**20  # of an upload
_SCANS = {"gpt2": "gpt2-small"}


def content(
    graph: "AttributionGraph",
    scan: str | None,
    slug: str | None,
    source_set: str | None,
    supernodes: Mapping[str, Iterable[str]],
) -> dict[str, Any]:
    nodes = _nodes(graph)
    ids = [node["node_id"] for node in nodes]
    edges = zip(graph.source_node.tolist(), graph.target_node.tolist(), graph.weight.tolist(), strict=True)
    links = [{"source": ids[a], "target": ids[b], "weight": float(f"{weight:.6g}")} for a, b, weight in edges]

    id_of, groups = dict(zip(graph.names, ids, strict=True)), []
    for label, names in supernodes.items():
        if members := [id_of[name] for name in names if name in id_of]:  # pruning may have removed some
            groups.append([label, *members])

    model = graph.model.rpartition("/")[2].lower()
    metadata = {
        "slug": slug or "-".join(re.findall(r"[a-z0-9]+", graph.prompt.lower())[-8:]) or "graph",
        "scan": scan or _SCANS.get(model, model),
        "prompt_tokens": list(graph.tokens),
        "prompt": graph.prompt,
        "schema_version": 1,  # a feature's number pairs its layer with its index
        "node_threshold": 1.0,  # the viewer's slider starts with all of the file's nodes
        "info": {
            "description": f"A graph over {graph.basis}.",
            "generator": {"name": "lens-circuits", "version": graph.versions.get("lens-circuits", "")},
        },
    }
    if source_set is not None:
        metadata["feature_details"] = {"neuronpedia_source_set": source_set}
    state = {"pinnedIds": [member for _, *members in groups for member in members], "supernodes": groups}
    return {"metadata": metadata, "qParams": state, "nodes": nodes, "links": links}


def _nodes(graph: "AttributionGraph") -> list[dict[str, Any]]:
    # What the viewer calls influence is the share of the nodes down to this one, so the first has the least.
    ranked, order = graph.influence.sort(descending=True, stable=True)
    shares = (ranked.cumsum(0) / ranked.sum().clamp(min=1e-30)).clamp(max=1)[order.argsort()].tolist()
    logits = enumerate(zip(graph.targets, graph.probability.tolist(), strict=True))
    columns = graph.kind, graph.layer, graph.position, graph.unit, graph.activation

    nodes = []
    for index, (kind, layer, at, unit, activation) in enumerate(zip(*(each.tolist() for each in columns), strict=True)):
        extra: dict[str, Any] = {"clerp": "", "influence": shares[index]}
        if kind == TOKEN:
            node = _node("embedding", f"E_{unit}_{at}", f"E_{unit}-{at}", "E", at)
        elif kind == ERROR:
            node = _node("mlp reconstruction error", f"{layer}_error_{at}", f"{layer}_error-{at}", layer, -1)
        elif kind == LOGIT:
            rank, (text, probability) = next(logits)
            unit = unit if unit >= 0 else -1 - rank  # a direction has no token
            node = _node("logit", f"{layer + 1}_{unit}_{at}", f"L_{unit}-{at}", layer + 1, unit)
            label = f'Output "{text}" (p={probability:.3f})'
            extra = {"clerp": label, "influence": None, "token_prob": probability, "is_target_logit": rank == 0}
        else:
            paired = (layer + unit) * (layer + unit + 1) // 2 + unit
            node = _node("cross layer transcoder", f"{layer}_{unit}_{at}", f"{layer}_{unit}-0", layer, paired)
            extra |= {"clerp": graph.label_of(index), "activation": activation if math.isfinite(activation) else None}
        nodes.append({**node, "ctx_idx": at, **extra})
    return nodes


def _node(kind: str, node_id: str, viewer_id: str, layer: int | str, feature: int) -> dict[str, Any]:
    return {"node_id": node_id, "jsNodeId": viewer_id, "feature_type": kind, "layer": str(layer), "feature": feature}
