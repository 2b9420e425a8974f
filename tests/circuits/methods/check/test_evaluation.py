import numpy as np
import pytest
import torch
from scipy.integrate import trapezoid

import circuits
from circuits import Circuit
from circuits.methods.check.evaluation import MIB_SHARES
from tests.support import feature_oracle, toys
from tests.support.oracle import close
from tests.support.tiers import slow


@pytest.mark.parametrize("over", ["edges", *slow("nodes")])
def test_the_curve_and_its_areas_follow_mib(model, task, over):
    scores = circuits.attribute(model, task, over)
    found = circuits.faithfulness(model, task, scores)
    frame = found.to_frame().set_index(["ranking", "share"])
    empty, full = (circuits.evaluate(model, task, Circuit.of(model, kept, over)).mean for kept in ([], over))
    curves = {}
    for ranking, key in ("absolute", scores.values.abs()), ("needed", -scores.values):
        for share in MIB_SHARES:
            kept = Circuit.of(model, [scores.names[i] for i in key.topk(int(share * len(scores))).indices], over)
            kept = kept.pruned() if over == "edges" else kept
            curves.setdefault(ranking, []).append((circuits.evaluate(model, task, kept).mean - empty) / (full - empty))
            assert frame.loc[(ranking, share), "size"] == len(kept)
            close(frame.loc[(ranking, share), "kl"], circuits.evaluate(model, task, kept, metric="kl").mean)
        close(frame.loc[ranking, "faithfulness"].tolist(), curves[ranking], 1e-3)
    close(found.cpr, trapezoid(curves["needed"], MIB_SHARES), 1e-3)
    close(found.cmd, trapezoid(abs(1 - np.array(curves["absolute"])), MIB_SHARES), 1e-3)
    assert frame.loc["random", "size"].tolist() == frame.loc["absolute", "size"].tolist()
    assert "needed members first" in repr(found) and "by absolute score" in repr(found)


def test_the_known_circuit_is_faithful_complete_and_minimal(toy, engine):
    model, task, known = toy("known"), toys.known_task(), sorted(toys.KNOWN_EDGES)
    frame = circuits.faithfulness(model, task, Circuit.of(model, known), engine=engine).to_frame().set_index("ranking")
    assert 0.98 < frame.low["circuit"] <= frame.high["circuit"] < 1.02 and abs(frame.faithfulness["random"]) < 0.02
    effect = -circuits.total_effect(model, task).mean
    assert circuits.completeness(model, task, known, subsets=3, engine=engine).values.abs().max() < 0.02 * effect
    close(circuits.completeness(model, task, known[1:], subsets=[], engine=engine).values / effect, [-1], 0.02)
    losses = circuits.minimality(model, task, [*known, "input->logits"], engine=engine)
    close(losses.values / effect, [-1, -1, -1, -1, 0], 0.02)
    assert circuits.minimality(model, task, known, without=known[0]).values.abs().max() < 0.02 * effect


def test_a_low_faithfulness_says_what_to_try(toy):
    model, task = toy("known"), toys.known_task()
    scores = circuits.attribute(model, task, "edges")
    low, high = (repr(circuits.faithfulness(model, task, scores.circuit(size))) for size in (1, 10))
    assert "needed=True" in low and "discover" in low and "discover" not in high


def test_a_saved_check_has_what_it_takes_to_find_its_circuit_again(model, task, tmp_path):
    scores = circuits.attribute(model, task, "edges", steps=2, source="zero", positions="last", metric="log_prob")
    circuit = scores.circuit(30, selection="top", needed=True)
    path = circuits.evaluate(model, task, circuit).save(tmp_path / "check.json")
    found = circuits.read(path).settings["found_with"]
    settings = found["settings"]
    options = {name: {**found, **settings}[name] for name in ("steps", "path", "source", "positions", "metric")}
    again = getattr(circuits, found["method"])(model, task, "edges", **options)
    needed = settings["ranking"] == "needed first"
    assert again.circuit(settings["cut"], selection=settings["selection"], needed=needed) == circuit
    assert found["task_hash"] == task.digest and task.clean[0] not in path.read_text()


def test_a_target_is_bisected_for(toy):
    model, task = toy("known"), toys.known_task()
    scores = circuits.attribute(model, task, "edges")
    coarse, fine = (
        circuits.faithfulness(model, task, scores, sizes=[1, 90], **options) for options in ({}, {"target": 0.9})
    )
    assert (fine.size_for(0.9), fine.size_for(5)) == (4, None) and coarse.size_for(0.9) > 50
    assert circuits.faithfulness(model, task, scores, target=0.9).cmd == circuits.faithfulness(model, task, scores).cmd


