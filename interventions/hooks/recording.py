"""Record activations."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import filterfalse

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interventions.core.graph import Graph, is_edge
from interventions.core.positions import Positions, Prompts, as_indices, is_mask
from interventions.core.sites import ERROR, INPUT_OF, Kind, Point, Shape, Sites, listed, read_site, select
from interventions.hooks.passes import Batch, check_hooks, check_positions, check_whole
from interventions.hooks.recipes import labelled
from interventions.model import Hook, Model, hook_name, shape_of
from interventions.model.running.forward_calls import Part
from interventions.model.running.hook_points import Activation, at_point, by_unit, watching_hook
from interventions.spaces.features.attached import Attached
from interventions.spaces.features.selecting import choose, is_feature
from interventions.tensors.devices import upload


@dataclass(eq=False)
class Cache(Mapping[str, Tensor]):
    """The activations of the latest forward pass, or of the latest generation.

    Keys are TransformerLens's hook names. A site works as a key too, and gives that site alone:
    `cache["a9.h7"]` is `[batch, pos, d_head]`. If only some `indices` were recorded, `pos` runs over those.
    `real` says which entries of `[batch, pos]` are tokens, and not padding. `cache["a9.h7<pattern>"]` is
    `[batch, pos, key]`, and always has all the keys. A recorded dictionary gives its features as `[batch, pos,
    feature]`, and the name of one gives `[batch, pos]`.
    """

    shape: Shape
    positions: Positions
    prompts: Prompts | None = field(default=None, repr=False)
    activations: dict[str, Tensor] = field(default_factory=dict, repr=False)
    real: Bool[Tensor, "batch pos"] = field(default_factory=lambda: torch.ones(0, 0, dtype=torch.bool), repr=False)
    dictionaries: dict[Point, Attached] = field(default_factory=dict, repr=False)

    @property
    def indices(self) -> list[int] | None:
        return as_indices(self.positions)

    def __getitem__(self, key: object) -> Tensor:
        if is_feature(key):
            return self._features(key)
        site = read_site(key)
        name = str(key) if site is None else hook_name(site.point, self.shape)
        if name not in self.activations:
            raise KeyError(f"{key} was not recorded. Recorded: {', '.join(self) or 'nothing; run the model first'}.")
        value = self.activations[name]
        if site and site.point.kind is Kind.PATTERN:
            return value[:, site.unit]
        return value[:, :, site.unit] if site and site.point.kind not in (*INPUT_OF, Kind.RESIDUAL) else value

    def _features(self, key: object) -> Tensor:
        ((dictionary, units),) = choose([key], [each.dictionary for each in self.dictionaries.values()])
        if dictionary.point not in self.dictionaries:
            raise KeyError(f"The dictionary at {dictionary.site} was not recorded. Give it to hooks.record.")
        attached = self.dictionaries[dictionary.point]
        site, read = (
            self[hook_name(point, self.shape)].flatten(2) for point in (attached.point, attached.hooked_input)
        )
        read = attached.read(read)
        if len(units) > 1:
            return dictionary.encode(read)
        if units[0] == ERROR:
            return site - dictionary.decode(dictionary.encode(read), read)
        return dictionary.encode(read, upload(units, read.device))[..., 0]

    def per_prompt(self, key: object) -> list[Float[Tensor, "pos ..."]]:
        """Each prompt's activations at a site, without padding, and without any steps after its text has ended."""
        values, site = self[key], read_site(key)
        if self.indices is None and self.prompts is not None:
            self.prompts.check_padding()
        real = self.real.to(values.device)
        if not (site.point.kind is Kind.PATTERN if site else str(key).endswith("hook_pattern")):
            return [row[tokens] for row, tokens in zip(values, real, strict=True)]
        real_keys = real
        if self.indices is not None and self.prompts is not None:
            real_keys = torch.cat([self.prompts.real.to(real.device), real[:, len(self.indices) :]], 1)
        return [row[..., queries, :][..., keys] for row, queries, keys in zip(values, real, real_keys, strict=True)]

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

    Under a slot's name or a boolean mask of positions the shape is kept, and the other positions are zero.

    In generation, `positions` refer to the prompt. With `generated=True`, every generated token that the model runs on
    follows them along `pos`. That is the default if `positions`, `tokens` and `attention_mask` are all left out.
    After `circuits.generate`, the result has a row for each of its prompts, however they were batched.
    """
    check_positions(model, positions)
    shape, batch = shape_of(model), Batch(model, tokens, attention_mask)
    cache, indices = Cache(shape, positions), as_indices(positions)
    masked = is_mask(positions)
    if generated is None:
        generated = indices is None and not masked and batch.described is None
    if generated and masked:
        raise ValueError("A slot or a mask cannot be used with generated=True. Give 'all', 'last' or indices.")

    whole_list = _WholeList(cache, generated, batch)

    def keeper(point: Point) -> Hook:
        name, is_pattern = hook_name(point, shape), point.kind is Kind.PATTERN
        latest: Prompts | None = None

        def keep(live: Activation) -> None:
            nonlocal latest
            live = live.detach()
            step = batch.step(len(live), live.shape[1], live.device, None if latest is None else latest.real.shape)
            if step.prompts is None and not generated:
                return
            if step.part is not None and step.part.step:
                kept = live[:, -1:]
            elif step.prompts is None:
                earlier = by_unit(cache.activations[name], point, shape)
                if is_pattern:  # it has one more key now, and a sliding window's cache has dropped the first ones
                    earlier = F.pad(earlier, (0, 1))
                    live = F.pad(live, (earlier.shape[-1] - live.shape[-1], 0))
                kept = torch.cat([earlier, live], 1)
            else:
                latest = step.prompts
                length = latest.real.shape[1]
                if is_pattern:
                    check_whole(live)
                    live = live if generated else live[..., :length]
                kept = live[:, :length]
                if indices is not None:
                    kept = take(kept, latest.columns(indices))
                elif masked:
                    kept = kept * latest.where(positions).to(kept)[..., None, None]
                kept = torch.cat([kept, live[:, length:]], 1) if generated else kept.clone()
            assert latest is not None
            kept = kept if Kind.Q <= point.kind <= Kind.HEAD else kept.flatten(2)
            if step.part is not None:
                whole_list.add(name, kept, step.part, is_pattern)
                return
            cache.prompts = latest if indices is not None else _extended(latest, kept.shape[1])
            cache.real = cache.prompts.real if indices is None else latest.real.new_ones(kept.shape[:2])
            cache.activations[name] = kept.transpose(1, 2) if is_pattern else kept

        if is_pattern:
            hook = watching_hook(point.layer, lambda pattern: keep(by_unit(pattern, point, shape)))
        else:
            hook = at_point(point, shape, keep)
        vars(hook[1])["records"] = True
        return hook

    points, graph, names = set[Point](), Graph.of(shape), listed(sites)
    for dictionary, _ in choose(names):
        cache.dictionaries[dictionary.point] = attached = Attached(model, dictionary)
        points |= {attached.point, attached.hooked_input}
    for name in filterfalse(is_feature, names):  # an edge is patched from its writer's output
        writers = [graph.writers[w] for w in set(graph.ends[1, graph.find([name])])] if is_edge(name) else None
        points |= {site.point for site in writers or select([name], shape)}
    check_hooks(model, sorted(points))
    recorder = Recorder(map(keeper, sorted(points)))
    recorder.result = cache
    return labelled(recorder, "record", names, positions=positions)


class _WholeList:
    """Puts the batches and steps of `circuits.generate` together in a cache, with a row for each prompt.

    The prompts are padded on the left, and each step has one column after them. What is no token holds zeros.
    """

    def __init__(self, cache: Cache, generated: bool, batch: Batch) -> None:
        self.cache, self.generated, self.batch = cache, generated, batch
        self._tokens: Tensor | None = None  # of the list that is being recorded

    def _begin(self, part: Part, columns: int) -> None:
        self._tokens, self._filled, self._values = part.tokens, 0, dict[str, Tensor]()
        self._real = part.real.new_zeros(len(part.real), columns)
        self._prompts = self.batch.whole_list(part)

    def add(self, name: str, kept: Float[Tensor, "batch pos ..."], part: Part, is_pattern: bool) -> None:
        """`kept` holds the recorded positions of the prompts in the first step, and one token in each later step."""
        if part.step and not self.generated:
            return
        indices = self.cache.indices
        prompt_columns = part.real.shape[1] if indices is None else len(indices)
        if part.tokens is not self._tokens:
            self._begin(part, prompt_columns + (part.steps - 1) * self.generated)
        if is_pattern:  # its keys are laid out as the whole list's tokens are
            later = (part.steps - 1 - part.step) * self.generated
            kept = F.pad(kept, (part.real.shape[1] + part.step - kept.shape[-1], later))
        if name not in self._values:
            self._values[name] = kept.new_zeros(*self._real.shape, *kept.shape[2:])

        real = part.running[:, None]
        if not part.step and indices is None:
            real = part.real[part.rows, -kept.shape[1] :]
        stop = prompt_columns + part.step
        columns = slice(stop - kept.shape[1], stop)
        self._real[part.rows, columns] = real
        is_token = real.to(kept.device).reshape(*real.shape, *[1] * (kept.ndim - 2))
        self._values[name][part.rows.to(kept.device), columns] = kept.where(is_token, 0)

        self._filled = max(self._filled, stop)
        self.cache.real = self._real[:, : self._filled]
        keys = part.real.shape[1] + self._filled - prompt_columns
        for each, values in self._values.items():
            filled = values[:, : self._filled]
            self.cache.activations[each] = (
                filled[..., :keys].transpose(1, 2) if each.endswith("hook_pattern") else filled
            )
        only_prompts = indices is not None or self._filled == prompt_columns
        self.cache.prompts = self._prompts if only_prompts else Prompts(self.cache.real)


def _extended(prompts: Prompts, width: int) -> Prompts:
    """The prompts, followed by generated tokens up to `width`."""
    count = width - prompts.real.shape[1]
    if count == 0:
        return prompts
    return replace(prompts, real=F.pad(prompts.real, (0, count), value=True), tokens=None, given=None)


def take(values: Activation, columns: Int[Tensor, "batch n"]) -> Float[Tensor, "batch n unit width"]:
    """Each row's values at its own columns. A single row of values serves the whole batch."""
    rows = torch.arange(len(columns), device=values.device)[:, None] % len(values)
    return values[rows, columns.to(values.device)]
