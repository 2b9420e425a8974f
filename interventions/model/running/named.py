"""The activation that another library means by the name of a TransformerLens hook or of a Hugging Face module."""

import re
from contextlib import ExitStack

from jaxtyping import Float
from torch import Tensor, nn

from interventions.model.anatomy.encoders import is_bridge
from interventions.model.anatomy.outline import Model, probe_tokens, shape_of
from interventions.model.anatomy.tracing import main_output
from interventions.model.running.runner import Runner

EMBEDDINGS = "hook_embed", "embed.hook_out", "embed_in", "embed_tokens"
ATTENTIONS = "attn", "attention", "self_attn"
MLP_NORM = "post_feedforward_layernorm"  # after the MLP, in Gemma 2 and OLMo 2
# Older versions of transformers scaled these embeddings after their module, and newer ones do so inside it.
_SCALED_BY_VERSION = "GemmaForCausalLM", "Gemma2ForCausalLM"

Output = Float[Tensor, "1 pos d_model"]


def in_block(name: str) -> tuple[int, str] | None:
    """The layer and the rest of a name such as `model.layers.5.mlp`, if that is in a language model's block."""
    owners = r"(?:(?:model|transformer|gpt_neox|decoder|language_model)\.)*"
    match = re.fullmatch(owners + r"(?:blocks|layers|h)\.([0-9]{1,9})(?:\.(.+))?", name)
    return None if match is None else (int(match[1]), match[2] or "")


def named_beside(model: Model, name: str, hook: str) -> tuple[Output | None, Output]:
    """What a hook or a module called `name` gives on a few tokens, and the activation at `hook`.

    The first is None if the name means no one tensor in this model. Both are from one run, since in deep layers the
    rounding of two runs may differ by much.
    """
    runner, tokens = Runner(model), probe_tokens(model)
    named, at_hook = list[Tensor](), list[Tensor]()
    with ExitStack() as stack:
        for module in _modules_named(runner.model, name):
            stack.enter_context(module.register_forward_hook(lambda _, args, x: named.append(main_output(x).clone())))
        runner(tokens, tokens >= 0, [(hook, lambda live, hook: at_hook.append(live.clone()))])
    return named[-1] if named else None, at_hook[0]


def _modules_named(model: Model, name: str) -> list[nn.Module]:
    """There may be several, since a bridge wraps Hugging Face's modules in its own."""
    if name in model.hook_dict:
        return [model.hook_dict[name]]
    if not shape_of(model).causal:
        return []
    if name in EMBEDDINGS:
        family = model.cfg.architecture if is_bridge(model) else model.cfg.original_architecture
        return [] if name == "embed_tokens" and family in _SCALED_BY_VERSION else [model.embed]
    layer, inner = in_block(name.removesuffix(".hook_out")) or (-1, "")
    if inner == MLP_NORM and not is_bridge(model):
        inner = "ln2_post" if hasattr(model.blocks[layer], "ln2_post") else "ln2"
    places = [(layer, each) for each in (ATTENTIONS if inner in ATTENTIONS else [inner])]
    modules = (model.original_model if is_bridge(model) else model).named_modules(remove_duplicate=False)
    return [module for path, module in modules if in_block(path.replace("._original_component", "")) in places]
