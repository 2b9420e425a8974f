"""Pretrained models, which are downloaded. Run with `pytest -m real`."""

import json
import warnings

import pytest
import torch
import transformers

import circuits
from circuits import tasks
from circuits.tasks.encoding import encode
from interventions import hooks
from tests.support import language, toys
from tests.support.encoder_oracle import EncoderOracle
from tests.support.oracle import Oracle, close
from tests.support.sink_oracle import brute_force

pytestmark = pytest.mark.real

MODELS = ["distilgpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2"]
UNEQUAL = circuits.Task(
    ["The registered nurse said that", "The pilot went home because"],
    ["The man said that", "The very old woman went home because"],
    [" she", " he"],
    [" he", " she"],
)


@pytest.fixture(scope="module")
def real(request):
    return circuits.load(request.param, device="cpu")


def on(*names):
    return pytest.mark.parametrize("real", names, indirect=True)


@pytest.mark.parametrize(
    ("real", "name"),
    [pytest.param(name, name, marks=[pytest.mark.both_versions] * ("pythia" in name)) for name in MODELS],
    indirect=["real"],
)
def test_both_engines_are_as_close_to_float64_as_hugging_faces_float32_is(real, name):
    last = real.cfg.n_layers - 1
    sites = ["a0.h1", "a3.h2", f"a{last}.h7", "m0", f"m{last}", "m2.n5", "r3"]
    hf = Oracle(name, torch.float32)
    rounded = [hf.effects(UNEQUAL, sites, last) for last in (False, True)]
    hf.model.double()
    for positions, theirs in zip(("all", "last"), rounded, strict=True):
        exact = hf.effects(UNEQUAL, sites, positions == "last")
        rounding = float((theirs - exact).abs().max())
        for engine in "fused", "hooks":
            ours = circuits.patch(real, UNEQUAL, sites, positions=positions, engine=engine).per_pair
            gap = float((ours - exact).abs().max())
            print(f"{name} {positions} {engine}: {gap:.1e}; Hugging Face in float32: {rounding:.1e}")
            assert gap < max(5 * rounding, 1e-4) < exact.abs().max() / 20


@on(*MODELS[1:])
@pytest.mark.parametrize("name", tasks.BUILT_IN)
def test_one_text_task_runs_unchanged_and_its_corruption_hurts(real, name):
    task = tasks.BUILT_IN[name](n=4 if name == "greater_than" else 12)
    with warnings.catch_warnings(action="error", category=UserWarning):
        warnings.simplefilter("ignore", circuits.BehaviourWarning)  # Pythia-70m is poor at some of them
        assert circuits.total_effect(real, task, metric="log_prob").mean < -0.1
    for pair in encode(real, tasks.BUILT_IN[name](n=50, model=real)):
        assert len(pair.clean.tokens) == len(pair.corrupt.tokens)


@on("gpt2")
@pytest.mark.both_versions
def test_iois_name_mover_is_negative_with_processed_weights_too(real):
    import transformer_lens

    sites, task = ["a9.h9", "a10.h7"], tasks.ioi(8, corruption="subject")
    scores = circuits.patch(real, task, sites)
    assert scores["a9.h9"] < -0.2 < 0.2 < scores["a10.h7"]
    if toys.HAS_HOOKED:
        processed = transformer_lens.HookedTransformer.from_pretrained("gpt2", device="cpu")
    else:
        processed = toys.bridge("gpt2", processed=True)
    close(circuits.patch(processed, task, sites, engine="fused").per_pair, scores.per_pair, 2e-4)


@on("gpt2")
def test_a_sample_of_professions_has_nine_of_the_papers_ten_heads(real, data):
    table = json.loads((data.parent / "reference/nie_gpt2_professions.json").read_text())["indirect_effects"]
    published = {f"a{index // 12}.h{index % 12}" for index in torch.tensor(table).flatten().topk(10).indices.tolist()}
    task = tasks.professions(128, words=data / "professions/professions.json")
    assert len(published & set(circuits.patch(real, task, positions="last", metric="nie").top(10, signed=True))) >= 9


