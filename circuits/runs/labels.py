"""What a result keeps for its figures and its report: some example pairs, and what stands at each position."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from circuits.runs.run import EXAMPLES
from circuits.tasks import Task
from circuits.tasks.cells import answer_set
from circuits.tasks.encoding import Encoded, Pair
from circuits.tasks.texts import shortened
from circuits.tasks.tokenizing import token_labels
from interventions.core.positions import PositionSet
from interventions.model import Model, shape_of


def first_pairs(model: Model, task: Task, pairs: Sequence[Pair]) -> list[dict[str, str]]:
    """Prompts that are token ids or messages are kept as the text that the model read, and labels by their names."""
    rows = []
    labels: dict[object, str] = dict(enumerate(shape_of(model).labels))
    for index, pair in enumerate(pairs[:EXAMPLES]):
        row: dict[str, Any] = {}
        for side, prompts, encoded in ("clean", task.clean, pair.clean), ("corrupt", task.corrupt, pair.corrupt):
            if prompts is None:
                continue
            row[side] = prompts[index]
            if (task.chat or not isinstance(row[side], str)) and model.tokenizer is not None:
                row[side] = model.tokenizer.decode(list(encoded.tokens))
        for name, answers in ("answer", task.answers), ("wrong answer", task.wrong_answers):
            if answers is not None:
                row[name] = [labels.get(each, each) for each in answer_set(answers, index)]
        rows.append({name: shortened(value) for name, value in row.items()})
    return rows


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
    return settings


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
