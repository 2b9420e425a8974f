"""The gate trainer: batches, validation, early stopping and checkpoints, for any objective.

A step's batch and noise follow from the seed and the step's number alone, so a resumed run repeats an unbroken one.
"""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from circuits.experiments.checkpoints import Checkpoint
from circuits.experiments.experiment import Experiment
from circuits.experiments.positions import Place
from circuits.experiments.progress import progress_bar
from circuits.experiments.trial import Trial
from circuits.results import Learned, Scores, choosing
from circuits.tasks import Task
from interventions.errors import check_count
from interventions.gates import Scene
from interventions.onednn import without_onednn
from interventions.spaces import Space

_CHECKS = 20  # validations in a run


class Objective(nn.Module, ABC):
    """What is learned, and how. `size` members make the final mask, if there is one."""

    optimiser: torch.optim.Optimizer
    size: int | None = None
    everywhere = False  # whether its gates are those that `Experiment.shuffled` describes
    settles = 0  # the step from which the mask is meant to have that size

    def __init__(self, experiment: Experiment, space: Space) -> None:
        super().__init__()
        self.experiment, self.space = experiment, space

    @abstractmethod
    def step(
        self, trial: Trial, scene: Scene, step: int, generator: torch.Generator
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """What to minimise, and the figures for the training curve, with `loss` first."""

    @abstractmethod
    def importance(self) -> Float[Tensor, " member"]:
        """A ranking of the members."""

    def stepped(self, step: int) -> None:
        """Called after each update."""

    def loss(
        self, trial: Trial, scene: Scene, mask: Float[Tensor, " member"], support: Any = None
    ) -> Float[Tensor, " batch"]:
        """How much worse the metric is when only `mask` is kept."""
        values = self.space.run(self.experiment.engine, scene, trial.readout, 1 - mask, support)[0]
        return trial.metric.change(values - trial.unpatched) * self.experiment.orientation

    def binary(self, size: int) -> Int[np.ndarray, " size"]:
        """The best `size` members. If they are edges, they are connected."""
        order = self.importance().detach().cpu().argsort(descending=True, stable=True).numpy()
        return choosing.best(self.space, order, size)

    def validated(self) -> list[int]:
        """The sizes of the masks that validation tries."""
        assert self.size is not None
        return [self.size]


@dataclass(frozen=True)
class Schedule:
    """The arguments that all learners share."""

    steps: int
    batch_size: int
    lr: float
    validation: Task | None = None
    patience: int | None = None

    def __post_init__(self) -> None:
        check_count("steps", self.steps)
        check_count("batch_size", self.batch_size)
        if not (isinstance(self.lr, Real) and 0 < self.lr < math.inf):
            raise ValueError(f"lr must be a number above 0, not {self.lr!r}.")
        if self.patience is not None:
            check_count("patience", self.patience)
            if self.validation is None:
                raise ValueError("patience= stops when validation no longer improves. Pass validation= too.")

    def settings(self) -> dict[str, object]:
        held_out = self.validation.digest if isinstance(self.validation, Task) else None
        given = {"steps": int(self.steps), "batch_size": int(self.batch_size), "lr": float(self.lr)}
        return {**given, "validation": held_out, "patience": self.patience and int(self.patience)}


def train(objective: Objective, schedule: Schedule, place: Place, saved: Checkpoint, label: str | None) -> None:
    """Run the steps that `saved` has not done. With validation, the objective ends in its best state."""
    experiment, space = objective.experiment, objective.space
    trials = experiment.shuffled(space.points, schedule.batch_size, objective.everywhere)
    held_out = (
        None
        if schedule.validation is None
        else experiment.on(schedule.validation).trials(space.points, space.token_bytes, reuse=True)
    )
    curve, done = saved.state.get("curve"), saved.state.get("step", 0)
    best, misses = saved.state.get("best", math.inf), saved.state.get("misses", 0)
    if done:
        _restore(objective, saved.state)
    every = max(1, schedule.steps // _CHECKS)
    with progress_bar(label, schedule.steps, done) as bar:
        for step in range(done, schedule.steps):
            if misses >= (schedule.patience or math.inf):
                break
            epoch, index = divmod(step, len(trials))
            trial = trials[np.random.default_rng([experiment.seed, 0, epoch]).permutation(len(trials))[index]]
            generator = torch.Generator().manual_seed(
                int(np.random.default_rng([experiment.seed, 1, step]).integers(2**63))
            )
            figures = _update(objective, trial, trial.at(place), step, generator)
            kept: dict[str, Any] = {}
            if held_out is not None:
                figures["validation"] = math.nan
                if (schedule.steps - 1 - step) % every == 0:
                    figures["validation"] = value = sum(
                        mask_loss(objective, held_out, place, size) for size in objective.validated()
                    ) / len(objective.validated())
                    if value < best:
                        best, misses, kept = value, 0, {"best": value, **_parameters(objective, "best ")}
                    elif step >= objective.settles:
                        misses += 1
            row = torch.tensor([list(figures.values())], dtype=torch.float64, device="cpu")
            curve = row if curve is None else torch.cat([curve, row])
            saved.update(step=step + 1, curve=curve, columns=list(figures), misses=misses, **kept, **_state(objective))
            bar.set_postfix_str(f"loss {figures['loss']:.3g}", refresh=False)
            bar.update()
    if best < math.inf:
        objective.load_state_dict({name: saved.state[f"best {name}"] for name in objective.state_dict()})


def _update(
    objective: Objective, trial: Trial, scene: Scene, step: int, generator: torch.Generator
) -> dict[str, float]:
    parameters = list(objective.parameters())
    with torch.enable_grad(), without_onednn(next(objective.experiment.model.parameters())):
        total, figures = objective.step(trial, scene, step, generator)
        # Only the gates get gradients. A draw may cut every path to the logits, and then there are none.
        found = torch.autograd.grad(total, parameters, materialize_grads=True) if total.requires_grad else ()
    if not all(value.isfinite().all() for value in (total, *found)):
        raise FloatingPointError(
            f"The loss or its gradient is not finite at step {step + 1}. Any checkpoint holds the step before. "
            "Lower lr, load the model in float32, or check the metric."
        )
    for parameter, gradient in zip(parameters, found, strict=False):
        parameter.grad = gradient
    objective.optimiser.step()
    objective.optimiser.zero_grad()
    with torch.no_grad():
        objective.stepped(step)
    return {name: float(value.detach()) for name, value in figures.items()}


@torch.no_grad()
def mask_loss(objective: Objective, trials: Iterable[Trial], place: Place, size: int) -> float:
    """The mean loss of the binary mask of this size."""
    mask = torch.zeros(len(objective.space), device=objective.experiment.device)
    mask[objective.binary(size).tolist()] = 1
    return float(torch.cat([objective.loss(trial, trial.at(place), mask).cpu().double() for trial in trials]).mean())


def learned(objective: Objective, saved: Checkpoint, place: Place, method: str, settings: dict[str, Any]) -> Learned:
    """The result of a finished run. Its loss is that of the binary mask."""
    experiment, space = objective.experiment, objective.space
    importance = objective.importance().detach().cpu().double()
    kept, loss = None, None
    if objective.size is not None:
        expected = float(saved.state["curve"][-1, saved.state["columns"].index("size")])
        settings = {
            **settings,
            "expected_size": expected,
            "missed_target": abs(expected - objective.size) > max(1, objective.size / 10),
        }
        if settings["missed_target"]:
            warnings.warn(
                f"Training ended with {expected:.1f} gates open, not {objective.size}. The mask has the best "
                f"{objective.size}, but was not trained at that size. Train for longer, or with the defaults.",
                stacklevel=4,
            )
        kept = torch.from_numpy(np.isin(np.arange(len(space)), objective.binary(objective.size)))
        loss = mask_loss(objective, experiment.trials(space.points, space.token_bytes), place, objective.size)
    sums: dict[str, Any] = {"count": torch.ones_like(importance), "total": importance, "squares": importance.square()}
    run = {"kept": kept, "mask_loss": loss, "curve": saved.state["curve"], "columns": tuple(saved.state["columns"])}
    about = {**Scores.scope(space), **experiment.provenance(method, **settings)}
    return Learned(tuple(space.names), per_pair=None, orientation=1, importance=True, **sums, **run, **about)


def _parameters(objective: Objective, prefix: str) -> dict[str, Tensor]:
    return {prefix + name: value.detach().cpu().clone() for name, value in objective.state_dict().items()}


def _state(objective: Objective) -> dict[str, Tensor]:
    moments = objective.optimiser.state_dict()["state"]
    flat = {
        f"optimiser {index} {key}": value.cpu().clone() for index in moments for key, value in moments[index].items()
    }
    return {**_parameters(objective, "now "), **flat}


def _restore(objective: Objective, state: dict[str, Any]) -> None:
    objective.load_state_dict({name: state[f"now {name}"] for name in objective.state_dict()})
    moments: dict[int, dict[str, Tensor]] = {}
    for name, value in state.items():
        if name.startswith("optimiser "):
            _, index, key = name.split()
            moments.setdefault(int(index), {})[key] = value.clone()
    objective.optimiser.load_state_dict({**objective.optimiser.state_dict(), "state": moments})
