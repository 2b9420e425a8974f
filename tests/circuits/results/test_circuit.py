import json
from dataclasses import replace
from itertools import product
from operator import and_, or_, sub, xor
from pathlib import Path

import networkx as nx
import numpy as np
import pytest

import circuits
from circuits import Circuit, Scores
from circuits.results.base import shareable
from interventions.core.graph import NOTHING_INTACT, Graph
from interventions.core.paths import FINISH, START, Paths
from interventions.core.spans import SpanGraph
from tests.support.edge_oracle import some_edges
from tests.support.oracle import close


@pytest.fixture
def scores(toy, family, task):
    return circuits.attribute(toy(family), task, "edges")


def on_a_path(circuit):
    """The edges between the input and the logits, by networkx."""
    graph = circuit.to_networkx()
    graph.add_nodes_from(["input", "logits"])
    after, before = nx.descendants(graph, "input") | {"input"}, nx.ancestors(graph, "logits") | {"logits"}
    return {data["name"] for a, b, data in graph.edges(data=True) if a in after and b in before}


@pytest.mark.parametrize("seed", range(10))
def test_pruning_keeps_the_edges_on_a_path(toy, family, edges, seed):
    circuit = Circuit.of(toy(family), some_edges(edges, 10 + 8 * seed, seed))
    assert set(circuit.pruned()) == on_a_path(circuit)


def test_a_circuit_has_the_size_asked_for_and_is_connected(scores):
    for size in [*range(1, 30), 100, len(scores)]:
        circuit = scores.circuit(size)
        assert len(circuit) == len(on_a_path(circuit)) == size
        top = scores.circuit(size, selection="top")
        assert set(top) <= set(scores.top(size)) and top == top.pruned()
        for each in circuit, top:
            assert each.settings["left_out"] == [name for name in scores.top(size) if name not in each]


def test_the_strongest_edge_is_connected_by_its_best_path(model, task):
    """Nothing among the best edges feeds a2.h0, and its best path is not its shortest."""
    scores = circuits.attribute(model, task, "edges")
    path = ["a2.h0->logits", "a1.h1->a2.h0<k>", "input->a1.h1<v>"]
    others = [name for name in scores.top(len(scores)) if "a2.h0" not in name and "a1.h1" not in name]
    ranked = [path[0], *others[:40], *path[1:], *others[40:]]
    values = scores.total.new_tensor([1 / (1 + ranked.index(name)) if name in ranked else 0 for name in scores])
    scores = replace(scores, total=values * scores.count, per_pair=None)
    assert set(scores.circuit(3)) == set(path) <= set(scores.circuit(20))
    assert "did not fit with a path from the input to the logits: a2.h0->logits" in repr(scores.circuit(1))


@pytest.mark.parametrize("over", [("edges",), ("edges@start", "edges@last")])
def test_the_cheapest_paths_are_those_of_networkx(over):
    graph = Graph.sized(n_layers=2, n_heads=2, n_kv_heads=1, d_model=8, mlps=True, parallel=False)
    paths = Paths.of(graph, NOTHING_INTACT) if over == ("edges",) else SpanGraph.of(graph, over).paths
    costs = np.random.default_rng(0).permutation(paths.edges.shape[1]) + 1.0
    theirs = nx.MultiDiGraph()
    theirs.add_weighted_edges_from([*zip(*paths.edges, costs, strict=True), *((*link, 0) for link in paths.links.T)])
    to = nx.shortest_path_length(theirs, source=START, weight="weight")
    onward = nx.shortest_path_length(theirs, target=FINISH, weight="weight")
    for edge, path in enumerate(paths.cheapest_through(np.arange(len(costs)), costs)):
        tail, head = paths.edges[:, edge]
        assert costs[path].sum() == (to[tail] + costs[edge] + onward[head] if tail in to and head in onward else 0)
        assert paths.pruned(paths.mask(path)).sum() == len(path)


