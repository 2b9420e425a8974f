"""A table as a list of records: finding its header among its first rows, and reading the rows under that."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

Record = dict[str, Any]

HEADER_WITHIN = 20  # rows, which leaves room for a title and notes


@dataclass(frozen=True)
class Altered:
    """A cell that no longer holds what was typed. It is an error only in a column that is used."""

    place: str
    what: str

    def error(self) -> ValueError:
        return ValueError(f"the cell {self.place} holds {self.what}. Format its column as Text, and type it again.")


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


def _is_empty(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def fit_as_header(cells: Sequence[object], expected: Collection[str], start: int) -> tuple[int, bool, int, int]:
    """How well a row would do as the header. Among equals the first is best, and then the widest."""
    return sum(simplified(cell) in expected for cell in cells), not all(map(_is_empty, cells)), -start, len(cells)


def records_under(
    rows: Sequence[tuple[int, Sequence[Any]]], expected: Collection[str], remedy: str = ""
) -> list[Record]:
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
