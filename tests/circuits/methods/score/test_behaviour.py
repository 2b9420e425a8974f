"""What the model predicts, against brute force on Hugging Face, and the warning for a task that it does not do."""

import warnings
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers

import circuits
from circuits import BehaviourWarning, Task
from interventions import hooks
from interventions.engines.fused.engine import FusedEngine
from tests.support import toys
from tests.support.oracle import close

MIXED = toys.mixed_task()
ANSWERS = [" she", " he", " New York", " Los Angeles", " Paris", " it", " New Paris they", " home"]


def measured(oracle, prompt, answer, reduce):
    """An answer's log-probability and rank, one token at a time."""
    values, ranks = [], []
    for member in answer if isinstance(answer, list) else [answer]:
        tokens, steps = oracle.tokens(prompt), []
        for token in oracle.tokens(member, bos=False):
            log_probs = oracle.logits(tokens)[-1].log_softmax(-1)
            steps.append((log_probs[token], log_probs.argsort(descending=True).tolist().index(token) + 1))
            tokens.append(token)
        values.append(sum(value for value, _ in steps))
        ranks.append(max(rank for _, rank in steps))
    return max(values) if reduce == "max" else torch.stack(values).logsumexp(0), min(ranks)


@pytest.mark.parametrize(
    ("engine", "family", "reduce", "size", "choices"),
    [
        ("fused", "gpt2", "logsumexp", None, ANSWERS),
        ("hooks", "llama", "max", 2, ANSWERS),
        ("fused", "llama", "max", None, [text for text in ANSWERS if text.count(" ") == 1]),
    ],
)
def test_every_number_is_that_of_brute_force(toy, oracle, engine, family, reduce, size, choices):
    rng, truth = np.random.default_rng(0), oracle(family)
    drawn = [rng.permutation(choices).tolist() for _ in MIXED.clean]
    answers = [each[: 1 + n % 3] for n, each in enumerate(drawn)]
    task = Task(MIXED.clean, MIXED.corrupt, answers, [each[-1] for each in drawn], reduce=reduce)
    done = circuits.behaviour(toy(family), task, top=3, engine=engine, batch_size=size)
    frame, passes = done.to_frame(), []
    for pair in range(len(task)):
        for prefix, prompt in ("", task.clean[pair]), ("corrupt_", task.corrupt[pair]):
            right, rank = measured(truth, prompt, task.answers[pair], reduce)
            wrong, _ = measured(truth, prompt, task.wrong_answers[pair], reduce)
            top = truth.logits(truth.tokens(prompt))[-1].softmax(-1).topk(3)
            row = frame.iloc[pair].filter(regex=f"^{prefix}").rename(lambda name, p=prefix: name.removeprefix(p))
            close(
                row[["margin", "probability", "wrong_probability"]].tolist(), [right - wrong, right.exp(), wrong.exp()]
            )
            close(row["top_probabilities"], top.values)
            assert (row["rank"], row["top_tokens"]) == (rank, [toys.VOCABULARY[token] for token in top.indices])
            passes.append(bool(right > wrong))
    assert done.accuracy == np.mean(passes[::2]) and frame["passes"].tolist() == passes[::2]
    assert circuits.evaluate(toy(family), task, "nodes", metric="accuracy", engine=engine).mean == done.accuracy


@pytest.fixture
def graded():
    """On the known toy: the top choice, only better than the wrong answer, wrong, and right after both prompts."""
    clean, corrupt = ["The nurse said that"] * 4, ["The man said that"] * 3 + ["The queen said that"]
    return Task(clean, corrupt, [" she", " it", " he", " she"], [" he", " he", " she", " he"], name="<b>=1</b>")


@pytest.mark.parametrize("suffix", [".json", ".safetensors"])
def test_passing_keeps_the_right_pairs_also_after_saving(toy, graded, tmp_path, suffix):
    done = circuits.read(circuits.behaviour(toy("known"), graded).save(tmp_path / f"done{suffix}"))
    assert (done.accuracy, done.top_accuracy) == (0.75, 0.5)
    assert done.passing() == graded[[0, 1, 3]] and done.passing().name == graded.name
    assert done.passing(top=True) == graded[[0, 3]]
    assert done.passing(flips=True) == graded[[0, 1]]
    assert done.summary()["pair"][:1].tolist() == [2]
    with pytest.raises(ValueError, match=r"None of the 1 pairs.*1 would.*' she'"):
        circuits.behaviour(toy("known"), graded[1]).passing(top=True)


