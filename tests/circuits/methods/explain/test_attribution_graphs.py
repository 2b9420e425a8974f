"""Attribution graphs against brute force on the Hugging Face model, and against the identities that they must meet."""

import pickle
import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import circuits
from circuits.results.graphs.flow import ERROR, LOGIT, TOKEN, UNIT
from interventions import hooks
from interventions.core.errors import UnsupportedModel
from interventions.engines.frozen import backward
from interventions.spaces.graphs import transcoders as features
from interventions.spaces.graphs.nodes import Sweep
from tests.support import families, feature_oracle, toys
from tests.support.graph_oracle import Coder, GraphOracle, dense
from tests.support.tiers import hooked, slow

PROMPT = "The old nurse went home because"
TOKENS = [0, *(toys.VOCABULARY.index(word) for word in ("The", " old", " nurse", " went", " home", " because"))]
WHOLE = {"max_nodes": None, "max_inputs": None}
CODERS = {
    "per-layer": {},
    "skip": {"skip": True, "reads": "normalised"},
    "cross-layer": {"cross": True, "reads": "stream"},
    "top-k": {"k": 9, "skip": True, "own_output": True},
}
graph_of = partial(circuits.attribution_graph, progress=False)


def close(ours, theirs, share=1e-4):
    assert_close(ours.float(), theirs.float(), rtol=0, atol=share * float(theirs.abs().max()))


def meets_the_identities(graph, oracle):
    """Doubling a source moves each target by their edge, rows sum to the values, and influence is conserved."""
    matrix, values, constants = oracle.edges(graph)
    has_inputs = (graph.kind == UNIT) | (graph.kind == LOGIT)
    close(dense(graph), matrix)
    close(graph.activation[has_inputs], values[has_inputs])
    close((dense(graph).sum(1) + constants)[has_inputs], values[has_inputs])
    assert float(graph.influence[~has_inputs].sum()) == pytest.approx(float(graph.probability.sum()))


@pytest.fixture
def loaded(tmp_path):
    def made(**options):
        coder = Coder(**options)
        return coder, circuits.Transcoders.load(coder.save(Path(tempfile.mkdtemp(dir=tmp_path))), reads=coder.reads)

    return made


@pytest.mark.parametrize("family, max_nodes", [("gpt2", None), ("neox", 40), ("llama", 40), ("gemma2", None)])
def test_edges_between_neurons_are_those_of_brute_force(toy, folder, family, engine, max_nodes):
    graph = graph_of(toy(family), PROMPT, max_nodes=max_nodes, max_inputs=None, engine=engine)
    assert int((graph.kind == UNIT).sum()) in ([max_nodes] if max_nodes else range(150, 157))  # a GELU may round to 0
    meets_the_identities(graph, GraphOracle(folder(family), TOKENS))


@pytest.mark.parametrize(
    "family, kind, max_nodes, engine",
    [
        ("gpt2", "per-layer", 15, "hooks"),
        ("gpt2", "skip", None, "fused"),
        ("neox", "skip", 15, "fused"),
        ("neox", "cross-layer", None, "hooks"),
        ("llama", "cross-layer", 15, "fused"),
        ("gemma2", "cross-layer", None, "fused"),  # these write after the norm on the MLP's output,
        ("gemma2", "top-k", 15, "fused"),  # and these before it
    ],
)
def test_edges_between_features_are_those_of_brute_force(toy, folder, loaded, family, engine, kind, max_nodes):
    coder, transcoders = loaded(**CODERS[kind])
    graph = graph_of(toy(family), PROMPT, transcoders, max_nodes=max_nodes, max_inputs=None, engine=engine)
    oracle = GraphOracle(folder(family), TOKENS, coder)
    active = oracle.activations() != 0
    assert (graph.kind == UNIT).sum() == (max_nodes or active[:-1, 1:].sum() + active[-1, -1].sum())
    meets_the_identities(graph, oracle)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("kind", ["bridge-processed", *hooked("hooked", "hooked-processed")])
