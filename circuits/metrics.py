"""Metrics: one number for each pair, from the logits after its prompt.

| Name                 | Value                                                     | Higher means    |
|----------------------|-----------------------------------------------------------|-----------------|
| `logit_diff`         | value(answer) - value(wrong)                              | more like clean |
| `prob_diff`          | p(answer) - p(wrong)                                      | more like clean |
| `log_prob`           | log p(answer)                                             | more like clean |
| `log_prob_per_token` | the same, over the number of the answer's tokens          | more like clean |
| `prob`               | p(answer)                                                 | more like clean |
| `relative_prob`      | p(answer), over the same probability unpatched, less 1    | more like clean |
| `logit`              | the answer's logit, less the mean logit of all tokens     | more like clean |
| `accuracy`           | 1 if value(answer) > value(wrong), and otherwise 0        | more like clean |
| `kl`                 | KL(clean run, this run), summed over the answer's tokens  | less like clean |
| `kl_per_token`       | the same, over the number of those tokens                 | less like clean |
| `nie`                | p(wrong)/p(answer), over the same ratio unpatched, less 1 | less like clean |

An answer's value is its logit; that of an answer of several tokens, its summed teacher-forced
log-probability; that of a set, the log-sum-exp of its members' values, or their maximum.
Without answers, KL is that of the next token. `custom`, `at` and `attention` make other metrics.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.tasks import Task
from circuits.tasks.answers import Answers, Logits, Reads, Values
from interventions.core.errors import check_choice, unknown
from interventions.core.positions import position_set
from interventions.core.sites import Kind, Point, Site, SiteLike, read_site
from interventions.tensors.devices import upload


@dataclass(frozen=True)
class Batch:
    """What a metric knows besides the logits. Yours is called as `metric(logits, batch) -> Float["batch"]`.

    Answer ids are `[batch, n]`. Smaller sets are filled out with their first id, which the masks leave out.
    Your metric gets a row for each token of a long answer, so a pair's index may come several times in `pairs`.
    """

    pairs: list[int]  # indices into the task
    scoring: Answers
    unpatched: Float[Tensor, "read n"]
    clean: Float[Tensor, "read n"]
    side: str = "clean"  # the prompts that the metric's logits are of
    has_steps: bool = False  # whether its rows are the tokens of long answers

    @cached_property
    def by_token(self) -> "Batch":
        """The batch with a row for each token of each answer."""
        owners, steps = self.scoring.by_step()
        unpatched, clean = map(self.scoring.at_steps, (self.unpatched, self.clean))
        pairs = [self.pairs[owner] for owner in owners]
        return Batch(pairs, steps, unpatched, clean, self.side, len(owners) > len(self.pairs))

    @property
    def width(self) -> int:
        """The number of tokens in the longest prompt."""
        return max(len(prompt.tokens) for pair in self.scoring.pairs for prompt in (pair.clean, pair.corrupt))

    def slot(self, name: str | int) -> Bool[Tensor, "batch pos"]:
        """Where a slot or any other position is in each prompt. It lines up with the keys of an attention pattern."""
        mask = np.zeros((len(self.pairs), self.width), dtype=bool)
        for row, pair in zip(mask, self.scoring.pairs, strict=True):
            prompt = getattr(pair, self.side)
            length = len(prompt.tokens)
            row[position_set(name, length, prompt.slots).within(length, prompt.slots)] = True
        return upload(mask, self.scoring.device)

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
        log_probs = self.scoring.at_steps(self.clean).log_softmax(-1)
        return log_probs, log_probs.exp()

    @property
    def answers(self) -> Int[Tensor, "batch n"]:
        return self.scoring.single_tokens("answers")[0]

    @property
    def wrong_answers(self) -> Int[Tensor, "batch n"]:
        return self._wrong()[0]

    @property
    def answer_mask(self) -> Bool[Tensor, "batch n"]:
        return self.scoring.single_tokens("answers")[1]

    @property
    def wrong_answer_mask(self) -> Bool[Tensor, "batch n"]:
        return self._wrong()[1]

    def _wrong(self) -> tuple[Int[Tensor, "batch n"], Bool[Tensor, "batch n"]]:
        if self.has_steps:
            raise ValueError(
                "Some answers have several tokens, and a metric of yours follows those, so after their first token "
                "there is no wrong answer. Use answers of one token, or a built-in metric such as 'logit_diff'."
            )
        return self.scoring.single_tokens("wrong_answers")


@dataclass(frozen=True)
class Metric:
    """A value for each pair, and how a change in it is reported.

    `sign` is 1 if a higher score is more like the clean run, and -1 if less. A metric that `reads` a `site` gets its
    activation in place of the logits.
    """

    name: str
    value: Callable[[Logits, Batch], Values]
    reads: Reads
    needs: tuple[str, ...] = ()
    sign: int = 1
    ratio: bool = False  # report exp(-difference) - 1: the relative change in p(wrong)/p(answer) or p(answer)
    source: str = ""  # the code of a user's metric, by which a checkpoint knows it
    differentiable: bool = True
    site: tuple[Site, str | int] | None = None  # with the positions at which it is read
    unsampled: "Metric | None" = None  # what `on_sample` made it from, which serves for any other task

    @property
    def is_relative(self) -> bool:
        """Whether it compares a run with the unpatched one, where it is 0."""
        return self.ratio or self.name in DIVERGENCES

    def change(self, difference: Tensor) -> Tensor:
        """The score for a difference in the value."""
        return (-difference).expm1() if self.ratio else difference

    def linear(self, difference: Tensor) -> Tensor:
        """`change`, to first order."""
        return -difference if self.ratio else difference


Function = Callable[[Float[Tensor, "batch n"], Batch], Float[Tensor, " batch"]]
MetricLike = str | Metric | Function


def _logit_diff(logits: Logits, batch: Batch) -> Values:
    right, wrong = batch.scoring.values(logits, normalise=False)
    return right - wrong


def _prob_diff(logits: Logits, batch: Batch) -> Values:
    right, wrong = batch.scoring.values(logits, normalise=True)
    return right.exp() - wrong.exp()


def _log_prob(logits: Logits, batch: Batch) -> Values:
    return batch.scoring.values(logits, normalise=True)[0]


def _per_token(total: Callable[[Logits, Batch], Values], logits: Logits, batch: Batch) -> Values:
    return batch.scoring.per_token(total(logits, batch))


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
    variants = batch.scoring.at_steps(logits)  # one at a time, so that the temporaries stay small
    steps = torch.stack([torch.linalg.vecdot(log_probs - variant.log_softmax(-1), probs) for variant in variants])
    return batch.scoring.summed(steps)


_BOTH = ("answers", "wrong_answers")
METRICS = {
    metric.name: metric
    for metric in (
        Metric("logit_diff", _logit_diff, "answers", _BOTH),
        Metric("prob_diff", _prob_diff, "probabilities", _BOTH),
        Metric("log_prob", _log_prob, "probabilities", ("answers",)),
        Metric("kl", _kl, "distribution", sign=-1),
        Metric("nie", _logit_diff, "answers", _BOTH, sign=-1, ratio=True),
        Metric("accuracy", _accuracy, "answers", _BOTH, differentiable=False),
        Metric("prob", _prob, "probabilities", ("answers",)),
        Metric("relative_prob", _surprisal, "probabilities", ("answers",), ratio=True),
        Metric("logit", _logit, "probabilities", ("answers",)),
        Metric("kl_per_token", partial(_per_token, _kl), "distribution", sign=-1),
        Metric("log_prob_per_token", partial(_per_token, _log_prob), "probabilities", ("answers",)),
    )
}
DIVERGENCES = "kl", "kl_per_token"
NO_METRIC = replace(METRICS["kl"], reads="next_token")  # for a method that has none, so that a pair is one row


def custom(function: Function, *, higher_is_better: bool = True, tokens: str = "sum") -> Metric:
    """Your function as a metric. A bare function is taken with these defaults.

    Args:
        tokens: The function gets a row for each token of a long answer. A pair's value is the `"sum"` or the `"mean"`
            of its rows. With `"first"`, it gets only the logits after the prompt.
    """
    check_choice("tokens", tokens, ("sum", "mean", "first"))
    name = _name(function)

    def value(logits: Logits, batch: Batch) -> Values:
        if tokens == "first":
            return _applied(function, batch.scoring.next_token(logits), batch)
        total = batch.scoring.summed(_applied(function, batch.scoring.at_steps(logits), batch.by_token))
        return batch.scoring.per_token(total) if tokens == "mean" else total

    reads: Reads = "next_token" if tokens == "first" else "distribution"
    source = _source_of(function) + f" {tokens}" * (tokens != "sum")
    return Metric(name, value, reads, sign=1 if higher_is_better else -1, source=source)


def at(site: SiteLike, function: Function, *, positions: str | int = "last", higher_is_better: bool = True) -> Metric:
    """A metric inside the model: `function(activation, batch)` gives a value for each pair.

    The activation is `[batch, width]`, as a mean over `positions`. That of a pattern, such as `"a5.h5<pattern>"`, is
    the attention of those queries to each key, and `batch.slot(name)` marks the keys of a slot. `batch.logits` and
    `batch.clean_logits` hold the same activation in the runs without a patch.
    """
    found = read_site(site)
    if found is None or found.point.kind is Kind.MASK:
        raise ValueError(f"A metric cannot read {site!r:.80}. Give one site, such as 'r6', 'm3' or 'a5.h5<pattern>'.")
    if not callable(function):
        raise TypeError(f"Give a function(activation, batch) after the site, not {function!r:.80}.")

    def value(activations: Logits, batch: Batch) -> Values:
        if found.point.kind is Kind.PATTERN:  # each run has as many keys as its own longest prompt
            activations, unpatched, clean = (
                F.pad(each, (0, batch.width - each.shape[-1])) for each in (activations, batch.unpatched, batch.clean)
            )
            batch = replace(batch, unpatched=unpatched, clean=clean)
        return _applied(function, activations, batch)

    name, sign = f"{_name(function).strip('<>')} at {found}", 1 if higher_is_better else -1
    return Metric(name, value, "site", sign=sign, source=f"{_source_of(function)} {positions}", site=(found, positions))


def attention(head: SiteLike, keys: str | int, queries: str | int = "last") -> Metric:
    """How much of a head's attention goes from `queries` to `keys`. Each is a slot, an index, or several with `+`."""
    found = read_site(head)
    if found is None or found.point.kind not in (Kind.HEAD, Kind.PATTERN):
        raise ValueError(f"{head!r:.80} is not a head, so it has no attention. Give a head, such as 'a9.h9'.")
    pattern, own = (Site(Point(found.point.layer, kind), found.unit) for kind in (Kind.PATTERN, Kind.HEAD))
    metric = at(pattern, lambda weights, batch: (weights * batch.slot(keys)).sum(1), positions=queries)
    return replace(metric, name=f"attention of {own} from {queries} to {keys}", source="")


