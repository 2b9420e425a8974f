"""Hook functions on padded batches and in generation, against each prompt alone on the Hugging Face model."""

import warnings

import pytest
import torch

import circuits
from interventions import hooks
from tests.support import toys
from tests.support.oracle import close
from tests.support.tiers import hooked

TEXTS = ["The king ran", "The old registered nurse said that", "The young man went home"]
STEPS = 4


@pytest.fixture(scope="module", params=["bridge", *hooked("hooked")])
def model(request, folder, toy):
    return toy() if request.param == "bridge" else toys.hooked(folder("gpt2"), "gpt2", processed=False)


@pytest.fixture
def hf(oracle):
    return oracle()


def padded(hf, texts, side):
    rows = [torch.tensor(hf.tokens(text)) for text in texts]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    mask = torch.nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side=side)
    return tokens, mask


def generate(model, prompts, fwd_hooks, cached=True):
    """The logits of each step, `[batch, step, vocab]`."""
    options = {"do_sample": False, "stop_at_eos": False, "verbose": False, "use_past_kv_cache": cached}
    with model.hooks(fwd_hooks=fwd_hooks):
        output = model.generate(prompts, max_new_tokens=STEPS, output_logits=True, return_type="tokens", **options)
    return torch.stack(output.logits, 1)


def generate_alone(hf, tokens, edits):
    steps = []
    for _ in range(STEPS):
        steps.append(hf.logits(tokens, edits)[-1])
        tokens = [*tokens, int(steps[-1].argmax())]
    return torch.stack(steps), tokens


def zeroed_at(position):
    return lambda x: x * (torch.arange(len(x)) != position)[:, None]


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("described", ["not", "tokens-right", "tokens-left", "mask-right"])
def test_positions_mean_the_same_in_a_list_as_alone(model, hf, described, cached):
    tokens, mask = padded(hf, TEXTS, "left" if "left" in described else "right")
    given = {"not": {}, "tokens": {"tokens": tokens}, "mask": {"attention_mask": mask}}[described.split("-")[0]]
    fwd = hooks.ablate(model, "m0", positions="last", **given) + hooks.ablate(model, "r0", positions=1, **given)
    for text, ours in zip(TEXTS, generate(model, TEXTS, fwd, cached), strict=True):
        prompt = hf.tokens(text)
        close(ours, generate_alone(hf, prompt, {"m0": zeroed_at(len(prompt) - 1), "r0": zeroed_at(1)})[0])


def test_masks_gates_and_caches_follow_their_tokens_to_the_other_side(model, hf):
    tokens, _ = padded(hf, TEXTS, "right")
    second = (torch.arange(tokens.shape[1]) == 2).expand_as(tokens)
    others = [text.replace("The", "she") for text in TEXTS]
    recorder = hooks.record(model, "r1")
    model.run_with_hooks(others, fwd_hooks=recorder)
    fwd = hooks.ablate(model, "m0", positions=second, tokens=tokens)
    fwd += hooks.gate(model, {"m1": second.float()}, tokens=tokens)
    fwd += hooks.patch(model, "r1", recorder.result, positions="last")
    for text, other, ours in zip(TEXTS, others, generate(model, TEXTS, fwd), strict=True):
        prompt, source = hf.tokens(text), hf.activations(hf.tokens(other), ["r1"])["r1"][-1]
        last = torch.tensor(len(prompt) - 1)
        edits = {"m0": zeroed_at(2), "m1": zeroed_at(2), "r1": lambda x, i=last, s=source: x.index_put((i,), s)}
        close(ours, generate_alone(hf, prompt, edits)[0])


@pytest.mark.parametrize("cached", [True, False])
def test_one_list_of_hooks_serves_prompts_of_any_length_in_turn(model, hf, cached):
    fwd = hooks.ablate(model, "r0", positions="last")
    for prompt in hf.tokens(TEXTS[0]), [9], hf.tokens(TEXTS[1]):
        ours = generate(model, torch.tensor([prompt]), fwd, cached)[0]
        close(ours, generate_alone(hf, prompt, {"r0": zeroed_at(len(prompt) - 1)})[0])


@pytest.mark.parametrize("cached", [True, False])
def test_position_mean_ablates_generated_tokens_too(model, hf, cached):
    texts = ["The king ran", "The nurse said"]
    recorder = hooks.record(model, "m0")
    model.run_with_hooks(texts, fwd_hooks=recorder)
    means = torch.stack([hf.activations(hf.tokens(text), ["m0"])["m0"] for text in texts]).mean(0)
    edits = {"m0": lambda x: torch.cat([means, means.mean(0).expand(len(x) - len(means), -1)])}
    ours = generate(model, "The man went", hooks.ablate(model, "m0", "position_mean", cache=recorder.result), cached)
    close(ours[0], generate_alone(hf, hf.tokens("The man went"), edits)[0])


