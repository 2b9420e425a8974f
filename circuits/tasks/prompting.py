"""Prompts that a model is to continue, as its tokens: plain text, token ids, or a conversation in its chat template."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from circuits.tasks.encoding import encode
from circuits.tasks.task import Task
from circuits.tasks.tokenizing import Tokenizer
from interventions.adapter import Model, name_of
from interventions.adapter.tokens import bos_id
from interventions.rows import Tokens

Messages = Sequence[Mapping[str, Any]]


def is_one(prompts: Any) -> bool:
    """Whether this is a single prompt, and not a list of them: a text, token ids, or the messages of a conversation."""
    if isinstance(prompts, str):
        return True
    items = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    return isinstance(items, Sequence) and len(items) > 0 and isinstance(items[0], Integral | Mapping)


def prompt_tokens(
    model: Model, prompts: Any, bos: bool, chat: bool, prefill: str | Iterable[str] | None
) -> tuple[list[Tokens], list[str]]:
    """Each prompt's tokens, which are those that a `Task` gives it, and a text to show it by."""
    if not isinstance(prompts, Iterable) or isinstance(prompts, Mapping | set):
        raise TypeError(f"prompts must be a text or a list of texts, not {prompts!r:.80}.")
    listed = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    if not listed:
        raise ValueError("The list of prompts is empty. Give at least one.")
    if chat:
        prefills = _prefills(prefill, len(listed))
        conversations = [_messages(prompt, index) for index, prompt in enumerate(listed)]
        task = Task(
            [_templated(model, turns) + start for turns, start in zip(conversations, prefills, strict=True)], bos=False
        )
        shown = [_shown(turns, start) for turns, start in zip(conversations, prefills, strict=True)]
        return [pair.clean.tokens for pair in encode(model, task)], shown

    if prefill is not None:
        raise ValueError("prefill starts the assistant's turn of a chat. Pass chat=True, or add it to the prompts.")
    if any(isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt) for prompt in listed):
        raise ValueError("Lists of messages need the model's chat template. Pass chat=True.")
    task = Task(prompts if hasattr(prompts, "tolist") else listed, bos=bos)  # an array of ids may be padded
    tokens = [pair.clean.tokens for pair in encode(model, task)]
    given = zip(task.clean, tokens, strict=True)
    return tokens, [prompt if isinstance(prompt, str) else new_text(model, (), ids) for prompt, ids in given]


def _templated(model: Model, messages: Messages, reply: bool = True) -> str:
    """A conversation in the model's chat template. With `reply`, it ends by opening the assistant's turn."""
    from jinja2 import TemplateError

    if not getattr(model.tokenizer, "chat_template", None):
        raise ValueError(
            f"{name_of(model)} has no chat template. Leave out chat=True and give plain text, or load an "
            "instruction-tuned model, such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    # Where a tokenizer has no BOS, TransformerLens fills in the EOS, which the template must not write.
    options = {"add_generation_prompt": reply, **({"bos_token": ""} if bos_id(model.tokenizer) is None else {})}
    try:
        return str(model.tokenizer.apply_chat_template(list(messages), tokenize=False, **options))
    except TemplateError as error:
        raise ValueError(f"The chat template of {name_of(model)} refuses {messages!r:.120}: {error}") from error


def _messages(prompt: object, index: int) -> Messages:
    if isinstance(prompt, str) and prompt:
        return [{"role": "user", "content": prompt}]
    turns = prompt if isinstance(prompt, list | tuple) else ()
    if not turns or not all(isinstance(turn, Mapping) and {"role", "content"} <= turn.keys() for turn in turns):
        raise ValueError(
            f"Prompt {index} is {prompt!r:.80}. With chat=True, give the user's text, or a list of messages such as "
            "[{'role': 'user', 'content': 'Hello'}]."
        )
    if turns[-1]["role"] == "assistant":
        raise ValueError(f"Prompt {index} ends with the assistant's message. To continue that, give it as prefill=.")
    return turns


def _prefills(prefill: str | Iterable[str] | None, count: int) -> list[str]:
    if prefill is None or isinstance(prefill, str):
        return [prefill or ""] * count
    texts = list(prefill) if isinstance(prefill, Iterable) else []
    if len(texts) != count or not all(isinstance(text, str) for text in texts):
        raise ValueError(f"prefill is {prefill!r:.80}. Give one text, or a list of {count}: one for each prompt.")
    return texts


def _shown(messages: Messages, prefill: str) -> str:
    turns = [*messages, {"role": "assistant", "content": prefill}] if prefill else messages
    if len(turns) == 1:
        return str(turns[0]["content"])
    return "\n".join(f"{turn['role']}: {turn['content']}" for turn in turns)


def end_of_turn(model: Model) -> set[int]:
    """The special token with which the chat template closes an assistant's message, if it has one."""
    reply = "(the reply)"
    text = _templated(model, [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": reply}], False)
    closing = Tokenizer(model).plain(text.partition(reply)[2].strip())[:1]
    added = model.tokenizer.added_tokens_decoder
    return {token for token in closing if token in added and token != model.tokenizer.unk_token_id}


def new_text(model: Model, prompt: Tokens, new: Sequence[int]) -> str:
    """The text that `new` adds to a prompt, without special tokens. A model without a tokenizer gives its ids."""
    if model.tokenizer is None:
        return " ".join(map(str, new))
    # Some tokenizers drop the space that starts a text, so the new tokens are decoded after the prompt's last few.
    options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    before, both, alone = (
        model.tokenizer.decode(list(ids), **options) for ids in (prompt[-4:], [*prompt[-4:], *new], new)
    )
    return str(both.removeprefix(before) if both.startswith(before) else alone)
