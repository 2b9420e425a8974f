"""The Hugging Face model that a bridge stands for, with the weights that the bridge computes with.

TransformerLens splits a joint projection, such as GPT-2's of q, k and v, into parts. Where those are copies, they are
what weight processing and the user's edits change, so the twin computes with them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from interventions.core.errors import UnsupportedModel
from interventions.model import interface
from interventions.model.anatomy import Anatomy
from interventions.model.copies import is_foreign, is_plain, twin
from interventions.model.outline import Model, anatomy_of, body_of
from interventions.tensors.layers import Linear, Scratch, gelu, gelu_tanh, in_place


class Joined(nn.Module):
    """Linear layers whose outputs are put side by side, within each of some equal groups."""

    def __init__(self, parts: Sequence[nn.Module], groups: int) -> None:
        super().__init__()
        self.parts, self.groups = nn.ModuleList(parts), groups

    def forward(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_out"]:
        return self.join([part(x) for part in self.parts])

    def join(self, outputs: Sequence[Tensor]) -> Tensor:
        return torch.cat([output.unflatten(-1, (self.groups, -1)) for output in outputs], -1).flatten(-2)


def twin_of(model: Model, attention: str | None = None) -> Any:
    """A bridge's Hugging Face model, unwrapped. It shares the weights, and can be changed without harm to the bridge.

    `attention` names its function in transformers' attention interface. By default that is the model's own.
    """
    interface.register()
    bridge = body_of(model)
    if attention is None and bridge.original_model.config._attn_implementation == interface.WHOLE:
        attention = "eager"
    module = twin(bridge.original_model, attention)
    for path, groups, parts in _split(bridge):
        joint: Any = module.get_submodule(path)
        storages = {part.weight.untyped_storage().data_ptr() for part in parts}
        if is_plain(joint) and storages != {joint.weight.untyped_storage().data_ptr()}:
            parent, _, name = path.rpartition(".")
            module.get_submodule(parent)._modules[name] = Joined(list(map(twin, parts)), groups)
    return module


def plain_state(bridge: Model) -> dict[str, Tensor]:
    """A bridge's weights as a plain Hugging Face model has them, with adapters merged and nothing quantised."""
    module, like = twin_of(bridge), next(bridge.parameters())
    state, merged = dict(module.state_dict()), ""
    for path, part in module.named_modules():
        if (merged and path.startswith(f"{merged}.")) or not (is_foreign(part) or isinstance(part, Joined)):
            continue
        merged = path
        layers = (inner for inner in part.modules() if isinstance(inner, nn.Embedding) or is_plain(inner))
        wraps = hasattr(part, "original_module")  # as PEFT does around a layer that it trains whole, or some rows of
        base: Any = next(layers, part) if wraps else getattr(part, "base_layer", part)
        if isinstance(base, nn.Embedding):
            embeddings = part(torch.arange(base.num_embeddings, device=like.device))
            state[f"{path}.weight"] = embeddings / getattr(base, "embed_scale", 1)  # Gemma's layer scales them
            continue
        if isinstance(part, Joined):
            base = bridge.original_model.get_submodule(path)
        linear = linear_of(part, base.nx if hasattr(base, "nx") else base.in_features, like)
        state[f"{path}.weight"] = linear.weight if hasattr(base, "nx") else linear.weight.T.contiguous()
        state[f"{path}.bias"] = linear.bias
    return state


def splits_an_adapter(bridge: Model) -> bool:
    """Whether the bridge computes with parts of a projection's weight, although that projection is more than those."""
    for block in bridge.blocks:
        for component in block._modules.get("attn"), block._modules.get("mlp"):
            if component is not None and vars(component).keys() & {"split_qkv_matrix", "split_gate_up_matrix"}:
                called = {part.name for name, part in component.submodules.items() if name not in ("qkv", "gate_up")}
                if any(name not in called and is_foreign(part) for name, part in twin(component).named_children()):
                    return True
    return False


def _split(bridge: Model) -> Iterator[tuple[str, int, list[Any]]]:
    """The path of each joint projection that the bridge has split, its number of groups, and its parts in order."""
    with suppress(UnsupportedModel):
        for block, layer in zip(bridge.blocks, anatomy_of(bridge).layers, strict=False):
            attention, mlp = block._modules.get("attn"), block._modules.get("mlp")
            if layer.heads and len(layer.heads.projections) == 1 and "split_qkv_matrix" in vars(attention or block):
                order = sorted(layer.heads.qkv.items(), key=lambda item: item[1].start)
                parts = [attention._modules[kind.name.lower()].original_component for kind, _ in order]
                yield order[0][1].path, order[0][1].groups, parts
            if layer.mlp and "split_gate_up_matrix" in vars(mlp or block):
                parts = [mlp._modules[name].original_component for name in ("gate", "in")]
                yield f"{layer.mlp.entry}.{vars(mlp).get('fused_attr', 'gate_up_proj')}", 1, parts


def linear_of(module: Any, d_in: int, like: Tensor) -> Linear:
    """What a projection computes, as a matrix and a bias. A plain layer's are views of its own.

    Any other layer is given the identity matrix, which shows its matrix with adapters and quantisation.
    """
    if is_plain(module):
        weight, bias = module.weight.detach(), None if module.bias is None else module.bias.detach()
        return Linear(weight.T if isinstance(module, nn.Linear) else weight, bias)
    if isinstance(module, Joined):
        parts: list[Any] = [linear_of(part, d_in, like) for part in module.parts]
        bias = None if parts[0].bias is None else module.join([part.bias for part in parts])
        return Linear(module.join([part.weight for part in parts]), bias)
    # A large multiple of the identity keeps the bias from swamping the matrix in half precision.
    with torch.inference_mode(False), torch.no_grad():
        inputs = torch.eye(d_in + 1, d_in, device=like.device, dtype=like.dtype) * 256
        outputs = module(inputs[None])[0]
        return Linear((outputs[:-1] - outputs[-1]) / 256, outputs[-1].clone())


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
    reused = not torch.is_grad_enabled() and scratch.holds(x) and x.is_contiguous()
    return in_place(activation, x) if reused else activation(x)
