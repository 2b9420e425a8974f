"""Find the heads and MLPs among the modules of a Hugging Face model, with no list of families.

We run the model once on a few tokens and follow the numbers. The attention module is the one that calls transformers'
attention interface, and its output projection is the first to be given the heads' outputs. The MLP is what else in
the block has weights and does not mix tokens. What does mix them is a hybrid's mixer.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile
from typing import Any, cast

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from interventions.core.errors import UnsupportedModel
from interventions.core.sites import INPUT_OF, QKV, Kind
from interventions.model.anatomy.tracing import Call, is_projection, same, traced, uses_interface
from interventions.tensors.devices import full_precision
from interventions.tensors.layers import distance, multiples, precision_of, rounding

# What an attention function may be told. `sliding_window` is also in the mask, and the rest does not change the result.
_OPTIONS = {"scaling", "softcap", "s_aux", "sliding_window", "dropout", "is_causal", "position_ids", "use_cache"}
_OPTIONS |= {"indices"}


@dataclass(frozen=True)
class Columns:
    """Where queries, keys or values are in a projection's output: from `start` to `stop` in each of its equal groups.

    A projection of their own has one group, and so has GPT-2's joint one. GPT-NeoX's has a group for each head.
    """

    path: str
    groups: int
    start: int
    stop: int
    d_out: int

    def of(self, output: Float[Tensor, "... d_out"]) -> Float[Tensor, "... groups width"]:
        return output.unflatten(-1, (self.groups, -1))[..., self.start : self.stop]


def edited(
    output: Float[Tensor, "... d_out"], parts: dict[Kind, Columns], edit: Callable[[Kind, Tensor], Tensor]
) -> Float[Tensor, "... d_out"]:
    """A projection's output, with each of its `parts` passed through `edit` as `[..., head * d_head]`."""
    first = next(iter(parts.values()))
    ends = sorted(
        {0, first.d_out // first.groups, *(end for part in parts.values() for end in (part.start, part.stop))}
    )
    if len(ends) == 2:
        return edit(next(iter(parts)), output)
    sizes = [stop - start for start, stop in pairwise(ends)]
    if first.groups == 1:  # this takes far fewer operators
        kinds = {part.start: kind for kind, part in parts.items()}
        whole = output.split(sizes, -1)
        shown = [edit(kinds[start], each) if start in kinds else each for start, each in zip(ends, whole, strict=False)]
        same = all(map(operator.is_, shown, whole)) and not output.requires_grad  # a part's gradient may be wanted
        return output if same else torch.cat(shown, -1)
    pieces = list(output.unflatten(-1, (first.groups, -1)).split(sizes, -1))
    changed = output.requires_grad
    for kind, part in parts.items():
        index = ends.index(part.start)
        before = pieces[index].flatten(-2)
        after = edit(kind, before)
        changed |= after is not before
        pieces[index] = after.unflatten(-1, (first.groups, -1))
    return torch.cat(pieces, -1).flatten(-2) if changed else output


@dataclass(frozen=True)
class Inlet:
    """The modules through which a sublayer reads the stream. With a `norm`, they get the block's input through it."""

    paths: tuple[str, ...]
    norm: str | None = None


@dataclass(frozen=True)
class Sublayer:
    """A part of a block that is not split. It adds `scale` times the output of the module at `exit` to the stream."""

    inlet: Inlet
    exit: str
    scale: float = 1.0
    outputs: int = 0  # the length of the tuple that its first module returns, or 0 for a tensor


@dataclass(frozen=True)
class Heads:
    """The attention of a block. It is `plain` if nothing is done to q, k, v and z around the attention function.

    It `needs_scores` if it caps them or has learned sinks, which torch's fused kernel cannot do.

    `qkv` has the queries, the keys and values unless it reuses those, and any gate on the heads' outputs. If they are
    not each a part of one linear layer's output, it has none of them, and attention reads through one `inlet`.
    """

    path: str
    qkv: dict[Kind, Columns]
    out: str
    axes: dict[Kind, tuple[int, int]]
    scaling: float
    plain: bool
    needs_scores: bool
    keys_from: str | None  # an earlier layer's attention, whose keys and values it reuses
    inlet: Inlet | None
    outputs: int  # the length of the tuple that it returns

    @property
    def projections(self) -> dict[str, dict[Kind, Columns]]:
        """The parts of each projection that computes q, k or v, by its path."""
        paths = dict.fromkeys(part.path for part in self.qkv.values())
        return {path: {kind: part for kind, part in self.qkv.items() if part.path == path} for path in paths}


@dataclass(frozen=True)
class Mlp:
    """The MLP of a block. It adds `scale` times the output of the module at `exit` to the stream.

    Where a block calls experts and a dense MLP separately and adds their outputs, the one called first is `beside`.

    `steps` are the modules that lead from the stream to that output, one after another, if there is such a chain. In
    some `parallel` blocks the first of them is a norm that attention reads too. The neurons are the input of `down`.
    Without such a chain, several modules may read the stream, and those are its `inlet`.
    """

    exit: str
    steps: tuple[str, ...] = ()
    entry: str | None = None  # the first of the steps that has weight matrices
    shares_norm: bool = False
    parallel: bool = False
    down: str | None = None
    neurons: int = 0
    beside: str | None = None
    inlet: Inlet | None = None
    scale: float = 1.0


@dataclass(frozen=True)
class Layer:
    """A block. A `mixer` carries information between tokens without attention, as a state-space layer does.

    An `embedding` comes after the MLP. It is a vector for each token, gated by the stream, as in Gemma 4.
    """

    path: str
    heads: Heads | None
    mlp: Mlp | None
    mixer: Sublayer | None
    embedding: Sublayer | None
    outputs: int  # the length of the tuple that it returns, or 0 for a tensor

    @property
    def mixers(self) -> tuple[str, ...]:
        return self.mixer.inlet.paths if self.mixer else ()

    @property
    def sublayers(self) -> dict[Kind, Sublayer]:
        """The mixer and the embedding, by the kind of their output."""
        return {kind: part for kind, part in ((Kind.MIXER, self.mixer), (Kind.EMBEDDING, self.embedding)) if part}

    @property
    def inlets(self) -> dict[Kind, Inlet]:
        """The inlets that it has, by the kind of their reader."""
        parts = {INPUT_OF[kind]: part for kind, part in self.sublayers.items()}
        found = {Kind.ATTENTION_IN: self.heads, Kind.MLP_IN: self.mlp, **parts}
        return {kind: part.inlet for kind, part in found.items() if part and part.inlet}


@dataclass(frozen=True)
class Anatomy:
    """`blocks` is the list of layers. `final` is the norm between them and the unembedding, if that is all.

    `closing` is the norm that ends the model without its head, if one does. `bypass` is a module that takes the stream
    from before the first block to after it, as the convolution of the largest DeBERTas does.
    """

    blocks: str
    layers: tuple[Layer, ...]
    final: str | None
    closing: str | None = None
    bypass: str | None = None

    @property
    def keys_from(self) -> dict[int, int]:
        """For each layer that reuses keys and values, the layer that computes them."""
        heads = {index: layer.heads for index, layer in enumerate(self.layers) if layer.heads}
        places = {each.path: index for index, each in heads.items()}
        return {index: places[each.keys_from] for index, each in heads.items() if each.keys_from}


@full_precision()
def dissected(module: nn.Module, tokens: Int[Tensor, "1 pos"]) -> Anatomy:
    """The anatomy of a model. It raises `UnsupportedModel` with the reason if the model has none that we know."""
    try:
        return _anatomy(traced(module, tokens), tokens)
    except UnsupportedModel:
        raise
    except (RuntimeError, TypeError, ValueError, AttributeError, LookupError) as error:
        raise UnsupportedModel(f"its layers cannot be followed ({type(error).__name__}: {error})") from error


def _anatomy(run: Call, tokens: Int[Tensor, "1 pos"]) -> Anatomy:
    attending = [call for call in run.walk() if call.attended]
    if not attending and _claims_attention(run.module):
        raise UnsupportedModel("it has no attention that goes through transformers' attention interface")
    lists = [path for path, part in run.module.named_modules() if isinstance(part, nn.ModuleList)]
    path = next((path for path in lists if all(call.path.startswith(f"{path}.") for call in attending)), None)
    blocks = [call for call in run.walk() if call.path.rpartition(".")[0] == path]
    if path is None or [call.module for call in blocks] != list(run.module.get_submodule(path)):
        raise UnsupportedModel("it is not one list of blocks that each run once")
    streams = [x for call in blocks for x in (call.given, call.result)]
    if any(x is None or x.shape[:-1] != tokens.shape for x in streams):
        raise UnsupportedModel("its blocks do not pass on a single residual stream")
    bypass = _bypass(run, blocks)
    layers = tuple(_layer(call, attending) for call in blocks)
    if not any(layer.heads or layer.mixer for layer in layers):
        raise UnsupportedModel("it has no attention that goes through transformers' attention interface")
    later = run.walk()[run.walk().index(blocks[-1].walk()[-1]) + 1 :]
    head = next((call for call in later if call.module is run.module.get_output_embeddings()), run)
    norms = [call for call in later if call is not head and same(call.given, blocks[-1].result)]
    final = next((call.path for call in norms if same(call.result, head.given)), None)
    body = set(getattr(run.module, "base_model", run.module).modules())
    closing = next((call.path for call in norms if call.module in body and not _has_matrices(call)), None)
    return Anatomy(path, layers, final, closing, bypass)


def _claims_attention(module: Any) -> bool:
    """Whether a model seems to attend in code of its own, which must not be taken for a mixer. Mamba does not."""
    named = any(word in type(part).__name__.lower() for part in module.modules() for word in ("attention", "attn"))
    return named or hasattr(getattr(module, "config", None), "num_attention_heads")


def _bypass(run: Call, blocks: Sequence[Call]) -> str | None:
    """Each block must take what the last one gave. A bypass is allowed only where the fused engine never runs."""
    changed = [before for before, after in pairwise(blocks) if not same(before.result, after.given)]
    if not changed:
        return None
    if changed == [blocks[0]] and not uses_interface(run.module):
        for call in run.walk():
            if same(call.given, blocks[0].given) and same(call.result, blocks[1].given):
                return call.path
    raise UnsupportedModel("it changes the residual stream between its blocks")


def _layer(block: Call, attending: Sequence[Call]) -> Layer:
    own = [call for call in block.walk() if call.attended]
    if len(own) > 1:
        raise UnsupportedModel(f"{block.path} attends more than once")
    heads = _heads(own[0], block, attending) if own else None
    others = [child for child in block.inner if not any(call.attended for call in child.walk())]
    mixers = [child for child in others if child.inner and _mixes_tokens(child)]
    if len(mixers) > 1:
        raise UnsupportedModel(f"{block.path} has more than one mixer")
    later = block.inner[max((i + 1 for i, child in enumerate(block.inner) if child not in others), default=0) :]
    mlp = _mlp([child for child in later if child not in mixers], block, own[0] if own else None)
    mixer = None
    if mixers:
        mixer = Sublayer(_inlet(mixers[0], block), _chain(mixers[0], block.inner)[-1].path, outputs=mixers[0].outputs)
    embedding = _embedding(block, mlp) if mlp else None
    return _scaled(Layer(block.path, heads, mlp, mixer, embedding, block.outputs), block)


def _inlet(call: Call, block: Call) -> Inlet:
    """The inlet of a module that reads the block's input."""
    norms = [child for child in block.inner if not child.inner and same(child.given, block.given)]
    return Inlet((call.path,), next((norm.path for norm in norms if same(norm.result, call.given)), None))


def _embedding(block: Call, mlp: Mlp) -> Sublayer | None:
    """What a block computes with further weight matrices after its MLP."""
    ends = [index for index, child in enumerate(block.inner) if any(call.path == mlp.exit for call in child.walk())]
    rest = block.inner[ends[-1] + 1 :]
    if not any(map(_has_matrices, rest)) or {_width(rest[0].given), _width(rest[-1].result)} != {_width(block.given)}:
        return None
    return Sublayer(Inlet((rest[0].path,)), rest[-1].path)


def _heads(attention: Call, block: Call, attending: Sequence[Call]) -> Heads:
    attended = attention.attended
    assert attended is not None
    if unknown := [name for name, value in attended.options.items() if name not in _OPTIONS and torch.is_tensor(value)]:
        raise UnsupportedModel(f"its attention takes {unknown[0]}, which ours does not know")
    calls = block.walk()
    after = [call for call in attention.inner if call.after_attention]
    after += calls[calls.index(attention.walk()[-1]) + 1 :]
    z = attended.z.flatten(-2)
    outs = [call for call in after if is_projection(call.module) and not same(call.given, attention.given)]
    if not outs or (_width(outs[0].given), _width(outs[0].result)) != (_width(z), _width(block.given)):
        raise UnsupportedModel(f"the heads of {block.path} do not go through one output projection")
    axes = {Kind.HEAD: (attended.z.shape[2], attended.z.shape[3])}
    qkv: dict[Kind, Columns] = {}
    plain = same(outs[0].given, z)
    for kind, x, used in zip(QKV, attended.qkv, attended.columns, strict=True):
        if len(used) == 1 and (found := _columns(*used.popitem(), x.shape[1] * x.shape[3])):
            qkv[kind], axes[kind] = found, (x.shape[1], x.shape[3])
            projected: Any = next(call.result for call in attention.inner if call.path == found.path)
            plain &= same(found.of(projected).flatten(-2), x.transpose(1, 2).flatten(-2))
    needs_scores = any(attended.options.get(name) is not None for name in ("softcap", "s_aux"))
    keys = {call.attended.qkv[1].data_ptr(): call.path for call in reversed(attending) if call.attended}
    first_user = keys[attended.qkv[1].data_ptr()]
    keys_from = None if first_user == attention.path else first_user
    if len(set(qkv.values())) < (1 if keys_from else 3):
        qkv, axes = {}, {Kind.HEAD: axes[Kind.HEAD]}
    elif gate := _gate(outs[0], qkv, axes[Kind.HEAD][0]):
        qkv[Kind.GATE], axes[Kind.GATE] = gate
    plain &= qkv.keys() == set(QKV)
    scaling = attended.options.get("scaling") or attended.qkv[0].shape[-1] ** -0.5
    plain, inlet = plain and not needs_scores, None if qkv else _inlet(attention, block)
    return Heads(
        attention.path, qkv, outs[0].path, axes, scaling, plain, needs_scores, keys_from, inlet, attention.outputs
    )


def _gate(out: Call, qkv: dict[Kind, Columns], heads: int) -> tuple[Columns, tuple[int, int]] | None:
    """The columns of a projection that reach the output projection past attention, and their axes."""
    if len(out.columns) != 1:
        return None
    ((path, used),) = out.columns.items()
    count = int(used.sum())
    found = _columns(path, used, count)
    return None if found is None or found in qkv.values() or count % heads else (found, (heads, count // heads))


def _columns(path: str, used: Tensor, count: int) -> Columns | None:
    """The used columns as a slice of equal groups, if there are `count` of them and they are laid out so."""
    columns = used.nonzero()[:, 0].tolist()
    groups = 1 + sum(after != before + 1 for before, after in pairwise(columns))
    if len(columns) != count or len(used) % groups:
        return None
    found = Columns(path, groups, columns[0], columns[0] + count // groups, len(used))
    return found if found.of(torch.arange(len(used), device="cpu")).flatten().tolist() == columns else None


def _mixes_tokens(call: Call) -> bool:
    """Whether a change to the first token reaches the second token's output."""
    x: Any = call.given
    if x is None or x.ndim != 3 or call.result is None or call.again is None or not _has_matrices(call):
        return False
    changed = torch.cat([x[:, -1:], x[:, 1:]], 1)
    try:
        with torch.inference_mode(False), torch.no_grad():
            result = call.again(changed)
    except RuntimeError:
        return False
    # A mixture of experts rounds differently when a token goes to another expert, so this is no test of equality.
    allowed = rounding(precision_of(call.module, result.dtype))
    return result.shape[:2] == x.shape[:2] and not distance(result[:, 1:2], call.result[:, 1:2]) <= allowed


def _has_matrices(call: Call) -> bool:
    weights = call.module.parameters()
    return any(is_projection(part) for part in call.module.modules()) or any(weight.ndim > 1 for weight in weights)


def _mlp(children: list[Call], block: Call, attention: Call | None) -> Mlp | None:
    """`children` are what the block calls after attention."""
    d_model = _width(block.given)
    heavy = [child for child in children if _has_matrices(child)]
    if not heavy:
        return None
    whole = list(takewhile(lambda call: not is_projection(call.module), heavy)) or heavy[: len(heavy) == 1]
    if len(whole) > 1 and _width(whole[0].result) == d_model and any(map(_has_experts, whole)):
        # The block calls its experts and a dense MLP itself. A norm of their sum shows what they write together.
        rest = takewhile(lambda call: not is_projection(call.module), children[children.index(whole[-1]) + 1 :])
        norms = [call for call in rest if not same(call.result, block.result) and not same(call.given, call.result)]
        if norms:
            stream = _chain(whole[0], block.inner)[0].given
            return Mlp(norms[-1].path, inlet=Inlet(tuple(call.path for call in children if same(call.given, stream))))
        before = _chain(whole[0], block.inner)[:-1] if same(whole[0].given, whole[-1].given) else []
        steps = tuple(call.path for call in [*before, whole[-1]]) if before else ()
        return Mlp(whole[-1].path, steps, beside=whole[0].path)
    if len(whole) == 1 and _width(whole[0].result) == d_model:
        body, calls = whole[0], block.inner
        down = None if _has_experts(body) or len(_projections(body)) < 2 else _projections(body)[-1]
    else:  # the block calls the MLP's projections itself, as in OPT, or from two modules, as in BERT
        downs = [call for child in heavy for call in _projections(child)][1:]
        down = next((call for call in downs if _width(call.result) == d_model), None)
        if down is None:
            return None
        body, calls = down, [call for call in block.walk() if not call.inner]
    chain = _chain(body, [call for call in calls if call is body or not same(call.given, call.result)])
    if _norms_the_stream(chain, block):
        chain = chain[1:]
    shares_norm = attention is not None and not _has_matrices(chain[0]) and same(chain[0].result, attention.given)
    shares_norm &= block.walk().index(chain[0]) < block.walk().index(attention or block)
    return Mlp(
        exit=chain[-1].path,
        steps=tuple(call.path for call in chain),
        entry=next(call.path for call in chain if _has_matrices(call)),
        shares_norm=shares_norm,
        parallel=attention is not None and same(chain[0].given, block.given),
        down=None if down is None else down.path,
        neurons=0 if down is None else _width(down.given),
    )


def _chain(body: Call, calls: list[Call]) -> list[Call]:
    """`body`, after the calls that its input came straight out of, and before a norm that takes its output."""
    chain = [body]
    while source := _last(call for call in calls[: calls.index(chain[0])] if same(call.result, chain[0].given)):
        chain.insert(0, source)
    following = calls[calls.index(body) + 1 :]
    return chain + [call for call in following if same(call.given, body.result) and not _has_matrices(call)][:1]


def _norms_the_stream(chain: list[Call], block: Call) -> bool:
    """Whether the MLP's output is added to that of its first step, which is then the stream's own norm, as in BERT."""
    normed, written = chain[0].result, chain[-1].result
    if _has_matrices(chain[0]) or normed is None or written is None or normed.numel() != written.numel():
        return False
    total = normed + written.reshape(normed.shape).to(normed)
    return any(same(call.given, total) for call in block.walk())


def _scaled(layer: Layer, block: Call) -> Layer:
    """The layer with the multiples of its outputs that the block adds, which are not 1 in Granite, for example."""
    mlp, mixer = layer.mlp, layer.mixer
    results: dict[str | None, Any] = {call.path: call.result for call in block.walk()}
    written = {Kind.HEAD: results[layer.heads.out]} if layer.heads else {}
    if mixer:
        written[Kind.MIXER] = results[mixer.exit]
    if mlp:
        written[Kind.MLP] = results[mlp.exit] + (results[mlp.beside].view_as(results[mlp.exit]) if mlp.beside else 0)
    stream: Any = block.given
    found = multiples(stream, results[block.path], list(written.values()), vars(block.module).values())
    if found is None:  # the block's output is no plain sum, so nothing shows that two outputs are just added
        if mlp and mlp.beside:
            return replace(layer, mlp=None)
        return replace(layer, mlp=_relative(mlp, block)) if mlp and mlp.steps else layer
    scales = dict(zip(written, found, strict=True))
    mlp, mixer = mlp and replace(mlp, scale=scales[Kind.MLP]), mixer and replace(mixer, scale=scales[Kind.MIXER])
    return replace(layer, mlp=mlp, mixer=mixer)


def _relative(mlp: Mlp, block: Call) -> Mlp:
    """If the block takes a weighted sum of the stream and the MLP's output, the MLP's scale is the weights' ratio."""
    calls = {call.path: call for call in block.walk()}
    stream, written, after = cast(list[Tensor], [calls[mlp.steps[0]].given, calls[mlp.exit].result, block.result])
    weights = fitted(after, [stream, written])
    if weights is None or abs(weights[1] - weights[0]) <= rounding(after.dtype) * abs(weights[0]):
        return mlp
    return replace(mlp, scale=weights[1] / weights[0])


def fitted(total: Tensor, parts: Sequence[Tensor]) -> list[float] | None:
    """The numbers with which `parts` add up to `total`, if there are any and the first is not 0."""
    columns, wanted = torch.stack([part.cpu().double().flatten() for part in parts], 1), total.cpu().double().flatten()
    weights = torch.linalg.lstsq(columns, wanted).solution
    return weights.tolist() if weights[0] and distance(columns @ weights, wanted) <= rounding(total.dtype) else None


def _has_experts(call: Call) -> bool:
    listed = any(isinstance(part, nn.ModuleList) for part in call.module.modules())
    return listed or any(weight.ndim > 2 for weight in call.module.parameters())


def _projections(call: Call) -> list[Call]:
    return [inner for inner in call.walk() if is_projection(inner.module)]


def _last(calls: Iterable[Call]) -> Call | None:
    return next(reversed(list(calls)), None)


def _width(x: Tensor | None) -> int:
    return 0 if x is None else x.shape[-1]
