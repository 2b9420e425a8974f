"""Each format of transcoders gives the same graph as circuit-tracer's format, which brute force checks."""

import json
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import circuits
from circuits import Transcoders
from tests.support.graph_oracle import Coder, dense

TOKENS = [0, 9, 31, 17, 18]


def edges(model, transcoders):
    return dense(circuits.attribution_graph(model, TOKENS, transcoders, describe=False, progress=False))


def save(weights, path):
    path.parent.mkdir(exist_ok=True, parents=True)
    save_file({name: x.clone(memory_format=torch.contiguous_format) for name, x in weights.items()}, path)


def listed(folder, paths, hook):
    config = {"model_kind": "transcoder_set", "feature_input_hook": hook, "feature_output_hook": "hook_mlp_out"}
    (folder / "config.yaml").write_text(yaml.safe_dump(config | {"transcoders": paths}))


def gemma_scope(coder, layer):
    weights = {"W_enc": coder.encoders[layer].T, "W_dec": coder.decoders[layer][0], "b_enc": coder.biases[layer]}
    return weights | {"b_dec": coder.offsets[layer], "threshold": coder.thresholds[layer]}


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own").mkdir()
    return tmp_path / "own"


def test_gemma_scope_from_addresses_on_the_hub(toy, tmp_path, own, monkeypatch):
    coder, asked = Coder("normalised"), []
    for layer in range(3):
        (folder := tmp_path / "hub" / f"layer_{layer}").mkdir(parents=True)
        np.savez(folder / "params.npz", **gemma_scope(coder, layer))
    paths = [f"hf://google/scope/layer_{layer}/params.npz?revision=v1" for layer in range(3)]
    listed(tmp_path / "hub", paths, "ln2.hook_normalized")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *a, **k: asked.append((*a, k)) or tmp_path / "hub")
    loaded = Transcoders.load("someone/a-set")
    assert asked[2] == ("google/scope", {"revision": "v1", "allow_patterns": ["layer_1/params.npz"]})
    assert_close(edges(toy("llama"), loaded), edges(toy("llama"), Transcoders.load(coder.save(own))))
    with pytest.raises(ValueError, match="For a LayerNorm"):
        edges(toy("gpt2"), loaded)


@pytest.mark.parametrize("cross", [False, True])
def test_gemma_scope_2(model, tmp_path, own, cross):
    coder = Coder(cross=cross, skip=not cross)
    for layer in range(3):
        weights = {name.lower(): x for name, x in gemma_scope(coder, layer).items()}
        if cross:
            weights["w_dec"] = torch.cat([torch.ones(layer, 16, 32), coder.decoders[layer]]).transpose(0, 1)
        else:
            weights["affine_skip_connection"] = coder.skips[layer].T
        save(weights, tmp_path / f"params_layer_{layer}.safetensors")
    assert_close(edges(model, Transcoders.load(tmp_path)), edges(model, Transcoders.load(coder.save(own))))


def clt_training(folder, **changes):
    """Cross-layer transcoders with every option of that library."""
    torch.manual_seed(0)
    layers = []
    for layer, targets in enumerate([3, 2, 1]):
        weights = {"encoder.weight": torch.randn(16, 32), "encoder.bias": torch.randn(16)}
        weights |= {"in_norm": torch.tensor([20.0 + layer]), "out_norm": torch.tensor([1.0 + layer])}
        for target in range(targets):
            sizes = {
                "W_decs": (16, 32),
                "b_decs": (32,),
                "W_skips": (32, 32),
                "post_encs": (16,),
                "post_enc_scales": (16,),
            }
            weights |= {f"{name}.{target}": torch.randn(size) / 2 for name, size in sizes.items()}
        save(weights | {"W_dec": weights["W_decs.0"]}, folder / f"h.{layer}.mlp/sae.safetensors")
        flags = ["transcode", "skip_connection", "normalize_io", "post_encoder_scale", "divide_cross_layer"]
        config = {"k": 4, "n_targets": targets, "coalesce_topk": "none", **dict.fromkeys(flags, True), **changes}
        (folder / f"h.{layer}.mlp/cfg.json").write_text(json.dumps(config))
        layers.append(weights)
    return layers


