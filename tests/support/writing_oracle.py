"""Brute force for the lens and for logit attribution, with plain hooks on the Hugging Face model.

The logit lens replaces the last block's output. A site's attribution is read off the model's own norms and projections:
each is given the site's part of its input alone, with the divisor of the whole input.
"""

from functools import cache

import torch

import circuits
from tests.support import families

# The names that families give to the norms of what attention and the MLP write.
_AFTER = [
    ("post_attention_layernorm", "post_feedforward_layernorm"),
    ("post_self_attn_layernorm", "post_mlp_layernorm"),
    ("post_attention_layernorm", "post_mlp_layernorm"),
    ("post_norm1", "post_norm2"),
]


@cache
def tiny(kind, root):
    """A family's model and its oracle, loaded once for the tests that share them."""
    folder = families.save(kind, root / f"writing {kind}")
    return circuits.load(folder, device="cpu"), families.FamilyOracle(folder)


def _blocks(oracle):
    return oracle.model.get_submodule(oracle._locate("r0")[0].rpartition(".")[0])


def _first(output):
    return output[0] if isinstance(output, tuple) else output


def streams(oracle, tokens):
    """The residual streams r0 and on, as `[layer, pos, d_model]`."""
    blocks, found = _blocks(oracle), []
    with blocks[-1].register_forward_hook(lambda _, args, output: found.append(_first(output)[0])):
        entering = oracle.activations(tokens, [f"r{layer}" for layer in range(len(blocks))])
    return torch.stack([*entering.values(), *found])


def unembedded(oracle, stream):
    """The model's logits when `[pos, d_model]` leaves its last block."""

    def replaced(module, args, output):
        return (stream[None], *output[1:]) if isinstance(output, tuple) else stream[None]

    with _blocks(oracle)[-1].register_forward_hook(replaced):
        return oracle.logits([0] * len(stream))


def _through(function, parts, whole):
    """What each of `[part, d_model]` adds to a function that starts with a norm, under the divisor of `whole`.

    A large multiple of a part is divided by its own size, without `eps`. That size is then exchanged for the whole's.
    """
    large = whole * 1e4
    zero, plain, unshrunk, shifted = function(torch.stack([whole * 0, whole, large, large + large.abs().max()]))
    centres = torch.allclose(unshrunk, shifted, atol=1e-3)

    def size(x):
        return (x - x.mean(-1, keepdim=True) * centres).square().mean(-1, keepdim=True).sqrt()

    shrunk = (plain - zero) @ (unshrunk - zero) / (unshrunk - zero).square().sum()  # what eps takes off the whole
    return (function(parts * 1e4 / size(parts).clamp_min(1e-20)) - zero) * size(parts) / size(whole) * shrunk


def written(oracle, tokens, site):
    """What a head, an MLP or a neuron adds to the stream at the last token."""
    kind, layer = site[0], int(site[1:].partition(".")[0])
    path, is_input, columns = oracle._locate(site)
    module, block, seen = oracle.model.get_submodule(path), _blocks(oracle)[layer], []
    with module.register_forward_hook(lambda _, args, output: seen.extend([args[0], _first(output).clone()])):
        oracle.logits(tokens)
    given, whole = (x.flatten(0, -2)[-1] for x in seen)
    names = next((names for names in _AFTER if all(hasattr(block, name) for name in names)), None)
    norm, scale = names and getattr(block, names[kind == "m"]), getattr(block, "residual_multiplier", 1)
    if not is_input:
        return (norm(whole) if norm else whole) * scale
    alone = torch.zeros_like(given)
    alone[columns] = given[columns]
    part = module(alone[None])[0] - module(alone[None] * 0)[0]
    return (_through(norm, part[None], whole)[0] if norm else part) * scale


def added_logits(oracle, tokens, sites):
    """What each site adds to every logit at the last token, before any cap, as `[site, vocab]`."""
    every = streams(oracle, tokens)[:, -1]
    parts = torch.stack([every[0] if site == "input" else written(oracle, tokens, site) for site in sites])
    return uncapped_logits(oracle, lambda: _through(lambda x: unembedded(oracle, x), parts, every[-1]))


def uncapped_logits(oracle, run):
    """What `run` gives while the model has no cap on its logits."""
    cap = getattr(oracle.config, "final_logit_softcapping", None)
    oracle.config.final_logit_softcapping = None
    try:
        return run()
    finally:
        oracle.config.final_logit_softcapping = cap
