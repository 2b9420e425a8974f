"""A task as one model's tokens, checked before any long work starts."""

import json
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from circuits.tasks import conversations
from circuits.tasks.cells import Answer, Span
from circuits.tasks.task import Task
from circuits.tasks.tokenizing import Tokenizer, tokenizer_for
from circuits.tasks.unpadding import unpadded
from interventions.adapter import Model, shape_of
from interventions.adapter.tokens import output_count
from interventions.rows import Rows, Tokens, align
from interventions.sites import Shape

_FOR_ALL = ". task.spaced(), or --spaced, does so for every pair."


@dataclass(frozen=True)
class Encoded:
    """One prompt's tokens, and the positions of its slots. In an encoder, the slot `last` is the token read."""

    tokens: Tokens
    slots: dict[str, range]

    def aligned_to(self, source: "Encoded") -> list[int]:
        """For each token, the position in `source` that patches it. Slots meet slots; the rest is `align`."""
        cuts = [(0, 0)]
        ends = len(self.tokens), len(source.tokens)
        shared = [(ours, source.slots[name]) for name, ours in self.slots.items() if name in source.slots]
        for cut in sorted(cut for a, b in shared for cut in [(a.start, b.start), (a.stop, b.stop)]):
            if all(before < at < end for before, at, end in zip(cuts[-1], cut, ends, strict=True)):
                cuts.append(cut)
        return [
            c + pos for (a, c), (b, d) in pairwise([*cuts, ends]) for pos in align(self.tokens[a:b], source.tokens[c:d])
        ]


@dataclass(frozen=True)
class Pair:
    """One pair. Without a corrupt prompt, `corrupt` is the clean one; without answers, they are empty."""

    index: int
    clean: Encoded
    corrupt: Encoded
    answers: tuple[Tokens, ...]
    wrong_answers: tuple[Tokens, ...]

    @property
    def forced(self) -> list[Tokens]:
        """The fewest continuations of the prompt on which every answer can be scored."""
        stems = {answer[:-1] for answer in self.answers + self.wrong_answers} or {()}
        return sorted(stems - {stem[:n] for stem in stems for n in range(len(stem))})


class _Read(NamedTuple):
    """A prompt as the model reads it: its text or ids, its tokens, and which of those each slot has."""

    whole: str | list[int]
    tokens: Tokens
    slots: dict[str, range]


def rows_of(prompts: Sequence[Encoded], device: torch.device, forced: Sequence[Tokens] = ()) -> Rows:
    read = [prompt.slots["last"].start for prompt in prompts if "last" in prompt.slots]
    return Rows.of([prompt.tokens for prompt in prompts], device, forced, read)


def encode(model: Model, task: Task) -> list[Pair]:
    if not isinstance(task, Task):
        raise TypeError(f"Expected a Task, not {task!r}. Use circuits.Task(...), Task.read(path) or circuits.tasks.")
    tokenizer, shape = tokenizer_for(model), shape_of(model)
    clean = _prompts(model, tokenizer, task, "clean")
    corrupt = _prompts(model, tokenizer, task, "corrupt") if task.corrupt else clean
    outputs = len(shape.labels) or output_count(model)

    def answers(column: list[Answer] | None, index: int) -> tuple[Tokens, ...]:
        return tuple(dict.fromkeys(map(tokenizer.continuation, answer_set(column, index))))

    pairs = []
    for index, sides in enumerate(zip(clean, corrupt, strict=True)):
        try:
            ours, theirs = [Encoded(side.tokens, tokenizer.landmarks(side.tokens) | side.slots) for side in sides]
            pairs.append(Pair(index, ours, theirs, answers(task.answers, index), answers(task.wrong_answers, index)))
        except ValueError as error:
            raise ValueError(f"pair {index}: {error}") from error
        _check(pairs[-1], shape, outputs, tokenizer)
    if shape.causal:
        _warn_of_spaces(task, [clean, corrupt] if task.corrupt else [clean], tokenizer)
    _warn_of_shared_prefills(task)
    _warn_of_hidden(task)
    if same := [pair.index for pair in pairs if pair.answers and set(pair.answers) == set(pair.wrong_answers)]:
        _warn(same, "the answer and the wrong answer are the same tokens, so their difference is always 0.")
    return pairs


