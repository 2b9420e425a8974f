"""The gate trainer: batches, validation, early stopping and checkpoints, for any objective.

A step's batch and noise follow from the seed and the step's number alone, so a resumed run repeats an unbroken one.
"""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from circuits import processes
from circuits.experiments.checkpoints import Checkpoint
from circuits.experiments.experiment import Experiment
from circuits.experiments.positions import Place
from circuits.experiments.progress import progress_bar
from circuits.experiments.trial import Trial, Trials
from circuits.results import Learned, Scores, choosing
from circuits.tasks import Task
from circuits.tasks.encoding import Pair
from interventions.errors import check_count
from interventions.gates import Scene
from interventions.graph import NOTHING_INTACT
from interventions.onednn import without_onednn
from interventions.spaces import Space

_CHECKS = 20  # validations in a run


class Draw(NamedTuple):
    """One step's mask, for all its pairs or for each. The mean loss plus `penalty` is minimised."""

    mask: Float[Tensor, "*pair member"]
    size: Float[Tensor, ""]
    penalty: Float[Tensor, ""] | float = 0.0


class Objective(nn.Module, ABC):
    """What is learned, and how. `size` members make the final mask, if there is one."""

    optimiser: torch.optim.Optimizer
    size: int | None = None
    intact = NOTHING_INTACT  # the tokens that its gates leave alone, which `train` sets
    everywhere = False  # whether its gates are those that `Experiment.shuffled` describes
    settles = 0  # the step from which the mask is meant to have that size

    def __init__(self, experiment: Experiment, space: Space) -> None:
        super().__init__()
        self.experiment, self.space = experiment, space

    @abstractmethod
    def draw(self, pairs: int, step: int, generator: torch.Generator) -> Draw:
        """The mask for a batch of so many pairs."""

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
        return choosing.best(self.space, order, size, self.intact)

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
    experiment, space, objective.intact = objective.experiment, objective.space, place.intact
    trials = experiment.shuffled(space, schedule.batch_size, objective.everywhere)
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
            epoch, index = divmod(step, len(trials.batches))
            order = np.random.default_rng([experiment.seed, 0, epoch]).permutation(len(trials.batches))
            generator = torch.Generator().manual_seed(
                int(np.random.default_rng([experiment.seed, 1, step]).integers(2**63))
            )
            figures = _update(objective, trials, trials.batches[order[index]], place, step, generator)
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
    objective: Objective, trials: Trials, batch: Sequence[Pair], place: Place, step: int, generator: torch.Generator
) -> dict[str, float]:
    """Every process draws the same mask, and adds the gradient at that mask from its share of the batch."""
    parameters, rows = list(objective.parameters()), {pair.index: row for row, pair in enumerate(batch)}

    def part(trial: Trial) -> Tensor:
        """The loss, 1 if it has a gradient, and that gradient. A draw may cut every path to the logits."""
        own = mask.detach().requires_grad_()
        gates = own if own.ndim == 1 else own[[rows[index] for index in trial.batch.pairs]][trial.owner]
        loss = objective.loss(trial, trial.at(place), gates).sum() / len(batch)
        (slopes,) = torch.autograd.grad(loss, own, materialize_grads=True) if loss.requires_grad else [0 * own]
        return torch.cat([loss.view(1), loss.new_tensor([loss.requires_grad]), slopes.flatten()]).detach()

    with torch.enable_grad(), without_onednn(next(objective.experiment.model.parameters())):
        mask, size, penalty = objective.draw(len(batch), step, generator)
        loss, reached, slopes = trials.total(part, [processes.share(batch)]).split([1, 1, mask.numel()])
        total = (mask if reached else mask.detach()).flatten() @ slopes.to(mask) + penalty
        found = torch.autograd.grad(total, parameters, materialize_grads=True) if total.requires_grad else ()
    if not all(value.isfinite().all() for value in (loss, total, *found)):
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
    return {"loss": float(loss), "size": float(size.detach())}


@torch.no_grad()
def mask_loss(objective: Objective, trials: Trials, place: Place, size: int) -> float:
    """The mean loss of the binary mask of this size."""
    mask = torch.zeros(len(objective.space), device=objective.experiment.device)
    mask[objective.binary(size).tolist()] = 1
    total, pairs = trials.total(
        lambda trial: _sum_and_count(trial.finite(objective.loss(trial, trial.at(place), mask)))
    )
    return float(total / pairs)


def _sum_and_count(values: Float[Tensor, " batch"]) -> Float[Tensor, " 2"]:
    return torch.tensor([values.cpu().double().sum(), len(values)], dtype=torch.float64, device="cpu")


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
