"""Turn a function on `[batch, pos, unit, width]` into a TransformerLens hook."""

from collections.abc import Callable

from jaxtyping import Float
from torch import Tensor

from interventions.adapter import Hook, hook_name
from interventions.errors import UnsupportedModel
from interventions.sites import Kind, Point, Shape

Activation = Float[Tensor, "batch pos unit width"]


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
