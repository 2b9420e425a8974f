"""Compare the circuits that several methods found, on held-out pairs. Each circuit costs one evaluation."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.methods.check.evaluation import Evaluator, as_found, evaluates
from circuits.metrics import MetricLike
from circuits.results import Circuit, Comparison, Learned, Scores, statistics
from circuits.results.circuit import check_same_model, recipe
from circuits.runs.options import OptionsWithoutMetric
from circuits.tasks import Task
from interventions.model import Model, name_of

Found = Scores | Circuit


@evaluates
def compare(
    model: Model,
    task: Task,
    results: Mapping[str, Found],
    size: int | None = None,
    metric: MetricLike | None = None,
    **options: Unpack[OptionsWithoutMetric],
) -> Comparison:
    """One table and one figure for several methods' results, measured on `task`, which should be held out.

    Scores are cut to `size`, by default that of the first circuit or mask; circuits are taken as they are. `metric`
    is that of faithfulness.
    """
    if not isinstance(results, Mapping) or not results or not all(isinstance(r, Found) for r in results.values()):
        raise TypeError("Give results by name, as in {'EAP': scores, 'ACDC': circuit}.")
    if size is None:
        size = next((len(own) for own in map(_own_circuit, results.values()) if own is not None), None)
    circuits = [circuit_of(result, size) for result in results.values()]
    evaluator = Evaluator("compare", model, task, circuits[0], metric, as_found(circuits, options), with_kl=True)
    for name, circuit in zip(results, circuits, strict=True):
        check_same_model(circuit, name_of(model), evaluator.space.graph)
        if circuit.over != circuits[0].over:
            raise ValueError(
                f"{name} is over {circuit.over[:3]}, but the first result over {circuits[0].over[:3]}. Use the same."
            )
    faithfulness, kl = evaluator.faithfulness(circuits)
    sizes, seconds = list(map(len, circuits)), [result.seconds or np.nan for result in results.values()]
    columns: list[Any] = [sizes, faithfulness, kl.mean(1), *statistics.bootstrap(kl.T, evaluator.run.seed), seconds]
    rankings = pd.DataFrame({index: _ranking(result) for index, result in enumerate(results.values())})
    recipes = {str(name): recipe(circuit) for name, circuit in zip(results, circuits, strict=True)}
    return Comparison(
        methods=tuple(map(str, results)),
        measures=torch.from_numpy(np.column_stack(columns)),
        overlap=overlap(circuits),
        correlation=torch.from_numpy(rankings.corr("spearman").to_numpy(copy=True)),
        **evaluator.run.provenance(found_with=recipes),
    )


def _own_circuit(result: Found) -> Circuit | None:
    if isinstance(result, Learned) and result.kept is not None:
        return result.mask
    return result if isinstance(result, Circuit) else None


def circuit_of(result: Found, size: int | None) -> Circuit:
    found = result.circuit(size) if isinstance(result, Scores) and size is not None else _own_circuit(result)
    if found is None:
        raise ValueError(f"{result.method} only ranks. Give the size of the circuits to compare.")
    return found


def _ranking(result: Found) -> pd.Series:
    return pd.Series(result.strengths.numpy(), result.names) if isinstance(result, Scores) else pd.Series(dtype=float)


def overlap(circuits: Sequence[Circuit]) -> Float[Tensor, "circuit circuit"]:
    sets = list(map(set, circuits))
    return torch.from_numpy(np.array([[len(a & b) / len(a | b) if a | b else 1.0 for a in sets] for b in sets]))
