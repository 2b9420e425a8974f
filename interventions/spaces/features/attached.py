"""A dictionary in one model: which activation it reads there, and how well it reconstructs its site."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interventions.core.errors import UnsupportedModel
from interventions.core.graph import Graph
from interventions.core.sites import Kind, Point
from interventions.model import (
    Model,
    Runner,
    Verdicts,
    check_unfolded,
    hook_name,
    is_processed,
    name_of,
    shape_of,
    without_user_hooks,
)
from interventions.model.anatomy.outline import arbitrary_tokens, bos_id
from interventions.model.running.named import EMBEDDINGS, MLP_NORM, named_beside
from interventions.model.stream import stream_of, writers_of
from interventions.spaces.features.dictionary import Dictionary
from interventions.tensors.devices import full_precision
from interventions.tensors.layers import NO_NORM, Norm, distance, precision_of, rounding, widen

T = TypeVar("T")

ALLOW = "To use it all the same, load it with allow_poor_fit=True."
_UNPROCESSED = "Load the model with circuits.load, which leaves its weights as they are."


# A dictionary's centring is decided on this text, so that it is the same in every task and in the hook functions.
_PASSAGE = (
    "The nurse said that she went home because the storm had closed the harbour. Two boats were missing, so Maria "
    "called her brother, who works for the city. He told her that prices had risen by 12% since 1998, and that nobody "
    'could afford a new engine. "Why not ask the bank?" she wrote on Monday.'
)


class Fit(NamedTuple):
    """The share of a site's variance that a dictionary explains, and how many features are active on a token."""

    variance_explained: float
    active: float

    @staticmethod
    def of(sums: Float[Tensor, " 4+width"]) -> "Fit":
        """From the `fit_sums` of some tokens. If those are all alike, the share is NaN."""
        (count, active, errors, squares), total = sums[:4], sums[4:]
        variance = squares - total.square().sum() / count
        explained = 1 - errors / variance if variance > 1e-9 * squares else torch.nan
        return Fit(float(explained), float(active / count))


@dataclass
class Findings:
    """What is known of one dictionary in one model.

    Attributes:
        changes: The attributes with which it reads there what it was trained on.
        fits: Whether it has explained more than the mean does, on any text.
        tried: How it did on some prompts, by their hash.
    """

    changes: dict[str, object]
    fits: bool = False
    tried: dict[int, Fit] = field(default_factory=dict)


_findings: Verdicts[dict[str, Findings]] = Verdicts()


