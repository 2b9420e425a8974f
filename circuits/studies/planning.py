"""Settle a study's scale before it starts, and say how long it will take.

Each study counts its work in tokens of a forward pass. A token of training counts as three, or as two if the weights
need no gradient. One timed pass of the model then turns that count into seconds.
"""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from circuits import processes
from circuits.runs import Model, check_choice

P = TypeVar("P")

_SAMPLE = 200


def chosen_preset(preset: str | P, presets: Mapping[str, P]) -> tuple[str, P]:
    """The name and the settings of a named preset, or of the user's own."""
    if not isinstance(preset, str):
        return "custom", preset
    check_choice("preset", preset, presets)
    return preset, presets[preset]


def listed(given: Any) -> list[Any]:
    """The items of a collection, or a single name, path, model or set of texts as the only item."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def checked_choices(what: str, given: Iterable[str], valid: Iterable[str]) -> list[str]:
    for name in (names := listed(given)):
        check_choice(what, name, valid)
    return list(dict.fromkeys(map(str, names)))


def at_most(texts: Any, most: int | None, seed: int) -> Any:
    """A random sample of a task or of labelled texts, or all of it in its own order."""
    return texts if most is None or most >= len(texts) else texts.sample(most, seed)


def mean_length(model: Model, texts: Sequence[str | tuple[str, str]], most: int | None = None) -> float:
    """The mean number of tokens in a sample of the texts, each cut to `most`."""
    sample = texts[:: max(1, len(texts) // _SAMPLE)]
    joined = [text if isinstance(text, str) else " ".join(text) for text in sample]
    lengths = [len(row) for row in model.tokenizer(joined, verbose=False)["input_ids"]]
    return sum(min(length, most or length) for length in lengths) / len(lengths)


def announce(seconds: Callable[[], float]) -> None:
    """Print the estimate once, for all processes."""
    sharing = processes.count()  # within `once`, a process counts only itself

    def say() -> None:
        print(
            f"Estimated time: {duration(seconds() / sharing)} on this device, which may be off by a factor "
            "of two. Work that an earlier run finished is not repeated.",
            file=sys.stderr,
        )

    processes.once(say)


def duration(seconds: float) -> str:
    for unit, size in ("days", 86_400), ("hours", 3600), ("minutes", 60):
        if seconds >= 2 * size:
            return f"about {seconds / size:,.0f} {unit}"
    return "under 2 minutes"
