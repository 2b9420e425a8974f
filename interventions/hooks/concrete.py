"""Hard-concrete gates (Louizos et al. 2018, arXiv 1712.01312), to train with a loss of your own."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from interventions.core.errors import check_count
from interventions.core.sites import Sites
from interventions.hooks.gating import gate
from interventions.model import Hook, Model
from interventions.spaces import Nodes, space_of
from interventions.tensors.devices import upload


class Concrete(nn.Module):
    """The distribution of `HardConcrete`, for gates that are known only by their number."""

    def __init__(
        self, logits: Float[Tensor, " site"], temperature: float = 2 / 3, stretch: tuple[float, float] = (-0.1, 1.1)
    ) -> None:
        super().__init__()
        if not (temperature > 0 and stretch[0] < 0 and stretch[1] >= 1):
            raise ValueError(
                f"temperature must be above 0, and stretch from below 0 to at least 1. Got {temperature} and {stretch}."
            )
        self.logits, self.temperature, self.stretch = nn.Parameter(logits), temperature, stretch

    @property
    def margin(self) -> float:
        """P(z > 0) is sigmoid(logits + margin)."""
        return self.temperature * math.log(-self.stretch[1] / self.stretch[0])

    def probabilities(self) -> Float[Tensor, " site"]:
        """The chance that each z is above 0."""
        return (self.logits + self.margin).sigmoid()

    def expected_l0(self) -> Float[Tensor, ""]:
        return self.probabilities().sum()

    def forward(
        self, batch: int | None = None, generator: torch.Generator | None = None, shift: Tensor | float = 0.0
    ) -> Float[Tensor, "*batch site"]:
        """A draw of z, or one for each of `batch` rows. `shift` is added to every logit."""
        logits = (self.logits + shift).expand(*([] if batch is None else [batch]), -1)
        if not self.training:
            return (logits > 0).to(logits)
        draw = partial(torch.rand, logits.shape, generator=generator, device=(generator or logits).device)
        # The rows share out the quantiles of each site's noise, which keeps the mean and lowers the variance.
        uniform = draw() if batch is None else (draw().argsort(0) + draw()) / batch
        concrete = ((logits + upload(uniform, logits.device, logits.dtype).logit(1e-6)) / self.temperature).sigmoid()
        low, high = self.stretch
        return (low + (high - low) * concrete).clamp(0, 1)


class HardConcrete(Concrete):
    """A trainable mask z in [0, 1] on sites or edges, which is often exactly 0 or exactly 1.

    z = clip(low + (high - low) sigmoid((logits + logistic noise) / temperature), 0, 1), with stretch = (low, high)

    A site with z = 1 is kept and one with z = 0 is replaced by its source; `patches=True` reverses that, as in
    DiffMask+. In evaluation mode z is binary. The model is not a submodule, so `parameters()` has only `logits`.

        mask = hooks.HardConcrete(model, "heads")
        loss = my_loss(model.run_with_hooks(tokens, fwd_hooks=mask.hooks())) + 0.01 * mask.expected_l0()
    """

    def __init__(
        self,
        model: Model,
        over: Sites = "heads",
        *,
        init: float | Float[Tensor, " site"] = 3.0,
        temperature: float = 2 / 3,
        stretch: tuple[float, float] = (-0.1, 1.1),
        patches: bool = False,
    ) -> None:
        space = space_of(model, over)
        values = torch.as_tensor(init, dtype=torch.float32, device=next(model.parameters()).device).detach().flatten()
        if len(values) not in (1, len(space)):
            raise ValueError(f"init has {len(values)} values for {len(space)} sites. Give one, or one for each.")
        super().__init__(values.expand(len(space)).clone(), temperature, stretch)
        self.space, self._model, self.patches = space, (model,), patches

    @property
    def names(self) -> list[str]:
        return list(self.space.names)

    def top(self, size: int) -> list[str]:
        """The names of the largest logits."""
        check_count("size", size, len(self.space))
        return [self.space.names[index] for index in self.logits.topk(size).indices.tolist()]

    def hooks(
        self,
        source: str | Mapping[str, Tensor] = "zero",
        *,
        batch: int | None = None,
        generator: torch.Generator | None = None,
        **options: Any,
    ) -> list[Hook]:
        """Hook functions for one draw, so call this at every step. `source` and the options are `hooks.gate`'s."""
        z = self(batch, generator)
        gates = z if self.patches else 1 - z
        if batch is None:
            return gate(self._model[0], {self.space.over: gates}, source, **options)
        if not isinstance(self.space, Nodes):
            raise ValueError("A draw for edges serves the whole batch. Leave batch= out.")
        return gate(self._model[0], dict(zip(self.space.sites, gates.unbind(1), strict=True)), source, **options)


def shift_for(logits: Float[Tensor, " site"], total: float | Float[Tensor, ""]) -> Float[Tensor, ""]:
    """The shift at which sigmoid(logits + shift) sums to `total`, with its implicit gradient.

    Each round of the search tries 15 shifts at once, and keeps the sixteenth of its range that holds the answer.
    """
    with torch.no_grad():
        least, most = logits.aminmax()
        low, width, ticks = -most - 20, most - least + 40, torch.arange(1, 16, device=logits.device)[:, None]
        for _ in range(8):
            width = width / 16
            too_small = (logits + torch.addcmul(low, ticks, width)).sigmoid_().sum(1) <= total
            low = torch.addcmul(low, too_small.sum(), width)
    return low + holding_shift(logits + low)


def holding_shift(logits: Float[Tensor, " site"]) -> Float[Tensor, ""]:
    """Zero, with the gradient of the shift that keeps the sum of sigmoid(logits) where it is."""
    fixed = logits.detach()
    slopes = fixed.sigmoid() * (-fixed).sigmoid()
    return (slopes * (fixed - logits)).sum() / slopes.sum().clamp_min(1e-20)
