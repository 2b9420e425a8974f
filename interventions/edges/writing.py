"""What each head, MLP and neuron writes to the residual stream, and how that reaches the logits directly.

A norm is linear once its divisor is held at its value in the run. The parts of a sum then pass through it one by one,
and still add up to its output, so no weight needs folding. That serves for the final norm, and for a block's norm of
what attention or the MLP writes, as in Gemma 2.

Unlike edges, this does not depend on how anything reads the stream. So it also covers latent attention and hybrids.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interventions.core.errors import UnsupportedModel
from interventions.core.sites import Kind, Point
from interventions.model import Model, Runner, Verdicts, faithful, name_of, probe_tokens, shape_of, without_user_hooks
from interventions.model.outputs import BlockOutputs, Ending, block_outputs, ending_of, mixer_outputs
from interventions.model.running.hook_points import at_point
from interventions.tensors.devices import full_precision
from interventions.tensors.layers import NO_NORM, Linear, Norm, distance, multiples, precision_of, rounding, widen
from interventions.tensors.memory import ran_out

Stream = Float[Tensor, "token d_model"]
Values = Float[Tensor, "token unit width"]
Route = tuple[str | None, float]  # the name of the norm that a projection's output goes through, and a constant factor

_routes: dict[Kind, Verdicts[dict[int, Route]]] = {Kind.HEAD: Verdicts(), Kind.NEURON: Verdicts()}
_endings: Verdicts["_Finding"] = Verdicts()


@dataclass(frozen=True)
class HeldNorm:
    """A norm without its bias, and with the divisor that it has on `whole`."""

    norm: Norm
    whole: Stream

    def __call__(self, part: Stream) -> Stream:
        return self._scaled(self._centred(part))

    def pull_back(self, direction: Stream) -> Stream:
        """The direction that reads from the norm's input what `direction` reads from its output."""
        return self._centred(self._scaled(direction))

    def _centred(self, x: Stream) -> Stream:
        return x - x.mean(-1, keepdim=True) if self.norm.centres else x

    def _scaled(self, x: Stream) -> Stream:
        if self.norm is NO_NORM:
            return x
        x = x * (self._centred(widen(self.whole)).square().mean(-1, keepdim=True) + self.norm.eps).rsqrt()
        return x if self.norm.weight is None else x * self.norm.weight.to(x)


@dataclass(frozen=True)
class Writer:
    """The heads or the neurons of one layer, which together add `scale * norm(projection(values))` to the stream.

    An MLP's output is already what it adds, so it has no projection.
    """

    projection: Callable[[], Linear] | None = None
    norm: Norm = NO_NORM
    scale: float = 1.0

    def total(self, values: Values) -> Stream:
        """What all the units add together."""
        if self.projection is None:
            return widen(values[:, 0])
        return widen(self.norm(_projected(self.projection(), values))).to(values.device) * self.scale

    def share(self, values: Values, unit: int) -> Stream:
        """What one unit adds, without any bias."""
        if self.projection is None:
            return widen(values[:, 0])
        linear = self.projection()
        own = widen(values[:, unit])
        rows = linear.weight.unflatten(0, values.shape[1:])[unit]
        return self._held(linear, values)(own @ rows.to(own)) * self.scale

    def added(self, change: Float[Tensor, "token d_in"], values: Values) -> Stream:
        """What a change to all the units together adds, with any norm held as it is on `values`."""
        assert self.projection is not None
        linear = self.projection()
        return self._held(linear, values)(change @ linear.weight.to(change)) * self.scale

    def along(self, values: Values, direction: Stream) -> tuple[Float[Tensor, "token unit"], Float[Tensor, " token"]]:
        """How much each unit writes along a direction, and how much the biases do."""
        if self.projection is None:
            return torch.linalg.vecdot(widen(values), direction[:, None]), torch.zeros_like(direction[:, 0])
        linear, direction = self.projection(), direction * self.scale
        inner = self._held(linear, values).pull_back(direction)
        by_unit = (inner.to(linear.weight.device) @ widen(linear.weight).T).to(inner).view_as(values)
        biases = _read(linear.bias, inner) + _read(self.norm.bias, direction)
        return torch.linalg.vecdot(widen(values), by_unit), biases

    def _held(self, linear: Linear, values: Values) -> HeldNorm:
        return HeldNorm(self.norm, values[:, 0] if self.norm is NO_NORM else _projected(linear, values).to(values))


def _projected(linear: Linear, values: Values) -> Stream:
    return linear(values.flatten(1).to(linear.weight))


def _read(bias: Float[Tensor, " d_model"] | None, direction: Stream) -> Float[Tensor, " token"]:
    return torch.zeros_like(direction[:, 0]) if bias is None else direction @ bias.to(direction)


