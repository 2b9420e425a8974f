"""A tiny random model of any Hugging Face family, and an oracle that finds its modules by their usual names."""

import contextlib
import re
from functools import partial

import torch
import transformers

import circuits
from interventions import hooks
from interventions.core.sites import select
from interventions.model import shape_of
from tests.support import toys
from tests.support.oracle import Oracle

_SIZES = {
    32: "hidden_size word_embed_proj_dim max_position_embeddings",
    16: "kv_lora_rank q_lora_rank global_head_dim",
    12: "intermediate_size decoder_ffn_dim ffn_dim n_inner moe_intermediate_size shared_expert_intermediate_size "
    "shared_intermediate_size intermediate_size_mlp dense_intermediate_size",
    8: "head_dim query_pre_attn_scalar qk_nope_head_dim linear_key_head_dim linear_value_head_dim",
    6: "v_head_dim hidden_size_per_layer_input",
    4: "num_attention_heads decoder_attention_heads encoder_attention_heads num_experts num_local_experts "
    "n_routed_experts rotary_dim qk_rope_head_dim linear_num_value_heads moe_num_experts",
    3: "sliding_window window_size attention_chunk_size",  # shorter than the prompts
    2: "num_hidden_layers decoder_layers encoder_layers num_key_value_heads num_experts_per_tok "
    "linear_num_key_heads moe_k",
    1: "n_group topk_group first_k_dense_replace n_shared_experts",
    0: "bos_token_id eos_token_id pad_token_id",
    len(toys.VOCABULARY): "vocab_size vocab_size_per_layer_input",
}
_LINEAR_THEN_FULL = {"layer_types": ["linear_attention", "full_attention"]}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 4}
_OWN = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "gemma2": {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0, "query_pre_attn_scalar": 5},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"]},
    # The last two layers reuse the keys and values of the first two, and full attention has wider heads.
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 16,
    },
    "llama4_text": {"no_rope_layers": [1, 0]},  # without a global layer, no effect leaves a chunk
    "granite": {"residual_multiplier": 0.4, "embedding_multiplier": 3.0, "logits_scaling": 2.0},
    "granitemoe": {"residual_multiplier": 0.4},
    "bamba": {**_MAMBA, "attn_layer_indices": [1]},
    "falcon_h1": {**_MAMBA, "mamba_d_ssm": 64, "ssm_out_multiplier": 0.6, "attention_out_multiplier": 0.8},
    "granitemoehybrid": {
        **_MAMBA,
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        "residual_multiplier": 0.4,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4, "use_mamba_kernels": False},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 4, "chunk_size": 4, "n_groups": 1},
    "mamba2": {"num_heads": 8, "head_dim": 8, "state_size": 4, "chunk_size": 4, "n_groups": 1},
    **{kind: {"index_topk": 4, "index_head_dim": 8, "index_n_heads": 16} for kind in ("glm_moe_dsa", "deepseek_v32")},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 32},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), _LINEAR_THEN_FULL),
    **{kind: {"use_sliding_window": True, "max_window_layers": 1} for kind in ("qwen2", "qwen3")},
}
# As the larger Gemma 4: experts beside the MLP, and keys that are also the values.
_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 12}
_VARIANTS = {"gemma4_experts": ("gemma4_text", _EXPERTS | {"attention_k_eq_v": True, "num_global_key_value_heads": 2})}
TASK = circuits.Task(
    [[0, 9, 31, 17, 18, 19, 5], [0, 9, 14, 36, 17]],
    [[0, 9, 37, 17, 18, 19, 5], [0, 9, 15, 33, 17]],
    [22, 23],
    [23, 22],
)
SLOPES = 2e-3  # the error that finite differences are allowed
SITES = {"heads": "a1.h2", "mlps": "m0", "neurons": "m0.n3", "residual": "r1"}


