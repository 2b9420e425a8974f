"""The weights of a `HookedTransformer` or `HookedEncoder` as plain tensors, which are views of its own."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from interventions.core.errors import UnsupportedModel
from interventions.model.anatomy.encoders import is_encoder, segment_ids
from interventions.model.anatomy.outline import Model, name_of
from interventions.tensors.layers import NO_NORM, Linear, Norm, Scratch, gelu, gelu_tanh, in_place

# A short probe would not notice most of these, since they change the result only on long prompts.
_NOT_IMPLEMENTED = (
    "rotary_adjacent_pairs",
    "rotary_base_local",
    "use_dynamic_ntk_rope",
    "use_logn_attn",
    "yarn_global_attn_only",
)
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": gelu,
    "gelu_fast": gelu_tanh,
    "gelu_new": gelu_tanh,
    "gelu_pytorch_tanh": gelu_tanh,
    "relu": F.relu,
    "silu": F.silu,
    "swish": F.silu,
}


@dataclass(frozen=True)
class Mlp:
    """A plain MLP, or a gated one."""

    norm: Norm
    up: Linear
    gate: Linear | None
    down: Linear
    activation: str
    out_norm: Norm = NO_NORM

    def neurons(
        self,
        residual: Float[Tensor, "... d_model"],
        project: Callable[[Linear, Tensor], Tensor],
        scratch: Scratch | None,
    ) -> Float[Tensor, "... d_mlp"]:
        """With `scratch`, the result is not differentiable, and lasts only until the next call."""
        x, activation = self.norm(residual), ACTIVATIONS[self.activation]
        if scratch is None:
            up = project(self.up, x)
            return activation(up) if self.gate is None else activation(project(self.gate, x)) * up
        shape = x.shape[:-1].numel(), self.up.weight.shape[-1]
        hidden = in_place(activation, (self.gate or self.up)(x, scratch("neurons", x, *shape)))
        return hidden if self.gate is None else hidden.mul_(self.up(x, scratch("up", x, *shape)))


@dataclass(frozen=True)
class Block:
    """One layer. `scale` multiplies the attention scores, `cap` limits them, and a query sees the last `span` tokens.

    Qwen 3 norms each query and key, and Gemma 2 what attention and the MLP write. An encoder norms the stream after
    each sum instead of before each branch.
    """

    norm: Norm
    q: Linear
    k: Linear
    v: Linear
    out: Linear
    scale: float
    mlp: Mlp | None
    after_attention: Norm = NO_NORM
    after_mlp: Norm = NO_NORM
    q_norm: Norm = NO_NORM
    k_norm: Norm = NO_NORM
    out_norm: Norm = NO_NORM
    cap: float | None = None
    span: int | None = None


@dataclass(frozen=True)
class Rotary:
    """Rotary position embedding of the first `d_rotary` dimensions, whose two halves are paired."""

    cos: Float[Tensor, "pos d_rotary"]
    sin: Float[Tensor, "pos d_rotary"]

    def __call__(
        self, x: Float[Tensor, "... token head d_head"], pos: Int[Tensor, " token"]
    ) -> Float[Tensor, "... token head d_head"]:
        width = self.cos.shape[-1]
        turning, rest = x[..., :width], x[..., width:]
        first, second = turning.chunk(2, dim=-1)
        turned = torch.addcmul(turning * self.cos[pos, None], torch.cat([-second, first], -1), self.sin[pos, None])
        return torch.cat([turned, rest], -1) if rest.shape[-1] else turned


@dataclass(frozen=True)
class Weights:
    """The whole model. `rotary` gives the tables for a number of positions, and `final` precedes the unembedding."""

    embedding: Float[Tensor, "vocab d_model"]
    positions: Float[Tensor, "pos d_model"] | None
    rotary: Callable[[int], Rotary] | None
    blocks: tuple[Block, ...]
    final: Callable[[Tensor], Tensor]
    unembedding: Linear
    segments: Callable[[Int[Tensor, "row pos"]], Float[Tensor, "row pos d_model"]] | None = None
    after_embedding: Norm = NO_NORM
    cap: float | None = None  # on the logits


def check_fusable(model: Model) -> None:
    """Raise `UnsupportedModel` if a `HookedTransformer`'s configuration alone rules the fused engine out."""
    cfg = model.cfg
    if flags := [flag for flag in _NOT_IMPLEMENTED if getattr(cfg, flag, False)]:
        raise UnsupportedModel(f"it does not implement {flags[0]}")
    if cfg.positional_embedding_type not in ("standard", "rotary"):
        raise UnsupportedModel(f"it does not implement {cfg.positional_embedding_type} positions")
    if not cfg.attn_only and cfg.act_fn not in ACTIVATIONS:
        raise UnsupportedModel(f"it does not implement the activation {cfg.act_fn}")


