"""Texts and pairs of texts, as a model's tokens."""

import hashlib
import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from interventions.core.errors import check_count
from interventions.core.rows import Tokens

Text = str | tuple[str, str]


def checked_texts(texts: Iterable[Text] | str) -> list[Text]:
    """The texts as a list. One that is empty is named."""
    if not isinstance(texts, Iterable) or isinstance(texts, Mapping | set) or hasattr(texts, "columns"):
        raise TypeError(f"Expected a list of texts, or of pairs of texts, not a {type(texts).__name__}.")
    found: list[Any] = [texts] if isinstance(texts, str) else [tuple(t) if isinstance(t, list) else t for t in texts]
    if not found:
        raise ValueError("There are no texts. Give at least one.")
    for index, text in enumerate(found):
        parts = text if isinstance(text, tuple) and len(text) == 2 else [text]
        if not all(isinstance(part, str) and part.strip() for part in parts):
            raise ValueError(
                f"text {index} is {text!r:.80}. Give a text or a pair of texts, not empty, or leave it out."
            )
    return found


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
