"""Run one verb. Whatever can be checked without the model is checked before it loads."""

from collections.abc import Callable
from typing import Any

import circuits
from circuits import files, processes
from circuits.cli import inputs, outputs
from circuits.results import Circuit, Found, Learned, Result, Scores, mib
from circuits.results.base import REPORT_FILE, RESULTS_FILE
from circuits.studies import claims
from circuits.tasks import Task
from interventions import hooks
from interventions.core.errors import check_count
from interventions.model import Hook, Model

# The options that the command uses itself. All others go to the method.
_OWN = {"verb", "model", "revision", "device", "dtype", "trust_remote_code", "circuit", "cut", *inputs.OPTIONS}
_OWN |= {"out", "table", "export", "passing", "require", "overwrite", "rows"}
_OF_GENERATE = {"max_new_tokens", "on", "chat", "prefill", "bos", "stop", "temperature", "top_k", "top_p"}
_OF_GENERATE |= {"seed", "batch_size", "progress"}
_OF_A_GRAPH = {"targets", "max_nodes", "max_inputs", "bos", "prefill", "engine", "progress"}
_OF_THE_DIRECTION = "task", "n", "words", "corruption", "columns", "part", "group", "pair_up", "spaced", "positions"


def run(given: dict[str, Any]) -> None:
    if given["verb"] == "check":
        print(circuits.support(inputs.load_model(given)))
    elif given["verb"] == "study":
        _run_study(given)
    elif given["verb"] == "generate":
        _run_generate(given)
    elif given["verb"] == "graph":
        _run_graph(given)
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
    verb = given["verb"]
    method = _METHODS.get(verb) or getattr(circuits, verb.replace("-", "_"))
    read = inputs.texts if verb == "sinks" else inputs.task
    options = {name: value for name, value in given.items() if name not in _OWN}
    for name in "over", "positions":
        if len(options.get(name, ())) == 1:
            options[name] = options[name][0]
    if "metric" in options:
        circuits.metrics.resolve(options["metric"])
    unchecked = read(given)
    processes.once(lambda: outputs.check(given, unchecked))
    model = inputs.load_model(given)
    outputs.check_table_fits(given, model)
    task: Any = read(given, model)
    if "validation" in options:
        share, group = options["validation"], given.get("group", True)
        options["validation"], task = task.split(share, seed=given["seed"], group=group)
    if "circuit" in given:
        options["circuit"] = _saved(given, model)
    result = method(model, task, **options, checkpoint=outputs.checkpoint(given))
    processes.once(lambda: outputs.deliver(result, task, given, options.get("circuit")))


def _saved(given: dict[str, Any], model: Model) -> Scores | Circuit:
    """What `--circuit` and `--cut` stand for. To check learned gates is to check their mask."""
    path = given["circuit"]
    found: Any = _graph_file(path, model, "cut" in given) if mib.is_graph_file(path) else circuits.read(path)
    if not isinstance(found, Scores if "cut" in given else Scores | Found):
        wanted = "scores to cut" if "cut" in given else "a circuit or scores"
        raise ValueError(f"{path} holds a {type(found).__name__}. Give {wanted}.")
    if "cut" in given:
        return found.circuit(given["cut"])
    if isinstance(found, Learned) and found.kept is not None and given["verb"] != "explore":
        return found.mask
    if not isinstance(found, Scores):
        return found.as_circuit()
    if "export" in given or given["verb"] == "hypothesis-tests":
        user = "--export" if "export" in given else given["verb"]
        raise ValueError(f"{path} holds scores, and {user} needs a circuit. Give its size with --cut.")
    return found


def _graph_file(path: str, model: Model, to_cut: bool) -> Scores | Circuit:
    """The circuit that the file marks, or its scores if they are to be cut or it marks none."""
    circuit = None if to_cut else Circuit.from_mib(path, model=model)
    return circuit or Scores.from_mib(path, model=model)


def _evaluate(model: Model, task: Task, /, *, circuit: Scores | Circuit, **options: Any) -> Result:
    if isinstance(circuit, Circuit):
        return circuits.evaluate(model, task, circuit, **options)
    return circuits.faithfulness(model, task, circuit, **options)


def _run_graph(given: dict[str, Any]) -> None:
    """Explain one prompt, and check the graph against real ablations."""
    _check_graph(given)
    prompt = given.get("prompt")
    if prompt is None:
        with files.errors_in(path := given["prompt_file"].expanduser()):
            text = files.read_text(path, given.get("encoding"))
        prompt = text.replace("\r\n", "\n").removesuffix("\n")  # an editor ends a file with a line break
    processes.once(lambda: outputs.check(given, None))

    options = {name: value for name, value in given.items() if name in _OF_A_GRAPH}
    if "against" in given:
        options["targets"] = [(target, given["against"]) for target in given["targets"]]
    if "transcoders" in given:
        options["transcoders"] = circuits.Transcoders.load(given["transcoders"], reads=given.get("reads"))
    model = inputs.load_model(given)
    graph = circuits.attribution_graph(model, prompt, chat=bool(given.keys() & {"chat", "prefill"}), **options)
    shared = {name: given[name] for name in ("engine", "progress") if name in given}
    checks = [graph.check(model, top=given["check"], **shared)] if given["check"] and graph.top(1) else []
    processes.once(lambda: outputs.deliver(graph, None, given, checks=checks))


def _check_graph(given: dict[str, Any]) -> None:
    needs = {"against": "targets", "reads": "transcoders", "encoding": "prompt_file", "size": "out", "scan": "out"}
    for option, needed in needs.items():
        if option in given and needed not in given:
            raise ValueError(f"--{option} needs --{needed.replace('_', '-')}. Give that too, or leave it out.")
    for option in given.keys() & {"max_nodes", "max_inputs", "size"}:
        check_count(f"--{option.replace('_', '-')}", given[option])
    if given["check"]:
        check_count("--check", given["check"])


def _run_generate(given: dict[str, Any]) -> None:
    """Continue some prompts, with sites ablated or steered by the direction of a task."""
    _check_steering(given)
    prompts = given.get("prompts") or inputs.file_texts(given["texts"], given)
    if "task" in given:
        inputs.task(given)  # a file is checked before the model loads
    processes.once(lambda: outputs.check(given, None))

    options = {name: value for name, value in given.items() if name in _OF_GENERATE}
    options["chat"] = given.get("chat", "prefill" in given)
    if "stop" in options:  # a shell makes it awkward to type a line break
        options["stop"] = [text.replace("\\n", "\n") for text in options["stop"]]
    model = inputs.load_model(given)
    texts = circuits.generate(model, prompts, _hooks(model, given), **options, checkpoint=outputs.checkpoint(given))
    assert isinstance(texts, circuits.results.Generation)
    processes.once(lambda: outputs.deliver(texts, None, given))


def _check_steering(given: dict[str, Any]) -> None:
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
    options = {
        name: given[name] for name in ("positions", "engine", "precision", "batch_size", "progress") if name in given
    }
    vector = circuits.direction(model, inputs.task(given, model), site, **options)
    if isinstance(vector, dict):
        raise ValueError(f"{site} is several sites, but the command steers at one. Give one, such as r6.")
    if "steer" in given:
        return found + hooks.steer(model, site, vector, given.get("scale", 1.0))
    return found + hooks.project_out(model, site, vector)


_METHODS: dict[str, Callable[..., Result]] = {
    "evaluate": _evaluate,
    "nested": lambda *arguments, **options: circuits.nested_masks(*arguments, **options),
    "sinks": lambda model, texts, *, seed, **options: circuits.sinks(model, texts, **options),  # it has sampled them
}
