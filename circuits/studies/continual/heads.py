"""The Prescale head, in which each class pools the tokens with attention of its own.

    A[c] = softmax over real tokens of V[c] . f(H) / sqrt(d)        logit[c] = V[c] . sum_t A[c, t] H[t] + b[c]

V and b are a linear classifier's, and the affine map f starts at zero, so pooling starts as the plain mean.
"""

from collections.abc import Iterable

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from interventions.errors import check_choice


class Prescale(nn.Module):
    """`pooling` is `"learned"`, or an ablation: `"uniform"` is the mean, and `"sink"` attends to `common` ids alone."""

    def __init__(
        self, classes: nn.Linear, pooling: str = "learned", common: Iterable[int] = (), dropout: float = 0.1
    ) -> None:
        super().__init__()
        check_choice("pooling", pooling, ("learned", "uniform", "sink"))
        self.classes, self.pooling, self.common, self.dropout = classes, pooling, list(common), nn.Dropout(dropout)
        if pooling != "uniform":
            self.weight = nn.Parameter(classes.weight.new_zeros(classes.in_features, classes.in_features))
            self.bias = nn.Parameter(classes.weight.new_zeros(classes.in_features))

    def attention(
        self, hidden: Float[Tensor, "batch pos d"], tokens: Int[Tensor, "batch pos"], real: Bool[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos label"]:
        queries, scores = self.classes.weight, hidden.new_zeros(*real.shape, 1)
        if self.pooling != "uniform":  # V f(H) as (V W) H, which is cheaper by the width over the classes
            scores = (hidden @ (queries @ self.weight).T + queries @ self.bias) / hidden.shape[-1] ** 0.5
        if self.pooling == "sink":
            real = real & (torch.isin(tokens, tokens.new_tensor(self.common)) | (real.cumsum(1) == 1))
        return scores.masked_fill(~real[..., None], -torch.inf).softmax(1).expand(-1, -1, len(queries))

    def forward(
        self, hidden: Float[Tensor, "batch pos d"], tokens: Int[Tensor, "batch pos"], real: Bool[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch label"]:
        weights = self.dropout(self.attention(hidden, tokens, real))
        return (weights * (hidden @ self.classes.weight.T)).sum(1) + self.classes.bias