@pytest.mark.parametrize("cached", [True, False])
def test_recording_over_all_generated_steps(model, hf, cached):
    whole = hooks.record(model, "a1.h2")
    steps = hooks.record(model, "a1.h2", positions="last", generated=True)
    prompt_only = hooks.record(model, "a1.h2", generated=False)
    for _ in range(2):  # a second generation starts afresh
        generate(model, TEXTS, whole + steps + prompt_only, cached)
    for row, text in enumerate(TEXTS):
        prompt = hf.tokens(text)
        expected = hf.activations(generate_alone(hf, prompt, {})[1][:-1], ["a1.h2"])["a1.h2"]
        close(whole.result["a1.h2"][row, -len(expected) :], expected)
        close(steps.result["a1.h2"][row], expected[-STEPS:])
        close(prompt_only.result["a1.h2"][row, -len(prompt) :], expected[: len(prompt)])


@pytest.mark.parametrize("cached", [True, False])
def test_attention_hooks_in_a_list_match_each_prompt_alone(model, hf, cached):
    def run(texts):
        tokens, _ = padded(hf, texts, "right")
        meters = hooks.sinks(model, tokens=tokens), hooks.attention_targets(model, tokens=tokens)
        fwd = hooks.drain(model, ["a1.h2"], positions=1, tokens=tokens) + meters[0] + meters[1]
        logits = generate(model, texts, fwd, cached or len(texts) == 1)
        return logits, meters[0].result.sums, meters[1].result.sums

    logits, sinks, targets = zip(*(run([text]) for text in TEXTS), strict=True)
    for ours, alone in zip(run(TEXTS), (torch.cat(logits), sum(sinks), sum(targets)), strict=True):
        close(ours, alone, 1e-4)


@pytest.mark.parametrize("form", ["ids", "ids and tokens=", "texts", "mask"])
def test_last_is_a_real_final_eos(model, hf, form):
    """The toys' EOS is their padding token. Only texts or a mask can show that the shorter row ends in one."""
    texts = ["The old king ran<s>", "The man<s>" if form in ("texts", "mask") else "The young man said<s>"]
    tokens, mask = padded(hf, texts, "right")
    fwd = hooks.ablate(model, "m0", positions="last", tokens=None if form == "ids" else tokens)
    options = {"attention_mask": mask} if form == "mask" else {}
    with warnings.catch_warnings(action="error", category=UserWarning):
        logits = model.run_with_hooks(texts if form == "texts" else tokens, fwd_hooks=fwd, **options).detach()
    for row, prompt in zip(logits, map(hf.tokens, texts), strict=True):
        close(row[: len(prompt)], hf.logits(prompt, {"m0": zeroed_at(len(prompt) - 1)}))


def test_generation_after_a_final_eos(model, hf):
    prompt = hf.tokens("The king ran<s>")
    recorder = hooks.record(model, "r0", positions="last", tokens=torch.tensor([prompt]))
    generate(model, "The king ran<s>", recorder)
    embedding = hf.model.transformer.wte.weight
    assert ((embedding @ recorder.result["r0"][0, 0].double()) / embedding.norm(dim=1)).argmax() == 0


def test_padding_that_is_a_guess_is_refused_where_it_matters(model, hf):
    tokens, _ = padded(hf, TEXTS, "right")
    with pytest.raises(ValueError, match=r"do not show where those prompts end\. Pass attention_mask="):
        model.run_with_hooks(tokens, fwd_hooks=hooks.ablate(model, "m0", positions="last"))
    for options in {"positions": 3}, {"positions": "last", "tokens": tokens}:
        logits = model.run_with_hooks(tokens, fwd_hooks=hooks.ablate(model, "m0", **options)).detach()
        close(logits[0, :4], hf.logits(hf.tokens(TEXTS[0]), {"m0": zeroed_at(3)}))
    whole, few = (model.run_with_cache(TEXTS, names_filter=name)[1] for name in (None, "blocks.0.hook_mlp_out"))
    for texts, cache in (TEXTS[1:2] * 3, whole), (TEXTS, few), (TEXTS[:1] * 3, few):
        with pytest.raises(ValueError, match="cache_tokens="):
            model.run_with_hooks(texts, fwd_hooks=hooks.patch(model, "m0", cache, positions="last"))
    unpadded = model.run_with_cache(TEXTS[1:2] * 3)[1]
    logits = model.run_with_hooks(TEXTS, fwd_hooks=hooks.patch(model, "r3", unpadded, positions="last")).detach()
    close(logits[0, 3], hf.logits(hf.tokens(TEXTS[1]))[-1])
    with pytest.raises(ValueError, match=r"made for prompts of \[7, 7, 7\] tokens"):
        generate(model, TEXTS, hooks.ablate(model, "m0", positions=0, attention_mask=torch.ones_like(tokens)))


def test_a_hook_that_the_model_carries_finds_each_pairs_last_token(model, hf, task):
    with model.hooks(fwd_hooks=hooks.ablate(model, "m0", positions="last")), warnings.catch_warnings(action="ignore"):
        effect = circuits.total_effect(model, task, progress=False)

    def difference(text, index):
        prompt = hf.tokens(text)
        return hf.logit_diff(hf.logits(prompt, {"m0": zeroed_at(len(prompt) - 1)}), task, index)

    changes = [difference(task.corrupt[i], i) - difference(task.clean[i], i) for i in range(len(task))]
    close(effect.mean, sum(changes) / len(task))
