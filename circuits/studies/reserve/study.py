"""For each model: rank its heads on the training texts, classify the held-out ones, and measure its curves."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, product
from typing import Any

import numpy as np
import pandas as pd

import circuits
from circuits import Corpus, Scores
from circuits.data import bundled, locate
from circuits.evals.masking import rank_heads
from circuits.results import Section, statistics
from circuits.runs import (
    Model,
    PathLike,
    Stages,
    check_choice,
    check_count,
    own_turn,
    seconds_per_token,
)
from circuits.studies import planning
from circuits.studies.claims import Claim, Interval, above, finish
from circuits.studies.planning import checked_choices, chosen_preset, listed
from circuits.studies.reserve.classification import COLUMNS, Classification, classify
from circuits.studies.reserve.resilience import KINDS, PROMPT, SHARES, Degradation, checked_shares, degradation, kind_of
from circuits.tasks import check_split, read_texts
from interventions.model import check_causal, size_of

PAPER = (
    'Li et al. 2024, "Too Big to Fail: Larger Language Models are Disproportionately Resilient to Induction of '
    'Dementia-Related Linguistic Anomalies" (arXiv 2406.02830)'
)
NOTES = [
    "A figure for resilience is how much smaller the larger model's area is. The paper plots the log of the mean "
    "perplexity, and the first area is under that curve. The second is under its rise from the intact model's, which "
    "takes away the larger model's head start. The third is the first with a geometric mean, which one text cannot "
    "rule.",
    "Intervals are over the texts, and for random masks also over the draws. Only models of one architecture are "
    "compared.",
]
_COMPARED = {"bidirectional": "Shown as curves", "random": "Not tested"}
STAND_IN = "A stand-in for clinical speech: OneStopEnglish's articles at two reading levels, split by article"


@dataclass(frozen=True)
class Preset:
    """`articles` and `tokens` cut the stand-in corpus, and never your own.

    `curve` is the most texts of a curve, and `draws` the number of random masks. With `endings`, the stand-in's curves
    are measured on the second half of every article, since only 40 articles are held out. No ranking reads that far.
    """

    models: tuple[str, ...]
    shares: tuple[float, ...]
    articles: int
    tokens: int
    curve: int | None
    draws: int = 1
    kinds: tuple[str, ...] = KINDS
    endings: bool = False


_PYTHIAS = "EleutherAI/pythia-70m", "EleutherAI/pythia-160m", "EleutherAI/pythia-410m"
_GPTS = "distilgpt2", "gpt2", "openai-community/gpt2-medium"
PRESETS = {
    "smoke": Preset(("distilgpt2",), (0, 0.3, 0.6, 0.9), 8, 16, 2),
    "cpu": Preset(("distilgpt2", "gpt2"), (0, 0.03, 0.06, *SHARES[3:19:3], 0.69, 0.84, 0.99), 100, 100, 16),
    "reported": Preset((*_GPTS, *_PYTHIAS), SHARES[::2], 100, 64, 100, kinds=("bidirectional",), endings=True),
    "paper": Preset(("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"), SHARES, 100, 256, None, 5),
}


@own_turn()
def run(
    out: PathLike,
    preset: str | Preset = "smoke",
    *,
    models: Iterable[PathLike] | None = None,
    texts: Corpus | PathLike | None = None,
    test: Corpus | PathLike | None = None,
    kinds: Iterable[str] | None = None,
    shares: Iterable[float] | None = None,
    draws: int | None = None,
    running_sum: bool = False,
    long: str = "window",
    prompt: str = PROMPT,
    show_text: bool = False,
    data: PathLike | None = None,
    device: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = True,
    **files: Any,
) -> Degradation:
    """Write `results.json` and `report.html` to `out`, and each stage to `out/stages`. Repeating the call resumes it.

    `texts` and `test` are read by `Corpus.read(path, **files)`. Without `test`, two fifths of the speakers are held
    out. Curves are measured on held-out texts of the first class, which are the controls where labels are 0 and 1, or
    control and dementia. No text or id is written anywhere unless `show_text` is set, and then only to the report.
    """
    preset_name, scale = chosen_preset(preset, PRESETS)
    sources = list(map(str, listed(scale.models if models is None else models)))
    kinds = checked_choices("kind", scale.kinds if kinds is None else kinds, KINDS)
    grid = checked_shares(scale.shares if shares is None else shares)
    if not (sources and kinds) or (texts is None and (test is not None or files)):
        raise ValueError("Give at least one model and kind, and texts= (--texts) with any option that describes them.")
    check_choice("long", long, ("window", "truncate"))
    check_count("draws", draws := scale.draws if draws is None else draws)
    stand_in = texts is None
    stages = Stages(out, overwrite)
    names = stages.short_names(sources)
    reading: dict[str, Any] = {"long": long}
    if texts is None:
        texts, reading = _stand_in(scale.articles, data), {"long": "truncate", "max_length": scale.tokens}
    train, held_out = (t if t is None or isinstance(t, Corpus) else Corpus.read(t, **files) for t in (texts, test))
    assert train is not None
    train, held_out = train.split(0.4, seed) if held_out is None else (train, held_out)
    check_split(train, held_out)
    endings = stand_in and scale.endings
    controls = _controls([train, held_out] if endings else [held_out], train.classes[0], endings)[: scale.curve]
    for source in names:
        check_causal(source)
    sizes = {name: size for source, name in names.items() if (size := size_of(source))}
    first = next(iter(names.values()))
    count = len(kinds) + (draws - 1) * ("random" in kinds)
    passes = 3 * len(train) + 0.8 * len(grid) * (len(train) + len(held_out) + count * len(controls))

    def seconds(model: Model) -> float:
        """The other models take longer in proportion to their size."""
        length = planning.mean_length(model, train.texts, reading.get("max_length"))
        times = sum(sizes[name][1] / sizes[first][1] if {name, first} <= {*sizes} else 1 for name in names.values())
        return times * passes * length * seconds_per_token(model)

    def studied(source: str, name: str) -> tuple[Scores, Classification, Degradation]:
        model, key = circuits.load(source, device=device), (train.digest, running_sum, reading, seed)
        if progress and name == first:
            planning.announce(partial(seconds, model))
        shared: dict[str, Any] = {"seed": seed, "progress": progress, **reading}
        rank = partial(rank_heads, model, train, running_sum=running_sum, **shared)
        ranking = stages.run(f"ranking of {name}", model, key, rank)
        sort = partial(classify, model, train, held_out, shares=grid, ranking=ranking, **shared)
        curves = partial(
            degradation,
            {name: model},
            controls,
            ranking,
            kinds=kinds,
            shares=grid,
            draws=draws,
            prompt=prompt,
            **shared,
        )
        drawn = (draws,) if draws > 1 else ()
        return (
            replace(ranking, model=name),
            replace(stages.run(f"classes by {name}", model, (key, grid, held_out.digest), sort), model=name),
            stages.run(f"curves of {name}", model, (key, grid, controls, kinds, prompt, *drawn), curves),
        )

    rankings, classified, parts = zip(*map(studied, names, names.values()), strict=True)
    title = STAND_IN + f" and cut to {scale.tokens} tokens" if "max_length" in reading else "Held-out classification"
    result = combined(Degradation.joined(parts), classified, classified=title)
    shown = {"id": train.ids + held_out.ids, "text": train.texts + held_out.texts} if show_text else None
    found = claims(result, sizes, stand_in)
    measured = "the second halves of the articles" if endings else "held-out texts"
    notes = [*NOTES, f"The curves are measured on {measured} of the class {train.classes[0]!r}."]
    more = *sections(result, classified, shown), *rankings
    return finish(stages, result, *more, paper=PAPER, preset=preset_name, claims=found, notes=notes)


def _stand_in(articles: int, data: PathLike | None) -> Corpus:
    """Each article at the advanced and the elementary level (Vajjala and Lučić 2018)."""
    names = list(bundled("registry")["onestopenglish"]["files"])[: 2 * articles]
    paths = locate("onestopenglish", *names, data=data)
    labels = ["elementary" if path.stem.endswith("ele") else "advanced" for path in paths]
    texts = [" ".join(word for line in read_texts(path) for word in str(line).split()) for path in paths]
    ids = [path.stem for path in paths]
    return Corpus(texts, labels, [id.rpartition("-")[0] for id in ids], ids, "OneStopEnglish", map(str, paths))


def _controls(parts: Iterable[Corpus], label: str, endings: bool) -> list[str]:
    """The texts of one class. With `endings`, each begins at the first sentence that starts in its second half."""
    texts = [text for part in parts for _, text, own, *_ in part if own == label]
    return [text[len(text) // 2 :].split(". ", 1)[-1] for text in texts] if endings else texts


def combined(curves: Degradation, by_model: Sequence[Classification], **settings: object) -> Degradation:
    """The curves, with the figures of each model's classification."""

    def stacked(tables: Sequence[pd.DataFrame]) -> dict[str, list[Any]]:
        table = pd.concat(tables, keys=curves.models, names=["model"]).reset_index("model")
        return table.astype(object).where(table.notna(), None).to_dict("list")

    measures, oracles = (stacked([getattr(found, name) for found in by_model]) for name in ("measures", "oracle"))
    return replace(curves, classified=measures, oracles=oracles, settings={**curves.settings, **settings})


