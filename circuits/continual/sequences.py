"""Sequences of classification tasks: the paper's three, and the user's own."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from circuits.data import locate
from circuits.files import PathLike
from circuits.tasks import Labelled
from circuits.tasks.labelled import spelling, unseen
from interventions.core.errors import unknown

# The folder, and each task's classes, numbered from 1.
_SPLITS = {
    "db": ("dbpedia", [(7, 8), (14, 13), (11, 1), (2, 12), (4, 9), (3, 10), (5, 6)]),
    "yahoo": ("yahoo_answers", [(10, 7), (2, 5), (4, 6), (3, 1), (9, 8)]),
}
_NEWS = {"ag_news": ("train.csv", "test.csv"), **dict.fromkeys(("sst2", "rte", "mrpc"), ("train.tsv", "dev.tsv"))}
SEQUENCES = (*_SPLITS, "news")


@dataclass(frozen=True)
class Split:
    """One task's texts for training and for testing. A test text that is also a training text is left out."""

    train: Labelled
    test: Labelled

    def __post_init__(self) -> None:
        if len(self.classes) < 2:
            raise ValueError(f"{self.name} has only the class {self.classes[0]!r}. A task needs at least two.")
        for label in self.classes:
            if label not in self.train.labels:
                raise ValueError(
                    f"{self.name} has no training text of the class {label!r}. Add some, or drop the class."
                )
        try:
            test = Labelled(self.test.texts, self.test.labels, self.classes, self.name)
        except ValueError as error:
            raise ValueError(f"{self.name}, test {error}") from error
        object.__setattr__(self, "test", unseen(test, self.train))

    @property
    def name(self) -> str:
        return self.train.name

    @property
    def classes(self) -> list[str]:
        return self.train.classes

    def sample(self, train: int | None, test: int | None, seed: int = 0, balanced: bool = True) -> "Split":
        """At most `train` texts for each class, counted in all, and as many test texts as `test`."""
        size = len(self.train) if train is None else train * len(self.classes)
        return Split(self.train.sample(size, seed, balanced=balanced), self.test.sample(test or len(self.test), seed))


def read_sequence(sequence: str | Sequence[PathLike], data: PathLike | None = None, **opening: Any) -> list[Split]:
    """`"db"`, `"news"` or `"yahoo"` as `circuits.data.locate` finds it in `data`; or one task for each path.

    A path is a folder with a `train` file and a `test` or `dev` file, or one file, of which a fifth is held out.
    The files are opened with the `encoding`, `sheet` and `as_written` of `Labelled.read`.
    """
    if not isinstance(sequence, str):
        return [_own(Path(path).expanduser(), opening) for path in sequence]
    if sequence not in SEQUENCES:
        raise unknown("sequence", sequence, SEQUENCES, ", or the paths of two or more files or folders")
    if sequence == "news":
        return [Split(*_public(folder, names, data, opening)) for folder, names in _NEWS.items()]
    folder, tasks = _SPLITS[sequence]
    train, test = _public(folder, ("train.csv", "test.csv"), data, opening)
    if len(train.classes) < 2 * len(tasks):
        raise ValueError(f"{folder} has {len(train.classes)} classes, but {sequence} needs {2 * len(tasks)}.")
    classes = [[train.classes[number - 1] for number in numbers] for numbers in tasks]
    return [Split(train.only(pair), test.only(pair)) for pair in classes]


def _public(name: str, files: Sequence[str], data: PathLike | None, opening: dict[str, Any]) -> list[Labelled]:
    paths = locate(name, *files, *["classes.txt"] * files[0].endswith(".csv"), data=data)
    return [Labelled.read(path, name=name, **opening) for path in paths[: len(files)]]


def _own(path: Path, opening: dict[str, Any]) -> Split:
    if not path.is_dir():
        whole = Labelled.read(path, **opening)
        # The copies of a text, and the pairs that start with it, go where the first one goes.
        texts = [text if isinstance(text, str) else text[0] for text in whole.texts]
        rows = pd.DataFrame({"text": map(spelling, texts), "label": whole.labels})
        first = rows.drop_duplicates("text")
        held_out = rows["text"].isin(first["text"][first.groupby("label").cumcount() % 5 == 4]).to_numpy()
        if not held_out.any():
            raise ValueError(f"{path} has under five different texts of each class, so none can be held out. Add more.")
        return Split(whole[~held_out], whole[held_out])
    train, dev, test = (sorted(path.glob(f"{name}.*")) for name in ("train", "dev", "test"))
    found = train, dev or test  # GLUE's test files have no labels
    if not all(found):
        raise FileNotFoundError(f"{path} needs a file called train, and one called test or dev, such as train.csv.")
    for first, *others in found:
        if others:
            raise ValueError(f"{path} has both {first.name} and {others[0].name}. Join them, or move one away.")
    return Split(*(Labelled.read(file, name=path.resolve().name, **opening) for (file,) in found))
