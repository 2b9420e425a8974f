"""Attention patterns as sites, in the methods."""

from functools import cache

import numpy as np
import pytest
import torch

import circuits
from circuits.results import read
from circuits.runs import start
from circuits.runs.sizing import bytes_of_a_pair
from interventions.core.errors import UnsupportedModel
from interventions.core.sites import Kind, read_site
from interventions.engines.fused.step import Attention
from interventions.model import shape_of
from tests.support import families, toys
from tests.support.oracle import close
from tests.support.pattern_oracle import EncoderPatternOracle, FamilyPatternOracle, PatternOracle

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not|doesn't) do")
PATTERNS = ["a0.h1<pattern>", "a1.h2<pattern>", "a2.h3<pattern>"]
MIXED = [*PATTERNS, "a1.h0", "a0.h3<pattern>+m1+a2.h0<pattern>+a2.h1"]
# The clean prompt is longer, shorter and equal, and the prompts are longer than the families' windows.
UNEQUAL = circuits.Task(
    [[0, 9, 31, 32, 33, 17, 18, 5], [0, 9, 14, 17, 19], [0, 9, 14, 36, 17, 18]],
    [[0, 9, 37, 17, 18, 5], [0, 9, 15, 33, 34, 17, 19], [0, 9, 15, 33, 17, 18]],
    [22, 23, 22],
    [23, 22, 23],
)


@pytest.fixture(scope="module")
def brute(folder):
    return cache(lambda family="gpt2": PatternOracle(folder(family)))


@pytest.fixture(scope="module")
def expected(brute):
    return cache(lambda family, **options: brute(family).effects(toys.mixed_task()[:3], MIXED, **options))


@pytest.fixture
def task():
    return toys.mixed_task()[:3]  # the clean prompt is as long, longer and shorter


def test_names():
    assert {str(read_site(name)) for name in ("a9.h7<pattern>", "9.7<pattern>", "L9H7<pattern>")} == {"a9.h7<pattern>"}
    assert not any(map(read_site, ["m0<pattern>", "a0.h0<q><pattern>", "a0.h0<pattern><k>", "<pattern>", "a0.h0<p>"]))


def test_patching_is_brute_force(toy, folder, family, task, expected):
    model = toys.hooked(folder(family), family, processed=True) if toys.HAS_HOOKED else toy(family)
    for engine in "fused", "hooks":
        close(circuits.patch(model, task, MIXED, engine=engine).per_pair, expected(family), 1e-4)


def test_positions_denoising_and_direct_effects(toy, task, expected, brute, engine):
    model = toy("llama")
    last = circuits.patch(model, task, MIXED, positions="last", engine=engine)
    close(last.per_pair, expected("llama", last=True), 1e-4)
    denoised = circuits.patch(model, task, MIXED, direction="denoise", engine=engine)
    close(denoised.per_pair, expected("llama", denoise=True), 1e-4)
    direct = circuits.patch(model, task, MIXED, effect="direct", engine=engine)
    close(direct.per_pair, expected("llama", denoise=True) + circuits.total_effect(model, task).per_pair, 1e-4)


def test_a_pattern_is_its_query_and_key_and_with_its_value_it_is_the_head(toy, engine):
    model, task, options = toy("neox"), toys.known_task()[:6], {"engine": engine}
    pattern, with_value = circuits.patch(model, task, ["1.2<pattern>", "1.2<pattern>+1.2<v>"], **options).per_pair.T
    inputs, head = circuits.patch(model, task, ["1.2<q>+1.2<k>", "1.2"], **options).per_pair.T
    close(torch.stack([pattern, with_value]), torch.stack([inputs, head]))
    assert (pattern - head).abs().max() > 1e-3


def ablated(oracle, task, site, values):
    effects = []
    for index, prompt in enumerate(task.clean):
        run = oracle.tokens(prompt)
        after, before = oracle.patched(run, {site: values(run)}), oracle.logits(run)
        effects.append(oracle.logit_diff(after, task, index) - oracle.logit_diff(before, task, index))
    return torch.stack(effects)[:, None]


def test_no_attention_is_no_output(model, task, engine):
    patterns, heads = (circuits.patch(model, task, o, source="zero", engine=engine) for o in ("patterns", "heads"))
    close(patterns.per_pair, heads.per_pair)
    assert patterns.names == tuple(f"{name}<pattern>" for name in heads.names)


