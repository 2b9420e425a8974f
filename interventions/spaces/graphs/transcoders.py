"""The features of transcoders as the units of an attribution graph (Ameisen et al. 2025, "Circuit Tracing").

A transcoder's features read the input of one MLP, and predict its output. Those of a cross-layer transcoder also write
to the outputs of later MLPs. An edge ends at a feature's pre-activation, which is its activation while it is active.

Published sets take tens of gigabytes. So their weights stay as they were loaded, which may be mapped from their files
in half precision, and only the decoders' rows of active features are ever read.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interventions.core.errors import UnsupportedModel
from interventions.core.sites import Kind, Point
from interventions.engines.frozen.backward import Frozen, Gradients, product
from interventions.engines.frozen.tape import mlp_input
from interventions.model import Model, is_processed, name_of, shape_of
from interventions.model.stream import neuron_writers
from interventions.model.stream.writers import through_held
from interventions.spaces.features.attached import Attached
from interventions.spaces.features.dictionary import Dictionary
from interventions.spaces.graphs.nodes import Basis, Units
from interventions.tensors.layers import NO_NORM, Linear, Norm, widen

_FEATURES_AT_ONCE = 8192  # rows of an encoder that are converted to the run's type together
_NUMBERS = 2**25  # pre-activations that are held together
_TOKENS_AT_ONCE = 16  # these share one product with the decoder's rows of all their features


@dataclass(frozen=True)
class Output:
    """What a layer's transcoder adds to one MLP's output: `((a + shift) * gain) @ decoder + skip @ x + offset`.

    `a` are the active features, and `x` is the transcoder's input.
    """

    decoder: Float[Tensor, "feature d_model"]
    offset: Float[Tensor, " d_model"] | None = None
    skip: Float[Tensor, "d_model d_model"] | None = None
    shift: Float[Tensor, " feature"] | None = None
    gain: Float[Tensor, " feature"] | None = None

    def directions(self, features: Int[Tensor, " n"], like: Tensor) -> Float[Tensor, "n d_model"]:
        rows = _rows(self.decoder, features, like)
        return rows if self.gain is None else rows * _rows(self.gain, features, like)[:, None]

    def amounts(self, features: Int[Tensor, " n"], activations: Float[Tensor, " n"]) -> Float[Tensor, " n"]:
        return activations if self.shift is None else activations + _rows(self.shift, features, activations)


@dataclass(frozen=True)
class Transcoder:
    """The features of one layer. `outputs` starts with that layer's MLP, and may go on with the following ones.

    A feature is `factor * encoder . x + bias` where that is above `threshold`, and among the `k` largest if there is a
    `k`. `grouped` and `reads` are as in a `Dictionary`.
    """

    encoder: Float[Tensor, "feature d_model"]
    bias: Float[Tensor, " feature"]
    outputs: tuple[Output, ...]
    reads: str
    threshold: Float[Tensor, " feature"] | float = 0.0
    k: int | None = None
    grouped: bool = False
    factor: float = 1.0

    def encode(self, x: Float[Tensor, "token d_model"]) -> Float[Tensor, "token feature"]:
        pieces = [Linear(piece.to(x.device).T)(x) for piece in self.encoder.split(_FEATURES_AT_ONCE)]
        found = torch.cat(pieces, 1).mul_(self.factor).add_(self.bias.to(x))
        if not found.sum().isfinite():
            raise ValueError("A transcoder's encoder gives NaN or infinity. Use a checkpoint that has sound weights.")
        active = found > (self.threshold.to(x) if isinstance(self.threshold, Tensor) else self.threshold)
        if self.k is not None:
            groups = found.unflatten(1, (self.k if self.grouped else 1, -1))
            largest = groups.topk(1 if self.grouped else self.k, sorted=False).indices
            active &= torch.zeros_like(groups, dtype=torch.bool).scatter_(2, largest, True).flatten(1)
        return found.masked_fill_(~active, 0)


def _rows(weight: Tensor, features: Int[Tensor, " n"], like: Tensor) -> Tensor:
    return weight[features.to(weight.device)].to(like)


@dataclass(frozen=True, eq=False, repr=False)
class Transcoders:
    """Transcoders for a model's MLPs, by layer. `circuits.Transcoders` adds the way to load them.

    Attributes:
        before_norm: Whether they predict an MLP's own output, before any norm or factor that the block applies to it.
        hook_normalized: Whether their input is known only by that hook's name, which is unclear for a LayerNorm.
        dictionaries: Those that they were made of, if any. These know their labels, and what they were trained on.
    """

    layers: Mapping[int, Transcoder]
    before_norm: bool = False
    hook_normalized: bool = False
    dictionaries: tuple[Dictionary, ...] = ()

    def __repr__(self) -> str:
        kind = "cross-layer" if any(len(each.outputs) > 1 for each in self.layers.values()) else "per-layer"
        features = sum(len(each.encoder) for each in self.layers.values())
        return f"<{kind} transcoders: {features:,} features in {len(self.layers)} layers>"

    @cached_property
    def digest(self) -> str:
        """A hash by which a graph knows them again. It covers the biases, and the first row of each matrix."""
        found = hashlib.sha256(repr(self.before_norm).encode())
        for layer, each in sorted(self.layers.items()):
            found.update(repr((layer, each.reads, each.k, each.grouped)).encode())
            for weight in each.bias, each.encoder[0], *(output.decoder[0] for output in each.outputs):
                found.update(weight.detach().cpu().float().numpy().tobytes())
        return found.hexdigest()[:10]


def transcoders_for(model: Model, given: object) -> Transcoders:
    """The user's `transcoders=`, which may also be some dictionaries, once they are known to be for such a model."""
    if isinstance(given, Transcoders) and given.dictionaries:
        given = given.dictionaries
    if isinstance(given, Transcoders):
        if is_processed(model):
            raise UnsupportedModel(
                f"TransformerLens has folded or centred the weights of {name_of(model)}, which changes what the "
                "transcoders read. Load the model with circuits.load, which leaves its weights as they are."
            )
        _check_sizes(model, given)
        return given
    listed = [given] if isinstance(given, Dictionary) else given
    if not isinstance(listed, list | tuple) or not listed or not all(isinstance(each, Dictionary) for each in listed):
        raise TypeError(
            f"transcoders must be circuits.Transcoders or a list of dictionaries, not {given!r:.80}. Open a folder "
            "or a name on the hub with circuits.Transcoders.load."
        )
    return of_dictionaries(listed, model)


