"""Features as sites, against brute force on the Hugging Face model."""

import gc
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch

import circuits
from circuits.runs import start
from circuits.runs.batch import prepare
from circuits.tasks.encoding import encode
from interventions import hooks
from interventions.engines.fused.engine import FusedEngine
from tests.support import toys
from tests.support.feature_oracle import FeatureOracle, encoded, random_dictionary
from tests.support.oracle import close

TASK = toys.mixed_task()[:3]
# One of each kind, and at every kind of site.
EVERY = [
    random_dictionary("r1", count=4, k=2),
    random_dictionary("z1", count=3),
    random_dictionary("a1", count=3),
    random_dictionary("m1", count=4, k=2, reads="mlp_input", skip=True),
    random_dictionary("m2", count=3),
    random_dictionary("r3", count=3),
]
STREAM = EVERY[0]


@pytest.fixture
def exact(toy, family):
    return toy(family, torch.float64)


@pytest.fixture
def brute(oracle, family):
    return FeatureOracle(oracle(family), EVERY)


def names_of(*dictionaries):
    return [name for each in dictionaries for name in (*each[:], each.error)]


def tokens_of(model, task, side="clean"):
    return [torch.tensor([getattr(pair, side).tokens]) for pair in encode(model, task)]


@pytest.mark.parametrize(
    ("source", "positions"),
    [
        ("corrupt", "all"),
        pytest.param("mean", "last", marks=pytest.mark.slow),
        pytest.param("zero", "all", marks=pytest.mark.slow),
    ],
)
def test_patching_and_attribution_equal_brute_force(exact, brute, source, positions):
    names, options = names_of(*EVERY), {"source": source, "last": positions == "last"}
    patched, slopes = (brute.effects(TASK, names, gate, **options) for gate in (1.0, 1e-7))
    assert patched.abs().max() > 0.1
    for engine in "fused", "hooks":
        given = {"source": source, "positions": positions, "engine": engine}
        scores = circuits.patch(exact, TASK, EVERY, **given)
        assert list(scores) == names
        close(scores.per_pair, patched)
        close(circuits.attribute(exact, TASK, EVERY, **given).per_pair, slopes, 1e-4)


@pytest.mark.parametrize(("source", "positions"), [("corrupt", "all"), ("mean", "all"), ("zero", "last")])
def test_a_circuit_encodes_each_site_after_the_earlier_ones_are_ablated(exact, brute, engine, source, positions):
    names = names_of(*EVERY)
    for kept in names[::2], names[1::3]:
        ablated = {name: 1.0 for name in names if name not in kept}
        circuit = circuits.Circuit.of(exact, kept, over=EVERY)
        ours = circuits.evaluate(exact, TASK, circuit, source=source, positions=positions, engine=engine)
        close(ours.per_pair, brute.values(TASK, [ablated], source, positions == "last"))


def test_any_kind_of_model_agrees_with_itself_on_both_engines(any_model):
    fused, hooked = (circuits.patch(any_model, TASK, EVERY, engine=engine) for engine in ("fused", "hooks"))
    close(fused.values, hooked.values, 1e-4)
    assert all(abs(fused[each.error]) > 1e-4 for each in EVERY)


@pytest.mark.parametrize(
    "options",
    [{}, {"steps": 3}, {"steps": 2, "path": "activations"}, {"method": "relp"}, {"source": "position_mean"}],
    ids=str,
)
def test_features_and_error_sum_to_their_site(model, options):
    normalised = random_dictionary("r2", k=3, normalise="layer_norm", centred=True)
    scores = circuits.attribute(model, TASK, [normalised, *EVERY[1:2], EVERY[3]], positions=["who", "last"], **options)
    sums = scores.to_frame().groupby(["site", "position"])["score"].sum()
    heads = [f"a1.h{head}" for head in range(4)]
    sites = circuits.attribute(model, TASK, ["r2", "m1", *heads], positions=["who", "last"], **options)
    for position in "who", "last":
        close(sums["r2", position], sites[f"r2@{position}"])
        close(sums["m1", position], sites[f"m1@{position}"])
        close(sums["z1", position], sum(sites[f"{head}@{position}"] for head in heads))