def sections(
    result: Degradation, by_model: Sequence[Classification], texts: dict[str, list[str]] | None
) -> list[Section]:
    """With `texts`, which has the columns `id` and `text`, the last lists them beside their scores."""
    how, _, limit = by_model[0].notes()
    written = f"Greedy continuations of {result.settings['prompt']!r}, under {result.masks[0]} masks."
    oracle = "Share and threshold are chosen on the test texts, so this is too high. So is the paper's 0.81 to 0.83."
    curves = [each.plot() for each in by_model]
    return [
        Section("What the damaged models write", result.samples(), [written]),
        Section(result.settings["classified"], result.classification(), [how, limit], curves, columns=COLUMNS),
        Section("Oracle", result.classification(oracle=True), [oracle], columns=COLUMNS),
        *([Section(f"Each text, by {result.models[0]}", by_model[0].to_frame().assign(**texts))] if texts else []),
    ]


def claims(result: Degradation, sizes: Mapping[str, tuple[str, int]], stand_in: bool) -> Iterator[Claim]:
    """`sizes` has each model's architecture and number of weights."""
    areas = {
        "by mean perplexity, as in the paper": result.areas(rise=False),
        "by the rise in that": result.areas(),
        "by the geometric mean": result.areas(rise=False, geometric=True),
    }
    for smaller, larger in pairwise(sorted(sizes, key=sizes.__getitem__)):
        if sizes[smaller][0] != sizes[larger][0] or sizes[smaller] == sizes[larger]:
            continue
        for (kind, paper), (measure, area) in product(_COMPARED.items(), areas.items()):
            gains = area[:, result.models.index(smaller)] - area[:, result.models.index(larger)]
            draws = gains[:, [kind_of(name) == kind for name in result.masks]]
            if not draws.size:
                continue
            low, high = statistics.percentiles(draws[1:].mean(1))
            ours = Interval(draws[0].mean(), low, high)
            if kind == "random":
                ours = Interval.over_runs(draws[0], (high - low) / 2)
            yield above(f"{larger} is more resilient than {smaller} to {kind} masks, {measure}", paper, ours, "+.2f")
    table, groups = result.classification(), "reading levels (a stand-in)" if stand_in else "two groups"
    for row in table[table["score"] == "paired perplexity"].itertuples():
        ours = Interval(*np.array([row.auc, row.auc_low, row.auc_high], dtype=float))
        claim = f"Paired perplexity under {row.model} tells the {groups} apart, with an AUC above 0.5"
        yield above(claim, "0.80 to 0.86 for dementia", ours, ".2f", 0.5)
