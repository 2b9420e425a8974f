"""Texts with a class each, for classifiers: your own, or MNLI, HANS, QQP and PAWS from their original files."""

import ast
import io
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar
from unicodedata import normalize

import numpy as np
import pandas as pd

from circuits.files import read_text
from circuits.tasks import splitting
from circuits.tasks.delimited import split
from circuits.tasks.tables import Origin, Source, simplified
from circuits.tasks.task import Task
from circuits.tasks.texts import Text, checked_texts, digest, framed, report_cuts
from interventions.core.errors import check_count, unknown
from interventions.model import Model, name_of, shape_of

T = TypeVar("T", bound="Labelled | Task")

COLUMNS = {
    "text": ("text", "sentence", "sentencetext", "sentence1", "texta", "premise", "question1", "1string", "clean"),
    "second": ("second", "sentence2", "textb", "hypothesis", "question2", "2string"),
    "label": ("label", "class", "goldlabel", "isduplicate", "quality"),
}
_QNLI = {"question": ("question",), "sentence": ("sentence",)}  # GLUE's pairs whose sentence is the second text
INFERENCE, PARAPHRASE = ("entailment", "neutral", "contradiction"), ("not_duplicate", "duplicate")
_SYNONYMS = {"notentailment": "nonentailment", "contradictory": "contradiction"}
_SYNONYMS |= dict.fromkeys(("paraphrase", "equivalent"), "duplicate")
_SYNONYMS |= dict.fromkeys(("notparaphrase", "nonparaphrase", "notequivalent", "nonduplicate"), "notduplicate")
_ABOUT_INFERENCE = {
    "behaviour": "natural language inference",
    "sentence": "A prompt is a premise and a hypothesis, and its answer says whether the premise entails the "
    "hypothesis, against the other labels.",
    "slots": {"text_a": "the premise", "text_b": "the hypothesis"},
}
_ABOUT_PARAPHRASE = {
    "behaviour": "paraphrase detection",
    "sentence": "A prompt is two texts, and its answer says whether they mean the same, against the other label.",
    "slots": {"text_a": "the first text", "text_b": "the second text"},
}


