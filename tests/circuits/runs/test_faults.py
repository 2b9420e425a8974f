"""No work is lost to an interruption, a kill or a lack of memory."""

import os
import signal
import subprocess
import sys
import time
from itertools import count

import psutil
import pytest
import torch

import circuits
from circuits.cli import main
from circuits.results import storage
from circuits.runs.checkpoints import Checkpoint
from circuits.tasks.texts import summed_loss
from interventions import hooks
from interventions.engines.fused.engine import FusedEngine
from interventions.model import Runner
from interventions.tensors import memory
from interventions.tensors.memory import TooLarge
from tests.support import calls, toys
from tests.support.calls import CALLS, TASK, TEXTS, same


@pytest.fixture
def passes(monkeypatch):
    """Calls a function with the number of rows, before each unit of a model's work."""

    def watch(function):
        for owner, name, rows in (Runner, "__call__", 1), (FusedEngine, "forward", 3), (FusedEngine, "read", 1):
            original = vars(owner)[name].__dict__.get("original", vars(owner)[name])

            def watched(*arguments, original=original, rows=rows, **options):
                function(len(arguments[rows]))
                return original(*arguments, **options)

            watched.original = original
            monkeypatch.setattr(owner, name, watched)

    return watch


@pytest.mark.parametrize("name", calls.names())
def test_an_interrupted_call_resumes_to_the_same_result(model, passes, tmp_path, monkeypatch, name):
    call, path = CALLS[name], tmp_path / "checkpoint.safetensors"
    monkeypatch.setattr("circuits.runs.texts._TOKENS", (16, 16))
    monkeypatch.setattr("circuits.runs.stacking._TOKENS", 16)
    monkeypatch.setenv("CIRCUITS_MEMORY", "4e-5")
    expected = call(model)  # after this, the engine's probe is not counted
    whole, seen, rest = [], count(1), []
    passes(whole.append)
    call(model, checkpoint=tmp_path / "unbroken.safetensors")  # a checkpoint adds the passes of its first batch
    total = len(whole)

    def interrupt(_):
        if next(seen) == total:
            raise KeyboardInterrupt

    passes(interrupt)
    with pytest.raises(KeyboardInterrupt):
        call(model, checkpoint=path)
    passes(rest.append)
    same(call(model, checkpoint=path), expected)
    assert 0 < len(rest) < total


def _margin(logits, batch):
    return logits[:, 0]


def test_the_checkpoint_of_another_run_is_refused(toy, folder, task, tmp_path):
    model, options = toy(), {"over": "mlps", "metric": _margin, "checkpoint": tmp_path / "own.safetensors"}
    first = circuits.patch(model, task, **options)
    tuned = circuits.finetune(model, TEXTS, "a1.h1", epochs=1)

    def renamed(logits, batch):
        return logits[:, 1]

    renamed.__name__ = "_margin"
    others = [
        ("checksum", lambda: circuits.patch(tuned, task, **options)),
        ("task_hash", lambda: circuits.patch(model, task.swapped(), **options)),
        ("over", lambda: circuits.patch(model, task, **options | {"over": "heads"})),
        ("positions", lambda: circuits.patch(model, task, positions="last", **options)),
        ("metric_source", lambda: circuits.patch(model, task, **options | {"metric": renamed})),
        ("", lambda: circuits.attribute(model, task, **options)),
        ("", lambda: circuits.sinks(model, TEXTS, checkpoint=options["checkpoint"])),
    ]
    for key, call in others:
        with pytest.raises(ValueError, match=f"checkpoint of another run: its {key}"):
            call()
    assert torch.equal(circuits.patch(model, task[::-1], **options).per_pair, first.per_pair.flip(0))
    with pytest.raises(ValueError, match="cannot tell hooks apart"):
        circuits.sinks(model, TEXTS, hooks=hooks.ablate(model, "m0"), checkpoint=tmp_path / "new.json")


def test_a_truncated_checkpoint_is_reported_and_left(model, task, tmp_path):
    circuits.patch(model, task, checkpoint=(path := tmp_path / "own.safetensors"))
    path.write_bytes(cut := path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"cut short.*delete it to start again"):
        circuits.patch(model, task, checkpoint=path)
    assert path.read_bytes() == cut


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the process's memory maps")
def test_an_open_checkpoint_is_not_mapped_since_windows_could_not_replace_it(model, task, tmp_path):
    circuits.patch(model, task, checkpoint=(path := tmp_path / "own.safetensors"))
    _, state = storage.load(path)
    assert any(isinstance(value, torch.Tensor) for value in state.values())
    assert not [region for region in psutil.Process().memory_maps() if str(path) in region.path]


def test_sigterm_saves_first(model, task, passes, tmp_path):
    circuits.patch(model, task)
    whole, seen = [], count(3)
    passes(whole.append)
    circuits.patch(model, task, batch_size=1, checkpoint=tmp_path / "unbroken.json")
    passes(lambda _: next(seen) == len(whole) and signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt, match="SIGTERM"):
        circuits.patch(model, task, batch_size=1, checkpoint=tmp_path / "own.json")
    assert (tmp_path / "own.json").exists() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.slow
