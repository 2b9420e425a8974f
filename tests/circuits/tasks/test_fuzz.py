"""Whatever they are given, the readers and the parser of names either answer or raise a ValueError.

The examples are seeded. For a longer search, set `CIRCUITS_FUZZ` to a number of examples.
"""

import csv
import io
import json
import os
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

import circuits
from circuits import Corpus, Labelled, Task, tasks
from circuits.evals import readers
from interventions.core.graph import Graph, edge_name
from interventions.core.sites import Shape, read_site, select

EXAMPLES = int(os.environ.get("CIRCUITS_FUZZ", 0))
fuzz = settings(
    max_examples=EXAMPLES or 60,
    derandomize=not EXAMPLES,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
pytestmark = pytest.mark.filterwarnings("ignore")

READERS = Task.read, Labelled.read, Corpus.read, tasks.read_hans, readers.crows_pairs, readers.stereoset
READERS += circuits.read, circuits.Circuit.from_mib
NAMES = st.sampled_from(
    "clean corrupt answers wrong_answers slots correct_idx clean_ids text second label id subcase prompts format "  # noqa: SIM905
    "reduce name bos data intrasentence sentences target bias_type sent_more sent_less cfg edges library".split()
)
PIECES = st.sampled_from([*",;\t|\"\n\r []{}'\\=0\0é\ufeff", '["', '"]', "673", "entailment", "b'", "a", "1797 17"])
TEXT = st.lists(PIECES, max_size=5).map("".join) | st.text(max_size=4)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=5),
    max_leaves=14,
)
HEADERS = st.sampled_from(
    [
        "clean corrupt answers",
        "clean slots",
        "clean corrupt correct_idx",
        "text second label subcase id",
        "sent_more sent_less bias_type",
    ]
).map(str.split)
RECORDS = HEADERS.flatmap(
    lambda names: st.lists(st.fixed_dictionaries(dict.fromkeys(names, JSON | st.just("a"))), max_size=2)
)
SHAPE = Shape(3, 4, 2, 32, 8, 12, 40, 32, False)


@pytest.fixture(scope="module")
def read_all(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")

    def read_all(name, content):
        (folder / name).write_bytes(content)
        for read in READERS:
            with suppress(ValueError):
                if isinstance(found := read(folder / name), Task):
                    assert Task.read(found.save(folder / "again.json", overwrite=True)) == found

    return read_all


@fuzz
@given(JSON | RECORDS)
def test_any_json(read_all, value):
    read_all("a.json", json.dumps(value).encode())


@fuzz
@given(
    HEADERS,
    st.lists(st.lists(TEXT, min_size=1, max_size=5), max_size=3),
    st.sampled_from(",;\t"),
    st.binary(max_size=2),
)
def test_any_table(read_all, header, rows, separator, tail):
    read_all("a.csv", "\n".join(map(separator.join, [header, *rows])).encode() + tail)


@fuzz
@given(st.data(), st.sampled_from([".xlsx", ".parquet", ".safetensors"]))
def test_any_damage(read_all, whole, data, suffix):
    content = bytearray(whole[suffix])
    for _ in range(2):
        content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    read_all(f"a{suffix}", content[: data.draw(st.none() | st.integers(0, len(content)))])


@pytest.fixture(scope="module")
def whole(tmp_path_factory, toy):
    folder, task = tmp_path_factory.mktemp("whole"), Task(["a"], ["b"], " c")
    task.to_frame().to_parquet(folder / "a.parquet")
    task.to_table(folder / "a.xlsx")
    circuits.Circuit.of(toy(), "input->logits").save(folder / "a.safetensors")
    return {path.suffix: path.read_bytes() for path in folder.iterdir()}


@fuzz
@given(
    st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=3),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_what_a_csv_writer_wrote_is_read_back(tmp_path_factory, rows, separator, encoding):
    rows = [["a" + cell.replace("\r", "").replace("\0", "") for cell in row] for row in rows]
    csv.writer(text := io.StringIO(), delimiter=separator).writerows([["clean", "corrupt"], *rows])
    (path := tmp_path_factory.getbasetemp() / "written.csv").write_bytes(text.getvalue().encode(encoding))
    assert Task.read(path) == Task(*zip(*rows, strict=True))


@fuzz
@given(
    st.lists(
        st.sampled_from([*"amrLHhn.0129+@ <>²٣-", "<q>", "<v>", "->", "input", "logits", "heads", "9" * 5000]),
        max_size=8,
    ).map("".join)
)
def test_any_name(name):
    if (site := read_site(name)) is not None:
        assert read_site(str(site)) == site
    assert edge_name(edge_name(name)) == edge_name(name)
    for find in lambda: select(name, SHAPE), lambda: Graph.of(SHAPE).find(name):
        try:
            assert len(find())
        except ValueError as error:
            assert len(str(error)) < 600


FINDS = [("a.parquet", b"PAR1" + bytes(40) + b"\x08\0\0\0PAR1")]


@pytest.mark.parametrize(("name", "content"), FINDS)
def test_finds(read_all, name, content):
    read_all(name, content)
