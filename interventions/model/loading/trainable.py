"""The Hugging Face modules that weights are trained on, and the way from a TransformerLens model to one and back.

Training and export need such a module: a `HookedTransformer` has no dropout and unties its embeddings, and a bridge has
replaced its module's layers. The module is made by transformers' own loader, from the model's weights, buffers and
settings. So it is what a reader of the saved files will get. Its `Layout` says where a head or a neuron is in it.
"""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from interventions.core.errors import UnsupportedModel
from interventions.core.rows import Rows, Tokens
from interventions.core.sites import Kind, Point, Shape
from interventions.model.anatomy.copies import is_foreign
from interventions.model.anatomy.encoders import encodes_text, has_segments, is_bridge, second_text
from interventions.model.anatomy.outline import REVISION, Model, bos_id, is_processed, name_of, probe_tokens, shape_of
from interventions.model.anatomy.state import has_user_hooks
from interventions.model.anatomy.twins import plain_state, twin_of
from interventions.model.hooked.weights import Weights, weights_of
from interventions.model.loading.opening import checked_device, known_to_hooked_transformer
from interventions.model.loading.pretrained import HUB_ERRORS, pretrained, quietly, unannounced
from interventions.model.loading.verifying import agree, faithful, plain_logits
from interventions.model.loading.wrapping import WITHOUT_PAD, wrapped
from interventions.tensors.devices import full_precision
from interventions.tensors.layers import Linear, Norm, epsilon, widen


def module_of(model: Model) -> Any:
    """A Hugging Face module with the model's weights. It shares their memory, so clone one before changing it.

    If TransformerLens has processed the weights, they are read again from where the model was loaded. Either way the
    module is checked against the model on a probe.
    """
    if not shape_of(model).causal:
        raise UnsupportedModel(f"{name_of(model)} is an encoder. Give a causal language model, such as gpt2.")
    if len({parameter.device for parameter in model.parameters()}) > 1:
        raise UnsupportedModel(f"{name_of(model)} is spread over devices. To train or export it, load it on one.")
    if has_user_hooks(model):
        raise UnsupportedModel(
            f"{name_of(model)} carries hooks, which are no part of its weights, so the new model would behave "
            "differently. Make this call outside `with model.hooks(...)`, or remove them first, as with "
            "model.reset_hooks(including_permanent=True). You can add them to the new model."
        )
    with unannounced(), quietly(), torch.no_grad(), torch.device("cpu"):
        for module in _candidates(model):
            if same_logits(module.eval().requires_grad_(False), model):
                return module
    raise UnsupportedModel(
        f"No Hugging Face model gives the logits of {name_of(model)}. It was built by hand, or changed after its "
        "weights were processed, or changed in a way that saved files can't hold. Start from "
        "circuits.load(name_or_folder), and change only its weights."
    )


@torch.no_grad()
@full_precision()
def same_logits(module: Any, model: Model) -> bool:
    """Whether a Hugging Face module computes what the model does, on a probe."""
    tokens = probe_tokens(model)
    expected = plain_logits(faithful(model), tokens)
    with torch.device(tokens.device):
        return agree(module(tokens, use_cache=False).logits, expected, model)


def model_of(module: Any, like: Model) -> Model:
    """A new model with the name and tokenizer of `like` and a copy of the weights of `module`, which it uses up."""
    import transformer_lens

    first, name = next(like.parameters()), like.cfg.model_name
    for parameter in module.parameters():
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    with unannounced(), quietly(), torch.device("cpu"):
        module = _copy_of(module, module.state_dict(), first, "eager").requires_grad_(True)
        if not is_bridge(like) and known_to_hooked_transformer(name):
            load = transformer_lens.HookedTransformer.from_pretrained_no_processing
            model = load(name, hf_model=module, device=str(first.device), dtype=first.dtype).eval()
            model.tokenizer = copy.deepcopy(like.tokenizer)  # as an argument, it might be read again from disk
            return model
        model = wrapped(module, name, like.tokenizer)
    if like.tokenizer is not None:
        vars(model.tokenizer)[WITHOUT_PAD] = vars(like.tokenizer).get(WITHOUT_PAD)
    return model


