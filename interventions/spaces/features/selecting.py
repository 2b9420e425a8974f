"""From the names that users and results give to the dictionaries and features that they mean.

A result's `over` names a dictionary by a hash of its weights, as in `r6.features#3fa41c09be` for the whole of it, or
`r6.f123#3fa41c09be` for one feature. So a saved result finds its dictionary again once that is loaded, and never takes
another. A bare name such as `r6.f123` means the one dictionary at `r6` that the call, or else the process, has.
"""

import gc
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from interventions.core.sites import ERROR, Feature, Point, place_name, read_feature, read_place
from interventions.spaces.features.dictionary import Dictionary, Named, alive

_WHOLE = ".features"


class Chosen(NamedTuple):
    """Some features of a dictionary. `units` are their numbers, with `ERROR` for the error."""

    dictionary: Dictionary
    units: Int[np.ndarray, " member"]

    @staticmethod
    def whole(dictionary: Dictionary) -> "Chosen":
        return Chosen(dictionary, np.append(np.arange(len(dictionary)), ERROR))

    @property
    def names(self) -> list[str]:
        site = self.dictionary.site
        return [f"{site}.error" if unit == ERROR else f"{site}.f{unit}" for unit in self.units.tolist()]

    @property
    def over(self) -> list[str]:
        """The entries of a result's `over` that choose these features again."""
        dictionary = self.dictionary
        is_whole = np.array_equal(self.units, Chosen.whole(dictionary).units)
        names = [dictionary.site + _WHOLE] if is_whole else self.names
        return [Named.of(f"{name}#{dictionary.digest}", dictionary.digest, dictionary) for name in names]


class _Mention(NamedTuple):
    """What a name says. `unit` is None for a whole dictionary, and `digest` is empty for a bare name."""

    point: Point
    unit: int | None
    digest: str
    dictionary: Dictionary | None


def _mention(name: object) -> _Mention | None:
    if isinstance(name, Dictionary):
        return _Mention(name.point, None, name.digest, name)
    if not isinstance(name, str):
        return None
    text, _, digest = name.strip().partition("#")
    known = (name.digest, name.dictionary) if isinstance(name, Named) else (digest, None)
    if text.endswith(_WHOLE) and (point := read_place(text.removesuffix(_WHOLE))):
        return _Mention(point, None, *known)
    feature = read_feature(text)
    return None if feature is None else _Mention(*feature, *known)


def is_feature(name: object) -> bool:
    """Whether this is a dictionary, or the name of a feature or of an error."""
    return _mention(name) is not None


def choose(names: Iterable[object], known: Iterable[Dictionary] = ()) -> list[Chosen]:
    """The features among `names`, each once, grouped by dictionary. Bare names are first sought in those `known`."""
    mentions = [mention for mention in map(_mention, names) if mention is not None]
    dictionaries = {dictionary.point: dictionary for dictionary in known}
    for mention in sorted(mentions, key=lambda each: (each.dictionary is None, not each.digest)):
        if mention.point not in dictionaries:
            dictionaries[mention.point] = mention.dictionary or _loaded(mention)
        if mention.digest not in ("", dictionaries[mention.point].digest):
            raise ValueError(
                f"Two different dictionaries are given at {place_name(mention.point)}, so their features would have "
                "the same names. Use one of them in each call."
            )
    units: dict[Point, dict[int, None]] = {}
    for point, unit, *_ in mentions:
        dictionary = dictionaries[point]
        if unit is not None and unit >= len(dictionary):
            raise ValueError(f"There is no {Feature(point, unit)}. That dictionary has f0 to f{len(dictionary) - 1}.")
        added = Chosen.whole(dictionary).units.tolist() if unit is None else [unit]
        units.setdefault(point, {}).update(dict.fromkeys(added))
    return [Chosen(dictionaries[point], np.array(list(some))) for point, some in units.items()]


def _loaded(mention: _Mention) -> Dictionary:
    """The dictionary in this process that a name means."""

    def fitting() -> dict[str, Dictionary]:
        found = [each for each in alive if each.point == mention.point and mention.digest in ("", each.digest)]
        return {each.digest: each for each in sorted(found, key=lambda each: len(each.labels))}

    if len(fitting()) > 1:
        gc.collect()  # some may be out of the user's reach already
    found, place = list(fitting().values()), place_name(mention.point)
    if len(found) > 1:
        raise ValueError(
            f"{len(found)} dictionaries at {place} are loaded, so a bare name does not say whose feature it is. Take "
            "the name from its dictionary, as in features[123] or features.error."
        )
    if not found:
        which = f"the dictionary at {place} that this result was made with" if mention.digest else f"one at {place}"
        raise ValueError(
            f"Features need their dictionary, but {which} is not loaded. Load it with the same options, and keep it in "
            "a variable: features = circuits.Dictionary.load(...)."
        )
    return found[0]


def bound(names: Iterable[str], over: Sequence[str]) -> Iterator[str]:
    """A result's names, with each feature's tied to the dictionary that the result's `over` has."""
    mentions = {place_name(each.point): each for each in map(_mention, over) if each is not None}
    if not mentions:
        return iter(names)

    def tied(name: str) -> str:
        mention = mentions.get(name.partition(".")[0])
        return Named.of(name, mention.digest, mention.dictionary) if mention and read_feature(name) else name

    return map(tied, names)
