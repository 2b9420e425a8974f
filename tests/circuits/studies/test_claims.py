"""The verdicts on the papers' claims, and each `paper` preset from end to end on a toy."""

import html
import re
from dataclasses import replace
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import circuits
from circuits import Labelled
from circuits.results import Generalisation
from circuits.results.base import unmeasured
from circuits.studies import bias, continual, core, planning, reserve
from circuits.studies.bias.mitigation import claims as bias_claims
from circuits.studies.claims import FAILS, HOLDS, HOLDS_SMALLER, SMALLER, UNCLEAR, Interval, above, section
from circuits.studies.continual import findings
from circuits.studies.core.findings import grows, shared_words, spread, super_additive
from circuits.tasks.labelled import INFERENCE
from tests.support import language, toys
from tests.support.sequences import TASKS


def test_a_verdict_needs_the_whole_interval_on_one_side():
    runs = [2.0, 3.5, 2.5]
    estimate = Interval.over_runs(runs)
    assert estimate[1:] == pytest.approx(tuple(stats.ttest_1samp(runs, 0).confidence_interval()))
    cases = estimate, estimate.times(-1), Interval.over_runs(runs, noise=3), Interval.over_runs([4])
    assert [above("", None, each).verdict for each in cases] == [HOLDS, FAILS, UNCLEAR, UNCLEAR]
    assert above("", 1, Interval.over_runs([1, 1, 1])) == ("", "+1.0", "+1.0 (no interval)", UNCLEAR, None)
    assert Interval(0.0, 0.0, 0.0).times(-1).text("+.1f") == "+0.0 (+0.0 to +0.0)"
    assert above("", None, Interval.over_runs([np.nan] * 2)).ours == "not measurable in this run"


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [(1, 5, HOLDS), (4, 5, HOLDS), (1, 2, HOLDS_SMALLER), (-1, 2, SMALLER), (-1, 5, UNCLEAR), (-2, -1, FAILS)],
)
def test_an_effect_is_smaller_only_if_the_interval_excludes_the_papers(low, high, verdict):
    ours = Interval((low + high) / 2, low, high)
    assert above("", 3, ours).verdict == verdict
    assert above("", 4, Interval(*(number + 1 for number in ours)), level=1).verdict == verdict
    assert "smaller" not in above("", "3, in other units", ours).verdict


def test_the_figure_has_the_claims_with_a_number_in_the_paper_and_a_verdict():
    ours = Interval(1.0, 0.5, 2.0)
    rows = [above("a <b>", 3, ours), above("b", None, ours), above("c", 3, ours).undecided("it collapsed")]
    saved_earlier = ["d", "+3.0", "+1.0 (+0.5 to +2.0)", HOLDS]
    found = section([*rows, saved_earlier])
    (figure,) = found.figures
    point, paper = figure.data
    assert list(found.table) == ["claim", "paper", "ours", "verdict"] and len(found.table) == 4
    assert [*point.x, *point.error_x.arrayminus, *point.error_x.array, *paper.x] == [1, 0.5, 1, 3]
    assert [note.text for note in figure.layout.annotations] == ["a &lt;b&gt;"]
    assert not section([saved_earlier]).figures


def test_the_margin_shows_a_spread_that_saturated_accuracy_hides():
    rng = np.random.default_rng(0)
    fields = {"sets": ("in", "out"), "sizes": (50, 50), "majority": (0.5, 1.0), "seeds": tuple(range(12))}
    fields |= {"sparsities": (0.5,) * 12, "achieved": (0.5,) * 12, **unmeasured("", "")}
    accuracy, margin = rng.normal(0.7, [0.02, 0], (13, 2)), rng.normal(3, [0.1, 1], (13, 2))
    result = Generalisation(accuracy=torch.tensor(accuracy), margin=torch.tensor(margin), **fields)
    by_accuracy, by_margin = (spread(result, name, ["in"], ["out"], None) for name in ("accuracy", "margin"))
    ratio = margin[1:, 1].std() / margin[1:, 0].std()
    low, high = ratio / np.sqrt(stats.f.ppf([0.975, 0.025], 11, 11))
    assert by_margin.ours == f"{ratio:.1f} ({low:.1f} to {high:.1f})" and by_margin.verdict == HOLDS
    assert by_accuracy.verdict != HOLDS


