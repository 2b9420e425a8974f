"""Measure passages of text, with progress, checkpoints, and the work shared between processes."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from circuits import processes
from circuits.experiments import fingerprints
from circuits.experiments.checkpoints import Checkpoint, weights_identity
from circuits.experiments.progress import progress_bar
from circuits.files import PathLike
from circuits.tasks.texts import digest
from interventions.adapter import Hook, Model
from interventions.engines.likelihood import Passage, Scorer
from interventions.hooks import Silence
from interventions.memory import Budget
from interventions.rows import Tokens

Rows = Iterable[tuple[int | slice, Float[Tensor, "*row passage"]]]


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


def measured(
    passages: Sequence[Passage],
    rows: int,
    batches: Callable[[Sequence[Passage]], Iterable[Sequence[Passage]]],
    measure: Callable[[Sequence[Passage]], Rows],
    budget: Budget,
    label: str | None,
    saved: Checkpoint,
) -> Float[Tensor, "row passage"]:
    """A table whose rows `measure` yields for a batch. Equal passages get exactly equal values."""
    places = {passage: place for place, passage in enumerate(sorted(set(passages)))}
    totals = torch.full((rows, len(places)), torch.nan, dtype=torch.float64, device="cpu")
    totals = saved.state.get("totals", totals).clone()
    done = totals[0].isfinite().tolist()
    own = processes.share([passage for passage, place in places.items() if not done[place]], together=True)

    def columns(batch: Sequence[Passage]) -> Iterator[tuple[list[int], Tensor]]:
        found = totals.new_empty(rows, len(batch))
        for row, values in measure(batch):
            if not values.isfinite().all():
                raise FloatingPointError(
                    "A text's log-probability or its gradient is not finite. If the model is in half precision, load "
                    "it in float32; otherwise check the hooks and the weights."
                )
            found[row] = values
            bar.update(values.numel() // len(batch) * sum(len(tokens) for tokens, _ in batch))
        yield [places[passage] for passage in batch], found

    def enter(part: tuple[list[int], Tensor]) -> None:
        totals[:, part[0]] = part[1]

    with progress_bar(label, rows * sum(len(tokens) for tokens, _ in own)) as bar:
        saved.collect(budget.each(batches(own), columns), enter, lambda: {"totals": totals.clone()})
    return totals[:, [places[passage] for passage in passages]]


def log_probabilities(
    scorer: Scorer, passages: Sequence[Passage], variants: int, label: str | None, saved: Checkpoint
) -> Float[Tensor, "variant passage"]:
    """The summed log-probability of each passage's scored tokens."""
    return measured(passages, variants, scorer.batches, scorer.run, scorer.engine.budget, label, saved)
