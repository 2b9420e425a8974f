import math

import pytest
import torch
import transformers

import circuits
from interventions import hooks
from interventions.hooks.attention_sinks import Columns, similarity
from tests.support import toys
from tests.support.oracle import close
from tests.support.sink_oracle import brute_force

pytestmark = pytest.mark.both_versions
TEXTS = [
    "The nurse said that she ran .",
    "The king went home",
    "The old pilot , the young queen . they ran because",
    "he",
]
KINDS = ["gpt2", "neox", "llama", *toys.ENCODERS, "bert-classifier"]
MEASURES = ["degree", "top_degree", "deviation", "cst", "bound", "eigenvalue"]


def columns(pattern, causal=False):
    return Columns(pattern[None, None], torch.ones(1, len(pattern), dtype=torch.bool), causal)


@pytest.mark.parametrize("n", [2, 7])
def test_the_closed_forms(n):
    every = torch.arange(n)[None, None]
    for pattern, deviation in (torch.full((n, n), 1 / n), 0), (torch.eye(n), math.sqrt(1 - 1 / n)):
        close(columns(pattern).degrees[0, 0], [1 / n] * n)
        close(columns(pattern).deviations(every)[0, 0], [deviation] * n)
    one = columns(torch.eye(n)[[1] * n])
    assert (one.sinks(1).item(), one.degrees.max(), one.deviations(one.sinks(1)).item()) == (1, 1, 0)
    first = columns(torch.eye(n)[[0] * n], causal=True)
    assert (first.sinks(1).item(), first.degrees.max(), first.deviations(first.sinks(1)).item()) == (0, 1, 0)


@pytest.mark.parametrize("seed", range(20))
def test_both_bounds_hold_and_padding_changes_nothing(seed):
    generator, n = torch.Generator().manual_seed(seed), 2 + seed
    pattern = (torch.randn(n, n, generator=generator, dtype=torch.float64) * (seed % 4 + 0.3)).softmax(-1)
    hidden, found = torch.randn(n, 5, generator=generator, dtype=torch.float64), columns(pattern)
    before, after = ((x - x.mean(0)).norm() for x in (hidden, pattern @ hidden))
    assert after <= found.eigenvalues().sqrt() * before * (1 + 1e-9)
    assert found.bounds() <= found.eigenvalues() * (1 + 1e-9)
    close(found.bounds()[0, 0], ((n * found.degrees * found.deviations(torch.arange(n)[None, None])) ** 2).max())

    wide = torch.nn.functional.pad(pattern, (2, 1))
    real = torch.tensor([[False] * 2 + [True] * n + [False]])
    padded = Columns(torch.cat([wide[:2], wide, wide[:1]])[None, None], real, False)
    assert torch.equal(padded.sinks(2), found.sinks(2) + 2)
    close(padded.deviations(padded.sinks(2)), found.deviations(found.sinks(2)))
    close(padded.eigenvalues(), found.eigenvalues())
    close(similarity(torch.cat([hidden[:2], hidden, hidden[:1]])[None], real), similarity(hidden[None], real[:, 2:-1]))


@pytest.mark.parametrize("kind", KINDS)
def test_measures_equal_those_from_hugging_faces_maps(toy, folder, kind):
    texts = [*TEXTS, ("The nurse ran", "he went home")] if "bert" in kind else TEXTS
    result = circuits.sinks(toy(kind), texts, top=3, count=2, common_positions=[2], eigenvalues=True)
    exact, words = brute_force(folder(kind), texts, top=3, count=2, positions=[2])
    heads, layers = result.to_frame(), result.to_frame("layer")
    for measure in MEASURES:
        close(heads[measure].to_numpy(copy=True), exact[measure].mean(0).flatten())
    close(layers["similarity"].tolist(), exact["similarity"].nanmean(0))
    by_text = exact["degree"].mean(2)
    half = {4: 3.18245, 5: 2.77645}[len(texts)] * by_text.std(0) / len(texts) ** 0.5
    close(layers["degree_high"].tolist(), by_text.mean(0) + half)
    assert dict(result.tokens()[["token", "count"]].to_numpy()) == words


