"""Attention patterns as sites, in the hook functions."""

from functools import cache

import pytest
import torch

import circuits
from interventions import hooks
from tests.support import families, toys
from tests.support.oracle import close
from tests.support.pattern_oracle import EncoderPatternOracle, FamilyPatternOracle

SITE, SITES = "a0.h1<pattern>", ["a0.h1<pattern>", "a1.h2<pattern>"]
CLEAN = [[0, 9, 31, 32, 33, 17, 18], [0, 9, 14, 17, 19]]
CORRUPT = [[0, 9, 37, 17, 18], [0, 9, 15, 33, 17, 19]]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @cache
    def both(kind):
        folder = families.save(kind, tmp_path_factory.mktemp(kind))
        toys.tokenizer().save_pretrained(folder)
        return circuits.load(folder, device="cpu"), FamilyPatternOracle(folder)

    return both


@pytest.fixture(params=["mistral", "opt"])  # a window, and a bridge that shows its pattern only after using it
def pair(request, made):
    return made(request.param)


def padded(prompts, left):
    width = max(map(len, prompts))

    def filled(row, value):
        return [value] * (width - len(row)) + row if left else row + [value] * (width - len(row))

    tokens, mask = [filled(row, 0) for row in prompts], [filled([1] * len(row), 0) for row in prompts]
    return {"tokens": torch.tensor(tokens), "attention_mask": torch.tensor(mask)}


def run(model, batch, fwd_hooks):
    """Each prompt's logits, without padding."""
    logits = model.run_with_hooks(batch["tokens"], attention_mask=batch["attention_mask"], fwd_hooks=fwd_hooks)
    return [row[real.bool()] for row, real in zip(logits, batch["attention_mask"], strict=True)]


def recorded(model, prompts, left=False, **options):
    batch = padded(prompts, left)
    recorder = hooks.record(model, "patterns", **batch, **options)
    run(model, batch, recorder)
    return recorder.result


@pytest.mark.parametrize("left", [False, True])
def test_record_patch_and_gate(pair, left):
    (model, oracle), batch = pair, padded(CLEAN, not left)
    whole, last = recorded(model, CORRUPT, left), recorded(model, CORRUPT, left, positions="last")
    assert whole["blocks.0.attn.hook_pattern"].shape == (2, 4, 6, 6) and last[SITE].shape == (2, 1, 6)
    patched = run(model, batch, hooks.patch(model, SITES, whole, **batch))
    at_last = run(model, batch, hooks.patch(model, SITES, last, **batch))
    partly = run(model, batch, hooks.gate(model, dict.fromkeys(SITES, 0.3), whole, positions=[1, -2], **batch))
    for row, (ours, theirs) in enumerate(zip(CLEAN, CORRUPT, strict=True)):
        pattern = oracle.activations(theirs, [SITE])[SITE]
        close(whole.per_prompt(SITE)[row], pattern)
        close(last.per_prompt(SITE)[row], pattern[-1:])
        close(patched[row], oracle.interchanged(ours, theirs, SITES), 1e-4)
        close(at_last[row], oracle.interchanged(ours, theirs, SITES, [len(ours) - 1]), 1e-4)
        close(partly[row], oracle.interchanged(ours, theirs, SITES, [1, len(ours) - 2], 0.3), 1e-4)


@pytest.mark.parametrize("left", [False, True])
def test_ablations(pair, left):
    (model, oracle), batch = pair, padded(CLEAN, left)
    for ours, theirs in zip(*(run(model, batch, hooks.ablate(model, site)) for site in (SITE, "a0.h1")), strict=True):
        close(ours, theirs)
    for prompts, known in (CLEAN, None), (CLEAN + CORRUPT, recorded(model, CLEAN + CORRUPT)):
        after = hooks.record(model, SITE, **batch)
        found = run(model, batch, hooks.ablate(model, SITE, "position_mean", cache=known, **batch) + after)
        for row, prompt in enumerate(CLEAN):
            mean = oracle.position_mean(prompt, prompts, SITE)
            close(after.result.per_prompt(SITE)[row], mean)
            close(found[row], oracle.patched(prompt, {SITE: mean}), 1e-4)


