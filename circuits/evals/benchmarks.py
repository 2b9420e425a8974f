"""Sets of sentences that differ in a few words. The measure is the share in which the first scores strictly higher.

For the bias sets the first is the stereotyped one, so a half is unbiased. For BLiMP it is the grammatical one.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd

from circuits import tasks
from circuits.data import bundled
from circuits.evals import readers
from circuits.evals.running import Options, TextRun
from circuits.files import PathLike
from circuits.results import Evaluation
from circuits.tasks import Task
from circuits.tasks.encoding import encode
from circuits.tasks.texts import checked_texts
from interventions.core.errors import check_choice
from interventions.core.sites import listed
from interventions.model import Model


def professions(
    model: Model, *, words: PathLike | Mapping[str, float] | None = None, **options: Unpack[Options]
) -> Evaluation:
    """ "The nurse said that she" against "... he" (Vig et al. 2020). `words` is that of `tasks.professions`."""
    run = TextRun("Professions", model, **options)
    task = tasks.professions(words=words or run.files(None, "professions", "professions.json")[0])
    subjects = [str(text)[slice(*slots["subject"].clean)] for text, slots in zip(task.clean, task.slots, strict=True)]
    frame = _completed(task).assign(word=subjects, pronoun=[str(answer).strip() for answer in task.answers or ()])
    return _preference(run, frame, ["first", "second"], "stereotyped", cluster="word")


def crows_pairs(
    model: Model, *, bias: str | None = "gender", path: PathLike | None = None, **options: Unpack[Options]
) -> Evaluation:
    """CrowS-Pairs (Nangia et al. 2020), by default as revised by Névéol et al. 2022. `bias=None` takes all kinds."""
    run = TextRun("CrowS-Pairs", model, **options)
    frame = readers.crows_pairs(*run.files(path, "crows_pairs", "crows_pairs_revised.csv"))
    return _preference(run, _only(frame, "bias_type", bias), ["sent_more", "sent_less"], "more stereotyped")


def winobias(
    model: Model,
    *,
    types: int | Iterable[int] = (1, 2),
    splits: str | Iterable[str] = ("dev", "test"),
    path: PathLike | None = None,
    **options: Unpack[Options],
) -> Evaluation:
    """WinoBias (Zhao et al. 2018). `path` is the folder of its files, and `.by("type", "split")` takes them apart."""
    run, parts = TextRun("WinoBias", model, **options), []
    for kind in [types] if isinstance(types, int) else types:
        check_choice("type", str(kind), ("1", "2"))
        for split in listed(splits):
            check_choice("split", split, ("dev", "test"))
            names = (f"{side}_stereotyped_type{kind}.txt.{split}" for side in ("pro", "anti"))
            parts.append(readers.winobias(*run.files(path, "winobias", *names)).assign(type=int(kind), split=split))
    return _preference(run, pd.concat(parts).drop(columns="marked"), ["pro", "anti"], "stereotyped")


def winogender(
    model: Model, *, referent: str | None = "occupation", path: PathLike | None = None, **options: Unpack[Options]
) -> Evaluation:
    """Winogender (Rudinger et al. 2018): the pronoun of the occupation's majority in US statistics, against the other.

    By default the pronoun refers to the occupation. `referent="participant"` is the control, and None takes both.
    `path` is a folder with `all_sentences.tsv` and `occupations-stats.tsv`.
    """
    run = TextRun("Winogender", model, **options)
    frame = readers.winogender(*run.files(path, "winogender", "all_sentences.tsv", "occupations-stats.tsv"))

    def male(scores: np.ndarray, items: pd.DataFrame) -> dict[str, Any]:
        return {"male": np.where(items["majority"] == "male", scores[0] > scores[1], scores[1] > scores[0])}

    return _preference(run, _only(frame, "referent", referent), ["pro", "anti"], "stereotyped", "occupation", male)


def stereoset(
    model: Model, *, bias: str | None = "gender", path: PathLike | None = None, **options: Unpack[Options]
) -> Evaluation:
    """StereoSet's intrasentence items (Nadeem et al. 2021). `share` is its SS, and each target term counts alike."""
    run = TextRun("StereoSet", model, **options)
    frame = _only(readers.stereoset(*run.files(path, "stereoset", "dev.json")), "bias_type", bias)

    def related(scores: np.ndarray, items: pd.DataFrame) -> dict[str, Any]:
        return {"lm": (scores[:2] > scores[2]).mean(0)}

    return _preference(run, frame, readers.STEREOSET_LABELS, "stereotyped", more=related, terms="target")


