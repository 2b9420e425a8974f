"""What the logit lens reads at each layer."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float, Int
from plotly.subplots import make_subplots
from torch import Tensor

from circuits.results import plots, statistics
from circuits.results.base import Result
from interventions.core.errors import check_count

MEASURES = "logit_diff", "probability", "rank", "top", "top_probability"
_UNSAVED = "(not saved)"
PAIRS = 6  # whose top tokens are shown
_WORD = 10  # the most characters in a cell
_TITLES = {"logit_diff": "logit difference", "probability": "probability of the answer", "rank": "its median rank"}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Lens(Result):
    """The prediction that each layer's residual stream gives, for each pair in the task's order.

    Attributes:
        logit_diff: The answer's value less the wrong answer's. It is None if the task has no wrong answers.
        probability: That of the answer, with all of its tokens. Without answers, the model's own top token stands in.
        rank: That of the answer's first token, where 1 is the top. A set of answers has that of its best member.
        top: The most likely next token, as an index into `tokens`.
        tokens: Their texts. Early layers repeat the prompt, so a file keeps only those in the table or the figure.
    """

    names: Annotated[tuple[str, ...], "name"]
    logit_diff: Float[Tensor, "pair name"] | None
    probability: Float[Tensor, "pair name"] | None
    rank: Float[Tensor, "pair name"] | None
    top: Int[Tensor, "pair name"]
    top_probability: Float[Tensor, "pair name"]
    tokens: tuple[str, ...]

    def to_frame(self) -> pd.DataFrame:
        """A row for each stream: its `name`, `logit_diff`, `probability`, `rank`, `answer_on_top` and `top`.

        The first two measures are means, with 95% intervals in `_low` and `_high`. `rank` is the median, and
        `answer_on_top` the share of pairs in which it is 1. `top` is the token that comes first in the most pairs, or
        missing where several tie, and `top_share` is the share of those pairs.
        """
        frame = pd.DataFrame({"name": self.names})
        for name, values in ("logit_diff", self.logit_diff), ("probability", self.probability):
            if values is not None:
                frame[name] = values.mean(0).numpy()
                frame[f"{name}_low"], frame[f"{name}_high"] = self._intervals(values)
        if self.rank is not None:
            frame["rank"] = np.median(self.rank.numpy(), axis=0)
            frame["answer_on_top"] = (self.rank == 1).double().mean(0).numpy()
        commonest = self._commonest()
        frame["top"] = [None if token is None else self.tokens[token] for token, _ in commonest]
        return frame.assign(top_share=[count / len(self.top) for _, count in commonest])

    def _intervals(self, values: Float[Tensor, "pair name"]) -> Float[np.ndarray, "2 name"]:
        return statistics.bootstrap(statistics.by_prompt(values, self.settings), self.seed).numpy()

    @property
    def _answer(self) -> str:
        return "the model's own top token" if "top_token" in self.settings else "the answer"

    def _commonest(self) -> list[tuple[int | None, int]]:
        """For each stream, the commonest top token, or None if several tie, and in how many pairs it is on top."""
        found = []
        for tokens in self.top.T.tolist():
            (token, count), *others = Counter(tokens).most_common(2)
            tied = bool(others) and others[0][1] == count
            found.append((None if tied else token, count))
        return found

    def pair(self, index: int) -> pd.DataFrame:
        """The table of one pair, with the probability of its own top token."""
        check_count("index + 1", index + 1, len(self.top))
        measures = {"logit_diff": self.logit_diff, "probability": self.probability, "rank": self.rank}
        columns = {name: values[index].numpy() for name, values in measures.items() if values is not None}
        top = [self.tokens[i] for i in self.top[index].tolist()]
        return pd.DataFrame(
            {"name": self.names, **columns, "top": top, "top_probability": self.top_probability[index].numpy()}
        )

    def summary(self, rows: int = 10) -> pd.DataFrame:
        frame = self.pair(0) if len(self.top) == 1 else self.to_frame()
        frame = frame.drop(columns=["probability_low", "probability_high"], errors="ignore")
        frame = frame.rename(columns={"logit_diff_low": "low", "logit_diff_high": "high"})
        if "rank" in frame:
            frame["rank"] = [f"{rank:,.1f}".removesuffix(".0") for rank in frame["rank"]]
        return frame.assign(top=["(tie)" if pd.isna(token) else repr(token) for token in frame["top"]])

    def finding(self) -> str:
        frame = self.to_frame()
        last = frame.iloc[-1]
        if "rank" not in frame:
            if pd.isna(last["top"]):
                return "Several tokens tie as the model's commonest prediction."
            return f"The model's commonest prediction is {last['top']!r}."
        stays_first = (frame["answer_on_top"] > 0.5)[::-1].cummin()
        since = frame["name"][stays_first].iloc[0] if stays_first.any() else None
        if len(self.top) == 1:
            chance = f"{self._answer} has the probability {last['probability']:.3g}"
            if since is None:
                return f"The model predicts {last['top']!r}, and {chance} and the rank {last['rank']:,.0f}."
            return f"From {since} on, {last['top']!r} is the top token. In the end, {chance}."
        if "top_token" in self.settings:
            return f"From {since} on, most prompts have the top token that they have in the end."
        in_the_end = f"In the model's own prediction, the answer is on top for {last['answer_on_top']:.0%} of prompts"
        if since is None:
            return f"{in_the_end}, and its median rank is {last['rank']:g}."
        return f"From {since} on, the answer is the top token for most prompts. {in_the_end}."

    def columns_explained(self) -> dict[str, str]:
        return {
            "name": "Where the residual stream is read: r4 is the stream that enters layer 4.",
            "logit_diff": "The mean logit of the answer minus that of the wrong answer.",
            "probability": "The answer's mean probability.",
            "rank": "The answer's median place among all tokens.",
            "answer_on_top": "The share of prompts whose own answer is the top token.",
            "top": "The commonest top token, unless several tie. Where the answers differ, it says little.",
            "top_share": "The share of prompts that have that top token.",
            "top_probability": "The probability of the top token.",
        }

    def notes(self) -> list[str]:
        notes = [f"r0 is the embedding, r1 the stream after layer 0, and {self.names[-1]} the model's own prediction."]
        if kind := self.settings.get("lens"):
            notes.append(f"Every stream but the last was read through a {kind.replace('jacobian', 'Jacobian')} lens.")
        if "top_token" in self.settings:
            notes.append("The task has no answers, so the model's own top token stands in for the answer.")
        if len(self.top) == 1:
            return [*notes, "probability and rank are the answer's. top is the layer's likeliest token."]
        if self.logit_diff is not None:
            notes.append("logit_diff is above 0 where the answer leads. low and high bound its 95% bootstrap interval.")
        if self.rank is not None:
            notes.append("probability is the answer's mean. rank is the median of its first token, and 1 is the top.")
            notes.append("answer_on_top is the share of pairs whose own answer comes first.")
        return [*notes, "top is the token that comes first in the most pairs, and top_share the share of those pairs."]

    def plot(self) -> go.Figure:
        """The answer's logit difference, probability and rank by layer, above the top tokens of the first pairs."""
        shown = [self.pair(index) for index in range(min(len(self.top), PAIRS))]
        return by_layer(self.to_frame(), shown, self.title)

    def _values(self) -> dict[str, Any]:
        shown = {*self.top[:PAIRS].flatten().tolist(), *(token for token, _ in self._commonest())}
        tokens = tuple(token if index in shown else _UNSAVED for index, token in enumerate(self.tokens))
        return super()._values() | {"tokens": tokens}


