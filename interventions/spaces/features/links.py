"""First-order edges between features (Marks et al. 2024, arXiv 2403.19647).

score(u -> d) = (gradient of the metric in d) (derivative of d in u) (u' - u)

The derivative takes only the paths that pass through no other dictionary. The forward pass is therefore cut at every
dictionary's site, and each piece is differentiated alone. One backward pass through one piece scores all edges into d.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interventions.core.gates import CachedBatch, Gates, Readout
from interventions.core.rows import PackedTokens
from interventions.core.sites import ERROR, Kind, Point
from interventions.engines import kernels
from interventions.engines.base import Engine
from interventions.spaces.base import Space
from interventions.spaces.features.space import Features, Part, Values
from interventions.tensors.devices import upload


class FeatureEdges(Space):
    """The edges among some members of `features`, and from them to the logits. They can only be scored.

    Attributes:
        nodes: How many members there are. Their names come after those of the edges.
        parts: The dictionaries in forward order.
        units: For each of those, its units among the members.
        feeders: For each of those, and then for the logits, the dictionaries that reach it through no other.
    """

    def __init__(self, features: Features, members: Sequence[int]) -> None:
        super().__init__(features.shape)
        self.features, self.points, self.over = features, features.points, features.over
        self.token_bytes = features.token_bytes
        self.parts = sorted(features.parts, key=lambda part: part.point)
        own = [[member for member in sorted(members) if features.part_of(member) is part] for part in self.parts]
        self.units = [p.units[np.array(some, int) - p.members.start] for p, some in zip(self.parts, own, strict=True)]
        self.feeders = [self._feeders(part.input) for part in self.parts]
        self.feeders.append(self._feeders(Point(self.shape.n_layers, Kind.MLP)))
        names = [[features.names[member] for member in some] for some in own]
        edges = [
            f"{writer}->{reader}"
            for readers, feeders in zip([*names, ["logits"]], self.feeders, strict=True)
            for reader in readers
            for feeder in feeders
            for writer in names[feeder]
        ]
        self.names, self.nodes = (*edges, *(name for some in names for name in some)), len(members)

    def _feeders(self, reader: Point) -> list[int]:
        found = []
        for index, part in reversed(list(enumerate(self.parts))):
            layer, kind = part.point
            beside = self.shape.parallel and layer == reader.layer and kind < Kind.MLP_IN <= reader.kind
            if part.point < reader and (kind is Kind.RESIDUAL or not beside):
                found.append(index)
                if kind is Kind.RESIDUAL:  # everything earlier passes through this site
                    break
        # The heads of a layer reach the stream only through its attention output.
        outputs = {self.parts[index].point.layer for index in found if self.parts[index].point.kind is Kind.ATTENTION}
        hidden = {Point(layer, Kind.HEAD) for layer in outputs}
        if reader.kind is Kind.ATTENTION and any(self.parts[i].point == (reader.layer, Kind.HEAD) for i in found):
            return found[:1]
        return sorted(index for index in found if self.parts[index].point not in hidden)

    @property
    def written(self) -> list[Point]:
        return self.features.written

    @property
    def taps(self) -> set[Point]:
        return set()

    def run(
        self, engine: Engine, batch: CachedBatch, readout: Readout, gates: Tensor, support: np.ndarray | None = None
    ) -> Tensor:
        raise NotImplementedError("The edges between features have no gates, only first-order estimates.")

    def towards_source(self, batch: CachedBatch, gates: Gates) -> Gates:
        return self.features.towards_source(batch, gates)

    def scorer(self, engine: Engine, batch: CachedBatch) -> kernels.Scorer:
        return _EdgeScorer(batch, self)


class _Cut(NamedTuple):
    """One dictionary's site in a run. `site` and `read` end a piece of the graph, and `leaf` begins the next."""

    site: Values
    read: Float[Tensor, "token d_in"]
    leaf: Values
    tokens: PackedTokens


