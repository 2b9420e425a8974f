"""What the graph files of EAP-IG and the MIB benchmark mean in our terms.

Their scripts score an edge that helps as positive, but some published files have the opposite sign. They give
every query head key and value edges of its own, so a shared key-value head's edges are repeated for its group,
with the score divided among them. A file may score nodes in place of edges. A node without a score is never ablated.

There are two layouts. JSON has an entry for each node and each edge. A `.pt` file has the names of the sources and
destinations, and `[source, destination]` matrices.
"""

import io
import json
import math
import pickle
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits import files
from circuits.files import check_file, read_json, read_text
from circuits.results.base import unmeasured
from interventions.core.errors import check_choice, check_count
from interventions.core.graph import Graph
from interventions.core.sites import Kind
from interventions.model import Model, name_of, shape_of

_TORCH_SUFFIXES = ".pt", ".pth"
_MOST_EDGES = 50_000_000  # a model of 70 billion parameters has about that many
_DIMENSIONS = (
    "single dimensions of the nodes' outputs, which EAP-IG calls neurons and which are no sites here. "
    "Save the graph at the level of nodes or edges."
)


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


@dataclass(frozen=True)
class Saved:
    names: tuple[str, ...]
    scores: Float[Tensor, " name"]  # what helps is negative, as in noising
    fields: dict[str, Any]


def write(
    path: files.PathLike,
    graph: Graph,
    edges: Int[np.ndarray, " n"],
    helps: Float[Tensor, " n"],
    kept: bool,
    overwrite: bool,
) -> Path:
    if graph.layout:
        raise ValueError(
            f"MIB's files are for models whose layers all have the same heads and an MLP, and this one has {graph}. "
            "Use save, or to_graphml."
        )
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
        "n_key_value_heads": graph.n_kv_heads,
        "attn_only": not graph.mlps,
    }
    contents = Contents(scores, mask[theirs.exists], np.full(len(live), np.nan), live)
    return files.write(path, _encode(Path(path), cfg, theirs, contents), overwrite)


def is_graph_file(path: files.PathLike) -> bool:
    """Whether a file is PyTorch's, or JSON that this library did not write as a result."""
    path = Path(path).expanduser()
    if not path.is_file() or path.suffix.lower() not in (".json", *_TORCH_SUFFIXES):
        return False
    return path.suffix.lower() != ".json" or b'"lens-circuits"' not in path.read_bytes()


def read_scores(path: files.PathLike, model: Model, helpful: str | None) -> Saved:
    """The scores of the edges, or if the file has none, those of the heads and MLPs."""
    graph, contents, about = _read(path, model, helpful)
    scored = np.flatnonzero(~np.isnan(contents.node_scores))
    if contents.edge_scores.any():
        return _saved(graph, graph.names, contents.edge_scores, ("edges",), about)
    if contents.node_scores[scored].any():
        scored = scored[scored > 0]  # the input is no site that can be ablated
        names = tuple(graph.writer_names[node] for node in scored)
        if not names:
            raise ValueError(f"{path} scores only the input. Give a file that scores edges, heads or MLPs.")
        return _saved(graph, names, contents.node_scores[scored], _family(graph, names), about)
    if contents.scores_dimensions:
        raise ValueError(f"{path} scores {_DIMENSIONS}")
    if contents.edges_kept.any() or contents.nodes_kept[1:].any():
        raise ValueError(
            f"{path} marks a circuit, but has no scores. Open it with Circuit.from_mib, and do not cut it."
        )
    raise ValueError(f"Every score in {path} is 0, so it ranks nothing. Score the graph before you save it.")


