"""Check that a model's residual stream is the sum of its parts, which is what gives edges their meaning.

A probe of a few tokens finds which of each block's norms goes where, and that heads and MLPs read nothing else.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from interventions.core.errors import UnsupportedModel
from interventions.core.graph import Graph
from interventions.core.sites import QKV, Kind, Point, Shape
from interventions.edges.structure import Roles, Structure
from interventions.model import (
    BlockParts,
    Model,
    Runner,
    Verdicts,
    faithful,
    hook_name,
    name_of,
    parts_of,
    probe_tokens,
    shape_of,
    without_user_hooks,
)
from interventions.tensors.devices import full_precision
from interventions.tensors.layers import NO_NORM, Norm, distance, matches, multiples, precision_of, rounding

_verdicts: Verdicts[list[Roles]] = Verdicts()


def structure_of(model: Model) -> Structure:
    """The model's readers and writers. If it has no edges, this raises with the reason."""
    roles = roles_of(model)
    return Structure(shape_of(model), parts_of(faithful(model)), roles, next(model.parameters()).detach()[:0])


def roles_of(model: Model) -> list[Roles]:
    """What the probe found out about each block. If the model has no edges, this raises with the reason."""
    shape, running = shape_of(model), faithful(model)
    try:
        _check_shape(shape)
        return _verdicts.get(running, partial(_probed, running))
    except UnsupportedModel as error:
        reason = str(error).partition(". Choose")[0]
        raise UnsupportedModel(
            f"Edges are not defined for {name_of(model)}: {reason}. Heads, MLPs and the residual stream still work: "
            "use over='nodes', or path_patch."
        ) from None


@torch.no_grad()
@full_precision()
def _probed(model: Model) -> list[Roles]:
    with without_user_hooks(model):
        return _Probe(model, parts_of(model)).roles()


def _check_shape(shape: Shape) -> None:
    if not shape.causal:
        raise UnsupportedModel("an encoder normalises its stream after every sum, so that is no sum of parts")
    for layer in range(shape.n_layers):
        if not shape.axes(Point(layer, Kind.HEAD))[0]:
            raise UnsupportedModel(f"layer {layer} has no attention, and the graph has no node for what replaces it")
    for point, (units, _) in sorted(shape.unusual.items()):
        if point.kind in QKV and not units:
            raise UnsupportedModel(f"the queries, keys and values of layer {point.layer} are no plain projections")
        if point.kind is not Kind.NEURON and units != replace(shape, unusual={}).axes(point)[0]:
            raise UnsupportedModel(f"layer {point.layer} does not have the same heads and MLP as the others")


