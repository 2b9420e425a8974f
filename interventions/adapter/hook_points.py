"""Make TransformerLens hooks of functions that read or change an activation or an attention pattern."""

from collections.abc import Callable
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from interventions.adapter.encoders import Classifier, is_bridge
from interventions.adapter.model import Hook, Model, hook_name, shape_of
from interventions.errors import UnsupportedModel
from interventions.sites import Kind, Point, Shape

Activation = Float[Tensor, "batch pos unit width"]


def watching_hook(layer: int, watch: Callable[[Tensor], None]) -> Hook:
    """A hook that shows `watch` a layer's pattern, with the edits of the hooks before it."""
    return _pattern(layer), lambda pattern, hook: watch(vars(pattern).get("edited", pattern))


def _pattern(layer: int) -> str:
    return f"blocks.{layer}.attn.hook_pattern"


def editing_hooks(model: Model, layer: int, edit: Callable[[Tensor], Tensor], real: Tensor | None) -> list[Hook]:
    """Hooks that make a layer attend by `edit(pattern)`. `real` is the run's attention mask, if it is known."""
    if shape_of(model).causal or not is_bridge(model.encoder if isinstance(model, Classifier) else model):
        return [(_pattern(layer), lambda pattern, hook: edit(pattern))]

    # An encoder's bridge shows its pattern only after using it, so the heads' outputs are computed again.
    inputs: dict[str, Tensor] = {}

    def note(name: str, value: Tensor, hook: object) -> None:
        inputs[name] = value

    def attend(z: Tensor, hook: object) -> Tensor:
        q, k, v = (inputs.pop(name).transpose(1, 2) for name in "qkv")
        padding = inputs.pop("tokens") == model.tokenizer.pad_token_id if real is None else ~real
        scores = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(padding.to(z.device)[:, None, None], -torch.inf)
        pattern = scores.softmax(-1)
        if (z.transpose(1, 2) - pattern @ v).norm() > max(1e-3, 8 * torch.finfo(z.dtype).eps) * z.norm():
            raise ValueError(
                f"The heads of layer {layer} are not what their attention gives. In an encoder, list drain after "
                "hooks on queries, keys and values and before those on heads, mask the padding, and use eval()."
            )
        inputs["pattern"] = pattern = edit(pattern)
        return (pattern @ v).transpose(1, 2)

    def show(pattern: Tensor, hook: object) -> None:
        vars(pattern)["edited"] = inputs.pop("pattern")  # the bridge warns of any change to the pattern itself

    name = f"blocks.{layer}.attn.hook_"
    noting = {"embed.hook_in": "tokens", **{name + part: part for part in "qkv"}}
    return [*((at, partial(note, key)) for at, key in noting.items()), (name + "z", attend), (_pattern(layer), show)]


def by_unit(activation: Float[Tensor, "batch pos ..."], point: Point, shape: Shape) -> Activation:
    """An activation as TransformerLens gives it, with its units on an axis of their own."""
    units, width = shape.axes(point)
    if activation.ndim < 3 or activation.shape[2:].numel() != units * width:
        experts = " An MLP that has experts or flattens the batch has no such site: use over='mlps'."
        raise UnsupportedModel(
            f"{hook_name(point, shape)} has shape {tuple(activation.shape)}, but [batch, pos] and "
            f"{units} x {width} values were expected. Keep the batch axis, and use values from this model."
            + experts
            * (point.kind is Kind.NEURON)
        )
    return activation.reshape(*activation.shape[:2], units, width)


def at_point(point: Point, shape: Shape, function: Callable[[Activation], Activation | None]) -> Hook:
    """A hook that shows `function` the activation at `point`, and uses its result unless that is None."""

    def hook_function(activation: Tensor, hook: object) -> Tensor | None:
        changed = function(by_unit(activation, point, shape))
        return None if changed is None else changed.reshape(activation.shape)

    return hook_name(point, shape), hook_function
