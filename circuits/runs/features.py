"""What a run over features needs beyond other runs: a check of each dictionary, and the means of its features."""

import math
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits import processes
from circuits.runs.sizing import cut, in_order
from circuits.tasks.encoding import Pair, rows_of
from interventions.core import sources
from interventions.core.gates import Activations
from interventions.core.rows import Rows
from interventions.model import has_user_hooks, name_of
from interventions.spaces import Features
from interventions.spaces.features.attached import ALLOW, Attached, Fit, fit_sums, what_to_check
from interventions.spaces.features.dictionary import Active
from interventions.spaces.features.space import Part

if TYPE_CHECKING:
    from circuits.runs.pairs import PairRun

_CHECKED = 8  # prompts on which each dictionary is tried before a run
_POOR = 0.5  # a share of the variance


class ReconstructionWarning(UserWarning):
    """A dictionary explains under half of its site's variance. The scores are right, but its error carries the rest."""


def prepare_features(run: "PairRun", space: Features) -> None:
    """Refuse dictionaries that do not suit the model, and tell each what the run's source is."""
    pairs = in_order(run.pairs)
    _check(run, space.parts, pairs[:: -(-len(pairs) // _CHECKED)])
    for part in space.parts:
        part.source = run.source.name
    if run.source.is_mean:
        _take_means(run, space.parts)
    if space.labels:
        run.settings["labels"] = dict(space.labels)


@torch.no_grad()
def summed(
    run: "PairRun", pairs: Sequence[Pair], parts: Collection[Attached], terms: Callable[[Rows, Activations], Tensor]
) -> Tensor:
    """The sum of `terms` over the unpatched runs of the clean prompts."""
    engine, points = run.engine, {point for part in parts for point in part.points}
    token_bytes = engine.token_bytes(points) + 8 * max(len(part.dictionary) for part in parts)

    def work(some: Sequence[Pair]) -> list[Tensor]:
        rows = rows_of([pair.clean for pair in some], engine.device)
        cache, _ = engine.record(rows, points, torch.zeros_like(rows.tokens[:, :1]))
        return [terms(rows, cache).cpu().double()]

    batches = cut(run, lambda pair: len(pair.clean.tokens) * token_bytes, processes.share(pairs))
    return processes.total(engine.budget.each(batches, work))


def fits(run: "PairRun", parts: Sequence[Attached], pairs: Sequence[Pair]) -> list[Fit]:
    """How well each dictionary does on the clean prompts.

    A prompt's first token is left out. Its activations are often so large that they would be most of the variance.
    """

    def terms(rows: Rows, cache: Activations) -> Tensor:
        tokens = rows.between(np.minimum(1, rows.lengths - 1), rows.lengths)
        sums = []
        for part in parts:
            site, before = (cache.at(point, tokens).flatten(1) for point in (part.point, part.input))
            sums.append(fit_sums(part.dictionary, site, part.read(before)))
        return torch.cat(sums)

    sizes = [4 + part.dictionary.weights.decoder.shape[1] for part in parts]
    found = [Fit.of(sums) for sums in summed(run, pairs, parts, terms).split(sizes)]
    for part, each in zip(parts, found, strict=True):
        part.findings.fits |= each.variance_explained > 0
    return found


def _tried(run: "PairRun", parts: Sequence[Attached], pairs: Sequence[Pair]) -> list[Fit]:
    """The `fits`, which are computed once for a model and its prompts."""
    if has_user_hooks(run.model):
        return fits(run, parts, pairs)
    prompts = hash(tuple(pair.clean.tokens for pair in pairs))
    if new := [part for part in parts if prompts not in part.findings.tried]:
        for part, found in zip(new, fits(run, new, pairs), strict=True):
            part.findings.tried[prompts] = found
    return [part.findings.tried[prompts] for part in parts]


def _check(run: "PairRun", parts: Sequence[Attached], pairs: Sequence[Pair]) -> None:
    """Refuse a dictionary that is worse than the mean, and note in the run's settings how each one was read."""
    poor, shares = [], dict(run.settings.get("variance_explained", {}))
    for part, (explained, active) in zip(parts, _tried(run, parts, pairs), strict=True):
        dictionary = part.dictionary
        shares[dictionary.site] = None if math.isnan(explained) else round(explained, 3)
        figures = f"{explained:.0%} at {dictionary.site} ({active:,.0f} active features a token)"
        if explained < 0 and not dictionary.allow_poor_fit:
            raise ValueError(
                f"A dictionary reconstructs {name_of(run.model)} worse than the mean does on these prompts: the "
                f"variance explained is {figures}. {what_to_check(dictionary)} {ALLOW}"
            )
        if explained < _POOR and not dictionary.allow_poor_fit:
            poor.append(figures)
    run.settings["variance_explained"] = shares
    if centred := {part.dictionary.site for part in parts if part.found_centred}:
        run.settings["centred"] = sorted({*centred, *run.settings.get("centred", ())})
    if poor:
        warnings.warn(
            f"Some dictionaries leave most of their site in {name_of(run.model)} to their errors, so their features "
            f"tell only a part of the story. On these prompts, the variance explained is {', '.join(poor)}.",
            ReconstructionWarning,
            stacklevel=2,
        )


def _take_means(run: "PairRun", parts: Sequence[Part]) -> None:
    """The means of the features, which are not the features of the mean."""
    width = run.source.width

    def terms(rows: Rows, cache: Activations) -> Float[Tensor, "mean 1+feature"]:
        tokens, found = rows.packed(), []
        positions = sources.mean_index(rows, width)[tokens.row, tokens.pos]
        for part in parts:
            active = part.dictionary.active(part.read(cache.at(part.input, tokens).flatten(1)))
            sums = sources.summed_by_position(active.values, positions, width)
            found.append(sums.new_zeros(width + 1, len(part.dictionary)).index_copy_(1, active.features, sums[:, 1:]))
        return torch.cat([sums[:, :1], *found], 1)

    means = sources.averaged(summed(run, in_order(run.source.reference), parts, terms))
    means = means.to(torch.promote_types(run.engine.dtype, torch.float32)).to(run.engine.device)
    for part, own in zip(parts, means.split([len(part.dictionary) for part in parts], 1), strict=True):
        part.means = Active.of(own)