def read_circuit(path: files.PathLike, model: Model, helpful: str | None) -> Saved:
    """The edges that the file marks, or if it marks none, the heads and MLPs."""
    graph, contents, about = _read(path, model, helpful)
    if contents.keeps_dimensions:
        raise ValueError(f"{path} keeps {_DIMENSIONS}")
    nodes = np.flatnonzero(contents.nodes_kept[1:]) + 1
    only_ranks_edges = contents.edge_scores.any() and contents.nodes_kept.all()
    if contents.edges_kept.any() or only_ranks_edges or not len(nodes):
        edges = np.flatnonzero(contents.edges_kept)
        scores = contents.edge_scores[edges] if contents.edge_scores.any() else np.full(len(edges), np.nan)
        return _saved(graph, tuple(graph.names[edge] for edge in edges), scores, ("edges",), about)
    names = tuple(graph.writer_names[node] for node in nodes)
    return _saved(graph, names, contents.node_scores[nodes], ("nodes",), about)


def _read(path: files.PathLike, model: Model, helpful: str | None) -> tuple[Graph, Contents, dict[str, Any]]:
    """The model's graph, the file's contents in that graph's order, and the fields that say where they are from."""
    if helpful is not None:
        check_choice("value of helpful", helpful, ("positive", "negative"))
    path = Path(path).expanduser()
    try:
        content = _load(path)
        graph = _graph(content["cfg"], model)
        theirs, origin = _ungrouped(graph)
        contents = _decode(content, theirs)
    except ValueError as error:
        raise ValueError(f"{path} is not a usable EAP-IG or MIB graph: {error}") from error
    scores = np.bincount(origin, contents.edge_scores, len(graph.names))
    kept = np.bincount(origin, contents.edges_kept, len(graph.names)) > 0
    contents = replace(contents, edge_scores=scores, edges_kept=kept)
    if helpful is None:
        helpful = "negative" if _whole_effect(graph, contents) < 0 else "positive"
    about = unmeasured("from_mib", "" if model is None else name_of(model), file=path.name, helpful=helpful)
    return graph, contents, about


def _whole_effect(graph: Graph, contents: Contents) -> float:
    """A number with the sign of the whole model's effect, which helps.

    The edges into the logits add up to that effect, and the input node's score estimates it. Without either, the sum of
    the other nodes' scores is the best guide.
    """
    if contents.edge_scores.any():
        return float(contents.edge_scores[graph.ends[0] == len(graph.readers) - 1].sum())
    nodes = np.nan_to_num(contents.node_scores)
    return float(nodes[0] or nodes.sum())


def _saved(
    graph: Graph,
    names: tuple[str, ...],
    scores: Float[np.ndarray, " name"],
    over: tuple[str, ...],
    about: dict[str, Any],
) -> Saved:
    sign = -1.0 if about["settings"]["helpful"] == "positive" else 1.0
    return Saved(names, torch.from_numpy(scores * sign), {**about, "over": over, "graph": graph.saved})


def _family(graph: Graph, names: tuple[str, ...]) -> tuple[str, ...]:
    """These nodes as a value of `over`."""
    heads = tuple(str(site) for site in graph.writers if site.point.kind is Kind.HEAD)
    if len(names) == len(graph.writers) - 1:
        return ("nodes",)
    return ("heads",) if names == heads else names


def _graph(cfg: dict[str, Any], model: Model) -> Graph:
    sizes: list[Any] = [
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


# The two layouts. From here on, a `graph` is theirs, in which every query head has its own key and value.


def _encode(path: Path, cfg: dict[str, Any], graph: Graph, contents: Contents) -> str | bytes:
    """The edges' scores and what is kept, in the layout that the suffix of `path` asks for."""
    if path.suffix.lower() in _TORCH_SUFFIXES:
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


def _load(path: Path) -> dict[str, Any]:
    """The file's top-level mapping, which has a `cfg`. Opening it runs no code."""
    check_file(path)
    with path.open("rb") as file:
        is_json = file.read(1) == b"{" or path.suffix.lower() not in _TORCH_SUFFIXES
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


def _decode(content: dict[str, Any], graph: Graph) -> Contents:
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
