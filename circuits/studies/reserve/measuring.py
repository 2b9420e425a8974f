"""Rank the heads by their importance, silence a share of them, and measure each text's perplexity.

A text's loss is the mean negative log-probability of its tokens after the first, and its perplexity the exponential of
that. A head's importance is the mean over texts of |d loss / d gate|, where the gate scales the head at every position
(Michel et al. 2019). Ranking costs a forward and a backward pass, and changes no weight.
"""

import math
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import TypedDict, Unpack

import numpy as np
import torch
from jaxtyping import Float

from circuits import Corpus, Scores
from circuits.files import PathLike
from circuits.results.statistics import PairMeans
from circuits.runs import Passages, Run
from circuits.runs.texts import TableRows, measure_passages, resume_on_texts
from circuits.tasks.texts import (
    digest,
    summed_loss,
    teacher_forced,
)
from interventions import hooks
from interventions.core.errors import check_choice
from interventions.core.sites import Sites, select
from interventions.engines.likelihood import Passage, scorer
from interventions.model import Hook, Model, Runner, check_unfolded, name_of, shape_of
from interventions.spaces import space_of
from interventions.tensors.devices import own_turn
from interventions.tensors.layers import widen
from interventions.tensors.memory import without_onednn

Texts = Iterable[str] | Corpus
KINDS = "bidirectional", "top", "bottom", "random", "embedding"
SHARES: tuple[float, ...] = tuple(percent / 100 for percent in range(0, 100, 3))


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

    Masks from `mask` or `hooks.silence` run on the fused engine, which does once what they have in common. Only they
    can be resumed from a `checkpoint`, since other hooks cannot be told apart.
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

    `running_sum=True` repeats the authors' code, which never resets the gradient: each text then adds the absolute
    value of the sum so far. That depends on the order, and has no interval.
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
        with torch.enable_grad(), without_onednn(first):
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


def mask(
    model: Model, ranking: Scores | Sites | None, share: float, kind: str = "bidirectional", *, seed: int = 0
) -> hooks.Silence:
    """Hook functions that silence 2h of the N heads, where h is half of `share` times N, rounded down.

    `ranking` is from `rank_heads`, or lists all heads, the most important first. `"bidirectional"` takes h from each
    of its ends, `"top"` and `"bottom"` all from one, and `"random"` follows an order drawn from `seed`. So each mask
    holds those of smaller shares. `"embedding"` zeroes that share of the embedding's columns instead, from the last.
    The last two need no ranking. The result's `.heads` says which heads it silences.
    """
    check_choice("kind", kind, KINDS)
    (share,), shape = checked_shares([share]), shape_of(model)
    if kind == "embedding":
        return hooks.silence(model, columns=_count(share, shape.d_model))
    heads = select("heads", shape)
    if kind == "random":
        order = [heads[index] for index in np.random.default_rng(seed).permutation(len(heads))]
    else:
        order = select(ranking.top(len(ranking)) if isinstance(ranking, Scores) else ranking or (), shape)
        if sorted(order) != heads:
            raise ValueError(f"The ranking must have all {len(heads)} heads of {name_of(model)}. Use rank_heads.")
    half = _count(share, len(heads)) // 2
    top, bottom = {"bidirectional": (half, half), "bottom": (0, 2 * half)}.get(kind, (2 * half, 0))
    return hooks.silence(model, order[:top] + order[len(order) - bottom :])


def checked_shares(shares: Iterable[float]) -> list[float]:
    """In ascending order."""
    if not (given := list(shares)) or not all(isinstance(share, Real) and 0 <= share <= 1 for share in given):
        raise ValueError(f"A share is a number from 0 to 1, such as 0.09 for 9%. Give some, not {given!r:.80}.")
    return sorted(set(map(float, given)))


def _count(share: float, total: int) -> int:
    return math.floor(round(share * total, 6))  # 0.57 * 1200 is just under 684 in binary
