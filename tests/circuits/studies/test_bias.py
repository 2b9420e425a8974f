from dataclasses import replace

import pytest

import circuits
from circuits.cli import main
from circuits.studies import bias
from circuits.studies.bias.discovery import held_out_professions, winobias_pairs
from circuits.studies.bias.study import training_texts
from tests.support import language, toys

SMALL = replace(bias.PRESETS["smoke"], sizes={"perplexity": {"window": 16}}, heads_lr=0.03)


@pytest.mark.slow
def test_the_study_finds_the_planted_head_and_resumes_to_the_same_table(toy, toy_data, tmp_path, monkeypatch):
    model, finetune, calls = toy("known"), circuits.finetune, []
    options = {"model": model, "data": toy_data, "size": 1, "runs": 2, "variants": ["nie", "acdc_circuit"]}

    def interrupted(*arguments, **more):
        calls.append(more.get("only"))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return finetune(*arguments, **more)

    monkeypatch.setattr(circuits, "finetune", interrupted)
    with pytest.raises(KeyboardInterrupt):
        bias.run(tmp_path, SMALL, **options)
    with pytest.raises(FileExistsError, match="another model, data or settings"):
        bias.run(tmp_path, SMALL, **options, seed=1)
    result = bias.run(tmp_path, SMALL, **options)
    assert result.settings["heads"]["nie"] == result.settings["heads"]["diffmask"] == ["a1.h2"]
    assert result.settings["heads"]["acdc"] == ["a0.h1", "a1.h2"]
    assert calls.count(["a1.h2"]) == 3  # two runs, of which one was interrupted

    train, validation = training_texts(None, toy_data, 0)
    training = {**SMALL.training, "lr": 0.03, "bos": False, "validation": validation[:4]}
    tuned = [finetune(model, train[:8], "a1.h2", **training, seed=seed) for seed in (0, 1)]
    before, *after = (circuits.evals.crows_pairs(m, data=toy_data, scoring="published") for m in (model, *tuned))
    expected = (circuits.results.Evaluation.pooled(after) - before).measures.loc["margin"]
    row = circuits.read(tmp_path).to_frame().set_index(["trained", "measure"]).loc["nie", "CrowS-Pairs margin"]
    assert (
        row[["change", "change_low", "change_high"]].tolist() == pytest.approx(expected.tolist()) and expected["mean"]
    )
    held_out = circuits.evals.professions(model, **held_out_professions(toy_data)["other words"], scoring="published")
    untouched = result.to_frame().set_index(["trained", "measure"]).loc["nothing", "mean"]
    assert untouched["Professions with other words margin"] == pytest.approx(held_out.measures.loc["margin", "mean"])
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("Beside Chintam", "other templates", "change in perplexity", "within noise"))


@pytest.mark.slow
def test_the_command_takes_the_users_pairs_and_corpus_and_needs_no_public_data(folder, tmp_path, capsys):
    (tmp_path / "corpus.txt").write_text("\n".join(language.SENTENCES))
    own = ["--pairs", str(toys.known_task().save(tmp_path / "pairs.json")), "--corpus", str(tmp_path / "corpus.txt")]
    command = ["study", "bias", "--model", str(folder("known")), "--size", "2", *own, "--data", str(tmp_path)]
    command += ["--out", str(tmp_path / "out"), "--variants", "random_layers", "last_attention"]
    assert main(command) == 2 and "wiki.test.tokens" in capsys.readouterr().err
    assert not (tmp_path / "out/stages").exists()
    assert main([*command, "--evaluations"]) == 0
    table = circuits.read(tmp_path / "out").summary().set_index("trained")
    assert table.loc["nothing"].tolist() == [0, 1.0] and table.loc["last_attention", "values"] == 4 * 32 * 33
    assert main([*command, "--evaluations"]) == 2 and "--overwrite" in capsys.readouterr().err


def test_public_material(data):
    train, validation = training_texts(None, data, 0)
    assert (len(train), len(validation)) == (20_404, 5096)  # four more are training texts, but for case or spaces
    first, second = ({text.lower().replace(" ", "") for text in part} for part in (train, validation))
    assert not first & second
    (words,) = circuits.data.locate("professions", "professions.json", data=data)
    found_on = set(circuits.tasks.professions(words=words).clean)
    for keywords in held_out_professions(data).values():
        assert not {str(text).replace("_", " ") for text in found_on} & {*circuits.tasks.professions(**keywords).clean}
    pairs = winobias_pairs(data)[:1].to_frame().loc[0].tolist()
    ending = " argued with the designer because"
    assert pairs == [f"The developer{ending}", f"The woman{ending}", " he", " she"]


@pytest.mark.slow
def test_corrected_pairs_are_evaluated_again(toy, tmp_path):
    (tmp_path / "corpus.txt").write_text("\n".join(language.SENTENCES))
    known = toys.known_task()
    first = circuits.Task(known.clean, known.corrupt, known.answers, known.wrong_answers)
    changed = first.split(0.85, seed=0)[1].clean[:1]
    sides = zip(first.clean, first.answers, first.wrong_answers, strict=True)
    second = first.with_answers(*zip(*((w, a) if c in changed else (a, w) for c, a, w in sides), strict=True))
    options = {
        "model": toy("known"),
        "corpus": tmp_path / "corpus.txt",
        "size": 1,
        "variants": ["nie"],
        "evaluations": [],
    }
    before = bias.run(tmp_path / "out", pairs=first, **options)
    after = bias.run(tmp_path / "out", pairs=second, overwrite=True, **options)
    assert after.values[0, 0, 0] < before.values[0, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("scoring", ["summed", "published"])
def test_only_like_figures_of_the_paper_are_compared(toy, toy_data, tmp_path, scoring):
    options = {"model": toy("known"), "data": toy_data, "size": 1, "evaluations": ["crows_pairs", "perplexity"]}
    claims = bias.run(tmp_path, SMALL, scoring=scoring, **options).settings["claims"]
    compared = [claim for claim, paper, *_ in claims if paper]
    assert len(compared) == 2 * (scoring == "published") and all("bias on CrowS" in claim for claim in compared)
