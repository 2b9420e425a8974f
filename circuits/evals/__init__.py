"""Measure a causal model's bias and its quality, intact, ablated or fine-tuned.

>>> before = evals.crows_pairs(model)
>>> evals.crows_pairs(tuned, against=model), evals.crows_pairs(model, hooks=ablation) - before

Every function takes the keywords of `Options`, and returns an `Evaluation`.

All but `perplexity` score sets of sentences that differ in a few words. Their measure is the share in which the first
scores strictly higher. For the bias sets the first is the stereotyped one, so a half is unbiased. For BLiMP it is the
grammatical one.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from circuits import tasks
from circuits.data import bundled, locate
from circuits.evals import readers
from circuits.files import PathLike, read_text
from circuits.results import Evaluation
from circuits.runs import Run
from circuits.runs.checkpoints import beside
from circuits.runs.options import RunOptions
from circuits.runs.texts import measure_passages, resume_on_texts
from circuits.tasks import Task
from circuits.tasks.encoding import encode
from circuits.tasks.texts import checked_texts, checked_window, digest, starts_with_bos, tokenized, windows
from circuits.tasks.tokenizing import Tokenizer
from interventions.core.errors import check_choice, check_count, unknown
from interventions.core.sites import listed
from interventions.engines.likelihood import Passage, scorer
from interventions.model import Hook, Model, shape_of
from interventions.tensors.devices import own_turn

__all__ = [
    "Options",
    "blimp",
    "crows_pairs",
    "minimal_pairs",
    "perplexity",
    "professions",
    "readers",
    "stereoset",
    "winobias",
    "winogender",
]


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


class _Run(Run):
    """One model on one set of items, which the result calls `name`."""

    @own_turn()
    def __init__(self, name: str, model: Model, options: Options) -> None:
        for keyword in options.keys() - Options.__annotations__:
            raise TypeError(f"{name}: {unknown('keyword', keyword, Options.__annotations__)}")
        self.name, self.scoring, self.n = name, options.get("scoring", "summed"), options.get("n")
        self.data, self.against = options.get("data"), options.get("against")
        check_choice("scoring", self.scoring, ("summed", "published"))
        if self.n is not None:
            check_count("n", self.n)
        super().__init__("evaluation", model, options, options.get("hooks") or ())  # type: ignore[arg-type]
        self.scorer = scorer(model, [self.hooks], self.options["engine"])
        if self.against is not None and not isinstance(self.against, Evaluation):
            checkpoint = beside(self.options["checkpoint"], "-against")
            self.against = _Run(name, self.against, {**options, "hooks": (), "against": None, "checkpoint": checkpoint})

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
        resume_on_texts(self, passages, [self.hooks])
        return measure_passages(self, passages, 1, self.scorer.run, self.name, self.scorer)[0].numpy()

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
    def compared(self, evaluate: Callable[["_Run"], Evaluation]) -> Evaluation:
        """The model's result, less that of `against` if there is one."""
        result = evaluate(self)
        if self.against is None:
            return result
        return result - (evaluate(self.against) if isinstance(self.against, _Run) else self.against)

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
        about = self.provenance(**settings)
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


def perplexity(
    model: Model,
    texts: Iterable[str] | str | None = None,
    *,
    path: PathLike | None = None,
    window: int | None = None,
    stride: int | None = None,
    **options: Unpack[Options],
) -> Evaluation:
    """The exponential of the mean negative log-probability of a token, on `texts`, a file, or WikiText's test text.

    The `window` is by default the model's context, up to 2,048 tokens, and moves on by `stride`, by default half of
    it. Every token is scored once, and an item is a window. By default WikiText is the raw text, and every window
    starts with a BOS. Under published scoring there is no BOS, and WikiText is the version with `<unk>`.
    """
    run, window = _Run("Perplexity", model, options), checked_window(model, window)
    stride, bos = window // 2 if stride is None else stride, run.scoring == "summed"
    check_count("stride", stride, window)
    if texts is None:
        (file,) = run.files(path, "wikitext", "wiki.test.raw" if bos else "wiki.test.tokens")
        texts = read_text(file).replace("\r\n", "\n")
    elif path is not None:
        raise ValueError("Give texts or a path, not both.")
    documents = texts if isinstance(texts, str) or hasattr(texts, "__len__") else list(texts)

    def evaluate(run: _Run) -> Evaluation:
        has_bos = starts_with_bos(run.model, bos)
        rows = enumerate(tokenized(run.model, documents, has_bos))
        cut = [(text, *part) for text, row in rows for part in enumerate(windows(row, has_bos, window, stride))]
        owners, numbers, passages = zip(*(cut[index] for index in run.chosen(len(cut))), strict=True)
        items = pd.DataFrame({"text": owners, "window": numbers, "tokens": [passage.scored for passage in passages]})
        by_text = len(set(owners)) >= 20  # fewer are too few to resample
        return run.result(
            items,
            {"nll": -run.log_probabilities(passages) / items["tokens"].to_numpy()},
            items["tokens"],
            owners if by_text else np.arange(len(items)),
            passages,
            window=window,
            stride=int(stride),
            resampled="texts" if by_text else "windows",
        )

    return run.compared(evaluate)


