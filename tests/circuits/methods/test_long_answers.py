"""Behaviours of many tokens, against plain hooks on the Hugging Face model."""

import numpy as np
import pytest
import torch
from scipy.stats import binomtest

import circuits
from circuits import metrics
from interventions import hooks
from tests.support import language
from tests.support.oracle import close

CLEAN = ["The nurse said that", "The old king went home because", "The pilot ran"]
CORRUPT = ["The man said that", "The queen went home because", "The dancer ran"]
ANSWERS = [" she went home", " he", " because he said that"]
WRONG = [" he ran", " she said that", " home"]
TASK = circuits.Task(CLEAN, CORRUPT, ANSWERS, WRONG)
VECTOR = torch.from_numpy(np.random.default_rng(0).normal(0, 1, 32)).float()


def runs(oracle, index, answer, site=None, edits=None):
    """The log-probabilities before each token of an answer: in the plain run, and in a patched or edited one."""
    more = oracle.tokens(answer, False)
    run, source = (oracle.tokens(prompts[index]) + more[:-1] for prompts in (CLEAN, CORRUPT))
    changed = oracle.interchanged(run, source, [site]) if site else oracle.logits(run, edits)
    return [logits[-len(more) :].log_softmax(-1) for logits in (oracle.logits(run), changed)], more


def kl(oracle, index, answer, site=None, edits=None):
    (plain, changed), _ = runs(oracle, index, answer, site, edits)
    return (plain.exp() * (plain - changed)).sum(-1)


@pytest.mark.parametrize(("metric", "over_tokens"), [("kl", torch.sum), ("kl_per_token", torch.mean)])
def test_kl_covers_the_whole_answer(toy, oracle, family, engine, metric, over_tokens):
    found = circuits.patch(toy(family), TASK, ["a0.h1", "m1"], metric=metric, engine=engine)
    expected = [[over_tokens(kl(oracle(family), i, a, site)) for site in found.names] for i, a in enumerate(ANSWERS)]
    close(found.per_pair, expected)


def test_the_kl_of_faithfulness_is_that_of_the_metric(model):
    circuit = circuits.Circuit.of(model, ["a0.h1", "m0", "m2"])
    frame = circuits.faithfulness(model, TASK, circuit).to_frame().set_index("ranking")
    close(frame["kl"]["circuit"], circuits.evaluate(model, TASK, circuit, metric="kl").mean)


@pytest.mark.parametrize("tokens", ["sum", "mean", "first"])
def test_a_metric_of_ones_own_gets_every_token(model, oracle, engine, tokens):
    def gained(logits, batch):
        return logits.log_softmax(-1)[:, 20] - batch.clean_logits.log_softmax(-1)[:, 20] / 2

    found = circuits.patch(model, TASK, "m0", metric=metrics.custom(gained, tokens=tokens), engine=engine)
    reduce = {"sum": torch.sum, "mean": torch.mean, "first": lambda x: x[0]}[tokens]
    both = [runs(oracle(), index, answer, "m0")[0] for index, answer in enumerate(ANSWERS)]
    close(found.per_pair[:, 0], [reduce((changed - plain)[:, 20]) for plain, changed in both])


def test_a_metric_of_ones_own_gets_each_tokens_answer(model):
    def log_prob(logits, batch):
        return logits.log_softmax(-1).gather(1, batch.answers)[:, 0]

    for own, name in (log_prob, "log_prob"), (metrics.custom(log_prob, tokens="mean"), "log_prob_per_token"):
        close(*(circuits.attribute(model, TASK, metric=each).per_pair for each in (own, name)))
    with pytest.raises(ValueError, match="there is no wrong answer"):
        circuits.patch(model, TASK, metric=lambda logits, batch: logits.gather(1, batch.wrong_answers)[:, 0])


def test_the_answer_may_be_the_models_own_reply(model):
    task = circuits.Task(CLEAN, CORRUPT)
    replies = circuits.generate(model, task, max_new_tokens=1)
    assert list(replies) == list(circuits.generate(model, CLEAN, max_new_tokens=1))
    assert circuits.behaviour(model, task.with_answers(replies)).top_accuracy == 1


@pytest.mark.both_versions
def test_evaluate_compares_with_the_model_without_its_hooks(toy, oracle, family, engine):
    model, edits = toy(family), {"r1": lambda x: x + VECTOR}
    steered = hooks.steer(model, "r1", VECTOR)
    found = circuits.evaluate(model, TASK, hooks=steered, metric="kl", engine=engine)
    close(found.per_pair[:, 0], [kl(oracle(family), i, a, edits=edits).sum() for i, a in enumerate(ANSWERS)], 1e-4)
    assert found.settings["hooks"][0].startswith("steer(r1") and "under the hooks" in found.finding()
    assert hooks.described(model) == []

    ratio = circuits.evaluate(model, TASK, "nodes", hooks=steered, metric="relative_prob", engine=engine)
    both = [runs(oracle(family), index, answer, edits=edits) for index, answer in enumerate(ANSWERS)]
    expected = [(changed - plain)[range(len(ids)), ids].sum().expm1() for (plain, changed), ids in both]
    close(ratio.per_pair[:, 0], expected, 1e-3)


