"""An encoder learns a sequence of tasks by several methods.

Its sinks and over-smoothing are measured before and after, and the tasks' gradient interference before.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product

import numpy as np
import torch

import circuits
from circuits import BehaviourWarning, processes
from circuits.continual import (
    METHODS,
    TUNING,
    Comparators,
    Continual,
    Learner,
    Recipe,
    Settings,
    Split,
    learn,
    read_sequence,
)
from circuits.results import Interference, Result, Section, Sinks
from circuits.runs import Model, PathLike, Stages, UnsupportedModel, check_count, own_turn, seconds_per_token
from circuits.studies import planning
from circuits.studies.claims import finish
from circuits.studies.continual import findings
from circuits.studies.planning import checked_choices, chosen_preset, listed
from interventions.model import load_trainable

MAIN = "finetune", "probe_finetune", "prescale"
_TINY_LAYERS = 4


@dataclass(frozen=True)
class Preset:
    """`train` is the texts for each class, `test` for each task, and `measured` those of each task for sinks.

    `rivals` are other encoders that learn the same tasks, by the three main methods.
    """

    methods: tuple[str, ...]
    tasks: int | None
    orders: int
    train: int
    test: int | None
    measured: int
    settings: Settings
    rivals: tuple[str, ...] = ()


def _small(epochs: int, batch_size: int, max_length: int) -> Settings:
    published, size = Comparators(), {"epochs": epochs, "batch_size": batch_size}
    probe = Recipe(1e-3, 3, batch_size, bias_correction=False)
    tune = {kind: replace(recipe, epochs=epochs, batch_size=batch_size) for kind, recipe in TUNING.items()}
    recipes = {name: replace(getattr(published, name), **size) for name in ("mbpa", "idbr", "ctr", "l2p")}
    recipes["idbr"] = replace(recipes["idbr"], rising=10)  # a task has fewer steps than the published warm-up
    comparators = Comparators(**recipes, neighbours=8, adaptation_steps=3, adapter_width=256)
    return Settings(probe, tune, max_length, cache_features=True, comparators=comparators)


def _tiny() -> Settings:
    """For an encoder of two narrow layers, which needs five times the usual rates of fine-tuning."""
    settings = _small(3, 32, 64)
    small = settings.comparators
    recipes = {name: getattr(small, name) for name in ("mbpa", "idbr", "ctr")}
    faster = {name: replace(recipe, lr=5 * recipe.lr) for name, recipe in recipes.items()}
    comparators = replace(small, **faster, adaptation_steps=5, adapted_texts=100)
    tune = {kind: replace(settings.tuning(kind), lr=lr) for kind, lr in {"bert": 1e-4, "roberta": 5e-5}.items()}
    return replace(settings, tune=tune, test_ahead=False, comparators=comparators)


PRESETS = {
    "smoke": Preset(MAIN, 2, 1, 12, 16, 4, _small(1, 8, 20)),
    "cpu": Preset(MAIN, 4, 2, 200, 100, 32, _small(3, 8, 32)),
    "tiny": Preset(tuple(METHODS), 4, 3, 400, None, 32, _tiny()),
    "reported": Preset(MAIN, 4, 10, 200, None, 32, replace(_small(1, 16, 128), test_ahead=False)),
    "paper": Preset(tuple(METHODS), None, 5, 1245, None, 200, Settings(), ("roberta-base",)),
}


@own_turn()
def run(
    out: PathLike,
    preset: str | Preset = "smoke",
    *,
    model: PathLike = "bert-base-cased",
    sequence: str | Sequence[PathLike] = "db",
    methods: Iterable[str] | None = None,
    orders: int | None = None,
    compare: Iterable[PathLike] = ("roberta-base",),
    rivals: Iterable[PathLike] | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    as_written: bool = False,
    data: PathLike | None = None,
    device: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = True,
) -> Continual:
    """Write `results.json`, `report.html` and the sink measures to `out`. Repeating the call resumes it.

    `sequence`, `data`, `encoding`, `sheet` and `as_written` are those of `read_sequence`. The presets take only the
    first tasks of a named sequence, and all of the user's own.
    `compare` names other pretrained encoders, whose sinks are shown beside the model's.
    `rivals` also learn the tasks, in the same orders, by those of the three main methods that the model uses.
    `methods=["all"]` is every method.
    """
    preset, scale = chosen_preset(preset, PRESETS)
    methods = [str(name) for name in listed(scale.methods if methods is None else methods)]
    methods = checked_choices("method", METHODS if methods == ["all"] else methods, METHODS)
    check_count("orders", orders := scale.orders if orders is None else orders)
    shared = [method for method in methods if method in MAIN]
    if rivals and not shared:
        raise ValueError(f"Rivals learn by {', '.join(MAIN)}. Add one of those to the methods.")
    model, compare = str(model), [str(source) for source in listed(compare)]
    named = dict.fromkeys(map(str, listed(scale.rivals if rivals is None else rivals)))
    rivals = [source for source in named if shared and source != model]
    stages = Stages(out, overwrite)
    names = stages.short_names([model, *rivals, *compare])
    kinds = {names[source]: _model_type(source, preset) for source in (model, *rivals)}
    public = sequence if isinstance(sequence, str) else None
    tasks = read_sequence(sequence, data, encoding=encoding, sheet=sheet, as_written=as_written)
    tasks = tasks[: scale.tasks if public else None]
    tasks = [task.sample(scale.train, scale.test, seed, balanced=sequence != "news") for task in tasks]
    count = min(scale.measured, *(len(task.test) for task in tasks))
    measured = [task.test.sample(count, seed) for task in tasks]
    settings = scale.settings
    texts = [text for part in measured for text in part.texts]

    def sinks(encoder: Model) -> Sinks:
        """It is quick, and has no checkpoint, which would hold tokens of the texts."""
        with _counted():
            found = circuits.sinks(encoder, texts, max_length=settings.max_length, progress=progress)
        return found if public else _without_words(found, encoder.tokenizer.all_special_tokens)

    def pretrained(source: str, encoder: Model) -> Sinks:
        key = texts, settings.max_length
        return stages.run(f"sinks of {names[source]}", encoder, key, lambda checkpoint: sinks(encoder))

    def finished(method: str, order: int, learner: Learner) -> None:
        if order == 0 and learner.is_plain:
            sinks(learner.classifier()).save(stages.out / f"sinks_{method}.json", overwrite=True)

    def untrained() -> tuple[Sinks, Interference]:
        start = Learner.of(model, tasks, pooling="uniform", device=device, seed=seed).classifier()
        if progress:
            own, *others = kinds.values()
            runs = [*product(methods, [own]), *product(shared, others)]
            planning.announce(lambda: orders * _seconds(start, tasks, runs, settings))
        with _counted():
            cut = {part.name: part.task(start.tokenizer, settings.max_length, f"{part.name}: ") for part in measured}
        gradients, key = partial(circuits.interference, start, cut, progress=progress), [t.digest for t in cut.values()]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", BehaviourWarning)  # the head is untrained, so it cannot do the tasks yet
            return pretrained(model, start), stages.run("interference", start, key, gradients)

    own, overlap = untrained()
    before = {names[model]: own}
    for other in (source for source in compare if source != model):
        try:
            before[names[other]] = pretrained(other, circuits.load(other, device=device))
        except UnsupportedModel as error:
            warnings.warn(f"The sinks of {names[other]} are left out. {error}", stacklevel=3)

    checkpoint = stages.out / "checkpoint.safetensors"
    train = partial(learn, tasks=tasks, orders=orders, device=device, seed=seed, progress=progress)
    result = train(model, methods=methods, settings=settings, finished=finished, checkpoint=checkpoint)

    def rival(source: str) -> Continual:
        name = names[source]
        used = replace(settings, tune=settings.tuning(kinds[name]))
        key = shared, orders, seed, result.task_hash, asdict(used)
        learned = stages.run(f"learning of {name}", source, key, partial(train, source, methods=shared, settings=used))
        return replace(learned, model=name)

    results = [result, *map(rival, rivals)]
    plain = [name for name in methods if (METHODS[name].comparator or Learner).is_plain]
    after = {"pretrained": own} | {name: circuits.read(stages.out / f"sinks_{name}.json") for name in plain}
    sections: list[Result | Section] = [
        *([findings.beside_the_paper(results, kinds, public, tasks[0])] if public else []),
        *results[1:],
        findings.compared_sinks("Sinks and over-smoothing before and after the first order", after),
        findings.compared_sinks("The pretrained models", before),
    ]
    for name, part in {"sinks_pretrained": own, "interference": overlap}.items():
        processes.once(partial(part.save, stages.out / f"{name}.json", overwrite=True))
    claims = findings.claims(results, kinds, after, public)
    notes = [*findings.NOTES, *(note for each in results for note in each.collapses())]
    result = finish(stages, result, *sections, overlap, paper=findings.PAPER, preset=preset, claims=claims, notes=notes)
    stages.remove(checkpoint.name, "checkpoint.*-of-*.safetensors", "stages/learning*.safetensors")
    return result


def _model_type(model: str, preset: str) -> str:
    """Whether it is a BERT or a RoBERTa, by its configuration. It raises now if the preset cannot train it."""
    encoder, _ = load_trainable(model, "cpu")
    if preset == "tiny" and encoder.config.num_hidden_layers > _TINY_LAYERS:
        raise ValueError(
            f"{model} has {encoder.config.num_hidden_layers} layers, and would collapse at the tiny preset's rates, "
            f"which are for up to {_TINY_LAYERS}. Choose another preset, or a model such as "
            "google/bert_uncased_L-2_H-128_A-2."
        )
    return str(encoder.config.model_type)


def _without_words(sinks: Sinks, special: Sequence[str]) -> Sinks:
    """Count all sinks that are words or numbers as one token, so that no file holds a word of the user's texts."""
    is_word = [word not in special and any(map(str.isalnum, word)) for word in sinks.words]
    words, numbers = np.unique(np.where(is_word, "(a word)", sinks.words), return_inverse=True)
    found = sinks.found.clone()
    found[:, 2] = torch.from_numpy(numbers)[found[:, 2]]
    return replace(sinks, words=tuple(words.tolist()), found=found)


