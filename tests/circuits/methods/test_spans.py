"""Position-aware edges."""

import numpy as np
import pytest
import torch

import circuits
from circuits.results import choosing
from interventions import hooks
from interventions.core.errors import UnsupportedModel
from interventions.engines.edges.scores import _of_logit
from interventions.spaces import space_of
from tests.support import span_oracle, toys
from tests.support.calls import same
from tests.support.oracle import close
from tests.support.tiers import slow

SPANS = ("start", "who", "after_who", "last")
OVER = tuple(f"edges@{span}" for span in SPANS)
STEP = 1e-5
# The known circuit: a0.h1 carries the gender from the noun to every later token, and a1.h2 collects it.
LAST = {"a0.h1->m0@last", "m0->a1.h2<v>@last", "a1.h2<v>->a1.h2@last>last", "a1.h2->logits@last"}


def scored(model, task, **options):
    return circuits.attribute(model, task, "edges", positions="spans", **options)


def everywhere(model, circuit, over):
    """The position-aware circuit that has each edge at all spans, and all attention edges."""
    whole, edges = circuits.Circuit.of(model, "edges", over), set(circuit)
    return circuits.Circuit.of(model, [n for n in whole if n.split("@")[0] in edges or ">" in n.split("@")[1]], over)


@pytest.mark.parametrize("source", ["corrupt", "zero"])
def test_a_random_circuit_is_brute_force(toy, oracle, family, task, source):
    model, task = toy(family, torch.float64), task[1:5]
    names = np.array(circuits.Circuit.of(model, "edges", OVER).names)
    for share in 0.1, 0.7:
        kept = set(names[np.random.default_rng(0).random(len(names)) < share].tolist())
        ours = circuits.evaluate(model, task, circuits.Circuit.of(model, sorted(kept), OVER), source=source)
        theirs = [
            span_oracle.logit_diff(oracle(family), task, i, lambda n, k=kept: n not in k, source) for i in range(4)
        ]
        close(ours.per_pair[:, 0], theirs, 1e-5)


def test_ordinary_edges_and_values_score_their_finite_differences(toy, oracle, family, task):
    scores = scored(toy(family, torch.float64), task[1:3])
    names = ["input->a0.h0<q>@who", "m1->a2.h1<k>@after_who", "a0.h1->m1@last", "a1.h0<v>->a1.h0@who>last"]
    for name in [*names, "a0.h1<v>->a0.h" + ("3" if family == "llama" else "1") + "@who>after_who"]:
        up, down = (
            sum(span_oracle.logit_diff(oracle(family), task, i, lambda n, g=g, e=name: g * (n == e)) for i in (1, 2))
            for g in (STEP, -STEP)
        )
        assert abs(scores[name]) > 1e-5
        close(scores[name], (up - down) / (4 * STEP), 1e-6)


@pytest.mark.parametrize("name", ["a2.h0<k>->a2.h0@who>last", "a2.h0<q>->a2.h0@start>last"])
def test_queries_and_keys_score_the_exact_change_in_the_head(toy, oracle, family, task, name, monkeypatch):
    """The head's change from each pair of tokens alone is let through by a small share, which gives its first order."""
    hf, index, outputs, attending = oracle(family), 1, {}, span_oracle.attending

    def scaled(hf, attend):
        def changed(layer, *qkv):
            z = attend(layer, *qkv)
            return z if attend.__name__ == "keep" else torch.lerp(outputs.setdefault(layer, z), z, STEP)

        return attending(hf, changed)

    monkeypatch.setattr(span_oracle, "attending", scaled)
    plain, spans = span_oracle.logit_diff(hf, task, index, lambda n: 0), span_oracle.spans_of(hf, task, index)
    tokens = [(s, len(spans) - 1) for s, span in enumerate(spans) if f"@{span}>" in name]
    moved = [span_oracle.logit_diff(hf, task, index, name.__eq__, only=pair) - plain for pair in tokens]
    assert len(tokens) == 2 and abs(sum(moved)) > 1e-5 * STEP
    close(scored(toy(family, torch.float64), task[index : index + 1])[name], sum(moved) / STEP, 1e-5)


