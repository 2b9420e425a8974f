"""On whole texts: each one's perplexity under several masks, and each head's importance for the loss.

A text's loss is the mean negative log-probability of its tokens after the first, and its perplexity the exponential of
that. A head's importance is the mean over texts of |d loss / d gate|, where the gate scales the head at every position
(Michel et al. 2019). Ranking costs a forward and a backward pass, and changes no weight.
"""

from collections.abc import Iterable, Sequence
from typing import TypedDict, Unpack

import numpy as np
import torch
from jaxtyping import Float

from circuits.files import PathLike
from circuits.results import Scores
from circuits.results.statistics import PairMeans
from circuits.runs import Passages, Run
from circuits.runs.texts import TableRows, measure_passages, resume_on_texts
from circuits.tasks import Corpus
from circuits.tasks.texts import (
    digest,
    summed_loss,
    teacher_forced,
)
from interventions import hooks
from interventions.engines.likelihood import Passage, scorer
from interventions.model import Hook, Model, Runner, check_unfolded
from interventions.spaces import space_of
from interventions.tensors.devices import own_turn
from interventions.tensors.layers import widen

__all__ = ["perplexities", "rank_heads"]

Texts = Iterable[str] | Corpus


class Reading(TypedDict, total=False):
    """How texts are given to the model.

    Attributes:
        max_length: The most tokens at once. By default the model's context, up to 2,048.
        long: What happens to a longer text. `"window"`, the default, scores all of it with a window that moves on by
            half. `"truncate"` scores only its beginning, as Li et al. 2024 do.
        bos: Start with a BOS, so that the first token is scored too. By default not, as in that paper.
    """

    max_length: int | None
    long: str
    bos: bool


@own_turn()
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

    Masks from `hooks.silence` or `reserve.mask` run on the fused engine, which does once what they have in common.
    Only they can be resumed from a `checkpoint`, since other hooks cannot be told apart.
    """
    masks, cut = list(masks), Passages.of(model, texts, **reading)
    if not masks:
        raise ValueError("Give at least one mask. An empty list of hooks is the intact model.")
    run, scoring = (
        Run("perplexities", model, {"checkpoint": checkpoint, "progress": progress}),
        scorer(model, masks, engine),
    )
    resume_on_texts(run, cut.passages, masks)
    sums = measure_passages(run, cut.passages, len(masks), scoring.run, "Masking", scoring)
    return np.exp(-cut.per_token(sums))


@own_turn()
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

    `running_sum=True` repeats the code of Li et al. 2024, which never resets the gradient: each text then adds the
    absolute value of the sum so far. That depends on the order, and has no interval.
    """
    run = Run(
        "rank_heads", model, {"batch_size": batch_size, "checkpoint": checkpoint, "seed": seed, "progress": progress}
    )
    cut, space = Passages.of(model, texts, **reading), space_of(model, "heads")
    check_unfolded(model)
    runner, first = Runner(model), next(model.parameters())
    resume_on_texts(run, cut.passages, [], gradients=True, method="rank_heads")

    def slopes(batch: Sequence[Passage]) -> TableRows:
        inputs, targets = teacher_forced(batch, first.device)
        gates = widen(first.new_zeros(len(space), len(batch))).requires_grad_()  # each text has its own
        with torch.enable_grad():
            real = torch.ones_like(inputs, dtype=torch.bool)
            gating = hooks.gate(model, dict(zip(space.names, gates, strict=True)), tokens=inputs, attention_mask=real)
            loss = summed_loss(runner(inputs, real, gating), targets)
            return [(slice(None), torch.autograd.grad(loss, gates)[0].cpu().double())]

    sums = measure_passages(run, cut.passages, len(space), slopes, "Ranking")
    gradients = torch.from_numpy(cut.per_token(sums))
    means = PairMeans.of(gradients.cumsum(1).abs().mean(1, keepdim=True) if running_sum else gradients.abs())
    about = run.provenance(running_sum=running_sum, **reading)
    about |= {"task": getattr(texts, "name", "texts"), "task_hash": digest(sorted(cut.passages))}
    about |= {"pairs": gradients.shape[1], "metric": "loss", "source": "zero", "engine": "hooks"}
    return Scores(tuple(space.names), orientation=1, importance=True, **means.fields(), **Scores.scope(space), **about)
