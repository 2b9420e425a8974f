"""Turn a table's columns into the arguments of `Task`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from circuits.tasks import cells
from circuits.tasks.delimited import has_spaces
from circuits.tasks.tables import Record, Source, column, names_of, simplified
from interventions.core.errors import check_choice, unknown

FORMAT = 3  # the first that has noise
SETTINGS = "name", "bos", "reduce", "as_written", "id_words"  # those that a saved task holds beside its pairs
FIELDS = {
    "clean": ("clean", "cleanprompt", "prompt"),
    "corrupt": ("corrupt", "corrupted", "corruptprompt", "corruptedprompt", "counterfactual"),
    "prefill": ("prefill", "prefills", "cleanprefill"),
    "corrupt_prefill": ("corruptprefill", "corruptprefills", "corruptedprefill"),
    "answers": ("answers", "answer", "correct", "correctanswer"),
    "wrong_answers": ("wronganswers", "wronganswer", "wrong", "incorrect", "incorrectanswer", "foil"),
    "slots": ("slots",),
    "noise": (),  # only a saved task has it. A table's column of that name means something else.
}
_IN_TABLES = [field for field, spellings in FIELDS.items() if spellings]
_ID_KEYS = {
    "clean": "clean_ids",
    "corrupt": "corrupt_ids",
    "answers": "answer_ids",
    "wrong_answers": "wrong_answer_ids",
}
# These names count only where the file has none of those above. The corrupt prompt's answer is the clean one's foil.
_OTHER_NAMES = {
    "clean": ("messages", "cleanmessages", "conversation"),
    "corrupt": ("corruptmessages", "corruptedmessages"),
    "answers": ("cleananswer", "cleananswers"),
    "wrong_answers": tuple(f"{prompt}{answer}" for prompt in FIELDS["corrupt"] for answer in ("answer", "answers")),
}
_ANSWERS = "answers", "wrong_answers"
_PREFILLS = "prefill", "corrupt_prefill"
_CHAT_SETTINGS = {"chat": bool, "prefill": str}  # those that a JSON file may give once, for all its pairs
_STARTS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'\u201c\u2018](role|content)\W""")
_SAYS_IDS = re.compile(r"(?i:(?:^|[\W_])(?:idx|ids?))\s*$|[a-z](?:Idx|Ids?)$")
_YEAR_COLUMNS = "label", "correctidx"
_ENDINGS = [f"{ending:02}" for ending in range(100)]


