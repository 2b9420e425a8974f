"""Hook functions that gate edges. They need none of TransformerLens's `use_*` flags.

A reader's input is the residual stream plus `gate * (source - live)` for each of its writers. The hooks note
those differences as the writers run, and then correct each reader's projection for its changed input. In a post-norm
model they note every writer and the stream too, since each difference goes through the norms on its way.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar
from weakref import WeakValueDictionary

import torch
from jaxtyping import Float
from torch import Tensor

from interventions.core.graph import Mask
from interventions.core.sites import PROJECTIONS, Kind, Point
from interventions.engines.hooks import feed_mlp
from interventions.model import Hook, Model, shape_of
from interventions.model.running.hook_points import Activation, at_point
from interventions.model.stream import Stream, Term


class Pass:
    """What the hooks on one model share during a forward pass, so that lists of them add up in any order."""

    _of_model: ClassVar[WeakValueDictionary[int, "Pass"]] = WeakValueDictionary()

    def __init__(self) -> None:
        self.latest: dict[Point, Activation] = {}  # what writers and the stream hold
        self.terms: dict[Point, list[Term]] = {}  # the edges that have acted on each point's readers so far
        self.extra: dict[Point, Tensor] = {}  # what those have added to the readers' inputs

    @classmethod
    def of(cls, model: Model) -> "Pass":
        return cls._of_model.setdefault(id(model), cls())

    def changed(self, point: Point, activation: Activation) -> None:
        if point in self.latest:
            self.latest[point] = activation


class Rewiring:
    """The hooks for the edges in `opened`.

    `gates()` gives their values, and `shift(point, live)` gives a writer's `source - live`, zero at the
    positions that are left alone.
    """

    def __init__(
        self,
        model: Model,
        stream: Stream,
        opened: Mask,
        gates: Callable[[], Float[Tensor, "reader writer"]],
        shift: Callable[[Point, Activation], Activation],
    ) -> None:
        self.shape, self.shared = shape_of(model), Pass.of(model)
        self.stream, self.graph = stream, stream.graph
        self.opened, self.gates, self.shift = opened, gates, shift
        self._changed = [point for point, readers in self.graph.readers_at.items() if opened[readers].any()]
        self._shifts: dict[Point, Tensor] = {}
        self._sums: dict[Point, Tensor] = {}
        self._mlp_inputs: dict[Point, tuple[Tensor, Tensor]] = {}

    def watching(self) -> list[Hook]:
        """Hooks that only look. They belong after any others on the same points."""
        points = {point for point, columns in self.graph.writers_at.items() if self.opened[:, columns].any()}
        points |= {self.stream.seen_by(point) for point in self._changed} - {self.shape.final}
        points |= self.stream.chain.points()
        return [at_point(point, self.shape, partial(self._watch, point)) for point in sorted(points)]

    def changing(self) -> list[Hook]:
        """Hooks that change the readers. They belong before any others on the same points."""
        hooks = []
        for point in self._changed:
            if point.kind is Kind.MLP_IN:
                hooks += feed_mlp(point.layer, self.stream, partial(self._mlp, point))
            else:
                change = partial(self._heads if point.kind in PROJECTIONS else self._copy, point)
                hooks.append(at_point(point, self.shape, change))
        return hooks

    def _watch(self, point: Point, live: Activation) -> None:
        self.shared.latest[point] = live
        self._shifts.pop(point, None)
        self._sums.pop(point, None)
        for reader in self._changed:
            if self.stream.seen_by(reader) == point or reader == self.shape.final:
                self.shared.terms.pop(reader, None)
                self.shared.extra.pop(reader, None)
                self._mlp_inputs.pop(reader, None)

    def _extra(self, point: Point, like: Tensor) -> tuple[Tensor, Float[Tensor, "reader batch pos d_model"]]:
        """What edges have added to the inputs of a point's readers, before and after these ones act."""
        readers, shared = self.graph.readers_at[point], self.shared
        gates, terms = self.gates()[readers.start : readers.stop].to(like), shared.terms.get(point, []).copy()
        for writer, columns in self.graph.writers_at.items():
            if self.opened[readers][:, columns].any():
                if writer not in self._shifts:
                    live = shared.latest[writer]
                    self._shifts[writer] = self.stream.writers[writer].moved(live, self.shift(writer, live))
                terms.append(Term(writer, gates[:, columns.start : columns.stop], self._shifts[writer]))
        for norm in self.stream.norms_before(point):
            if norm not in self._sums:
                self._sums |= self.stream.chain.sums(shared.latest.__getitem__, [norm])
        extra = self._change(point, terms).to(like)
        earlier = shared.extra.get(point, like.new_zeros(()))
        shared.terms[point], shared.extra[point] = terms, extra
        return earlier, extra

    def _change(self, point: Point, terms: list[Term]) -> Float[Tensor, "reader batch pos d_model"]:
        """`Stream.change`, in a way that spares a backward pass the memory of a post-norm model's chain."""
        stream, norms = self.stream, self.stream.norms_before(point)
        writers, weights, shifts = zip(*terms, strict=True)

        def change(weights: Sequence[Tensor], shifts: Sequence[Tensor], sums: Sequence[Tensor]) -> Tensor:
            return stream.change(point, list(map(Term, writers, weights, shifts)), dict(zip(norms, sums, strict=True)))

        return stream.chain.recomputed(change, weights, shifts, [self._sums[norm] for norm in norms])

    def _inputs(self, point: Point) -> tuple[Tensor, Tensor]:
        """The inputs of a point's readers before and after these edges act, each `[reader, batch, pos, d_model]`."""
        stream = self.shared.latest[self.stream.seen_by(point)][:, :, 0]
        earlier, extra = self._extra(point, stream)
        return (stream + earlier).expand_as(extra), stream + extra

    def _heads(self, point: Point, live: Activation) -> Activation:
        heads = self.opened[self.graph.readers_at[point]].any(1).nonzero()[0].tolist()
        project = self.stream.projection(point)
        before, after = (project(inputs[heads], heads) for inputs in self._inputs(point))
        return live.index_add(2, torch.tensor(heads, device=live.device), (after - before).movedim(0, 2).to(live))

    def _mlp(self, point: Point) -> tuple[Tensor, Tensor]:
        if point not in self._mlp_inputs:  # a gated MLP asks twice
            self._mlp_inputs[point] = self._inputs(point)
        return self._mlp_inputs[point]

    def _copy(self, point: Point, live: Activation) -> Activation:
        """For a reader that has a copy of the stream to itself, as the logits and a mixer do."""
        earlier, extra = self._extra(point, live)
        return live + (extra - earlier)[0, :, :, None]
