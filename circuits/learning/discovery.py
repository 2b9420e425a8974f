"""`discover`: our best recipe for a circuit of a given size.

1. Integrated gradients choose the candidates, and order them for a warm start.
2. L0 pruning learns which of them to keep together.
3. Exact swaps mend what rounding to a binary mask broke. The gradient at the circuit proposes members to add and
   to drop, each is measured alone, and the pairs that gain are exchanged if they also gain together.
"""

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuits.experiments.experiment import Experiment
from circuits.experiments.positions import Place, Positions
from circuits.experiments.progress import progress_bar
from circuits.experiments.sweeps import gradient_trials
from circuits.experiments.trial import Trial, Trials
from circuits.files import PathLike
from circuits.learning.pruning import Pruning
from circuits.learning.trainer import Objective, Schedule
from circuits.metrics import MetricLike
from circuits.results import Circuit, Scores, choosing
from circuits.tasks import Task
from interventions.adapter import Model
from interventions.errors import check_count
from interventions.onednn import without_onednn
from interventions.sites import Sites
from interventions.spaces import space_of

_CANDIDATES = 16  # times the size
_TRIED = 20  # the most additions, and removals, that a round measures at first
_Kept = Bool[np.ndarray, " member"]


@torch.inference_mode(False)
def discover(
    model: Model,
    task: Task,
    size: int,
    over: Sites = "edges",
    *,
    candidates: int | Sites | Circuit | None = None,
    swaps: int = 8,
    steps: int = 300,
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
) -> Circuit:
    """A circuit of exactly `size` members. The keywords are those of `prune`.

    Each member's score is the exact change in the metric when the circuit loses it, on the task's pairs.

    Args:
        candidates: By default the best sixteen times `size` by attribution, and at least 500.
        swaps: The most rounds of exact swaps.
        validation: Pairs that choose the best training state, and that each round of swaps must improve too.
    """
    space, schedule = space_of(model, over), Schedule(steps, batch_size, lr, validation, patience)
    check_count("size", size, len(space))
    if swaps != 0:
        check_count("swaps, unless it is 0,", swaps)
    if candidates is None:
        candidates = min(len(space), max(500, _CANDIDATES * size))
    experiment = Experiment(model, task, metric=metric, source=source, reference=reference, engine=engine, seed=seed)
    pruning = Pruning(experiment, space, size, schedule, positions, True, candidates, "held")
    saved = experiment.resume(
        checkpoint, "discover", gradients=True, corrected=pruning.corrected, swaps=int(swaps), **pruning.identity
    )
    with saved.saving():
        objective = pruning.run(saved, progress)
        search = _Swaps(objective, pruning.place, validation)
        if "kept" not in saved.state:
            saved.update(kept=torch.from_numpy(np.isin(np.arange(len(space)), objective.binary(size))), rounds=0)
        with progress_bar("Swapping" if progress else None, swaps + 1, saved.state["rounds"]) as bar:
            while saved.state["rounds"] < swaps:
                better = search.improved(saved.state["kept"].numpy())
                if better is None:
                    saved.update(rounds=int(swaps))
                else:
                    saved.update(kept=torch.from_numpy(better), rounds=saved.state["rounds"] + 1)
                bar.update()
            kept = saved.state["kept"].numpy()
            members = kept.nonzero()[0]
            scores = torch.from_numpy(search.changes(kept, members)) * experiment.orientation
    about = {**Scores.scope(space), **experiment.provenance("discover", swaps=int(swaps), **pruning.settings)}
    return Circuit(tuple(space.names[m] for m in members), scores=scores, orientation=experiment.orientation, **about)


class _Swaps:
    def __init__(self, objective: Objective, place: Place, validation: Task | None) -> None:
        self.objective, self.place = objective, place
        self.experiment, self.space = objective.experiment, objective.space
        self.trials = gradient_trials(self.experiment, self.space, reuse=True)
        held_out = None if validation is None else self.experiment.on(validation)
        self.held_out = held_out and held_out.trials(self.space.points, self.space.token_bytes, reuse=True)

    def improved(self, kept: _Kept) -> _Kept | None:
        """A better circuit of the same size. A round that finds none tries again with twice the proposals."""
        attachable = choosing.attachable(self.space, kept, self.place.intact)
        slopes, tried = self._slopes(kept, kept | attachable), min(_TRIED, max(8, int(kept.sum()) // 5))
        better = self._exchanged(kept, attachable, slopes, tried)
        return self._exchanged(kept, attachable, slopes, 2 * tried) if better is None else better

    def _exchanged(self, kept: _Kept, attachable: _Kept, slopes: np.ndarray, tried: int) -> _Kept | None:
        additions = attachable.nonzero()[0][np.argsort(slopes[attachable], kind="stable")[:tried]]
        removals = kept.nonzero()[0][np.argsort(-slopes[kept], kind="stable")[:tried]]
        gains, costs = -self.changes(kept, additions), self.changes(kept, removals)
        states = [kept]
        offers = iter(sorted(zip(-gains, additions, strict=True)))
        for cost, removal in sorted(zip(costs, removals, strict=True)):
            if not choosing.is_whole(self.space, without := _toggled(states[-1], removal), self.place.intact):
                continue
            change, addition = next(offers, (np.inf, 0))
            if cost + change >= 0:
                break
            if choosing.is_whole(self.space, swapped := _toggled(without, addition), self.place.intact):
                states.append(swapped)
        counts = sorted({(len(states) - 1) >> halving for halving in range(4)} | {0})
        best = states[min(counts, key=lambda count: self._loss(states[count], self.trials))]
        if best is kept or (self.held_out and self._loss(best, self.held_out) >= self._loss(kept, self.held_out)):
            return None
        return best

    @torch.no_grad()
    def changes(self, kept: _Kept, members: np.ndarray) -> Float[np.ndarray, " n"]:
        """The change in the loss when each of `members` alone is added or dropped."""
        experiment = self.experiment
        gates = torch.from_numpy(~kept).to(experiment.device, torch.float32)

        def summed(trial: Trial) -> Float[Tensor, " n"]:
            scene, sums = trial.at(self.place), torch.zeros(len(members), dtype=torch.float64, device="cpu")
            plain = trial.effects(scene, self.space.run(experiment.engine, scene, trial.readout, gates))
            for chunk, values in self.space.toggle(experiment.engine, scene, trial.readout, gates, members.tolist()):
                sums[chunk] = (trial.effects(scene, values) - plain).sum(1)
            return sums

        return self.trials.total(summed).numpy() / len(experiment.pairs) * experiment.orientation

    @torch.no_grad()
    def _loss(self, kept: _Kept, trials: Trials) -> float:
        mask = torch.from_numpy(kept).to(self.experiment.device, torch.float32)

        def summed(trial: Trial) -> Float[Tensor, ""]:
            return trial.finite(self.objective.loss(trial, trial.at(self.place), mask)).sum()

        return float(trials.total(summed))

    @torch.enable_grad()
    def _slopes(self, kept: _Kept, support: _Kept) -> Float[np.ndarray, " member"]:
        mask = torch.from_numpy(kept).to(self.experiment.device, torch.float32).requires_grad_()

        def slopes(trial: Trial) -> Float[Tensor, " member"]:
            return torch.autograd.grad(self.objective.loss(trial, trial.at(self.place), mask, support).sum(), mask)[0]

        with without_onednn(next(self.experiment.model.parameters())):
            return self.trials.total(slopes).numpy()


def _toggled(kept: _Kept, member: int) -> _Kept:
    return kept ^ (np.arange(len(kept)) == member)
