"""Two processes under torchrun give the result of one. There are five pairs, so their shares are uneven."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import circuits
from circuits import processes
from circuits.runs import sizing
from tests.support import language, toys, worker
from tests.support.calls import CALLS, TASK, same


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The folder that the job wrote, and how it ended."""
    root = tmp_path_factory.mktemp("job")
    toys.save(toys.random_model("gpt2"), root / "gpt2")
    toys.save(toys.known_model(), root / "known")
    toys.save_encoder(root / "bert", "bert", scrambled=False)
    for first, name in enumerate("ab"):
        tasks = {"text": language.SENTENCES[first::2], "label": list("xy" * 12)}
        pd.DataFrame(tasks).to_csv(root / f"{name}.csv", index=False)
    (root / "data").mkdir()
    language.write_public_data(root / "data")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", "-m", "tests.support.worker", str(root)]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600)
    assert (root / "cli/report.html").exists(), ended.stderr[-6000:]
    return root, ended


@pytest.fixture(scope="module")
def model(job):
    return circuits.load(job[0] / "gpt2", device="cpu")


def results(root, name):
    paths = [next(path for path in root.iterdir() if path.stem == f"{name} {rank}") for rank in (0, 1)]
    return [np.load(path) if path.suffix == ".npy" else circuits.read(path) for path in paths]


@pytest.mark.slow
def test_each_process_runs_only_its_share(job):
    assert [(job[0] / f"pairs {rank}").read_text() for rank in (0, 1)] == ["3", "2"]


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow
def test_both_get_the_result_of_one(job, plain, name):
    first, second = results(job[0], name)
    same(first, second)
    same(first, plain(name), 1e-3)


@pytest.mark.slow
def test_studies_share_out_their_runs(job, tmp_path):
    for name, expected in worker.studies(job[0], tmp_path).items():
        for result in results(job[0], name):
            same(result, expected, 1e-3)
    assert {path.name for path in (job[0] / "shared").glob("c.*")} == {"c.1-of-2.safetensors", "c.2-of-2.safetensors"}


@pytest.mark.slow
def test_different_calls_are_refused_unless_made_alone(job, model):
    for rank, result in enumerate(results(job[0], "alone")):
        assert "task_hash differs" in (job[0] / f"refusal {rank}").read_text()
        same(result, circuits.patch(model, TASK[rank]), 1e-5)


@pytest.mark.slow
def test_any_process_can_export_a_model(job, model):
    for rank in 0, 1:
        exported = circuits.load(job[0] / f"exported {rank}", device="cpu")
        same(circuits.patch(exported, TASK), circuits.patch(model, TASK), 1e-5)


@pytest.mark.slow
def test_the_estimated_time_is_shared_among_the_processes(job):
    assert job[1].stderr.count("Estimated time: about 7 days") == 1


@pytest.mark.parametrize("names", ["OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE", "PMI_RANK PMI_SIZE"])
def test_accelerates_processes_on_cpus_know_their_place(monkeypatch, names):
    for name, value in zip(names.split(), "13", strict=True):
        monkeypatch.setenv(name, value)
    assert processes.count() == 1  # a plain mpirun names no place to meet
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", "29500")
    assert processes.share(range(5)) == range(1, 5, 3) and not processes.is_first()


@pytest.mark.slow
def test_the_command_prints_and_writes_once(job):
    assert job[1].stdout.count("Wrote ") == 1 and circuits.read(job[0] / "cli").pairs == 3


@pytest.mark.slow
def test_a_dead_worker_ends_the_job_and_leaves_a_checkpoint_that_one_process_can_finish(job, model, monkeypatch):
    assert job[1].returncode and "SIGKILL" in job[1].stderr
    expected, prepare, seen = circuits.patch(model, TASK, metric="log_prob"), sizing.prepare, []
    monkeypatch.setattr(sizing, "prepare", lambda run, pairs, **more: seen.extend(pairs) or prepare(run, pairs, **more))
    same(
        circuits.patch(model, TASK, metric="log_prob", batch_size=1, checkpoint=job[0] / "dying.safetensors"),
        expected,
        1e-4,
    )
    assert len(seen) == len(TASK) + 3  # the checkpoint is checked on all of so few pairs, and three were left
