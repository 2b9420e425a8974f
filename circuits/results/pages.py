"""A section of a page, and the templates from which all HTML is made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
import pandas as pd
from plotly.graph_objects import Figure

from circuits.results import words

_FOLDER = Path(__file__).with_name("templates")
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_FOLDER), autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
)
_TEMPLATES.policies["json.dumps_kwargs"] = {"allow_nan": False}  # and keys stay in their order


@dataclass(frozen=True)
class Section:
    """A part of a report, or of a result that has several tables.

    Attributes:
        html: If given, it shows the table.
        columns: The meanings of the table's own columns. None says that the notes explain them all.
    """

    title: str
    table: pd.DataFrame
    notes: Sequence[str] = ()
    figures: Sequence[Figure] = ()
    widget: str = ""
    html: str = ""
    columns: Mapping[str, str] | None = field(default_factory=dict)

    def text(self) -> str:
        tables = [self.table.to_string(index=False, float_format=number)] if len(self.table.columns) else []
        return "\n".join([self.title, *tables, *self.notes])

    def cell(self) -> str:
        """The title, table and notes as a notebook shows them."""
        return render("cell.html", section=self)

    def meanings(self) -> dict[str, str]:
        """What a report says of each column."""
        return {} if self.columns is None else words.meanings(self.table.columns, self.columns)


def render(template: str, **values: object) -> str:
    """Fill in a file of `templates/`. Each value is escaped, unless the template marks it as `safe`."""
    return _TEMPLATES.get_template(template).render(asset=_asset, number=number, **values)


def _asset(name: str) -> str:
    """A style sheet or a script, to stand in a page as it is."""
    return (_FOLDER / name).read_text("utf-8")


def number(value: float) -> str:
    return f"{value:#.4g}".removesuffix(".") if value else "0"
