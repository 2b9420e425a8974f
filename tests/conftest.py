import gc
import os
import signal
from functools import cache
from pathlib import Path

import pytest
import torch
from transformers import PreTrainedTokenizerFast
from transformers.utils import logging

import circuits
from tests.support import families, language, tiers, toys
from tests.support.oracle import Oracle

logging.disable_progress_bar()
os.environ["CIRCUITS_OFFLINE"] = "1"
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell makes its background jobs ignore Ctrl-C


def pytest_configure(config):
    """Most toys are random, so they do no task. So are most dictionaries, which reconstruct nothing."""
    config.addinivalue_line("filterwarnings", "ignore::circuits.runs.sanity.BehaviourWarning")
    config.addinivalue_line("filterwarnings", "ignore::circuits.runs.features.ReconstructionWarning")


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    tiers.mark_repeats(items)
    for item in items:
        if item.path.is_relative_to(Path(__file__).with_name("interventions")) or "any_model" in item.fixturenames:
            item.add_marker(pytest.mark.both_versions)
        if item.get_closest_marker("hooked") and not toys.HAS_HOOKED:
            item.add_marker(pytest.mark.skip("needs TransformerLens 3"))


def pytest_collection_finish():
    """The libraries' million objects are here to stay, and the models for long. Each garbage collection walks them."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A toy's folder, by family. Like real ones, the Llama's tokenizer adds a BOS of its own."""

    @cache
    def made(family):
        if (name := family.removesuffix("-classifier")) in toys.ENCODER_SETTINGS:
            return toys.save_encoder(tmp_path_factory.mktemp(family), name, classifies=name != family)
        model = getattr(toys, f"{family}_model", lambda: toys.random_model(family))()
        return toys.save(model, tmp_path_factory.mktemp(family), adds_bos=family == "llama")

    return made


@pytest.fixture(scope="session")
def toy(folder):
    """A loaded toy, shared between tests, which must leave it as it was."""
    return cache(lambda family="gpt2", dtype=torch.float32: circuits.load(folder(family), device="cpu", dtype=dtype))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A loaded model of any Hugging Face family and its oracle, shared like the toys."""

    @cache
    def made(kind):
        folder = families.save(kind, tmp_path_factory.mktemp(kind))
        model = circuits.load(folder, device="cpu")
        # AutoTokenizer takes the toy's for the family's own, and TransformerLens 3 goes back to it for want of a BOS.
        model.tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, add_bos_token=True)
        return model, families.FamilyOracle(folder)

    return made


@pytest.fixture(scope="session")
def plain(toy):
    """The result of one of `CALLS` on a toy, when nothing is in its way."""
    from tests.support.calls import CALLS  # it runs an example of the manual, which other tests can do without

    return cache(lambda name, family="gpt2": CALLS[name](toy(family)))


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


@pytest.fixture(params=toys.FAMILIES)
def family(request):
    return request.param


@pytest.fixture(params=["fused", "hooks"])
def engine(request):
    return request.param


@pytest.fixture(scope="session")
def built(folder):
    @cache
    def made(kind, family):
        processed = kind.endswith("processed")
        if kind.startswith("hooked"):
            return toys.hooked(folder(family), family, processed)
        return toys.bridge(folder(family), processed)

    return made


@pytest.fixture(params=["bridge", "bridge-processed", *tiers.hooked("hooked", "hooked-processed")])
def any_model(request, built, family):
    """Each family as each kind of model that users build for themselves."""
    return built(request.param, family)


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
