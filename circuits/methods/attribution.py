"""Attribution patching: every site's patching effect, estimated from a few backward passes.

score(site) = mean over pairs of sum over positions of (source - activation) . gradient

With one step the gradient is that of the unpatched run, which makes this the derivative of the metric in the
site's gate (Nanda 2023; EAP for edges, Syed et al. 2023, arXiv 2310.10348). With more, it is averaged along a
path towards the source (integrated gradients; Hanna et al. 2024, arXiv 2403.17806). The sign is that of
`circuits.patch`. One step costs about three forward passes, and each further step two.
"""

import warnings
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.experiments.experiment import Experiment
from circuits.experiments.positions import EVERYWHERE, Place, Positions
from circuits.experiments.sweeps import Estimator, estimate, gradient_trials
from circuits.experiments.trial import Trial
from circuits.files import PathLike
from circuits.methods import atp_star
from circuits.metrics import METRICS, MetricLike
from circuits.results import Scores
from circuits.tasks import Task
from interventions.adapter import Model
from interventions.errors import check_choice, check_count
from interventions.gates import Gates, Scene
from interventions.sites import Kind, Point, Sites
from interventions.spaces import Space, space_of

INPUT = Point(0, Kind.RESIDUAL)
KL_STEPS = 5
_FLAT = 0.01  # a gradient under this share of a nearby one is rounding noise


@torch.inference_mode(False)
def attribute(
    model: Model,
    task: Task,
    over: Sites = "heads",
    *,
    steps: int | None = None,
    path: str | None = None,
    method: str = "gradient",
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
) -> Scores:
    """A first-order estimate of what `patch` would give for each site or edge. It shares that method's keywords.

    For `"nie"` the first-order term is the mean log ratio, which is far below a large NIE.

    Args:
        steps: 1 for plain attribution, more for integrated gradients. The default is 1, or 5 under KL, which
            has no gradient at the clean run.
        path: What integrated gradients interpolates. `"inputs"`, the default for corrupt prompts, moves the
            embeddings of all tokens, whichever positions are scored. `"activations"` moves one layer's sites at a
            time, so it costs a pass for each, but is closer to the exact effect and works with every source. It is
            also the default if some pair's source prompt only inserts tokens, since no embedding then moves.
        method: `"gradient"`; `"qk_fix"`, which recomputes attention for query and key sites; or `"atp*"`, which
            adds GradDrop to that and gives importances.
    """
    check_choice("method", method, ("gradient", "qk_fix", "atp*"))
    space = space_of(model, over)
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
    places, points = experiment.places(positions), {INPUT}
    if method == "gradient":
        estimator, settings = integrated(experiment, space, steps, path)
    else:
        if steps not in (None, 1) or path is not None:
            raise ValueError(f"method={method!r} takes one step and no path. Leave steps and path out.")
        _check_gradient(_is_flat(experiment))
        estimator, settings = atp_star.estimator(experiment, space, places, drop=method == "atp*"), {}
        points |= set(experiment.shape.points(Kind.HEAD))
    importance = method == "atp*"
    settings = {"positions": str(positions), "estimator": method, **settings}
    stood_still = settings.get("path") == "inputs" and str(positions) not in ("all", "each")
    experiment.resume(
        checkpoint, "attribute", gradients=True, corrected=lambda: stood_still, over=space.over, **settings
    )
    one_pass = settings.get("steps") == 1 and str(positions) == "all"
    trials = gradient_trials(experiment, space, points, places=len(places), one_pass=one_pass)
    report = torch.abs if importance else experiment.metric.linear
    tally = estimate(experiment, trials, space, estimator, places, "Attributing" if progress else None, report)
    return Scores(
        tuple(place.name(name) for name in space.names for place in places),
        orientation=1 if importance else experiment.orientation,
        importance=importance,
        **Scores.scope(space),
        **tally.fields(),
        **experiment.provenance("attribute", **settings),
    )


def integrated(
    experiment: Experiment, space: Space, steps: int | None = None, path: str | None = None
) -> tuple[Estimator, dict[str, object]]:
    """The estimator for these arguments of `attribute`, and the settings that they came to."""
    flat = _is_flat(experiment)
    if steps is None:
        steps = KL_STEPS if flat else 1
    check_count("steps", steps)
    if path is not None:
        check_choice("path", path, ("inputs", "activations"))
    if steps == 1:
        _check_gradient(flat)
        path = None
    elif path is None:
        path = "inputs" if experiment.source == "corrupt" and not _insertions(experiment) else "activations"
    elif path == "inputs":
        _check_inputs(experiment, flat)
    return partial(_integrate, experiment, space, int(steps), path), {"steps": int(steps), "path": path}


