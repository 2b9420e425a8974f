"""What the graph files of EAP-IG and the MIB benchmark mean in our terms. `mib_files` has their two layouts.

Their scripts score an edge that helps as positive, but some published files have the opposite sign. They give
every query head key and value edges of its own, so a shared key-value head's edges are repeated for its group,
with the score divided among them. A file may score nodes in place of edges. A node without a score is never ablated.
"""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits import files
from circuits.results import mib_files
from circuits.results.base import unmeasured
from circuits.results.mib_files import Contents
from interventions.core.errors import check_choice, check_count
from interventions.core.graph import Graph
from interventions.core.sites import Kind
from interventions.model import Model, name_of, shape_of

_MOST_EDGES = 50_000_000  # a model of 70 billion parameters has about that many
_DIMENSIONS = (
    "single dimensions of the nodes' outputs, which EAP-IG calls neurons and which are no sites here. "
    "Save the graph at the level of nodes or edges."
)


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
    return files.write(path, mib_files.encode(Path(path), cfg, theirs, contents), overwrite)


def is_graph_file(path: files.PathLike) -> bool:
    """Whether a file is PyTorch's, or JSON that this library did not write as a result."""
    path = Path(path).expanduser()
    if not path.is_file() or path.suffix.lower() not in (".json", *mib_files.TORCH_SUFFIXES):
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
        content = mib_files.load(path)
        graph = _graph(content["cfg"], model)
        theirs, origin = _ungrouped(graph)
        contents = mib_files.decode(content, theirs)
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
    return Saved(names, torch.from_numpy(scores * sign), {**about, "over": over, "graph": asdict(graph)})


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