def of_dictionaries(dictionaries: Sequence[Dictionary], model: Model | None = None) -> Transcoders:
    """With a `model`, each dictionary is first set up to read there the tensor that it was trained on."""
    layers: dict[int, Transcoder] = {}
    for dictionary in dictionaries:
        if dictionary.reads is None:
            raise ValueError(
                f"The dictionary at {dictionary.site} is a sparse autoencoder, and an attribution graph needs "
                "transcoders. Use neurons, or circuits.feature_edges for the edges between autoencoders."
            )
        if dictionary.normalise != "none":
            raise ValueError(
                f"The transcoder at {dictionary.site} rescales each token ({dictionary.normalise}), so its features "
                "are no linear functions of the stream. Use transcoders that were trained without that."
            )
        if dictionary.point.layer in layers:
            raise ValueError(f"There are two transcoders for {dictionary.site}. Give one for each MLP.")
        fitted = dictionary if model is None else Attached(model, dictionary, has_prompts=True).dictionary
        encoder, bias, threshold, decoder, offset, skip = fitted.weights
        if fitted.centres_input:
            encoder = encoder - encoder.mean(1, keepdim=True)
        outputs = (Output(decoder, offset, skip),)
        layers[fitted.point.layer] = Transcoder(
            encoder, bias, outputs, str(fitted.reads), threshold, fitted.k, fitted.grouped
        )
    return Transcoders(layers, dictionaries=tuple(dictionaries))


def _check_sizes(model: Model, transcoders: Transcoders) -> None:
    shape, remedy = shape_of(model), "Use the model that they were trained on."
    for layer, each in transcoders.layers.items():
        if (width := each.encoder.shape[1]) != shape.d_model:
            raise ValueError(
                f"The transcoders have a width of {width}, but {name_of(model)} has {shape.d_model}. {remedy}"
            )
        for written in range(layer, layer + len(each.outputs)):
            if Point(written, Kind.MLP) not in shape.points(Kind.MLP):
                raise ValueError(f"The transcoders predict m{written}, which {name_of(model)} does not have. {remedy}")


class _Active(NamedTuple):
    """The active features of a few neighbouring tokens. Each is `features[column]` at the token `first + token`."""

    first: int
    features: Int[Tensor, " distinct"]
    token: Int[Tensor, " active"]
    column: Int[Tensor, " active"]
    activation: Float[Tensor, " active"]

    def spread(self, values: Float[Tensor, "*variant active"], tokens: int) -> Float[Tensor, "*variant token distinct"]:
        dense = values.new_zeros(*values.shape[:-1], tokens, len(self.features))
        dense[..., self.token, self.column] = values
        return dense


