"""Nested masks (arXiv 2609.25518): one run that ranks every site, for circuits of all sizes at once.

Each step draws a budget k uniformly, and keeps each site with weight sigmoid((score - t) / 0.5), where t makes the
weights sum to k. The rest of a site is its source. Scores start at 0 and are importances. A step costs a forward
and a backward pass of the whole graph.
"""

from typing import Unpack

import torch
from jaxtyping import Float
from torch import Tensor, nn

from circuits.methods.find.gate_training import Draw, Objective, Schedule, fit, learned
from circuits.results import Learned
from circuits.runs import Options, PairRun, start, takes_options
from circuits.tasks import Task
from interventions.core.sites import Sites
from interventions.hooks.concrete import shift_for
from interventions.model import Model

_TEMPERATURE = 0.5


@takes_options(without=["direction"], batch_size=1)
def nested_masks(
    model: Model,
    task: Task,
    over: Sites = "edges",
    *,
    steps: int = 5000,
    lr: float = 0.05,
    validation: Task | None = None,
    patience: int | None = None,
    compile: bool = False,
    **options: Unpack[Options],
) -> Learned:
    """Rank all of `over`. The defaults are the paper's, and the keywords are those of `prune`.

    With logit difference, the ranking drops whatever works against the answer, so its circuits overshoot the
    model and can reach a CPR near 10. Use `metric="kl"` for circuits that behave like the model. Validation
    averages the masks of 1%, 10% and 50% of the sites.
    """
    schedule = Schedule.of(options, steps, lr, validation, patience, compile)
    run = start("nested_masks", model, task, options, over, at_once=True)
    schedule.check(run)
    run.resume(gradients=True, **schedule.settings())
    objective = _Nested(run, lr)
    fit(objective, schedule, "Nested masks")
    return learned(objective)


class _Nested(Objective):
    def __init__(self, run: PairRun, lr: float) -> None:
        super().__init__(run)
        self.scores = nn.Parameter(torch.zeros(len(run.space), device=run.engine.device))
        self.optimiser = torch.optim.Adam([self.scores], lr=lr, fused=True)

    def draw(self, pairs: int, step: int, generator: torch.Generator) -> Draw:
        budget = len(self.space) * torch.rand((), generator=generator, device="cpu")
        logits = self.scores / _TEMPERATURE
        weights = (logits + shift_for(logits, budget)).sigmoid()
        return Draw(weights, weights.sum())

    def importance(self) -> Float[Tensor, " member"]:
        return self.scores

    def validated(self) -> list[int]:
        return [max(1, len(self.space) // parts) for parts in (100, 10, 2)]
