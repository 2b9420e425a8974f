"""The slots of prompts: the tokens that a slot's name stands for, and how they line two prompts up.

`subject` is all the tokens of that slot, `subject[0]` its first and `subject[-1]` its last.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from interventions.core.rows import Tokens, align

Slots = Mapping[str, range]

_ENDS = {"[0]": slice(1), "[-1]": slice(-1, None)}


def slot_of(name: str) -> str:
    """The slot that a name such as `subject[-1]` belongs to."""
    return next((name.removesuffix(end) for end in _ENDS if name.endswith(end)), name)


def tokens_of(name: str, slots: Slots) -> range:
    """The positions of a slot, or of its first or last token."""
    slot = slot_of(name)
    return slots[slot][_ENDS.get(name.removeprefix(slot), slice(None))]


def align_by_slots(
    run: Sequence[int], ours: Slots, source: Sequence[int], theirs: Slots, ends: Iterable[str] = ()
) -> list[int]:
    """`align` for each slot and each stretch between two slots.

    Each of the `ends`, such as `subject[0]`, meets that same end of the source's slot.
    """
    cuts, lengths = [(0, 0)], (len(run), len(source))
    shared = [(span, theirs[name]) for name, span in ours.items() if name in theirs]
    for cut in sorted(cut for a, b in shared for cut in [(a.start, b.start), (a.stop, b.stop)]):
        if all(before < at < end for before, at, end in zip(cuts[-1], cut, lengths, strict=True)):
            cuts.append(cut)
    aligned = [c + pos for (a, c), (b, d) in pairwise([*cuts, lengths]) for pos in align(run[a:b], source[c:d])]
    for end in ends:
        if slot_of(end) in theirs:
            aligned[tokens_of(end, ours).start] = tokens_of(end, theirs).start
    return aligned


class KnownSlots:
    """The slots of a batch's prompts, and of some `others`. A hook function looks a slot's name up in these."""

    _of_ids = WeakIdKeyDictionary()

    def __init__(self, rows: Sequence[tuple[Tokens, Slots]], others: Sequence[tuple[Tokens, Slots]] = ()) -> None:
        self.rows, self.others = rows, others

    def attach(self, ids: Tensor) -> None:
        self._of_ids[ids] = self

    @classmethod
    def of(cls, ids: Tensor | None) -> "KnownSlots | None":
        """Those that this very tensor of ids was made with, by `circuits.tokenize`."""
        return None if ids is None else cls._of_ids.get(ids)

    def find(self, prompts: Sequence[Tokens]) -> list[Slots]:
        """The slots of each of these prompts. One that is unknown, or that has several readings, has none."""
        if list(prompts) == [prompt for prompt, _ in self.rows]:
            return [slots for _, slots in self.rows]
        return [self._by_prompt.get(prompt, {}) for prompt in prompts]

    @cached_property
    def _by_prompt(self) -> dict[Tokens, Slots]:
        found: dict[Tokens, Slots] = {}
        for prompt, slots in *self.rows, *self.others:
            found[prompt] = slots if found.get(prompt, slots) == slots else {}
        return found
