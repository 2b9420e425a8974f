"""How each writer adds to the residual stream, and how each reader reads it.

Both engines and the hook functions take their edges from here, and the lenses their direct effects.

A reader's input is the stream, plus `gate * (source - live)` for the output of each of its writers. `writers.py` says
what those outputs are, and `chain.py` how they reach a reader if the stream itself is normalised on the way.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from interventions.core.graph import Graph
from interventions.core.sites import Kind, Point
from interventions.model.parts import Parts
from interventions.model.stream.chain import Chain
from interventions.model.stream.writers import Writer
from interventions.tensors.devices import picked
from interventions.tensors.layers import NO_NORM, Linear, Norm, widen


@dataclass(frozen=True)
class Projection:
    """A norm and then a linear map for each head: the queries, keys or values of one layer."""

    norm: Norm
    linear: Linear
    d_head: int

    @cached_property
    def matrices(self) -> Float[Tensor, "head d_model d_head"]:
        weight = self.linear.weight
        return weight if weight.ndim == 3 else weight.unflatten(1, (-1, self.d_head)).transpose(0, 1)

    @cached_property
    def _transposed(self) -> Float[Tensor, "head d_head d_model"]:
        return self.matrices.mT

    @cached_property
    def biases(self) -> Float[Tensor, "head 1 d_head"] | None:
        return None if self.linear.bias is None else self.linear.bias.view(-1, 1, self.d_head)

    def __call__(
        self, inputs: Float[Tensor, "n *token d_model"], heads: Sequence[int]
    ) -> Float[Tensor, "n *token d_head"]:
        """Each of `heads` applied to an input of its own."""
        return self.after_norm(self.norm(inputs).flatten(1, -2), heads).unflatten(1, inputs.shape[1:-1])

    def after_norm(
        self, normed: Float[Tensor, "n token d_model"], heads: Sequence[int]
    ) -> Float[Tensor, "n token d_head"]:
        matrices = picked(self.matrices, 0, heads).to(normed)
        if self.biases is None:
            return torch.bmm(normed, matrices)
        return torch.baddbmm(picked(self.biases, 0, heads).to(normed), normed, matrices)

    def pull_back(
        self, gradient: Float[Tensor, "token head d_head"], out: Tensor
    ) -> Float[Tensor, "head token d_model"]:
        """The gradient at each head's own copy of the norm's output, from that at the head's."""
        return torch.bmm(widen(gradient).transpose(0, 1), self._transposed.to(out), out=out)


@dataclass(frozen=True)
class Reading:
    """How a block reads the stream. Norms are given by name, and None stands for no norm.

    Its heads are `coupled` if one's input changes what another writes, as under a norm across heads.
    """

    before_attention: str | None
    before_mlp: str | None
    coupled: bool


class Term(NamedTuple):
    """Changes to the outputs of some writers at one point, and how much of each one some readers get."""

    point: Point
    weights: Float[Tensor, "reader writer"]
    changes: Float[Tensor, "writer *token d_model"]


class Stream:
    """The writers and readers of a model that has edges. `like` has the type and device of its stream."""

    def __init__(self, parts: Parts, writers: Mapping[Point, Writer], readings: Sequence[Reading]) -> None:
        self.shape, self.graph, self.like = parts.shape, Graph.of(parts.shape), parts.like.detach()[:0]
        self.writers = {Point(0, Kind.RESIDUAL): Writer(), **writers}
        self.chain = Chain(writers)
        self.coupled = {Point(layer, Kind.HEAD) for layer, reading in enumerate(readings) if reading.coupled}
        self._parts, self._readings = parts, readings
        self._projections: dict[Point, Projection] = {}

    def norms_before(self, reader: Point) -> list[Point]:
        """The points after which the stream is normalised on its way to a reader."""
        depth = self.graph.depth[self.graph.readers_at[reader].start]
        return [point for point in self.chain.norms if self.graph.writers_at[point].stop <= depth]

    def change(
        self, reader: Point, terms: Sequence[Term], sums: Mapping[Point, Tensor]
    ) -> Float[Tensor, "reader *token d_model"]:
        """How these terms change the inputs of the readers at a point. `sums` are those of the chain in the run."""
        norms, change = self.norms_before(reader), None
        for point in sorted({*norms, *(term.point for term in terms)}):
            for _, weights, changes in (term for term in terms if term.point == point):
                added = torch.tensordot(weights, changes.to(weights), 1)
                change = added if change is None else change + added
            if point in norms and change is not None:
                change = self.chain.moved(point, sums[point], change)
        assert change is not None
        return change

    def projection(self, point: Point) -> Projection:
        """How the queries, keys or values of a layer are read from the stream."""
        if point in self._projections:
            return self._projections[point]
        norm = self._parts.norm(point.layer, self._readings[point.layer].before_attention)
        found = {}
        for kind, linear in self._parts.qkv(point.layer).items():
            at = Point(point.layer, kind)
            found[at] = Projection(norm, linear, self.shape.axes(at)[1])
        if self._parts.keeps_qkv(point.layer):
            self._projections |= found
        return found[point]

    def head_norm(self, point: Point) -> Norm:
        """The norm on queries, keys or values after their projection, or on the heads' outputs before theirs."""
        return self._parts.head_norms(point.layer).get(point.kind, NO_NORM)

    def mlp_norm(self, layer: int) -> Norm:
        """The norm through which an MLP reads the stream."""
        return self._parts.norm(layer, self._readings[layer].before_mlp)

    def mlp_inputs(self, layer: int) -> dict[str, Callable[[Tensor], Tensor]]:
        """The hooks through which an MLP reads the stream, each with its activation as a function of the stream."""
        norm = self.mlp_norm(layer)
        return {name: partial(_read, norm, then) for name, then in self._parts.mlp_inputs(layer).items()}

    def seen_by(self, reader: Point) -> Point:
        """Where hooks can note the stream that a reader sees.

        A node without a norm has one hook for that and for its input. Its input then changes by the same amount
        whatever the stream is, so the stream at the start of the block serves.
        """
        unnormed = reader.kind is Kind.MLP_IN and self._readings[reader.layer].before_mlp is None
        unnormed |= reader.kind is Kind.EMBEDDING_IN
        return Point(reader.layer, Kind.RESIDUAL) if unnormed else self.graph.stream(reader)


def _read(norm: Norm, then: Callable[[Tensor], Tensor], stream: Tensor) -> Tensor:
    return then(norm(stream))
