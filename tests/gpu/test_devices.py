"""Every method gives the CPU's result on a GPU, and on a model that is spread over two devices.

`make gpu` runs these. `make test-devices` runs them on `second_device` instead, which shows any tensor that is
in the wrong place, though nothing about a real GPU's kernels.
"""

import os
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from accelerate import dispatch_model

import circuits
from circuits.continual import learn
from interventions import hooks
from interventions.core.errors import UnsupportedModel
from interventions.model import Runner
from tests.support import families, toys
from tests.support.calls import CALLS, TASK, TEXTS, same
from tests.support.oracle import close
from tests.support.results import QUICK, SPLITS

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:The fused engine cannot")]
EMULATED = bool(os.environ.get("CIRCUITS_EMULATE"))
SLOW = (
    "greedy",
    "family",
    "interaction",
    "faithfulness",
    "one pair",
    "discover",
)  # when emulated, and little that is new
SPREAD = (
    "patch",
    "attribute",
    "prune",
    "features",
    "describe",
    "sinks",
    "acdc",
    "evaluate",
)  # of those emulated, on two devices
needs_kernels = pytest.mark.skipif(EMULATED, reason="the emulated device has no fused optimiser")


@pytest.fixture(scope="module")
def device():
    if EMULATED:
        from tests.support import second_device
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with second_device.Factories() if EMULATED else nullcontext():
        yield str(second_device.DEVICE) if EMULATED else "cuda:0"


@pytest.fixture(scope="module", params=["whole", "spread"])
def placed(request, folder, device):
    if request.param == "whole":
        model = circuits.load(folder("llama"), device=device)
        assert circuits.support(model).engine == "fused"
        return model
    first = "cuda:1" if torch.cuda.device_count() > 1 else "cpu"
    early, late = ("embed_tokens", "rotary_emb", "layers.0"), ("layers.1", "layers.2", "norm")
    places = {**{f"model.{name}": first for name in early}, **{f"model.{name}": device for name in late}}
    if not EMULATED and first == "cpu":
        pytest.skip("needs two GPUs")
    with pytest.MonkeyPatch.context() as patch:
        if EMULATED:  # otherwise the CPU would only store its layers
            patch.setattr(
                "transformers.integrations.accelerate.dispatch_model", partial(dispatch_model, main_device="cpu")
            )
        model = circuits.load(folder("llama"), device_map={**places, "lm_head": device})
    assert circuits.support(model).engine == "fused", circuits.support(model)
    return model


@pytest.mark.parametrize("name", [name for name in CALLS if not (EMULATED and name in SLOW)])
def test_methods_give_the_result_of_the_cpu(placed, plain, name, request):
    if EMULATED and "[spread-" in request.node.name and name not in SPREAD:
        pytest.skip("slow when emulated")
    same(CALLS[name](placed), plain(name, "llama"), 2e-3)


def test_what_needs_the_fused_engine_gives_the_result_of_the_cpu(folder, toy, device):
    def results(model):
        scores = circuits.attribute(model, TASK[:2], "edges", positions="spans", method="gim")
        yield scores
        yield circuits.attribute(model, TASK[:2], "edges", method="relp")
        yield circuits.completeness(model, TASK[:2], scores.circuit(30), subsets=1)
        yield circuits.prune(model, TASK[:2], size=30, positions="spans", warm_start=scores, candidates=60, steps=2)

    for ours, theirs in zip(results(circuits.load(folder("llama"), device=device)), results(toy("llama")), strict=True):
        close(ours.values, theirs.values, 2e-3)


def test_a_spread_model_has_all_of_the_fused_engine(placed, toy):
    def results(model):
        yield circuits.patch(model, TASK[:2], ["qkv", "patterns", "m1.n3"], positions="last", metric="kl")
        yield circuits.patch(model, TASK[:2], ["a1.h1", "m0"], engine="hooks")
        yield circuits.patch(model, TASK[:2], ["a0.h1->a2.h0<k>", "m0->m1"])
        by_span = circuits.attribute(model, TASK[:2], "edges", positions="spans", method="relp")
        yield by_span
        yield circuits.patch(model, TASK[:2], by_span.top(2))
        with model.hooks(fwd_hooks=hooks.ablate(model, "a1.h0")):
            yield circuits.patch(model, TASK[:2], "mlps", engine="fused")

    for ours, theirs in zip(results(placed), results(toy("llama")), strict=True):
        assert ours.engine == theirs.engine
        close(ours.values, theirs.values, 2e-3)


