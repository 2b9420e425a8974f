"""Say how long a study will take, before it starts.

Each study counts its work in tokens of a forward pass. A token of training counts as three, or as two if the weights
need no gradient. One timed pass of the model then turns that count into seconds.
"""

import sys
from collections.abc import Callable, Sequence

from circuits import processes
from circuits.tasks.texts import Text
from interventions.model import Model

_SAMPLE = 200


def mean_length(model: Model, texts: Sequence[Text], most: int | None = None) -> float:
    """The mean number of tokens in a sample of the texts, each cut to `most`."""
    sample = texts[:: max(1, len(texts) // _SAMPLE)]
    joined = [text if isinstance(text, str) else " ".join(text) for text in sample]
    lengths = [len(row) for row in model.tokenizer(joined, verbose=False)["input_ids"]]
    return sum(min(length, most or length) for length in lengths) / len(lengths)


def announce(seconds: Callable[[], float]) -> None:
    """Print the estimate once, for all processes."""

    def say() -> None:
        print(
            f"Estimated time: {duration(seconds() / processes.count())} on this device, which may be off by a factor "
            "of two. Work that an earlier run finished is not repeated.",
            file=sys.stderr,
        )

    processes.once(say)


def duration(seconds: float) -> str:
    for unit, size in ("days", 86_400), ("hours", 3600), ("minutes", 60):
        if seconds >= 2 * size:
            return f"about {seconds / size:,.0f} {unit}"
    return "under 2 minutes"
