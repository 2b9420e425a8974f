"""The edges of an attribution graph: edge[target, source] = what the source writes . the target's gradient there.

1. One pass down from the logits, through all units, gives each its contribution. The largest become nodes.
2. Each node and logit is then a variant in a pass in which MLPs pass on no gradient. That gives its row of edges.
3. A row keeps its strongest edges, so memory grows with the nodes and not with their square.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interventions.engines.frozen.backward import Gradients, Targets
from interventions.spaces.graphs.nodes import Basis, Sweep, Units

_CPU_ROWS = 2048  # tokens of all variants in a batch. Larger temporaries are slow to allocate
_FEWEST_VARIANTS = 32  # with fewer, a long prompt's time goes into its patterns
_PADDING = 64  # tokens that cost about as much as starting another batch


@dataclass(frozen=True)
class Edges:
    """Sparse rows, on the CPU. `omitted` is the sum of the sizes of each row's edges that were left out."""

    rows: Int[Tensor, " row"]
    omitted: Float[Tensor, " row"]
    target: Int[Tensor, " edge"]
    source: Int[Tensor, " edge"]
    weight: Float[Tensor, " edge"]

    @staticmethod
    def joined(parts: Sequence["Edges"]) -> "Edges":
        """The edges are sorted by target, so that their order does not depend on the batches."""
        rows, omitted, target, source, weight = map(torch.cat, zip(*(vars(x).values() for x in parts), strict=True))
        target, order = target.sort(stable=True)
        return Edges(rows, omitted, target, source[order], weight[order])


