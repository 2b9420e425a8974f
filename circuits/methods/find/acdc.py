"""ACDC (Conmy et al. 2023, arXiv 2304.14997): remove each edge in turn, unless the model then does worse.

Readers are visited from the logits backwards: in each layer the MLP, then the values, keys and queries, with
heads descending. A reader's writers are tried from the latest back. An edge stays out if removing it raises the
loss by less than the threshold. A node that has lost all its outputs loses its inputs untested.

The loss is KL from the clean run, or another metric signed so that lower is better. A test costs only the kept
nodes that the edge reaches. Since most edges go, several tests are run at once on the assumption that each
removes its edge; those after an edge that stays are run again. A GPU tests all of a reader's edges at once.
"""

from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any, Unpack

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits import processes
from circuits.methods.score.attribution import strengths
from circuits.results import Circuit, Scores, choosing
from circuits.runs import Options, PairBatch, PairRun, start, takes_options
from circuits.runs.sizing import bytes_of_a_pair
from circuits.tasks import Task
from interventions.core.errors import check_count
from interventions.core.graph import Intact, Mask
from interventions.core.paths import Paths
from interventions.engines.edges.sparse import Probe
from interventions.engines.edges.wiring import wiring_of
from interventions.model import Model
from interventions.spaces import space_of
from interventions.tensors import memory

# The tests that a CPU runs at once, where a wasted one costs its full time. They double while edges keep going.
_FEWEST, _MOST = 2, 8

Loss = Callable[[Float[Tensor, "variant writer"]], list[float]]


@takes_options(without=["direction"], metric="kl")
def acdc(
    model: Model,
    task: Task,
    threshold: float = 0.01,
    *,
    absolute: bool = False,
    prefilter: int | bool = False,
    **options: Unpack[Options],
) -> Circuit:
    """The edges that ACDC keeps at this threshold. `acdc_sweep` describes the keywords."""
    return acdc_sweep(model, task, [threshold], absolute=absolute, prefilter=prefilter, **options)[0]


