"""One page on a feature: its effect, where it is active, its strongest contexts, and the tokens that it promotes.

The effect is that of `circuits.patch`. The tokens are what one unit of the feature's direction adds directly to each
logit. The cost is about four plain passes over the task, and one over the texts.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from circuits.methods.explain.description_parts import (
    ByPair,
    Effect,
    Part,
    Rows,
    Tokens,
    averaged,
    extremes,
    fields_of,
    measure_parts,
    positions_of,
    slot_names,
)
from circuits.results.description import FeatureDescription
from circuits.runs import Chunk, Options, PairBatch, PairRun, start
from circuits.runs.batch import Source
from circuits.tasks import Task
from circuits.tasks.encoding import Encoded, Pair, encode
from circuits.tasks.texts import checked_texts, digest, windows
from circuits.tasks.tokenizing import Tokenizer, token_labels
from interventions.core.errors import UnsupportedModel
from interventions.core.gates import Activations
from interventions.core.sites import Kind, Point
from interventions.model import Model, shape_of
from interventions.model.anatomy.outline import bos_id
from interventions.model.stream import writers_of
from interventions.spaces import Features
from interventions.spaces.features.attached import Attached
from interventions.spaces.features.names import ERROR
from interventions.tensors.devices import upload

_CONTEXTS = 20  # that are kept
_BEFORE, _AFTER = 12, 4  # the tokens of a context around its strongest one
_WINDOW = 128  # longer texts are read in stretches of this many tokens

Contexts = tuple[dict[str, Any], ...]


def describe_feature(
    model: Model, task: Task, name: object, texts: Iterable[str] | None, options: Options
) -> FeatureDescription:
    space = Features(model, [name])
    (attached,) = space.parts
    if len(space) > 1 or attached.units[0] == ERROR:
        raise ValueError("describe takes one feature, such as features[123]. An error has no direction of its own.")
    run = start("describe", model, task, options, space, at_once=True)
    passages, subject = passages_of(run, texts), space.names[0]
    run.resume({"site": space.over, "texts": digest([pair.clean.tokens for pair in passages])})
    page = FeatureParts(run, space)
    measured = measure_parts(run, page.parts, f"{subject}: effect")
    rows = extremes(run, [page.tokens], f"{subject}: tokens")[0] if page.tokens else []
    ((contexts, density),) = contexts_of(run, passages, [page], f"{subject}: contexts")
    return page.description(run, measured, rows, contexts, density, own_texts=texts is None)


class FeatureParts:
    """The parts of the page of the one feature in `space`."""

    def __init__(self, run: PairRun, space: Features) -> None:
        self.space, (self.attached,) = space, space.parts
        self.unit, self.missing = int(self.attached.units[0]), dict[str, str]()
        self.parts: list[Part] = [
            Effect(run, {"total": space}, space.points),
            _Activation(run, self.attached, self.unit),
        ]
        self.tokens: Tokens | None = None
        try:
            self.tokens = _Direction(run, self.attached, self.unit)
            self.parts.append(self.tokens)
        except UnsupportedModel as error:
            self.missing["tokens"] = str(error)

    def description(
        self,
        run: PairRun,
        measured: Sequence[ByPair],
        more: Sequence[Rows],
        contexts: Contexts,
        density: float,
        own_texts: bool,
    ) -> FeatureDescription:
        cap = self.tokens and self.tokens.unembedding.cap
        return FeatureDescription(
            site=self.space.names[0],
            contexts=contexts,
            density=density,
            label=self.space.labels.get(self.space.names[0], ""),
            link=self.attached.dictionary.link(self.unit) or "",
            missing=self.missing,
            **fields_of(run, self.parts, measured, more),
            **run.provenance(soft_cap=cap, own_texts=own_texts),
        )


def _activations(attached: Attached, unit: int, cache: Activations) -> Float[Tensor, "row pos"]:
    x = attached.read(cache.padded(attached.input).flatten(2))
    chosen = upload([unit], x.device)
    return attached.dictionary.encode(x, chosen)[..., 0]


class _Activation:
    """The feature's largest activation in each slot, and at the last token, of the clean prompts."""

    labels: Sequence[str] = ()

    def __init__(self, run: PairRun, attached: Attached, unit: int) -> None:
        self.run, self.attached, self.unit, self.slots = run, attached, unit, slot_names(run)
        self.names = [*self.slots, "last token", "any token"]
        self.size = len(self.names)
        self.points: Collection[Point] = attached.points

    def measure(self, batch: PairBatch) -> ByPair:
        first_rows = upload(np.unique(batch.owner, return_index=True)[1], self.run.engine.device)
        activations = _activations(self.attached, self.unit, batch.base)[first_rows]
        chosen = np.zeros((self.size, *activations.shape), dtype=bool)
        for row, pair in enumerate(batch.pairs):
            length = len(pair.clean.tokens)
            groups = [*(positions_of(pair, slot) for slot in self.slots), [length - 1], list(range(length))]
            for group, positions in enumerate(groups):
                chosen[group, row, positions] = True
        return batch.checked((activations * upload(chosen, activations.device)).amax(-1))

    def rows(self, values: ByPair) -> list[Rows]:
        return [Rows("activation", self.names, averaged(values, self.run.seed))]


