"""What heads can do, by their weights (Elhage et al. 2021, "A Mathematical Framework for Transformer Circuits").

With row vectors, a head moves `x -> x OV`, where OV = W_V W_O, and scores its keys by QK = W_Q W_K^T.

    composition(early, late) = |OV_early B_late| / (|OV_early| |B_late|), in Frobenius norms
    copying(head) = sum of the eigenvalues of W_E OV W_U / sum of their absolute values

B is the later head's QK for its queries, the transpose of that for its keys, and its OV for its values. Every norm on
the way is folded in: its gain, and for a LayerNorm its centring. Its divisor differs from token to token, and is left
out. So are the biases, and a rotary embedding, which makes QK that of a query and a key at the same position.

The baseline is the same score after a random rotation of what the heads write.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.results import Scores
from circuits.results.statistics import percentiles, without_interval
from circuits.runs import Run
from interventions.core.errors import UnsupportedModel, check_choice
from interventions.core.sites import QKV, Kind, Point, Site
from interventions.model import Model, Runner, hook_name, name_of, without_user_hooks
from interventions.model.running.hook_points import at_point
from interventions.model.stream import Stream, stream_of, writers_of
from interventions.spaces import space_of
from interventions.tensors.devices import full_precision, own_turn
from interventions.tensors.layers import Norm, widen

Factors = Float[Tensor, "head d_head d_model"]  # for each head, some directions of the stream

_INPUTS = {"q": "queries", "k": "keys", "v": "values"}
_TOKENS = 2048  # of the vocabulary, at once
_ROTATIONS = 4  # for the baseline of copying, which has only one score for each head


@own_turn()
@torch.no_grad()
@full_precision()
def composition(model: Model, kind: str = "k", *, seed: int = 0, progress: bool = True) -> Scores:
    """How much of what each head writes is read by each later head's queries, keys or values: `"q"`, `"k"` or `"v"`.

    The scores are from 0 to 1, and are named as edges, such as `a4.h11->a5.h5<k>`. A key or a value that several heads
    share has one score, for all their matrices side by side. `settings["baseline"]` has the mean for random directions,
    and the range of 95% of them.
    """
    check_choice("kind", kind, _INPUTS)
    run, stream = Run("composition", model, {"seed": seed, "progress": progress}), _plain_stream(model)
    layers, reads = stream.shape.attending, Kind[kind.upper()]
    if len(layers) < 2:
        raise UnsupportedModel(f"{name_of(model)} has only one layer of heads, so none reads another. Use copying.")

    names, scores, written = [], [], dict[int, Factors]()
    with run.progress("Composition", sum(range(len(layers)))) as bar:
        for layer in range(stream.shape.n_layers):
            if layer in layers:
                reader, norm = _reader(stream, layer, reads), stream.projection(Point(layer, reads)).norm
                for early, factors in written.items():
                    scores.append(_overlap(_centred(factors, norm), reader).flatten())
                    names += _edges(Point(early, Kind.HEAD), len(factors), Point(layer, reads), len(reader))
                    bar.update()
                if layer == layers[-1]:
                    (rotation,) = _rotations(reader, run.seed, 1)
                    by_chance = torch.cat(
                        [_overlap(_centred(each @ rotation, norm), reader) for each in written.values()]
                    )
                written[layer] = _root(_reading(stream, Point(layer, Kind.V), by_query_head=True)) @ _writing(
                    stream, layer
                )
            written = {early: _onward(stream, layer, factors) for early, factors in written.items()}

    meaning = f"The share of what the earlier head writes that the later head's {_INPUTS[kind]} can read."
    return _scores(run, names, torch.cat(scores), by_chance, f"{kind}-composition", meaning, graph=stream.graph.saved)


@own_turn()
@torch.no_grad()
@full_precision()
def copying(model: Model, *, through_mlp: bool = True, seed: int = 0, progress: bool = True) -> Scores:
    """Whether each head raises the logit of the very token that it attends to, up to 1, or lowers it, down to -1.

    It follows the path from the embedding through the head to the logits, which are measured from their mean.
    `settings["baseline"]` is as in `composition`.

    Args:
        through_mlp: After the first layer, take a token's embedding with what the first MLP adds to it. Later heads
            read mostly that (McDougall et al. 2023, arXiv 2310.04625). False is the original definition, by which
            GPT-2's negative name mover 11.10 seems to copy.
    """
    run, stream = Run("copying", model, {"seed": seed, "progress": progress}), _plain_stream(model)
    run.settings["through_mlp"] = bool(through_mlp)
    loop, *extended = _loops(run, stream, through_mlp)
    scores, by_chance, layers = [], [], range(stream.shape.n_layers)
    rotations = list(_rotations(loop, run.seed, _ROTATIONS))
    for layer in layers:
        if layer in stream.shape.attending:
            writing = _writing(stream, layer)
            for later in layers[layer:]:
                writing = _onward(stream, later, writing)
            back = loop @ _reading(stream, Point(layer, Kind.V), by_query_head=True).mT
            scores.append(_positivity(writing @ back))
            by_chance += [_positivity(writing @ rotation @ back) for rotation in rotations]
        loop = extended.pop() if extended else _onward(stream, layer, loop)

    space = space_of(model, "heads")
    meaning = "At 1 a head raises the logit of the token that it attends to, and at -1 it lowers it."
    return _scores(
        run, list(space.names), torch.cat(scores), torch.cat(by_chance), "copying", meaning, **Scores.scope(space)
    )


def _loops(run: Run, stream: Stream, through_mlp: bool) -> list[Float[Tensor, "d_model d_model"]]:
    """W_U W_E, for the tokens' embeddings and then for those after the first MLP.

    Between W_O and W_V, it has the eigenvalues of W_E OV W_U that are not zero.
    """
    shape, unembedding = stream.shape, writers_of(run.model)[1]
    if shape.labels:
        raise UnsupportedModel(f"{name_of(run.model)} is a classifier, so it has no logits of tokens. Use composition.")
    assert unembedding.norm is not None
    logits, runner = unembedding.ending.unembedding.weight.T[: shape.d_vocab], Runner(run.model)
    mean = widen(logits).mean(0)
    first, second = (hook_name(Point(layer, Kind.RESIDUAL), shape) for layer in (0, 1))
    silent = []
    if 0 in shape.attending:  # its heads write only their biases, which TransformerLens may have folded away
        values, point = stream.projection(Point(0, Kind.V)), Point(0, Kind.HEAD)
        count = len(values.matrices)
        biases = values(values.matrices.new_zeros(count, 1, shape.d_model), range(count))
        biases = biases.repeat_interleave(shape.axes(point)[0] // count, 0)[:, 0]
        silent = [at_point(point, shape, lambda z: biases.to(z).expand_as(z).clone())]
    loops = [widen(stream.like).new_zeros(shape.d_model, shape.d_model) for _ in range(1 + through_mlp)]
    with without_user_hooks(run.model), run.progress("Embedding the vocabulary", len(logits)) as bar:
        for ids in torch.arange(len(logits), device=stream.like.device)[:, None].split(_TOKENS):
            real = torch.ones_like(ids, dtype=torch.bool)
            # The first position is often special, so a token is embedded at the second.
            embedded = [runner(ids.repeat(1, 2), real.repeat(1, 2), until=first)[:, 1:]]
            if through_mlp:
                pinned = first, lambda live, hook, own=embedded[0]: own.clone()
                embedded.append(runner(ids, real, [pinned, *silent], until=second))
            own = widen(logits[ids[:, 0].to(logits.device)]) - mean
            directions = _centred(_gained(own, unembedding.norm), unembedding.norm).to(loops[0])
            for loop, each in zip(loops, embedded, strict=True):
                loop += directions.T @ each[:, 0].to(loop)
            bar.update(len(ids))
    return loops


def _plain_stream(model: Model) -> Stream:
    stream = stream_of(model)
    shape = stream.shape
    for point in (Point(layer, kind) for layer in shape.attending or [0] for kind in QKV):
        if not shape.axes(point)[0]:
            raise UnsupportedModel(
                f"The heads of {name_of(model)} have no matrices of their own. {shape.why_not(point)}"
            )
    return stream


def _reading(stream: Stream, point: Point, by_query_head: bool = False) -> Factors:
    """The directions that a layer's queries, keys or values read. A shared one may be repeated for all its heads."""
    projection = stream.projection(point)
    matrices = widen(projection.matrices).to(stream.like.device)
    after = stream.head_norm(point)
    if after.weight is not None and after.weight.shape == (
        len(matrices) * projection.d_head,
    ):  # one norm for all heads
        joined = matrices.transpose(0, 1).flatten(1)
        matrices = _gained(_centred(joined, after), after).unflatten(1, (len(matrices), -1)).transpose(0, 1)
    else:
        matrices = _gained(_centred(matrices, after).transpose(0, 1), after).transpose(0, 1)
    factors = _centred(_gained(matrices.mT, projection.norm), projection.norm)
    heads = stream.shape.axes(Point(point.layer, Kind.HEAD))[0]
    return factors.repeat_interleave(heads // len(factors), 0) if by_query_head else factors


def _writing(stream: Stream, layer: int) -> Factors:
    """The directions that a layer's heads add to the stream."""
    point = Point(layer, Kind.HEAD)
    writer = stream.writers[point]
    assert writer.projection is not None
    weight = widen(writer.projection().weight).to(stream.like.device)
    factors = _gained(weight.T, stream.head_norm(point)).T.unflatten(0, stream.shape.axes(point))
    return _gained(_centred(factors, writer.norm), writer.norm) * writer.scale


def _onward(stream: Stream, layer: int, directions: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
    """What a post-norm layer makes of these directions of the stream. Other layers leave them as they are."""
    for point, norm in stream.chain.norms.items():
        if point.layer == layer:
            directions = _gained(_centred(directions, norm), norm)
    return directions


def _reader(stream: Stream, layer: int, kind: Kind) -> Factors:
    """For each of a layer's queries, keys or values, a narrow matrix that reads from the stream just what B does."""
    own = _reading(stream, Point(layer, kind))
    if kind is Kind.V:
        partners = _centred(_writing(stream, layer), stream.projection(Point(layer, kind)).norm)
    else:
        partners = _reading(stream, Point(layer, Kind.K if kind is Kind.Q else Kind.Q), by_query_head=True)
    side_by_side = partners.unflatten(0, (len(own), -1)).transpose(1, 2).flatten(2)
    return _root(side_by_side) @ own


def _root(factors: Float[Tensor, "head d_head width"]) -> Float[Tensor, "head d_head d_head"]:
    """A square matrix R that can stand for the transpose F of these in a norm: |R X| = |F X| for every X."""
    return torch.linalg.qr(factors.mT.cpu(), mode="r").R.to(factors.device)


def _overlap(writers: Factors, readers: Factors) -> Float[Tensor, "writer reader"]:
    products = (writers.flatten(0, 1) @ readers.flatten(0, 1).T).view(*writers.shape[:2], *readers.shape[:2])
    sizes = writers.norm(dim=(1, 2))[:, None] * readers.norm(dim=(1, 2))
    return (products.norm(dim=(1, 3)) / sizes).nan_to_num()  # a head whose weights are zero composes with none


def _positivity(matrices: Float[Tensor, "head d_head d_head"]) -> Float[Tensor, " head"]:
    eigenvalues = torch.linalg.eigvals(matrices.cpu().double())
    return (eigenvalues.real.sum(1) / eigenvalues.abs().sum(1)).nan_to_num()


def _centred(directions: Float[Tensor, "... width"], norm: Norm) -> Float[Tensor, "... width"]:
    return directions - directions.mean(-1, keepdim=True) if norm.centres else directions


def _gained(directions: Float[Tensor, "... width"], norm: Norm) -> Float[Tensor, "... width"]:
    return directions if norm.weight is None else directions * norm.weight.to(directions)


def _rotations(like: Float[Tensor, "... d_model"], seed: int, count: int) -> Iterator[Tensor]:
    rng = np.random.default_rng(seed)
    for _ in range(count):
        q, r = torch.linalg.qr(torch.from_numpy(rng.standard_normal((like.shape[-1],) * 2, dtype=np.float32)))
        yield (q * r.diagonal().sign()).to(like)


def _edges(writers: Point, count: int, readers: Point, units: int) -> list[str]:
    return [f"{Site(writers, head)}->{Site(readers, unit)}" for head in range(count) for unit in range(units)]


def _scores(
    run: Run, names: list[str], values: Tensor, by_chance: Tensor, metric: str, meaning: str, **scope: Any
) -> Scores:
    values, by_chance = values.cpu().double(), by_chance.cpu().double().flatten()
    low, high = percentiles(by_chance.numpy()).tolist()
    baseline, best = {"mean": float(by_chance.mean()), "low": low, "high": high}, int(values.argmax())
    about = run.provenance({"metric": metric}, baseline=baseline)
    about["settings"].pop("hooks", None)  # they change no weight
    words = {
        "title": f"{metric.capitalize()} scores of {about['model']}, from its weights",
        "finding": f"{names[best]} has the largest score: {values[best]:.3f}.",
        "notes": [
            f"Random directions score {baseline['mean']:z.3f} on average, with 95% from {low:.3f} to {high:.3f}.",
            "The weights show what a head can do. For what it does on a task, patch it.",
        ],
        "columns": {"score": meaning},
    }
    fields = without_interval(values) | scope | about
    return Scores(tuple(names), orientation=1, importance=True, words=words, **fields)
