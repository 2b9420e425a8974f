"""Attention sinks in continual learning (Bai, Sun and Balasubramanian 2024, arXiv 2410.05648)."""

from circuits.studies.continual.study import PRESETS, Preset, run

__all__ = ["PRESETS", "Preset", "run"]
