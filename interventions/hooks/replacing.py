"""Replace an activation by its source in the forward pass that is running, as far as its gates are open.

A `Source` gives zeros, means or another run's values, aligned with the running tokens. A `Gate` lets them in, at the
prompts and at the tokens that are generated after them. An attention pattern has a second axis of tokens, its keys,
which must be carried from the columns of one padded batch to those of another too.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interventions.core.errors import check_choice
from interventions.core.gates import mix
from interventions.core.padding import find_padding
from interventions.core.positions import Positions, Prompts, Real, as_indices, is_mask
from interventions.core.sites import Kind, Point, Shape
from interventions.core.sources import (
    ABLATIONS,
    averaged,
    keyed_by_mean,
    keys_of_mean,
    mean_positions,
    rekeyed,
    summed_by_position,
    within_sight,
)
from interventions.engines.edges.rewiring import Pass
from interventions.hooks.passes import Batch, Step, check_hooks, check_whole
from interventions.hooks.recording import Cache, take
from interventions.model import Hook, Model, hook_name, shape_of
from interventions.model.anatomy.outline import earliest_keys
from interventions.model.running.hook_points import Activation, at_point, by_unit
from interventions.tensors.devices import upload
from interventions.tensors.layers import widen


@dataclass(frozen=True)
class Source:
    """Either an ablation's `rule`, applied to `cache` or else to the running batch, or a `cache` as it is.

    `prompts` describes the cached batch where the cache itself does not.
    """

    rule: str | None
    cache: Mapping[str, Tensor] | None
    model: Model
    prompts: Prompts | None = None

    def __post_init__(self) -> None:
        if self.rule is not None:
            check_choice("source", self.rule, ABLATIONS)
        if self.cache is not None and not hasattr(self.cache, "keys"):
            raise TypeError(
                f"Expected the .result of hooks.record or an ActivationCache, not a {type(self.cache).__name__}."
            )

    @staticmethod
    def of(model: Model, source: str | Mapping[str, Tensor], cache: Mapping[str, Tensor] | None) -> "Source":
        """From a hook function's arguments: the name of an ablation with its `cache`, or else a cache to patch from."""
        return Source(source, cache, model) if isinstance(source, str) else Source(None, source, model)

    @property
    def shape(self) -> Shape:
        return shape_of(self.model)

    @property
    def constant(self) -> bool:
        """Whether every position gets the same value, as under a zero or mean ablation."""
        return self.rule in ("zero", "mean")

    def values(self, point: Point, live: Activation, prompts: Prompts, positions: Positions) -> Activation:
        """What replaces `live`, the activation of `prompts`, at `positions`."""
        if self.rule == "zero":
            return live.new_zeros(1, 1, 1, 1)
        values, theirs = self._by_token(point, live, prompts, positions)
        if point.kind is not Kind.PATTERN:
            return values
        keys = _aligned_keys(theirs, prompts) if self.rule is None else _mean_keys(prompts.real, values.shape[-1])
        return _with_keys_at(self.model, point.layer, self.shape.causal, values, keys, prompts.real)

    def last_pattern(self, point: Point, live: Activation, prompts: Prompts) -> Float[Tensor, "batch 1 head width"]:
        """The mean pattern of the last tokens, with its keys counted as `keyed_by_mean` counts them."""
        return take(self._by_token(point, live, prompts, "last")[0], prompts.columns([-1]))

    def _by_token(
        self, point: Point, live: Activation, prompts: Prompts, positions: Positions
    ) -> tuple[Activation, Prompts]:
        """The source for each of our tokens, and the prompts that it comes from. A pattern still has their keys."""
        if self.cache is None and prompts.rebatched:
            raise ValueError(
                f"The {self.rule} of the running batch would make each prompt's result depend on the other prompts "
                "that share its batch. Record the sites on some prompts first, and pass that result as cache=."
            )
        values, theirs = (live, prompts) if self.cache is None else self._cached(self.cache, point, prompts)
        recorded = self.cache.positions if isinstance(self.cache, Cache) else "all"
        held = as_indices(recorded)
        one_position = held is not None and len(held) == 1 and held == as_indices(positions)
        if self.rule == "position_mean" or (self.rule == "mean" and one_position):
            _check_other_prompts(values, theirs, live, prompts)
        if point.kind is Kind.PATTERN:
            values = values[..., : theirs.real.shape[1]]  # any further keys are generated tokens
            if self.rule == "position_mean":
                width = max(theirs.real.shape[1], prompts.real.shape[1])
                values = keyed_by_mean(values, _mean_positions(theirs, width), width)
        if self.rule == "mean":
            kept = self.cache.real if held and isinstance(self.cache, Cache) else theirs.where(recorded)
            return widen(values[kept.to(values.device)]).mean(0)[None, None], theirs
        if self.rule == "position_mean":
            if held is None:
                return _position_means(
                    values, theirs, theirs.where(recorded), prompts, prompts.where(positions)
                ), theirs
            values = widen(values).mean(0, keepdim=True)
        present = theirs.where(recorded) if is_mask(recorded) else None
        if len(values) > 1:
            pick = partial(prompts.layout.picked, what="cache")
            values, present = pick(values), None if present is None else pick(present)
            tokens = None if theirs.tokens is None else pick(theirs.tokens)
            theirs = Prompts(pick(theirs.real), tokens, doubt=theirs.doubt, known=theirs.known)

        indices = as_indices(positions)
        if held is not None and (indices is None or not set(indices) <= set(held)):
            raise ValueError(f"The cache holds only positions {held}. Patch those, or record at all positions.")
        if indices is None:
            theirs.check_padding()
            columns = prompts.aligned_to(theirs, positions)
        else:
            found = prompts.real.new_tensor([held.index(i) for i in indices], dtype=torch.long) if held else None
            found = theirs.columns(indices).to(prompts.real.device) if found is None else found
            columns = torch.zeros_like(prompts.real, dtype=torch.long)
            columns.scatter_(1, prompts.columns(indices), found.expand(len(columns), -1))
        if present is not None and (prompts.where(positions) & ~take(present, columns).to(columns.device)).any():
            raise ValueError("The cache was recorded under a mask that leaves out positions to be patched.")
        return take(values, columns), theirs

    def _cached(self, cache: Mapping[str, Tensor], point: Point, running: Prompts) -> tuple[Activation, Prompts]:
        name = hook_name(point, self.shape)
        try:
            values = by_unit(cache[name], point, self.shape)
        except KeyError:
            raise ValueError(f"The cache has no {name}. Record these sites, and run the model, first.") from None
        known = self.prompts or (cache.prompts if isinstance(cache, Cache) else None)
        if known is not None:
            return values, known
        if _may_be_padded(self.model, cache, values, running):
            raise ValueError(
                "This ActivationCache may be of padded prompts, but it does not say where its padding is. Use "
                "hooks.record in its place, or pass cache_tokens= to hooks.patch."
            )
        return values, Prompts.unpadded(values)


