"""Check what a task is given, one column and one cell at a time, and make it plain Python."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from circuits.tasks import typed

Prompt = str | list[int]
Answer = str | int | list[str | int]

MOST_PROMPT = 10**6  # characters, or token ids


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def column(values: Any, what: str, length: int | None = None) -> list[Any]:
    if isinstance(values, str):
        values = [values] * (length or 1)
    if not isinstance(values, Iterable) or isinstance(values, Mapping | set):
        raise TypeError(f"{what} must be a list with one item for each pair, not {values!r}.")
    found = list(_plain(values))
    if length is not None and len(found) != length:
        raise ValueError(f"There are {length} clean prompts but {len(found)} {what}. Give one for each pair.")
    if what.endswith("answers"):
        typed.warn_if_like_a_set(found, what)
    return found


def _is_id(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def holds_ids(cell: object) -> bool:
    return all(map(_is_id, cell)) if isinstance(cell, list) else _is_id(cell)


def _hint(value: object) -> str:
    return " pandas reads NA and null as missing, unless keep_default_na=False." * (value is None or value != value)


def prompt(value: Any, what: str, index: int) -> Prompt:
    value = _plain(value)
    if isinstance(value, str | list | tuple) and len(value) > MOST_PROMPT:
        raise ValueError(
            f"pair {index}: the {what} prompt is {len(value):,} long, past the limit of {MOST_PROMPT:,}. Shorten it."
        )
    if isinstance(value, str) and value:
        return value
    if isinstance(value, list | tuple) and len(value) == 2 and all(isinstance(text, str) and text for text in value):
        return " [SEP] ".join(value)
    if isinstance(value, list | tuple) and value and all(map(_is_id, value)):
        return [int(token) for token in value]
    raise ValueError(
        f"pair {index}: the {what} prompt is {value!r:.80}. Give text, or a list of token ids.{_hint(value)}"
    )


def answer(value: Any, what: str, index: int) -> Answer:
    value = _plain(value)
    several = isinstance(value, list | tuple | set)
    members = (
        [_plain(member) for member in (sorted(value, key=str) if isinstance(value, set) else value)]
        if several
        else [value]
    )
    if not members or not all(_is_id(member) or (isinstance(member, str) and member) for member in members):
        raise ValueError(
            f"pair {index}: {what} is {value!r:.80}. Give text, a token id, or a list of these.{_hint(value)}"
        )
    return members if several else members[0]
