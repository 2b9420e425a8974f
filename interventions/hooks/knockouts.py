"""A hook function that keeps some queries from attending to some keys (Geva et al. 2023, arXiv 2304.14767)."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interventions.core.positions import Positions
from interventions.core.sites import Sites, by_point, listed, masks_of
from interventions.hooks.passes import Batch, check_positions, check_whole
from interventions.hooks.recipes import labelled
from interventions.model import Hook, Model, shape_of
from interventions.model.running.hook_points import at_mask

Mask = Float[Tensor, "batch query head key"]


def knockout(
    model: Model,
    heads: Sites = "heads",
    *,
    keys: Positions,
    queries: Positions = "last",
    tokens: Int[Tensor, "batch pos"] | None = None,
    attention_mask: Tensor | None = None,
) -> list[Hook]:
    """Block the attention from `queries` to `keys` before the softmax, in some heads or in whole layers such as `a5`.

    Both are positions in the prompt. Generated tokens are among the queries only under `queries="all"`.
    A query that would be left without any key keeps them all.
    """
    check_positions(model, keys)
    check_positions(model, queries)
    if isinstance(keys, str) and keys == "all":
        raise ValueError("With all keys blocked, a query has nothing to attend to. To remove heads, use hooks.ablate.")
    names, given = listed(heads), Batch(model, tokens, attention_mask)
    real = None if given.described is None else given.described.real
    hooks = []
    for point, (_, units) in sorted(by_point(masks_of(names, shape_of(model))).items()):
        hooks += at_mask(model, point.layer, _Blocking(units, keys, queries, given), real)
    return labelled(hooks, "knockout", names, keys=keys, queries=queries)


class _Blocking:
    """What is done to one layer's mask."""

    hidden: Bool[Tensor, "batch pos"]  # the blocked keys of the latest prompts

    def __init__(self, heads: list[int], keys: Positions, queries: Positions, given: Batch) -> None:
        self.heads, self.keys, self.queries, self.given = heads, keys, queries, given
        self.blocks_generated = isinstance(queries, str) and queries == "all"
        self.prompt: tuple[int, ...] | None = None  # the shape of the latest prompts

    def __call__(self, mask: Mask) -> Mask:
        batch, width, heads, keys = mask.shape
        step = self.given.step(batch, width, mask.device, self.prompt)
        if step.prompts is None:
            asking = mask.new_full((batch, width), self.blocks_generated, dtype=torch.bool)
        else:
            check_whole(mask)
            self.prompt, self.hidden = step.prompts.real.shape, step.prompts.where(self.keys).to(mask.device)
            asking = step.widened(step.prompts.where(self.queries), mask, self.blocks_generated)
        so_far = step.past + width
        hidden = F.pad(self.hidden, (0, so_far - self.hidden.shape[1]))[:, -keys:]  # a sliding window keeps fewer keys
        chosen = mask.new_tensor([head in self.heads for head in range(heads)], dtype=torch.bool)
        return mask.masked_fill(asking[:, :, None, None] & chosen[:, None] & hidden[:, None, None], 0)
