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
from interventions.core.sites import Kind, Point
from interventions.engines.edges.nodes import ALL, READS, GraphNodes, Heads, Leg
from interventions.engines.fused.step import Attention, Past, PatternEdit, Scores
from interventions.tensors.devices import picked, upload
from interventions.tensors.layers import capped, widen

Flat = Float[Tensor, "n variant*token*d_model"]  # a row for each of some readers or writers
Inputs = Float[Tensor, "reader variant token d_model"]
Weights = Float[Tensor, "*variant_and_span reader writer"]
Group = dict[Point, list[int]]  # readers that see the same stream, as the units at each point
ByRow = Float[Tensor, "variant row head token d_head"]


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
        attention: Float[Tensor, "variant layer head qkv key_span query_span"] | None = None,
    ) -> Float[Tensor, "variant ..."]:
        """The readout. Only edges in `support` may have a weight. Without `attention`, attention edges are all kept."""
        nodes, graph, variants = self.nodes, self.graph, len(keep)
        need = nodes.needs(support.any(0))
        need[0] = ALL
        groups = self._groups(need)
        *weights, into_logits = self._weights(keep, groups, need)

        embedding = nodes.unpatched(0).flatten(1)
        written = [embedding if variants == 1 else embedding.repeat(1, variants)]  # the needed writers' differences
        for group, own in zip(groups, weights, strict=True):
            layer, kind = reader = next(iter(group))
            inputs = self._inputs(reader, own, written, need)
            writers = graph.writers_at[Point(layer, Kind.MLP if kind is Kind.MLP_IN else Kind.HEAD)]
            if kind is Kind.MLP_IN:
                spans = np.asarray(support[:, :, writers[0]].any(1))
                written.append(self._mlp(layer, inputs, variants, int(need[writers[0]]), spans))
            else:
                gates = None if attention is None else attention[:, layer]
                written.append(self._heads(layer, group, inputs, variants, int(need[writers].max()), gates))
        final = self._inputs(self.engine.shape.final, into_logits, written, need).view(variants, -1, graph.d_model)
        return self.engine.read(nodes.narrowed(final, READS), self.readout)

    def _groups(self, need: Int[np.ndarray, " writer"]) -> list[Group]:
        """The readers that serve a needed writer, in forward order: those of a layer's heads, and then its MLP's."""
        groups: dict[tuple[int, bool], Group] = {}
        for point, readers in self.graph.readers_at.items():
            if units := (self.graph.serves[readers] * need).any(1).nonzero()[0].tolist():
                groups.setdefault((point.layer, point.kind is Kind.MLP_IN), {})[point] = units
        return list(groups.values())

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
        sizes = [np.count_nonzero(need[leg.writers]) for leg in legs]
        for index, size in enumerate(filter(None, sizes)):
            count = list(accumulate(map(len, written[index:]))).index(size) + 1  # a parallel MLP leaves out some heads
            if count > 1:
                written[index : index + count] = [torch.cat(written[index : index + count])]
        inputs = nodes.stream.chain.recomputed(partial(self._along, legs, weights.split(sizes, -1), written.copy()))
        if nodes.where is not None:  # at tokens outside the positions every edge is kept
            whole = self._along(legs, weights.new_ones(1, sum(sizes)).split(sizes, -1), written)
            inputs = torch.where(nodes.where[:, None], inputs, whole)
        return inputs.flatten(1)

    def _along(self, legs: list[Leg], weights: Sequence[Weights], written: list[Flat]) -> Inputs:
        """Each reader's own stream. `written` has a block for each leg that has any needed writer."""
        blocks = iter(written)
        stream = legs[0].norm(self._summed(legs[0].added, weights[0], next(blocks)))
        for leg, own in zip(legs[1:], weights[1:], strict=True):
            stream = leg.norm(stream + (self._summed(leg.added, own, next(blocks)) if own.shape[-1] else leg.added))
        return stream

    def _summed(self, sources: Float[Tensor, "token d_model"], weights: Weights, differences: Flat) -> Inputs:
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
            summed = (weights[:, self.span_of_packed] @ by_token).add_(sources[:, None]).permute(2, 0, 1, 3)
        return summed.reshape(readers, -1, *sources.shape)

    def _mlp(self, layer: int, inputs: Flat, variants: int, need: int, spans: Bool[np.ndarray, " span"]) -> Flat:
        """An MLP's difference. It is computed only in the `spans` in which an edge leaves it."""
        nodes = self.nodes
        inputs = inputs.view(variants, -1, self.graph.d_model)
        source = nodes.batch.source.at(Point(layer, Kind.MLP), nodes.packings[need]).squeeze(1)
        tokens = nodes.reads
        if len(source) == inputs.shape[1] and len(spans) > 1:
            tokens = upload(np.flatnonzero(spans[self._span_of_packed]), inputs.device)
            if not len(tokens):
                return inputs.new_zeros(1, inputs.numel())
            source = source[tokens]
        some = inputs if len(source) == inputs.shape[1] else inputs.index_select(1, tokens)
        return self._at_all_tokens(nodes.mlp(layer, some, need) - source, tokens).reshape(1, -1)

    def _heads(
        self,
        layer: int,
        group: Group,
        inputs: Flat,
        variants: int,
        need: int,
        keep: Float[Tensor, "variant head qkv key_span query_span"] | None,
    ) -> Flat:
        """The differences of the heads whose readers are `group`. `keep` has the weights of their attention edges."""
        nodes, heads = self.nodes, group[Point(layer, Kind.Q)]
        qkv = self.projected(group, inputs.unflatten(1, (-1, self.graph.d_model)), variants, need)
        if keep is None:
            z = nodes.attend(layer, heads, qkv, nodes.attentions[need])
        else:
            source = self.projected(group, nodes.source_stream(Point(layer, Kind.Q))[None], 1, need)
            qkv = [torch.cat(both) for both in zip(qkv, source, strict=True)]
            gated = _GatedAttention(nodes.packings[need], nodes.packings[ALL], self.spans, picked(keep, 1, heads))
            z = nodes.attend(layer, heads, qkv, gated)[:variants]
        return self._at_all_tokens(nodes.moving(layer, heads, need)(z), nodes.reads).flatten(1)

    def projected(
        self, group: Group, inputs: Float[Tensor, "#reader variant*token d_model"], variants: int, need: int
    ) -> list[Heads]:
        """Each head's queries, keys and values, from one input for each reader of the group, or from one for all."""
        projections = [self.nodes.stream.projection(point) for point in group]
        heads, shared, _ = units = list(group.values())
        sizes = list(map(len, units))
        normed = projections[0].norm(inputs)
        by_kind = list((normed if len(normed) > 1 else normed.expand(sum(sizes), -1, -1)).split(sizes))
        if len(self.nodes.packings[need]) < len(self.nodes.packings[ALL]):
            by_kind[0] = self.nodes.narrowed(by_kind[0].unflatten(1, (variants, -1)), need).flatten(1, 2)
        q, k, v = (
            projection.after_norm(x, own).transpose(0, 1).unflatten(0, (variants, -1))
            for projection, x, own in zip(projections, by_kind, units, strict=True)
        )
        serving = [shared.index(head // self.graph.group) for head in heads]
        return [q, picked(k, 2, serving), picked(v, 2, serving)]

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
        if past is not None:
            k, v = (
                torch.cat([widen(old).expand(len(x), *old.shape), x], 2) for old, x in zip(past, (k, v), strict=True)
            )
        return q.transpose(2, 3), k.transpose(2, 3), v.transpose(2, 3)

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
