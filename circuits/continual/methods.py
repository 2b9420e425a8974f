"""Learn tasks in sequence, by each method and in each order, and test on every task after every one.

A method is a head, and stages for each task: `probe` trains the head alone, and `tune` trains everything. Each stage
has a new optimiser. The softmax is over a text's own task's classes. A comparator has a training of its own instead.
"""

import copy
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate, chain, product
from math import factorial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from circuits import processes
from circuits.continual.comparators import Comparator, Comparators, Training, drawn
from circuits.continual.ctr import Ctr
from circuits.continual.idbr import Idbr, IdbrWithoutReplay
from circuits.continual.l2p import L2p
from circuits.continual.learner import Example, Learner
from circuits.continual.mbpa import Mbpa
from circuits.continual.results import Continual
from circuits.continual.sequences import Split
from circuits.files import PathLike
from circuits.results.checksums import weights_identity
from circuits.runs import Run
from circuits.runs.checkpoints import Checkpoint, beside
from circuits.tasks.texts import digest, framed, report_cuts, shortened
from circuits.tuning.weights import Recipe, fit
from interventions.core.errors import check_choice, check_count
from interventions.model import context_of, load_trainable
from interventions.tensors.devices import own_turn


@dataclass(frozen=True)
class Method:
    """`memory` is the use of stored examples. `tasks` are met `"in turn"`, `"apart"` or `"at once"`."""

    stages: tuple[str, ...] = ("tune",)
    pooling: str | None = None
    memory: str | None = None
    tasks: str = "in turn"
    comparator: type[Comparator] | None = None


_SAVE_EVERY = 300  # seconds
_BOTH = ("probe", "tune")
METHODS = {
    "probe": Method(("probe",)),
    "finetune": Method(),
    "probe_finetune": Method(_BOTH),
    "prescale": Method(_BOTH, "learned"),
    "uniform": Method(_BOTH, "uniform"),
    "sink": Method(_BOTH, "sink"),
    "replay": Method(memory="replay"),
    "agem": Method(memory="project"),
    "mbpa": Method(comparator=Mbpa),
    "idbr": Method(comparator=Idbr),
    "idbr_no_replay": Method(comparator=IdbrWithoutReplay),
    "ctr": Method(comparator=Ctr),
    "l2p": Method(comparator=L2p),
    "separate": Method(tasks="apart"),
    "multitask": Method(tasks="at once"),
}


# The paper fine-tunes RoBERTa for longer, and at half the rate. At BERT's rate it can collapse to one class.
TUNING = {"bert": Recipe(2e-5, 3, bias_correction=False), "roberta": Recipe(1e-5, 5, bias_correction=False)}


@dataclass(frozen=True)
class Settings:
    """The defaults are the paper's, except for `memory`, the examples stored of each task, which it omits.

    `tune` is one recipe for any encoder, or a mapping with one for `"bert"` and one for `"roberta"`.
    With `cache_features`, probing runs the encoder once and without dropout, instead of in every epoch. Without
    `test_ahead`, a task is not tested before it has been learned. No score needs that part of the matrix.
    """

    probe: Recipe = field(default=Recipe(1e-3, bias_correction=False))
    tune: Recipe | Mapping[str, Recipe] = field(default_factory=TUNING.copy)
    max_length: int = 128
    cache_features: bool = False
    memory: int = 64
    comparators: Comparators = field(default=Comparators())
    test_ahead: bool = True

    def tuning(self, model_type: str) -> Recipe:
        """The recipe of fine-tuning for the `model_type` in an encoder's configuration."""
        if isinstance(self.tune, Recipe):
            return self.tune
        check_choice("model type", model_type, self.tune)
        return self.tune[model_type]


