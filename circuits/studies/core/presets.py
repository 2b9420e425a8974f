"""The scales of the heuristic-core study."""

from dataclasses import dataclass
from typing import Any

SPARSITIES = {"mnli": (0.5, 0.7), "qqp": (0.3, 0.6), "qqp-overlap": (0.3, 0.6)}


@dataclass(frozen=True)
class Preset:
    """Counts of texts are the most that are taken, None being all.

    Attributes:
        train, mixed: Texts to fine-tune on, and rows of each HANS subcase that are added to them and never tested on.
        repeats: How often an epoch has each of those rows. Seen once, they do not teach word order.
        skipped: Further rows of each subcase that are not tested on either, because the recipe was chosen on them.
        pruned, averaged: Training texts to prune on, and to take the means from.
        tested, shifted: Texts of each in-domain set, and of each out-of-domain set.
        tuning, pruning, interaction: Keywords of `finetune_classifier`, and of the methods of `Subnetworks`.
        grid, grid_seeds: The runs at every checkpoint that its effective size is read from.
    """

    model: str
    train: int | None
    mixed: int
    pruned: int | None
    averaged: int
    tested: int | None
    shifted: int | None
    seeds: int
    grid: tuple[float, ...]
    grid_seeds: int
    tuning: dict[str, Any]
    pruning: dict[str, Any]
    interaction: dict[str, Any]
    repeats: int = 1
    skipped: int = 0


PRESETS = {
    "smoke": Preset(
        model="sentence-transformers/all-MiniLM-L6-v2",
        train=48,
        mixed=1,
        pruned=16,
        averaged=16,
        tested=16,
        shifted=4,
        seeds=2,
        grid=(0.5,),
        grid_seeds=1,
        tuning={"keep": 2, "epochs": 1, "lr": 1e-4, "batch_size": 16, "max_length": 48},
        pruning={"steps": 10, "batch_size": 4},
        interaction={"pairs": 2, "controls": 1},
    ),
    "cpu": Preset(
        model="sentence-transformers/all-MiniLM-L12-v2",
        train=8000,
        mixed=60,
        repeats=3,
        pruned=1000,
        averaged=256,
        tested=500,
        shifted=80,
        seeds=4,
        grid=(0.25, 0.5, 0.7),
        grid_seeds=1,
        tuning={"keep": 3, "epochs": 1, "lr": 1e-4, "batch_size": 16, "max_length": 96},
        pruning={"steps": 200, "batch_size": 8},
        interaction={"pairs": 6, "controls": 2},
    ),
    "reported": Preset(
        model="sentence-transformers/all-MiniLM-L12-v2",
        train=8000,
        mixed=60,
        repeats=3,
        skipped=80,
        pruned=1000,
        averaged=256,
        tested=960,
        shifted=60,
        seeds=12,
        grid=(0.1, 0.3, 0.5, 0.7),
        grid_seeds=3,
        tuning={"keep": (0.1, 1), "epochs": 1, "lr": 1e-4, "batch_size": 16, "max_length": 96},
        pruning={"steps": 200, "batch_size": 8},
        interaction={"pairs": 6, "controls": 10},
    ),
    "paper": Preset(
        model="bert-base-cased",
        train=None,
        mixed=0,
        pruned=None,
        averaged=100_000,
        tested=None,
        shifted=None,
        seeds=12,
        grid=tuple(percent / 100 for percent in range(5, 75, 5)),
        grid_seeds=3,
        tuning={"keep": 10, "epochs": 5, "lr": 2e-5, "batch_size": 32, "max_length": 128},
        pruning={"steps": 9300, "batch_size": 128, "lr": 0.1},
        interaction={"pairs": 36, "controls": 10},
    ),
}
