"""The sections of the heuristic-core study's report."""

import pandas as pd
import plotly.graph_objects as go

from circuits.data import bundled
from circuits.results import Finetuning, Result, plots
from circuits.results.pages import Section
from circuits.studies.core.claims import Growth
from circuits.studies.core.family import Family
from circuits.studies.core.generalisation import Generalisation, Interaction
from circuits.studies.core.material import STAND_IN, Material


def sections(
    family: Family,
    accuracy: Generalisation,
    interaction: Interaction | None,
    growth: Growth,
    texts: Material,
    record: Finetuning | None,
    published: str | None,
) -> list[Result | Section]:
    """`published` is the paper's task, if the texts were that task's."""
    table, notes = accuracy.summary(), [*accuracy.notes(), *_differences(texts, record)]
    if published:
        paper = bundled("published_core")[published]
        table = table.merge(pd.DataFrame(paper["rows"], columns=paper["columns"]), how="left").fillna("")
        notes.append(
            f"Bhaskar et al. 2024 pruned bert-base-cased 12 times a sparsity, and found {paper['core']} core heads."
        )
    untested = Section(
        "Interaction", pd.DataFrame(), ["It needs a core of at least two heads, and at most half of all."]
    )
    attention = list(growth.values())[-1][1]
    note = "In-domain texts. overlap is attention to the same token in the other text; uniform is even attention."
    figures = [accuracy.plot(), _against_each_other(accuracy, texts)]
    columns = accuracy.columns_explained() | {"paper: *": "The same in the paper."}
    joint = "A cell counts the heads that so many subnetworks keep at the lower sparsity (row) and the higher (column)."
    return [
        Section("Accuracy against sparsity", table, notes, figures, columns=columns),
        Section("Heads, by how many subnetworks keep them at two sparsities", _joint(family), [joint]),
        _effective_sizes(growth, texts),
        untested if interaction is None else interaction,
        Section("What the core heads attend to", attention.of(family.core_heads), [note], [attention.plot()]),
        _attention_over_time(growth, family.core_heads),
        *([] if record is None else [record]),
    ]


def _differences(texts: Material, record: Finetuning | None) -> list[str]:
    notes = []
    if record is not None and "sentence-transformers/all-" in record.model:
        notes.append(f"{record.model} saw NLI data, MNLI's among it, before it was fine-tuned here.")
    if STAND_IN in texts.shifted:
        notes.append(
            f"The {STAND_IN} are a stand-in for PAWS-QQP. They are QQP's own test pairs of highest word overlap, "
            "so they are like the training pairs, and their accuracy cannot be compared with the paper's."
        )
    if texts.mixed is not None:
        notes.append(
            f"Unlike the paper, fine-tuning added {len(texts.mixed):,} HANS rows to its {len(texts.train):,} pairs, "
            "since so few pairs alone leave no generalisation to lose. Those rows are never tested on, and pruning "
            "sees no HANS."
        )
    return notes


def _joint(family: Family) -> pd.DataFrame:
    counts = family.joint_counts()
    table = counts.rename(columns=lambda count: f"{count} {counts.columns.name}").rename_axis(columns=None)
    return table.reset_index()


def _against_each_other(accuracy: Generalisation, texts: Material) -> go.Figure:
    frame, figure = accuracy.to_frame().fillna({"seed": -1}), go.Figure()
    x, y = (
        frame[frame["set"].isin(sets)].groupby(["sparsity", "seed"])["accuracy"].mean()
        for sets in (texts.tested, texts.shifted)
    )
    for series, sparsity in enumerate(x.index.unique("sparsity")):
        marker = {"color": plots.SERIES[series % len(plots.SERIES)], "size": 11}
        figure.add_scatter(x=x[sparsity], y=y[sparsity], mode="markers", marker=marker, name=f"{sparsity:.0%} removed")
    return plots.styled(figure, "Each subnetwork", "in-domain accuracy", "out-of-domain accuracy")


def _effective_sizes(growth: Growth, texts: Material) -> Section:
    lists = {"in domain": texts.tested, "out of domain": texts.shifted, "both": {**texts.tested, **texts.shifted}}
    table = pd.DataFrame(
        {"checkpoint": name, "sets": kind, **grid.effective_size(list(sets))}
        for kind, sets in lists.items()
        for name, (grid, _) in growth.items()
    )
    figure = go.Figure()
    for series, (kind, part) in enumerate(table.groupby("sets", sort=False)):
        marker = {"size": 18 - 5 * series, "symbol": ["circle-open" if flag else "circle" for flag in part["flag"]]}
        where = {"x": part["checkpoint"].map(plots.label), "y": part["size"], "text": part["flag"]}
        line = {"color": plots.SERIES[series], "dash": ("solid", "solid", "dot")[series]}
        bars = plots.error_bars(part["size"], part["low"], part["high"], thickness=1, width=4 + 4 * series)
        figure.add_scatter(**where, mode="lines+markers", marker=marker, line=line, error_y=bars, name=kind)
    plots.styled(figure, "Effective size. Open circles are upper bounds", "checkpoint", "% of heads and MLPs")
    grid = next(iter(growth.values()))[0]
    tried = ", ".join(f"{share:.0%}" for share in dict.fromkeys(grid.achieved))
    note = (
        "The smallest percentage of heads and MLPs that stays within 0.03 of the full model's mean accuracy, over "
        f"{len(set(grid.seeds))} seed(s). The sparsities tried were {tried}. low and high bound a 95% interval over "
        "the seeds, widened by half the gap between two sparsities."
    )
    columns = {
        "checkpoint": "The state of the classifier, in the order of training.",
        "sets": "The test sets whose mean accuracy must be kept.",
        "size": "The effective size, in percent.",
        "min": "The smallest of any seed.",
        "max": "The largest of any seed.",
        "full": "The whole model's accuracy.",
        "flag": "Why there is no size, or that it is only an upper bound.",
    }
    return Section("Effective size", table, [note], [figure.update_yaxes(range=[0, 105])], columns=columns)


def _attention_over_time(growth: Growth, core: list[str]) -> Section:
    rows = []
    for name, (_, attention) in growth.items():
        *own, others, uniform = attention.of(core)["overlap"]
        rows.append((name, pd.Series(own, dtype=float).mean(), others, uniform))
    table = pd.DataFrame(rows, columns=["checkpoint", "core heads", "other heads", "uniform"])
    note = "The mean share of attention that goes to the same token in the other text. uniform is even attention."
    return Section("Attention to overlapping words over the checkpoints", table, [note])
