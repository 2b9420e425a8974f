"""Attention knockout, and exact patching of position-aware edges."""

from functools import partial

import pytest
import torch
import transformers

import circuits
from interventions import hooks
from interventions.core.masks import with_mask
from tests.support import span_oracle, toys
from tests.support.oracle import close
from tests.support.tiers import slow
from tests.support.tracing_oracle import blocked, noised

TASK = toys.mixed_task()[[1, 2]]
SUBJECTS = [[2, 3], [3]]


def layers(*numbers):
    return [(layer, head) for layer in numbers for head in range(4)]


def effects(hf, heads, queries, keys, gate=1.0):
    """The change in the logit difference of each pair. `queries` and `keys` get its subject and its length."""
    found = []
    for index, subject in enumerate(SUBJECTS):
        tokens = hf.tokens(TASK.clean[index])
        with blocked(hf.model, heads, queries(subject, len(tokens)), keys(subject, len(tokens)), gate):
            logits = hf.logits(tokens)
        found.append(hf.logit_diff(logits, TASK, index) - hf.logit_diff(hf.logits(tokens), TASK, index))
    return torch.stack(found)


POSITIONS = {
    "who": lambda subject, length: subject,
    "who[-1]+0": lambda subject, length: [subject[-1], 0],
    "last": lambda subject, length: [length - 1],
    "all": lambda subject, length: list(range(1, length)),  # the first token has no other key than itself
}


@pytest.mark.parametrize("keys, queries", [("who", "last"), ("last", "last"), ("who[-1]+0", "all")])
def test_layers_windows_and_heads_are_brute_force(toy, oracle, family, engine, keys, queries):
    model, options = toy(family), {"keys": keys, "queries": queries, "engine": engine}
    scores = circuits.knockout(model, TASK, window=2, **options)
    assert scores.names == ("a0", "a1", "a2") and scores.values.abs().min() > 1e-4
    for column, window in enumerate([layers(0), layers(0, 1), layers(1, 2)]):
        close(scores.per_pair[:, column], effects(oracle(family), window, POSITIONS[queries], POSITIONS[keys]))
    heads = circuits.knockout(model, TASK, ["2.1", "a0.h3+a1"], **options)
    assert heads.names == ("a2.h1", "a0.h3+a1")
    for column, some in enumerate([[(2, 1)], [(0, 3), *layers(1)]]):
        close(heads.per_pair[:, column], effects(oracle(family), some, POSITIONS[queries], POSITIONS[keys]))


def test_the_hook_function_on_any_model(any_model, oracle, family):
    tokens = circuits.tokenize(any_model, TASK)

    def margins(fwd):
        clean = tokens.clean
        logits = any_model.run_with_hooks(clean.ids, attention_mask=clean.attention_mask, fwd_hooks=fwd)
        logits = logits[clean.slots["last"]]
        return logits[range(2), tokens.answers] - logits[range(2), tokens.wrong_answers]

    fwd = hooks.knockout(any_model, "a1", keys="who") + hooks.knockout(any_model, ["a1", "a2.h0"], keys="who")
    expected = effects(oracle(family), [*layers(1), (2, 0)], POSITIONS["last"], POSITIONS["who"])
    close(margins(fwd) - margins([]), expected)
    close(circuits.knockout(any_model, TASK, "a1+a2.h0", keys="who").per_pair[:, 0], expected)


@pytest.mark.parametrize("kind", ["gpt_oss", *slow("gemma2", "mistral", "opt", "qwen3", "lfm2", "deepseek_v3")])
def test_sinks_caps_and_sliding_windows(tiny, kind, engine):
    (model, hf), tokens = tiny(kind), [0, 9, 31, 17, 18, 19]
    task = circuits.Task([tokens], answers=[22])
    scores = circuits.knockout(model, task, window=3, keys="4", queries="4+5", metric="relative_prob", engine=engine)
    with blocked(hf.model, layers(0, 1), [4, 5], [4]):
        after = hf.logits(tokens)[-1].softmax(0)[22]
    close(scores["a1"], after / hf.logits(tokens)[-1].softmax(0)[22] - 1, 1e-4)


def test_an_encoder(folder, toy, engine):
    model, hf = toy("bert"), transformers.AutoModelForMaskedLM.from_pretrained(folder("bert")).eval()
    values = [{"who": "old nurse"}, {"who": "man"}]
    task = circuits.Task.from_template("[MASK] said the {who} ran", values, answers="she")
    tokens = circuits.tokenize(model, task[1])
    with blocked(hf, layers(1), [1], [4]):
        after = hf(tokens.clean.ids).logits
    change = after.log_softmax(-1) - hf(tokens.clean.ids).logits.log_softmax(-1)
    close(circuits.knockout(model, task, keys="who", engine=engine).per_pair[1, 1], change[0, 1, int(tokens.answers)])


def test_a_key_that_has_all_the_attention():
    scores = torch.tensor([[500.0, 1, 2], [3, -torch.inf, -torch.inf]])
    pattern = with_mask(lambda mask: mask * torch.tensor([0, 1, 1]), scores).softmax(-1)
    close(pattern, [[0, *torch.tensor([1.0, 2]).softmax(0)], [1, 0, 0]])


