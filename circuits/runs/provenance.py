"""What a result records of how it was made, and what a checkpoint records to know its run again."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np

from circuits.results.base import unmeasured
from circuits.runs import fingerprints
from circuits.runs.checkpoints import Checkpoint, weights_identity
from circuits.runs.run import Run
from circuits.tasks.cells import answer_set
from circuits.tasks.texts import digest
from interventions.adapter import Hook, Model, name_of, revision_of, shape_of, without_path
from interventions.hooks import described

# These fields of a result may differ between two runs that are the same, or follow from the others.
_NO_IDENTITY = {"versions", "task", "seconds", "last_column", "teacher_forced", "folded", "labels"}
_NO_IDENTITY |= {"prompts", "position_labels", "about", "hooks", "revision", "weights_hash", "variance_explained"}
_EXAMPLES, _CHARACTERS = 3, 200  # the prompts that a result keeps for its report


def provenance(run: Run, method: str, /, **settings: object) -> dict[str, Any]:
    """The fields that every result has. `settings` are the method's own arguments."""
    about = {"about": run.task.about} if run.task.about else {}
    return text_provenance(
        method,
        run.model,
        run.began,
        {**run.settings, **settings, **about, "prompts": _first_pairs(run)},
        task=run.task.name,
        task_hash=run.task.digest,
        pairs=len(run.pairs),
        metric=run.metric.name,
        source=run.source.name,
        direction=run.options["direction"],
        engine=run.engine.name,
        seed=run.seed,
    )


def _first_pairs(run: Run) -> list[dict[str, str]]:
    """Prompts that are token ids or messages are kept as the text that the model read, and labels by their names."""
    task, rows = run.task, []
    labels: dict[object, str] = dict(enumerate(shape_of(run.model).labels))
    for index, pair in enumerate(run.pairs[:_EXAMPLES]):
        row: dict[str, Any] = {}
        for side, prompts, encoded in ("clean", task.clean, pair.clean), ("corrupt", task.corrupt, pair.corrupt):
            if prompts is None:
                continue
            row[side] = prompts[index]
            if (task.chat or not isinstance(row[side], str)) and run.model.tokenizer is not None:
                row[side] = run.model.tokenizer.decode(list(encoded.tokens))
        for name, answers in ("answer", task.answers), ("wrong answer", task.wrong_answers):
            if answers is not None:
                row[name] = [labels.get(each, each) for each in answer_set(answers, index)]
        rows.append({name: shortened(value) for name, value in row.items()})
    return rows


def first_texts(texts: Sequence[object]) -> list[dict[str, str]]:
    """The `prompts` setting of a result that is about whole texts."""
    return [{"text": shortened(text)} for text in texts[:_EXAMPLES]]


def shortened(value: object) -> str:
    """The end of a prompt matters most, so more of it is kept."""
    text = " | ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    return text if len(text) <= _CHARACTERS else f"{text[: _CHARACTERS // 3]} ... {text[-2 * _CHARACTERS // 3 :]}"


def text_provenance(
    method: str,
    model: Model | str,
    began: float,
    settings: Mapping[str, object],
    /,
    hooks: Sequence[Hook] = (),
    **fields: object,
) -> dict[str, Any]:
    """The same for a method that has no `Run`. Any `fields` that it leaves out are blank.

    Of a model that is given by its name, only that name is recorded. `hooks` are those that the call was given.
    """
    if isinstance(model, str):
        name = without_path(model)
    else:
        name, settings = name_of(model), {**_state_of(model, hooks), **settings}
    versions = {
        package: _version(package) for package in ("lens-circuits", "transformer-lens", "transformers", "torch")
    }
    seconds = round(time.perf_counter() - began, 3)
    return (
        unmeasured(method, name)
        | {"settings": _plain(settings), "versions": versions, "seconds": seconds}
        | _plain(fields)
    )


def _state_of(model: Model, hooks: Sequence[Hook]) -> dict[str, object]:
    """What a reader needs, besides the model's name, to run the very same model."""
    state: dict[str, object] = {"hooks": described(model, hooks), "revision": revision_of(model)}
    state["weights_hash"] = weights_identity(model)["checksum"]
    return {name: value for name, value in state.items() if value}


def identity(run: Run, method: str, /, **settings: object) -> dict[str, Any]:
    """What must be the same in a run that resumes this one."""
    about = provenance(run, method, **settings)
    found = {**about.pop("settings"), **about, **weights_identity(run.model)}
    if run.metric.source:
        found["metric_source"] = digest(run.metric.source, run.metric.sign)
    return {key: found[key] for key in sorted(found.keys() - _NO_IDENTITY)}


def resume(
    run: Run, method: str, /, *, gradients: bool = False, corrected: Callable[[], bool] = lambda: False, **settings: Any
) -> Run:
    """Open the run's `checkpoint=`, so that work in it is skipped and new work is kept there.

    `gradients` says whether the method takes any. `Checkpoint` explains `corrected`.
    """
    if gradients and not run.metric.differentiable:
        raise ValueError(
            f"This call of {method} needs gradients, but {run.metric.name} is 0 or 1 for each pair and has none. Use "
            f"metric='logit_diff' here, and then measure the circuit with evaluate(..., metric={run.metric.name!r})."
        )
    checkpoint = Checkpoint(
        run.options["checkpoint"],
        lambda: identity(run, method, **settings),
        fingerprint=lambda: fingerprints.of_run(run, gradients),
        corrected=corrected,
    )
    return replace(run, checkpoint=checkpoint)


def _plain(values: Mapping[str, object]) -> dict[str, Any]:
    """NumPy's numbers become Python's, which JSON can hold."""
    return {name: value.item() if isinstance(value, np.generic) else value for name, value in values.items()}


@cache
def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
