"""The sources that are not another prompt: zeros, means, and means by position."""

from collections.abc import Callable, Collection, Iterable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from circuits import processes
from circuits.tasks.encoding import Pair, rows_of
from interventions.engines.base import Engine
from interventions.gates import Trace
from interventions.layers import widen
from interventions.rows import Rows, places
from interventions.sites import Point


class Ablation:
    """Means are over the clean prompts of `averaged`, which `batches(cost)` cuts up. Each is taken once."""

    def __init__(
        self,
        engine: Engine,
        rule: str,
        averaged: Sequence[Pair],
        batches: Callable[[Callable[[Pair], int]], Iterable[Sequence[Pair]]],
    ) -> None:
        self.engine, self.rule, self.batches = engine, rule, batches
        self.means: dict[Point, Tensor] = {}
        # Means have an entry for each place, the last token's at the end, and then one over all tokens.
        self.places = max(len(pair.clean.tokens) for pair in averaged) if rule == "position_mean" else 0

    def check(self, pairs: Sequence[Pair]) -> None:
        """Raise unless every position of these pairs has a mean."""
        for pair in pairs if self.places else ():
            if len(pair.clean.tokens) > self.places:
                raise ValueError(
                    f"pair {pair.index}: {len(pair.clean.tokens)} tokens, but the reference prompts have at most "
                    f"{self.places}, so some positions have no mean. Add longer ones, or use source='mean'."
                )

    def prepare(self, points: Collection[Point]) -> None:
        """Take the means that `source` will need."""
        if "mean" in self.rule and (new := sorted(point for point in points if point not in self.means)):
            self.means.update(self._averaged(new))

    def source(self, rows: Rows, points: Collection[Point]) -> Trace:
        engine, index = self.engine, torch.zeros_like(rows.tokens)
        if self.rule == "zero":
            zero = torch.zeros((), device=engine.device, dtype=engine.dtype)
            return Trace({point: zero.expand(1, *engine.shape.axes(point)) for point in points}, index)
        if self.places:  # the forced tokens of an answer take the mean over all tokens
            index = places(rows.positions[None], rows.last, self.places - 1).clamp(max=self.places)
        return Trace(self.means, index)

    def _averaged(self, points: Sequence[Point]) -> dict[Point, Float[Tensor, "entry unit width"]]:
        engine = self.engine

        def sums(pairs: Sequence[Pair]) -> list[Float[Tensor, "entry 1+number"]]:
            rows = rows_of([pair.clean for pair in pairs], [()] * len(pairs), engine.device)
            trace, _ = engine.record(rows, points, torch.zeros_like(rows.tokens[:, :1]))
            place = places(rows.positions[None], rows.last, self.places - 1)[rows.real]
            counted = torch.arange(self.places + 1, device=engine.device)[:, None] == place  # [entry, token]
            counted[-1] = True
            values = (widen(trace.padded(point)[rows.real]).flatten(1) for point in points)
            return [torch.cat([counted.sum(1, keepdim=True), *(counted.to(x) @ x for x in values)], 1).cpu()]

        size = engine.token_bytes(points)
        total = processes.total(engine.budget.each(self.batches(lambda pair: len(pair.clean.tokens) * size), sums))
        means = (total[:, 1:] / total[:, :1]).to(engine.device, engine.dtype)
        parts = means.split([engine.numbers([point]) for point in points], 1)
        return {point: x.unflatten(1, engine.shape.axes(point)) for point, x in zip(points, parts, strict=True)}
