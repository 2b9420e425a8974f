"""The `positions=` of a method, as a list of selections that are scored separately."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral

from circuits.tasks.encoding import Encoded
from interventions.errors import unknown
from interventions.graph import NOTHING_INTACT, Intact

Positions = str | int | Sequence[str | int]

_EVERY = 2**31  # "all" takes in the teacher-forced tokens of an answer too


@dataclass(frozen=True)
class Place:
    """Some positions of each prompt, changed at once. `label` is None when it is the only place asked for."""

    label: str | None
    find: Callable[[Encoded], Sequence[range]]
    intact: Intact = NOTHING_INTACT  # the tokens that a circuit at this place leaves alone

    def name(self, site: str) -> str:
        return site if self.label is None else f"{site}@{self.label}"


EVERYWHERE = Place(None, lambda prompt: [range(_EVERY)])


def resolve(positions: Positions, prompts: Sequence[Encoded]) -> list[Place]:
    slots = [name for name in prompts[0].slots if all(name in prompt.slots for prompt in prompts)]
    lengths = {len(prompt.tokens) for prompt in prompts}
    if isinstance(positions, str) and positions == "each":
        # A shorter prompt's last token belongs with the other last tokens, not with its index.
        last = str(max(lengths) - 1) if len(lengths) == 1 else "-1" if "last" in slots else "last"
        return [*(Place(str(pos), _before_last(pos)) for pos in range(max(lengths) - 1)), Place(last, _index(-1))]

    def finder(name: object) -> Callable[[Encoded], Sequence[range]]:
        if isinstance(name, Integral) or (isinstance(name, str) and name.removeprefix("-").isdecimal()):
            if not -min(lengths) <= int(name) < min(lengths):
                raise ValueError(
                    f"The shortest prompt has {min(lengths)} tokens, so it has no position {name}. "
                    f"Valid: {-min(lengths)} to {min(lengths) - 1}, or 'each'."
                )
            return _index(int(name))
        if isinstance(name, str) and "+" in name:
            parts = [finder(part.strip()) for part in name.split("+")]
            return lambda prompt: [span for part in parts for span in part(prompt)]
        if name == "all":
            return EVERYWHERE.find
        if isinstance(name, str) and name in slots:
            return lambda prompt: [prompt.slots[name]]
        if name == "last":
            return _index(-1)
        more = ", a token index" + ("" if slots else ", or a slot of a task made by Task.from_template")
        raise unknown("positions", name, dict.fromkeys(["all", "last", "each", *slots]), more)

    if isinstance(positions, str) or not isinstance(positions, Sequence) or not positions:
        return [Place(None, finder(positions))]
    return [Place(name, finder(name)) for name in dict.fromkeys(map(str, positions))]


def column_of_last(prompts: Sequence[Encoded]) -> str | None:
    """The label under which `"each"` scores the token that `"last"` means, if that is the same in every prompt."""
    (last,) = resolve("last", prompts)
    for place in reversed(resolve("each", prompts)):
        if all(place.find(prompt) == last.find(prompt) for prompt in prompts):
            return place.label
    return None


def _index(index: int) -> Callable[[Encoded], Sequence[range]]:
    return lambda prompt: [range(len(prompt.tokens))[index:][:1]]


def _before_last(index: int) -> Callable[[Encoded], Sequence[range]]:
    return lambda prompt: [range(len(prompt.tokens) - 1)[index:][:1]]
