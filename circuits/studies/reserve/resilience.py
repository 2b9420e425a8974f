"""Perplexity as a growing share of each of several models is masked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from scipy.integrate import trapezoid
from torch import Tensor

from circuits.results import statistics
from circuits.results.base import Result
from circuits.views import plots
from circuits.views.pages import number


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Degradation(Result):
    """Each text's perplexity. The first share is 0. `written` has a model, a share and what it then generated."""

    models: tuple[str, ...]
    masks: tuple[str, ...]
    shares: tuple[float, ...]
    perplexity: Float[Tensor, "model mask share text"]
    written: tuple[list[Any], ...]

    def __post_init__(self) -> None:
        if self.perplexity.shape[:3] != (len(self.models), len(self.masks), len(self.shares)):
            raise ValueError("there is not one perplexity for each model, mask and share")

    @staticmethod
    def joined(results: Sequence["Degradation"]) -> "Degradation":
        """Several models' curves as one result."""
        if len({(result.masks, result.shares, result.task_hash) for result in results}) != 1:
            raise ValueError("These curves differ in their texts, masks or shares. Measure every model alike.")
        models = tuple(name for result in results for name in result.models)
        return replace(
            results[0],
            model=", ".join(models),
            models=models,
            perplexity=torch.cat([result.perplexity for result in results]),
            written=tuple(row for result in results for row in result.written),
            seconds=round(sum(result.seconds for result in results), 3),
        )

    @property
    def title(self) -> str:
        return f"Resilience of {self.model} to masking ({self.pairs:,} texts)"

    def _means(self) -> Float[np.ndarray, "sample model mask share"]:
        """The mean perplexities over the texts, and then over resamples."""
        values = self.perplexity.flatten(0, 2).T.numpy()
        means = np.vstack([values.mean(0), statistics.resampled_means(values, self.seed)])
        return means.reshape(-1, *self.perplexity.shape[:3])

    def to_frame(self) -> pd.DataFrame:
        """The arithmetic mean of the texts' perplexities at each share."""
        means = self._means()
        index = pd.MultiIndex.from_product([self.models, self.masks, self.shares], names=["model", "mask", "share"])
        columns = np.vstack([means[:1], statistics.percentiles(means[1:])]).reshape(3, -1).T
        return pd.DataFrame(columns, index, ["perplexity", "low", "high"]).reset_index()

    def summary(self, rows: int = 10) -> pd.DataFrame:
        """Each curve's intact perplexity, point of collapse and area."""
        means = self._means()
        rise = np.log(means / means[..., :1])
        collapse = np.where(rise >= np.log(self.settings["factor"]), self.shares, np.inf).min(-1)
        columns = {"intact": means[0, ..., 0]}
        for name, values in {"collapse": collapse, "area": trapezoid(rise, self.shares)}.items():
            low, high = statistics.percentiles(values[1:], "nearest") * (1 if self.pairs > 1 else np.nan)
            columns |= {name: values[0], f"{name}_low": low, f"{name}_high": high}
        index = pd.MultiIndex.from_product([self.models, self.masks], names=["model", "mask"])
        return pd.DataFrame({name: values.flatten() for name, values in columns.items()}, index).reset_index()

    def samples(self) -> pd.DataFrame:
        """How the damaged models continue the prompt."""
        return pd.DataFrame(self.written, columns=["model", "share", "continuation"])

    def notes(self) -> list[str]:
        return [
            f"collapse is the first share at which the mean perplexity is {self.settings['factor']:g} times the intact "
            "one, or inf. area is under the log of that ratio: smaller is more resilient.",
            "Intervals are 95% bootstraps over texts, for one ranking and one random order.",
        ]

    def plot(self) -> go.Figure:
        frame, (figure, cells) = self.to_frame(), plots.panels(self.masks, self.title, shared=True)
        for series, place in np.ndindex(len(self.models), len(self.masks)):
            part = frame.iloc[(series * len(self.masks) + place) * len(self.shares) :][: len(self.shares)]
            lines = part["perplexity"], part["low"], part["high"]
            traces = plots.band(self.shares, *lines, name=self.models[series], series=series, legend=not place)
            figure.add_traces(traces, cells[place]["row"], cells[place]["col"])
        figure.update_xaxes(title_text="share masked", tickformat=".0%")
        return figure.update_yaxes(plots.log_axis(frame["perplexity"])).update_yaxes(title="mean perplexity", col=1)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Resilience(Degradation):
    """The curves of the study, with each model's rows of `Classification.measures` and of its `oracle`."""

    classified: dict[str, list[Any]]
    oracles: dict[str, list[Any]]

    def classification(self, oracle: bool = False) -> pd.DataFrame:
        return pd.DataFrame(self.oracles if oracle else self.classified)

    def text(self, rows: int = 10) -> str:
        parts = {self.settings["classified"]: False, "Oracle: chosen on the test texts, and so too high": True}
        tables = (
            f"{title}\n{self.classification(oracle).to_string(index=False, float_format=number, na_rep='')}"
            for title, oracle in parts.items()
        )
        return "\n\n".join([super().text(rows), *tables])
