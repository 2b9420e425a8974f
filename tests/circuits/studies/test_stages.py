"""A study's folder resumes the same run, also one that an earlier release began, and no other."""

import ast
import json
import shutil
import warnings
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import circuits
from circuits.cli import main
from circuits.results.checksums import weights_identity
from circuits.runs import Stages, digest
from circuits.studies import continual, core, planning, reserve
from tests.support import language, toys

TEXTS = language.SENTENCES


def table(path, texts):
    path.write_text("text,label\n" + "".join(f"{text},{'ab'[number % 2]}\n" for number, text in enumerate(texts)))
    return path


def retrain(folder):
    weights = load_file(folder / "model.safetensors")
    save_file({name: 1.01 * weight for name, weight in weights.items()}, folder / "model.safetensors", {"format": "pt"})


def unfinish(out):
    for name in "results.json", "report.html":
        (out / name).unlink()


def test_a_retrained_folder_is_fine_tuned_again(encoders, tmp_path):
    sets = {name: table(tmp_path / f"{name}.csv", TEXTS[at::3]) for at, name in enumerate(["train", "test", "ood"])}
    scale, out = replace(core.PRESETS["smoke"], pruning={"steps": 1, "batch_size": 4}), tmp_path / "out"
    folder = shutil.copytree(encoders["bert"], tmp_path / "model")
    options = {"model": folder, **sets, "seeds": 1, "checkpoints": 1, "sparsities": [0.5], "progress": False}
    first = core.run(out, scale, **options)
    unfinish(out)
    retrain(folder)
    with pytest.raises(FileExistsError, match=r"fine-tuning.json is from another run"):
        core.run(out, scale, **options)
    assert core.run(out, scale, **options, overwrite=True).settings["weights_hash"] != first.settings["weights_hash"]


def test_a_retrained_rival_is_refused(encoders, tmp_path):
    rival, out = shutil.copytree(encoders["bert"], tmp_path / "rival"), tmp_path / "out"
    sequence = [table(tmp_path / f"{name}.csv", TEXTS[:12]) for name in "ab"]
    options = {"model": encoders["bert"], "rivals": [rival], "compare": (), "methods": "finetune", "progress": False}
    continual.run(out, sequence=sequence, **options)
    unfinish(out)
    retrain(rival)
    with pytest.raises(FileExistsError, match=r"learning_of_rival.json is from another run"):
        continual.run(out, sequence=sequence, **options)


def test_a_stage_that_knew_its_encoder_only_by_path_opens_and_then_knows_its_weights(model, encoders, tmp_path):
    folder, stages = str(shutil.copytree(encoders["bert"], tmp_path / "model")), Stages(tmp_path / "out")
    saved = circuits.Circuit.of(model, ["input->logits"])
    replace(saved, settings={"stage": digest(None, (folder, "texts", 3))}).save(stages.path("fine-tuning"))

    def stage():
        return stages.run("fine-tuning", folder, ("texts", 3), lambda checkpoint: pytest.fail("It ran again."))

    with pytest.warns(UserWarning, match="did not record which weights"):
        assert stage() == saved
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "An earlier release")
        assert stage() == saved
    retrain(Path(folder))
    with pytest.raises(FileExistsError, match="another model, data or settings"):
        stage()


def test_stages_that_were_named_after_a_whole_path_are_opened(folder, tmp_path, monkeypatch):
    source, stages = str(shutil.copytree(folder("gpt2"), tmp_path / "final")), Stages(tmp_path / "out")
    options = {"models": [source], "texts": circuits.Corpus(TEXTS[::4], "ab" * 6), "kinds": "top", "progress": False}
    expected = reserve.run(stages.out, **options)
    unfinish(stages.out)
    names = sorted(stages.out.glob("stages/*"))
    for stage in "ranking of", "classes by", "curves of":
        today = stages.path(f"{stage} final")
        stages.path(f"{stage} {source}").write_text(today.read_text().replace('"final"', json.dumps(source)))
        today.unlink()
    stages.path(f"sinks of {source}.0123456789abcdef", ".safetensors").touch()
    for name in "rank_heads", "classify", "degradation":
        monkeypatch.setattr(reserve.study, name, lambda *_, **__: pytest.fail("It ran again."))
    result = reserve.run(stages.out, **options)
    assert result.text() == expected.text() and result.samples().equals(expected.samples())
    checkpoint = stages.path("sinks of final.0123456789abcdef", ".safetensors")
    assert sorted(stages.out.glob("stages/*")) == [*names, checkpoint]


