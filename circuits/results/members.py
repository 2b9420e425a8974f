"""What a score is about: a site, an edge, a feature or a set of them, perhaps at a position.

Names are how members are typed, shown and saved. A result reads its names once, here, and then works with `Member`s.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import compress
from typing import Any, NamedTuple, Self

import pandas as pd

from circuits.tasks.tables import Labels, read_labels
from interventions.core.graph import Graph
from interventions.core.sites import (
    ERROR,
    Feature,
    Kind,
    Point,
    Site,
    place_name,
    read_attention,
    read_feature,
    read_site,
)


@lru_cache(maxsize=2**16)  # a model has few sites, and each is in many edges
def _site(name: str) -> Site | Feature | None:
    if (layer := read_attention(name)) is not None:
        return Site(Point(layer, Kind.ATTENTION))
    return read_feature(name) or read_site(name)


def _reader(name: str) -> Site | Feature | None:
    """At the end of an edge, `a3` is the one reader of that layer's attention."""
    layer = read_attention(name)
    return _site(name) if layer is None else Site(Point(layer, Kind.ATTENTION_IN))


class Edge(NamedTuple):
    """`reader` is an input of a head, a node such as an MLP, or a feature. It is None for the logits."""

    writer: Site | Feature
    reader: Site | Feature | None


class Member(NamedTuple):
    """One row of a result. For an edge, `layer` and `head` are those of its reader.

    Attributes:
        parts: One site or edge, or several that were patched together. A row that is about no part of the model,
            such as a subset in `completeness`, has none.
        position: The token index or the name after the `@`, if the result has scores for several positions.
    """

    parts: tuple[Site | Feature | Edge, ...]
    position: int | str | None = None

    @property
    def kind(self) -> str:
        """This is `head`, `mlp`, `neuron`, `residual`, `q`, `k`, `v`, `mask`, `pattern`, `attention`, `edge` or `set`.

        Some models also have a `mixer`, an `embedding` or a `gate`. A dictionary has a `feature` or its `error`.
        """
        if len(self.parts) != 1:
            return "set"
        (part,) = self.parts
        if isinstance(part, Feature):
            return "error" if part.unit == ERROR else "feature"
        return "edge" if isinstance(part, Edge) else part.point.kind.name.lower()

    @property
    def site(self) -> Site | None:
        """The member's only site, or the reader of its only edge. A feature is no site of the model itself."""
        return _read_at(self.parts[0]) if len(self.parts) == 1 else None

    @property
    def feature(self) -> Feature | None:
        """The member's only feature or error, or that which its only edge leads to."""
        part = self.parts[0] if len(self.parts) == 1 else None
        part = part.reader if isinstance(part, Edge) else part
        return part if isinstance(part, Feature) else None

    @property
    def layer(self) -> int | None:
        return _layer(self.site or self.feature)

    @property
    def head(self) -> int | None:
        """For a key or a value this is the number of the key-value head."""
        return _head(self.site)

    @property
    def neuron(self) -> int | None:
        site = self.site
        return site.unit if site and site.point.kind is Kind.NEURON else None

    @property
    def attends(self) -> bool:
        """Whether this is an attention edge, which runs between two spans."""
        return ">" in str(self.position)


def read_member(name: str) -> Member:
    """The member that a result's name stands for, as in `a9.h7`, `m0->a9.h7<q>@last` or `m3+m4`."""
    names, at, position = name.partition("@")
    parts: list[Site | Feature | Edge] = []
    for part in names.split("+"):
        first, arrow, reader = part.partition("->")
        site = _site(first)
        if site is None:
            return Member(())
        parts.append(Edge(site, _reader(reader)) if arrow else site)
    return Member(tuple(parts), _position(position) if at else None)


