"""Give batches static shapes, and run them through `torch.compile`.

The fused engine decides in Python what to compute, which the compiler cannot follow. With fixed shapes those decisions
are the same for every batch, so one run is traced to a flat list of operators, and that list is compiled as one graph.
The trace has no values to look at. A model whose Python depends on them, as routing to experts can, is refused.
"""

from collections.abc import Callable, Hashable
from dataclasses import fields, replace
from typing import Any, TypeVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interventions.core.errors import UnsupportedModel
from interventions.core.gates import Activations, CachedBatch, Readout
from interventions.core.rows import PackedTokens, Rows, padded
from interventions.tensors.devices import upload
from interventions.tensors.memory import ran_out

Batch = TypeVar("Batch", bound=CachedBatch)
GatedRun = Callable[[CachedBatch, Readout, Tensor], Tensor]  # the last argument is the gates


def with_static_shapes(batch: Batch, width: int, span: int) -> Batch:
    """The same batch, in rows of `width` entries of which `span` are recomputed. Neither may be less than it needs."""
    rows = replace(batch.rows, tokens=padded(batch.rows.sequences, batch.rows.tokens.device, width))
    columns = np.minimum(rows.positions, rows.lengths[:, None] - 1)  # padding repeats a row's last token
    where = np.take_along_axis(batch.where, columns, 1)
    places = upload(columns, rows.tokens.device)

    def by_token(cache: Activations) -> Activations:
        index = cache.index.gather(1, places)
        values = {point: x[index.flatten()] for point, x in cache.values.items()}
        restart = {key: x[index.flatten()] for key, x in cache.restart.items()}
        return Activations(values, torch.arange(index.numel(), device=index.device).view_as(index), restart)

    base, source = by_token(batch.base), by_token(replace(batch.source, restart={}))
    return replace(batch, rows=rows, base=base, source=source, where=where, span=span)


class Compiled:
    """A run under gates that is compiled once for each set of shapes that it meets. Its gradient is compiled too."""

    def __init__(self, run: GatedRun) -> None:
        self.run = run
        self.graphs: dict[Hashable, Callable[..., Tensor]] = {}

    def __call__(self, batch: CachedBatch, readout: Readout, gates: Tensor) -> Float[Tensor, "1 ..."]:
        inputs = [gates, *_tensors(batch), *([] if readout.ids is None else [readout.ids])]
        key = batch.all_gated, *(x.shape for x in inputs)
        if key not in self.graphs:
            self.run(batch, readout, gates)  # this fills the engine's caches, which must not get the trace's tensors
            self.graphs[key] = torch.compile(self._traced(batch, inputs), fullgraph=True, dynamic=False)
        return readout.score(self.graphs[key](*inputs))

    def _traced(self, like: CachedBatch, inputs: list[Tensor]) -> torch.fx.GraphModule:
        from torch.fx.experimental.proxy_tensor import make_fx

        def logits(gates: Tensor, *tensors: Tensor) -> Tensor:
            rest = list(tensors)
            batch = _rebuilt(like, rest)
            return self.run(batch, Readout(rest.pop() if rest else None, lambda logits: logits), gates)

        # The trace would take one tensor that is given twice for one input.
        distinct = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
        try:
            graph = make_fx(logits, tracing_mode="fake", _allow_non_fake_inputs=True)(*distinct)
        except RuntimeError as error:
            if ran_out(error):
                raise
            raise UnsupportedModel(
                f"This model cannot be compiled ({error!s:.100}). Mixtures of experts, quantised layers and rotary "
                "embeddings that depend on the length can cause that. Leave compile out."
            ) from error
        for node in graph.graph.find_nodes(op="get_attr"):  # the weights need no gradient
            weight = getattr(graph, node.target).detach()
            delattr(graph, node.target)
            setattr(graph, node.target, weight)
        return graph


def _packed_fields(packed: PackedTokens) -> list[str]:
    return [field.name for field in fields(packed) if isinstance(getattr(packed, field.name), Tensor)]


def _tensors(batch: CachedBatch) -> list[Tensor]:
    """All that differs between two batches of the same shapes."""
    found = [batch.rows.tokens, batch.rows.real, batch.gated]
    for packed in batch.packed, batch.rows.reads:
        found += [getattr(packed, name) for name in _packed_fields(packed)]
    for cache in batch.base, batch.source:
        found += [cache.index, *cache.values.values(), *cache.restart.values()]
    return found


def _rebuilt(like: CachedBatch, tensors: list[Tensor]) -> CachedBatch:
    """A batch of the first of these tensors, which are taken off the list in the order of `_tensors`.

    It has no arrays on the host, so the trace fails rather than keeps a value that belongs to one batch.
    """

    def taken(keys: Any) -> dict[Any, Any]:
        return {key: tensors.pop(0) for key in keys}

    def packing(packed: PackedTokens) -> PackedTokens:
        return replace(packed, **taken(_packed_fields(packed)), before=like.packed.before, aligned=False)

    def cache(old: Activations) -> Activations:
        index = tensors.pop(0)
        return Activations(taken(old.values), index, taken(old.restart))

    absent: Any = None
    tokens, real, gated = taken(range(3)).values()
    packed, reads = packing(like.packed), packing(like.rows.reads)
    rows = Rows(tokens, absent, absent)
    batch = CachedBatch(rows, cache(like.base), cache(like.source), absent, absent, span=like.span)
    vars(rows).update(real=real, reads=reads)
    vars(batch).update(packed=packed, gated=gated, all_gated=like.all_gated)
    return batch