class Labelled:
    """Texts, or pairs of texts, and the label of each. `classes` are by default the labels that occur, sorted."""

    def __init__(
        self,
        texts: Iterable[Text],
        labels: Iterable[object],
        classes: Iterable[object] | None = None,
        name: str = "task",
    ) -> None:
        self.texts, self.name = checked_texts(texts), name
        self.about: dict[str, Any] | None = None  # as in `Task`, for a benchmark
        self.labels = as_labels(labels)
        if len(self.labels) != len(self.texts):
            raise ValueError(f"There are {len(self.texts)} texts but {len(self.labels)} labels. Give one for each.")
        self.classes = sorted(set(self.labels) - {""}) if classes is None else list(dict.fromkeys(map(str, classes)))
        check_spellings(self.classes if classes is None else (), ", or pass classes=")
        for index, label in enumerate(self.labels):
            if label not in self.classes:
                raise ValueError(f"text {index}: {unknown('label', label, self.classes)}")

    @classmethod
    def read(
        cls,
        path: Origin,
        *,
        columns: Mapping[str, str] | None = None,
        classes: Iterable[object] | None = None,
        name: str | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
        as_written: bool = False,
    ) -> "Labelled":
        """Read a table with the columns `text`, `label`, and for pairs `second`. `Task.read` lists the kinds of table.

        GLUE's names are understood, and `columns` gives others, as in `{"text": "review"}`. A CSV file with a
        `classes.txt` beside it may instead have the headerless layout of AG News, DBpedia and Yahoo Answers.
        `as_written` accepts rows that look shifted or merged.
        """
        with Source(path, encoding, sheet, as_written).named() as source:
            texts, labels, known = _read(source, columns or {}, ("text", "label"))
            return cls(texts, labels, known if classes is None else classes, name or source.name)

    def __len__(self) -> int:
        return len(self.texts)

    def __repr__(self) -> str:
        return f"Labelled({self.name!r}, {len(self):,} texts in the classes {self.classes})"

    def _repr_html_(self) -> str:
        return str(self.to_frame().to_html(max_rows=10, show_dimensions=True))

    def to_frame(self) -> pd.DataFrame:
        rows = [
            {"text": text} if isinstance(text, str) else {"text": text[0], "second": text[1]} for text in self.texts
        ]
        return pd.DataFrame(rows).assign(label=self.labels)

    def __getitem__(self, which: slice | Sequence[int] | np.ndarray) -> "Labelled":
        chosen = np.arange(len(self))[which]
        part = Labelled([self.texts[i] for i in chosen], [self.labels[i] for i in chosen], self.classes, self.name)
        part.about = self.about
        return part

    @property
    def digest(self) -> str:
        return digest(self.texts, self.labels, self.classes)

    def only(self, classes: Sequence[str], name: str | None = None) -> "Labelled":
        """The texts of these classes."""
        for label in classes:
            if label not in self.labels:
                raise ValueError(f"{self.name} has no text of the class {label!r}. Add some, or leave the class out.")
        part = self[np.isin(self.labels, classes)]
        chosen = Labelled(part.texts, part.labels, classes, name or "/".join(classes))
        chosen.about = self.about
        return chosen

    def sample(self, n: int, seed: int = 0, *, balanced: bool = False) -> "Labelled":
        """At most `n` texts at random. With `balanced`, the classes take turns for as long as they last."""
        check_count("n", n)
        order = np.random.default_rng(seed).permutation(len(self))
        if balanced:
            turns = pd.Series(order).groupby(np.array(self.labels)[order]).cumcount()
            order = order[turns.to_numpy().argsort(kind="stable")]
        return self[order[:n]]

    def split(self, *sizes: float, seed: int = 0, group: bool = True) -> tuple["Labelled", ...]:
        """Random parts, as in `Task.split`. No text, and no pair's first text, occurs in another part."""
        pairs = [(text, None) if isinstance(text, str) else text for text in self.texts]
        return tuple(self[part] for part in splitting.split(pairs, sizes, seed, group))

    def task(self, tokenizer: object = None, max_length: int | None = None, prefix: str = "") -> Task:
        """A task for a classifier whose labels are `prefix` and the class. The other classes are the wrong answers.

        With a tokenizer and `max_length`, its prompts are token ids, cut to that length.
        """
        prompts: Sequence[Any] = self.texts
        if max_length is not None:
            prompts, long = framed(tokenizer, self.texts, max_length)
            report_cuts(long, len(self), max_length)
        wrong: list[Any] = [[prefix + other for other in self.classes if other != label] for label in self.labels]
        task = Task(prompts, None, [prefix + label for label in self.labels], wrong, name=self.name)
        task.about = self.about
        return task


def as_labels(values: Iterable[object]) -> list[str]:
    """As text. Those that differ only in how Unicode composes an accent take the first spelling."""
    texts = ["" if pd.api.types.is_scalar(value) and pd.isna(value) else str(value).strip() for value in values]
    first: dict[str, str] = {}
    return [first.setdefault(normalize("NFC", text), text) for text in texts]


def folded(label: str) -> str:
    """A label without what varies in typing it."""
    return normalize("NFKC", label).strip().casefold().rstrip(".")


def check_spellings(classes: Iterable[str], remedy: str = "") -> None:
    spellings: dict[str, str] = {}
    for label in classes:
        if (other := spellings.setdefault(folded(label), label)) != label:
            raise ValueError(f"{other!r} and {label!r} look like one label. Spell them alike{remedy}.")


def read_texts(
    path: Origin,
    column: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    as_written: bool = False,
) -> list[Text]:
    """The lines of a `.txt` file, or the texts of any table that `Labelled.read` opens, which need have no labels."""
    with Source(path, encoding, sheet, as_written).named() as source:
        if source.path and source.path.suffix.lower() == ".txt" and column is None:
            return checked_texts([line for line in re.split(r"[\r\n]+", source.text()) if line.strip()])
        return checked_texts(_read(source, {"text": column} if column else {}, ("text",))[0])


def _read(
    source: Source, columns: Mapping[str, str], needed: Sequence[str]
) -> tuple[list[Text], list[Any], list[str] | None]:
    """The texts, their labels, and the classes if the file lists them."""
    listing = source.path and source.path.with_name("classes.txt")
    if listing and listing.is_file() and source.kind == "delimited" and not columns:
        text = source.text()
        if text.lstrip('"')[:1].isdigit():
            return _numbered(text, listing)
    found = source.columns(COLUMNS if columns or "label" not in needed else COLUMNS | _QNLI, columns, needed)
    if "question" in found and "second" not in found and found["text"] == found.get("sentence"):
        found |= {"text": found["question"], "second": found["sentence"]}
    first, second, labels = (found.get(field, [None] * len(found["text"])) for field in COLUMNS)
    return [(a, b) if b else a for a, b in zip(first, second, strict=True)], labels, None


