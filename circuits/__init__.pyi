# The public names. `name as name` is how a stub says that it exports a name.
from . import (
    continual as continual,
    data as data,
    evals as evals,
    metrics as metrics,
    processes as processes,
    references as references,
    results as results,
    runs as runs,
    studies as studies,
    tasks as tasks,
)
from .dictionaries import Dictionary as Dictionary
from .dictionaries.transcoders import Transcoders as Transcoders
from .methods.check.comparing import compare as compare, stability as stability, token_edges as token_edges
from .methods.check.evaluation import (
    completeness as completeness,
    evaluate as evaluate,
    faithfulness as faithfulness,
    minimality as minimality,
)
from .methods.check.hypotheses import hypothesis_tests as hypothesis_tests
from .methods.explain.attention_patterns import (
    attention_targets as attention_targets,
    plot_attention as plot_attention,
    sinks as sinks,
)
from .methods.explain.attribution_graphs import attribution_graph as attribution_graph
from .methods.explain.contributions import logit_attribution as logit_attribution
from .methods.explain.describing import describe as describe
from .methods.explain.exploring import explore as explore
from .methods.explain.interference import interference as interference
from .methods.explain.lenses import logit_lens as logit_lens
from .methods.explain.probing import probe as probe
from .methods.explain.translators import fit_lens as fit_lens
from .methods.explain.weights import composition as composition, copying as copying
from .methods.find.acdc import acdc as acdc, acdc_sweep as acdc_sweep
from .methods.find.aligning import align as align
from .methods.find.diffmask import diffmask as diffmask
from .methods.find.discovery import discover as discover
from .methods.find.greedy import greedy as greedy
from .methods.find.nested import nested_masks as nested_masks
from .methods.find.pruning import prune as prune
from .methods.find.subnetworks import Subnetworks as Subnetworks
from .methods.score.attribution import attribute as attribute
from .methods.score.behaviour import behaviour as behaviour
from .methods.score.feature_edges import feature_edges as feature_edges
from .methods.score.knockouts import knockout as knockout
from .methods.score.patching import patch as patch, total_effect as total_effect
from .methods.score.paths import path_patch as path_patch
from .methods.steer.directions import direction as direction
from .methods.steer.generating import generate as generate
from .methods.steer.steering import steering as steering
from .models import Classifier as Classifier, load as load, support as support
from .references import roc as roc
from .results.base import read as read
from .results.circuit import Circuit as Circuit
from .results.estimates import Estimate as Estimate
from .results.images import save_figure as save_figure
from .results.report import report as report
from .results.scores import Scores as Scores
from .runs.activations import activations as activations
from .runs.features import ReconstructionWarning as ReconstructionWarning
from .runs.sanity import BehaviourWarning as BehaviourWarning
from .tasks import Corpus as Corpus, Labelled as Labelled, Task as Task, pair_up as pair_up, tokenize as tokenize
from .tuning.classifiers import finetune_classifier as finetune_classifier
from .tuning.exporting import apply_changes as apply_changes, export as export, export_changes as export_changes
from .tuning.finetuning import finetune as finetune
