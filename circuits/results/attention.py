"""What heads attend to, and their attention sinks."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float, Int
from plotly.subplots import make_subplots
from torch import Tensor

from circuits.results import plots, statistics
from circuits.results.base import Result
from interventions.core.errors import check_choice, check_count
from interventions.core.sites import read_site
from interventions.hooks.attention_sinks import MEASURES
from interventions.hooks.targets import TARGETS

TITLES = {
    "degree": "degree of the first sink",
    "top_degree": "top-{top} degree",
    "deviation": "attention deviation",
    "cst": "share of sinks that are common",
    "bound": "lower bound of the eigenvalue",
    "eigenvalue": "largest eigenvalue",
    "similarity": "similarity of tokens",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AttentionTargets(Result):
    """How much each head attends to each kind of target. `sums` are those of `hooks.attention_targets`.

    The table's last row, `uniform`, is what even attention would give.
    """

    sums: Float[Tensor, "3 target layer column"]
    targets: Annotated[tuple[str, ...], "target"]

    @property
    def title(self) -> str:
        return f"What the heads of {self.subject} attend to ({self.pairs:,} texts)"

    def to_frame(self) -> pd.DataFrame:
        """Each head's mean attention to each target, with its interval."""
        measured = self.sums[0, :, :, :-1].any(0)  # a hybrid has layers without heads
        layers, heads = (measured | ~measured.any()).numpy().nonzero()
        found = self.sums.numpy()
        count, total, squares = np.concatenate([found[:, :, layers, heads], found[:, :, layers[0], -1:]], 2)
        names = [f"a{layer}.h{head}" for layer, head in zip(layers, heads, strict=True)]
        frame = pd.DataFrame({"name": [*names, "uniform"]})
        for index, target in enumerate(self.targets):
            sums = [self.sums.new_tensor(part[index]) for part in (count, total, squares)]
            frame[target] = (sums[1] / sums[0]).numpy()
            frame[[f"{target}_low", f"{target}_high"]] = statistics.student(*sums).T.numpy()
        return frame.assign(layer=pd.array([*layers, None], "Int64"), head=pd.array([*heads, None], "Int64"))

    def of(self, heads: Iterable[object]) -> pd.DataFrame:
        """The means of these heads, then that of all others, and even attention."""
        frame, names = self.to_frame().set_index("name")[list(self.targets)], [str(read_site(head)) for head in heads]
        others = frame.drop([*names, "uniform"]).mean().to_frame("other heads").T
        return pd.concat([frame.loc[names], others, frame.loc[["uniform"]]]).rename_axis("name").reset_index()

    def top(self, k: int = 10, target: str | None = None) -> list[str]:
        """The `k` heads that attend most to a target. The default is your own first one, or else overlap."""
        check_count("k", k)
        ranked = self.to_frame()[:-1].sort_values(self._chosen(target), ascending=False, kind="stable")
        return list(ranked["name"][:k])

    def _chosen(self, target: str | None = None) -> str:
        if target is None:
            default = "induction" if self.task == "induction" and "induction" in self.targets else "overlap"
            return next((name for name in self.targets if name not in TARGETS), default)
        check_choice("target", target, self.targets)
        return target

    def summary(self, rows: int = 10) -> pd.DataFrame:
        return self.of(self.top(rows))

    def finding(self) -> str:
        best, target = self.summary(1).iloc[0], self._chosen()
        if np.isnan(best[target]):
            return f"No query in these texts has the target {target}."
        what = "repeated tokens" if target == "overlap" else f"the target {target}"
        return f"{best['name']} attends most to {what}, with {best[target]:.0%} of its attention."

    def columns_explained(self) -> dict[str, str]:
        return {"name": "a9.h7 is head 7 of layer 9. uniform is what even attention would give."}

    def notes(self) -> list[str]:
        return [f"These heads attend most to {self._chosen()}. For another target, use top(k, target)."]

    def plot(self, target: str | None = None) -> go.Figure:
        target = self._chosen(target)
        return plots.shaded(self.to_frame()[:-1], target, f"Attention to {target}", "attention")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Sinks(Result):
    """The attention sinks of every head. `sums` are those of `hooks.sinks`.

    Each row of `found` is a layer, a head, an index into `words`, and how often that word was the sink.
    """

    sums: Float[Tensor, "3 measure layer column"]
    words: tuple[str, ...]
    found: Int[Tensor, "entry 4"]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sums.shape[1] != len(MEASURES) or self.found[:, 2].max() >= len(self.words):
            raise ValueError("the sums or the tokens have the wrong shape")

    @property
    def title(self) -> str:
        return f"Attention sinks of {self.subject} on {self.pairs:,} texts"

    def to_frame(self, by: str = "head") -> pd.DataFrame:
        """A row for each `"head"` or `"layer"`. Each measure has its 95% interval over texts, as `_low` and `_high`."""
        check_choice("by", by, ("head", "layer"))
        sums = self.sums[..., -1] if by == "layer" else self.sums[..., :-1].flatten(2)
        layer, head = np.divmod(np.arange(sums.shape[2]), sums.shape[2] // self.sums.shape[2])
        names = {"name": [f"a{a}.h{b}" for a, b in zip(layer, head, strict=True)], "layer": layer, "head": head}
        frame = pd.DataFrame(names if by == "head" else {"layer": layer})
        for measure, (count, total, squares) in zip(MEASURES, sums.unbind(1), strict=True):
            if count.any():
                frame[measure] = (total / count).numpy()
                frame[f"{measure}_low"], frame[f"{measure}_high"] = statistics.student(count, total, squares).numpy()
        measured = sums[0].any(0).numpy()  # a hybrid has layers without heads
        return frame[measured].reset_index(drop=True)

    def tokens(self, layer: int | None = None, head: int | None = None) -> pd.DataFrame:
        """Which tokens the sinks are, commonest first: in the model, in a layer, or in one of its heads."""
        frame = pd.DataFrame(self.found.numpy(), columns=["layer", "head", "token", "count"])
        for name, value in ("layer", layer), ("head", head):
            if value is not None and value not in frame[name].to_numpy():
                raise ValueError(f"There is no {name} {value!r}. Valid: 0 to {frame[name].max()}.")
            frame = frame if value is None else frame[frame[name] == value]
        counts = frame.groupby("token")["count"].sum()
        table = pd.DataFrame({"token": [self.words[index] for index in counts.index], "count": counts.to_numpy()})
        table = table.sort_values(["count", "token"], ascending=[False, True], ignore_index=True)
        return table.assign(share=table["count"] / counts.sum())

    def summary(self, rows: int = 10) -> pd.DataFrame:
        frame = self.to_frame("layer")
        leaders = [self.tokens(layer).head(3).itertuples() for layer in frame["layer"]]
        shown = [", ".join(f"{row.token!r} {row.share:.0%}" for row in found) for found in leaders]
        return frame[["layer", *(measure for measure in MEASURES if measure in frame)]].assign(sinks=shown)

    def finding(self) -> str:
        token, heads = self.tokens().iloc[0], self.to_frame()
        best = heads.loc[heads["degree"].idxmax()]
        return (
            f"The commonest sink is {token['token']!r}, in {token['share']:.0%} of cases. The strongest is that of "
            f"{best['name']}, which gets {best['degree']:.0%} of the head's attention."
        )

    def columns_explained(self) -> dict[str, str]:
        return {"sinks": "The tokens that are most often the sink, and how often."}

    def notes(self) -> list[str]:
        cut, limit = self.settings["cut"], self.settings["max_length"]
        means = "Means over heads and texts; to_frame() has every head, with intervals."
        return [means, *[f"{cut:,} texts were cut to {limit} tokens."] * bool(cut)]

    def plot(self, *others: "Sinks", labels: Sequence[str] | None = None) -> go.Figure:
        """The curves by layer, beside those of `others`."""
        names = [result.model for result in (self, *others)] if labels is None else list(labels)
        if len(set(names)) != 1 + len(others):
            raise ValueError(f"{1 + len(others)} results need as many different labels, not {names}. Pass labels=.")
        frames = {name: result.to_frame("layer") for name, result in zip(names, (self, *others), strict=True)}
        tops = "/".join(dict.fromkeys(str(result.settings["top"]) for result in (self, *others)))
        return sinks_by_layer(frames, tops, "Attention sinks by layer" if others else self.title)

    def plot_heads(self, measure: str = "degree") -> go.Figure:
        """A heat map of one measure over the heads."""
        frame = self.to_frame()
        check_choice("measure", measure, [name for name in MEASURES if name in frame])
        title = f"{TITLES[measure].format(**self.settings).capitalize()}: {self.model}"
        return plots.shaded(frame, measure, title, measure)

    def figures(self) -> list[go.Figure]:
        return [self.plot(), self.plot_heads()]


def sinks_by_layer(frames: Mapping[str, pd.DataFrame], tops: str, title: str) -> go.Figure:
    """A panel for each measure, with a line for each table. `tops` says how many keys the top degree has."""
    measures = [measure for measure in TITLES if any(measure in frame for frame in frames.values())]
    measures = [measure for measure in measures if measure != "bound" or "eigenvalue" not in measures]
    figure, cells = plots.panels([TITLES[measure].format(top=tops) for measure in measures], title)
    for series, (name, frame) in enumerate(frames.items()):
        for at, measure in zip(cells, measures, strict=True):
            if measure in frame:
                values = (frame[measure + end] for end in ("", "_low", "_high"))
                traces = plots.band(frame["layer"], *values, name=name, series=series, legend=at is cells[0])
                figure.add_traces(traces, at["row"], at["col"])
    figure.update_xaxes(title_text="layer", row=cells[-1]["row"]).update_yaxes(rangemode="tozero")
    return figure.update_layout(legend={"orientation": "h", "y": -0.12}, showlegend=len(frames) > 1)


def attention_map(
    pattern: Float[Tensor, "query key"], degrees: Float[Tensor, " key"], sinks: list[int], words: list[str], title: str
) -> go.Figure:
    places, words = list(range(len(words))), [plots.label(repr(word)[1:-1]) for word in words]
    figure = make_subplots(2, 1, shared_xaxes=True, row_heights=[0.18, 0.82], vertical_spacing=0.02)
    colours = [plots.RED if place in sinks else plots.GREY for place in places]
    marks = ["sink" * (place in sinks) for place in places]
    bars = {"text": marks, "textposition": "outside", "cliponaxis": False, "constraintext": "none"}
    figure.add_bar(x=places, y=degrees.numpy(), marker_color=colours, hovertext=words, name="degree", **bars)
    hover = [[f"{query} → {key}" for key in words] for query in words]
    look = {"colorscale": "Blues", "zmin": 0, "colorbar": plots.colour_bar("attention")}
    figure.add_heatmap(
        z=pattern.numpy(), text=hover, hovertemplate="%{text}: %{z:.3f}<extra></extra>", **look, row=2, col=1
    )
    for place in sinks:
        figure.add_vrect(place - 0.5, place + 0.5, line={"color": plots.RED, "width": 1.5}, row=2, col=1)
    plots.styled(figure, title, "", "degree", min(1100, 330 + 16 * len(words))).update_layout(showlegend=False)
    figure.update_xaxes(tickvals=places, ticktext=words, title="key", tickangle=-60, row=2)
    return figure.update_yaxes(tickvals=places, ticktext=words, title="query", autorange="reversed", row=2)
