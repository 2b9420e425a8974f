"""What feeds one head, MLP or neuron, and what it feeds, by edge attribution (Syed et al. 2023, arXiv 2310.10348).

score(edge) = mean over pairs of sum over positions of (writer's source - writer's output) . gradient at the reader

The gradient goes back through this site alone. So an edge into an MLP, or into a key that several heads share, counts
only as far as it acts through this neuron or head. Where the metric has no gradient at the clean run, as KL has none,
the gradient is taken with the site half patched. The sign is that of `circuits.patch`, and the cost about four passes.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.methods.score.attribution import Estimates, estimate, integrated
from circuits.results.statistics import PairMeans
from circuits.runs import PairBatch, PairRun
from circuits.tasks.encoding import rows_of
from interventions.core.gates import Activations, Gates
from interventions.core.graph import Graph
from interventions.core.sites import Kind, Point, Site
from interventions.model.stream import Writer, require_edges, writers_of
from interventions.spaces import Edges
from interventions.tensors.layers import widen


class Neighbours(Edges):
    """The edges into a site, which are the first `incoming`, and those out of it. A neuron has those of its MLP.

    If the model has no edges, this raises with the reason.
    """

    def __init__(self, run: PairRun, site: Site) -> None:
        require_edges(run.model)
        for prompt in {len(pair.clean.tokens): pair.clean for pair in run.pairs}.values():
            run.engine.check_edges(rows_of([prompt], run.engine.device), differentiated=True)  # under the user's hooks
        self.site, self.writer = site, Writer()
        node = site
        if site.point.kind is Kind.NEURON:
            node = Site(Point(site.point.layer, Kind.MLP))
            self.writer = writers_of(run.model, neurons=True)[0][site.point]
        graph = Graph.of(run.engine.shape)
        (readers, writers), own = graph.ends, graph.writers.index(node)
        into, out = graph.serves[readers, own].nonzero()[0], (writers == own).nonzero()[0]
        super().__init__(run.engine.shape, np.concatenate([into, out]), ())
        self.incoming = len(into)
        ends = (name.split("->") for name in self.names)
        self.names = tuple("->".join(str(site) if end == str(node) else end for end in pair) for pair in ends)
        # If the metric has no gradient at the clean run, `attribute` would take several steps.
        self.halfway = bool(integrated(run, self)[1]["steps"] > 1)

    @property
    def taps(self) -> set[Point]:
        return {*super().taps, self.site.point}


def edge_scores(run: PairRun, space: Neighbours, label: str) -> PairMeans:
    """The estimated effect of each edge."""
    one_pass = run.where.everywhere and not space.halfway
    batches = run.batches([space.site.point], space, gradients=True, one_pass=one_pass)
    return estimate(run, batches, space, partial(_estimate, run, space), label, run.metric.linear)


def _estimate(run: PairRun, space: Neighbours, batch: PairBatch, weights: Tensor) -> Estimates:
    engine, (point, unit) = run.engine, space.site
    scorer = space.scorer(engine, _with_one_neuron(space, batch) if point.kind is Kind.NEURON else batch)
    opened = Gates.opening([[space.site]], engine.shape, engine.device)
    gates = replace(opened, values={point: opened.values[point] / 2}) if space.halfway else None
    forward = engine.linearise(batch, gates, batch.readout, {*scorer.taps(space.points), point})

    def through_the_site(gradient: Tensor) -> Tensor:
        by_unit = gradient.reshape(-1, *engine.shape.axes(point))
        kept = torch.zeros_like(by_unit)
        kept[:, unit] = by_unit[:, unit] * (2 if space.halfway else 1)  # a half-open gate passes on only half
        return kept.view(gradient.shape)

    forward.taps[point].register_hook(through_the_site)
    return scorer(forward, forward.gradients(), weights, space.points), forward.readout.detach()


def _with_one_neuron(space: Neighbours, batch: PairBatch) -> PairBatch:
    """The batch in which the source of a neuron's MLP is that MLP's output with only this neuron patched."""
    packed, (point, unit) = batch.packed, space.site
    live: Float[Tensor, "token neuron 1"] = batch.base.at(point, packed)
    patched = live.clone()
    patched[:, unit] = batch.source.at(point, packed)[:, unit]
    change = space.writer.total(patched) - space.writer.total(live)

    mlp = Point(point.layer, Kind.MLP)
    values = {at: batch.source.at(at, packed) for at in space.points}
    values[mlp] = widen(batch.base.at(mlp, packed)) + change[:, None]
    index = torch.zeros_like(batch.rows.tokens)
    index[packed.row, packed.pos] = torch.arange(len(packed), device=index.device)
    return replace(batch, source=Activations(values, index))
