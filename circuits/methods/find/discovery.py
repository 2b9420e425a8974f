"""`discover`: our best recipe for a circuit of a given size.

1. Integrated gradients choose the candidates, and order them for a warm start.
2. L0 pruning learns which of them to keep together.
3. Exact swaps mend what rounding to a binary mask broke. The gradient at the circuit proposes members to add and
   to drop, each is measured alone, and the pairs that gain are exchanged if they also gain together. Later rounds
   measure again only those that came close, and spend the rest on members that are new.

A large circuit overfits a few dozen pairs, so more are better. Beyond 64 they cost little, since only the training sees
them all, a batch at a time. Each round of swaps measures on a new sample, and is judged on the next two.
"""

from functools import lru_cache, partial
from typing import Unpack

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.methods.find.gate_training import Objective, Schedule, mask_loss
from circuits.methods.find.pruning import fit_l0
from circuits.results import Circuit, Found, Scores, choosing
from circuits.runs import Options, PairBatch, start, takes_options
from circuits.runs.sizing import Batches
from circuits.tasks import Task
from interventions.core.errors import check_count
from interventions.core.graph import Intact
from interventions.core.sites import Sites
from interventions.model import Model

_CANDIDATES = 16  # times the size
_FEW = 64  # so many pairs are all used at every stage
_TRIED = 10  # the most additions, and removals, that a round measures at first
_SAMPLE = 32  # pairs in a round of swaps, if there are more
_Kept = Bool[np.ndarray, " member"]


@takes_options(without=["direction"], metric="kl", batch_size=8)
def discover(
    model: Model,
    task: Task,
    over: Sites = "edges",
    size: int | None = None,
    *,
    candidates: int | Sites | Found | None = None,
    swaps: int = 8,
    steps: int = 300,
    lr: float = 0.2,
    validation: Task | None = None,
    patience: int | None = None,
    compile: bool = False,
    **options: Unpack[Options],
) -> Circuit:
    """A circuit of exactly `size` members. The keywords are those of `prune`.

    Each member's score is the exact change in the metric when the circuit loses it, on up to 64 of the task's pairs.

    Args:
        candidates: By default the best sixteen times `size` by attribution, and at least 500.
        swaps: The most rounds of exact swaps.
        validation: Pairs that choose the best training state, and that each round of swaps must improve too.
    """
    schedule = Schedule.of(options, steps, lr, validation, patience, compile)
    run = start("discover", model, task, options, over, at_once=True)
    space = run.space
    check_count("size", size, len(space))
    assert size is not None
    if swaps != 0:
        check_count("swaps, unless it is 0,", swaps)
    if candidates is None:
        candidates = min(len(space), max(500, _CANDIDATES * size))
    objective = fit_l0(run, size, schedule, True, candidates, "held", _FEW, swaps=int(swaps))

    search, checkpoint = _Swaps(objective, validation), run.checkpoint
    if "kept" not in checkpoint.state:
        checkpoint.update(kept=objective.kept(size), rounds=0)
    search.worth[:] = checkpoint.state.get("worth", np.nan)
    with checkpoint.saving(), run.progress("Swapping", swaps + 1, checkpoint.state["rounds"]) as bar:
        while checkpoint.state["rounds"] < swaps:
            better = search.improved(checkpoint.state["kept"].numpy(), checkpoint.state["rounds"])
            if better is None:
                checkpoint.update(rounds=int(swaps))
            else:
                state = {"kept": torch.from_numpy(better), "worth": torch.from_numpy(search.worth.copy())}
                checkpoint.update(**state, rounds=checkpoint.state["rounds"] + 1)
            bar.update()
        kept = checkpoint.state["kept"].numpy()
        members = kept.nonzero()[0]
        scores = torch.from_numpy(search.changes(kept, members, search.to_score())) * run.orientation
    about = Scores.scope(space) | run.provenance()
    names = tuple(space.names[member] for member in members)
    return Circuit(names, scores=scores, orientation=run.orientation, **about)


