"""Apply the gates of one point to each forward pass, of the prompts and of the tokens that are generated after them."""

from collections.abc import Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from interventions.core.gates import mix
from interventions.core.positions import Positions
from interventions.core.sites import Point
from interventions.hooks.batches import Batch, Step
from interventions.hooks.pattern_keys import check_whole, mean_keys, moved
from interventions.hooks.sources import Source
from interventions.model.hook_points import Activation

Entry = tuple[Tensor, int]  # one element of a family's gates


class Gate:
    """The gates at one point.

    In generation, positions refer to the prompt. Generated tokens are changed only by an ablation under
    `"all"`. They have no position among the prompts, so `"position_mean"` gives them the mean over all tokens.
    """

    def __init__(
        self,
        point: Point,
        units: Mapping[int, float | Tensor | Entry],
        source: Source,
        positions: Positions,
        given: Batch,
    ) -> None:
        self.point, self.units, self.source, self.positions, self.given = (point, units, source, positions, given)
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
        columns = []
        for value in self.units.values():
            value = value[0].flatten()[value[1]] if isinstance(value, tuple) else value
            columns.append(step.by_token(value, live, "gate"))
        opened = torch.stack(torch.broadcast_tensors(*columns), -1)
        units = torch.tensor(list(self.units), device=live.device)
        return opened.new_zeros(*opened.shape[:2], live.shape[2]).index_copy(-1, units, opened)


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
        keys, means = mean_keys(self.real, self.values.shape[-1]), self.values.expand(-1, count, -1, -1)
        return moved(self.source.model, self.point.layer, True, means, keys, self.real)
