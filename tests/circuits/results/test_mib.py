"""Graph files as EAP-IG and MIB write them, built here from their layout alone, for three layers of four heads."""

import json
import math
from fractions import Fraction

import pytest
import torch

import circuits
from circuits import Circuit, Scores
from interventions.model import shape_of

SOURCES = ["input", *(name for n in range(3) for name in (*(f"a{n}.h{h}" for h in range(4)), f"m{n}"))]
DESTINATIONS = [name for n in range(3) for name in (*(f"a{n}.h{h}<{x}>" for x in "qkv" for h in range(4)), f"m{n}")]
DESTINATIONS += ["logits"]


@pytest.fixture(params=[".json", ".pt"])
def theirs(request, model, tmp_path):
    """Writes a file with these scores, which are of edges or of nodes, and with `kept` in the graph."""
    cfg = {"n_layers": 3, "n_heads": 4, "d_model": shape_of(model).d_model, "parallel_attn_mlp": False}

    def as_json(scores, kept, dimensions):
        nodes = {name: {"in_graph": name in kept, "score": scores.get(name, math.nan)} for name in SOURCES}
        if dimensions is not None:
            nodes["m0"] |= {"neurons": dimensions.bool().tolist(), "neurons_scores": dimensions.tolist()}
        edges = {
            name: {"score": scores.get(name, 0.0), "in_graph": name in kept} for name in Circuit.of(model, "edges")
        }
        return json.dumps({"cfg": cfg, "nodes": {**nodes, "logits": {"in_graph": True}}, "edges": edges})

    def as_tensors(scores, kept, dimensions):
        names = [[f"{source}->{destination}" for destination in DESTINATIONS] for source in SOURCES]
        content = {
            "cfg": cfg,
            "src_nodes": SOURCES,
            "dst_nodes": DESTINATIONS,
            "edges_scores": torch.tensor([[scores.get(name, 0.0) for name in row] for row in names]).bfloat16(),
            "edges_in_graph": torch.tensor([[name in kept for name in row] for row in names]),
            "nodes_scores": torch.tensor([scores.get(name, math.nan) for name in SOURCES], requires_grad=True),
            "nodes_in_graph": torch.tensor([name in kept for name in SOURCES]),
        }
        content["edges_scores"][-1, 0] = -math.inf  # m2 comes after a0.h0, so this entry stands for no edge
        if dimensions is not None:
            content["neurons_scores"] = dimensions.repeat(len(SOURCES), 1)
            content["neurons_in_graph"] = content["neurons_scores"].bool()
        return content

    def write(scores, kept=(), dimensions=None):
        path = tmp_path / f"graph{request.param}"
        if request.param == ".json":
            path.write_text(as_json(scores, kept, dimensions))
        else:
            torch.save(as_tensors(scores, kept, dimensions), path)
        return path

    return write


def test_edges(theirs, model):
    scores = {"input->a0.h1<k>": 0.5, "a0.h1->a1.h2<v>": -1.0, "a1.h2->m1": 1.5, "m2->logits": 2.0}
    path = theirs(scores, kept=scores)
    read, circuit = Scores.from_mib(path, model=model), Circuit.from_mib(path)
    assert {name: -read[name] for name in read if read[name]} == scores
    assert dict(zip(circuit, (-circuit.scores).tolist(), strict=True)) == scores


@pytest.mark.parametrize("sign", [1, -1])
def test_node_scores_are_ranked_cut_and_evaluated(theirs, model, task, sign):
    scores = {**dict.fromkeys(SOURCES, 0.0), "input": sign * 1.0, "a1.h2": sign * 3.0, "m0": sign * -4.0}
    read = Scores.from_mib(theirs(scores), model=model)
    assert (read["a1.h2"], read["m0"], read.top(1, needed=True), len(read)) == (-3, 4, ["a1.h2"], 15)
    expected = circuits.evaluate(model, task, ["a1.h2", "m0"]).mean
    assert circuits.evaluate(model, task, read.circuit(2)).mean == expected
    assert read.figures()


def test_a_node_without_a_score_is_never_ablated(theirs, model):
    read = Scores.from_mib(theirs({"a1.h2": 3.0, "m1": 1.0}), model=model)
    assert read.circuit(1) == Circuit.of(model, ["a1.h2"], over=["a1.h2", "m1"])


def test_a_circuit_of_nodes(theirs, model):
    circuit = Circuit.from_mib(theirs({"a1.h2": 3.0, "m0": 1.0}, kept=["input", "m0", "a1.h2"]))
    assert circuit == Circuit.of(model, ["m0", "a1.h2"]) and circuit.scores.tolist() == [-1, -3]


def test_a_file_without_scores_gives_no_zeros(theirs):
    path = theirs({}, kept=["input->logits"])
    assert Circuit.from_mib(path).scores.isnan().tolist() == [True]
    with pytest.raises(ValueError, match=r"has no scores.*Circuit\.from_mib"):
        Scores.from_mib(path)
    with pytest.raises(ValueError, match=r"Every score .* is 0"):
        Scores.from_mib(theirs({}))


@pytest.mark.parametrize("kind", [Scores, Circuit])
def test_single_dimensions_are_refused(theirs, model, kind):
    path = theirs({}, ["m0", "m0->logits"], torch.arange(float(shape_of(model).d_model)))
    with pytest.raises(ValueError, match="single dimensions"):
        kind.from_mib(path)


def test_our_pt_file_has_their_layout(model, tmp_path):
    path = Circuit.of(model, ["input->a0.h1<k>", "a0.h1->logits"]).to_mib(tmp_path / "circuit.pt")
    content = torch.load(path, weights_only=True)
    assert (content["src_nodes"], content["dst_nodes"]) == (SOURCES, DESTINATIONS)
    assert content["edges_in_graph"].nonzero().tolist() == [[0, 5], [2, 39]]
    assert content["nodes_in_graph"].nonzero().tolist() == [[0], [2]]


def test_pt_and_json_agree_on_every_family(toy, family, task, tmp_path):
    circuit = circuits.attribute(toy(family), task, "edges").circuit(40)
    first, second = (Circuit.from_mib(circuit.to_mib(tmp_path / name)) for name in ("a.pt", "a.json"))
    assert first == second == circuit
    torch.testing.assert_close(first.scores.float(), second.scores.float())
    assert Circuit.from_mib((tmp_path / "a.json").rename(tmp_path / "json.pt")) == circuit


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.update(note=Fraction(1, 2)), "Python objects, which are not opened"),
        (lambda c: c.pop("cfg"), '"cfg"'),
        (lambda c: c.pop("edges_scores"), "'edges_scores' is missing"),
        (lambda c: c["src_nodes"].pop(), r"has the shape \[16, 40\]"),
        (lambda c: c["cfg"].update(n_layers=1), "the node 'a1.h0'"),
        (lambda c: c["edges_scores"].fill_(math.nan), "input->a0.h0<q> is not finite"),
    ],
)
def test_a_malformed_pt_file_is_refused_by_name(model, tmp_path, change, message):
    path = Circuit.of(model, ["input->logits"]).to_mib(tmp_path / "graph.pt")
    change(content := torch.load(path, weights_only=True))
    torch.save(content, path)
    with pytest.raises(ValueError, match=f"graph.pt is not a usable.*{message}"):
        Circuit.from_mib(path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ValueError, match="cut short"):
        Circuit.from_mib(path)
