"""L0 pruning: the subnetwork of a given size that stays closest to the model.

Every site or edge has a hard-concrete mask, drawn once for each batch, and the weights stay frozen (Bhaskar et al.
2024: arXiv 2403.03942 for nodes, 2406.16778 for edges). The expected size falls to the target, and the largest
logits then make a binary mask. A score is a logit, so it is an importance. A step costs a forward and a backward
pass of the nodes that the draw keeps.
"""

from typing import Any, Unpack

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from circuits.methods.find.gate_training import Draw, Objective, Schedule, fit, learned
from circuits.methods.score.attribution import strengths
from circuits.results import Found, Learned, Scores
from circuits.results.circuit import check_same_model
from circuits.runs import Options, PairRun, start, takes_options
from circuits.tasks import Task
from interventions.core.errors import check_choice, check_count
from interventions.core.sites import Sites
from interventions.hooks.concrete import Concrete, holding_shift, shift_for
from interventions.model import Model, name_of
from interventions.spaces import Features, Nodes, Space

_SETTLES = 0.6  # the share of the steps over which the size falls
_WARM_SIZE = 2  # a warm start begins at this many times the target
_COLDEST = 0.4  # the last temperature; near-binary draws close the gap to the final mask


@takes_options(without=["direction"], metric="kl", batch_size=8)
def prune(
    model: Model,
    task: Task,
    over: Sites = "edges",
    size: int | None = None,
    *,
    warm_start: bool | Scores = True,
    candidates: int | Sites | Found | None = None,
    constraint: str = "held",
    steps: int = 500,
    lr: float = 0.2,
    validation: Task | None = None,
    patience: int | None = None,
    compile: bool = False,
    **options: Unpack[Options],
) -> Learned:
    """Learn which `size` members of `over` to keep. The result's `.mask` is the circuit.

    Args:
        warm_start: Start from a ranking: attribution if True, or scores of your own.
        candidates: Train only these members, or this many of that ranking, and ablate the rest. Much faster.
        constraint: `"held"` shifts all logits together so that the expected size is on target at every step.
            `"lagrangian"` is the papers' penalty, which needs thousands of steps and can miss.
        lr: Adam's first rate, which falls linearly to 0.
        validation: Pairs on which the binary mask is tried twenty times. The best state is the one returned.
        patience: Stop once validation has failed to improve this many times at the final size.
        compile: Run the model's forward and backward pass through `torch.compile`, as one graph each. Compiling takes
            minutes, so this is for long runs on a GPU. The result is the same, up to rounding.
        options: Among them, `seed` decides the batches and the draws. The same seed gives the same mask.
    """
    schedule = Schedule.of(options, steps, lr, validation, patience, compile)
    run = start("prune", model, task, options, over, at_once=True)
    return learned(fit_l0(run, size, schedule, warm_start, candidates, constraint))


def fit_l0(
    run: PairRun,
    size: int | None,
    schedule: Schedule,
    warm_start: bool | Scores,
    candidates: int | Sites | Found | None,
    constraint: str,
    ranked: int | None = None,
    **settings: Any,
) -> Objective:
    """Check the arguments of `prune`, and train its gates. Attribution takes at most `ranked` of the pairs."""
    space = run.space
    check_count("size", size, len(space))
    schedule.check(run)
    check_choice("constraint", constraint, ("held", "lagrangian"))
    if not isinstance(warm_start, bool | Scores):
        raise TypeError(f"warm_start is True, False or Scores, not a {type(warm_start).__name__}.")
    size, warm = int(size or 0), warm_start is not False
    ranking = _ranking(warm_start, run, space) if isinstance(warm_start, Scores) else None
    count, chosen = _candidates(candidates, run, space)
    if count < size:
        raise ValueError(f"There are {count} candidates for a size of {size}. Give more, or a smaller size.")
    attributes = ranking is None and (warm or (chosen is None and count < len(space)))

    settings |= {"size": size, "candidates": count, "constraint": constraint, "warm_start": warm, **schedule.settings()}
    given = [None if values is None else values.tolist() for values in (ranking, chosen)]
    run.resume({"over": space.over, "start": given}, gradients=True, **settings)
    if attributes:
        with run.checkpoint.saving():
            if "ranking" not in run.checkpoint.state:
                run.checkpoint.update(ranking=strengths(run.samples(ranked or len(run.pairs))[0], "Ranking"))
        ranking = run.checkpoint.state["ranking"]
    if candidates is None and ranking is not None and isinstance(space, Features):
        count = max(size, int(ranking.count_nonzero()))  # most features are active on no prompt
    if chosen is None:
        chosen = np.arange(len(space)) if ranking is None else np.sort(ranking.topk(count).indices.numpy())

    objective = _L0(run, chosen, ranking if warm else None, size, schedule, held=constraint == "held")
    recomputes_all = run.where.everywhere and isinstance(space, Nodes) and space.points[0].layer == 0
    fit(objective, schedule, "Pruning", recomputes_all)
    return objective


class _L0(Objective):
    size: int

    def __init__(
        self,
        run: PairRun,
        candidates: Int[np.ndarray, " candidate"],
        ranking: Float[Tensor, " member"] | None,
        size: int,
        schedule: Schedule,
        held: bool,
    ) -> None:
        super().__init__(run)
        self.size, self.held, self.steps, self.settles = size, held, schedule.steps, int(_SETTLES * schedule.steps)
        self.mask = Concrete(torch.full([len(candidates)], 3, dtype=torch.float32, device=run.engine.device))
        self.candidates = torch.from_numpy(candidates).to(run.engine.device)
        self.support = np.isin(np.arange(len(run.space)), candidates)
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
        self.optimiser = torch.optim.Adam(groups, betas=(0.9, 0.95), fused=True)

    def _target(self, step: int) -> float:
        left = max(0, 1 - step / max(self.settles, 1e-9))
        return min(self.size * (self.first / self.size) ** left, len(self.candidates) - 0.01)

    def draw(self, pairs: int, step: int, generator: torch.Generator) -> Draw:
        logits, target = self.mask.logits, self._target(step)
        self.mask.temperature = 2 / 3 + (_COLDEST - 2 / 3) * step / self.steps
        for group, rate in zip(self.optimiser.param_groups, self.rates, strict=True):
            group["lr"] = rate * (1 - step / self.steps)
        drawn = self.mask(None, generator, holding_shift(logits) if self.held else 0.0)  # `stepped` has met the target
        mask = drawn.new_zeros(len(self.space)).index_copy(0, self.candidates, drawn)
        excess = (drawn.sum() - target) / len(drawn)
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


def _ranking(scores: Scores, run: PairRun, space: Space) -> Float[Tensor, " member"]:
    if scores.graph is not None:
        check_same_model(scores, name_of(run.model), space.graph)
    if missing := [name for name in space.names if name not in scores.lookup]:
        raise ValueError(f"warm_start has no score for {missing[0]}. Score the same `over`, with a single positions=.")
    return scores.strengths[[scores.lookup[name] for name in space.names]]


def _candidates(
    candidates: int | Sites | Found | None, run: PairRun, space: Space
) -> tuple[int, Int[np.ndarray, " candidate"] | None]:
    """How many members are trained, and which, unless the ranking is to decide that."""
    if candidates is None:
        return len(space), None
    if isinstance(candidates, int | np.integer):
        check_count("candidates", int(candidates), len(space))
        return int(candidates), None
    if isinstance(candidates, Found):
        candidates = candidates.as_circuit()
        check_same_model(candidates, name_of(run.model), space.graph)
    chosen = np.sort(space.find(candidates))
    return len(chosen), chosen
