"""Describe a TransformerLens model, and run it under hooks without leaving a trace."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from interventions.adapter.classifier import Classifier
from interventions.adapter.encoders import is_bridge, is_encoder, masked_logits
from interventions.errors import UnsupportedModel
from interventions.layers import Linear, Mlp, widen
from interventions.onednn import without_onednn
from interventions.sites import Kind, Point, Shape

Model = Any  # TransformerLens's classes and our Classifier, which share no base class across versions
Hook = tuple[str, Callable[..., Tensor | None]]
T = TypeVar("T")

# The largest `logit_gap` that rounding explains.
TOLERANCE = {torch.float64: 1e-4, torch.float32: 2e-3, torch.float16: 5e-2, torch.bfloat16: 2e-1}

_HOOKS = {
    Kind.RESIDUAL: "hook_resid_pre",
    Kind.Q: "attn.hook_q",
    Kind.K: "attn.hook_k",
    Kind.V: "attn.hook_v",
    Kind.HEAD: "attn.hook_z",
    Kind.MIDDLE: "hook_resid_mid",  # on a bridge this can be read, but a change reaches the MLP alone
    Kind.NEURON: "mlp.hook_post",
    Kind.MLP: "hook_mlp_out",
}


def name_of(model: Model) -> str:
    return str(model.cfg.model_name)


def shape_of(model: Model) -> Shape:
    """The dimensions of a causal language model, or of a BERT-style encoder or classifier. Others are refused."""
    if not (hasattr(model, "cfg") and hasattr(model, "run_with_hooks")):
        raise TypeError(
            f"Expected a HookedTransformer, HookedEncoder or TransformerBridge, not a {type(model).__name__}. "
            "Load one with circuits.load(name_or_folder)."
        )
    labels, model = (model.labels, model.encoder) if isinstance(model, Classifier) else ((), model)
    cfg = model.cfg
    if next(model.parameters()).is_meta:
        raise UnsupportedModel(
            f"The first weights of {name_of(model)} are offloaded. Put them on a device in device_map."
        )
    causal = cfg.attention_dir == "causal" and hasattr(model, "blocks")
    if is_bridge(model):  # on 3.x it calls BERT causal
        original = model.original_model
        generates = not hasattr(original, "can_generate") or original.can_generate()
        causal = causal and generates and getattr(model.adapter, "supports_causal_loss", True)
    if not (causal or is_encoder(model)):
        raise UnsupportedModel(
            f"{name_of(model)} is neither a causal language model nor a masked BERT or RoBERTa. Use one of those. "
            "Open a sequence classifier with circuits.load(folder)."
        )
    return Shape(
        n_layers=cfg.n_layers,
        n_heads=cfg.n_heads,
        n_kv_heads=cfg.n_key_value_heads or cfg.n_heads,
        d_model=cfg.d_model,
        d_head=cfg.d_head,
        d_mlp=0 if cfg.attn_only else cfg.d_mlp,
        d_vocab=cfg.d_vocab,
        n_ctx=cfg.n_ctx,
        parallel=bool(cfg.parallel_attn_mlp),
        causal=causal,
        labels=labels,
        output_hook="hook_resid_post" if causal or is_bridge(model) else "hook_normalized_resid_post",
    )


def hook_name(point: Point, shape: Shape) -> str:
    """TransformerLens's name for a point."""
    if point == shape.final:
        return f"blocks.{point.layer - 1}.{shape.output_hook}"
    return f"blocks.{point.layer}.{_HOOKS[point.kind]}"


def mlp_input_hooks(layer: int, mlp: Mlp) -> dict[str, Linear]:
    """The hooks on the projections with which an MLP reads the stream."""
    name = f"blocks.{layer}.mlp.hook_pre"
    return {name: mlp.up} if mlp.gate is None else {name: mlp.gate, f"{name}_linear": mlp.up}


def probe_tokens(model: Model) -> Int[Tensor, "1 pos"]:
    """A short row of arbitrary tokens."""
    shape = shape_of(model)
    return (7 + 101 * torch.arange(min(6, shape.n_ctx), device=next(model.parameters()).device))[None] % shape.d_vocab


def logit_gap(ours: Float[Tensor, "... vocab"], theirs: Float[Tensor, "... vocab"]) -> float:
    """The root-mean-square gap between centred logits, as a share of their spread."""
    ours, theirs = (widen(logits) - widen(logits).mean(-1, keepdim=True) for logits in (ours, theirs))
    return float((ours - theirs).norm() / theirs.norm().clamp_min(1e-30))


