"""A circuit: the edges, sites or features that are kept while all others are ablated."""

import io
import operator
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path, PurePath
from typing import Annotated, Any

import networkx as nx
import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from plotly.graph_objects import Figure
from torch import Tensor

from circuits import files
from circuits.results import diagrams, effects, mib, networks, plots, words
from circuits.results.base import Result, shareable, unmeasured
from circuits.results.members import HasMembers
from interventions.core.graph import Graph, Intact, edge_name, is_edge
from interventions.core.paths import Paths
from interventions.core.sites import Sites, listed, read_site
from interventions.core.spans import SpanGraph, spans_in, spelled
from interventions.model import Model, name_of, shape_of
from interventions.spaces import space_of
from interventions.spaces.features.selecting import bound, choose, is_feature

_NO_RECIPE = ("position_labels", "labels", "about", "left_out")
_OPERATORS = {"|": operator.or_, "&": operator.and_, "-": operator.sub, "^": operator.xor}


class Found(HasMembers):
    """What a finder returns. It serves wherever a circuit is taken, and combines by `|`, `&`, `-` and `^`."""

    @abstractmethod
    def as_circuit(self) -> "Circuit":
        """The members that were found."""

    def __le__(self, other: "Found") -> bool:
        return not self - other

    def __or__(self, other: "Found") -> "Circuit":
        return _combined(self, "|", other)

    def __and__(self, other: "Found") -> "Circuit":
        return _combined(self, "&", other)

    def __sub__(self, other: "Found") -> "Circuit":
        return _combined(self, "-", other)

    def __xor__(self, other: "Found") -> "Circuit":
        return _combined(self, "^", other)


@dataclass(frozen=True, eq=False, repr=False)
class Circuit(Result, Found):
    """The members of `over` that are kept, in a model of the shape `graph`. `|`, `&`, `-` and `^` combine circuits.

    `scores` are those that chose the members, with their `orientation`. They are NaN in a circuit that was made by
    hand or combined from others.

    In a position-aware circuit, each edge holds at one span of the prompts, or for attention edges, between two. Its
    `nodes` are named as in `a9.h9@last`, and its `heads` without a span.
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
        graph = SpanGraph.of(self._graph, self.over) if self.spans else self._graph
        return graph.find(self.names)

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
        return unscored(names, space.over, space.graph.saved, unmeasured("circuit", name_of(model), **settings))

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
        return bool(self.spans) or is_edge(self.over[0])

    @property
    def spans(self) -> tuple[str, ...]:
        """The names of all spans, whether or not the circuit has edges there. An ordinary circuit has none."""
        return spans_in(self.over)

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
        heads = [name for name, kind in self.to_networkx().nodes(data="kind") if kind == "head"]
        return list(dict.fromkeys(name.partition("@")[0] for name in heads))

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[str]:
        return bound(self.names, self.over)

    def __contains__(self, name: object) -> bool:
        """A name without a span is in a position-aware circuit if it is at any span."""
        if self.spans:
            wanted, names = spelled(str(name)), self.names if is_edge(name) else self.nodes
            return any(wanted in (own, own.partition("@")[0]) for own in names)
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

    def as_circuit(self) -> "Circuit":
        return self

    def without_positions(self) -> "Circuit":
        """The ordinary circuit that has each of these edges at all positions, and all attention edges."""
        if not self.spans:
            return self
        names = (name.partition("@")[0] for name, member in zip(self, self.members, strict=True) if not member.attends)
        return unscored(dict.fromkeys(names), ("edges",), self.graph, self.provenance())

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
        if self.spans:
            return self._with_members(self._annotated(frame)).assign(attention=[each.attends for each in self.members])
        if self.of_edges:
            readers, writers = self._graph.ends[:, self._indices()]
            frame["writer"] = [self._graph.writer_names[writer] for writer in writers]
            frame["reader"] = [self._graph.reader_names[reader] for reader in readers]
        return self._with_members(self._annotated(frame))

    def to_networkx(self) -> nx.MultiDiGraph:
        """Nodes have a `layer` and a `kind`. Edges are keyed by `q`, `k`, `v`, `g` or `in`, with a `name` and `score`.

        An edge into a reader that heads share goes to each head of the group that has an output, or else the first.
        Those divide its `score` equally. They also have its `whole_score`, and `serves`, which names the group.

        In a position-aware circuit, nodes also have a `span`, and edges the flag `attention`. An attention edge runs
        from a head at the keys' span to the same head at the queries' span.
        """
        found = nx.MultiDiGraph(model=self.model, task=self.task, method=self.method)
        scored = list(zip(self.members, self, self.scores.tolist(), strict=True))
        if self.spans:
            networks.add_edges_by_span(found, self._graph, self.spans, scored)
        elif self.of_edges:
            networks.add_edges(found, self._graph, scored)
        else:
            networks.add_sites(found, scored)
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
        score = f"The {self.score_name} by which the member was chosen."
        if self.signs.blue == effects.HELPS.blue:
            score += f" One that helps is {'above' if self.orientation > 0 else 'below'} 0."
        return {"name": words.meaning_of_names(self.summary()["name"]), "score": score}

    @property
    def score_name(self) -> str:
        """What the members' scores measure."""
        if self.settings.get("ranking") == "importance":
            return "importance"
        return effects.score_name(self.provenance())

    @property
    def signs(self) -> effects.Signs:
        """What the colours of its figures mean."""
        return effects.signs(self.provenance(), self.orientation, self.score_name == "importance")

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
        notes += self._served_notes()
        if self.spans:
            attention = sum(member.attends for member in self.members)
            notes.append(
                f"{attention:,} are attention edges. One that ends in @a>b is for the attention from span b to span a."
            )
        return notes

    def plot(self) -> Figure:
        """The graph with the layers up and any spans across, or for sites, their scores."""
        if self.of_edges:
            title = f"{self.title}: {len(self):,} edges"
            return diagrams.draw(self.to_networkx(), self.orientation, title, self.spans, self.rounding, self.signs)
        scores = self.summary(60).assign(low=np.nan, high=np.nan)
        return plots.bars(scores, self.title, self.score_name, self.orientation, self.rounding, self.signs)


