"""What the nodes of an attribution graph write and read. A `Basis` supplies them, from neurons or from transcoders.

A unit is one neuron or feature at one position. Only some units become nodes. Whatever else an MLP writes at a
position is one error node, so the nodes always add up to the MLP's output, apart from biases and skip connections.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import accumulate

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interventions.core.sites import Kind, Point
from interventions.engines.frozen.backward import AtHeads, Backward, Frozen, Gradients, Targets


@dataclass(frozen=True)
class Units:
    """Some active units, on the CPU. `score` says how much each contributes to the logits."""

    layer: Int[Tensor, " unit"]
    position: Int[Tensor, " unit"]
    index: Int[Tensor, " unit"]
    activation: Float[Tensor, " unit"]
    score: Float[Tensor, " unit"]

    def __len__(self) -> int:
        return len(self.layer)

    def __getitem__(self, some: Tensor | slice) -> "Units":
        return Units(*(getattr(self, field.name)[some] for field in fields(self)))

    @staticmethod
    def of(layer: int, position: Tensor, index: Tensor, activation: Tensor, score: Tensor) -> "Units":
        return Units(*(x.cpu() for x in (torch.full_like(position, layer), position, index, activation, score)))

    @staticmethod
    def none(like: Tensor) -> "Units":
        indices = like.new_zeros(0, dtype=torch.long)
        return Units.of(0, indices, indices, like.new_zeros(0), like.new_zeros(0))

    @staticmethod
    def joined(parts: Sequence["Units"]) -> "Units":
        return Units(*(torch.cat([getattr(part, field.name) for part in parts]) for field in fields(Units)))

    def best(self, count: int | None) -> "Units":
        """Those with the highest scores, in the order that they had."""
        if count is None or count >= len(self):
            return self
        return self[self.score.topk(count, sorted=False).indices.sort().values]


@dataclass(frozen=True)
class Writes:
    """What some units add to one MLP's output. They are sorted by position, and `unit` says which each is."""

    unit: Int[Tensor, " write"]
    position: Int[Tensor, " write"]
    vector: Float[Tensor, "write d_model"]

    @cached_property
    def _by_position(self) -> list[tuple[int, slice]]:
        positions, counts = self.position.unique_consecutive(return_counts=True)
        ends = list(accumulate(counts.tolist(), initial=0))
        return list(zip(positions.tolist(), map(slice, ends, ends[1:]), strict=True))

    def add_edges(self, gradients: Gradients, edges: Float[Tensor, "source variant"]) -> None:
        """Add each vector's product with the gradients at its position to its unit's row of `edges`."""
        reached = [(position, some) for position, some in self._by_position if position < gradients.shape[1]]
        if reached:
            products = torch.cat([self.vector[some] @ gradients[:, position].T for position, some in reached])
            edges.index_add_(0, self.unit[: len(products)].to(edges.device), products)

    def total(self, length: int) -> Float[Tensor, "pos d_model"]:
        zeros = self.vector.new_zeros(length, self.vector.shape[1])
        return zeros.index_add_(0, self.position.to(zeros.device), self.vector)


class Basis(ABC):
    """The units of a frozen run. Positions before `start` have none, and what their MLPs write counts as a bias."""

    def __init__(self, frozen: Frozen, start: int) -> None:
        self.frozen, self.tape, self.start = frozen, frozen.tape, start
        self.layers = [point.layer for point in frozen.shape.points(Kind.MLP)]

    def counted(self, layer: int) -> Float[Tensor, " pos"]:
        """1 at the positions that have nodes in this layer."""
        counted = self.frozen.counted(layer)
        counted[: self.start] = 0
        return counted

    def output(self, layer: int) -> Float[Tensor, "pos d_model"]:
        return self.tape.value(Point(layer, Kind.MLP)).to(self.frozen.like)

    @abstractmethod
    def scored(
        self, layer: int, at_output: Gradients, weights: Float[Tensor, " variant"]
    ) -> tuple[Units, Gradients | None]:
        """A layer's active units, and the gradients that pass through them to the MLP's input.

        It is called for each layer from the last. A score is the weighted sum of |what the unit writes . gradient|.
        """

    @abstractmethod
    def written(self, units: Units, layer: int) -> tuple[Int[Tensor, " write"], Float[Tensor, "write d_model"]]:
        """Which of the units write to this layer's MLP output, and what."""

    @abstractmethod
    def explained(self, layer: int) -> Float[Tensor, "pos d_model"]:
        """The part of an MLP's output that belongs to nodes: all but its biases and skip connections."""

    @abstractmethod
    def directions(self, units: Units, layer: int) -> Float[Tensor, "unit d_model"]:
        """The gradient of each activation at the stream that the MLP reads. The units are all in this layer."""

    @abstractmethod
    def activations(
        self, units: Units, layer: int, seen: Float[Tensor, "variant pos width"]
    ) -> Float[Tensor, "variant unit"]:
        """What the edges into these units of one layer end at, in other runs. `seen` is from the point `read_at`."""

    @abstractmethod
    def read_at(self, layer: int) -> Point:
        """Where the engine shows what `activations` needs."""

    def skipped(self, layer: int, at_output: Gradients) -> Iterator[tuple[int, Gradients]]:
        """What skip connections carry from this MLP's output to the input of its own or an earlier one, by layer."""
        return iter(())

    def skipping(
        self, layer: int, parts: Float[Tensor, "n d_model"], positions: Int[Tensor, " n"]
    ) -> Iterator[tuple[int, Float[Tensor, "n d_model"]]]:
        """The other way: what they carry from these parts of an MLP's input to its output or a later one, by layer."""
        return iter(())

    def removed(self, units: Units) -> Iterator[tuple[Point, Int[Tensor, " n"], Float[Tensor, "n width"]]]:
        """How to ablate each unit in the real model: points, the units that act there, and what to subtract."""
        for layer in self.layers:
            yield Point(layer, Kind.MLP), *self.written(units, layer)

    def writes(self, units: Units, layer: int) -> Writes:
        which, vectors = self.written(units, layer)
        order = units.position[which].argsort(stable=True)
        return Writes(which[order], units.position[which[order]], vectors[order.to(vectors.device)])

    def targets(self, units: Units) -> Targets:
        directions = self.frozen.like.new_zeros(len(units), self.frozen.shape.d_model)
        for layer in units.layer.unique().tolist():
            here = units.layer == layer
            directions[here.to(directions.device)] = self.directions(units[here], layer)
        return Targets(units.layer, units.position, directions)


class Sweep:
    """A `Backward` pass that also follows the skip connections of a basis."""

    def __init__(self, basis: Basis, targets: Targets) -> None:
        self.basis, self.backward = basis, Backward.of(basis.frozen, targets)
        self._at_inputs: dict[int, Gradients] = {}

    def at_mlp(self, layer: int) -> Gradients:
        gradients = self.backward.at_mlp(layer)
        if len(gradients):
            for reader, skipped in self.basis.skipped(layer, gradients):
                self.add(reader, skipped)
        return gradients

    def add(self, layer: int, at_input: Gradients | None) -> None:
        """Let more gradient in at an MLP's input. It has at least as many variants as any that came before."""
        if at_input is not None:
            if (before := self._at_inputs.get(layer)) is not None:
                at_input[: len(before)] += before
            self._at_inputs[layer] = at_input

    def through(self, layer: int) -> AtHeads | None:
        return self.backward.through(layer, self._at_inputs.pop(layer, None))
