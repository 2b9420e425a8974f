"""Tell two groups of texts apart by paired perplexity, which is log(intact perplexity / masked perplexity).

The result's file holds scores, and no text, id or speaker's name.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from plotly.graph_objects import Figure
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from circuits import Corpus, Scores
from circuits.evals.masking import perplexities, rank_heads
from circuits.results import Result, plots, statistics, words
from circuits.runs import Model, Passages, PathLike, Run, digest, own_turn
from circuits.studies.reserve.resilience import SHARES, Texts, checked_shares, mask
from circuits.tasks import check_split, checked_texts

MEASURES = "auc", "accuracy", "eer"
COLUMNS = {
    "score": "What the texts are classified by. Paired perplexity is the intact model's over the damaged model's. "
    "The other rows are baselines.",
    "accuracy": "The share of held-out texts that get the right class.",
    "share": "The share of heads that is silenced in the damaged model.",
}
_SHUFFLES = 200
Labels = Bool[np.ndarray, " text"]


class Rates:
    """The ROC curve through every distinct score, from the highest threshold down, for each row of weights.

    A bootstrap needs many weightings of the texts at once, which scikit-learn's functions do not offer.
    """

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


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Classification(Result):
    """`intact` is each text's log perplexity, and `ratios` that less its log perplexity at each share.

    `positive` marks the second of `classes`. Texts of one of `groups` are resampled together. `ids` number the texts in
    the order in which they were given. `names` are their own ids, which may name a participant and so are not saved.
    """

    classes: tuple[str, ...]
    ids: Annotated[tuple[str, ...], "text"]
    shares: Annotated[tuple[float, ...], "share"]
    positive: Bool[Tensor, " text"]
    held_out: Bool[Tensor, " text"]
    groups: Int[Tensor, " text"]
    lengths: Float[Tensor, " text"]
    intact: Float[Tensor, " text"]
    ratios: Float[Tensor, "share text"]
    names: list[str] | None = None

    def _values(self) -> dict[str, Any]:
        return {field: value for field, value in super()._values().items() if field != "names"}

    @property
    def title(self) -> str:
        return f"{' against '.join(self.classes)}, by {self.subject} ({int(self.held_out.sum()):,} held-out texts)"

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
        weights = statistics.resampled_groups(self.groups[self.held_out].numpy(), self.seed)
        positive = self.positive[self.held_out].numpy()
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
            "id": self.names or self.ids,
            "split": np.where(self.held_out, "test", "train"),
            "tokens": self.lengths.long().numpy(),
        }
        columns |= {"perplexity": self.intact.exp().numpy(), "margin": margins}
        return pd.DataFrame(columns).assign(
            label=classes[self.positive.long().numpy()], predicted=classes[1 * (margins > 0)]
        )

    def finding(self) -> str:
        row = self.measures.iloc[0]
        auc = words.with_interval(row["auc"], row["auc_low"], row["auc_high"], ".2f")
        if row["auc_low"] > 0.5:
            return f"Paired perplexity tells the held-out texts apart with an AUC of {auc}, where 0.5 is chance."
        return f"Paired perplexity is not clearly better than chance, which is 0.5: its held-out AUC is {auc}."

    def columns_explained(self) -> dict[str, str]:
        return COLUMNS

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
        return plots.roc(lines, self.title)


def _row(name: str, values: Float[np.ndarray, " measure"], samples: Float[np.ndarray, "sample measure"]) -> dict:
    table = np.vstack([values, statistics.percentiles(samples)]).T
    names = [measure + end for measure in MEASURES for end in ("", "_low", "_high")]
    return {"score": name, **dict(zip(names, table.flatten(), strict=True))}


def rated(
    margins: Float[np.ndarray, " text"], positive: Labels, weights: Float[np.ndarray, "row text"] | None = None
) -> Float[np.ndarray, "row 3"]:
    """AUC, the accuracy of calling a margin above 0 positive, and the equal error rate."""
    weights = np.ones((1, len(margins))) if weights is None else weights
    rates = Rates(margins, positive, weights)
    return np.stack([rates.auc, weights @ ((margins > 0) == positive) / weights.sum(1), rates.equal_error], 1)


class PairedPerplexity(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier of texts. `fit` chooses everything, from the training texts alone.

    It ranks the heads, unless given a `ranking`, and takes the share of `kind` of mask that is most accurate where
    the two error rates are equal. The other parameters are those of `perplexities`.

    Attributes:
        classes_: The two labels, sorted. `decision_function` is positive for the second.
        ranking_, share_, threshold_: What `fit` chose.
        sign_: 1 if the second class has the higher ratio, as dementia has in the paper, and otherwise -1.
    """

    def __init__(
        self,
        model: Model,
        shares: Iterable[float] = SHARES,
        kind: str = "bidirectional",
        ranking: Scores | None = None,
        max_length: int | None = None,
        long: str = "window",
        bos: bool = False,
        engine: str = "auto",
        seed: int = 0,
        progress: bool = True,
    ) -> None:
        self.model, self.shares, self.kind, self.ranking = model, shares, kind, ranking
        self.max_length, self.long, self.bos = max_length, long, bos
        self.engine, self.seed, self.progress = engine, seed, progress

    def __sklearn_clone__(self) -> "PairedPerplexity":
        """Clones share the model, which nothing here changes."""
        return type(self)(**self.get_params(deep=False))

    def fit(self, X: Texts, y: Iterable[object]) -> "PairedPerplexity":
        texts, labels = _kept(X), np.asarray(list(y))
        if len(classes := np.unique(labels)) != 2 or labels.shape != (len(texts),):
            raise ValueError(
                f"There are {len(texts)} texts, and {len(labels)} labels of the classes {classes.tolist()[:8]}. Give a "
                "label for each text, of exactly two classes."
            )
        shares = self.prepare(texts)
        intact, *masked = self.log_perplexities(texts, [0, *shares])
        rule = Rule.chosen(intact - np.array(masked), labels == classes[1])
        self.classes_, self.share_, self.sign_, self.threshold_ = classes, shares[rule.index], rule.sign, rule.threshold
        return self

    def decision_function(self, X: Texts) -> Float[np.ndarray, " text"]:
        check_is_fitted(self, "share_")
        intact, masked = self.log_perplexities(X, [0, self.share_])
        return self.sign_ * (intact - masked) - self.threshold_

    def predict(self, X: Texts) -> np.ndarray:
        positive = self.decision_function(X) > 0
        return self.classes_[positive.astype(int)]

    @property
    def reading(self) -> dict[str, Any]:
        return {"max_length": self.max_length, "long": self.long, "bos": self.bos}

    def prepare(self, texts: Texts) -> list[float]:
        """Rank the heads on these texts, and give the shares to try."""
        shares, self.ranking_ = checked_shares(self.shares), self.ranking
        mask(self.model, "heads", shares[-1], self.kind)  # refuses what would fail after the ranking
        if self.ranking is None and self.kind not in ("random", "embedding"):
            self.ranking_ = rank_heads(self.model, texts, seed=self.seed, progress=self.progress, **self.reading)
        return shares

    def log_perplexities(
        self, texts: Texts, shares: Iterable[float], checkpoint: PathLike | None = None
    ) -> Float[np.ndarray, "share text"]:
        masks = [mask(self.model, self.ranking_, share, self.kind, seed=self.seed) for share in shares]
        options: dict[str, Any] = {"engine": self.engine, "checkpoint": checkpoint, "progress": self.progress}
        return np.log(perplexities(self.model, texts, masks, **options, **self.reading))


