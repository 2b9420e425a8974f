"""Activation patching and causal mediation (Vig et al. 2020, arXiv 2004.12265).

score(site) = mean over pairs of metric(run with the site set to its source) - metric(run)

By default the run is the clean one and the source the corrupt one, so a head that helps has a negative
logit difference and a positive NIE. The cost is one partial forward pass for each site.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Unpack

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuits.methods.score.attribution import INPUT, estimate, integrated
from circuits.results import Estimate, Scores
from circuits.results.statistics import PairMeans
from circuits.runs import Chunk, Options, PairBatch, PairRun, start, takes_options
from circuits.runs.sizing import Batches
from circuits.tasks import Task
from interventions.core.errors import check_choice, check_count
from interventions.core.positions import PositionSet
from interventions.core.sites import Sites, listed
from interventions.model import Model
from interventions.spaces import Group, Space, parts, space_of
from interventions.tensors.memory import batched


@takes_options()
def patch(
    model: Model,
    task: Task,
    over: Sites = "heads",
    *,
    effect: str = "indirect",
    together: bool = False,
    top: int | None = None,
    **options: Unpack[Options],
) -> Scores:
    """The exact change in the metric when each site in turn is set to its source. `Options` has the other keywords.

    Args:
        over: `"heads"`, `"mlps"`, `"nodes"` (both), `"neurons"`, `"residual"`, `"qkv"`, `"patterns"`, `"edges"`,
            a `Dictionary`, or a list of sites, edges, dictionaries or features.
            A name such as `"a9.h7+a10.h9"` patches those at once.
        effect: `"indirect"` is the effect through the site. `"direct"` is that through all else: the
            corrupt run with the site held at its clean value, against the clean run.
        together: Patch all of `over` at once, for one score.
        top: Rank all sites by attribution, and patch only the leaders, until the `top` largest absolute scores
            are exact. `Scores.exact` marks which are. A site whose effect attribution does not see, such as one
            behind a saturated softmax or one whose direct and indirect effects cancel, can be missed.
    """
    check_choice("effect", effect, ("indirect", "direct"))
    direct = effect == "direct"
    if direct and options["direction"] != "noise":
        raise ValueError("The direct effect is measured from the clean run. Leave direction out, or swap the task.")
    space = space_of(model, over)
    groups = _groups(space, over, together)
    if top is not None:
        check_count("top", top)
        if direct or any(len(group) > 1 for group in groups):
            raise ValueError(
                "top= screens the indirect effects of single sites. Leave it out for sets or direct effects."
            )
    run = start("patch", model, task, {**options, "direction": "denoise"} if direct else options, space)
    names = run.names(["+".join(space.names[member] for member in group) for group in groups])
    run.resume({"over": (*names, *space.hashes)}, gradients=top is not None, effect=effect, top=top and int(top))
    if top is None:
        means, exact = sweep(run, run.batches(), groups, run.position_sets, "Patching", from_clean=direct), None
    else:
        means, exact = _screen(run, top)
    about = run.provenance({"direction": options["direction"]})
    return Scores(names, orientation=run.orientation, exact=exact, **Scores.scope(space), **means.fields(), **about)


def sweep(
    run: PairRun,
    batches: Batches,
    groups: Sequence[Group],
    sets: Sequence[PositionSet],
    label: str,
    from_clean: bool = False,
) -> PairMeans:
    """The exact effect of patching each group of members, at each set of positions."""

    def effects(some: Sequence[Group], where: PositionSet, batch: PairBatch) -> Float[Tensor, "group pair"]:
        batch = batch.at(where)
        baseline = batch.value(batch.context.clean) if from_clean else None
        return batch.effects(run.patched(batch, some), baseline)

    chunks = []
    for indices in in_chunks(run.space, groups):
        some = [groups[index] for index in indices]
        for column, where in enumerate(sets):
            names = [index * len(sets) + column for index in indices]
            chunks.append(Chunk(names, partial(effects, some, where), run.costs(some).sum()))
    key = [list(group) for group in groups], [where.label for where in sets]
    return run.mean(chunks, batches, key=key, label=label)


def in_chunks(space: Space, groups: Sequence[Group]) -> Iterator[list[int]]:
    """Indices into `groups`, in forward order, a few hundred at a time."""
    order = sorted(range(len(groups)), key=lambda index: space.start(groups[index]))
    return batched(order, max(256, len(groups) // 64))


@takes_options(without=["positions", "source", "direction", "reference"])
def total_effect(model: Model, task: Task, **options: Unpack[Options]) -> Estimate:
    """The change in the metric from the clean prompts to the corrupt ones."""
    run = start("total_effect", model, task, options)

    def effect(batch: PairBatch) -> Float[Tensor, "1 pair"]:
        assert batch.corrupt_logits is not None
        return batch.effects(batch.value(batch.corrupt_logits)[None])

    means = run.mean([Chunk([0], effect)], label="Total effect")
    return Estimate(("total effect",), **means.fields(), **run.provenance())


def _screen(run: PairRun, top: int) -> tuple[PairMeans, Bool[Tensor, " name"]]:
    """Estimate every score by attribution, and patch the leaders. Also return which scores are exact.

    Estimates near the cut are often out of order, so half as many again as are wanted get patched at first. If a
    leader's exact score then drops below an estimate, that site is patched too, until the top is all exact.
    """
    estimator, _ = integrated(run, run.space)
    batches, sets = run.batches([INPUT], gradients=True, reuse=True), run.position_sets
    means = estimate(run, batches, run.space, estimator, "Screening", run.metric.change)
    exact = torch.zeros_like(means.means, dtype=torch.bool)
    wanted = math.ceil(1.5 * top)
    while leaders := [i for i in means.means.abs().argsort(descending=True)[:wanted].tolist() if not exact[i]]:
        for column, where in enumerate(sets):
            if names := [name for name in leaders if name % len(sets) == column]:
                groups = [(name // len(sets),) for name in names]
                means.put(names, sweep(run, batches, groups, [where], "Patching"))
        exact[leaders], wanted = True, top
    return means, exact


def _groups(space: Space, over: Sites, together: bool) -> list[Group]:
    """The sets of members that each get a score."""
    items = listed(over)
    if together or all(len(parts(item)) == 1 for item in items):
        return [range(len(space))] if together else [(member,) for member in range(len(space))]
    groups: list[Group] = []
    for item in items:
        members = space.find(parts(item))
        groups += [tuple(members)] if len(parts(item)) > 1 else [(member,) for member in members]
    return list(dict.fromkeys(groups))
