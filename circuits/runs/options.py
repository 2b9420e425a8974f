"""The keywords that the methods share, and their defaults."""

import inspect
from collections.abc import Callable, Collection, Sequence
from functools import wraps
from numbers import Integral
from typing import Any, ParamSpec, TypedDict, TypeVar, Unpack

import torch

from circuits.files import PathLike
from circuits.metrics import MetricLike
from circuits.tasks import Task
from interventions.core.errors import unknown
from interventions.tensors.devices import own_turn

P = ParamSpec("P")
R = TypeVar("R")


class RunOptions(TypedDict, total=False):
    """The keywords that say how the work is done. The evaluations of whole texts take these too."""

    engine: str
    checkpoint: PathLike | None
    seed: int
    progress: bool


class Options(RunOptions, total=False):
    """The keywords that the methods share. A method's signature shows which of them it takes, and its defaults.

    Attributes:
        positions: `"all"` at once, `"last"`, a token index, a slot, or several joined by `+`. With `"each"`
            or a list, every position gets scores of its own, named like `a9.h7@3` and `a9.h7@subject`.
        metric: A name from `circuits.metrics`, or a function `metric(logits, batch)`. None follows the task: it is
            `"logit_diff"` if the task has wrong answers, `"log_prob"` if it has only answers, and otherwise `"kl"`.
        source: What a patched site is set to: `"corrupt"`, `"zero"`, `"mean"` or `"position_mean"`.
        direction: `"noise"` runs the clean prompts. `"denoise"` runs the corrupt ones, with clean sources.
        reference: The task whose clean prompts give the means. By default that is the task itself.
        engine: `"auto"`, `"fused"` or `"hooks"`.
        precision: `"full"` does every product in float32, or in float64 if the model is. `"fast"` multiplies only the
            differences from the unpatched run, in half precision, which rounds an effect by about 1% of itself.
            `"auto"` is fast for a model in half precision, and full for any other.
        batch_size: The pairs in a batch. By default it follows from a memory budget, and scores do not depend on it.
            In a method that trains, it is the pairs in a step.
        checkpoint: A `.safetensors` file. Progress is saved there, and the same call resumes from it.
        seed: Seeds the bootstrap, and any random draws of the method.
        progress: Whether to show a progress bar.
    """

    positions: str | int | Sequence[str | int] | None
    metric: MetricLike | None
    source: str
    direction: str
    reference: Task | None
    precision: str
    batch_size: int | None


DEFAULTS: Options = {
    "positions": "all",
    "metric": None,
    "source": "corrupt",
    "direction": "noise",
    "reference": None,
    "engine": "auto",
    "precision": "auto",
    "batch_size": None,
    "checkpoint": None,
    "seed": 0,
    "progress": True,
}


def takes_options(
    without: Collection[str] = (), **defaults: Unpack[Options]
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorate a method whose signature ends in `**options: Unpack[Options]`.

    The method then gets a value for every option, from `defaults` or `DEFAULTS` where the user gives none. Its
    signature lists them, so `help` and notebooks show them, and it refuses the options in `without`. It waits for
    its `own_turn`, and can take gradients even if it is called in inference mode.
    """

    def decorate(method: Callable[P, R]) -> Callable[P, R]:
        signature = inspect.signature(method)
        *own, _ = signature.parameters.values()
        refused = {*without, "precision"} if "engine" in without else without
        taken = [name for name in DEFAULTS if name not in refused and name not in signature.parameters]
        shared: dict[str, Any] = {name: {**DEFAULTS, **defaults}[name] for name in taken}
        listed = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=shared[name]) for name in taken]
        valid = [parameter.name for parameter in own + listed]
        positional = [parameter.name for parameter in own if parameter.kind is not parameter.KEYWORD_ONLY]

        @wraps(method)
        def call(*arguments: P.args, **keywords: P.kwargs) -> R:
            for name in keywords.keys() - valid:
                raise TypeError(f"{method.__name__}: {unknown('keyword', name, valid)}")
            _check_order(method.__name__, positional, arguments)
            with own_turn(), torch.inference_mode(False):
                return method(*arguments, **{**shared, **keywords})

        vars(call)["__signature__"] = signature.replace(parameters=own + listed)
        return call

    return decorate


def _check_order(method: str, names: Sequence[str], arguments: Sequence[object]) -> None:
    """Raise if an argument that was given by position is plainly meant for another parameter."""
    order = f"{method} takes ({', '.join(names)}) by position"
    if len(arguments) > len(names):
        extra = arguments[len(names)]
        raise TypeError(f"{order}. Give {extra!r:.40} by name, as with metric= and every other keyword.")
    over = dict(zip(names, arguments, strict=False)).get("over")
    if "size" in names and isinstance(over, Integral):
        raise TypeError(f"{order}, so {over} was taken for the sites. Pass size={over}.")