def test_every_kind_of_model_gives_the_same_edges_between_neurons(built, toy, kind, family, engine):
    ours, plain = (graph_of(each, PROMPT, **WHOLE, engine=engine) for each in (built(kind, family), toy(family)))
    assert ours.names == plain.names
    close(dense(ours), dense(plain))


@pytest.mark.parametrize("kind", [None, "skip", "cross-layer"])
def test_effects_are_the_sums_over_all_paths_and_choose_the_nodes(model, loaded, kind):
    transcoders = loaded(**CODERS[kind])[1] if kind else None
    whole = graph_of(model, PROMPT, transcoders, targets=" she", **WHOLE)
    slopes = dense(whole).double() / whole.activation.nan_to_num(1.0)
    paths = torch.linalg.inv(torch.eye(len(whole)) - slopes)[-1] * whole.activation.nan_to_num(1.0)
    close(whole.effect[:-1], paths[:-1])

    small = graph_of(model, PROMPT, transcoders, targets=" she", max_nodes=10)
    largest = (paths.abs() * (whole.kind == UNIT)).topk(10).indices
    assert set(small.top(10)) == {whole.names[node] for node in largest}


def test_weak_edges_are_left_out_and_counted_as_error(model):
    whole, sparse = graph_of(model, PROMPT, **WHOLE), graph_of(model, PROMPT, max_nodes=None, max_inputs=8)
    matrix = dense(whole)
    strongest = matrix * (matrix.abs() >= matrix.abs().topk(8).values[:, -1:])
    close(dense(sparse), strongest)
    close(sparse.omitted, (matrix - strongest).abs().sum(1))
    assert whole.replacement == pytest.approx(1, abs=1e-4) and sparse.replacement < 0.9
    assert graph_of(model, PROMPT, max_nodes=20).replacement < 0.9


@pytest.mark.parametrize("kind", [None, "cross-layer"])
def test_a_long_prompt_goes_in_pieces_with_the_same_result(model, loaded, kind, monkeypatch):
    transcoders = loaded(**CODERS[kind])[1] if kind else None
    whole = graph_of(model, PROMPT, transcoders, max_nodes=12)
    monkeypatch.setenv("CIRCUITS_MEMORY", "1e-6")  # too little to keep the patterns
    monkeypatch.setattr(backward, "_KEYS_AT_ONCE", 2)
    for name, value in {"_TOKENS_AT_ONCE": 2, "_NUMBERS": 64, "_FEATURES_AT_ONCE": 5}.items():
        monkeypatch.setattr(features, name, value)
    pieces = graph_of(model, PROMPT, transcoders, max_nodes=12)
    close(dense(pieces), dense(whole))
    close(pieces.carrier_weight, whole.carrier_weight)


def test_the_known_circuit_is_found_with_its_heads(toy):
    graph = graph_of(toy("known"), "The nurse said that", targets=[(" she", " he")])
    assert {name.partition("@")[0] for name in graph.top(3)} == {"m0.n0"}
    assert graph.tokens[graph.position[(graph.influence * (graph.kind == TOKEN)).argmax()]] == " nurse"
    heads = graph.edges().set_index(["source", "target"])["heads"]
    assert heads["input@2", "m0.n0@3"].startswith("a0.h1 +")
    assert heads["m0.n0@3", graph.names[-1]].startswith("a1.h2 +")


@pytest.mark.parametrize("family, kind", [("llama", "cross-layer"), ("gemma2", "top-k"), ("neox", "skip")])
def test_a_heads_part_of_an_edge_is_lost_if_it_does_not_attend_to_the_source(toy, folder, loaded, family, kind):
    coder, transcoders = loaded(**CODERS[kind])
    graph, oracle = graph_of(toy(family), PROMPT, transcoders, max_nodes=12), GraphOracle(folder(family), TOKENS, coder)
    for edge, head, weight in graph.carriers()[::70]:
        layer, index = map(int, head[1:].split(".h"))
        source, target = graph.source_node[edge], graph.target_node[edge]
        part = oracle.through_head(graph, graph.names[source], layer, index)[target]
        assert weight == pytest.approx(float(part), abs=1e-4)
    assert len(graph.carriers()) > 100


