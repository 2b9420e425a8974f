"""What the fused engine needs of a model: its embedding, its layers one at a time, and its unembedding."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from interventions.core.gates import Activations
from interventions.core.rows import PackedTokens, Rows
from interventions.core.sites import Kind, Point
from interventions.engines.fused.attention import Attention, Past, Scores
from interventions.engines.fused.rules import Following, scaled_back
from interventions.tensors.devices import picked, selection
from interventions.tensors.layers import Linear, widen

Packed = Float[Tensor, "variant token width"]
# Sees the activations of some packed tokens at a point. It may replace them, and add variants after them.
Visitor = Callable[[Point, Packed, PackedTokens], Packed]


def unwatched(point: Point, live: Packed, packed: PackedTokens) -> Packed:
    """The visitor that does nothing."""
    return live


@dataclass(frozen=True)
class Step:
    """The run of one layer on some tokens of `rows`.

    Attributes:
        attention: Its `keys` are the tokens that enter the layer, and its `queries` those that must leave it.
        base: The unpatched run, which has the tokens before these.
        attending: How many of the variants need their attention computed. `visit` adds the others' heads.
        feeding: How many of them need their MLP computed.
        recording: Whether this is the unpatched run itself, so that `base` is to be filled.
        shows_pattern: Whether `visit` sees the attention pattern, which is otherwise never held in memory.
        following: The changed backward rules that are in force, if any are.
        shows_output: Whether `visit` sees attention's output, which few runs need.
    """

    layer: int
    rows: Rows
    attention: Attention
    base: Activations | None
    visit: Visitor
    attending: int
    feeding: int
    recording: bool = False
    shows_pattern: bool = False
    following: Following | None = None
    shows_output: bool = False

    def at(self, kind: Kind, live: Packed) -> Packed:
        packed = self.attention.keys if kind in (Kind.K, Kind.V) else self.attention.queries
        return self.visit(Point(self.layer, kind), live, packed)

    def attend(
        self,
        q: Float[Tensor, "variant query head d_head"],
        k: Float[Tensor, "variant key kv_head d_head"],
        v: Float[Tensor, "variant key kv_head d_value"],
        scores: Scores,
        heads: tuple[list[int], list[int]] | None = None,
    ) -> Float[Tensor, "variant query head d_value"]:
        """Attention with queries and keys that are already rotated.

        If only some heads are given, `heads` says which they are, and which key-value head serves each.
        """
        past, before = None, self.attention.keys.before
        if self.base is not None and self.recording:
            self.base.restart[self.layer, "keys"] = k[0].clone(memory_format=torch.contiguous_format)
            self.base.restart[self.layer, "values"] = v[0].clone(memory_format=torch.contiguous_format)
        elif self.base is not None and before:
            past = self._past(self.base, before, heads and heads[1])
        if heads is not None and scores.sinks is not None:
            scores = replace(scores, sinks=scores.sinks[selection(heads[0], q.device)])
        edit = None
        if self.shows_pattern:
            edit = partial(self.attention.shown, partial(self.at, Kind.PATTERN), len(self.rows.positions))
        if self.following is None:
            return self.attention(q, k, v, past, scores, edit)
        rules = self.following.rules
        with self.following.paused():
            q, k = (scaled_back(x, rules.to_scores) for x in (q, k))
            scores = replace(scores, temperature=rules.temperature)
            return self.attention(q, k, scaled_back(v, rules.to_values), past, scores, edit)

    def _past(self, base: Activations, before: int, heads: list[int] | None) -> Past:
        """The keys and values of each row's first tokens. A long past is laid out by head, as its products read it."""
        keys, values = (base.restart[self.layer, name] for name in ("keys", "values"))
        index, heads = base.index[:, :before], heads or list(range(keys.shape[1]))
        if not self.attention.has_long_past:
            return picked(keys[index], 2, heads), picked(values[index], 2, heads)
        units = picked(torch.arange(keys.shape[1], device=index.device), 0, heads)
        entries = (index[:, None] * keys.shape[1] + units[:, None]).flatten()
        size = len(index), len(heads), before, -1
        keys, values = (x.flatten(0, 1).index_select(0, entries).view(size).transpose(1, 2) for x in (keys, values))
        return keys, values


def whole_rows(
    x: Float[Tensor, "token width"], packed: PackedTokens, base: Activations | None, key: Hashable
) -> Float[Tensor, "row pos width"]:
    """Packed tokens in their rows, after the tokens that `base` keeps under `key`."""
    if not packed.before:
        return x[packed.grid]
    assert base is not None
    return base.restart[key][base.index].index_put_((packed.row, packed.pos), x)


class Stack(ABC):
    """A model's layers, run on packed tokens and in many variants at once.

    Attributes:
        unembedding: The last linear layer. `final` comes before it, and `finish` after it.
        latest_start: The last layer from which a run can restart, since some layers reuse earlier ones' keys.
        needs_scores: Whether attention's scores must be held in memory.
        activations: The modules that compute its activation functions, if it has modules.
    """

    activations: Sequence[nn.Module] = ()
    unembedding: Linear
    latest_start: int
    needs_scores: bool

    @abstractmethod
    def embed(self, rows: Rows, packed: PackedTokens, columns: int = 0) -> Float[Tensor, "token d_model"]:
        """The stream that enters the first layer, with the last `columns` of the token embedding set to zero."""

    @abstractmethod
    def layer(self, x: Float[Tensor, "variant key d_model"], step: Step) -> Float[Tensor, "variant query d_model"]:
        """One block."""

    def can_drop_tokens(self, layer: int) -> bool:
        """Whether a step of this layer may have fewer queries than keys."""
        return True

    @abstractmethod
    def heads(
        self, q: Tensor, k: Tensor, v: Tensor, heads: tuple[list[int], list[int]], step: Step
    ) -> Float[Tensor, "variant query head d_head"]:
        """The outputs of some heads, from the projections `[variant, token, head, d_head]` that each of them gets."""

    @abstractmethod
    def mlp(self, x: Float[Tensor, "variant query d_model"], step: Step) -> Float[Tensor, "variant query d_model"]:
        """What a layer's MLP adds to the stream when it reads `x`."""

    @abstractmethod
    def final(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_final"]:
        """What the model does between its last block and its unembedding."""

    @abstractmethod
    def finish(self, logits: Tensor) -> Tensor:
        """What the model does to each logit after the unembedding, such as capping or scaling it."""

    def logits(
        self, residual: Float[Tensor, "variant read d_model"], ids: Int[Tensor, "read n"] | None
    ) -> Float[Tensor, "variant read n"]:
        """The logits of `ids` alone, or of the whole vocabulary."""
        x, weight, bias = self.final(residual), self.unembedding.weight, self.unembedding.bias
        if ids is not None:
            logits = torch.einsum("vrd,rnd->vrn", widen(x), widen(weight.T[ids]))
            return self.finish(logits if bias is None else logits + bias[ids])
        if x.device.type != "cpu":
            return self.finish(widen(self.unembedding(x)))
        # With few rows, a CPU's matrix product is twice as fast with the vocabulary on the left, in pieces.
        columns = x.flatten(0, 1).T
        logits = widen(torch.cat([(piece @ columns).T for piece in weight.T.split(2048)], 1)).unflatten(0, x.shape[:2])
        return self.finish(logits if bias is None else logits.add_(bias))
