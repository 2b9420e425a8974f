"""How well a circuit does with everything else ablated.

Faithfulness, CPR and CMD follow MIB (Mueller et al. 2025, arXiv 2504.13151); completeness and minimality follow
Wang et al. 2022 (arXiv 2211.00593). Each circuit costs at most one forward pass, and a small one far less.
"""

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.experiments.experiment import Experiment
from circuits.experiments.positions import Positions
from circuits.experiments.sweeps import Chunks, Page, tallied
from circuits.experiments.trial import Trial
from circuits.files import PathLike
from circuits.metrics import METRICS, MetricLike, resolve
from circuits.results import Circuit, Estimate, Faithfulness, Learned, Scores, choosing
from circuits.results.circuit import check_same_model
from circuits.results.curves import MIB_SHARES
from circuits.results.statistics import Tally
from circuits.tasks import Task
from interventions.adapter import Model, name_of, shape_of
from interventions.errors import check_count
from interventions.gates import Readout
from interventions.graph import Graph
from interventions.sites import Sites
from interventions.spaces import chunks, space_of

Kept = Sequence[int]  # the members of a space that a circuit keeps


def evaluate(
    model: Model, task: Task, circuit: Circuit | Learned | Sites, metric: MetricLike = "logit_diff", **options: Any
) -> Estimate:
    """The metric's value when only `circuit` is kept. KL and NIE are relative to the full model.

    `circuit` may also be a list of edges or sites. The options, here and below, are `positions`, `source`,
    `reference`, `engine`, `batch_size`, `checkpoint`, `seed` and `progress`, as in `patch`.
    """
    bench = Bench(model, task, _as_circuit(model, circuit), metric, **options)
    tally = Tally.of(bench.measure([bench.kept])[0])
    about = bench.provenance("evaluate", size=len(bench.kept))
    return Estimate((bench.experiment.metric.name,), **tally.fields(), **about)


