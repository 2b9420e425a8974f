"""A causal trace of one GPT-2 prompt with ten draws of noise, against a plain loop of hooks on the Hugging Face model.

The loop is as fast as plain code gets. It caches the clean run, batches the ten draws, takes no gradients, and
unembeds only the last token. It then makes one forward pass for each layer and each token from the first with noise.
The sides take turns, and the loop's cells are dealt out among the rounds, since each costs the same. All scores are
compared at the end.
"""

from contextlib import ExitStack

import torch
import transformers

import circuits
from benchmarks.timing import chosen, machine, spread, timed

ROUNDS = 3


class Loop:
    def __init__(self, hf, tokens, over, window):
        self.hf, self.ids, self.noise = hf, tokens.corrupt.ids, tokens.corrupt.noise
        self.answer, self.window, self.is_stream = int(tokens.answers[0]), window, over == "residual"
        body = hf.transformer
        self.modules = [body.drop, *body.h] if self.is_stream else [block.mlp for block in body.h]

    def prepare(self):
        self.clean = {}
        with ExitStack() as stack:
            for module in self.modules:
                stack.enter_context(module.register_forward_hook(lambda at, _, x: self.clean.update({at: x[0]})))
            self.hf.transformer(self.ids[:1], use_cache=False)
        self.noised = self.probability([], 0)

    def probability(self, modules, pos):
        def restore(module, _, x):
            x[:, pos] = self.clean[module][pos]

        with ExitStack() as stack:
            stack.enter_context(self.hf.transformer.wte.register_forward_hook(lambda _, __, x: x + self.noise))
            for module in modules:
                stack.enter_context(module.register_forward_hook(restore))
            logits = self.hf(self.ids, use_cache=False, logits_to_keep=1).logits
        return logits[:, -1].softmax(-1)[:, self.answer].mean()

    def sweep(self, cells):
        before, after = self.window // 2, (self.window + 1) // 2
        found = [self.probability(self.modules[max(0, layer - before) : layer + after], pos) for layer, pos in cells]
        return torch.stack(found) - self.noised


@torch.no_grad()
def compare(model, hf, task, over, window):
    def ours():
        options = {"positions": "each", "direction": "denoise", "metric": "prob", "progress": False}
        return circuits.patch(model, task, over, window=window, **options)

    first, _ = timed(ours)
    loop = Loop(hf, circuits.tokenize(model, task), over, window)
    loop.prepare()
    setup, _ = timed(loop.prepare)
    noised = int(loop.noise[0].any(1).nonzero()[0])
    cells = [(layer, pos) for layer in range(len(loop.modules)) for pos in range(noised, loop.ids.shape[1])]
    theirs, our_times, their_times = torch.zeros(len(cells)), [], []
    for part in range(ROUNDS):
        seconds, theirs[part::ROUNDS] = timed(loop.sweep, cells[part::ROUNDS])
        their_times.append(setup + seconds * len(cells) / len(cells[part::ROUNDS]))
        seconds, scores = timed(ours)
        our_times.append(seconds)

    ratios = [their_time / our_time for their_time, our_time in zip(their_times, our_times, strict=True)]
    print(f"{task.clean[0]!r}, {over}, window={window}, {len(cells)} cells, {ROUNDS} rounds")
    print(f"  lens-circuits  {spread(our_times, 2)} s, and {first:.2f} s for the first call")
    print(f"  plain loop     {spread(their_times, 2)} s")
    print(f"  times faster   {spread(ratios)}")
    grid = scores.values.view(len(loop.modules), -1)
    gap, largest = (grid[:, noised:].flatten() - theirs).abs().max(), theirs.abs().max()
    print(f"  largest gap between the two sides' scores: {gap:.1e}, of scores up to {largest:.2f}", flush=True)


def main():
    parts = chosen(__doc__, "residual", "mlps")
    print(machine())
    model = circuits.load("gpt2", device="cpu")
    hf = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2").eval()
    fact = circuits.Task.from_template(
        "{subject} plays the sport of", [{"subject": "Michael Jordan"}], answers=" basketball"
    )
    for over in parts:
        compare(model, hf, fact.noised("subject", samples=10), over, window=1 if over == "residual" else 3)


if __name__ == "__main__":
    main()
