"""The norms and projections between a model's residual stream and its heads, MLPs and logits.

`Parts` is the interface, and `BridgeParts` reads them from a Hugging Face model. `hooked/parts.py` reads them from a
`HookedTransformer`. Both only read: the probes in `stream/` find out which part is used where.
"""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from interventions.core.errors import UnsupportedModel
from interventions.core.sites import PROJECTIONS, QKV, Kind, Point
from interventions.model.anatomy.blocks import Layer
from interventions.model.anatomy.copies import is_plain, twin
from interventions.model.anatomy.outline import Model, anatomy_of, shape_of
from interventions.model.anatomy.twins import Joined, Shell, linear_of, twin_of
from interventions.tensors import memory
from interventions.tensors.layers import NO_NORM, Linear, Norm, capped, widen


@dataclass(frozen=True)
class Ending:
    """The logits are `finish(unembedding(final(stream)))`. `norm` reads `final` as a norm, which it need not be."""

    final: Callable[[Tensor], Tensor]
    norm: Callable[[], Norm]
    unembedding: Linear
    finish: Callable[[Tensor], Tensor]


class Parts(ABC):
    """One model's parts. Each is read when it is asked for, since a quantised layer's matrix takes memory."""

    def __init__(self, model: Model) -> None:
        self.model, self.shape, self.like = model, shape_of(model), next(model.parameters())
        cap = getattr(model.cfg, "output_logits_soft_cap", None) or 0
        self.capped = partial(capped, cap=max(cap, 0))

    @abstractmethod
    def output(self, point: Point) -> Callable[[], Linear]:
        """What reads the linear map from a layer's heads, or from its neurons, towards the stream."""

    @abstractmethod
    def qkv(self, layer: int) -> dict[Kind, Linear]:
        """The linear maps to those of a layer's queries, keys, values and gates that are projections of the stream."""

    def keeps_qkv(self, layer: int) -> bool:
        """Whether there is room to keep those maps."""
        return True

    @abstractmethod
    def mlp_inputs(self, layer: int) -> dict[str, Callable[[Tensor], Tensor]]:
        """The hooks through which an MLP reads, and what each does to the normalised stream."""

    @abstractmethod
    def norms(self, layer: int) -> dict[str, Callable[[], Norm]]:
        """What reads each module of a block that may be a norm, by name."""

    def norm(self, layer: int, name: str | None) -> Norm:
        return NO_NORM if name is None else self.norms(layer)[name]()

    def head_norms(self, layer: int) -> dict[Kind, Norm]:
        """Any norms on a layer's queries, keys, values and heads' outputs. A gain covers one head, or all of them."""
        return {}

    def constants(self, layer: int) -> list[object]:
        """Numbers by which a block may multiply what it writes."""
        return []

    def gains(self, layer: int) -> list[float]:
        """Numbers by which a block may multiply the whole stream at its end, as Gemma 4 does."""
        return []

    @abstractmethod
    def ending(self) -> Ending:
        """What a language model does after its last block."""