def as_circuit(found: object) -> Circuit:
    """The circuit in any finder's result."""
    if not isinstance(found, Found):
        raise TypeError(
            f"A circuit is needed, not a {type(found).__name__}. Use scores.circuit(size), or Circuit.of(model, names)."
        )
    return found.as_circuit()


def _combined(first: Found, symbol: str, second: Found) -> Circuit:
    """The two circuits were scored apart, so the result has no scores. It records how each was found."""
    ours, theirs = as_circuit(first), as_circuit(second)
    check_same_model(theirs, ours.model, ours._graph)
    if theirs.over != ours.over:
        raise ValueError(f"One circuit is over {ours.over[:3]} and the other over {theirs.over[:3]}. Use the same.")
    wanted = _OPERATORS[symbol](set(ours.names), set(theirs.names))
    names = [name for name in dict.fromkeys([*ours.names, *theirs.names]) if name in wanted]
    left, right = (
        f"({each.settings['formula']})" if "formula" in each.settings else each.method for each in (ours, theirs)
    )
    parts = [*origins(ours), *origins(theirs)]
    about = unmeasured("combined", ours.model or theirs.model, formula=f"{left} {symbol} {right}", parts=parts)
    if labels := {name: label for name, label in {**theirs.labels, **ours.labels}.items() if name in wanted}:
        about["settings"]["labels"] = labels
    return unscored(names, ours.over, ours.graph, about)


def unscored(names: Iterable[str], over: tuple[str, ...], graph: dict[str, Any], about: dict[str, Any]) -> Circuit:
    """A circuit whose members have no scores. `about` has the fields that every result has."""
    names = tuple(names)
    scores = torch.full((len(names),), torch.nan, dtype=torch.float64, device="cpu")
    return Circuit(names, scores=scores, orientation=1, over=over, graph=graph, **about)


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
    # A file without a layout names the same heads and MLPs. Its "nodes" and its edges may stand for other parts.
    if not theirs.layout and not any(name == "nodes" or is_edge(name) for name in getattr(result, "over", ())):
        theirs = replace(theirs, layout=graph.layout) if theirs.n_layers == graph.n_layers else theirs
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
