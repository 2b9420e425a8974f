"""Which tokens of a padded batch an intervention acts on, for the hook functions and for the methods alike.

An index counts a prompt's real tokens, from the end if it is negative, so it does not depend on the padding.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import compress, zip_longest
from numbers import Integral

import numpy as np
import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from interventions.core.errors import unknown
from interventions.core.rows import Rows, Tokens
from interventions.core.slots import KnownSlots, Slots, align_by_slots, slot_of, tokens_of
from interventions.tensors.devices import upload

Positions = str | int | Sequence[int] | Bool[Tensor, "batch pos"]
Real = Bool[Tensor, "batch pos"]  # which entries of a padded batch are tokens

_PART = re.compile(r"\s*(-?\d+|(?!each\b)[^\W\d]\w*(\[(0|-1)\])?)\s*")  # of a name such as "subject[-1]+last"
_ENDS = ", a slot's first or last token as in 'subject[0]' and 'subject[-1]'"


@dataclass(frozen=True)
class Layout:
    """How the tensors that a user gave a hook line up with the batch that is running.

    They have a row for each prompt of the user's list, of which the batch may be only a part.

    Attributes:
        count: How many prompts that list has. It is None if it is not known which of them are running.
        rows: The place in the list of each running prompt, unless the whole list runs in its own order.
        real: Where the tokens are in those tensors. It is None if they could be padded on either side.
    """

    count: int | None
    rows: Int[Tensor, " batch"] | None = None
    real: Bool[Tensor, "#prompt pos"] | None = None

    def picked(self, values: Shaped[Tensor, "#prompt ..."], what: str) -> Shaped[Tensor, "#batch ..."]:
        """The running prompts' rows of values that were given for each prompt. A single row serves them all."""
        if values.ndim == 0 or len(values) == 1:
            return values
        if self.count is None:
            raise ValueError(
                f"The {what} has a row for each of {len(values)} prompts, but this method runs prompts in batches and "
                "an order of its own. Give one row for all. Or give the hook, as tokens=, every prompt that the method "
                "runs, each once, with any corrupt ones."
            )
        if len(values) != self.count:
            raise ValueError(
                f"The {what} has shape {tuple(values.shape)}, so it has values for {len(values)} prompts, but there "
                f"are {self.count}. Give one row for each prompt, or one row for all."
            )
        return values if self.rows is None else values[self.rows.to(values.device)]


class Slot:
    """What a mask from `circuits.tokenize` stands for, so that it finds its tokens however they are batched or padded.

    Attributes:
        rows: The prompt and the chosen positions of each row of the mask.
        spans: The chosen positions in each prompt of the task, clean or corrupt. None if it has several readings.
    """

    _of_mask = WeakIdKeyDictionary()

    def __init__(self, name: str, rows: Sequence[tuple[Tokens, range]], others: Sequence[tuple[Tokens, range]]) -> None:
        self.name, self.rows, self.spans = name, rows, dict[Tokens, range | None]()
        for prompt, span in *rows, *others:
            self.spans[prompt] = span if self.spans.get(prompt, span) == span else None

    def attach(self, mask: Bool[Tensor, "batch pos"]) -> None:
        self._of_mask[mask] = self, mask.clone()

    @classmethod
    def of(cls, mask: Tensor) -> "Slot | None":
        """The slot that this very tensor was made for, unless the user has written to it since."""
        slot, original = cls._of_mask.get(mask, (None, None))
        return slot if original is not None and torch.equal(original, mask) else None

    def find(self, prompts: "Prompts") -> Bool[Tensor, "batch pos"]:
        """Its tokens in these prompts. Another task's prompt takes the mask's own row, if it is as long."""
        layout, lengths = prompts.layout, prompts.real.sum(1).tolist()
        places = range(len(lengths)) if layout.rows is None else layout.rows.tolist()
        bounds = []
        for place, length, prompt in zip_longest(places, lengths, prompts.sequences()):
            span = self.spans.get(prompt)
            if span is None and layout.count == len(self.rows) and len(self.rows[place][0]) == length:
                span = self.rows[place][1]
            if span is None:
                raise ValueError(
                    f"A prompt of {length} tokens is running, in which the slot {self.name!r} is not known. Take it "
                    "from circuits.tokenize of the task that holds these prompts, with the same bos= and chat=."
                )
            bounds.append([span.start, span.stop])
        ranks = prompts.real.cumsum(1) - 1
        start, stop = ranks.new_tensor(bounds).split(1, dim=1)
        return prompts.real & (start <= ranks) & (ranks < stop)


