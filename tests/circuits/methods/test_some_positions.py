"""Methods that act at only some positions, where the other tokens stay intact."""

import numpy as np
import pytest
import torch

import circuits
from circuits import Circuit, Task
from tests.support import toys
from tests.support.edge_oracle import logit_diffs
from tests.support.oracle import aligned, close

# In the known toy, a1.h2 at the last token reads m0's copy of the gender at every token. These edges make that copy.
AT_LAST = {"a0.h1->m0", "m0->a1.h2<v>", "a1.h2->logits"}
AT_WHO = toys.KNOWN_EDGES - {"a1.h2->logits"}


def test_integrated_gradients_at_the_last_token_are_finite_differences_along_the_whole_path(toy, oracle, engine, task):
    hf, task, site = oracle(), task[1], "a1.h2"
    scores = circuits.attribute(toy("gpt2", torch.float64), task, site, steps=3, positions="last", engine=engine)
    clean, corrupt = hf.tokens(task.clean[0]), hf.tokens(task.corrupt[0])
    ours, theirs = (hf.activations(tokens, ["r0", site]) for tokens in (clean, corrupt))
    shift = {name: theirs[name][aligned(clean, corrupt)] - ours[name] for name in ours}
    shift[site][:-1] = 0

    def margin(distance, step):
        edits = {"r0": lambda x: x + distance * shift["r0"], site: lambda x: x + step * shift[site]}
        return hf.logit_diff(hf.logits(clean, edits), task, 0)

    close(scores[site], np.mean([(margin(k / 3, 1e-5) - margin(k / 3, -1e-5)) / 2e-5 for k in (1, 2, 3)]), 1e-6)


@pytest.mark.parametrize("over", ["nodes", "edges"])
@pytest.mark.parametrize("options", [{"metric": "kl"}, {"steps": 2, "direction": "denoise"}])
def test_a_position_has_the_same_score_whichever_others_are_scored(toy, task, over, options):
    model = toy("llama")
    each = circuits.attribute(model, task, over, positions="each", **options)
    for place, positions, suffix in ("last", "last", ""), ("last", [3, "last"], "@last"), ("2", 2, ""):
        alone = circuits.attribute(model, task, over, positions=positions, batch_size=4, **options)
        names = [name.removesuffix("@last") for name in each if name.endswith("@last")]
        close([alone[name + suffix] for name in names], [each[f"{name}@{place}"] for name in names])


def _own_divergence(logits, batch):
    return torch.nn.functional.kl_div(logits.log_softmax(-1), batch.logits.softmax(-1), reduction="none").sum(-1)


@pytest.mark.parametrize("metric", ["kl", circuits.metrics.custom(_own_divergence, higher_is_better=False)])
def test_screening_and_warm_starts_under_a_divergence_find_the_known_nodes(toy, metric):
    model, task, options = toy("known"), toys.known_task(), {"positions": "last", "metric": metric}
    exact = circuits.patch(model, task, "nodes", **options)
    assert circuits.patch(model, task, "nodes", top=1, **options).top(1) == exact.top(1) == ["a1.h2"]
    assert 0.7 < circuits.attribute(model, task, "nodes", **options)["a1.h2"] / exact["a1.h2"] < 1.4
    found = circuits.discover(model, task, "nodes", 3, candidates=3, steps=2, swaps=0, **options)
    assert set(found) == toys.KNOWN_NODES
    with pytest.raises(ValueError, match="rounding noise"):
        circuits.attribute(model, task, steps=1, **options)


def test_a_source_that_only_inserts_tokens_takes_the_path_of_activations(toy):
    model, task = toy("llama"), Task(["The nurse said that"], ["The old nurse said that"], " she", " he")
    exact = circuits.patch(model, task, "mlps", metric="kl")
    estimated = circuits.attribute(model, task, "mlps", metric="kl", steps=40)
    assert ((estimated.values / exact.values - 1).abs() < 0.1).all()
    with pytest.raises(ValueError, match=r"pair 0: .*only inserts tokens"):
        circuits.attribute(model, task, metric="kl", path="inputs")
    with pytest.raises(ValueError, match=r"pair 0: .*only inserts tokens"):
        circuits.attribute(model, task, steps=2, path="inputs")


@pytest.mark.parametrize("prefilter", [True, 8])
def test_acdc_with_a_prefilter_keeps_what_it_keeps_without(toy, engine, prefilter):
    model, task, options = toy("known"), toys.known_task(), {"positions": "last", "metric": "logit_diff"}
    circuit = circuits.acdc(model, task, 0.1, prefilter=prefilter, engine=engine, **options)
    assert set(circuit) == set(circuit.pruned()) == set(circuits.acdc(model, task, 0.1, **options)) == AT_LAST


