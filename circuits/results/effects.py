"""What may be said of an effect: what its score measures, and whether it helps the behaviour.

Each function takes a result's provenance as `about`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from circuits.metrics import DIVERGENCES
from interventions.tensors import layers

_FROM_GRADIENTS = "attribute", "feature_edges"


class Signs(NamedTuple):
    """What blue and red mean: as the entries of a legend, and as the sentence of a caption."""

    blue: str
    red: str
    sentence: str


HELPS = Signs("helps", "works against", "Blue helps the behaviour, and red works against it.")


def signs(about: Mapping[str, Any], orientation: int, importance: bool) -> Signs:
    """The sign of an importance, or of a change in a divergence, does not say whether a part helps."""
    caveat = "That does not say whether a part helps the behaviour."
    if importance:
        return Signs("above 0", "below 0", f"Blue is an importance above 0, and red one below. {caveat}")
    if about["metric"] in DIVERGENCES:
        blue, red = ("raises", "lowers") if orientation > 0 else ("lowers", "raises")
        return Signs(f"{blue} KL", f"{red} KL", f"A patch of blue {blue} the KL, and one of red {red} it. {caveat}")
    return HELPS._replace(sentence=f"Blue contributes to {behaviour(about)}, and red works against it.")


def is_estimate(about: Mapping[str, Any]) -> bool:
    return about["method"] in _FROM_GRADIENTS


def score_name(about: Mapping[str, Any]) -> str:
    """What a score measures, as an axis or a column would name it."""
    if not about["metric"]:
        return "score"
    kinds = {"logit_attribution": "contribution to", "completeness": "difference in"}
    kind = "estimated change in" if is_estimate(about) else kinds.get(about["method"], "change in")
    if about["method"] == "patch" and about["settings"].get("top"):  # only the leaders were patched
        kind = "exact or estimated change in"
    if about["metric"] == "relative_prob":  # it is a change already
        return f"{kind} prob, as a share of it"
    return f"{kind} {about['metric']}"


def origin(about: Mapping[str, Any]) -> str:
    """A sentence on how scores were made, and from which pairs. A circuit that was given by name has none."""
    if not about["metric"]:
        return ""
    pairs = f" on {about['pairs']:,} pairs of {about['task']}" if about["pairs"] else ""
    if is_estimate(about):
        return f"Scores are estimates from gradients, by {about['method']}{pairs}."
    return f"Scores are from {about['method']}{pairs}."


def dtype_of(about: Mapping[str, Any]) -> str:
    """The type of the activations. It is float32 under either `precision`. A file of another library does not say."""
    return "float32" if "precision" in about["settings"] else about["settings"].get("dtype", "float32")


def logit_rounding(about: Mapping[str, Any]) -> float:
    """How far rounding alone can move a logit."""
    return layers.rounding(getattr(torch, dtype_of(about)))


def rounding(about: Mapping[str, Any], estimated: bool = False) -> float:
    """The largest score that rounding alone explains.

    Such an error can be the same in every pair, so an interval over the pairs does not show it.
    """
    error = logit_rounding(about)
    if about["metric"] in DIVERGENCES:  # it is quadratic in the logits' error, and is itself summed in float32
        error = max(error**2, 1e-6)
    if about["metric"] in ("prob_diff", "prob"):  # a probability moves at most a quarter as far as its logit
        error /= 4
    if estimated or is_estimate(about):  # an estimate from gradients subtracts no two rounded logits
        error /= 10
    return error


def behaviour(about: Mapping[str, Any]) -> str:
    """The name of what the task tests, such as "gender stereotype". A metric inside the model does not measure that."""
    if "metric_site" in about["settings"]:
        return "that measure"
    return (about["settings"].get("about") or {}).get("behaviour", "the behaviour")


def doubt(score: float, low: float, high: float, about: Mapping[str, Any]) -> str:
    """A sentence on why the effect may be none, or else nothing. The interval may be NaN."""
    if abs(score) <= rounding(about):
        return f"That is within the rounding of {dtype_of(about)}, and cannot be told from no effect."
    return "That cannot be told from no effect." if low <= 0 <= high else ""


def in_odds(score: float, about: Mapping[str, Any]) -> str:
    """A sentence that reads a patch's natural indirect effect as a factor, or else nothing."""
    if about["metric"] != "nie" or about["method"] not in ("patch", "path_patch") or abs(score) <= rounding(about):
        return ""
    return f"On average, that multiplies the odds of the wrong answer against the answer by {1 + score:.3g}."


def verdict(score: float, low: float, high: float, orientation: int, about: Mapping[str, Any]) -> str:
    """A sentence on whether a part with this score helps the behaviour. Nothing else may say so of a part."""
    if unsure := doubt(score, low, high, about):
        return unsure
    if about["metric"] in DIVERGENCES:  # a divergence moves the same way whether a part helps or harms
        return ""
    return f"So it {'contributes to' if score * orientation > 0 else 'works against'} {behaviour(about)}."