class _Probe:
    def __init__(self, model: Model, blocks: list[BlockParts]) -> None:
        self.runner, self.shape, self.blocks = Runner(model), shape_of(model), blocks
        self.graph, self.tokens = Graph.of(self.shape), probe_tokens(model)
        self.mlp_inputs = [name for block in blocks for name in block.mlp_inputs]
        self.readers = self.names(self.shape.points(*QKV)) + self.mlp_inputs
        self.writers = self.names(self.shape.points(Kind.HEAD, Kind.MLP))
        streams = self.names({*map(self.graph.stream, self.graph.readers_at)})
        self.seen = self.run(self.tokens, [*self.readers, *self.writers, *streams], {})

    def names(self, points: Iterable[Point]) -> list[str]:
        return [hook_name(point, self.shape) for point in points]

    def at(self, layer: int, kind: Kind) -> Tensor:
        return self.seen[hook_name(Point(layer, kind), self.shape)]

    def run(self, tokens: Tensor, names: list[str], pinned: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The activations at `names`, each as `[pos, width]`, when those in `pinned` are replaced."""
        seen: dict[str, Tensor] = {}

        def keep(name: str, activation: Tensor, hook: object) -> None:
            seen[name] = activation.reshape(tokens.numel(), -1).clone()

        def pin(name: str, activation: Tensor, hook: object) -> Tensor:
            return pinned[name].reshape(activation.shape).clone()

        hooks = [(name, partial(pin, name)) for name in pinned] + [(name, partial(keep, name)) for name in names]
        self.runner(tokens, tokens >= 0, hooks)
        return seen

    def roles(self) -> list[Roles]:
        found = [self._block(layer, parts) for layer, parts in enumerate(self.blocks)]
        self._check_other_inputs()
        coupled = self._coupled()
        return [replace(roles, coupled=roles.coupled or coupled[layer]) for layer, roles in enumerate(found)]

    def _block(self, layer: int, parts: BlockParts) -> Roles:
        projections = parts.projections()
        stream = self.at(layer, Kind.RESIDUAL).to(projections[Kind.HEAD].weight.device)
        norms: dict[str | None, Norm] = {None: NO_NORM}
        for name, read in parts.norms.items():
            with suppress(RuntimeError, TypeError, ValueError):  # it is no norm of the stream
                if (norm := read())(stream).isfinite().all():
                    norms[name] = norm

        def best(missed: Callable[[Norm], float], failure: str) -> str | None:
            name = min(norms, key=lambda name: missed(norms[name]))
            if not missed(norms[name]) <= rounding(precision_of(self.runner.model, stream.dtype)):
                raise UnsupportedModel(failure)
            return name

        attention, after = projections[Kind.HEAD](self.at(layer, Kind.HEAD)), self.at(layer + 1, Kind.RESIDUAL)
        rest = stream + self.at(layer, Kind.MLP) if self.shape.d_mlp else stream

        def scale(norm: Norm) -> float:
            return (multiples(rest, after, [norm(attention)], parts.constants) or [1.0])[0]

        after_attention = best(
            lambda norm: distance(rest + scale(norm) * norm(attention), after),
            f"after layer {layer} the residual stream is not the sum of the outputs of the heads and MLPs",
        )
        before_attention = best(
            lambda norm: max(distance(projections[kind](norm(stream)), self.at(layer, kind)) for kind in QKV),
            f"the heads of layer {layer} do not read the residual stream through a plain norm and projection",
        )
        before_mlp = None
        if parts.mlp_inputs:
            middle = self.at(*self.graph.stream(Point(layer, Kind.MLP_IN))).to(stream.device)
            before_mlp = best(
                lambda norm: max(distance(then(norm(middle)), self.seen[at]) for at, then in parts.mlp_inputs.items()),
                f"the MLP of layer {layer} does not read the residual stream through a plain norm",
            )
        return Roles(
            before_attention, after_attention, before_mlp, scale(norms[after_attention]), bool(after_attention)
        )

    def _check_other_inputs(self) -> None:
        """With every reader's input held fixed, other tokens must give every writer the same output."""
        again = self.run(self.tokens.roll(1, 1), self.writers, {name: self.seen[name] for name in self.readers})
        for point, name in zip(self.shape.points(Kind.HEAD, Kind.MLP), self.writers, strict=True):
            if not matches(again[name], self.seen[name]):
                part = "heads" if point.kind is Kind.HEAD else "MLP"
                raise UnsupportedModel(
                    f"the {part} of layer {point.layer} read the stream by another way too, as an output gate does"
                )

    def _coupled(self) -> list[bool]:
        """For each layer, whether a change to its first head's q, k and v reaches the heads that should not see it."""
        pinned = {name: self.seen[name].clone() for name in self.readers}
        grouped = self.shape.n_kv_heads > 1
        for point in self.shape.points(*QKV) if grouped else self.shape.points(Kind.Q):
            first = pinned[hook_name(point, self.shape)][:, : self.shape.axes(point)[1]]
            first.copy_(first.roll(1, 0) * 4)
        points = self.shape.points(Kind.HEAD)
        again = self.run(self.tokens, self.names(points), pinned)
        coupled = []
        for point, name in zip(points, self.names(points), strict=True):
            others = slice(self.shape.axes(point)[1] * (self.graph.group if grouped else 1), None)
            coupled.append(not torch.equal(again[name][:, others], self.seen[name][:, others]))
        return coupled
