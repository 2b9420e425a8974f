"""The two layouts of an EAP-IG or MIB graph file.

JSON has an entry for each node and each edge. A `.pt` file has the names of the sources and destinations, and
`[source, destination]` matrices. Here a `graph` is theirs, in which every query head has its own key and value.
"""

import io
import json
import math
import pickle
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int

from circuits.files import check_file, read_json, read_text
from interventions.core.graph import Graph

TORCH_SUFFIXES = ".pt", ".pth"


@dataclass(frozen=True)
class Contents:
    """What a file says about each of a graph's edges and writers. A node that has no score has NaN.

    The last two fields say whether it scores, or keeps, only some dimensions of a node's output.
    """

    edge_scores: Float[np.ndarray, " edge"]
    edges_kept: Bool[np.ndarray, " edge"]
    node_scores: Float[np.ndarray, " writer"]
    nodes_kept: Bool[np.ndarray, " writer"]
    scores_dimensions: bool = False
    keeps_dimensions: bool = False


def encode(path: Path, cfg: dict[str, Any], graph: Graph, contents: Contents) -> str | bytes:
    """The edges' scores and what is kept, in the layout that the suffix of `path` asks for."""
    if path.suffix.lower() in TORCH_SUFFIXES:
        return _as_matrices(cfg, graph, contents)
    nodes = dict(zip(graph.writer_names, contents.nodes_kept.tolist(), strict=True))
    nodes["logits"] = bool(contents.edges_kept.any())
    edges = zip(graph.names, contents.edge_scores.tolist(), contents.edges_kept.tolist(), strict=True)
    content = {
        "cfg": cfg,
        "nodes": {name: {"in_graph": kept} for name, kept in nodes.items()},
        "edges": {name: {"score": score, "in_graph": kept} for name, score, kept in edges},
    }
    return json.dumps(content)


def _as_matrices(cfg: dict[str, Any], graph: Graph, contents: Contents) -> bytes:
    scores = np.zeros(graph.exists.shape, np.float32)
    scores[graph.exists] = contents.edge_scores
    content = {
        "cfg": cfg,
        "src_nodes": graph.writer_names,
        "dst_nodes": graph.reader_names,
        "edges_scores": torch.from_numpy(scores.T.copy()),
        "edges_in_graph": torch.from_numpy(graph.mask(contents.edges_kept).T.copy()),
        "nodes_in_graph": torch.from_numpy(contents.nodes_kept),
    }
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getvalue()


def load(path: Path) -> dict[str, Any]:
    """The file's top-level mapping, which has a `cfg`. Opening it runs no code."""
    check_file(path)
    with path.open("rb") as file:
        is_json = file.read(1) == b"{" or path.suffix.lower() not in TORCH_SUFFIXES
    content = read_json(read_text(path)) if is_json else _tensors(path)
    if not isinstance(content, dict) or not isinstance(content.get("cfg"), dict):
        raise _lacking()
    return content


def _lacking() -> ValueError:
    return ValueError('it needs the objects "cfg" and "edges". For a file written by .save(), use circuits.read.')


def _tensors(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            "it is no PyTorch file, or holds Python objects, which are not opened because they could run code. "
            "Save the graph again with EAP-IG's to_pt or to_json."
        ) from error
    except Exception as error:  # torch passes on whatever its readers raise
        raise ValueError(f"it is cut short or damaged ({error!s:.100}). Copy or save it again.") from error


def decode(content: dict[str, Any], graph: Graph) -> Contents:
    contents = _from_matrices(content, graph) if "src_nodes" in content else _from_entries(content, graph)
    for what, names, bad in (
        ("edge", graph.names, ~np.isfinite(contents.edge_scores)),
        ("node", graph.writer_names, np.isinf(contents.node_scores)),
    ):
        if bad.any():
            raise ValueError(f"the score of the {what} {names[bad.argmax()]} is not finite. Score the graph again.")
    return contents


