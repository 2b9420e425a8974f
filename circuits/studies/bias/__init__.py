"""Find, retrain and measure gender bias (Chintam et al. 2023, arXiv 2310.12611)."""

from circuits.studies.bias.mitigation import VARIANTS, Mitigation
from circuits.studies.bias.study import EVALUATIONS, PRESETS, Preset, run

__all__ = ["EVALUATIONS", "PRESETS", "VARIANTS", "Mitigation", "Preset", "run"]
