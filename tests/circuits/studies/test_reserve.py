import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.model_selection import GroupKFold, cross_val_score

import circuits
from circuits import Corpus
from circuits.cli import main
from circuits.runs.checkpoints import Checkpoint
from circuits.studies import reserve
from circuits.studies.reserve.classification import Rates
from interventions import hooks
from interventions.core.errors import UnsupportedModel
from interventions.core.sites import read_site
from interventions.engines import likelihood
from tests.support import language, toys
from tests.support.language import pretrained

TEXTS = language.texts(6)
SHARES = 0, 0.2, 0.5, 0.9


def near(ours, theirs, tolerance=3e-4):
    np.testing.assert_allclose(np.asarray(ours), theirs, rtol=tolerance, atol=tolerance / 10)


def pairs(heads):
    return [(site.point.layer, site.unit) for site in map(read_site, heads)]


def brute_force(module, texts):
    return [np.exp(-language.score(module, text, "published")) for text in texts]


def gate_gradients(module, text):
    gates = torch.ones(3, 4, dtype=torch.float64, requires_grad=True)
    handles = [
        out.register_forward_pre_hook(lambda _, given, gate=gate: given[0] * gate.repeat_interleave(8))
        for out, gate in zip(language.output_projections(module), gates, strict=True)
    ]
    loss = -language.log_probs(module, language.ids(text, False)).mean()
    for handle in handles:
        handle.remove()
    return torch.autograd.grad(loss, gates)[0].flatten()


