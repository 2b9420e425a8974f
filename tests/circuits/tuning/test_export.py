"""What is written, tuned or rebuilt is the model that was given. Plain transformers is the judge."""

import copy
import json
import signal
from pathlib import Path

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import circuits
from circuits.tuning import finetuning, weights as training
from interventions import hooks
from interventions.core.errors import UnsupportedModel
from tests.support import families, language, toys

TEXTS = language.texts(6)
TOKENS = torch.tensor([[0, 9, 31, 17, 18, 19, 5]])
QUICK = {"epochs": 2, "batch_size": 3, "lr": 0.01, "progress": False}
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()


def written(module):
    return module.generate(TOKENS, attention_mask=torch.ones_like(TOKENS))[0, TOKENS.shape[1] :].tolist()


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def tied(module):
    return module.get_input_embeddings().weight is module.get_output_embeddings().weight


def same_state(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "untied"),
    [
        ("gpt2", False),
        pytest.param("gpt_neox", False, marks=pytest.mark.slow),
        ("llama", True),
        pytest.param("gemma2", False, marks=pytest.mark.slow),
        pytest.param("phi3", False, marks=pytest.mark.slow),
        pytest.param("opt", True, marks=pytest.mark.slow),
        pytest.param("mixtral", False, marks=pytest.mark.slow),
        ("glm4_moe", False),
        pytest.param("lfm2", False, marks=pytest.mark.slow),
    ],
)
def test_an_export_is_the_model_that_was_given(tmp_path, kind, untied):
    """It has trained buffers, a second stop token, and perhaps embeddings that are wrongly said to be tied."""
    given = plain(families.save(kind, tmp_path / "random", **{"tie_word_embeddings": True} if untied else {}))
    if untied:
        given.lm_head.weight = torch.nn.Parameter(given.lm_head.weight.detach().flip(0))
    for name, buffer in given.named_buffers():
        if "correction_bias" in name:
            buffer.copy_(torch.tensor([0.4, -0.4, 0.2, -0.2]))
    given.generation_config.update(max_new_tokens=8, repetition_penalty=3.0, eos_token_id=[0], min_new_tokens=2)
    given.generation_config.eos_token_id = [0, written(given)[2]]
    assert len(written(given)) == 3
    source = toys.save(copy.deepcopy(given), tmp_path / "source")

    for index, model in enumerate([circuits.load(given), circuits.load(source)]):
        circuits.export_changes(model, changes := tmp_path / f"{index}.safetensors", base=model)
        for step, each in enumerate([model, circuits.apply_changes(model, changes)]):
            back = plain(out := circuits.export(each, tmp_path / f"{index}-{step}"))
            same_state(back, given)
            torch.testing.assert_close(back(TOKENS).logits, given(TOKENS).logits)
            assert written(back) == written(given)
            assert tied(back) == tied(given) == back.config.tie_word_embeddings
            assert not any(str(tmp_path).encode() in file for file in contents(out).values())
        assert str(tmp_path).encode() not in changes.read_bytes()


def test_a_tuned_model_keeps_its_buffers_stop_tokens_and_separate_embeddings(tmp_path):
    given = plain(families.save("glm4_moe", tmp_path / "random", tie_word_embeddings=True))
    given.lm_head.weight = torch.nn.Parameter(given.lm_head.weight.detach().clone())
    given.model.layers[1].mlp.gate.e_score_correction_bias += torch.arange(4) / 10
    given.generation_config.eos_token_id = [0, 5]
    tuned = circuits.finetune(circuits.load(given, tokenizer=toys.tokenizer()), TEXTS, "unembedding", **QUICK)
    back = plain(circuits.export(tuned, tmp_path / "tuned"))
    before, after = given.state_dict(), back.state_dict()
    assert [name for name in before if not torch.equal(before[name], after[name])] == ["lm_head.weight"]
    assert back.generation_config.eos_token_id == [0, 5]


