from dataclasses import replace

import numpy as np
import pytest
import torch

import circuits
from circuits import Subnetworks
from circuits.methods.find import gate_training
from circuits.runs.sizing import training_batches
from interventions import hooks
from interventions.engines.fused.engine import FusedEngine
from tests.support import toys
from tests.support.oracle import close

QUICK = {"steps": 6, "batch_size": 2}


@pytest.fixture(scope="module")
def small(toy):
    subnetworks = Subnetworks(toy(), toys.mixed_task())
    return subnetworks, subnetworks.family([0.4, 0.7], 2, **QUICK)


def margins(model, task, ablated):
    """By the hook functions, with the means of the prompts' real tokens."""
    tokens = model.to_tokens(task.clean, prepend_bos=True)
    last = (tokens != 0).sum(1)
    recorder = hooks.record(model, "nodes", tokens=tokens)
    model.run_with_hooks(tokens, fwd_hooks=recorder)
    fwd = hooks.ablate(model, ablated, "mean", cache=recorder.result) if ablated else []
    logits = model.run_with_hooks(tokens, fwd_hooks=fwd)[range(len(task)), last].detach().double()
    right, wrong = ([toys.VOCABULARY.index(word) for word in side] for side in (task.answers, task.wrong_answers))
    return logits[range(len(task)), right] - logits[range(len(task)), wrong]


def test_each_subnetwork_has_its_size_and_is_the_mask_that_is_evaluated(small, model, task):
    subnetworks, family = small
    assert family.kept.sum(1).tolist() == [9, 9, 5, 5] and family.seeds == (0, 1, 0, 1)
    frame = subnetworks.generalisation(family, {"own": task}).to_frame()
    assert frame["achieved"].tolist() == pytest.approx([0, 6 / 15, 6 / 15, 10 / 15, 10 / 15])
    removed = [
        set(family.names) - set(family.circuit(*run)) for run in zip(family.sparsities, family.seeds, strict=True)
    ]
    expected = torch.stack([margins(model, task, sorted(group)) for group in [[], *removed]])
    assert frame["accuracy"].tolist() == (expected > 0).double().mean(1).tolist()
    close(frame["margin"].tolist(), expected.mean(1))
    close(circuits.evaluate(model, task, family.circuit(0.7, 1), source="mean").per_pair[:, 0], expected[-1])


@pytest.mark.parametrize("name", ["neox", "bert-classifier"])
def test_a_run_is_prunes_with_every_activation_recomputed(toy, task, engine, name, monkeypatch):
    model, task = toy(name), circuits.Task(task.clean)
    options = {"source": "mean", "warm_start": False, "seed": 3, "engine": engine, **QUICK}
    light = circuits.prune(model, task, "nodes", 6, **options)
    family = Subnetworks(model, task, engine=engine).family(0.6, [3], **QUICK)
    monkeypatch.setattr(gate_training, "training_batches", lambda *given: training_batches(given[0], False, False))
    close(light.curve, circuits.prune(model, task, "nodes", 6, **options).curve)
    assert family.circuit(0.6, 3) == light.mask


def test_the_full_model_runs_once_for_the_whole_family(model, task, monkeypatch):
    subnetworks, record, rows = Subnetworks(model, task), FusedEngine.record, []
    monkeypatch.setattr(FusedEngine, "record", lambda self, *a: (rows.append(len(a[0])), record(self, *a))[1])
    subnetworks.family([0.4, 0.7], 2, **QUICK)
    assert sum(rows) == 3 * len(task)  # for the fingerprint, the means and the outputs


def test_a_family_resumes_and_is_extended_without_repeating_a_step(small, tmp_path, monkeypatch):
    (subnetworks, whole), update, steps = small, gate_training._backward, []
    options = {**QUICK, "checkpoint": tmp_path / "family.safetensors"}

    def counted(*arguments):
        steps.append(None)
        if len(steps) == 9:
            raise KeyboardInterrupt
        return update(*arguments)

    monkeypatch.setattr(gate_training, "_backward", counted)
    with pytest.raises(KeyboardInterrupt):
        subnetworks.family([0.4, 0.7], 1, **options)
    first = circuits.read(subnetworks.family([0.4, 0.7], 1, **options).save(tmp_path / "first.json"))
    assert torch.equal(subnetworks.family([0.4, 0.7], 2, **options).kept, whole.kept) and len(steps) == 4 * 6 + 1
    assert torch.equal(subnetworks.family([0.7, 0.4], [1], **QUICK, extend=first).kept, whole.kept)
    assert len(steps) == 6 * 6 + 1 and {path.name for path in tmp_path.iterdir()} == {
        "family.safetensors",
        "first.json",
    }
    for given in {"extend": first}, {"checkpoint": options["checkpoint"]}:
        with pytest.raises(ValueError, match="another"):
            subnetworks.family(0.4, 1, steps=7, batch_size=2, **given)