@pytest.mark.parametrize("options", [{}, {"target": 0.9}])
def test_there_are_no_areas_off_mibs_grid(toy, options):
    model, task = toy("known"), toys.known_task()
    found = circuits.faithfulness(model, task, circuits.attribute(model, task, "edges"), sizes=[4, 8, 16], **options)
    assert np.isnan([found.cpr, found.cmd]).all() and found.areas()[["value", "low", "high"]].isna().all(axis=None)
    assert "only on MIB's ten sizes" in repr(found) and "CPR 0" not in repr(found)


def test_nie_of_a_circuit_is_relative_to_the_full_model(model, task):
    close(
        circuits.evaluate(model, task, [], metric="nie").per_pair,
        circuits.total_effect(model, task, metric="nie").per_pair,
    )


def test_a_circuit_from_another_model_is_refused_by_name(toy, task, tmp_path):
    circuit = Circuit.of(toy("gpt2"), ["input->logits"])
    with pytest.raises(ValueError, match=r"from gpt2\d* .*sequential.* not from neox\d* .*parallel"):
        circuits.evaluate(toy("neox"), task, circuit)
    twin = circuits.load(toys.save(toys.random_model("gpt2"), tmp_path / "tuned"), device="cpu")
    with pytest.raises(ValueError, match=r"not from .*tuned.*for_model"):
        circuits.evaluate(twin, task, circuit)
    close(
        circuits.evaluate(twin, task, circuit.for_model(twin)).mean, circuits.evaluate(toy("gpt2"), task, circuit).mean
    )


def test_a_task_with_no_effect_has_no_faithfulness(model, task):
    same = circuits.Task(task.clean, task.clean, task.answers, task.wrong_answers)
    with pytest.raises(ValueError, match="nothing to be faithful to"):
        circuits.faithfulness(model, same, Circuit.of(model, ["m0"]))


def test_the_reference_circuits_have_the_published_sizes():
    ioi, greater = circuits.references.ioi(), circuits.references.greater_than()
    assert (len(ioi), len(ioi.heads), len(greater)) == (963, 26, 235)
    assert "a8.h6->a9.h9<q>" in ioi and "a8.h6->a9.h9<k>" not in ioi


def test_roc(model, task):
    scores = circuits.attribute(model, task, "edges")
    reference = Circuit.of(model, scores.top(60)[::3])
    true = torch.tensor([name in reference for name in scores])
    wins = scores.values.abs()[true, None] > scores.values.abs()[~true]
    close(circuits.roc(scores, reference).auc, wins.double().mean())  # the chance that a true edge outranks a false one
    half, wrong = Circuit.of(model, reference.names[:10]), Circuit.of(model, scores.top(262)[-121:])
    assert circuits.roc([reference | wrong, half, wrong], reference).auc == 0.75
    with pytest.raises(ValueError, match="not from gpt2"):
        circuits.roc(scores, "ioi")


@pytest.mark.parametrize("over", ["patterns", "residual", "features"])
def test_roc_refuses_members_that_it_cannot_count(model, task, over):
    over = feature_oracle.random_dictionary("r1", model.cfg.d_model) if over == "features" else over
    scores = circuits.attribute(model, task, over)
    with pytest.raises(ValueError, match="ROC is for circuits of edges, heads and MLPs"):
        circuits.roc(scores, scores.circuit(2))


@pytest.mark.parametrize(("finder", "options"), [("greedy", {}), ("diffmask", {"steps": 4})])
def test_what_a_finder_returns_is_checked_as_its_circuit(model, task, finder, options):
    found = getattr(circuits, finder)(model, task, "nodes", 2, **options)
    circuit = found.as_circuit()
    for check in circuits.evaluate, circuits.minimality, circuits.completeness:
        close(check(model, task, found).values, check(model, task, circuit).values)
    close(*circuits.compare(model, task, {"found": found, "circuit": circuit}).measures[:, :2])
    assert circuits.faithfulness(model, task, found).settings["scored_by"] == finder
    assert set(circuits.prune(model, task, "nodes", 1, candidates=found, steps=2).circuit(1)) <= set(circuit)
    stable = circuits.stability(getattr(circuits, finder), model, task, 2, over="mlps", size=2, **options)
    close(stable.values.sum(), 2)


@pytest.mark.parametrize("positions", ["who[-1]", ["who[0]"], ("last",)])
def test_a_check_takes_the_end_of_a_slot_from_its_circuit(model, task, positions):
    circuit = circuits.prune(model, task, "mlps", 1, positions=positions, steps=2)
    close(
        circuits.evaluate(model, task, circuit).mean, circuits.evaluate(model, task, circuit, positions=positions).mean
    )
