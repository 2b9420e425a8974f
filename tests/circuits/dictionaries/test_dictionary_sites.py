"""A dictionary reads the tensor that it was trained on, or is refused. Its features here are that tensor's entries."""

import json
from functools import cache

import pytest
import safetensors.torch
import torch
import transformers

import circuits
from interventions import hooks
from interventions.model.anatomy.tracing import main_input, main_output
from tests.support import families, toys
from tests.support.oracle import close
from tests.support.tiers import hooked

TOKENS = torch.tensor([[0, 9, 31, 17, 18, 19, 5]])
AXES = torch.cat([torch.eye(32), -torch.eye(32)])


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """A family's toy, as we load it and as transformers does."""

    @cache
    def made(kind):
        folder = families.save(kind, tmp_path_factory.mktemp(kind))
        return circuits.load(folder, device="cpu"), transformers.AutoModelForCausalLM.from_pretrained(folder)

    return made


def sparsify(folder, **config):
    folder.mkdir()
    weights = {"encoder.weight": AXES, "encoder.bias": torch.zeros(64), "W_dec": AXES.clone(), "b_dec": torch.zeros(32)}
    safetensors.torch.save_file(weights, folder / "sae.safetensors")
    (folder / "cfg.json").write_text(json.dumps({"k": 32, **config}))
    return circuits.Dictionary.load(folder, allow_poor_fit=bool(config))


def saelens(folder, hook, output=None, **processing):
    weights = {"W_enc": AXES.T.contiguous(), "b_enc": torch.zeros(64), "W_dec": AXES, "b_dec": torch.zeros(32)}
    safetensors.torch.save_file(weights, folder / "sae_weights.safetensors")
    metadata = {"hook_name": hook, "hook_name_out": output, "model_from_pretrained_kwargs": processing}
    config = {"architecture": "transcoder" if output else "standard", "metadata": metadata}
    (folder / "cfg.json").write_text(json.dumps(config))
    return circuits.Dictionary.load(folder, allow_poor_fit=bool(output))


def read(model, dictionary):
    """What the dictionary encodes, and what it takes its site to be."""
    recorder = hooks.record(model, dictionary)
    model.run_with_hooks(TOKENS, fwd_hooks=recorder)
    encoded = recorder.result[dictionary] @ AXES
    return encoded, encoded + recorder.result[dictionary.error]


def of_module(model, path):
    """The input and the output of a module, as sparsify takes them."""
    seen = []

    def keep(module, args, kwargs, output):
        seen.extend([main_input(args, kwargs), main_output(output).clone()])

    with torch.no_grad(), model.base_model.get_submodule(path).register_forward_hook(keep, with_kwargs=True):
        model(TOKENS)
    return seen


@pytest.mark.parametrize(
    ("kind", "accepted", "refused"),
    [
        ("gpt2", "h.0 h.1 h.1.mlp h.1.attn", ""),
        ("gpt_neox", "embed_in layers.1 layers.1.mlp layers.1.attention", ""),
        ("gemma2", "layers.1 layers.1.post_feedforward_layernorm", "embed_tokens layers.1.mlp layers.1.self_attn"),
        ("olmo2", "embed_tokens layers.1.post_feedforward_layernorm", "layers.1.mlp layers.1.self_attn"),
        ("granite", "layers.0", "embed_tokens layers.1.mlp layers.1.self_attn"),
        ("opt", "decoder.layers.0 decoder.layers.1.self_attn", "embed_tokens layers.1.mlp"),
        ("bloom", "h.0", "h.1.mlp"),
    ],
)
def test_an_autoencoder_of_a_module(both, kind, accepted, refused, tmp_path):
    ours, theirs = both(kind)
    for path in accepted.split():
        close(read(ours, sparsify(tmp_path / path))[0], of_module(theirs, path)[1], 1e-4)
    for path in refused.split():
        dictionary = sparsify(tmp_path / path)
        with pytest.raises(ValueError, match=r"trained on|normalises or scales"):
            hooks.record(ours, dictionary)
        with pytest.raises(ValueError, match=r"trained on|normalises or scales"):
            circuits.attribute(ours, families.TASK, dictionary)


@pytest.mark.parametrize(
    ("kind", "path"), [("gpt2", "h.1.mlp"), ("gpt_neox", "layers.1.mlp"), ("gptj", "h.1.mlp"), ("phi", "layers.1.mlp")]
)
def test_a_transcoder_of_a_module(both, kind, path, tmp_path):
    ours, theirs = both(kind)
    found = read(ours, sparsify(tmp_path / path, transcode=True))
    close(torch.stack(found), torch.stack(of_module(theirs, path)), 1e-4)


def test_a_transcoder_of_a_module_is_refused_where_a_norm_follows(both, tmp_path):
    with pytest.raises(ValueError, match="not what the MLP adds to the stream"):
        hooks.record(both("gemma2")[0], sparsify(tmp_path / "layers.1.mlp", transcode=True))
    with pytest.raises(ValueError, match="with reads="):
        sparsify(tmp_path / "layers.1.post_feedforward_layernorm", transcode=True)


