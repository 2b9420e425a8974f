"""The Hugging Face model that a bridge stands for, with the weights that the bridge computes with.

TransformerLens splits a joint projection, such as GPT-2's of q, k and v, into parts. Where those are copies, they are
what weight processing and the user's edits change, so the twin computes with them.

A `Shell` is a twin that runs without its blocks. Before them it embeds the tokens and prepares each block's arguments,
such as rotary tables and masks. After them it normalises and unembeds, and may scale or cap the logits.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from interventions.core.errors import Reached, UnsupportedModel
from interventions.model.anatomy import interface
from interventions.model.anatomy.copies import is_foreign, is_plain, twin
from interventions.model.anatomy.encoders import is_encoder, segment_ids
from interventions.model.anatomy.outline import Model, anatomy_of, body_of, scaled_by_length
from interventions.model.anatomy.state import each_row_alone, making_tensors_on
from interventions.model.anatomy.tracing import main_input
from interventions.tensors.layers import Linear
from interventions.tensors.widening import HALVES, is_floating, widened


class Joined(nn.Module):
    """Linear layers whose outputs are put side by side, within each of some equal groups."""

    def __init__(self, parts: Sequence[nn.Module], groups: int) -> None:
        super().__init__()
        self.parts, self.groups = nn.ModuleList(parts), groups

    def forward(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_out"]:
        return self.join([part(x) for part in self.parts])

    def join(self, outputs: Sequence[Tensor]) -> Tensor:
        return torch.cat([output.unflatten(-1, (self.groups, -1)) for output in outputs], -1).flatten(-2)


def twin_of(model: Model, attention: str | None = None) -> Any:
    """A bridge's Hugging Face model, unwrapped. It shares the weights, and can be changed without harm to the bridge.

    `attention` names its function in transformers' attention interface. By default that is the model's own.
    """
    interface.register()
    bridge = body_of(model)
    if attention is None and bridge.original_model.config._attn_implementation == interface.WHOLE:
        attention = "eager"
    module = twin(bridge.original_model, attention)
    for path, groups, parts in _split(bridge):
        joint: Any = module.get_submodule(path)
        storages = {part.weight.untyped_storage().data_ptr() for part in parts}
        if is_plain(joint) and storages != {joint.weight.untyped_storage().data_ptr()}:
            parent, _, name = path.rpartition(".")
            module.get_submodule(parent)._modules[name] = Joined(list(map(twin, parts)), groups)
    return module


def plain_state(bridge: Model) -> dict[str, Tensor]:
    """A bridge's weights as a plain Hugging Face model has them, with adapters merged and nothing quantised."""
    module, like = twin_of(bridge), next(bridge.parameters())
    state, merged = dict(module.state_dict()), ""
    for path, part in module.named_modules():
        if (merged and path.startswith(f"{merged}.")) or not (is_foreign(part) or isinstance(part, Joined)):
            continue
        merged = path
        layers = (inner for inner in part.modules() if isinstance(inner, nn.Embedding) or is_plain(inner))
        wraps = hasattr(part, "original_module")  # as PEFT does around a layer that it trains whole, or some rows of
        base: Any = next(layers, part) if wraps else getattr(part, "base_layer", part)
        if isinstance(base, nn.Embedding):
            embeddings = part(torch.arange(base.num_embeddings, device=like.device))
            state[f"{path}.weight"] = embeddings / getattr(base, "embed_scale", 1)  # Gemma's layer scales them
            continue
        if isinstance(part, Joined):
            base = bridge.original_model.get_submodule(path)
        linear = linear_of(part, base.nx if hasattr(base, "nx") else base.in_features, like)
        state[f"{path}.weight"] = linear.weight if hasattr(base, "nx") else linear.weight.T.contiguous()
        state[f"{path}.bias"] = linear.bias
    return state


def splits_an_adapter(bridge: Model) -> bool:
    """Whether the bridge computes with parts of a projection's weight, although that projection is more than those."""
    for block in bridge.blocks:
        for component in block._modules.get("attn"), block._modules.get("mlp"):
            if component is not None and vars(component).keys() & {"split_qkv_matrix", "split_gate_up_matrix"}:
                called = {part.name for name, part in component.submodules.items() if name not in ("qkv", "gate_up")}
                if any(name not in called and is_foreign(part) for name, part in twin(component).named_children()):
                    return True
    return False


def _split(bridge: Model) -> Iterator[tuple[str, int, list[Any]]]:
    """The path of each joint projection that the bridge has split, its number of groups, and its parts in order."""
    with suppress(UnsupportedModel):
        for block, layer in zip(bridge.blocks, anatomy_of(bridge).layers, strict=False):
            attention, mlp = block._modules.get("attn"), block._modules.get("mlp")
            if layer.heads and len(layer.heads.projections) == 1 and "split_qkv_matrix" in vars(attention or block):
                order = sorted(layer.heads.qkv.items(), key=lambda item: item[1].start)
                parts = [attention._modules[kind.name.lower()].original_component for kind, _ in order]
                yield order[0][1].path, order[0][1].groups, parts
            if layer.mlp and "split_gate_up_matrix" in vars(mlp or block):
                parts = [mlp._modules[name].original_component for name in ("gate", "in")]
                yield f"{layer.mlp.entry}.{vars(mlp).get('fused_attr', 'gate_up_proj')}", 1, parts


