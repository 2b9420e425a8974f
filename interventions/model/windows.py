"""How far back a layer's queries can see, by the rule that transformers builds its masks with."""

import torch
from jaxtyping import Int
from torch import Tensor

from interventions.model.encoders import is_bridge
from interventions.model.outline import Model, body_of


def earliest_keys(model: Model, layer: int, queries: Int[Tensor, "..."]) -> Int[Tensor, "..."]:
    """For queries at these positions, the first position that each can attend to."""
    window, chunk = _limits(body_of(model), layer)
    if window:
        return (queries - window + 1).clamp(min=0)
    return queries - queries % chunk if chunk else torch.zeros_like(queries)


def _limits(model: Model, layer: int) -> tuple[int | None, int | None]:
    """The size of the layer's sliding window, and that of its chunks. A layer that sees all tokens has neither."""
    if not is_bridge(model):
        return model.cfg.window_size if model.blocks[layer].attn.attn_type == "local" else None, None
    config = model.original_model.config.get_text_config()
    window, chunk = getattr(config, "sliding_window", None), getattr(config, "attention_chunk_size", None)
    kinds = getattr(config, "attention_layers", None) or getattr(config, "layer_types", None)
    if not kinds:
        return window, chunk
    if kinds[layer] == "local":
        return config.window_size, None
    return window if kinds[layer] == "sliding_attention" else None, chunk if "chunked" in kinds[layer] else None
