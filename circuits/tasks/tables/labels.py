"""A user's words for features or other sites, from a table or a mapping."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from circuits.tasks.tables.formats import Origin, Source
from interventions.core.sites import read_site
from interventions.spaces.features.names import read_feature

Labels = Origin | Mapping[Any, str]

_COLUMNS = {"feature": ("name", "feature", "index", "id"), "label": ("label", "description", "explanation")}


def read_labels(labels: Labels, site: str | None = None, columns: Mapping[str, str] | None = None) -> dict[str, str]:
    """Each name's label. A feature may be given by its number, if it is of the dictionary at `site`.

    An empty label is left out, and of several for one name, the first is taken.
    """
    if isinstance(labels, Mapping):
        return _by_name(labels.items(), site)
    with Source(labels).named() as source:
        table = source.columns(_COLUMNS, columns or {}, _COLUMNS)
        return _by_name(zip(table["feature"], table["label"], strict=True), site)


def _by_name(rows: Iterable[tuple[object, object]], site: str | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for key, label in rows:
        name, text = str(key).strip(), "" if label is None else " ".join(str(label).split())
        if number := re.fullmatch(r"([0-9]+)(\.0)?", name):
            if site is None:
                raise ValueError(f"the number {name} does not say whose feature it is. Give names such as r6.f{name}.")
            name = f"{site}.f{int(number[1])}"
        if not (read_feature(name) or (site is None and read_site(name))):
            raise ValueError(
                f"{name!r:.80} names no feature. Give a name such as r6.f123, or a number in plain digits."
            )
        if text:
            found.setdefault(name, text)
    return found
