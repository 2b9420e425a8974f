"""Compare circuits with each other: those of several methods, tasks or checkpoints, and of one method over seeds.

`compare` costs one evaluation for each circuit and task or model, and `stability` one run of the method for each
seed. `token_edges` gives a size in a unit that ordinary and position-aware circuits share.
"""

import inspect
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor, nn

from circuits import metrics
from circuits.methods.check.evaluation import Evaluator, as_found, evaluates, ranking_or_circuit
from circuits.methods.find.acdc import acdc
from circuits.methods.find.greedy import greedy
from circuits.methods.find.nested import nested_masks
from circuits.methods.score.attribution import attribute
from circuits.methods.score.patching import patch
from circuits.results import Circuit, Comparison, Found, Learned, Scores, Stability, as_circuit, statistics
from circuits.results.circuit import check_same_model, recipe
from circuits.runs import Options, digest
from circuits.runs.checkpoints import beside
from circuits.runs.labels import prompt_of_pair
from circuits.tasks import Task
from circuits.tasks.encoding import encode
from interventions.core.errors import check_count
from interventions.core.graph import Graph
from interventions.core.spans import SpanGraph, span_of_tokens, spans_in
from interventions.model import Model, name_of, shape_of
from interventions.spaces import space_of


@evaluates
def compare(
    model: Model | Mapping[str, Model | Callable[[], Model]],
    task: Task | Mapping[str, Task],
    circuits: Mapping[str, Scores | Found],
    size: int | None = None,
    **options: Unpack[Options],
) -> Comparison:
    """Several circuits side by side: their faithfulness on `task`, which should be held out, and their overlap.

    Scores are cut to `size`, by default that of the first circuit or mask; circuits are taken as they are. `metric`
    is that of faithfulness.

    Args:
        model: Or several of one shape by name, such as checkpoints. Every circuit is then run in each.
            In place of a model, give a function that loads it, and only one is in memory at a time.
        task: Or several by name. Every circuit is then run on each. If the models have the same names, each model gets
            its own task.
    """
    if not isinstance(circuits, Mapping) or not circuits:
        raise TypeError("Give results by name, as in {'EAP': scores, 'ACDC': circuit}.")
    results, trials = list(map(ranking_or_circuit, circuits.values())), _trials(model, task)
    if size is None:
        size = next((len(own) for own in map(_own_circuit, results) if own is not None), None)
    cut = [circuit_of(result, size) for result in results]
    for name, circuit in zip(circuits, cut, strict=True):
        if circuit.over != cut[0].over:
            raise ValueError(
                f"{name} is over {circuit.over[:3]}, but the first result over {cut[0].over[:3]}. Use the same."
            )
    options, began = as_found(cut, options), time.perf_counter()
    for own_model, own_task in trials.values():  # so that a mistake in the last shows before the first is run
        if isinstance(own_model, nn.Module) and len(trials) > 1:
            encode(own_model, own_task)

    measures, records, seconds = [], [], [result.seconds or np.nan for result in results]
    for number, (own_model, own_task) in enumerate(trials.values()):
        loaded = own_model if isinstance(own_model, nn.Module) else own_model()
        own = [circuit.for_model(loaded) for circuit in cut] if isinstance(model, Mapping) else cut
        for circuit in own:
            check_same_model(circuit, name_of(loaded), Graph.of(shape_of(loaded)))
        checkpoint = beside(options["checkpoint"], f"-{number}" * (len(trials) > 1))
        evaluator = Evaluator("compare", loaded, own_task, own[0], {**options, "checkpoint": checkpoint}, with_kl=True)
        faithfulness, kl = evaluator.faithfulness(own)
        ends = statistics.bootstrap(statistics.by_prompt(kl.T, evaluator.run.noise), evaluator.run.seed)
        columns: list[Any] = [list(map(len, cut)), faithfulness, kl.mean(1), *ends, seconds]
        measures.append(np.column_stack(columns))
        records.append(evaluator.run.provenance())
        members, nodes = len(evaluator.space), len(evaluator.space.graph.writers) - 1
        del evaluator, loaded

    rankings = pd.DataFrame({index: _ranking(result) for index, result in enumerate(results)})
    about = _joined(records, list(trials))
    about["seconds"] = round(time.perf_counter() - began, 3)
    about["settings"]["found_with"] = {str(name): recipe(each) for name, each in zip(circuits, cut, strict=True)}
    sets = {"edges" if cut[0].of_edges else "members": ([set(circuit.names) for circuit in cut], members)}
    if cut[0].of_edges:
        joined = [{name.partition("@")[0] for name in circuit.nodes} - {"input", "logits"} for circuit in cut]
        sets["nodes"] = joined, nodes
    return Comparison(
        methods=tuple(map(str, circuits)),
        trials=tuple(trials) if isinstance(model, Mapping) or isinstance(task, Mapping) else (),
        measures=torch.from_numpy(np.concatenate(measures)),
        overlap=overlap(cut),
        correlation=torch.from_numpy(rankings.corr("spearman").to_numpy(copy=True)),
        shared={
            kind: {"of": of, "counts": [[len(a & b) for b in each] for a in each]} for kind, (each, of) in sets.items()
        },
        **about,
    )


