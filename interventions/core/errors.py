"""Errors that say what would have been valid."""

import difflib
from collections.abc import Iterable


class UnsupportedModel(ValueError):
    """The model is built in a way that the requested method or engine cannot handle."""


class Reached(Exception):
    """Ends a forward pass that has come to the last point of interest. It may carry the activation there."""


def unknown(what: str, given: object, valid: Iterable[str], more: str = "") -> ValueError:
    """The error for a name that is not among `valid`, with the nearest one as a suggestion."""
    names = list(valid)
    near = difflib.get_close_matches(str(given)[:200], names, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    return ValueError(f"Unknown {what} {given!r:.200}.{hint} Valid: {', '.join(names)}{more}.")


def check_choice(what: str, given: object, valid: Iterable[str]) -> None:
    """Raise unless `given` is one of `valid`."""
    names = list(valid)
    if not isinstance(given, str) or given not in names:
        raise unknown(what, given, names)


def check_count(what: str, given: object, most: int | None = None) -> None:
    """Raise unless `given` is a whole number from 1 to `most`."""
    value = given.__index__() if hasattr(given, "__index__") and not isinstance(given, bool) else 0
    if value < 1 or (most is not None and value > most):
        limit = "of at least 1" if most is None else f"from 1 to {most:,}"
        raise ValueError(f"{what} must be a whole number {limit}, not {given!r}.")
