"""A chat prompt as the text that a model reads: its own template around the messages, and then the prefill.

A slot's span counts characters through the contents of the messages, one after another, and on into the prefill.
"""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from jinja2 import TemplateError

from circuits.tasks.cells import Message, Prompt, Span
from circuits.tasks.texts import digest
from interventions.core.errors import UnsupportedModel
from interventions.model import Model, name_of
from interventions.model.anatomy.outline import bos_id

_FIRST_MARK = 0x100000  # Unicode gives the characters from here on no meaning, so they can mark places in a text
_MARK = re.compile("[\U00100000-\U0010fffd]")
# Some templates write today's date into the prompt, which would change every score daily. They get this date instead.
_DATE = datetime(2024, 7, 26)
_ASKS_THE_DATE = re.compile(r"""strftime_now\(\s*(?:format\s*=\s*)?(["'])([^"'\\]*)\1\s*\)""")


def messages_of(prompt: Prompt) -> list[Message]:
    """A text is the user's turn."""
    messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return list(messages)


def own_text(prompt: Prompt, prefill: str) -> str:
    """The text in which a chat prompt's slots are counted."""
    return "".join(message["content"] for message in messages_of(prompt)) + prefill


def check_template(model: Model) -> None:
    if not getattr(model.tokenizer, "chat_template", None):
        raise UnsupportedModel(
            f"This is a chat task, but {name_of(model)} has no chat template. Load an instruction-tuned model, set "
            "model.tokenizer.chat_template, or write the prompts as plain text, without chat= and prefill=."
        )


def template_settings(tokenizer: Any) -> dict[str, str]:
    """What a result records of the chat template, which a task's hash does not cover."""
    settings = {"template_hash": digest(tokenizer.chat_template)}
    if _ASKS_THE_DATE.search(tokenizer.get_chat_template()):
        settings["template_date"] = _DATE.date().isoformat()
    return settings


def rendered(tokenizer: Any, prompt: Prompt, prefill: str, slots: Mapping[str, Span]) -> tuple[str, dict[str, Span]]:
    """The whole text of a chat prompt, and where its slots are in that text.

    Searching for a slot's words could find them in the template's own. So the template is applied a second time, with
    a mark at each end of each slot, and we see where the marks come out.
    """
    messages = messages_of(prompt)
    text = templated(tokenizer, messages) + prefill
    if not slots:
        return text, {}

    *contents, marked_prefill = _marked([*(message["content"] for message in messages), prefill], list(slots.values()))
    marked_messages = [{**message, "content": content} for message, content in zip(messages, contents, strict=True)]
    marked = templated(tokenizer, marked_messages) + marked_prefill
    places: dict[int, int] = {}
    for earlier_marks, mark in enumerate(_MARK.finditer(marked)):
        places[ord(mark[0]) - _FIRST_MARK] = mark.start() - earlier_marks
    if _MARK.sub("", marked) != text or len(places) != 2 * len(slots):
        raise ValueError(
            f"the chat template drops or rewrites the text that has the slots {', '.join(slots)}. Put them in the "
            "user's last turn or in the prefill, or leave them out."
        )
    return text, {name: (places[2 * number], places[2 * number + 1]) for number, name in enumerate(slots)}


def templated(tokenizer: Any, messages: list[Message], reply: bool = True) -> str:
    """A conversation in the chat template. With `reply`, it ends by opening the assistant's turn."""
    # Where a tokenizer has no BOS, TransformerLens fills in the EOS, which the template must not write.
    special = {"bos_token": ""} if bos_id(tokenizer) is None else {}
    special["chat_template"] = _dated(tokenizer.get_chat_template())
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=reply, **special))
    except TemplateError as error:
        roles = ", ".join(message["role"] for message in messages)
        raise ValueError(
            f"the model's chat template refuses these messages ({error}). Their roles are: {roles}. Change them to "
            "what the template asks for."
        ) from error


def _dated(template: str) -> str:
    """The template with the fixed date written in. transformers lets no function be passed in place of its clock."""
    dated = _ASKS_THE_DATE.sub(lambda call: json.dumps(_DATE.strftime(call[2])), template)
    if re.search(r"strftime_now\s*\(", dated):
        raise ValueError(
            "the model's chat template writes today's date in a format that it computes, so scores would change "
            "daily. Replace its call of strftime_now in model.tokenizer.chat_template by a date."
        )
    return dated


def _marked(parts: Sequence[str], spans: Sequence[Span]) -> list[str]:
    """The parts with mark 2n where span n starts, and mark 2n + 1 where it ends."""
    found, offset = [], 0
    for part in parts:
        starts = [(start - offset, 2 * n) for n, (start, _) in enumerate(spans) if 0 <= start - offset < len(part)]
        ends = [(end - offset, 2 * n + 1) for n, (_, end) in enumerate(spans) if 0 < end - offset <= len(part)]
        offset += len(part)
        # Many templates strip the white space around a message, which a mark outside it would prevent.
        first, last = len(part) - len(part.lstrip()), len(part.rstrip())
        for place, number in sorted(starts + ends, reverse=True):
            place = min(max(place, first), last)
            part = part[:place] + chr(_FIRST_MARK + number) + part[place:]
        found.append(part)
    return found
