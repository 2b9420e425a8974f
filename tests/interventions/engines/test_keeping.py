"""The fused layers are kept between calls, and are never other than the model is now."""

import copy
import gc
import weakref

import pytest
import torch

import circuits
from interventions.engines.fused.own_layers import OwnLayers
from interventions.tensors import products
from tests.support.calls import TASK, same


@pytest.fixture
def own(folder, monkeypatch):
    """A model to change, whose small weights are packed as large ones would be."""
    monkeypatch.setattr(products, "_SMALL", 1)
    monkeypatch.setenv("CIRCUITS_PRODUCTS", "packed")
    return circuits.load(folder("llama"), device="cpu")


@pytest.mark.parametrize("method", [circuits.patch, circuits.attribute, circuits.acdc, circuits.describe])
def test_a_second_call_builds_and_packs_nothing(own, monkeypatch, method):
    arguments = {circuits.acdc: [0.5], circuits.describe: ["m1"]}.get(method, [])
    first = method(own, TASK, *arguments)
    monkeypatch.setattr(OwnLayers, "__init__", None)
    monkeypatch.setattr(products, "_packed", None)
    assert method(own, TASK, *arguments).engine == first.engine == "fused"


def test_calls_follow_every_change_to_the_model(own):
    layer = own.original_model.model.layers[1]
    mlp, down = layer.mlp.original_component, own.blocks[1].mlp.out.original_component
    edits = [
        lambda: down.weight.data.mul_(2),
        lambda: setattr(down.weight, "data", down.weight.data.flip(0)),
        lambda: setattr(down, "weight", torch.nn.Parameter(down.weight.data + 0.1)),
        lambda: setattr(mlp, "act_fn", torch.nn.Tanh()),
        lambda: setattr(mlp, "act_fn", torch.nn.LeakyReLU(0.1)),
        lambda: setattr(mlp.act_fn, "negative_slope", 0.7),
    ]
    before = circuits.patch(own, TASK, "nodes", engine="fused")
    for edit in edits:
        edit()
        after = circuits.patch(own, TASK, "nodes", engine="fused")
        same(after, circuits.patch(own, TASK, "nodes", engine="hooks"), 1e-4)
        assert (after.values - before.values).abs().max() > 1e-3
        before = after


def test_what_is_kept_holds_no_memory_of_its_own(folder):
    model = circuits.load(folder("llama"), device="cpu")
    circuits.attribute(model, TASK, "edges")
    assert vars(model)["_fused_layers"] and not copy.deepcopy(vars(model)["_fused_layers"])
    storages = [weakref.ref(weight.untyped_storage()) for weight in model.parameters()]
    model.to(torch.float64)
    gc.collect()
    assert not any(storage() for storage in storages)
    circuits.patch(model, TASK)
    model = weakref.ref(model)
    gc.collect()
    assert model() is None
