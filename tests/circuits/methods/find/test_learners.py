import math
from functools import partial

import numpy as np
import pytest
import scipy.stats
import torch

import circuits
from circuits.methods.find import discovery, gate_training
from circuits.runs import start
from circuits.runs.batch import prepare
from interventions.engines.edges import wiring
from interventions.spaces import space_of
from tests.support import toys
from tests.support.oracle import close
from tests.support.tiers import slow

LEARNERS = {
    "diffmask": partial(circuits.diffmask, size=3, over="nodes", batch_size=2),
    "diffmask-paper": partial(circuits.diffmask, size=6, preset="paper", batch_size=2),
    "prune": partial(circuits.prune, over="edges", size=20, candidates=60, batch_size=2),
    "nested": partial(circuits.nested_masks, over="nodes"),
    "discover": partial(circuits.discover, size=12, swaps=1, batch_size=2),
}


def values(result):
    return result.scores if isinstance(result, circuits.Circuit) else result.values


@pytest.mark.parametrize(
    ("engine", "over"),
    [
        pytest.param("fused", "nodes", marks=pytest.mark.slow),
        ("fused", "edges"),
        pytest.param("hooks", "edges", marks=pytest.mark.slow),
    ],
)
def test_every_learner_recovers_the_known_circuit(toy, engine, over):
    known = toys.KNOWN_NODES if over == "nodes" else toys.KNOWN_EDGES
    model, task, size = toy("known"), toys.known_task(), len(known)
    cold = circuits.prune(model, task, over, size, warm_start=False, steps=100, engine=engine)
    assert set(cold.mask) == known and cold.mask_loss < 1e-3
    assert set(circuits.nested_masks(model, task, over, steps=100, metric="kl", engine=engine).top(size)) == known
    assert set(circuits.discover(model, task, over, size, steps=10, engine=engine)) == known


@pytest.mark.parametrize(
    ("engine", "options"),
    [
        pytest.param("hooks", {}, marks=pytest.mark.slow),
        ("fused", {}),
        pytest.param("fused", {"divergence": "categorical", "ratio": "patched"}, marks=pytest.mark.slow),
        pytest.param("fused", {"preset": "paper", "lr": 0.1}, marks=pytest.mark.slow),
    ],
)
def test_diffmask_finds_the_known_heads(toy, engine, options):
    """At the last token the gender arrives through the first head, and the second carries the rest."""
    scores = circuits.diffmask(toy("known"), toys.known_task(), size=2, steps=120, engine=engine, **options)
    assert set(scores.top(2)) == {"a0.h1", "a1.h2"}


@pytest.mark.parametrize("divergence", ["bernoulli", "categorical"])
@pytest.mark.parametrize("ratio", ["paper", "patched"])
def test_the_diffmask_loss_is_the_papers(model, oracle, task, divergence, ratio):
    scores, hf, losses = (
        circuits.diffmask(model, task, size=3, steps=4, divergence=divergence, ratio=ratio),
        oracle(),
        [],
    )
    for index, (clean, corrupt) in enumerate(
        zip(map(hf.tokens, task.clean), map(hf.tokens, task.corrupt), strict=True)
    ):
        plain, patched = hf.logits(clean)[-1], hf.interchanged(clean, corrupt, scores.mask.names, [len(clean) - 1])[-1]
        (right,), (wrong,) = hf.tokens(task.answers[index], False), hf.tokens(task.wrong_answers[index], False)
        if divergence == "bernoulli":
            p, q = (torch.distributions.Bernoulli(logits=x - x.mean()) for x in (plain, patched))
        else:
            p, q = (torch.distributions.Categorical(logits=x) for x in (plain, patched))
        flipped = (plain if ratio == "paper" else patched).softmax(0)[right] / patched.softmax(0)[wrong]
        losses.append(flipped + torch.distributions.kl_divergence(p, q).mean())
    close(scores.mask_loss, sum(losses) / len(losses), 1e-4)