def was_noise(experiment: Experiment, positions: Positions) -> bool:
    """Whether the versions that kept no fingerprint in a checkpoint ranked by rounding noise in this run."""
    one_step = experiment.metric.name != "kl"
    restricted = str(positions) not in ("all", "each")
    stood_still = experiment.source == "corrupt" and (restricted or bool(_insertions(experiment)))
    return (one_step or stood_still) and _is_flat(experiment)


def strengths(experiment: Experiment, space: Space, place: Place, label: str | None) -> Float[Tensor, " member"]:
    """A ranking for other methods to start from: the mean over pairs of the absolute attribution."""
    estimator, settings = integrated(experiment, space)
    one_pass = settings["steps"] == 1 and place.find is EVERYWHERE.find
    trials = gradient_trials(experiment, space, [INPUT], one_pass=one_pass)
    return estimate(experiment, trials, space, estimator, [place], label, torch.abs).means


def _integrate(
    experiment: Experiment, space: Space, steps: int, path: str | None, trial: Trial, scene: Scene, weights: Tensor
) -> Float[Tensor, "n member"]:
    if path == "inputs":  # the prompts may differ only at tokens other than those that are scored
        scored, scene = scene.window, trial.at(EVERYWHERE)
        weights = weights.new_zeros(len(weights), len(scene.window)).index_copy(1, scene.window.locate(scored), weights)
    engine, scorer = experiment.engine, space.scorer(experiment.engine, scene)
    # Each leg is the point that is moved, how far, and the points that it scores. The steps are the papers'.
    legs: list[tuple[Point | None, float, list[Point]]] = [(None, 0, space.points)]
    if path == "inputs":
        legs = [(INPUT, step / steps, space.points) for step in range(1, steps + 1)]
    elif path == "activations":
        legs += [(point, step / steps, [point]) for point in space.points for step in range(1, steps)]
    total = weights.new_zeros(len(weights), len(space))
    for moved, distance, points in legs:
        gates = None if moved is None else Gates.at([moved], distance, engine.device)
        tangent = engine.linearise(scene, gates, trial.readout, scorer.taps(points))
        trial.finite(tangent.readout.detach())
        total += scorer(tangent, tangent.gradients(), weights, points)
        del tangent
    return total / steps


def _insertions(experiment: Experiment) -> list[int]:
    """The pairs whose source prompt only inserts tokens, so that each token of the run is aligned with its equal."""
    found = []
    for pair in experiment.pairs:
        run, source = experiment.sides(pair)
        if len(source.tokens) > len(run.tokens):
            aligned = tuple(source.tokens[pos] for pos in run.aligned_to(source))
            if aligned == run.tokens:
                found.append(pair.index)
    return found


def _check_inputs(experiment: Experiment, flat: bool) -> None:
    """Make sure that moving the embeddings leads towards the source."""
    if experiment.source != "corrupt":
        raise ValueError("path='inputs' leads to the corrupt prompts. With an ablation, use path='activations'.")
    if insertions := _insertions(experiment):
        cause = f"pair {insertions[0]}: one prompt only inserts tokens into the other, so path='inputs' moves no token"
        if flat:
            raise ValueError(f"{cause}, and the pair's scores would be rounding noise. Use path='activations'.")
        warnings.warn(f"{cause}, and the pair's scores are plain gradients. Use path='activations'.", stacklevel=5)


def _is_flat(experiment: Experiment) -> bool:
    """Whether the unpatched run is a minimum or a maximum of the metric, as it is for KL and other divergences."""
    if experiment.metric.name == "kl" and experiment.direction == "noise":
        return True
    if experiment.metric in METRICS.values():
        return False
    at_run, nearby = np.sum(experiment.sampled(_steepness), 0)
    return bool(at_run < _FLAT * nearby)


@torch.enable_grad()
def _steepness(trial: Trial) -> Sequence[float]:
    """The size of the metric's gradient in the logits: at the unpatched run, and at logits near those."""
    plain = trial.batch.unpatched
    noise = torch.from_numpy(np.random.default_rng(0).normal(0, 0.1, plain.shape[-1])).to(plain)
    logits = torch.stack([plain, plain + noise]).requires_grad_()
    values = trial.metric.value(logits, trial.batch)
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
