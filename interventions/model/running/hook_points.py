"""Make TransformerLens hooks of functions that read or change an activation, or a layer's attention pattern.

Most models attend by whatever their `hook_pattern` returns. Some bridges, such as BERT's, show it the
pattern only after they have used it. For these, the pattern and the heads' outputs are computed again from q, k and v.
"""

from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor

from interventions.core.errors import UnsupportedModel
from interventions.core.masks import with_mask
from interventions.core.positions import Real
from interventions.core.sites import Kind, Point, Shape, Site
from interventions.model.anatomy.encoders import is_bridge
from interventions.model.anatomy.outline import (
    Hook,
    Model,
    Verdicts,
    body_of,
    earliest_keys,
    hook_name,
    is_processed,
    modules_of,
    name_of,
    probe_tokens,
    shape_of,
    without_cache,
)
from interventions.model.anatomy.state import evaluating, has_user_hooks, without_user_hooks
from interventions.model.loading.verifying import stand_in
from interventions.model.running.forward_calls import current_call
from interventions.tensors.devices import full_precision
from interventions.tensors.layers import widen

Activation = Float[Tensor, "batch pos unit width"]


def by_unit(activation: Float[Tensor, "batch pos ..."], point: Point, shape: Shape) -> Activation:
    """An activation as TransformerLens gives it, with its units on an axis of their own."""
    if point.kind is Kind.PATTERN:  # TransformerLens has the heads before the queries
        return activation.transpose(1, 2)
    units, width = shape.axes(point)
    if activation.ndim < 3 or activation.shape[2:].numel() != units * width:
        experts = " An MLP that has experts or flattens the batch has no such site: use over='mlps'."
        raise UnsupportedModel(
            f"{hook_name(point, shape)} has shape {tuple(activation.shape)}, but [batch, pos] and "
            f"{units} x {width} values were expected. Keep the batch axis, and use values from this model."
            + experts
            * (point.kind is Kind.NEURON)
        )
    return activation.reshape(*activation.shape[:2], units, width)


def at_point(point: Point, shape: Shape, function: Callable[[Activation], Activation | None]) -> Hook:
    """A hook that shows `function` the activation at `point`, and uses its result unless that is None."""
    if point.kind is Kind.MASK:
        raise ValueError(f"{Site(point)} is an attention mask, which cannot be used here. Use knockout.")
    if point.kind is Kind.PATTERN:  # it needs `at_pattern`, and a caller that knows of its keys
        raise ValueError(f"{Site(point)} is an attention pattern, which cannot be used here. Use the head's output.")

    def hook_function(activation: Tensor, hook: object) -> Tensor | None:
        changed = function(by_unit(activation, point, shape))
        return None if changed is None else changed.reshape(activation.shape)

    return hook_name(point, shape), hook_function


Pattern = Float[Tensor, "batch head query key"]
ByHead = Float[Tensor, "batch pos head width"]

_PARTS = "q", "k", "v", "pattern", "z"
_seen: WeakKeyDictionary[Model, dict[int, dict[str, Tensor]]] = WeakKeyDictionary()  # by `_probe`, for each layer
_edited: WeakKeyDictionary[Model, dict[int, Pattern]] = WeakKeyDictionary()  # by the hooks that have run so far
_stand_ins: Verdicts[Model | None] = Verdicts()


def _name(layer: int, part: str = "pattern") -> str:
    return f"blocks.{layer}.attn.hook_{part}"


def watching_hook(layer: int, watch: Callable[[Pattern], None]) -> Hook:
    """A hook that shows `watch` a layer's pattern, with the edits of the hooks before it."""
    return _name(layer), lambda pattern, hook: watch(vars(pattern).get("edited", pattern))


def editing_hooks(model: Model, layer: int, edit: Callable[[Pattern], Pattern], real: Real | None) -> list[Hook]:
    """Hooks that make a layer attend by `edit(pattern)`. `real` is the run's attention mask, if it is known."""
    shape = shape_of(model)
    if not is_bridge(body_of(model)) or _obeys_its_hook(body_of(model), layer):
        return [(_name(layer), lambda pattern, hook: edit(pattern))]
    scale = _scale(model, layer) if shape.causal else shape.d_head**-0.5
    return _Recomputed(model, layer, scale, edit, real).hooks()


