"""Edges on models that normalise the stream itself, and on those that attend both ways."""

import numpy as np
import pytest
import torch

import circuits
from interventions import hooks
from interventions.core.errors import UnsupportedModel
from interventions.model import FirstToken
from tests.circuits.test_encoders import task_for
from tests.support import families, toys
from tests.support.calls import same
from tests.support.edge_oracle import some_edges
from tests.support.encoder_oracle import EncoderOracle
from tests.support.oracle import close
from tests.support.post_norm_oracle import margin, margins
from tests.support.tiers import slow

pytestmark = pytest.mark.both_versions
KINDS = ["bert", f"{toys.ENCODERS[-1]}-classifier"]
EDGES = ["input->a0.h1<k>", "input->a2.h2<v>", "a0.h3->a2.h0<q>", "a1.h2->m1", "m0->m2", "a0.h1->logits", "m2->logits"]
SPANS = ("start", "who", "after_who", "last")
STEP = 1e-5


def all_edges(model, over=None):
    return circuits.Circuit.of(model, "edges", over).names


@pytest.mark.parametrize("kind", KINDS)
def test_the_four_identities(toy, folder, kind, engine):
    model, hf, task = toy(kind), EncoderOracle(folder(kind)), task_for(kind)
    clean, corrupt = (
        torch.stack([hf.margin(hf.tokens(text), task, index) for index, text in enumerate(prompts)])
        for prompts in (task.clean, task.corrupt)
    )
    for kept, expected in ("edges", clean), ([], corrupt):
        close(circuits.evaluate(model, task, kept, engine=engine).per_pair[:, 0], expected)
    for node in "m0", "a1.h2":
        patched = circuits.patch(model, task, families.edges_from(model, node), together=True, engine=engine)
        close(patched.per_pair, hf.effects(task, [node]))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("bart", {}),
        pytest.param("openai-gpt", {}, marks=pytest.mark.slow),
        pytest.param("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 16}, marks=pytest.mark.slow),
    ],
)
def test_causal_models_meet_the_identities_and_split_their_logits(tmp_path, kind, changes):
    model, hf = circuits.load(families.save(kind, tmp_path, **changes), device="cpu"), families.FamilyOracle(tmp_path)
    for engine in {circuits.support(model).engine, "hooks"}:
        assert max(families.identities(model, hf, engine).values()) < 1e-4
    parts = circuits.logit_attribution(model, families.TASK, engine="hooks")
    whole = [hf.logit_diff(hf.logits(tokens), families.TASK, index) for index, tokens in enumerate(families.TASK.clean)]
    assert "rest" not in parts.names
    close(parts.per_pair.sum(1), whole, 1e-4)


@pytest.mark.parametrize(("kind", "positions"), [(KINDS[0], "all"), pytest.param(KINDS[1], 2, marks=pytest.mark.slow)])
def test_patching_and_circuits_are_brute_force(toy, folder, kind, positions):
    model, hf, task = toy(kind), EncoderOracle(folder(kind)), task_for(kind)[:2]

    def brute(opened, zero=False):
        found = []
        for index, text in enumerate(task.clean):
            where = torch.tensor([[positions in ("all", pos)] for pos in range(len(hf.tokens(text)))])
            found.append(margin(hf, task, index, zero, gate=lambda edge, where=where: opened(edge) * where))
        return torch.stack(found)

    effects = torch.stack([brute(edge.__eq__) for edge in EDGES], 1) - brute(lambda edge: False)[:, None]
    kept_under = {zero: some_edges(all_edges(model), size) for zero, size in ((False, 40), (True, 200))}
    for engine in "fused", "hooks":
        options = {"positions": positions, "engine": engine}
        close(circuits.patch(model, task, EDGES, **options).per_pair, effects)
        for zero, kept in kept_under.items():
            found = circuits.evaluate(model, task, kept, source="zero" if zero else "corrupt", **options)
            close(found.per_pair[:, 0], brute(lambda edge, kept=kept: edge not in kept, zero))


@pytest.mark.parametrize("kind", [KINDS[0], *slow(KINDS[1])])
def test_attribution_is_a_finite_difference(toy, folder, kind):
    hf, task = EncoderOracle(folder(kind)), task_for(kind)[2]
    up, down = (
        torch.stack([margins(hf, task, lambda name, e=edge, g=gate: g * (name == e)) for edge in EDGES], 1)
        for gate in (STEP, -STEP)
    )
    assert (up - down).abs().amax(0).min() > 1e-5 * STEP
    for engine in "fused", "hooks":
        scores = circuits.attribute(toy(kind, torch.float64), task, EDGES, engine=engine)
        close(scores.per_pair, (up - down) / (2 * STEP), 1e-7)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "relp"},
        {"steps": 2, "path": "activations", "source": "mean"},
        *slow({"method": "gim"}, {"steps": 3, "metric": "kl"}, {"method": "expected", "positions": "last"}),
    ],
    ids=str,
)
def test_the_edges_out_of_a_node_add_up_to_its_score(toy, options):
    model, task = toy("bert", torch.float64), task_for("bert", equal=False)
    edges, nodes = (circuits.attribute(model, task, over, **options) for over in ("edges", "nodes"))
    sums = [sum(edges[edge] for edge in edges.names if edge.startswith(f"{node}->")) for node in nodes.names]
    close(sums, nodes.values, 1e-6)


