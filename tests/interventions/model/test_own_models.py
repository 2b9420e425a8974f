"""Models as people hold them: objects, adapters, quantised layers, and options of the configuration."""

import warnings

import peft
import pytest
import torch
import transformers

import circuits
from interventions.core.errors import UnsupportedModel
from tests.support import families, toys
from tests.support.adapters import adapted, merged
from tests.support.families import TASK, FamilyOracle, error, identities
from tests.support.oracle import close
from tests.support.tiers import slow

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")
SITES = ["a0.h1", "a1.h2", "m0", "m1.n3", "r1"]


def check_exact(model, oracle, engine):
    scores = circuits.patch(model, TASK, SITES, engine=engine)
    assert error(scores.per_pair, oracle.effects(TASK, SITES)) < 1e-4
    assert max(identities(model, oracle, engine).values()) < 1e-4


def state(module):
    parts = [
        (name, type(part), part.training, len(part._forward_hooks), len(part._forward_pre_hooks), sorted(vars(part)))
        for name, part in module.named_modules()
    ]
    weights = [
        (name, weight.data_ptr(), weight.requires_grad, weight.grad) for name, weight in module.named_parameters()
    ]
    return parts, weights, module.config.to_dict(), module.config._attn_implementation


def storages(model):
    return {weight.untyped_storage().data_ptr() for weight in model.parameters() if weight.ndim > 1}


def test_an_object_is_neither_copied_nor_changed(family):
    module, tokenizer = toys.random_model(family).train(), toys.tokenizer()
    before, oracle = state(module), FamilyOracle(toys.random_model(family).requires_grad_(False))
    model = circuits.load(module, tokenizer=tokenizer)
    assert storages(model) <= storages(module)
    for engine in "fused", "hooks":
        check_exact(model, oracle, engine)
        circuits.attribute(model, toys.mixed_task(), "edges", engine=engine)
    assert state(module) == before
    prompt = torch.tensor(TASK.clean[:1])
    written = [each.eval().generate(prompt, max_new_tokens=4, do_sample=False) for each in (module, oracle.model)]
    assert torch.equal(*written)


def test_training_an_object_further_is_seen(family):
    module = toys.random_model(family).requires_grad_(False)
    model = circuits.load(module)
    before = circuits.patch(model, TASK, SITES)
    for weight in module.parameters():
        weight.mul_(1.2)
    check_exact(model, FamilyOracle(module), "fused")
    assert not torch.allclose(before.values, circuits.patch(model, TASK, SITES).values, atol=1e-3)


@pytest.mark.parametrize("name", ["bert", "bert-classifier"])
def test_an_encoder_object_gives_what_its_folder_does(folder, toy, name):
    classifies = name.endswith("classifier")
    kind = transformers.AutoModelForSequenceClassification if classifies else transformers.AutoModelForMaskedLM
    answers = ("yes", "no") if classifies else ("she", "he")
    task = circuits.Task(["The nurse said [MASK] ran"], ["The man said [MASK] ran"], *answers)
    ours = circuits.patch(circuits.load(kind.from_pretrained(folder(name))), task, "nodes", engine="fused")
    close(ours.per_pair, circuits.patch(toy(name), task, "nodes").per_pair)


