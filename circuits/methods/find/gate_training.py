"""What the methods that learn gates or a subspace share: the gradient on a batch, validation, and the result."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from statistics import fmean
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from circuits.results import Learned, Scores, choosing
from circuits.results.statistics import without_interval
from circuits.runs import Options, PairBatch, PairRun
from circuits.runs.sizing import Batches, in_order, training_batches
from circuits.runs.training import Epochs, Trainer, Validation, Values, check_patience, checked, train
from circuits.tasks import Task
from circuits.tasks.encoding import Pair
from interventions.core.errors import check_count
from interventions.core.gates import CachedBatch, Readout
from interventions.core.graph import Intact
from interventions.engines.fused.compiled import Compiled, GatedRun
from interventions.model import has_user_hooks
from interventions.spaces import Features, SpanEdges
from interventions.tensors.devices import selection

_CHECKS = 20  # validations in a run


class Draw(NamedTuple):
    """What one step runs the model under. The mean loss plus `penalty` is minimised.

    Attributes:
        mask: A value for each member, or for a subspace its bases. With `per_pair`, each pair has a row of its own.
        size: How many members it is expected to keep.
    """

    mask: Float[Tensor, "..."]
    size: Float[Tensor, ""] | None = None
    penalty: Float[Tensor, ""] | float = 0.0
    per_pair: bool = False


class Objective(nn.Module, ABC):
    """The gates that a method learns, and their loss.

    Attributes:
        size: How many members the final binary mask has, if the method makes one.
        support: The members that a draw can keep.
        settles: The step from which the mask is meant to have that size.
        curve: The `loss`, and any `size` and `validation` loss, of each step, once `fit` is done.
    """

    optimiser: torch.optim.Optimizer
    size: int | None = None
    support: Bool[np.ndarray, " member"]
    settles = 0
    curve: dict[str, list[float]]

    def __init__(self, run: PairRun) -> None:
        super().__init__()
        self.run, self.space, self.support = run, run.space, np.ones(len(run.space), dtype=bool)

    @abstractmethod
    def draw(self, pairs: int, step: int, generator: torch.Generator) -> Draw:
        """Draw the mask for a batch of so many pairs."""

    def importance(self) -> Float[Tensor, " member"]:
        """Return a score for each member, of which higher means more needed. A method that chooses none has none."""
        raise NotImplementedError

    def stepped(self, step: int) -> None:
        """This is called after each update of the gates."""

    def gated(self, batch: CachedBatch, readout: Readout, gates: Tensor, support: Any = None) -> Float[Tensor, "1 ..."]:
        """Run the model under these gates. `Space.run` explains `support`."""
        return self.space.run(self.run.engine, batch, readout, gates, support)

    def loss(self, batch: PairBatch, mask: Float[Tensor, " member"], gated: GatedRun) -> Float[Tensor, " pair"]:
        """How much worse the metric is when only `mask` is kept. The batch is at the run's positions."""
        values = gated(batch, batch.readout, 1 - mask)[0]
        return batch.metric.change(values - batch.unpatched) * self.run.orientation

    def kept(self, size: int) -> Bool[Tensor, " member"]:
        """The binary mask of the best `size` members. If they are edges, they are connected."""
        order = self.importance().detach().cpu().argsort(descending=True, stable=True).numpy()
        best = choosing.best(self.space, order, size, Intact.of(self.run.settings))
        return torch.from_numpy(np.isin(np.arange(len(self.space)), best))

    def validated(self) -> list[int]:
        """The sizes of the masks that validation tries."""
        assert self.size is not None
        return [self.size]


@dataclass(frozen=True)
class Schedule:
    """How long and how fast gates are trained, and when training stops early."""

    steps: int
    batch_size: int
    lr: float
    validation: Task | None = None
    patience: int | None = None
    compile: bool = False

    def __post_init__(self) -> None:
        check_count("steps", self.steps)
        check_count("batch_size", self.batch_size)
        if not (isinstance(self.lr, Real) and 0 < self.lr < math.inf):
            raise ValueError(f"lr must be a number above 0, not {self.lr!r}.")
        check_patience(self.patience, self.validation)

    @classmethod
    def of(
        cls, options: Options, steps: int, lr: float, validation: Task | None, patience: int | None, compile: bool
    ) -> "Schedule":
        """This takes `batch_size` out of the options, since here it is the size of a step and no limit on memory."""
        return cls(steps, cast(int, options.pop("batch_size")), lr, validation, patience, bool(compile))

    def check(self, run: PairRun) -> None:
        """Raise if this run cannot be trained in this way."""
        space = run.space
        if isinstance(space, SpanEdges) and self.compile:
            raise ValueError("compile=True needs shapes that do not depend on the prompts' spans. Leave compile out.")
        if isinstance(space, Features) and self.compile:
            raise ValueError("compile=True needs shapes that do not depend on the active features. Leave compile out.")
        if isinstance(space, SpanEdges) and self.validation is not None:
            run.on_task(self.validation)  # its prompts must have the same spans
        if self.compile and (run.engine.name != "fused" or has_user_hooks(run.model)):
            raise ValueError(
                "compile=True needs the fused engine, and a model that carries no hooks of yours. Leave compile out. "
                "circuits.support(model) says which engine a model gets."
            )

    def settings(self) -> dict[str, Any]:
        held_out = self.validation.digest if isinstance(self.validation, Task) else None
        given = {"steps": int(self.steps), "batch_size": int(self.batch_size), "lr": float(self.lr)}
        return {**given, "validation": held_out, "patience": self.patience and int(self.patience)}


