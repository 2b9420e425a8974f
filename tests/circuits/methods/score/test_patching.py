import math

import pytest
import torch

import circuits
from circuits import Task
from tests.support import toys
from tests.support.oracle import close

EVERY_KIND = ["a0.h0", "a1.h3", "a2.h1", "m0", "m2", "m1.n3", "m2.n0", "r0", "r2", "r3", "a0.h2+m1+a2.h3"]


@pytest.mark.parametrize("positions", ["all", "last"])
@pytest.mark.parametrize("direction", ["noise", "denoise"])
def test_equals_brute_force(toy, oracle, family, task, positions, direction):
    expected = oracle(family).effects(task, EVERY_KIND, positions == "last", direction == "denoise")
    assert expected.abs().mean(0).median() > 1e-2
    for engine in "fused", "hooks":
        scores = circuits.patch(toy(family), task, EVERY_KIND, positions=positions, direction=direction, engine=engine)
        assert scores.engine == engine
        close(scores.per_pair, expected)
        close(scores.values, expected.mean(0))


def test_any_model_the_user_has_gives_the_same_effects(any_model, oracle, family, task):
    expected = oracle(family).effects(task, EVERY_KIND)
    for engine in "fused", "hooks":
        close(circuits.patch(any_model, task, EVERY_KIND, engine=engine).per_pair, expected)


@pytest.mark.parametrize(
    ("over", "count"), [("heads", 12), ("mlps", 3), ("nodes", 15), ("neurons", 36), ("residual", 4)]
)
def test_whole_families(toy, oracle, family, task, over, count):
    scores = circuits.patch(toy(family), task[:3], over)
    assert len(scores) == count
    close(scores.per_pair, oracle(family).effects(task[:3], scores.names))


@pytest.mark.parametrize("source", ["zero", "mean", "position_mean"])
@pytest.mark.parametrize("own_reference", [True, False])
def test_ablations(toy, oracle, family, task, source, own_reference):
    hf, names = oracle(family), EVERY_KIND[:-1]
    reference = task if own_reference else task.swapped()[:3]
    task = task if own_reference else task[[0, 2, 3]]
    options = {} if own_reference or source == "zero" else {"reference": reference}
    options |= {"source": source, "batch_size": 2}
    both = [circuits.patch(toy(family), task, names, engine=engine, **options) for engine in ("fused", "hooks")]
    seen = [hf.activations(hf.tokens(text), names) for text in reference.clean]

    def replacement(name, length):
        runs = [run[name] for run in seen]
        if source != "position_mean":
            return torch.cat(runs).mean(0) * (source == "mean")
        inner = [torch.stack([run[pos] for run in runs if pos < len(run) - 1]).mean(0) for pos in range(length - 1)]
        return torch.stack([*inner, torch.stack([run[-1] for run in runs]).mean(0)])

    for index, tokens in enumerate(map(hf.tokens, task.clean)):
        patched = [hf.patched(tokens, {name: replacement(name, len(tokens))}) for name in names]
        before = hf.logit_diff(hf.logits(tokens), task, index)
        for scores in both:
            close(scores.per_pair[index], [hf.logit_diff(logits, task, index) - before for logits in patched], 1e-4)


@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        ("each", {"@0": [0], "@1": [1], "@2": [2], "@3": [3], "@4": [4], "@5": [5]}),
        (["who", "last"], {"@who": [2, 3], "@last": [5]}),
        ("who+-2", {"": [2, 3, 4]}),
        (3, {"": [3]}),
    ],
)
def test_positions(model, oracle, engine, positions, expected):
    hf = oracle()
    task = Task.from_template("The {who} said that", [{"who": "registered nurse"}], [{"who": "man"}], " she", " he")
    scores = circuits.patch(model, task, ["a0.h1", "m1"], positions=positions, engine=engine)
    clean, corrupt = hf.tokens(task.clean[0]), hf.tokens(task.corrupt[0])
    before = hf.logit_diff(hf.logits(clean), task, 0)
    assert scores.names == tuple(site + suffix for site in ("a0.h1", "m1") for suffix in expected)
    for site in "a0.h1", "m1":
        for suffix, where in expected.items():
            after = hf.logit_diff(hf.interchanged(clean, corrupt, [site], where), task, 0)
            close(scores[site + suffix], after - before)


def test_each_position_is_averaged_over_the_pairs_that_have_it(model, task):
    frame = circuits.patch(model, task, "m0", positions="each").to_frame().set_index("name")
    assert frame["count"].to_dict() == {
        f"m0@{p}": n for p, n in zip([*range(7), "last"], [6, 6, 6, 6, 4, 2, 1, 6], strict=True)
    }
    close(frame.score["m0@last"], circuits.patch(model, task, "m0", positions="last")["m0"])


def test_patching_everything_gives_the_corrupt_run(any_model, engine, task):
    everything = circuits.patch(any_model, task, ["input", "nodes"], together=True, engine=engine)
    close(everything.per_pair, circuits.total_effect(any_model, task, engine=engine).per_pair)


