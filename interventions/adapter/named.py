"""The activation that another library means by the name of a TransformerLens hook or of a Hugging Face module."""

import re

from jaxtyping import Float, Int
from torch import Tensor

from interventions.adapter.encoders import is_bridge
from interventions.adapter.model import Model, Verdicts, body_of, probe_tokens, shape_of
from interventions.adapter.runner import Runner
from interventions.adapter.tracing import main_output, traced
from interventions.adapter.verifying import faithful
from interventions.adapter.weights import is_processed

EMBEDDINGS = "hook_embed", "embed.hook_out", "embed_in", "embed_tokens"
ATTENTIONS = "attn", "attention", "self_attn"
MLP_NORM = "post_feedforward_layernorm"  # after the MLP, in Gemma 2 and OLMo 2
# Older versions of transformers scaled these embeddings after their module, and newer ones do so inside it.
_SCALED_BY_VERSION = "GemmaForCausalLM", "Gemma2ForCausalLM"

Output = Float[Tensor, "1 pos d_model"]

_outputs: Verdicts[dict[tuple[int, str], Output]] = Verdicts()


def in_block(name: str) -> tuple[int, str] | None:
    """The layer and the rest of a name such as `model.layers.5.mlp`, if that is in a language model's block."""
    owners = r"(?:(?:model|transformer|gpt_neox|decoder|language_model)\.)*"
    match = re.fullmatch(owners + r"(?:blocks|layers|h)\.([0-9]{1,9})(?:\.(.+))?", name)
    return None if match is None else (int(match[1]), match[2] or "")


def activation_named(model: Model, name: str) -> Output | None:
    """What the hook or the module gives on `probe_tokens`. It is None if the name means no one thing in this model."""
    model, tokens = faithful(model), probe_tokens(model)
    if name in model.hook_dict:
        return Runner(model)(tokens, tokens >= 0, until=name)
    if not shape_of(model).causal:
        return None
    if name in EMBEDDINGS:
        family = model.cfg.architecture if is_bridge(model) else model.cfg.original_architecture
        is_unclear = name == "embed_tokens" and family in _SCALED_BY_VERSION
        return None if is_unclear else model.embed(tokens)
    layer, module = in_block(name.removesuffix(".hook_out")) or (-1, "")
    module = "attn" if module in ATTENTIONS else module
    if is_bridge(model) and not is_processed(model):
        return _outputs.get(model, lambda: _hugging_face_outputs(model, tokens)).get((layer, module))
    return _own_output(model, layer, module, tokens)


def _hugging_face_outputs(bridge: Model, tokens: Int[Tensor, "1 pos"]) -> dict[tuple[int, str], Output]:
    found = {}
    for call in traced(body_of(bridge).original_model, tokens).walk():
        layer, module = in_block(call.path) or (-1, None)
        if module in ("", "mlp", MLP_NORM, *ATTENTIONS) and call.result is not None:
            found[layer, "attn" if module in ATTENTIONS else module] = call.result
    return found


def _own_output(model: Model, layer: int, module: str, tokens: Int[Tensor, "1 pos"]) -> Output | None:
    """In a `HookedTransformer` or a processed bridge, TransformerLens's modules take the place of Hugging Face's."""
    block, seen = model.blocks[layer], list[Tensor]()
    if module == MLP_NORM:
        module = "ln2_post" if hasattr(block, "ln2_post") else "ln2"
    if module and not hasattr(block, module):
        return None
    with block.get_submodule(module).register_forward_hook(lambda _, args, output: seen.append(main_output(output))):
        Runner(model)(tokens, tokens >= 0)
    return seen[0] if seen else None
