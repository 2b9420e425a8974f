"""Greedy selection of the sites that do most together (Vig et al. 2020, arXiv 2004.12265).

Each round adds the site whose patch, with all those already chosen, moves the metric furthest in the
direction that marks needed sites. Unlike the top k single scores, this allows for sites that are redundant
or that act only jointly. The cost is k sweeps.
"""

from dataclasses import asdict
from typing import Unpack

from circuits.results import Selection
from circuits.results.statistics import PairMeans
from circuits.runs.batching import batches_of
from circuits.runs.options import Options, takes_options
from circuits.runs.provenance import provenance, resume
from circuits.runs.spaces import start_on
from circuits.runs.sweeps import sweep
from circuits.tasks import Task
from interventions.adapter import Model
from interventions.errors import check_count
from interventions.sites import Sites
from interventions.spaces import space_of


@takes_options()
def greedy(model: Model, task: Task, k: int = 10, over: Sites = "heads", **options: Unpack[Options]) -> Selection:
    """Choose `k` of `over`, one at a time, for their joint effect.

    The effects are measured on the pairs that chose the sites. For an unbiased figure, patch the selection
    on other pairs: `patch(model, held_out, selection.sites, together=True)`.
    """
    space = space_of(model, over)
    check_count("k", k, len(space))
    run = resume(start_on(model, task, space, options, at_once=True), "greedy", over=space.over)
    batches = batches_of(run, space.points, space.token_bytes, reuse=True)
    candidates, chosen = list(range(len(space))), list[int]()
    joint = PairMeans(k, len(task))
    for step in range(k):
        groups = [(*chosen, member) for member in candidates]
        tried = sweep(batches, space, groups, [run.where], f"Choosing {step + 1} of {k}")
        best = int((tried.means * run.orientation).argmax())
        chosen.append(candidates.pop(best))
        joint.put([step], tried, [best])
    names = tuple(space.names[member] for member in chosen)
    return Selection(names, graph=asdict(space.graph), **joint.fields(), **provenance(run, "greedy"))
