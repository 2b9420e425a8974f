"""Find the heads behind a bias by three methods, and see how they change with the data."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

import circuits
from circuits import Circuit, Scores, Task, tasks
from circuits.data import bundled, locate
from circuits.evals import readers
from circuits.results import Learned
from circuits.runs import Model, PathLike, Stages
from circuits.studies.planning import at_most

_OPPOSITE = {"he": "woman", "his": "woman", "him": "woman", "she": "man", "her": "man"}


@dataclass(frozen=True)
class Search:
    """The most pairs that each method gets, None being all. `threshold` is ACDC's, on the logit difference."""

    nie: int | None
    other: int | None
    diffmask: int | None
    diffmask_steps: int | None
    diffmask_preset: str
    acdc: int
    threshold: float
    prefilter: int = 0


@dataclass(frozen=True)
class Found:
    nie: Scores
    diffmask: Learned
    acdc: Circuit
    elsewhere: dict[str, Scores]
    size: int

    @property
    def heads(self) -> dict[str, list[str]]:
        ranked = {"nie": self.nie.top(self.size, signed=True), "diffmask": self.diffmask.top(self.size)}
        return {**ranked, "acdc": self.acdc.pruned().heads}

    def agreement(self) -> pd.DataFrame:
        """Each method's heads, and how many it shares with each other."""
        heads = self.heads
        rows = [
            {"method": name, "heads": " ".join(own), **{other: len({*own} & {*heads[other]}) for other in heads}}
            for name, own in heads.items()
        ]
        return pd.DataFrame(rows)

    def sensitivity(self) -> pd.DataFrame:
        """For each other data set: its best heads by NIE, how many stay, and the correlation over all heads."""
        rows = []
        for name, scores in {self.nie.task: self.nie, **self.elsewhere}.items():
            best = scores.top(self.size, signed=True)
            shared = len({*best} & {*self.heads["nie"]})
            ranks = pd.Series(scores.values.numpy()).corr(pd.Series(self.nie.values.numpy()), "spearman")
            rows.append((name, scores.pairs, " ".join(best), shared, ranks))
        return pd.DataFrame(rows, columns=["data", "pairs", "heads", "shared", "rank correlation"])


def find(
    model: Model,
    pairs: Task,
    aligned: Task,
    others: Mapping[str, Task],
    search: Search,
    size: int,
    stages: Stages,
    seed: int,
    progress: bool,
) -> Found:
    """`aligned` are the pairs for ACDC, which patches every position."""

    def staged(name: str, method: Any, task: Task, **options: object) -> Any:
        run = partial(method, model, task, seed=seed, progress=progress, **options)
        return stages.run(name, model, (task.digest, seed, options), run)

    def nie(name: str, task: Task) -> Scores:
        return staged(name, circuits.patch, task, over="heads", positions="last", metric="nie")

    def diffmask(model: Model, task: Task, k: int, **options: Any) -> Learned:
        """A saved stage is known by the names of its options, and this one's size is called `k`."""
        return circuits.diffmask(model, task, size=k, **options)

    schedule = {"k": size, "preset": search.diffmask_preset, "steps": search.diffmask_steps}
    edges = {"metric": "logit_diff", "threshold": search.threshold, "prefilter": search.prefilter or False}
    return Found(
        nie("nie", at_most(pairs, search.nie, seed)),
        staged("diffmask", diffmask, at_most(pairs, search.diffmask, seed), **schedule),
        staged("acdc", circuits.acdc, at_most(aligned, search.acdc, seed), **edges),
        {name: nie(f"nie {name}", at_most(task, search.other, seed)) for name, task in others.items()},
        size,
    )


def held_out_professions(data: PathLike | None = None) -> dict[str, dict[str, Any]]:
    """The keywords that give Professions other templates, or other words, than the heads were found on."""
    (words,), own = locate("professions", "professions.json", data=data), bundled("professions")
    rated = {str(word).replace("_", " ") for word in tasks.professions(words=words, templates=["{subject}"]).clean}
    unrated = {w: sign for sign, gender in ((1, "male"), (-1, "female")) for w in own[gender] if w not in rated}
    return {
        "other templates": {"words": words, "templates": own["other_templates"]},
        "other words": {"words": unrated},
    }


def other_pairs(data: PathLike | None = None) -> dict[str, Task]:
    """Pairs that differ from Professions in their templates, in their words, and in both."""
    found = {name: tasks.professions(**keywords) for name, keywords in held_out_professions(data).items()}
    return {**found, "WinoBias": winobias_pairs(data)}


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
