"""The hooks engine: the user's own model, run whole for each variant."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cached_property, partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interventions.core.errors import Reached
from interventions.core.gates import Activations, CachedBatch, Gates, Readout, mix
from interventions.core.rows import Rows
from interventions.core.sites import BY_KEY, Kind, Point
from interventions.engines.base import Engine, ForwardPass
from interventions.model import Hook, Model, Runner, has_user_hooks
from interventions.model.running.embedding import noise_added
from interventions.model.running.forward_calls import ForwardCall
from interventions.model.running.hook_points import Activation, at_mask, at_pattern, at_point, with_editable_patterns
from interventions.model.stream import Stream
from interventions.tensors.layers import widen
from interventions.tensors.widening import widened

Change = Callable[[Activation], Activation | None]  # one that only reads returns None
Edit = tuple[Point, Change]


def _in_turn(functions: Iterable[Change], live: Activation) -> Activation | None:
    changed = None
    for function in functions:
        result = function(live if changed is None else changed)
        changed = changed if result is None else result
    return changed


class HooksEngine(Engine):
    name = "hooks"

    def __init__(self, model: Model, precision: str | None = None) -> None:
        super().__init__(model, precision)
        self.runner = Runner(self.model)

    @cached_property
    def _for_patterns(self) -> Runner:
        """What runs the hooks on patterns. It has the same weights, and is nearly always the same model."""
        return Runner(with_editable_patterns(self.model))

    def token_bytes(self, points: Collection[Point]) -> int:
        return (self.numbers(points) + self.shape.d_vocab) * self.dtype.itemsize

    @torch.no_grad()
    def record(
        self, rows: Rows, points: Collection[Point], ids: Int[Tensor, "read n"] | None
    ) -> tuple[Activations, Float[Tensor, "read n"]]:
        values: dict[Point, Tensor] = {}

        def keep(point: Point, live: Activation) -> None:
            values[point] = live.flatten(0, 1).to(self.device, copy=True)

        logits = self.logits(rows, ids, self.hooks_for(rows, [(point, partial(keep, point)) for point in points]))
        index = torch.arange(rows.tokens.numel(), device=self.device).view_as(rows.tokens)
        return Activations(values, index), logits

    def run(self, batch: CachedBatch, gates: Gates, readout: Readout) -> Float[Tensor, "variant ..."]:
        count = 1 if gates.sources or gates.rewrites or not self._stacks_variants else len(gates)
        scores = []
        for first in range(0, len(gates), count):
            hooks = self.hooks_for(batch.rows, self._gating(batch, gates, first, count), count)
            logits = self.logits(batch.rows, readout.ids, hooks, copies=count)
            scores.append(readout.score(logits.unflatten(0, (count, -1))))
        return torch.cat(scores)

    @cached_property
    def _stacks_variants(self) -> bool:
        """Whether one run takes several variants, as copies of the rows. A user's hook may expect the rows alone."""
        return self.device.type != "cpu" and not has_user_hooks(self.model)

    def variants_at_once(self, batch: CachedBatch) -> int:
        if not self._stacks_variants:
            return 1
        shape, width = self.shape, len(batch.rows.positions)
        token_bytes = (shape.d_vocab + 4 * shape.d_mlp + 8 * shape.d_model) * self.dtype.itemsize
        key_bytes = self.pattern_bytes(False) + batch.source.has_patterns * self._gating_bytes
        return max(1, self.budget.bytes // (len(batch.rows) * width * (token_bytes + width * key_bytes)))

    @torch.no_grad()
    def observe(
        self, batch: CachedBatch, gates: Gates, points: Collection[Point]
    ) -> dict[Point, Float[Tensor, "variant token unit width"]]:
        seen: dict[Point, list[Tensor]] = {point: [] for point in points}

        def watch(point: Point, live: Activation) -> None:
            seen[point].append(self._packed(batch, live))
            if len(set(map(len, seen.values()))) == 1:
                raise Reached

        watchers: list[Edit] = [(point, partial(watch, point)) for point in seen]
        for variant in range(len(gates)):
            with suppress(Reached):
                self.logits(
                    batch.rows, None, self.hooks_for(batch.rows, self._gating(batch, gates, variant) + watchers)
                )
        return {point: torch.stack(values) for point, values in seen.items()}

    @torch.enable_grad()
    def linearise(
        self, batch: CachedBatch, gates: Gates | None, readout: Readout, points: Collection[Point]
    ) -> ForwardPass:
        taps: dict[Point, Tensor] = {}
        streams: dict[Point, Tensor] = {}

        def tap(point: Point, live: Activation) -> Activation:
            taps[point] = live if live.requires_grad else live.detach().requires_grad_()
            return taps[point].clone()  # a later hook may write to it

        def tap_mlp_input(point: Point, live: Activation) -> None:
            streams[point] = live.detach()
            taps[point] = live.detach().clone().requires_grad_()

        edits, first = [] if gates is None else self._gating(batch, gates, 0), []
        for point in points:
            if point.kind is Kind.MLP_IN:
                edits.append((self.stream.seen_by(point), partial(tap_mlp_input, point)))
                first += feed_mlp(point.layer, self.stream, partial(lambda at: (streams[at], taps[at]), point))
            else:
                edits.append((point, partial(tap, point)))
        logits = self.logits(batch.rows, readout.ids, self.hooks_for(batch.rows, edits), first)
        return ForwardPass(readout.score(logits[None]), taps, lambda point, x: self._packed(batch, x))

    def _packed(self, batch: CachedBatch, x: Activation) -> Float[Tensor, "token unit width"]:
        return x.to(self.device)[batch.packed.row, batch.packed.pos]

    def hooks_for(self, rows: Rows, edits: Iterable[Edit], copies: int = 1) -> list[Hook]:
        """Their hooks in forward order, since some bridges need those on a pattern to come before those on heads."""
        by_point: dict[Point, list[Change]] = {}
        for point, function in edits:
            by_point.setdefault(point, []).append(function)
        hooks = []
        for point, functions in sorted(by_point.items()):
            function = partial(_in_turn, functions)  # a mask lasts for only one hook, so all must act in the same
            if point.kind in BY_KEY:
                at = at_pattern if point.kind is Kind.PATTERN else at_mask
                hooks += at(self._for_patterns.model, point.layer, function, rows.real.repeat(copies, 1))
            elif point.kind is Kind.MLP_IN:  # it is only read
                hooks.append(at_point(self.stream.seen_by(point), self.shape, function))
            else:
                hooks.append(at_point(point, self.shape, function))
        return hooks

    def _gating(self, batch: CachedBatch, gates: Gates, variant: int, count: int = 1) -> list[Edit]:
        """The edits for `count` variants from this one on, each in its own copy of the rows."""

        def gated(point: Point, live: Activation) -> Activation:
            gate, packed = gates.values[point][variant], batch.packed
            if point not in gates.sources:
                each = gates.values[point][variant : variant + count, :, None] * batch.gated[..., None]
                return mix(live.unflatten(0, (count, -1)), batch.source.padded(point), each).flatten(0, 1)
            source = gates.sources[point][variant % len(gates.sources[point])]
            mixed = mix(self._packed(batch, live), source, gate.expand(len(live), -1)[packed.row])
            return live.to(self.device).index_put((packed.row, packed.pos), mixed).to(live.device)

        def rewritten(point: Point, live: Activation) -> Activation | None:
            own, packed = self._packed(batch, live), batch.packed
            changed = gates.rewrites[point](own.flatten(1)[None], variant, packed).view_as(own)
            if point.kind is Kind.MLP_IN:
                return None
            return live.to(self.device).index_put((packed.row, packed.pos), changed).to(live.device)

        edits: list[Edit] = [(point, partial(gated, point)) for point in gates.values]
        return edits + [(point, partial(rewritten, point)) for point in gates.rewrites]

    def logits(
        self,
        rows: Rows,
        ids: Int[Tensor, "read n"] | None,
        hooks: Collection[Hook],
        first: Iterable[Hook] = (),
        copies: int = 1,
    ) -> Float[Tensor, "copy*read n"]:
        on_patterns = any(name.endswith(("hook_pattern", "hook_attn_scores")) for name, _ in hooks)
        runner = self._for_patterns if on_patterns else self.runner
        call = ForwardCall.of(rows, copies)
        assert call.tokens is not None and call.mask is not None
        with widened(self.widens), noise_added(runner.model, rows):
            logits = runner(call.tokens, call.mask, hooks, first, call=call).to(self.device)
        row, pos = rows.reads.row, rows.reads.pos
        if self.shape.labels:  # a classifier reads the first token, and has logits for no other
            logits = logits[:, None]
        logits = logits.unflatten(0, (copies, -1))
        return widen(logits[:, row, pos] if ids is None else logits[:, row[:, None], pos[:, None], ids]).flatten(0, 1)


def feed_mlp(layer: int, stream: Stream, inputs: Callable[[], tuple[Tensor, Tensor]]) -> list[Hook]:
    """Hooks that make an MLP read the second of `inputs()` in place of the first, which is the stream."""

    def corrected(read: Callable[[Tensor], Tensor], activation: Tensor, hook: object) -> Tensor:
        before, after = (x.to(activation.device) for x in inputs())
        return activation + (read(after) - read(before)).view_as(activation)

    return [(name, partial(corrected, read)) for name, read in stream.mlp_inputs(layer).items()]