def test_the_short_schedule_holds_the_expected_number_of_gates(model, task):
    scores = circuits.diffmask(model, task, size=3, steps=20)
    first = 12 / (1 + 5**-0.2)  # P(m > 0) = sigmoid(0.2 ln 5) at the start
    close(scores.history()["size"].tolist(), [3 + (first - 3) * max(0, 1 - step / 10) for step in range(20)], 1e-4)
    close(scores.values.sum(), 3, 1e-4)


@pytest.mark.parametrize(
    ("over", "source"), [("edges", "corrupt"), ("edges", "mean"), ("nodes", "zero"), ("neurons", "position_mean")]
)
def test_the_mask_has_the_size_asked_for_and_is_what_was_evaluated(toy, family, task, over, source):
    scores = circuits.prune(toy(family), task, over, 9, steps=12, source=source)
    assert len(scores.mask) == scores.to_frame()["kept"].sum() == 9 and scores.mask == scores.circuit(9)
    close(
        scores.mask_loss, circuits.evaluate(toy(family), task, scores, metric="kl", source=source, engine="hooks").mean
    )


@pytest.mark.parametrize("over", ["edges", "nodes"])
def test_both_engines_train_alike(toy, family, task, over):
    model = toy(family, torch.float64)
    fused, slow = (circuits.nested_masks(model, task, over, steps=6, engine=e) for e in ("fused", "hooks"))
    close(fused.curve, slow.curve, 1e-3)
    fused, slow = (circuits.prune(model, task, over, 9, steps=6, engine=e) for e in ("fused", "hooks"))
    close(fused.curve, slow.curve, 1e-3)


def test_candidates_and_a_warm_start_of_the_users(model, task):
    scores = circuits.attribute(model, task, "edges")
    allowed = scores.circuit(40)
    assert circuits.prune(model, task, "edges", 20, candidates=allowed, warm_start=False, steps=20).mask <= allowed
    barely = circuits.prune(model, task, "edges", 20, warm_start=scores, steps=2, lr=1e-6)
    assert barely.top(20) == scores.top(20)


@pytest.mark.slow
def test_the_lagrangian_reaches_its_size_in_time_and_reports_a_miss(toy):
    prune = partial(
        circuits.prune, toy("known"), toys.known_task(), "nodes", 3, constraint="lagrangian", warm_start=False
    )
    missed = prune(steps=3)
    assert "target was missed" in repr(missed) and missed.mask_loss is None and len(missed.circuit(3)) == 3
    with pytest.raises(ValueError, match=r"gates open, not 3.*\.circuit\(3\)"):
        _ = missed.mask
    assert set(prune(steps=300).mask) == toys.KNOWN_NODES


def test_swaps_improve_a_poor_mask_and_scores_are_exact(model, task):
    found = [circuits.discover(model, task, size=20, steps=1, swaps=swaps) for swaps in (0, 3)]
    before, after = (circuits.evaluate(model, task, circuit, metric="kl").mean for circuit in found)
    assert after < 0.95 * before and len(found[1].pruned()) == 20
    close(found[1].scores, circuits.minimality(model, task, found[1], metric="kl", engine="hooks").values)


