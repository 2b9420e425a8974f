"""A model's token embedding: the vectors that it looks up, before it adds positions to them or normalises them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from threading import get_ident

import torch
from jaxtyping import Float
from torch import Tensor, nn

from interventions.core.errors import UnsupportedModel
from interventions.core.rows import Rows
from interventions.model.anatomy.copies import twin
from interventions.model.anatomy.encoders import is_bridge, is_encoder
from interventions.model.anatomy.outline import Model, Verdicts, body_of, name_of
from interventions.tensors.layers import widen

_PIECE = 2048  # tokens that are embedded at once
_deviations: Verdicts[float] = Verdicts()


@contextmanager
def noise_added(model: Model, rows: Rows) -> Iterator[None]:
    """Add the rows' noise, if they have any, whenever this thread runs the model on some copies of them.

    It goes on the embedding's own module. TransformerLens's `hook_embed` may come after a factor or a norm.
    """
    thread = get_ident()

    def noised(module: nn.Module, inputs: object, x: Float[Tensor, "copy*row pos width"]) -> Tensor:
        return x + rows.noise_for(x).repeat(len(x) // len(rows), 1, 1) if get_ident() == thread else x

    with _embedding(body_of(model)).register_forward_hook(noised, prepend=True) if rows.noise else nullcontext():
        yield


def _embedding(body: Model) -> nn.Module:
    if is_bridge(body):
        return body.embed.original_component
    if is_encoder(body):
        return body.embed.embed
    if body.cfg.post_embedding_ln:
        raise UnsupportedModel(
            f"This version of {name_of(body)} normalises its token embeddings before any hook sees them, so they "
            "cannot get noise. Load the model with circuits.load."
        )
    return body.embed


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
