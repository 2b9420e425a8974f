"""Circuits across tasks and checkpoints."""

from itertools import combinations

import numpy as np
import pytest

import circuits
from tests.support import toys
from tests.support.oracle import close

TASKS = {"mixed": toys.mixed_task(), "known": toys.known_task()[:5]}


def faithfulness(model, task, circuit):
    empty = circuits.Circuit.of(model, [], circuit.over)
    own, low, high = (circuits.evaluate(model, task, each).mean for each in (circuit, empty, circuit.over[0]))
    return (own - low) / (high - low)


def test_every_circuit_is_run_on_every_task(model, tmp_path):
    found = {name: circuits.attribute(model, task, "edges").circuit(20) for name, task in TASKS.items()}
    compared = circuits.compare(model, TASKS, found, checkpoint=tmp_path / "run.safetensors")
    expected = [[faithfulness(model, task, circuit) for task in TASKS.values()] for circuit in found.values()]
    close(compared.matrix().to_numpy(copy=True), expected, 1e-4)
    edges, nodes = circuits.read(compared.save(tmp_path / "both.json")).overlaps().itertuples()
    assert edges.shared == len(found["mixed"] & found["known"]) and edges.overlap == compared.overlap[0, 1]
    assert nodes.shared == len({*found["mixed"].nodes} & {*found["known"].nodes} - {"input", "logits"})


def test_every_circuit_is_run_in_every_checkpoint(model, tmp_path):
    later = toys.random_model("gpt2")
    later.transformer.h[1].mlp.c_proj.weight.data *= -1
    models = {"early": model, "late": lambda: circuits.load(toys.save(later, tmp_path / "late"), device="cpu")}
    circuit = circuits.Circuit.of(model, ["a0.h0", "a0.h1", "m0", "m1"])
    compared, loaded = circuits.compare(models, TASKS["mixed"], {"early": circuit}), models["late"]()
    expected = [faithfulness(each, TASKS["mixed"], circuit.for_model(each)) for each in (model, loaded)]
    close(compared.matrix().loc["early"].to_numpy(copy=True), expected, 1e-4)
    assert len({each["weights_hash"] for each in compared.settings["trials"].values()}) == 2


def test_chance_is_the_mean_over_all_sets_of_that_size(model):
    first, second = (circuits.Circuit.of(model, each) for each in (["m0", "m1", "a0.h0"], ["m0", "m1", "m2", "a1.h0"]))
    (found,) = circuits.compare(model, TASKS["mixed"], {"a": first, "b": second}).overlaps().itertuples()
    shared = np.array([len({*each} & {*first}) for each in combinations(circuits.Circuit.of(model, "nodes"), 4)])
    close([found.overlap, found.chance, found.p], [2 / 5, (shared / (7 - shared)).mean(), (shared >= 2).mean()])


@pytest.mark.parametrize(
    ("models", "tasks", "message"),
    [
        (None, list(TASKS.values()), "by name"),
        ({"a": "gpt2"}, TASKS["mixed"], "Use circuits.load"),
        ({"a": 0}, TASKS, "same names"),
    ],
)
def test_refusals(model, models, tasks, message):
    with pytest.raises((TypeError, ValueError), match=message):
        circuits.compare(models or model, tasks, {"a": circuits.Circuit.of(model, "m0")})
