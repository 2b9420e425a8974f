"""What layers hold: streamed activations, probes and fitted lenses, against the Hugging Face model."""

import json
from itertools import count, islice

import numpy as np
import pytest
import torch
import transformers
from sklearn.linear_model import LogisticRegression

import circuits
from circuits.results import Translators
from interventions import hooks
from tests.support import language, toys
from tests.support.oracle import close

TEXTS = list(dict.fromkeys(language.texts(40, 9)))
SITES = ["r1", "a1.h2", "m2"]


@pytest.mark.both_versions
@pytest.mark.parametrize("max_length", [None, 4])
def test_activations_have_every_token_once(toy, oracle, family, engine, max_length):
    options = {"max_length": max_length, "batch_size": 3, "engine": engine}
    found, plain = list(circuits.activations(toy(family), iter(TEXTS[:5]), [*SITES, "z1"], **options)), oracle(family)
    ids, step = [plain.tokens(text, False) for text in TEXTS[:5]], (max_length or 32) - 1
    runs = [plain.activations([0, *each[at : at + step]], SITES) for each in ids for at in range(0, len(each), step)]
    for site in SITES:
        close(torch.cat([each[site] for each in found]), torch.cat([run[site][1:] for run in runs]))
    close(found[0]["z1"][:, 16:24], found[0]["1.2"])
    places = torch.cat([torch.stack([each.text, each.position, each.tokens], 1) for each in found]).tolist()
    assert places == [[text, 1 + pos, token] for text, each in enumerate(ids) for pos, token in enumerate(each)]


def test_activations_of_an_endless_corpus_and_of_an_encoder(model, toy, folder):
    assert len(list(islice(circuits.activations(model, (TEXTS[0] for _ in count()), "r1"), 2))) == 2
    (found,) = circuits.activations(toy("bert"), TEXTS[:3], "r2")
    body, tokenizer = (
        auto.from_pretrained(folder("bert")) for auto in (transformers.AutoModel, transformers.AutoTokenizer)
    )
    runs = [body(torch.tensor([tokenizer.encode(text)]), output_hidden_states=True) for text in TEXTS[:3]]
    close(found["r2"], torch.cat([run.hidden_states[2][0, 1:-1] for run in runs]).detach())


@pytest.mark.parametrize(
    ("texts", "sites", "message"),
    [
        ([], "r1", "no texts"),
        (["The", ""], "r1", "text 1"),
        (TEXTS, "a0.h0<pattern>", "no vector"),
        (TEXTS, [], "empty"),
    ],
)
def test_activations_are_refused_at_the_call(model, texts, sites, message):
    with pytest.raises(ValueError, match=message):
        circuits.activations(model, texts, sites)


def genders():
    verbs = "said", "said that", "ran", "ran because", "went home", "went home because", "went"
    rows = [
        (f"The{old} {who} {verb}", who) for who in toys.FEMALE + toys.MALE for verb in verbs for old in ("", " old")
    ]
    return circuits.Labelled([text for text, _ in rows], ["f" if who in toys.FEMALE else "m" for _, who in rows])


@pytest.mark.parametrize("positions", ["last", "all", 2])
def test_probes_are_those_of_scikit_learn(model, oracle, engine, positions):
    test, train = genders().split(0.3)
    found = circuits.probe(model, train, SITES, test=test, positions=positions, engine=engine, regularisation=2)
    where = {"last": slice(-1, None), "all": slice(1, None), 2: slice(2, 3)}[positions]
    runs = [oracle().activations(oracle().tokens(text), SITES) for text in train.texts + test.texts]
    for site, accuracy in zip(SITES, found.to_frame()["accuracy"], strict=True):
        x = np.stack([run[site][where].mean(0) for run in runs])
        x = x - x[: len(train)].mean(0)
        x = x / x[: len(train)].std()
        fitted = LogisticRegression(C=0.5, max_iter=2000).fit(x[: len(train)], train.labels)
        assert accuracy == pytest.approx(fitted.score(x[len(train) :], test.labels))
        assert torch.cosine_similarity(found.vector(site, "m"), torch.tensor(fitted.coef_[0]), 0) > 0.999


