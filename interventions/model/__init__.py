"""The only code that knows how `HookedTransformer`, `HookedEncoder` and `TransformerBridge` differ."""

from interventions.model.anatomy.encoders import Classifier, FirstToken, context_of, is_bridge, is_headless, second_text
from interventions.model.anatomy.outline import (
    Hook,
    Model,
    Verdicts,
    body_of,
    check_finite,
    check_unfolded,
    hook_name,
    is_processed,
    name_of,
    probe_tokens,
    shape_of,
    ties_embeddings,
    unused_parameters,
    without_path,
)
from interventions.model.anatomy.state import has_user_hooks, hooked_modules, without_user_hooks
from interventions.model.loading.opening import check_causal, load, revision_of, size_of
from interventions.model.loading.pretrained import bars_are_watched, quietly
from interventions.model.loading.trainable import (
    encoder_inputs,
    layout_of,
    load_trainable,
    model_of,
    module_of,
    output_axis,
    tokenizer_of,
)
from interventions.model.loading.verifying import agree, faithful, logit_gap
from interventions.model.running.hook_points import editing_hooks, watching_hook
from interventions.model.running.runner import Runner