@pytest.mark.slow
def test_many_steps_to_zero_add_up_to_the_effect_of_the_whole_dictionary(toy, engine):
    model, options = toy("gpt2", torch.float64), {"source": "zero", "engine": engine}
    whole = circuits.patch(model, TASK[0], EVERY[3], together=True, **options).values
    close(circuits.attribute(model, TASK[0], EVERY[3], steps=40, **options).values.sum(), whole[0], 0.02)


def test_the_whole_circuit_is_the_model_and_the_empty_one_patches_the_site(model):
    whole = circuits.evaluate(model, TASK, circuits.Circuit.of(model, EVERY), metric="kl")
    assert whole.mean == 0
    close(circuits.patch(model, TASK, STREAM, together=True).values, circuits.patch(model, TASK, "r1").values)


def test_heads_can_be_scored_and_kept_beside_features(model):
    scores = circuits.patch(model, TASK, [STREAM, "a2.h1"])
    close(scores["a2.h1"], circuits.patch(model, TASK, "a2.h1").values[0])
    close(circuits.attribute(model, TASK, [STREAM, "heads"])["a2.h1"], circuits.attribute(model, TASK)["a2.h1"])
    circuit = circuits.Circuit.of(model, names_of(STREAM), over=[STREAM, "a2.h1"])
    plain = circuits.evaluate(model, TASK, "nodes").mean
    close(circuits.evaluate(model, TASK, circuit).mean - plain, scores["a2.h1"])


def test_inactive_features_score_zero_and_cost_no_run(model, oracle, monkeypatch):
    wide, variants, run = random_dictionary("r1", count=600, k=1), [], FusedEngine.run
    monkeypatch.setattr(FusedEngine, "run", lambda *given: variants.append(len(given[2])) or run(*given))
    scores = circuits.patch(model, TASK, wide, positions="last")
    assert 0 < sum(variants) <= 3 * len(TASK) and int(scores.values.count_nonzero()) <= 2 * len(TASK) + 1
    leaders = scores.top(4)
    expected = FeatureOracle(oracle(), [wide]).effects(TASK, leaders, last=True).mean(0)
    close([scores[name] for name in leaders], expected)


def test_answers_of_several_tokens_are_patched_in_all_their_rows(model):
    task = circuits.Task(TASK.clean, TASK.corrupt, [" New York"] * 3, [" Los Angeles"] * 3)
    scores = circuits.patch(model, task, STREAM)
    for name in names_of(STREAM):
        rest = circuits.Circuit.of(model, [other for other in names_of(STREAM) if other != name])
        close(scores[name], circuits.evaluate(model, task, rest).mean - circuits.evaluate(model, task, "nodes").mean)


def test_pruning_finds_the_features_that_matter_and_faithfulness_takes_them(toy):
    model, task = toy("known"), toys.known_task()
    width = model.cfg.d_model
    axes = circuits.Dictionary("m0", torch.eye(width), torch.eye(width), threshold=-torch.inf)

    scores = circuits.patch(model, task, axes)
    needed = {name for name in scores if abs(scores[name]) > 1e-3}
    assert 0 < len(needed) < 4 and scores[axes.error] == 0
    learned = circuits.prune(model, task, axes, len(needed), warm_start=False, steps=60)
    assert set(learned.mask) == needed
    curve = circuits.faithfulness(model, task, circuits.attribute(model, task, axes, steps=5), sizes=[len(needed)])
    assert curve.size_for(0.99) == len(needed)


def test_the_gradient_of_a_mask_passes_through_the_encoders(toy, oracle, engine):
    model, names = toy("gpt2", torch.float64), names_of(*EVERY)
    gates = torch.tensor(np.random.default_rng(0).uniform(0.1, 0.9, len(names)))
    steps = [dict(zip(names, (gates + 1e-7 * step).tolist(), strict=True)) for step in [0, *torch.eye(len(names))]]
    values = FeatureOracle(oracle(), EVERY).values(TASK[0], steps)[0]
    if engine == "hooks":  # here, the hook functions
        recorder = hooks.record(model, EVERY)
        model.run_with_hooks(tokens_of(model, TASK[0], "corrupt")[0], fwd_hooks=recorder)
        fwd = hooks.gate(model, {tuple(EVERY): gates.requires_grad_()}, recorder.result)
        logits = model.run_with_hooks(tokens_of(model, TASK[0])[0], fwd_hooks=fwd)
        ours = oracle().logit_diff(logits[0], TASK, 0)
    else:
        run = start("gates", model, TASK[0], {"positions": "all", "metric": "logit_diff"}, EVERY)
        space = run.space
        batch = prepare(run, run.pairs, space.points)
        ours = space.run(run.engine, batch, batch.readout, gates.requires_grad_()).sum()
    close(ours.detach(), values[0])
    close(torch.autograd.grad(ours, gates)[0], (values[1:] - values[0]) / 1e-7, 1e-4)