def test_masks_are_sites_of_other_methods(toy, oracle, family, engine):
    model, options = toy(family, torch.float64), {"source": "without:who", "positions": "last", "engine": engine}
    scores = circuits.attribute(model, TASK, "masks", **options)
    up, down = (effects(oracle(family), [(1, 2)], POSITIONS["last"], POSITIONS["who"], gate) for gate in (1e-2, -1e-2))
    close(scores.per_pair[:, scores.index("a1.h2<mask>")], (up - down) / 2e-2, 2e-4)
    layer = partial(effects, oracle(family), layers(1), POSITIONS["last"], POSITIONS["who"])
    integrated = circuits.attribute(model, TASK, [f"a1.h{head}<mask>" for head in range(4)], steps=2, **options)
    close(integrated.per_pair.sum(1), (layer(0.01) - layer(-0.01) + layer(0.51) - layer(0.49)) / 4e-2, 2e-4)
    # With only these masks kept, all other heads are blocked. The circuit remembers the keys and the queries.
    circuit = scores.circuit(3)
    others = [
        (member.layer, member.head) for member, name in zip(scores.members, scores, strict=True) if name not in circuit
    ]
    change = (
        circuits.evaluate(model, TASK, circuit, engine=engine).per_pair[:, 0]
        - circuits.behaviour(model, TASK).margins[:, 0]
    )
    close(change, effects(oracle(family), others, POSITIONS["last"], POSITIONS["who"]))
    assert scores.plot().data and circuit.plot().data


@pytest.mark.filterwarnings("ignore:The fused engine cannot run")
def test_a_knockout_in_a_noised_run(model, oracle):
    hf, noisy = oracle(), TASK[0].noised("who", samples=1)
    with model.hooks(hooks.knockout(model, "a2", keys="who[-1]")):
        margin = circuits.behaviour(model, noisy).margins[0, 1]
    tokens = hf.tokens(TASK.clean[0])
    with noised(hf.model, tokens, [2, 3], 0), blocked(hf.model, layers(2), [len(tokens) - 1], [3]):
        close(margin, hf.logit_diff(hf.logits(tokens), TASK, 0))


@pytest.mark.parametrize("queries", ["last", "all"])
def test_generated_tokens_are_queries_only_under_all(toy, oracle, family, queries):
    model, hf = toy(family), oracle(family)
    fwd = hooks.knockout(model, keys="who", queries=queries, tokens=circuits.tokenize(model, TASK).clean.ids)
    written = circuits.generate(model, TASK.clean, hooks=fwd, max_new_tokens=3)
    for row, subject in enumerate(SUBJECTS):
        prompt, new = hf.tokens(TASK.clean[row]), [token for token in written.tokens[row].tolist() if token >= 0]
        asking = [len(prompt) - 1] if queries == "last" else range(len(prompt + new))
        with blocked(hf.model, layers(0, 1, 2), asking, subject):
            log_probs = hf.logits(prompt + new)[len(prompt) - 1 : -1].log_softmax(1)
        close(written.log_probs[row, : len(new)], log_probs[range(len(new)), new], 1e-4)


def test_position_aware_edges_are_patched_exactly(toy, oracle, family, task):
    model, task = toy(family, torch.float64), task[1:3]
    key, value = "a2.h0<k>->a2.h0@who>last", "a1.h0<v>->a1.h0@who>after_who"
    names = [key, "a2.h0<q>->a2.h0@start>last", value, "a0.h1->m1@who", f"{key}+{value}"]
    scores = circuits.patch(model, task, names)
    assert list(scores) == names and scores.values.abs().min() > 1e-5 and scores.plot().data
    for index in range(2):
        plain = span_oracle.logit_diff(oracle(family), task, index, lambda edge: 0)
        patched = [span_oracle.logit_diff(oracle(family), task, index, n.split("+").__contains__) for n in names]
        close(scores.per_pair[index], torch.stack(patched) - plain, 1e-5)


def test_screening_position_aware_edges(model, task):
    scores = circuits.patch(model, task[:2], "edges", positions="spans", top=2)
    best = scores.top(2)
    close([scores[name] for name in best], circuits.patch(model, task[:2], best).values)


def test_the_table_and_the_figure(model, tmp_path):
    scores = circuits.knockout(model, TASK[0], keys="who", window=3)
    assert list(scores.summary()) == ["name", "score"] and set(scores.to_frame()["kind"]) == {"attention"}
    assert "queries at last cannot attend to the keys at who" in scores.text()
    assert list(circuits.read(scores.save(tmp_path / "scores.json")).plot().data[-1].y) == scores.values.tolist()
    each = circuits.knockout(model, TASK[0], keys="who", queries="each")
    assert each.plot().data[0].y[-1] == "6 ' because'" and each["a1@last"] != 0
    close(each["a1@1"], 0)


def test_refusals(model):
    for call, message in [
        (lambda: circuits.knockout(model, TASK, keys="whom"), "keys: .* Did you mean 'who'"),
        (lambda: circuits.knockout(model, TASK, keys=["who", "last"]), "several sets"),
        (lambda: circuits.knockout(model, TASK, keys="all"), "nothing to attend to"),
        (lambda: circuits.knockout(model, TASK, "mlps", keys="who"), "m0 is not a head"),
        (lambda: circuits.knockout(model, TASK, "a7", keys="who"), "Unknown site 'a7'"),
        (lambda: circuits.patch(model, TASK, "masks"), "circuits.knockout"),
        (lambda: circuits.patch(model, TASK, "heads", source="without:who"), "masks alone"),
        (lambda: circuits.patch(model, TASK, "m0->logits@last", positions="last"), "Leave positions= out"),
        (lambda: hooks.ablate(model, "a0.h0<mask>"), "Use knockout"),
        (lambda: hooks.knockout(model, keys="all"), "nothing to attend to"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
