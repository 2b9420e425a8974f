"""Find, retrain and measure gender bias (Chintam et al. 2023, arXiv 2310.12611)."""

from circuits.studies.bias.presets import EVALUATIONS, PRESETS, VARIANTS, Preset
from circuits.studies.bias.study import run

__all__ = ["EVALUATIONS", "PRESETS", "VARIANTS", "Preset", "run"]
