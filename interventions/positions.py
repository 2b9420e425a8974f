"""Which tokens of a padded batch an intervention acts on, for the hook functions and for the methods alike.

An index counts a prompt's real tokens, from the end if it is negative, so it does not depend on the padding.
"""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from interventions.adapter.tokens import Part
from interventions.errors import unknown
from interventions.rows import Rows, align

Positions = str | int | Sequence[int] | Bool[Tensor, "batch pos"]


@dataclass(frozen=True)
class Prompts:
    """Where the real tokens of a batch are, and perhaps what they are.

    Attributes:
        described: Whether the user described the batch, with `tokens=` or `attention_mask=`.
        origin: If the user's description is padded differently, the column that each token has there.
        doubt: A warning to give if positions are chosen, where the padding is a guess.
        part: If the batch is only a part of the user's list of prompts, which one.
        whole_width: The width to which that whole list is padded.
    """

    real: Bool[Tensor, "batch pos"]
    tokens: Int[Tensor, "batch pos"] | None = None
    described: bool = False
    origin: Int[Tensor, "batch pos"] | None = None
    doubt: str | None = None
    part: Part | None = None
    whole_width: int | None = None

    @property
    def given_width(self) -> int:
        """How many columns the user's masks and gates for these prompts must have."""
        return self.whole_width or self.real.shape[1]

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
        if self.part is not None:
            values = self.part.picked(torch.atleast_2d(values))
        return values.expand(len(self.origin), -1).gather(1, self.origin.to(values.device))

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
            if positions.shape[-1:] != (self.given_width,):
                raise ValueError(
                    f"The positions mask has shape {tuple(positions.shape)}, but the batch has "
                    f"{(len(self.real), self.given_width)}. Give one value for each token."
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


@dataclass(frozen=True)
class PositionSet:
    """Some positions of every prompt, which a method changes at once.

    Attributes:
        parts: Token indices, the names of slots, or `"all"`.
        label: What follows the `@` in the name of a score. It is None if this is the only set that was asked for.
        before_last: Whether an index leaves out the prompts in which it is the last token, or lies past that.
    """

    parts: tuple[int | str, ...]
    label: str | None = None
    before_last: bool = False

    @property
    def everywhere(self) -> bool:
        return "all" in self.parts

    def name(self, member: str) -> str:
        return member if self.label is None else f"{member}@{self.label}"

    def mask(self, rows: Rows, slots: Sequence[Mapping[str, range]]) -> Bool[np.ndarray, "row pos"]:
        """The chosen tokens, given the slots of each row. Only `"all"` takes in the forced tokens of an answer."""
        if self.everywhere:
            return rows.filled
        chosen, last = np.zeros_like(rows.filled), rows.last[:, None]
        for part in self.parts:
            if isinstance(part, str):
                start, stop = np.array([(row[part].start, row[part].stop) for row in slots]).T[..., None]
                chosen |= (start <= rows.positions) & (rows.positions < stop)
            elif self.before_last:
                chosen |= (rows.positions == part) & (part < last)
            else:
                chosen |= rows.positions == (part if part >= 0 else last + 1 + part)
        return chosen


EVERYWHERE = PositionSet(("all",))


def position_sets(positions: object, lengths: Collection[int], slots: Collection[str]) -> list[PositionSet]:
    """The sets that a method's `positions=` scores separately, in prompts that have these lengths and slots."""
    if isinstance(positions, str) and positions == "each":
        # A shorter prompt's last token belongs with the other last tokens, not with its index.
        final = max(lengths) - 1
        label = str(final) if min(lengths) == max(lengths) else "-1" if "last" in slots else "last"
        return [*(PositionSet((pos,), str(pos), before_last=True) for pos in range(final)), PositionSet((-1,), label)]
    if isinstance(positions, str) or not isinstance(positions, Sequence) or not positions:
        return [PositionSet(_parts(positions, min(lengths), slots))]
    return [PositionSet(_parts(name, min(lengths), slots), name) for name in dict.fromkeys(map(str, positions))]


def _parts(name: object, shortest: int, slots: Collection[str]) -> tuple[int | str, ...]:
    if isinstance(name, Integral) or (isinstance(name, str) and name.removeprefix("-").isdecimal()):
        if not -shortest <= int(name) < shortest:
            raise ValueError(
                f"The shortest prompt has {shortest} tokens, so it has no position {name}. "
                f"Valid: {-shortest} to {shortest - 1}, or 'each'."
            )
        return (int(name),)
    if isinstance(name, str):
        if "+" in name:
            return tuple(part for each in name.split("+") for part in _parts(each.strip(), shortest, slots))
        if name == "all" or name in slots:  # in an encoder, "last" is a slot: the token that is read
            return (name,)
        if name == "last":
            return (-1,)
    more = ", a token index" + ("" if slots else ", or a slot of a task made by Task.from_template")
    raise unknown("positions", name, dict.fromkeys(["all", "last", "each", *slots]), more)


class Padding(NamedTuple):
    """Which tokens are `real`, and the rows for which the ids allow another reading."""

    real: Bool[Tensor, "batch pos"]
    could_be_eos: Bool[Tensor, " batch"]  # the row's padding on the right could start with a real EOS
    could_be_bos: Bool[Tensor, " batch"]  # its padding on the left could end with a real BOS or EOS


def find_padding(tokens: Int[Tensor, "batch pos"], tokenizer: Any) -> Padding:
    """Find the padding in a batch of token ids that comes without an attention mask.

    Padding is a run of the padding token at either end of a row. Many tokenizers use that token as their BOS or EOS
    too, and then two rules keep the real ones:

    - If every row starts with it, each row's last leading one is its BOS.
    - A batch is padded on one side, up to its longest row. So a single final one is a real EOS if the batch is padded
      on the left, or if every row ends with that token.
    """
    pad = getattr(tokenizer, "pad_token_id", None)
    no_row = torch.zeros_like(tokens[:, 0], dtype=torch.bool)
    if pad is None:
        return Padding(torch.ones_like(tokens, dtype=torch.bool), no_row, no_row)
    is_bos, is_eos = pad == tokenizer.bos_token_id, pad == tokenizer.eos_token_id
    width = tokens.shape[1]
    content = tokens != pad
    content[:, 0] |= ~content.any(1)  # a row of nothing else is a lone BOS
    leading = (content.cumsum(1) == 0).sum(1)
    trailing = (content.flip(1).cumsum(1) == 0).sum(1)

    if is_bos and (tokens[:, 0] == pad).all():
        leading = (leading - 1).clamp(min=0)
    if is_eos and (leading.any() or trailing.all()):
        trailing = trailing.masked_fill(trailing == 1, 0)

    columns = torch.arange(width, device=tokens.device)
    real = (columns >= leading[:, None]) & (columns < width - trailing[:, None])
    return Padding(real, (trailing > 0) & is_eos, (leading > 0) & (is_bos or is_eos))
