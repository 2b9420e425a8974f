"""Check TransformerLens's version of a model against the Hugging Face model itself.

Comparing our two engines cannot catch what both would inherit from TransformerLens, such as an adapter that it drops
or an option of the configuration that it ignores.
"""

import math
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from interventions.core.errors import UnsupportedModel
from interventions.core.sites import QKV, RARE, Kind
from interventions.model.anatomy.copies import for_wrapping
from interventions.model.anatomy.encoders import is_bridge, is_encoder
from interventions.model.anatomy.outline import (
    Model,
    Verdicts,
    anatomy_of,
    body_of,
    hook_name,
    modules_of,
    name_of,
    probe_tokens,
    shape_of,
    without_cache,
)
from interventions.model.anatomy.state import evaluating, has_user_hooks, without_user_hooks
from interventions.model.anatomy.tracing import main_output, with_output
from interventions.model.anatomy.twins import splits_an_adapter, twin_of
from interventions.model.loading.peft_adapters import adapters_of, check_adapters, check_no_new_adapter
from interventions.tensors.devices import full_precision
from interventions.tensors.layers import distance, epsilon, precision_of, widen

# The largest `logit_gap` that rounding explains in most models. For the others, `agree` measures it.
TOLERANCE = {torch.float64: 1e-4, torch.float32: 5e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}

_REMEDY = "Merge any adapter, load it unquantised and in float32, or try another version of TransformerLens."

_faults: Verdicts[str | None] = Verdicts()
_stand_ins: Verdicts[Model | None] = Verdicts()
_lacking: WeakKeyDictionary[Model, bool] = WeakKeyDictionary()


def logit_gap(ours: Float[Tensor, "... vocab"], theirs: Float[Tensor, "... vocab"]) -> float:
    """The root-mean-square gap between centred logits, as a share of their spread."""
    ours, theirs = (widen(logits) - widen(logits).mean(-1, keepdim=True) for logits in (ours, theirs.to(ours.device)))
    return distance(ours, theirs)


def agree(ours: Tensor, theirs: Tensor, model: Model) -> bool:
    """Whether two computations of a model's logits differ by no more than its rounding explains."""
    if ours.shape != theirs.shape:
        return False
    gap = logit_gap(ours, theirs)
    dtype = next(model.parameters()).dtype
    return gap <= TOLERANCE.get(dtype, 0) or gap <= 2 * _rounding(model, epsilon(precision_of(model, dtype)))


@torch.no_grad()
@full_precision()
def _rounding(model: Model, size: float) -> float:
    """How far a model's logits move when each block's output is off by one rounding. Pythia's move a lot."""
    tokens = probe_tokens(model)
    if is_bridge(model) and not is_encoder(model):
        module = _reference(model)
        lists = [part for part in module.modules() if isinstance(part, nn.ModuleList)]
        blocks = next((part for part in lists if len(part) == model.cfg.n_layers), nn.ModuleList())
        with torch.device(tokens.device):
            return _moved(blocks, size, lambda: module(tokens, use_cache=False).logits)
    return _moved(body_of(model).blocks, size, lambda: plain_logits(model, tokens))


def _reference(bridge: Model) -> Any:
    """The Hugging Face model. In float16 its plain attention can overflow, as Pythia's does, where torch's does not."""
    module, tokens = twin_of(bridge), probe_tokens(bridge)
    if module.dtype != torch.float16 or not _has_anatomy(bridge):
        return module
    with torch.device(tokens.device):
        return module if module(tokens, use_cache=False).logits.isfinite().all() else twin_of(bridge, "sdpa")


def _moved(blocks: Iterable[nn.Module], size: float, run: Callable[[], Tensor]) -> float:
    generator = torch.Generator("cpu").manual_seed(0)

    def jolt(module: nn.Module, args: Any, output: Any) -> Any:
        x = main_output(output)
        noise = torch.randn(x.shape, generator=generator, device="cpu").to(x.device)
        return with_output((widen(x) * (1 + noise * size)).to(x.dtype), output)

    before = run()
    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.register_forward_hook(jolt))
        return logit_gap(run(), before)


@torch.no_grad()
def plain_logits(model: Model, tokens: Int[Tensor, "batch pos"], **options: Any) -> Tensor:
    """A TransformerLens model's logits, without dropout or the user's hooks."""
    with evaluating(modules_of(model)), without_user_hooks(model), torch.device(tokens.device):
        return model(tokens, **without_cache(model), **options)


def fault_of(model: Model) -> str | None:
    """How TransformerLens's version of a causal model departs from its Hugging Face model, if it does."""
    if not is_bridge(model) or not shape_of(model).causal or getattr(model, "_weights_processed", False):
        return None
    return _faults.get(model, lambda: _fault(model))


@torch.no_grad()
@full_precision()
def _fault(bridge: Model) -> str | None:
    if not hasattr(bridge.original_model, "can_generate"):  # TransformerLens's own model, which has no original
        return None
    if splits_an_adapter(bridge):
        return "it leaves out the adapter or the quantisation of a joint projection"
    tokens = probe_tokens(bridge)
    with torch.device(tokens.device):
        theirs = _reference(bridge)(tokens, use_cache=False).logits
    try:
        ours = plain_logits(bridge, tokens, attention_mask=torch.ones_like(tokens))  # as in every run of ours
    except (RuntimeError, AssertionError, AttributeError, TypeError) as error:
        return f"it fails to run ({type(error).__name__}: {error})"
    if not theirs.isfinite().all() or agree(ours, theirs, bridge) or _has_edited_parts(bridge):
        return None
    if not ours.isfinite().all():
        return "its logits overflow"
    return f"its logits are off by {logit_gap(ours, theirs):.2g} of their spread"


