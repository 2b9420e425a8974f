"""What TransformerLens has done to a model's weights: whether it has folded, centred or untied them."""

import torch

from interventions.core.errors import UnsupportedModel
from interventions.model.encoders import is_bridge
from interventions.model.outline import Model, body_of, name_of


def is_processed(model: Model) -> bool:
    """Whether TransformerLens has folded or centred any weights."""
    model = body_of(model)
    if is_bridge(model):
        return bool(getattr(model, "_weights_processed", False))
    embedding = model.W_E.detach()[:64].float()
    centred = bool(embedding.mean(1).abs().max() < 1e-3 * embedding.std())
    return centred or str(model.cfg.normalization_type).endswith("Pre") or _has_folded_values(model)


def _has_folded_values(model: Model) -> bool:
    """Folding leaves zeros in place of the value biases, beside an output bias that is not zero."""
    if is_bridge(model) and not is_processed(model):
        return False
    if model.cfg.original_architecture == "GPTNeoForCausalLM" and model.cfg.normalization_type == "LN":
        return False  # it is built so
    biases = [[getattr(block.attn, name, None) for block in model.blocks] for name in ("b_V", "b_O")]
    values, outputs = (any(bias is not None and bias.any() for bias in side) for side in biases)
    return outputs and not values


def check_unfolded(model: Model) -> None:
    if _has_folded_values(body_of(model)):
        raise UnsupportedModel(
            f"The value biases of {name_of(model)} are folded into its output biases, where a silenced head would "
            "still contribute. Load it with circuits.load, or with fold_value_biases=False."
        )


def ties_embeddings(model: Model) -> bool:
    embedding, unembedding = model.W_E, model.unembed.W_U.T
    return embedding.shape == unembedding.shape and torch.equal(embedding[:256], unembedding[:256].to(embedding.device))
