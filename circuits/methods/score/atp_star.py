"""AtP* (Kramár et al. 2024, arXiv 2403.00745): two repairs to attribution patching of nodes.

The query/key fix. A saturated softmax has almost no gradient, so for a query or key site the attention is
recomputed with the patch in place, and only the rest is linearised: (z_patched - z) . gradient at z.

GradDrop. A site's direct and indirect effects can cancel. So the backward pass is repeated with each layer's
output cut out of it in turn, and the score is the sum of the absolute estimates over (layers - 1). That is an
importance: it has no sign. It costs one backward pass for each layer.
"""

from collections.abc import Callable

import torch
from einops import reduce
from jaxtyping import Float
from torch import Tensor

from circuits.runs import PairBatch, PairRun
from interventions.core.gates import CachedBatch, Gates
from interventions.core.sites import Kind, Point
from interventions.spaces import Nodes
from interventions.tensors.devices import selection, upload
from interventions.tensors.layers import widen


def estimator(run: PairRun, drop: bool) -> Callable[[PairBatch, Tensor], tuple[Tensor, Tensor]]:
    """An `Estimator`, as `attribution` defines it."""
    engine, space, shape = run.engine, run.space, run.engine.shape
    if not isinstance(space, Nodes):
        raise ValueError("AtP* is defined for nodes. Use over='nodes', 'neurons' or 'qkv', or else steps=5.")
    fixed = [point for point in space.points if point.kind in (Kind.Q, Kind.K)]
    linear = [point for point in space.points if point not in fixed]
    outputs = shape.points(Kind.HEAD, Kind.MLP)
    cuts = [[point for point in outputs if point.layer == layer] for layer in range(shape.n_layers)]
    cuts = cuts if drop and len(cuts) > 1 else [[]]

    def moved(batch: CachedBatch, point: Point) -> Float[Tensor, "token head d_head"]:
        """How each head's output changes when its own query or key is patched."""
        heads = Point(point.layer, Kind.HEAD)
        z = engine.observe(batch, Gates.at([point], 1, engine.device), [heads])[heads][0]
        return widen(z) - widen(batch.base.at(heads, batch.packed))

    def estimates(batch: PairBatch, weights: Float[Tensor, "n token"]) -> tuple[Tensor, Tensor]:
        scorer, pairs = space.scorer(engine, batch), len(batch.pairs)
        forward = engine.linearise(batch, None, batch.readout, {*linear, *outputs})
        apart = [batch.at(where) for where in run.position_sets]
        changes = [{point: moved(each, point) for point in fixed} for each in apart]
        owners, found = upload(batch.owner, engine.device), []
        for cut in cuts:
            gradients = forward.gradients(cut)
            scores = scorer(forward, gradients, weights, linear)
            for rows, each, change in zip(scores.split(pairs), apart, changes, strict=True):
                tokens, owner = batch.packed.locate(each.packed), owners[each.packed.row]
                changed = upload(batch.pairs_with(each.effective()), engine.device)
                for point, z in change.items():
                    members, units = space.members[point]
                    by_head = torch.linalg.vecdot(z, widen(gradients[Point(point.layer, Kind.HEAD)][tokens]))
                    by_unit = reduce(by_head, "token (unit group) -> token unit", "sum", unit=shape.axes(point)[0])
                    summed = rows.new_zeros(pairs, len(units)).index_add_(
                        0, owner, by_unit[:, selection(units, engine.device)].to(rows)
                    )
                    rows[:, selection(members, engine.device)] = summed * changed[:, None]
            found.append(scores)
        scores = found[0] if len(found) == 1 else torch.stack(found).abs().sum(0) / (len(found) - 1)
        return scores, forward.readout.detach()

    return estimates
