"""How well a score tells two classes apart, and the threshold at which their error rates are equal.

These work on many weightings of the texts at once, which a bootstrap needs and scikit-learn's functions do not offer.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

Labels = Bool[np.ndarray, " text"]


class Rates:
    """The ROC curve through every distinct score, from the highest threshold down, for each row of weights."""

    def __init__(
        self, scores: Float[np.ndarray, " text"], positive: Labels, weights: Float[np.ndarray, "row text"] | None = None
    ) -> None:
        weights = np.ones((1, len(scores))) if weights is None else weights
        order = np.argsort(-scores)
        ends = np.append(np.diff(scores[order]).nonzero()[0], len(scores) - 1)
        self.levels = scores[order][ends]
        counts = (
            np.pad((weights * side)[:, order].cumsum(1)[:, ends], ((0, 0), (1, 0))) for side in (positive, ~positive)
        )
        self.tpr, self.fpr = (count / count[:, -1:] for count in counts)
        self.equal = abs(1 - self.tpr - self.fpr).round(12).argmin(1)  # the first point nearest to equal errors

    @property
    def auc(self) -> Float[np.ndarray, " row"]:
        return (np.diff(self.fpr) * (self.tpr[:, 1:] + self.tpr[:, :-1]) / 2).sum(1)

    @property
    def equal_error(self) -> Float[np.ndarray, " row"]:
        return np.take_along_axis(1 - self.tpr + self.fpr, self.equal[:, None], 1)[:, 0] / 2

    @property
    def threshold(self) -> float:
        """At the first row's point of equal errors, half way between two scores."""
        levels = np.concatenate([self.levels[:1] + 1, self.levels, self.levels[-1:] - 1])
        return float(levels[self.equal[0] :][:2].mean())


@dataclass(frozen=True)
class Rule:
    """A text is positive where `sign` times its score of this `index` is above `threshold`."""

    index: int
    sign: int
    threshold: float

    @classmethod
    def chosen(cls, scores: Float[np.ndarray, "candidate text"], positive: Labels) -> "Rule":
        """The most accurate at equal errors. A tie goes to the larger AUC, and then to the earlier candidate."""

        def tried(index: int) -> tuple[tuple[float, float], Rule]:
            sign = 1 if Rates(scores[index], positive).auc[0] >= 0.5 else -1
            rates = Rates(sign * scores[index], positive)
            rule = cls(index, sign, rates.threshold)
            return (((rule.margins(scores) > 0) == positive).mean(), rates.auc[0].round(12)), rule

        return max(map(tried, range(len(scores))), key=lambda found: found[0])[1]

    def margins(self, scores: Float[np.ndarray, "candidate text"]) -> Float[np.ndarray, " text"]:
        return self.sign * scores[self.index] - self.threshold


def rated(
    margins: Float[np.ndarray, " text"], positive: Labels, weights: Float[np.ndarray, "row text"] | None = None
) -> Float[np.ndarray, "row 3"]:
    """AUC, the accuracy of calling a margin above 0 positive, and the equal error rate."""
    weights = np.ones((1, len(margins))) if weights is None else weights
    rates = Rates(margins, positive, weights)
    return np.stack([rates.auc, weights @ ((margins > 0) == positive) / weights.sum(1), rates.equal_error], 1)
