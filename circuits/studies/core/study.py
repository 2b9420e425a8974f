"""Fine-tune a classifier, prune it many times, and ask what its subnetworks share and how they generalise."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import circuits
from circuits import Labelled, Task, processes
from circuits.results import AttentionTargets, Family, Finetuning, Generalisation
from circuits.runs import Model, PathLike, Stages, check_choice, check_count, own_turn, seconds_per_token
from circuits.studies import planning
from circuits.studies.claims import finish
from circuits.studies.core import findings, material
from circuits.studies.core.findings import NOTES, PAPER
from circuits.studies.core.material import Given, Material
from circuits.studies.core.presets import PRESETS, SPARSITIES, Preset
from circuits.studies.planning import at_most, chosen_preset, listed
from circuits.tasks import for_classifier, outputs_for, read_any


@own_turn()
def run(
    out: PathLike,
    preset: str | Preset = "smoke",
    *,
    task: str = "mnli",
    model: PathLike | None = None,
    classifier: Model | PathLike | Sequence[Model | PathLike] | None = None,
    labels: Sequence[str] | None = None,
    train: Given | None = None,
    test: Given | Sequence[Given] = (),
    ood: Given | Sequence[Given] = (),
    sparsities: Iterable[float] | None = None,
    seeds: int | None = None,
    checkpoints: int | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    as_written: bool = False,
    spaced: bool = False,
    data: PathLike | None = None,
    device: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = True,
) -> Family:
    """Write `results.json` and `report.html` to `out`, and each stage to `out/stages`. Repeating the call resumes it.

    With `overwrite=True` and more `seeds`, only the new subnetworks are pruned. `classifier` is a trained model or its
    folder, or its checkpoints in order; otherwise `model` is fine-tuned into `out/classifier`. `train`, `test` and
    `ood` are files or `Labelled` texts, or for a model that is no classifier, tasks. `checkpoints` is how many evenly
    spaced checkpoints of the fine-tuning get an effective size. `encoding`, `sheet` and `as_written` are those of
    `Task.read`, for all your files, and `spaced` applies `Task.spaced` to those that hold tasks.
    """
    preset_name, scale = chosen_preset(preset, PRESETS)
    check_choice("task", task, SPARSITIES)
    check_count("seeds", seeds := scale.seeds if seeds is None else seeds)
    shares = list(SPARSITIES[task] if sparsities is None else sparsities)
    if not shares or not all(0 < share < 1 for share in shares):
        raise ValueError(f"A sparsity is the share that is removed, between 0 and 1, such as 0.5. Got {shares}.")
    if (model is not None and classifier is not None) or (labels is not None and classifier is None):
        raise ValueError("Give either a model to fine-tune, or a trained classifier and perhaps its labels.")
    if checkpoints is not None:
        check_count("checkpoints", checkpoints)
        scale = replace(scale, tuning={**scale.tuning, "keep": checkpoints})
    if classifier is not None:  # it may be one that this preset has trained on those rows
        scale = replace(scale, mixed=0, skipped=scale.mixed + scale.skipped)
    stages = Stages(out, overwrite)

    def read(path: PathLike) -> Any:
        found = read_any(path, encoding=encoding, sheet=sheet, as_written=as_written)
        return found.spaced() if spaced and isinstance(found, Task) else found

    def loaded(given: Model | PathLike) -> Model:
        return circuits.load(given, device=device, labels=labels) if isinstance(given, str | os.PathLike) else given

    texts = material.gather(task, train, listed(test), listed(ood), scale, data, seed, read)
    if progress:
        trained = [] if classifier is None else listed(classifier)
        first = trained[0] if trained else model or scale.model
        planning.announce(lambda: _seconds(loaded(first), texts, scale, len(shares) * seeds, len(trained)))
    record = None
    if classifier is None:
        record = _fine_tuned(str(model or scale.model), texts, scale, stages, device, seed, progress)
        classifier = [stages.out / "classifier" / folder.name for folder in record.folders]
    *earlier, final = listed(classifier)

    def studied(given: Model | PathLike) -> _Checkpoint:
        return _Checkpoint(loaded(given), texts, scale, stages, seed, progress)

    for given in earlier:  # any error shows before the pruning
        studied(given)
    last = studied(final)
    shifted = material.joined([last.sets[name] for name in texts.shifted], ", ".join(texts.shifted))
    family, accuracy = last.pruned("subnetworks", shares, seeds, [*texts.tested, *texts.shifted, *texts.others])
    core, interaction = family.core_heads, None
    if 2 <= len(core) <= len(circuits.Circuit.of(last.model, "heads")) // 2:
        options = {**scale.interaction, "seed": seed}
        key = core, shifted.digest, last.identity, options
        measure = partial(last.subnetworks.interaction, core, shifted, **options)
        interaction = stages.run("interaction", last.model, key, measure)

    growth = {}
    for number, given in enumerate([*earlier, final], 1):
        at = last if given is final else studied(given)
        name = Path(given).name if isinstance(given, str | os.PathLike) else "model"
        grid = at.pruned(f"effective size {number}", scale.grid, scale.grid_seeds, [*texts.tested, *texts.shifted])[1]
        growth[f"{number}: {name}"] = grid, at.attention(f"attention {number}")
    published = task.removesuffix("-overlap") if train is None and not (test or ood) else None
    found = family, accuracy, interaction, growth, texts
    sections = findings.sections(*found, record, published)
    rows = findings.claims(*found, published)
    return finish(stages, family, *sections, paper=PAPER, preset=preset_name, claims=rows, notes=NOTES)


def _seconds(model: Model, texts: Material, scale: Preset, runs: int, trained: int) -> float:
    """`runs` counts the family's subnetworks, and `trained` the checkpoints that were given, if any."""
    train, keep = texts.train, scale.tuning["keep"]
    prompts = train.texts if isinstance(train, Labelled) else list(map(str, train.clean))
    checkpoints = trained or (keep if isinstance(keep, int) else len(keep))
    tuned = 0 if trained else scale.tuning["epochs"] * (len(train) + scale.repeats * len(texts.mixed or ()))
    tested = sum(map(len, {**texts.tested, **texts.shifted}.values()))
    one_run = 2.5 * scale.pruning["steps"] * scale.pruning["batch_size"] + tested
    work = 4 * tuned + (runs + checkpoints * len(scale.grid) * scale.grid_seeds) * one_run
    return work * planning.mean_length(model, prompts, scale.tuning["max_length"]) * seconds_per_token(model)


