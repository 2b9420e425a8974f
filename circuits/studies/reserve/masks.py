"""Which heads a share of damage silences."""

import math
from collections.abc import Iterable
from numbers import Real

import numpy as np

from circuits.results import Scores
from interventions import hooks
from interventions.adapter import Model, name_of, shape_of
from interventions.errors import check_choice
from interventions.sites import Sites, select

KINDS = "bidirectional", "top", "bottom", "random", "embedding"
SHARES = tuple(percent / 100 for percent in range(0, 100, 3))


def mask(
    model: Model, ranking: Scores | Sites | None, share: float, kind: str = "bidirectional", *, seed: int = 0
) -> hooks.Silence:
    """Hook functions that silence 2h of the N heads, where h is half of `share` times N, rounded down.

    `ranking` is from `rank_heads`, or lists all heads, the most important first. `"bidirectional"` takes h from each
    of its ends, `"top"` and `"bottom"` all from one, and `"random"` follows an order drawn from `seed`. So each mask
    holds those of smaller shares. `"embedding"` zeroes that share of the embedding's columns instead, from the last.
    The last two need no ranking. The result's `.heads` says which heads it silences.
    """
    check_choice("kind", kind, KINDS)
    (share,), shape = checked_shares([share]), shape_of(model)
    if kind == "embedding":
        return hooks.silence(model, columns=_count(share, shape.d_model))
    heads = select("heads", shape)
    if kind == "random":
        order = [heads[index] for index in np.random.default_rng(seed).permutation(len(heads))]
    else:
        order = select(ranking.top(len(ranking)) if isinstance(ranking, Scores) else ranking or (), shape)
        if sorted(order) != heads:
            raise ValueError(f"The ranking must have all {len(heads)} heads of {name_of(model)}. Use rank_heads.")
    half = _count(share, len(heads)) // 2
    top, bottom = {"bidirectional": (half, half), "bottom": (0, 2 * half)}.get(kind, (2 * half, 0))
    return hooks.silence(model, order[:top] + order[len(order) - bottom :])


def checked_shares(shares: Iterable[float]) -> list[float]:
    """In ascending order."""
    if not (given := list(shares)) or not all(isinstance(share, Real) and 0 <= share <= 1 for share in given):
        raise ValueError(f"A share is a number from 0 to 1, such as 0.09 for 9%. Give some, not {given!r:.80}.")
    return sorted(set(map(float, given)))


def _count(share: float, total: int) -> int:
    return math.floor(round(share * total, 6))  # 0.57 * 1200 is just under 684 in binary
