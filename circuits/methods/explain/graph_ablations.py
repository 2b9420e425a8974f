"""Test an attribution graph on the real model: set each of its top nodes to zero, and see what changes.

The graph predicts a change along each edge, in proportion to how much of its source is gone:

    change[target] = the sum over its sources of edge[target, source] * change[source] / activation[source]

In the real model nothing is frozen, so patterns, norms and all later MLPs respond. The cost is one forward pass for
each node. A feature is removed by subtracting what it writes from the real MLPs' outputs.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Unpack

import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.methods.explain.attribution_graphs import UNUSED, HeldTranscoders, basis_of
from circuits.results import AttributionGraph, GraphCheck
from circuits.results.graphs.flow import LOGIT, TOKEN, UNIT
from circuits.runs import Run, takes_options
from circuits.runs.options import Options
from circuits.tasks.encoding import Encoded
from circuits.tasks.tokenizing import tokenizer_for
from interventions.core.errors import check_count
from interventions.core.gates import Gates
from interventions.core.rows import PackedTokens
from interventions.core.sites import Kind, Point
from interventions.model import Model, name_of, shape_of
from interventions.spaces.graphs.nodes import Basis, Units
from interventions.spaces.graphs.transcoders import Transcoders, transcoders_for
from interventions.tensors.layers import distance
from interventions.tensors.memory import batched

_SAME_RUN = 0.1  # the activations may differ by this share of their size, as they do in another precision


@takes_options(without=UNUSED)
def check(
    graph: AttributionGraph, model: Model, transcoders: Any = None, top: int = 30, **options: Unpack[Options]
) -> GraphCheck:
    """What `graph.check` does."""
    run = Run("graph_check", model, options)
    check_count("top", top)
    (nodes,) = (graph.kind == UNIT).nonzero(as_tuple=True)
    if not len(nodes) or graph.directions is None:
        raise ValueError(f"The graph has no {graph.basis} to ablate. Check one that attribution_graph gave, unpruned.")
    names = graph.top(top)
    ablated = torch.tensor([graph.index(name) for name in names], device="cpu")
    places = graph.layer, graph.position, graph.unit, graph.activation, graph.influence
    every = Units(*places)

    with torch.no_grad():
        basis = _basis(graph, model, _transcoders(graph, model, transcoders), every[nodes], run.options["engine"])
        tape, found = basis.tape, []
        points = {tape.shape.final, *map(basis.read_at, every[nodes].layer.unique().tolist())}
        variant_bytes = 4 * tape.length * tape.engine.numbers(points) * tape.engine.dtype.itemsize

        def work(some: Sequence[int]) -> Iterator[Float[Tensor, "variant node+1"]]:
            yield _real_changes(basis, every[ablated[list(some)]], every[nodes], points, graph.directions)

        batches = batched(range(len(names)), max(1, tape.engine.budget.bytes // variant_bytes))
        with run.progress("ablations", len(names)) as bar:
            for changes in tape.engine.budget.each(batches, work):
                found.append(changes)
                bar.update(len(changes))

    real, predicted = torch.cat(found).double(), _predicted_changes(graph, ablated)
    later = graph.layer[nodes] > graph.layer[ablated, None]
    downstream = [_correlation(predicted[row, nodes[mask]], real[row, :-1][mask]) for row, mask in enumerate(later)]
    return GraphCheck(
        names=tuple(names),
        target=graph.targets[0],
        predicted=predicted[:, graph.kind == LOGIT][:, 0],
        real=real[:, -1],
        downstream=torch.stack(downstream),
        **run.provenance({"engine": tape.engine.name}, top=top),
    )


def _transcoders(graph: AttributionGraph, model: Model, given: Any) -> Transcoders | None:
    digest = graph.settings.get("transcoders")
    if given is None and isinstance(digest, HeldTranscoders):
        given = digest.transcoders
    if given is None and digest is not None:
        raise ValueError(
            "A saved graph does not hold its transcoders. Give them, as in graph.check(model, transcoders)."
        )
    found = None if given is None else transcoders_for(model, given)
    if found is not None and found.digest != digest:
        remedy = "Leave them out, since it is over neurons." if digest is None else "Give those that it was made with."
        raise ValueError(f"The graph was not made with these transcoders. {remedy}")
    return found


def _basis(graph: AttributionGraph, model: Model, transcoders: Transcoders | None, units: Units, engine: str) -> Basis:
    """The run of the graph's prompt, if that gives the graph's activations."""
    is_token = graph.kind == TOKEN
    tokens = tuple(graph.unit[is_token][graph.position[is_token].argsort()].tolist())
    other = ValueError(
        f"{name_of(model)} does not have the graph's activations on its prompt. Give the model that the graph was made "
        f"from, {graph.subject}, with the same weights and hooks."
    )
    if max(tokens) >= shape_of(model).d_vocab or int(graph.layer.max()) != shape_of(model).n_layers:
        raise other
    prompt = Encoded(tokens, tokenizer_for(model).landmarks(tokens))
    basis = basis_of(model, prompt, transcoders, graph.settings["start"], engine)
    seen = {point: value.detach()[None] for point, value in basis.tape.computed.items()}
    if transcoders is None and int(units.index.max()) >= shape_of(model).d_mlp:
        raise other
    if not distance(_activations(basis, units, seen)[0], units.activation) <= _SAME_RUN:
        raise other
    return basis


def _activations(
    basis: Basis, units: Units, seen: dict[Point, Float[Tensor, "variant pos width"]]
) -> Float[Tensor, "variant unit"]:
    found = units.activation.new_zeros(len(next(iter(seen.values()))), len(units))
    for layer in units.layer.unique().tolist():
        here = units.layer == layer
        found[:, here] = basis.activations(units[here], layer, seen[basis.read_at(layer)]).to(found)
    return found


def _real_changes(
    basis: Basis, ablated: Units, watched: Units, points: set[Point], directions: Any
) -> Float[Tensor, "variant watched+1"]:
    """How each ablation changes the watched units, and last the first logit."""
    tape = basis.tape
    positions = torch.cat([ablated.position, ablated.position[:1]]).to(tape.engine.device)

    def subtracted(changes: Tensor, live: Float[Tensor, "variant token width"], first: int, at: PackedTokens) -> Tensor:
        own = slice(first, first + len(live))
        return live - ((at.pos == positions[own, None])[..., None] * changes[own, None]).to(live)

    rewrites = {}
    for point, which, vectors in basis.removed(ablated):  # one more variant stays as it is, and rounds as the others do
        changes = vectors.new_zeros(len(ablated) + 1, vectors.shape[1]).index_copy_(
            0, which.to(vectors.device), vectors
        )
        rewrites[point] = partial(subtracted, changes)
    gates = Gates({}, [Point(0, Kind.RESIDUAL)] * (len(ablated) + 1), rewrites=dict(rewrites))
    observed = tape.engine.observe(tape.batch(tape.engine.begin(tape.rows)), gates, points)
    seen = {point: values.flatten(2) for point, values in observed.items()}
    final = tape.final(seen[tape.shape.final][:, tape.read])
    values = torch.cat([_activations(basis, watched, seen), (final @ directions[:1].to(final).T).cpu()], 1)
    return values[:-1] - values[-1]


def _predicted_changes(graph: AttributionGraph, ablated: Int[Tensor, " variant"]) -> Float[Tensor, "variant node"]:
    (edges,) = (graph.kind[graph.source_node] == UNIT).nonzero(as_tuple=True)
    source, target, activation = graph.source_node[edges], graph.target_node[edges], graph.activation.double()
    slopes = graph.weight[edges].double() / activation[source]
    changes = activation.new_zeros(len(graph), len(ablated))
    changes[ablated, torch.arange(len(ablated), device="cpu")] = -activation[ablated]
    for layer in graph.layer[target].unique().tolist():
        into = graph.layer[target] == layer
        ends = torch.stack([target[into], source[into]])
        changes += (
            torch.sparse_coo_tensor(ends, slopes[into], (len(graph),) * 2, check_invariants=False, device="cpu")
            @ changes
        )
    return changes.T


def _correlation(x: Float[Tensor, " n"], y: Float[Tensor, " n"]) -> Tensor:
    return torch.corrcoef(torch.stack([x, y]))[0, 1] if len(x) > 2 else x.new_full((), torch.nan)