def _trials(model: Any, task: Any) -> dict[str, tuple[Any, Task]]:
    """The model and the task that go by each name."""
    named = [each for each in (model, task) if isinstance(each, Mapping)]
    if not all(named) or isinstance(model, list | tuple) or isinstance(task, list | tuple):
        raise TypeError("Give several models or tasks by name, as in {'ioi': ioi, 'agreement': agreement}.")
    if len(named) == 2 and set(model) != set(task):
        raise ValueError(
            f"The models are {list(model)} and the tasks {list(task)}. Give both the same names, or one of each."
        )
    trials = {
        str(name): (
            model[name] if isinstance(model, Mapping) else model,
            task[name] if isinstance(task, Mapping) else task,
        )
        for name in (named[0] if named else [""])
    }
    for each, _ in trials.values():
        if not callable(each):
            raise TypeError(f"Expected a model, or a function that loads one, not {each!r:.80}. Use circuits.load.")
    return trials


def _joined(records: Sequence[dict[str, Any]], names: Sequence[str]) -> dict[str, Any]:
    """One record for several runs. It lists what differs between them, and `settings["trials"]` has each one's own."""
    if len(records) == 1:
        return records[0]
    listed = {field: ", ".join(dict.fromkeys(each[field] for each in records)) for field in ("model", "task", "metric")}
    first = records[0]["settings"]
    settings = {
        name: value for name, value in first.items() if all(each["settings"].get(name) == value for each in records)
    }
    fields = "model", "task", "task_hash", "pairs", "metric"
    settings["trials"] = {
        name: {field: each[field] for field in fields}
        | {key: each["settings"].get(key) for key in ("weights_hash", "revision")}
        for name, each in zip(names, records, strict=True)
    }
    tasks = {each["task_hash"]: each["pairs"] for each in records}
    return records[0] | listed | {"settings": settings, "task_hash": digest(list(tasks)), "pairs": sum(tasks.values())}


def _own_circuit(result: Scores | Circuit) -> Circuit | None:
    if isinstance(result, Learned) and result.kept is not None:
        return result.mask
    return result if isinstance(result, Circuit) else None


def circuit_of(result: Scores | Circuit, size: int | None) -> Circuit:
    found = result.circuit(size) if isinstance(result, Scores) and size is not None else _own_circuit(result)
    if found is None:
        raise ValueError(f"{result.method} only ranks. Give the size of the circuits to compare.")
    return found


def _ranking(result: Scores | Circuit) -> pd.Series:
    return pd.Series(result.strengths.numpy(), result.names) if isinstance(result, Scores) else pd.Series(dtype=float)


