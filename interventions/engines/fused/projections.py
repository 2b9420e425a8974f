"""Put our `Linear` and our activation functions in the place of a Hugging Face block's own."""

from collections.abc import Callable
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor, nn

from interventions.engines.fused.differences import Differences
from interventions.model.anatomy.blocks import Anatomy, Layer
from interventions.model.anatomy.copies import is_plain
from interventions.model.anatomy.twins import views_of
from interventions.tensors.layers import Linear, Scratch, gelu, gelu_tanh, in_place


class Projections:
    """Every plain linear layer in the blocks of a twin. The block that runs says which `differences` are in force.

    Queries, keys, values and neurons are the widest activations, and are soon used up, so they reuse their memory.
    """

    def __init__(self, twin: nn.Module, anatomy: Anatomy, scratch: Scratch) -> None:
        from transformers import activations

        equals = {
            activations.NewGELUActivation: gelu_tanh,
            activations.FastGELUActivation: gelu_tanh,
            activations.GELUTanh: gelu_tanh,
            activations.GELUActivation: gelu,
        }
        self.scratch, self.tokens = scratch, 0
        self.differences: Differences | None = None
        self._spare: int | None = None  # where the latest wide output is, which nothing else needs
        self.linears: dict[nn.Module, Linear] = {}
        keys_are_kept = any(layer.heads and layer.heads.keys_from for layer in anatomy.layers)
        for layer in anatomy.layers:
            buffers = {part: f"layer {index}" for index, part in enumerate(_widest(twin, layer, keys_are_kept))}
            for part in twin.get_submodule(layer.path).modules():
                if type(part) in equals:
                    vars(part)["forward"] = partial(self._activate, equals[type(part)])
                elif is_plain(part):
                    self._install(part, buffers.get(part))

    def _install(self, part: nn.Module, buffer: str | None) -> None:
        def project(x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_out"]:
            if part not in self.linears:
                self.linears[part] = views_of(part, reused=True)
            linear = self.linears[part]
            reuses = buffer is not None and not torch.is_grad_enabled() and x.is_cpu and linear.weight.is_cpu
            out = self.scratch(str(buffer), x, x.shape[:-1].numel(), linear.weight.shape[-1]) if reuses else None
            y = linear(x, out) if self.differences is None else self.differences(linear, x, self.tokens, out)
            self._spare = y.data_ptr() if reuses else None
            return y

        vars(part)["forward"] = project

    def _activate(self, activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        spare, self._spare = self._spare, None
        is_spare = spare is not None and x.data_ptr() == spare and x.is_contiguous()
        return in_place(activation, x) if is_spare else activation(x)


def _widest(twin: nn.Module, layer: Layer, keys_are_kept: bool) -> list[nn.Module]:
    """The modules that lead to a layer's queries, keys, values and neurons."""
    parts: list[nn.Module] = []
    if layer.heads and not keys_are_kept:
        parts += map(twin.get_submodule, layer.heads.projections)
    if layer.mlp and layer.mlp.down:
        last = set(twin.get_submodule(layer.mlp.down).modules())
        parts += [part for path in layer.mlp.steps for part in twin.get_submodule(path).modules() if part not in last]
    return parts