def _seconds(model: Model, tasks: Sequence[Split], runs: Sequence[tuple[str, str]], settings: Settings) -> float:
    """For one order of each run, which is a method and a model type. A rival is taken to be of the model's size."""
    texts = [text for task in tasks for text in task.train.texts]
    sizes = len(tasks), len(texts), sum(len(task.test) for task in tasks)
    length = planning.mean_length(model, texts, settings.max_length)
    return seconds_per_token(model) * sum(_work(*run, settings, *sizes, length) for run in runs)


def _work(name: str, model_type: str, settings: Settings, tasks: int, train: int, test: int, length: float) -> float:
    """The forward tokens of one method in one order. `train` and `test` count the texts of all tasks."""
    method, own = METHODS[name], settings.comparators
    probing = 1 if settings.cache_features else settings.probe.epochs
    stages = {"probe": probing, "tune": 3 * settings.tuning(model_type).epochs}
    prompted = 1 + 40 / length  # L2P puts 40 vectors before each text
    passes = {
        "mbpa": 3 * own.mbpa.epochs + 1,
        "idbr": 8 * own.idbr.epochs + 2,
        "idbr_no_replay": 6 * own.idbr.epochs + 1,
        "ctr": 4 * own.ctr.epochs,
        "l2p": 2 * prompted * own.l2p.epochs + 1,
    }.get(name, sum(stages[stage] for stage in method.stages) * (2 if method.memory else 1))
    rounds = 1 if method.tasks != "in turn" else tasks if settings.test_ahead else (tasks + 1) / 2
    texts = passes * train + rounds * test * (prompted if name == "l2p" else 1)
    if name == "mbpa":
        adapted = min(test, tasks * (own.adapted_texts or test)) * (tasks + 1) / 2
        texts += adapted * 3 * own.adaptation_steps * min(own.neighbours, train)
    return texts * length


@contextmanager
def _counted() -> Iterator[None]:
    """The report says how many of the measured texts were cut, so no warning need repeat it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* texts were cut")
        yield
