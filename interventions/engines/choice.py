"""Choose an engine, after checking the fused one against the model itself."""

import warnings
from collections.abc import Collection, Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from interventions.core.errors import UnsupportedModel, check_choice
from interventions.core.gates import CachedBatch, Gates, Readout
from interventions.core.rows import Rows, Tokens
from interventions.core.sites import Kind, Point
from interventions.engines.base import PRECISIONS, Engine
from interventions.engines.fused.engine import FusedEngine
from interventions.engines.hooks import HooksEngine
from interventions.model import (
    Model,
    Verdicts,
    agree,
    check_finite,
    faithful,
    logit_gap,
    name_of,
    probe_tokens,
    shape_of,
    without_user_hooks,
)
from interventions.tensors.devices import full_precision
from interventions.tensors.memory import ran_out

ENGINES = ("auto", "fused", "hooks")

# Some models change their ways only on long prompts. From this length on, the longest prompt is probed too.
_LONG = 512

# By whether the engine widens, and then by the length that was probed, with 0 for the short probe.
_obstacles: dict[bool, Verdicts[dict[int, str | None]]] = {False: Verdicts(), True: Verdicts()}
_explained: WeakKeyDictionary[Model, set[str]] = WeakKeyDictionary()


def choose(
    model: Model, engine: str = "auto", prompts: Collection[Tokens] = (), precision: str | None = None
) -> Engine:
    """The engine of that name. `"auto"` takes the fused one if it can, and otherwise says why, once.

    `prompts` are those that will run. The user's hooks are tried on two of them. `Engine` explains `precision`.
    """
    check_choice("engine", engine, ENGINES)
    if precision is not None:
        check_choice("precision", precision, PRECISIONS)
    shape_of(model)
    faithful(model)
    if engine == "hooks":
        return HooksEngine(model, precision)
    try:
        return checked_fused(model, prompts, precision)
    except UnsupportedModel as error:
        return fall_back(model, engine, str(error), precision)


def fall_back(model: Model, engine: str, reason: str, precision: str | None = None) -> HooksEngine:
    """The hooks engine, unless the fused one was asked for by name."""
    reason = f"The fused engine cannot run {name_of(model)}: {reason}."
    if engine == "fused":
        raise UnsupportedModel(f"{reason} Use engine='hooks'.")
    _say_once(model, f"{reason} Using the slower hooks engine.")
    return HooksEngine(model, precision)


def _say_once(model: Model, message: str) -> None:
    if message not in _explained.setdefault(model, set()):
        _explained[model].add(message)
        warnings.warn(message, stacklevel=6)


def checked_fused(model: Model, prompts: Collection[Tokens] = (), precision: str | None = "auto") -> FusedEngine:
    """The fused engine, once it has matched the hooks engine. Otherwise this raises with the reason."""
    fused = FusedEngine(model, precision)
    probed = "full" if fused.widens else None  # products of differences would hide a small mismatch
    short = tuple(probe_tokens(model)[0].tolist())
    longest, shortest = max(prompts, key=len, default=short), min(prompts, key=len, default=short)
    known = _obstacles[fused.widens].get(fused.model, dict)
    if 0 not in known:
        with without_user_hooks(model):
            known[0] = _obstacle(FusedEngine(model, probed), [short, short[::-1][:-1] or short])
    if known[0] is None and len(longest) > max(_LONG, *known):
        with without_user_hooks(model):
            known[len(longest)] = _obstacle(FusedEngine(model, probed), [longest], patched=False)
    for length, reason in known.items():
        if reason and (not length or len(longest) > _LONG):
            raise UnsupportedModel(reason)
    if not fused.carried.trusted:
        tried = FusedEngine(model, probed)
        if _obstacle(tried, [longest, shortest]):
            raise UnsupportedModel(
                "the hooks of yours that it carries need whole runs. They may look at later tokens, keep a state, draw "
                "random numbers, or expect a batch of their own"
            )
        if idle := tried.carried.idle():
            raise UnsupportedModel(f"the hooks of yours on {idle[0]} seem only to look, so they are shown whole runs")
    return fused


@torch.no_grad()
@full_precision()
def _obstacle(fused: FusedEngine, prompts: Sequence[Tokens], patched: bool = True) -> str | None:
    """Why the engines do not agree on these prompts, if they do not."""
    rows = Rows.of(prompts, fused.device, read=() if fused.shape.causal else [0] * len(prompts))
    try:
        ours, theirs = (_logits(engine, rows, patched) for engine in (fused, HooksEngine(fused.model, fused.precision)))
    except UnsupportedModel as error:
        return str(error).partition(". ")[0]
    except (RuntimeError, TypeError, ValueError, AttributeError, LookupError) as error:
        if ran_out(error):
            raise
        return f"its layers do not run on packed tokens ({type(error).__name__}: {error!s:.100})"
    for found, expected in zip(ours, theirs, strict=True):
        if not agree(found, expected, fused.model):
            check_finite(fused.model)
            return f"on a probe its logits differ from the model's by {logit_gap(found, expected):.2g} of their spread"
    return None


def _logits(engine: Engine, rows: Rows, patched: bool) -> list[Tensor]:
    """The plain logits, and those of runs in which every site from some point on is partly patched."""
    shape = engine.shape
    points = shape.points(Kind.RESIDUAL, Kind.HEAD, Kind.NEURON, Kind.MLP) if patched else []
    cache, plain = engine.record(rows, points, None)
    if not patched:
        return [plain]
    other = cache.reindexed(cache.index[:1].expand(len(rows), -1).roll(1, 1))
    batch = CachedBatch(rows, cache, other, np.zeros_like(rows.last), np.tile(rows.positions >= 2, (len(rows), 1)))
    starts = [points[0], next(point for point in points if point > Point(shape.n_layers // 2, Kind.RESIDUAL))]
    strength = 0.5 / shape.n_layers
    values = {
        point: plain.new_tensor([strength * (point >= start) for start in starts])[:, None, None] for point in points
    }
    # Asking for the logits in another order shows whether they can be unembedded one by one.
    ids = torch.arange(min(plain.shape[1], 256), device=plain.device).flip(0).expand(len(plain), -1)
    return [plain, engine.run(batch, Gates(values, starts), Readout(ids, lambda logits: logits))]
