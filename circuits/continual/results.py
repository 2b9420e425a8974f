"""The accuracy matrices of continual learning, and the scores that follow from them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.results import Result, plots, statistics
from circuits.results.pages import Section
from interventions.core.errors import check_choice, check_count
from interventions.core.moments import moments

_MODES = "task-aware", "task-agnostic"
_MOST_BANDS = 4  # more bands than this hide each other in one panel
_COLUMNS = {
    "method": "As above.",
    "difference": "The method's final accuracy less the baseline's.",
    "train_seconds": "The time of training on all tasks.",
    "test_seconds": "The time of all tests.",
    "stored_texts": "How many training texts it keeps.",
}
_METHODS = {
    "probe": "trains only a linear head",
    "finetune": "trains all weights",
    "probe_finetune": "trains the head and then all weights",
    "prescale": "trains a head that attends over the tokens, and then all weights",
    "uniform": "is prescale with a plain mean",
    "sink": "is prescale over common tokens only",
    "replay": "mixes stored texts into each batch",
    "agem": "removes the part of the gradient that harms stored texts",
    "mbpa": "stores all texts and adapts to the nearest before each prediction",
    "idbr": "holds a text's representation still and replays a few texts",
    "idbr_no_replay": "is idbr without stored texts",
    "ctr": "trains masked adapters in a frozen encoder",
    "l2p": "trains prompts for a frozen encoder",
    "separate": "trains a model for each task",
    "multitask": "trains on all tasks at once",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Continual(Result):
    """`accuracy[method, order, t, j]` is the percentage right on the order's task j after training on its task t.

    Its last axis is task-aware, among the task's own classes, then task-agnostic, among all.
    """

    methods: Annotated[tuple[str, ...], "method"]
    tasks: Annotated[tuple[str, ...], "task"]
    orders: Int[Tensor, "order task"]
    accuracy: Float[Tensor, "method order task task 2"]

    @property
    def title(self) -> str:
        return f"Continual learning of {len(self.tasks)} tasks by {self.model}"

    def matrix(self, method: str, order: int = 0, *, agnostic: bool = False) -> pd.DataFrame:
        """Rows are the task just learned, and columns the task tested."""
        check_choice("method", method, self.methods)
        check_count("order + 1", order + 1, len(self.orders))
        names = [self.tasks[task] for task in self.orders[order]]
        values = self.accuracy[self.methods.index(method), order, :, :, int(agnostic)]
        return pd.DataFrame(values.numpy(), pd.Index(names, name="after"), names)

    def runs(self) -> pd.DataFrame:
        """A row for each method and order.

        `acc` is the mean accuracy at the end. `fgt` is the mean fall of the earlier tasks since each was learned, and
        `fgt_best` since its best moment from then on.
        """
        last, learned = self.accuracy[:, :, -1], self.accuracy.diagonal(dim1=2, dim2=3).mT
        since = torch.ones_like(self.accuracy[0, 0, :, :, :1], dtype=torch.bool).movedim(2, 0).tril().movedim(0, 2)
        best = self.accuracy.masked_fill(~since, -torch.inf)[:, :, :-1].amax(2)
        scores = {"acc": last, "fgt": (learned - last)[:, :, :-1], "fgt_best": (best - last)[:, :, :-1]}
        index = pd.MultiIndex.from_product([self.methods, range(len(self.orders))], names=["method", "order"])
        columns = {
            name + suffix: values[..., mode].mean(2).flatten().numpy()
            for mode, suffix in enumerate(("", "_agnostic"))
            for name, values in scores.items()
        }
        return pd.DataFrame(columns, index).reset_index()

    def to_frame(self) -> pd.DataFrame:
        """Each method's means over the orders, with their standard deviations as `_sd`."""
        groups = self.runs().drop(columns="order").groupby("method", sort=False)
        frame = groups.mean().join(groups.std().add_suffix("_sd"))
        return frame[[name + end for name in groups.mean() for end in ("", "_sd")]].reset_index()

    def costs(self) -> pd.DataFrame:
        """For each method: the mean seconds that a run trained and tested for, and the training texts that it stores.

        A stage that was interrupted counts only from where it resumed. A result without timings has no rows.
        """
        means = np.reshape(self.settings["costs"], (-1, len(self.orders), 3)).mean(1)
        frame = pd.DataFrame(means, columns=["train_seconds", "test_seconds", "stored_texts"])
        frame.insert(0, "method", self.methods[: len(frame)])
        return frame

    def against(self, baseline: str = "finetune", score: str = "acc") -> pd.DataFrame:
        """Each other method's `score` less the baseline's, with a 95% interval over the orders, which they share."""
        check_choice("baseline", baseline, self.methods)
        runs = self.runs()
        check_choice("score", score, runs.columns[2:])
        by_order = runs.pivot(index="order", columns="method", values=score)[list(self.methods)]
        differences = by_order.drop(columns=baseline).sub(by_order[baseline], axis=0)
        low, high = statistics.student(*moments(torch.from_numpy(differences.to_numpy(copy=True)))).numpy()
        return pd.DataFrame(
            {"method": differences.columns, "difference": differences.mean().to_numpy(), "low": low, "high": high}
        )

    def sections(self) -> list[Section]:
        found = super().sections()
        if len(self.methods) > 1 and len(self.orders) > 1:
            baseline = "finetune" if "finetune" in self.methods else self.methods[0]
            note = "The points of final accuracy gained. low and high bound a paired 95% interval over the orders."
            found.append(Section(f"Against {baseline}", self.against(baseline), [note], columns=_COLUMNS))
        if len(costs := self.costs()):
            note = "The mean seconds for one order, and the training texts that the method has kept by the end."
            found.append(Section("Time and stored data", costs.astype({"stored_texts": int}), [note], columns=_COLUMNS))
        return found

    def summary(self, rows: int = 10) -> pd.DataFrame:
        shown = ["method", "acc", "acc_sd", "fgt", "fgt_sd", "acc_agnostic", "acc_agnostic_sd", "fgt_agnostic"]
        return self.to_frame()[shown].dropna(axis="columns", how="all")

    def finding(self) -> str:
        final = self.to_frame().set_index("method")["acc"]
        best = final.index[np.isclose(final, final.max())]
        if all(self.collapsed(method) == len(self.orders) for method in self.methods):
            return "No run ends better than always answering the commonest class."
        if len(self.methods) == 1:
            return f"{best[0]} ends with a mean accuracy of {final.max():.1f}%."
        if len(best) > 1:
            return f"{' and '.join(best)} tie for the highest mean accuracy, {final.max():.1f}%."
        return f"{best[0]} ends with the highest mean accuracy, {final.max():.1f}%."

    def columns_explained(self) -> dict[str, str]:
        return {"method": " ".join(f"{name} {_METHODS[name]}." for name in self.methods if name in _METHODS)}

    def notes(self) -> list[str]:
        train, test, cut, limit = (self.settings[name] for name in ("train", "test", "cut", "max_length"))
        return [
            f"acc is the final accuracy in %, and fgt the points forgotten; _sd is over {len(self.orders)} order(s).",
            "Each is among a task's own classes, or if agnostic, among all.",
            f"Of {sum(train):,} training and {sum(test):,} test texts, {cut:,} were cut to {limit} tokens.",
            *self.collapses(),
        ]

    def collapsed(self, method: str) -> int:
        """In how many orders the method ends no better on any task than always answering the commonest class."""
        guessed = self.accuracy.new_tensor(self.settings["majority"])[self.orders]
        final = self.accuracy[self.methods.index(method), :, -1, :, 0]
        return int((final <= guessed + 1e-9).all(1).sum())

    def collapses(self) -> Iterator[str]:
        """A warning for each method with a run that ends no better than guessing."""
        for method in self.methods:
            if count := self.collapsed(method):
                yield (
                    f"Warning: in {count} of {len(self.orders)} order(s), {self.model} with {method} ends no better on "
                    "any task than always answering the commonest class. Its training has probably collapsed or was "
                    "too short. Try a lower learning rate, a larger batch or more texts."
                )

    def plot(self) -> go.Figure:
        """The mean accuracy on the tasks seen so far, with 95% intervals over the orders.

        A few methods share a panel. With more than four, each has its own.
        """
        apart = len(self.methods) > _MOST_BANDS
        figure, cells = plots.panels(self.methods if apart else _MODES, self.title, shared=apart)
        turns = range(1, len(self.tasks) + 1)
        seen = torch.stack([self.accuracy[:, :, turn - 1, :turn].mean(2) for turn in turns], 2)
        for method, mode in np.ndindex(len(self.methods), 2):
            values = seen[method, :, :, mode]
            bounds = statistics.student(*moments(values))
            lines = (pd.Series(line.numpy()) for line in (values.mean(0), *bounds.clamp(0, 100)))
            panel, series, name = (method, mode, _MODES[mode]) if apart else (mode, method, self.methods[method])
            traces = plots.band(list(turns), *lines, name=name, series=series, legend=not panel)
            figure.add_traces(traces, rows=cells[panel]["row"], cols=cells[panel]["col"])
        if apart:
            figure.update_yaxes(range=[0, 100])
        figure.update_xaxes(title_text="tasks learned", dtick=1)
        figure.update_yaxes(title="accuracy on the tasks so far, %", col=1)
        caption = "Task-aware chooses among a task's own classes, and task-agnostic among all. Bands are 95% intervals."
        return plots.captioned(figure, caption)

    def plot_matrix(self, method: str, order: int = 0, *, agnostic: bool = False) -> go.Figure:
        frame = self.matrix(method, order, agnostic=agnostic)
        names = list(map(plots.label, frame.columns))
        look = {"colorscale": "Blues", "zmin": 0, "zmax": 100, "colorbar": plots.colour_bar("accuracy, %")}
        heat = go.Heatmap(z=frame.to_numpy(), x=names, y=names, texttemplate="%{z:.1f}", **look)
        figure = plots.styled(
            go.Figure(heat), f"Accuracy of {method}, order {order + 1}", "tested on", "after learning", 380
        )
        return figure.update_xaxes(type="category").update_yaxes(type="category", autorange="reversed")

    def figures(self) -> list[go.Figure]:
        return [self.plot(), *map(self.plot_matrix, self.methods[:4])]
