"""Documents that have an id, a label and a speaker: from a table, or from folders of text files or transcripts."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
import pandas as pd

from circuits.files import PathLike, errors_in, read_text
from circuits.tasks.labelled import as_labels, check_spellings
from circuits.tasks.tables import Origin, Source
from circuits.tasks.texts import digest

_COLUMNS = {
    "id": ("id", "file", "filename", "name"),
    "text": ("text", "transcript"),
    "label": ("label", "class", "diagnosis"),
    "group": ("speaker", "speakerid", "participant", "participantid", "subject", "subjectid", "article"),
}
_SUFFIXES = ".txt", ".cha"
_NOT_WORDS = re.compile(r"[&*{}].*|xxx|yyy|www|0.*")  # events, other speakers, unclear and omitted words
_GREEK = r"[\u0370-\u03ff\u1f00-\u1fff]"
# Marks that stand inside words. pylangacq leaves parts of them there, or drops the speech between two of them.
_MARKS = re.compile(
    r"↫[^↫\s]*↫"  # a repeated segment, as in ↫b-b↫boy
    r"|[⌈⌉⌊⌋][0-9]?"  # an overlap and its number
    r"|(?<=\S)\$[\w:]+"  # a part of speech, as in cup$n
    r"|•[0-9]+_[0-9]+•"  # timing, as an editor shows it
    r"|[\u02c8\u02cc\u02d0]"  # stress and length, which Unicode counts as letters
    rf"|(?<!{_GREEK})[\u1f29\u03ab](?!{_GREEK})"  # laughter and yawns, which are written as Greek letters
)
_PUNCTUATION = {"‡": ",", "„": ",", ",": ","}


class Document(NamedTuple):
    """`group` is the speaker, or whatever else must not be in two splits. `origin` is what errors call it."""

    id: str
    text: str
    label: str
    group: str
    origin: str


class Corpus(Sequence[Document]):
    """Texts with a label each. Those of one group, and copies of one text, stay together in a split."""

    def __init__(
        self,
        texts: Iterable[str],
        labels: Iterable[object],
        groups: Iterable[object] | None = None,
        ids: Iterable[object] | None = None,
        name: str = "texts",
        origins: Iterable[str] | None = None,
    ) -> None:
        self.name, self.texts = name, list(texts)
        self.labels, self.ids = as_labels(labels), as_labels(range(len(self.texts)) if ids is None else ids)
        self.groups = [digest(text) for text in self.texts] if groups is None else as_labels(groups)
        self.origins = [f"{name}, text {id}" for id in self.ids] if origins is None else list(origins)
        if not self.texts or {len(self.labels), len(self.ids), len(self.groups)} != {len(self.texts)}:
            raise ValueError(f"{name} has {len(self.texts)} texts. Give some, with a label, id and group for each.")
        for document in self:
            if not isinstance(document.text, str) or not document.text.strip():
                raise ValueError(f"{document.origin} is empty. Fill it in, or leave it out.")
            if not (document.label and document.group):
                raise ValueError(f"{document.origin} has no {'speaker' if document.label else 'label'}. Give it one.")
        check_spellings(self.classes)

    @classmethod
    def read(
        cls,
        path: Origin,
        *,
        speaker: str = "PAR",
        verbatim: bool = False,
        group: str | None = None,
        labels: PathLike | None = None,
        columns: Mapping[str, str] | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
        as_written: bool = False,
    ) -> "Corpus":
        """Read a table with `id`, `text`, `label` and perhaps `speaker`, or a folder of `.txt` and `.cha` files.

        Args:
            speaker: The tier to take from a CHAT transcript.
            verbatim: Keep a transcript's fillers, fragments and retraced words.
            group: A regular expression for the part of an id that names the speaker, as in `"^[a-z]+"` for `ann2.cha`.
                A file's id is its name without the suffix. By default the speaker is the table's, or else the id,
                in which a number before `-` or `_` ends the speaker: `017-1` and `017-2` are both by `017`.
            labels: For a folder, a table of `id`, `label` and perhaps `speaker`. Otherwise a file's label is the name
                of the subfolder that it is in.
            columns: The table's own names, as in `{"text": "speech", "group": "patient"}`.
            encoding, sheet, as_written: As in `Task.read`, which lists the kinds of table.
        """
        source = Source(path, encoding, sheet, as_written)
        if source.path and source.path.is_dir():
            table = None if labels is None else _table(replace(source, origin=labels), columns, ("id", "label"))
            frame = pd.DataFrame(_documents(source.path, table, speaker, verbatim, encoding), columns=Document._fields)
        elif labels is not None or (source.path and source.path.suffix.lower() == ".cha"):
            raise ValueError(f"{source} is one file. Give the folder of transcripts, or a table that has its labels.")
        else:
            frame = _table(source, columns, ("text", "label"))
        if group is not None:
            frame["group"] = [_matched(group, row.id, row.origin) for row in frame.itertuples()]
        name = Path(os.path.abspath(source.path)).name if source.path else source.name  # results record it
        return cls(frame["text"], frame["label"], frame.get("group"), frame["id"], name, frame["origin"])

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> Document:  # type: ignore[override]
        return Document(*(column[index] for column in (self.ids, self.texts, self.labels, self.groups, self.origins)))

    def __repr__(self) -> str:
        return f"Corpus({self.name!r}, {len(self):,} texts of {len({*self.groups}):,} groups, in {self.classes})"

    def _repr_html_(self) -> str:
        """Without the texts, which may be private."""
        frame = pd.DataFrame({"id": self.ids, "label": self.labels, "characters": map(len, self.texts)})
        return str(frame.to_html(max_rows=10, show_dimensions=True))

    @property
    def classes(self) -> list[str]:
        return sorted(set(self.labels))

    @property
    def digest(self) -> str:
        return digest(self.ids, self.texts, self.labels, self.groups)

    def only(self, kept: Iterable[bool]) -> "Corpus":
        ids, texts, labels, groups, origins = zip(*(d for d, keep in zip(self, kept, strict=True) if keep), strict=True)
        return Corpus(texts, labels, groups, ids, self.name, origins)

    def split(self, test: float = 0.3, seed: int = 0) -> tuple["Corpus", "Corpus"]:
        """For training and for testing. Whole groups are drawn, in like shares of each class."""
        from sklearn.model_selection import train_test_split

        self.check_two_classes()
        groups = self._joined_groups()
        kinds = pd.Series(self.labels).groupby(np.array(groups)).agg(lambda labels: digest(sorted({*labels})))
        kinds = kinds.where(kinds.map(kinds.value_counts()) > 1, kinds.mode()[0])  # one of a kind can't be shared out
        try:
            _, drawn = train_test_split(list(kinds.index), test_size=test, stratify=list(kinds), random_state=seed)
        except ValueError as error:
            raise ValueError(
                f"{self.name} has too few speakers ({len(kinds):,}) to hold out {test} of them. Add some, or say with "
                f"group= (--group) which part of an id names the speaker. {error}"
            ) from error
        held_out = np.isin(groups, drawn)
        parts = self.only(~held_out), self.only(held_out)
        check_split(*parts)
        return parts

    def _joined_groups(self) -> list[str]:
        """Each text's group, where groups that share a text count as one."""
        joined, first = nx.utils.UnionFind(self.groups), dict[str, str]()
        for text, group in zip(self.texts, self.groups, strict=True):
            joined.union(first.setdefault(text, group), group)
        names = {group: min(members) for members in joined.to_sets() for group in members}
        return [names[group] for group in self.groups]

    def check_two_classes(self, part: str = "") -> None:
        if len(self.classes) != 2:
            raise ValueError(
                f"{part}{self.name} has {'only the class' if len(self.classes) < 2 else 'the classes'} "
                f"{', '.join(map(repr, self.classes[:8]))}. Give exactly two, with several speakers in each."
            )


