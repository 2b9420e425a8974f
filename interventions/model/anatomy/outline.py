"""Describe a TransformerLens model: its name, its dimensions, the names of its hooks, and how it was processed."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from interventions.core.errors import UnsupportedModel
from interventions.core.rows import Tokens
from interventions.core.sites import Kind, Point, Shape
from interventions.model.anatomy.blocks import Anatomy, dissected
from interventions.model.anatomy.copies import twin
from interventions.model.anatomy.encoders import Classifier, encodes_text, is_bridge, is_encoder, is_headless
from interventions.tensors.devices import own_turn

Model = Any  # TransformerLens's classes and our Classifier, which share no base class across versions
Hook = tuple[str, Callable[..., Tensor | None]]
T = TypeVar("T")

REVISION = "_loaded_revision"  # where `load` notes the revision that it was asked for

# An owner, a model, and its revision or the number by which a study tells two models of one name apart.
_HUB_NAME = re.compile(r"([\w-][\w.-]*/)?[\w-][\w.-]*(@[\w./@-]+| \(\d+\))?")
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)  # quantised types are not checked
HOOKS = {
    Kind.RESIDUAL: "hook_resid_pre",
    Kind.Q: "attn.hook_q",
    Kind.K: "attn.hook_k",
    Kind.V: "attn.hook_v",
    Kind.MASK: "attn.hook_attn_scores",  # which the mask is applied to
    Kind.PATTERN: "attn.hook_pattern",
    Kind.HEAD: "attn.hook_z",
    Kind.ATTENTION: "hook_attn_out",
    Kind.MIDDLE: "hook_resid_mid",  # on a bridge this can be read, but a change reaches the MLP alone
    Kind.NEURON: "mlp.hook_post",
    Kind.MLP: "hook_mlp_out",
    # Only our plain bridge has the rest.
    Kind.MIXER_IN: "hook_resid_for_mixer",
    Kind.MIXER: "hook_mixer_out",
    Kind.ATTENTION_IN: "hook_resid_for_heads",
    Kind.GATE: "attn.hook_g",
    Kind.EMBEDDING_IN: "hook_resid_for_embedding",
    Kind.EMBEDDING: "hook_embedding_out",
}


def name_of(model: Model) -> str:
    """The name by which results and messages call a model."""
    name, revision = without_path(model.cfg.model_name), vars(model).get(REVISION)
    return f"{name}@{revision}" if revision else name


def without_path(source: object, elsewhere: bool = False) -> str:
    """A hub name as it is, and a folder by its own name alone, since results are shared and paths are private.

    A name such as `runs/final` is a folder if that exists. The disk says nothing about a name from `elsewhere`.
    """
    name = str(source)
    if not elsewhere and os.path.exists(name):
        name = os.path.abspath(name)
    if _HUB_NAME.fullmatch(name):
        return name
    return PureWindowsPath(name).name or name  # this kind of path knows both separators


def body_of(model: Model) -> Model:
    """The TransformerLens model itself, which a classifier holds as its encoder."""
    return model.encoder if isinstance(model, Classifier) else model


def shape_of(model: Model) -> Shape:
    """The dimensions of a causal language model, or of a text encoder or classifier. Others are refused."""
    if not (hasattr(model, "cfg") and hasattr(model, "run_with_hooks")):
        raise TypeError(
            f"Expected a HookedTransformer, HookedEncoder or TransformerBridge, not a {type(model).__name__}. "
            "Load one with circuits.load, which takes a name, a folder or a Hugging Face model."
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
        if is_bridge(model):
            check_kind(getattr(model.original_model, "config", None), name_of(model))
        raise UnsupportedModel(
            f"{name_of(model)} is neither a causal language model nor a masked one. If it is a text encoder with "
            "another head, such as a classifier, open it with circuits.load."
        )
    shape = Shape(
        n_layers=cfg.n_layers,
        n_heads=cfg.n_heads,
        n_kv_heads=cfg.n_key_value_heads or cfg.n_heads,
        d_model=cfg.d_model,
        d_head=cfg.d_head,
        d_mlp=0 if cfg.attn_only else cfg.d_mlp or 0,
        d_vocab=cfg.d_vocab,
        n_ctx=cfg.n_ctx,
        parallel=bool(cfg.parallel_attn_mlp),
        causal=causal,
        labels=labels,
        output_hook="hook_resid_post" if causal or is_bridge(model) else "hook_normalized_resid_post",
    )
    return _refined(shape, model) if is_bridge(model) else shape


def check_kind(config: Any, name: str) -> None:
    """Refuse an encoder-decoder, or a model of images or sound, by its Hugging Face configuration."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_MAPPING

    remedy = "Give a causal language model, such as gpt2, or a text encoder, such as bert-base-cased."
    if getattr(config, "is_encoder_decoder", False):
        raise UnsupportedModel(f"{name} is an encoder-decoder, and those are not supported. {remedy}")
    writes_text = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if writes_text or encodes_text(config) or type(config) not in MODEL_MAPPING:
        return
    inputs = getattr(MODEL_MAPPING[type(config)], "input_modalities", "text")
    if others := [each for each in ([inputs] if isinstance(inputs, str) else inputs) if each != "text"]:
        article = "an" if others[0][0] in "aeiou" else "a"
        raise UnsupportedModel(f"{name} is {article} {others[0]} model, and those are not supported. {remedy}")


