"""Run a model on whole texts: their batches, their checkpoint, and a table of values for each text."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.io.files import PathLike
from circuits.runs import fingerprints
from circuits.runs.checkpoints import Checkpoint, weights_identity
from circuits.runs.map_reduce import Advance, map_reduce
from circuits.tasks.texts import digest
from interventions.adapter import Hook, Model
from interventions.batching import batched
from interventions.engines.likelihood import Passage, Scorer
from interventions.hooks import Silence
from interventions.memory import Budget
from interventions.rows import Tokens

T = TypeVar("T", Tokens, Passage)
TableRows = Iterable[tuple[int | slice, Float[Tensor, "*row passage"]]]

_TOKENS = 1024, 400  # in a batch on a CPU, without and with a backward pass


def checkpoint_of(
    path: PathLike | None,
    model: Model,
    texts: Sequence[Passage] | Sequence[Tokens],
    masks: Sequence[Sequence[Hook]],
    *,
    gradients: bool = False,
    **settings: object,
) -> Checkpoint:
    """The checkpoint of a run on whole texts, under lists of hooks. `gradients` says whether it takes any."""
    known = list(map(Silence.of, masks))
    if path is not None and None in known:
        raise ValueError(
            "A checkpoint cannot tell hooks apart, except those from mask or hooks.silence. Leave the checkpoint out."
        )
    described = [(mask.heads, mask.columns) for mask in known if mask is not None]
    tokens = (text.tokens if isinstance(text, Passage) else text for text in texts)
    return Checkpoint(
        path,
        lambda: {**weights_identity(model), "texts": digest(texts), "masks": described, **settings},
        fingerprint=lambda: fingerprints.of_texts(model, tokens, gradients),
    )


def text_batches(
    texts: Iterable[T], size: int | None, device: torch.device, backward: bool = False
) -> Iterator[list[T]]:
    """Put texts of like length together. The longest come first, so that a lack of memory shows at once."""
    ordered = sorted(texts, key=lambda text: (-_length(text), text))
    if size is not None:
        return batched(ordered, size)
    return batched(ordered, length=_length, max_tokens=_TOKENS[backward] if device.type == "cpu" else 8192)


def step_parts(texts: Iterable[T], budget: Budget) -> Iterator[list[T]]:
    """Cut a step of training into batches that each get a backward pass. They halve whenever the budget does."""
    for batch in text_batches(texts, None, budget.device, backward=True):
        yield from batched(batch, budget.scaled(len(batch)))


def _length(text: Tokens | Passage) -> int:
    return len(text.tokens if isinstance(text, Passage) else text)


def measure_passages(
    passages: Sequence[Passage],
    rows: int,
    batches: Callable[[Sequence[Passage]], Iterable[Sequence[Passage]]],
    measure: Callable[[Sequence[Passage]], TableRows],
    budget: Budget,
    label: str | None,
    checkpoint: Checkpoint,
) -> Float[Tensor, "row passage"]:
    """Fill a table whose rows `measure` yields for a batch. Equal passages get exactly equal values."""
    columns = {passage: column for column, passage in enumerate(sorted(set(passages)))}
    table = torch.full((rows, len(columns)), torch.nan, dtype=torch.float64, device="cpu")
    table = checkpoint.state.get("totals", table).clone()
    done = table[0].isfinite().tolist()

    def work(batch: Sequence[Passage], advance: Advance) -> Iterator[tuple[list[int], Tensor]]:
        found = table.new_empty(rows, len(batch))
        for row, values in measure(batch):
            if not values.isfinite().all():
                raise FloatingPointError(
                    "A text's log-probability or its gradient is not finite. If the model is in half precision, load "
                    "it in float32; otherwise check the hooks and the weights."
                )
            found[row] = values
            advance(values.numel() // len(batch) * sum(map(_length, batch)))
        yield [columns[passage] for passage in batch], found

    def add(part: tuple[list[int], Tensor]) -> None:
        table[:, part[0]] = part[1]

    map_reduce(
        [passage for passage, column in columns.items() if not done[column]],
        work,
        add,
        lambda: {"totals": table.clone()},
        batches=batches,
        cost=lambda passage: rows * _length(passage),
        budget=budget,
        checkpoint=checkpoint,
        label=label,
        neighbours=True,  # sorted neighbours share their prefixes
    )
    return table[:, [columns[passage] for passage in passages]]


def log_probabilities(
    scorer: Scorer, passages: Sequence[Passage], variants: int, label: str | None, checkpoint: Checkpoint
) -> Float[Tensor, "variant passage"]:
    """The summed log-probability of each passage's scored tokens."""
    return measure_passages(passages, variants, scorer.batches, scorer.run, scorer.engine.budget, label, checkpoint)
