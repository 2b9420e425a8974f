"""Work out where the prompts, and any generated tokens, are in the forward pass that is running.

The user may describe the batch with `tokens=` or `attention_mask=`, but the model need not run it in that form:
`to_tokens` pads on the right and `generate` on the left. So the description says what the prompts are, and the running
call says which columns they are in.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from interventions.core.errors import UnsupportedModel
from interventions.core.padding import find_padding
from interventions.core.positions import Layout, Positions, Prompts, Real, as_indices
from interventions.core.rows import Tokens
from interventions.core.sites import RARE, Point, Site
from interventions.core.slots import KnownSlots
from interventions.model import Hook, Model, hook_name, name_of, shape_of
from interventions.model.running.forward_calls import ForwardCall, Part, current_call
from interventions.model.running.hook_points import Pattern
from interventions.tensors.devices import upload

STAGES = "both", "prompt", "generated"


class Step(NamedTuple):
    """One forward pass.

    Attributes:
        prompts: What its first columns hold; any after them are generated tokens. None if it runs only generated
            tokens, because the prompts are in the key-value cache.
        past: How many positions that cache holds.
        layout: How the user's tensors line up with its rows.
        repeats_prompt: Whether generation without that cache is running the prompts once again.
        part: Inside `circuits.generate`, which of its prompts this pass runs.
        forced: In a method, the teacher-forced tokens of long answers. They count as generated tokens.
    """

    prompts: Prompts | None
    past: int
    layout: Layout
    repeats_prompt: bool = False
    part: Part | None = None
    forced: Real | None = None

    def by_token(self, value: float | Tensor, live: Tensor, what: str) -> Float[Tensor, "#batch #pos"]:
        """A gate or a scale, as a number for each token of the activation `live`."""
        given = value if isinstance(value, Tensor) else torch.as_tensor(value, device=live.device, dtype=live.dtype)
        if given.ndim > 2:
            raise ValueError(
                f"A {what} has shape {tuple(given.shape)}. "
                "Give a number, or a tensor of shape [], [batch] or [batch, pos]."
            )
        if given.ndim < 2 or given.shape[1] == 1:
            return self.layout.picked(given, what).to(live).reshape(-1, 1)
        if self.prompts is None:  # it has a value for each token of the prompt, and 0 after it
            return given[:1, :1].to(live) * 0
        moved = self.prompts.moved(given, what).to(live)
        return F.pad(moved, (0, live.shape[1] - moved.shape[1]))

    def widened(self, chosen: Real, live: Tensor, generated: bool) -> Real:
        """Some tokens of the prompts, and perhaps all the `generated` ones, as a mask for the activation `live`."""
        if generated and self.forced is not None:
            chosen = chosen | self.forced
        # Without a key-value cache, the generated tokens run again after the prompt.
        return F.pad(chosen, (0, live.shape[1] - chosen.shape[1]), value=generated).to(live.device)


def check_hooks(model: Model, points: Iterable[Point]) -> None:
    """Raise if a bridge that `load` did not make lacks the hook of a mixer or the like."""
    for point in points:
        if point.kind in RARE and hook_name(point, shape_of(model)) not in model.hook_dict:
            raise UnsupportedModel(
                f"TransformerLens's version of {name_of(model)} has no hook for {Site(point)}. Open the model with "
                "circuits.load, which adds it, or name only heads, MLPs and the stream."
            )


def check_positions(model: Model, positions: Positions) -> None:
    """Refuse a bad value before the model runs."""
    as_indices(positions)
    if isinstance(positions, str) and positions == "last" and not shape_of(model).causal:
        raise ValueError(
            "In an encoder, 'last' is the token that is read, which only the task knows. Give "
            "positions=circuits.tokenize(model, task).clean.slots['last'], or -1 for the final token."
        )


def check_whole(live: Float[Tensor, "batch query head key"]) -> None:
    """Refuse a pass over prompts whose first tokens are in a key-value cache."""
    if live.shape[1] != live.shape[-1]:
        raise ValueError(
            f"This attention pattern has {live.shape[1]} queries and {live.shape[-1]} keys, and the hook has not seen "
            "the earlier tokens. Run the whole prompts under the hook, or use circuits.generate."
        )


class Batch:
    """A model, and what the user has said about the batch that it will run."""

    def __init__(
        self, model: Model, tokens: Int[Tensor, "batch pos"] | None = None, attention_mask: Tensor | None = None
    ) -> None:
        self.model, self.has_mask = model, attention_mask is not None
        self.described: Prompts | None = None
        self._known = KnownSlots.of(tokens)
        self._latest = Layout(None)  # that of the latest prompts, for the tokens that are generated after them
        self._list: Prompts | None = None  # all the prompts of the latest `circuits.generate`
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
            return Step(None, call.past, self._latest, part=call.part)
        return self._with_prompts(call, rows, width, device)

    def attention_step(self, pattern: Pattern) -> Step:
        """The same, for a hook on attention. A pattern has more keys than queries once there is a cache."""
        rows, _, queries, keys = pattern.shape
        call = current_call(self.model, queries)
        if queries != keys:
            return Step(None, call.past, self._latest)
        return self._with_prompts(call, rows, queries, pattern.device)

    def _with_prompts(self, call: ForwardCall, rows: int, width: int, device: torch.device) -> Step:
        prompt_width = min(call.prompt_width or width, width)
        if call.part is not None:
            prompts = self._of_part(call.part, prompt_width)
        elif call.declared:
            prompts = self._of_method(call)
        else:
            prompts = self._of_user(call, rows, width, prompt_width, device)
        prompts = replace(prompts, known=call.slots or self._known)
        self._latest = prompts.layout
        return Step(prompts, call.past, self._latest, width > prompt_width, call.part, call.forced)

    def whole_list(self, part: Part) -> Prompts:
        """All the prompts of `circuits.generate`, padded on the left. The user's description is of that list."""
        if self._list is not None and self._list.tokens is part.tokens:
            return self._list
        prompts, count = Prompts(part.real, part.tokens), len(part.real)
        layout = self._found(prompts) or prompts.layout
        if self.described is not None and layout.rows is None:
            lengths, described = part.real.sum(1).tolist(), self.described.real.sum(1).tolist()
            if lengths != described:
                raise ValueError(
                    f"The hook was made for prompts of {described!s:.80} tokens, but those to continue have "
                    f"{lengths!s:.80}. Give it the tokens= and attention_mask= of these prompts, or neither."
                )
            layout = Layout(count, real=self.described.real)
        self._list = replace(prompts, described=True, given=layout, known=self._known)
        return self._list

    def _of_part(self, part: Part, width: int) -> Prompts:
        """Some prompts of that list, padded on the left to `width`."""
        layout = self.whole_list(part).layout
        layout = replace(layout, rows=part.rows if layout.rows is None else layout.rows[part.rows])
        real, tokens = part.real[part.rows, -width:], part.tokens[part.rows, -width:]
        return Prompts(real, tokens, described=True, rebatched=True, given=layout)

    def _of_method(self, call: ForwardCall) -> Prompts:
        """A batch that one of our methods has made. Only their tokens can say which of the user's prompts these are."""
        assert call.mask is not None
        prompts = Prompts(call.mask if call.forced is None else call.mask & ~call.forced, call.tokens, described=True)
        return replace(prompts, rebatched=True, given=self._found(prompts) or Layout(None))

    def _of_user(self, call: ForwardCall, rows: int, width: int, prompt_width: int, device: torch.device) -> Prompts:
        """The batch of the user's own call of the model."""
        if self.described is not None and call.mask is not None:
            running = Prompts(call.mask[:, :prompt_width].expand(rows, -1), _first(call.tokens, rows, prompt_width))
            if layout := self._found(running):
                return replace(running, described=True, given=layout)
        length = prompt_width if self.described is None else self.described.real.shape[1]
        if self.described is not None and (len(self.described.real) != rows or length > width):
            raise ValueError(
                f"The hook was made for tokens of shape {tuple(self.described.real.shape)}, but the model is running "
                f"on {(rows, width)}. Pass the tokens= or attention_mask= of this batch."
            )
        mask = None if call.mask is None else call.mask[:, :length].expand(rows, -1)
        tokens = _first(call.tokens, rows, length)
        if self.described is not None:
            return self._matched(self.described, tokens, mask)
        if mask is not None:
            return Prompts(mask, tokens)
        if tokens is None:
            return Prompts(torch.ones(rows, length, dtype=torch.bool, device=device))
        padding = find_padding(tokens, self.model.tokenizer)
        # The model attends to everything here, and only padding on the right can be harmless without a mask.
        real = padding.real.flip(1).cumsum(1).flip(1) > 0
        return Prompts(real, tokens, doubt=self._doubt() if padding.could_be_eos.any() else None)

    @cached_property
    def _places(self) -> tuple[list[Tokens], dict[Tokens, int]]:
        """The described prompts, and the place of each that is there only once."""
        prompts = [] if self.described is None else self.described.sequences()
        counts = Counter(prompts)
        return prompts, {prompt: place for place, prompt in enumerate(prompts) if counts[prompt] == 1}

    def _found(self, running: Prompts) -> Layout | None:
        """Where these prompts are among the described ones, if their tokens show that."""
        if self.described is None or self.described.tokens is None or running.tokens is None:
            return None
        (prompts, places), sought = self._places, running.sequences()
        if sought == prompts:
            return Layout(len(prompts), real=self.described.real)
        if not all(prompt in places for prompt in sought):
            return None
        rows = upload([places[prompt] for prompt in sought], running.real.device)
        return Layout(len(prompts), rows, self.described.real)

    def _matched(self, described: Prompts, tokens: Int[Tensor, "batch pos"] | None, mask: Real | None) -> Prompts:
        """The described prompts, in the columns that the running `tokens` and `mask` have them in."""
        device = described.real.device
        tokens = None if tokens is None else tokens.to(device)
        real = described.real
        if mask is None:
            found = None if tokens is None else self._search(tokens, described)
            real = real if found is None else found
        else:
            mask = mask.to(device)
            if not self.has_mask and described.tokens is not None:  # the model's mask is better than our guess
                found = self._search(described.tokens, Prompts(mask, tokens))
                if found is not None:
                    described, real = replace(described, real=found, doubt=None), found
            if torch.equal(real.sum(1), mask.sum(1)):
                real = mask
            elif (real & ~mask).any():
                raise ValueError(
                    f"The hook was made for prompts of {real.sum(1).tolist()} tokens, but the model is running "
                    f"on prompts of {mask.sum(1).tolist()}. Pass the tokens= or attention_mask= of this batch."
                )
        running = replace(described, real=real, tokens=tokens, given=described.layout)
        if tokens is None and described.tokens is not None:
            running = replace(running, tokens=running.moved(described.tokens, "tensor of tokens"))
        return running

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
            "EOS, so the ids do not show where those prompts end. Pass attention_mask= to the model or to the hook. "
            "If the longest row ends in another token, giving the hook tokens= says that all of them are padding."
        )


def _first(tokens: Int[Tensor, "batch pos"] | None, rows: int, length: int) -> Int[Tensor, "batch length"] | None:
    """The first columns of a call's tokens, if it has those of this batch."""
    return tokens[:, :length] if tokens is not None and len(tokens) == rows and tokens.shape[1] >= length else None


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
