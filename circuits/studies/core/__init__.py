"""Subnetworks and the heuristic core (Bhaskar, Friedman and Chen 2024, arXiv 2403.03942)."""

from circuits.studies.core.presets import PRESETS, Preset
from circuits.studies.core.study import run

__all__ = ["PRESETS", "Preset", "run"]
