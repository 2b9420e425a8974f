"""CTR (Ke et al. 2021, arXiv 2112.02706): a plug-in after every attention and MLP of a frozen encoder.

A plug-in shares knowledge between tasks by routing small capsules, and then applies an adapter whose units are masked
for each task. Weights that an earlier task's masks use get no gradient. The capsules, the routing and the encoder's
norms are not protected, so some forgetting remains. It stores no texts, but must be told each text's task.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from circuits.continual.comparators import Batch, Comparator, Training, steps_in_an_epoch
from circuits.continual.learner import Example
from circuits.continual.sequences import Split

_CAPSULE, _ROUTED = 3, 9  # the widths of a capsule, before and after its task's matrix
_FILTERS, _SPANS = 100, (3, 4, 5)
_SHARPEST, _SPARSITY, _LARGEST = 400.0, 0.75, 6.0

Real = Bool[Tensor, "batch pos"]


class _Pooled(nn.Module):
    """Convolutions of three widths over the tokens, each followed by a ReLU and a maximum over the text."""

    def __init__(self) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Conv1d(_ROUTED, _FILTERS, span, padding=span - 1) for span in _SPANS)

    def forward(
        self,
        capsules: Float[Tensor, "batch pos routed"],
        real: Real,
        shift: Float[Tensor, "batch filter 1"] | float = 0,
    ) -> Float[Tensor, "batch 3*filter"]:
        x, lengths, found = (capsules * real[..., None]).mT, real.sum(1)[:, None, None], []
        for span, convolution in zip(_SPANS, self.convolutions, strict=True):
            windows = (convolution(x) + shift).relu()
            meets_the_text = torch.arange(windows.shape[-1], device=x.device) < lengths + span - 1
            found.append((windows * meets_the_text).amax(-1))
        return torch.cat(found, 1)


class PlugIn(nn.Module):
    """`inner` and `outer` have a row for each task, whose sigmoid masks the adapter's two layers."""

    def __init__(self, d_model: int, width: int, tasks: int) -> None:
        super().__init__()
        self.capsules = nn.ModuleList(nn.Linear(d_model, _CAPSULE) for _ in range(tasks))
        self.routes = nn.Parameter(torch.randn(tasks, _CAPSULE, _ROUTED))
        self.own, self.others, features = _Pooled(), _Pooled(), len(_SPANS) * _FILTERS
        self.context, self.gate = nn.Linear(features, _FILTERS), nn.Linear(features, 2)
        self.weigh, self.back = nn.Linear(features, _ROUTED), nn.Linear(_ROUTED, d_model)
        self.up, self.down = nn.Linear(d_model, width), nn.Linear(width, d_model)
        self.inner, self.outer = nn.Parameter(torch.randn(tasks, width)), nn.Parameter(torch.randn(tasks, d_model))

    def masks(self, task: int, sharpness: float) -> list[Tensor]:
        return [(sharpness * rows[task]).sigmoid() for rows in (self.inner, self.outer)]

    def used(self, tasks: Sequence[int]) -> list[Tensor]:
        """For each unit of the two layers, the most that any of these tasks uses it."""
        each = [(_SHARPEST * rows.detach()[list(tasks)]).sigmoid() for rows in (self.inner, self.outer)]
        return [F.pad(masks, (0, 0, 0, 1)).amax(0) for masks in each]

    def forward(
        self, x: Float[Tensor, "batch pos d_model"], real: Real, tasks: Sequence[int], sharpness: float
    ) -> Tensor:
        """`tasks` are those that were learned before the texts' own, and then that one."""
        routed = [_squashed(self.capsules[task](x)) @ self.routes[task] for task in tasks]
        context = self.context(self.own(routed[-1], real))[..., None]
        shared = torch.zeros_like(routed[-1])
        for capsules in routed:
            likeness = self.others(capsules, real, context)
            logits = self.gate(likeness)
            opened = F.gumbel_softmax(logits, hard=True)[:, 0] if self.training else logits[:, 0] > logits[:, 1]
            shared = shared + (opened[:, None] * self.weigh(likeness))[:, None] * capsules
        inner, outer = self.masks(tasks[-1], sharpness)
        return x + outer * self.down(inner * self.up(x + self.back(shared)).relu()).relu()

    def protect(self, earlier: Sequence[int], sharpness: float) -> None:
        """Zero the gradient of what earlier tasks use, and undo the effect of the sharpness on that of the masks."""
        inner, outer = self.used(earlier)
        free = {self.up.weight: 1 - inner[:, None], self.up.bias: 1 - inner, self.down.bias: 1 - outer}
        free[self.down.weight] = 1 - torch.minimum(outer[:, None], inner)
        for rows in self.inner, self.outer:
            values = rows.detach()
            free[rows] = _SHARPEST / sharpness * ((sharpness * values).clamp(-50, 50).cosh() + 1) / (values.cosh() + 1)
        for parameter, factor in free.items():
            assert parameter.grad is not None
            parameter.grad *= factor