def test_clt_training_by_its_own_formula(model, tmp_path):
    """With its prediction in place of each MLP's output, the graph has no errors."""
    layers, written = clt_training(tmp_path), {}

    def predict(layer, x):
        own = layers[layer]
        x = x * 32**0.5 / own["in_norm"]
        before = (x @ own["encoder.weight"].T + own["encoder.bias"]).relu()
        active = before * (before >= before.topk(4).values[..., -1:])
        for later in range(3 - layer):
            amounts = (active + own[f"post_encs.{later}"] * (active > 0)) * own[f"post_enc_scales.{later}"]
            parts = amounts @ own[f"W_decs.{later}"] + own[f"b_decs.{later}"] + x @ own[f"W_skips.{later}"].T
            written[layer, layer + later] = parts
        earlier = sum(written[other, layer] for other in range(layer)) / max(layer, 1)
        return (written[layer, layer] + earlier) * own["out_norm"] / 32**0.5

    inputs, hooks = [], [(f"blocks.{layer}.mlp.hook_in", lambda x, hook: inputs.append(x)) for layer in range(3)]
    hooks += [(f"blocks.{n}.hook_mlp_out", lambda x, hook, n=n: predict(n, inputs[-1]).detach()) for n in range(3)]
    with model.hooks(fwd_hooks=hooks):
        graph = circuits.attribution_graph(model, TOKENS, Transcoders.load(tmp_path), engine="hooks", progress=False)
    assert graph.settings["squared_error"] < 1e-10 and graph.replacement > 0.9999


def test_a_folder_of_saelens_transcoders(model, tmp_path, own):
    coder = Coder()
    for layer in range(3):
        save(gemma_scope(coder, layer), tmp_path / f"set/{layer}/sae_weights.safetensors")
        config = {"architecture": "jumprelu_transcoder", "hook_name": f"blocks.{layer}.mlp.hook_in"}
        config |= {"hook_name_out": f"blocks.{layer}.hook_mlp_out"}
        config |= {"model_from_pretrained_kwargs": {"center_writing_weights": False}}
        (tmp_path / f"set/{layer}/cfg.json").write_text(json.dumps(config))
    assert_close(edges(model, Transcoders.load(tmp_path / "set")), edges(model, Transcoders.load(coder.save(own))))


def test_weights_stay_in_half_precision(model, own):
    folder = Coder(cross=True).save(own)
    for path in folder.glob("*.safetensors"):
        save({name: x.bfloat16() for name, x in load_file(path).items()}, path)
    loaded = Transcoders.load(folder)
    assert loaded.layers[0].outputs[2].decoder.dtype == torch.bfloat16
    assert repr(loaded) == "<cross-layer transcoders: 48 features in 3 layers>"
    assert edges(model, loaded).dtype == torch.float32


def changed(path, **changes):
    weights = load_file(path) | changes
    save({name: x for name, x in weights.items() if x is not None}, path)


def edit_config(path, **changes):
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | changes))


LAYER, CONFIG = "layer_1.safetensors", "config.yaml"
FAULTS = {
    "There is no .*layer_1": (LAYER, Path.unlink),
    "cut short or damaged": (LAYER, lambda path: path.write_bytes(path.read_bytes()[:-9])),
    "lacks 'b_dec'": (LAYER, lambda path: changed(path, b_dec=None)),
    "has the weight 'log_threshold'": (LAYER, lambda path: changed(path, log_threshold=torch.ones(16))),
    r"decoder has shape \(32, 16\)": (LAYER, lambda path: changed(path, W_dec=torch.ones(32, 16))),
    "bias holds NaN": (LAYER, lambda path: changed(path, b_enc=torch.full((16,), torch.nan))),
    "encoder gives NaN": (LAYER, lambda path: changed(path, W_enc=torch.full((16, 32), torch.nan))),
    "predict NaN or infinity for m1": (LAYER, lambda path: changed(path, W_dec=torch.full((16, 32), torch.inf))),
    "Give reads=": (CONFIG, Path.unlink),
    "not valid YAML": (CONFIG, lambda path: path.write_text("a: !!python/object/apply:print [1]")),
    "does not hold the settings": (CONFIG, lambda path: path.write_text("")),
    "Unknown feature_input_hook": (CONFIG, lambda path: edit_config(path, feature_input_hook="hook_resid_pre")),
    "k must be a whole number from 1 to 16": (CONFIG, lambda path: edit_config(path, activation="topk", k=17)),
    "must be a list": (CONFIG, lambda path: edit_config(path, transcoders={0: LAYER})),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faulty_files_are_explained(model, own, message):
    name, spoil = FAULTS[message]
    spoil(Coder().save(own) / name)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        edges(model, Transcoders.load(own))


def test_sets_that_we_cannot_read_are_refused(tmp_path, own):
    with pytest.raises(FileNotFoundError, match="holds no transcoders"):
        Transcoders.load(own)
    (Coder(cross=True).save(own) / "W_enc_2.safetensors").unlink()
    with pytest.raises(ValueError, match="Copy or download the whole set"):
        Transcoders.load(own)
    clt_training(tmp_path, per_source_tied=True)
    with pytest.raises(ValueError, match="share decoders"):
        Transcoders.load(tmp_path)
