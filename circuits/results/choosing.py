"""Choose a circuit from a ranking of the edges of any `Paths`. Each rule takes and returns edge indices, best first."""

import heapq
import math
from bisect import bisect_right

import numpy as np
from jaxtyping import Int

from interventions.core.graph import NOTHING_INTACT, Intact
from interventions.core.paths import Kept, Paths
from interventions.spaces import Space

Edges = Int[np.ndarray, " edge"]


def top(paths: Paths, order: Edges, size: int) -> Edges:
    """Take the best `size` edges, and drop those that lie on no path from the input to the logits."""
    return _among(order, paths.pruned(paths.mask(order[:size])))


def greedy(paths: Paths, order: Edges, size: int) -> Edges:
    """Add the best edge into a node of the circuit until there are `size`, and then prune (Hanna et al. 2024)."""
    (tails, heads), kept = paths.edges[:, order], paths.mask(order[:0])
    reached = paths.alive(kept)[1]
    frontier = reached[heads].nonzero()[0].tolist()  # ranks, as a heap
    for _ in range(size):
        if not frontier:
            break
        kept[order[best := heapq.heappop(frontier)]] = True
        if not reached[tails[best]]:
            new = paths.alive(kept)[1] & ~reached
            reached |= new
            for rank in new[heads].nonzero()[0].tolist():
                heapq.heappush(frontier, rank)
    return _among(order, paths.pruned(kept))


def connected(paths: Paths, order: Edges, size: int) -> Edges:
    """Choose `size` edges that all lie on a path from the input to the logits.

    1. Move the edges that connect the strongest ones up the ranking.
    2. Take the longest top of that ranking that prunes to at most `size` edges.
    3. Fill it up with the best edges that attach to it.

    There are fewer only if the graph has no room: an attention head by span, for one, takes three edges.
    """
    queue = _with_best_paths(paths, order, size)
    taken = bisect_right(range(len(queue) + 1), size, key=lambda count: len(top(paths, queue, count))) - 1
    kept = paths.mask(top(paths, queue, taken))
    while (room := size - kept.sum()) > 0:
        added = _among(order, paths.attachable(kept) & ~kept)[:room]
        if not len(added):  # every edge among the circuit's nodes is in, so it needs a new node
            added = _new_path(paths, order, kept)
        grown = kept | paths.mask(added)
        if len(added) > room:
            grown = _trimmed(paths, _among(order, kept), grown, size)
        if not len(added) or grown.sum() > size:
            break
        kept = grown
    return _among(order, kept)


def _with_best_paths(paths: Paths, order: Edges, size: int) -> Edges:
    """The ranking, in which each of the strongest edges is followed by those that connect it.

    An edge's best path is the one whose weakest edge is strongest. The path of the edge of rank r moves up to rank
    r * r / 4, so only about the first 2 * sqrt(size) edges get theirs. The paths of weaker edges would displace
    more than they add, and lower the circuit's faithfulness.
    """
    ranks = order.argsort() + 1.0
    places, strongest = ranks.copy(), order[: 2 * math.isqrt(size) + 2]
    costs = ranks**20  # so steep that a path costs what its weakest edge does, and the others break ties
    for rank, path in enumerate(paths.cheapest_through(strongest, costs), start=1):
        places[path] = np.minimum(places[path], max(rank, rank * rank / 4))
    return np.lexsort([ranks, places])


def _new_path(paths: Paths, order: Edges, kept: Kept) -> Edges:
    """The best edge into the circuit, with the best that feed it in turn. One that ends the path is preferred."""
    (tails, heads), (fed, used), added = paths.edges[:, order], paths.alive(kept), kept.copy()
    ways = used[heads] & ~kept[order]
    while ways.any():
        rank = (ways & fed[tails] if (ways & fed[tails]).any() else ways).argmax()
        added[order[rank]] = True
        if fed[tails[rank]]:
            return np.flatnonzero(added & ~kept)
        before, used = used, paths.alive(added)[1]
        ways = (used & ~before)[heads]
    return order[:0]


def _trimmed(paths: Paths, droppable: Edges, kept: Kept, size: int) -> Kept:
    """Drop the last of the `droppable` edges that no other edge depends on, until only `size` are kept."""
    for edge in droppable[::-1]:
        if kept.sum() == size:
            break
        without = kept & ~paths.mask(edge)
        if paths.pruned(without).sum() == without.sum():
            kept = without
    return kept


def _among(order: Edges, kept: Kept) -> Edges:
    return order[kept[order]]


def best(space: Space, order: Edges, size: int, intact: Intact = NOTHING_INTACT) -> Edges:
    """The first `size` members of any space. Of a whole graph's edges, they are connected."""
    paths = space.paths(intact)
    return order[:size] if paths is None else connected(paths, order, size)


def attachable(space: Space, kept: Kept, intact: Intact = NOTHING_INTACT) -> Kept:
    """The members that could join a circuit on their own."""
    paths = space.paths(intact)
    return ~kept if paths is None else ~kept & paths.attachable(kept)


def is_whole(space: Space, kept: Kept, intact: Intact = NOTHING_INTACT) -> bool:
    """Whether pruning would leave the circuit as it is."""
    paths = space.paths(intact)
    return paths is None or paths.pruned(kept).sum() == kept.sum()


RULES = {"connected": connected, "top": top, "greedy": greedy}