def _prompts(model: Model, tokenizer: Tokenizer, task: Task, side: str) -> list[_Read]:
    """A task's clean or corrupt prompts, without any padding."""
    column, spans = _in_template(model, task, side) if task.chat else (getattr(task, side), task.spans(side))
    found = tokenizer.prompts(column, task.bos and not task.chat, any(task.slots))
    doubts: dict[str, list[int]] = {}
    for index, (kept, doubt) in unpadded(column, model.tokenizer, task._id_batches).items():
        tokens, covered = found[index]
        found[index] = tokens[kept.start : kept.stop], covered[kept.start : kept.stop]
        if doubt is not None:
            doubts.setdefault(doubt, []).append(index)
    for doubt, indices in doubts.items():
        _warn(indices, f"in the {side} prompt, {doubt}")
    return [
        _Read(whole, tokens, {name: _covering(covered, span) for name, span in slots.items()})
        for whole, (tokens, covered), slots in zip(column, found, spans, strict=True)
    ]


def _in_template(model: Model, task: Task, side: str) -> tuple[list[Any], list[dict[str, Span]]]:
    """The whole texts of a chat task's prompts, and the spans of the slots in them."""
    conversations.check_template(model)
    found = []
    for index, ((prompt, prefill), spans) in enumerate(zip(task.prompts(side), task.spans(side), strict=True)):
        try:
            found.append(conversations.rendered(model.tokenizer, prompt, prefill, spans))
        except ValueError as error:
            raise ValueError(f"pair {index}: in the {side} prompt, {error}") from error
    return [text for text, _ in found], [spans for _, spans in found]


def answer_set(column: list[Answer] | None, index: int) -> list[str | int]:
    answer = [] if column is None else column[index]
    return answer if isinstance(answer, list) else [answer]


def _covering(covered: list[Span], span: Span) -> range:
    inside = [pos for pos, (start, end) in enumerate(covered) if start < span[1] and end > span[0]]
    return range(inside[0], inside[-1] + 1) if inside else range(0)


def _check(pair: Pair, shape: Shape, outputs: int, tokenizer: Tokenizer) -> None:
    answers = pair.answers + pair.wrong_answers
    sequences = (pair.clean.tokens, pair.corrupt.tokens, *answers)
    if not all(sequences) or not all([*pair.clean.slots.values(), *pair.corrupt.slots.values()]):
        raise ValueError(f"pair {pair.index}: a prompt, answer or slot has no tokens in this model. Give it some text.")
    inputs = pair.clean.tokens + pair.corrupt.tokens + sum(pair.forced, ())
    if (largest := max(inputs)) >= shape.d_vocab:
        raise ValueError(
            f"pair {pair.index}: the token id {largest} is outside the model's vocabulary (0 to "
            f"{shape.d_vocab - 1}). Give text, or ids from this model's tokenizer."
        )
    if (largest := max(map(max, answers), default=0)) >= outputs:
        raise ValueError(
            f"pair {pair.index}: the token id {largest} is an answer, but the model has logits only for the ids 0 to "
            f"{outputs - 1}. Give an answer that the model can predict."
        )
    longest = max(sequences[:2], key=len)
    if (length := len(longest) + max(map(len, answers), default=1) - 1) > shape.n_ctx:
        raise ValueError(
            f"pair {pair.index}: {length} tokens ({tokenizer.show(longest)}) exceed the model's context of "
            f"{shape.n_ctx}. Shorten the prompt."
        )