@pytest.mark.parametrize("with_gain", [False, True])
def test_a_transcoder_of_hook_normalized_reads_the_side_of_a_layer_norms_gain_that_it_fits(with_gain, tmp_path):
    """The MLP itself is the transcoder. Older versions of TransformerLens had that hook after the gain."""
    theirs = toys.random_model("gpt2", activation_function="relu").requires_grad_(False)
    norm, mlp = theirs.transformer.h[1].ln_2, theirs.transformer.h[1].mlp
    encoder, bias = mlp.c_fc.weight, mlp.c_fc.bias
    if not with_gain:
        encoder, bias = norm.weight[:, None] * encoder, bias + norm.bias @ encoder
    weights = {"W_enc": encoder, "b_enc": bias, "W_dec": mlp.c_proj.weight, "b_dec": mlp.c_proj.bias}
    safetensors.torch.save_file(weights, tmp_path / "sae_weights.safetensors")
    names = {"hook_name": "blocks.1.ln2.hook_normalized", "hook_name_out": "blocks.1.hook_mlp_out"}
    (tmp_path / "cfg.json").write_text(json.dumps({"architecture": "transcoder", **names}))
    ours, dictionary = circuits.load(toys.save(theirs, tmp_path / "model")), circuits.Dictionary.load(tmp_path)
    assert dictionary.reconstruction(ours, families.TASK).variance_explained > 1 - 1e-6


SITES = "hook_resid_pre hook_in hook_resid_post hook_out hook_mlp_out mlp.hook_out hook_attn_out attn.hook_out"
INPUTS = "ln2.hook_normalized ln2.hook_out mlp.hook_in hook_resid_mid"


@pytest.mark.parametrize(
    ("kind", "refused"),
    [
        ("gpt2", "hook_embed embed.hook_out"),
        ("gemma2", "mlp.hook_out hook_attn_out attn.hook_out"),
        ("olmo2", "mlp.hook_out hook_attn_out attn.hook_out ln2.hook_normalized ln2.hook_out"),
    ],
)
def test_every_hook_of_transformer_lens(both, kind, refused, tmp_path):
    ours = both(kind)[0]
    _, theirs = ours.run_with_cache(TOKENS)
    for name in ["hook_embed", "embed.hook_out", *SITES.split(), "attn.hook_z", "attn.o.hook_in", *INPUTS.split()]:
        hook = name if "embed" in name else f"blocks.1.{name}"
        output = "blocks.1.hook_mlp_out" if name in INPUTS.split() else None
        dictionary = saelens(tmp_path, hook, output)
        if name in refused.split():
            with pytest.raises(ValueError, match=r"trained on|normalises or scales"):
                hooks.record(ours, dictionary)
        else:
            expected = [theirs[hook].flatten(2), theirs[output or hook].flatten(2)]
            close(torch.stack(read(ours, dictionary)), torch.stack(expected), 1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_dictionary_of_a_processed_model_reads_the_same_in_the_plain_one(toy, folder, family, tmp_path):
    _, theirs = toys.bridge(folder(family), processed=True).run_with_cache(TOKENS)
    processing = dict.fromkeys(["fold_ln", "center_writing_weights", "fold_value_biases"], True)
    for name in "hook_resid_pre", "hook_mlp_out", "attn.hook_z", "mlp.hook_in", "hook_resid_mid":
        output = "blocks.1.hook_mlp_out" if name in INPUTS.split() else None
        dictionary = saelens(tmp_path, f"blocks.1.{name}", output, **processing)
        close(read(toy(family), dictionary)[0], theirs[f"blocks.1.{name}"].flatten(2), 1e-4)


@pytest.mark.parametrize("kind", ["bridge", *hooked("hooked")])
def test_a_processed_model_is_refused_where_it_has_lost_the_tensor(folder, kind, tmp_path):
    model = toys.bridge(folder("gpt2"), True) if kind == "bridge" else toys.hooked(folder("gpt2"), "gpt2", True)
    for make in (
        lambda: sparsify(tmp_path / "h.1"),
        lambda: sparsify(tmp_path / "h.1.mlp", transcode=True),
        lambda: saelens(tmp_path, "blocks.1.attn.hook_z", fold_value_biases=False),
    ):
        with pytest.raises(ValueError, match=r"with circuits\.load"):
            hooks.record(model, make())


@pytest.mark.parametrize("kind", ["bridge", *hooked("hooked")])
def test_modules_in_a_model_whose_processing_leaves_them_alone(folder, kind, tmp_path):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder("llama"))
    ours = toys.bridge(folder("llama"), True) if kind == "bridge" else toys.hooked(folder("llama"), "llama", True)
    for path in "embed_tokens", "layers.1", "layers.1.mlp", "layers.1.self_attn":
        close(read(ours, sparsify(tmp_path / path))[0], of_module(theirs, path)[1], 1e-4)
