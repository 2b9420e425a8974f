"""The cost of behaviour, the logit lens, logit attribution and describe on IOI, in plain passes.

A plain pass is the Hugging Face blocks on the clean prompts, without the unembedding. The unembedding that a method
cannot do without is timed too, and taken off. `behaviour` reads both prompts of each pair, so its unit is two passes.
"""

import argparse
from functools import partial

import torch

import circuits
from benchmarks.peers import plain_pass
from benchmarks.timing import machine, spread, timed


def calls(model):
    """For each method: the call, the prompts that it reads of a pair, and the tokens that it unembeds for a pair."""
    layers = model.cfg.n_layers
    late = f"a{3 * layers // 4}.h0"
    return {
        "logit_attribution": (circuits.logit_attribution, 1, 0),
        "logit_attribution of neurons": (partial(circuits.logit_attribution, over="neurons"), 1, 0),
        "logit_lens": (circuits.logit_lens, 1, layers + 1),
        "behaviour": (lambda *given, **options: circuits.behaviour(*given, **options), 2, 2),
        **{f"describe {site}": (partial(circuits.describe, site=site), 1, 0) for site in ("a0.h0", late, "m0.n0")},
        "describe a0.h0 under kl": (partial(circuits.describe, site="a0.h0", metric="kl"), 1, 0),
    }


@torch.no_grad()
def unembedding(model, tokens):
    """The seconds that the product alone takes for so many tokens."""
    weight = model.W_U
    return timed(torch.mm, weight.new_ones(tokens, len(weight)), weight)[0] if tokens else 0.0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--pairs", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", default=[""], help="time the methods whose names start with these")
    given = parser.parse_args()
    print(f"{machine()}, {given.model}, {given.pairs} pairs")
    model, task = circuits.load(given.model, device="cpu"), circuits.tasks.ioi(given.pairs)
    plain = plain_pass(task, given.model)
    for name, (call, prompts, unembedded) in calls(model).items():
        if not name.startswith(tuple(given.only)):
            continue
        call(model, task[:2], progress=False)  # the probes run once for each model
        seconds, whole, beyond = [], [], []
        for _ in range(given.rounds):
            before = plain(1)
            seconds.append(timed(call, model, task, progress=False)[0])
            unit = prompts * (before + plain(1)) / 2
            whole.append(seconds[-1] / unit)
            beyond.append((seconds[-1] - unembedding(model, unembedded * len(task))) / unit)
        less = f", or {spread(beyond, 2)} beyond the unembedding" if unembedded else ""
        print(f"{name}: {spread(seconds, 2)} s, {spread(whole, 2)} plain passes{less}", flush=True)


if __name__ == "__main__":
    main()
