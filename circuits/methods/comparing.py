"""Compare methods with one another, and one method with itself over seeds or samples of the pairs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.methods.evaluation import Bench
from circuits.methods.repeating import Repeats, seed_mattered
from circuits.metrics import MetricLike
from circuits.results import Circuit, Comparison, Learned, Scores, Stability, statistics
from circuits.results.circuit import check_same_model
from circuits.tasks import Task
from interventions.adapter import Model, name_of
from interventions.errors import check_count
from interventions.spaces import space_of

Found = Scores | Circuit


def compare(
    model: Model,
    task: Task,
    results: Mapping[str, Found],
    size: int | None = None,
    metric: MetricLike = "logit_diff",
    **options: Any,
) -> Comparison:
    """One table and one figure for several methods' results, measured on `task`, which should be held out.

    Scores are cut to `size`, by default that of the first circuit or mask; circuits are taken as they are. `metric`
    is that of faithfulness, and the options are those of `evaluate`.
    """
    if not isinstance(results, Mapping) or not results or not all(isinstance(r, Found) for r in results.values()):
        raise TypeError("Give results by name, as in {'EAP': scores, 'ACDC': circuit}.")
    if size is None:
        size = next((len(own) for own in map(_own_circuit, results.values()) if own is not None), None)
    circuits = [_circuit(result, size) for result in results.values()]
    bench = Bench(model, task, circuits[0], metric, with_kl=True, **options)
    for name, circuit in zip(results, circuits, strict=True):
        check_same_model(circuit, name_of(model), bench.space.graph)
        if circuit.over != circuits[0].over:
            raise ValueError(
                f"{name} is over {circuit.over[:3]}, but the first result over {circuits[0].over[:3]}. Use the same."
            )
    values, kl = bench.measure([*map(bench.space.find, circuits), [], range(len(bench.space))])
    seed = bench.experiment.seed
    faithful = statistics.faithfulness(values.T, seed)
    columns = [list(map(len, circuits)), faithful[0], *statistics.percentiles(faithful[1:])]
    columns += [
        kl[:-2].mean(1),
        *statistics.bootstrap(kl[:-2].T, seed),
        [result.seconds or np.nan for result in results.values()],
    ]
    rankings = pd.DataFrame({index: _ranking(result) for index, result in enumerate(results.values())})
    return Comparison(
        methods=tuple(map(str, results)),
        measures=torch.from_numpy(np.column_stack(columns)),
        overlap=_overlap(circuits),
        correlation=torch.from_numpy(rankings.corr("spearman").to_numpy(copy=True)),
        **bench.provenance("compare"),
    )


def stability(
    method: Callable[..., Found],
    model: Model,
    task: Task,
    seeds: int | Iterable[int] = 5,
    *,
    top: int | None = None,
    resample: bool | None = None,
    **options: Any,
) -> Stability:
    """Run `method(model, task, seed=seed, **options)` for each seed, and count what it chooses.

    Args:
        top: Cuts a method's ranking where it gives no mask of its own.
        resample: Give each run its own sample of the pairs, drawn with replacement. By default that is done if the
            method's result does not depend on the seed, as with `patch`, `attribute` and `acdc`.
        options: The method's own keywords. With `checkpoint=`, each run gets its own file.
    """
    if not isinstance(seeds, Iterable):
        check_count("seeds", seeds)
        seeds = range(seeds)
    if len(seeds := list(dict.fromkeys(map(int, seeds)))) < 2:
        raise ValueError(f"Stability needs at least two seeds, not {len(seeds)}.")
    if top is not None:
        check_count("top", top)
    runs = Repeats(method, model, task, options)
    if top is None and runs.only_ranks:
        raise ValueError(f"{runs.method.__name__} only ranks. Say how many members to compare with top=.")
    if resample is None and runs.never_uses_seed:
        resample = True
    if not resample:
        circuits, varied = _over_seeds(runs, seeds, top, until_constant=resample is None)
        resample = resample is None and not varied
    if resample:
        circuits = [_circuit(runs.resampled(seed), top) for seed in seeds]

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
    about |= {"settings": {**first.settings, "seeds": seeds, "resampled": bool(resample)}, **Scores.scope(space)}
    sums: dict[str, Any] = {**statistics.Tally.of(chosen).fields(), "per_pair": None}
    return Stability(tuple(space.names), orientation=1, importance=True, overlap=_overlap(circuits), **sums, **about)


def _over_seeds(
    runs: Repeats, seeds: Sequence[int], top: int | None, until_constant: bool
) -> tuple[list[Circuit], bool]:
    """Each seed's circuit, and whether the seed made a difference. It may stop once it is clear that it makes none."""
    first = runs.seeded(seeds[0])
    circuits, varied = [_circuit(first, top)], False
    for seed in seeds[1:]:
        result = runs.seeded(seed)
        circuits.append(_circuit(result, top))
        varied = varied or seed_mattered(first, result)
        # Two seeds can agree on a circuit by chance, but not on every score.
        if until_constant and not varied and isinstance(result, Scores):
            break
    return circuits, varied


def _own_circuit(result: Found) -> Circuit | None:
    if isinstance(result, Learned) and result.kept is not None:
        return result.mask
    return result if isinstance(result, Circuit) else None


def _circuit(result: Found, size: int | None) -> Circuit:
    found = result.circuit(size) if isinstance(result, Scores) and size is not None else _own_circuit(result)
    if found is None:
        raise ValueError(f"{result.method} only ranks. Give the size of the circuits to compare.")
    return found


def _ranking(result: Found) -> pd.Series:
    if isinstance(result, Circuit):
        return pd.Series(dtype=float)
    return pd.Series(
        (result.values * result.orientation if result.importance else result.values.abs()).numpy(), result.names
    )


def _overlap(circuits: Sequence[Circuit]) -> Float[Tensor, "circuit circuit"]:
    sets = list(map(set, circuits))
    return torch.from_numpy(np.array([[len(a & b) / len(a | b) if a | b else 1.0 for a in sets] for b in sets]))
