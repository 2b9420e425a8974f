"""Batches of token sequences: padded for the model, packed for the fused engine, aligned for patching."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

import torch
from jaxtyping import Bool, Int
from torch import Tensor

Tokens = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Rows:
    """Sequences padded on the right. Each is a prompt, then any teacher-forced tokens of an answer.

    An encoder's rows are not `causal`: a change anywhere reaches every token, and one token of each is read.
    """

    tokens: Int[Tensor, "row pos"]
    lengths: Int[Tensor, " row"]
    last: Int[Tensor, " row"]  # the position of the prompt's last token
    read: Int[Tensor, " row"] | None = None  # in an encoder, the position of the token that is read

    @classmethod
    def of(
        cls, prompts: Sequence[Tokens], device: torch.device, forced: Sequence[Tokens] = (), read: Sequence[int] = ()
    ) -> "Rows":
        rows = [prompt + more for prompt, more in zip_longest(prompts, forced, fillvalue=())]
        return cls(
            padded(rows, device),
            torch.tensor([len(row) for row in rows], device=device),
            torch.tensor([len(prompt) - 1 for prompt in prompts], device=device),
            torch.tensor(read, device=device) if read else None,
        )

    @property
    def causal(self) -> bool:
        return self.read is None

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def positions(self) -> Int[Tensor, " pos"]:
        return torch.arange(self.tokens.shape[1], device=self.tokens.device)

    @cached_property
    def real(self) -> Bool[Tensor, "row pos"]:
        return self.positions < self.lengths[:, None]

    @cached_property
    def reads(self) -> "PackedTokens":
        """The tokens whose logits are read. In a causal model: the prompt's last, and those that follow it."""
        if self.read is None:
            return self.packed(self.last)
        row = torch.arange(len(self), device=self.read.device)
        return PackedTokens(row, self.read, self.read, row[:, None], causal=False)

    def packed(self, start: Int[Tensor, " row"]) -> "PackedTokens":
        """The tokens that a change at `start` reaches: each row's from there to its end, or all in an encoder."""
        start = start * self.causal
        row, pos = (self.real & (self.positions >= start[:, None])).nonzero(as_tuple=True)
        counts = self.lengths - start
        offsets = self.positions[: int(counts.max())]
        grid = (counts.cumsum(0) - counts)[:, None] + offsets.minimum(counts[:, None] - 1)
        return PackedTokens(row, pos, start, grid, self.causal)

    def trie(self) -> "PackedTokens":
        """All tokens, with each distinct prefix only once if the model is causal, since its copies are then equal."""
        if not self.causal:
            return self.packed(torch.zeros_like(self.last))
        nodes: dict[tuple[int, int], int] = {}
        places: list[tuple[int, int]] = []
        grid = []
        for row, (tokens, length) in enumerate(zip(self.tokens.tolist(), self.lengths.tolist(), strict=True)):
            path = [-1]
            for pos, token in enumerate(tokens[:length]):
                path.append(nodes.setdefault((path[-1], token), len(nodes)))
                if path[-1] == len(places):
                    places.append((row, pos))
            grid.append(path[1:])
        device = self.tokens.device
        rows, positions = torch.tensor(places, device=device).T
        return PackedTokens(rows, positions, torch.zeros_like(self.last), padded(grid, device))


@dataclass(frozen=True, eq=False)
class PackedTokens:
    """The ends of some rows, packed along one `token` axis so that no work is spent on padding.

    `grid[row, offset]` is the token at position `start[row] + offset`; past a row's end it repeats the last.
    """

    row: Int[Tensor, " token"]
    pos: Int[Tensor, " token"]
    start: Int[Tensor, " row"]
    grid: Int[Tensor, "row offset"]
    causal: bool = True

    def __len__(self) -> int:
        return len(self.row)

    @cached_property
    def offset(self) -> Int[Tensor, " token"]:
        return self.pos - self.start[self.row]

    @cached_property
    def before(self) -> int:
        """The longest stretch of a row that precedes the packed tokens."""
        return int(self.start.max())

    def locate(self, inner: "PackedTokens") -> Int[Tensor, " inner"]:
        """Where the `inner` tokens are among these."""
        return self.grid[inner.row, inner.pos - self.start[inner.row]]


def padded(rows: Sequence[Sequence[int]], device: torch.device, width: int = 0) -> Int[Tensor, "row pos"]:
    """Rows as one tensor, each filled out with its own last value."""
    width = width or max(map(len, rows))
    return torch.tensor([[*row, *[row[-1]] * (width - len(row))] for row in rows], device=device)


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
