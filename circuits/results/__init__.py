"""Results: small frozen values that show themselves, plot, and save."""

from circuits.results.attention import AttentionTargets
from circuits.results.base import Result, read
from circuits.results.circuit import Circuit
from circuits.results.classification import Classification
from circuits.results.comparison import Comparison
from circuits.results.continual import Continual
from circuits.results.curves import Faithfulness, Roc
from circuits.results.degradation import Degradation, Resilience
from circuits.results.estimates import Estimate, Selection
from circuits.results.evaluation import Evaluation
from circuits.results.explorer import Explorer
from circuits.results.family import Family
from circuits.results.finetuning import Finetuning
from circuits.results.generalisation import Generalisation
from circuits.results.html import Section, report
from circuits.results.images import save_figure
from circuits.results.interaction import Interaction
from circuits.results.interference import Interference
from circuits.results.learned import Learned, Stability
from circuits.results.mitigation import Mitigation
from circuits.results.scores import Scores
from circuits.results.sinks import Sinks

__all__ = [
    "AttentionTargets",
    "Circuit",
    "Classification",
    "Comparison",
    "Continual",
    "Degradation",
    "Estimate",
    "Evaluation",
    "Explorer",
    "Faithfulness",
    "Family",
    "Finetuning",
    "Generalisation",
    "Interaction",
    "Interference",
    "Learned",
    "Mitigation",
    "Resilience",
    "Result",
    "Roc",
    "Scores",
    "Section",
    "Selection",
    "Sinks",
    "Stability",
    "read",
    "report",
    "save_figure",
]
