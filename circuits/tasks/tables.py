"""Records from delimited text, JSON, workbooks, frames and data sets. Every cell stays the text that was saved."""

import csv
import io
import os
import re
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from pyarrow import parquet

from circuits.tasks import separators
from circuits.tasks.decoding import MOST_BYTES, check_file, check_size, read_json, read_text
from circuits.tasks.sheets import Altered, read_sheets
from interventions.errors import check_choice

Record = dict[str, Any]
Origin = Any  # a path, a pandas DataFrame or a Hugging Face Dataset

MOST_CELL = 10**7  # characters, which is several books

_KINDS = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), "delimited"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".xlsx", ".xlsm"), "workbook"),
    ".parquet": "frame",
}
_HEADER_WITHIN = 20  # rows, which leaves room for a title and notes


def simplified(name: object) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", str(name)).casefold()


@dataclass(frozen=True)
class Source:
    """Where a table comes from, and how to open it."""

    origin: Origin
    encoding: str | None = None
    sheet: str | None = None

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
        check_choice("file type", self.path.suffix.lower(), _KINDS)
        return _KINDS[self.path.suffix.lower()]

    @property
    def _usual_separators(self) -> str:
        """The likeliest comes first, which decides where the table has a single column."""
        tabs = self.path is not None and self.path.suffix.lower() in (".tsv", ".tab")
        return "\t,;|" if tabs else ",\t;|"

    def text(self) -> str:
        assert self.path is not None
        return read_text(self.path, self.encoding)

    @contextmanager
    def named(self) -> Iterator["Source"]:
        """Errors within this say which table they are about."""
        try:
            yield self
        except ValueError as error:
            raise ValueError(f"{self}: {error}") from error

    def records(self, expected: Collection[str], quoted_tsv: bool = True, words: Collection[str] = ()) -> list[Record]:
        """The rows under the header, which is the one with the most `expected` names, or the records of JSON.

        Without `quoted_tsv`, quotation marks between tabs are text, as in GLUE's files, unless the header has them too.
        `words` are the expected names whose cells may well start with a space, as answers do.
        """
        if self.kind == "delimited":
            with _long_cells():
                return _delimited(self.text(), expected, quoted_tsv, words, self._usual_separators)
        if self.kind == "workbook":
            return self._sheet(expected)
        if self.kind == "frame":
            return self._frame(expected)
        records = read_json(self.text())
        if isinstance(records, dict):
            lists = [
                value for value in records.values() if isinstance(value, list) and value and isinstance(value[0], dict)
            ]
            plain = len(lists) != 1 or any(simplified(name) in expected for name in records)
            records = records.get("prompts", [records] if plain else lists[0])
        if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
            raise ValueError("expected a list of records, each with the columns as its keys.")
        return records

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

    def _sheet(self, expected: Collection[str]) -> list[Record]:
        assert self.path is not None
        sheets = read_sheets(self.path)
        if self.sheet is not None:
            check_choice("sheet", self.sheet, sheets)
        headers = {
            name: max((_fit(row, expected, start) for start, row in enumerate(rows[:_HEADER_WITHIN])), default=None)
            for name, rows in sheets.items()
            if rows and self.sheet in (None, name)
        }
        best = max((fit for fit in headers.values() if fit), default=None)
        if best is None:
            return []
        first, *others = (name for name, fit in headers.items() if fit and fit[0] == best[0])
        if others and best[0]:
            raise ValueError(
                f"the sheets {[first, *others]} each have such a table. Choose with sheet={first!r} (--sheet)."
            )
        return _under(list(enumerate(sheets[first], 1))[-(headers[first] or best)[2] :], expected)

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
        return _under(list(enumerate(rows)), expected)


def names_of(records: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(name for record in records for name in record))


def column(records: Sequence[Record], name: str) -> list[Any]:
    cells = [record.get(name) for record in records]
    for cell in cells:
        if isinstance(cell, Altered):
            raise cell.error()
    return cells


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


