"""Path patching (Wang et al. 2022, arXiv 2211.00593): a sender's effect through chosen receivers alone.

1. Run with the sender set to its source and every other head frozen at its unpatched value. MLPs are
   recomputed, so they count as part of the path, and so do a hybrid's layers without attention. Note what the
   receivers then read.
2. Run again with only the receivers set to that, and everything after them recomputed.

The score is the change in the metric, with the sign of `circuits.patch`. Each sender costs two partial passes.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from circuits.experiments.experiment import Experiment
from circuits.experiments.positions import Positions
from circuits.experiments.sweeps import sweep
from circuits.files import PathLike
from circuits.metrics import MetricLike
from circuits.results import Scores
from circuits.tasks import Task
from interventions.adapter import Model, shape_of
from interventions.engines.base import Engine
from interventions.errors import UnsupportedModel
from interventions.gates import Gates, Readout, Scene, mix
from interventions.graph import Graph
from interventions.sites import Kind, Point, Shape, Site, Sites, listed, select
from interventions.spaces import Group, Nodes, chunks


def path_patch(
    model: Model,
    task: Task,
    senders: Sites = "heads",
    receivers: Sites = "logits",
    *,
    through_mlps: bool = True,
    positions: Positions = "all",
    metric: MetricLike = "logit_diff",
    source: str = "corrupt",
    direction: str = "noise",
    reference: Task | None = None,
    engine: str = "auto",
    batch_size: int | None = None,
    checkpoint: PathLike | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Scores:
    """Each sender's effect along its paths to all the receivers at once. Other keywords are those of `patch`.

    Args:
        senders: Heads, MLPs or `"input"`. Those that come after every receiver are left out.
        receivers: `"logits"`, MLPs, or inputs of heads such as `"a9.h9<q>"`. A bare head means all three.
        through_mlps: Whether paths may pass through MLPs. Without them, one sender and one receiver are an edge.
        positions: Where the sender is patched.
    """
    shape = shape_of(model)
    graph, targets, sites = Graph.of(shape), _receivers(receivers, shape), select(senders, shape)
    if others := [site for site in sites if site.point not in graph.writers_at]:
        raise ValueError(f"{others[0]} cannot be a sender. Use heads, MLPs or 'input'.")
    if shape.hybrid and not through_mlps:
        raise UnsupportedModel(
            "This model has layers that mix tokens without attention. They cannot be frozen, so a path cannot be kept "
            "to a single edge. Leave through_mlps=True, under which they count as part of the path."
        )
    latest = max(graph.stream(Point(p.layer, Kind.MLP_IN) if p.kind >= Kind.NEURON else p) for p, _ in targets)
    sites = [site for site in sites if site.point <= latest and site.point < max(targets).point]
    if not sites:
        raise ValueError("No sender comes before a receiver. Choose senders in earlier layers.")
    experiment = Experiment(
        model,
        task,
        metric=metric,
        source=source,
        direction=direction,
        reference=reference,
        engine=engine,
        batch_size=batch_size,
        seed=seed,
    )
    paths = _Paths(
        shape, sites, targets, shape.points(Kind.HEAD) if through_mlps else shape.points(Kind.HEAD, Kind.MLP)
    )
    places, groups = experiment.places(positions), [(member,) for member in range(len(paths))]
    settings: dict[str, Any] = {
        "receivers": list(map(str, listed(receivers))),
        "through_mlps": through_mlps,
        "positions": str(positions),
    }
    experiment.resume(checkpoint, "path_patch", over=paths.names, **settings)
    trials = experiment.trials({*paths.points, *paths.frozen, *(point for point, _ in targets)})
    tally = sweep(experiment, trials, paths, groups, places, "Path patching" if progress else None)
    names = tuple(place.name(name) for name in paths.names for place in places)
    return Scores(
        names, orientation=experiment.orientation, **tally.fields(), **experiment.provenance("path_patch", **settings)
    )


class _Paths(Nodes):
    """Senders whose patches reach only the receivers."""

    def __init__(self, shape: Shape, senders: Sequence[Site], receivers: Sequence[Site], frozen: list[Point]) -> None:
        super().__init__(shape, senders, ())
        self.receivers, self.frozen = receivers, frozen

    def sweep(
        self, engine: Engine, scene: Scene, readout: Readout, groups: Sequence[Group]
    ) -> Iterator[tuple[list[int], Tensor]]:
        window, device = scene.window, engine.device
        where = scene.where[window.row, window.pos, None]
        for point, indices in groupby(range(len(groups)), lambda index: self.start(groups[index])):
            receivers = [site for site in self.receivers if site.point > point]
            held = {at: scene.base.at(at, window)[None] for at in self.frozen if point <= at <= max(receivers).point}
            for chunk in chunks(list(indices), engine.variants_at_once(scene)):
                opened = Gates.opening([[self.sites[groups[index][0]]] for index in chunk], self.shape, device).values[
                    point
                ]
                sources = {
                    **held,
                    point: mix(scene.base.at(point, window), scene.source.at(point, window), opened * where),
                }
                read = _read(engine, scene, sources, point, {site.point for site in receivers})
                gates = Gates.opening([receivers], self.shape, device)
                values = {at: gate.expand(len(chunk), -1, -1) for at, gate in gates.values.items()}
                yield chunk, engine.run(scene, Gates(values, [min(read)] * len(chunk), read), readout)


def _read(
    engine: Engine, scene: Scene, sources: dict[Point, Tensor], sender: Point, receivers: set[Point]
) -> dict[Point, Tensor]:
    """The receivers' activations when the points in `sources` are set to those values."""
    variants = len(sources[sender])
    # A mixture of experts is read at its output. If that is frozen, it needs a run of its own in which it is not.
    runs = [receivers - sources.keys(), *({point} for point in receivers & sources.keys())]
    read: dict[Point, Tensor] = {}
    for points in filter(None, runs):
        held = {point: values for point, values in sources.items() if point not in points}
        ones = dict.fromkeys(held, torch.ones(variants, 1, 1, device=engine.device))
        read |= engine.observe(scene, Gates(ones, [sender] * variants, held), points)
    return read


def _receivers(receivers: Sites, shape: Shape) -> list[Site]:
    """Each receiver as the first activations that depend on its input alone."""
    found = []
    for name in listed(receivers):
        for site in [Site(shape.final)] if name == "logits" else select([name], shape):
            (layer, kind), unit = site
            if kind is Kind.HEAD:
                query, key, value = (Point(layer, part) for part in (Kind.Q, Kind.K, Kind.V))
                shared = unit * shape.axes(key)[0] // shape.axes(site.point)[0]
                found += select([Site(query, unit), Site(key, shared), Site(value, shared)], shape)
            elif kind is Kind.MLP:
                neurons = Point(layer, Kind.NEURON)
                found += [Site(neurons, neuron) for neuron in range(shape.axes(neurons)[0])] or [site]
            else:
                found.append(site)
    if not found:
        raise ValueError("receivers is empty. Give 'logits', MLPs, or inputs of heads such as 'a9.h9<q>'.")
    return found
