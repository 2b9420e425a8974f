"""How much memory is free under the limits of a container or a job, and which errors mean that it ran out."""

import pytest
import torch

from interventions.tensors import memory

VERSIONS = {
    1: ("5:cpu,cpuacct:/other\n4:memory:/slurm/job_7/step_0\n0::/\n", "memory", "limit_in_bytes", "usage_in_bytes"),
    2: ("0::/slurm/job_7/step_0\n", "", "max", "current"),
}


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("limited", ["slurm/job_7", ""], ids=["job", "container"])
def test_the_limit_of_a_group_above_ours_counts(tmp_path, monkeypatch, version, limited):
    """A container sees its own group at the root, and may be told a path that it does not have."""
    groups, controller, limit, usage = VERSIONS[version]
    prefix, unlimited = ("total_", 2**63 - 4096) if version == 1 else ("", "max")
    limits = {"slurm/job_7/step_0": unlimited, "slurm": 90_000, "slurm/job_8": 1} if limited else {}
    for group, size in {**limits, limited: 10_000}.items():
        folder = tmp_path / controller / group
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"memory.{limit}").write_text(f"{size}\n")
        (folder / f"memory.{usage}").write_text("7000\n")
        (folder / "memory.stat").write_text(f"shmem 50\n{prefix}active_file 200\n{prefix}inactive_file 300\n")
    (tmp_path / "cgroup").write_text(groups)
    monkeypatch.setattr(memory, "_GROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_MOUNT", tmp_path)
    assert memory.free(torch.device("cpu")) == 10_000 - 7000 + 500


def test_a_buffer_that_is_too_large_for_apples_gpu_halves_the_batch():
    def work(piece):
        if len(piece) > 2:
            raise RuntimeError("Invalid buffer size: 18.75 GiB")
        yield piece

    with pytest.warns(UserWarning, match="smaller batches"):
        assert list(memory.Budget(torch.device("cpu")).each([[1, 2, 3, 4]], work)) == [[1, 2], [3, 4]]