@takes_options(without=["direction"], metric="kl")
def acdc_sweep(
    model: Model,
    task: Task,
    thresholds: Iterable[float],
    *,
    absolute: bool = False,
    prefilter: int | bool = False,
    **options: Unpack[Options],
) -> list[Circuit]:
    """One ACDC circuit for each threshold.

    Every test uses all the pairs, so their activations stay in memory throughout. Each kept edge's score is the
    change in the metric when it was tested. As published, a node can end with outputs but no inputs;
    `circuit.pruned()` drops those.

    Args:
        absolute: Also keep an edge whose removal improves the metric by the threshold. Use it with a task
            metric, where the signed rule discards negative heads.
        prefilter: An approximation: test at most this many edges, those of largest attribution, and remove the rest
            untested. True starts with a thirtieth of the graph, and at least 200. While most of the tested edges
            stay, it searches again with twice as many.
    """
    thresholds = _checked(thresholds)
    space = space_of(model, "edges")
    widens = prefilter is True
    if widens:
        prefilter = min(len(space), max(200, len(space) // 30))
    if prefilter is not False and prefilter is not None:
        check_count("prefilter", prefilter, len(space))
    run = start("acdc", model, task, options, space, at_once=True)
    settings: dict[str, Any] = {"absolute": bool(absolute), "prefilter": int(prefilter) if prefilter else None}
    run.resume({"thresholds": thresholds}, gradients=bool(prefilter), **settings)
    cost, own = bytes_of_a_pair(run, space.points, space.token_bytes // 2), processes.share(run.pairs)
    what = f"ACDC holds the activations of all its pairs, and for {len(own):,}"
    memory.require(sum(map(cost, own)) // 2, run.engine.device, what, "Give it fewer pairs, or more processes.")
    circuits = []
    with run.checkpoint.saving():
        if prefilter and "order" not in run.checkpoint.state:
            run.checkpoint.update(order=strengths(run, "Pre-filtering").argsort(descending=True, stable=True))
        order = run.checkpoint.state["order"].numpy() if prefilter else np.arange(len(space))
        search = _Search(run, order, absolute)
        for threshold in thresholds:
            count, name = int(prefilter or len(space)), repr(threshold)
            while True:
                rises, tests = search.at(threshold, count, name)
                # If most of the tested edges are needed, so are many of those that were next in line.
                crowded = count < len(space) and int((~rises.isnan()).sum()) > tests / 2
                if not (crowded and widens):
                    break
                count = min(2 * count, len(space))
                name = f"{threshold!r} among {count}"
            (kept,) = (~rises.isnan()).nonzero(as_tuple=True)
            searched = {"tests": tests, "prefilter": count if count < len(space) else None, "crowded": crowded}
            about = Scores.scope(space) | run.provenance(threshold=threshold, **searched)
            names = tuple(space.names[edge] for edge in kept)
            circuits.append(Circuit(names, scores=rises[kept] * run.orientation, orientation=run.orientation, **about))
    return circuits


class _Search:
    """Holds every batch with its graph of edges, so that a test needs no plain run. `order` ranks the edges."""

    def __init__(self, run: PairRun, order: Int[np.ndarray, " edge"], absolute: bool) -> None:
        self.run, self.graph, self.order, self.absolute = run, run.space.graph, order, absolute
        self.batches = list(run.batches().map(lambda batch: batch.at(run.where)))
        self.wirings = [wiring_of(run.engine, batch, batch.readout) for batch in self.batches]
        fewest, most = (_FEWEST, _MOST) if run.engine.device.type == "cpu" else [len(self.graph.writers)] * 2
        self.most = min(processes.gathered(lambda: min([most, *map(run.engine.variants_at_once, self.batches)])))
        self.fewest = min(processes.gathered(lambda: min(fewest, self.most)))
        # At a later token outside the positions the graph stays whole, so a node without outputs still matters.
        # So it does under a metric inside the model, which needs no path to the logits.
        whole = run.metric.site is None and all(batch.all_gated for batch in self.batches)
        self.prunes = all(processes.gathered(lambda: whole))
        self.last_layer = np.inf if run.metric.site is None else run.metric.site[0].point.layer  # that the metric sees

    def _candidates(self, count: int) -> Mask:
        """The edges that may get a test."""
        paths = Paths.of(self.graph, Intact.of(self.run.settings))
        on_a_path = choosing.top(paths, self.order, count)
        if not len(on_a_path):  # none of the best would get a test
            return self.graph.mask(choosing.connected(paths, self.order, count))
        return self.graph.mask(on_a_path if self.prunes else self.order[:count])

    @torch.no_grad()
    def at(self, threshold: float, count: int, name: str) -> tuple[Float[Tensor, " edge"], int]:
        """Search among the best `count` edges. The checkpoint knows this search by its `name`.

        Returns the rise in loss for each kept edge, NaN for the others, and the number of tests.
        """
        graph, checkpoint, key = self.graph, self.run.checkpoint, f"rises at {name}"
        candidates = self._candidates(count)
        rises = checkpoint.state.get(key, torch.from_numpy(np.where(graph.exists, 0.0, np.nan)))
        left, tests = checkpoint.state.get(f"progress at {name}", (len(graph.readers), 0))
        work = candidates.sum(1)
        with self.run.progress(f"ACDC at {threshold:g}", int(work.sum()), int(work[left:].sum())) as bar:
            for reader in reversed(range(left)):
                kept, rises = ~rises.isnan().numpy(), rises.clone()
                rises[reader] = torch.nan
                used = reader == len(graph.readers) - 1 or kept[:, graph.serves[reader]].any() or not self.prunes
                writers = candidates[reader].nonzero()[0][::-1].tolist()
                if used and writers and graph.readers[reader].point.layer <= self.last_layer:
                    kept[reader] = candidates[reader]
                    rises[reader, writers] = self._test(self._loss(kept, reader, writers), len(writers), threshold)
                    tests += len(writers)
                checkpoint.update(**{key: rises, f"progress at {name}": (reader, tests)})
                bar.set_postfix_str(f"{int((~rises[reader:].isnan()).sum())} edges kept", refresh=False)
                bar.update(int(work[reader]))
        return rises[torch.from_numpy(graph.exists)], tests

    def _test(self, loss: Loss, count: int, threshold: float) -> Float[Tensor, " writer"]:
        """Try to remove each of a reader's edges, in order."""
        row = torch.ones(count, device="cpu")
        rises = torch.full((count,), torch.nan, dtype=torch.float64, device="cpu")
        current, edge, ahead = None, 0, self.fewest
        while edge < count:
            rows = row.repeat(min(ahead, count - edge), 1)
            rows[:, edge:] = rows[:, edge:].triu(1)
            if current is None:
                current, *values = loss(torch.cat([row[None], rows]))
            else:
                values = loss(rows)
            ahead = min(2 * ahead, self.most)
            for tried, value in zip(rows, values, strict=True):
                rise, edge = value - current, edge + 1
                if (abs(rise) if self.absolute else rise) >= threshold:
                    rises[edge - 1], ahead = rise, self.fewest
                    break
                row, current = tried, value
        return rises

    def _loss(self, kept: Mask, reader: int, writers: Sequence[int]) -> Loss:
        run = self.run
        keep = torch.from_numpy(kept).to(run.engine.dtype)
        probes = [wiring.probe(keep, reader, writers) for wiring in self.wirings]

        def effects(rows: Tensor, batch: PairBatch, probe: Probe) -> Float[Tensor, " variant"]:
            pieces = run.engine.budget.each([rows], lambda some: [batch.effects(probe(some))])  # type: ignore[list-item]
            return torch.cat(list(pieces)).sum(1)

        def loss(rows: Tensor) -> list[float]:
            total = processes.total(effects(rows, *both) for both in zip(self.batches, probes, strict=True))
            return (total / len(run.pairs) * run.orientation).tolist()

        return loss


def _checked(thresholds: Iterable[float]) -> list[float]:
    values = list(thresholds) if isinstance(thresholds, Iterable) else []
    if not values or not all(isinstance(value, Real) and 0 <= value < np.inf for value in values):
        raise ValueError(
            f"A threshold is a number of at least 0, such as 0.01; acdc_sweep takes a list. Got {thresholds!r}."
        )
    return list(map(float, values))
