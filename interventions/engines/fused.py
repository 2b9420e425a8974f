"""The fused engine: the same numbers as the hooks engine, from only the work that a gate can change.

1. The unpatched run is computed once, with shared prefixes counted once.
2. A variant joins the computation at its first open gate, from the cached activations there.
3. Only tokens from the first that can change are recomputed; in the last layer, only those that are read.
4. All variants go through each matrix product together, and only the logits that are read are unembedded.
"""

from bisect import bisect_right
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import cache

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interventions.adapter import Model, check_fusable, weights_of
from interventions.engines.attention import Attention, Past
from interventions.engines.base import Engine, Observed, Tangent, Wiring
from interventions.engines.wiring import FusedWiring
from interventions.gates import Gates, Readout, Scene, Trace, mix
from interventions.rows import Rows, Window
from interventions.sites import Kind, Point

# Matrix products reach their peak by this many rows on a CPU, and larger temporaries fall out of its cache.
_CPU_ROWS = 2048
_FIRST = Point(0, Kind.RESIDUAL)
_RESTART = (Kind.RESIDUAL, Kind.K, Kind.V, Kind.MIDDLE, Kind.MLP)

# Sees, and may replace or extend, the activations `[variant, token, unit * width]` of a window at a point.
Visitor = Callable[[Point, Tensor, Window], Tensor]


