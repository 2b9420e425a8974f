"""Write a table for a spreadsheet program, which must not take a prompt such as `=1+1` for a formula."""

import io
import json
import re
from pathlib import Path

import pandas as pd

from circuits.io import files
from interventions.errors import check_choice

SUFFIXES = ".csv", ".tsv", ".xlsx"

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_UNWRITABLE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")  # a workbook spells these _xHHHH_
_LONGEST = 32_767  # characters in a workbook's cell
_MOST_ROWS, _MOST_COLUMNS = 2**20 - 1, 2**14  # of a sheet, whose first row is the header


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
