import pytest
import torch
import transformers

import circuits
from circuits.cli import main
from tests.support import feature_oracle, language, toys
from tests.support.oracle import close


@pytest.mark.parametrize("over", ["edges", "nodes"])
def test_each_stop_is_a_circuit_with_its_own_faithfulness_and_attention(model, folder, task, over):
    scores = circuits.attribute(model, task, over)
    explorer = circuits.explore(model, task, scores, sizes=[9, 4], example=1)
    for row in explorer.to_frame().itertuples():
        assert explorer.circuit(row.size) == scores.circuit(row.size)
        alone = circuits.faithfulness(model, task, scores.circuit(row.size)).to_frame().iloc[0]
        close([row.faithfulness, row.low, row.high, row.kl], alone[["faithfulness", "low", "high", "kl"]].tolist())
    close(explorer.scores[0], [scores[explorer.names[0]], *scores.interval(explorer.names[0])])

    plain = transformers.AutoModelForCausalLM.from_pretrained(folder("gpt2"), attn_implementation="eager").eval()
    patterns = plain(torch.tensor([language.ids(task.clean[1])]), output_attentions=True).attentions
    assert "".join(explorer.tokens[1:]) == task.clean[1] and explorer.heads
    for name, pattern in zip(explorer.heads, explorer.attention, strict=True):
        close(pattern, patterns[int(name[1])][0, int(name[-1])].detach())


def test_a_circuit_is_explored_up_to_the_whole_of_it(model, task):
    circuit = circuits.attribute(model, task, "edges").circuit(40)
    explorer = circuits.explore(model, task, circuit)
    stops = list(map(explorer.circuit, explorer.sizes))
    assert len(stops) > 2 and stops[-1] == circuit and all(stop == stop.pruned() for stop in stops)


@pytest.mark.parametrize(
    ("over", "options", "message"),
    [
        ("residual", {}, "edges, heads and MLPs"),
        ("heads", {"sizes": [13]}, "from 1 to 12"),
        ("heads", {"example": 6}, "from 1 to 6"),
    ],
)
def test_bad_arguments(model, task, over, options, message):
    with pytest.raises(ValueError, match=message):
        circuits.explore(model, task, circuits.patch(model, task, over), **options)


def test_the_command_explores_what_another_verb_wrote(folder, tmp_path):
    shared = ["--model", str(folder("known")), "--task", str(toys.known_task().to_table(tmp_path / "pairs.xlsx"))]
    assert (
        main(
            ["attribute", *shared, "--over", "edges", "--out", str(tmp_path / "a"), "--table", str(tmp_path / "a.csv")]
        )
        == 0
    )
    assert (
        main(["explore", *shared, "--circuit", str(tmp_path / "a"), "--sizes", "4", "9", "--out", str(tmp_path / "b")])
        == 0
    )
    assert set(circuits.read(tmp_path / "b").circuit()) == toys.KNOWN_EDGES
    assert (
        "<iframe" in (tmp_path / "b/report.html").read_text() and "a1.h2->logits," in (tmp_path / "a.csv").read_text()
    )


def test_a_size_is_the_same_circuit_in_faithfulness_and_in_the_explorer(model, task):
    scores = circuits.attribute(model, task, "edges")
    size = next(size for size in range(3, 40) if len(scores.circuit(size, selection="top")) < size)
    explored = circuits.explore(model, task, scores, sizes=[size], describe=0).to_frame().iloc[0]
    curve = circuits.faithfulness(model, task, scores, sizes=[size]).summary().iloc[0]
    close(curve[["size", "faithfulness", "kl"]].tolist(), explored[["size", "faithfulness", "kl"]].tolist())
    mib = circuits.faithfulness(model, task, scores, sizes=[size], selection="top")
    assert mib.summary()["size"].iloc[0] < size and "less than was asked for" in mib.text()


@pytest.mark.parametrize(("kind", "source"), [("nodes", "mean"), ("features", "corrupt"), ("spans", "corrupt")])
def test_a_nodes_panel_has_what_describe_finds(toy, kind, source):
    model, task = toy("gpt2"), toys.known_task()[::3]
    features = feature_oracle.random_dictionary("r1", model.cfg.d_model, k=3)
    over = {
        "nodes": {"over": "nodes"},
        "features": {"over": features},
        "spans": {"over": "edges", "positions": "spans"},
    }
    scores = circuits.attribute(model, task, **over[kind])
    explorer = circuits.explore(model, task, scores, sizes=[12 if kind == "spans" else 4], describe=99, source=source)
    assert len(explorer.panels) > 1
    for node, panel in explorer.panels.items():
        site, _, span = node.partition("@")
        positions = span if span == "last" or span.isdecimal() or span in task.slots[0] else "all"
        alone = circuits.describe(model, task, site, positions=positions, source=source).panel()
        assert panel["findings"] == alone["findings"] and panel["tables"] == alone["tables"][: len(panel["tables"])]


def test_a_checkpoint_of_other_sizes_leaves_each_node_its_own_panel(toy, tmp_path):
    model, task = toy("gpt2"), toys.known_task()[::3]
    scores, path = circuits.attribute(model, task, "edges"), tmp_path / "explorer.safetensors"
    circuits.explore(model, task, scores, sizes=[3, 10, 40], checkpoint=path)
    resumed, fresh = (circuits.explore(model, task, scores, sizes=[40], checkpoint=each) for each in (path, None))
    assert resumed.panels == fresh.panels
