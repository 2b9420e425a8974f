from functools import partial

import pytest
import torch

from interventions import hooks
from tests.support.oracle import close

SITES = ["a0.h1", "m1.n2", "m1", "r1"]
CLEAN, CORRUPT = (["The registered nurse said that", "The king ran"], ["The man said that", "The old young queen ran"])


def batch(hf, texts, side="right"):
    """Padded tokens, and their mask. The toys' padding token is also their BOS, as GPT-2's is."""
    rows = [torch.tensor(hf.tokens(text)) for text in texts]
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side=side)
    return pad(rows), pad([torch.ones_like(row) for row in rows])


def run(model, tokens, mask, fwd_hooks):
    """Each row's log-probabilities at its real tokens."""
    logits = model.run_with_hooks(tokens, attention_mask=mask, fwd_hooks=fwd_hooks).detach()
    return [row[real.bool()].log_softmax(-1) for row, real in zip(logits, mask, strict=True)]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("positions", ["all", "last", [1, -2]])
def test_record_then_patch_with_padding_and_unequal_lengths(any_model, oracle, family, side, positions):
    hf = oracle(family)
    (clean, mask), (corrupt, corrupt_mask) = batch(hf, CLEAN, side), batch(hf, CORRUPT, side)
    recorder = hooks.record(any_model, SITES, positions=positions, tokens=corrupt if side == "left" else None)
    run(any_model, corrupt, corrupt_mask, recorder)
    for site in SITES:
        given = {"tokens": clean} if side == "left" else {}  # without them, the run shows its tokens
        rows = run(any_model, clean, mask, hooks.patch(any_model, site, recorder.result, **given))
        for row, ours, theirs in zip(rows, map(hf.tokens, CLEAN), map(hf.tokens, CORRUPT), strict=True):
            if positions == "all":
                expected = hf.interchanged(ours, theirs, [site])
            else:
                indices, source = ([-1] if positions == "last" else positions, hf.activations(theirs, [site])[site])
                expected = hf.logits(ours, {site: lambda x, i=indices, s=source: x.index_put((torch.tensor(i),), s[i])})
            close(row, expected.log_softmax(-1))


def test_a_fractional_gate_is_applied_once(any_model, oracle, family):
    hf = oracle(family)
    clean, corrupt = hf.tokens("The nurse said that"), hf.tokens("The man said that")
    _, cache = any_model.run_with_cache(torch.tensor([corrupt]))
    logits = any_model.run_with_hooks(
        torch.tensor([clean]), fwd_hooks=hooks.gate(any_model, dict.fromkeys(SITES, 0.3), cache)
    )
    close(logits[0].detach().log_softmax(-1), hf.interchanged(clean, corrupt, SITES, gate=0.3).log_softmax(-1))


def test_a_cache_gives_single_sites(model, oracle):
    tokens = oracle().tokens(CLEAN[0])
    recorder = hooks.record(model, SITES)
    model.run_with_hooks(torch.tensor([tokens]), fwd_hooks=recorder)
    for site, expected in oracle().activations(tokens, SITES).items():
        close(recorder.result[site][0].reshape(expected.shape), expected)


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("source", ["zero", "mean", "position_mean"])
def test_ablations_leave_padding_out(model, oracle, source, cached):
    hf = oracle()
    tokens, mask = batch(hf, CLEAN, "left")
    recorder = hooks.record(model, "m0", attention_mask=mask)
    run(model, tokens, mask, recorder)
    ablation = hooks.ablate(model, "m0", source, cache=recorder.result if cached else None, attention_mask=mask)
    long, short = (hf.activations(hf.tokens(text), ["m0"])["m0"] for text in CLEAN)
    values = {"zero": 0, "mean": torch.cat([long, short]).mean(0), "position_mean": (short + long[[0, 1, 2, -1]]) / 2}
    expected = hf.patched(hf.tokens(CLEAN[1]), {"m0": values[source]})
    close(run(model, tokens, mask, ablation)[1], expected.log_softmax(-1))