@pytest.mark.parametrize(("attending", "verdict"), [([0, 1], HOLDS), ([0], UNCLEAR)])
def test_the_cores_attention_is_tested_against_random_heads_and_over_the_seeds(attending, verdict):
    """Every subnetwork keeps heads 0 and 1. Seed s keeps head 2 + s at both sparsities, and head 9 at one."""
    names = [f"a0.h{head}" for head in range(20)]
    kept = torch.zeros(6, 21, dtype=torch.bool)
    for run, seed in enumerate([0, 1, 2] * 2):
        kept[run, [0, 1, 2 + seed, 20, *[9] * (run < 3)]] = True
    family = SimpleNamespace(kept=kept, names=(*names, "m0"), seeds=(0, 1, 2) * 2, seed=0)
    overlap = np.linspace(0.02, 0.01, 20)[::-1] + np.isin(range(20), attending) / 2
    core, by_seed = shared_words(family, pd.Series([*overlap, 0.9], [*names, "uniform"]))
    means = np.array([overlap[list(pair)].mean() for pair in combinations(range(20), 2)])
    lead, p = re.fullmatch(r"(\S+) \(p = (\S+) against random heads\)", core.ours).groups()
    assert float(lead) == pytest.approx(overlap[:2].mean() - overlap[2:].mean(), abs=1e-3) and core.verdict == verdict
    assert float(p) == pytest.approx(np.mean(means >= means[0]), rel=0.25)
    leads = [overlap[[0, 1, head]].mean() - np.delete(overlap, [0, 1, head]).mean() for head in (2, 3, 4)]
    assert by_seed.ours == Interval.over_runs(leads).text("+.3f")


def test_two_variants_are_paired_by_seed():
    """The seeds differ by far more than the variants, and all items of a run agree."""
    fields = {"names": ("share", "margin"), "items": {}, "weights": torch.ones(9), "clusters": torch.arange(9)}
    fields |= unmeasured("", "") | {"task": "CrowS-Pairs"}
    found, lead = torch.tensor([0.1, 0.5, 0.8, 0.3]).double(), torch.tensor([0.010, 0.012, 0.014, 0.012]).double()
    results = {
        name: {"crows_pairs": circuits.results.Evaluation(values=runs[:, None, None].expand(4, 9, 2), **fields)}
        for name, runs in {"nie": found, "random": found + lead}.items()
    }
    share, margin = bias_claims(results, True, False)
    expected = stats.ttest_rel(found + lead, found).confidence_interval()
    assert share.effects == pytest.approx([1.2, 100 * expected.low, 100 * expected.high, 2.1, 0], abs=0.03)
    assert (share.verdict, margin.verdict, margin.paper) == (HOLDS_SMALLER, HOLDS, "")


def test_a_larger_model_may_lead_by_the_papers_measure_and_trail_by_the_rise():
    curves = torch.tensor([[40.0, 80, 160], [10, 40, 160]]).double()[:, None, :, None]
    scatter = torch.rand(2, 1, 3, 30, generator=torch.Generator().manual_seed(0)) / 100
    fields = {"models": ("small", "large"), "masks": ("bidirectional",), "shares": (0, 0.5, 1), "written": ()}
    result = reserve.Degradation(
        perplexity=curves * (1 + scatter), classified={"score": []}, **fields, **unmeasured("", "")
    )
    rows = reserve.study.claims(result, {"small": ("gpt2", 1), "large": ("gpt2", 2)}, True)
    expected = [("+0.69", HOLDS), ("-0.69", FAILS), ("+0.69", HOLDS)]  # the log of 2
    assert [(row.ours[:5], row.verdict) for row in rows] == expected


