"""ACDC (Conmy et al. 2023, arXiv 2304.14997): remove each edge in turn, unless the model then does worse.

Readers are visited from the logits backwards: in each layer the MLP, then the values, keys and queries, with
heads descending. A reader's writers are tried from the latest back. An edge stays out if removing it raises the
loss by less than the threshold. A node that has lost all its outputs loses its inputs untested.

The loss is KL from the clean run, or another metric signed so that lower is better. A test costs only the kept
nodes that the edge reaches. Since most edges go, several tests are run at once on the assumption that each
removes its edge; those after an edge that stays are run again.
"""

from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuits import processes
from circuits.experiments.checkpoints import Checkpoint
from circuits.experiments.experiment import Experiment
from circuits.experiments.positions import Place, Positions
from circuits.experiments.progress import progress_bar
from circuits.experiments.trial import Trial
from circuits.files import PathLike
from circuits.methods.attribution import strengths, was_noise
from circuits.metrics import MetricLike
from circuits.results import Circuit, Scores, choosing
from circuits.tasks import Task
from interventions import memory
from interventions.adapter import Model
from interventions.engines.base import Probe
from interventions.errors import check_count
from interventions.gates import Scene
from interventions.graph import Mask
from interventions.spaces import Space, space_of

_AHEAD = 8  # the most tests run at once; the number doubles up to this while edges keep going

Loss = Callable[[Float[Tensor, "variant writer"]], list[float]]


def acdc(
    model: Model, task: Task, threshold: float = 0.01, *, checkpoint: PathLike | None = None, **options: Any
) -> Circuit:
    """The edges that ACDC keeps at this threshold. `acdc_sweep` describes `checkpoint` and the options."""
    return acdc_sweep(model, task, [threshold], checkpoint=checkpoint, **options)[0]


