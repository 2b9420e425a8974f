"""Families beyond the three toys, with sliding windows shorter than the prompts, and caps low enough to matter."""

import json
import sys

import pytest
import torch

import circuits
from circuits.studies import reserve
from interventions import hooks
from interventions.core.errors import UnsupportedModel
from tests.support import families, toys
from tests.support.calls import CALLS, same
from tests.support.families import TASK, FamilyOracle, error
from tests.support.oracle import close
from tests.support.tiers import slow

# Between them: norms of q and k, norms after a branch, scaled and parallel blocks, experts, and learned sinks.
WITH_EDGES = "qwen3", "mistral", "gemma2", "gemma3_text", "olmo2", "granite", "cohere", "opt", "qwen3_moe", "gpt_oss"
# Mixers, gated heads, shared keys and latent attention. Their edges have tests of their own.
HYBRIDS = "qwen3_5_text", "lfm2_moe", "gemma4_text", "deepseek_v3"
USUAL = "gemma2", "olmo2", "granite", "qwen3_moe", "qwen3_5_text", "deepseek_v3"


def usual(*kinds):
    return [kind for kind in kinds if kind in USUAL] + slow(*(kind for kind in kinds if kind not in USUAL))


@pytest.mark.parametrize("kind", usual(*WITH_EDGES, *HYBRIDS))
def test_patching_is_brute_force(tiny, kind):
    model, oracle = tiny(kind)
    sites = [site for found in families.sites_of(model).values() for site in found]
    for positions in "all", "last":
        expected = oracle.effects(TASK, sites, last=positions == "last")
        for engine in "fused", "hooks":
            scores = circuits.patch(model, TASK, sites, positions=positions, engine=engine)
            assert error(scores.per_pair, expected) < 1e-4


@pytest.mark.parametrize("kind", usual(*WITH_EDGES))
def test_edges_meet_the_four_identities(tiny, engine, kind):
    assert max(families.identities(*tiny(kind), engine).values()) < 1e-4


@pytest.mark.parametrize("kind", ["gemma2", "olmo2", "granite", "qwen3_moe"])
def test_edge_hook_functions_do_what_their_nodes_do(tiny, kind):
    model = tiny(kind)[0]
    clean, corrupt = (torch.tensor(prompts[:1]) for prompts in (TASK.clean, TASK.corrupt))
    recorder = hooks.record(model, ["nodes", "input"])
    model.run_with_hooks(corrupt, fwd_hooks=recorder)
    for nodes in ["m0"], [f"a0.h{head}" for head in range(4)]:
        edges = [edge for node in nodes for edge in families.edges_from(model, node)]
        ours, theirs = (
            model.run_with_hooks(clean, fwd_hooks=hooks.patch(model, sites, recorder.result))
            for sites in (edges, nodes)
        )
        assert error(ours - model(clean), theirs - model(clean)) < 1e-4


@pytest.mark.parametrize("kind", ["olmo2", "qwen3_moe"])
def test_the_scores_of_an_mlps_edges_add_up_to_its_own(tiny, kind):
    model = tiny(kind)[0]
    edges, nodes = (circuits.attribute(model, TASK, over) for over in ("edges", "mlps"))
    for node in nodes.names:
        close(sum(edges[edge] for edge in families.edges_from(model, node)), nodes[node], 1e-4)


@pytest.mark.parametrize("kind", ["qwen3", "gemma2", "olmo2", "qwen3_moe", "gpt_oss", *HYBRIDS])
@pytest.mark.slow
def test_the_engines_agree(tiny, kind):
    model, names = tiny(kind)[0], ["diffmask", "perplexities", "screening"]
    for name in names + ["atp*", "attribute", "acdc", "evaluate"] * (kind in WITH_EDGES):
        same(CALLS[name](model, engine="fused"), CALLS[name](model, engine="hooks"), 1e-3)
    receiver = "a1.h1" if kind != "deepseek_v3" else "m1"
    same(*(circuits.path_patch(model, TASK, "nodes", receiver, engine=e) for e in ("fused", "hooks")), 1e-3)
    masks = [reserve.mask(model, None, 0.3, "embedding")]
    same(
        *(reserve.perplexities(model, ["The nurse said that he ran"], masks, engine=e) for e in ("fused", "hooks")),
        1e-3,
    )


def test_a_direct_path_into_experts_is_an_edge(tiny, engine):
    model = tiny("qwen3_moe")[0]
    paths = circuits.path_patch(model, TASK, ["a0.h1"], ["m1"], through_mlps=False, engine=engine)
    assert error(paths.per_pair, circuits.patch(model, TASK, "a0.h1->m1").per_pair) < 1e-4


