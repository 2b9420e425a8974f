"""A TransformerLens bridge for any model whose anatomy we can find, in which the model's own layers do all the work.

TransformerLens's own bridges compute attention themselves, from what they know of each family. This one is for models
that they get wrong or do not know. It has hook points for our sites and for attention's scores and pattern.

Importing this file imports TransformerLens.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint
from transformer_lens.model_bridge import TransformerBridge, generalized_components as components
from transformer_lens.model_bridge.architecture_adapter import ArchitectureAdapter
from transformer_lens.model_bridge.generalized_components.base import GeneralizedComponent
from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_config_from_hf

from interventions.core.errors import UnsupportedModel
from interventions.core.sites import Kind
from interventions.model.anatomy import interface
from interventions.model.anatomy.blocks import Anatomy, Heads, Inlet, Layer, Mlp, dissected, edited
from interventions.model.anatomy.copies import is_foreign, twin
from interventions.model.anatomy.encoders import context_of, encodes_text
from interventions.model.anatomy.outline import HOOKS, arbitrary_tokens
from interventions.model.anatomy.tracing import main_input, main_output, uses_interface, with_input, with_output
from interventions.tensors.devices import full_precision
from interventions.tensors.layers import matches


@full_precision()
def plain_bridge(module: Any, name: str, set_up: Callable[[Any], Any]) -> Any:
    """A bridge around `module`, which it takes apart. `set_up` gets the bridge's `cfg` and gives its tokenizer."""
    first = next(module.parameters())
    cfg = build_bridge_config_from_hf(module.config, type(module).__name__, name, first.dtype)
    cfg.device = str(first.device)
    tokens = torch.tensor([arbitrary_tokens(6, cfg.d_vocab)], device=first.device)
    anatomy = dissected(module, tokens)
    if encodes_text(module.config):
        if _reads_padding(module, tokens):
            raise UnsupportedModel("its mask does not hide padding, so a prompt's logits would depend on its batch")
        cfg.attention_dir, cfg.n_ctx = "bidirectional", context_of(module)
    elif module.get_output_embeddings() is None or _looks_ahead(module, tokens):
        raise UnsupportedModel("it is not a causal language model")
    attention = interface.WHOLE if uses_interface(module) else "eager"
    for part in module.modules():
        if hasattr(vars(part).get("config"), "_attn_implementation"):
            vars(part.config)["_attn_implementation_internal"] = attention
    if anatomy.bypass:
        _share_input(module.get_submodule(anatomy.layers[0].path), module.get_submodule(anatomy.bypass))
    return TransformerBridge(module, _Adapter(cfg, module, anatomy), set_up(cfg))


def _share_input(block: nn.Module, bypass: nn.Module) -> None:
    """A hook on the stream that enters the block must also change what the bypass reads."""
    held: list[Tensor] = []

    def note(module: nn.Module, args: Any, kwargs: Any) -> None:
        held[:] = [main_input(args, kwargs)]

    block.register_forward_pre_hook(note, with_kwargs=True)
    bypass.register_forward_pre_hook(lambda _, args, kwargs: with_input(held.pop(), args, kwargs), with_kwargs=True)


def _looks_ahead(module: nn.Module, tokens: Tensor) -> bool:
    rows = torch.cat([tokens, torch.cat([tokens[:, :2], tokens[:, :4]], 1)])
    with torch.no_grad():  # in float16 the model's plain attention may overflow
        logits = twin(module, "sdpa" if module.dtype == torch.float16 else None)(rows, use_cache=False).logits
    return not matches(logits[0, :2], logits[1, :2])


def _reads_padding(encoder: Any, tokens: Tensor) -> bool:
    """Whether other tokens under the mask change an encoder's output, as they do through a convolution."""
    rows = torch.cat([tokens, torch.cat([tokens[:, :4], tokens[:, :2]], 1)])
    mask = (torch.arange(rows.shape[1], device=rows.device) < 4).long().expand_as(rows)
    with torch.no_grad(), torch.device(rows.device):
        hidden = twin(encoder.base_model)(rows, attention_mask=mask, token_type_ids=torch.zeros_like(rows))[0]
    return not matches(hidden[0, :4], hidden[1, :4])