def unused_parameters(model: Model) -> list[torch.nn.Parameter]:
    """The masked-word head of a classifier or a headless encoder. Where none was saved, each load draws another."""
    encoder = body_of(model)
    if not is_bridge(encoder) or (encoder is model and not is_headless(model)):
        return []
    used = {id(parameter) for parameter in encoder.original_model.base_model.parameters()}
    return [parameter for parameter in encoder.parameters() if id(parameter) not in used]


def hook_name(point: Point, shape: Shape) -> str:
    """TransformerLens's name for a point."""
    if point == shape.final:
        return f"blocks.{point.layer - 1}.{shape.output_hook}"
    return f"blocks.{point.layer}.{HOOKS[point.kind]}"


def arbitrary_tokens(count: int, d_vocab: int) -> Tokens:
    """Tokens from all over the vocabulary, for a probe."""
    return tuple((7 + 101 * pos) % d_vocab for pos in range(count))


def probe_tokens(model: Model) -> Int[Tensor, "1 pos"]:
    """A short row of arbitrary tokens."""
    length = min(6, model.cfg.n_ctx) if model.cfg.n_ctx > 0 else 6
    with torch.inference_mode(False):
        return torch.tensor([arbitrary_tokens(length, model.cfg.d_vocab)], device=next(model.parameters()).device)


def bos_id(tokenizer: Any) -> int | None:
    """The BOS token that a tokenizer was made with. Where there is none, TransformerLens has filled in the EOS."""
    if tokenizer is None or tokenizer.bos_token_id is None:
        return None
    filled_in = tokenizer.bos_token_id == tokenizer.eos_token_id and tokenizer.init_kwargs.get("bos_token") is None
    return None if filled_in else int(tokenizer.bos_token_id)


def output_count(model: Model) -> int:
    """How many logits a language model has. A home-made one may have fewer or more than it has input tokens."""
    count = getattr(model.cfg, "d_vocab_out", -1)
    return int(count if count > 0 else model.cfg.d_vocab)


def without_cache(model: Model) -> dict[str, bool]:
    """The keywords that keep a causal model's forward pass from building a key-value cache, which we never use."""
    return {"use_cache": False} if is_bridge(model) and hasattr(model.original_model, "can_generate") else {}


class Verdicts(Generic[T]):
    """Remembers what a probe of a model gives, or how it refuses the model, until the model's weights change."""

    def __init__(self) -> None:
        self._known: WeakKeyDictionary[Model, tuple[object, T | UnsupportedModel]] = WeakKeyDictionary()

    @own_turn()
    def get(self, model: Model, probe: Callable[[], T]) -> T:
        state: list[object] = []
        for module in modules_of(model):
            weights = [weight for weight in module._parameters.values() if weight is not None]
            state += [id(module), *((w.data_ptr(), w.dtype, 0 if w.is_inference() else w._version) for w in weights)]
        if model not in self._known or self._known[model][0] != state:
            check_finite(model)
            try:
                self._known[model] = state, probe()
            except UnsupportedModel as error:  # a new one, since the old one's traceback would keep the model alive
                self._known[model] = state, UnsupportedModel(*error.args)
        outcome = self._known[model][1]
        if isinstance(outcome, UnsupportedModel):
            raise UnsupportedModel(*outcome.args)
        return outcome