@dataclass(frozen=True)
class Prompts:
    """Where the real tokens of a batch are, and perhaps what they are.

    Attributes:
        described: Whether the user described the batch, with `tokens=` or `attention_mask=`.
        doubt: Why the padding on the right is only a guess, if it is. Whatever depends on it is then refused.
        rebatched: Whether we chose which prompts share this batch, as the methods and `circuits.generate` do.
        given: Their `layout`, unless they are simply the batch that the user runs.
        known: Where their slots can be looked up, if they come from a task.
    """

    real: Bool[Tensor, "batch pos"]
    tokens: Int[Tensor, "batch pos"] | None = None
    described: bool = False
    doubt: str | None = None
    rebatched: bool = False
    given: Layout | None = None
    known: KnownSlots | None = None

    @property
    def layout(self) -> Layout:
        """Without a description, a mask for prompts that are padded on the left could be padded on either side."""
        if self.given is not None:
            return self.given
        return Layout(len(self.real), real=self.real if self.described or self.real[:, 0].all() else None)

    @classmethod
    def unpadded(cls, activation: Tensor) -> "Prompts":
        return cls(activation.new_ones(activation.shape[:2], dtype=torch.bool))

    def sequences(self) -> list[Tokens]:
        """Each prompt's tokens without padding. The list is empty if they are not known."""
        if self.tokens is None:
            return []
        return [tuple(compress(*row)) for row in zip(self.tokens.tolist(), self.real.tolist(), strict=True)]

    def slots(self) -> list[Slots]:
        """Each prompt's slots, as far as they are known."""
        if self.known is None or self.tokens is None:
            return [{}] * len(self.real)
        return self.known.find(self.sequences())

    def moved(self, values: Shaped[Tensor, "#prompt pos"], what: str) -> Shaped[Tensor, "#batch pos"]:
        """Values that the user gave for each token, in the rows and columns that those tokens have in the run."""
        if slot := Slot.of(values):
            return slot.find(self)
        layout, real = self.layout, self.real.to(values.device)
        picked = layout.picked(torch.atleast_2d(values), what)
        if layout.count is None:  # one row, which fits only prompts of its own length
            layout = Layout(1, real=picked.new_ones(picked.shape, dtype=torch.bool))
            if (real.sum(1) != picked.shape[1]).any():
                raise ValueError(
                    f"The {what} has {picked.shape[1]} tokens, but this method runs prompts of "
                    f"{real.sum(1).unique().tolist()}. Use indices, or a slot of circuits.tokenize."
                )
        if layout.real is None:
            raise ValueError(
                f"The {what} has a value for each token, but the prompts differ in length, and it could be padded on "
                "either side. Give the hook the attention_mask= that goes with it, as in tokens.clean.attention_mask. "
                "Indices, and the slots of circuits.tokenize as they are, need none."
            )
        if picked.shape[1:] != layout.real.shape[1:]:
            raise ValueError(
                f"The {what} has shape {tuple(values.shape)}, but [batch, pos] is {tuple(layout.real.shape)}. "
                "Give one value for each token."
            )
        theirs = layout.picked(layout.real, what).to(values.device).expand(len(real), -1)
        if torch.equal(theirs, real):
            return picked
        return picked.new_zeros(real.shape).masked_scatter(real, picked.expand_as(theirs)[theirs])

    def check_padding(self) -> None:
        if self.doubt is not None:
            raise ValueError(self.doubt)

    def columns(self, indices: Sequence[int]) -> Int[Tensor, "batch index"]:
        """Where the real tokens with these indices are."""
        if min(indices) < 0:
            self.check_padding()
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
        if isinstance(positions, Tensor) and positions.dtype == torch.bool:
            return self._masked(self.moved(positions, "mask of positions").to(self.real.device))
        indices = as_indices(positions)
        if indices is not None:
            return torch.zeros_like(self.real).scatter(1, self.columns(indices), True)
        self.check_padding()
        return self._named(str(positions)) if is_named(positions) else self.real

    def _named(self, name: str) -> Bool[Tensor, "batch pos"]:
        chosen = np.zeros(self.real.shape, dtype=bool)
        for row, real, slots in zip(chosen, self.real.cpu().numpy(), self.slots(), strict=True):
            columns = real.nonzero()[0]
            try:
                row[columns[position_set(name, len(columns), slots).within(len(columns), slots)]] = True
            except ValueError as error:
                remedy = " A hook knows the slots in a method, or if it gets tokens=circuits.tokenize(...).clean.ids."
                raise ValueError(f"{error}{remedy * (not slots)}") from None
        return upload(chosen, self.real.device)

    def _masked(self, mask: Bool[Tensor, "#batch pos"]) -> Bool[Tensor, "batch pos"]:
        chosen, stray = mask & self.real, (mask & ~self.real).any(1)
        if stray.any():
            self.check_padding()
        if not self.described and (stray & ~chosen.any(1)).any():
            raise ValueError(
                "In some rows, the mask of positions chooses only padding, so it may be padded on the other side. Give "
                "the hook the attention_mask= that goes with it, or use indices, such as -1 for each last token."
            )
        return chosen

    def aligned_to(self, source: "Prompts", positions: Positions = "all") -> Int[Tensor, "batch pos"]:
        """For each token, the column of `source` that patches it. Under a slot's name, slots meet slots."""
        columns = torch.zeros_like(self.real, dtype=torch.long)
        our_slots, their_slots = self.slots(), replace(source, known=source.known or self.known).slots()
        for row, real in enumerate(self.real):
            other = row % len(source.real)
            theirs = source.real[other].nonzero()[:, 0].to(real.device)
            slots = our_slots[row] if is_named(positions) else {}
            if len(theirs) != real.sum() or (slots and their_slots[other]):
                if self.tokens is None or source.tokens is None:
                    raise ValueError(
                        f"Row {row} has {int(real.sum())} tokens against {len(theirs)} in the cache. Use "
                        "positions='last', or make the cache with hooks.record, which keeps its tokens."
                    )
                run, cached = self.tokens[row, real].tolist(), source.tokens[other, theirs].tolist()
                ends = position_set(positions, len(run), slots).ends if slots else ()
                theirs = theirs[align_by_slots(run, slots, cached, their_slots[other], ends)]
            columns[row, real] = theirs
        return columns


