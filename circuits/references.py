"""Published circuits of GPT-2 small, and ROC curves against them or against any circuit of your own."""

from collections.abc import Iterable
from dataclasses import asdict

import numpy as np
import torch

from circuits.data import bundled
from circuits.results import Circuit, Found, Roc, Scores, as_circuit
from circuits.results.base import unmeasured
from circuits.results.circuit import check_ordinary, check_same_model, unscored
from interventions.core.errors import check_choice
from interventions.core.graph import Graph
from interventions.core.sites import FAMILIES

_GPT2 = Graph(n_layers=12, n_heads=12, n_kv_heads=12, d_model=768, mlps=True, parallel=False)


def ioi() -> Circuit:
    """The IOI circuit of Wang et al. 2022, as the 963 edges that the ACDC paper takes for it."""
    return _published("ioi")


def greater_than() -> Circuit:
    """The greater-than circuit of Hanna et al. 2023, as the 235 edges that the ACDC paper takes for it."""
    return _published("greater_than")


def roc(circuits: Scores | Found | Iterable[Found], reference: Found | str) -> Roc:
    """True against false positive rate, for circuits such as those of `acdc_sweep`, or for scores.

    Scores give a point for the top n by absolute score, unpruned, at each n that takes in a reference member.
    So do the importances of `prune`; for the one point of its mask, give it in a list. `reference` is a circuit,
    `"ioi"` or `"greater_than"`.
    """
    if not isinstance(reference, Found):
        check_choice("reference circuit", reference, ("ioi", "greater_than"))
        reference = _published(reference)
    reference = as_circuit(reference)
    results: list[Scores | Circuit]
    if isinstance(circuits, Scores):
        results = [circuits]
    else:
        results = [as_circuit(each) for each in ([circuits] if isinstance(circuits, Found) else circuits)]
    if not results or not len(reference):
        raise ValueError("ROC needs at least one circuit, and a reference that is not empty.")
    check_ordinary(reference, "roc")
    for result in results:
        check_ordinary(result, "roc")
        if result.graph is None or result.over != reference.over or any(m.position is not None for m in result.members):
            raise ValueError(f"The reference is over {reference.over[:3]}. Give results over the same, one score each.")
        check_same_model(result, reference.model, Graph.sized(**reference.graph))
    true, total = set(reference), _count(reference)
    if isinstance(circuits, Scores):
        hits = np.array([name in true for name in circuits.top(len(circuits))])
        sizes, right = hits.nonzero()[0] + 1, np.arange(1, hits.sum() + 1)
    else:
        sizes, right = np.array(sorted((len(circuit), len(true & set(circuit))) for circuit in results)).T
    rates = {"fpr": (sizes - right) / max(total - len(true), 1), "tpr": right / len(true), "size": sizes}
    about = {
        **results[0].provenance(),
        "method": f"roc of {results[0].method}",
        "settings": {"reference_size": len(true)},
    }
    return Roc(**{**about, **{name: torch.from_numpy(values.copy()) for name, values in rates.items()}})


def _count(circuit: Circuit) -> int:
    """How many members the circuit could have had."""
    graph = Graph.sized(**circuit.graph)
    kinds = [site.point.kind for site in graph.writers]
    sizes = {"edges": len(graph.names), **{name: sum(map(kinds.count, each)) for name, each in FAMILIES.items()}}
    for name in circuit.over:
        if name in ("neurons", "residual", "qkv", "patterns", "masks") or ".features#" in name:
            raise ValueError(f"ROC is for circuits of edges, heads and MLPs, not of {name.partition('#')[0]}.")
    return sum(sizes.get(name, 1) for name in circuit.over)


def _published(task: str) -> Circuit:
    """Each rule joins groups of nodes by every edge that the graph has, into the inputs that it names."""
    data = bundled("reference_circuits")[task]

    def nodes(names: str) -> list[str]:
        return [node for name in names.split() for node in data["groups"].get(name, name).split()]

    wanted = {
        f"{writer}->{reader}<{letter}>" if reader.startswith("a") else f"{writer}->{reader}"
        for writers, readers, letters in data["rules"]
        for writer in nodes(writers)
        for reader in nodes(readers)
        for letter in letters
    }
    about = unmeasured(f"reference circuit of {task}", "gpt2")
    return unscored((name for name in _GPT2.names if name in wanted), ("edges",), asdict(_GPT2), about)
