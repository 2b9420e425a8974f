"""Exact work on edges: patching them, running circuits, and path patching."""

import pytest
import torch

import circuits
from circuits import Circuit
from circuits.runs.batch import SOURCES
from interventions import hooks
from interventions.core.errors import UnsupportedModel
from tests.support import families, toys
from tests.support.edge_oracle import logit_diffs, some_edges
from tests.support.oracle import aligned, close

WHERE = {"all": lambda n: None, "last": lambda n: [n - 1], 3: lambda n: [3]}


def test_the_graph_of_each_family(family, edges):
    assert len(edges) == {"gpt2": 262, "neox": 250, "llama": 190}[family]
    assert ("a1.h0->m1" in edges) == (family != "neox")
    assert sum(name.startswith("input->a0") and "<k>" in name for name in edges) == (2 if family == "llama" else 4)


@pytest.mark.parametrize("positions", WHERE)
def test_patching_single_edges_and_sets(toy, oracle, family, edges, task, positions):
    names = ["input->a0.h1<k>", "a0.h3->a2.h0<q>", "m0->a2.h1<v>", "m1->m2", "a0.h0->m1", "a1.h1->logits", "m2->logits"]
    names.append("+".join(some_edges(edges, 20)))
    task, hf = task[1:3], oracle(family)
    both = [circuits.patch(toy(family), task, names, positions=positions, engine=e) for e in ("fused", "hooks")]
    plain = logit_diffs(hf, task, lambda edge: 0)
    for name in names:
        patched = logit_diffs(hf, task, name.split("+").__contains__, where=WHERE[positions])
        for scores in both:
            close(scores.per_pair[:, scores.index(name)], patched - plain)


@pytest.mark.slow
def test_both_engines_agree_on_every_edge(toy, family, task):
    fused, slow = (circuits.patch(toy(family), task[1:3], "edges", source="mean", engine=e) for e in ("fused", "hooks"))
    close(fused.per_pair, slow.per_pair)


@pytest.mark.parametrize(
    ("source", "positions", "share"),
    [
        ("corrupt", "all", 0.1),
        ("corrupt", "all", 0.9),
        ("zero", "all", 0.3),
        ("mean", "last", 0.3),
        ("corrupt", 3, 0.2),
    ],
)
def test_running_a_circuit(toy, oracle, family, edges, task, source, positions, share):
    kept, task = some_edges(edges, int(share * len(edges)), seed=len(source)), task[:3]
    expected = logit_diffs(oracle(family), task, lambda e: e not in kept, source, WHERE[positions])
    for engine in "fused", "hooks":
        found = circuits.evaluate(toy(family), task, kept, source=source, positions=positions, engine=engine)
        close(found.per_pair[:, 0], expected)


@pytest.mark.parametrize("seed", range(8))
def test_random_circuits_run_the_same_on_both_engines(toy, family, edges, seed):
    mixed = toys.mixed_task()
    task = circuits.Task(mixed.clean, mixed.corrupt, " New York" if seed % 2 else " she", [[" he", " it"]] * 6)
    kept = some_edges(edges, 6 * (seed + 1) + 40 * (seed > 5), seed)
    options = {"source": SOURCES[seed % 4], "positions": "last" if seed % 3 == 1 else "all"}
    fused, slow = (
        circuits.evaluate(toy(family, torch.float64), task, kept, engine=e, **options) for e in ("fused", "hooks")
    )
    close(fused.per_pair, slow.per_pair, 1e-3 if options["source"] == "zero" else 1e-5)  # see docs/engines.md


def test_the_full_circuit_is_the_plain_run_and_the_empty_one_the_corrupt_run(any_model, engine, task):
    nearly = Circuit.of(any_model, "edges") - Circuit.of(any_model, ["input->a0.h0<q>"])
    full, empty, most = (circuits.evaluate(any_model, task, c, engine=engine) for c in ("edges", [], nearly))
    close(empty.per_pair - full.per_pair, circuits.total_effect(any_model, task).per_pair)
    close(most.per_pair - full.per_pair, circuits.patch(any_model, task, "input->a0.h0<q>", engine="fused").per_pair)


def test_a_circuit_of_nodes_is_all_the_edges_among_them(toy, family, edges, task):
    nodes = ["a0.h1", "m0", "a1.h2", "a2.h0", "m2"]
    among = [edge for edge in edges if edge.split("->")[0] in [*nodes, "input"]]
    by_nodes, by_edges = (
        circuits.evaluate(toy(family), task, kept, metric="kl", source="mean") for kept in (nodes, among)
    )
    close(by_nodes.per_pair, by_edges.per_pair)


