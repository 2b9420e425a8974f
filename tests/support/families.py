"""A tiny random model of any Hugging Face family, and an oracle that finds its modules by their usual names."""

import re

import torch
import transformers

import circuits
from tests.support import toys
from tests.support.oracle import Oracle

_SIZES = {
    32: "hidden_size word_embed_proj_dim max_position_embeddings",
    12: "intermediate_size ffn_dim n_inner moe_intermediate_size shared_expert_intermediate_size",
    8: "head_dim query_pre_attn_scalar",
    4: "num_attention_heads num_experts num_local_experts n_routed_experts rotary_dim",
    3: "sliding_window window_size",  # shorter than the prompts
    2: "num_hidden_layers num_key_value_heads num_experts_per_tok",
    0: "bos_token_id eos_token_id pad_token_id",
    len(toys.VOCABULARY): "vocab_size",
}
_OWN = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "gemma2": {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0, "query_pre_attn_scalar": 5},
    **{kind: {"use_sliding_window": True, "max_window_layers": 1} for kind in ("qwen2", "qwen3")},
}
TASK = circuits.Task(
    [[0, 9, 31, 17, 18, 19, 5], [0, 9, 14, 36, 17]],
    [[0, 9, 37, 17, 18, 19, 5], [0, 9, 15, 33, 17]],
    [22, 23],
    [23, 22],
)
SITES = {"heads": "a1.h2", "mlps": "m0", "neurons": "m0.n3", "residual": "r1"}


def save(kind, folder, **changes):
    default = transformers.AutoConfig.for_model(kind)
    sizes = {name: size for size, names in _SIZES.items() for name in names.split() if _settable(default, name)}
    config = transformers.AutoConfig.for_model(kind, **{**sizes, **_OWN.get(kind, {}), **changes})
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > 5e6:
            raise ValueError(f"{kind} has sizes that are not known here")
    return toys.save(toys.randomised(transformers.AutoModelForCausalLM.from_config(config)), folder)


def edges_from(model, node):
    """Patched together, these must do what the node does."""
    return [edge for edge in circuits.Circuit.of(model, "edges") if edge.startswith(f"{node}->")]


def _settable(config, name):
    return not isinstance(getattr(type(config), name, None), property) and hasattr(config, name)


class FamilyOracle(Oracle):
    def __init__(self, folder):
        super().__init__(folder, torch.float32)
        self.model.set_attn_implementation("eager")  # the others may leave out a cap on the scores

    def _locate(self, site):
        kind, layer, unit = re.fullmatch(r"([amr])(\d+)(?:\.[hn](\d+))?", site).groups()
        names = [name for name, _ in self.model.named_modules()]
        block = next(name for name in names if name.endswith(f".{layer}"))
        if kind == "r":
            return block, True, slice(None)
        attention = r".*(attn|attention)\.(o_proj|out_proj|c_proj|dense)"
        down = r"((mlp|ffn|feed_forward)\.)?(down_proj|c_proj|dense_4h_to_h|fc2|fc_out|w2)"
        # BLOOM's MLP adds the stream to its own output.
        mlp = down if unit or f"{block}.mlp" not in names or self.config.model_type == "bloom" else "mlp"
        path = next(name for name in names if re.fullmatch(rf"{block}\.({attention if kind == 'a' else mlp})", name))
        width = self.model.get_submodule(path).weight.numel() // 32 // 4 if kind == "a" else 1
        return (
            path,
            unit is not None,
            slice(None) if unit is None else slice(int(unit) * width, (int(unit) + 1) * width),
        )

    def tokens(self, text, bos=True):
        return text if isinstance(text, list) else [text]
