"""Noise as a corruption, windows of layers, and the ends of slots."""

import json

import numpy as np
import pytest
import torch
import transformers

import circuits
from interventions import hooks
from tests.support import feature_oracle, toys
from tests.support.oracle import close
from tests.support.tiers import hooked, slow
from tests.support.tracing_oracle import noised, restored

FACTS = circuits.Task.from_template(
    ["The {who} said that", "The old {who} ran because"],
    [{"who": "young registered nurse"}, {"who": "pilot"}],
    answers=[" she", " he"],
)
SUBJECTS = [[2, 3, 4], [3]]
NOISY = FACTS.noised("who", samples=2)
TRACING = {"direction": "denoise", "metric": "prob"}


def brute_force(hf, sites, where):
    """The effect on each pair of `NOISY`. `where` gets a prompt's subject and its length."""
    found = []
    for text, answer, subject in zip(FACTS.clean, FACTS.answers, SUBJECTS, strict=True):
        tokens, (answer,) = hf.tokens(text), hf.tokens(answer, False)
        for sample in range(2):
            noise = noised(hf.model, tokens, subject, sample)
            found.append(restored(hf, tokens, answer, noise, sites, where(subject, len(tokens))))
    return torch.stack(found)


def test_a_trace_of_the_stream_is_brute_force(toy, oracle, family, engine):
    scores = circuits.patch(toy(family), NOISY[:2], "residual", positions="each", engine=engine, **TRACING)
    for layer, pos in (0, 2), (1, 1), (1, 3), (2, 4), (2, 5), (3, 6):
        expected = brute_force(oracle(family), [f"r{layer}"], lambda *_, pos=pos: [pos])[:2]
        close(scores.per_pair[:, scores.index(f"r{layer}@{pos}")], expected, 1e-6)
    total = circuits.total_effect(toy(family), NOISY[:2], metric="prob", engine=engine)
    close(scores.per_pair[:, -1], -total.per_pair[:, 0], 1e-6)  # the last stream at the last token restores everything
    assert total.per_pair.abs().max() > 1e-3 and scores["r1@1"] == 0


@pytest.mark.parametrize("over", ["mlps", "attention"])
def test_windows_at_the_ends_of_a_slot_are_brute_force(toy, oracle, family, engine, over):
    positions = {"who[0]": lambda s, n: s[:1], "who[-1]": lambda s, n: s[-1:], "last": lambda s, n: [n - 1]}
    for window, centre, layers in (2, 0, [0]), (2, 2, [1, 2]), (3, 0, [0, 1]), (3, 1, [0, 1, 2]):
        options = {"positions": list(positions), "window": window, "engine": engine, **TRACING}
        scores = circuits.patch(toy(family), NOISY, over, **options)
        sites = [f"m{layer}" for layer in layers]
        if over == "attention":
            sites = [f"a{layer}.h{head}" for layer in layers for head in range(4)]
        for label, where in positions.items():
            ours = scores.per_pair[:, scores.index(f"{over[0]}{centre}@{label}")]
            close(ours, brute_force(oracle(family), sites, where), 1e-6)
    alone = circuits.patch(toy(family), NOISY, f"{over[0]}1", **options)
    close(alone.values, scores.values[3:6])


def test_any_model_the_user_has(any_model, toy, family, engine):
    """Processing centres the embeddings, which changes their deviation a little."""
    ours, plain = (circuits.tokenize(model, NOISY).corrupt.noise.std() for model in (any_model, toy(family)))
    noisy = FACTS.noised("who", samples=2, scale=3 * float(plain / ours))
    scores = circuits.patch(any_model, noisy, "mlps", positions="who[-1]", engine=engine, **TRACING)
    close(scores.values, circuits.patch(toy(family), NOISY, "mlps", positions="who[-1]", **TRACING).values)


