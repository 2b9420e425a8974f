"""The parts that the pages of `describe` share. Each measures some numbers on every pair, and makes rows of them."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.methods.explain.lenses import last_stream
from circuits.results import statistics
from circuits.results.statistics import PairMeans
from circuits.runs import Chunk, PairBatch, PairRun
from circuits.runs.batch import Source
from circuits.tasks.encoding import Pair, rows_of
from circuits.tasks.tokenizing import token_labels
from interventions.core.rows import padded
from interventions.core.sites import Point
from interventions.model.stream import Unembedding
from interventions.spaces import Space
from interventions.tensors.devices import upload

ByPair = Float[Tensor, "name pair"]

_TOKENS = 20  # that are kept of the most promoted, and of the most suppressed
_EXAMPLES = 5  # of the pairs where the site matters most, and of those where it matters least
_CHANGED = "changed tokens"


class Rows(NamedTuple):
    """Some rows of a `Description`, whose fields say what the columns are."""

    part: str
    names: Sequence[str]
    values: Float[Tensor, "name 3"]
    ranks: Float[Tensor, "name 3"] | None = None


class Part(Protocol):
    """Measures `size` numbers on each pair. Its last numbers are token ids, for the columns that `labels` names."""

    size: int
    labels: Sequence[str]
    points: Collection[Point]

    def measure(self, batch: PairBatch) -> ByPair: ...

    def rows(self, values: ByPair) -> list[Rows]: ...


def measure_parts(run: PairRun, parts: Sequence[Part], label: str) -> Sequence[ByPair]:
    """Each part's numbers, from the same plain runs."""
    chunks, done = [], 0
    for part in parts:
        chunks.append(Chunk(range(done, done + part.size), part.measure))
        done += part.size
    # The model's own attention holds every head's pattern, which the fused engine's estimate of memory leaves out.
    patterns = 12 * run.engine.shape.n_heads * max(len(pair.clean.tokens) for pair in run.pairs)
    batches = run.batches({point for part in parts for point in part.points}, token_bytes=patterns)
    means = run.mean(chunks, batches, key=label, label=label, keep_pairs=True)
    return means.values.split([part.size for part in parts])


def with_intervals(means: PairMeans, seed: int) -> Float[Tensor, "name 3"]:
    ends = statistics.student(*means.sums) if means.per_pair is None else statistics.bootstrap(means.per_pair, seed)
    return torch.cat([means.means[None], ends]).T


def averaged(values: ByPair, seed: int) -> Float[Tensor, "name 3"]:
    return with_intervals(PairMeans.of(values, keep_pairs=True), seed)


class Effect:
    """The effect of patching the one member of each space: the `total` one, and perhaps the `direct` one."""

    labels: Sequence[str] = ()

    def __init__(self, run: PairRun, spaces: Mapping[str, Space], points: Collection[Point]) -> None:
        self.run, self.spaces, self.points, self.size = run, spaces, points, len(spaces)

    def measure(self, batch: PairBatch) -> ByPair:
        batch = batch.at(self.run.where)
        sweeps = [space.sweep(self.run.engine, batch, batch.readout, [(0,)]) for space in self.spaces.values()]
        return batch.effects(torch.cat([values for sweep in sweeps for _, values in sweep]))

    def rows(self, values: ByPair) -> list[Rows]:
        if "direct" in self.spaces:
            values = torch.cat([values, values[:1] - values[1:]])
        return [Rows("effect", ("total", "direct", "indirect")[: len(values)], averaged(values, self.run.seed))]


class Tokens(ABC):
    """What the site adds to the logits: of each pair's own answers and slots, and of the whole vocabulary."""

    labels: Sequence[str] = ("promotes", "suppresses")

    def __init__(self, run: PairRun, point: Point, unembedding: Unembedding) -> None:
        self.run, self.unembedding = run, unembedding
        self.points: Collection[Point] = [point, run.engine.shape.final]
        answers = {"answer": run.task.answers, "wrong answer": run.task.wrong_answers}
        self.names = [*(name for name in answers if answers[name]), *slot_names(run)]
        self.size = 3 * len(self.names) + 2

    @abstractmethod
    def written(self, values: Float[Tensor, "pair unit width"]) -> Float[Tensor, "pair d_model"]:
        """What the site adds to the stream, given the activations at its point."""

    def logits(self, batch: PairBatch) -> Float[Tensor, "pair vocab"]:
        """Adding the same to all logits changes nothing, so these are centred."""
        first_rows = np.unique(batch.owner, return_index=True)[1]
        row, pos = upload([first_rows, queries(self.run, batch.pairs)], self.run.engine.device)
        values, stream = (batch.base.values[point][batch.base.index[row, pos]] for point in self.points)
        logits = self.unembedding.of_part(self.written(values), stream[:, 0])
        return logits - logits.mean(-1, keepdim=True)

    def measure(self, batch: PairBatch) -> ByPair:
        """For each name: the mean logit of its tokens, their best rank from the top, and their best from the bottom."""
        last_stream(self.run, self.unembedding, batch)
        logits, found = self.logits(batch), []
        for name in self.names:
            tokens = [self._tokens(pair, name) for pair in batch.pairs]
            counts = upload(list(map(len, tokens)), logits.device)[:, None]
            chosen = logits.gather(1, padded([each or [0] for each in tokens], logits.device))
            real = torch.arange(chosen.shape[1], device=logits.device) < counts
            found.append((chosen * real).sum(1) / counts[:, 0].clamp(min=1))
            found.append(1 + (logits > chosen.amax(1, keepdim=True)).sum(1).to(logits))
            found.append(1 + (logits < chosen.amin(1, keepdim=True)).sum(1).to(logits))
        values = batch.checked(torch.stack([*found, logits.argmax(1).to(logits), logits.argmin(1).to(logits)]))
        for row, name in enumerate(self.names):  # a pair may have no changed tokens
            values[3 * row : 3 * row + 3, [not self._tokens(pair, name) for pair in batch.pairs]] = torch.nan
        return values

    @staticmethod
    def _tokens(pair: Pair, name: str) -> list[int]:
        answers = {"answer": pair.answers, "wrong answer": pair.wrong_answers}
        if name in answers:
            return sorted({answer[0] for answer in answers[name]})
        return sorted({pair.clean.tokens[pos] for pos in positions_of(pair, name)})

    def rows(self, values: ByPair) -> list[Rows]:
        if not self.names:
            return []
        logits, from_top, from_bottom = values[:-2].unflatten(0, (-1, 3)).unbind(1)
        counts = logits.isfinite().sum(1)
        ranks = [from_top.nanquantile(0.5, 1), (from_top == 1).sum(1) / counts, (from_bottom == 1).sum(1) / counts]
        return [Rows("writes", self.names, averaged(logits, self.run.seed), torch.stack(ranks, 1))]


