"""The direction in which a site's activation differs between the clean and the corrupt prompts.

It is the difference of means that steering adds (Rimsky et al. 2024, arXiv 2312.06681), and that Arditi et al. 2024
(arXiv 2406.11717) project out:

direction = mean over pairs of (clean activation - corrupt activation)

So adding it moves a corrupt prompt towards the clean ones. The cost is the two plain runs.
"""

from dataclasses import replace
from typing import Unpack

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.runs import Chunk, Options, PairBatch, PairRun, start, takes_options
from circuits.runs.batch import Source
from circuits.tasks import Task
from circuits.tasks.encoding import Pair
from interventions.core.sites import Site, SiteLike
from interventions.hooks.steering import vector_sites
from interventions.model import Model, shape_of
from interventions.tensors.layers import widen

_CANCELLED = 1e-6  # a difference of this share of the activation's size is only rounding


@takes_options(without=["metric", "source", "direction", "reference", "seed"], positions="last")
def direction(model: Model, task: Task, site: SiteLike, **options: Unpack[Options]) -> Float[Tensor, " width"]:
    """The mean of clean minus corrupt at one site, by default at the last token. The task needs no answers.

    `positions` are found in each prompt by itself, and a prompt's activation is the mean over them. So a slot may have
    more tokens in one prompt of a pair than in the other. The vector is not normalised. It is on the model's device,
    and in float32 if the model is in half precision. A direction of zero is refused.
    """
    sites = vector_sites(site, shape_of(model))
    if len(sites) > 1:
        raise ValueError(f"{site!r:.80} is {len(sites)} sites, but a direction belongs to one. Give one, such as 'r6'.")
    if isinstance(task, Task) and task.corrupt is None:
        raise ValueError("A direction is clean minus corrupt, but the task has no corrupt prompts. Add them.")

    run = start("direction", model, task, options, at_once=True)
    run.resume(site=str(sites[0]))
    sides = {side: _one_side(run, side) for side in ("clean", "corrupt")}
    clean, corrupt = (_mean(each, sites[0], side) for side, each in sides.items())
    if (clean - corrupt).norm() <= _CANCELLED * clean.norm():
        raise ValueError(
            f"The direction at {sites[0]} is zero. Either the prompts do not differ yet at that site and position, or "
            "the pairs cancel out, as when each is also there the other way round. Choose a later site or position, "
            "or give all the clean prompts the same side of the contrast."
        )
    return (clean - corrupt).to(torch.promote_types(run.engine.dtype, torch.float32)).to(run.engine.device)


def _one_side(run: PairRun, side: str) -> PairRun:
    """A run of only the clean or only the corrupt prompts. Its source is zero, so that no other prompt is run."""
    pairs = [Pair(pair.index, getattr(pair, side), getattr(pair, side), (), ()) for pair in run.pairs]
    metric = replace(run.metric, name=f"the {side} activation")  # as an error names a value that is not finite
    one_side = replace(run, pairs=pairs, source=Source("zero"), metric=metric)
    return one_side.at_positions(run.options["positions"], at_once=True)


def _mean(run: PairRun, site: Site, side: str) -> Float[Tensor, " width"]:
    def measure(batch: PairBatch) -> Float[Tensor, "width pair"]:
        activations = widen(batch.base.padded(site.point)[:, :, site.unit])
        chosen = batch.at(run.where).gated.to(activations.device)[..., None]
        means = activations.where(chosen, 0).sum(1) / chosen.sum(1)
        return batch.finite(means.T.cpu().double())

    width = run.engine.shape.axes(site.point)[1]
    chunks = [Chunk(range(width), measure)]
    return run.mean(chunks, run.batches([site.point]), key=side, label=f"direction, {side} prompts").means
