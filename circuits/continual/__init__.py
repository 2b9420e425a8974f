"""Continual learning: an encoder learns classification tasks one after another (Bai et al. 2024, arXiv 2410.05648)."""

from circuits.continual.comparators import Comparators, Steady
from circuits.continual.learner import Example, Learner, Prescale
from circuits.continual.methods import METHODS, TUNING, Settings, learn
from circuits.continual.results import Continual
from circuits.continual.sequences import SEQUENCES, Split, read_sequence
from circuits.tuning.weights import Recipe

__all__ = [
    "METHODS",
    "SEQUENCES",
    "TUNING",
    "Comparators",
    "Continual",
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
