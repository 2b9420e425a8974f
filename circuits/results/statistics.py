"""Means over pairs, and their 95% intervals."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit
from torch import Tensor

from interventions.core.moments import RunningMean, moments

LEVEL = 0.95
RESAMPLES = 2000
# Per-pair values are kept for at most this many names, and this many values in all (64 MiB).
_KEPT_NAMES, _KEPT_VALUES = 4096, 2**23


class PairMeans(RunningMean):
    """A running mean over pairs for each name. It keeps each pair's values too, if they are few or `keep_pairs`."""

    def __init__(self, names: int, pairs: int, keep_pairs: bool = False) -> None:
        super().__init__(names)
        small = names <= _KEPT_NAMES and names * pairs <= _KEPT_VALUES
        self.per_pair = self.sums.new_full((pairs, names), torch.nan) if small or keep_pairs else None

    @staticmethod
    def of(values: Float[Tensor, "name pair"], keep_pairs: bool = False) -> "PairMeans":
        """A NaN means that the pair has no value for that name."""
        means = PairMeans(len(values), values.shape[1], keep_pairs)
        means.sums = moments(values.T)
        if means.per_pair is not None:
            means.per_pair.copy_(values.T.cpu())  # Apple's GPU can't convert to float64
        return means

    def add(self, names: Sequence[int], pairs: Sequence[int], part: "PairMeans") -> None:
        """Add what was measured for some names on some pairs."""
        self.sums.numpy()[:, names] += part.sums.numpy()
        if self.per_pair is not None:
            self.per_pair.numpy()[np.ix_(pairs, names)] = part.values.T.numpy()

    def put(self, names: Sequence[int], other: "PairMeans", theirs: Sequence[int] | slice = slice(None)) -> None:
        """Replace the values of some names by those that `other` has at `theirs`."""
        self.sums[:, names] = other.sums[:, theirs]
        if self.per_pair is not None and other.per_pair is not None:
            self.per_pair[:, names] = other.per_pair[:, theirs]
        else:
            self.per_pair = None

    @property
    def values(self) -> Float[Tensor, "name pair"]:
        assert self.per_pair is not None
        return self.per_pair.T

    def fields(self) -> dict[str, Any]:
        """The sums and values as the fields of a result."""
        count, total, squares = self.sums
        return {"count": count, "total": total, "squares": squares, "per_pair": self.per_pair}


def without_interval(values: Float[Tensor, " name"]) -> dict[str, Any]:
    """The fields of a result whose values are no means over pairs."""
    return {**PairMeans.of(values[:, None]).fields(), "per_pair": None}


def by_prompt(values: Float[Tensor, "pair ..."], settings: Mapping[str, Any]) -> Float[Tensor, "prompt ..."]:
    """The values that intervals treat as independent, given a result's settings.

    Those are the pairs' own, unless several prompts each have several draws of noise. A prompt's mean then counts once.
    """
    if "prompt_of_pair" not in settings:
        return values
    prompts = np.array(settings["prompt_of_pair"])
    return torch.stack([values[np.flatnonzero(prompts == prompt)].nanmean(0) for prompt in np.unique(prompts)])


def intervals(
    sums: Sequence[Float[Tensor, " name"]] | Float[Tensor, "3 name"],
    per_pair: Float[Tensor, "pair name"] | None,
    seed: int,
    settings: Mapping[str, Any],
) -> Float[Tensor, "2 name"]:
    """The bootstrap's intervals, or if only the count, total and sum of squares were kept, Student's."""
    if per_pair is not None:
        return bootstrap(by_prompt(per_pair, settings), seed)
    prompts = settings.get("prompt_of_pair", [0])
    share = len(set(prompts)) / len(prompts)  # to be safe, the draws of noise on one prompt count as one draw
    return student(*(each * share for each in sums))


