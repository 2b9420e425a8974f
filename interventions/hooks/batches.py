"""Work out where the prompts are in the forward pass that is running.

The user may describe the batch with `tokens=` or `attention_mask=`, but the model need not run it in that form:
`to_tokens` pads on the right and `generate` on the left. So the description says what the prompts are, and the running
call says which columns they are in.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interventions.adapter import Model
from interventions.adapter.tokens import ForwardCall, Part, current_call
from interventions.patterns import Pattern
from interventions.positions import Prompts, find_padding

Real = Bool[Tensor, "batch pos"]


class Step(NamedTuple):
    """One forward pass.

    Attributes:
        prompts: What its first columns hold; any after them are generated tokens. None if it runs only generated
            tokens, because the prompts are in the key-value cache.
        past: How many positions that cache holds.
        repeats_prompt: Whether generation without that cache is running the prompts once again.
        part: Inside `circuits.generate`, which of its prompts this pass runs.
    """

    prompts: Prompts | None
    past: int
    repeats_prompt: bool = False
    part: Part | None = None

    def by_token(self, value: float | Tensor, live: Tensor, what: str) -> Float[Tensor, "#batch #pos"]:
        """A gate or a scale, as a number for each token of the activation `live`."""
        column = torch.as_tensor(value, device=live.device, dtype=live.dtype)
        own = column if self.part is None else self.part.picked(column)
        if column.ndim == 2 and column.shape[1] > 1:  # one for each token of the prompt, and 0 after it
            if self.prompts is None:
                own = own[:, :1] * 0
            elif column.shape[1] == self.prompts.given_width and len(own) in (1, len(live)):
                moved = self.prompts.moved(column)
                return F.pad(moved, (0, live.shape[1] - moved.shape[1]))
        # In a part of a list, a tensor that happens to be as wide as this batch is not one for the whole list.
        widths = (1, live.shape[1]) if self.part is None else (1,)
        if own.ndim > 2 or any(n not in sizes for n, sizes in zip(own.shape, [(1, len(live)), widths], strict=False)):
            expected = live.shape[:2] if self.part is None else self.part.real.shape
            raise ValueError(
                f"A {what} has shape {tuple(column.shape)}, but [batch, pos] is {tuple(expected)}. "
                "Give a number, or a tensor of shape [], [batch] or [batch, pos]."
            )
        return own.reshape(*own.shape, *[1] * (2 - own.ndim))


class Batch:
    """A model, and what the user has said about the batch that it will run."""

    def __init__(
        self, model: Model, tokens: Int[Tensor, "batch pos"] | None = None, attention_mask: Tensor | None = None
    ) -> None:
        self.model, self.has_mask = model, attention_mask is not None
        self.described: Prompts | None = None
        tokens = None if tokens is None else torch.atleast_2d(tokens)
        if attention_mask is not None:
            self.described = Prompts(torch.atleast_2d(attention_mask).bool(), tokens, described=True)
        elif tokens is not None:
            padding = find_padding(tokens, model.tokenizer)
            # Unequal prompts leave padding in some rows. If all rows end in it, they may all end in an EOS.
            unusual = padding.could_be_eos.any() and (tokens[:, -1] == model.tokenizer.pad_token_id).all()
            self.described = Prompts(padding.real, tokens, described=True, doubt=self._doubt() if unusual else None)

    def step(self, rows: int, width: int, device: torch.device, earlier: Sequence[int] | None) -> Step:
        """The pass that is running, of shape `[rows, width]`. `earlier` is the shape of the hook's latest prompts."""
        call = current_call(self.model, width)
        if call.past and width == 1 and earlier is not None and earlier[0] == rows and earlier[1] <= call.past:
            return Step(None, call.past, part=call.part)
        return self._with_prompts(call, rows, width, device)

    def attention_step(self, pattern: Pattern) -> Step:
        """The same, for a hook on attention. A pattern has more keys than queries once there is a cache."""
        rows, _, queries, keys = pattern.shape
        call = current_call(self.model, queries)
        if queries != keys:
            return Step(None, call.past)
        return self._with_prompts(call, rows, queries, pattern.device)

    def _with_prompts(self, call: ForwardCall, rows: int, width: int, device: torch.device) -> Step:
        prompt_width = min(call.prompt_width or width, width)
        if call.part is not None:
            return Step(self._of_part(call.part, prompt_width), call.past, width > prompt_width, call.part)
        length = prompt_width if self.described is None else self.described.real.shape[1]
        if self.described is not None and (len(self.described.real) != rows or length > width):
            raise ValueError(
                f"The hook was made for tokens of shape {tuple(self.described.real.shape)}, but the model is running "
                f"on {(rows, width)}. Pass the tokens= or attention_mask= of this batch."
            )
        mask = None if call.mask is None else call.mask[:, :length].expand(rows, -1)
        has_tokens = call.tokens is not None and call.tokens.shape[1] >= length
        tokens = call.tokens[:, :length] if call.tokens is not None and has_tokens else None

        if self.described is not None:
            prompts = self._matched(self.described, tokens, mask)
        elif mask is not None:
            prompts = Prompts(mask)
        elif tokens is not None:
            padding = find_padding(tokens, self.model.tokenizer)
            # The model attends to everything here, and only padding on the right can be harmless without a mask.
            real = padding.real.flip(1).cumsum(1).flip(1) > 0
            prompts = Prompts(real, doubt=self._doubt() if padding.could_be_eos.any() else None)
        else:
            prompts = Prompts(torch.ones(rows, length, dtype=torch.bool, device=device))
        return Step(prompts, call.past, repeats_prompt=width > prompt_width)

    def _of_part(self, part: Part, width: int) -> Prompts:
        """Some prompts of a list, padded on the left to `width`. The user's description is of the whole list."""
        tokens, real = part.tokens[part.rows, -width:], part.real[part.rows, -width:]
        whole = part.real if self.described is None else self.described.real.to(real.device)
        if len(whole) != len(part.real) or not torch.equal(whole[part.rows].sum(1), real.sum(1)):
            raise ValueError(
                f"The hook was made for prompts of {whole.sum(1).tolist()!s:.80} tokens, but those to continue have "
                f"{part.real.sum(1).tolist()!s:.80}. Leave out tokens= and attention_mask=, since generate knows them."
            )
        origin = torch.zeros_like(tokens)
        origin[real] = whole[part.rows].nonzero()[:, 1]
        return Prompts(real, tokens, described=True, origin=origin, part=part, whole_width=whole.shape[1])

    def _matched(self, described: Prompts, tokens: Int[Tensor, "batch pos"] | None, mask: Real | None) -> Prompts:
        """The described prompts, in the columns that the running `tokens` and `mask` have them in."""
        device = described.real.device
        tokens = None if tokens is None else tokens.to(device)
        if mask is None:
            found = None if tokens is None else self._search(tokens, described)
            return described if found is None else described.padded_like(found)

        mask = mask.to(device)
        if not self.has_mask and described.tokens is not None:  # the model's mask is better than our guess
            found = self._search(described.tokens, Prompts(mask, tokens))
            if found is not None:
                described = replace(described, real=found, doubt=None)
        if torch.equal(described.real.sum(1), mask.sum(1)):
            return described.padded_like(mask)
        if (described.real & ~mask).any():
            raise ValueError(
                f"The hook was made for prompts of {described.real.sum(1).tolist()} tokens, but the model is running "
                f"on prompts of {mask.sum(1).tolist()}. Pass the tokens= or attention_mask= of this batch."
            )
        return described

    def _search(self, tokens: Int[Tensor, "batch pos"], prompts: Prompts) -> Real | None:
        """Where `tokens` holds these prompts: in the same columns, or padded on the right or the left."""
        pad = getattr(self.model.tokenizer, "pad_token_id", None)
        lengths = prompts.real.sum(1, keepdim=True)
        padded_right = torch.arange(tokens.shape[1], device=lengths.device) < lengths
        for real in prompts.real, padded_right, padded_right.flip(1):
            if prompts.tokens is not None:
                matches = torch.equal(tokens[real], prompts.tokens[prompts.real])
            else:
                matches = pad is not None and bool((tokens[~real] == pad).all())
            if matches:
                return real
        return None

    def _doubt(self) -> str:
        return (
            f"Some rows end in {self.model.tokenizer.pad_token}, which is this tokenizer's padding token and also its "
            "EOS. The hook takes that for padding. Pass attention_mask= to say which tokens are real."
        )
