"""The claims of Chintam et al. 2023, beside what the study found."""

from collections.abc import Iterator, Mapping

import pandas as pd

from circuits.data import bundled
from circuits.results import Evaluation
from circuits.studies.claims import Claim, Estimate, above

NOTES = [
    "Each figure is how much lower the score is: in points of the share that prefers the stereotype, or in "
    "perplexity. Intervals cover the items and, with several runs, the spread between seeds.",
    "The paper's figures are for GPT-2, and its code trained the whole QKV weights of the heads' layers.",
]
_FOUND = "nie", "diffmask", "acdc", "nie_layers", "diffmask_layers", "acdc_layers"
_NAMES = {"crows_pairs": "CrowS-Pairs", "professions": "Professions", "perplexity": "perplexity"}


def claims(results: Mapping[str, Mapping[str, Evaluation]], as_published: bool) -> Iterator[Claim]:
    """`results[variant][evaluation]` is pooled over the runs. `as_published` says that the data were the paper's."""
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
            fall = results[other][test] - results[variant][test]
            figure = unit * (theirs(other, name) - theirs(variant, name)) if as_published else None
            measure = name if test == "perplexity" else f"bias on {name}"
            baseline = "before" if other == "nothing" else f"after tuning {other}"
            claim = f"After tuning {variant}, {measure} is lower than {baseline}"
            yield above(claim, figure, Estimate(fall.mean, fall.low, fall.high).times(unit))
