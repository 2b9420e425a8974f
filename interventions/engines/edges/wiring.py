"""Run the edge graph on the fused engine, at the cost of the nodes that matter.

Each writer is held as its difference from its source. A reader's input is then the source's own stream plus
the differences of its kept writers, and these savings follow:

- A node with no path to the logits is not computed.
- A node whose path to the logits passes no key or value input is computed only at the tokens that are read.
- Nodes below the first removed edge are taken from the unpatched run.
- When one reader's edges are being tested, only what that reader reaches is recomputed, and everything else
  that those nodes read is summed, and projected, beforehand. Tests of several readers in one circuit share that work.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interventions.core.gates import CachedBatch, Gates, Readout
from interventions.core.graph import Mask
from interventions.core.sites import Kind, Point
from interventions.engines.base import Engine, Probe, Wiring
from interventions.engines.fused.attention import Attention
from interventions.engines.fused.stack import Stack, Step, Visitor
from interventions.tensors.devices import picked, upload

# At which tokens a node is needed: none, those that are read, or all that are packed.
UNUSED, READS, ALL = 0, 1, 2

Differences = dict[int, Float[Tensor, "#variant token d_model"]]  # by writer
Feed = Callable[[Differences], Float[Tensor, "*axes token d_model"]]


class FusedWiring(Wiring):
    """`read` scores the final stream, and `visit` runs the user's hooks, which are at the `hooked` points."""

    def __init__(
        self,
        engine: Engine,
        batch: CachedBatch,
        readout: Readout,
        stack: Stack,
        read: Callable[[Tensor, Readout], Tensor],
        visit: Visitor,
        hooked: set[Point],
    ) -> None:
        super().__init__(engine, batch, readout)
        self.structure = engine.structure
        self.stack, self.read, self.visit, self.hooked = stack, read, visit, hooked
        # All heads of a layer are computed together if one's input reaches another's output, or a hook sees them all.
        coupled = [Point(layer, Kind.HEAD) for layer, roles in enumerate(self.structure.roles) if roles.coupled]
        self.together = {*coupled, *(point for point in self.hooked if point.kind is Kind.HEAD)}
        self.serves = self.graph.serves.copy() if self.together else self.graph.serves
        for point in self.together:
            heads = self.graph.writers_at[point]
            self.serves[self.graph.serves[:, heads].any(1), heads.start : heads.stop] = True
        self.packings = {ALL: batch.packed, READS: batch.rows.reads}
        self.reads = batch.packed.locate(batch.rows.reads)
        # The packed tokens at which edges are gated, unless they all are. At the others the graph stays whole.
        self.where = None if batch.all_gated else batch.gated[batch.packed.row, batch.packed.pos]
        self.attentions = {need: Attention(packed, batch.packed) for need, packed in self.packings.items()}
        self._unpatched: dict[Point, Tensor] = {}
        self._probed: _Probed | None = None

    def run(self, keep: Float[Tensor, "reader writer"], support: Mask | None = None) -> Float[Tensor, "1 ..."]:
        keep = keep.cpu()
        plan = _Plan(self, keep, (keep != 0).numpy() if support is None else support)
        return self.read(plan.compile(plan.changed, {})({}), self.readout)

    def probe(self, keep: Float[Tensor, "reader writer"], reader: int, writers: Sequence[int]) -> Probe:
        keep = keep.cpu()
        support = (keep != 0).numpy()
        if ((keep == 1).numpy() == self.graph.exists).all():
            return self._probe_whole_model(reader, writers)
        support[reader, writers] = True
        plan = _Plan(self, keep, support)
        reached = self.graph.downstream(plan.support, self.serves[reader], self.serves)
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
            values = self.read(finish({}), self.readout)
            return values.expand(len(rows), *values.shape[1:])

        return probe

    def _probe_whole_model(self, reader: int, writers: Sequence[int]) -> Probe:
        """With all other edges in place, the ordinary forward pass from the reader on is the fastest."""
        (point, unit), shape, batch = self.graph.readers[reader], self.engine.shape, self.batch
        stream = batch.base.at(Point(point.layer, Kind.RESIDUAL), batch.packed)[:, 0]
        if self.graph.stream(point).kind is Kind.MIDDLE:
            heads = Point(point.layer, Kind.HEAD)
            stream = stream + self.structure.total(heads, batch.base.at(heads, batch.packed))
        differences = torch.cat([self.unpatched(writer) for writer in writers])
        if self.where is not None:
            differences = differences * self.where[:, None]

        def probe(rows: Float[Tensor, "variant writer"]) -> Tensor:
            inputs = stream + torch.einsum("vw,wtd->vtd", upload(rows, stream.device, stream.dtype) - 1, differences)
            target, gate = point, stream.new_zeros(len(rows), 1, shape.axes(point)[0])
            gate[:, :, unit] = 1
            if point.kind is Kind.MLP_IN:
                target, values = Point(point.layer, Kind.MLP), self.mlp(point.layer, inputs, ALL)
            elif point == shape.final:
                values = inputs
            else:
                values = self.structure.projection(point)(inputs[None], [unit])[0]
            gates = Gates({target: gate}, [target] * len(rows), {target: values[:, :, None]})
            return self.engine.run(batch, gates, self.readout)

        return probe

    def needs(self, support: Mask) -> Int[np.ndarray, " writer"]:
        """At which tokens each writer is needed, if only the edges in `support` have any weight."""
        graph, support = self.graph, support if self.where is None else self.graph.exists
        everywhere = ALL if len(self.reads) < len(self.packings[ALL]) else READS
        need = support[-1] * READS
        for point, readers in reversed(graph.readers_at.items()):
            self._widen(need, point.layer, Kind.MLP if point.kind is Kind.MLP_IN else Kind.HEAD, everywhere)
            wanted = (graph.serves[readers] * need).max(1)
            if point.kind in (Kind.K, Kind.V):
                wanted = (wanted > UNUSED) * everywhere
            need = np.maximum(need, (support[readers] * wanted[:, None]).max(0))
        return need

    def _widen(self, need: Int[np.ndarray, " writer"], layer: int, kind: Kind, everywhere: int) -> None:
        """Heads that are computed together are needed alike, and what the user's hooks see is needed at every token."""
        point = Point(layer, kind)
        hooked = point in self.hooked or (kind is Kind.MLP and Point(layer, Kind.NEURON) in self.hooked)
        if (hooked or point in self.together) and (most := need[self.graph.writers_at[point]].max()):
            need[self.graph.writers_at[point]] = everywhere if hooked else most

    def attending(self, layer: int, heads: list[int], need: int) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """A function from the queries, keys and values of some heads to their differences, head by head."""
        batch, point = self.batch, Point(layer, Kind.HEAD)
        attention, shared = self.attentions[need], [head // self.graph.group for head in heads]
        step = Step(layer, batch.rows, attention, batch.base, self.visit, 0, 0)
        source = picked(batch.source.at(point, attention.queries), 1, heads)

        def differences(q: Tensor, k: Tensor, v: Tensor) -> Float[Tensor, "head variant token d_model"]:
            z = self.stack.heads(q, k, v, (heads, shared), step)
            if point in self.hooked:
                z = step.at(Kind.HEAD, z.flatten(2)).view_as(z)
            return self.structure.moved(point, source, z - source, heads)

        return differences

    def mlp(self, layer: int, inputs: Float[Tensor, "variant token d_model"], need: int) -> Tensor:
        attention, batch = Attention(self.packings[need], self.packings[need]), self.batch
        return self.stack.mlp(inputs, Step(layer, batch.rows, attention, batch.base, self.visit, 0, len(inputs)))

    def unpatched(self, writer: int) -> Float[Tensor, "1 token d_model"]:
        """A writer's difference from its source in the unpatched run."""
        (point, unit), batch = self.graph.writers[writer], self.batch
        if point not in self._unpatched:
            source = batch.source.at(point, batch.packed)
            self._unpatched[point] = self.structure.moved(point, source, batch.base.at(point, batch.packed) - source)
        return self._unpatched[point][unit, None]

    @cached_property
    def streams(self) -> dict[Point, Float[Tensor, "token d_model"]]:
        """The residual stream that the sources add up to."""
        source, packed = self.batch.source, self.batch.packed
        first, *others = self.graph.writers_at
        x = source.at(first, packed)[:, 0]
        streams = {first: x}
        for point in others:
            x = x + self.structure.total(point, source.at(point, packed))
            if point.kind is Kind.HEAD:
                streams[Point(point.layer, Kind.MIDDLE)] = x
            streams[Point(point.layer + 1, Kind.RESIDUAL)] = x  # the layer's MLP, if it has one, replaces this
        return streams

    def narrowed(self, x: Float[Tensor, "... token d_model"], need: int) -> Float[Tensor, "... needed d_model"]:
        return x if x.shape[-2] == len(self.packings[need]) else x.index_select(-2, self.reads)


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

    def __init__(self, wiring: FusedWiring, keep: Float[Tensor, "reader writer"], support: Mask) -> None:
        self.wiring, self.graph, self.engine = wiring, wiring.graph, wiring.engine
        self.keep = keep.to(self.engine.dtype)
        self.support = support if wiring.where is None else self.graph.exists
        self.need = wiring.needs(support)
        altered = (self.graph.exists & (keep.requires_grad or (keep != 1).numpy())).any(1)
        self.changed = self.graph.downstream(self.graph.exists, wiring.serves[altered].any(0), wiring.serves)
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
                    step = self._mlp if point.kind is Kind.MLP else self._heads
                    steps.append((chosen, step(point, [writer - writers.start for writer in chosen], need)))
        final = self._feed([len(self.graph.readers) - 1], READS) if logits else None

        def execute(differences: Differences) -> Tensor:
            for chosen, step in steps:
                differences.update(zip(chosen, step(differences).unbind(), strict=True))
            stream = final(differences)[0] if final else self.keep
            self._latest = None
            return stream

        return execute

    def _mlp(self, point: Point, units: list[int], need: int) -> Feed:
        feed = self._feed(list(self.graph.readers_at[Point(point.layer, Kind.MLP_IN)]), need)
        source = self.wiring.batch.source.at(point, self.wiring.packings[need])[:, 0]
        return lambda differences: (self.wiring.mlp(point.layer, feed(differences)[0], need) - source)[None]

    def _heads(self, point: Point, heads: list[int], need: int) -> Feed:
        layer, shared = point.layer, [head // self.graph.group for head in heads]
        q = self._projected(Point(layer, Kind.Q), heads, need)
        k, v = (self._projected(Point(layer, kind), shared, ALL) for kind in (Kind.K, Kind.V))
        attend = self.wiring.attending(layer, heads, need)
        return lambda differences: attend(q(differences), k(differences), v(differences))

    def _projected(self, point: Point, heads: list[int], need: int) -> Feed:
        """The queries, keys or values of `heads`, as `[variant, token, head, d_head]`."""
        project = self.wiring.structure.projection(point)
        readers = self.graph.readers_at[point]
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
        rewired = self._sum(readers, self.keep[readers], need, self.tested)
        if self.wiring.where is None:
            return rewired
        whole = self._sum(readers, torch.ones_like(self.keep[readers]), need, None)
        where = self.wiring.narrowed(self.wiring.where[:, None], need)
        return lambda differences: torch.where(where, rewired(differences), whole(differences))

    def _sum(self, readers: list[int], keep: Float[Tensor, "n writer"], need: int, tested: _TestedEdges | None) -> Feed:
        used = self.support[readers].any(0)
        if tested is not None and tested.reader in readers:
            row, tried = readers.index(tested.reader), self._stacked(tested.writers, self.known, need)[:, 0]
            keep = keep.clone()
            keep[row, tested.writers] = 0
            used[tested.writers] &= len(readers) > 1
        else:
            tested = None
        stream = self.wiring.streams[self.graph.stream(self.graph.readers[readers[0]].point)]
        fixed = self.wiring.narrowed(stream, need).expand(len(readers), 1, -1, -1)
        if settled := (used & ~self.todo).nonzero()[0].tolist():
            fixed = self._adding(keep[:, settled], settled, need)(fixed, self.known)
        moving = (used & self.todo).nonzero()[0].tolist()
        add_moving = self._adding(keep[:, moving], moving, need)

        def feed(differences: Differences) -> Tensor:
            total = add_moving(fixed, differences) if moving else fixed
            if tested is not None:
                total = total.expand(-1, len(tested.rows), -1, -1).clone()
                total[row] += torch.tensordot(tested.rows, tried, 1)
            return total

        return feed

    def _adding(
        self, weights: Float[Tensor, "n writer"], writers: list[int], need: int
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
        values = (found[writer] if writer in found else self.wiring.unpatched(writer) for writer in writers)
        return [self.wiring.narrowed(value, need) for value in values]

    def _stacked(
        self, writers: list[int], found: Differences, need: int
    ) -> Float[Tensor, "writer variant token d_model"]:
        return torch.stack(torch.broadcast_tensors(*self._differences(writers, found, need)))
