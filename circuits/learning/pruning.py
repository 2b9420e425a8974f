"""L0 pruning: the subnetwork of a given size that stays closest to the model.

Every site or edge has a hard-concrete mask, drawn once for each batch, and the weights stay frozen (Bhaskar et al.
2024: arXiv 2403.03942 for nodes, 2406.16778 for edges). The expected size falls to the target, and the largest
logits then make a binary mask. A score is a logit, so it is an importance. A step costs a forward and a backward
pass of the nodes that the draw keeps.
"""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from circuits.experiments.checkpoints import Checkpoint
from circuits.experiments.experiment import Experiment
from circuits.experiments.positions import Positions
from circuits.files import PathLike
from circuits.learning.trainer import Draw, Objective, Schedule, learned, train
from circuits.methods.attribution import strengths, was_noise
from circuits.metrics import MetricLike
from circuits.results import Circuit, Learned, Scores
from circuits.results.circuit import check_same_model
from circuits.tasks import Task
from interventions.adapter import Model, name_of
from interventions.errors import check_choice, check_count
from interventions.hooks.learned import HardConcrete, shift_for
from interventions.sites import Sites
from interventions.spaces import Nodes, Space, space_of

_SETTLES = 0.6  # the share of the steps over which the size falls
_WARM_SIZE = 2  # a warm start begins at this many times the target
_COLDEST = 0.4  # the last temperature; near-binary draws close the gap to the final mask


@torch.inference_mode(False)
def prune(
    model: Model,
    task: Task,
    over: Sites = "edges",
    size: int | None = None,
    *,
    warm_start: bool | Scores = True,
    candidates: int | Sites | Circuit | None = None,
    constraint: str = "held",
    steps: int = 500,
    batch_size: int = 8,
    lr: float = 0.2,
    validation: Task | None = None,
    patience: int | None = None,
    checkpoint: PathLike | None = None,
    positions: Positions = "all",
    metric: MetricLike = "kl",
    source: str = "corrupt",
    reference: Task | None = None,
    engine: str = "auto",
    seed: int = 0,
    progress: bool = True,
) -> Learned:
    """Learn which `size` members of `over` to keep. `.mask` is the circuit. Other keywords are those of `patch`.

    Args:
        warm_start: Start from a ranking: attribution if True, or scores of your own.
        candidates: Train only these members, or this many of that ranking, and ablate the rest. Much faster.
        constraint: `"held"` shifts all logits together so that the expected size is on target at every step.
            `"lagrangian"` is the papers' penalty, which needs thousands of steps and can miss.
        batch_size: The pairs in a step.
        lr: Adam's first rate, which falls linearly to 0.
        validation: Pairs on which the binary mask is tried twenty times. The best state is the one returned.
        patience: Stop once validation has failed to improve this many times at the final size.
        checkpoint: A `.safetensors` file. Progress is saved there, and the same call resumes from it.
        seed: Decides the batches and the draws. The same seed gives the same mask.
    """
    space, schedule = space_of(model, over), Schedule(steps, batch_size, lr, validation, patience)
    experiment = Experiment(model, task, metric=metric, source=source, reference=reference, engine=engine, seed=seed)
    pruning = Pruning(experiment, space, size, schedule, positions, warm_start, candidates, constraint)
    saved = experiment.resume(checkpoint, "prune", gradients=True, corrected=pruning.corrected, **pruning.identity)
    with saved.saving():
        objective = pruning.run(saved, progress)
    return learned(objective, saved, pruning.place, "prune", pruning.settings)


class Pruning:
    """The checked arguments of `prune`, ready to run."""

    def __init__(
        self,
        experiment: Experiment,
        space: Space,
        size: int | None,
        schedule: Schedule,
        positions: Positions,
        warm_start: bool | Scores,
        candidates: int | Sites | Circuit | None,
        constraint: str,
    ) -> None:
        check_count("size", size, len(space))
        check_choice("constraint", constraint, ("held", "lagrangian"))
        self.experiment, self.space, self.schedule, self.size = experiment, space, schedule, int(size or 0)
        self.place, self.warm, self.held = experiment.place(positions), warm_start is not False, constraint == "held"
        self.everywhere = str(positions) == "all" and isinstance(space, Nodes) and space.points[0].layer == 0
        self.ranking = self.chosen = None
        if isinstance(warm_start, Scores):
            self.ranking = _ranking(warm_start, experiment, space)
        elif not isinstance(warm_start, bool):
            raise TypeError(f"warm_start is True, False or Scores, not a {type(warm_start).__name__}.")
        if candidates is None or isinstance(candidates, int | np.integer):
            self.count = len(space) if candidates is None else int(candidates)
            check_count("candidates", self.count, len(space))
        else:
            if isinstance(candidates, Circuit):
                check_same_model(candidates, name_of(experiment.model), space.graph)
            self.chosen = np.sort(space.find(candidates))
            self.count = len(self.chosen)
        if self.count < self.size:
            raise ValueError(f"There are {self.count} candidates for a size of {size}. Give more, or a smaller size.")
        self.settings: dict[str, Any] = {"size": self.size, "candidates": self.count, "constraint": constraint}
        self.settings |= {"warm_start": self.warm, "positions": str(positions), **schedule.settings()}
        given = [None if values is None else values.tolist() for values in (self.ranking, self.chosen)]
        self.identity = {**self.settings, "over": space.over, "start": given}

    @property
    def attributes(self) -> bool:
        """Whether the run starts by ranking the members with attribution."""
        return self.ranking is None and (self.warm or (self.chosen is None and self.count < len(self.space)))

    def corrected(self) -> bool:
        """Whether the versions that kept no fingerprint in a checkpoint started this run from rounding noise."""
        return self.attributes and was_noise(self.experiment, self.settings["positions"])

    def run(self, saved: Checkpoint, progress: bool) -> Objective:
        experiment, space, ranking = self.experiment, self.space, self.ranking
        if self.attributes:
            if "ranking" not in saved.state:
                saved.update(ranking=strengths(experiment, space, self.place, "Ranking" if progress else None))
            ranking = saved.state["ranking"]
        chosen = self.chosen
        if chosen is None:
            chosen = np.arange(len(space)) if ranking is None else np.sort(ranking.topk(self.count).indices.numpy())
        objective = _L0(experiment, space, chosen, ranking if self.warm else None, self.size, self.schedule, self.held)
        objective.everywhere = self.everywhere
        train(objective, self.schedule, self.place, saved, "Pruning" if progress else None)
        return objective


