"""Choose an engine, after checking the fused one against the model itself."""

import warnings
from weakref import WeakKeyDictionary

import torch

from interventions.adapter import TOLERANCE, Model, Verdicts, has_user_hooks, logit_gap, name_of, probe_tokens, shape_of
from interventions.engines.base import Engine
from interventions.engines.fused import FusedEngine
from interventions.engines.hooked import HooksEngine
from interventions.errors import UnsupportedModel, check_choice
from interventions.gates import Gates, Readout, Scene
from interventions.rows import Rows
from interventions.sites import Kind

ENGINES = ("auto", "fused", "hooks")

_gaps: Verdicts[float] = Verdicts()
_explained: WeakKeyDictionary[Model, set[str]] = WeakKeyDictionary()


def choose(model: Model, engine: str = "auto") -> Engine:
    """The engine of that name. `"auto"` takes the fused one if it can, and otherwise says why, once."""
    check_choice("engine", engine, ENGINES)
    shape_of(model)
    if engine == "hooks":
        return HooksEngine(model)
    try:
        return _checked_fused(model)
    except UnsupportedModel as error:
        reason = f"The fused engine cannot run {name_of(model)}: {error}."
        if engine == "fused":
            raise UnsupportedModel(f"{reason} Use engine='hooks'.") from error
    if reason not in _explained.setdefault(model, set()):
        _explained[model].add(reason)
        warnings.warn(f"{reason} Using the slower hooks engine.", stacklevel=4)
    return HooksEngine(model)


def _checked_fused(model: Model) -> FusedEngine:
    if has_user_hooks(model):
        raise UnsupportedModel("the model carries hooks of yours, which it would skip")
    fused = FusedEngine(model)
    gap = _gaps.get(model, lambda: _gap(fused, HooksEngine(model)))
    if not gap <= TOLERANCE.get(fused.dtype, 0):
        raise UnsupportedModel(f"on a probe its logits differ from the model's by {gap:.2g} of their spread")
    return fused


@torch.no_grad()
def _gap(fused: Engine, hooks: Engine) -> float:
    """How far the engines are apart on two short rows, plain and with every kind of site part patched."""
    shape, device = fused.shape, fused.device
    tokens = tuple(probe_tokens(fused.model)[0].tolist())
    rows = Rows.of([tokens, tokens[::-1][:-1] or tokens], [(), ()], device, () if shape.causal else (0, 0))
    points = shape.points(Kind.RESIDUAL, Kind.HEAD, Kind.NEURON, Kind.MLP)
    gates = Gates.at(points, 0.5 / shape.n_layers, device)

    def logits(engine: Engine) -> torch.Tensor:
        trace, plain = engine.record(rows, points, None)
        other = trace.reindexed(trace.index[:1].expand(2, -1).roll(1, 1))
        scene = Scene(rows, trace, other, torch.zeros_like(rows.last), (rows.positions >= 2).expand(2, -1))
        return torch.cat([plain, engine.run(scene, gates, Readout(None, lambda x: x))[0]])

    return logit_gap(logits(fused), logits(hooks))
