"""Silence a growing share of a model, and see how its perplexity rises and what it then writes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from numbers import Real
from typing import Annotated, Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from scipy.integrate import trapezoid
from torch import Tensor

from circuits import Corpus, Scores
from circuits.evals.masking import perplexities, rank_heads
from circuits.results import Result, Section, plots, statistics
from circuits.runs import Model, Passages, PathLike, Run, check_choice, check_count, continuation, digest, own_turn
from circuits.studies.planning import listed
from circuits.tasks import checked_texts
from interventions.hooks import Silence, silence

Texts = Iterable[str] | Corpus
KINDS = "bidirectional", "top", "bottom", "random", "embedding"
SHARES: tuple[float, ...] = tuple(percent / 100 for percent in range(0, 100, 3))
PROMPT = "The boy is reaching for the cookie jar, and"
_MANY = 10  # of fewer texts, one may well have half of the sum
_ALIKE = {"max_length": None, "long": "window", "bos": False, "factor": 10}  # in joined curves, with their defaults


def mask(
    model: Model, ranking: Scores | Iterable[str] | None, share: float, kind: str = "bidirectional", *, seed: int = 0
) -> Silence:
    """Hook functions that silence 2h of the N heads, where h is half of `share` times N, rounded down.

    `ranking` is from `rank_heads`, or lists all heads, the most important first. `"bidirectional"` takes h from each
    of its ends, `"top"` and `"bottom"` all from one, and `"random"` follows an order drawn from `seed`. So each mask
    holds those of smaller shares. `"embedding"` zeroes that share of the embedding's columns instead, from the last.
    The last two need no ranking. The result's `.heads` says which heads it silences.
    """
    check_choice("kind", kind, KINDS)
    (share,), heads = checked_shares([share]), silence(model, "heads").heads
    if kind == "embedding":
        return silence(model, columns=_count(share, model.cfg.d_model))
    if kind == "random":
        order = [heads[index] for index in np.random.default_rng(seed).permutation(len(heads))]
    else:
        ranked = ranking.top(len(ranking)) if isinstance(ranking, Scores) else ranking or ()
        order = silence(model, ranked).heads  # each once, and in one spelling
        if len(order) != len(heads):
            raise ValueError(f"The ranking must have all {len(heads)} heads of the model. Use rank_heads.")
    half = _count(share, len(heads)) // 2
    top, bottom = {"bidirectional": (half, half), "bottom": (0, 2 * half)}.get(kind, (2 * half, 0))
    return silence(model, order[:top] + order[len(order) - bottom :])


def checked_shares(shares: Iterable[float]) -> list[float]:
    """In ascending order."""
    if not (given := list(shares)) or not all(isinstance(share, Real) and 0 <= share <= 1 for share in given):
        raise ValueError(f"A share is a number from 0 to 1, such as 0.09 for 9%. Give some, not {given!r:.80}.")
    return sorted(set(map(float, given)))


def _count(share: float, total: int) -> int:
    return math.floor(round(share * total, 6))  # 0.57 * 1200 is just under 684 in binary


def kind_of(mask: str) -> str:
    """Further random masks are called "random 2" and so on."""
    return mask.split()[0]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Degradation(Result):
    """Each text's perplexity. The first share is 0. `written` has a model, a share and what it then generated.

    The study's result also has each model's rows of `Classification.measures` and of its `oracle`.
    """

    models: Annotated[tuple[str, ...], "model"]
    masks: Annotated[tuple[str, ...], "mask"]
    shares: Annotated[tuple[float, ...], "share"]
    perplexity: Float[Tensor, "model mask share text"]
    written: tuple[list[Any], ...]
    classified: dict[str, list[Any]] | None = None
    oracles: dict[str, list[Any]] | None = None

    @staticmethod
    def joined(results: Sequence["Degradation"]) -> "Degradation":
        """Several models' curves as one result."""
        ways = {(r.masks, r.shares, r.task_hash, *starmap(r.settings.get, _ALIKE.items())) for r in results}
        if len(ways) != 1:
            raise ValueError(
                f"These curves differ in their texts, masks or shares, or in one of {', '.join(_ALIKE)}. "
                "Measure every model alike."
            )
        models = tuple(name for result in results for name in result.models)
        settings = dict(results[0].settings)
        for name in "weights_hash", "revision", "hooks":  # each model has its own
            if len(results) > 1 and any(name in result.settings for result in results):
                settings.pop(name, None)
                settings[f"{name}_by_model"] = {result.model: result.settings.get(name) for result in results}
        return replace(
            results[0],
            settings=settings,
            model=", ".join(models),
            models=models,
            perplexity=torch.cat([result.perplexity for result in results]),
            written=tuple(row for result in results for row in result.written),
            seconds=round(sum(result.seconds for result in results), 3),
        )

    @property
    def title(self) -> str:
        subject = self.subject if len(self.models) <= 2 else f"{len(self.models)} models"
        return f"Resilience of {subject} to masking ({self.pairs:,} texts)"

    def _means(self, geometric: bool = False) -> Float[np.ndarray, "sample model mask share"]:
        """The mean perplexities over the texts, and then over resamples."""
        values = self.perplexity.flatten(0, 2).T.numpy()
        means = statistics.resampled_means(np.log(values) if geometric else values, self.seed)
        return (np.exp(means) if geometric else means).reshape(-1, *self.perplexity.shape[:3])

    def to_frame(self, geometric: bool = False) -> pd.DataFrame:
        """The mean of the texts' perplexities at each share, which by default is arithmetic, as in the paper."""
        means = self._means(geometric)
        index = pd.MultiIndex.from_product([self.models, self.masks, self.shares], names=["model", "mask", "share"])
        columns = np.vstack([means[:1], statistics.percentiles(means[1:])]).reshape(3, -1).T
        return pd.DataFrame(columns, index, ["perplexity", "low", "high"]).reset_index()

    def areas(self, rise: bool = True, geometric: bool = False) -> Float[np.ndarray, "sample model mask"]:
        """The area under the log of each curve's rise: on the texts, and then on resamples of them.

        With `rise=False` it is under the log of the perplexity itself, which is the curve that the paper plots.
        Its arithmetic mean over the texts can be ruled by one of them, which a `geometric` mean is not.
        """
        means = self._means(geometric)
        return trapezoid(np.log(means / means[..., :1] if rise else means), self.shares)

    def summary(self, rows: int = 10) -> pd.DataFrame:
        """Each curve's intact perplexity, point of collapse and area."""
        means = self._means()
        rise = np.log(means / means[..., :1])
        collapse = np.where(rise >= np.log(self.settings["factor"]), self.shares, np.inf).min(-1)
        columns = {"intact": means[0, ..., 0]}
        for name, values in {"collapse": collapse, "area": self.areas()}.items():
            low, high = statistics.percentiles(values[1:], "nearest") * (1 if self.pairs > 1 else np.nan)
            columns |= {name: values[0], f"{name}_low": low, f"{name}_high": high}
        index = pd.MultiIndex.from_product([self.models, self.masks], names=["model", "mask"])
        return pd.DataFrame({name: values.flatten() for name, values in columns.items()}, index).reset_index()

    def samples(self) -> pd.DataFrame:
        """How the damaged models continue the prompt."""
        return pd.DataFrame(self.written, columns=["model", "share", "continuation"])

    def classification(self, oracle: bool = False) -> pd.DataFrame:
        """How well each model of the study tells the two classes of texts apart."""
        return pd.DataFrame(self.oracles if oracle else self.classified)

    def text(self, rows: int = 10) -> str:
        parts = [super().text(rows)]
        if self.classified:
            titles = {self.settings["classified"]: False, "Oracle: chosen on the test texts, and so too high": True}
            for title, oracle in titles.items():
                table = self.classification(oracle)
                parts.append(Section(title, table.astype(object).where(table.notna(), "")).text())
        return "\n\n".join(parts)

    def finding(self) -> str:
        curves = self.summary()
        best = curves.sort_values("area").iloc[0]
        if curves["area"].nunique() == 1:  # there is nothing to rank
            return f"The area under the log of the rise in perplexity is {best['area']:.2f}."
        return f"Perplexity rises least for {best['model']} under {kind_of(best['mask'])} masks."

    def columns_explained(self) -> dict[str, str]:
        return {
            "model": "The model that was damaged.",
            "mask": "Which heads are silenced: the most important (top), the least (bottom), half of each "
            "(bidirectional), or random ones. embedding zeroes columns of the embedding instead.",
            "intact": "The mean perplexity with nothing silenced.",
            "collapse": "The share that must be silenced before the model collapses.",
            "area": "The area under the log of the rise in perplexity. Smaller is more resilient.",
        }

    def _ruled_by_one_text(self) -> list[str]:
        """A warning, if somewhere on a curve one of many texts has more perplexity than all the others together."""
        ruled = (2 * self.perplexity.amax(-1) > self.perplexity.sum(-1)).flatten(1).any(1)
        if self.pairs < _MANY or not ruled.any():
            return []
        names = ", ".join(name for name, is_ruled in zip(self.models, ruled, strict=True) if is_ruled)
        return [
            f"At some shares, one text makes up most of the mean perplexity of {names}. "
            "Compare areas(geometric=True), which no single text can rule."
        ]

    def notes(self) -> list[str]:
        return [
            f"collapse is the first share at which the mean perplexity is {self.settings['factor']:g} times the intact "
            "one, or inf. area is under the log of that ratio: smaller is more resilient.",
            "Intervals are 95% bootstraps over texts, for one ranking. Each random mask has a row of its own.",
            *self._ruled_by_one_text(),
        ]

    def plot(self, geometric: bool = False) -> go.Figure:
        frame, kinds = self.to_frame(geometric), list(dict.fromkeys(map(kind_of, self.masks)))
        figure, cells = plots.panels(kinds, self.title, shared=True)
        for series, place in np.ndindex(len(self.models), len(self.masks)):
            part = frame.iloc[(series * len(self.masks) + place) * len(self.shares) :][: len(self.shares)]
            lines = part["perplexity"], part["low"], part["high"]
            traces = plots.band(self.shares, *lines, name=self.models[series], series=series, legend=not place)
            kind = kind_of(self.masks[place])
            if kind == "random" and "random 2" in self.masks:  # a thin line for each draw, without its band
                traces = [traces[1].update(mode="lines", line_width=1)]
            cell = cells[kinds.index(kind)]
            figure.add_traces(traces, cell["row"], cell["col"])
        figure.update_xaxes(title_text="share masked", tickformat=".0%")
        figure.update_yaxes(plots.log_axis(frame["perplexity"]))
        return figure.update_yaxes(title="geometric " * geometric + "mean perplexity", col=1)

    def figures(self) -> list[go.Figure]:
        return [self.plot(), self.plot(geometric=True)] if self._ruled_by_one_text() else [self.plot()]


