"""Continual learning: an encoder learns classification tasks one after another (Bai et al. 2024, arXiv 2410.05648)."""

from circuits.studies.continual.comparators import Comparators, Steady
from circuits.studies.continual.learner import Example, Learner, Prescale
from circuits.studies.continual.methods import METHODS, Settings, learn
from circuits.studies.continual.sequences import SEQUENCES, Split, read_sequence
from circuits.tuning.weights import Recipe

__all__ = [
    "METHODS",
    "SEQUENCES",
    "Comparators",
    "Example",
    "Learner",
    "Prescale",
    "Recipe",
    "Settings",
    "Split",
    "Steady",
    "learn",
    "read_sequence",
]