class _Swaps:
    """`worth` is how much each member lowered the loss when it was last measured, or NaN if it never was."""

    def __init__(self, objective: Objective, validation: Task | None) -> None:
        self.objective, self.run, self.space = objective, objective.run, objective.space
        self.intact, self.worth = Intact.of(self.run.settings), np.full(len(self.space), np.nan)
        self.samples = self.run.samples(_SAMPLE if len(self.run.pairs) > _FEW else _FEW)
        self._sample = lru_cache(maxsize=4)(lambda n: self.samples[n].batches(gradients=True, reuse=True))
        self.held_out = None if validation is None else self.run.on_task(validation).batches(reuse=True)

    def to_score(self) -> Batches:
        if len(self.samples) == 1:
            return self._sample(0)
        self._sample.cache_clear()
        return self.run.samples(_FEW)[0].batches()

    def improved(self, kept: _Kept, done: int) -> _Kept | None:
        """A better circuit of the same size. A round that finds none tries again with many more proposals."""
        own, *others = dict.fromkeys((done + n) % len(self.samples) for n in range(3))
        batches, judges = self._sample(own), list(map(self._sample, others or [own]))
        attachable = choosing.attachable(self.space, kept, self.intact)
        slopes, tried = self._slopes(kept, kept | attachable, batches), min(_TRIED, max(8, int(kept.sum()) // 5))
        measured = np.zeros_like(kept)
        for count in tried, 3 * tried:
            additions = _proposals(attachable & ~measured, self.worth, -slopes, count)
            removals = _proposals(kept & ~measured, -self.worth, slopes, count)
            members = np.concatenate([additions, removals])
            self.worth[members] = self.changes(kept, members, batches) * np.where(kept[members], 1, -1)
            measured[members] = True
            if (better := self._exchanged(kept, measured, judges)) is not None:
                return better
        return None

    def _exchanged(self, kept: _Kept, measured: _Kept, judges: list[Batches]) -> _Kept | None:
        additions, removals = (measured & ~kept).nonzero()[0], (measured & kept).nonzero()[0]
        gains, costs = self.worth[additions], self.worth[removals]
        states = [kept]
        offers = iter(sorted(zip(-gains, additions, strict=True)))
        for cost, removal in sorted(zip(costs, removals, strict=True)):
            without = _toggled(states[-1], removal)
            if not choosing.is_whole(self.space, without, self.intact):
                continue
            change, addition = next(offers, (np.inf, 0))
            if cost + change >= 0:
                break
            if choosing.is_whole(self.space, swapped := _toggled(without, addition), self.intact):
                states.append(swapped)
        if len(states) == 1:
            return None
        counts = sorted({(len(states) - 1) >> halving for halving in range(4)} | {0})
        best = states[min(counts, key=lambda count: sum(self._loss(states[count], each) for each in judges))]
        if best is kept or (self.held_out and self._loss(best, self.held_out) >= self._loss(kept, self.held_out)):
            return None
        return best

    @torch.no_grad()
    def changes(self, kept: _Kept, members: np.ndarray, batches: Batches) -> Float[np.ndarray, " n"]:
        """The change in the loss when each of `members` alone is added or dropped."""
        run = self.run
        gates = torch.from_numpy(~kept).float()

        def summed(batch: PairBatch) -> Float[Tensor, " n"]:
            batch, order = batch.at(run.where), []
            found = [self.space.run(run.engine, batch, batch.readout, gates)]
            for chunk, values in self.space.toggle(run.engine, batch, batch.readout, gates, members[:, None].tolist()):
                order += chunk
                found.append(values)
            effects = batch.effects(torch.cat(found))
            return (effects[1:] - effects[0]).sum(1)[np.argsort(order)]

        return batches.total(summed).numpy() / len(batches.run.pairs) * run.orientation

    def _loss(self, kept: _Kept, batches: Batches) -> float:
        return mask_loss(self.objective, batches, torch.from_numpy(kept))

    @torch.enable_grad()
    def _slopes(self, kept: _Kept, support: _Kept, batches: Batches) -> Float[np.ndarray, " member"]:
        mask = torch.from_numpy(kept).to(self.run.engine.device, torch.float32).requires_grad_()

        def slopes(batch: PairBatch) -> Float[Tensor, " member"]:
            losses = self.objective.loss(batch.at(self.run.where), mask, partial(self.objective.gated, support=support))
            return torch.autograd.grad(losses.sum(), mask)[0].cpu().double()

        return batches.total(slopes).numpy()


def _proposals(allowed: _Kept, known: np.ndarray, guessed: np.ndarray, count: int) -> Int[np.ndarray, " n"]:
    """The most promising members: a third by what is `known` of them, and then new ones by what is `guessed`."""
    old, new = (allowed & ~np.isnan(known)).nonzero()[0], (allowed & np.isnan(known)).nonzero()[0]
    old, new = old[np.argsort(-known[old], kind="stable")], new[np.argsort(-guessed[new], kind="stable")]
    return np.concatenate([old[: count // 3], new, old[count // 3 :]])[:count]


def _toggled(kept: _Kept, member: int) -> _Kept:
    return kept ^ (np.arange(len(kept)) == member)
