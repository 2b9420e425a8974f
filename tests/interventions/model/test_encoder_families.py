"""Encoders are found by their anatomy, and what is not supported is refused for its true reason."""

import pytest
import torch
import transformers

import circuits
from interventions import hooks
from interventions.core.errors import UnsupportedModel
from tests.circuits.test_encoders import SITES, task_for
from tests.support import families, toys
from tests.support.encoder_oracle import EncoderOracle
from tests.support.oracle import close
from tests.support.pattern_oracle import EncoderPatternOracle
from tests.support.tiers import slow

FUSED = "distilbert", "xlm-roberta", "electra", "modernbert"
# Each family has one head in `make test`, and CI adds the other.
KINDS = [
    *("distilbert-classifier", "xlm-roberta", "electra-classifier", "mpnet", "deberta", "deberta-v2-classifier"),
    "modernbert",
    *slow("distilbert", "xlm-roberta-classifier", "electra", "mpnet-classifier", "deberta-classifier", "deberta-v2"),
    *slow("modernbert-classifier"),
]


def engines_of(kind):
    return ("fused", "hooks") if kind.startswith(FUSED) else ("hooks",)


@pytest.mark.parametrize("kind", KINDS)
def test_patching_equals_brute_force_with_padding(toy, folder, kind):
    task, sites = task_for(kind), [*SITES, "r0"]
    exact = EncoderOracle(folder(kind)).effects(task, sites)
    for engine in engines_of(kind):
        close(circuits.patch(toy(kind), task, sites, engine=engine).per_pair, exact, 5e-5)
    assert exact.abs().amax(0).min() > 1e-4
    with pytest.raises(ValueError, match="exceed the model's context of 24"):
        circuits.patch(toy(kind), circuits.Task(["The nurse " * 11 + "ran [MASK]"]), source="zero", engine="hooks")


@pytest.mark.parametrize(
    "kind", ["modernbert", *slow("distilbert-classifier", "electra-classifier", "mpnet", "deberta-v2-classifier")]
)
def test_edges_meet_the_four_identities_and_finite_differences(toy, folder, kind):
    model, hf, task, nodes = toy(kind), EncoderOracle(folder(kind)), task_for(kind), ["m0", "a1.h2"]
    clean, corrupt = (
        [hf.margin(hf.tokens(text), task, index) for index, text in enumerate(prompts)]
        for prompts in (task.clean, task.corrupt)
    )
    leaving, exact = [families.edges_from(model, node) for node in nodes], hf.effects(task, nodes)
    # The step is large because DeBERTa and ModernBERT round some activations to float32.
    slopes = (hf.effects(task, nodes, gate=0.003) - hf.effects(task, nodes, gate=-0.003)).mean(0) / 0.006
    for engine in engines_of(kind):
        for kept, expected in ("edges", clean), ([], corrupt):
            close(circuits.evaluate(model, task, kept, engine=engine).per_pair[:, 0], expected, 5e-5)
        close(circuits.patch(model, task, list(map("+".join, leaving)), engine=engine).per_pair, exact, 5e-5)
        scores = circuits.attribute(model, task, "edges", engine=engine)
        assert families.error(torch.tensor([sum(scores[edge] for edge in each) for each in leaving]), slopes) < 2e-3