@pytest.mark.parametrize("source", ["zero", "mean"])
def test_ablating_with_hook_functions_equals_brute_force(exact, brute, source):
    names, (tokens,) = names_of(*EVERY)[1::2], tokens_of(exact, TASK[0])
    recorder = hooks.record(exact, EVERY)
    exact.run_with_hooks(tokens, fwd_hooks=recorder)
    fwd = hooks.ablate(exact, names, source, cache=recorder.result, positions="last")
    ours = brute.oracle.logit_diff(exact.run_with_hooks(tokens, fwd_hooks=fwd)[0], TASK, 0)
    close(ours.detach(), brute.values(TASK[0], [dict.fromkeys(names, 1.0)], source, last=True)[0, 0])

    parts = brute.parts(tokens[0].tolist())
    close(recorder.result[EVERY[3]][0], parts["m1"][0])
    close(recorder.result[STREAM[2]][0], parts["r1"][0][:, 2])
    close(recorder.result[STREAM.error][0], parts["r1"][1] - STREAM.raw["offset"])


def test_methods_run_under_a_hook_that_ablates_a_feature(model):
    with model.hooks(fwd_hooks=hooks.ablate(model, STREAM[:2])):
        under = circuits.evaluate(model, TASK, "nodes")
    kept = circuits.Circuit.of(model, [*STREAM[2:], STREAM.error])
    assert under.engine == "fused"
    close(under.mean, circuits.evaluate(model, TASK, kept, source="zero").mean)


def test_steering_adds_a_features_direction_also_to_generated_tokens(exact, brute):
    (tokens,) = tokens_of(exact, TASK[0])
    for dictionary in EVERY:

        def added(site, features, error, skipped, dictionary=dictionary):
            return features + 3 * (site == dictionary.site) * torch.eye(features.shape[1])[1], error

        logits = exact.run_with_hooks(tokens, fwd_hooks=hooks.steer(exact, dictionary[1], scale=3))
        close(logits[0].detach(), brute.run(tokens[0].tolist(), added))
    ways = hooks.steer(exact, STREAM[1], scale=40), hooks.steer(exact, "r1", STREAM.direction(1), 40), []
    ours, by_vector, plain = (circuits.generate(exact, TASK.clean, hooks=fwd, max_new_tokens=3).texts for fwd in ways)
    assert ours == by_vector != plain


@pytest.mark.parametrize("options", [{}, {"steps": 2}, {"source": "zero", "steps": 2}, {"positions": "who"}], ids=str)
def test_the_edges_out_of_a_feature_sum_to_its_attribution(exact, engine, options):
    graph = circuits.feature_edges(exact, TASK, EVERY, engine=engine, **options)
    scores = circuits.attribute(exact, TASK, EVERY, **options)
    close(graph.node_scores, [scores[name] for name in graph.nodes])
    sums = graph.to_frame().groupby("writer")["score"].sum()
    close([sums[name] for name in graph.nodes], graph.node_scores)
    assert "r1.f0->r3.f1" in graph and "r1.f0->logits" not in graph and "z1.f0->m2.f0" not in graph


def test_an_edge_equals_a_finite_difference_with_the_other_dictionaries_held(exact, brute):
    graph = circuits.feature_edges(exact, TASK[0], EVERY)
    (tokens,), (sources,) = [brute.oracle.tokens(TASK.clean[0])], brute.sources(TASK[0], "corrupt")
    plain = brute.parts(tokens)

    def one(name, site, features):
        """Which of the features, and whether the error, is the named one."""
        chosen = torch.tensor([name == f"{site}.f{n}" for n in range(features.shape[1])])
        return chosen, name == f"{site}.error"

    def run(moved, shifts):
        """Every site is held, apart from some shifts to one. Also what each site would have been."""
        seen = {}

        def change(site, features, error, skipped):
            seen[site] = features, error + skipped
            if moved is not None and moved[0] == "free" and site != shifts[0]:
                return features, error
            added = shifts[1] if site == shifts[0] else (0, 0)
            return plain[site][0] + added[0], plain[site][1] + added[1] - skipped

        return brute.oracle.logit_diff(brute.run(tokens, change), TASK, 0), seen

    def shift(name, ends, scale):
        site = name.partition(".")[0]
        chosen = one(name, site, plain[site][0])
        return site, [
            scale * keep * (end - start) for keep, end, start in zip(chosen, ends[site], plain[site], strict=True)
        ]

    unchanged = run(None, (None, None))[0]
    for name in graph.top(12):
        writer, reader = name.split("->")
        value, seen = run(None, shift(writer, sources, 1e-7))
        if reader != "logits":
            value, _ = run(("free",), shift(reader, seen, 1))
        close(graph[name], (value - unchanged) / 1e-7, 1e-4)


