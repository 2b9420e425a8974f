"""Greedy selection of the sites that do most together (Vig et al. 2020, arXiv 2004.12265).

Each round adds the site whose patch, with all those already chosen, moves the metric furthest in the
direction that marks needed sites. Unlike the best single scores, this allows for sites that are redundant
or that act only jointly. The cost is a sweep for each site that is chosen.
"""

from typing import Unpack

from circuits.methods.score.patching import sweep
from circuits.results import Scores, Selection
from circuits.results.statistics import PairMeans
from circuits.runs import Options, start, takes_options
from circuits.tasks import Task
from interventions.core.errors import check_count
from interventions.core.sites import Sites
from interventions.model import Model
from interventions.spaces import space_of


@takes_options()
def greedy(model: Model, task: Task, over: Sites = "heads", size: int = 10, **options: Unpack[Options]) -> Selection:
    """Choose `size` of `over`, one at a time, for their joint effect.

    The effects are measured on the pairs that chose the sites. For an unbiased figure, patch the selection
    on other pairs: `patch(model, held_out, selection.sites, together=True)`.
    """
    space = space_of(model, over)
    check_count("size", size, len(space))
    run = start("greedy", model, task, options, space, at_once=True)
    run.resume()
    batches = run.batches(reuse=True)
    candidates, chosen = list(range(len(space))), list[int]()
    joint = PairMeans(size, len(task))
    for step in range(size):
        groups = [(*chosen, member) for member in candidates]
        tried = sweep(run, batches, groups, [run.where], f"Choosing {step + 1} of {size}")
        best = int((tried.means * run.orientation).argmax())
        chosen.append(candidates.pop(best))
        joint.put([step], tried, [best])
    names = tuple(space.names[member] for member in chosen)
    return Selection(names, **Scores.scope(space), **joint.fields(), **run.provenance())