def fit(objective: Objective, schedule: Schedule, label: str, recomputes_all: bool = False) -> None:
    """Train the objective. With validation it ends in its best state. `training_batches` explains `recomputes_all`."""
    run = objective.run
    batches, pairs = training_batches(run, recomputes_all, schedule.compile), in_order(run.pairs)
    # A CPU saves time by looking at each draw, and skipping the nodes that it cuts off. A GPU would have to wait.
    looks = run.engine.device.type == "cpu" and not schedule.compile
    gated: GatedRun = partial(objective.gated, support=None if looks else objective.support)
    gated = Compiled(gated) if schedule.compile else gated
    # The pairs are put into random groups only once, so that each group's plain runs can be kept. A step takes one.
    order = np.random.default_rng(run.seed).permutation(len(pairs))
    groups = [[pairs[i] for i in part] for part in np.array_split(order, math.ceil(len(pairs) / schedule.batch_size))]

    def backward(step: int, chosen: list[list[Pair]], rng: np.random.Generator) -> Values:
        return _backward(objective, gated, batches, chosen[0], step, rng)

    @torch.no_grad()
    def update(step: int) -> None:
        objective.optimiser.step()
        objective.stepped(step)

    trainer = Trainer(dict(objective.named_parameters()), objective.optimiser, backward, update)
    validation = None
    if schedule.validation is not None:
        held_out = run.on_task(schedule.validation).batches(reuse=True)
        validation = Validation(
            lambda: fmean(mask_loss(objective, held_out, objective.kept(size)) for size in objective.validated()),
            range(schedule.steps, 0, -max(1, schedule.steps // _CHECKS))[::-1],
            schedule.patience,
            grace=objective.settles,
        )
    steps = Epochs(groups, 1, schedule.steps, [run.seed])
    with run.checkpoint.saving():
        curves = train(trainer, steps, run.checkpoint, run.label(label), [run.seed], validation, keep_state=True)
    objective.curve = {"loss": curves["losses"]}
    if "sizes" in curves:
        objective.curve["size"] = curves["sizes"]
    if validation is not None:
        checks = dict(zip(validation.after, validation.losses, strict=False))
        objective.curve["validation"] = [checks.get(step + 1, math.nan) for step in range(len(curves["losses"]))]


def _backward(
    objective: Objective, gated: GatedRun, batches: Batches, pairs: Sequence[Pair], step: int, rng: np.random.Generator
) -> Values:
    """Every process draws the same mask, and adds the gradient at that mask from its share of the pairs."""
    parameters = list(objective.parameters())
    rows = {pair.index: row for row, pair in enumerate(pairs)}

    def part(batch: PairBatch) -> Float[Tensor, " 1+gate"]:
        """The loss, and then its gradient."""
        gates = own = mask.detach().requires_grad_()
        if per_pair:
            gates = own[selection([rows[batch.pairs[owner].index] for owner in batch.owner], own.device)]
        loss = objective.loss(batch, gates, gated).sum() / len(pairs)
        (slopes,) = torch.autograd.grad(loss, own, materialize_grads=True) if loss.requires_grad else [0 * own]
        return torch.cat([loss.view(1), slopes.flatten()]).detach()

    generator = torch.Generator().manual_seed(int(rng.integers(2**63)))
    mask, size, penalty, per_pair = objective.draw(len(pairs), step, generator)
    loss, slopes = batches.total(part, pairs).to(mask).split([1, mask.numel()])
    total = mask.flatten() @ slopes + penalty
    found = torch.autograd.grad(total, parameters, materialize_grads=True)
    for parameter, gradient in zip(parameters, found, strict=True):
        parameter.grad = gradient.contiguous()  # fused Adam pairs entries by their place in memory
    values = {"losses": checked(loss[0], total, *found)}
    return values if size is None else values | {"sizes": size.detach()}


@torch.no_grad()
def mask_loss(objective: Objective, batches: Batches, kept: Bool[Tensor, " member"]) -> float:
    """The mean loss of a binary mask."""

    def summed(batch: PairBatch) -> Float[Tensor, ""]:
        losses = objective.loss(batch.at(objective.run.where), kept.float(), objective.gated)
        return batch.finite(losses.cpu().double()).sum()

    return float(batches.total(summed)) / len(batches.run.pairs)


def learned(objective: Objective) -> Learned:
    """The result of an objective that has been fitted. Its loss is that of the binary mask.

    If training ended far from the size that was asked for, no mask of that size was learned, so the result only ranks.
    """
    run, space, size = objective.run, objective.space, objective.size
    kept, loss, settings = None, None, {}
    if size is not None:
        expected = objective.curve["size"][-1]
        settings = {"expected_size": expected, "missed_target": abs(expected - size) > max(1, size / 10)}
        if not settings["missed_target"]:
            kept = objective.kept(size)
            loss = mask_loss(objective, run.batches(), kept)
    return Learned(
        tuple(space.names),
        orientation=1,
        importance=True,
        kept=kept,
        mask_loss=loss,
        curve=torch.from_numpy(np.column_stack(list(objective.curve.values()))),
        columns=tuple(objective.curve),
        **without_interval(objective.importance().detach()),
        **Scores.scope(space),
        **run.provenance(**settings),
    )