def test_edge_hooks_add_up_in_any_order_and_need_no_flags(any_model, oracle, family, edges):
    hf, task = oracle(family), toys.mixed_task()[1]
    clean, corrupt = (torch.tensor([hf.tokens(prompts[0])]) for prompts in (task.clean, task.corrupt))
    flags, recorder = repr(vars(any_model.cfg)), hooks.record(any_model, "edges", tokens=corrupt)
    any_model.run_with_hooks(corrupt, fwd_hooks=recorder)
    chosen = [edge for edge in some_edges(edges, 80) if not edge.startswith("m0")]
    first = hooks.patch(any_model, chosen[::2], recorder.result, tokens=clean)
    second = hooks.gate(any_model, dict.fromkeys(chosen[1::2], 0.5), recorder.result, tokens=clean)
    node = hooks.patch(any_model, "m0", recorder.result, tokens=clean)
    overlap = hooks.patch(any_model, "m0->logits", recorder.result, tokens=clean)  # adds nothing to the node's patch
    gates = {**dict.fromkeys(chosen[::2], 1), **dict.fromkeys(chosen[1::2], 0.5)}
    expected = logit_diffs(hf, task, lambda edge: gates.get(edge, edge.startswith("m0")))
    for fwd in first + second + overlap + node, node + second + first:
        close(hf.logit_diff(any_model.run_with_hooks(clean, fwd_hooks=fwd)[0].detach(), task, 0), expected[0])
    assert repr(vars(any_model.cfg)) == flags


def test_the_gradient_of_edge_hooks_is_the_attribution(toy, oracle, family, edges, task):
    model, hf, gates = toy(family), oracle(family), torch.zeros(len(edges), requires_grad=True)
    logits = model.run_with_hooks(
        torch.tensor([hf.tokens(task.clean[0])]), fwd_hooks=hooks.gate(model, {"edges": gates})
    )
    (gradient,) = torch.autograd.grad(hf.logit_diff(logits[0], task, 0), gates)
    close(gradient, circuits.attribute(model, task[0], "edges", source="zero").values, 1e-4)


def test_a_users_steering_hook_takes_effect_on_edges(folder, task):
    model = circuits.load(folder("gpt2"), device="cpu")
    with model.hooks(fwd_hooks=[("blocks.1.hook_resid_post", lambda x, hook: x + torch.arange(32) / 4)]):
        steered = circuits.patch(model, task, "m0->m2", engine="hooks")
    assert abs(circuits.patch(model, task, "m0->m2")["m0->m2"] - steered["m0->m2"]) > 1e-3


def test_a_stream_that_is_no_sum_is_refused_for_edges_only(tmp_path):
    squashed = families.FamilyOracle(families.save("opt", tmp_path, do_layer_norm_before=False)).model
    squashed.model.decoder.layers[0].final_layer_norm = torch.nn.Tanh()
    model, task = circuits.load(squashed), families.TASK
    for call in (
        lambda: circuits.attribute(model, task, "edges"),
        lambda: circuits.acdc(model, task),
        lambda: hooks.ablate(model, "m0->m1"),
    ):
        with pytest.raises(UnsupportedModel, match=r"not the sum.*over='nodes'"):
            call()
    assert circuits.attribute(model, task, "nodes", engine="hooks").values.abs().min() > 0


@pytest.mark.parametrize("name", ["m2->m1", "a0.h1->a1.h1", "a0.h9->logits", "->"])
def test_an_unknown_edge_shows_valid_ones(model, task, name):
    with pytest.raises(ValueError, match=r"Unknown edge.*'m2->logits'"):
        circuits.patch(model, task, [name])


@pytest.mark.parametrize("receiver", ["a2.h1<q>", "a2.h1<k>", "a1.h0<v>", "m1", "logits"])
def test_a_path_that_passes_no_mlp_is_an_edge(toy, family, engine, edges, task, receiver):
    paths = circuits.path_patch(
        toy(family), task, ["input", "nodes"], receiver, through_mlps=False, positions="who", engine=engine
    )
    into = [edge for edge in edges if edge.endswith(f"->{receiver}")]
    close(paths.per_pair, circuits.patch(toy(family), task, into, positions="who").per_pair)


def test_path_patching_follows_the_papers_passes(toy, oracle, family, engine, task):
    hf, heads = oracle(family), [f"a{layer}.h{head}" for layer in range(3) for head in range(4)]
    scores = circuits.path_patch(toy(family), task, "heads", ["m2"], engine=engine)
    for index, (clean, corrupt) in enumerate(
        zip(map(hf.tokens, task.clean), map(hf.tokens, task.corrupt), strict=True)
    ):
        frozen, source = hf.activations(clean, heads), hf.activations(corrupt, heads)
        for sender in "a0.h2", "a1.h1":
            values, seen = {**frozen, sender: source[sender][aligned(clean, corrupt)]}, {}
            hf.logits(
                clean, {**{s: lambda x, v=v: v for s, v in values.items()}, "m2": lambda x, s=seen: s.update(m2=x)}
            )
            effect = hf.logit_diff(hf.patched(clean, seen), task, index) - hf.logit_diff(hf.logits(clean), task, index)
            close(scores.per_pair[index, scores.index(sender)], effect)


def test_patching_a_query_is_patching_every_edge_into_it(toy, family, engine, edges):
    task = toys.known_task()[:4]
    for site in "a1.h3<q>", "a2.h1<k>", "a2.h0<v>":
        into = [edge for edge in edges if edge.endswith(site)]
        together = circuits.patch(toy(family), task, into, together=True)
        close(circuits.patch(toy(family), task, site, engine=engine).per_pair, together.per_pair)