@pytest.mark.parametrize("source", [None, "zero", "position_mean"])
def test_generation_is_the_same_with_and_without_a_cache_and_in_any_batches(pair, source):
    model, oracle = pair
    known = recorded(model, CLEAN + CORRUPT) if source == "position_mean" else None
    edits, found = hooks.ablate(model, SITE, source, cache=known) if source else [], []
    for size in 1, 2:
        recorder = hooks.record(model, "patterns")
        circuits.generate(model, CLEAN, hooks=edits + recorder, max_new_tokens=4, batch_size=size)
        found.append(recorder.result.per_prompt(SITES[1]))
    for cached in True, False:
        recorder = hooks.record(model, "patterns")
        with model.hooks(fwd_hooks=edits + recorder):
            options = {"do_sample": False, "stop_at_eos": False, "verbose": False, "use_past_kv_cache": cached}
            tokens = model.generate(torch.tensor(CLEAN[1:]), max_new_tokens=4, **options)
        close(recorder.result[SITES[1]][0], found[0][1], 1e-4)
    assert found[0][1].shape == (8, 8)
    for alone, together in zip(*found, strict=True):
        close(alone, together, 1e-4)
    if source is None:
        close(found[0][1], oracle.activations(tokens[0, :-1].tolist(), SITES)[SITES[1]], 1e-4)


def test_gradients_of_gates_are_attribution_and_the_methods_carry_the_hooks(made):
    model, gates = made("mistral")[0], torch.zeros(2, 4, requires_grad=True)
    task, batch, known = (
        circuits.Task(CLEAN, CORRUPT, [22, 22], [23, 23]),
        padded(CLEAN, False),
        recorded(model, CORRUPT),
    )
    logits = run(model, batch, hooks.gate(model, {"patterns": gates}, known, **batch))
    (slopes,) = torch.autograd.grad(sum(row[-1, 22] - row[-1, 23] for row in logits) / 2, gates)
    close(slopes.flatten(), circuits.attribute(model, task, "patterns").values)
    with model.hooks(fwd_hooks=hooks.ablate(model, SITE)), pytest.warns(UserWarning, match="hook_pattern"):
        silenced, other = circuits.patch(model, task, SITES).values
    assert abs(silenced) < 1e-6 < abs(other)


def test_an_encoder_takes_several_hooks_on_one_pattern(toy, folder):
    model, oracle, other = toy("bert"), EncoderPatternOracle(folder("bert")), "a0.h2<pattern>"
    ours, theirs = (oracle.tokens(text) for text in ("The old nurse said [MASK]", "The man said [MASK]"))
    clean, corrupt = ([[token for token, _ in row]] for row in (ours, theirs))
    source = hooks.record(model, SITE, tokens=torch.tensor(corrupt))
    model.run_with_hooks(torch.tensor(corrupt), fwd_hooks=source)
    edits = hooks.patch(model, SITE, source.result, tokens=torch.tensor(clean)) + hooks.ablate(model, [other, "a0.h0"])
    values = oracle._replacements(ours, theirs, [SITE]) | {other: 0, "a0.h0": 0}
    close(model.run_with_hooks(torch.tensor(clean), fwd_hooks=edits)[0], oracle.patched(ours, values), 1e-4)


def test_drain_acts_on_a_bridge_that_shows_its_pattern_late(made):
    model, oracle = made("opt")

    def drained(pattern):
        pattern[1:, 0] = 0
        return pattern / pattern.sum(1, keepdim=True)

    logits = model.run_with_hooks(torch.tensor(CLEAN[:1]), fwd_hooks=hooks.drain(model, "a0.h1", positions=0))
    close(logits[0], oracle.logits(CLEAN[0], {SITE: drained}), 1e-4)


def test_refusals(made):
    model = made("mistral")[0]
    with pytest.raises(ValueError, match="not defined for attention patterns"):
        hooks.ablate(model, "patterns", "mean")
    with pytest.raises(ValueError, match=r"a0\.h1<pattern> holds no vector"):
        hooks.steer(model, SITE, torch.ones(8))
    _, cache = model.run_with_cache(torch.tensor([CORRUPT[0]])[:, :3])  # it does not know its tokens
    with pytest.raises(ValueError, match="keys must be aligned, even at the last token"):
        run(model, padded(CLEAN, False), hooks.patch(model, SITE, cache, positions="last"))
