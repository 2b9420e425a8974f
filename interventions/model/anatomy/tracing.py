"""Run a Hugging Face model once on a few tokens, and note what each of its modules took and gave."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from interventions.core.errors import UnsupportedModel
from interventions.model.anatomy import interface
from interventions.model.anatomy.copies import is_foreign, is_plain, twin
from interventions.model.anatomy.encoders import encodes_text


@dataclass(eq=False)
class Call:
    """One call of the module at `path`. `given` and `result` are copies of its main input and output."""

    path: str
    module: Any
    given: Tensor | None
    result: Tensor | None = None
    outputs: int = 0  # the length of the tuple that it returned, or 0 for a tensor
    inner: list["Call"] = field(default_factory=list)
    again: Callable[[Tensor], Any] | None = None  # calls the module on another main input, with the same arguments
    attended: "Attended | None" = None
    after_attention: bool = False  # whether the module that made this call had already attended
    columns: dict[str, Tensor] = field(default_factory=dict)  # what its input uses after that, as in `Attended`

    def walk(self) -> list["Call"]:
        """This call and all that it made, in the order in which they began."""
        return [self, *(call for child in self.inner for call in child.walk())]


@dataclass(frozen=True)
class Attended:
    """What went through the attention interface, or into the softmax of an encoder that does not use that.

    For each of q, k and v, `columns` has the projections of the module's input that it is computed from, by path,
    and which of their outputs it uses.
    """

    qkv: tuple[Float[Tensor, "1 head pos d_head"], ...]
    z: Float[Tensor, "1 pos head d_value"]
    options: dict[str, Any]
    columns: tuple[dict[str, Bool[Tensor, " d_out"]], ...]


def is_projection(module: nn.Module) -> bool:
    """Whether a module is a linear layer, perhaps with an adapter or quantised."""
    return is_plain(module) or is_foreign(module) or isinstance(module, nn.Linear)


def main_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("hidden_states")


def with_input(x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return ((x, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": x})


def main_output(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) and output else output


def with_output(x: Tensor, output: Any) -> Any:
    return (x, *output[1:]) if isinstance(output, tuple | list) else x


def same(first: Tensor | None, second: Tensor | None) -> bool:
    """Whether two activations hold the same numbers, although one may have its batch flattened."""
    if first is None or second is None or first.numel() != second.numel() or first.shape[-1:] != second.shape[-1:]:
        return False
    return torch.equal(first.flatten(), second.flatten().to(first))


def traced(module: nn.Module, tokens: Int[Tensor, "1 pos"]) -> Call:
    """The tree of calls of a twin of `module`. What happens inside a projection is left out."""
    interface.register()
    with torch.inference_mode(False), torch.no_grad(), torch.device(tokens.device):
        tracer = _Tracer()
        model = twin(module, interface.WHOLE if uses_interface(module) else None)
        tracer.attach("", model)
        at_softmax = encodes_text(getattr(module, "config", None)) and not uses_interface(module)
        with interface.Softmaxes(tracer.softmax) if at_softmax else nullcontext():
            model(tokens.clone(), use_cache=False)
    tracer.finished = True
    return tracer.stack[0].inner[0]


def uses_interface(module: Any) -> bool:
    """Whether the code of any of a model's modules looks its attention function up in transformers' interface."""
    classes = {type(part) for part in module.modules()}
    forwards = (getattr(vars(kind).get("forward"), "__globals__", {}) for each in classes for kind in each.__mro__)
    return any("ALL_ATTENTION_FUNCTIONS" in names and "PreTrainedModel" in names for names in forwards)


class _Tracer:
    def __init__(self) -> None:
        self.stack = [Call("", nn.Identity(), None)]
        self.outputs: list[tuple[Call, Tensor]] = []  # of the projections, as leaves of an autograd graph
        self.finished = False

    def attach(self, path: str, module: nn.Module) -> None:
        vars(module)["forward"] = partial(self._call, path, module, module.forward)
        vars(module)["attend"] = self._attend
        if not is_projection(module):
            for name, child in module.named_children():
                self.attach(f"{path}.{name}".lstrip("."), child)

    def _call(self, path: str, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.finished:
            return forward(*args, **kwargs)

        def again(x: Tensor) -> Any:
            positional, named = with_input(x, args, kwargs)
            return main_output(forward(*positional, **named))

        parent = self.stack[-1]
        call = Call(path, module, _copy(main_input(args, kwargs)), again=again)
        call.after_attention = parent.attended is not None
        parent.inner.append(call)
        self.stack.append(call)
        # Gradients are on where they can lead from a projection to the attention interface.
        projects = is_projection(module)
        if projects and call.after_attention:
            call.columns = _columns(main_input(args, kwargs), self._projections_of(parent))
        with torch.set_grad_enabled(not projects and bool(path)):
            output = forward(*args, **kwargs)
        self.stack.pop()
        call.result, call.outputs = _copy(main_output(output)), len(output) if isinstance(output, tuple) else 0
        if projects and isinstance(output, Tensor) and same(call.given, parent.given):
            self.outputs.append((call, output.detach().requires_grad_()))
            output = self.outputs[-1][1].clone()
        return output

    def _projections_of(self, call: Call) -> dict[str, Tensor]:
        return {made.path: leaf for made, leaf in self.outputs if made in call.inner}

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **options: Any) -> Any:
        z, pattern = interface.attention(q.detach(), k.detach(), v.detach(), attention_mask, options)
        if not self.finished:
            call, own = self._attending()
            columns = tuple(_columns(x, own) for x in (q, k, v))
            call.attended = Attended((q.detach(), k.detach(), v.detach()), z.clone(), options, columns)
        return z, pattern

    def softmax(self, scores: Float[Tensor, "1 head query key"], softmax: Callable[[Tensor], Tensor]) -> Tensor:
        """Early tokens' scores for late ones depend on the queries of the former and on the keys of the latter.

        The values are the rest of what the module has projected. Each side has several tokens, since in half precision
        one token's gradient can cancel to exactly zero.
        """
        call, own = self._attending()
        early, late = slice(scores.shape[2] // 2), slice(scores.shape[2] // 2, None)
        queries, keys = (_columns(scores[0, :, early, late], own, tokens) for tokens in (early, late))
        values = {}
        for path, output in own.items():
            unused = output.new_zeros(output.shape[-1], dtype=torch.bool)
            if (rest := ~(queries.get(path, unused) | keys.get(path, unused))).any():
                values[path] = rest
        if not len(queries) == len(keys) == len(values) == 1:
            raise UnsupportedModel(f"{call.path} does not attend by one projection each for queries, keys and values")
        columns = queries, keys, values
        projected = [own[path].detach()[..., used] for each in columns for path, used in each.items()]
        q, k, v = (x.unflatten(-1, (scores.shape[1], -1)).transpose(1, 2) for x in projected)
        pattern = softmax(scores.detach())
        call.attended = Attended((q, k, v), (pattern.to(v) @ v).transpose(1, 2), {}, columns)
        return pattern

    def _attending(self) -> tuple[Call, dict[str, Tensor]]:
        """The call that attends now, and the outputs of the projections of its input, by path."""
        call = self.stack[-1]
        if call.attended is not None:
            raise UnsupportedModel(f"{call.path} attends more than once")
        return call, self._projections_of(call)


def _columns(x: Tensor, outputs: dict[str, Tensor], tokens: slice = slice(None)) -> dict[str, Bool[Tensor, " d_out"]]:
    """Which of each projection's outputs `x` depends on, at these tokens."""
    if not outputs or not x.requires_grad:
        return {}
    weights = torch.arange(x.numel(), device=x.device).cos().view(x.shape).to(x)
    gradients = torch.autograd.grad(x, list(outputs.values()), weights, retain_graph=True, allow_unused=True)
    pairs = zip(outputs, gradients, strict=True)
    used = {path: (found != 0).flatten(0, -2)[tokens].any(0) for path, found in pairs if found is not None}
    return {path: columns for path, columns in used.items() if columns.any()}


def _copy(x: Any) -> Tensor | None:
    return x.detach().clone() if isinstance(x, Tensor) else None