def check_finite(model: Model, called: str | None = None) -> None:
    """Raise if a weight is not a finite number. A probe would fail on it, and blame the architecture.

    For a plain Hugging Face model, say what it is `called`.
    """
    module = body_of(model).original_model if is_bridge(body_of(model)) else model
    for name, weight in module.named_parameters():
        if weight.dtype not in _FLOATS or weight.is_meta or not weight.numel() or type(weight.data) is not Tensor:
            continue
        if not torch.stack(weight.detach().aminmax()).isfinite().all():
            name = name.replace("._original_component", "")
            raise FloatingPointError(
                f"The weight {name} of {called or name_of(model)} is not finite. Load the model again, or "
                "take a checkpoint from before its training diverged."
            )


def modules_of(model: Model) -> list[nn.Module]:
    """All of a model's modules. A bridge keeps the Hugging Face model outside its own module tree."""
    body = body_of(model)
    found = [model, body.original_model] if is_bridge(body) else [model]
    seen = set(found)
    for module in found:  # this is many times faster than `modules()`, which builds every name
        children = [child for child in module._modules.values() if child is not None and child not in seen]
        seen.update(children)
        found += children
    return found


_anatomies: Verdicts[Anatomy] = Verdicts()
_first_seen: WeakKeyDictionary[Model, tuple[Anatomy | None, bool]] = WeakKeyDictionary()


def anatomy_of(model: Model) -> Anatomy:
    """Where the heads and MLPs are in a bridge's Hugging Face model. If they are not found, this raises."""
    bridge = body_of(model)
    return _anatomies.get(bridge, lambda: dissected(bridge.original_model, probe_tokens(bridge)))


def stream_classifier(model: Classifier) -> Callable[[Float[Tensor, "... d_model"]], Float[Tensor, "... label"]]:
    """A classifier's logits, from what leaves its last block at the first token. It raises if its head reads others."""
    if not getattr(model.head, "reads_first_token", False):
        raise UnsupportedModel("its head reads more than the first token")
    path = anatomy_of(model).closing if is_bridge(model.encoder) else None
    norm = nn.Identity() if path is None else twin(model.encoder.original_model.get_submodule(path))
    head = twin(model.head)
    return lambda x: head(norm(x.reshape(-1, 1, x.shape[-1])), None, None).reshape(*x.shape[:-1], -1)


def _refined(shape: Shape, bridge: Model) -> Shape:
    """A configuration gives one size for all layers. The layers themselves show where they differ."""
    if bridge not in _first_seen:
        anatomy = None
        with suppress(UnsupportedModel):
            anatomy = anatomy_of(bridge)
        _first_seen[bridge] = anatomy, bool(scaled_by_length(bridge.original_model))
    anatomy, by_length = _first_seen[bridge]
    if anatomy is None:
        return replace(shape, by_length=by_length)
    axes: dict[Point, tuple[int, int]] = {}
    for index, layer in enumerate(anatomy.layers):
        found = dict(layer.heads.axes) if layer.heads else {}
        found |= dict.fromkeys([*layer.inlets, *layer.sublayers], (1, shape.d_model))
        if layer.mlp:
            found |= {
                Kind.MLP_IN: (1, shape.d_model),
                Kind.NEURON: (layer.mlp.neurons, 1),
                Kind.MLP: (1, shape.d_model),
            }
        for kind in set(Kind) - {Kind.RESIDUAL, Kind.MASK, Kind.PATTERN, Kind.ATTENTION, Kind.MIDDLE}:
            axes[Point(index, kind)] = found.get(kind, (0, 1))
    mlps = [layer.mlp for layer in anatomy.layers if layer.mlp]
    heads = next((layer.heads.axes for layer in anatomy.layers if layer.heads), {Kind.HEAD: (1, 1)})
    shape = replace(
        shape,
        n_layers=len(anatomy.layers),
        n_heads=max(1, *(units for point, (units, _) in axes.items() if point.kind is Kind.HEAD)),
        n_kv_heads=heads.get(Kind.K, heads[Kind.HEAD])[0],
        d_head=heads[Kind.HEAD][1],
        d_mlp=max((mlp.neurons or shape.d_mlp or shape.d_model for mlp in mlps), default=0),
        parallel=any(mlp.parallel for mlp in mlps),
        by_length=by_length,
        keys_from=anatomy.keys_from,
    )
    unusual = {point: sizes for point, sizes in axes.items() if sizes != shape.axes(point)}
    return replace(shape, unusual=unusual)


