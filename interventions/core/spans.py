"""The edge graph with a copy for each span of the prompts (Haklay et al. 2025, arXiv 2502.04577).

The spans of a template are `start`, each slot, the stretch `after_` each slot, and the `last` token, which takes in the
forced tokens of a long answer. A span may be empty. Prompts of one length without slots have a span for each token.
In an encoder, `last` is the token that is read, wherever it stands: the mask, or a classifier's first token.

- `m0->a9.h9<q>@last` is an ordinary edge at the tokens of one span.
- `a9.h9<k>->a9.h9@io>last` is an attention edge: the keys at `io`, as the head sees them from `last`. There is one
  for the queries and one for the values too. Removing it gives that pair of spans the source's query, key or value.

Members are the ordinary edges by span, and then the attention edges as `[head, qkv, key span, query span]`.
A hybrid's mixer has no such edges: what it reads at one span always reaches the later ones.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import cycle, pairwise
from statistics import fmean

import numpy as np
from jaxtyping import Float, Int

from interventions.core.graph import NOTHING_INTACT, Graph, edge_name
from interventions.core.paths import FINISH, START, Paths, pairs
from interventions.core.sites import QKV, Kind, Point, Site, listed

Slots = Mapping[str, range]
_PREFIX = "edges@"
_BY_TOKEN = (Kind.GATE, Kind.MLP_IN, Kind.EMBEDDING_IN)  # readers whose input reaches only its own token


def spans_in(over: Sequence[object]) -> tuple[str, ...]:
    """The spans of a position-aware `over`, which is `("edges@start", ..., "edges@last")`. Any other has none."""
    if not all(isinstance(name, str) and name.startswith(_PREFIX) for name in over):
        return ()
    return tuple(str(name).removeprefix(_PREFIX) for name in over)


def over_for(lengths: Sequence[int], slots: Sequence[Slots]) -> tuple[str, ...]:
    """The position-aware `over` for prompts that have these lengths and slots."""
    shared = [name for name in slots[0] if name != "last" and all(name in each for each in slots)]
    shared.sort(key=lambda name: (fmean(each[name].start for each in slots), name))
    spans = ["start", *(span for name in shared for span in (name, f"after_{name}")), "last"]
    if not shared and min(lengths) < max(lengths):
        raise ValueError(
            "positions='spans' cuts the prompts at their slots, but these share none, and differ in length. "
            "Make the task with Task.from_template."
        )
    for name in shared:
        if spans.count(name) > 1 or name.isdecimal():
            raise ValueError(f"The slot {name!r} has the name of another span. Give it another name in the template.")
    if not shared:
        spans = [*(str(pos) for pos in range(lengths[0]) if pos != _read(lengths[0], slots[0])), "last"]
    return tuple(_PREFIX + span for span in spans)


def _read(length: int, slots: Slots) -> int:
    """The position of the token that is read. An encoder's prompts have it as the slot `last`."""
    return slots["last"].start if "last" in slots else length - 1


def span_of_tokens(spans: Sequence[str], length: int, slots: Slots) -> Int[np.ndarray, " pos"]:
    """The index of the span that each token of a prompt is in."""
    read = _read(length, slots)
    if spans[0] != "start":
        if length != len(spans):
            raise ValueError(
                f"These edges are for prompts of {len(spans)} tokens, and this one has {length}. For prompts of any "
                "length, find them on a task with slots."
            )
        if str(read) in spans:
            raise ValueError(
                f"These edges have a span for each position, but this prompt is read at position {read}, unlike the "
                "others. For masks at any position, make the task with Task.from_template."
            )
        return np.insert(np.arange(length - 1), read, length - 1)
    names = spans[1:-1:2]
    if missing := [name for name in names if name not in slots]:
        raise ValueError(
            f"These edges are for prompts with the slots {', '.join(names)}, and this one lacks {missing[0]}. "
            "Make the task with Task.from_template, and give its slots those names."
        )
    found = np.zeros(length, dtype=int)
    for name in sorted(names, key=lambda name: (slots[name].start, slots[name].stop)):
        found[slots[name].start :] = spans.index(name)
        found[slots[name].stop :] += 1
    found[read] = len(spans) - 1
    return found


