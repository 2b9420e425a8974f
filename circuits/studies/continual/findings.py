"""What the continual-learning study found: the claims of Bai et al. 2024, and the sections of its report."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from circuits.continual import Continual, Recipe, Split
from circuits.data import bundled
from circuits.results import Section, Sinks
from circuits.studies.claims import Claim, Interval, above

PAPER = (
    'Bai et al. 2024, "Does RoBERTa Perform Better than BERT in Continual Learning: An Attention Sink Perspective" '
    "(arXiv 2410.05648)"
)
NOTES = [
    "Accuracies are the points of final accuracy by which the first leads, with a paired interval over the orders. "
    "All orders use the same texts. Over-smoothing is from the first order, with an interval over the texts.",
    "The paper's figures are RoBERTa's for a RoBERTa, and otherwise BERT's. "
    "Its RoBERTa probably numbers its positions wrongly.",
]
_PAPER_MODELS = {"bert": "bert-base-cased", "roberta": "roberta-base"}
_NO_RIVALS = "prescale", "probe", "separate", "multitask"  # the last two do not learn in sequence


def claims(
    results: Sequence[Continual], kinds: Mapping[str, str], after: Mapping[str, Sinks], sequence: str | None
) -> Iterator[Claim]:
    """The first result is the model's, and the others are its rivals'. `kinds` has each one's model type, by name.

    `sequence` is the name of the paper's sequence, if the tasks were its.
    """

    def runs(result: Continual, method: str, label: str) -> _Runs:
        scores, paper = result.runs(), _published(kinds[result.model], sequence).set_index("method")["paper acc"]
        final = scores[scores["method"] == method].set_index("order")["acc"]
        return _Runs(label, final, paper.get(method), result.collapsed(method))

    own, *rivals = results
    compared = [("probe_finetune", "finetune"), *(("prescale", m) for m in own.methods if m not in _NO_RIVALS)]
    for first, second in compared:
        if {first, second} <= set(own.methods):
            yield _leads(runs(own, first, first), runs(own, second, second))
    for rival in rivals:
        for method in rival.methods:
            theirs = runs(rival, method, f"{rival.model} with {method}")
            if kinds[rival.model] == kinds[own.model]:  # the paper has only one model of each type
                theirs = theirs._replace(paper=None)
            yield _leads(theirs, runs(own, method, own.model))
    if {"finetune", "prescale"} <= set(after):
        fall = _similarity(after["finetune"]).less(_similarity(after["prescale"]))
        text = "Tokens' vectors are less alike after prescale than after finetune (less over-smoothing)"
        claim = above(
            text, bundled("published_continual")["less_similar"][kinds[own.model]].get(sequence), fall, "+.2f"
        )
        yield _unless_collapsed(claim, *(runs(own, method, method) for method in ("finetune", "prescale")))


class _Runs(NamedTuple):
    """One model's runs by one method: the final accuracy in each order, the paper's, and how many collapsed."""

    label: str
    final: pd.Series
    paper: float | None
    collapsed: int


def _leads(first: _Runs, second: _Runs) -> Claim:
    """The claim goes the way of the paper's figures, where it has both."""
    paper = None if first.paper is None or second.paper is None else first.paper - second.paper
    if paper is not None and paper < 0:
        first, second, paper = second, first, -paper
    claim = above(f"{first.label} ends above {second.label}", paper, Interval.over_runs(first.final - second.final))
    return _unless_collapsed(claim, first, second)


def _unless_collapsed(claim: Claim, *compared: _Runs) -> Claim:
    """A lead over a run that learned nothing says nothing about forgetting."""
    for runs in compared:
        if runs.collapsed:
            return claim.undecided(f"{runs.label} ends no better than guessing in {runs.collapsed} order(s)")
    return claim


def _published(model_type: str, sequence: str | None) -> pd.DataFrame:
    rows = bundled("published_continual")[model_type].get(sequence, [])
    return pd.DataFrame(rows, columns=["method", "paper acc", "paper fgt"])


def _similarity(sinks: Sinks) -> Interval:
    return Interval(*sinks.to_frame("layer")[["similarity", "similarity_low", "similarity_high"]].iloc[-1])


def beside_the_paper(results: Sequence[Continual], kinds: Mapping[str, str], sequence: str, first: Split) -> Section:
    """Each model beside the paper's model of its type. `first` is the first task."""
    tables = []
    for result in results:
        table = result.to_frame()[["method", "acc", "acc_sd", "fgt"]]
        table.insert(0, "model", result.model)
        table["paper model"] = _PAPER_MODELS[kinds[result.model]]
        tables.append(table.merge(_published(kinds[result.model], sequence), how="left"))
    own = results[0]
    steps = Recipe(**own.settings["tune"]).steps(len(first.train))
    note = (
        "The paper's rows are for the whole sequence, with 1,245 texts of each class, 128 tokens and five orders. Ours "
        f"have {len(own.tasks)} tasks, {steps} steps of fine-tuning on the first, {own.settings['max_length']} tokens "
        f"and {len(own.orders)} order(s)."
    )
    return Section("Beside Bai et al. 2024", pd.concat(tables).dropna(axis="columns", how="all"), [note])


def compared_sinks(title: str, results: Mapping[str, Sinks]) -> Section:
    first, *others = results.values()
    measures = [name + end for name in ("deviation", "similarity") for end in ("", "_low", "_high")]
    table = pd.concat([found.to_frame("layer")[measures].tail(1) for found in results.values()])
    table.insert(0, "model", list(results))
    notes = [f"The last layer, on {first.pairs} test texts, with 95% intervals.", *first.notes()[1:]]
    return Section(title, table, notes, [first.plot(*others, labels=list(results))])