def _may_be_padded(model: Model, cache: Mapping[str, Tensor], values: Activation, running: Prompts) -> bool:
    """A cache has no tokens, but its embeddings show the padding.

    Without those, we take its prompts to be as long as the running ones, provided that all of these fill its width.
    """
    pad = getattr(model.tokenizer, "pad_token_id", None)
    if len(values) == 1 or pad is None:
        return False
    try:
        embedded = widen(cache["hook_embed"])
    except KeyError:
        return running.rebatched or bool((running.real.sum(1) != values.shape[1]).any())
    padding = model.W_E[pad].to(embedded)
    is_pad = (F.cosine_similarity(embedded, padding, dim=-1) > 0.9999) | (embedded == padding).all(-1)
    return not find_padding(torch.where(is_pad, pad, -1), model.tokenizer).real.all()


def _check_other_prompts(values: Activation, theirs: Prompts, live: Activation, ours: Prompts) -> None:
    """Refuse a mean over nothing but the prompt that is running. It would change nothing, and so find nothing."""
    if len(ours.real) != ours.layout.count or (theirs.real.sum(1) != int(ours.real[0].sum())).any():
        return
    if theirs.tokens is None or ours.tokens is None:
        alone = len(values) == 1 and torch.equal(values.to(live), live)
    else:
        alone = len({*theirs.sequences(), *ours.sequences()}) == 1
    if alone:
        raise ValueError(
            "The mean is over only the prompt that is running, so it is that prompt's own value, and nothing would be "
            "ablated. Record other prompts and pass them as cache=, or use 'zero'. To put back values from another "
            "run of the same prompt, use hooks.patch."
        )


