"""The fused engine's layers for a bridge: the Hugging Face model's own, whatever their family."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor, nn

from interventions.core.errors import UnsupportedModel
from interventions.core.rows import PackedTokens, Rows
from interventions.core.sites import Kind, Point
from interventions.engines.fused.projections import Projections
from interventions.engines.fused.rules import is_activation
from interventions.engines.fused.step import Attention, Packed, Step
from interventions.engines.fused.wrapped_block import BlockInputs, Delivered, WrappedBlock
from interventions.model import Model, shape_of
from interventions.model.anatomy.tracing import main_input, uses_interface
from interventions.model.anatomy.twins import Arguments, Shell
from interventions.tensors.devices import selection
from interventions.tensors.layers import Linear, Scratch


class OwnLayers:
    """A model's layers, run on packed tokens and in many variants at once. `HookedLayers` has the same methods.

    Attributes:
        latest_start: The last layer from which a run can restart, since some layers reuse earlier ones' keys.
        needs_scores: Whether attention's scores must be held in memory.
        activations: The modules that compute its activation functions.
    """

    def __init__(self, model: Model, scratch: Scratch) -> None:
        self.shell, self.shape = Shell(model), shape_of(model)
        if not uses_interface(self.shell.module):
            raise UnsupportedModel("it has no attention that goes through transformers' attention interface")
        layers = self.shell.anatomy.layers
        self.scratch, self._projections = scratch, Projections(self.shell.module, self.shell.anatomy, scratch)
        self.activations: Sequence[nn.Module] = list(filter(is_activation, self.shell.module.modules()))
        self.blocks = [WrappedBlock(self.shell, index, self._projections) for index in range(len(layers))]
        heads = [layer.heads for layer in layers if layer.heads]
        self.needs_scores = any(each.needs_scores for each in heads)
        self.latest_start = min(self.shape.keys_from.values(), default=len(layers))
        self._plain_masks: dict[tuple[int, int], bool] = {}
        self._inputs: WeakKeyDictionary[Rows, BlockInputs] = WeakKeyDictionary()

    def rest(self) -> None:
        """Let go of all that is made from the weights or from a batch."""
        self.scratch.clear()
        self._projections.linears.clear()
        self._inputs.clear()
        vars(self).pop("unembedding", None)

    @cached_property
    def unembedding(self) -> Linear:
        """The last linear layer. `final` comes before it, and `finish` after it."""
        return replace(self.shell.unembedding(self.shape.d_model), reused=True)

    def embed(self, rows: Rows, packed: PackedTokens, columns: int = 0) -> Float[Tensor, "token d_model"]:
        """The stream that enters the first layer, with the last `columns` of the token embedding set to zero."""
        arguments = self._before(rows, columns)
        self._inputs[rows] = BlockInputs(arguments, rows.tokens.shape, self._plain_masks)
        return main_input(*arguments[0]).to(rows.tokens.device)[packed.row, packed.pos]

    def _before(self, rows: Rows, columns: int = 0) -> list[Arguments]:
        """Each block's arguments, with the rows' noise on the token embeddings."""
        if not rows.noise:
            return self.shell.before(rows.tokens, rows.real, columns)
        with self.shell.module.get_input_embeddings().register_forward_hook(lambda _, __, x: x + rows.noise_for(x)):
            return self.shell.before(rows.tokens, rows.real, columns)

    def inputs(self, rows: Rows) -> BlockInputs:
        if rows not in self._inputs:
            with torch.no_grad():
                arguments = self._before(rows)
            self._inputs[rows] = BlockInputs(arguments, rows.tokens.shape, self._plain_masks)
        return self._inputs[rows]

    def layer(self, x: Float[Tensor, "variant key d_model"], step: Step) -> Float[Tensor, "variant query d_model"]:
        return self.blocks[step.layer].run(x, step, self.inputs(step.rows))

    def can_drop_tokens(self, layer: int) -> bool:
        """Whether a step of this layer may have fewer queries than keys."""
        found = self.shell.anatomy.layers[layer]
        return found.heads is not None and not found.mixer

    def heads(
        self, given: Mapping[Point, Tensor], heads: list[int], step: Step
    ) -> Float[Tensor, "variant query head d_head"]:
        """The outputs of some heads, from what they get at each of their readers' points, in the graph's order.

        That is a projection `[variant, token, head, width]` for each head, or else attention's own copy of the stream.
        """
        block, inputs, shape = self.blocks[step.layer], self.inputs(step.rows), self.shape
        anatomy = block.anatomy.heads
        assert anatomy is not None
        count = anatomy.axes[Kind.HEAD][0]

        def serving(point: Point) -> list[int]:
            return [head * shape.axes(point)[0] // count for head in heads]

        if anatomy.plain:
            (q, k, v), shared = given.values(), serving(Point(step.layer, Kind.K))
            return step.attend(q, k, v, (heads, shared), anatomy.scaling, allowed=inputs.allowed[step.layer])

        # The block must rotate and normalise them, so it is run up to the heads with these in place of its projections.
        variants, like, keys = max(map(len, given.values())), next(iter(given.values())), step.attention.keys

        def visit(point: Point, live: Packed, packed: PackedTokens) -> Packed:
            if point.kind is Kind.HEAD:
                raise Delivered(live.unflatten(-1, shape.axes(point))[:, :, selection(heads, like.device)])
            if point not in given or point.kind is Kind.ATTENTION_IN:
                return live
            units = serving(point)
            full = like.new_zeros(variants, len(packed), *shape.axes(point))
            firsts = selection(list(map(units.index, dict.fromkeys(units))), like.device)  # heads may share a unit
            full[:, :, selection(list(dict.fromkeys(units)), like.device)] = given[point][:, :, firsts]
            return full.flatten(2)

        def stream(layer: int) -> Packed:
            x = given.get(Point(layer, Kind.ATTENTION_IN), like.new_zeros(()))
            return x.expand(variants, len(keys), shape.d_model)

        step = replace(step, visit=visit, attending=variants, watched={*given, Point(step.layer, Kind.HEAD)})
        if (source := shape.keys_from.get(step.layer)) is not None:  # it hands them on in an argument that blocks share
            sharing = replace(step, layer=source, attention=Attention(keys, keys))
            self.blocks[source].until(Kind.K, stream(source), sharing, inputs, heads)
        return block.until(Kind.HEAD, stream(step.layer), step, inputs, heads)

    def node(self, kind: Kind, x: Packed, step: Step) -> Packed:
        """What a layer's MLP, mixer or embedding adds to the stream when it reads `x`."""
        block = self.blocks[step.layer]
        if kind is Kind.MLP and Kind.MLP_IN not in block.inlets:
            return block.mlp(x, step).to(x.device)

        def visit(point: Point, live: Packed, packed: PackedTokens) -> Packed:
            live = step.visit(point, live, packed)
            if point.kind is kind:
                raise Delivered(live)
            return live

        watched = {*step.watched, Point(step.layer, kind)}
        alone = replace(step, visit=visit, feeding=len(x) * (kind is Kind.MLP), watched=watched)
        return block.until(kind, x, alone, self.inputs(step.rows))

    def final(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_final"]:
        """What the model does between its last block and its unembedding."""
        return self.shell.final(x.to(self.blocks[-1].device))

    def finish(self, logits: Tensor) -> Tensor:
        """What the model does to each logit after the unembedding, such as capping or scaling it."""
        return self.shell.finish(logits, self.shape.d_model) if self._changes_logits else logits

    @cached_property
    def _changes_logits(self) -> bool:
        logits = torch.linspace(-99, 99, 8, device=self.unembedding.weight.device)[None]
        return not torch.equal(self.shell.finish(logits, self.shape.d_model), logits)
