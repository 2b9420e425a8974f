"""Find the heads behind a bias by three methods, and see how they change with the data."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

import circuits
from circuits import Circuit, Scores, Task
from circuits.results import Learned
from circuits.studies.stages import Stages, at_most
from interventions.model import Model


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
    k: int

    @property
    def heads(self) -> dict[str, list[str]]:
        ranked = {"nie": self.nie.top(self.k, signed=True), "diffmask": self.diffmask.top(self.k)}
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
            best = scores.top(self.k, signed=True)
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
    k: int,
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

    schedule = {"k": k, "preset": search.diffmask_preset, "steps": search.diffmask_steps}
    edges = {"metric": "logit_diff", "threshold": search.threshold, "prefilter": search.prefilter or False}
    return Found(
        nie("nie", at_most(pairs, search.nie, seed)),
        staged("diffmask", circuits.diffmask, at_most(pairs, search.diffmask, seed), **schedule),
        staged("acdc", circuits.acdc, at_most(aligned, search.acdc, seed), **edges),
        {name: nie(f"nie {name}", at_most(task, search.other, seed)) for name, task in others.items()},
        k,
    )
