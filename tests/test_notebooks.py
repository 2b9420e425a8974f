"""Every notebook runs on its real models, at a small size. They share a kernel, to import torch only once."""

import pytest
from jupyter_client.manager import KernelManager

from tests.support.notebooks import NOTEBOOKS, PLOTLY, executed

pytestmark = pytest.mark.manual


@pytest.fixture(scope="module")
def kernel():
    manager = KernelManager(client_class="jupyter_client.asynchronous.AsyncKernelClient")
    yield manager
    manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, kernel, tmp_path):
    outputs = [output for cell in executed(path, tmp_path, True, kernel).cells for output in cell.get("outputs", ())]
    assert any(PLOTLY in output.get("data", ()) for output in outputs)
