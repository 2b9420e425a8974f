"""A circuit: the edges, sites or features that are kept while all others are ablated."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, asdict, dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path, PurePath
from typing import Annotated, Any, cast

import networkx as nx
import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from plotly.graph_objects import Figure
from torch import Tensor

from circuits import files
from circuits.results import effects, graphs, mib, plots, words
from circuits.results.base import Result, shareable, unmeasured
from circuits.results.members import HasMembers
from interventions.core.graph import Graph, Intact, edge_name, is_edge
from interventions.core.paths import Paths
from interventions.core.sites import Kind, Sites, listed, read_site
from interventions.core.spans import SpanGraph, spans_in
from interventions.model import Model, name_of, shape_of
from interventions.spaces import space_of
from interventions.spaces.features.selecting import bound, choose, is_feature

_NO_RECIPE = ("position_labels", "labels", "about", "left_out")


@dataclass(frozen=True, eq=False, repr=False)
class Circuit(Result, HasMembers):
    """The members of `over` that are kept, in a model of the shape `graph`. `|`, `&`, `-` and `^` combine circuits.

    `scores` are those that chose the members, with their `orientation`. They are NaN in a circuit that was made by
    hand or combined from others.
    """

    names: Annotated[tuple[str, ...], "name"]
    _: KW_ONLY
    scores: Float[Tensor, " name"]
    orientation: int
    over: tuple[str, ...]
    graph: dict[str, Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(set(self.names)) < len(self.names):
            raise ValueError("a circuit needs distinct names")
        if self.of_edges:
            self._indices()  # raises if an edge is unknown

    def _indices(self) -> Int[np.ndarray, " name"]:
        """Where these edges are among all the model's."""
        return self._graph.find(self.names)

    @classmethod
    def of(cls, model: Model, members: Sites, over: Sites | None = None) -> "Circuit":
        """A circuit of named edges or sites. `Circuit.of(model, "edges")` is the whole model.

        `over` is all that can be ablated: by default every edge, or for sites, every head and MLP. For features it is
        all of their dictionaries. For position-aware edges, give the `over` of their scores.
        """
        given = listed(members)
        if over is None:
            over = "edges" if all(map(is_edge, given)) else "nodes"
            if dictionaries := [each.dictionary for each in choose(given)]:
                over = [*dictionaries, *["nodes"] * (not all(map(is_feature, given)))]
        space = space_of(model, over)
        names = tuple(space.names[member] for member in space.find(given))
        settings = {"labels": labels} if (labels := {n: space.labels[n] for n in names if n in space.labels}) else {}
        return unscored(names, space.over, asdict(space.graph), unmeasured("circuit", name_of(model), **settings))

    @classmethod
    def from_mib(cls, path: files.PathLike, *, model: Model = None, helpful: str | None = None) -> "Circuit":
        """The edges or nodes marked `in_graph` in an EAP-IG or MIB graph (`.json` or `.pt`), with scores in our sign.

        Args:
            model: The model that the file is for. Needed where query heads share keys and values.
            helpful: Whether an edge that helps is `"positive"` or `"negative"` in the file. By default it is the
                sign of the summed scores of the edges into the logits.
        """
        saved = mib.read_circuit(path, model, helpful)
        return cls(saved.names, scores=saved.scores, orientation=-1, **saved.fields)

    @staticmethod
    def graph_of(result: Any, use: str) -> Graph:
        """The graph of a result about edges."""
        check_ordinary(result, use)
        if result.graph is None or not result.over or not is_edge(result.over[0]) or not result._one_score_each:
            raise ValueError(f"{use} needs one value for each edge. Use over='edges', and a single positions=.")
        return Graph.sized(**result.graph)

    @property
    def of_edges(self) -> bool:
        return is_edge(self.over[0])

    @cached_property
    def _graph(self) -> Graph:
        return Graph.sized(**self.graph)

    @property
    def edges(self) -> list[str]:
        return list(self.names) if self.of_edges else []

    @property
    def nodes(self) -> list[str]:
        """The sites, or for edges the nodes that they join, in forward order."""
        return list(self.to_networkx())

    @property
    def heads(self) -> list[str]:
        return [name for name, kind in self.to_networkx().nodes(data="kind") if kind == "head"]

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[str]:
        return bound(self.names, self.over)

    def __contains__(self, name: object) -> bool:
        if isinstance(name, str) and is_edge(name):
            return edge_name(name) in self.names
        return name in self.nodes or str(read_site(name)) in self.nodes

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Circuit)
            and set(self) == set(other)
            and (self.over, self.graph) == (other.over, other.graph)
        )

    def __hash__(self) -> int:
        return hash(frozenset(self))

    def __le__(self, other: "Circuit") -> bool:
        return not self - other

    def __or__(self, other: "Circuit") -> "Circuit":
        return self._combined(other, "|", {*self, *other})

    def __and__(self, other: "Circuit") -> "Circuit":
        return self._combined(other, "&", {*self} & {*other})

    def __sub__(self, other: "Circuit") -> "Circuit":
        return self._combined(other, "-", {*self} - {*other})

    def __xor__(self, other: "Circuit") -> "Circuit":
        return self._combined(other, "^", {*self} ^ {*other})

    def _combined(self, other: "Circuit", operator: str, wanted: set[str]) -> "Circuit":
        """The two circuits were scored apart, so the result has no scores. It records how each was found."""
        if not isinstance(other, Circuit):
            raise TypeError(f"Only circuits combine, not a {type(other).__name__}. Use Circuit.of(model, names).")
        check_same_model(other, self.model, self._graph)
        if other.over != self.over:
            raise ValueError(f"One circuit is over {self.over[:3]} and the other over {other.over[:3]}. Use the same.")
        names = [name for name in dict.fromkeys([*self.names, *other.names]) if name in wanted]
        left, right = (
            f"({each.settings['formula']})" if "formula" in each.settings else each.method for each in (self, other)
        )
        parts = [*origins(self), *origins(other)]
        about = unmeasured("combined", self.model or other.model, formula=f"{left} {operator} {right}", parts=parts)
        if labels := {name: label for name, label in {**other.labels, **self.labels}.items() if name in wanted}:
            about["settings"]["labels"] = labels
        return unscored(names, self.over, self.graph, about)

    def pruned(self) -> "Circuit":
        """Drop the edges that lie on no path from the input to the logits.

        If the circuit was found at some positions only, a path may pass through the other tokens, which stay intact.
        """
        if not self.of_edges:
            raise ValueError("pruned needs one value for each edge. Use over='edges', and a single positions=.")
        paths, edges = paths_of(self), self._indices()
        kept = paths.pruned(paths.mask(edges))[edges]
        names, settings = tuple(compress(self.names, kept)), {**self.settings, "pruned": True}
        return replace(self, names=names, scores=self.scores[torch.from_numpy(kept)], settings=settings)

    def for_model(self, model: Model) -> "Circuit":
        """The same circuit in another model of the same shape, such as a fine-tuned one."""
        check_same_model(replace(self, model=""), name_of(model), Graph.of(shape_of(model)))
        return replace(self, model=name_of(model), settings={"found_in": self.model, **self.settings})

    def to_frame(self) -> pd.DataFrame:
        frame = pd.DataFrame({"name": pd.Series(self.names, dtype=str), "score": self.scores.numpy()})
        if self.of_edges:
            readers, writers = self._graph.ends[:, self._graph.find(self.names)]
            frame["writer"] = [self._graph.writer_names[writer] for writer in writers]
            frame["reader"] = [self._graph.reader_names[reader] for reader in readers]
        return self._with_members(self._annotated(frame))

    def to_networkx(self) -> nx.MultiDiGraph:
        """Nodes have a `layer` and a `kind`. Edges are keyed by `q`, `k`, `v` or `in`, and have a `name` and a `score`.

        An edge into a shared key or value goes to each head of the group that has an output, or else the first.
        Those divide its `score` equally. They also have its `whole_score`, and `serves`, which names the group.
        """
        found = nx.MultiDiGraph(model=self.model, task=self.task, method=self.method)
        if not self.of_edges:
            for member, name, score in sorted(zip(self.members, self, self.scores.tolist(), strict=True)):
                found.add_node(name, layer=member.layer, score=score, kind=member.kind)
            return found
        graph, links = self._graph, []
        edges = graph.find(self.names)
        names, writing = [*graph.writer_names, "logits"], graph.mask(edges).any(0)
        layers = [-1, *(site.point.layer for site in graph.writers[1:]), graph.n_layers]
        for name, score, (reader, writer) in zip(self, self.scores.tolist(), graph.ends[:, edges].T, strict=True):
            served = graph.serves[reader].nonzero()[0]
            targets = served[writing[served]].tolist() or served[:1].tolist() or [len(names) - 1]
            key = {Kind.Q: "q", Kind.K: "k", Kind.V: "v"}.get(graph.readers[reader].point.kind, "in")
            data = {"name": name, "score": score / len(targets)}
            if len(served) > 1:
                data |= {"whole_score": score, "serves": graph.served([graph.readers[reader]])}
            links += [(writer, target, key, data) for target in targets]
        used = sorted({node for link in links for node in link[:2]})
        kinds = ["input", *(site.point.kind.name.lower() for site in graph.writers[1:]), "logits"]
        found.add_nodes_from((names[node], {"layer": layers[node], "kind": kinds[node]}) for node in used)
        found.add_edges_from((names[writer], names[target], key, data) for writer, target, key, data in links)
        return found

    def to_graphml(self, path: files.PathLike, *, overwrite: bool = False) -> Path:
        """Write the graph for Gephi, Cytoscape or yEd."""
        graph = self.to_networkx()
        unique = nx.MultiDiGraph(**graph.graph)  # GraphML takes an edge's key as its id, which must be unique
        unique.add_nodes_from(graph.nodes(data=True))
        unique.add_edges_from(
            (a, b, f"{a}->{b}:{key}", {**data, "input": key}) for a, b, key, data in graph.edges(keys=True, data=True)
        )
        nx.write_graphml(unique, content := io.BytesIO())
        return files.write(path, content.getvalue(), overwrite)

    def to_mib(self, path: files.PathLike, *, overwrite: bool = False) -> Path:
        """Write an EAP-IG or MIB graph file, in which an edge that helps is positive."""
        graph = self.graph_of(self, "to_mib")
        return mib.write(path, graph, graph.find(self.names), self.scores * self.orientation, True, overwrite)

    def summary(self, rows: int = 10) -> pd.DataFrame:
        frame = self.to_frame().filter(["name", "score", "serves", "label"])
        return frame.sort_values("score", key=abs, ascending=False, kind="stable")[:rows]

    def finding(self) -> str:
        found = f"The circuit keeps {len(self):,} {'edges' if self.of_edges else 'sites'} of the model."
        if self.scores.isnan().all():
            return found
        return f"{found} {self.names[int(self.scores.abs().nan_to_num().argmax())]} has the largest score."

    def columns_explained(self) -> dict[str, str]:
        side = "above" if self.orientation > 0 else "below"
        score = f"The {self.score_name} by which the member was chosen. One that helps is {side} 0."
        return {"name": words.meaning_of_names(self.summary()["name"]), "score": score}

    @property
    def score_name(self) -> str:
        """What the members' scores measure."""
        if self.settings.get("ranking") == "importance":
            return "importance"
        return effects.score_name(self.provenance())

    def notes(self) -> list[str]:
        notes = [f"{len(self):,} edges between {len(self.nodes)} nodes." if self.of_edges else f"{len(self):,} sites."]
        if "ranking" in self.settings:
            notes.append(f"Ranked by {self.settings['ranking']}.")
        if left_out := self.settings.get("left_out"):
            more = f" and {len(left_out) - 5:,} more, which are in settings['left_out']" if len(left_out) > 5 else ""
            why = "did not fit with a path" if self.settings["selection"] == "connected" else "were not on a path"
            notes.append(
                f"Of the best {self.settings['cut']:,} edges, these {why} from the input to the logits: "
                f"{', '.join(left_out[:5])}{more}."
            )
        if "formula" in self.settings:
            notes.append(f"This is {self.settings['formula']}. Those circuits were scored apart, so it has no scores.")
        if filtered := self.settings.get("prefilter"):
            notes.append(f"Approximate: only edges among the {filtered:,} of largest attribution were tested.")
        if self.settings.get("crowded"):
            notes.append("Most of them stayed, so the exact circuit is probably larger. prefilter=True tests more.")
        return notes + self._served_notes()

    def plot(self) -> Figure:
        """The graph by layer, or for sites, their scores."""
        if self.of_edges:
            return graphs.draw(
                self.to_networkx(), self.orientation, f"{self.title}: {len(self):,} edges", rounding=self.rounding
            )
        scores = self.summary(60).assign(low=np.nan, high=np.nan)
        return plots.bars(scores, self.title, self.score_name, self.orientation, rounding=self.rounding)


