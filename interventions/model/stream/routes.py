"""Find out from a few tokens by which route each writer of a block reaches the residual stream.

A block may put a writer's output through a norm or a factor of its own, and may then normalise or rescale the stream.
"""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from interventions.core.errors import UnsupportedModel
from interventions.core.sites import NODES, Kind, Point
from interventions.model.anatomy.blocks import fitted
from interventions.model.anatomy.outline import Model, Verdicts, hook_name, probe_tokens, shape_of
from interventions.model.anatomy.state import without_user_hooks
from interventions.model.parts import Parts
from interventions.model.running.runner import Runner
from interventions.model.stream.writers import Vectors
from interventions.tensors.devices import full_precision
from interventions.tensors.layers import (
    NO_NORM,
    Norm,
    distance,
    multiples,
    precision_of,
    rounding,
    widen,
)


class Route(NamedTuple):
    """The fields of a `Writer`, with its norms by name. A number in place of a name is a `Gain`."""

    norm: str | None = None
    scale: float = 1.0
    then: str | float | None = None


Routes = dict[Point, Route]

_routes: dict[Kind, Verdicts[Routes]] = {Kind.HEAD: Verdicts(), Kind.NEURON: Verdicts()}


class Probe:
    """Runs a model on a few tokens, without the user's hooks. `allowed` is the `distance` that rounding explains."""

    def __init__(self, model: Model) -> None:
        self.model, self.shape, self.tokens = model, shape_of(model), probe_tokens(model)
        self.allowed = rounding(precision_of(model, next(model.parameters()).dtype))

    def names(self, points: Iterable[Point]) -> list[str]:
        return [hook_name(point, self.shape) for point in points]

    def run(
        self, names: Collection[str], pinned: Mapping[str, Tensor], tokens: Tensor | None = None
    ) -> dict[str, Float[Tensor, "pos width"]]:
        """The activations at `names`, and the `"logits"`, when those in `pinned` are replaced."""
        tokens = self.tokens if tokens is None else tokens
        seen: dict[str, Tensor] = {}

        def keep(name: str, activation: Tensor, hook: object) -> None:
            seen[name] = activation.reshape(tokens.numel(), -1).clone()

        def pin(name: str, activation: Tensor, hook: object) -> Tensor:
            return pinned[name].reshape(activation.shape).to(activation.device, copy=True)

        hooks = [(name, partial(pin, name)) for name in pinned] + [(name, partial(keep, name)) for name in names]
        with without_user_hooks(self.model):
            seen["logits"] = Runner(self.model)(tokens, tokens >= 0, hooks)[0]
        return seen

    def at(self, points: Collection[Point]) -> dict[Point, Float[Tensor, "pos width"]]:
        """The activations at some points, all on one device."""
        seen = self.run(self.names(points), {})
        return {point: seen[hook_name(point, self.shape)].to(self.tokens.device) for point in points}


def routes_of(parts: Parts, kind: Kind) -> Routes:
    return _routes[kind].get(parts.model, partial(_probe_heads if kind is Kind.HEAD else _probe_neurons, parts))


@full_precision()
def _probe_heads(parts: Parts) -> Routes:
    """Check that each block only adds to the stream and normalises it, and find the routes by which it does."""
    probe = Probe(parts.model)
    seen = probe.at(parts.shape.points(Kind.RESIDUAL, *NODES))
    routes = _post_norm_routes(probe, parts, seen)
    for layer in sorted(set(range(parts.shape.n_layers)) - {point.layer for point in routes}):
        found = _block_routes(probe, parts, layer, seen)
        if found is None:
            if parts.shape.d_mlp and Point(layer, Kind.MLP) not in seen:
                raise UnsupportedModel(f"what the MLP of layer {layer} writes to the residual stream cannot be read")
            raise UnsupportedModel(f"after layer {layer} the residual stream is not the sum of what has been written")
        routes |= found
    return routes


def _block_routes(probe: Probe, parts: Parts, layer: int, seen: Mapping[Point, Vectors]) -> Routes | None:
    """The routes of a block's heads, and of any other writers after which it rescales the stream."""
    heads, mlp = Point(layer, Kind.HEAD), Point(layer, Kind.MLP)
    before, after = (seen[Point(at, Kind.RESIDUAL)] for at in (layer, layer + 1))
    writers = [Point(layer, kind) for kind in sorted(NODES) if Point(layer, kind) in seen]
    with_others = sum((widen(seen[point]) for point in writers if point != heads), widen(before))
    outputs: dict[str | None, Vectors] = outputs_of(parts, heads, seen[heads]) if heads in seen else {None: after * 0}
    for gain in *parts.gains(layer), 1.0:
        if route := _route(with_others, after / gain, outputs, parts.constants(layer), probe.allowed):
            found = {heads: route} if heads in seen else {}
            if gain != 1:
                found[writers[-1]] = found.get(writers[-1], Route())._replace(then=gain)
            return found
    if writers != [heads, mlp]:
        return None
    with suppress(UnsupportedModel):  # it may have no hook there
        (middle,) = probe.at([Point(layer, Kind.MIDDLE)]).values()
        for name, output in outputs.items():  # each sum may be a weighted one
            if (first := fitted(middle, [before, output])) and (second := fitted(after, [middle + seen[mlp]])):
                return {heads: Route(name, first[1] / first[0], first[0]), mlp: Route(then=second[0])}
    return None


