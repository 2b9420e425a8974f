"""What the logit lens reads at each layer."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from plotly.graph_objects import Figure
from torch import Tensor

from circuits.results import statistics
from circuits.results.base import Result
from circuits.views import lenses
from interventions.errors import check_count

MEASURES = "logit_diff", "probability", "rank", "top", "top_probability"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Lens(Result):
    """The prediction that each layer's residual stream gives, for each pair in the task's order.

    Attributes:
        logit_diff: The answer's value less the wrong answer's. It is None if the task has no wrong answers.
        probability: That of the answer, with all of its tokens. It is None if the task has no answers.
        rank: That of the answer's first token, where 1 is the top. A set of answers has that of its best member.
        top: The most likely next token, as an index into `tokens`.
    """

    names: Annotated[tuple[str, ...], "name"]
    logit_diff: Float[Tensor, "pair name"] | None
    probability: Float[Tensor, "pair name"] | None
    rank: Float[Tensor, "pair name"] | None
    top: Int[Tensor, "pair name"]
    top_probability: Float[Tensor, "pair name"]
    tokens: tuple[str, ...]

    def to_frame(self) -> pd.DataFrame:
        """A row for each stream, with the columns `name`, `logit_diff`, `probability`, `rank` and `top`.

        The first two measures are means, with 95% intervals in `_low` and `_high`. `rank` is the median. `top` is the
        token that comes first in the most pairs, and `top_share` is the share of those pairs.
        """
        frame = pd.DataFrame({"name": self.names})
        for name, values in ("logit_diff", self.logit_diff), ("probability", self.probability):
            if values is not None:
                frame[name] = values.mean(0).numpy()
                frame[f"{name}_low"], frame[f"{name}_high"] = statistics.bootstrap(values, self.seed).numpy()
        if self.rank is not None:
            frame["rank"] = np.median(self.rank.numpy(), axis=0)
        counts = torch.stack([column.bincount(minlength=len(self.tokens)) for column in self.top.T]).numpy()
        return frame.assign(top=[self.tokens[i] for i in counts.argmax(1)], top_share=counts.max(1) / len(self.top))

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
        frame = self.to_frame().drop(columns=["probability_low", "probability_high"], errors="ignore")
        frame = frame.rename(columns={"logit_diff_low": "low", "logit_diff_high": "high"})
        if "rank" in frame:
            frame["rank"] = [f"{rank:,.1f}".removesuffix(".0") for rank in frame["rank"]]
        return frame.assign(top=frame["top"].map(repr))

    def finding(self) -> str:
        frame = self.to_frame()
        if "rank" not in frame:
            return f"The model's commonest prediction is {frame['top'].iloc[-1]!r}."
        stays_first = (frame["rank"] == 1)[::-1].cummin()
        if not stays_first.any():
            return f"The answer does not end as the top token: its median rank is {frame['rank'].iloc[-1]:g}."
        return f"From {frame['name'][stays_first].iloc[0]} on, the answer is the top token for most prompts."

    def columns_explained(self) -> dict[str, str]:
        return {
            "name": "Where the residual stream is read: r4 is the stream that enters layer 4.",
            "logit_diff": "The mean logit of the answer minus that of the wrong answer.",
            "probability": "The answer's mean probability.",
            "rank": "The answer's median place among all tokens.",
            "top": "The commonest top token.",
            "top_share": "The share of prompts that have that top token.",
        }

    def notes(self) -> list[str]:
        notes = [f"r0 is the embedding, r1 the stream after layer 0, and {self.names[-1]} the model's own prediction."]
        if self.logit_diff is not None:
            notes.append("logit_diff is above 0 where the answer leads. low and high bound its 95% bootstrap interval.")
        if self.rank is not None:
            notes.append("probability is the answer's mean. rank is the median of its first token, and 1 is the top.")
        return [*notes, "top is the token that comes first in the most pairs, and top_share the share of those pairs."]

    def plot(self) -> Figure:
        """The answer's logit difference, probability and rank by layer, above the top tokens of the first pairs."""
        shown = [self.pair(index) for index in range(min(len(self.top), lenses.PAIRS))]
        return lenses.by_layer(self.to_frame(), shown, self.title)
