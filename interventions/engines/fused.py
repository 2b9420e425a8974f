"""The fused engine: the same numbers as the hooks engine, from only the work that a gate can change.

1. The unpatched run is computed once, with shared prefixes counted once.
2. A variant joins the computation at its first open gate, from the cached activations there.
3. Only tokens from the first that can change are recomputed; in the last layer, only those that are read.
4. All variants go through each matrix product together, and only the logits that are read are unembedded.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from weakref import finalize

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interventions.adapter import Classifier, FirstToken, Model, body_of, is_bridge
from interventions.adapter.copies import twin
from interventions.engines.attention import Attention
from interventions.engines.base import Engine, Observed, Tangent, Wiring
from interventions.engines.carried import Carried
from interventions.engines.hooked import HooksEngine
from interventions.engines.hooked_layers import HookedLayers
from interventions.engines.own_layers import OwnLayers
from interventions.engines.stack import Stack, Step, Visitor
from interventions.engines.wiring import FusedWiring
from interventions.errors import UnsupportedModel
from interventions.gates import Gates, Readout, Scene, Tape, Trace, mix
from interventions.layers import widen
from interventions.rows import Rows, Window
from interventions.sites import Kind, Point

# Matrix products reach their peak by this many rows on a CPU, and larger temporaries fall out of its cache.
_CPU_ROWS = 2048
_FIRST = Point(0, Kind.RESIDUAL)
_RESTART = (Kind.RESIDUAL, Kind.HEAD)


class FusedEngine(Engine):
    name = "fused"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        model = self.model
        if any(parameter.is_meta for parameter in model.parameters()):
            raise UnsupportedModel("some of its weights are offloaded")
        if len({parameter.device for parameter in model.parameters()}) > 1:
            raise UnsupportedModel("the model is spread over several devices")
        if isinstance(model, Classifier) and not isinstance(model.head, FirstToken):
            raise UnsupportedModel("its head reads more than the first token")
        self.carried = Carried(model)
        self.stack: Stack = (OwnLayers if is_bridge(body_of(model)) else HookedLayers)(model, self.scratch)
        self._classify = twin(model.head) if isinstance(model, Classifier) else None
        finalize(self, self.scratch.clear)  # the stack's modules refer to each other, so they are freed only later

    def token_bytes(self, points: Collection[Point]) -> int:
        keys_and_values = 2 * self.numbers(self.shape.points(Kind.HEAD))
        hooked = 2 * self.numbers(self.carried.points)
        return (self.numbers(self._kept(points)) + keys_and_values + hooked) * self.dtype.itemsize

    def pattern_bytes(self, differentiated: bool) -> int:
        """Torch's kernel holds no patterns, but it cannot cap the scores."""
        return super().pattern_bytes(differentiated) if self.stack.needs_scores else 8

    def _kept(self, points: Collection[Point]) -> set[Point]:
        return {*points, *self.shape.points(*_RESTART)}

    def cost(self, start: Point) -> int:
        return self.shape.n_layers - min(start.layer, self.stack.latest_start) + 1

    def variants_at_once(self, scene: Scene) -> int:
        widest = max(self.shape.d_mlp, 4 * self.shape.d_model)
        rows = self.budget.bytes // (4 * widest * self.dtype.itemsize)
        if self.device.type == "cpu":
            rows = min(rows, self.budget.scaled(_CPU_ROWS))
        return max(1, rows // len(scene.window))

    @torch.no_grad()
    def record(
        self, rows: Rows, points: Collection[Point], ids: Int[Tensor, "read n"] | None
    ) -> tuple[Trace, Float[Tensor, "read n"]]:
        # A hook or the rotary embedding may treat the copies of a prefix differently.
        shares = not (self.carried.points or self.shape.by_length)
        window, wanted = rows.trie() if shares else rows.window(torch.zeros_like(rows.last)), self._kept(points)
        trace = Trace({}, window.grid)

        def keep(point: Point, live: Tensor, window: Window) -> Tensor:
            if point in wanted:
                kept = live[0] if point.kind in _RESTART else live[0].clone()  # the others' memory may be reused
                trace.values[point] = kept.unflatten(-1, self.shape.axes(point))
            return live

        x = self.forward(self.stack.embed(rows, window)[None], 0, rows, window, window, trace, keep, recording=True)
        return trace, self.logits(x[:, window.locate(rows.reads)], ids)[0]

    def begin(self, rows: Rows) -> Trace:
        window = rows.window(torch.zeros_like(rows.last))
        x = self.carried(_FIRST, self.stack.embed(rows, window)[None], window, rows, None, False)
        return Trace({_FIRST: x[0, :, None]}, window.grid)

    def run(self, scene: Scene, gates: Gates, readout: Readout) -> Float[Tensor, "variant ..."]:
        # Attention needs all three of q, k and v, so a variant that changes one joins ahead of them.
        starts = [_entry(start) if start.kind < Kind.HEAD else start for start in gates.starts]
        if list(scene.base.values) == [_FIRST]:  # from `begin`
            starts = [_FIRST] * len(starts)
        return self.read(self._resume(scene, replace(gates, starts=starts)), readout)

    @torch.no_grad()
    def observe(
        self, scene: Scene, gates: Gates, points: Collection[Point]
    ) -> dict[Point, Float[Tensor, "variant token unit width"]]:
        seen = {}

        def watch(point: Point, live: Tensor, window: Window) -> Tensor:
            if point in points:
                seen[point] = self._packed(scene, point, live.clone())
            if len(seen) == len(points):
                raise Observed
            return live

        with suppress(Observed):
            self._resume(scene, replace(gates, starts=[_entry(min(*points, *gates.starts))] * len(gates)), watch)
        return seen

    @torch.enable_grad()
    def linearise(self, scene: Scene, gates: Gates | None, readout: Readout, points: Collection[Point]) -> Tangent:
        if scene.tape is not None:
            assert gates is None
            taps, value = {point: scene.tape.taps[point] for point in points}, readout.score(scene.tape.logits)
        else:
            taps, values = {}, {} if gates is None else gates.values
            final = self._resume(scene, Gates(values, [_entry(min([*points, *values]))]), partial(_tap, points, taps))
            value = self.read(final, readout)
        return Tangent(value, taps, lambda point, x: self._packed(scene, point, x)[0])

    @property
    def can_tape(self) -> bool:
        return not self.carried.points

    def taped(self, scene: Scene, points: Collection[Point], taps: Collection[Point], ids: Tensor | None) -> Scene:
        """The scene with its unpatched run made only now, and only once: for its activations and for its gradient.

        Until now its base need only hold the tokens before the window, which it shares with the source.
        """
        rows, window = scene.rows, scene.window
        values: dict[Point, Tensor] = {}
        tapped: dict[Point, Tensor] = {}

        def visit(point: Point, live: Tensor, at: Window) -> Tensor:
            if point in points:
                values[point] = self._packed(scene, point, live.detach())[0]
            return _tap(taps, tapped, point, live, at)

        with torch.enable_grad():
            final = self.forward(self.stack.embed(rows, window)[None], 0, rows, window, rows.reads, scene.base, visit)
            logits = self.logits(final, ids)
        index = torch.zeros_like(rows.tokens)
        index[window.row, window.pos] = torch.arange(len(window), device=self.device)
        return replace(scene, base=Trace(values, index), tape=Tape(logits, tapped))

    def wiring(self, scene: Scene, readout: Readout) -> Wiring:
        if any(point.kind < Kind.HEAD and point != _FIRST for point in self.carried.points):
            # Hooks on the stream or on a head's inputs act between a writer and its reader, where only whole runs go.
            return HooksEngine(self.model).wiring(scene, readout)
        return FusedWiring(self, scene, readout)

    def _packed(self, scene: Scene, point: Point, x: Tensor) -> Float[Tensor, "variant token unit width"]:
        """`x` over the whole window, with zeros at tokens that the last layer left out."""
        if x.shape[1] < len(scene.window):
            whole = x.new_zeros(len(x), len(scene.window), x.shape[2])
            x = whole.index_copy_(1, scene.window.locate(scene.rows.reads), x)
        return x.unflatten(-1, self.shape.axes(point))

    def _resume(
        self, scene: Scene, gates: Gates, after: Visitor | None = None
    ) -> Float[Tensor, "variant read d_model"]:
        """Each variant joins at its first point. `after` sees every point once the gates have acted."""
        starts = [min(start, Point(self.stack.latest_start, Kind.RESIDUAL)) for start in gates.starts]

        def visit(point: Point, live: Tensor, window: Window) -> Tensor:
            if point.kind is Kind.RESIDUAL:
                live = _joined(live, bisect_right(starts, point), scene.base, point, window)
            elif point.kind is Kind.HEAD or (point.kind > Kind.HEAD and point in gates.values):
                live = _joined(live, bisect_right(starts, Point(point.layer, Kind.MLP)), scene.base, point, window)
            if not len(live):
                return live
            if point in gates.values:
                gate = gates.values[point][: len(live)].expand(-1, len(scene.rows), -1)[:, window.row]
                if point in gates.sources:
                    source = gates.sources[point][: len(live), scene.window.locate(window)]
                else:
                    source, gate = scene.source.at(point, window), gate * scene.where[window.row, window.pos, None]
                live = mix(live.unflatten(-1, self.shape.axes(point)), source, gate).flatten(2)
            return after(point, live, window) if after else live

        nothing = torch.empty(0, len(scene.window), self.shape.d_model, device=self.device, dtype=self.dtype)
        return self.forward(
            nothing, starts[0].layer, scene.rows, scene.window, scene.rows.reads, scene.base, visit, starts
        )

    def forward(
        self,
        x: Float[Tensor, "variant token d_model"],
        first: int,
        rows: Rows,
        window: Window,
        needed: Window,
        base: Trace | None,
        visit: Visitor,
        starts: Sequence[Point] = (),
        recording: bool = False,
    ) -> Float[Tensor, "variant needed d_model"]:
        """The final residual stream of the `needed` tokens, given that of `window` at layer `first`.

        There may be no variants at first: `visit` adds them at the points in `starts`.
        """
        shape, attention = self.shape, Attention(window, window)
        visit = self.with_hooks(visit, rows, base, recording)
        last = shape.n_layers - 1
        drops = len(needed) < len(window) and self.stack.can_drop_tokens(last)
        drops &= all(point.layer < last for point in self.carried.points)
        for layer in range(first, shape.n_layers):
            entry = Point(layer, Kind.RESIDUAL)
            x = visit(entry, x, window)
            attending = len(x)
            feeding = max(attending, bisect_left(starts, Point(layer, Kind.NEURON)))
            if base is not None:  # variants that join inside the block enter it with the unpatched stream
                x = _joined(x, bisect_right(starts, Point(layer, Kind.MLP)), base, entry, window)
            if layer == last and drops:
                attention = Attention(needed, window)
            x = self.stack.layer(x, Step(layer, rows, attention, base, visit, attending, feeding, recording))
        x = visit(shape.final, x, attention.queries)
        return x if x.shape[1] == len(needed) else x[:, window.locate(needed)]

    def with_hooks(self, visit: Visitor, rows: Rows, base: Trace | None, recording: bool = False) -> Visitor:
        """A visitor that runs the user's hooks at each point before `visit`."""
        if not self.carried.points:
            return visit
        return lambda point, live, at: visit(point, self.carried(point, live, at, rows, base, recording), at)

    def logits(
        self, final: Float[Tensor, "variant read d_model"], ids: Tensor | None
    ) -> Float[Tensor, "variant read n"]:
        if self._classify is None:
            return self.stack.logits(final, ids)
        logits = widen(self._classify(final.flatten(0, 1)[:, None], None, None)).unflatten(0, final.shape[:2])
        return logits if ids is None else logits.gather(2, ids.expand(len(logits), -1, -1))

    def read(self, final: Float[Tensor, "variant read d_model"], readout: Readout) -> Float[Tensor, "variant ..."]:
        """Unembed and score, a few variants at a time if the whole vocabulary is wanted."""
        width = self.shape.d_vocab if readout.ids is None else readout.ids.shape[1]
        size = max(1, self.budget.bytes // (32 * width * final.shape[1]))
        return torch.cat([readout.score(self.logits(part, readout.ids)) for part in final.split(size)])


def _tap(points: Collection[Point], taps: dict[Point, Tensor], point: Point, live: Tensor, window: Window) -> Tensor:
    """A visitor that notes the activations at `points` in `taps`, so that their gradients can be asked for."""
    if point in points:
        taps[point] = live = live.view_as(live) if live.requires_grad else live.detach().requires_grad_()
    return live


def _entry(point: Point) -> Point:
    """The start of the block that holds a point."""
    return Point(point.layer, Kind.RESIDUAL)


def _joined(
    live: Tensor, count: int, base: Trace, point: Point, window: Window
) -> Float[Tensor, "variant token width"]:
    """`live`, followed by the unpatched activations for as many further variants as make `count`."""
    if len(live) >= count:
        return live
    return torch.cat([live, base.at(point, window).flatten(1).expand(count - len(live), -1, -1)])
