"""A task is text: it meets a tokenizer only when a method runs, so one task serves every model."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from circuits import files
from circuits.tasks import cells, conversations, reading, splitting
from circuits.tasks.cells import Answer, Prompt, Span
from circuits.tasks.noise import Recipe, checked_recipe
from circuits.tasks.spreadsheets import write_table
from circuits.tasks.tables import Origin, Source
from circuits.tasks.templates import fill
from circuits.tasks.texts import digest
from circuits.tasks.tokenizing import IdBatch, id_batches
from interventions.core.errors import check_choice, check_count

_POSITION_WORDS = ("all", "last", "each")


class Slot(NamedTuple):
    """Where a named part stands in a pair's two prompts, as start and end characters."""

    clean: Span
    corrupt: Span


class Task:
    """Pairs of prompts that differ in the behaviour under study.

    Args:
        clean: The prompts, as text or as token ids. Ids lose their padding, and nothing is added to them. For an
            encoder, the text may hold a `[MASK]`, and two texts are a tuple or are joined by `[SEP]`. In a chat
            task, a prompt is the user's turn or a list of messages.
        corrupt: A counterfactual for each, of any length. Not needed for zero or mean ablation.
        answers: What each clean prompt should give, with its leading space: text of one or more tokens, a
            token id, or a list of these for a set of answers. A single string serves every pair.
        wrong_answers: The foils, in the same form.
        bos: Whether prompts start with a beginning-of-sequence token, if the tokenizer has one. A chat prompt
            has only what its template writes.
        reduce: How a set of answers is valued: `"logsumexp"`, or `"max"` for its best member.
        slots: For each pair, `{name: (clean_span, corrupt_span)}`. `from_template` fills these in.
        name: A label for results and reports.
        chat: Put each prompt into the model's own chat template, which ends where the assistant's turn begins. By
            default that is done if the task has messages or a prefill.
        prefill: The start of the assistant's turn, which the answer continues: one text, or one for each pair.
        corrupt_prefill: The same for the corrupt prompts, if theirs differs.
        as_written: Use the task even if it looks mistaken, as when an answer has no leading space. This changes no
            token. By default such a task is refused when it meets a model.
        id_words: The word that each answer's token id stands for, to be checked against the model's tokenizer.
            `read` fills these in.
        noise: For each pair, the noise on its corrupt prompt's embeddings. `noised` fills these in.

    Attributes:
        about: What a built-in task tests, in plain words: its `"behaviour"`, a `"sentence"` on its prompts and
            answers, and what each of its `"slots"` is. It is None for your own tasks, and once the pairs or the
            answers are changed.
    """

    def __init__(
        self,
        clean: Iterable[Prompt],
        corrupt: Iterable[Prompt] | None = None,
        answers: Iterable[Answer] | str | None = None,
        wrong_answers: Iterable[Answer] | str | None = None,
        bos: bool = True,
        *,
        reduce: str = "logsumexp",
        slots: Iterable[Mapping[str, Sequence[Sequence[int]]]] | None = None,
        name: str = "task",
        chat: bool | None = None,
        prefill: Iterable[str] | str | None = None,
        corrupt_prefill: Iterable[str] | str | None = None,
        as_written: bool = False,
        id_words: Mapping[int, str] | None = None,
        noise: Iterable[Recipe] | None = None,
    ) -> None:
        check_choice("reduce", reduce, ("logsumexp", "max"))
        self.bos, self.reduce, self.name = bool(bos), reduce, str(name)
        self.as_written = bool(as_written)
        self.id_words = {int(token): str(word) for token, word in dict(id_words or {}).items()}
        self.about: dict[str, Any] | None = None
        prompts = cells.column(clean, "clean")
        others = None if corrupt is None else cells.column(corrupt, "corrupt", len(prompts) or None)
        prefill, corrupt_prefill = (
            None if texts is None else cells.column(texts, what, len(prompts) or None)
            for what, texts in [("prefill", prefill), ("corrupt_prefill", corrupt_prefill)]
        )
        self.chat = _is_chat(chat, [*prompts, *(others or ())], [*(prefill or ()), *(corrupt_prefill or ())])
        prompt = partial(cells.prompt, chat=self.chat)
        self.clean = [prompt(value, "clean", i) for i, value in enumerate(prompts)]
        if not self.clean:
            raise ValueError(
                "The task is empty. Give at least one pair, as in "
                "Task(['The nurse said that'], ['The man said that'], [' she'], [' he'])."
            )

        def checked(values: Any, what: str, check: Any) -> Any:
            if values is None:
                return None
            return [check(value, what, i) for i, value in enumerate(cells.column(values, what, len(self)))]

        self.corrupt: list[Prompt] | None = checked(others, "corrupt", prompt)
        self.answers: list[Answer] | None = checked(answers, "answers", cells.answer)
        self.wrong_answers: list[Answer] | None = checked(wrong_answers, "wrong_answers", cells.answer)
        if corrupt_prefill is not None and corrupt is None:
            raise ValueError("There is a corrupt_prefill, but no corrupt prompts. Give them, or leave it out.")
        self.prefill: list[str] | None = None
        self.corrupt_prefill: list[str] | None = None
        if self.chat:
            self.prefill = checked("" if prefill is None else prefill, "prefill", cells.prefill)
            self.corrupt_prefill = checked(corrupt_prefill, "corrupt_prefill", cells.prefill)
        self.slots: list[dict[str, Slot]] = checked(slots, "slots", self._slots) or [{} for _ in self.clean]
        self.noise: list[Recipe] | None = checked(noise, "noise", lambda r, _, i: checked_recipe(r, self.slots[i]))
        # Padding is judged on the whole batch of ids as it was given, so that a part of the task reads the same.
        self._id_batches = [] if self.chat else id_batches((clean, self.clean), (corrupt, self.corrupt or []))

    @classmethod
    def from_template(
        cls,
        template: Prompt | Sequence[Prompt],
        clean: Sequence[Mapping[str, object]],
        corrupt: Sequence[Mapping[str, object]] | None = None,
        answers: Iterable[Answer] | str | None = None,
        wrong_answers: Iterable[Answer] | str | None = None,
        **options: Any,
    ) -> "Task":
        """Fill a template, or one for each pair. Its fields become slots, which `positions=` can name.

        `corrupt` need hold only the fields that change. In a chat task, the template may be a list of messages, and
        `prefill=` may have fields too.

        >>> Task.from_template("The {who} said that", [{"who": "nurse"}], [{"who": "man"}], " she", " he").corrupt
        ['The man said that']
        """
        count = len(clean)
        templates = [template] * count if cells.are_messages(template) else cells.column(template, "template", count)
        prefill = options.get("prefill")
        prefills = cells.column("" if prefill is None else prefill, "prefill", count)
        other = options.get("corrupt_prefill")
        other_prefills = prefills if other is None else cells.column(other, "corrupt_prefill", count)
        changes = [{}] * count if corrupt is None else cells.column(corrupt, "corrupt", count)
        ours = [fill(templates[i], prefills[i], values, i) for i, values in enumerate(clean)]
        theirs = [fill(templates[i], other_prefills[i], {**clean[i], **changes[i]}, i) for i in range(count)]
        slots = [_shared(a.spans, b.spans) for a, b in zip(ours, theirs, strict=True)]
        if prefill is not None:
            options["prefill"] = [each.prefill for each in ours]
        if other is not None or any(a.prefill != b.prefill for a, b in zip(ours, theirs, strict=True)):
            options["corrupt_prefill"] = [each.prefill for each in theirs]
        corrupted = None if corrupt is None else [each.prompt for each in theirs]
        return cls([each.prompt for each in ours], corrupted, answers, wrong_answers, slots=slots, **options)

    @classmethod
    def read(
        cls,
        path: Origin,
        *,
        columns: Mapping[str, str | None] | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
        **options: Any,
    ) -> "Task":
        """Read a table with the columns `clean`, `corrupt`, `answers` and `wrong_answers`.

        A table whose prompts are messages, or that has a column `prefill`, is a chat task.

        Args:
            path: A CSV, TSV, Excel, Parquet, JSON or JSON Lines file, a pandas frame or a Hugging Face data set.
            columns: The table's own names, as in `{"corrupt": "edited"}`, or None for one that it lacks. For
                token ids the keys are `answer_ids`, `wrong_answer_ids`, `clean_ids` and `corrupt_ids`.
            encoding: That of a text file, if it is not Unicode.
            sheet: That of a workbook, if several have such a table.
            options: Those of `Task`. `as_written` also accepts rows that look shifted or merged.
        """
        with Source(path, encoding, sheet, bool(options.get("as_written"))).named() as source:
            return cls(**reading.read_task(source, columns or {}, options))

    def to_table(self, path: files.PathLike, *, overwrite: bool = False) -> Path:
        """Write the pairs as `.xlsx`, `.csv` or `.tsv`, in which no text runs as a formula."""
        if self.noise is not None:
            raise ValueError("A table would lose the task's noise. Use task.save, or write the task before noised().")
        frame = self.to_frame()
        ids = {name: name.removesuffix("s") + "_ids" for name in frame if all(map(cells.holds_ids, frame[name]))}
        return write_table(frame.rename(columns=ids), path, overwrite)

    def save(self, path: files.PathLike, *, overwrite: bool = False) -> Path:
        """Write the task as a JSON file that `Task.read` opens."""
        if Path(path).suffix.lower() != ".json":
            raise ValueError(f"Tasks are saved as .json, not as {path}. For a table, use task.to_table.")
        return files.write(path, json.dumps({**self._settings(), **self._content()}, indent=1), overwrite)

    def __len__(self) -> int:
        return len(self.clean)

    def __getitem__(self, which: int | slice | Iterable[int]) -> "Task":
        """The task with only these pairs."""
        key: Any = list(which) if isinstance(which, Iterable) else which
        chosen = np.atleast_1d(np.arange(len(self))[key])
        return self._with({what: [values[i] for i in chosen] for what, values in self._columns().items()}, self.about)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Task) and self._content() == other._content()

    def __repr__(self) -> str:
        return f"Task({self.name!r}, {len(self):,} pairs, the first {self.clean[0]!r})"

    def _repr_html_(self) -> str:
        return str(self.to_frame().to_html(max_rows=10, show_dimensions=True))

    def sample(self, n: int, seed: int = 0) -> "Task":
        """`n` pairs at random, without replacement."""
        check_count("n", n, len(self))
        return self[np.random.default_rng(seed).permutation(len(self))[:n]]

    def split(self, *sizes: float, seed: int = 0, group: bool = True) -> tuple["Task", ...]:
        """Random disjoint parts: one for each size, a share or a count, and one with any pairs left over.

        `train, test = task.split(0.8)`, or `train, validation, test = task.split(100, 50)`.

        Args:
            group: Keep pairs that share a prompt together, so that no part's clean prompt occurs in another part. The
                sizes may then be approximate. If too many pairs are linked, those that would join two parts are left
                out, with a warning. False splits pair by pair, and the parts may then share prompts.
        """
        clean = self._identities("clean")
        corrupt = [None] * len(self) if self.corrupt is None else self._identities("corrupt")
        parts = splitting.split(list(zip(clean, corrupt, strict=True)), sizes, seed, group)
        return tuple(self[part] for part in parts)

    def against(self, partners: Iterable[int]) -> "Task":
        """The task in which pair `i` has the clean prompt of pair `partners[i]` as its corrupt prompt.

        If there are no wrong answers, the partners' answers become those. `circuits.pair_up` chooses partners for you.
        """
        others = self[cells.column(partners, "partners", len(self))]
        columns = self._columns() | {"corrupt": others.clean, "wrong_answers": self.wrong_answers or others.answers}
        columns["corrupt_prefill"] = None if others.prefill == self.prefill else others.prefill
        columns["slots"] = list(map(_shared, self.spans("clean"), others.spans("clean")))
        return self._with(columns | {"noise": None})

    def noised(self, positions: str | int, *, scale: float = 3, samples: int = 10, seed: int = 0) -> "Task":
        """The task whose corrupt prompts are the clean ones, with Gaussian noise on some tokens' embeddings.

        Each pair becomes `samples` pairs in a row, each with a draw of its own. Any corrupt prompts are dropped.

        Args:
            positions: The tokens that get noise: a slot such as `"subject"`, an index, or several joined by `+`.
            scale: The noise's standard deviation, in units of that of the model's embedding matrix.
            seed: With the prompt's tokens, it decides the draws.
        """
        check_count("samples", samples)
        if self.noise is not None:
            raise ValueError("This task has noise already. Call noised on the task that it was made from.")
        copies = self[np.arange(len(self)).repeat(samples)]
        recipe = {"positions": positions, "scale": scale, "seed": seed}
        columns = copies._columns() | {"corrupt": copies.clean, "corrupt_prefill": None}
        columns["slots"] = list(map(_shared, copies.spans("clean"), copies.spans("clean")))
        return self._with(columns | {"noise": [{**recipe, "sample": n % samples} for n in range(len(copies))]})

    def with_answers(
        self, answers: Iterable[Answer] | str, wrong_answers: Iterable[Answer] | str | None = None
    ) -> "Task":
        """The same prompts with other answers, and with no wrong answers unless those are given too.

        Replies from `circuits.generate` are taken `as_written`, since the model has put their spaces where they are.
        """
        task = self._with(self._columns() | {"answers": answers, "wrong_answers": wrong_answers})
        task.as_written |= getattr(answers, "method", None) == "generate"
        return task

    def swapped(self) -> "Task":
        """The task with its clean and corrupt prompts exchanged, and its answers and wrong answers too."""
        if self.corrupt is None:
            raise ValueError("This task has no corrupt prompts to swap with. Give it some.")
        if self.noise is not None:
            raise ValueError("Only corrupt prompts can have noise. To run those, give a method direction='denoise'.")
        slots = [{name: slot[::-1] for name, slot in pair.items()} for pair in self.slots]
        answers = {"answers": self.wrong_answers, "wrong_answers": self.answers}
        prefills = {"prefill": self.prefill}
        if self.corrupt_prefill is not None:
            prefills = {"prefill": self.corrupt_prefill, "corrupt_prefill": self.prefill}
        return self._with({"clean": self.corrupt, "corrupt": self.clean, "slots": slots, **answers, **prefills})

    def spaced(self) -> "Task":
        """The task with each answer as a new word: one space before it, and none at the end of a prompt.

        Spreadsheets make such spaces hard to see and to type. Token ids stay as they are. In a chat task it is the
        prefill that loses its final space, and an answer that no prefill precedes stays as it is.
        """

        def word(answer: Any) -> Any:
            if isinstance(answer, list):
                return list(map(word, answer))
            return f" {answer.strip(' ')}" if isinstance(answer, str) else answer

        def trimmed(prompt: Prompt) -> Prompt:
            return prompt.rstrip(" ") if isinstance(prompt, str) else prompt

        columns = self._columns()
        for what in columns.keys() & ({"prefill", "corrupt_prefill"} if self.chat else {"clean", "corrupt"}):
            columns[what] = list(map(trimmed, columns[what]))
        follows_text = [bool(text) for text in columns["prefill" if self.chat else "clean"]]
        for what in columns.keys() & {"answers", "wrong_answers"}:
            columns[what] = [word(a) if follows else a for a, follows in zip(columns[what], follows_text, strict=True)]
        return self._with(columns, self.about)

    def to_frame(self) -> pd.DataFrame:
        frame = pd.DataFrame(self._columns()).drop(columns=["slots", "noise"], errors="ignore")
        return frame if self.noise is None else frame.join(pd.DataFrame(self.noise).add_prefix("noise_"))

    @property
    def slot_names(self) -> list[str]:
        """The slots that every pair has."""
        return [name for name in self.slots[0] if all(name in pair for pair in self.slots)]

    @property
    def digest(self) -> str:
        """A hash of the pairs and settings, whatever their order."""
        pairs = sorted(json.dumps(pair, sort_keys=True) for pair in self._content()["prompts"])
        return digest(self.bos, self.reduce, pairs)

    def prompts(self, side: str) -> list[tuple[Prompt, str]]:
        """The `"clean"` or the `"corrupt"` prompts, each with its prefill. The clean ones stand in for missing ones."""
        check_choice("side", side, Slot._fields)
        return [self._prompt(side, index) for index in range(len(self))]

    def spans(self, side: str) -> list[dict[str, Span]]:
        """Where the slots are in each of the `"clean"` or the `"corrupt"` prompts."""
        check_choice("side", side, Slot._fields)
        return [{name: getattr(slot, side) for name, slot in slots.items()} for slots in self.slots]

    def _prompt(self, side: str, index: int) -> tuple[Prompt, str]:
        prompts, prefills = self.clean, self.prefill
        if side == "corrupt":
            prompts, prefills = self.corrupt or prompts, self.corrupt_prefill or prefills
        return prompts[index], prefills[index] if prefills else ""

    def _identities(self, side: str) -> list[Any]:
        """A value for each prompt, which is equal where the model would read the same."""
        return [
            json.dumps([conversations.messages_of(prompt) if self.chat else prompt, prefill], sort_keys=True)
            for prompt, prefill in self.prompts(side)
        ]

    def _columns(self) -> dict[str, list[Any]]:
        present = {what: getattr(self, what) for what in reading.FIELDS if getattr(self, what) is not None}
        return {what: values for what, values in present.items() if what != "slots" or any(values)}

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in reading.SETTINGS}

    def _content(self) -> dict[str, Any]:
        columns = self._columns()
        pairs = [dict(zip(columns, pair, strict=True)) for pair in zip(*columns.values(), strict=True)]
        # A release that knows no chat tasks or no noise must refuse such a task, and can still open the others.
        kind = {"format": 2, "chat": True} if self.chat else {"format": 1}
        if self.noise is not None:
            kind["format"] = reading.FORMAT
        return {**kind, "bos": self.bos, "reduce": self.reduce, "prompts": pairs}

    def _with(self, columns: Mapping[str, Any], about: dict[str, Any] | None = None) -> "Task":
        task = Task(**columns, **self._settings())
        task._id_batches, task.about = self._id_batches, about
        return task

    def _slots(self, slots: Any, what: str, index: int) -> dict[str, Slot]:
        sides = [self._prompt(side, index) for side in Slot._fields]
        prompts = [conversations.own_text(prompt, prefill) if self.chat else prompt for prompt, prefill in sides]
        try:
            found = {name: Slot(*((int(a), int(b)) for a, b in spans)) for name, spans in slots.items()}
        except (AttributeError, OverflowError, TypeError, ValueError):
            raise ValueError(f"pair {index}: {what} must map names to two [start, end] spans, not {slots!r}.") from None
        for name, slot in found.items():
            if name in _POSITION_WORDS or not str(name).isidentifier():
                raise ValueError(f"A slot cannot be called {name!r}. Use a plain word other than {_POSITION_WORDS}.")
            if not all(0 <= a < b <= len(prompt) for (a, b), prompt in zip(slot, prompts, strict=True)):
                raise ValueError(f"pair {index}: the slot {name!r} is empty or outside its prompt. Give it some text.")
        return found


