"""What an edge is: how each writer adds to the residual stream, and how each reader reads it.

Both engines, the attribution kernel and the hook functions take their edges from here.

- A writer's output is what it adds to the stream. A mixture of experts is one MLP.
- A head writes its `z` through its rows of the output projection, times any constant of the block.
- If the block normalises attention's output before adding it, as Gemma 2 and OLMo 2 do, a head writes its share: its
  result through the norm's gain, over the divisor of all heads' sum in the same run. The heads share the bias equally.
- A reader's input is the stream, plus `gate * (source - live)` for the output of each of its writers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import torch
from jaxtyping import Float
from torch import Tensor

from interventions.core.graph import Graph
from interventions.core.sites import Kind, Point, Shape
from interventions.model import BlockParts
from interventions.tensors import memory
from interventions.tensors.devices import picked
from interventions.tensors.layers import NO_NORM, Linear, Norm, widen


@dataclass(frozen=True)
class Roles:
    """What a probe found out about a block. Norms are given by name, and None stands for no norm.

    Its heads are `coupled` if one's input changes what another writes, as under a norm across heads.
    """

    before_attention: str | None
    after_attention: str | None
    before_mlp: str | None
    scale: float
    coupled: bool


@dataclass(frozen=True)
class Projection:
    """A norm and then a linear map for each head: the queries, keys or values of one layer."""

    norm: Norm
    linear: Linear
    d_head: int

    @cached_property
    def matrices(self) -> Float[Tensor, "head d_model d_head"]:
        weight = self.linear.weight
        return weight if weight.ndim == 3 else weight.unflatten(1, (-1, self.d_head)).transpose(0, 1)

    @cached_property
    def biases(self) -> Float[Tensor, "head 1 d_head"] | None:
        return None if self.linear.bias is None else self.linear.bias.view(-1, 1, self.d_head)

    def __call__(
        self, inputs: Float[Tensor, "n *token d_model"], heads: Sequence[int]
    ) -> Float[Tensor, "n *token d_head"]:
        """Each of `heads` applied to an input of its own."""
        normed = self.norm(inputs.to(self.matrices.device))
        return self.after_norm(normed.flatten(1, -2), heads).unflatten(1, inputs.shape[1:-1])

    def after_norm(
        self, normed: Float[Tensor, "n token d_model"], heads: Sequence[int]
    ) -> Float[Tensor, "n token d_head"]:
        matrices = picked(self.matrices, 0, heads)
        if self.biases is None:
            return torch.bmm(normed, matrices)
        return torch.baddbmm(picked(self.biases, 0, heads), normed, matrices)

    def pull_back(
        self, gradient: Float[Tensor, "token head d_head"], out: Tensor
    ) -> Float[Tensor, "head token d_model"]:
        """The gradient at each head's own copy of the norm's output, from that at the head's."""
        matrices = widen(self.matrices).to(out.device)
        return torch.bmm(widen(gradient).transpose(0, 1), matrices.transpose(1, 2), out=out)