@dataclass(frozen=True)
class SpanGraph:
    graph: Graph
    spans: tuple[str, ...]

    @staticmethod
    @lru_cache(maxsize=2)
    def of(graph: Graph, over: tuple[str, ...]) -> "SpanGraph":
        """A shared instance, since its tables take a moment to build."""
        return SpanGraph(graph, spans_in(over))

    @property
    def ordinary(self) -> int:
        """How many of the members are no attention edges."""
        return len(self.graph.names) * len(self.spans)

    @property
    def attention_axes(self) -> tuple[int, ...]:
        return len(self._heads[1]), len(QKV), len(self.spans), len(self.spans)

    @cached_property
    def _heads(self) -> tuple[Int[np.ndarray, "head qkv"], Int[np.ndarray, "head 1"]]:
        """The readers of each head's query, key and value, which in latent attention are all one, and its writer."""
        graph, readers, writers = self.graph, list[list[int]](), list[int]()
        for point, inputs in graph.inputs.items():
            if point.kind is Kind.HEAD:
                heads = graph.writers_at[point]
                wholes = [each for each in inputs if each.kind is Kind.ATTENTION_IN]
                by_kind = {each.kind: each for each in inputs}
                own = [by_kind.get(Kind.Q) or wholes[0], *(by_kind.get(kind) or wholes[-1] for kind in QKV[1:])]
                units = [np.add(graph.units_for(at, point, range(len(heads))), graph.readers_at[at][0]) for at in own]
                readers += np.transpose(units).tolist()
                writers += heads
        return np.array(readers, np.int64).reshape(-1, len(QKV)), np.array(writers, np.int64)[:, None]

    @cached_property
    def names(self) -> tuple[str, ...]:
        graph, spans = self.graph, self.spans
        within = []
        for (reader, writer), kind in zip(pairs(*self._heads).T, cycle(QKV), strict=False):
            site, head = graph.readers[reader], graph.writers[writer]
            within.append(
                f"{site if site.point.kind is kind else Site(Point(head.point.layer, kind), head.unit)}->{head}"
            )
        between = [f"{key}>{query}" for key in spans for query in spans]
        ordinary = (f"{edge}@{span}" for edge in graph.names for span in spans)
        return (*ordinary, *(f"{edge}@{pair}" for edge in within for pair in between))

    @cached_property
    def _index(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    def find(self, names: object) -> Int[np.ndarray, " n"]:
        """The indices of the named edges, each once. `"edges"` stands for all."""
        found: list[int] = []
        for name in map(str, listed(names)):
            if name == "edges":
                found += range(len(self.names))
            elif (index := self._index.get(name if name in self._index else spelled(name))) is not None:
                found.append(index)
            else:
                raise ValueError(
                    f"Unknown edge {name!r:.80} in a model of {self.graph}, with the spans {', '.join(self.spans)}. "
                    f"Write one as {self.names[self.ordinary - 1]!r}, or for attention as {self.names[-1]!r}."
                )
        return np.array(list(dict.fromkeys(found)), dtype=int)

    @cached_property
    def paths(self) -> Paths:
        """Its nodes are each writer and each reader at each span."""
        graph, count = self.graph, len(self.spans)
        ends = 2 + count * np.cumsum([0, len(graph.writers), len(graph.readers)])
        writers, readers = (np.arange(low, high).reshape(-1, count) for low, high in pairwise(ends))
        inputs, outputs = readers[self._heads[0]], writers[self._heads[1]]
        at_the_query = (np.array(QKV) == Kind.Q)[:, None, None]
        attention = pairs(np.where(at_the_query, inputs[..., None, :], inputs[..., None]), outputs[..., None, :])
        kinds = np.array([site.point.kind for site in graph.readers])
        reading, served = (graph.serves & np.isin(kinds, _BY_TOKEN)[:, None]).nonzero()
        mixing, mixed = (graph.serves & (kinds == Kind.MIXER_IN)[:, None]).nonzero()
        reaches = np.triu(np.ones((count, count), dtype=bool))
        reaches[1:-1, 1:-1] |= self.spans[0] == "start"  # slots may come in any order
        earlier, later = reaches.nonzero()
        links = [
            pairs(START, writers[graph.starts(NOTHING_INTACT)]),
            pairs(readers[reading], writers[served]),
            pairs(readers[mixing][:, earlier], writers[mixed][:, later]),
            pairs(readers[-1, -1], FINISH),
        ]
        ordinary = pairs(writers[graph.ends[1]], readers[graph.ends[0]])
        return Paths(int(ends[-1]), np.hstack([ordinary, attention]), np.hstack(links))

    def token_edges(self, tokens: Sequence[Int[np.ndarray, " pos"]], causal: bool) -> Float[np.ndarray, " member"]:
        """How many edges between single tokens each member stands for, on average over prompts with these spans."""
        count = len(self.spans)
        sizes, attended = np.zeros(count), np.zeros((count, count))
        for spans in tokens:
            one_hot = np.eye(count)[spans]
            sizes += one_hot.sum(0)
            attended += one_hot.cumsum(0).T @ one_hot if causal else np.outer(one_hot.sum(0), one_hot.sum(0))
        ordinary = np.tile(sizes, (len(self.graph.names), 1))
        ordinary[self.graph.ends[0] == len(self.graph.readers) - 1, :-1] = 0  # only the last token's logits are read
        return np.append(ordinary, np.broadcast_to(attended, self.attention_axes)) / len(tokens)


def spelled(name: str) -> str:
    """A position-aware edge as results spell it."""
    edge, at, spans = name.partition("@")
    return edge_name(edge) + at + spans.replace(" ", "")