def unscored(names: Iterable[str], over: tuple[str, ...], graph: dict[str, Any], about: dict[str, Any]) -> Circuit:
    """A circuit whose members have no scores. `about` has the fields that every result has."""
    names = tuple(names)
    scores = torch.full((len(names),), torch.nan, dtype=torch.float64, device="cpu")
    return circuit_type(over)(names, scores=scores, orientation=1, over=over, graph=graph, **about)


def circuit_type(over: tuple[str, ...]) -> type[Circuit]:
    return cast(type[Circuit], Result.kinds["SpanCircuit"]) if spans_in(over) else Circuit


def paths_of(result: Any) -> Paths:
    """The graph in which a result's edges form paths. One may pass through tokens that none of its runs patched."""
    graph = Graph.sized(**result.graph)
    if spans_in(result.over):
        return SpanGraph.of(graph, result.over).paths
    intact = [Intact.of(origin["settings"]) for origin in origins(result)]
    return Paths.of(graph, Intact(any(each.earlier for each in intact), any(each.later for each in intact)))


def recipe(result: Result) -> dict[str, Any]:
    """What it takes to make a circuit or scores again, for another result to record. It has none of the user's text."""
    about = result.provenance()
    del about["seconds"]
    settings = shareable(result.settings)
    return about | {"settings": {name: value for name, value in settings.items() if name not in _NO_RECIPE}}


def origins(result: Result) -> list[dict[str, Any]]:
    """The recipe of each circuit that this one was combined from, or else its own."""
    return result.settings.get("parts") or [recipe(result)]


def check_ordinary(result: Any, use: str) -> None:
    if spans_in(result.over):
        raise ValueError(f"{use} takes ordinary edges, and these are position-aware. Use circuit.without_positions().")


def check_same_model(result: Any, name: str, graph: Graph) -> None:
    """Refuse a circuit or scores from a model of another shape or name. A hub name's owner does not count."""
    theirs = Graph.sized(**result.graph)
    if theirs != graph:
        raise ValueError(
            f"This {type(result).__name__} is from {result.model or 'a model'} ({theirs}), not from "
            f"{name or 'this one'} ({graph}). Use the model that it was found in."
        )
    if result.model and name and PurePath(result.model).name.lower() != PurePath(name).name.lower():
        raise ValueError(
            f"This {type(result).__name__} is from {result.model}, not from {name}. The two have the same shape, so "
            "to carry a circuit over on purpose, use circuit.for_model(model)."
        )