def check_split(train: Corpus, test: Corpus) -> None:
    """Raise unless both parts have the same two classes, and share no speaker and no text."""
    train.check_two_classes("The training part of ")
    test.check_two_classes("The test part of ")
    if train.classes != test.classes:
        raise ValueError(f"{train.name} has the classes {train.classes}, but {test.name} {test.classes}. Use the same.")
    for field, what in ("text", "text"), ("group", "speaker"):
        seen = {getattr(document, field): document.origin for document in train}
        for document in test:
            if (other := seen.get(getattr(document, field))) is not None:
                raise ValueError(
                    f"{other} is for training and {document.origin} for testing, but they have the same {what}. Keep "
                    "each speaker on one side."
                )


def _table(source: Source, columns: Mapping[str, str] | None, needed: Sequence[str]) -> pd.DataFrame:
    with source.named():
        found = source.columns(_COLUMNS, columns or {}, needed)
    frame = pd.DataFrame({field: as_labels(cells) for field, cells in found.items()})
    if "id" in found:
        frame["group"] = frame.get("group", frame["id"].map(_speaker))
    else:
        frame["id"] = [str(row + 1) for row in range(len(frame))]
    return frame.assign(origin=[f"{source}, text {id}" for id in frame["id"]])


def _documents(
    folder: Path, table: pd.DataFrame | None, speaker: str, verbatim: bool, encoding: str | None
) -> Iterator[Document]:
    paths = [path for path in sorted(folder.rglob("*")) if path.suffix.lower() in _SUFFIXES and path.is_file()]
    paths = [path for path in paths if not any(part.startswith(".") for part in path.relative_to(folder).parts)]
    paths = [path for path in paths if path.parent != folder or not re.match("readme|licen[cs]e", path.name, re.I)]
    if not paths:
        raise ValueError(f"{folder} has no .txt or .cha files. Give the folder that does, or a table.")
    rows: dict[str, Any] = {}
    for row in [] if table is None else table.itertuples():
        stem = re.sub(r"\.(txt|cha)$", "", row.id)
        first = rows.setdefault(stem, row)
        if first.label != row.label or first.group != row.group:
            raise ValueError(
                f"The table of labels has {stem!r} twice, with different labels or speakers. Give every file a name "
                "of its own, and one row."
            )
    for path in paths:
        with errors_in(path):
            if (table is None and path.parent == folder) or (table is not None and path.stem not in rows):
                raise ValueError("it has no label. Put it in its class's subfolder, or in the table given as labels=.")
            text = re.sub(r"\r\n?", "\n", read_text(path, encoding)).strip()
            text = spoken(text + "\n", speaker, verbatim) if text and path.suffix.lower() == ".cha" else text
        row = rows.get(path.stem)
        subfolder = path.relative_to(folder).parts[0]
        label, group = (subfolder, _speaker(path.stem)) if row is None else (row.label, row.group)
        yield Document(path.stem, text, label, group, str(path))


