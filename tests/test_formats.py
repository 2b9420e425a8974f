"""Files of every format version open whole. `fixtures/format_N` comes from the first release of that format."""

import json
import pickle
import shutil
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest

import circuits
from circuits.results import Result, storage
from circuits.runs.batch import PairBatch
from circuits.studies import reserve
from tests.support import language, toys
from tests.support.calls import same
from tests.support.oracle import close

FIXTURES = Path(__file__).with_name("fixtures")
KINDS = sorted(set(Result.kinds) - {"Means"})


@pytest.fixture(params=range(1, storage.FORMAT + 1))
def saved(request):
    return FIXTURES / f"format_{request.param}"


@pytest.mark.parametrize("kind", KINDS)
def test_a_result_opens_with_the_table_that_it_had(saved, kind, tmp_path):
    result, expected = circuits.read(saved / f"{kind}.json"), json.loads((saved / "summaries.json").read_text())[kind]
    table = json.loads(result.summary(3).head(3).to_json(orient="split", index=False))
    pd.testing.assert_frame_equal(pd.DataFrame(**table), pd.DataFrame(**expected))
    same(circuits.read(result.save(tmp_path / "again.safetensors")), result)
    assert type(result).__name__ == kind and result.plot().data


@pytest.fixture
def known(tmp_path, monkeypatch):
    """The toy under the name that the fixtures know it by."""
    monkeypatch.chdir(tmp_path)
    return circuits.load(toys.save(toys.known_model(), "known"), device="cpu")


def test_a_task_and_changed_weights_open(saved, known):
    assert circuits.Task.read(saved / "Task.json") == toys.known_task()[:2]
    tuned = circuits.apply_changes(known, saved / "Changes.safetensors")
    assert circuits.evals.perplexity(tuned, language.SENTENCES[:4], against=known).mean < 0


@pytest.mark.skipif(toys.HAS_HOOKED, reason="a checkpoint belongs to one version of TransformerLens")
def test_checkpoints_resume(saved, known):
    prune, acdc, texts = (
        shutil.copy(saved / f"Checkpoint-{name}.safetensors", ".") for name in ("prune", "acdc", "perplexities")
    )
    task = toys.known_task()
    same(*(circuits.prune(known, task, "nodes", 3, steps=6, checkpoint=path) for path in (prune, None)), 1e-4)
    assert set(circuits.acdc(known, task, checkpoint=acdc)) == toys.KNOWN_EDGES
    close(*(reserve.perplexities(known, language.SENTENCES[:4], checkpoint=path) for path in (texts, None)))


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


@pytest.mark.parametrize("suffix", [".json", ".safetensors", ".pt"])
def test_opening_a_pickle_runs_nothing(tmp_path, suffix):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (path := tmp_path / f"scores{suffix}").write_bytes(pickle.dumps(Touches()))
    with pytest.raises(ValueError, match="not a lens-circuits result"):
        circuits.read(path)
    assert not (tmp_path / "ran").exists()
