"""The layers through which any kind of model writes: each block's output projections, and those after the last block.

This only reads them. `edges/writing.py` checks on a probe that they give what the model computes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from interventions.core.errors import UnsupportedModel
from interventions.core.sites import Kind, Point
from interventions.model.anatomy.blocks import Layer
from interventions.model.anatomy.copies import is_plain, twin
from interventions.model.anatomy.encoders import Classifier, is_bridge, is_encoder
from interventions.model.anatomy.outline import Model, anatomy_of, shape_of
from interventions.model.anatomy.state import making_tensors_on
from interventions.model.anatomy.tracing import main_output
from interventions.model.anatomy.twins import Shell, linear_of, twin_of
from interventions.model.hooked.weights import weights_of
from interventions.model.parts import norm_of
from interventions.tensors import memory
from interventions.tensors.layers import NO_NORM, Linear, Norm, capped


@dataclass(frozen=True)
class BlockOutputs:
    """What one block may write through. Matrices and norms are read when they are asked for.

    Attributes:
        projections: The linear maps from the heads and from the neurons towards the stream.
        norms: Every module that may be a norm, by name.
        constants: Numbers by which the block may multiply what it writes.
    """

    projections: dict[Kind, Callable[[], Linear]]
    norms: dict[str, Callable[[], Norm]]
    constants: list[object]


@dataclass(frozen=True)
class Ending:
    """The logits are `finish(unembedding(final(stream)))`. `norm` reads `final` as a norm, which it need not be."""

    final: Callable[[Tensor], Tensor]
    norm: Callable[[], Norm]
    unembedding: Linear
    finish: Callable[[Tensor], Tensor]


def block_outputs(model: Model) -> list[BlockOutputs]:
    """The output side of each block of a causal model."""
    if not is_bridge(model):
        return list(map(_hooked_block, model.blocks))
    shape, like = shape_of(model), next(model.parameters())
    # The matrices of adapted or quantised layers are kept if there is room, and otherwise found again each time.
    size = shape.n_layers * shape.d_model * (shape.n_heads * shape.d_head + shape.d_mlp) * like.itemsize
    keep = size < memory.free(like.device) / 4
    found = []
    for layer, (block, modules) in enumerate(_bridge_blocks(model)):
        projections: dict[Kind, Callable[[], Linear]] = {}
        for kind, module in modules.items():
            units, width = shape.axes(Point(layer, kind))
            own = next(module.parameters(), like).new_empty(0, dtype=like.dtype)
            read = partial(linear_of, module, units * width, own)
            projections[kind] = cache(read) if keep or is_plain(module) else read
        leaves = {name: part for name, part in block.named_children() if next(part.children(), None) is None}
        flat = {name: part for name, part in leaves.items() if all(weight.ndim < 2 for weight in part.parameters())}
        norms = {name: partial(norm_of, part, shape.d_model, like) for name, part in flat.items()}
        constants = [value for part in (block, *block.children()) for value in vars(part).values()]
        found.append(BlockOutputs(projections, dict(norms), constants))
    return found


def _layers(bridge: Model) -> tuple[Layer, ...]:
    """The anatomy of each layer, or nothing for a model such as BLOOM, whose layers we cannot follow."""
    try:
        return anatomy_of(bridge).layers
    except UnsupportedModel:
        return ()


def _bridge_blocks(bridge: Model) -> list[tuple[nn.Module, dict[Kind, nn.Module]]]:
    """Each block without its wrappers, and its output projections."""
    found = []
    if layers := _layers(bridge):
        module = twin_of(bridge)
        for layer in layers:
            paths = {Kind.HEAD: layer.heads and layer.heads.out, Kind.NEURON: layer.mlp and layer.mlp.down}
            modules = {kind: module.get_submodule(path) for kind, path in paths.items() if path}
            found.append((module.get_submodule(layer.path), modules))
        return found
    for block in bridge.blocks:  # TransformerLens's names for the parts serve then
        attention, mlp = getattr(block, "attn", None), getattr(block, "mlp", None)
        named = {Kind.HEAD: getattr(attention, "o", None), Kind.NEURON: getattr(mlp, "out", None)}
        found.append((twin(block), {kind: twin(part) for kind, part in named.items() if part is not None}))
    return found


def _hooked_block(block: Any) -> BlockOutputs:
    projections: dict[Kind, Callable[[], Linear]] = {Kind.HEAD: partial(_hooked_linear, block.attn, "O")}
    if hasattr(getattr(block, "mlp", None), "W_out"):
        projections[Kind.NEURON] = partial(_hooked_linear, block.mlp, "out")
    norms = {name: partial(_hooked_norm, part) for name, part in block.named_children() if name.startswith("ln")}
    return BlockOutputs(projections, dict(norms), [])


def _hooked_linear(module: Any, name: str) -> Linear:
    weight, bias = getattr(module, f"W_{name}"), getattr(module, f"b_{name}", None)
    return Linear(weight.detach().flatten(0, -2), None if bias is None else bias.detach())


def _hooked_norm(module: Any) -> Norm:
    if not hasattr(module, "eps"):  # a model without norms has None or the identity in their place
        return NO_NORM
    weights = {name: weight.detach() for name, weight in module.named_parameters()}
    return Norm(type(module).__name__.startswith("LayerNorm"), module.eps, weights.get("w"), weights.get("b"))


@torch.no_grad()
def mixer_outputs(model: Model, tokens: Int[Tensor, "1 pos"]) -> list[list[Float[Tensor, "pos d_model"]]]:
    """For each block, the outputs of its layers that mix tokens without attention. Only a hybrid has any."""
    found: list[list[Tensor]] = [[] for _ in range(shape_of(model).n_layers)]
    if not shape_of(model).hybrid:
        return found

    def keep(outputs: list[Tensor], module: nn.Module, args: Any, output: Any) -> None:
        outputs.append(main_output(output)[0])

    module = twin_of(model)
    for outputs, layer in zip(found, _layers(model), strict=True):
        for path in layer.mixers:
            module.get_submodule(path).register_forward_hook(partial(keep, outputs))
    with making_tensors_on(tokens.device):
        module(tokens, use_cache=False)
    return found


def ending_of(model: Model) -> Ending:
    """What a language model does after its last block."""
    if isinstance(model, Classifier):
        raise UnsupportedModel("it is a classifier, so it has no unembedding")
    d_model, like = shape_of(model).d_model, next(model.parameters())
    cap = getattr(model.cfg, "output_logits_soft_cap", None) or 0
    finish = partial(capped, cap=max(cap, 0))
    if not is_bridge(model):
        norm = _hooked_norm(getattr(model, "ln_final", None))
        final = weights_of(model).final if is_encoder(model) else norm
        return Ending(final, lambda: norm, _hooked_linear(model.unembed, "U"), finish)
    if _layers(model):
        shell = Shell(model)
        path = shell.anatomy.final
        module = shell.module.get_submodule(path) if path else _Function(shell.final)
        unembedding, finish = shell.unembedding(d_model), partial(shell.finish, d_model=d_model)
    else:
        module = twin(model.ln_final) if hasattr(model, "ln_final") else nn.Identity()
        unembedding = linear_of(twin(model.unembed), d_model, like)
    return Ending(module, partial(norm_of, module, d_model, like), unembedding, finish)


class _Function(nn.Module):
    """Several steps as one module, such as a norm and then a constant factor."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function