class _Adapter(ArchitectureAdapter):
    supports_compatibility_mode = False

    def __init__(self, cfg: Any, module: Any, anatomy: Anatomy) -> None:
        super().__init__(cfg)
        paths = {part: path for path, part in module.named_modules()}
        self.weight_processing_conversions: dict[str, Any] = {}
        final, unembedding = anatomy.final or anatomy.closing, module.get_output_embeddings()
        self.component_mapping = {
            "embed": components.EmbeddingBridge(paths[module.get_input_embeddings()]),
            "blocks": _Block(anatomy, not uses_interface(module)),
            **({"ln_final": GeneralizedComponent(final)} if final else {}),
            **({} if unembedding is None else {"unembed": components.UnembeddingBridge(paths[unembedding])}),
        }


class _Block(components.BlockBridge):
    """TransformerLens copies this for each layer, and ends the copy's name with the layer's number."""

    hook_aliases = {"hook_resid_pre": "hook_in", "hook_resid_post": "hook_out"}  # noqa: RUF012

    def __init__(self, anatomy: Anatomy, at_softmax: bool) -> None:
        super().__init__(anatomy.blocks)
        self._anatomy, self._at_softmax = anatomy, at_softmax

    def set_original_component(self, original_component: nn.Module) -> None:
        super().set_original_component(original_component)
        layer = self._anatomy.layers[int(self.name.rpartition(".")[2])]
        wiring = _Wiring(layer, original_component)
        points: dict[str, nn.Module] = {}
        if layer.heads:
            points["attn"] = _Attention(layer.heads, wiring, self._at_softmax)
            points["hook_attn_out"] = wiring.on_output(layer.heads.out)
        if layer.mlp:
            points |= _mlp_points(layer.mlp, wiring)
        for kind, inlet in layer.inlets.items():
            if kind is not Kind.MLP_IN:
                points[HOOKS[kind]] = wiring.on_inlet(inlet)
        for kind, part in layer.sublayers.items():
            points[HOOKS[kind]] = wiring.on_output(part.exit, part.scale)
        self._modules.update(points)
        self._hook_registry.update({name: point for name, point in points.items() if isinstance(point, HookPoint)})


