from . import continual, data, evals, metrics, processes, references, studies, tasks
from .learning.diffmask import diffmask
from .learning.discovery import discover
from .learning.nested import nested_masks
from .learning.pruning import prune
from .learning.subnetworks import Subnetworks
from .loading import Classifier, load
from .methods.acdc import acdc, acdc_sweep
from .methods.attention import attention_targets
from .methods.attribution import attribute
from .methods.comparing import compare, stability
from .methods.evaluation import completeness, evaluate, faithfulness, minimality
from .methods.exploring import explore
from .methods.greedy import greedy
from .methods.interference import interference
from .methods.patching import patch, total_effect
from .methods.paths import path_patch
from .methods.sinks import plot_attention, sinks
from .references import roc
from .results import (
    AttentionTargets,
    Circuit,
    Classification,
    Comparison,
    Continual,
    Degradation,
    Estimate,
    Evaluation,
    Explorer,
    Faithfulness,
    Family,
    Finetuning,
    Generalisation,
    Interaction,
    Interference,
    Learned,
    Mitigation,
    Resilience,
    Roc,
    Scores,
    Selection,
    Sinks,
    Stability,
    read,
    report,
    save_figure,
)
from .supporting import Support, support
from .tasks import Corpus, Labelled, Task
from .training.classifiers import finetune_classifier
from .training.exporting import apply_changes, export, export_changes
from .training.finetuning import finetune

__all__ = [
    "AttentionTargets",
    "Circuit",
    "Classification",
    "Classifier",
    "Comparison",
    "Continual",
    "Corpus",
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
    "Labelled",
    "Learned",
    "Mitigation",
    "Resilience",
    "Roc",
    "Scores",
    "Selection",
    "Sinks",
    "Stability",
    "Subnetworks",
    "Support",
    "Task",
    "acdc",
    "acdc_sweep",
    "apply_changes",
    "attention_targets",
    "attribute",
    "compare",
    "completeness",
    "continual",
    "data",
    "diffmask",
    "discover",
    "evals",
    "evaluate",
    "explore",
    "export",
    "export_changes",
    "faithfulness",
    "finetune",
    "finetune_classifier",
    "greedy",
    "interference",
    "load",
    "metrics",
    "minimality",
    "nested_masks",
    "patch",
    "path_patch",
    "plot_attention",
    "processes",
    "prune",
    "read",
    "references",
    "report",
    "roc",
    "save_figure",
    "sinks",
    "stability",
    "studies",
    "support",
    "tasks",
    "total_effect",
]
