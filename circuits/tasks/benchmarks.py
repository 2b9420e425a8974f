"""MNLI, HANS, QQP and PAWS from their original files, and labelled texts as a task for a trained classifier."""

import ast
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from circuits.tasks.labelled import COLUMNS, Labelled
from circuits.tasks.tables.formats import Origin, Source
from circuits.tasks.task import Task
from circuits.tasks.texts import framed
from interventions.core.errors import unknown
from interventions.model import Model, name_of, shape_of

INFERENCE, PARAPHRASE = ("entailment", "neutral", "contradiction"), ("not_duplicate", "duplicate")
_SYNONYMS = {"notentailment": "nonentailment", "contradictory": "contradiction"}
_SYNONYMS |= dict.fromkeys(("paraphrase", "equivalent"), "duplicate")
_SYNONYMS |= dict.fromkeys(("notparaphrase", "nonparaphrase", "notequivalent", "nonduplicate"), "notduplicate")
_ABOUT_INFERENCE = {
    "behaviour": "natural language inference",
    "sentence": "A prompt is a premise and a hypothesis, and its answer says whether the premise entails the "
    "hypothesis, against the other labels.",
    "slots": {"text_a": "the premise", "text_b": "the hypothesis"},
}
_ABOUT_PARAPHRASE = {
    "behaviour": "paraphrase detection",
    "sentence": "A prompt is two texts, and its answer says whether they mean the same, against the other label.",
    "slots": {"text_a": "the first text", "text_b": "the second text"},
}


def read_mnli(path: Origin) -> Labelled:
    """GLUE's or MultiNLI's file. Pairs on which the annotators did not agree, labelled `-`, are left out."""
    return _read(path, {name: name for name in INFERENCE}, _ABOUT_INFERENCE)[0]


def read_qqp(path: Origin) -> Labelled:
    """GLUE's file. 1 is `duplicate`."""
    labels = {"0": PARAPHRASE[0], "1": PARAPHRASE[1], **{name: name for name in PARAPHRASE}}
    return _read(path, labels, _ABOUT_PARAPHRASE)[0]


def read_paws(path: Origin) -> Labelled:
    """PAWS-QQP or PAWS-Wiki, with QQP's labels."""
    return read_qqp(path)


def read_hans(path: Origin) -> dict[str, Labelled]:
    """The pairs of each subcase. `for_classifier` merges neutral and contradiction into their `non-entailment`."""
    pairs, subcases = _read(
        path, {name: name for name in ("entailment", "non-entailment")}, _ABOUT_INFERENCE, "subcase"
    )
    parts = {name: pairs[[found == name for found in subcases]] for name in dict.fromkeys(subcases)}
    for name, part in parts.items():
        part.name = name
    return parts


def _read(path: Origin, labels: Mapping[str, str], about: dict[str, Any], *more: str) -> tuple[Labelled, list[Any]]:
    fields = "text", "second", "label", *more
    with Source(path).named() as source:
        found = source.columns({**COLUMNS, "subcase": ("subcase",)}, {}, fields, quoted_tsv=False)
        rows = [[_text(cell) for cell in row] for row in zip(*map(found.__getitem__, fields), strict=True)]
        whole = [row for row in rows if all(row) and row[2] != "-"]
        for row in whole:
            if row[2] not in labels:
                raise unknown("label", row[2], labels, ". Write labels by name, since numbers are ordered variously")
        if broken := sum(not all(row) for row in rows):
            warnings.warn(
                f"{source}: {broken:,} of {len(rows):,} rows lack a text or label, and are left out.", stacklevel=3
            )
        texts, classes = [(row[0], row[1]) for row in whole], dict.fromkeys(labels.values())
        pairs = Labelled(texts, [labels[row[2]] for row in whole], classes, source.name)
        pairs.about = about
        return pairs, [row[-1] for row in whole]


def _text(cell: object) -> str:
    """PAWS-QQP's own script writes its sentences as Python's bytes."""
    text = "" if cell is None else str(cell).strip()
    if re.fullmatch(r"""b(['"])(?:\\(?:[\\'"nrt]|x[0-9a-f]{2})|(?!\1)[ -\[\]-~])*\1""", text):
        return str(ast.literal_eval(text).decode(errors="replace"))
    return text


def outputs_for(label: str, outputs: Sequence[str]) -> list[int]:
    """The outputs that count as `label`, by name. Non-entailment is neutral and contradiction, and they are it."""
    wanted, *names = (_SYNONYMS.get(name, name) for name in map(_plain, [label, *outputs]))
    merged = {"nonentailment": INFERENCE[1:], **dict.fromkeys(INFERENCE[1:], ("nonentailment",))}
    return [
        index for index, name in enumerate(names) if name in ([wanted] if wanted in names else merged.get(wanted, ()))
    ]


def _plain(label: str) -> str:
    return re.sub(r"(?<=[^\W\d_])[-_ ](?=[^\W\d_])", "", label.strip().casefold())


def for_classifier(model: Model, texts: Labelled, max_length: int | None = None) -> Task:
    """A task whose logit difference is above 0 exactly where the classifier is right.

    Labels are matched by name. The classifier chooses among all its outputs, and only then are they merged.
    Texts are cut to `max_length` tokens. Without it, a text that is longer than the context is refused.
    """
    shape = shape_of(model)
    if not shape.labels:
        raise ValueError(f"{name_of(model)} is no classifier. Give one, or a Task in place of labelled texts.")
    right = {label: outputs_for(label, shape.labels) for label in dict.fromkeys(texts.labels)}
    for label, outputs in right.items():
        if not outputs:
            raise ValueError(
                f"{texts.name} has the label {label!r}, but the outputs of {name_of(model)} are called "
                f"{', '.join(shape.labels)}, so which one that is cannot be read. Give their names in the model's "
                "own order, as --labels or circuits.load(folder, labels=[...])."
            )
    answers: list[Any] = [right[label] for label in texts.labels]
    wrong: list[Any] = [[output for output in range(len(shape.labels)) if output not in own] for own in answers]
    prompts, long = framed(model.tokenizer, texts.texts, min(max_length or shape.n_ctx, shape.n_ctx))
    if long and max_length is None:
        raise ValueError(
            f"text {long[0]} of {texts.name} ({len(long):,} in all) exceeds the model's context. To cut such texts, "
            f"pass max_length={shape.n_ctx}."
        )
    task = Task(map(list, prompts), None, answers, wrong, reduce="max", name=texts.name)
    task.about = texts.about
    return task
