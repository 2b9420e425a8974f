"""Read rows from delimited text, JSON and JSON Lines. Every cell stays exactly the text that was saved."""

import codecs
import csv
import io
import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from interventions.errors import check_choice

Record = dict[str, Any]

_DELIMITED = (".csv", ".tsv", ".tab", ".txt")
_JSON = (".json", ".jsonl", ".ndjson")
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_HEADER_WITHIN = 20  # rows, which leaves room for a title and notes


def simplified(name: object) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", str(name)).casefold()


def read_text(path: Path) -> str:
    """The file's text, from UTF-8 or from an encoding that a byte-order mark announces."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Check the path.")
    data = path.read_bytes()
    try:
        return data.decode(next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig"))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8. Save the file as UTF-8 ('CSV UTF-8' in Excel).") from error


def read_json(text: str) -> Any:
    """One JSON value, or the list of several that follow one another, as in JSON Lines."""
    decoder, space, values, at = json.JSONDecoder(), re.compile(r"\s*"), [], 0
    try:
        while (at := space.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            value, at = decoder.raw_decode(text, at)
            values.append(value)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}, column {error.colno} is not valid JSON ({error.msg}).") from error
    except RecursionError:
        raise ValueError("the JSON is nested too deeply. Give a flat list of records.") from None
    return values[0] if len(values) == 1 else values


def is_json(path: Path) -> bool:
    check_choice("file type", path.suffix.lower(), _DELIMITED + _JSON)
    return path.suffix.lower() in _JSON


def read_records(path: Path, expected: Collection[str], quoted_tsv: bool = True) -> list[Record]:
    """The rows of a table, or the records of a JSON file."""
    text = read_text(path)
    if not is_json(path):
        return read_delimited(text, expected, quoted_tsv)
    records = read_json(text)
    records = records.get("prompts", [records]) if isinstance(records, dict) else records
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise ValueError("expected a list of records, each with the columns as its keys.")
    return records


def read_columns(
    path: Path,
    known: Mapping[str, Sequence[str]],
    columns: Mapping[str, str],
    needed: Collection[str],
    quoted_tsv: bool = True,
) -> dict[str, list[Any]]:
    """The fields that the file has. Each goes by its name in `columns`, or else by one of its `known` ones."""
    for field in columns:
        check_choice("key of columns=", field, known)
    wanted = {
        field: [*map(simplified, [columns[field]] if field in columns else names)] for field, names in known.items()
    }
    records = read_records(path, {name for names in wanted.values() for name in names}, quoted_tsv)
    if not records:
        raise ValueError(f"there are no texts. Give a row for each, with its {' and '.join(needed)}.")
    present = {simplified(name): name for record in records for name in record}
    found = {field: next((present[n] for n in names if n in present), None) for field, names in wanted.items()}
    for field in *needed, *columns:
        if found[field] is None:
            raise ValueError(
                f"there is no column for the {field}. The file has: {', '.join(present.values())}. "
                f"Name it {field!r}, or pass columns={{{field!r}: 'its name'}}."
            )
    return {field: [record.get(name) for record in records] for field, name in found.items() if name is not None}


def read_delimited(text: str, expected: Collection[str], quoted_tsv: bool = True) -> list[Record]:
    """The rows under the header, which is the line, and the separator, that give the most `expected` names.

    Without `quoted_tsv`, quotation marks between tabs are text, as in GLUE's files, unless the header has them too.
    """

    def names_found(separator: str, start: int) -> tuple[int, int, int]:
        cells = next(csv.reader([lines[start][:10_000]], delimiter=separator), [])
        found = sum(simplified(cell) in expected for cell in cells)
        return found, -start, len(cells)

    lines = io.StringIO(text, newline="").readlines()
    filled = [start for start, line in enumerate(lines[:_HEADER_WITHIN]) if line.strip()]
    if not filled:
        return []
    separator, start = max(((sep, at) for at in filled for sep in ",\t;|"), key=lambda choice: names_found(*choice))
    quoted = quoted_tsv or separator != "\t" or lines[start].startswith('"')
    try:
        rows = _rows(lines[start:], separator, csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE)
    except csv.Error as error:
        if separator != "\t":
            raise ValueError(f"a quotation mark is not closed or not doubled ({error}). Quote as CSV does.") from error
        rows = _rows(lines[start:], separator, csv.QUOTE_NONE)  # many programs write TSV without quoting

    (_, header), *body = rows
    names = [simplified(name) for name in header]
    if repeated := [name for name in names if name in expected and names.count(name) > 1]:
        raise ValueError(f"there are two columns called {repeated[0]!r}. Remove or rename one.")
    records = []
    for line, cells in body:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(
                f"line {start + line} has {len(cells)} cells under {len(header)} names. "
                f"Put quotation marks around text that contains {separator!r}."
            )
        if any(cell.strip() for cell in cells):
            records.append(dict(zip(header, cells + [""] * len(header), strict=False)))
    return records


def _rows(lines: list[str], separator: str, quoting: Any) -> list[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, strict=True)
    return [(reader.line_num, [cell.replace("\r\n", "\n") for cell in cells]) for cells in reader]
