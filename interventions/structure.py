"""Check that a model's residual stream is the sum of its parts, which is what gives edges their meaning."""

from functools import partial

import torch
from torch import Tensor

from interventions.adapter import (
    Model,
    Runner,
    Verdicts,
    hook_name,
    mlp_input_hooks,
    name_of,
    probe_tokens,
    shape_of,
    weights_of,
)
from interventions.errors import UnsupportedModel
from interventions.graph import Graph
from interventions.layers import Weights
from interventions.readers import Projection
from interventions.sites import Kind, Point

_verdicts: Verdicts[str | None] = Verdicts()


def edge_weights(model: Model) -> Weights:
    """The model's weights, once a probe has shown that its edges can be rewired with them."""
    causal = shape_of(model).causal
    try:
        if not causal:
            raise UnsupportedModel("an encoder normalises its stream after every sum, so that is no sum of parts")
        weights = weights_of(model)
        reason = _verdicts.get(model, lambda: _obstacle(model, weights))
    except UnsupportedModel as error:
        reason = str(error)
    if reason:
        raise UnsupportedModel(
            f"Edges are not defined for {name_of(model)}: {reason}. Heads, MLPs, neurons and the residual "
            "stream still work: use over='nodes', or path_patch."
        )
    return weights


@torch.no_grad()
def _obstacle(model: Model, weights: Weights) -> str | None:
    shape = shape_of(model)
    graph = Graph.of(shape)
    seen: dict[str, Tensor] = {}
    points = {*graph.writers_at, *map(graph.stream, graph.readers_at), *shape.points(Kind.Q, Kind.K, Kind.V)}
    names = [hook_name(point, shape) for point in points]
    names += [name for layer, b in enumerate(weights.blocks) if b.mlp for name in mlp_input_hooks(layer, b.mlp)]

    def keep(name: str, activation: Tensor, hook: object) -> None:
        seen[name] = activation.reshape(tokens.numel(), -1).clone()

    def at(layer: int, kind: Kind) -> Tensor:
        return seen[hook_name(Point(layer, kind), shape)]

    def differs(ours: Tensor, theirs: Tensor) -> bool:
        tolerance = max(1e-4, 8 * torch.finfo(ours.dtype).eps)
        return ours.shape != theirs.shape or not (ours - theirs.to(ours)).float().norm() <= tolerance * float(
            theirs.float().norm()
        )

    tokens = probe_tokens(model)
    runner = Runner(model)
    with runner.without_user_hooks():
        runner(tokens, tokens >= 0, [(name, partial(keep, name)) for name in names])
    for layer, block in enumerate(weights.blocks):
        stream = at(layer, Kind.RESIDUAL).to(block.out.weight.device)
        total = stream + block.out(at(layer, Kind.HEAD)) + (at(layer, Kind.MLP) if block.mlp else 0)
        if differs(total, at(layer + 1, Kind.RESIDUAL)):
            return (
                f"after layer {layer} the residual stream is not the sum of the outputs of the heads and MLPs, "
                "as happens when blocks normalise or scale what they write"
            )
        for kind in Kind.Q, Kind.K, Kind.V:
            project = Projection.at(Point(layer, kind), weights, shape.d_head)
            if differs(project.linear(project.norm(stream)), at(layer, kind)):
                return f"the heads of layer {layer} do not read the residual stream through a plain norm and projection"
        if block.mlp:
            normed = block.mlp.norm(at(*graph.stream(Point(layer, Kind.MLP_IN))))
            if any(differs(linear(normed), seen[name]) for name, linear in mlp_input_hooks(layer, block.mlp).items()):
                return f"the MLP of layer {layer} does not read the residual stream through a plain norm"
    return None
