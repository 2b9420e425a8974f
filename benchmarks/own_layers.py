"""Families that the fused engine has no code for, and adapters, in multiples of one plain forward pass.

The models have random weights and about 100M parameters, and the task has 32 pairs of 16 tokens. The plain pass is the
Hugging Face model's own on the 32 clean prompts, unembedding only the last token.
"""

import copy

import torch
import transformers

import circuits
from benchmarks.timing import chosen, machine, spread, timed
from interventions import hooks

ROUNDS, PAIRS, LENGTH, VOCABULARY = 5, 32, 16, 16_384
_SHARED = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "head_dim": 64}
FAMILIES = {
    "gemma3_text": {"num_key_value_heads": 4, "intermediate_size": 2560},
    "olmo2": {"num_key_value_heads": 12, "intermediate_size": 1792},
    "qwen3_moe": {"num_key_value_heads": 4, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256},
}


def random_model(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCABULARY, **_SHARED, **FAMILIES[kind])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def random_task():
    """The prompts of a pair differ from their second token on, so no work is saved on a shared prefix."""
    clean, corrupt = torch.randint(8, VOCABULARY, (2, PAIRS, LENGTH), generator=torch.Generator().manual_seed(0))
    clean[:, 0] = corrupt[:, 0] = 2
    return circuits.Task(clean.tolist(), corrupt.tolist(), [10] * PAIRS, [11] * PAIRS)


def sweep(model, task):
    return circuits.patch(model, task, positions="last", engine="fused", progress=False)


def eap(model, task):
    return circuits.attribute(model, task, "edges", engine="fused", progress=False)


def ratios(first, second):
    """The time of `first` over that of `second`, which runs before and after it, in each round."""
    first(), second()
    found = []
    for _ in range(ROUNDS):
        before, ours, after = (timed(side)[0] for side in (second, first, second))
        found.append(2 * ours / (before + after))
    return found


def family(kind, task):
    module = random_model(kind)
    model, tokens = circuits.load(module), torch.tensor(task.clean)

    @torch.no_grad()
    def plain():
        module(tokens, use_cache=False, logits_to_keep=1)

    heads = _SHARED["num_hidden_layers"] * _SHARED["num_attention_heads"]
    faster = [heads / passes for passes in ratios(lambda: sweep(model, task), plain)]
    print(f"{kind}, {module.num_parameters() / 1e6:.0f}M parameters, a plain pass in {timed(plain)[0]:.2f} s")
    print(f"  all heads at the last token: {spread(faster)} times faster than a plain pass for each")
    print(f"  EAP: {spread(ratios(lambda: eap(model, task), plain))} plain passes", flush=True)


def adapters(task):
    import peft

    for name, dora in ("LoRA", False), ("DoRA", True):
        settings = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False, use_dora=dora)
        tuned = peft.get_peft_model(random_model("olmo2"), settings).eval()
        ours, merged = circuits.load(tuned), circuits.load(copy.deepcopy(tuned).merge_and_unload())
        for method in sweep, eap:
            cost = ratios(lambda m=method, x=ours: m(x, task), lambda m=method, x=merged: m(x, task))
            print(
                f"{name} on every linear layer, {method.__name__}: {spread(cost, 2)} times the merged model", flush=True
            )


def under_hooks(task):
    model = circuits.load(random_model("olmo2"))
    vector = torch.randn(_SHARED["hidden_size"]) / 10
    carried = {
        "hooks.ablate of three heads": hooks.ablate(model, ["a6.h1", "a8.h2", "a9.h9"]),
        "a steering hook of one's own": [("blocks.6.hook_resid_pre", lambda x, hook: x + vector)],
    }
    for name, fwd_hooks in carried.items():

        def hooked(fwd_hooks=fwd_hooks):
            with model.hooks(fwd_hooks=fwd_hooks):
                sweep(model, task)

        print(
            f"Under {name}: {spread(ratios(hooked, lambda: sweep(model, task)), 2)} times the plain sweep", flush=True
        )


def main():
    parts, task = chosen(__doc__, *FAMILIES, "adapters", "hooks"), random_task()
    print(machine())
    for part in parts:
        if part in FAMILIES:
            family(part, task)
        else:
            (adapters if part == "adapters" else under_hooks)(task)


if __name__ == "__main__":
    main()