class Structure:
    """The readers and writers of one model. `like` has the type and device of its stream."""

    def __init__(self, shape: Shape, blocks: Sequence[BlockParts], roles: Sequence[Roles], like: Tensor) -> None:
        self.shape, self.graph, self.blocks, self.roles, self.like = shape, Graph.of(shape), blocks, roles, like
        self._norms = [{None: lambda: NO_NORM} | {name: cache(read) for name, read in b.norms.items()} for b in blocks]
        # The matrices of adapted or quantised layers are kept if there is room, and otherwise found again each time.
        size = 4 * shape.d_model * shape.n_heads * shape.d_head * like.itemsize * sum(not b.is_viewed for b in blocks)
        keep = size < memory.free(like.device) / 4
        self._kept = [keep or block.is_viewed for block in blocks]
        self._projections = [cache(b.projections) if keep or b.is_viewed else b.projections for b in blocks]
        self._readers: dict[Point, Projection] = {}

    def projection(self, point: Point) -> Projection:
        """How the queries, keys or values of a layer are read from the stream."""
        if point in self._readers:
            return self._readers[point]
        norm = self._norms[point.layer][self.roles[point.layer].before_attention]()
        found = Projection(norm, self._projections[point.layer]()[point.kind], self.shape.axes(point)[1])
        if self._kept[point.layer]:
            self._readers[point] = found
        return found

    def mlp_norm(self, layer: int) -> Norm:
        """The norm through which an MLP reads the stream."""
        return self._norms[layer][self.roles[layer].before_mlp]()

    def mlp_inputs(self, layer: int) -> dict[str, Callable[[Tensor], Tensor]]:
        """The hooks through which an MLP reads the stream, each with its activation as a function of the stream."""
        norm = self.mlp_norm(layer)
        return {name: partial(_read, norm, then) for name, then in self.blocks[layer].mlp_inputs.items()}

    def stream(self, reader: Point) -> Point:
        """Where hooks can note the stream that a reader sees.

        An MLP without a norm has one hook for that and for its input. Its input then changes by the same amount
        whatever the stream is, so the stream at the start of the block serves.
        """
        unnormed = reader.kind is Kind.MLP_IN and self.roles[reader.layer].before_mlp is None
        return Point(reader.layer, Kind.RESIDUAL) if unnormed else self.graph.stream(reader)

    def total(self, point: Point, values: Float[Tensor, "*token unit width"]) -> Float[Tensor, "*token d_model"]:
        """What all the writers at a point add to the stream together."""
        if point.kind is not Kind.HEAD:
            return values.squeeze(-2)
        out, norm, scale = self._output(point.layer)
        total = norm(out(values.flatten(-2)))
        return total if scale == 1 else total * scale

    def moved(
        self,
        point: Point,
        start: Float[Tensor, "*token n width"] | None,
        shift: Float[Tensor, "*token n width"],
        heads: Sequence[int] | None = None,
        out: Float[Tensor, "n token d_model"] | None = None,
    ) -> Float[Tensor, "n *token d_model"]:
        """How much each writer's output changes when its activation goes from `start` to `start + shift`.

        `heads` says which are given, if not all are. Only heads under a norm need `start`, and they must all be given.
        """
        if point.kind is not Kind.HEAD:
            by_unit = shift.movedim(-2, 0)
            return by_unit if out is None else out.copy_(by_unit)
        linear, norm, scale = self._output(point.layer)
        matrices = linear.weight.unflatten(0, (-1, shift.shape[-1]))
        matrices = (matrices if heads is None else picked(matrices, 0, heads)).to(shift)
        if norm is NO_NORM:
            return _by_head(shift if scale == 1 else shift * scale, matrices, out)

        assert start is not None
        start, end = start.to(shift), start.to(shift) + shift
        before, after = (
            scale / _divisor(norm, linear(z.flatten(-2).to(linear.weight))).to(shift) for z in (start, end)
        )
        results = _by_head(end * after[..., None] - start * before[..., None], matrices, out)
        if linear.bias is not None:
            results += (after - before) * linear.bias.to(shift) / len(matrices)
        if norm.centres:
            results -= results.mean(-1, keepdim=True)
        return results if norm.weight is None else results.mul_(norm.weight.to(shift))

    def _output(self, layer: int) -> tuple[Linear, Norm, float]:
        roles = self.roles[layer]
        return self._projections[layer]()[Kind.HEAD], self._norms[layer][roles.after_attention](), roles.scale


def _read(norm: Norm, then: Callable[[Tensor], Tensor], stream: Tensor) -> Tensor:
    return then(norm(stream))


def _by_head(
    z: Float[Tensor, "*token head d_head"], matrices: Float[Tensor, "head d_head d_model"], out: Tensor | None
) -> Float[Tensor, "head *token d_model"]:
    by_head = z.movedim(-2, 0)
    return torch.bmm(by_head.flatten(1, -2), matrices, out=out).unflatten(1, by_head.shape[1:-1])


def _divisor(norm: Norm, x: Float[Tensor, "*token d_model"]) -> Float[Tensor, "*token 1"]:
    x = widen(x)
    if norm.centres:
        x = x - x.mean(-1, keepdim=True)
    return (x.square().mean(-1, keepdim=True) + norm.eps).sqrt()
