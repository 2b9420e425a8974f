"""Influence, pruning and the two scores of an attribution graph (Ameisen et al. 2025, "Circuit Tracing").

Let N[t, s] be the absolute weight of the edge from s to t, as a share of all that t receives. Let w hold the logits'
probabilities. Influence is I = w (N + N² + ...), which has no sign. Every edge leads to a higher layer, so one sweep
from the top layer down gives that sum. The cost is a sort of the edges, and no matrix is ever built.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

UNIT, ERROR, TOKEN, LOGIT = range(4)  # the kinds of node. A unit is a neuron or a transcoder's feature
NODE_SHARE, EDGE_SHARE = 0.8, 0.98  # the paper's thresholds of pruning
_FLOOR = 1e-10  # of the sum of a node's inputs
_TINY = 1e-300  # the floor of a sum of influences, which is as small as an unlikely target's probability

NodeMask = Bool[Tensor, " node"]
EdgeMask = Bool[Tensor, " edge"]


@dataclass(frozen=True, eq=False)
class Flow:
    """How the logits' probability flows back along the edges, to the tokens and the errors.

    Attributes:
        start: A logit's probability, and 0 for the other nodes.
        strength: The absolute weight of each edge.
        omitted: The summed strength of each node's inputs that are not among the edges. It counts as error.
    """

    kind: Int[Tensor, " node"]
    layer: Int[Tensor, " node"]
    start: Float[Tensor, " node"]
    source: Int[Tensor, " edge"]
    target: Int[Tensor, " edge"]
    strength: Float[Tensor, " edge"]
    omitted: Float[Tensor, " node"]

    @cached_property
    def _inputs(self) -> Float[Tensor, " node"]:
        return self.omitted.index_add(0, self.target, self.strength)

    @cached_property
    def received(self) -> Float[Tensor, " node"]:
        return self._inputs.clamp(min=_FLOOR)

    @cached_property
    def through_nodes(self) -> Float[Tensor, " node"]:
        """Each node's influence, or for a logit its probability: I + w."""
        share = self.strength / self.received[self.target]
        layers, order = self.layer[self.target].sort(descending=True, stable=True)
        _, counts = layers.unique_consecutive(return_counts=True)
        through = self.start.clone()
        for edges in order.split(counts.tolist()):
            through.index_add_(0, self.source[edges], share[edges] * through[self.target[edges]])
        return through

    @cached_property
    def through_edges(self) -> Float[Tensor, " edge"]:
        """The influence that passes along each edge."""
        return self.strength * (self.through_nodes / self.received)[self.target]

    @cached_property
    def influence(self) -> Float[Tensor, " node"]:
        return self.through_nodes - self.start

    @property
    def _lost(self) -> Tensor:
        """The influence of all the omitted inputs together."""
        return (self.through_nodes * self.omitted / self.received).sum()

    @property
    def _unexplained(self) -> Tensor:
        return self.through_nodes[self.kind == ERROR].sum() + self._lost

    @property
    def replacement(self) -> float:
        explained = self.through_nodes[self.kind == TOKEN].sum()
        return float(explained / (explained + self._unexplained).clamp(min=_TINY))

    @property
    def completeness(self) -> float:
        """The omitted inputs are in the total, as the error nodes that they stand for would be."""
        return float(1 - self._unexplained / (self.through_nodes.sum() + self._lost).clamp(min=_TINY))

    def between(self, nodes: NodeMask) -> EdgeMask:
        return nodes.index_select(0, self.source) & nodes.index_select(0, self.target)

    def only(self, edges: EdgeMask) -> "Flow":
        """The flow in which all other edges are omitted, and so count as error."""
        (kept,) = edges.nonzero(as_tuple=True)
        source, target, strength = self.source[kept], self.target[kept], self.strength[kept]
        omitted = self._inputs.index_add(0, target, strength, alpha=-1).clamp(min=0)
        return replace(self, source=source, target=target, strength=strength, omitted=omitted)

    def pruned(self, least: float, edge_share: float) -> tuple[NodeMask, EdgeMask]:
        """The nodes with at least this influence, and the edges that carry `edge_share` of what flows between them."""
        ends = (self.kind == TOKEN) | (self.kind == LOGIT)
        nodes = ends | (self.influence >= least)
        candidates = self.between(nodes)

        # Edges are ranked as if the removed nodes had never been there.
        among = replace(self.only(candidates), omitted=torch.zeros_like(self.omitted))
        strong = among.through_edges >= threshold(among.through_edges, edge_share)

        while True:
            kept = strong & among.between(nodes)
            has_output = torch.bincount(among.source[kept], minlength=len(nodes)) > 0
            has_input = torch.bincount(among.target[kept], minlength=len(nodes)) > 0
            connected = ends | (has_output & (has_input | (self.kind == ERROR)))
            if torch.equal(connected, nodes):
                return nodes, candidates.masked_scatter(candidates, kept)
            nodes = connected

    def influence_of_rank(self, size: int) -> float:
        """The influence of the last among the `size` most influential units."""
        units = self.influence[self.kind == UNIT]
        return float(units.topk(min(size, len(units))).values[-1]) if len(units) else 0.0


def threshold(values: Float[Tensor, " value"], share: float) -> float:
    """The smallest among the fewest largest values that make up `share` of their sum."""
    if share == 1 or not len(values):  # rounding must not remove anything from the whole
        return 0.0
    ranked = values.sort(descending=True).values
    sums = ranked.cumsum(0)
    return float(ranked[torch.searchsorted(sums, share * sums[-1])])
