"""Gradient interference: the dot product of two tasks' loss gradients at the same weights.

A task's loss is the mean of -log p(answer), with the probability taken among its answers and wrong answers if it has
both, and otherwise among all logits. Dropout is off, and a classifier's head is left out. It costs a forward and a
backward pass of each task, and the memory of one copy of the weights for each.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from circuits.experiments.checkpoints import Checkpoint, weights_identity
from circuits.experiments.experiment import Experiment
from circuits.experiments.progress import progress_bar
from circuits.experiments.trial import Trial
from circuits.files import PathLike
from circuits.results import Interference
from circuits.tasks import Task
from circuits.tasks.texts import digest
from interventions import memory
from interventions.adapter import Classifier, Model
from interventions.gates import Gates
from interventions.onednn import without_onednn
from interventions.sites import Kind, Point


@torch.inference_mode(False)
def interference(
    model: Model,
    tasks: Mapping[str, Task] | Sequence[Task],
    *,
    batch_size: int = 16,
    checkpoint: PathLike | None = None,
    progress: bool = True,
) -> Interference:
    """How the gradients of each pair of tasks agree, overall and by layer. Only clean prompts are used."""
    named = dict(tasks) if isinstance(tasks, Mapping) else {task.name: task for task in tasks if isinstance(task, Task)}
    if len(named) < max(2, len(tasks)) or not all(isinstance(task, Task) for task in named.values()):
        raise ValueError("interference needs two or more Tasks with different names, as in {'a': first, 'b': second}.")
    options = {"source": "zero", "engine": "hooks", "batch_size": batch_size}
    experiments = [
        Experiment(model, task, metric="logit_diff" if task.wrong_answers else "log_prob", **options)  # type: ignore[arg-type]
        for task in named.values()
    ]
    body = model.encoder if isinstance(model, Classifier) else model
    # TransformerLens gives a model biases that it never had, as zeros.
    weights = {name: parameter for name, parameter in body.named_parameters() if parameter.any()}
    digests, total = [task.digest for task in named.values()], sum(map(len, named.values()))
    identity = {"tasks": digests, "orders": [each.order for each in experiments], "method": "interference"}
    saved = Checkpoint(
        checkpoint,
        lambda: {**identity, **weights_identity(model)},
        every=300,
        fingerprint=lambda: experiments[0].fingerprint(gradients=True),
    )
    size = len(named) * 4 * sum(parameter.numel() for parameter in weights.values())
    memory.require(size, torch.device("cpu"), "A gradient for each task", "Give fewer tasks at once.")
    with _trainable(list(weights.values())), progress_bar("Gradients" if progress else None, total) as bar:
        gradients = [_gradient(each, weights, f"task {n} ", saved, bar.update) for n, each in enumerate(experiments)]

    dots: dict[tuple[int, str], Tensor] = {}
    for name in gradients[0]:
        flat = torch.stack([summed[name].flatten().cpu() for summed in gradients]).double()
        dots[_part(name)] = dots.get(_part(name), 0) + flat @ flat.T
    about = {**experiments[0].provenance("interference"), "task": "tasks", "pairs": total, "metric": "loss"}
    about |= {"task_hash": digest(digests), "source": "", "direction": ""}
    parts, products = zip(*((key[1], dots[key]) for key in sorted(dots)), strict=True)
    return Interference(tasks=tuple(map(str, named)), parts=parts, dots=torch.stack(products), **about)


def _gradient(
    experiment: Experiment,
    weights: Mapping[str, nn.Parameter],
    key: str,
    saved: Checkpoint,
    advance: Callable[[int], object],
) -> dict[str, Tensor]:
    """The gradient of one task's mean loss, on the CPU. It is kept in `saved` under names that start with `key`."""
    summed = {name: saved.state[key + name] for name in weights if key + name in saved.state}
    done = set(saved.state.get(key + "pairs", ()))

    def part(trial: Trial) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
        values = experiment.engine.run(trial.scene, Gates({}, [Point(0, Kind.RESIDUAL)]), trial.readout)[0]
        trial.finite(values.detach())
        losses = F.softplus(-values) if experiment.metric.name == "logit_diff" else -values
        with without_onednn(next(iter(weights.values()))):
            found = torch.autograd.grad(losses.sum() / len(experiment.pairs), list(weights.values()), allow_unused=True)
        yield trial.batch.pairs, {n: x.float().cpu() for n, x in zip(weights, found, strict=True) if x is not None}

    def enter(found: tuple[list[int], dict[str, Tensor]]) -> None:
        done.update(found[0])
        summed.update({name: summed.get(name, 0) + gradient for name, gradient in found[1].items()})
        advance(len(found[0]))

    trials = experiment.trials([], differentiated=True)
    parts = trials.each(part, [[pair for pair in batch if pair.index not in done] for batch in trials.batches])
    saved.collect(parts, enter, lambda: {key + "pairs": sorted(done), **{key + n: x for n, x in summed.items()}})
    return summed


@contextmanager
def _trainable(parameters: Sequence[nn.Parameter]) -> Iterator[None]:
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    try:
        for parameter in frozen:
            parameter.requires_grad_()
        with torch.enable_grad():
            yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


def _part(name: str) -> tuple[int, str]:
    """Where a parameter comes in the model, and the label of that part."""
    if layer := re.search(r"\.(\d+)\.", name):
        return int(layer[1]), f"layer {layer[1]}"
    return (-1, "embedding") if re.search(r"(?<!un)embed|wte|wpe", name) else (2**31, "output")