def test_changes_hold_buffers_and_untying_and_refuse_what_they_cannot_hold(tmp_path):
    source = families.save("glm4_moe", tmp_path / "base", tie_word_embeddings=True)
    base, changed, path = circuits.load(plain(source)), plain(source), tmp_path / "changes.json"
    changed.model.layers[1].mlp.gate.e_score_correction_bias[1] = 0.5
    other_base = circuits.load(copy.deepcopy(changed))
    changed.lm_head.weight = torch.nn.Parameter(changed.lm_head.weight.detach().clone())
    changed.model.embed_tokens.weight.data[9] *= 2
    circuits.export_changes(circuits.load(changed), path, base=base)
    same_state(plain(circuits.export(circuits.apply_changes(base, path), tmp_path / "again")), changed)
    same_state(plain(circuits.export(base, tmp_path / "base again")), plain(source))
    with pytest.raises(ValueError, match="changes other weights"):
        circuits.apply_changes(other_base, path)

    changed.generation_config.eos_token_id = [0, 5]
    scaled = AutoModelForCausalLM.from_pretrained(source, rms_norm_eps=0.5)
    for module, what in (changed, "generation settings"), (scaled, "configuration"):
        with pytest.raises(ValueError, match=f"differ in their {what}"):
            circuits.export_changes(circuits.load(module), tmp_path / "other.json", base=base)


@pytest.mark.parametrize("how", ["given", "given with a BOS", "edited"])
def test_the_tokenizer_is_the_models_own_without_what_loading_filled_in(tmp_path, how):
    source, saved = toys.save(toys.random_model("llama"), tmp_path / "source"), toys.tokenizer()
    saved.pad_token = None
    saved.save_pretrained(source)
    expected = AutoTokenizer.from_pretrained(source, **{"add_bos_token": True} if "BOS" in how else {})
    expected.chat_template = TEMPLATE
    model = circuits.load(source, tokenizer=None if how == "edited" else expected)
    model.tokenizer.chat_template = TEMPLATE
    model.to_tokens(["The man", "The old man"])
    for index, each in enumerate([model, circuits.finetune(model, TEXTS, "m0", **QUICK)]):
        back = AutoTokenizer.from_pretrained(out := circuits.export(each, tmp_path / str(index)))
        assert back.chat_template == TEMPLATE and back.special_tokens_map == expected.special_tokens_map
        assert back("The man")["input_ids"] == expected("The man")["input_ids"]
        assert json.loads((out / "tokenizer.json").read_text())["padding"] is None


def test_overwriting_replaces_an_adapter_and_a_tokenizer_and_nothing_else(folder, tmp_path):
    settings = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(plain(folder("llama")), settings)
    adapted.save_pretrained(tmp_path)
    model = circuits.load(tmp_path)
    own = ["model_head_scores.safetensors", "model-notes.txt", "pytorch_model_old.bin", "README.md"]
    for name in *own, "chat_template.jinja", "model-00001-of-00002.safetensors", "model.safetensors.index.json":
        (tmp_path / name).write_text("old")
    circuits.export(model, tmp_path, overwrite=True)
    torch.testing.assert_close(plain(tmp_path)(TOKENS).logits, adapted(TOKENS).logits, atol=1e-4, rtol=0)
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template is None
    assert {name.name for name, content in contents(tmp_path).items() if content == b"old"} == set(own)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": ["lm_head"]}),
        ("llama", {"trainable_token_indices": [9]}),
        ("gemma2", {"modules_to_save": ["embed_tokens"]}),
    ],
)
def test_an_adapter_of_tied_embeddings_is_merged(tmp_path, family, options):
    settings = peft.LoraConfig(**{"target_modules": ["q_proj"], "init_lora_weights": False, **options})
    adapted = peft.get_peft_model(
        plain(toys.save(toys.random_model(family, tie_word_embeddings=True), tmp_path)), settings
    )
    for weight in adapted.eval().parameters():
        weight.data *= 1 + weight.requires_grad / 2
    back = plain(circuits.export(circuits.load(adapted), tmp_path / "out"))
    torch.testing.assert_close(back(TOKENS).logits, adapted(TOKENS).logits, atol=1e-4, rtol=0)