class BridgeParts(Parts):
    """These are found by the anatomy. Where we cannot follow that, as in BLOOM, TransformerLens's names serve."""

    def __init__(self, bridge: Model) -> None:
        super().__init__(bridge)
        self.layers: tuple[Layer, ...]
        try:
            self.layers = anatomy_of(bridge).layers
        except UnsupportedModel:
            self.layers = ()
        self._norms: dict[int, dict[str, Callable[[], Norm]]] = {}

    @cached_property
    def _blocks(self) -> list[tuple[nn.Module, dict[Kind, Any]]]:
        """Each block without its wrappers, and its projections: to q, k and v, and from the heads and the neurons."""
        found = []
        if self.layers:
            module = twin_of(self.model)
            for layer in self.layers:
                paths = {Kind.HEAD: layer.heads and layer.heads.out, Kind.NEURON: layer.mlp and layer.mlp.down}
                if layer.heads:
                    paths |= {kind: columns.path for kind, columns in layer.heads.qkv.items()}
                projections = {kind: module.get_submodule(path) for kind, path in paths.items() if path}
                found.append((module.get_submodule(layer.path), projections))
            return found
        for block in self.model.blocks:
            attention, mlp = getattr(block, "attn", None), getattr(block, "mlp", None)
            named = {kind: getattr(attention, kind.name.lower(), None) for kind in QKV}
            named |= {Kind.HEAD: getattr(attention, "o", None), Kind.NEURON: getattr(mlp, "out", None)}
            found.append((twin(block), {kind: twin(part) for kind, part in named.items() if part is not None}))
        return found

    @cached_property
    def _has_room(self) -> dict[Kind, bool]:
        """The matrices of adapted or quantised layers are kept if there is room, and otherwise found each time."""
        shape, room = self.shape, memory.free(self.like.device) / 4
        column = shape.n_layers * shape.d_model * self.like.itemsize
        return {Kind.HEAD: column * 4 * shape.n_heads * shape.d_head < room, Kind.NEURON: column * shape.d_mlp < room}

    def output(self, point: Point) -> Callable[[], Linear]:
        module, (units, width) = self._blocks[point.layer][1].get(point.kind), self.shape.axes(point)
        if module is None:
            part = point.kind.name.lower()
            raise UnsupportedModel(f"the {part}s of layer {point.layer} do not go through one output projection")
        read = partial(_linear, module, units * width, self.like)
        return cache(read) if is_plain(module) or self._has_room[point.kind] else read

    def qkv(self, layer: int) -> dict[Kind, Linear]:
        modules, read = self._blocks[layer][1], partial(_linear, d_in=self.shape.d_model, like=self.like)
        attention = self.layers[layer].heads if self.layers else None
        if attention is None:
            return {kind: read(modules[kind]) for kind in QKV}
        found: dict[Kind, Linear] = {}
        for parts in attention.projections.values():
            module = modules[next(iter(parts))]
            if isinstance(module, Joined):
                order = sorted(parts, key=lambda kind: parts[kind].start)
                found |= {kind: read(part) for kind, part in zip(order, module.parts, strict=True)}
                continue
            whole = read(module)
            for kind, columns in parts.items():
                weight = columns.of(whole.weight).transpose(0, 1)  # [group, d_model, width]
                by_head = weight if len(weight) == attention.axes[kind][0] else weight.transpose(0, 1).flatten(1)
                found[kind] = Linear(by_head, None if whole.bias is None else columns.of(whole.bias).flatten())
        return found

    def keeps_qkv(self, layer: int) -> bool:
        modules = [module for kind, module in self._blocks[layer][1].items() if kind in PROJECTIONS]
        are_views = all(is_plain(module) or isinstance(module, Joined) for module in modules)
        return are_views or self._has_room[Kind.HEAD]

    def mlp_inputs(self, layer: int) -> dict[str, Callable[[Tensor], Tensor]]:
        if not self.shape.axes(Point(layer, Kind.MLP))[0]:
            return {}
        # OPT has no module for its MLP, so on TransformerLens 3 only the hook on the first projection runs.
        mlp, first = self.layers[layer].mlp if self.layers else None, f"blocks.{layer}.mlp.in.hook_in"
        if mlp and mlp.exit == mlp.down and first in self._hook_names:
            return {first: NO_NORM}
        return {f"blocks.{layer}.mlp.hook_in": NO_NORM}

    @cached_property
    def _hook_names(self) -> set[str]:
        return set(self.model.hook_dict)

    def norms(self, layer: int) -> dict[str, Callable[[], Norm]]:
        if layer not in self._norms:
            self._norms[layer] = {
                name: cache(partial(norm_of, part, self.shape.d_model, self.like))
                for name, part in self._blocks[layer][0].named_modules()
                if self._may_be_norm(name, part)
            }
        return self._norms[layer]

    def _may_be_norm(self, path: str, part: nn.Module) -> bool:
        """Deeper in the block, where BERT has its norms, it takes a gain as wide as the stream."""
        weights = list(part.parameters())
        if next(part.children(), None) is not None or any(weight.ndim > 1 for weight in weights):
            return False
        return "." not in path or any(weight.shape == (self.shape.d_model,) for weight in weights)

    def head_norms(self, layer: int) -> dict[Kind, Norm]:
        block, heads = self._blocks[layer][0], self.layers[layer].heads if self.layers else None
        if heads is None or heads.plain:
            return {}
        attention, found = block.get_submodule(heads.path.removeprefix(f"{self.layers[layer].path}.")), {}
        for name, module in attention.named_children():
            weights = list(module.parameters())
            if not (named := re.fullmatch(r"([qkv])\w*(norm|_ln)|attn_sub_norm", name)) or not weights:
                continue
            kind, gain = Kind[named[1].upper()] if named[1] else Kind.HEAD, weights[0]
            parts = [part for part in module.modules() if next(part.children(), None) is None]
            if gain.ndim == 2:  # each head has a row
                found[kind] = Norm("Layer" in type(module).__name__, 0.0, gain, None)
            elif len(parts) > 1:  # each head has a module
                norms = [norm_of(part, len(gain), self.like) for part in parts]
                found[kind] = replace(norms[0], weight=torch.stack([cast(Tensor, norm.weight) for norm in norms]))
            else:
                found[kind] = norm_of(module, len(gain), self.like)
        return found

    def constants(self, layer: int) -> list[object]:
        block = self._blocks[layer][0]
        found = [value for part in (block, *block.children()) for value in vars(part).values()]
        return [*found, *(mlp.scale for each in self.layers[layer : layer + 1] if (mlp := each.mlp))]

    def gains(self, layer: int) -> list[float]:
        block = self._blocks[layer][0]
        tensors = [*block.buffers(recurse=False), *block.parameters(recurse=False)]
        return [float(tensor) for tensor in tensors if tensor.numel() == 1 and float(tensor) not in (0, 1)]

    def ending(self) -> Ending:
        model, d_model, finish = self.model, self.shape.d_model, self.capped
        if self.layers:
            shell = Shell(model)
            path = shell.anatomy.final
            module = shell.module.get_submodule(path) if path else _Function(shell.final)
            unembedding, finish = shell.unembedding(d_model), partial(shell.finish, d_model=d_model)
        else:
            module = twin(model.ln_final) if hasattr(model, "ln_final") else nn.Identity()
            unembedding = linear_of(twin(model.unembed), d_model, self.like)
        return Ending(module, partial(norm_of, module, d_model, self.like), unembedding, finish)