class Attached:
    """`point` is the site that the features write to, and `input` the point that they are computed from.

    The two differ only for a transcoder, whose input is the stream that its MLP reads. Hooks find that
    at `hooked_input`. `dictionary` is the given one, set up to read in this model the tensor that it was trained on.

    A caller that `has_prompts` tries the dictionary on those. For the others, it must fit a sample of text.
    """

    def __init__(self, model: Model, dictionary: Dictionary, has_prompts: bool = False) -> None:
        self.dictionary, self.point, self.input = dictionary, dictionary.point, dictionary.point
        self.norm: Norm = NO_NORM
        _check_fits(model, dictionary)
        if self.point.kind is Kind.ATTENTION:
            _check_attention_output(model, dictionary)
        if dictionary.reads is not None:
            self.input, self.norm = Point(self.point.layer, Kind.MLP_IN), _input_norm(model, dictionary)
        self.hooked_input = Graph.of(shape_of(model)).stream(self.input) if dictionary.reads else self.point

        known = _findings.get(model, dict)
        key = repr((dictionary.digest, dictionary.centred, dictionary.trained_on))
        if key not in known:
            known[key] = Findings(_probing(model, self._changes))
        self.findings = known[key]
        self.dictionary = dictionary.changed(**self.findings.changes)
        if self.dictionary.reads != dictionary.reads:
            self.norm = _input_norm(model, self.dictionary)
        self.found_centred = self.dictionary.centres_input and not dictionary.centres_input
        if not (has_prompts or self.findings.fits or dictionary.allow_poor_fit):
            _probing(model, self._check_sample)

    @property
    def points(self) -> set[Point]:
        return {self.point, self.input}

    def read(self, activation: Float[Tensor, "... width"]) -> Float[Tensor, "... d_in"]:
        """What the dictionary encodes, given the activation at `input`."""
        weight = self.norm.weight
        return widen(self.norm(activation if weight is None else activation.to(weight.device)).to(activation.device))

    def _sample(self, model: Model) -> tuple[Float[Tensor, "pos d_out"], Float[Tensor, "pos d_in"]]:
        """The site on a sample of text, and what the dictionary encodes. The first token, often huge, is left out."""
        shape, tokens, seen = shape_of(model), _sample_tokens(model), list[Tensor]()
        keep = hook_name(self.hooked_input, shape), lambda live, hook: seen.append(live.clone())
        site = Runner(model)(tokens, tokens >= 0, [keep], until=hook_name(self.point, shape))
        return site[0, 1:].flatten(1), self.read(seen[0][0, 1:].flatten(1)).to(site.device)

    def _changes(self, model: Model) -> dict[str, object]:
        dictionary, processing = self.dictionary, self.dictionary.trained_on.processing
        if dictionary.trained_on.name:
            _check_same_tensor(model, dictionary)
        if self.point.kind is Kind.HEAD:
            return {"origin": _folded_away(model, dictionary)}
        if dictionary.reads == "normalised" and self.norm.centres and self._fits_after_gain(model):
            return {"reads": "mlp_input"}
        centring = processing.get("center_writing_weights")
        if centring is False and dictionary.reads in (None, "stream") and is_processed(model):
            read = self._sample(model)[1]
            if distance(_centre(read), read) < 1e-3:
                raise UnsupportedModel(
                    f"TransformerLens has centred the stream of {name_of(model)}, but the dictionary at "
                    f"{dictionary.site} was trained on one that was not centred. {_UNPROCESSED}"
                )
        # TransformerLens centres only a model with LayerNorm, whatever it is asked to do.
        if centring and model.cfg.normalization_type in ("LN", "LNPre") and not model.cfg.final_rms:
            return {"centred": True}
        if centring or dictionary.centred is None:
            return {"centred": _fits_centred(dictionary, *self._sample(model))}
        return {}

    def _fits_after_gain(self, model: Model) -> bool:
        """TransformerLens once had a LayerNorm's `hook_normalized` after its gain and bias, so that name is unclear."""
        trained_on = self.dictionary.trained_on
        if not trained_on.after_norm or trained_on.processing.get("fold_ln"):
            return False
        other = copy(self)
        other.norm = stream_of(model).mlp_norm(self.point.layer)
        return other._explained(model) > max(0.0, self._explained(model))

    def _explained(self, model: Model) -> float:
        return Fit.of(fit_sums(self.dictionary, *self._sample(model))).variance_explained

    def _check_sample(self, model: Model) -> None:
        if (explained := self._explained(model)) < 0:
            raise ValueError(
                f"The dictionary at {self.dictionary.site} reconstructs {name_of(model)} worse than the mean does: it "
                f"explains {explained:.0%} of the variance on a sample of text. {what_to_check(self.dictionary)} If it "
                f"knows only texts of one kind, first try it on those with its reconstruction(model, task). {ALLOW}"
            )
        self.findings.fits = True


def what_to_check(dictionary: Dictionary) -> str:
    """The usual causes of a poor reconstruction."""
    where = "at that site (site=), from that input (reads=)" if dictionary.reads else "at that site (site=)"
    return f"Check that it was trained on this model, {where}."


def _probing(model: Model, probe: Callable[[Model], T]) -> T:
    with torch.no_grad(), full_precision(), without_user_hooks(model):
        return probe(model)


