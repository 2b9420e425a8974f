"""How well a circuit does with everything else ablated.

Faithfulness, CPR and CMD follow MIB (Mueller et al. 2025, arXiv 2504.13151); completeness and minimality follow
Wang et al. 2022 (arXiv 2211.00593). Each circuit costs at most one forward pass, and a small one far less.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Unpack

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.metrics import METRICS, Batch, default_for, resolve
from circuits.results import Circuit, Estimate, Faithfulness, Found, Result, Scores, as_circuit, choosing, statistics
from circuits.results.circuit import check_same_model, origins, recipe
from circuits.results.curves import MIB_SHARES
from circuits.results.statistics import PairMeans
from circuits.runs import Chunk, Options, PairBatch, start, takes_options
from circuits.runs.run import checked_hooks
from circuits.tasks import Task
from interventions.core.errors import check_choice, check_count
from interventions.core.gates import Readout
from interventions.core.graph import Graph, Intact
from interventions.core.sites import Sites
from interventions.core.spans import spans_in
from interventions.hooks import described
from interventions.model import Hook, Model, name_of, shape_of, without_user_hooks
from interventions.model.anatomy.state import user_hook_keys
from interventions.spaces import Nodes, Space, space_of
from interventions.tensors.memory import batched

Kept = Sequence[int]  # the members of a space that a circuit keeps


class Without(NamedTuple):
    """The circuit of all members but these."""

    removed: Kept


# Without `positions=` or `source=`, a check takes those that its circuit was found with.
evaluates = takes_options(without=["direction"], positions=None, source=None)  # type: ignore[arg-type]


@evaluates
def evaluate(
    model: Model,
    task: Task,
    circuit: Found | Sites | None = None,
    *,
    hooks: Iterable[Hook] = (),
    **options: Unpack[Options],
) -> Estimate:
    """The metric's value when only `circuit` is kept, or without one, in the whole model.

    `circuit` may also be a list of edges or sites. As in every check of a circuit, `positions` and `source` are by
    default those that it was found with.

    Args:
        hooks: Run under these, such as `hooks.steer(...)`. KL and NIE are relative to the full model without them.
            Hooks that the model carries are part of the model, so they act on both sides.
    """
    hooks, carried = checked_hooks(hooks), user_hook_keys(model)
    with model.hooks(fwd_hooks=hooks) if hooks else nullcontext():
        evaluator = Evaluator("evaluate", model, task, circuit, options, keeps=carried if hooks else None)
        run, is_whole = evaluator.run, len(evaluator.kept) == len(evaluator.space)
        if is_whole and not hooks and (carried or circuit is None) and run.metric.is_relative:
            raise ValueError(
                f"Nothing is ablated, so {run.metric.name} would compare the model with itself, and be 0. "
                "To measure what some hooks do, give them as hooks=, and not in model.hooks(...)."
            )
        means = PairMeans.of(evaluator.measure([evaluator.kept])[0])
        about = run.provenance(size=len(evaluator.kept)) if circuit is not None else run.provenance({"source": ""})
    return Estimate((run.metric.name,), **means.fields(), **about)


@evaluates
def faithfulness(
    model: Model,
    task: Task,
    circuit: Scores | Found,
    *,
    sizes: Iterable[int] | None = None,
    selection: str | None = None,
    target: float | None = None,
    **options: Unpack[Options],
) -> Faithfulness:
    """The faithfulness and KL of the top of a ranking at several sizes, beside random circuits of the same sizes.

    `circuit` is the scores to cut circuits from. A `Circuit` gives a single point and its random control.

    Args:
        sizes: How many members to take. By default MIB's ten shares. With other sizes, CPR and CMD are NaN.
        selection: That of `Scores.circuit`. With `sizes` it is `"connected"`, so that a size means the same circuit
            as in `scores.circuit(size)` and `explore`. Without, it is MIB's `"top"`, which may keep fewer edges.
        target: Also bisect, to 2%, for the size at which this faithfulness is reached; see `Faithfulness.size_for`.
    """
    scores = circuit if isinstance(circuit, Scores) else None
    whole = as_circuit(circuit) if scores is None else scores.circuit(len(scores), selection="top")
    if scores is None and (sizes is not None or target is not None):
        raise ValueError("A circuit has one size. Pass scores to use sizes= or target=.")
    selection = selection or ("top" if sizes is None else "connected")
    check_choice("selection", selection, choosing.RULES)
    shares = list(MIB_SHARES)
    if scores is not None and sizes is not None:
        for size in (sizes := sorted(set(sizes))) or [0]:
            check_count("each of sizes", size, len(scores))
        shares = [size / len(scores) for size in sizes]
    evaluator = Evaluator("faithfulness", model, task, whole, options, with_kl=True)
    space, rng = evaluator.space, np.random.default_rng(evaluator.run.seed)

    def top(ranking: str, share: float) -> Kept:
        assert scores is not None
        size = _size(share, len(scores))
        return space.find(scores.circuit(size, selection=selection, needed=ranking == "needed")) if size else []

    points: list[tuple[str, float, Kept]]
    if scores is None:
        points = [("circuit", len(whole) / len(space), evaluator.kept)]
    else:
        points = [(ranking, share, top(ranking, share)) for ranking in ("absolute", "needed") for share in shares]
    shuffled, intact = rng.permutation(len(space)), Intact.of(evaluator.run.settings)
    points += [
        ("random", share, choosing.best(space, shuffled, len(kept), intact).tolist())
        for ranking, share, kept in points
        if ranking != "needed"
    ]
    grid = len(points)
    measured = evaluator.measure([*(kept for *_, kept in points), [], range(len(space))])
    empty, full = evaluator.check_contrast(measured[0])
    while target is not None:
        reached = ((measured[0].mean(1) - empty) / (full - empty) >= target).tolist()
        tried = {_size(share, len(space)): reached[i] for i, (by, share, _) in enumerate(points) if by == "absolute"}
        high = min((size for size in tried if tried[size]), default=0)
        low = max((size for size in tried if size < high), default=0)
        if high - low <= max(1, high // 50):
            break
        share = (low + high) // 2 / len(space)
        points.append(("absolute", share, top("absolute", share)))
        measured = torch.cat([measured[:, :-2], evaluator.measure([points[-1][2]]), measured[:, -2:]], 1)

    found = whole if scores is None else scores
    settings: dict[str, Any] = {"scored_by": found.method, "target": target, "found_with": recipe(found)}
    if scores is not None and whole.of_edges:
        settings["selection"] = selection
    rankings, asked, members = zip(*points, strict=True)
    return Faithfulness(
        ranking=rankings,
        share=measured.new_tensor(asked),
        size=measured.new_tensor(list(map(len, members))).long(),
        on_grid=torch.arange(len(points), device="cpu") < grid,
        values=measured[0].T,
        kl=measured[1].T,
        **evaluator.run.provenance(**settings),
    )


@evaluates
def completeness(
    model: Model,
    task: Task,
    circuit: Found | Sites,
    *,
    subsets: int | Iterable[Sites] = 10,
    **options: Unpack[Options],
) -> Scores:
    """For each subset K of the circuit: metric(circuit without K) - metric(model without K).

    A complete circuit suffers as the model does, so every score is near 0. A large one shows that the model has
    another route, such as backup heads, which the circuit lacks. The first subset is the empty one.

    Args:
        subsets: Lists of members, or a number of random subsets of growing size, up to half the circuit.
    """
    evaluator = Evaluator("completeness", model, task, circuit, options)
    if isinstance(subsets, Iterable):
        removed = [evaluator.members(subset) for subset in subsets]
    else:
        check_count("subsets", subsets)
        rng, count = np.random.default_rng(evaluator.run.seed), len(evaluator.kept)
        removed = [
            rng.permutation(evaluator.kept)[: math.ceil(count * (n + 1) / subsets / 2)].tolist() for n in range(subsets)
        ]
    removed = [[], *removed]
    ours, theirs = (
        evaluator.measure([sorted({*whole} - {*subset}) for subset in removed])[0]
        for whole in (evaluator.kept, range(len(evaluator.space)))
    )
    names = tuple(f"subset {index} of size {len(subset)}" for index, subset in enumerate(removed))
    listed = {name: [evaluator.space.names[m] for m in subset] for name, subset in zip(names, removed, strict=True)}
    about = evaluator.run.provenance(subsets=listed)
    return Scores(names, orientation=evaluator.run.orientation, **PairMeans.of(ours - theirs).fields(), **about)


@evaluates
def minimality(
    model: Model,
    task: Task,
    circuit: Found | Sites,
    *,
    without: Sites = (),
    **options: Unpack[Options],
) -> Scores:
    """For each member, the change in the metric when the circuit loses it. One near 0 is not needed.

    Args:
        without: Members to remove first. A backup shows its worth only once what it backs up is gone.
    """
    evaluator = Evaluator("minimality", model, task, circuit, options)
    gone = evaluator.members(without)
    kept = [member for member in evaluator.kept if member not in gone]
    if not kept:
        raise ValueError("The circuit has no members to test. Give a larger one.")
    (values,) = evaluator.measure([kept, *each_left_out(kept)])
    about = evaluator.run.provenance(without=[evaluator.space.names[member] for member in gone])
    names = tuple(evaluator.space.names[member] for member in kept)
    about["graph"] = evaluator.space.graph.saved
    return Scores(
        names, orientation=evaluator.run.orientation, **PairMeans.of(values[1:] - values[0]).fields(), **about
    )


class Evaluator:
    """Runs circuits of one space on a task. `kept` are the members of the circuit that it was made for.

    If it `keeps` only some of the model's hooks for the reference run, those are given by their keys.
    """

    def __init__(
        self,
        method: str,
        model: Model,
        task: Task,
        circuit: Found | Sites | None,
        options: Options,
        with_kl: bool = False,
        keeps: set[int] | None = None,
    ) -> None:
        self.space: Space = Nodes(shape_of(model), [], ())
        self.kept: list[int] = []
        self.with_kl, self.keeps = with_kl, keeps
        if circuit is None:
            if ablating := [name for name in ("positions", "source", "reference") if options.get(name) is not None]:
                raise ValueError(
                    f"{ablating[0]}= says how to ablate, but there is no circuit. Give one, or leave it out."
                )
            options = {**options, "positions": "all", "source": "zero"}  # so that no corrupt prompt is run
        else:
            circuit = as_circuit(circuit) if isinstance(circuit, Result | Found) else Circuit.of(model, circuit)
            check_same_model(circuit, name_of(model), Graph.of(shape_of(model)))
            options = as_found([circuit], options)
            if spans_in(circuit.over) and str(options["positions"]) == "spans":
                options = {**options, "positions": "all"}
            self.space = space_of(model, circuit.over)
            self.kept = self.space.find(circuit)
        metric = resolve(options["metric"] or default_for(task))
        if with_kl and metric.reads == "site":
            raise ValueError(f"{method} needs the logits, for KL. With a metric inside the model, use evaluate.")
        if with_kl and metric.reads in ("answers", "next_token"):
            metric = replace(metric, reads="probabilities" if metric.reads == "answers" else "distribution")
        self.run = start(method, model, task, {**options, "metric": metric}, self.space, at_once=True)
        if keeps is not None:
            with without_user_hooks(model, but=keeps):
                self.run.settings["reference_hooks"] = described(model)
        self.run.resume({"method": "evaluation", "over": self.space.over, "circuit": self.kept})
        if isinstance(circuit, Circuit):
            self.run.settings["found_with"] = recipe(circuit)
        self.batches = self.run.batches(reuse=with_kl)

    def members(self, names: Sites) -> list[int]:
        found = self.space.find(names)
        if outside := [member for member in found if member not in self.kept]:
            raise ValueError(f"{self.space.names[outside[0]]} is not in the circuit. Choose among its members.")
        return found

    def measure(self, circuits: Sequence[Kept | Without]) -> Float[Tensor, "measure circuit pair"]:
        """Each circuit's metric on each pair, and then its KL if that was asked for."""
        count, chunks = 1 + self.with_kl, []
        for some in batched(range(len(circuits)), 8):
            names = range(some[0] * count, (some[-1] + 1) * count)
            chunks.append(Chunk(names, partial(self._run, [circuits[index] for index in some]), len(some)))
        key = count, [list(each) if isinstance(each, Without) else list(map(int, each)) for each in circuits]
        means = self.run.mean(chunks, self.batches, key=key, label="Evaluating", keep_pairs=True)
        return means.values.unflatten(0, (-1, count)).transpose(0, 1).contiguous()

    def faithfulness(
        self, circuits: Sequence[Circuit]
    ) -> tuple[Float[np.ndarray, "circuit 3"], Float[Tensor, "circuit pair"]]:
        """Each circuit's faithfulness with the ends of its interval, and its KL on each pair."""
        values, kl = self.measure([*map(self.space.find, circuits), [], range(len(self.space))])
        self.check_contrast(values)
        samples = statistics.faithfulness(values.T, self.run.seed, self.run.noise)
        return np.column_stack([samples[0], *statistics.percentiles(samples[1:])]), kl[:-2]

    @staticmethod
    def check_contrast(values: Float[Tensor, "circuit pair"]) -> tuple[float, float]:
        """The means of the last two circuits, the empty and the full one, if they differ."""
        empty, full = values[-2:].mean(1).tolist()
        if abs(full - empty) <= 1e-5 * max(1, abs(full)):
            raise ValueError(
                "The metric is the same with everything ablated, so there is nothing to be faithful to. Check the task."
            )
        return empty, full

    def _run(self, circuits: Sequence[Kept | Without], batch: PairBatch) -> Float[Tensor, "name pair"]:
        batch, context = batch.at(self.run.where), self._reference(batch)
        readout = self._readout(batch, context)
        plain = readout.score(batch.context.unpatched[None])[0]
        gates = torch.stack(list(map(self._gates, circuits)))
        plain, changed = plain.cpu().double(), gates.any(1)
        values = plain.repeat(len(gates), 1, 1)
        if changed.any():
            values[changed] = self.space.run_each(self.run.engine, batch, readout, gates[changed]).cpu().double()
        if batch.metric.ratio:
            reference = batch.metric.value(context.unpatched[None], context)[0]
            values[:, 0] = batch.metric.change(values[:, 0] - reference.cpu().double())
        return batch.finite(values.flatten(0, 1))

    def _reference(self, batch: PairBatch) -> Batch:
        """What the metric compares a run with."""
        if self.keeps is None:
            return batch.context
        with without_user_hooks(self.run.model, but=self.keeps):
            _, logits = self.run.engine.record(batch.rows, (), batch.readout.ids)
        return replace(batch.context, unpatched=logits, clean=logits)

    def _gates(self, circuit: Kept | Without) -> Float[Tensor, " member"]:
        named = torch.zeros(len(self.space), device="cpu")
        named[list(circuit.removed if isinstance(circuit, Without) else circuit)] = 1
        return named if isinstance(circuit, Without) else 1 - named

    def _readout(self, batch: PairBatch, context: Batch) -> Readout:
        metrics = [batch.metric, METRICS["kl"]][: 1 + self.with_kl]
        return Readout(batch.readout.ids, lambda logits: torch.stack([m.value(logits, context) for m in metrics], 1))