def test_products_of_differences(placed, toy):
    for method, over in (circuits.patch, "nodes"), (circuits.attribute, "edges"):
        ours = method(placed, TASK[:2], over, precision="fast").per_pair
        theirs = method(toy("llama"), TASK[:2], over).per_pair
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


def test_the_hooks_engine_runs_many_variants_at_once(folder, toy, device):
    model, runs = circuits.load(folder("llama"), device=device), []
    options = {"over": "heads", "positions": ["who", "last"], "engine": "hooks"}
    circuits.total_effect(model, TASK, engine="hooks")  # the checks that are made once
    call = Runner.__call__
    with mock.patch.object(Runner, "__call__", lambda *given, **named: runs.append(1) or call(*given, **named)):
        scores = circuits.patch(model, TASK, **options)
    assert len(runs) == 3  # the plain run, and one for each set of positions
    same(scores, circuits.patch(toy("llama"), TASK, **options), 2e-3)


@pytest.mark.parametrize("name", ["attribute", "rank_heads"])
def test_a_checkpoint_is_checked_on_the_device(placed, tmp_path, name):
    same(*(CALLS[name](placed, checkpoint=tmp_path / "checkpoint.safetensors") for _ in range(2)))


def test_eigenvalues_need_no_kernel_on_the_device(placed, toy):
    same(*(CALLS["sinks"](model, eigenvalues=True) for model in (placed, toy("llama"))), 2e-3)


def test_hook_functions_follow_the_activations(placed, toy):
    def logits(model):
        tokens = torch.tensor([[0, 9, 31, 17]], device=next(model.parameters()).device)
        recorder = hooks.record(model, "nodes")
        model.run_with_hooks(tokens.flip(1), fwd_hooks=recorder)
        fwd = hooks.ablate(model, ["a2.h1", "m0"], "mean") + hooks.patch(model, ["a1.h0", "a0.h1->m2"], recorder.result)
        return model.run_with_hooks(tokens, fwd_hooks=hooks.drain(model, "a1.h3") + fwd).cpu()

    close(logits(placed), logits(toy("llama")), 1e-3)


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "mistral", "qwen3", "gemma2"])
def test_each_fused_family(device, tmp_path, kind):
    ours, oracle = circuits.load(families.save(kind, tmp_path), device=device), families.FamilyOracle(tmp_path)
    scores = circuits.patch(ours, families.TASK, list(families.SITES.values()), engine="fused")
    close(scores.per_pair, oracle.effects(families.TASK, scores.names), 1e-3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_finds_the_known_circuit(folder, device, dtype):
    model = circuits.load(folder("known"), device=device, dtype=dtype)
    assert set(circuits.attribute(model, toys.known_task(), "edges").top(4)) == toys.KNOWN_EDGES


@pytest.mark.skipif(not EMULATED, reason="the emulated device does the counting")
def test_the_loops_do_not_wait_for_the_device(device, tmp_path):
    from benchmarks import counts, random_models

    random_models.save("tiny", tmp_path)
    model = circuits.load(tmp_path, device=device)
    for unit in counts.UNITS:
        # A batch reads its results once.
        assert counts.counted(model, unit)["reads"] <= (0.5 if "a step" in unit else 1), unit


def test_an_encoder(folder, toy, device):
    task = circuits.Task(TASK.clean, TASK.corrupt, "yes", "no")
    ours, theirs = circuits.load(folder("bert-classifier"), device=device), toy("bert-classifier")
    same(circuits.patch(ours, task), circuits.patch(theirs, task), 1e-3)


@needs_kernels
def test_weights_are_trained(folder, device):
    model = circuits.load(folder("llama"), device=device)
    tuned = circuits.finetune(model, TEXTS, "a1.h2", lr=0.02, epochs=8)
    assert circuits.evals.perplexity(tuned, TEXTS, against=model).mean < 0
    assert learn(folder("bert"), SPLITS, settings=QUICK, device=device).accuracy.isfinite().all()


def test_a_spread_model_is_not_trained(placed):
    if len({parameter.device for parameter in placed.parameters()}) == 1:
        pytest.skip("this one is whole")
    with pytest.raises(UnsupportedModel, match="load it on one"):
        circuits.finetune(placed, TEXTS)
