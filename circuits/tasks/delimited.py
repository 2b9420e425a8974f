"""Read CSV and TSV with Python's `csv`, and look for signs that a separator or a quotation mark was meant as text.

A file whose cells have moved or merged in that way is still valid CSV, so no parser objects to it. pandas would also
hide the evidence, which is each row's own number of cells and its lines. `used` are the columns that will be read,
and `above` is the number of lines above the header.
"""

import csv
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

MOST_CELL = 10**7  # characters, which is several books
_IF_MEANT = "If the table is right, pass as_written=True (--as-written), or save it as .xlsx."

Rows = Sequence[tuple[int, Sequence[str]]]  # the header and the rows, each with the line on which it ends


def read_rows(
    lines: list[str],
    separator: str,
    places: Callable[[Sequence[str]], list[int]],
    above: int,
    quoted_tsv: bool,
    as_written: bool,
) -> Rows:
    """Split lines that start with the header. `places` finds the `used` columns in a header.

    Many programs write TSV without quoting, so there a quotation mark may prove to be text.
    """
    spaced = has_spaces(lines[0].split(separator))
    may_be_unquoted = separator == "\t" and not lines[0].startswith('"')
    try:
        quoting = csv.QUOTE_NONE if may_be_unquoted and not quoted_tsv else csv.QUOTE_MINIMAL
        rows = split(lines, separator, quoting, spaced)
    except ValueError:
        if separator != "\t":
            raise
        rows = split(lines, separator, csv.QUOTE_NONE, spaced)
    header = rows[0][1]
    if places(header) and (line := _merged_line(lines, rows, separator, places(header))):
        if may_be_unquoted and len(header) > 1:
            rows = split(lines, separator, csv.QUOTE_NONE, spaced)
        elif not as_written and (separator == "\t" or _is_regular(lines, separator)):
            raise ValueError(
                f"a quotation mark opens on line {above + line} and closes on a later one, so those lines would be "
                'read as one row. If they are several, quote each such cell and double its own marks, as in """Hi". '
                f"{_IF_MEANT}"
            )
    if spaced:  # the names keep their spaces, for a reader to which the cells' own would have mattered
        rows[0] = rows[0][0], [" " * bool(place) + name for place, name in enumerate(rows[0][1])]
    return rows


def has_spaces(names: Sequence[str]) -> bool:
    """Whether a header was typed with a space after each separator."""
    return len(names) > 1 and all(name.startswith(" ") for name in names[1:])


def split(
    lines: list[str], separator: str = ",", quoting: Any = csv.QUOTE_MINIMAL, spaced: bool = False
) -> list[tuple[int, list[str]]]:
    """Each row's cells, with the line on which it ends."""
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=spaced, strict=True)
    limit = csv.field_size_limit(MOST_CELL)
    try:
        return [(reader.line_num, [re.sub(r"\r\n?", "\n", c) if "\r" in c else c for c in cells]) for cells in reader]
    except csv.Error as error:
        if "field limit" in str(error):
            raise ValueError(f"a cell is past the limit of {MOST_CELL:,} characters. Split its text.") from error
        raise ValueError(f"a quotation mark is not closed or not doubled ({error}). Quote as CSV does.") from error
    finally:
        csv.field_size_limit(limit)


def _merged_line(lines: Sequence[str], rows: Rows, separator: str, used: Sequence[int]) -> int | None:
    """The first line whose quotation mark closes on a later line, although each of the two is a row by itself."""
    (_, header), *body = rows
    for (start, _), (end, cells) in zip(rows, body, strict=False):
        first, last = lines[start], lines[end - 1]
        # A spreadsheet ends its rows with CR LF and breaks a cell's lines with LF, which settles the matter.
        if end == start + 1 or _ending(first) != _ending(lines[0]):
            continue
        swallowed = any("\n" in cell and separator in cell for cell in cells)
        one_column = len(header) == 1 and separator == "\t"
        both_are_rows = all(_is_row(line, separator, header, used) for line in (first, last))
        if both_are_rows and (swallowed or one_column or len(cells) > len(header)):
            return start + 1
    return None


def _is_regular(lines: Sequence[str], separator: str) -> bool:
    """Whether every line has as many separators as the header, as in a file that was written without quoting."""
    return len({line.count(separator) for line in lines if line.strip()}) == 1


def _ending(line: str) -> str:
    return line[len(line.rstrip("\r\n")) :]


def _is_row(line: str, separator: str, header: Sequence[str], used: Sequence[int]) -> bool:
    cells = line.split(separator)
    fewest = max(used[-1] + 1, min(2, len(header)))
    return fewest <= len(cells) <= len(header) and bool(cells[used[0]].strip())


def check_shifts(
    lines: Sequence[str], rows: Rows, separator: str, used: Sequence[int], words: Collection[int], above: int
) -> None:
    """Refuse a row in which an unquoted separator may have pushed cells into a spare column.

    Either of two signs is enough. The row has more cells than others, or a cell starts with the space that follows a
    comma in a sentence. `words` are the columns whose cells are meant to start with a space.
    """
    (_, header), *body = rows
    whole = [cells for _, cells in body if len(cells) > used[-1] and cells[used[0]].strip()]
    fewest = min(map(len, whole), default=0)
    named = max(place for place, name in enumerate(header) if name.strip()) + 1
    texts = [place for place in used[1:] if place not in words]
    spare = [place + 1 for place in used if place + 1 not in used and _rarely_spaced(whole, place + 1)]
    for (start, _), (end, cells) in zip(rows, body, strict=False):
        longer = len(cells) > fewest or _filled(cells[named:])
        if len(cells) <= used[-1] or not cells[used[0]].strip() or not (longer or _filled(cells[used[-1] + 1 :])):
            continue
        source = "".join(lines[start:end])
        cut = [] if cells[used[0]].startswith(" ") else texts
        places = [place for place in (*cut, *spare) if _follows_a_comma(cells, place, source, separator)]
        if places:
            sign = f"{cells[places[0]]!r:.60} in the column {header[places[0]]!r}"
        elif longer and _filled(cells[min(fewest, named) :]):
            sign = "more cells than other rows"
        else:
            continue
        raise ValueError(
            f"line {above + end} has {sign}, so a {separator!r} in its text may have shifted its cells. Put quotation "
            f"marks around text that contains {separator!r}, and give every row all its cells. {_IF_MEANT}"
        )


def _filled(cells: Sequence[str]) -> bool:
    return any(cell.strip() for cell in cells)


def _rarely_spaced(rows: Sequence[Sequence[str]], place: int) -> bool:
    """Whether at most half of the rows start this column with a space. A column of tokens does so throughout."""
    spaced = sum(len(cells) > place and cells[place].startswith(" ") for cells in rows)
    return 2 * spaced <= max(2, len(rows))


def _follows_a_comma(cells: Sequence[str], place: int, source: str, separator: str) -> bool:
    """Whether the cell starts with a space and a word, and had no quotation marks in the file."""
    if place >= len(cells) or separator == "\t" or not re.match(r" \S", cells[place]):
        return False
    return separator + cells[place] in source
