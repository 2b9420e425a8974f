"""Run a model one new token at a time, in a batch that gives each prompt what it would get alone.

A key-value cache and padding on the left make that fast, but not every model takes them: padding can reach a recurrent
layer's state, and TransformerLens's version of a family may mishandle either. So both are tried on a probe, against
plain runs. A model that fails runs in batches of equal length, or without the cache.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from threading import get_ident
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from interventions.core.rows import Tokens
from interventions.model.anatomy.encoders import is_bridge
from interventions.model.anatomy.outline import Hook, Model, Verdicts, arbitrary_tokens, shape_of
from interventions.model.anatomy.state import without_user_hooks
from interventions.model.loading.verifying import agree
from interventions.model.loading.wrapping import FAILURES
from interventions.model.running.forward_calls import ForwardCall, Part
from interventions.model.running.runner import Runner
from interventions.tensors.devices import full_precision, upload
from interventions.tensors.memory import ran_out

_PROBE_LENGTH = 9
_WINDOWS = "sliding_window", "window_size", "attention_chunk_size"


class Mode(NamedTuple):
    """Whether generation keeps a key-value cache, and whether prompts of different lengths can share a batch."""

    cached: bool
    padded: bool


_PLAIN = Mode(cached=False, padded=False)
_modes: Verdicts[dict[int, Mode]] = Verdicts()  # by the length that was probed


class Decoding:
    """A batch of prompts that is being continued. Each call of `logits` is followed by one of `append`."""

    def __init__(
        self,
        runner: Runner,
        tokens: Int[Tensor, "batch pos"],
        real: Bool[Tensor, "batch pos"],
        cached: bool,
        part: Part | None = None,
    ) -> None:
        self.runner, self.tokens, self.real, self.part = runner, tokens, real, part
        self._prompt_width = tokens.shape[1]
        # A recurrent layer that keeps a cache may take a lone token for the next one of its previous batch.
        self._first_cached = max(2, self._prompt_width)
        self._caching = _empty_cache(runner.model, len(tokens)) if cached else None

    def logits(self, hooks: Sequence[Hook] = ()) -> Float[Tensor, "batch vocab"]:
        """The logits of each row's next token."""
        model, width = self.runner.model, self.tokens.shape[1]
        caching = self._caching if width >= self._first_cached else None
        past = width - 1 if caching and width > self._first_cached else 0
        call = ForwardCall(self.tokens[:, past:], self.real[:, past:], past, self._prompt_width, self.part)
        # Hugging Face wants the mask of the cached tokens too. A HookedTransformer keeps that in its cache.
        mask = self.real if is_bridge(model) else self.real[:, past:]
        with model.unembed.register_forward_pre_hook(partial(_last_token, get_ident())):
            return self.runner(self.tokens[:, past:], mask, hooks, call=call, caching=caching)[:, -1]

    def append(self, tokens: Int[Tensor, " batch"], running: Sequence[bool] = ()) -> None:
        """Add a token to each row. Rows that are not `running` go on too, so that hooks see the same batch."""
        self.tokens = torch.cat([self.tokens, tokens[:, None]], 1)
        self.real = torch.cat([self.real, torch.ones_like(self.real[:, :1])], 1)
        if self.part is not None:
            self.part = replace(self.part, step=self.part.step + 1, running=upload(running, self.tokens.device))


def _is_recurrent(model: Model) -> bool:
    """Hugging Face's own flag also covers models whose layers we could not make out."""
    return shape_of(model).hybrid or (is_bridge(model) and getattr(model.original_model, "_is_stateful", False))


