"""Batches of token sequences: padded for the model, packed for the fused engine, aligned for patching."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interventions.tensors.devices import upload

if TYPE_CHECKING:
    from interventions.core.slots import KnownSlots

Tokens = tuple[int, ...]


class Noise(NamedTuple):
    """Gaussian noise on the token embeddings at some positions. NumPy draws it, so it is the same on every device."""

    positions: tuple[int, ...]
    deviation: float
    seed: tuple[int, ...]

    def drawn(self, width: int) -> Float[np.ndarray, "position width"]:
        return np.random.default_rng(self.seed).normal(0, self.deviation, (len(self.positions), width))


@dataclass(frozen=True, eq=False)
class Rows:
    """Sequences padded on the right. Each is a prompt, then any teacher-forced tokens of an answer.

    An encoder's rows are not `causal`: a change anywhere reaches every token, and one token of each is read.
    The arrays stay on the host, so that packing the rows never waits for the device.
    """

    tokens: Int[Tensor, "row pos"]
    sequences: Sequence[Tokens]  # the same tokens, without padding
    last: Int[np.ndarray, " row"]  # the position of the prompt's last token
    read: Int[np.ndarray, " row"] | None = None  # in an encoder, the position of the token that is read
    noise: Sequence[Noise | None] = ()  # that of each row, if any row has some
    slots: "KnownSlots | None" = None  # for the hook functions that the model carries

    @classmethod
    def of(
        cls, prompts: Sequence[Tokens], device: torch.device, forced: Sequence[Tokens] = (), read: Sequence[int] = ()
    ) -> "Rows":
        rows = [prompt + more for prompt, more in zip_longest(prompts, forced, fillvalue=())]
        last = np.array([len(prompt) - 1 for prompt in prompts])
        return cls(padded(rows, device), rows, last, np.array(read) if read else None)

    @property
    def causal(self) -> bool:
        return self.read is None

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def lengths(self) -> Int[np.ndarray, " row"]:
        return np.array([len(sequence) for sequence in self.sequences])

    @cached_property
    def positions(self) -> Int[np.ndarray, " pos"]:
        return np.arange(self.tokens.shape[1])

    @cached_property
    def filled(self) -> Bool[np.ndarray, "row pos"]:
        """Which entries are tokens, and not padding."""
        return self.positions < self.lengths[:, None]

    @cached_property
    def real(self) -> Bool[Tensor, "row pos"]:
        """`filled`, on the device."""
        return upload(self.filled, self.tokens.device)

    @cached_property
    def forced(self) -> Bool[Tensor, "row pos"] | None:
        """The teacher-forced tokens, on the device, or None if there are none."""
        forced = self.filled & (self.positions > self.last[:, None])
        return upload(forced, self.tokens.device) if forced.any() else None

    @cached_property
    def reads(self) -> "PackedTokens":
        """The tokens whose logits are read. In a causal model: the prompt's last, and those that follow it."""
        return self.between(self.last, self.lengths) if self.read is None else self.between(self.read, self.read + 1)

    def noise_for(self, embeddings: Float[Tensor, "... width"]) -> Float[Tensor, "row pos width"]:
        """What is added to the token embeddings, in their type and on their device."""
        drawn = np.zeros((*self.tokens.shape, embeddings.shape[-1]))
        for row, noise in enumerate(self.noise):
            if noise is not None:
                drawn[row, noise.positions] = noise.drawn(drawn.shape[-1])
        return upload(drawn, embeddings.device, embeddings.dtype)

    def packed(self) -> "PackedTokens":
        """All the tokens of every row."""
        return self.between(np.zeros_like(self.last), self.lengths)

    def between(self, start: Int[np.ndarray, " row"], stop: Int[np.ndarray, " row"]) -> "PackedTokens":
        """Each row's tokens from `start` to before `stop`."""
        row, pos = ((start[:, None] <= self.positions) & (self.positions < stop[:, None])).nonzero()
        counts = stop - start
        grid = (counts.cumsum() - counts)[:, None] + np.minimum(np.arange(counts.max()), counts[:, None] - 1)
        return self._uploaded(row, pos, start, grid)

    def trie(self) -> "PackedTokens":
        """All tokens, with each distinct prefix only once if the model is causal, since its copies are then equal."""
        if not self.causal:
            return self.packed()
        nodes: dict[tuple[int, int, Noise | None], int] = {}
        places: list[tuple[int, int]] = []
        grid = []
        for row, (tokens, noise) in enumerate(zip_longest(self.sequences, self.noise)):
            path = [-1]
            for pos, token in enumerate(tokens):
                first_noise = noise if noise and pos == noise.positions[0] else None
                path.append(nodes.setdefault((path[-1], token, first_noise), len(nodes)))
                if path[-1] == len(places):
                    places.append((row, pos))
            grid.append(path[1:])
        rows, positions = np.array(places).T
        return self._uploaded(rows, positions, np.zeros_like(self.last), filled_out(grid))

    def _uploaded(self, row: np.ndarray, pos: np.ndarray, start: np.ndarray, grid: np.ndarray) -> "PackedTokens":
        arrays = row, pos, start, self.lengths, grid.flatten()
        sent = upload(np.concatenate(arrays), self.tokens.device).split([len(array) for array in arrays])
        aligned = bool((start == start[0]).all() and (self.causal or self.filled.all()))
        return PackedTokens(
            sent[0], sent[1], sent[2], sent[3], sent[4].view(grid.shape), int(start.max()), aligned, self.causal
        )


