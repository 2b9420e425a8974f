"""Compute a run's fingerprint.

Names and hashes cannot see the hooks that a model carries, or the values that a metric refers to. So a checkpoint also
keeps what the model and the metric gave on a few prompts, and a run that resumes it computes those again.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits import processes
from circuits.metrics import METRICS
from circuits.runs.batch import PairBatch, Source
from circuits.runs.checkpoints import GRADIENTS, Fingerprint
from circuits.runs.sizing import in_order
from interventions.core.gates import Gates, Readout
from interventions.core.rows import Tokens
from interventions.core.sites import Kind, Point
from interventions.core.sources import zeros
from interventions.engines.base import Engine
from interventions.model import Model, Runner, hook_name, is_headless, shape_of
from interventions.spaces import Nodes
from interventions.tensors.devices import full_precision

if TYPE_CHECKING:
    from circuits.runs.pairs import PairRun

T = TypeVar("T")

_PAIRS, _TEXTS, _TOKENS = 8, 3, 128  # the most that are run
_SKETCH = 8  # the numbers that stand for one vector of logits or gradients
# The largest relative change that another device or batch size explains.
_ROUNDING = {torch.float64: 1e-5, torch.float32: 5e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_INPUT = Point(0, Kind.RESIDUAL)


@full_precision()
def of_pairs(run: "PairRun", gradients: bool = False) -> Fingerprint:
    """What the model, with any hooks that it carries, and the metric give on a few of the pairs."""
    if run.metric.value is METRICS["accuracy"].value:  # it would hide most changes, and could flip by rounding
        run = replace(run, metric=replace(run.metric, value=METRICS["logit_diff"].value))
    points = run.engine.shape.points(Kind.HEAD, Kind.MLP)
    parts = on_a_sample(run, lambda batch: _of_batch(run.engine, batch, gradients), points, gradients)
    return _joined(parts, run.model)


def on_a_sample(
    run: "PairRun", work: Callable[[PairBatch], T], points: Collection[Point] = (), gradients: bool = False
) -> list[T]:
    """Apply `work` to a few pairs of all lengths, in this process alone. Zeros stand in for means, which take time."""
    source = run.source if run.source.name == "corrupt" else Source("zero")
    sample = replace(run, pairs=_spread(in_order(run.pairs), _PAIRS), source=source)
    with processes.alone():
        return list(sample.batches(points, Nodes(run.engine.shape, [], ()), gradients=gradients).map(work))


def _spread(items: Sequence[T], most: int) -> list[T]:
    """A few items at even steps, from the first to the last."""
    return [items[index] for index in np.unique(np.linspace(0, len(items) - 1, most).astype(int))]


def _joined(parts: Sequence[Mapping[str, Tensor]], model: Model) -> Fingerprint:
    numbers = {}
    for name in parts[0]:
        values = torch.cat([part[name].detach().cpu().double().flatten() for part in parts])
        numbers[name] = values.nan_to_num(0, 0, 0).tolist()
    tolerance = _ROUNDING.get(next(model.parameters()).dtype, max(_ROUNDING.values()))
    return Fingerprint(numbers, tolerance)


def _of_batch(engine: Engine, batch: PairBatch, gradients: bool) -> dict[str, Float[Tensor, "entry ..."]]:
    """The logits and the metric in a batch's plain runs, and in a run with every head and MLP weakened.

    The weakened run shows what the plain ones hide, such as a hook that freezes a site at its clean value.
    """
    weakened, slopes = _weakened(engine, batch, gradients)
    runs = [batch.context.clean, weakened]
    if batch.corrupt_logits is not None:
        runs.append(batch.corrupt_logits)
    found = {}
    if batch.metric.reads not in ("answers", "site"):  # otherwise there are few logits or none, so the metric serves
        found["the model's logits"] = torch.stack([_sketch(batch.context.scoring.next_token(run)) for run in runs], 1)
    # A divergence may be near 0 in all these runs. Its value at scrambled logits says what counts as rounding.
    noise = np.random.default_rng(0).standard_normal(weakened.shape[-1])
    runs.append(weakened + torch.from_numpy(noise).to(weakened))
    found["the metric's values"] = torch.stack([batch.value(run) for run in runs], 1)
    return found if slopes is None else {**found, GRADIENTS: slopes}


def _weakened(
    engine: Engine, batch: PairBatch, gradients: bool
) -> tuple[Float[Tensor, "read n"], Float[Tensor, "row sketch"] | None]:
    """The logits with a quarter of every head and MLP ablated, and the first logit's gradient at the embeddings."""
    rows, points = batch.rows, engine.shape.points(Kind.HEAD, Kind.MLP)
    source = zeros(engine.shape, rows, points, engine.dtype)
    ablated = replace(batch, source=source, differs=np.zeros_like(rows.last))
    gates, seen = Gates.at(points, 0.25, engine.device), []

    def first_logit(logits: Float[Tensor, "1 read n"]) -> Float[Tensor, "1 read"]:
        seen.append(logits[0].detach())
        return logits[..., 0]

    readout = Readout(batch.readout.ids, first_logit)
    if not gradients:
        with torch.no_grad():
            engine.run(ablated, gates, readout)
        return seen[0], None
    by_token = _sketch(engine.linearise(ablated, gates, readout, [_INPUT]).gradients()[_INPUT].flatten(1))
    by_row = by_token.new_zeros(len(rows), _SKETCH).index_add(0, ablated.packed.row.cpu(), by_token)
    return seen[0], by_row


@full_precision()
def of_texts(model: Model, texts: Iterable[Tokens], gradients: bool = False) -> Fingerprint:
    """The model's logits on the beginnings of a few texts, and with `gradients`, a gradient at their embeddings."""
    runner, shape, weight = Runner(model), shape_of(model), next(model.parameters())
    embeddings: list[Tensor] = []
    until = hook_name(shape.final, shape) if is_headless(model) else None  # such an encoder's logits are random
    name = "the model's hidden states" if until else "the model's logits"

    def tap(activation: Tensor, hook: object) -> Tensor:
        embeddings.append(activation.detach().requires_grad_())
        return embeddings[-1].clone()  # a later hook may write to it

    parts = []
    for text in _spread(sorted(set(texts), key=lambda text: (len(text), text)), _TEXTS):
        tokens = torch.tensor([text[: min(_TOKENS, shape.n_ctx)]], device=weight.device)
        hooks = [(hook_name(_INPUT, shape), tap)] if gradients else []
        with torch.set_grad_enabled(gradients):
            outputs = _sketch(runner(tokens, tokens >= 0, hooks, until=until)[0])
            parts.append({name: outputs.detach()})
            if gradients:
                (slopes,) = torch.autograd.grad(outputs.sum(), embeddings.pop())
                parts[-1][GRADIENTS] = _sketch(slopes)
    return _joined(parts, model)


def _sketch(vectors: Float[Tensor, "... width"]) -> Float[Tensor, "... sketch"]:
    """A fixed random projection, which a change to any entry moves. It leaves out the mean, which can be large."""
    directions = np.random.default_rng(0).standard_normal((vectors.shape[-1], _SKETCH))
    vectors = vectors.cpu().double()
    return (vectors - vectors.mean(-1, keepdim=True)) @ torch.from_numpy(directions)
