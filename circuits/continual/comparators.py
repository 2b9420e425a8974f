"""The comparators are the published methods that Bai et al. compare Prescale with. Each follows its authors' code.

This is what they share: their settings, and training on batches that are planned in advance.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.continual.learner import Example, Learner
from circuits.continual.sequences import Split
from circuits.runs.checkpoints import Checkpoint
from circuits.tuning.weights import Recipe, fit
from interventions.core.errors import check_count
from interventions.tensors.memory import batched

Batch = Sequence[Example]


@dataclass(frozen=True)
class Steady(Recipe):
    """A recipe whose rate rises for `rising` steps, and then stays. It ignores `warmup`."""

    rising: int = 0

    def rate(self, step: int, steps: int) -> float:
        return self.lr * min(1, (step + 1) / max(1, self.rising))


@dataclass(frozen=True)
class Comparators:
    """The settings of the comparators. The defaults are those of each method's own code.

    Attributes:
        replay_every: MBPA++ takes a step on stored texts after so many others.
        neighbours: How many stored texts MBPA++ adapts to before each prediction, for `adaptation_steps`.
        adapted_texts: If set, MBPA++ adapts to only so many test texts of each task. What it gains on those is added
            to its plain accuracy on all, which estimates the whole test without bias.
        stored_share: How much of each task IDBR keeps.
        adapter_width: The inner width of CTR's adapters.
        dissimilar: Whether L2P trains prompts of its own for each task, as its authors do for unrelated tasks.
    """

    mbpa: Recipe = field(default=Steady(3e-5, weight_decay=0))
    replay_every: int = 100
    neighbours: int = 32
    adaptation_steps: int = 30
    adaptation_lr: float = 2e-3
    idbr: Recipe = field(default=Steady(3e-5, 4, 8, rising=1000))
    stored_share: float = 0.01
    ctr: Recipe = field(default=Recipe(5e-5, 10, weight_decay=0, warmup=0.1, bias_correction=False))
    adapter_width: int = 2000
    l2p: Recipe = field(default=Steady(0.03 * 16 / 256, 5, 16, weight_decay=0))
    dissimilar: bool = False
    adapted_texts: int | None = None

    def __post_init__(self) -> None:
        for name in "replay_every", "neighbours", "adapter_width":
            check_count(name, getattr(self, name))
        if self.adapted_texts is not None:
            check_count("adapted_texts", self.adapted_texts)
        if self.adaptation_steps != 0:
            check_count("adaptation_steps, unless it is 0,", self.adaptation_steps)
        if not (0 < self.stored_share <= 1 and self.adaptation_lr > 0):
            raise ValueError("stored_share must be above 0 and at most 1, and adaptation_lr above 0.")
        if self.ctr.weight_decay:
            raise ValueError("Weight decay would move the weights that CTR protects. Give its recipe weight_decay=0.")


class Training(NamedTuple):
    """The seed, the checkpoint and the progress bar's label for the training on one task."""

    seed: tuple[int, ...]
    saved: Checkpoint
    label: str | None


class Comparator(Learner, ABC):
    """A learner with a training of its own. What it keeps is in its `state_dict`, or follows from `seen`.

    Attributes:
        seen: The training texts of the tasks so far, in their order. The last is the one being learned.
    """

    def __init__(self, encoder: Any, tokenizer: Any, tasks: Sequence[Split], settings: Comparators, seed: int) -> None:
        super().__init__(encoder, tokenizer, tasks, None, seed)
        self.settings, self.width = settings, encoder.config.hidden_size
        self.seen: Sequence[Batch] = []
        starts = accumulate((len(task.classes) for task in tasks[:-1]), initial=0)
        self._tasks = {start: index for index, start in enumerate(starts)}
        with torch.random.fork_rng([]), torch.device("cpu"):
            torch.default_generator.manual_seed(seed)
            self.build(tasks)
        self.to(encoder.device).eval()

    def build(self, tasks: Sequence[Split]) -> None:
        """Make the method's own modules."""

    @abstractmethod
    def learn(self, training: Training) -> None:
        """Learn the last task of `seen`."""

    @property
    def stored(self) -> int:
        """How many training texts it keeps."""
        return 0

    def task_of(self, example: Example) -> int:
        """The index of an example's task among those that the learner was made for."""
        return self._tasks[example.classes.start]

    def epochs(self, recipe: Recipe, rng: np.random.Generator) -> list[Batch]:
        """The batches of the latest task, shuffled anew in each epoch."""
        return [batch for _ in range(recipe.epochs) for batch in shuffled(self.seen[-1], recipe.batch_size, rng)]

    def follow(
        self,
        plan: Sequence[Batch],
        loss: Callable[[int, Batch, np.random.Generator], Float[Tensor, ""]],
        recipe: Recipe,
        training: Training,
        adjust: Callable[[int], None] = lambda step: None,
        after_step: Callable[[], None] = lambda: None,
    ) -> None:
        """Take a step on each batch of the plan. `loss` and `adjust` get the number of the step."""

        def losses(step: int, rng: np.random.Generator) -> Iterator[Tensor]:
            batch = plan[step]
            for part in batched(batch, self.budget.scaled(len(batch))):
                yield loss(step, part, rng) * (len(part) / len(batch))

        how = {"stepped": lambda done: after_step(), "adjust": lambda step, rng: adjust(step), **training._asdict()}
        fit(self, losses, range(len(plan)), recipe, budget=self.budget, **how)


def shuffled(examples: Batch, size: int, rng: np.random.Generator) -> list[Batch]:
    """All the examples, in random batches."""
    return list(batched([examples[index] for index in rng.permutation(len(examples))], size))


def drawn(examples: Batch, size: int, rng: np.random.Generator) -> list[Example]:
    """One random batch."""
    return [examples[index] for index in rng.permutation(len(examples))[:size]]


def steps_in_an_epoch(examples: Batch, recipe: Recipe) -> int:
    return math.ceil(len(examples) / recipe.batch_size)
