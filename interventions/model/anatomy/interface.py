"""Our entries in transformers' attention interface, through which a model's own layers hand us their attention.

A module that is set to one of them must have an `attend(q, k, v, mask, **options)` of its own. Encoders such as
DeBERTa and MPNet do not use the interface, so their attention is found at its softmax.
"""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from interventions.core.errors import UnsupportedModel
from interventions.tensors.layers import capped, widen

# The first gets the usual additive mask for each row. The second gets one boolean mask, for a row without padding.
WHOLE, PACKED = "lens_circuits", "lens_circuits_packed"


def register() -> None:
    """Add the two entries. No model uses them unless it is set to."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import eager_mask, sdpa_mask

    def attend(module: Any, *inputs: Any, **options: Any) -> Any:
        return module.attend(*inputs, **options)

    def attend_packed(module: Any, *inputs: Any, **options: Any) -> Any:
        if options.get("indices") is not None:
            raise UnsupportedModel("its attention chooses keys of its own")
        return module.attend(*inputs, **options)

    def one_row(**options: Any) -> Tensor:
        return sdpa_mask(**{**options, "batch_size": 1, "attention_mask": None, "allow_is_causal_skip": False})

    for name, function, mask in (WHOLE, attend, eager_mask), (PACKED, attend_packed, one_row):
        AttentionInterface.register(name, function)
        AttentionMaskInterface.register(name, mask)


class Softmaxes(TorchFunctionMode):
    """While this is entered, a softmax over `[batch, head, query, key]` gives `replace(scores, softmax)` instead."""

    def __init__(self, replace: Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor]) -> None:
        super().__init__()
        self.replace = replace

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_softmax = function in (nn.functional.softmax, torch.softmax, Tensor.softmax)
        if is_softmax and args and args[0].ndim == 4 and args[0].shape[2] == args[0].shape[3]:
            return self.replace(args[0], lambda scores: function(scores, *args[1:], **kwargs))
        return function(*args, **kwargs)


def softmax(scores: Float[Tensor, "... key"], sinks: Float[Tensor, "... 1"] | None) -> Float[Tensor, "... key"]:
    """The attention pattern. A head's learned sink, as in gpt-oss, is one more key whose value is zero."""
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat([scores, sinks.to(scores).expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]


def attention(
    q: Float[Tensor, "batch head query d_head"],
    k: Float[Tensor, "batch kv_head key d_head"],
    v: Float[Tensor, "batch kv_head key d_value"],
    mask: Float[Tensor, "batch 1 query key"] | None,
    options: dict[str, Any],
    on_scores: Callable[[Tensor], Tensor] = nn.Identity(),  # noqa: B008
    on_pattern: Callable[[Tensor], Tensor] = nn.Identity(),  # noqa: B008
) -> tuple[Float[Tensor, "batch query head d_value"], Float[Tensor, "batch head query key"]]:
    """Plain attention over whole rows, with the `options` that the interface passes. It also returns the pattern."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = capped(widen(q) @ widen(k).mT * (options.get("scaling") or q.shape[-1] ** -0.5), options.get("softcap"))
    if mask is not None:
        scores = scores + mask[..., : scores.shape[-1]]
    if (chosen := options.get("indices")) is not None:  # sparse attention's keys for each query, as in DeepSeek V3.2
        hidden = torch.ones_like(scores[:, 0], dtype=torch.bool).scatter(-1, chosen.long(), False)
        scores = scores.masked_fill(hidden[:, None], torch.finfo(scores.dtype).min)
    sinks = options.get("s_aux")
    pattern = on_pattern(softmax(on_scores(scores), None if sinks is None else sinks[:, None, None]).to(v.dtype))
    return (pattern @ v).transpose(1, 2).contiguous(), pattern