@own_turn()
def degradation(
    model: Model | Mapping[str, Model],
    texts: Texts,
    ranking: Scores | Texts | None = None,
    *,
    kinds: str | Iterable[str] = "bidirectional",
    shares: Iterable[float] = SHARES,
    draws: int = 1,
    factor: float = 10,
    prompt: str | None = PROMPT,
    engine: str = "auto",
    checkpoint: PathLike | None = None,
    seed: int = 0,
    progress: bool = True,
    **reading: Any,
) -> Degradation:
    """A curve for each kind of `mask`, for one model, or for each of a mapping from names to models.

    Args:
        ranking: Scores from `rank_heads`, or the texts to rank each model's heads on. By default they are `texts`.
        draws: How many random masks, each from a seed of its own.
        factor: A model has collapsed once its mean perplexity is this many times the intact one.
        prompt: Continued under the first kind of mask, at up to five of the shares.
        checkpoint: For a single model. `Degradation.joined` puts the results of several together.
        reading: The `max_length`, `long` and `bos` of `perplexities`.
    """
    models = model if isinstance(model, Mapping) else {"": model}
    names, grid = list(dict.fromkeys(map(str, listed(kinds)))), checked_shares([0, *shares])
    if not factor > 1 or not names or not models or (checkpoint is not None and len(models) > 1):
        raise ValueError("Give a factor above 1, at least one model and kind, and with a checkpoint only one model.")
    texts, ranking = (t if t is None or isinstance(t, Corpus | Scores) else checked_texts(t) for t in (texts, ranking))  # type: ignore[assignment]
    for each in models.values():
        Passages.of(each, texts, **reading)
        for kind in names:
            mask(each, "heads", grid[-1], kind)
    check_count("draws", draws)
    seeds = dict.fromkeys(names, seed)
    if "random" in names:
        seeds |= {f"random {draw + 1}": seed + draw for draw in range(1, draws)}

    def curves(name: str, model: Model) -> Degradation:
        run, order = Run("degradation", model, {"seed": seed}), ranking
        if not isinstance(order, Scores) and set(names) - {"random", "embedding"}:
            order = rank_heads(model, texts if order is None else order, seed=seed, progress=progress, **reading)
        masks = [mask(model, order, share, kind_of(m), seed=seeds[m]) for m in seeds for share in grid]  # type: ignore[arg-type]
        shown = sorted({round(step * (len(grid) - 1) / 8) for step in (0, 1, 2, 4, 6)}) if prompt else []
        continued = {grid[index]: continuation(model, str(prompt), masks[index]) for index in shown}
        values = perplexities(model, texts, masks, engine=engine, checkpoint=checkpoint, progress=progress, **reading)
        about = run.provenance(factor=float(factor), prompt=prompt, **reading)
        name = name or about["model"]
        about |= {"task": getattr(texts, "name", "texts"), "task_hash": digest(list(texts))}
        about |= {"model": name, "pairs": values.shape[1], "metric": "perplexity", "source": "zero"}
        written = [[name, share, text] for share, text in continued.items()]
        perplexity = torch.from_numpy(values).view(1, len(seeds), len(grid), -1)
        return Degradation(
            models=(name,), masks=(*seeds,), shares=(*grid,), perplexity=perplexity, written=(*written,), **about
        )

    return Degradation.joined([curves(name, each) for name, each in models.items()])