@pytest.mark.parametrize("kind", ["gemma2", *slow("bloom", "opt", "granite", "gpt_oss", "lfm2")])
def test_noise_comes_after_the_embeddings_scale_and_before_its_norm(tiny, kind):
    model, hf = tiny(kind)
    tokens = [0, 9, 31, 17, 18]
    task = circuits.Task([tokens], answers=[22]).noised("2+3", samples=1, scale=2, seed=5)
    with noised(hf.model, tokens, [2, 3], 0, scale=2, seed=5):
        corrupt = hf.logits(tokens)[-1].log_softmax(0)[22]
    expected = corrupt - hf.logits(tokens)[-1].log_softmax(0)[22]
    for engine in {"hooks", circuits.support(model).engine}:
        close(circuits.total_effect(model, task, engine=engine).mean, expected, 1e-4)


@pytest.mark.parametrize("kind", ["bridge", *hooked("hooked")])
def test_an_encoder(folder, toy, kind, engine):
    model = toy("bert") if kind == "bridge" else toys.hooked_encoder(folder("bert"))
    hf = transformers.AutoModelForMaskedLM.from_pretrained(folder("bert")).eval()
    task = circuits.Task.from_template("[MASK] said the {who} ran", [{"who": "old nurse"}], answers="she")
    tokens = circuits.tokenize(model, task)
    ids, answer = tokens.clean.ids, int(tokens.answers)
    with noised(hf, ids[0].tolist(), [4, 5], 0):
        corrupt = hf(ids).logits[0, 1].log_softmax(0)[answer]
    scores = circuits.patch(model, task.noised("who", samples=1), "r3", positions="last", engine=engine)
    close(scores.values[0], corrupt - hf(ids).logits[0, 1].log_softmax(0)[answer], 1e-4)


def test_a_draw_depends_on_its_prompt_and_seed_alone(model):
    def effects(task, **options):
        return circuits.attribute(model, task, "mlps", method="expected", **options).per_pair

    whole = effects(NOISY)
    close(effects(NOISY[[3, 0]], batch_size=1), whole[[3, 0]])
    close(effects(FACTS[1].noised("who", samples=3))[:2], whole[2:])
    assert not torch.allclose(whole[0], whole[1], atol=1e-3)
    assert not torch.allclose(effects(FACTS.noised("who", samples=2, seed=1)), whole, atol=1e-3)


def test_other_methods_see_the_noise(model, engine):
    corrupt = circuits.behaviour(model, NOISY, engine=engine).probabilities[:, 1].log()
    tokens = circuits.tokenize(model, NOISY).corrupt
    logits = model.run_with_hooks(tokens.ids, fwd_hooks=[("hook_embed", lambda x, hook: x + tokens.noise)])
    close(logits[tokens.slots["last"]].log_softmax(1)[range(4), circuits.tokenize(model, NOISY).answers], corrupt)
    empty = circuits.Circuit.of(model, [], "edges")
    close(circuits.evaluate(model, NOISY, empty, engine=engine).per_pair[:, 0], corrupt)
    close(circuits.direction(model, NOISY, "r0", positions="who[0]"), -tokens.noise[range(4), [2, 2, 3, 3]].mean(0))
    for direction in "noise", "denoise":  # the first comes from a taped run, and the second from a recorded one
        by = [
            circuits.attribute(model, NOISY, direction=direction, positions=p, engine=engine) for p in ("all", ["all"])
        ]
        close(by[0].values, by[1].values)
    integrated = circuits.attribute(model, NOISY, "r0", steps=40, engine=engine).values
    close(integrated, circuits.total_effect(model, NOISY).values, 0.05)