def test_a_feature_graph_is_drawn_with_its_labels(model):
    labelled = STREAM.labelled({0: "<b>jobs</b>"})
    circuit = circuits.Circuit.of(model, [*labelled[:2], EVERY[4].error])
    graph = circuits.feature_edges(model, TASK, circuit)
    assert set(graph.nodes) == set(circuit) == set(graph.circuit(3))
    assert "<b>jobs</b>" in set(graph.to_frame()["writer_label"])
    texts = [note.text for note in graph.plot().layout.annotations]
    assert texts == ["f0<br>&lt;b&gt;jobs&lt;/b&gt;", "f1", "error", "logits"]


def test_describe_finds_the_strongest_contexts_and_tokens(model, oracle):
    features = random_dictionary("r3", neuronpedia="toy/3-res").labelled({2: "jobs"})
    texts = ["The nurse said that she ran home.", "The old king went to New York because " * 8, "Paris"]
    page = circuits.describe(model, TASK, features[2], texts=texts)
    assert page.link == "https://neuronpedia.org/toy/3-res/2" and "jobs" in page.text() and page.link in page.text()
    close(page.table("effect")["score"][0], circuits.patch(model, TASK, features[2]).values[0])

    brute, rows = oracle(), [oracle().tokens(text, bos=False) for text in texts]
    passages = [[0, *row[:31]] for row in rows] + [[0, *rows[1][stop - 31 : stop]] for stop in (62, len(rows[1]))]
    values = [encoded(features, brute.activations(tokens, ["r3"])["r3"])[1:, 2] for tokens in passages]
    peaks = sorted((float(each.max()) for each in values if each.max() > 0), reverse=True)
    close(page.table("contexts")["activation"].tolist(), peaks, 1e-4)
    close(page.density, (torch.cat(values) > 0).double().mean())

    direction = features.raw["decoder"][2]
    logits = brute.model.lm_head.weight @ ((direction - direction.mean()) * brute.model.transformer.ln_f.weight)
    assert page.table("promotes")["name"][:3].tolist() == [toys.VOCABULARY[i] for i in logits.topk(3).indices]


def test_labels_show_in_tables_and_figures_and_are_saved(model, tmp_path):
    (tmp_path / "labels.csv").write_text("Index;Description\n1;nurses, mostly\n3;\n", "utf-8-sig")
    scores = circuits.attribute(model, TASK, STREAM.labelled(tmp_path / "labels.csv"))
    scores = circuits.read(scores.labelled({"r1.error": "the rest"}).save(tmp_path / "scores.json"))
    assert scores.to_frame()["label"].tolist() == ["", "nurses, mostly", "", "", "the rest"]
    assert "r1.f1: nurses, mostly" in scores.plot().data[0].y and "nurses" in scores.circuit(5).text()
    with pytest.raises(ValueError, match=r"label for r1.f9, but the dictionary has only 4"):
        STREAM.labelled({9: "a"})
    for key in "1,200", "1.200", "#DIV/0!":
        with pytest.raises(ValueError, match="names no feature"):
            scores.labelled({1: "a", key: "b"})