def test_any_model_of_the_users_gives_the_same(any_model, toy, family):
    close(*(circuits.sinks(model, TEXTS).to_frame()["deviation"].tolist() for model in (any_model, toy(family))))


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_the_hook_accumulates_over_padded_batches(toy, kind):
    model = toy(kind)
    meter, blind = hooks.sinks(model), hooks.sinks(model)
    for texts, side in (TEXTS[:2], "left" if kind == "gpt2" else "right"), (TEXTS[2:], "right"):
        texts, framed = [toys.BOS * (kind == "gpt2") + text for text in texts], kind == "bert"
        batch = model.tokenizer(texts, add_special_tokens=framed, padding=True, padding_side=side, return_tensors="pt")
        tokens, mask = batch["input_ids"], batch["attention_mask"]
        unaided = blind if side == "right" else blind.expect(None, mask)
        model.run_with_hooks(tokens, attention_mask=mask, fwd_hooks=meter.expect(tokens, mask) + unaided)
        blind.expect(None)
    whole = circuits.sinks(model, TEXTS)
    close(meter.result["cst"].flatten(), whole.to_frame()["cst"].tolist())
    for result in meter.result, blind.result:
        close(result["deviation"].flatten(), whole.to_frame()["deviation"].tolist())
        close(result["similarity"], whole.to_frame("layer")["similarity"].tolist())


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_sinks_are_measured_under_an_ablation(toy, folder, tmp_path, kind):
    auto = transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
    edited = auto.from_pretrained(folder(kind)).requires_grad_(False)
    if kind == "bert":
        edited.bert.encoder.layer[0].attention.output.dense.weight[:, 8:16] = 0
    else:
        edited.transformer.h[0].attn.c_proj.weight[8:16] = 0
    edited.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(folder(kind)).save_pretrained(tmp_path)
    ablated = circuits.sinks(toy(kind), TEXTS, hooks=hooks.ablate(toy(kind), "a0.h1"))
    close(ablated.to_frame()["degree"].tolist(), brute_force(tmp_path, TEXTS)[0]["degree"].mean(0).flatten())
    assert (ablated.to_frame()["degree"] - circuits.sinks(toy(kind), TEXTS).to_frame()["degree"]).abs().max() > 0.01


@pytest.mark.parametrize("kind", KINDS[2:])
def test_draining_a_key_is_masking_it(toy, kind):
    """Without its attention to a key, a query attends as if that key were padding."""
    model = toy(kind)
    tokens = torch.tensor([[2, 9, 12, 7, 20, 3]])
    mask = torch.ones_like(tokens)
    place = {} if "bert" in kind else {"position_ids": torch.arange(6)[None]}
    with torch.no_grad():
        drained = model.run_with_hooks(tokens, attention_mask=mask, fwd_hooks=hooks.drain(model, positions=2))
        if kind in toys.ENCODERS:  # the bridge would renumber the positions
            masked = model.original_model(tokens, attention_mask=mask.index_fill(1, torch.tensor(2), 0)).logits
        else:
            masked = model(tokens, attention_mask=mask.index_fill(1, torch.tensor(2), 0), **place)
        kept = [0, 1, 3, 4, 5] if masked.ndim == 3 else slice(None)
        close(drained[:, kept], masked[:, kept], 1e-4)
        assert (drained - model(tokens, attention_mask=mask)).abs().max() > 0.01


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_drain_takes_each_heads_own_sink_in_any_batch(toy, kind):
    model = toy(kind)
    drain = hooks.drain(model, ["a1.h2"], strength=0.5)
    figures = (circuits.plot_attention(model, TEXTS[0], "a1.h2", hooks=each) for each in ([], drain))
    before, after = (torch.tensor(figure.data[1].z) for figure in figures)
    queries = torch.arange(len(before), 0, -1) if kind == "gpt2" else len(before)
    before[:, (before.sum(0) / queries).argmax()] /= 2
    close(after, before / before.sum(-1, keepdim=True))
    alone, padded = (circuits.sinks(model, TEXTS, hooks=drain, batch_size=size).sums for size in (1, 4))
    close(alone, padded, 1e-4)


def test_drain_says_when_it_would_undo_an_ablation(toy):
    model = toy("bert")
    with pytest.raises(ValueError, match="before those on heads"):
        circuits.sinks(model, TEXTS, hooks=hooks.ablate(model, "a1.h0") + hooks.drain(model))


