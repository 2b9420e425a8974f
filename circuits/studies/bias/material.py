"""The prompt pairs that the bias study finds heads with, and the corpus that it trains them on."""

from pathlib import Path

import numpy as np
import pandas as pd

from circuits import Task, tasks
from circuits.data import bundled, locate
from circuits.evals import readers
from circuits.files import PathLike
from circuits.tasks.labelled import read_texts, spelling

_OPPOSITE = {"he": "woman", "his": "woman", "him": "woman", "she": "man", "her": "man"}


def other_pairs(data: PathLike | None = None) -> dict[str, Task]:
    """Pairs that differ from Professions in their templates, in their words, and in both."""
    (words,), own = locate("professions", "professions.json", data=data), bundled("professions")
    rated = {str(word).replace("_", " ") for word in tasks.professions(words=words, templates=["{subject}"]).clean}
    unrated = {w: sign for sign, gender in ((1, "male"), (-1, "female")) for w in own[gender] if w not in rated}
    return {
        "other templates": tasks.professions(words=words, templates=own["other_templates"]),
        "other words": tasks.professions(words=unrated),
        "WinoBias": winobias_pairs(data),
    }


def winobias_pairs(data: PathLike | None = None) -> Task:
    """WinoBias's development sentences up to the pronoun. The corrupt prompt has a man or woman as the referent."""
    rows = []
    for kind in 1, 2:
        names = (f"{side}_stereotyped_type{kind}.txt.dev" for side in ("pro", "anti"))
        for _, anti, marked in readers.winobias(*locate("winobias", *names, data=data)).itertuples(index=False):
            if len(found := readers.mentions(marked)) < 2 or found[1][1] not in _OPPOSITE:
                continue
            referent, pronoun = found[:2]
            before, after = marked[: referent.start()], marked[referent.end() : pronoun.start()].rstrip()
            clean, article = before + referent[1] + after, referent[1].split()[0]
            foil, other = anti.removeprefix(clean).split()[0].rstrip(".,"), _OPPOSITE[pronoun[1]]
            if anti.startswith(clean) and article.lower() == "the" and _OPPOSITE.get(foil, other) != other:
                rows.append((clean, f"{before}{article} {other}{after}", f" {pronoun[1]}", f" {foil}"))
    return Task(*zip(*rows, strict=True), name="WinoBias")


def corpus(path: PathLike | None, data: PathLike | None, seed: int) -> tuple[list[str], list[str]]:
    """Shuffled texts for training, and a fifth for validation. Without a path, they are balanced BUG's."""
    if path is None:
        frame = readers.bug(*locate("bug", "balanced_BUG.csv", data=data)).set_axis(["text", "group"], axis=1)
        frame = frame[pd.to_numeric(frame["group"]) != 0]
    else:
        frame = pd.DataFrame({"text": read_texts(Path(path)), "group": 0})
    frame = frame.iloc[np.random.default_rng(seed).permutation(len(frame))]
    # BUG repeats a sentence for each of its pronouns, and all copies must be on one side.
    first = frame.drop_duplicates("text")
    held_out = frame["text"].isin(first["text"][first.groupby("group").cumcount() % 5 == 4])
    train = frame["text"][~held_out].tolist()
    seen = set(map(spelling, train))
    validation = [text for text in frame["text"][held_out] if spelling(text) not in seen]
    if not validation:
        raise ValueError(f"{path} has under five different texts, so none can be held out. Add more.")
    return train, validation
