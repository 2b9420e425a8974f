"""The pages of `describe` for all nodes of a circuit at once, without their edges.

All nodes share the plain runs, and all heads one pass for their attention. What remains is two partial passes a node.
"""

import warnings
from collections.abc import Sequence
from itertools import chain, islice

from circuits.methods.explain.describing import AttentionReader, SiteParts
from circuits.methods.explain.describing_features import FeatureParts, contexts_of, passages_of
from circuits.methods.explain.description_parts import Tokens, extremes, measure_parts
from circuits.results import Description
from circuits.runs import PairRun
from circuits.runs.features import ReconstructionWarning, prepare_features
from interventions.core.sites import Kind, site
from interventions.spaces import Features
from interventions.spaces.features.selecting import is_feature


def describe_many(run: PairRun, names: Sequence[str], label: str) -> dict[str, Description]:
    """`names` are heads, MLPs and features. `label` tells this call from others that share the run's checkpoint."""
    sites = {name: site(name, run.engine.shape) for name in names if not is_feature(name)}
    reader = AttentionReader(run, [each.point.layer for each in sites.values() if each.point.kind is Kind.HEAD])
    of_sites = {name: SiteParts(run, each, reader) for name, each in sites.items()}
    of_features = {}
    for name in filter(is_feature, names):
        with warnings.catch_warnings(action="ignore", category=ReconstructionWarning):  # the circuit's run gave it
            prepare_features(run, space := Features(run.model, [name]))
        of_features[name] = FeatureParts(run, space)

    subjects: dict[str, SiteParts | FeatureParts] = {**of_sites, **of_features}
    parts = list(chain.from_iterable(each.parts for each in subjects.values()))
    measured = iter(measure_parts(run, parts, f"{label}: effects"))
    tokens = iter(extremes(run, [part for part in parts if isinstance(part, Tokens)], f"{label}: tokens"))
    contexts = iter(contexts_of(run, passages_of(run, None), list(of_features.values()), f"{label}: contexts"))

    found: dict[str, Description] = {}
    for name, subject in subjects.items():
        values, rows = list(islice(measured, len(subject.parts))), next(tokens) if subject.tokens else []
        if isinstance(subject, FeatureParts):
            found[name] = subject.description(run, values, rows, *next(contexts), own_texts=True)
        else:
            found[name] = subject.description(run, values, rows, halfway=False)
    return found