@full_precision()
def _probe_neurons(parts: Parts) -> Routes:
    """Find the route by which each layer's neurons make its MLP's output."""
    probe, routes = Probe(parts.model), {}
    seen = probe.at(parts.shape.points(Kind.NEURON, Kind.MLP))
    for point in parts.shape.points(Kind.NEURON):
        written, outputs = seen[Point(point.layer, Kind.MLP)], outputs_of(parts, point, seen[point])
        route = _route(written * 0, written, outputs, parts.constants(point.layer), probe.allowed)
        if route is None:
            raise UnsupportedModel(f"the output of m{point.layer} is not the sum of what its neurons write")
        routes[point] = route
    return routes


def outputs_of(parts: Parts, point: Point, values: Float[Tensor, "pos width"]) -> dict[str | None, Vectors]:
    """The output projection's result as it is, and through each of the block's norms."""
    linear = parts.output(point)()
    output = linear(values.to(linear.weight))
    return {name: norm(output) for name, norm in norms_in(parts, point.layer, output).items()}


def norms_in(parts: Parts, layer: int, x: Vectors) -> dict[str | None, Norm]:
    """No norm, and those of a block's modules that can be read as a norm of vectors like these."""
    found: dict[str | None, Norm] = {None: NO_NORM}
    for name, read in parts.norms(layer).items():
        with suppress(RuntimeError, TypeError, ValueError, AttributeError):  # it is no norm of the stream
            if (norm := read())(x).isfinite().all():
                found[name] = norm
    return found


def _route(
    before: Vectors,
    after: Vectors,
    outputs: dict[str | None, Vectors],
    constants: list[object],
    allowed: float,
) -> Route | None:
    """Which of `outputs` leads from `before` to `after`, and by what factor, if one does."""
    # Every token counts alike, since the first one's stream is often so large that it would hide the others' errors.
    size = torch.maximum(*(widen(x).norm(dim=-1, keepdim=True) for x in (before, after))).clamp_min(1e-30)
    before, after = (before / size).to(before), (after / size).to(after)
    fits: list[tuple[float, Route]] = []
    for name, output in outputs.items():
        part = output.to(size) / size
        (factor,) = multiples(before, after, [part], constants) or [1.0]
        if (missed := distance(widen(before) + factor * part, after)) <= allowed:
            fits.append((missed, Route(name, factor)))
    return min(fits, key=lambda fit: fit[0])[1] if fits else None


def _post_norm_routes(probe: Probe, parts: Parts, plain: Mapping[Point, Vectors]) -> Routes:
    """The routes of the blocks whose output is `second(first(stream + attention) + mlp)`, for two of their norms.

    In a freshly initialised model those norms change so little that the `plain` run would pass for a sum. So here each
    block gets a shrunken stream, and an MLP that writes as much as the stream held.
    """
    shape, pinned, ends = parts.shape, dict[Point, Tensor](), dict[Point, str]()
    for layer in range(shape.n_layers):
        if [kind for kind in sorted(NODES) if Point(layer, kind) in plain] == [Kind.HEAD, Kind.MLP]:
            stream = plain[Point(layer, Kind.RESIDUAL)]
            pinned |= {Point(layer, Kind.RESIDUAL): stream / 4, Point(layer, Kind.MLP): stream.roll(1, -1)}
            ends[Point(layer, Kind.HEAD)] = f"blocks.{layer}.{shape.output_hook}"
    seen = probe.run([*probe.names(ends), *ends.values()], dict(zip(probe.names(pinned), pinned.values(), strict=True)))
    routes: dict[Point, Route] = {}
    for heads, end in ends.items():
        mlp, attention = Point(heads.layer, Kind.MLP), outputs_of(parts, heads, seen[hook_name(heads, shape)])[None]
        summed, written = pinned[Point(heads.layer, Kind.RESIDUAL)].to(attention) + attention, pinned[mlp].to(attention)
        norms = norms_in(parts, heads.layer, summed)
        missed = {
            (first, second): distance(norms[second](norms[first](summed) + written), seen[end])
            for first, second in product(norms, repeat=2)
        }
        first, second = min(missed, key=missed.__getitem__)
        if missed[first, second] <= probe.allowed < missed[None, None]:
            routes |= {heads: Route(then=first), mlp: Route(then=second)}
    return routes