def test_total_and_direct_effects(model, oracle, engine, task):
    hf = oracle()
    direct = circuits.patch(model, task, ["a1.h1"], effect="direct", metric="nie", engine=engine)
    total = circuits.total_effect(model, task, metric="nie", engine=engine)
    for index, pair in enumerate(zip(task.clean, task.corrupt, strict=True)):
        clean, corrupt = map(hf.tokens, pair)
        runs = hf.logits(clean), hf.logits(corrupt), hf.interchanged(corrupt, clean, ["a1.h1"])
        plain, changed, held = (math.exp(-hf.logit_diff(logits, task, index)) for logits in runs)
        close(total.per_pair[index, 0], changed / plain - 1)
        close(direct.per_pair[index, 0], held / plain - 1)
    assert total.low < total.mean < total.high


def test_finds_the_known_circuit(toy, engine):
    for metric, direction in (("logit_diff", "noise"), ("logit_diff", "denoise"), ("nie", "noise"), ("kl", "denoise")):
        scores = circuits.patch(
            toy("known"), toys.known_task(), "nodes", metric=metric, direction=direction, engine=engine
        )
        assert set(scores.top(3, needed=True)) == toys.KNOWN_NODES
        strongest = scores.values.abs().sort(descending=True).values
        assert strongest[2] > 100 * strongest[3]


@pytest.mark.parametrize("seed", range(4))
def test_random_pairs_score_the_same_in_any_batch_and_order(toy, family, seed):
    rng = torch.Generator().manual_seed(seed)

    def draw(most, high=32):
        return torch.randint(high, (int(torch.randint(1, most, (), generator=rng)),), generator=rng).tolist()

    # A small vocabulary makes shared prefixes, repeats and equal pairs common.
    shared = draw(20) * (seed % 2)
    prompts = [[shared + draw(7, 3) for _ in range(9)] for _ in "ab"]
    task = Task(*prompts, *([draw(4) for _ in range(9)] for _ in "ab"), as_written=True)
    options = {"over": EVERY_KIND, "positions": ["all", "last", 0], "source": ("corrupt", "corrupt", "mean")[seed % 3]}
    together = circuits.patch(toy(family), task, **options)
    order = torch.randperm(9, generator=rng).tolist()
    alone = circuits.patch(toy(family), task[order], batch_size=1, **options)
    close(alone.per_pair, together.per_pair[order], 1e-4)
    close(alone.intervals, together.intervals, 1e-4)
    close(circuits.patch(toy(family), task, engine="hooks", **options).per_pair, together.per_pair, 1e-4)


def test_greedy_equals_brute_force(model, oracle, engine, task):
    selection = circuits.greedy(model, task, ["a0.h0", "a0.h1", "a1.h2", "m1", "a2.h3"], 3, engine=engine)
    chosen, left = [], ["a0.h0", "a0.h1", "a1.h2", "m1", "a2.h3"]
    for step in range(3):
        joint = oracle().effects(task, ["+".join([*chosen, site]) for site in left]).mean(0)
        chosen.append(left.pop(int(joint.argmin())))
        close(selection.values[step], joint.min())
    assert selection.sites == chosen


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"over": "a3.h0"}, "a0.h0 to a2.h3"),
        ({"over": "head"}, "heads, mlps, mixers, nodes"),
        ({"over": [9.7]}, "Unknown site 9.7"),
        ({"over": []}, "over is empty"),
        ({"metric": "logit-diff"}, "Did you mean 'logit_diff'.*prob_diff, log_prob, kl, nie"),
        ({"positions": "subject"}, "all, last, each, who"),
        ({"positions": 5}, "shortest prompt has 5 tokens"),
        ({"source": "noise"}, "corrupt, zero, mean, position_mean"),
        ({"direction": "back"}, "noise, denoise"),
        ({"direction": "denoise", "source": "zero"}, "Use source='corrupt'"),
        ({"engine": "fast"}, "auto, fused, hooks"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"seed": -1}, "seed must be"),
        ({"reference": toys.known_task()}, "Pass source='mean'"),
        ({"reference": toys.known_task(), "source": "position_mean"}, "pair 1: 7 tokens"),
    ],
)
def test_bad_arguments_list_what_is_valid(model, task, options, message):
    with pytest.raises(ValueError, match=message):
        circuits.patch(model, task, **options)


def test_a_task_without_what_the_method_needs(model):
    with pytest.raises(ValueError, match=r"needs wrong_answers.*log_prob, kl"):
        circuits.patch(model, Task(["The man"], ["The woman"], [" he"]), metric="logit_diff")
    with pytest.raises(ValueError, match="no corrupt prompts"):
        circuits.patch(model, Task(["The man"]), metric="kl")
    assert circuits.patch(model, Task(["The man"]), "m0", metric="kl", source="zero")["m0"] > 0
