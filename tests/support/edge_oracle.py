"""The edge graph by brute force on the Hugging Face model: every reader's input is summed from scratch."""

from contextlib import ExitStack

import torch

from tests.support.oracle import aligned

_PARTS = {  # the blocks, the two norms, the attention's output, the final norm
    "gpt2": ("transformer.h", "ln_1", "ln_2", "attn.c_proj", "transformer.ln_f"),
    "gpt_neox": (
        "gpt_neox.layers",
        "input_layernorm",
        "post_attention_layernorm",
        "attention.dense",
        "gpt_neox.final_layer_norm",
    ),
    "llama": ("model.layers", "input_layernorm", "post_attention_layernorm", "self_attn.o_proj", "model.norm"),
}


def _projections(config):
    """Each projection module, with the letter, head and output columns of the readers in it."""
    heads, width = config.num_attention_heads, config.hidden_size // config.num_attention_heads

    def readers(letters, count, start):
        return [
            (x, h, slice(start(i, h) * width, (start(i, h) + 1) * width))
            for i, x in enumerate(letters)
            for h in range(count)
        ]

    if config.model_type == "gpt2":
        return {"attn.c_attn": readers("qkv", heads, lambda letter, head: letter * heads + head)}
    if config.model_type == "gpt_neox":
        return {"attention.query_key_value": readers("qkv", heads, lambda letter, head: 3 * head + letter)}
    counts = {"q": heads, "k": config.num_key_value_heads, "v": config.num_key_value_heads}
    return {f"self_attn.{x}_proj": readers(x, count, lambda letter, head: head) for x, count in counts.items()}


def rewired(hf, tokens, gate=lambda edge: 0, sources=None, where=None):
    """The logits, and every writer's output, when each edge carries live + gate(edge) * (source - live)."""
    blocks, norm1, norm2, out, final = _PARTS[hf.config.model_type]
    outputs, biases = {}, []
    acts = torch.tensor([where is None or pos in where for pos in range(len(tokens))])[:, None]

    def read(reader, skip=None):
        total = sum(bias for layer, bias in biases if layer != skip)
        for writer, live in outputs.items():
            if not writer.startswith(f"a{skip}."):
                opened = gate(f"{writer}->{reader}")
                total = (
                    total
                    + live
                    + (opened * acts * (sources[writer] - live) if torch.is_tensor(opened) or opened else 0)
                )
        return total[None]

    def attach(stack, layer, block):
        def project(module, inputs, output, readers):
            for letter, head, columns in readers:
                normed = block.get_submodule(norm1).forward(read(f"a{layer}.h{head}<{letter}>"))
                output[..., columns] = module.forward(normed)[..., columns]

        def write(module, inputs, output):
            bias = module.forward(inputs[0] * 0)[0]
            biases.append((layer, bias))
            for head, mask in enumerate(
                torch.eye(hf.config.num_attention_heads).repeat_interleave(
                    len(bias[0]) // hf.config.num_attention_heads, 1
                )
            ):
                outputs[f"a{layer}.h{head}"] = module.forward(inputs[0] * mask)[0] - bias

        for name, readers in _projections(hf.config).items():
            stack.enter_context(block.get_submodule(name).register_forward_hook(lambda *a, r=readers: project(*a, r)))
        stack.enter_context(block.get_submodule(out).register_forward_hook(write))
        skip = layer if getattr(hf.config, "use_parallel_residual", False) else None
        stack.enter_context(block.get_submodule(norm2).register_forward_pre_hook(lambda *_: read(f"m{layer}", skip)))
        stack.enter_context(block.mlp.register_forward_hook(lambda *a: outputs.update({f"m{layer}": a[2][0]})))

    with ExitStack() as stack:
        layers = hf.model.get_submodule(blocks)
        stack.enter_context(layers[0].register_forward_pre_hook(lambda _, args: outputs.update(input=args[0][0])))
        for layer, block in enumerate(layers):
            attach(stack, layer, block)
        stack.enter_context(hf.model.get_submodule(final).register_forward_pre_hook(lambda *_: read("logits")))
        return hf.model(torch.tensor([tokens])).logits[0], outputs


def logit_diffs(hf, task, gate, source="corrupt", where=lambda length: None):
    """Each pair's logit difference under edge gates."""
    values = []
    for index, run in enumerate(map(hf.tokens, task.clean)):
        if source == "corrupt":
            other = hf.tokens(task.corrupt[index])
            sources = {writer: x[aligned(run, other)] for writer, x in rewired(hf, other)[1].items()}
        else:
            seen = [rewired(hf, hf.tokens(text))[1] for text in task.clean]
            sources = {w: torch.cat([each[w] for each in seen]).mean(0) * (source == "mean") for w in seen[0]}
        values.append(hf.logit_diff(rewired(hf, run, gate, sources, where(len(run)))[0], task, index))
    return torch.stack(values)


def some_edges(names, count, seed=0):
    return [names[index] for index in torch.randperm(len(names), generator=torch.Generator().manual_seed(seed))[:count]]
