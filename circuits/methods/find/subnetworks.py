"""Many subnetworks of one model, and what they have in common (Bhaskar et al. 2024, arXiv 2403.03942).

Each is pruned by `prune`'s L0 gates under KL from the full model, from a cold start, so that the seeds share nothing
but the data. The means and the full model's outputs are computed once for all of them, which leaves a forward and a
backward pass for a step. A subnetwork is the binary mask of its largest logits, and nothing else is ever evaluated.
"""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations, product
from numbers import Real
from typing import Any, Unpack

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits import files, processes
from circuits.files import PathLike
from circuits.methods.find.gate_training import Schedule
from circuits.methods.find.pruning import fit_l0
from circuits.methods.score.patching import in_chunks
from circuits.results import Estimate, Family, Generalisation, Scores, migrations
from circuits.results.checksums import lazy_identity
from circuits.results.circuit import check_same_model
from circuits.results.members import read_member
from circuits.results.statistics import PairMeans
from circuits.results.words import with_interval
from circuits.runs import Chunk, Options, PairBatch, PairRun, fingerprints, start
from circuits.runs.checkpoints import RunKey, beside
from circuits.runs.run import progress_bar
from circuits.runs.sizing import take_means
from circuits.tasks import Task
from circuits.tasks.texts import digest
from interventions.core.errors import check_count
from interventions.core.sites import Sites
from interventions.model import Model, name_of
from interventions.spaces import Group
from interventions.tensors.devices import own_turn
from interventions.tensors.memory import batched


