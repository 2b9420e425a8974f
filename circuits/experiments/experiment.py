"""What every method shares: checking its arguments, cutting the task into batches, and running them plainly."""

import copy
import time
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from circuits import metrics, processes
from circuits.experiments import fingerprints, positions
from circuits.experiments.ablations import Ablation
from circuits.experiments.answers import Answers
from circuits.experiments.checkpoints import Checkpoint, weights_identity
from circuits.experiments.fingerprints import Fingerprint
from circuits.experiments.positions import Place, Positions
from circuits.experiments.provenance import versions
from circuits.experiments.trial import Trial, Trials
from circuits.files import PathLike
from circuits.metrics import Batch, MetricLike
from circuits.tasks import Task
from circuits.tasks.encoding import Encoded, Pair, encode, rows_of
from circuits.tasks.texts import digest
from interventions import memory
from interventions.adapter import Model, has_user_hooks, is_processed, name_of
from interventions.engines.choice import choose
from interventions.engines.fused import FusedEngine
from interventions.errors import check_choice, check_count
from interventions.gates import Scene
from interventions.graph import Intact
from interventions.rows import Tokens, common_prefix, padded
from interventions.sites import Kind, Point
from interventions.spaces import Space

T = TypeVar("T")

SOURCES = ("corrupt", "zero", "mean", "position_mean")
DIRECTIONS = ("noise", "denoise")

_CPU_PAIRS = 64  # a larger batch is no faster on a CPU
# These fields of a result may differ between runs, or follow from the others.
_NO_IDENTITY = {"versions", "task", "seconds", "last_column", "teacher_forced", "folded"}


