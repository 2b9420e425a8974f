"""Files of every format version open whole. `fixtures/format_N` comes from the first release of that format."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest

import circuits
from circuits.methods.explain import attention_patterns
from circuits.methods.find import gate_training
from circuits.results import migrations, storage
from circuits.results.statistics import PairMeans
from circuits.runs.batch import PairBatch
from circuits.studies import reserve
from circuits.tuning import finetuning, weights
from tests.support import language, toys
from tests.support.calls import same
from tests.support.oracle import close

FIXTURES = Path(__file__).with_name("fixtures")
KINDS = list(json.loads((FIXTURES / "format_1/summaries.json").read_text()))


@pytest.fixture(params=range(1, storage.FORMAT + 1))
def saved(request):
    return FIXTURES / f"format_{request.param}"


@pytest.mark.parametrize("kind", KINDS)
def test_a_result_opens_with_the_table_that_it_had(saved, kind, tmp_path):
    result, expected = circuits.read(saved / f"{kind}.json"), json.loads((saved / "summaries.json").read_text())[kind]
    table = json.loads(result.summary(3).head(3).to_json(orient="split", index=False))
    pd.testing.assert_frame_equal(pd.DataFrame(**table), pd.DataFrame(**expected))
    same(circuits.read(result.save(tmp_path / "again.safetensors")), result)
    assert type(result).__name__ == migrations._ABSORBED.get(kind, kind) and result.plot().data


@pytest.fixture
def known(tmp_path, monkeypatch):
    """The toy under the name that the fixtures know it by."""
    monkeypatch.chdir(tmp_path)
    return circuits.load(toys.save(toys.known_model(), "known"), device="cpu")


def test_a_task_and_changed_weights_open(saved, known):
    assert circuits.Task.read(saved / "Task.json") == toys.known_task()[:2]
    assert circuits.Task.read(saved.with_name("task_format_3.json")) == toys.known_task()[0].noised("who", samples=2)
    tuned = circuits.apply_changes(known, saved / "Changes.safetensors")
    assert circuits.evals.perplexity(tuned, language.SENTENCES[:4], against=known).mean < 0


@pytest.mark.skipif(toys.HAS_HOOKED, reason="a checkpoint belongs to one version of TransformerLens")
def test_checkpoints_resume(saved, known):
    prune, acdc, scored = (
        shutil.copy(saved / f"Checkpoint-{name}.safetensors", ".") for name in ("prune", "acdc", "perplexities")
    )
    task = toys.known_task()
    same(*(circuits.prune(known, task, "nodes", 3, steps=6, checkpoint=path) for path in (prune, None)), 1e-4)
    assert set(circuits.acdc(known, task, checkpoint=acdc)) == toys.KNOWN_EDGES
    close(*(reserve.perplexities(known, language.SENTENCES[:4], checkpoint=path) for path in (scored, None)))


@pytest.mark.skipif(toys.HAS_HOOKED, reason="a checkpoint belongs to one version of TransformerLens")
def test_an_interrupted_sweep_resumes_without_repeating_its_work(saved, known):
    """The file has the first of three batches."""
    path, seen = shutil.copy(saved / "Checkpoint-patch.safetensors", "."), set()
    task, options = toys.known_task()[:12], {"over": "mlps", "positions": "each", "batch_size": 4}
    effects = PairBatch.effects
    with patch.object(
        PairBatch, "effects", lambda batch, *given: seen.update(batch.context.pairs) or effects(batch, *given)
    ):
        resumed = circuits.patch(known, task, checkpoint=path, **options)
    same(resumed, circuits.patch(known, task, **options), 1e-4)
    assert len(seen) == 8


@pytest.mark.skipif(toys.HAS_HOOKED, reason="a checkpoint belongs to one version of TransformerLens")
def test_a_description_resumes_without_repeating_any_pass(saved, known):
    path, task = shutil.copy(saved / "Checkpoint-describe.safetensors", "."), toys.known_task()[:4]
    with patch.object(PairMeans, "add", side_effect=AssertionError("a batch was measured again")):
        resumed = circuits.describe(known, task, "a1.h2", checkpoint=path)
    close(resumed.per_pair, circuits.describe(known, task, "a1.h2").per_pair, 1e-4)


@pytest.mark.skipif(toys.HAS_HOOKED, reason="a checkpoint belongs to one version of TransformerLens")
@pytest.mark.parametrize(
    ("name", "owner", "function", "left"),
    [
        ("gates", gate_training, "_backward", 4),
        ("finetune", weights, "_schedule", 4),
        ("sinks", attention_patterns, "_run_blocks", 1),
    ],
)
def test_interrupted_loops_go_on_from_where_they_were(saved, known, monkeypatch, name, owner, function, left):
    # The file's steps had a row for each text. Dropout draws by place, so only such rows repeat them exactly.
    monkeypatch.setattr(finetuning.Packer, "_keeps_texts_apart", lambda _: False)
    task, sentences = toys.known_task(), language.SENTENCES
    pruning = {"steps": 10, "constraint": "lagrangian", "validation": task[:6]}
    tuning = {"batch_size": 2, "lr": 0.01, "validation": sentences[6:8]}
    call = {
        "gates": lambda **o: circuits.prune(known, task, "nodes", 3, **pruning, **o),
        "finetune": lambda **o: circuits.finetune(known, sentences[:6], "a0.h0", **tuning, **o).finetuning,
        "sinks": lambda **o: circuits.sinks(known, sentences[:6], batch_size=2, **o),
    }[name]
    with patch.object(owner, function, wraps=getattr(owner, function)) as counted:
        resumed = call(checkpoint=shutil.copy(saved / f"Checkpoint-{name}.safetensors", "."))
    same(resumed, call(), 1e-4)
    assert counted.call_count == left


@pytest.mark.slow
def test_a_studys_result_opens_before_the_study_is_imported(saved):
    code = f"import circuits; print(type(circuits.read({str(saved / 'Family.json')!r})).__name__)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "Family\n"


@pytest.mark.parametrize("kind", KINDS)
def test_a_tensor_of_another_size_is_reported_as_damage(saved, kind, tmp_path):
    content = json.loads((saved / f"{kind}.json").read_text())
    next(iter(content["tensors"].values()))["shape"].insert(0, 1)
    (path := tmp_path / "damaged.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match="damaged"):
        circuits.read(path)


@pytest.mark.parametrize("suffix", [".json", ".safetensors", ".pt"])
def test_opening_a_pickle_runs_nothing(tmp_path, suffix):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (path := tmp_path / f"scores{suffix}").write_bytes(pickle.dumps(Touches()))
    with pytest.raises(ValueError, match="not a lens-circuits result"):
        circuits.read(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("folder", ["/home/ada/runs/final", r"C:\Users\ada\final", "./ada/final", "ada/runs/final"])
def test_a_models_whole_path_is_dropped_on_reading(saved, folder, tmp_path):
    content = json.loads((saved / "Faithfulness.json").read_text())
    content["fields"]["model"] = folder
    content["fields"]["settings"]["found_with"] = {"model": folder, "settings": {"found_in": folder}}
    (path := tmp_path / "old.json").write_text(json.dumps(content))
    result = circuits.read(path)
    assert result.model == "final" and "ada" not in result.to_json()


@pytest.mark.parametrize("name", ["owner/model", "owner/model@refs/pr/1", "a/b, c/d", "a/b (2)", "my model"])
def test_a_hub_name_is_kept_on_reading_though_a_folder_has_that_name(saved, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(name).mkdir(parents=True)
    content = json.loads((saved / "Estimate.json").read_text())
    content["fields"]["model"] = name
    Path("old.json").write_text(json.dumps(content))
    assert circuits.read("old.json").model == name


@pytest.mark.parametrize("over", ["heads", "mlps", ["a0.h1", "m0"], "qkv", ["a0.h1->m0", "m0->logits"]], ids=str)
def test_a_selection_that_did_not_record_its_family_serves_as_a_circuit(toy, over, tmp_path):
    model, task = toy("known"), toys.known_task()[:2]
    chosen = circuits.greedy(model, task, over, 2)
    content = json.loads(chosen.to_json())
    del content["fields"]["over"]
    (path := tmp_path / "old.json").write_text(json.dumps(content))
    assert circuits.read(path).as_circuit() == circuits.Circuit.of(
        model, chosen, over if isinstance(over, str) else None
    )