def save(kind, folder, **changes):
    kind, changes = (_VARIANTS[kind][0], _VARIANTS[kind][1] | changes) if kind in _VARIANTS else (kind, changes)
    default = transformers.AutoConfig.for_model(kind)
    sizes = {name: size for size, names in _SIZES.items() for name in names.split() if _settable(default, name)}
    if "kv_lora_rank" in sizes:  # latent attention has no grouped queries, and rotates only a part of each head
        sizes |= {"num_key_value_heads": 4, "head_dim": 4} if "head_dim" in sizes else {"num_key_value_heads": 4}
    config = transformers.AutoConfig.for_model(kind, **{**sizes, **_OWN.get(kind, {}), **changes})
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > 5e6:
            raise ValueError(f"{kind} has sizes that are not known here")
    model = toys.randomised(transformers.AutoModelForCausalLM.from_config(config))
    for index, scalar in enumerate(x for name, x in model.named_buffers() if name.endswith("layer_scalar")):
        scalar.fill_(0.6 + 0.15 * index)  # as in trained models, where it multiplies the whole stream
    return toys.save(model, folder)


def edges_from(model, node):
    """Patched together, these must do what the node does."""
    return [edge for edge in circuits.Circuit.of(model, "edges") if edge.startswith(f"{node}->")]


def _settable(config, name):
    if isinstance(getattr(type(config), name, None), property):
        return False
    return name in vars(config) or name in config.attribute_map or hasattr(type(config), name)


# A mixer, a per-layer embedding, and an MLP beside experts.
_WHOLE = {
    "s": "mamba|conv|linear_attn|mixer|temporal_block|self_attn",
    "e": "post_per_layer_input_norm",
    "x": "shared_mlp",
}


