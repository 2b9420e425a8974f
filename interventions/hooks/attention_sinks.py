"""Hook functions that measure attention sinks, and take attention away from them (Bai et al. 2024, arXiv 2410.05648).

With a[k, i] the attention of query k to key i, over the m real queries that can see key i:

    outer degree   d[i] = sum_k a[k, i] / m
    deviation      D[i] = sqrt(sum_k (a[k, i] - d[i])^2) / (m d[i])

The sinks are the keys of largest degree. Attention shrinks the spread of the tokens by a factor of at most the square
root of the largest eigenvalue of A'CA, where C centres the queries. Its diagonal bounds that from below.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interventions.core.errors import check_count, unknown
from interventions.core.moments import RunningMean, moments
from interventions.core.positions import Positions, Real
from interventions.core.sites import Kind, Point, Shape, Sites, listed, select
from interventions.hooks.passes import Batch, Step, check_positions
from interventions.hooks.recipes import labelled
from interventions.model import Hook, Model, editing_hooks, hook_name, shape_of, watching_hook
from interventions.model.running.hook_points import Pattern
from interventions.tensors.layers import widen


def attended(pattern: Pattern) -> Real:
    """The tokens that attend to themselves at all, which padding that is masked out does not."""
    return (pattern.diagonal(dim1=-2, dim2=-1) > 0).any(1)


@dataclass(frozen=True)
class Columns:
    """The attention that each key receives. Padding takes no part, as a query or as a key."""

    pattern: Pattern
    real: Real
    causal: bool

    @cached_property
    def _weights(self) -> Float[Tensor, "batch 1 1 query"]:
        return self.real.to(self.pattern)[:, None, None]

    @cached_property
    def _sums(self) -> Float[Tensor, "batch head key"]:
        return (self._weights @ self.pattern)[:, :, 0]

    @cached_property
    def _queries(self) -> Float[Tensor, "batch 1 key"]:
        """How many queries can see each key."""
        weights = self._weights[:, 0]
        return weights.flip(-1).cumsum(-1).flip(-1) if self.causal else weights.sum(-1, keepdim=True).expand_as(weights)

    @cached_property
    def degrees(self) -> Float[Tensor, "batch head key"]:
        """Padding has -1."""
        return (self._sums / self._queries).masked_fill(~self.real[:, None], -1)

    def sinks(self, count: int) -> Int[Tensor, "batch head sink"]:
        """The keys of largest degree. A text with fewer tokens is filled out with padding."""
        return self.degrees.topk(min(count, self.real.shape[1])).indices

    def deviations(self, keys: Int[Tensor, "batch head sink"]) -> Float[Tensor, "batch head sink"]:
        columns = self.pattern.take_along_dim(keys[:, :, None], -1)
        seeing = self.real[:, None, :, None]
        if self.causal:
            seeing = seeing & (torch.arange(columns.shape[2], device=keys.device)[:, None] >= keys[:, :, None])
        spread = ((columns - self.degrees.gather(-1, keys)[:, :, None]) * seeing).norm(dim=2)
        return spread / (self._sums.gather(-1, keys) + 1e-9)

    def bounds(self) -> Float[Tensor, "batch head"]:
        """The largest diagonal entry of A'CA."""
        squares = (self._weights @ self.pattern.square())[:, :, 0]
        return (squares - self._sums.square() / self._weights.sum(-1)).amax(-1).clamp(min=0)

    def eigenvalues(self) -> Float[Tensor, "batch head"]:
        """The largest eigenvalue of A'CA."""
        centred = (self.pattern - (self._sums / self._weights.sum(-1))[:, :, None]) * self._weights.mT
        squared = centred.mT @ centred
        where = squared.device if squared.is_cuda else "cpu"  # only those two have the kernel
        return torch.linalg.eigvalsh(squared.to(where))[..., -1].to(squared.device)


def similarity(hidden: Float[Tensor, "batch pos d_model"], real: Real) -> Float[Tensor, " batch"]:
    """Over-smoothing: the mean cosine between a text's distinct tokens. NaN for a single token."""
    units, count = F.normalize(widen(hidden), dim=-1).masked_fill_(~real[..., None], 0), real.sum(1)
    return ((units.sum(1).square().sum(-1) - count) / (count * (count - 1))).masked_fill(count < 2, torch.nan)


def drained(pattern: Pattern, share: Float[Tensor, "batch head key"]) -> Pattern:
    """The pattern with this share taken from each key, renormalised. A query that has nothing else is left alone."""
    rest = widen(pattern) * (1 - share[:, :, None])
    total = rest.sum(-1, keepdim=True)
    return torch.where(total > 0, rest / total.clamp_min(torch.finfo(total.dtype).tiny), pattern).to(pattern)


MEASURES = ("degree", "top_degree", "deviation", "cst", "bound", "eigenvalue", "similarity")


