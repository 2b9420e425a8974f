"""The norms and projections of a `HookedTransformer` or `HookedEncoder`."""

from collections.abc import Callable
from functools import cache, cached_property, partial

from torch import Tensor

from interventions.core.sites import Kind, Point
from interventions.model.hooked.weights import Weights, read_linear, read_norm, weights_of
from interventions.model.parts import Ending, Parts
from interventions.tensors.layers import Linear, Norm


class HookedParts(Parts):
    """What the model writes through is read from its modules, so it also serves where `weights_of` refuses."""

    @cached_property
    def _weights(self) -> Weights:
        return weights_of(self.model)

    def output(self, point: Point) -> Callable[[], Linear]:
        block = self.model.blocks[point.layer]
        module, name = (block.attn, "O") if point.kind is Kind.HEAD else (block.mlp, "out")
        return cache(partial(read_linear, module, name))

    def qkv(self, layer: int) -> dict[Kind, Linear]:
        block = self._weights.blocks[layer]
        return {Kind.Q: block.q, Kind.K: block.k, Kind.V: block.v}

    def mlp_inputs(self, layer: int) -> dict[str, Callable[[Tensor], Tensor]]:
        mlp, name = self._weights.blocks[layer].mlp, f"blocks.{layer}.mlp.hook_pre"
        if mlp is None:
            return {}
        return {name: mlp.up} if mlp.gate is None else {name: mlp.gate, f"{name}_linear": mlp.up}

    def norms(self, layer: int) -> dict[str, Callable[[], Norm]]:
        children = self.model.blocks[layer].named_children()
        return {name: partial(read_norm, part) for name, part in children if name.startswith("ln")}

    def head_norms(self, layer: int) -> dict[Kind, Norm]:
        attention = self.model.blocks[layer].attn
        modules = {kind: getattr(attention, f"{kind.name.lower()}_norm", None) for kind in (Kind.Q, Kind.K)}
        return {kind: read_norm(module) for kind, module in modules.items() if module is not None}

    def ending(self) -> Ending:
        norm = read_norm(getattr(self.model, "ln_final", None))
        final = norm if self.shape.causal else self._weights.final
        return Ending(final, lambda: norm, read_linear(self.model.unembed, "U"), self.capped)
