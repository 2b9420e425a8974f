"""The features of some dictionaries as a space (Marks et al. 2024, arXiv 2403.19647).

A site x is the sum of what its features write, `a . decoder`, and of an error, which is all the rest. Each of those
parts has a gate of its own. With primes for the source, the site then carries

    x + gate_error * (x' - x) + ((gates - gate_error) * (a' - a)) . decoder

So closed gates leave the model exactly as it is, and open ones are the same as patching the whole site. The features
`a` are encoded from the live run, so they respond to what earlier gates have changed. Under `source="zero"`, a' is
zero, and x' is the decoder's bias: ablating only the error leaves the dictionary's reconstruction.
"""

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, groupby, pairwise
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interventions.core.gates import CachedBatch, Gates, Readout, Rewrite
from interventions.core.rows import PackedTokens, Rows
from interventions.core.sites import ERROR, Point, listed, select
from interventions.engines import kernels
from interventions.engines.base import Engine, ForwardPass
from interventions.model import Model, shape_of
from interventions.spaces.base import Group, Space
from interventions.spaces.features.attached import Attached
from interventions.spaces.features.dictionary import Active
from interventions.spaces.features.selecting import Chosen, choose, is_feature
from interventions.spaces.nodes import Nodes, by_variant_and_row
from interventions.tensors.devices import upload
from interventions.tensors.layers import widen
from interventions.tensors.memory import batched

_USUALLY_ACTIVE = 8192  # on at least one token of a batch. It serves only to estimate memory.

Values = Float[Tensor, "token d_out"]  # of a dictionary's site
# Gets one variant's site and its dictionary's input, the variant's number, and the tokens. It returns the new site.
Change = Callable[[Values, Float[Tensor, "token d_in"], int, PackedTokens], Values]


class Part(Attached):
    """One dictionary of a space. Its `units` are the space's `members`.

    Attributes:
        source: The name of the run's source. `circuits.runs.features` sets it.
        means: Under a mean ablation, the mean features, with a row for each mean that the batches' sources have.
    """

    source: str
    means: Active

    def __init__(self, model: Model, chosen: Chosen, members: slice) -> None:
        super().__init__(model, chosen.dictionary, has_prompts=True)
        self.units, self.members = chosen.units, members
        self._sources: WeakKeyDictionary[Rows, tuple[Tensor, bytes, Active]] = WeakKeyDictionary()

    def source_features(self, batch: CachedBatch) -> Active:
        """The source's features at the batch's packed tokens."""
        packed = batch.packed
        if self.source == "corrupt":
            return self.dictionary.active(self.read(batch.source.at(self.input, packed).flatten(1)))
        if self.source == "zero":
            return Active(packed.row[:0], widen(batch.source.at(self.point, packed)).flatten(1)[:, :0])
        return self.means.at(batch.source.index[packed.row, packed.pos])

    def source_site(self, batch: CachedBatch, tokens: PackedTokens, read: Float[Tensor, "token d_in"]) -> Values:
        if self.source == "zero":
            return self.dictionary.rest(read)
        return widen(batch.source.at(self.point, tokens)).flatten(1)

    def shifts(self, batch: CachedBatch) -> tuple[Active, Values]:
        """The source less the unpatched run at the packed tokens: of the features, and of the whole site."""
        site, read = (batch.base.at(point, batch.packed).flatten(1) for point in (self.point, self.input))
        read = self.read(read)
        features = self.source_features(batch) - self.dictionary.active(read)
        return features, self.source_site(batch, batch.packed, read) - widen(site)

    def rewrites(self, change: Change) -> dict[Point, Rewrite]:
        """What makes an engine apply `change` to every variant."""
        inputs: list[Tensor] = []

        def note(live: Tensor, first: int, tokens: PackedTokens) -> Tensor:
            inputs[:] = [live]
            return live

        def rewrite(live: Tensor, first: int, tokens: PackedTokens) -> Tensor:
            variants = enumerate(zip(live, inputs.pop() if inputs else live, strict=True), first)
            return torch.stack([change(widen(x), self.read(read), n, tokens) for n, (x, read) in variants]).to(live)

        return {self.input: note, self.point: rewrite}

    def gated(self, batch: CachedBatch, gates: Float[Tensor, "variant row unit"]) -> dict[Point, Rewrite]:
        """The rewrites that apply the gates of this dictionary's members."""
        every = gates.new_zeros(*gates.shape[:2], len(self.dictionary) + 1)
        every[..., upload(self.units % every.shape[-1], gates.device)] = gates
        error = every[..., ERROR:]
        return self.rewrites(partial(self._mixed, batch, error, every[..., :ERROR] - error))

    def _mixed(
        self,
        batch: CachedBatch,
        error: Float[Tensor, "variant row 1"],
        beyond: Float[Tensor, "variant row feature"],
        site: Values,
        read: Float[Tensor, "token d_in"],
        variant: int,
        tokens: PackedTokens,
    ) -> Values:
        """The formula of this module. `beyond` is each feature's gate less the error's."""

        def by_token(gates: Float[Tensor, "row n"]) -> Float[Tensor, "#token n"]:
            return gates if len(gates) == 1 else gates[tokens.row]

        # Fixed gates show which features make a difference. The others need not be encoded.
        needed = None if beyond.requires_grad else upload(beyond[variant].any(0).nonzero()[:, 0], site.device)
        change = by_token(upload(error[variant], site.device, site.dtype)) * (
            self.source_site(batch, tokens, read) - site
        )
        if needed is None or len(needed):
            source = self._kept_source(batch).at(batch.packed.locate(tokens))
            if needed is not None and 2 * len(needed) < len(self.dictionary):
                shifts = source.among(needed) - self.dictionary.active(read, needed)
            else:
                shifts = source - self.dictionary.active(read)
            gates = by_token(upload(beyond[variant], site.device, site.dtype)[:, shifts.features])
            change = change + self.dictionary.written(shifts.times(gates))
        return site + (change if batch.all_gated else change * batch.gated[tokens.row, tokens.pos, None])

    def _kept_source(self, batch: CachedBatch) -> Active:
        """`source_features`, which is kept for as long as the batch is."""
        kept, alignment, start = self._sources.get(batch.rows), batch.source.index, batch.start.tobytes()
        if kept is None or kept[0] is not alignment or kept[1] != start:
            kept = self._sources[batch.rows] = alignment, start, self.source_features(batch)
        return kept[2]