def at_pattern(model: Model, layer: int, function: Callable[[ByHead], ByHead | None], real: Real | None) -> list[Hook]:
    """`at_point` for a pattern, which `function` sees as `[batch, query, head, key]`."""

    def edit(pattern: Pattern) -> Pattern:
        changed = function(pattern.transpose(1, 2))
        return pattern if changed is None else changed.transpose(1, 2)

    return editing_hooks(model, layer, edit, real)


def at_mask(model: Model, layer: int, function: Callable[[ByHead], ByHead | None], real: Real | None) -> list[Hook]:
    """`at_pattern` for the layer's attention mask."""

    def change(mask: Pattern) -> Pattern:
        changed = function(mask.transpose(1, 2))
        return mask if changed is None else changed.transpose(1, 2)

    shape, edit = shape_of(model), partial(with_mask, change)
    if not is_bridge(body_of(model)) or _obeys_its_scores(body_of(model), layer):
        return [(_name(layer, "attn_scores"), lambda scores, hook: edit(scores))]
    scale = _scale(model, layer) if shape.causal else shape.d_head**-0.5
    return _Recomputed(model, layer, scale, lambda pattern: pattern, real, edit).hooks()


def with_editable_patterns(model: Model) -> Model:
    """The model itself if hooks can change all its patterns, and otherwise a plain bridge on the same weights."""
    try:
        for layer in shape_of(model).attending:
            editing_hooks(model, layer, lambda pattern: pattern, None)
    except UnsupportedModel:
        replaceable = not (has_user_hooks(model) or is_processed(model))
        other = _stand_ins.get(model, lambda: stand_in(model)) if replaceable else None
        if other is None:
            raise
        return other
    return model


class _Recomputed:
    """Edits the pattern of a bridge that shows it too late, or with `rescore`, the scores before its softmax."""

    def __init__(
        self,
        model: Model,
        layer: int,
        scale: float,
        edit: Callable[[Pattern], Pattern],
        real: Real | None,
        rescore: Callable[[Pattern], Pattern] | None = None,
    ) -> None:
        self.rescore = rescore
        self.model, self.layer, self.scale, self.edit, self.real = model, layer, scale, edit, real
        self.causal, self.edited = shape_of(model).causal, _edited.setdefault(model, {})
        self.inputs: dict[str, Tensor] = {}
        self.cached: tuple[Tensor, ...] = ()  # the keys, values and mask that the model's key-value cache holds

    def hooks(self) -> list[Hook]:
        noted = {_name(self.layer, part): part for part in "qkv"} | ({} if self.causal else {"embed.hook_in": "tokens"})
        noting = [(name, partial(self._note, key)) for name, key in noted.items()]
        # Unlike a bound method, a partial can hold the description of its hook function.
        return [*noting, (_name(self.layer, "z"), partial(self._attend)), (_name(self.layer), partial(self._show))]

    def _note(self, key: str, value: Tensor, hook: object) -> None:
        self.inputs[key] = value
        self.edited.pop(self.layer, None)

    def _attend(self, z: ByHead, hook: object) -> ByHead:
        q, k, v = (self.inputs.pop(part) for part in "qkv")
        k, v, real = self._with_the_past(k, v)
        pattern, scores = self.edited.get(self.layer), None
        if pattern is None:
            scores = _scores(self.model, self.layer, q * self.scale, k, real, self.causal)
            pattern = scores.softmax(-1).to(q.dtype)
        error = (z - _heads(pattern, v))[real[:, -q.shape[1] :]]
        if widen(error).norm() > max(1e-3, 8 * torch.finfo(z.dtype).eps) * widen(z).norm():
            raise ValueError(
                f"The heads of layer {self.layer} are not what their attention gives. In an encoder, and in this "
                "bridge, list drain and other hooks on patterns after hooks on queries, keys and values and before "
                "those on heads, mask the padding, and use eval()."
            )
        if self.rescore is not None:
            pattern = self.rescore(widen(pattern).log() if scores is None else scores).softmax(-1).to(q.dtype)
        self.inputs["pattern"] = self.edited[self.layer] = self.edit(pattern)
        return _heads(self.edited[self.layer], v)

    def _with_the_past(self, k: ByHead, v: ByHead) -> tuple[Tensor, ...]:
        """The keys and values that this pass attends to, and which of them are real tokens."""
        if not self.causal:
            tokens = self.inputs.pop("tokens")
            real = tokens != self.model.tokenizer.pad_token_id if self.real is None else self.real
            return k, v, real.to(k.device)
        call = current_call(self.model, k.shape[1])
        real = k.new_ones(k.shape[:2], dtype=torch.bool) if call.mask is None else call.mask.to(k.device)
        found: tuple[Tensor, ...] = k, v, real
        if call.past and self.cached:
            found = tuple(torch.cat(both, 1) for both in zip(self.cached, found, strict=True))
        self.cached = tuple(x.detach() for x in found)
        return found

    def _show(self, pattern: Pattern, hook: object) -> None:
        vars(pattern)["edited"] = self.inputs.pop("pattern")  # the bridge warns of any change to the pattern itself
        self.edited.pop(self.layer, None)


