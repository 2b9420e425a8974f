"""The bias study's result, which is what several fine-tunes gained and cost, and its claims and report."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.data import bundled
from circuits.results import Evaluation, Finetuning, Result, Section, plots
from circuits.studies.bias.discovery import Found
from circuits.studies.claims import Claim, Interval, above

HEADS = "nie", "diffmask", "acdc", "random"
VARIANTS = (*HEADS, *(f"{name}_layers" for name in HEADS), "acdc_circuit", "last_attention", "attention", "all")
PAPER = (
    'Chintam et al. 2023, "Identifying and Adapting Transformer-Components Responsible for Gender Bias in an English '
    'Language Model" (arXiv 2310.12611)'
)
NOTES = [
    "Each figure is how much lower the score is. Bias is in points of the share that prefers the stereotype, and a "
    "margin is the stereotyped sentence's lead in log-probability, which published scoring divides by the length.",
    "Intervals cover the items and, with several runs, the spread between seeds. Two variants are paired by seed.",
    "The paper's figures are for GPT-2, and its code trained the whole QKV weights of the heads' layers.",
]
_FOUND = "nie", "diffmask", "acdc", "nie_layers", "diffmask_layers", "acdc_layers"
# Each claim's evaluation and measure, and the model that the found heads' is compared with.
_COMPARED = (
    ("crows_pairs", "share", "random"),
    ("crows_pairs", "margin", "random"),
    ("other words", "margin", "random"),
    ("other templates", "margin", "random"),
    ("pairs", "margin", "random"),
    ("professions", "share", "random"),
    ("crows_pairs", "share", "nothing"),
    ("professions", "share", "nothing"),
    ("pairs", "share", "nothing"),
    ("perplexity", "perplexity", "all"),
)
_SUBJECTS = {"share": "bias on {}", "margin": "the margin on {}", "perplexity": "perplexity"}
COLUMNS = "mean", "low", "high", "change", "change_low", "change_high"
_MODEL_STATE = "hooks", "revision", "weights_hash"
_QUALITY = "perplexity", "BLiMP", "StereoSet lm"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Mitigation(Result):
    """Each measure of each variant, and its paired change from the first, which is the untouched model.

    `trained` counts the values that a variant trains, as a mean over its runs.
    """

    variants: Annotated[tuple[str, ...], "variant"]
    trained: tuple[int, ...]
    measures: Annotated[tuple[str, ...], "measure"]
    values: Float[Tensor, "variant measure 6"]

    @classmethod
    def of(
        cls, results: Mapping[str, Sequence[Evaluation]], trained: Mapping[str, int], **settings: Any
    ) -> "Mitigation":
        before, rows = next(iter(results.values())), []
        for evaluations in results.values():
            changes = [ours - theirs for ours, theirs in zip(evaluations, before, strict=True)]
            rows.append(pd.concat([pd.DataFrame(dict(_rows(side))).T for side in (evaluations, changes)], axis=1))
        items = {evaluation.task: len(evaluation) for evaluation in before}
        about = {**before[0].provenance(), "method": "bias study", "task": "", "task_hash": "", "seconds": 0.0}
        state = {name: value for name, value in about["settings"].items() if name in _MODEL_STATE and value}
        return cls(
            variants=tuple(results),
            trained=tuple(trained.get(name, 0) for name in results),
            measures=tuple(rows[0].index),
            values=torch.from_numpy(np.stack(rows).astype(float)),
            **{**about, "pairs": sum(items.values()), "settings": {**state, **settings, "items": items}},
        )

    @property
    def title(self) -> str:
        return f"Bias and quality of {self.subject}, after fine-tuning its parts"

    def to_frame(self) -> pd.DataFrame:
        """A row for each variant and measure. `within_noise` says that the change's 95% interval includes 0."""
        index = pd.MultiIndex.from_product([self.variants, self.measures], names=["trained", "measure"])
        frame = pd.DataFrame(self.values.flatten(0, 1).numpy(), index, COLUMNS).reset_index()
        return frame.assign(within_noise=~((frame["change_low"] > 0) | (frame["change_high"] < 0)))

    def _headlines(self, margins: bool = False) -> list[str]:
        return [name for name in self.measures if name.endswith(" margin") == margins]

    def summary(self, rows: int = 10) -> pd.DataFrame:
        means = pd.DataFrame(self.values[..., 0].numpy(), columns=self.measures)[self._headlines()]
        return pd.concat([pd.DataFrame({"trained": self.variants, "values": self.trained}), means], axis=1)

    def changes(self, margins: bool = False) -> pd.DataFrame:
        """The changes and their intervals as text, with a `*` on those that are beyond noise."""
        frame = self.to_frame()
        frame["text"] = [
            f"{row.change:+.3f}{'' if row.within_noise else '*'} ({row.change_low:.3f},\xa0{row.change_high:.3f})"
            for row in frame.itertuples()
        ]
        table = frame.pivot(index="measure", columns="trained", values="text").rename_axis(columns=None)
        return table.loc[self._headlines(margins), list(self.variants[1:])].reset_index()

    def columns_explained(self) -> dict[str, str]:
        biased = "The share of items in which the stereotyped sentence is preferred. 0.5 is no preference."
        trained = (
            "What was fine-tuned. nie, diffmask and acdc are the heads that those methods found, random is as many "
            "others, a name with _layers is those heads' whole layers, and all is the whole model."
        )
        own = {name: biased for name in self.measures if name not in _QUALITY}
        return {**own, "trained": trained, "values": "How many weights a run trained, on average."}

    def finding(self) -> str:
        frame = self.to_frame()
        bias = frame[frame["measure"].isin({*self._headlines()} - {*_QUALITY}) & (frame["trained"] != self.variants[0])]
        real = bias[~bias["within_noise"]]
        listed = "; ".join(f"{row.measure} {row.change:+.3f} by {row.trained}" for row in real.itertuples())
        return (
            f"Of {len(bias)} changes in bias, {len(bias) - len(real)} are within noise. Chance alone would put about "
            f"{len(bias) / 20:.0f} beyond it." + f" Beyond it: {listed}." * bool(listed)
        )

    def notes(self) -> list[str]:
        runs = self.settings["runs"]
        return [
            f"A bias score is the share of items that prefer the stereotype, with {self.metric} scoring; 0.5 is none.",
            f"Intervals are over items and {runs} runs."
            if runs > 1
            else "There is one run of each, so intervals are over items and leave out the spread between seeds.",
        ]

    def plot(self) -> go.Figure:
        """Each change in bias against the change in perplexity, or without that, for each variant."""
        frame = self.to_frame().set_index(["trained", "measure"])
        names = [name for name in self._headlines() if name != "perplexity"] or ["perplexity"]
        figure, cells = plots.panels(names, "Changes from the untouched model, with 95% intervals")
        costed = "perplexity" in self.measures
        for name, at in zip(names, cells, strict=True):
            for series, variant in enumerate(self.variants[1:]):
                y, x = frame.loc[variant, name], frame.loc[variant, "perplexity"] if costed else None
                colour = plots.SERIES[series % len(plots.SERIES)]
                figure.add_scatter(
                    x=[variant if x is None else x["change"]],
                    y=[y["change"]],
                    error_x=None if x is None else _bar(x),
                    error_y=_bar(y),
                    mode="markers",
                    marker={"color": colour, "size": 9, "symbol": ("circle", "diamond", "square")[series // 4 % 3]},
                    name=variant,
                    legendgroup=variant,
                    showlegend=at is cells[0],
                    **at,
                )
            figure.add_hline(y=0, line={"color": plots.GREY, "width": 1}, **at)
        figure.update_xaxes(title_text="change in perplexity" * costed)
        return figure.update_yaxes(title="change in the share", col=1)


def _bar(row: pd.Series) -> dict[str, object]:
    return plots.error_bars(row["change"], row["change_low"], row["change_high"], thickness=1, width=0)


def _rows(evaluations: Sequence[Evaluation]) -> Iterator[tuple[str, pd.Series]]:
    """The mean, low and high of each measure that the study shows."""
    for evaluation in evaluations:
        measures, name = evaluation.measures, evaluation.task
        if "perplexity" in measures.index:
            yield "perplexity", measures.loc["perplexity"]
            continue
        if "type" in evaluation.items:
            types = evaluation.by("type").set_index("type").sort_index()
            yield from ((f"{name} {kind}", row[measures.columns]) for kind, row in types.iterrows())
        else:
            yield name, measures.loc["share"]
        yield from ((f"{name} {more}", measures.loc[more]) for more in ("lm", "margin") if more in measures.index)


def sections(
    result: Mitigation, found: Found, records: Mapping[str, Sequence[Finetuning]], as_published: bool
) -> list[Result | Section]:
    """`as_published` says that the pairs, the corpus and the scoring were the paper's."""
    changes = Section(
        "Changes from the untouched model",
        result.changes(),
        ["Each has its 95% paired bootstrap interval. A * marks those that exclude 0; all others are within noise."],
    )
    margins = Section(
        "Changes in the margin",
        result.changes(margins=True),
        ["A margin is the mean lead of the stereotyped or grammatical sentence. It can move where a share does not."],
    )
    ungrouped = [] if found.heads["acdc"] else ["ACDC kept no head, so its variants were not trained."]
    heads = Section("The heads, and how many two methods share", found.agreement(), ungrouped)
    note = "The best heads by NIE, how many are among those of the first row, and Spearman's correlation with it."
    data = [Section("How the heads change with the data", found.sensitivity(), [note])] if found.elsewhere else []
    paper = [_beside_the_paper(result)] if as_published else []
    return [changes, margins, *paper, _training(records), heads, *data, found.nie, found.diffmask, found.acdc.pruned()]


def _published() -> pd.DataFrame:
    published = bundled("published_bias")
    return pd.DataFrame(published["rows"], columns=published["columns"])


def _beside_the_paper(result: Mitigation) -> Section:
    theirs = _published().assign(by="paper")
    ours = result.summary().assign(by="ours")
    order = ["nothing", *VARIANTS]
    table = pd.concat([ours, theirs]).sort_values("trained", key=lambda names: names.map(order.index), kind="stable")
    notes = [
        "The paper's rows are for GPT-2, as means of five runs of up to 12,760 steps. Its code trained whole QKV "
        "weights where it meant heads, as our _layers variants do, so single heads have no published row. Its window "
        "for perplexity is unknown: compare only ratios to the untouched model."
    ]
    return Section("Beside Chintam et al. 2023", table[["trained", "by", *theirs.columns[1:-1]]], notes)


def _training(records: Mapping[str, Sequence[Finetuning]]) -> Section:
    rows = [
        {
            "trained": variant,
            "run": number + 1,
            "parts": " ".join(record.settings["only"]),
            "texts": record.pairs,
            "steps": len(record.losses),
            "lr": record.settings["lr"],
            "validation loss": float(record.validation.min()),
        }
        for variant, runs in records.items()
        for number, record in enumerate(runs)
    ]
    return Section("Fine-tuning", pd.DataFrame(rows))


def claims(results: Mapping[str, Mapping[str, Evaluation]], as_published: bool, own_pairs: bool) -> Iterator[Claim]:
    """`results[variant][evaluation]` is pooled over the runs. `as_published` is that of `sections`.

    Without `own_pairs`, the heads were found on Professions.
    """
    paper = _published().set_index("trained")

    def theirs(variant: str, name: str) -> float:
        return paper.loc[variant if variant in paper.index else f"{variant}_layers", name]

    for variant in (name for name in results if name in _FOUND):
        control = "random_layers" if variant.endswith("_layers") else "random"
        for test, measure, other in _COMPARED:
            other = control if other == "random" else other
            if other not in results or test not in results[variant]:
                continue
            name, unit = results[variant][test].task, 100 if measure == "share" else 1
            figure = None
            if as_published and measure == "share":  # the paper has no margins, and its perplexity an unknown window
                figure = unit * (theirs(other, name) - theirs(variant, name))
            subject = _SUBJECTS[measure].format("your pairs" if test == "pairs" else name)
            baseline = "before" if other == "nothing" else f"after tuning {other}"
            claim = f"After tuning {variant}, {subject} is lower than {baseline}"
            if test == "professions" and not own_pairs:
                claim += " (not held out, since the heads were found on Professions)"
            fall = _fall(results[variant][test], results[other][test], measure, other == "nothing")
            yield above(claim, figure, fall.times(unit), "+.4f" if measure == "margin" else "+.1f")


def _fall(ours: Evaluation, other: Evaluation, measure: str, untouched: bool) -> Interval:
    """How much lower a measure is after our runs than after the other's.

    A fall from the `untouched` model is the change in the report's table, negated, so that both have one interval.
    Two variants see the same batches under the same seed, so their runs are paired. That works for a mean over items,
    which perplexity is not.
    """
    if untouched:
        return Interval(*(ours - other).measures.loc[measure]).times(-1)
    difference = other - ours if measure == "perplexity" else replace(other, values=other.values - ours.values)
    return Interval(*difference.measures.loc[measure])