def faithfulness(
    model: Model,
    task: Task,
    scores: Scores | Circuit,
    metric: MetricLike = "logit_diff",
    *,
    sizes: Iterable[int] | None = None,
    target: float | None = None,
    **options: Any,
) -> Faithfulness:
    """The faithfulness and KL of the top of a ranking at several sizes, beside random circuits of the same sizes.

    Edges are pruned after the top is taken. A `Circuit` gives a single point and its random control.

    Args:
        sizes: How many members to take. By default MIB's ten shares. With other sizes, CPR and CMD are NaN.
        target: Also bisect, to 2%, for the size at which this faithfulness is reached; see `Faithfulness.size_for`.
    """
    if not isinstance(scores, Scores | Circuit):
        raise TypeError(f"Expected Scores or a Circuit, not a {type(scores).__name__}. Use Circuit.of(model, names).")
    if isinstance(scores, Circuit) and (sizes is not None or target is not None):
        raise ValueError("A circuit has one size. Pass scores to use sizes= or target=.")
    shares = list(MIB_SHARES)
    if sizes is not None:
        for size in (sizes := sorted(set(sizes))) or [0]:
            check_count("each of sizes", size, len(scores))
        shares = [size / len(scores) for size in sizes]
    whole = scores if isinstance(scores, Circuit) else scores.circuit(len(scores), selection="top")
    bench = Bench(model, task, whole, metric, with_kl=True, **options)
    space, rng = bench.space, np.random.default_rng(bench.experiment.seed)

    def top(ranking: str, share: float) -> Kept:
        assert isinstance(scores, Scores)
        size = _size(share, len(scores))
        return space.find(scores.circuit(size, selection="top", needed=ranking == "needed")) if size else []

    points: list[tuple[str, float, Kept]]
    if isinstance(scores, Circuit):
        points = [("circuit", len(scores) / len(space), bench.kept)]
    else:
        points = [(ranking, share, top(ranking, share)) for ranking in ("absolute", "needed") for share in shares]
    shuffled, intact = rng.permutation(len(space)), choosing.intact_in(scores.settings)
    points += [
        ("random", share, choosing.best(space, shuffled, len(kept), intact).tolist())
        for ranking, share, kept in points
        if ranking != "needed"
    ]
    grid = len(points)
    measured = bench.measure([*(kept for *_, kept in points), [], range(len(space))])
    empty, full = bench.check_contrast(measured[0])
    while target is not None:
        reached = ((measured[0].mean(1) - empty) / (full - empty) >= target).tolist()
        tried = {_size(share, len(space)): reached[i] for i, (by, share, _) in enumerate(points) if by == "absolute"}
        high = min((size for size in tried if tried[size]), default=0)
        low = max((size for size in tried if size < high), default=0)
        if high - low <= max(1, high // 50):
            break
        share = (low + high) // 2 / len(space)
        points.append(("absolute", share, top("absolute", share)))
        measured = torch.cat([measured[:, :-2], bench.measure([points[-1][2]]), measured[:, -2:]], 1)

    rankings, asked, members = zip(*points, strict=True)
    return Faithfulness(
        ranking=rankings,
        share=measured.new_tensor(asked),
        size=measured.new_tensor(list(map(len, members))).long(),
        on_grid=torch.arange(len(points), device="cpu") < grid,
        values=measured[0].T,
        kl=measured[1].T,
        **bench.provenance("faithfulness", scored_by=scores.method, target=target),
    )


def completeness(
    model: Model,
    task: Task,
    circuit: Circuit | Sites,
    metric: MetricLike = "logit_diff",
    *,
    subsets: int | Iterable[Sites] = 10,
    **options: Any,
) -> Scores:
    """For each subset K of the circuit: metric(circuit without K) - metric(model without K).

    A complete circuit suffers as the model does, so every score is near 0. A large one shows that the model has
    another route, such as backup heads, which the circuit lacks. The first subset is the empty one.

    Args:
        subsets: Lists of members, or a number of random subsets of growing size, up to half the circuit.
    """
    bench = Bench(model, task, _as_circuit(model, circuit), metric, **options)
    if isinstance(subsets, Iterable):
        removed = [bench.members(subset) for subset in subsets]
    else:
        check_count("subsets", subsets)
        rng, count = np.random.default_rng(bench.experiment.seed), len(bench.kept)
        removed = [
            rng.permutation(bench.kept)[: math.ceil(count * (n + 1) / subsets / 2)].tolist() for n in range(subsets)
        ]
    removed = [[], *removed]
    ours, theirs = (
        bench.measure([sorted({*whole} - {*subset}) for subset in removed])[0]
        for whole in (bench.kept, range(len(bench.space)))
    )
    names = tuple(f"subset {index} of size {len(subset)}" for index, subset in enumerate(removed))
    about = bench.provenance(
        "completeness", subsets={n: [bench.space.names[m] for m in s] for n, s in zip(names, removed, strict=True)}
    )
    return Scores(names, orientation=bench.experiment.orientation, **Tally.of(ours - theirs).fields(), **about)


def minimality(
    model: Model,
    task: Task,
    circuit: Circuit | Sites,
    metric: MetricLike = "logit_diff",
    *,
    without: Sites = (),
    **options: Any,
) -> Scores:
    """For each member, the change in the metric when the circuit loses it. One near 0 is not needed.

    Args:
        without: Members to remove first. A backup shows its worth only once what it backs up is gone.
    """
    bench = Bench(model, task, _as_circuit(model, circuit), metric, **options)
    gone = bench.members(without)
    kept = [member for member in bench.kept if member not in gone]
    if not kept:
        raise ValueError("The circuit has no members to test. Give a larger one.")
    (values,) = bench.measure([kept, *([other for other in kept if other != member] for member in kept)])
    about = bench.provenance("minimality", without=[bench.space.names[member] for member in gone])
    names = tuple(bench.space.names[member] for member in kept)
    about["graph"] = asdict(bench.space.graph)
    return Scores(names, orientation=bench.experiment.orientation, **Tally.of(values[1:] - values[0]).fields(), **about)


class Bench:
    """Runs circuits of one space on a task."""

    def __init__(
        self,
        model: Model,
        task: Task,
        circuit: Circuit,
        metric: MetricLike,
        with_kl: bool = False,
        *,
        positions: Positions | None = None,
        source: str = "corrupt",
        reference: Task | None = None,
        engine: str = "auto",
        batch_size: int | None = None,
        checkpoint: PathLike | None = None,
        seed: int = 0,
        progress: bool = True,
    ) -> None:
        check_same_model(circuit, name_of(model), Graph.of(shape_of(model)))
        if positions is None:
            positions = "all"
            _check_found_everywhere(circuit)
        self.space = space_of(model, circuit.over)
        self.kept, self.with_kl, self.positions, self.progress = self.space.find(circuit), with_kl, positions, progress
        metric = resolve(metric)
        if with_kl and metric.reads == "answers":
            metric = replace(metric, reads="probabilities")
        self.experiment = Experiment(
            model,
            task,
            metric=metric,
            source=source,
            reference=reference,
            engine=engine,
            batch_size=batch_size,
            seed=seed,
        )
        self.place = self.experiment.place(positions)
        self.experiment.resume(
            checkpoint, "evaluation", over=self.space.over, circuit=self.kept, positions=str(positions)
        )
        self.trials = self.experiment.trials(self.space.points, self.space.token_bytes, reuse=with_kl)

    def provenance(self, method: str, **settings: object) -> dict[str, Any]:
        return self.experiment.provenance(method, positions=str(self.positions), **settings)

    def members(self, names: Sites) -> list[int]:
        found = self.space.find(names)
        if outside := [member for member in found if member not in self.kept]:
            raise ValueError(f"{self.space.names[outside[0]]} is not in the circuit. Choose among its members.")
        return found

    def measure(self, circuits: Sequence[Kept]) -> Float[Tensor, "measure circuit pair"]:
        """The metric, and then KL if it was asked for."""
        count = 1 + self.with_kl
        pages = [
            Page(
                [index * count + n for index in some for n in range(count)],
                partial(self._run, [circuits[i] for i in some]),
            )
            for some in chunks(list(range(len(circuits))), 8)
        ]
        key, label = (count, [list(map(int, kept)) for kept in circuits]), "Evaluating" if self.progress else None
        tally = tallied(self.experiment, self.trials, pages, key, label, whole=True)
        return tally.values.unflatten(0, (-1, count)).transpose(0, 1).contiguous()

    @staticmethod
    def check_contrast(values: Float[Tensor, "circuit pair"]) -> tuple[float, float]:
        """The means of the last two circuits, the empty and the full one, if they differ."""
        empty, full = values[-2:].mean(1).tolist()
        if abs(full - empty) <= 1e-5 * max(1, abs(full)):
            raise ValueError(
                "The metric is the same with everything ablated, so there is nothing to be faithful to. Check the task."
            )
        return empty, full

    def _run(self, circuits: Sequence[Kept], trial: Trial) -> Chunks:
        scene, readout = trial.at(self.place), self._readout(trial)
        plain = readout.score(trial.batch.unpatched[None])[0]
        for index, kept in enumerate(circuits):
            values = plain
            if len(kept) < len(self.space):
                gates = torch.ones(len(self.space), device=self.experiment.device)
                gates[list(kept)] = 0
                values = self.space.run(self.experiment.engine, scene, readout, gates)[0]
            values = values.cpu().double().clone()
            if trial.metric.ratio:
                values[0] = trial.metric.change(values[0] - plain[0].cpu())
            yield slice(index * len(values), (index + 1) * len(values)), trial.finite(values)

    def _readout(self, trial: Trial) -> Readout:
        metrics = [trial.metric, METRICS["kl"]][: 1 + self.with_kl]
        return Readout(
            trial.readout.ids, lambda logits: torch.stack([m.value(logits, trial.batch) for m in metrics], 1)
        )


def _check_found_everywhere(circuit: Circuit) -> None:
    """A circuit of edges for some positions lacks the edges that the other tokens need, so it fails at all of them."""
    if circuit.of_edges and choosing.intact_in(circuit.settings).earlier:
        found_at = circuit.settings["positions"]
        warnings.warn(
            f"These edges were found with positions={found_at!r}, but are evaluated at all positions. Pass the same "
            "positions= here, or positions='all' if that is what you mean.",
            stacklevel=4,
        )


def _as_circuit(model: Model, circuit: Circuit | Learned | Sites) -> Circuit:
    if isinstance(circuit, Learned):
        return circuit.mask
    if isinstance(circuit, Scores):
        raise TypeError("Expected a circuit, not scores. Choose one with scores.circuit(size).")
    return circuit if isinstance(circuit, Circuit) else Circuit.of(model, circuit)


def _size(share: float, members: int) -> int:
    return math.floor(share * members + 1e-9)
