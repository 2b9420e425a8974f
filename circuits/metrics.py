"""Metrics: one number for each pair, from the logits after its prompt.

| Name         | Value                                                     | Higher means    |
|--------------|-----------------------------------------------------------|-----------------|
| `logit_diff` | value(answer) - value(wrong)                              | more like clean |
| `prob_diff`  | p(answer) - p(wrong)                                      | more like clean |
| `log_prob`   | log p(answer)                                             | more like clean |
| `accuracy`   | 1 if value(answer) > value(wrong), and otherwise 0        | more like clean |
| `kl`         | KL(clean run, this run) over the next token, in nats      | less like clean |
| `nie`        | p(wrong)/p(answer), over the same ratio unpatched, less 1 | less like clean |

An answer's value is its logit; that of an answer of several tokens, its summed teacher-forced
log-probability; that of a set, the log-sum-exp of its members' values, or their maximum.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.tasks import Task
from circuits.tasks.answers import Answers
from interventions.core.errors import unknown

Logits = Float[Tensor, "variant read n"]
Values = Float[Tensor, "variant batch"]


@dataclass(frozen=True)
class Batch:
    """What a metric knows besides the logits. Yours is called as `metric(logits, batch) -> Float["batch"]`.

    Answer ids are `[batch, n]`. Smaller sets are filled out with their first id, which the masks leave out.
    """

    pairs: list[int]  # indices into the task
    scoring: Answers
    unpatched: Float[Tensor, "read n"]
    clean: Float[Tensor, "read n"]

    @property
    def logits(self) -> Float[Tensor, "batch vocab"]:
        """The logits of the run without interventions."""
        return self.scoring.next_token(self.unpatched)

    @property
    def clean_logits(self) -> Float[Tensor, "batch vocab"]:
        """The logits of the clean prompts, which differ from `logits` in denoising."""
        return self.scoring.next_token(self.clean)

    @cached_property
    def _clean_distribution(self) -> tuple[Tensor, Tensor]:
        log_probs = self.clean_logits.log_softmax(-1)
        return log_probs, log_probs.exp()

    @property
    def answers(self) -> Int[Tensor, "batch n"]:
        return self.scoring.single_tokens("answers")[0]

    @property
    def wrong_answers(self) -> Int[Tensor, "batch n"]:
        return self.scoring.single_tokens("wrong_answers")[0]

    @property
    def answer_mask(self) -> Bool[Tensor, "batch n"]:
        return self.scoring.single_tokens("answers")[1]

    @property
    def wrong_answer_mask(self) -> Bool[Tensor, "batch n"]:
        return self.scoring.single_tokens("wrong_answers")[1]


@dataclass(frozen=True)
class Metric:
    """A value for each pair, and how a change in it is reported.

    `reads` is what must be unembedded: the `"answers"` alone, all logits for the answers' `"probabilities"`,
    or the `"next_token"` distribution with no teacher forcing. `sign` is 1 if a higher score is more like
    the clean run, and -1 if less.
    """

    name: str
    value: Callable[[Logits, Batch], Values]
    reads: Literal["answers", "probabilities", "next_token"]
    needs: tuple[str, ...] = ()
    sign: int = 1
    ratio: bool = False  # report exp(-difference) - 1: the relative change in p(wrong)/p(answer)
    source: str = ""  # the code of a user's metric, by which a checkpoint knows it
    differentiable: bool = True

    def change(self, difference: Tensor) -> Tensor:
        """The score for a difference in the value."""
        return (-difference).expm1() if self.ratio else difference

    def linear(self, difference: Tensor) -> Tensor:
        """`change`, to first order."""
        return -difference if self.ratio else difference


MetricLike = str | Metric | Callable[[Float[Tensor, "batch vocab"], Batch], Float[Tensor, " batch"]]


def _logit_diff(logits: Logits, batch: Batch) -> Values:
    right, wrong = batch.scoring.values(logits, normalise=False)
    return right - wrong


def _prob_diff(logits: Logits, batch: Batch) -> Values:
    right, wrong = batch.scoring.values(logits, normalise=True)
    return right.exp() - wrong.exp()


def _log_prob(logits: Logits, batch: Batch) -> Values:
    return batch.scoring.values(logits, normalise=True)[0]


def _accuracy(logits: Logits, batch: Batch) -> Values:
    margin = _logit_diff(logits, batch)
    return (margin > 0).to(margin).masked_fill(margin.isnan(), torch.nan)


def _kl(logits: Logits, batch: Batch) -> Values:
    log_probs, probs = batch._clean_distribution
    variants = batch.scoring.next_token(logits)  # one at a time, so that the temporaries stay small
    return torch.stack([torch.linalg.vecdot(log_probs - variant.log_softmax(-1), probs) for variant in variants])


_BOTH = ("answers", "wrong_answers")
METRICS = {
    metric.name: metric
    for metric in (
        Metric("logit_diff", _logit_diff, "answers", _BOTH),
        Metric("prob_diff", _prob_diff, "probabilities", _BOTH),
        Metric("log_prob", _log_prob, "probabilities", ("answers",)),
        Metric("kl", _kl, "next_token", sign=-1),
        Metric("nie", _logit_diff, "answers", _BOTH, sign=-1, ratio=True),
        Metric("accuracy", _accuracy, "answers", _BOTH, differentiable=False),
    )
}


def custom(
    function: Callable[[Float[Tensor, "batch vocab"], Batch], Float[Tensor, " batch"]], *, higher_is_better: bool = True
) -> Metric:
    """Your function as a metric. Needed only for a loss: a bare function is taken as higher is better."""
    name = getattr(function, "__name__", type(function).__name__)

    def value(logits: Logits, batch: Batch) -> Values:
        values = [function(variant.clone(), batch) for variant in batch.scoring.next_token(logits)]
        if not isinstance(values[0], Tensor) or values[0].shape != (len(batch.pairs),):
            got = tuple(values[0].shape) if isinstance(values[0], Tensor) else type(values[0]).__name__
            raise ValueError(
                f"The metric {name} returned {got}. Return a tensor of shape ({len(batch.pairs)},), with one "
                "value for each pair, and leave the mean to the method."
            )
        return torch.stack(values).to(logits.dtype)

    try:
        source = inspect.getsource(function)
    except (OSError, TypeError):
        source = name
    return Metric(name, value, "next_token", sign=1 if higher_is_better else -1, source=source)


def default_for(task: Task) -> Metric:
    """The logit difference if the task has what that needs, or else the answer's log-probability, or else KL."""
    candidates = (METRICS[name] for name in ("logit_diff", "log_prob", "kl"))
    return next(metric for metric in candidates if all(getattr(task, column, None) for column in metric.needs))


def resolve(metric: MetricLike) -> Metric:
    if isinstance(metric, Metric):
        return metric
    if callable(metric):
        return custom(metric)
    if isinstance(metric, str) and metric in METRICS:
        return METRICS[metric]
    raise unknown("metric", metric, METRICS, ", or a function metric(logits, batch)")
