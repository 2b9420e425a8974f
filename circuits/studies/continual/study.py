"""An encoder learns a sequence of tasks by several methods.

Its sinks and over-smoothing are measured before and after, and the tasks' gradient interference before.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pandas as pd

import circuits
from circuits import processes
from circuits.data import bundled
from circuits.io import files
from circuits.methods.training.weights import Recipe
from circuits.results import Interference, Section, Sinks
from circuits.studies.continual.comparators import Comparators
from circuits.studies.continual.learner import Learner
from circuits.studies.continual.methods import METHODS, Settings, learn
from circuits.studies.continual.results import Continual
from circuits.studies.continual.sequences import Split, read_sequence
from circuits.studies.stages import Stages, chosen_preset
from interventions.adapter import Model
from interventions.errors import UnsupportedModel, check_choice, check_count


@dataclass(frozen=True)
class Preset:
    """`train` is the texts for each class, `test` for each task, and `measured` those of each task for sinks."""

    methods: tuple[str, ...]
    tasks: int | None
    orders: int
    train: int
    test: int | None
    measured: int
    settings: Settings


def _small(epochs: int, batch_size: int, max_length: int) -> Settings:
    probe, tune = (Recipe(lr, epochs, batch_size, bias_correction=False) for lr in (1e-3, 2e-5))
    published, size = Comparators(), {"epochs": epochs, "batch_size": batch_size}
    recipes = {name: replace(getattr(published, name), **size) for name in ("mbpa", "idbr", "ctr", "l2p")}
    recipes["idbr"] = replace(recipes["idbr"], rising=10)  # a task has fewer steps than the published warm-up
    comparators = Comparators(**recipes, neighbours=8, adaptation_steps=3, adapter_width=256)
    return Settings(replace(probe, epochs=3), tune, max_length, cache_features=True, comparators=comparators)


_MAIN = ("finetune", "probe_finetune", "prescale")
PRESETS = {
    "smoke": Preset(_MAIN, 2, 1, 12, 16, 4, _small(1, 8, 20)),
    "cpu": Preset(_MAIN, 4, 2, 200, 100, 32, _small(3, 8, 32)),
    "paper": Preset(tuple(METHODS), None, 5, 1245, None, 200, Settings()),
}


def run(
    out: files.PathLike,
    preset: str = "smoke",
    *,
    model: str = "bert-base-cased",
    sequence: str | Sequence[files.PathLike] = "db",
    methods: Iterable[str] | None = None,
    orders: int | None = None,
    compare: Iterable[str] = ("roberta-base",),
    data: files.PathLike | None = None,
    device: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = True,
) -> Continual:
    """Write `results.json`, `report.html` and the sink measures to `out`. Repeating the call resumes it.

    `sequence` and `data` are those of `read_sequence`. The presets take only the first tasks of a named sequence,
    and all of the user's own. `compare` names other pretrained encoders, whose sinks are shown beside the model's.
    """
    preset, scale = chosen_preset(preset, PRESETS)
    methods, orders = list(scale.methods if methods is None else methods), scale.orders if orders is None else orders
    for method in methods:
        check_choice("method", method, METHODS)
    check_count("orders", orders)
    stages = Stages(out, overwrite)
    tasks = read_sequence(sequence, data)[: scale.tasks if isinstance(sequence, str) else None]
    tasks = [task.sample(scale.train, scale.test, seed, balanced=sequence != "news") for task in tasks]
    count = min(scale.measured, *(len(task.test) for task in tasks))
    measured = [task.test.sample(count, seed) for task in tasks]
    settings = scale.settings
    if preset == "paper" and "roberta" in model.lower():
        settings = replace(settings, tune=replace(settings.tune, lr=1e-5, epochs=5))

    texts = [text for part in measured for text in part.texts]

    def sinks(encoder: Model, checkpoint: Path | None = None) -> Sinks:
        with _counted():
            return circuits.sinks(
                encoder, texts, max_length=settings.max_length, checkpoint=checkpoint, progress=progress
            )

    def pretrained(name: str, encoder: Model) -> Sinks:
        return stages.run(f"sinks of {name}", encoder, (texts, settings.max_length), partial(sinks, encoder))

    def finished(method: str, order: int, learner: Learner) -> None:
        if order == 0 and learner.is_plain:
            sinks(learner.classifier()).save(stages.out / f"sinks_{method}.json", overwrite=True)

    def untrained() -> tuple[Sinks, Interference]:
        start = Learner.of(model, tasks, pooling="uniform", device=device, seed=seed).classifier()
        with _counted():
            cut = {part.name: part.task(start.tokenizer, settings.max_length, f"{part.name}: ") for part in measured}
        gradients, key = partial(circuits.interference, start, cut, progress=progress), [t.digest for t in cut.values()]
        return pretrained(model, start), stages.run("interference", start, key, gradients)

    own, overlap = untrained()
    before = {model: own}
    for other in (name for name in compare if name != model):
        try:
            before[other] = pretrained(other, circuits.load(other, device=device))
        except UnsupportedModel as error:
            warnings.warn(f"The sinks of {other} are left out. {error}", stacklevel=2)

    checkpoint = stages.out / "checkpoint.safetensors"
    options = {"settings": settings, "finished": finished, "checkpoint": checkpoint, "device": device}
    result = learn(model, tasks, methods, orders=orders, seed=seed, progress=progress, **options)  # type: ignore[arg-type]
    plain = [name for name in methods if (METHODS[name].comparator or Learner).is_plain]
    after = {"pretrained": before[model]} | {name: circuits.read(stages.out / f"sinks_{name}.json") for name in plain}
    sections = [
        *([_beside_the_paper(result, sequence, tasks, preset)] if isinstance(sequence, str) else []),
        _compared("Sinks and over-smoothing before and after the first order", after),
        _compared("The pretrained models", before),
    ]
    for name, part in {"sinks_pretrained": before[model], "interference": overlap}.items():
        processes.once(partial(part.save, stages.out / f"{name}.json", overwrite=True))
    stages.finish(result, *sections, overlap)
    processes.once(lambda: files.remove(checkpoint, *stages.out.glob("checkpoint.*-of-*.safetensors")))
    return result


@contextmanager
def _counted() -> Iterator[None]:
    """The report says how many of the measured texts were cut, so no warning need repeat it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* texts were cut")
        yield


