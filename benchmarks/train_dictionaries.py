"""Train small sparse autoencoders for Pythia-70m with EleutherAI's sparsify. It takes about half an hour on one thread.

There is one for the attention output, the MLP output and the residual stream of each of layers 2 to 5, which are the
sites that Marks et al. 2024 (arXiv 2403.19647) ablate. Each has 2,048 features, of which 32 are active on a token.
"""

import json
import random

import pandas as pd
import sparsify
import torch
import transformers

import datasets
from benchmarks.timing import OUT, data, machine

MODEL, FOLDER = "EleutherAI/pythia-70m", OUT / "dictionaries"
MODULES = [f"layers.{layer}{part}" for layer in range(2, 6) for part in (".attention", ".mlp", "")]
TOKENS, LENGTH = 800_000, 64


def sentences():
    """Sentences of Wikipedia, MNLI and BLiMP. None is a prompt of our tasks."""
    wikipedia = data("wikitext/wiki.test.raw").read_text("utf-8").replace(" ,", ",").split(" . ")
    found = [f"{text.strip()}." for text in wikipedia if "=" not in text]
    mnli = pd.read_csv(data("mnli/train.tsv"), sep="\t", quoting=3).dropna()
    found += [*mnli["sentence1"], *mnli["sentence2"]]
    for path in sorted(data("blimp").glob("*.jsonl")):
        found += [json.loads(line)["sentence_good"] for line in path.read_text("utf-8").splitlines()]
    return found


def rows(tokenizer):
    """Shuffled sentences, each after a BOS, cut into rows that start with one too."""
    texts, bos = tokenizer(sentences())["input_ids"], tokenizer.bos_token_id
    rng, stream = random.Random(0), []
    while len(stream) < TOKENS:
        rng.shuffle(texts)
        stream += [token for text in texts for token in (*text, bos)]
    return [[bos, *stream[start : start + LENGTH - 1]] for start in range(0, TOKENS - LENGTH, LENGTH - 1)]


def main():
    print(machine())
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModel.from_pretrained(MODEL, dtype=torch.float32)
    config = sparsify.TrainConfig(
        sparsify.SaeConfig(num_latents=2048, k=32),
        batch_size=8,
        hookpoints=MODULES,
        exclude_tokens=[tokenizer.bos_token_id],  # its activations are huge, and would be all that is learned
        log_to_wandb=False,
        save_dir=str(FOLDER.parent),
        run_name=FOLDER.name,
        save_every=10**9,
    )
    dataset = datasets.Dataset.from_dict({"input_ids": rows(tokenizer)}).with_format("torch")
    sparsify.Trainer(config, dataset, model).fit()


if __name__ == "__main__":
    main()
