"""Every finder's result serves wherever a circuit is taken."""

import pytest
import torch

import circuits
from circuits.results import as_circuit
from interventions import hooks
from tests.support import toys


@pytest.fixture(scope="module")
def known(toy):
    return toy("known")


@pytest.fixture(scope="module")
def task():
    return toys.known_task()[::4]


@pytest.fixture(scope="module", params=["prune", "greedy"])
def found(request, known, task):
    if request.param == "greedy":
        return circuits.greedy(known, task, "nodes", 3)
    return circuits.prune(known, task, "nodes", 3, steps=6)


def test_it_combines_as_its_members_do(known, found):
    members, other = set(as_circuit(found)), circuits.Circuit.of(known, ["a0.h1", "m1"])
    assert len(members) == 3 and found <= found | other
    assert set(found | other) == set(other | found) == members | set(other)
    assert set(found & other) == members & set(other) and set(found ^ other) == members ^ set(other)
    assert set(found - other) == members - set(other) and set(other - found) == set(other) - members


def test_checks_give_what_its_circuit_gives(known, task, found):
    calls = [
        lambda each: circuits.evaluate(known, task, each),
        lambda each: circuits.minimality(known, task, each),
        lambda each: circuits.completeness(known, task, each),
        lambda each: circuits.hypothesis_tests(known, task, each, tests=["equivalence"]),
        lambda each: circuits.roc([each], each),
    ]
    for call in calls:
        assert call(found).to_frame().equals(call(as_circuit(found)).to_frame())
    assert circuits.compare(known, task, {"found": found}).to_frame()["size"].tolist() == [3]
    ranked = {"sizes": [3]} if isinstance(found, circuits.Scores) else {}  # learned gates are a ranking too
    assert circuits.faithfulness(known, task, found, **ranked).summary()["size"].iloc[0] == 3
    assert 3 in circuits.explore(known, task, found).sizes


def test_it_names_what_to_search_train_or_ablate(known, task, found):
    members = list(as_circuit(found))
    assert set(circuits.prune(known, task, "nodes", 2, candidates=found, steps=2).circuit(2)) <= set(members)
    tuned = circuits.finetune(known, ["The nurse said that she"], found, epochs=1)
    assert set(tuned.finetuning.settings["only"]) == set(members)
    tokens = torch.tensor([[1, 5, 6, 7]])
    ours, named = (known.run_with_hooks(tokens, fwd_hooks=hooks.ablate(known, each)) for each in (found, members))
    assert torch.equal(ours, named)


def test_a_ranking_alone_is_no_circuit(known, task):
    whole = circuits.Circuit.of(known, "nodes")
    with pytest.raises(ValueError, match=r"\.circuit\(size\)"):
        whole & circuits.nested_masks(known, task, "nodes", steps=2)
    with pytest.raises(TypeError, match=r"scores\.circuit\(size\)"):
        whole & circuits.patch(known, task, "nodes")