def test_a_begun_family_keeps_the_hash_that_its_files_have(model, tmp_path):
    stages, earlier = Stages(tmp_path), digest(weights_identity(model), "train", "means")
    assert stages.hash("family", model, ("train", "means")) != earlier
    (tmp_path / "stages").mkdir()
    stages.path(f"family.{earlier}.size-3-seed-0", ".safetensors").touch()
    assert stages.hash("family", model, ("train", "means")) == earlier
    assert stages.hash("family", model, ("other", "means")) != earlier


@pytest.mark.skipif(toys.HAS_HOOKED, reason="a family belongs to one version of TransformerLens")
def test_a_family_of_the_first_release_is_extended(tmp_path):
    saved = circuits.read(Path(toys.__file__).parents[1] / "fixtures/format_1/Family.json")
    model = circuits.load(toys.save(toys.known_model(), tmp_path / "known"), device="cpu")
    family = circuits.Subnetworks(model, toys.known_task()[::3]).family([0.6], [2], steps=3, extend=saved)
    assert torch.equal(family.kept[:-1], saved.kept) and family.seeds[-1] == 2


def test_a_family_that_knew_its_model_by_a_whole_path_is_extended(model, task, monkeypatch):
    subnetworks = circuits.Subnetworks(model, task)
    with monkeypatch.context() as patched:
        earlier = property(lambda key: digest(dict(sorted((key.settings | key.weights).items()))))
        patched.setattr("circuits.runs.checkpoints.RunKey.hash", earlier)
        patched.setattr("circuits.runs.pairs.name_of", lambda model: model.cfg.model_name)
        first = subnetworks.family([0.5], [0], steps=1)
    assert first.model != model.cfg.model_name
    assert subnetworks.family([0.5], [1], steps=1, extend=first).seeds == (0, 1)


@pytest.mark.parametrize("study", ["bias", "core", "continual"])
def test_a_command_takes_the_encoding_that_its_refusal_names(study, folder, encoders, tmp_path, monkeypatch, capsys):
    class Read(Exception):
        """The study has read its files, and is about to work."""

    def announce(seconds):
        raise Read

    files = [
        table(tmp_path / f"{name}.csv", [f"café {text}" for text in TEXTS[at::3]]) for at, name in enumerate("abc")
    ]
    for path in files:
        path.write_text(path.read_text(), "cp1252")
    pairs = toys.known_task().to_frame()[["clean", "corrupt"]].assign(answers="she", wrong_answers="he")
    pairs.to_csv(tmp_path / "pairs.csv", index=False)
    own = ["--pairs", tmp_path / "pairs.csv", "--spaced", "--corpus", files[0]]
    given = {
        "bias": ["--model", folder("known"), *own, "--size", 1, "--evaluations"],
        "core": ["--train", files[0], "--test", files[1], "--ood", files[2], "--as-written"],
        "continual": ["--model", encoders["bert"], "--sequence", *files, "--as-written"],
    }
    command = ["study", study, "--out", str(tmp_path / "out"), *map(str, given[study])]
    monkeypatch.setattr(planning, "announce", announce)
    assert main(command) == 2 and "--encoding" in capsys.readouterr().err
    with pytest.raises(Read):
        main([*command, "--encoding", "cp1252"])


def test_the_studies_import_only_names_that_a_package_exports():
    """The import contract in pyproject.toml sees modules, and this sees the names."""
    for path in Path(circuits.studies.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith(("circuits", "interventions.hooks")):
                hidden = {name.name for name in node.names} - set(getattr(import_module(node.module), "__all__", ()))
                assert node.module.startswith("circuits.studies") or not hidden, f"{path} imports {hidden}"
