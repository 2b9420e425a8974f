"""Changed backward passes: RelP (Rezaei Jafari et al. 2025, arXiv 2508.21258) and GIM (Edin et al. 2025).

A gradient describes the model very near one run, and a patch goes far from it. These rules replace some derivatives by
ones that hold further away. The forward pass, and so every activation and the metric, stays as it is.

| Part                | RelP                     | GIM                                                     |
|---------------------|--------------------------|---------------------------------------------------------|
| A norm's divisor    | Constant                 | Constant                                                |
| An activation       | Has the slope act(x) / x | Unchanged                                               |
| A gated product     | Half for each factor     | Half for each factor                                    |
| Attention's pattern | Unchanged                | Softmax at temperature 2; a quarter to queries and keys |
| Attention's values  | Unchanged                | Half                                                    |

RelP's code also has a rule that holds the pattern constant. We leave it out, since the published correlations are
those without it. With it, the one for MLPs on IOI falls from 0.99 to -0.09.

Norms, activations and products are recognised by the torch functions that they call, so no code lists families.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from interventions.tensors.layers import widen

_AWAY_FROM_ZERO = 1e-6
_ACTIVATION_MODULES = ("transformers.activations", "torch.nn.modules.activation")


@dataclass(frozen=True)
class Rules:
    """Where one of the methods differs from the other.

    Attributes:
        identity: Whether activations have the slope act(x) / x. Routers and sigmoid gates are then constants.
        temperature: Of the softmax that attention's gradient goes back through, if that is not the true one.
        to_scores: The share of the gradient that queries and keys get.
        to_values: The share that values get.
    """

    identity: bool
    temperature: float | None
    to_scores: float
    to_values: float


RULES = {"relp": Rules(True, None, 1, 1), "gim": Rules(False, 2, 1 / 4, 1 / 2)}


def is_activation(module: nn.Module) -> bool:
    """Softmaxes and sigmoids are left out, since a model uses those as gates."""
    return type(module).__module__ in _ACTIVATION_MODULES and not isinstance(module, nn.Softmax | nn.Sigmoid)


def with_gradient_of(value: Tensor, stand_in: Tensor) -> Tensor:
    """Exactly `value`, which is differentiated as if it were `stand_in`."""
    return _Substitute.apply(value.detach(), stand_in) if stand_in.requires_grad else value.detach()


def scaled_back(x: Tensor, share: float) -> Tensor:
    """Exactly `x`, which passes on only this share of its gradient."""
    if share == 0:
        return x.detach()
    return x if share == 1 or not x.requires_grad else with_gradient_of(x, x * share)


class _Substitute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, stand_in: Tensor) -> Tensor:
        return value.clone()  # the model may go on to change it in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


class Following(TorchFunctionMode):
    """While this is entered, norms, activations and gated products get the derivatives of `rules`."""

    def __init__(self, rules: Rules) -> None:
        super().__init__()
        self.rules, self._pauses = rules, 0

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Let ordinary derivatives hold for a while, as they must in the user's hooks."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    @contextmanager
    def in_modules(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """Follow the rules, and treat each of these activation modules as one function, however it is written."""

        def before(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            self._pauses += 1

        def after(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            output = self._activated(inputs[0], output)
            self._pauses -= 1
            return output

        with ExitStack() as stack:
            for module in modules:
                stack.callback(module.register_forward_pre_hook(before).remove)
                stack.callback(module.register_forward_hook(after).remove)
            with self:
                yield

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        if self._pauses or not isinstance(output, Tensor) or not output.requires_grad:
            return output
        match func.__name__:
            case "layer_norm" | "rms_norm":
                return _normed(func is F.layer_norm, output, *args, **(kwargs or {}))
            case "rsqrt" | "sqrt":
                return output.detach()
            case "pow" | "__pow__" if isinstance(args[-1], float) and abs(args[-1]) == 0.5:
                return output.detach()
            case "gelu" | "gelu_tanh" | "silu":
                return self._activated(args[0], output)
            case "softmax" | "sigmoid" if self.rules.identity:
                return output.detach()
            case "mul" | "__mul__" if _is_gated_product(*args):
                return scaled_back(output, 1 / 2)
        return output

    def _activated(self, x: Tensor, output: Tensor) -> Tensor:
        if not self.rules.identity or not x.requires_grad:
            return output
        wide = widen(x.detach())
        slope = output.detach() / (wide + torch.full_like(wide, _AWAY_FROM_ZERO).copysign(wide))
        return with_gradient_of(output, x * slope.to(x.dtype))


def _normed(
    centres: bool,
    output: Float[Tensor, "... width"],
    x: Float[Tensor, "... width"],
    normalized_shape: tuple[int, ...],
    weight: Tensor | None = None,
    *others: Any,
    **named: Any,
) -> Float[Tensor, "... width"]:
    """The output of one of torch's own norms, with its divisor held constant."""
    axes, wide = tuple(range(-len(normalized_shape), 0)), widen(x)
    eps = named.get("eps", others[centres] if len(others) > centres else None)
    if centres:
        wide = wide - wide.mean(axes, keepdim=True)
    variance = wide.detach().square().mean(axes, keepdim=True)
    gain = (variance + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return with_gradient_of(output, (wide * (gain if weight is None else gain * weight.detach())).to(output.dtype))


def _is_gated_product(first: object, second: object = None) -> bool:
    """Whether two vectors of activations are multiplied. x * sigmoid(x) is one activation, and no such product."""
    if not isinstance(first, Tensor) or not isinstance(second, Tensor) or first.shape != second.shape:
        return False
    return all(x.grad_fn is not None and "Sigmoid" not in x.grad_fn.name() for x in (first, second))
