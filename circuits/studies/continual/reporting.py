"""The claims and the sections of the continual-learning study's report."""

from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from circuits.data import bundled
from circuits.methods.training.weights import Recipe
from circuits.results import Section, Sinks
from circuits.studies.claims import Claim, Estimate, above
from circuits.studies.continual.results import Continual
from circuits.studies.continual.sequences import Split

CLAIM_NOTES = [
    "Accuracies are the points of final accuracy by which the first leads, with a paired interval over the orders. "
    "All orders use the same texts. Over-smoothing is from the first order, with an interval over the texts.",
    "The paper's figures are RoBERTa's for a RoBERTa, and otherwise BERT's. "
    "Its RoBERTa probably numbers its positions wrongly.",
]
_NO_RIVALS = "prescale", "probe", "separate", "multitask"  # the last two do not learn in sequence


def claims(
    result: Continual, rivals: Mapping[str, Continual], after: Mapping[str, Sinks], sequence: str | None
) -> Iterator[Claim]:
    """`sequence` is the name of the paper's sequence, if the tasks were its."""
    own = _published_accuracies(result.model, sequence)
    compared = [("probe_finetune", "finetune"), *(("prescale", m) for m in result.methods if m not in _NO_RIVALS)]
    for first, second in compared:
        if {first, second} <= set(result.methods):
            lead = _final(result, first) - _final(result, second)
            yield _leads(first, second, lead, own.get(first), own.get(second))
    for name, rival in rivals.items():
        theirs = _published_accuracies(name, sequence) if family(name) != family(result.model) else {}
        for method in rival.methods:
            lead = _final(rival, method) - _final(result, method)
            yield _leads(f"{name} with {method}", result.model, lead, theirs.get(method), own.get(method))
    if {"finetune", "prescale"} <= set(after):
        fall = _similarity(after["finetune"]).less(_similarity(after["prescale"]))
        claim = "Tokens' vectors are less alike after prescale than after finetune (less over-smoothing)"
        published = bundled("published_continual")["less_similar"][family(result.model)]
        yield above(claim, published.get(sequence), fall, "+.2f")


def family(model: str) -> str:
    """Which of the paper's two models a model is set beside."""
    return "roberta" if "roberta" in model.lower() else "bert"


def _published_accuracies(model: str, sequence: str | None) -> dict[str, float]:
    published = bundled("published_continual")
    if family(model) == "roberta":
        return published["roberta"].get(sequence, {})
    return {method: acc for method, acc, _ in published.get(sequence or "", ())}


def _final(result: Continual, method: str) -> pd.Series:
    runs = result.runs()
    return runs[runs["method"] == method].set_index("order")["acc"]


def _leads(first: str, second: str, lead: pd.Series, paper_first: float | None, paper_second: float | None) -> Claim:
    """The claim goes the way of the paper's figures, where it has both."""
    paper = None if paper_first is None or paper_second is None else paper_first - paper_second
    if paper is not None and paper < 0:
        first, second, lead, paper = second, first, -lead, -paper
    return above(f"{first} ends above {second}", paper, Estimate.over_runs(lead))


def _similarity(sinks: Sinks) -> Estimate:
    return Estimate(*sinks.to_frame("layer")[["similarity", "similarity_low", "similarity_high"]].iloc[-1])


def beside_the_paper(result: Continual, sequence: str, tasks: Sequence[Split], preset: str) -> Section:
    published = pd.DataFrame(bundled("published_continual")[sequence], columns=["method", "paper acc", "paper fgt"])
    table = result.to_frame()[["method", "acc", "acc_sd", "fgt"]].merge(published, how="left")
    tune = Recipe(**result.settings["tune"])
    note = (
        f"The paper's rows are for bert-base-cased, on the whole sequence with 1,245 texts of each class, 128 tokens "
        f"and five orders. This is the {preset} preset: {len(tasks)} tasks, {tune.steps(len(tasks[0].train))} steps of "
        f"fine-tuning on the first, {result.settings['max_length']} tokens and {len(result.orders)} order(s)."
    )
    return Section("Beside Bai et al. 2024", table.dropna(axis="columns", how="all"), [note])


def compared_sinks(title: str, results: Mapping[str, Sinks]) -> Section:
    first, *others = results.values()
    measures = [name + end for name in ("deviation", "similarity") for end in ("", "_low", "_high")]
    table = pd.concat([found.to_frame("layer")[measures].tail(1) for found in results.values()])
    table.insert(0, "model", list(results))
    notes = [f"The last layer, on {first.pairs} test texts, with 95% intervals.", *first.notes()[1:]]
    return Section(title, table, notes, [first.plot(*others, labels=list(results))])
