"""The activations of a dictionary on some tokens, without the features that are zero on all of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor


@dataclass(frozen=True)
class Active:
    """`values` has a column for each of `features`, which are in ascending order."""

    features: Int[Tensor, " active"]
    values: Float[Tensor, "token active"]

    @staticmethod
    def of(values: Float[Tensor, "token feature"]) -> "Active":
        (features,) = values.abs().sum(0).nonzero(as_tuple=True)
        return Active(features, values.index_select(1, features))

    @staticmethod
    def of_largest(indices: Int[Tensor, "token k"], values: Float[Tensor, "token k"]) -> "Active":
        """From each token's own list of features."""
        features, columns = indices.unique(return_inverse=True)
        return Active(features, values.new_zeros(len(values), len(features)).scatter_(1, columns, values))

    @staticmethod
    def stacked(parts: Sequence["Active"]) -> "Active":
        """The tokens of all the parts, one after another."""
        if len(parts) == 1:
            return parts[0]
        features = torch.cat([part.features for part in parts]).unique()
        return Active(features, torch.cat([part._widened(features) for part in parts]))

    def __sub__(self, other: "Active") -> "Active":
        features = torch.cat([self.features, other.features]).unique()
        places = torch.searchsorted(features, other.features)
        return Active(features, self._widened(features).index_add_(1, places, other.values, alpha=-1))

    def _widened(self, features: Int[Tensor, " more"]) -> Float[Tensor, "token more"]:
        zeros = self.values.new_zeros(len(self.values), len(features))
        return zeros.index_copy_(1, torch.searchsorted(features, self.features), self.values)

    def at(self, tokens: Int[Tensor, " some"]) -> "Active":
        return Active(self.features, self.values.index_select(0, tokens))

    def among(self, features: Int[Tensor, " some"]) -> "Active":
        """Those of the active features that are among these."""
        (kept,) = torch.isin(self.features, features).nonzero(as_tuple=True)
        return Active(self.features[kept], self.values.index_select(1, kept))

    def columns(self, features: Int[Tensor, " some"]) -> Float[Tensor, "token some"]:
        """The values of these features in this order, with zeros for those that are not active."""
        known = torch.cat([self.features, features]).unique()
        return self._widened(known).index_select(1, torch.searchsorted(known, features))

    def times(self, factors: Float[Tensor, "#token #active"]) -> "Active":
        return Active(self.features, self.values * factors)
