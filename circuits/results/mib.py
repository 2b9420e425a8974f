"""The JSON graph files of EAP-IG and the MIB benchmark.

Their scripts score an edge that helps as positive, but some published files have the opposite sign. They give
every query head key and value edges of its own, so a shared key-value head's edges are repeated for its group,
with the score divided among them.
"""

import json
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits import files
from circuits.results.base import unmeasured
from circuits.tasks.decoding import read_json, read_text
from interventions.adapter import Model, name_of, shape_of
from interventions.errors import check_choice, check_count
from interventions.graph import Graph
from interventions.sites import Kind

_MOST_EDGES = 50_000_000  # a model of 70 billion parameters has about that many


@dataclass(frozen=True)
class Saved:
    graph: Graph
    scores: Float[Tensor, " edge"]  # an edge that helps is negative, as in noising
    kept: Bool[np.ndarray, " edge"]
    fields: dict[str, Any]


def write(
    path: files.PathLike,
    graph: Graph,
    edges: Int[np.ndarray, " n"],
    helps: Float[Tensor, " n"],
    kept: bool,
    overwrite: bool,
) -> Path:
    theirs, origin = _ungrouped(graph)
    scores, chosen = np.zeros(len(graph.names)), np.zeros(len(graph.names), bool)
    scores[edges], chosen[edges] = helps.nan_to_num().numpy(), kept
    scores, chosen = (scores / np.bincount(origin))[origin], chosen[origin]
    mask = theirs.mask(chosen)
    if graph.group > 1:  # only the heads of a group that have an output read its keys and values
        unused = ~(theirs.serves & mask.any(0)).any(1) & [r.point.kind in (Kind.K, Kind.V) for r in theirs.readers]
        mask[unused] = False
    live = mask.any(0) | theirs.serves[mask.any(1)].any(0)
    cfg = {
        "n_layers": graph.n_layers,
        "n_heads": graph.n_heads,
        "parallel_attn_mlp": graph.parallel,
        "d_model": graph.d_model,
    }
    nodes = {**dict(zip(theirs.writer_names, live.tolist(), strict=True)), "logits": kept}
    entries = zip(theirs.names, scores.tolist(), mask[theirs.exists].tolist(), strict=True)
    content = {
        "cfg": {**cfg, "n_key_value_heads": graph.n_kv_heads, "attn_only": not graph.mlps},
        "nodes": {name: {"in_graph": value} for name, value in nodes.items()},
        "edges": {name: {"score": score, "in_graph": value} for name, score, value in entries},
    }
    return files.write(path, json.dumps(content), overwrite)


def is_graph_file(path: files.PathLike) -> bool:
    """Whether a file is JSON that this library did not write as a result."""
    path = Path(path).expanduser()
    if not path.is_file() or path.suffix.lower() != ".json":
        return False
    return b'"lens-circuits"' not in path.read_bytes()


def read(path: files.PathLike, model: Model, helpful: str | None) -> Saved:
    if helpful is not None:
        check_choice("value of helpful", helpful, ("positive", "negative"))
    path = Path(path).expanduser()
    try:
        content = read_json(read_text(path))
        graph = _graph(content, model)
        theirs, origin = _ungrouped(graph)
        edges, entries = theirs.find(list(content["edges"])), list(content["edges"].items())
        for name, entry in entries:
            score = entry.get("score", 0) if isinstance(entry, dict) else None
            if not isinstance(score, int | float) or not math.isfinite(score) or entry.get("in_graph", 0) not in (0, 1):
                raise ValueError(
                    f'the edge {name} is {entry!r}, but should be like {{"score": 0.1, "in_graph": true}}.'
                )
        scores, kept = (
            np.bincount(origin[edges], [entry.get(key, 0) for _, entry in entries], len(graph.names))
            for key in ("score", "in_graph")
        )
    except ValueError as error:
        raise ValueError(f"{path} is not a usable EAP-IG or MIB graph: {error}") from error
    if helpful is None:  # the edges into the logits add up to the whole model's effect, which helps
        helpful = "negative" if scores[graph.ends[0] == len(graph.readers) - 1].sum() < 0 else "positive"
    about = unmeasured("from_mib", "" if model is None else name_of(model), file=path.name, helpful=helpful)
    values = torch.from_numpy(scores * (-1.0 if helpful == "positive" else 1.0))
    return Saved(graph, values, kept > 0, {**about, "over": ("edges",), "graph": asdict(graph)})


def _graph(content: Any, model: Model) -> Graph:
    if not (isinstance(content, dict) and all(isinstance(content.get(key), dict) for key in ("cfg", "edges"))):
        raise ValueError('it needs the objects "cfg" and "edges". For a file written by .save(), use circuits.read.')
    cfg = content["cfg"]
    sizes = [
        cfg.get("n_layers"),
        cfg.get("n_heads"),
        cfg.get("n_key_value_heads") or cfg.get("n_heads"),
        cfg.get("d_model"),
    ]
    for name, size in zip(("n_layers", "n_heads", "n_key_value_heads", "d_model"), sizes, strict=True):
        check_count(f"cfg.{name}", size)
    layers, heads, shared, width = sizes
    if heads % shared or 1.5 * (layers * heads) ** 2 > _MOST_EDGES:
        raise ValueError(f"its cfg describes no model that can be handled: {cfg}.")
    graph = Graph(layers, heads, shared, width, not cfg.get("attn_only"), bool(cfg.get("parallel_attn_mlp")))
    if model is None:
        return graph
    ours = Graph.of(shape_of(model))
    if replace(graph, n_kv_heads=ours.n_kv_heads) != ours:
        raise ValueError(f"it is for a model of {graph}, but {name_of(model)} has {ours}.")
    return ours


def _ungrouped(graph: Graph) -> tuple[Graph, Int[np.ndarray, " edge"]]:
    """The graph with keys and values for every query head, and the edge of `graph` that each of its edges copies."""
    theirs = replace(graph, n_kv_heads=graph.n_heads)
    shared = [graph.readers_at[p][u // graph.group if p.kind in (Kind.K, Kind.V) else u] for p, u in theirs.readers]
    starts = graph.depth.cumsum() - graph.depth
    return theirs, starts[shared][theirs.ends[0]] + theirs.ends[1]
