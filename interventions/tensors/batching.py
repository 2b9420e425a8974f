"""Cut a list of pairs, texts or variants into batches."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def batched(
    items: Iterable[T],
    size: float | None = None,
    *,
    cost: Callable[[T, T | None], float] = lambda item, previous: 0,
    max_cost: float = math.inf,
    length: Callable[[T], int] = lambda item: 0,
    max_tokens: float = math.inf,
) -> Iterator[list[T]]:
    """Put neighbouring items into one batch until it would pass a limit. An item that is too large goes alone.

    Args:
        size: The most items in a batch.
        cost: What an item adds to its batch, given the item before it there. A batch costs at most `max_cost`.
        length: An item's number of tokens. Padded to its longest item, a batch has at most `max_tokens`.
    """
    batch: list[T] = []
    spent, longest = 0.0, 0
    for item in items:
        spent += cost(item, batch[-1] if batch else None)
        longest = max(longest, length(item))
        if batch and (len(batch) == size or spent > max_cost or (len(batch) + 1) * longest > max_tokens):
            yield batch
            batch, spent, longest = [], cost(item, None), length(item)
        batch.append(item)
    if batch:
        yield batch