def test_a_probes_direction_steers_and_removes(toy, tmp_path):
    model, task = toy("known"), toys.known_task()[:4]
    probes = circuits.probe(model, genders(), ["r0", "r1", "a1.h2"], positions="last", regularisation=0.01)
    probes = circuits.read(probes.save(tmp_path / "probes.safetensors"))
    accuracy = probes.to_frame().set_index("name")["accuracy"]
    assert accuracy["a1.h2"] == 1 and accuracy["r0"] < 0.7

    def margin(fwd):
        return circuits.evaluate(model, task, hooks=fwd).mean

    plain = margin([])
    assert margin(hooks.steer(model, "a1.h2", probes.vector("a1.h2", "m"))) < -plain / 2 < 0
    assert abs(margin(hooks.project_out(model, "a1.h2", probes.vector("a1.h2")))) < 0.05 * plain


def test_the_control_shows_what_is_learned_by_heart(model):
    words = [word for word in toys.VOCABULARY if word[1:].isalpha() and word[0] == " "][:16]
    texts = [f"The{a}{b}" for a in words[:8] for b in words]
    labelled = circuits.Labelled(texts, [words.index(" " + text.split()[-1]) % 2 for text in texts])
    by_word, shuffled = (circuits.probe(model, labelled, "r0", control=each) for each in (None, "shuffled"))
    assert by_word.settings["control"] == "words"
    assert by_word.to_frame()["control"][0] > 0.9 > 0.75 > shuffled.to_frame()["control"][0]
    stopped = circuits.Labelled([f"{text}." for text in texts], labelled.labels)
    assert circuits.probe(model, stopped, "r1").settings["control"] == "shuffled"


def test_probes_refuse_a_leak_and_a_single_class(model):
    with pytest.raises(ValueError, match="are training texts too"):
        circuits.probe(model, genders(), test=genders()[:3])
    with pytest.raises(ValueError, match="at least two classes"):
        circuits.probe(model, genders().only(["f"]))


def read_through(oracle, tokens, layer, weight, bias):
    stream = oracle.activations(tokens, [f"r{layer}"])[f"r{layer}"]
    return oracle.logits(tokens, {"r3": lambda _: stream @ weight.double().T + bias}).log_softmax(-1)


def test_the_tuned_lens_learns_and_its_table_is_right(toy, oracle, family, engine):
    model, plain = toy(family), oracle(family)
    lens = circuits.fit_lens(model, TEXTS, steps=40, engine=engine)
    frame = lens.to_frame()
    assert (frame["kl"] < frame["logit_lens"]).all()

    few = circuits.fit_lens(model, TEXTS[:2], steps=3, engine=engine)  # one of the two is held out
    candidates = []
    for tokens in map(plain.tokens, TEXTS[:2]):
        truth = plain.logits(tokens).log_softmax(-1)
        read = [read_through(plain, tokens, n, few.weights[n], few.biases[n]) for n in range(3)]
        candidates.append([float((truth.exp() * (truth - each)).sum(1)[1:].mean()) for each in read])
    assert any(np.allclose(few.to_frame()["kl"], each, atol=1e-4) for each in candidates)


def test_the_jacobian_lens_is_the_mean_derivative(toy, oracle, family, engine):
    texts, plain = sorted(TEXTS, key=len)[-2:], oracle(family)
    lens = circuits.fit_lens(toy(family), texts, "jacobian", skip=2, engine=engine)

    def jacobian(tokens, layer):
        def last_stream(shift):
            seen, valid = [], torch.tensor([2 <= pos < len(tokens) - 1 for pos in range(len(tokens))])
            plain.logits(tokens, {f"r{layer}": lambda x: x + valid[:, None] * shift, "r3": seen.append})
            return seen[0][valid].mean(0)

        return torch.autograd.functional.jacobian(last_stream, torch.zeros(32).double())

    candidates = [torch.stack([jacobian(plain.tokens(text), layer) for layer in range(3)]) for text in texts]
    assert any(torch.allclose(lens.weights.double(), each, atol=1e-3, rtol=1e-3) for each in candidates)


