"""The edge graph: every writer to the residual stream feeds every later reader of it.

Writers are `input`, the heads and the MLPs. Readers are each head's query, key and value inputs, each MLP's
input, and `logits`. With grouped-query attention there is one key and one value reader for each key-value
head, and `a3.h1<k>` is key-value head 1. Anything about edges is a `[reader, writer]` matrix, or a vector
over the entries of that matrix that exist, in row order.

Some models have other parts:

- A hybrid's mixer `s3` and a per-layer embedding `e3` are one node with one reader, as an MLP is.
- Latent attention keeps its heads as writers, and has the one reader `a3` for them all.
- A gate on a head's output is a fourth reader, `a3.h1<g>`.
- A layer that reuses keys and values has no readers for them. Those of the earlier layer serve its heads too.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from interventions.core.sites import (
    INPUT_OF,
    NODES,
    PROJECTIONS,
    Kind,
    Point,
    Shape,
    Site,
    check_key_value_head,
    listed,
    read_site,
)

Mask = Bool[Any, "reader writer"]  # a NumPy array


class Intact(NamedTuple):
    """Whether the graph stays whole at tokens before, and at tokens after, the positions at which a circuit acts.

    That decides which edges can matter. A head attends to intact earlier tokens, so it needs no edge from the input.
    Intact later tokens read a key or a value, so its head needs no edge towards the logits.
    """

    earlier: bool = False
    later: bool = False

    @staticmethod
    def of(settings: dict[str, Any]) -> "Intact":
        """What a run with these settings leaves intact.

        The forced tokens of a long answer come after the last. In an encoder, every other token reads it too.
        """
        name = str(settings.get("positions", "all")).strip("[](),' ")
        if name == "all":
            return Intact()
        last_is_read = settings.get("teacher_forced", False) or settings.get("bidirectional", False)
        return Intact(earlier=True, later=last_is_read or name not in ("last", "-1"))


NOTHING_INTACT = Intact()


ACROSS_TOKENS = (Kind.MIXER_IN, Kind.ATTENTION_IN, Kind.K, Kind.V)  # readers whose input reaches other tokens
_OF_ATTENTION = (Kind.ATTENTION_IN, *PROJECTIONS)
_LETTERS = {"s": Kind.MIXER, "a": Kind.ATTENTION_IN, "q": Kind.Q, "k": Kind.K, "v": Kind.V, "g": Kind.GATE}
_LETTERS |= {"h": Kind.HEAD, "m": Kind.MLP, "e": Kind.EMBEDDING}


@dataclass(frozen=True)
class Graph:
    """If the layers are not all as the sizes say, `layout` counts the parts of each by their letters.

    `"s1 m1, q8 k2 v2 h8 m1, q8 h8 m1 from1"` has a mixer, then attention, and then heads that reuse layer 1's keys.
    """

    n_layers: int
    n_heads: int
    n_kv_heads: int
    d_model: int
    mlps: bool
    parallel: bool
    layout: str = ""

    @staticmethod
    def of(shape: Shape) -> "Graph":
        sizes = {name: getattr(shape, name) for name in ("n_layers", "n_heads", "n_kv_heads", "d_model")}
        usual = Graph.sized(**sizes, mlps=shape.d_mlp > 0, parallel=shape.parallel)
        if not shape.unusual:
            return usual
        layers = []
        for layer in range(shape.n_layers):
            counts = {letter: shape.axes(Point(layer, kind))[0] for letter, kind in _LETTERS.items()}
            reuses = [f"from{shape.keys_from[layer]}"] if layer in shape.keys_from else []
            layers.append(" ".join([*(f"{letter}{count}" for letter, count in counts.items() if count), *reuses]))
        if set(layers) == {usual._usual_layer}:
            return usual
        return Graph.sized(**usual.saved, layout=", ".join(layers))

    @staticmethod
    @lru_cache(maxsize=8)
    def sized(**fields: Any) -> "Graph":
        """A shared instance, since its tables take a moment to build."""
        return Graph(**fields)

    @property
    def saved(self) -> dict[str, Any]:
        """The keywords of `sized`, as a result keeps them."""
        return {name: value for name, value in asdict(self).items() if value != ""}

    def __str__(self) -> str:
        heads = f"{self.n_heads} heads" + (f" ({self.n_kv_heads} key-value)" if self.group > 1 else "")
        blocks = ("parallel" if self.parallel else "sequential") if self.mlps else "attention-only"
        kinds = [point.kind for point in self._units]
        words = {Kind.MIXER: "a mixer", Kind.ATTENTION_IN: "one reader for attention", Kind.GATE: "gated heads"}
        others = [f", {kinds.count(kind)} with {word}" for kind, word in words.items() if kind in kinds]
        others += [f", {len(self.keys_from)} that reuse keys"] * bool(self.keys_from)
        return f"{self.n_layers} {blocks} layers of {heads}, width {self.d_model}{''.join(others)}"

    @property
    def group(self) -> int:
        """The number of query heads that share a key-value head, unless the `layout` says otherwise."""
        return self.n_heads // self.n_kv_heads

    @property
    def _usual_layer(self) -> str:
        return f"q{self.n_heads} k{self.n_kv_heads} v{self.n_kv_heads} h{self.n_heads}" + " m1" * self.mlps

    @cached_property
    def _layers(self) -> list[dict[str, int]]:
        layers = self.layout.split(",") if self.layout else [self._usual_layer] * self.n_layers
        found = [{word: int(count) for word, count in re.findall(r"([a-z]+)([0-9]{1,6})", each)} for each in layers]
        if len(found) != self.n_layers or not all(each.keys() <= {*_LETTERS, "from"} for each in found):
            raise ValueError(f"{self.layout!r:.80} is no layout of {self.n_layers} layers")
        return found

    @cached_property
    def keys_from(self) -> dict[int, int]:
        """For each layer that reuses keys and values, the layer that computes them."""
        return {layer: counts["from"] for layer, counts in enumerate(self._layers) if "from" in counts}

    @cached_property
    def _units(self) -> dict[Point, int]:
        """How many writers or readers each point of the blocks has, in forward order."""
        units: dict[Point, int] = {}
        for layer, counts in enumerate(self._layers):
            kinds = {kind: counts[letter] for letter, kind in _LETTERS.items() if letter in counts}
            kinds |= {INPUT_OF[kind]: 1 for kind in kinds if kind in INPUT_OF}
            units |= {Point(layer, kind): kinds[kind] for kind in sorted(kinds)}
        return units

    @cached_property
    def writers(self) -> list[Site]:
        """In forward order."""
        return [Site(Point(0, Kind.RESIDUAL)), *self._sites(NODES)]

    @cached_property
    def readers(self) -> list[Site]:
        """In forward order."""
        return [*self._sites([*_OF_ATTENTION, *INPUT_OF.values()]), Site(Point(self.n_layers, Kind.RESIDUAL))]

    def _sites(self, kinds: Collection[Kind]) -> list[Site]:
        return [Site(at, unit) for at, count in self._units.items() if at.kind in kinds for unit in range(count)]

    @cached_property
    def inputs(self) -> dict[Point, list[Point]]:
        """For each point of writers after the input, the points of their readers."""
        found = {}
        for point in list(self.writers_at)[1:]:
            layer, kind = point
            wanted = [Point(layer, each) for each in (_OF_ATTENTION if kind is Kind.HEAD else [INPUT_OF[kind]])]
            if kind is Kind.HEAD and layer in self.keys_from:
                wanted += [Point(self.keys_from[layer], each) for each in (Kind.ATTENTION_IN, Kind.K, Kind.V)]
            found[point] = [each for each in wanted if each in self._units]
        return found

    def heads_at(self, point: Point) -> slice:
        """Where a layer's heads are among all the heads."""
        first = sum(count for at, count in self._units.items() if at.kind is Kind.HEAD and at < point)
        return slice(first, first + self._units[point])

    def units_for(self, reader: Point, writer: Point, units: Iterable[int]) -> list[int]:
        """Which of the readers at one point serves each of some writers. They share the writers out equally."""
        return [unit * self._units[reader] // self._units[writer] for unit in units]

    @cached_property
    def writers_at(self) -> dict[Point, range]:
        return _ranges(self.writers)

    @cached_property
    def readers_at(self) -> dict[Point, range]:
        return _ranges(self.readers)

    def stream(self, reader: Point) -> Point:
        """The state of the residual stream that a reader sees."""
        if reader.kind is Kind.EMBEDDING_IN:  # nothing else reads the stream there
            return reader
        after_attention = reader.kind is Kind.MLP_IN and not self.parallel
        return Point(reader.layer, Kind.MIDDLE if after_attention else Kind.RESIDUAL)

    @cached_property
    def depth(self) -> Int[np.ndarray, " reader"]:
        """How many writers feed each reader. They are always the first so many."""
        before = {point: sum(w.point <= self.stream(point) for w in self.writers) for point in self.readers_at}
        return np.array([before[reader.point] for reader in self.readers])

    @cached_property
    def exists(self) -> Mask:
        return np.arange(len(self.writers)) < self.depth[:, None]

    @cached_property
    def serves(self) -> Mask:
        """The writers that each reader is an input of. `logits` serves none."""
        serves = np.zeros_like(self.exists)
        for point, inputs in self.inputs.items():
            writers = self.writers_at[point]
            for reader in inputs:
                units = self.units_for(reader, point, range(len(writers)))
                serves[np.add(units, self.readers_at[reader].start), writers] = True
        return serves

    @cached_property
    def writer_names(self) -> list[str]:
        return ["input", *map(str, self.writers[1:])]

    @cached_property
    def reader_names(self) -> list[str]:
        return [*map(str, self.readers[:-1]), "logits"]

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Every edge, as in `a5.h5->a8.h6<v>`."""
        pairs = zip(self.reader_names, self.depth, strict=True)
        return tuple(f"{writer}->{reader}" for reader, depth in pairs for writer in self.writer_names[:depth])

    @cached_property
    def ends(self) -> Int[np.ndarray, "2 edge"]:
        """The reader and the writer of each edge."""
        return np.stack(self.exists.nonzero())

    @cached_property
    def _index(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    def find(self, edges: object) -> Int[np.ndarray, " n"]:
        """The indices of the named edges, each once. `"edges"` stands for all."""
        found: list[int] = []
        for name in listed(edges):
            if isinstance(name, str) and name == "edges":
                found += range(len(self.names))
                continue
            index = self._index.get(name if name in self._index else edge_name(name)) if isinstance(name, str) else None
            if index is None:
                self.check_keys_and_values(name)
                raise ValueError(
                    f"Unknown edge {name!r:.80} in a model of {self}. An edge runs from input, a head or an MLP to a "
                    f"later head's <q>, <k> or <v>, a later MLP, or logits, "
                    f"as in {self.names[0]!r} or {self.names[-1]!r}.{self._parts_named_in(str(name))}"
                )
            found.append(index)
        return np.array(list(dict.fromkeys(found)), dtype=int)

    def _parts_named_in(self, edge: str) -> str:
        """Where layers differ, a sentence with the readers of the layer at which an edge was meant to end."""
        layer = re.search(r"[0-9]{1,9}", edge.rpartition("->")[2])
        if not self.layout or layer is None:
            return ""
        readers = [str(Site(point)) for point in list(self.readers_at)[:-1] if point.layer == int(layer[0])]
        return f" The kinds of reader in layer {layer[0]} are {', '.join(readers)}." if readers else ""

    def check_keys_and_values(self, name: object) -> None:
        """Raise if a name has a key or a value of a query head that shares them, and say which head serves it."""
        for part in str(name).partition("@")[0].split("+"):
            site = read_site(part.rpartition("->")[2])
            if site and site.point.kind in (Kind.K, Kind.V) and site.point in self._units:
                layer, letter = site.point.layer, site.point.kind.name.lower()
                heads = self._units[Point(layer, Kind.HEAD)]
                check_key_value_head(layer, site.unit, letter, heads, self._units[site.point])

    @cached_property
    def shared(self) -> dict[Site, str]:
        """The readers that serve several heads, each with those heads, as in `a3.h4 to a3.h7`."""
        found = {}
        for reader in (self.serves.sum(1) > 1).nonzero()[0]:
            heads = [self.writers[writer] for writer in self.serves[reader].nonzero()[0]]
            by_layer = [list(some) for _, some in groupby(heads, lambda head: head.point)]
            spans = [f"{some[0]} to {some[-1]}" if len(some) > 1 else str(some[0]) for some in by_layer]
            found[self.readers[reader]] = ", ".join(spans)
        return found

    def served(self, sites: Iterable[Site | None]) -> str:
        """The heads that share any readers among these sites."""
        return ", ".join(dict.fromkeys(self.shared[site] for site in sites if site in self.shared))

    def mask(self, edges: Int[np.ndarray, " n"] | Bool[np.ndarray, " edge"]) -> Mask:
        mask = np.zeros_like(self.exists)
        mask[tuple(self.ends[:, edges])] = True
        return mask

    def starts(self, intact: Intact) -> Bool[np.ndarray, " writer"]:
        """The writers at which a path can start: the embeddings, and those that read intact earlier tokens."""
        kinds = {Kind.RESIDUAL, Kind.EMBEDDING, *(Kind.HEAD, Kind.MIXER) * intact.earlier}
        return np.array([site.point.kind in kinds for site in self.writers])

    def finishes(self, intact: Intact) -> Bool[np.ndarray, " reader"]:
        """The readers at which a path can end: the logits, and those whose input intact later tokens read."""
        kinds = {Kind.RESIDUAL, *ACROSS_TOKENS * intact.later}
        return np.array([site.point.kind in kinds for site in self.readers])

    def downstream(
        self, kept: Mask, writers: Bool[np.ndarray, " writer"], serves: Mask | None = None
    ) -> Bool[np.ndarray, " writer"]:
        """These writers, and all that they reach along kept edges. `serves` replaces the graph's own."""
        reached, serves = writers.copy(), self.serves if serves is None else serves
        for readers in self.readers_at.values():
            reached |= serves[readers][(kept[readers] & reached).any(1)].any(0)
        return reached


def _ranges(sites: list[Site]) -> dict[Point, range]:
    return {site.point: range(index - site.unit, index + 1) for index, site in enumerate(sites)}


def is_edge(name: object) -> bool:
    return isinstance(name, str) and ("->" in name or name == "edges")


def edge_name(name: str) -> str:
    """An edge as results spell it: `L5H5 -> 8.6<v>` is `a5.h5->a8.h6<v>`."""
    ends = [str(read_site(end) or end.strip()) for end in name.split("->")]
    return "->".join("input" if end == "r0" else end for end in ends)