@pytest.fixture(scope="module")
def corpus(folder):
    """Two texts a speaker. Half are drawn from the toy, so that masking hurts them, and half are noise."""
    module, generator = pretrained(folder("gpt2")), torch.Generator().manual_seed(0)
    rows = torch.randint(12, len(toys.VOCABULARY), (64, 25), generator=generator)
    for pos in range(1, 25):
        chances = module(rows[:32, :pos]).logits[:, -1, 12:].softmax(-1)
        rows[:32, pos] = 12 + chances.multinomial(1, generator=generator)[:, 0]
    texts = ["".join(toys.VOCABULARY[token] for token in row) for row in rows]
    return Corpus(texts, ["sampled"] * 32 + ["uniform"] * 32, np.arange(64) // 2)


def test_the_ranking_is_autograd_on_hugging_face_in_any_order_and_batch(toy, folder, family):
    module = pretrained(folder(family))
    gradients = torch.stack([gate_gradients(module, text) for text in TEXTS])
    ranking = reserve.rank_heads(toy(family), TEXTS)
    near(ranking.per_pair, gradients.abs())
    assert ranking.top(12) == [ranking.names[head] for head in gradients.abs().sum(0).argsort(descending=True)]
    near(reserve.rank_heads(toy(family), TEXTS[::-1], batch_size=1).values, ranking.values)
    running = reserve.rank_heads(toy(family), TEXTS, running_sum=True)
    near(running.values, gradients.cumsum(0).abs().mean(0))
    assert all(parameter.grad is None for parameter in toy(family).parameters())


def test_masks_take_the_stated_heads(tmp_path):
    sizes = {"num_hidden_layers": 12, "num_attention_heads": 12, "hidden_size": 24}
    model = circuits.load(toys.save(toys.random_model("gpt2", **sizes), tmp_path))
    order = np.random.default_rng(0).permutation(list(circuits.Circuit.of(model, "heads"))).tolist()

    def heads(share, kind="bidirectional", **options):
        return reserve.mask(model, order, share, kind, **options).heads

    assert heads(0.09) == order[:6] + order[138:] and heads(0) == heads(0.01) == [] and len({*heads(1)}) == 144
    assert heads(0.09, "top") == order[:12] and heads(0.09, "bottom") == order[132:]
    assert heads(0.09, "random") == heads(0.5, "random")[:12] != heads(0.09, "random", seed=1)
    assert [len(heads(share)) for share in reserve.SHARES] == [144 * p // 100 // 2 * 2 for p in range(0, 100, 3)]


def test_masked_logits_and_perplexities_are_those_of_zeroed_output_rows(toy, folder, family, engine):
    model, tokens = toy(family), torch.tensor([language.ids(TEXTS[0])])
    ranking = reserve.rank_heads(model, TEXTS)
    masks = [reserve.mask(model, ranking, share, kind) for kind in reserve.KINDS[:4] for share in SHARES]
    modules = [pretrained(folder(family), pairs(mask.heads)) for mask in masks]
    near(reserve.perplexities(model, TEXTS, masks, engine=engine), [brute_force(module, TEXTS) for module in modules])
    near(model.run_with_hooks(tokens, fwd_hooks=masks[2]).detach(), modules[2](tokens).logits.detach(), 2e-3)
    assert masks[0] == [] and len(masks[2].heads) == 6


def test_the_embedding_control_damages_a_tied_unembedding_too(toy, folder, family, engine):
    module = pretrained(folder(family))
    intact = brute_force(module, TEXTS)
    module.get_input_embeddings().weight.data[:, -9:] = 0
    masks = [reserve.mask(toy(family), None, share, "embedding") for share in (0.3, 0)]
    near(reserve.perplexities(toy(family), TEXTS, masks, engine=engine), [brute_force(module, TEXTS), intact])


def test_every_kind_of_model_is_masked_rightly_or_refused(request, any_model, folder, family):
    processed = "processed" in request.node.name
    if processed and family != "llama":  # which has no biases to fold
        for call in lambda: hooks.silence(any_model, "0.1"), lambda: reserve.rank_heads(any_model, TEXTS):
            with pytest.raises(UnsupportedModel, match="fold_value_biases=False"):
                call()
        return
    masks = [hooks.silence(any_model, ["0.1", "2.2"])]
    near(
        reserve.perplexities(any_model, TEXTS, masks)[0],
        brute_force(pretrained(folder(family), [(0, 1), (2, 2)]), TEXTS),
    )
    if processed:
        with pytest.raises(UnsupportedModel, match="processed"):
            reserve.mask(any_model, None, 0.5, "embedding")
    else:
        masks = [hooks.silence(any_model, columns=5)]
        near(*(reserve.perplexities(any_model, TEXTS, masks, engine=engine) for engine in ("fused", "hooks")))


def test_masks_share_the_layers_that_they_have_in_common(model, monkeypatch):
    starts, forward = [], likelihood.FusedEngine.forward
    reserve.perplexities(model, TEXTS)  # the engine's probe
    monkeypatch.setattr(likelihood.FusedEngine, "forward", lambda *a, **k: (starts.append(a[2]), forward(*a, **k))[1])
    reserve.perplexities(
        model, TEXTS, [hooks.silence(model, heads) for heads in ("1.0", [], "2.1", ["1.0", "2.0"], [])]
    )
    assert starts == [0, 2, 1, 2]


def test_long_texts_follow_the_stated_rule(model, folder):
    text, module = "".join(TEXTS), pretrained(folder("gpt2"))
    tokens = language.ids(text, False)
    assert len(tokens) > 32
    near(
        reserve.perplexities(model, [text], long="truncate"),
        [[language.log_probs(module, tokens[:32]).mean().neg().exp().item()]],
    )
    near(reserve.perplexities(model, [text])[0], [circuits.evals.perplexity(model, text, scoring="published").mean])
    wide = circuits.load(folder("gpt2"), dtype="float64")
    losses = np.log(reserve.perplexities(wide, [text], [hooks.gate(wide, {"1.2": step}) for step in (1e-4, -1e-4)]))
    near(reserve.rank_heads(wide, [text])["1.2"], abs(losses[0, 0] - losses[1, 0]) / 2e-4, 2e-3)


def test_a_sweep_resumes(model, tmp_path, monkeypatch):
    masks, path = [hooks.silence(model, heads) for heads in ([], "1.0")], tmp_path / "sweep.safetensors"
    whole, run, calls = reserve.perplexities(model, TEXTS, masks, engine="hooks"), likelihood._Hooked.run, []

    def interrupted(self, batch):
        calls.append(len(batch))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return run(self, batch)

    monkeypatch.setattr(likelihood._Hooked, "run", interrupted)
    monkeypatch.setattr(Checkpoint, "due", lambda _: False)
    with pytest.raises(KeyboardInterrupt):
        reserve.perplexities(model, TEXTS, masks, engine="hooks", checkpoint=path)
    assert (reserve.perplexities(model, TEXTS, masks, engine="hooks", checkpoint=path) == whole).all()
    assert sum(calls) == len(TEXTS) + calls[2]
    with pytest.raises(ValueError, match="its masks is"):
        reserve.perplexities(model, TEXTS, masks[::-1], checkpoint=path)


@pytest.mark.parametrize("seed", range(8))
def test_rates_are_scikit_learns_with_every_threshold_kept(seed):
    rng = np.random.default_rng(seed)
    scores, positive, weights = rng.integers(0, 2 + 3 * seed, 40) / 7, rng.random(40) < 0.4, rng.integers(1, 4, (2, 40))
    rates = Rates(scores, positive, weights)
    near(rates.auc, [roc_auc_score(positive, scores, sample_weight=row) for row in weights])
    fpr, tpr, levels = roc_curve(positive, scores, sample_weight=weights[0], drop_intermediate=False)
    point = abs(1 - tpr - fpr).round(12).argmin()
    near(rates.equal_error[0], (1 - tpr[point] + fpr[point]) / 2)
    assert ((scores > rates.threshold) == (scores >= levels[point])).all()


def test_the_classifier_follows_scikit_learn(model, corpus):
    classifier = reserve.PairedPerplexity(model, SHARES, progress=False)
    with pytest.raises(NotFittedError):
        classifier.predict(corpus.texts)
    assert clone(classifier).model is model and clone(classifier).set_params(kind="top").get_params()["kind"] == "top"
    folds = {"groups": corpus.groups, "cv": GroupKFold(2), "scoring": "roc_auc"}
    assert cross_val_score(classifier, corpus.texts, corpus.labels, **folds).min() > 0.8
    flipped = [label == "sampled" for label in corpus.labels]
    assert (
        classifier.fit(corpus.texts, corpus.labels).sign_ == 1 and classifier.score(corpus.texts, corpus.labels) > 0.8
    )
    assert classifier.fit(corpus.texts, flipped).sign_ == -1 and classifier.score(corpus.texts, flipped) > 0.8
    with pytest.raises(ValueError, match="exactly two classes"):
        classifier.fit(TEXTS, [1] * len(TEXTS))


def test_held_out_figures_owe_nothing_to_the_test_labels(model, corpus, tmp_path):
    train, test = corpus.split(0.5)
    result = reserve.classify(model, train, test, shares=SHARES)
    fitted, rows = (
        reserve.PairedPerplexity(model, SHARES).fit(train.texts, train.labels),
        result.measures.set_index("score"),
    )
    ours = rows.loc["paired perplexity"]
    near(result.to_frame().query("split == 'test'")["margin"], fitted.decision_function(test.texts), 2e-3)
    near(ours["auc"], roc_auc_score(test.labels, fitted.decision_function(test.texts)))
    assert ours["accuracy"] == fitted.score(test.texts, test.labels) and ours["share"] == fitted.share_ > 0
    assert ours["auc_low"] <= ours["auc"] <= ours["auc_high"] and rows.loc["length", "auc"] == 0.5
    assert abs(rows.loc["shuffled labels", "auc"] - 0.5) < 0.03

    wrong = reserve.classify(model, train, Corpus(test.texts, test.labels[::-1], test.groups), shares=SHARES)
    assert wrong.to_frame()["margin"].equals(result.to_frame()["margin"])
    near(wrong.measures["auc"][0], 1 - ours["auc"])
    assert wrong.oracle["auc"][0] > 0.8 and "Oracle" in repr(wrong)
    assert circuits.read(result.save(tmp_path / "classes.json")).measures.equals(result.measures)
    intact = reserve.classify(model, train, test, shares=[0]).measures
    assert "tells the held-out texts apart" in result.finding() and "not clearly better than chance" in wrong.finding()
    assert intact["auc"][0] == intact["accuracy"][0] == intact["eer"][0] == 0.5


def test_curves_collapse_area_and_generation(toy, folder, corpus, tmp_path):
    models, texts, prompt = {name: toy(name) for name in ("gpt2", "llama")}, corpus.texts[:6], "The nurse said"
    result = reserve.degradation(
        models, texts, kinds=["top", "embedding"], shares=SHARES[1:], factor=1.5, prompt=prompt
    )
    ranking = reserve.rank_heads(toy("gpt2"), texts)
    modules = [pretrained(folder("gpt2"), pairs(ranking.top(12)[:count])) for count in (0, 2, 6, 10)]
    means = np.array([np.mean(brute_force(module, texts)) for module in modules])
    near(result.to_frame()["perplexity"][:4], means)
    row, rise = result.summary().iloc[0], np.log(means / means[0])
    assert row["collapse"] == SHARES[np.argmax(rise >= np.log(1.5))] > 0
    near(row["area"], np.diff(SHARES) @ (rise[1:] + rise[:-1]) / 2)
    assert row["area_low"] < row["area"] < row["area_high"] and len(result.summary()) == 4
    tokens = torch.tensor([language.ids(prompt)])
    for _ in range(20):
        tokens = torch.cat([tokens, modules[2](tokens).logits[:, -1:].argmax(-1)], 1)
    written = result.samples().set_index(["model", "share"])["continuation"]
    assert written["gpt2", 0.5] == toys.tokenizer().decode(tokens[0, 4:]) != written["gpt2", 0]
    assert circuits.read(result.save(tmp_path / "curves.safetensors")).summary().equals(result.summary())


def test_a_damaged_model_writes_on_once_its_context_is_full(model):
    prompt = " ".join(["The nurse said that"] * (model.cfg.n_ctx // 4))
    assert reserve.generate(model, prompt, tokens=6).startswith(reserve.generate(model, prompt, tokens=3))


@pytest.mark.slow
def test_the_command_keeps_the_texts_out_of_what_it_writes_unless_asked(folder, corpus, tmp_path, capsys):
    rows = [f"p{id},{text},{label},{group}\n" for id, text, label, group, _ in corpus]
    (tmp_path / "texts.csv").write_text("file,speech,label,speaker\n" + "".join(rows))
    command = ["study", "reserve", "--texts", str(tmp_path / "texts.csv"), "--columns", "text=speech"]
    command += ["--out", str(tmp_path / "out"), "--prompt", "The man", "--models", str(folder("gpt2"))]
    assert main([*command, "/no/such/model"]) == 2 and not (tmp_path / "out/stages").exists()
    assert main([*command, str(folder("neox"))]) == 0 and "Oracle" in capsys.readouterr().out
    result = circuits.read(tmp_path / "out")
    assert result.perplexity.shape == (2, 5, 4, 2) and result.classification()["auc"][0] > 0.8
    written = "".join(path.read_text() for path in (tmp_path / "out").rglob("*.*"))
    assert "no diagnostic tool" in written and not any(text.strip() in written for text in corpus.texts)
    assert main([*command, "--overwrite", "--show-text"]) == 0
    assert corpus.texts[0].strip() in (tmp_path / "out/report.html").read_text()


def test_the_reported_curves_have_a_hundred_passages_that_no_ranking_reads(data):
    scale = reserve.PRESETS["reported"]
    corpus = reserve.study._stand_in(scale.articles, data)
    passages = reserve.study._controls(corpus.split(0.4, 0), "advanced", scale.endings)
    beginnings = " ".join(" ".join(text.split()[: scale.tokens]) for text in corpus.texts)  # a word has a token or more
    assert len(set(passages)) == scale.curve == 100 and min(len(text.split()) for text in passages) >= scale.tokens
    assert not [text for text in passages if text[:80] in beginnings]


def test_curves_that_read_the_texts_differently_are_not_joined(model):
    options = {"texts": language.SENTENCES[:4], "kinds": "random", "shares": [0.5], "prompt": None}
    whole, cut = (
        reserve.degradation({"a": model}, **options),
        reserve.degradation({"b": model}, max_length=3, **options),
    )
    with pytest.raises(ValueError, match="Measure every model alike"):
        reserve.Degradation.joined([whole, cut])
