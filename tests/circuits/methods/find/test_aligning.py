"""Distributed alignment search, against brute force and on a toy whose variable is known."""

from dataclasses import replace

import pytest
import torch

import circuits
from interventions import hooks
from tests.support import toys
from tests.support.oracle import aligned, close

TASK = toys.mixed_task()


def interchanged(oracle, task, subspace, last):
    """Each pair's log-probabilities after the interchange."""
    found = []
    for prompts in zip(task.clean, task.corrupt, strict=True):
        run, other = map(oracle.tokens, prompts)
        sources, edits = oracle.activations(other, subspace.sites), {}
        where = torch.tensor([not last or pos == len(run) - 1 for pos in range(len(run))])[:, None]
        for site, basis in zip(subspace.sites, subspace.bases.double(), strict=True):
            source = sources[site][aligned(run, other)]
            edits[site] = lambda x, s=source, r=basis, where=where: x + where * (s - x) @ r @ r.T
        found.append(oracle.logits(run, edits)[-1].log_softmax(-1))
    return torch.stack(found)


@pytest.mark.parametrize(("sites", "positions"), [("r2", "last"), (["a0.h1", "a1.h0", "a1.h3"], "all")])
def test_the_loss_and_the_accuracy_equal_brute_force(toy, oracle, family, engine, sites, positions):
    model, options = toy(family), {"positions": positions, "engine": engine}
    subspace = circuits.align(model, TASK, sites, 3, steps=1, lr=1e-9, **options)
    close(subspace.bases.mT @ subspace.bases, torch.eye(3).expand(len(subspace.sites), 3, 3))
    log_probs = interchanged(oracle(family), TASK, subspace, positions == "last")
    wrong = [toys.VOCABULARY.index(word) for word in TASK.wrong_answers]
    close(subspace.losses[0], -log_probs[range(len(TASK)), wrong].mean())

    target = [*log_probs.argmax(1)[:4].tolist(), *log_probs.argmin(1)[4:].tolist()]
    accuracy = subspace.accuracy(model, TASK, target=target, engine=engine)
    assert accuracy.per_pair[:, 0].tolist() == [1, 1, 1, 1, 0, 0]
    right = [toys.VOCABULARY.index(word) for word in TASK.answers]
    flipped = log_probs[range(len(TASK)), wrong] > log_probs[range(len(TASK)), right]
    close(subspace.accuracy(model, TASK, forced_choice=True).per_pair[:, 0], flipped)


def test_the_first_step_follows_the_gradient_of_brute_force(toy, oracle):
    model, sites = toy("gpt2", torch.float64), ["r1", "m1"]
    start, stepped = (circuits.align(model, TASK, sites, 3, steps=1, lr=lr) for lr in (1e-12, 0.01))
    raw = start.bases.clone().requires_grad_()
    log_probs = interchanged(oracle(), TASK, replace(start, bases=torch.linalg.qr(raw).Q), last=True)
    log_probs[range(len(TASK)), [toys.VOCABULARY.index(word) for word in TASK.wrong_answers]].sum().backward()
    expected = torch.linalg.qr(raw.detach() + 0.01 * raw.grad.sign()).Q  # Adam's first step is the gradient's sign
    close(stepped.bases @ stepped.bases.mT, expected @ expected.mT, 1e-4)


def test_the_whole_width_is_ordinary_patching(model):
    subspace = circuits.align(model, TASK, "r2", 32, steps=1, target="answers")
    before = circuits.evaluate(model, TASK, "nodes", metric="log_prob").mean
    close(
        -subspace.losses[0], before + circuits.patch(model, TASK, "r2", positions="last", metric="log_prob").values[0]
    )


def test_one_learned_direction_carries_the_toys_variable_and_a_random_one_does_not(toy, tmp_path):
    model, train, test = toy("known"), toys.known_task()[:16], toys.known_task()[16:]
    subspace = circuits.align(model, train, "r2", steps=60, lr=0.1)
    accuracy = circuits.read(subspace.save(tmp_path / "subspace.json")).accuracy(model, test)
    assert accuracy.mean == 1 and accuracy.values.tolist() == [1, 0, 1, 0]
    assert accuracy.names == ("learned subspace", "random subspace", "whole site", "no patch")


def test_the_hook_functions_equal_brute_force(model, oracle):
    subspace, task = circuits.align(model, TASK, ["a0.h1", "a1.h0"], 2, steps=2), TASK[0]
    clean, corrupt = (torch.tensor([oracle().tokens(texts[0])]) for texts in (task.clean, task.corrupt))
    recorder = hooks.record(model, subspace.sites, positions="last")
    model.run_with_hooks(corrupt, fwd_hooks=recorder)
    logits = model.run_with_hooks(clean, fwd_hooks=subspace.hooks(model, recorder.result))
    close(logits[0, -1].log_softmax(-1).detach(), interchanged(oracle(), task, subspace, last=True)[0])

    whole = hooks.record(model, subspace.sites)  # the positions are those of training, whatever the cache holds
    model.run_with_hooks(corrupt, fwd_hooks=whole)
    close(model.run_with_hooks(clean, fwd_hooks=subspace.hooks(model, whole.result)).detach(), logits.detach())

    basis = circuits.align(model, TASK, "r1", 2, steps=1).basis
    ways = hooks.interchange(model, "r1", basis, "zero"), hooks.project_out(model, "r1", basis.T)
    close(*(model.run_with_hooks(clean, fwd_hooks=fwd).detach() for fwd in ways))


def test_a_saved_subspace_keeps_its_positions_and_none_of_the_prompts(model, tmp_path):
    rows = [[{"who": who, "verb": verb} for verb in ("said", "ran")] for who in ("registered nurse", "young king")]
    task = circuits.Task.from_template("The {who} {verb} because", *rows, " she", " he")
    for positions, expected in ("1+last", "[1, -1]"), (-2, "[-2]"), ("all", "all"), ("who+last", None):
        subspace = circuits.align(model, task, "r1", steps=1, positions=positions, target=[" they"] * 2)
        path = subspace.save(tmp_path / "subspace.json", overwrite=True)
        assert not any(word in path.read_text() for word in ("registered", "because", "they"))
        if expected:
            assert hooks.described(model, circuits.read(path).hooks(model, "zero"))[0].endswith(f"={expected})")
    with pytest.raises(ValueError, match=r"trained at 'who\+last'.*slots\['who'\]"):
        circuits.read(path).hooks(model, "zero")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: circuits.align(m, TASK, "r1", 33), "k must be a whole number from 1 to 32"),
        (lambda m: circuits.align(m, TASK, ["r1", "a0.h0"]), "one width"),
        (lambda m: circuits.align(m, TASK, "r1", target=" she"), "Unknown target"),
        (lambda m: circuits.align(m, TASK.with_answers(" she"), "r1"), "wrong_answers, but it has none"),
        (lambda m: circuits.align(m, circuits.Task(TASK.clean), "r1"), "corrupt prompts"),
        (lambda m: hooks.interchange(m, "r1", torch.ones(32, 2), "zero"), "not orthonormal"),
        (lambda m: hooks.interchange(m, "r1", torch.eye(32)[:2], "zero"), "r1 has a width of 32"),
        (lambda m: replace(circuits.align(m, TASK, "r1", steps=1), model="other").accuracy(m, TASK), "is from other"),
    ],
)
def test_bad_input_names_its_remedy(model, call, message):
    with pytest.raises(ValueError, match=message):
        call(model)
