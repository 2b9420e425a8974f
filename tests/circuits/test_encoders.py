import pytest
import torch
import transformers

import circuits
from circuits.tasks.encoding import encode
from interventions import hooks
from interventions.core.errors import UnsupportedModel
from tests.support import toys
from tests.support.encoder_oracle import EncoderOracle
from tests.support.oracle import close

pytestmark = pytest.mark.both_versions
SITES = ["a0.h1", "a1.h3", "a2.h0", "m0", "m2", "m1.n5", "r1", "r3"]
KINDS = [f"{family}{head}" for family in toys.ENCODERS for head in ("", "-classifier")]
TEMPLATES = ["The {who} said that [MASK] ran .", "[MASK] ran because the {who} went home", "The {who} [SEP] [MASK] ran"]


def task_for(kind, equal=True):
    answers = (["yes", "no", "maybe"], ["no", "maybe", "yes"]) if "classifier" in kind else (" she", " he")
    others = ("man", "queen", "pilot") if equal else ("young man", "queen", "old young pilot")
    clean = [{"who": who} for who in ("nurse", "king", "dancer")]
    return circuits.Task.from_template(TEMPLATES, clean, [{"who": who} for who in others], *answers)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_patching_equals_brute_force(toy, folder, kind, last):
    task = task_for(kind, equal=not last)
    exact = EncoderOracle(folder(kind)).effects(task, SITES, last)
    for engine in "fused", "hooks":
        scores = circuits.patch(toy(kind), task, SITES, positions="last" if last else "all", engine=engine)
        close(scores.per_pair, exact, 5e-5)
    assert exact.abs().amax(0).min() > 1e-4


@pytest.mark.hooked
@pytest.mark.parametrize("kind", ["bert", "bert-classifier"])
def test_a_hooked_encoder_gives_the_same(toy, folder, engine, kind):
    model, task = toys.hooked_encoder(folder(kind)), task_for(kind)
    if "classifier" in kind:
        model = circuits.Classifier(model, toy(kind).head, toys.LABELS)
    close(
        circuits.patch(model, task, SITES, engine=engine).per_pair,
        EncoderOracle(folder(kind)).effects(task, SITES),
        5e-5,
    )


@pytest.mark.parametrize("kind", KINDS)
def test_attribution_is_a_finite_difference(toy, folder, kind):
    task, hf = task_for(kind), EncoderOracle(folder(kind))
    slopes = (hf.effects(task, SITES, gate=1e-5) - hf.effects(task, SITES, gate=-1e-5)) / 2e-5
    for engine in "fused", "hooks":
        close(circuits.attribute(toy(kind, torch.float64), task, SITES, engine=engine).per_pair, slopes, 1e-5)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("patch", {"over": "qkv", "positions": ["who", "last", -1]}),
        ("patch", {"over": "mlps", "positions": "each", "source": "position_mean", "metric": "kl"}),
        ("patch", {"over": "nodes", "source": "mean", "metric": "log_prob"}),
        ("attribute", {"over": "qkv", "method": "atp*"}),
        ("path_patch", {"receivers": "a2.h1<k>"}),
        ("prune", {"over": "nodes", "size": 5, "steps": 4, "source": "mean"}),
        ("diffmask", {"size": 3, "steps": 4}),
    ],
)
@pytest.mark.parametrize("kind", ["bert", f"{toys.ENCODERS[-1]}-classifier"])
def test_both_engines_agree_on_unequal_pairs(toy, kind, method, options):
    model, task = toy(kind, torch.float64), task_for(kind, equal=False)
    fused, slow = (getattr(circuits, method)(model, task, engine=e, **options) for e in ("fused", "hooks"))
    close(fused.values, slow.values, 1e-4)
    assert fused.values.std() > 1e-5


def test_masks_and_separators_are_patched_from_their_like(toy):
    task = circuits.Task([("The old nurse ran", "[MASK] said")], [("The man", "the young [MASK] went home")], "he")
    (pair,) = encode(toy("bert"), task)
    aligned = pair.clean.aligned_to(pair.corrupt)
    assert [aligned[pos] for pos in (0, 5, 6, 8)] == [0, 3, 6, 9]
    assert circuits.patch(toy("bert"), task, "r1", positions=["text_a", "text_b"], metric="kl").values.min() > 0


def test_a_prompt_without_a_mask_gets_one_at_its_end(toy, task):
    masked = circuits.Task(*([f"{text} [MASK]" for text in side] for side in (task.clean, task.corrupt)), " she", " he")
    plain = circuits.Task(task.clean, task.corrupt, " she", " he")
    close(circuits.total_effect(toy("bert"), plain).per_pair, circuits.total_effect(toy("bert"), masked).per_pair)


@pytest.mark.parametrize("family", toys.ENCODERS)
def test_a_classifier_takes_texts_and_hooks(toy, folder, family):
    model, hf = toy(f"{family}-classifier"), EncoderOracle(folder(f"{family}-classifier"))
    pairs = [("The nurse ran", "she went home because"), ("The old king", "he ran")]
    tokens = [hf.tokens(" [SEP] ".join(pair)) for pair in pairs]
    assert model.labels == toys.LABELS
    with torch.no_grad():
        ablated = model.run_with_hooks(pairs, fwd_hooks=hooks.ablate(model, ["a1.h2", "m0"]))
        close(ablated, torch.stack([hf.patched(row, {"a1.h2": 0, "m0": 0}) for row in tokens]))
        close(model(pairs), torch.stack([hf.logits(row) for row in tokens]))
    with model.hooks(hooks.ablate(model, "a1.h2")):
        assert circuits.patch(model, task_for("classifier"), "a1.h2").values.abs().max() < 1e-6


@pytest.mark.parametrize(
    ("kind", "prompt", "answer", "message"),
    [
        ("bert", "[MASK] said [MASK]", " she", "pair 0: .* has 2 masks"),
        ("bert", "The nurse", " New York", r"pair 0: .*New\|York.* one known token"),
        ("bert", "The nurse", " zebra", "one known token"),
        ("bert", "The nurse " * 12, " she", "exceed the model's context of 24"),
        ("bert-classifier", "The nurse", "yess", "Unknown label 'yess'. Did you mean 'yes'"),
        ("bert-classifier", "The nurse", 3, "from 0 to 2"),
    ],
)
def test_bad_prompts_and_answers_are_named(toy, kind, prompt, answer, message):
    with pytest.raises(ValueError, match=message):
        circuits.patch(toy(kind), circuits.Task([prompt], None, [answer]), metric="log_prob", source="zero")


def test_random_heads_are_refused(folder, tmp_path):
    transformers.AutoModel.from_pretrained(folder("bert")).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(folder("bert")).save_pretrained(tmp_path)
    with pytest.raises(UnsupportedModel, match="without its masked-word head"):
        circuits.patch(circuits.load(tmp_path), task_for("bert"))