def _input_norm(model: Model, dictionary: Dictionary) -> Norm:
    """What leads from the stream to a transcoder's input."""
    try:
        stream = stream_of(model)
    except UnsupportedModel as error:
        raise UnsupportedModel(f"A transcoder reads its MLP's input as an edge does. {error}") from error
    if stream.chain.norms:
        raise UnsupportedModel(
            f"Transcoders are not supported on {name_of(model)}, which normalises its stream after each sum. Use a "
            "sparse autoencoder of the stream or of the MLP's output."
        )
    norm = stream.mlp_norm(dictionary.point.layer)
    if dictionary.reads == "stream":
        return NO_NORM
    if norm is NO_NORM:
        if dictionary.reads == "normalised" or dictionary.trained_on.after_norm:
            raise UnsupportedModel(
                f"The transcoder at {dictionary.site} reads the norm before its MLP, but the MLPs of {name_of(model)} "
                "have none. Use the model that it was trained on, or say what it reads with reads=."
            )
        return norm
    if dictionary.reads == "normalised":
        return replace(norm, weight=None, bias=None)
    has_gain = norm.weight is not None and bool((norm.weight != 1).any())
    if dictionary.trained_on.processing.get("fold_ln") is False and not has_gain and is_processed(model):
        raise UnsupportedModel(
            f"The transcoder at {dictionary.site} reads its MLP's input after the norm's gain, which TransformerLens "
            f"has folded away in {name_of(model)}. {_UNPROCESSED}"
        )
    return norm


