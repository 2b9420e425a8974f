"""Metrics: one number for each pair, from the logits after its prompt.

| Name            | Value                                                     | Higher means    |
|-----------------|-----------------------------------------------------------|-----------------|
| `logit_diff`    | value(answer) - value(wrong)                              | more like clean |
| `prob_diff`     | p(answer) - p(wrong)                                      | more like clean |
| `log_prob`      | log p(answer)                                             | more like clean |
| `prob`          | p(answer)                                                 | more like clean |
| `relative_prob` | p(answer), over the same probability unpatched, less 1    | more like clean |
| `logit`         | the answer's logit, less the mean logit of all tokens     | more like clean |
| `accuracy`      | 1 if value(answer) > value(wrong), and otherwise 0        | more like clean |
| `kl`            | KL(clean run, this run) over the next token, in nats      | less like clean |
| `nie`           | p(wrong)/p(answer), over the same ratio unpatched, less 1 | less like clean |

An answer's value is its logit; that of an answer of several tokens, its summed teacher-forced
log-probability; that of a set, the log-sum-exp of its members' values, or their maximum.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.tasks import Task
from circuits.tasks.encoding import Pair
from interventions.core.errors import unknown
from interventions.core.rows import Tokens, padded
from interventions.tensors.devices import upload

Logits = Float[Tensor, "variant read n"]
Values = Float[Tensor, "variant batch"]

_PIECE = 2**19


def _log_total(logits: Logits) -> Float[Tensor, "variant read"]:
    """The log of the softmax's denominator. A CPU takes a few rows at a time, which then stay in its cache."""
    if not logits.is_cpu or logits.numel() <= _PIECE:
        return logits.logsumexp(-1)
    pieces = logits.flatten(0, 1).split(max(1, _PIECE // logits.shape[-1]))
    return torch.cat([piece.logsumexp(-1) for piece in pieces]).view(logits.shape[:2])


class Answers:
    """Where some pairs' answers are among their logits, for a metric that `reads` as `Metric` describes.

    A pair takes one row of the batch for each continuation that must be teacher-forced, which is usually just the empty
    one. Logits are read at each row's last prompt token and at every forced token.
    """

    def __init__(self, pairs: Sequence[Pair], reads: str, reduce: str, device: torch.device) -> None:
        self.pairs, self.reduce, self.device = pairs, reduce, device
        self.rows: list[tuple[int, Tokens]] = []  # the pair, and its forced tokens
        self._read: dict[tuple[int, Tokens], int] = {}  # the read that follows a pair's prompt and a stem
        count = 0
        for index, pair in enumerate(pairs):
            for forced in [()] if reads == "next_token" else pair.forced:
                self.rows.append((index, forced))
                for length in range(len(forced) + 1):
                    self._read.setdefault((index, forced[:length]), count + length)
                count += len(forced) + 1
        self._forcing = count > len(pairs)
        self._narrow = reads == "answers" and not self._forcing

    @cached_property
    def ids(self) -> Int[Tensor, "read n"] | None:
        """The tokens to unembed at each read, or None for all."""
        if not self._narrow:
            return None
        return padded([[answer[0] for answer in p.answers + p.wrong_answers] for p in self.pairs], self.device)

    def next_token(self, logits: Float[Tensor, "... read n"]) -> Float[Tensor, "... batch n"]:
        return logits[..., self._first_reads, :] if self._forcing else logits

    @cached_property
    def _first_reads(self) -> Int[Tensor, " batch"]:
        return upload([self._read[index, ()] for index in range(len(self.pairs))], self.device)

    def values(self, logits: Float[Tensor, "variant read n"], normalise: bool) -> Float[Tensor, "side variant batch"]:
        """The value of the answers and of the wrong answers: log-probabilities if `normalise`."""
        return self.above(logits, _log_total(logits) if normalise or self._forcing else None)

    def above(self, logits: Logits, level: Float[Tensor, "variant read"] | None) -> Float[Tensor, "side variant batch"]:
        """The same values, with each logit measured from the `level` of its read."""
        read, column, real = self._steps
        steps = logits[:, read, column]
        if level is not None:
            steps = steps - level[:, read]
        members = (steps * real).sum(-1).masked_fill(~real[..., 0], -torch.inf)
        return (members.amax(-1) if self.reduce == "max" else members.logsumexp(-1)).transpose(0, 1)

    def ranks(self, logits: Float[Tensor, "read vocab"]) -> Int[Tensor, " batch"]:
        """Each answer's rank, from 1: the worst of its tokens' ranks, and in a set, that of the best member."""
        reads, columns, real = (table[0] for table in self._steps)
        own = logits[reads, columns].masked_fill(~real, torch.inf)  # no token is ahead of a step that does not exist
        if not self._forcing:  # all members are then read from the same logits, so the highest is the best
            best = own.masked_fill(~real, -torch.inf).amax(1)
            return 1 + (logits > best).sum(-1)
        members = zip(reads.unbind(1), own.unbind(1), strict=True)
        ahead = torch.stack([(logits[read] > values[..., None]).sum(-1).amax(-1) for read, values in members], 1)
        return 1 + ahead.masked_fill(~real[..., 0], logits.shape[-1]).amin(1)

    @cached_property
    def _steps(self) -> tuple[Tensor, Tensor, Bool[Tensor, "side batch member step"]]:
        """The read and the column of every token of every answer, and which entries are real."""
        entries = [
            (side, index, member, step, self._read[index, answer[:step]], offset + member if self._narrow else token)
            for index, pair in enumerate(self.pairs)
            for side, (answers, offset) in enumerate([(pair.answers, 0), (pair.wrong_answers, len(pair.answers))])
            for member, answer in enumerate(answers)
            for step, token in enumerate(answer)
        ]
        *place, read, column = np.array(entries).T
        table = np.zeros((3, *(axis.max() + 1 for axis in place)), dtype=np.int64)
        table[:, *place] = read, column, np.ones_like(read)
        reads, columns, real = upload(table, self.device)
        return reads, columns, real.bool()

    def single_tokens(self, side: str) -> tuple[Int[Tensor, "batch n"], Bool[Tensor, "batch n"]]:
        """The ids of the `"answers"` or `"wrong_answers"`, and which are real, for a metric of the user's."""
        sets = [getattr(pair, side) for pair in self.pairs]
        if not all(sets):
            raise ValueError(f"The metric reads batch.{side}, but the task has no {side}. Give it some.")
        for pair, answers in zip(self.pairs, sets, strict=True):
            if any(len(answer) > 1 for answer in answers):
                raise ValueError(
                    f"pair {pair.index}: one of its {side} has several tokens, and a metric of yours sees only "
                    "the next token. Use one-token answers, or a built-in metric."
                )
        width = max(map(len, sets))
        ids = [[answer[0] for answer in answers + answers[:1] * (width - len(answers))] for answers in sets]
        real = [[member < len(answers) for member in range(width)] for answers in sets]
        return upload(ids, self.device), upload(real, self.device)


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
    ratio: bool = False  # report exp(-difference) - 1: the relative change in p(wrong)/p(answer) or p(answer)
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


def _prob(logits: Logits, batch: Batch) -> Values:
    return _log_prob(logits, batch).exp()


def _surprisal(logits: Logits, batch: Batch) -> Values:
    return -_log_prob(logits, batch)


def _logit(logits: Logits, batch: Batch) -> Values:
    """A number that is added to all logits changes no prediction, so their mean is taken away."""
    return batch.scoring.above(logits, logits.mean(-1))[0]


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
        Metric("prob", _prob, "probabilities", ("answers",)),
        Metric("relative_prob", _surprisal, "probabilities", ("answers",), ratio=True),
        Metric("logit", _logit, "probabilities", ("answers",)),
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
