"""Start a run on the members that `over` and `positions` name together."""

from circuits.runs.features import prepare_features
from circuits.runs.options import Options
from circuits.runs.run import Run, start
from circuits.tasks import Task
from interventions.adapter import Model
from interventions.positions import EVERYWHERE
from interventions.spaces import Features, Space, space_of
from interventions.spans import over_for, span_of_tokens, spans_in


def start_over(model: Model, task: Task, over: object, options: Options, at_once: bool = False) -> tuple[Run, Space]:
    """With `positions="spans"`, each edge is a member once for each span, unless the task has a slot of that name."""
    space, positions = space_of(model, over), options["positions"]
    if isinstance(positions, str) and positions == "spans" and not any("spans" in each for each in task.slots):
        if space.over != ("edges",):
            raise ValueError("positions='spans' is for over='edges'. For other sites, use 'each' or a list of slots.")
        run = start(model, task, {**options, "positions": "all"})
        prompts = [run.sides(pair)[0] for pair in run.pairs]
        return run, space_of(model, over_for([len(each.tokens) for each in prompts], [each.slots for each in prompts]))
    return start_on(model, task, space, options, at_once), space


def start_on(model: Model, task: Task, space: Space, options: Options, at_once: bool = False) -> Run:
    """Start a run, check that the space suits it, and give the space what it needs of the run."""
    run = start(model, task, options, at_once=at_once)
    check_fits(run, space)
    if isinstance(space, Features):
        prepare_features(run, space)
    return run


def check_fits(run: Run, space: Space) -> None:
    """Raise if the space has spans that some prompt cannot be cut into, or the run has positions of its own."""
    if spans := spans_in(space.over):
        if list(run.position_sets) != [EVERYWHERE]:
            raise ValueError("Position-aware edges already say where they act. Leave positions= out.")
        for prompt, _ in map(run.sides, run.pairs):
            span_of_tokens(spans, len(prompt.tokens), prompt.slots)
