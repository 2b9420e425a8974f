"""Where a batch's answers are among its logits.

A pair takes one row of the batch for each continuation that must be teacher-forced, which is usually just
the empty one. Logits are read at each row's last prompt token and at every forced token.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.tasks.encoding import Pair
from interventions.core.rows import Tokens, padded
from interventions.tensors.devices import upload


class Answers:
    """The rows and reads of some pairs, for a metric that `reads` as `Metric` describes."""

    def __init__(self, pairs: Sequence[Pair], reads: str, reduce: str, device: torch.device) -> None:
        self.pairs, self.reduce, self.device = pairs, reduce, device
        self.rows: list[tuple[int, Tokens]] = []  # the pair, and its forced tokens
        self._read: dict[tuple[int, Tokens], int] = {}  # the read that follows a pair's prompt and a stem
        count = 0
        for index, pair in enumerate(pairs):
            for forced in [()] if reads == "next_token" else pair.forced:
                self.rows.append((index, forced))
                for length in range(len(forced) + 1):
                    self._read.setdefault((index, forced[:length]), count + length)
                count += len(forced) + 1
        self._forcing = count > len(pairs)
        self._narrow = reads == "answers" and not self._forcing

    @cached_property
    def ids(self) -> Int[Tensor, "read n"] | None:
        """The tokens to unembed at each read, or None for all."""
        if not self._narrow:
            return None
        return padded([[answer[0] for answer in p.answers + p.wrong_answers] for p in self.pairs], self.device)

    def next_token(self, logits: Float[Tensor, "... read n"]) -> Float[Tensor, "... batch n"]:
        return logits[..., self._first_reads, :] if self._forcing else logits

    @cached_property
    def _first_reads(self) -> Int[Tensor, " batch"]:
        return upload([self._read[index, ()] for index in range(len(self.pairs))], self.device)

    def values(self, logits: Float[Tensor, "variant read n"], normalise: bool) -> Float[Tensor, "side variant batch"]:
        """The value of the answers and of the wrong answers: log-probabilities if `normalise`."""
        read, column, real = self._steps
        steps = logits[:, read, column]
        if normalise or self._forcing:
            steps = steps - logits.logsumexp(-1)[:, read]
        members = (steps * real).sum(-1).masked_fill(~real[..., 0], -torch.inf)
        return (members.amax(-1) if self.reduce == "max" else members.logsumexp(-1)).transpose(0, 1)

    def ranks(self, logits: Float[Tensor, "read vocab"]) -> Int[Tensor, " batch"]:
        """Each answer's rank, from 1: the worst of its tokens' ranks, and in a set, that of the best member."""
        reads, columns, real = (table[0] for table in self._steps)
        own = logits[reads, columns].masked_fill(~real, torch.inf)  # no token is ahead of a step that does not exist
        if not self._forcing:  # all members are then read from the same logits, so the highest is the best
            best = own.masked_fill(~real, -torch.inf).amax(1)
            return 1 + (logits > best).sum(-1)
        members = zip(reads.unbind(1), own.unbind(1), strict=True)
        ahead = torch.stack([(logits[read] > values[..., None]).sum(-1).amax(-1) for read, values in members], 1)
        return 1 + ahead.masked_fill(~real[..., 0], logits.shape[-1]).amin(1)

    @cached_property
    def _steps(self) -> tuple[Tensor, Tensor, Bool[Tensor, "side batch member step"]]:
        """The read and the column of every token of every answer, and which entries are real."""
        entries = [
            (side, index, member, step, self._read[index, answer[:step]], offset + member if self._narrow else token)
            for index, pair in enumerate(self.pairs)
            for side, (answers, offset) in enumerate([(pair.answers, 0), (pair.wrong_answers, len(pair.answers))])
            for member, answer in enumerate(answers)
            for step, token in enumerate(answer)
        ]
        *place, read, column = np.array(entries).T
        table = np.zeros((3, *(axis.max() + 1 for axis in place)), dtype=np.int64)
        table[:, *place] = read, column, np.ones_like(read)
        reads, columns, real = upload(table, self.device)
        return reads, columns, real.bool()

    def single_tokens(self, side: str) -> tuple[Int[Tensor, "batch n"], Bool[Tensor, "batch n"]]:
        """The ids of the `"answers"` or `"wrong_answers"`, and which are real, for a metric of the user's."""
        sets = [getattr(pair, side) for pair in self.pairs]
        if not all(sets):
            raise ValueError(f"The metric reads batch.{side}, but the task has no {side}. Give it some.")
        for pair, answers in zip(self.pairs, sets, strict=True):
            if any(len(answer) > 1 for answer in answers):
                raise ValueError(
                    f"pair {pair.index}: one of its {side} has several tokens, and a metric of yours sees only "
                    "the next token. Use one-token answers, or a built-in metric."
                )
        width = max(map(len, sets))
        ids = [[answer[0] for answer in answers + answers[:1] * (width - len(answers))] for answers in sets]
        real = [[member < len(answers) for member in range(width)] for answers in sets]
        return upload(ids, self.device), upload(real, self.device)
