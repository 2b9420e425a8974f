"""Prompts that a model is to continue, as its tokens: plain text, token ids, or a conversation in its chat template."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from circuits.tasks.conversations import messages_of, templated
from circuits.tasks.encoding import encode
from circuits.tasks.task import Task
from circuits.tasks.tokenizing import Tokenizer
from interventions.core.rows import Tokens
from interventions.model import Model

Messages = Sequence[Mapping[str, Any]]


def is_one(prompts: Any) -> bool:
    """Whether this is a single prompt, and not a list of them: a text, token ids, or the messages of a conversation."""
    if isinstance(prompts, str):
        return True
    items = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    return isinstance(items, Sequence) and len(items) > 0 and isinstance(items[0], Integral | Mapping)


def as_task(prompts: Any, bos: bool, chat: bool, prefill: str | Iterable[str] | None = None) -> Task:
    """The task whose clean prompts these are. A task says for itself whether it has a BOS and is a chat."""
    if isinstance(prompts, Task):
        if prefill is not None:
            raise ValueError("A task has its own prefill. Give it to the task, and leave prefill= out here.")
        return prompts
    if not isinstance(prompts, Iterable) or isinstance(prompts, Mapping | set):
        raise TypeError(f"prompts must be a text or a list of texts, not {prompts!r:.80}.")
    listed = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    if not listed:
        raise ValueError("The list of prompts is empty. Give at least one.")
    if chat:
        return Task(listed, chat=True, prefill=prefill)
    if prefill is not None:
        raise ValueError("prefill starts the assistant's turn of a chat. Pass chat=True, or add it to the prompts.")
    if any(isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt) for prompt in listed):
        raise ValueError("Lists of messages need the model's chat template. Pass chat=True.")
    return Task(prompts if hasattr(prompts, "tolist") else listed, bos=bos)  # an array of ids may be padded


def check_bos(task: Task, bos: bool) -> None:
    """Raise if a call asks for no BOS, but its task has one. A chat has only what its template writes."""
    if task.bos and not (bos or task.chat):
        raise ValueError("A task says for itself whether it has a BOS. Make it with bos=False instead.")


def prompt_tokens(model: Model, task: Task) -> tuple[list[Tokens], list[str]]:
    """The tokens of each clean prompt, and a text to show it by."""
    tokens = [pair.clean.tokens for pair in encode(model, task)]
    if task.chat:
        return tokens, [_shown(messages_of(prompt), start) for prompt, start in task.prompts("clean")]
    given = zip(task.clean, tokens, strict=True)
    return tokens, [prompt if isinstance(prompt, str) else new_text(model, (), ids) for prompt, ids in given]


def _shown(messages: Messages, prefill: str) -> str:
    turns = [*messages, {"role": "assistant", "content": prefill}] if prefill else messages
    if len(turns) == 1:
        return str(turns[0]["content"])
    return "\n".join(f"{turn['role']}: {turn['content']}" for turn in turns)


def end_of_turn(model: Model) -> set[int]:
    """The special token with which the chat template closes an assistant's message, if it has one."""
    reply = "(the reply)"
    text = templated(model.tokenizer, [*messages_of("Hello"), {"role": "assistant", "content": reply}], reply=False)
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
