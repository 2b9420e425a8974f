"""Results about training weights: the record of a fine-tune, and how far the gradients of several tasks agree."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Annotated

import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from circuits.results import plots
from circuits.results.base import Result


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Finetuning(Result):
    """The loss of each step, and that of validation after each epoch. `settings["only"]` is what was trained."""

    losses: Float[Tensor, " step"]
    validation: Float[Tensor, " epoch"]

    @cached_property
    def folders(self) -> list[Path]:
        """The checkpoints that `finetune_classifier` wrote, in order.

        A saved record holds no path, so in one that was read they are relative to the folder that holds `out`.
        """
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

    def finding(self) -> str:
        tenth = max(1, len(self.losses) // 10)
        first, last = float(self.losses[:tenth].mean()), float(self.losses[-tenth:].mean())
        return f"Over {len(self.losses):,} steps, the training loss went from {first:.3g} to {last:.3g}."

    def columns_explained(self) -> dict[str, str]:
        return {
            "epoch": "The pass through the training texts.",
            "loss": "The mean cross-entropy, in nats. Lower is better.",
            "validation": "The same on held-out texts, after that epoch.",
        }

    def notes(self) -> list[str]:
        kept = [f"The model is that of epoch {int(self.validation.argmin()) + 1}."] if len(self.validation) else []
        return ["loss is the mean over an epoch's steps, with dropout on.", *kept]

    def plot(self) -> Figure:
        return plots.losses(self.to_frame(), self.title)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Interference(Result):
    """`dots[part, a, b]` is the dot product of two tasks' gradients in one part of the model."""

    tasks: Annotated[tuple[str, ...], "task"]
    parts: Annotated[tuple[str, ...], "part"]
    dots: Float[Tensor, "part task task"]

    @property
    def title(self) -> str:
        return f"Gradient interference in {self.subject} between {len(self.tasks)} tasks"

    def to_frame(self) -> pd.DataFrame:
        """The columns are `first`, `second`, `part`, `dot` and `cosine`. The part `"all"` is the whole model."""
        rows = [
            (self.tasks[a], self.tasks[b], part, float(dot[a, b]), float(dot[a, b] / (dot[a, a] * dot[b, b]).sqrt()))
            for a, b in combinations(range(len(self.tasks)), 2)
            for part, dot in zip(("all", *self.parts), (self.dots.sum(0), *self.dots), strict=True)
        ]
        return pd.DataFrame(rows, columns=["first", "second", "part", "dot", "cosine"])

    def summary(self, rows: int = 10) -> pd.DataFrame:
        return self.to_frame().query("part == 'all'").drop(columns="part")

    def finding(self) -> str:
        row = self.summary().sort_values("cosine").iloc[0]
        return f"The gradients of {row['first']} and {row['second']} agree least, with a cosine of {row['cosine']:.2f}."

    def columns_explained(self) -> dict[str, str]:
        return {
            "first": "One task.",
            "second": "The other task.",
            "dot": "The dot product of their gradients.",
            "cosine": "The same for gradients of length 1: from -1 for opposed to 1 for alike.",
        }

    def notes(self) -> list[str]:
        return ["A negative product means that a step on one task raises the other's loss."]

    def plot(self) -> Figure:
        """A line through the model's parts for each two tasks."""
        figure, parts = Figure(), self.to_frame().query("part != 'all'")
        for (first, second), frame in parts.groupby(["first", "second"], sort=False):
            figure.add_scatter(x=frame["part"], y=frame["cosine"], name=plots.label(f"{first} and {second}"))
        return plots.styled(figure, self.title, "", "cosine of the gradients")
