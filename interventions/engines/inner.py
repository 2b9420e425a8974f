"""Engines whose runs end at a site inside the model. Its activation takes the place of the logits.

So every method that has a metric can have one on a head's attention, a neuron or the stream. A row gives one vector,
which is the mean over some of its positions. A caller that asks for the logits of some `ids` still gets those.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interventions.core.errors import Reached
from interventions.core.gates import Activations, CachedBatch, Gates, Readout
from interventions.core.positions import PositionSet
from interventions.core.rows import PackedTokens, Rows
from interventions.core.sites import Kind, Point, Site
from interventions.engines.base import Engine
from interventions.engines.fused.engine import FusedEngine
from interventions.engines.fused.step import Visitor
from interventions.engines.hooks import Edit, HooksEngine
from interventions.model import Hook
from interventions.tensors.devices import upload
from interventions.tensors.layers import widen

_RECORDED = "the site that is read"  # its key among what a recorded run keeps


def reading_at(engine: Engine, site: Site, where: PositionSet, fused: bool = True) -> Engine:
    """An engine like this one that reads a site. Without `fused`, it is one on hooks."""
    kind = FusedToSite if fused and isinstance(engine, FusedEngine) else HooksToSite
    inner = kind(engine.model, engine.precision)
    inner.site, inner.where, inner.half = site, where, None
    return inner


class ToSite(Engine):
    site: Site
    where: PositionSet

    def key_bytes(self, points: Collection[Point], differentiated: bool) -> int:
        return super().key_bytes({*points, self.site.point}, differentiated)

    def _weights(self, rows: Rows) -> Float[np.ndarray, "row pos"]:
        """Each token's share of its row's mean."""
        assert rows.slots is not None
        chosen = self.where.mask(rows, [slots for _, slots in rows.slots.rows])
        return chosen / chosen.sum(1, keepdims=True)

    def _mean(
        self, values: Float[Tensor, "... row pos width"], weights: Float[np.ndarray, "row pos"]
    ) -> Float[Tensor, "... row width"]:
        values = widen(values).to(self.device)
        shares = upload(weights, self.device, values.dtype)[..., None]
        return torch.where(shares > 0, values * shares, 0).sum(-2)  # padding may hold anything


def _differentiable(values: Tensor) -> Tensor:
    """A site before all that is scored depends on none of it. Its gradients are then zero, and not missing."""
    return values + values.new_zeros((), requires_grad=True) if torch.is_grad_enabled() else values


class HooksToSite(ToSite, HooksEngine):
    def hooks_for(self, rows: Rows, edits: Iterable[Edit], copies: int = 1) -> list[Hook]:
        def note(live: Float[Tensor, "row pos unit width"]) -> None:
            self._seen = live[:, :, self.site.unit].clone()

        return super().hooks_for(rows, [*edits, (self.site.point, note)], copies)

    def logits(
        self,
        rows: Rows,
        ids: Int[Tensor, "read n"] | None,
        hooks: Collection[Hook],
        first: Iterable[Hook] = (),
        copies: int = 1,
    ) -> Float[Tensor, "copy*row n"]:
        logits = super().logits(rows, ids, hooks, first, copies)
        seen = vars(self).pop("_seen").unflatten(0, (copies, -1))
        return logits if ids is not None else _differentiable(self._mean(seen, self._weights(rows)).flatten(0, 1))


class FusedToSite(ToSite, FusedEngine):
    """A patched run stops at the site. The tokens before those that it recomputes come from the recorded run."""

    @property
    def can_tape(self) -> bool:
        return False

    def needed(self, batch: CachedBatch) -> PackedTokens:
        return batch.packed

    def record(
        self, rows: Rows, points: Collection[Point], ids: Int[Tensor, "read n"] | None
    ) -> tuple[Activations, Float[Tensor, "row n"]]:
        if ids is not None:
            return super().record(rows, points, ids)
        point, unit = self.site
        cache, _ = super().record(rows, {*points, point}, torch.zeros_like(rows.tokens[:, :1]))
        cache.restart[_RECORDED] = cache.values[point][:, unit].clone()
        if point not in self._kept(points):
            del cache.values[point]
        return cache, self._mean(cache.restart[_RECORDED][cache.index], self._weights(rows))

    def _resume(
        self, batch: CachedBatch, gates: Gates, after: Visitor | None = None, watched: Collection[Point] = ()
    ) -> Float[Tensor, "variant row width"]:
        (point, unit), packed, seen = self.site, batch.packed, list[Tensor]()

        def watch(at: Point, live: Tensor, tokens: PackedTokens) -> Tensor:
            live = after(at, live, tokens) if after else live
            if at == point:
                seen.append(widen(live.unflatten(-1, self.shape.axes(point))[:, :, unit]).clone())
                if after is None:
                    raise Reached
            return live

        # A variant that changes only later layers must still be there to be read.
        starts = [min(start, Point(point.layer, Kind.RESIDUAL)) for start in gates.starts]
        with suppress(*[Reached] * (after is None)):
            super()._resume(batch, replace(gates, starts=starts), watch, {*watched, point})

        (live,), weights = seen, self._weights(batch.rows)
        shares = upload(weights, self.device, live.dtype)[packed.row, packed.pos, None]
        found = live.new_zeros(len(live), len(batch.rows), live.shape[-1]).index_add(1, packed.row, live * shares)
        if (earlier := weights * (batch.rows.positions < batch.start[:, None])).any():
            recorded = batch.base.restart[_RECORDED][batch.base.index]
            found = found + self._mean(recorded[..., : live.shape[-1]], earlier)
        return _differentiable(found)

    def read(self, final: Float[Tensor, "variant row width"], readout: Readout, batch: CachedBatch) -> Tensor:
        return readout.score(final)
