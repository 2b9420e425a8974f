"""Results: small frozen values, each with its table, its figure and its file."""

from circuits.results import plots, statistics, words
from circuits.results.attention import AttentionTargets, Sinks
from circuits.results.base import Result, read
from circuits.results.behaviour import Behaviour
from circuits.results.circuit import Circuit, Found, as_circuit
from circuits.results.comparisons import Comparison
from circuits.results.curves import Faithfulness, Roc
from circuits.results.description import Description
from circuits.results.estimates import Estimate, Selection
from circuits.results.evaluation import Evaluation
from circuits.results.explorer import Explorer
from circuits.results.feature_graph import FeatureGraph
from circuits.results.generation import Generation
from circuits.results.graphs.check import GraphCheck
from circuits.results.graphs.graph import AttributionGraph
from circuits.results.hypotheses import Hypotheses
from circuits.results.lenses import Lens
from circuits.results.masks import Learned, Stability
from circuits.results.members import Member
from circuits.results.pages import Section
from circuits.results.probes import Probes
from circuits.results.scores import Scores
from circuits.results.subnetworks import Family, Generalisation
from circuits.results.tables import Table
from circuits.results.training import Finetuning, Interference
from circuits.results.translators import Translators

__all__ = [
    "AttentionTargets",
    "AttributionGraph",
    "Behaviour",
    "Circuit",
    "Comparison",
    "Description",
    "Estimate",
    "Evaluation",
    "Explorer",
    "Faithfulness",
    "Family",
    "FeatureGraph",
    "Finetuning",
    "Found",
    "Generalisation",
    "Generation",
    "GraphCheck",
    "Hypotheses",
    "Interference",
    "Learned",
    "Lens",
    "Member",
    "Probes",
    "Result",
    "Roc",
    "Scores",
    "Section",
    "Selection",
    "Sinks",
    "Stability",
    "Table",
    "Translators",
    "as_circuit",
    "plots",
    "read",
    "statistics",
    "words",
]