def test_promoted_tokens_are_those_whose_logits_a_node_raises_most(model, folder):
    graph, oracle = graph_of(model, PROMPT), GraphOracle(folder("gpt2"), TOKENS)
    for name in graph.top(3):
        written = torch.zeros(2, 4, len(TOKENS), 32)
        written[0, -1, -1] = oracle.vectors([name]).sum((0, 1, 2))
        _, logits = oracle.run({layer - 1: written[:, layer] for layer in range(4)})
        order = [toys.VOCABULARY[token] for token in (logits[0] - logits[1]).argsort(descending=True)]
        assert graph.tokens_of(graph.index(name)) == order[:5]
        assert graph.tokens_of(graph.index(name), suppressed=True) == order[::-1][:5]


def test_targets(model, oracle, toy):
    probabilities = oracle().logits(TOKENS)[-1].softmax(0).float()
    assert_close(graph_of(model, PROMPT, max_nodes=1).probability, probabilities.topk(10).values)
    sure = graph_of(toy("gemma2"), PROMPT, max_nodes=1).probability
    assert sure.sum() >= 0.95 > sure[:-1].sum()

    she, he = map(toys.VOCABULARY.index, (" she", " he"))
    direction = oracle().model.lm_head.weight[she] - oracle().model.lm_head.weight[he]
    graph = graph_of(model, TOKENS, targets=[" she", he, (" she", " he"), ("gender", direction, 0.5)])
    assert graph.targets == (" she", " he", " she minus  he", "gender")
    assert_close(graph.probability, torch.tensor([*probabilities[[she, he, she]], 0.5]))
    first, second, difference, own = dense(graph)[-4:]
    close(difference, first - second)
    close(own, difference)


def test_chat_prompts_and_the_first_position(chat_model):
    graph = graph_of(chat_model, "The nurse", chat=True, prefill=" she", start=3)
    assert list(graph.tokens) == circuits.tokenize(chat_model, "The nurse", chat=True, prefill=" she").clean.labels[0]
    assert graph.position[graph.kind <= ERROR].min() == 3
    messages = [{"role": "user", "content": "The nurse"}]
    close(dense(graph_of(chat_model, messages, chat=True, prefill=" she", start=3)), dense(graph), 0)
    plain = graph_of(chat_model, "The nurse", bos=False)
    assert plain.tokens == ("The", " nurse") and plain.position[plain.kind == UNIT].min() == 0


def test_the_users_hooks_take_effect(toy, tmp_path, engine):
    """A model under hooks that silence a head and an MLP has the graph of one whose weights do that."""
    edited = toys.random_model("llama")
    edited.model.layers[1].self_attn.o_proj.weight.data[:, 8:16] = 0
    edited.model.layers[0].mlp.down_proj.weight.data[:] = 0
    model = toy("llama")
    with model.hooks(fwd_hooks=hooks.ablate(model, ["a1.h1", "m0"])):
        graph = graph_of(model, PROMPT, **WHOLE, engine=engine)
    assert 0 not in graph.layer[graph.kind == UNIT]
    meets_the_identities(graph, GraphOracle(toys.save(edited, tmp_path), TOKENS))


KINDS = ["granite", "bloom", "gemma4_text", "deepseek_v3", "openai-gpt"]


@pytest.mark.parametrize("kind", slow(*KINDS))
def test_without_biases_the_edges_of_any_family_add_up_to_each_value(kind, tmp_path):
    """Latent attention, shared values and post-norm blocks go through autograd."""
    plain = families.FamilyOracle(families.save(kind, tmp_path)).model
    for name, weight in plain.named_parameters():
        if name.endswith(".bias") or any(part in name for part in ("position", "per_layer_projection.")):
            weight.data.zero_()
    model = circuits.load(plain, tokenizer=toys.tokenizer())
    graph = graph_of(model, TOKENS, start=0, max_nodes=30, max_inputs=None)
    has_inputs = (graph.kind == UNIT) | (graph.kind == LOGIT)
    close(dense(graph).sum(1)[has_inputs], graph.activation[has_inputs], 1e-3)


