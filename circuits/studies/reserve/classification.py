"""Two groups of texts, told apart by paired perplexity. It holds ids and scores, and none of the texts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from plotly.graph_objects import Figure
from torch import Tensor

from circuits.results import statistics
from circuits.results.base import Result
from circuits.studies.reserve.thresholds import Labels, Rates, Rule, rated
from circuits.views import curves

MEASURES = "auc", "accuracy", "eer"
_SHUFFLES = 200


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Classification(Result):
    """`intact` is each text's log perplexity, and `ratios` that less its log perplexity at each share.

    `positive` marks the second of `classes`. Texts of one of `groups` are resampled together.
    """

    classes: tuple[str, ...]
    ids: tuple[str, ...]
    shares: tuple[float, ...]
    positive: Bool[Tensor, " text"]
    held_out: Bool[Tensor, " text"]
    groups: Int[Tensor, " text"]
    lengths: Float[Tensor, " text"]
    intact: Float[Tensor, " text"]
    ratios: Float[Tensor, "share text"]

    def __post_init__(self) -> None:
        if self.ratios.shape != (len(self.shares), len(self.ids)) or len(self.positive) != len(self.ids):
            raise ValueError("there is not one ratio for each share and text")

    @property
    def title(self) -> str:
        return f"{' against '.join(self.classes)}, by {self.model} ({int(self.held_out.sum()):,} held-out texts)"

    @property
    def _scores(self) -> dict[str, Float[np.ndarray, "candidate text"]]:
        scores = {
            "paired perplexity": self.ratios,
            "intact perplexity": self.intact[None],
            "length": self.lengths[None],
        }
        return {name: values.numpy() for name, values in scores.items()}

    def _rule(self, scores: Float[np.ndarray, "candidate text"], positive: Labels, on_test: bool = False) -> Rule:
        seen = self.held_out.numpy() == on_test
        return Rule.chosen(scores[:, seen], positive[seen])

    @cached_property
    def _weights(self) -> Float[np.ndarray, "sample held_out"]:
        """How often each held-out text counts: once, and then in each resample that has both classes."""
        _, groups = np.unique(self.groups[self.held_out].numpy(), return_inverse=True)
        count, positive = groups.max() + 1, self.positive[self.held_out].numpy()
        drawn = np.random.default_rng(self.seed).multinomial(count, [1 / count] * count, statistics.RESAMPLES)
        weights = np.vstack([np.ones(count), drawn])[:, groups]
        return weights[weights[:, positive].any(1) & weights[:, ~positive].any(1)]

    def _measured(self, name: str, scores: Float[np.ndarray, "candidate text"], on_test: bool = False) -> dict:
        positive, test = self.positive.numpy(), self.held_out.numpy()
        rule = self._rule(scores, positive, on_test)
        samples = rated(rule.margins(scores)[test], positive[test], self._weights)
        chosen = {"share": self.shares[rule.index]} if "paired" in name else {}
        return (
            _row(name, samples[0], samples[1:])
            | chosen
            | {"higher in": self.classes[rule.sign > 0] if np.ptp(scores[rule.index]) else ""}
        )

    def _shuffled(self) -> dict:
        """The whole choice again, on labels that are shuffled within each split."""
        rng, test, scores, samples = np.random.default_rng(self.seed), self.held_out.numpy(), self.ratios.numpy(), []
        for _ in range(_SHUFFLES):
            positive = self.positive.numpy().copy()
            for part in test, ~test:
                positive[part] = rng.permutation(positive[part])
            samples.append(rated(self._rule(scores, positive).margins(scores)[test], positive[test])[0])
        return _row("shuffled labels", np.mean(samples, 0), np.array(samples)) | {"higher in": ""}

    @cached_property
    def measures(self) -> pd.DataFrame:
        """AUC, accuracy and equal error rate on the held-out texts, of rules that were chosen without them."""
        return pd.DataFrame([*(self._measured(*entry) for entry in self._scores.items()), self._shuffled()])

    @cached_property
    def oracle(self) -> pd.DataFrame:
        """The paper's figure: the share and the threshold are chosen on the test texts, so it is too high."""
        return pd.DataFrame([self._measured("paired perplexity, oracle", self.ratios.numpy(), on_test=True)])

    def summary(self, rows: int = 10) -> pd.DataFrame:
        return self.measures

    def to_frame(self) -> pd.DataFrame:
        """A row for each text. A `margin` above 0 predicts the second class."""
        margins, classes = (
            self._rule(self.ratios.numpy(), self.positive.numpy()).margins(self.ratios.numpy()),
            np.array(self.classes),
        )
        columns = {
            "id": self.ids,
            "split": np.where(self.held_out, "test", "train"),
            "tokens": self.lengths.long().numpy(),
        }
        columns |= {"perplexity": self.intact.exp().numpy(), "margin": margins}
        return pd.DataFrame(columns).assign(
            label=classes[self.positive.long().numpy()], predicted=classes[1 * (margins > 0)]
        )

    def notes(self) -> list[str]:
        oracle = self.oracle.iloc[0]
        return [
            f"Share, direction and threshold were chosen on {int((~self.held_out).sum()):,} training texts. Intervals "
            f"are 95% bootstraps over held-out speakers, or for shuffled labels, hold 95% of {_SHUFFLES} shuffles.",
            f"Oracle, chosen on the test texts as in the paper, and so too high: accuracy {oracle['accuracy']:.3f} and "
            f"AUC {oracle['auc']:.3f} at a share of {oracle['share']:g}.",
            "This is a research method, and no diagnostic tool.",
        ]

    def plot(self) -> Figure:
        """The held-out ROC curves."""
        positive, test, lines = self.positive.numpy(), self.held_out.numpy(), {}
        for name, scores in self._scores.items():
            rates = Rates(self._rule(scores, positive).margins(scores)[test], positive[test])
            lines[f"{name}, AUC {rates.auc[0]:.2f}"] = rates.fpr[0], rates.tpr[0]
        return curves.roc(lines, self.title)


def _row(name: str, values: Float[np.ndarray, " measure"], samples: Float[np.ndarray, "sample measure"]) -> dict:
    table = np.vstack([values, statistics.percentiles(samples)]).T
    names = [measure + end for measure in MEASURES for end in ("", "_low", "_high")]
    return {"score": name, **dict(zip(names, table.flatten(), strict=True))}
