"""A result says what each of its members is, without anyone parsing a name."""

import pandas as pd
import pytest

import circuits
from interventions.core.sites import read_site


def row(result, name, *columns):
    found = result.to_frame().set_index("name").loc[name, list(columns)]
    return [None if pd.isna(value) else value for value in found]


def test_sites_have_their_kind_layer_and_unit(model, task):
    scores = circuits.attribute(model, task, ["a1.h2", "a2.h0<k>", "m1", "m2.n5", "r2"], positions="last")
    expected = {
        "a1.h2": ["head", 1, 2, None],
        "a2.h0<k>": ["k", 2, 0, None],
        "m1": ["mlp", 1, None, None],
        "m2.n5": ["neuron", 2, None, 5],
        "r2": ["residual", 2, None, None],
    }
    for name, member in zip(scores.names, scores.members, strict=True):
        assert [member.kind, member.layer, member.head, member.neuron] == expected[name]
        assert row(scores, name, "kind", "layer", "head", "neuron", "position") == [*expected[name], "last"]
    assert list(scores.to_frame())[:5] == ["name", "score", "low", "high", "count"]
    assert list(scores.summary()) == ["name", "score", "low", "high"]


def test_the_table_pivots_into_the_grid_of_heads(model, task):
    scores = circuits.patch(model, task)
    grid = scores.to_frame().pivot(index="layer", columns="head", values="score")
    assert grid.shape == (model.cfg.n_layers, model.cfg.n_heads) and grid.loc[2, 1] == scores["a2.h1"]


@pytest.mark.parametrize(("positions", "expected"), [([2, -1], [2, -1]), (["who+last", 1], ["who+last", "1"])])
def test_positions_are_numbers_if_all_are(model, task, positions, expected):
    frame = circuits.patch(model, task, ["m0+m1", "m2"], positions=positions).to_frame()
    assert frame["position"].tolist() == expected * 2
    assert frame[["member", "kind"]][::2].to_numpy().tolist() == [["m0+m1", "set"], ["m2", "mlp"]]


def test_edges_have_both_ends_also_after_saving(model, task, tmp_path):
    scores = circuits.read(circuits.attribute(model, task, "edges").save(tmp_path / "edges.safetensors"))
    columns = "writer", "writer_layer", "writer_head", "reader", "layer", "head"
    for result in scores, circuits.Circuit.of(model, "edges"):
        assert row(result, "a0.h1->a2.h3<v>", *columns) == ["a0.h1", 0, 1, "a2.h3<v>", 2, 3]
        assert row(result, "input->m1", *columns) == ["input", None, None, "m1", 1, None]
        assert row(result, "m0->logits", *columns) == ["m0", 0, None, "logits", None, None]
    (edge,) = scores.members[scores.index("m0->a1.h0<q>")].parts
    assert (edge.writer, edge.reader) == (read_site("m0"), read_site("a1.h0<q>"))


def test_rows_that_are_no_part_of_the_model_get_no_such_columns(model, task):
    assert "layer" not in circuits.completeness(model, task, ["a0.h0", "m1"], subsets=1).to_frame()
