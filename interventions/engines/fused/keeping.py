"""Keep a model's fused layers from one call to the next, so that the second has no set-up.

They are used again only if no module, setting or place in memory has changed. An edit to the weights' values needs no
care, since the layers compute with views of them. In between, they hold the model's own parameters in place of those
views, so `model.to("cpu")` still frees a GPU.
"""

from typing import Any, cast
from weakref import finalize

from torch import Tensor, nn

from interventions.engines.fused.own_layers import OwnLayers
from interventions.model import Model
from interventions.model.anatomy.outline import modules_of
from interventions.tensors.layers import Scratch

_NAME = "_fused_layers"
_VALUES = bool, int, float, str


class _Shelf(dict[str, Any]):
    """It lies on the model, so that the two are freed together. A copy or a pickle of the model gets an empty one."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Shelf, ()


def own_layers(model: Model, user: object) -> OwnLayers:
    """The model's layers, which are the `user`'s alone for as long as that exists."""
    modules, shelf = modules_of(model), cast(dict[str, Any], vars(model)).setdefault(_NAME, _Shelf())
    state, kept = _state(modules), shelf.pop("kept", None)
    if kept is None or kept[0] != state:
        layers = OwnLayers(model, Scratch())
        kept = state, layers, _slots(layers, modules)
    _, layers, slots = kept
    for module, name, weight in slots:
        module._parameters[name] = weight.detach() if weight.requires_grad else weight

    def put_back() -> None:
        layers.rest()
        for module, name, weight in slots:
            module._parameters[name] = weight
        # The layers have copies of some weights that were made in inference mode, and those could go stale.
        if not any(weight.is_inference() for weight in _weights(modules)):
            shelf["kept"] = kept

    finalize(user, put_back).atexit = False
    return layers


def _weights(modules: list[nn.Module]) -> list[Tensor]:
    return [weight for module in modules for weight in module._parameters.values() if weight is not None]


def _slots(layers: OwnLayers, modules: list[nn.Module]) -> list[tuple[Any, str, Tensor]]:
    """Each place where the layers hold a weight, with the model's parameter that it is a view of."""

    def place(weight: Tensor) -> object:
        return weight.device, weight.data_ptr(), weight.shape, weight.stride()

    own = {place(weight): weight for weight in _weights(modules) if type(weight) is nn.Parameter}
    return [
        (module, name, own[place(weight)])
        for module in layers.shell.modules()
        for name, weight in module._parameters.items()
        if weight is not None and type(weight) in (nn.Parameter, Tensor) and place(weight) in own
    ]


def _state(modules: list[nn.Module]) -> list[object]:
    """All that the layers have copied from these modules. They hold the old objects, so no `id` can come up twice."""
    found: list[object] = [(id(weight), weight.data_ptr(), weight.dtype) for weight in _weights(modules)]
    configs = {}
    for module in modules:
        found.append(id(module))
        if not type(module).__module__.startswith("transformer_lens."):
            settings = vars(module)
            found += [_token(value) for name, value in settings.items() if name != "training"]
            found += map(id, module._buffers.values())
            if hasattr(config := settings.get("config"), "_attn_implementation"):
                configs[id(config)] = config
    return found + [_token(value) for config in configs.values() for value in vars(config).values()]


def _token(value: object) -> object:
    return value if isinstance(value, _VALUES) else id(value)
