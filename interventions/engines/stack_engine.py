"""The part of the fused engine that its runs over sites (`fused`) and over edges (`wiring`) both use."""

from weakref import finalize

import torch
from jaxtyping import Float
from torch import Tensor

from interventions.adapter import Classifier, FirstToken, Model, body_of, is_bridge
from interventions.adapter.copies import twin
from interventions.engines.base import Engine
from interventions.engines.carried import Carried
from interventions.engines.hooked_layers import HookedLayers
from interventions.engines.own_layers import OwnLayers
from interventions.engines.stack import Stack, Visitor
from interventions.errors import UnsupportedModel
from interventions.gates import Activations, Readout
from interventions.layers import widen
from interventions.rows import Rows


class StackEngine(Engine):
    """An engine that calls a model's layers itself, runs the user's hooks between them, and unembeds the result."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        model = self.model
        if any(parameter.is_meta for parameter in model.parameters()):
            raise UnsupportedModel("some of its weights are offloaded")
        if len({parameter.device for parameter in model.parameters()}) > 1:
            raise UnsupportedModel("the model is spread over several devices")
        if isinstance(model, Classifier) and not isinstance(model.head, FirstToken):
            raise UnsupportedModel("its head reads more than the first token")
        self.carried = Carried(model)
        self.stack: Stack = (OwnLayers if is_bridge(body_of(model)) else HookedLayers)(model, self.scratch)
        self._classify = twin(model.head) if isinstance(model, Classifier) else None
        finalize(self, self.scratch.clear)  # the stack's modules refer to each other, so they are freed only later

    def with_hooks(self, visit: Visitor, rows: Rows, base: Activations | None, recording: bool = False) -> Visitor:
        """A visitor that runs the user's hooks at each point before `visit`."""
        if not self.carried.points:
            return visit
        return lambda point, live, at: visit(point, self.carried(point, live, at, rows, base, recording), at)

    def logits(
        self, final: Float[Tensor, "variant read d_model"], ids: Tensor | None
    ) -> Float[Tensor, "variant read n"]:
        if self._classify is None:
            return self.stack.logits(final, ids)
        logits = widen(self._classify(final.flatten(0, 1)[:, None], None, None)).unflatten(0, final.shape[:2])
        return logits if ids is None else logits.gather(2, ids.expand(len(logits), -1, -1))

    def read(self, final: Float[Tensor, "variant read d_model"], readout: Readout) -> Float[Tensor, "variant ..."]:
        """Unembed and score, a few variants at a time if the whole vocabulary is wanted."""
        width = self.shape.d_vocab if readout.ids is None else readout.ids.shape[1]
        size = max(1, self.budget.bytes // (32 * width * final.shape[1]))
        return torch.cat([readout.score(self.logits(part, readout.ids)) for part in final.split(size)])