def test_chance_is_that_of_shuffled_masks(small):
    rng = np.random.default_rng(0)
    family = replace(small[1], kept=torch.from_numpy(rng.random((4, 15)) < np.tile([0.95, 0.9, 0.8, 0.5, 1], 3)))
    heads = family.kept.numpy().reshape(4, 3, 5)[..., :4]
    draws = np.broadcast_to(heads, (20_000, 4, 3, 4))
    by_layer, free = rng.permuted(draws, axis=3).all(1).sum((1, 2)), rng.permuted(draws.reshape(-1, 4, 12), axis=2)
    row = family.overlap().iloc[-1]
    assert row["core"] == heads.all(0).sum() == len(family.core_heads) == len(family.core) - 3
    expected = free.all(1).sum(1).mean(), by_layer.mean(), (by_layer >= row["core"]).mean()
    assert row[["chance", "by_layer", "p"]].tolist() == pytest.approx(expected, abs=0.03)
    jaccard = (free[:, :2].all(1).sum(1) / free[:, :2].any(1).sum(1)).mean()
    assert family.overlap()["jaccard_chance"][0] == pytest.approx(jaccard, abs=0.005)
    assert family.joint_counts().loc[2, 2] == row["core"] and family.joint_counts().sum().sum() == 12


@pytest.mark.parametrize(
    ("accuracy", "size", "flag"),
    [
        ([0.9, 0.88, 0.87, 0.5, 0.5], 80, ""),  # seed 0 passes at 6 of 15 removed, and seed 1 just fails
        ([0.9, 0.5, 0.5, 0.95, 0.95], 100 * 5 / 15, "upper bound"),
        ([0.02, 0, 0, 0, 0], np.nan, "under the tolerance"),
        ([0.51, 0.5, 0.5, 0, 0], np.nan, "commonest answer"),
    ],
)
def test_effective_size(small, task, accuracy, size, flag):
    measured = small[0].generalisation(small[1], [task])
    found = replace(measured, accuracy=torch.tensor(accuracy, dtype=torch.float64)[:, None]).effective_size()
    assert found["size"] == pytest.approx(size, nan_ok=True)
    assert flag in found["flag"] and bool(flag) == bool(found["flag"])


def test_interactions_are_those_of_brute_force(small, model, task, tmp_path):
    result = small[0].interaction(["a0.h1", "1.2", "m2"], task, pairs=2, controls=2)
    sets, full = result.settings["sets"], margins(model, task, [])

    def excess(group):
        return full - margins(model, task, group) - sum(full - margins(model, task, [member]) for member in group)

    expected = {kind: torch.stack(list(map(excess, groups))).mean(0) for kind, groups in sets.items()}
    expected["whole core less random"] = expected["whole core"] - expected["random sets"]
    for kind, values in expected.items():
        close(result.per_pair[:, result.names.index(f"margin: {kind}")], values)
    for group in sets["random sets"]:
        assert sorted(name[0] for name in group) == ["a", "a", "m"] and not {*group} & {*sets["whole core"][0]}
    saved = circuits.read(result.save(tmp_path / "interaction.json"))
    assert saved.summary().equals(result.summary()) and list(saved.plot().data[0].y) == [
        *expected,
        "core pairs less random",
    ]


@pytest.mark.slow
def test_edges_make_families_too(toy):
    subnetworks = Subnetworks(toy("known"), toys.known_task(), "edges", source="corrupt")
    family = subnetworks.family(0.95, 2, steps=120)
    assert set(family.core) >= toys.KNOWN_EDGES and family.overlap()["p"][0] < 0.01 and family.plot().data
    assert subnetworks.generalisation(family, [toys.known_task()]).accuracy.min() == 1


def test_bad_arguments_are_named(small, task):
    for call, message in [
        (lambda: small[0].family(50), "such as 0.5"),
        (lambda: small[0].family(0.5, 0), "seeds is a count"),
        (lambda: small[0].interaction("a0.h0", task), "at least two"),
        (lambda: small[0].generalisation(small[1], [task, task]), "another name"),
        (lambda: small[1].circuit(0.5), "no run with sparsity 0.5"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_an_interaction_refuses_the_checkpoint_of_other_means(model, task, tmp_path):
    core, options = ["a0.h1", "a1.h2"], {"pairs": 1, "controls": 1, "checkpoint": tmp_path / "run.safetensors"}
    circuits.Subnetworks(model, task[:3]).interaction(core, task, **options)
    with pytest.raises(ValueError, match="another run"):
        circuits.Subnetworks(model, task[3:]).interaction(core, task, **options)