class Features(Space):
    """Any ordinary sites come first, and then the members of each dictionary."""

    member_bytes = 128

    def __init__(self, model: Model, names: Sequence[object]) -> None:
        super().__init__(shape_of(model))
        others, chosen = [name for name in names if not is_feature(name)], choose(names)
        self.nodes = Nodes(self.shape, select(others, self.shape), ())
        self._ends = list(accumulate((len(each.units) for each in chosen), initial=len(self.nodes)))
        self.parts = [Part(model, each, slice(*ends)) for each, ends in zip(chosen, pairwise(self._ends), strict=True)]
        self.names = (*self.nodes.names, *(name for each in chosen for name in each.names))
        self.over = (*self.nodes.names, *(name for each in chosen for name in each.over))
        self.points = sorted({*self.nodes.points, *(point for part in self.parts for point in part.points)})
        self._latest: tuple[tuple[object, ...], PackedTokens, Active, Values] | None = None  # see `_acting_shifts`
        self.hashes = self.over  # it names each dictionary by a hash of its weights
        self.token_bytes = sum(12 * min(len(part.dictionary), _USUALLY_ACTIVE) for part in self.parts)
        labels = {name: label for part in self.parts for name, label in part.dictionary.labels.items()}
        self.labels = {name: label for name, label in labels.items() if name in self.lookup}

    @property
    def written(self) -> list[Point]:
        return sorted({*self.nodes.points, *(part.point for part in self.parts)})

    def _spelled(self, names: object) -> list[str]:
        items = listed(getattr(names, "names", names))
        if all(type(name) is str and name in self.lookup for name in items):
            return list(dict.fromkeys(map(str, items)))
        chosen = choose(items, [part.dictionary for part in self.parts])
        sites = select([name for name in items if not is_feature(name)], self.shape)
        return [*map(str, sites), *(name for each in chosen for name in each.names)]

    def part_of(self, member: int) -> Part | None:
        """The dictionary that a member is of, or None for an ordinary site."""
        return next((part for part in self.parts if part.members.start <= member < part.members.stop), None)

    def start(self, group: Group) -> Point:
        parts = zip(group, map(self.part_of, group), strict=True)
        return min(self.nodes.sites[member].point if part is None else part.input for member, part in parts)

    def run(
        self, engine: Engine, batch: CachedBatch, readout: Readout, gates: Tensor, support: np.ndarray | None = None
    ) -> Float[Tensor, "variant ..."]:
        gates = by_variant_and_row(gates)
        values = self.nodes.at_points(gates[..., : len(self.nodes)], engine.device)
        rewrites: dict[Point, Rewrite] = {}
        for part in self.parts:
            if gates.requires_grad or gates[..., part.members].any():
                rewrites |= part.gated(batch, gates[..., part.members])
        start = min([*values, *rewrites], default=self.points[-1])
        return engine.run(batch, Gates(values, [start] * len(gates), rewrites=rewrites), readout)

    def sweep(
        self, engine: Engine, batch: CachedBatch, readout: Readout, groups: Sequence[Group]
    ) -> Iterator[tuple[list[int], Tensor]]:
        parts = [self.part_of(group[0]) if len(group) == 1 else None for group in groups]
        for part, found in groupby(range(len(groups)), key=parts.__getitem__):
            indices = list(found)
            if part is None or readout.owner is None:
                for some, values in super().sweep(engine, batch, readout, [groups[index] for index in indices]):
                    yield [indices[index] for index in some], values
            else:
                members = np.array([groups[index][0] for index in indices])
                yield indices, self._one_by_one(engine, batch, readout, part, part.units[members - part.members.start])

    def _one_by_one(
        self, engine: Engine, batch: CachedBatch, readout: Readout, part: Part, units: Int[np.ndarray, " unit"]
    ) -> Float[Tensor, "unit pair"]:
        """Patch each of a dictionary's units alone, but only in the pairs where that changes it.

        Each pair has a list of its own features, and one run patches the next feature of every pair. So the cost
        follows the features that are active in a pair, and all others score exactly 0.
        """
        tokens, unpatched = batch.packed, readout.unpatched
        assert unpatched is not None
        features, error = self._acting_shifts(batch, part)
        chosen, is_error = upload(np.maximum(units, 0), engine.device), upload(units == ERROR, engine.device)
        shifts = torch.where(is_error, error.abs().sum(1, keepdim=True), features.columns(chosen))
        owner = upload(readout.owner, engine.device)[tokens.row]
        changes = shifts.new_zeros(len(unpatched), len(units)).index_add_(0, owner, shifts.abs()) > 0
        # Row n has each pair's nth unit. A pair that has run out of its own gets one that changes nothing.
        table = (~changes).argsort(dim=1, stable=True).T[: int(changes.sum(1).max())]

        base, decoder = batch.base.at(part.point, tokens), part.dictionary.like(error).decoder
        values = unpatched.repeat(len(units), 1)
        for some in batched(range(len(table)), engine.variants_at_once(batch)):
            by_pair = table[some[0] : some[-1] + 1]
            unit: Int[Tensor, "variant token"] = by_pair[:, owner]
            moved = shifts.T.gather(0, unit)[..., None] * decoder[chosen[unit]]
            moved = torch.where(is_error[unit, None], error, moved)
            opened = {part.point: base.new_ones(len(some), 1, 1)}
            gates = Gates(opened, [part.point] * len(some), {part.point: base + moved.unflatten(-1, base.shape[1:])})
            values.scatter_(0, by_pair, engine.run(batch, gates, readout).to(values))
        return torch.where(changes.T, values, unpatched)

    def _acting_shifts(self, batch: CachedBatch, part: Part) -> tuple[Active, Values]:
        """The shifts of the features and of the error where gates act. They are encoded once for all positions.

        Only positions such as `who[0]` encode them again, since they align the source in another way.
        """
        key = batch.rows, batch.source.index, part
        if self._latest is None or not all(map(operator.is_, key, self._latest[0])):
            whole = batch.only(batch.rows.filled)
            features, site = part.shifts(whole)
            self._latest = key, whole.packed, features, site - part.dictionary.written(features)
        _, everywhere, features, error = self._latest
        tokens = batch.packed
        at = everywhere.locate(tokens)
        acting = upload(batch.effective(), at.device)[tokens.row, tokens.pos, None]
        return features.at(at).times(acting), error[at] * acting

    def towards_source(self, batch: CachedBatch, gates: Gates) -> Gates:
        """A site whose features and error are all zero is the decoder's bias, so that is where its path leads."""
        parts = [part for part in self.parts if part.source == "zero" and part.point in gates.values]
        if not parts:
            return gates
        (part,) = parts
        shares = gates.values[part.point][0]

        def moved(site: Values, read: Tensor, variant: int, tokens: PackedTokens) -> Values:
            share = shares.expand(len(batch.rows), 1)[tokens.row] * batch.gated[tokens.row, tokens.pos, None]
            return site + share.to(site) * (part.source_site(batch, tokens, read) - site).detach()

        return replace(gates, values={}, starts=[part.input], rewrites=part.rewrites(moved))

    def scorer(self, engine: Engine, batch: CachedBatch) -> kernels.Scorer:
        return _FeatureScorer(batch, self)


