"""A task's tokens and slots, to read and to run: exactly those that the methods give the model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.tasks.cells import Prompt
from circuits.tasks.encoding import Encoded, Pair, encode, rows_of
from circuits.tasks.task import Task
from circuits.tasks.tokenizing import output_labels, token_labels, visible
from interventions.core.positions import Slot
from interventions.core.rows import Tokens
from interventions.core.slots import KnownSlots
from interventions.model import Model, body_of
from interventions.tensors.devices import upload

_SHOWN = 3  # pairs, when the tokens are printed


@dataclass(frozen=True, eq=False, repr=False)
class PromptTokens:
    """The clean or the corrupt prompts as one batch, padded on the right, on the model's device.

    Attributes:
        ids: For the model, and for a hook function's `tokens=`. By this tensor, a hook knows the slots' names.
        attention_mask: 1 at real tokens, and 0 at padding.
        slots: A mask for each slot, for a hook function's `positions=`. It finds the slot in any prompt of the
            task, however that is batched or padded. `"last"` marks the token that predicts the answer, so
            `logits[slots["last"]]` has a row for each prompt.
        labels: The text of each prompt's real tokens.
        noise: For the corrupt prompts of `task.noised`, what the methods add to the token embeddings.
    """

    ids: Int[Tensor, "batch pos"]
    attention_mask: Int[Tensor, "batch pos"]
    slots: dict[str, Bool[Tensor, "batch pos"]]
    labels: list[list[str]]
    noise: Float[Tensor, "batch pos d_model"] | None = None

    def to_frame(self) -> pd.DataFrame:
        """A row for each real token, with its `pair`, `position`, `token`, `id` and `slot`."""
        ids, slots = self.ids.tolist(), {name: mask.tolist() for name, mask in self.slots.items()}
        rows = [
            (pair, pos, label, ids[pair][pos], "+".join(name for name in slots if slots[name][pair][pos]))
            for pair, labels in enumerate(self.labels)
            for pos, label in enumerate(labels)
        ]
        return pd.DataFrame(rows, columns=["pair", "position", "token", "id", "slot"])

    def line(self, pair: int) -> str:
        """One prompt with a bar between its tokens, and each slot in braces."""
        shown = [visible(label) for label in self.labels[pair]]
        for name, mask in self.slots.items():
            inside = mask[pair].nonzero()[:, 0].tolist()
            if inside and name != "last":
                shown[inside[0]] = f"{{{name}:{shown[inside[0]]}"
                shown[inside[-1]] += "}"
        return "|".join(shown)

    def __repr__(self) -> str:
        lines = [self.line(pair) for pair in range(min(_SHOWN, len(self.labels)))]
        return "\n".join([f"Tokens of shape {tuple(self.ids.shape)}", *lines])


class TaskTokens:
    """What `tokenize` gives. Printing it shows the first pairs.

    Attributes:
        clean: The clean prompts, as `PromptTokens`.
        corrupt: The corrupt prompts, or None if the task has none.
    """

    def __init__(self, model: Model, task: Task) -> None:
        self._model, self._pairs = model, encode(model, task)
        clean = [pair.clean for pair in self._pairs]
        corrupt = [] if task.corrupt is None else [pair.corrupt for pair in self._pairs]
        self.clean = _batch(model, clean, corrupt)
        self.corrupt = _batch(model, corrupt, clean) if corrupt else None

    @property
    def answers(self) -> Int[Tensor, " batch"]:
        """The id of each pair's answer, if each is a single token."""
        return self._single("answers")

    @property
    def wrong_answers(self) -> Int[Tensor, " batch"]:
        """The id of each pair's wrong answer, if each is a single token."""
        return self._single("wrong_answers")

    def to_frame(self) -> pd.DataFrame:
        """A row for each token of each prompt, with its `pair`, `prompt`, `position`, `token`, `id` and `slot`."""
        frames = {side: tokens.to_frame() for side, tokens in self._sides().items()}
        frame = pd.concat(frames, names=["prompt", None]).reset_index("prompt")
        frame.insert(0, "pair", frame.pop("pair"))
        return frame.sort_values("pair", kind="stable", ignore_index=True)

    def text(self, pairs: int = _SHOWN) -> str:
        """The first pairs, with a bar between tokens and each slot in braces."""
        lines = []
        for pair in self._pairs[:pairs]:
            parts = {side: tokens.line(pair.index) for side, tokens in self._sides().items()}
            parts |= {"answer": self._spelled(pair, "answers"), "wrong": self._spelled(pair, "wrong_answers")}
            lines += [f"pair {pair.index}", *(f"  {name:8}|{text}|" for name, text in parts.items() if text)]
        if pairs < len(self._pairs):
            lines.append(f"and {len(self._pairs) - pairs:,} more")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.text()

    def _sides(self) -> dict[str, PromptTokens]:
        return {"clean": self.clean} | ({} if self.corrupt is None else {"corrupt": self.corrupt})

    def _spelled(self, pair: Pair, what: str) -> str:
        members = ["|".join(map(visible, output_labels(self._model, answer))) for answer in getattr(pair, what)]
        return "| or |".join(members if len(members) <= 5 else [*members[:4], "..."])

    def _single(self, what: str) -> Int[Tensor, " batch"]:
        for pair in self._pairs:
            if not getattr(pair, what):
                raise ValueError(f"The task has no {what}. Give it some.")
            if sum(map(len, getattr(pair, what))) > 1:
                raise ValueError(
                    f"pair {pair.index}: {what} is |{self._spelled(pair, what)}|, which is not one token. Leave out "
                    "such pairs, or score them with circuits.behaviour, in which the model's hooks take effect."
                )
        return upload([getattr(pair, what)[0][0] for pair in self._pairs], self.clean.ids.device)