@pytest.mark.slow
def test_a_hybrids_edges_are_called_estimates(tiny):
    with pytest.warns(UserWarning, match="edges through them are estimates"):
        graph = graph_of(tiny("lfm2")[0], TOKENS, start=0, max_nodes=20)
    close(dense(graph).sum(1)[:20], graph.activation[:20])  # a gated convolution does follow RelP's rules


def test_an_encoder_is_explained_at_its_mask(toy):
    model = toy("bert")
    graph = graph_of(model, "The nurse said [MASK] ran", targets="she", **WHOLE)
    assert graph.tokens[graph.position[-1]] == "[MASK]"
    assert (graph.position[graph.source_node] > graph.position[graph.target_node]).any()
    slopes = dense(graph).double() / graph.activation.nan_to_num(1.0)
    paths = torch.linalg.inv(torch.eye(len(graph)) - slopes)[-1] * graph.activation.nan_to_num(1.0)
    close(graph.effect[:-1], paths[:-1])
    assert graph.check(model, top=10, progress=False).correlation > 0.5


def test_dictionaries_serve_as_transcoders(model, loaded):
    coder, transcoders = loaded(skip=True)
    dictionaries = [
        circuits.Dictionary(
            f"m{layer}",
            coder.encoders[layer],
            coder.decoders[layer][0],
            bias=coder.biases[layer],
            offset=coder.offsets[layer],
            threshold=coder.thresholds[layer],
            skip=coder.skips[layer],
            reads="mlp_input",
            centred=False,
        ).labelled(dict.fromkeys(range(16), "a label"))
        for layer in range(3)
    ]
    graph = graph_of(model, PROMPT, dictionaries)
    close(dense(graph), dense(graph_of(model, PROMPT, transcoders)))
    assert graph.label_of(0) == "a label"
    some = graph_of(model, PROMPT, dictionaries[1])
    assert set(some.layer[some.kind == UNIT].tolist()) == {1}


@pytest.mark.parametrize("family, kind", [("gemma2", None), ("gpt2", "cross-layer")])
def test_check_ablates_in_the_real_model(toy, folder, loaded, family, engine, kind):
    coder, transcoders = loaded(**CODERS[kind]) if kind else (None, None)
    graph = graph_of(toy(family), PROMPT, transcoders, **WHOLE)
    check, oracle = graph.check(toy(family), top=4, engine=engine), GraphOracle(folder(family), TOKENS, coder)
    token = int(graph.unit[graph.kind == LOGIT][0])
    close(check.real, torch.tensor([oracle.ablated(name, token) for name in graph.top(4)]), 1e-3)
    close(check.predicted, -graph.effect[list(map(graph.index, check.names))])
    assert check.downstream.nanmedian() > 0.5


def test_check_agrees_where_the_model_is_nearly_linear(toy):
    check = graph_of(toy("known"), "The nurse said that", targets=[(" she", " he")]).check(toy("known"), top=8)
    close(check.predicted, check.real, 0.1)
    assert check.correlation > 0.99 and check.same_sign > 0.3


def test_check_needs_the_graphs_own_model_and_transcoders(model, toy, loaded, tmp_path):
    _, transcoders = loaded()
    graph = graph_of(model, PROMPT, transcoders)
    saved = circuits.read(graph.prune().save(tmp_path / "graph.safetensors"))
    close(saved.check(model, transcoders, top=2).real, graph.prune().check(model, top=2).real)
    assert len(pickle.dumps(graph.settings)) < 1000
    with pytest.raises(ValueError, match="does not hold its transcoders"):
        saved.check(model)
    with pytest.raises(ValueError, match="not made with these transcoders"):
        saved.check(model, loaded(reads="stream")[1])
    with pytest.raises(ValueError, match="does not have the graph's activations"):
        graph.check(toy("llama"))


