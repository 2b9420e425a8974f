"""What results record of the hooks that they were made under."""

import re
from functools import partial

import torch

import circuits
from interventions import hooks

TEXTS = ["The king ran", "The old registered nurse said that"]


def halved(x, hook, factor=0.5):
    return x * factor


def test_each_call_of_a_hook_function_is_one_line(model):
    vector, recorder = torch.arange(float(model.cfg.d_model)), hooks.record(model, "m0")
    model.run_with_hooks(TEXTS, fwd_hooks=recorder)
    carried = hooks.ablate(model, [(1, 1), "m1", "m0->logits"], positions="last") + hooks.steer(model, "r1", vector, 4)
    passed = hooks.gate(model, {"m0": 0.5}, recorder.result, positions=[0, -1]) + hooks.silence(
        model, "a0.h1", columns=2
    )
    passed += hooks.drain(model, "a1.h0", positions=0) * 2 + [("blocks.1.hook_mlp_out", partial(halved, factor=2))]
    with model.hooks(fwd_hooks=carried):
        lines = hooks.described(model, passed)
    assert sorted(re.sub("#[0-9a-f]{6}", "#", line) for line in lines) == [
        "ablate(a1.h1, m1, m0->logits; source=zero; positions=last)",
        "drain(a1.h0; count=1; positions=0; strength=1), 2 times",
        "gate(m0: 0.5; source=recorded #; positions=[0, -1])",
        "halved at blocks.1.hook_mlp_out",
        "silence(a0.h1; columns=2)",
        "steer(r1; vector=#; scale=4; positions=all)",
    ]
    assert hooks.described(model) == []


def test_a_vector_is_known_by_the_values_that_it_has_when_it_is_used(model):
    vector = torch.ones(model.cfg.d_model)
    steering = hooks.steer(model, "r1", vector)
    first = hooks.described(model, steering)
    assert hooks.described(model, hooks.steer(model, "r1", vector.clone())) == first
    vector[3] = 2
    assert hooks.described(model, steering) != first


def test_a_generation_records_hooks_of_every_kind(model):
    own = model.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", halved)], bwd_hooks=[("blocks.1.hook_mlp_out", halved)])
    with own, model.blocks[1].register_forward_hook(lambda *_: None):
        texts = circuits.generate(model, TEXTS, hooks.ablate(model, "m1"), 1, on="prompt", progress=False)
    expected = r"<lambda> at \S+\.1$", r"ablate\(m1; source=zero", "halved at blocks.0", "halved at the gradient of"
    assert all(map(re.match, expected, sorted(texts.settings["hooks"]))) and len(texts.settings["hooks"]) == 4
