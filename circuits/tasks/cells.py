"""Check what a task is given, one cell at a time. That includes sets of answers as people type them into one cell."""

import ast
import re
import warnings
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from circuits.files import read_json

Message = dict[str, Any]  # with a role and a content
Prompt = str | list[int] | list[Message]
Span = tuple[int, int]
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
    return found


def _is_id(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def holds_ids(cell: object) -> bool:
    return all(map(_is_id, cell)) if isinstance(cell, list) else _is_id(cell)


def _hint(value: object) -> str:
    return " pandas reads NA and null as missing, unless keep_default_na=False." * (value is None or value != value)


def are_messages(value: Any) -> bool:
    """Whether this is meant as a conversation. `prompt` checks that it is a valid one."""
    value = _plain(value)
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def prompt(value: Any, what: str, index: int, chat: bool = False) -> Prompt:
    value = _plain(value)
    if isinstance(value, str | list | tuple) and len(value) > MOST_PROMPT:
        raise ValueError(
            f"pair {index}: the {what} prompt is {len(value):,} long, past the limit of {MOST_PROMPT:,}. Shorten it."
        )
    if isinstance(value, str) and value:
        return value
    if chat:
        return _messages(value, f"pair {index}: the {what} prompt")
    if isinstance(value, list | tuple) and len(value) == 2 and all(isinstance(text, str) and text for text in value):
        return " [SEP] ".join(value)
    if isinstance(value, list | tuple) and value and all(map(_is_id, value)):
        return [int(token) for token in value]
    messages = " In a chat task, each prompt may be a list of messages." * isinstance(value, Mapping)
    raise ValueError(
        f"pair {index}: the {what} prompt is {value!r:.80}. Give text, or a list of token ids.{messages}{_hint(value)}"
    )


def _messages(value: Any, where: str) -> list[Message]:
    if not are_messages(value) or not all(map(_is_message, value)):
        raise ValueError(
            f"{where} is {value!r:.80}. In a chat task, give the user's turn as text, or a list of messages such as "
            f"[{{'role': 'user', 'content': 'Hello'}}].{_hint(value)}"
        )
    for message in value:  # most templates would write any role into the prompt as it stands
        role = message["role"]
        if not re.fullmatch("[a-z_]+", role):
            raise ValueError(f"{where} has the role {role!r:.40}. Write system, user or assistant, in lower case.")
    if value[-1]["role"] == "assistant":
        raise ValueError(
            f"{where} ends with a message of the assistant, so the model would start a second one. Take that message "
            "out. If the model should continue it, give its text as the prefill."
        )
    if sum(len(message["content"]) for message in value) > MOST_PROMPT:
        raise ValueError(f"{where} is past the limit of {MOST_PROMPT:,} characters. Shorten it.")
    # In Parquet every message has all the keys that any has.
    return [{key: _plain(item) for key, item in message.items() if item is not None} for message in value]


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and all(isinstance(value.get(key), str) for key in ("role", "content"))


def prefill(value: Any, what: str, index: int) -> str:
    if not isinstance(value, str) or len(value) > MOST_PROMPT:
        raise ValueError(
            f"pair {index}: {what} is {value!r:.80}. Give the text that starts the assistant's turn, or '' for none."
        )
    return str(value)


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


def answer_set(column: list[Answer] | None, index: int) -> list[str | int]:
    answer = [] if column is None else column[index]
    return answer if isinstance(answer, list) else [answer]


HOW_TO_WRITE_A_SET = 'For a set, put each member in quotation marks with its leading space, as in [" are", " were"].'
_BRACKETS = {"[": "]", "(": ")", "{": "}"}

# Word processors and phones curl quotation marks, each language in its own way. An apostrophe may stand in a word.
_DOUBLE, _SINGLE = '"\u201c\u201d\u201e', "'\u2018\u2019\u201a"
_QUOTE = f"[{_DOUBLE}{_SINGLE}\u00ab\u00bb]"
_MEMBER = re.compile(
    rf"\s*(?:[{_DOUBLE}]([^{_DOUBLE}\\]+)[{_DOUBLE}]"
    rf"|[{_SINGLE}]((?:[^{_SINGLE}\\]|(?<=\w)[{_SINGLE}](?=\w))+)[{_SINGLE}])"
    r"\s*(?:[,;]\s*|\Z)"
)
_WORD = r"\s*[^\W\d_][\w'\u2019-]*\s*"
_BROKEN_SET = re.compile(
    rf"\[\s*{_QUOTE}.*\]"  # it starts and ends as a list of texts does
    rf"|\[\s*{_QUOTE}\s*\w[\w ]*{_QUOTE}.*"  # its closing bracket is missing
    rf"|[({{]\s*{_QUOTE} \w+{_QUOTE}\s*(?:[,;]|{_QUOTE}).*"
    rf"|{_QUOTE} \w+{_QUOTE}\s*\]"  # an unquoted comma has cut it off from its start
    rf"|\[{_WORD}(?:[,;]{_WORD})+\]",  # without quotation marks nobody can tell which spaces are meant
    re.DOTALL,
)
_LIKE_A_SET = re.compile(
    r"[\[({][^\[({]*\S\s*[,;][^\])}]+[\])}]"
    rf"|\[\s*{_QUOTE}.+{_QUOTE}\s*\]"
    rf"|\[ {_WORD}\]|\[\s*\d+\s*\]"
    rf"|\(?{_QUOTE} \w+{_QUOTE}\)?"
    rf"|{_WORD}(?:(?:[,;|]|/ ){_WORD})+"
)


def typed_answer(cell: str, where: str) -> Any:
    """The set of answers that a cell spells, or else the cell as it is. `where` names the cell in an error."""
    text = cell.strip()
    members = _members(text)
    if members is not None:
        return members
    if _BROKEN_SET.fullmatch(text):
        raise ValueError(
            f"{where} holds {cell!r:.80}, which looks like a set of answers but is not valid JSON. "
            f"{HOW_TO_WRITE_A_SET} If it is one answer, write it as the only member of a set."
        )
    return cell


def looks_like_a_set(answer: str) -> bool:
    """Whether an answer that is one text was probably meant as several."""
    return len(answer) < 1000 and _LIKE_A_SET.fullmatch(answer.strip()) is not None


def literal(text: str) -> Any:
    """The value that `text` spells in JSON or in Python, or None."""
    try:
        return read_json(text)
    except ValueError:
        pass
    # NumPy prints a list without commas, and Python would join its members into one text.
    without_blanks = re.sub(r"""(['"])\s+\1(?=[,\]])""", "", text)
    if re.search(r"""['"]\s+['"]""", without_blanks):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
        return None


def _members(text: str) -> list[Any] | None:
    bracketed = len(text) > 1 and _BRACKETS.get(text[0]) == text[-1]
    inside = text[1:-1].strip() if bracketed else text
    if not re.match(rf"([0-9]+,\s*)*{_QUOTE}", inside):  # token ids may stand among the texts
        return None
    members = _quoted(inside)
    if members is None:  # escapes, and members that are quotation marks themselves, need a real parser
        value = literal(f"[{inside}]") if bracketed else None
        members = value if isinstance(value, list) else None
    if members is None or len(members) > 1:
        return members
    # One member is a set only in brackets, and not in ("hello"), which ends a line of code.
    is_set = bracketed and (text[0] != "(" or inside.endswith(","))
    return members if is_set else None


def _quoted(text: str) -> list[str] | None:
    """The members of quoted texts with commas between them."""
    members, position = [], 0
    while position < len(text):
        match = _MEMBER.match(text, position)
        if match is None:
            return None
        members.append(match[1] or match[2])
        position = match.end()
    return members