def test_a_text_that_rules_the_mean_is_reported_and_does_not_rule_the_geometric_one():
    perplexity = torch.full((2, 1, 2, 20), 10.0).double()
    fields = {"models": ("steady", "upset"), "masks": ("top",), "shares": (0, 1), "written": ()}
    fields |= unmeasured("", "", factor=10) | {"pairs": 20}
    assert len(reserve.Degradation(perplexity=perplexity, **fields).figures()) == 1
    perplexity[1, 0, 1, 0] *= np.exp(20)
    result = reserve.Degradation(perplexity=perplexity, **fields)
    assert "most of the mean perplexity of upset." in result.notes()[-1] and len(result.figures()) == 2
    assert result.areas()[0, :, 0] == pytest.approx([0, (20 - np.log(20)) / 2])
    assert result.areas(geometric=True)[0, :, 0] == pytest.approx([0, 1 / 2])


def learned(model, majority=50, **final):
    """A result of continual learning, from each method's final accuracy in three orders."""
    accuracy = torch.tensor(list(final.values())).double()[..., None, None, None].expand(-1, -1, 2, 2, 2)
    fields = {"methods": tuple(final), "tasks": ("a", "b"), "orders": torch.tensor([[0, 1]] * 3)}
    about = unmeasured("continual", model, majority=[majority] * 2, tune={"lr": 1}, max_length=9)
    return circuits.continual.Continual(accuracy=accuracy, **fields, **about)


KINDS = {"one": "bert", "other": "roberta"}


def test_a_claim_goes_the_way_of_the_papers_figures():
    bert = learned("one", finetune=[60, 70, 80], prescale=[70, 81, 92], idbr=[60, 70, 80.5])
    rows = findings.claims([bert, learned("other", finetune=[61, 69, 81])], KINDS, {}, "db")
    assert [(row.claim, row.paper, row.verdict) for row in rows] == [
        ("prescale ends above finetune", "+33.5", HOLDS_SMALLER),
        ("idbr ends above prescale", "+0.1", FAILS),
        ("other with finetune ends above one", "+5.7", SMALLER),
    ]
    roberta = learned("other", finetune=[61, 69, 81], prescale=[70, 80, 90])
    rows = findings.claims([roberta, learned("one", finetune=[60, 70, 80])], KINDS, {}, "db")
    assert [(row.claim, row.paper) for row in rows] == [
        ("prescale ends above finetune", "+27.8"),
        ("other ends above one with finetune", "+5.7"),
    ]


def test_each_encoder_stands_beside_the_papers_rows_for_its_own_type():
    results = [learned(name, finetune=[60, 70, 80]) for name in ("other", "one")]
    table = findings.beside_the_paper(results, KINDS, "news", TASKS[0]).table
    assert table[["model", "paper model", "paper acc", "paper fgt"]].to_numpy().tolist() == [
        ["other", "roberta-base", 70.61, 18.24],
        ["one", "bert-base-cased", 68.98, 17.13],
    ]


def test_a_lead_over_a_collapsed_run_gets_no_verdict():
    (row,) = findings.claims([learned("one", 60, finetune=[60, 70, 80], prescale=[70, 81, 92])], KINDS, {}, "db")
    assert row.verdict == UNCLEAR and "finetune ends no better than guessing in 1 order" in row.ours


