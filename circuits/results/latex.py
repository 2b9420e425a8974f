"""Tables for a paper. They need the package `booktabs`, and if they are longer than a page, `longtable`."""

from numbers import Integral, Real

import pandas as pd

_PAGE = 40  # the rows that surely fit on one
_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "\n": " ", "\r": " "}
    | {"[": "{[}", "*": "{*}"}  # at the start of a row, either would be read as an option of the line break
)


def table(frame: pd.DataFrame, digits: int = 3) -> str:
    """A table in which each interval stands in brackets after its value.

    A long one is a `longtable`, since the rows of a `tabular` that pass the end of the page are lost.
    """
    columns, names = {}, list(frame.columns)
    ends = {name: pair for name in names if (pair := _interval_of(name, names))}
    for name in names:
        if any(name in pair for pair in ends.values()):
            continue
        cells = [_cell(value, digits) for value in frame[name]]
        if name in ends:
            intervals = zip(cells, *([_cell(value, digits) for value in frame[end]] for end in ends[name]), strict=True)
            cells = [f"{value} ({low}, {high})" if low else value for value, low, high in intervals]
        columns[name] = cells
    layout = "".join("r" if pd.api.types.is_numeric_dtype(frame[name]) else "l" for name in columns)
    header = [_cell(f"{name}{' (95% interval)' * (name in ends)}", digits) for name in columns]
    rows = [" & ".join(row) + r" \\" for row in (header, *zip(*columns.values(), strict=True))]
    kind, head = "tabular", [r"\toprule", rows[0], r"\midrule"]
    if len(frame) > _PAGE:
        kind, head = "longtable", [*head, r"\endhead"]
    return "\n".join([rf"\begin{{{kind}}}{{{layout}}}", *head, *rows[1:], r"\bottomrule", rf"\end{{{kind}}}", ""])


def _interval_of(name: str, names: list[str]) -> tuple[str, str] | None:
    """The columns that bound this one: those named after it, or else a `low` and a `high` that follow it."""
    if {f"{name}_low", f"{name}_high"} <= set(names):
        return f"{name}_low", f"{name}_high"
    return ("low", "high") if names[names.index(name) + 1 :][:2] == ["low", "high"] else None


def _cell(value: object, digits: int) -> str:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if isinstance(value, bool) or not isinstance(value, Real):
        return str(value).translate(_ESCAPES)
    if isinstance(value, Integral):
        return f"${value}$"
    text = f"{value:.0f}" if 10**digits <= abs(float(value)) < 1e6 else f"{value:#.{digits}g}".removesuffix(".")
    mantissa, _, power = text.replace("inf", r"\infty").partition("e")
    return f"${mantissa}" + (rf" \times 10^{{{int(power)}}}" if power else "") + "$"
