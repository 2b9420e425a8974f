"""Activation patching and causal mediation (Vig et al. 2020, arXiv 2004.12265).

score(site) = mean over pairs of metric(run with the site set to its source) - metric(run)

By default the run is the clean one and the source the corrupt one, so a head that helps has a negative
logit difference and a positive NIE. The cost is one partial forward pass for each site.

Causal tracing (Meng et al. 2022, arXiv 2202.05262) is this with `direction="denoise"` on a task from `task.noised`.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Unpack

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuits.methods.score.attribution import INPUT, estimate, integrated
from circuits.results import Estimate, Scores
from circuits.results.statistics import PairMeans
from circuits.runs import Chunk, Options, PairBatch, PairRun, start, takes_options
from circuits.runs.sizing import Batches
from circuits.runs.stacking import Stacker
from circuits.tasks import Task
from interventions.core.errors import check_choice, check_count
from interventions.core.positions import PositionSet
from interventions.core.sites import Kind, Shape, Site, Sites, listed, read_attention, select
from interventions.model import Model, shape_of
from interventions.spaces import Group, Nodes, Space, parts
from interventions.spaces.nodes import Holding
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
    window: int = 1,
    hold: Sites = (),
    **options: Unpack[Options],
) -> Scores:
    """The exact change in the metric when each site in turn is set to its source. `Options` has the other keywords.

    Args:
        over: `"heads"`, `"mlps"`, `"nodes"` (both), `"neurons"`, `"residual"`, `"qkv"`, `"patterns"`, `"edges"`,
            a `Dictionary`, or a list of sites, edges, dictionaries or features.
            A name such as `"a9.h7+a10.h9"` patches those at once, and `"a9"` all the heads of a layer.
            `"attention"` is each layer in that way. Position-aware edges have names such as
            `"a9.h9<v>->a9.h9@io>last"`, and all of them are `"edges"` with `positions="spans"`.
        effect: `"indirect"` is the effect through the site. `"direct"` is that through all else: the
            corrupt run with the site held at its clean value, against the clean run.
        together: Patch all of `over` at once, for one score.
        top: Rank all sites by attribution, and patch only the leaders, until the `top` largest absolute scores
            are exact. `Scores.exact` marks which are. A site whose effect attribution does not see, such as one
            behind a saturated softmax or one whose direct and indirect effects cancel, can be missed.
        window: Patch each MLP, stream or whole attention together with those of the layers around it, so many in all.
        hold: Sites, such as `"mlps"` or `"attention"`, that keep their unpatched values at the patched positions.
            No effect can then pass through them there.
    """
    check_choice("effect", effect, ("indirect", "direct"))
    direct = effect == "direct"
    if direct and options["direction"] != "noise":
        raise ValueError("The direct effect is measured from the clean run. Leave direction out, or swap the task.")
    check_count("window", window)
    items = listed(over)
    names = [part for item in items for part in parts(item) if isinstance(part, str)]
    given: Options = {**options, "direction": "denoise"} if direct else options
    sets: Mapping[str, object]
    if window > 1 or any(name == "attention" or read_attention(name) is not None for name in names):
        sets = windows(shape_of(model), items, window)
        run = start("patch", model, task, given, [site for sites in sets.values() for site in sites])
    elif any("->" in name and "@" in name for name in names):
        if options["positions"] not in ("all", "spans"):
            raise ValueError("Position-aware edges already say where they act. Leave positions= out.")
        run = start("patch", model, task, {**given, "positions": "spans"}, "edges")
        sets = {"+".join(run.space.names[edge] for edge in run.space.find(parts(item))): parts(item) for item in items}
    else:
        run, sets = start("patch", model, task, given, over if isinstance(over, Space) else items), {}

    settings: dict[str, Any] = {"effect": effect, **({"window": int(window)} if window > 1 else {})}
    if held := listed(hold):
        run.space, settings["hold"] = _holding(run.space, held), ", ".join(map(str, held))
    space, groups = run.space, [] if sets else _groups(run.space, items, together)
    if top is not None:
        check_count("top", top)
        if direct or sets or held or any(len(group) > 1 for group in groups):
            raise ValueError(
                "top= screens the indirect effects of single sites. Leave it out for sets, hold= or direct effects."
            )
    if sets:
        joint = {"+".join(sets): [member for members in sets.values() for member in listed(members)]}
        return patch_sets(run, joint if together else sets, **settings)
    scored = run.names(["+".join(space.names[member] for member in group) for group in groups])
    run.resume({"over": (*scored, *space.hashes)}, gradients=top is not None, **settings, top=top and int(top))
    if top is None:
        means, exact = sweep(run, run.batches(), groups, run.position_sets, "Patching", from_clean=direct), None
    else:
        means, exact = _screen(run, top)
    about = run.provenance({"direction": options["direction"]})
    return Scores(scored, orientation=run.orientation, exact=exact, **Scores.scope(space), **means.fields(), **about)


def _holding(space: Space, names: Sequence[object]) -> Holding:
    held = [site for sites in windows(space.shape, names, 1).values() for site in sites]
    if not isinstance(space, Nodes):
        raise ValueError("hold= is for patching sites, and not edges or features. Leave it out.")
    if both := set(held) & set(space.sites):
        raise ValueError(f"{min(both)} is both patched and held, which would undo the patch. Hold other sites.")
    return Holding(space, held)


def patch_sets(run: PairRun, sets: Mapping[str, object], **settings: Any) -> Scores:
    """A score for each named set of the run's members. Those names are no space that a circuit could be cut from."""
    direct = settings.get("effect") == "direct"
    names, groups = run.names(list(sets)), [run.space.find(members) for members in sets.values()]
    run.resume({"over": names}, **settings)
    means = sweep(run, run.batches(), groups, run.position_sets, "Patching", from_clean=direct)
    about = run.provenance({"direction": "noise"} if direct else None)
    return Scores(names, orientation=run.orientation, graph=Scores.scope(run.space)["graph"], **means.fields(), **about)


