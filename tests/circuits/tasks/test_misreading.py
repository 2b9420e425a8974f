"""Files that are valid, but mean something else than a plain parser makes of them."""

import json

import pandas as pd
import pytest

from circuits import Corpus, Labelled, Task
from circuits.tasks.cells import looks_like_a_set
from circuits.tasks.encoding import encode
from circuits.tasks.labelled import read_texts
from tests.support import toys

pytestmark = pytest.mark.filterwarnings("error")
HEADER = "clean,corrupt,answers,wrong_answers"


@pytest.fixture
def saved(tmp_path):
    def saved(*lines, name="a.csv", newline="\n"):
        (tmp_path / name).write_text("\n".join(lines) + "\n", "utf-8", newline=newline)
        return tmp_path / name

    return saved


def with_answer(cell):
    return pd.DataFrame({"clean": ["a"], "corrupt": ["b"], "answers": [cell]})


@pytest.mark.parametrize("name", ["correct_idx", "label"])
@pytest.mark.parametrize(
    ("prompt", "cell", "year"),
    [
        ("1502, 1517, 1533, 15", "33", 33),
        ("1484, 1499, 1502, 1507, 15", "7.0", 7),
        ("It cost between $1560 and $15", "60", 60),
        ("From 1533, " + "after a long wait, " * 9 + "until 15", "33", 33),
    ],
)
def test_the_digits_that_a_year_must_pass(saved, name, prompt, cell, year):
    task = Task.read(saved(f"clean,corrupted,{name}", f'"{prompt}",b,{cell}'))
    assert [int(ending) for ending in task.answers[0]] == list(range(year + 1, 100))
    assert task.wrong_answers[0] == [f"{ending:02}" for ending in range(year + 1)]


@pytest.mark.parametrize(("last", "message"), [("1650 to 16,b,51", "holds '51'"), ("1699 to 16,b,99", "is 99")])
def test_a_year_that_does_not_fit_is_named(saved, last, message):
    with pytest.raises(ValueError, match=f"pair 2: label {message}"):
        Task.read(saved("clean,corrupted,label", "1732 to 17,b,32", "1120 to 11,b,20", last))


@pytest.mark.parametrize(
    ("names", "cells", "expected"),
    [
        (
            "answers,answers_idx,corrupted_answers,corrupted_answers_idx",
            """"['cat', 'cats']","[301, 302]",['dog'],[303]""",
            ([301, 302], [303]),
        ),
        ("correct,incorrect,correct_idx,incorrect_idx", "Mary,John,301,302", (301, 302)),
        ("Answer,Answer token ID,Foil,Foil token ID", "Mary,301.0,John,302.0", (301, 302)),
        ("clean_answer,clean_answer_idx,corrupt_answer,corrupt_answer_idx", "she,301,he,302", (301, 302)),
    ],
)
def test_ids_are_read_in_place_of_words_without_their_space(saved, names, cells, expected):
    path = saved(f"clean,corrupted,{names}", f"a,b,{cells}")
    task = Task.read(path)
    assert (task.answers[0], task.wrong_answers[0]) == expected


def test_ids_that_spell_other_words_in_this_model_are_refused(saved, model, tmp_path):
    she, he = model.tokenizer.encode(" she he", add_special_tokens=False)
    lines = f"clean,corrupt,answers,answers_idx\nThe nurse,The man,she,[{she}]\nThe king,The man,he,[{{}}]"
    assert [pair.answers for pair in encode(model, Task.read(saved(lines.format(he))))] == [((she,),), ((he,),)]
    other = Task.read(saved(lines.format(toys.VOCABULARY.index(" Paris"))))
    encode(model, other[0])
    with pytest.raises(ValueError, match=r"pair 1: the token id .* beside 'he' .* is ' Paris' .*--spaced"):
        encode(model, Task.read(other.save(tmp_path / "a.json")))


