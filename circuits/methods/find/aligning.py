"""Distributed alignment search, or DAS (Geiger et al. 2023, arXiv 2303.02536): find the subspace that holds a variable.

An interchange gives a subspace of a site its value on the corrupt prompt: x + (x' - x) R R^T. With the model frozen,
the orthonormal columns of R are trained so that the clean run then gives the target answer. The interchange accuracy is
the share of pairs whose top token is the target. A step costs a forward and a backward pass of the layers after the
site.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor, nn

from circuits import metrics
from circuits.methods.find.gate_training import Draw, Objective, Schedule, fit
from circuits.results import Estimate, plots, words
from circuits.results.base import Result
from circuits.results.circuit import check_same_model
from circuits.runs import Chunk, Options, PairBatch, PairRun, start, takes_options
from circuits.tasks import Task
from circuits.tasks.cells import Answer
from circuits.tasks.texts import digest
from interventions.core.errors import check_choice, check_count
from interventions.core.graph import Graph
from interventions.core.sites import Sites
from interventions.hooks.steering import interchange, vector_sites
from interventions.model import Hook, Model, name_of, shape_of
from interventions.spaces import Nodes

Bases = Float[Tensor, "site width k"]
Target = str | Iterable[Answer]
_FIXED = ["metric", "source", "direction", "reference"]
_RARELY = 0.2
_ROWS = "learned subspace", "random subspace", "whole site", "no patch"


def _is_top(logits: metrics.Logits, batch: metrics.Batch) -> metrics.Values:
    hits = torch.stack([batch.scoring.ranks(variant) == 1 for variant in logits]).to(logits)
    return hits + 0 * metrics.METRICS["log_prob"].value(logits, batch)  # so that NaN logits are noticed


_ACCURACY = metrics.Metric("interchange accuracy", _is_top, "probabilities", ("answers",), differentiable=False)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Subspace(Result):
    """A learned subspace of each of some sites. `accuracy` tests it on other pairs, and `hooks` patches it.

    Attributes:
        bases: For each site, orthonormal columns that span its subspace.
        losses: The cross-entropy of the target in each step of training.
    """

    sites: Annotated[tuple[str, ...], "site"]
    bases: Float[Tensor, "site width k"]
    losses: Float[Tensor, " step"]
    graph: dict[str, Any]

    @property
    def basis(self) -> Float[Tensor, "width k"]:
        """The basis of a subspace of one site."""
        if len(self.sites) > 1:
            raise ValueError(f"There are {len(self.sites)} sites, each with a basis of its own. Use .bases.")
        return self.bases[0]

    @takes_options(without=_FIXED, positions=None)
    def accuracy(
        self,
        model: Model,
        task: Task,
        *,
        target: Target | None = None,
        forced_choice: bool = False,
        **options: Unpack[Options],
    ) -> Estimate:
        """The interchange accuracy on a task, which should be held out. It is the `mean`, beside three controls.

        The positions are those of training. So is the target, unless that was a list: it is then the wrong answers.

        Args:
            forced_choice: Ask only that the target beats the task's other answer, and not that it is the top token. Use
                it where neither answer is the likeliest word, as with the verbs in agreement.
        """
        check_same_model(self, name_of(model), Graph.of(shape_of(model)))
        if options["positions"] is None:
            options["positions"] = self.settings["positions"]
        if target is None:
            target = self.settings["target"] or "wrong_answers"
        metric = replace(metrics.METRICS["accuracy"], name=_ACCURACY.name) if forced_choice else _ACCURACY
        options = {**options, "metric": metric}
        run = _start("interchange", model, task, _space(model, self.sites), target, options, forced_choice)
        count, width, k = self.bases.shape
        # The stream differs from that of training, so the control is not the subspace that training began with.
        bases = [
            self.bases,
            _random(count, width, k, [run.seed, 1]),
            torch.eye(width, device="cpu").expand(count, -1, -1),
        ]
        run.resume({"bases": digest(self.bases.tolist())}, sites=list(self.sites), forced_choice=bool(forced_choice))

        def measure(batch: PairBatch) -> Float[Tensor, "name pair"]:
            at = batch.at(run.where)
            return batch.checked(torch.stack([*(_patched(run, at, each) for each in bases), batch.unpatched]))

        means = run.mean([Chunk(range(len(_ROWS)), measure)], key="interchange", label="Interchanging")
        return _in_words(Estimate(_ROWS, **means.fields(), **run.provenance(k=k)), forced_choice)

    def hooks(self, model: Model, source: str | Mapping[str, Tensor], **options: Any) -> list[Hook]:
        """Hook functions that patch the subspace, by default at the positions that it was trained at.

        `source` and the options are those of `hooks.interchange`.
        """
        check_same_model(self, name_of(model), Graph.of(shape_of(model)))
        if options.get("positions") is None:
            options["positions"] = self._trained_at(shape_of(model).causal)
        return interchange(model, self.sites, self.bases, source, **options)

    def _trained_at(self, causal: bool) -> str | list[int]:
        """The positions of training as a hook function takes them. In an encoder, `"last"` is a slot like any other."""
        parts = [part.strip() for part in self.settings["positions"].split("+")]
        if "all" in parts:
            return "all"
        if causal and parts == ["last"]:
            return "last"
        parts = ["-1" if causal and part == "last" else part for part in parts]
        for part in parts:
            if not part.removeprefix("-").isdecimal():
                raise ValueError(
                    f"This subspace was trained at {self.settings['positions']!r}, and only a task knows where a slot "
                    f"is. Give positions=, such as circuits.tokenize(model, task).clean.slots[{part!r}]."
                )
        return list(map(int, parts))

    def to_frame(self) -> pd.DataFrame:
        """The bases, with a row for each coordinate of each site, and a column for each direction."""
        index = pd.MultiIndex.from_product([self.sites, range(self.bases.shape[1])], names=["site", "coordinate"])
        columns = [f"direction {n}" for n in range(self.bases.shape[2])]
        return pd.DataFrame(self.bases.flatten(0, 1).numpy(), index, columns).reset_index()

    def summary(self, rows: int = 10) -> pd.DataFrame:
        return pd.DataFrame({"site": self.sites, "k": self.bases.shape[2], "width": self.bases.shape[1]})

    def columns_explained(self) -> dict[str, str]:
        return {"site": "Where the subspace is.", "k": "How many directions it has.", "width": "How many the site has."}

    def notes(self) -> list[str]:
        tenth = max(1, len(self.losses) // 10)
        first, last = self.losses[:tenth].mean(), self.losses[-tenth:].mean()
        return [
            f"In {len(self.losses):,} steps at positions={self.settings['positions']!r}, the cross-entropy of the "
            f"target went from {first:.3g} to {last:.3g}. Test it on other pairs with .accuracy(model, test)."
        ]

    def plot(self) -> Figure:
        """The loss at each step of training."""
        return plots.losses(
            pd.DataFrame({"step": range(1, len(self.losses) + 1), "loss": self.losses.numpy()}), self.title
        )


@takes_options(without=_FIXED, positions="last", batch_size=20)
def align(
    model: Model,
    task: Task,
    sites: Sites,
    k: int = 1,
    *,
    target: Target = "wrong_answers",
    steps: int = 100,
    lr: float = 0.01,
    **options: Unpack[Options],
) -> Subspace:
    """Learn the `k` directions of a site that make the clean run give the target, once they have their corrupt value.

    Args:
        sites: The stream, an MLP or a head, such as `"r9"`. Of several, each gets `k` directions of its own.
        target: What each pair should give after the interchange. By default that is its wrong answer, which is what the
            corrupt prompt should give. It may be `"answers"`, or a list with an answer for each pair.
        lr: Adam's first rate, which falls linearly to a tenth.
    """
    schedule, space = Schedule.of(options, steps, lr, None, None, False), _space(model, sites)
    width = space.shape.axes(space.points[0])[1]
    check_count("k", k, width)
    run = _start("align", model, task, space, target, {**options, "metric": "log_prob"})
    run.resume({"sites": space.names}, gradients=True, k=k, steps=steps, lr=float(lr), batch_size=schedule.batch_size)
    objective = _Alignment(run, _random(len(space), width, k, [run.seed, 0]), schedule)
    fit(objective, schedule, "Aligning")
    bases, losses = objective.bases.detach().cpu(), torch.from_numpy(np.array(objective.curve["loss"]))

    settings = {"target": target if isinstance(target, str) else None}
    if not isinstance(options["positions"], str):  # so that `accuracy` can read them back
        settings["positions"] = "+".join(map(str, run.where.parts))
    about: dict[str, Any] = run.provenance({"task_hash": task.digest}, **settings)
    return Subspace(sites=tuple(space.names), bases=bases, losses=losses, graph=space.graph.saved, **about)


class _Alignment(Objective):
    """The cross-entropy of the target. After each step of Adam, the bases are made orthonormal again."""

    def __init__(self, run: PairRun, first: Bases, schedule: Schedule) -> None:
        super().__init__(run)
        # A QR is laid out by column, and fused Adam would pair its entries with the wrong ones of the gradient.
        first = first.contiguous().to(torch.promote_types(run.engine.dtype, torch.float32))
        self.bases, self.schedule = nn.Parameter(first.to(run.engine.device)), schedule
        self.optimiser = torch.optim.Adam([self.bases], schedule.lr, fused=True)

    def draw(self, pairs: int, step: int, generator: torch.Generator) -> Draw:
        self.optimiser.param_groups[0]["lr"] = self.schedule.lr * (1 - 0.9 * step / self.schedule.steps)
        return Draw(_orthonormal(self.bases))

    def loss(self, batch: PairBatch, mask: Bases, gated: object) -> Float[Tensor, " pair"]:
        return -_patched(self.run, batch, mask)

    def stepped(self, step: int) -> None:
        self.bases.copy_(_orthonormal(self.bases))


def _patched(run: PairRun, batch: PairBatch, bases: Bases) -> Float[Tensor, " pair"]:
    """The metric after the interchange. The batch is at the run's positions."""
    space = run.space
    assert isinstance(space, Nodes)
    return space.run_within(run.engine, batch, batch.readout, bases)[0]


