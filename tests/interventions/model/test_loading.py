"""What `load` reads is the model that was saved, whole and at the right revision, or it is refused."""

import json
from unittest.mock import Mock

import huggingface_hub.constants
import peft
import pytest
import torch
import transformers
from huggingface_hub.utils import httpx
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import circuits
from interventions.core.errors import UnsupportedModel
from interventions.model.loading.opening import revision_of
from tests.support import families, toys
from tests.support.families import TASK, FamilyOracle, error

pytestmark = pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
TOKENS = torch.tensor(TASK.clean[:1])


def without(folder, part):
    file = folder / "model.safetensors"
    kept = {name: weight.clone() for name, weight in load_file(file).items() if part not in name}
    save_file(kept, file, {"format": "pt"})
    return folder


@pytest.mark.parametrize("options", [{}, {"tokenizer": toys.tokenizer()}], ids=["by TransformerLens", "by us"])
def test_a_weight_that_would_be_random_is_refused_by_name(tmp_path, options):
    toys.save(toys.random_model("llama").model, tmp_path)
    with pytest.raises(UnsupportedModel, match=r"lm_head\.weight is missing"):
        circuits.load(tmp_path, **options)
    without(toys.save(toys.random_model("llama"), tmp_path), "layers.1.mlp")
    with pytest.raises(UnsupportedModel, match=r"layers\.1\.mlp\.down_proj\.weight is missing.*2 more"):
        circuits.load(tmp_path, **options)
    toys.save(toys.random_model("llama"), tmp_path)
    toys.config("llama", vocab_size=64).save_pretrained(tmp_path)
    with pytest.raises(UnsupportedModel, match=r"in place of \[64, 32\]"):
        circuits.load(tmp_path, **options)


def test_a_body_whose_embeddings_are_tied_is_whole(tmp_path):
    module = toys.random_model("gpt2")
    model = circuits.load(toys.save(module.transformer, tmp_path), device="cpu")
    assert error(model(TOKENS), module(TOKENS).logits) < 1e-5


@pytest.mark.parametrize("family", ["gpt2", "llama"], ids=["tied", "untied"])
def test_a_reward_model_is_not_taken_for_a_language_model(tmp_path, family):
    toys.save(AutoModelForSequenceClassification.from_config(toys.config(family, num_labels=1)), tmp_path)
    with pytest.raises(UnsupportedModel, match=r"saved as a \w+ForSequenceClassification"):
        circuits.load(tmp_path)


@pytest.mark.parametrize(("classifies", "part"), [(False, "layer.1.output"), (True, "pooler"), (True, "classifier")])
def test_an_encoder_may_lack_only_its_masked_word_head(tmp_path, classifies, part):
    without(toys.save_encoder(tmp_path, "bert", classifies), part)
    with pytest.raises(UnsupportedModel, match=f"{part}.* is missing"):
        circuits.load(tmp_path)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Lays out the hub's cache by hand. It gives the folder of a new commit on a branch."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def published(name, branch, letter):
        repository = tmp_path / f"models--{name.replace('/', '--')}"
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / branch).write_text(letter * 40)
        return repository / "snapshots" / (letter * 40)

    return published


def test_a_revision_is_what_is_read_and_named(folder, toy, publish):
    toys.save(toys.random_model("llama"), publish("lab/toy", "main", "a"))
    toys.save(toys.random_model("neox"), publish("lab/toy", "step1", "b"))
    model = circuits.load("lab/toy", revision="step1", device="cpu")
    scores = circuits.patch(model, TASK, ["a0.h1", "m0"])
    assert scores.model == "lab/toy@step1"
    assert error(scores.per_pair, FamilyOracle(folder("neox")).effects(TASK, scores.names)) < 1e-4
    assert (revision_of(model), revision_of(toy())) == ({"lab/toy": "b" * 40}, {})
    with pytest.raises(ValueError, match="at the revision 'step2'"):
        circuits.load("lab/toy", revision="step2")
    with pytest.raises(ValueError, match="has no revisions"):
        circuits.load(folder("neox"), revision="step1")


def test_an_adapter_and_its_base_each_have_their_own_revision(publish):
    toys.save(toys.random_model("llama", hidden_act="relu"), publish("lab/toy", "main", "a"))
    toys.save(toys.random_model("llama"), publish("lab/toy", "step1", "b"))
    base = AutoModelForCausalLM.from_pretrained("lab/toy", revision="step1")
    tuned = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False), revision="step1").eval()
    tuned.save_pretrained(saved := publish("lab/adapter", "second", "c"), save_embedding_layers=False)
    assert json.loads((saved / "adapter_config.json").read_text())["revision"] == "step1"
    for model in circuits.load(saved, device="cpu"), circuits.load("lab/adapter", revision="second", device="cpu"):
        assert error(model(TOKENS), tuned(TOKENS).logits) < 1e-5
    assert revision_of(model) == {"lab/toy": "b" * 40, "lab/adapter": "c" * 40}


def test_a_proxy_that_refuses_the_hub_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(httpx.Client, "send", Mock(side_effect=httpx.ProxyError("407 Proxy Authentication")))
    with pytest.raises(ValueError, match=r"Could not load the model 'lab/toy'.*proxy.*407"):
        circuits.load("lab/toy")
    module = toys.random_model("llama")
    module.name_or_path = "lab/toy"
    assert circuits.load(module).tokenizer is None


def test_a_kernel_that_departs_from_plain_attention_is_refused():
    def unscaled(*inputs, **options):
        return transformers.AttentionInterface()["sdpa"](*inputs, **{**options, "scaling": 1.0})

    transformers.AttentionInterface.register("unscaled", unscaled)
    module = toys.random_model("llama")
    module.set_attn_implementation("unscaled")
    with pytest.raises(UnsupportedModel, match="set_attn_implementation"):
        circuits.load(module)
    module.set_attn_implementation("eager")
    assert error(circuits.load(module)(TOKENS), module(TOKENS).logits) < 1e-5


class CoarseProducts(TorchFunctionMode):
    """Like TF32, this adds an error of a thousandth to each linear layer, where torch's setting allows that."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.nn.functional.linear, torch.addmm) and torch.get_float32_matmul_precision() != "highest":
            return result * (1 + 1e-3 * torch.randn_like(result))
        return result


def test_a_lower_precision_does_not_fail_the_checks_of_an_object():
    module = toys.random_model("gpt2")
    torch.set_float32_matmul_precision("high")
    try:
        with CoarseProducts(), torch.autocast("cpu", torch.bfloat16):
            model = circuits.load(module)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert error(model(TOKENS), module(TOKENS).logits) < 1e-5


@pytest.mark.parametrize("kind", ["llama", "helium"])
def test_a_weight_that_is_no_number_is_named(tmp_path, kind):
    """TransformerLens knows only the first of these families."""
    module = AutoModelForCausalLM.from_pretrained(families.save(kind, tmp_path))
    module.model.layers[0].mlp.up_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(FloatingPointError, match=r"layers\.0\.mlp\.up_proj\.weight"):
        circuits.load(module)


def test_no_progress_bar_goes_into_a_log(folder, capsys):
    path = folder("gpt2")
    transformers.utils.logging.enable_progress_bar()
    try:
        circuits.load(path)
    finally:
        transformers.utils.logging.disable_progress_bar()
    assert "Loading weights" not in capsys.readouterr().err