@pytest.mark.both_versions
@pytest.mark.parametrize("kind", ["deberta-v2-classifier", *slow("mpnet", "deberta", "modernbert")])
def test_patterns_queries_keys_and_values_are_those_of_the_heads(toy, folder, kind):
    """A head's queries and keys together set its pattern, and with its values they set its output."""
    model, task = toy(kind), task_for(kind)
    exact = EncoderPatternOracle(folder(kind)).effects(task, ["a1.h2<pattern>", "a1.h2"])
    parts = ["a1.h2<pattern>"], ["a1.h2<q>", "a1.h2<k>"], ["a1.h2<q>", "a1.h2<k>", "a1.h2<v>"]
    for engine in engines_of(kind):
        found = [circuits.patch(model, task, sites, together=True, engine=engine).per_pair for sites in parts]
        close(torch.cat(found, 1), exact[:, [0, 0, 1]], 5e-5)
    # At one token, a query changes that token's output alone, which a key does not.
    tokens, name = torch.tensor([[2, 9, 14, 17, 3]]), "blocks.1.attn.hook_z"
    seen = []
    for edit in [], hooks.ablate(model, "a1.h2<q>", positions=1):
        model.run_with_hooks(tokens, fwd_hooks=[*edit, (name, lambda z, hook: seen.append(z[0]))])
    assert (seen[0] != seen[1]).any(-1).nonzero().tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("family", "classifies", "changes", "reason"),
    [
        ("modernbert", True, {"classifier_pooling": "mean"}, "head reads more than the first token"),
        ("deberta-v2", False, {"conv_kernel_size": 3, "legacy": False}, "attention interface"),
    ],
)
def test_a_mean_of_all_tokens_and_a_convolution_run_on_hooks(tmp_path, family, classifies, changes, reason):
    folder = toys.save_encoder(tmp_path, family, classifies, **changes)
    task, sites = task_for("classifier" * classifies), ["a0.h1", "m0", "r2"]
    with pytest.warns(UserWarning, match=reason):
        scores = circuits.patch(circuits.load(folder), task, ["r0", *sites])
    # Any whole stream gives the corrupt run, so the first one must reach the convolution too.
    close(scores.per_pair, EncoderOracle(folder).effects(task, sites)[:, [2, 0, 1, 2]], 5e-5)


@pytest.mark.both_versions
@pytest.mark.parametrize("kind", ["distilbert-classifier", *slow("deberta", "modernbert-classifier")])
def test_an_object_loads_with_its_head_or_without(toy, folder, kind):
    oracle, task, texts = EncoderOracle(folder(kind), torch.float32), task_for(kind), ["The nurse ran", "he said"]
    before = oracle.effects(task, SITES)
    close(circuits.patch(circuits.load(oracle.whole), task, SITES, engine="hooks").per_pair, before, 5e-5)
    headless = circuits.load(oracle.whole.base_model)
    close(circuits.sinks(headless, texts).sums, circuits.sinks(toy(kind), texts).sums)
    with pytest.raises(UnsupportedModel, match="without its masked-word head"):
        circuits.patch(headless, task)
    assert torch.equal(oracle.effects(task, SITES), before)


def test_any_encoder_is_trained_as_a_classifier(tmp_path):
    start = toys.save_encoder(tmp_path / "start", "distilbert", scrambled=False)
    texts = circuits.tasks.Labelled(["he said", "she said"] * 4, ["no", "yes"] * 4)
    record = circuits.finetune_classifier(start, texts, tmp_path / "out", epochs=20, lr=1e-2)
    model = circuits.load(record.folders[-1])
    assert [model.labels[index] for index in model(["he said", "she said"]).argmax(1)] == ["no", "yes"]


@pytest.mark.parametrize(
    ("family", "auto", "reason"),
    [
        ("t5", "AutoModelForSeq2SeqLM", "is an encoder-decoder, and those are not supported"),
        ("bart", "AutoModelForSequenceClassification", "is an encoder-decoder, and those are not supported"),
        ("vit", "AutoModelForImageClassification", "is an image model, and those are not supported"),
        ("albert", "AutoModelForMaskedLM", "under hooks: it is not one list of blocks"),
        ("nystromformer", "AutoModelForMaskedLM", "does not hide padding"),
    ],
)
def test_other_kinds_are_refused_for_their_own_reason(tmp_path, family, auto, reason):
    sizes = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    sizes |= {"vocab_size": 64, "d_ff": 8, "decoder_layers": 1, "decoder_attention_heads": 2}
    module = toys.randomised(
        getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(family, **sizes))
    )
    module.save_pretrained(tmp_path)
    for given in module, tmp_path:
        with pytest.raises(UnsupportedModel, match=reason):
            circuits.load(given)
