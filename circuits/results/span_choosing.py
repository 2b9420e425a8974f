"""The rules of `choosing`, for position-aware edges. Each takes and returns edge indices, best first."""

import heapq
from bisect import bisect_right

import numpy as np
from jaxtyping import Int

from interventions.paths import Paths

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
    """This gives fewer than `size` only if every edge that could join the circuit on its own is in it."""
    taken = bisect_right(range(len(order) + 1), size, key=lambda n: len(top(paths, order, n))) - 1
    kept = paths.mask(top(paths, order, taken))
    kept[order[(paths.attachable(kept) & ~kept)[order]][: size - kept.sum()]] = True
    return order[kept[order]]


RULES = {"connected": connected, "top": top, "greedy": greedy}
