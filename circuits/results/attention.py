"""What each head attends to."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from circuits.results import plots, statistics
from circuits.results.base import Result
from interventions.errors import check_choice
from interventions.hooks.targets import TARGETS
from interventions.sites import read_site


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AttentionTargets(Result):
    """`sums` are those of `hooks.attention_targets`. The table's last row, `uniform`, is even attention."""

    sums: Float[Tensor, "3 target layer column"]

    @property
    def title(self) -> str:
        return f"What the heads of {self.model} attend to ({self.pairs:,} texts)"

    def to_frame(self) -> pd.DataFrame:
        """Each head's mean attention to each target, with its interval."""
        measured = self.sums[0, :, :, :-1].any(0)  # a hybrid has layers without heads
        layers, heads = (measured | ~measured.any()).numpy().nonzero()
        found = self.sums.numpy()
        count, total, squares = np.concatenate([found[:, :, layers, heads], found[:, :, layers[0], -1:]], 2)
        names = [f"a{layer}.h{head}" for layer, head in zip(layers, heads, strict=True)]
        frame = pd.DataFrame({"name": [*names, "uniform"]})
        for index, target in enumerate(TARGETS):
            sums = [self.sums.new_tensor(part[index]) for part in (count, total, squares)]
            frame[target] = (sums[1] / sums[0]).numpy()
            frame[[f"{target}_low", f"{target}_high"]] = statistics.student(*sums).T.numpy()
        return frame

    def of(self, heads: Iterable[object]) -> pd.DataFrame:
        """The means of these heads, then that of all others, and even attention."""
        frame, names = self.to_frame().set_index("name")[list(TARGETS)], [str(read_site(head)) for head in heads]
        others = frame.drop([*names, "uniform"]).mean().to_frame("other heads").T
        return pd.concat([frame.loc[names], others, frame.loc[["uniform"]]]).rename_axis("name").reset_index()

    def summary(self, rows: int = 10) -> pd.DataFrame:
        return self.of(self.to_frame()[:-1].sort_values("overlap", ascending=False, kind="stable")["name"][:rows])

    def notes(self) -> list[str]:
        return [
            "The heads that attend most to overlap: the same token in the other text, or elsewhere in a single one."
        ]

    def plot(self, target: str = "overlap") -> Figure:
        check_choice("target", target, TARGETS)
        frame = self.to_frame()[:-1].rename(columns={target: "score", f"{target}_low": "low", f"{target}_high": "high"})
        return plots.shaded(frame, f"Attention to {target}", "attention")