def views_of(module: Any, reused: bool = False) -> Linear:
    """A plain layer's own weight and bias."""
    weight, bias = module.weight.detach(), None if module.bias is None else module.bias.detach()
    return Linear(weight.T if isinstance(module, nn.Linear) else weight, bias, reused)


def linear_of(module: Any, d_in: int, like: Tensor) -> Linear:
    """What a projection computes, as a matrix and a bias. A plain layer's are views of its own.

    Any other layer is given the identity matrix, which shows its matrix with adapters and quantisation.
    """
    if is_plain(module):
        return views_of(module)
    if isinstance(module, Joined):
        parts: list[Any] = [linear_of(part, d_in, like) for part in module.parts]
        bias = None if parts[0].bias is None else module.join([part.bias for part in parts])
        return Linear(module.join([part.weight for part in parts]), bias)
    # A large multiple of the identity keeps the bias from swamping the matrix in half precision.
    with torch.inference_mode(False), torch.no_grad(), widened(like.dtype in HALVES and is_floating(module)):
        inputs = torch.eye(d_in + 1, d_in, device=like.device, dtype=like.dtype) * 256
        outputs = module(inputs[None])[0]
        return Linear((outputs[:-1] - outputs[-1]) / 256, outputs[-1].clone())


Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class _Pass:
    """What one pass through the shell is given, and what it has found."""

    arguments: list[Arguments]
    stream: Tensor | None = None  # stands for the last block's output. Without it, the pass ends at that block.
    logits: Tensor | None = None  # stands for the unembedding's output. Without it, the pass ends at the unembedding.
    final: Tensor | None = None


class Shell:
    """A twin of a bridge's model. `blocks` has each block's own `forward`, which the twin itself no longer calls."""

    def __init__(self, model: Model) -> None:
        self.bridge, self.anatomy = body_of(model), anatomy_of(model)
        self.module = twin_of(model, interface.PACKED)
        self.like = next(self.module.parameters()).new_empty(0)
        self._rotary = scaled_by_length(self.module)
        self._pass = _Pass([])
        self.blocks: list[Callable[..., Any]] = []
        for layer in self.anatomy.layers:
            block = self.module.get_submodule(layer.path)
            self.blocks.append(block.forward)
            vars(block)["forward"] = partial(self._skip_block, layer.outputs)
        self._final = self.module.get_submodule(self.anatomy.final) if self.anatomy.final else None
        if (head := self.module.get_output_embeddings()) is not None:  # the encoder of a classifier may have none
            self._head = twin(head)
            vars(head)["forward"] = self._skip_unembedding

    def modules(self) -> list[nn.Module]:
        return [*self.module.modules(), *(self._head.modules() if hasattr(self, "_head") else ())]

    def _skip_block(self, outputs: int, /, *args: Any, **kwargs: Any) -> Any:
        now, x = self._pass, main_input(args, kwargs)
        now.arguments.append((args, kwargs))
        if len(now.arguments) == len(self.blocks):
            if now.stream is None:
                raise Reached
            x = now.stream
        return (x, *[None] * (outputs - 1)) if outputs else x

    def _skip_unembedding(self, x: Tensor) -> Tensor:
        self._pass.final = x
        if self._pass.logits is None:
            raise Reached
        return self._pass.logits

    @contextmanager
    def _running(self, now: _Pass) -> Iterator[None]:
        self._pass = now
        try:
            with suppress(Reached), making_tensors_on(self.like.device):
                yield
        finally:
            self._pass = _Pass([])

    def before(
        self, tokens: Int[Tensor, "row pos"], real: Bool[Tensor, "row pos"], columns: int = 0
    ) -> list[Arguments]:
        """Each block's arguments. The stream among them is the one that enters the first block.

        The last `columns` of the token embedding are set to zero.
        """

        def zeroed(module: nn.Module, args: Any, x: Tensor) -> Tensor:
            return torch.cat([x[..., :-columns], torch.zeros_like(x[..., -columns:])], -1)

        now = _Pass([])
        more = {"token_type_ids": segment_ids(self.bridge, tokens)} if is_encoder(self.bridge) else {}
        if not (more or any(layer.mixers for layer in self.anatomy.layers)):
            more["attention_mask"] = torch.ones_like(tokens)  # without one, transformers waits to look for packed texts
        with self._running(now), each_row_alone(self._rotary, real), ExitStack() as stack:
            if columns:
                stack.enter_context(self.module.get_input_embeddings().register_forward_hook(zeroed))
            self.module(tokens, use_cache=False, **more)
        return now.arguments

    def final(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_final"]:
        """What the unembedding is given when `x` leaves the last block."""
        if self._final is not None:
            return self._final(x)
        now = _Pass([], x.reshape(-1, 1, x.shape[-1]))
        with self._running(now):
            self.module(self.like.new_zeros(x.shape[:-1].numel(), 1, dtype=torch.long), use_cache=False)
        assert now.final is not None
        return now.final.reshape(*x.shape[:-1], -1)

    def finish(self, logits: Tensor, d_model: int) -> Tensor:
        """What the model returns when its unembedding gives these logits."""
        now = _Pass([], self.like.new_zeros(1, 1, d_model), logits.reshape(1, 1, -1))
        with self._running(now):
            given = self.module(self.like.new_zeros(1, 1, dtype=torch.long), use_cache=False).logits
        return given.view_as(logits).to(logits.device)

    def unembedding(self, d_model: int) -> Linear:
        return linear_of(self._head, self.final(self.like.new_zeros(1, d_model)).shape[-1], self.like)