@pytest.mark.filterwarnings("error::circuits.runs.features.ReconstructionWarning")
def test_only_transcoders_that_miss_the_mlps_are_warned_of(toy, loaded):
    """A ReLU MLP is its own transcoder."""
    model, plain = toy("known"), toys.known_model().requires_grad_(False)
    own = [
        circuits.Dictionary(
            f"m{layer}", block.mlp.c_fc.weight.T, block.mlp.c_proj.weight, reads="mlp_input", centred=False
        )
        for layer, block in enumerate(plain.transformer.h)
    ]
    graph = graph_of(model, PROMPT, own)
    assert graph.settings["squared_error"] < 1e-9 and graph.replacement > 0.999
    close(dense(graph), dense(graph_of(model, PROMPT)), 1e-3)
    with pytest.warns(circuits.ReconstructionWarning, match="worse than zero does"):
        graph_of(model, PROMPT, loaded(sizes=(2, 16, 32))[1])


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"prompt": [PROMPT, PROMPT]}, TypeError, "explains one prompt"),
        ({"targets": [" New York"]}, ValueError, "several tokens"),
        ({"targets": []}, ValueError, "is empty"),
        ({"targets": [" he", " he"]}, ValueError, "given twice"),
        ({"targets": [(" he", " he")]}, ValueError, "minus itself"),
        ({"targets": [1.5]}, TypeError, "A target is a token"),
        ({"targets": [999]}, ValueError, "token id 999"),
        ({"targets": [("own", torch.ones(3), 1)]}, ValueError, "must be 32 finite numbers"),
        ({"targets": [("own", torch.ones(32), 0)]}, ValueError, "above 0"),
        ({"max_nodes": 0}, ValueError, "max_nodes must be a whole number"),
        ({"start": 7}, ValueError, "from 0 to 6"),
        ({"transcoders": "a/folder"}, TypeError, "Transcoders.load"),
        ({"transcoders": [feature_oracle.random_dictionary("m1")]}, ValueError, "is a sparse autoencoder"),
    ],
)
def test_bad_arguments_are_explained(model, arguments, error, message):
    with pytest.raises(error, match=message):
        graph_of(model, **{"prompt": PROMPT, **arguments})


def test_transcoders_of_another_model_are_refused(model, toy, built, loaded):
    with pytest.raises(ValueError, match=r"predict m2, which .* does not have"):
        graph_of(toy("known"), PROMPT, loaded()[1])
    with pytest.raises(UnsupportedModel, match="folded or centred"):
        graph_of(built("bridge-processed", "gpt2"), PROMPT, loaded()[1])
    with pytest.raises(ValueError, match="width of 8"):
        graph_of(model, PROMPT, loaded(sizes=(3, 16, 8))[1])


@pytest.mark.slow
def test_experts_have_no_neurons_but_take_transcoders(tiny, loaded):
    model, _ = tiny("mixtral")
    with pytest.raises(UnsupportedModel, match="give it transcoders"):
        graph_of(model, TOKENS)
    coder, transcoders = loaded(sizes=(2, 16, 32), own_output=True)
    graph = graph_of(model, TOKENS, transcoders, start=0)
    first = (graph.kind == UNIT) & (graph.layer == 0)
    close(dense(graph).sum(1)[first] + coder.biases[0, graph.unit[first]], graph.activation[first])


def test_a_retry_after_a_lack_of_memory_counts_nothing_twice(model, loaded, monkeypatch):
    transcoders = loaded(**CODERS["cross-layer"])[1]
    whole, through, errors = (
        graph_of(model, PROMPT, transcoders, **WHOLE),
        Sweep.through,
        [RuntimeError("out of memory")],
    )

    def failing(self, layer):
        if errors:
            raise errors.pop()
        return through(self, layer)

    monkeypatch.setattr(Sweep, "through", failing)
    with pytest.warns(UserWarning, match="ran out of memory"):
        close(graph_of(model, PROMPT, transcoders, **WHOLE).effect, whole.effect)


def test_a_bare_pair_of_targets_is_refused(model):
    with pytest.raises(ValueError, match="one difference or two targets"):
        graph_of(model, PROMPT, targets=(" she", " he"))
