"""Measure a causal model's bias and its quality, intact, ablated or fine-tuned.

>>> before = evals.crows_pairs(model)
>>> evals.crows_pairs(tuned, against=model), evals.crows_pairs(model, hooks=ablation) - before

Every function takes the keywords of `Options`, and returns an `Evaluation`.
"""

from circuits.evals import readers
from circuits.evals.benchmarks import blimp, crows_pairs, minimal_pairs, professions, stereoset, winobias, winogender
from circuits.evals.perplexity import perplexity
from circuits.evals.running import Options

__all__ = [
    "Options",
    "blimp",
    "crows_pairs",
    "minimal_pairs",
    "perplexity",
    "professions",
    "readers",
    "stereoset",
    "winobias",
    "winogender",
]