def test_a_noised_task_is_saved_and_known_to_a_checkpoint(model, tmp_path):
    path, checkpoint = NOISY.save(tmp_path / "task.json"), tmp_path / "run.safetensors"
    assert circuits.Task.read(path) == NOISY != FACTS.noised("who", samples=2, scale=2)
    assert json.loads(path.read_text())["format"] == 3
    assert json.loads(FACTS.save(tmp_path / "plain.json").read_text())["format"] == 1
    assert circuits.read(circuits.behaviour(model, NOISY).save(tmp_path / "b.json"))._task == NOISY
    circuits.patch(model, circuits.Task.read(path), "mlps", checkpoint=checkpoint)
    circuits.patch(model, NOISY, "mlps", checkpoint=checkpoint)
    for other in {"seed": 1}, {"scale": 2}:
        with pytest.raises(ValueError, match="another run"):
            circuits.patch(model, FACTS.noised("who", samples=2, **other), "mlps", checkpoint=checkpoint)
    with pytest.raises(ValueError, match="another run"):
        circuits.patch(model, NOISY, "mlps", window=2, checkpoint=checkpoint)
    (tmp_path / "table.csv").write_text("clean,corrupt,answers,noise\nThe nurse said,The man said, she,loud\n")
    assert circuits.Task.read(tmp_path / "table.csv").noise is None
    assert NOISY.against([2, 3, 0, 1]).noise is None and {len(set(part.clean)) for part in NOISY.split(0.5)} == {1}


def test_intervals_are_over_prompts_and_not_over_their_draws(model):
    scores = circuits.total_effect(model, FACTS.noised("who", samples=20))
    close([scores.low, scores.high], scores.per_pair.view(2, 20).mean(1).sort().values)
    assert "interval over prompts" in scores.text()
    assert "interval over draws of noise" in circuits.total_effect(model, NOISY[:2]).text()


def test_the_figure_has_tokens_down_and_layers_across(model, tmp_path):
    scores = circuits.patch(model, NOISY[:2], "mlps", positions="each", window=3, **TRACING)
    (heat,) = scores.plot().data
    assert list(heat.x) == [0, 1, 2] and heat.y[1:5] == ("1 'The'", "2 ' young'*", "3 ' registered'*", "4 ' nurse'*")
    assert heat.z[4][1] == scores["m1@4"] != 0
    saved = scores.save(tmp_path / "trace.json")
    assert "nurse" not in saved.read_text() and circuits.read(saved).plot().data[0].y[4] == "4*"


def test_a_slots_first_token_gets_the_first_of_the_source(toy, oracle, family, engine):
    task = circuits.Task.from_template(
        "The {who} said that", [{"who": "old nurse"}], [{"who": "young registered man"}], " she", " he"
    )
    hf, model = oracle(family), toy(family)
    run, other = hf.tokens(task.clean[0]), hf.tokens(task.corrupt[0])
    scores = circuits.patch(model, task, "m0", positions=["who[0]", "who[-1]"], engine=engine)
    tokens = circuits.tokenize(model, task)
    for end, (ours, theirs) in {"who[0]": (2, 2), "who[-1]": (3, 4)}.items():
        logits = hf.patched(run, {"m0": hf.activations(other, ["m0"])["m0"][theirs]}, [ours])
        close(scores[f"m0@{end}"], hf.logit_diff(logits, task, 0) - hf.logit_diff(hf.logits(run), task, 0))
        recorder = hooks.record(model, "m0", positions=end)
        model.run_with_hooks(tokens.corrupt.ids, fwd_hooks=recorder)
        close(model.run_with_hooks(tokens.clean.ids, fwd_hooks=hooks.patch(model, "m0", recorder.result))[0], logits)
    both = circuits.attribute(model, task, "m0", positions=["who[0]", "last"], engine=engine)
    close(both.values[0], circuits.attribute(model, task, "m0", positions="who[0]", engine=engine).values[0])
    with pytest.raises(ValueError, match="separate calls"):
        circuits.attribute(model, task, "m0", positions=["who[0]", "who"])


