"""A step of pruning a MiniLM classifier, in plain forward passes of the Hugging Face model over the same pairs."""

import tempfile
from pathlib import Path

import torch
import transformers

import circuits
from benchmarks.timing import data, machine, spread, timed
from circuits import tasks

MODEL, PAIRS, ROUNDS = "sentence-transformers/all-MiniLM-L12-v2", 96, 3


def main():
    print(machine())
    texts = tasks.read_mnli(data("mnli/dev_matched.tsv")).sample(PAIRS)
    with tempfile.TemporaryDirectory() as out:
        (folder,) = circuits.finetune_classifier(MODEL, texts[:16], Path(out), epochs=1, progress=False).folders
        model, plain = circuits.load(folder), transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    subnetworks = circuits.Subnetworks(model, tasks.for_classifier(model, texts, 128), progress=False)
    subnetworks.family(0.5, 1, steps=1, batch_size=PAIRS)  # the means and outputs, which a family computes once

    @torch.no_grad()
    def passes(batches):
        for batch in batches:
            plain(**model.tokenizer(batch, padding=True, truncation=True, max_length=128, return_tensors="pt"))

    by_length = sorted(texts.texts, key=lambda pair: len(model.tokenizer(*pair)["input_ids"]))
    for size in 8, 32:
        rounds = []
        for seed in range(ROUNDS):
            ours = timed(subnetworks.family, 0.5, [seed], steps=PAIRS // size, batch_size=size)[0]
            peers = (
                [order[start : start + size] for start in range(0, PAIRS, size)] for order in (texts.texts, by_length)
            )
            rounds.append([ours / (PAIRS // size), *(ours / timed(passes, batches)[0] for batches in peers)])
        seconds, random, like = (spread(column, 2) for column in zip(*rounds, strict=True))
        print(f"Batch {size}: {seconds} s a step; {random} plain passes, or {like} of batches sorted by length")


if __name__ == "__main__":
    main()