@pytest.mark.parametrize("name", ["prune", *slow("diffmask", "diffmask-paper", "nested", "discover")])
def test_a_seed_gives_one_result_also_after_a_resume(model, task, tmp_path, monkeypatch, name):
    learn = partial(LEARNERS[name], model, steps=14, validation=task.swapped(), seed=1)
    state, whole = torch.get_rng_state(), learn(task)
    close(values(learn(task[::-1])), values(whole), 1e-12)
    if name != "discover":  # its swaps can lead two seeds to one circuit
        assert not torch.equal(values(learn(task, seed=2)), values(whole))
    assert torch.equal(torch.get_rng_state(), state) and all(p.grad is None for p in model.parameters())

    update, steps = gate_training._backward, []

    def interrupted(objective, gated, batches, pairs, step, rng):
        steps.append(step)
        figures = update(objective, gated, batches, pairs, step, rng)
        if len(steps) == 9:
            raise KeyboardInterrupt
        return figures

    monkeypatch.setattr(gate_training, "_backward", interrupted)
    path = tmp_path / "checkpoint.safetensors"
    with pytest.raises(KeyboardInterrupt):
        learn(task, checkpoint=path)
    resumed = learn(task, checkpoint=path)
    assert steps == [*range(9), *range(8, 14)]
    assert resumed.names == whole.names and torch.equal(values(resumed), values(whole))
    with pytest.raises(ValueError, match="another run: its seed"):
        learn(task, checkpoint=path, seed=2)


def test_early_stopping_returns_the_best_state(model, task):
    held_out = task.swapped()
    scores = circuits.prune(model, task, "nodes", 5, steps=100, validation=held_out, patience=2)
    checks = scores.history().dropna()
    assert 60 < len(scores.curve) < 100
    close(circuits.evaluate(model, held_out, scores, metric="kl").mean, checks["validation"].min())


@pytest.mark.parametrize("positions", ["all", "last", 1])
@pytest.mark.parametrize("share", [0.02, 0.3, 1])
def test_edge_gradients_by_layer_are_those_of_the_hooks_engine(toy, family, task, monkeypatch, positions, share):
    monkeypatch.setattr(wiring, "_SPARSE", 0)
    space, rng, found = space_of(toy(family), "edges"), np.random.default_rng(0), []
    support = rng.random(len(space)) < share
    gates = torch.from_numpy(1 - support * rng.random(len(space))).float().requires_grad_()
    for engine in "fused", "hooks":
        run = start("gates", toy(family), task, {"metric": "logit_diff", "engine": engine, "positions": positions})
        batch = prepare(run, run.pairs, space.points).at(run.where)
        values = space.run(run.engine, batch, batch.readout, gates, support)
        found.append((values.detach(), torch.autograd.grad(values.sum(), gates)[0][support]))
    for ours, theirs in zip(*found, strict=True):
        close(ours, theirs, 1e-3)


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(model, task, tmp_path):
    calls, broken = [], [True]

    def margin(logits, batch):
        calls.append(logits.requires_grad)
        return logits[:, 3] * (math.nan if broken[0] and sum(calls) > 5 else 1)

    learn = partial(circuits.nested_masks, model, task, "heads", metric=margin, steps=10, batch_size=6)
    with pytest.raises(FloatingPointError, match="not finite at step 6"):
        learn(checkpoint=tmp_path / "run.safetensors")
    broken[0] = False
    assert torch.equal(learn(checkpoint=tmp_path / "run.safetensors").values, learn().values)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, partial(torch.device, "meta")])
@pytest.mark.parametrize("name", ["diffmask", "nested", "discover"])
def test_trains_in_any_mode(model, task, mode, name):
    with mode():
        result = LEARNERS[name](model, task, steps=4)
    close(values(result), values(LEARNERS[name](model, task, steps=4)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 263}, "size must be a whole number from 1 to 262"),
        ({"size": None}, "size must be"),
        ({"candidates": 5}, "5 candidates for a size of 10"),
        ({"patience": 2}, "Pass validation="),
        ({"lr": 0}, "lr must be"),
        ({"validation": circuits.Task(["The man"])}, "no corrupt prompts"),
    ],
)
def test_bad_arguments(model, task, options, message):
    with pytest.raises(ValueError, match=message):
        circuits.prune(model, task, **{"size": 10, **options})


