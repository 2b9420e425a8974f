import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers

import circuits
from circuits import Labelled, tasks
from circuits.cli import main
from circuits.methods.find import gate_training
from circuits.studies import core
from circuits.studies.core import material
from circuits.tasks.labelled import INFERENCE
from circuits.tuning import weights
from tests.support import toys

WORDS = toys.FEMALE + toys.MALE
PAIRS = [(f"The {word} ran", f"{verb} home") for word in WORDS for verb in ("he went", "she went", "it went")]
TEXTS = Labelled(PAIRS, INFERENCE * len(WORDS), INFERENCE)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return toys.save_encoder(tmp_path_factory.mktemp("encoder"), "bert", scrambled=False)


@pytest.mark.slow
def test_the_study_finds_a_planted_core_and_its_interaction(toy, tmp_path, monkeypatch):
    scale = replace(core.PRESETS["smoke"], grid=(0.6, 0.8), pruning={"steps": 100, "batch_size": 16})
    train, test = toys.planted_task()[::2], toys.planted_task()[1::2]
    options = {"classifier": toy("planted"), "train": train, "test": test, "ood": test, "sparsities": [0.5, 0.6]}
    family = core.run(tmp_path, scale, **options, seeds=4)
    assert family.core == toys.CORE
    assert all(set(family.circuit(0.6, seed)) & set(toys.REDUNDANT) for seed in range(4))
    interaction = circuits.read(tmp_path / "stages/interaction.json").summary().set_index("name")
    # The margin is 3 (x / 2 + clip(x)): 6 with both heads, 4.5 with one, and 0 with none.
    assert interaction.loc["margin: whole core", "score"] == pytest.approx(6 - 2 * 1.5, abs=0.15)
    assert (interaction.loc[["margin: whole core less random", "accuracy: whole core"], "low"] > 0).all()
    assert abs(interaction.loc["margin: random sets", "score"]) < 0.05
    page = (tmp_path / "report.html").read_text()
    assert all(title in page for title in ("Accuracy against sparsity", "Effective size", "Excess drop", "keep each"))

    update, steps = gate_training._backward, []
    monkeypatch.setattr(gate_training, "_backward", lambda *a: (steps.append(None), update(*a))[1])
    assert len(core.run(tmp_path, scale, **options, seeds=5, overwrite=True).seeds) == 10 and len(steps) == 200


def test_a_classifier_is_kept_at_given_shares_of_its_training_and_at_the_end(encoder, tmp_path):
    options = {"epochs": 5, "batch_size": 12}
    record = circuits.finetune_classifier(encoder, TEXTS, tmp_path / "shares", keep=[0.5, 0.01], **options)
    assert [folder.name for folder in record.folders] == ["step-1", "step-5", "step-10"]
    with pytest.raises(ValueError, match="shares of the training"):
        circuits.finetune_classifier(encoder, TEXTS, tmp_path / "percent", keep=[50, 100], **options)


def test_a_classifier_is_trained_kept_along_the_way_and_resumed(encoder, tmp_path, monkeypatch):
    merged = Labelled(PAIRS, ["non-entailment" if label == "neutral" else label for label in TEXTS.labels])
    options = {"labels": INFERENCE, "keep": 3, "epochs": 20, "lr": 0.01, "batch_size": 12}
    record = circuits.finetune_classifier(encoder, merged, tmp_path / "whole", **options)
    assert [folder.name for folder in record.folders] == ["step-13", "step-26", "step-40"]
    model, plain = (
        circuits.load(record.folders[-1]),
        transformers.AutoModelForSequenceClassification.from_pretrained(record.folders[-1]),
    )
    inputs = model.tokenizer(PAIRS, return_tensors="pt", return_token_type_ids=True)
    torch.testing.assert_close(model(PAIRS), plain(**inputs).logits, atol=1e-4, rtol=0)
    guesses = model(PAIRS).argmax(1).view(-1, 3)
    assert (
        model.labels == INFERENCE
        and (guesses[:, 0] == 0).all()
        and (guesses[:, 1] > 0).all()
        and (guesses[:, 2] == 2).all()
    )
    shown = circuits.behaviour(model, circuits.tasks.for_classifier(model, merged)).settings["prompts"][0]
    assert (shown["answer"], shown["wrong answer"]) == ("entailment", "neutral | contradiction")
    with pytest.raises(FileExistsError):
        circuits.finetune_classifier(encoder, merged, tmp_path / "whole", **options)

    seed, steps = weights._seed_dropout, []

    def interrupted(*arguments):
        steps.append(None)
        if len(steps) == 20:
            raise KeyboardInterrupt
        seed(*arguments)

    monkeypatch.setattr(weights, "_seed_dropout", interrupted)
    with pytest.raises(KeyboardInterrupt):
        circuits.finetune_classifier(encoder, merged, tmp_path / "broken", **options)
    resumed = circuits.finetune_classifier(encoder, merged, tmp_path / "broken", **options)
    assert len(steps) == 41 and torch.equal(resumed.losses, record.losses)
    for ours, theirs in zip(resumed.folders, record.folders, strict=True):
        assert (ours / "model.safetensors").read_bytes() == (theirs / "model.safetensors").read_bytes()