def tokenize(model: Model, task: Task | Iterable[Prompt] | str, **options: Any) -> TaskTokens:
    """The tokens and slots that the methods use for a task, as text to read and as tensors for `run_with_hooks`.

    Unlike `model.to_tokens`, this never doubles the BOS of a chat template or of a tokenizer that adds its own.

    Args:
        task: A task, or one or more prompts, which become the clean ones.
        options: For prompts, those of `Task`, such as `chat` and `prefill`.
    """
    if isinstance(task, Task) and options:
        raise TypeError(f"A task has its own settings. Give {', '.join(options)} to Task, and only the task here.")
    return TaskTokens(model, task if isinstance(task, Task) else Task(task, **options))


def _batch(model: Model, prompts: Sequence[Encoded], others: Sequence[Encoded]) -> PromptTokens:
    """`others` are the task's other side, in which the slots are known too."""
    device = next(model.parameters()).device
    lengths = np.array([len(prompt.tokens) for prompt in prompts])
    real = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(real.shape, getattr(model.tokenizer, "pad_token_id", None) or 0)
    ids[real] = [token for prompt in prompts for token in prompt.tokens]
    slots = {}
    for name in dict.fromkeys(name for prompt in prompts for name in [*prompt.slots, "last"]):
        spans, mask = _spans(prompts, name), np.zeros_like(real)
        for row, (_, span) in enumerate(spans):
            mask[row, span.start : span.stop] = True
        slots[name] = upload(mask, device)
        # A prompt of the other side that lacks the slot does not say where it would be.
        Slot(name, spans, [each for each in _spans(others, name) if each[1]]).attach(slots[name])
    distinct = np.unique(ids[real]).tolist()
    label = dict(zip(distinct, token_labels(model.tokenizer, distinct), strict=True))
    labels = [[label[token] for token in prompt.tokens] for prompt in prompts]
    noise = rows_of(prompts, device).noise_for(body_of(model).W_E) if prompts[0].noise else None
    batch = PromptTokens(upload(ids, device), upload(real, device).long(), slots, labels, noise)
    KnownSlots(*([(each.tokens, each.slots) for each in side] for side in (prompts, others))).attach(batch.ids)
    return batch


def _spans(prompts: Sequence[Encoded], name: str) -> list[tuple[Tokens, range]]:
    """Each prompt with the positions of a slot, which are none if it lacks that slot."""
    spans = []
    for prompt in prompts:
        last = range(len(prompt.tokens) - 1, len(prompt.tokens))  # an encoder has a slot of this name already
        spans.append((prompt.tokens, {"last": last, **prompt.slots}.get(name, range(0))))
    return spans
