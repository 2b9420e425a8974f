"""The record of one fine-tune."""

import math
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float
from torch import Tensor

from circuits.results.base import Result
from circuits.results.plots import BLUE, RED, styled


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Finetuning(Result):
    """The loss of each step, and that of validation after each epoch. `settings["only"]` is what was trained."""

    losses: Float[Tensor, " step"]
    validation: Float[Tensor, " epoch"]

    @property
    def folders(self) -> list[Path]:
        """The checkpoints that `finetune_classifier` wrote, in order."""
        return [Path(self.settings["out"], f"step-{step}") for step in self.settings.get("steps", ())]

    @property
    def title(self) -> str:
        return f"Fine-tuning {self.settings['values']:,} values of {self.model} on {self.pairs:,} texts"

    def to_frame(self) -> pd.DataFrame:
        """A row for each step. `validation` is NaN except at the end of an epoch."""
        every, steps = math.ceil(self.pairs / self.settings["batch_size"]), pd.RangeIndex(1, len(self.losses) + 1)
        checks = pd.Series(self.validation.numpy(), steps[every - 1 :: every][: len(self.validation)])
        columns = {"step": steps, "epoch": (steps - 1) // every + 1, "loss": self.losses.numpy()}
        return pd.DataFrame(columns, steps).assign(validation=checks).reset_index(drop=True)

    def summary(self, rows: int = 10) -> pd.DataFrame:
        epochs = self.to_frame().groupby("epoch")[["loss", "validation"]].mean()
        return epochs.reset_index().dropna(axis="columns", how="all")

    def notes(self) -> list[str]:
        kept = [f"The model is that of epoch {int(self.validation.argmin()) + 1}."] if len(self.validation) else []
        return ["loss is the mean over an epoch's steps, with dropout on.", *kept]

    def plot(self) -> go.Figure:
        frame = self.to_frame()
        checks = frame.dropna()
        figure = go.Figure(go.Scatter(x=frame["step"], y=frame["loss"], name="batch", line={"color": BLUE, "width": 1}))
        figure.add_scatter(x=checks["step"], y=checks["validation"], name="validation", line_color=RED)
        return styled(figure, self.title, "step", "loss")
