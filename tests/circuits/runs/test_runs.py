"""What the methods share: their options, their batches, and all that a new method gets without asking."""

import inspect
import random
import sys
import traceback
from itertools import pairwise

import pytest
import torch

import circuits
from circuits.runs import start, takes_options
from circuits.runs.run import progress_bar
from interventions.tensors.memory import batched
from tests.support import calls, toys
from tests.support.oracle import close


def test_a_method_lists_its_options_and_refuses_others(model, task):
    defaults = {name: each.default for name, each in inspect.signature(circuits.diffmask).parameters.items()}
    assert (defaults["positions"], defaults["batch_size"], defaults["engine"]) == ("last", 32, "auto")
    with pytest.raises(TypeError, match=r"patch: Unknown keyword 'position'. Did you mean 'positions'"):
        circuits.patch(model, task, position="last")
    with pytest.raises(TypeError, match="Unknown keyword 'direction'"):
        circuits.acdc(model, task, direction="denoise")


@pytest.mark.parametrize("seed", range(20))
def test_batches_are_as_full_as_their_limits_allow(seed):
    rng = random.Random(seed)
    items, size = [rng.randint(1, 12) for _ in range(40)], rng.choice([None, 1, 3])
    most, tokens = rng.randint(8, 40), rng.randint(8, 40)

    def fits(batch):
        return len(batch) <= (size or 99) and sum(batch) <= most and len(batch) * max(batch) <= tokens

    found = list(batched(items, size, cost=lambda item, _: item, max_cost=most, length=int, max_tokens=tokens))
    assert [item for batch in found for item in batch] == items
    assert all(len(batch) == 1 or fits(batch) for batch in found)
    assert not any(fits([*batch, following[0]]) for batch, following in pairwise(found))


def test_the_manuals_new_method_is_short_and_right(model, engine):
    task = toys.known_task()[:6]
    scores = calls.activation_change(model, task, "mlps", positions=["last", "all"], engine=engine, batch_size=4)
    clean, corrupt = (model.run_with_cache(side)[1]["blocks.1.hook_mlp_out"] for side in (task.clean, task.corrupt))
    distances = (corrupt - clean).norm(dim=-1).double()
    close(scores.per_pair[:, scores.index("m1@last")], distances[:, -1])
    close(scores.per_pair[:, scores.index("m1@all")], distances.sum(1))
    low, high = scores.interval("m1@all")
    assert low < scores["m1@all"] < high and scores.importance
    assert len(calls.NEW_METHOD.splitlines()) < 60


def test_a_prompt_is_not_patched_with_its_own_mean(model, task):
    for alone in task[0], task[[0, 0]]:
        with pytest.raises(ValueError, match="is its own mean"):
            circuits.patch(model, alone, "mlps", source="position_mean")
    assert circuits.patch(model, task[0], "mlps", source="position_mean", reference=task[0]).values.abs().max() < 1e-4
    assert circuits.patch(model, task[0], "mlps", source="position_mean", reference=task).values.abs().max() > 1e-2
    assert circuits.patch(model, task[0], "mlps", source="mean").values.abs().max() > 1e-2


def test_a_log_gets_a_line_of_progress_each_minute(capsys, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("tqdm.std.time", lambda: now[0])
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    with progress_bar("Patching", 200) as bar:
        for _ in range(200):
            now[0] += 1
            bar.update()
    assert capsys.readouterr().err.split("\n") == [
        "Patching: 30%, 01:00 done, 02:20 left",
        "Patching: 60%, 02:00 done, 01:20 left",
        "Patching: 90%, 03:00 done, 00:20 left",
        "",
    ]


def test_the_default_metric_follows_the_task(model, task):
    tasks = task, circuits.Task(task.clean, task.corrupt, task.answers), circuits.Task(task.clean, task.corrupt)
    for each, metric in zip(tasks, ("logit_diff", "log_prob", "kl"), strict=True):
        scores = circuits.patch(model, each, "mlps")
        assert scores.metric == circuits.evaluate(model, each, ["m0"]).metric == metric
        close(scores.values, circuits.patch(model, task, "mlps", metric=metric).values)


def test_an_error_inside_a_sweep_comes_through_the_algorithm(model, task):
    def metric(logits, batch):
        if any(frame.name == "patched" for frame in traceback.extract_stack()):
            raise ZeroDivisionError
        return logits[:, 0]

    with pytest.raises(ZeroDivisionError) as caught:
        circuits.patch(model, task, metric=metric)
    names = [entry.name for entry in caught.traceback if "torch" not in entry.path.parts]
    first, last = names.index("patch"), names.index("patched")
    assert names[first : last + 1] == ["patch", "sweep", "mean", "parts", "each", "work", "effects", "patched"]


@pytest.mark.parametrize("positions", ["all", "last", 1])
def test_a_method_of_ones_own_gets_the_gradients_that_attribution_uses(model, task, engine, positions):
    @takes_options()
    def first_order(model, task, over, **options):
        run = start("first_order", model, task, options, over)
        run.resume(gradients=True)

        def score(batch):
            gradients, rows = run.gradients(batch), []
            assert gradients[run.sites[0].point][:, 1].any() == (positions != "last")  # a token that the prompts share
            for point, unit in run.sites:
                effects = (batch.source.padded(point) - batch.base.padded(point)) * gradients[point]
                rows.append(effects[:, :, unit].sum((1, 2)))
            return torch.stack(rows)

        return run.scores(run.mean(score, run.batches(gradients=True)))

    options = {"positions": positions, "engine": engine}
    scores = first_order(model, task, "nodes", **options)
    close(scores.per_pair, circuits.attribute(model, task, "nodes", **options).per_pair)
    assert "has the largest score" in scores.finding() and "patching" not in scores.finding()