class _Wiring:
    """Shows hook points the inputs and outputs of a block's modules, as `[batch, pos, ...]`."""

    def __init__(self, layer: Layer, block: nn.Module) -> None:
        self.prefix, self.block = f"{layer.path}.", block
        self.batch_and_pos: tuple[int, ...] = ()
        self.beside: Tensor | float = 0.0
        self.projected: set[str] = set()  # in this run of the block
        self.streams: dict[Inlet | None, Tensor] = {}  # the block's input, and each inlet's own copy of the stream
        block.register_forward_pre_hook(self._begin, with_kwargs=True)
        block.register_forward_hook(self._end, always_call=True)

    def _begin(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.batch_and_pos, self.streams = main_input(args, kwargs).shape[:2], {None: main_input(args, kwargs)}
        self.projected.clear()

    def _end(self, module: nn.Module, args: Any, output: Any) -> None:
        self.streams = {}

    def module(self, path: str) -> nn.Module:
        """The module at a path. One that the user's model holds too is wrapped first, so that it gets no hooks."""
        siblings, name = self._place(path)
        if is_foreign(siblings[name]):
            self.wrap(path, GeneralizedComponent(name))
        return siblings[name]

    def wrap(self, path: str, wrapper: GeneralizedComponent) -> None:
        siblings, name = self._place(path)
        wrapper.set_original_component(siblings[name])
        siblings[name] = wrapper

    def _place(self, path: str) -> tuple[dict[str, Any], str]:
        parent, _, name = path.removeprefix(self.prefix).rpartition(".")
        owner: Any = self.block.get_submodule(parent)
        return (owner.original_component if isinstance(owner, _AtSoftmax) else owner)._modules, name

    def shown(self, point: nn.Module, axes: tuple[int, ...], x: Tensor) -> Tensor:
        return point(x.reshape(*self.batch_and_pos, *axes)).reshape(x.shape)

    def on_input(self, path: str, axes: tuple[int, ...] = (-1,)) -> nn.Module:
        point = HookPoint()
        self.module(path).register_forward_pre_hook(partial(self._input, point, axes), with_kwargs=True)
        return point

    def on_output(self, path: str, scale: float = 1.0) -> nn.Module:
        point = HookPoint()
        self.module(path).register_forward_hook(partial(self.mlp_output, point, scale))
        return point

    def on_inlet(self, inlet: Inlet) -> nn.Module:
        """A hook point on a sublayer's own copy of the stream, before any norm."""
        point = HookPoint()
        for path in inlet.paths:
            self.module(path).register_forward_pre_hook(partial(self._inlet, point, inlet), with_kwargs=True)
        return point

    def _inlet(self, point: nn.Module, inlet: Inlet, module: nn.Module, args: Any, kwargs: Any) -> Any:
        x = main_input(args, kwargs)
        if inlet.norm:
            own = self.module(inlet.norm).forward(self.shown(point, (-1,), self.streams[None].to(x, copy=True)))
        elif module is self.module(inlet.paths[0]):
            own = self.streams[inlet] = self.shown(point, (-1,), x.clone())
        else:
            own = self.streams[inlet]
        return with_input(own.reshape(x.shape), args, kwargs)

    def _input(self, point: nn.Module, axes: tuple[int, ...], module: nn.Module, args: Any, kwargs: Any) -> Any:
        return with_input(self.shown(point, axes, main_input(args, kwargs)), args, kwargs)

    def note_beside(self, module: nn.Module, args: Any, output: Any) -> None:
        self.beside = main_output(output)

    def mlp_output(self, point: nn.Module, scale: float, module: nn.Module, args: Any, output: Any) -> Any:
        beside, self.beside = self.beside, 0.0
        if scale == 1 and not isinstance(beside, Tensor):
            return with_output(self.shown(point, (-1,), main_output(output)), output)
        return with_output(self.shown(point, (-1,), (main_output(output) + beside) * scale) / scale - beside, output)


class _Attention(nn.Module):
    """The hook points of a layer's attention, and the attention function that shows two of them the pattern.

    Attention that does not call such a function is met `at_softmax`.
    """

    def __init__(self, heads: Heads, wiring: _Wiring, at_softmax: bool) -> None:
        super().__init__()
        self.heads, self.wiring = heads, wiring
        for kind in heads.qkv:
            self.add_module(_within_attention(kind), HookPoint())
        for path in heads.projections:
            wiring.module(path).register_forward_hook(partial(self._projected, path))
        self.hook_attn_scores, self.hook_pattern = HookPoint(), HookPoint()
        self.hook_z = wiring.on_input(heads.out, heads.axes[Kind.HEAD])
        if at_softmax:
            wiring.wrap(heads.path, _AtSoftmax(self._softmax))
        else:
            vars(wiring.module(heads.path))["attend"] = self._attend

    def _projected(self, path: str, module: nn.Module, args: Any, output: Float[Tensor, "... d_out"]) -> Tensor:
        def show(kind: Kind, x: Tensor) -> Tensor:
            return self.wiring.shown(self.get_submodule(_within_attention(kind)), self.heads.axes[kind], x)

        if path in self.wiring.projected:  # DeBERTa goes on to project its relative positions with the same layers
            return output
        self.wiring.projected.add(path)
        return edited(output, self.heads.projections[path], show)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **options: Any) -> Any:
        return interface.attention(q, k, v, attention_mask, options, self.hook_attn_scores, self.hook_pattern)

    def _softmax(self, scores: Tensor, softmax: Callable[[Tensor], Tensor]) -> Tensor:
        return self.hook_pattern(softmax(self.hook_attn_scores(scores)))


class _AtSoftmax(GeneralizedComponent):
    """Runs an attention module with its softmax replaced. Like any wrapper of a bridge, it is left out of a twin."""

    def __init__(self, replace: Callable[..., Tensor]) -> None:
        super().__init__("attention")
        self._replace = replace

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with interface.Softmaxes(self._replace):
            return self.original_component(*args, **kwargs)


def _within_attention(kind: Kind) -> str:
    return HOOKS[kind].removeprefix("attn.")


def _mlp_points(mlp: Mlp, wiring: _Wiring) -> dict[str, nn.Module]:
    inner = nn.Module()
    points = {"mlp": inner, "hook_mlp_out": HookPoint()}
    if mlp.steps and not mlp.parallel:
        points["hook_resid_mid"] = wiring.on_input(mlp.steps[0])
    if mlp.inlet:  # the second of these gets what the first gives
        points["hook_resid_mid"] = wiring.on_inlet(mlp.inlet)
        inner.add_module("hook_in", wiring.on_inlet(mlp.inlet))
    elif mlp.entry:
        inner.add_module("hook_in", wiring.on_input(mlp.entry))
    elif mlp.steps:  # experts and a dense MLP, which both read the norm's output
        inner.add_module("hook_in", wiring.on_output(mlp.steps[-2]))
    if mlp.down:
        inner.add_module("hook_post", wiring.on_input(mlp.down))
    if mlp.beside:
        wiring.module(mlp.beside).register_forward_hook(wiring.note_beside)
    wiring.module(mlp.exit).register_forward_hook(partial(wiring.mlp_output, points["hook_mlp_out"], mlp.scale))
    return points