def _mean_positions(prompts: Prompts, width: int) -> Int[Tensor, "batch pos"]:
    return mean_positions(prompts.real.cumsum(1) - 1, prompts.real.sum(1) - 1, width)


def _position_means(values: Activation, theirs: Prompts, held: Tensor, ours: Prompts, wanted: Tensor) -> Activation:
    """For each of our tokens, the mean of the `held` values at its position."""
    width, held = max(theirs.real.shape[1], ours.real.shape[1]), held.to(values.device)
    given, needed = (_mean_positions(prompts, width).to(values.device) for prompts in (theirs, ours))
    sums = summed_by_position(values[held], given[held], width)
    if not sums[needed[wanted.to(values.device)], 0].all():
        raise ValueError("The cache has no token at some of these positions. Record longer prompts, or use 'mean'.")
    return averaged(sums)[needed].unflatten(-1, values.shape[2:])


def _aligned_keys(theirs: Prompts, ours: Prompts) -> Int[Tensor, "batch old_key"]:
    """For each of their tokens, our column that takes the attention to it."""
    rows = len(ours.real)
    tokens = None if theirs.tokens is None else theirs.tokens.expand(rows, -1)
    try:
        return Prompts(theirs.real.expand(rows, -1), tokens).aligned_to(ours)
    except ValueError:
        raise ValueError(
            "These prompts and the cache's differ in length, and a pattern's keys must be aligned, even at the last "
            "token. Make the cache with hooks.record, which keeps its tokens."
        ) from None


def _mean_keys(real: Real, width: int) -> Int[Tensor, "batch width"]:
    """The column that each key of a mean pattern stands for."""
    columns = (~real).argsort(dim=1, stable=True)
    return columns.gather(1, keys_of_mean(real.sum(1), width))


def _with_keys_at(
    model: Model,
    layer: int,
    causal: bool,
    pattern: Float[Tensor, "batch query head old_key"],
    keys: Int[Tensor, "batch old_key"],
    real: Real,
) -> Float[Tensor, "batch query head pos"]:
    """A pattern with its attention moved to the columns `keys`. Its queries are the last columns of `real`."""
    columns = torch.arange(real.shape[1], device=real.device)[None, -pattern.shape[1] :]
    positions = (real.cumsum(1) - 1).clamp(min=0)[:, -pattern.shape[1] :]
    earliest = earliest_keys(model, layer, positions) + columns - positions
    return rekeyed(pattern, within_sight(keys[:, None].to(real.device), columns, earliest, causal), real.shape[1])


class Opened(NamedTuple):
    """Some units with `value` as the gate of them all, or else each with its own of the `entries` of that tensor."""

    units: Int[np.ndarray, " unit"]
    value: float | Tensor = 1.0
    entries: Int[np.ndarray, " unit"] | None = None


