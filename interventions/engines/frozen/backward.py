"""Carry the gradients of many targets down a frozen run together, each as one variant.

With its pattern frozen, an ordinary block's transpose is three products: with the output projection, the pattern, and
the value projection. It needs no forward pass for each variant, and no token after a variant's own. A block gets that
short way if it agrees with autograd on this very run. Any other block, such as a post-norm one, a state-space layer or
one under a hook of the user's, goes through autograd.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from interventions.core.errors import UnsupportedModel
from interventions.core.sites import Kind, Point
from interventions.engines.frozen.tape import Tape
from interventions.model.stream.writers import through_held
from interventions.tensors.layers import NO_NORM, Linear, distance, rounding, widen

Gradients = Float[Tensor, "variant pos d_model"]

_KEYS_AT_ONCE = 256  # a causal pattern is multiplied in strips of so many keys, which leaves out most of its zeros


class AtHeads(NamedTuple):
    """Gradients at each head's output, and at its own copy of the values."""

    outputs: Float[Tensor, "head pos variant d_head"]
    values: Float[Tensor, "head pos variant d_head"]


class Attention:
    """One layer's attention as a linear map of the stream. `to_itself` is each token's attention to itself."""

    def __init__(self, tape: Tape, layer: int, pattern: Float[Tensor, "head key query"]) -> None:
        stream, self.causal = tape.engine.stream, tape.shape.causal
        self.writer, self.values = stream.writers[Point(layer, Kind.HEAD)], stream.projection(Point(layer, Kind.V))
        assert self.writer.projection is not None
        self.read, self.to_itself = widen(tape.value(Point(layer, Kind.RESIDUAL))), pattern.diagonal(0, 1, 2).clone()
        output = self.writer.projection()
        self.from_output = Linear(output.matrix.detach().T, reused=True)
        self.from_values = Linear(self.values.linear.matrix.detach().T, reused=True)
        self.written = self.read  # the input of a norm that follows attention, and else never read
        if self.writer.norm is not NO_NORM:
            normed = self.values.norm(tape.value(Point(layer, Kind.RESIDUAL)).to(self.from_values.weight.device))
            values = self._by_head(product(normed, self.values.linear).to(pattern))
            self.written = product(torch.einsum("hkq,khd->qhd", pattern, values).flatten(1), output)

    def pull_back(self, gradients: Gradients, pattern: Float[Tensor, "head key query"]) -> tuple[Gradients, AtHeads]:
        """From gradients at what attention adds to the stream, those at the stream that it reads, and at its heads."""
        variants, width, _ = gradients.shape
        if self.writer.norm is not NO_NORM or self.writer.scale != 1:
            gradients = gradients * self.writer.scale
            self.writer.norm.pull_back(gradients, self.written[:width], frozen=True)
        at_outputs = product(gradients, self.from_output)
        at_outputs = rearrange(at_outputs, "variant pos (head d_head) -> head pos (variant d_head)", head=len(pattern))

        strips = []
        for first in range(0, width, _KEYS_AT_ONCE):
            keys, queries = slice(first, min(first + _KEYS_AT_ONCE, width)), slice(first * self.causal, width)
            strips.append(pattern[:, keys, queries] @ at_outputs[:, queries])
        at_values = (strips[0] if len(strips) == 1 else torch.cat(strips, 1)).unflatten(2, (variants, -1))

        grouped = at_values.unflatten(0, (len(self.values.matrices), -1))
        shared = grouped[:, 0] if grouped.shape[1] == 1 else grouped.sum(1)
        at_stream = product(rearrange(shared, "head pos variant d_head -> variant pos (head d_head)"), self.from_values)
        self.values.norm.pull_back(at_stream, self.read[:width], frozen=True)
        return at_stream, AtHeads(at_outputs.view_as(at_values), at_values)

    def staying(
        self, parts: Float[Tensor, "n d_model"], positions: Int[Tensor, " n"]
    ) -> tuple[Float[Tensor, "n head d_head"], Float[Tensor, "n d_model"]]:
        """What each part of the stream adds to every head's value, and through those to its own position's stream."""
        normed = through_held(self.values.norm, parts, self.read[positions])
        values = self._by_head(product(normed, Linear(self.from_values.weight.T)))
        outputs = (values * self.to_itself.T[positions, :, None]).flatten(1)
        written = product(outputs, Linear(self.from_output.weight.T))
        return values, through_held(self.writer.norm, written, self.written[positions]) * self.writer.scale

    def _by_head(self, values: Float[Tensor, "n all_values"]) -> Float[Tensor, "n head d_head"]:
        shared = values.unflatten(1, (-1, self.values.d_head))
        return shared.repeat_interleave(len(self.to_itself) // shared.shape[1], 1)


def product(x: Float[Tensor, "... d_in"], linear: Linear) -> Float[Tensor, "... d_out"]:
    """A projection in float32 or wider, whose result comes back from the weight's device."""
    return linear(widen(x)).to(x.device)


class Frozen:
    """A tape, with the `attentions` of those layers that can go the short way."""

    def __init__(self, tape: Tape) -> None:
        self.tape, self.shape = tape, tape.shape
        self.like = widen(tape.value(self.shape.final)[:0])
        self.attentions: dict[int, Attention] = {}
        self._patterns: dict[int, Float[Tensor, "head key query"]] = {}
        with suppress(UnsupportedModel):  # the model has no edges, or its patterns cannot be read
            self._find_attentions()

    def _find_attentions(self) -> None:
        tape, shape, stream = self.tape, self.shape, self.tape.engine.stream
        layers = [point.layer for point in shape.points(Kind.V) if Point(point.layer, Kind.HEAD) in stream.writers]
        if not layers or stream.chain.norms:
            return
        if len(layers) * shape.n_heads * tape.length**2 * self.like.itemsize < tape.engine.budget.bytes:
            self._patterns = tape.patterns(layers)
        for layer in layers:
            by_autograd = self._probed(layer)
            self.attentions[layer] = Attention(tape, layer, self.pattern(layer))
            if not distance(self._probed(layer), by_autograd) <= rounding(tape.engine.dtype):
                del self.attentions[layer]

    def _probed(self, layer: int) -> Gradients:
        """All that one layer passes down, given random gradients at its output and at its MLP's input."""
        at_output, at_mlp = self.random(layer, 2)[:, None]
        backward = Backward(self, at_output)
        found = [backward.at_mlp(layer).clone()]
        backward.through(layer, at_mlp if Point(layer, Kind.MLP_IN) in self.tape.computed else None)
        return torch.cat([*found, backward.gradients, *backward.skipping.values()])

    def random(self, layer: int, variants: int) -> Gradients:
        """Gradients for a probe, at the positions that count in this layer."""
        size = variants, self.tape.length, self.shape.d_model
        noise = torch.randn(size, generator=torch.Generator().manual_seed(0), device="cpu").to(self.like)
        return noise * self.counted(layer)[:, None]

    def counted(self, layer: int) -> Float[Tensor, " pos"]:
        """1 at the positions where an MLP's output can reach the logits, and 0 at the others."""
        positions = torch.arange(self.tape.length, device=self.like.device)
        return ((positions == self.tape.read) | (layer < self.shape.n_layers - 1)).to(self.like)

    def pattern(self, layer: int) -> Float[Tensor, "head key query"]:
        return (self._patterns or self.tape.patterns([layer]))[layer]

    def width(self, position: int) -> int:
        """How many positions can have a gradient from a target at this one."""
        return position + 1 if self.shape.causal else self.tape.length


@dataclass(frozen=True)
class Targets:
    """Linear functions of the stream. Each reads one position, at a layer's MLP or after the last layer."""

    layer: Int[Tensor, " target"]
    position: Int[Tensor, " target"]
    direction: Float[Tensor, "target d_model"]

    def __getitem__(self, some: Tensor | slice) -> "Targets":
        return Targets(self.layer[some], self.position[some], self.direction[some])


class Backward:
    """Gradients on their way down. Call `at_mlp` and then `through` for each layer, from the last one.

    Attributes:
        gradients: At the stream above the next layer, for the first `count` variants. They are changed in place.
        joining: The targets of all the variants, from the highest layer down. Each starts when its layer is reached.
        skipping: What goes straight to the stream of an earlier layer, from a layer that reuses its values.
    """

    def __init__(self, frozen: Frozen, gradients: Gradients, joining: Targets | None = None) -> None:
        self.frozen, self.gradients, self.joining = frozen, gradients, joining
        self.count = len(gradients) if joining is None else 0
        self.skipping: dict[int, Gradients] = {}

    @staticmethod
    def of(frozen: Frozen, targets: Targets) -> "Backward":
        """The `layer` and `position` of the targets are on the CPU, so that no step waits for the device."""
        size = len(targets.layer), frozen.width(int(targets.position.max())), frozen.shape.d_model
        backward = Backward(frozen, frozen.like.new_zeros(size), targets)
        backward._join(frozen.shape.n_layers, backward.gradients)
        return backward

    def _join(self, layer: int, gradients: Gradients) -> None:
        if self.joining is not None:
            new = self.joining[self.count : self._count_at(layer)]
            variants = torch.arange(self.count, self._count_at(layer), device=gradients.device)
            gradients[variants, new.position.to(gradients.device)] = new.direction
            self.count += len(variants)

    def _count_at(self, layer: int) -> int:
        return self.count if self.joining is None else int((self.joining.layer >= layer).sum())

    def at_mlp(self, layer: int) -> Gradients:
        """The gradients at an MLP's output. They are valid until the next step."""
        above, output = self.gradients[: self.count], Point(layer, Kind.MLP)
        if layer in self.frozen.attentions or not self.count or output not in self.frozen.tape.computed:
            return above
        (found,) = self._by_autograd({Point(layer + 1, Kind.RESIDUAL): above}, [output])
        return torch.zeros_like(above) if found is None else found

    def through(self, layer: int, at_input: Gradients | None = None) -> AtHeads | None:
        """Step below a layer, in which the gradients `at_input` of its MLP come in.

        If the layer goes the short way, this returns the gradients at its heads.
        """
        if not self._count_at(layer):
            return None
        at_heads = None
        if layer not in self.frozen.attentions:
            self._through_any(layer, at_input)
        elif self.frozen.shape.parallel:  # what comes in at the MLP passes this layer's attention by
            at_heads = self._through_attention(layer) if self.count else None
            self._enter(layer, at_input, self.gradients)
        else:
            self._enter(layer, at_input, self.gradients)
            at_heads = self._through_attention(layer)
        if layer in self.skipping:
            self.gradients += self.skipping.pop(layer)
        return at_heads

    def _enter(self, layer: int, at_input: Gradients | None, gradients: Gradients) -> None:
        self._join(layer, gradients)
        if at_input is not None:
            gradients[: len(at_input)] += at_input

    def _through_attention(self, layer: int) -> AtHeads:
        gradients = self.gradients[: self.count]
        at_stream, at_heads = self.frozen.attentions[layer].pull_back(gradients, self.frozen.pattern(layer))
        gradients += at_stream
        return at_heads

    def _through_any(self, layer: int, at_input: Gradients | None) -> None:
        entering = torch.zeros_like(self.gradients[: self._count_at(layer)])
        self._enter(layer, at_input, entering)
        given = {Point(layer + 1, Kind.RESIDUAL): self.gradients[: self.count]}
        if Point(layer, Kind.MLP_IN) in self.frozen.tape.computed:
            given[Point(layer, Kind.MLP_IN)] = entering
        *earlier, own = self._by_autograd(given, [Point(each, Kind.RESIDUAL) for each in range(layer + 1)])
        self.gradients[: self.count] = 0 if own is None else own
        for each, found in enumerate(earlier):
            if found is not None:
                self.skipping.setdefault(each, torch.zeros_like(self.gradients))[: self.count] += found

    def _by_autograd(self, given: dict[Point, Gradients], to: list[Point]) -> list[Gradients | None]:
        tape, width = self.frozen.tape, self.gradients.shape[1]
        whole = {point: F.pad(gradients, (0, 0, 0, tape.length - width)) for point, gradients in given.items()}
        return [None if found is None else found[:, :width] for found in tape.pull(whole, to)]
