"""One Hugging Face block, called as the model calls it, but on packed tokens.

Every token of every variant is a row of length one. Only attention is ours. It gets the model's rotated queries and
keys through transformers' attention interface, and puts the tokens back in their rows. Wrappers around the block's
modules show each point to the step's visitor.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool
from torch import Tensor

from interventions.core.errors import UnsupportedModel
from interventions.core.rows import PackedTokens
from interventions.core.sites import INPUT_OF, Kind
from interventions.engines.fused.projections import Projections
from interventions.engines.fused.step import Packed, Step, whole_rows
from interventions.model.anatomy.blocks import Columns, Inlet, Layer, edited
from interventions.model.anatomy.tracing import main_input, main_output, with_input, with_output
from interventions.model.anatomy.twins import Arguments, Shell
from interventions.tensors.devices import selection

_AT_THE_START = {Kind.MIXER_IN, Kind.ATTENTION_IN}  # the readers of a block's input
_OF_QUERIES = {Kind.Q, Kind.GATE}  # the projections that are needed only at the tokens that attend


class Delivered(Exception):
    """Carries activations out of a block."""


class BlockInputs:
    """What each block is given for some rows, apart from the stream.

    `allowed` is each layer's mask where that hides more than the future, as a sliding window does. Finding that out
    waits for the device, so `plain` remembers for each layer and width of rows whether its mask hides no more.
    """

    def __init__(self, arguments: list[Arguments], size: torch.Size, plain: dict[tuple[int, int], bool]) -> None:
        self.size = size
        self.arguments: list[Arguments] = []
        self.allowed: list[Bool[Tensor, "query key"] | None] = []
        self._cut: WeakKeyDictionary[PackedTokens, dict[Hashable, Tensor]] = WeakKeyDictionary()
        seen: dict[int, bool] = {}  # most layers share one mask
        for layer, (args, kwargs) in enumerate(arguments):
            args, kwargs = with_input(None, args, kwargs)  # type: ignore[arg-type]
            mask = next((value for value in (*args, *kwargs.values()) if _is_mask(value)), None)
            if mask is not None and (layer, size[1]) not in plain:
                if id(mask) not in seen:
                    seen[id(mask)] = bool(mask.all()) or torch.equal(mask, torch.ones_like(mask).tril())
                plain[layer, size[1]] = seen[id(mask)]
            self.allowed.append(None if mask is None or plain[layer, size[1]] else mask[0, 0])
            args = tuple(None if value is mask else value for value in args)
            self.arguments.append((args, {name: None if value is mask else value for name, value in kwargs.items()}))

    def of(self, layer: int, packed: PackedTokens, variants: int, device: torch.device) -> Arguments:
        """A block's arguments, with every tensor that has a value for each token packed as the stream is."""
        known = self._cut.setdefault(packed, {})

        def pack(x: Tensor) -> Tensor:
            # Positions are on the second axis, or on the third after one for heads.
            axis = next((axis for axis in (1, 2) if x.shape[axis : axis + 1] == self.size[1:]), None)
            if axis is None or len(x) not in (1, self.size[0]):
                return x.to(device)
            if (key := (id(x), device)) not in known:
                by_token = x.movedim(axis, 1).to(packed.row.device)
                by_token = by_token.expand(*self.size, *by_token.shape[2:])[packed.row, packed.pos, None]
                known[key] = by_token.movedim(1, axis).to(device)
            return known[key] if variants == 1 else known[key].repeat(variants, *[1] * (x.ndim - 1))

        return _mapped(pack, *self.arguments[layer])


