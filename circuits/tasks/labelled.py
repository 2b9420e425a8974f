"""Texts with a class each, for training and testing classifiers."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from circuits.files import PathLike
from circuits.tasks import tables
from circuits.tasks.task import Task
from circuits.tasks.texts import Text, checked_texts, digest, framed, report_cuts
from interventions.errors import check_count, unknown

COLUMNS = {
    "text": ("text", "sentence", "sentencetext", "sentence1", "texta", "premise", "question1", "1string", "clean"),
    "second": ("second", "sentence2", "textb", "hypothesis", "question2", "2string"),
    "label": ("label", "class", "goldlabel", "isduplicate", "quality"),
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
        self.labels = ["" if pd.isna(label) else str(label).strip() for label in labels]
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
        path: PathLike,
        *,
        columns: Mapping[str, str] | None = None,
        classes: Iterable[object] | None = None,
        name: str | None = None,
    ) -> "Labelled":
        """Read a CSV, TSV, JSON or JSON Lines file with the columns `text`, `label`, and for pairs `second`.

        GLUE's names are understood, and `columns` gives others, as in `{"text": "review"}`. A CSV file with a
        `classes.txt` beside it may instead have the headerless layout of AG News, DBpedia and Yahoo Answers.
        """
        path = Path(path).expanduser()
        try:
            texts, labels, known = _read(path, columns or {}, ("text", "label"))
            return cls(texts, labels, known if classes is None else classes, name or path.stem)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error

    def __len__(self) -> int:
        return len(self.texts)

    def __repr__(self) -> str:
        return f"Labelled({self.name!r}, {len(self):,} texts in the classes {self.classes})"

    def __getitem__(self, which: slice | Sequence[int] | np.ndarray) -> "Labelled":
        chosen = np.arange(len(self))[which]
        return Labelled([self.texts[i] for i in chosen], [self.labels[i] for i in chosen], self.classes, self.name)

    @property
    def digest(self) -> str:
        return digest(self.texts, self.labels, self.classes)

    def only(self, classes: Sequence[str], name: str | None = None) -> "Labelled":
        """The texts of these classes."""
        for label in classes:
            if label not in self.labels:
                raise ValueError(f"{self.name} has no text of the class {label!r}. Add some, or leave the class out.")
        part = self[np.isin(self.labels, classes)]
        return Labelled(part.texts, part.labels, classes, name or "/".join(classes))

    def sample(self, n: int, seed: int = 0, *, balanced: bool = False) -> "Labelled":
        """At most `n` texts at random. With `balanced`, the classes take turns for as long as they last."""
        check_count("n", n)
        order = np.random.default_rng(seed).permutation(len(self))
        if balanced:
            turns = pd.Series(order).groupby(np.array(self.labels)[order]).cumcount()
            order = order[turns.to_numpy().argsort(kind="stable")]
        return self[order[:n]]

    def task(self, tokenizer: object = None, max_length: int | None = None, prefix: str = "") -> Task:
        """A task for a classifier whose labels are `prefix` and the class. The other classes are the wrong answers.

        With a tokenizer and `max_length`, its prompts are token ids, cut to that length.
        """
        prompts: Sequence[Any] = self.texts
        if max_length is not None:
            prompts, long = framed(tokenizer, self.texts, max_length)
            report_cuts(long, len(self), max_length)
        wrong: list[Any] = [[prefix + other for other in self.classes if other != label] for label in self.labels]
        return Task(prompts, None, [prefix + label for label in self.labels], wrong, name=self.name)


def folded(label: str) -> str:
    """A label without what varies in typing it."""
    return normalize("NFKC", label).strip().casefold().rstrip(".")


def check_spellings(classes: Iterable[str], remedy: str = "") -> None:
    spellings: dict[str, str] = {}
    for label in classes:
        if (other := spellings.setdefault(folded(label), label)) != label:
            raise ValueError(f"{other!r} and {label!r} look like one label. Spell them alike{remedy}.")


def read_texts(path: PathLike, column: str | None = None) -> list[Text]:
    """The lines of a `.txt` file, or the texts of any file that `Labelled.read` opens, which need have no labels."""
    path = Path(path).expanduser()
    try:
        if path.suffix.lower() == ".txt" and column is None:
            return checked_texts([line for line in tables.read_text(path).splitlines() if line.strip()])
        return checked_texts(_read(path, {"text": column} if column else {}, ("text",))[0])
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _read(
    path: Path, columns: Mapping[str, str], needed: Sequence[str]
) -> tuple[list[Text], list[Any], list[str] | None]:
    """The texts, their labels, and the classes if the file lists them."""
    text, listing = tables.read_text(path), path.with_name("classes.txt")
    if listing.is_file() and not columns and text.lstrip('"')[:1].isdigit():
        return _numbered(text, listing)
    return *_named(path, columns, needed), None


def _numbered(text: str, listing: Path) -> tuple[list[Text], list[str], list[str]]:
    """Rows of a class from 1, a title, and more text, of which the last field is taken."""
    classes = [line.strip() for line in tables.read_text(listing).splitlines() if line.strip()]
    texts: list[Text] = []
    labels, reader = [], csv.reader(io.StringIO(text, newline=""))
    for number, *fields in filter(None, reader):
        if not (number.isdecimal() and 0 < int(number) <= len(classes) and fields):
            raise ValueError(f"line {reader.line_num} should be a class from 1 to {len(classes)}, and then its text.")
        parts = [part.strip() for part in (fields[0], *fields[1:][-1:]) if part.strip()]
        texts.append((parts[0], parts[1]) if len(parts) == 2 else "".join(parts))
        labels.append(classes[int(number) - 1])
    return texts, labels, classes


def _named(path: Path, columns: Mapping[str, str], needed: Sequence[str]) -> tuple[list[Text], list[object]]:
    found = tables.read_columns(path, COLUMNS, columns, needed)
    first, second, labels = (found.get(field, [None] * len(found["text"])) for field in COLUMNS)
    return [(a, b) if b else a for a, b in zip(first, second, strict=True)], labels
