"""Dictionaries from files and objects encode and decode as SAELens and sparsify do."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

import circuits
from circuits import dictionaries
from tests.support import toys
from tests.support.oracle import close

X = torch.tensor(np.random.default_rng(0).normal(0.3, 2, (2, 9, 32)), dtype=torch.float32)
TRANSCODER = {
    "apply_b_dec_to_input": False,
    "d_out": 32,
    "hooks": {"hook_name": "blocks.1.ln2.hook_normalized", "hook_name_out": "blocks.1.hook_mlp_out"},
}
SAELENS = [
    ("StandardSAE", {}),
    ("StandardSAE", {"apply_b_dec_to_input": False, "normalize_activations": "layer_norm"}),
    ("JumpReLUSAE", {"normalize_activations": "constant_norm_rescale"}),
    ("GatedSAE", {}),
    ("TopKSAE", {"k": 5}),
    ("TopKSAE", {"k": 5, "rescale_acts_by_decoder_norm": True}),
    ("Transcoder", {**TRANSCODER, "normalize_activations": "layer_norm"}),
    ("SkipTranscoder", TRANSCODER),
    ("JumpReLUTranscoder", TRANSCODER),
    ("TopKSkipTranscoder", {**TRANSCODER, "k": 5}),
]


def scrambled(module):
    rng = np.random.default_rng(1)
    for parameter in module.parameters():
        parameter.data = torch.tensor(rng.normal(0, 0.4, parameter.shape), dtype=torch.float32)
    return module.requires_grad_(False)


def saelens(kind="StandardSAE", hooks=None, **options):
    library = pytest.importorskip("sae_lens")
    metadata = library.saes.sae.SAEMetadata(
        **hooks or {"hook_name": "blocks.1.hook_resid_post"}, neuronpedia_id="toy/1"
    )
    config = getattr(library, f"{kind}Config")(d_in=32, d_sae=48, metadata=metadata, **options)
    return scrambled(getattr(library, kind)(config))


def sparsify(**options):
    library = pytest.importorskip("sparsify")
    return scrambled(library.SparseCoder(32, library.SparseCoderConfig(num_latents=48, k=6, **options)))


def agree(ours, features, output):
    close(ours.encode(X), features, 1e-4)
    close(ours.decode(ours.encode(X), X), output, 2e-4)
    flat = X.flatten(0, 1)
    close(ours.written(ours.active(flat)) + ours.rest(flat), output.flatten(0, 1), 2e-4)
    assert 0 < features.count_nonzero() < features.numel()


@pytest.mark.parametrize(("kind", "options"), SAELENS, ids=str)
def test_saelens_objects_and_folders(kind, options, tmp_path):
    theirs = saelens(kind, **options)
    theirs.save_model(tmp_path)
    from_object, from_folder = circuits.Dictionary.load(theirs), circuits.Dictionary.load(tmp_path)
    agree(from_folder, theirs.encode(X), theirs(X))
    assert from_object.digest == from_folder.digest and from_object.link(3) == "https://neuronpedia.org/toy/1/3"
    assert (from_folder.site, from_folder.reads) == (("m1", "normalised") if "d_out" in options else ("r2", None))


def test_a_saelens_folder_from_before_version_6(tmp_path):
    theirs = saelens("TopKSAE", k=5)
    theirs.save_model(tmp_path)
    old = {"d_in": 32, "d_sae": 48, "hook_point": "blocks.2.attn.hook_z", "normalize_activations": False}
    old |= {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 5}}
    (tmp_path / "cfg.json").write_text(json.dumps(old), "utf-8-sig")
    ours = circuits.Dictionary.load(tmp_path / "sae_weights.safetensors")
    agree(ours, theirs.encode(X), theirs(X))
    assert ours.site == "z2"


def test_a_dictionary_of_a_centred_model_gives_the_same_features_on_the_plain_one(folder, model):
    hooks = {"hook_name": "blocks.1.hook_resid_pre", "model_from_pretrained_kwargs": {"center_writing_weights": True}}
    with pytest.warns(UserWarning, match="model_from_pretrained_kwargs"):
        theirs = saelens(hooks=hooks)
    centring = circuits.Dictionary.load(theirs, allow_poor_fit=True)
    plain = circuits.Dictionary.load(theirs, centred=False, allow_poor_fit=True)
    ours = circuits.patch(model, toys.mixed_task(), centring[:8])
    close(
        ours.values,
        circuits.patch(toys.bridge(folder("gpt2"), processed=True), toys.mixed_task(), plain[:8]).values,
        1e-4,
    )


@pytest.mark.parametrize(
    ("module", "site", "options"),
    [
        ("layers.3", "r4", {}),
        ("h.3.attn", "a3", {"activation": "groupmax"}),
        ("layers.3.mlp", "m3", {"transcode": True, "skip_connection": True}),
    ],
)
def test_sparsify_objects_and_folders(module, site, options, tmp_path):
    theirs = sparsify(**options)
    theirs.save_to_disk(tmp_path / module)
    (ours,) = circuits.Dictionary.load_all(tmp_path)
    found = theirs(X.flatten(0, 1))
    features = torch.zeros(18, 48).scatter(1, found.latent_indices, found.latent_acts)
    agree(ours, features.view(2, 9, 48), found.sae_out.view_as(X))
    assert ours.site == site and ours.digest == circuits.Dictionary.load(theirs, module).digest


@pytest.mark.parametrize(("suffix", "site"), [("res", "r5"), ("mlp", "m4"), ("att", "z4"), ("transcoders", "m4")])
def test_gemma_scope_from_the_hub(suffix, site, tmp_path, monkeypatch):
    theirs = saelens("JumpReLUSAE", apply_b_dec_to_input=False)
    snapshot, inner = tmp_path / f"models--google--gemma-scope-2b-pt-{suffix}", "layer_4/width_16k/average_l0_71"
    (snapshot / inner).mkdir(parents=True)
    np.savez(snapshot / inner / "params.npz", **{name: x.numpy() for name, x in theirs.state_dict().items()})
    asked = []
    monkeypatch.setattr(
        dictionaries.huggingface_hub, "snapshot_download", lambda *a, **k: asked.append((a, k)) or snapshot
    )
    ours = circuits.Dictionary.load(f"google/gemma-scope-2b-pt-{suffix}/{inner}")
    agree(ours, theirs.encode(X), theirs(X))
    assert (ours.site, ours.reads) == (site, "normalised" if suffix == "transcoders" else None)
    (((repository,), options),) = asked
    assert repository == f"google/gemma-scope-2b-pt-{suffix}"
    assert all(name.startswith(inner) and "*" not in name for name in options["allow_patterns"])


def test_a_proxys_error_names_the_dictionary(monkeypatch):
    def refuse(*_, **__):
        raise dictionaries.huggingface_hub.utils.httpx.ProxyError("407")

    monkeypatch.setattr(dictionaries.huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(FileNotFoundError, match=r"did not give owner/saes \(ProxyError\)"):
        circuits.Dictionary.load("owner/saes/layers.3")


def gemma_weights(width=32):
    rng = np.random.default_rng(2)
    sizes = {"w_enc": (width, 48), "w_dec": (48, width), "b_enc": 48, "b_dec": width, "threshold": 48}
    return {name: rng.normal(0, 0.4, size).astype(np.float32) for name, size in sizes.items()}


@pytest.fixture
def loaders(tmp_path, monkeypatch):
    """SAELens's own loaders, to which `tmp_path` is the hub."""
    module = pytest.importorskip("sae_lens.loading.pretrained_sae_loaders")

    def download(repo_id, filename, subfolder="", **_):
        return tmp_path / repo_id / subfolder / filename

    def shapes(repo_id, filename):
        return {name: x.shape for name, x in safetensors.torch.load_file(download(repo_id, filename)).items()}

    monkeypatch.setattr(module, "hf_hub_download", download)
    monkeypatch.setattr(module, "get_safetensors_tensor_shapes", shapes)
    return module