def each_left_out(kept: Kept) -> list[Kept]:
    """The circuit without each of its members in turn."""
    return [[other for other in kept if other != member] for member in kept]


def as_found(circuits: Sequence[Circuit], options: Options) -> Options:
    """Fill in the `positions` and the `source` that these circuits were found with, unless the user gave others.

    Under others a good circuit may fail. One for the last token, say, lacks the edges that the other tokens need.
    """
    # A circuit that is made by hand, read from another program or ranked without patching has no source.
    runs = [origin for circuit in circuits for origin in origins(circuit) if origin["source"]]
    options = options.copy()
    if options["positions"] is None:
        given = (run["settings"].get("positions", "all") for run in runs)
        found = {text[1:-1].strip(",' ") if text[0] in "[(" else text for text in given}  # a list of one is that one
        options["positions"] = _only("positions", found or {"all"})
    if options["source"] is None:
        options["source"] = _only("source", {run["source"] for run in runs} or {"corrupt"})
        if options["reference"] is None and any("reference_hash" in run["settings"] for run in runs):
            raise ValueError(
                "This circuit was found with the means of a reference= task. Pass that reference= here too, or pass "
                f"source={options['source']!r} to take the means of this task."
            )
    return options


def _only(keyword: str, found: set[str]) -> str:
    if len(found) > 1:
        listed = " and ".join(f"{keyword}={value!r}" for value in sorted(found))
        raise ValueError(f"These circuits were found with {listed}. Pass {keyword}= to say which to check them with.")
    return found.pop()


def ranking_or_circuit(found: Scores | Found) -> Scores | Circuit:
    """For a check that can cut circuits from a ranking. Learned gates count as their ranking there."""
    return found if isinstance(found, Scores) else as_circuit(found)


def _size(share: float, members: int) -> int:
    return math.floor(share * members + 1e-9)
