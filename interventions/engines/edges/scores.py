"""Attribution to position-aware edges.

An ordinary edge has the terms of `kernels.EdgeScorer`, summed over one span. An attention edge from token s to token t
has the exact change in the head's output z_t, times the gradient g_t there. With the pattern A and the source primed:

- A value gives `A_ts g_t . (v'_s - v_s)`.
- A query or a key changes one logit, and so A_ts to A'_ts. It gives `A'_ts g_t . v_s + (1 - A'_ts) r_ts - g_t . z_t`,
  where r_ts is what `g_t . z_t` would be with attention to the other keys alone.

These are then summed over the tokens of two spans.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from interventions.core.sites import Kind, Point
from interventions.core.spans import SpanGraph
from interventions.engines.base import ForwardPass
from interventions.engines.fused.attention import Past, PatternEdit, Scores
from interventions.engines.kernels import EdgeScorer, Gradients, Scorer
from interventions.engines.span_wiring import SpanAttention, SpanWiring
from interventions.tensors.layers import widen

Pairwise = Float[Tensor, "row head query key"]


class SpanScorer(Scorer):
    def __init__(self, wiring: SpanWiring, graph: SpanGraph) -> None:
        super().__init__(wiring.batch)
        engine, self.wiring, self.graph = wiring.wiring.engine, wiring, graph
        self.edges = EdgeScorer(self.batch, engine.structure, engine.scratch, np.arange(len(graph.graph.names)))

    def taps(self, points: Collection[Point]) -> set[Point]:
        return self.edges.taps(points) | {point for point in points if point.kind is Kind.HEAD}

    @torch.no_grad()
    def __call__(
        self, forward: ForwardPass, gradients: Gradients, weights: Tensor, points: Collection[Point]
    ) -> Tensor:
        packed, count = self.batch.packed, len(self.graph.spans)
        in_span = F.one_hot(self.wiring.spans[packed.row, packed.pos], count).T
        by_span = (weights[:, None] * in_span).flatten(0, 1)
        ordinary = self.edges(forward, gradients, by_span, points).unflatten(0, (-1, count))
        attention = weights.new_zeros(len(weights), *self.graph.attention_axes)
        for point in points:
            if point.kind is Kind.HEAD:
                effects = by_span @ self._attention(point.layer, forward, gradients[point]).flatten(1).to(weights)
                attention[:, point.layer] = effects.view(len(weights), count, -1, 3, count).permute(0, 2, 3, 4, 1)
        return torch.cat([ordinary.mT.flatten(1), attention.flatten(1)], 1)

    def _attention(
        self, layer: int, forward: ForwardPass, gradient: Tensor
    ) -> Float[Tensor, "token head qkv key_span"]:
        wiring, packed, point = self.wiring, self.batch.packed, Point(layer, Kind.RESIDUAL)
        unpatched = self.batch.base.at(point, packed) if self.batch.tape is None else forward.value(point)
        streams = torch.stack([unpatched[:, 0], wiring.wiring.streams[point]])
        heads = list(range(self.graph.graph.n_heads))
        scoring = _Scoring(packed, packed, wiring.spans, widen(gradient), len(self.graph.spans), [])
        wiring.attend(layer, heads, wiring.projected(layer, heads, streams[:, :, None]), scoring)
        return scoring.found[0]


@dataclass(frozen=True)
class _Scoring(SpanAttention):
    """Takes the place of attention for the run and its source, and leaves the edges' effects in `found`."""

    gradient: Float[Tensor, "token head d_head"]
    count: int
    found: list[Tensor]

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, past: Past | None, scores: Scores, edit: PatternEdit | None = None
    ) -> Tensor:
        unused, (q, k, v) = torch.zeros_like(q), self.by_row(q, k, v, past)
        products = torch.stack([q[0] @ k[0].mT, q[1] @ k[0].mT, q[0] @ k[1].mT])
        logits, keys = self.logits(products, scores), k.shape[-2]
        worth, moved = F.pad(self.gradient[self.queries.grid].transpose(1, 2) @ v.mT, (0, logits.shape[-1] - keys))
        effects = [*(_of_logit(logits[0], new, worth) for new in logits[1:]), logits[0].softmax(-1) * (moved - worth)]
        by_span = torch.stack(effects, 3)[..., :keys] @ F.one_hot(self.span_of_keys(), self.count)[:, None, None].to(q)
        self.found.append(by_span[self.queries.row, :, self.queries.offset])
        return unused


def _of_logit(logits: Pairwise, changed: Pairwise, worth: Pairwise) -> Pairwise:
    """The change in the pattern's mean of `worth` when each logit alone is changed."""
    pattern, total = logits.softmax(-1), logits.logsumexp(-1, keepdim=True)
    mean = (pattern * worth).sum(-1, keepdim=True)
    # The log of the other keys' sum, and their mean. For the top key these would cancel, so they are taken anew.
    is_top = torch.zeros_like(logits, dtype=torch.bool).scatter(-1, logits.argmax(-1, keepdim=True), True)
    rest = logits.masked_fill(is_top, -torch.inf)
    others = torch.where(is_top, rest.logsumexp(-1, keepdim=True), total + (-pattern).log1p())
    top_mean = (rest.softmax(-1) * worth).sum(-1, keepdim=True)
    of_others = torch.where(is_top, top_mean, (mean - pattern * worth) / (1 - pattern))
    effects = ((changed - others).sigmoid() - (logits - others).sigmoid()) * (worth - of_others)
    return effects.masked_fill(others.isneginf(), 0)  # a lone key has all the attention whatever its logit
