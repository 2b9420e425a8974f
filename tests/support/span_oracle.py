"""Position-aware edges by brute force on the Hugging Face model, with attention worked out for each two tokens."""

from contextlib import contextmanager

import torch
import transformers

from tests.support.edge_oracle import rewired
from tests.support.oracle import aligned


@contextmanager
def attending(hf, attend):
    """Replace attention by `attend(layer, q, k, v)`, on `[head, pos, d_head]` with a key and a value for each head."""

    def function(module, q, k, v, *_, **__):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        return attend(module.layer_idx, q[0], k[0], v[0]).transpose(0, 1)[None].contiguous(), None

    transformers.AttentionInterface.register("by_hand", function)
    before, hf.config._attn_implementation = hf.config._attn_implementation, "by_hand"
    try:
        yield
    finally:
        hf.config._attn_implementation = before


def spans_of(hf, task, index):
    """Each token's span, for the toy's templates, which have the slot `who` after "The" or "The old"."""
    words = task.clean[index].split()
    start = 2 + (task.clean[index].startswith("The old "))
    after = next(len(words) - n for n, word in enumerate(words) if word in ("said", "went", "ran"))
    assert len(hf.tokens(task.clean[index])) == len(words) + 1
    return ["start"] * start + ["who"] * (len(words) + 1 - start - after) + ["after_who"] * (after - 1) + ["last"]


def logit_diff(hf, task, index, gate, source="corrupt", only=None):
    """One pair's logit difference when each edge is opened by `gate(name)`.

    With `only`, an attention edge is opened only between those two tokens.
    """
    run, other, spans = hf.tokens(task.clean[index]), hf.tokens(task.corrupt[index]), spans_of(hf, task, index)
    sources = {w: x[aligned(run, other)] * (source == "corrupt") for w, x in rewired(hf, other)[1].items()}
    group, theirs = hf.config.num_attention_heads // getattr(hf.config, "num_key_value_heads", 4), {}

    def keep(layer, *qkv):
        theirs[layer] = torch.stack(qkv)
        return qkv[2]

    def attend(layer, *qkv):
        own, z = torch.stack(qkv), torch.zeros_like(qkv[0])
        for head, t in ((head, t) for head in range(len(z)) for t in range(len(run))):
            names = [
                f"a{layer}.h{unit}<{x}>->a{layer}.h{head}"
                for x, unit in zip("qkv", [head, *[head // group] * 2], strict=True)
            ]
            opened = own.new_tensor(
                [
                    [gate(f"{name}@{spans[s]}>{spans[t]}") * (only in (None, (s, t))) for s in range(t + 1)]
                    for name in names
                ]
            )
            seen = [[t] * (t + 1), slice(t + 1), slice(t + 1)]
            q, k, v = (
                own[n, head, at].lerp(theirs[layer][n, head, at], opened[n, :, None]) for n, at in enumerate(seen)
            )
            z[head, t] = ((q * k).sum(-1) / q.shape[-1] ** 0.5).softmax(0) @ v
        return z

    with attending(hf, keep):
        rewired(hf, run, lambda edge: 1, sources)
    with attending(hf, attend):
        logits, _ = rewired(
            hf,
            run,
            lambda edge: torch.tensor([[float(gate(f"{edge}@{span}"))] for span in spans], dtype=torch.float64),
            sources,
        )
    return hf.logit_diff(logits, task, index)
