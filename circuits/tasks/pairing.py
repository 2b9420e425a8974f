"""Make pairs of prompts that have only their answers: each prompt gets another of them as its corrupt prompt."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from circuits.tasks.cells import Answer, Prompt
from circuits.tasks.encoding import Pair, encode
from circuits.tasks.task import Task
from interventions.core.rows import Tokens
from interventions.model import Model


class _Prompt(NamedTuple):
    """What decides who may be a prompt's partner, and who is best."""

    number: int
    tokens: Tokens
    answers: frozenset[Tokens]
    wrong_answers: frozenset[Tokens]
    template: Tokens  # the tokens outside the slots
    slots: tuple[range, ...]

    def accepts_answers_of(self, other: "_Prompt") -> bool:
        is_wrong = not self.wrong_answers or not self.wrong_answers.isdisjoint(other.answers)
        return is_wrong and self.answers.isdisjoint(other.answers)

    def accepts(self, other: "_Prompt") -> bool:
        return self.accepts_answers_of(other) and self.tokens != other.tokens


# The kinds of likeness that a partner may have, best first.
_LIKENESSES: tuple[Callable[[_Prompt], Hashable], ...] = (
    lambda prompt: (len(prompt.tokens), prompt.template, prompt.slots),
    lambda prompt: (len(prompt.tokens), prompt.template),
    lambda prompt: len(prompt.tokens),
)


def pair_up(
    model: Model,
    prompts: Task | Iterable[Prompt],
    answers: Iterable[Answer] | None = None,
    *,
    seed: int = 0,
    **options: Any,
) -> Task:
    """A task in which each prompt has a partner as its corrupt prompt, and the partner's answer as its wrong answer.

    A partner has another answer. It has as many of the model's tokens if any such prompt does, and otherwise the
    nearest number. Among those, one from the same template comes first. Two prompts are each other's partner where they
    can be, so that `task.split()` loses no pairs.

    Args:
        prompts: The prompts, or a task with answers but without corrupt prompts, whose slots and prefills are kept. If
            it has wrong answers, they are kept too, and a partner is a prompt whose answer is one of them.
        answers: What each prompt should give, as in `Task`.
        seed: Chooses among equally good partners.
        options: Those of `Task`, such as `chat` and `prefill`.
    """
    if isinstance(prompts, Task) and (answers is not None or options):
        raise TypeError("A task has its own answers and settings. Give those to Task, and then only the task here.")
    task = prompts if isinstance(prompts, Task) else Task(prompts, None, answers, **options)
    if task.answers is None or task.corrupt is not None:
        problem = "has no answers" if task.answers is None else "has corrupt prompts already"
        raise ValueError(f"The task {problem}. To be paired up, it needs clean prompts and their answers alone.")
    pairs = encode(model, task)
    partners = _partners([_described(pairs[index]) for index in np.random.default_rng(seed).permutation(len(pairs))])
    return task.against([partners[index] for index in range(len(task))])


def _described(pair: Pair) -> _Prompt:
    tokens, slots = pair.clean.tokens, tuple(pair.clean.slots.values())
    outside = tuple(token for pos, token in enumerate(tokens) if not any(pos in slot for slot in slots))
    template = outside if slots else ()  # without slots, nothing tells the template from what fills it
    return _Prompt(pair.index, tokens, frozenset(pair.answers), frozenset(pair.wrong_answers), template, slots)


def _partners(prompts: Sequence[_Prompt]) -> dict[int, int]:
    """The number of each prompt's partner. The order of `prompts` breaks ties."""
    partners: dict[int, int] = {}
    for likeness in _LIKENESSES:
        for alike in _grouped(prompts, likeness):
            partners |= _mutual([prompt for prompt in alike if prompt.number not in partners])
            partners |= _borrowed([prompt for prompt in alike if prompt.number not in partners], alike)
    # The rest have no partner of their own length.
    partners |= _borrowed([prompt for prompt in prompts if prompt.number not in partners], prompts)
    for index in range(len(prompts)):
        if index not in partners:
            wanted = "its wrong answer" if prompts[0].wrong_answers else "a different answer"
            raise ValueError(f"prompt {index} has no partner, since no other prompt has {wanted}. Add one that does.")
    return partners


def _grouped(prompts: Iterable[_Prompt], key: Callable[[_Prompt], Hashable]) -> list[list[_Prompt]]:
    groups: dict[Hashable, list[_Prompt]] = {}
    for prompt in prompts:
        groups.setdefault(key(prompt), []).append(prompt)
    return list(groups.values())


def _mutual(prompts: Sequence[_Prompt]) -> dict[int, int]:
    """Couples. Once prompts with the same answer stand together, each meets the one that is half the list away."""
    by_answer = sorted(_grouped(prompts, lambda prompt: prompt.answers), key=len, reverse=True)
    ordered = [prompt for group in by_answer for prompt in group]
    half = max([(len(ordered) + 1) // 2, *map(len, by_answer)])
    partners: dict[int, int] = {}
    for first, second in zip(ordered, ordered[half:], strict=False):
        if first.accepts(second) and second.accepts(first):
            partners |= {first.number: second.number, second.number: first.number}
    return partners


def _borrowed(single: Sequence[_Prompt], others: Sequence[_Prompt]) -> dict[int, int]:
    """The nearest partners among `others`, who may have one already. Those that are equally near take turns."""
    partners = {}
    for alike in _grouped(single, lambda p: (p.answers, p.wrong_answers, len(p.tokens), p.template)):
        distance = partial(_distance, alike[0])
        suitable = sorted(filter(alike[0].accepts_answers_of, others), key=distance)
        equally_near = _grouped(suitable, distance)
        for turn, prompt in enumerate(alike):
            in_turn = (group[(turn + step) % len(group)] for group in equally_near for step in range(len(group)))
            partner = next(filter(prompt.accepts, in_turn), None)
            if partner is not None:
                partners[prompt.number] = partner.number
    return partners


def _distance(first: _Prompt, second: _Prompt) -> tuple[int, bool]:
    return abs(len(first.tokens) - len(second.tokens)), first.template != second.template
