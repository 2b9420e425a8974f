"""The sweep over the paper's 34 shares on GPT-2, against a hook loop that takes one text at a time."""

import numpy as np
import torch

import circuits
from benchmarks.timing import data, machine, spread, timed
from circuits.studies import reserve

TEXTS, TOKENS, ROUNDS = 4, 128, 3


@torch.no_grad()
def hook_loop(model, rows, masks):
    def silenced(heads, row):
        def zero(z, hook):
            z[:, :, [head for layer, head in heads if layer == hook.layer()]] = 0
            return z

        hooks = [(f"blocks.{layer}.attn.hook_z", zero) for layer in {layer for layer, _ in heads}]
        return float(model.run_with_hooks(row, fwd_hooks=hooks, return_type="loss").exp())

    return [[silenced([(site.point.layer, site.unit) for site in mask.sites], row) for row in rows] for mask in masks]


def main():
    print(machine())
    model, paths = circuits.load("gpt2"), sorted(data("onestopenglish/Ele-Txt").iterdir())[:TEXTS]
    texts, reading = [path.read_text("utf-8-sig") for path in paths], {"max_length": TOKENS, "long": "truncate"}
    rows = [model.to_tokens(text, prepend_bos=False)[:, :TOKENS] for text in texts]
    ranking = reserve.rank_heads(model, texts, **reading, progress=False)
    masks, times = [reserve.mask(model, ranking, share) for share in reserve.SHARES], []
    for _ in range(ROUNDS):
        ours, found = timed(reserve.perplexities, model, texts, masks, **reading, progress=False)
        theirs, expected = timed(hook_loop, model, rows, masks)
        times.append((ours, theirs, theirs / ours))
    ours, theirs, ratios = zip(*times, strict=True)
    print(f"{spread(ours)} s against {spread(theirs)} s: {spread(ratios, 2)} times faster")
    print(f"Largest gap in a log perplexity: {abs(np.log(found / expected)).max():.0e}")


if __name__ == "__main__":
    main()
