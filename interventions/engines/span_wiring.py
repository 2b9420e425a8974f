"""Run the edge graph with weights that differ from span to span, and from variant to variant.

As in `wiring`, each writer is held as its difference from its source. One product for each token gives the inputs of
a layer's readers. Heads and MLPs that no variant keeps an edge from are left out.
"""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interventions.core.sites import QKV, Kind, Point
from interventions.engines.edges.wiring import ALL, FusedWiring
from interventions.engines.fused.attention import Attention, Past, PatternEdit, Scores
from interventions.engines.fused.stack import Step
from interventions.tensors.devices import picked, upload
from interventions.tensors.layers import capped, widen

ByRow = Float[Tensor, "variant row head token d_head"]


@dataclass(frozen=True)
class SpanAttention(Attention):
    """Attention that is given the source's queries, keys and values as one more variant, after the others."""

    spans: Int[Tensor, "row pos"]

    def by_row(self, q: Tensor, k: Tensor, v: Tensor, past: Past | None) -> tuple[ByRow, ByRow, ByRow]:
        """The keys and values include those of the past."""
        q, k, v = (widen(x)[:, self.keys.grid] for x in (q, k, v))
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


class SpanWiring:
    """`spans` has the span of each token of the wiring's batch."""

    def __init__(self, wiring: FusedWiring, spans: Int[np.ndarray, "row pos"]) -> None:
        self.wiring, self.graph, self.batch = wiring, wiring.graph, wiring.batch
        self.device, rows = wiring.engine.device, wiring.batch.rows
        self.spans = upload(spans, self.device)
        self.of_tokens = spans[rows.filled & (rows.positions >= self.batch.start[:, None])]
        self._of_tokens = upload(self.of_tokens, self.device)

    def run(
        self,
        keep: Float[Tensor, "variant span reader writer"],
        attention: Float[Tensor, "variant layer head qkv key_span query_span"] | None,
        used: Bool[np.ndarray, "span writer"],
    ) -> Float[Tensor, "variant ..."]:
        """Without `attention`, all attention edges are kept. Only the writers that are `used` are computed."""
        graph, wiring = self.graph, self.wiring
        keep, writers = keep.to(wiring.engine.dtype), [0]
        written = wiring.unpatched(0).transpose(0, 1).expand(len(keep), -1, -1, -1)

        def inputs(point: Point, readers: list[int], tokens: Tensor | slice = slice(None)) -> Tensor:
            """`[variant, token, reader, d_model]`. In a parallel block, the MLP has no edge from the block's heads."""
            weights = picked(picked(keep, 2, readers), 3, writers)[:, self._of_tokens[tokens]]
            return (weights @ written[:, tokens]).add_(wiring.streams[graph.stream(point)][tokens, None])

        for point, own in list(graph.writers_at.items())[1:]:
            units = np.flatnonzero(used[:, own].any(0)).tolist()
            if not units:
                continue
            if point.kind is Kind.MLP:
                reader, tokens = Point(point.layer, Kind.MLP_IN), np.flatnonzero(used[self.of_tokens, own[0]])
                if not len(tokens):
                    continue
                some = upload(tokens, self.device)
                output = wiring.mlp(point.layer, inputs(reader, [*graph.readers_at[reader]], some)[:, :, 0], ALL)
                moved = output[:, :, None] - self.batch.source.at(point, self.batch.packed)[some]
                moved = moved.new_zeros(*written.shape[:2], *moved.shape[2:]).index_copy(1, some, moved)
            else:
                units = list(range(len(own))) if point in wiring.together else units
                wanted = self.readers_of(point.layer, units)
                readers = [graph.readers_at[at][unit] for at in wanted for unit in wanted[at]]
                gates = None if attention is None else picked(attention[:, point.layer], 1, units)
                moved = self._heads(point, units, inputs(next(iter(wanted)), readers), gates)
            written = torch.cat([written, moved], 2)
            writers += [own[unit] for unit in units]
        final = inputs(wiring.engine.shape.final, [len(graph.readers) - 1], wiring.reads)
        return wiring.read(final[:, :, 0], wiring.readout)

    def readers_of(self, layer: int, heads: list[int]) -> dict[Point, list[int]]:
        shared = sorted({head // self.graph.group for head in heads})
        return {Point(layer, kind): heads if kind is Kind.Q else shared for kind in QKV}

    def projected(
        self, layer: int, heads: list[int], inputs: Float[Tensor, "variant token #reader d_model"]
    ) -> list[Tensor]:
        """The queries, keys and values of these heads, from one input for each of their readers, or one for all."""
        wanted, found = self.readers_of(layer, heads), []
        sizes = list(map(len, wanted.values()))
        projections = list(map(self.wiring.structure.projection, wanted))
        normed = projections[0].norm(inputs).flatten(0, 1).transpose(0, 1).expand(sum(sizes), -1, -1).split(sizes)
        for projection, x, (point, units) in zip(projections, normed, wanted.items(), strict=True):
            values = projection.after_norm(x, units).transpose(0, 1).unflatten(0, inputs.shape[:2])
            serving = [units.index(head if point.kind is Kind.Q else head // self.graph.group) for head in heads]
            found.append(picked(values, 2, serving))
        return found

    def attend(self, layer: int, heads: list[int], qkv: list[Tensor], attention: Attention) -> Tensor:
        """The stack rotates the queries and keys, and hands them to `attention`."""
        wiring, shared = self.wiring, [head // self.graph.group for head in heads]
        past = self.batch.base if self.batch.tape is None else self.batch.source  # a taped run has no past of its own
        step = Step(layer, self.batch.rows, attention, past, wiring.visit, 0, 0)
        return wiring.stack.heads(qkv[0], qkv[1], qkv[2], (heads, shared), step)

    def _heads(
        self, point: Point, heads: list[int], inputs: Tensor, keep: Tensor | None
    ) -> Float[Tensor, "variant token head d_model"]:
        wiring, packed, layer = self.wiring, self.batch.packed, point.layer
        qkv, attention = self.projected(layer, heads, inputs), wiring.attentions[ALL]
        if keep is not None:
            source = self.projected(layer, heads, wiring.streams[Point(layer, Kind.RESIDUAL)][None, :, None])
            qkv = [torch.cat(both) for both in zip(qkv, source, strict=True)]
            attention = _GatedAttention(packed, packed, self.spans, keep)
        z = self.attend(layer, heads, qkv, attention)[: len(inputs)]
        source_z = picked(self.batch.source.at(point, packed), 1, heads)
        return wiring.structure.moved(point, source_z, z - source_z, heads).permute(1, 2, 0, 3)