def _fine_tuned(
    model: str, texts: Material, scale: Preset, stages: Stages, device: str | None, seed: int, progress: bool
) -> Finetuning:
    if not isinstance(texts.train, Labelled):
        raise ValueError("A classifier is fine-tuned on labelled texts. For a task, give the model as classifier=.")
    labels, out = texts.train.classes, stages.out / "classifier"
    for name, tested in {**texts.tested, **texts.shifted}.items():
        for label in set(tested.labels) if isinstance(tested, Labelled) else ["a task's answers"]:
            if not outputs_for(label, labels):
                raise ValueError(f"{name} has {label!r}, but the training labels are {labels}. Use the same names.")
    both = texts.train
    if texts.mixed is not None:
        both = material.joined([both, *[texts.mixed] * scale.repeats], both.name)
    options = {**scale.tuning, "labels": labels, "seed": seed}

    def tune() -> Finetuning:
        record = circuits.finetune_classifier(
            model, both, out, **options, device=device, overwrite=True, progress=progress
        )
        return replace(record, settings={**record.settings, "out": out.name})  # the whole path is private

    return stages.run("fine-tuning", model, (both.digest, options), lambda checkpoint: processes.once(tune))


class _Checkpoint:
    """One state of the classifier, with the study's texts as its tasks."""

    def __init__(self, model: Model, texts: Material, scale: Preset, stages: Stages, seed: int, progress: bool) -> None:
        def task(name: str, given: material.Texts) -> Task:
            found = (
                for_classifier(model, given, scale.tuning["max_length"]) if isinstance(given, Labelled) else given[:]
            )
            found.name = name
            return found

        self.model, self.scale, self.stages, self.seed, self.progress = model, scale, stages, seed, progress
        self.sets = {
            name: task(name, given) for name, given in {**texts.tested, **texts.shifted, **texts.others}.items()
        }
        train, averaged = (
            task(texts.train.name, at_most(texts.train, most, seed)) for most in (scale.pruned, scale.averaged)
        )
        self.subnetworks = circuits.Subnetworks(model, train, reference=averaged, progress=progress)
        self.identity = stages.hash("family", model, (train.digest, averaged.digest, scale.pruning))

    def pruned(
        self, name: str, sparsities: Iterable[float], seeds: int, sets: Sequence[str]
    ) -> tuple[Family, Generalisation]:
        path = self.stages.path(f"family.{self.identity}", ".safetensors")
        family = self.subnetworks.family(
            sparsities, range(self.seed, self.seed + seeds), **self.scale.pruning, checkpoint=path
        )
        tasks = {name: self.sets[name] for name in sets}
        key = self.identity, family.kept.tolist(), {name: task.digest for name, task in tasks.items()}
        return family, self.stages.run(name, self.model, key, partial(self.subnetworks.generalisation, family, tasks))

    def attention(self, name: str) -> AttentionTargets:
        """On the first in-domain set."""
        task = at_most(next(iter(self.sets.values())), self.scale.averaged, self.seed)
        measure = partial(circuits.attention_targets, self.model, task, progress=self.progress)
        return self.stages.run(name, self.model, task.digest, measure)
