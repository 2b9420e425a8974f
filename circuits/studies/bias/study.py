"""Find the heads behind a bias, fine-tune them and their controls on a balanced corpus, and measure every model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import circuits
from circuits import Circuit, Task, processes
from circuits.data import locate
from circuits.files import PathLike
from circuits.results import Evaluation, Finetuning
from circuits.runs import seconds_per_token
from circuits.studies import forecast
from circuits.studies.bias import claims, discovery, material
from circuits.studies.bias.mitigation import Mitigation, sections
from circuits.studies.bias.presets import EVALUATIONS, HEADS, PRESETS, VARIANTS, Preset
from circuits.studies.stages import Stages, checked_choices, chosen_preset
from circuits.tasks.texts import digest
from interventions.core.errors import check_count
from interventions.model import Model, shape_of
from interventions.tensors.devices import own_turn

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


@own_turn()
def run(
    out: PathLike,
    preset: str | Preset = "smoke",
    *,
    model: Model | PathLike = "gpt2",
    pairs: Task | PathLike | None = None,
    corpus: PathLike | None = None,
    variants: Iterable[str] | None = None,
    evaluations: Iterable[str] = EVALUATIONS,
    runs: int | None = None,
    k: int = 10,
    scoring: str = "published",
    data: PathLike | None = None,
    device: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = True,
) -> Mitigation:
    """Write `results.json` and `report.html` to `out`, and each stage to `out/stages`. Repeating the call resumes it.

    Heads are found on Professions, or on 85% of your own `pairs`, whose other 15% then join the evaluations. `corpus`
    replaces balanced BUG. `k` is the number of heads that NIE, DiffMask+ and the random control choose.
    """
    preset_name, scale = chosen_preset(preset, PRESETS)
    chosen = checked_choices("variant", scale.variants if variants is None else variants, VARIANTS)
    tests = {
        name: partial(getattr(circuits.evals, name), **scale.sizes.get(name, {}))
        for name in checked_choices("evaluation", evaluations, EVALUATIONS)
    }
    check_count("runs", runs := scale.runs if runs is None else runs)
    stages, texts = Stages(out, overwrite), material.corpus(corpus, data, seed)
    train, validation = (part[:most] for part, most in zip(texts, scale.texts, strict=True))
    own = pairs if pairs is None or isinstance(pairs, Task) else Task.read(pairs)
    model = circuits.load(model, device=device) if isinstance(model, str | Path) else model
    if own is None:
        (words,) = locate("professions", "professions.json", data=data)
        task, aligned = (circuits.tasks.professions(words=words, model=fitted) for fitted in (None, model))
    else:
        task, held_out = own.split(0.85, seed=seed)
        aligned, tests["pairs"] = task, partial(_own_pairs, held_out)
    others = material.other_pairs(data) if own is None else {}
    if not tests:
        raise ValueError("There is nothing to measure. Name an evaluation, or give pairs of your own.")
    shared = {"scoring": scoring, "data": data, "seed": seed}

    # Whatever is missing or unsupported should show now, and not after an hour.
    check_count("k", k, len(Circuit.of(model, "heads")) // 2)
    Circuit.of(model, "edges")
    inputs = {name: test(model, **shared, n=1, progress=False).task_hash for name, test in tests.items()}
    circuits.finetune(model, train[:1], "a0.h0", epochs=1, progress=False)
    if progress:
        forecast.announce(lambda: _seconds(model, scale, len(task), train, chosen * runs, list(tests)))

    def measured(label: str, identity: object, subject: Callable[[], Model]) -> dict[str, Evaluation]:
        def one(name: str) -> Evaluation:
            key = identity, inputs[name], scoring, scale.sizes.get(name), seed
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

    found = discovery.find(model, task, aligned, others, scale.search, k, stages, seed, progress)
    results, records = {"nothing": [measured("nothing", None, lambda: model)]}, dict[str, list[Finetuning]]()
    plan = list(product([name for name in chosen if found.heads["acdc"] or not name.startswith("acdc")], range(runs)))
    for (variant, _), (record, measures) in zip(plan, processes.spread(lambda run: trained(*run), plan), strict=True):
        records.setdefault(variant, []).append(record)
        results.setdefault(variant, []).append(measures)
    about = {"runs": runs, "heads": found.heads}
    pooled, as_published = _pooled(results), own is None and corpus is None
    sizes = {variant: runs[0].settings["values"] for variant, runs in records.items()}
    result = Mitigation.of({variant: list(each.values()) for variant, each in pooled.items()}, sizes, **about)
    parts = sections(result, found, records, as_published)
    rows = claims.claims(pooled, as_published, own is not None)
    return stages.finish(result, *parts, paper=claims.PAPER, preset=preset_name, claims=rows, notes=claims.NOTES)


def _own_pairs(pairs: Task, model: Model, **options: Any) -> Evaluation:
    """The evaluation without its sentences, which are the user's and would be saved with the stage."""
    return replace(circuits.evals.minimal_pairs(model, pairs, **options), items={})


def _seconds(model: Model, scale: Preset, pairs: int, texts: list[str], runs: list[str], tests: list[str]) -> float:
    """`runs` has the variant of each fine-tune. Early stopping may end those sooner."""
    search, heads = scale.search, len(Circuit.of(model, "heads"))
    nie = 0.3 * heads * (min(pairs, search.nie or pairs) + 3 * min(pairs, search.other or pairs))
    steps = search.diffmask_steps or (200 * pairs / 32 if search.diffmask_preset == "paper" else 700)
    discovery = nie + 2 * 32 * steps + 10 * heads * search.acdc
    tokens = scale.training["epochs"] * len(texts) * forecast.mean_length(model, texts)
    training = tokens * sum(3 if variant == "all" else 2.3 for variant in runs)
    evaluation = 0
    for name in tests:
        items, length = _TEST_SIZES.get(name, (0, 0))
        sizes = scale.sizes.get(name, {})
        evaluation += min(items, sizes.get("n", items)) * sizes.get("window", length)
    return (discovery + training + (len(runs) + 1) * evaluation) * seconds_per_token(model)


def _options(variant: str, model: Model, found: discovery.Found, scale: Preset, seed: int) -> dict[str, Any]:
    """The keywords of `finetune`. Random heads are drawn anew for each run, from those that no method found."""
    taken, layers = {head for heads in found.heads.values() for head in heads}, shape_of(model).n_layers
    order = np.random.default_rng(seed).permutation(list(Circuit.of(model, "heads"))).tolist()
    only = {
        **found.heads,
        "random": sorted(order, key=taken.__contains__)[: found.k],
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
