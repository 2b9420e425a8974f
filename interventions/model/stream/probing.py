"""Find a model's writers, readers and unembedding by running it on a few tokens, or say why it has none.

1. The writers: each block must only add to the stream. That shows which norm and factor its heads' output goes through.
   A post-norm block also normalises the stream after each sum. This step is in `routes.py`.
2. The readers, which only edges need: heads and MLPs must read the stream through a norm, and read nothing else.
3. The unembedding: the final norm and the unembedding must give the model's logits.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from interventions.core.errors import UnsupportedModel
from interventions.core.graph import Graph
from interventions.core.sites import INPUT_OF, NODES, PROJECTIONS, Kind, Point, Site
from interventions.model.anatomy.encoders import Classifier, is_bridge
from interventions.model.anatomy.outline import Model, Verdicts, body_of, hook_name, name_of
from interventions.model.anatomy.state import evaluating, without_user_hooks
from interventions.model.hooked.parts import HookedParts
from interventions.model.loading.verifying import faithful
from interventions.model.parts import BridgeParts, Ending, Parts
from interventions.model.stream.definition import Reading, Stream
from interventions.model.stream.routes import Probe, Routes, norms_in, outputs_of, routes_of
from interventions.model.stream.unembedding import Unembedding
from interventions.model.stream.writers import Gain, Vectors, Writer
from interventions.tensors.devices import full_precision
from interventions.tensors.layers import (
    NO_NORM,
    Linear,
    Norm,
    distance,
    matches,
    widen,
)
from interventions.tensors.memory import ran_out

_edges: Verdicts[tuple[Routes, list[Reading]]] = Verdicts()
_endings: Verdicts[tuple[float, float | None, bool]] = Verdicts()
_linear_heads: Verdicts[Linear] = Verdicts()


@torch.no_grad()
def stream_of(model: Model) -> Stream:
    """The model's writers and readers. If it has no edges, this raises with the reason."""
    routes, readings = require_edges(model)
    parts = _parts_of(faithful(model))
    return Stream(parts, _writers(parts, routes), readings)


@torch.no_grad()
def require_edges(model: Model) -> tuple[Routes, list[Reading]]:
    """Raise with the reason if the model has no edges. Otherwise give what the probes found out about its blocks."""
    running = faithful(model)

    def probe() -> tuple[Routes, list[Reading]]:
        parts = _parts_of(running)
        routes = routes_of(parts, Kind.HEAD)
        return routes, _ReaderProbe(parts).readings(routes)

    remedy = "Use over='nodes', or path_patch. circuits.support(model) says which sites it has."
    with _explained(f"Edges are not defined for {name_of(model)}", remedy):
        return _edges.get(running, probe)


@torch.no_grad()
def writers_of(model: Model, neurons: bool = False) -> tuple[dict[Point, Writer], Unembedding]:
    """The writers at all heads and MLPs, and neurons if they are wanted, and the unembedding that they reach.

    If the logits are not a sum of their parts, this raises with the reason.
    """
    running = faithful(model)
    failure = f"The logits of {name_of(model)} cannot be split into what each part writes"
    with _explained(failure):
        parts = _parts_of(running)
        routes = routes_of(parts, Kind.HEAD) | (routes_of(parts, Kind.NEURON) if neurons else {})
        writers = _writers(parts, routes)
    unembedding = None if isinstance(running, Classifier) else unembedding_of(model)
    if unembedding is not None and unembedding.norm is not None:
        return writers, unembedding
    with _explained(failure, "For each part's direct effect, use path_patch with through_mlps=False."):
        linear = _linear_heads.get(running, partial(_probe_linear_head, running, unembedding))
    whole = Ending(NO_NORM, lambda: NO_NORM, linear, unembedding.ending.finish if unembedding else NO_NORM)
    if unembedding is None:
        return writers, Unembedding(whole, 1.0, None, NO_NORM)
    return writers, replace(unembedding, ending=whole, norm=NO_NORM)


@torch.no_grad()
def neuron_writers(model: Model) -> dict[int, Writer]:
    """How the neurons of each layer that has some make its MLP's output, whatever then becomes of that."""
    with _explained(f"The MLPs of {name_of(model)} cannot be split into what each neuron writes"):
        parts = _parts_of(faithful(model))
        writers = _writers(parts, routes_of(parts, Kind.NEURON))
    return {point.layer: writer for point, writer in writers.items() if point.kind is Kind.NEURON}


@torch.no_grad()
def unembedding_of(model: Model) -> Unembedding:
    """The model's final norm and unembedding. If they cannot be applied to another stream, this raises."""
    running = faithful(model)
    with _explained(f"The residual stream of {name_of(model)} cannot be read as logits"):
        if isinstance(running, Classifier):
            raise UnsupportedModel("it is a classifier, so it has no unembedding")
        ending = _parts_of(running).ending()
        scale, cap, is_norm = _endings.get(running, partial(_probe_ending, running, ending))
        return Unembedding(ending, scale, cap, ending.norm() if is_norm else None)


