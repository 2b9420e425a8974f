from functools import partial

import pytest
import torch

import circuits
from circuits import Task
from tests.support import toys
from tests.support.oracle import close

CLEAN, CORRUPT = (["The registered nurse went", "The king said that"], ["The man went", "The old queen said that"])
ANSWERS = {
    "single": ([" she", " he"], [" he", " it"]),
    "sets": ([[" she", " they", " she"], " he"], [" he", [" it", " she", " they"]]),
    "several tokens": ([" New York", " he"], [" Paris", " she"]),
    "both": ([[" New York", " Los Angeles", " New Paris home"], " he"], [[" Paris", " New"], " it ran"]),
}


def expected(hf, task, index, metric, positions):
    """The effect of patching a0.h1 and m1, with one teacher-forced run for every answer."""
    clean, corrupt = hf.tokens(task.clean[index]), hf.tokens(task.corrupt[index])

    def log_probs(forced, patched):
        """Under the metric `logit`, they are the logits less their mean."""
        where = [len(clean) - 1] if positions == "last" else None
        logits = hf.interchanged(clean + forced, corrupt + forced, ["a0.h1", "m1"], where, float(patched))
        logits = logits[len(clean) - 1 :]
        return logits - logits.mean(-1, keepdim=True) if metric == "logit" else logits.log_softmax(-1)

    def value(answer, patched):
        members = [hf.tokens(text, False) for text in set(answer if isinstance(answer, list) else [answer])]
        sums = torch.stack([log_probs(ids[:-1], patched)[range(len(ids)), ids].sum() for ids in members])
        return sums.max() if task.reduce == "max" else sums.logsumexp(0)

    answer = task.answers[index]
    members = [hf.tokens(text, False) for text in set(answer if isinstance(answer, list) else [answer])]
    length = sum(map(len, members)) / len(members)
    if metric.startswith("kl"):
        runs = [[log_probs(ids[:-1], patched) for patched in (True, False)] for ids in members]
        total = sum(torch.nn.functional.kl_div(*both, reduction="sum", log_target=True) for both in runs)
        return total / len(members) / (1 if metric == "kl" else length)
    p, q, p0, q0 = (
        value(side[index], patched).exp() for patched in (1, 0) for side in (task.answers, task.wrong_answers)
    )
    return {
        "logit_diff": (p / q).log() - (p0 / q0).log(),
        "prob_diff": (p - q) - (p0 - q0),
        "log_prob": (p / p0).log(),
        "log_prob_per_token": (p / p0).log() / length,
        "logit": (p / p0).log(),
        "prob": p - p0,
        "relative_prob": p / p0 - 1,
        "accuracy": float(p > q) - float(p0 > q0),
        "nie": (q / p) / (q0 / p0) - 1,
    }[metric]


@pytest.mark.parametrize("metric", circuits.metrics.METRICS)
@pytest.mark.parametrize("answers", ANSWERS)
@pytest.mark.parametrize(("positions", "reduce"), [("all", "logsumexp"), ("last", "max")])
def test_built_in_metrics(model, oracle, metric, answers, positions, reduce):
    task = Task(CLEAN, CORRUPT, *ANSWERS[answers], reduce=reduce)
    exact = [expected(oracle(), task, index, metric, positions) for index in (0, 1)]
    for engine in "fused", "hooks":
        scores = circuits.patch(model, task, "a0.h1+m1", metric=metric, positions=positions, engine=engine)
        close(scores.per_pair[:, 0], exact, 5e-6)


def test_denoising_everything_removes_the_whole_kl(model, task):
    restored = circuits.patch(model, task, "r3", metric="kl", direction="denoise")
    close(restored.per_pair, -circuits.total_effect(model, task, metric="kl").per_pair)


def test_a_users_metric_sees_the_vocabulary_answers_and_unpatched_logits(model, engine):
    task = Task(CLEAN, CORRUPT, *ANSWERS["sets"])

    def mass(logits, batch):
        return (logits.softmax(-1).gather(1, batch.answers) * batch.answer_mask).sum(1).log()

    def divergence(logits, batch):
        return (batch.logits.softmax(-1) * (batch.logits.log_softmax(-1) - logits.log_softmax(-1))).sum(1)

    for ours, name in (mass, "log_prob"), (circuits.metrics.custom(divergence, higher_is_better=False), "kl"):
        scores, built_in = (circuits.patch(model, task, "mlps", metric=m, engine=engine) for m in (ours, name))
        close(scores.per_pair, built_in.per_pair)
        assert scores.orientation == built_in.orientation
    assert scores.metric == "divergence"


def test_a_users_metric_must_give_a_finite_value_for_each_pair(model, task):
    with pytest.raises(ValueError, match=r"shape \(6,\)"):
        circuits.patch(model, task, metric=lambda logits, batch: logits.mean())
    with pytest.raises(FloatingPointError, match=r"pair \d.*not finite"):
        circuits.patch(model, task, metric=lambda logits, batch: logits[:, 0] / 0)


def test_a_users_metric_never_gets_an_answers_first_token_alone(model):
    task = Task(CLEAN, CORRUPT, *ANSWERS["several tokens"])
    metric = circuits.metrics.custom(lambda logits, batch: logits.gather(1, batch.answers)[:, 0], tokens="first")
    with pytest.raises(ValueError, match="pair 0: one of its answers has several tokens"):
        circuits.patch(model, task, metric=metric)


@pytest.mark.parametrize(
    "call",
    [
        circuits.attribute,
        circuits.nested_masks,
        partial(circuits.patch, top=2),
        partial(circuits.acdc, prefilter=5),
        partial(circuits.prune, over="heads", size=2),
        partial(circuits.discover, size=2),
    ],
)
def test_methods_that_need_gradients_refuse_accuracy(model, task, call):
    with pytest.raises(ValueError, match="needs gradients, but accuracy"):
        call(model, task, metric="accuracy")


def test_a_checkpoint_under_accuracy_sees_a_change_that_flips_no_pair(toy, tmp_path):
    model, task, path = toy("known"), toys.known_task(), tmp_path / "checkpoint.json"
    assert circuits.total_effect(model, task, metric="accuracy", checkpoint=path).mean == -1
    weaker = model.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", lambda x, hook: 0.9 * x)])
    with weaker, pytest.raises(ValueError, match="checkpoint of another run"):
        circuits.total_effect(model, task, metric="accuracy", checkpoint=path)