class _Direction(Tokens):
    """What one unit of the feature adds to the logits."""

    labels: Sequence[str] = ()

    def __init__(self, run: PairRun, attached: Attached, unit: int) -> None:
        writers, unembedding = writers_of(run.model)
        super().__init__(run, attached.point, unembedding)
        self.writer = writers[attached.point] if attached.point.kind is Kind.HEAD else None
        self.direction = attached.dictionary.direction(unit).to(torch.float32).to(run.engine.device)

    def written(self, values: Float[Tensor, "pair unit width"]) -> Float[Tensor, "pair d_model"]:
        direction = self.direction.to(torch.promote_types(values.dtype, torch.float32)).expand(len(values), -1)
        return direction if self.writer is None else self.writer.added(direction, values)


def passages_of(run: PairRun, texts: Iterable[str] | None) -> list[Pair]:
    """The texts in stretches, or else the clean prompts. Each is a pair whose `index` is its place in this list."""
    if texts is None:
        found = [pair.clean for pair in run.pairs]
    elif not shape_of(run.model).causal:
        found = [pair.clean for pair in encode(run.model, Task(checked_texts(texts)))]  # type: ignore[arg-type]
    else:
        given = checked_texts(texts)
        if not all(isinstance(text, str) for text in given):
            raise ValueError("A causal model takes single texts, not pairs. Join each pair into one text.")
        bos, window = run.task.bos and bos_id(run.model.tokenizer) is not None, min(_WINDOW, run.engine.shape.n_ctx)
        whole = [tokens for tokens, _ in Tokenizer(run.model).prompts(given, bos, False)]  # type: ignore[arg-type]
        found = [Encoded(part.tokens, {}) for tokens in whole for part in windows(tokens, bos, window, window)]
    distinct = {prompt.tokens: prompt for prompt in found}.values()
    return [Pair(index, prompt, prompt, (), ()) for index, prompt in enumerate(distinct)]


def contexts_of(
    run: PairRun, passages: Sequence[Pair], features: Sequence[FeatureParts], label: str
) -> list[tuple[Contexts, float]]:
    """For each feature: its strongest contexts, and the share of tokens on which it is active.

    A BOS is left out, since it is the same in every text.
    """
    if not features:
        return []
    start = None if run.model.tokenizer is None else bos_id(run.model.tokenizer)
    metric = replace(run.metric, name="the activation", value=_nothing, reads="next_token")
    run, size = replace(run, pairs=passages, source=Source("zero"), metric=metric), 3 + _BEFORE + 1 + _AFTER

    def measure(feature: FeatureParts, batch: PairBatch) -> ByPair:
        counted = batch.rows.real.clone()
        counted[:, 0] &= batch.rows.tokens[:, 0] != (-1 if start is None else start)
        activations = _activations(feature.attached, feature.unit, batch.base) * counted
        peaks = activations.argmax(1, keepdim=True)
        around = F.pad(activations, (_BEFORE, _AFTER)).gather(1, peaks + torch.arange(_BEFORE + 1 + _AFTER).to(peaks))
        counts = torch.stack([peaks[:, 0], activations.count_nonzero(1), counted.sum(1)])
        return batch.checked(torch.cat([counts.to(around), around.T]))

    chunks = [
        Chunk(range(index * size, (index + 1) * size), partial(measure, feature))
        for index, feature in enumerate(features)
    ]
    points = {point for feature in features for point in feature.attached.points}
    batches = run.batches(points, token_bytes=12 * max(len(feature.attached.dictionary) for feature in features))
    values = run.mean(chunks, batches, key=label, label=label, keep_pairs=True).values
    return [_strongest(run, part, start) for part in values.split(size)]


def _strongest(run: PairRun, values: ByPair, start: int | None) -> tuple[Contexts, float]:
    """The strongest token of each of the best passages, with those around it. `start` is the id of the BOS."""
    (peaks, active, counted), around = values[:3], values[3:].T
    contexts = []
    for index in around[:, _BEFORE].argsort(descending=True, stable=True)[:_CONTEXTS].tolist():
        tokens, peak = run.pairs[index].clean.tokens, int(peaks[index])
        shown = range(max(int(tokens[0] == start), peak - _BEFORE), min(len(tokens), peak + 1 + _AFTER))
        if around[index, _BEFORE] > 0:
            activations = [float(around[index, _BEFORE + pos - peak]) for pos in shown]
            words = token_labels(run.model.tokenizer, [tokens[pos] for pos in shown])
            contexts.append({"tokens": words, "activations": activations, "peak": peak - shown.start})
    return tuple(contexts), float(active.sum() / counted.sum().clamp(min=1))


def _nothing(logits: Tensor, batch: object) -> Tensor:
    """The metric of texts, which have no answers."""
    return logits[..., 0]