def _is_empty(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _fit(cells: Sequence[object], expected: Collection[str], start: int) -> tuple[int, bool, int, int]:
    """How well a row would do as the header. Among equals the first is best, and then the widest."""
    return sum(simplified(cell) in expected for cell in cells), not all(map(_is_empty, cells)), -start, len(cells)


@contextmanager
def _long_cells() -> Iterator[None]:
    before = csv.field_size_limit(MOST_CELL)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _delimited(
    text: str, expected: Collection[str], quoted_tsv: bool, words: Collection[str], candidates: str
) -> list[Record]:
    def fit(choice: tuple[str, int]) -> tuple[int, ...]:
        separator, start = choice
        return _fit(next(csv.reader([lines[start][:10_000]], delimiter=separator), []), expected, start)

    lines = io.StringIO(text, newline="").readlines()
    filled = [start for start, line in enumerate(lines[:_HEADER_WITHIN]) if line.strip()]
    if not filled:
        return []
    separator, start = max(((sep, at) for at in filled for sep in candidates), key=fit)
    lines = lines[start:]
    spaced = has_spaces(lines[0].split(separator))
    quoted = quoted_tsv or separator != "\t" or lines[0].startswith('"')
    rows = _rows(lines, separator, spaced, expected, start) if quoted else split(lines, "\t", csv.QUOTE_NONE, spaced)
    if spaced:  # the names keep their spaces, for a reader to which the cells' own would have mattered
        rows[0] = rows[0][0], [" " * bool(place) + name for place, name in enumerate(rows[0][1])]
    remedy = f"Put quotation marks around text that contains {separator!r}."
    records = _under([(start + line, cells) for line, cells in rows], expected, remedy)
    if used := _places(rows[0][1], expected):
        separators.check_shifts(lines, rows, separator, used, _places(rows[0][1], words), start)
    return records


def _places(header: Sequence[str], names: Collection[str]) -> list[int]:
    return [place for place, name in enumerate(header) if simplified(name) and simplified(name) in names]


def _rows(
    lines: list[str], separator: str, spaced: bool, expected: Collection[str], above: int
) -> list[tuple[int, list[str]]]:
    """Split as CSV does. Many programs write TSV without quoting, so there a quotation mark may prove to be text."""
    try:
        rows = split(lines, separator, csv.QUOTE_MINIMAL, spaced)
    except ValueError:
        if separator != "\t":
            raise
        return split(lines, separator, csv.QUOTE_NONE, spaced)
    header = rows[0][1]
    used = _places(header, expected)
    line = separators.merged_line(lines, rows, separator, used) if used else None
    if line is None:
        return rows
    if separator == "\t" and len(header) > 1 and not lines[0].startswith('"'):
        return split(lines, separator, csv.QUOTE_NONE, spaced)
    if separator == "\t" or separators.is_regular(lines, separator):
        warnings.warn(
            f"In a table, a quotation mark opens on line {above + line} and closes on a later one, so those lines were "
            'read as one row. If they are several, quote each such cell and double its own marks, as in """Hi".',
            stacklevel=2,
        )
    return rows


def has_spaces(names: Sequence[str]) -> bool:
    """Whether a header was typed with a space after each separator."""
    return len(names) > 1 and all(name.startswith(" ") for name in names[1:])


def split(
    lines: list[str], separator: str = ",", quoting: Any = csv.QUOTE_MINIMAL, spaced: bool = False
) -> list[tuple[int, list[str]]]:
    """Each row's cells, with the line on which it ends."""
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=spaced, strict=True)
    try:
        with _long_cells():
            return [
                (reader.line_num, [re.sub(r"\r\n?", "\n", c) if "\r" in c else c for c in cells]) for cells in reader
            ]
    except csv.Error as error:
        if "field limit" in str(error):
            raise ValueError(f"a cell is past the limit of {MOST_CELL:,} characters. Split its text.") from error
        raise ValueError(f"a quotation mark is not closed or not doubled ({error}). Quote as CSV does.") from error


def _under(rows: Sequence[tuple[int, Sequence[Any]]], expected: Collection[str], remedy: str = "") -> list[Record]:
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
