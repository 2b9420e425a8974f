"""Texts in batches of like length, and a run of the blocks alone, for hooks that watch them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import torch

from circuits.tasks.texts import Text, framed, report_cuts
from circuits.tasks.tokenizing import Tokenizer, check_framing
from interventions.adapter import Hook, Model, Runner, hook_name, shape_of
from interventions.engines.likelihood import Passage
from interventions.errors import check_count
from interventions.rows import Rows, Tokens

T = TypeVar("T", Tokens, Passage)

_TOKENS = 1024, 400  # in a batch on a CPU, without and with a backward pass


def encoded(
    model: Model, texts: Sequence[Text], max_length: int | None, truncate: bool, bos: bool
) -> tuple[list[Tokens], int, int]:
    """The tokens, how many texts were cut, and to what length."""
    shape = shape_of(model)
    limit = shape.n_ctx if max_length is None else max_length
    check_count("max_length", limit, shape.n_ctx)
    if shape.causal:
        joined = [text if isinstance(text, str) else " ".join(text) for text in texts]
        whole = [tokens for tokens, _ in Tokenizer(model).prompts(joined, bos, False)]
        sequences, long = [row[:limit] for row in whole], [i for i, row in enumerate(whole) if len(row) > limit]
    else:
        check_framing(model)
        sequences, long = framed(model.tokenizer, texts, limit)
    report_cuts(long, len(texts), limit, truncate)
    return sequences, len(long), int(limit)


def batches(
    texts: Iterable[T], rows: int | None, device: torch.device, differentiated: bool = False
) -> Iterator[list[T]]:
    """Texts of like length together, the longest first, so that a lack of memory shows at once."""

    def length(text: T) -> int:
        return len(text.tokens if isinstance(text, Passage) else text)

    ordered, start = sorted(texts, key=lambda text: (-length(text), text)), 0
    while start < len(ordered):
        size = rows or max(1, (_TOKENS[differentiated] if device.type == "cpu" else 8192) // length(ordered[start]))
        yield ordered[start : start + size]
        start += size


def run_blocks(runner: Runner, rows: Rows, fwd_hooks: list[Hook]) -> None:
    shape = shape_of(runner.model)
    runner(rows.tokens, rows.real, fwd_hooks, until=hook_name(shape.final, shape))
