import numpy as np
import pytest
import torch
from scipy.stats import binom

import circuits
from circuits.methods.check.hypotheses import TESTS, hsic
from interventions.core.graph import NOTHING_INTACT, Graph
from interventions.core.paths import Paths, Walks
from tests.support import toys
from tests.support.calls import same
from tests.support.edge_oracle import logit_diffs
from tests.support.oracle import close

ELSEWHERE = ["input->a0.h2<v>", "a0.h2->m1", "m1->logits", "input->logits"]


@pytest.mark.parametrize("members", [toys.KNOWN_EDGES, toys.KNOWN_NODES], ids=["edges", "nodes"])
def test_the_known_circuit_passes(toy, members, tmp_path):
    found = circuits.hypothesis_tests(toy("known"), toys.known_task(), sorted(members))
    frame = found.to_frame()
    assert list(frame["name"]) == list(TESTS) and frame["passed"].all() and not found.superfluous
    assert "is necessary" in found["necessity"]["verdict"] and "Sufficiency: The circuit is" in repr(found)
    same(circuits.read(found.save(tmp_path / "tests.json")), found)
    assert len(found.plot().data) == 6


@pytest.mark.parametrize("members", [ELSEWHERE, ["a0.h0", "a1.h1", "m1"]], ids=["edges", "nodes"])
def test_a_random_circuit_fails(toy, members):
    found = circuits.hypothesis_tests(toy("known"), toys.known_task(), members, references=30)
    assert not found.passed.any() and set(found.superfluous) == set(members)


def test_minimality_names_the_superfluous_edges(toy, engine):
    members = [*toys.KNOWN_EDGES, *ELSEWHERE]
    found = circuits.hypothesis_tests(
        toy("known"), toys.known_task(), members, tests="minimality", references=9, engine=engine
    )
    assert found.names == ("minimality",) and set(found.superfluous) == set(ELSEWHERE)


def test_a_position_aware_circuit(toy):
    model, task = toy("known"), toys.known_task()
    circuit = circuits.attribute(model, task, "edges", positions="spans", steps=5).circuit(14)
    found = circuits.hypothesis_tests(model, task, circuit, tests=["sufficiency", "necessity"], references=30)
    assert found.passed.all()


def test_the_figures_are_those_of_brute_force(toy, oracle, task):
    model = toy("llama", torch.float64)
    circuit = circuits.attribute(model, task, "edges").circuit(12)
    found = circuits.hypothesis_tests(model, task, circuit, references=30)

    def metric(gate):
        return logit_diffs(oracle("llama"), task, gate)

    whole, alone, rest = metric(lambda e: 0), metric(lambda e: e not in circuit), metric(lambda e: e in circuit)
    less = metric(lambda e: e not in circuit.names[1:])
    close(found.distances[2:4], [(alone - whole).square().mean(), (rest - whole).square().mean()], 1e-4)
    close(found.member_distances[0], (less - alone).square().mean(), 1e-4)
    above = int((alone > whole).sum())
    close(found.statistic[0], above / 6)
    close(found.p[0], sum(binom.pmf(k, 6, 0.6) for k in range(7) if abs(k - 3) >= abs(above - 3)))
    wins = int((found.chance[2] > found.distances[2]).sum())
    close(found.p[2], sum(binom.pmf(k, 30, 0.9) for k in range(wins, 31)))
    below = int((found.chance[4] < found.member_distances[0]).sum())
    close(found.member_p[0], min(1, 12 * binom.cdf(below, 30, 0.9)))


def test_one_test_alone_in_other_batches_and_order_gives_the_same_row(model, task):
    circuit, options = circuits.attribute(model, task, "edges").circuit(8), {"references": 30, "seed": 3}
    whole = circuits.hypothesis_tests(model, task, circuit, **options)
    for name in "independence", "necessity":
        alone = circuits.hypothesis_tests(model, task[::-1], circuit, tests=name, batch_size=4, **options)
        close(alone[name][["statistic", "p"]].tolist(), whole[name][["statistic", "p"]].tolist(), 1e-4)
        assert alone.plot().data


@pytest.mark.parametrize("over", ["edges", "nodes"])
def test_circuits_in_a_batch_are_those_one_by_one(toy, family, task, over, monkeypatch):
    circuit = circuits.attribute(toy(family), task, over).circuit(9)
    together = circuits.completeness(toy(family), task, circuit)
    monkeypatch.setattr("interventions.spaces.base._CPU_BYTES", 1)
    monkeypatch.setattr("interventions.engines.fused.engine._CPU_ROWS", 1)
    close(circuits.completeness(toy(family), task, circuit).per_pair, together.per_pair, 1e-4)


def test_hsic_is_its_formula_and_holds_its_level():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 30))
    gaps = [abs(v[:, None] - v) for v in (x, y)]
    k, m = (np.exp(-(gap**2) / (2 * np.median(gap[gap > 0]) ** 2)) for gap in gaps)
    centring = np.eye(30) - 1 / 30
    close(hsic(x, y, 0, rng)[0], np.trace(k @ centring @ m @ centring) / 29**2, 1e-9)
    assert hsic(x, x**2, 0, rng)[1] < 0.01
    assert sum(hsic(*rng.normal(size=(2, 12)), 0, rng)[1] < 0.2 for _ in range(40)) in range(3, 15)


def test_walks_are_uniform_paths_along_the_allowed_edges():
    graph, rng = (
        Graph.sized(n_layers=2, n_heads=4, n_kv_heads=2, d_model=8, mlps=True, parallel=False),
        np.random.default_rng(0),
    )
    paths = Paths.of(graph, NOTHING_INTACT)
    for _ in range(10):
        allowed = rng.random(len(graph.names)) < 0.6
        union = Walks(paths, allowed).united(6, rng)
        assert 6 <= len(union) < 11 and allowed[union].all() and paths.pruned(paths.mask(union)).sum() == len(union)
    firsts = Walks(paths, np.ones(len(graph.names), dtype=bool)).draw(19_000, rng)[:, 1]
    counts = np.unique(firsts, return_counts=True)[1]
    assert len(counts) == len(graph.readers) == 19 and abs(counts - 1000).max() < 120


def test_independence_is_not_passed_for_want_of_a_score_that_varies(model, task):
    row = circuits.hypothesis_tests(model, task, ELSEWHERE, metric="kl", tests="independence")["independence"]
    assert not row["passed"] and "another metric" in row["verdict"]


def test_the_whole_model_has_nothing_to_be_compared_with(model, task):
    found = circuits.hypothesis_tests(model, task, circuits.Circuit.of(model, "nodes"), references=30)
    assert found.passed.tolist() == [True, True, False, False, False] and found.p[3:].isnan().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tests": "sufficient"}, "sufficiency"),
        ({"references": 20}, "at least 29"),
        ({"alpha": 5}, "between 0 and 1"),
        ({"circuit": []}, "no members"),
    ],
)
def test_refusals(model, task, options, message):
    with pytest.raises(ValueError, match=message):
        circuits.hypothesis_tests(model, task, **{"circuit": ELSEWHERE, **options})
