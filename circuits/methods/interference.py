"""Gradient interference: the dot product of two tasks' loss gradients at the same weights.

A task's loss is the mean of -log p(answer), with the probability taken among its answers and wrong answers if it has
both, and otherwise among all logits. Dropout is off, and a classifier's head is left out. It costs a forward and a
backward pass of each task, and the memory of one copy of the weights for each.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from circuits.io.files import PathLike
from circuits.results import Interference
from circuits.runs import fingerprints
from circuits.runs.batching import cut, gradient_batches, in_order
from circuits.runs.checkpoints import Checkpoint, weights_identity
from circuits.runs.map_reduce import Advance, map_reduce
from circuits.runs.options import Options
from circuits.runs.provenance import provenance
from circuits.runs.run import Run, start
from circuits.tasks import Task
from circuits.tasks.encoding import Pair
from circuits.tasks.texts import digest
from interventions import memory
from interventions.adapter import Classifier, Model
from interventions.gates import Gates
from interventions.memory import without_onednn
from interventions.sites import Kind, Point
from interventions.turns import own_turn


@own_turn()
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
    options: Options = {"source": "zero", "engine": "hooks", "batch_size": batch_size, "progress": progress}
    runs = [
        start(model, task, {**options, "metric": "logit_diff" if task.wrong_answers else "log_prob"})
        for task in named.values()
    ]
    body = model.encoder if isinstance(model, Classifier) else model
    # TransformerLens gives a model biases that it never had, as zeros.
    weights = {name: parameter for name, parameter in body.named_parameters() if parameter.any()}
    digests, total = [task.digest for task in named.values()], sum(map(len, named.values()))
    orders = [[pair.index for pair in in_order(run.pairs)] for run in runs]
    saved = Checkpoint(
        checkpoint,
        lambda: {"tasks": digests, "orders": orders, "method": "interference", **weights_identity(model)},
        every=300,
        fingerprint=lambda: fingerprints.of_run(runs[0], gradients=True),
    )
    size = len(named) * 4 * sum(parameter.numel() for parameter in weights.values())
    memory.require(size, torch.device("cpu"), "A gradient for each task", "Give fewer tasks at once.")
    with _trainable(list(weights.values())):
        gradients = [_gradient(each, weights, f"task {n} ", saved) for n, each in enumerate(runs)]

    dots: dict[tuple[int, str], Tensor] = {}
    for name in gradients[0]:
        flat = torch.stack([summed[name].flatten().cpu() for summed in gradients]).double()
        dots[_part(name)] = dots.get(_part(name), 0) + flat @ flat.T
    about = {**provenance(runs[0], "interference"), "task": "tasks", "pairs": total, "metric": "loss"}
    about |= {"task_hash": digest(digests), "source": "", "direction": ""}
    parts, products = zip(*((key[1], dots[key]) for key in sorted(dots)), strict=True)
    return Interference(tasks=tuple(map(str, named)), parts=parts, dots=torch.stack(products), **about)


def _gradient(run: Run, weights: Mapping[str, nn.Parameter], key: str, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The gradient of one task's mean loss, on the CPU. The checkpoint keeps it under names that start with `key`."""
    summed = {name: checkpoint.state[key + name] for name in weights if key + name in checkpoint.state}
    done, batches = set(checkpoint.state.get(key + "pairs", ())), gradient_batches(run, None)

    def work(pairs: Sequence[Pair], advance: Advance) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
        batch = batches.of(pairs)
        values = run.engine.run(batch, Gates({}, [Point(0, Kind.RESIDUAL)]), batch.readout)[0]
        batch.finite(values.detach())
        losses = F.softplus(-values) if run.metric.name == "logit_diff" else -values
        with without_onednn(next(iter(weights.values()))):
            found = torch.autograd.grad(losses.sum() / len(run.pairs), list(weights.values()), allow_unused=True)
        advance(len(pairs))
        yield batch.context.pairs, {n: x.float().cpu() for n, x in zip(weights, found, strict=True) if x is not None}

    def add(part: tuple[list[int], dict[str, Tensor]]) -> None:
        done.update(part[0])
        summed.update({name: summed.get(name, 0) + gradient for name, gradient in part[1].items()})

    map_reduce(
        [pair for pair in in_order(run.pairs) if pair.index not in done],
        work,
        add,
        lambda: {key + "pairs": sorted(done), **{key + name: gradient for name, gradient in summed.items()}},
        batches=lambda own: cut(run, batches.cost, own),
        cost=lambda pair: 1,
        budget=run.engine.budget,
        checkpoint=checkpoint,
        label=run.label(f"Gradient of {run.task.name}"),
    )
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
