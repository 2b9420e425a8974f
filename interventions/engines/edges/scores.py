"""Attribution patching for edges: the change in a writer's output, times the gradient at its reader's input.

In a post-norm model that change first goes through the Jacobian of each norm on its way. Taking the writers forwards
is cheaper than taking the readers' gradients back, since there are fewer of them.

A position-aware edge has the same terms, summed over one span. An attention edge from token s to token t has the
exact change in the head's output z_t, times the gradient g_t there. With the pattern A and the source primed:

- A value gives `A_ts g_t . (v'_s - v_s)`.
- A query or a key changes one logit, and so A_ts to A'_ts. It gives `A'_ts g_t . v_s + (1 - A'_ts) r_ts - g_t . z_t`,
  where r_ts is what `g_t . z_t` would be with attention to the other keys alone.

These are then summed over the tokens of two spans.
"""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from interventions.core.gates import CachedBatch
from interventions.core.sites import PROJECTIONS, Kind, Point
from interventions.core.spans import SpanGraph
from interventions.engines.base import ForwardPass
from interventions.engines.edges.dense import ByRow, DenseWiring, Projected, SpanAttention
from interventions.engines.edges.nodes import ALL
from interventions.engines.fused.step import Past, PatternEdit, Scores
from interventions.engines.kernels import Gradients, Scorer
from interventions.model.stream import Stream
from interventions.tensors.devices import upload
from interventions.tensors.layers import Scratch, widen

Pairwise = Float[Tensor, "row head query key"]

# On a CPU, edges are scored for so many tokens at a time. All writers' outputs for them then take little memory, which
# matters because fresh memory is slow to map.
_CPU_TOKENS = 128
# Neighbouring layers are contracted together until they have this many readers. With fewer, reading the writers'
# outputs from memory takes longer than the arithmetic.
_READERS = 60


