"""Composition and copying, against the whole matrices of the Hugging Face model."""

from copy import deepcopy

import pytest
import torch
import transformers

import circuits
from circuits.runs import UnsupportedModel
from tests.support import toys
from tests.support.oracle import close


def gain(norm):
    """A norm as a matrix, without its divisor."""
    weight = norm.weight.double() + ("Gemma" in type(norm).__name__)
    return (torch.eye(len(weight)).double() - isinstance(norm, torch.nn.LayerNorm) / len(weight)) * weight


def matrices(model, layer):
    """For each query head: W_Q, W_K, W_V and W_O, with the norms around them."""
    heads = model.config.num_attention_heads
    if model.config.model_type == "gpt2":
        block = model.transformer.h[layer]
        q, k, v = (gain(block.ln_1) @ block.attn.c_attn.weight).view(32, 3, heads, -1).permute(1, 2, 0, 3)
        return q, k, v, block.attn.c_proj.weight.view(heads, -1, 32) @ gain(torch.nn.LayerNorm(32))
    block = model.model.layers[layer]
    attention, width = block.self_attn, model.config.hidden_size
    before = gain(block.input_layernorm) if hasattr(block, "input_layernorm") else torch.eye(width).double()
    found = []
    for name in "qkv":
        weight, norm = before @ getattr(attention, f"{name}_proj").weight.T, getattr(attention, f"{name}_norm", None)
        if norm is not None:
            weight = (weight.view(width, -1, len(norm.weight)) @ gain(norm)).flatten(1)
        by_head = weight.view(width, -1, attention.head_dim).transpose(0, 1)
        found.append(by_head.repeat_interleave(heads // len(by_head), 0))
    out = attention.o_proj.weight.T
    out = (gain(attention.attn_sub_norm) @ out if hasattr(attention, "attn_sub_norm") else out).reshape(
        heads, -1, width
    )
    return *found, out @ gain(block.post_attention_layernorm) if hasattr(block, "post_feedforward_layernorm") else out


@pytest.fixture(params=["gpt2", "llama", "qwen3", "gemma3_text", "olmo2", "bitnet"])
def both(request, toy, oracle, tiny):
    model, plain = (
        (toy(request.param), oracle(request.param)) if request.param in toys.FAMILIES else tiny(request.param)
    )
    return model, deepcopy(plain.model).double()


@pytest.mark.parametrize("kind", "qkv")
def test_composition(both, kind):
    model, plain = both
    found, layers = circuits.composition(model, kind), [matrices(plain, n) for n in range(model.cfg.n_layers)]
    shared = 1 if kind == "q" else model.cfg.n_heads // getattr(plain.config, "num_key_value_heads", model.cfg.n_heads)
    expected = []
    for row in found.to_frame().itertuples():
        (*_, v, o), (q, k, later_v, later_o) = layers[row.writer_layer], layers[row.layer]
        reads = {"q": q @ k.mT, "k": k @ q.mT, "v": later_v @ later_o}[kind]
        a, b = (v @ o)[row.writer_head], torch.cat([*reads[row.head * shared : (row.head + 1) * shared]], 1)
        expected.append((a @ b).norm() / a.norm() / b.norm())
    close(found.values, expected, 1e-4)
    assert set(found.names) <= set(circuits.Circuit.of(model, "edges").names)
    assert found.settings["baseline"]["mean"] == pytest.approx(model.cfg.d_model**-0.5, rel=0.15)


@pytest.mark.parametrize("through_mlp", [True, False])
def test_copying(both, through_mlp):
    model, plain = both
    body, expected = plain.base_model, []
    unembedding = gain(body.ln_f if plain.config.model_type == "gpt2" else body.norm) @ plain.lm_head.weight.T
    out = body.h[0].attn.c_proj if plain.config.model_type == "gpt2" else body.layers[0].self_attn.o_proj
    bias = body.h[0].attn.c_attn(body.h[0].ln_1.bias)[64:] if plain.config.model_type == "gpt2" else 0
    with out.register_forward_pre_hook(lambda _, args: 0 * args[0] + bias):
        streams = body(
            torch.arange(unembedding.shape[1])[:, None].repeat(1, 2), output_hidden_states=True
        ).hidden_states
    for layer in range(model.cfg.n_layers):
        *_, v, o = matrices(plain, layer)
        embedding = streams[1][:, 1] if through_mlp and layer else plain.get_input_embeddings().weight
        values = torch.linalg.eigvals(embedding @ v @ o @ (unembedding - unembedding.mean(1, keepdim=True)))
        expected.append(values.real.sum(1) / values.abs().sum(1))
    close(circuits.copying(model, through_mlp=through_mlp).values, torch.cat(expected), 1e-3)


def test_folded_weights_score_the_same(any_model, toy, family):
    close(circuits.composition(any_model).values, circuits.composition(toy(family)).values, 1e-4)
    close(circuits.copying(any_model).values, circuits.copying(toy(family)).values, 1e-3)


def test_a_post_norm_stream_goes_through_its_norms(toy, folder):
    layers = transformers.AutoModelForMaskedLM.from_pretrained(folder("bert")).double().bert.encoder.layer
    early, late = layers[0].attention, layers[2].attention.self
    a = early.self.value.weight.T[:, 8:16] @ early.output.dense.weight.T[8:16]
    for block in layers[:2]:
        a = a @ gain(block.attention.output.LayerNorm) @ gain(block.output.LayerNorm)
    b = late.key.weight.T[:, :8] @ late.query.weight[:8]
    close(circuits.composition(toy("bert"))["a0.h1->a2.h0<k>"], ((a @ b).norm() / a.norm() / b.norm()).detach())


def test_latent_attention_is_refused(tiny):
    with pytest.raises(UnsupportedModel, match="no matrices of their own"):
        circuits.composition(tiny("deepseek_v3")[0])
