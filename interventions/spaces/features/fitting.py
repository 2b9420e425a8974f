"""How well a dictionary reconstructs its site, and whether it was trained on a centred one."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interventions.model import Model, shape_of
from interventions.model.tokens import bos_id
from interventions.spaces.features.dictionary import Dictionary
from interventions.tensors.layers import widen

# A dictionary's centring is decided on this text, so that it is the same in every task and in the hook functions.
_PASSAGE = (
    "The nurse said that she went home because the storm had closed the harbour. Two boats were missing, so Maria "
    "called her brother, who works for the city. He told her that prices had risen by 12% since 1998, and that nobody "
    'could afford a new engine. "Why not ask the bank?" she wrote on Monday.'
)


class Reconstruction(NamedTuple):
    """The share of a site's variance that a dictionary explains, and how many features are active on a token."""

    variance_explained: float
    active: float

    @staticmethod
    def of(sums: Float[Tensor, " 4+width"]) -> "Reconstruction":
        """From the `moments` of some tokens. If those are all alike, the share is NaN."""
        (count, active, errors, squares), total = sums[:4], sums[4:]
        variance = squares - total.square().sum() / count
        explained = 1 - errors / variance if variance > 1e-9 * squares else torch.nan
        return Reconstruction(float(explained), float(active / count))


def sample_tokens(model: Model) -> Int[Tensor, "1 pos"]:
    """A short passage of English, or arbitrary tokens for a model that has no tokenizer."""
    shape, tokenizer = shape_of(model), model.tokenizer
    if tokenizer is None:
        ids = [(7 + 101 * pos) % shape.d_vocab for pos in range(64)]
    else:
        ids = tokenizer(_PASSAGE, add_special_tokens=not shape.causal)["input_ids"]
        if shape.causal and (bos := bos_id(tokenizer)) is not None:
            ids = [bos, *ids]
    return torch.tensor([ids[: shape.n_ctx] if shape.n_ctx > 0 else ids], device=next(model.parameters()).device)


def moments(
    dictionary: Dictionary, site: Float[Tensor, "token d_out"], read: Float[Tensor, "token d_in"]
) -> Float[Tensor, " 4+d_out"]:
    """The numbers of tokens and of active features, the squared error, the site's squares, and its sum."""
    site, features = widen(site), dictionary.active(read)
    error = site - dictionary.written(features) - dictionary.rest(read)
    if dictionary.centred:
        site, error = centre(site), centre(error)
    site, error, active = (x.cpu().double() for x in (site, error, features.values.count_nonzero()))
    counts = torch.stack([active * 0 + len(site), active, error.square().sum(), site.square().sum()])
    return torch.cat([counts, site.sum(0)])


def fits_centred(dictionary: Dictionary, site: Float[Tensor, "token d_out"], read: Float[Tensor, "token d_in"]) -> bool:
    """Whether the dictionary reconstructs the centred site better than it does the plain one.

    In GPT-2 the tokens' means are under a thousandth of the variance, so the two errors are often too close to decide.
    Their means then do: a dictionary has learned either to write each token's mean, or to write none.
    """
    site, centred = widen(site), dictionary.changed(centred=True)
    errors = [
        target - each.decode(each.encode(read), read)
        for each, target in [(dictionary.changed(centred=False), site), (centred, centre(site))]
    ]
    plain, other = (float(error.square().mean()) for error in errors)
    plain_mean, other_mean = (float(error.mean(1).square().mean()) for error in errors)
    variance = float(centre(site).var(0, correction=0).mean())
    if other >= variance or plain < 1e-9 * variance:  # it does not fit when centred, or it is exact as it is
        return False
    return other < 0.9 * plain or (other < 1.1 * plain and other_mean < 0.1 * plain_mean)


def centre(x: Float[Tensor, "... width"]) -> Float[Tensor, "... width"]:
    return x - x.mean(-1, keepdim=True)
