"""What the heuristic-core study found: the claims of Bhaskar et al. 2024, and the sections of its report."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from scipy.stats import f as fisher

from circuits.data import bundled
from circuits.results import (
    AttentionTargets,
    Estimate,
    Family,
    Finetuning,
    Generalisation,
    Result,
    Section,
    plots,
)
from circuits.studies.claims import FAILS, HOLDS, HOLDS_SMALLER, SMALLER, UNCLEAR, Claim, Interval, above
from circuits.studies.core.material import STAND_IN, Material

Growth = Mapping[str, tuple[Generalisation, AttentionTargets]]

PAPER = (
    'Bhaskar et al. 2024, "The Heuristic Core: Understanding Subnetwork Generalization in Pretrained Language Models" '
    "(arXiv 2403.03942)"
)
_DRAWS = 20_000  # random sets of heads
NOTES = [
    "Out of domain is the mean over the shifted sets. The intervals of accuracies cover the pruning seeds and the "
    "choice of test texts, and all are for one fine-tuned model."
]


def claims(
    family: Family,
    accuracy: Generalisation,
    interaction: Estimate | None,
    growth: Growth,
    texts: Material,
    published: str | None,
) -> Iterator[Claim]:
    """`published` is the paper's task, if the texts were that task's."""
    paper = bundled("published_core").get(published or "", {})
    tested, shifted = list(texts.tested), list(texts.shifted)
    for sparsity in dict.fromkeys(accuracy.sparsities):
        (inside, first), (outside, second) = (_drops(accuracy, sets, sparsity) for sets in (tested, shifted))
        claim = f"With {sparsity:.0%} removed, more accuracy is lost out of domain than in it"
        ours = Interval.over_runs(outside - inside, math.hypot(first, second))
        yield above(claim, paper.get("extra_loss", {}).get(f"{sparsity:g}"), ours, "+.2f")
    yield spread(accuracy, "accuracy", tested, shifted, paper.get("spread"))
    if accuracy.margin is not None:
        yield spread(accuracy, "margin", tested, shifted, None)

    overlap = family.overlap().iloc[-1]
    found = f"{overlap['core']} heads, where chance gives {overlap['by_layer']:.1f} (p = {overlap['p']:.1g})"
    verdict = HOLDS if overlap["p"] < 0.025 else UNCLEAR
    yield Claim("All subnetworks share a core of heads", f"{paper['core']} heads" if paper else "", found, verdict)
    if interaction is not None:
        yield from (super_additive(interaction.to_frame(), measure) for measure in ("accuracy", "margin"))

    (early, _), (late, attention) = next(iter(growth.values())), list(growth.values())[-1]
    yield from shared_words(family, attention.to_frame().set_index("name")["overlap"])
    if len(growth) > 1:
        yield grows(early, late, [*tested, *shifted], paper.get("growth"))


def shared_words(family: Family, overlap: pd.Series) -> Iterator[Claim]:
    """`overlap` is each head's attention to the words that both texts have. A lead is over all the other heads.

    There is only one core, so it is tested against random sets of its size. Each seed has a set of heads that it keeps
    at every sparsity, and those give an interval.
    """
    kept = pd.DataFrame(family.kept.numpy(), columns=family.names)
    overlap = overlap[overlap.index.isin(family.names)]
    always = kept[overlap.index].groupby(np.array(family.seeds)).all()

    def lead(chosen: pd.Series) -> float:
        return float(overlap[chosen].mean() - overlap[~chosen].mean())

    if np.isfinite(own := lead(core := always.all())):
        rng = np.random.default_rng(family.seed)
        drawn = rng.permuted(np.tile(overlap, (_DRAWS, 1)), axis=1)[:, : core.sum()].mean(1)
        p = (1 + np.sum(drawn >= overlap[core].mean() - 1e-12)) / (1 + _DRAWS)
        claim = "The core attends more than other heads to the words that both texts have"
        yield Claim(claim, "", f"{own:+.3f} (p = {p:.1g} against random heads)", HOLDS if p < 0.025 else UNCLEAR)
    claim = "The heads that a seed always keeps attend more than others to the words that both texts have"
    yield above(claim, None, Interval.over_runs(always.apply(lead, axis=1)), "+.3f")


def grows(early: Generalisation, late: Generalisation, sets: Sequence[str], paper: float | None) -> Claim:
    """There is no verdict from a size that means nothing, or from an upper bound that may overstate the difference."""
    rise = late.effective_sizes(sets) - early.effective_sizes(sets)
    text = "The effective size on all sets grows from the first checkpoint to the last, in points"
    claim = above(text, paper, Interval.over_runs(rise, math.sqrt(2) * late.resolution), "+.0f")
    for name, sizes, overstated in ("first", early, (FAILS, SMALLER)), ("last", late, (HOLDS, HOLDS_SMALLER)):
        flag = sizes.effective_size(sets)["flag"]
        if flag.startswith("means nothing"):
            return Claim(text, claim.paper, f"The {name} size {flag}", UNCLEAR)
        if flag and claim.verdict in overstated:
            return claim.undecided(f"the {name} size is {flag}")
        if flag and claim.verdict == HOLDS_SMALLER:  # the first size may be lower, and so the growth larger
            claim = claim._replace(verdict=HOLDS)
    return claim


def super_additive(interaction: pd.DataFrame, measure: str) -> Claim:
    """There is a verdict only if ablating the core lowers the `measure` at all, which is accuracy or the margin.

    On a shifted set with one label, a broken classifier may always give that label, and so gain accuracy.
    """
    rows = interaction.set_index("name")[["score", "low", "high"]]
    excess = Interval(*rows.loc[f"{measure}: whole core less random"])
    drop = Interval(*rows.loc[f"{measure}: drop of the whole core"])
    text = f"Ablating the core costs more {measure} than the sum of its heads, and more so than for random heads"
    claim = above(text, None, excess, "+.2f")
    if drop.low > 0:
        return claim
    return claim.undecided(f"ablating it changes the {measure} by {drop.times(-1).text('+.2f')}")


def _drops(accuracy: Generalisation, sets: Sequence[str], sparsity: float) -> tuple[np.ndarray, float]:
    """Each seed's loss of mean accuracy, and the half-width that the choice of test texts adds to their mean.

    That treats the full model's errors and a subnetwork's as independent, so it errs on the wide side.
    """
    columns = [accuracy.sets.index(name) for name in sets]
    table, sizes = accuracy.accuracy[:, columns].numpy(), np.array(accuracy.sizes)[columns]
    full, pruned = table[0], table[1:][np.array(accuracy.sparsities) == sparsity]
    variances = sum(share * (1 - share) for share in (full, pruned.mean(0))) / sizes
    return (full - pruned).mean(1), 1.96 * math.sqrt(np.sum(variances)) / len(sets)


def spread(
    accuracy: Generalisation, measure: str, tested: Sequence[str], shifted: Sequence[str], paper: str | None
) -> Claim:
    """The ratio of two standard deviations of accuracy or the margin over the seeds, with Fisher's interval.

    A mean over fewer texts varies more for that reason alone, so the ratio must exceed what that explains.
    """
    sparsity = min(accuracy.sparsities)
    frame = accuracy.to_frame()
    by_seed = frame[frame["sparsity"] == sparsity].pivot(index="seed", columns="set", values=measure)
    inside, outside = (by_seed[list(sets)].mean(axis=1).to_numpy() for sets in (tested, shifted))
    ratio = Interval(math.nan, math.nan, math.nan)
    if len(inside) > 1 and np.ptp(inside) > 1e-9:
        value = float(outside.std() / inside.std())
        factor = math.sqrt(fisher.ppf(0.975, len(inside) - 1, len(inside) - 1))
        ratio = Interval(value, value / factor, value * factor)
    sizes = dict(zip(accuracy.sets, accuracy.sizes, strict=True))
    level = math.sqrt(max(1, sum(map(sizes.__getitem__, tested)) / sum(map(sizes.__getitem__, shifted))))
    claim = (
        f"With {sparsity:.0%} removed, the seeds' spread of {measure} out of domain is over {level:.1f} times that "
        "in domain"
    )
    return above(claim, paper, ratio, ".1f", level)


def sections(
    family: Family,
    accuracy: Generalisation,
    interaction: Estimate | None,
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
