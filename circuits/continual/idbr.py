"""IDBR (Huang et al. 2021, arXiv 2104.05489): hold a text's general and specific parts still.

    loss = class + order + task + c (0.5 MSE(general, before) + 0.3 MSE(specific, before))

The general part must tell whether a text's two halves were swapped, and the specific part which task it is from.
`before` is each part's value when the task began. c is 0 on the first task, then 0.5, and 5 in steps with stored texts,
which alone have the task's loss. After each task, the texts nearest to the centres of k-means are stored.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from sklearn.cluster import KMeans
from torch import Tensor, nn

from circuits.continual.comparators import Batch, Comparator, Training, drawn, shuffled
from circuits.continual.learner import first_tokens, own_class_loss
from circuits.continual.sequences import Split
from interventions.core.rows import Tokens
from interventions.model import context_of

_WIDTH, _REPLAY_EVERY = 128, 10
_GENERAL, _SPECIFIC = 0.5, 0.3
_HOLD, _HOLD_IN_REPLAY = 0.5, 5.0
_TASK_RATE = 5e-4 / 3e-5  # under Adam, scaling a layer's output by this is the same as scaling its rate


class _Head(nn.Module):
    def __init__(self, d_model: int, labels: int) -> None:
        super().__init__()
        self.parts, self.classes = nn.Linear(d_model, 2 * _WIDTH), nn.Linear(2 * _WIDTH, labels)

    def split(self, first: Float[Tensor, "batch d_model"]) -> Float[Tensor, "batch 2*width"]:
        """The general part, and then the specific one."""
        return self.parts(first).tanh()

    def forward(
        self, hidden: Float[Tensor, "batch pos d"], tokens: Tensor, real: Tensor
    ) -> Float[Tensor, "batch label"]:
        return self.classes(self.split(hidden[:, 0]))


class Idbr(Comparator):
    """`kept` marks the stored texts of each turn's task."""

    head: _Head  # type: ignore[assignment]
    kept: Tensor
    replays = True

    def build(self, tasks: Sequence[Split]) -> None:
        self.head = _Head(self.width, len(self.labels))
        self.order, self.task = nn.Linear(_WIDTH, 2), nn.Linear(_WIDTH, len(tasks))
        for parameter in self.task.parameters():
            parameter.data /= _TASK_RATE
        self.register_buffer("kept", torch.zeros(len(tasks), max(len(task.train) for task in tasks), dtype=torch.bool))

    @property
    def stored(self) -> int:
        return int(self.kept.sum())

    def learn(self, training: Training) -> None:
        recipe, rng = self.settings.idbr, np.random.default_rng([*training.seed, 2])
        memory = [
            [task[i] for i in kept.nonzero()[:, 0]] for task, kept in zip(self.seen[:-1], self.kept.cpu(), strict=False)
        ]
        plan, replayed = list[Batch](), set[int]()
        for done, batch in enumerate(self.epochs(recipe, rng), 1):
            if memory and self.replays and done % _REPLAY_EVERY == 0:
                pooled = [*batch, *chain(*(drawn(task, recipe.batch_size, rng) for task in memory))]
                batches = shuffled(pooled, recipe.batch_size, rng)
                replayed.update(range(len(plan), len(plan) + len(batches)))
                plan += batches
            else:
                plan.append(batch)
        before = self.parts_now([*self.seen[-1], *chain(*memory)]) if len(self.seen) > 1 else {}
        self.requires_grad_()
        self.follow(plan, lambda step, batch, rng: self._loss(batch, before, step in replayed, rng), recipe, training)
        if self.replays:
            self._store(training)

    @torch.no_grad()
    def parts_now(self, examples: Batch) -> dict[Tokens, Tensor]:
        """Each text's two parts, without dropout."""
        parts = self.head.split(
            first_tokens(self.encoder, self.tokenizer, examples, self.budget).to(self.encoder.device)
        )
        return dict(zip((example.tokens for example in examples), parts, strict=True))

    def drift(self, parts: Float[Tensor, "batch 2*width"], batch: Batch, before: dict[Tokens, Tensor]) -> Tensor:
        squares = (parts - torch.stack([before[example.tokens] for example in batch])).square()
        return _GENERAL * squares[:, :_WIDTH].mean() + _SPECIFIC * squares[:, _WIDTH:].mean()

    def _loss(self, batch: Batch, before: dict[Tokens, Tensor], replaying: bool, rng: np.random.Generator) -> Tensor:
        count = len(batch)
        both = [replace(each, tokens=self._cut(each.tokens, swap, rng)) for swap in (False, True) for each in batch]
        parts = self.head.split(self.encoder(**self._inputs(both)).last_hidden_state[:, 0])
        swapped = torch.arange(2 * count, device=parts.device) // count
        # Swapping the two texts of a pair can change its class, so that copy is not classified.
        rows = [row for row in range(2 * count) if row < count or not self._is_pair(batch[row - count].tokens)]
        loss = own_class_loss(self.head.classes(parts[rows]), [both[row] for row in rows])
        loss = loss + F.cross_entropy(self.order(parts[:, :_WIDTH]), swapped)
        if replaying:
            turns = [self.task_of(task[0]) for task in self.seen]
            logits = _TASK_RATE * self.task(parts[:, _WIDTH:])[:, : len(turns)]
            loss = loss + F.cross_entropy(
                logits, swapped.new_tensor([turns.index(self.task_of(each)) for each in both])
            )
        if before:
            loss = loss + (_HOLD_IN_REPLAY if replaying else _HOLD) * self.drift(parts[:count], batch, before)
        return loss

    def _is_pair(self, tokens: Tokens) -> bool:
        return self.tokenizer.sep_token_id in tokens[1:-1]

    def _cut(self, tokens: Tokens, swap: bool, rng: np.random.Generator) -> Tokens:
        """A text as a pair of its halves, from a random cut. A pair keeps its own."""
        start, *words, separator = tokens
        between = [separator] * (self.tokenizer.num_special_tokens_to_add(pair=True) - 2)
        if self._is_pair(tokens):
            at = words.index(separator)
            first, second = words[:at], words[at + len(between) :]
        else:
            words = words[: context_of(self.encoder) - 2 - len(between)]
            at = int(rng.integers(1, max(2, len(words))))
            first, second = words[:at], words[at:]
        first, second = (second, first) if swap else (first, second)
        return start, *first, *between, *second, separator

    def _store(self, training: Training) -> None:
        examples = self.seen[-1]
        vectors = first_tokens(self.encoder, self.tokenizer, examples, self.budget).double().numpy()
        count = min(math.ceil(self.settings.stored_share * len(examples)), len(np.unique(vectors, axis=0)))
        seed = int(np.random.default_rng([*training.seed, 3]).integers(2**31))
        nearest = KMeans(count, random_state=seed).fit_transform(vectors).argmin(0)
        self.kept[len(self.seen) - 1, nearest.tolist()] = True


class IdbrWithoutReplay(Idbr):
    """It stores nothing, and so never has the task's loss."""

    replays = False
