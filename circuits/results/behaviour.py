"""What a model predicts on a task, pair by pair."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.results import statistics, words
from circuits.results.base import Result
from circuits.results.plots import BLUE, GREY, RED, SERIES, bars, captioned, label, log_axis, panels
from circuits.tasks import Task
from circuits.tasks.conversations import messages_of
from circuits.tasks.task import Slot, from_fields

_PREFIXES = "", "corrupt_"  # of the columns for each side
_PASSES = 0.5  # the lowest verdict with which a pair passes
_TOKENS = 10  # the most bars
_OUTCOMES = {"the answer is the top choice": BLUE, "it only beats the wrong answer": SERIES[2], "the pair fails": RED}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Behaviour(Result):
    """What the model predicts after each prompt. Along `side` come the clean prompt and then any corrupt one.

    Both are scored on the clean prompt's answer.

    Attributes:
        margins: The logit difference between the answer and the wrong answer. It is NaN without wrong answers.
        probabilities: Of the answer, with all its tokens.
        ranks: 1 is the top token. An answer of several tokens has the worst rank of any, so 1 still means that greedy
            decoding writes it. A set of answers has its best member's rank.
        top_ids: The likeliest next tokens, best first. `labels` has their texts, by id.
        replies: With a judge, the replies to the clean prompts, and then those to any corrupt ones.
        verdicts: What the judge said of each, from 0 to 1. The task may then have no answers, and the ranks are 0.
    """

    margins: Float[Tensor, "pair side"]
    probabilities: Float[Tensor, "pair side"]
    wrong_probabilities: Float[Tensor, "pair side"]
    ranks: Int[Tensor, "pair side"]
    top_ids: Int[Tensor, "pair side top"]
    top_probabilities: Float[Tensor, "pair side top"]
    labels: dict[str, str]
    content: dict[str, Any]  # the task, so that a saved result can give its passing pairs
    replies: tuple[list[str], ...] = ()
    verdicts: Float[Tensor, "pair judged"] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.content["clean"]) != len(self.margins):
            raise ValueError(f"it has {len(self.content['clean'])} prompts, but values for {len(self.margins)}")

    @property
    def accuracy(self) -> float:
        """The share of clean prompts whose answer beats the wrong one, or with a judge, its mean verdict on them.

        Without wrong answers or a judge, it is `top_accuracy`.
        """
        return self._share()[0]

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of `accuracy`."""
        return self._share()[1:]

    def _share(self, side: int = 0) -> tuple[float, float, float]:
        values = self.passes().double() if self.verdicts is None else self.verdicts[:, side]
        return statistics.share(statistics.by_prompt(values, self.settings), self.seed)

    @property
    def top_accuracy(self) -> float:
        """The share of clean prompts whose answer is the model's top choice."""
        return float((self.ranks[:, 0] == 1).double().mean())

    def passes(self, *, top: bool = False, flips: bool = False) -> Bool[Tensor, " pair"]:
        """Which pairs `passing` keeps."""
        task, is_top = self._task, self.ranks == 1
        if flips and task.corrupt is None:
            raise ValueError("flips=True looks at the corrupt prompts, but the task has none. Leave it out.")
        if top and task.answers is None:
            raise ValueError("top=True asks whether the answer is the top choice, but the task has none. Leave it out.")
        if self.verdicts is not None:
            if flips and self.verdicts.shape[1] == 1:
                raise ValueError("flips=True needs replies to the corrupt prompts, and noised ones have none.")
            shown = self.verdicts >= _PASSES
            return shown[:, 0] & (is_top[:, 0] | (not top)) & (~shown[:, -1] | (not flips))
        if task.wrong_answers is None:
            return is_top[:, 0] & ~is_top[:, 1] if flips else is_top[:, 0]
        kept = self.margins[:, 0] > 0
        if top:
            kept = kept & is_top[:, 0]
        if flips:
            kept = kept & (self.margins[:, 1] < 0)
        return kept

    def passing(self, *, top: bool = False, flips: bool = False) -> Task:
        """The task with only the pairs whose answer beats the wrong one after the clean prompt.

        Without wrong answers, the answer must be the model's top choice. With a judge, it is the reply that must pass.

        Args:
            top: Keep a pair only if its answer is also the model's top choice, with rank 1.
            flips: Keep a pair only if its answer also loses after the corrupt prompt.
        """
        kept = self.passes(top=top, flips=flips).nonzero()[:, 0].tolist()
        if not kept:
            stricter = f" Without top and flips, {int(self.passes().sum()):,} would." * bool(top or flips)
            raise ValueError(
                f"None of the {self.pairs:,} pairs passes.{stricter} {self._usual_token()} Reword the prompts so that "
                "the answer comes next, or in a chat task give a prefill."
            )
        return self._task[kept]

    @property
    def title(self) -> str:
        shares = f"accuracy {self.accuracy:.1%}, top choice {self.top_accuracy:.1%}"
        if self.verdicts is not None:
            shares = f"judged {self.accuracy:.1%}"
        return f"behaviour: {self.subject} on {self.task} ({self.pairs:,} pairs), {shares}"

    def to_frame(self) -> pd.DataFrame:
        """A row for each pair: its number, the task's columns, whether it `passes`, and what the model predicts.

        That is `margin`, `probability`, `wrong_probability`, `rank`, the `top` token, and the lists `top_tokens` and
        `top_probabilities`. The same names with `corrupt_` before them are for the corrupt prompt.
        With a judge there are also the `reply` and its `verdict`.
        """
        columns: dict[str, Any] = {"passes": self.passes().numpy()}
        for side, prefix in enumerate(_PREFIXES[: self.ranks.shape[1]]):
            tokens = [[self.labels[str(token)] for token in row] for row in self.top_ids[:, side].tolist()]
            measures = {
                "margin": self.margins[:, side].numpy(),
                "probability": self.probabilities[:, side].numpy(),
                "wrong_probability": self.wrong_probabilities[:, side].numpy(),
                "rank": self.ranks[:, side].numpy(),
                "top": [row[0] for row in tokens],
                "top_tokens": tokens,
                "top_probabilities": self.top_probabilities[:, side].tolist(),
            }
            if self._task.answers is None:
                measures = {name: values for name, values in measures.items() if name.startswith("top")}
            if self.verdicts is not None and side < len(self.replies):
                measures |= {"reply": self.replies[side], "verdict": self.verdicts[:, side].numpy()}
            columns |= {prefix + name: values for name, values in measures.items()}
        return self._task.to_frame().assign(**columns).rename_axis("pair").reset_index()

    def summary(self, rows: int = 10) -> pd.DataFrame:
        """The pairs on which the model does worst."""
        if self.verdicts is not None:
            frame = self._shown().sort_values("verdict", kind="stable").head(rows)
            return frame.filter(["pair", "prompt", "reply", "verdict", "corrupt_reply", "corrupt_verdict"])
        frame = self._shown().sort_values(["passes", "probability"], kind="stable").head(rows)
        wanted = ["pair", "prompt", "answer", "margin", "probability", "rank", "top", "corrupt_margin", "corrupt_top"]
        return frame.filter(wanted).dropna(axis="columns", how="all")

    def finding(self) -> str:
        if self.verdicts is not None:
            clean, *corrupt = (words.with_interval(*self._share(side), ".0%") for side in range(len(self.replies)))
            others = "".join(f", and {each} to the corrupt ones" for each in corrupt)
            return f"The judge finds the behaviour in {clean} of the replies to the clean prompts{others}."
        exactly = ", word for word," * self._has_sentences
        writes = f"The model would write the answer{exactly} in {self.top_accuracy:.0%} of the pairs"
        if self._task.wrong_answers is None:
            return f"{writes}."
        return f"{writes}, and prefers it to the wrong answer in {self.accuracy:.0%}."

    def columns_explained(self) -> dict[str, str]:
        return {
            "pair": "The pair's index in the task.",
            "prompt": "The clean prompt.",
            "answer": "What should come next.",
            "margin": "The logit of the answer minus that of the wrong answer. Above 0, the pair passes.",
            "probability": "The answer's probability.",
            "rank": "The answer's place among all tokens, where 1 is the top.",
            "top": "The model's likeliest next token.",
            "reply": "What the model wrote.",
            "verdict": "What the judge said of the reply, from 0 to 1.",
            "corrupt_*": "The same after the corrupt prompt, still for the clean prompt's answer.",
        }

    def notes(self) -> list[str]:
        def pairs(which: Bool[Tensor, " pair"]) -> str:
            return f"{int(which.sum()):,} of {self.pairs:,}"

        if self.verdicts is not None:
            length = self.settings["max_new_tokens"]
            return [f"The replies were decoded greedily, up to {length} tokens. The table starts with the worst."]
        notes = [f"The answer is the model's top choice after {pairs(self.ranks[:, 0] == 1)} clean prompts."]
        if self._task.wrong_answers is not None:
            notes.append(f"It beats the wrong answer after {pairs(self.passes())}, which is the accuracy.")
        if self._task.corrupt is not None:
            notes.append(f"In {pairs(self.passes(flips=True))} pairs it wins there and loses after the corrupt prompt.")
        if self.top_accuracy < 0.5:
            notes.append(self._usual_token())
            if self._has_sentences:
                notes.append("The model may show the behaviour in other words. To score its own replies, pass judge=.")
        return [*notes, "The table starts with the pairs on which the model does worst."]

    def plot(self) -> go.Figure:
        """Each pair's margin and probability, and the top tokens. With a judge, its mean verdicts."""
        if self.verdicts is None:
            return overview(self._shown(), self.title)
        rows = [(f"{name} prompts", *self._share(side)) for side, name in enumerate(Slot._fields[: len(self.replies)])]
        figure = bars(pd.DataFrame(rows, columns=["name", "score", "low", "high"]), self.title, "mean verdict")
        return captioned(figure.update_xaxes(range=[0, 1.02]), "A black line is a 95% interval.")

    @property
    def _has_sentences(self) -> bool:
        return any(isinstance(answer, str) and len(answer.split()) > 2 for answer in self._task.answers or ())

    @cached_property
    def _task(self) -> Task:
        return from_fields(self.content)

    def _usual_token(self) -> str:
        ((token, count),) = Counter(self.top_ids[:, 0, 0].tolist()).most_common(1)
        return f"The most frequent top token is {self.labels[str(token)]!r}, after {count:,} of the clean prompts."

    def _shown(self) -> pd.DataFrame:
        """The table with short texts, whose quotation marks show their spaces. A chat shows its last message."""
        frame, task = self.to_frame(), self._task
        prompts = [messages_of(prompt)[-1]["content"] for prompt in task.clean] if task.chat else task.clean
        texts = {"prompt": prompts, **frame.filter(regex="^(corrupt_)?(top|reply)$")}
        if task.answers is not None:
            texts["answer"] = task.answers
        return frame.assign(**{name: list(map(_short, values)) for name, values in texts.items()})