def read_task(
    source: Source, columns: Mapping[str, str | None], options: Mapping[str, Any], as_words: bool = False
) -> dict[str, Any]:
    """The arguments of `Task`. Its `options` that the user gave overrule the settings in the file.

    With `as_words`, the caller will add the answers' leading spaces, so their ids never take their place.
    """
    for key in columns:
        check_choice("key of columns=", key, [*_IN_TABLES, *_ID_KEYS.values()])
    as_ids = {field for field, key in _ID_KEYS.items() if key in columns}
    columns = {**{f: name for f, name in columns.items() if f in FIELDS}, **{f: columns[_ID_KEYS[f]] for f in as_ids}}
    settings: dict[str, Any] = {}
    if source.kind == "json":
        records, beside = source.json(_CHAT_SETTINGS)
        if isinstance(beside.get("format"), int) and beside["format"] > FORMAT:
            raise ValueError(f"the file has format {beside['format']}, which needs a newer lens-circuits. Upgrade it.")
        if beside.get("format") == FORMAT:
            columns["noise"] = "noise"
        settings = {name: beside[name] for name in SETTINGS if name in beside}
        settings |= {name: beside[name] for name, kind in _CHAT_SETTINGS.items() if isinstance(beside.get(name), kind)}
    else:
        names = {field: {*FIELDS[field], simplified(columns.get(field) or field)} for field in _IN_TABLES}
        words = {name for field in _ANSWERS for name in (*names[field], *_OTHER_NAMES[field])}
        records = source.records(words.union(*names.values(), *_OTHER_NAMES.values()), words=words)
    if not records:
        raise ValueError("there are no pairs. Give a row for each, with clean, corrupt, answers and wrong_answers.")
    present = names_of(records)
    if source.kind == "delimited" and has_spaces(present):
        raise ValueError(
            "the header has a space after each separator, so the cells may too, and a space changes a token. "
            "Remove those spaces, and keep only the ones that belong to the text, as in ' she'."
        )

    found, arguments = _matched(present, columns), dict[str, Any]()
    if endings := _greater_than(records, found, columns):
        found, arguments = {field: name for field, name in found.items() if field not in endings}, endings
    if flag := _chat_flag(records, present):
        settings["chat"] = True
        present.remove(flag)
    _check_missing(present, {**found, **dict.fromkeys(endings, "")}, columns)
    better = {} if as_words or any(field in columns for field in _ANSWERS) else _ids_for_bare_words(records, found)
    for field, name in (found | better).items():
        values = column(records, name)
        if field in as_ids or (field in _ID_KEYS and _are_ids(name, values, field, field in columns)):
            values = [_ids(value, name, field, index) for index, value in enumerate(values)]
        elif source.kind != "json":
            values = [_cell(value, name, field, index) for index, value in enumerate(values)]
        if field in _PREFILLS:  # even an empty column says that this is a chat task
            arguments[field] = ["" if value is None else value for value in values]
        elif field == "clean" or any(value not in (None, "") for value in values):
            arguments[field] = values
    for field in better:  # the ids are right only for the tokenizer that made them, which their words can tell
        for index, word in enumerate(column(records, found[field])):
            settings.setdefault("id_words", {}).update(dict.fromkeys(cells.answer_set(arguments[field], index), word))
    options = {name: value for name, value in options.items() if value is not None}
    if "prefill" in options and any(any(arguments.get(field, ())) for field in _PREFILLS):
        own = dict.fromkeys(field for field in _PREFILLS if field in arguments)
        raise ValueError(f"it has prefills of its own. Leave out prefill= (--prefill), or pass columns={own}.")
    return {"name": source.name, **settings, **arguments, **options}


def _chat_flag(records: list[Record], present: list[str]) -> str | None:
    """The name of a column `chat` that is true in every row."""
    for name in present:
        if simplified(name) == "chat":
            says_chat = [str(record.get(name)).strip().casefold() in ("true", "yes", "1") for record in records]
            if all(says_chat):
                return name
            if any(says_chat):
                raise ValueError(f"{name} is true for only some pairs. Put the chat prompts in a file of their own.")
    return None


def _matched(present: list[str], columns: Mapping[str, str | None]) -> dict[str, str]:
    """The file's column for each field that it has."""
    found: dict[str, str] = {}
    for field, spellings in FIELDS.items():
        given = columns.get(field)
        if given is None and field in columns:
            continue
        wanted = spellings if given is None else (simplified(given),)
        names = [given] if given in present else [name for name in present if simplified(name) in wanted]
        names = [name for name in names if simplified(name) == simplified(field)] or names
        if not names and given is None and columns.get("answers", "") is not None:
            names = _by_other_names(field, present, found)
            names = [name for name in names if name not in columns.values()]
        if len(names) > 1:
            raise ValueError(f"{names} could each be {field}. Choose with columns={{{field!r}: {names[0]!r}}}.")
        if names:
            found[field] = str(names[0])
        elif given is not None:
            raise unknown("column", given, present)
    return found


def _by_other_names(field: str, present: list[str], found: Mapping[str, str]) -> list[str]:
    """The columns that could be a field which has none of its usual names: its ids, or else its rarer names."""
    other = _OTHER_NAMES.get(field, ())
    if field == "wrong_answers" and "answers" in found:  # as corrupted_country beside country
        other = (*other, *(prompt + simplified(found["answers"]) for prompt in FIELDS["corrupt"]))
    usual = (*FIELDS[field], "input") if field == "clean" else FIELDS[field]
    ending = "(token)?ids" if field in ("clean", "corrupt") else "(token)?(idx|ids?)"  # prompt_id numbers the rows
    for stems, suffix in (usual, ending), (other, ""), (other, ending):
        names = [name for name in present if any(re.fullmatch(stem + suffix, simplified(name)) for stem in stems)]
        if names:
            return names
    return []