def _speaker(id: str) -> str:
    """Corpora such as DementiaBank name a file by its speaker's number and then the visit, as in `017-2`."""
    numbered = re.match(r"(\D*\d+)[-_]", id)
    return numbered[1] if numbered else id


def _matched(pattern: str, id: str, origin: str) -> str:
    try:
        match = re.search(pattern, id)
    except re.error as error:
        raise ValueError(f"group={pattern!r} is no regular expression ({error}). Try '^[0-9]+'.") from error
    if match is None:
        raise ValueError(f"{origin}: {pattern!r} matches nothing in {id!r}. Give a pattern that finds the speaker.")
    return match[match.lastindex or 0]


def spoken(transcript: str, speaker: str, verbatim: bool = False) -> str:
    """One speaker's words in a TalkBank CHAT transcript, as plain sentences. pylangacq parses the format.

    Codes, events, pauses and timing are dropped, and so are fillers and retraced words unless `verbatim`.
    """
    try:
        import pylangacq
    except ImportError as error:
        raise ValueError("CHAT files need pylangacq. Install the extra, with pip install '.[chat]'.") from error

    # An utterance whose morphology does not line up would lose its words, so that tier is not read.
    parsed = pylangacq.CHAT.from_strs([_MARKS.sub("", transcript)], strict=False, mor_tier=None, gra_tier=None)
    utterances = [utterance for utterance in parsed.utterances() if utterance.participant]
    if speaker not in (tiers := dict.fromkeys(str(utterance.participant) for utterance in utterances)):
        remedy = f"It has {', '.join(tiers)}: choose one with speaker= (--speaker)" if tiers else "It has no utterances"
        raise ValueError(f"there is no tier *{speaker}. {remedy}, or leave the file out.")
    for utterance in utterances:
        line = (utterance.tiers or {}).get(speaker, "")
        if line.count("[") > line.count("]"):
            raise ValueError(
                f"the utterance {line!r:.80} has a [ without its ], so the words after it would be lost. Close it."
            )
    own = (
        (utterance.audible or "").split() if verbatim else [token.word for token in utterance.tokens or ()]
        for utterance in utterances
        if utterance.participant == speaker
    )
    return " ".join(filter(None, map(_sentence, own)))


def _sentence(tokens: list[str]) -> str:
    text = " ".join(_PUNCTUATION.get(token) or _word(token) for token in tokens)
    text = re.sub(r"(\s*,)+", ",", " ".join(text.split())).strip(", ")
    return text and text + (tokens[-1][-1] if tokens[-1].endswith(("?", "!")) else ".")


def _word(token: str) -> str:
    """Without marks of length, pitch and voice. Compounds come apart."""
    token = "" if _NOT_WORDS.fullmatch(token) else re.sub(r"[+_]", " ", token)
    word = "".join(char for char in token if char in "'\u2019- " or unicodedata.category(char)[0] in "LMN")
    return word if any(map(str.isalnum, word)) else ""