@own_turn()
def classify(
    model: Model, train: Corpus, test: Corpus | None = None, *, checkpoint: PathLike | None = None, **options: Any
) -> Classification:
    """The held-out figures of `PairedPerplexity(model, **options)`, beside baselines and the paper's oracle.

    Without `test`, three tenths of the speakers are held out.
    """
    classifier = PairedPerplexity(model, **options)
    run = Run("paired perplexity", model, {"seed": classifier.seed})
    if not isinstance(train, Corpus) or not isinstance(test, Corpus | None):
        raise TypeError("Give a Corpus, from Corpus.read(path) or Corpus(texts, labels, groups).")
    numbers = {document: str(number) for number, document in enumerate([*train, *(test or ())])}
    train, test = train.split(seed=classifier.seed) if test is None else (train, test)
    check_split(train, test)
    ids, texts, labels, groups, _ = zip(*train, *test, strict=True)
    lengths = np.concatenate([Passages.of(model, part, **classifier.reading).lengths for part in (train, test)])
    shares = classifier.prepare(train)
    intact, *masked = classifier.log_perplexities(texts, [0, *shares], checkpoint)
    about = run.provenance(kind=classifier.kind, **classifier.reading)
    about |= {"task": train.name, "task_hash": digest(train.digest, test.digest)}
    return Classification(
        classes=tuple(train.classes),
        ids=tuple(numbers[document] for document in (*train, *test)),
        names=list(ids),
        shares=tuple(shares),
        positive=torch.from_numpy(np.array(labels) == train.classes[1]),
        held_out=torch.from_numpy(np.arange(len(ids)) >= len(train)),
        groups=torch.from_numpy(np.unique(groups, return_inverse=True)[1]),
        lengths=torch.from_numpy(lengths),
        intact=torch.from_numpy(intact),
        ratios=torch.from_numpy(intact - np.array(masked)),
        **{**about, "pairs": len(ids), "metric": "perplexity", "source": "zero"},
    )


def _kept(texts: Texts) -> Any:
    return texts if isinstance(texts, Corpus) else checked_texts(texts)
