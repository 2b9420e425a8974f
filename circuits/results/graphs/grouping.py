"""Supernodes: groups of neurons or features that play one part in a graph.

Ameisen et al. 2025 group nodes by hand. Here, two nodes at one position are as similar as the mean of two cosines:
that of their inputs' signed weights, and that of their outputs'. Groups are then merged, the most similar first,
while the mean similarity between their members reaches a threshold. That is clustering by average linkage.

Each position takes memory in the square of its number of nodes.
"""

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform


def similar_nodes(
    weights: sparse.csr_array,
    members: Int[np.ndarray, " member"],
    positions: Int[np.ndarray, " member"],
    similarity: float,
) -> list[Int[np.ndarray, " member"]]:
    """The groups of two or more among these members. `weights` has a row for each target."""
    by_source, groups = weights.T.tocsr(), []
    for position in np.unique(positions):
        nodes = members[positions == position]
        if len(nodes) < 2:
            continue
        distances = 1 - (_cosines(weights[nodes]) + _cosines(by_source[nodes])) / 2
        tree = linkage(squareform(distances.clip(min=0), checks=False), "average")
        numbers = fcluster(tree, 1 - similarity, "distance")
        groups += [nodes[numbers == number] for number in np.flatnonzero(np.bincount(numbers) > 1)]
    return groups


def _cosines(rows: sparse.csr_array) -> Float[np.ndarray, "row row"]:
    """A row without edges is like no other."""
    products = (rows @ rows.T).toarray()
    lengths = np.sqrt(products.diagonal()).clip(min=1e-30)
    return products / lengths / lengths[:, None]
