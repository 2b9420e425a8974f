"""Choose a circuit from a ranking of all edges. Each rule takes and returns edge indices, best first.

A circuit that acts at only some positions leaves the other tokens `intact`, and its paths may pass through those.
"""

from bisect import bisect_right

import numpy as np
from jaxtyping import Bool, Int

from circuits.results import path_choosing
from interventions.graph import NOTHING_INTACT, Graph, Intact, Mask
from interventions.paths import Paths
from interventions.spaces import Space, SpanEdges

Edges = Int[np.ndarray, " edge"]


def top(graph: Graph, order: Edges, size: int, intact: Intact = NOTHING_INTACT) -> Edges:
    """Take the best `size` edges, and drop those that lie on no path from the input to the logits."""
    return path_choosing.top(Paths.of(graph, intact), order, size)


def greedy(graph: Graph, order: Edges, size: int, intact: Intact = NOTHING_INTACT) -> Edges:
    """Add the best edge into a node of the circuit until there are `size`, and then prune (Hanna et al. 2024)."""
    return path_choosing.greedy(Paths.of(graph, intact), order, size)


def connected(graph: Graph, order: Edges, size: int, intact: Intact = NOTHING_INTACT) -> Edges:
    """Take the longest top that prunes to at most `size` edges, and fill it up with the best that attach to it."""
    taken = bisect_right(range(len(order) + 1), size, key=lambda n: len(top(graph, order, n, intact))) - 1
    kept = graph.mask(top(graph, order, taken, intact))
    readers, writers = graph.ends[:, order]
    while (room := size - int(kept.sum())) > 0:
        live, reading = _alive(graph, kept, intact)
        fed, used, free = live[writers], reading[readers], ~kept[readers, writers]
        added = order[fed & used & free][:room]
        if not len(added):  # every edge among the live nodes is in, so a new node comes with an edge each way
            out = (used & free & (writers > 0)).argmax()
            into = (fed & graph.serves[readers, writers[out]]).argmax()
            added = order[[out, into]]
            if room == 1:  # make way, by dropping the worst edge that nothing else depends on
                spare = [e for e in _among(graph, order, kept)[::-1] if _is_spare(graph, kept, e, intact)]
                kept &= ~graph.mask(np.array(spare[:1]))
                return _among(graph, order, kept | graph.mask(added))
        kept |= graph.mask(added)
    return _among(graph, order, kept)


def best(space: Space, order: Edges, size: int, intact: Intact = NOTHING_INTACT) -> Edges:
    """The first `size` members of any space. Of a whole graph's edges, they are connected."""
    if isinstance(space, SpanEdges):
        return path_choosing.connected(space.paths(intact), order, size)
    return connected(space.graph, order, size, intact) if space.over == ("edges",) else order[:size]


def attachable(
    space: Space, kept: Bool[np.ndarray, " member"], intact: Intact = NOTHING_INTACT
) -> Bool[np.ndarray, " member"]:
    """The members that could join a circuit on their own."""
    paths = space.paths(intact)
    return ~kept if paths is None else ~kept & paths.attachable(kept)


def is_whole(space: Space, kept: Bool[np.ndarray, " member"], intact: Intact = NOTHING_INTACT) -> bool:
    """Whether pruning would leave the circuit as it is."""
    paths = space.paths(intact)
    return paths is None or paths.pruned(kept).sum() == kept.sum()


def _alive(graph: Graph, kept: Mask, intact: Intact) -> tuple[Bool[np.ndarray, " writer"], Bool[np.ndarray, " reader"]]:
    """The writers and the readers of a pruned circuit."""
    writing = kept.any(0)
    reading = (graph.serves & writing).any(1)
    return writing | graph.starts(intact), reading | graph.finishes(intact)


def _is_spare(graph: Graph, kept: Mask, edge: int, intact: Intact) -> bool:
    return bool(graph.pruned(kept & ~graph.mask(np.array([edge])), intact).sum() == kept.sum() - 1)


def _among(graph: Graph, order: Edges, kept: Mask) -> Edges:
    return order[kept[graph.exists][order]]


RULES = {"connected": connected, "top": top, "greedy": greedy}