def _beside_the_paper(result: Continual, sequence: str, tasks: Sequence[Split], preset: str) -> Section:
    published = pd.DataFrame(bundled("published_continual")[sequence], columns=["method", "paper acc", "paper fgt"])
    table = result.to_frame()[["method", "acc", "acc_sd", "fgt"]].merge(published, how="left")
    tune = Recipe(**result.settings["tune"])
    note = (
        f"The paper's rows are for bert-base-cased, on the whole sequence with 1,245 texts of each class, 128 tokens "
        f"and five orders. This is the {preset} preset: {len(tasks)} tasks, {tune.steps(len(tasks[0].train))} steps of "
        f"fine-tuning on the first, {result.settings['max_length']} tokens and {len(result.orders)} order(s)."
    )
    return Section("Beside Bai et al. 2024", table.dropna(axis="columns", how="all"), [note])


def _compared(title: str, results: dict[str, Sinks]) -> Section:
    first, *others = results.values()
    measures = [name + end for name in ("deviation", "similarity") for end in ("", "_low", "_high")]
    table = pd.concat([found.to_frame("layer")[measures].tail(1) for found in results.values()])
    table.insert(0, "model", list(results))
    notes = [f"The last layer, on {first.pairs} test texts, with 95% intervals.", *first.notes()[1:]]
    return Section(title, table, notes, [first.plot(*others, labels=list(results))])
