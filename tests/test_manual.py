"""The examples of the README and the docs run, their commands parse, and their links lead somewhere.

The README's Python runs as it stands. In the docs a model is a narrow random one with the real one's layers, heads and
tokenizer, and a dictionary is random too. Training is cut to two steps, `discover` to a small circuit, and the random
circuits of the hypothesis tests to the fewest. Each page starts with the names of `given`.
"""

import re
import shlex
from functools import cache, partial
from pathlib import Path

import griffe
import pytest
import torch
import transformers

import circuits
from circuits.cli.arguments import parser
from circuits.dictionaries.formats import site_named
from circuits.methods.find.gate_training import Schedule
from interventions import hooks
from tests.support import feature_oracle, language

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@each_page
def test_commands_parse(page):
    for block in blocks(page, "sh"):
        for line in block.replace("\\\n", " ").splitlines():
            if "circuits" in (words := shlex.split(line, comments=True)):
                assert parser().parse_args(words[words.index("circuits") + 1 :]).verb


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("notebooks/*.ipynb"))], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\w\]\((?!http)([\w./]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if path.name == "changelog.md":  # that page of the site only includes this file
            path = ROOT / "CHANGELOG.md"
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], anchor


@each_page
def test_the_paths_of_the_repository_exist(page):
    text = page.read_text(encoding="utf-8")
    paths = re.findall(r"`((?:circuits|interventions|tests)/[\w./]+)`", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.manual
@pytest.mark.parametrize("package", ["circuits", "interventions"])
def test_the_site_can_read_every_docstring(package, caplog):
    """Zensical's strict build prints the warnings about a malformed docstring, but does not fail on them."""
    waiting = [griffe.load(package, search_paths=[ROOT])]
    for member in waiting:
        waiting += [inner for inner in member.members.values() if not inner.is_alias]
        if member.docstring:
            member.docstring.parse("google", warn_unknown_params=False, warn_missing_types=False)
    assert caplog.messages == []


def test_the_api_reference_has_every_public_name():
    listed = re.findall(r"^::: circuits\.(\w+)", (ROOT / "docs/api.md").read_text(encoding="utf-8"), re.M)
    assert set(circuits.__all__) <= set(listed)


def test_the_readme_links_to_every_page():
    linked = re.findall(r"\((?:docs/)?(\w+\.md)[#)]", PAGES[0].read_text(encoding="utf-8"))
    assert {page.name for page in PAGES[1:]} == {name.lower() for name in linked}


def test_the_site_lists_every_page():
    listed = re.findall(r" (\w+\.md)$", (ROOT / "mkdocs.yml").read_text(encoding="utf-8"), re.M)
    assert sorted(listed) == [page.name for page in PAGES[1:]]


@pytest.mark.manual
def test_the_readme_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = blocks(PAGES[0], "python")
    split = circuits.Task.split
    monkeypatch.setattr(circuits.Task, "split", lambda *given: [part[:4] for part in split(*given)])
    exec(example, names := {})
    assert "a9.h9" in names["circuit"].heads


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    @cache
    def made(name):
        kind = "bert-base-cased" if (encoder := "bert" in name) else "gpt2"
        config, folder = transformers.AutoConfig.from_pretrained(kind), tmp_path_factory.mktemp("model") / kind
        config.hidden_size, config.initializer_range = 12, 0.3
        config.n_inner = config.intermediate_size = 8
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            auto = transformers.AutoModelForMaskedLM if encoder else transformers.AutoModelForCausalLM
            auto.from_config(config).save_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(config.name_or_path)
        if "Instruct" in name:
            tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:\n\n"
        tokenizer.save_pretrained(folder)
        return folder

    return made


def narrow_dictionary(load, source, **options):
    if Path(source).is_dir():  # it was trained for a few steps
        return load(source, allow_poor_fit=True)
    return feature_oracle.random_dictionary(site_named(Path(source).name), 12, 200, k=4, **options)


def narrow_transcoders(source):
    return [feature_oracle.random_dictionary(f"m{layer}", 12, 20, k=2, reads="mlp_input") for layer in (3, 8)]


@pytest.fixture
def given(narrow, toy_data, tmp_path, monkeypatch):
    """The names and the files that the docs take for granted."""
    load, check, ioi, discover = circuits.load, Schedule.__post_init__, circuits.tasks.ioi, circuits.discover
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CIRCUITS_DATA", str(toy_data))

    def load_narrow(name, **options):
        return load(narrow(name) if isinstance(name, str) and not Path(name).is_dir() else name, **options)

    monkeypatch.setattr(circuits, "load", load_narrow)
    monkeypatch.setattr(Schedule, "__post_init__", lambda self: (check(self), vars(self).update(steps=2)))
    monkeypatch.setattr(circuits, "discover", lambda *given, **o: discover(*given, **{**o, "size": 10, "swaps": 1}))
    monkeypatch.setattr(circuits, "fit_lens", partial(circuits.fit_lens, steps=2))
    monkeypatch.setattr(circuits, "hypothesis_tests", partial(circuits.hypothesis_tests, references=29))
    monkeypatch.setattr(circuits.results.Behaviour, "passes", lambda self, **_: self.ranks[:, 0] > 0)  # it knows none
    monkeypatch.setattr(circuits.references, "check_same_model", lambda *_: None)  # the stand-in is not as wide
    monkeypatch.setattr(circuits.Dictionary, "load", partial(narrow_dictionary, circuits.Dictionary.load))
    monkeypatch.setattr(circuits.Transcoders, "load", narrow_transcoders)
    Path("bert-base-cased").symlink_to(narrow("bert"))
    task, texts, labels = ioi(3), language.SENTENCES[::4], ("entailment", "neutral", "contradiction")
    task.to_table("pairs.xlsx")
    Path("texts.csv").write_text("text,label\n" + "".join(f"{text},{i % 2}\n" for i, text in enumerate(texts)))
    rows = "".join(f"{text}\tIt ran.\t{labels[i % 3]}\n" for i, text in enumerate(language.SENTENCES * 3))
    Path("train.tsv").write_text("sentence1\tsentence2\tgold_label\n" + rows)
    hans = "sentence1\tsentence2\tgold_label\tsubcase\nA saw B.\tB saw A.\tnon-entailment\tln_subject/object_swap\n"
    Path("heuristics_evaluation_set.txt").write_text(hans)
    model = circuits.load("gpt2")
    tasks = {"task": task, "train": task, "test": ioi(2, 1), "shifted": ioi(2, 2)}
    return {"circuits": circuits, "hooks": hooks, "torch": torch, "model": model, "texts": texts, **tasks}


@pytest.mark.manual
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [page for page in PAGES[1:] if blocks(page, "python")], ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, given):
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), given)
