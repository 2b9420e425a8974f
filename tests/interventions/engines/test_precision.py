"""Half precision, against float64 on the same weights. Its products are used even if this CPU is slow at them."""

from functools import cache

import pytest
import torch

import circuits
from interventions.tensors import products
from interventions.tensors.layers import Linear
from tests.support import calls, families, toys
from tests.support.calls import CALLS, TASK, numbers
from tests.support.oracle import Oracle

HALVES = [torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def with_half_products(monkeypatch):
    monkeypatch.setattr(products, "gains_from", lambda *_: True)


@pytest.fixture(scope="module")
def rounded(toy, tmp_path_factory):
    """The folder of a toy whose weights are rounded to half precision, but stored in float32."""

    @cache
    def made(family, dtype):
        folder = tmp_path_factory.mktemp(family)
        return toys.save(toys.random_model(family).to(dtype).float(), folder)

    return made


def share(ours, theirs):
    return float((ours - theirs).nan_to_num().norm() / theirs.nan_to_num().norm())


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("positions", ["all", "last"])
def test_effects_in_half_precision_keep_their_digits(rounded, family, engine, task, dtype, positions):
    model = circuits.load(rounded(family, dtype), device="cpu", dtype=dtype)
    fast, full = (
        circuits.patch(model, task, "nodes", positions=positions, engine=engine, precision=each)
        for each in ("auto", "full")
    )
    truth = Oracle(rounded(family, dtype)).effects(task, fast.names, last=positions == "last")
    assert share(full.per_pair, truth) < 1e-4
    assert ((fast.per_pair - truth) / truth).abs().nanmedian() < 0.02
    assert engine == "hooks" or share(fast.per_pair, truth) > 1e-5
    assert (fast.settings["precision"], full.settings["precision"]) == ("fast", "full")
    assert fast.rounding == 1e-4 and {weight.dtype for weight in model.parameters()} == {dtype}


@pytest.mark.parametrize("name", calls.names(but=["acdc", "discover", "family", "screening", "greedy", "interaction"]))
def test_every_method_on_a_model_in_half_precision(rounded, name):
    dtype = HALVES[list(CALLS).index(name) % 2]  # the two types take turns
    half, whole = (circuits.load(rounded("llama", dtype), device="cpu", dtype=each) for each in (dtype, "float32"))
    found = CALLS[name](half)
    ours, theirs = numbers(found), numbers(CALLS[name](whole))
    assert ours.isfinite().equal(theirs.isfinite())
    # Whole texts and attention patterns are measured in the model's own type. Training adds up its steps' errors.
    assert share(ours, theirs) <= (0.05 if "precision" in getattr(found, "settings", ()) else 0.25)


@pytest.mark.parametrize("kind", ["gemma2", "qwen3_moe", "qwen3_5_text", "deepseek_v3"])
def test_other_families_in_half_precision(tmp_path, kind):
    def results(model):
        yield circuits.patch(model, families.TASK, "nodes", metric="kl", engine="fused")
        yield circuits.attribute(model, families.TASK, "edges", engine="fused")

    model = circuits.load(families.save(kind, tmp_path), device="cpu", dtype="bfloat16")
    found = list(results(model))
    model.to(torch.float32)
    assert all(share(ours.per_pair, theirs.per_pair) < 0.02 for ours, theirs in zip(found, results(model), strict=True))


METHODS = {
    "patch": lambda model, **options: circuits.patch(model, TASK, ["qkv", "mlps"], metric="kl", **options),
    "edges": lambda model, **options: circuits.patch(model, TASK, ["input->m1", "a0.h1->a1.h1<v>"], **options),
    "path_patch": lambda model, **options: circuits.path_patch(model, TASK, "heads", "m1", **options),
    "attribute": lambda model, **options: circuits.attribute(model, TASK, "edges", steps=2, **options),
    "evaluate": lambda model, **options: circuits.evaluate(model, TASK, ["input->m0", "m0->logits"], **options),
    "acdc": lambda model, **options: circuits.acdc(model, TASK, 0.02, **options),
}


@pytest.mark.parametrize("name", METHODS)
def test_fast_precision_on_a_model_in_float32(any_model, name, monkeypatch):
    expected, used, near = METHODS[name](any_model), [], Linear.near
    assert "precision" not in expected.settings
    monkeypatch.setattr(Linear, "near", lambda *given: used.append(1) or near(*given))
    found = METHODS[name](any_model, precision="fast")
    assert used
    if name == "acdc":  # an edge near the threshold may fall on its other side, and then the searches part ways
        assert len({*found.names} & {*expected.names}) > len(expected) / 2
    else:
        assert found.names == expected.names and share(numbers(found), numbers(expected)) < 0.02


def test_a_hook_with_weights_in_half_precision_runs_fused(rounded):
    def scores(dtype):
        model = circuits.load(rounded("llama", torch.bfloat16), device="cpu", dtype=dtype)
        matrix = torch.eye(model.cfg.d_model).roll(1, 0).to(dtype)
        with model.hooks(fwd_hooks=[("blocks.1.hook_resid_pre", lambda x, hook: x + x @ matrix)]):
            return circuits.patch(model, TASK, engine="fused").per_pair

    assert share(scores(torch.bfloat16), scores(torch.float32)) < 0.02


def test_a_checkpoint_of_another_precision_is_refused(model, tmp_path):
    circuits.patch(model, TASK, "mlps", checkpoint=tmp_path / "run.safetensors")
    with pytest.raises(ValueError, match="precision"):
        circuits.patch(model, TASK, "mlps", precision="fast", checkpoint=tmp_path / "run.safetensors")


def test_precisions_that_cannot_be_had_are_refused(toy):
    with pytest.raises(ValueError, match="auto, fast, full"):
        circuits.patch(toy(), TASK, precision="half")
    with pytest.raises(ValueError, match="float64"):
        circuits.patch(toy("gpt2", torch.float64), TASK, precision="fast")


def test_an_attribution_graph_in_half_precision(rounded, family, engine):
    def found(dtype):
        model = circuits.load(rounded(family, torch.bfloat16), device="cpu", dtype=dtype)
        graph = circuits.attribution_graph(model, TASK.clean[0], max_nodes=None, engine=engine)
        return graph.weight, graph.check(model, top=5, engine=engine).real

    assert all(share(ours, theirs) < 1e-4 for ours, theirs in zip(found("bfloat16"), found("float32"), strict=True))


def test_keys_that_share_a_large_part_cost_no_digits(tmp_path, task):
    """Pythia's do. In plain float32 its median effect is off by several per cent."""
    module = toys.random_model("gpt2")
    for block in module.transformer.h:
        block.attn.c_attn.bias.data.chunk(3)[1].fill_(1000)
    model = circuits.load(toys.save(module.to(torch.bfloat16).float(), tmp_path), device="cpu", dtype="bfloat16")
    heads = [f"a2.h{head}<q>" for head in range(4)]
    fused, hooks = (
        circuits.patch(model, task, heads, positions="last", precision="full", engine=engine).per_pair
        for engine in ("fused", "hooks")
    )
    truth = circuits.patch(model.to(torch.float64), task, heads, positions="last").per_pair
    assert share(fused, truth) < share(hooks, truth) / 3