def _applied(function: Function, logits: Logits, batch: Batch) -> Float[Tensor, "variant row"]:
    values = [function(variant.clone(), batch) for variant in logits]
    if not isinstance(values[0], Tensor) or values[0].shape != (len(batch.pairs),):
        got = tuple(values[0].shape) if isinstance(values[0], Tensor) else type(values[0]).__name__
        raise ValueError(
            f"The metric {_name(function)} returned {got}. Return a tensor of shape ({len(batch.pairs)},), with one "
            "value for each row, and leave the mean to the method."
        )
    return torch.stack(values).to(logits.dtype)


def _name(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _source_of(function: Callable[..., object]) -> str:
    """The code of a user's function, by which a checkpoint knows it again."""
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return _name(function)


def default_for(task: Task) -> Metric:
    """The logit difference if the task has what that needs, or else the answer's log-probability, or else KL."""
    candidates = (METRICS[name] for name in ("logit_diff", "log_prob", "kl"))
    return next(metric for metric in candidates if all(getattr(task, column, None) for column in metric.needs))


def on_sample(metric: Metric, drawn: Sequence[int]) -> Metric:
    """The metric for `task[drawn]`, with `batch.pairs` still counting in the whole task."""

    def value(logits: Logits, batch: Batch) -> Values:
        return metric.value(logits, replace(batch, pairs=[drawn[index] for index in batch.pairs]))

    whole = metric.unsampled or metric
    return metric if metric in METRICS.values() else replace(metric, value=value, unsampled=whole)


def resolve(metric: MetricLike) -> Metric:
    if isinstance(metric, Metric):
        return metric
    if callable(metric):
        return custom(metric)
    if isinstance(metric, str) and metric in METRICS:
        return METRICS[metric]
    raise unknown("metric", metric, METRICS, ", or a function metric(logits, batch)")