class Sources:
    """The nodes that have outgoing edges: first the `units`, and then one for each position in each `given` layer.

    Attributes:
        given: The vectors that have no inputs. Layer -1 has the tokens' embeddings, and each MLP's layer its errors.
        layer: Of every source, as is `position`.
        effect: Each one's contribution to the first logit, through all paths of the frozen model.
        targets: The units as targets, and then the logits.
    """

    def __init__(self, basis: Basis, logits: Targets, weights: Float[Tensor, " logit"], most: int | None) -> None:
        self.basis, self.frozen, length = basis, basis.frozen, basis.tape.length
        self.units, at_outputs = self._chosen(logits, weights.abs(), most)
        self.writes = {layer: basis.writes(self.units, layer) for layer in basis.layers}
        self.given = {-1: basis.tape.token_vectors()} | {layer: self._error(layer) for layer in basis.layers}
        self.first = {layer: len(self.units) + number * length for number, layer in enumerate(self.given)}

        layers, positions = torch.tensor(list(self.given), device="cpu"), torch.arange(length, device="cpu")
        self.layer = torch.cat([self.units.layer, layers.repeat_interleave(length)])
        self.position = torch.cat([self.units.position, positions.repeat(len(layers))])
        effects = self.frozen.like.new_zeros(len(self.layer), 1)
        for layer, gradients in at_outputs.items():
            self._add_edges(layer, gradients, effects)
        self.effect = effects[:, 0].cpu()
        own = basis.targets(self.units)
        self.targets = Targets(*map(torch.cat, zip(vars(own).values(), vars(logits).values(), strict=True)))

    def _chosen(self, logits: Targets, weights: Tensor, most: int | None) -> tuple[Units, dict[int, Gradients]]:
        """The units that contribute most, and the first logit's gradient at each MLP's output and at the tokens."""
        sweep, found, at_outputs = Sweep(self.basis, logits), list[Units](), {}
        for layer in reversed(range(self.frozen.shape.n_layers)):
            if layer in self.basis.layers:
                at_output = sweep.at_mlp(layer)
                at_outputs[layer] = at_output[:1].clone()
                units, at_input = self.basis.scored(layer, at_output, weights)
                found.insert(0, units.best(most))
                sweep.add(layer, at_input)
            sweep.through(layer)
        return Units.joined(found).best(most), at_outputs | {-1: sweep.backward.gradients[:1]}

    def _error(self, layer: int) -> Float[Tensor, "pos d_model"]:
        error = self.basis.explained(layer) - self.writes[layer].total(self.basis.tape.length)
        return error * self.basis.counted(layer)[:, None]

    def exists(self) -> Tensor:
        """Whether each source is a node. An MLP has no error node at a position that does not count."""
        counted = [self.basis.counted(layer).cpu() > 0 for layer in self.basis.layers]
        return torch.cat(
            [torch.ones(self.first[-1] + self.basis.tape.length, dtype=torch.bool, device="cpu"), *counted]
        )

    def _add_edges(self, layer: int, gradients: Gradients, edges: Float[Tensor, "source variant"]) -> None:
        width = gradients.shape[1]
        own = edges[self.first[layer] : self.first[layer] + width]
        own += torch.einsum("pd,vpd->pv", self.given[layer][:width], gradients)
        if layer in self.writes:
            self.writes[layer].add_edges(gradients, edges)

    def batches(self, rows: Int[Tensor, " row"]) -> Iterator[list[int]]:
        """These targets in batches of similar positions, since a batch computes the tokens up to its last."""
        frozen, budget, length = self.frozen, self.basis.tape.engine.budget, self.basis.tape.length
        rows = rows[self.targets.position[rows].argsort(stable=True)]
        token_bytes = 10 * frozen.shape.d_model * frozen.like.itemsize
        source_bytes = 6 * len(self.layer) * frozen.like.itemsize
        is_short = len(frozen.attentions) == frozen.shape.n_layers
        batch: list[int] = []
        before = 0
        for row, position in zip(rows.tolist(), self.targets.position[rows].tolist(), strict=True):
            width = frozen.width(position) if is_short else length
            most = budget.bytes // (width * token_bytes + source_bytes)
            if frozen.like.device.type == "cpu":
                most = min(most, max(_CPU_ROWS // width, _FEWEST_VARIANTS))
            if batch and (len(batch) >= most or len(batch) * (width - before) > _PADDING + 4 * length):
                yield batch
                batch = []
            batch.append(row)
            before = width
        if batch:
            yield batch

    def cost(self, rows: Int[Tensor, " row"]) -> int:
        """The relative time that these targets take."""
        return int(((self.targets.layer[rows] + 1) * (self.targets.position[rows] + 1)).sum())

    def descending(self, rows: Sequence[int]) -> Int[Tensor, " row"]:
        given = torch.tensor(rows, device="cpu")
        return given[self.targets.layer[given].argsort(descending=True, stable=True)]

    def edges(self, rows: Sequence[int], most: int | None) -> Edges:
        """The edges into one batch of targets. Each keeps its `most` strongest."""
        ordered = self.descending(rows)
        sweep = Sweep(self.basis, self.targets[ordered])
        edges = self.frozen.like.new_zeros(len(self.layer), len(rows))
        for layer in reversed(range(self.frozen.shape.n_layers)):
            if layer in self.writes and len(gradients := sweep.at_mlp(layer)):
                self._add_edges(layer, gradients, edges[:, : len(gradients)])
            sweep.through(layer)
        self._add_edges(-1, sweep.backward.gradients, edges)

        (reached,) = edges.any(1).nonzero(as_tuple=True)
        edges = edges[reached].T.contiguous()
        omitted = edges.new_zeros(len(rows))
        if most is not None and most < len(reached):
            strongest = edges.abs().topk(most, sorted=False).indices
            kept = torch.zeros_like(edges).scatter_(1, strongest, edges.gather(1, strongest))
            edges, omitted = kept, (edges - kept).abs_().sum(1)
        row, column = edges.nonzero(as_tuple=True)
        return Edges(ordered, omitted.cpu(), ordered[row.cpu()], reached[column].cpu(), edges[row, column].cpu())

    def vectors(self, sources: Int[Tensor, " n"], layer: int) -> Float[Tensor, "n d_model"]:
        """What each of these sources writes in one layer. That is 0 for most."""
        like = self.frozen.like
        found = like.new_zeros(len(sources), self.frozen.shape.d_model)
        if layer in self.given:
            (given,) = ((sources >= len(self.units)) & (self.layer[sources] == layer)).nonzero(as_tuple=True)
            found[given.to(like.device)] = self.given[layer][self.position[sources[given]].to(like.device)]
        if layer in self.writes:
            writes = self.writes[layer]
            places = torch.full_like(self.layer, -1)
            places[writes.unit] = torch.arange(len(writes.unit), device="cpu")
            (units,) = (places[sources] >= 0).nonzero(as_tuple=True)
            found[units.to(like.device)] = writes.vector[places[sources[units]].to(like.device)]
        return found

    def total(self, sources: Int[Tensor, " n"]) -> Float[Tensor, "n d_model"]:
        """All that each source adds to the stream."""
        total = self.vectors(sources, -1)
        for layer in self.writes:
            total += self.vectors(sources, layer)
        return total
