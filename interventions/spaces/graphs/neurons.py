"""The model's own neurons as the units of an attribution graph (Arora et al. 2026, arXiv 2601.22594).

An edge ends at a neuron's activation. RelP's rules make that a linear function of the stream: an activation function
has the slope act(x) / x, and each factor of a gated product gets half of the gradient.
"""

from collections.abc import Iterator

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interventions.core.sites import Kind, Point
from interventions.engines.frozen.backward import Frozen, Gradients
from interventions.model.stream import neuron_writers
from interventions.spaces.graphs.nodes import Basis, Units
from interventions.tensors.layers import distance, rounding, widen


class Neurons(Basis):
    """`writers` has the layers whose neurons make their MLP's output. In another layer, all of that is error."""

    def __init__(self, frozen: Frozen, start: int) -> None:
        super().__init__(frozen, start)
        self.writers = neuron_writers(self.tape.engine.model)
        self.writers = {layer: writer for layer, writer in self.writers.items() if self._reaches_output(layer)}

    def _reaches_output(self, layer: int) -> bool:
        """Whether the neurons write in this run as they do in the plain model. A hook of the user's may prevent it."""
        gradient = self.frozen.random(layer, 1)
        (found,) = self.tape.pull({Point(layer, Kind.MLP): gradient}, [Point(layer, Kind.NEURON)])
        expected, _ = self.writers[layer].along(self._values(layer), gradient[0])
        allowed = rounding(self.tape.engine.dtype)
        return found is not None and distance(found[0] * self._values(layer)[..., 0], expected) <= allowed

    def _values(self, layer: int) -> Float[Tensor, "pos neuron 1"]:
        return widen(self.tape.value(Point(layer, Kind.NEURON)))[..., None]

    def _at_input(self, layer: int, at_neurons: Float[Tensor, "variant pos neuron"]) -> Gradients:
        (found,) = self.tape.pull({Point(layer, Kind.NEURON): at_neurons}, [Point(layer, Kind.MLP_IN)])
        return at_neurons.new_zeros(*at_neurons.shape[:2], self.frozen.shape.d_model) if found is None else found

    def scored(
        self, layer: int, at_output: Gradients, weights: Float[Tensor, " variant"]
    ) -> tuple[Units, Gradients | None]:
        if layer not in self.writers:
            return Units.none(weights), None
        activations = self._values(layer)[..., 0] * self.counted(layer)[:, None]
        (at_neurons,) = self.tape.pull({Point(layer, Kind.MLP): at_output}, [Point(layer, Kind.NEURON)])
        assert at_neurons is not None
        scores = torch.einsum("v,vpn->pn", weights, at_neurons.abs()) * activations.abs()
        active = activations.nonzero(as_tuple=True)
        at_neurons[:, : self.start] = 0
        return Units.of(layer, active[0], active[1], activations[active], scores[active]), self._at_input(
            layer, at_neurons
        )

    def _alone(self, units: Units, layer: int) -> tuple[Int[Tensor, " n"], Float[Tensor, "n neuron"]]:
        """Which units are in this layer, and for each, the layer's activations with all others at zero."""
        (which,) = (units.layer == layer).nonzero(as_tuple=True)
        alone = self.frozen.like.new_zeros(len(which), self.frozen.shape.axes(Point(layer, Kind.NEURON))[0])
        return which, alone.scatter_(
            1, units.index[which, None].to(alone.device), units.activation[which, None].to(alone)
        )

    def written(self, units: Units, layer: int) -> tuple[Int[Tensor, " write"], Float[Tensor, "write d_model"]]:
        which, alone = self._alone(units, layer)
        if not len(which):
            return which, self.frozen.like
        return which, self.writers[layer].added(alone, self._values(layer)[units.position[which].to(alone.device)])

    def removed(self, units: Units) -> Iterator[tuple[Point, Int[Tensor, " n"], Float[Tensor, "n neuron"]]]:
        for layer in units.layer.unique().tolist():
            yield Point(layer, Kind.NEURON), *self._alone(units, layer)

    def explained(self, layer: int) -> Float[Tensor, "pos d_model"]:
        if layer not in self.writers:
            return self.output(layer)
        values = self._values(layer)
        return self.writers[layer].added(values[..., 0], values)

    def directions(self, units: Units, layer: int) -> Float[Tensor, "unit d_model"]:
        """An MLP treats each token by itself, so one variant serves one neuron at every position."""
        _, group, counts = units.position.unique_consecutive(return_inverse=True, return_counts=True)
        variant = torch.arange(len(units), device="cpu") - (counts.cumsum(0) - counts)[group]
        values, device = self._values(layer)[..., 0], self.frozen.like.device
        at_once = max(1, self.tape.engine.budget.bytes // (8 * values.nbytes))
        directions = values.new_empty(len(units), self.frozen.shape.d_model)
        for first in range(0, int(counts.max()), at_once):
            (some,) = ((first <= variant) & (variant < first + at_once)).nonzero(as_tuple=True)
            places = torch.stack([variant[some] - first, units.position[some], units.index[some]]).to(device)
            at_neurons = values.new_zeros(min(at_once, int(counts.max()) - first), *values.shape)
            at_neurons[tuple(places)] = 1
            directions[some.to(device)] = self._at_input(layer, at_neurons)[places[0], places[1]]
        return directions

    def read_at(self, layer: int) -> Point:
        return Point(layer, Kind.NEURON)

    def activations(self, units: Units, layer: int, seen: Float[Tensor, "variant pos neuron"]) -> Tensor:
        return widen(seen[:, units.position.to(seen.device), units.index.to(seen.device)])
