"""Which cases `make test` leaves to CI. They are marked `slow`, by hand or by the rule of `mark_repeats`."""

import zlib
from collections import defaultdict
from itertools import combinations

import pytest

from tests.support import toys


def slow(*values):
    """Values for `parametrize` that only CI tries."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def hooked(*values):
    """Values for `parametrize` that need a `HookedTransformer`, and so are there only with TransformerLens 3."""
    return [pytest.param(value, marks=pytest.mark.hooked) for value in values if toys.HAS_HOOKED]


def mark_repeats(items):
    """Of each test, keep a few cases that have every value of every option between them, and mark the rest `slow`.

    The toys' `family` is the exception. So many tests have it that the families can take turns.
    """
    tests = defaultdict(dict)
    for item in items:
        if hasattr(item, "callspec") and not item.get_closest_marker("slow"):
            tests[item.path, item.originalname][item] = _choices(item)
    for cases in tests.values():
        for item in cases.keys() - _covering(cases):
            item.add_marker(pytest.mark.slow)


def _choices(item):
    """A case's value of each option. The names in one `parametrize` are one option."""
    values, options = item.callspec.params, []
    for mark in item.iter_markers("parametrize"):
        names = mark.args[0]
        options.append(tuple(names.replace(",", " ").split() if isinstance(names, str) else names))
    options += [(name,) for name in values if not any(name in option for option in options)]
    return [(option, tuple(id(values[name]) for name in option)) for option in options]


def _covering(cases):
    """Take the case with the most new values, and then the most new pairs of values, until no value is left."""
    missing = {choice for choices in cases.values() for choice in choices if choice[0] != ("family",)}
    kept, paired = set(), set()

    def novelty(item):
        new_pairs = set(combinations(cases[item], 2)) - paired
        lot = zlib.crc32(item.name.encode())  # the same in every process, and another order in every test
        return len(missing.intersection(cases[item])), len(new_pairs), lot

    while missing or not kept:
        best = max(cases, key=novelty)
        kept.add(best)
        missing.difference_update(cases[best])
        paired.update(combinations(cases[best], 2))
    return kept
