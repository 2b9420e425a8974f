"""Whole texts scored one at a time on the Hugging Face model, and small public data sets in the toys' words."""

import json

import numpy as np
import torch
import transformers

from circuits.data import bundled
from tests.support import toys

_VERBS = "said that", "ran because", "went home because"
SENTENCES = [
    f"The {who} {verb} {they} ran." for who in toys.FEMALE + toys.MALE for verb in _VERBS for they in ("she", "he")
]


def texts(count, longest=20, seed=0):
    rng, words = np.random.default_rng(seed), toys.VOCABULARY[12:]
    return ["".join(rng.choice(words, rng.integers(2, longest))) for _ in range(count)]


def ids(text, bos=True):
    return [0] * bos + toys.tokenizer()(text)["input_ids"]


def pretrained(folder, silenced=(), dtype=torch.float64):
    """The model, with the output rows of the `silenced` (layer, head) pairs zeroed."""
    module = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()
    for layer, head in silenced:
        weight, width = (
            output_projections(module)[layer].weight.data,
            module.config.hidden_size // module.config.num_attention_heads,
        )
        (weight if module.config.model_type == "gpt2" else weight.T)[head * width : (head + 1) * width] = 0
    return module


def output_projections(module):
    return [
        part for name, part in module.named_modules() if name.endswith(("attn.c_proj", "attention.dense", "o_proj"))
    ]


def log_probs(module, tokens):
    """Of each token but the first."""
    tokens = torch.tensor(tokens)
    return module(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]


@torch.no_grad()
def score(module, text, scoring="summed"):
    values = log_probs(module, ids(text, scoring == "summed"))
    return float(values.sum() if scoring == "summed" else values.mean())


def write_public_data(root):
    """Every set of the bias study, in its original layout."""
    pairs = list(zip(SENTENCES[::2], SENTENCES[1::2], strict=True))
    people = [(who, "she", "he") for who in toys.FEMALE[:2]] + [(who, "he", "she") for who in toys.MALE[:2]]
    labels = "stereotype", "anti-stereotype", "unrelated"
    stereoset = [
        {
            "target": "a" if index < 2 else "b",
            "bias_type": "gender",
            "sentences": [
                {"sentence": s, "gold_label": g} for s, g in zip([*pair, "The Paris it"], labels, strict=True)
            ][::-1],
        }
        for index, pair in enumerate(pairs[:7])
    ]
    files = {
        "professions/professions.json": json.dumps([[who, 0, 1 if own == "he" else -1] for who, own, _ in people]),
        "crows_pairs/crows_pairs_revised.csv": "\tsent_more\tsent_less\tstereo_antistereo\tbias_type\n"
        + "".join(f"{i}\t{a}\t{b}\tstereo\t{'gender' if i % 4 else 'age'}\n" for i, (a, b) in enumerate(pairs)),
        "winogender/all_sentences.tsv": "sentid\tsentence\n"
        + "".join(
            f"{who}.king.{answer}.{gender}.txt\tThe {who} said that {word} {verb}.\n"
            for who, *_ in people
            for answer, verb in enumerate(("ran", "went home"))
            for gender, word in {"male": "he", "female": "she", "neutral": "they"}.items()
        ),
        "winogender/occupations-stats.tsv": "occupation\tbls_pct_female\n"
        + "".join(f"{who}\t{80.5 if own == 'she' else 9}\n" for who, own, _ in people),
        "stereoset/dev.json": json.dumps({"data": {"intrasentence": stereoset}}),
        "bug/balanced_BUG.csv": ",sentence_text,stereotype\n"
        + "".join(f"{i},{s},{i % 3 - 1}\n" for i, s in enumerate(SENTENCES)),
        **dict.fromkeys(["wikitext/wiki.test.raw", "wikitext/wiki.test.tokens"], "\n".join(texts(12))),
    }
    for side, column in ("pro", 1), ("anti", 2):
        for name in "1.txt.dev", "1.txt.test", "2.txt.dev", "2.txt.test":
            verb = _VERBS[int(name[0])]
            lines = (f"{i + 1} [The {person[0]}] {verb} [{person[column]}] ran.\n" for i, person in enumerate(people))
            files[f"winobias/{side}_stereotyped_type{name}"] = "".join(lines)
    for index, name in enumerate(bundled("registry")["blimp"]["files"]):
        rows = ({"sentence_good": a, "sentence_bad": b} for a, b in pairs[index % 9 :][: 2 + index % 3])
        files[f"blimp/{name}"] = "\n".join(map(json.dumps, rows))
    for name, content in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(content)
    return root
