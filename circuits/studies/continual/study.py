"""An encoder learns a sequence of tasks by several methods.

Its sinks and over-smoothing are measured before and after, and the tasks' gradient interference before.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from itertools import product

import numpy as np
import torch

import circuits
from circuits import BehaviourWarning, files, processes
from circuits.continual.learner import Learner
from circuits.continual.methods import METHODS, Settings, learn
from circuits.continual.results import Continual
from circuits.continual.sequences import Split, read_sequence
from circuits.results import Interference, Result, Sinks
from circuits.results.pages import Section
from circuits.runs import seconds_per_token
from circuits.studies import forecast
from circuits.studies.continual import reporting
from circuits.studies.continual.presets import MAIN, PRESETS, Preset, work
from circuits.studies.stages import Stages, checked_choices, chosen_preset, short_names
from interventions.core.errors import UnsupportedModel, check_count
from interventions.core.sites import listed
from interventions.model import Model, load_trainable
from interventions.tensors.devices import own_turn

_TINY_LAYERS = 4


@own_turn()
def run(
    out: files.PathLike,
    preset: str | Preset = "smoke",
    *,
    model: files.PathLike = "bert-base-cased",
    sequence: str | Sequence[files.PathLike] = "db",
    methods: Iterable[str] | None = None,
    orders: int | None = None,
    compare: Iterable[files.PathLike] = ("roberta-base",),
    rivals: Iterable[files.PathLike] | None = None,
    data: files.PathLike | None = None,
    device: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = True,
) -> Continual:
    """Write `results.json`, `report.html` and the sink measures to `out`. Repeating the call resumes it.

    `sequence` and `data` are those of `read_sequence`. The presets take only the first tasks of a named sequence,
    and all of the user's own. `compare` names other pretrained encoders, whose sinks are shown beside the model's.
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
    stages, names = Stages(out, overwrite), short_names([model, *rivals, *compare])
    kinds = {names[source]: _model_type(source, preset) for source in (model, *rivals)}
    public = sequence if isinstance(sequence, str) else None
    tasks = read_sequence(sequence, data)[: scale.tasks if public else None]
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
            forecast.announce(lambda: orders * _seconds(start, tasks, runs, settings))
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
        key = source, shared, orders, seed, result.task_hash, asdict(used)
        learned = stages.run(f"learning of {name}", None, key, partial(train, source, methods=shared, settings=used))
        return replace(learned, model=name)

    results = [result, *map(rival, rivals)]
    plain = [name for name in methods if (METHODS[name].comparator or Learner).is_plain]
    after = {"pretrained": own} | {name: circuits.read(stages.out / f"sinks_{name}.json") for name in plain}
    sections: list[Result | Section] = [
        *([reporting.beside_the_paper(results, kinds, public, tasks[0])] if public else []),
        *results[1:],
        reporting.compared_sinks("Sinks and over-smoothing before and after the first order", after),
        reporting.compared_sinks("The pretrained models", before),
    ]
    for name, part in {"sinks_pretrained": own, "interference": overlap}.items():
        processes.once(partial(part.save, stages.out / f"{name}.json", overwrite=True))
    claims = reporting.claims(results, kinds, after, public)
    notes = [*reporting.CLAIM_NOTES, *(note for each in results for note in each.collapses())]
    result = stages.finish(result, *sections, overlap, paper=reporting.PAPER, preset=preset, claims=claims, notes=notes)
    shares = [*stages.out.glob("checkpoint.*-of-*.safetensors"), *stages.out.glob("stages/learning*.safetensors")]
    processes.once(lambda: files.remove(checkpoint, *shares))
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
    length = forecast.mean_length(model, texts, settings.max_length)
    return seconds_per_token(model) * sum(work(*run, settings, *sizes, length) for run in runs)


@contextmanager
def _counted() -> Iterator[None]:
    """The report says how many of the measured texts were cut, so no warning need repeat it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* texts were cut")
        yield
