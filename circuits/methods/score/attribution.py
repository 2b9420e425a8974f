"""Attribution patching: every site's patching effect, estimated from a few backward passes.

score(site) = mean over pairs of sum over positions of (source - activation) . gradient

With one step the gradient is that of the unpatched run, which makes this the derivative of the metric in the
site's gate (Nanda 2023; EAP for edges, Syed et al. 2023, arXiv 2310.10348). With more, it is averaged along a
path towards the source (integrated gradients; Hanna et al. 2024, arXiv 2403.17806). The sign is that of
`circuits.patch`. One step costs about three forward passes, and each further step two.

Expected gradients (Erion et al. 2021) draw the points on that path at random, for each pair, so that one backward pass
is an unbiased estimate of the integral. RelP and GIM change the backward pass, as `engines/fused/rules.py` says.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Unpack

import numpy as np
import torch
from einops import reduce
from jaxtyping import Float
from torch import Tensor

from circuits.metrics import DIVERGENCES, METRICS
from circuits.results import Scores
from circuits.results.statistics import PairMeans
from circuits.runs import Chunk, Options, PairBatch, PairRun, start, takes_options
from circuits.runs.fingerprints import on_a_sample
from circuits.runs.sizing import Batches
from circuits.tasks import Task
from interventions.core.errors import check_choice, check_count
from interventions.core.gates import CachedBatch, Gates
from interventions.core.positions import EVERYWHERE
from interventions.core.sites import NODES, Kind, Point, Sites
from interventions.engines.base import Engine
from interventions.engines.fused.engine import FusedEngine
from interventions.engines.fused.rules import RULES
from interventions.model import Model
from interventions.spaces import Nodes, Space
from interventions.tensors.devices import selection, upload
from interventions.tensors.layers import widen

INPUT = Point(0, Kind.RESIDUAL)
KL_STEPS = 5
METHODS = ("gradient", *RULES, "expected", "qk_fix", "atp*")
_FLAT = 0.01  # a gradient under this share of a nearby one is rounding noise


# An estimator gets a batch, and rows of weights that each sum some of its packed tokens. It gives the first-order
# effects for each such sum, and the metric in each run at which it took a gradient.
Estimates = tuple[Float[Tensor, "n member"], Float[Tensor, "run pair"]]
Estimator = Callable[[PairBatch, Float[Tensor, "n token"]], Estimates]


@takes_options()
def attribute(
    model: Model,
    task: Task,
    over: Sites = "heads",
    *,
    steps: int | None = None,
    path: str | None = None,
    method: str = "gradient",
    **options: Unpack[Options],
) -> Scores:
    """A first-order estimate of what `patch` would give for each site or edge.

    With `over="edges"`, `positions="spans"` scores position-aware edges.
    For `"nie"` the first-order term is the mean log ratio, which is far below a large NIE.

    Args:
        steps: 1 for plain attribution, more for integrated gradients. The default is 1, or 5 under KL, which
            has no gradient at the clean run.
        path: What integrated gradients interpolates. `"inputs"`, the default for corrupt prompts, moves the
            embeddings of all tokens, whichever positions are scored. `"activations"` moves one layer's sites at a
            time, so it costs a pass for each, but is closer to the exact effect and works with every source. It is
            also the default if some pair's source prompt only inserts tokens, since no embedding then moves.
        method: `"gradient"` is the plain one. `"relp"` and `"gim"` change the backward pass, at about the same cost,
            and need the fused engine. `"expected"` takes its `steps` at random points of the path, which `seed`
            decides. `"qk_fix"` recomputes attention for query and key sites, and `"atp*"` adds GradDrop to that and
            gives importances.
    """
    check_choice("method", method, METHODS)
    run = start("attribute", model, task, options, over)
    space, points = run.space, {INPUT}
    if method not in ("qk_fix", "atp*"):
        run.engine = _with_rules(run.engine, method)
        estimator, settings = integrated(run, space, steps, path, random=method == "expected")
    else:
        if steps not in (None, 1) or path is not None:
            raise ValueError(f"method={method!r} takes one step and no path. Leave steps and path out.")
        _check_gradient(_is_flat(run))
        estimator, settings = _atp_star(run, drop=method == "atp*"), {}
        points |= set(space.shape.points(Kind.HEAD))
    run.resume(gradients=True, estimator=method, **settings)
    at_the_run = settings.get("steps") == 1 and settings["path"] is None
    batches = run.batches(points, gradients=True, one_pass=at_the_run and run.position_sets == [EVERYWHERE])
    importance = method == "atp*"
    means = estimate(run, batches, space, estimator, "Attributing", torch.abs if importance else run.metric.linear)
    return run.scores(means, importance=importance)


def estimate(
    run: PairRun, batches: Batches, space: Space, estimator: Estimator, label: str, report: Callable[[Tensor], Tensor]
) -> PairMeans:
    """The estimated effect of each member at each position set. `report` makes a score of a change in the metric."""
    engine, sets = run.engine, run.position_sets

    def estimates(batch: PairBatch) -> Float[Tensor, "name pair"]:
        together, apart = batch.at(*sets), [batch.at(where) for where in sets]
        packed, pairs = together.packed, len(batch.pairs)
        of_pair = torch.arange(pairs, device=engine.device)[:, None] == upload(batch.owner, engine.device)[packed.row]
        acting = upload([each.effective() for each in apart], engine.device)[:, packed.row, packed.pos]
        effects, readouts = estimator(together, widen((of_pair & acting[:, None]).flatten(0, 1).to(engine.dtype)))
        found = torch.cat([batch.unpatched[None], readouts, report(effects).T.reshape(-1, pairs)]).cpu().double()
        batch.finite(found[: 1 + len(readouts)])  # a metric that is not a number can still have a finite gradient
        scores = found[1 + len(readouts) :].unflatten(0, (-1, len(sets)))
        return torch.stack([each.checked(scores[:, n]) for n, each in enumerate(apart)], 1).flatten(0, 1)

    return run.mean([Chunk(range(len(space) * len(sets)), estimates)], batches, key="estimates", label=label)


def integrated(
    run: PairRun, space: Space, steps: int | None = None, path: str | None = None, random: bool = False
) -> tuple[Estimator, dict[str, Any]]:
    """The estimator for these arguments of `attribute`, and the settings that they came to."""
    flat = _is_flat(run)
    if steps is None:
        steps = KL_STEPS if flat and not random else 1
    check_count("steps", steps)
    if path is not None:
        check_choice("path", path, ("inputs", "activations"))
    if steps == 1 and not random:
        _check_gradient(flat)
        path = None
    elif path is None:
        path = "inputs" if _moves_inputs(run) else "activations"
    elif path == "inputs":
        _check_inputs(run)
    return partial(_integrate, run, space, int(steps), path, random), {"steps": int(steps), "path": path}


def _with_rules(engine: Engine, method: str) -> Engine:
    """An engine that differentiates as the method says."""
    if method not in RULES:
        return engine
    if not isinstance(engine, FusedEngine):
        raise ValueError(
            f"method={method!r} changes the backward pass of the fused engine, and this run is on hooks. Use "
            "method='expected' or steps=5, which work on both. circuits.support(model) says which engine a model gets."
        )
    return engine.with_rules(RULES[method])


def strengths(run: PairRun, label: str) -> Float[Tensor, " member"]:
    """A ranking for other methods to start from: the mean over pairs of the absolute attribution.

    It takes five steps of integrated gradients, which agree best with exact patching. Where the embeddings cannot be
    moved, each step would cost a pass for every layer, so it then takes only as many as the metric needs.
    """
    estimator, settings = integrated(run, run.space, KL_STEPS if _moves_inputs(run) else None)
    batches = run.batches([INPUT], gradients=True, one_pass=settings["steps"] == 1 and run.where.everywhere)
    return estimate(run, batches, run.space, estimator, label, torch.abs).means


def _integrate(
    run: PairRun, space: Space, steps: int, path: str | None, random: bool, batch: PairBatch, weights: Tensor
) -> Estimates:
    if path == "inputs":  # the prompts may differ only at tokens other than those that are scored
        scored, batch = batch.packed, batch.at(EVERYWHERE)
        weights = weights.new_zeros(len(weights), len(batch.packed)).index_copy(1, batch.packed.locate(scored), weights)
    engine, scorer = run.engine, space.scorer(run.engine, batch)
    # Each leg of the path moves one point some way towards its source, and scores some points there, as in the papers.
    legs: list[tuple[Point | None, int, list[Point]]] = [] if random else [(None, 0, space.written)]
    first = 0 if random else 1  # a random point lies somewhere after the start of its step
    if path == "inputs":
        legs = [(INPUT, step, space.written) for step in range(first, first + steps)]
    elif path == "activations":
        legs += [(point, step, [point]) for point in space.written for step in range(first, steps)]
    offsets = upload(_offsets(run, batch), engine.device, weights.dtype)[None, :, None] if random else None

    def gates_of(moved: Point, step: int) -> Gates:
        if offsets is None:
            gates = Gates.at([moved], step / steps, engine.device)
        else:
            gates = Gates({moved: (step + offsets) / steps}, [moved])
        return space.towards_source(batch, gates)

    scorer.reused = steps > 1
    total, readouts = weights.new_zeros(len(weights), len(space)), []
    for moved, step, points in legs:
        gates = None if moved is None else gates_of(moved, step)
        effects, readout = scorer.estimate(engine, gates, batch.readout, weights, points)
        readouts.append(readout)
        total += effects
    return total / steps, torch.cat(readouts)


def _offsets(run: PairRun, batch: PairBatch) -> Float[np.ndarray, " row"]:
    """How far into each step a row's gradient is taken. A pair's draw does not depend on its batch or its place."""
    draws = [np.random.default_rng([run.seed, *p.clean.tokens, *p.corrupt.seed]).random() for p in batch.pairs]
    return np.array(draws)[batch.owner]


def _moves_inputs(run: PairRun) -> bool:
    """Whether moving the embeddings leads every pair towards its source."""
    return run.source.name == "corrupt" and not run.insertions


def _check_inputs(run: PairRun) -> None:
    """Make sure that moving the embeddings leads towards the source."""
    if run.source.name != "corrupt":
        raise ValueError("path='inputs' leads to the corrupt prompts. With an ablation, use path='activations'.")
    if insertions := run.insertions:
        raise ValueError(
            f"pair {insertions[0]}: one prompt only inserts tokens into the other, so path='inputs' moves no token, "
            "and integrates nothing. Use path='activations', or steps=1 for plain gradients."
        )


def _is_flat(run: PairRun) -> bool:
    """Whether the unpatched run is a minimum or a maximum of the metric, as it is for KL and other divergences."""
    if run.metric.name in DIVERGENCES and not run.denoises:
        return True
    if run.metric in METRICS.values():
        return False
    at_run, nearby = np.sum(on_a_sample(run, _steepness), 0)
    return bool(at_run < _FLAT * nearby)


@torch.enable_grad()
def _steepness(batch: PairBatch) -> Sequence[float]:
    """The size of the metric's gradient in the logits: at the unpatched run, and at logits near those."""
    plain = batch.context.unpatched
    noise = torch.from_numpy(np.random.default_rng(0).normal(0, 0.1, plain.shape[-1])).to(plain)
    logits = torch.stack([plain, plain + noise]).requires_grad_()
    values = batch.metric.value(logits, batch.context)
    if not values.requires_grad:
        return 0, 0
    (slopes,) = torch.autograd.grad(values.sum(), logits, materialize_grads=True)
    return slopes.flatten(1).norm(dim=1).tolist()


