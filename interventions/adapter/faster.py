"""Swap slow modules of a twin for equal ones that are fast, above all on a CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from interventions.adapter.anatomy import Anatomy
from interventions.adapter.copies import is_plain
from interventions.adapter.twins import linear_of
from interventions.layers import Linear, Scratch, gelu, gelu_tanh, in_place


def speed_up(twin: nn.Module, anatomy: Anatomy, scratch: Scratch) -> None:
    """Let the widest activations reuse their memory, and replace a GELU that is written out in Python."""
    from transformers import activations

    equals = {
        activations.NewGELUActivation: gelu_tanh,
        activations.FastGELUActivation: gelu_tanh,
        activations.GELUTanh: gelu_tanh,
        activations.GELUActivation: gelu,
    }
    keys_are_kept = any(layer.heads and layer.heads.keys_from for layer in anatomy.layers)
    for layer in anatomy.layers:
        parts: list[Any] = []
        if layer.heads and not keys_are_kept:
            parts += map(twin.get_submodule, layer.heads.projections)
        if layer.mlp and layer.mlp.down:
            down = twin.get_submodule(layer.mlp.down)
            parts += [
                part for path in layer.mlp.steps for part in twin.get_submodule(path).modules() if part is not down
            ]
        for index, part in enumerate(parts):
            if type(part) in equals:
                vars(part)["forward"] = partial(_activate, equals[type(part)], scratch)
            elif is_plain(part):
                vars(part)["forward"] = partial(_project, linear_of(part, 0, part.weight), scratch, f"layer {index}")


def _project(linear: Linear, scratch: Scratch, name: str, x: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        return linear(x)
    return linear(x, scratch(name, x, *x.shape[:-1], linear.weight.shape[-1]))


def _activate(activation: Callable[[Tensor], Tensor], scratch: Scratch, x: Tensor) -> Tensor:
    return in_place(activation, x) if scratch.holds(x) and x.is_contiguous() else activation(x)