@dataclass(frozen=True, eq=False)
class PackedTokens:
    """The ends of some rows, packed along one `token` axis so that no work is spent on padding.

    Attributes:
        grid: `grid[row, offset]` is the token at position `start[row] + offset`. Past a row's end it repeats the last.
        before: The longest stretch of a row that precedes the packed tokens.
        aligned: Whether all rows start at one position, and in an encoder also end at one. They then need no mask.
    """

    row: Int[Tensor, " token"]
    pos: Int[Tensor, " token"]
    start: Int[Tensor, " row"]
    lengths: Int[Tensor, " row"]  # of the whole rows
    grid: Int[Tensor, "row offset"]
    before: int
    aligned: bool
    causal: bool

    def __len__(self) -> int:
        return len(self.row)

    @cached_property
    def offset(self) -> Int[Tensor, " token"]:
        return self.pos - self.start[self.row]

    def to(self, device: torch.device) -> "PackedTokens":
        tensors = {name: getattr(self, name).to(device) for name in ("row", "pos", "start", "lengths", "grid")}
        return replace(self, **tensors)

    def locate(self, inner: "PackedTokens") -> Int[Tensor, " inner"]:
        """Where the `inner` tokens are among these."""
        return self.grid[inner.row, inner.pos - self.start[inner.row]]


def padded(rows: Sequence[Sequence[int]], device: torch.device, width: int = 0) -> Int[Tensor, "row pos"]:
    """Rows as one tensor, each filled out with its own last value."""
    return upload(filled_out(rows, width), device)


def filled_out(rows: Sequence[Sequence[int]], width: int = 0) -> Int[np.ndarray, "row pos"]:
    width = width or max(map(len, rows))
    return np.array([[*row, *[row[-1]] * (width - len(row))] for row in rows])


def common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """How many leading values two sequences share."""
    shortest = min(len(first), len(second))
    return next((i for i in range(shortest) if first[i] != second[i]), shortest)


def align(run: Sequence[int], source: Sequence[int]) -> list[int]:
    """For each token of `run`, the position in `source` that patches it.

    The common prefix is matched from the start and all the rest from the end, so equal lengths match one
    to one and the last tokens always meet. Tokens that `run` has in excess take the first token of `source`
    after the prefix.

    >>> align([1, 7, 8, 3], [1, 9, 3])
    [0, 1, 1, 2]
    """
    prefix = common_prefix(run[:-1], source[:-1])
    shift = len(source) - len(run)
    return [pos if pos < prefix else max(pos + shift, prefix) for pos in range(len(run))]