def _from_entries(content: dict[str, Any], graph: Graph) -> Contents:
    nodes = content["nodes"] if isinstance(content.get("nodes"), dict) else {}
    nodes = {name: entry for name, entry in nodes.items() if name != "logits"}
    nodes = {name: {"in_graph": entry} if isinstance(entry, bool) else entry for name, entry in nodes.items()}
    node_scores, nodes_kept = np.full(len(graph.writers), np.nan), np.zeros(len(graph.writers), bool)
    for place, (name, entry) in zip(_places(nodes, graph.writer_names), nodes.items(), strict=True):
        node_scores[place], nodes_kept[place] = _entry("node", name, entry, math.nan)

    # A file of node scores needs no edges.
    edges = content.get("edges", None if np.isnan(node_scores).all() else {})
    if not isinstance(edges, dict):
        raise _lacking()
    edge_scores, edges_kept = np.zeros(len(graph.names)), np.zeros(len(graph.names), bool)
    for place, (name, entry) in zip(graph.find(list(edges)), edges.items(), strict=True):
        edge_scores[place], edges_kept[place] = _entry("edge", name, entry, 0.0)

    scored = any(_has_scores(entry.get("neurons_scores")) for entry in nodes.values())
    partial = any(entry.get("in_graph") and _keeps_a_part(entry.get("neurons")) for entry in nodes.values())
    return Contents(edge_scores, edges_kept, node_scores, nodes_kept, scored, partial)


def _entry(what: str, name: str, entry: Any, unscored: float) -> tuple[float, bool]:
    if isinstance(entry, dict):
        score = unscored if entry.get("score") is None else entry["score"]
        kept = entry.get("in_graph", False)
        is_number = isinstance(score, float) or (isinstance(score, int) and abs(score) < 2**63)
        if is_number and kept in (0, 1):
            return score, bool(kept)
    raise ValueError(f'the {what} {name} is {entry!r:.200}, but should be like {{"score": 0.1, "in_graph": true}}.')


def _from_matrices(content: dict[str, Any], graph: Graph) -> Contents:
    for key in "src_nodes", "dst_nodes":
        if not isinstance(content.get(key), list | tuple | dict):
            raise ValueError(f"it needs the names of its nodes under {key!r}. Save it again with EAP-IG's to_pt.")
    sources = _places([name for name in content["src_nodes"] if name != "logits"], graph.writer_names)
    destinations = _places(content["dst_nodes"], graph.reader_names)

    def of_edges(key: str) -> Float[np.ndarray, " edge"]:
        matrix = np.zeros(graph.exists.shape)
        matrix[np.ix_(destinations, sources)] = _array(content, key, len(sources), len(destinations)).T
        return matrix[graph.exists]  # the other entries stand for no edge, and may hold anything

    def of_nodes(key: str, absent: float) -> Float[np.ndarray, " writer"]:
        vector = np.full(len(graph.writers), absent)
        if content.get(key) is not None:
            vector[sources] = _array(content, key, len(sources))
        return vector

    def of_dimensions(key: str) -> Float[np.ndarray, "source d_model"]:
        if content.get(key) is None:
            return np.zeros((len(sources), 0))
        return _array(content, key, len(sources), graph.d_model)

    edge_scores = of_edges("edges" if "edges" in content else "edges_scores")  # earlier versions have the first
    nodes_kept = of_nodes("nodes_in_graph", 0.0) != 0
    scored = _has_scores(of_dimensions("neurons_scores").flatten().tolist())
    partial = any(map(_keeps_a_part, of_dimensions("neurons_in_graph")[nodes_kept[sources]].tolist()))
    edges_kept = of_edges("edges_in_graph") != 0
    return Contents(edge_scores, edges_kept, of_nodes("nodes_scores", math.nan), nodes_kept, scored, partial)


def _array(content: dict[str, Any], key: str, *shape: int) -> Float[np.ndarray, "..."]:
    tensor = content.get(key)
    if not isinstance(tensor, torch.Tensor) or tensor.shape != shape:
        found = f"has the shape {list(tensor.shape)}" if isinstance(tensor, torch.Tensor) else "is missing"
        raise ValueError(f"{key!r} {found}, but should be a tensor of shape {list(shape)}. Save the graph again.")
    return tensor.detach().double().numpy()


def _places(names: Iterable[object], known: Sequence[str]) -> Int[np.ndarray, " name"]:
    index = {name: place for place, name in enumerate(known)}
    places = []
    for name in names:
        if not isinstance(name, str) or name not in index:
            raise ValueError(f"it has the node {name!r:.80}, but its cfg gives only {known[0]} to {known[-1]}.")
        places.append(index[name])
    return np.array(places, dtype=int)


def _has_scores(values: object) -> bool:
    return isinstance(values, list) and any(value and value == value for value in values)  # NaN is no score


def _keeps_a_part(kept: object) -> bool:
    return isinstance(kept, list) and any(kept) and not all(kept)