def _squashed(x: Tensor) -> Tensor:
    norm = x.norm(dim=-1, keepdim=True)
    return x * norm / (1 + norm.square())


class Ctr(Comparator):
    needs_task, is_plain = True, False

    def build(self, tasks: Sequence[Split]) -> None:
        count = 2 * self.encoder.config.num_hidden_layers
        self.plug_ins = nn.ModuleList(PlugIn(self.width, self.settings.adapter_width, len(tasks)) for _ in range(count))
        self.sharpness = _SHARPEST

    def _route(self, task: int) -> list[int]:
        """The tasks that were learned before this one, and then itself."""
        order = [self.task_of(examples[0]) for examples in self.seen]
        return [*(order[: order.index(task)] if task in order else order), task]

    def forward(self, examples: Sequence[Example]) -> Float[Tensor, "batch label"]:
        (task,) = set(map(self.task_of, examples))
        real, route = self._inputs(examples)["attention_mask"].bool(), self._route(task)
        sharpness = self.sharpness if self.training else _SHARPEST
        # Each of these modules gives what its block is about to add to the stream.
        outputs = [
            part.dropout for layer in self.encoder.encoder.layer for part in (layer.attention.output, layer.output)
        ]

        def plugged(plug_in: nn.Module, module: nn.Module, inputs: object, x: Tensor) -> Tensor:
            return plug_in(x, real, route, sharpness)

        with ExitStack() as stack:
            for module, plug_in in zip(outputs, self.plug_ins, strict=True):
                stack.enter_context(module.register_forward_hook(partial(plugged, plug_in)))
            return super().forward(examples)

    def learn(self, training: Training) -> None:
        recipe, (*earlier, task) = self.settings.ctr, self._route(self.task_of(self.seen[-1][0]))
        plug_ins = [each for each in self.plug_ins if isinstance(each, PlugIn)]
        self.requires_grad_()
        for name, parameter in self.encoder.named_parameters():
            parameter.requires_grad_(name.startswith("encoder.") and "LayerNorm" in name)
        unused = 1 - torch.cat([used for each in plug_ins for used in each.used(earlier)])
        epoch = steps_in_an_epoch(self.seen[-1], recipe)

        def loss(step: int, batch: Batch, rng: np.random.Generator) -> Tensor:
            share = step % epoch / (epoch - 1) if epoch > 1 else 1
            self.sharpness = 1 / _SHARPEST + (_SHARPEST - 1 / _SHARPEST) * share
            masks = torch.cat([mask for each in plug_ins for mask in each.masks(task, self.sharpness)])
            return self.loss(batch) + _SPARSITY * (masks * unused).sum() / unused.sum().clamp_min(1e-12)

        def adjust(step: int) -> None:
            for each in plug_ins:
                each.protect(earlier, self.sharpness)
            # The masks' gradients are now far the largest, so each tensor is clipped alone, as BERT's optimiser does.
            for parameter in self.parameters():
                if parameter.grad is not None:
                    nn.utils.clip_grad_norm_(parameter, recipe.clip)

        def bound() -> None:
            for rows in (rows for each in plug_ins for rows in (each.inner, each.outer)):
                rows.data.clamp_(-_LARGEST, _LARGEST)

        plan = self.epochs(recipe, np.random.default_rng([*training.seed, 2]))
        self.follow(plan, loss, replace(recipe, clip=math.inf), training, adjust, bound)
