"""The rows of an Excel workbook, as the text that its cells show.

This reads with openpyxl, since pandas drops a cell's format, by which we know `007` from `7` and see a text that Excel
has turned into a date.
"""

import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from circuits.io.decoding import check_file, check_size
from circuits.io.records import Altered

_WIDEST = 1024  # columns. A stray format on a whole row would otherwise make it 16,384 cells


def read_sheets(path: Path) -> dict[str, list[list[str | Altered]]]:
    """The visible sheets, by name. A formula gives the value that was saved with it, and is never evaluated."""
    check_file(path)
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    except (zipfile.BadZipFile, NotImplementedError, OSError) as error:
        raise _unreadable(error) from error
    check_size(size)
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
