"""Read a table as people save it: as delimited text, JSON, a workbook, a frame or a data set.

A table becomes a list of records, in which every cell stays the text that was saved. Its header is the one of its first
rows that has most of the names which the caller expects.
"""

import csv
import io
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from pyarrow import parquet

from circuits.files import MOST_BYTES, check_file, check_size, errors_in, read_json, read_text
from circuits.tasks import delimited
from circuits.tasks.spreadsheets import Altered, read_sheets
from interventions.core.errors import check_choice
from interventions.core.sites import read_feature, read_site

Origin = Any  # a path, a pandas DataFrame or a Hugging Face Dataset
Record = dict[str, Any]
Labels = Origin | Mapping[Any, str]

_HEADER_WITHIN = 20  # rows, which leaves room for a title and notes
_LABEL_COLUMNS = {"feature": ("name", "feature", "index", "id"), "label": ("label", "description", "explanation")}
_KINDS = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), "delimited"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".xlsx", ".xlsm"), "workbook"),
    ".parquet": "frame",
}


@dataclass(frozen=True)
class Source:
    """Where a table comes from, and how to open it. `as_written` accepts rows that look shifted or merged."""

    origin: Origin
    encoding: str | None = None
    sheet: str | None = None
    as_written: bool = False

    def __post_init__(self) -> None:
        if not (self.path or isinstance(self.origin, pd.DataFrame) or hasattr(self.origin, "to_pandas")):
            raise TypeError(
                "Expected a path, a pandas DataFrame, or one split of a Hugging Face data set, such as data['train'], "
                f"not a {type(self.origin).__name__}."
            )

    @property
    def path(self) -> Path | None:
        return Path(self.origin).expanduser() if isinstance(self.origin, str | os.PathLike) else None

    @property
    def name(self) -> str:
        return self.path.stem if self.path else "table"

    def __str__(self) -> str:
        return str(self.path or f"The {type(self.origin).__name__}")

    @property
    def kind(self) -> str:
        if self.path is None:
            return "frame"
        check_choice("file type", self._suffix, _KINDS)
        return _KINDS[self._suffix]

    @property
    def _suffix(self) -> str:
        return self.path.suffix.lower() if self.path else ""

    def text(self) -> str:
        assert self.path is not None
        return read_text(self.path, self.encoding)

    @contextmanager
    def named(self) -> Iterator["Source"]:
        """Errors within this say which table they are about."""
        with errors_in(self):
            yield self

    def records(self, expected: Collection[str], quoted_tsv: bool = True, words: Collection[str] = ()) -> list[Record]:
        """The rows under the header, which is the one with the most `expected` names, or the records of JSON.

        Without `quoted_tsv`, quotation marks between tabs are text, as in GLUE's files, unless the header has them too.
        `words` are the expected names whose cells may well start with a space, as answers do.
        """
        if self.kind == "delimited":
            return self._delimited(expected, quoted_tsv, words)
        if self.kind == "workbook":
            return self._sheet(expected)
        if self.kind == "frame":
            return self._frame(expected)
        return self.json()[0]

    def json(self, settings: Collection[str] = ()) -> tuple[list[Record], dict[str, Any]]:
        """The records of a JSON file, and the entries that it has beside them.

        It holds a list of records, `{"prompts": records}`, a mapping of columns, or a single record. In a mapping of
        columns, each of `settings` may have a single value.
        """
        records, beside = read_json(self.text()), dict[str, Any]()
        if isinstance(records, dict):
            content, records = records, [records]
            columns = {name: value for name, value in content.items() if isinstance(value, list)}
            others = {name: value for name, value in content.items() if name not in columns}
            is_a_line = self._suffix != ".json"  # of JSON Lines, whose lists are messages, ids or sets of answers
            if _are_records(content.get("prompts")):
                records, beside = content["prompts"], others
            elif not is_a_line and others.keys() <= set(settings):
                if len({len(cells) for cells in columns.values()}) > 1:
                    raise ValueError(f"the lists {', '.join(columns)} differ in length. Give one item for each row.")
                records = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
                beside = others
        if not _are_records(records):
            raise ValueError("expected a list of records, each with the columns as its keys.")
        return records, beside

    def columns(
        self,
        known: Mapping[str, Sequence[str]],
        columns: Mapping[str, str],
        needed: Collection[str],
        quoted_tsv: bool = True,
    ) -> dict[str, list[Any]]:
        """The fields that the table has. Each goes by its name in `columns`, or else by one of its `known` ones."""
        for field in columns:
            check_choice("key of columns=", field, known)
        wanted = {
            field: [*map(simplified, [columns[field]] if field in columns else names)] for field, names in known.items()
        }
        records = self.records({name for names in wanted.values() for name in names}, quoted_tsv)
        if not records:
            raise ValueError(f"there are no texts. Give a row for each, with its {' and '.join(needed)}.")
        present = {simplified(name): name for name in names_of(records)}
        found = {field: next((present[n] for n in names if n in present), None) for field, names in wanted.items()}
        for field in *needed, *columns:
            if found[field] is None:
                raise ValueError(
                    f"there is no column for the {field}. The file has: {', '.join(present.values()):.500}. "
                    f"Name it {field!r}, or pass columns={{{field!r}: 'its name'}}."
                )
        return {field: column(records, name) for field, name in found.items() if name is not None}

    def _delimited(self, expected: Collection[str], quoted_tsv: bool, words: Collection[str]) -> list[Record]:
        lines = io.StringIO(self.text(), newline="").readlines()
        # The likeliest separator comes first, which decides where the table has a single column.
        separators = "\t,;|" if self._suffix in (".tsv", ".tab") else ",\t;|"
        fits = {
            (separator, start): _fit(next(csv.reader([line[:10_000]], delimiter=separator), []), expected, start)
            for start, line in enumerate(lines[:_HEADER_WITHIN])
            for separator in separators
            if line.strip()
        }
        if not fits:
            return []
        separator, start = max(fits, key=fits.__getitem__)
        lines, places = lines[start:], partial(_places, expected)
        rows = delimited.read_rows(lines, separator, places, start, quoted_tsv, self.as_written)
        remedy = f"Put quotation marks around text that contains {separator!r}."
        records = _records([(start + line, cells) for line, cells in rows], expected, remedy)
        header = rows[0][1]
        if places(header) and not self.as_written:
            delimited.check_shifts(lines, rows, separator, places(header), _places(words, header), start)
        return records

    def _sheet(self, expected: Collection[str]) -> list[Record]:
        assert self.path is not None
        sheets = read_sheets(self.path)
        if self.sheet is not None:
            check_choice("sheet", self.sheet, sheets)
        fits = {
            (name, start): _fit(row, expected, start)
            for name, rows in sheets.items()
            for start, row in enumerate(rows[:_HEADER_WITHIN])
            if self.sheet in (None, name)
        }
        if not fits:
            return []
        most = max(fits.values())[0]
        first, *others = dict.fromkeys(name for (name, _), fit in fits.items() if fit[0] == most)
        if others and most:
            raise ValueError(
                f"the sheets {[first, *others]} each have such a table. Choose with sheet={first!r} (--sheet)."
            )
        _, start = max((place for place in fits if place[0] == first), key=fits.__getitem__)
        return _records(list(enumerate(sheets[first], 1))[start:], expected)

    def _frame(self, expected: Collection[str]) -> list[Record]:
        frame = self.origin
        if self.path is not None:
            frame = _parquet(self.path)
        elif not isinstance(frame, pd.DataFrame):
            classes = {
                name: kind.names for name, kind in getattr(frame, "features", {}).items() if hasattr(kind, "names")
            }
            frame = frame.to_pandas()
            frame = frame.assign(**{name: frame[name].map(dict(enumerate(names))) for name, names in classes.items()})
        frame = frame.reset_index([name for name in frame.index.names if name and name not in frame])
        rows = [list(map(str, frame.columns)), *(list(map(_plain, row)) for row in frame.itertuples(index=False))]
        return _records(list(enumerate(rows)), expected)


