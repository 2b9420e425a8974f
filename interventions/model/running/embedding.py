"""A model's token embedding: the vectors that it looks up, before it adds positions to them or normalises them."""

import torch

from interventions.core.errors import UnsupportedModel
from interventions.model.anatomy.copies import twin
from interventions.model.anatomy.encoders import is_bridge, is_encoder
from interventions.model.anatomy.outline import Model, Verdicts, body_of, name_of
from interventions.tensors.layers import widen

_PIECE = 2048  # tokens that are embedded at once
_deviations: Verdicts[float] = Verdicts()


def embedding_hook(model: Model) -> str:
    """TransformerLens's name for it. On a bridge, `hook_embed` would come after any norm of the embedding."""
    body = body_of(model)
    if is_bridge(body):
        return "embed.hook_out"
    if is_encoder(body):
        return "embed.hook_embed"
    if body.cfg.post_embedding_ln:
        raise UnsupportedModel(
            f"This version of {name_of(model)} normalises its token embeddings before any hook sees them, so they "
            "cannot get noise. Load the model with circuits.load."
        )
    return "hook_embed"


def embedding_deviation(model: Model) -> float:
    """The standard deviation of the entries of all tokens' embeddings."""
    return _deviations.get(model, lambda: _deviation(body_of(model)))


@torch.no_grad()
def _deviation(body: Model) -> float:
    # A bridge's own module is called, since it may scale the weights, as Gemma's does, or hold an adapter.
    embed = twin(body.original_model.get_input_embeddings()) if is_bridge(body) else body.W_E.__getitem__
    count, total, squares = 0, 0.0, 0.0
    for ids in torch.arange(body.cfg.d_vocab, device=next(body.parameters()).device).split(_PIECE):
        entries = widen(embed(ids))
        count += entries.numel()
        total += float(entries.sum())
        squares += float(entries.square().sum())
    return (squares / count - (total / count) ** 2) ** 0.5