def tokenizer_of(model: Model) -> Any:
    """A copy of the model's tokenizer, without the BOS and the pad token that were filled in when it was loaded."""
    from transformers import AutoTokenizer

    if model.tokenizer is None:
        return None
    tokenizer = copy.deepcopy(model.tokenizer)
    without_pad = vars(tokenizer).get(WITHOUT_PAD)
    if without_pad is None and "add_bos_token" in tokenizer.init_kwargs:  # TransformerLens has set it up
        without_pad = tokenizer.init_kwargs.get("pad_token") is None
        with suppress(*HUB_ERRORS, ValueError), quietly():  # only its files know whether it added a BOS before
            where = {"revision": vars(model).get(REVISION), "trust_remote_code": False}
            saved = AutoTokenizer.from_pretrained(tokenizer.name_or_path, **where)
            if saved.is_fast and tokenizer.is_fast and saved.get_vocab().items() <= tokenizer.get_vocab().items():
                tokenizer.backend_tokenizer.post_processor = saved.backend_tokenizer.post_processor
    if without_pad and tokenizer.pad_token == tokenizer.eos_token:
        tokenizer.pad_token = None
    if vars(tokenizer).get(WITHOUT_PAD) is None and bos_id(tokenizer) is None:
        tokenizer.bos_token = None
    return tokenizer


def is_tied(module: Any) -> bool:
    """Whether its embedding and unembedding are one weight, whatever its configuration says."""
    embedding, unembedding = module.get_input_embeddings(), module.get_output_embeddings()
    if is_foreign(embedding) or is_foreign(unembedding):  # an adapter may change only one of them
        return False
    return embedding.weight.data_ptr() == unembedding.weight.data_ptr()


def tie(module: Any, tied: bool) -> None:
    """Make its embedding and unembedding one weight or two, and let its configuration say so."""
    embedding, unembedding = module.get_input_embeddings(), module.get_output_embeddings()
    if tied:
        unembedding.weight = embedding.weight
    elif is_tied(module):
        unembedding.weight = nn.Parameter(embedding.weight.detach().clone(), embedding.weight.requires_grad)
    for config in module.config, module.config.get_text_config():
        if getattr(config, "tie_word_embeddings", tied) != tied:
            config.tie_word_embeddings = tied


def _candidates(model: Model) -> Iterator[Any]:
    from transformers import AutoModelForCausalLM

    first = next(model.parameters())
    if is_bridge(model) and not is_processed(model):
        yield _copy_of(twin_of(model), plain_state(model), first)
        return
    name = model.original_model.config.name_or_path if is_bridge(model) else model.cfg.model_name
    sources = [name, getattr(model.tokenizer, "name_or_path", ""), getattr(model.cfg, "tokenizer_name", "")]
    for source in filter(None, dict.fromkeys(sources)):
        where = {"revision": vars(model).get(REVISION), "trust_remote_code": False}
        try:
            saved = AutoModelForCausalLM.from_pretrained(source, dtype=first.dtype, **where).to(first.device)
        except (*HUB_ERRORS, ValueError):
            continue
        with suppress(KeyError, RuntimeError, AttributeError, UnsupportedModel):  # of another shape, or family
            if not is_processed(model):
                yield _with_weights_of(model, saved)
        if _same_embeddings(saved, model):
            yield _copy_of(saved, saved.state_dict(), first)


def _with_weights_of(model: Model, saved: Any) -> Any:
    """The saved module with a `HookedTransformer`'s weights. Its embeddings stay tied unless they have come apart."""
    weights = weights_of(model)
    tie(saved, is_tied(saved) and torch.equal(weights.embedding, weights.unembedding.matrix.T))
    state = saved.state_dict() | _laid_out(weights, saved, shape_of(model))
    return _copy_of(saved, state, next(model.parameters()))


def _same_embeddings(saved: Any, model: Model) -> bool:
    """A probe has only a few tokens, so it would miss an edit to another's embedding, or to a later position's.

    Processing may have centred each embedding, and scaled them all alike.
    """

    def standard(table: Float[Tensor, "row d_model"]) -> Float[Tensor, "row d_model"]:
        centred = widen(table) - widen(table).mean(1, keepdim=True)
        return centred / centred.abs().mean()

    tables = [part.weight for part in saved.modules() if isinstance(part, nn.Embedding)]
    ours = [model.W_E, model.pos_embed.W_pos] if len(tables) == 2 and hasattr(model, "pos_embed") else [model.W_E]
    for theirs, own in zip(tables, ours, strict=False):
        if theirs.shape == own.shape:
            theirs, own = standard(theirs), standard(own)
            if (theirs - own).abs().max() > 16 * max(epsilon(saved.dtype), 1e-6) * theirs.abs().max():
                return False
    return True