def is_named(positions: Positions) -> bool:
    """Whether a hook's `positions` are spelled as the methods spell slots, as in `"subject[-1]"` or `"s1+s2"`."""
    if not isinstance(positions, str) or positions in ("all", "last"):
        return False
    return all(map(_PART.fullmatch, positions.split("+")))


def is_mask(positions: Positions) -> bool:
    """Whether they may choose other tokens in each prompt, as a boolean mask and a slot's name do."""
    return is_named(positions) or (isinstance(positions, Tensor) and positions.dtype == torch.bool)


def as_indices(positions: Positions) -> list[int] | None:
    """The indices that `positions` stands for, or None for `"all"`, for a slot's name and for a mask."""
    if is_mask(positions):
        return None
    if isinstance(positions, Tensor):
        return positions.flatten().tolist()
    if isinstance(positions, str) and positions in ("all", "last"):
        return None if positions == "all" else [-1]
    indices: list = list(positions) if isinstance(positions, Sequence) else [positions]
    if not indices or not all(isinstance(index, Integral) for index in indices):
        raise unknown("positions", positions, ["all", "last"], f", a slot{_ENDS}, indices, or a boolean mask")
    return [int(index) for index in indices]


@dataclass(frozen=True)
class PositionSet:
    """Some positions of every prompt, which a method changes at once.

    Attributes:
        parts: Token indices, the names of slots or of their ends, or `"all"`.
        label: What follows the `@` in the name of a score. It is None if this is the only set that was asked for.
        before_last: Whether an index leaves out the prompts in which it is the last token, or lies past that.
    """

    parts: tuple[int | str, ...]
    label: str | None = None
    before_last: bool = False

    @property
    def everywhere(self) -> bool:
        return "all" in self.parts

    @property
    def ends(self) -> list[str]:
        """The parts that are a slot's first or last token."""
        return [part for part in self.parts if isinstance(part, str) and slot_of(part) != part]

    def within(self, length: int, slots: Slots) -> list[int]:
        """The chosen positions of one prompt, in order."""
        if self.everywhere:
            return list(range(length))
        chosen: set[int] = set()
        for part in self.parts:
            if isinstance(part, str):
                chosen.update(tokens_of(part, slots))
            elif not self.before_last or part < length - 1:
                chosen.add(part % length)
        return sorted(chosen)

    def name(self, member: str) -> str:
        return member if self.label is None else f"{member}@{self.label}"

    def mask(self, rows: Rows, slots: Sequence[Slots]) -> Bool[np.ndarray, "row pos"]:
        """The chosen tokens, given the slots of each row. Only `"all"` takes in the forced tokens of an answer."""
        if self.everywhere:
            return rows.filled
        chosen = np.zeros_like(rows.filled)
        for row, last, own in zip(chosen, rows.last.tolist(), slots, strict=True):
            row[self.within(last + 1, own)] = True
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
        return [PositionSet(_parts(positions, min(lengths), slots, ["each"]))]
    return [PositionSet(_parts(name, min(lengths), slots), name) for name in dict.fromkeys(map(str, positions))]


