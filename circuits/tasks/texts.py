"""Whole texts as a model's tokens: framed for an encoder, or as the passages that a causal model is scored on."""

import hashlib
import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from circuits.tasks.tokenizing import Tokenizer
from interventions.core.errors import UnsupportedModel, check_count
from interventions.core.rows import Tokens, padded
from interventions.engines.likelihood import Passage
from interventions.model import Model, name_of, shape_of
from interventions.model.anatomy.outline import bos_id
from interventions.tensors.layers import widen

Text = str | tuple[str, str]


def is_a_list(texts: object) -> bool:
    """Whether going through it gives its items in an order. A table would give the names of its columns."""
    return isinstance(texts, Iterable) and not isinstance(texts, Mapping | set) and not hasattr(texts, "columns")


def checked_texts(texts: Iterable[Text] | str, first: int = 0) -> list[Text]:
    """The texts as a list. One that is empty is named by its number, which counts from `first`."""
    if not is_a_list(texts):
        raise TypeError(f"Expected a list of texts, or of pairs of texts, not a {type(texts).__name__}.")
    found: list[Any] = [texts] if isinstance(texts, str) else [tuple(t) if isinstance(t, list) else t for t in texts]
    if not found:
        raise ValueError("There are no texts. Give at least one.")
    for index, text in enumerate(found, first):
        parts = text if isinstance(text, tuple) and len(text) == 2 else [text]
        if not all(isinstance(part, str) and part.strip() for part in parts):
            raise ValueError(
                f"text {index} is {text!r:.80}. Give a text or a pair of texts, not empty, or leave it out."
            )
    return found


def shortened(value: object, most: int = 200) -> str:
    """A prompt to show as an example. Its end matters most, so more of that is kept."""
    text = " | ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    return text if len(text) <= most else f"{text[: most // 3]} ... {text[-2 * most // 3 :]}"


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def framed(tokenizer: Any, texts: Sequence[Text], limit: int) -> tuple[list[Tokens], list[int]]:
    """An encoder's tokens, in its own frame, and which texts were cut to `limit`, from their longer part."""
    check_count("max_length", limit)
    if limit <= tokenizer.num_special_tokens_to_add(pair=True) + 1:
        raise ValueError(f"max_length={limit} leaves no room for text beside the special tokens. Raise it.")
    rows = [tuple(row) for row in tokenizer(list(texts), verbose=False)["input_ids"]]
    long = [index for index, row in enumerate(rows) if len(row) > limit]
    if long:
        cut = tokenizer([texts[index] for index in long], truncation="longest_first", max_length=limit)["input_ids"]
        tokenizer("")  # a call without truncation turns it off again in the tokenizer's own state
        for index, row in zip(long, cut, strict=True):
            rows[index] = tuple(row)
    return rows, long


def report_cuts(long: Sequence[int], total: int, limit: int, truncate: bool = True) -> None:
    if long and not truncate:
        raise ValueError(
            f"text {long[0]} ({len(long):,} in all) exceeds {limit} tokens. Pass truncate=True to cut them."
        )
    if long:
        warnings.warn(f"{len(long):,} of {total:,} texts were cut to {limit} tokens.", stacklevel=3)


def starts_with_bos(model: Model, wanted: bool) -> bool:
    """Whether texts get a BOS. A tokenizer that has none gets none, and the user is told what that means."""
    if wanted and model.tokenizer is not None and bos_id(model.tokenizer) is None:
        warnings.warn(
            f"The tokenizer of {name_of(model)} has no BOS token, so the first token of each text is not scored.",
            stacklevel=1,
        )
        return False
    return wanted


def tokenized(model: Model, texts: Iterable[str] | str, bos: bool, names: Sequence[str] = ()) -> list[Tokens]:
    """Each text's tokens, after exactly one BOS or none. `names` are what errors call the texts."""
    if not shape_of(model).causal:
        raise UnsupportedModel(f"{name_of(model)} is an encoder, so a text has no probability. Use a causal model.")
    found = checked_texts(texts)
    if not all(isinstance(text, str) for text in found):
        raise ValueError("A causal model takes single texts, not pairs. Join each pair into one text.")
    bos = starts_with_bos(model, bos)
    rows = [tokens for tokens, _ in Tokenizer(model).prompts(found, bos, False)]  # type: ignore[arg-type]
    for index, tokens in enumerate(rows):
        if len(tokens) < 2:
            raise ValueError(
                f"{names[index] if names else f'text {index}'} is one token, so nothing in it is predicted. "
                "Give a longer text, leave it out, or start with a BOS if the tokenizer has one."
            )
    return rows


def checked_window(model: Model, window: int | None, name: str = "window") -> int:
    """By default the model's context, up to 2,048 tokens."""
    context = shape_of(model).n_ctx
    window = min(context, 2048) if window is None else window
    check_count(name, window, context)
    if window < 2:
        raise ValueError(f"{name} must be at least 2 tokens, so that one is predicted.")
    return int(window)


def windows(tokens: Tokens, bos: bool, window: int, stride: int) -> list[Passage]:
    """Passages of at most `window` tokens that together score each token but the first once.

    Each after the first scores `stride` more, with as many earlier tokens as fit, and the BOS if there is one.

    >>> windows((1, 2, 3, 4, 5, 6), False, 4, 2)
    [Passage(tokens=(1, 2, 3, 4), first=1), Passage(tokens=(3, 4, 5, 6), first=2)]
    """
    passages, done = [Passage(tokens[:window])], window
    while done < len(tokens):
        end = min(done + min(stride, window - 1), len(tokens))
        passages.append(Passage(tokens[:bos] + tokens[end - window + bos : end], window - (end - done)))
        done = end
    return passages


def teacher_forced(
    passages: Sequence[Passage], device: torch.device
) -> tuple[Int[Tensor, "batch pos"], Int[Tensor, "batch pos"]]:
    """Inputs, padded on the right where causal attention hides it, and the next tokens, or -1 where not scored."""
    inputs = padded([tokens[:-1] for tokens, _ in passages], device)
    width = inputs.shape[1] + 1
    return inputs, inputs.new_tensor(
        [[-1] * (first - 1) + [*row[first:]] + [-1] * (width - len(row)) for row, first in passages]
    )


def summed_loss(logits: Float[Tensor, "batch pos vocab"], targets: Int[Tensor, "batch pos"]) -> Float[Tensor, ""]:
    return F.cross_entropy(
        widen(logits).flatten(0, 1), targets.flatten().to(logits.device), ignore_index=-1, reduction="sum"
    )
