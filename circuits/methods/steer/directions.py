"""The direction in which a site's activation differs between the clean and the corrupt prompts.

It is the difference of means that steering adds (Rimsky et al. 2024, arXiv 2312.06681), and that Arditi et al. 2024
(arXiv 2406.11717) project out:

direction = mean over pairs of (clean activation - corrupt activation)

So adding it moves a corrupt prompt towards the clean ones. The cost is the two plain runs.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.metrics import METRICS
from circuits.runs import Chunk, Options, PairBatch, PairRun, start, takes_options
from circuits.runs.batch import Source
from circuits.tasks import Task
from circuits.tasks.encoding import Pair
from interventions.core.sites import Site, Sites, by_point, read_site
from interventions.hooks.steering import vector_sites
from interventions.model import Model, shape_of
from interventions.tensors.devices import upload
from interventions.tensors.layers import widen

Vector = Float[Tensor, " width"]

ANSWER = "answer"
_CANCELLED = 1e-6  # a difference of this share of the activation's size is only rounding


@takes_options(without=["metric", "source", "direction", "reference", "seed"], positions="last")
def direction(model: Model, task: Task, site: Sites, **options: Unpack[Options]) -> Vector | dict[str, Vector]:
    """The mean of clean minus corrupt at a site, by default at the last token. The task needs no answers.

    A list of sites, or a family such as `"residual"`, gives a vector for each by its name, from the same two runs.

    `positions` are found in each prompt by itself, and a prompt's activation is the mean over them. So a slot may have
    more tokens in one prompt of a pair than in the other. `"answer"` is all tokens of the answer: the clean prompt's,
    against the wrong answer after the corrupt prompt. A task needs only one of those two contrasts.

    A vector is not normalised. It is on the model's device, and in float32 if the model is in half precision.
    A direction of zero is refused, unless another site has a real one.
    """
    sites = vector_sites(site, shape_of(model))
    on_answers = isinstance(task, Task) and options["positions"] == ANSWER and ANSWER not in task.slot_names
    if on_answers and (task.answers is None or not shape_of(model).causal):
        raise ValueError("positions='answer' needs a task with answers, and a causal model. Use positions='last'.")
    if isinstance(task, Task) and task.corrupt is None and not (on_answers and task.wrong_answers):
        raise ValueError("A direction is clean minus corrupt, but the task has no corrupt prompts. Add them.")

    given: Options = {**options, "positions": "all", "source": "zero"} if on_answers else options
    run = start("direction", model, task, given, at_once=True)
    run.resume(site=", ".join(map(str, sites)), positions=str(options["positions"]))
    sides = {side: _one_side(run, side, on_answers) for side in ("clean", "corrupt")}
    clean, corrupt = (_means(each, sites, side, on_answers) for side, each in sides.items())
    vectors = {}
    for each, ours, theirs in zip(sites, clean, corrupt, strict=True):
        vector = (ours - theirs) * ((ours - theirs).norm() > _CANCELLED * ours.norm())
        vectors[str(each)] = vector.to(torch.promote_types(run.engine.dtype, torch.float32))
    if not any(vector.any() for vector in vectors.values()):
        raise ValueError(
            f"The direction at {sites[-1]} is zero. Either the prompts do not differ yet at that site and position, or "
            "the pairs cancel out, as when each is also there the other way round. Choose a later site or position, "
            "or give all the clean prompts the same side of the contrast."
        )
    vectors = {name: vector.to(run.engine.device) for name, vector in vectors.items()}
    return vectors if read_site(site) is None else vectors[str(sites[0])]


def _one_side(run: PairRun, side: str, on_answers: bool) -> PairRun:
    """A run of only the clean or only the corrupt prompts. Its source is zero, so that no other prompt is run."""
    pairs = []
    for pair in run.pairs:
        prompt, answers = getattr(pair, side), pair.answers if side == "clean" else pair.wrong_answers or pair.answers
        # An answer's last token is teacher-forced only if another follows it.
        followed = tuple((*answer, 0) for answer in answers) if on_answers else ()
        if len(prompt.tokens) + max(map(len, followed), default=1) - 1 > run.engine.shape.n_ctx:
            raise ValueError(f"pair {pair.index}: the prompt and its answer exceed the model's context. Shorten them.")
        pairs.append(Pair(pair.index, prompt, prompt, followed, ()))
    name = f"the {side} activation"  # as an error names a value that is not finite
    one_side = replace(run, pairs=pairs, source=Source("zero"), metric=replace(METRICS["kl"], name=name))
    return one_side.at_positions(run.options["positions"], at_once=True)


def _means(run: PairRun, sites: Sequence[Site], side: str, on_answers: bool) -> Sequence[Vector]:
    def measure(batch: PairBatch) -> Float[Tensor, "width pair"]:
        chosen = batch.rows.forced if on_answers else batch.at(run.where).gated
        assert chosen is not None
        owners, means = upload(batch.owner, chosen.device), {}
        counts = owners.new_zeros(len(batch.pairs)).index_add_(0, owners, chosen.sum(1))
        for point in points:
            sums = widen(batch.base.padded(point)).to(chosen.device).where(chosen[..., None, None], 0).sum(1)
            by_pair = sums.new_zeros(len(batch.pairs), *sums.shape[1:]).index_add_(0, owners, sums)
            means[point] = by_pair / counts[:, None, None]
        return batch.finite(torch.cat([means[point][:, unit] for point, unit in sites], 1).T.cpu().double())

    points, widths = by_point(sites), [run.engine.shape.axes(point)[1] for point, _ in sites]
    chunks = [Chunk(range(sum(widths)), measure)]
    return run.mean(chunks, run.batches(points), key=side, label=f"direction, {side} prompts").means.split(widths)
