"""Say how long a study will take, before it starts.

Each study counts its work in tokens of a forward pass. A token of training counts as three, or as two if the weights
need no gradient. One timed pass of the model then turns that count into seconds.
"""

import sys
import time
from collections.abc import Callable, Sequence

import torch

from circuits import processes
from circuits.runs.texts import batch_tokens
from circuits.tasks.texts import Text
from interventions.model import Model, Runner, hook_name, shape_of

_LENGTH, _SAMPLE = 32, 200


@torch.no_grad()
def seconds_per_token(model: Model) -> float:
    """An encoder is timed without its head, and a causal model with its unembedding."""
    shape, device = shape_of(model), next(model.parameters()).device
    length = min(_LENGTH, shape.n_ctx)
    tokens = torch.ones(batch_tokens(device, backward=True) // length, length, dtype=torch.long, device=device)
    runner, real = Runner(model), torch.ones_like(tokens, dtype=torch.bool)
    until = None if shape.causal else hook_name(shape.final, shape)
    times = []
    for _ in range(2):  # the first pass warms up
        began = time.perf_counter()
        runner(tokens, real, until=until).sum().item()
        times.append(time.perf_counter() - began)
    return min(times) / tokens.numel()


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