class HasMembers:
    """A result that has a row for each of some members of a model, whose shape is `graph`."""

    names: tuple[str, ...]
    graph: Any
    settings: dict[str, Any]

    @cached_property
    def members(self) -> tuple[Member, ...]:
        """What each of `names` is, with its `kind`, `layer`, `head`, `neuron` and `position`."""
        return tuple(map(read_member, self.names))

    def _with_members(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Add columns that say what the member of each row is."""
        members = self.members
        if not any(member.parts for member in members):
            return frame
        sites, everywhere = [member.site for member in members], _position(self.settings.get("positions", "all"))
        positions = [everywhere if member.position is None else member.position for member in members]
        columns = {
            "kind": [member.kind for member in members],
            "layer": _numbers([member.layer for member in members]),
            "head": _numbers(list(map(_head, sites))),
            "position": positions if all(isinstance(p, int) for p in positions) else list(map(str, positions)),
        }
        if "neuron" in columns["kind"]:
            columns["neuron"] = _numbers([member.neuron for member in members])
        if {"feature", "error"} & set(columns["kind"]):
            features = [member.feature for member in members]
            columns["site"] = [each and place_name(each.point) for each in features]
            columns["feature"] = _numbers([each.unit if each and each.unit != ERROR else None for each in features])
        if set(columns["kind"]) == {"edge"}:
            writers = [member.parts[0].writer for member in members if isinstance(member.parts[0], Edge)]
            readers = [member.site or member.feature for member in members]
            # A site and a feature with the same numbers are equal as tuples, but no result has edges of both.
            spelled = {end: _spelled(end) for end in {*writers, *readers}}
            columns["writer"] = [spelled[site] for site in writers]
            columns["reader"] = [spelled[site] for site in readers]
            columns["writer_layer"] = _numbers([None if spelled[site] == "input" else _layer(site) for site in writers])
            columns["writer_head"] = _numbers(list(map(_head, writers)))
        if members[0].position is not None:
            columns["member"] = [name.partition("@")[0] for name in self.names]
        return frame.assign(**columns)

    @cached_property
    def _served(self) -> list[str] | None:
        """With grouped queries, `a3.h1<k>` is key-value head 1. These are the query heads that each member serves."""
        if self.graph is None or not Graph.sized(**self.graph).shared:
            return None
        graph = Graph.sized(**self.graph)
        served = [graph.served(map(_read_at, member.parts)) for member in self.members]
        return served if any(served) else None

    def _annotated(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Add the columns that help to read the names: the heads that a key or value serves, and the user's labels."""
        frame = frame.assign(serves=self._served) if self._served else frame
        labels = self.labels
        return frame.assign(label=[labels.get(name.partition("@")[0], "") for name in self.names]) if labels else frame

    @property
    def labels(self) -> Mapping[str, str]:
        """The user's words for some members."""
        return self.settings.get("labels", {})

    def labelled(self, labels: Labels, columns: Mapping[str, str] | None = None) -> Self:
        """The same result with your labels for its members, which then show in its tables and figures.

        `labels` maps names to words. It may also be a table, or its file, with the columns `name` and `label`, or those
        that `columns={"feature": ..., "label": ...}` names.
        """
        ends = {end for name in self.names for end in name.partition("@")[0].split("->")}
        sites = {name.partition(".")[0] if read_feature(name) else None for name in ends - {"logits"}}
        given = read_labels(labels, sites.pop() if len(sites) == 1 else None, columns)
        given = {str(_site(name) or name): label for name, label in given.items()}
        if given and ends.isdisjoint(given):
            raise ValueError(f"None of these labels is for a member. Give names such as {self.names[0]!r}.")
        return replace(self, settings={**self.settings, "labels": {**self.labels, **given}})  # type: ignore[type-var]

    def _served_notes(self) -> list[str]:
        if not self._served:
            return []
        if any("<k>" in name or "<v>" in name for name in compress(self.names, self._served)):
            return [
                "The number in a <k> or <v> name is that of a key-value head. The column serves has its query heads."
            ]
        return ["An edge that ends at a layer's attention feeds all its heads, which are in the column serves."]

    @property
    def _one_score_each(self) -> bool:
        """Whether every member is a single site or edge, and has only one score."""
        return all(len(member.parts) == 1 and member.position is None for member in self.members)


def _position(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


def _spelled(end: Site | Feature | None) -> str:
    """One end of an edge."""
    if isinstance(end, Site) and end.point.kind is Kind.RESIDUAL:
        return "input"
    return "logits" if end is None else str(end)


def _read_at(part: Site | Feature | Edge) -> Site | None:
    found = part.reader if isinstance(part, Edge) else part
    return found if isinstance(found, Site) else None


def _layer(site: Site | Feature | None) -> int | None:
    return None if site is None else site.point.layer


def _head(site: Site | Feature | None) -> int | None:
    return site.unit if isinstance(site, Site) and Kind.Q <= site.point.kind <= Kind.HEAD else None


def _numbers(values: Sequence[int | None]) -> Any:
    return pd.array(values, "Int64")
