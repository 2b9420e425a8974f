import gc
import os
from functools import cache
from pathlib import Path

import pytest
import torch
from transformers.utils import logging

import circuits
from tests.support import language, toys
from tests.support.oracle import Oracle

logging.disable_progress_bar()
os.environ["CIRCUITS_OFFLINE"] = "1"


def pytest_collection_finish():
    """The libraries' million objects are here to stay, and each garbage collection would walk them all."""
    gc.freeze()


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A toy's folder, by family. Like real ones, the Llama's tokenizer adds a BOS of its own."""

    @cache
    def made(family):
        if family.startswith(toys.ENCODERS):
            name, _, head = family.partition("-")
            return toys.save_encoder(tmp_path_factory.mktemp(family), name, classifies=bool(head))
        model = getattr(toys, f"{family}_model", lambda: toys.random_model(family))()
        return toys.save(model, tmp_path_factory.mktemp(family), adds_bos=family == "llama")

    return made


@pytest.fixture(scope="session")
def toy(folder):
    """A loaded toy, shared between tests, which must leave it as it was."""
    return cache(lambda family="gpt2", dtype=torch.float32: circuits.load(folder(family), device="cpu", dtype=dtype))


@pytest.fixture(scope="session")
def oracle(folder):
    return cache(lambda family="gpt2": Oracle(folder(family)))


@pytest.fixture(scope="session", params=toys.FAMILIES)
def family(request):
    return request.param


@pytest.fixture(params=["fused", "hooks"])
def engine(request):
    return request.param


_KINDS = ["bridge", "bridge-processed"] + ["hooked", "hooked-processed"] * toys.HAS_HOOKED


@pytest.fixture(scope="session", params=_KINDS)
def any_model(request, folder, family):
    """Each family as each kind of model that users build for themselves."""
    processed = request.param.endswith("processed")
    if request.param.startswith("hooked"):
        return toys.hooked(folder(family), family, processed)
    return toys.bridge(folder(family), processed)


@pytest.fixture
def model(toy):
    return toy()


@pytest.fixture
def task():
    return toys.mixed_task()


@pytest.fixture(scope="session")
def data():
    """The folder of public data, which is not part of the project."""
    path = Path(os.environ.get("CIRCUITS_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not path.is_dir():
        pytest.skip("needs public data: set CIRCUITS_DATA")
    return path


@pytest.fixture
def edges(toy, family):
    """The names of all edges of the family's toy."""
    return circuits.Circuit.of(toy(family), "edges").names


@pytest.fixture(scope="session")
def toy_data(tmp_path_factory):
    return language.write_public_data(tmp_path_factory.mktemp("data"))