class Experiment:
    """A model, a task and the keywords that methods share. `circuits.patch` documents them."""

    def __init__(
        self,
        model: Model,
        task: Task,
        *,
        metric: MetricLike,
        source: str = "corrupt",
        direction: str = "noise",
        reference: Task | None = None,
        engine: str = "auto",
        batch_size: int | None = None,
        seed: int = 0,
    ) -> None:
        self._began = time.perf_counter()
        check_choice("source", source, SOURCES)
        check_choice("direction", direction, DIRECTIONS)
        if batch_size is not None:
            check_count("batch_size", batch_size)
        if not hasattr(seed, "__index__") or seed < 0:
            raise ValueError(f"seed must be a whole number of at least 0, not {seed!r}.")
        self.model, self.task, self.metric = model, task, metrics.resolve(metric)
        self.source, self.direction, self.batch_size, self.seed = source, direction, batch_size, int(seed)
        self.pairs = encode(model, task)
        self._check_task(reference)
        self.reference = reference
        averaged = self.pairs if reference is None else encode(model, reference)
        self.engine = choose(model, engine, [side.tokens for pair in self.pairs for side in (pair.clean, pair.corrupt)])
        # A rotary embedding may depend on a prompt's length, and a hook of the user's may count from its end.
        self._counts_from_the_end = self.engine.shape.by_length or has_user_hooks(model)
        self._folded = is_processed(model)  # zero ablation means something else once biases are folded
        self.shape, self.device = self.engine.shape, self.engine.device
        self._ablation = Ablation(self.engine, source, averaged, partial(self._batches, averaged))
        self._ablation.check(self.pairs)
        self._outputs: dict[Tokens, Tensor] = {}  # the plain run's logits
        self.engine.budget.releases.append(self._outputs.clear)
        self.saved = Checkpoint()

    def _check_task(self, reference: Task | None) -> None:
        task = self.task
        if missing := [column for column in self.metric.needs if getattr(task, column) is None]:
            usable = [m.name for m in metrics.METRICS.values() if all(getattr(task, c) for c in m.needs)]
            raise ValueError(
                f"{self.metric.name} needs {' and '.join(missing)}, which the task lacks. Add them, or use "
                f"one of these metrics: {', '.join(usable)}."
            )
        if self.source == "corrupt" and task.corrupt is None:
            raise ValueError(f"The task has no corrupt prompts. Add them, or use a source among {SOURCES[1:]}.")
        if self.direction == "denoise" and self.source != "corrupt":
            raise ValueError(
                f"source={self.source!r} has no corrupt run to restore clean activations into. "
                "Use source='corrupt', or ablate the clean run with the default direction and effect."
            )
        if reference is not None and "mean" not in self.source:
            raise ValueError("reference= gives the prompts for means. Pass source='mean' or 'position_mean' too.")

    @property
    def orientation(self) -> int:
        """1 if the sites that the behaviour needs get high scores, and -1 if they get low ones."""
        return self.metric.sign * (1 if self.direction == "denoise" else -1)

    @property
    def teacher_forced(self) -> bool:
        """Whether the tokens of a long answer are run after some prompt."""
        return self.metric.reads != "next_token" and any(any(pair.forced) for pair in self.pairs)

    def places(self, wanted: Positions) -> list[Place]:
        return positions.resolve(wanted, [self.sides(pair)[0] for pair in self.pairs])

    def place(self, wanted: Positions) -> Place:
        """The only place of a method that changes all its positions at once."""
        first, *others = self.places(wanted)
        if others:
            raise ValueError(f"positions={wanted!r} asks for several scores. Join them with '+', as in 's1+s2'.")
        return Place(None, first.find, Intact.around(wanted, self.teacher_forced))

    def provenance(self, method: str, **settings: object) -> dict[str, Any]:
        """The fields that every result has."""
        if self.reference is not None:
            settings["reference_hash"] = self.reference.digest
        if settings.get("positions") == "each":
            settings["last_column"] = positions.column_of_last([self.sides(pair)[0] for pair in self.pairs])
        elif settings.get("positions", "all") != "all" and self.teacher_forced:
            settings["teacher_forced"] = True
        return {
            "method": method,
            "model": name_of(self.model),
            "task": self.task.name,
            "task_hash": self.task.digest,
            "pairs": len(self.pairs),
            "metric": self.metric.name,
            "source": self.source,
            "direction": self.direction,
            "engine": self.engine.name,
            "seed": self.seed,
            "versions": versions(),
            "seconds": round(time.perf_counter() - self._began, 3),
            "settings": {"dtype": str(self.engine.dtype).removeprefix("torch."), "folded": self._folded, **settings},
        }

    def identity(self, method: str, /, **settings: object) -> dict[str, Any]:
        """What must be the same in a run that resumes this one."""
        about = self.provenance(method, **settings)
        found = {**about.pop("settings"), **about, **weights_identity(self.model)}
        if self.metric.source:
            found["metric_source"] = digest(self.metric.source, self.metric.sign)
        return {key: found[key] for key in sorted(found.keys() - _NO_IDENTITY)}

    def resume(
        self,
        path: PathLike | None,
        method: str,
        /,
        *,
        gradients: bool = False,
        corrected: Callable[[], bool] = lambda: False,
        **settings: Any,
    ) -> Checkpoint:
        """Keep all further work in this checkpoint, and skip what it has.

        `gradients` says whether the method takes any. `Checkpoint` explains `corrected`.
        """
        identity, fingerprint = partial(self.identity, method, **settings), partial(self.fingerprint, gradients)
        self.saved = Checkpoint(path, identity, fingerprint=fingerprint, corrected=corrected)
        return self.saved

    def fingerprint(self, gradients: bool = False) -> Fingerprint:
        """What the model, with any hooks that it carries, and the metric give on a few of the pairs."""
        points = self.shape.points(Kind.HEAD, Kind.MLP)
        parts = self.sampled(lambda trial: fingerprints.of_trial(self.engine, trial, gradients), points, gradients)
        return Fingerprint.joined(parts, self.model, own_metric=bool(self.metric.source))

    def sampled(self, work: Callable[[Trial], T], points: Collection[Point] = (), gradients: bool = False) -> list[T]:
        """`work` on a few pairs of all lengths, in this process alone. To save taking means, zeros stand for them."""
        sample = copy.copy(self)
        sample.pairs = fingerprints.spread(_ordered(self.pairs))
        sample._ablation = Ablation(self.engine, "zero", (), lambda cost: ())
        with processes.alone():
            return list(sample.trials(points, differentiated=gradients).each(lambda trial: [work(trial)]))

    @property
    def order(self) -> list[int]:
        """Where each pair is in the task, which the task's hash leaves out."""
        return [pair.index for pair in _ordered(self.pairs)]

    def trials(
        self,
        points: Collection[Point],
        token_bytes: int = 0,
        reuse: bool = False,
        pair_bytes: int = 0,
        differentiated: bool = False,
        taps: Collection[Point] = (),
    ) -> Trials:
        """This process's pairs in batches, with sources at `points`. The bytes are what the method itself needs.

        With `reuse`, as many batches as the memory budget allows are kept for further passes. `trial` explains `taps`.
        """
        cost, budget = self.cost(points, token_bytes, pair_bytes, differentiated), self.engine.budget
        self._ablation.prepare(points)
        batches = list(self._batches(self.pairs, cost))
        return Trials(batches, partial(self.trial, points=points, taps=taps), budget, budget.bytes * reuse)

    def shuffled(self, space: Space, size: int, everywhere: bool = False) -> Trials:
        """The whole task in random batches of about `size` pairs, for training. Many are kept for further epochs.

        `everywhere` promises that sites are gated at every position, from the first layer on. No activation of the
        plain run is then of use, so under an ablation only its outputs are kept, for all batches and seeds.
        """
        self.cost(space.points, space.token_bytes // 2, differentiated=True)
        self._ablation.prepare(space.points)
        light = everywhere and self.source != "corrupt" and self.metric.reads == "next_token"
        pairs, budget = _ordered(self.pairs), self.engine.budget
        parts = np.array_split(np.random.default_rng(self.seed).permutation(len(pairs)), -(-len(pairs) // size))
        room = 0 if light else budget.bytes * (4 if self.device.type == "cpu" else 1)
        make = partial(self._light_trial if light else self.trial, points=space.points)
        return Trials([[pairs[index] for index in part] for part in parts], make, budget, room)

    def cost(
        self, points: Collection[Point], token_bytes: int = 0, pair_bytes: int = 0, differentiated: bool = False
    ) -> Callable[[Pair], int]:
        """About how many bytes each pair takes. It raises if one alone would not fit."""
        engine, shape = self.engine, self.shape
        token_bytes += (2 if self.source == "corrupt" else 1) * engine.token_bytes(points)
        token_bytes += differentiated * shape.n_layers * (8 * shape.d_model + 2 * shape.d_mlp) * engine.dtype.itemsize
        read_bytes = 0 if self.metric.reads == "answers" else 4 * shape.d_vocab

        def cost(pair: Pair) -> int:
            forced = [] if self.metric.reads == "next_token" else [tokens for tokens in pair.forced if tokens]
            reads, length = (
                sum(len(tokens) + 1 for tokens in forced),
                max(len(pair.clean.tokens), len(pair.corrupt.tokens)),
            )
            each = token_bytes + length * engine.pattern_bytes(differentiated)
            return (
                (length * max(len(forced), 1) + reads) * each
                + 2 * max(read_bytes, reads * 4 * shape.d_vocab)
                + pair_bytes
            )

        largest = max(self.pairs, key=cost)
        what = f"Pair {largest.index}, of {len(largest.clean.tokens):,} tokens,"
        memory.require(cost(largest), self.device, what, "Shorten it, or choose fewer sites or positions.")
        return cost

    def _light_trial(self, pairs: Sequence[Pair], points: Collection[Point]) -> Trial:
        prompts, found = [pair.clean for pair in pairs], {}
        if new := [prompt for prompt in prompts if prompt.tokens not in self._outputs]:
            logits = self.engine.record(rows_of(new, [()] * len(new), self.device), (), None)[1]
            found = {prompt.tokens: row for prompt, row in zip(new, logits, strict=True)}
            if len(self._outputs) * logits[0].nbytes < 4 * self.engine.budget.bytes:
                self._outputs.update(found)
        plain = torch.stack([ChainMap(found, self._outputs)[prompt.tokens] for prompt in prompts])
        rows = rows_of(prompts, [()] * len(pairs), self.device)
        scene = Scene(rows, self.engine.begin(rows), self._ablation.source(rows, points), rows.last * 0, rows.real)
        scoring = Answers(pairs, self.metric.reads, self.task.reduce, self.device)
        batch = Batch([pair.index for pair in pairs], scoring, plain, plain)
        return Trial(pairs, prompts, torch.arange(len(pairs), device=self.device), scene, self.metric, batch, None)

    def on(self, task: Task, metric: MetricLike | None = None) -> "Experiment":
        """The same experiment on other pairs, with the same means."""
        other = copy.copy(self)
        other.metric = metrics.resolve(metric or self.metric)
        other.task, other.pairs, other.saved = task, encode(self.model, task), Checkpoint()
        other._check_task(self.reference)
        self._ablation.check(other.pairs)
        return other

    def sides(self, pair: Pair) -> tuple[Encoded, Encoded]:
        """The prompt that is run, and the one that activations are taken from."""
        return (pair.corrupt, pair.clean) if self.direction == "denoise" else (pair.clean, pair.corrupt)

    def _batches(self, pairs: Sequence[Pair], cost: Callable[[Pair], int]) -> Iterator[list[Pair]]:
        """This process's pairs, those of like length together, in an order that does not depend on the task's."""
        most = self.batch_size or (_CPU_PAIRS if self.device.type == "cpu" else len(pairs))
        batch: list[Pair] = []
        used = 0
        for pair in processes.share(_ordered(pairs)):
            full = self.batch_size is None and used + cost(pair) > self.engine.budget.bytes
            if batch and (len(batch) == most or full):
                yield batch
                batch, used = [], 0
            batch.append(pair)
            used += cost(pair)
        yield batch

    def _prefixes_agree(self, run: Encoded, source: Encoded) -> bool:
        """Whether two prompts have the same activations for as long as they have the same tokens."""
        if self._counts_from_the_end and len(run.tokens) != len(source.tokens):
            return False
        return self.shape.causal or run.tokens == source.tokens

    def _aligned(
        self, runs: Sequence[Encoded], others: Sequence[Encoded], forced: Sequence[Tokens]
    ) -> tuple[Int[Tensor, "row pos"], Int[Tensor, " row"]]:
        """The position in its source that patches each token, and the first at which the two can differ."""
        aligned, differs = [], []
        for run, source, more in zip(runs, others, forced, strict=True):
            aligned.append(run.aligned_to(source) + [len(source.tokens) + n for n in range(len(more))])
            shared = common_prefix(run.tokens + more, source.tokens + more)
            shared = min(shared, common_prefix(aligned[-1], range(shared)))
            differs.append(shared if self._prefixes_agree(run, source) else 0)
        return padded(aligned, self.device), torch.tensor(differs, device=self.device)

    def trial(self, pairs: Sequence[Pair], points: Collection[Point], taps: Collection[Point] = ()) -> Trial:
        """These pairs as one batch.

        With `taps`, it serves only for the gradient there of the unpatched run, which then need not be run twice.
        """
        device, engine = self.device, self.engine
        scoring = Answers(pairs, self.metric.reads, self.task.reduce, device)
        owners, forced = zip(*scoring.rows, strict=True)
        runs, others = zip(*(self.sides(pairs[owner]) for owner in owners), strict=True)
        rows, ids = rows_of(runs, forced, device), scoring.ids
        taping = engine if taps and isinstance(engine, FusedEngine) and engine.can_tape else None
        other = None
        if self.source != "corrupt":
            origin, differs = self._ablation.source(rows, points), torch.zeros_like(rows.last)
            base, unpatched = (origin, None) if taping else engine.record(rows, points, ids)
        elif taping:
            aligned, differs = self._aligned(runs, others, forced)
            trace, other = engine.record(rows_of(others, forced, device), points, ids)
            base = origin = trace.reindexed(trace.index.gather(1, aligned))
        else:
            aligned, differs = self._aligned(runs, others, forced)
            both = rows_of(runs + others, forced * 2, device)
            trace, logits = engine.record(both, points, None if ids is None else ids.repeat(2, 1))
            (unpatched, other), (ours, theirs) = logits.chunk(2), trace.index.chunk(2)
            base, origin = trace.reindexed(ours[:, : len(rows.positions)]), trace.reindexed(theirs.gather(1, aligned))
        scene = Scene(rows, base, origin, differs, rows.real)
        if taping:
            scene = taping.taped(scene, points, taps, ids)
            assert scene.tape is not None
            unpatched = scene.tape.logits[0].detach()
        assert unpatched is not None
        clean, corrupt = (other, unpatched) if self.direction == "denoise" else (unpatched, other)
        assert clean is not None
        batch = Batch([pair.index for pair in pairs], scoring, unpatched, clean)
        return Trial(pairs, runs, torch.tensor(owners, device=device), scene, self.metric, batch, corrupt)


def _ordered(pairs: Sequence[Pair]) -> list[Pair]:
    return sorted(
        pairs, key=lambda p: (len(p.clean.tokens), p.clean.tokens, p.corrupt.tokens, p.answers, p.wrong_answers)
    )