def _numbered(text: str, listing: Path) -> tuple[list[Text], list[str], list[str]]:
    """Rows of a class from 1, a title, and more text, of which the last field is taken."""
    classes = [line.strip() for line in read_text(listing).splitlines() if line.strip()]
    texts: list[Text] = []
    labels = []
    rows = [(line, cells) for line, cells in split(io.StringIO(text, newline="").readlines()) if any(cells)]
    fewest = min(len(cells) for _, cells in rows)
    for line, (number, *fields) in rows:
        # With more than two fields, those in the middle would be dropped.
        if len(fields) + 1 > fewest and (len(fields) > 2 or fields[-1].startswith(" ")):
            raise ValueError(
                f"line {line} has {len(fields) + 1} cells, but another has {fewest}. Put quotation marks around text "
                "that contains ','."
            )
        if not (number.isdecimal() and 0 < int(number) <= len(classes) and fields):
            raise ValueError(f"line {line} should be a class from 1 to {len(classes)}, and then its text.")
        parts = [part.strip() for part in (fields[0], *fields[1:][-1:]) if part.strip()]
        texts.append((parts[0], parts[1]) if len(parts) == 2 else "".join(parts))
        labels.append(classes[int(number) - 1])
    return texts, labels, classes


def read_mnli(path: Origin, **opening: Any) -> Labelled:
    """GLUE's or MultiNLI's file. Pairs on which the annotators did not agree, labelled `-`, are left out.

    This reader and the next ones take the `encoding`, `sheet` and `as_written` of `Labelled.read`.
    """
    return _benchmark(Source(path, **opening), {name: name for name in INFERENCE}, _ABOUT_INFERENCE)[0]


def read_qqp(path: Origin, **opening: Any) -> Labelled:
    """GLUE's file. 1 is `duplicate`."""
    labels = {"0": PARAPHRASE[0], "1": PARAPHRASE[1], **{name: name for name in PARAPHRASE}}
    return _benchmark(Source(path, **opening), labels, _ABOUT_PARAPHRASE)[0]


def read_paws(path: Origin, **opening: Any) -> Labelled:
    """PAWS-QQP or PAWS-Wiki, with QQP's labels."""
    return read_qqp(path, **opening)


def read_hans(path: Origin, **opening: Any) -> dict[str, Labelled]:
    """The pairs of each subcase. `for_classifier` merges neutral and contradiction into their `non-entailment`."""
    labels = {name: name for name in ("entailment", "non-entailment")}
    pairs, subcases = _benchmark(Source(path, **opening), labels, _ABOUT_INFERENCE, "subcase")
    parts = {name: pairs[[found == name for found in subcases]] for name in dict.fromkeys(subcases)}
    for name, part in parts.items():
        part.name = name
    return parts


def read_any(path: Origin, **opening: Any) -> Labelled | Task | dict[str, Labelled]:
    """Read a table as its columns suggest: as HANS, MNLI, QQP, a task, or else any labelled texts."""
    try:
        records = Source(path, **opening).records({"goldlabel", "isduplicate", "answers", "subcase"}, quoted_tsv=False)
    except ValueError:  # its reader will say what is wrong
        records = []
    columns = set(map(simplified, records[0] if records else ()))
    if "goldlabel" in columns:
        return read_hans(path, **opening) if "subcase" in columns else read_mnli(path, **opening)
    if "isduplicate" in columns:
        return read_qqp(path, **opening)
    return Task.read(path, **opening) if "answers" in columns else Labelled.read(path, **opening)


