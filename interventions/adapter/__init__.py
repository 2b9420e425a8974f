"""The only code that knows how `HookedTransformer`, `HookedEncoder` and `TransformerBridge` differ."""

from interventions.adapter.attention import editing_hooks, watching_hook
from interventions.adapter.classifier import Classifier, FirstToken
from interventions.adapter.encoders import is_headless, second_text
from interventions.adapter.layouts import layout_of, output_axis
from interventions.adapter.loading import check_causal, load, quietly
from interventions.adapter.model import (
    TOLERANCE,
    Hook,
    Model,
    Runner,
    Verdicts,
    has_user_hooks,
    hook_name,
    logit_gap,
    mlp_input_hooks,
    name_of,
    probe_tokens,
    same_logits,
    shape_of,
)
from interventions.adapter.modules import model_of, module_of, tokenizer_of
from interventions.adapter.trainable import context_of, encoder_inputs, load_trainable
from interventions.adapter.weights import check_fusable, check_unfolded, is_processed, ties_embeddings, weights_of

__all__ = [
    "TOLERANCE",
    "Classifier",
    "FirstToken",
    "Hook",
    "Model",
    "Runner",
    "Verdicts",
    "check_causal",
    "check_fusable",
    "check_unfolded",
    "context_of",
    "editing_hooks",
    "encoder_inputs",
    "has_user_hooks",
    "hook_name",
    "is_headless",
    "is_processed",
    "layout_of",
    "load",
    "load_trainable",
    "logit_gap",
    "mlp_input_hooks",
    "model_of",
    "module_of",
    "name_of",
    "output_axis",
    "probe_tokens",
    "quietly",
    "same_logits",
    "second_text",
    "shape_of",
    "ties_embeddings",
    "tokenizer_of",
    "watching_hook",
    "weights_of",
]
