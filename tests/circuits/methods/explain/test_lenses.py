"""The logit lens and logit attribution, against brute force on the Hugging Face model."""

from statistics import multimode

import numpy as np
import pandas as pd
import pytest
import torch

import circuits
from circuits import Task
from interventions import hooks
from interventions.core.errors import UnsupportedModel
from interventions.engines.fused.engine import FusedEngine
from tests.support import families, toys, writing_oracle as brute
from tests.support.adapters import adapted, merged
from tests.support.calls import same
from tests.support.families import TASK, FamilyOracle, error
from tests.support.oracle import close
from tests.support.peak import Peak

pytestmark = pytest.mark.filterwarnings("ignore:The fused engine", "ignore:fan_in_fan_out")


def differences(logits):
    """From the logits of each of `TASK`'s pairs."""
    pairs = zip(logits, TASK.answers, TASK.wrong_answers, strict=True)
    return torch.stack([each[..., right] - each[..., wrong] for each, right, wrong in pairs])


def check_both(model, oracle, overs=("nodes", "neurons"), **options):
    layers = [brute.unembedded(oracle, brute.streams(oracle, tokens)[:, -1]) for tokens in TASK.clean]
    lens = circuits.logit_lens(model, TASK, **options)
    assert error(lens.logit_diff, differences(layers)) < 1e-4
    close(lens.probability[0], layers[0].softmax(-1)[:, TASK.answers[0]], 1e-4)
    total = differences([brute.uncapped_logits(oracle, lambda t=t: oracle.logits(t))[-1] for t in TASK.clean])
    for over in overs:
        scores = circuits.logit_attribution(model, TASK, over, **options)
        assert error(scores.per_pair.sum(1), total) < 1e-4
        names = [name for name in ("input", "a1.h0", "a1.h3", "m0", "m1", "m0.n3", "m1.n5") if name in scores]
        expected = differences([brute.added_logits(oracle, tokens, names) for tokens in TASK.clean])
        assert error(scores.per_pair[:, list(map(scores.index, names))], expected) < 1e-4
        assert ("rest" in scores) == (over != "nodes")


@pytest.mark.parametrize("family", ["gpt2"])
def test_each_kind_of_model_is_brute_force(any_model, folder, family):
    """Folding moves value biases out of the heads, and leaves the lens, the MLPs and the sum as they were."""
    oracle = FamilyOracle(folder(family))
    scores = circuits.logit_attribution(any_model, TASK)
    if not scores.settings["folded"]:
        check_both(any_model, oracle)
    assert error(scores.per_pair.sum(1), differences([oracle.logits(t)[-1] for t in TASK.clean])) < 1e-4
    expected = differences([brute.added_logits(oracle, tokens, ["m1"]) for tokens in TASK.clean])
    assert error(scores.per_pair[:, [scores.index("m1")]], expected) < 1e-4


# A norm after each branch with a cap, scales, the hooks engine alone, and a hybrid with experts.
@pytest.mark.parametrize("kind", ["gemma2", "granite", "bloom", "lfm2_moe"])
def test_other_families_are_brute_force(kind, tmp_path_factory):
    model, oracle = brute.tiny(kind, tmp_path_factory.getbasetemp())
    check_both(model, oracle)
    says_cap = "before the model's soft cap of 4 " in repr(circuits.logit_attribution(model, TASK))
    assert says_cap == (kind == "gemma2")


@pytest.mark.parametrize("answers", [TASK.answers, None])
def test_one_answer_or_none_is_brute_force(toy, folder, family, engine, answers):
    model, oracle, task = toy(family), FamilyOracle(folder(family)), Task(TASK.clean, None, answers)
    scores, lens = (method(model, task, engine=engine) for method in (circuits.logit_attribution, circuits.logit_lens))
    for pair, tokens in enumerate(TASK.clean):
        logits = oracle.logits(tokens)[-1]
        answer = answers[pair] if answers else int(logits.argmax())
        close(scores.per_pair[pair].sum(), logits[answer] - logits.mean())
        added = brute.added_logits(oracle, tokens, ["input", "a1.h3", "m0"])
        close(
            scores.per_pair[pair, list(map(scores.index, ["input", "a1.h3", "m0"]))], added[:, answer] - added.mean(1)
        )
        layers = brute.unembedded(oracle, brute.streams(oracle, tokens)[:, -1])
        close(lens.probability[pair], layers.softmax(-1)[:, answer])
        close(lens.rank[pair], (layers >= layers[:, [answer]]).sum(1))


def test_one_long_answer_or_set_adds_up_in_any_batch(model):
    for answers in [" New York", " he"], [[" she", " New York"], " he"]:
        task = Task(["The nurse said", "The king ran"], None, answers)
        scores = circuits.logit_attribution(model, task)
        close(
            scores.per_pair.sum(1),
            circuits.evaluate(model, task, "nodes", metric="logit", source="zero").per_pair[:, 0],
        )
        close(scores.per_pair, circuits.logit_attribution(model, task, batch_size=1).per_pair)


