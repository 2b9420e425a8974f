"""Time and memory of a training step on GPT-2's ten NIE heads against the whole model, and the speed of evaluation."""

import resource
import subprocess
import sys
import time
from unittest import mock

import torch
import transformers

import circuits
from benchmarks.timing import DATA, chosen, machine, spread, timed
from circuits.studies.bias.study import training_texts
from circuits.tuning import weights

HEADS = ["9.7", "10.9", "8.11", "6.0", "11.1", "9.2", "11.7", "4.3", "7.5", "8.5"]
ROUNDS, BATCH = 3, 32


def step(side):
    """Train for three steps on one batch of BUG, and print the last two's seconds and this process's peak MiB."""
    texts, ends = training_texts(None, DATA, 0)[0][:BATCH], []
    if side == "plain":
        model, tokenizer = pretrained()
        adam, batch = torch.optim.AdamW(model.train().parameters(), fused=True), tokenizer(texts, padding=True)
        tokens, real = (torch.tensor(batch[name]) for name in ("input_ids", "attention_mask"))
        for _ in range(3):
            model(tokens, attention_mask=real, labels=tokens.masked_fill(real == 0, -100)).loss.backward()
            ends.append(time.perf_counter())
            adam.step()
            adam.zero_grad()
    else:
        schedule = weights._schedule  # called once in every step
        with mock.patch.object(weights, "_schedule", lambda *a: (ends.append(time.perf_counter()), schedule(*a))):
            circuits.finetune(circuits.load("gpt2"), texts, HEADS if side == "heads" else "all", progress=False)
    print((ends[-1] - ends[0]) / 2, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def pretrained():
    tokenizer = transformers.AutoTokenizer.from_pretrained("gpt2", pad_token="<|endoftext|>")
    return transformers.AutoModelForCausalLM.from_pretrained("gpt2"), tokenizer


def training():
    def measured(side):
        command = [sys.executable, "-c", f"from benchmarks.finetuning import step; step({side!r})"]
        return [float(word) for word in subprocess.check_output(command, stderr=subprocess.DEVNULL).split()[-2:]]

    rounds = [(measured("heads"), measured("all")) for _ in range(ROUNDS)]
    for index, unit in enumerate(("seconds", "MiB")):
        heads, whole = ([pair[side][index] for pair in rounds] for side in (0, 1))
        ratios = [ours / theirs for ours, theirs in zip(heads, whole, strict=True)]
        print(f"{unit}: heads {spread(heads)}, whole model {spread(whole)}, ratio {spread(ratios, 2)}")
    print("A plain Hugging Face loop on the whole model: {:.1f} s, {:.0f} MiB".format(*measured("plain")))


@torch.no_grad()
def evaluation():
    model, (plain, tokenizer) = circuits.load("gpt2"), pretrained()

    def one_at_a_time(sentences):
        rows = (torch.tensor([[tokenizer.bos_token_id, *tokenizer(text)["input_ids"]]]) for text in sentences)
        return [-float(plain(row, labels=row, use_cache=False).loss) * (row.shape[1] - 1) for row in rows]

    sets = {"crows_pairs": {}, "winobias": {}, "blimp": {"paradigms": "causative"}}
    for name, options in sets.items():
        ratios, seconds = [], []
        for _ in range(ROUNDS):
            ours, result = timed(getattr(circuits.evals, name), model, n=80, data=DATA, progress=False, **options)
            frame = result.to_frame()
            columns = [column.removesuffix(" score") for column in frame if column.endswith(" score")]
            theirs, scores = timed(one_at_a_time, frame[columns].to_numpy().flatten())
            gap = abs(frame[[f"{column} score" for column in columns]].to_numpy().flatten() - scores).max()
            ratios.append(theirs / ours)
            seconds.append(ours)
        print(f"{name}, {len(result)} pairs: {spread(seconds)} s, {spread(ratios)} times faster, gap {gap:.0e}")


if __name__ == "__main__":
    print(machine())
    for part in chosen(__doc__, "training", "evaluation"):
        globals()[part]()