def test_a_key_that_has_all_the_attention_or_gets_it():
    logits = torch.tensor([[200.0, 0, 1], [0, 0, -torch.inf], [3, -torch.inf, -torch.inf]])
    changed, worth = (
        torch.tensor([[-200.0, 400, 1], [500, -9, -torch.inf], [7, -torch.inf, -torch.inf]]),
        torch.arange(3.0),
    )
    exact = [
        [(torch.where(worth == key, new, old).softmax(0) - old.softmax(0)) @ worth for key in range(3)]
        for old, new in zip(logits, changed, strict=True)
    ]
    close(_of_logit(logits, changed, worth.expand(3, 3)), exact)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"steps": 2, "metric": "kl"},
        {"method": "relp"},
        {"source": "mean", "steps": 2},
        {"direction": "denoise", "batch_size": 2},
    ],
    ids=str,
)
def test_the_spans_of_an_edge_sum_to_its_ordinary_score(toy, family, task, options):
    ordinary = circuits.attribute(toy(family), task, "edges", **options)
    by_span = scored(toy(family), task, **options)
    assert by_span.over == OVER and by_span.names[1] == f"{ordinary.names[0]}@who"
    close(by_span.values[: 4 * len(ordinary)].view(-1, 4).sum(1), ordinary.values, 1e-4)


@pytest.mark.parametrize(
    "kind", ["gemma2", "gpt_oss", *slow("qwen3", "mistral", "olmo2", "cohere", "opt", "qwen3_moe")]
)
def test_other_families_on_prompts_without_slots(tiny, kind):
    model = tiny(kind)[0]
    task = circuits.Task(
        [[0, 3, 4, 5, 6, 7, 8], [0, 9, 4, 5, 6, 7, 3]], [[0, 3, 9, 5, 6, 7, 8], [0, 3, 4, 5, 6, 7, 3]], [4, 5], [5, 6]
    )
    scores, value = scored(model, task), circuits.attribute(model, task, "a1.h0<v>")["a1.h0<v>"]
    assert scores.circuit(5).spans == (*"012345", "last")
    values = [scores[name] for name in scores if name.startswith("a1.h0<v>->")]
    assert sum(values) == pytest.approx(value, rel=1e-3, abs=1e-5)
    circuit = circuits.attribute(model, task, "edges").circuit(25)
    ours, theirs = (circuits.evaluate(model, task, c) for c in (everywhere(model, circuit, scores.over), circuit))
    close(ours.per_pair, theirs.per_pair, 1e-3)


def test_any_model_the_user_has_and_long_answers(any_model, toy, family):
    task = circuits.Task.from_template(
        ["The {who} said that", "The {who} went home because"],
        [{"who": "nurse"}, {"who": "young old dancer"}],
        [{"who": "man"}, {"who": "king"}],
        [" she ran", " he"],
        [" he said that", " she went"],
    )
    scores, expected = (scored(model, task) for model in (any_model, toy(family)))
    close(scores.values, expected.values, 2e-4)
    circuit = circuits.attribute(any_model, task, "edges").circuit(30)
    ours, theirs = (circuits.evaluate(any_model, task, c) for c in (everywhere(any_model, circuit, OVER), circuit))
    close(ours.per_pair, theirs.per_pair, 1e-4)


@pytest.mark.parametrize("method", ["attribute", "prune", "discover"])
def test_the_known_circuit_is_found_with_its_positions(toy, method, tmp_path):
    model, task, size = toy("known"), toys.known_task(), 14
    if method == "attribute":
        circuit = scored(model, task, steps=5).circuit(size)
    else:
        found = getattr(circuits, method)(model, task, size=size, positions="spans", steps=20, candidates=60)
        circuit = getattr(found, "mask", found)
    assert len(circuit) == size and circuit.pruned() == circuit and circuit.spans
    assert {*LAST, "input->a0.h1<v>@who", "a0.h1<v>->a0.h1@who>last"} <= set(circuit)
    assert set(circuit.without_positions()) >= toys.KNOWN_EDGES and set(circuit.heads) >= {"a0.h1", "a1.h2"}
    assert "a0.h1->m0" in circuit and "L1H2@last" in circuit and "a1.h2->logits@who" not in circuit
    assert circuits.faithfulness(model, task, circuit).to_frame()["faithfulness"][0] > 0.99
    same(circuits.read(circuit.save(tmp_path / "circuit.json")), circuit)
    assert circuit.to_graphml(tmp_path / "circuit.graphml").exists()
    assert circuit.plot().layout.xaxis.ticktext[-1] == "last" and circuit.to_frame()["attention"].any()


@pytest.mark.parametrize("selection", ["connected", "top", "greedy"])
def test_every_chosen_edge_is_on_a_path(toy, family, task, selection):
    scores = scored(toy(family), task)
    for size in 1, 7, 60, 400:
        circuit = scores.circuit(size, selection=selection)
        assert circuit.pruned() == circuit and len(circuit) <= size
        assert selection != "connected" or len(circuit) >= size - 2 * (size < 60)
    # An edge into a key is of no use without an attention edge that reads it.
    unread = circuits.Circuit.of(toy(family), ["input->a0.h0<k>@who", "a0.h0->logits@last"], OVER)
    read = unread | circuits.Circuit.of(toy(family), "a0.h0<k>->a0.h0@who>last", OVER)
    assert len(unread.pruned()) == 0 and len(read.pruned()) == 3 and "attention edges" in repr(read)