def earliest_keys(model: Model, layer: int, queries: Int[Tensor, "..."]) -> Int[Tensor, "..."]:
    """The first position that a query at each of these positions can attend to, as in transformers' masks.

    In an encoder this may lie before the first token, since it also says how far the query sees ahead.
    """
    window, chunk = _limits(body_of(model), layer)
    if is_encoder(body_of(model)):
        return queries - (window or model.cfg.n_ctx)
    if window:
        return (queries - window + 1).clamp(min=0)
    return queries - queries % chunk if chunk else torch.zeros_like(queries)


def _limits(model: Model, layer: int) -> tuple[int | None, int | None]:
    """The size of the layer's sliding window, and that of its chunks. A layer that sees all tokens has neither."""
    if not is_bridge(model):
        return model.cfg.window_size if model.blocks[layer].attn.attn_type == "local" else None, None
    config = model.original_model.config.get_text_config()
    window, chunk = getattr(config, "sliding_window", None), getattr(config, "attention_chunk_size", None)
    kinds = getattr(config, "attention_layers", None) or getattr(config, "layer_types", None)
    if not kinds:
        return window, chunk
    if kinds[layer] == "local":
        return config.window_size, None
    return window if kinds[layer] == "sliding_attention" else None, chunk if "chunked" in kinds[layer] else None


def is_processed(model: Model) -> bool:
    """Whether TransformerLens has folded or centred any weights."""
    model = body_of(model)
    if is_bridge(model):
        return bool(getattr(model, "_weights_processed", False))
    embedding = model.W_E.detach()[:64].float()
    centred = bool(embedding.mean(1).abs().max() < 1e-3 * embedding.std())
    return centred or str(model.cfg.normalization_type).endswith("Pre") or _has_folded_values(model)


def _has_folded_values(model: Model) -> bool:
    """Folding leaves zeros in place of the value biases, beside an output bias that is not zero."""
    if is_bridge(model) and not is_processed(model):
        return False
    if model.cfg.original_architecture == "GPTNeoForCausalLM" and model.cfg.normalization_type == "LN":
        return False  # it is built so
    biases = [[getattr(block.attn, name, None) for block in model.blocks] for name in ("b_V", "b_O")]
    values, outputs = (any(bias is not None and bias.any() for bias in side) for side in biases)
    return outputs and not values


def check_unfolded(model: Model) -> None:
    if _has_folded_values(body_of(model)):
        raise UnsupportedModel(
            f"The value biases of {name_of(model)} are folded into its output biases, where a silenced head would "
            "still contribute. Load it with circuits.load, or with fold_value_biases=False."
        )


def ties_embeddings(model: Model) -> bool:
    embedding, unembedding = model.W_E, model.unembed.W_U.T
    return embedding.shape == unembedding.shape and torch.equal(embedding[:256], unembedding[:256].to(embedding.device))


def scaled_by_length(model: nn.Module) -> list[nn.Module]:
    """The rotary embeddings of a Hugging Face model whose frequencies depend on the prompt's length."""
    found = []
    for module in model.modules():
        kinds = vars(module).get("rope_type", "")  # a name, or one for each type of layer
        if any(
            "dynamic" in kind or kind == "longrope" for kind in (kinds.values() if isinstance(kinds, dict) else [kinds])
        ):
            found.append(module)
    return found
