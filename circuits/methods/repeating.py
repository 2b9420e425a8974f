"""Run one method several times: with other seeds, or on other samples of the task's pairs."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from circuits import metrics
from circuits.experiments.checkpoints import beside
from circuits.learning.nested import nested_masks
from circuits.methods.acdc import acdc
from circuits.methods.attribution import attribute
from circuits.methods.patching import patch
from circuits.metrics import Batch, Logits, Metric, Values
from circuits.results import Circuit, Scores
from circuits.tasks import Task
from interventions.adapter import Model


class Repeats:
    """A call of `method`. The keywords of a `functools.partial` count among the options."""

    def __init__(
        self, method: Callable[..., Scores | Circuit], model: Model, task: Task, options: dict[str, Any]
    ) -> None:
        if not callable(method):
            raise TypeError(f"Expected a method such as circuits.prune, not {method!r:.80}. It goes before the model.")
        while isinstance(method, partial) and not method.args:
            options = {**method.keywords, **options}
            method = method.func
        self.method, self.model, self.task, self.options = method, model, task, dict(options)
        self.checkpoint = self.options.pop("checkpoint", None)
        self.options.pop("seed", None)
        parameters = inspect.signature(method).parameters.values()
        self.takes_seed = any(each.name == "seed" or each.kind is each.VAR_KEYWORD for each in parameters)

    @property
    def only_ranks(self) -> bool:
        """Whether the method is known to give scores without a mask."""
        return self.method in (nested_masks, attribute, patch)

    @property
    def never_uses_seed(self) -> bool:
        """Whether it is clear, without running the method, that every seed would give the same result."""
        return not self.takes_seed or self.method in (attribute, patch, acdc)

    def seeded(self, seed: int) -> Scores | Circuit:
        """The result on the whole task."""
        return self._run(self.task, seed, f"-seed{seed}", dict(self.options))

    def resampled(self, seed: int) -> Scores | Circuit:
        """The result on as many pairs as the task has, drawn with replacement."""
        if len(self.task) < 2:
            raise ValueError(
                "Stability over samples of the pairs needs at least two pairs, and the task has one. Give more pairs."
            )
        drawn = np.random.default_rng(seed).integers(len(self.task), size=len(self.task)).tolist()
        options = dict(self.options)
        if not isinstance(options.get("metric", ""), str):
            options["metric"] = _reindexed(metrics.resolve(options["metric"]), drawn)
        return self._run(self.task[drawn], seed, f"-sample{seed}", options)

    def _run(self, task: Task, seed: int, suffix: str, options: dict[str, Any]) -> Scores | Circuit:
        if self.takes_seed:
            options["seed"] = seed
        if self.checkpoint is not None:
            options["checkpoint"] = beside(self.checkpoint, suffix)
        result = self.method(self.model, task, **options)
        if not isinstance(result, Scores | Circuit):
            raise TypeError(f"The method gave a {type(result).__name__}. Use one that gives Scores or a Circuit.")
        return result


def seed_mattered(first: Scores | Circuit, second: Scores | Circuit) -> bool:
    """Whether two seeds' results differ by more than rounding."""
    if first.method == "discover" and first.seed != second.seed:
        return True  # it trained from other seeds, and its scores are equal whenever its circuits are
    if first.names != second.names:
        return True
    ours, theirs = (result.values if isinstance(result, Scores) else result.scores for result in (first, second))
    ours, theirs = ours.nan_to_num(), theirs.nan_to_num()
    return bool(torch.dist(ours, theirs) > 1e-5 * ours.norm())


def _reindexed(metric: Metric, drawn: list[int]) -> Metric:
    """The metric on a sample, with `batch.pairs` still counting in the whole task."""

    def value(logits: Logits, batch: Batch) -> Values:
        return metric.value(logits, replace(batch, pairs=[drawn[index] for index in batch.pairs]))

    return replace(metric, value=value)
