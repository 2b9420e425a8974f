"""The one intervention: a site carries `live + gate * (source - live)`."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interventions.core.rows import PackedTokens, Rows
from interventions.core.sites import Point, Shape, Site, patterns_among
from interventions.tensors.devices import upload
from interventions.tensors.layers import widen

# Gets some variants' activations, the number of the first variant, and their tokens. It returns their new values.
Rewrite = Callable[[Float[Tensor, "variant token width"], int, PackedTokens], Float[Tensor, "variant token width"]]


def mix(
    live: Float[Tensor, "... unit width"], source: Float[Tensor, "... unit width"], gate: Float[Tensor, "... unit"]
) -> Float[Tensor, "... unit width"]:
    """`live + gate * (source - live)`, which is exactly `live` at 0 and exactly `source` at 1."""
    return torch.lerp(live, source.to(live), gate.to(live)[..., None])


def mix_within(
    live: Float[Tensor, "... unit width"],
    source: Float[Tensor, "... unit width"],
    bases: Mapping[int, Float[Tensor, "width k"]],
) -> Float[Tensor, "... unit width"]:
    """`live + (source - live) R R^T` for each unit that has an orthonormal basis R. Other units stay as they are."""
    change = widen(source) - widen(live)
    parts = list(torch.zeros_like(change).unbind(-2))
    for unit, given in bases.items():
        basis = given.to(change)
        parts[unit] = change[..., unit, :] @ basis @ basis.T
    return (live + torch.stack(parts, -2)).to(live.dtype)


@dataclass(frozen=True)
class Activations:
    """Activations for each position of some rows: `values[point][index[row, pos]]`.

    The indirection lets rows share a prefix, take another prompt's aligned tokens, or all take one mean. In `restart`
    the fused engine keeps what it needs to go on from the middle of this run, such as keys and values.

    A pattern's keys are positions too, so one that is taken from another prompt differs from row to row. `by_row` has
    such patterns, with this batch's positions as their keys.
    """

    values: dict[Point, Float[Tensor, "entry unit width"]]
    index: Int[Tensor, "row pos"]
    restart: dict[Hashable, Float[Tensor, "entry ..."]] = field(default_factory=dict)
    by_row: dict[Point, Float[Tensor, "row pos head key"]] = field(default_factory=dict)
    _entries: WeakKeyDictionary[PackedTokens, Tensor] = field(default_factory=WeakKeyDictionary, init=False, repr=False)

    def at(self, point: Point, packed: PackedTokens) -> Float[Tensor, "token unit width"]:
        if point in self.by_row:
            return self.by_row[point][packed.row, packed.pos]
        if packed not in self._entries:
            self._entries[packed] = self.index[packed.row, packed.pos]
        return self.values[point].index_select(0, self._entries[packed])

    def padded(self, point: Point) -> Float[Tensor, "row pos unit width"]:
        if point in self.by_row:
            return self.by_row[point]
        values = self.values[point]
        return values[self.index.to(values.device)]

    def reindexed(self, index: Int[Tensor, "row pos"]) -> "Activations":
        return replace(self, index=index)

    def with_patterns(self, change: Callable[[Point, Float[Tensor, "row pos head key"]], Tensor]) -> "Activations":
        """The same activations, with each pattern laid out by row and then changed."""
        by_row = {point: change(point, self.padded(point)) for point in patterns_among(self.values)}
        others = {point: values for point, values in self.values.items() if point not in by_row}
        return replace(self, values=others, by_row=by_row) if by_row else self

    @property
    def has_patterns(self) -> bool:
        return bool(self.by_row or patterns_among(self.values))


@dataclass(frozen=True)
class Readout:
    """What is wanted of a run: `score` of the logits of `ids`, or of all logits, at each token that is read.

    If `score` gives a value for each pair, `owner` may say which pair each row belongs to, and `unpatched` what those
    values are when nothing is changed. A sweep can then skip the pairs in which a patch would change nothing.
    """

    ids: Int[Tensor, "read n"] | None
    score: Callable[[Float[Tensor, "variant read n"]], Float[Tensor, "variant ..."]]
    owner: Int[np.ndarray, " row"] | None = None
    unpatched: Float[Tensor, " pair"] | None = None


@dataclass(frozen=True)
class Tape:
    """An unpatched run that was made with gradients on: its logits, and its activations at some points."""

    logits: Float[Tensor, "1 read n"]
    taps: dict[Point, Tensor]


@dataclass(frozen=True)
class CachedBatch:
    """A batch ready for interventions: its unpatched run, and the source that open gates let in.

    Gates act only at the positions in `where`. Before `differs`, a row's source equals its own run. A batch with a
    `tape` serves only for the gradient of its unpatched run, at all positions. With a `span`, exactly that many
    entries of each row are recomputed, padding or not, so that shapes do not depend on the prompts.
    """

    rows: Rows
    base: Activations
    source: Activations
    differs: Int[np.ndarray, " row"]
    where: Bool[np.ndarray, "row pos"]
    tape: Tape | None = None
    span: int | None = None

    @property
    def slots(self) -> Sequence[Mapping[str, range]]:
        """The named stretches of each row."""
        return [{}] * len(self.rows)

    def only(self, where: Bool[np.ndarray, "row pos"]) -> Self:
        return self if np.array_equal(where, self.where) else replace(self, where=where)

    def effective(self) -> Bool[np.ndarray, "row pos"]:
        """The positions at which a gate can change anything."""
        return self.where & self.rows.filled & (self.rows.positions >= self.differs[:, None])

    @cached_property
    def start(self) -> Int[np.ndarray, " row"]:
        """The first token of each row that must be recomputed: the first that can change, or the first that is read."""
        rows = self.rows
        if self.span is not None:
            return np.maximum(rows.lengths - self.span, 0)
        first = np.where(self.effective(), rows.positions, rows.last[:, None]).min(1)
        return np.minimum(first, rows.last) * rows.causal

    @cached_property
    def packed(self) -> PackedTokens:
        if self.span is None:
            return self.rows.between(self.start, self.rows.lengths)
        packed = self.rows.between(self.start, self.start + self.span)
        return replace(packed, before=len(self.rows.positions) - self.span, aligned=False)

    @cached_property
    def gated(self) -> Bool[Tensor, "row pos"]:
        """`where`, on the device."""
        return upload(self.where, self.rows.tokens.device)

    @cached_property
    def all_gated(self) -> bool:
        """Whether gates act at every packed token."""
        return bool(self.where[self.rows.filled & (self.rows.positions >= self.start[:, None])].all())


class GateLayout:
    """All units at the points of some sites, side by side on one axis. `columns` says where each site is on it."""

    def __init__(self, sites: Sequence[Site], shape: Shape) -> None:
        self._sizes = {point: shape.axes(point)[0] for point in sorted({site.point for site in sites})}
        *firsts, self.width = accumulate(self._sizes.values(), initial=0)
        first = dict(zip(self._sizes, firsts, strict=True))
        self.columns = [first[point] + unit for point, unit in sites]

    def by_point(self, gates: Float[Tensor, "variant row width"]) -> dict[Point, Float[Tensor, "variant row unit"]]:
        return dict(zip(self._sizes, gates.split(list(self._sizes.values()), 2), strict=True))


@dataclass(frozen=True)
class Gates:
    """Gates for several variants of one run. Their `row` axis may be 1.

    `starts[variant]` is the first point that the variant changes, in ascending order. At a point in
    `sources`, those values replace the batch's source, and the gates act on all the batch's packed tokens.
    At a point in `opened`, only those variants have a gate that is not 0.

    `rewrites` gate the parts of a point that are no slices of it, such as features and subspaces. They act after the
    point's own gates. All variants of a run that has any must have the same start.
    """

    values: dict[Point, Float[Tensor, "variant row unit"]]
    starts: Sequence[Point]
    sources: dict[Point, Float[Tensor, "#variant token #unit width"]] = field(default_factory=dict)
    opened: dict[Point, slice] = field(default_factory=dict)
    rewrites: dict[Point, Rewrite] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.starts)

    def then(self, rewrites: Mapping[Point, Rewrite]) -> "Gates":
        """The same gates, with these rewrites after their own."""

        def both(first: Rewrite, second: Rewrite) -> Rewrite:
            return lambda live, *where: second(first(live, *where), *where)

        own = self.rewrites
        return replace(self, rewrites=own | {p: both(own[p], new) if p in own else new for p, new in rewrites.items()})

    @classmethod
    def at(cls, points: Collection[Point], value: float, device: torch.device) -> "Gates":
        """One variant, with every gate of these points at `value`."""
        return cls(
            {
                point: torch.full(
                    (1, 1, 1), value, dtype=torch.float64 if device.type == "cpu" else None, device=device
                )
                for point in points
            },
            [min(points)],
        )

    @classmethod
    def opening(cls, groups: Sequence[Sequence[Site]], shape: Shape, device: torch.device) -> "Gates":
        """One variant for each group, with the gates of its sites at 1."""
        layout = GateLayout([site for group in groups for site in group], shape)
        variants = [variant for variant, group in enumerate(groups) for _ in group]
        gates = torch.zeros(len(groups), layout.width, device=device)
        gates.index_put_(tuple(upload([variants, layout.columns], device)), gates.new_ones(()))
        opened: dict[Point, slice] = {}
        for variant, group in enumerate(groups):
            for point, _ in group:
                opened[point] = slice(opened[point].start if point in opened else variant, variant + 1)
        return cls(layout.by_point(gates[:, None]), [min(group).point for group in groups], opened=opened)