# Windows with grouped queries and a soft cap, learned sinks, and a bridge that shows its pattern only after using it.
@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss", "opt"])
def test_families(tmp_path, kind):
    folder = families.save(kind, tmp_path)
    model, oracle = circuits.load(folder, device="cpu"), FamilyPatternOracle(folder)
    sites, site = PATTERNS[:2], PATTERNS[0]
    everywhere, last = (oracle.effects(UNEQUAL, sites, last=last) for last in (False, True))
    means = ablated(oracle, UNEQUAL, site, lambda run: oracle.position_mean(run, UNEQUAL.clean, site))
    for engine in "fused", "hooks":
        close(circuits.patch(model, UNEQUAL, sites, engine=engine).per_pair, everywhere, 1e-4)
        close(circuits.patch(model, UNEQUAL, sites, positions="last", engine=engine).per_pair, last, 1e-4)
        close(circuits.patch(model, UNEQUAL, site, source="position_mean", engine=engine).per_pair, means, 1e-4)
    close(*(circuits.attribute(model, UNEQUAL, "patterns", engine=e).per_pair for e in ("fused", "hooks")), 1e-4)


@pytest.mark.parametrize("seed", range(2))
def test_random_prompts_with_shared_prefixes_in_any_batches(model, brute, seed):
    rng = np.random.default_rng(seed)
    clean, corrupt = ([[0, *rng.integers(9, 12, rng.integers(1, 7)).tolist()] for _ in range(6)] for _ in range(2))
    corrupt = [[*other, 13] if other == prompt else other for prompt, other in zip(clean, corrupt, strict=True)]
    task, oracle = circuits.Task(clean, corrupt, [22] * 6, [23] * 6), FamilyPatternOracle(brute().model)
    expected = oracle.effects(task, PATTERNS[:2])
    for options in {}, {"batch_size": 1}, {"engine": "hooks", "batch_size": 4}:
        close(circuits.patch(model, task, PATTERNS[:2], **options).per_pair, expected)


def test_answers_of_several_tokens(model, brute, engine):
    task = circuits.Task(["The old nurse went", "The king ran"], ["The man went", "The young queen ran"], *ANSWERS)
    oracle, expected = brute(), []
    for clean, corrupt in zip(task.clean, task.corrupt, strict=True):
        changes = []
        for answer in ANSWERS:
            run, source = oracle.tokens(clean + answer), oracle.tokens(corrupt + answer)
            after, before = oracle.interchanged(run, source, PATTERNS[1:2]), oracle.logits(run)
            changes.append((after.log_softmax(-1) - before.log_softmax(-1))[[-3, -2], run[-2:]].sum())
        expected.append([changes[0] - changes[1]])
    close(circuits.patch(model, task, PATTERNS[1], engine=engine).per_pair, expected)
    means = [circuits.patch(model, task, MIXED, source="position_mean", engine=e) for e in ("fused", "hooks")]
    close(means[0].per_pair, means[1].per_pair)


ANSWERS = " New York", " Los Angeles"


def test_encoders(toy, folder):
    family, answers = "bert", ("she", "he")
    clean, corrupt = (
        ["The nurse said [MASK] ran", "The old king [MASK]"],
        ["The man said [MASK] ran", "The queen [MASK]"],
    )
    task, model, oracle = circuits.Task(clean, corrupt, *answers), toy(family), EncoderPatternOracle(folder(family))
    expected = torch.zeros(2, len(MIXED), dtype=torch.float64)
    for index in range(2):
        run, source = oracle.tokens(clean[index]), oracle.tokens(corrupt[index])
        for column, name in enumerate(MIXED):
            values = oracle._replacements(run, source, name.split("+"))
            expected[index, column] = oracle.margin(run, task, index, values) - oracle.margin(run, task, index)
    for engine in "fused", "hooks":
        close(circuits.patch(model, task, MIXED, engine=engine).per_pair, expected, 1e-4)
    over, path = ["patterns", "heads"], {"steps": 2, "path": "activations"}
    close(*(circuits.attribute(model, task, over, engine=e, **path).per_pair for e in ("fused", "hooks")), 1e-4)


@pytest.mark.parametrize("positions", ["all", "last"])
def test_attribution_is_a_finite_difference(toy, brute, task, positions):
    model, sites, step = toy("gpt2", torch.float64), MIXED[:4], 1e-5
    up, down = (brute().effects(task, sites, last=positions == "last", gate=gate) for gate in (step, -step))
    for engine in "fused", "hooks":
        for method in "gradient", "qk_fix":  # a head is linear in its pattern, so there is nothing to fix
            scores = circuits.attribute(model, task, sites, positions=positions, engine=engine, method=method)
            close(scores.per_pair, (up - down) / (2 * step), 1e-6)


@pytest.mark.parametrize("source", ["corrupt", "position_mean"])
def test_integrated_gradients_add_up_to_the_patch_of_a_layer(model, task, engine, source):
    layer, options = [f"a1.h{head}<pattern>" for head in range(4)], {"engine": engine, "source": source}
    exact = circuits.patch(model, task, layer, together=True, **options).per_pair[:, 0]
    errors = [
        (circuits.attribute(model, task, layer, steps=steps, path="activations", **options).per_pair.sum(1) - exact)
        for steps in (1, 16)
    ]
    assert errors[1].norm() < errors[0].norm() / 8


