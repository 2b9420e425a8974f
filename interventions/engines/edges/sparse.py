"""Run one circuit node by node, at the cost of the nodes that matter. This is what makes ACDC fast.

- Nodes below the first removed edge are taken from the unpatched run.
- When one reader's edges are being tested, only what that reader reaches is recomputed, and everything else
  that those nodes read is summed, and projected, beforehand. Tests of several readers in one circuit share that work.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interventions.core.gates import Gates, Readout
from interventions.core.graph import ACROSS_TOKENS, Mask
from interventions.core.sites import PROJECTIONS, Kind, Point, by_point
from interventions.engines.edges.nodes import ALL, READS, GraphNodes, Leg
from interventions.model.stream import Term
from interventions.tensors.devices import picked, upload

Probe = Callable[[Float[Tensor, "variant writer"]], Float[Tensor, "variant ..."]]
Differences = dict[int, Float[Tensor, "#variant token d_model"]]  # by writer
Weights = Float[Tensor, "n writer"]
Feed = Callable[[Differences], Float[Tensor, "*axes token d_model"]]


class SparseWiring:
    """Its `run` and `probe` are those of `Wiring`."""

    def __init__(self, nodes: GraphNodes, readout: Readout) -> None:
        self.nodes, self.readout, self.engine, self.graph = nodes, readout, nodes.engine, nodes.graph
        self._probed: _Probed | None = None

    def run(self, keep: Float[Tensor, "reader writer"], support: Mask) -> Float[Tensor, "1 ..."]:
        plan = _Plan(self.nodes, keep.cpu(), support)
        return self.engine.read(plan.compile(plan.changed, {})({}), self.readout, self.nodes.batch)

    def probe(self, keep: Float[Tensor, "reader writer"], reader: int, writers: Sequence[int]) -> Probe:
        keep = keep.cpu()
        support = (keep != 0).numpy()
        if ((keep == 1).numpy() == self.graph.exists).all():
            return self._probe_whole_model(reader, writers)
        support[reader, writers] = True
        plan = _Plan(self.nodes, keep, support)
        reached = self.graph.downstream(plan.support, self.nodes.serves[reader], self.nodes.serves)
        if self._probed is None or not torch.equal(self._probed.keep, keep):
            self._probed = _Probed(keep.clone(), {}, np.zeros_like(plan.need))
        _, known, known_at = self._probed
        missing = plan.changed & ~reached & (plan.need > known_at)
        found: Differences = {}
        plan.compile(missing, known, logits=False)(found)
        known.update(found)
        known_at[missing] = plan.need[missing]
        tested = _TestedEdges(reader, list(writers))
        finish = plan.compile(reached, known, tested)

        def probe(rows: Float[Tensor, "variant writer"]) -> Tensor:
            tested.rows = upload(rows, self.engine.device, self.engine.dtype)
            values = self.engine.read(finish({}), self.readout, self.nodes.batch)
            return values.expand(len(rows), *values.shape[1:])

        return probe

    def _probe_whole_model(self, reader: int, writers: Sequence[int]) -> Probe:
        """With all other edges in place, the ordinary forward pass from the reader on is the fastest."""
        (point, unit), shape, batch = self.graph.readers[reader], self.engine.shape, self.nodes.batch
        stream = batch.base.at(Point(point.layer, Kind.RESIDUAL), batch.packed)[:, 0]
        for at in self.graph.inputs:
            if at.layer == point.layer and at < self.graph.stream(point):
                writer = self.nodes.stream.writers[at]
                written = batch.base.at(at, batch.packed)
                stream = writer.then(stream + writer.total(written))
        differences = torch.cat([self.nodes.unpatched(writer) for writer in writers])
        if self.nodes.where is not None:
            differences = differences * self.nodes.where[:, None]

        places = by_point(self.graph.writers[writer] for writer in writers)

        def probe(rows: Float[Tensor, "variant writer"]) -> Tensor:
            weights = upload(rows, stream.device, stream.dtype) - 1
            terms = [Term(at, picked(weights, 1, own), picked(differences, 0, own)) for at, (own, _) in places.items()]
            inputs = stream + self.nodes.stream.change(point, terms, self.nodes.unpatched_sums).to(stream)
            target, gate = point, stream.new_zeros(len(rows), 1, shape.axes(point)[0])
            gate[:, :, unit] = 1
            if point.kind is Kind.MLP_IN:
                target, values = (
                    Point(point.layer, Kind.MLP),
                    self.nodes.node(Point(point.layer, Kind.MLP), inputs, ALL),
                )
            elif point.kind in PROJECTIONS:
                values = self.nodes.stream.projection(point)(inputs[None], [unit])[0]
            else:
                values = inputs
            gates = Gates({target: gate}, [target] * len(rows), {target: values[:, :, None]})
            return self.engine.run(batch, gates, self.readout)

        return probe


class _Probed(NamedTuple):
    """The differences that earlier probes have computed under these weights, and at which tokens."""

    keep: Float[Tensor, "reader writer"]
    known: Differences
    known_at: Int[np.ndarray, " writer"]


class _TestedEdges:
    """The edges into one reader that vary, and the weights to try for them."""

    rows: Float[Tensor, "variant writer"]

    def __init__(self, reader: int, writers: list[int]) -> None:
        self.reader, self.writers = reader, writers


class _Plan:
    """Turns kept edges into the steps that compute them. `keep` stays on the CPU, where the plan is made."""

    def __init__(self, nodes: GraphNodes, keep: Float[Tensor, "reader writer"], support: Mask) -> None:
        self.nodes, self.graph, self.engine = nodes, nodes.graph, nodes.engine
        self.keep = keep.to(self.engine.dtype)
        self.support = support if nodes.where is None else self.graph.exists
        self.need = nodes.needs(support)
        altered = (self.graph.exists & (keep.requires_grad or (keep != 1).numpy())).any(1)
        self.changed = self.graph.downstream(self.graph.exists, nodes.serves[altered].any(0), nodes.serves)
        self._latest: tuple[object, Tensor] | None = None

    def compile(
        self,
        todo: Bool[np.ndarray, " writer"],
        known: Differences,
        tested: _TestedEdges | None = None,
        logits: bool = True,
    ) -> Callable[[Differences], Tensor]:
        """A function that adds the writers in `todo` to a dict, and returns the final stream where it is read.

        All other writers are `known`, or else as in the unpatched run.
        """
        self.todo, self.known, self.tested = todo, known, tested
        steps = []
        for point, writers in list(self.graph.writers_at.items())[1:]:
            for need in READS, ALL:
                if chosen := [writer for writer in writers if todo[writer] and self.need[writer] == need]:
                    step = self._heads if point.kind is Kind.HEAD else self._node
                    steps.append((chosen, step(point, [writer - writers.start for writer in chosen], need)))
        final = self._feed([len(self.graph.readers) - 1], READS) if logits else None

        def execute(differences: Differences) -> Tensor:
            for chosen, step in steps:
                differences.update(zip(chosen, step(differences).unbind(), strict=True))
            stream = final(differences)[0] if final else self.keep
            self._latest = None
            return stream

        return execute

    def _node(self, point: Point, units: list[int], need: int) -> Feed:
        feed = self._feed(list(self.graph.readers_at[self.graph.inputs[point][0]]), need)
        source = self.nodes.batch.source.at(point, self.nodes.packings[need])[:, 0]
        return lambda differences: (self.nodes.node(point, feed(differences)[0], need) - source)[None]

    def _heads(self, point: Point, heads: list[int], need: int) -> Feed:
        feeds = {}
        for at in self.graph.inputs[point]:
            units = self.graph.units_for(at, point, heads)
            feeds[at] = self._projected(at, units, ALL if at.kind in ACROSS_TOKENS else need)
        attention, moved = self.nodes.attentions[need], self.nodes.moving(point.layer, heads, need)

        def step(differences: Differences) -> Tensor:
            given = {at: feed(differences) for at, feed in feeds.items()}
            return moved(self.nodes.attend(point.layer, heads, given, attention))

        return step

    def _projected(self, point: Point, heads: list[int], need: int) -> Feed:
        """The queries, keys or values of `heads`, as `[variant, token, head, d_head]`, or attention's one input."""
        readers = self.graph.readers_at[point]
        if point.kind is Kind.ATTENTION_IN:
            whole = self._feed(list(readers), need)
            return lambda differences: whole(differences)[0]
        project = self.nodes.stream.projection(point)
        moving = [head for head in dict.fromkeys(heads) if self._moves(readers[head])]
        still = [head for head in dict.fromkeys(heads) if head not in moving]

        def projection(some: list[int]) -> Callable[[Differences], dict[int, Tensor]]:
            if not some:
                return lambda differences: {}
            feed = self._feed([readers[head] for head in some], need)
            return lambda differences: dict(zip(some, project(feed(differences), some).unbind(), strict=True))

        ready, rest = projection(still)({}), projection(moving)

        def projected(differences: Differences) -> Tensor:
            found = {**ready, **rest(differences)}
            return torch.stack(torch.broadcast_tensors(*(found[head] for head in heads)), -2)

        return projected

    def _moves(self, reader: int) -> bool:
        return (self.tested is not None and reader == self.tested.reader) or (self.support[reader] & self.todo).any()

    def _feed(self, readers: list[int], need: int) -> Feed:
        """The inputs of some readers of one point."""
        rewired = self._along(readers, self.keep[readers], need, self.tested)
        if self.nodes.where is None:
            return rewired
        whole = self._along(readers[:1], torch.ones_like(self.keep[:1]), need, None)
        where = self.nodes.narrowed(self.nodes.where[:, None], need)
        return lambda differences: torch.where(where, rewired(differences), whole(differences))

    def _along(self, readers: list[int], keep: Weights, need: int, tested: _TestedEdges | None) -> Feed:
        """Each reader's own stream. The legs before the first on which anything moves are computed at once."""
        used, tried = self.support[readers].any(0), np.zeros_like(self.todo)
        if tested is not None and tested.reader in readers:
            keep = keep.clone()
            keep[readers.index(tested.reader), tested.writers] = 0
            used[tested.writers] &= len(readers) > 1
            tried[tested.writers] = True
        *earlier, last = legs = self.nodes.legs(self.graph.readers[readers[0]].point)
        first = next((index for index, leg in enumerate(earlier) if (used | tried)[leg.writers].any()), len(earlier))
        stream: Tensor | None = None
        steps: list[tuple[Leg, Feed]] = []
        for leg in legs[first:]:
            start = self.nodes.narrowed(leg.reached if leg is legs[first] else leg.added, need)
            if stream is not None and not steps:
                start = start + stream
            here = np.zeros_like(used)
            here[leg.writers] = True
            summed = self._sum(start, readers, keep, need, used & here, tested if (tried & here).any() else None, here)
            if steps or leg is last or (here & (tried | (used & self.todo))).any():
                steps.append((leg, summed))
            else:
                stream = leg.norm(summed({}))

        def feed(differences: Differences) -> Tensor:
            total = steps[0][0].norm(steps[0][1](differences))
            for leg, summed in steps[1:]:
                total = leg.norm(total + summed(differences))
            return total

        return feed

    def _sum(
        self,
        start: Float[Tensor, "... token d_model"],
        readers: list[int],
        keep: Weights,
        need: int,
        used: Bool[np.ndarray, " writer"],
        tested: _TestedEdges | None,
        here: Bool[np.ndarray, " writer"],
    ) -> Feed:
        """`start`, plus the weighted differences of the `used` writers, and of the tested ones that are `here`."""
        fixed = start.expand(len(readers), 1, -1, -1)
        if settled := (used & ~self.todo).nonzero()[0].tolist():
            fixed = self._adding(keep[:, settled], settled, need)(fixed, self.known)
        moving = (used & self.todo).nonzero()[0].tolist()
        add_moving = self._adding(keep[:, moving], moving, need) if moving else None
        if tested is not None:
            row, columns = readers.index(tested.reader), here[tested.writers].nonzero()[0].tolist()
            tried = self._stacked([tested.writers[column] for column in columns], self.known, need)[:, 0]

        def feed(differences: Differences) -> Tensor:
            total = add_moving(fixed, differences) if add_moving else fixed
            if tested is not None:
                total = total.expand(-1, len(tested.rows), -1, -1).clone()
                total[row] += torch.tensordot(picked(tested.rows, 1, columns), tried, 1)
            return total

        return feed

    def _adding(
        self, weights: Weights, writers: list[int], need: int
    ) -> Callable[[Tensor, Differences], Float[Tensor, "n variant token d_model"]]:
        """A function that adds the weighted differences of some writers to the inputs of some readers."""

        def by_product(inputs: Tensor, found: Differences) -> Tensor:
            key = writers, need, id(found)  # in a dense graph the queries, keys and values all read the same writers
            if self._latest is None or self._latest[0] != key:
                self._latest = key, self._stacked(writers, found, need)
            return torch.tensordot(on_device, self._latest[1], 1).add_(inputs)

        def edge_by_edge(inputs: Tensor, found: Differences) -> Tensor:
            values = self._differences(writers, found, need)
            total = inputs.expand(-1, max(map(len, [inputs[0], *values])), -1, -1).clone()
            for reader, writer in weights.nonzero().tolist():
                total[reader].add_(values[writer], alpha=float(weights[reader, writer]))
            return total

        # If readers share few writers, stacking those for one product would take longer than the additions.
        on_device = upload(weights, self.engine.device)
        few = on_device.is_cpu and not weights.requires_grad and weights.count_nonzero() <= 2 * len(writers)
        return edge_by_edge if few and weights.element_size() >= 4 else by_product

    def _differences(self, writers: list[int], found: Differences, need: int) -> list[Tensor]:
        values = (found[writer] if writer in found else self.nodes.unpatched(writer) for writer in writers)
        return [self.nodes.narrowed(value, need) for value in values]

    def _stacked(
        self, writers: list[int], found: Differences, need: int
    ) -> Float[Tensor, "writer variant token d_model"]:
        return torch.stack(torch.broadcast_tensors(*self._differences(writers, found, need)))