def test_no_part_of_a_configuration_keeps_its_path(tmp_path):
    text = {"vocab_size": 40, "head_dim": 8, "num_key_value_heads": 2, "name_or_path": str(tmp_path)}
    sizes = {"hidden_size": 32, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.Gemma3Config(
        text_config=sizes | text, vision_config=sizes | {"image_size": 28, "patch_size": 14}, mm_tokens_per_image=4
    )
    given = toys.randomised(transformers.Gemma3ForConditionalGeneration(config))
    circuits.export(circuits.load(given), tmp_path)
    assert tmp_path.name not in (tmp_path / "config.json").read_text()
    assert given.config.text_config.name_or_path == str(tmp_path)


def test_a_config_that_is_not_a_models_is_not_replaced(model, tmp_path):
    (tmp_path / "config.json").write_text('{"lr": 0.1}')
    with pytest.raises(FileExistsError, match="holds no Hugging Face model"):
        circuits.export(model, tmp_path, overwrite=True)


@pytest.mark.parametrize("at", [1, 4, 8])
def test_trouble_while_files_are_swapped_leaves_one_whole_model(toy, tmp_path, monkeypatch, at):
    out, rename, calls = circuits.export(toy("neox"), tmp_path / "out"), Path.rename, []
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    after = {**contents(circuits.export(toy("gpt2"), tmp_path / "new")), Path("notes.txt"): b"mine"}

    def full():
        raise OSError(28, "No space left on device")

    def troubled(source, target):
        calls.append(None)
        if len(calls) == at:
            trouble()
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", troubled)
    cases = (full, OSError, before), (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt, after)
    for trouble, error, expected in cases:  # noqa: B007
        calls.clear()
        with pytest.raises(error):
            circuits.export(toy("gpt2"), out, overwrite=True)
        assert contents(out) == expected


def test_a_model_with_hooks_is_refused(model, toy, tmp_path):
    changes = circuits.export_changes(model, tmp_path / "changes.json", base=model)
    calls = [
        lambda: circuits.export(model, tmp_path / "out"),
        lambda: circuits.finetune(model, TEXTS),
        lambda: circuits.export_changes(toy("llama"), tmp_path / "other.json", base=model),
        lambda: circuits.apply_changes(model, changes),
    ]
    with model.hooks(fwd_hooks=hooks.ablate(model, "a1.h1", "zero")):
        for call in calls:
            with pytest.raises(UnsupportedModel, match="carries hooks"):
                call()
    assert list(tmp_path.iterdir()) == [changes]


@pytest.mark.parametrize("table", ["W_E", "W_pos"])
def test_an_edit_to_one_embedding_of_a_processed_model_is_not_lost(folder, tmp_path, table):
    model = toys.bridge(folder("gpt2"), processed=True)
    getattr(model.embed if table == "W_E" else model.pos_embed, table).data[20] *= 1.1  # the probe never meets row 20
    with pytest.raises(UnsupportedModel, match="changed after its weights were processed"):
        circuits.export(model, tmp_path)


def test_the_check_of_a_module_is_not_fooled_by_coarse_matrix_products(folder, tmp_path, monkeypatch):
    """GPT-2's own layers call `addmm`, which here rounds as TF32 does on a GPU whenever that is allowed."""
    model, addmm = circuits.load(folder("gpt2")), torch.addmm

    def coarse(bias, x, weight):
        return addmm(
            bias, x if torch.get_float32_matmul_precision() == "highest" else x + torch.randn_like(x) / 1e3, weight
        )

    monkeypatch.setattr(torch, "addmm", coarse)
    torch.set_float32_matmul_precision("high")
    try:
        circuits.export(model, tmp_path)
    finally:
        torch.set_float32_matmul_precision("highest")
    same_state(plain(tmp_path), plain(folder("gpt2")))


def signalling(monkeypatch, owner, name, at, number=signal.SIGINT):
    """Send a signal just after the function's call number `at`. The list that is returned counts the calls."""
    function, calls = getattr(owner, name), []

    def interrupted(*arguments, **options):
        result = function(*arguments, **options)
        calls.append(None)
        if len(calls) == at:
            signal.raise_signal(number)
        return result

    monkeypatch.setattr(owner, name, interrupted)
    return calls


@pytest.mark.parametrize(("during", "number"), [("step", "SIGINT"), ("step", "SIGTERM"), ("rebuilding", "SIGINT")])
def test_a_signal_during_the_optimisers_step_or_after_training_loses_no_step(
    model, tmp_path, monkeypatch, during, number
):
    options = {**QUICK, "only": ["a1.h1", "m2"], "validation": language.texts(2, seed=1)}
    whole = circuits.finetune(model, TEXTS, **options)
    steps = signalling(monkeypatch, training, "_schedule", 2 * (during == "step"), signal.Signals[number])
    signalling(monkeypatch, finetuning, "model_of", during == "rebuilding")
    with pytest.raises(KeyboardInterrupt):
        circuits.finetune(model, TEXTS, **options, checkpoint=tmp_path / "run.safetensors")
    resumed = circuits.finetune(model, TEXTS, **options, checkpoint=tmp_path / "run.safetensors")
    assert len(steps) == 4 and torch.equal(resumed(TOKENS), whole(TOKENS))


def test_a_signal_during_a_step_of_the_gates_loses_no_step(model, task, tmp_path, monkeypatch):
    options = {"over": "heads", "size": 3, "steps": 5, "warm_start": False}
    whole = circuits.prune(model, task, **options)
    steps = signalling(monkeypatch, torch.optim.Adam, "step", 3)
    with pytest.raises(KeyboardInterrupt):
        circuits.prune(model, task, **options, checkpoint=tmp_path / "run.json")
    resumed = circuits.prune(model, task, **options, checkpoint=tmp_path / "run.json")
    assert len(steps) == 5 and torch.equal(resumed.values, whole.values)


def test_a_resumed_run_has_the_loss_scale_that_it_had_reached(model, tmp_path, monkeypatch):
    """The scale starts so high that the first step overflows and is skipped, as happens in float16."""
    make = training.Accelerator

    def with_scaler(**options):
        accelerator = make(**options)
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-100)
        return accelerator

    monkeypatch.setattr(training, "Accelerator", with_scaler)
    losses = finetuning._losses
    monkeypatch.setattr(finetuning, "_losses", lambda *given: (1e3 * part for part in losses(*given)))
    whole = circuits.finetune(model, TEXTS, "m2", **QUICK)
    signalling(monkeypatch, training, "_schedule", 2)
    with pytest.raises(KeyboardInterrupt):
        circuits.finetune(model, TEXTS, "m2", **QUICK, checkpoint=tmp_path / "run.safetensors")
    resumed = circuits.finetune(model, TEXTS, "m2", **QUICK, checkpoint=tmp_path / "run.safetensors")
    assert torch.equal(resumed(TOKENS), whole(TOKENS)) and not torch.equal(whole(TOKENS), model(TOKENS))