class _FeatureScorer(kernels.NodeScorer):
    """A feature scores (a' - a) (its direction . gradient). The error scores what is left of (x' - x) . gradient."""

    def __init__(self, batch: CachedBatch, space: Features) -> None:
        super().__init__(batch, space.nodes.members, len(space))
        self.parts = space.parts
        self._shifts: dict[Point, tuple[Active, Values]] = {}

    def __call__(
        self, forward: ForwardPass, gradients: kernels.Gradients, weights: Tensor, points: Collection[Point]
    ) -> Float[Tensor, "n member"]:
        scores = super().__call__(forward, gradients, weights, [point for point in points if point in self.members])
        for part in self.parts:
            if part.point in points:
                scores[:, part.members] = self._scores(part, widen(gradients[part.point]).flatten(1), weights)
        return scores

    def _scores(self, part: Part, gradient: Values, weights: Float[Tensor, "n token"]) -> Float[Tensor, "n unit"]:
        features, site = self._shifts.get(part.point) or part.shifts(self.batch)
        if self.reused:
            self._shifts[part.point] = features, site
        effects = weights @ part.dictionary.along(features, gradient).values.to(weights)
        every = weights.new_zeros(len(weights), len(part.dictionary) + 1).index_copy_(1, features.features, effects)
        every[:, ERROR] = weights @ torch.linalg.vecdot(site, gradient).to(weights) - effects.sum(1)
        units: Int[Tensor, " unit"] = upload(part.units % every.shape[1], every.device)
        return every.index_select(1, units)