def loaded_by(loaders, loader, *place, **options):
    config, weights, _ = getattr(loaders, loader)(*place, **options)
    theirs = pytest.importorskip("sae_lens").SAE.from_dict(loaders.handle_config_defaulting(config))
    theirs.load_state_dict(weights)
    return theirs.requires_grad_(False)


def test_gemma_scopes_embedding_dictionary_is_rescaled_as_saelens_does(loaders, tmp_path):
    place = "google/gemma-scope-2b-pt-res", "embedding/width_4k/average_l0_6"
    (folder := tmp_path.joinpath(*place)).mkdir(parents=True)
    np.savez(folder / "params.npz", **gemma_weights())
    theirs = loaded_by(loaders, "gemma_2_sae_huggingface_loader", *place, cfg_overrides={"d_in": 32, "d_sae": 48})
    ours = circuits.Dictionary.load(folder)
    agree(ours, theirs.encode(X), theirs(X))
    moved = circuits.Dictionary.load(folder.rename(tmp_path / "moved"), "hook_embed")
    assert ours.site == circuits.Dictionary.load(theirs).site == "r0" and moved.digest == ours.digest


@pytest.mark.parametrize(
    ("inner", "site"),
    [
        ("resid_post/layer_4_width_16k_l0_small", "r5"),
        ("attn_out_all/layer_4_width_16k_l0_big", "z4"),
        ("mlp_out/layer_4_width_16k_l0_small", "m4"),
        ("transcoder/layer_4_width_16k_l0_small", "m4"),
        ("transcoder_all/layer_4_width_16k_l0_small_affine", "m4"),
    ],
)
def test_gemma_scope_2_is_read_as_saelens_reads_it(loaders, inner, site, tmp_path):
    repository = "google/gemma-scope-2-1b-pt"
    (folder := tmp_path / repository / inner).mkdir(parents=True)
    weights = {name: torch.tensor(x) for name, x in gemma_weights().items()}
    if "affine" in inner:
        weights["affine_skip_connection"] = X[0].T @ X[1] / 50
    safetensors.torch.save_file(weights, folder / "params.safetensors")
    (folder / "config.json").write_text(json.dumps(loaders._infer_gemma_3_raw_cfg_dict(repository, inner)))
    theirs = loaded_by(loaders, "gemma_3_sae_huggingface_loader", repository, inner)
    (ours,) = circuits.Dictionary.load_all(tmp_path)
    agree(ours, theirs.encode(X), theirs(X))
    assert (ours.site, ours.reads) == (site, "mlp_input" if "transcoder" in inner else None)
    assert ours.digest == circuits.Dictionary.load(theirs).digest
    assert ours.digest == circuits.Dictionary.load(shutil.copytree(folder, tmp_path / "moved")).digest
    (folder / "config.json").unlink()
    assert ours.digest == circuits.Dictionary.load(folder).digest


