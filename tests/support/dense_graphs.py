"""Random attribution graphs, and their influence, scores and pruning by the definitions, on a dense matrix."""

import numpy as np
import torch

from circuits.results import AttributionGraph
from circuits.results.base import unmeasured

UNIT, ERROR, TOKEN, LOGIT = range(4)


def random_graph(seed=0, tokens=("The", " nurse", " said"), layers=3, width=4, omitted=0.0, word=" she"):
    """Its nodes and edges are in no order, and its weights have a long tail, as real ones do."""
    random, last = np.random.default_rng(seed), len(tokens) - 1
    nodes = [(TOKEN, -1, at, 10 + at) for at in range(len(tokens))]
    for layer, at in np.ndindex(layers, len(tokens)):
        nodes += [(UNIT, layer, at, unit) for unit in range(width)] + [(ERROR, layer, at, -1)]
    nodes += [(LOGIT, layers, last, 7), (LOGIT, layers, last, 8)]
    kind, layer, position, unit = torch.tensor(random.permutation(nodes)).T.contiguous()
    has_inputs = (kind == UNIT) | (kind == LOGIT)
    possible = has_inputs[:, None] & (layer[:, None] > layer) & (position[:, None] >= position)
    pairs = random.permutation(possible.nonzero().numpy())
    target, source = torch.tensor(pairs[: len(pairs) * 2 // 3]).T.contiguous()

    def normal(size):
        return torch.tensor(random.normal(size=size))

    return AttributionGraph(
        **unmeasured("attribution_graph", "toy"),
        prompt="".join(tokens),
        tokens=tuple(tokens),
        basis="features",
        kind=kind,
        layer=layer,
        position=position,
        unit=unit,
        activation=normal(len(kind)).where(has_inputs, torch.nan),
        targets=(word, " he"),
        probability=torch.tensor([0.6, 0.3], dtype=torch.float64),
        source_node=source,
        target_node=target,
        weight=normal(len(source)) ** 3,
        omitted=omitted * normal(len(kind)).abs() * has_inputs,
        effect=normal(len(kind)),
        promoted=torch.tensor([[0, 1]]).where(kind[:, None] == UNIT, -1),
        suppressed=torch.tensor([[2, -1]]).where(kind[:, None] == UNIT, -1),
        words=(word, " her", " he"),
        carried=torch.arange(len(source)).repeat_interleave(2)[::3],
        carrier_layer=layer[target].repeat_interleave(2)[::3] % layers,
        carrier_head=torch.arange(2 * len(source))[::3] % 4,
        carrier_weight=normal(2 * len(source))[::3],
    )


def dense(graph):
    """The matrix with a row for each target, the logits' weights, and the nodes' kinds.

    One more error node, at the end, feeds each node with what the graph omits.
    """
    matrix, kind = np.zeros((len(graph) + 1,) * 2), np.append(graph.kind.numpy(), ERROR)
    matrix[graph.target_node, graph.source_node] = graph.weight
    matrix[:-1, -1] = graph.omitted
    weights = np.zeros(len(kind))
    weights[kind == LOGIT] = graph.probability
    return matrix, weights, kind


def shares(matrix):
    return abs(matrix) / np.maximum(abs(matrix).sum(1, keepdims=True), 1e-10)


def influence(matrix, weights):
    return weights @ np.linalg.inv(np.eye(len(matrix)) - shares(matrix)) - weights


def scores(matrix, weights, kind):
    found = influence(matrix, weights)
    replacement = found[kind == TOKEN].sum() / found[(kind == TOKEN) | (kind == ERROR)].sum()
    return replacement, np.average(1 - shares(matrix)[:, kind == ERROR].sum(1), weights=found + weights)


def leading(values, share):
    """Marks the largest values, taken one by one until they have this share of the sum."""
    total = 0
    for value in sorted(values.ravel(), reverse=True):
        total += value
        if total >= share * values.sum():
            break
    return values >= value


def pruned(matrix, weights, kind, node_share, edge_share):
    """The masks of the nodes and of the edges. The node for what is omitted is no candidate."""
    ends = kind >= TOKEN
    nodes = ends | np.append(leading(influence(matrix, weights)[:-1], node_share), False)
    left = matrix * np.outer(nodes, nodes)
    edges = leading(shares(left) * (influence(left, weights) + weights)[:, None], edge_share) & (left != 0)
    for _ in kind:
        for node in np.flatnonzero(nodes & ~ends):
            if not edges[:, node].any() or (kind[node] == UNIT and not edges[node].any()):
                nodes[node] = edges[node] = edges[:, node] = False
    return nodes, edges
