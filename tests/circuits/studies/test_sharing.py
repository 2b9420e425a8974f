"""What a study writes can be shared: a file holds no text, id or path that the study's page does not show.

Every text has the word `SAID`, which the toys have a token for. Each id and speaker has `WHO`, and each path `WHERE`.
"""

import pickle
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import circuits
from circuits import files
from circuits.cli import main
from circuits.studies import bias, continual, core, reserve
from tests.support import language, toys

SAID, WHO, WHERE = "Paris", "zq-participant", "zq-ward"
TEXTS = [f"{SAID} {sentence}" for sentence in language.SENTENCES]


@pytest.fixture
def ward(tmp_path):
    (tmp_path / WHERE).mkdir()
    return tmp_path / WHERE


@pytest.fixture
def written(monkeypatch):
    """Every file that was removed, such as a stage's checkpoint, and then all that a folder still has."""
    removed, remove = {}, files.remove

    def kept(*paths):
        removed.update({Path(path): Path(path).read_bytes() for path in paths if path and Path(path).is_file()})
        remove(*paths)

    monkeypatch.setattr(files, "remove", kept)
    return lambda out: removed | {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


def leaks(out, contents):
    """The files whose name or content has a marker. The page may show texts, and a tokenizer has every word."""
    found = []
    for path, content in contents.items():
        name = path.relative_to(out).as_posix()
        if name == "report.html":
            content = re.sub(rb"<td>[^<]*</td>", lambda cell: cell[0].replace(SAID.encode(), b""), content)
            content = content.partition(b"</head>")[2]
        markers = [WHO, WHERE, out.parent.name, *([] if path.name == "tokenizer.json" else [SAID])]
        found += [(name, marker) for marker in markers if marker in name or marker.encode() in content]
    return found


def opening(out):
    """The text of the page between its title and its first table."""
    return (out / "report.html").read_text().partition("</h1>")[2].partition("<table")[0]


def transcripts(ward):
    """Two visits of each of twelve participants."""
    for number, text in enumerate(TEXTS[:24]):
        path = ward / "transcripts" / ("control", "dementia")[number // 12] / f"{WHO}{number // 2:02}-{number % 2}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return ward / "transcripts"


def test_the_masking_study(folder, ward, tmp_path, written, capsys):
    models = [shutil.copytree(folder(family), ward / family / "final") for family in ("gpt2", "neox")]
    out = tmp_path / "out"
    command = ["study", "reserve", "--texts", str(transcripts(ward)), "--group", rf"{WHO}\d+", "--out", str(out)]
    command += ["--kinds", "top", "--shares", "0.5", "--prompt", "", "--models", *map(str, models)]
    assert main(command) == 0
    result = circuits.read(out)
    assert result.models == ("final", "final (2)")
    for path in out.glob("stages/*.json"):
        circuits.read(path).to_table(out / f"{path.stem}.csv")
    contents = written(out) | {out / "log": "".join(capsys.readouterr()).replace(str(out), "").encode()}
    assert any(path.suffix == ".safetensors" for path in contents) and not leaks(out, contents)
    assert "Li et al. 2024" in opening(out) and "smoke preset" in opening(out)

    assert main([*command, "--overwrite", "--show-text"]) == 0
    assert {name for name, _ in leaks(out, written(out))} == {"report.html"}
    row = re.search(rf"<tr>\s*<td>{WHO}00-1</td>.*?</tr>", (out / "report.html").read_text(), re.S)
    assert TEXTS[1] in row[0]


def test_a_classification_names_its_texts_only_until_it_is_saved(model, ward, tmp_path):
    corpus = circuits.Corpus.read(transcripts(ward), group=rf"{WHO}\d+")
    result = reserve.classify(model, corpus, shares=[0.5])
    saved = circuits.read(result.save(tmp_path / "classes.json")).to_frame()
    assert [corpus.ids[int(number)] for number in saved["id"]] == result.to_frame()["id"].tolist()
    fitted = reserve.PairedPerplexity(model, [0.5]).fit(corpus, corpus.labels)
    pickled = pickle.dumps({name: value for name, value in vars(fitted).items() if name != "model"})
    assert not leaks(tmp_path, {tmp_path / "fitted": pickled, tmp_path / "saved": result.to_json().encode()})


def test_the_bias_study(folder, ward, tmp_path, written):
    known, out = toys.known_task(), tmp_path / "out"
    prompts = [[f"{prompt} {SAID} said that" for prompt in side] for side in (known.clean, known.corrupt)]
    pairs = circuits.Task(*prompts, known.answers, known.wrong_answers).save(ward / "pairs.json")
    (ward / "corpus.txt").write_text("\n".join(TEXTS))
    own = {"model": shutil.copytree(folder("known"), ward / "final"), "pairs": pairs, "corpus": ward / "corpus.txt"}
    bias.run(out, **own, size=1, variants=["nie"], evaluations=[], data=ward)
    assert not leaks(out, written(out))
    assert "Chintam et al. 2023" in opening(out) and "smoke preset" in opening(out)


def table(path, texts):
    path.write_text("text,label\n" + "".join(f"{text},{'ab'[number % 2]}\n" for number, text in enumerate(texts)))
    return path


def test_the_core_study(encoders, ward, tmp_path, written):
    sets = {name: table(ward / f"{name}.csv", TEXTS[first::3]) for first, name in enumerate(["train", "test", "ood"])}
    scale, out = replace(core.PRESETS["smoke"], pruning={"steps": 2, "batch_size": 4}), tmp_path / "out"
    core.run(out, scale, model=shutil.copytree(encoders["bert"], ward / "final"), **sets, seeds=1, checkpoints=1)
    assert not leaks(out, written(out))
    assert "Bhaskar et al. 2024" in opening(out) and "custom preset" in opening(out)


def test_the_continual_study(encoders, ward, tmp_path, written):
    """The folders' names do not say which is the RoBERTa. With one word in a text, that word is often the sink."""
    first, second = (shutil.copytree(encoders[kind], ward / kind / "final") for kind in ("bert", "roberta"))
    texts, out = [" ".join([SAID] * count) for count in range(1, 15)], tmp_path / "out"
    sequence = [table(ward / f"{name}.csv", texts) for name in "ab"]
    result = continual.run(out, model=first, rivals=[second], compare=[second], sequence=sequence, methods=["finetune"])
    assert not leaks(out, written(out))
    assert "Bai et al. 2024" in opening(out) and "smoke preset" in opening(out)
    assert result.settings["claims"][0][0] == "final (2) with finetune ends above final"
    (rival,) = map(circuits.read, out.glob("stages/learning*"))
    assert [each.settings["tune"]["lr"] for each in (result, rival)] == [2e-5, 1e-5]
    tokens = circuits.read(out / "sinks_finetune.json").tokens().set_index("token")["count"]
    assert tokens["(a word)"] > 0 and tokens.sum() == 3 * 4 * 4  # layers, heads and texts
