"""Activation patching and causal mediation (Vig et al. 2020, arXiv 2004.12265).

score(site) = mean over pairs of metric(run with the site set to its source) - metric(run)

By default the run is the clean one and the source the corrupt one, so a head that helps has a negative
logit difference and a positive NIE. The cost is one partial forward pass for each site.
"""

from dataclasses import replace

import torch

from circuits.experiments.experiment import Experiment
from circuits.experiments.positions import Positions
from circuits.experiments.sweeps import Chunks, Page, sweep, tallied
from circuits.experiments.trial import Trial
from circuits.files import PathLike
from circuits.methods.attribution import was_noise
from circuits.methods.screening import screen
from circuits.metrics import MetricLike
from circuits.results import Estimate, Scores
from circuits.tasks import Task
from interventions.adapter import Model
from interventions.errors import check_choice, check_count
from interventions.sites import Sites, listed
from interventions.spaces import Group, Space, parts, space_of


@torch.inference_mode(False)  # screening takes gradients
def patch(
    model: Model,
    task: Task,
    over: Sites = "heads",
    *,
    positions: Positions = "all",
    metric: MetricLike = "logit_diff",
    source: str = "corrupt",
    direction: str = "noise",
    effect: str = "indirect",
    together: bool = False,
    top: int | None = None,
    reference: Task | None = None,
    engine: str = "auto",
    batch_size: int | None = None,
    checkpoint: PathLike | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Scores:
    """The exact change in the metric when each site in turn is set to its source.

    Args:
        over: `"heads"`, `"mlps"`, `"nodes"` (both), `"neurons"`, `"residual"`, `"qkv"`, `"edges"`, or a list of
            sites or of edges. A name such as `"a9.h7+a10.h9"` patches those at once.
        positions: `"all"` at once, `"last"`, a token index, a slot, or several joined by `+`. With `"each"`
            or a list, every position gets scores of its own, named like `a9.h7@3` and `a9.h7@subject`.
        metric: A name from `circuits.metrics`, or a function `metric(logits, batch)`.
        source: `"corrupt"`, `"zero"`, `"mean"` or `"position_mean"`.
        direction: `"noise"` runs the clean prompts; `"denoise"` runs the corrupt ones with clean sources.
        effect: `"indirect"` is the effect through the site. `"direct"` is that through all else: the
            corrupt run with the site held at its clean value, against the clean run.
        together: Patch all of `over` at once, for one score.
        top: Rank all sites by attribution, and patch only the leaders, until the `top` largest absolute scores
            are exact. `Scores.exact` marks which are. A site whose effect attribution does not see, such as one
            behind a saturated softmax or one whose direct and indirect effects cancel, can be missed.
        reference: The task whose clean prompts give the means. By default, `task` itself.
        engine: `"auto"`, `"fused"` or `"hooks"`.
        batch_size: Pairs in a batch. By default it follows from a memory budget. Scores do not depend on it.
        checkpoint: A `.safetensors` file. Progress is saved there, and the same call resumes from it.
        seed: Seeds the bootstrap.
        progress: Show a progress bar.
    """
    check_choice("effect", effect, ("indirect", "direct"))
    direct = effect == "direct"
    if direct and direction != "noise":
        raise ValueError("The direct effect is measured from the clean run. Leave direction out, or swap the task.")
    space = space_of(model, over)
    groups = _groups(space, over, together)
    if top is not None:
        check_count("top", top)
        if direct or any(len(group) > 1 for group in groups):
            raise ValueError(
                "top= screens the indirect effects of single sites. Leave it out for sets or direct effects."
            )
    experiment = Experiment(
        model,
        task,
        metric=metric,
        source=source,
        direction="denoise" if direct else direction,
        reference=reference,
        engine=engine,
        batch_size=batch_size,
        seed=seed,
    )
    places = experiment.places(positions)
    names = tuple(place.name("+".join(space.names[member] for member in group)) for group in groups for place in places)
    settings = {"positions": str(positions), "effect": effect, "top": top and int(top)}
    experiment.resume(
        checkpoint,
        "patch",
        gradients=top is not None,
        corrected=lambda: top is not None and was_noise(experiment, positions),
        over=names,
        **settings,
    )
    label, exact = "Patching" if progress else None, None
    if top is None:
        trials = experiment.trials(space.points, space.token_bytes)
        tally = sweep(experiment, trials, space, groups, places, label, from_clean=direct)
    else:
        tally, exact = screen(experiment, space, places, top, label)
    about = experiment.provenance("patch", **settings)
    scores = Scores(
        names, orientation=experiment.orientation, exact=exact, **Scores.scope(space), **tally.fields(), **about
    )
    return replace(scores, direction=direction)


def total_effect(
    model: Model,
    task: Task,
    *,
    metric: MetricLike = "logit_diff",
    engine: str = "auto",
    batch_size: int | None = None,
    checkpoint: PathLike | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Estimate:
    """The change in the metric from the clean prompts to the corrupt ones. The keywords are those of `patch`."""
    experiment = Experiment(model, task, metric=metric, engine=engine, batch_size=batch_size, seed=seed)
    experiment.resume(checkpoint, "total_effect")

    def effect(trial: Trial) -> Chunks:
        assert trial.corrupt_logits is not None
        yield [0], trial.effects(trial.scene, trial.value(trial.corrupt_logits)[None])

    tally = tallied(experiment, experiment.trials(()), [Page([0], effect)], "", "Total effect" if progress else None)
    return Estimate(("total effect",), **tally.fields(), **experiment.provenance("total_effect"))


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
