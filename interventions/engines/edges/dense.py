"""Run the edge graph with a few large operations for each layer, under weights `keep[variant, span, reader, writer]`.

If many edges have some weight, or on a GPU, handling each writer alone costs more than it saves. Here one matrix
product gives the inputs of all the readers in a layer. With several spans, each token has a product of its own, with
its span's weights. Which nodes are computed follows from the support alone, so with a fixed support every step has
the same shapes and none looks at a value.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interventions.core.gates import Readout
from interventions.core.graph import ACROSS_TOKENS
from interventions.core.sites import Kind, Point
from interventions.engines.edges.nodes import ALL, READS, GraphNodes, Leg
from interventions.engines.fused.step import Attention, Past, PatternEdit, Scores
from interventions.tensors.devices import picked, upload
from interventions.tensors.layers import capped, widen

Flat = Float[Tensor, "n variant*token*d_model"]  # a row for each of some readers or writers
Inputs = Float[Tensor, "reader variant token d_model"]
Weights = Float[Tensor, "*variant_and_span reader writer"]
Group = dict[Point, list[int]]  # readers that see the same stream, as the units at each point
Projected = dict[Point, tuple[list[int], Tensor]]  # some units of each point, and what `OwnLayers.heads` takes of them
ByRow = Float[Tensor, "variant row head token d_head"]

_CPU_NUMBERS = 2**20  # in the inputs of a group of readers that go through a post-norm model's norms together


class DenseWiring:
    """`spans` has the span of each token. Without it, all tokens are one span."""

    def __init__(self, nodes: GraphNodes, readout: Readout, spans: Int[np.ndarray, "row pos"] | None = None) -> None:
        self.nodes, self.readout, self.engine, self.graph = nodes, readout, nodes.engine, nodes.graph
        if spans is not None:
            batch, device = nodes.batch, nodes.engine.device
            self._span_of_packed = spans[batch.rows.filled & (batch.rows.positions >= batch.start[:, None])]
            self.spans, self.span_of_packed = upload(spans, device), upload(self._span_of_packed, device)

    def run(
        self,
        keep: Float[Tensor, "variant span reader writer"],
        support: Bool[np.ndarray, "span reader writer"],
        attention: Float[Tensor, "variant head qkv key_span query_span"] | None = None,
    ) -> Float[Tensor, "variant ..."]:
        """The readout. Only edges in `support` may have a weight. Without `attention`, attention edges are all kept."""
        nodes, graph, variants = self.nodes, self.graph, len(keep)
        need = nodes.needs(support.any(0))
        need[0] = ALL
        groups = self._groups(need)
        *weights, into_logits = self._weights(keep, list(groups.values()), need)

        embedding = nodes.unpatched(0).flatten(1)
        written = [embedding if variants == 1 else embedding.repeat(1, variants)]  # the needed writers' differences
        projected: Projected = {}  # later layers may reuse keys and values
        for (point, group), own in zip(groups.items(), weights, strict=True):
            inputs, writers = self._inputs(next(iter(group)), own, written, need), graph.writers_at[point]
            most = int(need[writers].max())
            if point.kind is not Kind.HEAD:
                written.append(self._node(point, inputs, variants, most, np.asarray(support[:, :, writers[0]].any(1))))
                continue
            inputs = inputs.view(len(inputs), variants, -1, graph.d_model)
            projected |= self.projected(group, inputs, most, with_source=attention is not None)
            if heads := need[writers].nonzero()[0].tolist():
                gates = None if attention is None else attention[:, graph.heads_at(point)]
                written.append(self._heads(point, heads, projected, most, gates))
        final = self._inputs(self.engine.shape.final, into_logits, written, need).view(variants, -1, graph.d_model)
        return self.engine.read(nodes.narrowed(final, READS), self.readout, nodes.batch)

    def _groups(self, need: Int[np.ndarray, " writer"]) -> dict[Point, Group]:
        """The readers that serve a needed writer, by the point of their own layer's writers, in forward order."""
        graph, groups = self.graph, dict[Point, Group]()
        for point, inputs in graph.inputs.items():
            for at in inputs:
                units = (graph.serves[graph.readers_at[at]] * need).any(1).nonzero()[0].tolist()
                if units and at.layer == point.layer:
                    groups.setdefault(point, {})[at] = units
        return groups

    def _weights(
        self, keep: Float[Tensor, "variant span reader writer"], groups: list[Group], need: Int[np.ndarray, " writer"]
    ) -> list[Weights]:
        """For each group and then the logits, the block of `keep` with its readers and the needed writers before them.

        They are gathered at once, since the gradient of each separate gathering would be as large as `keep`. With one
        variant and one span, they are plain matrices.
        """
        graph, device, needed = self.graph, self.engine.device, need.nonzero()[0]
        readers = [[graph.readers_at[point][unit] for point in group for unit in group[point]] for group in groups]
        blocks = [
            np.add.outer(np.multiply(rows, len(graph.writers)), needed[needed < graph.depth[rows[0]]])
            for rows in [*readers, [len(graph.readers) - 1]]
        ]
        entries = upload(np.concatenate([block.flatten() for block in blocks]), device)
        leading = () if keep.shape[:2] == (1, 1) else keep.shape[:2]
        gathered = upload(keep, device, self.engine.dtype).reshape(*leading, -1).index_select(-1, entries)
        pieces = gathered.split([block.size for block in blocks], -1)
        return [piece.unflatten(-1, block.shape) for piece, block in zip(pieces, blocks, strict=True)]

    def _inputs(self, reader: Point, weights: Weights, written: list[Flat], need: Int[np.ndarray, " writer"]) -> Flat:
        """The inputs of a group of readers. The blocks of `written` that lie on one leg of their way become one."""
        nodes, legs = self.nodes, self.nodes.legs(reader)
        sizes = [int(np.count_nonzero(need[leg.writers])) for leg in legs]
        for index, size in enumerate(filter(None, sizes)):
            count = list(accumulate(map(len, written[index:]))).index(size) + 1  # a parallel MLP leaves out some heads
            if count > 1:
                written[index : index + count] = [torch.cat(written[index : index + count])]
        written = written[: np.count_nonzero(sizes)]
        inputs = self._in_pieces(legs, weights.split(sizes, -1), written)
        if nodes.where is not None:  # at tokens outside the positions every edge is kept
            whole = self._in_pieces(legs, weights.new_ones(1, sum(sizes)).split(sizes, -1), written)
            inputs = torch.where(nodes.where[:, None], inputs, whole)
        return inputs.flatten(1)

    def _in_pieces(self, legs: list[Leg], weights: Sequence[Weights], written: list[Flat]) -> Inputs:
        """`_along`. On a CPU, a few tokens at a time go through a chain of norms, so that they stay in its cache."""
        recomputed, (count, d_model) = self.nodes.stream.chain.recomputed, legs[0].added.shape
        size = max(1, _CPU_NUMBERS * count // (weights[0].shape[-2] * written[0].shape[1]))
        is_compiled = self.nodes.batch.span is not None
        if len(legs) == 1 or size >= count or self.engine.device.type != "cpu" or is_compiled:
            return recomputed(partial(self._along, legs, slice(None)), weights, written)
        by_block = [block.view(len(block), -1, count, d_model).split(size, 2) for block in written]
        pieces = []
        for first, *blocks in zip(range(0, count, size), *by_block, strict=True):
            tokens = slice(first, first + size)
            some = [leg._replace(added=leg.added[tokens]) for leg in legs]
            pieces.append(recomputed(partial(self._along, some, tokens), weights, [x.flatten(1) for x in blocks]))
        return torch.cat(pieces, 2)

    def _along(self, legs: list[Leg], tokens: slice, weights: Sequence[Weights], written: Sequence[Flat]) -> Inputs:
        """Each reader's own stream. `written` has a block for each leg that has any needed writer."""
        blocks = iter(written)
        stream = legs[0].norm(self._summed(legs[0].added, weights[0], next(blocks), tokens))
        for leg, own in zip(legs[1:], weights[1:], strict=True):
            added = self._summed(leg.added, own, next(blocks), tokens) if own.shape[-1] else leg.added
            stream = leg.norm(stream + added)
        return stream

    def _summed(
        self, sources: Float[Tensor, "token d_model"], weights: Weights, differences: Flat, tokens: slice
    ) -> Inputs:
        """For each reader, what the sources add, plus the weighted differences of their writers."""
        readers, writers = weights.shape[-2:]
        if weights.ndim == 2 and differences.shape[1] == sources.numel():
            summed = torch.addmm(sources.flatten(), weights, differences)
        elif weights.ndim == 2 or weights.shape[1] == 1:
            by_variant = differences.view(writers, -1, sources.numel()).transpose(0, 1)
            weights = weights.reshape(-1, readers, writers).expand(len(by_variant), -1, -1)
            summed = torch.baddbmm(sources.flatten(), weights, by_variant).transpose(0, 1)
        else:
            by_token = differences.view(writers, len(weights), *sources.shape).permute(1, 2, 0, 3)
            summed = (weights[:, self.span_of_packed[tokens]] @ by_token).add_(sources[:, None]).permute(2, 0, 1, 3)
        return summed.reshape(readers, -1, *sources.shape)

    def _node(self, point: Point, inputs: Flat, variants: int, need: int, spans: Bool[np.ndarray, " span"]) -> Flat:
        """The difference of a node that has one reader. An MLP is computed only in the `spans` where edges leave it."""
        nodes = self.nodes
        inputs = inputs.view(variants, -1, self.graph.d_model)
        source = nodes.batch.source.at(point, nodes.packings[need]).squeeze(1)
        tokens = nodes.reads
        if len(source) == inputs.shape[1] and len(spans) > 1 and point.kind is Kind.MLP:
            tokens = upload(np.flatnonzero(spans[self._span_of_packed]), inputs.device)
            if not len(tokens):
                return inputs.new_zeros(1, inputs.numel())
            source = source[tokens]
        some = inputs if len(source) == inputs.shape[1] else inputs.index_select(1, tokens)
        return self._at_all_tokens(nodes.node(point, some, need) - source, tokens).reshape(1, -1)

    def _heads(
        self,
        point: Point,
        heads: list[int],
        projected: Projected,
        need: int,
        keep: Float[Tensor, "variant head qkv key_span query_span"] | None,
    ) -> Flat:
        """The differences of some heads. `keep` has the weights of their layer's attention edges."""
        nodes, given = self.nodes, self.given(point, heads, projected)
        if keep is None:
            z = nodes.attend(point.layer, heads, given, nodes.attentions[need])
        else:
            gated = _GatedAttention(nodes.packings[need], nodes.packings[ALL], self.spans, picked(keep, 1, heads))
            z = nodes.attend(point.layer, heads, given, gated)[: len(keep)]
        return self._at_all_tokens(nodes.moving(point.layer, heads, need)(z), nodes.reads).flatten(1)

    def projected(self, group: Group, inputs: Inputs, need: int, with_source: bool) -> Projected:
        """What the readers of a layer's attention make of their inputs, of which there may be one for all.

        `with_source`, what they make of the source's stream follows as one more variant.
        """
        first = next(iter(group))
        if with_source:
            source = self.projected(group, self.nodes.source_stream(first)[None, None], need, False)
            live = self.projected(group, inputs, need, False)
            return {at: (units, torch.cat([x, source[at][1]])) for at, (units, x) in live.items()}
        if first.kind is Kind.ATTENTION_IN:
            return {first: ([0], inputs[0])}
        normed, sizes = self.nodes.stream.projection(first).norm(inputs), list(map(len, group.values()))
        found = {}
        for (at, units), x in zip(group.items(), normed.expand(sum(sizes), -1, -1, -1).split(sizes), strict=True):
            x = x if at.kind in ACROSS_TOKENS else self.nodes.narrowed(x, need)
            by_head = self.nodes.stream.projection(at).after_norm(x.flatten(1, 2), units)
            found[at] = units, by_head.transpose(0, 1).unflatten(0, x.shape[1:3])
        return found

    def given(self, point: Point, heads: list[int], projected: Projected) -> dict[Point, Tensor]:
        """What each of some heads gets from the readers that serve it."""
        found = {}
        for at in self.graph.inputs[point]:
            units, x = projected[at]
            serving = list(map(units.index, self.graph.units_for(at, point, heads)))
            found[at] = x if at.kind is Kind.ATTENTION_IN else picked(x, 2, serving)
        return found

    def _at_all_tokens(
        self, x: Float[Tensor, "*n needed d_model"], tokens: Int[Tensor, " needed"]
    ) -> Float[Tensor, "*n token d_model"]:
        """Tokens that a writer was not needed at get zeros, which reach nothing that is read."""
        count = len(self.nodes.batch.packed)
        if x.shape[-2] == count:
            return x
        return x.new_zeros(*x.shape[:-2], count, x.shape[-1]).index_copy(-2, tokens, x)


@dataclass(frozen=True)
class SpanAttention(Attention):
    """Attention that is given the source's queries, keys and values as one more variant, after the others."""

    spans: Int[Tensor, "row pos"]

    def by_row(self, q: Tensor, k: Tensor, v: Tensor, past: Past | None) -> tuple[ByRow, ByRow, ByRow]:
        """The keys and values include those of the past."""
        q, k, v = widen(q)[:, self.queries.grid], widen(k)[:, self.keys.grid], widen(v)[:, self.keys.grid]
        q, k, v = (x.transpose(2, 3) for x in (q, k, v))
        if past is not None:
            k, v = (
                torch.cat([widen(old).expand(len(x), *old.shape), x], 3) for old, x in zip(past, (k, v), strict=True)
            )
        return q, k, v

    def span_of_queries(self) -> Int[Tensor, "row query"]:
        return self.spans.gather(1, self.queries.pos[self.queries.grid])

    def span_of_keys(self) -> Int[Tensor, "row key"]:
        return self.spans.gather(1, self._positions)

    def logits(self, products: Float[Tensor, "*variant row head query key"], scores: Scores) -> Tensor:
        """What the softmax is given. If the heads have learned sinks, those are one more key."""
        logits = capped(products * scores.scale, scores.cap).masked_fill(~self._seen(scores)[:, None], -torch.inf)
        if scores.sinks is None:
            return logits
        return torch.cat([logits, scores.sinks.to(logits)[:, None, None].expand(*logits.shape[:-1], 1)], -1)


@dataclass(frozen=True)
class _GatedAttention(SpanAttention):
    keep: Float[Tensor, "variant head qkv key_span query_span"]

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, past: Past | None, scores: Scores, edit: PatternEdit | None = None
    ) -> Float[Tensor, "variant query head d_head"]:
        dtype, (q, k, v) = v.dtype, self.by_row(q, k, v, past)
        keep = self.keep[:, :, :, self.span_of_keys()[:, None], self.span_of_queries()[..., None]]
        of_q, of_k, of_v = keep.permute(2, 0, 3, 1, 4, 5).to(q)

        def with_keys(queries: ByRow) -> Float[Tensor, "variant row head query key"]:
            return torch.lerp(queries @ k[-1].mT, queries @ k[:-1].mT, of_k)

        logits = self.logits(torch.lerp(with_keys(q[-1:]), with_keys(q[:-1]), of_q), scores)
        pattern = logits.softmax(-1)[..., : k.shape[-2]]
        z = pattern @ v[-1] + (pattern * of_v) @ (v[:-1] - v[-1])
        z = z.transpose(2, 3)[:, self.queries.row, self.queries.offset].to(dtype)
        return torch.cat([z, z[:1]])  # the caller expects as many variants as it gave
