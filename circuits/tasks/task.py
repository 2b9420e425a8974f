"""A task is text: it meets a tokenizer only when a method runs, so one task serves every model."""

import json
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from string import Formatter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from circuits.io import files
from circuits.io.spreadsheets import write_table
from circuits.io.tables import Origin, Source
from circuits.tasks import cells, reading
from circuits.tasks.cells import Answer, Prompt
from circuits.tasks.texts import digest
from circuits.tasks.unpadding import id_batches
from interventions.errors import check_choice, check_count

Span = tuple[int, int]

_POSITION_WORDS = ("all", "last", "each")


class Slot(NamedTuple):
    """Where a named part stands in a pair's two prompts, as start and end characters."""

    clean: Span
    corrupt: Span


class Task:
    """Pairs of prompts that differ in the behaviour under study.

    Args:
        clean: The prompts, as text or as token ids. Ids lose their padding, and nothing is added to them. For an
            encoder, the text may hold a `[MASK]`, and two texts are a tuple or are joined by `[SEP]`.
        corrupt: A counterfactual for each, of any length. Not needed for zero or mean ablation.
        answers: What each clean prompt should give, with its leading space: text of one or more tokens, a
            token id, or a list of these for a set of answers. A single string serves every pair.
        wrong_answers: The foils, in the same form.
        bos: Whether prompts start with a beginning-of-sequence token, if the tokenizer has one.
        reduce: How a set of answers is valued: `"logsumexp"`, or `"max"` for its best member.
        slots: For each pair, `{name: (clean_span, corrupt_span)}`. `from_template` fills these in.
        name: A label for results and reports.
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
    ) -> None:
        check_choice("reduce", reduce, ("logsumexp", "max"))
        self.bos, self.reduce, self.name = bool(bos), reduce, str(name)
        self.clean = [cells.prompt(value, "clean", i) for i, value in enumerate(cells.column(clean, "clean"))]
        if not self.clean:
            raise ValueError(
                "The task is empty. Give at least one pair, as in "
                "Task(['The nurse said that'], ['The man said that'], [' she'], [' he'])."
            )

        def checked(values: Any, what: str, check: Any) -> Any:
            if values is None:
                return None
            return [check(value, what, i) for i, value in enumerate(cells.column(values, what, len(self)))]

        self.corrupt: list[Prompt] | None = checked(corrupt, "corrupt", cells.prompt)
        self.answers: list[Answer] | None = checked(answers, "answers", cells.answer)
        self.wrong_answers: list[Answer] | None = checked(wrong_answers, "wrong_answers", cells.answer)
        self.slots: list[dict[str, Slot]] = checked(slots, "slots", self._slots) or [{} for _ in self.clean]
        # Padding is judged on the whole batch of ids as it was given, so that a part of the task reads the same.
        self._id_batches = id_batches((clean, self.clean), (corrupt, self.corrupt or []))

    @classmethod
    def from_template(
        cls,
        template: str | Sequence[str],
        clean: Sequence[Mapping[str, object]],
        corrupt: Sequence[Mapping[str, object]] | None = None,
        answers: Iterable[Answer] | str | None = None,
        wrong_answers: Iterable[Answer] | str | None = None,
        **options: Any,
    ) -> "Task":
        """Fill a template, or one for each pair. Its fields become slots, which `positions=` can name.

        `corrupt` need hold only the fields that change.

        >>> Task.from_template("The {who} said that", [{"who": "nurse"}], [{"who": "man"}], " she", " he").corrupt
        ['The man said that']
        """
        templates = cells.column(template, "template", len(clean))
        changes = [{}] * len(clean) if corrupt is None else cells.column(corrupt, "corrupt", len(clean))
        ours = [_fill(*pair, i) for i, pair in enumerate(zip(templates, clean, strict=True))]
        theirs = [_fill(templates[i], {**clean[i], **changes[i]}, i) for i in range(len(clean))]
        slots = [{name: (a[name], b[name]) for name in a} for (_, a), (_, b) in zip(ours, theirs, strict=True)]
        corrupted = None if corrupt is None else [text for text, _ in theirs]
        return cls([text for text, _ in ours], corrupted, answers, wrong_answers, slots=slots, **options)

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

        Args:
            path: A CSV, TSV, Excel, Parquet, JSON or JSON Lines file, a pandas frame or a Hugging Face data set.
            columns: The table's own names, as in `{"corrupt": "counterfactual"}`, or None for one that it lacks. For
                token ids the keys are `answer_ids`, `wrong_answer_ids`, `clean_ids` and `corrupt_ids`.
            encoding: That of a text file, if it is detected wrongly.
            sheet: That of a workbook, if several have such a table.
            options: Those of `Task`.
        """
        with Source(path, encoding, sheet).named() as source:
            return cls(**{"name": source.name, **reading.read_task(source, columns or {}), **options})

    def to_table(self, path: files.PathLike, *, overwrite: bool = False) -> Path:
        """Write the pairs as `.xlsx`, `.csv` or `.tsv`, in which no text runs as a formula."""
        frame = self.to_frame()
        ids = {name: name.removesuffix("s") + "_ids" for name in frame if all(map(cells.holds_ids, frame[name]))}
        return write_table(frame.rename(columns=ids), path, overwrite)

    def save(self, path: files.PathLike, *, overwrite: bool = False) -> Path:
        """Write the task as a JSON file that `Task.read` opens."""
        if Path(path).suffix.lower() != ".json":
            raise ValueError(f"Tasks are saved as .json, not as {path}. For a table, use task.to_table.")
        return files.write(path, json.dumps({"name": self.name, **self._content()}, indent=1), overwrite)

    def __len__(self) -> int:
        return len(self.clean)

    def __getitem__(self, which: int | slice | Iterable[int]) -> "Task":
        """The task with only these pairs."""
        key: Any = list(which) if isinstance(which, Iterable) else which
        chosen = np.atleast_1d(np.arange(len(self))[key])
        return self._with({what: [values[i] for i in chosen] for what, values in self._columns().items()})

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

    def split(self, *sizes: float, seed: int = 0) -> tuple["Task", ...]:
        """Random disjoint parts: one for each size, a share or a count, and one with any pairs left over.

        `train, test = task.split(0.8)`, or `train, validation, test = task.split(100, 50)`.
        """
        total = len(self)
        ends = np.cumsum([size if isinstance(size, Integral) else size * total for size in sizes or (0.5,)])
        cuts = [0, *ends.round().astype(int)]
        cuts += [total] if cuts[-1] < total or len(cuts) == 2 else []
        if cuts[-1] > total or min(np.diff(cuts)) < 1:
            raise ValueError(f"{total} pairs cannot be split into parts of {sizes}: each needs at least one pair.")
        order = np.random.default_rng(seed).permutation(total)
        return tuple(self[part] for part in np.split(order, cuts[1:-1]))

    def swapped(self) -> "Task":
        """The task with its clean and corrupt prompts exchanged, and its answers and wrong answers too."""
        if self.corrupt is None:
            raise ValueError("This task has no corrupt prompts to swap with. Give it some.")
        slots = [{name: slot[::-1] for name, slot in pair.items()} for pair in self.slots]
        answers = {"answers": self.wrong_answers, "wrong_answers": self.answers}
        return self._with({"clean": self.corrupt, "corrupt": self.clean, "slots": slots, **answers})

    def spaced(self) -> "Task":
        """The task with each answer as a new word: one space before it, and none at the end of a prompt.

        Spreadsheets make such spaces hard to see and to type. Token ids stay as they are.
        """

        def word(answer: Any) -> Any:
            if isinstance(answer, list):
                return list(map(word, answer))
            return f" {answer.strip(' ')}" if isinstance(answer, str) else answer

        def trimmed(prompt: Prompt) -> Prompt:
            return prompt.rstrip(" ") if isinstance(prompt, str) else prompt

        rules, columns = {"clean": trimmed, "corrupt": trimmed, "answers": word, "wrong_answers": word}, self._columns()
        return self._with(columns | {what: list(map(rules[what], columns[what])) for what in rules if what in columns})

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame({what: values for what, values in self._columns().items() if what != "slots"})

    @property
    def slot_names(self) -> list[str]:
        """The slots that every pair has."""
        return [name for name in self.slots[0] if all(name in pair for pair in self.slots)]

    @property
    def digest(self) -> str:
        """A hash of the pairs and settings, whatever their order."""
        pairs = sorted(json.dumps(pair, sort_keys=True) for pair in self._content()["prompts"])
        return digest(self.bos, self.reduce, pairs)

    def _columns(self) -> dict[str, list[Any]]:
        present = {what: getattr(self, what) for what in reading.FIELDS if getattr(self, what) is not None}
        return {what: values for what, values in present.items() if what != "slots" or any(values)}

    def _content(self) -> dict[str, Any]:
        columns = self._columns()
        pairs = [dict(zip(columns, pair, strict=True)) for pair in zip(*columns.values(), strict=True)]
        return {"format": reading.FORMAT, "bos": self.bos, "reduce": self.reduce, "prompts": pairs}

    def _with(self, columns: Mapping[str, Any]) -> "Task":
        task = Task(**columns, bos=self.bos, reduce=self.reduce, name=self.name)
        task._id_batches = self._id_batches
        return task

    def _slots(self, slots: Any, what: str, index: int) -> dict[str, Slot]:
        prompts = self.clean[index], (self.corrupt or self.clean)[index]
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


def _fill(template: str, values: Mapping[str, object], index: int) -> tuple[str, dict[str, Span]]:
    """The filled template, and the span of each field. A repeated field is `name`, then `name_2`, ..."""
    text, spans, seen = "", {}, []
    for literal, field, spec, _ in Formatter().parse(template):
        text += literal
        if field is None:
            continue
        if field not in values:
            raise ValueError(f"pair {index}: {template!r} needs {field!r}, but only {list(values)} were given.")
        seen.append(field)
        filled = format(values[field], spec or "")
        spans[field if seen.count(field) == 1 else f"{field}_{seen.count(field)}"] = (len(text), len(text + filled))
        text += filled
    return text, spans