class Gate:
    """The gates at one point. Of several that are `opened` on one unit, the last counts.

    In generation, positions refer to the prompt. Generated tokens are changed only by an ablation under
    `"all"`. They have no position among the prompts, so `"position_mean"` gives them the mean over all tokens.
    """

    def __init__(
        self, point: Point, opened: Sequence[Opened], source: Source, positions: Positions, given: Batch
    ) -> None:
        self.point, self.opened, self.source, self.positions, self.given = point, opened, source, positions, given
        self.ablates_generated = source.rule is not None and isinstance(positions, str) and positions == "all"
        self.everywhere = self.ablates_generated and source.constant
        self.prompt: tuple[int, int] | None = None  # the shape of the latest prompt
        self.values = torch.empty(0, device="cpu")  # and the source for the tokens that are generated after it

    def __call__(self, live: Activation) -> Activation:
        batch, width = live.shape[:2]
        step = self.given.step(batch, width, live.device, self.prompt)
        if step.prompts is None:
            return mix(live, self.values, self._gates(live, step)) if self.ablates_generated else live
        prompts, length = step.prompts, step.prompts.real.shape[1]
        self.prompt = batch, length
        values = self.source.values(self.point, live[:, :length], prompts, self.positions)
        gates = self._gates(live, step)
        if self.everywhere:
            self.values = values.detach()
            return mix(live, values, gates)

        where = step.widened(prompts.where(self.positions), live, self.ablates_generated)
        if values.shape[1] == length:
            values = F.pad(values, (0, 0, 0, 0, 0, width - length))
        if self.ablates_generated:
            mean = replace(self.source, rule="mean").values(self.point, live[:, :length], prompts, "all")
            self.values = mean.detach()
            values = values.where(step.widened(prompts.real, live, False)[..., None, None], mean)
        return mix(live, values, gates * where[..., None])

    def _gates(self, live: Activation, step: Step) -> Float[Tensor, "#batch #pos unit"]:
        values = []
        for _, value, entries in self.opened:
            if isinstance(value, Tensor) and entries is not None:
                values.append(value.flatten()[upload(entries, value.device)].to(live)[None, None])
            else:
                values.append(step.by_token(value, live, "gate")[..., None])
        gates = live.new_zeros(*torch.broadcast_shapes(*(value.shape[:2] for value in values)), live.shape[2])
        for opened, value in zip(self.opened, values, strict=True):
            gates[..., upload(opened.units, live.device)] = value
        return gates


class PatternGate(Gate):
    """The gates on a layer's attention patterns. Under `"position_mean"`, generated tokens attend as last tokens do."""

    real: Bool[Tensor, "batch pos"]  # the tokens so far, of the prompts and after them

    def __call__(self, live: Activation) -> Activation:
        if self.source.rule == "zero":
            return super().__call__(live)
        batch, width, _, keys = live.shape
        step = self.given.step(batch, width, live.device, self.prompt)
        if step.prompts is None:
            if not self.ablates_generated:
                return live
            self.real = F.pad(self.real, (0, 1), value=True)
            return mix(live, self._after_prompt(1)[..., -keys:], self._gates(live, step))  # a window keeps fewer keys

        check_whole(live)
        if self.ablates_generated and step.forced is not None:
            raise ValueError(
                "A hook has no mean attention pattern for the teacher-forced tokens of a long answer. Give it "
                "positions=, or use the method's own source='position_mean'."
            )
        prompts, length = step.prompts, step.prompts.real.shape[1]
        generated, own = width - length, live[:, :length, :, :length]
        self.prompt, self.real = (batch, length), F.pad(prompts.real, (0, generated), value=True)
        values = F.pad(self.source.values(self.point, own, prompts, self.positions), (0, generated, 0, 0, 0, generated))
        if self.ablates_generated:
            self.values = self.source.last_pattern(self.point, own, prompts).detach()
            if generated:
                values = torch.cat([values[:, :length], self._after_prompt(generated)], 1)
        where = step.widened(prompts.where(self.positions), live, self.ablates_generated)
        return mix(live, values, self._gates(live, step) * where[..., None])

    def _after_prompt(self, count: int) -> Float[Tensor, "batch count head key"]:
        """The source of the latest `count` generated tokens."""
        keys, means = _mean_keys(self.real, self.values.shape[-1]), self.values.expand(-1, count, -1, -1)
        return _with_keys_at(self.source.model, self.point.layer, True, means, keys, self.real)


def changing(model: Model, point: Point, change: Callable[[Activation], Activation], rewrites: bool = True) -> Hook:
    """A hook that puts `change(activation)` in place of the activation, and shows that to any hooks on edges.

    `change` must treat each token by itself, which lets the fused engine run it. One that `rewrites` the stream, and
    does not just add a vector to it, leaves edges undefined.
    """
    check_hooks(model, [point])
    shared = Pass.of(model)

    def changed(live: Activation) -> Activation:
        result = change(live)
        shared.changed(point, result)
        return result

    name, function = at_point(point, shape_of(model), changed)
    vars(function).update(by_token=True, rewrites=rewrites)
    return name, function
