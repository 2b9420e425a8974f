"""Run one verb. Whatever can be checked without the model is checked before it loads."""

from collections.abc import Callable
from typing import Any

import circuits
from circuits import processes
from circuits.cli import generating, inputs, outputs
from circuits.results import Circuit, Learned, Result, Scores, mib
from circuits.results.base import REPORT_FILE, RESULTS_FILE
from circuits.studies import claims
from circuits.tasks import Task
from interventions.core.errors import check_count
from interventions.model import Model

# The options that the command uses itself. All others go to the method.
_OWN = {"verb", "model", "revision", "device", "dtype", "trust_remote_code", "circuit", "cut", *inputs.OPTIONS}
_OWN |= {"out", "table", "export", "passing", "require", "overwrite", "rows"}


def run(given: dict[str, Any]) -> None:
    if given["verb"] == "check":
        print(circuits.support(inputs.load_model(given)))
    elif given["verb"] == "study":
        _run_study(given)
    elif given["verb"] == "generate":
        generating.run(given)
    else:
        _run_method(given)


def _run_study(given: dict[str, Any]) -> None:
    options = {name: value for name, value in given.items() if name not in ("verb", "study")}
    if len(options.get("sequence", ())) == 1:
        options["sequence"] = options["sequence"][0]
    if "columns" in options:
        options["columns"] = inputs.columns(options["columns"])
    result = getattr(circuits.studies, given["study"]).run(**options)
    if processes.is_first():
        if rows := result.settings["claims"]:
            print(claims.section(rows).text(), end="\n\n")
        print(result, f"Wrote {given['out'] / RESULTS_FILE} and {given['out'] / REPORT_FILE}", sep="\n")


def _run_method(given: dict[str, Any]) -> None:
    verb, out = given["verb"], given.get("out")
    method = _METHODS.get(verb) or getattr(circuits, verb.replace("-", "_"))
    read = inputs.texts if verb == "sinks" else inputs.task
    options = {name: value for name, value in given.items() if name not in _OWN}
    for name in "over", "positions":
        if len(options.get(name, ())) == 1:
            options[name] = options[name][0]
    check_count("--rows", given.get("rows", 10))
    circuits.metrics.resolve(options.get("metric", "kl"))
    unchecked = read(given)
    processes.once(lambda: outputs.check(given, unchecked))
    if out is not None:
        options["checkpoint"] = out.expanduser() / "checkpoint.safetensors"
    model = inputs.load_model(given)
    outputs.check_table_fits(given, model)
    task: Any = read(given, model)
    if "validation" in options:
        share, group = options["validation"], given.get("group", True)
        options["validation"], task = task.split(share, seed=given["seed"], group=group)
    if "circuit" in given:
        options["circuit"] = _saved(given, model)
    result = method(model, task, **options)
    processes.once(lambda: outputs.deliver(result, task, given, options))


def _saved(given: dict[str, Any], model: Model) -> Scores | Circuit:
    """What `--circuit` and `--cut` stand for. To evaluate learned gates is to evaluate their mask."""
    path = given["circuit"]
    found: Any = _graph_file(path, model, "cut" in given) if mib.is_graph_file(path) else circuits.read(path)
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


def _graph_file(path: str, model: Model, to_cut: bool) -> Scores | Circuit:
    """The circuit that the file marks, or its scores if they are to be cut or it marks none."""
    circuit = None if to_cut else Circuit.from_mib(path, model=model)
    return circuit or Scores.from_mib(path, model=model)


def _evaluate(model: Model, task: Task, /, *, circuit: Scores | Circuit, **options: Any) -> Result:
    if isinstance(circuit, Circuit):
        return circuits.evaluate(model, task, circuit, **options)
    return circuits.faithfulness(model, task, circuit, **options)


_METHODS: dict[str, Callable[..., Result]] = {
    "evaluate": _evaluate,
    "nested": lambda *arguments, **options: circuits.nested_masks(*arguments, **options),
    "sinks": lambda model, texts, *, seed, **options: circuits.sinks(model, texts, **options),  # it has sampled them
}
