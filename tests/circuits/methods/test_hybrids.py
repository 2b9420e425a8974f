"""Edges on models with mixers, latent or gated attention, shared keys, and a stream that is rescaled."""

import warnings
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

import circuits
from interventions import hooks
from interventions.core.errors import UnsupportedModel
from tests.support import families
from tests.support.calls import same
from tests.support.edge_oracle import some_edges
from tests.support.families import TASK, error
from tests.support.oracle import close
from tests.support.tiers import slow

# One of each kind of reader. Falcon-H1 has a mixer beside attention, and Beam takes weighted sums.
READERS = {
    "qwen3_5_text": ["s0", "m0", "a1.h0<q>", "a1.h1<k>", "a1.h3<g>"],
    "deepseek_v3": ["a0", "a1", "m1"],
    "gemma4_text": ["a0.h1<k>", "a1.h0<v>", "a3.h2<q>", "e0", "e2", "m2"],
    "falcon_h1": ["s0", "s1", "a1.h1<v>"],
    "gemma4_experts": ["a1", "a3.h1<q>", "m1"],
}
USUAL = "qwen3_5_text", "deepseek_v3", "gemma4_text"
OTHERS = slow("falcon_h1", "gemma4_experts")
# Prompts of one length. The second pair also differs at its last token, where queries and gates matter.
EVEN = circuits.Task(TASK.clean[:1] * 2, [TASK.corrupt[0], [0, 9, 12, 17, 30, 19, 7]], [22, 23], [23, 22])


def from_the_input(oracle, reader):
    """The effect of the edge from the input to a reader on the second pair, by hooks on the Hugging Face model."""
    clean, corrupt = EVEN.clean[1], EVEN.corrupt[1]
    layer, blocks = int(reader[1]), oracle.model.model.layers
    block, seen = blocks[layer], {}
    change = oracle.activations(corrupt, ["r0"])["r0"] - oracle.activations(clean, ["r0"])["r0"]
    for earlier in blocks[:layer]:
        change = change * getattr(earlier, "layer_scalar", 1)

    def own_input():
        return block.input_layernorm.forward(seen["stream"] + change)

    def add(module, args):
        return args[0] + change.view_as(args[0]), *args[1:]

    def replace_input(module, args, kwargs):
        return args, {**kwargs, "hidden_states": own_input()}

    def replace_columns(module, args, output):
        head, letter, width = int(reader[4]), reader[6], block.self_attn.head_dim
        if letter in "qg" and "qwen3_5" in oracle.config.model_type:  # a head's gate follows its query
            head = 2 * head + (letter == "g")
        columns = slice(head * width, (head + 1) * width)
        output[..., columns] = module.forward(own_input())[..., columns]

    with ExitStack() as stack:
        stack.enter_context(block.register_forward_pre_hook(lambda _, args: seen.update(stream=args[0])))
        parts = dict(block.named_children())
        if "<" in reader:
            projection = block.self_attn.get_submodule(f"{reader[6].replace('g', 'q')}_proj")
            stack.enter_context(projection.register_forward_hook(replace_columns))
        elif reader[0] in "as":
            module = block.self_attn if reader[0] == "a" else parts.get("mamba") or block.linear_attn
            stack.enter_context(module.register_forward_pre_hook(replace_input, with_kwargs=True))
        else:
            gemma = {"pre_feedforward_layernorm", "pre_feedforward_layernorm_2", "router"} & parts.keys()
            for name in ["per_layer_input_gate"] if reader[0] == "e" else gemma or ["post_attention_layernorm"]:
                stack.enter_context(parts[name].register_forward_pre_hook(add))
        patched = oracle.logit_diff(oracle.logits(clean), EVEN, 1)
    return patched - oracle.logit_diff(oracle.logits(clean), EVEN, 1)


@pytest.mark.parametrize("kind", [*USUAL, *OTHERS])
def test_an_edge_into_each_kind_of_reader_is_brute_force(tiny, kind):
    model, oracle = tiny(kind)
    edges = [f"input->{reader}" for reader in READERS[kind]]
    expected = torch.stack([from_the_input(oracle, reader) for reader in READERS[kind]])
    assert expected.abs().min() > 1e-3
    for engine in "fused", "hooks":
        close(circuits.patch(model, EVEN[1:], edges, engine=engine).values, expected, 1e-4)


