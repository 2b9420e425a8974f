"""Write tables in which no text runs as a formula, and read a workbook as the text that its cells show.

This reads with openpyxl, since pandas drops a cell's format, by which we know `007` from `7` and see a text that Excel
has turned into a date.
"""

import io
import json
import re
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl
import pandas as pd
from openpyxl.utils.escape import unescape

from circuits import files
from interventions.core.errors import check_choice

SUFFIXES = ".csv", ".tsv", ".xlsx"

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_UNWRITABLE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")  # a workbook spells these _xHHHH_
_LONGEST = 32_767  # characters in a workbook's cell
_MOST_ROWS, _MOST_COLUMNS = 2**20 - 1, 2**14  # of a sheet, whose first row is the header
_WIDEST = 1024  # columns. A stray format on a whole row would otherwise make it 16,384 cells


@dataclass(frozen=True)
class Altered:
    """A cell that no longer holds what was typed. It is an error only in a column that is used."""

    place: str
    what: str

    def error(self) -> ValueError:
        return ValueError(f"the cell {self.place} holds {self.what}. Format its column as Text, and type it again.")


def check_fits(path: files.PathLike, rows: int, columns: int = 1) -> None:
    """Raise if `path` is a workbook, and a sheet is too small for the table."""
    if Path(path).suffix.lower() != ".xlsx":
        return
    for what, count, most in ("rows", rows, _MOST_ROWS), ("columns", columns, _MOST_COLUMNS):
        if count > most:
            raise ValueError(
                f"The table for {path} has {count:,} {what}, but an Excel sheet holds {most:,}. Write a .csv file."
            )


def write_table(frame: pd.DataFrame, path: files.PathLike, overwrite: bool = False) -> Path:
    """In a workbook text is marked as text. In CSV and TSV, what would start a formula gets an apostrophe before it."""
    check_choice("file type", suffix := Path(path).suffix.lower(), SUFFIXES)
    check_fits(path, *frame.shape)
    files.check_writable(path, overwrite)

    def shown(cell: object) -> object:
        text = json.dumps(cell, ensure_ascii=False) if isinstance(cell, list | tuple) else cell
        if not isinstance(text, str):
            return cell
        if suffix != ".xlsx":
            return "'" * bool(_FORMULA.match(text)) + text
        if len(text := _UNWRITABLE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)) > _LONGEST:
            raise ValueError(f"A workbook's cell holds {_LONGEST:,} characters, not {len(text):,}. Write a .csv file.")
        return text

    frame = frame.map(shown).rename(columns=shown)
    if suffix != ".xlsx":  # Excel needs the byte-order mark to see UTF-8
        text = frame.to_csv(index=False, sep="," if suffix == ".csv" else "\t", lineterminator="\r\n")
        return files.write(path, text.encode("utf-8-sig"), overwrite)
    with pd.ExcelWriter(content := io.BytesIO(), engine="openpyxl") as writer:
        frame.to_excel(writer, index=False)
        for cell in (cell for row in writer.book.active.iter_rows() for cell in row if isinstance(cell.value, str)):
            cell.data_type, cell.number_format = "s", "@"
    return files.write(path, content.getvalue(), overwrite)


def read_sheets(path: Path) -> dict[str, list[list[str | Altered]]]:
    """The visible sheets, by name. A formula gives the value that was saved with it, and is never evaluated."""
    files.check_file(path)
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    except (zipfile.BadZipFile, NotImplementedError, OSError) as error:
        raise _unreadable(error) from error
    files.check_size(size)
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            values, formulas = (openpyxl.load_workbook(file, read_only=True, data_only=only) for only in (True, False))
            shown = [sheet for sheet in values.worksheets if sheet.sheet_state == "visible"]
            return {sheet.title: list(_rows(sheet, formulas[sheet.title])) for sheet in shown}
    except Exception as error:  # openpyxl passes on whatever its parsers raise
        raise _unreadable(error) from error


def _unreadable(error: Exception) -> ValueError:
    return ValueError(
        f"this is no Excel workbook, or is cut short or has a password ({type(error).__name__}: {error!s:.100}). "
        "Save it again as .xlsx or .csv."
    )


def _rows(values: Any, formulas: Any) -> Iterator[list[str | Altered]]:
    for sheet in values, formulas:
        sheet.reset_dimensions()  # some programs write them wrongly
    for cells, sources in zip(values.iter_rows(), formulas.iter_rows(), strict=True):
        yield list(islice(map(_shown, cells, sources), _WIDEST))


def _shown(cell: Any, source: Any) -> str | Altered:
    value = cell.value
    if value is None:
        unsaved = source.data_type == "f" and cell.data_type == "n"
        return Altered(source.coordinate, f"the formula {source.value!r}, without its result") if unsaved else ""
    if cell.data_type == "e":
        return Altered(cell.coordinate, f"the error {value}")
    if isinstance(value, str | bool):
        return unescape(value).replace("\r\n", "\n") if isinstance(value, str) else str(value).upper()
    layout = cell.number_format
    if isinstance(value, int | float) and layout in ("General", "@"):
        return f"{value:.15g}"
    if isinstance(value, int | float) and set(layout) == {"0"} and value == int(value):
        return f"{int(value):0{len(layout)}}"
    return Altered(cell.coordinate, f"{value} in the format {layout!r}, and not text")