def test_labels_are_merged_after_the_choice_in_the_models_own_order(folder):
    model = circuits.load(folder("bert-classifier"), labels=["NEUTRAL", "contradiction", "Entailment"])
    model.head.classes.bias.data -= model(PAIRS).mean(0).detach()
    task = tasks.for_classifier(model, Labelled(PAIRS, ["non-entailment"] * len(PAIRS)))
    right = circuits.evaluate(model, task, "nodes", source="zero").per_pair[:, 0] > 0
    logits = model(PAIRS)
    assert torch.equal(right, logits.argmax(1) != 2) and not torch.equal(right, logits.softmax(1)[:, 2] < 0.5)


@pytest.mark.slow
def test_the_command_asks_for_a_label_order_that_it_cannot_read(folder, encoder, tmp_path, capsys):
    rows = [
        f'{index}\t"{a}\t{b}\t{label}\n' for index, ((a, b), label) in enumerate(zip(PAIRS, TEXTS.labels, strict=True))
    ]
    (tmp_path / "train.tsv").write_text("index\tsentence1\tsentence2\tgold_label\n" + "".join(rows) + "9\ta\tb\t-\n")
    rows = [f"non-entailment\t{b}\t{a}\t{'xy'[index % 2]}\n" for index, (a, b) in enumerate(PAIRS)]
    (tmp_path / "hans.txt").write_text("gold_label\tsentence1\tsentence2\tsubcase\n" + "".join(rows))
    (tmp_path / "dev.tsv").write_text((tmp_path / "train.tsv").read_text().replace(" ran", " said"))
    assert tasks.read_mnli(tmp_path / "train.tsv").texts == [(f'"{a}', b) for a, b in PAIRS]
    own = shutil.copytree(folder("bert-classifier"), tmp_path / "own")
    config = json.loads((own / "config.json").read_text())
    config |= {"id2label": {i: f"LABEL_{i}" for i in range(3)}, "label2id": {f"LABEL_{i}": i for i in range(3)}}
    (own / "config.json").write_text(json.dumps(config))
    command = ["study", "core", "--ood", str(tmp_path / "hans.txt"), "--seeds", "1", "--out", str(tmp_path / "out")]
    command += ["--train", str(tmp_path / "train.tsv"), "--test", str(tmp_path / "dev.tsv")]
    assert main([*command, "--classifier", str(own)]) == 2
    assert "--labels" in capsys.readouterr().err and not (tmp_path / "out/stages").exists()
    assert main([*command, "--classifier", str(own), "--labels", "contradiction", "neutral", "entailment"]) == 0
    assert circuits.read(tmp_path / "out/stages/subnetworks.json").sets == ("dev", "x", "y", "HANS non-entailed")
    assert main([*command, "--model", str(encoder), "--overwrite"]) == 0
    assert "2: step-2" in (tmp_path / "out/report.html").read_text()


