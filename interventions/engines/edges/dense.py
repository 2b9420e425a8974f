"""Run the edge graph for a gradient in its weights, with a few large operations for each layer.

If many edges have some weight, or on a GPU, handling each writer alone costs more than it saves. Here one matrix
product gives the inputs of all the readers in a layer. Which nodes are computed follows from the support alone, so
with a fixed support every step has the same shapes and none looks at a value.
"""

from itertools import accumulate

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interventions.core.graph import Mask
from interventions.core.sites import Kind, Point
from interventions.engines.edges.wiring import ALL, READS, FusedWiring
from interventions.tensors.devices import picked, upload

# With under this share of the edges, a CPU is faster if each reader gathers only its own writers.
_SPARSE = 0.1

Streams = Float[Tensor, "n token d_model"]
Needs = Int[np.ndarray, " writer"]
Group = dict[Point, list[int]]  # readers that see the same stream, as the units at each point


class LayerwiseWiring(FusedWiring):
    def run(self, keep: Float[Tensor, "reader writer"], support: Mask | None = None) -> Float[Tensor, "1 ..."]:
        graph, device = self.graph, self.engine.device
        support = (keep != 0).cpu().numpy() if support is None else support
        sparse = self.where is None and support.sum() < _SPARSE * graph.exists.sum()
        if not keep.requires_grad or (sparse and device.type == "cpu"):
            return super().run(keep, support)
        need = self.needs(support)
        need[0] = ALL
        groups = self._groups(need)
        needed, logits = need.nonzero()[0], len(graph.readers) - 1

        # Each group's weights are the block of `keep` that has its readers, and the needed writers before them.
        readers = [[graph.readers_at[point][unit] for point in group for unit in group[point]] for group in groups]
        blocks = [
            np.add.outer(np.multiply(rows, keep.shape[1]), needed[needed < graph.depth[rows[0]]])
            for rows in [*readers, [logits]]
        ]
        entries = upload(np.concatenate([block.flatten() for block in blocks]), device)
        flat = keep.to(device, self.engine.dtype).flatten().index_select(0, entries)
        weights = [x.view(block.shape) for x, block in zip(flat.split([b.size for b in blocks]), blocks, strict=True)]

        written = [self.unpatched(0).flatten(1)]  # the differences of the needed writers so far
        for group, own in zip(groups, weights, strict=False):
            point = next(iter(group))
            step = self._mlp if point.kind is Kind.MLP_IN else self._heads
            written.append(step(point.layer, group, self._inputs(point, own, written), need).flatten(1))
        final = self._inputs(self.engine.shape.final, weights[-1], written)
        return self.read(self.narrowed(final, READS), self.readout)

    def _groups(self, need: Needs) -> list[Group]:
        """The readers that serve a needed writer, in forward order: those of a layer's heads, and then its MLP's."""
        groups: dict[tuple[int, bool], Group] = {}
        for point, readers in self.graph.readers_at.items():
            if units := (self.graph.serves[readers] * need).any(1).nonzero()[0].tolist():
                groups.setdefault((point.layer, point.kind is Kind.MLP_IN), {})[point] = units
        return list(groups.values())

    def _inputs(self, point: Point, weights: Float[Tensor, "reader writer"], written: list[Tensor]) -> Streams:
        """The inputs of a group of readers. The blocks of `written` that they read are joined into its first."""
        count = list(accumulate(map(len, written))).index(weights.shape[1]) + 1
        if count > 1:
            written[:count] = [torch.cat(written[:count])]
        stream = self.streams[self.graph.stream(point)]
        inputs = torch.addmm(stream.flatten(), weights, written[0]).unflatten(1, stream.shape)
        if self.where is None:
            return inputs
        # At tokens outside the positions every edge is kept.
        return torch.where(self.where[:, None], inputs, stream + written[0].sum(0).view_as(stream))

    def _mlp(self, layer: int, group: Group, inputs: Streams, needs: Needs) -> Streams:
        point = Point(layer, Kind.MLP)
        need = int(needs[self.graph.writers_at[point][0]])
        output = self.mlp(layer, self.narrowed(inputs, need), need)
        return self._at_all_tokens(output - self.batch.source.at(point, self.packings[need]).squeeze(1))

    def _heads(self, layer: int, group: Group, inputs: Streams, needs: Needs) -> Streams:
        need = int(needs[self.graph.writers_at[Point(layer, Kind.HEAD)]].max())
        projections = [self.structure.projection(point) for point in group]
        heads, shared, _ = group.values()
        normed = list(projections[0].norm(inputs).split(list(map(len, group.values()))))
        normed[0] = self.narrowed(normed[0], need)
        q, k, v = (
            projection.after_norm(x, units).transpose(0, 1)[None]
            for projection, x, units in zip(projections, normed, group.values(), strict=True)
        )
        serving = [shared.index(head // self.graph.group) for head in heads]
        moved = self.attending(layer, heads, need)(q, picked(k, 2, serving), picked(v, 2, serving))
        return self._at_all_tokens(moved)

    def _at_all_tokens(self, x: Float[Tensor, "*n needed d_model"]) -> Float[Tensor, "*n token d_model"]:
        """Tokens that a writer was not needed at get zeros, which reach nothing that is read."""
        if x.shape[-2] == len(self.batch.packed):
            return x
        return x.new_zeros(*x.shape[:-2], len(self.batch.packed), x.shape[-1]).index_copy(-2, self.reads, x)
