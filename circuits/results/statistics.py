"""Means over pairs, and their 95% intervals."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from scipy.special import stdtrit
from torch import Tensor

LEVEL = 0.95
RESAMPLES = 2000
# Per-pair values are kept for at most this many names, and this many values in all (64 MiB).
_KEPT_NAMES, _KEPT_VALUES = 4096, 2**23


class Tally:
    """The count, sum and sum of squares of each name's values, and the values too while they are few."""

    def __init__(self, names: int, pairs: int, whole: bool = False) -> None:
        self.sums = torch.zeros(3, names, dtype=torch.float64, device="cpu")
        small = names <= _KEPT_NAMES and names * pairs <= _KEPT_VALUES
        self.per_pair = self.sums.new_full((pairs, names), torch.nan) if small or whole else None

    @staticmethod
    def of(values: Float[Tensor, "name pair"], whole: bool = False) -> "Tally":
        """NaN means that the pair has no value for that name. `whole` keeps the values however many they are."""
        tally, values = Tally(len(values), values.shape[1], whole), values.cpu().double()
        tally.sums += torch.stack([(~values.isnan()).sum(1), values.nansum(1), values.square().nansum(1)])
        if tally.per_pair is not None:
            tally.per_pair.copy_(values.T)
        return tally

    def add(self, names: Sequence[int], pairs: Sequence[int], part: "Tally") -> None:
        """Count in the tally of some names on some pairs."""
        self.sums.numpy()[:, names] += part.sums.numpy()
        if self.per_pair is not None:
            self.per_pair.numpy()[np.ix_(pairs, names)] = part.values.T.numpy()

    @property
    def values(self) -> Float[Tensor, "name pair"]:
        assert self.per_pair is not None
        return self.per_pair.T

    @property
    def means(self) -> Float[Tensor, " name"]:
        return self.sums[1] / self.sums[0]

    def put(self, names: Sequence[int], other: "Tally") -> None:
        """Replace the values of some names."""
        self.sums[:, list(names)] = other.sums
        if self.per_pair is not None and other.per_pair is not None:
            self.per_pair[:, list(names)] = other.per_pair

    def only(self, names: Sequence[int]) -> "Tally":
        part = Tally(0, 0)
        part.sums = self.sums[:, list(names)]
        part.per_pair = None if self.per_pair is None else self.per_pair[:, list(names)]
        return part

    @staticmethod
    def joined(tallies: Sequence["Tally"]) -> "Tally":
        whole = Tally(0, 0)
        whole.sums = torch.cat([tally.sums for tally in tallies], 1)
        kept = [tally.per_pair for tally in tallies if tally.per_pair is not None]
        whole.per_pair = torch.cat(kept, 1) if len(kept) == len(tallies) else None
        return whole

    def fields(self) -> dict[str, Any]:
        """The tally as the fields of a result."""
        count, total, squares = self.sums
        return {"count": count, "total": total, "squares": squares, "per_pair": self.per_pair}


def resampled_means(values: Float[np.ndarray, "pair name"], seed: int) -> Float[np.ndarray, "sample name"]:
    """The means of resamples of the pairs. A single pair gives NaN."""
    rng, count = np.random.default_rng(seed), len(values)
    chances = np.full(count, 1 / count)
    means = [rng.multinomial(count, chances, size=100) @ values / count for _ in range(RESAMPLES // 100)]
    return np.concatenate(means) * (1 if count > 1 else np.nan)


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
        bounds[:, counts == count] = percentiles(resampled_means(ordered[:count, counts == count], seed))
    return torch.from_numpy(bounds)


def faithfulness(values: Float[Tensor, "pair column"], seed: int) -> Float[np.ndarray, "sample circuit"]:
    """(circuit - empty) / (full - empty) on the pairs, then on resamples. The last columns are empty and full."""
    ordered = values.numpy()[np.lexsort(values.numpy().round(4).T)]  # so that the pairs' order does not matter
    means = np.concatenate([ordered.mean(0, keepdims=True), resampled_means(ordered, seed)])
    with np.errstate(divide="ignore", invalid="ignore"):
        return (means[:, :-2] - means[:, -2:-1]) / (means[:, -1:] - means[:, -2:-1])


def student(
    count: Float[Tensor, " name"], total: Float[Tensor, " name"], squares: Float[Tensor, " name"]
) -> Float[Tensor, "2 name"]:
    """Student's t intervals of the means."""
    mean = total / count
    variance = (squares - total * mean).clamp(min=0) / (count - 1)
    half = torch.from_numpy(stdtrit(count.numpy() - 1, (1 + LEVEL) / 2)) * (variance / count).sqrt()
    return torch.stack([mean - half, mean + half])
