"""Check the arguments of a call to a method, and tokenise its task, before any long work starts."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Unpack

from torch import Tensor

from circuits import metrics
from circuits.metrics import Metric, MetricLike
from circuits.runs.checkpoints import Checkpoint
from circuits.runs.options import DEFAULTS, Options, RunOptions
from circuits.runs.sanity import warn_unless_done
from circuits.tasks import Task
from circuits.tasks.conversations import template_settings
from circuits.tasks.encoding import Encoded, Pair, encode
from circuits.tasks.tokenizing import token_labels
from interventions.adapter import Model, is_processed
from interventions.engines.base import Engine
from interventions.engines.choice import choose
from interventions.errors import check_choice, check_count
from interventions.positions import EVERYWHERE, PositionSet, position_sets
from interventions.rows import Tokens
from interventions.sites import Point
from interventions.sources import ABLATIONS

SOURCES = ("corrupt", *ABLATIONS)


@dataclass(frozen=True)
class Source:
    """One of `SOURCES`. Means are over the clean prompts of `reference`, and `means` keeps those that are known."""

    name: str
    reference: Sequence[Pair] = ()
    means: dict[Point, Tensor] = field(default_factory=dict)

    @cached_property
    def width(self) -> int:
        """How many positions have a mean of their own."""
        return max(len(pair.clean.tokens) for pair in self.reference) if self.name == "position_mean" else 0


@dataclass(frozen=True)
class Run:
    """The checked arguments of one call. It only holds values, which the other modules of `runs` work with.

    Attributes:
        options: As the user gave them, with the defaults for the rest.
        checkpoint: Keeps nothing until `resume` gives the run a file.
        plain_logits: Those of the prompts that `prepare_without_cache` has met so far.
    """

    model: Model
    task: Task
    pairs: Sequence[Pair]
    metric: Metric
    source: Source
    engine: Engine
    options: Options
    began: float
    position_sets: Sequence[PositionSet] = (EVERYWHERE,)
    settings: dict[str, Any] = field(default_factory=dict)  # those that every result of the run records
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    plain_logits: dict[Tokens, Tensor] = field(default_factory=dict)

    @property
    def seed(self) -> int:
        return int(self.options["seed"])

    @property
    def denoises(self) -> bool:
        return self.options["direction"] == "denoise"

    @property
    def orientation(self) -> int:
        """This is 1 if the sites that the behaviour needs get high scores, and -1 if they get low ones."""
        return self.metric.sign * (1 if self.denoises else -1)

    @property
    def where(self) -> PositionSet:
        """The positions of a run that was started with `at_once=True`."""
        (only,) = self.position_sets
        return only

    def sides(self, pair: Pair) -> tuple[Encoded, Encoded]:
        """The prompt that is run, and the one that activations are taken from."""
        return (pair.corrupt, pair.clean) if self.denoises else (pair.clean, pair.corrupt)

    def label(self, text: str) -> str | None:
        """The label of a progress bar, or None if the user wants no bar."""
        return text if self.options["progress"] else None


def start(model: Model, task: Task, options: Options, *, at_once: bool = False, warn: bool = True) -> Run:
    """Check a call's arguments and choose its engine.

    With `at_once`, `positions=` may ask for only one score. With `warn`, the user is told if the model plainly does
    not do the task.
    """
    began, given = time.perf_counter(), DEFAULTS | options
    check_choice("source", given["source"], SOURCES)
    check_choice("direction", given["direction"], ("noise", "denoise"))
    if given["batch_size"] is not None:
        check_count("batch_size", given["batch_size"])
    if not hasattr(given["seed"], "__index__") or given["seed"] < 0:
        raise ValueError(f"seed must be a whole number of at least 0, not {given['seed']!r}.")
    metric, pairs, reference = metrics.resolve(given["metric"]), encode(model, task), given["reference"]
    source = Source(given["source"], pairs if reference is None else encode(model, reference))
    if given["direction"] == "denoise" and source.name != "corrupt":
        raise ValueError(
            f"source={source.name!r} has no corrupt run to restore clean activations into. "
            "Use source='corrupt', or ablate the clean run with the default direction and effect."
        )
    if reference is not None and "mean" not in source.name:
        raise ValueError("reference= gives the prompts for means. Pass source='mean' or 'position_mean' too.")
    _check_task(task, pairs, metric, source)
    if reference is None:
        _check_means(source)

    engine = choose(model, given["engine"], [side.tokens for pair in pairs for side in (pair.clean, pair.corrupt)])
    run = Run(model, task, pairs, metric, source, engine, given, began)
    engine.budget.releases.append(run.plain_logits.clear)
    # Zero ablation means something else once biases are folded, so results say whether they are.
    run.settings.update(dtype=str(engine.dtype).removeprefix("torch."), folded=is_processed(model))
    if reference is not None:
        run.settings["reference_hash"] = reference.digest
    if task.chat or (reference is not None and reference.chat):  # the task's hash does not cover the model's template
        run.settings.update(template_settings(model.tokenizer))
    if "positions" in options:
        run = at_positions(run, options["positions"], at_once)
    if warn:
        warn_unless_done(model, task, pairs, engine, given["batch_size"])
    return run


def at_positions(run: Run, positions: object, at_once: bool = False) -> Run:
    """The run with its interventions at these `positions=`."""
    prompts = [run.sides(pair)[0] for pair in run.pairs]
    slots = [name for name in prompts[0].slots if all(name in prompt.slots for prompt in prompts)]
    sets = position_sets(positions, [len(prompt.tokens) for prompt in prompts], slots)
    if at_once and len(sets) > 1:
        raise ValueError(f"positions={positions!r} asks for several scores. Join them with '+', as in 's1+s2'.")
    settings = {**run.settings, "positions": str(positions)}
    teacher_forced = run.metric.reads != "next_token" and any(any(pair.forced) for pair in run.pairs)
    if str(positions) == "each":
        settings["last_column"] = _label_of_last(prompts, sets)
    elif str(positions) != "all" and teacher_forced:
        settings["teacher_forced"] = True
    if indexed := [each for each in sets if each.label and len(each.parts) == 1 and isinstance(each.parts[0], int)]:
        settings["position_labels"] = {each.label: _tokens_at(run.model, prompts, each) for each in indexed}
    return replace(run, position_sets=[replace(sets[0], label=None)] if at_once else sets, settings=settings)


def on_task(run: Run, task: Task, metric: MetricLike | None = None) -> Run:
    """The same run on other pairs. It keeps its means, but not its checkpoint."""
    pairs, resolved = encode(run.model, task), metrics.resolve(metric or run.metric)
    _check_task(task, pairs, resolved, run.source)
    other = replace(run, task=task, pairs=pairs, metric=resolved, checkpoint=Checkpoint())
    return at_positions(other, run.options["positions"], at_once=True) if "positions" in run.settings else other


def with_options(run: Run, **options: Unpack[RunOptions]) -> Run:
    """The same run with another seed or another path for its checkpoint."""
    return replace(run, options={**run.options, **options})


def _check_task(task: Task, pairs: Sequence[Pair], metric: Metric, source: Source) -> None:
    if missing := [column for column in metric.needs if getattr(task, column) is None]:
        usable = [each.name for each in metrics.METRICS.values() if all(getattr(task, c) for c in each.needs)]
        raise ValueError(
            f"{metric.name} needs {' and '.join(missing)}, which the task lacks. Add them, or use "
            f"one of these metrics: {', '.join(usable)}."
        )
    if source.name == "corrupt" and task.corrupt is None:
        raise ValueError(f"The task has no corrupt prompts. Add them, or use a source among {ABLATIONS}.")
    for pair in pairs:
        if source.width and len(pair.clean.tokens) > source.width:
            raise ValueError(
                f"pair {pair.index}: {len(pair.clean.tokens)} tokens, but the reference prompts have at most "
                f"{source.width}, so some positions have no mean. Add longer ones, or use source='mean'."
            )


def _check_means(source: Source) -> None:
    """Refuse a mean that equals the very activations that it would replace, since every effect would be rounding."""
    prompts = {pair.clean.tokens for pair in source.reference}
    if "mean" not in source.name or len(prompts) > 1:
        return
    if source.name == "position_mean" or len(prompts.pop()) == 1:
        raise ValueError(
            f"source={source.name!r} takes its means from the task's clean prompts, but there is only one distinct "
            "prompt, which is its own mean. Nothing would be patched. Give other prompts as reference=, add corrupt "
            "prompts, or use source='zero'. If you do mean it, pass reference=task."
        )


def _tokens_at(model: Model, prompts: Sequence[Encoded], where: PositionSet) -> str:
    """What stands at one position: the token if all prompts agree, or else their slots, or else the commonest token."""
    tokens, slots = Counter[int](), set[str | None]()
    for prompt in prompts:
        length, index = len(prompt.tokens), int(where.parts[0])
        if not (where.before_last and index >= length - 1):
            tokens[prompt.tokens[index]] += 1
            inside = (name for name, span in prompt.slots.items() if name != "last" and index % length in span)
            slots.add(next(inside, None))
    if len(tokens) > 1 and None not in slots:
        return "{" + "/".join(sorted(map(str, slots))) + "}"
    (commonest,) = token_labels(model.tokenizer, [max(sorted(tokens), key=tokens.__getitem__)])
    return repr(commonest) + ", …" * (len(tokens) > 1)


def _label_of_last(prompts: Sequence[Encoded], each: Sequence[PositionSet]) -> str | None:
    """Which of the sets of `positions="each"` is `"last"`. In an encoder that is the token read, which may vary."""
    if all(prompt.slots.get("last", range(len(prompt.tokens))).stop == len(prompt.tokens) for prompt in prompts):
        return each[-1].label
    read = {prompt.slots["last"].start for prompt in prompts}
    before_the_end = all(prompt.slots["last"].stop < len(prompt.tokens) for prompt in prompts)
    return str(min(read)) if len(read) == 1 and before_the_end else None
