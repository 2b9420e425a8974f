"""The norms and projections of a block that edges go through, read from any kind of model."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from interventions.core.errors import UnsupportedModel
from interventions.core.sites import QKV, Kind, Point
from interventions.model.anatomy.copies import is_plain, twin
from interventions.model.anatomy.encoders import is_bridge
from interventions.model.anatomy.outline import Model, anatomy_of, shape_of
from interventions.model.anatomy.twins import Joined, linear_of, twin_of
from interventions.model.hooked.weights import weights_of
from interventions.tensors.layers import NO_NORM, Linear, Norm, widen


@dataclass(frozen=True)
class BlockParts:
    """What one block has. Each part is read when it is asked for, since a quantised layer's matrix takes memory.

    Attributes:
        projections: The linear maps to q, k and v, and under `Kind.HEAD` the one from the heads to the stream.
        norms: Every module that may be a norm, by name. Which is used where is for a probe to find.
        constants: Numbers by which the block may multiply what attention writes.
        mlp_inputs: The hooks through which the MLP reads, and what each does to the normalised stream.
        is_viewed: Whether the projections are views of the model's weights, and so cost nothing to keep.
    """

    projections: Callable[[], dict[Kind, Linear]]
    norms: dict[str, Callable[[], Norm]]
    constants: list[object]
    mlp_inputs: dict[str, Callable[[Tensor], Tensor]]
    is_viewed: bool = True


def parts_of(model: Model) -> list[BlockParts]:
    """The parts of each block of a causal model."""
    try:
        return _BridgeReader(model).blocks() if is_bridge(model) else _hooked_parts(model)
    except AttributeError as error:
        raise UnsupportedModel(f"its attention is not made of four projections ({error})") from error


def _hooked_parts(model: Model) -> list[BlockParts]:
    def constant(value: Any) -> Callable[[], Any]:
        return lambda: value

    found = []
    for layer, block in enumerate(weights_of(model).blocks):
        projections = {Kind.Q: block.q, Kind.K: block.k, Kind.V: block.v, Kind.HEAD: block.out}
        norms, name = {"ln1": block.norm, "ln1_post": block.out_norm}, f"blocks.{layer}.mlp.hook_pre"
        inputs: dict[str, Any] = {}
        if mlp := block.mlp:
            norms["ln2"] = mlp.norm
            inputs = {name: mlp.up} if mlp.gate is None else {name: mlp.gate, f"{name}_linear": mlp.up}
        found.append(
            BlockParts(constant(projections), {key: constant(norm) for key, norm in norms.items()}, [], inputs)
        )
    return found


class _BridgeReader:
    def __init__(self, bridge: Model) -> None:
        self.bridge, self.shape, self.like = bridge, shape_of(bridge), next(bridge.parameters())
        if any(weight.is_meta for weight in bridge.parameters()):
            raise UnsupportedModel("some of its weights are offloaded")
        try:
            self.layers = anatomy_of(bridge).layers
        except UnsupportedModel:  # TransformerLens's names for the parts serve then
            self.layers = ()

    @cached_property
    def module(self) -> Any:
        return twin_of(self.bridge)

    def blocks(self) -> list[BlockParts]:
        return [self._block(layer) for layer in range(self.shape.n_layers)]

    def _block(self, layer: int) -> BlockParts:
        wrapper = self.bridge.blocks[layer]
        if self.layers:
            block, heads = self.module.get_submodule(self.layers[layer].path), self.layers[layer].heads
            assert heads is not None
            modules = {kind: self.module.get_submodule(heads.qkv[kind].path) for kind in QKV}
            modules[Kind.HEAD] = self.module.get_submodule(heads.out)
        else:
            block = twin(wrapper)
            modules = {kind: twin(getattr(wrapper.attn, name)) for kind, name in zip((*QKV, Kind.HEAD), "qkvo")}  # noqa: B905
        leaves = {name: part for name, part in block.named_children() if next(part.children(), None) is None}
        norms = {name: part for name, part in leaves.items() if all(weight.ndim < 2 for weight in part.parameters())}
        return BlockParts(
            projections=partial(self._projections, layer, modules),
            norms={name: partial(norm_of, part, self.shape.d_model, self.like) for name, part in norms.items()},
            constants=list(vars(block).values()),
            mlp_inputs={self._mlp_input(layer): NO_NORM} if self.shape.d_mlp else {},
            is_viewed=all(is_plain(part) or isinstance(part, Joined) for part in modules.values()),
        )

    def _mlp_input(self, layer: int) -> str:
        """OPT has no module for its MLP, so on TransformerLens 3 only the hook on the first projection runs."""
        mlp, first = self.layers[layer].mlp if self.layers else None, f"blocks.{layer}.mlp.in.hook_in"
        if mlp and mlp.exit == mlp.down and first in self.bridge.hook_dict:
            return first
        return f"blocks.{layer}.mlp.hook_in"

    def _projections(self, layer: int, modules: dict[Kind, Any]) -> dict[Kind, Linear]:
        heads, width = self.shape.axes(Point(layer, Kind.HEAD))
        found = {Kind.HEAD: self._linear(modules[Kind.HEAD], heads * width)}
        attention = self.layers[layer].heads if self.layers else None
        if attention is None:
            return found | {kind: self._linear(modules[kind], self.shape.d_model) for kind in QKV}
        for parts in attention.projections.values():
            module = modules[next(iter(parts))]
            if isinstance(module, Joined):
                order = sorted(parts, key=lambda kind: parts[kind].start)
                found |= {kind: self._linear(part, self.shape.d_model) for kind, part in zip(order, module.parts)}  # noqa: B905
                continue
            whole = self._linear(module, self.shape.d_model)
            for kind, columns in parts.items():
                weight = columns.of(whole.weight).transpose(0, 1)  # [group, d_model, width]
                by_head = weight if len(weight) == attention.axes[kind][0] else weight.transpose(0, 1).flatten(1)
                found[kind] = Linear(by_head, None if whole.bias is None else columns.of(whole.bias).flatten())
        return found

    def _linear(self, module: nn.Module, d_in: int) -> Linear:
        return linear_of(module, d_in, next(module.parameters(), self.like).new_empty(0, dtype=self.like.dtype))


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
