"""Record activations."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from interventions.adapter import Hook, Model, hook_name, shape_of
from interventions.adapter.hook_points import Activation, at_point, by_unit
from interventions.graph import Graph, is_edge
from interventions.hooks.batches import Batch
from interventions.positions import Positions, Prompts, as_indices
from interventions.sites import Kind, Point, Shape, Sites, listed, read_site, select


@dataclass(eq=False)
class Cache(Mapping[str, Tensor]):
    """The activations of the latest forward pass, or of the latest generation.

    Keys are TransformerLens's hook names. A site works as a key too, and gives that site alone:
    `cache["a9.h7"]` is `[batch, pos, d_head]`. If only some `indices` were recorded, `pos` runs over those.
    """

    shape: Shape
    positions: Positions
    prompts: Prompts | None = field(default=None, repr=False)
    activations: dict[str, Tensor] = field(default_factory=dict, repr=False)

    @property
    def indices(self) -> list[int] | None:
        return as_indices(self.positions)

    def __getitem__(self, key: object) -> Tensor:
        site = read_site(key)
        name = str(key) if site is None else hook_name(site.point, self.shape)
        if name not in self.activations:
            raise KeyError(f"{key} was not recorded. Recorded: {', '.join(self) or 'nothing; run the model first'}.")
        value = self.activations[name]
        return value[:, :, site.unit] if site and site.point.kind not in (Kind.MLP, Kind.RESIDUAL) else value

    def __iter__(self) -> Iterator[str]:
        return iter(self.activations)

    def __len__(self) -> int:
        return len(self.activations)


class Recorder(list[Hook]):
    """Hooks that fill `result` when the model runs."""

    result: Cache


def record(
    model: Model,
    sites: Sites = "nodes",
    *,
    positions: Positions = "all",
    tokens: Int[Tensor, "batch pos"] | None = None,
    attention_mask: Tensor | None = None,
    generated: bool | None = None,
) -> Recorder:
    """Keep detached copies of the activations that hold `sites`, in `.result`.

    Under a boolean mask of positions the shape is kept, and the other positions are zero.

    In generation, `positions` refer to the prompt. With `generated=True`, every generated token that the model runs on
    follows them along `pos`. That is the default if `positions`, `tokens` and `attention_mask` are all left out.
    """
    shape, batch = shape_of(model), Batch(model, tokens, attention_mask)
    cache, indices = Cache(shape, positions), as_indices(positions)
    masked = isinstance(positions, Tensor) and indices is None
    if generated is None:
        generated = indices is None and not masked and batch.described is None
    if generated and masked:
        raise ValueError("A mask of positions cannot be used with generated=True. Give 'all', 'last' or indices.")

    def keeper(point: Point) -> Hook:
        name = hook_name(point, shape)
        latest: Prompts | None = None

        def keep(live: Activation) -> None:
            nonlocal latest
            live = live.detach()
            step = batch.step(len(live), live.shape[1], live.device, None if latest is None else latest.real.shape)
            if step.prompts is None and not generated:
                return
            if step.prompts is None:
                kept = torch.cat([by_unit(cache.activations[name], point, shape), live], 1)
            else:
                latest = step.prompts
                length = latest.real.shape[1]
                kept = live[:, :length]
                if indices is not None:
                    kept = take(kept, latest.columns(indices))
                elif masked:
                    kept = kept * latest.where(positions).to(kept)[..., None, None]
                kept = torch.cat([kept, live[:, length:]], 1) if generated else kept.clone()
            assert latest is not None
            cache.prompts = latest if indices is not None else _extended(latest, kept.shape[1])
            cache.activations[name] = kept if Kind.Q <= point.kind <= Kind.HEAD else kept.flatten(2)

        return at_point(point, shape, keep)

    points, graph = set(), Graph.of(shape)
    for name in listed(sites):  # an edge is patched from its writer's output
        writers = [graph.writers[w] for w in set(graph.ends[1, graph.find([name])])] if is_edge(name) else None
        points |= {site.point for site in writers or select([name], shape)}
    recorder = Recorder(map(keeper, sorted(points)))
    recorder.result = cache
    return recorder


def _extended(prompts: Prompts, width: int) -> Prompts:
    """The prompts, followed by generated tokens up to `width`."""
    count = width - prompts.real.shape[1]
    if count == 0:
        return prompts
    return replace(prompts, real=F.pad(prompts.real, (0, count), value=True), tokens=None, origin=None)


def take(values: Activation, columns: Int[Tensor, "batch n"]) -> Float[Tensor, "batch n unit width"]:
    """Each row's values at its own columns. A single row of values serves the whole batch."""
    rows = torch.arange(len(columns), device=values.device)[:, None] % len(values)
    return values[rows, columns.to(values.device)]
