"""The gates of a dictionary's features and error, as hooks. `spaces.features.space` gives their meaning."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interventions.core.positions import Positions, Prompts
from interventions.core.sites import Point
from interventions.engines.edges.rewiring import Pass
from interventions.hooks.batches import Batch, Step
from interventions.hooks.point_gates import Gate
from interventions.hooks.sources import Source
from interventions.model import Hook, Model
from interventions.model.hook_points import Activation, at_point
from interventions.spaces.features.attached import Attached
from interventions.spaces.features.dictionary import Dictionary
from interventions.spaces.features.names import ERROR
from interventions.tensors.devices import upload
from interventions.tensors.layers import widen

# The values of the gated features, and after them those of the error, each as a unit of its own.
Parts = Float[Tensor, "batch pos part 1"]


class Opened(NamedTuple):
    """Some units of a dictionary with one gate for all, or else with the entries of `value` from `first` on."""

    units: Int[np.ndarray, " unit"]
    value: float | Tensor
    first: int | None


def feature_hooks(
    model: Model, dictionary: Dictionary, opened: Sequence[Opened], source: Source, positions: Positions, given: Batch
) -> list[Hook]:
    """Hooks that split the site into features and error, gate those like any other units, and add the change back."""
    attached, shape, shared = Attached(model, dictionary), source.shape, Pass.of(model)
    dictionary = attached.dictionary  # as it reads this model
    units = np.unique(np.concatenate([each.units for each in opened]))
    features, has_error = units[units != ERROR], ERROR in units

    def split(site: Activation, before: Activation) -> Parts:
        x, read = widen(site).flatten(2).flatten(0, 1), attached.read(before.flatten(2).flatten(0, 1).to(site.device))
        chosen = upload(features, x.device)
        active = dictionary.active(read, None if has_error else chosen)
        parts = [active.columns(chosen)]
        if has_error:  # the decoder's bias is no part of what a zero ablation removes
            parts.append(x - dictionary.written(active) - (dictionary.rest(read) if source.rule == "zero" else 0))
        return torch.cat(parts, 1).unflatten(0, site.shape[:2])[..., None]

    encoded = _Encoded(source.rule, source.cache, model, source.prompts, attached.hooked_input, split)
    gate, inputs = _FeatureGate(attached.point, opened, features, encoded, positions, given), list[Activation]()

    def note(live: Activation) -> None:
        inputs[:] = [live]

    def gated(live: Activation) -> Activation:
        parts = split(live, inputs.pop() if inputs else live)
        change = (gate(parts) - parts)[..., 0]
        moved = change[..., : len(features)] @ dictionary.like(change).decoder[upload(features, live.device)]
        moved = moved + change[..., len(features) :] if has_error else moved
        shared.changed(attached.point, result := (live + moved.view(live.shape)).to(live.dtype))
        return result

    hooks = [at_point(attached.hooked_input, shape, note)] if dictionary.reads else []
    hooks.append(at_point(attached.point, shape, gated))
    for _, function in hooks:  # the fused engine runs only hooks that treat each token of one point by itself
        vars(function)["by_token"] = not dictionary.reads and (source.rule == "zero" or source.cache is not None)
    return hooks


@dataclass(frozen=True)
class _Encoded(Source):
    """A source whose cache is read through the dictionary, so that a mean is that of the features."""

    input: Point | None = None
    split: Callable[[Activation, Activation], Parts] | None = None

    def _cached(self, cache: Mapping[str, Tensor], point: Point, running: Prompts) -> tuple[Parts, Prompts]:
        assert self.input is not None and self.split is not None
        site, prompts = super()._cached(cache, point, running)
        return self.split(site, super()._cached(cache, self.input, running)[0]), prompts


class _FeatureGate(Gate):
    def __init__(
        self,
        point: Point,
        opened: Sequence[Opened],
        features: Int[np.ndarray, " feature"],
        source: Source,
        positions: Positions,
        given: Batch,
    ) -> None:
        super().__init__(point, {}, source, positions, given)
        self.opened, self.features = opened, features

    def _gates(self, live: Parts, step: Step) -> Float[Tensor, "#batch #pos part"]:
        values = []
        for units, value, first in self.opened:
            if isinstance(value, Tensor) and first is not None:
                values.append(value.flatten()[first : first + len(units)].to(live)[None, None])
            else:
                values.append(step.by_token(value, live, "gate")[..., None])
        count = len(self.features)
        gates = live.new_zeros(*torch.broadcast_shapes(*(value.shape[:2] for value in values)), count + 1)
        for (units, *_), value in zip(self.opened, values, strict=True):
            columns = np.where(units == ERROR, count, np.searchsorted(self.features, units))
            gates[..., upload(columns, live.device)] = value
        return torch.cat([gates[..., :count], gates[..., count:].expand(-1, -1, live.shape[2] - count)], -1)
