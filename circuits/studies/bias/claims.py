"""The claims of Chintam et al. 2023, beside what the study found."""

from collections.abc import Iterator, Mapping

import pandas as pd

from circuits.data import bundled
from circuits.results import Evaluation
from circuits.studies.claims import Claim, Estimate, above

PAPER = (
    'Chintam et al. 2023, "Identifying and Adapting Transformer-Components Responsible for Gender Bias in an English '
    'Language Model" (arXiv 2310.12611)'
)
NOTES = [
    "Each figure is how much lower the score is: in points of the share that prefers the stereotype, or in "
    "perplexity. Intervals cover the items and, with several runs, the spread between seeds.",
    "The paper's figures are for GPT-2, and its code trained the whole QKV weights of the heads' layers.",
]
_FOUND = "nie", "diffmask", "acdc", "nie_layers", "diffmask_layers", "acdc_layers"
_NAMES = {"crows_pairs": "CrowS-Pairs", "professions": "Professions", "perplexity": "perplexity"}


def claims(results: Mapping[str, Mapping[str, Evaluation]], as_published: bool, own_pairs: bool) -> Iterator[Claim]:
    """`results[variant][evaluation]` is pooled over the runs. `as_published` says that the data were the paper's.

    Without `own_pairs`, the heads were found on Professions.
    """
    published = bundled("published_bias")
    paper = pd.DataFrame(published["rows"], columns=published["columns"]).set_index("trained")

    def theirs(variant: str, name: str) -> float:
        return paper.loc[variant if variant in paper.index else f"{variant}_layers", name]

    for variant in (name for name in results if name in _FOUND):
        control = "random_layers" if variant.endswith("_layers") else "random"
        compared = [("crows_pairs", "nothing"), ("crows_pairs", control), ("professions", "nothing")]
        for test, other in [*compared, ("pairs", "nothing"), ("perplexity", "all")]:
            if other not in results or test not in results[variant]:
                continue
            name, unit = _NAMES.get(test, "your pairs"), 1 if test == "perplexity" else 100
            fall = _fall(results, variant, other, test)
            figure = unit * (theirs(other, name) - theirs(variant, name)) if as_published else None
            measure = name if test == "perplexity" else f"bias on {name}"
            baseline = "before" if other == "nothing" else f"after tuning {other}"
            claim = f"After tuning {variant}, {measure} is lower than {baseline}"
            if test == "professions" and not own_pairs:
                claim += " (not held out, since the heads were found on Professions)"
            yield above(claim, figure, fall.times(unit))


def _fall(results: Mapping[str, Mapping[str, Evaluation]], variant: str, other: str, test: str) -> Estimate:
    """A fall from the untouched model is the change in the report's table, negated, so that both have one interval."""
    ours, theirs = results[variant][test], results[other][test]
    difference, sign = (ours - theirs, -1) if other == "nothing" else (theirs - ours, 1)
    return Estimate(difference.mean, difference.low, difference.high).times(sign)