class FusedEngine(Engine):
    name = "fused"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        check_fusable(model)
        self.weights = weights_of(model)
        self._rotary = self.weights.rotary and cache(self.weights.rotary)

    def token_bytes(self, points: Collection[Point]) -> int:
        return self.numbers(self._kept(points)) * self.dtype.itemsize

    def pattern_bytes(self, differentiated: bool) -> int:
        """Torch's kernel holds no patterns, but it cannot cap the scores."""
        return super().pattern_bytes(differentiated) if self.weights.blocks[0].cap else 8

    def _kept(self, points: Collection[Point]) -> set[Point]:
        return {*points, *self.shape.points(*_RESTART)}

    def cost(self, start: Point) -> int:
        return self.shape.n_layers - start.layer + 1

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
        trie, wanted = rows.trie(), self._kept(points)
        trace = Trace({}, trie.grid)

        def keep(point: Point, live: Tensor, window: Window) -> Tensor:
            if point in wanted:
                kept = live[0].clone() if point.kind is Kind.NEURON else live[0]  # neurons are in scratch
                trace.values[point] = kept.unflatten(-1, self.shape.axes(point.kind))
            return live

        x = self.weights.embed(rows.tokens, trie.row, trie.pos)[None]
        x = self.forward(x, 0, rows, trie, trie, None, keep)
        return trace, self.weights.unembed(x[:, trie.locate(rows.reads)], ids)[0]

    def begin(self, rows: Rows) -> Trace:
        window = rows.window(torch.zeros_like(rows.last))
        return Trace({_FIRST: self.weights.embed(rows.tokens, window.row, window.pos)[:, None]}, window.grid)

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
        taps, values = {}, {} if gates is None else gates.values

        def tap(point: Point, live: Tensor, window: Window) -> Tensor:
            if point in points:
                taps[point] = live = live.view_as(live) if live.requires_grad else live.detach().requires_grad_()
            return live

        final = self._resume(scene, Gates(values, [_entry(min([*points, *values]))]), tap)
        return Tangent(self.read(final, readout), taps, lambda point, x: self._packed(scene, point, x)[0])

    def wiring(self, scene: Scene, readout: Readout) -> Wiring:
        return FusedWiring(self, scene, readout)

    def _packed(self, scene: Scene, point: Point, x: Tensor) -> Float[Tensor, "variant token unit width"]:
        """`x` over the whole window, with zeros at tokens that the last layer left out."""
        if x.shape[1] < len(scene.window):
            whole = x.new_zeros(len(x), len(scene.window), x.shape[2])
            x = whole.index_copy_(1, scene.window.locate(scene.rows.reads), x)
        return x.unflatten(-1, self.shape.axes(point.kind))

    def _resume(
        self, scene: Scene, gates: Gates, after: Visitor | None = None
    ) -> Float[Tensor, "variant read d_model"]:
        """Each variant joins at its first point. `after` sees every point once the gates have acted."""

        def visit(point: Point, live: Tensor, window: Window) -> Tensor:
            joined = bisect_right(gates.starts, point)
            if len(live) < joined and (point in gates.values or point.kind in _RESTART):
                cached = scene.base.at(point, window).flatten(1)
                live = torch.cat([live, cached.expand(joined - len(live), -1, -1)])
            if point in gates.values:
                gate = gates.values[point][:joined].expand(-1, len(scene.rows), -1)[:, window.row]
                if point in gates.sources:
                    source = gates.sources[point][:joined, scene.window.locate(window)]
                else:
                    source, gate = scene.source.at(point, window), gate * scene.where[window.row, window.pos, None]
                live = mix(live.unflatten(-1, self.shape.axes(point.kind)), source, gate).flatten(2)
            return after(point, live, window) if after and len(live) else live

        nothing = torch.empty(0, len(scene.window), self.shape.d_model, device=self.device, dtype=self.dtype)
        first = min(gates.starts[0].layer, self.shape.n_layers - 1)
        return self.forward(nothing, first, scene.rows, scene.window, scene.rows.reads, scene.base, visit)

    def forward(
        self,
        x: Float[Tensor, "variant token d_model"],
        first: int,
        rows: Rows,
        window: Window,
        needed: Window,
        base: Trace | None,
        visit: Visitor,
    ) -> Float[Tensor, "variant needed d_model"]:
        """The final residual stream of the `needed` tokens, given that of `window` at layer `first`.

        There may be no variants at first: `visit` can add them at any point.
        """
        shape, attention = self.shape, Attention(window, window)
        scratch = None if torch.is_grad_enabled() else self.scratch
        for layer in range(first, shape.n_layers):
            block = self.weights.blocks[layer]

            def at(kind: Kind, live: Tensor, where: Window, layer: int = layer) -> Tensor:
                return visit(Point(layer, kind), live, where)

            x = at(Kind.RESIDUAL, x, window)
            normed = block.norm(x)
            k, v = at(Kind.K, block.k(normed), window), at(Kind.V, block.v(normed), window)
            if layer == shape.n_layers - 1 and len(needed) < len(window):
                kept = window.locate(needed)
                x, normed, attention = x[:, kept], normed[:, kept], Attention(needed, window)
            asking = attention.queries
            q = at(Kind.Q, block.q(normed), asking)
            z = q
            if len(q):
                past = None if base is None else self.past(layer, window, rows, base)
                q, k, v = (part.unflatten(-1, (-1, shape.d_head)) for part in (q, k, v))
                z = self.attend(layer, q, k, v, attention, rows, past).flatten(2)
            written = block.out_norm(block.out(at(Kind.HEAD, z, asking)))
            middle = block.after_attention(_added(x, written, base, Point(layer, Kind.RESIDUAL), asking))
            middle = at(Kind.MIDDLE, middle, asking)
            if block.mlp is None:
                x = middle
                continue
            stream = at(Kind.MLP_IN, x if shape.parallel else middle, asking)
            neurons = at(Kind.NEURON, block.mlp.neurons(stream, scratch), asking)
            written = at(Kind.MLP, block.mlp.out_norm(block.mlp.down(neurons)), asking)
            x = block.after_mlp(_added(middle, written, base, Point(layer, Kind.MIDDLE), asking))
        return visit(shape.final, x, attention.queries)

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, attention: Attention, rows: Rows, past: Past | None
    ) -> Float[Tensor, "variant query head d_head"]:
        block = self.weights.blocks[layer]
        q = self.rotate(block.q_norm(q), attention.queries.pos, rows)
        return attention(q, self.rotate(block.k_norm(k), attention.keys.pos, rows), v, past, block)

    def rotate(
        self, x: Float[Tensor, "... token head d_head"], pos: Int[Tensor, " token"], rows: Rows
    ) -> Float[Tensor, "... token head d_head"]:
        return x if self._rotary is None else self._rotary(rows.tokens.shape[1])(x, pos)

    def past(self, layer: int, window: Window, rows: Rows, base: Trace) -> Past | None:
        """The cached keys and values that precede a window."""
        if not window.before:
            return None
        k, v = (base.values[Point(layer, kind)][base.index[:, : window.before]] for kind in (Kind.K, Kind.V))
        return self.rotate(self.weights.blocks[layer].k_norm(k), rows.positions[: window.before], rows), v

    def read(self, final: Float[Tensor, "variant read d_model"], readout: Readout) -> Float[Tensor, "variant ..."]:
        """Unembed and score, a few variants at a time if the whole vocabulary is wanted."""
        width = self.shape.d_vocab if readout.ids is None else readout.ids.shape[1]
        size = max(1, self.budget.bytes // (32 * width * final.shape[1]))
        return torch.cat([readout.score(self.weights.unembed(part, readout.ids)) for part in final.split(size)])


def _entry(point: Point) -> Point:
    """The start of the block that holds a point."""
    return Point(point.layer, Kind.RESIDUAL)


def _added(stream: Tensor, output: Tensor, base: Trace | None, point: Point, window: Window) -> Tensor:
    """`stream + output`. Variants that joined inside the branch take the cached stream."""
    if base is not None and len(stream) < len(output):
        cached = base.at(point, window).flatten(1)
        stream = torch.cat([stream, cached.expand(len(output) - len(stream), -1, -1)])
    return stream + output
