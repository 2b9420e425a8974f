"""Which heads carry an edge of an attribution graph from one position to another.

Every path of such an edge leaves the source's position through exactly one head. A head's part of the edge is

    what the source has added to that head's value there . the target's gradient at that value, from other positions

so the parts of all heads add up to the edge's weight. Removing the head's attention to that position removes its part.
"""

from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interventions.core.sites import Kind
from interventions.spaces.graphs.edges import Sources
from interventions.spaces.graphs.nodes import Sweep


def parts_by_head(
    sources: Sources, source: Int[Tensor, " edge"], target: Int[Tensor, " edge"], rows: Sequence[int]
) -> tuple[Int[Tensor, " some"], Float[Tensor, "some layer head"]]:
    """Which of the edges lead to the batch of targets `rows`, and each head's part of them."""
    shape, device, ordered = sources.frozen.shape, sources.frozen.like.device, sources.descending(rows)
    edges, variants = (target[:, None] == ordered).nonzero(as_tuple=True)
    distinct, which = source[edges].unique(return_inverse=True)
    values = _added_to_values(sources, distinct)

    heads = max(shape.axes(point)[0] for point in shape.points(Kind.HEAD))
    found = sources.frozen.like.new_zeros(len(edges), shape.n_layers, heads)
    sweep = Sweep(sources.basis, sources.targets[ordered])
    for layer in reversed(range(min(values, default=shape.n_layers), shape.n_layers)):
        if layer in sources.writes:
            sweep.at_mlp(layer)
        at_heads = sweep.through(layer)
        if at_heads is None:
            continue
        (joined,) = (variants < at_heads.values.shape[2]).nonzero(as_tuple=True)
        places = torch.stack([joined, which[joined], sources.position[source[edges[joined]]], variants[joined]])
        edge, vector, position, variant = places.to(device)
        own = sources.frozen.attentions[layer].to_itself[:, position, None] * at_heads.outputs[:, position, variant]
        from_elsewhere = at_heads.values[:, position, variant] - own
        found[edge, layer, : len(own)] = torch.einsum("ehd,hed->eh", values[layer][vector], from_elsewhere)
    return edges, found.cpu()


def _added_to_values(sources: Sources, some: Int[Tensor, " n"]) -> dict[int, Float[Tensor, "n head d_head"]]:
    """What each source adds to the heads' values at its own position, by any path that stays at that position.

    A source is followed until it meets a layer that does not go the short way.
    """
    frozen, device = sources.frozen, sources.frozen.like.device
    positions, layers = sources.position[some].to(device), sources.layer[some].to(device)
    in_stream, followed = sources.vectors(some, -1), torch.ones_like(layers, dtype=torch.bool)
    found, skipped = {}, dict[int, Tensor]()
    for layer in range(frozen.shape.n_layers):
        entering = in_stream
        if layer in frozen.attentions:
            values, written = frozen.attentions[layer].staying(in_stream, positions)
            found[layer], in_stream = values * followed[:, None, None], in_stream + written
        else:
            followed &= layers >= layer
        read = entering if frozen.shape.parallel else in_stream
        for later, vectors in sources.basis.skipping(layer, read, positions):
            skipped[later] = skipped.get(later, 0) + vectors
        in_stream = in_stream + sources.vectors(some, layer) + skipped.pop(layer, 0)
    return found