class Subnetworks:
    """The members of `over`, which are ablated towards `source`. Means are over `reference`, by default over `task`.

    >>> subnetworks = circuits.Subnetworks(model, train)
    >>> family = subnetworks.family([0.5, 0.7], seeds=4, checkpoint="family.safetensors")
    >>> subnetworks.generalisation(family, [test, shifted]), subnetworks.interaction(family.core_heads, shifted)

    A pair counts as right where its logit difference is above 0. Keep the model's weights as they are meanwhile.
    """

    @own_turn()
    def __init__(
        self,
        model: Model,
        task: Task,
        over: Sites = "nodes",
        *,
        source: str = "mean",
        reference: Task | None = None,
        engine: str = "auto",
        progress: bool = True,
    ) -> None:
        options: Options = {"source": source, "reference": reference, "engine": engine, "progress": progress}
        self.run = start("subnetworks", model, task, options, over)
        self.space = self.run.space

    def _call(self, method: str, run: PairRun | None = None, **options: Unpack[Options]) -> PairRun:
        """A run for one call, which shares the engine and the means with all the others."""
        run = run or self.run
        run = replace(run, method=method, options=run.options | options, began=time.perf_counter(), opened=None)
        return replace(run, weights=lazy_identity(run.model))

    @own_turn()
    @torch.inference_mode(False)
    def family(
        self,
        sparsities: Iterable[float] = (0.5, 0.7),
        seeds: int | Iterable[int] = 4,
        *,
        steps: int = 500,
        batch_size: int = 8,
        lr: float = 0.2,
        constraint: str = "held",
        extend: Family | None = None,
        checkpoint: PathLike | None = None,
    ) -> Family:
        """A subnetwork for each share of members to remove and each seed. `prune` describes the training keywords.

        Runs that the family `extend` or the `checkpoint` has are not repeated, so either adds seeds or sparsities.
        The result has those asked for, and all of `extend`'s.
        """
        asked, schedule = self._runs(sparsities, seeds), Schedule(steps, batch_size, lr)
        settings = {**schedule.settings(), "constraint": constraint, "over": list(self.space.over)}
        run = self._call("subnetworks", checkpoint=checkpoint)
        run.resume({}, gradients=True, **settings)
        saved = run.checkpoint
        saved.every = 0
        key = RunKey(run.model, run.identity({}), partial(fingerprints.of_pairs, run, gradients=True), run.weights)
        fingerprint, done = processes.once(lambda: key.numbers), {}
        if extend is not None:
            theirs = migrations.run_hash(extend.settings["identity"], key, extend.model)
            if difference := processes.once(lambda: key.difference(theirs, extend.fingerprint)):
                raise ValueError(f"extend= is the family of another run: {difference}, or leave extend= out.")
            done = dict(zip(zip(extend.sparsities, extend.seeds, strict=True), extend.kept, strict=True))
        names = {each: f"size {self._size(each[0])} seed {each[1]}" for each in asked if each not in done}
        missing = list({name: each for each, name in names.items() if name not in saved.state}.items())
        paths = {name: beside(saved.path, f".{name}".replace(" ", "-")) for name in names.values()}
        take_means(run, self.space.points)  # all processes take the means together

        def work(some: Sequence[tuple[str, tuple[float, int]]]) -> Iterator[dict[str, Tensor]]:
            for name, (sparsity, seed) in some:
                pruning = self._call("prune", seed=seed, checkpoint=paths[name]).at_positions("all")
                pruning.weights = run.weights
                size = self._size(sparsity)
                yield {name: fit_l0(pruning, size, schedule, False, None, constraint).kept(size)}

        state, no_bar = dict(saved.state), progress_bar(None, 0)  # each subnetwork shows its own progress
        for part in run.parts(batched(processes.share(missing), 1), work, state, run.engine.budget, no_bar):
            state |= part
        processes.once(lambda: files.remove(*paths.values()))
        done |= {each: state[name] for each, name in names.items()}
        shares, numbers = zip(*sorted(done), strict=True)
        kept = torch.stack([done[each] for each in sorted(done)])
        about = run.provenance(identity=key.hash)
        return Family(
            names=tuple(self.space.names),
            sparsities=shares,
            seeds=numbers,
            kept=kept,
            fingerprint=fingerprint,
            **Scores.scope(self.space),
            **about,
        )

    def _size(self, sparsity: float) -> int:
        return round(len(self.space) * (1 - sparsity))

    def _runs(self, sparsities: Iterable[float], seeds: int | Iterable[int]) -> list[tuple[float, int]]:
        shares = [sparsities] if isinstance(sparsities, Real) else list(sparsities)
        numbers = list(seeds if isinstance(seeds, Iterable) else range(seeds))
        for share in shares or [None]:
            if not (isinstance(share, Real) and 0 < self._size(float(share)) < len(self.space)):
                raise ValueError(
                    f"A sparsity is the share of the {len(self.space):,} members that is removed, such as 0.5. It "
                    f"must remove one and keep one, which {share!r} does not."
                )
        if not numbers or not all(hasattr(seed, "__index__") and seed >= 0 for seed in numbers):
            raise ValueError(f"seeds is a count of at least 1, or whole numbers from 0, not {seeds!r}.")
        return list(product(map(float, shares), map(int, numbers)))

    @own_turn()
    def generalisation(
        self, family: Family, tasks: Iterable[Task] | Mapping[str, Task], *, checkpoint: PathLike | None = None
    ) -> Generalisation:
        """The accuracy and the mean logit difference of the full model and of every subnetwork, on each task."""
        check_same_model(family, name_of(self.run.model), self.space.graph)
        if family.names != tuple(self.space.names):
            raise ValueError(f"The family is over {family.over[:3]}. Make these Subnetworks with the same over=.")
        listed = [tasks] if isinstance(tasks, Task) else list(tasks.values() if isinstance(tasks, Mapping) else tasks)
        names = tuple(tasks if isinstance(tasks, Mapping) else (task.name for task in listed))
        if not listed or len(set(names)) < len(names):
            raise ValueError("Give at least one task, and each another name, as in {'dev': task}.")
        runs = [self.run.on_task(task, "logit_diff") for task in listed]
        removed = [(~kept).nonzero()[:, 0].tolist() for kept in family.kept]
        sets = [task.digest for task in listed]
        run = self._call("generalisation", checkpoint=checkpoint)
        run.resume({"sets": sets, "removed": removed})
        margins = [_margins(replace(each, opened=run.checkpoint), removed) for each in runs]
        about = run.provenance()
        about |= {"metric": "accuracy", "pairs": sum(map(len, listed))}
        return Generalisation(
            sets=names,
            sizes=tuple(map(len, listed)),
            majority=tuple(max(Counter(map(str, task.answers or ())).values()) / len(task) for task in listed),
            sparsities=family.sparsities,
            achieved=tuple(len(group) / len(self.space) for group in removed),
            seeds=family.seeds,
            accuracy=torch.stack([(each > 0).double().mean(1) for each in margins], 1),
            margin=torch.stack([each.double().mean(1) for each in margins], 1),
            **about,
        )

    @own_turn()
    def interaction(
        self,
        core: Sites,
        task: Task,
        *,
        pairs: int = 10,
        controls: int = 5,
        checkpoint: PathLike | None = None,
        seed: int = 0,
    ) -> Estimate:
        """How far ablating members together does more harm than the sum of ablating each alone.

        The excess of a set is its drop less the sum of its members' drops, so above 0 is super-additive. The result's
        names are like `"margin: whole core"`, and its `settings["sets"]` has the members of every set that was tried.

        Args:
            pairs: The most pairs of each kind: within the core, between it and the others, and among the others.
            controls: Random sets of the core's size. They are drawn from the other members of the core's kinds.
        """
        check_count("pairs", pairs)
        check_count("controls", controls)
        members, rng = list(dict.fromkeys(self.space.find(core))), np.random.default_rng(seed)
        kinds = [read_member(name).kind for name in self.space.names]
        pools = {kind: [m for m, own in enumerate(kinds) if own == kind and m not in members] for kind in {*kinds}}
        needed = Counter(kinds[member] for member in members)
        if len(members) < 2 or any(len(pools[kind]) < count for kind, count in needed.items()):
            raise ValueError(
                f"The core has {len(members)} members. An interaction needs at least two, and as many others of the "
                "same kinds for its controls."
            )
        drawn = [
            [member for kind, count in needed.items() for member in rng.permutation(pools[kind])[:count].tolist()]
            for _ in range(controls)
        ]

        def some(candidates: Iterable[Group]) -> list[Group]:
            unique = sorted({tuple(sorted(group)) for group in candidates})
            return [unique[index] for index in np.sort(rng.permutation(len(unique))[:pairs])]

        sets: dict[str, Sequence[Group]] = {
            "whole core": [members],
            "random sets": drawn,
            "core pairs": some(combinations(members, 2)),
            "core-other pairs": some(product(members, {member for group in drawn for member in group})),
            "random pairs": some(pair for group in drawn for pair in combinations(group, 2)),
        }
        groups = [tuple(sorted(group)) for groups in sets.values() for group in groups]
        groups = sorted({*groups, *((member,) for group in groups for member in group)})
        run = self._call("interaction", self.run.on_task(task, "logit_diff"), checkpoint=checkpoint)
        run.resume({"sets": groups, "means_hash": digest(self.space.over, self.run.task.digest)})
        margins = _margins(run, groups)
        excess: dict[str, Tensor] = {}
        for measure, values in {"accuracy": (margins > 0).double(), "margin": margins}.items():
            drop = dict(zip(groups, values[0] - values[1:], strict=True))
            found = {
                kind: torch.stack([drop[tuple(sorted(g))] - sum(drop[member,] for member in g) for g in chosen]).mean(0)
                for kind, chosen in sets.items()
            }
            found["whole core less random"] = found["whole core"] - found["random sets"]
            found["core pairs less random"] = found["core pairs"] - found["random pairs"]
            found |= {"drop of the whole core": drop[tuple(sorted(members))], "full model": values[0]}
            excess |= {f"{measure}: {kind}": values for kind, values in found.items()}
        tried: dict[str, Any] = {
            kind: [[self.space.names[m] for m in g] for g in chosen] for kind, chosen in sets.items()
        }
        about = run.provenance(sets=tried)
        about |= {"metric": "excess", "seed": int(seed)}
        result = Estimate(tuple(excess), **PairMeans.of(torch.stack(list(excess.values()))).fields(), **about)
        return replace(result, words=_words(result, len(members)))