def _warn_of_spaces(task: Task, sides: Sequence[Sequence[_Read]], tokenizer: Tokenizer) -> None:
    """Most tokenizers keep a word's space in front of it. A space elsewhere asks about quite another token."""
    prompts = [[prompt.whole for prompt in side] for side in sides]
    problems: dict[str, dict[int, str]] = {"trailing": {}, "missing": {}, "uneven": {}, "opening": {}}
    for index, pair in enumerate(zip(*prompts, strict=True)):
        members = answer_set(task.answers, index) + answer_set(task.wrong_answers, index)
        answers = [answer for answer in members if isinstance(answer, str)]
        texts = {side: text for side, text in zip(("clean", "corrupt"), pair, strict=False) if isinstance(text, str)}
        opens_turn = task.prefill is not None and not task.prefill[index]  # the template alone says how the text ends
        if opens_turn and texts["clean"][-1].isspace() and answers and all(answer[0] == " " for answer in answers):
            problems["opening"][index] = (
                f"the answer {answers[0]!r} has a leading space, but it is the first word of the assistant's turn. "
                f"Write {answers[0].lstrip()!r}, or give a prefill that leads up to it, such as 'The answer is'."
            )
        for side, text in texts.items():
            if not opens_turn and _ends_in_stray_space(text, answers, tokenizer):
                example = f", and write the answer {' ' + answers[0].lstrip()!r}" if answers else ""
                message = (
                    f"the {side} {'prefill' if task.chat else 'prompt'} ends in a space. Remove it{example}{_FOR_ALL}"
                )
                problems["trailing"].setdefault(index, message)
            for answer in answers:
                if _lacks_space(text, answer, tokenizer):
                    message = (
                        f"the answer {answer!r} has no leading space, so it is scored as the rest of the last word of "
                        f"{text[-40:]!r}. Write {' ' + answer!r} if it is a new word{_FOR_ALL}"
                    )
                    problems["missing"].setdefault(index, message)
        endings = [text[len(text.rstrip()) :] for text in texts.values()]
        if len(set(endings)) > 1 and index not in problems["trailing"]:
            problems["uneven"][index] = (
                f"the clean prompt ends in the white space {endings[0]!r} and the corrupt one in {endings[1]!r}, so "
                "their last tokens differ. Give both the same ending, unless that is meant."
            )
    for messages in problems.values():
        if messages:
            _warn(list(messages), next(iter(messages.values())))


def _ends_in_stray_space(prompt: str, answers: list[str], tokenizer: Tokenizer) -> bool:
    """A final space is right only where the tokenizer keeps it apart from the answer, as some do before a digit."""
    if not prompt.endswith(" "):
        return False
    if not answers or any(answer[0] == " " or _is_letter(answer[0]) for answer in answers):
        return True
    tokens = tokenizer.plain(prompt)
    return any(tokenizer.plain(prompt + answer)[: len(tokens)] != tokens for answer in answers)


def _lacks_space(prompt: str, answer: str, tokenizer: Tokenizer) -> bool:
    end, start = prompt[-1], answer[0]
    word_after_word = _is_letter(start) and (end.isalnum() or end in ",.:;!?")
    number_after_word = start.isdigit() and end.isalpha()
    if not (word_after_word or number_after_word):
        return False
    return tokenizer.continuation(answer) != tokenizer.continuation(f" {answer}")


def _is_letter(character: str) -> bool:
    return character.isalpha() and character < "\u0900"  # later scripts are often written without spaces


def _warn_of_shared_prefills(task: Task) -> None:
    """A prefill that names the clean prompt's subject would give the answer away in the corrupt prompt too."""
    if task.prefill is None or task.corrupt is None or task.corrupt_prefill is not None:
        return
    found = {}
    for index, (clean, corrupt, prefill) in enumerate(zip(task.clean, task.corrupt, task.prefill, strict=True)):
        texts = [" ".join(m["content"] for m in conversations.messages_of(prompt)) for prompt in (clean, corrupt)]
        ours, theirs, repeated = (set(re.findall(r"\w{2,}", text)) for text in (*texts, prefill))
        if words := (ours - theirs) & repeated:
            found[index] = max(sorted(words), key=len)
    if len(found) > len(task) / 2:  # in a few pairs it is chance, as with "the" in "the Netherlands"
        _warn(
            list(found),
            f"the prefill repeats {found[min(found)]!r} from the clean prompt, and it follows the corrupt prompt too. "
            "Give the corrupt prompts their own, with corrupt_prefill=.",
        )


def _warn_of_hidden(task: Task) -> None:
    """Text that is pasted into a spreadsheet often brings these along."""
    given = task.clean, task.corrupt, task.prefill, task.corrupt_prefill, task.answers, task.wrong_answers
    columns = [column for column in given if column]
    rows = (json.dumps(row, ensure_ascii=False, default=int) for row in zip(*columns, strict=True))
    if found := [index for index, row in enumerate(rows) if re.search("[\xa0\u200b\ufeff]", row)]:
        _warn(
            found, "it has a no-break or zero-width space, which changes its tokens. Replace that, unless it is meant."
        )


def _warn(indices: list[int], problem: str) -> None:
    others = f" (and {len(indices) - 1} more)" if len(indices) > 1 else ""
    warnings.warn(f"pair {indices[0]}{others}: {problem}", stacklevel=2)
