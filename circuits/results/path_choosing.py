"""Choose a circuit from a ranking of the edges of any `Paths`. Each rule takes and returns edge indices, best first.

`choosing` says what the rules do. It has a `connected` of its own, which always reaches the size for ordinary edges.
"""

import heapq
from bisect import bisect_right

import numpy as np
from jaxtyping import Int

from interventions.paths import Kept, Paths

Edges = Int[np.ndarray, " edge"]


def top(paths: Paths, order: Edges, size: int) -> Edges:
    return order[paths.pruned(paths.mask(order[:size]))[order]]


def greedy(paths: Paths, order: Edges, size: int) -> Edges:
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
    return order[paths.pruned(kept)[order]]


def connected(paths: Paths, order: Edges, size: int) -> Edges:
    """A new node needs up to three edges, so a very small circuit may end one or two short of `size`."""
    taken = bisect_right(range(len(order) + 1), size, key=lambda n: len(top(paths, order, n))) - 1
    kept = paths.mask(top(paths, order, taken))
    while (room := size - kept.sum()) > 0:
        added = order[(paths.attachable(kept) & ~kept)[order]][:room]
        if not len(added) and not 0 < len(added := _new_path(paths, order, kept)) <= room:
            break
        kept[added] = True
    return order[kept[order]]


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


RULES = {"connected": connected, "top": top, "greedy": greedy}
