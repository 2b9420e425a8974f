"""Run a TransformerLens model under hooks without leaving a trace."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import Any

from jaxtyping import Bool, Float, Int
from torch import Tensor

from interventions.core.errors import Reached, UnsupportedModel
from interventions.model.anatomy.encoders import is_encoder, masked_logits
from interventions.model.anatomy.outline import (
    Hook,
    Model,
    body_of,
    modules_of,
    name_of,
    scaled_by_length,
    shape_of,
    without_cache,
)
from interventions.model.anatomy.state import each_row_alone, evaluating, making_tensors_on
from interventions.model.loading.verifying import faithful
from interventions.model.running.forward_calls import ForwardCall, declaring
from interventions.tensors.devices import own_turn
from interventions.tensors.layers import with_flat_memory


def _stop(activation: Tensor, hook: object) -> None:
    raise Reached(activation)


class Runner:
    """Runs a model in evaluation mode with extra hooks. Its mode and its own hooks are restored afterwards.

    If TransformerLens's version of a model is not right, the one that runs is `faithful(model)`.
    """

    def __init__(self, model: Model) -> None:
        shape = shape_of(model)
        self.model = model = faithful(model)
        self._rotary = scaled_by_length(body_of(model).original_model) if shape.by_length else []
        self._points = dict(model.hook_dict)
        self._modules = modules_of(model)
        self._padding = None if shape.causal else getattr(model.tokenizer, "pad_token_id", None)

    @own_turn()
    def __call__(
        self,
        tokens: Int[Tensor, "batch pos"],
        real: Bool[Tensor, "batch pos"],
        hooks: Iterable[Hook] = (),
        first: Iterable[Hook] = (),
        until: str | None = None,
        *,
        call: ForwardCall | None = None,
        caching: Mapping[str, Any] | None = None,
    ) -> Float[Tensor, "batch ... width"]:
        """The logits, or the activation at the hook `until`, where the run then stops.

        `hooks` run after the model's own hooks on the same point, and `first` before them. In generation, `call`
        is what hooks are told of this pass, and `caching` has the keywords that give the model its key-value cache.
        """
        hooks = [*hooks, (until, _stop)] if until else hooks
        fired: dict[str, bool] = {}
        if self._padding is not None:
            tokens = tokens.masked_fill(~real, self._padding)
        with ExitStack() as stack:
            stack.enter_context(evaluating(self._modules))
            stack.enter_context(each_row_alone([] if caching else self._rotary, real))
            stack.enter_context(declaring(call or ForwardCall(tokens, real)))
            for group, prepend in ((first, True), (hooks, False)):
                for name, function in group:
                    stack.enter_context(self._attached(name, function, prepend, fired))
            with making_tensors_on(tokens.device), with_flat_memory(tokens.device):
                try:
                    if is_encoder(self.model):
                        logits = masked_logits(self.model, tokens, real.long())
                    else:
                        logits = self.model(
                            tokens, attention_mask=real.long(), **(caching or without_cache(self.model))
                        )
                except Reached as reached:
                    if until is None:  # one of the caller's hooks has ended the run
                        raise
                    (logits,) = reached.args
        if silent := [name for name, ran in fired.items() if not ran]:
            raise UnsupportedModel(
                f"The hook {silent[0]} of {name_of(self.model)} never runs, so that site cannot be read or "
                "changed. Choose other sites, such as the residual stream."
            )
        return logits

    @contextmanager
    def _attached(
        self, name: str, function: Callable[..., Tensor | None], prepend: bool, fired: dict[str, bool]
    ) -> Iterator[None]:
        fired[name], thread = False, get_ident()
        if name not in self._points:
            raise UnsupportedModel(
                f"{name_of(self.model)} has no hook {name}. Choose other sites, such as the residual stream."
            )

        def tracked(activation: Tensor, hook: object) -> Tensor | None:
            if get_ident() != thread:  # the user runs the model directly, in another thread
                return None
            fired[name] = True
            return function(activation, hook=hook)

        point = self._points[name]
        point.add_hook(tracked, prepend=prepend)
        handle = point.fwd_hooks[0 if prepend else -1]
        try:
            yield
        finally:
            handle.hook.remove()
            point.fwd_hooks[:] = [other for other in point.fwd_hooks if other is not handle]
