"""Which features feed which, by attribution (Marks et al. 2024, arXiv 2403.19647).

score(u -> d) = mean over pairs of (gradient of the metric in d) (derivative of d in u) (u's source - u)

The derivative takes only the paths that pass through no other dictionary. The sign is that of `circuits.patch`. Beyond
attribution's own cost, each feature takes one backward pass, from its site to the dictionaries that feed it.
"""

from typing import Unpack

from circuits.methods.score.attribution import INPUT, estimate, integrated
from circuits.results import Circuit, Found
from circuits.results.feature_graph import FeatureGraph
from circuits.runs import Options, start, takes_options
from circuits.tasks import Task
from interventions.core.sites import Sites, listed
from interventions.model import Model
from interventions.spaces import FeatureEdges, Features
from interventions.spaces.features.selecting import choose, is_feature

_MOST = 2000  # features, which can have two million edges


@takes_options()
def feature_edges(
    model: Model,
    task: Task,
    features: Found | Sites,
    *,
    steps: int | None = None,
    path: str | None = None,
    **options: Unpack[Options],
) -> FeatureGraph:
    """The estimated effect of each edge among some features and errors, and of each one's edge to the logits.

    With one step, a feature that is inactive in the unpatched run has no gradient, and so no edges into it. Several
    steps also find what switches a feature on.

    Args:
        features: A circuit of features, such as `scores.circuit(50)`, or a list of their names. Paths end at every
            dictionary that the circuit was chosen from, or that the list mentions.
        steps: As in `attribute`, and so is `path`.
    """
    features = features.as_circuit() if isinstance(features, Found) else features
    names = listed(features)
    others = [name for name in names if not is_feature(name)]
    if others or not names:
        found = f"{others[0]!s:.80} is no feature" if others else "There are no features"
        raise ValueError(f"{found}. Give a circuit of features alone, as from attribute(..., over=dictionaries).")
    every = [name for name in features.over if is_feature(name)] if isinstance(features, Circuit) else names
    whole = Features(model, [each.dictionary for each in choose(every)])
    members = whole.find(names)
    if len(members) > _MOST:
        raise ValueError(
            f"{len(members):,} features have too many edges. Choose at most {_MOST:,}, with scores.circuit."
        )
    space = FeatureEdges(whole, members)
    run = start("feature_edges", model, task, options, whole, at_once=True)
    estimator, settings = integrated(run, space, steps, path)
    run.resume({"over": space.over, "members": members}, gradients=True, **settings)
    batches = run.batches([INPUT], space, gradients=True)
    means = estimate(run, batches, space, estimator, "Attributing edges", run.metric.linear)

    edges, sums = slice(-space.nodes), means.fields()
    per_pair = sums.pop("per_pair")
    return FeatureGraph(
        tuple(space.names[edges]),
        **{name: values[edges] for name, values in sums.items()},
        per_pair=None if per_pair is None else per_pair[:, edges],
        nodes=tuple(space.names[-space.nodes :]),
        node_scores=means.means[-space.nodes :],
        orientation=run.orientation,
        over=space.over,
        graph=space.graph.saved,
        **run.provenance(),
    )