def same_logits(ours: Float[Tensor, "... vocab"], theirs: Float[Tensor, "... vocab"]) -> bool:
    return ours.shape == theirs.shape and logit_gap(ours, theirs) <= TOLERANCE.get(ours.dtype, 0)


class Verdicts(Generic[T]):
    """Remembers the outcome of a probe of each model, until its weights are moved, replaced or changed in place."""

    def __init__(self) -> None:
        self._known: WeakKeyDictionary[Model, tuple[object, T]] = WeakKeyDictionary()

    def get(self, model: Model, probe: Callable[[], T]) -> T:
        state = [(p.data_ptr(), p.dtype, 0 if p.is_inference() else p._version) for p in model.parameters()]
        if model not in self._known or self._known[model][0] != state:
            self._known[model] = state, probe()
        return self._known[model][1]


def _modules(model: Model) -> list[nn.Module]:
    # A bridge keeps the Hugging Face model outside its own module tree.
    body = model.encoder if isinstance(model, Classifier) else model
    inner = body.original_model.modules() if is_bridge(body) else ()
    return list(dict.fromkeys([*model.modules(), *inner]))


def has_user_hooks(model: Model) -> bool:
    """Whether the model carries TransformerLens or plain PyTorch hooks that the libraries did not put there."""
    libraries = ("transformer_lens.", "transformers.", "accelerate.")
    for module in _modules(model):
        handles = [*vars(module).get("fwd_hooks", ()), *vars(module).get("bwd_hooks", ())]
        hooks: list[object] = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        hooks += [getattr(handle, "user_hook", None) if handle.is_permanent else None for handle in handles]
        if not all((getattr(hook, "__module__", None) or "").startswith(libraries) for hook in hooks):
            return True
    return False


class _Reached(Exception):
    """Carries an activation out of a forward pass."""


def _stop(activation: Tensor, hook: object) -> None:
    raise _Reached(activation)


class Runner:
    """Runs a model in evaluation mode with extra hooks. Its mode and its own hooks are restored afterwards."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._points = dict(model.hook_dict)
        self._modules = _modules(model)
        self._padding = None if shape_of(model).causal else getattr(model.tokenizer, "pad_token_id", None)

    def __call__(
        self,
        tokens: Int[Tensor, "batch pos"],
        real: Bool[Tensor, "batch pos"],
        hooks: Iterable[Hook] = (),
        first: Iterable[Hook] = (),
        until: str | None = None,
    ) -> Float[Tensor, "batch ... width"]:
        """The logits, or the activation at the hook `until`, where the run then stops.

        `hooks` run after the model's own hooks on the same point, and `first` before them.
        """
        hooks = [*hooks, (until, _stop)] if until else hooks
        fired: dict[str, bool] = {}
        if self._padding is not None:
            tokens = tokens.masked_fill(~real, self._padding)
        with ExitStack() as stack:
            stack.enter_context(self._evaluating())
            for group, prepend in ((first, True), (hooks, False)):
                for name, function in group:
                    stack.enter_context(self._attached(name, function, prepend, fired))
            with torch.device(tokens.device), without_onednn(next(self.model.parameters())):
                try:
                    if is_encoder(self.model):
                        logits = masked_logits(self.model, tokens, real.long())
                    else:
                        logits = self.model(tokens, attention_mask=real.long())
                except _Reached as reached:
                    (logits,) = reached.args
        if silent := [name for name, ran in fired.items() if not ran]:
            raise UnsupportedModel(
                f"The hook {silent[0]} of {name_of(self.model)} never runs, so that site cannot be read or "
                "changed. Choose other sites, such as the residual stream."
            )
        return logits

    @contextmanager
    def without_user_hooks(self) -> Iterator[None]:
        """Set the model's own TransformerLens hooks aside, to probe the model itself."""
        held = {point: (point._forward_hooks, point.fwd_hooks) for point in self._points.values() if point.fwd_hooks}
        try:
            for point in held:
                point._forward_hooks, point.fwd_hooks = OrderedDict(), []
            yield
        finally:
            for point, hooks in held.items():
                point._forward_hooks, point.fwd_hooks = hooks

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        training = [module for module in self._modules if module.training]
        try:
            for module in training:
                module.training = False
            yield
        finally:
            for module in training:
                module.training = True

    @contextmanager
    def _attached(
        self, name: str, function: Callable[..., Tensor | None], prepend: bool, fired: dict[str, bool]
    ) -> Iterator[None]:
        fired[name] = False
        if name not in self._points:
            raise UnsupportedModel(
                f"{name_of(self.model)} has no hook {name}. Choose other sites, such as the residual stream."
            )

        def tracked(activation: Tensor, hook: object) -> Tensor | None:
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
