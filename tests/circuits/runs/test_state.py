"""A call leaves the model as it found it, and its result does not depend on how the model was left."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import circuits
from circuits import Task
from interventions import hooks
from tests.support import calls, toys
from tests.support.oracle import close

pytestmark = pytest.mark.both_versions


@pytest.fixture
def model(folder):
    """One of its own for each test, since these tests change it."""
    return (
        toys.hooked(folder("gpt2"), "gpt2", False) if toys.HAS_HOOKED else circuits.load(folder("gpt2"), device="cpu")
    )


def state(model):
    return (
        [module.training for module in model.modules()],
        [(p.requires_grad, p.grad, p.detach().sum().item()) for p in model.parameters()],
        {name: (len(point.fwd_hooks), len(point._forward_hooks)) for name, point in model.hook_dict.items()},
        repr(vars(model.cfg)),
        (model.tokenizer.padding_side, model.tokenizer.pad_token_id, model.tokenizer.encode("The man")),
        (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        (torch.is_grad_enabled(), torch.backends.mkldnn.enabled),
    )


@pytest.mark.parametrize("failure", [None, RuntimeError, KeyboardInterrupt])
def test_nothing_changes_even_after_a_failure(model, engine, task, failure):
    model.train()
    model.blocks[1].eval()
    next(model.parameters()).requires_grad_(False)
    before, calls = state(model), []

    def metric(logits, batch):
        calls.append(1)
        if failure and len(calls) == 3:
            raise failure
        return logits[:, 0]

    try:
        circuits.patch(model, task, metric=metric, engine=engine).to_frame()
    except (RuntimeError, KeyboardInterrupt) as error:
        assert type(error) is failure
    assert state(model) == before


def test_an_interrupt_inside_the_forward_pass_removes_only_our_hooks(model, task):
    def interrupt(activation, hook):
        raise KeyboardInterrupt

    model.train().add_hook("blocks.1.attn.hook_z", interrupt)
    before = state(model)
    with pytest.raises(KeyboardInterrupt):
        circuits.patch(model, task, engine="hooks")
    assert state(model) == before


def test_loading_leaves_the_random_state(folder):
    before = torch.get_rng_state()
    circuits.load(folder("gpt2"))
    assert torch.equal(torch.get_rng_state(), before)


def test_dropout_and_padding_side_do_not_reach_the_scores(folder, oracle, engine, task):
    model = circuits.load(folder("neox"), device="cpu").train()
    model.tokenizer.padding_side = "left"
    close(circuits.patch(model, task, ["a0.h1"], engine=engine).per_pair, oracle("neox").effects(task, ["a0.h1"]))
    same = Task(task.clean, task.clean, task.answers, task.wrong_answers)
    for metric in "logit_diff", "kl":
        assert not circuits.patch(model, same, "nodes", metric=metric, engine=engine).per_pair.any()


def test_the_users_hooks_survive_and_take_effect(model, task):
    plain = circuits.patch(model, task)
    with model.hooks(fwd_hooks=hooks.ablate(model, "a1.h2")):
        scores = circuits.patch(model, task)
        assert len(model.hook_dict["blocks.1.attn.hook_z"].fwd_hooks) == 1
    assert scores.engine == "fused"
    assert abs(scores["a1.h2"]) < 1e-6 < 1e-3 < abs(plain["a1.h2"])


def test_plain_pytorch_hooks_take_effect_too(model, task):
    model.blocks[2].mlp.register_forward_hook(lambda module, inputs, output: output * 0)
    with pytest.warns(UserWarning, match="hooks of yours"):
        assert abs(circuits.patch(model, task, "m2.n1")["m2.n1"]) < 1e-6


def test_weights_changed_between_calls_are_used(model, task):
    before = circuits.patch(model, task)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.1)
    after = circuits.patch(model, task, engine="fused")
    close(after.values, circuits.patch(model, task, engine="hooks").values)
    assert not torch.allclose(before.values, after.values, atol=1e-3)


@pytest.mark.parametrize("source", ["corrupt", "zero", "position_mean"])
def test_no_tensor_is_made_on_the_default_device(toy, family, engine, task, source, tmp_path):
    model, options = toy(family), {"source": source, "engine": engine, "metric": "log_prob"}
    expected = circuits.patch(model, task, "nodes", **options).to_frame()
    with torch.device("meta"):
        scores = circuits.patch(model, task, "nodes", **options)
        assert circuits.read(scores.save(tmp_path / "scores.safetensors")).to_frame().equals(expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_runs_with_gradients_off(model, engine, task, mode):
    with mode():
        scores = circuits.patch(model, task, engine=engine)
    close(scores.values, circuits.patch(model, task, engine=engine).values)


def test_onednn_gets_no_shape_to_cache(toy, task, engine, capfd):
    def kernels(function):
        with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
            function()
        return capfd.readouterr().out.count("exec,cpu,eltwise")

    if not torch.backends.mkldnn.is_available() or not kernels(lambda: torch.nn.functional.gelu(torch.ones(4, 4))):
        pytest.skip("this torch does not give GELU to oneDNN")
    model = toy("neox")
    assert not kernels(lambda: circuits.patch(model, task, "mlps", engine=engine))
    assert not kernels(lambda: circuits.attribute(model, task, "edges", engine=engine))
    assert not kernels(lambda: circuits.discover(model, task, size=5, steps=2, swaps=1, engine=engine))
    assert not kernels(lambda: circuits.sinks(model, task.clean))


def test_calls_from_two_threads_take_turns(model, task):
    """The steered call stops in the middle of a forward pass, and gives the other thread time to run."""
    inside, finished = threading.Event(), threading.Event()

    def waiting(activation, hook):
        if not inside.is_set():
            inside.set()
            finished.wait(0.5)

    def written(*steering):
        return circuits.generate(model, task.clean[:1], *steering, max_new_tokens=3).log_probs

    vector, tokens = 3.0 * torch.arange(model.cfg.d_model), model.to_tokens(task.clean[0])
    steering = [*hooks.steer(model, "r1", vector), ("blocks.2.hook_resid_pre", waiting)]
    expected = model(tokens), written(), circuits.patch(model, task).values
    with ThreadPoolExecutor(1) as pool:
        steered = pool.submit(written, steering)
        assert inside.wait(30)
        found = model(tokens), written(), circuits.patch(model, task).values
        finished.set()
    torch.testing.assert_close(found, expected)
    close(steered.result(), written(steering))
    assert not torch.allclose(steered.result(), expected[1])


def test_autocast_changes_no_result_and_leaves_no_verdict(folder, plain):
    names = "attribute", "logit_lens", "nested_masks", "interaction", "sinks", "interference", "rank_heads"
    names += "attention_targets", "minimal_pairs", "perplexities"
    with torch.autocast("cpu", torch.bfloat16):
        fresh = circuits.load(folder("llama"), device="cpu")
        assert circuits.support(fresh).why_not == {}
        found = {name: calls.CALLS[name](fresh) for name in names}
        assert torch.is_autocast_enabled("cpu")
    for name, result in found.items():
        calls.same(result, plain(name, "llama"), 1e-6)
    assert circuits.patch(fresh, calls.TASK, "m0").engine == "fused"


@pytest.mark.parametrize(("value", "over"), [(torch.nan, "heads"), (torch.inf, "edges")])
def test_a_weight_that_is_not_finite_is_named_and_forgotten_once_mended(model, task, value, over):
    weight = next(each for each in model.blocks[1].mlp.parameters() if each.ndim == 2)
    before = weight.data[0, 0].clone()
    weight.data[0, 0] = value  # through .data, which torch does not count as a change
    with pytest.raises(FloatingPointError, match=r"The weight \S*1\.mlp\S* of .* is not finite"):
        circuits.attribute(model, task, over)
    weight.data[0, 0] = before
    assert circuits.support(model).why_not == {}
