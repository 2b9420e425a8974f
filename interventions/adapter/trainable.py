"""The Hugging Face modules that weights are trained on."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from interventions.adapter.encoders import second_text
from interventions.adapter.loading import checked_device, quietly
from interventions.errors import UnsupportedModel
from interventions.rows import Rows, Tokens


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
    rows = Rows.of(sequences, [()] * len(sequences), encoder.device)
    tokens = rows.tokens.masked_fill(~rows.real, tokenizer.pad_token_id)
    segments = second_text(tokens, tokenizer.sep_token_id) * (encoder.config.type_vocab_size > 1)
    return {"input_ids": tokens, "attention_mask": rows.real.long(), "token_type_ids": segments}
