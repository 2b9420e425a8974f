"""Hook functions that change an activation along some directions.

    steer:        x + scale * vector        (Turner et al. 2023, arXiv 2308.10248)
    project_out:  x - (x . unit) * unit     (Arditi et al. 2024, arXiv 2406.11717)
    interchange:  x + (source - x) R R^T    (Geiger et al. 2023, arXiv 2303.02536)

The columns of R are an orthonormal basis of a subspace. All three are computed in at least float32, and then rounded to
the activation's type.
"""

from collections.abc import Callable, Mapping
from difflib import get_close_matches
from functools import partial
from numbers import Real

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interventions.core.errors import unknown
from interventions.core.gates import mix_within
from interventions.core.graph import is_edge
from interventions.core.positions import Positions
from interventions.core.sites import ERROR, NODES, PROJECTIONS, Kind, Point, Shape, Site, Sites, listed, select
from interventions.hooks.passes import Batch, Step, check_positions
from interventions.hooks.recipes import labelled
from interventions.hooks.recording import Cache
from interventions.hooks.replacing import Gate, Opened, Source, changing
from interventions.model import Hook, Model, shape_of
from interventions.model.running.hook_points import Activation
from interventions.spaces.features.attached import Attached
from interventions.spaces.features.selecting import choose, is_feature
from interventions.tensors.layers import widen

_KINDS = Kind.RESIDUAL, *PROJECTIONS, *NODES, Kind.NEURON
_STAGES = "prompt", "generated"
_DEPENDENT = 1e-5  # a direction that is this close to the span of the others is taken to lie in it


def steer(
    model: Model,
    site: Sites,
    vector: Float[Tensor, " width"] | None = None,
    scale: float | Tensor = 1.0,
    *,
    positions: Positions = "all",
    tokens: Int[Tensor, "batch pos"] | None = None,
    attention_mask: Tensor | None = None,
) -> list[Hook]:
    """Add `scale * vector` to a site, or to each of several. The vector has `d_model` entries, or `d_head` for a head.

    A feature brings its own direction, as in `steer(model, features[123], scale=8)`, where the scale is an activation.

    `"all"` positions take in generated tokens. `"prompt"` and `"generated"` are the two parts of that, and indices
    count within the prompt. `scale` is a number, or a tensor of shape `[]`, `[batch]` or `[batch, pos]`. Tensors are
    read at each forward pass, and gradients flow to them.
    """
    shape, given = shape_of(model), Batch(model, tokens, attention_mask)
    names = listed(site)
    if any(map(is_feature, names)):
        if vector is not None:
            raise ValueError("A feature has a direction of its own. Leave the vector out, and give scale= by name.")
        additions = _directions(model, names)
    else:
        sites = vector_sites(names, shape)
        vector = _checked_vector(vector, sites, shape, several=False)
        additions = [(sites, vector)]
    if not isinstance(scale, Real | Tensor):
        raise TypeError(f"scale must be a number or a tensor, not {scale!r:.80}. For one per prompt, give a tensor.")
    if not torch.as_tensor(scale, device=getattr(scale, "device", "cpu")).isfinite().all():
        raise ValueError(f"scale must be finite, not {scale!r:.80}.")

    def added(vector: Tensor, live: Activation) -> Float[Tensor, "#unit width"]:
        return vector.to(live).reshape(-1, live.shape[-1])

    each = (_hooks(model, sites, partial(added, vector), scale, positions, given) for sites, vector in additions)
    hooks = [hook for some in each for hook in some]
    return labelled(hooks, "steer", names, vector=vector, scale=scale, positions=positions)


def _directions(model: Model, names: list[object]) -> list[tuple[list[Site], Float[Tensor, " d_out"]]]:
    """For each dictionary of these features: all units of its point, and the sum of the features' directions."""
    chosen = choose(names)
    if not all(map(is_feature, names)) or any(ERROR in units for _, units in chosen):
        raise ValueError("Only single features have a direction of their own. Give some, such as features[123].")
    found = []
    for dictionary, units in chosen:
        point = Attached(model, dictionary).point
        sites = [Site(point, unit) for unit in range(shape_of(model).axes(point)[0])]
        found.append((sites, torch.stack([dictionary.direction(unit) for unit in units.tolist()]).sum(0)))
    return found