@torch.inference_mode(False)
def acdc_sweep(
    model: Model,
    task: Task,
    thresholds: Iterable[float],
    *,
    absolute: bool = False,
    prefilter: int | bool = False,
    checkpoint: PathLike | None = None,
    positions: Positions = "all",
    metric: MetricLike = "kl",
    source: str = "corrupt",
    reference: Task | None = None,
    engine: str = "auto",
    batch_size: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> list[Circuit]:
    """One ACDC circuit for each threshold. Keywords not listed here are those of `patch`.

    Every test uses all the pairs, so their activations stay in memory throughout. Each kept edge's score is the
    change in the metric when it was tested. As published, a node can end with outputs but no inputs;
    `circuit.pruned()` drops those.

    Args:
        absolute: Also keep an edge whose removal improves the metric by the threshold. Use it with a task
            metric, where the signed rule discards negative heads.
        prefilter: An approximation: test at most this many edges, those of largest attribution, and remove the rest
            untested. True takes a thirtieth of the graph, and at least 200.
        checkpoint: A `.safetensors` file. Progress is saved there, and the same call resumes from it.
    """
    thresholds = _checked(thresholds)
    space = space_of(model, "edges")
    if prefilter is True:
        prefilter = min(len(space), max(200, len(space) // 30))
    if prefilter is not False and prefilter is not None:
        check_count("prefilter", prefilter, len(space))
    experiment = Experiment(
        model, task, metric=metric, source=source, reference=reference, engine=engine, batch_size=batch_size, seed=seed
    )
    place = experiment.place(positions)
    settings = {
        "absolute": bool(absolute),
        "prefilter": int(prefilter) if prefilter else None,
        "positions": str(positions),
    }
    saved = experiment.resume(
        checkpoint,
        "acdc",
        gradients=bool(prefilter),
        corrected=lambda: bool(prefilter) and (place.intact.earlier or was_noise(experiment, positions)),
        thresholds=thresholds,
        **settings,
    )
    cost, own = experiment.cost(space.points, space.token_bytes // 2), processes.share(experiment.pairs)
    what = f"ACDC holds the activations of all its pairs, and for {len(own):,}"
    memory.require(sum(map(cost, own)) // 2, experiment.device, what, "Give it fewer pairs, or more processes.")
    circuits = []
    with saved.saving():
        if "candidates" not in saved.state:
            saved.update(candidates=_candidates(experiment, space, place, prefilter, progress))
        search = _Search(experiment, space, place, space.graph.mask(saved.state["candidates"].numpy()), absolute)
        for threshold in thresholds:
            rises, tests = search.run(threshold, saved, f"ACDC at {threshold:g}" if progress else None)
            rises = rises[torch.from_numpy(space.graph.exists)]
            (kept,) = (~rises.isnan()).nonzero(as_tuple=True)
            circuit = Circuit(
                tuple(space.names[edge] for edge in kept),
                scores=rises[kept] * experiment.orientation,
                orientation=experiment.orientation,
                **Scores.scope(space),
                **experiment.provenance("acdc", threshold=threshold, tests=tests, **settings),
            )
            circuits.append(circuit)
    return circuits


class _Search:
    def __init__(self, experiment: Experiment, space: Space, place: Place, candidates: Mask, absolute: bool) -> None:
        self.experiment, self.graph, self.absolute = experiment, space.graph, absolute
        trials = experiment.trials(space.points, space.token_bytes)
        self.batches = list(trials.each(lambda t: [(t, experiment.engine.wiring(t.at(place), t.readout))]))
        scenes = [wiring.scene for _, wiring in self.batches]
        self.ahead = min(processes.gathered(lambda: min([_AHEAD, *map(experiment.engine.variants_at_once, scenes)])))
        # At a later token outside `place` the graph stays whole, so a node without outputs still matters.
        whole = all(scene.where[scene.window.row, scene.window.pos].all() for scene in scenes)
        self.prunes = all(processes.gathered(lambda: whole))
        self.candidates = self.graph.pruned(candidates, place.intact) if self.prunes else candidates

    @torch.no_grad()
    def run(self, threshold: float, saved: Checkpoint, label: str | None) -> tuple[Float[Tensor, "reader writer"], int]:
        """The rise in loss for each kept edge, NaN for the others, and the number of tests."""
        graph, key = self.graph, f"rises at {threshold!r}"
        rises = saved.state.get(key, torch.from_numpy(np.where(graph.exists, 0.0, np.nan)))
        left, tests = saved.state.get(f"progress at {threshold!r}", (len(graph.readers), 0))
        work = self.candidates.sum(1)
        with progress_bar(label, int(work.sum()), int(work[left:].sum())) as bar:
            for reader in reversed(range(left)):
                kept, rises = ~rises.isnan().numpy(), rises.clone()
                rises[reader] = torch.nan
                used = reader == len(graph.readers) - 1 or kept[:, graph.serves[reader]].any() or not self.prunes
                writers = self.candidates[reader].nonzero()[0][::-1].tolist()
                if used and writers:
                    kept[reader] = self.candidates[reader]
                    rises[reader, writers] = self._test(self._loss(kept, reader, writers), len(writers), threshold)
                    tests += len(writers)
                saved.update(**{key: rises, f"progress at {threshold!r}": (reader, tests)})
                bar.set_postfix_str(f"{int((~rises[reader:].isnan()).sum())} edges kept", refresh=False)
                bar.update(int(work[reader]))
        return rises, tests

    def _test(self, loss: Loss, count: int, threshold: float) -> Float[Tensor, " writer"]:
        """Try to remove each of a reader's edges, in order."""
        row = torch.ones(count, device=self.experiment.device)
        rises = torch.full((count,), torch.nan, dtype=torch.float64, device="cpu")
        current, edge, ahead = None, 0, min(2, self.ahead)
        while edge < count:
            rows = row.repeat(min(ahead, count - edge), 1)
            rows[:, edge:] = rows[:, edge:].triu(1)
            if current is None:
                current, *values = loss(torch.cat([row[None], rows]))
            else:
                values = loss(rows)
            ahead = min(2 * ahead, self.ahead)
            for tried, value in zip(rows, values, strict=True):
                rise, edge = value - current, edge + 1
                if (abs(rise) if self.absolute else rise) >= threshold:
                    rises[edge - 1], ahead = rise, min(2, self.ahead)
                    break
                row, current = tried, value
        return rises

    def _loss(self, kept: Mask, reader: int, writers: Sequence[int]) -> Loss:
        experiment = self.experiment
        keep = torch.from_numpy(kept).to(experiment.device, experiment.engine.dtype)
        probes = [(trial, wiring.scene, wiring.probe(keep, reader, writers)) for trial, wiring in self.batches]

        def effects(rows: Tensor, trial: Trial, scene: Scene, probe: Probe) -> Float[Tensor, " variant"]:
            pieces = experiment.engine.budget.each([rows], lambda some: [trial.effects(scene, probe(some))])  # type: ignore[list-item]
            return torch.cat(list(pieces)).sum(1)

        def loss(rows: Tensor) -> list[float]:
            total = processes.total(effects(rows, *batch) for batch in probes)
            return (total / len(experiment.pairs) * experiment.orientation).tolist()

        return loss


def _candidates(
    experiment: Experiment, space: Space, place: Place, count: int, progress: bool
) -> Bool[Tensor, " edge"]:
    """The edges that may get a test."""
    if not count:
        return torch.ones(len(space), dtype=torch.bool, device="cpu")
    ranking = strengths(experiment, space, place, "Pre-filtering" if progress else None)
    order = ranking.argsort(descending=True, stable=True).numpy()
    chosen = order[:count]
    if not len(choosing.top(space.graph, order, count, place.intact)):  # none of them would get a test
        chosen = choosing.connected(space.graph, order, count, place.intact)
    return torch.from_numpy(np.isin(np.arange(len(space)), chosen))


def _checked(thresholds: Iterable[float]) -> list[float]:
    values = list(thresholds) if isinstance(thresholds, Iterable) else []
    if not values or not all(isinstance(value, Real) and 0 <= value < np.inf for value in values):
        raise ValueError(
            f"A threshold is a number of at least 0, such as 0.01; acdc_sweep takes a list. Got {thresholds!r}."
        )
    return list(map(float, values))
