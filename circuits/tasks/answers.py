"""Where the answers of some pairs are among a batch's logits, and their values there."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.tasks.encoding import Pair
from interventions.core.rows import Tokens, padded
from interventions.tensors.devices import upload

Logits = Float[Tensor, "variant read n"]
Values = Float[Tensor, "variant batch"]

# What a metric must be given: the logits of the `"answers"` alone, or all logits for the answers' `"probabilities"`;
# the `"distribution"` before each token of the answer, or before the `"next_token"` alone; or a `"site"` of the model.
Reads = Literal["answers", "probabilities", "distribution", "next_token", "site"]

_PIECE = 2**19


def forced_for(pair: Pair, reads: Reads) -> list[Tokens]:
    """The continuations that must be teacher-forced for a metric that reads this. Usually there is one, and empty."""
    if reads in ("next_token", "site"):
        return [()]
    return replace(pair, wrong_answers=()).forced if reads == "distribution" else pair.forced


def _log_total(logits: Logits) -> Float[Tensor, "variant read"]:
    """The log of the softmax's denominator. A CPU takes a few rows at a time, which then stay in its cache."""
    if not logits.is_cpu or logits.numel() <= _PIECE:
        return logits.logsumexp(-1)
    pieces = logits.flatten(0, 1).split(max(1, _PIECE // logits.shape[-1]))
    return torch.cat([piece.logsumexp(-1) for piece in pieces]).view(logits.shape[:2])


class Answers:
    """Where some pairs' answers are among their logits, for a metric that `reads` this.

    A pair takes one row of the batch for each continuation that must be teacher-forced, which is usually just the empty
    one. Logits are read at each row's last prompt token and at every forced token.
    """

    def __init__(self, pairs: Sequence[Pair], reads: Reads, reduce: str, device: torch.device) -> None:
        self.pairs, self.reduce, self.device = pairs, reduce, device
        self.rows: list[tuple[int, Tokens]] = []  # the pair, and its forced tokens
        self._read: dict[tuple[int, Tokens], int] = {}  # the read that follows a pair's prompt and a stem
        count = 0
        for index, pair in enumerate(pairs):
            for forced in forced_for(pair, reads):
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

    @cached_property
    def _along(self) -> list[tuple[int, Tokens, list[Tokens]]]:
        """For each step of the answers: its pair, the tokens before it, and the members of the set that start so."""
        found = []
        for index, pair in enumerate(self.pairs):
            stems = {answer[:length] for answer in pair.answers for length in range(len(answer))} or {()}
            for stem in sorted(stem for stem in stems if (index, stem) in self._read):
                members = [each for each in pair.answers if each[: len(stem)] == stem and each != stem]
                found.append((index, stem, members))
        return found

    @cached_property
    def _step_reads(self) -> Int[Tensor, " step"]:
        return upload([self._read[index, stem] for index, stem, _ in self._along], self.device)

    @cached_property
    def _shares(self) -> Float[Tensor, "step batch"]:
        """Each member of a set counts equally, so a step counts by the share of the members that go through it."""
        shares = np.zeros((len(self._along), len(self.pairs)))
        for step, (index, _, members) in enumerate(self._along):
            shares[step, index] = len(members) / len(self.pairs[index].answers) if members else 1
        return upload(shares, self.device, torch.float64 if self.device.type == "cpu" else torch.float32)

    def at_steps(self, logits: Float[Tensor, "... read n"]) -> Float[Tensor, "... step n"]:
        """The logits that predict each token of each answer."""
        return logits[..., self._step_reads, :] if self._forcing else logits

    def summed(self, values: Float[Tensor, "variant step"]) -> Values:
        """The sum over each answer's tokens."""
        if not self._forcing:
            return values
        shares = self._shares.to(values.dtype)
        return torch.where(shares > 0, values[..., None] * shares, 0).sum(1)  # a NaN stays with its own pair

    def per_token(self, values: Values) -> Values:
        return values / self._shares.sum(0).to(values.dtype) if self._forcing else values

    def by_step(self) -> tuple[list[int], "Answers"]:
        """Each step as a pair of its own, whose answers are the tokens that may come next. Also the pair of each."""
        steps = [
            replace(self.pairs[index], answers=tuple(dict.fromkeys((member[len(stem)],) for member in members)))
            for index, stem, members in self._along
        ]
        return [index for index, *_ in self._along], Answers(steps, "next_token", self.reduce, self.device)

    def values(self, logits: Float[Tensor, "variant read n"], normalise: bool) -> Float[Tensor, "side variant batch"]:
        """The value of the answers and of the wrong answers: log-probabilities if `normalise`."""
        return self.above(logits, _log_total(logits) if normalise or self._forcing else None)

    def above(self, logits: Logits, level: Float[Tensor, "variant read"] | None) -> Float[Tensor, "side variant batch"]:
        """The same values, with each logit measured from the `level` of its read."""
        read, column, real = self._steps
        steps = logits[:, read, column]
        if level is not None:
            steps = steps - level[:, read]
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
                    f"pair {pair.index}: one of its {side} has several tokens, so batch.{side} has no single id for "
                    "it. Use answers of one token, or a built-in metric."
                )
        width = max(map(len, sets))
        ids = [[answer[0] for answer in answers + answers[:1] * (width - len(answers))] for answers in sets]
        real = [[member < len(answers) for member in range(width)] for answers in sets]
        return upload(ids, self.device), upload(real, self.device)
