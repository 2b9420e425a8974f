"""The fused engine: the same numbers as the hooks engine, from only the work that a gate can change.

1. The unpatched run is computed once, with shared prefixes counted once.
2. A variant joins the computation at its first open gate, from the cached activations there.
3. Only tokens from the first that can change are recomputed; in the last layer, only those that are read.
4. All variants go through each matrix product together, and only the logits that are read are unembedded.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import cast
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from interventions.core.errors import Reached, UnsupportedModel
from interventions.core.gates import Activations, CachedBatch, Gates, Readout, Tape, mix
from interventions.core.rows import PackedTokens, Rows
from interventions.core.sites import Kind, Point
from interventions.engines.base import Engine, ForwardPass
from interventions.engines.fused.carried import Carried
from interventions.engines.fused.differences import Differences
from interventions.engines.fused.keeping import own_layers
from interventions.engines.fused.own_layers import OwnLayers
from interventions.engines.fused.rules import Following, Rules
from interventions.engines.fused.step import Attention, Step, Visitor, unwatched
from interventions.model import Classifier, Model, body_of, is_bridge
from interventions.model.anatomy.outline import stream_classifier
from interventions.model.hooked.layers import HookedLayers
from interventions.tensors.layers import Scratch, widen
from interventions.tensors.widening import Widened, widened

# Matrix products reach their peak by this many rows on a CPU, and larger temporaries fall out of its cache.
_CPU_ROWS = 2048
# Rows of one length go through attention without a copy, unless they share a prefix. Sharing must save more than that.
_WORTH_SHARING = 0.95
_FIRST = Point(0, Kind.RESIDUAL)
_RESTART = (Kind.RESIDUAL, Kind.HEAD)

Stack = OwnLayers | HookedLayers


class FusedEngine(Engine):
    """With `rules`, its gradients are those of that changed backward pass."""

    name = "fused"
    rules: Rules | None = None
    _original: "FusedEngine | None" = None

    def __init__(self, model: Model, precision: str | None = None) -> None:
        super().__init__(model, precision)
        model = self.model
        devices, bridged = {parameter.device for parameter in model.parameters()}, is_bridge(body_of(model))
        if torch.device("meta") in devices:
            raise UnsupportedModel("some of its weights are offloaded")
        if len(devices) > 1 and not bridged:
            raise UnsupportedModel("it is a HookedTransformer that is spread over several devices")
        self._classify = stream_classifier(model) if isinstance(model, Classifier) else None
        self.carried = Carried(model)
        stack = own_layers(model, self) if bridged else HookedLayers(model, Scratch())
        self.stack = cast(Stack, Widened(stack) if self.widens else stack)
        self._differences: WeakKeyDictionary[PackedTokens, Differences] = WeakKeyDictionary()
        self.budget.releases += [stack.scratch.clear, self._differences.clear]

    def with_rules(self, rules: Rules) -> "FusedEngine":
        """An engine that shares everything with this one, but differentiates by these rules."""
        changed = copy(self)
        changed.rules, changed._original = rules, self  # the layers are the original's for as long as it exists
        return changed

    def token_bytes(self, points: Collection[Point]) -> int:
        keys_and_values = 2 * self.numbers(self.shape.points(Kind.HEAD))
        hooked = 2 * self.numbers(self.carried.points)
        return (self.numbers(self._kept(points)) + keys_and_values + hooked) * self.dtype.itemsize + self.noted_bytes

    @property
    def noted_bytes(self) -> int:
        shape = self.shape
        return 0 if self.half is None else 4 * shape.n_layers * (10 * shape.d_model + 3 * shape.d_mlp)

    def pattern_bytes(self, differentiated: bool) -> int:
        """Torch's kernel holds no patterns, but it cannot cap the scores."""
        tempered = self.rules is not None and self.rules.temperature is not None
        return super().pattern_bytes(differentiated) if self.stack.needs_scores or tempered else 8

    def _kept(self, points: Collection[Point]) -> set[Point]:
        return {*points, *self.shape.points(*_RESTART)}

    def cost(self, start: Point) -> int:
        return self.shape.n_layers - min(start.layer, self.stack.latest_start) + 1

    def variants_at_once(self, batch: CachedBatch) -> int:
        widest = max(self.shape.d_mlp, 4 * self.shape.d_model)
        patterns = batch.source.has_patterns * len(batch.rows.positions) * self._gating_bytes
        rows = self.budget.bytes // (4 * widest * self.dtype.itemsize + patterns)
        if self.device.type == "cpu":
            rows = min(rows, self.budget.scaled(_CPU_ROWS))
        return max(1, rows // len(batch.packed))

    @torch.no_grad()
    def record(
        self, rows: Rows, points: Collection[Point], ids: Int[Tensor, "read n"] | None
    ) -> tuple[Activations, Float[Tensor, "read n"]]:
        # A hook or the rotary embedding may treat the copies of a prefix differently.
        shares = not (self.carried.points or self.shape.by_length)
        packed, wanted = rows.trie() if shares else rows.packed(), self._kept(points)
        if shares and rows.filled.all() and len(packed) > _WORTH_SHARING * rows.filled.size:
            packed = rows.packed()
        cache = Activations({}, packed.grid)

        def keep(point: Point, live: Tensor, packed: PackedTokens) -> Tensor:
            if point in wanted:
                kept = self._by_unit(point, live)
                cache.values[point] = kept if point.kind in _RESTART else kept.clone()  # its memory may be reused
            return live

        x = self.stack.embed(rows, packed)[None]
        x = self.forward(x, 0, rows, packed, packed, cache, keep, recording=True, watched=wanted)
        return cache, self.logits(x[:, packed.locate(rows.reads)], ids)[0]

    def begin(self, rows: Rows) -> Activations:
        packed = rows.packed()
        x = self.with_hooks(unwatched, rows, None)(_FIRST, self.stack.embed(rows, packed)[None], packed)
        return Activations({_FIRST: x[0, :, None]}, packed.grid)

    def run(self, batch: CachedBatch, gates: Gates, readout: Readout) -> Float[Tensor, "variant ..."]:
        # Attention needs all three of q, k and v, so a variant that changes one joins ahead of them.
        starts = [_entry(start) if start.kind < Kind.HEAD else start for start in gates.starts]
        if list(batch.base.values) == [_FIRST]:  # from `begin`
            starts = [_FIRST] * len(starts)
        return self.read(self._resume(batch, replace(gates, starts=starts)), readout, batch)

    @torch.no_grad()
    def observe(
        self, batch: CachedBatch, gates: Gates, points: Collection[Point]
    ) -> dict[Point, Float[Tensor, "variant token unit width"]]:
        seen = {}

        def watch(point: Point, live: Tensor, packed: PackedTokens) -> Tensor:
            if point in points:
                seen[point] = self._filled(batch, live.clone()).unflatten(-1, self.shape.axes(point))
            if len(seen) == len(points):
                raise Reached
            return live

        with suppress(Reached):
            starts = [_entry(min(*points, *gates.starts))] * len(gates)
            self._resume(batch, replace(gates, starts=starts), watch, points)
        return seen

    @torch.enable_grad()
    def linearise(
        self, batch: CachedBatch, gates: Gates | None, readout: Readout, points: Collection[Point]
    ) -> ForwardPass:
        if batch.tape is not None:
            assert gates is None
            taps, value = {point: batch.tape.taps[point] for point in points}, readout.score(batch.tape.logits)
        else:
            taps, gates = {}, Gates({}, []) if gates is None else gates
            gates = replace(gates, starts=[_entry(min([*points, *gates.values, *gates.rewrites]))])
            final = self._resume(batch, gates, partial(_tap, points, taps), points)
            value = self.read(final, readout, batch)
        return ForwardPass(
            value, taps, lambda point, x: self._by_unit(point, self._filled(batch, x)), self.rules is not None
        )

    @property
    def can_tape(self) -> bool:
        return not self.carried.points

    def taped(
        self, batch: CachedBatch, points: Collection[Point], taps: Collection[Point], ids: Tensor | None
    ) -> CachedBatch:
        """The batch with its unpatched run made only now, and only once: for its activations and for its gradient.

        Until now its base need only hold the tokens before the packed ones, which it shares with the source.
        """
        rows, packed = batch.rows, batch.packed
        values: dict[Point, Tensor] = {}
        tapped: dict[Point, Tensor] = {}

        def visit(point: Point, live: Tensor, at: PackedTokens) -> Tensor:
            if point in points:
                values[point] = self._by_unit(point, self._filled(batch, live.detach()))
            return _tap(taps, tapped, point, live, at)

        with torch.enable_grad():
            x = self.stack.embed(rows, packed)[None]
            watched = {*points, *taps}
            backward = Differences(self.half) if self.half else None  # it has noted no run
            final = self.forward(
                x, 0, rows, packed, rows.reads, batch.base, visit, watched=watched, differences=backward
            )
            logits = self.logits(final, ids)
        index = torch.zeros_like(rows.tokens)
        index[packed.row, packed.pos] = torch.arange(len(packed), device=self.device)
        return replace(batch, base=Activations(values, index), tape=Tape(logits, tapped))

    def _filled(self, batch: CachedBatch, x: Tensor) -> Float[Tensor, "variant token width"]:
        """`x` at all the packed tokens, with zeros at tokens that the last layer left out."""
        if x.shape[1] == len(batch.packed):
            return x
        whole = x.new_zeros(len(x), len(batch.packed), x.shape[2])
        return whole.index_copy_(1, batch.packed.locate(batch.rows.reads), x)

    def _by_unit(self, point: Point, x: Float[Tensor, "1 token width"]) -> Float[Tensor, "token unit width"]:
        return x.reshape(x.shape[1], *self.shape.axes(point))

    def differences(self, batch: CachedBatch) -> Differences | None:
        """What does a batch's products, if they are to be fast. At first this runs the packed tokens unpatched."""
        if self.half is None or batch.span is not None or batch.tape is not None:
            return None
        if batch.packed not in self._differences:
            packed = batch.packed
            found = self._differences[packed] = Differences(self.half, len(packed), packed.locate(batch.rows.reads))
            with torch.no_grad(), found.noting(undo=lambda: self._differences.pop(packed, None)):
                final = self._resume(batch, Gates({}, [_FIRST]))
                if self._classify is None:
                    found.note(self.stack.unembedding, self.stack.final(final)[0])
        return self._differences[batch.packed]

    def needed(self, batch: CachedBatch) -> PackedTokens:
        """The tokens that the last layer must compute."""
        return batch.rows.reads

    def _resume(
        self, batch: CachedBatch, gates: Gates, after: Visitor | None = None, watched: Collection[Point] = ()
    ) -> Float[Tensor, "variant read d_model"]:
        """Each variant joins at its first point. `after` sees the `watched` points once the gates have acted."""
        starts = [min(start, Point(self.stack.latest_start, Kind.RESIDUAL)) for start in gates.starts]
        late = {start.layer for start in starts if start.kind > Kind.MLP}  # no variant can join after the MLP
        starts = [min(start, Point(start.layer, Kind.MLP_IN)) if start.layer in late else start for start in starts]
        changed = {*gates.values, *gates.rewrites}

        def visit(point: Point, live: Tensor, packed: PackedTokens) -> Tensor:
            if point.kind is Kind.RESIDUAL:
                live = _joined(live, bisect_right(starts, point), batch.base, point, packed)
            elif point.kind is Kind.HEAD or (point.kind > Kind.HEAD and point in changed):
                live = _joined(live, bisect_right(starts, Point(point.layer, Kind.MLP)), batch.base, point, packed)
            if not len(live):
                return live
            if point in gates.values:
                gate = gates.values[point]
                gate = gate if len(gate) == len(live) else gate[: len(live)]
                gate = gate if gate.shape[1] == 1 else gate[:, packed.row]
                if point in gates.sources:
                    source = gates.sources[point][: len(live), batch.packed.locate(packed)]
                else:
                    source = batch.source.at(point, packed)
                    gate = gate if batch.all_gated else gate * batch.gated[packed.row, packed.pos, None]
                by_unit = live.unflatten(-1, self.shape.axes(point))
                if point in gates.opened and point.kind >= Kind.HEAD and not live.requires_grad:
                    some = gates.opened[point]  # nothing else holds these activations, so the others need no copy
                    by_unit[some].lerp_(source.to(live), gate[some, ..., None].to(live))
                else:
                    by_unit = mix(by_unit, source, gate)
                live = by_unit.flatten(2)
            if point in gates.rewrites:
                live = gates.rewrites[point](live, 0, packed)
            return after(point, live, packed) if after else live

        nothing = torch.empty(0, len(batch.packed), self.shape.d_model, device=self.device, dtype=self.dtype)
        tokens, watched = (batch.rows, batch.packed, self.needed(batch)), {*watched, *changed}
        return self.forward(
            nothing, starts[0].layer, *tokens, batch.base, visit, starts, False, watched, self.differences(batch)
        )

    def forward(
        self,
        x: Float[Tensor, "variant token d_model"],
        first: int,
        rows: Rows,
        packed: PackedTokens,
        needed: PackedTokens,
        base: Activations | None,
        visit: Visitor,
        starts: Sequence[Point] = (),
        recording: bool = False,
        watched: Collection[Point] = (),
        differences: Differences | None = None,
    ) -> Float[Tensor, "variant needed d_model"]:
        """The final residual stream of the `needed` tokens, given that of `packed` at layer `first`.

        There may be no variants at first: `visit` adds them at the points in `starts`. It sees those, and the
        ones that are `watched`.
        """
        shape, attention = self.shape, Attention(packed, packed)
        visit = self.with_hooks(visit, rows, base, recording)
        following = Following(self.rules) if self.rules is not None and torch.is_grad_enabled() else None
        if following is not None:
            visit = following.paused()(visit)
        last, watched = shape.n_layers - 1, {*watched, *self.carried.points}

        def between_layers(point: Point, x: Tensor, at: PackedTokens) -> Tensor:
            is_seen = point in watched or len(x) < bisect_right(starts, point)
            return visit(point, x.to(self.device), at) if is_seen else x

        drops = len(needed) < len(packed) and self.stack.can_drop_tokens(last)
        drops &= all(point.layer < last for point in self.carried.points)
        for layer in range(first, shape.n_layers):
            entry = Point(layer, Kind.RESIDUAL)
            x = between_layers(entry, x, packed)
            attending = len(x)
            feeding = max(attending, bisect_left(starts, Point(layer, Kind.NEURON)))
            if base is not None:  # variants that join inside the block enter it with the unpatched stream
                x = _joined(x, bisect_right(starts, Point(layer, Kind.MLP)), base, entry, packed)
            if layer == last and drops:
                attention = Attention(needed, packed)
            if attending < len(x):
                watched.add(Point(layer, Kind.HEAD))
            step = Step(layer, rows, attention, base, visit, attending, feeding, recording, watched, following)
            if self.precision is not None:
                step = replace(step, differences=differences, centres_keys=True)
            if following is None:
                x = self.stack.layer(x, step)
            else:
                with following.in_modules(self.stack.activations):
                    x = self.stack.layer(x, step)
        x = between_layers(shape.final, x, attention.queries).to(self.device)
        return x if x.shape[1] == len(needed) else x[:, packed.locate(needed)]

    def with_hooks(self, visit: Visitor, rows: Rows, base: Activations | None, recording: bool = False) -> Visitor:
        """A visitor that runs the user's hooks at each point before `visit`."""
        if not self.carried.points:
            return visit

        def hooked(point: Point, live: Tensor, at: PackedTokens) -> Tensor:
            with widened(self.widens):  # the hooks may have weights of their own in half precision
                live = self.carried(point, live, at, rows, base, recording)
            return visit(point, live, at)

        return hooked

    def logits(
        self, final: Float[Tensor, "variant read d_model"], ids: Tensor | None, differences: Differences | None = None
    ) -> Float[Tensor, "variant read n"]:
        """The logits of `ids` alone, or of the whole vocabulary."""
        if self.rules is None or not torch.is_grad_enabled():
            return self._unembed(final, ids, differences).to(self.device)
        with Following(self.rules).in_modules(self.stack.activations):
            return self._unembed(final, ids, differences).to(self.device)

    def _unembed(self, final: Tensor, ids: Tensor | None, differences: Differences | None) -> Tensor:
        if self._classify is not None:
            with widened(self.widens):
                logits = widen(self._classify(final)).to(self.device)
            return logits if ids is None else logits.gather(2, ids.expand(len(logits), -1, -1))
        x, linear = self.stack.final(final), self.stack.unembedding
        if ids is None:
            return self.stack.finish(widen(linear(x) if differences is None else differences(linear, x, x.shape[1])))
        x, ids = x.to(linear.weight.device), ids.to(linear.weight.device)
        logits = torch.bmm(widen(x).transpose(0, 1), widen(F.embedding(ids, linear.weight.T)).mT).transpose(0, 1)
        return self.stack.finish(logits if linear.bias is None else logits + linear.bias[ids])

    def read(
        self, final: Float[Tensor, "variant read d_model"], readout: Readout, batch: CachedBatch
    ) -> Float[Tensor, "variant ..."]:
        """Unembed and score, a few variants at a time if the whole vocabulary is wanted."""
        width, differences = (
            self.shape.d_vocab if readout.ids is None else readout.ids.shape[1],
            self.differences(batch),
        )
        size = max(1, self.budget.bytes // (32 * width * final.shape[1]))
        return torch.cat([readout.score(self.logits(part, readout.ids, differences)) for part in final.split(size)])


def _tap(
    points: Collection[Point], taps: dict[Point, Tensor], point: Point, live: Tensor, packed: PackedTokens
) -> Tensor:
    """A visitor that notes the activations at `points` in `taps`, so that their gradients can be asked for."""
    if point in points:
        taps[point] = live = live if live.requires_grad else live.detach().requires_grad_()
    return live


def _entry(point: Point) -> Point:
    """The start of the block that holds a point."""
    return Point(point.layer, Kind.RESIDUAL)


def _joined(
    live: Tensor, count: int, base: Activations, point: Point, packed: PackedTokens
) -> Float[Tensor, "variant token width"]:
    """`live`, followed by the unpatched activations for as many further variants as make `count`."""
    if len(live) >= count:
        return live
    return torch.cat([live, base.at(point, packed).flatten(1).to(live.device).expand(count - len(live), -1, -1)])
