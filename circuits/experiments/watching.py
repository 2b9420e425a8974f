"""Texts in batches of like length, and a run of the blocks alone, for hooks that watch them."""

from collections.abc import Iterator, Sequence

import torch

from circuits.tasks.texts import Text, framed, report_cuts
from circuits.tasks.tokenizing import Tokenizer, check_framing
from interventions.adapter import Hook, Model, Runner, hook_name, shape_of
from interventions.errors import check_count
from interventions.rows import Rows, Tokens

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
    sequences: Sequence[Tokens], rows: int | None, device: torch.device, differentiated: bool = False
) -> Iterator[list[Tokens]]:
    """Texts of like length together, the longest first, so that a lack of memory shows at once."""
    ordered, start = sorted(sequences, key=lambda row: (-len(row), row)), 0
    while start < len(ordered):
        size = rows or max(1, (_TOKENS[differentiated] if device.type == "cpu" else 8192) // len(ordered[start]))
        yield ordered[start : start + size]
        start += size


def run_blocks(runner: Runner, rows: Rows, fwd_hooks: list[Hook]) -> None:
    shape = shape_of(runner.model)
    runner(rows.tokens, rows.real, fwd_hooks, until=hook_name(shape.final, shape))