@pytest.mark.parametrize("kind", [*USUAL, *slow("falcon_h1", "beam", "nemotron_h")])
def test_the_identities_hold_and_attribution_is_the_slope(tiny, kind):
    assert max(families.identities(*tiny(kind), "fused").values()) < 1e-4
    assert max(families.slopes(*tiny(kind), "fused", directions=1)) < families.SLOPES


@pytest.mark.parametrize("kind", ["qwen3_5_text", *slow("deepseek_v3", "gemma4_text", "falcon_h1")])
def test_the_wirings_agree_with_hooks(tiny, kind):
    """Learned masks take the dense wiring, and circuits and ACDC the sparse one."""
    model = tiny(kind)[0]
    names = circuits.Circuit.of(model, "edges").names
    few, many = (some_edges(names, len(names) // share) for share in (6, 2))
    for call in (
        lambda **o: circuits.evaluate(model, TASK, few, **o),
        lambda **o: circuits.evaluate(model, TASK, many, positions=2, source="mean", **o),
        lambda **o: circuits.prune(model, TASK, "edges", 20, steps=2, **o),
        lambda **o: circuits.acdc(model, TASK, 0.02, prefilter=12, **o),
    ):
        same(call(engine="fused"), call(engine="hooks"), 1e-3)


@pytest.mark.parametrize("kind", ["qwen3_5_text", *slow("deepseek_v3", "gemma4_text", "falcon_h1")])
def test_position_aware_edges(tiny, kind):
    model = tiny(kind)[0]
    scores, plain = (circuits.attribute(model, EVEN, "edges", positions=at) for at in ("spans", "all"))
    spans = len(scores.over)
    close(scores.values[: len(plain) * spans].view(-1, spans).sum(1), plain.values, 1e-4)

    # A head's output is linear in its values, so a small step on their attention edges has exactly the estimated slope.
    # All of them together are the edges into the values, so this also holds a gate's factor to account.
    layer = model.cfg.n_layers - 1
    into_heads = [name for name in scores.names if f"<v>->a{layer}." in name]
    if f"a{layer}.h0<v>" in {name.partition("->")[2] for name in plain.names}:
        into_values = [name for name in plain.names if f"->a{layer}." in name and name.endswith("<v>")]
        nodes = circuits.attribute(model, EVEN, [name.partition("->")[2] for name in into_values])
        close(sum(scores[name] for name in into_heads), nodes.values.sum(), 1e-4)

    kept = set(some_edges(plain.names, len(plain) // 2))
    everywhere = [name for name in scores.names if name.partition("@")[0] in kept or ">" in name.partition("@")[2]]
    ours = circuits.evaluate(model, EVEN, circuits.Circuit.of(model, everywhere, scores.over))
    close(ours.per_pair, circuits.evaluate(model, EVEN, sorted(kept)).per_pair, 1e-4)
    assert scores.circuit(15).plot().data


def test_a_mixer_links_spans_and_an_embedding_starts_a_path(tiny):
    model, over = tiny("qwen3_5_text")[0], tuple(f"edges@{span}" for span in ("0", "1", "last"))
    path = ["input->s0@1", "s0->m1@last", "m1->logits@last"]
    assert list(circuits.Circuit.of(model, [*path, "input->m0@1", "m0->m1@last"], over).pruned()) == path
    assert not circuits.Circuit.of(model, ["input->s0@last", "s0->m1@1"], over).pruned()
    model = tiny("gemma4_text")[0]
    path = ["e0->a1.h1<k>", "a3.h2->logits"]  # layer 3 reuses the keys of layer 1
    assert list(circuits.Circuit.of(model, [*path, "a3.h0->logits", "m0->a1.h1<k>"]).pruned()) == path


@pytest.mark.parametrize("kind", USUAL)
def test_a_circuit_is_drawn_saved_and_opened(tiny, kind, tmp_path):
    model, readers = tiny(kind)[0], READERS[kind]
    circuit = circuits.Circuit.of(model, [*(f"input->{reader}" for reader in readers), "a1.h3->logits"])
    assert list(circuit.to_frame().reader) == [*readers, "logits"]
    assert [member.layer for member in circuit.members[:-1]] == [int(reader[1]) for reader in readers]
    assert {note.text for note in circuit.plot().layout.annotations} == set(circuit.nodes)
    opened = circuits.read(circuit.save(tmp_path / "circuit.json"))
    assert opened == circuit and opened.nodes == circuit.nodes
    with pytest.raises(ValueError, match="MIB's files are for models whose layers"):
        circuit.to_mib(tmp_path / "mib.json")


def test_names_say_what_a_layer_has(tiny):
    model = tiny("deepseek_v3")[0]
    assert list(circuits.Circuit.of(model, ["m0->a1"]).to_frame().serves) == ["a1.h0 to a1.h3"]
    with pytest.raises(ValueError, match="The kinds of reader in layer 1 are a1, m1"):
        circuits.Circuit.of(model, ["m0->a1.h2<q>"])
    model = tiny("gemma4_text")[0]
    assert list(circuits.Circuit.of(model, ["m0->a1.h1<v>"]).to_frame().serves) == ["a1.h2 to a1.h3, a3.h2 to a3.h3"]
    with pytest.raises(UnsupportedModel, match="reuses the keys and values of layer 1"):
        circuits.patch(model, TASK, "a3.h0<k>")


def test_a_file_without_a_layout_serves_unless_its_nodes_lack_the_mixers(tiny):
    model = tiny("qwen3_5_text")[0]
    heads, nodes = (circuits.Circuit.of(model, ["a1.h2"], over) for over in ("heads", "nodes"))
    sizes = {name: value for name, value in heads.graph.items() if name != "layout"}
    same(circuits.evaluate(model, TASK, replace(heads, graph=sizes)), circuits.evaluate(model, TASK, heads))
    with pytest.raises(ValueError, match="1 with a mixer"):
        circuits.evaluate(model, TASK, replace(nodes, graph=sizes))


def test_a_mixer_is_a_node_for_the_other_methods(tiny):
    model = tiny("qwen3_5_text")[0]
    for sender, receiver in ("input", "s0"), ("s0", "m1"), ("m0", "logits"):
        paths = circuits.path_patch(model, TASK, sender, receiver, through_mlps=False)
        assert error(paths.per_pair, circuits.patch(model, TASK, f"{sender}->{receiver}").per_pair) < 1e-4
    assert "mixer" in circuits.attribute(model, TASK, "nodes").plot().data[0].x
    assert not circuits.describe(model, TASK, "s0").missing


def test_edges_take_in_a_hook_on_a_mixer(tiny, engine):
    model = tiny("qwen3_5_text")[0]
    with model.hooks(fwd_hooks=hooks.gate(model, {"s0": 0.5})):
        edges = circuits.patch(model, TASK, families.edges_from(model, "m0"), together=True, engine=engine)
        assert error(edges.per_pair, circuits.patch(model, TASK, "m0", engine=engine).per_pair) < 1e-4


@pytest.mark.slow
def test_a_bridge_of_ones_own_serves_the_methods_and_tells_the_hook_functions_why_not(tiny, tmp_path):
    from transformer_lens.model_bridge import TransformerBridge

    with warnings.catch_warnings(action="ignore"):
        own = TransformerBridge.boot_transformers(str(families.save("lfm2", tmp_path)), device="cpu")
    ours = circuits.load(tmp_path, device="cpu")
    close(*(circuits.attribute(model, TASK, "edges").values for model in (own, ours)))
    with pytest.raises(UnsupportedModel, match=r"has no hook for s0.*circuits.load"):
        hooks.ablate(own, "input->s0")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5_text", "deepseek_v3", "gemma4_text", "mamba"])
def test_the_bridge_that_load_gives_still_generates(tiny, kind):
    (model, oracle), tokens = tiny(kind), torch.tensor(TASK.clean[:1])
    expected = oracle.model.generate(tokens, max_new_tokens=3, min_new_tokens=3, do_sample=False)
    assert model.generate(tokens, max_new_tokens=3, do_sample=False, verbose=False).equal(expected)


@pytest.mark.slow
def test_the_logit_difference_is_split_across_a_rescaled_stream(tiny):
    model, oracle = tiny("gemma4_text")
    scores = circuits.logit_attribution(model, TASK)
    assert "rest" not in scores and "e1" in scores
    expected = [oracle.logit_diff(oracle.logits(tokens), TASK, index) for index, tokens in enumerate(TASK.clean)]
    close(scores.per_pair.sum(1), expected, 1e-4)