def test_stability_counts_what_each_seed_chose(model, task, tmp_path):
    options = {"over": "nodes", "size": 6, "steps": 10, "warm_start": False}
    found = circuits.stability(circuits.prune, model, task, [1, 2, 3], checkpoint=tmp_path / "run.json", **options)
    a, b, c = (set(circuits.prune(model, task, seed=seed, **options).mask) for seed in (1, 2, 3))
    assert set(found.core) == a & b & c != a
    close(found.overlap[0, 2], len(a & c) / len(a | c))
    close(found.values, [sum(name in chosen for chosen in (a, b, c)) / 3 for name in found])
    assert repr(circuits.read(found.save(tmp_path / "stability.json"))) == repr(found)


@pytest.mark.parametrize(
    "method",
    [
        partial(circuits.attribute, over="nodes"),
        lambda model, task, seed: circuits.attribute(model, task, "nodes", seed=seed),
        lambda model, task, seed: circuits.attribute(model, task, "nodes").circuit(4),
        lambda model, task: circuits.attribute(model, task, "nodes"),
    ],
)
def test_stability_resamples_the_pairs_of_a_method_that_ignores_the_seed(model, task, method):
    found = circuits.stability(method, model, task, 6, size=4)
    by_pair, counts = circuits.attribute(model, task, "nodes").per_pair, torch.zeros(len(found))
    for seed in range(6):
        drawn = np.random.default_rng(seed).integers(len(task), size=len(task))
        counts[by_pair[drawn].mean(0).abs().topk(4).indices] += 1
    close(found.values, counts / 6)
    assert found.mean_overlap < 0.9 and found.task_hash == task.digest and "resamples of the pairs" in repr(found)


def test_stability_takes_the_keywords_of_a_partial(model, task, tmp_path):
    options = {"over": "nodes", "size": 6, "steps": 4, "warm_start": False}
    found = circuits.stability(partial(circuits.prune, checkpoint=tmp_path / "run.json", **options), model, task, 2)
    close(found.values, circuits.stability(circuits.prune, model, task, 2, **options).values)
    assert not found.settings["resampled"] and len(list(tmp_path.iterdir())) == 2
    with pytest.raises(ValueError, match="patch only ranks"):
        circuits.stability(partial(circuits.patch, over="mlps"), model, task)
    with pytest.raises(ValueError, match="at least two pairs"):
        circuits.stability(circuits.patch, model, task[0], size=2)


def test_a_metric_finds_its_own_values_in_a_sample_of_the_pairs(model, task, monkeypatch):
    she, he = (toys.VOCABULARY.index(word) for word in (" she", " he"))
    signs = torch.tensor([1 if answer == " she" else -1 for answer in task.answers])

    def margin(logits, batch):
        return signs[batch.pairs] * (logits[:, she] - logits[:, he])

    own, built_in = (circuits.stability(circuits.patch, model, task, size=3, metric=m) for m in (margin, "logit_diff"))
    close(own.values, built_in.values)

    monkeypatch.setattr(discovery, "_FEW", 4)
    monkeypatch.setattr(discovery, "_SAMPLE", 3)
    own, built_in = (circuits.discover(model, task, size=6, steps=5, metric=m) for m in (margin, "logit_diff"))
    assert own.names == built_in.names
    close(own.scores, built_in.scores)

    scores = circuits.patch(model, task)
    own, built_in = (circuits.explore(model, task, scores, describe=4, metric=m) for m in (margin, "logit_diff"))
    for node, panel in own.panels.items():
        total, expected = (each["tables"][0]["rows"][0][1:] for each in (panel, built_in.panels[node]))
        close(total, expected, 1e-2)  # a panel has three digits


