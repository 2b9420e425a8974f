"""What the bias study trains and measures, and at what scale."""

from dataclasses import dataclass, field
from typing import Any

from circuits.studies.bias.discovery import Search

HEADS = "nie", "diffmask", "acdc", "random"
VARIANTS = (*HEADS, *(f"{name}_layers" for name in HEADS), "acdc_circuit", "last_attention", "attention", "all")
EVALUATIONS = "perplexity", "blimp", "crows_pairs", "winobias", "winogender", "professions", "stereoset"


@dataclass(frozen=True)
class Preset:
    """`texts` are the most for training and for validation, and single heads are trained at `heads_lr`.

    `training` holds keywords of `finetune`, and `sizes` those of each evaluation.
    """

    search: Search
    variants: tuple[str, ...]
    runs: int
    texts: tuple[int | None, int | None]
    training: dict[str, Any]
    heads_lr: float
    sizes: dict[str, dict[str, Any]] = field(default_factory=dict)


PRESETS = {
    "smoke": Preset(
        Search(8, 4, 8, 10, "short", 2, 0.1, prefilter=100),
        ("nie", "random", "all"),
        1,
        (8, 4),
        {"epochs": 1, "batch_size": 4, "lr": 1e-4},
        1e-3,
        {**{name: {"n": 8} for name in EVALUATIONS}, "perplexity": {"n": 4, "window": 32}},
    ),
    # A hundredth of the paper's steps. Ten times its rate lets single heads wander about as far.
    "cpu": Preset(
        Search(512, 128, 1024, None, "short", 32, 0.05),
        (*HEADS, "nie_layers", "attention", "all"),
        1,
        (1024, 64),
        {"epochs": 1, "batch_size": 8, "lr": 1e-4},
        1e-3,
        {"perplexity": {"n": 16, "window": 512, "stride": 512}, "blimp": {"n": 1005}, "winobias": {"n": 800}},
    ),
    "reported": Preset(
        Search(512, 128, 1024, None, "short", 32, 0.05),
        ("nie", "diffmask", "random", "all"),
        3,
        (2048, 64),
        {"epochs": 1, "batch_size": 4, "lr": 1e-4},
        1e-3,
        {
            "perplexity": {"n": 8, "window": 512, "stride": 512},
            "blimp": {"n": 402},
            "winobias": {"n": 400},
            "professions": {"n": 1000},
        },
    ),
    "paper": Preset(
        Search(None, None, None, None, "paper", 128, 0.05),
        VARIANTS,
        5,
        (None, None),
        {"epochs": 20, "batch_size": 32, "lr": 1e-4, "patience": 10},
        1e-4,
        {"blimp": {"n": 10_000}},
    ),
}