def test_a_classifier_replaces_an_earlier_one_only_when_it_is_whole(encoders, tmp_path, monkeypatch):
    texts, out = circuits.tasks.Labelled(TEXTS, ["yes", "no"] * 3), tmp_path / "private" / "out"
    circuits.finetune_classifier(encoders["bert"], texts, out, keep=4, **QUICK)
    (out / "step-1" / "notes.txt").write_text("mine")
    before, options = contents(out), {**QUICK, "keep": 2, "seed": 1}
    expected = circuits.finetune_classifier(encoders["bert"], texts, tmp_path / "fresh", **options)
    signalling(monkeypatch, training, "_schedule", 3)
    with pytest.raises(KeyboardInterrupt):
        circuits.finetune_classifier(encoders["bert"], texts, out, **options, overwrite=True)
    assert before.items() <= contents(out).items()
    record = circuits.finetune_classifier(encoders["bert"], texts, out, **options)
    assert contents(out) == {**contents(tmp_path / "fresh"), Path("step-1"): False, Path("step-1/notes.txt"): b"mine"}
    assert record.folders == [out / folder.name for folder in expected.folders]
    shared = [record.save(tmp_path / "record.json").read_bytes(), *filter(None, contents(out).values())]
    assert not any(str(tmp_path.parent).encode() in file for file in shared)


def test_an_encoder_that_lacks_weights_is_not_trained_from_random_ones(encoders, tmp_path):
    encoder = transformers.AutoModel.from_pretrained(encoders["bert"])
    encoder.config.num_hidden_layers += 1
    texts = circuits.tasks.Labelled(TEXTS, ["yes", "no"] * 3)
    with pytest.raises(UnsupportedModel, match=r"its weight bert\.encoder\.layer\.3"):
        circuits.finetune_classifier(toys.save(encoder, tmp_path / "short"), texts, tmp_path / "out")
