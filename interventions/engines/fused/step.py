"""What the fused engine hands to one of the model's layers: a `Step`, and the attention function behind it.

The layer shows each activation to the step, where the gates act. It calls the step to attend too, which puts the
packed tokens of many variants back among the recorded keys and values of the unchanged tokens before them.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property, partial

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
from interventions.engines.fused.rules import Following, scaled_back, with_gradient_of
from interventions.model.anatomy.interface import softmax
from interventions.tensors.devices import picked, selection
from interventions.tensors.layers import capped, widen

_MOST_HEADS = 65_535  # in one launch of a CUDA attention kernel, over all its rows

Past = tuple[Float[Tensor, "row before kv_head d_head"], Float[Tensor, "row before kv_head d_head"]]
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
        shows_pattern: Whether `visit` sees the attention pattern, which is otherwise never held in memory.
        following: The changed backward rules that are in force, if any are.
        shows_output: Whether `visit` sees attention's output, which few runs need.
        shows_mask: Whether it sees the attention mask, which is held in memory as the pattern is.
    """

    layer: int
    rows: Rows
    attention: "Attention"
    base: Activations | None
    visit: Visitor
    attending: int
    feeding: int
    recording: bool = False
    shows_pattern: bool = False
    following: Following | None = None
    shows_output: bool = False
    shows_mask: bool = False

    def at(self, kind: Kind, live: Packed) -> Packed:
        packed = self.attention.keys if kind in ACROSS_TOKENS else self.attention.queries
        return self.visit(Point(self.layer, kind), live, packed)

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
        past, before = None, self.attention.keys.before
        if self.base is not None and self.recording:
            self.base.restart[self.layer, "keys"] = k[0].clone(memory_format=torch.contiguous_format)
            self.base.restart[self.layer, "values"] = v[0].clone(memory_format=torch.contiguous_format)
        elif self.base is not None and before:
            past = self._past(self.base, before, heads and heads[1])
        if heads is not None and sinks is not None:
            sinks = sinks[selection(heads[0], q.device)]
        edit = self._showing(Kind.PATTERN) if self.shows_pattern else None
        mask = self._showing(Kind.MASK) if self.shows_mask else None
        if self.following is None:
            return self.attention(q, k, v, past, Scores(scale, cap, sinks, allowed, mask=mask), edit)
        rules = self.following.rules
        with self.following.paused():
            q, k = (scaled_back(x, rules.to_scores) for x in (q, k))
            scores = Scores(scale, cap, sinks, allowed, rules.temperature, mask)
            return self.attention(q, k, scaled_back(v, rules.to_values), past, scores, edit)

    def _showing(self, kind: Kind) -> PatternEdit:
        return partial(self.attention.shown, partial(self.at, kind), len(self.rows.positions))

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


