import errno
import json
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers

import circuits
from circuits.tuning import finetuning, weights as training
from interventions.model import module_of
from tests.support import language, toys
from tests.support.language import SENTENCES, pretrained
from tests.support.tiers import slow

pytestmark = pytest.mark.both_versions
TEXTS, HELD_OUT = language.texts(12), language.texts(4, seed=1)
TOKENS = torch.tensor([language.ids(SENTENCES[0])])
QUICK = {"epochs": 2, "batch_size": 5, "lr": 0.01, "weight_decay": 0.5}


def weights(model):
    return {name: value.clone() for name, value in module_of(model).state_dict().items()}


def head_masks(family, state, layer, head, parts="qkv"):
    """Which values are the head's, written out for each family."""
    masks = {name: torch.zeros_like(value, dtype=torch.bool) for name, value in state.items()}
    own = slice(8 * head, 8 * head + 8)
    for which in (which for which, letter in enumerate("qkv") if letter in parts):
        if family == "gpt2":
            masks[f"transformer.h.{layer}.attn.c_attn.weight"].view(32, 3, 32)[:, which, own] = True
            masks[f"transformer.h.{layer}.attn.c_attn.bias"].view(3, 32)[which, own] = True
        elif family == "neox":
            for end in "weight", "bias":
                masks[f"gpt_neox.layers.{layer}.attention.query_key_value.{end}"].view(4, 3, -1)[head, which] = True
        else:
            rows = slice(head // 2 * 8, head // 2 * 8 + 8) if which else own
            masks[f"model.layers.{layer}.self_attn.{'qkv'[which]}_proj.weight"][rows] = True
    if "o" in parts:
        name = next(
            n
            for n in masks
            if f".{layer}." in n and n.endswith(("attn.c_proj.weight", "dense.weight", "o_proj.weight"))
        )
        (masks[name] if family == "gpt2" else masks[name].T)[own] = True
    return masks


@pytest.mark.parametrize("parts", ["qkv", "qo"])
def test_slices_train_as_in_a_plain_loop_that_puts_everything_else_back(tmp_path, family, parts):
    rates = {"gpt2": ("resid_pdrop", "embd_pdrop", "attn_pdrop"), "neox": ("hidden_dropout",), "llama": ()}[family]
    source = toys.random_model(family)
    source.config.update(dict.fromkeys(rates, 0.0))
    folder = toys.save(source, tmp_path / "start")
    model, module = circuits.load(folder, dtype="float64"), pretrained(folder)
    before = {name: value.clone() for name, value in module.state_dict().items()}
    first, second = (head_masks(family, before, *head, parts) for head in ((1, 3), (2, 0)))
    options = {**QUICK, "epochs": 3, "batch_size": len(TEXTS)}
    tuned = circuits.finetune(model, TEXTS, ["a1.h3", (2, 0)], parts=parts, **options)

    named = dict(module.named_parameters())
    adam = torch.optim.AdamW([{"params": [p], "weight_decay": 0.5 * (p.ndim > 1)} for p in named.values()])
    for step in range(3):
        adam.zero_grad()
        (-torch.cat([language.log_probs(module, language.ids(text)) for text in TEXTS]).mean()).backward()
        for group, (name, parameter) in zip(adam.param_groups, named.items(), strict=True):
            parameter.grad *= first[name] | second[name]
            group["lr"] = 0.01 * (3 - step) / 3
        torch.nn.utils.clip_grad_norm_(named.values(), 1.0)
        adam.step()
        for name, parameter in named.items():
            parameter.data = torch.where(first[name] | second[name], parameter.data, before[name])
    after = pretrained(circuits.export(tuned, tmp_path / "tuned")).state_dict()
    for name, expected in module.state_dict().items():
        outside = ~(first[name] | second[name])
        assert torch.equal(after[name][outside], before[name][outside])
        torch.testing.assert_close(after[name], expected, atol=2e-5, rtol=0)
    assert tuned.finetuning.settings["values"] == sum(int((first[name] | second[name]).sum()) for name in named)


def test_every_kind_of_model_is_left_alone_and_its_export_gives_the_same_logits(any_model, folder, family, tmp_path):
    before, rng = [p.detach().clone() for p in any_model.parameters()], torch.get_rng_state()
    tuned = circuits.finetune(any_model, TEXTS, ["a1.h1", "m2"], **QUICK)
    assert all(map(torch.equal, before, any_model.parameters())) and torch.equal(rng, torch.get_rng_state())
    assert not {p.data_ptr() for p in tuned.parameters()} & {p.data_ptr() for p in any_model.parameters()}
    circuits.export(tuned, tmp_path / "tuned")
    exported, start = (pretrained(path, dtype=torch.float32) for path in (tmp_path / "tuned", folder(family)))
    for logits in exported(TOKENS).logits, circuits.load(tmp_path / "tuned")(TOKENS):
        torch.testing.assert_close(logits, tuned(TOKENS), atol=2e-4, rtol=0)
    changed = [
        name for name, value in start.state_dict().items() if not torch.equal(value, exported.state_dict()[name])
    ]
    assert changed and all(".2.mlp" in name or (".1." in name and "att" in name) for name in changed)
    tokenizers = (transformers.AutoTokenizer.from_pretrained(path) for path in (tmp_path / "tuned", folder(family)))
    assert len({tuple(tokenizer("The man")["input_ids"]) for tokenizer in tokenizers}) == 1
    assert circuits.patch(tuned, toys.mixed_task(), "m2").engine == "fused"


@pytest.mark.parametrize(
    ("only", "options", "expected"),
    [
        (
            "m1",
            {},
            {
                "h.1.mlp.c_fc.weight": 384,
                "h.1.mlp.c_fc.bias": 12,
                "h.1.mlp.c_proj.weight": 384,
                "h.1.mlp.c_proj.bias": 32,
            },
        ),
        ("m0.n3", {}, {"h.0.mlp.c_fc.weight": 32, "h.0.mlp.c_fc.bias": 1, "h.0.mlp.c_proj.weight": 32}),
        ("a2.h1<v>", {}, {"h.2.attn.c_attn.weight": 256, "h.2.attn.c_attn.bias": 8}),
        ("2.1", {"whole_layers": True, "parts": "qv"}, {"h.2.attn.c_attn.weight": 3072, "h.2.attn.c_attn.bias": 16}),
        ("embeddings", {}, {"wte.weight": 40 * 32, "wpe.weight": 32 * 32, "lm_head.weight": 40 * 32}),
    ],
)
def test_a_name_trains_exactly_its_values(model, only, options, expected):
    before, after = weights(model), weights(circuits.finetune(model, TEXTS, only, **QUICK, **options))
    changed = {name.removeprefix("transformer."): int((after[name] != before[name]).sum()) for name in before}
    assert {name: count for name, count in changed.items() if count} == expected


def test_layers_circuits_and_everything(model):
    def changed(only):
        after = weights(circuits.finetune(model, TEXTS[:2], only, **QUICK))
        return {
            name.rpartition(".")[0].removeprefix("transformer.")
            for name in before
            if not torch.equal(before[name], after[name])
        }

    before = weights(model)
    assert changed("a1") == {"h.1.attn.c_attn", "h.1.attn.c_proj"}
    assert changed("layer2") == {
        f"h.2.{name}" for name in ("ln_1", "ln_2", "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
    }
    circuit = circuits.Circuit.of(model, ["input->a0.h1<v>", "a0.h1->logits"])
    assert changed(circuit) == {"wte", "wpe", "lm_head", "h.0.attn.c_attn"}
    assert len(changed("all")) == 3 * 6 + 4


def test_state_exists_only_for_the_slices_and_the_backward_pass_stops(model, monkeypatch):
    seen, losses, schedule = {}, finetuning._losses, training._schedule

    def watched(packer, *arguments):
        for index, block in enumerate(packer.module.transformer.h):
            block.mlp.register_forward_hook(lambda _, __, out, index=index: seen.update({index: out.requires_grad}))
        return losses(packer, *arguments)

    def counted(adam, *more):
        seen["moments"] = sum(state["exp_avg"].numel() for state in adam.state.values())
        schedule(adam, *more)

    monkeypatch.setattr(finetuning, "_losses", watched)
    monkeypatch.setattr(training, "_schedule", counted)
    circuits.finetune(model, TEXTS, "a1.h0", **QUICK)
    assert seen == {0: False, 1: True, 2: True, "moments": 3 * 8 * 33}


def test_early_stopping_returns_the_best_epoch(model):
    tuned = circuits.finetune(model, TEXTS, epochs=40, lr=0.01, validation=HELD_OUT, patience=2)
    checks = tuned.finetuning.validation
    assert len(checks) == int(checks.argmin()) + 3 < 40
    assert np.log(circuits.evals.perplexity(tuned, HELD_OUT).mean) == pytest.approx(float(checks.min()), abs=1e-4)
    assert tuned.finetuning.summary()["validation"].tolist() == checks.tolist() and tuned.finetuning.plot().data


def test_a_file_is_read_with_the_keyword_that_its_refusal_advises(model, tmp_path):
    path = tmp_path / "reviews.json"
    path.write_text(json.dumps([{"id": index, "review": text} for index, text in enumerate(TEXTS)]))
    with pytest.raises(ValueError, match="columns="):
        circuits.finetune(model, path, "m2", **QUICK)
    read = circuits.finetune(model, path, "m2", columns={"text": "review"}, **QUICK)
    assert torch.equal(read(TOKENS), circuits.finetune(model, TEXTS, "m2", **QUICK)(TOKENS))


def test_a_long_text_is_split_and_every_token_is_trained_on_once(toy):
    model, text = toy("llama"), "".join(TEXTS)  # this toy has no dropout
    record = circuits.finetune(model, [text], epochs=1, max_length=10, batch_size=99).finetuning
    expected = circuits.evals.perplexity(model, text, window=10, stride=10)
    assert record.pairs == len(expected) > 5 and float(record.losses[0]) == pytest.approx(
        np.log(expected.mean), abs=1e-4
    )


@pytest.mark.parametrize("calls", [4, *slow(3, 7)])
def test_an_interrupted_run_resumes_to_the_same_model(model, tmp_path, monkeypatch, calls):
    options = {**QUICK, "only": ["a1.h1", "m2"], "validation": HELD_OUT}
    whole, losses, seen = circuits.finetune(model, TEXTS, **options), finetuning._losses, []

    def interrupted(*arguments):
        seen.append(None)
        if len(seen) == calls:
            raise KeyboardInterrupt
        return losses(*arguments)

    monkeypatch.setattr(finetuning, "_losses", interrupted)
    with pytest.raises(KeyboardInterrupt):
        circuits.finetune(model, TEXTS, **options, checkpoint=tmp_path / "run.safetensors")
    with pytest.raises(ValueError, match="its lr is"):
        circuits.finetune(model, TEXTS, **{**options, "lr": 0.02}, checkpoint=tmp_path / "run.safetensors")
    resumed = circuits.finetune(model, TEXTS, **options, checkpoint=tmp_path / "run.safetensors")
    assert len(seen) == 9 and torch.equal(resumed(TOKENS), whole(TOKENS))
    assert resumed.finetuning.to_frame().equals(whole.finetuning.to_frame())


def test_edited_weights_are_kept_and_half_precision_stays_bit_identical(folder, tmp_path):
    model = toys.hooked(folder("gpt2"), "gpt2", False) if toys.HAS_HOOKED else circuits.load(folder("gpt2"))
    model.blocks[0].attn.W_Q.data[1] *= 1.01
    edited = pretrained(circuits.export(model, tmp_path / "edited")).transformer.h[0].attn.c_attn.weight
    assert (edited != pretrained(folder("gpt2")).transformer.h[0].attn.c_attn.weight).sum() == 32 * 8
    half = circuits.load(folder("gpt2"), dtype="bfloat16")
    before, after = weights(half), weights(circuits.finetune(half, TEXTS, "a1.h1", **QUICK))
    masks = head_masks("gpt2", before, 1, 1)
    assert all(torch.equal(before[name][~mask], after[name][~mask]) for name, mask in masks.items())
    assert after["lm_head.weight"].dtype == torch.bfloat16


def test_the_file_of_changes_rebuilds_the_model_from_its_base_alone(toy, family, tmp_path):
    model, path = toy(family), tmp_path / "heads.safetensors"
    tuned = circuits.finetune(model, TEXTS, "a1.h2", parts="qkvo", **QUICK)
    assert circuits.export_changes(tuned, path, base=model).stat().st_size < 4 * 4 * 8 * 33 + 2500
    assert all(map(torch.equal, weights(circuits.apply_changes(model, path)).values(), weights(tuned).values()))
    with pytest.raises(ValueError, match="changes other weights"):
        circuits.apply_changes(tuned, path)
    with pytest.raises(ValueError, match="apply_changes"):
        circuits.read(path)


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failed_export_leaves_what_was_there(model, toy, tmp_path, monkeypatch, failure):
    folder = circuits.export(toy("neox"), tmp_path / "model")
    (folder / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(FileExistsError):
        circuits.export(model, folder)
    with monkeypatch.context() as patched:
        patched.setattr(transformers.PreTrainedTokenizerBase, "save_pretrained", Mock(side_effect=failure))
        for target in folder, tmp_path / "new":
            with pytest.raises(type(failure)):
                circuits.export(model, target, overwrite=True)
    assert list(tmp_path.iterdir()) == [folder] and {path: path.read_bytes() for path in folder.iterdir()} == before
    circuits.export(model, folder, overwrite=True)
    assert json.loads((folder / "config.json").read_text())["model_type"] == "gpt2"
    assert list(tmp_path.iterdir()) == [folder] and (folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": "a9.h9"}, "a0.h0 to a2.h3"),
        ({"only": "r1"}, "Cannot train 'r1'"),
        ({"only": []}, "nothing to train"),
        ({"parts": "x"}, "letters q, k, v and o"),
        ({"patience": 2}, "Pass validation="),
        ({"validation": 1.5}, "leaves one side empty"),
        ({"texts": ["The man", ""]}, "text 1"),
        ({"texts": []}, "no texts"),
        ({"lr": 0}, "lr must be"),
    ],
)
def test_bad_arguments_are_named(model, options, message):
    with pytest.raises(ValueError, match=message):
        circuits.finetune(model, **{"texts": TEXTS, **options})


@pytest.mark.parametrize(("kind", "values"), [("gpt_neo", 1089), ("mistral", 1120), ("qwen2", 1144), ("gemma2", 1120)])
def test_other_families(tmp_path, kind, values):
    sizes = {
        "vocab_size": 40,
        "hidden_size": 32,
        "num_attention_heads": 4,
        "intermediate_size": 12,
        "num_hidden_layers": 2,
    }
    more = (
        {"attention_types": [[["global", "local"], 1]], "num_layers": 2}
        if kind == "gpt_neo"
        else {"num_key_value_heads": 2, "head_dim": 8}
    )
    config = transformers.AutoConfig.for_model(kind, **sizes, **more)
    start = toys.randomised(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    model = circuits.load(toys.save(start, tmp_path / "start"))
    after = module_of(circuits.finetune(model, [",.,..", ".,,"], ["1.3", "m0.n1"], parts="qkvo", **QUICK))
    assert sum(int((a != b).sum()) for a, b in zip(after.parameters(), start.parameters(), strict=True)) == values


def test_a_checkpoint_tells_one_tuned_head_and_one_without_a_checksum_still_resumes(model, task, tmp_path):
    tuned, path = circuits.finetune(model, TEXTS, "a1.h2", **QUICK), tmp_path / "run.json"
    options = {"over": "heads", "size": 3, "steps": 2, "warm_start": False, "checkpoint": path}
    first = circuits.prune(model, task, **options)
    with pytest.raises(ValueError, match="its checksum is"):
        circuits.prune(tuned, task, **options)
    content = json.loads(path.read_text())
    del content["fields"]["identity"]["checksum"]
    path.write_text(json.dumps(content))
    assert torch.equal(circuits.prune(model, task, **options).values, first.values)


def test_every_tensor_follows_the_models_device(toy, task):
    model, reserve = toy("llama"), circuits.studies.reserve
    expected = circuits.finetune(model, TEXTS, "a1.h2", **QUICK)(TOKENS), reserve.rank_heads(model, TEXTS).values
    with torch.device("meta"):
        tuned = circuits.finetune(model, TEXTS, "a1.h2", **QUICK)
        ranking = reserve.rank_heads(model, TEXTS)
        assert reserve.degradation(model, TEXTS, ranking, shares=[0.5], prompt="The").perplexity.isfinite().all()
        subnetworks = circuits.Subnetworks(model, task)
        assert subnetworks.generalisation(subnetworks.family(0.5, 1, steps=2), [task]).accuracy.isfinite().all()
        assert circuits.attention_targets(model, task).sums.any()
    assert torch.equal(tuned(TOKENS), expected[0]) and torch.equal(ranking.values, expected[1])
