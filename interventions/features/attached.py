"""A dictionary in one model: whether it fits there, and which activation it reads."""

from dataclasses import replace

from jaxtyping import Float
from torch import Tensor

from interventions.adapter import Model, name_of, shape_of
from interventions.edges.probing import structure_of
from interventions.edges.writing import writers_of
from interventions.errors import UnsupportedModel
from interventions.features.dictionary import Dictionary
from interventions.graph import Graph
from interventions.layers import NO_NORM, Norm, widen
from interventions.sites import Kind, Point


class Attached:
    """`point` is the site that the features write to, and `input` the point that they are computed from.

    The two differ only for a transcoder, whose input is the stream that its MLP reads. Hooks find that
    at `hooked_input`.
    """

    def __init__(self, model: Model, dictionary: Dictionary) -> None:
        self.dictionary, self.point, self.input = dictionary, dictionary.point, dictionary.point
        self.norm: Norm = NO_NORM
        _check_fits(model, dictionary)
        if self.point.kind is Kind.ATTENTION:
            _check_attention_output(model, dictionary)
        if dictionary.reads is not None:
            self.input = Point(self.point.layer, Kind.MLP_IN)
            try:
                norm = structure_of(model).mlp_norm(self.point.layer)
            except UnsupportedModel as error:
                raise UnsupportedModel(f"A transcoder reads its MLP's input as an edge does. {error}") from error
            if norm is NO_NORM and not shape_of(model).parallel:
                raise UnsupportedModel(
                    f"The MLPs of {name_of(model)} have no norm before them, so a transcoder's input cannot be read. "
                    f"Use a sparse autoencoder at {dictionary.site}."
                )
            plain = norm if norm is NO_NORM else replace(norm, weight=None, bias=None)
            self.norm = {"mlp_input": norm, "normalised": plain, "stream": NO_NORM}[dictionary.reads]
        self.hooked_input = Graph.of(shape_of(model)).stream(self.input) if dictionary.reads else self.point

    @property
    def points(self) -> set[Point]:
        return {self.point, self.input}

    def read(self, activation: Float[Tensor, "... width"]) -> Float[Tensor, "... d_in"]:
        """What the dictionary encodes, given the activation at `input`."""
        weight = self.norm.weight
        return widen(self.norm(activation if weight is None else activation.to(weight.device)).to(activation.device))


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
    if writer.norm is not NO_NORM or writer.scale != 1:
        raise UnsupportedModel(f"{name_of(model)} normalises or scales attention's output before adding it. {remedy}")
