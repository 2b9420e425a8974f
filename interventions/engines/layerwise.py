"""Run the edge graph for a gradient in its weights, with a few large operations for each layer.

If many edges have some weight, or on a GPU, handling each writer alone costs more than it saves. Here one matrix
product gives the inputs of all the readers in a layer. Which nodes are computed follows from the support alone, so
with a fixed support every step has the same shapes and none looks at a value.
"""

from collections.abc import Iterator

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interventions.devices import selection, upload
from interventions.engines.wiring import ALL, READS, FusedWiring
from interventions.graph import Mask
from interventions.sites import Kind, Point

# With under this share of the edges, a CPU is faster if each reader gathers only its own writers.
_SPARSE = 0.1

Streams = Float[Tensor, "n token d_model"]
Needs = Int[np.ndarray, " writer"]


class LayerwiseWiring(FusedWiring):
    def run(self, keep: Float[Tensor, "reader writer"], support: Mask | None = None) -> Float[Tensor, "1 ..."]:
        graph, device = self.graph, self.engine.device
        support = (keep != 0).cpu().numpy() if support is None else support
        sparse = self.where is None and support.sum() < _SPARSE * graph.exists.sum()
        if not keep.requires_grad or (sparse and device.type == "cpu"):
            return super().run(keep, support)
        need = self.needs(support)
        need[0] = ALL
        layers = [self._readers(layer, need) for layer in range(graph.n_layers)]
        readers = [graph.readers_at[point][unit] for each in layers for point in each for unit in each[point]]
        weights = keep.to(device, self.engine.dtype)[upload([*readers, len(graph.readers) - 1], device)]
        sizes = [sum(map(len, each.values())) for each in layers]
        *by_layer, last = weights[:, upload(need.nonzero()[0], device)].split([*sizes, 1])

        written = self.unpatched(0)  # the differences of the needed writers so far
        for units, rows in zip(layers, by_layer, strict=True):
            if units:
                written = torch.cat([written, *self._layer(units, rows, written, need)])
        final = self.streams[self.engine.shape.final] + self._summed(last, written)
        return self.read(self.narrowed(final, READS), self.readout)

    def _readers(self, layer: int, need: Needs) -> dict[Point, list[int]]:
        """The units of a layer's readers that serve a needed writer."""
        found = {}
        for point, readers in self.graph.readers_at.items():
            if point.layer == layer and (units := (self.graph.serves[readers] * need).any(1).nonzero()[0].tolist()):
                found[point] = units
        return found

    def _layer(
        self, units: dict[Point, list[int]], weights: Float[Tensor, "reader writer"], written: Streams, need: Needs
    ) -> Iterator[Streams]:
        """The differences that a layer's needed heads write, and then its MLP's."""
        layer, batch = next(iter(units)).layer, self.batch
        heads, mlp, mlp_input = (Point(layer, kind) for kind in (Kind.HEAD, Kind.MLP, Kind.MLP_IN))
        earlier, own = weights.tensor_split([len(written)], 1)
        parts = self._summed(earlier, written).split(list(map(len, units.values())))
        inputs = {point: self.streams[self.graph.stream(point)] + x for point, x in zip(units, parts, strict=True)}

        if Point(layer, Kind.Q) in units:
            moved = self._heads(layer, units, inputs, int(need[self.graph.writers_at[heads]].max()))
            if mlp_input in units and not self.graph.parallel:
                inputs[mlp_input] = inputs[mlp_input] + self._summed(own[-1:, : len(moved)], moved)
            yield moved
        if mlp_input in units:
            tokens = int(need[self.graph.writers_at[mlp][0]])
            output = self.mlp(layer, self.narrowed(inputs[mlp_input], tokens), tokens)
            yield self._at_all_tokens(output - batch.source.at(mlp, self.packings[tokens])[:, 0])

    def _heads(self, layer: int, units: dict[Point, list[int]], inputs: dict[Point, Streams], need: int) -> Streams:
        query, key, value = (Point(layer, kind) for kind in (Kind.Q, Kind.K, Kind.V))
        inputs = {**inputs, query: self.narrowed(inputs[query], need)}
        q, k, v = (
            self.structure.projection(at)(inputs[at], units[at]).transpose(0, 1)[None] for at in (query, key, value)
        )
        serving = selection([units[key].index(head // self.graph.group) for head in units[query]], q.device)
        moved = self.attending(layer, units[query], need)(q, k[:, :, serving], v[:, :, serving])
        return self._at_all_tokens(moved.squeeze(1))

    def _summed(self, weights: Float[Tensor, "reader writer"], written: Streams) -> Streams:
        """What these writers add to each reader's input. At tokens outside the positions every edge is kept."""
        kept = (weights @ written.flatten(1)).unflatten(1, written.shape[1:])
        return kept if self.where is None else torch.where(self.where[:, None], kept, written.sum(0))

    def _at_all_tokens(self, x: Float[Tensor, "n needed d_model"]) -> Streams:
        """Tokens that a writer was not needed at get zeros, which reach nothing that is read."""
        if x.shape[1] == len(self.batch.packed):
            return x
        return x.new_zeros(len(x), len(self.batch.packed), x.shape[2]).index_copy(1, self.reads, x)
