"""Run one verb. Whatever can be checked without the model is checked before it loads."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import circuits
from circuits import files, processes, spreadsheets
from circuits.cli import inputs
from circuits.results import Circuit, Learned, Result, Scores, images, mib
from circuits.results.base import REPORT_FILE, RESULTS_FILE
from circuits.tasks import Task
from interventions.adapter import Model
from interventions.errors import check_choice, check_count

# The options that the command uses itself. All others go to the method.
_OWN = {"verb", "model", "device", "dtype", "trust_remote_code", "circuit", "cut", *inputs.OPTIONS}
_OWN |= {"out", "table", "export", "overwrite", "rows"}
_EXPORTS: dict[str, Callable[..., Path]] = {".graphml": Circuit.to_graphml, ".json": Circuit.to_mib}
_EXPORTS |= dict.fromkeys(spreadsheets.SUFFIXES, Circuit.to_table)
_EXPORTS |= dict.fromkeys(images.SUFFIXES, images.save_figure)


def run(given: dict[str, Any]) -> None:
    verb, out = given["verb"], given.get("out")
    method, read = _METHODS.get(verb) or getattr(circuits, verb), inputs.texts if verb == "sinks" else inputs.task
    options = {name: value for name, value in given.items() if name not in _OWN}
    for name in "over", "positions":
        if len(options.get(name, ())) == 1:
            options[name] = options[name][0]
    check_count("--rows", given.get("rows", 10))
    circuits.metrics.resolve(options.get("metric", "kl"))
    read(given)
    processes.once(lambda: _check_outputs(given))
    if out is not None:
        options["checkpoint"] = out.expanduser() / "checkpoint.safetensors"
    place = {"device_map": "auto"} if given["device"] == "auto" else {"device": given["device"]}
    model = circuits.load(given["model"], dtype=given["dtype"], trust_remote_code="trust_remote_code" in given, **place)
    task: Any = read(given, model)
    if "validation" in options:
        options["validation"], task = task.split(options["validation"], seed=given["seed"])
    if "circuit" in given:
        options["found"] = _saved(given, model)
    result = method(model, task, **options)
    processes.once(lambda: _deliver(result, task, given, options))


def _check_outputs(given: dict[str, Any]) -> None:
    for name in (RESULTS_FILE, REPORT_FILE) if "out" in given else ():
        files.check_writable(given["out"] / name, given["overwrite"])
    for option, suffixes in ("table", spreadsheets.SUFFIXES), ("export", _EXPORTS):
        if option in given:
            check_choice(f"type of --{option}", given[option].suffix.lower(), suffixes)
            files.check_writable(given[option], given["overwrite"])


def _deliver(result: Result, task: object, given: dict[str, Any], options: dict[str, Any]) -> None:
    """The checkpoint goes last, so that a failure to write loses no work."""
    print(result.text(given.get("rows", 10)))
    written, overwrite = [], given["overwrite"]
    if checkpoint := options.get("checkpoint"):
        written.append(result.save(checkpoint.with_name(RESULTS_FILE), overwrite=overwrite))
        pairs = task if isinstance(task, Task) else None
        written.append(circuits.report(checkpoint.with_name(REPORT_FILE), result, task=pairs, overwrite=overwrite))
        checkpoint.unlink(missing_ok=True)
    if "table" in given:
        written.append(result.to_table(given["table"], overwrite=overwrite))
    if path := given.get("export"):
        written.append(_EXPORTS[path.suffix.lower()](options["found"], path, overwrite=overwrite))
    if written:
        print(f"Wrote {' and '.join(map(str, written))}")


def _saved(given: dict[str, Any], model: Model) -> Scores | Circuit:
    """What `--circuit` and `--cut` stand for. To evaluate learned gates is to evaluate their mask."""
    path = given["circuit"]
    found: Any = Circuit.from_mib(path, model=model) if mib.is_graph_file(path) else circuits.read(path)
    if isinstance(found, Circuit) and not len(found) and found.method == "from_mib":  # a file of scores alone
        found = Scores.from_mib(path, model=model)
    if not isinstance(found, Scores if "cut" in given else Scores | Circuit):
        wanted = "scores to cut" if "cut" in given else "a circuit or scores"
        raise ValueError(f"{path} holds a {type(found).__name__}. Give {wanted}.")
    if "cut" in given:
        return found.circuit(given["cut"])
    if isinstance(found, Learned) and found.kept is not None and given["verb"] == "evaluate":
        return found.mask
    if "export" in given and isinstance(found, Scores):
        raise ValueError(f"{path} holds scores, and --export needs a circuit. Give its size with --cut.")
    return found


def _evaluate(model: Model, task: Task, /, *, found: Scores | Circuit, **options: Any) -> Result:
    if isinstance(found, Circuit):
        return circuits.evaluate(model, task, found, **options)
    return circuits.faithfulness(model, task, found, **options)


_METHODS: dict[str, Callable[..., Result]] = {
    "evaluate": _evaluate,
    "nested": lambda *arguments, **options: circuits.nested_masks(*arguments, **options),
    "sinks": lambda model, texts, *, seed, **options: circuits.sinks(model, texts, **options),  # it has sampled them
}
