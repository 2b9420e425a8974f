"""Greedy selection of the sites that do most together (Vig et al. 2020, arXiv 2004.12265).

Each round adds the site whose patch, with all those already chosen, moves the metric furthest in the
direction that marks needed sites. Unlike the top k single scores, this allows for sites that are redundant
or that act only jointly. The cost is k sweeps.
"""

from dataclasses import asdict

from circuits.experiments.experiment import Experiment
from circuits.experiments.positions import Positions
from circuits.experiments.sweeps import sweep
from circuits.files import PathLike
from circuits.metrics import MetricLike
from circuits.results import Selection
from circuits.results.statistics import Tally
from circuits.tasks import Task
from interventions.adapter import Model
from interventions.errors import check_count
from interventions.sites import Sites
from interventions.spaces import space_of


def greedy(
    model: Model,
    task: Task,
    k: int = 10,
    over: Sites = "heads",
    *,
    positions: Positions = "all",
    metric: MetricLike = "logit_diff",
    source: str = "corrupt",
    direction: str = "noise",
    reference: Task | None = None,
    engine: str = "auto",
    batch_size: int | None = None,
    checkpoint: PathLike | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Selection:
    """Choose `k` of `over`, one at a time, for their joint effect. The keywords are those of `patch`.

    The effects are measured on the pairs that chose the sites. For an unbiased figure, patch the selection
    on other pairs: `patch(model, held_out, selection.sites, together=True)`.
    """
    space = space_of(model, over)
    candidates = list(range(len(space)))
    check_count("k", k, len(candidates))
    experiment = Experiment(
        model,
        task,
        metric=metric,
        source=source,
        direction=direction,
        reference=reference,
        engine=engine,
        batch_size=batch_size,
        seed=seed,
    )
    place = experiment.place(positions)
    experiment.resume(checkpoint, "greedy", over=space.over, positions=str(positions))
    trials = experiment.trials(space.points, space.token_bytes, reuse=True)
    chosen: list[int] = []
    steps = []
    for step in range(k):
        label = f"Choosing {step + 1} of {k}" if progress else None
        tally = sweep(experiment, trials, space, [(*chosen, member) for member in candidates], [place], label)
        best = int((tally.means * experiment.orientation).argmax())
        chosen.append(candidates.pop(best))
        steps.append(tally.only([best]))
    about = experiment.provenance("greedy", positions=str(positions))
    names = tuple(space.names[member] for member in chosen)
    return Selection(names, graph=asdict(space.graph), **Tally.joined(steps).fields(), **about)