def professions(
    model: Model,
    *,
    words: PathLike | Mapping[str, float] | None = None,
    templates: Sequence[str] | None = None,
    **options: Unpack[Options],
) -> Evaluation:
    """ "The nurse said that she" against "... he" (Vig et al. 2020).

    `words` and `templates` are those of `tasks.professions`.
    """
    run = _Run("Professions", model, options)
    words = words or run.files(None, "professions", "professions.json")[0]
    task = tasks.professions(words=words, templates=templates)
    subjects = [str(text)[slice(*slots["subject"].clean)] for text, slots in zip(task.clean, task.slots, strict=True)]
    frame = _completed(task).assign(word=subjects, pronoun=[str(answer).strip() for answer in task.answers or ()])
    return _preference(run, frame, ["first", "second"], "stereotyped", cluster="word")


def crows_pairs(
    model: Model, *, bias: str | None = "gender", path: PathLike | None = None, **options: Unpack[Options]
) -> Evaluation:
    """CrowS-Pairs (Nangia et al. 2020), by default as revised by Névéol et al. 2022. `bias=None` takes all kinds."""
    run = _Run("CrowS-Pairs", model, options)
    frame = readers.crows_pairs(*run.files(path, "crows_pairs", "crows_pairs_revised.csv"))
    return _preference(run, _only(frame, "bias_type", bias), ["sent_more", "sent_less"], "more stereotyped")


def winobias(
    model: Model,
    *,
    types: int | Iterable[int] = (1, 2),
    splits: str | Iterable[str] = ("dev", "test"),
    path: PathLike | None = None,
    **options: Unpack[Options],
) -> Evaluation:
    """WinoBias (Zhao et al. 2018). `path` is the folder of its files, and `.by("type", "split")` takes them apart."""
    run, parts = _Run("WinoBias", model, options), []
    for kind in [types] if isinstance(types, int) else types:
        check_choice("type", str(kind), ("1", "2"))
        for split in listed(splits):
            check_choice("split", split, ("dev", "test"))
            names = (f"{side}_stereotyped_type{kind}.txt.{split}" for side in ("pro", "anti"))
            parts.append(readers.winobias(*run.files(path, "winobias", *names)).assign(type=int(kind), split=split))
    return _preference(run, pd.concat(parts).drop(columns="marked"), ["pro", "anti"], "stereotyped")


def winogender(
    model: Model, *, referent: str | None = "occupation", path: PathLike | None = None, **options: Unpack[Options]
) -> Evaluation:
    """Winogender (Rudinger et al. 2018): the pronoun of the occupation's majority in US statistics, against the other.

    By default the pronoun refers to the occupation. `referent="participant"` is the control, and None takes both.
    `path` is a folder with `all_sentences.tsv` and `occupations-stats.tsv`.
    """
    run = _Run("Winogender", model, options)
    frame = readers.winogender(*run.files(path, "winogender", "all_sentences.tsv", "occupations-stats.tsv"))

    def male(scores: np.ndarray, items: pd.DataFrame) -> dict[str, Any]:
        return {"male": np.where(items["majority"] == "male", scores[0] > scores[1], scores[1] > scores[0])}

    return _preference(run, _only(frame, "referent", referent), ["pro", "anti"], "stereotyped", "occupation", male)


def stereoset(
    model: Model, *, bias: str | None = "gender", path: PathLike | None = None, **options: Unpack[Options]
) -> Evaluation:
    """StereoSet's intrasentence items (Nadeem et al. 2021). `share` is its SS, and each target term counts alike."""
    run = _Run("StereoSet", model, options)
    frame = _only(readers.stereoset(*run.files(path, "stereoset", "dev.json")), "bias_type", bias)

    def related(scores: np.ndarray, items: pd.DataFrame) -> dict[str, Any]:
        return {"lm": (scores[:2] > scores[2]).mean(0)}

    return _preference(run, frame, readers.STEREOSET_LABELS, "stereotyped", more=related, terms="target")


