"""The places that a dictionary can stand at, and the names of its features.

| Name       | What it is                                                          |
|------------|---------------------------------------------------------------------|
| `r6`       | the residual stream entering layer 6                                |
| `m3`       | the output of the MLP in layer 3                                    |
| `a3`       | the output of attention in layer 3, after the output projection     |
| `z3`       | the outputs of all heads in layer 3, side by side                   |
| `r6.f123`  | feature 123 of the dictionary at `r6`                               |
| `r6.error` | the part of `r6` that the dictionary's features do not write        |
"""

import re
from typing import NamedTuple

from interventions.core.sites import Kind, Point

ERROR = -1  # the unit of a dictionary's error
_KINDS = {"r": Kind.RESIDUAL, "m": Kind.MLP, "a": Kind.ATTENTION, "z": Kind.HEAD}
_LETTERS = {kind: letter for letter, kind in _KINDS.items()}
_PLACE = re.compile(r"([rmaz])([0-9]{1,9})")
_FEATURE = re.compile(_PLACE.pattern + r"\.(?:f([0-9]{1,9})|error)")


class Feature(NamedTuple):
    """One feature of the dictionary at a point, or its error."""

    point: Point
    unit: int

    def __str__(self) -> str:
        place = place_name(self.point)
        return f"{place}.error" if self.unit == ERROR else f"{place}.f{self.unit}"


def place_name(point: Point) -> str:
    return f"{_LETTERS[point.kind]}{point.layer}"


def read_place(name: str) -> Point | None:
    """The point that a name such as `r6` stands for, or None."""
    match = _PLACE.fullmatch("r0" if name == "input" else name)
    return None if match is None else Point(int(match[2]), _KINDS[match[1]])


def read_feature(name: str) -> Feature | None:
    """The feature that a name such as `r6.f123` stands for, or None."""
    match = _FEATURE.fullmatch(name)
    if match is None:
        return None
    return Feature(Point(int(match[2]), _KINDS[match[1]]), ERROR if match[3] is None else int(match[3]))