class _Writer:
    """Turns a gradient at one dictionary's site into the effects of its chosen units."""

    def __init__(self, part: Part, units: np.ndarray, batch: CachedBatch) -> None:
        features, site = part.shifts(batch)
        chosen = upload(np.maximum(units, 0), site.device)
        self.is_error = upload(units == ERROR, site.device)
        self.shifts, self.directions = features.columns(chosen), part.dictionary.like(site).decoder[chosen]
        self.error, self.packed = site - part.dictionary.written(features), batch.packed

    def __call__(self, gradient: Values, tokens: PackedTokens, weights: Tensor) -> Float[Tensor, "n unit"]:
        at = self.packed.locate(tokens)
        of_error = torch.linalg.vecdot(self.error[at], gradient)[:, None]
        effects = torch.where(self.is_error, of_error, self.shifts[at] * (gradient @ self.directions.T))
        return weights[:, at] @ effects.to(weights)


class _EdgeScorer(kernels.NodeScorer):
    """It needs a backward pass for each reader, so it has an `estimate` of its own."""

    def __init__(self, batch: CachedBatch, space: FeatureEdges) -> None:
        super().__init__(batch, {}, len(space))
        self.space = space
        self.writers = [_Writer(part, units, batch) for part, units in zip(space.parts, space.units, strict=True)]

    @torch.enable_grad()
    def estimate(
        self, engine: Engine, gates: Gates | None, readout: Readout, weights: Tensor, points: Collection[Point]
    ) -> tuple[Tensor, Tensor]:
        space = self.space
        cuts, metric = self._run(engine, Gates({}, []) if gates is None else gates, readout)

        def pulled(value: Tensor, feeders: Sequence[int]) -> Sequence[Values]:
            """The gradient of a number at the sites that feed it."""
            leaves = [cuts[index].leaf for index in feeders]
            if not (leaves and value.requires_grad):
                return list(map(torch.zeros_like, leaves))
            return torch.autograd.grad(value, leaves, retain_graph=True, materialize_grads=True)

        def effects(gradients: Sequence[Values], feeders: Sequence[int]) -> Iterator[Float[Tensor, "n unit"]]:
            for index, gradient in zip(feeders, gradients, strict=True):
                scored = space.parts[index].point in points
                yield self.writers[index](gradient, cuts[index].tokens, weights) * scored

        # The whole gradient at each site is the sum of what comes back from all that it feeds.
        totals, edges = [torch.zeros_like(cut.leaf) for cut in cuts], list[Tensor]()
        for index in reversed(range(len(cuts) + 1)):
            feeders, is_logits = space.feeders[index], index == len(cuts)
            whole = pulled(metric.sum() if is_logits else (cuts[index].site * totals[index]).sum(), feeders)
            for feeder, gradient in zip(feeders, whole, strict=True):
                totals[feeder] += gradient
            if is_logits:
                edges = list(effects(whole, feeders))
            elif feeders:
                readers = self._readers(index, cuts[index], totals[index])
                edges = [found for reader in readers for found in effects(pulled(reader, feeders), feeders)] + edges
        return torch.cat([*edges, *effects(totals, range(len(cuts)))], 1), metric.detach()

    def _run(self, engine: Engine, gates: Gates, readout: Readout) -> tuple[list[_Cut], Float[Tensor, "1 batch"]]:
        """A forward pass that is cut at every dictionary, after any of the `gates` there have acted."""
        cuts: dict[Point, _Cut] = {}

        def cut(point: Point, site: Values, read: Tensor, variant: int, tokens: PackedTokens) -> Values:
            cuts[point] = _Cut(site, read, site.detach().requires_grad_(), tokens)
            return cuts[point].leaf

        for part in self.space.parts:
            gates = gates.then(part.rewrites(partial(cut, part.point)))
        start = Point(min([*gates.values, *gates.rewrites]).layer, Kind.RESIDUAL)
        metric = engine.run(self.batch, replace(gates, starts=[start]), readout)
        return [cuts[part.point] for part in self.space.parts], metric

    def _readers(self, index: int, cut: _Cut, gradient: Values) -> Iterator[Float[Tensor, ""]]:
        """For each chosen unit of a dictionary, the dot product of what it writes with the gradient."""
        dictionary, units = self.space.parts[index].dictionary, self.space.units[index]
        if not len(units):
            return
        everything = dictionary.active(cut.read)
        chosen = upload(np.maximum(units, 0), gradient.device)
        features = dictionary.along(dictionary.active(cut.read, chosen.unique()), gradient).columns(chosen).sum(0)
        for unit, feature in zip(units, features, strict=True):
            yield ((cut.site - dictionary.written(everything)) * gradient).sum() if unit == ERROR else feature
