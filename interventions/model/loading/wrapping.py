"""Put a bridge around a Hugging Face model that the user holds, without copying its weights or changing it."""

import copy
import warnings
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from interventions.core.errors import UnsupportedModel
from interventions.model.anatomy.copies import for_wrapping
from interventions.model.anatomy.encoders import (
    HEADLESS,
    Classifier,
    OwnHead,
    encodes_text,
    fills_masks,
    is_encoder,
    is_headless,
)
from interventions.model.anatomy.outline import Model, body_of, check_finite, check_kind, probe_tokens
from interventions.model.anatomy.state import evaluating
from interventions.model.loading.peft_adapters import KNOWN_ADAPTERS, adapters_of, check_adapters
from interventions.model.loading.verifying import agree, check_layers, fault_of, with_all_hooks
from interventions.tensors.devices import full_precision
from interventions.tensors.memory import ran_out

# The ways in which TransformerLens fails on a model that it does not know, or that is not built as it expects.
FAILURES = (ValueError, AssertionError, NotImplementedError, AttributeError, TypeError, LookupError, RuntimeError)
WITHOUT_PAD = "given_without_pad"  # noted on a tokenizer, so that `tokenizer_of` can give it back as it was


def inner_model(given: object) -> Any:
    """The Hugging Face model itself, which PEFT and `torch.compile` put wrappers around."""
    from transformers import PreTrainedModel

    parts = given.modules() if isinstance(given, nn.Module) and not hasattr(type(given), "run_with_hooks") else ()
    found = next((part for part in parts if isinstance(part, PreTrainedModel)), None)
    if found is None:
        raise TypeError(
            f"load takes a hub name, a folder or a Hugging Face model, not a {type(given).__name__}. "
            "A TransformerLens model needs no loading: give it to a method as it is."
        )
    return found


def classifies(config: Any) -> bool:
    return any(kind.endswith("ForSequenceClassification") for kind in config.architectures or ())


@full_precision()
def wrapped(given: nn.Module, name: str, tokenizer: Any, may_copy: bool = True) -> Model:
    """A bridge in evaluation mode on the weights of `given`, or a classifier around one.

    TransformerLens copies some joint projections to split them. That is not wanted if the user may change `given`.
    """
    module = inner_model(given)
    check_kind(module.config, name)
    for wrapper in given.modules():  # some kinds of adapter leave no trace in the model within
        check_adapters(adapters_of(wrapper).values(), name)
        if wrapper is module:
            break
    check_layers(module, name)
    check_finite(module, name)
    _keep_unpacked(module, name)
    with evaluating(given.modules()), torch.inference_mode(False):
        if encodes_text(module.config):
            model = _encoder(module, name, tokenizer, may_copy).eval()
        elif module.get_output_embeddings() is None or not module.can_generate():
            raise UnsupportedModel(
                f"A {type(module).__name__} gives no logits for the next token. Give a causal language model, as "
                "AutoModelForCausalLM loads it, or a text encoder of a family that AutoModelForMaskedLM knows."
            )
        else:
            model = _causal(module, name, tokenizer, may_copy).eval()
        if not is_headless(model):
            _check(model, given, name)
    vars(body_of(model).original_model)[KNOWN_ADAPTERS] = set(adapters_of(module))
    return model


def _keep_unpacked(module: nn.Module, name: str) -> None:
    """On some CPUs, bitsandbytes repacks 4-bit weights at their first use, for a kernel that gives no gradient."""
    for layer in module.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            if getattr(getattr(layer.weight, "quant_state", None), "packing_format_for_cpu", False):
                raise UnsupportedModel(
                    f"{name} has been run on this CPU, so bitsandbytes has repacked its 4-bit weights for a kernel "
                    "that rounds to bfloat16 and gives no gradients. Load it again, and pass it to circuits.load first."
                )
            vars(layer)["support_avx512bf16_for_cpu"] = False


def _causal(module: Any, name: str, tokenizer: Any, may_copy: bool) -> Model:
    """TransformerLens's own bridge has more hooks, so we take it if it is right."""
    from interventions.model.loading.plain_bridge import plain_bridge

    try:
        bridge = _own_bridge(for_wrapping(module), name, tokenizer)
        fault = fault_of(bridge)
    except FAILURES as error:
        unknown = "supported architecture" in str(error)
        bridge, fault = None, "it does not know the family" if unknown else f"{type(error).__name__}: {error!s:.100}"
    if bridge is not None and fault is None and (may_copy or _storages(bridge) <= _storages(module)):
        return with_all_hooks(bridge)
    try:
        return plain_bridge(for_wrapping(module), name, lambda cfg: _set_up(tokenizer, cfg))
    except UnsupportedModel as error:
        if bridge is not None and fault is None:
            return bridge
        raise UnsupportedModel(
            f"{name} cannot be run under hooks. TransformerLens cannot do it ({fault}), and nor can we ({error}). "
            "If it has an adapter, merge that first. Otherwise try a later version of TransformerLens."
        ) from error


def _storages(model: nn.Module) -> set[int]:
    return {weight.untyped_storage().data_ptr() for weight in model.parameters() if weight.ndim > 1}