def _last_token(thread: int, module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The logits of a whole prompt would take more time and memory than the rest of a small model."""
    return tuple(x[:, -1:] for x in inputs) if get_ident() == thread else inputs


def _empty_cache(model: Model, rows: int) -> dict[str, Any]:
    """The keywords that give the model's forward pass a new key-value cache, which it then fills."""
    if is_bridge(model):
        from transformers import DynamicCache

        return {"past_key_values": DynamicCache(config=model.original_model.config), "use_cache": True}
    from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache

    return {"past_kv_cache": TransformerLensKeyValueCache.init_cache(model.cfg, model.cfg.device, rows)}


def left_padded(
    prompts: Sequence[Tokens], device: torch.device
) -> tuple[Int[Tensor, "prompt pos"], Bool[Tensor, "prompt pos"]]:
    """The prompts, each led by copies of its first token, and which entries are real."""
    width = max(map(len, prompts))
    tokens = [prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts]
    real = [[False] * (width - len(prompt)) + [True] * len(prompt) for prompt in prompts]
    return upload(tokens, device), upload(real, device)


def mode_of(runner: Runner, longest: int) -> Mode:
    """The fastest way that is right for this model, for texts of at most `longest` tokens."""
    model, shape = runner.model, shape_of(runner.model)
    config = _config(model)
    if shape.by_length and longest > _unscaled_length(config):
        return _PLAIN  # from there on, a new token changes the rotation of all the earlier ones

    # A window of attention shows a fault only on a text that is longer than the window.
    windows = [size for name in _WINDOWS if isinstance(size := getattr(config, name, None), int) and size < longest]
    length = min(max([_PROBE_LENGTH, *(size + 4 for size in windows)]), shape.n_ctx)
    if shape.by_length:
        length = min(length, _unscaled_length(config))
    known = _modes.get(model, dict)
    if length not in known:
        # What leaks from padding into a recurrent state can be too faint for a probe to see.
        candidates = [Mode(True, False)] if _is_recurrent(model) else [Mode(True, True), Mode(True, False)]
        with without_user_hooks(model):
            known[length] = next((mode for mode in candidates if _is_right(runner, mode, length)), _PLAIN)
    return known[length]


def _config(model: Model) -> Any:
    config = model.original_model.config if is_bridge(model) and hasattr(model.original_model, "config") else model.cfg
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def _unscaled_length(config: Any) -> int:
    """The length up to which a rotary embedding that depends on length stays as it is."""
    rope = getattr(config, "rope_parameters", None) or {}
    lengths = [config.max_position_embeddings, getattr(config, "original_max_position_embeddings", None)]
    for settings in rope, *rope.values():  # there may be settings for each type of layer
        if isinstance(settings, dict):
            lengths.append(settings.get("original_max_position_embeddings"))
    return int(min(filter(None, lengths)))


@torch.no_grad()
@full_precision()
def _is_right(runner: Runner, mode: Mode, length: int) -> bool:
    """Whether two texts, whose last two tokens are added one by one, get the logits that each has in a plain run."""
    model, device = runner.model, next(runner.model.parameters()).device
    if length < 6:
        return False
    first = arbitrary_tokens(length, model.cfg.d_vocab)
    texts = [first, first[::-1][3 * mode.padded :]]
    expected = torch.cat([Decoding(runner, *left_padded([text], device), cached=False).logits() for text in texts])
    tokens, real = left_padded(texts, device)
    try:
        decoding = Decoding(runner, tokens[:, :-2], real[:, :-2], mode.cached)
        for token in tokens[:, -2:].T:
            decoding.logits()
            decoding.append(token)
        return all(agree(ours, theirs, model) for ours, theirs in zip(decoding.logits(), expected, strict=True))
    except FAILURES as error:
        if ran_out(error):
            raise
        return False


def end_tokens(model: Model) -> set[int]:
    """The tokens that end a text, by the tokenizer and by the settings that the model was saved with."""
    settings = getattr(model.original_model, "generation_config", None) if is_bridge(model) else None
    found = set()
    for owner in model.tokenizer, settings:
        ids = getattr(owner, "eos_token_id", None)
        found |= set(ids) if isinstance(ids, list | tuple) else {ids}
    return {int(token) for token in found if token is not None}