@own_turn()
@torch.inference_mode(False)
def learn(
    model: PathLike,
    tasks: Sequence[Split],
    methods: str | Iterable[str] = "prescale",
    *,
    orders: int | Sequence[Sequence[int]] = 1,
    settings: Settings | None = None,
    finished: Callable[[str, int, Learner], None] | None = None,
    checkpoint: PathLike | None = None,
    device: str | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Continual:
    """Train copies of `model`, the hub name or folder of a BERT or RoBERTa, and give their accuracy matrices.

    Args:
        orders: How many different random orders of the tasks, or the orders themselves, as indices.
        finished: Called with the method, the number of the order and the trained learner, after each run.
        checkpoint: A `.safetensors` file of three times the model's size. The same call resumes from it. Several
            processes share out the runs, and each keeps a file of its own beside that path.
    """
    if processes.count() > 1:
        checkpoint = beside(checkpoint, f".{processes.rank() + 1}-of-{processes.count()}")
    run = Run("continual", str(model), {"checkpoint": checkpoint, "seed": seed, "progress": progress})
    settings = settings or Settings()
    names = list(dict.fromkeys([methods] if isinstance(methods, str) else methods))
    for name in names or [""]:
        check_choice("method", name, METHODS)
    check_count("memory", settings.memory)
    if len(tasks) < 2 or len({task.name for task in tasks}) < len(tasks):
        raise ValueError(f"Give two or more tasks with different names, not {[task.name for task in tasks]}.")
    sequences = _orders(orders, len(tasks), seed)
    encoder, tokenizer = load_trainable(model, device)
    settings = replace(settings, tune=settings.tuning(encoder.config.model_type))
    check_count("max_length", settings.max_length, context_of(encoder))
    train, test, cut = _examples(tokenizer, tasks, settings.max_length)
    data = digest([[task.train.digest, task.test.digest] for task in tasks])
    used = asdict(settings)
    if not any(METHODS[name].comparator for name in names):
        del used["comparators"]
    identity = {"methods": names, "orders": sequences, "seed": seed, "data": data, **used}
    processes.agree(identity)
    runs = processes.share(list(product(range(len(sequences)), range(len(names)))))
    with processes.alone():
        run.resume(identity | (weights_identity(encoder) if checkpoint else {}), every=_SAVE_EVERY)
    saved = run.checkpoint

    shape = len(names), len(sequences), len(tasks), len(tasks), 2
    accuracy = saved.state.get("accuracy", torch.full(shape, torch.nan, dtype=torch.float64, device="cpu")).clone()
    # For each run: the seconds of training and of testing, and the texts that are stored at the end.
    costs = saved.state.get("costs", accuracy.new_zeros(len(names), len(sequences), 3)).clone()
    done, resumed = saved.state.get("at", (0, 0))
    learned = done * len(tasks) + (resumed // len(METHODS[names[runs[done][1]]].stages) if resumed else 0)
    with (
        processes.alone(),
        saved.saving(),
        run.progress("Tasks", len(runs) * len(tasks), learned) as bar,
    ):
        for index, (number, which) in list(enumerate(runs))[done:]:
            method, order, first = METHODS[names[which]], sequences[number], resumed * (index == done)
            learner = _learner(method, copy.deepcopy(encoder), tokenizer, tasks, settings, seed + number)
            stages, cost = _stages(method, [train[task] for task in order]), costs[which, number]
            if first:
                learner.load_state_dict({name: saved.state[f"model {name}"] for name in learner.state_dict()})
                _has_met(learner, [train[task] for task in order[: stages[first - 1][0] + 1]])
            for step, (turn, stage, examples) in list(enumerate(stages))[first:]:
                if method.tasks == "apart":
                    learner.encoder.load_state_dict(encoder.state_dict())
                earlier = [train[task] for task in order[:turn]]
                label = f"{names[which]}, order {number + 1}, task {turn + 1}: {stage}" if progress else None
                started = time.perf_counter()
                _train(learner, method, stage, examples, earlier, settings, (seed, number, step), saved, label)
                trained = time.perf_counter()
                if stage == method.stages[-1]:
                    tested = order if settings.test_ahead else order[: turn + 1]
                    _test(learner, method, turn, [test[task] for task in tested], accuracy[which, number])
                    bar.update(len(tasks) if method.tasks == "at once" else 1)
                cost[:2] += cost.new_tensor([trained - started, time.perf_counter() - trained])
                cost[2] = _stored(learner, method, [*earlier, examples], settings)
                if saved.path:
                    weights = {f"model {name}": x.to("cpu", copy=True) for name, x in learner.state_dict().items()}
                    saved.update(at=(index, step + 1), accuracy=accuracy.clone(), costs=costs.clone(), **weights)
            if finished is not None:
                finished(names[which], number, learner.requires_grad_())
            saved.state = {}
            saved.update(at=(index + 1, 0), accuracy=accuracy.clone(), costs=costs.clone())

    accuracy = torch.stack(processes.gathered(lambda: accuracy)).nanmean(0)
    sizes = {"train": [len(task.train) for task in tasks], "test": [len(task.test) for task in tasks]}
    costs = torch.stack(processes.gathered(lambda: costs)).sum(0)
    shown = [{"task": t.name, "text": shortened(t.train.texts[0]), "class": t.train.labels[0]} for t in tasks]
    majority = [100 * max(Counter(task.test.labels).values()) / len(task.test) for task in tasks]
    recorded = {**used, **sizes, "cut": cut, "majority": majority, "costs": costs.tolist(), "prompts": shown}
    about = run.provenance(**recorded)
    about |= {"task": f"{len(tasks)} tasks", "task_hash": data, "pairs": sum(sizes["train"]), "metric": "accuracy"}
    about |= {"methods": tuple(names), "tasks": tuple(task.name for task in tasks)}
    return Continual(orders=torch.tensor(sequences, device="cpu"), accuracy=accuracy, **about)


def _learner(
    method: Method, encoder: Any, tokenizer: Any, tasks: Sequence[Split], settings: Settings, seed: int
) -> Learner:
    if method.comparator is None:
        return Learner(encoder, tokenizer, tasks, method.pooling, seed)
    return method.comparator(encoder, tokenizer, tasks, settings.comparators, seed)


def _has_met(learner: Learner, tasks: list[list[Example]]) -> None:
    if isinstance(learner, Comparator):
        learner.seen = tasks


def _stored(learner: Learner, method: Method, tasks: list[list[Example]], settings: Settings) -> int:
    """How many training texts the method keeps once it has learned these tasks."""
    if isinstance(learner, Comparator):
        return learner.stored
    if method.tasks == "at once":
        return len(tasks[-1])
    return sum(min(len(task), settings.memory) for task in tasks) if method.memory else 0


def _stages(method: Method, tasks: list[list[Example]]) -> list[tuple[int, str, list[Example]]]:
    """What is trained on, with the turn of the task that it ends."""
    turns = [(len(tasks) - 1, list(chain(*tasks)))] if method.tasks == "at once" else enumerate(tasks)
    return [(turn, stage, examples) for turn, examples in turns for stage in method.stages]


def _train(
    learner: Learner,
    method: Method,
    stage: str,
    examples: list[Example],
    earlier: list[list[Example]],
    settings: Settings,
    seed: tuple[int, ...],
    saved: Checkpoint,
    label: str | None,
) -> None:
    if isinstance(learner, Comparator):
        _has_met(learner, [*earlier, examples])
        return learner.learn(Training(seed, saved, label))
    recipe: Recipe = getattr(settings, stage)
    learner.encoder.requires_grad_(stage == "tune")
    if stage == "probe" and settings.cache_features:
        examples = learner.with_features(examples)
    chosen = [np.random.default_rng([*seed[:2], turn]).permutation(len(task)) for turn, task in enumerate(earlier)]
    memory = [task[index] for task, order in zip(earlier, chosen, strict=True) for index in order[: settings.memory]]

    def loss(batch: list[Example], rng: np.random.Generator) -> Iterable[Tensor]:
        replayed = drawn(memory, recipe.batch_size, rng) if method.memory == "replay" else []
        return learner.losses(batch + replayed)

    def project(batch: list[Example], rng: np.random.Generator) -> None:
        parameters = [parameter for parameter in learner.parameters() if parameter.requires_grad]
        recalled = drawn(memory, recipe.batch_size, rng)
        parts = (torch.autograd.grad(part, parameters) for part in learner.losses(recalled))
        reference = next(parts)
        for gradients in parts:
            reference = tuple(map(torch.add, reference, gradients))
        remove_conflict(parameters, reference)

    adjust = project if method.memory == "project" and memory else None
    batches = recipe.batches(examples, seed)
    fit(learner, loss, batches, recipe, seed=seed, adjust=adjust, saved=saved, budget=learner.budget, label=label)


def remove_conflict(parameters: Sequence[Any], reference: Sequence[Tensor]) -> None:
    """A-GEM (Chaudhry et al. 2019): if the gradient opposes the reference, take its part along that away."""
    pairs = list(zip((parameter.grad for parameter in parameters), reference, strict=True))
    dot, norm = torch.stack([torch.stack([(g * r).sum(), r.square().sum()]) for g, r in pairs]).sum(0)
    if dot < 0:
        for gradient, part in pairs:
            gradient -= dot / norm * part


def _test(learner: Learner, method: Method, turn: int, tasks: list[list[Example]], matrix: Tensor) -> None:
    """Fill in the row of this turn. Separate models keep their accuracy, and have none among all classes."""
    if method.tasks == "apart":
        matrix[turn:, turn, 0] = learner.accuracy(tasks[turn])[0]
    else:
        matrix[turn, : len(tasks)] = torch.stack([learner.accuracy(examples) for examples in tasks])


def _examples(
    tokenizer: Any, tasks: Sequence[Split], limit: int
) -> tuple[list[list[Example]], list[list[Example]], int]:
    """Each task's examples for training and for testing, and how many texts were cut."""
    found: list[list[Example]] = []
    cut: list[int] = []
    for task, end in zip(tasks, accumulate(len(task.classes) for task in tasks), strict=True):
        classes = range(end - len(task.classes), end)
        for part in task.train, task.test:
            rows, long = framed(tokenizer, part.texts, limit)
            targets = (classes[task.classes.index(label)] for label in part.labels)
            found.append([Example(row, target, classes) for row, target in zip(rows, targets, strict=True)])
            cut += long
    report_cuts(cut, sum(map(len, found)), limit)
    return found[::2], found[1::2], len(cut)


def _orders(orders: int | Sequence[Sequence[int]], tasks: int, seed: int) -> list[list[int]]:
    if isinstance(orders, Sequence):
        if not orders or not all(isinstance(order, Iterable) and sorted(order) == [*range(tasks)] for order in orders):
            raise ValueError(f"Each of the orders must have every index from 0 to {tasks - 1} once. Got {orders}.")
        return [list(map(int, order)) for order in orders]
    check_count("orders", orders)
    rng, found = np.random.default_rng(seed), list[list[int]]()
    while len(found) < orders:  # an order recurs only once all have been used
        if (order := rng.permutation(tasks).tolist()) not in found[len(found) // factorial(tasks) * factorial(tasks) :]:
            found.append(order)
    return found