def _parts_of(model: Model) -> Parts:
    if any(weight.is_meta for weight in model.parameters()):
        raise UnsupportedModel("some of its weights are offloaded")
    body = body_of(model)
    return BridgeParts(body) if is_bridge(body) else HookedParts(body)


def _writers(parts: Parts, routes: Routes) -> dict[Point, Writer]:
    writers = {point: Writer() for point in parts.shape.points(*INPUT_OF)}
    for point, (norm, scale, then) in routes.items():
        projection = None if point.kind in INPUT_OF else parts.output(point)
        if isinstance(then, float):
            after: Norm = Gain(False, 0.0, widen(parts.like.new_zeros(())) + then, None)
        else:
            after = parts.norm(point.layer, then)
        writers[point] = Writer(projection, parts.norm(point.layer, norm), scale, after)
    return writers


@contextmanager
def _explained(failure: str, remedy: str = "Use patch or path_patch, which only run the model.") -> Iterator[None]:
    """Make a whole message of the reason for which a probe refuses a model, or fails on it."""
    try:
        yield
    except UnsupportedModel as error:
        reason = str(error).partition(". ")[0]  # it may come with a remedy that does not apply here
        raise UnsupportedModel(f"{failure}: {reason}. {remedy}") from None
    except (RuntimeError, TypeError, ValueError, AttributeError, LookupError) as error:
        if ran_out(error):
            raise
        reason = f"its layers are not laid out as we expect ({type(error).__name__}: {error!s:.100})"
        raise UnsupportedModel(f"{failure}: {reason}. {remedy}") from error


class _ReaderProbe(Probe):
    """Finds which of each block's norms its heads and its MLP read through, and that they read nothing else."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts.model)
        self.parts, self.graph = parts, Graph.of(self.shape)
        mlp_inputs = [name for layer in range(self.shape.n_layers) for name in parts.mlp_inputs(layer)]
        self.copies = self.shape.points(Kind.MIXER_IN, Kind.ATTENTION_IN, Kind.EMBEDDING_IN)
        self.readers = self.names(self.shape.points(*PROJECTIONS) + self.copies) + mlp_inputs
        self.writers = self.names(self.shape.points(*NODES))
        self.seen: dict[str, Tensor] = {}

    @full_precision()
    def readings(self, routes: Routes) -> list[Reading]:
        # A post-norm block's hook after attention may lie on either side of the norm, so that stream is computed.
        post_norm = [point for point, route in routes.items() if isinstance(route.then, str)]
        normed = {Point(point.layer, Kind.MIDDLE): point for point in post_norm if point.kind is Kind.HEAD}
        streams = self.names({*map(self.graph.stream, self.graph.readers_at)} - normed.keys() - {*self.copies})
        self.seen = self.run([*self.readers, *self.writers, *streams], {})
        for middle, heads in normed.items():
            before, z = (self.seen[name] for name in self.names([Point(heads.layer, Kind.RESIDUAL), heads]))
            written = outputs_of(self.parts, heads, z)[None]
            norm = self.parts.norm(heads.layer, str(routes[heads].then))
            self.seen[hook_name(middle, self.shape)] = norm(before.to(written) + written)
        layers = {point.layer for point in post_norm}
        norms = [self._norms_before(layer, layer in layers) for layer in range(self.shape.n_layers)]
        self._check_copies()
        self._check_other_inputs()
        coupled = self._coupled() | {at.layer for at, route in routes.items() if at.kind is Kind.HEAD and route.norm}
        return [Reading(*each, layer in coupled) for layer, each in enumerate(norms)]

    def _norms_before(self, layer: int, post_norm: bool) -> tuple[str | None, str | None]:
        """The names of the norms before a layer's attention and before its MLP. A post-norm block must have none."""

        def best(reader: Point, inputs: Mapping[str, Callable[[Tensor], Tensor]], failure: str) -> str | None:
            if not inputs:
                return None
            stream = self.seen[hook_name(self.graph.stream(reader), self.shape)].to(
                self.seen[next(iter(inputs))].device
            )
            candidates: dict[str | None, Norm] = {None: NO_NORM} if post_norm else norms_in(self.parts, layer, stream)
            missed = {
                name: max(distance(then(norm(stream)), self.seen[hook]) for hook, then in inputs.items())
                for name, norm in candidates.items()
            }
            name = min(missed, key=missed.__getitem__)
            if not missed[name] <= self.allowed:
                raise UnsupportedModel(failure)
            return name

        projections = self.parts.qkv(layer) if Point(layer, Kind.Q) in self.graph.readers_at else {}
        qkv = {hook_name(Point(layer, kind), self.shape): linear for kind, linear in projections.items()}
        failure = f"the heads of layer {layer} do not read the residual stream through a plain norm and projection"
        before_attention = best(Point(layer, Kind.Q), qkv, failure)
        failure = f"the MLP of layer {layer} does not read the residual stream through a plain norm"
        return before_attention, best(Point(layer, Kind.MLP_IN), self.parts.mlp_inputs(layer), failure)

    def _check_copies(self) -> None:
        """A reader that has its own copy of the stream must get the stream itself."""
        for point in self.copies:
            kinds = [Kind.MIDDLE, Kind.MLP] if point.kind is Kind.EMBEDDING_IN else [Kind.RESIDUAL]
            stream = torch.stack([self.seen[hook_name(Point(point.layer, kind), self.shape)] for kind in kinds]).sum(0)
            if not distance(self.seen[hook_name(point, self.shape)], stream) <= self.allowed:
                raise UnsupportedModel(f"{Site(point)} does not read the residual stream through a plain norm")

    def _check_other_inputs(self) -> None:
        """With every reader's input held fixed, other tokens must give each writer but an embedding the same output."""
        again = self.run(self.writers, {name: self.seen[name] for name in self.readers}, self.tokens.roll(1, 1))
        for point, name in zip(self.shape.points(*NODES), self.writers, strict=True):
            if point.kind is not Kind.EMBEDDING and not matches(again[name], self.seen[name]):
                part = f"the heads of layer {point.layer} read" if point.kind is Kind.HEAD else f"{Site(point)} reads"
                raise UnsupportedModel(f"{part} the stream or the tokens by another way too")

    def _coupled(self) -> set[int]:
        """The layers in which a change to the first head's inputs reaches the heads that should not see it.

        Heads that have one reader for all count too.
        """
        pinned, graph = {name: self.seen[name].clone() for name in self.readers}, self.graph
        changed = [point for point in self.shape.points(*PROJECTIONS) if self.shape.axes(point)[0] > 1]
        for point in changed:
            first = pinned[hook_name(point, self.shape)][:, : self.shape.axes(point)[1]]
            first.copy_(first.roll(1, 0) * 4)
        reached = graph.serves[[graph.readers_at[point].start for point in changed]].any(0)
        points = self.shape.points(Kind.HEAD)
        again = self.run(self.names(points), pinned)
        coupled = {point.layer for point in self.shape.points(Kind.ATTENTION_IN)}
        for point, name in zip(points, self.names(points), strict=True):
            others = slice(self.shape.axes(point)[1] * reached[graph.writers_at[point]].sum(), None)
            if not torch.equal(again[name][:, others], self.seen[name][:, others]):
                coupled.add(point.layer)
        return coupled


