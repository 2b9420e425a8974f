"""What an open gate lets in, if that is not another run: zeros, the mean, or the mean at each position.

The hook functions and the methods both take their means here, and carry attention patterns between prompts.
"""

from collections.abc import Collection

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interventions.core.gates import Activations
from interventions.core.rows import Rows
from interventions.core.sites import Point, Shape, Site, patterns_among
from interventions.tensors.devices import upload
from interventions.tensors.layers import widen

ABLATIONS = ("zero", "mean", "position_mean")


def zeros(shape: Shape, rows: Rows, points: Collection[Point], dtype: torch.dtype) -> Activations:
    """A source that is zero at these points, for every token."""
    zero = torch.zeros((), device=rows.tokens.device, dtype=dtype)
    values = {point: zero.expand(1, *shape.axes(point, len(rows.positions))) for point in points}
    return Activations(values, torch.zeros_like(rows.tokens))


def mean_positions(pos: Int[Tensor, "#row pos"], last: Int[Tensor, " row"], width: int) -> Int[Tensor, "row pos"]:
    """Which of `width + 1` means each token belongs to, in prompts of up to `width` tokens.

    Positions count from the start, except that the last tokens of all prompts share the mean `width - 1`. Any tokens
    after a prompt take the mean `width`, which is that of all tokens. With a width of 0 that is the only mean.
    """
    before_last = pos < last[:, None]
    return torch.where(before_last, pos, width - 1 + pos - last[:, None]).clamp(0, width)


def mean_index(rows: Rows, width: int) -> Int[Tensor, "row pos"]:
    """`mean_positions` for the tokens of some rows."""
    device = rows.tokens.device
    return mean_positions(torch.arange(len(rows.positions), device=device)[None], upload(rows.last, device), width)


def summed_by_position(
    values: Float[Tensor, "token ..."], positions: Int[Tensor, " token"], width: int
) -> Float[Tensor, "width+1 1+number"]:
    """For each of the means of `mean_positions`: how many tokens it has, and then the sum of their values."""
    belongs = torch.arange(width + 1, device=values.device)[:, None] == positions.to(values.device)
    belongs[-1] = True
    values = widen(values).flatten(1)
    return torch.cat([belongs.sum(1, keepdim=True), belongs.to(values) @ values], 1)


def averaged(sums: Float[Tensor, "mean 1+number"]) -> Float[Tensor, "mean number"]:
    """The means from `summed_by_position`, or from the total of several batches. A mean of no tokens is 0."""
    return sums[:, 1:] / sums[:, :1].clamp(min=1)


def check_ablation(name: str | None, points: Collection[Point]) -> None:
    """Refuse the mean over all tokens for an attention pattern."""
    if name == "mean" and (patterns := patterns_among(points)):
        raise ValueError(
            f"source='mean' is not defined for attention patterns such as {Site(min(patterns))}, since queries at "
            "different positions see different keys. Use source='position_mean', or 'zero' for no attention."
        )


def rekeyed(
    pattern: Float[Tensor, "row query head old_key"], keys: Int[Tensor, "#row #query old_key"], width: int
) -> Float[Tensor, "row query head width"]:
    """A pattern with the attention to each old key moved to its entry of `keys`, and summed where several meet."""
    index = keys.to(pattern.device)[:, :, None].expand_as(pattern)
    return pattern.new_zeros(*pattern.shape[:-1], width).scatter_add(-1, index, pattern)


def within_sight(
    keys: Int[Tensor, "#row #query old_key"],
    queries: Int[Tensor, "#row query"],
    earliest: Int[Tensor, "#row query"],
    causal: bool,
) -> Int[Tensor, "row query old_key"]:
    """`keys`, with the query itself in place of any that it cannot see. An encoder's sees as far ahead as back."""
    latest = queries if causal else 2 * queries - earliest
    hidden = (keys < earliest[..., None]) | (keys > latest[..., None])
    return torch.where(hidden, queries[..., None], keys)


def keyed_by_mean(
    pattern: Float[Tensor, "row query head key"], positions: Int[Tensor, "row key"], width: int
) -> Float[Tensor, "row query head width"]:
    """A pattern that is ready to be averaged: its keys are counted by their `mean_positions`, as its queries are."""
    return rekeyed(pattern, positions.clamp(max=width - 1)[:, None], width)


def keys_of_mean(lengths: Int[Tensor, " row"], width: int) -> Int[Tensor, "row width"]:
    """The position in each row that a key of a mean pattern stands for.

    The mean's last key is the row's last token, and so are any keys that the row is too short to have.
    """
    keys, last = torch.arange(width, device=lengths.device), lengths[:, None] - 1
    return torch.where((keys < last) & (keys < width - 1), keys, last)
