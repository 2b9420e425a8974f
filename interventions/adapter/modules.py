"""The Hugging Face modules that weights are trained on, and the way from a TransformerLens model to one and back.

Training and export need such a module: a `HookedTransformer` has no dropout and unties its embeddings, and a bridge has
replaced its module's layers.
"""

import copy
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from accelerate import init_empty_weights
from jaxtyping import Int
from torch import Tensor

from interventions.adapter.encoders import is_bridge, second_text
from interventions.adapter.layouts import laid_out
from interventions.adapter.loading import checked_device, known_to_hooked_transformer, quietly, unannounced
from interventions.adapter.model import Model, name_of, probe_tokens, shape_of
from interventions.adapter.state import has_user_hooks
from interventions.adapter.twins import plain_state
from interventions.adapter.verifying import agree, faithful, plain_logits
from interventions.adapter.weights import is_processed, weights_of
from interventions.adapter.wrapping import wrapped
from interventions.errors import UnsupportedModel
from interventions.rows import Rows, Tokens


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
        warnings.warn("The model's hooks are no part of its weights, so they are left out.", stacklevel=3)
    tokens = probe_tokens(model)
    expected = plain_logits(faithful(model), tokens)
    with unannounced(), quietly(), torch.no_grad(), torch.device("cpu"):
        for module in _candidates(model):
            if agree(module.eval().requires_grad_(False)(tokens).logits, expected, model):
                return module
    raise UnsupportedModel(
        f"No Hugging Face model gives the logits of {name_of(model)}. It was built by hand, or changed after its "
        "weights were processed, or its tied embeddings now differ. Start from circuits.load(name_or_folder)."
    )


def model_of(module: Any, like: Model) -> Model:
    """A new model with the name and tokenizer of `like` and a copy of the weights of `module`, which it uses up."""
    import transformer_lens

    first, name = next(like.parameters()), like.cfg.model_name
    for parameter in module.parameters():
        parameter.data = parameter.data.to(first.dtype, copy=True, memory_format=torch.contiguous_format)
    module = _built(module.config, module.state_dict(), "eager").requires_grad_(True)
    options = {"hf_model": module, "tokenizer": copy.deepcopy(like.tokenizer), "dtype": first.dtype}
    with unannounced(), torch.device("cpu"):
        if not is_bridge(like) and known_to_hooked_transformer(name):
            load = transformer_lens.HookedTransformer.from_pretrained_no_processing
            return load(name, device=str(first.device), **options).eval()
        return wrapped(module.to(first.device), name, like.tokenizer)


def tokenizer_of(model: Model) -> Any:
    """The tokenizer as it was saved, where it still can be read. TransformerLens makes its own copy add a BOS."""
    from transformers import AutoTokenizer

    for source in _sources(model):
        with suppress(OSError, ValueError), quietly():
            if (
                saved := AutoTokenizer.from_pretrained(source, trust_remote_code=False)
            ).get_vocab() == model.tokenizer.get_vocab():
                return saved
    return model.tokenizer


def _sources(model: Model) -> list[str]:
    names = [getattr(model.tokenizer, "name_or_path", ""), getattr(model.cfg, "tokenizer_name", "")]
    if is_bridge(model):
        names.insert(0, model.original_model.config.name_or_path)
    return [name for name in dict.fromkeys(names) if name]


def _candidates(model: Model) -> Iterator[Any]:
    from transformers import AutoConfig, AutoModelForCausalLM

    first, shape = next(model.parameters()), shape_of(model)
    if is_bridge(model) and not is_processed(model):
        yield _built(model.original_model.config, plain_state(model))
        return
    for source in _sources(model) if is_bridge(model) else [model.cfg.model_name, *_sources(model)]:
        with suppress(OSError, ValueError, KeyError, RuntimeError):  # not there, or of another shape
            if not is_processed(model):
                config = AutoConfig.from_pretrained(source, trust_remote_code=False)
                yield _built(config, laid_out(weights_of(model), _empty(config), shape))
        with suppress(OSError, ValueError):
            yield AutoModelForCausalLM.from_pretrained(source, dtype=first.dtype, trust_remote_code=False).to(
                first.device
            )


def _empty(config: Any, attention: str | None = None) -> Any:
    from transformers import AutoModelForCausalLM

    config = copy.deepcopy(config)
    config.output_attentions = False
    if getattr(config, "attn_logit_softcapping", None):
        attention = "eager"  # torch's kernel would leave the cap out
    vars(config).pop("quantization_config", None)
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), init_empty_weights(include_buffers=False):
        return AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=torch.float32)


def _built(config: Any, state: dict[str, Tensor], attention: str | None = None) -> Any:
    module = _empty(config, attention)
    values = {name: state[name].detach() for name, _ in module.named_parameters(remove_duplicate=False)}
    values = {name: value.clone() if value.is_inference() else value for name, value in values.items()}
    module.load_state_dict(values, strict=False, assign=True)
    module.tie_weights()
    first = next(module.parameters())
    module.config.dtype = first.dtype
    return module.to(first.device).eval()


def load_trainable(
    name: str | os.PathLike[str], device: str | None = None, labels: Sequence[str] = (), seed: int = 0
) -> tuple[Any, Any]:
    """A BERT or RoBERTa in float32, and its tokenizer. It has no head, or one for `labels` that `seed` draws."""
    from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"Training starts from a hub name or a folder, not a {type(name).__name__}.")
    device = checked_device(device)
    try:
        if (kind := AutoConfig.from_pretrained(name, trust_remote_code=False).model_type) not in ("bert", "roberta"):
            raise UnsupportedModel(f"{name} is a {kind}. Give a BERT or a RoBERTa, such as bert-base-cased.")
        with torch.random.fork_rng(devices=[]), quietly():
            torch.default_generator.manual_seed(seed)
            if labels:
                names = {"id2label": dict(enumerate(labels)), "label2id": {label: i for i, label in enumerate(labels)}}
                load = AutoModelForSequenceClassification.from_pretrained
                encoder = load(
                    name, **names, ignore_mismatched_sizes=True, dtype=torch.float32, trust_remote_code=False
                )
            else:
                encoder = AutoModel.from_pretrained(
                    name, add_pooling_layer=False, dtype=torch.float32, trust_remote_code=False
                )
        return encoder.to(device), AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except OSError as error:
        raise ValueError(
            f"Could not load {os.fspath(name)!r}. Give a hub name or a folder. The loader said: {error}"
        ) from error


def context_of(encoder: Any) -> int:
    """The most tokens that it takes. RoBERTa reserves its first positions."""
    config = encoder.config
    return int(config.max_position_embeddings - (config.pad_token_id + 1) * (config.model_type == "roberta"))


def encoder_inputs(encoder: Any, tokenizer: Any, sequences: Sequence[Tokens]) -> dict[str, Int[Tensor, "batch pos"]]:
    """The keywords of its forward pass."""
    rows = Rows.of(sequences, encoder.device)
    tokens = rows.tokens.masked_fill(~rows.real, tokenizer.pad_token_id)
    segments = second_text(tokens, tokenizer.sep_token_id) * (encoder.config.type_vocab_size > 1)
    return {"input_ids": tokens, "attention_mask": rows.real.long(), "token_type_ids": segments}