@full_precision()
def _probe_ending(model: Model, ending: Ending) -> tuple[float, float | None, bool]:
    """The factor on the logits, their soft cap, and whether what precedes the unembedding is just a norm."""
    probe = Probe(model)
    final = hook_name(probe.shape.final, probe.shape)
    seen = probe.run([final], {})
    stream = seen[final].to(ending.unembedding.weight)
    small, large = 2.0**-14, 2.0**20
    near_zero, far_out = ending.finish(widen(stream).new_tensor([[small, large]]))[0].tolist()
    scale, is_norm = near_zero / small, False
    cap = None if far_out > 0.99 * scale * large else float(f"{far_out:.6g}")
    if not distance(Unembedding(ending, scale, cap, None).logits(stream), seen["logits"]) <= probe.allowed:
        raise UnsupportedModel("on a probe, its final norm and unembedding do not give its logits")
    with suppress(RuntimeError, TypeError, ValueError):
        is_norm = distance(ending.norm()(stream), ending.final(stream)) <= probe.allowed
    return scale, cap, is_norm


@full_precision()
def _probe_linear_head(model: Model, unembedding: Unembedding | None) -> Linear:
    """All that follows the last block as one matrix, if it is linear. Without an `unembedding`, it is a classifier."""
    probe = Probe(model)
    final = hook_name(probe.shape.final, probe.shape)
    seen = probe.run([final], {})
    stream = seen[final]

    def head(x: Vectors) -> Tensor:
        if unembedding is not None:
            return unembedding.ending.final(x.to(unembedding.ending.unembedding.weight))
        first = probe.tokens[:, :1].expand(len(x), 1)
        with evaluating(model.head.modules()), without_user_hooks(model):
            return model.head(x[:, None], first, first >= 0)

    # A large multiple of the identity keeps the bias from swamping the matrix in half precision.
    outputs = head(256 * torch.eye(probe.shape.d_model + 1, probe.shape.d_model, device=stream.device).to(stream))
    linear = Linear((outputs[:-1] - outputs[-1]) / 256, outputs[-1])
    ours = linear(stream.to(outputs))
    missed = distance(ours, head(stream)) if unembedding else distance(ours[0], seen["logits"])
    if not missed <= probe.allowed:
        raise UnsupportedModel("the head after its last block is not linear")
    if unembedding is None:
        return linear
    last = unembedding.ending.unembedding
    return Linear(Linear(last.weight, None)(linear.weight), last(outputs[-1]))