def _copy_of(original: Any, state: dict[str, Tensor], like: Tensor, attention: str | None = None) -> Any:
    """What transformers loads from the original's settings and this state, with the type and device of `like`."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    config = copy.deepcopy(original.config)
    config.output_attentions = False
    vars(config).pop("quantization_config", None)
    if getattr(config, "attn_logit_softcapping", None):
        attention = "eager"  # torch's kernel would leave the cap out
    config._attn_implementation = attention
    standard = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), type(original))
    kind = standard if isinstance(original, standard) else type(original)  # a reader will not have the user's subclass
    state = {name: value.clone() if value.is_inference() else value.detach() for name, value in state.items()}
    module, report = kind.from_pretrained(
        None, config=config, state_dict=state, dtype=like.dtype, device_map=like.device, output_loading_info=True
    )
    if report["missing_keys"]:
        raise UnsupportedModel(
            f"A {kind.__name__} needs the weight {min(report['missing_keys'])}, which this model lacks. Undo any "
            "change to its layers, such as pruning or a parametrisation, and load it again."
        )
    for buffer in module.buffers():  # a forward pass may write to one
        buffer.data = buffer.data.clone()
    module.generation_config = copy.deepcopy(original.generation_config)
    module.name_or_path = module.config.name_or_path = original.config.name_or_path
    tie(module, is_tied(original))
    return module.eval()


def load_trainable(
    name: str | os.PathLike[str], device: str | None = None, labels: Sequence[str] = (), seed: int = 0
) -> tuple[Any, Any]:
    """An encoder in float32, and its tokenizer. It has no head, or one for `labels` that `seed` draws.

    One without a head is for continual learning, whose methods reach into the layers of a BERT or a RoBERTa.
    """
    from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"Training starts from a hub name or a folder, not a {type(name).__name__}.")
    device = checked_device(device)
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if not (encodes_text(config) if labels else config.model_type in ("bert", "roberta")):
            wanted = "a text encoder" if labels else "a BERT or a RoBERTa"
            raise UnsupportedModel(f"{name} is a {config.model_type}. Give {wanted}, such as bert-base-cased.")
        options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}
        if labels:
            options |= {"id2label": dict(enumerate(labels)), "label2id": {one: i for i, one in enumerate(labels)}}
            options |= {"problem_type": "single_label_classification", "new_head": True}
        else:
            options["add_pooling_layer"] = False
        with unannounced():  # it puts the random state back
            torch.default_generator.manual_seed(seed)
            auto = AutoModelForSequenceClassification if labels else AutoModel
            encoder, _ = pretrained(auto, os.fspath(name), **options)
        return encoder.to(device), AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except HUB_ERRORS as error:
        raise ValueError(
            f"Could not load {os.fspath(name)!r}. Give a hub name or a folder. The loader said: {error}"
        ) from error


def encoder_inputs(encoder: Any, tokenizer: Any, sequences: Sequence[Tokens]) -> dict[str, Int[Tensor, "batch pos"]]:
    """The keywords of its forward pass."""
    rows = Rows.of(sequences, encoder.device)
    tokens = rows.tokens.masked_fill(~rows.real, tokenizer.pad_token_id)
    segments = second_text(tokens, tokenizer.sep_token_id) * has_segments(encoder)
    return {"input_ids": tokens, "attention_mask": rows.real.long(), "token_type_ids": segments}


@dataclass(frozen=True)
class Layout:
    """Names of modules. Those from `qkv` to `norms` are within a block.

    A single `qkv` holds all queries, then keys, then values, or if `interleaved`, the three of each head together.
    """

    blocks: str
    qkv: tuple[str, ...]
    out: str
    ups: tuple[str, ...]  # the MLP's projection, and then any gate
    down: str
    norms: tuple[str, str]
    final: str
    positions: str | None = None
    interleaved: bool = False

    def name(self, layer: int, part: str) -> str:
        return f"{self.blocks}.{layer}.{part}"

    def outputs(self, kind: Kind, shape: Shape) -> tuple[str, Int[Tensor, "head d_head"]]:
        """The module that computes queries, keys or values, and which of its outputs each head has."""
        which, (heads, width) = kind - Kind.Q, shape.axes(Point(0, kind))
        if len(self.qkv) == 3:
            return self.qkv[which], torch.arange(heads * width, device="cpu").view(heads, width)
        every = torch.arange(3 * heads * width, device="cpu")
        return self.qkv[0], every.view(heads, 3, -1)[:, which] if self.interleaved else every.view(3, heads, -1)[which]


_NORMS = "input_layernorm", "post_attention_layernorm"
_SEPARATE = "q_proj", "k_proj", "v_proj"
_SELF_ATTENTION = tuple(f"self_attn.{name}" for name in _SEPARATE)
_GPT = ("mlp.c_fc",), "mlp.c_proj", ("ln_1", "ln_2"), "transformer.ln_f", "transformer.wpe"
_LLAMA = Layout(
    "model.layers",
    _SELF_ATTENTION,
    "self_attn.o_proj",
    ("mlp.up_proj", "mlp.gate_proj"),
    "mlp.down_proj",
    _NORMS,
    "model.norm",
)
LAYOUTS = {
    "gpt2": Layout("transformer.h", ("attn.c_attn",), "attn.c_proj", *_GPT),
    "gpt_neo": Layout(
        "transformer.h", tuple(f"attn.attention.{name}" for name in _SEPARATE), "attn.attention.out_proj", *_GPT
    ),
    "gpt_neox": Layout(
        "gpt_neox.layers",
        ("attention.query_key_value",),
        "attention.dense",
        ("mlp.dense_h_to_4h",),
        "mlp.dense_4h_to_h",
        _NORMS,
        "gpt_neox.final_layer_norm",
        interleaved=True,
    ),
    **dict.fromkeys(("llama", "mistral", "qwen2", "gemma2"), _LLAMA),
}


def layout_of(module: Any) -> Layout:
    if (kind := module.config.model_type) not in LAYOUTS:
        raise UnsupportedModel(
            f"The parts of a {kind} model cannot be told apart, only those of {', '.join(LAYOUTS)}. Train 'all'."
        )
    return LAYOUTS[kind]


def output_axis(projection: nn.Module) -> int:
    """The axis of its weight that counts outputs. GPT-2's `Conv1D` is the transpose of an `nn.Linear`."""
    return 0 if isinstance(projection, nn.Linear) else 1


