"""Carry the keys of an attention pattern from the columns of one padded batch to those of another.

A pattern has two axes of tokens. Its queries are aligned as the tokens of any other activation are.
"""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interventions.core.positions import Prompts
from interventions.core.sources import keys_of_mean, rekeyed, within_sight
from interventions.model import Model
from interventions.model.windows import earliest_keys

Real = Bool[Tensor, "batch pos"]


def check_whole(live: Float[Tensor, "batch query head key"]) -> None:
    """Refuse a pass over prompts whose first tokens are in a key-value cache."""
    if live.shape[1] != live.shape[-1]:
        raise ValueError(
            f"This attention pattern has {live.shape[1]} queries and {live.shape[-1]} keys, and the hook has not seen "
            "the earlier tokens. Run the whole prompts under the hook, or use circuits.generate."
        )


def aligned_keys(theirs: Prompts, ours: Prompts) -> Int[Tensor, "batch old_key"]:
    """For each of their tokens, our column that takes the attention to it."""
    rows = len(ours.real)
    tokens = None if theirs.tokens is None else theirs.tokens.expand(rows, -1)
    try:
        return Prompts(theirs.real.expand(rows, -1), tokens).aligned_to(ours)
    except ValueError:
        raise ValueError(
            "These prompts and the cache's differ in length, and a pattern's keys must be aligned, even at the last "
            "token. Make the cache with hooks.record, which keeps its tokens."
        ) from None


def mean_keys(real: Real, width: int) -> Int[Tensor, "batch width"]:
    """The column that each key of a mean pattern stands for."""
    columns = (~real).argsort(dim=1, stable=True)
    return columns.gather(1, keys_of_mean(real.sum(1), width))


def moved(
    model: Model,
    layer: int,
    causal: bool,
    pattern: Float[Tensor, "batch query head old_key"],
    keys: Int[Tensor, "batch old_key"],
    real: Real,
) -> Float[Tensor, "batch query head pos"]:
    """A pattern with its attention moved to the columns `keys`. Its queries are the last columns of `real`."""
    columns = torch.arange(real.shape[1], device=real.device)[None, -pattern.shape[1] :]
    positions = (real.cumsum(1) - 1).clamp(min=0)[:, -pattern.shape[1] :]
    earliest = earliest_keys(model, layer, positions) + columns - positions
    return rekeyed(pattern, within_sight(keys[:, None].to(real.device), columns, earliest, causal), real.shape[1])
