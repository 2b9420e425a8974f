"""Screen, then verify: rank every site by attribution, and patch only the leaders.

Half as many again as are wanted get patched at first, since estimates near the cut are often out of order. If a
leader's exact score then drops below an estimate, that site is patched too, until the top is all exact.
"""

import math
from collections.abc import Sequence

import torch
from jaxtyping import Bool
from torch import Tensor

from circuits.experiments.experiment import Experiment
from circuits.experiments.positions import Place
from circuits.experiments.sweeps import estimate, gradient_trials, sweep
from circuits.methods.attribution import INPUT, integrated
from circuits.results.statistics import Tally
from interventions.spaces import Space

_MARGIN = 1.5


def screen(
    experiment: Experiment, space: Space, places: Sequence[Place], top: int, label: str | None
) -> tuple[Tally, Bool[Tensor, " name"]]:
    """A score for each member at each place, and which of the scores are exact."""
    estimator, _ = integrated(experiment, space)
    trials = gradient_trials(experiment, space, [INPUT], reuse=True, places=len(places))
    tally = estimate(experiment, trials, space, estimator, places, label and "Screening", experiment.metric.change)
    exact = torch.zeros_like(tally.means, dtype=torch.bool)
    wanted = math.ceil(_MARGIN * top)
    while leaders := [i for i in tally.means.abs().argsort(descending=True)[:wanted].tolist() if not exact[i]]:
        for column, place in enumerate(places):
            if names := [name for name in leaders if name % len(places) == column]:
                groups = [(name // len(places),) for name in names]
                tally.put(names, sweep(experiment, trials, space, groups, [place], label))
        exact[leaders], wanted = True, top
    return tally, exact
