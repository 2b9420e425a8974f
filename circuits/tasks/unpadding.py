"""Prompts that are given as token ids, without their padding."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from interventions.core.positions import find_padding
from interventions.core.rows import Tokens

_EXACTLY = "give each prompt's ids without padding, or give the prompts as text."


class Unpadded(NamedTuple):
    """The positions of a prompt's real tokens, and the reason if the ids leave them in doubt."""

    kept: range
    doubt: str | None


class IdBatch(NamedTuple):
    """Rows of ids of one length, which may be padded. In an array, even a single final padding token may be padding."""

    rows: list[Tokens]
    is_array: bool


def id_batches(*columns: tuple[object, Sequence[Any]]) -> list[IdBatch]:
    """The columns whose ids have one length. Each column comes as the user gave it, and as a list of prompts."""
    batches = []
    for given, prompts in columns:
        rows = [tuple(prompt) for prompt in prompts if not isinstance(prompt, str)]
        if len({len(row) for row in rows}) == 1:
            batches.append(IdBatch(rows, getattr(given, "ndim", None) == 2))
    return batches


def unpadded(prompts: Sequence[str | list[int]], tokenizer: Any, batches: Sequence[IdBatch]) -> dict[int, Unpadded]:
    """An entry for each prompt that is ids, by its index. Ids that come from none of `batches` are read one by one."""
    rows = {index: tuple(prompt) for index, prompt in enumerate(prompts) if not isinstance(prompt, str)}
    if tokenizer is None or not rows:
        return {}
    distinct = set(rows.values())
    origins = [batch for batch in batches if distinct <= set(batch.rows)]
    known: dict[Tokens, Unpadded] = {}
    for batch in origins[:1] or [IdBatch([row], False) for row in distinct]:
        padding = find_padding(torch.tensor(batch.rows, device="cpu"), tokenizer)
        starts = padding.real.long().argmax(1).tolist()
        lengths = padding.real.sum(1).tolist()
        # A row without padding shows what the prompts' ends are like. If there is none, only a rule decides.
        guessed = ((padding.could_be_eos | padding.could_be_bos) & ~padding.real.all(1).any()).tolist()
        for row, start, length, is_guess in zip(batch.rows, starts, lengths, guessed, strict=True):
            doubt = _doubt(row[start : start + length], is_guess, tokenizer, batch.is_array)
            known[row] = Unpadded(range(start, start + length), doubt)
    return {index: known[row] for index, row in rows.items()}


def _doubt(real: Tokens, is_guess: bool, tokenizer: Any, from_array: bool) -> str | None:
    pad = tokenizer.pad_token_id
    if is_guess:
        return (
            f"its ids start or end with {tokenizer.pad_token} ({pad}), which would be left out as padding, though this "
            f"tokenizer also starts or ends texts with that token. To be sure of what is kept, {_EXACTLY}"
        )
    if from_array and len(real) > 1 and real[-1] == pad:
        return (
            f"its ids end with one {tokenizer.pad_token} ({pad}), which would be kept as a real EOS. If it is padding, "
            f"{_EXACTLY}"
        )
    for first, second in (real[:2], real[-2:]) if len(real) > 2 else ():
        if first == second and first in (0, tokenizer.eos_token_id):  # what people often pad with
            return (
                f"its ids start or end with a run of {first}, which would be kept because this tokenizer's padding "
                f"token is {pad}. If the run is padding, {_EXACTLY}"
            )
    return None
