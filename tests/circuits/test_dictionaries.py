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
    centring = circuits.Dictionary.load(theirs)
    plain = circuits.Dictionary.load(theirs, centred=False)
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


@pytest.fixture
def saved(tmp_path):
    """A folder as sparsify writes it."""
    (folder := tmp_path / "layers.1").mkdir()
    weights = {"encoder.weight": X[0], "encoder.bias": X[0, :, 0], "W_dec": X[1], "b_dec": X[1, 0]}
    safetensors.torch.save_file({name: x.bfloat16() for name, x in weights.items()}, folder / "sae.safetensors")
    (folder / "cfg.json").write_text('{"d_in": 32, "k": 2}')
    return folder


def as_saelens(folder, **config):
    weights = {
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
    ],
)
def test_a_bad_folder_names_its_remedy(saved, spoil, message):
    assert circuits.Dictionary.load(saved).site == "r2"
    spoil(saved)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        circuits.Dictionary.load(saved)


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
