"""A run on the pairs of a task. `start` checks the call, and `mean` averages a measure over the pairs."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits import metrics, processes
from circuits.files import errors_in
from circuits.metrics import Metric, MetricLike
from circuits.results import Scores
from circuits.results.statistics import PairMeans
from circuits.runs import fingerprints
from circuits.runs.batch import SOURCES, PairBatch, Source
from circuits.runs.checkpoints import Checkpoint
from circuits.runs.features import prepare_features
from circuits.runs.labels import first_pairs, noise_settings, noised_positions, position_settings
from circuits.runs.options import Options
from circuits.runs.run import Run, plain
from circuits.runs.sanity import warn_unless_done
from circuits.runs.sizing import Batches, batches_for, cut, in_order
from circuits.tasks import Task
from circuits.tasks.answers import forced_for
from circuits.tasks.conversations import template_settings
from circuits.tasks.encoding import Encoded, Pair, encode
from circuits.tasks.texts import digest
from interventions.core.errors import check_choice
from interventions.core.gates import CachedBatch, Readout
from interventions.core.masks import KNOCKOUT
from interventions.core.positions import EVERYWHERE, PositionSet, position_set, position_sets
from interventions.core.sites import Kind, Point, Site, site
from interventions.core.sources import ABLATIONS
from interventions.core.spans import over_for, span_of_tokens, spans_in
from interventions.engines.base import Engine
from interventions.engines.choice import choose
from interventions.engines.inner import reading_at
from interventions.model import Model, is_processed, name_of, shape_of
from interventions.spaces import Features, Group, Nodes, Space, space_of
from interventions.tensors.devices import picked

Measure = Callable[[PairBatch], Float[Tensor, "name pair"]]

# These settings follow from the others, or only describe the run. So a checkpoint need not compare them.
_DERIVED = {
    "last_column",
    "teacher_forced",
    "bidirectional",
    "folded",
    "labels",
    "position_labels",
    "noised_positions",
    "variance_explained",
}


class Chunk(NamedTuple):
    """Some of a result's scores, which are saved together once they are known for a batch.

    Attributes:
        names: Where these scores are in the result.
        measure: Gives their values for each pair of a batch.
        cost: The time that this takes, relative to the other chunks.
    """

    names: Sequence[int]
    measure: Measure
    cost: float = 1


@dataclass(eq=False, repr=False, kw_only=True)
class PairRun(Run):
    """The checked arguments of a call on a task. `start` makes one.

    Attributes:
        space: The sites, edges or features of `over=`. It is empty for a method that has none.
        position_sets: The positions that each get scores of their own.
        part: Tells this run's means from those of other runs that share its checkpoint.
    """

    task: Task
    pairs: Sequence[Pair]
    metric: Metric
    source: Source
    engine: Engine
    space: Space
    position_sets: Sequence[PositionSet] = (EVERYWHERE,)
    part: str = ""
    chunk_work: float = 0  # how far the chunk that is being measured moves the progress bar

    @property
    def denoises(self) -> bool:
        return self.options["direction"] == "denoise"

    @property
    def orientation(self) -> int:
        """This is 1 if the sites that the behaviour needs get high scores, and -1 if they get low ones."""
        return self.metric.sign * (1 if self.denoises else -1)

    @property
    def forces(self) -> bool:
        """Whether some prompts are followed by teacher-forced tokens of their answers."""
        return any(any(forced_for(pair, self.metric.reads)) for pair in self.pairs)

    @property
    def reads_next_token(self) -> bool:
        """Whether the metric needs all the logits after each prompt, and no others."""
        return self.metric.reads in ("next_token", "distribution") and not self.forces

    @property
    def where(self) -> PositionSet:
        """The positions of a run that was started with `at_once=True`."""
        (only,) = self.position_sets
        return only

    @property
    def noise(self) -> dict[str, Any]:
        """The settings that describe the task's noise, if it has any. `statistics` reads them for intervals."""
        return noise_settings(self.task, self.pairs)

    @property
    def sites(self) -> Sequence[Site]:
        """The members of the space, for a method that needs them to be sites."""
        if not isinstance(self.space, Nodes):
            raise ValueError(f"{self.method} takes no edges or features. Use over='heads', 'mlps' or others.")
        return self.space.sites

    def sides(self, pair: Pair) -> tuple[Encoded, Encoded]:
        """The prompt that is run, and the one that activations are taken from."""
        return (pair.corrupt, pair.clean) if self.denoises else (pair.clean, pair.corrupt)

    @property
    def insertions(self) -> list[int]:
        """The pairs whose source prompt only inserts tokens, so each token of the run is aligned with its equal."""
        found = []
        for pair in self.pairs:
            prompt, source = self.sides(pair)
            if len(source.tokens) > len(prompt.tokens):
                aligned = tuple(source.tokens[pos] for pos in prompt.aligned_to(source))
                if aligned == prompt.tokens:
                    found.append(pair.index)
        return found

    def resume(self, key: Mapping[str, Any] | None = None, /, *, gradients: bool = False, **settings: Any) -> None:
        """See `Run.resume`. The `key` is by default the run's `over`. Say if the method takes `gradients`."""
        if gradients and not self.metric.differentiable:
            name = self.metric.name
            raise ValueError(
                f"This call of {self.method} needs gradients, but {name} is 0 or 1 for each pair and has none. Use "
                f"metric='logit_diff' here, and then measure the circuit with evaluate(..., metric={name!r})."
            )
        if key is None and self.space.over:
            key = {"over": self.space.over}
        super().resume(key, fingerprint=lambda: fingerprints.of_pairs(self, gradients), **settings)

    def identity(self, key: Mapping[str, Any] | None) -> dict[str, Any]:
        found = {**self.settings, "method": self.method, "model": name_of(self.model), "seed": self.seed}
        found |= {**self._experiment(), **(key or {})}
        if self.metric.source:
            found["metric_source"] = digest(self.metric.source, self.metric.sign)
        return plain({name: found[name] for name in sorted(found.keys() - _DERIVED)})

    def batches(
        self,
        points: Collection[Point] = (),
        space: Space | None = None,
        *,
        token_bytes: int = 0,
        gradients: bool = False,
        one_pass: bool = False,
        reuse: bool = False,
    ) -> Batches:
        """Batches that fit in memory, with the sources of `space`, by default the run's own, and of more `points`.

        Args:
            token_bytes: The memory that the method needs for each token, beyond that of the engine and the space.
            gradients: Make them small enough for a backward pass, and for each pair's scores of all members.
            one_pass: Promise that a batch serves only for one gradient of its unpatched run, at all positions.
            reuse: Keep them for another loop, as far as memory allows.
        """
        return batches_for(
            self, self.space if space is None else space, points, token_bytes, gradients, one_pass, reuse
        )

    @torch.no_grad()
    def mean(
        self,
        measure: Measure | Sequence[Chunk],
        batches: Batches | None = None,
        *,
        key: object = "",
        label: str | None = None,
        keep_pairs: bool = False,
    ) -> PairMeans:
        """The mean over all pairs of what `measure` gives for each.

        Args:
            measure: Scores every member of the run's space on a batch. It is called for each set of positions, with the
                batch narrowed to those. For other scores, or to save long work in pieces, give a list of `Chunk`s.
            key: Tells these means from any others in the run's checkpoint.
            keep_pairs: Keep each pair's own values, however many they are.
        """
        chunks = self._by_position(measure) if callable(measure) else measure
        pairs = in_order(self.pairs)
        means = PairMeans(sum(len(chunk.names) for chunk in chunks), len(pairs), keep_pairs)
        done = torch.zeros(len(chunks), len(pairs), dtype=torch.bool, device="cpu")
        prefix = self.checkpoint.path and digest(key, [pair.index for pair in pairs])  # the task's hash ignores order
        kept = {"done": done, "sums": means.sums, "pairs": means.per_pair}
        state = {f"{self.part}{prefix} {name}": tensor for name, tensor in kept.items() if tensor is not None}
        for name in state.keys() & self.checkpoint.state.keys():
            state[name].copy_(self.checkpoint.state[name])
        prepared = batches or self.batches()

        def work(some: Sequence[Pair]) -> Iterator[tuple[int, list[int], PairMeans]]:
            batch, indices = prepared.of(some), np.array([pair.index for pair in some])
            for number, chunk in enumerate(chunks):
                new = ~done.numpy()[number, indices]
                if new.any():
                    before, self.chunk_work = self.bar.n, chunk.cost * int(new.sum())
                    values = chunk.measure(batch).cpu().double()
                    self.bar.update(before + self.chunk_work - self.bar.n)
                    yield number, indices[new].tolist(), PairMeans.of(values[:, new], keep_pairs)

        left = np.array([chunk.cost for chunk in chunks]) @ ~done.numpy()
        own = processes.share([pair for pair in pairs if not done.numpy()[:, pair.index].all()])
        bar = self.progress(label or self.method, float(sum(left[pair.index] for pair in own)))
        for number, indices, found in self.parts(cut(self, prepared.cost, own), work, state, self.engine.budget, bar):
            means.add(chunks[number].names, indices, found)
            done[number, indices] = True
        return means

    def _by_position(self, measure: Measure) -> list[Chunk]:
        def at(where: PositionSet, batch: PairBatch) -> Float[Tensor, "member pair"]:
            batch = batch.at(where)
            return batch.checked(measure(batch))

        count = len(self.position_sets)
        columns = [range(column, len(self.space) * count, count) for column in range(count)]
        return [Chunk(names, partial(at, where)) for names, where in zip(columns, self.position_sets, strict=True)]

    def patched(
        self, batch: CachedBatch, groups: Sequence[Group], readout: Readout | None = None
    ) -> Float[Tensor, "group pair"]:
        """The metric when each group of the space's members in turn is set to its source, at the batch's positions.

        A `PairBatch` has its own `readout`.
        """
        if readout is None:
            assert isinstance(batch, PairBatch)
            readout = batch.readout
        costs = self.costs(groups)
        order, values = [], []
        for indices, found in self.space.sweep(self.engine, batch, readout, groups):
            order += indices
            values.append(found)
            self.bar.update(self.chunk_work * costs[indices].sum() / costs.sum())
        return picked(torch.cat(values), 0, np.argsort(order).tolist())

    def gradients(self, batch: PairBatch) -> dict[Point, Float[Tensor, "row pos unit width"]]:
        """The metric's gradient in the unpatched run, at the space's points. It is 0 outside the batch's positions."""
        batch = replace(batch, differs=np.zeros_like(batch.differs))  # also where the two prompts are still the same
        tokens, padded = batch.packed, {}
        for point, found in self.engine.linearise(batch, None, batch.readout, self.space.points).gradients().items():
            blank = found.new_zeros(*batch.gated.shape, *found.shape[1:])
            padded[point] = blank.index_put((tokens.row, tokens.pos), found) * batch.gated[..., None, None]
        return padded

    def costs(self, groups: Sequence[Group]) -> Float[np.ndarray, " group"]:
        """The relative time that it takes to patch each group."""
        return np.array([self.engine.cost(self.space.start(group)) for group in groups], dtype=float)

    def names(self, members: Sequence[str]) -> tuple[str, ...]:
        """The names of the scores of these members, at each of the run's sets of positions."""
        if [where.label for where in self.position_sets] == [None]:
            return tuple(members)
        return tuple(where.name(member) for member in members for where in self.position_sets)

    def scores(self, means: PairMeans, *, importance: bool = False, **settings: Any) -> Scores:
        """The result of a method that has a mean for each member of the space, at each set of positions.

        An `importance` only ranks the members. Other scores have the sign of `circuits.patch`.
        """
        fields = Scores.scope(self.space) | means.fields() | self.provenance(**settings)
        orientation = 1 if importance else self.orientation
        return Scores(self.names(self.space.names), orientation=orientation, importance=importance, **fields)

    def provenance(self, fields: Mapping[str, Any] | None = None, /, **settings: Any) -> dict[str, Any]:
        about = ({"about": self.task.about} if self.task.about else {}) | self.noise
        fields = {"task": self.task.name, **self._experiment(), **(fields or {})}
        return super().provenance(fields, **settings, **about, prompts=first_pairs(self.model, self.task, self.pairs))

    def _experiment(self) -> dict[str, Any]:
        return {
            "task_hash": self.task.digest,
            "pairs": len(self.pairs),
            "metric": self.metric.name,
            "source": self.source.name,
            "direction": self.options["direction"],
            "engine": self.engine.name,
        }

    def at_positions(self, positions: object, at_once: bool = False) -> "PairRun":
        """The same run, with its interventions at these `positions=`."""
        prompts = [self.sides(pair)[0] for pair in self.pairs]
        slots = [name for name in prompts[0].slots if all(name in prompt.slots for prompt in prompts)]
        sets = position_sets(positions, [len(prompt.tokens) for prompt in prompts], slots)
        if at_once and len(sets) > 1:
            raise ValueError(f"positions={positions!r} asks for several scores. Join them with '+', as in 's1+s2'.")
        settings = self.settings | position_settings(self.model, prompts, str(positions), sets, self.forces)
        if self.task.noise is not None and self.source.name == "corrupt":
            settings["noised_positions"] = noised_positions(self.pairs, sets)
        return replace(self, position_sets=[replace(sets[0], label=None)] if at_once else sets, settings=settings)

    def on_task(self, task: Task, metric: MetricLike | None = None) -> "PairRun":
        """The same run on other pairs. It keeps its means, but has no checkpoint."""
        pairs, resolved = encode(self.model, task), metrics.resolve(metric or self.metric.unsampled or self.metric)
        _check_task(task, pairs, resolved, self.source)
        other = replace(self, task=task, pairs=pairs, metric=resolved, opened=Checkpoint())
        if "positions" in self.settings:
            other = other.at_positions(self.options["positions"], at_once=True)
        _check_spans(other)
        return other

    def samples(self, size: int) -> list["PairRun"]:
        """The run on each of some random parts of its pairs, which together are all. None has more than `size`."""
        if len(self.pairs) <= size:
            return [self]
        order = np.random.default_rng(self.seed).permutation([pair.index for pair in in_order(self.pairs)])
        parts = (part.tolist() for part in np.array_split(order, -(-len(order) // size)))
        return [self.on_task(self.task[part], metrics.on_sample(self.metric, part)) for part in parts]


def start(
    method: str,
    model: Model,
    task: Task,
    options: Options,
    over: object = None,
    *,
    at_once: bool = False,
    warn: bool = True,
) -> PairRun:
    """Check a call's arguments, tokenise its task and choose its engine.

    Args:
        options: Without a `metric` among them, the task needs no answers and each pair takes one row of a batch.
        over: The user's `over=`, or a `Space`.
        at_once: Refuse `positions=` that ask for more than one score.
        warn: Tell the user if the model plainly does not do the task.
    """
    base = Run(method, model, options)
    given = base.options
    space = Nodes(shape_of(model), [], ()) if over is None else space_of(model, over)
    by_span = not isinstance(over, Space | None) and _asks_for_spans(task, space, given["positions"])
    if not str(given["source"]).startswith(KNOCKOUT):
        check_choice("source", given["source"], SOURCES)
    check_choice("direction", given["direction"], ("noise", "denoise"))
    pairs, reference = encode(model, task), given["reference"]
    metric = metrics.resolve(options.get("metric", metrics.NO_METRIC) or metrics.default_for(task))
    source = Source(given["source"], pairs if reference is None else encode(model, reference))
    _check_source(source, given)
    _check_masks(source, space)
    _check_task(task, pairs, metric, source)

    tokens = [side.tokens for pair in pairs for side in (pair.clean, pair.corrupt)]
    engine = choose(model, given["engine"], tokens, given["precision"] or "auto")
    run = PairRun(**vars(base), task=task, pairs=pairs, metric=metric, source=source, engine=engine, space=space)
    if metric.site is not None:
        run.engine, run.settings["metric_site"] = _reading_at(engine, pairs, *metric.site), str(metric.site[0])
    run.engine.budget.releases.append(source.plain_logits.clear)
    # Zero ablation means something else once biases are folded, so results say whether they are.
    run.settings.update(dtype=str(next(model.parameters()).dtype).removeprefix("torch."), folded=is_processed(model))
    if engine.precision is not None:
        run.settings["precision"] = engine.precision
    if reference is not None:
        run.settings["reference_hash"] = reference.digest
    if task.chat or (reference is not None and reference.chat):  # the task's hash does not cover the model's template
        run.settings.update(template_settings(model.tokenizer))
    if by_span:
        prompts = [run.sides(pair)[0] for pair in pairs]
        run.space = space_of(model, over_for([len(each.tokens) for each in prompts], [each.slots for each in prompts]))
        run.options["positions"] = "all"
    if "positions" in options:
        run = run.at_positions(run.options["positions"], at_once)
    _check_spans(run)
    if warn:
        warn_unless_done(model, task, pairs, engine, given["batch_size"])
    if isinstance(space, Features):
        prepare_features(run, space)
    return run


def _reading_at(engine: Engine, pairs: Sequence[Pair], name: Site, positions: str | int) -> Engine:
    """The engine for a metric inside the model."""
    prompts = [prompt for pair in pairs for prompt in (pair.clean, pair.corrupt)]
    slots = [slot for slot in prompts[0].slots if all(slot in prompt.slots for prompt in prompts)]
    where = position_set(positions, min(len(prompt.tokens) for prompt in prompts), slots)
    return reading_at(engine, site(name, engine.shape), where)


def _asks_for_spans(task: Task, space: Space, positions: object) -> bool:
    """With `positions="spans"`, each edge is a member once for each span, unless the task has a slot of that name."""
    if not isinstance(positions, str) or positions != "spans" or any("spans" in slots for slots in task.slots):
        return False
    if space.over != ("edges",):
        raise ValueError("positions='spans' is for over='edges'. For other sites, use 'each' or a list of slots.")
    return True


def _check_spans(run: PairRun) -> None:
    """Raise if the space has spans that some prompt cannot be cut into, or the run has positions of its own."""
    if spans := spans_in(run.space.over):
        if list(run.position_sets) != [EVERYWHERE]:
            raise ValueError("Position-aware edges already say where they act. Leave positions= out.")
        for prompt, _ in map(run.sides, run.pairs):
            span_of_tokens(spans, len(prompt.tokens), prompt.slots)


def _check_source(source: Source, options: Options) -> None:
    if options["direction"] == "denoise" and source.name != "corrupt":
        raise ValueError(
            f"source={source.name!r} has no corrupt run to restore clean activations into. "
            "Use source='corrupt', or ablate the clean run with the default direction and effect."
        )
    if options["reference"] is not None and not source.is_mean:
        raise ValueError("reference= gives the prompts for means. Pass source='mean' or 'position_mean' too.")
    if options["reference"] is None and source.is_its_own_mean:
        raise ValueError(
            f"source={source.name!r} takes its means from the task's clean prompts, but there is only one distinct "
            "prompt, which is its own mean. Nothing would be patched. Give other prompts as reference=, add corrupt "
            "prompts, or use source='zero'. If you do mean it, pass reference=task."
        )


def _check_masks(source: Source, space: Space) -> None:
    """A knockout is the only source of attention masks, and is the source of nothing else."""
    are_masks = {point.kind is Kind.MASK for point in space.points}
    if source.keys is None and any(are_masks):
        raise ValueError(
            f"source={source.name!r} does not say which keys an attention mask hides. Give one such as "
            f"source='{KNOCKOUT}subject', or use circuits.knockout."
        )
    if source.keys is not None and are_masks != {True}:
        raise ValueError(f"source={source.name!r} is for attention masks alone. Use over='masks', or 'a9.h7<mask>'.")
    if source.keys == "all":
        raise ValueError("With all keys blocked, a query has nothing to attend to. To remove heads, use source='zero'.")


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
        if source.keys is not None:
            with errors_in(f"pair {pair.index}, keys"):
                source.hidden(pair.clean)
        if source.width and len(pair.clean.tokens) > source.width:
            raise ValueError(
                f"pair {pair.index}: {len(pair.clean.tokens)} tokens, but the reference prompts have at most "
                f"{source.width}, so some positions have no mean. Add longer ones, or use source='mean'."
            )
