"""A saved result says how it was made, and holds neither the user's prompts nor a path on their machine."""

import json
import shutil
from unittest.mock import patch

import pytest
import torch

import circuits
from circuits.results import checksums, storage
from interventions import hooks
from interventions.model import without_path
from tests.support import calls, toys

# The tables of these show their prompts or tokens, or they have no result to save.
SHOW_TEXT = {"behaviour", "logit_lens", "describe", "sinks", "minimal_pairs", "perplexities"}
WORDS = "nurse", "pilot", "dancer", "queen", "said", "because"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", calls.names())
def test_files_hold_no_prompt_and_no_path_and_cost_one_hash_of_the_weights(model, folder, tmp_path, name):
    with patch.object(checksums, "weights_identity", wraps=checksums.weights_identity) as hashing:
        result = calls.CALLS[name](model, checkpoint=tmp_path / "checkpoint.safetensors")
    written = [path.read_bytes() for path in tmp_path.glob("checkpoint*")]
    assert written
    assert hashing.call_count == 1
    if name not in SHOW_TEXT:
        written.append(result.save(tmp_path / "result.json").read_bytes())
    # Steering keeps the model's replies, so a file may hold a word that the model said.
    replies = " ".join(result.to_frame()["replies"].explode()) if name == "steering" else ""
    unsaid = [word for word in WORDS if word not in replies]
    assert unsaid
    for private in str(folder("gpt2").parent), *(prompt for prompt, _ in calls.TASK.prompts("clean")), *unsaid:
        assert not any(private.encode() in content for content in written), private


def test_a_report_shows_prompts_that_the_saved_result_lacks(model, task, tmp_path):
    scores = circuits.patch(model, task[:2], "mlps", positions=[1, 2])
    opened = circuits.read(scores.save(tmp_path / "scores.json"))
    assert "The nurse said" in circuits.report(tmp_path / "fresh.html", scores).read_text("utf-8")
    assert "The nurse said" not in circuits.report(tmp_path / "opened.html", opened).read_text("utf-8")
    assert scores.settings["position_labels"] == {"1": "'The'", "2": "{who}"}
    assert opened.settings["position_labels"] == {"2": "{who}"}


def test_a_folder_is_named_without_its_path(tmp_path, monkeypatch):
    (tmp_path / "secret" / "final").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    for path in tmp_path / "secret" / "final", "secret/final", "./secret/final/", "../gone/final", r"C:\Users\me\final":
        assert without_path(path) == "final"
    for name in "gpt2", "EleutherAI/pythia-70m", "Qwen/Qwen2.5-0.5B@main", "":
        assert without_path(name) == name


def test_a_checkpoint_resumes_if_it_names_the_models_path_or_the_folder_has_moved(model, folder, task, tmp_path):
    path = tmp_path / "checkpoint.json"
    expected = circuits.patch(model, task, "mlps", checkpoint=path)
    _, saved = storage.load(path)
    saved["identity"]["model"] = str(folder("gpt2"))
    storage.save(path, "Checkpoint", saved, overwrite=True)
    moved = circuits.load(shutil.copytree(folder("gpt2"), tmp_path / folder("gpt2").name), device="cpu")
    calls.same(circuits.patch(moved, task, "mlps", checkpoint=path), expected)


def test_a_result_tells_models_of_one_name_apart(task):
    first, second = toys.random_model("llama"), toys.random_model("llama")
    second.load_state_dict(first.state_dict())

    def recorded(module):
        return circuits.patch(circuits.load(module, tokenizer=toys.tokenizer()), task, "m0").settings["weights_hash"]

    assert recorded(first) == recorded(second)
    with torch.no_grad():
        second.model.layers[1].self_attn.q_proj.weight[-1, -1] += 1e-3
    assert recorded(first) != recorded(second)


def test_the_hash_follows_an_edit_that_torch_does_not_count(folder, task):
    model = circuits.load(folder("gpt2"), device="cpu")
    subnetworks, found = circuits.Subnetworks(model, task), []
    for _ in range(2):
        with patch.object(checksums, "weights_identity", wraps=checksums.weights_identity) as hashing:
            results = [*circuits.acdc_sweep(model, task[:2], [1, 2], prefilter=5), subnetworks.family(0.5, 1, steps=1)]
        assert hashing.call_count == 2
        found += {result.settings["weights_hash"] for result in results}
        next(model.parameters()).data[-1, -1] += 1e-3
    assert len(found) == len(set(found)) == 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["patch", "behaviour", "describe", "acdc", "sinks", "rank_heads", "minimal_pairs"])
def test_a_result_says_which_hooks_it_was_made_under(model, plain, name):
    with model.hooks(fwd_hooks=hooks.ablate(model, "a1.h1", "zero")):
        hooked = calls.CALLS[name](model)
    (recorded,) = json.loads(hooked.to_json())["fields"]["settings"]["hooks"]
    assert "a1.h1" in recorded and "zero" in recorded
    assert recorded in repr(hooked)
    assert "hooks" not in plain(name).settings and "ablate" not in repr(plain(name))