def test_acdc_tests_something_when_the_best_edges_hold_no_path(toy):
    """The toy's only path that matters has four edges."""
    assert circuits.acdc(toy("known"), toys.known_task(), 0, prefilter=3, absolute=True).settings["tests"] == 3


@pytest.mark.parametrize("selection", ["top", "greedy", "connected"])
@pytest.mark.parametrize(("positions", "expected"), [("last", AT_LAST), ("who", AT_WHO)])
def test_every_selection_finds_the_known_edges(toy, selection, positions, expected):
    scores = circuits.attribute(toy("known"), toys.known_task(), "edges", positions=positions, steps=3)
    assert set(scores.circuit(3, selection=selection)) == expected


def test_learned_circuits_need_no_edge_from_the_input(toy):
    model, task, options = toy("known"), toys.known_task(), {"positions": "last", "steps": 6}
    assert set(circuits.prune(model, task, "edges", 3, **options).mask) == AT_LAST
    assert set(circuits.discover(model, task, size=3, swaps=1, **options)) == AT_LAST


@pytest.mark.parametrize(("positions", "where"), [("last", lambda length: [length - 1]), (2, lambda length: [2])])
def test_pruning_drops_only_edges_without_an_effect(toy, oracle, family, task, positions, where):
    task = task[[0, 3]]
    scores = circuits.attribute(toy(family), task, "edges", positions=positions)
    for size in [*range(1, 12), 40]:
        assert len(scores.circuit(size)) == len(scores.circuit(size).pruned()) == size
    top, pruned = scores.top(20), scores.circuit(20, selection="top")
    runs = (logit_diffs(oracle(family), task, lambda e, k=kept: e not in k, where=where) for kept in (top, pruned))
    close(*runs, 1e-6)


def test_the_forced_tokens_of_a_long_answer_read_the_last_tokens_keys_and_values(model, task):
    task = Task(task.clean, task.corrupt, " New York", " Los Angeles")
    scores = circuits.attribute(model, task, "edges", positions="last")
    kept = Circuit.of(model, scores.top(30)), scores.circuit(30, selection="top")
    close(*(circuits.evaluate(model, task, circuit, positions="last").per_pair for circuit in kept), 1e-4)


def test_faithfulness_at_the_positions_that_were_scored(toy):
    model, task = toy("known"), toys.known_task()
    scores = circuits.attribute(model, task, "edges", positions="last")
    found = circuits.faithfulness(model, task, scores, sizes=[3])
    assert found.size_for(0.97) == 3 and found.size.tolist() == [3, 3, 3] and "positions='last'" in repr(found)


def test_a_check_takes_the_positions_and_the_source_that_its_circuit_was_found_with(model, oracle, task):
    task = task[[0, 3]]
    scores = circuits.attribute(model, task, "edges", positions="last")
    circuit = scores.circuit(8)
    expected = logit_diffs(oracle(), task, lambda edge: edge not in circuit, where=lambda length: [length - 1])
    for each in circuit, circuit | Circuit.of(model, circuit.names[:1]):
        close(circuits.evaluate(model, task, each).per_pair.flatten(), expected, 1e-4)
    by_hand = Circuit.of(model, circuit.names)
    close(*(circuits.evaluate(model, task, each, positions="all").per_pair for each in (circuit, by_hand)))

    zeroed = circuits.acdc(model, task, 0.05, source="zero", positions=[-1], prefilter=10)
    given = circuits.evaluate(model, task, zeroed.names, source="zero", positions="last")
    close(circuits.evaluate(model, task, zeroed).per_pair, given.per_pair)


def test_a_check_refuses_to_guess_how_to_ablate(model, task):
    last, zero, mean = (
        circuits.attribute(model, task, "mlps", **options).circuit(2)
        for options in ({"positions": "last"}, {"source": "zero"}, {"source": "mean", "reference": task[:3]})
    )
    with pytest.raises(ValueError, match="found with positions='all' and positions='last'"):
        circuits.evaluate(model, task, last & zero)
    with pytest.raises(ValueError, match="found with source='corrupt' and source='zero'"):
        circuits.compare(model, task, {"last": last, "zero": zero}, positions="all")
    with pytest.raises(ValueError, match="Pass that reference="):
        circuits.evaluate(model, task, mean)
    assert circuits.evaluate(model, task, mean, reference=task[:3]).source == "mean"
