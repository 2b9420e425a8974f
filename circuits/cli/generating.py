"""The verb `generate`: continue some prompts, with sites ablated or steered by the direction of a task."""

from typing import Any

import circuits
from circuits import processes
from circuits.cli import inputs, outputs
from interventions import hooks
from interventions.core.errors import check_count
from interventions.model import Hook, Model

_OF_GENERATE = {"max_new_tokens", "on", "chat", "prefill", "bos", "stop", "temperature", "top_k", "top_p"}
_OF_GENERATE |= {"seed", "batch_size", "progress"}
_OF_THE_DIRECTION = "task", "n", "words", "corruption", "columns", "part", "group", "pair_up", "spaced", "positions"


def run(given: dict[str, Any]) -> None:
    _check(given)
    prompts = given.get("prompts") or inputs.file_texts(given["texts"], given)
    if "task" in given:
        inputs.task(given)  # a file is checked before the model loads
    processes.once(lambda: outputs.check(given, None))

    options = {name: value for name, value in given.items() if name in _OF_GENERATE}
    options["chat"] = given.get("chat", "prefill" in given)
    if "stop" in options:  # a shell makes it awkward to type a line break
        options["stop"] = [text.replace("\\n", "\n") for text in options["stop"]]
    if "out" in given:
        options["checkpoint"] = given["out"].expanduser() / "checkpoint.safetensors"
    model = inputs.load_model(given)
    texts = circuits.generate(model, prompts, _hooks(model, given), **options)
    assert isinstance(texts, circuits.results.Generation)
    processes.once(lambda: outputs.deliver(texts, None, given, options))


def _check(given: dict[str, Any]) -> None:
    check_count("--rows", given.get("rows", 10))
    if "scale" in given and "steer" not in given:
        raise ValueError("--scale multiplies the direction that --steer adds. Give --steer SITE too, or leave it out.")
    if not given.keys() & {"steer", "project_out"}:
        for option in sorted(given.keys() & _OF_THE_DIRECTION)[:1]:
            raise ValueError(
                f"--{option.replace('_', '-')} says how a direction is found. Give --steer or --project-out too, or "
                "leave it out."
            )
    elif "task" not in given:
        raise ValueError("The direction is the mean of clean minus corrupt over a task's pairs. Give --task too.")


def _hooks(model: Model, given: dict[str, Any]) -> list[Hook]:
    found = hooks.ablate(model, given["ablate"]) if "ablate" in given else []
    site = given.get("steer", given.get("project_out"))
    if site is None:
        return found
    options = {name: given[name] for name in ("positions", "engine", "batch_size", "progress") if name in given}
    vector = circuits.direction(model, inputs.task(given, model), site, **options)
    if "steer" in given:
        return found + hooks.steer(model, site, vector, given.get("scale", 1.0))
    return found + hooks.project_out(model, site, vector)