def _ids_for_bare_words(records: list[Record], found: Mapping[str, str]) -> dict[str, str]:
    """The columns of ids to read in place of words that lack their leading space, and so are other tokens."""
    better = {}
    for field in found.keys() & _ANSWERS:
        words = column(records, found[field])
        if _SAYS_IDS.search(found[field]) or any(_starts_with_a_space(cell) for cell in words):
            continue
        stems = "|".join([simplified(found[field]), *FIELDS[field], *_OTHER_NAMES[field]])
        for name in names_of(records):
            named = re.fullmatch(f"({stems})(token)?(idx|ids?)", simplified(name)) and _SAYS_IDS.search(name)
            if named and _could_be_ids_of(words, [record.get(name) for record in records]):
                better[field] = name
                break
    return better


def _starts_with_a_space(cell: Any) -> bool:
    """Whether an answer does, or the first member of a set."""
    return re.match(r"\s|[\[({]\s*[^\w\s] ", str(cell)) is not None


def _could_be_ids_of(words: list[Any], cells: list[Any]) -> bool:
    """Small numbers may count the choices, and numbers that differ for one word may count the rows."""
    texts = [str(cell).strip().removesuffix(".0") for cell in cells]
    if not any(re.fullmatch(r"[\d\s,.\[\]()]{3,}", text) for text in texts):
        return False
    first: dict[str, str] = {}
    return all(first.setdefault(str(word), text) == text for word, text in zip(words, texts, strict=True))


def _check_missing(present: list[str], found: Mapping[str, str], columns: Mapping[str, str | None]) -> None:
    unused = [
        name
        for name in present
        if name not in found.values() and not re.fullmatch(r"(unnamed\d+|index)?", simplified(name))
    ]
    for field in ("clean", "corrupt", "answers"):
        # A missing column is taken as intended only if no other could have been meant for it.
        if field not in found and (field == "clean" or (unused and field not in columns)):
            absent = "" if field == "clean" else f", or columns={{{field!r}: None}} if there is none"
            raise ValueError(
                f"there is no column {field!r}. The file has: {', '.join(present):.500}. Valid names are "
                f"{', '.join(_IN_TABLES)}; for another, pass columns={{{field!r}: 'its name'}}{absent}."
            )


def _greater_than(records: list[Record], found: Mapping[str, str], columns: Mapping[str, str | None]) -> dict[str, Any]:
    """The answers of a greater-than file, unless the user or the file names others."""
    names = [name for name in records[0] if simplified(name) in _YEAR_COLUMNS]
    if (
        not names
        or "clean" not in found
        or "wrong_answers" in found
        or "answers" in columns
        or found.get("answers", names[0]) != names[0]
    ):
        return {}
    return _year_answers(column(records, found["clean"]), column(records, names[0]), names[0])


def _are_ids(name: str, values: list[Any], field: str, chosen: bool) -> bool:
    """Whether the column's name says that it holds token ids. Small numbers could as well be anything else."""
    if not _SAYS_IDS.search(name):
        return False
    small = all(len(str(value).strip()) < 3 for value in values)
    if small and not chosen:
        raise ValueError(
            f"{name} has only numbers under 100, which may not be token ids. If they are, pass "
            f"columns={{{_ID_KEYS[field]!r}: {name!r}}}; if they are text, call the column {field}."
        )
    return not chosen or (not small and any(re.fullmatch(r"[\d\s,.\[\]]+", str(value)) for value in values))