def test_a_saved_circuit_finds_its_own_dictionary_and_no_other(model, tmp_path):
    circuit = circuits.attribute(model, TASK, random_dictionary("a2", seed=1)).circuit(3)
    expected = circuits.evaluate(model, TASK, circuit).mean  # the result alone holds the dictionary
    circuit = circuits.read(circuit.save(tmp_path / "circuit.json"))
    other = random_dictionary("a2", seed=2)
    gc.collect()
    for call in lambda: circuits.evaluate(model, TASK, circuit), lambda: circuits.patch(model, TASK, list(circuit)):
        with pytest.raises(ValueError, match="dictionary at a2 that this result was made with is not loaded"):
            call()
    close(circuits.patch(model, TASK, "a2.f1").values, circuits.patch(model, TASK, other[1]).values)
    again = random_dictionary("a2", seed=1)
    assert circuits.evaluate(model, TASK, circuit).mean == expected
    with pytest.raises(ValueError, match="2 dictionaries at a2 are loaded"):
        circuits.patch(model, TASK, "a2.f1")
    with pytest.raises(ValueError, match="Two different dictionaries"):
        circuits.patch(model, TASK, [again, other[1]])


def test_a_checkpoint_refuses_another_dictionary(model, tmp_path):
    circuits.patch(model, TASK, STREAM, checkpoint=tmp_path / "run.safetensors")
    with pytest.raises(ValueError, match="over"):
        circuits.patch(model, TASK, random_dictionary("r1", count=4, seed=1), checkpoint=tmp_path / "run.safetensors")


def test_a_dictionary_that_does_not_suit_the_model_is_refused_with_its_variance_explained(model, oracle):
    x = torch.cat([oracle().activations(oracle().tokens(text), ["r1"])["r1"][1:] for text in TASK.clean])
    features = encoded(STREAM, x)
    error = x - features @ STREAM.raw["decoder"] - STREAM.raw["offset"]
    explained = 1 - error.square().sum() / (x - x.mean(0)).square().sum()
    close(STREAM.reconstruction(model, TASK)[:2], [explained, (features > 0).sum(1).double().mean()])

    unmeant = random_dictionary("r1", count=4, k=2, allow_poor_fit=False)
    with pytest.raises(ValueError, match=f"variance explained is {explained:.0%} at r1.*allow_poor_fit=True"):
        circuits.attribute(model, TASK, unmeant)
    for function in hooks.record, hooks.ablate, hooks.steer:
        with pytest.raises(ValueError, match=r"worse than the mean does.*allow_poor_fit=True"):
            function(model, unmeant[0])
    close(circuits.attribute(model, TASK, STREAM).settings["variance_explained"]["r1"], explained, 1e-3)


def test_a_dictionary_that_explains_little_says_how_much(model, oracle):
    x = torch.cat([oracle().activations(oracle().tokens(text), ["r1"])["r1"][1:] for text in TASK.clean])

    def explaining(share):
        """It leaves the root of 1 - share of each token's distance from the mean."""
        kept, axes = 1 - (1 - share) ** 0.5, torch.eye(32)
        return circuits.Dictionary("r1", axes, kept * axes, offset=(1 - kept) * x.mean(0), threshold=-torch.inf)

    with warnings.catch_warnings(action="error", category=circuits.ReconstructionWarning):
        circuits.attribute(model, TASK, explaining(0.6))
    with pytest.warns(circuits.ReconstructionWarning, match="variance explained is 30% at r1"):
        assert circuits.attribute(model, TASK, explaining(0.3)).settings["variance_explained"] == {"r1": 0.3}


def test_a_dictionary_of_one_kind_of_text_serves_the_hook_functions_once_it_has_fitted_that(model, oracle):
    task = circuits.Task(["The king"] * 3 + ["The queen"])
    x = torch.cat([oracle().activations(oracle().tokens(text), ["r1"])["r1"][1:] for text in task.clean[2:]])
    known = x[[0, 1, 3]]
    inverse = torch.linalg.pinv(known).T
    unknown = torch.linalg.svd(known).Vh[3:6]
    narrow = circuits.Dictionary("r1", inverse + 50 * unknown, known, threshold=-torch.inf)
    with pytest.raises(ValueError, match="first try it on those with its reconstruction"):
        hooks.record(model, narrow)
    assert narrow.reconstruction(model, task).variance_explained > 0.99
    assert hooks.record(model, narrow)


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("loss", [0.0, 0.4])
def test_the_centring_that_a_dictionary_was_trained_with_is_found(model, oracle, centred, loss):
    """With a `loss`, both ways leave much the same error, as they do in real dictionaries."""
    ones, axes = torch.full((32, 32), 1 / 32), torch.eye(32)
    decoder = (1 - loss) * (axes - ones) + (not centred) * ones
    found, stated = (
        circuits.Dictionary("r1", axes, decoder, threshold=-torch.inf, centred=each) for each in (None, centred)
    )
    tokens = oracle().tokens(TASK.clean[0])
    x = oracle().activations(tokens, ["r1"])["r1"]
    recorder = hooks.record(model, found)
    model.run_with_hooks(torch.tensor([tokens]), fwd_hooks=recorder)
    close(recorder.result[found][0], x - centred * x.mean(1, keepdim=True))

    scores = circuits.attribute(model, TASK, found)
    close(scores.values, circuits.attribute(model, TASK, stated).values)
    assert scores.settings.get("centred") == (["r1"] if centred else None)
    ablated = [
        model.run_with_hooks(torch.tensor([tokens]), fwd_hooks=hooks.ablate(model, d[3])) for d in (found, stated)
    ]
    assert torch.equal(*ablated)