def test_hooks_add_up_with_the_users_own(model, oracle):
    hf, tokens = oracle(), oracle().tokens(CLEAN[0])
    mine = [("blocks.2.hook_mlp_out", lambda activation, hook: activation * 2)]
    recorder = hooks.record(model, "a0.h1")
    with model.hooks(fwd_hooks=hooks.ablate(model, ["0.1", "m1"]) + recorder + mine):
        logits = model(torch.tensor([tokens]))[0].detach()
    close(logits, hf.logits(tokens, {"a0.h1": torch.zeros_like, "m1": torch.zeros_like, "m2": lambda x: 2 * x}))
    assert not recorder.result["a0.h1"].any() and recorder.result["a0.h0"].all()


def test_gradients_of_gates_equal_finite_differences(toy, oracle, family):
    model, hf = toy(family, torch.float64), oracle(family)
    tokens = hf.tokens(CLEAN[0])
    gates = torch.zeros(3, 4, dtype=torch.float64, requires_grad=True)
    logit = model.run_with_hooks(torch.tensor([tokens]), fwd_hooks=hooks.gate(model, {"heads": gates}))[0, -1, 3]
    (gradient,) = torch.autograd.grad(logit, gates)
    up, down = (hf.patched(tokens, {"a1.h2": 0}, gate=step)[-1, 3] for step in (5e-3, -5e-3))
    close(gradient[1, 2], (up - down) / 1e-2, 1e-4)


def test_a_gate_for_each_row_and_a_mask_of_positions(model, oracle):
    hf = oracle()
    tokens, mask = batch(hf, CLEAN)
    where = torch.arange(6).expand(2, 6) == 2
    rows = run(model, tokens, mask, hooks.gate(model, {"m0": torch.tensor([0.0, 0.5])}, positions=where))
    close(rows[0], hf.logits(hf.tokens(CLEAN[0])).log_softmax(-1))
    close(rows[1], hf.patched(hf.tokens(CLEAN[1]), {"m0": 0}, [2], 0.5).log_softmax(-1))


@pytest.mark.parametrize("cached", [True, False])
def test_generation(any_model, oracle, family, cached):
    hf = oracle(family)
    clean, corrupt = (torch.tensor([hf.tokens(text)]) for text in ("The nurse said that", "The king said that"))
    recorder = hooks.record(any_model, "r1")
    any_model.run_with_hooks(corrupt, fwd_hooks=recorder)
    fwd = hooks.ablate(any_model, "m1.n2") + hooks.ablate(any_model, "m2.n3", positions="last", tokens=clean)
    with any_model.hooks(fwd_hooks=fwd + hooks.patch(any_model, "r1", recorder.result, tokens=clean)):
        options = {"do_sample": False, "stop_at_eos": False, "verbose": False, "use_past_kv_cache": cached}
        ours = any_model.generate(clean, max_new_tokens=6, **options)[0].tolist()
    tokens, source = clean[0].tolist(), hf.activations(corrupt[0].tolist(), ["r1"])["r1"]
    edits = {
        "m1.n2": torch.zeros_like,
        "m2.n3": lambda x: x * (torch.arange(len(x)) != 4)[:, None],
        "r1": lambda x: torch.cat([source, x[5:]]),
    }
    for _ in range(6):
        tokens.append(int(hf.logits(tokens, edits)[-1].argmax()))
    assert ours == tokens


def test_what_cannot_be_patched_is_refused(model, oracle):
    short, long = (torch.tensor([oracle().tokens(text)]) for text in CLEAN[::-1])
    everywhere, last = hooks.record(model, "m0"), hooks.record(model, "m0", positions="last")
    model.run_with_hooks(short, fwd_hooks=everywhere + last)
    for fwd, message in [
        (hooks.patch(model, "m0", model.run_with_cache(short)[1]), "Row 0 has 6 tokens against 4.*positions='last'"),
        (hooks.patch(model, "m1", everywhere.result), "cache has no blocks.1.hook_mlp_out"),
        (hooks.patch(model, "m0", last.result, positions="all"), r"only positions \[-1\]"),
        (hooks.ablate(model, "m0", positions=9), "no position 9"),
        (hooks.ablate(model, "m0", tokens=long.repeat(2, 1)), "made for tokens of shape"),
        (hooks.gate(model, {"m0": torch.ones(3)}), r"shape \(3,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.run_with_hooks(long, fwd_hooks=fwd)
    with pytest.raises(ValueError, match="zero, mean, position_mean"):
        hooks.ablate(model, "m0", "corrupt")
    with pytest.raises(ValueError, match="Valid: all, last"):
        hooks.ablate(model, "m0", positions="each")