def test_what_load_cannot_do_with_an_object_is_refused():
    module = toys.random_model("llama")
    with pytest.raises(ValueError, match="neither copies nor changes"):
        circuits.load(module, dtype="bfloat16")
    with pytest.raises(ValueError, match="are for a name"):
        circuits.load(module, revision="main")
    with pytest.raises(UnsupportedModel, match="AutoModelForCausalLM"):
        circuits.load(module.model)
    prompted = peft.get_peft_model(module, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(UnsupportedModel, match="prompt and prefix tuning"):
        circuits.load(prompted)


@pytest.mark.parametrize("dora", [False, *slow(True)])
def test_an_unmerged_adapter_is_exact(family, dora):
    """GPT-2 and GPT-NeoX have a joint projection of q, k and v, and the Llama has grouped queries."""
    tuned = adapted(toys.random_model(family), use_dora=dora)
    model, oracle, before = circuits.load(tuned), merged(tuned), state(tuned)
    assert error(FamilyOracle(toys.random_model(family)).effects(TASK, SITES), oracle.effects(TASK, SITES)) > 0.01
    expected = circuits.attribute(circuits.load(oracle.model), TASK, "edges").values
    for engine in "fused", "hooks":
        check_exact(model, oracle, engine)
        assert error(circuits.attribute(model, TASK, "edges", engine=engine).values, expected) < 1e-4
    assert state(tuned) == before


@pytest.mark.slow
def test_an_adapter_that_is_switched_off_is_left_out():
    tuned, plain = adapted(toys.random_model("llama")), FamilyOracle(toys.random_model("llama").requires_grad_(False))
    model, oracle = circuits.load(tuned), merged(tuned)
    for engine in "fused", "hooks":
        check_exact(model, oracle, engine)
        with tuned.disable_adapter():
            check_exact(model, plain, engine)


def test_a_bridge_of_ones_own_that_drops_an_adapter_is_not_believed(folder, engine):
    from transformer_lens.model_bridge import TransformerBridge

    tuned = adapted(transformers.AutoModelForCausalLM.from_pretrained(folder("gpt2"), attn_implementation="eager"))
    oracle = merged(tuned)
    bridge = TransformerBridge.boot_transformers(str(folder("gpt2")), hf_model=tuned.base_model.model, device="cpu")
    with pytest.warns(UserWarning, match="is not the Hugging Face model"):
        scores = circuits.patch(bridge, TASK, SITES, engine=engine)
    assert error(scores.per_pair, oracle.effects(TASK, SITES)) < 1e-4


def test_an_adapters_folder_loads_and_exports_merged(folder, family, tmp_path):
    tuned = adapted(transformers.AutoModelForCausalLM.from_pretrained(folder(family)))
    tuned.save_pretrained(tmp_path / "adapter")
    model, oracle = circuits.load(tmp_path / "adapter", device="cpu"), merged(tuned)
    assert model.tokenizer.get_vocab() == toys.tokenizer().get_vocab()
    check_exact(model, oracle, "fused")
    exported = FamilyOracle(circuits.export(model, tmp_path / "whole"))
    close(exported.logits(TASK.clean[0]), oracle.logits(TASK.clean[0]), 1e-4)


def quantised(family, folder, **options):
    settings = transformers.BitsAndBytesConfig(**options)
    toys.save(toys.random_model(family, hidden_size=64), folder)
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, quantization_config=settings, device_map="cpu", dtype=torch.float32).eval()


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_four_bit_layers_are_exact(family, tmp_path):
    module = quantised(family, tmp_path, load_in_4bit=True).requires_grad_(False)
    model, oracle = circuits.load(module), FamilyOracle(module)
    assert error(FamilyOracle(tmp_path).effects(TASK, SITES), oracle.effects(TASK, SITES)) > 0.05
    for engine in "fused", "hooks":
        check_exact(model, oracle, engine)


def test_four_bit_weights_that_were_repacked_for_inference_are_refused(tmp_path):
    module = quantised("llama", tmp_path, load_in_4bit=True)
    module.model.layers[1].mlp.up_proj.weight.quant_state.packing_format_for_cpu = True
    with pytest.raises(UnsupportedModel, match="Load it again"):
        circuits.load(module)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_eight_bit_layers_that_round_each_token_by_itself_are_exact(family, tmp_path):
    module = quantised(family, tmp_path, load_in_8bit=True, llm_int8_threshold=0.0).requires_grad_(False)
    model, expected = circuits.load(module), FamilyOracle(module).effects(TASK, SITES)
    assert error(FamilyOracle(tmp_path).effects(TASK, SITES), expected) > 0.02
    for engine in "fused", "hooks":
        assert error(circuits.patch(model, TASK, SITES, engine=engine).per_pair, expected) < 1e-3


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_eight_bit_layers_that_depend_on_the_batch_are_refused(tmp_path):
    module = quantised("llama", tmp_path, load_in_8bit=True, llm_int8_threshold=2.0).requires_grad_(False)
    tokens = torch.tensor([TASK.clean[0], TASK.corrupt[0]])
    assert error(module(tokens).logits[:1], module(tokens[:1]).logits) > 1e-3
    for each in module, torch.ao.quantization.quantize_dynamic(toys.random_model("llama"), {torch.nn.Linear}):
        with pytest.raises(UnsupportedModel, match="llm_int8_threshold=0"):
            circuits.load(each)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {"scale_attn_weights": False}),
        ("gpt2", {"reorder_and_upcast_attn": True, "scale_attn_by_inverse_layer_idx": True}),
        ("neox", {"attention_bias": False}),
        ("llama", {"mlp_bias": True, "hidden_act": "relu"}),
    ],
)
@pytest.mark.slow
def test_options_of_the_configuration_take_effect(tmp_path, family, changes):
    toys.save(toys.random_model(family, **changes), tmp_path)
    model = circuits.load(tmp_path, device="cpu")
    for engine in "auto", "hooks":
        with warnings.catch_warnings(action="ignore"):
            check_exact(model, FamilyOracle(tmp_path), engine)


