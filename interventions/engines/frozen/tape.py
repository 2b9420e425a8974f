"""One run of one prompt, with everything frozen that keeps the model from being linear.

Every value is the real model's. In the derivatives, attention's patterns and the norms' divisors are constants, and
activations follow RelP's rules (`fused/rules.py`). The run is cut where the stream enters a block and where an MLP's
output joins it, so that each piece can be differentiated by itself. That works whatever else a block does.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interventions.core.gates import Activations, CachedBatch, Gates, Readout
from interventions.core.rows import PackedTokens, Rows
from interventions.core.sites import Kind, Point
from interventions.engines.base import Engine
from interventions.engines.fused.engine import FusedEngine
from interventions.engines.fused.rules import Following, Rules, is_activation
from interventions.engines.hooks import HooksEngine
from interventions.model import Runner, hook_name, is_bridge
from interventions.model.running.hook_points import at_point
from interventions.model.stream import unembedding_of
from interventions.tensors.layers import widen
from interventions.tensors.widening import widened

FROZEN = Rules(identity=True, temperature=None, to_scores=0, to_values=1)

_FIRST = Point(0, Kind.RESIDUAL)
_CUTS = Kind.RESIDUAL, Kind.MLP


class _Freezing(Following):
    """The same rules for a model that computes its own attention, or writes out a GELU with `tanh`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func.__name__ == "scaled_dot_product_attention":
            args = args[0].detach(), args[1].detach(), *args[2:]
        output = super().__torch_function__(func, types, args, kwargs)
        return output.detach() if func.__name__ == "tanh" else output


