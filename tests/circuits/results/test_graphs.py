"""What an attribution graph says of itself, against a dense computation. No model runs here."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import circuits
from tests.support import dense_graphs
from tests.support.dense_graphs import ERROR, LOGIT, TOKEN, UNIT, dense, random_graph


@pytest.fixture(params=[0, 2], ids=["whole", "with omitted inputs"])
def graph(request):
    return random_graph(request.param, omitted=request.param)


def weights_by_name(graph):
    return {(edge.source, edge.target): edge.weight for edge in graph.edges().itertuples()}


def test_influence_and_scores_are_those_of_the_dense_matrix(graph):
    matrix, weights, kind = dense(graph)
    influence = dense_graphs.influence(matrix, weights)
    np.testing.assert_allclose(graph.to_frame()["influence"], influence[:-1], atol=1e-12)
    assert (graph.replacement, graph.completeness) == pytest.approx(dense_graphs.scores(matrix, weights, kind))
    assert graph.top(3) == [graph.names[node] for node in np.argsort(-influence * (kind == UNIT))[:3]]
    leaving = graph.edges().groupby("source")["influence"].sum()
    np.testing.assert_allclose(leaving, [influence[graph.index(name)] for name in leaving.index], atol=1e-12)


def test_a_graph_that_can_be_scored_by_hand():
    """The logit gets 3 from the feature and -1 from the error. The feature gets 1 from the token, and omits 1."""
    tensors = {"kind": [TOKEN, UNIT, ERROR, LOGIT], "layer": [-1, 0, 0, 1], "position": [0] * 4, "unit": [5, 2, -1, 9]}
    tensors |= {"source_node": [0, 1, 2], "target_node": [1, 3, 3], "weight": [1.0, 3, -1], "omitted": [0.0, 1, 0, 0]}
    tensors |= {"activation": [0.0] * 4, "probability": [0.8]}
    fields = {name: torch.tensor(values) for name, values in tensors.items()} | random_graph().provenance()
    graph = circuits.results.AttributionGraph(**fields, prompt="a", tokens=("a",), targets=(" b",), basis="neurons")
    assert graph.names == ("input@0", "m0.n2@0", "m0.error@0", "logit ' b'")
    assert graph.influence.tolist() == pytest.approx([0.3, 0.6, 0.2, 0])
    assert (graph.replacement, graph.completeness) == pytest.approx((0.3 / 0.8, 1 - 0.5 / 2.2))
    assert replace(graph, probability=graph.probability * 1e-15).replacement == pytest.approx(graph.replacement)
    alone = graph.subgraph([])
    assert alone.replacement == 0 and alone.edges().empty and alone.supernodes() == {}
    assert alone.plot().layout.annotations and "0 neurons" in repr(alone) and alone.widget()


@pytest.mark.parametrize(("nodes", "edges"), [(0.8, 0.98), (0.6, 0.7), (0.95, 0.5)])
def test_pruning_is_the_papers_and_counts_what_it_removes_as_error(graph, nodes, edges):
    matrix, weights, kind = dense(graph)
    kept, links = dense_graphs.pruned(matrix, weights, kind, nodes, edges)
    pruned = graph.prune(nodes, edges)
    assert pruned.names == tuple(np.array(graph.names)[kept[:-1]]) and 5 < len(pruned) < len(graph)
    assert weights_by_name(pruned) == {(graph.names[s], graph.names[t]): matrix[t, s] for t, s in np.argwhere(links)}

    left = matrix * links
    left[:, -1] = abs(matrix * ~links).sum(1)
    assert (pruned.replacement, pruned.completeness) == pytest.approx(dense_graphs.scores(left, weights, kind))
    assert pruned.replacement < graph.replacement
    heads, before = (each.edges().set_index(["source", "target"])["heads"] for each in (pruned, graph))
    assert heads.equals(before[heads.index]) and heads.str.contains(r"^a\d\.h\d [+-]").any()


def test_pruning_to_a_size_keeps_the_most_influential(graph):
    kept = set(graph.prune(size=12).top(100))
    assert len(kept) > 6 and kept <= set(graph.top(12))


def test_a_subgraph_is_scored_as_if_the_other_nodes_were_errors(graph):
    matrix, weights, kind = dense(graph)
    chosen = graph.top(20)[::2]
    others = [node for node, name in enumerate(graph.names) if kind[node] == UNIT and name not in chosen]
    matrix[others], kind[others] = 0, ERROR
    part = graph.subgraph(chosen)
    assert (part.replacement, part.completeness) == pytest.approx(dense_graphs.scores(matrix, weights, kind))
    assert set(part.top(100)) == set(chosen)
    assert graph.subgraph(graph.names).replacement == pytest.approx(graph.replacement)


def test_supernodes_find_planted_twins_and_sum_their_edges():
    """A twin has another node's inputs and outputs. The opposite has its inputs, but outputs of the other sign."""
    graph = random_graph(layers=4, width=6)
    first, twin, opposite = (graph.index(f"m2.f{unit}@1") for unit in range(3))
    matrix = dense(graph)[0][:-1, :-1]
    matrix[twin], matrix[:, twin] = 0.5 * matrix[first], 0.1 * matrix[:, first]
    matrix[opposite], matrix[:, opposite] = matrix[first], -matrix[:, first]
    target, source = map(torch.tensor, matrix.nonzero())
    no_heads = dict.fromkeys(("carried", "carrier_layer", "carrier_head", "carrier_weight"))
    graph = replace(
        graph, source_node=source, target_node=target, weight=torch.tensor(matrix)[target, source], **no_heads
    )

    groups = graph.supernodes(0.99)
    assert groups == {"m2.f0@1 and 1 more: ' she'": ("m2.f0@1", "m2.f1@1")}
    assert all(len({name.partition("@")[2] for name in names}) == 1 for names in graph.supernodes(0.1).values())
    summed = graph.edges({"pair": ("m2.f0@1", "m2.f1@1")}).query("source == 'pair'")
    expected = [matrix[graph.index(name), [first, twin]].sum() for name in summed["target"]]
    assert len(summed) and summed["weight"].tolist() == pytest.approx(expected)
    assert "she (2)" in [note.text for note in graph.plot(5, groups).layout.annotations]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda graph: graph.prune(30), "give size="),
        (lambda graph: graph.prune(edges=0), "edges must be above 0"),
        (lambda graph: graph.prune(0.5, size=3), "only one"),
        (lambda graph: graph.subgraph(["m1.f2"]), "no node 'm1.f2'. Did you mean"),
        (lambda graph: graph.edges({"a": ["m1.f2@0"], "b": ["m1.f2@0"]}), "only one supernode"),
        (lambda graph: replace(graph, source_node=graph.source_node + len(graph)), "out of range"),
        (lambda graph: replace(graph, source_node=graph.target_node), "higher layer"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call(random_graph())


@pytest.mark.parametrize("suffix", [".json", ".safetensors"])
def test_a_pruned_graph_is_read_back(graph, suffix, tmp_path):
    pruned = graph.prune()
    opened = circuits.read(pruned.save(tmp_path / f"graph{suffix}"))
    assert opened.to_frame().equals(pruned.to_frame()) and opened.edges().equals(pruned.edges())
    assert opened.replacement == pruned.replacement and opened.widget() == pruned.widget()


def test_neuronpedias_file_has_what_its_viewer_needs(graph, tmp_path):
    groups = {"best": [*graph.top(2), graph.top(1000)[-1]]}
    content = json.loads(graph.to_neuronpedia(tmp_path / "graph.json", supernodes=groups).read_text())
    pruned, nodes, about = graph.prune(), content["nodes"], content["metadata"]
    assert (about["slug"], about["scan"], about["prompt"]) == ("the-nurse-said", "toy", "".join(about["prompt_tokens"]))
    types = {"node_id": str, "feature": int, "layer": str, "ctx_idx": int, "feature_type": str, "jsNodeId": str}
    assert all(type(node[key]) is wanted for node in nodes for key, wanted in (types | {"clerp": str}).items())
    name_of = {node["node_id"]: name for node, name in zip(nodes, pruned.names, strict=True)}
    links = {(name_of[link["source"]], name_of[link["target"]]): link["weight"] for link in content["links"]}
    assert len(name_of) == len(pruned) and links == pytest.approx(weights_by_name(pruned), rel=1e-5)
    assert [name_of.get(each, each) for each in content["qParams"]["supernodes"][0]] == ["best", *graph.top(2)]

    features = [node for node in nodes if node["feature_type"] == "cross layer transcoder"]
    for node in features:  # the viewer undoes Cantor's pairing
        diagonal = int(((8 * node["feature"] + 1) ** 0.5 - 1) / 2)
        index = node["feature"] - diagonal * (diagonal + 1) // 2
        assert name_of[node["node_id"]] == f"m{diagonal - index}.f{index}@{node['ctx_idx']}"
    assert name_of[min(features, key=lambda node: node["influence"])["node_id"]] == pruned.top(1)[0]
    assert [node["clerp"] for node in nodes if node.get("is_target_logit")] == ['Output " she" (p=0.600)']
