"""Confine any hook to the prompt, or to the generated tokens, of a generation."""

from collections.abc import Callable

import torch
from torch import Tensor

from interventions.core.errors import UnsupportedModel
from interventions.model import Hook, Model
from interventions.model.tokens import current_call

STAGES = "both", "prompt", "generated"


def confined(model: Model, hook: Hook, stage: str) -> Hook:
    """A hook whose changes count only in this stage. It is shown every pass, since it may record or keep a state."""
    name, function = hook
    return hook if stage == "both" else (name, _only(model, name, function, stage == "prompt"))


def _only(model: Model, name: str, function: Callable[..., Tensor | None], on_prompt: bool) -> Callable[..., Tensor]:
    axis = 2 if name.endswith(("hook_pattern", "hook_attn_scores")) else 1  # that of the tokens, or of the queries

    def partly(live: Tensor, hook: object) -> Tensor:
        copy = live.clone()  # the function may write to it
        changed = function(copy, hook=hook)
        changed = copy if changed is None else changed
        call = current_call(model, live.shape[axis])
        assert call.tokens is not None and call.prompt_width is not None
        width = call.tokens.shape[1]
        generated = width if call.past else width - call.prompt_width
        if generated in (0, width):
            return changed if on_prompt == (generated == 0) else live

        # Without a key-value cache, the generated tokens run again after the prompt.
        if live.shape[:1] != call.tokens.shape[:1] or live.shape[axis] not in (1, width):
            raise UnsupportedModel(
                f"This model generates without a key-value cache, and {name} has no axis of tokens to tell the prompt "
                "from the rest. Use on='both', or hook the stream, a head or an MLP."
            )
        first, second = (changed, live) if on_prompt else (live, changed)
        if live.shape[axis] == 1:  # the unembedding gets only the last token
            return second
        return torch.cat(
            [first.narrow(axis, 0, call.prompt_width), second.narrow(axis, call.prompt_width, generated)], axis
        )

    return partly
