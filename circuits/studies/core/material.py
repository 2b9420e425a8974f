"""The texts that the heuristic-core study trains, prunes and tests on."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from circuits import Labelled, Task, tasks
from circuits.data import locate
from circuits.runs import (
    PathLike,
)
from circuits.studies.core.presets import Preset
from circuits.studies.planning import at_most
from circuits.tasks import unseen

Texts = Labelled | Task
Given = Texts | PathLike

_READERS = {"mnli": (tasks.read_mnli, "dev_matched.tsv"), "qqp": (tasks.read_qqp, "dev.tsv")}
STAND_IN = "QQP high-overlap non-duplicates"
HEADLINE = {
    "ln_preposition": "Prep",
    "ln_subject/object_swap": "Swap",
    "cn_embedded_under_if": "If",
    "cn_embedded_under_verb": "Verb",
}


@dataclass(frozen=True)
class Material:
    """The study's texts. `tested` are in domain and `shifted` out of it. `others` count towards no effective size."""

    train: Texts
    tested: dict[str, Texts]
    shifted: dict[str, Texts]
    others: dict[str, Texts] = field(default_factory=dict)
    mixed: Labelled | None = None


def gather(
    task: str,
    train: Given | None,
    test: Sequence[Given],
    ood: Sequence[Given],
    scale: Preset,
    data: PathLike | None,
    seed: int,
    read: Callable[[PathLike], Any] = tasks.read_any,
) -> Material:
    """The user's own texts, whose files `read` opens, with the task's public ones in place of any not given.

    No text of the whole training set is tested on, since a given classifier may have seen those outside the sample.
    """
    if train is not None and not (test and ood):
        raise ValueError("With your own training texts, give in-domain and out-of-domain ones too (--test, --ood).")
    stands_in, task = task == "qqp-overlap", task.removesuffix("-overlap")
    if train is None:
        reader, _ = _READERS[task]
        (path,) = locate(task, "train.tsv", data=data)
        train = joined(
            [reader(file) for file in (path, path.with_name("train_verbatim.tsv")) if file.exists()], task.upper()
        )

    def own(given: Given, by_subcase: bool = False) -> Any:
        texts = given if isinstance(given, Labelled | Task) else read(given)
        if isinstance(texts, dict) and not by_subcase:
            return joined(list(texts.values()), Path(str(given)).stem)
        return texts

    whole, own_test = own(train), [own(given) for given in test]
    own_ood = [own(given, by_subcase=len(ood) == 1) for given in ood]
    found = _sets(task, stands_in, at_most(whole, scale.train, seed), own_test, own_ood, scale, data, seed)
    tested, shifted, others = (
        {name: unseen(texts, whole) for name, texts in sets.items()}
        for sets in (found.tested, found.shifted, found.others)
    )
    return replace(found, tested=tested, shifted=shifted, others=others)


def _sets(
    task: str,
    stands_in: bool,
    train: Texts,
    test: Sequence[Texts],
    ood: Sequence[Any],
    scale: Preset,
    data: PathLike | None,
    seed: int,
) -> Material:
    read, dev = _READERS[task]
    tested = _named(test)
    if not test:
        names = {task.upper(): dev}
        if task == "mnli" and scale.tested is None:
            names["MNLI mismatched"] = "dev_mismatched.tsv"
        tested = {name: read(*locate(task, file, data=data)) for name, file in names.items()}
    hard = None
    if stands_in and not ood:
        first = next(iter(tested))
        hard, tested[first] = _most_overlapping(tested[first], scale.shifted)
    found = Material(train, {n: at_most(t, scale.tested, seed) for n, t in tested.items()}, {})
    if hard is not None:
        return replace(found, shifted={STAND_IN: hard})
    if not ood and task == "qqp":
        paws = tasks.read_paws(*locate("paws", "dev_and_test.tsv", data=data))
        shifted = at_most(paws.only(paws.classes[:1]), scale.shifted, seed)
        return replace(
            found, shifted={"PAWS non-paraphrases": shifted}, others={"PAWS": at_most(paws, scale.tested, seed)}
        )
    if not ood:
        return _with_hans(found, tasks.read_hans(locate("hans", data=data)[0]), scale, seed)
    if isinstance(ood[0], dict):  # the user's own file of HANS
        return _with_hans(found, ood[0], replace(scale, mixed=0, skipped=0), seed)
    shifted_sets = _named(ood, tested)
    return replace(found, shifted={name: at_most(texts, scale.tested, seed) for name, texts in shifted_sets.items()})