def overlap(circuits: Sequence[Circuit]) -> Float[Tensor, "circuit circuit"]:
    sets = list(map(set, circuits))
    return torch.from_numpy(np.array([[len(a & b) / len(a | b) if a | b else 1.0 for a in sets] for b in sets]))


def token_edges(model: Model, task: Task, circuit: Found) -> float:
    """How many edges between single tokens a circuit has, on average over the task's clean prompts.

    An ordinary circuit has each edge at every token, and each of its heads has three attention edges for every token
    and every one that it can see (Haklay et al. 2025). An edge into the logits counts once.
    """
    circuit = as_circuit(circuit)
    if not circuit.of_edges:
        raise TypeError("token_edges needs a circuit of edges. Choose one with scores.circuit(size).")
    shape = shape_of(model)
    graph, prompts = Graph.of(shape), [pair.clean for pair in encode(model, task)]
    check_same_model(circuit, name_of(model), graph)
    if spans := spans_in(circuit.over):
        whole, tokens = (
            SpanGraph.of(graph, circuit.over),
            [span_of_tokens(spans, len(p.tokens), p.slots) for p in prompts],
        )
        return float(whole.token_edges(tokens, shape.causal)[whole.find(circuit)].sum())
    lengths, final = np.array([len(prompt.tokens) for prompt in prompts]), sum(n.endswith("->logits") for n in circuit)
    attention = 3 * len(circuit.heads) * lengths * ((lengths + 1) / 2 if shape.causal else lengths)
    return float(np.mean(final + (len(circuit) - final) * lengths + attention))


def stability(
    method: Callable[..., Scores | Found],
    model: Model,
    task: Task,
    seeds: int | Iterable[int] = 5,
    *,
    size: int | None = None,
    resample: bool | None = None,
    **options: Any,
) -> Stability:
    """Run `method(model, task, seed=seed, **options)` for each seed, and count what it chooses.

    Args:
        size: How many members each run chooses. A method that takes `size`, or any keyword, is given it. The ranking of
            any other is cut to it.
        resample: Give each run its own sample of the pairs, drawn with replacement. By default that is done if the
            method's result does not depend on the seed, as with `patch`, `attribute` and `acdc`.
        options: The method's own keywords. With `checkpoint=`, each run gets its own file.
    """
    if not isinstance(seeds, Iterable):
        check_count("seeds", seeds)
        seeds = range(seeds)
    if len(seeds := list(dict.fromkeys(map(int, seeds)))) < 2:
        raise ValueError(f"Stability needs at least two seeds, not {len(seeds)}.")
    if size is not None:
        check_count("size", size)
    if not callable(method):
        raise TypeError(f"Expected a method such as circuits.prune, not {method!r:.80}. It goes before the model.")
    while isinstance(method, partial) and not method.args:
        options = {**method.keywords, **options}
        method = method.func
    cut = size
    if size is not None and _takes(method, "size"):
        options["size"], cut = size, None
    if cut is None and method in (nested_masks, attribute, patch):
        raise ValueError(f"{method.__name__} only ranks. Say how many members to compare with size=.")
    if resample is None and (method in (attribute, patch, acdc, greedy) or not _takes(method, "seed")):
        resample = True  # every seed would give the same result
    run = partial(_one_run, method, model, task, options)
    if not resample:
        circuits, varied = _over_seeds(run, seeds, cut, until_constant=resample is None)
        resample = resample is None and not varied
    if resample:
        circuits = [circuit_of(run(seed, resample=True), cut) for seed in seeds]

    space, first = space_of(model, circuits[0].over), circuits[0]
    chosen = torch.zeros(len(space), len(seeds), device="cpu")
    for column, circuit in enumerate(circuits):
        chosen[space.find(circuit), column] = 1
    about = {
        **first.provenance(),
        "method": f"stability of {first.method}",
        "seconds": sum(c.seconds for c in circuits),
    }
    if resample:
        about["task_hash"] = task.digest
    settings = {**first.settings, "seeds": seeds, "resampled": bool(resample)}
    settings.pop("prompt_of_pair", None)  # the intervals are over the runs
    about |= {"settings": settings, **Scores.scope(space)}
    sums: dict[str, Any] = {**statistics.PairMeans.of(chosen).fields(), "per_pair": None}
    return Stability(tuple(space.names), orientation=1, importance=True, overlap=overlap(circuits), **sums, **about)


