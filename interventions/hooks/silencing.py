"""Damage a model: silence heads, or zero columns of its embedding."""

import torch
from torch import Tensor

from interventions.adapter import Model, check_unfolded, is_processed, name_of, shape_of, ties_embeddings
from interventions.engines.likelihood import Silence
from interventions.errors import UnsupportedModel, check_count
from interventions.hooks.gating import ablate
from interventions.sites import Kind, Sites, select


def silence(model: Model, heads: Sites = (), *, columns: int = 0) -> Silence:
    """Remove `heads` as if their rows of the output projection were 0, and zero the embedding's last `columns`.

    A head's value bias goes with it, so a model whose value biases were folded is refused. Where the embedding is
    tied to the unembedding, both lose the columns.
    """
    shape = shape_of(model)
    sites = select(heads, shape)
    if others := [site for site in sites if site.point.kind is not Kind.HEAD]:
        raise ValueError(f"{others[0]} is not a head. Use hooks.ablate for other sites.")
    check_unfolded(model)
    hooks = ablate(model, sites) if sites else []
    if columns == 0:
        return Silence(hooks, sites)
    check_count("columns", columns, shape.d_model)
    if is_processed(model):
        raise UnsupportedModel(
            f"The weights of {name_of(model)} are processed, which mixes the embedding's columns. Use circuits.load."
        )

    def zeroed(x: Tensor, hook: object) -> Tensor:
        return torch.cat([x[..., :-columns], torch.zeros_like(x[..., -columns:])], -1)

    tied = ties_embeddings(model)
    return Silence([("hook_embed", zeroed), *hooks, *[("unembed.hook_in", zeroed)] * tied], sites, columns, tied)