def test_attention_is_measured_in_the_layers_that_have_it(tiny):
    model, oracle = tiny("qwen3_5_text")
    (pattern,) = oracle.model(torch.tensor(TASK.clean[:1]), output_attentions=True, use_cache=False).attentions
    heads = [f"a1.h{head}" for head in range(4)]
    targets = circuits.attention_targets(model, TASK[0]).to_frame()
    assert list(targets.name) == [*heads, "uniform"] and targets["self"].notna().all()
    close(targets["self"][:4].to_numpy(), pattern[0].diagonal(0, 1, 2)[:, 1:].mean(1))
    sinks = circuits.sinks(model, TASK)
    assert list(sinks.to_frame().name) == heads and list(sinks.summary().layer) == [1]
    assert len(sinks.figures()) == 2


@pytest.mark.parametrize("kind", ["gpt_neo", "bloom"])
def test_others_run_on_hooks_and_say_why(tmp_path, kind):
    model, oracle = circuits.load(families.save(kind, tmp_path), device="cpu"), FamilyOracle(tmp_path)  # it warns once
    with pytest.warns(UserWarning, match=r"The fused engine cannot run.*attention interface"):
        scores = circuits.patch(model, TASK, ["a1.h2", "m0", "r1"])
    assert scores.engine == "hooks"
    close(scores.per_pair, oracle.effects(TASK, scores.names), 1e-4)
    assert max(families.identities(model, oracle, "hooks").values()) < 1e-4


@pytest.mark.parametrize(
    ("kind", "over", "reason"),
    [
        ("qwen3_moe", "m0.n3", "has experts"),
        ("minimax", "edges", "Edges are not defined.*not the sum of what has been written"),
        ("qwen3_5_text", "s1", "Layer 1 has no mixer.*that have one are 0"),
        ("qwen3_5_text", "a0.h1", "The layers that have heads are 1"),
        ("deepseek_v3", "qkv", "latent attention"),
        ("mamba", "heads", "It has no attention"),
    ],
)
def test_what_a_family_lacks_is_refused_with_the_reason(tiny, kind, over, reason):
    with pytest.raises(UnsupportedModel, match=reason):
        circuits.patch(tiny(kind)[0], TASK, over, engine="hooks")


@pytest.mark.hooked
def test_a_hooked_transformer_built_like_gemma_2_or_qwen_3():
    import transformer_lens

    sizes = {"n_layers": 2, "d_model": 32, "n_ctx": 32, "d_head": 8, "d_mlp": 12, "d_vocab": 40, "n_key_value_heads": 2}
    local = {"use_local_attn": True, "window_size": 3, "attn_types": ["local", "global"], "use_qk_norm": True}
    caps = {"attn_scores_soft_cap": 1.5, "output_logits_soft_cap": 4.0, "use_normalization_before_and_after": True}
    llama = {"normalization_type": "RMS", "gated_mlp": True, "positional_embedding_type": "rotary", "act_fn": "silu"}
    cfg = transformer_lens.HookedTransformerConfig(**sizes, **local, **caps, **llama, device="cpu")
    model = toys.randomised(transformer_lens.HookedTransformer(cfg))
    with pytest.raises(UnsupportedModel, match="on a probe"):  # it adds this bias after the gate, as no real model does
        circuits.patch(model, TASK, "m0", engine="fused")
    for block in model.blocks:
        block.mlp.b_in.detach().zero_()
    same(*(circuits.patch(model, TASK, ["nodes", "qkv"], engine=engine) for engine in ("fused", "hooks")), 1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.slow
def test_searches_find_the_known_circuit_in_half_precision(toy, engine, dtype):
    model, task = toy("known", dtype), toys.known_task()[::3]
    assert set(circuits.patch(model, task, "nodes", top=3, engine=engine).top(3)) == toys.KNOWN_NODES
    assert set(circuits.acdc(model, task, 0.05, prefilter=20, engine=engine)) == toys.KNOWN_EDGES
    assert set(circuits.discover(model, task, size=4, steps=10, swaps=1, engine=engine)) == toys.KNOWN_EDGES


def test_a_models_own_code_runs_only_when_asked_for(tmp_path, monkeypatch):
    folder, mark = toys.save(toys.random_model("llama"), tmp_path / "model"), tmp_path / "ran"
    config = json.loads((folder / "config.json").read_text())
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps({**config, "model_type": "own", "auto_map": classes}))
    (folder / "own.py").write_text(
        f"import pathlib, transformers\npathlib.Path({str(mark)!r}).touch()\n"
        "class Config(transformers.LlamaConfig): model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM): config_class = Config\n"
    )
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    texts = circuits.Labelled(["he", "she"], "ab")
    for call in circuits.load, lambda name: circuits.finetune_classifier(name, texts, tmp_path / "out"):
        with pytest.raises(ValueError, match="trust_remote_code"):
            call(folder)
    assert not mark.exists()
    assert circuits.load(folder, trust_remote_code=True).cfg.n_layers == 3 and mark.exists()


@pytest.mark.hooked
def test_names_for_which_transformer_lens_3_turns_remote_code_on_go_to_the_bridge():
    from interventions.model.loading.opening import known_to_hooked_transformer

    for name in "phi-2", "microsoft/phi-1", "Qwen/Qwen3-0.6B", "santacoder", "qwen-7b":
        assert known_to_hooked_transformer(name, True) and not known_to_hooked_transformer(name)