def _own_bridge(module: Any, name: str, tokenizer: Any) -> Model:
    from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_from_module
    from transformer_lens.model_bridge.sources.transformers import determine_architecture_from_hf_config

    for part in module.modules():
        if hasattr(vars(part).get("config"), "_attn_implementation"):
            part.config._attn_implementation = "eager"  # the others do not show the pattern
    module.config.architectures = [type(module).__name__]
    architecture = determine_architecture_from_hf_config(module.config)
    with warnings.catch_warnings(action="ignore"):
        bridge = build_bridge_from_module(module, architecture, hf_config=module.config, model_name=name)
    bridge.tokenizer = _set_up(tokenizer, bridge.cfg)
    return bridge


def _set_up(tokenizer: Any, cfg: Any) -> Any:
    """A copy of the tokenizer that can pad. TransformerLens would read it again from disk, and lose added tokens."""
    from transformer_lens.model_bridge.sources._bridge_builder import detect_tokenizer_bos_eos

    if tokenizer is None:
        return None
    tokenizer = copy.deepcopy(tokenizer)
    vars(tokenizer)[WITHOUT_PAD] = tokenizer.pad_token is None
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token or tokenizer.convert_ids_to_tokens(0)
    cfg.tokenizer_prepends_bos, cfg.tokenizer_appends_eos = detect_tokenizer_bos_eos(tokenizer)
    return tokenizer


@torch.no_grad()
def _check(model: Model, given: nn.Module, name: str) -> None:
    """Raise unless the bridge computes what the user's object does."""
    module, tokens = inner_model(given), probe_tokens(model)
    options: dict[str, Any] = {"use_cache": False}
    if is_encoder(body_of(model)):
        options = {"attention_mask": torch.ones_like(tokens), "token_type_ids": torch.zeros_like(tokens)}

    def logits_of(each: nn.Module) -> Tensor:
        with evaluating(given.modules()), torch.device(tokens.device):
            return each(input_ids=tokens, **options).logits

    theirs = logits_of(given)
    with torch.device(tokens.device):
        ours = model(tokens, **options)
    if not theirs.isfinite().all() or agree(ours, theirs, model):
        return
    if module is not given and not agree(logits_of(module), theirs, model):
        raise UnsupportedModel(
            f"This {type(given).__name__} changes {name} from outside its layers, which our methods would leave out. "
            f"To study the model without that, give load the {type(module).__name__} within it."
        )
    if (attention := module.config._attn_implementation) != "eager":
        raise UnsupportedModel(
            f"With {attention} attention, {name} gives other logits than its plain definition, which is what we "
            "compute. That kernel may leave out a cap on the scores. Call model.set_attn_implementation('eager') first."
        )
    raise UnsupportedModel(
        f"Under hooks, {name} gives other logits than it does by itself. Its forward pass may have been changed, or "
        "may draw random numbers. Merge any adapter, and give load a model of one of transformers' own classes."
    )


def _encoder(module: Any, name: str, tokenizer: Any, ours: bool) -> Model:
    """A bridge around a text encoder. A sequence classifier keeps its head, and any other task's head is left out."""
    if fills_masks(module):
        return _encoder_bridge(module, name, tokenizer)
    own, head = for_wrapping(module), None
    if any(kind.__name__.endswith("ForSequenceClassification") for kind in type(module).__mro__):
        head = OwnHead(own)
        if ours and hasattr(own.base_model, "pooler"):  # the head has it now, but a user's hook may expect it here
            own.base_model.pooler = None
    encoder = _encoder_bridge(own.base_model, name, tokenizer)
    encoder.__dict__[HEADLESS] = True
    if head is None:
        return encoder
    return Classifier(encoder, head, map(own.config.id2label.get, range(own.config.num_labels)))


def _encoder_bridge(module: Any, name: str, tokenizer: Any) -> Model:
    """TransformerLens's own bridge has more hooks, so we take it for the families that it knows."""
    from interventions.model.loading.plain_bridge import plain_bridge

    with suppress(*FAILURES):
        return _own_bridge(_with_masked_word_head(for_wrapping(module)), name, tokenizer)
    try:
        return plain_bridge(for_wrapping(module), name, lambda cfg: _set_up(tokenizer, cfg))
    except FAILURES as error:
        if ran_out(error):
            raise
        raise UnsupportedModel(
            f"{name} cannot be run under hooks: {error}. Give another encoder, such as bert-base-cased."
        ) from error


def _with_masked_word_head(module: Any) -> Any:
    """TransformerLens knows only masked language models, so an encoder gets such a head, which is never used.

    This raises if TransformerLens does not know the family.
    """
    from transformer_lens.model_bridge.sources.transformers import determine_architecture_from_hf_config
    from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForMaskedLM

    if fills_masks(module):
        return module
    empty = copy.deepcopy(module.config)
    empty.num_hidden_layers, empty.architectures = 0, [MODEL_FOR_MASKED_LM_MAPPING[type(empty)].__name__]
    determine_architecture_from_hf_config(empty)
    masked = AutoModelForMaskedLM.from_config(empty).to(module.device, module.dtype)
    masked.config = module.config
    masked.get_output_embeddings().weight = module.get_input_embeddings().weight  # to take no memory of its own
    setattr(masked, masked.base_model_prefix, module)
    return masked
