"""Signs that a separator or a quotation mark in delimited text was meant as text, and has moved or merged cells.

Such a file is still valid CSV, so no parser objects to it. `used` are the places of the columns that will be read.
"""

import re
import warnings
from collections.abc import Collection, Sequence

Rows = Sequence[tuple[int, Sequence[str]]]  # the header and the rows, each with the line on which it ends


def merged_line(lines: Sequence[str], rows: Rows, separator: str, used: Sequence[int]) -> int | None:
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


def is_regular(lines: Sequence[str], separator: str) -> bool:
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
    """Report a row in which an unquoted separator has pushed cells into a spare column.

    There are two signs of that. The row has more cells than others, and a cell starts with the space that follows a
    comma in a sentence. Both together are an error. One alone may be innocent, so it is a warning. `words` are the
    columns whose cells are meant to start with a space, and `above` is the number of lines above the header.
    """
    (_, header), *body = rows
    whole = [cells for _, cells in body if len(cells) > used[-1] and cells[used[0]].strip()]
    fewest = min(map(len, whole), default=0)
    named = max(place for place, name in enumerate(header) if name.strip()) + 1
    texts = [place for place in used[1:] if place not in words]
    spare = [place + 1 for place in used if place + 1 not in used and _rarely_spaced(whole, place + 1)]
    remedy = f"Put quotation marks around text that contains {separator!r}."
    doubts = []
    for (start, _), (end, cells) in zip(rows, body, strict=False):
        longer = len(cells) > fewest or _filled(cells[named:])
        if len(cells) <= used[-1] or not cells[used[0]].strip() or not (longer or _filled(cells[used[-1] + 1 :])):
            continue
        source = "".join(lines[start:end])
        cut = [] if cells[used[0]].startswith(" ") else texts
        places = [place for place in (*cut, *spare) if _follows_a_comma(cells, place, source, separator)]
        if places:
            doubt = f"line {above + end} has {cells[places[0]]!r:.60} in the column {header[places[0]]!r}"
            if longer and places[0] in texts:
                raise ValueError(
                    f"{doubt}, and more cells than other rows, so a {separator!r} has cut a text. {remedy}"
                )
            doubts.append(doubt)
        elif longer and _filled(cells[min(fewest, named) :]):
            doubts.append(f"line {above + end} has more cells than other rows")
    if doubts:
        others = f" So may {len(doubts) - 1:,} more." if len(doubts) > 1 else ""
        warnings.warn(
            f"In a table, {doubts[0]}, so that row may have had its cells shifted by a {separator!r} in its text."
            f"{others} {remedy}",
            stacklevel=2,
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