def _over_seeds(
    run: Callable[[int], Scores | Circuit], seeds: Sequence[int], cut: int | None, until_constant: bool
) -> tuple[list[Circuit], bool]:
    """Each seed's circuit, and whether the seed made a difference. It may stop once it is clear that it makes none."""
    first = run(seeds[0])
    circuits, varied = [circuit_of(first, cut)], False
    for seed in seeds[1:]:
        result = run(seed)
        circuits.append(circuit_of(result, cut))
        varied = varied or _seed_mattered(first, result)
        # Two seeds can agree on a circuit by chance, but not on every score.
        if until_constant and not varied and isinstance(result, Scores):
            break
    return circuits, varied


def _takes(method: Callable[..., object], keyword: str) -> bool:
    parameters = inspect.signature(method).parameters.values()
    return any(each.name == keyword or each.kind is each.VAR_KEYWORD for each in parameters)


def _one_run(
    method: Callable[..., Scores | Found],
    model: Model,
    task: Task,
    given: Mapping[str, Any],
    seed: int,
    resample: bool = False,
) -> Scores | Circuit:
    """The method's result on the task, or on as many of its pairs, drawn with replacement."""
    options = {name: value for name, value in given.items() if name not in ("seed", "checkpoint")}
    if resample:
        if len(task) < 2:
            raise ValueError(
                "Stability over samples of the pairs needs at least two pairs, and the task has one. Give more pairs."
            )
        drawn = _drawn(model, task, seed)
        task = task[drawn]
        if not isinstance(options.get("metric"), str | None):
            options["metric"] = metrics.on_sample(metrics.resolve(options["metric"]), drawn)
    if _takes(method, "seed"):
        options["seed"] = seed
    if given.get("checkpoint") is not None:
        options["checkpoint"] = beside(given["checkpoint"], f"-{'sample' if resample else 'seed'}{seed}")
    result = method(model, task, **options)
    if not isinstance(result, Scores | Found):
        raise TypeError(f"The method gave a {type(result).__name__}. Use one that gives Scores or a Circuit.")
    return ranking_or_circuit(result)


def _drawn(model: Model, task: Task, seed: int) -> list[int]:
    """Pairs at random, with replacement. Where several prompts have noise, each comes with all its draws of that."""
    prompts = [] if task.noise is None else prompt_of_pair(encode(model, task))
    pairs_of: dict[int, list[int]] = {}
    for pair, prompt in enumerate(prompts if any(prompts) else range(len(task))):
        pairs_of.setdefault(prompt, []).append(pair)
    chosen = np.random.default_rng(seed).integers(len(pairs_of), size=len(pairs_of))
    return [pair for prompt in chosen.tolist() for pair in pairs_of[prompt]]


def _seed_mattered(first: Scores | Circuit, second: Scores | Circuit) -> bool:
    """Whether two seeds' results differ by more than rounding."""
    if first.method == "discover" and first.seed != second.seed:
        return True  # it trained from other seeds, and its scores are equal whenever its circuits are
    if first.names != second.names:
        return True
    ours, theirs = (result.values if isinstance(result, Scores) else result.scores for result in (first, second))
    ours, theirs = ours.nan_to_num(), theirs.nan_to_num()
    return bool(torch.dist(ours, theirs) > 1e-5 * ours.norm())
