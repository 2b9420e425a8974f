"""What all evaluations share: their keywords, sampling, scoring, and the comparison of two models."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from circuits.data import locate
from circuits.files import PathLike
from circuits.results import Evaluation
from circuits.runs import Run
from circuits.runs.checkpoints import beside
from circuits.runs.options import RunOptions
from circuits.runs.texts import measure_passages, resume_on_texts
from circuits.tasks.texts import digest, starts_with_bos, tokenized
from circuits.tasks.tokenizing import Tokenizer
from interventions.core.errors import check_choice, check_count
from interventions.engines.likelihood import Passage, scorer
from interventions.model import Hook, Model, shape_of
from interventions.tensors.devices import own_turn


class Options(RunOptions, total=False):
    """The keywords of every evaluation.

    Attributes:
        scoring: `"summed"`, the log-probability of the whole sentence after a BOS; or `"published"`, the mean over its
            tokens without a BOS, as in Chintam et al. 2023. That ignores the first word and depends on length.
        hooks: Hook functions to run the model under. Batches are never padded, so they need no attention mask.
        against: Another model, run without the hooks, or its `Evaluation`. The result is then the change from it.
        n: Take at most this many items, at random.
        data: The folder of public data, as in `circuits.data.locate`.
        checkpoint: A `.safetensors` file. Progress is saved there, and the same call resumes from it.
        seed: For that sample, and for the bootstrap.
    """

    scoring: str
    hooks: Sequence[Hook]
    against: Model | Evaluation
    n: int | None
    data: PathLike | None


@dataclass
class TextRun:
    """One model on one set of items."""

    name: str
    model: Model
    scoring: str = "summed"
    hooks: Sequence[Hook] = ()
    against: Any = None
    n: int | None = None
    data: PathLike | None = None
    engine: str = "auto"
    seed: int = 0
    progress: bool = True
    checkpoint: PathLike | None = None

    @own_turn()
    def __post_init__(self) -> None:
        check_choice("scoring", self.scoring, ("summed", "published"))
        if self.n is not None:
            check_count("n", self.n)
        options: Any = {"checkpoint": self.checkpoint, "seed": self.seed, "progress": self.progress}
        self.run = Run("evaluation", self.model, options, self.hooks or ())
        self.scorer = scorer(self.model, [self.run.hooks], self.engine)
        self.other = None
        if self.against is not None and not isinstance(self.against, Evaluation):
            self.other = replace(
                self, model=self.against, hooks=(), against=None, checkpoint=beside(self.checkpoint, "-against")
            )

    def files(self, path: PathLike | None, folder: str, *names: str) -> list[Path]:
        """The public files, or those that the user's `path` stands for: itself, or these names in its folder."""
        if path is None:
            return locate(folder, *names, data=self.data)
        path = Path(path).expanduser()
        if path.is_file() and len(names) > 1:
            path = path.parent
        return [path / name for name in names] if path.is_dir() or len(names) > 1 else [path]

    def chosen(self, count: int) -> np.ndarray:
        return np.sort(np.random.default_rng(self.seed).permutation(count)[: self.n])

    def log_probabilities(self, passages: Sequence[Passage]) -> Float[np.ndarray, " passage"]:
        resume_on_texts(self.run, passages, [self.run.hooks])
        return measure_passages(self.run, passages, 1, self.scorer.run, self.name, self.scorer)[0].numpy()

    def scores(self, sentences: Sequence[str], first_token: bool = False) -> Float[np.ndarray, " sentence"]:
        """With `first_token`, published scoring counts that token too, given a BOS, as StereoSet's code does."""
        names, context = [repr(text[:60]) for text in sentences], shape_of(self.model).n_ctx
        passages = list(map(Passage, tokenized(self.model, sentences, self.scoring == "summed", names)))
        for name, (tokens, _) in zip(names, passages, strict=True):
            if len(tokens) > context:
                raise ValueError(f"{name} has {len(tokens)} tokens, past the context of {context}. Leave it out.")
        if self.scoring == "summed":
            return self.log_probabilities(passages)
        first_token = starts_with_bos(self.model, first_token)
        starts = [Passage((Tokenizer(self.model).bos(), tokens[0])) for tokens, _ in passages if first_token]
        sums = self.log_probabilities(passages + starts).reshape(-1, len(passages)).sum(0)
        return sums / [passage.scored + first_token for passage in passages]

    @own_turn()
    def compared(self, evaluate: Callable[["TextRun"], Evaluation]) -> Evaluation:
        result = evaluate(self)
        return result if self.against is None else result - (evaluate(self.other) if self.other else self.against)

    def result(
        self,
        items: pd.DataFrame,
        measures: dict[str, Any],
        weights: Any,
        clusters: Any,
        identity: object,
        **settings: Any,
    ) -> Evaluation:
        """`identity` is what a result must share with another to be compared with it."""
        about = self.run.provenance(**settings)
        about |= {"task": self.name, "task_hash": digest(identity), "pairs": len(items), "metric": self.scoring}
        about |= {"engine": self.scorer.engine.name}
        return Evaluation(
            names=tuple(measures),
            items=items.to_dict("list"),
            values=torch.from_numpy(np.stack(list(measures.values()), 1).astype(float))[None],
            weights=torch.from_numpy(np.ones(len(items)) * np.asarray(weights)),
            clusters=torch.from_numpy(pd.factorize(np.asarray(clusters))[0]),
            **about,
        )