def _scores(model: Model, layer: int, q: ByHead, k: ByHead, real: Real, causal: bool) -> Pattern:
    """The masked scores of scaled queries, which belong to the last of the tokens, with the keys of all tokens."""
    keys = torch.arange(k.shape[1], device=k.device)
    queries = keys[-q.shape[1] :, None]
    seen = real[:, None, None]
    if causal:
        seen = seen & (keys <= queries) & (keys >= earliest_keys(model, layer, queries))
    scores = torch.einsum("bqhd,bkhd->bhqk", widen(q), widen(k))
    return scores.masked_fill(~seen, torch.finfo(scores.dtype).min)


def _heads(pattern: Pattern, v: ByHead) -> ByHead:
    return torch.einsum("bhqk,bkhd->bqhd", pattern, v)


def _obeys_its_hook(bridge: Model, layer: int) -> bool:
    """Whether the layer's heads gave nothing when the hook took all their attention away."""
    seen = _probe(bridge)[layer]
    return "pattern" in seen and "z" in seen and not seen["z"].any()


def _obeys_its_scores(bridge: Model, layer: int) -> bool:
    """Whether the layer shows a hook its masked scores, and only then makes its pattern of them."""
    seen = _probe(bridge)[layer]
    if not _obeys_its_hook(bridge, layer) or "attn_scores" not in list(seen)[: list(seen).index("pattern")]:
        return False
    scores = seen["attn_scores"]
    hides_the_future = (scores[..., 0, 1:] < torch.finfo(scores.dtype).min / 2).all()
    return scores.shape == seen["pattern"].shape and bool(hides_the_future or not shape_of(bridge).causal)


def _scale(bridge: Model, layer: int) -> float:
    """What the layer multiplies its scores by. This raises if its pattern needs more than that, such as a rotation."""
    seen = _probe(bridge)[layer]
    if seen.keys() >= set(_PARTS) and seen["q"].ndim == 4 and seen["q"].shape == seen["k"].shape == seen["v"].shape:
        q, k, shown = seen["q"], seen["k"], seen["pattern"]
        real = q.new_ones(q.shape[:2], dtype=torch.bool)
        for scale in q.shape[-1] ** -0.5, 1.0:
            ours = _scores(bridge, layer, q * scale, k, real, causal=True).softmax(-1)
            if ours.shape == shown.shape and (ours - shown).abs().max() < max(1e-3, 8 * torch.finfo(q.dtype).eps):
                return scale
    raise UnsupportedModel(
        f"TransformerLens's version of {name_of(bridge)} lets no hook change the attention pattern of layer {layer}. "
        "Use the heads' queries and keys, or their outputs. If circuits.support(model) names the fused engine, methods "
        "such as circuits.patch can still take patterns, as long as the model carries no hooks of yours."
    )


@torch.no_grad()
@full_precision()
def _probe(bridge: Model) -> dict[int, dict[str, Tensor]]:
    """What each layer's hooks show on a few tokens, with any pattern that comes in time set to zero."""
    if bridge not in _seen:
        seen: dict[int, dict[str, Tensor]] = {layer: {} for layer in shape_of(bridge).attending}

        def note(found: dict[str, Tensor], part: str, output: Tensor, hook: object) -> Tensor | None:
            found[part] = output.cpu()
            return torch.zeros_like(output) if part == "pattern" and "z" not in found else None

        parts = *_PARTS, "attn_scores"
        hooks = [(_name(layer, part), partial(note, seen[layer], part)) for layer in seen for part in parts]
        tokens, known = probe_tokens(bridge), bridge.hook_dict
        with evaluating(modules_of(bridge)), without_user_hooks(bridge), torch.device(tokens.device):
            bridge.run_with_hooks(
                tokens, fwd_hooks=[hook for hook in hooks if hook[0] in known], **without_cache(bridge)
            )
        _seen[bridge] = seen
    return _seen[bridge]