@pytest.mark.both_versions
def test_carried_hooks_act_on_both_sides(model, oracle, engine):
    ablated = {"m0": lambda x: 0 * x}
    with model.hooks(fwd_hooks=hooks.ablate(model, "m0")):
        with pytest.raises(ValueError, match="give them as hooks="):
            circuits.evaluate(model, TASK, "nodes", metric="kl")
        found = circuits.evaluate(model, TASK[1], hooks=hooks.steer(model, "r1", VECTOR), metric="kl", engine=engine)
        assert len(hooks.described(model)) == 1
    tokens = oracle().tokens(CLEAN[1])
    edits = ablated, {**ablated, "r1": lambda x: x + VECTOR}
    plain, changed = (oracle().logits(tokens, each)[-1].log_softmax(-1) for each in edits)
    close(found.mean, (plain.exp() * (plain - changed)).sum())


def written(oracle, prompt, edits=None, steps=3):
    tokens = start = oracle.tokens(prompt)
    while len(tokens) < len(start) + steps and (new := int(oracle.logits(tokens, edits)[-1].argmax())):
        tokens = [*tokens, new]
    return oracle.tokenizer.decode(tokens[len(start) :], clean_up_tokenization_spaces=False)


def test_a_judge_scores_the_replies(model, oracle, tmp_path):
    replies = [[written(oracle(), prompt) for prompt in prompts] for prompts in (CLEAN, CORRUPT)]
    found = circuits.behaviour(model, circuits.Task(CLEAN, CORRUPT), judge=replies[0][1].__eq__, max_new_tokens=3)
    verdicts = np.array(replies) == replies[0][1]
    assert found.replies == tuple(replies) and found.accuracy == verdicts[0].mean()
    close(found.interval, tuple(binomtest(int(verdicts[0].sum()), 3).proportion_ci(method="wilson")))
    assert found.passing().clean == list(np.array(CLEAN)[verdicts[0]])
    assert found.passes(flips=True).tolist() == list(verdicts[0] & ~verdicts[1])
    again = circuits.read(found.save(tmp_path / "judged.json"))
    assert again.text() == found.text() and list(again.to_frame()["corrupt_reply"]) == replies[1]


def test_all_successes_are_not_certainty(model):
    found = circuits.behaviour(model, TASK, judge=lambda text: True, max_new_tokens=1)
    assert found.accuracy == 1 and found.interval[0] < 0.5
    assert "word for word" in circuits.behaviour(model, TASK).finding()


@pytest.mark.parametrize("verdict", [None, "yes", 7, float("nan")])
def test_a_verdict_must_be_a_share(model, verdict):
    with pytest.raises(ValueError, match="Return True or False"):
        circuits.behaviour(model, TASK, judge=lambda text: verdict, max_new_tokens=1)


@pytest.mark.parametrize(
    ("corrupt", "wrong"), [(CORRUPT, WRONG), (CORRUPT, None), (None, WRONG)], ids=["both", "prompts", "answers"]
)
def test_directions_over_the_answer_at_every_layer(model, oracle, engine, corrupt, wrong):
    task = circuits.Task(CLEAN, corrupt, ANSWERS, wrong)
    found = circuits.direction(model, task, ["residual", "a1.h2"], positions="answer", engine=engine)

    def mean(site, prompts, answers):
        whole = [(oracle().tokens(p), oracle().tokens(a, False)) for p, a in zip(prompts, answers, strict=True)]
        return torch.stack([oracle().activations(p + a, [site])[site][len(p) :].mean(0) for p, a in whole]).mean(0)

    assert list(found) == ["r0", "r1", "r2", "r3", "a1.h2"]
    for site, vector in found.items():
        close(vector, mean(site, CLEAN, ANSWERS) - mean(site, corrupt or CLEAN, wrong or ANSWERS))


def test_steering_has_the_effect_and_the_damage_of_each_setting(model, oracle, tmp_path):
    prompts, texts = ["The king said", "The young farmer went"], language.SENTENCES[:3]
    task = circuits.Task(CLEAN[::2], CORRUPT[::2], as_written=True)[0]

    def judge(text):
        return len(text) / 40

    found = circuits.steering(model, prompts, task, scales=[4, -2], judge=judge, texts=texts, max_new_tokens=3)
    frame, vectors = found.to_frame(), circuits.direction(model, task, "residual")

    def loss(edits):
        logs = [(ids := oracle().tokens(t), oracle().logits(ids, edits).log_softmax(-1)) for t in texts]
        return -np.mean([each[range(len(ids) - 1), ids[1:]].mean() for ids, each in logs])

    assert list(frame["site"]) == ["none", "r1", "r1", "r2", "r2", "r3", "r3"]  # the last tokens are equal at r0
    for row in frame.itertuples():
        edits = {} if row.site == "none" else {row.site: lambda x, r=row: x + r.scale * vectors[r.site]}
        assert row.replies == [written(oracle(), prompt, edits) for prompt in prompts]
        close([row.effect, row.damage], [np.mean(list(map(judge, row.replies))), loss(edits) - loss({})], 1e-4)
    own = circuits.steering(model, prompts, vectors, "r2", [4], judge=judge, texts=texts, max_new_tokens=3)
    assert own.to_frame()["replies"][1] == frame["replies"][4]
    assert circuits.read(found.save(tmp_path / "steering.json")).to_frame().equals(frame)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scales": []}, "scales must be"),
        ({"judge": "French"}, "judge must be a function"),
        ({"task": {"r2": VECTOR}}, "no vector for r1"),
        ({"sites": "a0.h0<pattern>"}, "holds no vector"),
    ],
)
def test_steering_refuses(model, changes, message):
    given = {"prompts": CLEAN, "task": TASK, "sites": "r1", "judge": bool, "texts": CLEAN, "max_new_tokens": 1}
    with pytest.raises((TypeError, ValueError), match=message):
        circuits.steering(model, **given | changes)