def as_fields(task: Task) -> dict[str, Any]:
    """All that there is to a task, as JSON can hold it. A result keeps its task in this form."""
    settings = {**task._settings(), "about": task.about}
    return dict(json.loads(json.dumps({**task._columns(), **settings, "id_batches": task._id_batches})))


def from_fields(fields: Mapping[str, Any]) -> Task:
    task = Task(**{name: value for name, value in fields.items() if name not in ("id_batches", "about")})
    task.about = fields.get("about")
    task._id_batches = [IdBatch(list(map(tuple, rows)), is_array) for rows, is_array in fields["id_batches"]]
    return task


def _is_chat(chat: bool | None, prompts: Sequence[Any], prefills: Sequence[Any]) -> bool:
    if chat not in (True, False, None):
        raise ValueError(f"chat must be True or False, not {chat!r:.80}.")
    has_messages = any(map(cells.are_messages, prompts))
    if chat is None:
        return bool(prefills) or has_messages
    if not chat and (any(prefills) or has_messages):
        raise ValueError(
            f"The task has {'messages' if has_messages else 'a prefill'}, which only a chat task can have, but chat is "
            "False. Pass chat=True (--chat), or write each prompt as one plain text."
        )
    return bool(chat)


def _shared(clean: Mapping[str, Span], corrupt: Mapping[str, Span]) -> dict[str, Slot]:
    """The slots that both prompts of a pair have."""
    return {name: Slot(span, corrupt[name]) for name, span in clean.items() if name in corrupt}