@dataclass(frozen=True)
class Unembedding:
    """The way from the last residual stream to the logits. `ids` are the tokens to unembed, or None for all.

    Attributes:
        scale: A constant factor on the logits, as Granite and Cohere have.
        cap: The soft cap on the logits, if there is one.
        norm: The final norm. It is None if more than a norm comes before the unembedding, as in BERT.
    """

    ending: Ending
    scale: float
    cap: float | None
    norm: Norm | None

    def logits(self, stream: Stream, ids: Int[Tensor, "token n"] | None = None) -> Float[Tensor, "token n"]:
        """The logits that the model gives if this stream leaves its last block."""
        if self.cap is None:
            return self.uncapped(stream, ids)
        return self.ending.finish(self._raw(stream, ids)).to(stream.device)

    def uncapped(self, stream: Stream, ids: Int[Tensor, "token n"] | None = None) -> Float[Tensor, "token n"]:
        logits = self._raw(stream, ids)
        return logits if self.scale == 1 else logits * self.scale

    def _raw(self, stream: Stream, ids: Int[Tensor, "token n"] | None) -> Float[Tensor, "token n"]:
        linear = self.ending.unembedding
        x = self.ending.final(stream.to(linear.weight))
        if ids is None:
            return widen(linear(x)).to(stream.device)
        ids = ids.to(x.device)
        logits = torch.linalg.vecdot(widen(x)[:, None], widen(linear.weight.T[ids]))
        return (logits if linear.bias is None else logits + linear.bias[ids]).to(stream.device)

    def of_part(self, part: Stream, stream: Stream) -> Float[Tensor, "token vocab"]:
        """What one part of the last stream adds to every logit, before any cap."""
        assert self.norm is not None
        weight = self.ending.unembedding.weight
        return widen(HeldNorm(self.norm, stream)(part).to(weight) @ weight).to(part) * self.scale

    def direction(
        self, weights: Float[Tensor, "token n"], stream: Stream, ids: Int[Tensor, "token n"] | None
    ) -> tuple[Stream, Float[Tensor, " token"]]:
        """A weighted sum of the uncapped logits is `direction . stream + constant`. This gives those two."""
        assert self.norm is not None
        linear, device = self.ending.unembedding, stream.device
        weights = weights.to(linear.weight.device) * self.scale
        if ids is None:  # a piece at a time, so that half precision is never widened whole
            pieces = zip(weights.split(8192, 1), linear.weight.T.split(8192), strict=True)
            outer = torch.stack([some @ widen(rows) for some, rows in pieces]).sum(0)
        else:
            ids = ids.to(weights.device)
            outer = torch.einsum("tn,tnd->td", weights, widen(linear.weight.T[ids]))
        constant = _read(self.norm.bias, outer)
        if linear.bias is not None:
            constant = constant + (weights * (linear.bias if ids is None else linear.bias[ids])).sum(-1)
        return HeldNorm(self.norm, stream).pull_back(outer.to(device)), constant.to(device)


@dataclass(frozen=True)
class _Finding:
    """What a probe found out about a model's ending."""

    scale: float
    cap: float | None
    is_norm: bool


@torch.no_grad()
def unembedding_of(model: Model) -> Unembedding:
    """The model's final norm and unembedding. If they cannot be applied to another stream, this raises."""
    running = faithful(model)
    with _explained(f"The residual stream of {name_of(model)} cannot be read as logits"):
        ending = ending_of(running)
        found = _endings.get(running, partial(_probe_ending, running, ending))
        return Unembedding(ending, found.scale, found.cap, ending.norm() if found.is_norm else None)


@torch.no_grad()
def writers_of(model: Model, neurons: bool = False) -> tuple[dict[Point, Writer], Unembedding]:
    """The writers at all heads and MLPs, and neurons if they are wanted, and the unembedding that they reach.

    If the logits are not a sum of their parts, this raises with the reason.
    """
    shape, running = shape_of(model), faithful(model)
    writers = {point: Writer() for point in shape.points(Kind.MLP)}
    with _explained(f"The logits of {name_of(model)} cannot be split into what each part writes"):
        if not shape.causal:
            raise UnsupportedModel("an encoder normalises its stream after every sum, so the stream is no sum of parts")
        blocks = block_outputs(running)
        for kind, probe in [(Kind.HEAD, _probe_heads), (Kind.NEURON, _probe_neurons)][: 1 + neurons]:
            for layer, (name, scale) in _routes[kind].get(running, partial(probe, running, blocks)).items():
                norm = NO_NORM if name is None else blocks[layer].norms[name]()
                writers[Point(layer, kind)] = Writer(blocks[layer].projections[kind], norm, scale)
    unembedding = unembedding_of(model)
    if unembedding.norm is None:
        raise UnsupportedModel(
            f"The logits of {name_of(model)} cannot be split into what each part writes: more than a norm lies between "
            "its last block and its unembedding. Use patch or path_patch, or logit_lens."
        )
    return writers, unembedding


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    """Make a whole message of the reason for which a probe refuses a model, or fails on it."""
    try:
        yield
    except (RuntimeError, TypeError, ValueError, AttributeError, LookupError) as error:
        reason = str(error)
        if ran_out(error) or (isinstance(error, UnsupportedModel) and reason.endswith(".")):  # it is whole already
            raise
        if not isinstance(error, UnsupportedModel):
            reason = f"its layers are not laid out as we expect ({type(error).__name__}: {reason:.100})"
        raise UnsupportedModel(f"{failure}: {reason}. Use patch or path_patch, which only run the model.") from error