def several(positions: object) -> bool:
    """Whether a method's `positions=` ask for scores of their own for each of some positions."""
    return positions == "each" if isinstance(positions, str) else isinstance(positions, Sequence) and bool(positions)


def position_set(name: object, shortest: int, slots: Collection[str]) -> PositionSet:
    """The one set that an index, a slot's name or several joined by `+` stand for."""
    if several(name):
        raise ValueError(f"{name!r:.80} is several sets of positions, and one is needed. Join them as in 's1+s2'.")
    return PositionSet(_parts(name, shortest, slots))


def _parts(name: object, shortest: int, slots: Collection[str], words: Sequence[str] = ()) -> tuple[int | str, ...]:
    """`words` are the other values that the caller takes, for an error."""
    if isinstance(name, Integral) or (isinstance(name, str) and name.removeprefix("-").isdecimal()):
        if not -shortest <= int(name) < shortest:
            raise ValueError(
                f"The shortest prompt has {shortest} tokens, so it has no position {name}. "
                f"Valid: {-shortest} to {shortest - 1}{''.join(f', or {word!r}' for word in words)}."
            )
        return (int(name),)
    if isinstance(name, str):
        if "+" in name:
            return tuple(part for each in name.split("+") for part in _parts(each.strip(), shortest, slots))
        if name == "all" or slot_of(name) in slots:  # in an encoder, "last" is a slot: the token that is read
            return (name,)
        if name == "last":
            return (-1,)
    more = ", a token index" + (_ENDS if slots else ", or a slot of a task made by Task.from_template")
    raise unknown("positions", name, dict.fromkeys(["all", "last", *words, *slots]), more)