@pytest.mark.parametrize(
    ("first", "last", "verdict"),
    [
        ([0.9, 0.9, 0.9, 0.9], [0.9, 0.5, 0.5, 0.5], HOLDS),
        ([0.5, 0.5, 0.5, 0.5], [0.9, 0.5, 0.5, 0.5], UNCLEAR),  # the first checkpoint only guesses
        ([0.9, 0.5, 0.5, 0.5], [0.9, 0.9, 0.9, 0.9], FAILS),
    ],
)
def test_growth_from_a_size_that_means_nothing_gets_no_verdict(first, last, verdict):
    shares = (0.2, 0.4, 0.6) * 2
    fields = {"sets": ("a",), "sizes": (9,), "majority": (0.5,), "sparsities": shares, "achieved": shares}
    fields |= {"seeds": (0, 0, 0, 1, 1, 1), **unmeasured("", "")}
    early, late = (
        Generalisation(accuracy=torch.tensor([full, *pruned, *pruned])[:, None], **fields)
        for full, *pruned in (first, last)
    )
    assert grows(early, late, ["a"], None).verdict == verdict


def test_a_claim_about_bias_has_the_interval_of_the_reports_table():
    fields = {"names": ("share",), "items": {}, "weights": torch.ones(20), "clusters": torch.arange(20)}
    fields |= unmeasured("", "") | {"task": "Professions"}
    values = torch.rand(4, 20, 1, generator=torch.Generator().manual_seed(0)).double()
    before, after = (circuits.results.Evaluation(values=part, **fields) for part in (values[:1], values[1:]))
    row = bias.Mitigation.of({"nothing": [before], "nie": [after]}, {}).to_frame().iloc[1]
    (claim,) = bias_claims({"nothing": {"professions": before}, "nie": {"professions": after}}, False, False)
    mean, low, high = -100 * row[["change", "change_high", "change_low"]]
    assert claim.ours == f"{mean:+.1f} ({low:+.1f} to {high:+.1f})" and "not held out" in claim.claim


def test_the_interval_of_pooled_runs_has_students_width():
    """All items of a run agree here, so the seeds are the only noise."""
    means = torch.tensor([0.1, 0.4, 0.3]).double()
    fields = {"names": ("margin",), "items": {}, "weights": torch.ones(9), "clusters": torch.arange(9)}
    pooled = circuits.results.Evaluation(values=means[:, None, None].expand(3, 9, 1), **fields, **unmeasured("", ""))
    assert [pooled.low, pooled.high] == pytest.approx(stats.ttest_1samp(means, 0).confidence_interval(), abs=0.05)


def test_durations():
    assert list(map(planning.duration, (5, 600, 4e6))) == ["under 2 minutes", "about 10 minutes", "about 46 days"]


@pytest.fixture
def finished(tmp_path, capsys):
    """The study said its time first, and its report opens with claims. Those are returned."""

    def check(result):
        page, claims = (tmp_path / "out/report.html").read_text(), circuits.read(tmp_path / "out").settings["claims"]
        assert capsys.readouterr().err.count("Estimated time: ") == 1 and claims == result.settings["claims"]
        assert re.findall("<h2>(.*?)</h2>", html.unescape(page.partition("</h1>")[2]))[1] == "The paper's claims"
        return " ".join(row[0] for row in claims)

    return check


# These runs keep all of a preset but its numbers of steps and of repeats, which no toy would make affordable.


@pytest.mark.filterwarnings("error::circuits.runs.sanity.BehaviourWarning")
@pytest.mark.slow
def test_the_paper_preset_of_continual_learning(encoders, tmp_path, monkeypatch, finished):
    monkeypatch.setattr("circuits.runs.sanity._problem", lambda *_: "An untrained head fails, which is no news.")
    scale = continual.PRESETS["paper"]
    settings = replace(
        scale.settings, max_length=16, comparators=replace(scale.settings.comparators, adaptation_steps=2)
    )
    monkeypatch.setitem(continual.PRESETS, "paper", replace(scale, settings=settings))
    for task in TASKS[:2]:
        rows = "".join(f"{text},{label}\n" for text, label in zip(task.train.texts, task.train.labels, strict=True))
        (tmp_path / f"{task.name}.csv").write_text("text,label\n" + "\n".join(rows.splitlines()[:10]))
    models = {"model": str(encoders["bert"]), "rivals": [str(encoders["roberta"])], "compare": ()}
    files = [tmp_path / "a.csv", tmp_path / "b.csv"]
    result = continual.run(tmp_path / "out", "paper", sequence=files, orders=1, **models)
    assert result.methods == scale.methods and result.to_frame()["acc"].notna().all()
    claims = finished(result)
    assert "prescale ends above l2p" in claims and "with prescale ends above" in claims
    (rival,) = map(circuits.read, (tmp_path / "out/stages").glob("learning*"))
    assert rival.settings["tune"]["epochs"] == 5 and torch.equal(rival.orders, result.orders)