def test_a_comparison_of_methods(model, task, tmp_path):
    results = {
        "L0": circuits.prune(model, task, "edges", 25, steps=6),
        "EAP": circuits.attribute(model, task, "edges"),
        "ACDC": circuits.acdc(model, task, 0.02),
    }
    found = circuits.compare(model, task.swapped(), results)
    frame, eap = found.to_frame().set_index("method"), results["EAP"].circuit(25)
    assert frame["size"].tolist() == [25, 25, len(results["ACDC"])] and (frame["seconds"] > 0).all()
    close(frame.loc["EAP", "kl"], circuits.evaluate(model, task.swapped(), eap, metric="kl").mean)
    close(
        frame.loc["EAP", "faithfulness"],
        circuits.faithfulness(model, task.swapped(), eap).to_frame()["faithfulness"][0],
    )
    close(frame.loc["EAP", "overlap: ACDC"], len(eap & results["ACDC"]) / len(eap | results["ACDC"]))
    close(
        frame.loc["EAP", "correlation: L0"], scipy.stats.spearmanr(results["EAP"].values.abs(), results["L0"].values)[0]
    )
    for index, result in enumerate([found, results["L0"]]):
        again = circuits.read(result.save(tmp_path / f"{index}.json"))
        assert again.to_frame().equals(result.to_frame()) and all(figure.data for figure in again.figures())


def test_discover_on_many_pairs_takes_samples_and_resumes(toy, tmp_path, monkeypatch):
    from circuits.methods.find import discovery

    monkeypatch.setattr(discovery, "_FEW", 8)
    monkeypatch.setattr(discovery, "_SAMPLE", 6)
    model, task, seen = toy("known"), toys.known_task(), []
    slopes, exchanged = discovery._Swaps._slopes, discovery._Swaps._exchanged

    def measuring(self, kept, support, batches):
        seen.append([set(batches.run.task.clean)])
        return slopes(self, kept, support, batches)

    def judging(self, kept, measured, judges):
        seen[-1][1:] = [set(each.run.task.clean) for each in judges]
        return exchanged(self, kept, measured, judges)

    monkeypatch.setattr(discovery._Swaps, "_slopes", measuring)
    monkeypatch.setattr(discovery._Swaps, "_exchanged", judging)
    options = {"steps": 30, "checkpoint": tmp_path / "run.safetensors"}
    first, again = (circuits.discover(model, task, size=4, **options) for _ in range(2))
    assert set(first) == toys.KNOWN_EDGES and first.scores.equal(again.scores) and first.pairs == len(task)
    assert [len(part) for part in seen[0]] == [6, 6, 6] and len(set.union(*seen[0])) == 18
    torch.testing.assert_close(circuits.discover(model, task[::-1], size=4, steps=30).scores, first.scores)


@pytest.mark.parametrize("method", ["discover", "prune", "greedy", "diffmask"])
def test_a_size_in_the_place_of_the_sites_is_refused(model, task, method):
    for arguments in [3], [3, "nodes"]:
        with pytest.raises(TypeError, match=r"takes \(model, task, over, size\) by position.*Pass size=3"):
            getattr(circuits, method)(model, task, *arguments)


def test_a_metric_by_position_is_refused(model, task):
    with pytest.raises(TypeError, match="Give 'kl' by name, as with metric="):
        circuits.evaluate(model, task, "nodes", "kl")


def test_stability_on_noise_resamples_prompts_and_has_intervals_over_its_runs(model, task):
    samples = []

    def method(model, task):
        samples.append([recipe["sample"] for recipe in task.noise])
        return circuits.patch(model, task, "mlps")

    found = circuits.stability(method, model, task.noised("who", samples=10), size=2)
    assert found.intervals.isfinite().all() and samples == [[*range(10)] * len(task)] * 5


def test_a_resample_leaves_the_validation_pairs_their_numbers(model, task):
    ids = torch.tensor([toys.VOCABULARY.index(answer) for answer in task.answers])
    agreed = []

    def metric(logits, batch):
        agreed.append(torch.equal(ids[batch.pairs], batch.answers[:, 0]))
        return logits.gather(1, batch.answers)[:, 0]

    options = {"size": 2, "over": "mlps", "steps": 2, "validation": task, "metric": metric}
    circuits.stability(circuits.prune, model, task, 3, resample=True, **options)
    assert agreed and all(agreed)
