"""The GPT-2 and Llama toys written out by hand, with the backward rules of RelP and GIM as their papers give them."""

import torch
import torch.nn.functional as F

from tests.support.oracle import aligned


def scaled(x, share):
    return share * x + (1 - share) * x.detach()


def rotated(x):
    """Llama's rotary embedding, for `[head, pos, d_head]`."""
    half = x.shape[-1] // 2
    angles = (torch.arange(x.shape[1])[:, None] * 10000.0 ** (-torch.arange(half) / half)).repeat(1, 2).double()
    return x * angles.cos() + torch.cat([-x[..., half:], x[..., :half]], -1) * angles.sin()


class ByHand:
    def __init__(self, oracle, method):
        self.oracle, self.method, self.is_gpt2 = oracle, method, oracle.config.model_type == "gpt2"

    def norm(self, module, x):
        if self.is_gpt2:
            x = x - x.mean(-1, keepdim=True)
            return x / (x.square().mean(-1, keepdim=True) + module.eps).sqrt().detach() * module.weight + module.bias
        return x / (x.square().mean(-1, keepdim=True) + module.variance_epsilon).sqrt().detach() * module.weight

    def activated(self, x):
        y = F.gelu(x, approximate="tanh") if self.is_gpt2 else F.silu(x)
        return x * (y / x).detach() if self.method == "relp" else y

    def attended(self, q, k, v):
        if self.method == "gim":
            q, k, v = scaled(q, 1 / 4), scaled(k, 1 / 4), scaled(v, 1 / 2)
        scores = q @ k.mT / q.shape[-1] ** 0.5
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -1e9)
        pattern = scores.softmax(-1)
        if self.method == "gim":  # this is zero, and its derivative is the softer softmax's Jacobian
            soft, moved = (scores / 2).softmax(-1).detach(), scores - scores.detach()
            pattern = pattern.detach() + soft * (moved - (soft * moved).sum(-1, keepdim=True))
        return pattern @ v

    def run(self, tokens):
        """The logits, and every site's activation."""
        model, found, tokens = self.oracle.model, {}, torch.tensor(tokens)

        def seen(name, x):
            found[name] = x.clone().requires_grad_()
            return found[name]

        def by_head(x):
            return x.unflatten(-1, (-1, 8)).transpose(0, 1)

        body = model.transformer if self.is_gpt2 else model.model
        x = body.wte(tokens) + body.wpe.weight[: len(tokens)] if self.is_gpt2 else body.embed_tokens(tokens)
        for layer, block in enumerate(body.h if self.is_gpt2 else body.layers):
            x = seen(f"r{layer}", x)
            if self.is_gpt2:
                q, k, v = map(by_head, block.attn.c_attn(self.norm(block.ln_1, x)).chunk(3, -1))
            else:
                attention, normed = block.self_attn, self.norm(block.input_layernorm, x)
                q, k, v = (by_head(part(normed)) for part in (attention.q_proj, attention.k_proj, attention.v_proj))
                q, k, v = rotated(q), rotated(k).repeat_interleave(2, 0), v.repeat_interleave(2, 0)
            z = torch.cat([seen(f"a{layer}.h{head}", z) for head, z in enumerate(self.attended(q, k, v))], -1)
            x, mlp = x + (block.attn.c_proj if self.is_gpt2 else block.self_attn.o_proj)(z), block.mlp
            if self.is_gpt2:
                out = mlp.c_proj(self.activated(mlp.c_fc(self.norm(block.ln_2, x))))
            else:
                normed = self.norm(block.post_attention_layernorm, x)
                out = mlp.down_proj(scaled(self.activated(mlp.gate_proj(normed)) * mlp.up_proj(normed), 1 / 2))
            x = x + seen(f"m{layer}", out)
        return model.lm_head(self.norm(body.ln_f if self.is_gpt2 else body.norm, x)), found

    def scores(self, task, sites):
        """`[pair, site]`."""
        rows = []
        for index, prompts in enumerate(zip(task.clean, task.corrupt, strict=True)):
            clean, corrupt = (self.oracle.tokens(text) for text in prompts)
            (logits, run), (_, source) = self.run(clean), self.run(corrupt)
            gradients = torch.autograd.grad(self.oracle.logit_diff(logits, task, index), [run[s] for s in sites])
            shifts = [source[site][aligned(clean, corrupt)] - run[site] for site in sites]
            rows.append([float((shift.detach() * g).sum()) for shift, g in zip(shifts, gradients, strict=True)])
        return rows
