"""An encoder learns a sequence of tasks by several methods.

Its sinks and over-smoothing are measured before and after, and the tasks' gradient interference before.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import circuits
from circuits import processes
from circuits.io import files
from circuits.results import Interference, Result, Section, Sinks
from circuits.runs.sanity import BehaviourWarning
from circuits.studies import forecast
from circuits.studies.continual import reporting
from circuits.studies.continual.learner import Learner
from circuits.studies.continual.methods import METHODS, Settings, learn
from circuits.studies.continual.presets import MAIN, PRESETS, Preset, work
from circuits.studies.continual.results import Continual
from circuits.studies.continual.sequences import Split, read_sequence
from circuits.studies.stages import Stages, checked_choices, chosen_preset
from interventions.adapter import Model, load_trainable
from interventions.errors import UnsupportedModel, check_count
from interventions.sites import listed


def run(
    out: files.PathLike,
    preset: str | Preset = "smoke",
    *,
    model: str = "bert-base-cased",
    sequence: str | Sequence[files.PathLike] = "db",
    methods: Iterable[str] | None = None,
    orders: int | None = None,
    compare: Iterable[str] = ("roberta-base",),
    rivals: Iterable[str] | None = None,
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
    named = map(str, listed(scale.rivals if rivals is None else rivals))
    rivals = [name for name in named if shared and name != str(model)]
    for name in rivals:  # a model that cannot be trained should show now
        load_trainable(name, "cpu")
    stages = Stages(out, overwrite)
    tasks = read_sequence(sequence, data)[: scale.tasks if isinstance(sequence, str) else None]
    tasks = [task.sample(scale.train, scale.test, seed, balanced=sequence != "news") for task in tasks]
    count = min(scale.measured, *(len(task.test) for task in tasks))
    measured = [task.test.sample(count, seed) for task in tasks]
    settings = _settings(model, scale, preset)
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
        if progress:
            runs = [(m, settings) for m in methods] + [(m, _settings(r, scale, preset)) for r in rivals for m in shared]
            forecast.announce(lambda: orders * _seconds(start, tasks, runs))
        with _counted():
            cut = {part.name: part.task(start.tokenizer, settings.max_length, f"{part.name}: ") for part in measured}
        gradients, key = partial(circuits.interference, start, cut, progress=progress), [t.digest for t in cut.values()]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", BehaviourWarning)  # the head is untrained, so it cannot do the tasks yet
            return pretrained(model, start), stages.run("interference", start, key, gradients)

    own, overlap = untrained()
    before = {model: own}
    for other in (name for name in compare if name != model):
        try:
            before[other] = pretrained(other, circuits.load(other, device=device))
        except UnsupportedModel as error:
            warnings.warn(f"The sinks of {other} are left out. {error}", stacklevel=2)

    checkpoint = stages.out / "checkpoint.safetensors"
    train = partial(learn, tasks=tasks, orders=orders, device=device, seed=seed, progress=progress)
    result = train(model, methods=methods, settings=settings, finished=finished, checkpoint=checkpoint)

    def rival(name: str) -> Continual:
        own = _settings(name, scale, preset)
        key = name, shared, orders, seed, result.task_hash, asdict(own)
        return stages.run(f"learning of {name}", None, key, partial(train, name, methods=shared, settings=own))

    others = {name: rival(name) for name in rivals}
    plain = [name for name in methods if (METHODS[name].comparator or Learner).is_plain]
    after = {"pretrained": before[model]} | {name: circuits.read(stages.out / f"sinks_{name}.json") for name in plain}
    public = sequence if isinstance(sequence, str) else None
    sections: list[Result | Section] = [
        *([reporting.beside_the_paper(result, public, tasks, preset)] if public else []),
        *others.values(),
        reporting.compared_sinks("Sinks and over-smoothing before and after the first order", after),
        reporting.compared_sinks("The pretrained models", before),
    ]
    for name, part in {"sinks_pretrained": before[model], "interference": overlap}.items():
        processes.once(partial(part.save, stages.out / f"{name}.json", overwrite=True))
    claims = reporting.claims(result, others, after, public)
    notes = [*reporting.CLAIM_NOTES, *(note for each in (result, *others.values()) for note in each.collapses())]
    result = stages.finish(result, *sections, overlap, claims=claims, notes=notes)
    shares = [*stages.out.glob("checkpoint.*-of-*.safetensors"), *stages.out.glob("stages/learning*.safetensors")]
    processes.once(lambda: files.remove(checkpoint, *shares))
    return result


def _settings(model: str, scale: Preset, preset: str) -> Settings:
    """The paper trains RoBERTa longer than BERT, and at half the rate. At BERT's rate, it can collapse."""
    if preset not in ("reported", "paper") or reporting.family(model) != "roberta":
        return scale.settings
    epochs = 5 if preset == "paper" else scale.settings.tune.epochs
    return replace(scale.settings, tune=replace(scale.settings.tune, lr=1e-5, epochs=epochs))


def _seconds(model: Model, tasks: Sequence[Split], runs: Sequence[tuple[str, Settings]]) -> float:
    """For one order of each run. A rival is taken to be of the model's size."""
    texts = [text for task in tasks for text in task.train.texts]
    sizes = len(tasks), len(texts), sum(len(task.test) for task in tasks)
    length = forecast.mean_length(model, texts, runs[0][1].max_length)
    return forecast.seconds_per_token(model) * sum(work(*run, *sizes, length) for run in runs)


@contextmanager
def _counted() -> Iterator[None]:
    """The report says how many of the measured texts were cut, so no warning need repeat it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* texts were cut")
        yield
