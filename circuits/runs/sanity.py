"""Warn if the model plainly does not do a task, which its scores would not show.

A logit difference can be large between two tokens that the model would never write. So before a method starts, a few
clean prompts are run with the whole vocabulary. More are run only if one of those fails.
A model is tried on each task only once.
"""

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from circuits.tasks import Task
from circuits.tasks.answers import Answers
from circuits.tasks.encoding import Pair, rows_of
from circuits.tasks.tokenizing import output_labels
from interventions.engines.base import Engine
from interventions.model import Model, has_user_hooks, name_of
from interventions.tensors import memory
from interventions.tensors.memory import batched

_FIRST, _MOST = 2, 12  # the pairs that are tried at first, and in all
_UNLIKELY = 0.1  # an answer is unlikely if it has less than this share of the top token's probability
_MOSTLY = 0.9  # the share of the pairs that must fail


class BehaviourWarning(UserWarning):
    """The model plainly does not do the task, so a method's scores describe something else."""


class _Outcome(NamedTuple):
    """What the model does after one clean prompt."""

    top: int
    unlikely: bool
    prefers_wrong: bool


@dataclass
class _History:
    """Hashes of the tasks that a model has been tried on, and of the pairs that it has been warned of."""

    tasks: set[int] = field(default_factory=set)
    warned: set[int] = field(default_factory=set)


_histories: WeakKeyDictionary[Model, _History] = WeakKeyDictionary()


def warn_unless_done(model: Model, task: Task, pairs: Sequence[Pair], engine: Engine, batch_size: int | None) -> None:
    """A model that carries hooks is not tried, since they may be meant to stop the behaviour."""
    if task.answers is None:
        return
    distinct = {hash((pair.clean.tokens, pair.answers, pair.wrong_answers)): pair for pair in pairs}
    history, key = _histories.setdefault(model, _History()), hash(frozenset(distinct))
    if key in history.tasks or distinct.keys() <= history.warned or has_user_hooks(model):
        return
    cost = partial(_bytes, engine)
    sample = [distinct[each] for each in sorted(distinct)[:_MOST]]  # at random, whatever the order of the task
    if 2 * max(map(cost, sample)) > memory.free(engine.device):  # the method will say whether its own work fits
        return

    def tried(some: Sequence[Pair]) -> list[_Outcome]:
        batches = batched(some, batch_size, cost=lambda pair, _: cost(pair), max_cost=engine.budget.bytes)
        return list(engine.budget.each(batches, lambda batch: _outcomes(engine, batch, task.reduce)))

    outcomes = tried(sample[:_FIRST])
    if any(each.unlikely or each.prefers_wrong for each in outcomes):
        outcomes += tried(sample[_FIRST:])
    history.tasks.add(key)
    if problem := _problem(model, task, outcomes):
        history.warned.update(distinct)
        warnings.warn(
            f"{name_of(model)} does not seem to do the task {task.name!r}, so scores may mislead. {problem} "
            "To see what the model predicts for each pair, run circuits.behaviour.",
            BehaviourWarning,
            stacklevel=5,
        )


def _bytes(engine: Engine, pair: Pair) -> int:
    length = len(pair.clean.tokens) + max(map(len, pair.forced))
    reads = sum(len(forced) + 1 for forced in pair.forced)
    token_bytes = engine.token_bytes(()) + length * engine.pattern_bytes(differentiated=False)
    return len(pair.forced) * length * token_bytes + 8 * reads * engine.shape.d_vocab


@torch.no_grad()
def _outcomes(engine: Engine, pairs: Sequence[Pair], reduce: str) -> list[_Outcome]:
    answers = Answers(pairs, "probabilities", reduce, engine.device)
    owners, forced = zip(*answers.rows, strict=True)
    _, logits = engine.record(rows_of([pairs[owner].clean for owner in owners], engine.device, forced), (), None)
    values = answers.values(logits[None], normalise=True)[:, 0].cpu().numpy()
    found = []
    for pair, next_token, value in zip(pairs, answers.next_token(logits).cpu().numpy(), values.T, strict=True):
        # Only an answer's first token is judged, since a long answer is unlikely even where it is the best.
        first = np.logaddexp.reduce(next_token[list({answer[0] for answer in pair.answers})])
        unlikely = first - next_token.max() < math.log(_UNLIKELY)
        found.append(_Outcome(int(next_token.argmax()), bool(unlikely), bool(value[0] < value[-1])))
    return found


def _problem(model: Model, task: Task, outcomes: Sequence[_Outcome]) -> str | None:
    count = len(outcomes)
    unlikely, wrong = sum(each.unlikely for each in outcomes), sum(each.prefers_wrong for each in outcomes)
    if wrong >= _MOSTLY * count:
        return (
            f"It prefers the wrong answer after {wrong} of {count} clean prompts that were tried. Check that the "
            "answers and the wrong answers are not exchanged."
        )
    if unlikely >= _MOSTLY * count:
        ((top, _),) = Counter(each.top for each in outcomes).most_common(1)
        remedy = "Give a prefill that leads up to it." if task.chat else "Reword the prompts so that it comes next."
        if not task.chat and getattr(model.tokenizer, "chat_template", None):
            remedy += " This model has a chat template, which chat=True applies."
        return (
            f"After {unlikely} of {count} clean prompts that were tried, the answer is far less likely than the top "
            f"token, which is most often {output_labels(model, [top])[0]!r}. {remedy}"
        )
    return None