def test_greedy_grows_back_from_the_logits(model, task):
    scores, chosen, nodes = circuits.attribute(model, task, "edges"), [], {"logits"}
    for _ in range(25):
        chosen.append(
            next(e for e in scores.top(len(scores)) if e not in chosen and e.split("->")[1].split("<")[0] in nodes)
        )
        nodes.add(chosen[-1].split("->")[0])
    assert scores.circuit(25, selection="greedy") == Circuit.of(model, chosen).pruned()


def test_set_operations(toy, model):
    a, b = Circuit.of(model, ["input->m0", "m0->logits"]), Circuit.of(model, ["m0 -> logits", "L0H1->1.2<v>"])
    assert [(a | b).edges, (a & b).edges, (a - b).edges, (a ^ b).edges] == [
        ["input->m0", "m0->logits", "a0.h1->a1.h2<v>"],
        ["m0->logits"],
        ["input->m0"],
        ["input->m0", "a0.h1->a1.h2<v>"],
    ]
    assert (
        (a | b).nodes == ["input", "a0.h1", "m0", "a1.h2", "logits"] and (1, 2) in b and b.heads == ["a0.h1", "a1.h2"]
    )
    with pytest.raises(ValueError, match="not from"):
        a | Circuit.of(toy("llama"), ["input->m0"])
    with pytest.raises(ValueError, match="over"):
        a | Circuit.of(model, ["m0"])


@pytest.mark.parametrize("operator", [or_, and_, sub, xor])
def test_a_combined_circuit_claims_neither_circuits_scores(model, task, tmp_path, operator):
    first, second = (circuits.attribute(model, task, "edges", metric=m).circuit(20) for m in ("log_prob", "kl"))
    both = circuits.read(operator(first, second).save(tmp_path / "both.json"))
    assert set(both) == operator(set(first), set(second)) and len(both) and both.scores.isnan().all()
    assert "log_prob" not in repr(both) and "largest score" not in repr(both) and both.plot().data
    assert [part["metric"] for part in (both | first).settings["parts"]] == ["log_prob", "kl", "log_prob"]
    assert task.clean[0] not in both.to_json()


def test_exports_hold_no_local_path(folder, model, task, tmp_path):
    circuit = circuits.attribute(model, task, "edges").circuit(5)
    written = [circuit.to_mib(tmp_path / "graph.json"), circuit.to_mib(tmp_path / "graph.pt")]
    written += [circuit.to_graphml(tmp_path / "graph.graphml")]
    written += [Circuit.from_mib(written[0], model=model).save(tmp_path / "read.json")]
    for path, place in product(written, [tmp_path, Path(folder("gpt2")).parent]):
        assert place.name.encode() not in path.read_bytes()


def test_graphml(scores, tmp_path):
    circuit = scores.circuit(40)
    graph = nx.read_graphml(circuit.to_graphml(tmp_path / "circuit.graphml"))
    summed = nx.to_pandas_edgelist(graph).groupby("name")["score"].sum()  # a shared edge is divided among its heads
    assert summed.to_dict() == pytest.approx({name: scores[name] for name in circuit})
    assert list(graph) == circuit.nodes


def test_mib_files_both_ways(scores, tmp_path):
    circuit = scores.circuit(40)
    path = circuit.to_mib(tmp_path / "circuit.json")
    again = Circuit.from_mib(path, helpful="positive")
    assert again == circuit
    close(again.scores.sort().values, circuit.scores.sort().values)
    content = json.loads(scores.to_mib(tmp_path / "importances.json").read_text())
    assert content["edges"]["m1->logits"]["score"] == -scores["m1->logits"]  # there, an edge that helps is positive
    assert "input->a0.h3<k>" in content["edges"]  # every query head has a key
    close(Scores.from_mib(tmp_path / "importances.json", helpful="positive").values, scores.values)