def _short(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 64 else f"{text[:20]}...{text[-41:]}"


def overview(frame: pd.DataFrame, title: str) -> go.Figure:
    """A point for each pair, beside a count of the top tokens. `frame` has a row for each pair."""
    has_margins = frame["margin"].notna().all()
    measure = "margin" if has_margins else "probability"
    names = ["The answer after the clean prompt", "The top token after the clean prompt"]
    if f"corrupt_{measure}" in frame:
        names.insert(1, "Clean against corrupt")
    figure, places = panels(names, title)
    outcomes = np.select([~frame["passes"], frame["rank"] > 1], [2, 1], 0)
    for number, (name, colour) in enumerate(_OUTCOMES.items()):
        pairs = frame[outcomes == number]
        style = {"name": name, "legendgroup": name, "marker_color": colour}
        across = "margin" if has_margins else "rank"
        figure.add_trace(_points(pairs, across, "probability").update(**style), **places[0])
        if len(names) == 3:
            figure.add_trace(
                _points(pairs, measure, f"corrupt_{measure}").update(**style, showlegend=False), **places[1]
            )
        counts = pairs["top"].value_counts().reindex(frame["top"].value_counts().index[:_TOKENS], fill_value=0)
        bars = go.Bar(x=counts, y=list(map(label, counts.index)), orientation="h", showlegend=False, **style)
        figure.add_trace(bars, **places[-1])

    zero = {"zerolinecolor": GREY, "zerolinewidth": 1, "rangemode": "tozero"}
    first = {"title_text": "margin", **zero} if has_margins else {"title_text": "rank", **log_axis(frame["rank"])}
    figure.update_xaxes(**first, **places[0])
    lowest = np.log10(frame["probability"].clip(1e-30, 0.1).min())
    powers = {"range": [1.05 * lowest, -0.05 * lowest], "dtick": np.ceil(-lowest / 8), "exponentformat": "power"}
    figure.update_yaxes(title_text="probability", type="log", **powers, **places[0])
    if len(names) == 3:
        figure.update_xaxes(title_text=f"clean {measure}", **zero, **places[1])
        figure.update_yaxes(title_text=f"corrupt {measure}", title_standoff=2, **zero, **places[1])
    figure.update_xaxes(title_text="pairs", **places[-1])
    figure.update_yaxes(type="category", autorange="reversed", side="right", **places[-1])
    return figure.update_layout(barmode="stack", legend={"orientation": "h", "y": -0.22})


def _points(pairs: pd.DataFrame, x: str, y: str) -> go.Scatter:
    """A point names its pair by number. Its text would put every prompt into a page that shows only a few."""
    texts = [f"pair {row.pair}, whose answer has rank {row.rank:,}" for row in pairs.itertuples()]
    hover = f"%{{text}}<br>{x} %{{x:.3g}}, {y} %{{y:.3g}}<extra></extra>"
    return go.Scatter(x=pairs[x], y=pairs[y], mode="markers", marker_opacity=0.7, text=texts, hovertemplate=hover)
