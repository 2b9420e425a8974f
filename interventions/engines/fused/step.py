"""What the fused engine hands to one of the model's layers: a `Step`, and the attention function behind it.

The layer shows each activation to the step, where the gates act. It calls the step to attend too, which puts the
packed tokens of many variants back among the recorded keys and values of the unchanged tokens before them.
"""

from collections.abc import Callable, Collection, Hashable
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interventions.core.gates import Activations
from interventions.core.graph import ACROSS_TOKENS
from interventions.core.masks import with_mask
from interventions.core.rows import PackedTokens, Rows
from interventions.core.sites import Kind, Point
from interventions.engines.fused.differences import Differences
from interventions.engines.fused.rules import Following, scaled_back, with_gradient_of
from interventions.model.anatomy.interface import softmax
from interventions.tensors.devices import picked
from interventions.tensors.layers import Linear, capped, widen

_MOST_HEADS = 65_535  # in one launch of a CUDA attention kernel, over all its rows

Past = tuple[Float[Tensor, "row kv_head before d_head"], Float[Tensor, "row kv_head before d_head"]]
PatternEdit = Callable[[Float[Tensor, "variant row query head key"]], Tensor]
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
        watched: The points that `visit` sees. A pattern or a mask is held in memory only if it is among them.
        following: The changed backward rules that are in force, if any are.
        differences: What does the products, if they are to be products of differences.
        centres_keys: Whether attention measures the keys from their mean. `Scores` says why.
    """

    layer: int
    rows: Rows
    attention: "Attention"
    base: Activations | None
    visit: Visitor
    attending: int
    feeding: int
    recording: bool = False
    watched: Collection[Point] = ()
    following: Following | None = None
    differences: Differences | None = None
    centres_keys: bool = False

    def shows(self, kind: Kind) -> bool:
        return Point(self.layer, kind) in self.watched

    def at(self, kind: Kind, live: Packed) -> Packed:
        """Pass an activation through `visit`, which gets it on the device of the rows, wherever this layer is."""
        if not self.shows(kind):
            return live
        packed = self.attention.keys if kind in ACROSS_TOKENS else self.attention.queries
        return self.visit(Point(self.layer, kind), live.to(self.rows.tokens.device), packed).to(live.device)

    def project(self, linear: Linear, x: Packed) -> Packed:
        return linear(x) if self.differences is None else self.differences(linear, x, x.shape[1])

    def attend(
        self,
        q: Float[Tensor, "variant query head d_head"],
        k: Float[Tensor, "variant key kv_head d_head"],
        v: Float[Tensor, "variant key kv_head d_value"],
        heads: tuple[list[int], list[int]] | None,
        scale: float,
        cap: float | None = None,
        sinks: Float[Tensor, " head"] | None = None,
        allowed: Bool[Tensor, "query key"] | None = None,
    ) -> Float[Tensor, "variant query head d_value"]:
        """Attention with queries and keys that are already rotated.

        If only some heads are given, `heads` says which they are, and which key-value head serves each. The arguments
        after it are those of `Scores`.
        """
        attention, home, past = self.attention.on(q.device), self.rows.tokens.device, None
        if self.base is not None and self.recording:
            for name, x in ("keys", k), ("values", v):
                self.base.restart[self.layer, name] = x[0].to(home, copy=True, memory_format=torch.contiguous_format)
        if sinks is not None:
            sinks = picked(sinks.to(q.device), 0, heads[0] if heads else range(len(sinks)))
        edit, mask = (
            partial(attention.shown, partial(self.at, kind), len(self.rows.positions)) if self.shows(kind) else None
            for kind in (Kind.PATTERN, Kind.MASK)
        )
        temperature = self.following.rules.temperature if self.following else None
        allowed = None if allowed is None else allowed.to(q.device)
        scores = Scores(scale, cap, sinks, allowed, temperature, mask, self.centres_keys and not cap and sinks is None)
        with self.following.paused() if self.following else nullcontext():
            if self.following is not None:
                rules = self.following.rules
                q, k, v = (
                    scaled_back(q, rules.to_scores),
                    scaled_back(k, rules.to_scores),
                    scaled_back(v, rules.to_values),
                )
            if self.base is not None and not self.recording and attention.keys.before:
                past = self._past(self.base, heads and heads[1], q.device)
            return attention(q, k, v, past, scores, edit)

    def _past(self, base: Activations, heads: list[int] | None, device: torch.device) -> Past:
        """The keys and values of each row's first tokens, laid out by head."""
        keys, values = (base.restart[self.layer, name] for name in ("keys", "values"))
        entries = self.attention.past_entries(base.index, keys.shape[1], heads)
        keys, values = (F.embedding(entries, x.flatten(0, 1)).to(device) for x in (keys, values))
        return keys, values