@pytest.mark.slow
def test_the_paper_preset_of_gender_bias(toy, toy_data, tmp_path, finished):
    scale = bias.PRESETS["paper"]
    shorter = {"search": replace(scale.search, diffmask_steps=20), "training": {**scale.training, "epochs": 2}}
    scale = replace(scale, **shorter, sizes={**scale.sizes, "perplexity": {"window": 16}})
    result = bias.run(tmp_path / "out", scale, model=toy("known"), data=toy_data, size=1, runs=1)
    assert result.variants == ("nothing", *bias.VARIANTS) and result.values[..., 0].isfinite().all()
    assert "After tuning acdc_layers, bias on CrowS-Pairs is lower than after tuning random_layers" in finished(result)


@pytest.mark.slow
def test_the_paper_preset_of_head_masking(folder, tmp_path, finished):
    larger = toys.random_model("gpt2")
    larger.config.n_layer += 1
    models = [folder("gpt2"), toys.save(type(larger)(larger.config), tmp_path / "larger")]
    texts = circuits.Corpus(language.SENTENCES[::4], "ab" * 6)
    result = reserve.run(tmp_path / "out", "paper", models=models, texts=texts, prompt="The")
    assert result.masks[-2:] == ("random 4", "random 5") and len(result.shares) == 34
    assert f"larger is more resilient than {models[0].name} to random masks" in finished(result)
    model, draw = circuits.load(models[0]), result.masks.index("random 3")
    controls = [text for _, text, label, *_ in texts.split(0.4, 0)[1] if label == "a"]
    expected = reserve.perplexities(model, controls, [reserve.mask(model, None, 0.51, "random", seed=2)])
    np.testing.assert_allclose(result.perplexity[0, draw, 17], expected[0], rtol=1e-4)


@pytest.mark.slow
def test_the_paper_preset_of_the_heuristic_core(encoders, tmp_path, finished):
    scale, words = core.PRESETS["paper"], toys.FEMALE + toys.MALE
    pairs = [(f"The {word} ran", f"{verb} home") for word in words for verb in ("he went", "she went", "it went")]
    texts = Labelled(pairs, INFERENCE * len(words), INFERENCE)
    scale = replace(scale, grid=scale.grid[3::8], grid_seeds=2, pruning={**scale.pruning, "steps": 2})
    sets = {"train": texts[::2], "test": texts[1::2], "ood": texts[1::2]}
    result = core.run(tmp_path / "out", scale, model=encoders["bert"], **sets, seeds=2, checkpoints=2)
    assert "effective size on all sets grows" in finished(result)


@pytest.mark.parametrize(("drop", "verdict"), [(0.3, HOLDS), (0.05, UNCLEAR), (-0.3, UNCLEAR)])
def test_a_core_whose_ablation_costs_nothing_is_not_called_super_additive(drop, verdict):
    rows = [("whole core less random", 0.3, 0.2, 0.4), ("drop of the whole core", drop, drop - 0.1, drop + 0.1)]
    frame = pd.DataFrame(rows, columns=["name", "score", "low", "high"])
    assert super_additive(frame.assign(name="accuracy: " + frame["name"]), "accuracy").verdict == verdict
