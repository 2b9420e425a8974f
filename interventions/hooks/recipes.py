"""Say which hooks a result was made under, so that a reader can make them again.

    ablate(a1.h1, m1; source=zero; positions=last)
    steer(r6; vector=#3fa41c; scale=4; positions=all)

A description holds no prompts, paths or addresses. Tensors and caches are named by a hash of their values.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import Tensor

from interventions.core.positions import Slot
from interventions.core.sites import listed, read_site
from interventions.model import Hook, Model
from interventions.model.anatomy.state import carried_hooks
from interventions.spaces.features.selecting import choose, is_feature

Hooks = TypeVar("Hooks", bound=list[Hook])

_SHOWN = 32  # names in a list; a hash stands for the whole of a longer one


def described(model: Model, hooks: Iterable[Hook] = ()) -> list[str]:
    """One line for each hook function that the model carries or that is among `hooks`, and for each hook of your own.

    Your own is given by its name, as in `my_hook at blocks.3.hook_mlp_out`.
    """
    texts: dict[Callable[[], str], str] = {}
    counts = Counter[tuple[str, int]]()
    for name, function in [*carried_hooks(model), *hooks]:
        if not hasattr(function, "description"):
            counts[f"{_name(function)} at {name if isinstance(name, str) else _name(name)}", 0] += 1
            continue
        describe, index = function.description
        if describe not in texts:
            texts[describe] = describe()
        counts[texts[describe], index] += 1
    # One call of a hook function makes many hooks. It counts twice only if one of those is there twice.
    times: dict[str, int] = {}
    for (text, _), count in counts.items():
        times[text] = max(count, times.get(text, 0))
    return [text if count == 1 else f"{text}, {count} times" for text, count in times.items()]


def labelled(hooks: Hooks, name: str, sites: object = (), /, **settings: object) -> Hooks:
    """Give the hooks of one call their description. `sites` may map names to gates. Settings of None are left out.

    It is written only when it is asked for, since tensors may change in training and hashing them waits for the device.
    """
    points = [point for point, _ in hooks]

    def describe() -> str:
        parts = [f"{key}={_value(value, points)}" for key, value in settings.items() if value is not None]
        return f"{name}({'; '.join(filter(None, [_sites(sites), *parts]))})"

    for index, (_, function) in enumerate(hooks):
        vars(function)["description"] = describe, index
    return hooks


def _name(function: object) -> str:
    function = getattr(function, "func", function)  # of a `functools.partial`
    return getattr(function, "__qualname__", type(function).__qualname__).rpartition("<locals>.")[2]


def _sites(sites: object) -> str:
    if isinstance(sites, Mapping):
        return _joined([f"{_sites(names)}: {_value(gate, [])}" for names, gate in sites.items()])
    items = listed(sites)
    names = [str(read_site(item) or item) for item in items if not is_feature(item)]
    return _joined(names + [name for chosen in choose(items) for name in chosen.over])


def _joined(names: Sequence[str]) -> str:
    if len(names) <= _SHOWN:
        return ", ".join(names)
    whole = hashlib.sha256(repr(list(names)).encode()).hexdigest()[:6]
    return f"{', '.join(names[:3])} and {len(names) - 3:,} more #{whole}"


def _value(value: Any, points: Sequence[str]) -> str:
    if hasattr(value, "keys"):  # a cache, of which only the hooked activations matter
        used = []
        for point in points:
            with suppress(KeyError):
                used.append(value[point])
        return f"recorded {_hash(used)}"
    if isinstance(value, Tensor):
        if value.dtype == torch.bool:
            slot = Slot.of(value)
            return f"slot {slot.name}" if slot else f"mask {_hash([value])}"
        if value.numel() > 8 or value.ndim > 1:
            return _hash([value])
        value = value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str):
        return f"[{_joined([_value(each, points) for each in value])}]"
    return f"{value:.7g}" if isinstance(value, Real) else str(value)


def _hash(tensors: Iterable[Tensor]) -> str:
    found = hashlib.sha256()
    for tensor in tensors:
        found.update(tensor.detach().cpu().float().numpy().tobytes())
    return f"#{found.hexdigest()[:6]}"
