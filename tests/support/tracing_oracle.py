"""Causal tracing and attention knockout by brute force, with plain PyTorch hooks on the Hugging Face model."""

from contextlib import ExitStack, contextmanager

import numpy as np
import torch


@contextmanager
def noised(model, tokens, positions, sample, scale=3, seed=0):
    """Add the documented draw to the token embeddings."""
    embedding = model.get_input_embeddings()
    entries = embedding(torch.arange(model.config.vocab_size)).double()
    draw = np.random.default_rng([seed, sample, *tokens]).standard_normal((len(positions), entries.shape[1]))
    noise = scale * entries.std(correction=0) * torch.from_numpy(draw)
    with embedding.register_forward_hook(lambda _, __, x: x.index_add(1, torch.tensor(positions), noise[None].to(x))):
        yield


def restored(hf, tokens, answer, noise, sites, where):
    """How much the answer's probability rises in a run under `noise`, if these sites have their clean values."""
    clean = hf.activations(tokens, sites)
    with noise:
        before, after = hf.logits(tokens), hf.patched(tokens, clean, where)
    return after[-1].softmax(0)[answer] - before[-1].softmax(0)[answer]


@contextmanager
def blocked(model, heads, queries, keys, gate=1.0):
    """Lower the scores from `queries` to `keys` in some `(layer, head)`s, through the mask of the model's attention."""

    def with_mask(layer, module, args, kwargs):
        length = (args[0] if args else kwargs["hidden_states"]).shape[1]
        own = kwargs.get("attention_mask")
        mask = torch.zeros(1, model.config.num_attention_heads, length, length, dtype=model.dtype)
        for head in (head for at, head in heads if at == layer):
            for query in queries:
                mask[0, head, query, keys] = torch.tensor(1 - gate, dtype=mask.dtype).log()
        return args, {**kwargs, "attention_mask": mask if own is None else mask + own}

    before = model.config._attn_implementation
    model.set_attn_implementation("eager")
    modules = [each for each in model.modules() if type(each).__name__.endswith("Attention")]
    innermost = [each for each in modules if not any(other in modules for other in each.children())]
    with ExitStack() as stack:
        stack.callback(model.set_attn_implementation, before)
        for layer, module in enumerate(innermost):
            hook = lambda *inputs, layer=layer: with_mask(layer, *inputs)  # noqa: E731
            stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield
