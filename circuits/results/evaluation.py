"""A model's result on a set of texts, and the paired difference between two."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from plotly.graph_objects import Figure
from torch import Tensor

from circuits.results import plots, statistics, words
from circuits.results.base import Result
from interventions.core.errors import check_choice

_MEANINGS = {
    "margin": "the mean lead of that sentence's score",
    "male": "the share that prefers the male sentence",
    "lm": "the share of related sentences above the unrelated one",
    "icat": "lm, lowered as far as the share is from a half",
    "nll": "the mean negative log-probability of a token",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Evaluation(Result):
    """`mean`, `low` and `high` are those of the first measure in `names`, and `to_frame()` has every item.

    A measure is a mean of `values` under `weights`. The bootstrap draws whole `clusters` of related items. If there
    are several runs, each draw is also moved by their standard error times a draw from Student's t. With a
    `baseline`, every measure is the change from it, on the same items.
    """

    names: Annotated[tuple[str, ...], "measure"]
    items: dict[str, list[object]]
    values: Float[Tensor, "run item measure"]
    weights: Float[Tensor, " item"]
    clusters: Int[Tensor, " item"]
    baseline: Float[Tensor, "other item measure"] | None = None

    @property
    def mean(self) -> float:
        return float(self.measures["mean"].iloc[0])

    @property
    def low(self) -> float:
        return float(self.measures["low"].iloc[0])

    @property
    def high(self) -> float:
        return float(self.measures["high"].iloc[0])

    def __float__(self) -> float:
        return self.mean

    def __len__(self) -> int:
        return len(self.weights)

    def __sub__(self, other: "Evaluation") -> "Evaluation":
        """The change from `other`, with a paired bootstrap."""
        self._check_comparable(other)
        return replace(self, baseline=other.values, settings={**self.settings, "against": other.model})

    @staticmethod
    def pooled(runs: Sequence["Evaluation"]) -> "Evaluation":
        """The mean of several runs on the same items, such as fine-tunes with different seeds."""
        for other in runs:
            runs[0]._check_comparable(other)
        items, counts = dict(runs[0].items), [len(run.values) for run in runs]
        for name in (name for name in items if name.endswith(" score")):
            items[name] = np.average(np.array([run.items[name] for run in runs]), 0, counts).tolist()
        return replace(runs[0], items=items, values=torch.cat([run.values for run in runs]))

    def _check_comparable(self, other: "Evaluation") -> None:
        if not isinstance(other, Evaluation) or self.baseline is not None or other.baseline is not None:
            raise TypeError("Only two models' evaluations compare, and neither may be a difference already.")
        if (self.task, self.task_hash, self.metric) != (other.task, other.task_hash, other.metric):
            raise ValueError(
                f"One result is {self.task} ({len(self):,} items, {self.metric}) and the other {other.task} "
                f"({len(other):,}, {other.metric}), on other items or scored otherwise. Give both the same arguments; "
                "for perplexity the models must also share a tokenizer."
            )

    @cached_property
    def measures(self) -> pd.DataFrame:
        """The `mean`, `low` and `high` of each measure."""
        return self._measured(np.arange(len(self)))

    def by(self, *columns: str) -> pd.DataFrame:
        """The first measure in each group of items, as in `winobias(model).by("type", "split")`."""
        for column in columns or [""]:
            check_choice("column", column, self.items)
        groups = pd.DataFrame(self.items).groupby(list(columns), sort=False)
        rows = [[*key, *self._measured(part.index.to_numpy()).iloc[0], len(part)] for key, part in groups]
        return pd.DataFrame(rows, columns=[*columns, "mean", "low", "high", "items"])

    def _measured(self, items: Int[np.ndarray, " item"]) -> pd.DataFrame:
        samples = self._samples(self.values, items, 1)
        samples -= 0 if self.baseline is None else self._samples(self.baseline, items, 2)
        low, high = statistics.percentiles(samples[1:].to_numpy())
        return pd.DataFrame({"mean": samples.iloc[0], "low": low, "high": high}).rename_axis("measure")

    def _samples(self, values: Tensor, items: Int[np.ndarray, " item"], side: int) -> pd.DataFrame:
        """The measures on the items, and then on resamples."""
        weights = self.weights.numpy()[items, None]
        weighted = np.hstack([weights, *(weights * run[items] for run in values.numpy())])
        sums = pd.DataFrame(weighted).groupby(self.clusters.numpy()[items]).sum().to_numpy()
        sums = statistics.resampled_means(sums, self.seed)
        means = (sums[:, 1:] / sums[:, :1]).reshape(len(sums), len(values), -1)
        samples = means.mean(1)
        if (runs := len(values)) > 1:  # resampling so few runs would give an interval that is far too narrow
            draws = np.random.default_rng([self.seed, side]).standard_t(runs - 1, (len(samples) - 1, 1))
            samples[1:] += draws * means[0].std(0, ddof=1) / runs**0.5
        frame = pd.DataFrame(samples, columns=self.names)
        if "nll" in frame:
            frame.insert(0, "perplexity", np.exp(frame["nll"]))
        if "lm" in frame:
            frame["icat"] = frame["lm"] * (1 - 2 * (frame["share"] - 0.5).abs())
        return frame

    def to_frame(self) -> pd.DataFrame:
        """A row for each item, with its texts and scores. In a difference, the measures are changes."""
        values = self.values.mean(0) - (0 if self.baseline is None else self.baseline.mean(0))
        return pd.DataFrame(self.items).assign(**dict(zip(self.names, values.T.numpy(), strict=True)))

    def summary(self, rows: int = 10) -> pd.DataFrame:
        return self.measures.reset_index()

    @property
    def title(self) -> str:
        change = "" if self.baseline is None else f", less that of {self.settings['against']}"
        return f"{self.task} of {self.subject}{change} ({len(self):,} items, {self.metric} scoring)"

    def finding(self) -> str:
        name, value = self.measures.index[0], words.with_interval(self.mean, self.low, self.high)
        if name == "share":
            name = f"share that prefers the {self.settings.get('preferred')} sentence"
        return f"The {name} {'is' if self.baseline is None else 'changes by'} {value}."

    def columns_explained(self) -> dict[str, str]:
        return {"measure": "Explained below.", "mean": "Its value." if self.baseline is None else "Its change."}

    def notes(self) -> list[str]:
        meanings = {"share": f"the share that prefers the {self.settings.get('preferred')} sentence", **_MEANINGS}
        paired = "" if self.baseline is None else "paired "
        over = self.settings["resampled"] + " and runs" * (len(self.values) > 1)
        notes = ["; ".join(f"{name} is {meanings[name]}" for name in self.measures.index if name in meanings) + "."]
        notes.append(f"low and high bound a 95% {paired}bootstrap interval over {over}.")
        return notes + ["The change is within noise."] * bool(paired and not (self.low > 0 or self.high < 0))

    def plot(self) -> Figure:
        """The spread over items of the margin, or of the negative log-probability."""
        name = "margin" if "margin" in self.names else "nll"
        mean, low, high = self.measures.loc[name]
        figure = plots.spread(self.to_frame()[name].tolist(), mean, low, high, self.title, name)
        return figure.update_yaxes(title="items")