@pytest.mark.parametrize("kind", ["Standard", "TopK", "JumpReLU", "Gated", "BatchTopK"])
def test_what_saelens_saves_after_training(kind, tmp_path):
    trained = saelens(f"{kind}TrainingSAE", **({"k": 5} if "TopK" in kind else {}))
    trained.save_inference_model(tmp_path)
    theirs = pytest.importorskip("sae_lens").SAE.load_from_disk(tmp_path).requires_grad_(False)
    agree(circuits.Dictionary.load(tmp_path), theirs.encode(X), theirs(X))
    if kind != "BatchTopK":
        close(circuits.Dictionary.load(trained).decode(circuits.Dictionary.load(trained).encode(X)), theirs(X), 2e-4)


@pytest.fixture
def saved(tmp_path):
    """A folder as sparsify writes it."""
    (folder := tmp_path / "layers.1").mkdir()
    weights = {"encoder.weight": X[0], "encoder.bias": X[0, :, 0], "W_dec": X[1], "b_dec": X[1, 0]}
    safetensors.torch.save_file({name: x.bfloat16() for name, x in weights.items()}, folder / "sae.safetensors")
    (folder / "cfg.json").write_text('{"d_in": 32, "k": 2}')
    return folder


def as_saelens(folder, extra=(), **config):
    weights = {
        **{name: torch.ones(9) for name in extra},
        "W_enc": X[0].T.contiguous(),
        "b_enc": X[0, :, 0].clone(),
        "W_dec": X[1].clone(),
        "b_dec": X[1, 0].clone(),
    }
    safetensors.torch.save_file(weights, folder / "sae_weights.safetensors")
    (folder / "cfg.json").write_text(json.dumps({"hook_name": "blocks.0.hook_mlp_out", **config}))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: (f / "cfg.json").unlink(), "no cfg.json beside the weights"),
        (lambda f: (f / "cfg.json").write_text('{"d_in": 32}'), "lacks 'k'"),
        (lambda f: (f / "cfg.json").write_text('{"k": 10}'), "k must be a whole number from 1 to 9"),
        (lambda f: (f / "sae.safetensors").write_text("version https://git-lfs"), "Git LFS pointer"),
        (lambda f: (f / "params.npz").write_bytes(b"PK\x03\x04"), "cut short"),
        (lambda f: (f / "sae.safetensors").unlink(), "has none of"),
        (lambda f: shutil.move(f / "sae.safetensors", (f / "a").mkdir() or f / "a"), "in the folders a. Give one"),
        (lambda f: as_saelens(f, normalize_activations=True), "not saved with the weights"),
        (lambda f: as_saelens(f, architecture="batchtopk"), "save_inference_model"),
        (lambda f: as_saelens(f, architecture="gated"), "lacks 'r_mag'"),
        (lambda f: as_saelens(f, hook_head_index=3), "single head"),
        (lambda f: as_saelens(f, hook_name="blocks.0.mlp.hook_post"), "no site that a dictionary can stand at"),
        (lambda f: as_saelens(f, architecture="transcoder", hook_name_out="m0"), "with reads="),
        (lambda f: (f / "cfg.json").write_text('{"k": null}'), "k is null"),
        (lambda f: (f / "cfg.json").write_text('{"k": 2, "transcode": null}'), "transcode is None"),
        (lambda f: (f / "cfg.json").write_text('{"k": 2, "skip_connection": true}'), "lacks 'W_skip'"),
        (lambda f: (f / "cfg.json").write_text('{"k": 2, "normalize_io": true}'), "'normalize_io' is none of"),
        (lambda f: as_saelens(f, architecture="topk", k=None), "k is null"),
        (lambda f: as_saelens(f, activation_fn="topk", activation_fn_kwargs={"k": None}, k=None), "k is null"),
        (lambda f: as_saelens(f, k=2), "those of a top-k dictionary"),
        (lambda f: as_saelens(f, apply_b_dec_to_input=None), "true or false"),
        (lambda f: as_saelens(f, ["threshold"]), "has the weight 'threshold'"),
        (lambda f: as_saelens(f, hook_name_out="blocks.1.hook_mlp_out"), "is an autoencoder's"),
        (lambda f: as_saelens(f, architecture="transcoder", hook_name_out="blocks.1.hook_mlp_out"), "another layer"),
        (lambda f: as_saelens(f, hook_name="vision_model.encoder.layers.0"), "no site that a dictionary can stand"),
    ],
)
def test_a_bad_folder_names_its_remedy(saved, spoil, message):
    assert circuits.Dictionary.load(saved).site == "r2"
    spoil(saved)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        circuits.Dictionary.load(saved)


def test_sparsify_keeps_each_of_several_seeds_in_a_folder_under_its_module(saved):
    (seed := saved.with_name("run") / "layers.0.mlp" / "seed3").parent.mkdir(parents=True)
    assert circuits.Dictionary.load(saved.rename(seed)).site == "m0"


def test_a_renamed_folder_needs_its_site(saved):
    renamed = saved.rename(saved.with_name("my sae"))
    with pytest.raises(ValueError, match=r"'my sae' is no site .* Give site="):
        circuits.Dictionary.load(renamed)
    assert circuits.Dictionary.load(renamed, "blocks.2.hook_attn_out").site == "a2"


def test_weights_that_do_not_fit_or_are_not_finite_are_refused():
    with pytest.raises(ValueError, match=r"decoder has shape \(32, 9\)"):
        circuits.Dictionary("r1", X[0], X[1].T)
    with pytest.raises(ValueError, match="encoder holds NaN"):
        circuits.Dictionary("r1", X[0].log(), X[1])
