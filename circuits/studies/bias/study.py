"""Find the heads behind a bias, fine-tune them and their controls on a balanced corpus, and measure every model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import circuits
from circuits import Circuit, Task, processes
from circuits.data import locate
from circuits.evals import readers
from circuits.results import Evaluation, Finetuning
from circuits.runs import Model, PathLike, Stages, check_count, digest, own_turn, seconds_per_token
from circuits.studies import planning
from circuits.studies.bias import discovery, mitigation
from circuits.studies.bias.discovery import Search
from circuits.studies.bias.mitigation import HEADS, NOTES, PAPER, VARIANTS, Mitigation
from circuits.studies.claims import finish
from circuits.studies.planning import checked_choices, chosen_preset
from circuits.tasks import read_texts, spelling

EVALUATIONS = "perplexity", "blimp", "crows_pairs", "winobias", "winogender", "professions", "stereoset"


@dataclass(frozen=True)
class Preset:
    """`texts` are the most for training and for validation, and single heads are trained at `heads_lr`.

    `training` holds keywords of `finetune`, and `sizes` those of each evaluation.
    """

    search: Search
    variants: tuple[str, ...]
    runs: int
    texts: tuple[int | None, int | None]
    training: dict[str, Any]
    heads_lr: float
    sizes: dict[str, dict[str, Any]] = field(default_factory=dict)
    evaluations: tuple[str, ...] = EVALUATIONS


PRESETS = {
    "smoke": Preset(
        Search(8, 4, 8, 10, "short", 2, 0.1, prefilter=100),
        ("nie", "random", "all"),
        1,
        (8, 4),
        {"epochs": 1, "batch_size": 4, "lr": 1e-4},
        1e-3,
        {**{name: {"n": 8} for name in EVALUATIONS}, "perplexity": {"n": 4, "window": 32}},
    ),
    # A hundredth of the paper's steps. Ten times its rate lets single heads wander about as far.
    "cpu": Preset(
        Search(512, 128, 1024, None, "short", 32, 0.05),
        (*HEADS, "nie_layers", "attention", "all"),
        1,
        (1024, 64),
        {"epochs": 1, "batch_size": 8, "lr": 1e-4},
        1e-3,
        {"perplexity": {"n": 16, "window": 512, "stride": 512}, "blimp": {"n": 1005}, "winobias": {"n": 800}},
    ),
    "reported": Preset(
        Search(512, 128, 1024, None, "short", 32, 0.05),
        ("nie", "random", "nie_layers", "random_layers"),
        6,
        (2048, 64),
        {"epochs": 1, "batch_size": 16, "lr": 1e-4},
        1e-3,
        {"perplexity": {"n": 8, "window": 512, "stride": 512}, "blimp": {"n": 402}, "professions": {"n": 1000}},
        ("perplexity", "blimp", "crows_pairs", "professions"),
    ),
    "paper": Preset(
        Search(None, None, None, None, "paper", 128, 0.05),
        VARIANTS,
        5,
        (None, None),
        {"epochs": 20, "batch_size": 32, "lr": 1e-4, "patience": 10},
        1e-4,
        {"blimp": {"n": 10_000}},
    ),
}


# For the estimate of the time: roughly how many items each evaluation has, and the tokens that an item takes.
_TEST_SIZES = {
    "perplexity": (550, 1024),
    "blimp": (67_000, 16),
    "crows_pairs": (320, 28),
    "winobias": (1584, 20),
    "winogender": (240, 24),
    "professions": (5083, 6),
    "stereoset": (253, 30),
}
_SIZED_AS = {"other templates": "professions", "other words": "professions"}


@own_turn()
def run(
    out: PathLike,
    preset: str | Preset = "smoke",
    *,
    model: Model | PathLike = "gpt2",
    pairs: Task | PathLike | None = None,
    corpus: PathLike | None = None,
    variants: Iterable[str] | None = None,
    evaluations: Iterable[str] | None = None,
    runs: int | None = None,
    size: int = 10,
    scoring: str = "published",
    encoding: str | None = None,
    sheet: str | None = None,
    as_written: bool = False,
    spaced: bool = False,
    data: PathLike | None = None,
    device: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = True,
) -> Mitigation:
    """Write `results.json` and `report.html` to `out`, and each stage to `out/stages`. Repeating the call resumes it.

    Heads are found on Professions, which is then also evaluated with other words and with other templates. Or they are
    found on 85% of your own `pairs`, whose other 15% then join the evaluations.
    `corpus` replaces balanced BUG. `size` is the number of heads that NIE, DiffMask+ and the random control choose.
    `encoding`, `sheet` and `as_written` are those of `Task.read`, for all your files. `spaced` applies `Task.spaced`.
    """
    preset_name, scale = chosen_preset(preset, PRESETS)
    chosen = checked_choices("variant", scale.variants if variants is None else variants, VARIANTS)
    named = checked_choices("evaluation", scale.evaluations if evaluations is None else evaluations, EVALUATIONS)
    tests = {name: partial(getattr(circuits.evals, name), **scale.sizes.get(name, {})) for name in named}
    check_count("runs", runs := scale.runs if runs is None else runs)
    opening: dict[str, Any] = {"encoding": encoding, "sheet": sheet, "as_written": as_written}
    stages, texts = Stages(out, overwrite), training_texts(corpus, data, seed, **opening)
    train, validation = (part[:most] for part, most in zip(texts, scale.texts, strict=True))
    own = pairs if pairs is None or isinstance(pairs, Task) else Task.read(pairs, **opening)
    own = own.spaced() if spaced and own is not None else own
    model = circuits.load(model, device=device) if isinstance(model, str | Path) else model
    if own is None:
        (words,) = locate("professions", "professions.json", data=data)
        task, aligned = (circuits.tasks.professions(words=words, model=fitted) for fitted in (None, model))
        if "professions" in tests:
            for name, keywords in discovery.held_out_professions(data).items():
                tests[name] = partial(_held_out, name, **keywords, **scale.sizes.get("professions", {}))
    else:
        task, held_out = own.split(0.85, seed=seed)
        aligned, tests["pairs"] = task, partial(_own_pairs, held_out)
    others = discovery.other_pairs(data) if own is None else {}
    if not tests:
        raise ValueError("There is nothing to measure. Name an evaluation, or give pairs of your own.")
    shared = {"scoring": scoring, "data": data, "seed": seed}

    # Whatever is missing or unsupported should show now, and not after an hour.
    check_count("size", size, len(Circuit.of(model, "heads")) // 2)
    Circuit.of(model, "edges")
    inputs = {name: test(model, **shared, n=1, progress=False).task_hash for name, test in tests.items()}
    if own is not None:
        inputs["pairs"] = held_out.digest
    circuits.finetune(model, train[:1], "a0.h0", epochs=1, progress=False)
    if progress:
        planning.announce(lambda: _seconds(model, scale, len(task), train, chosen * runs, list(tests)))

    def measured(label: str, identity: object, subject: Callable[[], Model]) -> dict[str, Evaluation]:
        def one(name: str) -> Evaluation:
            key = identity, inputs[name], scoring, scale.sizes.get(_SIZED_AS.get(name, name)), seed
            make = partial(tests[name], **shared, progress=progress)
            return stages.run(f"{name} of {label}", model, key, lambda **where: make(subject(), **where))

        return {name: one(name) for name in tests}

    def trained(variant: str, number: int) -> tuple[Finetuning, dict[str, Evaluation]]:
        label, options = f"{variant} {number + 1}", _options(variant, model, found, scale, seed + number)
        key = options, digest(train, validation)
        changes = stages.path(f"weights of {label}.{digest(key)}", ".safetensors")

        def tune(checkpoint: Path | None) -> Finetuning:
            more = {"validation": validation, "checkpoint": checkpoint, "progress": progress}
            tuned = circuits.finetune(model, train, **options, **more)  # type: ignore[arg-type]
            circuits.export_changes(tuned, changes, base=model, overwrite=True)
            return tuned.finetuning

        @cache
        def subject() -> Model:
            if not changes.exists():
                tune(None)
            return circuits.apply_changes(model, changes)

        results = stages.run(f"training of {label}", model, key, tune), measured(label, key, subject)
        if variant not in HEADS:  # these are nearly as large as the model
            changes.unlink(missing_ok=True)
        return results

    found = discovery.find(model, task, aligned, others, scale.search, size, stages, seed, progress)
    results, records = {"nothing": [measured("nothing", None, lambda: model)]}, dict[str, list[Finetuning]]()
    plan = list(product([name for name in chosen if found.heads["acdc"] or not name.startswith("acdc")], range(runs)))
    for (variant, _), (record, measures) in zip(plan, processes.spread(lambda run: trained(*run), plan), strict=True):
        records.setdefault(variant, []).append(record)
        results.setdefault(variant, []).append(measures)
    about = {"runs": runs, "heads": found.heads}
    pooled, as_published = _pooled(results), own is None and corpus is None and scoring == "published"
    sizes = {name: round(np.mean([run.settings["values"] for run in runs])) for name, runs in records.items()}
    result = Mitigation.of({variant: list(each.values()) for variant, each in pooled.items()}, sizes, **about)
    parts = mitigation.sections(result, found, records, as_published)
    rows = mitigation.claims(pooled, as_published, own is not None)
    return finish(stages, result, *parts, paper=PAPER, preset=preset_name, claims=rows, notes=NOTES)


def training_texts(
    path: PathLike | None, data: PathLike | None, seed: int, **opening: Any
) -> tuple[list[str], list[str]]:
    """Shuffled texts for training, and a fifth for validation. Without a path, they are balanced BUG's."""
    if path is None:
        frame = readers.bug(*locate("bug", "balanced_BUG.csv", data=data)).set_axis(["text", "group"], axis=1)
        frame = frame[pd.to_numeric(frame["group"]) != 0]
    else:
        frame = pd.DataFrame({"text": read_texts(Path(path), **opening), "group": 0})
    frame = frame.iloc[np.random.default_rng(seed).permutation(len(frame))]
    # BUG repeats a sentence for each of its pronouns, and all copies must be on one side.
    first = frame.drop_duplicates("text")
    held_out = frame["text"].isin(first["text"][first.groupby("group").cumcount() % 5 == 4])
    train = frame["text"][~held_out].tolist()
    seen = set(map(spelling, train))
    validation = [text for text in frame["text"][held_out] if spelling(text) not in seen]
    if not validation:
        raise ValueError(f"{path} has under five different texts, so none can be held out. Add more.")
    return train, validation


