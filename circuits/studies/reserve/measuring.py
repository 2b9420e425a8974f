"""The perplexity of each text under masks, and the importance of each head to it.

A text's loss is the mean negative log-probability of its tokens after the first, and its perplexity the exponential of
that. A head's importance is the mean over texts of |d loss / d gate|, where the gate scales the head at every position
(Michel et al. 2019). Ranking costs a forward and a backward pass, and changes no weight.
"""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypedDict, Unpack

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.io.files import PathLike
from circuits.results import Scores
from circuits.results.statistics import PairMeans
from circuits.runs.provenance import text_provenance
from circuits.runs.texts import TableRows, checkpoint_of, log_probabilities, measure_passages, text_batches
from circuits.tasks import Corpus
from circuits.tasks.passages import checked_window, starts_with_bos, summed_loss, teacher_forced, tokenized, windows
from circuits.tasks.texts import digest
from interventions import hooks
from interventions.adapter import Hook, Model, Runner, check_unfolded, name_of
from interventions.engines.likelihood import Passage, scorer
from interventions.errors import check_choice, check_count
from interventions.layers import widen
from interventions.memory import Budget
from interventions.onednn import without_onednn
from interventions.spaces import space_of

Texts = Iterable[str] | Corpus


class Reading(TypedDict, total=False):
    """How texts are given to the model.

    Attributes:
        max_length: The most tokens at once. By default the model's context, up to 2,048.
        long: What happens to a longer text. `"window"`, the default, scores all of it with a window that moves on by
            half. `"truncate"` scores only its beginning, as the paper does.
        bos: Start with a BOS, so that the first token is scored too. By default not, as in the paper.
    """

    max_length: int | None
    long: str
    bos: bool


@dataclass(frozen=True)
class Passages:
    """Texts as passages, and the text that each belongs to."""

    passages: list[Passage]
    owners: Int[np.ndarray, " passage"]

    @classmethod
    def of(
        cls, model: Model, texts: Texts, max_length: int | None = None, long: str = "window", bos: bool = False
    ) -> "Passages":
        check_choice("long", long, ("window", "truncate"))
        window = checked_window(model, max_length, "max_length")
        bos = starts_with_bos(model, bos)
        rows = (
            tokenized(model, texts.texts, bos, texts.origins)
            if isinstance(texts, Corpus)
            else tokenized(model, texts, bos)
        )
        parts = [windows(row, bos, window, window // 2)[: 1 if long == "truncate" else None] for row in rows]
        return cls([passage for part in parts for passage in part], np.arange(len(parts)).repeat([*map(len, parts)]))

    @property
    def lengths(self) -> Float[np.ndarray, " text"]:
        """The tokens that are scored."""
        return np.bincount(self.owners, [passage.scored for passage in self.passages])

    def per_token(self, sums: Float[Tensor, "row passage"]) -> Float[np.ndarray, "row text"]:
        return np.stack([np.bincount(self.owners, row) for row in sums.numpy()]) / self.lengths


def perplexities(
    model: Model,
    texts: Texts,
    masks: Iterable[Sequence[Hook]] = ((),),
    *,
    engine: str = "auto",
    checkpoint: PathLike | None = None,
    progress: bool = True,
    **reading: Unpack[Reading],
) -> Float[np.ndarray, "mask text"]:
    """Each text's perplexity under each list of hooks. An empty list is the intact model.

    Masks from `mask` or `hooks.silence` run on the fused engine, which does once what they have in common. Only they
    can be resumed from a `checkpoint`, since other hooks cannot be told apart.
    """
    masks, cut = list(masks), Passages.of(model, texts, **reading)
    if not masks:
        raise ValueError("Give at least one mask. An empty list of hooks is the intact model.")
    scoring, saved = scorer(model, masks, engine), checkpoint_of(checkpoint, model, cut.passages, masks)
    sums = log_probabilities(scoring, cut.passages, len(masks), "Masking" if progress else None, saved)
    return np.exp(-cut.per_token(sums))


@torch.inference_mode(False)
def rank_heads(
    model: Model,
    texts: Texts,
    *,
    running_sum: bool = False,
    batch_size: int | None = None,
    checkpoint: PathLike | None = None,
    seed: int = 0,
    progress: bool = True,
    **reading: Unpack[Reading],
) -> Scores:
    """Each head's importance, which depends on neither the order of the texts nor the batches.

    `running_sum=True` repeats the authors' code, which never resets the gradient: each text then adds the absolute
    value of the sum so far. That depends on the order, and has no interval.
    """
    began, cut, space = time.perf_counter(), Passages.of(model, texts, **reading), space_of(model, "heads")
    check_unfolded(model)
    if batch_size is not None:
        check_count("batch_size", batch_size)
    runner, first = Runner(model), next(model.parameters())
    saved = checkpoint_of(checkpoint, model, cut.passages, [], gradients=True, method="rank_heads")

    def slopes(batch: Sequence[Passage]) -> TableRows:
        inputs, targets = teacher_forced(batch, first.device)
        gates = widen(first.new_zeros(len(space), len(batch))).requires_grad_()  # each text has its own
        with torch.enable_grad(), without_onednn(first):
            gating = hooks.gate(model, dict(zip(space.names, gates, strict=True)))
            loss = summed_loss(runner(inputs, torch.ones_like(inputs, dtype=torch.bool), gating), targets)
            return [(slice(None), torch.autograd.grad(loss, gates)[0].cpu().double())]

    alike = partial(text_batches, size=batch_size, device=first.device, backward=True)
    sums = measure_passages(
        cut.passages, len(space), alike, slopes, Budget(first.device), "Ranking" if progress else None, saved
    )
    gradients = torch.from_numpy(cut.per_token(sums))
    means = PairMeans.of(gradients.cumsum(1).abs().mean(1, keepdim=True) if running_sum else gradients.abs())
    about = text_provenance("rank_heads", name_of(model), began, {"running_sum": running_sum, **reading})
    about |= {"task": getattr(texts, "name", "texts"), "task_hash": digest(sorted(cut.passages)), "seed": int(seed)}
    about |= {"pairs": gradients.shape[1], "metric": "loss", "source": "zero", "engine": "hooks"}
    return Scores(tuple(space.names), orientation=1, importance=True, **means.fields(), **Scores.scope(space), **about)
