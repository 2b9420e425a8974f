"""RelP, GIM and expected gradients."""

from dataclasses import replace

import pytest
import torch
import transformers

import circuits
from interventions import hooks
from interventions.engines.fused import rules
from tests.support import families, toys
from tests.support.by_hand import ByHand
from tests.support.oracle import close
from tests.support.tiers import slow

SITES = ["r0", "r1", "r2", "m0", "m1", "m2", "a0.h1", "a1.h3", "a2.h0"]
RULES = ["relp", "gim"]


@pytest.mark.parametrize("method", RULES)
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_scores_are_those_of_a_model_written_by_hand(toy, oracle, family, task, method):
    model, expected = toy(family, torch.float64), ByHand(oracle(family), method).scores(task, SITES)
    plain = circuits.attribute(model, task, SITES)
    close(circuits.attribute(model, task, SITES, method=method).per_pair, expected, 1e-4)
    each = circuits.attribute(model, task, "m1", method=method, positions="each", batch_size=2)
    close(each.per_pair.nansum(1), torch.tensor(expected)[:, SITES.index("m1")], 1e-4)
    assert (plain.per_pair - torch.tensor(expected)).abs().max() > 0.1
    close(circuits.attribute(model, task, SITES).per_pair, plain.per_pair, 1e-9)  # the rules leave nothing behind


def unbiased(kind, folder):
    module = transformers.AutoModelForCausalLM.from_pretrained(families.save(kind, folder))
    for name, parameter in module.named_parameters():
        if name.endswith("bias"):
            parameter.data.zero_()
    return circuits.load(module)


@pytest.mark.parametrize(
    "kind",
    ["gpt2", "gemma2", "qwen3_moe", *slow("qwen3", "gemma3_text", "olmo2", "granite", "cohere", "opt", "deepseek_v3")],
)
def test_without_biases_relp_gives_the_whole_effect_to_the_stream_at_every_layer(kind, tmp_path, monkeypatch):
    """With the patterns held too, such a model is linear. So this fails if a norm, activation or product was missed."""
    monkeypatch.setitem(rules.RULES, "relp", replace(rules.RULES["relp"], to_scores=0))
    model = unbiased(kind, tmp_path)
    scores = circuits.attribute(model, families.TASK, "residual", source="zero", method="relp").per_pair
    assert scores.abs().min() > 1e-3
    close(scores, scores[:, -1:].expand_as(scores), 2e-3)


@pytest.mark.parametrize("method", [*RULES, "expected"])
@pytest.mark.parametrize("kind", ["gemma2", "olmo2", "qwen3_moe", *slow("gpt2", "gpt_neox", "qwen3", "gpt_oss")])
def test_a_nodes_score_is_the_sum_of_its_edges(tiny, kind, method):
    model = tiny(kind)[0]
    edges = circuits.attribute(model, families.TASK, "edges", method=method)
    nodes = circuits.attribute(model, families.TASK, ["r0", "m0"], method=method)
    for site, writer in ("r0", "input"), ("m0", "m0"):
        total = sum(edges[name] for name in edges.names if name.startswith(f"{writer}->"))
        assert total == pytest.approx(nodes[site], rel=2e-3, abs=2e-4)


def test_the_users_hooks_keep_their_own_derivatives(toy, task):
    """The first hook doubles a stream through a product of two activations, to which the half rule must not apply."""
    model, found = toy("llama"), []
    for hook in lambda x, hook: x * (0 * x + 2), lambda x, hook: 2 * x:
        with model.hooks([("blocks.1.hook_resid_pre", hook)]):
            found.append(circuits.attribute(model, task, "m0", method="relp").per_pair)
    close(*found, 1e-4)


def test_relp_under_ablated_heads_gives_them_no_share(model, task):
    with model.hooks(hooks.ablate(model, ["a2.h0", "a2.h1", "a2.h2", "a2.h3"])):
        assert circuits.attribute(model, task, "a2.h1<v>", method="relp").values.eq(0).all()


@pytest.mark.parametrize("path", ["inputs", "activations"])
@pytest.mark.slow
def test_expected_gradients_are_unbiased(toy, engine, path):
    model, task = toy("gpt2", torch.float64), toys.known_task()[:2]
    options = {"method": "expected", "path": path, "engine": engine, "steps": 8}
    draws = torch.stack([circuits.attribute(model, task, "r0", seed=seed, **options).per_pair for seed in range(12)])
    total, error = circuits.total_effect(model, task).per_pair, draws.std(0) / len(draws) ** 0.5
    assert (error > 0).all() and ((draws.mean(0) - total).abs() < 4 * error).all()
    assert (error < 0.1 * total.abs()).all()


def test_a_pairs_draw_depends_on_the_seed_alone(model, task, engine):
    options = {"method": "expected", "metric": "kl", "path": "activations"}
    whole = circuits.attribute(model, task, "mlps", **options)
    close(
        circuits.attribute(model, task[2:], "mlps", batch_size=1, engine=engine, **options).per_pair, whole.per_pair[2:]
    )
    assert not torch.allclose(circuits.attribute(model, task, "mlps", seed=1, **options).values, whole.values)


@pytest.mark.parametrize("method", RULES)
def test_refusals(model, task, method):
    with pytest.raises(ValueError, match="this run is on hooks"):
        circuits.attribute(model, task, method=method, engine="hooks")
    with pytest.raises(ValueError, match="rounding noise"):
        circuits.attribute(model, task, method=method, metric="kl", steps=1)
