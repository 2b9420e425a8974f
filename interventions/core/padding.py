"""Tell the padding in a batch of token ids from its tokens."""

from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor


class Padding(NamedTuple):
    """Which tokens are `real`, and the rows for which the ids allow another reading."""

    real: Bool[Tensor, "batch pos"]
    could_be_eos: Bool[Tensor, " batch"]  # the row's padding on the right could start with a real EOS
    could_be_bos: Bool[Tensor, " batch"]  # its padding on the left could end with a real BOS or EOS


def find_padding(tokens: Int[Tensor, "batch pos"], tokenizer: Any) -> Padding:
    """Find the padding in a batch of token ids that comes without an attention mask.

    Padding is a run of the padding token at either end of a row. Many tokenizers use that token as their BOS or EOS
    too, and then two rules keep the real ones:

    - If every row starts with it, each row's last leading one is its BOS.
    - A batch is padded on one side, up to its longest row. So a single final one is a real EOS if the batch is padded
      on the left, or if every row ends with that token.
    """
    pad = getattr(tokenizer, "pad_token_id", None)
    no_row = torch.zeros_like(tokens[:, 0], dtype=torch.bool)
    if pad is None:
        return Padding(torch.ones_like(tokens, dtype=torch.bool), no_row, no_row)
    is_bos, is_eos = pad == tokenizer.bos_token_id, pad == tokenizer.eos_token_id
    width = tokens.shape[1]
    content = tokens != pad
    content[:, 0] |= ~content.any(1)  # a row of nothing else is a lone BOS
    leading = (content.cumsum(1) == 0).sum(1)
    trailing = (content.flip(1).cumsum(1) == 0).sum(1)

    if is_bos and (tokens[:, 0] == pad).all():
        leading = (leading - 1).clamp(min=0)
    if is_eos and (leading.any() or trailing.all()):
        trailing = trailing.masked_fill(trailing == 1, 0)

    columns = torch.arange(width, device=tokens.device)
    real = (columns >= leading[:, None]) & (columns < width - trailing[:, None])
    return Padding(real, (trailing > 0) & is_eos, (leading > 0) & (is_bos or is_eos))