def test_the_stand_in_for_paws_is_the_non_duplicates_of_highest_overlap(data):
    pairs = [("Is A taller than B?", "is b taller than a"), ("Why is it so?", "Why is it so?")]
    pairs += [(f"Who is {n}?", f"Where is {n + 1}?") for n in range(12)]
    texts = circuits.Labelled(pairs, ["not_duplicate", "duplicate", *["not_duplicate"] * 12], name="mine")
    found = material.gather("qqp-overlap", None, [texts], [], core.PRESETS["cpu"], data, 0)
    assert found.shifted[material.STAND_IN].texts == pairs[:1] and found.tested["mine"].texts == pairs[1:]


def test_no_training_text_is_tested_on_even_if_the_sample_lacks_it():
    scale, new = replace(core.PRESETS["smoke"], train=1, tested=None), Labelled([("A", "b")], ["neutral"], name="new")
    copies = Labelled([(first.upper(), f" {second}") for first, second in PAIRS[:5]], ["neutral"] * 5, name="copies")
    with pytest.warns(UserWarning, match="5 of the 6 test texts of both are also training texts"):
        found = material.gather("mnli", TEXTS, [new], [material.joined([copies, new], "both")], scale, None, 0)
    assert found.shifted["both"].texts == found.tested["new"].texts == new.texts
    task = toys.planted_task()
    with pytest.raises(ValueError, match="none is held out"):
        material.gather("mnli", task, [task[:4]], [task], scale, None, 0)


def test_paws_as_its_script_writes_it(tmp_path):
    (tmp_path / "paws.tsv").write_text(
        "id\tsentence1\tsentence2\tlabel\n1\tb'caf\\xc3\\xa9 ?'\tb\"it's\"\t0\n2\ta\t\t1\n"
    )
    with pytest.warns(UserWarning, match="1 of 2 rows"):
        paws = tasks.read_paws(tmp_path / "paws.tsv")
    assert (paws.texts, paws.labels) == ([("café ?", "it's")], ["not_duplicate"])
    with pytest.raises(ValueError, match=r"paws\.tsv: Unknown label '0'"):
        tasks.read_mnli(tmp_path / "paws.tsv")


def test_the_public_sets_and_that_no_tested_hans_row_is_trained_on(data):
    subcases = tasks.read_hans(data / "hans/heuristics_evaluation_set.txt")
    assert [len(pairs) for pairs in subcases.values()] == [200] * 30
    assert len(tasks.read_qqp(data / "qqp/dev.tsv")) == 2000
    found = material.gather("mnli", None, [], [], replace(core.PRESETS["cpu"], train=None), data, 0)
    assert len(found.train) > 12_990 and list(found.shifted) == ["Prep", "Swap", "If", "Verb"]
    assert not {*found.mixed.texts} & {
        text for texts in {**found.shifted, **found.others}.values() for text in texts.texts
    }
    with pytest.raises(FileNotFoundError, match=r"paws/dev_and_test\.tsv is missing"):
        material.gather("qqp", None, [], [], core.PRESETS["cpu"], data, 0)


def test_joined_tasks_keep_how_their_prompts_are_written():
    chat = circuits.Task(["Who ran?", "Who went?"], None, "she", "he", prefill=["It was", "That was"], as_written=True)
    both = material.joined([chat[0], chat[1]], "both")
    assert both == chat and both.as_written
    with pytest.raises(ValueError, match="differ in chat"):
        material.joined([chat, circuits.Task(["The nurse said"], None, " she", " he")], "both")


def test_a_given_classifier_is_not_tested_on_the_presets_training_rows(data, tmp_path, monkeypatch):
    gather, found = material.gather, []

    def gather_and_stop(*arguments):
        found.append(gather(*arguments))
        raise KeyboardInterrupt

    monkeypatch.setattr(material, "gather", gather_and_stop)
    for options in {}, {"classifier": "unused"}:
        with pytest.raises(KeyboardInterrupt):
            core.run(tmp_path, "cpu", data=data, **options)
    tested = {text for part in found[1].shifted.values() for text in part.texts}
    assert tested and not tested & set(found[0].mixed.texts)
