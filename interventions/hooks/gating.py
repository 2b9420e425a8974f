"""Hook functions that gate heads, their attention patterns, MLPs, neurons, the stream, edges and features."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interventions.core.errors import UnsupportedModel, check_count
from interventions.core.graph import Graph, is_edge
from interventions.core.positions import Positions, Prompts
from interventions.core.sites import ERROR, Kind, Point, Shape, Sites, by_point, listed, select
from interventions.core.sources import check_ablation
from interventions.engines.edges.rewiring import Rewiring
from interventions.engines.likelihood import Silence
from interventions.hooks.passes import Batch, check_hooks, check_positions
from interventions.hooks.recipes import labelled
from interventions.hooks.recording import Cache
from interventions.hooks.replacing import Gate, Opened, PatternGate, Source, changing
from interventions.model import Hook, Model, check_unfolded, is_processed, name_of, shape_of, ties_embeddings
from interventions.model.running.hook_points import Activation, at_pattern, at_point
from interventions.model.stream import stream_of
from interventions.model.stream.user_hooks import refuse_stream_hooks
from interventions.spaces.features.attached import Attached
from interventions.spaces.features.dictionary import Active, Dictionary
from interventions.spaces.features.selecting import choose, is_feature
from interventions.tensors.devices import upload
from interventions.tensors.layers import widen

# The values of the gated features, and after them those of the error, each as a unit of its own.
Parts = Float[Tensor, "batch pos part 1"]


def patch(
    model: Model,
    sites: Sites,
    cache: Mapping[str, Tensor],
    *,
    positions: Positions | None = None,
    tokens: Int[Tensor, "batch pos"] | None = None,
    attention_mask: Tensor | None = None,
    cache_tokens: Int[Tensor, "batch pos"] | None = None,
) -> list[Hook]:
    """Give `sites` the values that they have in `cache`, by default at every position that it holds.

    `cache` is the `.result` of `record`, or TransformerLens's `ActivationCache`. The latter does not know
    its padding, so pass the tokens that it was made from as `cache_tokens`.
    """
    if positions is None:
        positions = cache.positions if isinstance(cache, Cache) else "all"
    source = Source(None, cache, model, Batch(model, cache_tokens).described)
    names = listed(sites)
    hooks = _gated(model, [(names, 1.0)], source, positions, Batch(model, tokens, attention_mask))
    return labelled(hooks, "patch", names, cache=cache, positions=positions)


def ablate(
    model: Model,
    sites: Sites,
    source: str = "zero",
    *,
    cache: Mapping[str, Tensor] | None = None,
    positions: Positions = "all",
    tokens: Int[Tensor, "batch pos"] | None = None,
    attention_mask: Tensor | None = None,
) -> list[Hook]:
    """Replace `sites` by `"zero"`, their `"mean"` over real tokens, or their `"position_mean"`.

    Means are those of `cache`, or without one, those of the batch that you run. A method's batches are its own, so
    there a mean needs a cache.
    """
    names, rule = listed(sites), Source(source, cache, model)
    hooks = _gated(model, [(names, 1.0)], rule, positions, Batch(model, tokens, attention_mask))
    return labelled(hooks, "ablate", names, source=source, cache=cache, positions=positions)


def gate(
    model: Model,
    gates: Mapping[Any, float | Tensor],
    source: str | Mapping[str, Tensor] = "zero",
    *,
    cache: Mapping[str, Tensor] | None = None,
    positions: Positions = "all",
    tokens: Int[Tensor, "batch pos"] | None = None,
    attention_mask: Tensor | None = None,
) -> list[Hook]:
    """Make each site carry `live + gate * (source - live)`: 0 leaves it alone and 1 replaces it.

    A site's gate is a number, or a tensor of shape `[]`, `[batch]` or `[batch, pos]`. A family takes one
    gate for all its sites, or a tensor with one for each: `{"heads": gates}` with shape `[layer, head]`,
    or `{"edges": gates}` in the order of `Graph.names`. An edge's gate is one number for the whole batch.
    A dictionary is a family too, whose last gate is that of its error.
    Tensors are read at each forward pass, and gradients flow to them. `source` is a cache, as in `patch`,
    or an ablation with its `cache`, as in `ablate`.
    """
    if not isinstance(gates, Mapping):
        raise TypeError(f"gates must map sites to values, as in {{'a9.h7': 0.5}}, not be a {type(gates).__name__}.")
    origin = Source.of(model, source, cache)
    hooks = _gated(model, gates.items(), origin, positions, Batch(model, tokens, attention_mask))
    return labelled(hooks, "gate", dict(gates), source=source, cache=cache, positions=positions)


def silence(model: Model, heads: Sites = (), *, columns: int = 0) -> Silence:
    """Remove `heads` as if their rows of the output projection were 0, and zero the embedding's last `columns`.

    A head's value bias goes with it, so a model whose value biases were folded is refused. Where the embedding is
    tied to the unembedding, both lose the columns.
    """
    shape = shape_of(model)
    sites = select(heads, shape)
    if others := [site for site in sites if site.point.kind is not Kind.HEAD]:
        raise ValueError(f"{others[0]} is not a head. Use hooks.ablate for other sites.")
    check_unfolded(model)
    hooks = ablate(model, sites) if sites else []
    if columns == 0:
        return labelled(Silence(hooks, sites), "silence", sites)
    check_count("columns", columns, shape.d_model)
    if is_processed(model):
        raise UnsupportedModel(
            f"The weights of {name_of(model)} are processed, which mixes the embedding's columns. Use circuits.load."
        )

    def zeroed(x: Tensor, hook: object) -> Tensor:  # each of its hooks is a copy, to be labelled by itself
        return torch.cat([x[..., :-columns], torch.zeros_like(x[..., -columns:])], -1)

    tied = ties_embeddings(model)
    hooks = [("hook_embed", partial(zeroed)), *hooks, *[("unembed.hook_in", partial(zeroed))] * tied]
    return labelled(Silence(hooks, sites, columns, tied), "silence", sites, columns=columns)


def _gated(
    model: Model,
    gates: Iterable[tuple[object, float | Tensor]],
    source: Source,
    positions: Positions,
    given: Batch,
) -> list[Hook]:
    """The hooks that apply these gates, whichever kinds of site they are on."""
    check_positions(model, positions)
    nodes, features, edges = _sorted_out(gates, source.shape)
    check_ablation(source.rule, nodes)
    hooks = []
    for point, opened in sorted(nodes.items()):
        if point.kind is Kind.PATTERN:
            real = None if given.described is None else given.described.real
            hooks += at_pattern(model, point.layer, PatternGate(point, opened, source, positions, given), real)
        else:
            hooks.append(changing(model, point, Gate(point, opened, source, positions, given)))
    for _, (dictionary, opened) in sorted(features.items()):
        hooks += _feature_hooks(Attached(model, dictionary), opened, source, positions, given)
    if not edges:
        return hooks
    rewiring = _rewiring(edges, source, positions, given)
    hooks = rewiring.changing() + hooks + rewiring.watching()
    for _, function in hooks:
        vars(function)["by_token"] = False
    return hooks


def _sorted_out(
    gates: Iterable[tuple[object, float | Tensor]], shape: Shape
) -> tuple[dict[Point, list[Opened]], dict[Point, tuple[Dictionary, list[Opened]]], list[Opened]]:
    """The gates on the units of each point, those on the features of each dictionary, and those on edges."""
    nodes: dict[Point, list[Opened]] = {}
    features: dict[Point, tuple[Dictionary, list[Opened]]] = {}
    edges, graph = [], Graph.of(shape)
    for names, value in gates:
        items = listed(names)
        sites = select([name for name in items if not (is_edge(name) or is_feature(name))], shape)
        found = graph.find(list(filter(is_edge, items))) if any(map(is_edge, items)) else ()
        chosen = choose(items, [dictionary for dictionary, _ in features.values()])
        count = len(sites) + len(found) + sum(len(each.units) for each in chosen)
        several = isinstance(value, Tensor) and value.ndim > 0 and (count > 1 or len(found) > 0)
        if isinstance(value, Tensor) and several and (value.numel() != count or 0 < len(found) < count):
            raise ValueError(
                f"{names!r} has {count} sites, but its gates have shape {tuple(value.shape)}. Give one for each."
            )
        # A tensor with a gate for each has those of the sites first, and then those of the features.
        for point, (entries, units) in by_point(sites).items():
            nodes.setdefault(point, []).append(Opened(np.array(units), value, np.array(entries) if several else None))
        first = len(sites)
        for dictionary, numbers in chosen:
            opened = Opened(numbers, value, first + np.arange(len(numbers)) if several else None)
            features.setdefault(dictionary.point, (dictionary, []))[1].append(opened)
            first += len(numbers)
        if len(found):
            edges.append(Opened(np.asarray(found), value))
    return nodes, features, edges


def _rewiring(edges: Sequence[Opened], source: Source, positions: Positions, given: Batch) -> Rewiring:
    """Each reader gets the shift of each of its writers, times the gate of the edge between them."""
    model, graph = source.model, Graph.of(source.shape)
    check_hooks(model, [*graph.writers_at, *graph.readers_at])
    stream = stream_of(model)
    whole = {
        point: Gate(point, [Opened(np.arange(len(writers)))], source, positions, given)
        for point, writers in graph.writers_at.items()
    }

    def edge_gates() -> Float[Tensor, "reader writer"]:
        matrix = stream.like.new_zeros(graph.exists.shape)
        for indices, value, _ in edges:
            reader, writer = torch.from_numpy(graph.ends[:, indices]).to(matrix.device)
            matrix[reader, writer] = torch.as_tensor(value, dtype=matrix.dtype, device=matrix.device).flatten()
        return matrix

    opened = graph.mask(np.concatenate([each.units for each in edges]))
    earliest = next(point for point, columns in graph.writers_at.items() if opened[:, columns].any())
    latest = max(point for point, readers in graph.readers_at.items() if opened[readers].any())

    def shift(point: Point, live: Activation) -> Activation:
        if point == earliest:  # once in each pass, since other hooks may be added at any time
            refuse_stream_hooks(model, earliest, stream.seen_by(latest))
        return whole[point](live) - live

    return Rewiring(model, stream, opened, edge_gates, shift)


def _feature_hooks(
    attached: Attached, opened: Sequence[Opened], source: Source, positions: Positions, given: Batch
) -> list[Hook]:
    """Hooks that split the site into features and error, gate those like any other units, and add the change back.

    `interventions.spaces.features.space` says what these gates mean.
    """
    dictionary, model, point = attached.dictionary, source.model, attached.point
    units = np.unique(np.concatenate([each.units for each in opened]))
    features, has_error = units[units != ERROR], ERROR in units
    count = len(features)

    def split(site: Activation, before: Activation) -> Parts:
        x, read = widen(site).flatten(2).flatten(0, 1), attached.read(before.flatten(2).flatten(0, 1).to(site.device))
        chosen = upload(features, x.device)
        active = dictionary.active(read, None if has_error else chosen)
        parts = [active.columns(chosen)]
        if has_error:  # the decoder's bias is no part of what a zero ablation removes
            parts.append(x - dictionary.written(active) - (dictionary.rest(read) if source.rule == "zero" else 0))
        return torch.cat(parts, 1).unflatten(0, site.shape[:2])[..., None]

    def among_parts(each: Opened) -> Opened:
        """The error has a part for every entry of the site, and they all take its gate."""
        is_error = each.units == ERROR
        repeats = np.where(is_error, dictionary.weights.decoder.shape[1], 1)
        parts = np.searchsorted(features, each.units).repeat(repeats)
        parts[is_error.repeat(repeats)] = count + np.arange(repeats[is_error].sum())
        return Opened(parts, each.value, None if each.entries is None else each.entries.repeat(repeats))

    encoded = _Encoded(source.rule, source.cache, model, source.prompts, attached.hooked_input, split)
    gate, inputs = Gate(point, list(map(among_parts, opened)), encoded, positions, given), list[Activation]()

    def note(live: Activation) -> None:
        inputs[:] = [live]

    def gated(live: Activation) -> Activation:
        parts = split(live, inputs.pop() if inputs else live)
        change = (gate(parts) - parts).flatten(0, 1)[..., 0]
        moved = dictionary.written(Active(upload(features, live.device), change[:, :count]))
        moved = moved + change[:, count:] if has_error else moved
        return (live + moved.view(live.shape)).to(live.dtype)

    if not dictionary.reads:
        return [changing(model, point, gated)]
    hooks = [at_point(attached.hooked_input, source.shape, note), changing(model, point, gated)]
    for _, function in hooks:  # a transcoder needs two points, and the fused engine runs hooks on one at a time
        vars(function)["by_token"] = False
    return hooks


@dataclass(frozen=True)
class _Encoded(Source):
    """A source whose cache is read through the dictionary, so that a mean is that of the features."""

    input: Point | None = None
    split: Callable[[Activation, Activation], Parts] | None = None

    def _cached(self, cache: Mapping[str, Tensor], point: Point, running: Prompts) -> tuple[Parts, Prompts]:
        assert self.input is not None and self.split is not None
        site, prompts = super()._cached(cache, point, running)
        return self.split(site, super()._cached(cache, self.input, running)[0]), prompts