def test_saved_results_of_features_hold_neither_the_prompts_nor_the_dictionarys_folder(model, tmp_path):
    (folder := tmp_path / "private folder" / "layers.0").mkdir(parents=True)
    axes = torch.cat([torch.eye(32), -torch.eye(32)])
    weights = {"encoder.weight": axes, "encoder.bias": torch.zeros(64), "W_dec": axes.clone(), "b_dec": torch.zeros(32)}
    safetensors.torch.save_file(weights, folder / "sae.safetensors")
    (folder / "cfg.json").write_text('{"k": 32}')
    (folder / "labels.csv").write_text("feature,label\n1,jobs\n")
    features = circuits.Dictionary.load(folder, labels=folder / "labels.csv")
    scores = circuits.attribute(model, TASK, features, checkpoint=tmp_path / "run.safetensors")
    circuit = scores.circuit(3)
    page = circuits.describe(model, TASK, features[1], texts=["Paris"])
    results = [scores, circuit, circuits.feature_edges(model, TASK, circuit), page]
    saved = [result.save(tmp_path / f"{index}.json").read_bytes() for index, result in enumerate(results)]
    saved.append((tmp_path / "run.safetensors").read_bytes())
    assert not any(prompt.encode() in each for prompt in TASK.clean for each in saved[:3] + saved[4:])
    assert not any(b"private folder" in each for each in saved)
    assert not any("private folder" in result._repr_html_() for result in results)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: circuits.patch(m, TASK, random_dictionary("r1", width=16)), "width of 16, but r1 of .* has 32"),
        (lambda m: hooks.ablate(m, random_dictionary("m7")), "has no m7. It has 3 layers"),
        (lambda m: circuits.patch(m, TASK, [STREAM, "r1.f4"]), "no r1.f4. That dictionary has f0 to f3"),
        (lambda m: circuits.patch(m, TASK, "z0.f1"), "one at z0 is not loaded"),
        (lambda m: circuits.patch(m, TASK, [STREAM, "edges"]), "use feature_edges"),
        (lambda m: circuits.prune(m, TASK, STREAM, 2, compile=True), "Leave compile out"),
        (lambda m: circuits.feature_edges(m, TASK, ["a0.h1"]), "a0.h1 is no feature"),
        (lambda m: circuits.describe(m, TASK, STREAM.error), "takes one feature"),
        (lambda m: circuits.describe(m, TASK, "m0", texts=["a"]), "Leave it out"),
        (lambda m: circuits.logit_attribution(m, TASK, [STREAM, "r2"]), "writes nothing"),
        (lambda m: hooks.steer(m, STREAM[0], 4.0), "give scale= by name"),
        (lambda m: hooks.steer(m, STREAM), "Only single features"),
    ],
)
def test_bad_input_names_its_remedy(model, call, message):
    with pytest.raises(ValueError, match=message):
        call(model)


def test_a_block_that_normalises_its_outputs_takes_all_but_a_dictionary_of_attention(toy):
    model, others = toy("gemma2"), [each for each in EVERY if each.site != "a1"]
    fused, hooked = (circuits.patch(model, TASK, others, engine=engine) for engine in ("fused", "hooks"))
    close(fused.values, hooked.values, 1e-4)
    with pytest.raises(ValueError, match=r"normalises or scales attention's output .* \(z1\)"):
        circuits.patch(model, TASK, EVERY[2])


