"""With grouped queries, `a3.h1<k>` is key-value head 1, not the key of head 1. Results say which heads it serves."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from interventions.graph import Graph


def with_served_heads(frame: pd.DataFrame, graph: dict[str, Any] | None) -> pd.DataFrame:
    """The table, with a column `serves` if any of its names has a shared key or value."""
    if not _has_shared(frame["name"], graph):
        return frame
    assert graph is not None
    return frame.assign(serves=frame["name"].map(Graph.sized(**graph).served))


def notes(names: Iterable[str], graph: dict[str, Any] | None) -> list[str]:
    """How to read the names, if any has a shared key or value."""
    if not _has_shared(names, graph):
        return []
    return ["The number in a <k> or <v> name is that of a key-value head. The column serves has its query heads."]


def _has_shared(names: Iterable[str], graph: dict[str, Any] | None) -> bool:
    if graph is None or Graph.sized(**graph).group == 1:
        return False
    return any("<k>" in name or "<v>" in name for name in names)