def test_drain_in_generation_is_the_same_with_a_cache(model):
    tokens, options = torch.tensor([[0, 9, 12, 7]]), {"max_new_tokens": 5, "do_sample": False, "verbose": False}
    with model.hooks(fwd_hooks=hooks.drain(model, positions=0)):
        cached, whole = (model.generate(tokens, use_past_kv_cache=use, **options) for use in (True, False))
    assert torch.equal(cached, whole)


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_long_texts_are_counted_or_refused(toy, kind):
    with pytest.warns(UserWarning, match="2 of 4 texts were cut to 6 tokens"):
        cut = circuits.sinks(toy(kind), TEXTS, max_length=6)
    assert "2 texts were cut" in repr(cut)
    with pytest.raises(ValueError, match=r"text 1 \(1 in all\) exceeds"):
        circuits.sinks(toy(kind), ["he", "he" + " ran" * 40], truncate=False)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["he", " "], {}, "text 1 is ' '"),
        (["he", math.nan], {}, "text 1 is nan"),
        ([], {}, "no texts"),
        (TEXTS, {"common": ["New York"]}, "not one token"),
        (TEXTS, {"max_length": 99}, "from 1 to 32"),
    ],
)
def test_bad_input(model, texts, options, message):
    with pytest.raises(ValueError, match=message):
        circuits.sinks(model, texts, **options)


def test_results_save_and_draw(toy, tmp_path):
    first, second = (circuits.sinks(toy(kind), TEXTS, common=["."]) for kind in ("gpt2", "bert"))
    again = circuits.read(first.save(tmp_path / "sinks.json"))
    assert again.to_frame().equals(first.to_frame()) and repr(again) == repr(first)
    lines = [trace for trace in first.plot(second, labels=["a", "b"]).data if trace.showlegend]
    close([trace.y for trace in lines][1], second.to_frame("layer")["degree"].tolist())
    close(first.plot_heads("cst").data[0].z.flatten(), first.to_frame()["cst"].tolist())
    figure = circuits.plot_attention(toy("bert"), TEXTS[0], "a1.h2")
    sink = figure.layout.xaxis2.ticktext[figure.data[0].text.index("sink")]
    assert sink == circuits.sinks(toy("bert"), TEXTS[0]).tokens(1, 2)["token"][0]


@pytest.mark.parametrize("kind", ["llama", "bert-classifier"])
def test_interference_equals_autograd_on_hugging_face(toy, folder, kind, tmp_path):
    classifies = "classifier" in kind
    answers = (["yes", "no"], ["maybe", "yes"]) if classifies else ([" she", " he"], [" ran", " it"])
    tasks = {"a": circuits.Task(TEXTS[:2], None, answers[0]), "b": circuits.Task(TEXTS[2:], None, *answers)}
    auto = transformers.AutoModelForSequenceClassification if classifies else transformers.AutoModelForCausalLM
    hf, tokenizer = auto.from_pretrained(folder(kind)), transformers.AutoTokenizer.from_pretrained(folder(kind))
    weights = {name: p for name, p in hf.named_parameters() if "pooler" not in name and "classifier" not in name}
    gradients = []
    for task in tasks.values():
        loss = 0
        for index, text in enumerate(task.clean):
            logits = hf(torch.tensor([tokenizer.encode(text)])).logits[0]
            logits, names = (logits, toys.LABELS) if classifies else (logits[-1], toys.VOCABULARY)
            among = [names.index(column[index]) for column in (task.answers, task.wrong_answers) if column]
            loss -= (logits[among].log_softmax(0)[0] if len(among) > 1 else logits.log_softmax(0)[among[0]]) / 2
        gradients.append(dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True)))
    result = circuits.interference(toy(kind), tasks, batch_size=1)
    frame = circuits.read(result.save(tmp_path / "result.json")).to_frame().set_index("part")
    for part, marker in ("all", ""), ("layer 1", ".1."), ("embedding", "embed"):
        a, b = (torch.cat([g.flatten() for name, g in found.items() if marker in name]) for found in gradients)
        close(frame.loc[part, ["dot", "cosine"]].tolist(), [a @ b, torch.cosine_similarity(a, b, 0)], 1e-4)
    assert all(parameter.grad is None for parameter in toy(kind).parameters())
