"""DiffMask+ (Chintam et al. 2023, arXiv 2310.12611): the few sites whose patch best flips the answer.

Each pair draws a hard-concrete gate for every site, and is patched that far towards its corrupt prompt.

loss = p_clean(answer) / p_patched(wrong) + D(clean, patched), with the expected number of open gates at most `size`

The paper's D treats every centred logit as a Bernoulli variable. A score is the chance that a site's gate is open,
so it is an importance. With the fused engine at the last token, a step costs one token for each pair.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Unpack

import torch
from jaxtyping import Float
from torch import Tensor, nn

from circuits.methods.find.gate_training import Draw, Objective, Schedule, fit, learned
from circuits.metrics import METRICS, Batch, Logits, Metric, Values
from circuits.results import Learned
from circuits.runs import Options, PairBatch, PairRun, start, takes_options
from circuits.tasks import Task
from interventions.core.errors import check_choice, check_count
from interventions.core.sites import Sites
from interventions.engines.fused.compiled import GatedRun
from interventions.hooks.concrete import HardConcrete, shift_for
from interventions.model import Model
from interventions.spaces import Nodes


@takes_options(without=["direction", "metric"], positions="last", batch_size=32)
def diffmask(
    model: Model,
    task: Task,
    over: Sites = "heads",
    size: int = 10,
    *,
    preset: str = "short",
    divergence: str = "bernoulli",
    ratio: str = "paper",
    steps: int | None = None,
    lr: float | None = None,
    validation: Task | None = None,
    patience: int | None = None,
    compile: bool = False,
    **options: Unpack[Options],
) -> Learned:
    """Learn which `size` sites to patch. `prune` describes the keywords of training.

    Args:
        preset: `"short"` takes 700 steps at 0.05, and holds the expected number of open gates to a target that
            falls to `size` by half way. `"paper"` takes 200 epochs at 0.001, with a Lagrange multiplier.
        divergence: `"bernoulli"`, which alone gives the paper's heads, or `"categorical"` for the true KL.
        ratio: `"paper"`, or `"patched"` for p_patched(answer) / p_patched(wrong).
    """
    check_choice("preset", preset, ("short", "paper"))
    check_choice("divergence", divergence, ("bernoulli", "categorical"))
    check_choice("ratio", ratio, ("paper", "patched"))
    mask = HardConcrete(model, over, init=0.0, temperature=0.2, stretch=(-0.2, 1.0), patches=True)
    check_count("size", size, len(mask.space))
    schedule = Schedule.of(options, 700, 0.05, validation, patience, compile)
    if preset == "paper":
        schedule = replace(schedule, steps=200 * math.ceil(len(task) / schedule.batch_size), lr=1e-3)
    schedule = replace(schedule, steps=schedule.steps if steps is None else steps, lr=schedule.lr if lr is None else lr)
    metric = Metric("diffmask loss", partial(_loss, divergence, ratio), "probabilities", ("answers", "wrong_answers"))
    settings = {"size": int(size), "preset": preset, "divergence": divergence, "ratio": ratio, **schedule.settings()}
    run = start("diffmask", model, task, {**options, "metric": metric}, mask.space, at_once=True)
    schedule.check(run)
    run.resume(gradients=True, **settings)
    objective = _DiffMask(run, mask, int(size), schedule, held=preset == "short")
    fit(objective, schedule, "DiffMask+")
    return learned(objective)


class _DiffMask(Objective):
    size: int

    def __init__(self, run: PairRun, mask: HardConcrete, size: int, schedule: Schedule, held: bool) -> None:
        super().__init__(run)
        self.mask, self.size, self.held = mask, size, held
        self.first, self.settles = float(mask.expected_l0().detach()), schedule.steps // 2
        self.multiplier = nn.Parameter(mask.logits.new_ones(()))
        groups: list[dict] = [{"params": [mask.logits]}, {"params": [self.multiplier], "maximize": True}]
        # In a short run Adam must soon forget the large early gradients, or heads that help only later stay shut.
        self.optimiser = torch.optim.Adam(groups, lr=schedule.lr, betas=(0.9, 0.95 if held else 0.999), fused=True)

    def _shift(self, step: int) -> Float[Tensor, ""]:
        target = self.size + (self.first - self.size) * max(0, 1 - step / max(self.settles, 1e-9))
        return shift_for(self.mask.logits + self.mask.margin, target)

    def draw(self, pairs: int, step: int, generator: torch.Generator) -> Draw:
        shift, size = self._shift(step) if self.held else 0.0, self.mask.expected_l0()
        per_pair = isinstance(self.space, Nodes)
        gates = self.mask(pairs if per_pair else None, generator, shift)
        return Draw(gates, size, 0.0 if self.held else self.multiplier * (size - self.size), per_pair)

    def stepped(self, step: int) -> None:
        self.multiplier.clamp_(0, 200)
        if self.held:
            self.mask.logits.data += self._shift(step + 1)

    def loss(self, batch: PairBatch, mask: Tensor, gated: GatedRun) -> Float[Tensor, " batch"]:
        return gated(batch, batch.readout, mask)[0]

    def importance(self) -> Float[Tensor, " member"]:
        return (self.mask.logits.cpu().double() + self.mask.margin).sigmoid()


def _loss(divergence: str, ratio: str, logits: Logits, batch: Batch) -> Values:
    right, wrong = batch.scoring.values(logits, normalise=True)
    if ratio == "paper":
        right = batch.scoring.values(batch.clean[None], normalise=True)[0]
    if divergence == "categorical":
        return (right - wrong).exp() + METRICS["kl"].value(logits, batch)
    # A token at a time, the temporaries stay in a CPU's cache.
    clean, patched = map(batch.scoring.at_steps, (batch.clean, logits))
    size = 1 if logits.device.type == "cpu" else len(clean)
    pieces = zip(clean.split(size), patched.split(size, 1), strict=True)
    return (right - wrong).exp() + batch.scoring.summed(torch.cat([_bernoulli(*piece) for piece in pieces], 1))


def _bernoulli(clean: Float[Tensor, "batch vocab"], patched: Logits) -> Values:
    p, q = ((x - x.mean(-1, keepdim=True)).sigmoid() for x in (clean, patched))
    return (p * ((p + 1e-5) / (q + 1e-5)).log() + (1 - p) * ((1 - p + 1e-5) / (1 - q + 1e-5)).log()).mean(-1)
