"""Put several texts end to end in one row, so that fine-tuning spends next to nothing on padding.

Each text's positions start again at 0. From that, most Hugging Face models make a mask that keeps the texts apart. A
probe finds out whether this one does. If not, as with recurrent layers, each text gets a row of its own.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.runs.texts import batch_tokens, step_parts
from circuits.tasks.texts import teacher_forced
from interventions.engines.likelihood import Passage
from interventions.model.anatomy.outline import scaled_by_length
from interventions.tensors.devices import full_precision, upload
from interventions.tensors.layers import matches
from interventions.tensors.memory import Budget, batched, ran_out

Row = list[Passage]
_WIDTH = 512  # in wider rows, attention between different texts, which is masked out, would cost more than padding
_SHARE = 0.75  # of a padded batch's tokens, since attention across a whole row takes memory too


class Packer:
    """Runs a Hugging Face causal model, whose context is at least `window`, on the passages of a training step."""

    def __init__(self, module: Any, window: int, budget: Budget) -> None:
        self.module, self.window, self.budget = module, window, budget
        self.packs = not scaled_by_length(module) and self._keeps_texts_apart()

    def parts(self, passages: Sequence[Passage]) -> Iterator[list[Row]]:
        """Batches of rows, each of which gets a backward pass. They halve whenever the budget does."""
        if not self.packs:
            return ([[passage] for passage in part] for part in step_parts(passages, self.budget))
        most = int(_SHARE * batch_tokens(self.budget.device, backward=True))
        tokens = self.budget.scaled(min(_length(passages), most))
        return batched(packed(passages, min(tokens, _WIDTH, self.window)), length=_length, max_tokens=tokens)

    def run(self, rows: Sequence[Row]) -> tuple[Float[Tensor, "row pos vocab"], Int[Tensor, "row pos"]]:
        """The logits, and the next tokens, which are -1 where nothing is scored."""
        if all(len(row) == 1 for row in rows):
            inputs, targets = teacher_forced([row[0] for row in rows], self.module.device)
            return self.module(inputs, attention_mask=torch.ones_like(inputs), use_cache=False).logits, targets
        inputs, positions, targets = upload(_laid_out(rows), self.module.device)
        return self.module(inputs, position_ids=positions, use_cache=False).logits, targets

    @torch.no_grad()
    @full_precision()
    def _keeps_texts_apart(self) -> bool:
        """Whether a text has the same logits after another as alone."""
        vocabulary = self.module.get_input_embeddings().weight.shape[0]
        tokens = [(7 + 101 * index) % vocabulary for index in range(10)]
        first, second = Passage(tuple(tokens[:6])), Passage(tuple(tokens[6:]))
        self.module.eval()
        try:
            alone, together = (self.run([row])[0][0, -second.scored :] for row in ([second], [first, second]))
        except (RuntimeError, TypeError, ValueError, IndexError) as error:  # it takes no positions, or not these
            if ran_out(error):
                raise
            return False
        return matches(together - together.mean(-1, keepdim=True), alone - alone.mean(-1, keepdim=True))


def packed(passages: Sequence[Passage], width: int) -> list[Row]:
    """From the longest down, each passage goes into the first row that has room. A longer one gets a row to itself."""
    rows: list[Row] = []
    room: list[int] = []
    for passage in sorted(passages, key=lambda passage: (-len(passage.tokens), passage)):
        length = _length([passage])
        index = next((index for index, free in enumerate(room) if length <= free), len(rows))
        if index == len(rows):
            rows.append([])
            room.append(width)
        rows[index].append(passage)
        room[index] -= length
    return sorted(rows, key=_length, reverse=True)


def _length(row: Sequence[Passage]) -> int:
    """A passage's last token is only predicted, and is no input."""
    return sum(len(passage.tokens) - 1 for passage in row)


def _laid_out(rows: Sequence[Row]) -> Int[np.ndarray, "3 row pos"]:
    """The inputs, their positions and their targets. Each entry of padding is a text of its own."""
    table = np.zeros((3, len(rows), max(map(_length, rows))), dtype=np.int64)
    table[2] = -1
    for index, row in enumerate(rows):
        start = 0
        for tokens, first in row:
            stop = start + len(tokens) - 1
            table[0, index, start:stop] = tokens[:-1]
            table[1, index, start:stop] = np.arange(stop - start)
            table[2, index, start + first - 1 : stop] = tokens[first:]
            start = stop
    return table
