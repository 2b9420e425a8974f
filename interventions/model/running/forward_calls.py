"""What TransformerLens knows about a model's tokens, and does not tell a hook.

A hook is shown an activation and nothing else. The tokens, the attention mask and the key-value cache are arguments of
the `forward` and `generate` calls that the hook runs inside, so we read them from Python's call stack. That changes
nothing in the model, and works however the user runs it.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interventions.core.rows import Rows
from interventions.core.slots import KnownSlots


@dataclass(frozen=True)
class Part:
    """The part of a list of prompts that one pass of `circuits.generate` runs. Hooks are made for the whole list.

    Attributes:
        tokens, real: All the prompts of the list, padded on the left.
        steps: The most tokens that are generated for a prompt.
        rows: The place in the list of each row of this pass.
        step: How many tokens each row has generated so far.
        running: Which rows have not stopped yet.
    """

    tokens: Int[Tensor, "prompt pos"]
    real: Bool[Tensor, "prompt pos"]
    steps: int
    rows: Int[Tensor, " batch"]
    step: int
    running: Bool[Tensor, " batch"]


@dataclass(frozen=True)
class ForwardCall:
    """The inputs of the forward pass that is running. What the model was not given is None.

    Attributes:
        tokens: The ids of this pass. In generation they may be those of the prompt alone.
        mask: Which positions of this pass are real tokens.
        past: How many earlier positions the key-value cache holds.
        prompt_width: In generation, the width of the padded prompts.
        part: Inside `circuits.generate`, which of its prompts these are.
        forced: Which of the real tokens are those of a teacher-forced answer, if any are.
        declared: Whether one of our methods has made this batch, and not the user.
        slots: Those of its prompts, if they come from a task.
    """

    tokens: Int[Tensor, "batch pos"] | None = None
    mask: Bool[Tensor, "batch pos"] | None = None
    past: int = 0
    prompt_width: int | None = None
    part: Part | None = None
    forced: Bool[Tensor, "batch pos"] | None = None
    declared: bool = False
    slots: KnownSlots | None = None

    @classmethod
    def of(cls, rows: Rows, copies: int = 1) -> "ForwardCall":
        """A method's pass over some copies of its rows."""
        if copies == 1:
            return cls(rows.tokens, rows.real, forced=rows.forced, slots=rows.slots)
        forced = None if rows.forced is None else rows.forced.repeat(copies, 1)
        return cls(rows.tokens.repeat(copies, 1), rows.real.repeat(copies, 1), forced=forced, slots=rows.slots)


_declared: ContextVar[ForwardCall | None] = ContextVar("declared", default=None)


@contextmanager
def declaring(call: ForwardCall) -> Iterator[None]:
    """Tell hooks what is running, where we call them from outside the model's own forward pass."""
    token = _declared.set(replace(call, declared=True))
    try:
        yield
    finally:
        _declared.reset(token)


def current_call(model: Any, width: int) -> ForwardCall:
    """Describe the forward pass of `model` that has called this hook, and whose activations have `width` positions."""
    if (declared := _declared.get()) is not None:
        return declared
    model = getattr(model, "encoder", model) if hasattr(model, "labels") else model  # a classifier runs its encoder
    original = getattr(model, "original_model", None)
    forward = _variables(model, "forward", "encoder_output")
    generate = _variables(model, "generate")
    prompt = generate.get("input_tokens")
    prompt = generate.get("input") if prompt is None else prompt

    if original is None:
        tokens = forward.get("tokens")
        mask = forward.get("attention_mask", forward.get("one_zero_attention_mask"))
        past = generate.get("pos_offset", 0)
        if generate:
            tokens = generate["input_tokens"]
            # This mask is a guess from the ids. If it hides a column of every row, it may have hidden a final EOS.
            mask = mask if mask is not None and mask.any(0).all() else None
    else:
        body = getattr(original, "base_model", original)
        inputs = _variables(original, "forward") or _variables(body, "forward")
        tokens, mask, past = inputs.get("input_ids"), inputs.get("attention_mask"), 0
        if mask is None and inputs.get("past_key_values") is not None:
            positions = _variables(body, "forward").get("position_ids")
            past = 0 if positions is None else int(positions.min())

    tokens = None if tokens is None else torch.atleast_2d(tokens)
    if isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] >= width:
        past = mask.shape[1] - width
        mask = mask[:, past:].bool()
    elif tokens is not None and isinstance(forward.get("input"), str | list):
        mask = _mask_of_texts(forward["input"], tokens, model.tokenizer)
    else:
        mask = None
    prompt_width = prompt.shape[1] if isinstance(prompt, Tensor) else None
    return ForwardCall(tokens, mask, past, prompt_width, slots=KnownSlots.of(tokens))


def _variables(owner: object, *methods: str) -> dict[str, Any]:
    """The variables of the innermost running call to one of these methods of `owner`, or none if there is no call."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in methods and frame.f_locals.get("self") is owner:
            return dict(frame.f_locals)
        frame = frame.f_back
    return {}


def _mask_of_texts(texts: str | list[str], tokens: Int[Tensor, "batch pos"], tokenizer: Any) -> Tensor:
    """TransformerLens makes no mask for texts that it pads on the right. A text may end in the padding token itself."""
    if len(tokens) == 1:
        return torch.ones_like(tokens, dtype=torch.bool)
    real = (tokens != tokenizer.pad_token_id).flip(1).cumsum(1).flip(1) > 0
    for row, text in enumerate(texts):
        length = max(int(real[row].sum()), 1)
        while text.endswith(tokenizer.pad_token):
            text = text.removesuffix(tokenizer.pad_token)
            length += 1
        real[row, :length] = True
    return real