@dataclass(frozen=True)
class Scores:
    """How a layer turns its queries and keys into a pattern.

    The scores are multiplied by `scale` and softly limited to `cap`. `sinks` has a learned score for each head that
    takes attention away from all tokens. `allowed` says which positions a query sees, if it is not all earlier ones.
    With a `temperature`, the pattern is differentiated as a softer one. `mask` changes the attention mask.

    If they are `centred`, the keys' mean is taken away first. That changes no pattern, but Pythia's keys share so
    large a part that its scores reach 100,000, where float32 rounds by more than most patches change them.
    """

    scale: float
    cap: float | None = None
    sinks: Float[Tensor, " head"] | None = None
    allowed: Bool[Tensor, "query key"] | None = None
    temperature: float | None = None
    mask: PatternEdit | None = None
    centred: bool = False


@dataclass(frozen=True)
class Attention:
    """Attention from the tokens of `queries` to those of `keys`, and to all that precede `keys`.

    Any of q, k and v may have a single variant, which then serves them all. With `edit`, the pattern is computed
    explicitly, and the heads attend by what that returns.
    """

    queries: PackedTokens
    keys: PackedTokens

    def __call__(
        self,
        q: Float[Tensor, "variant query head d_head"],
        k: Float[Tensor, "variant key kv_head d_head"],
        v: Float[Tensor, "variant key kv_head d_head"],
        past: Past | None,
        scores: Scores,
        edit: PatternEdit | None = None,
    ) -> Float[Tensor, "variant query head d_head"]:
        variants = max(len(q), len(k), len(v))
        if scores.centred:
            mean = k[0].detach().mean(0)
            k, past = k - mean, past and (past[0] - mean[:, None], past[1])
        explicit = edit or scores.mask or scores.cap or scores.sinks is not None or scores.temperature
        if past is not None and not explicit and self.keys.grid.shape[1] == 1 and q.element_size() >= 4:
            return self._one_token(q, k, v, past, scores, variants)
        q, k, v = (_in_rows(x, at.grid, variants) for x, at in ((q, self.queries), (k, self.keys), (v, self.keys)))
        if explicit or (past is not None and self.keys.before > self.keys.grid.shape[1]):
            q, k, v = (x.unflatten(0, (variants, -1)) for x in (q, k, v))
            z = self._sharing_the_past(q, k, v, past or (_no_past(k), _no_past(v)), scores, edit).flatten(0, 1)
        else:
            z = self._copying_the_past(q, k, v, past, scores, variants)
        z = z.reshape(variants, -1, *z.shape[2:])
        return z if len(self.queries) == z.shape[1] else _tokens(z, self._kept)

    @cached_property
    def _known(self) -> dict[Hashable, Any]:
        """What all layers would compute alike."""
        return {}

    def on(self, device: torch.device) -> Self:
        """The same attention, for a layer on this device."""
        if device == self.keys.grid.device:
            return self
        if device not in self._known:
            values = {field.name: getattr(self, field.name) for field in fields(self)}
            values |= {name: x.to(device) for name, x in values.items() if isinstance(x, Tensor | PackedTokens)}
            if self.queries is self.keys:
                values["queries"] = values["keys"]
            self._known[device] = replace(self, **values)
        return self._known[device]

    def past_entries(
        self, index: Int[Tensor, "row pos"], count: int, heads: list[int] | None
    ) -> Int[Tensor, "row kv_head before"]:
        """Where the past of some of `count` heads is, among recorded keys or values that have a row for each head."""
        key = index, count, tuple(heads or ())
        if key not in self._known:
            units = picked(torch.arange(count, device=index.device), 0, heads or range(count))
            self._known[key] = index[:, None, : self.keys.before] * count + units[:, None]
        return self._known[key]

    @cached_property
    def _kept(self) -> Int[Tensor, " query"]:
        return self.queries.row * self.queries.grid.shape[1] + self.queries.offset

    @cached_property
    def _visible(self) -> Bool[Tensor, "row query key"]:
        """Which keys each query sees: first those of the past, then the packed ones."""
        keys, asking = self.keys, self.queries.pos[self.queries.grid]
        device = asking.device
        if not keys.causal:
            real = torch.arange(keys.grid.shape[1], device=device) < keys.lengths[:, None]
            return real[:, None].expand(-1, asking.shape[1], -1)
        past = torch.arange(keys.before, device=device) < keys.start[:, None]
        own = keys.start[:, None] + torch.arange(keys.grid.shape[1], device=device)
        return torch.cat([past[:, None].expand(-1, asking.shape[1], -1), own[:, None] <= asking[..., None]], -1)

    @cached_property
    def _positions(self) -> Int[Tensor, "row key"]:
        """The position of each of those keys in its row."""
        keys = self.keys
        past = torch.arange(keys.before, device=keys.pos.device).expand(len(keys.grid), -1)
        return torch.cat([past, keys.pos[keys.grid]], 1)

    def _seen(self, scores: Scores) -> Bool[Tensor, "row query key"]:
        """Those of the visible keys that the layer allows, such as those within its sliding window."""
        if scores.allowed is None:
            return self._visible
        asking = self.queries.pos[self.queries.grid]
        return self._visible & scores.allowed[asking[..., None], self._positions[:, None]]

    def _hidden(self, scores: Scores, dtype: torch.dtype) -> Float[Tensor, "row 1 query key"]:
        """What is added to the scores: minus infinity at the keys that are not seen."""
        if (key := ("hidden", scores.allowed)) not in self._known:
            self._known[key] = torch.where(self._seen(scores)[:, None], 0, -torch.inf).to(dtype)
        return self._known[key]

    def _copying_the_past(
        self, q: Tensor, k: Tensor, v: Tensor, past: Past | None, scores: Scores, variants: int
    ) -> Float[Tensor, "variant*row query head d_head"]:
        """One fused kernel. Best when the past is short."""
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if past is not None:
            k, v = (_after(old, new, variants) for old, new in zip(past, (k, v), strict=True))
        grouped = q.shape[1] != k.shape[1]
        if grouped and q.device.type != "cpu":  # a GPU could otherwise take its kernel that holds every pattern
            k, v, grouped = *(x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v)), False
        attend: Callable[..., Tensor] = partial(F.scaled_dot_product_attention, scale=scores.scale, enable_gqa=grouped)

        unmasked = self.keys.aligned and scores.allowed is None and (self.queries is self.keys or not self.keys.causal)
        if unmasked and past is None:
            inputs, attend = [q, k, v], partial(attend, is_causal=self.keys.causal)
        else:
            mask = self._hidden(scores, q.dtype)
            inputs = [q, k, v, mask if variants == 1 else mask.repeat(variants, 1, 1, 1)]
        if len(q) * q.shape[1] <= _MOST_HEADS:
            z = attend(*inputs)
        else:
            pieces = zip(*(x.split(_MOST_HEADS // q.shape[1]) for x in inputs), strict=True)
            z = torch.cat([attend(*piece) for piece in pieces])
        return z.transpose(1, 2)

    def _one_token(
        self, q: Tensor, k: Tensor, v: Tensor, past: Past, scores: Scores, variants: int
    ) -> Float[Tensor, "variant row head d_head"]:
        """`_sharing_the_past` for one token in each row, as in a patch at the last token, in half as many operators."""
        rows, shared, before, _ = past[0].shape
        if (key := ("hidden past", scores.allowed, shared)) not in self._known:
            self._known[key] = self._hidden(scores, q.dtype)[:, 0, :, :before].repeat_interleave(shared, 0)
        q = (q if len(q) == variants else q.expand(variants, -1, -1, -1)).unflatten(2, (shared, -1))
        own = torch.linalg.vecdot(q, k[:, :, :, None]).permute(1, 2, 0, 3).reshape(rows * shared, -1, 1)
        by_head = q.permute(1, 2, 0, 3, 4).reshape(*own.shape[:2], -1)  # axes: row*kv_head variant*group d_head
        old_k, old_v = (x.flatten(0, 1) for x in past)
        logits = torch.cat([torch.baddbmm(self._known[key], by_head, old_k.mT), own], -1)
        old, own = logits.mul_(scores.scale).softmax(-1).split([before, 1], -1)
        z, own = (x.view(rows, shared, variants, -1, x.shape[-1]).permute(2, 0, 1, 3, 4) for x in (old.bmm(old_v), own))
        return (v[:, :, :, None] * own).add_(z).flatten(2, 3)

    def _sharing_the_past(
        self, q: Tensor, k: Tensor, v: Tensor, past: Past, scores: Scores, edit: PatternEdit | None
    ) -> Tensor:
        """All variants meet a row's past in one product, so it is never copied. Best when the past is long."""
        old_k, old_v = past
        q, k, old_k = widen(q), widen(k), widen(old_k)  # in float16, Pythia's scores overflow
        q = q.unflatten(-2, (k.shape[-2], -1))  # axes: variant row query kv_head group d_head
        own_scores = torch.einsum("vrqhgd,vrkhd->vrqhgk", q, k)
        logits = torch.cat([_with_the_past(q, old_k.mT), own_scores], -1)
        logits = capped(logits * scores.scale, scores.cap)
        logits = logits.masked_fill(~self._seen(scores)[:, :, None, None], -torch.inf)
        if scores.mask is not None:
            logits = with_mask(scores.mask, logits.flatten(3, 4)).reshape(logits.shape)
        sinks = None if scores.sinks is None else scores.sinks.view(*q.shape[3:5], 1)
        pattern = softmax(logits, sinks)
        if heat := scores.temperature:  # the softer pattern's own factor of 1 / heat is left out
            pattern = with_gradient_of(pattern, heat * softmax(logits / heat, None if sinks is None else sinks / heat))
        pattern = pattern.to(v.dtype)
        if edit is not None:
            pattern = edit(pattern.flatten(3, 4)).reshape(pattern.shape)
        old, own = pattern.split([old_k.shape[2], k.shape[2]], -1)
        z = torch.einsum("vrqhgk,vrkhd->vrqhgd", own, v).add_(_with_the_past(old, old_v))
        return rearrange(z, "variant row query kv_head group d_head -> variant row query (kv_head group) d_head")

    def shown(
        self, visit: Callable[[Tensor], Tensor], width: int, pattern: Float[Tensor, "variant row query head key"]
    ) -> Float[Tensor, "variant row query head key"]:
        """Pass a pattern through `visit`, which sees the packed queries' attention to each of `width` positions."""
        variants, rows, _, heads, _ = pattern.shape
        packed = _tokens(pattern.flatten(1, 2), self._kept)
        if self.keys.aligned:  # every row's keys are then in that order already
            packed = visit(packed.flatten(2)).unflatten(2, (heads, -1))
            return _in_rows(packed, self.queries.grid, variants).unflatten(0, (variants, rows))
        # The keys that only fill out a row repeat other keys' positions. They have no attention, and must get none.
        places = self._positions[self.queries.row, None].expand_as(packed)
        by_position = packed.new_zeros(*packed.shape[:-1], width).scatter_add(-1, places, packed)
        packed = visit(by_position.flatten(2)).unflatten(2, (heads, -1)).gather(-1, places)
        return _in_rows(packed, self.queries.grid, variants).unflatten(0, (variants, rows)) * self._visible[:, :, None]


def _in_rows(
    x: Float[Tensor, "#variant token head d_head"], grid: Int[Tensor, "row offset"], variants: int
) -> Float[Tensor, "variant*row offset head d_head"]:
    if grid.numel() != x.shape[1]:  # otherwise there is no padding or sharing, and the grid only counts up
        x = _tokens(x, grid.flatten())
    if len(x) < variants:
        x = x.expand(variants, -1, -1, -1)
    return x.reshape(-1, grid.shape[1], *x.shape[2:])


def _tokens(x: Float[Tensor, "variant token head d_head"], index: Int[Tensor, " n"]) -> Tensor:
    """On a CPU, selecting along the second axis would first copy all of a slice of a joint projection."""
    if len(x) == 1 and x.is_cpu and not x.is_contiguous():
        return x.squeeze(0).index_select(0, index)[None]
    return x.index_select(1, index)


def _after(
    old: Float[Tensor, "row head before d_head"], new: Float[Tensor, "variant*row head offset d_head"], variants: int
) -> Float[Tensor, "variant*row head key d_head"]:
    if variants == 1:
        return torch.cat([old, new], 2)
    return torch.cat([old.expand(variants, *old.shape), new.unflatten(0, (variants, -1))], 3).flatten(0, 1)


def _no_past(x: Float[Tensor, "variant row offset head d_head"]) -> Float[Tensor, "row head 0 d_head"]:
    return x[0, :, :0].transpose(1, 2)


def _with_the_past(
    x: Float[Tensor, "variant row query kv_head group n"], past: Float[Tensor, "row kv_head n m"]
) -> Float[Tensor, "variant row query kv_head group m"]:
    """One product for each row and head, which reads the past where it lies."""
    product = rearrange(x, "variant row query kv_head group n -> row kv_head (variant query group) n") @ past
    pattern = "row kv_head (variant query group) m -> variant row query kv_head group m"
    return rearrange(product, pattern, variant=len(x), query=x.shape[2], group=x.shape[4])


def whole_rows(
    x: Float[Tensor, "token width"], packed: PackedTokens, base: Activations | None, key: Hashable
) -> Float[Tensor, "row pos width"]:
    """Packed tokens in their rows, after the tokens that `base` keeps under `key`."""
    if not packed.before:
        return x[packed.grid.to(x.device)]
    assert base is not None
    return base.restart[key][base.index].index_put_((packed.row, packed.pos), x.to(packed.row.device)).to(x.device)
