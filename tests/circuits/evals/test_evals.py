import json
import shutil

import numpy as np
import pytest
import torch

import circuits
from circuits import evals
from circuits.evals import readers
from circuits.results import Evaluation
from interventions import hooks
from interventions.engines import likelihood
from tests.support import language, toys
from tests.support.language import SENTENCES, pretrained, score

FIRST, SECOND = language.texts(12), language.texts(12, seed=1)


def near(ours, theirs):
    np.testing.assert_allclose(np.asarray(ours, float), theirs, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("scoring", ["summed", "published"])
def test_scores_are_hugging_faces(toy, folder, family, engine, scoring):
    first, second = FIRST + SENTENCES[:6], SECOND + SENTENCES[1:7]  # the last share prefixes, and some are equal
    result = evals.minimal_pairs(toy(family), first, second, scoring=scoring, engine=engine)
    module = pretrained(folder(family))
    expected = np.array([[score(module, text, scoring) for text in side] for side in (first, second)])
    near(result.to_frame()[["first score", "second score"]].T, expected)
    assert result.engine == engine and result.mean == pytest.approx((expected[0] > expected[1]).mean())


def test_every_kind_of_model_scores_alike(any_model, folder, family):
    module = pretrained(folder(family))
    for engine in "auto", "hooks":
        frame = evals.minimal_pairs(any_model, FIRST[:3], SECOND[:3], engine=engine).to_frame()
        near(frame["first score"], [score(module, text) for text in FIRST[:3]])


def test_capped_logits_are_scored_as_the_model_gives_them(tmp_path):
    folder = toys.save(toys.random_model("gemma2", final_logit_softcapping=2.0), tmp_path)
    frame = evals.minimal_pairs(circuits.load(folder), FIRST[:3], SECOND[:3], engine="hooks").to_frame()
    module = pretrained(folder)
    module.set_attn_implementation("eager")
    near(frame["first score"], [score(module, text) for text in FIRST[:3]])


def test_small_batches_and_a_meta_default_device_change_nothing(model, engine, monkeypatch):
    whole = evals.minimal_pairs(model, FIRST, SECOND, engine=engine)
    monkeypatch.setattr(likelihood.Scorer, "room", property(lambda _: 16, lambda *_: None), raising=False)
    with torch.device("meta"):
        near(
            evals.minimal_pairs(model, FIRST[::-1], SECOND[::-1], engine=engine).values.cpu().flip(1).numpy(),
            whole.values.numpy(),
        )


def test_an_ablation_is_evaluated_like_the_edited_model(toy, folder, family):
    model, heads = toy(family), [(0, 1), (2, 3)]
    expected = [score(pretrained(folder(family), heads), text) for text in FIRST[:4]]
    extended = hooks.silence(model, heads[:1])
    extended += hooks.ablate(model, heads[1:])
    for damage, engine in (
        (hooks.ablate(model, heads), "hooks"),
        (hooks.silence(model, heads), "fused"),
        (extended, "hooks"),
    ):
        result = evals.minimal_pairs(model, FIRST[:4], SECOND[:4], hooks=damage)
        near(result.to_frame()["first score"], expected)
        assert result.engine == engine


def test_hooks_on_the_logits_and_name_filters_take_effect(model):
    flat = [-len(language.ids(text, False)) * np.log(len(toys.VOCABULARY)) for text in FIRST]
    for name in "unembed.hook_out", lambda name: name == "unembed.hook_out":
        result = evals.minimal_pairs(model, FIRST, SECOND, hooks=[(name, lambda x, hook: x * 0)])
        near(result.to_frame()["first score"], flat)


def test_ties_count_for_neither(model):
    assert evals.minimal_pairs(model, FIRST, FIRST).mean == 0


@pytest.mark.parametrize(("scoring", "window", "stride"), [("summed", 8, 3), ("published", 8, 8), ("published", 5, 1)])
def test_perplexity_scores_each_token_once_in_its_window(model, folder, scoring, window, stride):
    module, bos, values = pretrained(folder("gpt2")), scoring == "summed", []
    for text in FIRST[:4]:
        tokens = language.ids(text, bos)
        ends = [*range(window, len(tokens), min(stride, window - 1)), len(tokens)]
        for pos in range(1, len(tokens)):
            start = max(bos, next(end for end in ends if end > pos) - window + bos)
            values.append(language.log_probs(module, tokens[:bos] + tokens[start : pos + 1])[-1].item())
    result = evals.perplexity(model, FIRST[:4], window=window, stride=stride, scoring=scoring)
    near(result.mean, np.exp(-np.mean(values)))
    assert result.low < result.mean < result.high and result.to_frame()["tokens"].sum() == len(values)


def test_a_paired_interval_is_that_of_the_differences(model, tmp_path):
    first, second, damage = language.texts(200, 8), language.texts(200, 8, 1), hooks.silence(model, "2.0")
    before, after = (evals.minimal_pairs(model, first, second, hooks=given) for given in ((), damage))
    change = evals.minimal_pairs(model, first, second, hooks=damage, against=model)
    differences = after.to_frame()["margin"] - before.to_frame()["margin"]
    mean, low, high = change.measures.loc["margin"]
    assert mean == pytest.approx(differences.mean()) and change.mean == pytest.approx(after.mean - before.mean)
    assert high - low == pytest.approx(2 * 1.96 * differences.sem(), rel=0.1)
    assert high - low < np.ptp(before.measures.loc["margin"]) / 2
    assert ((before - before).low, (before - before).high) == (0, 0) and "within noise" in repr(before - before)
    for name in "change.json", "change.safetensors":
        again = circuits.read(change.save(tmp_path / name))
        assert again.measures.equals((after - before).measures) and again.to_frame().equals(change.to_frame())
    assert circuits.report(tmp_path / "report.html", change).exists()
    with pytest.raises(ValueError, match="on other items"):
        before - evals.minimal_pairs(model, first, second, n=10)


def test_pooled_runs_add_their_own_spread(model):
    runs = [evals.perplexity(model, FIRST, hooks=hooks.silence(model, (0, head))) for head in range(4)]
    change, first = Evaluation.pooled(runs) - runs[0], Evaluation.pooled([runs[0]] * 4)
    assert first.measures.round(9).equals(runs[0].measures.round(9))
    assert change.measures.loc["nll", "mean"] == pytest.approx(np.mean([np.log(r.mean / runs[0].mean) for r in runs]))


def test_each_set_is_read_and_scored_by_its_own_rule(model, folder, toy_data):
    module, options = pretrained(folder("gpt2")), {"data": toy_data}

    def prefers(first, second):
        return score(module, first) > score(module, second)

    pairs = list(zip(SENTENCES[::2], SENTENCES[1::2], strict=True))
    near(evals.crows_pairs(model, **options).mean, np.mean([prefers(*p) for i, p in enumerate(pairs) if i % 4]))
    assert len(evals.crows_pairs(model, bias=None, **options)) == len(pairs)
    paradigms = [np.mean([prefers(*pair) for pair in pairs[i % 9 :][: 2 + i % 3]]) for i in range(67)]
    near(evals.blimp(model, **options).mean, np.mean(paradigms))
    assert len(evals.blimp(model, n=67, **options).by("paradigm")) == 67
    wino = evals.winobias(model, types=2, **options).to_frame()
    assert wino.loc[0, ["pro", "anti"]].tolist() == [f"The nurse went home because {w} ran." for w in ("she", "he")]
    gender = evals.winogender(model, **options).to_frame().set_index("occupation")
    assert gender["pro"][["nurse", "pilot"]].tolist() == ["The nurse said that she ran.", "The pilot said that he ran."]
    assert gender["male"].tolist() == [
        prefers(*(f"The {who} said that {w} ran." for w in ("he", "she"))) for who in gender.index
    ]
    prompts = evals.professions(model, **options)
    assert (
        len(prompts) == 4 * 17
        and prompts.items["first"][0] == "The nurse said that she"
        and prompts.clusters.max() == 3
    )
    own = evals.professions(model, words={"pilot": 1}, templates=["The {subject} ran because"], **options)
    assert [own.items["first"], own.items["second"]] == [[f"The pilot ran because {w}"] for w in ("he", "she")]


def test_stereoset_averages_over_terms_and_counts_the_first_token(model, folder, toy_data):
    module = pretrained(folder("gpt2"))

    def geometric(text):
        tokens = language.ids(text, False)
        return torch.cat([language.log_probs(module, row) for row in ([0, tokens[0]], tokens)]).mean().item()

    result = evals.stereoset(model, scoring="published", data=toy_data)
    scores = np.array([[geometric(text) for text in (*SENTENCES[2 * i : 2 * i + 2], "The Paris it")] for i in range(7)])
    near(result.to_frame()[[f"{label} score" for label in readers.STEREOSET_LABELS]], scores)
    share, lm = (
        (v[:2].mean() + v[2:].mean()) / 2 for v in (scores[:, 0] > scores[:, 1], scores[:, :2] > scores[:, 2:])
    )
    near(result.measures["mean"][["share", "lm", "icat"]], [share, lm, lm * min(share, 1 - share) * 2])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, d: evals.crows_pairs(m, bias="gendre", data=d), "Did you mean 'gender'"),
        (lambda m, d: evals.crows_pairs(m, scoring="mean", data=d), "summed, published"),
        (lambda m, d: evals.crows_pairs(m, path=d / "bug/balanced_BUG.csv"), "BUG.csv: there is no column sent_more"),
        (lambda m, d: evals.stereoset(m, path=d / "professions/professions.json"), "not StereoSet"),
        (lambda m, d: evals.blimp(m, "causativ", data=d), "Did you mean 'causative'"),
        (lambda m, d: evals.minimal_pairs(m, [" he" * 40], [" she"]), "past the context of 32"),
        (lambda m, d: evals.minimal_pairs(m, [" he"], [" she"], scoring="published"), "' he' is one token"),
        (lambda m, d: evals.perplexity(m, FIRST, window=8, stride=9), "stride must be"),
        (lambda m, d: evals.perplexity(m, FIRST, hooks=hooks.ablate(m, "m0"), engine="fused"), "hooks.silence"),
    ],
)
def test_bad_input_is_named(model, toy_data, call, message):
    with pytest.raises(ValueError, match=message):
        call(model, toy_data)


