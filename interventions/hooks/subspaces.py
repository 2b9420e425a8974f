"""Patch only a subspace of a site (Geiger et al. 2023, arXiv 2303.02536).

x + (source - x) R R^T,    where the columns of R are an orthonormal basis of the subspace
"""

from collections.abc import Mapping

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interventions.core.positions import Positions
from interventions.core.sites import Point, Site, Sites
from interventions.engines.edges.rewiring import Pass
from interventions.hooks.batches import Batch, check_positions
from interventions.hooks.descriptions import labelled
from interventions.hooks.point_gates import Gate
from interventions.hooks.recording import Cache
from interventions.hooks.sources import Source
from interventions.hooks.steering import vector_sites
from interventions.model import Hook, Model, shape_of
from interventions.model.hook_points import Activation, at_point
from interventions.tensors.layers import widen

Bases = Float[Tensor, "site width k"]


def within(change: Float[Tensor, "... unit width"], bases: Bases, sites: list[Site], point: Point) -> Tensor:
    """The part of a change to a point that lies in the subspaces of its sites. The other units do not change."""
    parts = list(torch.zeros_like(change).unbind(-2))
    for site, basis in zip(sites, bases.to(change), strict=True):
        if site.point == point:
            parts[site.unit] = change[..., site.unit, :] @ basis @ basis.T
    return torch.stack(parts, -2)


def interchange(
    model: Model,
    sites: Sites,
    basis: Float[Tensor, "*site width k"],
    source: str | Mapping[str, Tensor],
    *,
    cache: Mapping[str, Tensor] | None = None,
    positions: Positions | None = None,
    tokens: Int[Tensor, "batch pos"] | None = None,
    attention_mask: Tensor | None = None,
) -> list[Hook]:
    """Give the subspace of each site the value that it has in `source`, and leave the rest of the site alone.

    The columns of `basis` are orthonormal. There is one basis for all sites or one for each, and gradients flow to it.
    `source` is a cache as in `patch`, or an ablation with its `cache` as in `ablate`. By default it acts at every
    position that the source holds.
    """
    shape, given, shared = shape_of(model), Batch(model, tokens, attention_mask), Pass.of(model)
    chosen = vector_sites(sites, shape)
    _check(basis, chosen, [shape.axes(site.point)[1] for site in chosen])
    origin = Source(source, cache, model) if isinstance(source, str) else Source(None, source, model)
    if positions is None:
        positions = source.positions if isinstance(source, Cache) else "all"
    check_positions(model, positions)

    def hook_at(point: Point) -> Hook:
        gate = Gate(point, {site.unit: 1.0 for site in chosen if site.point == point}, origin, positions, given)

        def changed(live: Activation) -> Activation:
            change = within(widen(gate(live)) - widen(live), basis.expand(len(chosen), -1, -1), chosen, point)
            shared.changed(point, result := (live + change).to(live.dtype))
            return result

        name, function = at_point(point, shape, changed)
        vars(function).update(by_token=True, rewrites=True)
        return name, function

    hooks = [hook_at(point) for point in sorted({site.point for site in chosen})]
    return labelled(hooks, "interchange", chosen, basis=basis, source=source, cache=cache, positions=positions)


def _check(basis: object, sites: list[Site], widths: list[int]) -> None:
    if not isinstance(basis, Tensor):
        raise TypeError(f"The basis must be a tensor, such as subspace.bases, not a {type(basis).__name__}.")
    for site, width in zip(sites, widths, strict=True):
        if basis.shape[:-1] not in ((width,), (len(sites), width)):
            raise ValueError(
                f"The basis has shape {tuple(basis.shape)}, but {site} has a width of {width}. Give a direction in "
                f"each column, in the shape ({width}, k), or ({len(sites)}, {width}, k) with a basis for each site."
            )
    products = widen(basis.detach()).mT @ widen(basis.detach())
    if not (products - torch.eye(basis.shape[-1], device=basis.device)).abs().max() < 0.02:
        raise ValueError("The columns of the basis are not orthonormal. Use torch.linalg.qr(basis).Q.")
