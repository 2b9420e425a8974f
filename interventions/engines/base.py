"""What an engine offers to the methods."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interventions.core.gates import Activations, CachedBatch, Gates, Readout
from interventions.core.rows import Rows
from interventions.core.sites import Point, patterns_among
from interventions.model import Model, faithful, shape_of
from interventions.model.stream import Stream, stream_of
from interventions.model.stream.user_hooks import check_stream_hooks
from interventions.tensors import products
from interventions.tensors.layers import Half, Scratch
from interventions.tensors.memory import Budget
from interventions.tensors.widening import can_widen

PRECISIONS = ("auto", "fast", "full")


class Engine(ABC):
    """Runs one model under gates. It never changes the model.

    It is given one of `PRECISIONS`, or None to compute in the model's own type, even if that is half precision.

    Attributes:
        dtype: The type of the activations. It is float32 if the engine `widens` weights of half precision.
        precision: `"fast"` or `"full"`, or None if it computes just as the model does.
        half: The type in which products of differences may be done, if the hardware gains from that.
    """

    name: str

    def __init__(self, model: Model, precision: str | None = None) -> None:
        self.shape, self.model = shape_of(model), faithful(model)
        weight = next(model.parameters())
        self.widens = precision is not None and can_widen(self.model)
        self.device, self.dtype = weight.device, torch.float32 if self.widens else weight.dtype
        if precision == "fast" and self.dtype == torch.float64:
            raise ValueError("precision='fast' would lose the digits of float64. Load the model in float32 for it.")
        is_fast = self.dtype == torch.float32 and (precision == "fast" or (precision == "auto" and self.widens))
        self.precision = "fast" if is_fast else "full" if self.widens else None
        half = weight.dtype if self.widens else torch.bfloat16
        self.half = Half(half) if is_fast and products.gains_from(half, self.device) else None
        self.scratch, self.budget = Scratch(), Budget(self.device)
        self.budget.releases += [self.scratch.clear, products.drop_copies]
        self._edges_checked: set[tuple[int, bool]] = set()

    @cached_property
    def stream(self) -> Stream:
        """The model's writers and readers, for the work on edges."""
        return stream_of(self.model)

    def check_edges(self, rows: Rows, differentiated: bool) -> None:
        """Raise if the user's hooks leave edges undefined. Rows of each width are checked once."""
        key = len(rows.positions), differentiated
        if key not in self._edges_checked:
            check_stream_hooks(self.model, rows, differentiated, post_norm=bool(self.stream.chain.norms))
            self._edges_checked.add(key)

    def numbers(self, points: Collection[Point], keys: int = 0) -> int:
        """How many numbers a token has at these points, if its attention patterns have so many `keys`."""
        return sum(units * width for units, width in (self.shape.axes(point, keys) for point in points))

    @abstractmethod
    def token_bytes(self, points: Collection[Point]) -> int:
        """About how much memory `record` needs for each token, apart from patterns."""

    @property
    def noted_bytes(self) -> int:
        """About how much memory products of differences need for each recomputed token, as long as its batch lasts."""
        return 0

    def pattern_bytes(self, differentiated: bool) -> int:
        """About how much memory attention needs for each query and key of a prompt."""
        return 3 * 4 * self.shape.n_heads * (self.shape.n_layers if differentiated else 1)

    def key_bytes(self, points: Collection[Point], differentiated: bool) -> int:
        """`pattern_bytes`, with what it takes to record and gate any patterns among these points."""
        patterns = patterns_among(points)
        if not patterns:
            return self.pattern_bytes(differentiated)
        # Each is kept for the run and its source, first as recorded and then by row. A backward pass keeps more.
        kept = (10 if differentiated else 4) * self.numbers(patterns, keys=1) * self.dtype.itemsize
        return self.pattern_bytes(differentiated) + kept + self._gating_bytes

    @property
    def _gating_bytes(self) -> int:
        """About how much memory one variant needs for each query and key while a layer's pattern is gated."""
        return 8 * 4 * self.shape.n_heads

    @abstractmethod
    def record(
        self, rows: Rows, points: Collection[Point], ids: Int[Tensor, "read n"] | None
    ) -> tuple[Activations, Float[Tensor, "read n"]]:
        """The unpatched run: activations at `points`, and the logits of `ids` (None for all) where read."""

    def begin(self, rows: Rows) -> Activations:
        """What stands in for `record`'s cache in a run that recomputes every token from the start."""
        return Activations({}, torch.zeros_like(rows.tokens))

    @abstractmethod
    def run(self, batch: CachedBatch, gates: Gates, readout: Readout) -> Float[Tensor, "variant ..."]:
        """The readout of each variant. It is differentiable in the gates."""

    @abstractmethod
    def observe(
        self, batch: CachedBatch, gates: Gates, points: Collection[Point]
    ) -> dict[Point, Float[Tensor, "variant token unit width"]]:
        """The activations of the batch's packed tokens under gates. The run stops once it has them."""

    @abstractmethod
    def linearise(
        self, batch: CachedBatch, gates: Gates | None, readout: Readout, points: Collection[Point]
    ) -> "ForwardPass":
        """Run one variant, ready for the gradient of its summed readout at `points`."""

    def cost(self, start: Point) -> int:
        """The relative time that a variant takes if it first changes `start`."""
        return 1

    def variants_at_once(self, batch: CachedBatch) -> int:
        """How many variants one call of `run` should get."""
        return 1


@dataclass(frozen=True)
class ForwardPass:
    """A run's readout, and the tensors that it passed through. `pack` gives one at the batch's packed tokens.

    With `frozen_norms`, its gradients take the divisor of every norm as a constant.
    """

    readout: Float[Tensor, "1 batch"]
    taps: dict[Point, Tensor]
    pack: Callable[[Point, Tensor], Float[Tensor, "token unit width"]]
    frozen_norms: bool = False

    def value(self, point: Point) -> Float[Tensor, "token unit width"]:
        return self.pack(point, self.taps[point].detach())

    def gradients(self, blocked: Collection[Point] = ()) -> dict[Point, Float[Tensor, "token unit width"]]:
        """The gradient at every tap, and at no weight. None of it flows back through the `blocked` taps."""
        if not self.readout.requires_grad:
            raise ValueError(
                "The metric has no gradient. Compute it from the logits with differentiable torch operations."
            )
        handles = [self.taps[point].register_hook(torch.zeros_like) for point in blocked]
        try:
            taps, ones = list(self.taps.values()), torch.ones_like(self.readout)
            found = torch.autograd.grad(self.readout, taps, ones, retain_graph=bool(blocked), materialize_grads=True)
        finally:
            for handle in handles:
                handle.remove()
        return {point: self.pack(point, gradient) for point, gradient in zip(self.taps, found, strict=True)}