def test_the_tables_of_one_prompt(model, oracle):
    task = Task(["The nurse said"])
    top = repr(toys.VOCABULARY[oracle().logits(oracle().tokens(task.clean[0]))[-1].argmax()])
    scores, lens = circuits.logit_attribution(model, task), circuits.logit_lens(model, task)
    assert list(scores.summary()) == ["name", "score"] and f"the logit of the top token {top}" in scores.finding()
    assert list(lens.summary()) == ["name", "probability", "rank", "top", "top_probability"] and top in lens.finding()
    each = circuits.patch(model, task, "mlps", positions="each", source="zero")
    assert each.to_frame().set_index("name")["token"]["m1@2"] == "' nurse'" and "token" in each.summary()
    for result in scores, lens, each:
        assert "NaN" not in result.text() and "interval" not in result.text() and result.plot().data


def test_an_unmerged_adapter_counts():
    tuned = adapted(toys.random_model("llama", num_hidden_layers=2))
    check_both(circuits.load(tuned), merged(tuned), engine="hooks")


def test_post_norm_models_have_a_lens(tmp_path, toy):
    model = circuits.load(families.save("opt", tmp_path, do_layer_norm_before=False), device="cpu")
    check_both(model, FamilyOracle(tmp_path), [])

    task = Task(["The nurse said [MASK] ran"], None, "she", "he")
    (margin,) = circuits.logit_lens(toy("bert"), task).logit_diff[:, -1]
    tokens = toy("bert").tokenizer("The nurse said [MASK] ran she he", return_tensors="pt")["input_ids"][0]
    logits = toy("bert")(tokens[None, [0, 1, 2, 3, 4, 5, -1]])[0, 4].detach()
    close(margin, logits[tokens[6]] - logits[tokens[7]], 1e-4)


@pytest.mark.parametrize("seed", range(2))
def test_any_answers_and_any_sites_add_up(model, oracle, seed):
    """Answers are sets, with members of one to three tokens."""
    rng, hf, words = np.random.default_rng(seed), oracle(), toys.FEMALE + toys.MALE

    def answers():
        texts = {
            "".join(f" {word}" for word in rng.choice(words, rng.integers(1, 4))) for _ in range(rng.integers(1, 4))
        }
        return sorted(texts)

    def value(tokens, members, layer):
        found = []
        for member in (hf.tokens(text, False) for text in members):
            log_probs = brute.unembedded(hf, brute.streams(hf, tokens + member[:-1])[layer]).log_softmax(-1)
            found.append(log_probs[len(tokens) - 1 :].gather(1, torch.tensor(member)[:, None]).sum())
        return torch.stack(found).max() if seed % 2 else torch.stack(found).logsumexp(0)

    prompts = toys.mixed_task().clean[:3]
    sets = [[answers() for _ in prompts] for _ in range(2)]
    task = Task(prompts, None, *sets, reduce="max" if seed % 2 else "logsumexp")
    right, wrong = (
        torch.tensor([[value(hf.tokens(p), a, n) for n in range(4)] for p, a in zip(prompts, side, strict=True)])
        for side in sets
    )
    options = {"engine": ["fused", "hooks"][seed], "batch_size": seed + 2}
    lens = circuits.logit_lens(model, task, **options)
    close(lens.logit_diff, right - wrong, 1e-4)
    close(lens.probability.log(), right, 1e-4)

    sites = rng.choice(["a0.h1", "a1.h2", "a2.h0", "m0", "m1.n2", "m2"], 3, replace=False).tolist()
    some = circuits.logit_attribution(model, task, sites, **options)
    every = circuits.logit_attribution(model, task, ["heads", "m0", "m2", *(f"m1.n{n}" for n in range(12))])
    assert some.terms == ("input", "bias", "rest", "entropy") and every.terms == ("input", "bias", "entropy")
    close(some.per_pair[:, :3], every.per_pair[:, list(map(every.index, sites))], 1e-4)
    for scores in some, every:
        close(scores.per_pair.sum(1), (right - wrong)[:, -1], 1e-4)


def test_a_set_weighs_its_members_by_their_probabilities(model, oracle):
    scores, hf = circuits.logit_attribution(model, Task(TASK.clean[:1], None, [[22, 24]], [23])), oracle()
    weights = hf.logits(TASK.clean[0])[-1, [22, 24]].softmax(0)
    (added,) = brute.added_logits(hf, TASK.clean[0], ["a2.h1"])
    close(scores["a2.h1"], weights @ added[[22, 24]] - added[23], 1e-4)
    close(scores["entropy"], -(weights * weights.log()).sum(), 1e-4)


