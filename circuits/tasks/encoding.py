"""A task as one model's tokens, checked before any long work starts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from circuits.files import errors_in
from circuits.tasks import conversations, doubts
from circuits.tasks.cells import Answer, Span, answer_set
from circuits.tasks.noise import noise_of
from circuits.tasks.task import Task
from circuits.tasks.tokenizing import Tokenizer, tokenizer_for, unpadded
from interventions.core.rows import Noise, Rows, Tokens
from interventions.core.sites import Shape
from interventions.core.slots import KnownSlots, align_by_slots
from interventions.model import Model, shape_of
from interventions.model.anatomy.outline import output_count
from interventions.model.running.embedding import embedding_deviation


@dataclass(frozen=True)
class Encoded:
    """One prompt's tokens, and the positions of its slots. In an encoder, the slot `last` is the token read."""

    tokens: Tokens
    slots: dict[str, range]
    noise: Noise | None = None

    def aligned_to(self, source: "Encoded", ends: Sequence[str] = ()) -> list[int]:
        """For each token, the position in `source` that patches it, by the rule of `align_by_slots`."""
        return align_by_slots(self.tokens, self.slots, source.tokens, source.slots, ends)

    @property
    def seed(self) -> Tokens:
        """Numbers that tell the prompt from others, also from its own copies that have other noise."""
        return self.tokens if self.noise is None else self.noise.seed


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
    rows = Rows.of([prompt.tokens for prompt in prompts], device, forced, read)
    noise = [prompt.noise for prompt in prompts]
    slots = KnownSlots([(prompt.tokens, prompt.slots) for prompt in prompts])
    return replace(rows, noise=noise if any(noise) else (), slots=slots)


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
        with errors_in(f"pair {index}"):
            ours, theirs = [Encoded(side.tokens, tokenizer.landmarks(side.tokens) | side.slots) for side in sides]
            pairs.append(Pair(index, ours, theirs, answers(task.answers, index), answers(task.wrong_answers, index)))
        _check(pairs[-1], shape, outputs, tokenizer)
    if task.noise is not None:
        pairs = _with_noise(model, task, pairs)
    texts = [[prompt.whole for prompt in side] for side in ([clean, corrupt] if task.corrupt else [clean])]
    doubts.refuse(task, doubts.in_text(model, task, texts, tokenizer))
    same = "the answer and the wrong answer are the same tokens, so their difference is always 0. Change one of them."
    doubts.refuse(task, ((p.index, same) for p in pairs if p.answers and set(p.answers) == set(p.wrong_answers)))
    return pairs


def _with_noise(model: Model, task: Task, pairs: Sequence[Pair]) -> list[Pair]:
    deviation, noised = embedding_deviation(model), []
    for pair, recipe in zip(pairs, task.noise or (), strict=True):
        with errors_in(f"pair {pair.index}"):
            noise = noise_of(recipe, pair.corrupt.tokens, pair.corrupt.slots, deviation)
        noised.append(replace(pair, corrupt=replace(pair.corrupt, noise=noise)))
    return noised


def _prompts(model: Model, tokenizer: Tokenizer, task: Task, side: str) -> list[_Read]:
    """A task's clean or corrupt prompts, without any padding."""
    column, spans = _in_template(model, task, side) if task.chat else (getattr(task, side), task.spans(side))
    found = tokenizer.prompts(column, task.bos and not task.chat, any(task.slots))
    id_rows = unpadded(column, model.tokenizer, task._id_batches)
    doubts.refuse(task, ((i, f"in the {side} prompt, {row.doubt}") for i, row in id_rows.items() if row.doubt))
    for index, (kept, _) in id_rows.items():
        tokens, covered = found[index]
        found[index] = tokens[kept.start : kept.stop], covered[kept.start : kept.stop]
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