def windows(shape: Shape, over: object, window: int) -> dict[str, list[Site]]:
    """The name of each score that `over` asks for, and the sites that are patched for it.

    The window around layer l runs from l - floor(window / 2) to before l + ceil(window / 2), within the model.
    """
    check_count("window", window)
    names: list[list[str]] = []
    for item in listed(over):
        if isinstance(item, str) and item == "attention":
            names += [[f"a{layer}"] for layer in shape.attending]
        elif len(parts(item)) > 1:
            names.append([name for part in parts(item) for name in _spelled(shape, part)])
        else:
            names += [[name] for name in _spelled(shape, item)]
    if not names:
        raise ValueError("over is empty. Give 'attention', or some layers or sites.")
    return {"+".join(each): [site for name in each for site in _around(shape, name, window)] for each in names}


def _spelled(shape: Shape, name: object) -> list[str]:
    sites = select([name], shape)
    return list(map(str, sites)) if read_attention(name) is None else [f"a{sites[0].point.layer}"]


def _around(shape: Shape, name: str, window: int) -> list[Site]:
    sites = select(name, shape)
    if window == 1:
        return sites
    layer, kind = sites[0].point
    if kind not in (Kind.RESIDUAL, Kind.MLP) and read_attention(name) is None:
        raise ValueError(
            f"{name} has no counterpart in the layers around it. A window is for 'residual', 'mlps' or 'attention'."
        )
    layers = range(layer - window // 2, layer + (window + 1) // 2)
    points = [point for point in shape.points(kind) if point.layer in layers]
    return [Site(point, unit) for point in points for unit in range(shape.axes(point)[0])]


def sweep(
    run: PairRun,
    batches: Batches,
    groups: Sequence[Group],
    sets: Sequence[PositionSet],
    label: str,
    from_clean: bool = False,
) -> PairMeans:
    """The exact effect of patching each group of members, at each set of positions."""

    def effects(stacker: Stacker, column: int, batch: PairBatch) -> Float[Tensor, "group pair"]:
        narrowed = batch.at(sets[column])
        values = run.patched(narrowed, stacker.groups) if len(sets) == 1 else stacker(batch, column)
        return narrowed.effects(values, batch.value(batch.context.clean, "clean") if from_clean else None)

    chunks = []
    for indices in in_chunks(run.space, groups):
        some = [groups[index] for index in indices]
        stacker = Stacker(run, some, sets)
        for column in range(len(sets)):
            names = [index * len(sets) + column for index in indices]
            chunks.append(Chunk(names, partial(effects, stacker, column), run.costs(some).sum()))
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
        return batch.effects(batch.value(batch.corrupt_logits, "corrupt")[None])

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


def _groups(space: Space, items: Sequence[object], together: bool) -> list[Group]:
    """The sets of members that each get a score."""
    if together or all(len(parts(item)) == 1 for item in items):
        return [range(len(space))] if together else [(member,) for member in range(len(space))]
    groups: list[Group] = []
    for item in items:
        members = space.find(parts(item))
        groups += [tuple(members)] if len(parts(item)) > 1 else [(member,) for member in members]
    return list(dict.fromkeys(groups))