def _check_gradient(flat: bool) -> None:
    if flat:
        raise ValueError(
            "KL, like any divergence, has its minimum at the unpatched run, so its gradient there is only rounding "
            f"noise. Use integrated gradients (steps={KL_STEPS}), or another metric."
        )


def _atp_star(run: PairRun, drop: bool) -> Estimator:
    """AtP* (Kramár et al. 2024, arXiv 2403.00745): two repairs to attribution patching of nodes.

    The query/key fix. A saturated softmax has almost no gradient, so for a query or key site the attention is
    recomputed with the patch in place, and only the rest is linearised: (z_patched - z) . gradient at z.

    GradDrop, if `drop` is set. A site's direct and indirect effects can cancel. So the backward pass is repeated with
    each layer's output cut out of it in turn, and the score is the sum of the absolute estimates over (layers - 1).
    That is an importance: it has no sign. It costs one backward pass for each layer.
    """
    engine, space, shape = run.engine, run.space, run.engine.shape
    if not isinstance(space, Nodes):
        raise ValueError("AtP* is defined for nodes. Use over='nodes', 'neurons' or 'qkv', or else steps=5.")
    fixed = [point for point in space.points if point.kind in (Kind.Q, Kind.K)]
    linear = [point for point in space.points if point not in fixed]
    outputs = shape.points(*NODES)
    cuts = [[point for point in outputs if point.layer == layer] for layer in range(shape.n_layers)]
    cuts = cuts if drop and len(cuts) > 1 else [[]]

    def moved(batch: CachedBatch, point: Point) -> Float[Tensor, "token head d_head"]:
        """How each head's output changes when its own query or key is patched."""
        heads = Point(point.layer, Kind.HEAD)
        z = engine.observe(batch, Gates.at([point], 1, engine.device), [heads])[heads][0]
        return widen(z) - widen(batch.base.at(heads, batch.packed))

    def estimates(batch: PairBatch, weights: Float[Tensor, "n token"]) -> Estimates:
        scorer, pairs = space.scorer(engine, batch), len(batch.pairs)
        forward = engine.linearise(batch, None, batch.readout, {*linear, *outputs})
        apart = [batch.at(where) for where in run.position_sets]
        changes = [{point: moved(each, point) for point in fixed} for each in apart]
        owners, found = upload(batch.owner, engine.device), []
        for cut in cuts:
            gradients = forward.gradients(cut)
            scores = scorer(forward, gradients, weights, linear)
            for rows, each, change in zip(scores.split(pairs), apart, changes, strict=True):
                tokens, owner = batch.packed.locate(each.packed), owners[each.packed.row]
                changed = upload(batch.pairs_with(each.effective()), engine.device)
                for point, z in change.items():
                    members, units = space.members[point]
                    by_head = torch.linalg.vecdot(z, widen(gradients[Point(point.layer, Kind.HEAD)][tokens]))
                    by_unit = reduce(by_head, "token (unit group) -> token unit", "sum", unit=shape.axes(point)[0])
                    summed = rows.new_zeros(pairs, len(units)).index_add_(
                        0, owner, by_unit[:, selection(units, engine.device)].to(rows)
                    )
                    rows[:, selection(members, engine.device)] = summed * changed[:, None]
            found.append(scores)
        scores = found[0] if len(found) == 1 else torch.stack(found).abs().sum(0) / (len(found) - 1)
        return scores, forward.readout.detach()

    return estimates
