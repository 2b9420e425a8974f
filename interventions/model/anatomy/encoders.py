"""Run a BERT or RoBERTa as a masked language model, or as a classifier, which TransformerLens does not load."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from interventions.core.errors import UnsupportedModel

ENCODERS = ("BertForMaskedLM", "RobertaForMaskedLM")
HEADLESS = "_lacks_masked_word_head"  # marks a checkpoint for which Hugging Face drew that head at random


def is_bridge(model: Any) -> bool:
    return hasattr(model, "original_model")


def is_encoder(model: Any) -> bool:
    if not is_bridge(model):
        return hasattr(model, "encoder_output") and hasattr(model, "mlm_head")
    original = model.original_model
    return type(original).__name__ in ENCODERS and not original.config.is_decoder


def is_bert(config: Any) -> bool:
    """Whether a Hugging Face configuration is that of a BERT or a RoBERTa, and not of a decoder made of one."""
    return config.model_type in ("bert", "roberta") and not config.is_decoder


def segment_ids(model: Any, tokens: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
    """1 after the first separator, in a model that tells the two texts of a pair apart, and otherwise 0."""
    separator = getattr(model.tokenizer, "sep_token_id", None)
    if separator is None or (is_bridge(model) and model.original_model.config.type_vocab_size < 2):
        return torch.zeros_like(tokens)
    return second_text(tokens, separator)


def second_text(tokens: Int[Tensor, "batch pos"], separator: int) -> Int[Tensor, "batch pos"]:
    separators = tokens == separator
    return (separators.cumsum(1) > separators).long()


def masked_logits(model: Any, tokens: Int[Tensor, "batch pos"], mask: Tensor) -> Float[Tensor, "batch pos vocab"]:
    name = "attention_mask" if is_bridge(model) else "one_zero_attention_mask"
    return model(tokens, token_type_ids=segment_ids(model, tokens), **{name: mask})


def hidden_states(
    model: Any, tokens: Int[Tensor, "batch pos"], mask: Tensor, segments: Tensor | None = None
) -> Float[Tensor, "batch pos d_model"]:
    """The last block's output. The masked-word head is not run."""
    segments = segment_ids(model, tokens) if segments is None else segments
    if not is_bridge(model):
        return model.encoder_output(tokens, segments, mask)
    return model.original_model.base_model(tokens, attention_mask=mask, token_type_ids=segments).last_hidden_state


def is_headless(model: Any) -> bool:
    return bool(vars(model).get(HEADLESS))


class FirstToken(nn.Module):
    """A linear classifier of the first token. Hugging Face's classifiers put a `pooler` and tanh before it."""

    def __init__(self, classes: nn.Linear, pooler: nn.Linear | None = None) -> None:
        super().__init__()
        self.classes, self.pooler = classes, pooler

    def forward(
        self, hidden: Float[Tensor, "batch pos d_model"], tokens: Int[Tensor, "batch pos"], real: Bool[Tensor, "..."]
    ) -> Float[Tensor, "batch label"]:
        return self.classes(hidden[:, 0] if self.pooler is None else self.pooler(hidden[:, 0]).tanh())


class Classifier(nn.Module):
    """A TransformerLens `encoder` under a `head(hidden, tokens, real)` that gives a logit for each of `labels`.

    It has the encoder's hooks, under the same names, and every method takes it as a model.
    """

    def __init__(self, encoder: Any, head: nn.Module, labels: Iterable[str]) -> None:
        super().__init__()
        if not is_encoder(encoder):
            raise UnsupportedModel("A Classifier needs a BERT or RoBERTa. Give one from circuits.load.")
        self.encoder, self.head, self.labels = encoder, head, tuple(map(str, labels))
        self.cfg, self.tokenizer = encoder.cfg, encoder.tokenizer

    def forward(
        self,
        tokens: Int[Tensor, "batch pos"] | str | Sequence[str] | Sequence[tuple[str, str]],
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
    ) -> Float[Tensor, "batch label"]:
        """Takes tokens, texts, or pairs of texts. By default the mask and segments follow from the tokens."""
        tokens = tokens if isinstance(tokens, Tensor) else self.to_tokens(tokens)
        mask = (tokens != self.tokenizer.pad_token_id).long() if attention_mask is None else attention_mask
        return self.head(hidden_states(self.encoder, tokens, mask, token_type_ids), tokens, mask.bool())

    def to_tokens(self, texts: str | Sequence[str] | Sequence[tuple[str, str]]) -> Int[Tensor, "batch pos"]:
        batch = [texts] if isinstance(texts, str) else list(texts)
        rows = self.tokenizer(batch, padding=True, padding_side="right", verbose=False)["input_ids"]
        if len(rows[0]) > self.cfg.n_ctx:
            raise ValueError(f"A text has {len(rows[0])} tokens, past the context of {self.cfg.n_ctx}. Shorten it.")
        return torch.tensor(rows, device=next(self.parameters()).device)

    @property
    def hook_dict(self) -> dict[str, Any]:
        return self.encoder.hook_dict

    @contextmanager
    def hooks(self, fwd_hooks: Iterable[Any] = (), bwd_hooks: Iterable[Any] = ()) -> Iterator["Classifier"]:
        with self.encoder.hooks(fwd_hooks=list(fwd_hooks), bwd_hooks=list(bwd_hooks)):
            yield self

    def run_with_hooks(
        self, *inputs: Any, fwd_hooks: Iterable[Any] = (), bwd_hooks: Iterable[Any] = (), **options: Any
    ) -> Float[Tensor, "batch label"]:
        with self.hooks(fwd_hooks, bwd_hooks):
            return self(*inputs, **options)
