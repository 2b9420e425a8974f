"""Gradient interference: the dot product of two tasks' loss gradients at the same weights.

A task's loss is the mean of -log p(answer), with the probability taken among its answers and wrong answers if it has
both, and otherwise among all logits. Dropout is off, and a classifier's head is left out. It costs a forward and a
backward pass of each task, and the memory of one copy of the weights for each.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from circuits import processes
from circuits.results import Interference
from circuits.runs import Options, PairRun, Run, fingerprints, start, takes_options
from circuits.runs.sizing import cut, in_order
from circuits.tasks import Task
from circuits.tasks.encoding import Pair
from circuits.tasks.texts import digest
from interventions.core.gates import Gates
from interventions.core.sites import Kind, Point
from interventions.model import Classifier, Model
from interventions.tensors import memory


@takes_options(without=["positions", "metric", "source", "direction", "reference", "engine", "seed"], batch_size=16)
def interference(model: Model, tasks: Mapping[str, Task] | Sequence[Task], **options: Unpack[Options]) -> Interference:
    """How the gradients of each pair of tasks agree, overall and by layer. Only clean prompts are used."""
    named = dict(tasks) if isinstance(tasks, Mapping) else {task.name: task for task in tasks if isinstance(task, Task)}
    if len(named) < max(2, len(tasks)) or not all(isinstance(task, Task) for task in named.values()):
        raise ValueError("interference needs two or more Tasks with different names, as in {'a': first, 'b': second}.")
    shared: Options = {**options, "source": "zero", "engine": "hooks", "checkpoint": None}
    runs = [
        start("interference", model, task, {**shared, "metric": "logit_diff" if task.wrong_answers else "log_prob"})
        for task in named.values()
    ]
    body = model.encoder if isinstance(model, Classifier) else model
    # TransformerLens gives a model biases that it never had, as zeros.
    weights = {name: parameter for name, parameter in body.named_parameters() if parameter.any()}
    digests, total = [task.digest for task in named.values()], sum(map(len, named.values()))
    orders = [[pair.index for pair in in_order(run.pairs)] for run in runs]
    whole = Run("interference", model, options, weights=runs[0].weights)
    key = {"tasks": digests, "orders": orders, "method": "interference"}
    whole.resume(key, fingerprint=lambda: fingerprints.of_pairs(runs[0], gradients=True), every=300)
    size = len(named) * 4 * sum(parameter.numel() for parameter in weights.values())
    memory.require(size, torch.device("cpu"), "A gradient for each task", "Give fewer tasks at once.")
    with ExitStack() as stack, torch.enable_grad():
        for parameter in weights.values():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_()
        gradients = [_gradient(whole, each, weights, f"task {n} ") for n, each in enumerate(runs)]

    dots: dict[tuple[int, str], Tensor] = {}
    for name in gradients[0]:
        flat = torch.stack([summed[name].flatten().cpu() for summed in gradients]).double()
        dots[_part(name)] = dots.get(_part(name), 0) + flat @ flat.T
    about = {**runs[0].provenance(), "task": "tasks", "pairs": total, "metric": "loss"}
    about |= {"task_hash": digest(digests), "source": "", "direction": ""}
    parts, products = zip(*((key[1], dots[key]) for key in sorted(dots)), strict=True)
    return Interference(tasks=tuple(map(str, named)), parts=parts, dots=torch.stack(products), **about)


def _gradient(whole: Run, run: PairRun, weights: Mapping[str, nn.Parameter], key: str) -> dict[str, Tensor]:
    """The gradient of one task's mean loss, on the CPU. The checkpoint keeps it under names that start with `key`."""
    state = whole.restored(**{key + "pairs": []}, **{key + name: None for name in weights})
    batches = run.batches(gradients=True)

    def work(pairs: Sequence[Pair]) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
        batch = batches.of(pairs)
        values = run.engine.run(batch, Gates({}, [Point(0, Kind.RESIDUAL)]), batch.readout)[0]
        batch.finite(values.detach())
        losses = F.softplus(-values) if run.metric.name == "logit_diff" else -values
        found = torch.autograd.grad(losses.sum() / len(run.pairs), list(weights.values()), allow_unused=True)
        whole.bar.update(len(pairs))
        yield batch.context.pairs, {n: x.float().cpu() for n, x in zip(weights, found, strict=True) if x is not None}

    done = set(state[key + "pairs"])
    own = processes.share([pair for pair in in_order(run.pairs) if pair.index not in done])
    bar = whole.progress(f"Gradient of {run.task.name}", len(own))
    for indices, gradients in whole.parts(cut(run, batches.cost, own), work, state, run.engine.budget, bar):
        state[key + "pairs"] += indices
        for name, gradient in gradients.items():
            state[key + name] = gradient if state[key + name] is None else state[key + name] + gradient
    return {name: state[key + name] for name in weights if state[key + name] is not None}


def _part(name: str) -> tuple[int, str]:
    """Where a parameter comes in the model, and the label of that part."""
    if layer := re.search(r"\.(\d+)\.", name):
        return int(layer[1]), f"layer {layer[1]}"
    return (-1, "embedding") if re.search(r"(?<!un)embed(?!_out)|wte|wpe", name) else (2**31, "output")
