"""The sections of the bias study's report."""

from collections.abc import Mapping, Sequence

import pandas as pd

from circuits.data import bundled
from circuits.results import Finetuning, Result, Section
from circuits.studies.bias.discovery import Found
from circuits.studies.bias.mitigation import Mitigation
from circuits.studies.bias.presets import VARIANTS


def sections(
    result: Mitigation, found: Found, records: Mapping[str, Sequence[Finetuning]], as_published: bool
) -> list[Result | Section]:
    """`as_published` says that the pairs and the corpus were the paper's."""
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
    paper = [_beside_the_paper(result)] if as_published and result.metric == "published" else []
    return [changes, margins, *paper, _training(records), heads, *data, found.nie, found.diffmask, found.acdc.pruned()]


def _beside_the_paper(result: Mitigation) -> Section:
    published = bundled("published_bias")
    theirs = pd.DataFrame(published["rows"], columns=published["columns"]).assign(by="paper")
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
