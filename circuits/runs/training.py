"""The one training loop, for gates and for weights: epochs, validation, early stopping and checkpoints.

A step's batch and its random draws follow from the seed and the step's number alone. So a run that is resumed repeats
one that was never interrupted.

A step reads nothing from the device. Its values stay there, and are read and checked every few dozen steps.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from circuits.files import uninterrupted
from circuits.runs.checkpoints import Checkpoint
from circuits.runs.run import progress_bar
from interventions.core.errors import check_count

Item = TypeVar("Item")
Batch = TypeVar("Batch")
Curves = dict[str, list[float]]  # a value for each step, under `losses` and any other names
Values = dict[str, Float[Tensor, ""]]  # one step's value for each curve

# The curves are read after this many steps, or after so many seconds if steps are slow.
_STEPS_UNREAD, _SECONDS_UNREAD = 32, 30


class Epochs(Sequence[list[Item]]):
    """The batches of so many steps. Each epoch goes through the items in a new order."""

    def __init__(self, items: Sequence[Item], batch_size: int, steps: int, seed: Sequence[int]) -> None:
        self.items, self.batch_size, self.steps = items, batch_size, steps
        self._order = lru_cache(1)(lambda epoch: np.random.default_rng([*seed, 0, epoch]).permutation(len(items)))

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: int) -> list[Item]:  # type: ignore[override]
        epoch, number = divmod(range(self.steps)[step], math.ceil(len(self.items) / self.batch_size))
        chosen = self._order(epoch)[number * self.batch_size : (number + 1) * self.batch_size]
        return [self.items[index] for index in chosen]


@dataclass(frozen=True)
class Trainer(Generic[Batch]):
    """What differs between one kind of training and another.

    Attributes:
        backward: Gets the step's number, its batch, and a generator. It leaves the gradient in the `trained`
            parameters, and returns this step's values. `checked` marks a step that went wrong.
        update: Gets the step's number, and changes the parameters by their gradient.
        between_steps: Is told how many steps are done, before each step and after the last.
        scaler: Scales the loss in float16. Its scale changes as training goes, so checkpoints keep it.
    """

    trained: dict[str, nn.Parameter]
    optimiser: torch.optim.Optimizer
    backward: Callable[[int, Batch, np.random.Generator], Values]
    update: Callable[[int], None]
    between_steps: Callable[[int], None] = lambda done: None
    scaler: torch.amp.GradScaler | None = None


@dataclass
class Validation:
    """Early stopping. Training ends with the parameters for which `measure` gave the lowest loss.

    Attributes:
        after: The numbers of steps after which the loss is measured.
        patience: Stop once it has failed to improve this many times. Only failures after `grace` steps count.
    """

    measure: Callable[[], float]
    after: Sequence[int]
    patience: int | None = None
    grace: int = 0
    losses: list[float] = field(default_factory=list)
    best: dict[str, Tensor] = field(default_factory=dict)

    def due(self, done: int) -> bool:
        return done in self.after[len(self.losses) :]

    def check(self, trained: dict[str, nn.Parameter]) -> None:
        with torch.no_grad():
            loss = self.measure()
        if loss < min(self.losses, default=math.inf):
            self.best = {name: _copy(parameter) for name, parameter in trained.items()}
        self.losses.append(loss)

    @property
    def exhausted(self) -> bool:
        if self.patience is None or not self.losses:
            return False
        failures = self.after[int(np.argmin(self.losses)) + 1 : len(self.losses)]
        return sum(done > self.grace for done in failures) >= self.patience


def train(
    trainer: Trainer[Batch],
    batches: Sequence[Batch],
    checkpoint: Checkpoint,
    label: str | None,
    seed: Sequence[int],
    validation: Validation | None,
    keep_state: bool,
) -> Curves:
    """Take a step on each of the batches, from where the checkpoint left off.

    The checkpoint holds the state under names that start with `fit `. When training ends they are dropped, unless
    `keep_state` is set. Ctrl-C and SIGTERM wait for the optimiser, so they lose at most the step that has begun.
    """
    steps, validation = len(batches), validation or Validation(float, after=())
    curves = _restore(trainer, validation, checkpoint.state)
    losses, unread, updating = curves["losses"], _Unread(curves), False
    try:
        with progress_bar(label, steps, len(losses)) as bar:
            for step in range(len(losses), steps + 1):
                trainer.between_steps(step)
                if step == steps or validation.due(step) or unread.due():
                    unread.read()
                if validation.due(step):
                    validation.check(trainer.trained)
                if step == steps or validation.exhausted:
                    break
                with torch.enable_grad():
                    values = trainer.backward(step, batches[step], np.random.default_rng([*seed, 1, step]))

                with uninterrupted():
                    updating = True  # if the update fails halfway, the state is not fit to be saved
                    trainer.update(step)
                    trainer.optimiser.zero_grad()
                    unread.steps.append(values)
                    updating = False

                if checkpoint.due():
                    unread.read()
                    checkpoint.update(**_state(trainer, validation, curves))
                if losses:
                    bar.set_postfix_str(f"loss {np.mean(losses[-10:]):.3g}", refresh=False)
                bar.update()
        if keep_state and checkpoint.path is not None:
            checkpoint.update(**_state(trainer, validation, curves))
    except BaseException:
        if checkpoint.path is not None and not updating:
            with suppress(FloatingPointError):  # the parameters are then spoilt, so the last saved state stays
                unread.read()
                if losses:
                    checkpoint.update(**_state(trainer, validation, curves))
        raise
    if not keep_state:
        checkpoint.state = {name: value for name, value in checkpoint.state.items() if not name.startswith("fit ")}
    for name, best in validation.best.items():
        trainer.trained[name].data.copy_(best)
    return curves


def check_patience(patience: int | None, validation: object) -> None:
    if patience is not None:
        check_count("patience", patience)
        if validation is None:
            raise ValueError("patience= stops when validation no longer improves. Pass validation= too.")


def checked(loss: Float[Tensor, ""], *others: Tensor) -> Float[Tensor, ""]:
    """The loss, or NaN if any of the others, such as a gradient, is not finite. Training stops when it reads that."""
    return sum(((0 * other.detach()).sum() for other in others), loss.detach())


class _Unread:
    """The values of the latest steps, which are still on the device."""

    def __init__(self, curves: Curves) -> None:
        self.curves, self.read_at = curves, time.monotonic()
        self.steps: list[Values] = []

    def due(self) -> bool:
        return len(self.steps) >= _STEPS_UNREAD or time.monotonic() - self.read_at > _SECONDS_UNREAD

    def read(self) -> None:
        """Add them to the curves, or raise if one is not finite."""
        if not self.steps:
            return
        table = (
            torch.stack([value for step in self.steps for value in step.values()]).view(len(self.steps), -1).tolist()
        )
        for step, values in enumerate(table, len(self.curves["losses"]) + 1):
            if not all(map(math.isfinite, values)):
                raise FloatingPointError(
                    f"The loss or its gradient is not finite at step {step}. Any checkpoint holds an earlier step. "
                    "Lower lr, use float32, or check the metric and the weights."
                )
        with uninterrupted():
            for name, column in zip(self.steps[0], zip(*table, strict=True), strict=True):
                self.curves.setdefault(name, []).extend(column)
            self.steps, self.read_at = [], time.monotonic()


def _optimised_names(trainer: Trainer) -> list[str]:
    """The names of the parameters, in the order in which the optimiser numbers them."""
    names = {parameter: name for name, parameter in trainer.trained.items()}
    return [names[parameter] for group in trainer.optimiser.param_groups for parameter in group["params"]]


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _state(trainer: Trainer, validation: Validation, curves: Curves) -> dict[str, Any]:
    state: dict[str, Any] = {f"fit {name}": list(values) for name, values in curves.items()}
    state["fit validation"] = list(validation.losses)
    if trainer.scaler is not None:
        state["fit scaler"] = trainer.scaler.state_dict()
    state |= {f"fit best {name}": value for name, value in validation.best.items()}
    for name, parameter in trainer.trained.items():
        for part, value in {"weight": parameter, **trainer.optimiser.state[parameter]}.items():
            state[f"fit {part} {name}"] = _copy(value)
    return state


def _restore(trainer: Trainer, validation: Validation, state: dict[str, Any]) -> Curves:
    curves: Curves = {"losses": []}
    moments: dict[int, dict[str, Tensor]] = {}
    names = _optimised_names(trainer)
    for key, value in state.items():
        match key.split(" ", 2):
            case ["fit", "validation"]:
                validation.losses = list(value)
            case ["fit", "scaler"]:
                if trainer.scaler is not None:
                    trainer.scaler.load_state_dict(value)
            case ["fit", curve]:
                curves[curve] = list(value)
            case ["fit", "weight", name]:
                trainer.trained[name].data.copy_(value)
            case ["fit", "best", name]:
                validation.best[name] = value
            case ["fit", part, name]:
                moments.setdefault(names.index(name), {})[part] = value.clone()
    trainer.optimiser.load_state_dict({**trainer.optimiser.state_dict(), "state": moments})
    return curves
