"""Records from delimited text, JSON, workbooks, frames and data sets. Every cell stays the text that was saved."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from pyarrow import parquet

from circuits.tasks.tables.decoding import MOST_BYTES, check_file, check_size, read_json, read_text
from circuits.tasks.tables.delimited import read_delimited
from circuits.tasks.tables.records import (
    HEADER_WITHIN,
    Record,
    column,
    fit_as_header,
    names_of,
    records_under,
    simplified,
)
from circuits.tasks.tables.spreadsheets import read_sheets
from interventions.core.errors import check_choice

Origin = Any  # a path, a pandas DataFrame or a Hugging Face Dataset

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
            return read_delimited(self.text(), expected, quoted_tsv, words, self._usual_separators, self.as_written)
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
            name: max(
                (fit_as_header(row, expected, start) for start, row in enumerate(rows[:HEADER_WITHIN])), default=None
            )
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
        return records_under(list(enumerate(sheets[first], 1))[-(headers[first] or best)[2] :], expected)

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
        return records_under(list(enumerate(rows)), expected)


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
