from functools import partial

import numpy as np
import pytest
import torch
import transformers

import circuits
from interventions import hooks
from interventions.hooks.targets import TARGETS
from tests.support import toys

pytestmark = pytest.mark.both_versions
PAIRS = [
    ("The nurse said that the nurse ran", "the nurse ran"),
    ("The king went home", "she ran"),
    ("he ran", "ran he ran"),
]


def brute_force(folder, causal):
    """`[target, layer, head]`, with even attention as a last head."""
    module = transformers.AutoModel.from_pretrained(folder, attn_implementation="eager").eval()
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(folder), []
    for pair in PAIRS:
        ids = [0, *toys.tokenizer()(" ".join(pair))["input_ids"]] if causal else tokenizer(*pair)["input_ids"]
        end, n = 0 if causal else tokenizer.sep_token_id, len(ids)
        side = [int(not causal and pos > ids.index(end)) for pos in range(n)]
        types = {"token_type_ids": torch.tensor([side])} if module.config.model_type == "bert" else {}
        patterns = torch.cat(module(torch.tensor([ids]), **types, output_attentions=True).attentions).detach().numpy()
        even = np.tril(np.ones((n, n))) if causal else np.ones((n, n))
        patterns = np.concatenate([patterns, np.broadcast_to(even / even.sum(1, keepdims=True), (3, 1, n, n))], 1)
        means = []
        for target in TARGETS:
            sums = []
            for q in (q for q in range(1, n) if ids[q] != end):
                keys = {
                    "overlap": [k for k in range(n) if ids[k] == ids[q] and (k != q if causal else side[k] != side[q])],
                    "previous": [q - 1],
                    "next": [q + 1],
                    "self": [q],
                    "separators": [k for k in range(n) if ids[k] == end],
                    "induction": [k + 1 for k in range(n - 1) if ids[k] == ids[q] and k != q],
                }[target]
                if keys := [k for k in keys if k <= q or not causal]:
                    sums.append(patterns[:, :, q, keys].sum(-1))
            means.append(np.mean(sums, 0) if sums else np.full((3, 5), np.nan))
        texts.append(means)
    return np.ma.masked_invalid(texts).mean(0).filled(np.nan)


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert-classifier", *toys.ENCODERS])
def test_targets_are_those_of_hugging_faces_patterns(toy, folder, name, tmp_path):
    expected = brute_force(folder(name), name in toys.FAMILIES)
    result = circuits.read(circuits.attention_targets(toy(name), PAIRS).save(tmp_path / "targets.json"))
    table = result.to_frame()[list(TARGETS)].to_numpy().T
    np.testing.assert_allclose(table[:, :-1], expected[..., :4].reshape(6, 12), atol=1e-5)
    np.testing.assert_allclose(table[:, -1], expected[:, 0, 4], atol=1e-6)
    assert result.summary(1)["overlap"][0] == pytest.approx(expected[0, :, :4].max(), abs=1e-5) and result.plot().data


def test_the_hook_function_takes_left_padding_and_segments(model):
    tokens, mask = torch.tensor([[0, 0, 0, 20, 21, 20, 21, 21]]), torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1]])
    meter = hooks.attention_targets(model, tokens=tokens, attention_mask=mask, segments=torch.arange(8) > 4)
    model.run_with_hooks(tokens, attention_mask=mask, fwd_hooks=meter)
    pattern = model.run_with_cache(tokens[:, 2:])[1]["blocks.1.attn.hook_pattern"][0].detach()
    expected = (pattern[:, 3, 1] + pattern[:, 4, 2] + pattern[:, 5, 2]) / 3
    np.testing.assert_allclose(meter.result["overlap"][1], expected, atol=1e-5)
    assert meter.result.uniform("overlap") == pytest.approx((1 / 4 + 1 / 5 + 1 / 6) / 3)
    with pytest.raises(ValueError, match="Pass tokens="):
        model.run_with_hooks(tokens, fwd_hooks=hooks.attention_targets(model))


def test_each_batch_has_the_targets_of_its_own_tokens(model):
    tokens = torch.tensor([[1, 20, 21, 20, 21], [1, 22, 23, 24, 22]])
    apart, together = (hooks.attention_targets(model, tokens=tokens) for _ in range(2))
    for row in tokens.split(1):
        model.run_with_hooks(row, attention_mask=torch.ones_like(row), fwd_hooks=apart)
    model.run_with_hooks(tokens, attention_mask=torch.ones_like(tokens), fwd_hooks=together)
    torch.testing.assert_close(apart.result.sums, together.result.sums)


@pytest.mark.filterwarnings("ignore:.* texts were cut")
def test_a_tasks_prompts_are_cut_like_texts(model, task):
    cut = circuits.attention_targets(model, task, max_length=3)
    torch.testing.assert_close(cut.sums, circuits.attention_targets(model, task.clean, max_length=3).sums)


def test_targets_of_ones_own(model, folder, task):
    targets = {"subject": ("last", "who"), "two back": lambda ids: torch.ones(ids.shape[1] - 2).diag(-2).bool()}
    found = circuits.attention_targets(model, task, targets=targets, batch_size=4)
    module = transformers.AutoModel.from_pretrained(folder("gpt2"), attn_implementation="eager")
    expected = []
    for text, spans in zip(task.clean, task.spans("clean"), strict=True):
        first, stop = (1 + len(text[:end].split()) for end in spans["who"])
        ids = torch.tensor([[0, *toys.tokenizer()(text)["input_ids"]]])
        patterns = torch.cat(module(ids, output_attentions=True).attentions).detach().flatten(0, 1)
        expected.append([patterns[:, -1, first:stop].sum(1), patterns.diagonal(-2, 1, 2).mean(1)])
    expected = np.mean(expected, 0)
    np.testing.assert_allclose(found.to_frame()[list(targets)][:-1].T, expected, atol=1e-5)
    assert found.top(1) == ["a{}.h{}".format(*divmod(expected[0].argmax(), 4))]
    for target, message in (("last", "whom"), "who"), (lambda ids: ids > 0, "Return booleans"), ("who", "Give the"):
        with pytest.raises((TypeError, ValueError), match=message):
            circuits.attention_targets(model, task, targets={"mine": target})


def test_a_target_that_cannot_follow_its_prompts_is_refused(model, task):
    mask = circuits.tokenize(model, task).clean.slots["who"].clone()
    with pytest.raises(ValueError, match="a row for each prompt"):
        circuits.attention_targets(model, task, targets={"x": ("last", mask)})


def test_a_checkpoint_knows_its_targets(model, task, tmp_path):
    run = partial(circuits.attention_targets, model, checkpoint=tmp_path / "targets.json")
    with pytest.raises(ValueError, match="cannot tell functions apart"):
        run(task, targets={"x": lambda ids: ids[:, None] == ids[..., None]})
    run(task, targets={"x": ("last", "who")})
    moved = circuits.Task(task.clean, slots=[{"who": ((0, 3), (0, 3))}] * len(task))
    with pytest.raises(ValueError, match="another run"):
        run(moved, targets={"x": ("last", "who")})


def test_a_tasks_bos_is_not_overruled_in_silence(model, task):
    for method in circuits.sinks, circuits.generate:
        with pytest.raises(ValueError, match="Make it with bos=False"):
            method(model, task, bos=False)
