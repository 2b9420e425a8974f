"""`compile=True` gives the result of the plain training step, from one graph for each size of batch."""

import pytest
import torch

import circuits
from interventions import hooks
from interventions.core.errors import UnsupportedModel
from tests.support import families, toys
from tests.support.oracle import close

TASK = toys.mixed_task()[:6]
CALLS = {
    "edges": lambda *given, **options: circuits.prune(*given, size=9, warm_start=False, **options),
    "edges at one token": lambda *given, **options: circuits.prune(
        *given, size=9, candidates=40, positions=-2, **options
    ),
    "ablated nodes": lambda *given, **options: circuits.prune(*given, "nodes", 4, source="mean", **options),
    "diffmask": lambda *given, **options: circuits.diffmask(*given, size=3, **options),
    "nested": lambda *given, **options: circuits.nested_masks(*given, "nodes", **options),
}
SHORT = {"steps": 6, "batch_size": len(TASK) // 2}


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that are given to `torch.compile`. They are run as they are, which saves generating code for them."""
    seen = []

    def compile(graph, **options):
        seen.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", compile)
    return seen


def same(ours, theirs):
    close(ours.curve, theirs.curve, 1e-4)
    close(ours.values, theirs.values, 1e-2)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("gpt2", "edges"),
        pytest.param("neox", "edges at one token", marks=pytest.mark.slow),
        *(pytest.param("llama", name, marks=pytest.mark.slow) for name in CALLS),
    ],
)
def test_one_graph_serves_batches_of_other_prompts(toy, graphs, kind, name):
    model = toy(kind)
    same(CALLS[name](model, TASK, compile=True, **SHORT), CALLS[name](model, TASK, **SHORT))
    assert len(graphs) == 1


@pytest.mark.parametrize("name", ["ablated nodes", pytest.param("edges", marks=pytest.mark.slow)])
def test_an_encoder_does_not_attend_to_the_padding(toy, graphs, name):
    model, task = toy("bert-classifier"), circuits.Task(TASK.clean, TASK.corrupt, "yes", "no")
    same(CALLS[name](model, task, compile=True, **SHORT), CALLS[name](model, task, **SHORT))


@pytest.mark.slow
def test_the_compiler_takes_the_step_without_a_break(toy):
    """With `fullgraph=True`, a break would raise."""
    model = toy("gpt2")
    with torch.compiler.set_stance(force_backend="aot_eager"):
        same(CALLS["edges"](model, TASK, compile=True, **SHORT), CALLS["edges"](model, TASK, **SHORT))


def test_what_cannot_be_compiled_is_refused(toy, graphs, tmp_path):
    model = toy("llama")
    with pytest.raises(ValueError, match="needs the fused engine"):
        CALLS["nested"](model, TASK, compile=True, engine="hooks")
    with model.hooks(fwd_hooks=hooks.ablate(model, "a0.h0")), pytest.raises(ValueError, match="no hooks of yours"):
        CALLS["diffmask"](model, TASK, compile=True)
    with pytest.raises(UnsupportedModel, match="cannot be compiled"):
        CALLS["nested"](circuits.load(families.save("qwen3_moe", tmp_path)), families.TASK, compile=True, steps=2)