def test_mibs_own_file_has_the_opposite_sign(data):
    path = data / "circuit_tasks/saved_circuit/ioi-eap-ig.json"
    circuit, scores = Circuit.from_mib(path), Scores.from_mib(path)
    assert (len(circuit), len(circuit.nodes), len(scores)) == (756, 81, 32491)
    assert scores.top(1, needed=True) == ["a9.h9->logits"] and scores["a9.h9->logits"] < 0
    assert scores.settings["helpful"] == "negative"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.pop("edges"), '"cfg" and "edges"'),
        (lambda c: c["cfg"].update(n_heads="12"), "cfg.n_heads must be"),
        (lambda c: c["cfg"].update(n_layers=10**6), "no model that can be handled"),
        (lambda c: c["cfg"].update(d_model=768), "width 768, but"),
        (lambda c: c["edges"].update({"m2->m0": {}}), "Unknown edge 'm2->m0'"),
        (lambda c: c["edges"].update({"m0->m1": {"score": "high"}}), "the edge m0->m1 is"),
    ],
)
def test_a_malformed_mib_file_is_refused_by_name(model, tmp_path, change, message):
    path = Circuit.of(model, ["input->logits"]).to_mib(tmp_path / "graph.json")
    change(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))
    with pytest.raises(ValueError, match=f"graph.json is not a usable.*{message}"):
        Circuit.from_mib(path, model=model)


@pytest.mark.parametrize("suffix", [".json", ".safetensors"])
def test_results_about_circuits_save_read_and_show_themselves(model, task, tmp_path, suffix):
    scores = circuits.patch(model, task, "edges", top=2)
    circuit, nodes = scores.circuit(20), circuits.patch(model, task).circuit(3)
    curve, roc = circuits.faithfulness(model, task, scores), circuits.roc(scores, circuit)
    results = scores, circuit, nodes, Circuit.of(model, []), curve, roc, circuits.completeness(model, task, circuit)
    for index, result in enumerate(results):
        again = circuits.read(result.save(tmp_path / f"{index}{suffix}"))
        shared = result.provenance() | {"settings": shareable(result.settings)}
        assert again.provenance() == shared and again.to_frame().equals(result.to_frame())
        assert repr(again) == repr(result) and "<table" in again._repr_html_()
    assert circuits.read(tmp_path / f"0{suffix}").circuit(20) == circuit
    assert circuits.report(tmp_path / "report.html", *results).read_text().count('<div class="figure">') >= 9


def test_a_saved_circuit_with_an_unknown_edge_is_refused_by_name(model, tmp_path):
    path = Circuit.of(model, ["m0->m1"]).save(tmp_path / "circuit.json")
    path.write_text(path.read_text().replace("m0->m1", "m1->m0"))
    with pytest.raises(ValueError, match=r"circuit\.json .*m1->m0"):
        circuits.read(path)


def test_the_graph_draws_every_edge_and_node(model, task):
    circuit = circuits.attribute(model, task, "edges").circuit(50)
    figure = circuit.plot()
    lines = [trace for trace in figure.data if trace.showlegend is False and trace.mode == "lines"]
    drawn = {dash: sum(np.isnan(t.x).sum() for t in lines if t.line.dash == dash) for dash in ("dot", "dash")}
    assert drawn == {"dot": sum("<q>" in e for e in circuit), "dash": sum("<k>" in e for e in circuit)}
    assert sum(np.isnan(trace.x).sum() for trace in lines) == 50
    assert sorted(note.text for note in figure.layout.annotations) == sorted(circuit.nodes)
    assert len({(note.x, note.y) for note in figure.layout.annotations}) == len(circuit.nodes)


def test_colours_speak_of_helping_only_where_the_sign_means_that(model, task):
    effects = circuits.attribute(model, task, "edges")
    for scores, helps in (
        (effects, True),
        (replace(effects, metric="kl"), False),
        (replace(effects, importance=True), False),
    ):
        figures = [*scores.figures(), scores.circuit(8).plot()]
        legends = [figure.layout.meta["caption"] for figure in figures]
        legends.append(circuits.explore(model, task, scores, sizes=[8])._data()["colours"])
        assert [("works against" in legend) for legend in legends] == [helps] * len(legends)
        assert ("helps" in [trace.name for trace in figures[-1].data]) == helps
