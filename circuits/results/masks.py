"""The results of training gates: once, or over several seeds."""

from dataclasses import KW_ONLY, dataclass

import pandas as pd
import torch
from jaxtyping import Bool, Float
from plotly.graph_objects import Figure
from plotly.subplots import make_subplots
from torch import Tensor

from circuits.results.circuit import Circuit, Found
from circuits.results.plots import BLUE, GREY, RED, captioned, styled
from circuits.results.scores import Scores
from interventions.core.spans import spans_in


@dataclass(frozen=True, eq=False, repr=False)
class Learned(Scores, Found):
    """Importances, with the training curve. `kept` is the final binary mask, and `mask_loss` its training loss.

    Wherever a circuit is taken, this serves as its `mask`.
    """

    _: KW_ONLY
    kept: Bool[Tensor, " name"] | None
    mask_loss: float | None
    curve: Float[Tensor, "step column"]
    columns: tuple[str, ...]

    @property
    def mask(self) -> Circuit:
        """The binary mask that training ended with."""
        if self.kept is None and self.settings.get("missed_target"):
            raise ValueError(self._miss)
        if self.kept is None:
            raise ValueError(f"{self.method} ranks sites for every size. Choose one with .circuit(size).")
        order = self.order()
        return self._circuit_of(order[self.kept[order]].numpy(), "connected", needed=False)

    def as_circuit(self) -> Circuit:
        return self.mask

    @property
    def _miss(self) -> str:
        size = self.settings["size"]
        return (
            f"The size target was missed: training ended with {self.settings['expected_size']:.1f} gates open, not "
            f"{size}, so it learned no mask of that size. Train for longer, or take the best with .circuit({size})."
        )

    def history(self) -> pd.DataFrame:
        """For each step: its batch's `loss`, the expected `size`, and now and then the mask's `validation` loss."""
        frame = pd.DataFrame(self.curve.numpy(), columns=self.columns)
        return frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="step")).reset_index()

    def _table(self) -> pd.DataFrame:
        frame = super()._table()
        return frame if self.kept is None else frame.assign(kept=self.kept.numpy())

    def summary(self, rows: int = 10) -> pd.DataFrame:
        return super().summary(rows).drop(columns=["low", "high"])

    def notes(self) -> list[str]:
        notes = [super().notes()[0], f"Trained for {len(self.curve):,} steps. Engine: {self.engine}."]
        if self.kept is not None:
            notes.append(
                f"The binary mask of {int(self.kept.sum()):,} has a loss of {self.mask_loss:.4g} on these pairs."
            )
        if self.settings.get("missed_target"):
            notes.append(self._miss)
        return notes + self._served_notes()

    def plot_training(self) -> Figure:
        """The loss, with any validation loss, over the expected size of the mask."""
        history = self.history()
        figure = make_subplots(rows=2, shared_xaxes=True, vertical_spacing=0.06)
        smooth = history["loss"].rolling(max(1, len(history) // 25), min_periods=1, center=True).mean()
        figure.add_scatter(
            x=history["step"], y=history["loss"], name="batch", line={"color": BLUE, "width": 1}, opacity=0.3
        )
        figure.add_scatter(x=history["step"], y=smooth, name="smoothed", line_color=BLUE)
        if "validation" in history:
            checks = history.dropna(subset="validation")
            figure.add_scatter(x=checks["step"], y=checks["validation"], name="validation, binary mask", line_color=RED)
        figure.add_scatter(x=history["step"], y=history["size"], showlegend=False, line_color=GREY, row=2, col=1)
        styled(figure, "Training", "", "loss", 520).update_xaxes(title_text="step", row=2)
        figure.update_yaxes(title_text="expected size", row=2)
        return captioned(
            figure, "The expected size is how many gates are open on average. It falls to the size asked for."
        )

    def figures(self) -> list[Figure]:
        edges = self.kept is not None and (self.over == ("edges",) or spans_in(self.over))
        return [self.mask.plot() if edges else self.plot(), self.plot_training()]


@dataclass(frozen=True, eq=False, repr=False)
class Stability(Scores):
    """The share of runs that chose each member. `overlap` is the Jaccard index of each two runs' circuits.

    The runs differ in their seed, and where `settings["resampled"]` is true, in their sample of the pairs.
    """

    _: KW_ONLY
    overlap: Float[Tensor, "seed seed"]

    @property
    def core(self) -> list[str]:
        """The members that every run chose."""
        return [name for name, share in zip(self.names, self.values.tolist(), strict=True) if share == 1]

    @property
    def mean_overlap(self) -> float:
        return float(self.overlap[~torch.eye(len(self.overlap), dtype=torch.bool, device="cpu")].mean())

    def _table(self) -> pd.DataFrame:
        frame = super()._table()
        return frame.assign(low=frame["low"].clip(0, 1), high=frame["high"].clip(0, 1))

    def finding(self) -> str:
        if not self.core:
            return "No member was chosen by every run."
        return f"Every run chose {', '.join(self.core[:5])}{' and more' * (len(self.core) > 5)}."

    def columns_explained(self) -> dict[str, str]:
        return super().columns_explained() | {"score": "The share of the runs that chose the member."}

    def notes(self) -> list[str]:
        runs = "resamples of the pairs" if self.settings.get("resampled") else "seeds"
        return [
            f"A score is the share of {len(self.overlap)} {runs} that chose the member, with a 95% interval over them.",
            f"{len(self.core):,} members were always chosen. Two runs overlap by {self.mean_overlap:.2f} on average.",
            *self._served_notes(),
        ]