def _held_out(name: str, model: Model, **options: Any) -> Evaluation:
    return replace(circuits.evals.professions(model, **options), task=f"Professions with {name}")


def _own_pairs(pairs: Task, model: Model, **options: Any) -> Evaluation:
    """The evaluation without its sentences, which are the user's and would be saved with the stage."""
    return replace(circuits.evals.minimal_pairs(model, pairs, **options), items={})


def _seconds(model: Model, scale: Preset, pairs: int, texts: list[str], runs: list[str], tests: list[str]) -> float:
    """`runs` has the variant of each fine-tune. Early stopping may end those sooner."""
    search, heads = scale.search, len(Circuit.of(model, "heads"))
    nie = 0.3 * heads * (min(pairs, search.nie or pairs) + 3 * min(pairs, search.other or pairs))
    steps = search.diffmask_steps or (200 * pairs / 32 if search.diffmask_preset == "paper" else 700)
    discovery = nie + 2 * 32 * steps + 10 * heads * search.acdc
    tokens = scale.training["epochs"] * len(texts) * planning.mean_length(model, texts)
    training = tokens * sum(3 if variant == "all" else 2.3 for variant in runs)
    evaluation = 0
    for name in (_SIZED_AS.get(test, test) for test in tests):
        items, length = _TEST_SIZES.get(name, (0, 0))
        sizes = scale.sizes.get(name, {})
        evaluation += min(items, sizes.get("n", items)) * sizes.get("window", length)
    return (discovery + training + (len(runs) + 1) * evaluation) * seconds_per_token(model)


def _options(variant: str, model: Model, found: discovery.Found, scale: Preset, seed: int) -> dict[str, Any]:
    """The keywords of `finetune`. Random heads are drawn anew for each run, from those that no method found."""
    taken, layers = {head for heads in found.heads.values() for head in heads}, model.cfg.n_layers
    order = np.random.default_rng(seed).permutation(list(Circuit.of(model, "heads"))).tolist()
    only = {
        **found.heads,
        "random": sorted(order, key=taken.__contains__)[: found.size],
        "acdc_circuit": [node for node in found.acdc.pruned().nodes if node != "logits"],
        "last_attention": [f"a{layer}" for layer in range(2 * layers // 3, layers)],
    }.get(variant.removesuffix("_layers"), variant)
    rate = {"lr": scale.heads_lr} if variant in HEADS else {}
    return {
        **scale.training,
        **rate,
        "only": only,
        "whole_layers": variant.endswith("_layers"),
        "bos": False,
        "seed": seed,
    }


def _pooled(results: Mapping[str, Any]) -> dict[str, dict[str, Evaluation]]:
    return {
        variant: {name: Evaluation.pooled([run[name] for run in runs]) for name in runs[0]}
        for variant, runs in results.items()
    }
