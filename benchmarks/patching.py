"""Head patching on GPT-2 with 32 pairs, against TransformerLens's one forward pass for each head.

TransformerLens's sweep is cut into equal parts, since each of its heads costs the same. Every part is followed
by one whole sweep of ours. The two sides' 144 scores are compared at the end.
"""

import contextlib
import io
import statistics

import pandas as pd
import torch
from transformer_lens import patching

import circuits
from benchmarks.timing import chosen, data, flops, machine, matmul_peaks, spread, timed


class Peer:
    """`transformer_lens.patching.generic_activation_patch` on one right-padded batch."""

    def __init__(self, model, task, positions, metric):
        self.model, self.positions, self.metric = model, positions, metric
        self.rows = torch.arange(len(task), device=model.W_E.device)
        self.clean, self.corrupt = model.to_tokens(task.clean), model.to_tokens(task.corrupt)
        self.last, self.corrupt_last = (
            self.rows.new_tensor([model.to_tokens(prompt).shape[1] - 1 for prompt in prompts])
            for prompts in (task.clean, task.corrupt)
        )
        self.right, self.wrong = (
            self.rows.new_tensor([model.to_single_token(answer) for answer in answers])
            for answers in (task.answers, task.wrong_answers)
        )

    def prepare(self):
        _, self.cache = self.model.run_with_cache(self.corrupt, names_filter=lambda n: n.endswith("hook_z"))
        self.unpatched = self.logit_diff(self.model(self.clean))

    def logit_diff(self, logits):
        return logits[self.rows, self.last, self.right] - logits[self.rows, self.last, self.wrong]

    def effect(self, logits):
        change = self.logit_diff(logits) - self.unpatched
        return ((-change).expm1() if self.metric == "nie" else change).mean()

    def set_last(self, z, index, source):
        z[self.rows, self.last, index[1]] = source[self.rows, self.corrupt_last, index[1]]
        return z

    def sweep(self, heads):
        setter = self.set_last if self.positions == "last" else patching.layer_head_vector_patch_setter
        index = pd.DataFrame(heads, columns=["layer", "head"])
        with contextlib.redirect_stderr(io.StringIO()):
            return patching.generic_activation_patch(
                self.model, self.clean, self.cache, self.effect, setter, "z", index_df=index
            )


@torch.no_grad()
def compare(model, task, positions, metric, rounds):
    def ours():
        return circuits.patch(model, task, positions=positions, metric=metric, engine="fused", progress=False)

    ours()  # the first call on a model checks the engine, and packs any weights
    work = flops(ours)
    peer = Peer(model, task, positions, metric)
    peer.prepare()
    setup, _ = timed(peer.prepare)
    heads = [(layer, head) for layer in range(model.cfg.n_layers) for head in range(model.cfg.n_heads)]
    theirs, our_times, their_times, peaks = torch.zeros(len(heads)), [], [], []
    for part in range(rounds):
        seconds, found = timed(peer.sweep, heads[part::rounds])
        theirs[part::rounds] = found.cpu()
        their_times.append(setup + seconds * len(heads) / len(heads[part::rounds]))
        before = matmul_peaks(model.W_E.device)
        seconds, scores = timed(ours)
        our_times.append(seconds)
        after = matmul_peaks(model.W_E.device)
        peaks.append({name: (before[name] + after[name]) / 2 for name in before})

    ratios = [peer_time / our_time for peer_time, our_time in zip(their_times, our_times, strict=True)]
    shares = [100 * work / seconds / max(peak.values()) for seconds, peak in zip(our_times, peaks, strict=True)]
    print(f"{task.name}, positions={positions!r}, {rounds} rounds")
    print(f"  lens-circuits    {spread(our_times)} s")
    print(f"  TransformerLens  {spread(their_times)} s")
    print(f"  times faster     {spread(ratios)}")
    rates = ", ".join(f"{name} {statistics.median(peak[name] for peak in peaks) / 1e9:.0f}" for name in peaks[0])
    print(f"  share of peak    {spread(shares, 0)} % of the best of these, in GFLOP/s: {rates}")
    print(f"  largest gap between the two sides' scores: {(scores.values - theirs).abs().max():.1e}", flush=True)


def main():
    parts = chosen(__doc__, "last", "all")
    print(machine())
    model = circuits.load("gpt2", device="cpu")
    if "last" in parts:
        task = circuits.tasks.professions(32, words=data("professions/professions.json"))
        compare(model, task, "last", "nie", rounds=8)
    if "all" in parts:
        compare(model, circuits.tasks.ioi(32), "all", "logit_diff", rounds=4)


if __name__ == "__main__":
    main()