@pytest.mark.parametrize("receiver", ["a2.h1<k>", "m1", "logits"])
def test_an_edge_is_a_direct_path(toy, receiver):
    model, task = toy("bert"), task_for("bert", equal=False)
    into = [edge for edge in all_edges(model) if edge.endswith(f"->{receiver}")]
    paths = circuits.path_patch(model, task, ["input", "nodes"], receiver, through_mlps=False)
    close(paths.per_pair, circuits.patch(model, task, into).per_pair)


SEARCHES = {
    "acdc": lambda *given, **options: circuits.acdc(*given, 0.002, prefilter=30, **options),
    "prune": lambda *given, **options: circuits.prune(*given, size=30, steps=3, **options),
    "prune at the mask": lambda *given, **options: circuits.prune(
        *given, size=30, steps=3, positions="last", **options
    ),
    "discover": lambda *given, **options: circuits.discover(*given, size=12, steps=2, swaps=1, **options),
}


@pytest.mark.parametrize("name", ["acdc", "prune", *slow("prune at the mask", "discover")])
def test_searches_agree_on_both_engines(toy, name):
    model, task = toy("bert", torch.float64), task_for("bert", equal=False)
    fused, slow = (SEARCHES[name](model, task, engine=engine) for engine in ("fused", "hooks"))
    same(fused, slow, 1e-5)
    assert len(fused.as_circuit()) > 2


@pytest.mark.parametrize("positions", ["spans", *slow("all", "last")])
def test_tokens_may_go_through_the_norms_in_pieces(toy, monkeypatch, positions):
    def trained():
        return circuits.prune(toy("bert", torch.float64), task_for("bert"), size=30, steps=2, positions=positions)

    whole = trained()
    monkeypatch.setattr("interventions.engines.edges.dense._CPU_NUMBERS", 12 * 32 * 10)
    same(trained(), whole, 1e-6)


@pytest.mark.parametrize("kind", ["bert", *slow("bert-classifier")])
def test_hook_functions_add_up_in_any_order(toy, folder, kind):
    model, hf, task = toy(kind), EncoderOracle(folder(kind)), task_for(kind)[0]
    clean, corrupt = (torch.tensor([hf.tokens(prompts[0])])[..., 0] for prompts in (task.clean, task.corrupt))
    steering = torch.linspace(-1, 1, 32)
    steer = hooks.steer(model, "r1", steering)
    recorder = hooks.record(model, "edges")
    model.run_with_hooks(corrupt, fwd_hooks=steer + recorder)
    chosen = [edge for edge in some_edges(all_edges(model), 80) if not edge.startswith("m0")]
    first = hooks.patch(model, chosen[::2], recorder.result)
    second = hooks.gate(model, dict.fromkeys(chosen[1::2], 0.5), recorder.result)
    node = hooks.patch(model, "m0", recorder.result)
    gates = {**dict.fromkeys(chosen[::2], 1), **dict.fromkeys(chosen[1::2], 0.5)}
    expected = margins(hf, task, lambda edge: gates.get(edge, edge.startswith("m0")), steering=steering.double())
    right, wrong = (0, 2) if hf.classifies else hf.tokenizer.convert_tokens_to_ids(["she", "he"])
    for fwd in steer + first + second + node, node + second + steer + first, steer + first + second + node:
        logits = model.run_with_hooks(clean, fwd_hooks=fwd)[0].detach()
        logits = logits if hf.classifies else logits[hf.read(hf.tokens(task.clean[0]))]
        close(logits[right] - logits[wrong], expected[0])


def test_a_vector_may_be_added_between_blocks_only(toy, folder):
    kind = "bert-classifier"
    model, hf, task, steering = toy(kind), EncoderOracle(folder(kind)), task_for(kind), torch.linspace(-1, 1, 32)
    patched, plain = (margins(hf, task, gate, steering=steering.double()) for gate in ("input->m2".__eq__, "".__eq__))
    with model.hooks([("blocks.0.hook_resid_post", lambda x, hook: x + steering)]):
        close(circuits.patch(model, task, "input->m2", engine="hooks").per_pair[:, 0], patched - plain)
    for name, message in ("blocks.0.ln1.hook_in", "inside a block"), ("blocks.1.hook_resid_pre", "rewrites"):
        change = (lambda x, hook: x + steering) if "ln1" in name else (lambda x, hook: x.relu())
        with model.hooks([(name, change)]), pytest.raises(UnsupportedModel, match=message):
            circuits.patch(model, task, "input->m2", engine="hooks")


