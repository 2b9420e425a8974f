"""The edge graph: every writer to the residual stream feeds every later reader of it.

Writers are `input`, the heads and the MLPs. Readers are each head's query, key and value inputs, each MLP's
input, and `logits`. With grouped-query attention there is one key and one value reader for each key-value
head, and `a3.h1<k>` is key-value head 1. Anything about edges is a `[reader, writer]` matrix, or a vector
over the entries of that matrix that exist, in row order.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from interventions.core.sites import Kind, Point, Shape, Site, check_key_value_head, listed, read_site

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


@dataclass(frozen=True)
class Graph:
    n_layers: int
    n_heads: int
    n_kv_heads: int
    d_model: int
    mlps: bool
    parallel: bool

    @staticmethod
    def of(shape: Shape) -> "Graph":
        sizes = {name: getattr(shape, name) for name in ("n_layers", "n_heads", "n_kv_heads", "d_model")}
        return Graph.sized(**sizes, mlps=shape.d_mlp > 0, parallel=shape.parallel)

    @staticmethod
    @lru_cache(maxsize=8)
    def sized(**fields: Any) -> "Graph":
        """A shared instance, since its tables take a moment to build."""
        return Graph(**fields)

    def __str__(self) -> str:
        heads = f"{self.n_heads} heads" + (f" ({self.n_kv_heads} key-value)" if self.group > 1 else "")
        blocks = ("parallel" if self.parallel else "sequential") if self.mlps else "attention-only"
        return f"{self.n_layers} {blocks} layers of {heads}, width {self.d_model}"

    @property
    def group(self) -> int:
        """The number of query heads that share a key-value head."""
        return self.n_heads // self.n_kv_heads

    @cached_property
    def writers(self) -> list[Site]:
        """In forward order."""
        return [Site(Point(0, Kind.RESIDUAL)), *self._sites({Kind.HEAD: self.n_heads, Kind.MLP: self.mlps})]

    @cached_property
    def readers(self) -> list[Site]:
        """In forward order."""
        units = {Kind.Q: self.n_heads, Kind.K: self.n_kv_heads, Kind.V: self.n_kv_heads, Kind.MLP_IN: self.mlps}
        return [*self._sites(units), Site(Point(self.n_layers, Kind.RESIDUAL))]

    def _sites(self, units: dict[Kind, int]) -> list[Site]:
        points = [Point(layer, kind) for layer in range(self.n_layers) for kind in units]
        return [Site(point, unit) for point in points for unit in range(units[point.kind])]

    @cached_property
    def writers_at(self) -> dict[Point, range]:
        return _ranges(self.writers)

    @cached_property
    def readers_at(self) -> dict[Point, range]:
        return _ranges(self.readers)

    def stream(self, reader: Point) -> Point:
        """The state of the residual stream that a reader sees."""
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
        for index, ((layer, kind), unit) in enumerate(self.readers[:-1]):
            count = self.group if kind in (Kind.K, Kind.V) else 1
            first = self.writers_at[Point(layer, Kind.MLP if kind is Kind.MLP_IN else Kind.HEAD)][unit * count]
            serves[index, first : first + count] = True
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
                    f"as in {self.names[0]!r} or {self.names[-1]!r}."
                )
            found.append(index)
        return np.array(list(dict.fromkeys(found)), dtype=int)

    def check_keys_and_values(self, name: object) -> None:
        """Raise if a name has a key or a value of a query head that shares them, and say which head serves it."""
        for part in str(name).partition("@")[0].split("+"):
            site = read_site(part.rpartition("->")[2])
            if site and site.point.kind in (Kind.K, Kind.V) and site.point.layer < self.n_layers:
                letter = site.point.kind.name.lower()
                check_key_value_head(site.point.layer, site.unit, letter, self.n_heads, self.n_kv_heads)

    def served(self, sites: Iterable[Site | None]) -> str:
        """The query heads that share any keys or values among these sites, as in `a3.h4 to a3.h7`."""
        spans = []
        for (layer, kind), head in filter(None, sites):
            if kind in (Kind.K, Kind.V):
                spans.append(f"a{layer}.h{head * self.group} to a{layer}.h{(head + 1) * self.group - 1}")
        return ", ".join(dict.fromkeys(spans))

    def mask(self, edges: Int[np.ndarray, " n"] | Bool[np.ndarray, " edge"]) -> Mask:
        mask = np.zeros_like(self.exists)
        mask[tuple(self.ends[:, edges])] = True
        return mask

    def starts(self, intact: Intact) -> Bool[np.ndarray, " writer"]:
        """The writers at which a path can start: the input, and the heads if they attend to intact tokens."""
        starts = np.zeros(len(self.writers), dtype=bool)
        starts[0] = True
        if intact.earlier:
            starts |= [site.point.kind is Kind.HEAD for site in self.writers]
        return starts

    def finishes(self, intact: Intact) -> Bool[np.ndarray, " reader"]:
        """The readers at which a path can end: the logits, and the keys and values if intact tokens read them."""
        finishes = np.zeros(len(self.readers), dtype=bool)
        finishes[-1] = True
        if intact.later:
            finishes |= [site.point.kind in (Kind.K, Kind.V) for site in self.readers]
        return finishes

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
