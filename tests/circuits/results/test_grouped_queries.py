"""In the Llama toy, key-value head 0 serves query heads 0 and 1, and key-value head 1 serves heads 2 and 3."""

import pytest

import circuits
from circuits import Circuit
from interventions import hooks


def test_a_shared_edge_is_divided_among_the_heads_that_read_it(toy, task):
    scores = circuits.attribute(toy("llama"), task, "edges")
    circuit = scores.circuit(len(scores))
    graph, name = circuit.to_networkx(), "m0->a2.h1<v>"
    assert graph.size("score") == pytest.approx(float(scores.values.sum()))
    shares = {head: data for _, head, data in graph.edges(data=True) if data["name"] == name}
    each = {"name": name, "score": scores[name] / 2, "whole_score": scores[name], "serves": "a2.h2 to a2.h3"}
    assert shares == {"a2.h2": each, "a2.h3": each}
    texts = [text for trace in circuit.plot().data for text in trace.hovertext or ()]
    assert f"m0-&gt;a2.h1&lt;v&gt;<br>{scores[name]:.4g}<br>(serves a2.h2 to a2.h3)" in texts


@pytest.mark.parametrize(
    "call",
    [
        lambda model, task: circuits.patch(model, task, "a1.h3<v>"),
        lambda model, task: circuits.patch(model, task, "m0->L1H3<v>"),
        lambda model, task: circuits.path_patch(model, task, "m0", "a1.h3<v>"),
        lambda model, task: Circuit.of(model, ["input->a1.h3<v>"]),
        lambda model, task: hooks.ablate(model, "1.3<v>"),
        lambda model, task: circuits.attribute(model, task, "qkv", positions=["last"])["a1.h3<v>@last"],
    ],
)
def test_the_error_for_a_query_heads_value_names_the_head_that_serves_it(toy, task, call):
    with pytest.raises((ValueError, KeyError), match=r"a1\.h3 is served by key-value head 1: use a1\.h1<v>"):
        call(toy("llama"), task)


def test_tables_say_which_heads_a_key_serves(toy, task):
    model, sites = toy("llama"), ["a1.h1<k>", "a1.h1<q>"]
    scores = circuits.patch(model, task, sites)
    results = scores, scores.circuit(2), circuits.greedy(model, task, sites, 2)
    for result in *results, circuits.minimality(model, task, scores.circuit(2)):
        assert result.to_frame().set_index("name")["serves"].to_dict() == {sites[0]: "a1.h2 to a1.h3", sites[1]: ""}
        assert "a1.h2 to a1.h3" in repr(result) and "key-value head" in repr(result)
        assert "serves a1.h2 to a1.h3" in str(result.plot().data[0].customdata)
    assert "serves" not in repr(circuits.patch(toy("gpt2"), task, sites))