class Features(Basis):
    """A layer that has no transcoder has only error nodes.

    Attributes:
        missed: For each layer that `scored` has finished, what all the features together leave of its MLP's output.
    """

    def __init__(self, frozen: Frozen, start: int, transcoders: Transcoders) -> None:
        super().__init__(frozen, start)
        self.transcoders = transcoders.layers
        self._norms = {layer: self._input_norm(layer) for layer in self.transcoders}
        if transcoders.hook_normalized and any(norm.centres for norm in self._norms.values()):
            raise ValueError(
                "The transcoders read ln2.hook_normalized. For a LayerNorm, TransformerLens 2 has that after the gain "
                "and bias, and later versions before them. Load them with reads='mlp_input' for the first, or with "
                "reads='normalised'. The right one gives the lower graph.settings['squared_error']."
            )
        self._after = neuron_writers(self.tape.engine.model) if transcoders.before_norm else {}
        self._active = {layer: list(self._encoded(layer)) for layer in self.transcoders}
        self.missed: dict[int, Float[Tensor, "pos d_model"]] = {}
        # For each piece of `_active`: the gradients at its activations, and the products with what they write.
        self._found: dict[tuple[int, int], Float[Tensor, "2 variant active"]] = {}
        self._last_scored = -1

    def _input_norm(self, layer: int) -> Norm:
        reads = self.transcoders[layer].reads
        if reads == "stream":
            return NO_NORM
        try:
            norm = self.tape.engine.stream.mlp_norm(layer)
        except UnsupportedModel as error:
            raise UnsupportedModel(f"A transcoder reads its MLP's input as an edge does. {error}") from error
        return replace(norm, weight=None, bias=None) if reads == "normalised" and norm is not NO_NORM else norm

    def _stream(self, layer: int) -> Float[Tensor, "pos d_model"]:
        return self.tape.value(Point(layer, Kind.MLP_IN))

    def _input(self, layer: int) -> Float[Tensor, "pos d_model"]:
        norm, stream = self._norms[layer], self._stream(layer)
        return norm(stream if norm.weight is None else stream.to(norm.weight.device)).detach().to(self.frozen.like)

    def _encoded(self, layer: int) -> Iterator[_Active]:
        transcoder, x, counted = self.transcoders[layer], self._input(layer), self.counted(layer)[:, None]
        step = max(1, _NUMBERS // len(transcoder.encoder) // _TOKENS_AT_ONCE) * _TOKENS_AT_ONCE
        for start in range(0, len(x), step):
            activations = transcoder.encode(x[start : start + step]).mul_(counted[start : start + step])
            for number, some in enumerate(activations.split(_TOKENS_AT_ONCE)):
                token, feature = some.nonzero(as_tuple=True)
                features, column = feature.unique(return_inverse=True)
                yield _Active(start + number * _TOKENS_AT_ONCE, features, token, column, some[token, feature])

    def _writing_to(self, layer: int) -> Iterator[tuple[int, Output]]:
        """The layers whose transcoders write to this one's MLP output, and how."""
        for own, transcoder in self.transcoders.items():
            if own <= layer < own + len(transcoder.outputs):
                yield own, transcoder.outputs[layer - own]

    def _own_output(self, layer: int) -> Float[Tensor, "pos d_model"]:
        """The input of a norm after the MLP."""
        projection = self._after[layer].projection
        assert projection is not None
        return product(self.tape.value(Point(layer, Kind.NEURON)), projection())

    def _added(self, layer: int, predicted: Float[Tensor, "n d_model"], positions: Tensor | slice) -> Tensor:
        """What the block adds to the stream for a part of what the transcoders predict."""
        if layer not in self._after:
            return predicted
        writer = self._after[layer]
        whole = predicted if writer.norm is NO_NORM else self._own_output(layer)[positions]
        return through_held(writer.norm, predicted, whole) * writer.scale

    def _at_prediction(self, layer: int, at_output: Gradients) -> Gradients:
        """The transpose of `_added`."""
        if layer not in self._after:
            return at_output
        writer = self._after[layer]
        gradients = at_output * writer.scale
        if writer.norm is not NO_NORM:
            writer.norm.pull_back(gradients, self._own_output(layer)[: gradients.shape[1]], frozen=True)
        return gradients

    def _at_stream(self, layer: int, at_input: Gradients) -> Gradients:
        self._norms[layer].pull_back(at_input, self._stream(layer)[: at_input.shape[1]], frozen=True)
        return at_input

    def scored(
        self, layer: int, at_output: Gradients, weights: Float[Tensor, " variant"]
    ) -> tuple[Units, Gradients | None]:
        if layer >= self._last_scored:  # a sweep begins, perhaps after one that ran out of memory
            self._found.clear()
        self._last_scored = layer
        gradients, predicted = self._at_prediction(layer, at_output), torch.zeros_like(at_output[0])
        for own, output in self._writing_to(layer):
            for active in self._active[own]:
                tokens = slice(active.first, active.first + _TOKENS_AT_ONCE)
                directions = output.directions(active.features, gradients)
                amounts = output.amounts(active.features[active.column], active.activation)
                predicted[tokens] += active.spread(amounts, len(predicted[tokens])) @ directions
                slopes = (gradients[:, tokens] @ directions.T)[:, active.token, active.column]
                key = own, active.first
                self._found[key] = self._found.get(key, 0) + torch.stack([slopes, slopes * amounts])
        self.missed[layer] = self.explained(layer) - self._added(layer, predicted, slice(None))
        if not self.missed[layer].sum().isfinite():
            raise ValueError(
                f"The transcoders predict NaN or infinity for m{layer}. Use a checkpoint that has sound weights."
            )
        if layer not in self.transcoders:
            return Units.none(weights), None

        transcoder, units, at_input = self.transcoders[layer], [], torch.zeros_like(at_output)
        for active in self._active[layer]:
            slopes, effects = self._found.pop((layer, active.first))
            own_tokens = at_input[:, active.first : active.first + _TOKENS_AT_ONCE]
            encoder = _rows(transcoder.encoder, active.features, slopes) * transcoder.factor
            own_tokens += active.spread(slopes, own_tokens.shape[1]) @ encoder
            places = active.first + active.token, active.features[active.column]
            units.append(Units.of(layer, *places, active.activation, weights @ effects.abs()))
        return Units.joined(units), self._at_stream(layer, at_input)

    def written(self, units: Units, layer: int) -> tuple[Int[Tensor, " write"], Float[Tensor, "write d_model"]]:
        like = self.frozen.like
        writing, vectors = [units.layer[:0]], [like]
        for own, output in self._writing_to(layer):
            writing.append((units.layer == own).nonzero()[:, 0])
            some = units[writing[-1]]
            amounts = output.amounts(some.index, some.activation.to(like))
            vectors.append(output.directions(some.index, like) * amounts[:, None])
        which = torch.cat(writing)
        return which, self._added(layer, torch.cat(vectors), units.position[which].to(like.device))

    def explained(self, layer: int) -> Float[Tensor, "pos d_model"]:
        rest = torch.zeros_like(self.output(layer))
        for own, output in self._writing_to(layer):
            if output.offset is not None:
                rest += output.offset.to(rest)
            if output.skip is not None:
                rest += Linear(output.skip.to(rest).T)(self._input(own))
        return self.output(layer) - self._added(layer, rest, slice(None))

    def directions(self, units: Units, layer: int) -> Float[Tensor, "unit d_model"]:
        transcoder, like = self.transcoders[layer], self.frozen.like
        directions = _rows(transcoder.encoder, units.index, like) * transcoder.factor
        streams = self._stream(layer)[units.position.to(like.device)]
        self._norms[layer].pull_back(directions[None], streams, frozen=True)
        return directions

    def skipped(self, layer: int, at_output: Gradients) -> Iterator[tuple[int, Gradients]]:
        for own, output in self._writing_to(layer):
            if output.skip is not None:
                at_input = Linear(output.skip.to(at_output), reused=True)(self._at_prediction(layer, at_output))
                yield own, self._at_stream(own, at_input)

    def skipping(
        self, layer: int, parts: Float[Tensor, "n d_model"], positions: Int[Tensor, " n"]
    ) -> Iterator[tuple[int, Float[Tensor, "n d_model"]]]:
        outputs = self.transcoders[layer].outputs if layer in self.transcoders else ()
        for written, output in enumerate(outputs, layer):
            if output.skip is not None:
                read = through_held(self._norms[layer], parts, self._stream(layer)[positions])
                yield written, self._added(written, Linear(output.skip.to(read).T)(read), positions)

    def read_at(self, layer: int) -> Point:
        return mlp_input(self.tape.engine, layer)

    def activations(self, units: Units, layer: int, seen: Float[Tensor, "variant pos width"]) -> Tensor:
        transcoder, norm = self.transcoders[layer], self._norms[layer]
        streams = seen[:, units.position.to(seen.device)]
        x = widen(norm(streams if norm.weight is None else streams.to(norm.weight.device)))
        encoder, bias = (_rows(weight, units.index, x) for weight in (transcoder.encoder, transcoder.bias))
        return torch.linalg.vecdot(x, encoder) * transcoder.factor + bias

    def share_missed(self) -> float:
        """The squared error of the transcoders as a share of the MLPs' squared output, in the median layer."""
        shares = []
        for layer in self.transcoders:
            error, whole = (x.square().sum(1) @ self.counted(layer) for x in (self.missed[layer], self.output(layer)))
            shares.append(error / whole.clamp(min=1e-30))
        return float(torch.stack(shares).median())