@pytest.mark.parametrize(
    ("lines", "columns", "expected"),
    [
        (["answer,answer_idx,corrupted_answer,corrupted_answer_idx", " x,301, y,302"], {}, (" x", " y")),
        (["answer,answer_idx,corrupted_answer,corrupted_answer_idx", "x,301,y,302"], {"answers": "answer"}, ("x", "y")),
        (["answer,answer_idx,corrupted_answer", "B,1,C"], {}, ("B", "C")),
        (["answer,answer_id,corrupted_answer", "x,301,y", "x,302,y"], {}, ("x", "y")),
        (["answer,foil,corrupted_answer", " x, y, z"], {}, (" x", " y")),
        (["city_idx,corrupted_city_idx", "301,302"], {"answers": "city_idx"}, (301, 302)),
    ],
)
def test_words_that_need_no_ids_stay_and_the_corrupt_answer_is_the_foil(saved, lines, columns, expected):
    task = Task.read(saved(f"clean,corrupt,{lines[0]}", *(f"a,b,{line}" for line in lines[1:])), columns=columns)
    assert (task.answers[0], task.wrong_answers[0]) == expected


@pytest.mark.parametrize(
    "cell",
    [
        "[\u201c are\u201d, \u201c don\u2019t\u201d]",
        "[\u2018 are\u2019, \u2018 don\u2019t\u2019]",
        "[\u201e are\u201c; \u201e don\u2019t\u201c]",
        '[" are\u201d, \u201c don\u2019t"]',
        "(' are', ' don\u2019t')",
        "{' are', ' don\u2019t'}",
        '[ " are" , " don\u2019t", ]',
        '" are", " don\u2019t"',
        '(" are", " don\\u2019t")',
    ],
)
def test_a_typed_set_of_answers(cell):
    assert Task.read(with_answer(cell)).answers == [[" are", " don\u2019t"]]


@pytest.mark.parametrize(
    "cell", ["[are, were]", "[ are, were ]", "[are; were]", '[" are", " were"', "[« are», « were»]", "(' are' ' were')"]
)
def test_a_set_that_cannot_be_read_for_sure_is_refused(cell):
    with pytest.raises(ValueError, match=r"pair 0: answers holds .* looks like a set.*leading space"):
        Task.read(with_answer(cell))


@pytest.mark.parametrize("cell", ["(are, were)", "{52, 53}", "[673, 339]", " are, were", " are| were", '" are"'])
def test_one_answer_that_looks_like_several_is_refused(model, cell):
    task = Task.read(with_answer(cell))
    assert task.answers == [cell]
    with pytest.raises(ValueError, match=r"pair 0: answers is .* scored as one answer"):
        encode(model, task)


def test_a_list_that_became_text_on_its_way_is_refused(model, saved):
    with pytest.raises(ValueError, match=r"pair 1: wrong_answers is .* one answer"):
        encode(model, Task(["a", "b"], None, " is", [" am", "[' are', ' were']"]))
    with pytest.raises(ValueError, match="one answer"):
        encode(model, Task.read(saved(json.dumps({"clean": "a", "answers": "[' are']"}), name="a.json")))


def test_punctuation_is_still_an_answer(tmp_path):
    answers = [
        "[MASK]",
        '["',
        "('",
        '("hi")',
        ")",
        " 1,000",
        " km/h",
        '"',
        ["\u201c", '"', "[a, b]"],
        [7, " a"],
        ["'s"],
    ]
    task = Task(["a"] * len(answers), None, answers)
    assert Task.read(task.to_table(tmp_path / "a.xlsx")) == task
    assert not any(looks_like_a_set(answer) for answer in answers if isinstance(answer, str))


