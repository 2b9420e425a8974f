"""The layers of a `HookedTransformer` or `HookedEncoder`, computed from views of their weights.

These have no Hugging Face model behind them whose layers we could run, and their own compute each head separately.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from interventions.core.rows import PackedTokens, Rows
from interventions.core.sites import Kind, Point
from interventions.model.anatomy.outline import Model, body_of, shape_of
from interventions.model.hooked.weights import check_fusable, weights_of
from interventions.tensors.layers import Scratch, capped

if TYPE_CHECKING:
    from interventions.engines.fused.step import Step


class HookedLayers:
    """The layers of a `HookedTransformer` for the fused engine. `OwnLayers` says what each method does."""

    activations: Sequence[nn.Module] = ()

    def __init__(self, model: Model, scratch: Scratch) -> None:
        check_fusable(body_of(model))
        self.weights, self.shape, self.scratch = weights_of(body_of(model)), shape_of(model), scratch
        self.unembedding, self.latest_start = self.weights.unembedding, self.shape.n_layers
        self.needs_scores = bool(self.weights.blocks[0].cap)
        self._rotary = self.weights.rotary and cache(self.weights.rotary)
        self._within = cache(_within)

    def embed(self, rows: Rows, packed: PackedTokens, columns: int = 0) -> Float[Tensor, "token d_model"]:
        weights = self.weights
        x = weights.embedding[rows.tokens[packed.row, packed.pos]]
        if rows.noise:
            x += rows.noise_for(x)[packed.row, packed.pos]
        x[:, x.shape[1] - columns :] = 0
        if weights.segments is not None:
            x = x + weights.segments(rows.tokens)[packed.row, packed.pos]
        return weights.after_embedding(x if weights.positions is None else x + weights.positions[packed.pos])

    def layer(self, x: Float[Tensor, "variant key d_model"], step: Step) -> Float[Tensor, "variant query d_model"]:
        block, attention = self.weights.blocks[step.layer], step.attention
        normed = block.norm(x[: step.attending])
        k, v = step.at(Kind.K, step.project(block.k, normed)), step.at(Kind.V, step.project(block.v, normed))
        if attention.queries is not attention.keys:
            kept = attention.keys.locate(attention.queries)
            x, normed = x[:, kept], normed[:, kept]
        z = q = step.at(Kind.Q, step.project(block.q, normed))
        if step.attending:
            q, k, v = (part.unflatten(-1, (-1, self.shape.d_head)) for part in (q, k, v))
            z = self._attend(q, k, v, None, step).flatten(2)
        output = step.at(Kind.ATTENTION, step.project(block.out, step.at(Kind.HEAD, z)))
        middle = block.after_attention(x + block.out_norm(output))
        if block.mlp is None:
            return middle
        read = x if self.shape.parallel else middle
        return block.after_mlp(middle + self.node(Kind.MLP, read[: step.feeding], step))

    def can_drop_tokens(self, layer: int) -> bool:
        return True

    def heads(
        self, given: Mapping[Point, Tensor], heads: list[int], step: Step
    ) -> Float[Tensor, "variant query head d_head"]:
        (q, k, v), group = given.values(), self.shape.n_heads // self.shape.n_kv_heads
        return self._attend(q, k, v, (heads, [head // group for head in heads]), step)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, heads: tuple[list[int], list[int]] | None, step: Step
    ) -> Float[Tensor, "variant query head d_head"]:
        block, width = self.weights.blocks[step.layer], len(step.rows.positions)
        q, k = block.q_norm(q), block.k_norm(k)
        if self._rotary is not None:
            rotate = self._rotary(width)
            q, k = rotate(q, step.attention.queries.pos), rotate(k, step.attention.keys.pos)
        allowed = self._within(block.span, width, q.device) if block.span and block.span < width else None
        return step.attend(q, k, v, heads, block.scale, block.cap, allowed=allowed)

    def node(
        self, kind: Kind, x: Float[Tensor, "variant query d_model"], step: Step
    ) -> Float[Tensor, "variant query d_model"]:
        mlp = self.weights.blocks[step.layer].mlp
        assert mlp is not None
        x = step.at(Kind.MLP_IN, x)
        scratch = None if torch.is_grad_enabled() or step.differences is not None else self.scratch
        neurons = step.at(Kind.NEURON, mlp.neurons(x, step.project, scratch))
        return step.at(Kind.MLP, mlp.out_norm(step.project(mlp.down, neurons)))

    def final(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_final"]:
        return self.weights.final(x)

    def finish(self, logits: Tensor) -> Tensor:
        return capped(logits, self.weights.cap)


def _within(span: int, width: int, device: torch.device) -> Bool[Tensor, "query key"]:
    """A sliding window: each query sees the last `span` tokens."""
    pos = torch.arange(width, device=device)
    return pos[:, None] - pos < span