def weights_of(model: Model) -> Weights:
    """Views of the weights, read as those of a pre-norm transformer or a BERT. Callers verify that reading."""
    try:
        return _read(model)
    except AttributeError as error:
        raise UnsupportedModel(f"{name_of(model)} is not laid out as a pre-norm transformer: {error}") from error


def _encoder(
    model: Model, weights: Weights, segments: Tensor, norm: Norm, dense: Linear, activation: Callable[[Tensor], Tensor]
) -> Weights:
    """Weights that were read as if pre-norm, with their norms moved, and the transform of the masked-word head."""

    def moved(block: Block) -> Block:
        assert block.mlp is not None
        mlp = replace(block.mlp, norm=NO_NORM)
        return replace(block, norm=NO_NORM, mlp=mlp, after_attention=block.norm, after_mlp=block.mlp.norm)

    return replace(
        weights,
        segments=lambda tokens: segments[segment_ids(model, tokens)],
        after_embedding=norm,
        blocks=tuple(map(moved, weights.blocks)),
        final=lambda x: weights.final(activation(dense(x))),
    )


def _view(module: object, name: str) -> Tensor | None:
    value = getattr(module, name, None)
    return None if value is None else value.detach()


def _cap(value: float | None) -> float | None:
    return value if value and value > 0 else None


def read_norm(module: Any) -> Norm:
    if not hasattr(module, "eps"):  # a model without norms has None or the identity in their place
        return NO_NORM
    centres = type(module).__name__.startswith("LayerNorm")
    return Norm(centres, module.eps, _view(module, "w"), _view(module, "b"))


def read_linear(module: Any, name: str) -> Linear:
    """The module's `W_name` and `b_name`."""
    hidden = "_" * hasattr(module, f"_W_{name}")  # with grouped queries, W_K repeats _W_K for each head
    weight, bias = getattr(module, f"{hidden}W_{name}").detach(), _view(module, f"{hidden}b_{name}")
    return Linear(
        weight.flatten(0, 1) if name == "O" else weight, None if bias is None else bias.flatten(), reused=True
    )


def _extras(layer: Any, cap: float | None, span: int | None) -> dict[str, Any]:
    """The fields of a block that only some families have."""
    norms = {name: read_norm(getattr(layer.attn, name, None)) for name in ("q_norm", "k_norm")}
    return {**norms, "out_norm": read_norm(getattr(layer, "ln1_post", None)), "cap": _cap(cap), "span": span}


def _read(model: Model) -> Weights:
    cfg = model.cfg

    def block(layer: Any) -> Block:
        mlp = None
        if not cfg.attn_only:
            gate = read_linear(layer.mlp, "gate") if cfg.gated_mlp else None
            mlp = Mlp(
                read_norm(layer.ln2), read_linear(layer.mlp, "in"), gate, read_linear(layer.mlp, "out"), cfg.act_fn
            )
            mlp = replace(mlp, out_norm=read_norm(getattr(layer, "ln2_post", None)))
        q, k, v, out = (read_linear(layer.attn, name) for name in "QKVO")
        span = cfg.window_size if layer.attn.attn_type == "local" else None
        extras = _extras(layer, cfg.attn_scores_soft_cap, span)
        if any(
            extras[name].weight is not None and len(extras[name].weight) != cfg.d_head for name in ("q_norm", "k_norm")
        ):
            raise UnsupportedModel("its queries and keys are normalised across heads")
        return Block(read_norm(layer.ln1), q, k, v, out, 1 / float(layer.attn.attn_scale), mlp, **extras)

    def rotary(length: int) -> Rotary:
        attention, like = model.blocks[0].attn, model.W_E
        with torch.device("cpu"):
            sin, cos = attention.calculate_sin_cos_rotary(cfg.rotary_dim, length, cfg.rotary_base, like.dtype)
        return Rotary(cos.to(like.device), sin.to(like.device))

    embed, final = (model.embed, model.mlm_head.ln) if is_encoder(model) else (model, getattr(model, "ln_final", None))
    weights = Weights(
        embedding=model.W_E.detach(),
        positions=_view(getattr(embed, "pos_embed", None), "W_pos"),
        rotary=rotary if cfg.positional_embedding_type == "rotary" else None,
        blocks=tuple(map(block, model.blocks)),
        final=read_norm(final),
        unembedding=read_linear(model.unembed, "U"),
        cap=_cap(cfg.output_logits_soft_cap),
    )
    if not is_encoder(model):
        return weights
    dense = Linear(model.mlm_head.W.detach(), model.mlm_head.b.detach())
    segments = embed.token_type_embed.W_token_type.detach()
    return _encoder(model, weights, segments, read_norm(embed.ln), dense, ACTIVATIONS["gelu"])
