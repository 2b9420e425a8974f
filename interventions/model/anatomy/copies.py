"""Copy a Hugging Face model's tree of modules, but none of its weights.

A bridge replaces the layers of the model that it wraps, and the fused engine changes how layers are called. Both do so
on such a copy, so that the user's own object behaves as before.
"""

import copy
import sys
from collections.abc import Callable
from functools import cache, partial
from types import MethodType
from typing import Any

from torch import Tensor, nn

_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def is_plain(module: nn.Module) -> bool:
    """Whether a module is exactly `x @ weight + bias`, with a weight that can be read. `Conv1D` is GPT-2's."""
    from transformers.pytorch_utils import Conv1D

    forward = getattr(vars(module).get("_old_forward", module.forward), "__func__", None)
    if forward not in (nn.Linear.forward, Conv1D.forward):
        return False
    weight: Any = module.weight
    return type(weight) in (nn.Parameter, Tensor) and weight.is_floating_point() and not weight.is_meta


def is_foreign(module: nn.Module) -> bool:
    """Whether a module is a layer from another library, such as an adapter or a quantised projection."""
    kind: Any = type(module)
    if _belongs_to_a_model(kind) or is_plain(module) or hasattr(module, "config") or "Norm" in kind.__name__:
        return False
    return hasattr(module, "in_features") or any(True for _ in (*module.parameters(), *module.buffers()))


@cache
def _belongs_to_a_model(kind: type) -> bool:
    """Whether a class is one of torch's building blocks, or comes from a file that defines a Hugging Face model."""
    from transformers import PreTrainedModel

    origin = kind.__module__
    if origin.startswith(("torch.nn.modules.", "transformers.activations", "transformer_lens.", "interventions.")):
        return True
    defined = [value for value in vars(sys.modules.get(origin, sys)).values() if isinstance(value, type)]
    return any(issubclass(value, PreTrainedModel) and value.__module__ == origin for value in defined)


def for_wrapping(module: nn.Module) -> Any:
    """A copy for a bridge to take apart. It keeps the user's PyTorch hooks, and holds the user's own adapters.

    Adapters are shared and not copied, so that switching or merging them later shows in both models.
    """
    configs: dict[int, Any] = {}

    def copied(part: nn.Module) -> nn.Module:
        part = _unwrapped(part)
        if part is not module and is_foreign(part):
            return part
        new = _shallow(part, copied)
        _own_config(new, configs, partial(copy.deepcopy, memo=configs))
        return new

    return copied(module)


def twin(module: nn.Module, attention: str | None = None) -> Any:
    """A copy without a bridge's wrappers, hooks, dropout or gradients for its weights.

    `attention` names the function of transformers' attention interface that it is to use.
    """
    configs: dict[int, Any] = {}

    def settled(config: Any) -> Any:
        config = copy.copy(config)
        for name, inner in vars(config).items():  # a model that also reads images has one for its text
            if hasattr(inner, "_attn_implementation"):
                vars(config)[name] = configs.setdefault(id(inner), settled(inner))
        vars(config)["_output_attentions"] = False
        if attention is not None:
            vars(config)["_attn_implementation_internal"] = attention
        return config

    def copied(part: nn.Module) -> nn.Module:
        new = _shallow(_unwrapped(part), copied)
        new.training = False
        for table in _HOOK_TABLES:
            vars(new)[table].clear()
        weights: dict[str, Any] = new._parameters
        for name, weight in weights.items():
            if weight is not None and weight.is_inference() and weight.ndim == 1:
                weights[name] = weight.clone()  # autograd cannot go through a norm whose weight is of that kind
            elif weight is not None and weight.requires_grad:
                weights[name] = weight.detach()
        _own_config(new, configs, settled)
        return new

    return copied(module)


def _unwrapped(module: nn.Module) -> nn.Module:
    while (inner := module._modules.get("_original_component")) is not None:
        module = inner
    return module


def _shallow(module: nn.Module, child: Callable[[nn.Module], nn.Module]) -> nn.Module:
    """A new module with the same tensors, whose children are `child` of the old ones."""
    new = object.__new__(type(module))
    for name, value in vars(module).items():
        if name.startswith("_") and isinstance(value, dict | set):
            value = value.copy()
        # A device map replaces `forward` by a function that is tied to the old module.
        elif isinstance(value, MethodType) and value.__self__ is module:
            value = MethodType(value.__func__, new)
        elif isinstance(value, partial) and value.args[:1] and value.args[0] is module:
            value = partial(value.func, new, *value.args[1:], **value.keywords)
        vars(new)[name] = value
    for name, part in module._modules.items():
        new._modules[name] = None if part is None else child(part)
    return new


def _own_config(module: nn.Module, configs: dict[int, Any], copied: Callable[[Any], Any]) -> None:
    """Give a module a copy of its configuration. Modules that shared one still do."""
    config = vars(module).get("config")
    if hasattr(config, "_attn_implementation"):
        if id(config) not in configs:
            configs[id(config)] = copied(config)
        vars(module)["config"] = configs[id(config)]
