"""An attribution graph of one prompt: its nodes, its sparse edges, and the questions that can be asked of them."""

import difflib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from plotly.graph_objects import Figure
from scipy import sparse
from torch import Tensor

from circuits import files
from circuits.results.base import Result, axes_of
from circuits.results.graphs import drawing, neuronpedia, page
from circuits.results.graphs.check import GraphCheck
from circuits.results.graphs.flow import (
    EDGE_SHARE,
    ERROR,
    LOGIT,
    NODE_SHARE,
    TOKEN,
    UNIT,
    EdgeMask,
    Flow,
    NodeMask,
    threshold,
)
from circuits.results.graphs.grouping import similar_nodes
from circuits.results.pages import render
from circuits.tasks.tokenizing import visible
from interventions.core.errors import check_choice, check_count


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AttributionGraph(Result):
    """Why a model predicts what it does after one prompt. An edge's weight is what its source adds to its target.

    Attributes:
        tokens: The text of the token at each position.
        basis: `"neurons"` or `"features"`.
        kind: `UNIT`, `ERROR`, `TOKEN` or `LOGIT`.
        layer: It is -1 for a token, and the number of layers for a logit.
        unit: The index of the neuron, the feature or the token, or else -1.
        targets: The text of each logit node, in their order. `probability` has their weights.
        omitted: The summed absolute weight of each node's inputs that are not among the edges.
        effect: What each node adds to the first logit, through all paths.
        promoted: For each node, the tokens whose logits it raises most, as indices into `words`, or else -1.
        carried: The index of an edge, once for each of the main heads that carry it. `carrier_layer` and
            `carrier_head` name that head, and `carrier_weight` is its part of the edge's weight.
        directions: What each logit node reads from the unembedding's input.
        labels: The user's own words for neurons or features, by their names without a position.
    """

    prompt: str
    tokens: tuple[str, ...]
    basis: str
    kind: Int[Tensor, " node"]
    layer: Int[Tensor, " node"]
    position: Int[Tensor, " node"]
    unit: Int[Tensor, " node"]
    activation: Float[Tensor, " node"]
    targets: Annotated[tuple[str, ...], "logit"]
    probability: Float[Tensor, " logit"]
    source_node: Int[Tensor, " edge"]
    target_node: Int[Tensor, " edge"]
    weight: Float[Tensor, " edge"]
    omitted: Float[Tensor, " node"]
    effect: Float[Tensor, " node"] | None = None
    promoted: Int[Tensor, "node top"] | None = None
    suppressed: Int[Tensor, "node top"] | None = None
    words: tuple[str, ...] = ()
    carried: Int[Tensor, " carrier"] | None = None
    carrier_layer: Int[Tensor, " carrier"] | None = None
    carrier_head: Int[Tensor, " carrier"] | None = None
    carrier_weight: Float[Tensor, " carrier"] | None = None
    directions: Float[Tensor, "logit d_final"] | None = None
    labels: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("basis", self.basis, ("neurons", "features"))
        ranges = dict.fromkeys(("source_node", "target_node"), range(len(self)))
        ranges |= dict.fromkeys(("promoted", "suppressed"), range(-1, len(self.words)))
        ranges |= {"kind": range(LOGIT + 1), "position": range(len(self.tokens)), "carried": range(len(self.weight))}
        for name, valid in ranges.items():
            indices = getattr(self, name)
            if indices is not None and indices.numel() and not all(int(end) in valid for end in indices.aminmax()):
                raise ValueError(f"the field {name} has an index that is out of range")
        if not self.targets or (self.kind == LOGIT).sum() != len(self.targets):
            raise ValueError("the graph needs a logit node for each of its targets, and at least one")
        if (self.layer[self.source_node] >= self.layer[self.target_node]).any():
            raise ValueError("an edge does not lead to a higher layer")

    def __len__(self) -> int:
        return len(self.kind)

    # Nodes and edges

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Each node's name, such as `m3.n120@4`, `m3.f7@4`, `m3.error@4`, `input@4` or `logit ' Austin'`."""
        formats = {UNIT: f"m{{0}}.{self.basis[0]}{{1}}@{{2}}", ERROR: "m{0}.error@{2}", TOKEN: "input@{2}"}
        logits = (f"logit {text!r}" for text in self.targets)
        nodes = torch.stack([self.kind, self.layer, self.unit, self.position], 1).tolist()
        return tuple(next(logits) if kind == LOGIT else formats[kind].format(*place) for kind, *place in nodes)

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    def index(self, name: str) -> int:
        """The place of a node in `names`, and in the tensors."""
        if name not in self._indices:
            near = difflib.get_close_matches(str(name)[:200], self.names, n=1)
            hint = f" Did you mean {near[0]!r}?" if near else ""
            raise ValueError(f"The graph has no node {name!r:.200}.{hint} graph.to_frame() lists its nodes.")
        return self._indices[name]

    @cached_property
    def flow(self) -> Flow:
        start = torch.zeros_like(self.omitted, dtype=torch.float64)
        start[self.kind == LOGIT] = self.probability.double().abs()
        edges = self.source_node, self.target_node, self.weight.double().abs()
        return Flow(self.kind, self.layer, start, *edges, self.omitted.double())

    @property
    def influence(self) -> Float[Tensor, " node"]:
        """How much of the logits' probability flows back to each node, if every node shares it among its inputs."""
        return self.flow.influence

    @property
    def replacement(self) -> float:
        """The share of the influence that reaches the tokens, and not an error or a removed node."""
        return self.flow.replacement

    @property
    def completeness(self) -> float:
        """The share of a node's inputs that are no error, as a mean over the nodes that is weighted by influence."""
        return self.flow.completeness

    def top(self, k: int = 10) -> list[str]:
        """The names of the most influential neurons or features."""
        check_count("k", k)
        ranked = self.influence.argsort(descending=True, stable=True)
        return [self.names[node] for node in ranked[self.kind[ranked] == UNIT][:k].tolist()]

    def tokens_of(self, node: int, suppressed: bool = False) -> list[str]:
        """The tokens that the node at this index promotes, or suppresses. They are known for the influential ones."""
        table = self.suppressed if suppressed else self.promoted
        return [] if table is None else [self.words[word] for word in table[node].tolist() if word >= 0]

    def promoted_by(self, nodes: list[int]) -> str:
        """The token that these nodes promote most between them. In a tie, the earlier node decides."""
        votes: dict[str, float] = defaultdict(float)
        for node in nodes:
            for rank, word in enumerate(self.tokens_of(node), 1):
                votes[word] += 1 / rank
        return max(votes, key=votes.__getitem__, default="")

    def carriers(self) -> list[tuple[int, str, float]]:
        """For each head that carries an edge: the edge's index, the head's name, and its part of the weight."""
        columns = self.carried, self.carrier_layer, self.carrier_head, self.carrier_weight
        rows = zip(*(column.tolist() for column in columns if column is not None), strict=True)
        return [(edge, f"a{layer}.h{head}", weight) for edge, layer, head, weight in rows]

    def label_of(self, node: int) -> str:
        return self.labels.get(self.names[node].partition("@")[0], "")

    def to_frame(self) -> pd.DataFrame:
        """A row for each node, in the order of `names`."""
        kinds = np.array([self.basis.removesuffix("s"), "error", "token", "logit"])
        columns: dict[str, Any] = {
            "name": self.names,
            "kind": kinds[self.kind.numpy()],
            "layer": pd.Series(self.layer.numpy(), dtype="Int64").where((self.kind <= ERROR).numpy()),
            "position": self.position.numpy(),
            "token": [self.tokens[position] for position in self.position.tolist()],
            "activation": self.activation.numpy(),
            "influence": self.influence.numpy(),
            "probability": self.flow.start.where(self.kind == LOGIT, torch.nan).numpy(),
        }
        if self.effect is not None:
            columns["effect"] = self.effect.numpy()
        if self.promoted is not None:
            columns["promotes"] = [" ".join(map(repr, self.tokens_of(node)[:3])) for node in range(len(self))]
        if self.labels:
            columns["label"] = [self.label_of(node) for node in range(len(self))]
        return pd.DataFrame(columns)

    def edges(self, supernodes: Mapping[str, Iterable[str]] | None = None) -> pd.DataFrame:
        """A row for each edge, the most influential first. `heads` has the main heads that carry it, and their parts.

        With `supernodes`, each group stands for its members. Their edges are summed, and those within it are left out.
        """
        names = np.array(self.names, dtype=object)
        for label, members in self.members_of(supernodes).items():
            names[members] = label
        columns = {"source": names[self.source_node.numpy()], "target": names[self.target_node.numpy()]}
        frame = pd.DataFrame(columns | {"weight": self.weight.numpy(), "influence": self.flow.through_edges.numpy()})
        if supernodes:
            frame = frame[frame["source"] != frame["target"]].groupby(["source", "target"], as_index=False).sum()
        elif self.carried is not None:
            heads = pd.DataFrame(self.carriers(), columns=["edge", "head", "weight"])
            parts = heads["head"] + heads["weight"].map(" {:+.3g}".format).astype(str)
            frame["heads"] = parts.groupby(heads["edge"]).agg(", ".join).reindex(frame.index, fill_value="")
        return frame.sort_values("influence", ascending=False, kind="stable", ignore_index=True)

    # Smaller graphs

    def prune(
        self, nodes: float | None = None, edges: float = EDGE_SHARE, *, size: int | None = None
    ) -> "AttributionGraph":
        """The graph of the nodes and edges that matter most. In its scores, all that was removed counts as error.

        The tokens and logits always stay. Any other node goes if it is left without outputs, or without inputs.

        Args:
            nodes: Keep the fewest nodes that have this share of all the influence. The default is 0.8.
            edges: Keep the fewest edges between them that carry this share of the influence.
            size: In place of `nodes`, keep at most so many neurons or features, and the errors that rank among them.
        """
        _check_share("edges", edges)
        if size is None:
            _check_share("nodes", nodes := NODE_SHARE if nodes is None else nodes)
            least, asked = threshold(self.influence, nodes), {"nodes": float(nodes)}
        elif nodes is None:
            check_count("size", size)
            least, asked = self.flow.influence_of_rank(size), {"size": int(size)}
        else:
            raise ValueError("nodes and size both say how many nodes stay. Give only one of them.")
        return self.restricted(*self.flow.pruned(least, edges), pruned=asked | {"edges": float(edges)})

    def subgraph(self, nodes: str | Iterable[str]) -> "AttributionGraph":
        """The graph of these nodes, the tokens and the logits. In its scores, all other nodes count as error."""
        kept = self.kind >= TOKEN
        kept[self._find(nodes)] = True
        return self.restricted(kept, self.flow.between(kept), pruned={"chosen": int((self.kind[kept] < TOKEN).sum())})

    def _find(self, names: str | Iterable[str]) -> list[int]:
        return [self.index(name) for name in ([names] if isinstance(names, str) else names)]

    def restricted(self, nodes: NodeMask, edges: EdgeMask, **settings: Any) -> "AttributionGraph":
        """The graph of the nodes and edges that these masks mark. Both ends of each such edge must be marked."""
        chosen, values = {"node": nodes, "edge": edges.nonzero()[:, 0]}, {}
        if self.carried is not None:
            chosen["carrier"] = edges[self.carried]
        for each in fields(self):
            axis, value = next(iter(axes_of(each.type)), None), getattr(self, each.name)
            if axis in chosen and value is not None:
                values[each.name] = value[chosen[axis]]
        renumbered = nodes.cumsum(0) - 1
        values |= {end: renumbered[values[end]] for end in ("source_node", "target_node")}
        if self.carried is not None:
            values["carried"] = torch.searchsorted(chosen["edge"], values["carried"])
        values["omitted"] = self.flow.only(edges).omitted[nodes]
        return replace(self, **values, settings=self.settings | settings)

    def supernodes(self, similarity: float = 0.6) -> dict[str, tuple[str, ...]]:
        """Groups of neurons or features at one position with similar inputs and outputs, the most influential first.

        Args:
            similarity: From 0 to 1. It is the least mean cosine at which two groups become one.
        """
        _check_share("similarity", similarity)
        ends = self.target_node.numpy(), self.source_node.numpy()
        weights = sparse.csr_array((self.weight.double().numpy(), ends), shape=(len(self), len(self)))
        influence, units = self.influence.numpy(), np.flatnonzero((self.kind == UNIT).numpy())
        groups = similar_nodes(weights, units, self.position.numpy()[units], similarity)
        named = {}
        for group in sorted(groups, key=lambda group: -influence[group].sum()):
            members = sorted(group.tolist(), key=lambda node: -influence[node])
            name, word = f"{self.names[members[0]]} and {len(members) - 1} more", self.promoted_by(members)
            named[name + f": {word!r}" * bool(word)] = tuple(self.names[node] for node in members)
        return named

    def members_of(self, supernodes: Mapping[str, Iterable[str]] | None) -> dict[str, list[int]]:
        """The indices of each group's members."""
        groups = {label: self._find(names) for label, names in (supernodes or {}).items()}
        for node, count in Counter(node for members in groups.values() for node in members).most_common(1):
            if count > 1:
                raise ValueError(f"{self.names[node]} is named twice. A node can be in only one supernode.")
        return {label: members for label, members in groups.items() if members}

    def check(self, model: Any, transcoders: Any = None, *, top: int = 30, **options: Any) -> GraphCheck:
        """Set each of the `top` nodes to zero in the real model, and compare what changes with what the graph predicts.

        Only a graph that was read from a file needs its `transcoders`. The options are `engine` and `progress`.
        """
        return import_module("circuits.methods.explain.graph_ablations").check(self, model, transcoders, top, **options)

    # Showing and exporting

    @property
    def title(self) -> str:
        text = visible(self.prompt)
        return f"Attribution graph of {self.subject} on “{text if len(text) <= 70 else '…' + text[-69:]}”"

    def summary(self, rows: int = 10) -> pd.DataFrame:
        frame = self.to_frame().iloc[self._find(self.top(rows))].reset_index(drop=True)
        return frame.drop(columns=["kind", "layer", "position", "probability"]).assign(token=frame["token"].map(repr))

    def columns_explained(self) -> dict[str, str]:
        return {
            "name": "The layer, the neuron (n) or feature (f), and after @ the position.",
            "token": "The prompt's token at that position.",
            "activation": "The node's value on this prompt.",
            "influence": "How much of the logits' probability flows back through the node. It has no sign.",
            "effect": f"What the node adds to the logit of {self.targets[0]!r} through all paths, with its sign.",
            "promotes": "The tokens whose logits the node raises most by itself. In early layers they say little.",
        }

    def finding(self) -> str:
        logits = zip(self.targets[:3], self.probability.tolist(), strict=False)
        sentence = "The graph explains " + ", ".join(f"{text!r} ({weight:.1%})" for text, weight in logits)
        sentence += f" and {len(self.targets) - 3} more." if len(self.targets) > 3 else "."
        by_token = self.influence * (self.kind == TOKEN)
        if by_token.any():
            position = int(self.position[by_token.argmax()])
            sentence += f" The most influential token is {self.tokens[position]!r}, at position {position}."
        return sentence

    def notes(self) -> list[str]:
        return [
            f"It has {int((self.kind == UNIT).sum()):,} {self.basis} and {len(self.weight):,} edges.",
            f"Its replacement score is {self.replacement:.2f}: that share of the influence reaches the tokens, and the "
            "rest ends in errors or in what was left out.",
            f"Its completeness is {self.completeness:.2f}: that share of a node's inputs is explained, on average.",
            "Attention patterns are held fixed, so the graph does not say why a head attends where it does.",
        ]

    def plot(self, size: int = 30, supernodes: Mapping[str, Iterable[str]] | None = None) -> Figure:
        """The nodes of `prune(size=size)` and any `supernodes`, with their most influential edges and no errors."""
        check_count("size", size)
        kept, _ = self.flow.pruned(self.flow.influence_of_rank(size), EDGE_SHARE)
        groups = self.members_of(supernodes)
        for members in groups.values():
            kept[members] = True
        return drawing.figure(self, kept, groups)

    def figures(self) -> list[Figure]:
        return []

    def widget(self) -> str:
        return render("frame.html", page="graph", data=page.data(self), title="", margin=60)

    def _repr_html_(self) -> str:
        return render("frame.html", page="graph", data=page.data(self), title=self.title, margin=160)

    def to_neuronpedia(
        self,
        path: files.PathLike,
        *,
        scan: str | None = None,
        slug: str | None = None,
        source_set: str | None = None,
        supernodes: Mapping[str, Iterable[str]] | None = None,
        overwrite: bool = False,
    ) -> Path:
        """Write the JSON file that Neuronpedia's viewer opens. A graph that is not yet pruned gets `prune()` first.

        Args:
            scan: Neuronpedia's name for the model, such as `gemma-2-2b`. By default it is made from the model's.
            slug: The graph's name there. By default it is made from the prompt.
            source_set: Neuronpedia's name for the transcoders, if it has pages on their features.
            supernodes: Groups to pin, as `supernodes()` gives them.
        """
        self.members_of(supernodes)
        graph = self if "pruned" in self.settings else self.prune()
        content = neuronpedia.content(graph, scan, slug, source_set, supernodes or {})
        text = json.dumps(content, allow_nan=False, separators=(",", ":"))
        if len(text) > neuronpedia.MOST_BYTES:
            raise ValueError(
                f"The file would have {len(text) >> 20} MiB, and Neuronpedia takes {neuronpedia.MOST_BYTES >> 20}. "
                "Prune the graph further, as in graph.prune(nodes=0.6, edges=0.8)."
            )
        return files.write(path, text, overwrite)


def _check_share(what: str, given: Any) -> None:
    if isinstance(given, bool) or not isinstance(given, int | float | np.number) or not 0 < given <= 1:
        hint = " For a number of nodes, give size=." * (what == "nodes")
        raise ValueError(f"{what} must be above 0 and at most 1, not {given!r}.{hint}")
