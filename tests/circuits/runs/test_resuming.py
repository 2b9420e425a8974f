"""A checkpoint resumes only while the model and the metric compute what they did."""

import warnings
from functools import partial

import pytest
import torch
import transformers

import circuits
from circuits.results import checksums, storage
from circuits.runs import Stages
from circuits.studies import reserve
from tests.support import calls, toys
from tests.support.calls import CALLS, TASK, TEXTS, same

pytestmark = pytest.mark.filterwarnings("ignore:The fused engine cannot")
CHANGED = "checkpoint of another run: on the same prompts"


def scaling(model, factor):
    return model.hooks(fwd_hooks=[("blocks.1.hook_mlp_out", lambda x, hook: factor * x)])


@pytest.mark.parametrize("name", calls.names(but=["acdc"]))
def test_other_hooks_on_the_model_are_refused(model, tmp_path, name):
    path = tmp_path / "checkpoint.safetensors"
    with scaling(model, 0.5):
        CALLS[name](model, checkpoint=path)
    written = path.read_bytes()
    with scaling(model, 0.6), pytest.raises(ValueError, match=CHANGED):
        CALLS[name](model, checkpoint=path)
    assert path.read_bytes() == written


@pytest.mark.parametrize("source", ["corrupt", "mean"])
@pytest.mark.parametrize("method", [circuits.patch, circuits.attribute, circuits.acdc])
def test_other_values_in_a_metrics_closure_are_refused(toy, tmp_path, method, source):
    model, task, scale = toy("known"), toys.known_task(), [1.0]

    def distance(logits, batch):  # it is 0 in the clean run, whatever the scale
        return scale[0] * (logits - batch.clean_logits).square().mean(-1)

    options = {"metric": distance, "source": source, "checkpoint": tmp_path / "checkpoint.json"}
    first = method(model, task, **options)
    scale[0] = 1.01
    with pytest.raises(ValueError, match=f"{CHANGED}, the metric's values"):
        method(model, task, **options)
    scale[0] = 1.0
    same(method(model, task, batch_size=3, **options), first)


