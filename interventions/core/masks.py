"""A head's attention mask, as a site. It is 1 where a query sees a key, and 0 where it does not.

    attention is proportional to mask * exp(score)

So the mask acts before the softmax, and the other keys share what a blocked key loses. A query that would be left
without any key keeps them all.
"""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

KNOCKOUT = "without:"  # the source "without:subject" is the mask that hides the keys at "subject"


def with_mask(
    change: Callable[[Float[Tensor, "... key"]], Float[Tensor, "... key"]], scores: Float[Tensor, "... key"]
) -> Float[Tensor, "... key"]:
    """Attention's scores under `change` of the mask. They already have the model's own, as very low numbers."""
    visible = scores > torch.finfo(scores.dtype).min / 2
    mask = change(visible.to(scores.dtype))
    kept = mask > 0
    has_keys = (kept & visible).any(-1, keepdim=True)
    return (scores + mask.where(kept, 1).log()).masked_fill(~kept & has_keys, -torch.inf)
