"""Which positions of a padded batch a hook function acts on."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from interventions.errors import unknown
from interventions.rows import align

Positions = str | int | Sequence[int] | Bool[Tensor, "batch pos"]


@dataclass(frozen=True)
class Prompts:
    """What a hook function knows of a batch: where its real tokens are, and perhaps what they are.

    Attributes:
        described: Whether the user described the batch, with `tokens=` or `attention_mask=`.
        origin: If the user's description is padded differently, the column that each token has there.
        doubt: A warning to give if positions are chosen, where the padding is a guess.
    """

    real: Bool[Tensor, "batch pos"]
    tokens: Int[Tensor, "batch pos"] | None = None
    described: bool = False
    origin: Int[Tensor, "batch pos"] | None = None
    doubt: str | None = None

    @classmethod
    def unpadded(cls, activation: Tensor) -> "Prompts":
        return cls(activation.new_ones(activation.shape[:2], dtype=torch.bool))

    def padded_like(self, real: Bool[Tensor, "batch pos"]) -> "Prompts":
        """The same prompts with their tokens at `real`, which has as many in each row."""
        real = real.to(self.real.device)
        if torch.equal(real, self.real):
            return self
        origin = torch.zeros_like(real, dtype=torch.long)
        origin[real] = self.real.nonzero()[:, 1]
        origin[~real] = (~self.real).nonzero()[:, 1]
        tokens = None if self.tokens is None else self.tokens.gather(1, origin.to(self.tokens.device))
        return replace(self, real=real, tokens=tokens, origin=origin)

    def moved(self, values: Shaped[Tensor, "#batch pos"]) -> Shaped[Tensor, "#batch pos"]:
        """Values that the user gave for each token, in the columns that those tokens have in the run."""
        if self.origin is None:
            return values
        return values.expand_as(self.origin).gather(1, self.origin.to(values.device))

    def _warn_of_doubt(self) -> None:
        if self.doubt is not None:
            warnings.warn(self.doubt, stacklevel=1)

    def columns(self, indices: Sequence[int]) -> Int[Tensor, "batch index"]:
        """Where the real tokens with these indices are."""
        self._warn_of_doubt()
        lengths = self.real.sum(1, keepdim=True)
        wanted = torch.tensor(indices, device=lengths.device, dtype=torch.long)
        ranks = torch.where(wanted < 0, wanted + lengths, wanted)
        for row, index in ((ranks < 0) | (ranks >= lengths)).nonzero().tolist():
            length = int(lengths[row])
            raise ValueError(
                f"Row {row} has {length} tokens, so it has no position {indices[index]}. "
                f"Valid: {-length} to {length - 1}."
            )
        return (~self.real).argsort(dim=1, stable=True).gather(1, ranks)

    def where(self, positions: Positions) -> Bool[Tensor, "batch pos"]:
        self._warn_of_doubt()
        if isinstance(positions, Tensor) and positions.dtype == torch.bool:
            if positions.shape[-1:] != self.real.shape[-1:]:
                raise ValueError(
                    f"The positions mask has shape {tuple(positions.shape)}, but the batch has "
                    f"{tuple(self.real.shape)}. Give one value for each token."
                )
            return self.real & self.moved(positions.to(self.real.device))
        indices = as_indices(positions)
        return self.real if indices is None else torch.zeros_like(self.real).scatter(1, self.columns(indices), True)

    def aligned_to(self, source: "Prompts") -> Int[Tensor, "batch pos"]:
        """For each token, the column of `source` that patches it, by the rule of `rows.align`."""
        columns = torch.zeros_like(self.real, dtype=torch.long)
        for row, real in enumerate(self.real):
            other = row % len(source.real)
            theirs = source.real[other].nonzero()[:, 0].to(real.device)
            if len(theirs) != real.sum():
                if self.tokens is None or source.tokens is None:
                    raise ValueError(
                        f"Row {row} has {int(real.sum())} tokens against {len(theirs)} in the cache. Use "
                        "positions='last', or pass tokens= to both record and patch so that they can be aligned."
                    )
                theirs = theirs[align(self.tokens[row, real].tolist(), source.tokens[other, theirs].tolist())]
            columns[row, real] = theirs
        return columns


def as_indices(positions: Positions) -> list[int] | None:
    """The indices that `positions` stands for, or None for `"all"` and for a mask."""
    if isinstance(positions, Tensor):
        return None if positions.dtype == torch.bool else positions.flatten().tolist()
    if isinstance(positions, str) and positions in ("all", "last"):
        return None if positions == "all" else [-1]
    indices: list = list(positions) if isinstance(positions, Sequence) else [positions]
    if not indices or not all(isinstance(index, Integral) for index in indices):
        raise unknown("positions", positions, ["all", "last"], ", indices, or a boolean [batch, pos] mask")
    return [int(index) for index in indices]
