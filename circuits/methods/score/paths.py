"""Path patching (Wang et al. 2022, arXiv 2211.00593): a sender's effect through chosen receivers alone.

1. Run with the sender set to its source and every other head frozen at its unpatched value. MLPs are
   recomputed, so they count as part of the path, and so do a hybrid's layers without attention. Note what the
   receivers then read.
2. Run again with only the receivers set to that, and everything after them recomputed.

The score is the change in the metric, with the sign of `circuits.patch`. Each sender costs two partial passes.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Unpack

import torch
from torch import Tensor

from circuits.methods.score.patching import sweep
from circuits.results import Scores
from circuits.runs import Options, start, takes_options
from circuits.tasks import Task
from interventions.core.gates import CachedBatch, Gates, Readout, mix
from interventions.core.graph import Graph
from interventions.core.sites import INPUT_OF, NODES, Kind, Point, Shape, Site, Sites, listed, select
from interventions.engines.base import Engine
from interventions.model import Model, shape_of
from interventions.spaces import Group, Nodes
from interventions.tensors.memory import batched

_READERS = {**INPUT_OF, Kind.NEURON: Kind.MLP_IN}


@takes_options()
def path_patch(
    model: Model,
    task: Task,
    senders: Sites = "heads",
    receivers: Sites = "logits",
    *,
    through_mlps: bool = True,
    **options: Unpack[Options],
) -> Scores:
    """Each sender's effect along its paths to all the receivers at once.

    Args:
        senders: Heads, MLPs or `"input"`. Those that come after every receiver are left out.
        receivers: `"logits"`, MLPs, or inputs of heads such as `"a9.h9<q>"`. A bare head means all three.
        through_mlps: Whether paths may pass through MLPs. A hybrid's mixers count as MLPs here. Without them,
            one sender and one receiver are an edge.
        options: Among them, `positions` says where the sender is patched.
    """
    shape = shape_of(model)
    graph, targets, sites = Graph.of(shape), _receivers(receivers, shape), select(senders, shape)
    if others := [site for site in sites if site.point not in graph.writers_at]:
        raise ValueError(f"{others[0]} cannot be a sender. Use heads, MLPs or 'input'.")
    latest = max(graph.stream(Point(p.layer, _READERS.get(p.kind, p.kind))) for p, _ in targets)
    sites = [site for site in sites if site.point <= latest and site.point < max(targets).point]
    if not sites:
        raise ValueError("No sender comes before a receiver. Choose senders in earlier layers.")
    frozen = shape.points(Kind.HEAD) if through_mlps else shape.points(*NODES)
    paths = _Paths(shape, sites, targets, frozen)
    run = start("path_patch", model, task, options, paths)
    run.resume({"over": paths.names}, receivers=list(map(str, listed(receivers))), through_mlps=through_mlps)
    batches = run.batches({*frozen, *(point for point, _ in targets)})
    means = sweep(run, batches, [(member,) for member in range(len(paths))], run.position_sets, "Path patching")
    return Scores(run.names(paths.names), orientation=run.orientation, **means.fields(), **run.provenance())


def direct_path(shape: Shape, sender: Site) -> tuple[Nodes, set[Point]]:
    """A space whose one member reaches the logits past all later heads and MLPs, and the points that it must cache."""
    frozen = [point for point in shape.points(*NODES) if point > sender.point]
    if sender.point.kind is Kind.NEURON:  # it writes through its own MLP
        frozen.remove(Point(sender.point.layer, Kind.MLP))
    return _Paths(shape, [sender], [Site(shape.final)], frozen), {sender.point, *frozen, shape.final}


class _Paths(Nodes):
    """Senders whose patches reach only the receivers."""

    def __init__(self, shape: Shape, senders: Sequence[Site], receivers: Sequence[Site], frozen: list[Point]) -> None:
        super().__init__(shape, senders, ())
        self.receivers, self.frozen = receivers, frozen

    def sweep(
        self, engine: Engine, batch: CachedBatch, readout: Readout, groups: Sequence[Group]
    ) -> Iterator[tuple[list[int], Tensor]]:
        packed, device = batch.packed, engine.device
        where = batch.gated[packed.row, packed.pos, None]
        for point, indices in groupby(range(len(groups)), lambda index: self.start(groups[index])):
            receivers = [site for site in self.receivers if site.point > point]
            held = {at: batch.base.at(at, packed)[None] for at in self.frozen if point <= at <= max(receivers).point}
            for chunk in batched(list(indices), engine.variants_at_once(batch)):
                senders = [[self.sites[groups[index][0]]] for index in chunk]
                opened = Gates.opening(senders, self.shape, device).values[point] * where
                sources = {**held, point: mix(batch.base.at(point, packed), batch.source.at(point, packed), opened)}
                read = _read(engine, batch, sources, point, {site.point for site in receivers})
                gates = Gates.opening([receivers], self.shape, device)
                values = {at: gate.expand(len(chunk), -1, -1) for at, gate in gates.values.items()}
                yield chunk, engine.run(batch, Gates(values, [min(read)] * len(chunk), read), readout)


def _read(
    engine: Engine, batch: CachedBatch, sources: dict[Point, Tensor], sender: Point, receivers: set[Point]
) -> dict[Point, Tensor]:
    """The receivers' activations when the points in `sources` are set to those values."""
    variants = len(sources[sender])
    # A mixture of experts is read at its output. If that is frozen, it needs a run of its own in which it is not.
    runs = [receivers - sources.keys(), *({point} for point in receivers & sources.keys())]
    read: dict[Point, Tensor] = {}
    for points in filter(None, runs):
        held = {point: values for point, values in sources.items() if point not in points}
        ones = dict.fromkeys(held, torch.ones(variants, 1, 1, device=engine.device))
        read |= engine.observe(batch, Gates(ones, [sender] * variants, held), points)
    return read


def _receivers(receivers: Sites, shape: Shape) -> list[Site]:
    """Replace each receiver by the first activations that depend on its input alone."""
    found = []
    for name in listed(receivers):
        for site in [Site(shape.final)] if name == "logits" else select([name], shape):
            (layer, kind), unit = site
            if kind is Kind.HEAD:
                graph = Graph.of(shape)
                readers = [Site(at, *graph.units_for(at, site.point, [unit])) for at in graph.inputs[site.point]]
                # Latent attention is read at the head's output, as a mixture of experts is.
                found += [site] if any(at.kind is Kind.ATTENTION_IN for at, _ in readers) else readers
            elif kind is Kind.MLP:
                neurons = Point(layer, Kind.NEURON)
                found += [Site(neurons, neuron) for neuron in range(shape.axes(neurons)[0])] or [site]
            else:
                found.append(site)
    if not found:
        raise ValueError("receivers is empty. Give 'logits', MLPs, or inputs of heads such as 'a9.h9<q>'.")
    return found
