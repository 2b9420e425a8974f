import pytest
import torch
import transformer_lens
import transformers

import circuits
from interventions.core.errors import UnsupportedModel
from interventions.engines.fused.engine import FusedEngine
from interventions.model import is_bridge
from interventions.model.hooked.weights import weights_of
from tests.support import toys
from tests.support.oracle import Oracle, close


def test_the_fused_engine_shares_the_models_weights(any_model):
    owned = {parameter.untyped_storage().data_ptr() for parameter in any_model.parameters()}
    stack = FusedEngine(any_model).stack
    if is_bridge(any_model):
        used = [weight for weight in stack.shell.module.parameters() if weight.ndim > 1]
    else:
        blocks = weights_of(any_model).blocks
        used = [linear.weight for b in blocks for linear in (b.q, b.k, b.v, b.out, b.mlp.up, b.mlp.down)]
    assert {weight.untyped_storage().data_ptr() for weight in [*used, stack.unembedding.weight]} <= owned


def test_a_module_that_the_user_has_replaced_runs_fused(folder, task):
    model, oracle = circuits.load(folder("gpt2"), device="cpu"), Oracle(folder("gpt2"))
    model.blocks[1].mlp.original_component.act = oracle.model.transformer.h[1].mlp.act = torch.nn.Tanh()
    scores = circuits.patch(model, task, "mlps", engine="fused")
    close(scores.per_pair, oracle.effects(task, scores.names))


def test_the_probe_catches_a_layer_that_cannot_run_on_packed_tokens(folder, task):
    class RunningSum(torch.nn.Module):
        def forward(self, x):
            return x.cumsum(1)

    model = circuits.load(folder("gpt2"), device="cpu")
    model.blocks[1].attn.original_component.resid_dropout = RunningSum()
    with pytest.warns(UserWarning, match="on a probe"):
        assert circuits.patch(model, task).engine == "hooks"


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("neox", {"use_parallel_residual": False}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"}),
        (
            "llama",
            {"attention_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}},
        ),
    ],
)
def test_variations_within_a_family(tmp_path, task, family, changes):
    toys.save(toys.random_model(family, **changes), tmp_path)
    scores = circuits.patch(circuits.load(tmp_path, device="cpu"), task, "nodes", engine="fused")
    close(scores.per_pair, Oracle(tmp_path).effects(task, scores.names))


@pytest.mark.hooked
def test_an_attention_only_model_without_a_tokenizer():
    sizes = {"n_layers": 2, "d_model": 8, "n_ctx": 8, "d_head": 4, "d_vocab": 9, "initializer_range": 0.5}
    model = transformer_lens.HookedTransformer({**sizes, "attn_only": True, "seed": 0, "device": "cpu"})
    task = circuits.Task([[1, 2, 3], [4, 5]], [[1, 6, 3], [7, 8, 5]], [1, 2], [3, 4])
    fused, hooks = (circuits.patch(model, task, "nodes", engine=engine) for engine in ("fused", "hooks"))
    assert len(fused) == 4 and fused.values.abs().min() > 1e-4
    close(fused.per_pair, hooks.per_pair)
    with pytest.raises(ValueError, match="attention-only"):
        circuits.patch(model, task, "mlps")
    with pytest.raises(ValueError, match="no tokenizer"):
        circuits.patch(model, toys.known_task())


def test_other_kinds_of_model_are_refused(tmp_path, task):
    with pytest.raises(TypeError, match=r"not a GPT2LMHeadModel.*circuits\.load"):
        circuits.patch(toys.random_model("gpt2"), task)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    toys.save(transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=64, **sizes)), tmp_path)
    with pytest.raises(UnsupportedModel, match="is an encoder-decoder"):
        circuits.patch(toys.bridge(tmp_path, processed=False), task)