def _has_edited_parts(bridge: Model) -> bool:
    """Whether the user has changed the bridge's copies of q, k and v, in a model whose twin cannot take them over."""
    if _has_anatomy(bridge):
        return False
    for block in bridge.blocks:
        attention = block._modules.get("attn")
        if attention is not None and "split_qkv_matrix" in vars(attention):
            with torch.random.fork_rng(devices=[]):
                fresh = attention.split_qkv_matrix(attention.original_component)
            for name, part in zip("qkv", fresh, strict=True):
                held = attention._modules[name].original_component
                if not all(map(torch.equal, held.parameters(), part.parameters())):
                    return True
    return False


def _has_anatomy(bridge: Model) -> bool:
    try:
        return bool(anatomy_of(bridge))
    except UnsupportedModel:
        return False


def faithful(model: Model) -> Model:
    """The model itself if TransformerLens's version of it is right, and otherwise a plain bridge on the same weights.

    A plain bridge also stands in for one that lacks the hooks of some sites.
    """
    if is_bridge(body_of(model)):
        check_layers(body_of(model).original_model, name_of(model))
    if not is_bridge(model):
        return model
    fault = fault_of(model)
    if fault is None and (not _lacks_hooks(model) or has_user_hooks(model)):
        return model
    wrong = _departure(model, fault)
    if has_user_hooks(model):
        raise UnsupportedModel(f"{wrong} Load it with circuits.load, and add your hooks to what that returns.")

    def made() -> Model | None:
        other = stand_in(model)
        if fault and other is not None:
            remedy = "Our methods run the Hugging Face model. For a model to run yourself, use circuits.load."
            warnings.warn(f"{wrong} {remedy}", stacklevel=2)
        return other

    other = _stand_ins.get(model, made)
    if fault and other is None:
        raise UnsupportedModel(f"{wrong} {_REMEDY}")
    return model if other is None else other


def corrected(bridge: Model) -> Model:
    """For `load`: the bridge if it is right, and otherwise a plain one in its place."""
    check_layers(bridge.original_model, name_of(bridge))
    fault = None
    with suppress(UnsupportedModel):  # a method says what is wrong with a model that is not causal
        fault = fault_of(bridge)
    if fault is None:
        return with_all_hooks(bridge)
    other = stand_in(bridge)
    if other is None:
        raise UnsupportedModel(f"{_departure(bridge, fault)} {_REMEDY}")
    return other


def with_all_hooks(bridge: Model) -> Model:
    """A plain bridge in place of one that has no hooks for a mixer or the like. Hook functions need those by name."""
    with suppress(UnsupportedModel):
        if shape_of(bridge).points(*RARE) and _lacks_hooks(bridge):
            return stand_in(bridge) or bridge
    return bridge


def _departure(bridge: Model, fault: str | None) -> str:
    return f"TransformerLens's version of {name_of(bridge)} is not the Hugging Face model: {fault}."


def check_layers(module: nn.Module, name: str) -> None:
    """Refuse a Hugging Face model whose layers go wrong in ways that a probe of a few tokens would not show."""
    check_adapters(adapters_of(module).values(), name)
    check_no_new_adapter(module, name)
    if any(map(_rounds_by_batch, module.modules())):
        raise UnsupportedModel(
            f"How the 8-bit layers of {name} round depends on the whole batch. So a prompt's logits depend on other "
            "prompts and on its own later tokens, and small effects would be noise. Load it in 4 bits or in bfloat16, "
            "or with BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0), which rounds each token by itself."
        )


def _rounds_by_batch(layer: nn.Module) -> bool:
    """bitsandbytes looks for outliers in all tokens, and torch's dynamic quantisation takes one scale for all."""
    has_outliers = getattr(vars(layer).get("state"), "threshold", 0) > 0
    return has_outliers or type(layer).__module__.startswith("torch.ao.nn.quantized.dynamic")


def _lacks_hooks(bridge: Model) -> bool:
    """Whether a site has no hook, or one that holds something else, such as Qwen 3.5's queries with their gates."""
    shape = shape_of(bridge)
    if not (shape.causal and shape.unusual):
        return False
    if bridge not in _lacking:
        points = shape.points(*QKV, Kind.HEAD, Kind.MLP, *RARE)
        expected = {hook_name(point, shape): math.prod(shape.axes(point)) for point in points}
        tokens, widths = probe_tokens(bridge), {}

        def note(name: str, module: nn.Module, args: Any, output: Tensor) -> None:
            widths[name] = output.numel() // tokens.numel()

        with ExitStack() as stack:
            for name, point in bridge.hook_dict.items():
                if name in expected:
                    stack.enter_context(point.register_forward_hook(partial(note, name)))
            plain_logits(bridge, tokens)
        _lacking[bridge] = widths != expected
    return _lacking[bridge]


def stand_in(bridge: Model) -> Model | None:
    """A plain bridge with the name, tokenizer and weights of this one, if one can be made and is right."""
    from interventions.model.loading.plain_bridge import plain_bridge

    def set_up(cfg: Any) -> Any:
        for name in "tokenizer_prepends_bos", "tokenizer_appends_eos", "default_prepend_bos":
            setattr(cfg, name, getattr(bridge.cfg, name, None))
        return bridge.tokenizer

    try:
        with evaluating(bridge.original_model.modules()), torch.inference_mode(False):
            other = plain_bridge(for_wrapping(bridge.original_model), bridge.cfg.model_name, set_up)
    except UnsupportedModel:
        return None
    return None if fault_of(other) else other