def _folded_away(model: Model, dictionary: Dictionary) -> Float[Tensor, " d_in"] | None:
    """What `fold_value_biases` took out of the heads' outputs that a dictionary was trained on."""
    processing = dictionary.trained_on.processing
    if processing.get("fold_value_biases") is False:
        check_unfolded(model)
    if not processing.get("fold_value_biases"):
        return None
    shape = shape_of(model)
    values = stream_of(model).projection(Point(dictionary.point.layer, Kind.V))
    zeros = values.matrices.new_zeros(shape.n_kv_heads, 1, shape.d_model)
    # `fold_ln` comes first, and moves the norm's bias into the value biases.
    project = values if processing.get("fold_ln") else values.after_norm
    biases = project(zeros, range(shape.n_kv_heads))
    return biases.repeat_interleave(shape.n_heads // shape.n_kv_heads, 0).flatten()


def _check_same_tensor(model: Model, dictionary: Dictionary) -> None:
    """Raise unless the hook or the module that a dictionary was trained on gives the activation at its site."""
    name, (layer, kind) = dictionary.trained_on.name, dictionary.point
    named, site = named_beside(model, name, hook_name(dictionary.point, shape_of(model)))
    if named is None:
        raise UnsupportedModel(
            f"The dictionary was trained on {name}, and we cannot tell which tensor of {name_of(model)} that is. "
            f"Use the model that it was trained on. If you know that it is {dictionary.site}, load it with "
            f"site={dictionary.site!r}."
        )
    if distance(named, site) <= rounding(precision_of(model, site.dtype)):
        return
    remedy = "Use a dictionary of the stream between two blocks"
    if name in EMBEDDINGS:
        cause = "The model adds positions to its embeddings, or scales or normalises them, before its first block"
    elif kind is Kind.MLP:
        cause = "That is not what the MLP adds to the stream, as where a norm or a factor follows it"
        remedy += f", or of what is added: blocks.{layer}.hook_mlp_out, which in Gemma 2 and OLMo 2 is {MLP_NORM}"
    else:
        cause = "The block does more to that tensor before passing it on"
    raise UnsupportedModel(
        f"The dictionary was trained on {name}, which in {name_of(model)} is not {dictionary.site} or any other site. "
        f"{cause}. {remedy}."
    )


def _check_fits(model: Model, dictionary: Dictionary) -> None:
    shape, (layer, kind) = shape_of(model), dictionary.point
    owner = Point(layer, Kind.HEAD) if kind is Kind.ATTENTION else dictionary.point
    if owner not in shape.points(owner.kind):
        reason = shape.why_not(owner) if layer < shape.n_layers else f"It has {shape.n_layers} layers."
        raise ValueError(
            f"{name_of(model)} has no {dictionary.site}. {reason} Use the model that the dictionary was trained on."
        )
    units, width = shape.axes(dictionary.point)
    for given in dictionary.weights.encoder.shape[1], dictionary.weights.decoder.shape[1]:
        if given != units * width:
            raise ValueError(
                f"The dictionary has a width of {given}, but {dictionary.site} of {name_of(model)} has "
                f"{units * width}. Use the model that it was trained on, or give its site with site=."
            )


def _check_attention_output(model: Model, dictionary: Dictionary) -> None:
    """Where a block changes attention's output before adding it, libraries disagree on which of the two they mean."""
    layer = dictionary.point.layer
    remedy = f"Use a dictionary of the heads (z{layer}) or of the stream."
    try:
        writer = writers_of(model)[0][Point(layer, Kind.HEAD)]
    except UnsupportedModel as error:
        raise UnsupportedModel(f"Attention's output in {name_of(model)} is no term of its stream. {remedy}") from error
    if writer.norm is not NO_NORM or writer.scale != 1 or writer.then is not NO_NORM:
        raise UnsupportedModel(f"{name_of(model)} normalises or scales attention's output as it adds it. {remedy}")


def _sample_tokens(model: Model) -> Int[Tensor, "1 pos"]:
    """A short passage of English, or arbitrary tokens for a model that has no tokenizer."""
    shape, tokenizer = shape_of(model), model.tokenizer
    if tokenizer is None:
        ids = list(arbitrary_tokens(64, shape.d_vocab))
    else:
        ids = tokenizer(_PASSAGE, add_special_tokens=not shape.causal)["input_ids"]
        if shape.causal and (bos := bos_id(tokenizer)) is not None:
            ids = [bos, *ids]
    return torch.tensor([ids[: shape.n_ctx] if shape.n_ctx > 0 else ids], device=next(model.parameters()).device)


def fit_sums(
    dictionary: Dictionary, site: Float[Tensor, "token d_out"], read: Float[Tensor, "token d_in"]
) -> Float[Tensor, " 4+d_out"]:
    """The numbers of tokens and of active features, the squared error, the site's squares, and its sum."""
    site, features = widen(site), dictionary.active(read)
    error = site - dictionary.written(features) - dictionary.rest(read)
    if dictionary.centred:
        site, error = _centre(site), _centre(error)
    site, error, active = (x.cpu().double() for x in (site, error, features.values.count_nonzero()))
    counts = torch.stack([active * 0 + len(site), active, error.square().sum(), site.square().sum()])
    return torch.cat([counts, site.sum(0)])


def _fits_centred(
    dictionary: Dictionary, site: Float[Tensor, "token d_out"], read: Float[Tensor, "token d_in"]
) -> bool:
    """Whether the dictionary reconstructs the centred site better than it does the plain one.

    In GPT-2 the tokens' means are under a thousandth of the variance, so the two errors are often too close to decide.
    Their means then do: a dictionary has learned either to write each token's mean, or to write none.
    """
    site, centred = widen(site), dictionary.changed(centred=True)
    errors = [
        target - each.decode(each.encode(read), read)
        for each, target in [(dictionary.changed(centred=False), site), (centred, _centre(site))]
    ]
    plain, other = (float(error.square().mean()) for error in errors)
    plain_mean, other_mean = (float(error.mean(1).square().mean()) for error in errors)
    variance = float(_centre(site).var(0, correction=0).mean())
    if other >= variance or plain < 1e-9 * variance:  # it does not fit when centred, or it is exact as it is
        return False
    return other < 0.9 * plain or (other < 1.1 * plain and other_mean < 0.1 * plain_mean)


def _centre(x: Float[Tensor, "... width"]) -> Float[Tensor, "... width"]:
    return x - x.mean(-1, keepdim=True)