def project_out(
    model: Model,
    sites: Sites,
    vector: Float[Tensor, "*direction width"],
    *,
    positions: Positions = "all",
    tokens: Int[Tensor, "batch pos"] | None = None,
    attention_mask: Tensor | None = None,
) -> list[Hook]:
    """Remove the part of each site's activation that lies along `vector`, whose length does not matter.

    A matrix has a direction in each row, and their whole span is removed. They need not be orthogonal or independent.
    `positions` and gradients are as in `steer`.
    """
    shape, names = shape_of(model), listed(sites)
    chosen = vector_sites(names, shape)
    vector = _checked_vector(vector, chosen, shape, several=True)
    if not vector.ne(0).any(-1).all():
        raise ValueError(
            "A vector of zeros has no direction to project out. If it is from circuits.direction, choose a site and "
            "positions at which the clean and the corrupt prompts differ."
        )

    def removed(live: Activation) -> Activation:
        rows = torch.atleast_2d(vector.to(live))
        rows = rows / rows.detach().abs().amax(1, keepdim=True)  # so that a short row counts as much as a long one
        inverse = rows.T / rows.square().sum() if len(rows) == 1 else torch.linalg.pinv(rows, rtol=_DEPENDENT)
        return -(live @ inverse) @ rows

    hooks = _hooks(model, chosen, removed, 1.0, positions, Batch(model, tokens, attention_mask), rewrites=True)
    return labelled(hooks, "project_out", names, vector=vector, positions=positions)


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
    shape, given = shape_of(model), Batch(model, tokens, attention_mask)
    chosen = vector_sites(sites, shape)
    _check_basis(basis, chosen, [shape.axes(site.point)[1] for site in chosen])
    origin = Source.of(model, source, cache)
    if positions is None:
        positions = source.positions if isinstance(source, Cache) else "all"
    check_positions(model, positions)

    def hook_at(point: Point) -> Hook:
        places = {site.unit: index for index, site in enumerate(chosen) if site.point == point}
        gate = Gate(point, [Opened(np.array(list(places)))], origin, positions, given)

        def changed(live: Activation) -> Activation:
            bases = basis.expand(len(chosen), -1, -1)
            return mix_within(live, gate(live), {unit: bases[index] for unit, index in places.items()})

        return changing(model, point, changed)

    hooks = [hook_at(point) for point in sorted({site.point for site in chosen})]
    return labelled(hooks, "interchange", chosen, basis=basis, source=source, cache=cache, positions=positions)


def vector_sites(names: object, shape: Shape) -> list[Site]:
    """The sites with these names, each of which must hold one vector for each token."""
    others = [name for name in listed(names) if is_edge(name) or is_feature(name)]
    sites = [] if others else select(names, shape)
    others += [site for site in sites if site.point.kind not in _KINDS]
    if others or not sites:
        problem = f"{others[0]} holds no vector for each token" if others else "The list of sites is empty"
        raise ValueError(f"{problem}. Give the stream, a head or an MLP, such as 'r6', 'a9.h7' or 'm3'.")
    return sites


def _checked_vector(given: object, sites: list[Site], shape: Shape, several: bool) -> Tensor:
    """The user's vector as a tensor. With `several`, it may be a matrix."""
    try:
        vector = given if isinstance(given, Tensor) else torch.as_tensor(given, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"The vector must be a tensor, as from circuits.direction, not {given!r:.80}.") from error
    for site in sites:
        width = shape.axes(site.point)[1]
        fits = vector.numel() == width or (several and vector.ndim == 2 and len(vector) > 0)
        if vector.ndim > 2 or vector.shape[-1:] != (width,) or not fits:
            matrix = f", or a matrix of shape (directions, {width})" * several
            raise ValueError(
                f"The vector has shape {tuple(vector.shape)}, but {site} has a width of {width}. Give a vector of "
                f"shape ({width},){matrix}, as circuits.direction(model, task, {str(site)!r}) does."
            )
    if not vector.isfinite().all():
        raise ValueError("The vector is not finite: it holds NaN or infinity. Compute it again in float32.")
    return vector


def _check_basis(basis: object, sites: list[Site], widths: list[int]) -> None:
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


def _hooks(
    model: Model,
    sites: list[Site],
    change: Callable[[Activation], Tensor],
    scale: float | Tensor,
    positions: Positions,
    given: Batch,
    rewrites: bool = False,
) -> list[Hook]:
    """Hooks that add `scale * change(activation)` to these sites."""
    check_positions(model, positions)
    if isinstance(positions, str) and positions not in _STAGES and get_close_matches(positions, _STAGES, cutoff=0.9):
        raise unknown("positions", positions, ["all", "last", *_STAGES], ", a slot, indices, or a boolean mask")
    shape = shape_of(model)

    def hook_at(point: Point) -> Hook:
        chosen = torch.zeros(shape.axes(point)[0], 1, device="cpu")
        chosen[[site.unit for site in sites if site.point == point]] = 1
        prompt: tuple[int, ...] | None = None  # the shape of the latest prompts

        def changed(live: Activation) -> Activation:
            nonlocal prompt, chosen
            step = given.step(len(live), live.shape[1], live.device, prompt)
            prompt = prompt if step.prompts is None else step.prompts.real.shape
            wide = widen(live)
            chosen = chosen.to(wide)
            weights = step.by_token(scale, wide, "scale") * _where(step, positions, live)
            return (wide + weights[..., None, None] * chosen * change(wide)).to(live.dtype)

        return changing(model, point, changed, rewrites)

    return [hook_at(point) for point in sorted({site.point for site in sites})]


def _where(step: Step, positions: Positions, live: Activation) -> Tensor | bool:
    """Which tokens of this pass are among `positions`, as a `[batch, pos]` mask or as one answer for all."""
    name = positions if isinstance(positions, str) else None
    takes_generated = name in ("all", "generated")
    if name == "all" or step.prompts is None:
        return takes_generated
    if name in ("prompt", "generated"):
        where = torch.full_like(step.prompts.real, name == "prompt")
        where = where if step.forced is None else where & ~step.forced
    else:
        where = step.prompts.where(positions)
    return step.widened(where, live, takes_generated)