class EdgeScorer(Scorer):
    """One contraction for every few layers, `token writer d, token reader d -> token writer reader`."""

    def __init__(self, batch: CachedBatch, stream: Stream, scratch: Scratch, edges: Int[np.ndarray, " member"]) -> None:
        super().__init__(batch)
        self.stream, self.graph, self.scratch, self.edges = stream, stream.graph, scratch, edges

    def _readers(self, points: Collection[Point]) -> list[Point]:
        """The points of the readers that read one of `points`."""
        return [point for point in self.graph.readers_at if self.graph.stream(point) >= min(points)]

    def taps(self, points: Collection[Point]) -> set[Point]:
        readers = self._readers(points)
        streams = {Point(point.layer, Kind.RESIDUAL) for point in readers}
        return {*readers, *streams, *self.stream.chain.points(min(points).layer)}

    def __call__(
        self, forward: ForwardPass, gradients: Gradients, weights: Tensor, points: Collection[Point]
    ) -> Tensor:
        graph = self.graph
        written = [point for point in graph.writers_at if min(points) <= point <= max(points)]
        low, high = graph.writers_at[written[0]].start, graph.writers_at[written[-1]].stop
        readers = self._readers(points)
        together = -(-_READERS * graph.n_layers // len(graph.readers))
        chain = self.stream.chain
        sums = chain.sums(forward.value, [point for point in chain.norms if point >= written[0]])
        groups = [list(found) for _, found in groupby(readers, lambda point: point.layer // (1 if sums else together))]
        rows = [range(graph.readers_at[found[0]].start, graph.readers_at[found[-1]].stop) for found in groups]
        streams = {layer: forward.value(Point(layer, Kind.RESIDUAL))[:, 0] for layer in {p.layer for p in readers}}
        blocks = [weights.new_zeros(len(weights), min(high, graph.depth[each[-1]]) - low, len(each)) for each in rows]
        count = len(self.batch.packed)
        pieces = -(-count // _CPU_TOKENS) if weights.device.type == "cpu" else 1
        for piece in range(pieces):
            tokens = slice(piece * count // pieces, (piece + 1) * count // pieces)
            shifts, own = self._shifts(written, tokens), weights[:, tokens]
            waiting = {norm: whole[tokens] for norm, whole in sums.items()}
            for group, block in zip(groups, blocks, strict=True):
                pulled = self._pulled(group, gradients, streams, tokens, forward.frozen_norms)
                if waiting:
                    self._meet(shifts, low, pulled, group, waiting, forward.frozen_norms)
                effects = torch.bmm(shifts[: block.shape[1]].transpose(0, 1), pulled.permute(1, 2, 0))
                block.flatten(1).addmm_(own, effects.flatten(1).to(weights))

        # Find each edge among the blocks' entries. Those that were not scored take a last entry, which is zero.
        entries = torch.cat([*(block.flatten(1) for block in blocks), weights.new_zeros(len(weights), 1)], 1)
        places, first = np.full(graph.exists.shape, entries.shape[1] - 1), 0
        for each, block in zip(rows, blocks, strict=True):
            writers, count = block.shape[1], block.shape[1:].numel()
            places[each, low : low + writers] = first + np.arange(count).reshape(writers, len(each)).T
            first += count
        return entries.index_select(1, upload(places[graph.exists][self.edges], entries.device))

    def _meet(
        self,
        shifts: Float[Tensor, "writer token d_model"],
        low: int,
        pulled: Float[Tensor, "reader token d_model"],
        group: list[Point],
        waiting: dict[Point, Float[Tensor, "token d_model"]],
        frozen: bool,
    ) -> None:
        """Bring the shifts of the writers from `low` on, and the gradients of a layer's readers, to that layer's start.

        `waiting` has the inputs of the stream's norms that the shifts have yet to pass. It loses those that they do.
        """
        graph, chain, first = self.graph, self.stream.chain, self.graph.readers_at[group[0]].start
        reaching = {norm: graph.writers_at[norm].stop - low for norm in waiting if norm.layer < group[0].layer}
        chain.push(shifts, reaching, {norm: waiting.pop(norm) for norm in reaching}, frozen)
        for point in group:  # an MLP reads after the norm that follows its own layer's attention
            readers = graph.readers_at[point]
            for norm in waiting.keys() & self.stream.norms_before(point):
                chain.norms[norm].pull_back(pulled[readers.start - first : readers.stop - first], waiting[norm], frozen)

    def _shifts(self, points: list[Point], tokens: slice) -> Float[Tensor, "writer token d_model"]:
        """For the writers at these points, their outputs in the source less those in the unpatched run."""
        batch, writers = self.batch, self.graph.writers_at
        row, pos = batch.packed.row[tokens], batch.packed.pos[tokens]
        low, high = writers[points[0]].start, writers[points[-1]].stop
        shifts = self.scratch("shifts", widen(self.stream.like), high - low, len(row), self.graph.d_model)
        own, theirs = batch.base.index[row, pos], batch.source.index[row, pos]
        for point, out in zip(points, shifts.split([len(writers[point]) for point in points]), strict=True):
            base, source = batch.base.values[point], widen(batch.source.values[point].index_select(0, theirs))
            # A taped run holds just the packed tokens, in their order.
            base = widen(base.index_select(0, own) if batch.tape is None else _some(base, tokens))
            self.stream.writers[point].moved(base, source - base, out=out)
        return shifts

    def _pulled(
        self,
        points: list[Point],
        gradients: Gradients,
        streams: dict[int, Float[Tensor, "token d_model"]],
        tokens: slice,
        frozen_norms: bool,
    ) -> Float[Tensor, "reader token d_model"]:
        """For the readers at these points, the gradient at each one's own copy of its layer's stream."""
        readers = self.graph.readers_at
        low, high = readers[points[0]].start, readers[points[-1]].stop
        pulled = self.scratch(
            "readers", widen(self.stream.like), high - low, tokens.stop - tokens.start, self.graph.d_model
        )
        for point, out in zip(points, pulled.split([len(readers[point]) for point in points]), strict=True):
            if point.kind in PROJECTIONS:
                self.stream.projection(point).pull_back(_some(gradients[point], tokens), out)
            else:
                out.copy_(_some(gradients[point], tokens).transpose(0, 1))
        for layer, found in groupby(
            (point for point in points if point.kind in PROJECTIONS), lambda point: point.layer
        ):
            own = list(found)  # they are neighbours, and read through the same norm
            normed = pulled[readers[own[0]].start - low : readers[own[-1]].stop - low]
            self.stream.projection(own[0]).norm.pull_back(normed, _some(streams[layer], tokens), frozen_norms)
        return pulled


def _some(x: Float[Tensor, "token ..."], tokens: slice) -> Float[Tensor, "some ..."]:
    return x if tokens == slice(0, len(x)) else x[tokens]


class SpanScorer(Scorer):
    def __init__(self, wiring: DenseWiring, graph: SpanGraph) -> None:
        super().__init__(wiring.nodes.batch)
        engine, self.wiring, self.graph = wiring.engine, wiring, graph
        self.edges = EdgeScorer(self.batch, engine.stream, engine.scratch, np.arange(len(graph.graph.names)))

    def taps(self, points: Collection[Point]) -> set[Point]:
        return self.edges.taps(points) | {point for point in points if point.kind is Kind.HEAD}

    @torch.no_grad()
    def __call__(
        self, forward: ForwardPass, gradients: Gradients, weights: Tensor, points: Collection[Point]
    ) -> Tensor:
        count = len(self.graph.spans)
        in_span = F.one_hot(self.wiring.span_of_packed, count).T
        by_span = (weights[:, None] * in_span).flatten(0, 1)
        ordinary = self.edges(forward, gradients, by_span, points).unflatten(0, (-1, count))
        attention = weights.new_zeros(len(weights), *self.graph.attention_axes)
        for point in points:
            if point.kind is Kind.HEAD:
                effects = by_span @ self._attention(point, forward, gradients[point]).flatten(1).to(weights)
                heads = self.graph.graph.heads_at(point)
                attention[:, heads] = effects.view(len(weights), count, -1, 3, count).permute(0, 2, 3, 4, 1)
        return torch.cat([ordinary.mT.flatten(1), attention.flatten(1)], 1)

    def _attention(
        self, point: Point, forward: ForwardPass, gradient: Tensor
    ) -> Float[Tensor, "token head qkv key_span"]:
        wiring, graph, packed = self.wiring, self.wiring.graph, self.batch.packed
        projected: Projected = {}
        for at in graph.inputs[point]:
            entry = Point(at.layer, Kind.RESIDUAL)
            unpatched = self.batch.base.at(entry, packed) if self.batch.tape is None else forward.value(entry)
            group = {at: list(range(len(graph.readers_at[at])))}
            projected |= wiring.projected(group, unpatched[None, None, :, 0], ALL, with_source=True)
        heads, scoring = list(range(len(graph.writers_at[point]))), _Scoring(packed, packed, wiring.spans, [])
        # A gate or a norm may lie between attention and the heads' outputs, so the gradient is taken back through it.
        with torch.enable_grad():
            outputs = wiring.nodes.attend(point.layer, heads, wiring.given(point, heads, projected), scoring)[0]
            ((z, q, k, v, scores),) = scoring.found
            (gradient,) = torch.autograd.grad(outputs, z, gradient.to(outputs))
        return scoring.on(q.device).effects(q, k, v, scores, widen(gradient[0]), len(self.graph.spans))


@dataclass(frozen=True)
class _Scoring(SpanAttention):
    """Attention for the run and its source, which leaves in `found` its output and what it was given, by row."""

    found: list[tuple[Tensor, ByRow, ByRow, ByRow, Scores]]

    @torch.no_grad()
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, past: Past | None, scores: Scores, edit: PatternEdit | None = None
    ) -> Tensor:
        z = super().__call__(q, k, v, past, scores).clone().requires_grad_()
        self.found.append((z, *self.by_row(q, k, v, past), scores))
        return z

    def effects(
        self, q: ByRow, k: ByRow, v: ByRow, scores: Scores, gradient: Float[Tensor, "token head d_head"], count: int
    ) -> Float[Tensor, "token head qkv key_span"]:
        products = torch.stack([q[0] @ k[0].mT, q[1] @ k[0].mT, q[0] @ k[1].mT])
        logits, keys = self.logits(products, scores), k.shape[-2]
        worth, moved = F.pad(gradient[self.queries.grid].transpose(1, 2) @ v.mT, (0, logits.shape[-1] - keys))
        effects = [*(_of_logit(logits[0], new, worth) for new in logits[1:]), logits[0].softmax(-1) * (moved - worth)]
        by_span = torch.stack(effects, 3)[..., :keys] @ F.one_hot(self.span_of_keys(), count)[:, None, None].to(q)
        return by_span[self.queries.row, :, self.queries.offset]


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
