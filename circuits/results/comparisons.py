"""Several circuits side by side: of several methods, tasks or checkpoints."""

from dataclasses import dataclass, field
from itertools import combinations
from typing import Annotated, Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float
from plotly.subplots import make_subplots
from scipy.stats import hypergeom
from torch import Tensor

from circuits.results import plots, words
from circuits.results.base import Result
from circuits.results.pages import Section
from circuits.results.plots import BLUE, GREY, captioned, error_bars, label, styled
from interventions.core.errors import check_choice

COLUMNS = ("size", "faithfulness", "low", "high", "kl", "kl_low", "kl_high", "seconds")
_OVERLAPS = {
    "first": "One circuit.",
    "second": "The other.",
    "of": "What is counted: the circuits' members, or the heads and MLPs that their edges join.",
    "shared": "How many both have.",
    "overlap": "Those, over the number that either has.",
    "chance": "The mean overlap of two random sets of the same sizes.",
    "p": "The probability that such sets share at least as many.",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison(Result):
    """Each circuit on held-out pairs, what it cost to find, and how far the circuits agree.

    Attributes:
        methods: The names of the circuits.
        trials: Those of the tasks or models that each was run on, if there are several.
        measures: A row for each trial and circuit.
        overlap: The Jaccard index of two circuits.
        correlation: Spearman's, between two rankings of all members. It is NaN for a method that gives only a circuit.
        shared: For edges and nodes, how many each two circuits have in common (`"counts"`), and `"of"` how many.
    """

    methods: Annotated[tuple[str, ...], "method"]
    measures: Float[Tensor, "row column"]
    overlap: Float[Tensor, "method method"]
    correlation: Float[Tensor, "method method"]
    trials: tuple[str, ...] = ()
    shared: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.measures) != len(self.methods) * max(1, len(self.trials)):
            raise ValueError(f"the field measures has {len(self.measures)} rows, not one for each circuit and trial")

    def to_frame(self) -> pd.DataFrame:
        """A row for each circuit, or with several tasks or models, for each circuit `on` each of those."""
        frame = pd.DataFrame(self.measures.numpy(), columns=COLUMNS).astype({"size": int})
        frame.insert(0, "method", self.methods * max(1, len(self.trials)))
        if self.trials:
            frame.insert(1, "on", np.repeat(self.trials, len(self.methods)))
            return frame.rename(columns={"method": "circuit"})
        for title, matrix in ("overlap", self.overlap), ("correlation", self.correlation):
            frame[[f"{title}: {method}" for method in self.methods]] = matrix.numpy()
        return frame

    def matrix(self, measure: str = "faithfulness") -> pd.DataFrame:
        """One measure, with a row for each circuit and a column for each task or model."""
        check_choice("measure", measure, COLUMNS)
        values = self.measures[:, COLUMNS.index(measure)].view(-1, len(self.methods)).T
        return pd.DataFrame(values.numpy(), pd.Index(self.methods, name="circuit"), list(self.trials or [self.task]))

    def overlaps(self) -> pd.DataFrame:
        """For each two circuits, the edges and the nodes that they share, beside what `chance` gives.

        `overlap` is Jaccard's index. `chance` is its mean for two random sets of the same sizes, and `p` the
        probability that those share at least as many.
        """
        rows = []
        for kind, found in self.shared.items():
            counts = found["counts"]
            for a, b in combinations(range(len(counts)), 2):
                both, sizes = counts[a][b], (counts[a][a], counts[b][b])
                drawn, possible = hypergeom(found["of"], *sizes), np.arange(min(sizes) + 1)
                jaccard = possible / np.maximum(sum(sizes) - possible, 1)
                measures = both, jaccard[both], drawn.pmf(possible) @ jaccard, drawn.sf(both - 1)
                rows.append((self.methods[a], self.methods[b], kind, *measures))
        return pd.DataFrame(rows, columns=["first", "second", "of", "shared", "overlap", "chance", "p"])

    def summary(self, rows: int = 10) -> pd.DataFrame:
        frame = self.to_frame().dropna(axis="columns", how="all")
        return frame.drop(columns="seconds", errors="ignore") if self.trials else frame

    def notes(self) -> list[str]:
        if not self.trials:
            return ["Intervals are 95% bootstraps over pairs. overlap is Jaccard's index, and correlation Spearman's."]
        return [
            "Intervals are 95% bootstraps over pairs. matrix() has the grid, and overlaps() what the circuits share."
        ]

    def finding(self) -> str:
        if self.trials:
            best = self.matrix().sub(1).abs().idxmin()
            return " ".join(f"On {trial}, the circuit of {name} is the most faithful." for trial, name in best.items())
        best = self.to_frame().sort_values("kl").iloc[0]
        kl = words.with_interval(best["kl"], best["kl_low"], best["kl_high"])
        return f"The circuit of {best['method']} is closest to the whole model, with a KL divergence of {kl}."

    def sections(self) -> list[Section]:
        if not len(overlaps := self.overlaps()):
            return super().sections()
        caveat = (
            "Chance draws from all members alike. Real circuits favour early MLPs and late heads, whatever the task."
        )
        return [*super().sections(), Section("What the circuits share", overlaps, [caveat], columns=_OVERLAPS)]

    def columns_explained(self) -> dict[str, str]:
        return {
            "method": "The method that found the circuit.",
            "circuit": "The circuit that was run.",
            "on": "The task or the model that it was run on.",
            "seconds": "How long it took to find.",
            "overlap: *": "The members that both circuits have, over those that either has.",
            "correlation: *": "The correlation between the two methods' rankings of all members.",
        }

    def plot(self) -> go.Figure:
        """Bars for each circuit, over tables of how far they agree. Several tasks or models get a grid instead."""
        if self.trials:
            return self._grids()
        frame = self.to_frame()
        names = list(map(label, frame["method"]))
        titles = ["KL from the full model", "faithfulness", "seconds to find", "overlap"]
        titles.append("" if self.correlation.isnan().all() else "rank correlation")  # circuits have no ranks
        thirds, halves = [{"colspan": 2}, None] * 3, [{"colspan": 3}, None, None] * 2
        gaps = {"horizontal_spacing": 0.1, "vertical_spacing": 0.17}
        figure = make_subplots(2, 6, specs=[thirds, halves], subplot_titles=titles, **gaps)
        measures = [("kl", "kl_low", "kl_high"), ("faithfulness", "low", "high"), ("seconds",) * 3]
        for column, (value, low, high) in zip((1, 3, 5), measures, strict=True):
            errors = error_bars(frame[value], frame[low], frame[high], visible=low != value)
            marker = {"color": GREY if value == "seconds" else BLUE, "opacity": 0.8}
            bars = go.Bar(x=frame[value], y=names, orientation="h", error_x=errors, marker=marker, name=value)
            figure.add_trace(bars, row=1, col=column)
        for column, matrix in (1, self.overlap), (4, self.correlation):
            text = [["" if np.isnan(value) else f"{value:.2f}" for value in row] for row in matrix.tolist()]
            colours = {"colorscale": "RdBu", "zmin": -1, "zmax": 1, "showscale": False, "xgap": 1, "ygap": 1}
            cells = go.Heatmap(
                z=matrix.numpy(), x=names, y=names, text=text, texttemplate="%{text}", name="", **colours
            )
            figure.add_trace(cells, row=2, col=column)
        styled(figure, self.title, "", "", 360 + 70 * len(names)).update_layout(showlegend=False, margin_t=90)
        figure.update_yaxes(type="category", autorange="reversed", showgrid=False).update_annotations(font_size=14)
        return captioned(figure, "Black lines are 95% intervals. In the tables, darker blue is closer agreement.")

    def _grids(self) -> go.Figure:
        names, overlaps = list(map(label, self.methods)), self.overlaps()
        titles = ["faithfulness", *(f"overlap of {kind} (chance)" for kind in self.shared)]
        figure, places = plots.panels(titles, self.title, shared=True)
        look = {"texttemplate": "%{text}", "colorscale": "RdBu", "zmin": -1.5, "zmax": 1.5, "showscale": False}
        look |= {"xgap": 1, "ygap": 1, "name": "", "hoverongaps": False}
        values = self.matrix()
        text = values.map("{:.2f}".format)
        figure.add_trace(go.Heatmap(z=values, x=list(map(label, self.trials)), y=names, text=text, **look), **places[0])
        for kind, place in zip(self.shared, places[1:], strict=True):
            z, text = np.full((len(names),) * 2, np.nan), np.full((len(names),) * 2, "", dtype=object)
            for row in overlaps[overlaps["of"] == kind].itertuples():
                a, b = self.methods.index(row.first), self.methods.index(row.second)
                z[a, b] = z[b, a] = row.overlap
                text[a, b] = text[b, a] = f"{row.overlap:.2f}<br>({row.chance:.2g})"
            figure.add_trace(go.Heatmap(z=z, x=names, y=names, text=text, **look), **place)
        figure.update_xaxes(type="category", showgrid=False, title_text="circuit")
        figure.update_xaxes(title_text="run on", **places[0]).update_layout(height=220 + 60 * len(names))
        figure.update_yaxes(type="category", autorange="reversed", showgrid=False)
        caption = (
            "A row is a circuit. Overlap is Jaccard's index. In brackets is that of random sets of the same sizes."
        )
        return captioned(figure.update_yaxes(title_text="circuit", **places[0]), caption)