def test_prompts_and_answers_alone_are_enough(toy, graded, tmp_path):
    task = Task(graded.clean, None, graded.answers)
    done = circuits.read(circuits.behaviour(toy("known"), task, top=10**6).save(tmp_path / "done.json"))
    assert done.accuracy == 0.5 and done.passing() == task[[0, 3]] and done.margins.isnan().all()
    assert "corrupt_rank" not in done.to_frame() and "margin" not in done.summary() and done.plot().data
    close(done.top_probabilities.sum(-1), torch.ones(4, 1))
    with pytest.raises(ValueError, match="has no answers"):
        circuits.behaviour(toy("known"), Task(graded.clean))


def test_a_saved_result_keeps_a_chat_and_the_padding_of_ids(chat_model, tmp_path):
    chat = Task.from_template(
        "The {who}", [{"who": "man"}], [{"who": "queen"}], " he", " she", prefill="The {who} said"
    )
    ids = Task([[0, 9, 20], [9, 21, 22]], None, [10, 11])[:1]  # alone, the first row would keep its 0 as a BOS
    for task in chat, ids:
        with warnings.catch_warnings(action="ignore"):
            done = circuits.read(circuits.behaviour(chat_model, task).save(tmp_path / "done.json", overwrite=True))
            assert repr(circuits.tokenize(chat_model, done._task)) == repr(circuits.tokenize(chat_model, task))


def test_a_classifier_predicts_labels(toy, folder):
    done = circuits.behaviour(toy("bert-classifier"), Task(MIXED.clean, None, "yes", "no"))
    truth = transformers.pipeline("text-classification", str(folder("bert-classifier")), device="cpu")(MIXED.clean)
    assert done.to_frame()["top"].tolist() == [each["label"] for each in truth]
    close(done.top_probabilities[:, 0, 0], [each["score"] for each in truth])


def test_users_text_stays_text(toy, tmp_path):
    done = circuits.behaviour(toy("known"), Task(["=The <img src=x> man"], ["The queen"], " he", " she", name="<img>"))
    assert "<img" not in done._repr_html_() and "<img" not in str(done.plot().to_dict())
    assert "'=The" in done.to_table(tmp_path / "done.csv").read_text()


@contextmanager
def recorded():
    """Collects the prompts that the fused engine runs."""
    seen, record = [], FusedEngine.record
    with patch.object(
        FusedEngine, "record", lambda self, rows, *more: seen.extend(rows.sequences) or record(self, rows, *more)
    ):
        yield seen


def test_no_batch_grows_with_the_pairs(model, monkeypatch):
    monkeypatch.setenv("CIRCUITS_MEMORY", "2e-4")
    circuits.support(model)
    largest = []
    for copies in 1, 4:
        with patch.object(FusedEngine, "record", autospec=True, side_effect=FusedEngine.record) as record:
            circuits.behaviour(model, toys.known_task()[list(range(24)) * copies])
        largest.append(max(len(call.args[1]) for call in record.call_args_list))
    assert largest[0] == largest[1] < 48


def test_each_prompt_is_run_once_and_a_good_task_costs_two_more_the_first_time(folder):
    model, task = circuits.load(folder("known"), device="cpu"), toys.known_task()
    circuits.support(model)
    counts = []
    for method in circuits.behaviour, circuits.total_effect, circuits.total_effect:
        with warnings.catch_warnings(action="error", category=BehaviourWarning), recorded() as seen:
            method(model, task, batch_size=5)
        counts.append(len(seen))
    assert counts == [48, 50, 48]


def test_methods_warn_once_of_a_task_that_the_model_does_not_do(folder):
    model, good = circuits.load(folder("known"), device="cpu"), toys.known_task()
    unlikely = Task(good.clean, good.corrupt, " it", good.wrong_answers)  # its margins are large and positive
    exchanged = Task(good.clean, good.corrupt, good.wrong_answers, good.answers)
    with warnings.catch_warnings(action="error", category=BehaviourWarning):
        assert circuits.behaviour(model, unlikely).accuracy == 1
        with model.hooks(fwd_hooks=hooks.ablate(model, "a1.h2")):
            circuits.total_effect(model, exchanged)
    cases = (unlikely, "fused", "far less likely than the top token.*' s?he'"), (exchanged, "hooks", "not exchanged")
    for task, engine, message in cases:
        with pytest.warns(BehaviourWarning, match=message) as caught:
            for part in task, task, task[:5]:
                circuits.total_effect(model, part, engine=engine)
        assert [each.filename for each in caught if each.category is BehaviourWarning] == [__file__]


def test_a_task_that_is_done_half_the_time_gets_no_warning(toy):
    good = toys.known_task()
    with warnings.catch_warnings(action="error", category=BehaviourWarning):
        circuits.total_effect(toy("known"), Task(good.clean, good.corrupt, " she", " he"))
