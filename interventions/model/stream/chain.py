"""The norms that a post-norm model, such as BERT, puts the residual stream itself through.

Its stream is no sum, but a chain of sums and norms:

    stream = norm(... norm(norm(input + heads of layer 0) + MLP 0) ...)

A reader takes its own mixture of live and source writers through that whole chain, with divisors of its own. So with
every edge kept it reads the plain run, and with none the source's run, and one edge alone is a direct path. We know of
no published definition. In a pre-norm model the chain is empty, and all of this is a plain sum. Gemma 4 multiplies its
stream by a constant after each block, and that `Gain` is a link of the chain too.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, compress, pairwise
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interventions.core.sites import Kind, Point
from interventions.model.stream.writers import Gain, Vectors, Writer, bias_along, through_held
from interventions.tensors.layers import NO_NORM, Norm, widen

Run = Callable[[Point], Float[Tensor, "*token unit width"]]  # gives the activations of one run


class Chain:
    """`norms` has each norm of the stream, under the last writer before it. It is empty in a pre-norm model."""

    def __init__(self, writers: Mapping[Point, Writer]) -> None:
        nodes = sorted(point for point in writers if point.kind not in (Kind.RESIDUAL, Kind.NEURON))
        self._writers = {point: writers[point] for point in nodes}
        self.norms = {point: writer.then for point, writer in self._writers.items() if writer.then is not NO_NORM}

    def points(self, first: int = 0) -> set[Point]:
        """The activations that `sums` needs, from the layer `first` on."""
        layers = {point.layer for point in self.norms if point.layer >= first}
        return {Point(layer, Kind.RESIDUAL) for layer in layers} | {at for at in self._writers if at.layer in layers}

    def sums(self, run: Run, wanted: Iterable[Point] | None = None) -> dict[Point, Float[Tensor, "*token d_model"]]:
        """What each norm is given in a run. If only some are `wanted`, nothing after those is read in their blocks."""
        last = {point.layer: point for point in sorted(self.norms if wanted is None else wanted)}
        found = {}
        for layer in last:
            stream = widen(run(Point(layer, Kind.RESIDUAL)).squeeze(-2))
            for point, writer in self._writers.items():
                if point.layer == layer and point <= last[layer]:
                    stream = stream + writer.total(run(point)).to(stream)
                    if point in self.norms:
                        found[point], stream = stream, _like(writer.then, stream)(stream)
        return found

    def moved(self, point: Point, whole: Float[Tensor, "*token d_model"], change: Tensor) -> Tensor:
        """How the output of the norm after `point` moves when `change` is added to its input, which is `whole`."""
        whole = whole.to(change.device)
        norm = _like(self.norms[point], whole)
        return norm(whole + change) - norm(whole)

    def push(
        self,
        changes: Float[Tensor, "writer token d_model"],
        reaching: Mapping[Point, int],
        sums: Mapping[Point, Vectors],
        frozen: bool,
    ) -> None:
        """`moved` to first order and in place, through some norms. So many of the first changes are `reaching` each.

        A norm's Jacobian is a diagonal matrix less one of low rank, and so is the product of several:
        `x -> x * scale - (x @ reads.T) @ writes`. That takes a change through all of them in one step.
        """
        scale = changes.new_ones(changes.shape[1:])
        reads = writes = changes.new_zeros(0, *changes.shape[1:])
        starts = [0, *reaching.values()][:-1]
        for start, (point, stop) in reversed(list(zip(starts, reaching.items(), strict=True))):
            norm, whole = self.norms[point], sums[point]
            if len(reads):
                norm.pull_back(reads, whole, frozen)
            own, removed = _jacobian(_like(norm, whole), whole, frozen)
            scale = scale * own
            reads, writes = torch.cat([reads, removed]), torch.cat([writes, removed * scale / whole.shape[-1]])
            by_token = changes[start:stop].transpose(0, 1)
            along = by_token @ reads.permute(1, 2, 0)
            by_token.mul_(scale[:, None]).baddbmm_(along, writes.transpose(0, 1), alpha=-1)

    def onward(self, part: Vectors, written_at: Point, run: Run) -> Vectors:
        """What a writer's part has become after the last block, with every divisor held at its value in the run."""
        for point, whole in self.sums(run).items():
            if point >= written_at:
                part = through_held(self.norms[point], part, whole)
        return part

    def back(
        self, direction: Vectors, points: Iterable[Point], run: Run
    ) -> tuple[dict[Point, Vectors], Float[Tensor, " token"]]:
        """A direction of the last stream as the writers at `points` see it, with every divisor held.

        This also gives what the norms' biases add along it.
        """
        sums, directions, biases = self.sums(run), {}, torch.zeros_like(direction[:, 0])
        for point in sorted({*points, *sums}, reverse=True):
            if point in sums:
                biases += bias_along(self.norms[point].bias, direction)
                direction = direction.clone()
                self.norms[point].pull_back(direction[None], sums[point], frozen=True)
            directions[point] = direction
        return directions, biases

    def recomputed(self, inputs: Callable[..., Tensor], *given: Sequence[Tensor]) -> Tensor:
        """Some readers' `inputs(*given)`. A backward pass computes them again, or it would hold each at every norm."""
        if not self.norms or not torch.is_grad_enabled():
            return inputs(*given)
        ends = list(pairwise(accumulate(map(len, given), initial=0)))

        def from_flat(*tensors: Tensor) -> Tensor:
            return inputs(*(tensors[start:stop] for start, stop in ends))

        return _Recomputed.apply(from_flat, *(x for each in given for x in each))


class _Recomputed(torch.autograd.Function):
    """Torch's own checkpoint builds a graph in the forward pass. Its nodes splinter a CPU's memory by gigabytes."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(*tensors)
        return function(*tensors)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[1:]
        tensors = [x.detach().requires_grad_(needs) for x, needs in zip(ctx.saved_tensors, wanted, strict=True)]
        with torch.enable_grad():
            output = ctx.function(*tensors)
        found = iter(torch.autograd.grad(output, list(compress(tensors, wanted)), gradient, allow_unused=True))
        return None, *(next(found) if needs else None for needs in wanted)


def _jacobian(norm: Norm, whole: Vectors, frozen: bool) -> tuple[Tensor, Float[Tensor, "n token d_model"]]:
    """The factor by which a norm scales a small change to `whole`, and the directions that it takes out before that."""
    gain, removed = 1 if norm.weight is None else norm.weight, [whole.new_zeros(0, *whole.shape)]
    if isinstance(norm, Gain):
        return whole.new_ones(()) * gain, removed[0]
    if norm.centres:
        whole = whole - whole.mean(-1, keepdim=True)
        removed.append(torch.ones_like(whole)[None])
    inverse = (whole.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    if not frozen:
        removed.append((whole * inverse)[None])
    return gain * inverse, torch.cat(removed)


def _like(norm: Norm, x: Tensor) -> Norm:
    """The norm with its weights in the type of `x`, and on its device."""
    weight, bias = (None if each is None else each.to(x) for each in (norm.weight, norm.bias))
    return replace(norm, weight=weight, bias=bias)