@pytest.mark.parametrize("together", [False, True])
def test_features_get_each_positions_own_source(toy, together):
    task = circuits.Task.from_template(
        "The {who} said that", [{"who": "nurse"}], [{"who": "young registered man"}], " she", " he"
    )
    model, ends = toy("gpt2"), ["who[0]", "who[-1]"]
    features = feature_oracle.random_dictionary("r1", model.cfg.d_model)
    over = [features[index] for index in range(6)]
    both = circuits.patch(model, task, over, positions=ends, together=together).values.view(-1, 2)
    for scores, end in zip(both.T, ends, strict=True):
        close(scores, circuits.patch(model, task, over, positions=end, together=together).values)


@pytest.mark.parametrize("name", ["who", "who[-1]", "who[0]+last"])
def test_hooks_take_slot_names_in_methods_and_in_generation(model, task, engine, name):
    expected = circuits.patch(model, task, "m1", positions=name, source="zero").per_pair[:, 0]
    before = circuits.behaviour(model, task).margins[:, 0]
    with model.hooks(hooks.ablate(model, "m1", positions=name)):
        close(circuits.behaviour(model, task, engine=engine, batch_size=4).margins[:, 0] - before, expected)
    ids = circuits.tokenize(model, task).clean.ids
    steered = hooks.steer(model, "r1", torch.arange(32.0), positions=name, tokens=ids)
    written = circuits.generate(model, task.clean, hooks=steered, max_new_tokens=1)
    logits = model.run_with_hooks(ids, fwd_hooks=steered)[circuits.tokenize(model, task).clean.slots["last"]]
    close(written.log_probs[:, 0], logits.log_softmax(1).amax(1))


def test_refusals(model, tmp_path):
    ablated = hooks.ablate(model, "m0", positions="whom")
    for call, message in [
        (lambda: FACTS.noised("whom"), "Did you mean 'who'"),
        (lambda: FACTS.noised(["who", "last"]), "Join them"),
        (lambda: FACTS.noised("who", scale=np.nan), "scale must be"),
        (lambda: FACTS.noised("who", samples=0), "samples must be"),
        (lambda: FACTS.noised("who", seed=-1), "seed must be"),
        (lambda: NOISY.noised("who"), "noise already"),
        (lambda: NOISY.swapped(), "denoise"),
        (lambda: NOISY.to_table(tmp_path / "task.csv"), "task.save"),
        (lambda: circuits.patch(model, FACTS.noised(6)), "pair 10: .* no position 6"),
        (lambda: circuits.patch(model, NOISY, positions="who[1]"), r"'subject\[0\]'"),
        (lambda: circuits.patch(model, NOISY, "heads", window=3), "A window is for"),
        (lambda: circuits.patch(model, NOISY, "mlps", window=0), "window must be"),
        (lambda: circuits.patch(model, NOISY, "mlps", window=3, top=1), "Leave it out"),
        (lambda: circuits.patch(model, NOISY, "mlps", window=3).circuit(1), "Score single sites"),
        (lambda: model.run_with_hooks("The nurse", fwd_hooks=ablated), "tokens=circuits.tokenize"),
        (lambda: model.run_with_hooks(circuits.tokenize(model, FACTS[0]).clean.ids, fwd_hooks=ablated), "mean 'who'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("hold", ["mlps", "attention"])
def test_severing_is_brute_force(toy, oracle, family, engine, hold):
    scores = circuits.patch(toy(family), NOISY[0], "residual", positions="who[-1]", hold=hold, engine=engine, **TRACING)
    hf, tokens = oracle(family), oracle(family).tokens(FACTS.clean[0])
    held = [f"m{n}" if hold == "mlps" else f"a{n}.h{head}" for n in range(3) for head in range(4)]
    clean, (answer,) = hf.activations(tokens, ["r0", "r1"]), hf.tokens(" she", False)
    with noised(hf.model, tokens, SUBJECTS[0], 0):
        before, values = hf.logits(tokens), hf.activations(tokens, held)
        for site in clean:
            after = hf.patched(tokens, {**values, site: clean[site]}, [4])
            close(scores[site], (after[-1].softmax(0) - before[-1].softmax(0))[answer], 1e-6)