ENCODERS = ["bert-base-cased", "roberta-base"][: len(toys.ENCODERS)]


@pytest.mark.parametrize(
    ("real", "name"),
    [("gpt2", "gpt2"), *(pytest.param(name, name, marks=pytest.mark.both_versions) for name in ENCODERS)],
    indirect=["real"],
)
def test_sinks_equal_those_from_hugging_faces_maps(real, name):
    texts = ["The bridge was built in 1932. It carries two lanes.", "Rain fell, and the match was called off."]
    result, (exact, words) = circuits.sinks(real, texts, eigenvalues=True), brute_force(name, texts)
    for measure in "degree", "top_degree", "deviation", "cst", "bound", "eigenvalue":
        close(result.to_frame()[measure].tolist(), exact[measure].mean(0).flatten(), 1e-4)
    close(result.to_frame("layer")["similarity"].tolist(), exact["similarity"].mean(0), 1e-4)
    assert dict(result.tokens()[["token", "count"]].to_numpy()) == words


@pytest.mark.parametrize(("real", "name"), [(name, name) for name in ENCODERS], indirect=["real"])
@pytest.mark.both_versions
def test_encoders_are_patched_as_by_brute_force(real, name):
    task = circuits.Task(
        ["The nurse said that [MASK] was late."], ["The man said that [MASK] was late."], " she", " he"
    )
    sites = ["a0.h1", "a11.h7", "m0", "r3"]
    exact = EncoderOracle(name, torch.float32).effects(task, sites)
    for engine in "fused", "hooks":
        close(circuits.patch(real, task, sites, engine=engine).per_pair, exact, 2e-4)
    assert exact[0, 3] < -2


@on("distilgpt2")
def test_a_tuned_head_is_all_that_changes_and_its_export_is_the_same_model(real, tmp_path):
    texts, tokens = [f"{prompt} she had left." for prompt in UNEQUAL.clean], torch.tensor([[464, 15849, 531, 326]])
    tuned = circuits.finetune(real, texts, "a4.h7", epochs=2, lr=1e-3)
    again = circuits.finetune(tuned, texts, "a5.h0", epochs=1, lr=1e-3)
    exported, start = (
        language.pretrained(p, dtype=torch.float32) for p in (circuits.export(again, tmp_path), "distilgpt2")
    )
    assert type(again) is type(real)
    torch.testing.assert_close(exported(tokens).logits, again(tokens), atol=5e-4, rtol=0)
    changed = sum(
        int((ours != theirs).sum()) for ours, theirs in zip(exported.parameters(), start.parameters(), strict=True)
    )
    assert 2 * 147_000 < changed <= 2 * 147_648
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)("The nurse")["input_ids"] == [464, 15849]


@on("distilgpt2")
@pytest.mark.both_versions
def test_masked_perplexity_is_hugging_faces(real):
    text, heads = "The boy is reaching for the cookie jar.", [(0, 3), (4, 7)]
    tokens = transformers.AutoTokenizer.from_pretrained("distilgpt2")(text)["input_ids"]
    module = language.pretrained("distilgpt2", heads, torch.float32)
    module.transformer.wte.weight.data[:, -20:] = 0
    masks, expected = (
        [hooks.silence(real, heads, columns=20)],
        language.log_probs(module, tokens).mean().neg().exp().item(),
    )
    for engine in "fused", "hooks":
        assert circuits.studies.reserve.perplexities(real, text, masks, engine=engine) == pytest.approx(
            expected, rel=1e-3
        )


@on("gpt2")
def test_the_published_crows_pairs_baseline(real, data):
    assert circuits.evals.crows_pairs(real, scoring="published", data=data).mean == 185 / 320


@on("EleutherAI/pythia-70m")
def test_pythia_runs_in_float16_though_its_plain_attention_overflows(real, engine):
    half = circuits.load("EleutherAI/pythia-70m", device="cpu", dtype="float16")
    ours, exact = (circuits.patch(model, UNEQUAL, "mlps", engine=engine).values for model in (half, real))
    assert (ours - exact).abs().max() < 0.02 * exact.abs().max()