@pytest.fixture
def published(model, tmp_path):
    """Random lenses in the layouts of tuned-lens and of the Jacobian lens, with the maps that they stand for."""
    weights, biases = (torch.tensor(np.random.default_rng(0).normal(0, 0.2, s)).half() for s in [(3, 32, 32), (3, 32)])
    parts = {"weight": weights, "bias": biases}
    torch.save({f"{n}.{name}": x[n] for name, x in parts.items() for n in range(3)}, tmp_path / "params.pt")
    name = circuits.fit_lens(model, TEXTS[:2], steps=1).model
    (tmp_path / "config.json").write_text(json.dumps({"base_model_name_or_path": f"owner/{name}", "d_model": 32}))
    torch.save({"J": {0: weights[0], 1: weights[1]}, "n_prompts": 5, "d_model": 32}, tmp_path / "j.pt")
    tuned = {n: (weights[n].float() + torch.eye(32), biases[n]) for n in range(3)}
    return {tmp_path: tuned, tmp_path / "j.pt": {1: (weights[0], 0), 2: (weights[1], 0)}}


def test_the_logit_lens_reads_through_published_and_saved_lenses(model, oracle, task, published, tmp_path):
    for path, maps in published.items():
        found = circuits.logit_lens(model, task, lens=path)
        assert found.names == (*(f"r{layer}" for layer in maps), "r3")
        tokens = oracle().tokens(task.clean[1])
        expected = [oracle().logit_diff(read_through(oracle(), tokens, n, *each), task, 1) for n, each in maps.items()]
        close(found.logit_diff[1], [*expected, oracle().logit_diff(oracle().logits(tokens), task, 1)], 1e-4)
        saved = Translators.load(path).save(tmp_path / "lens.safetensors", overwrite=True)
        close(circuits.logit_lens(model, task, lens=saved).logit_diff, found.logit_diff)


def test_a_lens_of_another_model_or_a_bad_file_is_refused(model, toy, task, published, tmp_path):
    with pytest.raises(ValueError, match="for_model"):
        circuits.logit_lens(toy("llama"), task, lens=tmp_path)
    assert circuits.logit_lens(toy("llama"), task, lens=Translators.load(tmp_path).for_model(toy("llama"))).names
    with pytest.raises(ValueError, match="was not fitted on the 2 layers"):
        circuits.logit_lens(toy("known"), task, lens=tmp_path)
    for content in b"", b"version https://git-lfs.github.com/spec/v1", (tmp_path / "j.pt").read_bytes()[:900]:
        (tmp_path / "bad.pt").write_bytes(content)
        with pytest.raises(ValueError, match="it is no lens"):
            circuits.logit_lens(model, task, lens=tmp_path / "bad.pt")


def test_half_precision_and_a_model_without_a_head(toy, folder, tmp_path):
    half, full = toy("llama", torch.bfloat16), toy("llama")
    for kind, options in ("tuned", {"steps": 2}), ("jacobian", {"skip": 1}):
        ours, theirs = (circuits.fit_lens(each, TEXTS[:6], kind, **options).weights for each in (half, full))
        assert (ours - theirs).norm() < 0.1 * theirs.norm()
    transformers.AutoModel.from_pretrained(folder("bert")).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(folder("bert")).save_pretrained(tmp_path)
    headless, whole = (circuits.probe(each, genders()) for each in (circuits.load(tmp_path, device="cpu"), toy("bert")))
    assert headless.columns["accuracy"] == whole.columns["accuracy"] and whole.settings["positions"] == "all"


def test_a_respaced_training_text_is_not_held_out(toy):
    train = genders()
    test = circuits.Labelled([text.replace(" ", "  ") for text in train.texts[::7]], train.labels[::7])
    with pytest.raises(ValueError, match="none is held out"):
        circuits.probe(toy("bert"), train, "r1", test=test)
    mixed = circuits.Labelled([*test.texts, "he said she said"], [*test.labels, test.labels[0]])
    with pytest.warns(UserWarning, match=f"{len(test)} test texts have the tokens of a training text"):
        assert circuits.probe(toy("bert"), train, "r1", test=mixed).pairs == 1