class FamilyOracle(Oracle):
    """`source` is a folder, or a Hugging Face model in memory."""

    def __init__(self, source):
        if isinstance(source, torch.nn.Module):
            self.model, self.tokenizer = source, toys.tokenizer()
        else:  # the other attention functions may leave out a cap on the scores
            load = transformers.AutoModelForCausalLM.from_pretrained
            self.model = load(source, dtype=torch.float32, attn_implementation="eager").eval().requires_grad_(False)
        self.config = self.model.config

    def _locate(self, site):
        kind, layer, unit = re.fullmatch(r"([amrsex])(\d+)(?:\.[hn](\d+))?", site).groups()
        names = [name for name, _ in self.model.named_modules()]
        block = min((name for name in names if name.endswith(f".{layer}")), key=len)

        def first(*patterns):
            return next(name for pattern in patterns for name in names if re.fullmatch(rf"{block}\.({pattern})", name))

        if kind == "r":
            return block, True, slice(None)
        if kind in _WHOLE:
            return first(_WHOLE[kind]), False, slice(None)
        if kind == "a":
            path = first(r".*(attn|attention)\.(o_proj|out_proj|c_proj|dense|Wo)", r"(mixer|temporal_block)\.o_proj")
            module = self.model.get_submodule(path)
            width = getattr(module, "nx", 0) or module.in_features
            return path, True, slice(int(unit) * width // 4, (int(unit) + 1) * width // 4)
        whole = r"mlp|ffn|feed_forward|block_sparse_moe|shared_mlp|mixer|mlp_block"
        down = rf"(({whole})\.)?(down_proj|c_proj|dense_4h_to_h|fc2|fc_out|w2|Wo|output_linear|2)"
        if unit is None and f"{block}.post_feedforward_layernorm_1" in names:  # the norm of an MLP's and experts' sum
            return first("post_feedforward_layernorm"), False, slice(None)
        if unit is not None:
            return first(down), True, slice(int(unit), int(unit) + 1)
        # The MLPs of BLOOM and MPT add the stream to their own output.
        return first(down) if self.config.model_type in ("bloom", "mpt") else first(whole, down), False, slice(None)

    def effects(self, task, names, **options):
        """Where a block adds up the outputs of experts and a shared MLP itself, its MLP is both."""
        block = dict(self.model.get_submodule(self._locate("r0")[0]).named_children())
        if {"block_sparse_moe", "shared_mlp"} <= block.keys():
            names = [re.sub(r"^m(\d+)$", r"m\1+x\1", name) for name in names]
        return super().effects(task, names, **options)

    def tokens(self, text, bos=True):
        return text if isinstance(text, list) else [text]


def error(ours, theirs, largest=0):
    """The largest difference, as a share of the largest effect."""
    return float((ours - theirs).abs().max() / max(theirs.abs().max(), largest))


def sites_of(model):
    """One head and one neuron in each layer that has them, every MLP, mixer and embedding, and the stream."""
    found = {"heads": [], "mlps": [], "neurons": [], "residual": ["r1"]}
    for layer in range(model.cfg.n_layers):
        sites = {f"a{layer}.h2": "heads", f"m{layer}.n3": "neurons"} | {f"{letter}{layer}": "mlps" for letter in "sme"}
        for site, over in sites.items():
            with contextlib.suppress(ValueError):
                found[over] += map(str, select(site, shape_of(model)))
    return found


def identities(model, oracle, engine):
    """The error of each identity that edges must meet, against brute force on the Hugging Face model.

    A mixer and an embedding must meet that of an MLP.
    """
    whole = circuits.Circuit.of(model, "edges")
    options = {"engine": engine, "progress": False}

    def patched(edges):
        return circuits.patch(model, TASK, edges, together=True, **options).per_pair

    def plain(prompts):
        return torch.stack([oracle.logit_diff(oracle.logits(tokens), TASK, i) for i, tokens in enumerate(prompts)])

    clean, corrupt = plain(TASK.clean).double(), plain(TASK.corrupt).double()
    # Its difference from the corrupt run is an effect too, and so has a size to measure the error by.
    full = circuits.evaluate(model, TASK, whole, **options).per_pair.flatten() - corrupt
    errors = {"full": error(full, clean - corrupt), "empty": error(patched(list(whole)).flatten(), corrupt - clean)}
    for name, letter in {"mlp": "m", "heads": "a", "mixer": "s", "embedding": "e"}.items():
        if nodes := [node for node in whole.nodes if node.startswith(letter)]:
            first = [node for node in nodes if node.partition(".")[0] == nodes[0].partition(".")[0]]
            edges = [edge for edge in whole if edge.partition("->")[0] in first]
            errors[name] = error(patched(edges), oracle.effects(TASK, ["+".join(first)]))
    return errors


def slopes(model, oracle, engine, directions=3):
    """The errors of edge attribution against central differences, in float32, as shares of the largest slope.

    The input's edges together must have the slope of the Hugging Face model's embedding. All edges, opened by random
    amounts, must have the slope of that run.
    """
    scores = circuits.attribute(model, TASK[:1], "edges", engine=engine, progress=False)
    clean, corrupt = (torch.tensor(prompts[:1]) for prompts in (TASK.clean, TASK.corrupt))
    recorder = hooks.record(model, ["nodes", "input"])
    model.run_with_hooks(corrupt, fwd_hooks=recorder)

    def of_embedding(step):
        return oracle.effects(TASK[:1], ["r0"], gate=step)[0, 0]

    def of_edges(amounts, step):
        gates = hooks.gate(model, {"edges": amounts * step}, recorder.result)
        return oracle.logit_diff(model.run_with_hooks(clean, fwd_hooks=gates)[0], TASK, 0)

    signs = torch.randn(directions, len(scores), generator=torch.Generator().manual_seed(0)).sign()
    from_input = torch.tensor([name.startswith("input->") for name in scores.names])
    ours = torch.cat([from_input[None], signs]).double() @ scores.values
    runs = [of_embedding, *(partial(of_edges, amounts) for amounts in signs)]
    errors = []
    for estimate, run in zip(ours, runs, strict=True):
        # A long step may cross a kink or reach another expert, and a short one is rounded more.
        for step in 1e-2, 2e-3, 4e-4:
            with torch.no_grad():
                missed = float((estimate - (run(step) - run(-step)) / (2 * step)).abs() / ours.abs().max())
            if missed < SLOPES:
                break
        errors.append(missed)
    return errors