def _seen(model: Model, points: Collection[Point]) -> tuple[dict[Point, Values], Float[Tensor, "token vocab"], float]:
    """The activations and the logits on a few tokens, and the largest `distance` that the model's rounding explains."""
    if any(weight.is_meta for weight in model.parameters()):
        raise UnsupportedModel("some of its weights are offloaded")
    shape, tokens, seen = shape_of(model), probe_tokens(model), {}

    def keep(point: Point, live: Tensor) -> None:
        seen[point] = live[0].to(tokens.device, copy=True)

    with without_user_hooks(model):
        logits = Runner(model)(tokens, tokens >= 0, [at_point(point, shape, partial(keep, point)) for point in points])
    return seen, logits[0], rounding(precision_of(model, next(model.parameters()).dtype))


@full_precision()
def _probe_ending(model: Model, ending: Ending) -> _Finding:
    final = shape_of(model).final
    seen, logits, allowed = _seen(model, [final])
    stream = seen[final][:, 0].to(ending.unembedding.weight)
    small, large = 2.0**-14, 2.0**20
    near_zero, far_out = ending.finish(widen(stream).new_tensor([[small, large]]))[0].tolist()
    scale, is_norm = near_zero / small, False
    cap = None if far_out > 0.99 * scale * large else float(f"{far_out:.6g}")
    if not distance(Unembedding(ending, scale, cap, None).logits(stream), logits) <= allowed:
        raise UnsupportedModel("on a probe, its final norm and unembedding do not give its logits")
    with suppress(RuntimeError, TypeError, ValueError):
        is_norm = distance(ending.norm()(stream), ending.final(stream)) <= allowed
    return _Finding(scale, cap, is_norm)


@full_precision()
def _probe_heads(model: Model, blocks: Sequence[BlockOutputs]) -> dict[int, Route]:
    """Check that each block only adds to the stream, and find the route by which its heads do."""
    shape, routes = shape_of(model), {}
    seen, _, allowed = _seen(model, shape.points(Kind.RESIDUAL, Kind.HEAD, Kind.MLP))
    for layer, mixers in enumerate(mixer_outputs(model, probe_tokens(model))):
        heads, mlp = Point(layer, Kind.HEAD), Point(layer, Kind.MLP)
        before, after = (seen[Point(at, Kind.RESIDUAL)][:, 0] for at in (layer, layer + 1))
        before = before + seen[mlp][:, 0] if mlp in seen else before
        outputs: dict[str | None, Stream] = {None: after * 0}
        if heads in seen:
            outputs = _outputs(blocks[layer], Kind.HEAD, seen[heads])
        route = _route(before, after, outputs, mixers, blocks[layer].constants, allowed)
        if route is None:
            raise UnsupportedModel(f"after layer {layer} the residual stream is not the sum of what has been written")
        if heads in seen:
            routes[layer] = route
    return routes


@full_precision()
def _probe_neurons(model: Model, blocks: Sequence[BlockOutputs]) -> dict[int, Route]:
    """Find the route by which each layer's neurons make its MLP's output."""
    shape, routes = shape_of(model), {}
    seen, _, allowed = _seen(model, shape.points(Kind.NEURON, Kind.MLP))
    for point in shape.points(Kind.NEURON):
        block, written = blocks[point.layer], seen[Point(point.layer, Kind.MLP)][:, 0]
        route = _route(written * 0, written, _outputs(block, Kind.NEURON, seen[point]), [], block.constants, allowed)
        if route is None:
            raise UnsupportedModel(f"the output of m{point.layer} is not the sum of what its neurons write")
        routes[point.layer] = route
    return routes


def _outputs(block: BlockOutputs, kind: Kind, values: Values) -> dict[str | None, Stream]:
    """The projection's output as it is, and through each of the block's norms."""
    found: dict[str | None, Stream] = {None: _projected(block.projections[kind](), values)}
    for name, read in block.norms.items():
        with suppress(RuntimeError, TypeError, ValueError):  # it is no norm of the stream
            found[name] = read()(found[None])
    return found


def _route(
    before: Stream,
    after: Stream,
    outputs: dict[str | None, Stream],
    others: list[Stream],
    constants: list[object],
    allowed: float,
) -> Route | None:
    """Which of `outputs` leads from `before` to `after`, and by what factor, if one does. `others` are added too."""
    # Every token counts alike, since the first one's stream is often so large that it would hide the others' errors.
    size = torch.maximum(*(widen(x).norm(dim=-1, keepdim=True) for x in (before, after))).clamp_min(1e-30)
    before, after = (before / size).to(before), (after / size).to(after)
    fits: list[tuple[float, Route]] = []
    for name, output in outputs.items():
        parts = [part.to(size) / size for part in (output, *others)]
        factors = multiples(before, after, parts, constants) or [1.0] * len(parts)
        added = sum(factor * part for factor, part in zip(factors, parts, strict=True))
        if (missed := distance(widen(before) + added, after)) <= allowed:
            fits.append((missed, (name, factors[0])))
    return min(fits, key=lambda fit: fit[0])[1] if fits else None