def _ids(cell: Any, name: str, field: str, index: int) -> Any:
    """One id, or a list of them. pandas writes whole numbers as 673.0 where a column has gaps."""
    text = re.sub(r"^\((.*?),?\)$", r"[\1]", str(cell).strip())  # a tuple is a list
    numbers = re.split(r"[\s,]+", text.strip("[]").strip())
    if not all(re.fullmatch(r"[0-9]{1,9}(\.0)?", number) for number in numbers):
        raise ValueError(
            f"pair {index}: {name} holds {cell!r:.80}. Give a token id such as 673, or a list such as [673, 339]."
        )
    ids = [int(float(number)) for number in numbers]
    if len(ids) > 1 and field.endswith("answers") and not text.startswith("["):
        raise ValueError(
            f"pair {index}: {name} holds {cell!r:.80}. Write one id without separators, or a set in brackets."
        )
    return ids if text.startswith("[") or not field.endswith("answers") else ids[0]


def _cell(cell: Any, name: str, field: str, index: int) -> Any:
    """A table's cell, which holds a set of answers as a list of quoted texts, and slots as a JSON object."""
    if isinstance(cell, int | float) and field in _ID_KEYS:
        raise ValueError(
            f"pair {index}: {name} is the number {cell}, which could be text or a token id. Read the frame with "
            f"dtype=str, or for ids pass columns={{{_ID_KEYS[field]!r}: {name!r}}}."
        )
    if not isinstance(cell, str) or field in _PREFILLS:
        return cell
    if field in ("clean", "corrupt"):
        return _messages(cell, name, index) if _STARTS_MESSAGES.match(cell) else cell
    if field != "slots":
        return cells.typed_answer(cell, f"pair {index}: {field}")
    slots = cells.literal(cell.strip() or "{}")
    if slots is None:
        raise ValueError(f"pair {index}: {field} holds {cell!r:.80}, which is not valid JSON. Correct it.")
    return slots


def _messages(cell: str, name: str, index: int) -> Any:
    messages = cells.literal(cell.strip())
    if not cells.are_messages(messages):
        raise ValueError(
            f"pair {index}: {name} holds {cell!r:.80}, which looks like messages but is not valid JSON. Write them as "
            '[{"role": "user", "content": "Hello"}], with straight quotation marks.'
        )
    return messages


def _year_answers(prompts: Sequence[Any], cells: Sequence[Any], name: str) -> dict[str, Any]:
    """The answers and wrong answers of one of EAP-IG's greater-than files, or nothing if the file is of another kind.

    A prompt names a number such as 1641 and ends in its first two digits, 16. The column `label` or `correct_idx` has
    the last two digits, 41. The answers are the greater endings, 42 to 99, and the wrong answers are the others.
    """
    bounds = [_bound(prompt, cell) for prompt, cell in zip(prompts, cells, strict=True)]
    found = [bound for bound in bounds if bound is not None]
    if 2 * len(found) < len(bounds):
        return {}
    for index, bound in enumerate(bounds):
        if bound is None:
            raise ValueError(
                f"pair {index}: {name} holds {cells[index]!r:.40}. In the other pairs it holds the last two digits of "
                "the year that the answer must pass, as 41 for 'from 1641 to 16'. Correct this pair, or remove it."
            )
        if bound == 99:
            raise ValueError(f"pair {index}: {name} is 99, and no two digits are greater. Remove this pair.")
    return {
        "answers": [_ENDINGS[bound + 1 :] for bound in found],
        "wrong_answers": [_ENDINGS[: bound + 1] for bound in found],
    }


def _bound(prompt: Any, cell: Any) -> int | None:
    """The cell's number, if it ends a year of the century in which the prompt stops."""
    number = re.fullmatch(r"([0-9]{1,2})(\.0)?", str(cell).strip())
    century = re.search(r"(?<![0-9])[0-9]{2}$", str(prompt).rstrip())
    if number is None or century is None:
        return None
    year = f"{century[0]}{int(number[1]):02}"
    return int(number[1]) if year in re.findall(r"[0-9]+", str(prompt)) else None