def _parquet(path: Path) -> pd.DataFrame:
    check_file(path)
    try:
        layout = parquet.read_metadata(path)
        size = sum(layout.row_group(index).total_byte_size for index in range(layout.num_row_groups))
        frame = pd.read_parquet(path) if size <= MOST_BYTES else None
    except Exception as error:  # pyarrow and pandas raise all sorts
        raise ValueError(f"this is no Parquet file, or is cut short ({error!s:.100}). Write it again.") from error
    check_size(size)
    return frame


def _plain(cell: Any) -> Any:
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    return None if pd.api.types.is_scalar(cell) and pd.isna(cell) else cell


def simplified(name: object) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", str(name)).casefold()


def names_of(records: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(name for record in records for name in record))


def column(records: Sequence[Record], name: str) -> list[Any]:
    cells = [record.get(name) for record in records]
    for cell in cells:
        if isinstance(cell, Altered):
            raise cell.error()
    return cells


def _are_records(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(record, dict) for record in value)


def _is_empty(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _fit(cells: Sequence[object], expected: Collection[str], start: int) -> tuple[int, bool, int, int]:
    """How well a row would do as the header. Among equals the first is best, and then the widest."""
    return sum(simplified(cell) in expected for cell in cells), not all(map(_is_empty, cells)), -start, len(cells)


def _records(rows: Sequence[tuple[int, Sequence[Any]]], expected: Collection[str], remedy: str = "") -> list[Record]:
    """Records from a header and the numbered rows under it. Cells past the header are an error if there is a remedy."""
    (_, first), *body = rows
    header = list(map(str, first))
    names = [simplified(name) for name in header]
    if repeated := [name for name in names if name in expected and names.count(name) > 1]:
        raise ValueError(f"there are two columns called {repeated[0]!r}. Remove or rename one.")
    records = []
    for line, cells in body:
        if remedy and not all(map(_is_empty, cells[len(header) :])):
            raise ValueError(f"line {line} has {len(cells)} cells under {len(header)} names. {remedy}")
        if not all(map(_is_empty, cells[: len(header)])) and (len(header) < 2 or list(cells) != header):
            records.append(dict(zip(header, [*cells, *[""] * (len(header) - len(cells))], strict=False)))
    return records


def _places(names: Collection[str], header: Sequence[str]) -> list[int]:
    return [place for place, name in enumerate(header) if simplified(name) and simplified(name) in names]


def read_labels(labels: Labels, site: str | None = None, columns: Mapping[str, str] | None = None) -> dict[str, str]:
    """A user's words for features or other sites, by name, from a table or a mapping.

    A feature may be given by its number, if it is of the dictionary at `site`. An empty label is left out, and of
    several for one name, the first is taken.
    """
    if isinstance(labels, Mapping):
        return _by_name(labels.items(), site)
    with Source(labels).named() as source:
        table = source.columns(_LABEL_COLUMNS, columns or {}, _LABEL_COLUMNS)
        return _by_name(zip(table["feature"], table["label"], strict=True), site)


def _by_name(rows: Iterable[tuple[object, object]], site: str | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for key, label in rows:
        name, text = str(key).strip(), "" if label is None else " ".join(str(label).split())
        if number := re.fullmatch(r"([0-9]+)(\.0)?", name):
            if site is None:
                raise ValueError(f"the number {name} does not say whose feature it is. Give names such as r6.f{name}.")
            name = f"{site}.f{int(number[1])}"
        if not (read_feature(name) or (site is None and read_site(name))):
            raise ValueError(
                f"{name!r:.80} names no feature. Give a name such as r6.f123, or a number in plain digits."
            )
        if text:
            found.setdefault(name, text)
    return found
