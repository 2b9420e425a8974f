import json

import pytest

from circuits import Labelled, Task

TASK = Task([' "Hi," he said', "NA"], ["é\nb", "007"], [[" a", " b"], " null"], ["52", " c"])
FRAME = TASK.to_frame()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("suffix", "separator"), [(".csv", ","), (".csv", ";"), (".tsv", "\t")])
def test_tables_keep_every_cell_as_text(tmp_path, suffix, separator, encoding):
    path = tmp_path / f"pairs{suffix}"
    table = FRAME.set_axis(["Clean", "corrupted", "Answer", "Wrong answer"], axis=1).to_csv(sep=separator)
    path.write_text(f"My pairs\n\n{table}\n{separator * 4}\n", encoding, newline="\r\n")
    assert Task.read(path) == TASK


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        (".json", FRAME.to_json(orient="records")),
        (".json", json.dumps(FRAME.to_dict("list"))),
        (".json", json.dumps({"prompts": FRAME.to_dict("records"), "word_idxs": {}})),
        (".jsonl", FRAME.to_json(orient="records", lines=True) + "\n"),
    ],
)
def test_json_layouts(tmp_path, suffix, text):
    (tmp_path / f"pairs{suffix}").write_text(text)
    assert Task.read(tmp_path / f"pairs{suffix}") == TASK


def test_labelled_texts_open_the_same_json_layouts(tmp_path):
    frame, path = Labelled(["a", "b"], ["x", "y"]).to_frame(), tmp_path / "texts.json"
    for content in frame.to_dict("records"), {"prompts": frame.to_dict("records")}, frame.to_dict("list"):
        path.write_text(json.dumps(content))
        assert Labelled.read(path).to_frame().equals(frame)
    path.write_text(json.dumps({"rows": frame.to_dict("records")}))
    with pytest.raises(ValueError, match=r"no column for the text\. The file has: rows"):
        Labelled.read(path)


def test_one_line_of_json_and_unquoted_tsv(tmp_path):
    (tmp_path / "one.jsonl").write_text(FRAME[:1].to_json(orient="records", lines=True))
    assert Task.read(tmp_path / "one.jsonl") == TASK[0]
    (tmp_path / "raw.tsv").write_text('clean\tcorrupt\n"Hi," he said\tb\n')
    assert Task.read(tmp_path / "raw.tsv").clean == ['"Hi," he said']


def test_a_saved_task_keeps_its_slots_and_settings(tmp_path):
    task = Task.from_template("The {who}", [{"who": "a"}], [{"who": "bb"}], [5], bos=False, reduce="max", name="mine")
    again = Task.read(task.save(tmp_path / "task.json"))
    assert (again, again.name, again.slots) == (task, "mine", task.slots)


def test_columns_names_the_files_own(tmp_path):
    (tmp_path / "pairs.csv").write_text("text,other,note\na,b,c\n")
    task = Task.read(tmp_path / "pairs.csv", columns={"clean": "text", "corrupt": "other", "answers": None}, bos=False)
    assert task == Task(["a"], ["b"], bos=False)
    with pytest.raises(ValueError, match=r"Unknown column 'txt'.*text, other, note"):
        Task.read(tmp_path / "pairs.csv", columns={"clean": "txt"})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"text,corrupt\na,b\n", "no column 'clean'. The file has: text, corrupt"),
        ("a.csv", b"clean,corrupt,anwser\na,b,c\n", "no column 'answers'"),
        ("a.csv", b"clean,corrupt\n", "no pairs"),
        ("a.csv", b"", "no pairs"),
        ("a.csv", b"clean,corrupt\nThen, a,b\n", "line 2 has 3 cells"),
        ("a.csv", b'clean,corrupt\n"a,b\nc,d\n', "quotation mark"),
        ("a.csv", b"clean,clean\na,b\n", "two columns"),
        ("a.csv", b"clean,corrupt\na,b\nc\n", "pair 1: the corrupt prompt is ''"),
        ("a.csv", b"clean\nna\xc3\xafve \xc3\xa9t\xc3", "line 2 is not UTF-8"),
        ("a.jsonl", b'{"clean": "a"}\n{"clean": }', "line 2, column 11"),
        ("a.json", b"[1, 2]", "list of records"),
        ("a.json", b'{"format": 99, "prompts": []}', "newer lens-circuits"),
        ("a.docx", b"", "Valid: .csv, .tsv"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        Task.read(tmp_path / name)


def test_auto_circuits_files_open(data):
    task = Task.read(data / "circuit_tasks/auto_circuit/greaterthan_gpt2-small_prompts.json")
    assert len(task) == 200
    assert all(len(right) + len(wrong) == 100 for right, wrong in zip(task.answers, task.wrong_answers, strict=True))


def test_spaces_after_the_separators_are_not_taken_for_text(tmp_path):
    (tmp_path / "pairs.csv").write_text("clean, corrupt, answers\nThe nurse said, The man said, she\n")
    with pytest.raises(ValueError, match="a space after each separator"):
        Task.read(tmp_path / "pairs.csv")
    (tmp_path / "texts.csv").write_text('label, text\na, "Well, no."\nb, Yes.\n')
    assert Labelled.read(tmp_path / "texts.csv").texts == ["Well, no.", "Yes."]


def test_qnli_keeps_its_questions(tmp_path):
    path = tmp_path / "train.tsv"
    path.write_text("index\tquestion\tsentence\tlabel\n0\tWho?\tShe did.\tentailment\n1\tWhy?\tIt is.\tneutral\n")
    assert list(Labelled.read(path).texts) == [("Who?", "She did."), ("Why?", "It is.")]
    assert list(Labelled.read(path, columns={"text": "sentence"}).texts) == ["She did.", "It is."]