def resampled_means(values: Float[np.ndarray, "pair name"], seed: int) -> Float[np.ndarray, "1+sample name"]:
    """The means over the pairs, and then those over resamples of them. With a single pair the resamples are NaN."""
    rng, count = np.random.default_rng(seed), len(values)
    chances = np.full(count, 1 / count)
    means = [rng.multinomial(count, chances, size=100) @ values / count for _ in range(RESAMPLES // 100)]
    return np.vstack([values.mean(0), np.concatenate(means) * (1 if count > 1 else np.nan)])


def percentiles(samples: Float[np.ndarray, "sample ..."], method: Any = "linear") -> Float[np.ndarray, "2 ..."]:
    with np.errstate(invalid="ignore"):
        return np.quantile(samples, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=0, method=method)


def bootstrap(values: Float[Tensor, "pair name"], seed: int) -> Float[Tensor, "2 name"]:
    """Percentile intervals of the means, resampling pairs.

    Each name's values are sorted first, so that its interval does not depend on the order of the pairs.
    """
    ordered = np.sort(values.numpy(), axis=0)  # NaN goes last
    counts = (~np.isnan(ordered)).sum(0)
    bounds = np.full((2, len(counts)), np.nan)
    for count in np.unique(counts[counts > 1]):
        bounds[:, counts == count] = percentiles(resampled_means(ordered[:count, counts == count], seed)[1:])
    return torch.from_numpy(bounds)


def share(values: Float[Tensor, " item"], seed: int) -> tuple[float, float, float]:
    """The mean of values from 0 to 1, and its interval.

    If each is 0 or 1 the interval is Wilson's, since a bootstrap of six successes would claim certainty.
    """
    mean, count = float(values.mean()), len(values)
    if not ((values == 0) | (values == 1)).all():
        low, high = bootstrap(values[:, None], seed)[:, 0].tolist()
        return mean, low, high
    spread = ndtri((1 + LEVEL) / 2) ** 2 / count
    centre, half = mean + spread / 2, math.sqrt(spread * mean * (1 - mean) + spread**2 / 4)
    return mean, min(mean, float((centre - half) / (1 + spread))), max(mean, float((centre + half) / (1 + spread)))


def faithfulness(
    values: Float[Tensor, "pair column"], seed: int, settings: Mapping[str, Any]
) -> Float[np.ndarray, "sample circuit"]:
    """(circuit - empty) / (full - empty) on the pairs, then on resamples. The last columns are empty and full."""
    counted = by_prompt(values, settings).numpy()
    ordered = counted[np.lexsort(counted.round(4).T)]  # so that the pairs' order does not matter
    means = resampled_means(ordered, seed)
    with np.errstate(divide="ignore", invalid="ignore"):
        return (means[:, :-2] - means[:, -2:-1]) / (means[:, -1:] - means[:, -2:-1])


def student(
    count: Float[Tensor, " name"], total: Float[Tensor, " name"], squares: Float[Tensor, " name"]
) -> Float[Tensor, "2 name"]:
    """Student's t intervals of the means."""
    mean = total / count
    variance = (squares - total * mean).clamp(min=0) / (count - 1)
    half = torch.from_numpy(_half_width(count.numpy(), variance.numpy()))
    return torch.stack([mean - half, mean + half])


def over_runs(values: ArrayLike, noise: float = 0.0) -> tuple[float, float, float]:
    """The mean of several runs, and the ends of Student's interval.

    `noise` is the half-width from an error that the runs share, such as the choice of test texts. One run gives no
    interval, so its ends are NaN. Nor do runs that agree exactly, which happens by chance on a few test texts.
    """
    runs = np.asarray(values, dtype=float)
    mean = float(runs.mean())
    half = math.hypot(_half_width(len(runs), runs.var(ddof=1)), noise) if len(runs) > 1 else 0
    return (mean, mean - half, mean + half) if half > 1e-9 else (mean, math.nan, math.nan)


def _half_width(count: Any, variance: Any) -> Any:
    with np.errstate(divide="ignore", invalid="ignore"):
        return stdtrit(count - 1, (1 + LEVEL) / 2) * np.sqrt(variance / count)


def resampled_groups(groups: ArrayLike, seed: int) -> Float[np.ndarray, "1+sample item"]:
    """How often each item counts: once, and then in resamples that draw whole groups."""
    _, numbers = np.unique(groups, return_inverse=True)
    count = numbers.max() + 1
    drawn = np.random.default_rng(seed).multinomial(count, [1 / count] * count, RESAMPLES)
    return np.vstack([np.ones(count), drawn])[:, numbers]