def _benchmark(
    source: Source, labels: Mapping[str, str], about: dict[str, Any], *more: str
) -> tuple[Labelled, list[Any]]:
    fields = "text", "second", "label", *more
    with source.named():
        found = source.columns({**COLUMNS, "subcase": ("subcase",)}, {}, fields, quoted_tsv=False)
        rows = [[_text(cell) for cell in row] for row in zip(*map(found.__getitem__, fields), strict=True)]
        whole = [row for row in rows if all(row) and row[2] != "-"]
        for row in whole:
            if row[2] not in labels:
                raise unknown("label", row[2], labels, ". Write labels by name, since numbers are ordered variously")
        if broken := sum(not all(row) for row in rows):
            warnings.warn(
                f"{source}: {broken:,} of {len(rows):,} rows lack a text or label, and are left out.", stacklevel=3
            )
        texts, classes = [(row[0], row[1]) for row in whole], dict.fromkeys(labels.values())
        pairs = Labelled(texts, [labels[row[2]] for row in whole], classes, source.name)
        pairs.about = about
        return pairs, [row[-1] for row in whole]


def _text(cell: object) -> str:
    """PAWS-QQP's own script writes its sentences as Python's bytes."""
    text = "" if cell is None else str(cell).strip()
    if re.fullmatch(r"""b(['"])(?:\\(?:[\\'"nrt]|x[0-9a-f]{2})|(?!\1)[ -\[\]-~])*\1""", text):
        return str(ast.literal_eval(text).decode(errors="replace"))
    return text


def outputs_for(label: str, outputs: Sequence[str]) -> list[int]:
    """The outputs that count as `label`, by name. Non-entailment is neutral and contradiction, and they are it."""
    wanted, *names = (_SYNONYMS.get(name, name) for name in map(_plain, [label, *outputs]))
    merged = {"nonentailment": INFERENCE[1:], **dict.fromkeys(INFERENCE[1:], ("nonentailment",))}
    return [
        index for index, name in enumerate(names) if name in ([wanted] if wanted in names else merged.get(wanted, ()))
    ]


def _plain(label: str) -> str:
    return re.sub(r"(?<=[^\W\d_])[-_ ](?=[^\W\d_])", "", label.strip().casefold())


def for_classifier(model: Model, texts: Labelled, max_length: int | None = None) -> Task:
    """A task whose logit difference is above 0 exactly where the classifier is right.

    Labels are matched by name. The classifier chooses among all its outputs, and only then are they merged.
    Texts are cut to `max_length` tokens. Without it, a text that is longer than the context is refused.
    """
    shape = shape_of(model)
    if not shape.labels:
        raise ValueError(f"{name_of(model)} is no classifier. Give one, or a Task in place of labelled texts.")
    right = {label: outputs_for(label, shape.labels) for label in dict.fromkeys(texts.labels)}
    for label, outputs in right.items():
        if not outputs:
            raise ValueError(
                f"{texts.name} has the label {label!r}, but the outputs of {name_of(model)} are called "
                f"{', '.join(shape.labels)}, so which one that is cannot be read. Give their names in the model's "
                "own order, as --labels or circuits.load(folder, labels=[...])."
            )
    answers: list[Any] = [right[label] for label in texts.labels]
    wrong: list[Any] = [[output for output in range(len(shape.labels)) if output not in own] for own in answers]
    prompts, long = framed(model.tokenizer, texts.texts, min(max_length or shape.n_ctx, shape.n_ctx))
    if long and max_length is None:
        raise ValueError(
            f"text {long[0]} of {texts.name} ({len(long):,} in all) exceeds the model's context. To cut such texts, "
            f"pass max_length={shape.n_ctx}."
        )
    task = Task(map(list, prompts), None, answers, wrong, reduce="max", name=texts.name)
    task.about = texts.about
    return task


def spelling(text: object) -> str:
    """The same for two copies of a text, or of a pair of texts, that differ only in their case or spaces."""
    return "".join(str(text).casefold().split())


def unseen(test: T, train: Labelled | Task) -> T:
    """The test texts that are not among the training texts. A warning counts any others."""
    seen = set(_spellings(train))
    kept = [index for index, text in enumerate(_spellings(test)) if text not in seen]
    if not kept:
        raise ValueError(
            f"Every test text of {test.name} is also a training text, so none is held out. Give other texts to test on."
        )
    if len(kept) == len(test):
        return test
    warnings.warn(
        f"{len(test) - len(kept):,} of the {len(test):,} test texts of {test.name} are also training texts. The test "
        f"uses only the other {len(kept):,}.",
        stacklevel=2,
    )
    return test[kept]  # type: ignore[return-value]


def _spellings(texts: Labelled | Task) -> list[str]:
    return [spelling(text) for text in (texts.texts if isinstance(texts, Labelled) else texts.prompts("clean"))]