def _laid_out(weights: Weights, module: Any, shape: Shape) -> dict[str, Tensor]:
    """The weights under the module's names. There may be biases that the module has no place for."""
    layout, state = layout_of(module), {}
    names = {part: name for name, part in module.named_modules()}

    def put(name: str, layer: Any) -> None:
        weight = layer.weight
        if isinstance(layer, Linear):
            weight = layer.matrix.T if output_axis(module.get_submodule(name)) == 0 else layer.matrix
        state.update({f"{name}.{part}": value for part, value in (("weight", weight), ("bias", layer.bias))})

    for index, block in enumerate(weights.blocks):
        assert block.mlp is not None
        qkv = [block.q, block.k, block.v]
        layers: list[Linear | Norm | None] = [*([_joined(qkv, layout, shape)] if len(layout.qkv) == 1 else qkv)]
        layers += [block.out, *(block.mlp.up, block.mlp.gate)[: len(layout.ups)], block.mlp.down]
        parts = [*layout.qkv, layout.out, *layout.ups, layout.down, *layout.norms]
        for part, layer in zip(parts, [*layers, block.norm, block.mlp.norm], strict=True):
            put(layout.name(index, part), layer)
    put(layout.final, weights.final)
    put(names[module.get_output_embeddings()], weights.unembedding)
    state[f"{names[module.get_input_embeddings()]}.weight"] = weights.embedding
    state[f"{layout.positions}.weight"] = weights.positions
    return {name: value for name, value in state.items() if value is not None}


def _joined(qkv: list[Linear], layout: Layout, shape: Shape) -> Linear:
    order = torch.cat([layout.outputs(kind, shape)[1].flatten() for kind in (Kind.Q, Kind.K, Kind.V)]).argsort()
    biases = [part.bias for part in qkv if part.bias is not None]
    return Linear(torch.cat([part.matrix for part in qkv], 1)[:, order], torch.cat(biases)[order] if biases else None)
