"""Every reader gives the clean file's result for a table as people save it."""

import csv
import datetime
import json
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

import circuits
import datasets
from circuits import Corpus, Labelled, Task, files
from circuits.tasks import delimited
from circuits.tasks.labelled import read_texts
from circuits.tasks.spreadsheets import write_table

TEXTS = [' "Hi," the café\u2019s owner said', "NA", "=1+1", "</script>\nnull"]
ROWS = {
    "pairs": {
        "clean": TEXTS,
        "corrupt": TEXTS[::-1],
        "answers": [" she", "007", "null", "52"],
        "wrong_answers": [" he"] * 4,
    },
    "labelled": {"text": TEXTS, "label": ["007", "NA", "007", "NA"]},
    "corpus": {
        "id": ["01", "02", "03", "04"],
        "text": ["été", "NA", "=1+1", "a\nb"],
        "label": ["null", "1", "null", "1"],
    },
}
READERS = {
    "pairs": lambda *a, **o: Task.read(*a, **o).to_frame().to_dict("list"),
    "labelled": lambda *a, **o: Labelled.read(*a, **o).to_frame().to_dict("list"),
    "corpus": lambda *a, **o: {"id": (c := Corpus.read(*a, **o)).ids, "text": c.texts, "label": c.labels},
}


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet.iter_rows() for cell in row if cell.value == "=1+1"):
            cell.data_type = "s"
    book.save(path)
    return path


@pytest.fixture(params=READERS)
def kind(request):
    return READERS[request.param], ROWS[request.param], pd.DataFrame(ROWS[request.param])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
@pytest.mark.parametrize(("separator", "newline"), [(",", "\r"), (";", "\r\n"), ("\t", "\n"), ("|", "\r\n")])
def test_delimited_text(kind, tmp_path, encoding, separator, newline):
    if (encoding, newline) == ("cp1252", "\r"):  # the programs that end lines so are a Mac's
        encoding = "mac_roman"
    read, expected, frame = kind
    table = frame.rename(columns=lambda name: name.title().replace("_", " ")).to_csv(sep=separator)
    (path := tmp_path / "table.csv").write_text(
        f"My data{separator * 2}\n\n{table}\n{separator * 2}\n", encoding, newline=newline
    )
    assert read(path, encoding=None if encoding.startswith("utf") else encoding) == expected


def test_workbooks_frames_and_data_sets(kind, tmp_path):
    read, expected, frame = kind
    rows = [["My data"], [], [None, *frame.columns], *([index, *row] for index, row in enumerate(frame.values)), []]
    frame.to_parquet(tmp_path / "table.parquet")
    book = workbook(tmp_path / "table.xlsx", notes=[["See the next sheet"]], data=rows)
    for origin in (
        book,
        tmp_path / "table.parquet",
        frame,
        frame.set_index(frame.columns[0]),
        datasets.Dataset.from_dict(expected),
    ):
        assert read(origin) == expected
    with pytest.raises(TypeError, match=r"data\['train'\]"):
        read(datasets.DatasetDict(train=datasets.Dataset.from_dict(expected)))


def test_class_labels_go_by_name_and_sets_of_answers_survive():
    data = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]})
    assert Labelled.read(data.cast_column("label", datasets.ClassLabel(names=["no", "yes"]))).labels == ["yes", "no"]
    task = Task([[1, 2], [3]], None, [[" a", " b"], [" c"]], [[4], [5, 6]])
    assert Task.read(datasets.Dataset.from_pandas(task.to_frame()), columns={"corrupt": None}) == task


def test_a_guessed_encoding_is_refused_until_it_is_confirmed(tmp_path):
    (path := tmp_path / "lines.txt").write_text("Медсестра сказала, что она устала\n", "cp1251")
    with pytest.raises(ValueError, match=r"as Windows-1251, it has 'Медсестра'.*encoding="):
        read_texts(path)
    assert read_texts(path, encoding="Windows-1251") == ["Медсестра сказала, что она устала"]
    assert read_texts(path, encoding="latin-1")[0].startswith("Ìåä")
    with pytest.raises(ValueError, match="'klingon' is no encoding"):
        read_texts(path, encoding="klingon")