def extremes(run: PairRun, parts: Sequence[Tokens], label: str) -> list[list[Rows]]:
    """Each part's tokens of highest and lowest mean. They get a pass of their own, which keeps nothing for a pair."""
    if not parts:
        return []
    size = parts[0].unembedding.ending.unembedding.weight.shape[1]
    token_bytes = 40 * size // min(len(pair.clean.tokens) for pair in run.pairs)  # for the sums in float64
    points = {point for part in parts for point in part.points}
    run = replace(run, source=Source("zero"))
    batches = run.batches(points, token_bytes=token_bytes)

    def logits(part: Tokens, batch: PairBatch) -> ByPair:
        return batch.checked(part.logits(batch).T)

    chunks = [Chunk(range(index * size, (index + 1) * size), partial(logits, part)) for index, part in enumerate(parts)]
    found, count = [], min(_TOKENS, size // 2)
    measured = run.mean(chunks, batches, key=label, label=label)
    for index, means in enumerate(measured.means.split(size)):
        order, rows = means.argsort(descending=True, stable=True), []
        for end, ids in ("promotes", order[:count]), ("suppresses", order.flip(0)[:count]):
            chosen = PairMeans(count, len(run.pairs))  # only these get an interval
            chosen.put(range(count), measured, (index * size + ids).tolist())
            rows.append(Rows(end, token_labels(run.model.tokenizer, ids.tolist()), with_intervals(chosen, run.seed)))
        found.append(rows)
    return found


def slot_names(run: PairRun) -> list[str]:
    """The slots that all pairs have. A task without any gets one of the tokens that its corruption changes."""
    prompts = [pair.clean for pair in run.pairs]
    shared = [name for name in prompts[0].slots if name != "last" and all(name in each.slots for each in prompts)]
    if not shared and any(positions_of(pair, _CHANGED) for pair in run.pairs):
        return [_CHANGED]
    return [f"slot {name}" for name in shared]


def positions_of(pair: Pair, name: str) -> list[int]:
    """Where one of `slot_names` is in the clean prompt."""
    if name != _CHANGED:
        return list(pair.clean.slots[name.removeprefix("slot ")])
    sources = [pair.corrupt.tokens[pos] for pos in pair.clean.aligned_to(pair.corrupt)]
    return [pos for pos, token in enumerate(pair.clean.tokens) if token != sources[pos]]


def queries(run: PairRun, pairs: Sequence[Pair]) -> Int[np.ndarray, " pair"]:
    """The token of each clean prompt at which the site is read: the last of those that are patched."""
    prompts = [pair.clean for pair in pairs]
    rows = rows_of(prompts, torch.device("cpu"))
    if run.where.everywhere:
        return rows.last if rows.read is None else rows.read
    return np.where(run.where.mask(rows, [prompt.slots for prompt in prompts]), rows.positions, 0).max(1)


def fields_of(run: PairRun, parts: Sequence[Part], measured: Sequence[ByPair], more: Sequence[Rows]) -> dict[str, Any]:
    """The fields of a `Description` that its parts give, with `more` rows after theirs. The first is the effect."""
    rows = [*(rows for part, values in zip(parts, measured, strict=True) for rows in part.rows(values)), *more]
    return {
        "parts": tuple(each.part for each in rows for _ in each.names),
        "names": tuple(name for each in rows for name in each.names),
        "values": torch.cat([each.values for each in rows]),
        "ranks": torch.cat([each.values * torch.nan if each.ranks is None else each.ranks for each in rows]),
        "per_pair": measured[0].T.contiguous(),
        "examples": _examples(run, parts, measured),
        "orientation": run.orientation,
    }


def _examples(run: PairRun, parts: Sequence[Part], measured: Sequence[ByPair]) -> tuple[dict[str, Any], ...]:
    """The pairs of the largest and the smallest absolute total effect, in that order, with their texts and tokens."""
    order = measured[0][0].abs().argsort(descending=True, stable=True).tolist()
    chosen = order[:_EXAMPLES] + order[_EXAMPLES:][-_EXAMPLES:]
    texts = {"clean": run.task.clean, "corrupt": run.task.corrupt, "answer": run.task.answers}
    columns: dict[str, list[Any]] = {"pair": chosen}
    columns |= {name: [str(column[index]) for index in chosen] for name, column in texts.items() if column}
    for part, values in zip(parts, measured, strict=True):
        for name, ids in zip(part.labels, values[len(values) - len(part.labels) :], strict=True):
            columns[name] = token_labels(run.model.tokenizer, ids[chosen].long().tolist())
    return tuple(dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
