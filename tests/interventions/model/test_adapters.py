"""An adapter acts as it does under PEFT's own loader and wrapper, or it is refused."""

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import circuits
from interventions.core.errors import UnsupportedModel
from tests.support import toys
from tests.support.families import TASK, error

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
TOKENS, WORDS = torch.tensor(TASK.clean[:1]), len(toys.VOCABULARY)


def trained(module, config):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        tuned = peft.get_peft_model(module, config).eval()
        for weight in tuned.parameters():
            if weight.requires_grad:
                weight.data = weight.data + 0.1 * torch.randn_like(weight)
    return tuned


def lora(**options):
    return peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 2, "target_modules": ["q_proj", "v_proj"], **options})


@pytest.fixture
def base(folder):
    return AutoModelForCausalLM.from_pretrained(folder("llama"))


@torch.no_grad()
def check_as_under_peft(model, tuned):
    """Patching the stream before the first layer gives the corrupt run, so PEFT's two plain runs show its effect."""
    clean, corrupt = (tuned(input_ids=torch.tensor(side[:1])).logits[0, -1] for side in (TASK.clean, TASK.corrupt))
    expected = (corrupt[22] - corrupt[23]) - (clean[22] - clean[23])
    assert circuits.patch(model, TASK[0], "r0")["r0"] == pytest.approx(float(expected), abs=1e-4)
    every = torch.arange(model.cfg.d_vocab)[:, None]
    assert error(model(every), tuned(input_ids=every).logits) < 1e-5


@pytest.mark.parametrize(
    "config",
    [
        lora(layer_replication=[(0, 2), (1, 3)], modules_to_save=["lm_head", "norm"]),
        lora(init_lora_weights="pissa", trainable_token_indices=[9, 31]),  # PiSSA changes the base as it is loaded
        peft.LoHaConfig(r=2, target_modules=["o_proj"]),  # transformers' own loader takes only some kinds
    ],
    ids=["more layers", "pissa", "loha"],
)
def test_a_saved_adapter_is_the_one_that_was_trained(base, config, tmp_path):
    tuned = trained(base, config)
    tuned.save_pretrained(tmp_path)
    check_as_under_peft(circuits.load(tmp_path, device="cpu"), tuned)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("gpt2", {"target_modules": ["c_attn"], "trainable_token_indices": [WORDS]}),
    ],
)
def test_an_adapter_brings_its_new_tokens(folder, family, options, tmp_path):
    module = AutoModelForCausalLM.from_pretrained(folder(family))
    module.resize_token_embeddings(WORDS + 3, mean_resizing=False)
    tuned = trained(module, lora(**options))
    tuned.save_pretrained(tmp_path)
    check_as_under_peft(circuits.load(tmp_path, device="cpu"), tuned)


def test_new_tokens_without_an_unembedding_are_refused(base, tmp_path):
    base.resize_token_embeddings(WORDS + 3, mean_resizing=False)
    trained(base, lora(modules_to_save=["embed_tokens"])).save_pretrained(tmp_path, save_embedding_layers=False)
    with pytest.raises(UnsupportedModel, match="adds 3 tokens"):
        circuits.load(tmp_path)


def test_a_damaged_or_ambiguous_folder_is_refused(base, tmp_path):
    tuned = trained(base, lora())
    tuned.save_pretrained(tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    saved = {name: weight.clone() for name, weight in load_file(file).items()}
    save_file({name: weight for name, weight in saved.items() if "layers.1" not in name}, file)
    with pytest.raises(UnsupportedModel, match=r"does not fit its base model.*layers\.1"):
        circuits.load(tmp_path)
    extra = {name.replace("layers.2", "layers.3"): weight.clone() for name, weight in saved.items()}
    save_file({**extra, **saved}, file)
    with pytest.raises(UnsupportedModel, match=r"does not fit its base model.*layers\.3"):
        circuits.load(tmp_path)
    tuned.merge_and_unload().save_pretrained(tmp_path)
    with pytest.raises(UnsupportedModel, match="both a whole model and an adapter"):
        circuits.load(tmp_path)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (lora(alora_invocation_tokens=[9, 31]), "activated LoRA"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "prefix tuning"),
        (peft.LilyConfig(r=2, target_modules=["v_proj"]), "all tokens of the batch"),
        (peft.PolyConfig(task_type="CAUSAL_LM", target_modules=["v_proj"]), "task id"),
    ],
    ids=["alora", "prefix", "lily", "poly"],
)
def test_an_adapter_that_needs_the_wrapper_or_the_whole_batch_is_refused(base, config, reason, tmp_path):
    tuned = trained(base, config)
    tuned.save_pretrained(tmp_path)
    for source in tuned, tmp_path:
        with pytest.raises(UnsupportedModel, match=reason):
            circuits.load(source)


def test_several_adapters_are_followed_but_a_later_one_is_refused(base):
    tuned = trained(base, lora())
    tuned.add_adapter("other", lora(target_modules=["o_proj"], init_lora_weights=False))
    model = circuits.load(tuned)
    for active in ["other"], ["default", "other"]:
        tuned.base_model.set_adapter(active)
        check_as_under_peft(model, tuned)
    tuned.add_adapter("late", lora(target_modules=["v_proj", "up_proj"]))
    with pytest.raises(UnsupportedModel, match="'late' was added"):
        circuits.patch(model, TASK, "r0")


def test_a_classifier_keeps_its_adapter_and_its_trained_head(folder):
    def classifier():
        return AutoModelForSequenceClassification.from_pretrained(folder("bert-classifier"))

    tuned = trained(classifier(), lora(task_type="SEQ_CLS", target_modules=["query", "value"]))
    tokens = torch.tensor([[2, 9, 14, 17, 3]])
    assert error(circuits.load(tuned)(tokens), tuned(input_ids=tokens).logits) < 1e-5
    prompted = trained(classifier(), peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2))
    with pytest.raises(UnsupportedModel, match="prompt and prefix tuning"):
        circuits.load(prompted)
    changed = classifier()
    changed.bert.pooler.activation = torch.nn.ReLU()
    assert error(circuits.load(changed)(tokens), changed(tokens).logits) < 1e-5
    changed.bert.register_forward_hook(lambda _, args, output: type(output)(output[0], -output[1]))
    with pytest.raises(UnsupportedModel, match="gives other logits"):
        circuits.load(changed)
