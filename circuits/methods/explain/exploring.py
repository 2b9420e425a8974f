"""Measure what the circuit explorer shows.

It costs one evaluation for each size. The nodes' panels add about one pass for each node, on a sample of the pairs.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.methods.check.evaluation import Evaluator, evaluates, ranking_or_circuit
from circuits.methods.explain.attention_patterns import patterns
from circuits.methods.explain.describing import describe_nodes
from circuits.metrics import MetricLike, on_sample, resolve
from circuits.results import Circuit, Explorer, Found, Learned, Scores, explorer
from circuits.results.feature_graph import FeatureGraph
from circuits.results.members import read_member
from circuits.runs import Options, PairRun, start
from circuits.tasks import Task
from circuits.tasks.tokenizing import token_labels
from interventions.core.errors import check_count
from interventions.core.graph import is_edge
from interventions.core.spans import spans_in
from interventions.model import Model

_TOKENS = 64  # of the example. Of a longer one, the first and the last so many less one
_DESCRIBED = ("head", "mlp", "mixer", "embedding", "feature")
_DRAWN = (*_DESCRIBED, "edge", "error")
_LINKS = 150  # the most edges between features


@evaluates
def explore(
    model: Model,
    task: Task,
    circuit: Scores | Found,
    *,
    sizes: Iterable[int] | None = None,
    example: int = 0,
    describe: int = 8,
    **options: Unpack[Options],
) -> Explorer:
    """An interactive view of the best edges, heads, MLPs or features of `circuit`, for a notebook or a report.

    Faithfulness is measured on `task`, which should be held out. The edges may be position-aware. The result of
    `feature_edges` gives circuits of features, with the edges between them.

    Args:
        sizes: The stops of the slider. By default ten, up to 400 edges, 60 sites or the whole of a circuit.
            The size of a learned mask is a further stop.
        example: The pair on whose clean prompt the heads' attention is shown.
        describe: On how many of the pairs each node is described, as by `circuits.describe`. 0 saves that time.
    """
    circuit = ranking_or_circuit(circuit)
    check_count("example + 1", example + 1, len(task))
    if describe != 0:
        check_count("describe, unless it is 0,", describe)
    ranked = circuit.of_nodes() if isinstance(circuit, FeatureGraph) else circuit
    circuits = _circuits(ranked, sizes)
    names = tuple(dict.fromkeys(name for each in circuits for name in each.names))
    if others := [name for name in names if read_member(name).kind not in _DRAWN]:
        raise ValueError(
            f"The explorer draws edges, heads and MLPs, and features, not {others[0]}. Use .plot() for other sites."
        )
    evaluator = Evaluator("explore", model, task, circuits[-1], options, with_kl=True)
    faithfulness, kl = evaluator.faithfulness(circuits)

    heads = tuple(dict.fromkeys(head for each in circuits for head in each.heads))
    tokens = evaluator.run.pairs[example].clean.tokens
    shown = sorted({0, *range(len(tokens))[1 - _TOKENS :]}) if heads else []  # only heads show the example
    panels = _panels(evaluator.run, circuits, options["metric"], describe) if describe else None
    settings = {"scored_by": circuit.method, "example": int(example)}
    settings |= {"labels": {name: ranked.labels[name] for name in names if name in ranked.labels}}
    return Explorer(
        names=names,
        scores=_scores(ranked, names),
        kept=torch.from_numpy(np.stack([np.isin(names, each.names) for each in circuits])),
        measures=torch.from_numpy(np.column_stack([faithfulness, kl.mean(1)])),
        tokens=tuple(token_labels(model.tokenizer, [tokens[i] for i in shown])),
        heads=heads,
        attention=patterns(model, tokens, heads)[:, shown][:, :, shown].float(),
        orientation=circuit.orientation,
        panels=panels,
        links=_links(circuit, names) if isinstance(circuit, FeatureGraph) else None,
        **Scores.scope(evaluator.space),
        **evaluator.run.provenance(**settings),
    )


def _circuits(found: Scores | Circuit, sizes: Iterable[int] | None) -> list[Circuit]:
    """Cut a circuit of each size, smallest first. Sizes that prune to the same circuit give it only once."""
    edges = bool(found.over) and (is_edge(found.over[0]) or bool(spans_in(found.over)))
    if sizes is None:
        largest = len(found) if isinstance(found, Circuit) else min(len(found), 400 if edges else 60)
        steps = np.geomspace(max(1, largest / 40), max(1, largest), 10)
        sizes = [*(min(largest, round(float(f"{size:.2g}"))) for size in steps[:-1]), largest]
        if isinstance(found, Learned) and found.kept is not None:
            sizes.append(len(found.mask))
    for size in (sizes := sorted(set(sizes))) or [0]:
        check_count("each of sizes", size, len(found))

    def cut(size: int) -> Circuit:
        if isinstance(found, Scores):
            return found.circuit(size)
        order = found.scores.abs().nan_to_num().argsort(descending=True, stable=True)[:size]
        best = replace(found, names=tuple(found.names[index] for index in order), scores=found.scores[order])
        return best.pruned() if edges and size < len(found) else best

    if not (circuits := {len(circuit): circuit for circuit in map(cut, sizes) if len(circuit)}):
        raise ValueError(f"The best {sizes[-1]} edges hold no path from the input to the logits. Give larger sizes.")
    return [circuits[size] for size in sorted(circuits)]


def _scores(found: Scores | Circuit, names: Sequence[str]) -> Float[Tensor, "name 3"]:
    if isinstance(found, Scores):
        return torch.cat([found.values[None], found.intervals]).T[[found.lookup[name] for name in names]]
    values = found.scores[[found.names.index(name) for name in names]]
    return torch.stack([values, values * torch.nan, values * torch.nan], 1)


def _links(graph: FeatureGraph, features: Sequence[str]) -> dict[str, list[float | None]]:
    """The strongest edges among these features and the logits."""
    ends, ranked = {*features, "logits"}, (graph.names[index] for index in graph.order() if graph.values[index])
    names = [name for name in ranked if set(name.split("->")) <= ends][:_LINKS]
    return dict(zip(names, map(explorer.rounded, _scores(graph, names).tolist()), strict=True))


def _panels(run: PairRun, circuits: Sequence[Circuit], metric: MetricLike | None, pairs: int) -> dict[str, Any]:
    """A node of a position-aware circuit is described at its own span, if `positions=` can name that."""
    sample = run.task
    if len(sample) > pairs:
        drawn = np.random.default_rng(run.seed).permutation(len(sample))[:pairs].tolist()
        sample, metric = sample[drawn], None if metric is None else on_sample(resolve(metric), drawn)
    options: Any = {**run.options, "metric": metric, "checkpoint": None}
    if run.source.is_mean and options["reference"] is None:
        options["reference"] = run.task
    slots = {"last", *run.pairs[0].clean.slots}
    groups: dict[Any, dict[str, str]] = defaultdict(dict)  # for each position: the nodes, and the site of each
    for circuit in circuits:
        graph = circuit.to_networkx()
        for node, kind in graph.nodes(data="kind"):
            site, at, span = node.partition("@")
            # At some spans a head only has keys and values, and its own output there is no part of the circuit.
            writes = not at or not all(attention for *_, attention in graph.out_edges(node, data="attention"))
            if kind in _DESCRIBED and writes:
                groups[span if span in slots or span.isdecimal() else ""][node] = site if at else node
    panels: dict[str, Any] = {}
    for span, nodes in groups.items():
        at_span = options | {"positions": span or options["positions"]}
        part = start("describe", run.model, sample, at_span, at_once=True, warn=False)
        part.opened = run.checkpoint
        pages = describe_nodes(part, list(dict.fromkeys(nodes.values())), f"Describing nodes {span}".strip())
        panels |= {node: pages[site].panel() for node, site in nodes.items()}
    return panels