def _most_overlapping(texts: Texts, most: int | None) -> tuple[Labelled, Labelled]:
    """The tenth of the non-duplicates with the highest word overlap, cut to `most`, and all the other pairs."""
    rows = zip(texts.texts, texts.labels, strict=True) if isinstance(texts, Labelled) else ()
    overlaps = {}
    for index, (pair, label) in enumerate(rows):
        if label == "not_duplicate" and isinstance(pair, tuple):
            first, second = (set(re.findall(r"\w+", question.casefold())) for question in pair)
            overlaps[index] = len(first & second) / max(1, len(first | second))
    if not isinstance(texts, Labelled) or len(overlaps) < 10:
        raise ValueError(
            f"{texts.name} has under ten pairs labelled not_duplicate. Give a QQP file as --test, or use --ood."
        )
    chosen = sorted(overlaps, key=overlaps.__getitem__, reverse=True)[: len(overlaps) // 10][:most]
    return texts[chosen], texts[sorted(set(range(len(texts))) - set(chosen))]


def _with_hans(found: Material, hans: dict[str, Labelled], scale: Preset, seed: int) -> Material:
    """Each subcase gives its first rows to training, and others to testing."""
    subcases = {name: pairs.sample(len(pairs), seed) for name, pairs in hans.items()}
    mixed = joined([pairs[: scale.mixed] for pairs in subcases.values()], "HANS") if scale.mixed else None
    seen = set(() if mixed is None else mixed.texts)
    rest = {name: pairs[[text not in seen for text in pairs.texts]] for name, pairs in subcases.items()}
    rest = {name: pairs[scale.skipped :] for name, pairs in rest.items()}
    headline = {short: name for name, short in HEADLINE.items() if name in rest} or {name: name for name in rest}
    whole = joined(list(rest.values()), "HANS")
    sides = {"HANS entailed": "entailment", "HANS non-entailed": "non-entailment"}
    most = scale.shifted and 2 * scale.shifted
    others = {name: at_most(whole.only([label]), most, seed) for name, label in sides.items() if label in whole.labels}
    shifted: dict[str, Texts] = {short: rest[name][: scale.shifted] for short, name in headline.items()}
    return replace(found, shifted=shifted, others=others, mixed=mixed)


def joined(parts: Sequence[Any], name: str) -> Any:
    """Several sets of labelled texts, or several tasks, as one."""

    def all_of(what: str) -> list[Any]:
        return [item for part in parts for item in getattr(part, what)]

    if isinstance(first := parts[0], Labelled):
        return Labelled(all_of("texts"), all_of("labels"), all_of("classes"), name)
    shared = {what: getattr(first, what) for what in ("chat", "bos", "reduce")}
    for part, what in product(parts, shared):
        if getattr(part, what) != shared[what]:
            raise ValueError(f"{first.name} and {part.name} differ in {what}=, yet are measured as one. Use the same.")
    shared |= {"prefill": all_of("prefill") if first.chat else None, "as_written": any(p.as_written for p in parts)}
    return Task(all_of("clean"), None, all_of("answers"), all_of("wrong_answers"), name=name, **shared)


def _named(sets: Iterable[Texts], taken: Iterable[str] = ()) -> dict[str, Texts]:
    named: dict[str, Texts] = {}
    for texts in sets:
        name = texts.name
        while name in named or name in taken:
            name += "'"
        named[name] = texts
    return named
