"""What only matters on a GPU, as far as a CPU can show it."""

import pytest
import torch

import circuits
from interventions.engines.fused import step
from interventions.tensors.devices import full_precision, selection
from tests.support.oracle import close


def test_neighbours_are_selected_without_a_copy():
    x = torch.arange(12)
    assert x[selection([3, 4, 5], x.device)].data_ptr() == x[3:].data_ptr()
    for indices in [], [3, 4, 5], [5, 4], [2, 2], [0, 2]:
        assert x[selection(indices, x.device)].tolist() == indices


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_probes_set_a_lower_precision_aside_and_bring_it_back(folder, precision):
    torch.set_float32_matmul_precision(precision)
    try:
        with full_precision():
            assert torch.get_float32_matmul_precision() == "highest"
        found = circuits.support(circuits.load(folder("llama")))
        assert (found.engine, found.edges, torch.get_float32_matmul_precision()) == ("fused", True, precision)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_attention_is_cut_into_launches_that_cuda_takes(model, task, monkeypatch):
    whole, heads, kernel = circuits.patch(model, task), [], torch.nn.functional.scaled_dot_product_attention

    def counted(q, *others, **options):
        heads.append(q.shape[:2].numel())
        return kernel(q, *others, **options)

    monkeypatch.setattr(step, "_MOST_HEADS", 9)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", counted)
    close(circuits.patch(model, task).values, whole.values)
    assert 0 < max(heads) <= 9


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="the setting came with torch 2.9")
def test_after_a_probe_the_backends_still_follow_the_general_precision():
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    for backend in backends:
        backend.fp32_precision = "none"
    torch.backends.fp32_precision = "tf32"
    try:
        with full_precision():
            assert [backend.fp32_precision for backend in backends] == ["ieee", "ieee"]
        assert [backend.fp32_precision for backend in backends] == ["tf32", "tf32"]
        torch.backends.fp32_precision = "ieee"
        assert [backend.fp32_precision for backend in backends] == ["ieee", "ieee"]
    finally:
        torch.backends.fp32_precision = "none"
