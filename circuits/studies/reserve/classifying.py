"""Tell two groups of texts apart by log(intact perplexity / masked perplexity)."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from circuits import Corpus, Scores
from circuits.files import PathLike
from circuits.runs import Run
from circuits.studies.reserve.classification import Classification, Rule
from circuits.studies.reserve.measuring import (
    SHARES,
    Passages,
    Reading,
    Texts,
    checked_shares,
    mask,
    perplexities,
    rank_heads,
)
from circuits.tasks.corpus import check_split
from circuits.tasks.texts import checked_texts, digest
from interventions.model import Model
from interventions.tensors.devices import own_turn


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
    def reading(self) -> Reading:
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
