"""Running means, kept as the count, the sum and the sum of squares, so that the sums of batches simply add up."""

import torch
from jaxtyping import Float
from torch import Tensor


def moments(values: Float[Tensor, "sample ..."]) -> Float[Tensor, "3 ..."]:
    """The count, sum and sum of squares over the first axis, in float64 on the CPU. A NaN is a missing value."""
    values = values.cpu().double()
    return torch.stack([(~values.isnan()).sum(0), values.nansum(0), values.square().nansum(0)])


class RunningMean:
    """A table of means. `sums` has the `moments` of every cell, and a cell that has had no value has the mean NaN."""

    def __init__(self, *shape: int) -> None:
        self.sums: Float[Tensor, "3 ..."] = torch.zeros(3, *shape, dtype=torch.float64, device="cpu")

    @property
    def means(self) -> Float[Tensor, "..."]:
        count, total, _ = self.sums
        return total / count