class SinkSums(RunningMean):
    """Running sums over texts. `result["degree"]` is a mean of shape `[layer, head]`; `"similarity"`, `[layer]`.

    `sums` holds the count, sum and sum of squares. Its last column is of each text's mean over a layer's heads.
    `tokens` counts the sinks by `(layer, head, token id)`. A head that the model lacks, as in a hybrid's layers
    without attention, has a count of 0 and a mean of NaN.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__(len(MEASURES), shape.n_layers, shape.n_heads + 1)
        self.tokens: Counter[tuple[int, int, int]] = Counter()

    def add(self, measure: str, layer: int, values: Float[Tensor, "batch ..."]) -> None:
        values = values.cpu().double().reshape(len(values), -1)
        heads = [] if measure == "similarity" else list(range(values.shape[1]))
        if heads:
            values = torch.cat([values, values.mean(1, keepdim=True)], 1)
        self.sums[:, MEASURES.index(measure), layer][:, [*heads, -1]] += moments(values)

    def __getitem__(self, measure: str) -> Float[Tensor, "layer ..."]:
        if measure not in MEASURES:
            raise unknown("measure", measure, MEASURES)
        means = self.means[MEASURES.index(measure)]
        return means[:, -1] if measure == "similarity" else means[:, :-1]


class SinkMeter(list[Hook]):
    """Hooks that add each forward pass to `result`. They keep no attention maps."""

    def __init__(
        self, model: Model, top: int, count: int, common: Sequence[int], places: Sequence[int], eigenvalues: bool
    ) -> None:
        self._model, self._shape = model, shape_of(model)
        self.top, self.number, self.common, self.places, self.eigenvalues = top, count, common, places, eigenvalues
        self.result = SinkSums(self._shape)
        self._batch = Batch(model)
        self._real: Bool[Tensor, "batch pos"] | None = None
        for layer in self._shape.attending:
            self.append(watching_hook(layer, partial(self._attention, layer)))
            self.append((hook_name(Point(layer + 1, Kind.RESIDUAL), self._shape), partial(self._output, layer)))

    def expect(self, tokens: Int[Tensor, "batch pos"] | None, attention_mask: Tensor | None = None) -> "SinkMeter":
        """Say which batch runs next."""
        self._batch = Batch(self._model, tokens, attention_mask)
        return self

    @torch.no_grad()
    def _attention(self, layer: int, pattern: Pattern) -> None:
        self._real = None
        step = _step(self._batch, pattern)
        prompts = step.prompts
        if prompts is None or step.repeats_prompt:
            return
        self._real = real = prompts.where("all").to(pattern.device)
        length = real.shape[1]
        columns = Columns(widen(pattern[..., :length, :length]), real, self._shape.causal)
        keys = columns.sinks(max(self.top, self.number))
        degrees = columns.degrees.gather(-1, keys)
        keys, present = keys[..., : self.number], degrees[..., : self.number] >= 0

        add = partial(self.result.add, layer=layer)
        add("degree", values=degrees[..., 0])
        add("top_degree", values=degrees[..., : self.top].clamp(min=0).sum(-1))
        add("deviation", values=(columns.deviations(keys) * present).sum(-1) / present.sum(-1))
        add("bound", values=columns.bounds())
        if self.eigenvalues:
            add("eigenvalue", values=columns.eigenvalues())
        if prompts.tokens is not None:
            tokens = prompts.tokens.to(keys)
            common = torch.isin(tokens, keys.new_tensor(self.common))
            common |= torch.isin(real.cumsum(1) - 1, keys.new_tensor(self.places))
            add("cst", values=(common[:, None].take_along_dim(keys, -1) & present).sum(-1) / present.sum(-1))
            heads, found = present.nonzero()[:, 1], tokens[:, None].take_along_dim(keys, -1)[present]
            self.result.tokens.update((layer, *sink) for sink in zip(heads.tolist(), found.tolist(), strict=True))

    @torch.no_grad()
    def _output(self, layer: int, hidden: Float[Tensor, "batch pos d_model"], hook: object) -> None:
        if self._real is not None:
            real = self._real.to(hidden.device)
            self.result.add("similarity", layer, similarity(hidden[:, : real.shape[1]], real))


def sinks(
    model: Model,
    *,
    top: int = 5,
    count: int = 1,
    common: Iterable[str | int] | None = None,
    common_positions: Iterable[int] = (),
    eigenvalues: bool = False,
    tokens: Int[Tensor, "batch pos"] | None = None,
    attention_mask: Tensor | None = None,
) -> SinkMeter:
    """Measure attention sinks and over-smoothing over all forward passes, in `.result`.

    If you describe the batch with `tokens` or `attention_mask`, call `.expect(tokens)` before a further one.
    List this after the hooks that it should see.

    Args:
        top: `top_degree` is the summed degree of this many keys.
        count: The sinks for `deviation`, `cst` and the tokens, in each head and text.
        common: The tokens that count as common. By default the special tokens and the full stop.
        common_positions: Positions, from 0, that count as common whatever stands there.
        eigenvalues: Also compute the exact eigenvalue that `bound` is a lower bound of, which is slow.
    """
    check_count("top", top)
    check_count("count", count)
    places = list(common_positions)
    if not all(isinstance(place, int) and place >= 0 for place in places):
        raise ValueError(f"common_positions are whole numbers from 0, not {places}.")
    meter = SinkMeter(
        model, int(top), int(count), common_ids(model.tokenizer, shape_of(model).causal, common), places, eigenvalues
    )
    return labelled(meter, "sinks").expect(tokens, attention_mask)


def drain(
    model: Model,
    heads: Sites = "heads",
    *,
    count: int = 1,
    positions: Positions | None = None,
    strength: float = 1.0,
    tokens: Int[Tensor, "batch pos"] | None = None,
    attention_mask: Tensor | None = None,
) -> list[Hook]:
    """Take attention away from the sinks of `heads`, and renormalise what is left.

    The sinks are each head's `count` keys of largest degree in each text, or else the keys at `positions`. In a causal
    model a degree depends on later tokens, so use `positions=0` to score next tokens. Generated tokens lose their
    attention to the prompt's sinks. A query that attends to nothing else keeps its attention. On an encoder's bridge,
    list this before hooks that change the same layer's heads.
    """
    shape, batch = shape_of(model), Batch(model, tokens, attention_mask)
    check_count("count", count)
    if not 0 <= strength <= 1:
        raise ValueError(f"strength is the share of a sink's attention that is taken, from 0 to 1, not {strength}.")
    if positions is not None:
        check_positions(model, positions)
    chosen = torch.zeros(shape.n_layers, shape.n_heads, device="cpu")
    names = listed(heads)
    for site in select(names, shape):
        if site.point.kind is not Kind.HEAD:
            raise ValueError(f"{site} is not a head, so it has no attention. Give heads, such as 'a9.h7'.")
        chosen[site.point.layer, site.unit] = strength
    latest: dict[int, Tensor] = {}

    def edit(layer: int, pattern: Pattern) -> Pattern:
        step = _step(batch, pattern)
        prompts = step.prompts
        if prompts is not None:
            real = prompts.where("all").to(pattern.device)
            if positions is None:
                length = real.shape[1]
                columns = Columns(widen(pattern[..., :length, :length].detach()), real, shape.causal)
                latest[layer] = torch.zeros_like(columns.degrees).scatter(-1, columns.sinks(count), 1)
            else:
                latest[layer] = prompts.where(positions)[:, None]
        share = latest[layer].to(pattern.device) * chosen[layer, : pattern.shape[1], None].to(pattern.device)
        keys = pattern.shape[-1]
        share = torch.nn.functional.pad(share, (0, max(step.past + pattern.shape[-2], keys) - share.shape[-1]))
        return drained(pattern, share[..., -keys:])  # a sliding window's cache keeps only the latest keys

    layers = sorted({site.point.layer for site in select(names, shape)})
    mask = None if batch.described is None else batch.described.real
    hooks = [hook for at in layers for hook in editing_hooks(model, at, partial(edit, at), mask)]
    for _, function in hooks:
        vars(function)["looks_ahead"] = positions is None and shape.causal
    return labelled(hooks, "drain", names, count=count, positions=positions, strength=strength)


def _step(batch: Batch, pattern: Pattern) -> Step:
    """Tokens that the model masks are padding too, even if we could not see its mask."""
    step = batch.attention_step(pattern)
    if step.prompts is None or step.prompts.described:
        return step
    real = step.prompts.real.to(pattern.device)
    real = real & attended(pattern)[:, : real.shape[1]]
    return step._replace(prompts=replace(step.prompts, real=real))


def common_ids(tokenizer: Any, causal: bool, common: Iterable[str | int] | None = None) -> list[int]:
    """The ids of the common tokens, with and without a space before them."""

    def spellings(text: str) -> list[int]:
        if tokenizer is None:
            return []
        found = [tokenizer.encode(form, add_special_tokens=False) for form in (text, f" {text}")]
        unknown_id = None if text == tokenizer.unk_token else tokenizer.unk_token_id
        return [ids[0] for ids in found if len(ids) == 1 and ids[0] != unknown_id]

    if common is None:
        names = ("bos", "eos") if causal else ("cls", "sep", "mask")
        special = (getattr(tokenizer, f"{name}_token_id", None) for name in names)
        return sorted({token for token in special if token is not None} | {*spellings(".")})
    ids = set()
    for token in [common] if isinstance(common, str) else common:
        if not (found := spellings(token) if isinstance(token, str) else [int(token)]):
            raise ValueError(f"{token!r} is not one token in this model. Give single tokens, or ids, in common=.")
        ids.update(found)
    return sorted(ids)
