"""Attention knockout (Geva et al. 2023, arXiv 2304.14767).

score(layer) = mean over pairs of metric(run in which the queries cannot attend to the keys there) - metric(run)

The keys are masked before the softmax, so the other keys share their attention. This is patching the site
`a9.h7<mask>` from the source `"without:<keys>"`, and it has the sign of `circuits.patch`. For the last token's query, a
layer costs only that token's pass through the layers from there on.
"""

from typing import Unpack

from circuits.methods.score.patching import patch_sets, windows
from circuits.results import Scores
from circuits.runs import Options, start, takes_options
from circuits.tasks import Task
from interventions.core.masks import KNOCKOUT
from interventions.core.positions import several
from interventions.core.sites import Sites, masks_of
from interventions.model import Model, shape_of


@takes_options(without=["positions", "source", "direction", "reference"])
def knockout(
    model: Model,
    task: Task,
    over: Sites = "attention",
    *,
    keys: str | int,
    queries: str | int | list[str | int] = "last",
    window: int = 1,
    **options: Unpack[Options],
) -> Scores:
    """The exact change in the metric when `queries` cannot attend to `keys` in the clean prompts, layer by layer.

    The paper's measure is `metric="relative_prob"`. A query that would be left without any key keeps them all.

    Args:
        over: `"attention"` for all the heads of each layer, named `a0`, `a1` and so on. Or `"heads"`, or a list of
            layers and heads, in which those that are joined by `+` are blocked at once.
        keys: The tokens that are hidden: a slot, `"last"`, an index, or several joined by `+`.
        queries: The tokens that they are hidden from, as in `positions=`. A list or `"each"` scores each on its own.
        window: How many layers around each layer are blocked with it.
    """
    if several(keys):
        raise ValueError(f"keys={keys!r:.80} is several sets of keys. Join them as in 's1+s2', or call once each.")
    shape = shape_of(model)
    sets = {name: masks_of(sites, shape) for name, sites in windows(shape, over, window).items()}
    given: Options = {**options, "positions": queries, "source": f"{KNOCKOUT}{keys}"}
    run = start("knockout", model, task, given, [site for sites in sets.values() for site in sites])
    return patch_sets(run, sets, window=int(window), keys=str(keys))
