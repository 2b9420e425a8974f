"""The loop that fills a tally, and its two main uses: exact patches, and their first-order estimates."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.experiments.experiment import Experiment
from circuits.experiments.positions import Place
from circuits.experiments.progress import progress_bar
from circuits.experiments.trial import Trial, Trials
from circuits.results.statistics import Tally
from circuits.tasks.encoding import Pair
from circuits.tasks.texts import digest
from interventions.gates import Scene
from interventions.layers import widen
from interventions.sites import Point
from interventions.spaces import Group, Space, chunks

# From a trial, its scene, and weights that sum its tokens, to the estimates for each row of those weights.
Estimator = Callable[[Trial, Scene, Float[Tensor, "n token"]], Float[Tensor, "n member"]]
Chunks = Iterable[tuple[list[int] | slice, Float[Tensor, "name batch"]]]


class Page(NamedTuple):
    """Some of a tally's names. A page of one batch is the most work that an interruption can lose.

    `measure` yields indices into `names` with their values. `costs` are the names' relative times.
    """

    names: Sequence[int]
    measure: Callable[[Trial], Chunks]
    costs: Sequence[int] | int = 1


@torch.no_grad()
def tallied(
    experiment: Experiment, trials: Trials, pages: Sequence[Page], key: object, label: str | None, whole: bool = False
) -> Tally:
    """Every page on every pair, in all processes. `key` tells this tally from others in the experiment's checkpoint.

    With `whole`, the tally keeps each pair's values however many they are.
    """
    saved, count = experiment.saved, len(experiment.pairs)
    tally = Tally(sum(len(page.names) for page in pages), count, whole)
    done = torch.zeros(len(pages), count, dtype=torch.bool, device="cpu")
    prefix = saved.path and digest(key, experiment.order)
    state = {f"{prefix} done": done, f"{prefix} sums": tally.sums, f"{prefix} pairs": tally.per_pair}
    kept = {name: tensor.copy_(saved.state.get(name, tensor)) for name, tensor in state.items() if tensor is not None}
    costs = [np.broadcast_to(page.costs, len(page.names)) for page in pages]

    def missing(pairs: Sequence[Pair]) -> np.ndarray:
        return ~done.numpy()[:, [pair.index for pair in pairs]]

    def parts(trial: Trial) -> Iterator[tuple[int, list[int], Tally]]:
        for number, new in enumerate(missing(trial.pairs)):
            if new.any():
                values = tally.sums.new_empty(len(pages[number].names), len(trial.pairs))
                for chunk, found in pages[number].measure(trial):
                    values[chunk] = found
                    bar.update(int(new.sum() * costs[number][chunk].sum()))
                yield number, np.array(trial.batch.pairs)[new].tolist(), Tally.of(values[:, new], whole)

    def enter(part: tuple[int, list[int], Tally]) -> None:
        number, pairs, found = part
        tally.add(pages[number].names, pairs, found)
        done[number, pairs] = True

    own, sums = [pair for batch in trials.batches for pair in batch], np.array([cost.sum() for cost in costs])
    with progress_bar(label, int(sums.sum()) * len(own), int(sums @ (~missing(own)).sum(1))) as bar:
        batches = [batch for batch in trials.batches if missing(batch).any()]
        saved.collect(trials.each(parts, batches), enter, lambda: {name: x.clone() for name, x in kept.items()})
    return tally


def paged(space: Space, groups: Sequence[Group]) -> Iterator[list[int]]:
    """Indices into `groups`, in forward order, a few hundred at a time."""
    order = sorted(range(len(groups)), key=lambda index: space.start(groups[index]))
    return chunks(order, max(256, len(groups) // 64))


def sweep(
    experiment: Experiment,
    trials: Trials,
    space: Space,
    groups: Sequence[Group],
    places: Sequence[Place],
    label: str | None,
    from_clean: bool = False,
) -> Tally:
    """The exact effect of each group at each place."""

    def effects(place: Place, some: Sequence[Group], trial: Trial) -> Chunks:
        scene, baseline = trial.at(place), trial.value(trial.batch.clean) if from_clean else None
        for chunk, values in space.sweep(experiment.engine, scene, trial.readout, some):
            yield chunk, trial.effects(scene, values, baseline)

    pages = [
        Page(
            [index * len(places) + column for index in indices],
            partial(effects, place, [groups[index] for index in indices]),
            [experiment.engine.cost(space.start(groups[index])) for index in indices],
        )
        for indices in paged(space, groups)
        for column, place in enumerate(places)
    ]
    return tallied(experiment, trials, pages, ([list(g) for g in groups], [place.label for place in places]), label)


def estimate(
    experiment: Experiment,
    trials: Trials,
    space: Space,
    estimator: Estimator,
    places: Sequence[Place],
    label: str | None,
    report: Callable[[Tensor], Tensor],
) -> Tally:
    """The estimated effect of each member at each place. `report` maps the estimated change in the metric's value."""

    def estimates(trial: Trial) -> Chunks:
        trial.finite(trial.unpatched)  # a metric that is not a number can still have a finite gradient
        scene, scenes = trial.at(*places), [trial.at(place) for place in places]
        window, pairs = scene.window, len(trial.pairs)
        of_pair = torch.arange(pairs, device=experiment.device)[:, None] == trial.owner[window.row]
        weights = torch.cat([of_pair & each.effective()[window.row, window.pos] for each in scenes])
        found = estimator(trial, scene, widen(weights.to(experiment.engine.dtype))).T.unflatten(1, (-1, pairs))
        effects = [trial.checked(each, report(found[:, column])) for column, each in enumerate(scenes)]
        yield slice(None), torch.stack(effects, 1).flatten(0, 1)

    return tallied(experiment, trials, [Page(range(len(space) * len(places)), estimates)], "estimates", label)


def gradient_trials(
    experiment: Experiment,
    space: Space,
    points: Collection[Point] = (),
    reuse: bool = False,
    places: int = 1,
    one_pass: bool = False,
) -> Trials:
    """Batches small enough for a backward pass, and for each pair's scores at so many places.

    `one_pass` promises that each batch serves for one gradient of its unpatched run, at all positions.
    """
    scores, taps = 32 * len(space) * places, space.taps if one_pass else ()
    return experiment.trials({*space.points, *points}, space.token_bytes // 2, reuse, scores, True, taps)
