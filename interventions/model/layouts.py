"""Where a head, an MLP or a neuron is among the parameters of a Hugging Face causal language model."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor, nn

from interventions.core.errors import UnsupportedModel
from interventions.core.sites import Kind, Point, Shape
from interventions.model.hooked.weights import Weights
from interventions.tensors.layers import Linear, Norm


@dataclass(frozen=True)
class Layout:
    """Names of modules. Those from `qkv` to `norms` are within a block.

    A single `qkv` holds all queries, then keys, then values, or if `interleaved`, the three of each head together.
    """

    blocks: str
    qkv: tuple[str, ...]
    out: str
    ups: tuple[str, ...]  # the MLP's projection, and then any gate
    down: str
    norms: tuple[str, str]
    final: str
    positions: str | None = None
    interleaved: bool = False

    def name(self, layer: int, part: str) -> str:
        return f"{self.blocks}.{layer}.{part}"

    def outputs(self, kind: Kind, shape: Shape) -> tuple[str, Int[Tensor, "head d_head"]]:
        """The module that computes queries, keys or values, and which of its outputs each head has."""
        which, (heads, width) = kind - Kind.Q, shape.axes(Point(0, kind))
        if len(self.qkv) == 3:
            return self.qkv[which], torch.arange(heads * width, device="cpu").view(heads, width)
        every = torch.arange(3 * heads * width, device="cpu")
        return self.qkv[0], every.view(heads, 3, -1)[:, which] if self.interleaved else every.view(3, heads, -1)[which]


_NORMS = "input_layernorm", "post_attention_layernorm"
_SEPARATE = "q_proj", "k_proj", "v_proj"
_SELF_ATTENTION = tuple(f"self_attn.{name}" for name in _SEPARATE)
_GPT = ("mlp.c_fc",), "mlp.c_proj", ("ln_1", "ln_2"), "transformer.ln_f", "transformer.wpe"
_LLAMA = Layout(
    "model.layers",
    _SELF_ATTENTION,
    "self_attn.o_proj",
    ("mlp.up_proj", "mlp.gate_proj"),
    "mlp.down_proj",
    _NORMS,
    "model.norm",
)
LAYOUTS = {
    "gpt2": Layout("transformer.h", ("attn.c_attn",), "attn.c_proj", *_GPT),
    "gpt_neo": Layout(
        "transformer.h", tuple(f"attn.attention.{name}" for name in _SEPARATE), "attn.attention.out_proj", *_GPT
    ),
    "gpt_neox": Layout(
        "gpt_neox.layers",
        ("attention.query_key_value",),
        "attention.dense",
        ("mlp.dense_h_to_4h",),
        "mlp.dense_4h_to_h",
        _NORMS,
        "gpt_neox.final_layer_norm",
        interleaved=True,
    ),
    **dict.fromkeys(("llama", "mistral", "qwen2", "gemma2"), _LLAMA),
}


def layout_of(module: Any) -> Layout:
    if (kind := module.config.model_type) not in LAYOUTS:
        raise UnsupportedModel(
            f"The parts of a {kind} model cannot be told apart, only those of {', '.join(LAYOUTS)}. Train 'all'."
        )
    return LAYOUTS[kind]


def output_axis(projection: nn.Module) -> int:
    """The axis of its weight that counts outputs. GPT-2's `Conv1D` is the transpose of an `nn.Linear`."""
    return 0 if isinstance(projection, nn.Linear) else 1


def laid_out(weights: Weights, module: Any, shape: Shape) -> dict[str, Tensor]:
    """The weights under the module's names. There may be biases that the module has no place for."""
    layout, state = layout_of(module), {}
    names = {part: name for name, part in module.named_modules()}

    def put(name: str, layer: Any) -> None:
        weight = layer.weight
        if isinstance(layer, Linear):
            weight = layer.matrix.T if output_axis(module.get_submodule(name)) == 0 else layer.matrix
        state.update({f"{name}.{part}": value for part, value in (("weight", weight), ("bias", layer.bias))})

    for index, block in enumerate(weights.blocks):
        assert block.mlp is not None
        qkv = [block.q, block.k, block.v]
        layers: list[Linear | Norm | None] = [*([_joined(qkv, layout, shape)] if len(layout.qkv) == 1 else qkv)]
        layers += [block.out, *(block.mlp.up, block.mlp.gate)[: len(layout.ups)], block.mlp.down]
        parts = [*layout.qkv, layout.out, *layout.ups, layout.down, *layout.norms]
        for part, layer in zip(parts, [*layers, block.norm, block.mlp.norm], strict=True):
            put(layout.name(index, part), layer)
    put(layout.final, weights.final)
    put(names[module.get_output_embeddings()], weights.unembedding)
    state[f"{names[module.get_input_embeddings()]}.weight"] = weights.embedding
    state[f"{layout.positions}.weight"] = weights.positions
    return {name: value for name, value in state.items() if value is not None}


def _joined(qkv: list[Linear], layout: Layout, shape: Shape) -> Linear:
    order = torch.cat([layout.outputs(kind, shape)[1].flatten() for kind in (Kind.Q, Kind.K, Kind.V)]).argsort()
    biases = [part.bias for part in qkv if part.bias is not None]
    return Linear(torch.cat([part.matrix for part in qkv], 1)[:, order], torch.cat(biases)[order] if biases else None)
