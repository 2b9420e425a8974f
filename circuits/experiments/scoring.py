"""Score passages under lists of hooks, with progress and checkpoints."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.experiments.checkpoints import Checkpoint
from circuits.experiments.progress import progress_bar
from interventions.engines.likelihood import Passage, Scorer


def log_probabilities(
    scorer: Scorer, passages: Sequence[Passage], variants: int, label: str | None, saved: Checkpoint | None = None
) -> Float[Tensor, "variant passage"]:
    """The summed log-probability of each passage's scored tokens. Equal passages get exactly equal values."""
    saved = saved or Checkpoint(None, dict)
    places = {passage: place for place, passage in enumerate(sorted(set(passages)))}
    totals = torch.full((variants, len(places)), torch.nan, dtype=torch.float64, device="cpu")
    totals = saved.state.get("totals", totals).clone()
    done = totals[0].isfinite().tolist()
    lengths = [len(passage.tokens) for passage in places]
    finished = sum(length for length, known in zip(lengths, done, strict=True) if known)
    with saved.saving(), progress_bar(label, variants * sum(lengths), variants * finished) as bar:
        for batch in scorer.batches(list(places)):
            columns = [places[passage] for passage in batch]
            if all(done[column] for column in columns):
                continue
            for variant, values in scorer.run(batch):
                if not values.isfinite().all():
                    raise FloatingPointError(
                        "A text's log-probability is not finite. If the model is in half precision, load it in "
                        "float32; otherwise check the hooks and the weights."
                    )
                totals[variant, columns] = values
                bar.update(sum(lengths[column] for column in columns))
            if saved.path is not None:
                saved.update(totals=totals.clone())
    return totals[:, [places[passage] for passage in passages]]
