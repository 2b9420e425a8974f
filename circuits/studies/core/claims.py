"""The claims of Bhaskar et al. 2024, beside what the study found."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.stats import f as fisher

from circuits.data import bundled
from circuits.results import AttentionTargets
from circuits.studies.claims import FAILS, HOLDS, UNCLEAR, Claim, Estimate, above
from circuits.studies.core.family import Family
from circuits.studies.core.generalisation import Generalisation, Interaction
from circuits.studies.core.material import Material

Growth = Mapping[str, tuple[Generalisation, AttentionTargets]]

PAPER = (
    'Bhaskar et al. 2024, "The Heuristic Core: Understanding Subnetwork Generalization in Pretrained Language Models" '
    "(arXiv 2403.03942)"
)
NOTES = [
    "Out of domain is the mean over the shifted sets. The intervals of accuracies cover the pruning seeds and the "
    "choice of test texts, and all are for one fine-tuned model."
]


def claims(
    family: Family,
    accuracy: Generalisation,
    interaction: Interaction | None,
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
        ours = Estimate.over_runs(outside - inside, math.hypot(first, second))
        yield above(claim, paper.get("extra_loss", {}).get(f"{sparsity:g}"), ours, "+.2f")
    yield _spread(accuracy, tested, shifted, paper.get("spread"))

    overlap = family.overlap().iloc[-1]
    found = f"{overlap['core']} heads, where chance gives {overlap['by_layer']:.1f} (p = {overlap['p']:.1g})"
    verdict = HOLDS if overlap["p"] < 0.025 else UNCLEAR
    yield Claim("All subnetworks share a core of heads", f"{paper['core']} heads" if paper else "", found, verdict)
    if interaction is not None:
        yield super_additive(interaction.to_frame())

    (early, _), (late, attention) = next(iter(growth.values())), list(growth.values())[-1]
    if len(family.core_heads) > 1:
        *own, others, _ = attention.of(family.core_heads)["overlap"]
        claim = "Core heads attend more than others to the words that both texts have"
        yield above(claim, None, Estimate.over_runs(np.array(own) - others), "+.3f")
    if len(growth) > 1:
        yield grows(early, late, [*tested, *shifted], paper.get("growth"))


def grows(early: Generalisation, late: Generalisation, sets: Sequence[str], paper: float | None) -> Claim:
    """There is no verdict from a size that means nothing, or from an upper bound that may overstate the difference."""
    rise = late.effective_sizes(sets) - early.effective_sizes(sets)
    text = "The effective size on all sets grows from the first checkpoint to the last, in points"
    claim = above(text, paper, Estimate.over_runs(rise, math.sqrt(2) * late.resolution), "+.0f")
    for name, sizes, overstated in ("first", early, FAILS), ("last", late, HOLDS):
        flag = sizes.effective_size(sets)["flag"]
        if flag.startswith("means nothing"):
            return Claim(text, claim.paper, f"The {name} size {flag}", UNCLEAR)
        if flag and claim.verdict == overstated:
            return claim.undecided(f"the {name} size is {flag}")
    return claim


def super_additive(interaction: pd.DataFrame) -> Claim:
    """There is a verdict only if ablating the core costs accuracy at all.

    On a shifted set with one label, a broken classifier may always give that label, and so gain accuracy.
    """
    rows = interaction.set_index("name")[["score", "low", "high"]]
    excess = Estimate(*rows.loc["accuracy: whole core less random"])
    drop = Estimate(*rows.loc["accuracy: drop of the whole core"])
    text = "Ablating the core costs more than the sum of its heads, and more so than for random heads"
    claim = above(text, None, excess, "+.2f")
    if drop.low > 0:
        return claim
    return claim.undecided(f"ablating it changes accuracy by {drop.times(-1).text('+.2f')}")


def _drops(accuracy: Generalisation, sets: Sequence[str], sparsity: float) -> tuple[np.ndarray, float]:
    """Each seed's loss of mean accuracy, and the half-width that the choice of test texts adds to their mean.

    That treats the full model's errors and a subnetwork's as independent, so it errs on the wide side.
    """
    columns = [accuracy.sets.index(name) for name in sets]
    table, sizes = accuracy.accuracy[:, columns].numpy(), np.array(accuracy.sizes)[columns]
    full, pruned = table[0], table[1:][np.array(accuracy.sparsities) == sparsity]
    variances = sum(share * (1 - share) for share in (full, pruned.mean(0))) / sizes
    return (full - pruned).mean(1), 1.96 * math.sqrt(np.sum(variances)) / len(sets)


def _spread(accuracy: Generalisation, tested: Sequence[str], shifted: Sequence[str], paper: str | None) -> Claim:
    """The ratio of two standard deviations over the seeds, with Fisher's interval.

    A mean over fewer texts varies more for that reason alone, so the ratio must exceed what that explains.
    """
    sparsity = min(accuracy.sparsities)
    inside, outside = (_drops(accuracy, sets, sparsity)[0] for sets in (tested, shifted))
    ratio = Estimate(math.nan, math.nan, math.nan)
    if len(inside) > 1 and np.ptp(inside) > 1e-9:
        value = float(outside.std() / inside.std())
        factor = math.sqrt(fisher.ppf(0.975, len(inside) - 1, len(inside) - 1))
        ratio = Estimate(value, value / factor, value * factor)
    sizes = dict(zip(accuracy.sets, accuracy.sizes, strict=True))
    level = math.sqrt(max(1, sum(map(sizes.__getitem__, tested)) / sum(map(sizes.__getitem__, shifted))))
    claim = f"With {sparsity:.0%} removed, the seeds' spread out of domain is over {level:.1f} times that in domain"
    return above(claim, paper, ratio, ".1f", level)