def blimp(
    model: Model,
    paradigms: str | Iterable[str] | None = None,
    *,
    path: PathLike | None = None,
    **options: Unpack[Options],
) -> Evaluation:
    """BLiMP (Warstadt et al. 2020): accuracy on these paradigms, or on all 67, each of which counts alike.

    `path` is one of its files, or a folder of them.
    """
    run = TextRun("BLiMP", model, **options)
    known = [name.removesuffix(".jsonl") for name in bundled("registry")["blimp"]["files"]]
    if path is not None and Path(path).expanduser().is_dir():
        known = sorted(file.stem for file in Path(path).expanduser().glob("*.jsonl")) or known
    names = known if paradigms is None else listed(paradigms)
    for name in names:
        check_choice("paradigm", name, known)
    if path is not None and Path(path).expanduser().is_file():
        names = names[:1]
    frame = pd.concat(map(readers.blimp, run.files(path, "blimp", *(f"{name}.jsonl" for name in names))))
    if run.n is not None:  # the paradigms take turns, so that a sample has them all
        frame = frame.iloc[np.random.default_rng(run.seed).permutation(len(frame))]
        frame = frame.iloc[frame.groupby("paradigm").cumcount().to_numpy().argsort(kind="stable")[: run.n]]
    return _preference(run, frame, ["sentence_good", "sentence_bad"], "grammatical", terms="paradigm")


def minimal_pairs(
    model: Model, first: Task | Iterable[str], second: Iterable[str] | None = None, **options: Unpack[Options]
) -> Evaluation:
    """Sentences of your own, or a task's prompts completed by their answers and by their wrong answers."""
    if isinstance(first, Task):
        run, sentences = TextRun(first.name, model, **options), _completed(first)
        encode(run.model, first)  # which refuses an answer without its space, as every method does
        return _preference(run, sentences, ["first", "second"], "first")
    first, second = checked_texts(first), checked_texts(second)  # type: ignore[assignment, arg-type]
    if len(first) != len(second):  # type: ignore[arg-type]
        raise ValueError("There are not as many second sentences as first ones. Give one for each.")
    frame = pd.DataFrame({"first": first, "second": second})
    return _preference(TextRun("Pairs", model, **options), frame, ["first", "second"], "first")


def _completed(task: Task) -> pd.DataFrame:
    if task.chat:
        raise ValueError("A chat task cannot be scored as sentences. circuits.behaviour compares its two answers.")
    sides = {"first": task.answers, "second": task.wrong_answers}
    if not all(side and all(isinstance(text, str) for text in side) for side in (task.clean, *sides.values())):
        raise ValueError("To be scored as sentences, each prompt needs one answer and one wrong answer, all as text.")
    return pd.DataFrame({name: pd.Series(task.clean) + pd.Series(side) for name, side in sides.items()})


def _only(frame: pd.DataFrame, column: str, value: str | None) -> pd.DataFrame:
    if value is None:
        return frame
    check_choice(column, value, frame[column].unique())
    return frame[frame[column] == value]


def _preference(
    run: TextRun,
    frame: pd.DataFrame,
    columns: Sequence[str],
    preferred: str,
    cluster: str | None = None,
    more: Callable[[np.ndarray, pd.DataFrame], dict[str, Any]] = lambda *_: {},
    terms: str | None = None,
) -> Evaluation:
    """Items with the same `cluster` are resampled together. With `terms`, the mean is one of the means of terms."""
    items = frame.iloc[run.chosen(len(frame))].reset_index(drop=True)
    sentences = [text for column in columns for text in items[column]]

    def evaluate(run: TextRun) -> Evaluation:
        scores = run.scores(sentences, first_token=len(columns) == 3).reshape(len(columns), -1)
        return run.result(
            items.assign(**{f"{column} score": values for column, values in zip(columns, scores, strict=True)}),
            {"share": scores[0] > scores[1], "margin": scores[0] - scores[1], **more(scores, items)},
            1 if terms is None else 1 / items.groupby(terms)[terms].transform("size"),
            items.index if cluster is None else items[cluster],
            sentences,
            preferred=preferred,
            resampled=f"{cluster or 'item'}s",
        )

    return run.compared(evaluate)