@pytest.mark.parametrize("dictionary", EVERY, ids=lambda each: each.site)
def test_the_loss_that_a_dictionary_recovers(exact, oracle, family, dictionary):
    brute, seen = FeatureOracle(oracle(family), [dictionary]), []

    def loss(change):
        def after_the_first(site, features, error, skipped):
            seen.append(features[1:])
            new = change(features, error, skipped)
            return [torch.cat([own[:1], other[1:]]) for own, other in zip((features, error), new, strict=True)]

        logs = [(ids, brute.run(ids, after_the_first).log_softmax(-1)) for ids in map(brute.oracle.tokens, TASK.clean)]
        return -torch.cat([each[range(len(ids) - 1), ids[1:]] for ids, each in logs]).mean()

    clean, spliced = loss(lambda a, error, rest: (a, error)), loss(lambda a, error, rest: (a, 0 * error))
    zeroed, features = loss(lambda a, error, rest: (0 * a, -rest.expand_as(error))), torch.cat(seen[:3])
    expected = [(features == 0).all(0).double().mean(), len(features), (zeroed - spliced) / (zeroed - clean)]
    for texts in TASK, TASK.clean:
        close(dictionary.reconstruction(exact, texts)[2:], [*expected, spliced - clean], 1e-4)


def test_dead_features_are_counted(model):
    raw = STREAM.raw | {"bias": torch.tensor([9.0, -99, 9, -99])}
    assert circuits.Dictionary("r1", **raw).reconstruction(model, TASK.clean, max_length=4).dead == 0.5


@pytest.mark.parametrize("dictionary", EVERY, ids=lambda each: each.site)
def test_what_each_feature_adds_to_the_logits(exact, oracle, family, dictionary):
    plain, found = oracle(family), circuits.logit_attribution(exact, TASK, dictionary)
    tokens, seen, layer = plain.tokens(TASK.clean[0]), [], int(dictionary.site[1])
    FeatureOracle(plain, [dictionary]).run(tokens, lambda site, a, error, rest: seen.extend([a, error]) or (a, error))
    written = torch.cat([seen[0][-1, :, None] * dictionary.raw["decoder"], seen[1][-1:]])
    if dictionary.site[0] == "z":
        projection = plain.model.get_submodule(plain._locate(f"a{layer}.h0")[0])
        written = projection(written) - projection(0 * written)
    norm, last = plain.model.get_submodule(plain._locate("r3")[0]), plain.activations(tokens, ["r3"])["r3"][-1]
    written, last = (x - x.mean(-1, keepdim=True) * (family != "llama") for x in (written, last))
    logits = (written * norm.weight / last.square().mean().sqrt()) @ plain.model.get_output_embeddings().weight.T
    close(found.per_pair[0, :-1], [plain.logit_diff(each[None], TASK, 0) for each in logits], 1e-4)
    close(found.per_pair[0].sum(), plain.logit_diff(plain.logits(tokens), TASK, 0))


def test_features_go_beside_the_sites_that_they_do_not_hold(model):
    both = circuits.logit_attribution(model, TASK, [STREAM, EVERY[4][1], "a2.h1"])
    close(both["a2.h1"], circuits.logit_attribution(model, TASK)["a2.h1"])
    for over in [STREAM, "m0"], [STREAM, EVERY[5]], EVERY[1:3], [EVERY[4], "m2.n1"]:
        with pytest.raises(ValueError, match="count twice"):
            circuits.logit_attribution(model, TASK, over)


@pytest.mark.parametrize(
    "options", [{}, {"normalise": "layer_norm", "centred": True}, {"k": 2, "grouped": True}], ids=str
)
@pytest.mark.parametrize("site", ["z1", "m1"])
def test_a_saved_dictionary_is_the_same(site, options, tmp_path):
    made = random_dictionary(site, threshold=0.1, skip=True, reads="stream" if site == "m1" else None, **options)
    made = made.labelled({3: "=1+1"})
    made.trained_on = made.trained_on._replace(name="layers.1.mlp", processing={"fold_ln": False})
    (again,) = circuits.Dictionary.load_all(made.save(tmp_path / "saved" / "one").parent)
    kept = "digest", "labels", "trained_on", "centred", "allow_poor_fit", "neuronpedia"
    assert [getattr(again, name) for name in kept] == [getattr(made, name) for name in kept]
    with pytest.raises(FileExistsError):
        made.save(tmp_path / "saved" / "one")
