"""A file's bytes as text, and that as JSON, within the limits on size and nesting."""

import json
import re
from pathlib import Path
from typing import Any

import chardet

MOST_BYTES = 2**31  # Yahoo Answers, the largest file of the studies, has 0.8 GB
MOST_DEPTH = 32

_REMEDY = "Save the file as UTF-8 ('CSV UTF-8' in Excel), or pass encoding= (--encoding)."


def check_file(path: Path) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Check the path.")
    check_size(path.stat().st_size)


def check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise ValueError(f"it holds {size / 2**30:.1f} GiB, past the limit of {MOST_BYTES >> 30}. Give a sample of it.")


def read_text(path: Path, encoding: str | None = None) -> str:
    """The file's text. Unless an encoding is given, chardet names it. Any but Unicode is a guess, and is refused."""
    check_file(path)
    data = path.read_bytes()
    # UTF-7 and HZ are left out because they would read escapes into ASCII text such as "1+1-2".
    named = encoding or chardet.detect(data, max_bytes=MOST_BYTES, exclude_encodings=["utf-7", "hz"])["encoding"]
    try:
        text = data.decode(named or "utf-8").removeprefix("\ufeff")
    except LookupError:
        raise ValueError(f"{named!r} is no encoding. Give one such as utf-8, cp1252 or shift_jis.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not {error.encoding.upper()}, or is cut short. {_REMEDY}") from error
    if "\0" in text:
        raise ValueError(f"this is not a text file. {_REMEDY}")
    if named and not (encoding or named.lower().startswith("utf") or text.isascii()):
        word = re.findall(r"\w{0,20}[^\0-\x7f]\w{0,20}", text)[0]
        raise ValueError(
            f"the file is not UTF-8, and its encoding can only be guessed: as {named}, it has {word!r}. {_REMEDY} "
            "For Western languages, Excel's plain CSV is cp1252."
        )
    return text


def read_json(text: str) -> Any:
    """One JSON value, or the list of several that follow one another, as in JSON Lines."""
    decoder, space, values, at = json.JSONDecoder(), re.compile(r"\s*"), [], 0
    deep = ValueError(f"the JSON is nested more than {MOST_DEPTH} deep. Give a flat list of records.")
    try:
        while (at := space.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            value, at = decoder.raw_decode(text, at)
            values.append(value)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}, column {error.colno} is not valid JSON ({error.msg}).") from error
    except RecursionError:
        raise deep from None
    level = values
    for _ in range(MOST_DEPTH + 1):
        level = [x for y in level if isinstance(y, dict | list) for x in (y.values() if isinstance(y, dict) else y)]
    if level:
        raise deep
    if re.search(r"\\u[dD][89a-fA-F]", text):
        try:
            json.dumps(values, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            half = ascii(error.object[max(0, error.start - 20) : error.end])
            raise ValueError(f"the text {half} ends in half a character. Remove that escape.") from None
    return values[0] if len(values) == 1 else values