def test_the_command_resumes_after_kill_9(folder, toy, tmp_path):
    task = toys.known_task()[:6]
    pairs, checkpoint = task.save(tmp_path / "pairs.json"), tmp_path / "out/checkpoint.safetensors"
    command = ["patch", "--model", str(folder("known")), "--task", str(pairs), "--out", str(checkpoint.parent)]
    command += ["--over", "edges", "--batch-size", "1"]
    eager = "from circuits.runs.checkpoints import Checkpoint; Checkpoint.due = lambda _: True"
    with subprocess.Popen([sys.executable, "-c", f"{eager}; import circuits.__main__", *command]) as process:
        while not checkpoint.exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not checkpoint.with_name("results.json").exists()
    assert main(command) == 0 and not checkpoint.exists()
    same(circuits.read(checkpoint.parent), circuits.patch(toy("known"), task, "edges", batch_size=1))


def test_a_full_disk_at_the_end_keeps_the_work(folder, tmp_path, monkeypatch, passes, capsys):
    command = ["patch", "--model", str(folder("known")), "--task", "professions", "--n", "4", "--out", str(tmp_path)]
    sync, seen = os.fsync, count()

    def filling(descriptor):
        if next(seen) == 1:
            raise OSError(28, "No space left on device")
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", filling)
    assert main(command) == 2 and "No space left on device). Free some space" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint.safetensors"]
    monkeypatch.setattr("circuits.runs.batch.PairBatch.effects", lambda *_, **__: pytest.fail("ran"))
    assert main(command) == 0


@pytest.mark.parametrize("verb", [["patch", "--task", "ioi"], *(["study", name] for name in circuits.studies.__all__)])
def test_an_unwritable_folder_is_reported_before_the_work(tmp_path, capsys, monkeypatch, verb):
    monkeypatch.setattr(circuits, "load", None)
    (tmp_path / "file").touch()
    assert main([*verb, "--out", str(tmp_path / "file/out")]) == 2
    assert "Choose another folder" in capsys.readouterr().err


@pytest.mark.parametrize("name", calls.names(but=["total_effect", "one pair", "nested_masks"]))
def test_batches_halve_when_memory_runs_out(model, plain, passes, name):
    expected, rows, seen = plain(name), [], count()
    passes(rows.append)
    CALLS[name](model)

    def starved(size):
        if size == max(rows) and next(seen) < 2:
            torch.empty(2**50)

    passes(starved)
    with pytest.warns(UserWarning, match="ran out of memory"):
        same(CALLS[name](model), expected, 1e-3)


@pytest.mark.parametrize(
    "text",
    [
        "DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes.",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported at some other API call",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "MPS backend out of memory (MPS allocated: 8.00 GB)",
        "bad allocation",
    ],
)
def test_every_allocator_is_understood(model, task, passes, text):
    expected = circuits.total_effect(model, task)

    def starved(rows):
        if rows > len(task):
            raise RuntimeError(text)

    passes(starved)
    with pytest.warns(UserWarning, match="ran out of memory"):
        same(circuits.total_effect(model, task), expected, 1e-4)


def test_training_repeats_a_step_in_smaller_parts(toy, monkeypatch):
    model, loss = toy("llama"), summed_loss
    expected = circuits.finetune(model, TEXTS, "m1", lr=0.01).finetuning

    def starved(logits, targets):
        return torch.empty(2**50) if targets.numel() > 24 else loss(logits, targets)

    monkeypatch.setattr("circuits.tuning.finetuning.summed_loss", starved)
    with pytest.warns(UserWarning, match="ran out of memory"):
        same(circuits.finetune(model, TEXTS, "m1", lr=0.01).finetuning, expected, 1e-4)


def test_halving_gives_up_with_a_remedy_and_passes_other_errors_on(model, task):
    with pytest.warns(UserWarning), pytest.raises(TooLarge, match=r"single prompt does not fit.*MiB|GiB.*Shorten"):
        circuits.patch(model, task, metric=lambda logits, batch: torch.empty(2**50))
    with pytest.raises(RuntimeError, match="size of tensor"):
        circuits.patch(model, task, metric=lambda logits, batch: logits + logits.T)


def test_batches_follow_the_budget(model, task, passes, monkeypatch):
    expected, rows = circuits.patch(model, task), []
    passes(rows.append)
    monkeypatch.setenv("CIRCUITS_MEMORY", "1e-6")
    same(circuits.patch(model, task), expected, 1e-4)
    assert max(rows) == 2  # one pair
    monkeypatch.setenv("CIRCUITS_MEMORY", "lots")
    with pytest.raises(ValueError, match="GiB that a batch may take"):
        circuits.patch(model, task)


@pytest.mark.parametrize(
    ("call", "room", "message"),
    [
        (
            lambda m: circuits.attribute(m, TASK, "edges"),
            2e4,
            r"Pair \d, of \d tokens, needs about 0\.\d+ MiB, but cpu",
        ),
        (lambda m: circuits.acdc(m, toys.known_task()), 2e5, "all its pairs.*24 needs about.*fewer pairs"),
        (lambda m: circuits.finetune(m, TEXTS), 1e5, r"Training [\d,]+ values needs about"),
    ],
)
def test_work_that_cannot_fit_is_refused_with_an_estimate(model, monkeypatch, call, room, message):
    monkeypatch.setattr(memory, "free", lambda device: int(room))
    monkeypatch.setattr(Checkpoint, "update", None)
    with pytest.raises(TooLarge, match=message):
        call(model)
