"""A sparse autoencoder or a transcoder: a dictionary of directions, of which a few are active on each token.

    features = keep(encoder . normalise(x) + bias)
    x is about features . decoder + rest(x)

`keep` zeroes what is not above a threshold, and perhaps all but the k largest. That one form covers ReLU, JumpReLU,
top-k and gated dictionaries. `rest` is the decoder's bias, with any skip connection. A transcoder reads an MLP's input
as its x, and predicts that MLP's output.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple, Self, overload
from weakref import WeakSet

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interventions.core.errors import check_choice, check_count
from interventions.core.sites import ERROR, Feature, Kind, place_name, read_place
from interventions.tensors.layers import Linear, widen


@dataclass(frozen=True)
class Active:
    """`values` has a column for each of `features`, which are in ascending order."""

    features: Int[Tensor, " active"]
    values: Float[Tensor, "token active"]

    @staticmethod
    def of(values: Float[Tensor, "token feature"]) -> "Active":
        (features,) = values.abs().sum(0).nonzero(as_tuple=True)
        return Active(features, values.index_select(1, features))

    @staticmethod
    def of_largest(indices: Int[Tensor, "token k"], values: Float[Tensor, "token k"]) -> "Active":
        """From each token's own list of features."""
        features, columns = indices.unique(return_inverse=True)
        return Active(features, values.new_zeros(len(values), len(features)).scatter_(1, columns, values))

    @staticmethod
    def stacked(parts: Sequence["Active"]) -> "Active":
        """The tokens of all the parts, one after another."""
        if len(parts) == 1:
            return parts[0]
        features = torch.cat([part.features for part in parts]).unique()
        return Active(features, torch.cat([part._widened(features) for part in parts]))

    def __sub__(self, other: "Active") -> "Active":
        features = torch.cat([self.features, other.features]).unique()
        places = torch.searchsorted(features, other.features)
        return Active(features, self._widened(features).index_add_(1, places, other.values, alpha=-1))

    def _widened(self, features: Int[Tensor, " more"]) -> Float[Tensor, "token more"]:
        zeros = self.values.new_zeros(len(self.values), len(features))
        return zeros.index_copy_(1, torch.searchsorted(features, self.features), self.values)

    def at(self, tokens: Int[Tensor, " some"]) -> "Active":
        return Active(self.features, self.values.index_select(0, tokens))

    def among(self, features: Int[Tensor, " some"]) -> "Active":
        """Those of the active features that are among these."""
        (kept,) = torch.isin(self.features, features).nonzero(as_tuple=True)
        return Active(self.features[kept], self.values.index_select(1, kept))

    def columns(self, features: Int[Tensor, " some"]) -> Float[Tensor, "token some"]:
        """The values of these features in this order, with zeros for those that are not active."""
        known = torch.cat([self.features, features]).unique()
        return self._widened(known).index_select(1, torch.searchsorted(known, features))

    def times(self, factors: Float[Tensor, "#token #active"]) -> "Active":
        return Active(self.features, self.values * factors)


NORMALISATIONS = "none", "constant_norm_rescale", "layer_norm"
TRANSCODER_INPUTS = "mlp_input", "normalised", "stream"
_NUMBERS = 2**23  # of the features of some tokens, which are computed together

alive: WeakSet["Dictionary"] = WeakSet()


class Named(str):
    """A feature's name that knows which dictionary it is of. It keeps that dictionary in memory, if it has it."""

    digest: str
    dictionary: "Dictionary | None"

    @staticmethod
    def of(text: str, digest: str, dictionary: "Dictionary | None") -> "Named":
        name = Named(text)
        name.digest, name.dictionary = digest, dictionary
        return name


class Weights(NamedTuple):
    encoder: Float[Tensor, "feature d_in"]
    bias: Float[Tensor, " feature"]
    threshold: Float[Tensor, " feature"]
    decoder: Float[Tensor, "feature d_out"]
    offset: Float[Tensor, " d_out"]
    skip: Float[Tensor, "d_out d_in"] | None