@dataclass(frozen=True)
class Scores:
    """How a layer turns its queries and keys into a pattern.

    The scores are multiplied by `scale` and softly limited to `cap`. `sinks` has a learned score for each head that
    takes attention away from all tokens. `allowed` says which positions a query sees, if it is not all earlier ones.
    With a `temperature`, the pattern is differentiated as a softer one. `mask` changes the attention mask.
    """

    scale: float
    cap: float | None = None
    sinks: Float[Tensor, " head"] | None = None
    allowed: Bool[Tensor, "query key"] | None = None
    temperature: float | None = None
    mask: PatternEdit | None = None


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
        q, k, v = (_in_rows(x, at.grid, variants) for x, at in ((q, self.queries), (k, self.keys), (v, self.keys)))
        explicit = edit or scores.mask or scores.cap or scores.sinks is not None or scores.temperature
        if explicit or (past is not None and self.has_long_past):
            q, k, v = (x.unflatten(0, (variants, -1)) for x in (q, k, v))
            z = self._sharing_the_past(q, k, v, past or (k[0, :, :0], v[0, :, :0]), scores, edit).flatten(0, 1)
        else:
            z = self._copying_the_past(q, k, v, past, scores, variants)
        z = z.reshape(variants, -1, *z.shape[2:])
        return z if len(self.queries) == z.shape[1] else _tokens(z, self._kept)

    @property
    def has_long_past(self) -> bool:
        return self.keys.before > self.keys.grid.shape[1]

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

    def _copying_the_past(
        self, q: Tensor, k: Tensor, v: Tensor, past: Past | None, scores: Scores, variants: int
    ) -> Float[Tensor, "variant*row query head d_head"]:
        """One fused kernel. Best when the past is short."""
        if past is not None:
            k, v = (_after(old, new, variants) for old, new in zip(past, (k, v), strict=True))
        queries = q.shape[1]
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        grouped = q.shape[1] != k.shape[1]
        if grouped and q.device.type != "cpu":  # a GPU could otherwise take its kernel that holds every pattern
            k, v, grouped = *(x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v)), False
        attend: Callable[..., Tensor] = partial(F.scaled_dot_product_attention, scale=scores.scale, enable_gqa=grouped)

        # A GPU's flash kernel takes no mask. It needs none if the past gets queries too, which are then dropped.
        unmasked = self.keys.aligned and scores.allowed is None and (self.queries is self.keys or not self.keys.causal)
        if unmasked and (past is None or q.device.type != "cpu"):
            inputs = [q if past is None else F.pad(q, (0, 0, self.keys.before, 0)), k, v]
            attend = partial(attend, is_causal=self.keys.causal)
        else:
            mask = self._seen(scores)[:, None]
            inputs = [q, k, v, mask if variants == 1 else mask.repeat(variants, 1, 1, 1)]
        if len(q) * q.shape[1] <= _MOST_HEADS:
            z = attend(*inputs)
        else:
            pieces = zip(*(x.split(_MOST_HEADS // q.shape[1]) for x in inputs), strict=True)
            z = torch.cat([attend(*piece) for piece in pieces])
        return (z if z.shape[2] == queries else z[:, :, -queries:]).transpose(1, 2)

    def _sharing_the_past(
        self, q: Tensor, k: Tensor, v: Tensor, past: Past, scores: Scores, edit: PatternEdit | None
    ) -> Tensor:
        """All variants meet a row's past in one product, so it is never copied. Best when the past is long."""
        old_k, old_v = past
        q, k, old_k = widen(q), widen(k), widen(old_k)  # in float16, Pythia's scores overflow
        q = q.unflatten(-2, (k.shape[-2], -1))  # axes: variant row query kv_head group d_head
        if k.shape[2] == 1:  # a batched product of single vectors is slower than broadcasting
            own_scores = torch.linalg.vecdot(q, k[..., None, :])[..., None]
        else:
            own_scores = torch.einsum("vrqhgd,vrkhd->vrqhgk", q, k)
        logits = torch.cat([_with_the_past(q, old_k.permute(0, 2, 3, 1)), own_scores], -1)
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
        old, own = pattern.split([old_k.shape[1], k.shape[2]], -1)
        z = own * v[..., None, :] if k.shape[2] == 1 else torch.einsum("vrqhgk,vrkhd->vrqhgd", own, v)
        z = z.add_(_with_the_past(old, old_v.transpose(1, 2)))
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
    """Selecting along the second axis would first copy all of `x`, if that is a slice of a joint projection."""
    if len(x) == 1 and not x.is_contiguous():
        return x.squeeze(0).index_select(0, index)[None]
    return x.index_select(1, index)


def _after(
    old: Float[Tensor, "row before head d_head"], new: Float[Tensor, "variant*row offset head d_head"], variants: int
) -> Float[Tensor, "variant*row key head d_head"]:
    if variants == 1:
        return torch.cat([old, new], 1)
    return torch.cat([old.expand(variants, *old.shape), new.unflatten(0, (variants, -1))], 2).flatten(0, 1)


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
        return x[packed.grid]
    assert base is not None
    return base.restart[key][base.index].index_put_((packed.row, packed.pos), x)
