"""What a result keeps for its figures and its report: some example pairs, and what stands at each position."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from circuits.results.plots import cut
from circuits.runs.run import EXAMPLES
from circuits.tasks import Task
from circuits.tasks.cells import answer_set
from circuits.tasks.encoding import Encoded, Pair
from circuits.tasks.texts import shortened
from circuits.tasks.tokenizing import token_labels
from interventions.core.positions import PositionSet
from interventions.core.rows import Tokens
from interventions.model import Model, shape_of

_LONGEST = 40  # characters in the label of several tokens


def first_pairs(model: Model, task: Task, pairs: Sequence[Pair]) -> list[dict[str, str]]:
    """Prompts that are token ids or messages are kept as the text that the model read, and labels by their names."""
    rows = []
    labels: dict[object, str] = dict(enumerate(shape_of(model).labels))
    firsts = (
        range(len(pairs)) if task.noise is None else np.unique(prompt_of_pair(pairs), return_index=True)[1].tolist()
    )
    for index in firsts[:EXAMPLES]:
        pair = pairs[index]
        row: dict[str, Any] = {}
        for side, prompts, encoded in ("clean", task.clean, pair.clean), ("corrupt", task.corrupt, pair.corrupt):
            if prompts is None or encoded.noise:
                continue
            row[side] = prompts[index]
            if (task.chat or not isinstance(row[side], str)) and model.tokenizer is not None:
                row[side] = model.tokenizer.decode(list(encoded.tokens))
        for name, answers in ("answer", task.answers), ("wrong answer", task.wrong_answers):
            if answers is not None:
                row[name] = [labels.get(each, each) for each in answer_set(answers, index)]
        rows.append({name: shortened(value) for name, value in row.items()})
    return rows


def prompt_of_pair(pairs: Sequence[Pair]) -> list[int]:
    """A number for each pair, which is the same for all the draws of noise on one prompt."""
    numbers: dict[Tokens, int] = {}
    return [numbers.setdefault(pair.clean.tokens, len(numbers)) for pair in pairs]


def noise_settings(task: Task, pairs: Sequence[Pair]) -> dict[str, Any]:
    """What a result records of a task's noise. With several prompts, its intervals need to know which draw is whose."""
    if task.noise is None:
        return {}
    prompts = prompt_of_pair(pairs)
    noise = {name: value for name, value in task.noise[0].items() if name != "sample"}
    return {"noise": noise} | ({"prompt_of_pair": prompts} if any(prompts) else {})


def noised_positions(pairs: Sequence[Pair], sets: Sequence[PositionSet]) -> list[str]:
    """The labels of the sets that have only tokens with noise."""

    def is_noised(where: PositionSet, prompt: Encoded) -> bool:
        return set(where.within(len(prompt.tokens), prompt.slots)) <= set(
            prompt.noise.positions if prompt.noise else ()
        )

    return [each.label for each in sets if each.label and all(is_noised(each, pair.corrupt) for pair in pairs)]


def position_settings(
    model: Model, prompts: Sequence[Encoded], positions: str, sets: Sequence[PositionSet], teacher_forced: bool
) -> dict[str, Any]:
    """The settings that say where a run acts. `teacher_forced` says whether answers' tokens follow the prompts."""
    settings: dict[str, Any] = {"positions": positions}
    if positions == "each":
        settings["last_column"] = _label_of_last(prompts, sets)
    elif positions != "all" and teacher_forced:
        settings["teacher_forced"] = True
    if not shape_of(model).causal:
        settings["bidirectional"] = True
    if indexed := [each for each in sets if each.label and len(each.parts) == 1 and isinstance(each.parts[0], int)]:
        settings["position_labels"] = {each.label: _tokens_at(model, prompts, each) for each in indexed}
    if sets[0].label and len({(prompt.tokens, *prompt.slots.items()) for prompt in prompts}) == 1:
        settings["position_labels"] = {each.label: _text_at(model, prompts[0], each) for each in sets}
    return settings


def _text_at(model: Model, prompt: Encoded, where: PositionSet) -> str:
    """The tokens of one prompt at some positions."""
    tokens = [prompt.tokens[pos] for pos in where.within(len(prompt.tokens), prompt.slots)]
    return repr(cut("|".join(token_labels(model.tokenizer, tokens)), _LONGEST))


def _tokens_at(model: Model, prompts: Sequence[Encoded], where: PositionSet) -> str:
    """What stands at one position: the token if all prompts agree, or else their slots, or else the commonest token."""
    tokens, slots = Counter[int](), set[str | None]()
    for prompt in prompts:
        length, index = len(prompt.tokens), int(where.parts[0])
        if not (where.before_last and index >= length - 1):
            tokens[prompt.tokens[index]] += 1
            inside = (name for name, span in prompt.slots.items() if name != "last" and index % length in span)
            slots.add(next(inside, None))
    if len(tokens) > 1 and None not in slots:
        return "{" + "/".join(sorted(map(str, slots))) + "}"
    (commonest,) = token_labels(model.tokenizer, [max(sorted(tokens), key=tokens.__getitem__)])
    return repr(commonest) + ", …" * (len(tokens) > 1)


def _label_of_last(prompts: Sequence[Encoded], each: Sequence[PositionSet]) -> str | None:
    """Which of the sets of `positions="each"` is `"last"`. In an encoder that is the token read, which may vary."""
    if all(prompt.slots.get("last", range(len(prompt.tokens))).stop == len(prompt.tokens) for prompt in prompts):
        return each[-1].label
    read = {prompt.slots["last"].start for prompt in prompts}
    before_the_end = all(prompt.slots["last"].stop < len(prompt.tokens) for prompt in prompts)
    return str(min(read)) if len(read) == 1 and before_the_end else None
