"""Measure what the circuit explorer shows. It costs one evaluation for each size, and one pass over an example."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Unpack

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.methods.evaluation import Evaluator, evaluates
from circuits.metrics import MetricLike
from circuits.results import Circuit, Explorer, Scores
from circuits.results.circuit import check_ordinary
from circuits.results.members import read_member
from circuits.runs.options import OptionsWithoutMetric
from circuits.runs.provenance import provenance
from circuits.runs.texts import patterns
from circuits.tasks import Task
from circuits.tasks.tokenizing import token_labels
from interventions.adapter import Model
from interventions.errors import check_count
from interventions.graph import is_edge

_TOKENS = 64  # of the example. Of a longer one, the first and the last so many less one


@evaluates
def explore(
    model: Model,
    task: Task,
    found: Scores | Circuit,
    metric: MetricLike = "logit_diff",
    *,
    sizes: Iterable[int] | None = None,
    example: int = 0,
    **options: Unpack[OptionsWithoutMetric],
) -> Explorer:
    """An interactive view of the best edges, heads or MLPs of `found`, for a notebook or a report.

    Faithfulness is measured on `task`, which should be held out.

    Args:
        sizes: The stops of the slider. By default ten, up to 400 edges, 60 sites or the whole of a circuit.
        example: The pair on whose clean prompt the heads' attention is shown.
    """
    if not isinstance(found, Scores | Circuit):
        raise TypeError(f"Expected Scores or a Circuit, not a {type(found).__name__}. Use Circuit.of(model, names).")
    check_ordinary(found, "explore")
    check_count("example + 1", example + 1, len(task))
    circuits = _circuits(found, sizes)
    names = tuple(dict.fromkeys(name for circuit in circuits for name in circuit))
    if others := [name for name in names if read_member(name).kind not in ("edge", "head", "mlp")]:
        raise ValueError(f"The explorer draws edges, heads and MLPs, not {others[0]}. Use .plot() for other sites.")
    evaluator = Evaluator(model, task, circuits[-1], metric, options, with_kl=True)
    faithfulness, kl = evaluator.faithfulness(circuits)

    tokens = evaluator.run.pairs[example].clean.tokens
    shown = sorted({0, *range(len(tokens))[1 - _TOKENS :]})
    heads = tuple(dict.fromkeys(head for circuit in circuits for head in circuit.heads))
    score = "importance" if isinstance(found, Scores) and found.importance else found.metric or "score"
    return Explorer(
        names=names,
        scores=_scores(found, names),
        kept=torch.from_numpy(np.stack([np.isin(names, circuit.names) for circuit in circuits])),
        measures=torch.from_numpy(np.column_stack([faithfulness, kl.mean(1)])),
        tokens=tuple(token_labels(model.tokenizer, [tokens[i] for i in shown])),
        heads=heads,
        attention=patterns(model, tokens, heads)[:, shown][:, :, shown].float(),
        orientation=found.orientation,
        **Scores.scope(evaluator.space),
        **provenance(evaluator.run, "explore", scored_by=found.method, score=score, example=int(example)),
    )


def _circuits(found: Scores | Circuit, sizes: Iterable[int] | None) -> list[Circuit]:
    """Cut a circuit of each size, smallest first. Sizes that prune to the same circuit give it only once."""
    edges = bool(found.over) and is_edge(found.over[0])
    if sizes is None:
        largest = len(found) if isinstance(found, Circuit) else min(len(found), 400 if edges else 60)
        steps = np.geomspace(max(1, largest / 40), max(1, largest), 10)
        sizes = [*(min(largest, round(float(f"{size:.2g}"))) for size in steps[:-1]), largest]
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


def _scores(found: Scores | Circuit, names: tuple[str, ...]) -> Float[Tensor, "name 3"]:
    if isinstance(found, Scores):
        return torch.cat([found.values[None], found.intervals]).T[[found.lookup[name] for name in names]]
    values = found.scores[[found.names.index(name) for name in names]]
    return torch.stack([values, values * torch.nan, values * torch.nan], 1)