def test_a_workbook_gives_what_its_cells_show(tmp_path):
    path = workbook(
        tmp_path / "a.xlsx", one=[["clean", "corrupt", "answers", "made"], ["a", 1.5, 7, datetime.date(2020, 1, 2)]]
    )
    assert Task.read(path) == Task(["a"], ["1.5"], ["7"])
    book = openpyxl.load_workbook(path)
    book.active["C2"].number_format = "000"
    book.save(path)
    assert Task.read(path).answers == ["007"]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (datetime.date(2020, 1, 2), "B2 holds 2020-01-02"),
        ("=A2", "formula '=A2', without its result"),
        ("#NAME?", "error"),
    ],
)
def test_a_cell_that_a_spreadsheet_changed_is_named(tmp_path, cell, message):
    with pytest.raises(ValueError, match=f"{message}.*as Text"):
        Task.read(workbook(tmp_path / "a.xlsx", one=[["clean", "corrupt"], ["a", cell]]))


def test_two_sheets_of_pairs_are_ambiguous(tmp_path):
    path = workbook(tmp_path / "a.xlsx", train=[["clean"], ["a"]], test=[["Clean"], ["b"]])
    with pytest.raises(ValueError, match=r"\['train', 'test'\] each have.*sheet="):
        Task.read(path)
    assert Task.read(path, sheet="test").clean == ["b"]


@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        (",clean,corrupted,correct_idx,incorrect_idx\n5,a,b,673,339", {}, Task(["a"], ["b"], [673], [339])),
        ('prompt_id,clean,corrupt,Answer IDs\n1,a,b,"[673, 7]"', {}, Task(["a"], ["b"], [[673, 7]])),
        ("clean,corrupt,gold\na,b,7.0", {"answer_ids": "gold"}, Task(["a"], ["b"], [7])),
        ("clean,corrupt,gold_idx\na,b,673", {"answers": "gold_idx"}, Task(["a"], ["b"], [673])),
        ("clean,corrupt,valid\na,b,673", {"answers": "valid"}, Task(["a"], ["b"], ["673"])),
        ("clean,corrupt,answer,answer_id\na,b, c,673", {}, Task(["a"], ["b"], [" c"])),
        ('input_ids,corrupt_ids\n"[0, 415]",[0 9]', {}, Task([[0, 415]], [[0, 9]])),
        (
            "clean,corrupted,correct_idx\nfrom 1797 to 17,b,97",
            {},
            Task(["from 1797 to 17"], ["b"], [["98", "99"]], [[f"{n:02}" for n in range(98)]]),
        ),
    ],
)
def test_token_ids(tmp_path, text, columns, expected):
    (tmp_path / "a.csv").write_text(text)
    assert Task.read(tmp_path / "a.csv", columns=columns) == expected


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"answer_idx": ["2"]}, "only numbers under 100"),
        ({"answers": [52]}, "could be text or a token id"),
        ({"answers": [" a", None]}, "keep_default_na=False"),
        ({"answers": ["[' a' ' b']"]}, "not valid JSON"),
        ({"correct_idx": ["673", "#DIV/0!"]}, "pair 1: correct_idx holds"),
        ({"answer_id": ["1,234"]}, "without separators"),
    ],
)
def test_what_is_ambiguous_is_named(table, message):
    with pytest.raises(ValueError, match=message):
        Task.read(pd.DataFrame(table).assign(clean="a", corrupt="b"))