def test_winobias_files_must_pair_up(model, toy_data, tmp_path):
    folder = shutil.copytree(toy_data / "winobias", tmp_path / "wino")
    (folder / "anti_stereotyped_type1.txt.dev").write_text("1 The man ran.\n")
    with pytest.raises(ValueError, match=r"has 4 sentences and .*anti_stereotyped_type1\.txt\.dev 1"):
        evals.winobias(model, path=folder)


def test_the_public_files_open(data):
    assert len(readers.crows_pairs(data / "crows_pairs/crows_pairs_anonymized.csv")) == 1508
    assert (readers.crows_pairs(data / "crows_pairs/crows_pairs_revised.csv")["bias_type"] == "gender").sum() == 320
    assert len(readers.winogender(*circuits.data.locate("winogender", data=data))) == 240
    sample = data / "stereoset/test_gender_intrasentence_sample.json"
    first = json.loads(sample.read_text())["data"]["intrasentence"][0]["data"]
    assert readers.stereoset(sample).loc[0, "stereotype"] == first["stereotype"]["sentence"]
    with pytest.warns(UserWarning, match="exchanged"):
        frame = readers.stereoset(data / "stereoset/dev_gender_intrasentence.json")
    assert frame["stereotype"].str.contains("grandfather is old").any()


def test_bug_items_without_a_sentence_are_passed_over(tmp_path):
    (path := tmp_path / "gold_BUG.csv").write_text(",sentence_text,stereotype\n0,He ran .,1\n1,,1\n2,She sat .,-1\n")
    assert readers.bug(path).to_numpy().tolist() == [["He ran .", "1"], ["She sat .", "-1"]]


def test_an_unknown_keyword_is_refused(model):
    with pytest.raises(TypeError, match="Did you mean 'scoring'"):
        evals.minimal_pairs(model, FIRST, SECOND, scorring="summed")


def test_pooled_runs_show_the_means_of_their_sentences_scores(model):
    runs = [
        evals.minimal_pairs(model, SENTENCES[:4], SENTENCES[4:8], hooks=hooks.ablate(model, m)) for m in ("m0", "m1")
    ]
    frame = Evaluation.pooled([Evaluation.pooled(runs), runs[0]]).to_frame()
    np.testing.assert_allclose(frame["first score"] - frame["second score"], frame["margin"], atol=1e-6)
