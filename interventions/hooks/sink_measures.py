"""Attention sinks in one layer's attention (Bai et al. 2024, arXiv 2410.05648).

With a[k, i] the attention of query k to key i, over the m real queries that can see key i:

    outer degree   d[i] = sum_k a[k, i] / m
    deviation      D[i] = sqrt(sum_k (a[k, i] - d[i])^2) / (m d[i])

The sinks are the keys of largest degree. Attention shrinks the spread of the tokens by a factor of at most the square
root of the largest eigenvalue of A'CA, where C centres the queries. Its diagonal bounds that from below.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interventions.tensors.layers import widen

Pattern = Float[Tensor, "batch head query key"]
Real = Bool[Tensor, "batch pos"]


def attended(pattern: Pattern) -> Real:
    """The tokens that attend to themselves at all, which padding that is masked out does not."""
    return (pattern.diagonal(dim1=-2, dim2=-1) > 0).any(1)


@dataclass(frozen=True)
class Columns:
    """The attention that each key receives. Padding takes no part, as a query or as a key."""

    pattern: Pattern
    real: Real
    causal: bool

    @cached_property
    def _weights(self) -> Float[Tensor, "batch 1 1 query"]:
        return self.real.to(self.pattern)[:, None, None]

    @cached_property
    def _sums(self) -> Float[Tensor, "batch head key"]:
        return (self._weights @ self.pattern)[:, :, 0]

    @cached_property
    def _queries(self) -> Float[Tensor, "batch 1 key"]:
        """How many queries can see each key."""
        weights = self._weights[:, 0]
        return weights.flip(-1).cumsum(-1).flip(-1) if self.causal else weights.sum(-1, keepdim=True).expand_as(weights)

    @cached_property
    def degrees(self) -> Float[Tensor, "batch head key"]:
        """Padding has -1."""
        return (self._sums / self._queries).masked_fill(~self.real[:, None], -1)

    def sinks(self, count: int) -> Int[Tensor, "batch head sink"]:
        """The keys of largest degree. A text with fewer tokens is filled out with padding."""
        return self.degrees.topk(min(count, self.real.shape[1])).indices

    def deviations(self, keys: Int[Tensor, "batch head sink"]) -> Float[Tensor, "batch head sink"]:
        columns = self.pattern.take_along_dim(keys[:, :, None], -1)
        seeing = self.real[:, None, :, None]
        if self.causal:
            seeing = seeing & (torch.arange(columns.shape[2], device=keys.device)[:, None] >= keys[:, :, None])
        spread = ((columns - self.degrees.gather(-1, keys)[:, :, None]) * seeing).norm(dim=2)
        return spread / (self._sums.gather(-1, keys) + 1e-9)

    def bounds(self) -> Float[Tensor, "batch head"]:
        """The largest diagonal entry of A'CA."""
        squares = (self._weights @ self.pattern.square())[:, :, 0]
        return (squares - self._sums.square() / self._weights.sum(-1)).amax(-1).clamp(min=0)

    def eigenvalues(self) -> Float[Tensor, "batch head"]:
        """The largest eigenvalue of A'CA."""
        centred = (self.pattern - (self._sums / self._weights.sum(-1))[:, :, None]) * self._weights.mT
        squared = centred.mT @ centred
        where = squared.device if squared.is_cuda else "cpu"  # only those two have the kernel
        return torch.linalg.eigvalsh(squared.to(where))[..., -1].to(squared.device)


def similarity(hidden: Float[Tensor, "batch pos d_model"], real: Real) -> Float[Tensor, " batch"]:
    """Over-smoothing: the mean cosine between a text's distinct tokens. NaN for a single token."""
    units, count = F.normalize(widen(hidden), dim=-1).masked_fill_(~real[..., None], 0), real.sum(1)
    return ((units.sum(1).square().sum(-1) - count) / (count * (count - 1))).masked_fill(count < 2, torch.nan)


def drained(pattern: Pattern, share: Float[Tensor, "batch head key"]) -> Pattern:
    """The pattern with this share taken from each key, renormalised. A query that has nothing else is left alone."""
    rest = widen(pattern) * (1 - share[:, :, None])
    total = rest.sum(-1, keepdim=True)
    return torch.where(total > 0, rest / total.clamp_min(torch.finfo(total.dtype).tiny), pattern).to(pattern)
