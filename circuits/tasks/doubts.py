"""Signs that a task's text does not say what its author meant, so that it would score some other tokens.

Each check yields a pair's index and what is wrong with it. A task that is `as_written` is not checked.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from circuits.tasks import cells, conversations
from circuits.tasks.cells import answer_set
from circuits.tasks.task import Task
from circuits.tasks.tokenizing import MASK, Tokenizer
from interventions.model import Model, name_of, shape_of

Doubts = Iterator[tuple[int, str]]
Texts = Sequence[str | list[int]]  # the clean or the corrupt prompts as the model reads them, with any chat template

_FOR_ALL = ". task.spaced(), or --spaced, does so for every pair."
_ROLES = "system", "user", "assistant"


def refuse(task: Task, doubts: Iterable[tuple[int, str]]) -> None:
    """Raise for the first of these doubts, unless the task is meant as it is written."""
    found = [] if task.as_written else list(doubts)
    if not found:
        return
    index, problem = found[0]
    others = len({number for number, _ in found}) - 1
    raise ValueError(
        f"pair {index}: {problem}"
        + (f" Check {others:,} more {'pair' if others == 1 else 'pairs'} too." if others else "")
        + " If it is meant, give the task as_written=True (--as-written)."
    )


def in_text(model: Model, task: Task, sides: Sequence[Texts], tokenizer: Tokenizer) -> Doubts:
    """All doubts about a task's text. Bare prompts, and a classifier's texts, are whatever they happen to be."""
    shape = shape_of(model)
    if task.chat:
        yield from _unknown_roles(model, task)
    if shape.labels or not (task.corrupt or task.answers):
        return
    yield from chain(_hidden_characters(task), _lists_as_text(task), _other_ids(model, task), _shared_prefills(task))
    if not shape.causal:
        yield from _unspaced_at_masks(task, tokenizer)
        return
    for index, prompts in enumerate(zip(*sides, strict=True)):
        yield from ((index, problem) for problem in _misplaced_spaces(task, index, prompts, tokenizer))


def _answers(task: Task) -> Iterator[tuple[int, str, cells.Answer]]:
    for what in "answers", "wrong_answers":
        for index, answer in enumerate(getattr(task, what) or ()):
            yield index, what, answer


def _unknown_roles(model: Model, task: Task) -> Doubts:
    """Most templates write any role into the prompt as it stands, though the model has never seen it."""
    known = {*_ROLES, "developer", "tool", *re.findall(r"""["']([a-z_]+)["']""", str(model.tokenizer.chat_template))}
    for index, prompt in chain(enumerate(task.clean), enumerate(task.corrupt or ())):
        for message in conversations.messages_of(prompt):
            if message["role"] not in known:
                yield index, f"the chat template does not know the role {message['role']!r}. Write one of {_ROLES}."


def _hidden_characters(task: Task) -> Doubts:
    """Text that is pasted into a spreadsheet often brings these along."""
    for column in task.clean, task.corrupt, task.prefill, task.corrupt_prefill, task.answers, task.wrong_answers:
        for index, cell in enumerate(column or ()):
            parts = cell if isinstance(cell, list) else [cell]
            text = "".join(part["content"] if isinstance(part, dict) else str(part) for part in parts)
            if found := re.search(".{0,20}[\xa0\u200b\ufeff].{0,20}", text):
                yield index, f"{found[0]!r} has a no-break or zero-width space, which changes its tokens. Replace that."


def _lists_as_text(task: Task) -> Doubts:
    for index, what, answer in _answers(task):
        if isinstance(answer, str) and cells.looks_like_a_set(answer):
            problem = f"{what} is {answer!r:.80}, which would be scored as one answer, punctuation included."
            yield index, f"{problem} {cells.HOW_TO_WRITE_A_SET} Token ids need a column named like answer_ids."


def _other_ids(model: Model, task: Task) -> Doubts:
    """An id may be only the first token of its word."""
    if not task.id_words or model.tokenizer is None:
        return
    for token, word in task.id_words.items():
        text = model.tokenizer.decode([token]) if token < len(model.tokenizer) else ""
        start = text.strip().rstrip("\ufffd").casefold()  # a token may end within a character
        if text and re.search(rf"(?<!\w){re.escape(start)}", word.casefold()):
            continue
        problem = (
            f"the token id {token} stands beside {word!r:.60} in the table, but is {text!r} in {name_of(model)}, so "
            "the ids are another tokenizer's. To score the words, pass --spaced, or name their columns in columns= "
            "and call task.spaced()."
        )
        for index in range(len(task)):
            if token in answer_set(task.answers, index) + answer_set(task.wrong_answers, index):
                yield index, problem


def _shared_prefills(task: Task) -> Doubts:
    """A prefill that names the clean prompt's subject would give the answer away in the corrupt prompt too."""
    if task.prefill is None or task.corrupt is None or task.corrupt_prefill is not None:
        return
    found = {}
    for index, (clean, corrupt, prefill) in enumerate(zip(task.clean, task.corrupt, task.prefill, strict=True)):
        texts = [" ".join(m["content"] for m in conversations.messages_of(prompt)) for prompt in (clean, corrupt)]
        ours, theirs, repeated = (set(re.findall(r"\w{2,}", text)) for text in (*texts, prefill))
        if words := (ours - theirs) & repeated:
            found[index] = (
                f"the prefill repeats {max(sorted(words), key=len)!r} from the clean prompt, and it follows the "
                "corrupt prompt too. Give the corrupt prompts their own, with corrupt_prefill=."
            )
    if len(found) > len(task) / 2:  # in a few pairs it is chance, as with "the" in "the Netherlands"
        yield from found.items()


def _unspaced_at_masks(task: Task, tokenizer: Tokenizer) -> Doubts:
    """RoBERTa's mask stands for a word and the space before it. In BERT, that space makes no difference."""
    for index, what, _ in _answers(task):
        prompt, members = task.clean[index], answer_set(getattr(task, what), index)
        if not isinstance(prompt, str) or (MASK in prompt and f" {MASK}" not in prompt):
            continue
        for word in members:
            is_bare = isinstance(word, str) and word[0].isalnum() and f" {word}" not in members
            if is_bare and tokenizer.plain(f"a {word}")[-1:] != tokenizer.continuation(word):
                problem = f"the answer {word!r} has no leading space, so it is not the word that this model would put"
                yield index, f"{problem} at the mask. Write {f' {word}'!r}{_FOR_ALL}"


def _misplaced_spaces(task: Task, index: int, prompts: Texts, tokenizer: Tokenizer) -> Iterator[str]:
    """Most tokenizers keep a word's space in front of it. A space elsewhere asks about quite another token."""
    sets = answer_set(task.answers, index), answer_set(task.wrong_answers, index)
    # A set may hold a word both with and without its space, so as to count either.
    answers = [a for members in sets for a in members if isinstance(a, str) and (a[0] == " " or f" {a}" not in members)]
    texts = {side: text for side, text in zip(("clean", "corrupt"), prompts, strict=False) if isinstance(text, str)}
    opens_turn = task.prefill is not None and not task.prefill[index]  # the template alone says how the text ends
    written = [answer for members in sets for answer in members if isinstance(answer, str)]
    if opens_turn and texts["clean"][-1].isspace() and written and all(answer[0] == " " for answer in written):
        yield (
            f"the answer {written[0]!r} has a leading space, but it is the first word of the assistant's turn. "
            f"Write {written[0].lstrip()!r}, or give a prefill that leads up to it, such as 'The answer is'."
        )
    for side, text in texts.items():
        if not opens_turn and _ends_in_stray_space(text, answers, tokenizer):
            example = f", and write the answer {' ' + answers[0].lstrip()!r}" if answers else ""
            yield f"the {side} {'prefill' if task.chat else 'prompt'} ends in a space. Remove it{example}{_FOR_ALL}"
        for answer in answers:
            if _lacks_space(text, answer, tokenizer):
                yield (
                    f"the answer {answer!r} has no leading space, so it would be scored as the rest of the last word "
                    f"of {text[-40:]!r}. Write {' ' + answer!r} if it is a new word{_FOR_ALL}"
                )
    endings = [text[len(text.rstrip()) :] for text in texts.values()]
    if len(set(endings)) > 1:
        yield (
            f"the clean prompt ends in the white space {endings[0]!r} and the corrupt one in {endings[1]!r}, so "
            "their last tokens differ. Give both the same ending."
        )


def _ends_in_stray_space(prompt: str, answers: list[str], tokenizer: Tokenizer) -> bool:
    """A final space is right only where the tokenizer keeps it apart from the answer, as some do before a digit."""
    if not prompt.endswith(" "):
        return False
    if not answers or any(answer[0] == " " or _is_letter(answer[0]) for answer in answers):
        return True
    tokens = tokenizer.plain(prompt)
    return any(tokenizer.plain(prompt + answer)[: len(tokens)] != tokens for answer in answers)


def _lacks_space(prompt: str, answer: str, tokenizer: Tokenizer) -> bool:
    end, start = prompt[-1], answer[0]
    word_after_word = _is_letter(start) and (end.isalnum() or end in ",.:;!?")
    number_after_word = start.isdigit() and end.isalpha()
    if not (word_after_word or number_after_word):
        return False
    return tokenizer.continuation(answer) != tokenizer.continuation(f" {answer}")


def _is_letter(character: str) -> bool:
    return character.isalpha() and character < "\u0900"  # later scripts are often written without spaces