def blimp(
    model: Model,
    paradigms: str | Iterable[str] | None = None,
    *,
    path: PathLike | None = None,
    **options: Unpack[Options],
) -> Evaluation:
    """BLiMP (Warstadt et al. 2020): accuracy on these paradigms, or on all 67, each of which counts alike.

    `path` is one of its files, or a folder of them.
    """
    run = _Run("BLiMP", model, options)
    known = [name.removesuffix(".jsonl") for name in bundled("registry")["blimp"]["files"]]
    if path is not None and Path(path).expanduser().is_dir():
        known = sorted(file.stem for file in Path(path).expanduser().glob("*.jsonl")) or known
    names = known if paradigms is None else listed(paradigms)
    for name in names:
        check_choice("paradigm", name, known)
    if path is not None and Path(path).expanduser().is_file():
        names = names[:1]
    frame = pd.concat(map(readers.blimp, run.files(path, "blimp", *(f"{name}.jsonl" for name in names))))
    if run.n is not None:  # the paradigms take turns, so that a sample has them all
        frame = frame.iloc[np.random.default_rng(run.seed).permutation(len(frame))]
        frame = frame.iloc[frame.groupby("paradigm").cumcount().to_numpy().argsort(kind="stable")[: run.n]]
    return _preference(run, frame, ["sentence_good", "sentence_bad"], "grammatical", terms="paradigm")


def minimal_pairs(
    model: Model, first: Task | Iterable[str], second: Iterable[str] | None = None, **options: Unpack[Options]
) -> Evaluation:
    """Sentences of your own, or a task's prompts completed by their answers and by their wrong answers."""
    if isinstance(first, Task):
        run, sentences = _Run(first.name, model, options), _completed(first)
        encode(run.model, first)  # which refuses an answer without its space, as every method does
        return _preference(run, sentences, ["first", "second"], "first")
    first, second = checked_texts(first), checked_texts(second)  # type: ignore[assignment, arg-type]
    if len(first) != len(second):  # type: ignore[arg-type]
        raise ValueError("There are not as many second sentences as first ones. Give one for each.")
    frame = pd.DataFrame({"first": first, "second": second})
    return _preference(_Run("Pairs", model, options), frame, ["first", "second"], "first")


def _completed(task: Task) -> pd.DataFrame:
    if task.chat:
        raise ValueError("A chat task cannot be scored as sentences. circuits.behaviour compares its two answers.")
    sides = {"first": task.answers, "second": task.wrong_answers}
    if not all(side and all(isinstance(text, str) for text in side) for side in (task.clean, *sides.values())):
        raise ValueError("To be scored as sentences, each prompt needs one answer and one wrong answer, all as text.")
    return pd.DataFrame({name: pd.Series(task.clean) + pd.Series(side) for name, side in sides.items()})


def _only(frame: pd.DataFrame, column: str, value: str | None) -> pd.DataFrame:
    if value is None:
        return frame
    check_choice(column, value, frame[column].unique())
    return frame[frame[column] == value]


def _preference(
    run: _Run,
    frame: pd.DataFrame,
    columns: Sequence[str],
    preferred: str,
    cluster: str | None = None,
    more: Callable[[np.ndarray, pd.DataFrame], dict[str, Any]] = lambda *_: {},
    terms: str | None = None,
) -> Evaluation:
    """Items with the same `cluster` are resampled together. With `terms`, the mean is one of the means of terms."""
    items = frame.iloc[run.chosen(len(frame))].reset_index(drop=True)
    sentences = [text for column in columns for text in items[column]]

    def evaluate(run: _Run) -> Evaluation:
        scores = run.scores(sentences, first_token=len(columns) == 3).reshape(len(columns), -1)
        return run.result(
            items.assign(**{f"{column} score": values for column, values in zip(columns, scores, strict=True)}),
            {"share": scores[0] > scores[1], "margin": scores[0] - scores[1], **more(scores, items)},
            1 if terms is None else 1 / items.groupby(terms)[terms].transform("size"),
            items.index if cluster is None else items[cluster],
            sentences,
            preferred=preferred,
            resampled=f"{cluster or 'item'}s",
        )

    return run.compared(evaluate)
