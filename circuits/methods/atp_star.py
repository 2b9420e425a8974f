"""AtP* (Kramár et al. 2024, arXiv 2403.00745): two repairs to attribution patching of nodes.

The query/key fix. A saturated softmax has almost no gradient, so for a query or key site the attention is
recomputed with the patch in place, and only the rest is linearised: (z_patched - z) . gradient at z.

GradDrop. A site's direct and indirect effects can cancel. So the backward pass is repeated with each layer's
output cut out of it in turn, and the score is the sum of the absolute estimates over (layers - 1). That is an
importance: it has no sign. It costs one backward pass for each layer.
"""

from collections.abc import Sequence

import torch
from einops import reduce
from jaxtyping import Float
from torch import Tensor

from circuits.experiments.experiment import Experiment
from circuits.experiments.positions import Place
from circuits.experiments.sweeps import Estimator
from circuits.experiments.trial import Trial
from interventions.gates import Gates, Scene
from interventions.layers import widen
from interventions.sites import Kind, Point
from interventions.spaces import Nodes, Space


def estimator(experiment: Experiment, space: Space, places: Sequence[Place], drop: bool) -> Estimator:
    engine, shape = experiment.engine, experiment.shape
    if not isinstance(space, Nodes):
        raise ValueError("AtP* is defined for nodes. Use over='nodes', 'neurons' or 'qkv', or steps=5 for edges.")
    fixed = [point for point in space.points if point.kind in (Kind.Q, Kind.K)]
    linear = [point for point in space.points if point not in fixed]
    outputs = shape.points(Kind.HEAD, Kind.MLP)
    cuts = [[point for point in outputs if point.layer == layer] for layer in range(shape.n_layers)]
    cuts = cuts if drop and len(cuts) > 1 else [[]]

    def moved(scene: Scene, point: Point) -> Float[Tensor, "token head d_head"]:
        """How each head's output changes when its own query or key is patched."""
        heads = Point(point.layer, Kind.HEAD)
        z = engine.observe(scene, Gates.at([point], 1, engine.device), [heads])[heads][0]
        return widen(z) - widen(scene.base.at(heads, scene.window))

    def estimates(trial: Trial, scene: Scene, weights: Float[Tensor, "n token"]) -> Float[Tensor, "n member"]:
        scorer, pairs = space.scorer(engine, scene), len(trial.pairs)
        tangent = engine.linearise(scene, None, trial.readout, {*linear, *outputs})
        scenes = [trial.at(place) for place in places]
        changes = [{point: moved(each, point) for point in fixed} for each in scenes]
        found = []
        for cut in cuts:
            gradients = tangent.gradients(cut)
            scores = scorer(tangent, gradients, weights, linear)
            for rows, each, change in zip(scores.split(pairs), scenes, changes, strict=True):
                tokens, owner = scene.window.locate(each.window), trial.owner[each.window.row]
                for point, z in change.items():
                    members, units = space.members[point]
                    by_head = torch.linalg.vecdot(z, widen(gradients[Point(point.layer, Kind.HEAD)][tokens]))
                    by_unit = reduce(by_head, "token (unit group) -> token unit", "sum", unit=shape.axes(point)[0])
                    summed = rows.new_zeros(pairs, len(units)).index_add_(0, owner, by_unit[:, units].to(rows))
                    rows[:, members] = summed * trial.any_row(each.effective())[:, None]
            found.append(scores)
        return found[0] if len(found) == 1 else torch.stack(found).abs().sum(0) / (len(found) - 1)

    return estimates
