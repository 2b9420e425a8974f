"""Run a Hugging Face model without its blocks, for all that it does before and after them.

Before them it embeds the tokens and prepares each block's arguments, such as rotary tables and masks. After them it
normalises and unembeds, and may scale or cap the logits.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from interventions.core.errors import Reached
from interventions.model import interface
from interventions.model.copies import twin
from interventions.model.encoders import is_encoder, segment_ids
from interventions.model.outline import Model, anatomy_of, body_of
from interventions.model.rotary import each_row_alone, scaled_by_length
from interventions.model.state import making_tensors_on
from interventions.model.tracing import main_input
from interventions.model.twins import linear_of, twin_of
from interventions.tensors.layers import Linear

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class _Pass:
    """What one pass through the shell is given, and what it has found."""

    arguments: list[Arguments]
    stream: Tensor | None = None  # stands for the last block's output. Without it, the pass ends at that block.
    logits: Tensor | None = None  # stands for the unembedding's output. Without it, the pass ends at the unembedding.
    final: Tensor | None = None


class Shell:
    """A twin of a bridge's model. `blocks` has each block's own `forward`, which the twin itself no longer calls."""

    def __init__(self, model: Model) -> None:
        self.bridge, self.anatomy = body_of(model), anatomy_of(model)
        self.module = twin_of(model, interface.PACKED)
        self._like = next(self.module.parameters())
        self._rotary = scaled_by_length(self.module)
        self._pass = _Pass([])
        self.blocks: list[Callable[..., Any]] = []
        for layer in self.anatomy.layers:
            block = self.module.get_submodule(layer.path)
            self.blocks.append(block.forward)
            vars(block)["forward"] = partial(self._skip_block, layer.outputs)
        self._final = self.module.get_submodule(self.anatomy.final) if self.anatomy.final else None
        head = self.module.get_output_embeddings()
        self._head = twin(head)
        vars(head)["forward"] = self._skip_unembedding

    def _skip_block(self, outputs: int, /, *args: Any, **kwargs: Any) -> Any:
        now, x = self._pass, main_input(args, kwargs)
        now.arguments.append((args, kwargs))
        if len(now.arguments) == len(self.blocks):
            if now.stream is None:
                raise Reached
            x = now.stream
        return (x, *[None] * (outputs - 1)) if outputs else x

    def _skip_unembedding(self, x: Tensor) -> Tensor:
        self._pass.final = x
        if self._pass.logits is None:
            raise Reached
        return self._pass.logits

    @contextmanager
    def _running(self, now: _Pass) -> Iterator[None]:
        self._pass = now
        try:
            with suppress(Reached), making_tensors_on(self._like.device):
                yield
        finally:
            self._pass = _Pass([])

    def before(
        self, tokens: Int[Tensor, "row pos"], real: Bool[Tensor, "row pos"], columns: int = 0
    ) -> list[Arguments]:
        """Each block's arguments. The stream among them is the one that enters the first block.

        The last `columns` of the token embedding are set to zero.
        """

        def zeroed(module: nn.Module, args: Any, x: Tensor) -> Tensor:
            return torch.cat([x[..., :-columns], torch.zeros_like(x[..., -columns:])], -1)

        now = _Pass([])
        more = {"token_type_ids": segment_ids(self.bridge, tokens)} if is_encoder(self.bridge) else {}
        if not (more or any(layer.mixers for layer in self.anatomy.layers)):
            more["attention_mask"] = torch.ones_like(tokens)  # without one, transformers waits to look for packed texts
        with self._running(now), each_row_alone(self._rotary, real), ExitStack() as stack:
            if columns:
                stack.enter_context(self.module.get_input_embeddings().register_forward_hook(zeroed))
            self.module(tokens, use_cache=False, **more)
        return now.arguments

    def final(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_final"]:
        """What the unembedding is given when `x` leaves the last block."""
        if self._final is not None:
            return self._final(x)
        now = _Pass([], x.reshape(-1, 1, x.shape[-1]))
        with self._running(now):
            self.module(self._like.new_zeros(x.shape[:-1].numel(), 1, dtype=torch.long), use_cache=False)
        assert now.final is not None
        return now.final.reshape(*x.shape[:-1], -1)

    def finish(self, logits: Tensor, d_model: int) -> Tensor:
        """What the model returns when its unembedding gives these logits."""
        now = _Pass([], self._like.new_zeros(1, 1, d_model), logits.reshape(1, 1, -1))
        with self._running(now):
            logits = self.module(self._like.new_zeros(1, 1, dtype=torch.long), use_cache=False).logits.view_as(logits)
        return logits

    def unembedding(self, d_model: int) -> Linear:
        return linear_of(self._head, self.final(self._like.new_zeros(1, d_model)).shape[-1], self._like)