def test_ranks_and_top_tokens(model, oracle, task):
    lens, hf = circuits.logit_lens(model, task), oracle()
    logits = torch.stack([brute.unembedded(hf, brute.streams(hf, hf.tokens(text))[1])[-1] for text in task.clean])
    order = logits.argsort(1, descending=True).tolist()
    ranks = [1 + row.index(toys.VOCABULARY.index(answer)) for row, answer in zip(order, task.answers, strict=True)]
    tops = [toys.VOCABULARY[row[0]] for row in order]
    assert [lens.pair(index)["top"][1].partition(" (id")[0] for index in range(6)] == tops
    close(lens.top_probability[:, 1], logits.softmax(1).amax(1))
    row = lens.to_frame().set_index("name").loc["r1"]
    assert lens.rank[:, 1].tolist() == ranks and row["rank"] == np.median(ranks)
    commonest = multimode(tops)
    assert row["top_share"] == tops.count(commonest[0]) / 6 and row["answer_on_top"] == ranks.count(1) / 6
    assert pd.isna(row["top"]) if len(commonest) > 1 else row["top"].partition(" (id")[0] == commonest[0]
    assert row["logit_diff_low"] < row["logit_diff"] < row["logit_diff_high"]


@pytest.mark.parametrize(("columns", "measures"), [(0, ["probability", "rank"]), (1, ["probability", "rank"])])
def test_the_lens_gives_what_the_task_allows(model, task, columns, measures, tmp_path):
    lens, whole = (circuits.logit_lens(model, t) for t in (Task(task.clean, None, *[task.answers][:columns]), task))
    assert [name for name in ("logit_diff", "probability", "rank") if name in lens.to_frame()] == measures
    shared = lens.to_frame().columns if columns else ["top", "top_share"]
    assert lens.to_frame()[shared].equals(whole.to_frame()[shared])
    same(circuits.read(lens.save(tmp_path / "lens.json")), lens)
    assert len(lens.plot().data) == 2 * len(measures) + 1 and "r3" in repr(lens)


def test_terms_are_found_but_never_ranked(toy, tmp_path):
    model, task = toy("known"), toys.known_task()
    scores = circuits.read(circuits.logit_attribution(model, task, ["heads", "input"]).save(tmp_path / "s.json"))
    assert scores.names[-4:] == ("a1.h3", "input", "bias", "rest") and scores["r0"] == scores["input"]
    assert scores.top(1, needed=True) == ["a1.h2"] and len(scores.top(99)) == 8
    assert scores.summary(1)["name"].tolist() == ["a1.h2", "input", "bias", "rest"]
    assert scores.to_frame()["kind"].value_counts().to_dict() == {"head": 8, "term": 3}
    assert scores.plot().data[0].z.shape == (2, 4)
    circuit = scores.circuit(2)
    assert len(circuit) == 2 and "a1.h2" in circuit and len(scores.circuit(len(scores))) == 8
    assert circuits.evaluate(model, task, circuit).pairs == len(task)


def test_the_users_hooks_take_effect(model, engine):
    def steer(stream, hook):
        return stream + torch.linspace(-1, 1, 32)

    with model.hooks(fwd_hooks=[*hooks.ablate(model, "a1.h2"), ("blocks.1.hook_resid_post", steer)]):
        scores, lens = (call(model, TASK, engine=engine) for call in (circuits.logit_attribution, circuits.logit_lens))
        expected = differences([model(torch.tensor([tokens]))[0, -1].detach() for tokens in TASK.clean])
    close(scores.per_pair.sum(1), expected, 1e-4)
    close(lens.logit_diff[:, -1], expected, 1e-4)
    assert scores["a1.h2"] == 0 and scores.per_pair[:, -1].abs().min() > 1e-3 and "your hooks" in repr(scores)


@pytest.mark.parametrize("method", [circuits.logit_attribution, circuits.logit_lens])
def test_a_hook_after_the_stream_is_refused(model, method):
    with (
        model.ln_final.register_forward_hook(lambda module, inputs, output: output * 2),
        pytest.raises(UnsupportedModel, match="A hook of yours changes the final norm"),
    ):
        method(model, TASK)


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ("edges", "edge to the logits"),
        ("residual", "r1 writes nothing"),
        (["mlps", "m1.n3"], "count twice"),
        ("input", "always scored"),
    ],
)
def test_sites_that_cannot_be_scored_are_refused(model, over, message):
    with pytest.raises(ValueError, match=message):
        circuits.logit_attribution(model, TASK, over)


@pytest.mark.parametrize("method", [circuits.logit_attribution, circuits.logit_lens])
def test_each_clean_prompt_runs_once_in_flat_memory(model, method, monkeypatch):
    task, seen, forward, peaks = toys.known_task()[:8], [], FusedEngine.forward, []
    method(model, task)
    monkeypatch.setattr(FusedEngine, "forward", lambda *a, **o: seen.extend(a[3].sequences) or forward(*a, **o))
    for copies in 1, 2:
        with Peak() as peak:
            method(model, task[list(range(8)) * copies], batch_size=8)
        peaks.append(peak.bytes)
    assert len(seen) == 24 and {model.tokenizer.decode(tokens[1:]) for tokens in seen} == set(task.clean)
    assert peaks[1] < 1.25 * peaks[0]