class Tape:
    """The frozen run of the one row of `rows`.

    Attributes:
        read: The position whose logits are explained. In the last layer, no other position has any effect.
        computed: The activations at the stream, and at each MLP's input, neurons and output.
        passed_on: What the run went on with at those points. At a cut, that is a copy without a history.
    """

    def __init__(self, engine: Engine, rows: Rows) -> None:
        self.engine, self.shape, self.rows = engine, engine.shape, rows
        self.unembedding = unembedding_of(engine.model)
        self.length, self.read = len(rows.positions), int(rows.reads.pos[0])
        self.computed: dict[Point, Float[Tensor, "pos width"]] = {}
        self.passed_on: dict[Point, Float[Tensor, "pos width"]] = {}
        with torch.enable_grad():
            if isinstance(engine, FusedEngine):
                self._run_fused(engine)
            else:
                assert isinstance(engine, HooksEngine)
                self._run_with_hooks(engine)

    def _run_fused(self, engine: FusedEngine) -> None:
        def rewrite(point: Point, live: Float[Tensor, "1 token width"], first: int, packed: PackedTokens) -> Tensor:
            if len(packed) == self.length:
                return self._noted(point, live[0])[None]
            whole = live.new_zeros(self.length, live.shape[2])  # the last layer computes only the token that is read
            return self._noted(point, whole.index_copy(0, packed.pos, live[0]))[packed.pos][None]

        points = self.shape.points(Kind.RESIDUAL, Kind.MLP_IN, Kind.NEURON, Kind.MLP)
        gates = Gates({}, [_FIRST], rewrites={point: partial(rewrite, point) for point in points})
        with torch.no_grad():
            batch = self.batch(engine.begin(self.rows))
        engine.with_rules(FROZEN).run(batch, gates, Readout(self.rows.tokens[:, :1], lambda logits: logits))

    def _run_with_hooks(self, engine: HooksEngine) -> None:
        def note(point: Point, live: Float[Tensor, "1 pos unit width"]) -> Tensor:
            return self._noted(point, live[0].flatten(1).to(engine.device)).to(live.device)

        inputs = {point: mlp_input(engine, point.layer) for point in self.shape.points(Kind.MLP_IN)}
        points = sorted({*self.shape.points(Kind.RESIDUAL, Kind.NEURON, Kind.MLP), *inputs.values()})
        hooks = [at_point(point, self.shape, partial(note, point)) for point in points]
        with self._freezing():
            engine.logits(self.rows, self.rows.tokens[:, :1], hooks)
        for point, seen_at in inputs.items():
            self.computed[point] = self.passed_on[point] = self.passed_on[seen_at]

    def _noted(self, point: Point, live: Float[Tensor, "pos width"]) -> Float[Tensor, "pos width"]:
        self.computed[point] = live
        is_cut = point.kind in _CUTS or not live.requires_grad
        self.passed_on[point] = live.detach().requires_grad_() if is_cut else live
        return self.passed_on[point].clone() if is_cut else live  # the model may go on to write into it

    def _freezing(self) -> AbstractContextManager[None]:
        """A GELU of a family's own, such as BLOOM's, may bring its own backward pass, so it is found by its name."""
        modules = self.engine.model.modules()
        own = (each for each in modules if is_activation(each) or type(each).__name__.lower().endswith("gelu"))
        return _Freezing(FROZEN).in_modules(own)

    def batch(self, base: Activations) -> CachedBatch:
        """The prompt for further runs of the engine, which start from `base` and recompute every token."""
        return CachedBatch(self.rows, base, base, np.zeros_like(self.rows.last), self.rows.filled)

    def value(self, point: Point) -> Float[Tensor, "pos width"]:
        return self.computed[point].detach()

    def pull(
        self, gradients: dict[Point, Float[Tensor, "variant pos width"]], to: Sequence[Point]
    ) -> list[Float[Tensor, "variant pos width"] | None]:
        """From gradients at some points, those at the earlier points `to`. One is None if no path avoids the cuts."""
        gradients = {point: given for point, given in gradients.items() if self.computed[point].requires_grad}
        if not gradients:
            return [None] * len(to)
        outputs = [self.computed[point] for point in gradients]
        seeds = [given.to(output) for given, output in zip(gradients.values(), outputs, strict=True)]
        inputs = [self.passed_on[point] for point in to]
        found = torch.autograd.grad(outputs, inputs, seeds, retain_graph=True, allow_unused=True, is_grads_batched=True)
        return [None if gradient is None else widen(gradient) for gradient in found]

    def patterns(self, layers: Collection[int]) -> dict[int, Float[Tensor, "head key query"]]:
        """Attention's patterns in some layers. They are computed again, since a long prompt's are too large to keep."""
        entry = Point(min(layers), Kind.RESIDUAL)
        streams = {point: self.value(point)[:, None] for point in self.shape.points(Kind.RESIDUAL)}
        base = Activations(streams, self.rows.packed().grid)
        points = [Point(layer, Kind.PATTERN) for layer in layers]
        seen = self.engine.observe(self.batch(base), Gates({}, [entry]), points)
        return {point.layer: widen(seen.pop(point)[0]).permute(1, 2, 0).contiguous() for point in points}

    @torch.enable_grad()
    def token_vectors(self) -> Float[Tensor, "pos d_model"]:
        """The part of the first stream that comes from each token's embedding, without any embedding of its position.

        It is the stream's derivative by a factor on that embedding, and so includes any scale or norm that follows.
        """
        model, runner = self.engine.model, Runner(self.engine.model)
        bridge = is_bridge(model)
        table = model.original_model.get_input_embeddings() if bridge else getattr(model.embed, "embed", model.embed)
        factor = self.value(_FIRST).new_ones((), requires_grad=True)
        scaling = table.register_forward_hook(lambda module, inputs, output: output * factor)
        with scaling, widened(self.engine.widens), self._freezing():
            stream = runner(self.rows.tokens, self.rows.real, until=hook_name(_FIRST, self.shape))[0]
        return _pushed(stream, factor, factor.detach()).to(self.engine.device)

    def logits(self) -> Float[Tensor, " vocab"]:
        return self.unembedding.logits(self.value(self.shape.final)[self.read, None])[0]

    def centred(self, ids: Int[Tensor, " n"]) -> tuple[Float[Tensor, "n d_final"], Float[Tensor, " n"]]:
        """The direction and the bias that give each token's logit minus the mean logit, before any soft cap."""
        linear, scale = self.unembedding.ending.unembedding, self.unembedding.scale
        rows, ids = linear.weight.detach().T, ids.to(linear.weight.device)
        mean = sum(widen(piece).sum(0) for piece in rows.split(8192)) / len(rows)  # half precision is widened in pieces
        biases = widen(rows.new_zeros(len(rows)) if linear.bias is None else linear.bias.detach())
        device = self.engine.device
        return ((widen(rows[ids]) - mean) * scale).to(device), ((biases[ids] - biases.mean()) * scale).to(device)

    def final(self, stream: Float[Tensor, "n d_model"]) -> Float[Tensor, "n d_final"]:
        """What the unembedding reads if this stream leaves the last block."""
        ending = self.unembedding.ending
        with widened(self.engine.widens):
            return widen(ending.final(stream.to(ending.unembedding.weight))).to(stream.device)

    def _frozen_final(self, copies: int) -> tuple[Float[Tensor, "n d_model"], Float[Tensor, "n d_final"]]:
        """Copies of the last stream at the token that is read, and what the unembedding reads from each."""
        streams = self.value(self.shape.final)[self.read].repeat(copies, 1).requires_grad_()
        ending = self.unembedding.ending.final
        modules = ending.modules() if isinstance(ending, torch.nn.Module) else ()
        with _Freezing(FROZEN).in_modules(filter(is_activation, modules)):
            return streams, self.final(streams)

    @torch.enable_grad()
    def from_logits(
        self, directions: Float[Tensor, "n d_final"]
    ) -> tuple[Float[Tensor, " n"], Float[Tensor, "n d_model"]]:
        """How far the unembedding's input reaches along each direction, and the gradient of that at the last stream."""
        streams, final = self._frozen_final(len(directions))
        values = torch.linalg.vecdot(final, directions)
        return values.detach(), widen(torch.autograd.grad(values.sum(), streams)[0])

    @torch.enable_grad()
    def through_final(self, parts: Float[Tensor, "n d_model"]) -> Float[Tensor, "n d_final"]:
        """What each part of the last stream adds to the unembedding's input."""
        streams, final = self._frozen_final(len(parts))
        return _pushed(final, streams, parts.to(streams))


def _pushed(output: Tensor, x: Tensor, change: Tensor) -> Tensor:
    """How `output` changes with `x`. Autograd multiplies by the Jacobian's transpose, so that is done twice."""
    probe = torch.zeros_like(output, requires_grad=True)
    (transposed,) = torch.autograd.grad(output, x, probe, create_graph=True)
    return widen(torch.autograd.grad(transposed, probe, change)[0])


def mlp_input(engine: Engine, layer: int) -> Point:
    """The point at which an engine shows the stream that an MLP reads."""
    if isinstance(engine, FusedEngine):
        return Point(layer, Kind.MLP_IN)
    return Point(layer, Kind.RESIDUAL if engine.shape.parallel else Kind.MIDDLE)