@pytest.mark.parametrize("kind", ["bert", *slow("bert-classifier")])
def test_position_aware_edges_are_brute_force(toy, folder, kind):
    model, hf, task = toy(kind, torch.float64), EncoderOracle(folder(kind)), task_for(kind)
    scores = circuits.attribute(model, task, "edges", positions="spans")
    assert scores.over == tuple(f"edges@{span}" for span in SPANS)

    def brute(opened):
        found = []
        for index, noun in enumerate((2, 5, 2)):
            tokens = hf.tokens(task.clean[index])
            spans = [SPANS[np.sign(pos - noun) + 1] for pos in range(len(tokens))]
            spans[hf.read(tokens)] = "last"
            gates = {
                "gate": lambda edge, at=spans: torch.tensor([[opened(f"{edge}@{span}")] for span in at]),
                "between": lambda edge, at=spans: torch.tensor([[[opened(f"{edge}@{k}>{q}")] for k in at] for q in at]),
            }
            found.append(margin(hf, task, index, **gates))
        return torch.stack(found)

    kept = set(some_edges(scores.names, len(scores) * 2 // 3))
    circuit = circuits.Circuit.of(model, sorted(kept), scores.over)
    close(circuits.evaluate(model, task, circuit).per_pair[:, 0], brute(lambda name: float(name not in kept)), 1e-6)
    for edge in "a0.h1->a2.h0<k>@after_who", "a1.h0<v>->a1.h0@who>start":
        up, down = (brute(lambda name, g=gate, e=edge: g * (name == e)) for gate in (2.0**-17, -(2.0**-17)))
        assert abs(scores[edge]) > 1e-6
        close(scores[edge], (up - down).mean() * 2**16, 1e-7)


def test_without_slots_each_position_is_a_span_and_every_token_sees_all(toy):
    model = toy("bert")
    task = circuits.Task(["The nurse said [MASK] ran"], ["The man said [MASK] ran"], "she", "he")
    scores = circuits.attribute(model, task, "edges", positions="spans")
    assert scores.over == tuple(f"edges@{span}" for span in (0, 1, 2, 3, 5, 6, "last"))
    assert scores["m2->logits@last"] != 0 == scores["m2->logits@6"]
    head = circuits.Circuit.of(model, ["input->a0.h0<v>", "a0.h0->logits"])
    assert circuits.token_edges(model, task, head) == 7 + 1 + 3 * 7 * 7
    moved = circuits.Task(["The nurse [MASK] said ran"], ["The man [MASK] said ran"], "she", "he")
    with pytest.raises(ValueError, match="read at position 3"):
        circuits.evaluate(model, moved, scores.circuit(20))


def test_a_value_at_the_mask_matters_though_its_head_has_no_edge_there(toy):
    """The other tokens read it, and they are intact. In a causal model nothing reads the last token."""
    model, task = toy("bert"), task_for("bert")
    found = circuits.attribute(model, task, "edges", positions="last", source="zero").circuit(262)
    both = found & circuits.Circuit.of(model, ["input->a0.h0<v>", "a2.h0->logits"])
    kept, less = (
        circuits.evaluate(model, task, each, positions="last", source="zero") for each in (both, "a2.h0->logits")
    )
    assert len(both.pruned()) == 2
    assert not torch.allclose(kept.per_pair, less.per_pair)


def test_logit_attribution_needs_a_linear_head(toy):
    task = task_for("classifier")
    for kind in "bert", "bert-classifier":
        with pytest.raises(UnsupportedModel, match=r"not linear.*path_patch"):
            circuits.logit_attribution(toy(kind), task_for(kind))
    model = circuits.Classifier(
        toy("bert-classifier").encoder, FirstToken(toys.randomised(torch.nn.Linear(32, 3))), toys.LABELS
    )
    scores = circuits.logit_attribution(model, task)
    close(scores.per_pair.sum(1), circuits.evaluate(model, task, "edges").per_pair[:, 0])
    # RelP holds every divisor too, so its edges into the logits are the parts, with the sign of an ablation.
    edges = circuits.attribute(model, task, "edges", method="relp", source="zero")
    nodes = [name for name in scores.names if name != "bias"]
    close([scores[node] for node in nodes], [-edges[f"{node}->logits"] for node in nodes])


def test_the_norms_of_an_untrained_model_are_not_overlooked(tmp_path):
    """They hardly change its stream, but they do change one from which the input has been removed."""
    model = circuits.load(toys.save_encoder(tmp_path, "bert", scrambled=False, initializer_range=0.002), device="cpu")
    task, edges = task_for("bert"), families.edges_from(model, "input")
    by_edges, by_node = (circuits.patch(model, task, each, together=True, source="zero") for each in (edges, "input"))
    assert families.error(by_edges.per_pair, by_node.per_pair) < 1e-3


@pytest.mark.hooked
def test_a_hooked_encoder_has_the_same_edges(toy, folder, engine):
    ours, task = toys.hooked_encoder(folder("bert")), task_for("bert")
    for method in circuits.patch, circuits.attribute:
        close(*(method(model, task, EDGES, engine=engine).per_pair for model in (ours, toy("bert"))), 5e-5)
