"""The claims of Li et al. 2024, beside what the study found."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np

from circuits.results import statistics
from circuits.studies.claims import Claim, Estimate, above
from circuits.studies.reserve.resilience import Resilience, kind_of

PAPER = (
    'Li et al. 2024, "Too Big to Fail: Larger Language Models are Disproportionately Resilient to Induction of '
    'Dementia-Related Linguistic Anomalies" (arXiv 2406.02830)'
)
NOTES = [
    "Resilience is how much smaller the larger model's area is, under the curve of log perplexity. The interval is "
    "over the texts, and for random masks also over the draws. Only models of one architecture are compared.",
]


def claims(result: Resilience, sizes: Mapping[str, tuple[str, int]], stand_in: bool) -> Iterator[Claim]:
    """`sizes` has each model's architecture and number of weights."""
    areas = result.areas()
    for smaller, larger in pairwise(sorted(sizes, key=sizes.__getitem__)):
        if sizes[smaller][0] != sizes[larger][0] or sizes[smaller] == sizes[larger]:
            continue
        gains = areas[:, result.models.index(smaller)] - areas[:, result.models.index(larger)]
        for kind, paper in ("bidirectional", "Shown as curves"), ("random", "Not tested"):
            draws = gains[:, [kind_of(name) == kind for name in result.masks]]
            if not draws.size:
                continue
            low, high = statistics.percentiles(draws[1:].mean(1))
            ours = Estimate(draws[0].mean(), low, high)
            if kind == "random":
                ours = Estimate.over_runs(draws[0], (high - low) / 2)
            yield above(f"{larger} is more resilient than {smaller} to {kind} masks", paper, ours, "+.2f")
    table, groups = result.classification(), "reading levels (a stand-in)" if stand_in else "two groups"
    for row in table[table["score"] == "paired perplexity"].itertuples():
        ours = Estimate(*np.array([row.auc, row.auc_low, row.auc_high], dtype=float))
        claim = f"Paired perplexity under {row.model} tells the {groups} apart, with an AUC above 0.5"
        yield above(claim, "0.80 to 0.86 for dementia", ours, ".2f", 0.5)
