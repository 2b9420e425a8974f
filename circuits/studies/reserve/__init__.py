"""Resilience to head masking, and paired-perplexity classification (Li et al. 2024, arXiv 2406.02830).

>>> ranking = reserve.rank_heads(model, texts)
>>> reserve.perplexities(model, texts, [reserve.mask(model, ranking, share) for share in reserve.SHARES])

This is a research method, and no diagnostic tool.
"""

from circuits.evals.masking import perplexities, rank_heads
from circuits.runs import continuation as generate
from circuits.studies.reserve.classification import Classification, PairedPerplexity, classify
from circuits.studies.reserve.resilience import KINDS, SHARES, Degradation, degradation, mask
from circuits.studies.reserve.study import PRESETS, Preset, run

__all__ = [
    "KINDS",
    "PRESETS",
    "SHARES",
    "Classification",
    "Degradation",
    "PairedPerplexity",
    "Preset",
    "classify",
    "degradation",
    "generate",
    "mask",
    "perplexities",
    "rank_heads",
    "run",
]