def test_with_longrope_a_pair_scores_the_same_beside_a_long_one(tmp_path, engine):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 50.0}
    rope |= {"factor": 4.0, "original_max_position_embeddings": 6}
    toys.save(toys.random_model("llama", rope_parameters=rope), tmp_path)
    assert len(TASK.clean[1]) < 6 < len(TASK.clean[0])
    check_exact(circuits.load(tmp_path, device="cpu"), FamilyOracle(tmp_path), engine)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_gpt_j_in_half_precision_is_near_float32(tmp_path, dtype):
    expected = FamilyOracle(families.save("gptj", tmp_path)).effects(TASK, SITES)
    with warnings.catch_warnings(action="ignore"):
        scores = circuits.patch(circuits.load(tmp_path, device="cpu", dtype=dtype), TASK, SITES)
    assert error(scores.per_pair, expected) < 0.1


@pytest.mark.hooked
def test_a_bridge_that_goes_wrong_only_under_an_attention_mask_is_refused(tmp_path):
    with pytest.raises(UnsupportedModel, match="is not the Hugging Face model"):
        circuits.patch(circuits.load(families.save("openai-gpt", tmp_path), device="cpu"), TASK)


def test_a_model_that_also_reads_images_runs_fused_and_installs_nothing(tmp_path, monkeypatch):
    text = transformers.AutoConfig.from_pretrained(families.save("gemma3_text", tmp_path / "text"))
    vision = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=text.to_dict(), vision_config=vision)
    module = toys.randomised(transformers.AutoModelForImageTextToText.from_config(config))
    oracle = FamilyOracle(tmp_path / "text")
    oracle.model.model.load_state_dict(module.model.language_model.state_dict())
    commands = []
    monkeypatch.setattr("subprocess.check_call", commands.append)
    for source in module, toys.save(module, tmp_path / "whole"):
        check_exact(circuits.load(source), oracle, "fused")
    assert not commands


def test_a_result_says_whether_the_weights_were_folded(folder):
    for processed in False, True:
        scores = circuits.patch(toys.bridge(folder("gpt2"), processed), TASK, "a0.h1", source="zero")
        assert scores.settings["folded"] is processed


@pytest.mark.hooked
@pytest.mark.parametrize("attn_only", [False, True])
def test_a_home_made_model_without_norms_has_edges(engine, attn_only):
    from transformer_lens import HookedTransformer

    sizes = {"n_layers": 2, "d_model": 8, "n_ctx": 8, "d_head": 4, "d_vocab": 40, "initializer_range": 0.3, "seed": 0}
    model = HookedTransformer(
        {**sizes, "normalization_type": None, "attn_only": attn_only, "act_fn": "relu", "device": "cpu"}
    )
    for node in ["a0.h1"] + ["m0"] * (not attn_only):
        edges = circuits.patch(model, TASK, families.edges_from(model, node), together=True, engine=engine)
        assert error(edges.per_pair, circuits.patch(model, TASK, node, engine="hooks").per_pair) < 1e-4
    with pytest.raises(ValueError, match="40"):
        circuits.patch(model, circuits.Task([[1, 40]], [[1, 2]], [3], [4]))
