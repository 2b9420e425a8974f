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


def pytest_configure(config):
    """Most toys are random, so they do no task. So are most dictionaries, which reconstruct nothing."""
    config.addinivalue_line("filterwarnings", "ignore::circuits.runs.sanity.BehaviourWarning")
    config.addinivalue_line("filterwarnings", "ignore::circuits.runs.features.ReconstructionWarning")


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
def encoders(tmp_path_factory):
    """The folders of a BERT and a RoBERTa that can be trained."""
    kinds = "bert", "roberta"
    return {kind: toys.save_encoder(tmp_path_factory.mktemp(kind), kind, scrambled=False) for kind in kinds}


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    """The Llama toy with a chat template that writes a BOS and a default system turn, and strips texts."""
    folder, tokenizer = toys.save(toys.random_model("llama"), tmp_path_factory.mktemp("chat")), toys.tokenizer(True)
    tokenizer.chat_template = (
        "{{ bos_token }}{% if messages[0].role != 'system' %}13 nurse.{% endif %}{% for m in messages %}"
        "{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
        "{{ {'system': '13', 'user': '52', 'assistant': '01'}[m.role] + m.content | trim }}.{% endfor %}"
        "{% if add_generation_prompt %}{{ '01\\n' }}{% endif %}"
    )
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def chat_model(chat_folder):
    if toys.HAS_HOOKED:
        return toys.hooked(chat_folder, "llama", processed=False)
    return circuits.load(chat_folder, device="cpu")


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
