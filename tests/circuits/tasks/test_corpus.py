import re

import pytest

from circuits import Corpus
from circuits.tasks.corpus import check_split, spoken

TRANSCRIPT = """@UTF8
@Begin
@Languages:\teng
@Participants:\tPAR Participant, INV Investigator
*INV:\twhat do you see ? \x150_900\x15
*PAR:\t&-uh the boy [/] boy (.) is gettin(g) &=laughs
\tthe cookie_jar xxx +... [+ exc] \x15900_2000\x15
%mor:\tn|boy .
*PAR:\t&=coughs .
*PAR:\twe:ll ‡ he goed [: went] [* m] there &*INV:mhm ?
@End
"""


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())
    return root


def test_a_transcript_gives_one_speakers_plain_words():
    assert spoken(TRANSCRIPT, "PAR") == "the boy is getting the cookie jar. well, he went there?"
    assert spoken(TRANSCRIPT, "PAR", verbatim=True) == "uh the boy boy is gettin the cookie jar. well, he goed there?"
    assert spoken(TRANSCRIPT, "INV") == "what do you see?"


def test_no_annotation_survives_in_talkbanks_examples(data):
    for path in (data / "chat").glob("*.cha"):
        text = path.read_text(encoding="utf-8-sig")
        for speaker in set(re.findall(r"^\*(\w+):", text, re.MULTILINE)):
            for verbatim in False, True:
                assert not re.search(r"[^\w '.,?!-]|_|xxx|yyy|  ", spoken(text, speaker, verbatim)), path


def test_folders_take_labels_from_subfolders_or_a_table(tmp_path):
    windows = "\ufeff" + TRANSCRIPT.replace("\n", "\r\n")
    write(
        tmp_path / "in",
        {"cc/01-1.cha": windows, "cd/deep/02-1.txt": "\ufeffa b\r\n", "cd/._x.txt": "", "README.txt": "x"},
    )
    corpus = Corpus.read(tmp_path / "in", group="^[0-9]+")
    assert [document[:4] for document in corpus] == [
        ("01-1", spoken(TRANSCRIPT, "PAR"), "cc", "01"),
        ("02-1", "a b", "cd", "02"),
    ]
    write(tmp_path, {"labels.csv": "ID ;Label;Speaker\n01-1.cha;0;x\n02-1 ;1;y\n"})
    corpus = Corpus.read(tmp_path / "in", labels=tmp_path / "labels.csv")
    assert (corpus.labels, corpus.groups) == (["0", "1"], ["x", "y"])
    write(tmp_path, {"labels.csv": "id,label\n01-1,0\n02-1,1\n02-1.txt,0\n"})
    with pytest.raises(ValueError, match="'02-1' twice"):
        Corpus.read(tmp_path / "in", labels=tmp_path / "labels.csv")


@pytest.mark.parametrize("seed", range(5))
def test_a_split_keeps_speakers_together_and_classes_balanced(seed):
    groups = [speaker for speaker in range(20) for _ in range(1 + speaker % 3)]
    train, test = Corpus(map(str, range(len(groups))), [group < 8 for group in groups], groups).split(0.25, seed)
    assert not {*train.groups} & {*test.groups} and len(train) + len(test) == len(groups)
    assert sorted(int(group) < 8 for group in {*test.groups}) == [False] * 3 + [True] * 2


@pytest.mark.parametrize("seed", range(3))
def test_a_split_keeps_visits_and_copies_together_by_default(tmp_path, seed):
    files = {f"{'ab'[n % 2]}/{n:03}-{visit}.txt": f"{n} said {visit}" for n in range(12) for visit in range(2)}
    files |= {f"{'ab'[n % 2]}/copy{n}.txt": f"{n} said 0" for n in range(12)}
    corpus = Corpus.read(write(tmp_path / "clinic", files))
    train, test = ({text.split()[0] for text in part.texts} for part in corpus.split(0.5, seed))
    assert (len(train), len(test)) == (6, 6) and not train & test
    assert corpus.name == "clinic"  # results record it, so it is no path


@pytest.mark.parametrize(
    ("files", "path", "message"),
    [
        ({"a/1.txt": "x", "a/2.txt": "y"}, ".", "has only the class 'a'"),
        ({"t.csv": "id,text,label\n1,x,0\n2,y,0\n"}, "t.csv", "t.csv has only the class '0'"),
        ({"t.csv": "id,text,label\nS1,x,0\nS2, ,1\n"}, "t.csv", "t.csv, text S2 is empty"),
        ({"t.csv": "id,text,label\nS1,x,\n"}, "t.csv", "t.csv, text S1 has no label"),
        ({"t.csv": "id,text,label\n1,x,0\n2,y,1\n"}, "t.csv", "training part of .*t.csv has only the class"),
        ({"a/1.txt": " \n"}, ".", "1.txt is empty"),
        ({"a/1.cha": ""}, ".", "1.cha is empty"),
        ({"a/1.cha": "@Begin\n*PAR:\txxx .\n@End\n"}, ".", "1.cha is empty"),
        ({"a/1.cha": "@Begin\n*CHI:\thi .\n@End\n"}, ".", r"1.cha: there is no tier \*PAR. It has CHI"),
        ({"1.txt": "x"}, ".", "1.txt: it has no label"),
    ],
)
def test_an_error_names_the_file(tmp_path, files, path, message):
    with pytest.raises(ValueError, match=message) as error:
        Corpus.read(write(tmp_path, files) / path).split()
    whole_corpus = "only the class" in message  # which goes by its name, and not by its path
    assert ((tmp_path / path).name if whole_corpus else str(tmp_path)) in str(error.value)


@pytest.mark.parametrize(("name", "text", "what"), [("1-2", "z", "speaker"), ("4-1", "x", "text")])
def test_a_leak_between_the_splits_names_both_files(tmp_path, name, text, what):
    write(tmp_path, {"train/a/1-1.txt": "x", "train/b/2-1.txt": "y", f"test/a/{name}.txt": text, "test/b/3-1.txt": "w"})
    with pytest.raises(ValueError, match=rf"1-1\.txt is for training and .*{name}\.txt for testing.*same {what}"):
        check_split(*(Corpus.read(tmp_path / part, group=r"(\d+)-") for part in ("train", "test")))


@pytest.mark.parametrize("verbatim", [False, True])
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("the door is o⌉2⌈3pen ⌉3 .", "the door is open."),
        ("⌊2we⌋2 have 3 cats .", "we have 3 cats."),
        ("he reads$v a book$n:prop libro@s:spa$n .", "he reads a book libro."),
        ("↫g-g↫girls ↫w↫walk↫k↫ to ↫s-s↫school↫l↫.", "girls walk to school."),
        ("so \u02c8very lo\u02d0ng \u1f29ago •12_345• .", "so very long ago."),
        ("\u1f29\u03bb\u03af\u03b1 .", "\u1f29\u03bb\u03af\u03b1."),
    ],
)
def test_marks_inside_words_go_and_the_words_stay(line, words, verbatim):
    assert spoken(f"@Begin\n*PAR:\t{line}\n@End\n", "PAR", verbatim) == words


def test_an_open_bracket_that_would_lose_words_is_refused():
    with pytest.raises(ValueError, match=r"'he fell .* down .' has a . without its"):
        spoken("@Begin\n*PAR:\the fell [* down .\n@End\n", "PAR")