class _Function(nn.Module):
    """Several steps as one module, such as a norm and then a constant factor."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function


def _linear(module: nn.Module, d_in: int, like: Tensor) -> Linear:
    return linear_of(module, d_in, next(module.parameters(), like).new_empty(0, dtype=like.dtype))


@torch.no_grad()
def norm_of(module: Any, width: int, like: Tensor) -> Norm:
    """What a LayerNorm or RMSNorm does, found from its outputs, since families store the gain in different ways."""
    if type(module) is nn.LayerNorm:
        return Norm(True, module.eps, module.weight, module.bias)
    like = next(module.parameters(), like).new_empty(0, dtype=like.dtype)
    wide = copy.copy(module)
    vars(wide)["_parameters"] = {name: x if x is None else widen(x) for name, x in module._parameters.items()}
    signs = widen(like).new_ones(width)
    signs[1::2] = -1
    small = 2.0**-12
    with torch.inference_mode(False):
        bias, large, tiny, flat = wide.forward(
            torch.stack([signs * 0, signs * 2**20, signs * small, signs.abs()])[None]
        )[0]
        gain = (large - bias) * signs
        shrunk = float(((tiny - bias) * signs) @ gain / gain.square().sum())  # small / sqrt(small^2 + eps)
        eps = small**2 * (shrunk**-2 - 1) if 0 < shrunk <= 1 else 0.0
        centres = bool((flat - bias).norm() < 1e-3 * gain.norm())
        if centres:  # torch's LayerNorm needs its weights in the type of its input
            return Norm(True, eps, gain.to(like), bias.to(like))
        return Norm(False, eps, gain.clone(), None)
