"""The only code that knows how `HookedTransformer`, `HookedEncoder` and `TransformerBridge` differ."""

from interventions.model.encoders import Classifier, FirstToken, is_bridge, is_headless, second_text
from interventions.model.hook_points import editing_hooks, watching_hook
from interventions.model.layouts import layout_of, output_axis
from interventions.model.loading import check_causal, load, quietly, revision_of, size_of
from interventions.model.modules import context_of, encoder_inputs, load_trainable, model_of, module_of, tokenizer_of
from interventions.model.outline import (
    Hook,
    Model,
    Verdicts,
    body_of,
    check_finite,
    hook_name,
    name_of,
    probe_tokens,
    shape_of,
    unused_parameters,
    without_path,
)
from interventions.model.parts import BlockParts, parts_of
from interventions.model.runner import Runner
from interventions.model.state import has_user_hooks, hooked_modules, without_user_hooks
from interventions.model.verifying import agree, faithful, logit_gap
from interventions.model.weights import check_unfolded, is_processed, ties_embeddings