def by_layer(frame: pd.DataFrame, pairs: Sequence[pd.DataFrame], title: str) -> go.Figure:
    """A panel for each measure of the answer, above a grid of top tokens that has a column for each of `pairs`."""
    measures = [name for name in _TITLES if name in frame]
    across, grid_height = max(len(measures), 1), 60 + 19 * len(frame)
    heights = [270] * bool(measures) + [grid_height]
    figure = make_subplots(
        len(heights),
        across,
        specs=[[{}] * across] * bool(measures) + [[{"colspan": across}] + [None] * (across - 1)],
        subplot_titles=[*(_TITLES[name] for name in measures), "top token"],
        row_heights=heights,
        vertical_spacing=100 / sum(heights) if measures else 0,
        horizontal_spacing=0.08,
    )
    for column, name in enumerate(measures, 1):
        low, high = (frame.get(name + end, frame[name]) for end in ("_low", "_high"))
        traces = plots.band(list(frame["name"]), frame[name], low, high, name=name, series=0, legend=False)
        figure.add_traces(traces, 1, column).update_xaxes(nticks=8, row=1, col=column)
    if "rank" in measures:
        figure.update_yaxes(**plots.log_axis(frame["rank"]), autorange="reversed", row=1, col=across)

    tokens = list(zip(*(pair["top"].map(repr) for pair in pairs), strict=True))
    grid = go.Heatmap(
        z=list(zip(*(pair["top_probability"] for pair in pairs), strict=True)),
        x=[f"pair {index}" for index in range(len(pairs))],
        y=frame["name"],
        text=[[plots.label(plots.cut(token, _WORD)) for token in row] for row in tokens],
        customdata=[list(map(plots.label, row)) for row in tokens],
        texttemplate="%{text}",
        textfont_size=11,
        hovertemplate="%{x}, %{y}: %{customdata}, with probability %{z:.3f}<extra></extra>",
        colorscale="Blues",
        zmin=0,
        zmax=1,
        xgap=1,
        ygap=1,
        colorbar={**plots.colour_bar("its probability"), "len": 200, "lenmode": "pixels", "y": 0, "yanchor": "bottom"},
    )
    figure.add_trace(grid, len(heights), 1)
    figure.update_yaxes(type="category", autorange="reversed", showgrid=False, dtick=1, row=len(heights), col=1)
    plots.styled(figure, title, "", "", 170 + sum(heights)).update_layout(margin_t=90)
    return figure.update_annotations(font_size=14)