def _words(interaction: Estimate, size: int) -> dict[str, Any]:
    """What the page of an interaction says, for a core of `size` members."""
    rows = interaction.to_frame().set_index("name")[["score", "low", "high"]]
    drop, excess = interaction["accuracy: drop of the whole core"], with_interval(*rows.loc["accuracy: whole core"])
    finding = f"Ablating the whole core costs {drop:.3g} of accuracy. Its excess over its members' costs is {excess}."
    if drop < 0:
        finding = f"Ablating the whole core raises accuracy by {-drop:.3g}, so read the margin instead."
    note = (
        "A score is the drop from ablating a set, less the sum of its members' own drops: above 0 is super-additive. "
        "Accuracy cannot fall below 0, and the logit margin can. Intervals are paired, for the sets that were drawn."
    )
    title = (
        f"Interaction of {size} members of {interaction.subject} on {interaction.task} ({interaction.pairs:,} pairs)"
    )
    figures: dict[str, dict[str, str]] = {"Excess drop in margin": {}, "Excess drop in accuracy": {}}
    for name in interaction.names:
        measure, _, kind = name.partition(": ")
        if not kind.startswith(("drop", "full")):  # those two are no excess, and far larger
            figures[f"Excess drop in {measure}"][name] = kind
    return {"title": title, "finding": finding, "notes": [note], "figures": figures}


def _margins(run: PairRun, groups: Sequence[Group]) -> Float[Tensor, "1+group pair"]:
    """The logit difference of the full model, and then with each group ablated."""

    def ablated(some: Sequence[Group], batch: PairBatch) -> Float[Tensor, "group pair"]:
        return batch.checked(run.patched(batch, some))

    chunks = [Chunk([0], lambda batch: batch.checked(batch.unpatched[None]))]
    for indices in in_chunks(run.space, groups):
        chunks.append(Chunk([1 + i for i in indices], partial(ablated, [groups[i] for i in indices]), len(indices)))
    return run.mean(chunks, key=run.task.digest, label=f"Evaluating on {run.task.name}", keep_pairs=True).values