def _in_words(accuracy: Estimate, forced_choice: bool) -> Estimate:
    learned = words.with_interval(accuracy.mean, accuracy.low, accuracy.high, ".0%")
    random = accuracy["random subspace"]
    finding = f"Patching the subspace gives the target in {learned} of the pairs, and a random one in {random:.0%}."
    wins = "beats the other answer" if forced_choice else "is the top token"
    notes = [
        f"A score is the share of pairs in which the target {wins}, once that part has its value on the "
        "corrupt prompt. The random subspace has as many dimensions as the learned one."
    ]
    if not forced_choice and accuracy.values.max() < _RARELY:
        notes.append("The target is rarely the top token. To compare only the two answers, use forced_choice=True.")
    columns = {"name": "What was given its value on the corrupt prompt.", "score": "The interchange accuracy."}
    return replace(accuracy, words={"finding": finding, "notes": notes, "columns": columns})


def _space(model: Model, names: Sites) -> Nodes:
    shape = shape_of(model)
    sites = vector_sites(names, shape)
    if len(widths := {shape.axes(site.point)[1] for site in sites}) > 1:
        raise ValueError(f"These sites have the widths {sorted(widths)}. Align sites of one width, such as only heads.")
    return Nodes(shape, sites, ())


def _start(
    method: str, model: Model, task: Task, space: Nodes, target: Target, options: Options, with_foils: bool = False
) -> PairRun:
    """A run of the task with the target as its answers, and perhaps the task's other answers as the wrong ones."""
    if isinstance(target, str):
        check_choice("target", target, ("wrong_answers", "answers"))
    elif with_foils:
        raise ValueError("A forced choice is between the task's two answers. Use target='wrong_answers' or 'answers'.")
    if isinstance(task, Task):
        if task.corrupt is None:
            raise ValueError(
                "An interchange takes its values from the corrupt prompts, but the task has none. Add them."
            )
        answers = getattr(task, target) if isinstance(target, str) else target
        if answers is None:
            raise ValueError(f"The target is the task's {target}, but it has none. Add them, or give target= a list.")
        foils = (task.wrong_answers if target == "answers" else task.answers) if with_foils else None
        task = task.with_answers(answers, foils)
    return start(method, model, task, options, space, at_once=True, warn=False)


def _random(sites: int, width: int, k: int, seed: Sequence[int]) -> Bases:
    return _orthonormal(torch.from_numpy(np.random.default_rng(seed).normal(size=(sites, width, k))))


def _orthonormal(columns: Bases) -> Bases:
    """Gram and Schmidt's basis of the columns. Unlike a plain QR, it flips no column's sign."""
    q, r = torch.linalg.qr(columns)
    return q * r.diagonal(dim1=-2, dim2=-1).detach().sign()[..., None, :]
