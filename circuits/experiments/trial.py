"""A batch of pairs that is ready for interventions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits import processes
from circuits.experiments.positions import Place
from circuits.metrics import Batch, Metric
from circuits.tasks.encoding import Encoded, Pair
from interventions.gates import Readout, Scene
from interventions.memory import Budget

T = TypeVar("T")


@dataclass(frozen=True)
class Trial:
    """One batch of pairs with its unpatched runs done, ready for interventions."""

    pairs: Sequence[Pair]
    prompts: Sequence[Encoded]  # what each row runs
    owner: Int[Tensor, " row"]  # the pair that each row belongs to
    scene: Scene
    metric: Metric
    batch: Batch
    corrupt_logits: Float[Tensor, "read n"] | None

    @property
    def readout(self) -> Readout:
        return Readout(self.batch.scoring.ids, lambda logits: self.metric.value(logits, self.batch))

    @torch.no_grad()
    def value(self, logits: Float[Tensor, "read n"]) -> Float[Tensor, " batch"]:
        return self.metric.value(logits[None], self.batch)[0]

    @cached_property
    def unpatched(self) -> Float[Tensor, " batch"]:
        return self.value(self.batch.unpatched)

    def at(self, *places: Place) -> Scene:
        """The scene in which gates act at these places alone."""
        rows = self.scene.rows
        spans = [[span for place in places for span in place.find(prompt)] for prompt in self.prompts]
        where = [[any(pos in span for span in row) for pos in range(len(rows.positions))] for row in spans]
        return self.scene.only(torch.tensor(where, device=rows.tokens.device) & rows.real)

    def any_row(self, mask: Bool[Tensor, "row pos"]) -> Bool[Tensor, " batch"]:
        """The pairs that have a position in `mask`."""
        return self.owner[mask.any(1)].bincount(minlength=len(self.pairs)) > 0

    def effects(
        self, scene: Scene, values: Float[Tensor, "variant batch"], baseline: Float[Tensor, " batch"] | None = None
    ) -> Float[Tensor, "variant batch"]:
        """The change in the metric from `baseline`, by default the unpatched run, in float64 on the CPU.

        It is exactly 0 where the source equals the run, and NaN for a pair that has none of the positions.
        """
        values = torch.where(self.any_row(scene.effective()), values, self.unpatched)
        difference = values.cpu().double() - (self.unpatched if baseline is None else baseline).cpu().double()
        return self.checked(scene, self.metric.change(difference))

    def checked(self, scene: Scene, values: Float[Tensor, "... batch"]) -> Float[Tensor, "... batch"]:
        """Finite values in float64 on the CPU, with NaN for a pair that has none of the scene's positions."""
        return self.finite(values.cpu().double()).masked_fill(~self.any_row(scene.where).cpu(), torch.nan)

    def finite(self, values: Float[Tensor, "... batch"]) -> Float[Tensor, "... batch"]:
        """The same values, or an error that names a pair whose value is not a number."""
        for *_, index in (~values.isfinite()).nonzero()[:1].tolist():
            raise FloatingPointError(
                f"pair {self.pairs[index].index}: {self.metric.name} is not finite. If the model is in half "
                "precision, load it in float32; otherwise check the metric and the weights."
            )
        return values


class Trials:
    """Batches that can be gone through several times. Those that fit in `room` bytes are run only once."""

    def __init__(
        self, batches: Sequence[Sequence[Pair]], make: Callable[[Sequence[Pair]], Trial], budget: Budget, room: float
    ) -> None:
        self.batches, self._make, self._budget, self._room = batches, make, budget, room
        self._kept: dict[tuple[int, ...], Trial] = {}
        self._halvings = budget.halvings

    def each(
        self, work: Callable[[Trial], Iterable[T]], batches: Iterable[Sequence[Pair]] | None = None
    ) -> Iterator[T]:
        """What `work` yields for these batches, by default all. Beyond those kept, one exists at a time."""
        return self._budget.each(self.batches if batches is None else batches, lambda pairs: work(self._trial(pairs)))

    def total(self, work: Callable[[Trial], Tensor], batches: Iterable[Sequence[Pair]] | None = None) -> Tensor:
        """The sum of `work` over the batches of all processes, in float64 on the CPU."""
        return processes.total(self.each(lambda trial: [work(trial).cpu().double()], batches))

    def _trial(self, pairs: Sequence[Pair]) -> Trial:
        if self._budget.halvings > self._halvings:
            self._kept, self._room = {}, 0
        if (key := tuple(pair.index for pair in pairs)) in self._kept:
            return self._kept[key]
        trial = self._make(pairs)
        base = trial.scene.base
        size = (
            sum(values.nbytes for values in (*base.values.values(), *base.restart.values()))
            + 2 * trial.batch.unpatched.nbytes
        )
        if size <= self._room:
            self._kept[key], self._room = trial, self._room - size
        return trial