@pytest.mark.parametrize("call", [CALLS["attribute"], CALLS["rank_heads"], CALLS["interference"]])
def test_a_hook_that_changes_only_gradients_is_refused(model, tmp_path, call):
    path = tmp_path / "checkpoint.safetensors"
    with scaling(model, 1):
        call(model, checkpoint=path)
    cut = model.hooks(fwd_hooks=[("blocks.1.attn.hook_z", lambda x, hook: x.detach())])
    with cut, pytest.raises(ValueError, match=f"{CHANGED}, the model's gradients"):
        call(model, checkpoint=path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("metric", ["kl", "prob_diff"])
def test_other_batches_are_no_other_run(toy, tmp_path, metric, dtype):
    model, task = toy("llama", dtype), circuits.Task(TASK.clean, TASK.corrupt, " New York", " Paris")
    options = {"metric": metric, "checkpoint": tmp_path / "checkpoint.safetensors"}
    same(*(circuits.attribute(model, task, batch_size=size, **options) for size in (None, 1)))


def test_stages_and_families_know_the_models_hooks(model, tmp_path):
    def stage():
        return Stages(tmp_path, False).run("effect", model, (), lambda checkpoint: circuits.total_effect(model, TASK))

    def family(**options):
        return circuits.Subnetworks(model, TASK, engine="hooks").family([0.5], 1, steps=2, **options)

    first, earlier = stage(), circuits.read(family().save(tmp_path / "family.json"))
    assert stage().to_json() == first.to_json()
    with scaling(model, 0.5):
        with pytest.raises(FileExistsError, match="from another run: on the same prompts"):
            stage()
        with pytest.raises(ValueError, match="family of another run: on the same prompts"):
            family(extend=earlier)


def without_fingerprint(path, change=lambda value: value):
    """Make a checkpoint into one of the first release."""
    kind, state = storage.load(path)
    del state["fingerprint"]
    state = {name: change(value) if isinstance(value, torch.Tensor) else value for name, value in state.items()}
    storage.save(path, kind, state, overwrite=True)


def test_a_checkpoint_without_a_fingerprint_resumes_unless_hooks_may_have_changed(model, tmp_path):
    path = tmp_path / "checkpoint.safetensors"
    expected = reserve.perplexities(model, TEXTS, checkpoint=path)
    without_fingerprint(path, lambda totals: 2 * totals)
    with warnings.catch_warnings(action="error"):
        same(reserve.perplexities(model, TEXTS, checkpoint=path), expected**2, 1e-6)
    with scaling(model, 1), pytest.raises(ValueError, match="cannot show whether your hooks"):
        reserve.perplexities(model, TEXTS, checkpoint=path)


@pytest.mark.parametrize(
    "call",
    [
        lambda m, **o: circuits.attribute(m, TASK, **o),
        lambda m, **o: circuits.patch(m, TASK, top=2, **o),
        lambda m, **o: circuits.acdc(m, TASK, prefilter=10, **o),
        lambda m, **o: circuits.prune(m, TASK, "nodes", 4, steps=2, **o),
    ],
)
def test_work_that_the_first_release_got_wrong_is_refused(model, tmp_path, call):
    options = {"positions": "last", "metric": "kl", "checkpoint": tmp_path / "checkpoint.safetensors"}
    call(model, **options)
    without_fingerprint(options["checkpoint"])
    with pytest.raises(ValueError, match="computed this run wrongly"):
        call(model, **options)


def test_a_ranking_of_the_first_release_is_refused_only_where_a_prompt_inserts_tokens(model, tmp_path):
    def screened(corrupt):
        task = circuits.Task(["The nurse said that"], [corrupt])
        return circuits.patch(model, task, top=2, metric="kl", checkpoint=tmp_path / f"{corrupt}.json")

    replacing, inserting = "The man said that", "The old nurse said that"
    expected = screened(replacing)
    screened(inserting)
    for path in list(tmp_path.iterdir()):
        without_fingerprint(path)
    same(screened(replacing), expected)
    with pytest.raises(ValueError, match="only inserts tokens"):
        screened(inserting)


def loaded_after(seed, folder, kind):
    """Hugging Face draws the masked-word head that these models lack, and each new process has another seed."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        if kind == "folder":
            return circuits.load(folder)
        auto = transformers.AutoModelForSequenceClassification if kind == "object" else transformers.AutoModel
        options = {} if kind == "object" else {"add_pooling_layer": False}
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        return circuits.load(auto.from_pretrained(folder, **options), tokenizer=tokenizer)


@pytest.mark.parametrize("kind", ["folder", "object", "headless"])
@pytest.mark.parametrize("earlier", [False, True])
def test_an_encoder_resumes_whatever_was_drawn_for_its_unused_head(tmp_path, monkeypatch, kind, earlier):
    folder = toys.save_encoder(tmp_path / "model", toys.ENCODERS[-1], classifies=True)

    def stage(model):
        measure = partial(circuits.sinks, model, ["he said that", "she said"])
        return measure(checkpoint=tmp_path / "sinks.json"), Stages(tmp_path, False).run("sinks", model, (), measure)

    with monkeypatch.context() as patched:
        if earlier:  # that head was part of the identity, so only a script that set a seed could resume
            patched.setattr(checksums, "unused_parameters", lambda model: [])
        first = stage(loaded_after(1, folder, kind))
    model = loaded_after(1 if earlier else 2, folder, kind)
    for again, expected in zip(stage(model), first, strict=True):
        assert torch.equal(again.sums, expected.sums) and again.settings.get("stage") == expected.settings.get("stage")
    with scaling(model, 0.5), pytest.raises(ValueError, match=CHANGED):
        stage(model)
    with torch.no_grad():
        next(weight for weight in model.parameters() if weight.ndim == 2)[5, 0] += 1
    with pytest.raises(ValueError, match="checkpoint of another run: its checksum"):
        stage(model)


@pytest.mark.parametrize("earlier", [False, True])
def test_a_classifiers_family_is_extended_in_a_new_process(tmp_path, monkeypatch, earlier):
    folder = toys.save_encoder(tmp_path, toys.ENCODERS[-1], classifies=True)

    def family(seed, seeds, **options):
        model = loaded_after(seed, folder, "folder")
        task = circuits.tasks.for_classifier(model, circuits.tasks.Labelled(["he said", "she said"], ["yes", "no"]))
        return circuits.Subnetworks(model, task).family([0.5], seeds, steps=2, **options)

    with monkeypatch.context() as patched:
        if earlier:
            patched.setattr(checksums, "unused_parameters", lambda model: [])
        first = family(1, [0])
    assert sorted(family(1 if earlier else 2, [1], extend=first).seeds) == [0, 1]
