"""Compute single nodes of the edge graph on the fused engine. The sparse and the dense wiring share this.

Each writer is held as its difference from its source. A reader's input is then the source's own stream plus the
differences of its kept writers, and these savings follow:

- A node with no path to the logits is not computed.
- A node whose path to the logits passes no key, value or mixer is computed only at the tokens that are read.

In a post-norm model the way to a reader has a `Leg` for each norm of the stream, and that sum is taken on each.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from interventions.core.gates import CachedBatch
from interventions.core.graph import ACROSS_TOKENS, Mask
from interventions.core.sites import Kind, Point
from interventions.engines.fused.engine import FusedEngine
from interventions.engines.fused.step import Attention, Step, unwatched
from interventions.tensors.devices import picked
from interventions.tensors.layers import NO_NORM, Norm

# At which tokens a node is needed: none, those that are read, or all that are packed.
UNUSED, READS, ALL = 0, 1, 2

Heads = Float[Tensor, "variant token head d_head"]


class Leg(NamedTuple):
    """Some writers, and the norm that the stream goes through after them.

    Attributes:
        added: What their sources add to the stream.
        reached: The stream that all sources so far give to the norm.
    """

    writers: slice
    added: Float[Tensor, "token d_model"]
    reached: Float[Tensor, "token d_model"]
    norm: Norm


class GraphNodes:
    """The nodes of the graph on one batch. The user's hooks are at the `hooked` points."""

    def __init__(self, engine: FusedEngine, batch: CachedBatch) -> None:
        self.engine, self.batch, self.stream, self.graph = engine, batch, engine.stream, engine.stream.graph
        self.hooked = set(engine.carried.points)
        self._run_hooks = engine.with_hooks(unwatched, batch.rows, batch.base)
        # All heads of a layer are computed together if one's input reaches another's output, or a hook sees them all.
        self.together = self.stream.coupled | {point for point in self.hooked if point.kind is Kind.HEAD}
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

    def needs(self, support: Mask) -> Int[np.ndarray, " writer"]:
        """At which tokens each writer is needed, if only the edges in `support` have any weight."""
        graph, support = self.graph, support if self.where is None else self.graph.exists
        everywhere = ALL if len(self.reads) < len(self.packings[ALL]) else READS
        need = support[-1] * READS
        for point, inputs in reversed(graph.inputs.items()):
            self._widen(need, point, everywhere)
            for at in inputs:
                readers = graph.readers_at[at]
                wanted = (graph.serves[readers] * need).max(1)
                if at.kind in ACROSS_TOKENS:
                    wanted = (wanted > UNUSED) * everywhere
                need = np.maximum(need, (support[readers] * wanted[:, None]).max(0))
        return need

    def _widen(self, need: Int[np.ndarray, " writer"], point: Point, everywhere: int) -> None:
        """Heads that are computed together are needed alike. A mixer, and what hooks see, is needed at every token."""
        whole = point in self.hooked or (point.kind is Kind.MLP and Point(point.layer, Kind.NEURON) in self.hooked)
        whole |= point.kind is Kind.MIXER
        if (whole or point in self.together) and (most := need[self.graph.writers_at[point]].max()):
            need[self.graph.writers_at[point]] = everywhere if whole else most

    def attend(self, layer: int, heads: list[int], given: Mapping[Point, Tensor], attention: Attention) -> Heads:
        """The outputs of some heads. The model rotates the queries and keys, and hands them to `attention`."""
        step = self._step(layer, attention, 0)
        z = self.engine.stack.heads(given, heads, step)
        return step.at(Kind.HEAD, z.flatten(2)).view_as(z) if Point(layer, Kind.HEAD) in self.hooked else z

    def _step(self, layer: int, attention: Attention, feeding: int) -> Step:
        batch = self.batch
        past = batch.base if batch.tape is None else batch.source  # a taped run has no past of its own
        step = Step(layer, batch.rows, attention, past, self._run_hooks, 0, feeding, watched=self.hooked)
        return replace(step, differences=self.engine.differences(batch), centres_keys=self.engine.precision is not None)

    def moving(
        self, layer: int, heads: list[int], need: int
    ) -> Callable[[Heads], Float[Tensor, "head variant token d_model"]]:
        """A function from the outputs of some heads to their differences."""
        point = Point(layer, Kind.HEAD)
        writer, source = self.stream.writers[point], picked(self.batch.source.at(point, self.packings[need]), 1, heads)
        return lambda z: writer.moved(source, z - source, heads)

    def node(self, point: Point, inputs: Float[Tensor, "variant token d_model"], need: int) -> Tensor:
        """The output of an MLP, a mixer or an embedding."""
        attention = Attention(self.packings[need], self.packings[need])
        if point.kind is Kind.MIXER:  # it needs every token in its row
            attention = Attention(self.packings[ALL], self.packings[ALL])
        return self.engine.stack.node(point.kind, inputs, self._step(point.layer, attention, len(inputs)))

    def unpatched(self, writer: int) -> Float[Tensor, "1 token d_model"]:
        """A writer's difference from its source in the unpatched run."""
        (point, unit), batch = self.graph.writers[writer], self.batch
        if point not in self._unpatched:
            source = batch.source.at(point, batch.packed)
            shift = batch.base.at(point, batch.packed) - source
            self._unpatched[point] = self.stream.writers[point].moved(source, shift)
        return self._unpatched[point][unit, None]

    @cached_property
    def unpatched_sums(self) -> dict[Point, Float[Tensor, "token d_model"]]:
        """What each norm of the stream is given in the unpatched run."""
        return self.stream.chain.sums(lambda point: self.batch.base.at(point, self.batch.packed))

    def legs(self, reader: Point) -> list[Leg]:
        """The way from the input to a reader. In a pre-norm model it is one leg, without a norm."""
        return self._ways[int(self.graph.depth[self.graph.readers_at[reader].start])]

    def source_stream(self, reader: Point) -> Float[Tensor, "token d_model"]:
        """What a reader sees if none of its edges is kept."""
        last = self.legs(reader)[-1]
        return last.norm(last.reached)

    @cached_property
    def _ways(self) -> dict[int, list[Leg]]:
        """The legs of a reader that has so many writers."""
        ways: dict[int, list[Leg]] = {}
        finished: list[Leg] = []
        added = normed = None
        for point, writers in self.graph.writers_at.items():
            writer = self.stream.writers[point]
            written = writer.total(self.batch.source.at(point, self.batch.packed))
            added = written if added is None else added + written
            reached = added if normed is None else normed + added
            leg = Leg(slice(finished[-1].writers.stop if finished else 0, writers.stop), added, reached, writer.then)
            ways[writers.stop] = [*finished, leg]
            if leg.norm is not NO_NORM:
                finished, added, normed = ways[writers.stop], None, leg.norm(reached)
        return ways

    def narrowed(self, x: Float[Tensor, "... token d_model"], need: int) -> Float[Tensor, "... needed d_model"]:
        return x if x.shape[-2] == len(self.packings[need]) else x.index_select(-2, self.reads)