class TrainedOn(NamedTuple):
    """What a dictionary's files say of its activations, which can only be checked once there is a model.

    Attributes:
        name: A hook or a module whose output is the dictionary's site in some models, and another tensor in others.
        after_norm: Whether it is a transcoder of the output of a norm before the MLP.
        processing: Those options of TransformerLens's weight processing that are known, such as `fold_ln`.
    """

    name: str = ""
    after_norm: bool = False
    processing: Mapping[str, bool] = {}


class Dictionary:
    """A dictionary at one site. `circuits.Dictionary` adds the ways to load one, and explains the arguments."""

    trained_on = TrainedOn()
    origin: Float[Tensor, " d_in"] | None = None  # what the model adds to the activations that it was trained on

    def __init__(
        self,
        site: str,
        encoder: Float[Tensor, "feature d_in"],
        decoder: Float[Tensor, "feature d_out"],
        *,
        bias: Float[Tensor, " feature"] | float = 0.0,
        offset: Float[Tensor, " d_out"] | float = 0.0,
        threshold: Float[Tensor, " feature"] | float = 0.0,
        skip: Float[Tensor, "d_out d_in"] | None = None,
        k: int | None = None,
        grouped: bool = False,
        normalise: str = "none",
        centred: bool | None = None,
        reads: str | None = None,
        neuronpedia: str | None = None,
        allow_poor_fit: bool = False,
    ) -> None:
        point = read_place(site) if isinstance(site, str) else None
        if point is None:
            raise ValueError(
                f"A dictionary cannot stand at {site!r:.80}. Give the stream ('r6'), an MLP's output ('m3'), "
                "attention's output ('a3') or all the heads of a layer ('z3')."
            )
        check_choice("normalise", normalise, NORMALISATIONS)
        if reads is not None:
            check_choice("reads", reads, TRANSCODER_INPUTS)
            if point.kind is not Kind.MLP:
                raise ValueError(f"A transcoder stands for an MLP, not for {site}. Give a site such as 'm3'.")
        self.point, self.site, self.reads, self.neuronpedia = point, place_name(point), reads, neuronpedia
        self.weights = _checked(encoder, bias, threshold, decoder, offset, skip)
        if k is not None:
            check_count("k", k, len(self))
        if grouped and (k is None or len(self) % k):
            raise ValueError(f"{len(self):,} features do not make k={k} equal groups. Check k.")
        self.k, self.grouped, self.normalise = k and int(k), bool(grouped), normalise
        self.centred = None if centred is None else bool(centred)
        if point.kind is Kind.HEAD:  # TransformerLens centres only what is written to the stream
            self.centred = False
        self.allow_poor_fit = allow_poor_fit
        self.labels: Mapping[str, str] = {}
        self._moved = [self.weights]  # a list, which copies of the dictionary share
        self.digest = self._digest()
        alive.add(self)

    def _digest(self) -> str:
        """A hash of all that decides the features, by which results and checkpoints know the dictionary again."""
        found = hashlib.sha256(
            repr((self.site, self.k, self.grouped, self.normalise, bool(self.centred), self.reads)).encode()
        )
        for weight in self.weights:
            found.update(b"" if weight is None else weight.numpy().data)
        return found.hexdigest()[:10]

    @property
    def centres_input(self) -> bool:
        """A centred model's LayerNorms give what they gave before, so a transcoder of one reads it as it is."""
        return bool(self.centred) and self.reads in (None, "stream")

    def __len__(self) -> int:
        return len(self.weights.encoder)

    def __repr__(self) -> str:
        kind = "transcoder" if self.reads else "sparse autoencoder"
        return f"<{kind} at {self.site}: {len(self):,} features of width {self.weights.decoder.shape[1]}>"

    @overload
    def __getitem__(self, which: int) -> str: ...
    @overload
    def __getitem__(self, which: slice | Iterable[int]) -> list[str]: ...
    def __getitem__(self, which: int | slice | Iterable[int]) -> str | list[str]:
        indices = range(len(self))[which] if isinstance(which, slice) else getattr(which, "tolist", lambda: which)()
        if isinstance(indices, Iterable) and not isinstance(indices, str):
            return [self[index] for index in indices]
        if not isinstance(indices, Integral) or not 0 <= int(indices) < len(self):
            raise IndexError(f"The dictionary at {self.site} has features 0 to {len(self) - 1}, not {which!r:.80}.")
        return Named.of(str(Feature(self.point, int(indices))), self.digest, self)

    @property
    def error(self) -> str:
        """The name of the part of the site that the features do not write."""
        return Named.of(str(Feature(self.point, ERROR)), self.digest, self)

    def direction(self, feature: int) -> Float[Tensor, " d_out"]:
        """What a feature adds to the site for each unit of its activation."""
        self[feature]  # refuses one that does not exist
        return self.weights.decoder[feature].clone()

    def link(self, feature: int) -> str | None:
        """The feature's page on Neuronpedia, if the dictionary has an id there."""
        return f"https://neuronpedia.org/{self.neuronpedia}/{feature}" if self.neuronpedia else None

    def with_labels(self, labels: Mapping[str, str]) -> Self:
        """The same dictionary, with these labels for the names of its features."""
        labelled = self.changed(labels={**self.labels, **labels})
        alive.add(labelled)
        return labelled

    def changed(self, **attributes: Any) -> Self:
        """A copy with other attributes. It shares the weights, and results know it by the same hash."""
        other = copy(self)
        vars(other).update(attributes)
        return other

    def encode(
        self, x: Float[Tensor, "... d_in"], among: Int[Tensor, " some"] | None = None
    ) -> Float[Tensor, "... feature"]:
        """The activations of all features, or of those whose numbers are `among`."""
        normalised = self._normalised(x)[0]
        if self.k is None:
            return self._above_threshold(normalised, among)
        found = normalised.new_zeros(*x.shape[:-1], len(self)).scatter_(-1, *self._largest(normalised, self.k))
        return found if among is None else found[..., among]

    def decode(
        self, features: Float[Tensor, "... feature"], x: Float[Tensor, "... d_in"] | None = None
    ) -> Float[Tensor, "... d_out"]:
        """The reconstruction. A dictionary that normalises, or has a skip connection, also needs the `x` it encoded."""
        weights = self.like(features := widen(features))
        if x is None and (self.normalise != "none" or weights.skip is not None):
            raise ValueError("This dictionary's reconstruction depends on its input. Use decode(features, x).")
        if x is None:
            return Linear(weights.decoder, weights.offset)(features)
        return Linear(weights.decoder)(features) * self._normalised(x)[1] + self.rest(x)

    def rest(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_out"]:
        """The reconstruction if no feature is active."""
        normalised, scale, shift = self._normalised(x)
        weights = self.like(normalised)
        rest = weights.offset * scale + shift
        return rest if weights.skip is None else rest + Linear(weights.skip.T)(widen(x))

    def active(self, x: Float[Tensor, "token d_in"], among: Int[Tensor, " some"] | None = None) -> Active:
        """How much of each feature's direction the tokens have, with any normalisation undone.

        It is differentiable in `x`, and only the active features are kept for the backward pass. `among` limits them
        to some numbers, in ascending order.
        """
        normalised, scale, _ = self._normalised(x)
        with torch.no_grad():
            pieces = normalised.split(max(1, _NUMBERS // len(self)))
            found = Active.stacked([self._active(piece, among) for piece in pieces])
        features, values = found.features, found.values
        if normalised.requires_grad:
            weights = self.like(normalised)
            values = Linear(weights.encoder[features].T, weights.bias[features])(normalised) * (values != 0)
        return Active(features, values if self.normalise == "none" else values * scale)

    def written(self, active: Active) -> Float[Tensor, "token d_out"]:
        """The sum of the features' directions, each times its value."""
        return Linear(self.like(active.values).decoder[active.features])(active.values)

    def along(self, active: Active, gradient: Float[Tensor, "token d_out"]) -> Active:
        """For each feature, the dot product of what it writes with the gradient."""
        return active.times(Linear(self.like(gradient).decoder[active.features]).pull_back(gradient))

    def like(self, x: Tensor) -> Weights:
        """The weights on the device and in the type of `x`. The latest such copy is kept."""
        if (self._moved[0].encoder.device, self._moved[0].encoder.dtype) != (x.device, x.dtype):
            with torch.inference_mode(False):
                self._moved[0] = Weights._make(None if weight is None else weight.to(x) for weight in self.weights)
        return self._moved[0]

    def _normalised(self, x: Float[Tensor, "... d_in"]) -> tuple[Tensor, Float[Tensor, "... 1"], Tensor | float]:
        """What the encoder reads, and the factor and the shift that bring a reconstruction back to the site's scale."""
        x = widen(x)
        if self.centres_input:
            x = x - x.mean(-1, keepdim=True)
        shift: Tensor | float = 0.0
        if self.origin is not None:
            shift = self.origin.to(x)
            x = x - shift
        one = torch.ones_like(x[..., :1])
        if self.normalise == "none":
            return x, one, shift
        if self.normalise == "layer_norm":
            mean, scale = x.mean(-1, keepdim=True), x.std(-1, keepdim=True)
            normalised, shift = (x - mean) / (scale + 1e-5), shift + mean
        else:
            scale = x.norm(dim=-1, keepdim=True) / x.shape[-1] ** 0.5
            scale = scale.masked_fill(scale == 0, 1)
            normalised = x / scale
        return (normalised, one, 0.0) if self.reads else (normalised, scale, shift)

    def _active(self, normalised: Float[Tensor, "token d_in"], among: Int[Tensor, " some"] | None) -> Active:
        if self.k is not None:
            found = Active.of_largest(*self._largest(normalised, self.k))
            return found if among is None else found.among(among)
        found = Active.of(self._above_threshold(normalised, among))
        return found if among is None else Active(among[found.features], found.values)

    def _above_threshold(self, normalised: Tensor, among: Int[Tensor, " some"] | None) -> Float[Tensor, "... feature"]:
        weights, some = self.like(normalised), slice(None) if among is None else among
        found = Linear(weights.encoder[some].T, weights.bias[some])(normalised)
        return found.masked_fill_(found <= weights.threshold[some], 0)

    def _largest(self, normalised: Tensor, k: int) -> tuple[Int[Tensor, "... k"], Float[Tensor, "... k"]]:
        """Each token's k largest features, and their values."""
        weights = self.like(normalised)
        found = Linear(weights.encoder.T, weights.bias)(normalised)
        if self.grouped:
            values, indices = found.unflatten(-1, (k, -1)).max(-1)
            indices = indices + torch.arange(0, len(self), len(self) // k, device=indices.device)
        else:
            values, indices = found.topk(k, sorted=False)
        return indices, values * (values > weights.threshold[indices])


@torch.inference_mode(False)
def _checked(*given: Tensor | float | None) -> Weights:
    """Copies of the weights on the CPU, in the order of `Weights`, if they fit together."""
    named = dict(zip(Weights._fields, given, strict=True))
    encoder, decoder = named["encoder"], named["decoder"]
    if not (isinstance(encoder, Tensor) and isinstance(decoder, Tensor) and encoder.ndim == decoder.ndim == 2):
        raise ValueError("The encoder and the decoder must be matrices, each with a row for every feature.")
    (count, d_in), d_out = encoder.shape, decoder.shape[1]
    sizes: list[tuple[int, ...]] = [(count, d_in), (count,), (count,), (count, d_out), (d_out,), (d_out, d_in)]
    dtype, copies = torch.promote_types(encoder.dtype, torch.float32), list[Tensor | None]()
    for (name, weight), size in zip(named.items(), sizes, strict=True):
        if weight is None:
            copies.append(None)
            continue
        weight = weight.detach() if isinstance(weight, Tensor) else torch.tensor(weight, device="cpu")
        if weight.ndim and weight.shape != size:
            raise ValueError(
                f"The {name} has shape {tuple(weight.shape)}, but {count:,} features that read a width of {d_in} need "
                f"{size}. Give the encoder and the decoder a row for every feature."
            )
        copies.append(copied := torch.empty(size, dtype=dtype, device="cpu").copy_(weight))
        if copied.sum().isnan() or (name != "threshold" and not copied.sum().isfinite()):
            raise ValueError(f"The {name} holds NaN or infinity. Use a checkpoint from before its training diverged.")
    return Weights._make(copies)