@pytest.mark.parametrize("separator", [",", ";"])
@pytest.mark.parametrize(
    "lines",
    [
        [f"{HEADER},notes", "c,d, he, she", "Well, a,b, she, he"],
        [f"{HEADER},", "c,d, he, she,", "Well, a,b, she, he,"],
        [f"{HEADER},,", "c,d, he, she,,", "Well, a,b, she, he,"],
        ["clean,corrupt,correct_idx,incorrect_idx,notes", "c,d,673,339", "Well, a,b,339,673"],
    ],
)
def test_a_separator_that_has_surely_shifted_cells_is_refused(saved, lines, separator):
    with pytest.raises(ValueError, match=r"line 4 has ' a' in the column 'corrupt'.*quotation marks"):
        Task.read(saved("My pairs", *(line.replace(",", separator) for line in lines)))


@pytest.mark.parametrize(
    ("read", "lines"),
    [
        (Task.read, [f"{HEADER},notes", "Well, a,b, she, he", "c,d, he, she,checked"]),
        (Task.read, [f"{HEADER},notes,by", "Well, a,Well, b, she, he", "Then, c,Then, d, he, she"]),
        (Task.read, [f"{HEADER},notes", "a,Well, b, she, he", "c,d, he, she,checked"]),
        (Task.read, [f"{HEADER},notes", "It is 1,000,b, she, he", "c,d, he, she"]),
        (Task.read, [f"{HEADER},notes".replace(",", "\t"), "a\ta\tb\t she\t he", "c\td\t he\t she"]),
        (Labelled.read, ["text,label,source", "Well, no,bad", "Yes,good,web"]),
        (Corpus.read, ["id,label,text,notes", "1,a,Well, no", "2,b,Yes"]),
    ],
)
def test_a_separator_that_may_have_shifted_cells_is_refused_unless_meant(saved, read, lines):
    with pytest.raises(ValueError, match=r"line 2 has .* shifted.*as_written=True"):
        read(saved(*lines))
    assert len(read(saved(*lines), as_written=True)) == 2


def test_spare_columns_and_spaces_alone_are_no_sign_of_a_shift(saved):
    task = Task([" a", "Well, b", "c"], [" d", " Well, e", "f"], [" she", "52", "53"], " he")
    frame = task.to_frame().assign(token=" Mary", notes=["", "checked", ""])
    assert Task.read(saved(frame.to_csv())) == task


def test_an_unquoted_comma_in_a_file_of_numbered_classes(saved):
    saved("sport", "news", name="classes.txt")
    with pytest.raises(ValueError, match="line 2 has 4 cells, but another has 3"):
        Labelled.read(saved("1,A title,A text", "2,A title,Well, a text"))


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "rows",
    [
        [['"Go home', "b"], ["c", "d"], ['and stay"', "f"]],
        [["a", '"Go home'], ['and stay"', "d"]],
        [['"Go home', "b"], ["c", 'he is 6"']],
    ],
)
def test_a_quotation_across_the_rows_of_unquoted_tsv(saved, rows, newline):
    path = saved("clean\tcorrupt", *map("\t".join, rows), name="a.tsv", newline=newline)
    assert Task.read(path) == Task(*zip(*rows, strict=True))


@pytest.mark.parametrize(
    ("name", "lines"), [("a.csv", ["text,label", '"Go home,a', 'and stay",b']), ("a.tsv", ["text", '"Go', 'stay"'])]
)
def test_rows_that_a_quotation_may_have_merged_are_refused_unless_meant(saved, name, lines):
    with pytest.raises(ValueError, match="opens on line 2 and closes on a later one"):
        read_texts(saved(*lines, name=name))
    assert len(read_texts(saved(*lines, name=name), as_written=True)) == 1


def test_cells_of_several_lines_in_quoted_tsv_stay_whole(saved, tmp_path):
    texts = ["def f():\n\treturn", "one\ntwo", "a\tb\nc\td"]
    assert Task.read(Task(texts[::-1], texts).to_table(tmp_path / "ours.tsv")) == Task(texts[::-1], texts)
    table = pd.DataFrame({"text": texts[:2], "notes": "x", "by": "y"}).to_csv(sep="\t", index=False)
    assert read_texts(saved(table, name="theirs.tsv")) == texts[:2]
