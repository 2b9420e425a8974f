"""Compare the circuits that several methods found, on held-out pairs. Each circuit costs one evaluation."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.methods.check.evaluation import Evaluator, as_found, evaluates
from circuits.results import Circuit, Comparison, Learned, Scores, statistics
from circuits.results.circuit import check_same_model, recipe
from circuits.runs import Options
from circuits.tasks import Task
from interventions.model import Model, name_of

Found = Scores | Circuit


@evaluates
def compare(
    model: Model,
    task: Task,
    circuits: Mapping[str, Found],
    size: int | None = None,
    **options: Unpack[Options],
) -> Comparison:
    """One table and one figure for several methods' results, measured on `task`, which should be held out.

    Scores are cut to `size`, by default that of the first circuit or mask; circuits are taken as they are. `metric`
    is that of faithfulness.
    """
    if not isinstance(circuits, Mapping) or not circuits or not all(isinstance(r, Found) for r in circuits.values()):
        raise TypeError("Give results by name, as in {'EAP': scores, 'ACDC': circuit}.")
    if size is None:
        size = next((len(own) for own in map(_own_circuit, circuits.values()) if own is not None), None)
    cut = [circuit_of(result, size) for result in circuits.values()]
    evaluator = Evaluator("compare", model, task, cut[0], as_found(cut, options), with_kl=True)
    for name, circuit in zip(circuits, cut, strict=True):
        check_same_model(circuit, name_of(model), evaluator.space.graph)
        if circuit.over != cut[0].over:
            raise ValueError(
                f"{name} is over {circuit.over[:3]}, but the first result over {cut[0].over[:3]}. Use the same."
            )
    faithfulness, kl = evaluator.faithfulness(cut)
    sizes, seconds = list(map(len, cut)), [result.seconds or np.nan for result in circuits.values()]
    columns: list[Any] = [sizes, faithfulness, kl.mean(1), *statistics.bootstrap(kl.T, evaluator.run.seed), seconds]
    rankings = pd.DataFrame({index: _ranking(result) for index, result in enumerate(circuits.values())})
    recipes = {str(name): recipe(circuit) for name, circuit in zip(circuits, cut, strict=True)}
    return Comparison(
        methods=tuple(map(str, circuits)),
        measures=torch.from_numpy(np.column_stack(columns)),
        overlap=overlap(cut),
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