def test_a_ranking_whose_top_holds_no_path_still_fills_a_circuit(toy, family):
    paths, rng = space_of(toy(family), OVER).paths(None), np.random.default_rng(0)
    for size in range(1, 40, 3):
        chosen = choosing.connected(paths, rng.permutation(paths.edges.shape[1]), size)
        assert size - 2 <= len(chosen) <= size and paths.pruned(paths.mask(chosen)).sum() == len(chosen)


def test_curves_comparisons_and_minimality(model, task):
    scores = scored(model, task)
    curve = circuits.faithfulness(model, task, scores, sizes=[20, len(scores)]).to_frame()
    assert curve.query("ranking == 'absolute'")["faithfulness"].iloc[-1] == pytest.approx(1, abs=1e-3)
    assert circuits.compare(model, task, {"a": scores, "b": scores.circuit(20)}, 20).overlap.min() == 1
    circuit = scores.circuit(12)
    each, rest = circuits.minimality(model, task, circuit), circuit - circuits.Circuit.of(model, circuit.names[0], OVER)
    whole, less = (circuits.evaluate(model, task, c, positions="spans").mean for c in (circuit, rest))
    close(each.values[0], less - whole, 1e-4)
    assert scores.plot().data and each.plot().data and len(scores.to_frame()) == len(scores)


def test_token_edges(model):
    task = toys.mixed_task()[:2]  # start, who, after_who and last have 2, 1, 1, 1 tokens, and 2, 2, 2, 1
    names = ["input->m0@who", "m0->logits@last", "a0.h0<v>->a0.h0@start>after_who", "a0.h0<k>->a0.h0@who>who"]
    assert circuits.token_edges(model, task, circuits.Circuit.of(model, names, OVER)) == 1.5 + 1 + 3 + 2
    ordinary = circuits.Circuit.of(model, ["input->a0.h0<v>", "a0.h0->logits"])
    assert circuits.token_edges(model, task, ordinary) == 6 + 1 + 3 * (15 + 28) / 2
    whole = [circuits.token_edges(model, task, circuits.Circuit.of(model, "edges", over)) for over in (None, OVER)]
    assert whole[0] == whole[1]


def test_a_slot_called_spans_keeps_its_meaning(model):
    task = circuits.Task.from_template("The {spans} said", [{"spans": "nurse"}], [{"spans": "man"}], " she", " he")
    close(scored(model, task).values, circuits.attribute(model, task, "edges", positions=2).values)


def test_refusals(model, task):
    circuit, plain = (
        scored(model, task).circuit(9),
        circuits.Task(task.clean, task.corrupt, task.answers, task.wrong_answers),
    )
    named = circuits.Task.from_template("The {start} said", [{"start": "nurse"}], [{"start": "man"}], " she", " he")
    for call, message in [
        (lambda: scored(model, plain), "share none, and differ in length"),
        (lambda: scored(model, named), "name of another span"),
        (lambda: circuits.attribute(model, task, "heads", positions="spans"), "is for over='edges'"),
        (lambda: circuits.evaluate(model, plain, circuit), "lacks who"),
        (lambda: circuits.evaluate(model, plain, scored(model, plain[:1]).circuit(9)), "prompts of 5 tokens"),
        (lambda: circuits.evaluate(model, task, circuit, positions="who"), "Leave positions= out"),
        (lambda: circuits.prune(model, task, size=5, positions="spans", validation=plain), "lacks who"),
        (lambda: circuits.prune(model, task, size=5, positions="spans", compile=True), "Leave compile out"),
        (lambda: circuits.attribute(model, task, OVER, positions="each"), "Leave positions= out"),
        (lambda: circuit.to_mib("unwritten.json"), "without_positions"),
        (lambda: circuits.roc([circuit], circuit), "without_positions"),
        (lambda: circuits.Circuit.of(model, "input->m0@whom", OVER), "with the spans start, who"),
        (lambda: circuit | circuit.without_positions(), "Use the same"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(UnsupportedModel, match="need the fused engine"):
        scored(model, task, engine="hooks")
    with model.hooks(hooks.ablate(model, "a0.h0")), pytest.raises(UnsupportedModel, match="no hooks of yours"):
        circuits.evaluate(model, task, circuit)
