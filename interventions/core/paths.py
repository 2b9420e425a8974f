"""Edges as a directed graph without cycles, for questions about paths: which edges lie on one, and random ones."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, dijkstra

from interventions.core.graph import Graph, Intact

Kept = Bool[np.ndarray, " edge"]
Nodes = Bool[np.ndarray, " node"]
START, FINISH = 0, 1


@dataclass(frozen=True, eq=False)
class Paths:
    """Every path runs from the node `START` to the node `FINISH`.

    Attributes:
        edges: The node that each edge leaves, and the one that it enters.
        links: The same for connections that are always there, such as that from an MLP's input to its output.
    """

    nodes: int
    edges: Int[np.ndarray, "2 edge"]
    links: Int[np.ndarray, "2 link"]

    @staticmethod
    @lru_cache(maxsize=8)
    def of(graph: Graph, intact: Intact) -> "Paths":
        writers, readers = np.split(2 + np.arange(len(graph.writers) + len(graph.readers)), [len(graph.writers)])
        reading, served = graph.serves.nonzero()
        links = [
            pairs(START, writers[graph.starts(intact)]),
            pairs(readers[reading], writers[served]),
            pairs(readers[graph.finishes(intact)], FINISH),
        ]
        return Paths(readers[-1] + 1, pairs(writers[graph.ends[1]], readers[graph.ends[0]]), np.hstack(links))

    def alive(self, kept: Kept) -> tuple[Nodes, Nodes]:
        """The nodes that these edges join to the start, and those that they join to the finish."""
        tails, heads = np.hstack([self.links, self.edges[:, kept]])
        return self._reached(START, tails, heads), self._reached(FINISH, heads, tails)

    def _reached(self, first: int, tails: Int[np.ndarray, " n"], heads: Int[np.ndarray, " n"]) -> Nodes:
        matrix = csr_array((np.ones(len(tails)), (tails.astype(np.int32), heads.astype(np.int32))), (self.nodes,) * 2)
        reached = np.zeros(self.nodes, dtype=bool)
        reached[breadth_first_order(matrix, first, return_predecessors=False)] = True
        return reached

    def attachable(self, kept: Kept) -> Kept:
        """The edges, kept or not, that would lie on a path together with the kept ones."""
        fed, used = self.alive(kept)
        return fed[self.edges[0]] & used[self.edges[1]]

    def pruned(self, kept: Kept) -> Kept:
        return kept & self.attachable(kept)

    def cheapest_through(
        self, edges: Int[np.ndarray, " n"], costs: Float[np.ndarray, " edge"]
    ) -> list[Int[np.ndarray, " step"]]:
        """For each of these edges, the edges of the cheapest path that runs through it, or none if no path does."""
        ends = np.hstack([self.edges, self.links]).astype(np.int32)
        costs = np.append(costs, np.zeros(self.links.shape[1]))  # SciPy takes a stored 0 as a connection that is free
        # A sparse matrix would add up several connections between the same two nodes, so keep only the cheapest.
        by_cost = costs.argsort(kind="stable")
        keys, first = np.unique(np.ravel_multi_index(ends[:, by_cost], (self.nodes,) * 2), return_index=True)
        ways = by_cost[first]
        matrix = csr_array((costs[ways], tuple(ends[:, ways])), (self.nodes,) * 2)
        before = dijkstra(matrix, indices=START, return_predecessors=True)[1]
        after = dijkstra(matrix.T, indices=FINISH, return_predecessors=True)[1]

        found = []
        for edge, (tail, head) in zip(edges, self.edges[:, edges].T, strict=True):
            back, onward = _followed(before, tail), _followed(after, head)
            if back[-1] != START or onward[-1] != FINISH:
                found.append(edges[:0])
                continue
            steps = np.array([back[1:] + onward[:-1], back[:-1] + onward[1:]])
            taken = ways[keys.searchsorted(np.ravel_multi_index(steps, (self.nodes,) * 2))]
            found.append(np.append(edge, taken[taken < self.edges.shape[1]]))
        return found

    def mask(self, edges: Int[np.ndarray, " n"]) -> Kept:
        kept = np.zeros(self.edges.shape[1], dtype=bool)
        kept[edges] = True
        return kept


class Walks:
    """Random paths along the `allowed` edges. Each step takes any of the ways on with the same chance."""

    def __init__(self, paths: Paths, allowed: Kept) -> None:
        self.paths, self.allowed = paths, paths.pruned(allowed)

    @cached_property
    def _ways(self) -> tuple[Int[np.ndarray, " node+1"], Int[np.ndarray, " way"], Int[np.ndarray, " way"]]:
        """Where each node's ways on begin, the node that each way leads to, and its edge, or -1 for a link."""
        paths = self.paths
        links = paths.links[:, paths.alive(self.allowed)[1][paths.links[1]]]
        tails, heads = np.hstack([links, paths.edges[:, self.allowed]])
        edges, order = np.append(np.full(links.shape[1], -1), self.allowed.nonzero()), tails.argsort(kind="stable")
        return tails[order].searchsorted(np.arange(paths.nodes + 1)), heads[order], edges[order]

    def draw(self, count: int, rng: np.random.Generator) -> Int[np.ndarray, "walk step"]:
        """The edges of so many walks, among which -1 stands for none."""
        (firsts, heads, edges), at, steps = self._ways, np.full(count, START), []
        while (going := at != FINISH).any():
            ways = rng.integers(firsts[at[going]], firsts[at[going] + 1])
            steps.append(np.full(count, -1))
            steps[-1][going], at[going] = edges[ways], heads[ways]
        return np.column_stack(steps)

    def united(self, size: int, rng: np.random.Generator) -> Int[np.ndarray, " edge"]:
        """The union of as many walks as it takes to have at least `size` edges, or else all that are allowed."""
        if size >= self.allowed.sum():
            return self.allowed.nonzero()[0]
        found: set[int] = set()
        while len(found) < size:
            for walk in self.draw(size, rng):
                if len(found) < size:
                    found.update(walk[walk >= 0].tolist())
        return np.array(sorted(found), dtype=int)


def _followed(following: Int[np.ndarray, " node"], node: int) -> list[int]:
    """This node, the one that follows it, and so on. A negative entry says that none follows."""
    nodes = [node]
    while following[nodes[-1]] >= 0:
        nodes.append(following[nodes[-1]])
    return nodes


def pairs(tails: Int[np.ndarray, "..."] | int, heads: Int[np.ndarray, "..."] | int) -> Int[np.ndarray, "2 n"]:
    """Connections between nodes, which are broadcast against each other."""
    return np.stack(np.broadcast_arrays(tails, heads)).reshape(2, -1)
