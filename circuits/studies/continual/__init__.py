"""Attention sinks in continual learning (Bai, Sun and Balasubramanian 2024, arXiv 2410.05648)."""

from circuits.studies.continual.presets import PRESETS, Preset
from circuits.studies.continual.study import run

__all__ = ["PRESETS", "Preset", "run"]
