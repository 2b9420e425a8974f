"""Nested masks (arXiv 2609.25518): one run that ranks every site, for circuits of all sizes at once.

Each step draws a budget k uniformly, and keeps each site with weight sigmoid((score - t) / 0.5), where t makes the
weights sum to k. The rest of a site is its source. Scores start at 0 and are importances. A step costs a forward
and a backward pass of the whole graph.
"""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from circuits.experiments.experiment import Experiment
from circuits.experiments.positions import Positions
from circuits.files import PathLike
from circuits.learning.trainer import Draw, Objective, Schedule, learned, train
from circuits.metrics import MetricLike
from circuits.results import Learned
from circuits.tasks import Task
from interventions.adapter import Model
from interventions.hooks.learned import shift_for
from interventions.sites import Sites
from interventions.spaces import Space, space_of

_TEMPERATURE = 0.5


@torch.inference_mode(False)
def nested_masks(
    model: Model,
    task: Task,
    over: Sites = "edges",
    *,
    steps: int = 5000,
    batch_size: int = 1,
    lr: float = 0.05,
    validation: Task | None = None,
    patience: int | None = None,
    checkpoint: PathLike | None = None,
    positions: Positions = "all",
    metric: MetricLike = "logit_diff",
    source: str = "corrupt",
    reference: Task | None = None,
    engine: str = "auto",
    seed: int = 0,
    progress: bool = True,
) -> Learned:
    """Rank all of `over`. The defaults are the paper's, and the keywords are those of `prune`.

    With logit difference, the ranking drops whatever works against the answer, so its circuits overshoot the
    model and can reach a CPR near 10. Use `metric="kl"` for circuits that behave like the model. Validation
    averages the masks of 1%, 10% and 50% of the sites.
    """
    space, schedule = space_of(model, over), Schedule(steps, batch_size, lr, validation, patience)
    experiment = Experiment(model, task, metric=metric, source=source, reference=reference, engine=engine, seed=seed)
    settings: dict[str, Any] = {"positions": str(positions), **schedule.settings()}
    place, saved = (
        experiment.place(positions),
        experiment.resume(checkpoint, "nested_masks", gradients=True, over=space.over, **settings),
    )
    objective = _Nested(experiment, space, lr)
    with saved.saving():
        train(objective, schedule, place, saved, "Nested masks" if progress else None)
    return learned(objective, saved, place, "nested_masks", settings)


class _Nested(Objective):
    def __init__(self, experiment: Experiment, space: Space, lr: float) -> None:
        super().__init__(experiment, space)
        self.scores = nn.Parameter(torch.zeros(len(space), device=experiment.device))
        self.optimiser = torch.optim.Adam([self.scores], lr=lr)

    def draw(self, pairs: int, step: int, generator: torch.Generator) -> Draw:
        budget = len(self.space) * float(torch.rand((), generator=generator, device="cpu"))
        logits = self.scores / _TEMPERATURE
        weights = (logits + shift_for(logits, budget)).sigmoid()
        return Draw(weights, weights.sum())

    def importance(self) -> Float[Tensor, " member"]:
        return self.scores

    def validated(self) -> list[int]:
        return [max(1, len(self.space) // parts) for parts in (100, 10, 2)]
