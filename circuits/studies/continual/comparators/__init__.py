"""The published methods that Bai et al. compare Prescale with. Each follows its own authors' code."""

from circuits.studies.continual.comparators.base import Comparator, Comparators, Steady, Training
from circuits.studies.continual.comparators.ctr import Ctr
from circuits.studies.continual.comparators.idbr import Idbr, IdbrWithoutReplay
from circuits.studies.continual.comparators.l2p import L2p
from circuits.studies.continual.comparators.mbpa import Mbpa

__all__ = ["Comparator", "Comparators", "Ctr", "Idbr", "IdbrWithoutReplay", "L2p", "Mbpa", "Steady", "Training"]