def _is_mask(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 4 and value.dtype == torch.bool


def _mapped(function: Callable[[Tensor], Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Apply a function to the tensors among some arguments, and to those in tuples such as `(cos, sin)`."""

    def each(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(each, value))
        return function(value) if isinstance(value, Tensor) else value

    return each(args), {name: each(value) for name, value in kwargs.items()}


class WrappedBlock:
    """One block of the twin, with wrappers around its modules.

    A branch that no variant needs computed is `idle`: it runs on a single token, until the visitor supplies values.
    """

    step: Step
    inputs: BlockInputs
    wanted: Kind | None = None  # what `until` runs the block for

    def __init__(self, shell: Shell, index: int, projections: Projections) -> None:
        self.projections = projections
        self.anatomy: Layer = shell.anatomy.layers[index]
        self.forward, self.module = shell.blocks[index], shell.module
        self.device = next(self.module.get_submodule(self.anatomy.path).parameters(), shell.like).device
        self.held: dict[str | Kind, Any] = {}  # what one wrapper leaves for another during a run
        self.idle, self.inlets = False, self.anatomy.inlets
        if heads := self.anatomy.heads:
            self._wrap(heads.path, self._attention)
            vars(self.module.get_submodule(heads.path))["attend"] = self._attend
            for path, parts in heads.projections.items():
                self._wrap(path, partial(self._projection, parts))
            self._wrap(heads.out, self._output_projection)
        if mixer := self.anatomy.mixer:
            self._wrap(mixer.inlet.paths[0], partial(self._mixer, mixer.inlet.paths[0]))
        for kind, part in self.anatomy.sublayers.items():
            self._wrap(part.exit, partial(self._sublayer_output, kind, part.scale))
        if mlp := self.anatomy.mlp:
            self.steps = [self.module.get_submodule(path) for path in mlp.steps]
            if mlp.down:
                self._wrap(mlp.down, partial(self._on_input, Kind.NEURON))
            if mlp.beside:
                self._wrap(mlp.beside, self._beside)
            self._wrap(mlp.exit, self._mlp_output)
            if mlp.entry:
                self._wrap(mlp.entry, self._mlp_entry)
            if mlp.steps:
                self._wrap(mlp.steps[mlp.shares_norm], self._mlp_input)
        for kind, inlet in self.inlets.items():
            for path in inlet.paths:
                self._wrap(path, partial(self._inlet, kind, inlet))
        if heads:
            self._wrap(heads.path, partial(self._skippable, (Kind.K, Kind.HEAD), heads.outputs))
        if mixer:
            self._wrap(mixer.inlet.paths[0], partial(self._skippable, (Kind.MIXER,), mixer.outputs))

    def _wrap(self, path: str, wrapper: Callable[..., Any]) -> None:
        module = self.module.get_submodule(path)
        vars(module)["forward"] = partial(wrapper, module.forward)

    def run(self, x: Packed, step: Step, inputs: BlockInputs, heads: list[int] | None = None) -> Packed:
        """With `heads`, only those attend, and the projections are left to the visitor."""
        keys, queries = step.attention.keys, step.attention.queries
        self.step, self.inputs, self.held, x = step, inputs, {"heads": heads}, x.to(self.device)
        try:
            for kind in self.inlets.keys() & _AT_THE_START:
                self.held[kind] = step.at(kind, x.view_as(x)) if step.shows(kind) else None
            if queries is not keys or self.wanted is Kind.K:  # one pass for keys and values, and another for queries
                self.held["keys"] = self._keys_and_values(x[: step.attending]) if step.attending else ()
                if self.wanted is Kind.K:
                    raise Delivered(self.held["keys"][0])
                x = x[:, keys.locate(queries).to(x.device)]
            return self._call(x, queries).reshape(x.shape)
        finally:
            self._clear()

    def until(self, kind: Kind, x: Packed, step: Step, inputs: BlockInputs, heads: list[int] | None = None) -> Tensor:
        """Run only the sublayer that computes `kind`, on its input `x`. The visitor ends the run with what it wants."""
        self.wanted = kind
        try:
            self.run(x, step, inputs, heads)
        except Delivered as reached:
            return reached.args[0]
        finally:
            self.wanted = None
        raise AssertionError(f"The block did not reach its {kind.name.lower()}.")

    def mlp(self, x: Packed, step: Step) -> Packed:
        mlp = self.anatomy.mlp
        assert mlp is not None
        self.step, self.held, x = step, {}, x.to(self.device)
        try:
            self._enter(x)
            y = x.reshape(-1, 1, x.shape[-1])
            for module in self.steps[mlp.shares_norm :]:
                if mlp.beside and module is self.steps[-1]:
                    beside = main_output(self.module.get_submodule(mlp.beside)(y))
                    y = main_output(module(y)) + beside
                else:
                    y = main_output(module(y))
            return y.reshape(x.shape) if mlp.scale == 1 else y.reshape(x.shape) * mlp.scale
        finally:
            self._clear()

    def _clear(self) -> None:
        self.held, self.idle, self.projections.differences = {}, False, None
        vars(self).pop("step", None)
        vars(self).pop("inputs", None)

    def _enter(self, x: Packed) -> None:
        self.held["stream"] = x
        self.projections.differences, self.projections.tokens = self.step.differences, x.shape[1]

    def _call(self, x: Packed, packed: PackedTokens) -> Tensor:
        self._enter(x)
        others = self.inputs.of(self.step.layer, packed, len(x), self.device)
        args, kwargs = with_input(x.reshape(-1, 1, x.shape[-1]), *others)
        return main_output(self.forward(*args, **kwargs))

    def _keys_and_values(self, x: Packed) -> tuple[Tensor, ...]:
        self.held["keys_only"] = True
        try:
            self._call(x, self.step.attention.keys)
        except Delivered as reached:
            return reached.args
        finally:
            del self.held["keys_only"]
        raise AssertionError("The block did not attend.")

    @property
    def _tokens(self) -> int:
        return self.held["stream"].shape[1]

    def _shown(self, kind: Kind, x: Tensor) -> Tensor:
        """Pass a module's input or output through the visitor, which may give it more variants."""
        if not self.step.shows(kind):
            return x
        tokens = self._tokens
        live = x.new_empty(0, tokens, x.shape[-1]) if self.idle else x.reshape(-1, tokens, x.shape[-1])
        changed = self.step.at(kind, live)
        if changed is live and not live.requires_grad:  # or else its gradient may be asked for
            return x
        self.idle = self.idle and not len(changed)
        return x if self.idle else changed.reshape(-1, *x.shape[1:])

    def _on_input(self, kind: Kind, forward: Callable[..., Any], /, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return forward(self._shown(kind, x), *args, **kwargs)

    def _output_projection(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = self._on_input(Kind.HEAD, forward, *args, **kwargs)
        return self._shown(Kind.ATTENTION, output)

    def _skippable(self, kinds: Sequence[Kind], outputs: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """If another sublayer is all that is wanted, this one hands on a single token in place of its output."""
        if self.wanted is not None:
            self.idle = self.wanted not in kinds
            if self.idle:
                x = main_input(args, kwargs)[:1]
                return (x, *[None] * (outputs - 1)) if outputs else x
        return forward(*args, **kwargs)

    def _inlet(self, kind: Kind, inlet: Inlet, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Give a sublayer its own copy of the stream."""
        x, stream = main_input(args, kwargs), self.held["stream"]
        if kind not in self.held:  # it reads the stream in the middle of the block
            is_wanted = self.wanted is not None and INPUT_OF.get(self.wanted) is kind
            self.idle &= not is_wanted
            self.held[kind] = self._shown(kind, stream.reshape(x.shape) if is_wanted else x)
        if (own := self.held[kind]) is None:
            return forward(*args, **kwargs)
        if kind in _AT_THE_START:
            keys, queries = self.step.attention.keys, self.step.attention.queries
            own = (own if own.shape[1] == stream.shape[1] else own[:, keys.locate(queries).to(x.device)])[: len(stream)]
        own = own.reshape(x.shape)
        args, kwargs = with_input(self.module.get_submodule(inlet.norm)(own) if inlet.norm else own, args, kwargs)
        return forward(*args, **kwargs)

    def _sublayer_output(self, kind: Kind, scale: float, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        written = main_output(output) if scale == 1 else main_output(output) * scale
        changed = self._shown(kind, written)
        return output if changed is written else with_output(changed if scale == 1 else changed / scale, output)

    def _attention(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        rows, variants = len(main_input(args, kwargs)), self.step.attending
        if variants * self._tokens < rows:
            args, kwargs = _mapped(lambda x: self._needed(x, variants) if x.shape[:1] == (rows,) else x, args, kwargs)
        return forward(*args, **kwargs)

    def _projection(self, parts: dict[Kind, Columns], forward: Callable[..., Any], /, x: Tensor) -> Tensor:
        def shown(kind: Kind, values: Tensor) -> Tensor:
            two_passes = "keys" in self.held or "keys_only" in self.held
            in_other_pass = two_passes and (kind in _OF_QUERIES) == ("keys_only" in self.held)
            return values if in_other_pass else self.step.at(kind, values)

        unused = self.held["heads"] is not None or self.idle
        unused |= "keys_only" in self.held and parts.keys() <= _OF_QUERIES
        unused |= "keys" in self.held and _OF_QUERIES.isdisjoint(parts)
        output = x.new_zeros(*x.shape[:-1], next(iter(parts.values())).d_out) if unused else forward(x)
        if self.idle or not any(map(self.step.shows, parts)):
            return output
        return edited(output.view(-1, self._tokens, output.shape[-1]), parts, shown).reshape(output.shape)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **options: Any) -> Any:
        """The attention function. Each of q, k and v is `[variant * token, head, 1, d_head]`."""
        if attention_mask is not None:
            raise UnsupportedModel("its attention makes a mask of its own")
        if not q.shape[2] == k.shape[2] == 1:
            raise UnsupportedModel("its attention does not take tokens one by one")
        if self.idle:
            return q.new_zeros(len(q), 1, q.shape[1], v.shape[-1]), None
        q, k, v = (x.reshape(self.step.attending, -1, x.shape[1], x.shape[3]) for x in (q, k, v))
        if "keys_only" in self.held:
            raise Delivered(k.clone(), v.clone())  # the next pass reuses their memory
        k, v = self.held.get("keys", (k, v))
        scale = options.get("scaling") or q.shape[-1] ** -0.5
        scores = (scale, options.get("softcap"), options.get("s_aux"), self.inputs.allowed[self.step.layer])
        if (heads := self.held["heads"]) is None:
            z = self.step.attend(q, k, v, None, *scores)
        else:
            z = v.new_zeros(*q.shape[:3], v.shape[-1])
            serving = [head * k.shape[2] // q.shape[2] for head in heads]
            own, shared = selection(heads, q.device), selection(serving, q.device)
            z[:, :, own] = self.step.attend(q[:, :, own], k[:, :, shared], v[:, :, shared], (heads, serving), *scores)
        return z.reshape(-1, 1, *z.shape[2:]), None

    def _mixer(self, path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A layer that mixes tokens in its own way is given whole rows, one variant at a time."""
        step, x = self.step, main_input(args, kwargs)
        packed, variants = step.attention.keys, x.reshape(-1, self._tokens, x.shape[-1])
        if step.base is not None and step.recording:
            step.base.restart[path] = variants[0].to(packed.row.device, copy=True)
        results = []
        for variant in variants:
            positional, named = with_input(whole_rows(variant, packed, step.base, path), args, kwargs)
            output = forward(*positional, **named)
            results.append(main_output(output)[packed.row.to(x.device), packed.pos.to(x.device)])
        return with_output(torch.cat(results)[:, None], output)

    def _mlp_input(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        mlp, x = self.anatomy.mlp, main_input(args, kwargs)
        assert mlp is not None
        if mlp.shares_norm:  # the MLP needs a copy of the stream of its own, so that its input can be changed alone
            x = self.steps[0](self._shown(Kind.MLP_IN, self.held["stream"].reshape(x.shape)))
        else:
            x = self._shown(Kind.MLP_IN, x)
        args, kwargs = with_input(x, args, kwargs)
        return forward(*args, **kwargs)

    def _mlp_entry(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = with_input(self._needed(main_input(args, kwargs), self.step.feeding), args, kwargs)
        return forward(*args, **kwargs)

    def _needed(self, x: Tensor, variants: int) -> Tensor:
        """The rows of the first so many variants, or a single one if the branch is idle."""
        self.idle = not variants
        return x if variants * self._tokens == len(x) else x[: variants * self._tokens or 1]

    def _beside(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        self.held["beside"] = main_output(output)
        return output

    def _mlp_output(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        mlp, output = self.anatomy.mlp, forward(*args, **kwargs)
        assert mlp is not None
        written = main_output(output) + self.held["beside"] if mlp.beside else main_output(output)
        written = written if mlp.scale == 1 else written * mlp.scale
        if mlp.entry is None:  # there was no one input to cut short
            written = self._needed(written, self.step.feeding)
        changed = self._shown(Kind.MLP, written)
        if changed is written:
            return output
        changed = changed if mlp.scale == 1 else changed / mlp.scale
        return with_output(changed - self.held["beside"] if mlp.beside else changed, output)
