"""What we set for the length of one run, and then put back: a model's mode, the user's hooks, and rotary scaling."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from interventions.model.anatomy.outline import Model, modules_of

_LIBRARIES = ("transformer_lens.", "transformers.", "accelerate.", "interventions.model.")
_TABLES = ("_forward_hooks", "_forward_pre_hooks")


@contextmanager
def evaluating(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Turn dropout off. Afterwards each module is in the mode that it was in, whatever was set meanwhile."""
    modes = [(module, module.training) for module in modules]
    try:
        for module, _ in modes:
            vars(module)["training"] = False
        yield
    finally:
        for module, training in modes:
            vars(module)["training"] = training


def making_tensors_on(device: torch.device) -> AbstractContextManager[object]:
    """Make this torch's default device. That slows every operation, so it is left alone if it is already."""
    return nullcontext() if torch.get_default_device() == device else device


def _package(function: object) -> str:
    function = getattr(function, "func", function)  # the libraries use `functools.partial` too
    return getattr(function, "__module__", None) or ""


def _is_users(function: object) -> bool:
    """One of our hook functions is the user's too, although its code is ours. Only those have a description."""
    return hasattr(function, "description") or not _package(function).startswith(_LIBRARIES)


def _handles(module: nn.Module, direction: str) -> list[Any]:
    """The user's TransformerLens hooks on a hook point. TransformerLens's own are all permanent."""
    handles = vars(module).get(f"{direction}_hooks", ())
    return [handle for handle in handles if not handle.is_permanent or _is_users(getattr(handle, "user_hook", None))]


def _keys(module: nn.Module) -> set[int]:
    """The keys of the user's forward hooks in PyTorch's tables."""
    plain = {key for table in _TABLES for key, function in vars(module)[table].items() if _is_users(function)}
    return plain | {handle.hook.id for handle in _handles(module, "fwd")}


def hooked_modules(model: Model) -> list[nn.Module]:
    """The modules that carry TransformerLens or plain PyTorch hooks which the libraries did not put there."""
    return [module for module in modules_of(model) if _keys(module) or _handles(module, "bwd")]


def has_user_hooks(model: Model) -> bool:
    return bool(hooked_modules(model))


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(_handles(module, "bwd"))


def has_foreign_hooks(module: nn.Module) -> bool:
    """Whether it has a hook that is neither one of our hook functions nor TransformerLens's own caching.

    Those of ours that say that they rewrite an activation count too.
    """
    if any(getattr(function, "rewrites", False) for function in hook_functions(module)):
        return True
    plain = [function for table in _TABLES for function in vars(module)[table].values()]
    packages = [_package(function) for function in [*plain, *hook_functions(module)]]
    return any(not package.startswith((*_LIBRARIES, "interventions.")) for package in packages)


def hook_functions(module: nn.Module) -> list[object]:
    """The functions that the user has added to a hook point."""
    return [_unwrapped(getattr(handle, "user_hook", None)) for handle in _handles(module, "fwd")]


def carried_hooks(model: Model) -> list[tuple[str, Any]]:
    """The user's hooks on the model, with the name of the place of each."""
    modules, found = hooked_modules(model), list[tuple[str, Any]]()
    paths = {module: path.replace("._original_component", "") for path, module in model.named_modules() if modules}
    for module in modules:
        name = vars(module).get("name") or paths.get(module) or type(module).__name__
        plain = [function for table in _TABLES for function in vars(module)[table].values() if _is_users(function)]
        found += [(name, function) for function in [*hook_functions(module), *plain]]
        backward = [_unwrapped(getattr(handle, "user_hook", None)) for handle in _handles(module, "bwd")]
        found += [(f"the gradient of {name}", function) for function in backward]
    return found


def _unwrapped(function: object) -> object:
    """TransformerLens 4 wraps a hook, to see whether it fires, in a function that has it as a default argument."""
    defaults = getattr(function, "__defaults__", None)
    if defaults and callable(defaults[0]) and _package(function).startswith("transformer_lens."):
        return _unwrapped(defaults[0])
    return function


def user_hook_keys(model: Model) -> set[int]:
    """What `without_user_hooks` knows the model's present hooks by."""
    return {key for module in hooked_modules(model) for key in _keys(module)}


@contextmanager
def without_user_hooks(model: Model, but: Iterable[int] = ()) -> Iterator[None]:
    """Set the user's forward hooks aside, to probe the model itself. Those with the keys in `but` stay."""
    held: list[tuple[nn.Module, str, object]] = []
    try:
        for module in hooked_modules(model):
            keys, attributes = _keys(module).difference(but), vars(module)
            for table in _TABLES:
                held.append((module, table, attributes[table]))
                attributes[table] = OrderedDict(item for item in attributes[table].items() if item[0] not in keys)
            if "fwd_hooks" in attributes:
                held.append((module, "fwd_hooks", attributes["fwd_hooks"]))
                attributes["fwd_hooks"] = [handle for handle in attributes["fwd_hooks"] if handle.hook.id not in keys]
        yield
    finally:
        for module, name, value in held:
            vars(module)[name] = value


@contextmanager
def each_row_alone(modules: Sequence[nn.Module], real: Bool[Tensor, "row pos"]) -> Iterator[None]:
    """Make these rotary embeddings treat each row of a right-padded batch as if it were alone.

    LongRoPE and dynamic scaling would choose their frequencies by the longest prompt in the batch.
    """

    def by_row(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        named = dict(zip(("x", "position_ids", "layer_type"), args, strict=False)) | kwargs
        positions = named.pop("position_ids")
        lengths, which = real.sum(1).to(positions.device).unique(return_inverse=True)
        module.forward(**named, position_ids=positions * 0)  # dynamic scaling remembers the longest prompt until this
        tables = [module.forward(**named, position_ids=positions.clamp(max=length - 1)) for length in lengths]
        return tree_map(lambda *each: torch.stack([table[0] for table in each])[which], *tables)

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(by_row, with_kwargs=True))
        yield
