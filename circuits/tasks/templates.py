"""Fill a template's fields, and note where each of them stands in the text."""

from collections import Counter
from collections.abc import Mapping, Sequence
from string import Formatter
from typing import Any, NamedTuple

from circuits.tasks import cells
from circuits.tasks.cells import Prompt, Span


class Filled(NamedTuple):
    """A repeated field has the spans `name`, then `name_2`, and so on."""

    prompt: Prompt
    prefill: str
    spans: dict[str, Span]


def fill(template: Any, prefill: str, values: Mapping[str, object], index: int) -> Filled:
    """Fill a text or a list of messages, and then the prefill. `index` names the pair in an error."""
    prefill = cells.prefill(prefill, "prefill", index)
    if isinstance(template, str):
        (text, prefill), spans = _formatted([template, prefill], values, index)
        return Filled(text, prefill, spans)
    if not cells.are_messages(template):
        raise ValueError(f"pair {index}: the template is {template!r:.80}. Give text, or a list of messages.")
    messages: Any = cells.prompt(template, "template's", index, chat=True)
    (*contents, prefill), spans = _formatted([*(message["content"] for message in messages), prefill], values, index)
    return Filled([{**m, "content": content} for m, content in zip(messages, contents, strict=True)], prefill, spans)


def _formatted(templates: Sequence[str], values: Mapping[str, object], index: int) -> tuple[list[str], dict[str, Span]]:
    """The texts, and the spans of their fields, which count on from one text into the next."""
    texts, spans, uses = list[str](), {}, Counter[str]()
    for template in templates:
        text, offset = "", sum(map(len, texts))
        for literal, field, spec in _parsed(template, index):
            text += literal
            if field is None:
                continue
            if field not in values:
                raise ValueError(f"pair {index}: {template!r} needs {field!r}, but only {list(values)} were given.")
            uses[field] += 1
            start = offset + len(text)
            text += format(values[field], spec or "")
            spans[field if uses[field] == 1 else f"{field}_{uses[field]}"] = (start, offset + len(text))
        texts.append(text)
    return texts, spans


def _parsed(template: str, index: int) -> list[tuple[str, str | None, str | None]]:
    try:
        return [(literal, field, spec) for literal, field, spec, _ in Formatter().parse(template)]
    except ValueError as error:
        raise ValueError(
            f"pair {index}: {template!r:.80} is no valid template ({error}). For a brace itself, write two."
        ) from error
