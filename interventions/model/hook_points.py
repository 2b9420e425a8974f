"""Make TransformerLens hooks of functions that read or change an activation."""

from collections.abc import Callable

from jaxtyping import Float
from torch import Tensor

from interventions.core.errors import UnsupportedModel
from interventions.core.sites import Kind, Point, Shape, Site
from interventions.model.outline import Hook, hook_name
from interventions.model.pattern_hooks import editing_hooks as editing_hooks, watching_hook as watching_hook

Activation = Float[Tensor, "batch pos unit width"]


def by_unit(activation: Float[Tensor, "batch pos ..."], point: Point, shape: Shape) -> Activation:
    """An activation as TransformerLens gives it, with its units on an axis of their own."""
    if point.kind is Kind.PATTERN:  # TransformerLens has the heads before the queries
        return activation.transpose(1, 2)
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
    if point.kind is Kind.PATTERN:  # it needs `pattern_hooks.at_pattern`, and a caller that knows of its keys
        raise ValueError(f"{Site(point)} is an attention pattern, which cannot be used here. Use the head's output.")

    def hook_function(activation: Tensor, hook: object) -> Tensor | None:
        changed = function(by_unit(activation, point, shape))
        return None if changed is None else changed.reshape(activation.shape)

    return hook_name(point, shape), hook_function