class _L0(Objective):
    size: int

    def __init__(
        self,
        experiment: Experiment,
        space: Space,
        candidates: Int[np.ndarray, " candidate"],
        ranking: Float[Tensor, " member"] | None,
        size: int,
        schedule: Schedule,
        held: bool,
    ) -> None:
        super().__init__(experiment, space)
        self.size, self.held, self.steps, self.settles = size, held, schedule.steps, int(_SETTLES * schedule.steps)
        self.mask = HardConcrete(experiment.model, [space.names[member] for member in candidates])
        self.candidates = torch.from_numpy(candidates).to(experiment.device)
        self.first = max(size, 0.95 * len(candidates))
        if ranking is not None:  # the logit of a member falls with the log of its rank
            self.first = min(self.first, _WARM_SIZE * size)
            ranks = ranking[self.candidates.cpu()].argsort(descending=True, stable=True).argsort()
            self.mask.logits.data.copy_(-2 * (ranks + size / 4).log())
        self.mask.logits.data += shift_for(self.mask.logits.data, self._target(0))
        self.multipliers = nn.Parameter(self.mask.logits.new_zeros(2))
        # The papers' multipliers move at 1, for 156 gates or more. With fewer gates that would shut needed ones.
        self.rates = schedule.lr, min(1.0, len(candidates) / 156)
        groups: list[dict] = [{"params": [self.mask.logits]}, {"params": [self.multipliers], "maximize": True}]
        # Gradients shrink a lot as the mask settles, so Adam must soon forget the early ones.
        self.optimiser = torch.optim.Adam(groups, betas=(0.9, 0.95))

    def _target(self, step: int) -> float:
        left = max(0, 1 - step / max(self.settles, 1e-9))
        return min(self.size * (self.first / self.size) ** left, len(self.candidates) - 0.01)

    def draw(self, pairs: int, step: int, generator: torch.Generator) -> Draw:
        logits, target = self.mask.logits, self._target(step)
        self.mask.temperature = 2 / 3 + (_COLDEST - 2 / 3) * step / self.steps
        for group, rate in zip(self.optimiser.param_groups, self.rates, strict=True):
            group["lr"] = rate * (1 - step / self.steps)
        drawn = self.mask(None, generator, shift_for(logits, target) if self.held else 0.0)
        mask, excess = (
            drawn.new_zeros(len(self.space)).index_copy(0, self.candidates, drawn),
            (drawn.sum() - target) / len(drawn),
        )
        penalty = 0.0 if self.held else self.multipliers[0] * excess + self.multipliers[1] * excess**2
        return Draw(mask, self.expected_size(), penalty)

    def stepped(self, step: int) -> None:
        if self.held:
            self.mask.logits.data += shift_for(self.mask.logits, self._target(step + 1))

    def expected_size(self) -> Float[Tensor, ""]:
        return self.mask.logits.sigmoid().sum()

    def importance(self) -> Float[Tensor, " member"]:
        logits = self.mask.logits.detach()
        return (logits.min() - 1).expand(len(self.space)).index_copy(0, self.candidates, logits)


def _ranking(scores: Scores, experiment: Experiment, space: Space) -> Float[Tensor, " member"]:
    if scores.graph is not None:
        check_same_model(scores, name_of(experiment.model), space.graph)
    if missing := [name for name in space.names if name not in scores.lookup]:
        raise ValueError(f"warm_start has no score for {missing[0]}. Score the same `over`, at one place.")
    values = scores.values * scores.orientation if scores.importance else scores.values.abs()
    return values[[scores.lookup[name] for name in space.names]]
