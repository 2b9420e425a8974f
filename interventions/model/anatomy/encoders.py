"""Run a text encoder, such as BERT, as a masked language model or as a classifier, whatever its family."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from interventions.core.errors import UnsupportedModel
from interventions.model.anatomy.copies import twin
from interventions.tensors.layers import matches

HEADLESS = "_lacks_masked_word_head"  # marks a bridge that has no such head, or a random one


def is_bridge(model: Any) -> bool:
    return hasattr(model, "original_model")


def is_encoder(model: Any) -> bool:
    if not is_bridge(model):
        return hasattr(model, "encoder_output") and hasattr(model, "mlm_head")
    return is_headless(model) or fills_masks(model.original_model)


def is_headless(model: Any) -> bool:
    return bool(vars(model).get(HEADLESS))


def encodes_text(config: Any) -> bool:
    """Whether transformers makes a masked language model of this configuration, and it has no decoder."""
    from transformers import MODEL_FOR_MASKED_LM_MAPPING

    decodes = (getattr(config, name, False) for name in ("is_decoder", "is_encoder_decoder", "causal"))
    return type(config) in MODEL_FOR_MASKED_LM_MAPPING and not any(decodes)


def fills_masks(module: Any) -> bool:
    """Whether a Hugging Face model is a text encoder with its masked-word head."""
    from transformers import MODEL_FOR_MASKED_LM_MAPPING

    config = getattr(module, "config", None)
    return encodes_text(config) and isinstance(module, MODEL_FOR_MASKED_LM_MAPPING[type(config)])


def context_of(encoder: Any) -> int:
    """The most tokens that a Hugging Face encoder takes. RoBERTa and MPNet number them from after the padding's id."""
    count, words = int(encoder.config.max_position_embeddings), set(encoder.get_input_embeddings().modules())
    for table in encoder.modules():
        is_of_positions = isinstance(table, nn.Embedding) and table not in words and table.num_embeddings == count
        if is_of_positions and table.padding_idx is not None:
            return count - int(table.padding_idx) - 1
    return count


def segment_ids(model: Any, tokens: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
    """1 after the first separator, in a model that tells the two texts of a pair apart, and otherwise 0."""
    separator = getattr(model.tokenizer, "sep_token_id", None)
    if separator is None or (is_bridge(model) and not has_segments(model.original_model)):
        return torch.zeros_like(tokens)
    return second_text(tokens, separator)


def has_segments(encoder: Any) -> bool:
    """Whether a Hugging Face encoder embeds which text of a pair a token is in. The others ignore such ids."""
    return bool(getattr(encoder.config, "type_vocab_size", 0) > 1)


def second_text(tokens: Int[Tensor, "batch pos"], separator: int) -> Int[Tensor, "batch pos"]:
    separators = tokens == separator
    return (separators.cumsum(1) > separators).long()


def masked_logits(model: Any, tokens: Int[Tensor, "batch pos"], mask: Tensor) -> Float[Tensor, "batch pos vocab"]:
    name = "attention_mask" if is_bridge(model) else "one_zero_attention_mask"
    return model(tokens, token_type_ids=segment_ids(model, tokens), **{name: mask})


def hidden_states(
    model: Any, tokens: Int[Tensor, "batch pos"], mask: Tensor, segments: Tensor | None = None
) -> Float[Tensor, "batch pos d_model"]:
    """The last block's output, after any final norm. The masked-word head is not run."""
    segments = segment_ids(model, tokens) if segments is None else segments
    if not is_bridge(model):
        return model.encoder_output(tokens, segments, mask)
    return model.original_model.base_model(tokens, attention_mask=mask, token_type_ids=segments).last_hidden_state


class FirstToken(nn.Module):
    """A linear classifier of the first token."""

    reads_first_token = True

    def __init__(self, classes: nn.Linear) -> None:
        super().__init__()
        self.classes = classes

    def forward(
        self, hidden: Float[Tensor, "batch pos d_model"], tokens: Int[Tensor, "batch pos"], real: Bool[Tensor, "..."]
    ) -> Float[Tensor, "batch label"]:
        return self.classes(hidden[:, 0])


class OwnHead(nn.Module):
    """The head of a Hugging Face sequence classifier: that model's own forward pass, with its encoder left out.

    Attributes:
        classes: The last linear layer, which has an output for each label.
        reads_first_token: Whether it reads no other. A ModernBERT may take the mean of all tokens.
    """

    def __init__(self, classifier: Any) -> None:
        super().__init__()
        rest, config = copy.copy(classifier), classifier.config
        stand_in = _Encoded(getattr(classifier.base_model, "pooler", None))
        vars(rest)["_modules"] = {**classifier._modules, classifier.base_model_prefix: stand_in}
        self.classes = [part for part in rest.modules() if getattr(part, "out_features", 0) == config.num_labels][-1]
        self.rest = rest
        hidden = torch.arange(3 * config.hidden_size, device=classifier.device).sin().view(1, 3, -1)
        hidden, probed = hidden.to(classifier.dtype), twin(self)
        with torch.no_grad():
            self.reads_first_token = matches(probed(hidden[:, :1], None, None), probed(hidden, None, None))

    def forward(
        self, hidden: Float[Tensor, "batch pos d_model"], tokens: Int[Tensor, "batch pos"], real: Bool[Tensor, "..."]
    ) -> Float[Tensor, "batch label"]:
        return self.rest(inputs_embeds=hidden, attention_mask=real, return_dict=True).logits


class _Encoded(nn.Module):
    """Stands for an encoder, and is handed its output as `inputs_embeds`. BERT keeps its head's `pooler` in there."""

    def __init__(self, pooler: nn.Module | None) -> None:
        super().__init__()
        self.pooler = pooler

    def forward(self, *args: Any, inputs_embeds: Float[Tensor, "batch pos d_model"], **kwargs: Any) -> Any:
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        pooled: Any = None if self.pooler is None else self.pooler(inputs_embeds)
        return BaseModelOutputWithPooling(inputs_embeds, pooled)


class Classifier(nn.Module):
    """A TransformerLens `encoder` under a `head(hidden, tokens, real)` that gives a logit for each of `labels`.

    It has the encoder's hooks, under the same names, and every method takes it as a model.
    """

    def __init__(self, encoder: Any, head: nn.Module, labels: Iterable[str]) -> None:
        super().__init__()
        if not is_encoder(encoder):
            raise UnsupportedModel("A Classifier needs an encoder, such as BERT. Give one from circuits.load.")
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