def test_the_peers_files_open_as_they_are(data):
    found = {
        str(path.relative_to(data / "circuit_tasks")): Task.read(path)
        for path in (data / "circuit_tasks").glob("[ae]*/**/*.*")
    }
    assert len(found) == 8 and all(task.corrupt and task.wrong_answers for task in found.values())
    bias, ioi, years = (
        found[f"eap_ig_faithfulness/{name}/gpt2.csv"] for name in ("gender-bias", "ioi", "greater-than")
    )
    assert (bias.answers[0], bias.wrong_answers[0], ioi.answers[0], ioi.wrong_answers[0]) == (673, 339, 14235, 16753)
    assert years[0] == found["eap_ig/greater_than_data.csv"][0] and years.answers[0][0] == "53"
    hard = Task.read(data / "circuit_tasks/eap_ig_faithfulness/ioi/gpt2.csv", columns={"corrupt": "corrupted_hard"})
    assert hard.corrupt[0].endswith("Amy decided to give it to")


def test_limits_are_above_real_use_and_refuse_by_name(tmp_path, monkeypatch):
    path, before = tmp_path / "a.csv", csv.field_size_limit()
    path.write_text(f"text,label\n{'word ' * 400_000},a\n")
    assert len(Corpus.read(path).texts[0]) > 10**6 and csv.field_size_limit() == before
    with pytest.raises(ValueError, match="past the limit of 1,000,000"):
        Task.read(path, columns={"clean": "text", "corrupt": None, "answers": None})
    monkeypatch.setattr(delimited, "MOST_CELL", 20_000)
    with pytest.raises(ValueError, match="a cell is past the limit"):
        Corpus.read(path)
    with path.open("wb") as file:
        file.truncate(files.MOST_BYTES + 1)
    with pytest.raises(ValueError, match=r"2\.0 GiB, past the limit"):
        Task.read(path)
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet", bytes(10**6))
    monkeypatch.setattr(files, "MOST_BYTES", 10**5)
    with pytest.raises(ValueError, match="past the limit"):
        Task.read(tmp_path / "a.xlsx")


def test_deep_json_is_refused(tmp_path):
    depth = 100_000
    (tmp_path / "a.json").write_text('{"clean": "a", "note": ' + "[" * depth + "]" * depth + "}")
    with pytest.raises(ValueError, match="nested too deep"):
        Task.read(tmp_path / "a.json")


def test_exported_text_is_no_formula(model, tmp_path):
    task = Task(["=1+1", " @a", "a\x0b_x0041_\rb"], ["-1", "+1", "NA"], [[" a", "=b"], "007", "\t"], [3, 4, 5])
    assert {
        cell.data_type for row in openpyxl.load_workbook(task.to_table(tmp_path / "a.xlsx")).active for cell in row
    } == {"s", "n"}
    assert Task.read(tmp_path / "a.xlsx", columns={"wrong_answer_ids": "wrong_answer_ids"})[:2] == task[:2]
    assert Task.read(tmp_path / "a.xlsx", columns={"wrong_answers": None}).clean == task.clean
    rows = list(csv.reader(task.to_table(tmp_path / "a.csv").open(encoding="utf-8-sig", newline="")))
    assert rows[1] == ["'=1+1", "'-1", json.dumps([" a", "=b"]), "3"] and rows[2][0] == "' @a"
    result = circuits.evals.minimal_pairs(model, ["=The man"], ["The king ran"])
    table = pd.read_csv(result.to_table(tmp_path / "b.tsv"), sep="\t")
    assert table["first"][0] == "'=The man" and table["first score"][0] < 0


def test_invisible_differences(model):
    assert Labelled(["a", "b"], ["n\xe9g", "ne\u0301g"]).classes == ["n\xe9g"]
    with pytest.raises(ValueError, match=r"pair 1: .* has a no-break"):
        circuits.total_effect(model, Task(["The man"] * 2, ["The king"] * 2, [" he", "\xa0he"], " she"))


@pytest.mark.parametrize(("shape", "message"), [((2**20, 1), "1,048,576 rows"), ((1, 2**14 + 1), "16,385 columns")])
def test_a_table_too_large_for_a_sheet_is_refused(tmp_path, shape, message):
    with pytest.raises(ValueError, match=rf"{message}, but an Excel sheet holds.*\.csv"):
        write_table(pd.DataFrame(np.zeros(shape)), tmp_path / "a.xlsx")
    assert not list(tmp_path.iterdir())
