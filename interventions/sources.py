"""What an open gate lets in, if that is not another run: zeros, the mean, or the mean at each position.

The hook functions and the methods both take their means here.
"""

from collections.abc import Collection

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interventions.devices import upload
from interventions.gates import Activations
from interventions.layers import widen
from interventions.rows import Rows
from interventions.sites import Point, Shape

ABLATIONS = ("zero", "mean", "position_mean")


def zeros(shape: Shape, rows: Rows, points: Collection[Point], dtype: torch.dtype) -> Activations:
    """A source that is zero at these points, for every token."""
    zero = torch.zeros((), device=rows.tokens.device, dtype=dtype)
    return Activations({point: zero.expand(1, *shape.axes(point)) for point in points}, torch.zeros_like(rows.tokens))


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
