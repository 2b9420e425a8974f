"""How good a dictionary is on some texts.

loss recovered = (loss with the site at zero - loss with the reconstruction) / (loss with the site at zero - loss)

The loss is the model's on each next token. The cost is one pass for the features, and three for the losses.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.metrics import METRICS
from circuits.runs import Chunk, PairBatch, PairRun, start
from circuits.runs.features import fits, summed
from circuits.runs.texts import encoded_texts
from circuits.tasks import Task
from circuits.tasks.encoding import Encoded, Pair
from circuits.tasks.texts import checked_texts, checked_window, tokenized, windows
from interventions.core.gates import Activations, Gates
from interventions.core.rows import Rows
from interventions.model import Model, shape_of
from interventions.model.anatomy.outline import bos_id
from interventions.spaces import Features
from interventions.spaces.features.dictionary import Dictionary
from interventions.spaces.features.space import Part


class Reconstruction(NamedTuple):
    """The measures of a dictionary. An encoder predicts no next token, so its last two are NaN.

    Attributes:
        variance_explained: The share of the site's variance.
        active: The mean number of features on a token.
        dead: The share of the features that are active on no token of these texts. It falls as the texts grow.
        tokens: How many tokens those are.
        loss_recovered: It is 1 if the reconstruction does as well as the site, and 0 if it does no better than zero.
        loss_added: The rise in the loss with the reconstruction in the site's place, in nats for each token.
    """

    variance_explained: float
    active: float
    dead: float
    tokens: int
    loss_recovered: float
    loss_added: float


def measured(
    model: Model, dictionary: Dictionary, texts: Task | Iterable[str], max_length: int | None, progress: bool
) -> Reconstruction:
    space = Features(model, [dictionary.error])
    (part,) = space.parts
    part.source = "zero"  # without its error, the site is its reconstruction
    task = texts if isinstance(texts, Task) else Task(["a"])  # the run gets the passages in its place
    run = start("reconstruction", model, task, {"source": "zero", "progress": progress}, warn=False)
    if not isinstance(texts, Task):
        prompts = _passages(model, texts, max_length)
        run = replace(run, pairs=[Pair(index, each, each, (), ()) for index, each in enumerate(prompts)])

    def counts(rows: Rows, cache: Activations) -> Float[Tensor, " 1+feature"]:
        tokens = rows.between(np.minimum(1, rows.lengths - 1), rows.lengths)
        active = part.dictionary.active(part.read(cache.at(part.input, tokens).flatten(1)))
        found = active.values.new_zeros(1 + len(dictionary))
        found[0] = len(tokens)
        return found.index_copy_(0, 1 + active.features, active.values.count_nonzero(0).to(found))

    (fit,), found = fits(run, [part], run.pairs), summed(run, run.pairs, [part], counts)
    dead = float((found[1:] == 0).double().mean())
    return Reconstruction(*fit, dead, int(found[0]), *_losses(replace(run, space=space), part))


def _passages(model: Model, texts: Iterable[str], max_length: int | None) -> list[Encoded]:
    shape = shape_of(model)
    window = checked_window(model, min(128, shape.n_ctx) if max_length is None else max_length, "max_length")
    if not shape.causal:
        sequences, *_ = encoded_texts(model, checked_texts(texts), window, True, True)
        return [Encoded(tokens, {"last": range(1)}) for tokens in sequences]
    has_bos = bos_id(model.tokenizer) is not None
    whole = tokenized(model, texts, has_bos)
    return [Encoded(each.tokens, {}) for tokens in whole for each in windows(tokens, has_bos, window, window)]


def _losses(run: PairRun, part: Part) -> tuple[float, float]:
    """Each passage is run as its first token, with all the rest as the answer."""
    long = [pair.clean.tokens for pair in run.pairs if len(pair.clean.tokens) > 2]
    if not run.engine.shape.causal or not long:
        return math.nan, math.nan
    pairs = [Pair(i, Encoded(each[:1], {}), Encoded(each[:1], {}), (each[1:],), ()) for i, each in enumerate(long)]
    run = replace(run, pairs=pairs, metric=METRICS["log_prob"])

    def losses(batch: PairBatch) -> Float[Tensor, "3 pair"]:
        engine, batch = run.engine, batch.only(batch.rows.filled & (batch.rows.positions > 0))
        spliced = run.space.run(engine, batch, batch.readout, torch.ones(1, device="cpu"))
        zeroed = engine.run(batch, Gates.at([part.point], 1, engine.device), batch.readout)
        return -batch.finite(torch.cat([batch.unpatched[None], spliced, zeroed]).cpu().double())

    clean, spliced, zeroed = run.mean([Chunk(range(3), losses)], label="Splicing").sums[1].tolist()
    recovered = (zeroed - spliced) / (zeroed - clean) if zeroed != clean else math.nan
    return recovered, (spliced - clean) / sum(len(tokens) - 1 for tokens in long)