def test_the_engines_agree_in_other_methods(model, task):
    over = ["patterns", "m1"]
    calls = [
        lambda **o: circuits.attribute(model, task, over, steps=2, positions="each", **o).per_pair.nan_to_num(),
        lambda **o: circuits.attribute(model, task, over, method="atp*", **o).per_pair,
        lambda **o: circuits.prune(model, task, over, size=4, steps=3, **o).values,
        lambda **o: circuits.prune(model, task, over, size=4, steps=3, source="position_mean", **o).values,
        lambda **o: circuits.diffmask(model, task, over, 3, steps=3, **o).values,
    ]
    for call in calls:
        close(call(engine="fused"), call(engine="hooks"), 1e-3)


def test_screening_circuits_and_saved_scores(model, task, brute, tmp_path):
    scores, screened = circuits.patch(model, task, "patterns"), circuits.patch(model, task, "patterns", top=3)
    close(screened.values[screened.exact], scores.values[screened.exact])
    scores.save(tmp_path / "scores.json")
    loaded = read(tmp_path / "scores.json")
    assert loaded["L1H2<pattern>"] == scores["a1.h2<pattern>"]
    assert loaded.to_frame().set_index("name").loc[PATTERNS[1], ["kind", "layer", "head"]].tolist() == ["pattern", 1, 2]

    circuit = loaded.circuit(4)
    outside = "+".join(name for name in scores.names if name not in circuit)
    kept, whole = (circuits.evaluate(model, task, each) for each in (circuit, loaded.circuit(12)))
    close(kept.per_pair - whole.per_pair, brute().effects(task, [outside]))
    curve = circuits.faithfulness(model, task, scores, sizes=[4, 12])
    close(curve.values[:, :2], torch.cat([kept.per_pair, whole.per_pair], 1))


def test_a_pattern_receives_what_its_query_and_key_do(model, task, engine):
    receivers = "a2.h1<pattern>", ["a2.h1<q>", "a2.h1<k>"]
    close(*(circuits.path_patch(model, task, "nodes", each, engine=engine).per_pair for each in receivers))


def test_refusals(model, task):
    with pytest.raises(ValueError, match=r"not defined for attention patterns such as a0\.h0<pattern>.*position_mean"):
        circuits.patch(model, task, ["heads", "patterns"], source="mean")
    with pytest.raises(ValueError, match="cannot be a sender"):
        circuits.path_patch(model, task, "patterns")
    with pytest.raises(ValueError, match="compile=True cannot gate attention patterns"):
        circuits.prune(model, task, "patterns", size=2, compile=True)
    with pytest.raises(ValueError, match=r"Unknown site 'a1\.h4<pattern>'.*<pattern>"):
        circuits.patch(model, task, "a1.h4<pattern>")


def test_a_bridge_whose_pattern_cannot_be_changed_is_replaced_or_refused(tmp_path):
    model = circuits.load(families.save("llama4_text", tmp_path / "llama4"), device="cpu")  # it attends in chunks
    expected = FamilyPatternOracle(tmp_path / "llama4").effects(UNEQUAL, PATTERNS[:1])
    close(circuits.patch(model, UNEQUAL, PATTERNS[0], engine="hooks").per_pair, expected, 1e-4)
    model = circuits.load(families.save("gptj", tmp_path / "gptj"), device="cpu")
    with pytest.raises(UnsupportedModel, match="lets no hook change the attention pattern"):
        circuits.patch(model, UNEQUAL, "patterns", engine="hooks")


def test_patterns_are_computed_only_in_the_layers_that_need_them(model, task, monkeypatch):
    layers, shown = [], Attention.shown

    def counted(self, visit, *rest):
        layers.append(visit.func.__self__.layer)
        return shown(self, visit, *rest)

    monkeypatch.setattr(Attention, "shown", counted)
    circuits.patch(model, task, ["nodes", "qkv"], engine="fused")
    assert not layers
    circuits.attribute(model, task, ["nodes", PATTERNS[1]], engine="fused")
    assert set(layers) == {1}


def test_the_memory_estimate_counts_the_keys(model):
    run = start(
        "patch", model, circuits.Task([[0, *[9] * 29]], [[0, *[10] * 29]], [22], [23]), {"metric": "logit_diff"}
    )
    points = shape_of(model).points(Kind.PATTERN)
    with_patterns, without = (bytes_of_a_pair(run, each, 0)(run.pairs[0]) for each in (points, []))
    assert with_patterns - without >= 2 * len(points) * 4 * 30 * 30 * 4  # prompts, layers, heads, queries, keys, bytes
